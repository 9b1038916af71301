/* A request's life, and who drives it. */
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/stat.h>

#include "check.h"

enum { COUNT = 100000, CROWD = 5000 };

static void fill(int32_t *data, int32_t value) {
    for (size_t i = 0; i < COUNT; i++) data[i] = value;
}

static void expect(const int32_t *data, int32_t value) {
    for (size_t i = 0; i < COUNT; i++) CHECK(data[i] == value);
}

/* Rank 0 posts thousands before the others post any. */
static void crowd(outrigger_comm_t *comm) {
    static outrigger_request_t *requests[CROWD];
    static int32_t sums[CROWD];
    if (rank != 0) barrier(world);
    for (int i = 0; i < CROWD; i++) {
        sums[i] = i;
        OK(outrigger_request_init(comm, &SUM_IN_PLACE(&sums[i], 1), &requests[i]));
        OK(outrigger_request_post(requests[i]));
    }
    if (rank == 0) barrier(world);
    for (int i = 0; i < CROWD; i++) {
        OK(outrigger_request_wait(requests[i]));
        CHECK(sums[i] == i * size);
        OK(outrigger_request_destroy(requests[i]));
    }
}

static void release_the_others(void *calls) {
    if (++*(int *)calls == 3) barrier(world);
}

/* The others join the call only after rank 0 has been polled a few times. */
static void polling(outrigger_comm_t *comm) {
    int32_t sum = 1;
    int calls = rank == 0 ? 0 : 3;
    if (rank != 0) barrier(world);
    OK(outrigger_run_polling(comm, &SUM_IN_PLACE(&sum, 1), 100, release_the_others, &calls));
    CHECK(sum == size && calls >= 3);
}

static void count_notification(void *count) {
    ++*(atomic_int *)count;
}

/* Rank 0's call outlasts its limit, and the others' end within theirs. */
static void limited(outrigger_comm_t *comm) {
    int32_t sum = 1;
    outrigger_request_t *request;
    if (rank != 0) {
        barrier(world);
        OK(outrigger_run_for(comm, &SUM_IN_PLACE(&sum, 1), 60000000, &request));
        CHECK(!request);
    } else {
        atomic_int replaced = 0, ended = 0;
        CHECK(outrigger_run_for(comm, &SUM_IN_PLACE(&sum, 1), 50, &request) == OUTRIGGER_IN_PROGRESS);
        OK(outrigger_request_notify(request, count_notification, &replaced));
        OK(outrigger_request_notify(request, count_notification, &ended));
        CHECK(replaced == 1 && ended == 0);
        barrier(world);
        for (int waits = 0; ended == 0; waits++) CHECK(poll(NULL, 0, 1) == 0 && waits < 60000);
        OK(outrigger_request_test(request));
        OK(outrigger_request_notify(request, count_notification, &ended));
        CHECK(replaced == 1 && ended == 2);
        REFUSED("notify is null", outrigger_request_notify(request, NULL, NULL));
        OK(outrigger_request_destroy(request));
    }
    CHECK(sum == size);
    REFUSED("request is null", outrigger_run_for(comm, &SUM_IN_PLACE(&sum, 1), 0, NULL));
}

/* Each rank has a receive that nothing meets. */
static void draining(outrigger_comm_t *comm) {
    int32_t value;
    outrigger_request_t *request;
    outrigger_args_t receive = ARGS(.collective = OUTRIGGER_RECEIVE, .dtype = OUTRIGGER_INT32,
                                    .root = (rank + 1) % size, .dst = &value, .dst_count = 1);
    CHECK(outrigger_run_for(comm, &receive, 0, &request) == OUTRIGGER_IN_PROGRESS);
    OK(outrigger_request_set_timed(request, false));
    REFUSED("must be positive", outrigger_comm_set_timeout(comm, 0));
    OK(outrigger_comm_set_timeout(comm, 1));
    CHECK(outrigger_request_wait_for(request, 100) == OUTRIGGER_IN_PROGRESS);
    OK(outrigger_comm_set_timeout(comm, 600000));
    if (rank == 0) CHECK(outrigger_comm_drain(comm, 10) == OUTRIGGER_IN_PROGRESS);
    barrier(world);
    OK(outrigger_comm_drain(comm, -1));
    CHECK(outrigger_request_test(request) < 0);
    OK(outrigger_request_destroy(request));
    CHECK(*outrigger_comm_host(comm, size - 1) && !*outrigger_comm_host(comm, size));
}

void test_requests(void) {
    static int32_t data[COUNT];
    outrigger_comm_t *comm = twin(NULL);
    outrigger_request_t *request;
    OK(outrigger_request_init(comm, &SUM_IN_PLACE(data, COUNT), &request));
    REFUSED("not been posted", outrigger_request_test(request));

    /* Rank 0's call cannot end before the others post, and theirs end while it is away. */
    fill(data, 1);
    if (rank != 0) barrier(world);
    OK(outrigger_request_post(request));
    REFUSED("posted already", outrigger_request_post(request));
    if (rank == 0) {
        CHECK(outrigger_request_test(request) == OUTRIGGER_IN_PROGRESS);
        CHECK(outrigger_request_wait_for(request, 5) == OUTRIGGER_IN_PROGRESS);
        CHECK(outrigger_request_wait_for_us(request, 50) == OUTRIGGER_IN_PROGRESS);
        REFUSED("is running", outrigger_request_destroy(request));
        barrier(world);
    } else {
        OK(outrigger_request_wait(request));
    }
    barrier(world);
    OK(outrigger_request_wait(request));
    OK(outrigger_request_test(request));
    expect(data, size);

    for (int round = 2; round < 6; round++) {
        fill(data, round);
        OK(outrigger_request_post(request));
        outrigger_status_t status;
        while ((status = outrigger_request_test(request)) == OUTRIGGER_IN_PROGRESS) poll(NULL, 0, 1);
        OK(status);
        expect(data, round * size);
    }
    OK(outrigger_request_destroy(request));
    crowd(comm);
    polling(comm);
    limited(comm);
    draining(comm);
    OK(outrigger_comm_destroy(comm));
}

/* Sleeps until the communicator has news or its time has come. Returns whether it had to. */
static bool progress_and_sleep(outrigger_comm_t *comm, outrigger_request_t *request, int most_ms) {
    int timeout_ms;
    OK(outrigger_comm_progress(comm, &timeout_ms));
    if (outrigger_request_test(request) != OUTRIGGER_IN_PROGRESS) return false;
    if (timeout_ms < 0 || timeout_ms > most_ms) timeout_ms = most_ms;
    struct pollfd descriptor = {.fd = outrigger_comm_fd(comm), .events = POLLIN};
    return poll(&descriptor, 1, timeout_ms) == 0 && timeout_ms == most_ms;
}

static void run_in_own_loop(outrigger_comm_t *comm) {
    static int32_t data[COUNT];
    outrigger_request_t *request;
    OK(outrigger_request_init(comm, &SUM_IN_PLACE(data, COUNT), &request));
    fill(data, 2);
    if (rank != 0) barrier(world);
    OK(outrigger_request_post(request));
    if (rank == 0) {
        /* While the others hold back, the descriptor falls quiet. */
        for (int turns = 0; !progress_and_sleep(comm, request, 20); turns++) CHECK(turns < 1000);
        barrier(world);
    }
    while (outrigger_request_test(request) == OUTRIGGER_IN_PROGRESS)
        CHECK(!progress_and_sleep(comm, request, 60000));
    OK(outrigger_request_test(request));
    expect(data, 2 * size);
    OK(outrigger_request_destroy(request));
}

static int count_threads(void) {
    struct stat tasks;
    CHECK(stat("/proc/self/task", &tasks) == 0);
    return (int)tasks.st_nlink - 2;
}

void test_own_loop(void) {
    outrigger_comm_t *comm = twin(&OPTIONS(.flags = OUTRIGGER_NO_PROGRESS_THREAD));
    run_in_own_loop(comm);
    OK(outrigger_comm_destroy(comm));
}

void test_no_threads(void) {
    /* Those of `world`, of which some may still be ending. */
    int before = count_threads();
    outrigger_comm_t *comm = twin(&OPTIONS(.flags = OUTRIGGER_NO_THREADS));
    run_in_own_loop(comm);
    for (int tries = 0; count_threads() > before; tries++) CHECK(tries < 1000 && !poll(NULL, 0, 10));
    OK(outrigger_comm_destroy(comm));
}

/* Each thread passes its own tag round the ring, in memory that it keeps allocating. */
static void *pass_round(void *tag) {
    CHECK(!*outrigger_last_error());
    for (int32_t round = 0; round < 20; round++) {
        void *memory;
        OK(outrigger_mem_alloc(2 * sizeof round, &memory));
        int32_t *pair = memory;
        pair[0] = round + *(int32_t *)tag;
        outrigger_args_t args = ARGS(.collective = OUTRIGGER_SEND, .dtype = OUTRIGGER_INT32,
                                     .root = (rank + 1) % size, .tag = *(int32_t *)tag, .src = pair,
                                     .src_count = 1, .dst = pair + 1, .dst_count = 1);
        outrigger_request_t *send;
        OK(outrigger_request_init(world, &args, &send));
        OK(outrigger_request_post(send));
        args.collective = OUTRIGGER_RECEIVE;
        args.root = (rank + size - 1) % size;
        OK(outrigger_run(world, &args));
        OK(outrigger_request_wait(send));
        OK(outrigger_request_destroy(send));
        CHECK(pair[1] == pair[0]);
        OK(outrigger_mem_free(memory));
    }
    REFUSED("request is null", outrigger_request_post(NULL));
    return NULL;
}

void test_threads(void) {
    int32_t tags[] = {100, 200, 300};
    pthread_t threads[LENGTH(tags)];
    REFUSED("comm is null", outrigger_comm_status(NULL));
    for (size_t i = 0; i < LENGTH(tags); i++) CHECK(!pthread_create(&threads[i], NULL, pass_round, &tags[i]));
    for (size_t i = 0; i < LENGTH(tags); i++) CHECK(!pthread_join(threads[i], NULL));
    CHECK(strstr(outrigger_last_error(), "comm is null"));
}
