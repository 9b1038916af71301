#include "library.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

MPI_Comm private_world;

void library_progress(void *unused) {
    (void)unused;
    /* A probe that finds nothing runs the progress engine. Open MPI polls some transports only at
     * every eighth turn. */
    for (int turn = 0, found; turn < 8; turn++)
        PMPI_Iprobe(MPI_ANY_SOURCE, 0, private_world, &found, MPI_STATUS_IGNORE);
}

unsigned library_progress_interval(size_t bytes) {
    /* Each pause wakes Outrigger's progress thread, which takes microseconds. So the interval is
     * longer than a call takes when no rank is late, up to a length beside which that is nothing.
     */
    enum { SHORTEST = 50, LONGEST = 2000, BYTES_PER_MICROSECOND = 1024 };
    size_t microseconds = SHORTEST + bytes / BYTES_PER_MICROSECOND;
    return microseconds < LONGEST ? (unsigned)microseconds : LONGEST;
}

void library_defer_to_launcher(outrigger_status_t status) {
    /* Long enough for a launcher to notice the dead rank and end the job. */
    enum { GRACE_SECONDS = 2 };
    static atomic_flag has_waited = ATOMIC_FLAG_INIT;
    if (status == OUTRIGGER_ERR_PEER_LOST && !atomic_flag_test_and_set(&has_waited))
        sleep(GRACE_SECONDS);
}

int library_raise(MPI_Comm comm, const char *cause) {
    /* A library has only so many codes to give, so one is used again with the latest cause. */
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static int own_code = MPI_SUCCESS;
    char text[MPI_MAX_ERROR_STRING - 1];
    snprintf(text, sizeof text, "outrigger-mpi: %s", cause);
    /* Not every library prints the string of an added code before it aborts. */
    fprintf(stderr, "outrigger-mpi: %s\n", cause);

    pthread_mutex_lock(&lock);
    if (own_code == MPI_SUCCESS && PMPI_Add_error_code(MPI_ERR_OTHER, &own_code) != MPI_SUCCESS)
        own_code = MPI_ERR_OTHER;
    if (own_code != MPI_ERR_OTHER) {
        char kept[MPI_MAX_ERROR_STRING];
        int length;
        PMPI_Add_error_string(own_code, text);
        /* MPICH 4.0 gives an unrelated string for a code that was added to a predefined class. */
        PMPI_Error_string(own_code, kept, &length);
        if (!strstr(kept, "outrigger-mpi")) own_code = MPI_ERR_OTHER;
    }
    int code = own_code;
    pthread_mutex_unlock(&lock);

    PMPI_Comm_call_errhandler(comm, code);
    return code;
}

void library_abort(const char *format, ...) {
    char text[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "outrigger-mpi: %s\n", text);
    PMPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    _Exit(EXIT_FAILURE);
}

void *allocate(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory) library_abort("there is no memory for %zu items of %zu bytes", count, size);
    return memory;
}

char *copy_of(const char *text) {
    return strcpy(allocate(strlen(text) + 1, 1), text);
}
