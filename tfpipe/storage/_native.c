/* The inner loop of ranges.py: read, place and checksum, without the interpreter's lock.
 * It handles only reads that succeed at once, and leaves every other case to Python. */
#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <nmmintrin.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <time.h>

enum { MAX_PIECES = 1024, MAX_GAP = 8192, LANES = 8, LANE = 1024 };
enum { STACK = 1 << 18, IDLE_SECONDS = 2 };
enum { WAITING, BUSY, DONE }; /* a run's state */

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

/* One call's runs, which its threads take in turn. */
typedef struct Runs {
    const volatile int32_t *fds;
    const int64_t *table, *edges;
    uint32_t *sums;
    volatile char *states; /* shows another thread which read hangs */
    int parts, first_summed, after_summed;
    long count;
    atomic_long next, done, waited_ns;
    int wanted, helping; /* helpers that are still to come, and those at work */
    pthread_cond_t helped;
    struct Runs *later;
} Runs;

static void take_runs(Runs *runs) {
    const int64_t *edges = runs->edges;
    int width = 2 + 2 * runs->parts;
    long slept = sleeps();
    double start = seconds(CLOCK_MONOTONIC) - seconds(CLOCK_THREAD_CPUTIME_ID);
    for (long run; (run = runs->next++) < runs->count;) {
        if (runs->states[run] == DONE) continue;
        const int64_t *row = runs->table + edges[run] * width;
        runs->states[run] = BUSY;
        int whole = read_run(runs->fds[row[0]], row, edges[run + 1] - edges[run], runs->parts);
        runs->states[run] = whole ? DONE : WAITING;
        if (!whole) continue;
        runs->done++;
        for (int64_t number = edges[run]; number < edges[run + 1]; number++, row += width) {
            uint32_t sum = 0;
            for (int part = runs->first_summed + 1; part <= runs->after_summed; part++)
                sum = crc32c(sum, (char *)row[2 * part], row[2 * part + 1]);
            runs->sums[number] = sum;
        }
    }
    /* A thread that never slept has waited for a core, and not for the storage. */
    if (sleeps() > slept) {
        double waited = seconds(CLOCK_MONOTONIC) - seconds(CLOCK_THREAD_CPUTIME_ID) - start;
        if (waited > 0) runs->waited_ns += (long)(waited * 1e9);
    }
}

/* Threads that share a call's waits for slow storage. They are kept for the next call, since
 * starting one costs more than a read. */
static struct Helpers {
    pthread_mutex_t lock;
    pthread_cond_t called;
    Runs *calls; /* oldest first */
    int alive, idle, wanted;
} helpers;

static void forget_helpers(void) {
    helpers = (struct Helpers){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
}

static void *help(void *unused) {
    pthread_mutex_lock(&helpers.lock);
    for (int expired = 0; helpers.wanted || !expired;) {
        if (!helpers.wanted) {
            struct timespec until = {time(NULL) + IDLE_SECONDS};
            expired = pthread_cond_timedwait(&helpers.called, &helpers.lock, &until);
            continue;
        }
        Runs *runs = helpers.calls;
        while (!runs->wanted) runs = runs->later;
        runs->wanted--;
        runs->helping++;
        helpers.wanted--;
        helpers.idle--;
        pthread_mutex_unlock(&helpers.lock);
        take_runs(runs);
        pthread_mutex_lock(&helpers.lock);
        helpers.idle++;
        if (!--runs->helping) pthread_cond_signal(&runs->helped);
    }
    helpers.alive--;
    helpers.idle--;
    pthread_mutex_unlock(&helpers.lock);
    return NULL;
}

/* Returns how many the system has refused. The others then do their runs. */
static int start_helpers(int count) {
    pthread_t thread;
    pthread_attr_t settings;
    pthread_attr_init(&settings);
    pthread_attr_setstacksize(&settings, STACK);
    pthread_attr_setdetachstate(&settings, PTHREAD_CREATE_DETACHED);
    while (count && !pthread_create(&thread, &settings, help, NULL)) count--;
    pthread_attr_destroy(&settings);
    return count;
}

/* `most` limits the helpers of the whole process. */
static void take_runs_with_helpers(Runs *runs, int count, int most) {
    Runs **place;
    pthread_cond_init(&runs->helped, NULL);
    pthread_mutex_lock(&helpers.lock);
    for (place = &helpers.calls; *place; place = &(*place)->later) {}
    *place = runs;
    runs->wanted = count;
    helpers.wanted += count;
    int lacking = Py_MIN(count, helpers.wanted - helpers.idle);
    lacking = Py_MAX(0, Py_MIN(lacking, most - helpers.alive));
    helpers.alive += lacking;
    helpers.idle += lacking;
    pthread_mutex_unlock(&helpers.lock);
    for (int woken = lacking; woken < count; woken++) pthread_cond_signal(&helpers.called);
    int refused = start_helpers(lacking);

    take_runs(runs);

    pthread_mutex_lock(&helpers.lock);
    helpers.alive -= refused;
    helpers.idle -= refused;
    helpers.wanted -= runs->wanted;
    for (place = &helpers.calls; *place != runs; place = &(*place)->later) {}
    *place = runs->later;
    while (runs->helping) pthread_cond_wait(&runs->helped, &helpers.lock);
    pthread_mutex_unlock(&helpers.lock);
    pthread_cond_destroy(&runs->helped);
}

static PyObject *read_runs(PyObject *self, PyObject *args) {
    unsigned long long fds, table, edges, sums, states;
    Runs runs = {0};
    int threads, most;
    if (!PyArg_ParseTuple(args, "KKKKKiiilii", &fds, &table, &edges, &sums, &states, &runs.parts,
                          &runs.first_summed, &runs.after_summed, &runs.count, &threads, &most))
        return NULL;
    runs.fds = (int32_t *)fds;
    runs.table = (int64_t *)table;
    runs.edges = (int64_t *)edges;
    runs.sums = (uint32_t *)sums;
    runs.states = (char *)states;

    Py_BEGIN_ALLOW_THREADS
    if (threads > 1)
        take_runs_with_helpers(&runs, threads - 1, most);
    else
        take_runs(&runs);
    Py_END_ALLOW_THREADS
    return Py_BuildValue("ld", (long)runs.done, 1e-9 * runs.waited_ns);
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
    {"read_runs", read_runs, METH_VARARGS, "The number of runs read, and the seconds waited."},
    {NULL},
};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, methods};

PyMODINIT_FUNC PyInit__native(void) {
    if (!__builtin_cpu_supports("sse4.2")) {
        PyErr_SetString(PyExc_ImportError, "This processor lacks SSE 4.2.");
        return NULL;
    }
    fill_skip();
    forget_helpers();
    pthread_atfork(NULL, NULL, forget_helpers); /* a child has none of them */
    return PyModule_Create(&module);
}
