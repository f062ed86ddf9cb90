/* The inner loop of ranges.py: read, place and checksum, without the interpreter's lock.
 * It handles only reads that succeed at once, and leaves every other case to Python. */
#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <nmmintrin.h>
#include <stdint.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <time.h>

enum { MAX_PIECES = 1024, MAX_GAP = 8192, LANES = 8, LANE = 1024 };

/* skip[i][b]: the CRC state after LANE zeros, from a state whose byte i is b. */
static uint32_t skip[4][256];

#define SSE42 __attribute__((target("sse4.2")))

static inline uint64_t word(const char *at) {
    uint64_t value;
    memcpy(&value, at, 8);
    return value;
}

SSE42 static void fill_skip(void) {
    for (int i = 0; i < 4; i++)
        for (uint32_t b = 0; b < 256; b++) {
            uint64_t state = b << 8 * i;
            for (int at = 0; at < LANE; at += 8) state = _mm_crc32_u64(state, 0);
            skip[i][b] = state;
        }
}

/* The instruction takes three cycles, so independent lanes are summed and then joined. */
SSE42 static uint32_t crc32c(uint32_t crc, const char *data, int64_t size) {
    uint32_t state = ~crc;
    for (; size >= LANES * LANE; size -= LANES * LANE, data += LANES * LANE) {
        uint64_t lanes[LANES] = {state};
        for (int at = 0; at < LANE; at += 8)
#pragma GCC unroll 8
            for (int n = 0; n < LANES; n++)
                lanes[n] = _mm_crc32_u64(lanes[n], word(data + n * LANE + at));
        state = lanes[0];
        for (int n = 1; n < LANES; n++)
            state = skip[0][state & 255] ^ skip[1][state >> 8 & 255] ^ skip[2][state >> 16 & 255] ^
                    skip[3][state >> 24] ^ lanes[n];
    }
    for (; size >= 8; size -= 8, data += 8) state = _mm_crc32_u64(state, word(data));
    for (; size > 0; size--) state = _mm_crc32_u8(state, *data++);
    return ~state;
}

static double seconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

static long sleeps(void) {
    struct rusage used;
    return getrusage(RUSAGE_THREAD, &used) ? 0 : used.ru_nvcsw;
}

/* A row of the table is a file, an offset, and an address and a size for each part. */
static int read_run(int fd, const int64_t *rows, int64_t count, int parts) {
    char gap[MAX_GAP];
    struct iovec pieces[MAX_PIECES];
    int used = 0;
    int64_t end = rows[1];
    if (fd < 0 || count * (parts + 1) > MAX_PIECES) return 0;
    for (const int64_t *row = rows; count--; row += 2 + 2 * parts) {
        if (row[1] < end || row[1] > end + MAX_GAP) return 0;
        if (row[1] > end) pieces[used++] = (struct iovec){gap, row[1] - end};
        end = row[1];
        for (int part = 1; part <= parts; part++) {
            pieces[used++] = (struct iovec){(void *)row[2 * part], row[2 * part + 1]};
            end += row[2 * part + 1];
        }
    }
    return preadv(fd, pieces, used, rows[1]) == end - rows[1];
}

static PyObject *read_runs(PyObject *self, PyObject *args) {
    unsigned long long fds_at, table_at, edges_at, sums_at, busy_at;
    Py_ssize_t run, stop;
    int parts, first_summed, after_summed;
    double waited = 0;
    if (!PyArg_ParseTuple(args, "KKKKKiiinn", &fds_at, &table_at, &edges_at, &sums_at, &busy_at,
                          &parts, &first_summed, &after_summed, &run, &stop))
        return NULL;
    const volatile int32_t *fds = (int32_t *)fds_at;
    const int64_t *table = (int64_t *)table_at, *edges = (int64_t *)edges_at;
    uint32_t *sums = (uint32_t *)sums_at;
    volatile char *busy = (char *)busy_at; /* shows another thread which read hangs */
    int width = 2 + 2 * parts;

    Py_BEGIN_ALLOW_THREADS
    long slept = sleeps();
    double start = seconds(CLOCK_MONOTONIC) - seconds(CLOCK_THREAD_CPUTIME_ID);
    for (; run < stop; run++) {
        const int64_t *row = table + edges[run] * width;
        busy[run] = 1;
        int whole = read_run(fds[row[0]], row, edges[run + 1] - edges[run], parts);
        busy[run] = 0;
        if (!whole) break;
        for (int64_t number = edges[run]; number < edges[run + 1]; number++, row += width)
            for (int part = first_summed + 1; part <= after_summed; part++)
                sums[number] = crc32c(sums[number], (char *)row[2 * part], row[2 * part + 1]);
    }
    /* A thread that never slept has waited for a core, and not for the storage. */
    if (sleeps() > slept)
        waited = seconds(CLOCK_MONOTONIC) - seconds(CLOCK_THREAD_CPUTIME_ID) - start;
    Py_END_ALLOW_THREADS
    return Py_BuildValue("nd", run, waited > 0 ? waited : 0);
}

/* Replaces each descriptor by its file's ctime in nanoseconds, or by 0 if that can't be had. */
static PyObject *change_times(PyObject *self, PyObject *args) {
    unsigned long long numbers_at;
    Py_ssize_t count;
    if (!PyArg_ParseTuple(args, "Kn", &numbers_at, &count)) return NULL;
    int64_t *numbers = (int64_t *)numbers_at;

    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t i = 0; i < count; i++) {
        struct stat status;
        int failed = fstat(numbers[i], &status);
        numbers[i] = failed ? 0 : status.st_ctim.tv_sec * 1000000000LL + status.st_ctim.tv_nsec;
    }
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"change_times", change_times, METH_VARARGS, "Turns descriptors into their files' ctimes."},
    {"read_runs", read_runs, METH_VARARGS, "The first run not read, and the seconds waited."},
    {NULL},
};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, methods};

PyMODINIT_FUNC PyInit__native(void) {
    if (!__builtin_cpu_supports("sse4.2")) {
        PyErr_SetString(PyExc_ImportError, "This processor lacks SSE 4.2.");
        return NULL;
    }
    fill_skip();
    return PyModule_Create(&module);
}
