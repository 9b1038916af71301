/* Makes checked calls while a script restarts a daemon, until that makes the file `ranks.stop`. */
#include <unistd.h>

#include "check.h"

enum { COUNT = 20000 };

void test_restart(void) {
    static int32_t sums[COUNT], sent[COUNT], received[COUNT];
    int left = (rank + size - 1) % size, right = (rank + 1) % size;
    outrigger_request_t *request;
    OK(outrigger_request_init(world, &ARGS(.collective = OUTRIGGER_RECEIVE, .dtype = OUTRIGGER_INT32,
                                           .root = left, .dst = received, .dst_count = COUNT),
                              &request));
    for (int step = 0; sums[0] == 0; step++) {
        for (int i = 0; i < COUNT; i++) sums[i] = step + i, sent[i] = step + i + rank;
        sums[0] = access("ranks.stop", F_OK) == 0;
        OK(outrigger_request_post(request));
        OK(outrigger_run(world, &SUM_IN_PLACE(sums, COUNT)));
        OK(outrigger_run(world, &ARGS(.collective = OUTRIGGER_SEND, .dtype = OUTRIGGER_INT32,
                                      .root = right, .src = sent, .src_count = COUNT)));
        OK(outrigger_request_wait(request));
        for (int i = 1; i < COUNT; i++) CHECK(sums[i] == size * (step + i));
        for (int i = 0; i < COUNT; i++) CHECK(received[i] == step + i + left);
    }
    OK(outrigger_request_destroy(request));
}
