/* What the tests share. Each is a function that every rank of one job runs. */
#ifndef CHECK_H
#define CHECK_H

#include <outrigger.h>
#include <stdlib.h>
#include <string.h>

#define ARGS(...) OUTRIGGER_STRUCT(outrigger_args_t, __VA_ARGS__)
#define OPTIONS(...) OUTRIGGER_STRUCT(outrigger_options_t, __VA_ARGS__)
#define SUM_OF_INT32 .collective = OUTRIGGER_ALLREDUCE, .dtype = OUTRIGGER_INT32, .op = OUTRIGGER_SUM
#define SUM_IN_PLACE(data, count) \
    ARGS(SUM_OF_INT32, .flags = OUTRIGGER_IN_PLACE, .dst = (data), .dst_count = (count))
#define LENGTH(array) (sizeof(array) / sizeof *(array))

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define OK(call) CHECK((call) == OUTRIGGER_OK)
#define FAILS(status, words, call) CHECK((call) == (status) && strstr(outrigger_last_error(), words))
#define REFUSED(words, call) FAILS(OUTRIGGER_ERR_INVALID_ARGUMENT, words, call)

extern outrigger_comm_t *world;
extern int rank, size;
/* What a test is trying, for a failure to print. */
extern char trying[200];

_Noreturn void fail(const char *file, int line, const char *condition);
void barrier(outrigger_comm_t *comm);
/* An allgather callback that uses `context`, a communicator. */
int allgather_over(const void *src, void *dst, size_t bytes, void *context);
/* Another communicator of all the ranks. */
outrigger_comm_t *twin(const outrigger_options_t *options);
/* Checks that an allreduce works. */
void count_ranks(outrigger_comm_t *comm);

/* Checks every collective in `memory`. Variants 0 to 3 are in place or not, and with gaps or not. */
void try_collectives(int32_t *memory, size_t count, int variant);

void test_collectives(void), test_arithmetic(void);
void test_transfers(void), test_any_source(void);
void test_version(void), test_nulls(void), test_arguments(void), test_growth(void);
void test_joining(void), test_split(void), test_signals(void);
void test_requests(void), test_own_loop(void), test_no_threads(void), test_threads(void);
void test_memory(void), test_rdma(void);
void test_regrouping(void), test_restart(void);
void test_destroy(void), test_fork(void), test_refusals(void);
void test_mismatch(void), test_abort(void), test_quarantining(void), test_death(void);

#endif
