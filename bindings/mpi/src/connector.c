/* Ranks may submit their communicators in different orders, and the thread joins one at a time. Two
 * tokens keep that from deadlocking. Each passes through the members in the order of their ranks in
 * MPI_COMM_WORLD:
 *
 * 1. ARRIVED goes round the whole ring. When it is back, every member has submitted the connection.
 * 2. JOIN then goes from the first member to the last. Each passes it on and begins to join.
 *
 * A thread that is joining thus waits only for threads of higher rank, and never for a program. */
#include "connector.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "library.h"

/* The kinds of message, which are the low bits of a tag. */
enum { ARRIVED, JOIN, ALLGATHER, KINDS = 4 };

struct attempt {
    struct connection *connection;
    struct attempt *next;
    /* The neighbours in the ring, as ranks of the control communicator. */
    int before, after;
    /* The transfers of the two tokens, by kind. */
    outrigger_request_t *receives[2], *sends[2];
    char received[2];
};

static outrigger_comm_t *control;
static uint32_t local_rank;
static pthread_t thread;
static int doorbell;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct attempt *submitted;
static bool is_stopping;

static outrigger_options_t options(uint32_t flags, const char *const *overrides) {
    return OUTRIGGER_STRUCT(outrigger_options_t, .flags = flags | OUTRIGGER_HAS_LOCAL_RANK,
                            .local_rank = local_rank, .settings = overrides);
}

/* An MPI rank may wait for another for any length of time, so a timeout applies only if it is set.
 */
static const char *no_timeout(void) {
    const char *chosen = getenv("OUTRIGGER_TIMEOUT");
    return chosen && *chosen ? NULL : "OUTRIGGER_TIMEOUT=1000000000";
}

/* Returns null if it could not be posted. */
static outrigger_request_t *post(outrigger_args_t args, const struct connection *connection,
                                 int kind, int peer) {
    args.dtype = OUTRIGGER_UINT8;
    args.tag = connection->id * KINDS + (uint64_t)kind;
    args.root = (uint32_t)peer;
    outrigger_request_t *request;
    if (outrigger_request_init(control, &args, &request)) return NULL;
    if (outrigger_request_post(request) == OUTRIGGER_OK) return request;
    outrigger_request_destroy(request);
    return NULL;
}

#define SEND(data, bytes)                                                         \
    OUTRIGGER_STRUCT(outrigger_args_t, .collective = OUTRIGGER_SEND, .src = data, \
                     .src_count = bytes)
#define RECEIVE(data, bytes)                                                         \
    OUTRIGGER_STRUCT(outrigger_args_t, .collective = OUTRIGGER_RECEIVE, .dst = data, \
                     .dst_count = bytes)

static bool finish(outrigger_request_t *request) {
    bool succeeded = request && outrigger_request_wait(request) == OUTRIGGER_OK;
    outrigger_request_destroy(request);
    return succeeded;
}

/* Bruck's allgather among a connection's members. */
static int allgather_over_control(const void *src, void *dst, size_t bytes, void *context) {
    const struct connection *connection = context;
    size_t rank = (size_t)connection->rank, size = (size_t)connection->size;
    char *rotated = malloc(size * bytes);
    bool succeeded = rotated != NULL;
    if (succeeded) memcpy(rotated, src, bytes);
    for (size_t held = 1; succeeded && held < size; held *= 2) {
        size_t length = (held < size - held ? held : size - held) * bytes;
        int from = connection->members[(rank + held) % size];
        int to = connection->members[(rank + size - held) % size];
        outrigger_request_t *receive =
            post(RECEIVE(rotated + held * bytes, length), connection, ALLGATHER, from);
        succeeded = finish(post(SEND(rotated, length), connection, ALLGATHER, to));
        succeeded &= finish(receive);
    }
    for (size_t block = 0; succeeded && block < size; block++)
        memcpy((char *)dst + (rank + block) % size * bytes, rotated + block * bytes, bytes);
    free(rotated);
    return !succeeded;
}

static void send_token(struct attempt *attempt, int kind) {
    attempt->sends[kind] = post(SEND("", 1), attempt->connection, kind, attempt->after);
    if (!attempt->sends[kind]) outrigger_comm_abort(control, outrigger_last_error());
}

static void expect_token(struct attempt *attempt, int kind) {
    attempt->receives[kind] =
        post(RECEIVE(&attempt->received[kind], 1), attempt->connection, kind, attempt->before);
    if (!attempt->receives[kind]) outrigger_comm_abort(control, outrigger_last_error());
}

static bool has_token(struct attempt *attempt, int kind) {
    return outrigger_request_test(attempt->receives[kind]) == OUTRIGGER_OK;
}

static bool is_first(const struct attempt *attempt) {
    return attempt->before > outrigger_comm_rank(control);
}

static void begin(struct attempt *attempt) {
    const struct connection *connection = attempt->connection;
    /* Unsigned differences wrap round, as the ring does. */
    unsigned own = (unsigned)outrigger_comm_rank(control), nearest = -1u, farthest = 0;
    for (int index = 0; index < connection->size; index++) {
        unsigned distance = (unsigned)connection->members[index] - own;
        if (distance > 0 && distance < nearest) nearest = distance;
        if (distance > farthest) farthest = distance;
    }
    attempt->after = (int)(own + nearest);
    attempt->before = (int)(own + farthest);
    expect_token(attempt, ARRIVED);
    if (is_first(attempt))
        send_token(attempt, ARRIVED);
    else
        expect_token(attempt, JOIN);
}

static void end(struct attempt *attempt, outrigger_comm_t *comm, const char *failure) {
    char cause[1024];
    /* Finishing a failed transfer would replace the last error, which `failure` may point to. */
    if (failure) snprintf(cause, sizeof cause, "%s", failure);
    for (int kind = ARRIVED; kind <= JOIN; kind++) {
        finish(attempt->receives[kind]);
        finish(attempt->sends[kind]);
    }
    attempt->connection->on_end(attempt->connection, comm, failure ? cause : NULL);
    free(attempt);
}

/* Passes on the tokens that have come. Returns whether the attempt has ended, and is freed. */
static bool advance(struct attempt *attempt) {
    struct connection *connection = attempt->connection;
    if (outrigger_comm_status(control) != OUTRIGGER_OK) {
        end(attempt, NULL, outrigger_last_error());
        return true;
    }
    if (!has_token(attempt, ARRIVED)) return false;
    if (!is_first(attempt)) {
        if (!attempt->sends[ARRIVED]) send_token(attempt, ARRIVED);
        if (!has_token(attempt, JOIN)) return false;
    }
    if (attempt->after > outrigger_comm_rank(control)) send_token(attempt, JOIN);

    outrigger_comm_t *comm;
    const char *const overrides[] = {no_timeout(), NULL};
    outrigger_options_t chosen = options(0, overrides);
    bool failed = outrigger_comm_init((uint32_t)connection->rank, (uint32_t)connection->size,
                                      allgather_over_control, connection, &chosen, &comm);
    end(attempt, comm, failed ? outrigger_last_error() : NULL);
    return true;
}

static void *serve(void *unused) {
    (void)unused;
    struct attempt *attempts = NULL;
    for (bool stops = false; !stops || attempts;) {
        eventfd_t rings;
        eventfd_read(doorbell, &rings);
        pthread_mutex_lock(&lock);
        struct attempt *fresh = submitted;
        submitted = NULL;
        stops = is_stopping;
        pthread_mutex_unlock(&lock);
        bool has_moved = fresh != NULL;
        for (struct attempt *next; fresh; fresh = next) {
            next = fresh->next;
            begin(fresh);
            fresh->next = attempts;
            attempts = fresh;
        }
        if (stops && attempts)
            outrigger_comm_abort(control, "MPI_Finalize was called with a collective pending");

        int timeout_ms = -1;
        outrigger_comm_progress(control, &timeout_ms);
        for (struct attempt **link = &attempts; *link;) {
            struct attempt *attempt = *link, *next = attempt->next;
            bool had_sent = attempt->sends[ARRIVED] != NULL;
            if (advance(attempt)) {
                *link = next;
                has_moved = true;
            } else {
                link = &attempt->next;
                has_moved |= had_sent != (attempt->sends[ARRIVED] != NULL);
            }
        }
        /* Posting and waiting make progress too, which may have ended a transfer that was passed.
         */
        if (has_moved || stops) continue;
        struct pollfd sources[] = {{outrigger_comm_fd(control), POLLIN, 0}, {doorbell, POLLIN, 0}};
        poll(sources, 2, timeout_ms);
    }
    return NULL;
}

static int allgather_over_mpi(const void *src, void *dst, size_t bytes, void *unused) {
    (void)unused;
    return PMPI_Allgather(src, (int)bytes, MPI_BYTE, dst, (int)bytes, MPI_BYTE, private_world);
}

static void join_control(void) {
    int rank, size;
    PMPI_Comm_rank(private_world, &rank);
    PMPI_Comm_size(private_world, &size);
    /* Having no threads gives it an endpoint of its own, so its pending receives do not keep waking
     * the progress thread of the program's collectives. */
    const char *const overrides[] = {"XCCL_TEAM_DPU_ENABLE=0", no_timeout(), NULL};
    outrigger_options_t chosen = options(OUTRIGGER_NO_THREADS, overrides);
    if (outrigger_comm_init((uint32_t)rank, (uint32_t)size, allgather_over_mpi, NULL, &chosen,
                            &control))
        library_abort("%s", outrigger_last_error());
}

void connector_check_settings(void) {
    join_control();
    outrigger_comm_destroy(control);
}

void connector_start(int rank_on_host) {
    local_rank = (uint32_t)rank_on_host;
    join_control();

    /* Signals are for the program's threads. Outrigger's own threads inherit this one's mask. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    doorbell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (doorbell < 0) library_abort("cannot make an eventfd: %m");
    int error = pthread_create(&thread, NULL, serve, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error) library_abort("cannot start a thread: %s", strerror(error));
    pthread_setname_np(thread, "outrigger-mpi");
}

void connector_submit(struct connection *connection) {
    struct attempt *attempt = allocate(1, sizeof *attempt);
    attempt->connection = connection;
    pthread_mutex_lock(&lock);
    attempt->next = submitted;
    submitted = attempt;
    pthread_mutex_unlock(&lock);
    eventfd_write(doorbell, 1);
}

void connector_stop(void) {
    pthread_mutex_lock(&lock);
    is_stopping = true;
    pthread_mutex_unlock(&lock);
    eventfd_write(doorbell, 1);
    pthread_join(thread, NULL);
    close(doorbell);
    outrigger_comm_destroy(control);
}
