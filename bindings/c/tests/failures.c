/* Failures come back as statuses that name their cause and their ranks. */
#include <string.h>
#include <unistd.h>

#include "check.h"

enum { COUNT = 100000 };
static int32_t data[COUNT];

void test_mismatch(void) {
    outrigger_comm_t *comm = twin(NULL);
    outrigger_args_t args = SUM_IN_PLACE(data, 4);
    if (rank == 1) args.op = OUTRIGGER_MAX;
    FAILS(OUTRIGGER_ERR_MISMATCH, "max", outrigger_run(comm, &args));
    CHECK(outrigger_last_error_rank(0) == 1 || outrigger_last_error_rank(1) == 1);
    CHECK(strstr(outrigger_comm_dump(comm), "failed: ") && !*outrigger_comm_dump(NULL));
    OK(outrigger_comm_destroy(comm));
}

/* Rank 1 alone gets a call wrong, and tries again. */
static void refuse_alone(outrigger_args_t args, bool as_request) {
    outrigger_comm_t *comm = twin(NULL);
    if (rank == 1) {
        outrigger_args_t wrong = args;
        outrigger_request_t *request;
        wrong.dtype = 0;
        REFUSED("dtype is 0", as_request ? outrigger_request_init(comm, &wrong, &request)
                                         : outrigger_run(comm, &wrong));
    }
    if (rank < 2 || args.collective == OUTRIGGER_ALLREDUCE)
        FAILS(OUTRIGGER_ERR_MISMATCH, "of rank 1 was refused", outrigger_run(comm, &args));
    barrier(world);
    OK(outrigger_comm_destroy(comm));
}

void test_refusals(void) {
    for (int as_request = 0; as_request < 2; as_request++) {
        refuse_alone(SUM_IN_PLACE(data, 4), as_request);
        refuse_alone(ARGS(.collective = rank ? OUTRIGGER_SEND : OUTRIGGER_RECEIVE, .root = !rank,
                          .dtype = OUTRIGGER_INT32, .src = data, .src_count = 1, .dst = data, .dst_count = 1),
                     as_request);
    }
}

void test_abort(void) {
    outrigger_comm_t *comm = twin(NULL);
    outrigger_request_t *request;
    OK(outrigger_request_init(comm, &SUM_IN_PLACE(data, COUNT), &request));
    OK(outrigger_comm_status(comm));
    if (rank != 1) OK(outrigger_request_post(request));
    barrier(world);
    if (rank == 1) {
        OK(outrigger_comm_abort(comm, "100%s\nwrong \xff"));
    } else {
        FAILS(OUTRIGGER_ERR_ABORTED, "rank 1 aborted: 100%s\\nwrong", outrigger_request_wait(request));
        CHECK(outrigger_last_error_rank(0) == 1 && outrigger_last_error_rank(1) == -1);
        FAILS(OUTRIGGER_ERR_ABORTED, "rank 1", outrigger_request_test(request));
    }
    FAILS(OUTRIGGER_ERR_ABORTED, "rank 1", outrigger_request_post(request));
    FAILS(OUTRIGGER_ERR_ABORTED, "rank 1", outrigger_comm_status(comm));
    OK(outrigger_request_destroy(request));
    OK(outrigger_comm_destroy(comm));
}

/* Rank 0 times out while peers that were let in to write its output give no sign of life. */
static void time_out_alone(bool as_request) {
    const char *settings[] = {"OUTRIGGER_TRANSPORT=shm", "XCCL_TEAM_DPU_ENABLE=0",
                              "OUTRIGGER_TIMEOUT=0.05", NULL};
    outrigger_comm_t *comm = twin(&OPTIONS(.flags = OUTRIGGER_NO_PROGRESS_THREAD, .settings = settings));
    if (rank == 0) {
        void *pool;
        OK(outrigger_mem_alloc(sizeof data, &pool));
        outrigger_args_t args = SUM_IN_PLACE(pool, COUNT);
        outrigger_request_t *request, *elsewhere;
        OK(outrigger_request_init(comm, &args, &request));
        OK(outrigger_request_init(world, &args, &elsewhere));
        /* Its memory is found good before its root is found bad. */
        outrigger_args_t small = ARGS(.collective = OUTRIGGER_BROADCAST, .dtype = OUTRIGGER_INT32,
                                      .root = 999, .dst = pool, .dst_count = 1);
        REFUSED("999", outrigger_run(world, &small));
        if (as_request) OK(outrigger_request_post(request));
        FAILS(OUTRIGGER_ERR_TIMEOUT, "can only be freed",
              as_request ? outrigger_request_wait(request) : outrigger_run(comm, &args));
        REFUSED("quarantined", outrigger_run(world, &args));
        REFUSED("quarantined", outrigger_run(world, &small));
        REFUSED("quarantined", outrigger_request_post(elsewhere));
        OK(outrigger_request_destroy(request));
        OK(outrigger_request_destroy(elsewhere));
        OK(outrigger_mem_free(pool));
        void *next;
        OK(outrigger_mem_alloc(sizeof data, &next));
        CHECK(next != pool);
        OK(outrigger_mem_free(next));
    } else {
        /* As many refusals as rank 0 has, so that `world` goes on working. */
        for (int call = 0; call < 4; call++) REFUSED("args is null", outrigger_run(world, NULL));
    }
    barrier(world);
    OK(outrigger_comm_destroy(comm));
}

void test_quarantining(void) {
    time_out_alone(false);
    time_out_alone(true);
}

/* Unlike Rust, C leaves SIGPIPE fatal, so the survivors also show that none is raised. */
void test_death(void) {
    outrigger_comm_t *comm = twin(NULL);
    REFUSED("has not failed", outrigger_comm_shrink(world, &(outrigger_comm_t *){0}, NULL));
    barrier(world);
    OK(outrigger_comm_destroy(world));
    OK(outrigger_mem_register(data, sizeof data));
    outrigger_status_t status = outrigger_run(comm, &SUM_IN_PLACE(data, COUNT));
    if (rank == 1) _exit(status != OUTRIGGER_OK);
    while (status == OUTRIGGER_OK) status = outrigger_run(comm, &SUM_IN_PLACE(data, COUNT));
    FAILS(OUTRIGGER_ERR_PEER_LOST, "rank 1", status);
    CHECK(outrigger_last_error_rank(0) == 1);
    OK(outrigger_mem_deregister(data));

    uint32_t old_ranks[] = {9, 9, 9};
    CHECK(size == LENGTH(old_ranks));
    OK(outrigger_comm_shrink(comm, &world, old_ranks));
    OK(outrigger_comm_destroy(comm));
    CHECK(outrigger_comm_size(world) == 2 && old_ranks[0] == 0 && old_ranks[1] == 2 && old_ranks[2] == 9);
    count_ranks(world);
}
