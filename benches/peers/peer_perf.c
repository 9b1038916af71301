/* Times a collective on f32 by the method of `outrigger perf` (cli/src/perf). It calls MPI, with
 * -DWITH_OUTRIGGER Outrigger, or with -DBARE no library, so that the same code times all.
 *
 *   peer_perf COLLECTIVE pool|private pin|unpinned BYTES...
 *
 * Rank 0 prints a JSON object for each size. */

#define _GNU_SOURCE
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { PERIOD = 1021, RANK_STRIDE = 389, MOST_CALLS = 2000, FEWEST_CALLS = 3 };
enum collective { ALLREDUCE, BROADCAST, ALLGATHER, REDUCE_SCATTER, ALLTOALL, COLLECTIVES };
static const char *const NAMES[] = {"allreduce", "broadcast", "allgather", "reduce_scatter", "alltoall"};

/* A library that spins on a shared core needs milliseconds a call, so a pass ends early after this. */
static const double PASS_SECONDS = 0.1;
static const double SPREAD_SECONDS = 0.5;

static int rank, ranks;
static bool pooled;
/* Two periods each, so that a whole one starts at every phase. */
static float numbers[2 * PERIOD], sums[2 * PERIOD];

struct trial {
    enum collective collective;
    float *input, *output;
    size_t count, block, input_count, output_count, turn;
    long wrong;
};

/* Seconds for the call, and for the whole step, which also writes the input and reads the result. */
struct times {
    double call, step;
};

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

#if defined WITH_OUTRIGGER
#include "peer_perf_outrigger.h"
#elif defined BARE
#include "peer_perf_bare.h"
#else
#include "peer_perf_mpi.h"
#endif

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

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

static float *allocate(size_t count) {
    size_t bytes = count * sizeof(float);
    void *memory = pooled ? pool_allocate(bytes) : malloc(bytes);
    if (!memory) abort();
    return memset(memory, 0, bytes);
}

static void release(float *memory) { pooled ? pool_free(memory) : free(memory); }

static void rewrite(struct trial *t) {
    const float *period = numbers + (++t->turn + rank * RANK_STRIDE) % PERIOD;
    for (size_t at = 0; at < t->input_count; at += PERIOD)
        memcpy(t->input + at, period, least(PERIOD, t->input_count - at) * sizeof(float));
}

static void expect(struct trial *t, size_t start, size_t count, const float *pattern, size_t phase) {
    const float *period = pattern + (t->turn + phase) % PERIOD, *found = t->output + start;
    for (size_t at = 0; at < count; at += PERIOD)
        t->wrong += memcmp(found + at, period, least(PERIOD, count - at) * sizeof(float)) != 0;
}

static void check(struct trial *t) {
    switch (t->collective) {
    case ALLREDUCE: expect(t, 0, t->count, sums, 0); break;
    case BROADCAST: expect(t, 0, t->count, numbers, 0); break;
    case REDUCE_SCATTER: expect(t, 0, t->block, sums, rank * t->block); break;
    default:
        for (int source = 0; source < ranks; source++) {
            size_t offset = t->collective == ALLTOALL ? rank * t->block : 0;
            expect(t, source * t->block, t->block, numbers, source * RANK_STRIDE + offset);
        }
    }
}

static bool is_late_anywhere(double deadline) {
    double late = now() - deadline;
    keep_largest(&late, 1);
    return late > 0;
}

/* More than two ranks may share cores, and most may start on the same one. The kernel takes longer to
 * spread them out than the first size lasts. */
static void let_ranks_spread(void) {
    for (double deadline = now() + SPREAD_SECONDS; !is_late_anywhere(deadline);) barrier();
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median_of_slowest(double *times, int count) {
    keep_largest(times, count);
    qsort(times, count, sizeof *times, ascending);
    return times[count / 2];
}

static double time_of(void (*part)(struct trial *), struct trial *t) {
    double start = now();
    part(t);
    return now() - start;
}

static struct times pass(struct trial *t, int most) {
    double calls[MOST_CALLS], steps[MOST_CALLS], deadline = now() + PASS_SECONDS;
    int made = 0;
    while (made < most) {
        double writing = time_of(rewrite, t);
        barrier();
        calls[made] = time_of(call, t);
        barrier();
        steps[made] = writing + calls[made] + time_of(check, t);
        made++;
        bool is_power_of_two = (made & (made - 1)) == 0;
        if (made > FEWEST_CALLS && is_power_of_two && is_late_anywhere(deadline)) break;
    }
    struct times times = {.call = median_of_slowest(calls, made)};
    times.step = median_of_slowest(steps, made);
    return times;
}

static void measure(enum collective collective, size_t size) {
    bool in_place = collective == ALLREDUCE || collective == BROADCAST;
    size_t blocks = in_place ? 1 : ranks, block = size / sizeof(float) / blocks;
    struct trial t = {.collective = collective, .block = block ? block : 1};
    t.count = t.block * blocks;
    t.input_count = collective == ALLGATHER ? t.block : t.count;
    t.output_count = collective == REDUCE_SCATTER ? t.block : t.count;
    t.input = allocate(t.input_count);
    t.output = in_place ? t.input : allocate(t.output_count);

    size_t bytes = t.count * sizeof(float);
    int calls = least((128 << 20) / bytes, MOST_CALLS) / ((ranks + 1) / 2);
    if (calls < FEWEST_CALLS) calls = FEWEST_CALLS;
    pass(&t, (calls + 4) / 5);
    struct times times = pass(&t, calls);

    double wrong = t.wrong;
    keep_largest(&wrong, 1);
    if (rank == 0)
        printf("{\"bytes\":%zu,\"time_us\":%.3f,\"step_us\":%.3f,\"wrong\":%.0f}\n", bytes,
               times.call * 1e6, times.step * 1e6, wrong);
    if (!in_place) release(t.output);
    release(t.input);
}

int main(int argc, char **argv) {
    enum collective collective = 0;
    while (argc > 4 && collective < COLLECTIVES && strcmp(argv[1], NAMES[collective])) collective++;
    if (argc <= 4 || collective == COLLECTIVES) {
        fputs("usage: peer_perf COLLECTIVE pool|private pin|unpinned BYTES...\n", stderr);
        return 2;
    }
    join(&rank, &ranks);
    pooled = !strcmp(argv[2], "pool");
    if (!strcmp(argv[3], "pin")) pin_to_own_core();
    make_patterns();
    if (ranks > 2) let_ranks_spread();
    for (int index = 4; index < argc; index++) measure(collective, strtoull(argv[index], NULL, 10));
    fflush(stdout);
    return leave();
}
