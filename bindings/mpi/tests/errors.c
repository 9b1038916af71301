/* Bad arguments, ranks that disagree, and a rank that aborts. */
#include "check.h"

static int handled;

static void count_error(MPI_Comm *comm, int *code, ...) {
    (void)comm, (void)code;
    handled++;
}

static int class_of(int code) {
    int class;
    MPI_Error_class(code, &class);
    return class;
}

#define SAME_ERROR(call) CHECK(P##call != MPI_SUCCESS && class_of(call) == class_of(P##call))

static int disagree(MPI_Comm comm, MPI_Request *request) {
    static int value;
    MPI_Op op = rank ? MPI_SUM : MPI_MAX;
    return request ? MPI_Iallreduce(MPI_IN_PLACE, &value, 1, MPI_INT, op, comm, request)
                   : MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, op, comm);
}

void test_errors(void) {
    MPI_Comm comm;
    double in = 1, out;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    SAME_ERROR(MPI_Bcast(&in, -1, MPI_DOUBLE, 0, comm));
    SAME_ERROR(MPI_Allreduce(&in, &out, 1, MPI_DOUBLE, MPI_BAND, comm));
    SAME_ERROR(MPI_Allreduce(&in, &out, 1, MPI_DOUBLE, MPI_OP_NULL, comm));
    SAME_ERROR(MPI_Bcast(&in, 1, MPI_DATATYPE_NULL, 0, comm));
    SAME_ERROR(MPI_Bcast(&in, 1, MPI_DOUBLE, size, comm));
    CHECK(MPI_Allreduce(&in, &out, 1, MPI_DOUBLE, MPI_SUM, comm) == MPI_SUCCESS && out == size);

    MPI_Request requests[2] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
    if (rank != 0) PMPI_Barrier(WORLD);
    MPI_Ibarrier(comm, &requests[0]);
    if (rank == 0) {
        CHECK(class_of(MPI_Request_free(&requests[0])) == MPI_ERR_REQUEST);
        CHECK(class_of(MPI_Start(&requests[0])) == MPI_ERR_REQUEST);
        PMPI_Barrier(WORLD);
    }
    CHECK(MPI_Wait(&requests[0], MPI_STATUS_IGNORE) == MPI_SUCCESS);

    char text[MPI_MAX_ERROR_STRING];
    int length, code = disagree(comm, NULL);
    CHECK(class_of(code) == MPI_ERR_OTHER);
    MPI_Error_string(code, text, &length);
    CHECK(IS_OLD_MPICH || (strstr(text, "outrigger-mpi") && strstr(text, "max")));
    MPI_Comm_free(&comm);

    MPI_Errhandler handler;
    MPI_Status statuses[2];
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_create_errhandler(count_error, &handler);
    MPI_Comm_set_errhandler(comm, handler);
    MPI_Errhandler_free(&handler);
    CHECK(disagree(comm, &requests[1]) == MPI_SUCCESS);
    CHECK(class_of(MPI_Waitall(2, requests, statuses)) == MPI_ERR_IN_STATUS && handled == 1);
    CHECK(statuses[0].MPI_ERROR == MPI_SUCCESS && class_of(statuses[1].MPI_ERROR) == MPI_ERR_OTHER);
    MPI_Comm_free(&comm);

    /* Only the communicators on which the ranks disagreed have failed. */
    CHECK(MPI_Allreduce(&in, &out, 1, MPI_DOUBLE, MPI_SUM, WORLD) == MPI_SUCCESS && out == size);
}

/* Above the threshold that run.py sets. */
enum { COUNT = 2048 };
enum fault { BAD_COUNT, BAD_ROOT, BAD_TYPE, NULL_OP, NULL_REQUEST, SMALL_WITH_BAD_ROOT, FAULTS };
static int data[COUNT];

/* Makes a call that MPI rejects if `is_bad`. Otherwise rank 0 gives 1. */
static int attempt(enum fault fault, bool is_bad, MPI_Comm comm) {
    MPI_Request request;
    data[0] = rank == 0;
    switch (fault) {
    case BAD_COUNT: return MPI_Bcast(data, is_bad ? -1 : COUNT, MPI_INT, 0, comm);
    case BAD_ROOT: return MPI_Bcast(data, COUNT, MPI_INT, is_bad ? size : 0, comm);
    case BAD_TYPE: return MPI_Bcast(data, COUNT, is_bad ? MPI_DATATYPE_NULL : MPI_INT, 0, comm);
    case NULL_OP:
        return MPI_Allreduce(MPI_IN_PLACE, data, COUNT, MPI_INT, is_bad ? MPI_OP_NULL : MPI_SUM,
                             comm);
    case NULL_REQUEST:
        if (is_bad) return MPI_Ibcast(data, COUNT, MPI_INT, 0, comm, NULL);
        MPI_Ibcast(data, COUNT, MPI_INT, 0, comm, &request);
        return MPI_Wait(&request, MPI_STATUS_IGNORE);
    default: return MPI_Bcast(data, is_bad ? 1 : COUNT, MPI_INT, is_bad ? size : 0, comm);
    }
}

static MPI_Comm forgiving_world(bool is_connected) {
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    if (is_connected) CHECK(attempt(NULL_OP, false, comm) == MPI_SUCCESS);
    PMPI_Barrier(WORLD);
    return comm;
}

static void refuse_on_one_rank(enum fault fault, bool is_connected) {
    MPI_Comm comm = forgiving_world(is_connected);
    int code = attempt(fault, rank == 1, comm);
    /* The others must come back though rank 1 does no more. A root only sends, and may succeed. */
    PMPI_Barrier(WORLD);
    if (rank == 1) {
        CHECK(code != MPI_SUCCESS && class_of(code) != MPI_ERR_OTHER);
        CHECK(class_of(attempt(fault, false, comm)) == MPI_ERR_OTHER);
    } else {
        CHECK(class_of(attempt(NULL_OP, false, comm)) == MPI_ERR_OTHER);
    }
    PMPI_Barrier(WORLD);
    MPI_Comm_free(&comm);
}

/* Rank 0 makes all its calls before the others make any, so they wait for the connection. */
static void refuse_on_every_rank(enum fault fault, bool is_connected) {
    static int sums[COUNT];
    MPI_Comm comm = forgiving_world(is_connected);
    MPI_Request request;
    sums[0] = 1;
    if (rank != 0) PMPI_Barrier(WORLD);
    CHECK(attempt(fault, true, comm) != MPI_SUCCESS);
    if (rank != 0) usleep(20000);
    MPI_Iallreduce(MPI_IN_PLACE, sums, COUNT, MPI_INT, MPI_SUM, comm, &request);
    CHECK(attempt(fault, true, comm) != MPI_SUCCESS && attempt(fault, true, comm) != MPI_SUCCESS);
    if (rank == 0) PMPI_Barrier(WORLD);
    CHECK(MPI_Wait(&request, MPI_STATUS_IGNORE) == MPI_SUCCESS && sums[0] == size);
    CHECK(attempt(fault, false, comm) == MPI_SUCCESS && data[0] == 1);
    MPI_Comm_free(&comm);
}

void test_refusals(void) {
    for (enum fault fault = 0; fault < FAULTS; fault++) {
#ifdef OPEN_MPI
        /* It does not check that argument, and crashes. */
        if (fault == NULL_REQUEST) continue;
#endif
        for (int is_connected = 0; is_connected < 2; is_connected++) {
            snprintf(trying, sizeof trying, "fault %d, connected %d", fault, is_connected);
            refuse_on_one_rank(fault, is_connected);
            refuse_on_every_rank(fault, is_connected);
        }
    }
    /* A connection that only a refusal began must not hold up MPI_Finalize. */
    for (int refusing = 1; refusing <= size; refusing++) {
        MPI_Comm comm = forgiving_world(false);
        if (rank >= size - refusing) CHECK(attempt(BAD_ROOT, true, comm) != MPI_SUCCESS);
        MPI_Comm_free(&comm);
    }
}

void test_fatal(void) {
    disagree(WORLD, NULL);
}

void test_abort(void) {
    MPI_Barrier(WORLD);
    if (rank == size - 1) MPI_Abort(WORLD, 42);
    MPI_Barrier(WORLD);
}
