/* Pool memory and registered memory. */
#define _DEFAULT_SOURCE
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

enum { BYTES = 1 << 18, COUNT = BYTES / sizeof(int32_t) };

static int32_t *map(void *at) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0);
    void *memory = mmap(at, BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

/* Sums `count` elements over the ranks, and returns the bytes that this rank's links copied. */
static uint64_t copied_in_sum(int32_t *data, size_t count, int32_t seed) {
    outrigger_stats_t before = {.struct_size = sizeof before}, after = before;
    for (size_t i = 0; i < count; i++) data[i] = seed + (int32_t)i + rank;
    OK(outrigger_comm_stats(world, &before));
    OK(outrigger_run(world, &SUM_IN_PLACE(data, count)));
    OK(outrigger_comm_stats(world, &after));
    for (size_t i = 0; i < count; i++) CHECK(data[i] == (seed + (int32_t)i) * size + size * (size - 1) / 2);
    return after.copied_bytes - before.copied_bytes;
}

void test_memory(void) {
    void *pool = &pool;
    OK(outrigger_mem_alloc(0, &pool));
    CHECK(pool == NULL);
    FAILS(OUTRIGGER_ERR_SYSTEM, "cannot allocate", outrigger_mem_alloc(SIZE_MAX, &pool));
    OK(outrigger_mem_alloc(BYTES, &pool));
    CHECK((uintptr_t)pool % 64 == 0 && ((int32_t *)pool)[COUNT - 1] == 0);
    int32_t *own = map(NULL), *pooled = pool;
    if (!getenv("OUTRIGGER_TRANSPORT") && !outrigger_comm_is_offloaded(world))
        CHECK(copied_in_sum(pooled + 1, COUNT - 1, 1) < copied_in_sum(own, COUNT, 2) / 8);
    REFUSED("4 bytes past its allocation", outrigger_run(world, &SUM_IN_PLACE(pooled + 1, COUNT)));
    copied_in_sum(pooled + COUNT - 2, 2, 4);
    REFUSED("4 bytes past its allocation", outrigger_run(world, &SUM_IN_PLACE(pooled + COUNT - 1, 2)));

    OK(outrigger_mem_register(own + 8, 400));
    REFUSED("overlap 400 bytes of registered", outrigger_mem_register(own + 8, 400));
    REFUSED("overlap", outrigger_mem_register(own, 33));
    REFUSED("overlap", outrigger_mem_register(own + 107, 8));
    REFUSED("overlap", outrigger_mem_register(own, BYTES));
    REFUSED("of pool memory", outrigger_mem_register(pooled + 4, 4));
    REFUSED("empty", outrigger_mem_register(own, 0));
    REFUSED("overflows", outrigger_mem_register(own, SIZE_MAX));
    REFUSED("not mapped", outrigger_mem_register((void *)1, 8));
    OK(outrigger_mem_register(own, 32));
    /* It is in two registrations and beyond them, and so ordinary memory. */
    copied_in_sum(own, 200, 3);
    OK(outrigger_mem_deregister(own));

    outrigger_request_t *request;
    outrigger_args_t args = ARGS(SUM_OF_INT32, .src = own + 9, .src_count = 5, .dst = pool, .dst_count = 5);
    OK(outrigger_request_init(world, &args, &request));
    REFUSED("in use", outrigger_mem_deregister(own + 8));
    REFUSED("in use", outrigger_mem_free(pool));
    OK(outrigger_request_destroy(request));

    REFUSED("not the start", outrigger_mem_free(pooled + 1));
    REFUSED("not the start", outrigger_mem_free(own + 8));
    REFUSED("not the start", outrigger_mem_deregister(pool));
    OK(outrigger_mem_free(pool));
    OK(outrigger_mem_deregister(own + 8));
    REFUSED("not the start", outrigger_mem_free(pool));
    REFUSED("not the start", outrigger_mem_deregister(own + 8));
    CHECK(!munmap(own, BYTES));
}

static size_t pinned_bytes(void) {
    FILE *status = fopen("/proc/self/status", "r");
    char line[256] = "";
    size_t kib = 0;
    CHECK(status);
    while (sscanf(line, "VmPin: %zu", &kib) != 1) CHECK(fgets(line, sizeof line, status));
    fclose(status);
    return kib << 10;
}

/* It is registered for each call, and for no longer. */
static void offload_ordinary_memory(int32_t *data, size_t pinned) {
    CHECK(copied_in_sum(map(data), COUNT, 7) < BYTES / 100 && pinned_bytes() == pinned);

    /* A read-only input, and a fork after which the parent writes beside the output. */
    int32_t *sums = map(NULL);
    outrigger_request_t *request;
    CHECK(!mprotect(data, BYTES, PROT_READ));
    outrigger_args_t args =
        ARGS(SUM_OF_INT32, .src = data, .src_count = COUNT - 1, .dst = sums, .dst_count = COUNT - 1);
    OK(outrigger_request_init(world, &args, &request));
    OK(outrigger_request_post(request));
    pid_t child = fork();
    if (child == 0) _exit(usleep(300000));
    sums[COUNT - 1] = -1;
    OK(outrigger_request_wait(request));
    OK(outrigger_request_destroy(request));
    for (size_t i = 0; i < COUNT - 1; i++) CHECK(sums[i] == size * data[i]);
    CHECK(waitpid(child, NULL, 0) == child && pinned_bytes() == pinned && !munmap(sums, BYTES));
    map(data);
}

/* It needs OUTRIGGER_TRANSPORT=verbs, and two ranks. */
void test_rdma(void) {
    CHECK(outrigger_has_rdma());
    int32_t *data = map(NULL);
    CHECK((copied_in_sum(data, COUNT, 1) >= BYTES) != outrigger_comm_is_offloaded(world));
    size_t pinned = pinned_bytes();
    if (outrigger_comm_is_offloaded(world)) offload_ordinary_memory(data, pinned);
    for (int32_t round = 2; round < 4; round++) {
        OK(outrigger_mem_register(data, BYTES));
        CHECK(copied_in_sum(data + 1, COUNT - 1, round) < BYTES / 100);
        /* A daemon's keys end with its call. */
        CHECK(pinned_bytes() == pinned + (outrigger_comm_is_offloaded(world) ? 0 : BYTES));
        if (round == 2) try_collectives(data, 1500, 2);
        OK(outrigger_mem_deregister(data));
        CHECK(pinned_bytes() == pinned);
        /* New pages at the old address, which a cache would get wrong. */
        map(data);
    }

    /* The NIC refuses pages that cannot be written, and so they are copied. */
    int32_t *sums = map(NULL);
    data[COUNT - 1] = 1;
    CHECK(!mprotect(data, BYTES, PROT_READ));
    OK(outrigger_mem_register(data, BYTES));
    OK(outrigger_run(world, &ARGS(SUM_OF_INT32, .src = data + COUNT - 500, .src_count = 500, .dst = sums,
                                  .dst_count = 500)));
    CHECK(sums[499] == size);
    OK(outrigger_mem_deregister(data));
}
