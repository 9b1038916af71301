/* The collectives' entry points. Each describes its call, and runs it on Outrigger or passes it on.
 */
#include "communicator.h"
#include "functions.h"
#include "library.h"
#include "operation.h"
#include "report.h"
#include "request.h"
#include "settings.h"

static int run(struct communicator *communicator, const struct call *call,
               struct operation *operation, size_t bytes) {
    outrigger_comm_t *comm = communicator_connect(communicator, call->comm);
    outrigger_status_t status = OUTRIGGER_ERR_CONNECT;
    if (comm) {
        operation_pack(operation);
        status = outrigger_run_polling(comm, &operation->args, library_progress_interval(bytes),
                                       library_progress, NULL);
    }
    if (status == OUTRIGGER_OK) operation_unpack(operation);
    operation_free(operation);
    if (status == OUTRIGGER_OK) return MPI_SUCCESS;
    library_defer_to_launcher(status);
    return library_raise(call->comm, comm ? outrigger_last_error() : communicator->failure);
}

static enum route choose(const struct call *call, const struct communicator *communicator,
                         struct part *part, struct arithmetic *arithmetic) {
    if (!communicator) return FOR_COMMUNICATOR;
    if (!call_read(call, communicator->connection.rank, communicator->connection.size, part))
        return FOR_ARGUMENTS;
    if (call_reduces(call)) {
        outrigger_op_t op = operator_of(call->op);
        if (!op) return FOR_OPERATOR;
        const struct operand *operand = part->input.buffer ? &part->input : &part->output;
        if (!datatype_arithmetic(&operand->type, op, arithmetic)) return FOR_DATATYPE;
    }
    return route_by_size(call, part->size);
}

/* Returns false if the call is the MPI library's, and otherwise sets `result`. */
static bool take(struct call *call, enum form form, MPI_Request *request, int *result) {
    call->form = form;
    struct communicator *communicator = communicator_find(call->comm);
    /* A reduce-scatter has no count of its own for what this rank receives. */
    if (communicator && call->collective == OUTRIGGER_REDUCE_SCATTERV && call->send.counts.entries)
        call->receive.count = table_entry(call->send.counts, communicator->connection.rank);

    struct part part;
    struct arithmetic arithmetic;
    enum route route = FOR_ARGUMENTS;
    if (form == BLOCKING || request) route = choose(call, communicator, &part, &arithmetic);
    size_t bytes = 0;
    if (route < FOR_COMMUNICATOR)
        bytes = part.input.bytes > part.output.bytes ? part.input.bytes : part.output.bytes;
    if (settings.reports) report_count(call, route, bytes);
    if (route > OFFLOADED) return false;

    struct operation operation;
    operation_init(&operation, call, &part, call_reduces(call) ? &arithmetic : NULL,
                   communicator->connection.rank);
    if (form == BLOCKING)
        *result = run(communicator, call, &operation, bytes);
    else
        *result = request_create(communicator, call, &operation, bytes, request);
    return true;
}

/* Whether take() would certainly pass the call on for its size. A small collective takes only a few
 * times as long as take() does, so this is inlined, and folds to a few comparisons. */
__attribute__((always_inline)) static inline bool is_too_small(struct call call, enum form form) {
    size_t least = least_size_taken[call.collective][form], items = 0, bytes;
    if (least == UNKNOWN_SIZE) return true;
    if (least == 0 || !world) return false;
    /* Only a buffer that counts on every rank will do. No communicator is larger than the world. */
    struct buffer buffer = call.receive;
    int blocks = world->connection.size;
    const struct communicator *communicator;
    switch (call.collective) {
    case OUTRIGGER_BARRIER: return true;
    case OUTRIGGER_ALLREDUCE:
    case OUTRIGGER_REDUCE:
    case OUTRIGGER_BROADCAST: blocks = 1; break;
    case OUTRIGGER_GATHER:
        buffer = call.send.address == MPI_IN_PLACE ? call.receive : call.send;
        break;
    case OUTRIGGER_SCATTER:
        buffer = call.receive.address == MPI_IN_PLACE ? call.send : call.receive;
        break;
    case OUTRIGGER_ALLGATHERV:
    case OUTRIGGER_REDUCE_SCATTERV:
        communicator = call.comm == MPI_COMM_WORLD ? world : communicator_find(call.comm);
        if (!communicator || !buffer.counts.entries) return false;
        for (int rank = 0; rank < communicator->connection.size; rank++)
            items += (size_t)table_entry(buffer.counts, rank);
        buffer.count = (MPI_Count)items;
        blocks = 1;
        break;
    case OUTRIGGER_ALLTOALLV:
    case OUTRIGGER_GATHERV:
    case OUTRIGGER_SCATTERV: return false;
    default: break;
    }
    const struct basic_type *type = basic_type_of(buffer.type);
    return type &&
           !__builtin_mul_overflow(buffer.count, (size_t)type->size * (size_t)blocks, &bytes) &&
           bytes < least;
}

/* A call that is passed on. */
struct passed {
    MPI_Comm comm;
    int result;
};

/* Other ranks may be making the call on Outrigger, where it must not meet this rank's next one. */
__attribute__((cold, noinline)) static void count_rejected(MPI_Comm comm, int code) {
    int class;
    /* Looking an invalid handle up would raise a second error. */
    if (!world || (PMPI_Error_class(code, &class) == MPI_SUCCESS && class == MPI_ERR_COMM)) return;
    struct communicator *communicator = communicator_find(comm);
    if (communicator) communicator_refuse(communicator, comm);
}

static inline void check_passed(const struct passed *passed) {
    if (passed->result != MPI_SUCCESS) count_rejected(passed->comm, passed->result);
}

/* The check is a cleanup, so that it also runs if the error handler throws. */
#define PASS_ON(name, arguments)                                                         \
    __attribute__((cleanup(check_passed))) struct passed passed = {comm, MPI_ERR_OTHER}; \
    return passed.result = PMPI_##name arguments

#define UNWRAP(...) __VA_ARGS__

#define ENTRY(name, form, request, parameters, arguments, ...)                       \
    __attribute__((noinline)) static int route_##name parameters {                   \
        struct call call = {.comm = comm, __VA_ARGS__};                              \
        int result;                                                                  \
        if (take(&call, form, request, &result)) return result;                      \
        PASS_ON(name, arguments);                                                    \
    }                                                                                \
    int MPI_##name parameters {                                                      \
        if (!is_too_small((struct call){.comm = comm, __VA_ARGS__}, form))           \
            return route_##name arguments;                                           \
        PASS_ON(name, arguments);                                                    \
    }

/* The blocking, non-blocking and persistent forms. What follows the arguments describes the call.
 */
#define DEFINE(Name, name, size, parameters, arguments, ...)                               \
    ENTRY(Name##size, BLOCKING, NULL, parameters, arguments, __VA_ARGS__)                  \
    ENTRY(I##name##size, NONBLOCKING, request, (UNWRAP parameters, MPI_Request * request), \
          (UNWRAP arguments, request), __VA_ARGS__)                                        \
    IF_PERSISTENT(ENTRY(Name##_init##size, PERSISTENT, request,                            \
                        (UNWRAP parameters, MPI_Info info, MPI_Request * request),         \
                        (UNWRAP arguments, info, request), __VA_ARGS__))

#define TABLE(array) \
    { array, sizeof *array > sizeof(int) }
#define EVEN(side)                              \
    {                                           \
        side, side##_type, side##_count, {0}, { \
            0                                   \
        }                                       \
    }
#define UNEVEN(side) \
    { side, side##_type, 0, TABLE(side##_counts), TABLE(side##_displacements) }
#define REDUCED(side)             \
    {                             \
        side, type, count, {0}, { \
            0                     \
        }                         \
    }

DEFINE(Barrier, barrier, , (MPI_Comm comm), (comm), .collective = OUTRIGGER_BARRIER)

#define SIZE
#define COUNT int
#define DISPLACEMENT int
#include "collectives.inc"

#if HAS_LARGE_COUNTS
#define SIZE _c
#define COUNT MPI_Count
#define DISPLACEMENT MPI_Aint
#include "collectives.inc"
#endif
