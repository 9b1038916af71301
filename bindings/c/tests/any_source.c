/* Rank 0 serves the other ranks, in whatever order their messages come. */
#include "check.h"

enum { COUNT = 10000, TURNS = 3, TAG = 5 };

#define TRANSFER(...) ARGS(.dtype = OUTRIGGER_INT32, .tag = TAG, __VA_ARGS__)

static int32_t data[COUNT];

static void serve(outrigger_comm_t *comm) {
    /* A root of its own rank would be refused, if it were read. */
    outrigger_args_t args = TRANSFER(.collective = OUTRIGGER_RECEIVE, .flags = OUTRIGGER_FROM_ANY,
                                     .root = 0, .dst = data, .dst_count = COUNT);
    outrigger_request_t *request;
    OK(outrigger_request_init(comm, &args, &request));
    CHECK(outrigger_request_source(request) == -1);
    int *turns = calloc(size, sizeof *turns);
    for (int message = 0; message < TURNS * (size - 1); message++) {
        OK(outrigger_request_post(request));
        if (message == 0) {
            CHECK(outrigger_request_test(request) == OUTRIGGER_IN_PROGRESS);
            CHECK(outrigger_request_source(request) == -1);
            barrier(world);
        }
        OK(outrigger_request_wait(request));
        int from = outrigger_request_source(request);
        CHECK(from > 0 && from < size);
        for (int i = 0; i < COUNT; i++) CHECK(data[i] == 100 * from + turns[from] + i);
        turns[from]++;
    }
    for (int from = 1; from < size; from++) CHECK(turns[from] == TURNS);
    free(turns);

    /* The others have left, so this one can only fail. */
    outrigger_status_t status = outrigger_request_post(request);
    FAILS(OUTRIGGER_ERR_PEER_LOST, "has left", status ? status : outrigger_request_wait(request));
    CHECK(outrigger_request_source(request) == -1);
    OK(outrigger_request_destroy(request));
}

static void work(outrigger_comm_t *comm) {
    barrier(world);
    for (int turn = 0; turn < TURNS; turn++) {
        for (int i = 0; i < COUNT; i++) data[i] = 100 * rank + turn + i;
        OK(outrigger_run(comm, &TRANSFER(.collective = OUTRIGGER_SEND, .src = data, .src_count = COUNT)));
    }
}

void test_any_source(void) {
    outrigger_comm_t *comm = twin(NULL);
    (rank == 0 ? serve : work)(comm);
    OK(outrigger_comm_destroy(comm));
}
