/* Times MPI's collectives for preload.py. It is an ordinary MPI program, and knows no Outrigger.
 *
 *     preload_perf speed BYTES...      prints: function, bytes, microseconds without and with
 *     preload_perf overlap BYTES...    prints: function, bytes, memory, microseconds, percent
 *
 * BYTES is the size of a rank's larger buffer. The elements are floats, and reductions are sums.
 *
 * A small call's time changes severalfold from one launch to the next. So one preloaded process
 * takes turns between the functions that it would have had without the preload, and those that it
 * has. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
enum { RANKS = 2, MOST_CALLS = 1000 };
enum contestant { WITHOUT, WITH };

#define COLLECTIVES(X)                                                                            \
    X(Barrier, barrier, WORLD)                                                                    \
    X(Allreduce, allreduce, in == out ? MPI_IN_PLACE : in, out, count, MPI_FLOAT, MPI_SUM, WORLD) \
    X(Reduce, reduce, in, out, count, MPI_FLOAT, MPI_SUM, 0, WORLD)                               \
    X(Reduce_scatter_block, reduce_scatter_block, in, out, block, MPI_FLOAT, MPI_SUM, WORLD)      \
    X(Reduce_scatter, reduce_scatter, in, out, blocks, MPI_FLOAT, MPI_SUM, WORLD)                 \
    X(Bcast, bcast, rank ? out : in, count, MPI_FLOAT, 0, WORLD)                                  \
    X(Allgather, allgather, in, block, MPI_FLOAT, out, block, MPI_FLOAT, WORLD)                   \
    X(Allgatherv, allgatherv, in, block, MPI_FLOAT, out, blocks, places, MPI_FLOAT, WORLD)        \
    X(Alltoall, alltoall, in, block, MPI_FLOAT, out, block, MPI_FLOAT, WORLD)                     \
    X(Alltoallv, alltoallv, in, blocks, places, MPI_FLOAT, out, blocks, places, MPI_FLOAT, WORLD) \
    X(Gather, gather, in, block, MPI_FLOAT, out, block, MPI_FLOAT, 0, WORLD)                      \
    X(Gatherv, gatherv, in, block, MPI_FLOAT, out, blocks, places, MPI_FLOAT, 0, WORLD)           \
    X(Scatter, scatter, in, block, MPI_FLOAT, out, block, MPI_FLOAT, 0, WORLD)                    \
    X(Scatterv, scatterv, in, blocks, places, MPI_FLOAT, out, block, MPI_FLOAT, 0, WORLD)

#define KIND(Name, ...) Name,
#define NAMES(Name, name, ...) {"MPI_" #Name, "MPI_I" #name},
enum kind { COLLECTIVES(KIND) KINDS };
static const char *const FUNCTIONS[KINDS][2] = {COLLECTIVES(NAMES)};

static int rank;
static float *in, *out;

static void fail(const char *cause) {
    fprintf(stderr, "preload_perf: %s\n", cause);
    exit(1);
}

/* One contestant's functions: the blocking and non-blocking collectives, and MPI_Wait. */
static struct functions {
    void *collectives[KINDS][2];
    __typeof__(&MPI_Wait) wait;
} contestants[2];

static void find_functions(void) {
    Dl_info library;
    dladdr(dlsym(RTLD_DEFAULT, "MPI_Comm_rank"), &library);
    void *scopes[] = {[WITHOUT] = dlopen(library.dli_fname, RTLD_LAZY), [WITH] = RTLD_DEFAULT};
    for (enum contestant who = WITHOUT; who <= WITH; who++) {
        contestants[who].wait = dlsym(scopes[who], "MPI_Wait");
        for (enum kind kind = 0; kind < KINDS; kind++)
            for (int form = 0; form < 2; form++)
                contestants[who].collectives[kind][form] =
                    dlsym(scopes[who], FUNCTIONS[kind][form]);
    }
    if (contestants[WITHOUT].wait == contestants[WITH].wait) fail("nothing is preloaded");
}

/* It blocks if `request` is null. */
static void call(enum contestant who, enum kind kind, int count, MPI_Request *request) {
    int block = count / RANKS, blocks[RANKS] = {block, block}, places[RANKS] = {0, block};
    void *function = contestants[who].collectives[kind][request != NULL];
#define CASE(Name, name, ...)                                                       \
    if (kind == Name && !request) ((__typeof__(&MPI_##Name))function)(__VA_ARGS__); \
    if (kind == Name && request) ((__typeof__(&MPI_I##name))function)(__VA_ARGS__, request);
    COLLECTIVES(CASE)
}

static double microseconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int by_value(const void *one, const void *other) {
    return (*(const double *)one > *(const double *)other) -
           (*(const double *)one < *(const double *)other);
}

static double median(double *values, int count) {
    qsort(values, count, sizeof *values, by_value);
    return values[count / 2];
}

static void write_input(int count, int turn) {
    for (int index = 0; index < count; index++) in[index] = (index + turn + rank) & 1023;
}

static double time_call(enum contestant who, enum kind kind, bool is_nonblocking, int count) {
    MPI_Request request;
    call(WITHOUT, Barrier, 0, NULL);
    double start = microseconds(CLOCK_MONOTONIC);
    call(who, kind, count, is_nonblocking ? &request : NULL);
    if (is_nonblocking) contestants[who].wait(&request, MPI_STATUS_IGNORE);
    double time = microseconds(CLOCK_MONOTONIC) - start;
    call(WITHOUT, Barrier, 0, NULL);
    return time;
}

static void time_calls(enum kind kind, bool is_nonblocking, int count) {
    static double times[2][MOST_CALLS], checksums[2];
    int calls = 3 + (4 << 20) / (count + 4300), streak = 1 + calls / 40;
    /* The first calls warm up, and show that both give the same result. */
    for (enum contestant who = WITHOUT; who <= WITH; who++) {
        memset(out, 0, count * sizeof *out);
        write_input(count, 0);
        for (int turn = 0; turn < streak; turn++) time_call(who, kind, is_nonblocking, count);
        checksums[who] = 0;
        for (int index = 0; index < count; index += 61) checksums[who] += out[index];
    }
    if (checksums[WITHOUT] != checksums[WITH]) fail("the results differ");
    for (int first = 0; first < calls; first += streak) {
        for (enum contestant who = WITHOUT; who <= WITH; who++) {
            for (int turn = first; turn < first + streak && turn < calls; turn++) {
                write_input(count, turn);
                times[who][turn] = time_call(who, kind, is_nonblocking, count);
            }
        }
    }
    PMPI_Allreduce(MPI_IN_PLACE, times, 2 * MOST_CALLS, MPI_DOUBLE, MPI_MAX, WORLD);
    if (rank == 0)
        printf("%s%s %zu %.4f %.4f\n", FUNCTIONS[kind][is_nonblocking],
               in == out ? "(in-place)" : "", count * sizeof *in, median(times[WITHOUT], calls), median(times[WITH], calls));
}

/* Computes until it has had `work` microseconds of CPU time, and returns how many it had. */
static double compute(double work) {
    double worked = 0;
    for (double before = microseconds(CLOCK_THREAD_CPUTIME_ID); worked < work;)
        worked = microseconds(CLOCK_THREAD_CPUTIME_ID) - before;
    return worked;
}

/* What reading the clocks adds to the time beyond some work. One of them is a system call. */
static double time_of_clocks(double work) {
    double start = microseconds(CLOCK_MONOTONIC), worked = compute(work);
    return microseconds(CLOCK_MONOTONIC) - start - worked;
}

/* Rank 0 starts a call, computes for `work` and waits. Returns the time beyond that work. Rank 1
 * shares its core with the daemon, so it only sleeps. */
static double time_beyond_work(enum kind kind, int count, double work) {
    MPI_Request request;
    if (rank == 1) {
        MPI_Irecv(NULL, 0, MPI_BYTE, 0, 0, WORLD, &request);
        for (int is_due = 0; MPI_Test(&request, &is_due, MPI_STATUS_IGNORE), !is_due;) usleep(500);
        call(WITH, kind, count, &request);
        MPI_Send(NULL, 0, MPI_BYTE, 0, 0, WORLD);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        return 0;
    }
    MPI_Sendrecv(NULL, 0, MPI_BYTE, 1, 0, NULL, 0, MPI_BYTE, 1, 0, WORLD, MPI_STATUS_IGNORE);
    double start = microseconds(CLOCK_MONOTONIC);
    call(WITH, kind, count, &request);
    double worked = compute(work);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    return microseconds(CLOCK_MONOTONIC) - start - worked;
}

static void time_overlap(enum kind kind, int count, const char *memory) {
    enum { CALLS = 31 };
    double pure[CALLS], exposed[CALLS];
    write_input(count, 0);
    time_beyond_work(kind, count, 0);
    for (int turn = 0; turn < CALLS; turn++) pure[turn] = time_of_clocks(10);
    double clocks = median(pure, CALLS);
    /* The machine's speed drifts, so a call's work lasts as long as the call just before it. */
    for (int turn = 0; turn < CALLS; turn++) {
        pure[turn] = time_beyond_work(kind, count, 0) - clocks;
        exposed[turn] = (time_beyond_work(kind, count, pure[turn]) - clocks) / pure[turn];
    }
    if (rank == 0)
        printf("%s %zu %s %.1f %.1f\n", FUNCTIONS[kind][1], count * sizeof *in, memory,
               median(pure, CALLS), 100 - 100 * median(exposed, CALLS));
}

static void measure(bool overlaps, size_t bytes, bool is_first) {
    int count = (int)(bytes / sizeof *in);
    float *from_malloc = in = malloc(2 * bytes);
    out = in + count;
    if (overlaps) {
        time_overlap(Allreduce, count, "malloc");
        time_overlap(Alltoall, count, "malloc");
        MPI_Alloc_mem(2 * bytes, MPI_INFO_NULL, &in);
        out = in + count;
        time_overlap(Allreduce, count, "MPI_Alloc_mem");
        time_overlap(Alltoall, count, "MPI_Alloc_mem");
        MPI_Free_mem(in);
    } else {
        for (enum kind kind = is_first ? Barrier : Allreduce; kind < KINDS; kind++)
            for (int form = 0; form < 2; form++) time_calls(kind, form, count);
        out = in;
        time_calls(Allreduce, false, count);
    }
    free(from_malloc);
}

/* Before MPI_Init, as a launcher would bind it, so that any threads are bound too. */
static void bind_to_core(void) {
    const char *text = getenv("OMPI_COMM_WORLD_RANK") ?: getenv("PMI_RANK") ?: "0";
    cpu_set_t allowed, own;
    sched_getaffinity(0, sizeof allowed, &allowed);
    CPU_ZERO(&own);
    for (int cpu = 0, to_skip = atoi(text); cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed) && to_skip-- == 0) CPU_SET(cpu, &own);
    if (sched_setaffinity(0, sizeof own, &own) != 0) fail("each rank needs a core");
}

int main(int argc, char **argv) {
    int size;
    bind_to_core();
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    if (size != RANKS || argc < 3) fail("on 2 ranks, give it speed or overlap, and then sizes");
    find_functions();
    for (int index = 2; index < argc; index++)
        measure(strcmp(argv[1], "overlap") == 0, strtoull(argv[index], NULL, 10), index == 2);
    return MPI_Finalize();
}
