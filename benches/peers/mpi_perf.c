/* Times an MPI collective on f32 by the method of `outrigger perf` (cli/src/perf).
 *
 *   mpi_perf COLLECTIVE pool|private pin|unpinned BYTES...
 *
 * Rank 0 prints a JSON object for each size. */

#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { PERIOD = 1021, RANK_STRIDE = 389, MOST_CALLS = 2000, FEWEST_CALLS = 3 };
enum collective { ALLREDUCE, BROADCAST, ALLGATHER, REDUCE_SCATTER, ALLTOALL, COLLECTIVES };
static const char *const NAMES[] = {"allreduce", "broadcast", "allgather", "reduce_scatter", "alltoall"};

/* A library that spins on a shared core needs milliseconds a call, so a pass ends early after this. */
static const double PASS_SECONDS = 0.1;

static enum collective collective;
static int rank, ranks;
static bool pooled;
/* Two periods each, so that a whole one starts at every phase. */
static float numbers[2 * PERIOD], sums[2 * PERIOD];

struct trial {
    float *input, *output;
    size_t count, block, input_count, turn;
    long wrong;
};

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

static void make_patterns(void) {
    uint32_t state = 1;
    for (int at = 0; at < PERIOD; at++) {
        state = state * 1664525 + 1013904223;
        numbers[at] = numbers[at + PERIOD] = 1 + (state >> 24);
    }
    for (int at = 0; at < 2 * PERIOD; at++)
        for (int other = 0; other < ranks; other++)
            sums[at] += numbers[(at + other * RANK_STRIDE) % PERIOD];
}

static void pin_to_own_core(void) {
    cpu_set_t allowed, own;
    if (sched_getaffinity(0, sizeof allowed, &allowed) || CPU_COUNT(&allowed) < ranks) return;
    CPU_ZERO(&own);
    for (int core = 0, seen = 0; seen <= rank; core++)
        if (CPU_ISSET(core, &allowed) && seen++ == rank) CPU_SET(core, &own);
    sched_setaffinity(0, sizeof own, &own);
}

/* Against pool buffers, a peer gets its own allocator and the same offer of huge pages. */
static float *allocate(size_t count) {
    size_t bytes = count * sizeof(float), page = sysconf(_SC_PAGESIZE);
    char *memory = NULL;
    if (pooled) {
        MPI_Alloc_mem(bytes, MPI_INFO_NULL, &memory);
        size_t skipped = -(uintptr_t)memory % page;
        if (bytes > page) madvise(memory + skipped, bytes - skipped, MADV_HUGEPAGE);
    } else {
        memory = malloc(bytes);
    }
    if (!memory) MPI_Abort(MPI_COMM_WORLD, 1);
    return memset(memory, 0, bytes);
}

static void release(float *memory) {
    if (pooled) MPI_Free_mem(memory);
    else free(memory);
}

static void rewrite(struct trial *t) {
    const float *period = numbers + (++t->turn + rank * RANK_STRIDE) % PERIOD;
    for (size_t at = 0; at < t->input_count; at += PERIOD)
        memcpy(t->input + at, period, least(PERIOD, t->input_count - at) * sizeof(float));
}

static void call(struct trial *t) {
    MPI_Comm world = MPI_COMM_WORLD;
    switch (collective) {
    case ALLREDUCE: MPI_Allreduce(MPI_IN_PLACE, t->input, t->count, MPI_FLOAT, MPI_SUM, world); break;
    case BROADCAST: MPI_Bcast(t->input, t->count, MPI_FLOAT, 0, world); break;
    case ALLGATHER: MPI_Allgather(t->input, t->block, MPI_FLOAT, t->output, t->block, MPI_FLOAT, world); break;
    case ALLTOALL: MPI_Alltoall(t->input, t->block, MPI_FLOAT, t->output, t->block, MPI_FLOAT, world); break;
    default: MPI_Reduce_scatter_block(t->input, t->output, t->block, MPI_FLOAT, MPI_SUM, world);
    }
}

static void expect(struct trial *t, size_t start, size_t count, const float *pattern, size_t phase) {
    const float *period = pattern + (t->turn + phase) % PERIOD, *found = t->output + start;
    for (size_t at = 0; at < count; at += PERIOD)
        t->wrong += memcmp(found + at, period, least(PERIOD, count - at) * sizeof(float)) != 0;
}

static void check(struct trial *t) {
    switch (collective) {
    case ALLREDUCE: expect(t, 0, t->count, sums, 0); break;
    case BROADCAST: expect(t, 0, t->count, numbers, 0); break;
    case REDUCE_SCATTER: expect(t, 0, t->block, sums, rank * t->block); break;
    default:
        for (int source = 0; source < ranks; source++) {
            size_t offset = collective == ALLTOALL ? rank * t->block : 0;
            expect(t, source * t->block, t->block, numbers, source * RANK_STRIDE + offset);
        }
    }
}

static bool is_late_anywhere(double deadline) {
    int is_late = now() > deadline;
    MPI_Allreduce(MPI_IN_PLACE, &is_late, 1, MPI_INT, MPI_LOR, MPI_COMM_WORLD);
    return is_late;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The median over the calls of the slowest rank's seconds. */
static double pass(struct trial *t, int calls) {
    double times[MOST_CALLS], deadline = now() + PASS_SECONDS;
    int made = 0;
    while (made < calls) {
        rewrite(t);
        MPI_Barrier(MPI_COMM_WORLD);
        double start = now();
        call(t);
        times[made++] = now() - start;
        MPI_Barrier(MPI_COMM_WORLD);
        check(t);
        bool is_power_of_two = (made & (made - 1)) == 0;
        if (made > FEWEST_CALLS && is_power_of_two && is_late_anywhere(deadline)) break;
    }
    MPI_Allreduce(MPI_IN_PLACE, times, made, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    qsort(times, made, sizeof *times, ascending);
    return times[made / 2];
}

static void measure(size_t size) {
    bool in_place = collective == ALLREDUCE || collective == BROADCAST;
    size_t blocks = in_place ? 1 : ranks, block = size / sizeof(float) / blocks;
    struct trial t = {.block = block ? block : 1};
    t.count = t.block * blocks;
    t.input_count = collective == ALLGATHER ? t.block : t.count;
    t.input = allocate(t.input_count);
    t.output = in_place ? t.input : allocate(collective == REDUCE_SCATTER ? t.block : t.count);

    size_t bytes = t.count * sizeof(float);
    int calls = least((128 << 20) / bytes, MOST_CALLS) / ((ranks + 1) / 2);
    if (calls < FEWEST_CALLS) calls = FEWEST_CALLS;
    pass(&t, (calls + 4) / 5);
    double seconds = pass(&t, calls);

    MPI_Allreduce(MPI_IN_PLACE, &t.wrong, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) printf("{\"bytes\":%zu,\"time_us\":%.3f,\"wrong\":%ld}\n", bytes, seconds * 1e6, t.wrong);
    if (!in_place) release(t.output);
    release(t.input);
}

int main(int argc, char **argv) {
    while (argc > 4 && collective < COLLECTIVES && strcmp(argv[1], NAMES[collective])) collective++;
    if (argc <= 4 || collective == COLLECTIVES) {
        fputs("usage: mpi_perf COLLECTIVE pool|private pin|unpinned BYTES...\n", stderr);
        return 2;
    }
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    pooled = !strcmp(argv[2], "pool");
    if (!strcmp(argv[3], "pin")) pin_to_own_core();
    make_patterns();
    for (int index = 4; index < argc; index++) measure(strtoull(argv[index], NULL, 10));
    fflush(stdout);
    return MPI_Finalize();
}
