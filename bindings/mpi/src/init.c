/* The start and the end of the job. */
#include <time.h>

#include "communicator.h"
#include "datatype.h"
#include "library.h"
#include "report.h"
#include "request.h"
#include "route.h"
#include "settings.h"

/* A rank that lacks this library never makes the call, and the others would wait for ever. */
static void duplicate_world(void) {
    MPI_Request request;
    PMPI_Comm_idup(MPI_COMM_WORLD, &private_world, &request);
    double start = PMPI_Wtime();
    for (int is_done = 0; PMPI_Test(&request, &is_done, MPI_STATUS_IGNORE), !is_done;) {
        if (PMPI_Wtime() - start > settings.connect_seconds)
            library_abort("some rank did not answer in %g s (OUTRIGGER_CONNECT_TIMEOUT). Is the "
                          "library loaded in every rank?",
                          settings.connect_seconds);
        /* Ranks that are still starting may need the core. */
        nanosleep(&(struct timespec){.tv_nsec = 10000}, NULL);
    }
    PMPI_Comm_set_errhandler(private_world, MPI_ERRORS_ARE_FATAL);
}

/* MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF, the oldest last. So this comes
 * after the program's own callbacks, which may still make collectives. */
static int stop(MPI_Comm self, int key, void *value, void *extra) {
    (void)self, (void)key, (void)value, (void)extra;
    /* No rank may leave while another still needs it to join or to pass a token on. */
    PMPI_Barrier(private_world);
    report_print();
    if (world) {
        requests_stop();
        communicators_stop();
    }
    return PMPI_Comm_free(&private_world);
}

static void join(int size) {
    MPI_Comm host;
    int rank_on_host, ranks_on_host;
    PMPI_Comm_split_type(private_world, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    PMPI_Comm_rank(host, &rank_on_host);
    PMPI_Comm_size(host, &ranks_on_host);
    PMPI_Comm_free(&host);
    datatypes_start();
    communicators_start(rank_on_host);
    route_start(outrigger_comm_is_offloaded(world->outrigger), ranks_on_host == size);
}

static int start(int result) {
    if (result != MPI_SUCCESS) return result;
    int size, keyval;
    duplicate_world();
    settings_agree();
    PMPI_Comm_size(private_world, &size);
    if (size > 1)
        join(size);
    else
        connector_check_settings();
    PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, stop, &keyval, NULL);
    PMPI_Comm_set_attr(MPI_COMM_SELF, keyval, NULL);
    return PMPI_Comm_free_keyval(&keyval);
}

int MPI_Init(int *argc, char ***argv) {
    settings_read();
    return start(PMPI_Init(argc, argv));
}

int MPI_Init_thread(int *argc, char ***argv, int required, int *provided) {
    settings_read();
    return start(PMPI_Init_thread(argc, argv, required, provided));
}
