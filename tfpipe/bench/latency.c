/* Preloaded, it makes a folder answer like a network file system, and counts what is asked of it.
 * An open, a stat, and a read that doesn't continue its descriptor's last one each wait.
 * Other reads are free, as if read-ahead were perfect. It doesn't see memory maps. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

/* Python sets and reads these through ctypes. */
char latency_folder[4096];
long latency_microseconds;
atomic_long latency_opens, latency_stats, latency_seeks, latency_bytes, latency_most_at_once;

enum { DESCRIPTORS = 1 << 20 };
static atomic_long waiting, ends[DESCRIPTORS]; /* 0: elsewhere; else 2 + the last read's end */

static int inside(const char *path) {
    return latency_folder[0] && !strncmp(path, latency_folder, strlen(latency_folder));
}

static void round_trip(atomic_long *counter) {
    int error = errno;
    long now = ++waiting;
    ++*counter;
    if (now > latency_most_at_once) latency_most_at_once = now;
    if (latency_microseconds) usleep(latency_microseconds);
    waiting--;
    errno = error;
}

static int watched(int fd) { return fd >= 0 && fd < DESCRIPTORS && ends[fd]; }

static ssize_t counted(int fd, off_t offset, ssize_t size) {
    if (size > 0 && watched(fd)) {
        latency_bytes += size;
        if (atomic_exchange(&ends[fd], 2 + offset + size) != 2 + offset) round_trip(&latency_seeks);
    }
    return size;
}

#define WRAP(type, name, ...) \
    type name(__VA_ARGS__) { \
        static type (*next)(__VA_ARGS__); \
        if (!next) next = dlsym(RTLD_NEXT, #name);

#define OPEN(name) \
    WRAP(int, name, const char *path, int flags, ...) \
        va_list more; \
        va_start(more, flags); \
        int fd = next(path, flags, va_arg(more, int)); \
        va_end(more); \
        if (fd >= 0 && fd < DESCRIPTORS) ends[fd] = inside(path); \
        if (inside(path)) round_trip(&latency_opens); \
        return fd; \
    }

#define STAT(name) \
    WRAP(int, name, const char *path, struct name *status) \
        if (inside(path)) round_trip(&latency_stats); \
        return next(path, status); \
    }

#define READ_AT(name, Into, Count) \
    WRAP(ssize_t, name, int fd, Into into, Count count, off_t offset) \
        return counted(fd, offset, next(fd, into, count, offset)); \
    }

#define READ_AT_WITH_FLAGS(name) \
    WRAP(ssize_t, name, int fd, const struct iovec *into, int count, off_t offset, int flags) \
        return counted(fd, offset, next(fd, into, count, offset, flags)); \
    }

OPEN(open)
OPEN(open64)
STAT(stat)
STAT(stat64)
READ_AT(pread, void *, size_t)
READ_AT(pread64, void *, size_t)
READ_AT(preadv, const struct iovec *, int)
READ_AT(preadv64, const struct iovec *, int)
READ_AT_WITH_FLAGS(preadv2)
READ_AT_WITH_FLAGS(preadv64v2)

WRAP(ssize_t, read, int fd, void *into, size_t count)
    off_t offset = watched(fd) ? lseek(fd, 0, SEEK_CUR) : 0;
    return counted(fd, offset, next(fd, into, count));
}

WRAP(int, close, int fd)
    if (watched(fd)) ends[fd] = 0;
    return next(fd);
}
