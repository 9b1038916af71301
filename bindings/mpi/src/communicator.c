#include "communicator.h"

#include <pthread.h>
#include <stdlib.h>
#include <time.h>

#include "library.h"

struct communicator *world;
static int keyval;

/* Guards the changes of phase, the calls that wait for one, and the list. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t phase_changed;
static struct communicator *connected;

/* MPI gives a freed communicator's handle to another, so each free outdates the threads' caches. */
static _Atomic uint64_t generation = 1;
static _Thread_local struct {
    MPI_Comm comm;
    uint64_t generation;
    struct communicator *found;
} last_lookup;

static _Thread_local bool is_copying_suspended;

static struct communicator *create(uint64_t id, int rank, int size) {
    struct communicator *communicator = allocate(1, sizeof *communicator);
    communicator->connection = (struct connection){.id = id, .rank = rank, .size = size};
    communicator->references = 1;
    return communicator;
}

uint64_t communicator_child_id(struct communicator *parent) {
    /* SplitMix64, seeded with the parent's id. */
    uint64_t id = parent->connection.id + ++parent->children * 0x9e3779b97f4a7c15;
    id = (id ^ id >> 30) * 0xbf58476d1ce4e5b9;
    id = (id ^ id >> 27) * 0x94d049bb133111eb;
    return id ^ id >> 31;
}

void communicator_adopt(MPI_Comm comm, uint64_t id) {
    int rank, size;
    PMPI_Comm_rank(comm, &rank);
    PMPI_Comm_size(comm, &size);
    if (size > 1) PMPI_Comm_set_attr(comm, keyval, create(id, rank, size));
}

void communicator_suspend_copying(bool is_suspended) {
    is_copying_suspended = is_suspended;
}

/* MPI calls it in every kind of duplication, even MPI_Comm_idup, before that call returns. */
static int copy_attribute(MPI_Comm comm, int key, void *extra, void *value, void *copy, int *flag) {
    (void)comm, (void)key, (void)extra;
    struct communicator *parent = value;
    *flag = world && !is_copying_suspended;
    if (*flag)
        *(void **)copy =
            create(communicator_child_id(parent), parent->connection.rank, parent->connection.size);
    return MPI_SUCCESS;
}

static int delete_attribute(MPI_Comm comm, int key, void *value, void *extra) {
    (void)comm, (void)key, (void)extra;
    struct communicator *communicator = value;
    generation++;
    communicator->handle = MPI_COMM_WORLD;
    communicator_release(communicator);
    return MPI_SUCCESS;
}

struct communicator *communicator_find(MPI_Comm comm) {
    if (comm == MPI_COMM_WORLD || !world) return world;
    if (comm == MPI_COMM_NULL || !comm) return NULL;
    uint64_t now = generation;
    if (last_lookup.comm == comm && last_lookup.generation == now) return last_lookup.found;
    struct communicator *found;
    int is_set = 0;
    if (PMPI_Comm_get_attr(comm, keyval, &found, &is_set) != MPI_SUCCESS || !is_set) return NULL;
    last_lookup.comm = comm;
    last_lookup.generation = now;
    return last_lookup.found = found;
}

int *communicator_members(MPI_Comm comm) {
    MPI_Group group, all;
    int size;
    PMPI_Comm_size(comm, &size);
    PMPI_Comm_group(comm, &group);
    PMPI_Comm_group(MPI_COMM_WORLD, &all);
    int *ranks = allocate((size_t)size, sizeof(int)),
        *members = allocate((size_t)size, sizeof(int));
    for (int rank = 0; rank < size; rank++) ranks[rank] = rank;
    PMPI_Group_translate_ranks(group, size, ranks, all, members);
    PMPI_Group_free(&group);
    PMPI_Group_free(&all);
    free(ranks);
    for (int rank = 0; rank < size; rank++) {
        if (members[rank] == MPI_UNDEFINED) {
            free(members);
            return NULL;
        }
    }
    return members;
}

void posting_start(struct posting *posting, outrigger_comm_t *comm) {
    if (outrigger_request_init(comm, posting->args, &posting->request) == OUTRIGGER_OK &&
        outrigger_request_post(posting->request) == OUTRIGGER_OK)
        return;
    posting->failure = copy_of(outrigger_last_error());
    outrigger_request_destroy(posting->request);
    posting->request = NULL;
}

static void start_or_fail(struct communicator *communicator, struct posting *posting) {
    if (communicator->failure)
        posting->failure = copy_of(communicator->failure);
    else
        posting_start(posting, communicator->outrigger);
}

static void refuse(outrigger_comm_t *comm, uint64_t calls) {
    /* The C library counts a call that it cannot read as a refused collective. */
    while (comm && calls-- > 0) outrigger_run(comm, NULL);
}

static void on_end(struct connection *connection, outrigger_comm_t *comm, const char *failure) {
    struct communicator *communicator = (struct communicator *)connection;
    free(connection->members);
    pthread_mutex_lock(&lock);
    communicator->outrigger = comm;
    if (failure) {
        communicator->failure = copy_of(failure);
    } else {
        communicator->next = connected;
        if (connected) connected->previous = communicator;
        connected = communicator;
    }
    for (struct posting *posting = communicator->first_waiting; posting; posting = posting->next) {
        refuse(comm, posting->refusals_before);
        start_or_fail(communicator, posting);
    }
    refuse(comm, communicator->refusals);
    communicator->phase = failure ? FAILED : CONNECTED;
    pthread_cond_broadcast(&phase_changed);
    pthread_mutex_unlock(&lock);
    communicator_release(communicator);
}

/* MPI has the program order a communicator's collectives, so no two threads are here at once. */
static void begin_connecting(struct communicator *communicator, MPI_Comm comm) {
    if (communicator->phase != UNUSED) return;
    communicator->handle = comm;
    communicator->connection.members = communicator_members(comm);
    communicator->connection.on_end = on_end;
    communicator->phase = CONNECTING;
    communicator_hold(communicator);
    connector_submit(&communicator->connection);
}

bool communicator_settle(struct communicator *communicator, unsigned microseconds) {
    if (communicator->phase == CONNECTING && microseconds > 0) {
        struct timespec deadline;
        clock_gettime(CLOCK_MONOTONIC, &deadline);
        deadline.tv_nsec += microseconds * 1000L;
        deadline.tv_sec += deadline.tv_nsec / 1000000000;
        deadline.tv_nsec %= 1000000000;
        pthread_mutex_lock(&lock);
        if (communicator->phase == CONNECTING)
            pthread_cond_timedwait(&phase_changed, &lock, &deadline);
        pthread_mutex_unlock(&lock);
    }
    return communicator->phase != CONNECTING;
}

outrigger_comm_t *communicator_connect(struct communicator *communicator, MPI_Comm comm) {
    if (communicator->phase != CONNECTED) {
        begin_connecting(communicator, comm);
        while (!communicator_settle(communicator, library_progress_interval(0)))
            library_progress(NULL);
    }
    return communicator->outrigger;
}

void communicator_post(struct communicator *communicator, MPI_Comm comm, struct posting *posting) {
    bool is_waiting = false;
    if (communicator->phase != CONNECTED) {
        begin_connecting(communicator, comm);
        pthread_mutex_lock(&lock);
        if ((is_waiting = communicator->phase == CONNECTING)) {
            struct posting *last = communicator->last_waiting;
            *(last ? &last->next : &communicator->first_waiting) = posting;
            communicator->last_waiting = posting;
            posting->refusals_before = communicator->refusals;
            communicator->refusals = 0;
        }
        pthread_mutex_unlock(&lock);
    }
    if (!is_waiting) start_or_fail(communicator, posting);
}

void communicator_refuse(struct communicator *communicator, MPI_Comm comm) {
    /* Ranks that made the call may be waiting for this one to connect. */
    begin_connecting(communicator, comm);
    pthread_mutex_lock(&lock);
    bool is_waiting = communicator->phase == CONNECTING;
    communicator->refusals += is_waiting;
    pthread_mutex_unlock(&lock);
    if (!is_waiting) refuse(communicator->outrigger, 1);
}

void communicator_hold(struct communicator *communicator) {
    communicator->references++;
}

static void disconnect(struct communicator *communicator) {
    pthread_mutex_lock(&lock);
    outrigger_comm_t *comm = communicator->outrigger;
    communicator->outrigger = NULL;
    if (comm) {
        *(communicator->previous ? &communicator->previous->next : &connected) = communicator->next;
        if (communicator->next) communicator->next->previous = communicator->previous;
    }
    pthread_mutex_unlock(&lock);
    outrigger_comm_destroy(comm);
}

void communicator_release(struct communicator *communicator) {
    if (--communicator->references > 0) return;
    if (communicator->phase != UNUSED) disconnect(communicator);
    free(communicator->failure);
    free(communicator);
}

void communicators_start(int rank_on_host) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&phase_changed, &attributes);

    int is_set;
    connector_start(rank_on_host);
    PMPI_Comm_create_keyval(copy_attribute, delete_attribute, &keyval, NULL);
    communicator_adopt(MPI_COMM_WORLD, 0);
    PMPI_Comm_get_attr(MPI_COMM_WORLD, keyval, &world, &is_set);
    /* A bad setting or an unreachable daemon is better heard of now than hours into the job. */
    if (!communicator_connect(world, MPI_COMM_WORLD)) library_abort("%s", world->failure);
}

void communicators_stop(void) {
    world = NULL;
    connector_stop();
    while (connected) disconnect(connected);
    PMPI_Comm_delete_attr(MPI_COMM_WORLD, keyval);
    PMPI_Comm_free_keyval(&keyval);
}
