/* Tends the first two cores of its affinity mask.
 *
 *   cores hold      keeps both from idling, at the lowest priority, until its parent ends
 *   cores distance  prints the nanoseconds that a cache line takes from one to the other */

#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

enum { BATCHES = 10, TRIPS = 1000 };
static _Alignas(128) atomic_int ball;
static cpu_set_t allowed;

static void pin(int nth) {
    cpu_set_t own;
    CPU_ZERO(&own);
    for (int core = 0, seen = 0; seen <= nth; core++)
        if (CPU_ISSET(core, &allowed) && seen++ == nth) CPU_SET(core, &own);
    sched_setaffinity(0, sizeof own, &own);
}

static void *hold(void *is_second) {
    pin(is_second != NULL);
    sched_setscheduler(0, SCHED_IDLE, &(struct sched_param){0});
    for (;;) {}
    return NULL;
}

/* Where the kernel groups by session, a thread's own priority counts only inside its group. */
static void give_way_to_other_sessions(void) {
    FILE *group = setsid() < 0 ? NULL : fopen("/proc/self/autogroup", "w");
    if (group) fputs("19", group), fclose(group);
}

static void hit(int awaited) {
    while (ball != awaited) {}
    atomic_store_explicit(&ball, awaited + 1, memory_order_release);
}

static void *answer(void *unused) {
    pin(1);
    for (int trip = 0; trip < BATCHES * TRIPS; trip++) hit(2 * trip + 1);
    return unused;
}

/* The quickest batch, since any may be interrupted. */
static double distance(void) {
    double least = 1e18;
    pin(0);
    for (int batch = 0; batch < BATCHES; batch++) {
        struct timespec start, end;
        clock_gettime(CLOCK_MONOTONIC, &start);
        for (int trip = 0; trip < TRIPS; trip++) hit(2 * (batch * TRIPS + trip));
        clock_gettime(CLOCK_MONOTONIC, &end);
        double taken = (end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec);
        if (taken < least) least = taken;
    }
    return least / (2 * TRIPS);
}

int main(int argc, char **argv) {
    pthread_t other;
    if (argc != 2 || sched_getaffinity(0, sizeof allowed, &allowed) || CPU_COUNT(&allowed) < 2) {
        fputs("usage: cores hold|distance, with two cores or more\n", stderr);
        return 2;
    }
    if (!strcmp(argv[1], "hold")) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        give_way_to_other_sessions();
        if (pthread_create(&other, NULL, hold, &other) == 0) hold(NULL);
        return 1;
    }
    if (pthread_create(&other, NULL, answer, NULL)) return 1;
    printf("%.0f\n", distance());
    return pthread_join(other, NULL);
}
