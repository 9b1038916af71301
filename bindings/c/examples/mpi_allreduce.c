/* Outrigger inside an MPI program: it starts over MPI_Allgather, and its sums are compared with
 * MPI_Allreduce's.
 *
 *     mpicc mpi_allreduce.c $(pkg-config --cflags --libs outrigger) -o mpi_allreduce
 *     mpirun -np 4 ./mpi_allreduce
 *     mpirun -np 4 -x XCCL_TEAM_DPU_ENABLE=1 -x XCCL_TEAM_DPU_HOST_DPU_LIST=hosts.list ./mpi_allreduce
 */
#include <mpi.h>
#include <outrigger.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { COUNT = 1 << 20, STEPS = 3 };

static float gradients[COUNT], expected[COUNT];

static void check(outrigger_status_t status) {
    if (status == OUTRIGGER_OK) return;
    fprintf(stderr, "%s: %s\n", outrigger_status_string(status), outrigger_last_error());
    MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
}

static int allgather(const void *src, void *dst, size_t bytes, void *comm) {
    return MPI_Allgather(src, (int)bytes, MPI_BYTE, dst, (int)bytes, MPI_BYTE, *(MPI_Comm *)comm);
}

static int rank_on_host(MPI_Comm comm) {
    MPI_Comm host;
    int rank;
    MPI_Comm_split_type(comm, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_rank(host, &rank);
    MPI_Comm_free(&host);
    return rank;
}

int main(int argc, char **argv) {
    /* Outrigger's threads never call MPI. */
    int provided, rank, size, wrong = 0;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm mpi = MPI_COMM_WORLD;
    MPI_Comm_rank(mpi, &rank);
    MPI_Comm_size(mpi, &size);

    outrigger_comm_t *comm;
    outrigger_options_t options = OUTRIGGER_STRUCT(
        outrigger_options_t, .flags = OUTRIGGER_HAS_LOCAL_RANK, .local_rank = rank_on_host(mpi));
    check(outrigger_comm_init(rank, size, allgather, &mpi, &options, &comm));

    /* The input is the program's own memory, and the output comes from the pool. */
    void *sums;
    check(outrigger_mem_register(gradients, sizeof gradients));
    check(outrigger_mem_alloc(sizeof gradients, &sums));

    outrigger_request_t *request;
    outrigger_args_t args = OUTRIGGER_STRUCT(
        outrigger_args_t, .collective = OUTRIGGER_ALLREDUCE, .dtype = OUTRIGGER_FLOAT32,
        .op = OUTRIGGER_SUM, .src = gradients, .src_count = COUNT, .dst = sums, .dst_count = COUNT);
    check(outrigger_request_init(comm, &args, &request));

    for (int step = 0; step < STEPS; step++) {
        /* Small whole numbers, whose sum is exact in any order. */
        for (int i = 0; i < COUNT; i++) gradients[i] = (float)((i + 31 * rank + 7 * step) % 1000);
        check(outrigger_request_post(request));
        MPI_Allreduce(gradients, expected, COUNT, MPI_FLOAT, MPI_SUM, mpi);
        check(outrigger_request_wait(request));
        wrong += memcmp(sums, expected, sizeof expected) != 0;
    }
    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_INT, MPI_SUM, mpi);
    if (rank == 0)
        printf("Outrigger %s on %d ranks, %s: the sums %s MPI's\n", outrigger_version_string(), size,
               outrigger_comm_is_offloaded(comm) ? "offloaded" : "on the hosts",
               wrong ? "differ from" : "equal");

    check(outrigger_request_destroy(request));
    check(outrigger_mem_free(sums));
    check(outrigger_mem_deregister(gradients));
    check(outrigger_comm_destroy(comm));
    MPI_Finalize();
    return wrong ? EXIT_FAILURE : EXIT_SUCCESS;
}
