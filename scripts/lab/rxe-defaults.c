/* The ranks of the cases in rxe-defaults.sh. Each runs
 *     defaults CASE
 * and keeps step with the script by empty files, which start_program removes with the last job's.
 */
#define _DEFAULT_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <outrigger.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rxe-check.h"

#define ARGS(...) OUTRIGGER_STRUCT(outrigger_args_t, __VA_ARGS__)
#define REDUCE(type, operator, ...) \
    ARGS(.collective = OUTRIGGER_ALLREDUCE, .dtype = type, .op = operator, __VA_ARGS__)
#define IN_PLACE(data, count) .flags = OUTRIGGER_IN_PLACE, .dst = (data), .dst_count = (count)

/* Several segments of every type. */
enum { COUNT = 40000, EARLY = 1, LATE = 1000 };

static void reach(const char *step) {
    char name[64];
    snprintf(name, sizeof name, "rank%d.%s", rank, step);
    CHECK(close(creat(name, 0644)) == 0);
}

static void await_file(const char *prefix, const char *step) {
    char name[64];
    snprintf(name, sizeof name, "%s.%s", prefix, step);
    for (int tries = 0; access(name, F_OK) != 0; usleep(50000)) CHECK(++tries < 4000);
}

static void await(const char *step) {
    await_file("ranks", step);
}

static void fill(int32_t *data, int32_t value) {
    for (size_t i = 0; i < COUNT; i++) data[i] = value;
}

static bool holds(const int32_t *data, int32_t value) {
    return data[0] == value && !memcmp(data, data + 1, (COUNT - 1) * sizeof *data);
}

static void sum_ones(int32_t *data) {
    fill(data, 1);
    OK(outrigger_run(world, &REDUCE(OUTRIGGER_INT32, OUTRIGGER_SUM, IN_PLACE(data, COUNT))));
    CHECK(holds(data, size));
}

/* Two ranks, whose sums overflow. */
static void averages(void) {
    enum { F16_40000 = 0x78e2, F16_48000 = 0x79dc, F16_56000 = 0x7ad6 };
    static uint16_t halves[COUNT];
    static uint8_t bytes[COUNT];
    for (size_t count = 1; count <= COUNT; count += COUNT - 1) {
        for (size_t i = 0; i < count; i++) halves[i] = rank ? F16_56000 : F16_40000;
        memset(bytes, rank ? 200 : 100, count);
        OK(outrigger_run(world, &REDUCE(OUTRIGGER_FLOAT16, OUTRIGGER_AVG, IN_PLACE(halves, count))));
        OK(outrigger_run(world, &REDUCE(OUTRIGGER_UINT8, OUTRIGGER_AVG, IN_PLACE(bytes, count))));
        for (size_t i = 0; i < count; i++) CHECK(halves[i] == F16_48000 && bytes[i] == 150);
    }
}

/* Rank 0's daemon is stopped, and goes on only when rank 0 has used its buffers for something else.
 * If rank 1 `looks_late`, its own daemon may have ended the call by then. */
static void lose_daemon(int32_t *input, bool looks_late) {
    int32_t *output = input + COUNT;
    outrigger_request_t *request;
    sum_ones(input);
    fill(input, EARLY);
    reach("ready");
    await("go");
    outrigger_args_t args = REDUCE(OUTRIGGER_INT32, OUTRIGGER_SUM, .src = input, .src_count = COUNT,
                                   .dst = output, .dst_count = COUNT);
    OK(outrigger_request_init(world, &args, &request));
    OK(outrigger_request_post(request));
    if (rank == 1 && looks_late) {
        CHECK(outrigger_request_wait_for(request, 200) == OUTRIGGER_IN_PROGRESS);
        await("resumed");
    }
    outrigger_status_t status = outrigger_request_wait(request);
    if (rank == 1 && looks_late) {
        CHECK(status != OUTRIGGER_OK || holds(output, size * EARLY));
    } else {
        CHECK(status == OUTRIGGER_ERR_TIMEOUT);
        CHECK(strstr(outrigger_last_error(), "the daemon of rank 0 at 10.77.0.1:13337"));
        CHECK(!strstr(outrigger_last_error(), "may still write"));
        fill(input, LATE);
        fill(output, LATE);
        reach("failed");
        await("resumed");
        CHECK(holds(output, LATE));
    }
    OK(outrigger_request_destroy(request));
}

static void stopped_daemon(void) {
    static int32_t ordinary[2 * COUNT];
    lose_daemon(ordinary, false);
}

static void stale_input(void) {
    void *pool;
    OK(outrigger_mem_alloc(2 * COUNT * sizeof(int32_t), &pool));
    lose_daemon(pool, true);
}

/* The root only sends, so its call succeeds while the cable is cut. */
static void last_call(void) {
    static int32_t data[COUNT];
    sum_ones(data);
    reach("ready");
    await("go");
    data[0] = rank == 0 ? LATE : 0;
    OK(outrigger_run(world, &ARGS(.collective = OUTRIGGER_BROADCAST, .dtype = OUTRIGGER_INT32,
                                  IN_PLACE(data, 1))));
    CHECK(data[0] == LATE);
    reach("done");
}

/* The same, but rank 1 is killed, and its QP will never acknowledge rank 0's last frame. */
static void closing(void) {
    last_call();
    alarm(20);
    outrigger_status_t status = outrigger_comm_destroy(world);
    CHECK(status == OUTRIGGER_OK || status == OUTRIGGER_ERR_PEER_LOST);
    world = NULL;
}

/* Of four ranks, 0 and 2 have no link yet. */
static void new_link(void) {
    int32_t value = rank == 0 ? LATE : 0;
    reach("ready");
    await("go");
    if (rank == 0)
        OK(outrigger_run(world, &ARGS(.collective = OUTRIGGER_SEND, .dtype = OUTRIGGER_INT32,
                                      .root = 2, .src = &value, .src_count = 1)));
    if (rank == 2)
        OK(outrigger_run(world, &ARGS(.collective = OUTRIGGER_RECEIVE, .dtype = OUTRIGGER_INT32,
                                      .root = 0, .dst = &value, .dst_count = 1)));
    CHECK(rank % 2 || value == LATE);
    OK(outrigger_run(world, &ARGS(.collective = OUTRIGGER_BARRIER)));
}

/* The kernel says that it is older than 5.12. */
static void old_kernel(void) {
    void *pool;
    int32_t *own = malloc(COUNT * sizeof *own);
    OK(outrigger_mem_alloc(COUNT * sizeof *own, &pool));
    OK(outrigger_mem_register(own, COUNT * sizeof *own));
    sum_ones(own);
    sum_ones(pool);

    /* Providers hide their queues by this function, which does nothing without ibv_fork_init. */
    int (*hide)(void *, size_t) = dlsym(dlopen("libibverbs.so.1", RTLD_NOW), "ibv_dontfork_range");
    void *queue = mmap(NULL, 1, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(hide && hide(queue, 1) == 0);

    int status;
    pid_t child = fork();
    if (child == 0) {
        CHECK(msync(queue, 1, MS_ASYNC) != 0);
        CHECK(holds(own, size) && holds(pool, size));
        _exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    sum_ones(own);
    sum_ones(pool);

    /* A fork that runs no handlers must not share the pool, even once the NIC has let go of it. */
    OK(outrigger_comm_destroy(world));
    world = NULL;
    child = (pid_t)syscall(SYS_fork);
    if (child == 0) _exit(msync((void *)((uintptr_t)pool & -4096), 1, MS_ASYNC) == 0);
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static long pinned_kib(void) {
    char line[256];
    long kib = -1;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status)) sscanf(line, "VmPin: %ld", &kib);
    CHECK(fclose(status) == 0 && kib >= 0);
    return kib;
}

/* Each round has new pages at the same addresses, and an input that cannot be written. In the second,
 * the process forks while the call is in flight. */
static void new_pages(void) {
    enum { BYTES = 2 << 20, LARGE = BYTES / sizeof(int32_t), FRESH = MAP_PRIVATE | MAP_ANONYMOUS };
    int32_t *input = mmap(NULL, 2 * BYTES, PROT_NONE, FRESH, -1, 0), *output = input + LARGE;
    outrigger_args_t args = REDUCE(OUTRIGGER_INT32, OUTRIGGER_MAX, .src = input, .src_count = LARGE,
                                   .dst = output, .dst_count = LARGE);
    long before = pinned_kib();
    for (int32_t round = 1; round <= 2; round++) {
        outrigger_request_t *request;
        CHECK(mmap(input, 2 * BYTES, PROT_READ | PROT_WRITE, FRESH | MAP_FIXED, -1, 0) == input);
        for (size_t i = 0; i < LARGE; i++) input[i] = (int)i % size == rank ? round : 0;
        CHECK(mprotect(input, BYTES, PROT_READ) == 0);
        OK(outrigger_request_init(world, &args, &request));
        OK(outrigger_request_post(request));
        pid_t child = round == 2 ? fork() : -1;
        if (child == 0) _exit(pause());
        OK(outrigger_request_wait(request));
        CHECK(output[0] == round && !memcmp(output, output + 1, BYTES - sizeof *output));
        CHECK(pinned_kib() < before + BYTES / 1024);
        CHECK(round == 1 || (child > 0 && kill(child, SIGKILL) == 0 && waitpid(child, NULL, 0) == child));
        OK(outrigger_request_destroy(request));
    }
}

/* A buffer that is large enough to be pinned between hosts, and other data on each side of it. */
enum { PINNED_BYTES = 2 << 20, NEIGHBOUR_BYTES = 100, BLOCK_BYTES = PINNED_BYTES + 2 * NEIGHBOUR_BYTES };
enum { BEFORE = 7, PARENT = 8, CHILD = 9 };
struct block {
    uint8_t *buffer;
    size_t margin;
    bool is_shared;
    pid_t child;
};

static bool all_are(const uint8_t *bytes, size_t count, int value) {
    return !count || (bytes[0] == value && !memcmp(bytes, bytes + 1, count - 1));
}

static void set_neighbours(struct block *it, int value) {
    memset(it->buffer - it->margin, value, it->margin);
    memset(it->buffer + PINNED_BYTES, value, it->margin);
}

static bool block_holds(struct block *it, int value, int neighbours) {
    return all_are(it->buffer, PINNED_BYTES, value) && all_are(it->buffer - it->margin, it->margin, neighbours) &&
           all_are(it->buffer + PINNED_BYTES, it->margin, neighbours);
}

/* The child stops twice: for its parent to write beside the buffer, and for the call to end. */
static void *fork_child(void *block) {
    struct block *it = block;
    if ((it->child = fork()) != 0) return NULL;
    raise(SIGSTOP);
    CHECK(block_holds(it, 1, it->is_shared ? PARENT : BEFORE));
    free(malloc(1000));
    /* It writes across each end of the buffer, and leaves the pages between as they were. */
    size_t margin = it->margin;
    uint8_t *ends[] = {it->buffer - margin, it->buffer + PINNED_BYTES - margin};
    for (int end = 0; end < 2 && !it->is_shared; end++) memset(ends[end], CHILD, 2 * margin);
    raise(SIGSTOP);
    if (it->is_shared) _exit(!block_holds(it, size, PARENT));
    CHECK(all_are(ends[0], 2 * margin, CHILD) && all_are(ends[1], 2 * margin, CHILD));
    CHECK(all_are(it->buffer + margin, PINNED_BYTES - 2 * margin, 1));
    _exit(0);
}

/* Returns once the child has stopped or ended, with its status. */
static int await_child(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, WUNTRACED) == child);
    return status;
}

/* Rank 0 forks while its buffer is pinned, and only then does rank 1 make the call. */
static void fork_during_call(const char *step, struct block it, bool on_thread) {
    outrigger_request_t *request;
    pthread_t thread;
    memset(it.buffer, 1, PINNED_BYTES);
    set_neighbours(&it, BEFORE);
    long before = pinned_kib();
    if (rank == 1) await_file("rank0", step);
    OK(outrigger_request_init(world, &REDUCE(OUTRIGGER_UINT8, OUTRIGGER_SUM, IN_PLACE(it.buffer, PINNED_BYTES)), &request));
    OK(outrigger_request_post(request));
    if (rank == 0) {
        for (int tries = 0; pinned_kib() < before + PINNED_BYTES / 1024 - 8; tries++)
            CHECK(tries < 400 && outrigger_request_wait_for(request, 50) == OUTRIGGER_IN_PROGRESS);
        if (on_thread)
            CHECK(!pthread_create(&thread, NULL, fork_child, &it) && !pthread_join(thread, NULL));
        else
            fork_child(&it);
        CHECK(WIFSTOPPED(await_child(it.child)));
        set_neighbours(&it, PARENT);
        CHECK(kill(it.child, SIGCONT) == 0 && WIFSTOPPED(await_child(it.child)));
        reach(step);
    }
    OK(outrigger_request_wait(request));
    OK(outrigger_request_destroy(request));
    CHECK(block_holds(&it, size, rank == 0 ? PARENT : BEFORE));
    CHECK(rank == 1 || (kill(it.child, SIGCONT) == 0 && await_child(it.child) == 0));
}

static uint8_t *map_block(int flags) {
    uint8_t *block = mmap(NULL, BLOCK_BYTES, PROT_READ | PROT_WRITE, MAP_ANONYMOUS | flags, -1, 0);
    CHECK(block != MAP_FAILED);
    return block;
}

static void forks(void) {
    static int32_t first[COUNT];
    uint8_t stack[BLOCK_BYTES], *heap = malloc(BLOCK_BYTES);
    size_t margin = NEIGHBOUR_BYTES;
    sum_ones(first);
    fork_during_call("heap", (struct block){heap + margin, margin}, true);
    fork_during_call("stack", (struct block){stack + margin, margin}, false);
    fork_during_call("shared", (struct block){map_block(MAP_SHARED) + margin, margin, true}, false);
    fork_during_call("huge", (struct block){map_block(MAP_PRIVATE | (rank ? 0 : MAP_HUGETLB))}, false);
}

int main(int argc, char **argv) {
#define CASE(name) {#name, name}
    static const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {CASE(averages),  CASE(stopped_daemon), CASE(stale_input),
                 CASE(last_call), CASE(new_link),       CASE(old_kernel),
                 CASE(new_pages), CASE(forks),          CASE(closing)};
    CHECK(argc == 2);
    size_t index = 0;
    while (strcmp(cases[index].name, argv[1])) CHECK(++index < sizeof cases / sizeof *cases);
    /* A progress thread would act on a failure before the rank looks. */
    bool looks_late = cases[index].run == stale_input || cases[index].run == closing;
    uint32_t flags = looks_late ? OUTRIGGER_NO_PROGRESS_THREAD : 0;
    OK(outrigger_comm_init_from_env(&OUTRIGGER_STRUCT(outrigger_options_t, .flags = flags), &world));
    rank = outrigger_comm_rank(world);
    size = outrigger_comm_size(world);
    CHECK(outrigger_comm_is_offloaded(world) == (getenv("XCCL_TEAM_DPU_ENABLE") != NULL));
    cases[index].run();
    OK(outrigger_comm_destroy(world));
    return 0;
}
