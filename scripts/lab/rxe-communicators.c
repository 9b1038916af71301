/* Many communicators on the same verbs links. Each of two or more ranks runs
 *     communicators COMMUNICATORS SPLITS RECEIVES
 */
#define _POSIX_C_SOURCE 200809L
#include <dirent.h>
#include <outrigger.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "rxe-check.h"

#define ARGS(...) OUTRIGGER_STRUCT(outrigger_args_t, .dtype = OUTRIGGER_INT32, __VA_ARGS__)
#define SUM(data, count)                                                                       \
    ARGS(.collective = OUTRIGGER_ALLREDUCE, .op = OUTRIGGER_SUM, .flags = OUTRIGGER_IN_PLACE, \
         .dst = (data), .dst_count = (count))

/* More 16 KiB segments than a link has credits, and more than the guests move before an abort is heard of. */
enum { STALLED_COUNT = 100 << 10, ABORTED_COUNT = 4 << 20, SMALL_COUNT = 5000 };

/* What a communicator must not add to. */
struct resources {
    int descriptors, threads;
    /* The numbers of the guest's QPs, and so of its daemon's too. */
    char qps[1024];
};

static int entries(const char *path) {
    DIR *directory = opendir(path);
    CHECK(directory);
    int count = 0;
    while (readdir(directory)) count++;
    closedir(directory);
    return count;
}

static struct resources resources(void) {
    struct resources now = {entries("/proc/self/fd"), entries("/proc/self/task"), ""};
    char line[512];
    FILE *listing = popen("exec rdma resource show qp", "r");
    CHECK(listing);
    for (int number, used = 0; fgets(line, sizeof line, listing);) {
        if (strstr(line, "type RC") && sscanf(line, "link %*s lqpn %d", &number) == 1) {
            CHECK(used < 1000);
            used += sprintf(now.qps + used, " %d,", number);
        }
    }
    CHECK(pclose(listing) == 0 && now.qps[0]);
    return now;
}

static bool has_qp(const struct resources *held, const char *qp) {
    const char *found = strstr(held->qps, qp);
    while (found && found[strlen(qp)] != ',') found = strstr(found + 1, qp);
    return found;
}

/* What set-up or an earlier job left behind may have gone since. */
static void check_none_added(const struct resources *before) {
    struct resources now = resources();
    CHECK(now.descriptors <= before->descriptors && now.threads <= before->threads);
    for (char *qp = strtok(now.qps, ","); qp; qp = strtok(NULL, ",")) CHECK(has_qp(before, qp));
}

static outrigger_comm_t *split(void) {
    outrigger_comm_t *comm;
    OK(outrigger_comm_split(world, 0, rank, &comm));
    CHECK(outrigger_comm_is_offloaded(comm) == (getenv("XCCL_TEAM_DPU_ENABLE") != NULL));
    return comm;
}

static void fill(int32_t *data, int count, int salt) {
    for (int i = 0; i < count; i++) data[i] = salt + i + rank;
}

static void check_sums(const int32_t *data, int count, int salt) {
    for (int i = 0; i < count; i++) CHECK(data[i] == size * (salt + i) + size * (size - 1) / 2);
}

static void sum(outrigger_comm_t *comm, int count, int salt) {
    static int32_t data[SMALL_COUNT];
    fill(data, count, salt);
    OK(outrigger_run(comm, &SUM(data, count)));
    check_sums(data, count, salt);
}

static outrigger_request_t *post(outrigger_comm_t *comm, const outrigger_args_t *args) {
    outrigger_request_t *request;
    OK(outrigger_request_init(comm, args, &request));
    OK(outrigger_request_post(request));
    return request;
}

static void finish(outrigger_request_t *request) {
    OK(outrigger_request_wait(request));
    OK(outrigger_request_destroy(request));
}

/* The ranks start their calls in opposite orders. */
static void use_many(int count, const struct resources *before) {
    outrigger_comm_t **comms = calloc(count, sizeof *comms);
    outrigger_request_t **requests = calloc(count, sizeof *requests);
    int32_t *data = calloc(count, sizeof *data);
    for (int i = 0; i < count; i++) comms[i] = split();
    for (int turn = 0; turn < count; turn++) {
        int i = rank % 2 ? count - 1 - turn : turn;
        fill(&data[i], 1, i);
        requests[i] = post(comms[i], &SUM(&data[i], 1));
    }
    for (int i = 0; i < count; i++) {
        finish(requests[i]);
        check_sums(&data[i], 1, i);
    }
    check_none_added(before);
    for (int i = 0; i < count; i++) OK(outrigger_comm_destroy(comms[i]));
    free(comms), free(requests), free(data);
}

static void split_and_destroy(int times) {
    for (int i = 0; i < times; i++) {
        outrigger_comm_t *comm = split();
        sum(comm, 2, i);
        OK(outrigger_comm_destroy(comm));
    }
}

static void stall_one_and_abort_another(int32_t *late, int32_t *doomed) {
    outrigger_comm_t *stalled = split(), *aborted = split();
    fill(late, STALLED_COUNT, 7);
    outrigger_request_t *waiting = rank ? post(stalled, &SUM(late, STALLED_COUNT)) : NULL;

    for (int i = 0; i < ABORTED_COUNT; i += 1024) doomed[i] = 1;
    outrigger_request_t *cut = post(aborted, &SUM(doomed, ABORTED_COUNT));
    /* The first sum to land in any rank's buffer shows that the transfer is under way. */
    for (int32_t landed = 0; !landed;) {
        for (int i = 0; i < ABORTED_COUNT; i += 1024) landed |= ((volatile int32_t *)doomed)[i] != 1;
        OK(outrigger_run(world, &SUM(&landed, 1)));
    }
    if (rank == 1) OK(outrigger_comm_abort(aborted, "on purpose"));
    sum(world, SMALL_COUNT, 1);
    CHECK(outrigger_request_wait(cut) == OUTRIGGER_ERR_ABORTED);
    OK(outrigger_request_destroy(cut));

    /* The memory is back: a call accepts it, and nothing else writes it. */
    for (int i = 0; i < ABORTED_COUNT; i += 1024) doomed[i] = -1;
    fill(doomed, SMALL_COUNT, 2);
    OK(outrigger_run(world, &SUM(doomed, SMALL_COUNT)));
    check_sums(doomed, SMALL_COUNT, 2);

    if (waiting) CHECK(outrigger_request_test(waiting) == OUTRIGGER_IN_PROGRESS);
    sum(world, 1, 3);
    finish(waiting ? waiting : post(stalled, &SUM(late, STALLED_COUNT)));
    check_sums(late, STALLED_COUNT, 7);
    for (int i = 0; i < ABORTED_COUNT; i += 1024) CHECK(i < SMALL_COUNT || doomed[i] == -1);
    OK(outrigger_comm_destroy(stalled));
    OK(outrigger_comm_destroy(aborted));
}

static void receive_before_sending(int count) {
    int to = (rank + 1) % size, from = (rank + size - 1) % size;
    outrigger_request_t **requests = calloc(2 * count, sizeof *requests);
    int32_t *in = calloc(count, sizeof *in), *out = calloc(count, sizeof *out);
    fill(out, count, 1);
    for (int i = 0; i < count; i++)
        requests[i] = post(world, &ARGS(.collective = OUTRIGGER_RECEIVE, .root = from, .tag = i,
                                        .dst = &in[i], .dst_count = 1));
    sum(world, 1, 0);
    for (int i = 0; i < count; i++)
        requests[count + i] = post(world, &ARGS(.collective = OUTRIGGER_SEND, .root = to, .tag = i,
                                                .src = &out[i], .src_count = 1));
    for (int i = 0; i < 2 * count; i++) finish(requests[i]);
    for (int i = 0; i < count; i++) CHECK(in[i] == 1 + i + from);
    free(requests), free(in), free(out);
}

int main(int argc, char **argv) {
    CHECK(argc == 4);
    OK(outrigger_comm_init_from_env(NULL, &world));
    rank = outrigger_comm_rank(world);
    size = outrigger_comm_size(world);
    /* Pool memory has descriptors of its own. */
    int32_t *late, *doomed;
    OK(outrigger_mem_alloc(STALLED_COUNT * sizeof *late, (void **)&late));
    OK(outrigger_mem_alloc(ABORTED_COUNT * sizeof *doomed, (void **)&doomed));
    /* After this every link is open. */
    split_and_destroy(1);
    struct resources before = resources();

    use_many(atoi(argv[1]), &before);
    puts("many communicators"), fflush(stdout);
    split_and_destroy(atoi(argv[2]));
    puts("split and destroy"), fflush(stdout);
    stall_one_and_abort_another(late, doomed);
    puts("stall and abort"), fflush(stdout);
    receive_before_sending(atoi(argv[3]));
    puts("receives before sends"), fflush(stdout);

    check_none_added(&before);
    sum(world, 1, 0);
    OK(outrigger_comm_destroy(world));
    OK(outrigger_mem_free(late));
    OK(outrigger_mem_free(doomed));
    return 0;
}
