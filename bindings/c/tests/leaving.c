/* A rank that leaves, or forks, does its peers no harm. */
#define _DEFAULT_SOURCE
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

enum { COUNT = 1 << 18 };

static void destroy_in_flight(const outrigger_options_t *options) {
    static int32_t data[COUNT];
    for (size_t i = 0; i < COUNT; i++) data[i] = 1;
    outrigger_comm_t *comm = twin(options);
    outrigger_request_t *request;
    OK(outrigger_request_init(comm, &SUM_IN_PLACE(data, COUNT), &request));
    if (rank == 0) OK(outrigger_request_post(request));
    barrier(world);
    if (rank != 0) {
        OK(outrigger_request_post(request));
        OK(outrigger_request_wait(request));
    }
    OK(outrigger_comm_destroy(comm));
    OK(outrigger_request_test(request));
    CHECK(data[0] == size && data[COUNT - 1] == size);
    REFUSED("was destroyed", outrigger_request_post(request));
    OK(outrigger_request_destroy(request));
}

void test_destroy(void) {
    destroy_in_flight(NULL);
    destroy_in_flight(&OPTIONS(.flags = OUTRIGGER_NO_PROGRESS_THREAD));
}

static int gather_alone(const void *own, void *all, size_t bytes, void *context) {
    (void)context;
    memcpy(all, own, bytes);
    return 0;
}

void test_fork(void) {
    void *memory;
    OK(outrigger_mem_alloc(COUNT * sizeof(int32_t), &memory));
    int32_t *data = memory;
    for (size_t i = 0; i < COUNT; i++) data[i] = 1;
    OK(outrigger_run(world, &SUM_IN_PLACE(data, COUNT)));

    int ends[2], status;
    char byte = 0;
    CHECK(pipe(ends) == 0);
    pid_t child = fork();
    if (child == 0) {
        close(ends[1]);
        CHECK(read(ends[0], &byte, 1) == 1 && data[0] == size && data[COUNT - 1] == size);
        memset(data, 0, COUNT * sizeof *data);
        REFUSED("forked child", outrigger_run(world, &SUM_IN_PLACE(data, COUNT)));
        OK(outrigger_comm_destroy(world));
        const char *const on_the_host[] = {"XCCL_TEAM_DPU_ENABLE=0", NULL};
        outrigger_options_t options = OPTIONS(.settings = on_the_host);
        OK(outrigger_comm_init(0, 1, gather_alone, NULL, &options, &world));
        OK(outrigger_run(world, &SUM_IN_PLACE(data, COUNT)));
        OK(outrigger_comm_destroy(world));
        OK(outrigger_mem_free(memory));
        _exit(0);
    }
    OK(outrigger_run(world, &SUM_IN_PLACE(data, COUNT)));
    CHECK(write(ends[1], &byte, 1) == 1 && waitpid(child, &status, 0) == child && status == 0);
    CHECK(data[0] == size * size && data[COUNT - 1] == size * size);
    close(ends[0]);
    close(ends[1]);
    count_ranks(world);
    OK(outrigger_mem_free(memory));
}
