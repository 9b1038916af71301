/* Growing, and what the survivors of a shrink are told. */
#include <stdio.h>

#include "check.h"

/* The last rank joins a job of the others. */
void test_regrouping(void) {
    char address[32];
    snprintf(address, sizeof address, "127.0.0.1:%s", getenv("MASTER_PORT"));
    uint32_t old_ranks[] = {9, 9, 9};
    uint64_t completed[] = {9, 9, 9}, sequence;
    CHECK(size == LENGTH(old_ranks));
    outrigger_survivors_t survivors =
        OUTRIGGER_STRUCT(outrigger_survivors_t, .old_ranks = old_ranks, .completed = completed);
    outrigger_comm_t *few, *all, *shrunk;
    outrigger_port_t *port = NULL;
    size_t waiting;
    REFUSED("address is null", outrigger_port_open(NULL, NULL, &port));
    REFUSED("port is null", outrigger_port_wait(NULL, 1, 0, &waiting));
    REFUSED("has no port", outrigger_comm_join("127.0.0.1", NULL, &all));

    OK(outrigger_comm_split(world, rank == 2 ? OUTRIGGER_NO_COLOR : 0, 0, &few));
    if (rank == 2) {
        OK(outrigger_comm_join(address, NULL, &all));
    } else {
        REFUSED("grown is null", outrigger_comm_grow(few, NULL, NULL, NULL));
        OK(outrigger_comm_grow(few, NULL, &all, NULL));
        CHECK(all == NULL);
        if (rank == 1) {
            OK(outrigger_port_open(address, NULL, &port));
            OK(outrigger_port_wait(port, 1, 60000, &waiting));
            CHECK(waiting == 1);
        }
        OK(outrigger_comm_grow(few, port, &all, &survivors));
        CHECK(survivors.count == 2 && old_ranks[0] == 0 && old_ranks[1] == 1 && old_ranks[2] == 9);
        REFUSED("already been replaced", outrigger_comm_grow(few, port, &shrunk, NULL));
    }
    OK(outrigger_port_close(port));
    OK(outrigger_comm_destroy(few));
    CHECK(outrigger_comm_rank(all) == rank && outrigger_comm_size(all) == size);
    CHECK(outrigger_comm_is_offloaded(all) == outrigger_comm_is_offloaded(world));
    count_ranks(all);
    count_ranks(all);
    OK(outrigger_comm_sequence(all, &sequence));
    CHECK(sequence == 2);

    barrier(world);
    OK(outrigger_comm_abort(all, "to shrink"));
    OK(outrigger_comm_shrink_with_survivors(all, &shrunk, &survivors));
    CHECK(survivors.count == 3 && survivors.last_completed == 2 && completed[2] == 2);
    count_ranks(shrunk);
    OK(outrigger_comm_destroy(all));
    OK(outrigger_comm_destroy(shrunk));
}
