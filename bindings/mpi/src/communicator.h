/* What is kept for an MPI intra-communicator, as an attribute of it.
 *
 * Until its first collective on Outrigger it is this record alone. */
#ifndef COMMUNICATOR_H
#define COMMUNICATOR_H

#include <mpi.h>
#include <stdatomic.h>

#include "connector.h"

/* A non-blocking call, which waits here if its communicator is still connecting. */
struct posting {
    const outrigger_args_t *args;
    /* One of these is set once the call is posted. The cause is allocated. */
    outrigger_request_t *request;
    char *failure;
    /* The calls that were refused between the last posting that waited and this one. */
    uint64_t refusals_before;
    struct posting *next;
};

enum phase { UNUSED, CONNECTING, CONNECTED, FAILED };

struct communicator {
    /* First, so that the connector's callback can find the rest. */
    struct connection connection;
    /* How many communicators have been made from this one, by calls that all its ranks make. */
    uint64_t children;
    _Atomic enum phase phase;
    outrigger_comm_t *outrigger;
    char *failure;
    struct posting *first_waiting, *last_waiting;
    /* The calls that were refused after those, while it was connecting. */
    uint64_t refusals;
    /* Held by the attribute, by each request, and by the connector while it connects. */
    atomic_int references;
    /* For errors. It becomes MPI_COMM_WORLD when the program frees the communicator. */
    _Atomic MPI_Comm handle;
    /* In the list of those that are connected. */
    struct communicator *previous, *next;
};

/* Null before MPI_Init, after MPI_Finalize and in a job of one rank. */
extern struct communicator *world;

/* Collectives over all ranks. The first connects MPI_COMM_WORLD, or ends the job. */
void communicators_start(int rank_on_host);
void communicators_stop(void);

/* Null if the collectives of `comm` are the MPI library's. That is the same on all its ranks. */
struct communicator *communicator_find(MPI_Comm comm);

/* Connects it if need be, and waits for that. Returns null if it failed, with `failure` set. */
outrigger_comm_t *communicator_connect(struct communicator *communicator, MPI_Comm comm);

/* Posts a call without waiting for any other rank. Calls keep their order. */
void communicator_post(struct communicator *communicator, MPI_Comm comm, struct posting *posting);

/* Counts a call that the MPI library has rejected on this rank, in order and without waiting. */
void communicator_refuse(struct communicator *communicator, MPI_Comm comm);

/* Waits until it is no longer connecting, when its calls are all posted. Returns whether it is so.
 */
bool communicator_settle(struct communicator *communicator, unsigned microseconds);

/* Posts a call on a communicator that is connected. */
void posting_start(struct posting *posting, outrigger_comm_t *comm);

void communicator_hold(struct communicator *communicator);
void communicator_release(struct communicator *communicator);

/* Brackets a constructor other than a duplication. Some of Open MPI's copy attributes, though they
 * must not, and MPI_Comm_create_group would thus count a child on only some ranks. */
void communicator_suspend_copying(bool is_suspended);

/* The id of the next child of `parent`. Each of its ranks must ask. */
uint64_t communicator_child_id(struct communicator *parent);

/* Attaches a record to a new communicator, if it has more than one rank. */
void communicator_adopt(MPI_Comm comm, uint64_t id);

/* Each member's rank in MPI_COMM_WORLD, allocated. Null if one is from another job. */
int *communicator_members(MPI_Comm comm);

#endif
