/* Runs the named tests, or all that need no RDMA device or script. Those need three ranks:
 *     outrigger run -n 3 [--dpu] -- PROGRAM [TEST...]
 */
#include <stdio.h>
#include <unistd.h>

#include "check.h"

#define TEST(name) {#name, test_##name}

static const struct {
    const char *name;
    void (*run)(void);
} tests[] = {
    TEST(version), TEST(collectives), TEST(arithmetic), TEST(transfers),  TEST(any_source),
    TEST(nulls),   TEST(arguments),   TEST(growth),     TEST(joining),    TEST(split),
    TEST(signals), TEST(requests),    TEST(own_loop),   TEST(no_threads), TEST(threads),
    TEST(memory),  TEST(rdma),        TEST(mismatch),   TEST(abort),      TEST(quarantining),
    TEST(destroy), TEST(fork),        TEST(refusals),   TEST(regrouping), TEST(restart),
    /* Last, since a rank does not come back from it. */
    TEST(death),
};

outrigger_comm_t *world;
int rank, size;
char trying[200];

void fail(const char *file, int line, const char *condition) {
    fprintf(stderr, "%s:%d: on rank %d, not so: %s\n  trying: %s\n  last error: %s\n", file, line,
            rank, condition, trying, outrigger_last_error());
    _exit(1);
}

void barrier(outrigger_comm_t *comm) {
    OK(outrigger_run(comm, &ARGS(.collective = OUTRIGGER_BARRIER)));
}

int allgather_over(const void *src, void *dst, size_t bytes, void *context) {
    return outrigger_run(context, &ARGS(.collective = OUTRIGGER_ALLGATHER, .dtype = OUTRIGGER_UINT8,
                                        .src = src, .src_count = bytes, .dst = dst,
                                        .dst_count = bytes * outrigger_comm_size(context)));
}

outrigger_comm_t *twin(const outrigger_options_t *options) {
    outrigger_comm_t *comm;
    OK(outrigger_comm_init(rank, size, allgather_over, world, options, &comm));
    /* A failure that the first call causes would otherwise reach a rank that is still joining. */
    barrier(world);
    return comm;
}

void count_ranks(outrigger_comm_t *comm) {
    int32_t one = 1;
    OK(outrigger_run(comm, &SUM_IN_PLACE(&one, 1)));
    CHECK(one == outrigger_comm_size(comm));
}

/* By now the thread's local variables are gone, and a call of a new kind is logged. */
static void leave(void) {
    uint8_t byte = 0;
    OK(outrigger_run(world, &ARGS(.collective = OUTRIGGER_BROADCAST, .dtype = OUTRIGGER_UINT8,
                                  .dst = &byte, .dst_count = 1, .flags = OUTRIGGER_IN_PLACE)));
    OK(outrigger_comm_destroy(world));
}

int main(int argc, char **argv) {
    atexit(leave);
    OK(outrigger_comm_init_from_env(NULL, &world));
    rank = outrigger_comm_rank(world);
    size = outrigger_comm_size(world);
    CHECK(outrigger_comm_is_offloaded(world) == (getenv("XCCL_TEAM_DPU_ENABLE") != NULL));

    int passed = 0;
    for (size_t test = 0; test < LENGTH(tests); test++) {
        bool is_chosen = argc == 1 && tests[test].run != test_rdma && tests[test].run != test_restart;
        for (int word = 1; word < argc; word++) is_chosen |= !strcmp(argv[word], tests[test].name);
        if (!is_chosen) continue;
        snprintf(trying, sizeof trying, "%s", tests[test].name);
        tests[test].run();
        passed++;
    }
    CHECK(passed >= argc - 1);
    if (rank == 0) printf("%d tests passed\n", passed);
    return 0;
}
