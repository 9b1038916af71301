/* A thread that makes the Outrigger communicator for an MPI communicator.
 *
 * Joining blocks until every rank has joined, and a non-blocking collective must not block. So this
 * thread joins, while the program goes on. It may not call MPI, and talks to the other ranks'
 * threads over a control communicator of all ranks. */
#ifndef CONNECTOR_H
#define CONNECTOR_H

#include <outrigger.h>

struct connection {
    /* The same on all members, and different from that of any other communicator that they share.
     */
    uint64_t id;
    int rank, size;
    /* Each member's rank in MPI_COMM_WORLD. */
    int *members;
    /* Called once, on the connector's thread, with a communicator or else a cause. */
    void (*on_end)(struct connection *, outrigger_comm_t *, const char *failure);
};

/* A collective over all ranks. It ends the job if it fails. */
void connector_start(int rank_on_host);

/* Takes the place of that in a job of one rank. It ends the job if a setting is bad or misspelt. */
void connector_check_settings(void);

/* Returns at once. The connection ends once every member has submitted it. */
void connector_submit(struct connection *connection);

/* Fails the connections that have not ended. */
void connector_stop(void);

#endif
