/* What peer_perf.c needs of a library, from Outrigger. */

#include <outrigger.h>

static outrigger_comm_t *world;

static void must(outrigger_status_t status) {
    if (status == OUTRIGGER_OK) return;
    fprintf(stderr, "%s\n", outrigger_last_error());
    exit(1);
}

static void join(int *rank, int *ranks) {
    must(outrigger_comm_init_from_env(NULL, &world));
    *rank = outrigger_comm_rank(world);
    *ranks = outrigger_comm_size(world);
}

static int leave(void) { return outrigger_comm_destroy(world); }

static void *pool_allocate(size_t bytes) {
    void *memory;
    must(outrigger_mem_alloc(bytes, &memory));
    return memory;
}

static void pool_free(void *memory) { must(outrigger_mem_free(memory)); }

static void barrier(void) {
    outrigger_args_t args = OUTRIGGER_STRUCT(outrigger_args_t, .collective = OUTRIGGER_BARRIER);
    must(outrigger_run(world, &args));
}

static void keep_largest(double *values, int count) {
    outrigger_args_t args = OUTRIGGER_STRUCT(
        outrigger_args_t, .collective = OUTRIGGER_ALLREDUCE, .dtype = OUTRIGGER_FLOAT64,
        .op = OUTRIGGER_MAX, .flags = OUTRIGGER_IN_PLACE, .dst = values, .dst_count = count);
    must(outrigger_run(world, &args));
}

static void call(struct trial *t) {
    static const int CODES[] = {
        [ALLREDUCE] = OUTRIGGER_ALLREDUCE, [BROADCAST] = OUTRIGGER_BROADCAST,
        [ALLGATHER] = OUTRIGGER_ALLGATHER, [REDUCE_SCATTER] = OUTRIGGER_REDUCE_SCATTER,
        [ALLTOALL] = OUTRIGGER_ALLTOALL};
    bool in_place = t->input == t->output;
    outrigger_args_t args = OUTRIGGER_STRUCT(
        outrigger_args_t, .collective = CODES[t->collective], .dtype = OUTRIGGER_FLOAT32,
        .op = OUTRIGGER_SUM, .flags = in_place ? OUTRIGGER_IN_PLACE : 0,
        .src = in_place ? NULL : t->input, .src_count = in_place ? 0 : t->input_count,
        .dst = t->output, .dst_count = t->output_count);
    must(outrigger_run(world, &args));
}
