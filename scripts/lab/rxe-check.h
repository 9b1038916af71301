/* The checks of the C programs that run as ranks in the guests. */
#include <outrigger.h>
#include <stdio.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
#define OK(call) CHECK((call) == OUTRIGGER_OK)

static outrigger_comm_t *world;
static int rank, size;

static void fail(int line, const char *condition) {
    fprintf(stderr, "line %d: on rank %d, not so: %s\n  last error: %s\n", line, rank, condition,
            outrigger_last_error());
    _exit(1);
}
