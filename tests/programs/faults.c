/* Counts the calls on paths below a folder, and makes chosen ones fail. Load it with LD_PRELOAD.
 *
 * A test sets the variables below through ctypes, or as FAULTS="FOLDER KINDS FIRST EVERY ERROR".
 * KINDS has a bit for each kind of call. ESTALE stays with its descriptor, and the error 0 hangs.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

enum { OPEN = 1, STAT = 2, READ = 4, LIST = 8, WRITE = 16, DESCRIPTORS = 1 << 16 };
enum { ELSEWHERE, WATCHED, STALE };

char fault_folder[4096];
long fault_kinds, fault_first, fault_every, fault_error;
atomic_long fault_calls, fault_count;
static _Atomic char states[DESCRIPTORS];

__attribute__((constructor)) static void configure(void) {
    if (getenv("FAULTS"))
        sscanf(getenv("FAULTS"), "%4095s %ld %ld %ld %ld", fault_folder, &fault_kinds, &fault_first,
               &fault_every, &fault_error);
}

static int is_watched(const char *path) {
    return *fault_folder && path && !strncmp(path, fault_folder, strlen(fault_folder));
}

static int is_due(int kind) {
    if (!(fault_kinds & kind)) return 0;
    long since = ++fault_calls - fault_first;
    if (!fault_first || since < 0 || (fault_every ? since % fault_every : since)) return 0;
    fault_count++;
    while (!fault_error) pause();
    errno = fault_error;
    return 1;
}

static int path_fails(int kind, const char *path) { return is_watched(path) && is_due(kind); }

static int descriptor_fails(int kind, int fd) {
    if (fd < 0 || fd >= DESCRIPTORS || states[fd] == ELSEWHERE) return 0;
    if (states[fd] == STALE) return errno = ESTALE;
    if (!is_due(kind)) return 0;
    if (errno == ESTALE) states[fd] = STALE;
    return 1;
}

static int noted(int fd, const char *path) {
    if (fd >= 0 && fd < DESCRIPTORS) states[fd] = is_watched(path) ? WATCHED : ELSEWHERE;
    return fd;
}

#define NEXT(name) ((__typeof__(&name))({ static void *f; f ? f : (f = dlsym(RTLD_NEXT, #name)); }))
#define MODE ({ va_list v; va_start(v, flags); int mode = va_arg(v, int); va_end(v); mode; })
#define ON_PATH(kind, name, parameters, ...) \
    int name parameters { return path_fails(kind, path) ? -1 : NEXT(name)(__VA_ARGS__); }
#define ON_FD(kind, type, name, parameters, ...) \
    type name parameters { return descriptor_fails(kind, fd) ? -1 : NEXT(name)(__VA_ARGS__); }
#define OPENING(name)                                                                    \
    int name(const char *path, int flags, ...) {                                         \
        return path_fails(OPEN, path) ? -1 : noted(NEXT(name)(path, flags, MODE), path); \
    }
#define STREAM(name)                                                        \
    FILE *name(const char *path, const char *mode) {                        \
        FILE *file = path_fails(OPEN, path) ? NULL : NEXT(name)(path, mode); \
        if (file) noted(fileno(file), path);                                \
        return file;                                                        \
    }

OPENING(open)
OPENING(open64)
STREAM(fopen)
STREAM(fopen64)
ON_PATH(STAT, stat, (const char *path, struct stat *s), path, s)
ON_PATH(STAT, stat64, (const char *path, struct stat64 *s), path, s)
ON_PATH(STAT, lstat, (const char *path, struct stat *s), path, s)
ON_PATH(STAT, lstat64, (const char *path, struct stat64 *s), path, s)
ON_PATH(WRITE, mkdir, (const char *path, mode_t mode), path, mode)
ON_PATH(WRITE, rename, (const char *old, const char *path), old, path)
ON_FD(STAT, int, fstat64, (int fd, struct stat64 *s), fd, s)
ON_FD(READ, ssize_t, read, (int fd, void *to, size_t n), fd, to, n)
ON_FD(READ, ssize_t, pread, (int fd, void *to, size_t n, off_t at), fd, to, n, at)
ON_FD(READ, ssize_t, pread64, (int fd, void *to, size_t n, off64_t at), fd, to, n, at)
ON_FD(READ, ssize_t, preadv, (int fd, const struct iovec *v, int n, off_t at), fd, v, n, at)
ON_FD(READ, ssize_t, preadv64, (int fd, const struct iovec *v, int n, off64_t at), fd, v, n, at)
ON_FD(READ, ssize_t, preadv64v2, (int fd, const struct iovec *v, int n, off64_t at, int flags), fd,
      v, n, at, flags)
ON_FD(WRITE, ssize_t, write, (int fd, const void *from, size_t n), fd, from, n)
ON_FD(WRITE, int, fsync, (int fd), fd)

DIR *opendir(const char *path) { return path_fails(LIST, path) ? NULL : NEXT(opendir)(path); }
int close(int fd) { return NEXT(close)(noted(fd, NULL)); }
int fclose(FILE *file) { return noted(fileno(file), NULL), NEXT(fclose)(file); }
