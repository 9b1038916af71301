/* What peer_perf.c needs of a library, from MPI. */

#include <mpi.h>
#include <sys/mman.h>
#include <unistd.h>

static void join(int *rank, int *ranks) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, rank);
    MPI_Comm_size(MPI_COMM_WORLD, ranks);
}

static int leave(void) { return MPI_Finalize(); }

/* Against pool buffers, a peer gets its own allocator and the same offer of huge pages. */
static void *pool_allocate(size_t bytes) {
    size_t page = sysconf(_SC_PAGESIZE);
    char *memory = NULL;
    MPI_Alloc_mem(bytes, MPI_INFO_NULL, &memory);
    size_t skipped = -(uintptr_t)memory % page;
    if (bytes > page) madvise(memory + skipped, bytes - skipped, MADV_HUGEPAGE);
    return memory;
}

static void pool_free(void *memory) { MPI_Free_mem(memory); }

static void barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }

static void keep_largest(double *values, int count) {
    MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
}

static void call(struct trial *t) {
    MPI_Comm world = MPI_COMM_WORLD;
    switch (t->collective) {
    case ALLREDUCE: MPI_Allreduce(MPI_IN_PLACE, t->input, t->count, MPI_FLOAT, MPI_SUM, world); break;
    case BROADCAST: MPI_Bcast(t->input, t->count, MPI_FLOAT, 0, world); break;
    case ALLGATHER: MPI_Allgather(t->input, t->block, MPI_FLOAT, t->output, t->block, MPI_FLOAT, world); break;
    case ALLTOALL: MPI_Alltoall(t->input, t->block, MPI_FLOAT, t->output, t->block, MPI_FLOAT, world); break;
    default: MPI_Reduce_scatter_block(t->input, t->output, t->block, MPI_FLOAT, MPI_SUM, world);
    }
}
