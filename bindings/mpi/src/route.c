#include "route.h"

#include <stdio.h>
#include <string.h>

#include "settings.h"

#define K(kibibytes) ((size_t)(kibibytes) << 10)
#define M(mebibytes) ((size_t)(mebibytes) << 20)

/* Sizes from `least` to `most`. A call of unknown size is inside only a range that has them all. */
struct range {
    size_t least, most;
};

#define FROM(least) \
    { least, UNKNOWN_SIZE - 1 }
#define ALL \
    { 0, UNKNOWN_SIZE }
#define NONE \
    { UNKNOWN_SIZE, 0 }

enum library { OPEN_MPI_COLUMN, MPICH_5_COLUMN, INTEL_COLUMN, COLUMNS, UNMEASURED };

/* Where Outrigger is the faster on one host, as benches/peers/preload.py measures it with
 * OUTRIGGER_MPI_THRESHOLD=0.
 *
 * A small call has little to gain. A large allgather or alltoall is copied twice through shared
 * memory, and by those libraries once. A non-blocking call has to wake the progress thread. */
static const struct range BLOCKING_RANGES[COLLECTIVES][COLUMNS] = {
    [OUTRIGGER_BARRIER] = {NONE, NONE, NONE},
    [OUTRIGGER_ALLREDUCE] = {FROM(512), FROM(K(16)), FROM(512)},
    [OUTRIGGER_REDUCE] = {FROM(K(64)), FROM(K(128)), FROM(M(4))},
    [OUTRIGGER_REDUCE_SCATTER] = {FROM(K(16)), ALL, FROM(K(16))},
    [OUTRIGGER_REDUCE_SCATTERV] = {FROM(K(16)), ALL, FROM(K(32))},
    [OUTRIGGER_BROADCAST] = {{K(4), M(4)}, NONE, NONE},
    [OUTRIGGER_ALLGATHER] = {{K(16), K(64)}, {0, K(64)}, NONE},
    [OUTRIGGER_ALLGATHERV] = {{K(16), K(64)}, FROM(128), NONE},
    [OUTRIGGER_ALLTOALL] = {{K(16), K(64)}, {0, K(128)}, {128, K(4)}},
    [OUTRIGGER_ALLTOALLV] = {NONE, ALL, NONE},
    [OUTRIGGER_GATHER] = {FROM(K(16)), ALL, NONE},
    [OUTRIGGER_GATHERV] = {NONE, ALL, NONE},
    [OUTRIGGER_SCATTER] = {FROM(K(16)), ALL, FROM(K(256))},
    [OUTRIGGER_SCATTERV] = {NONE, ALL, NONE},
};

static const struct range BACKGROUND_RANGES[COLLECTIVES][COLUMNS] = {
    [OUTRIGGER_BARRIER] = {NONE, NONE, NONE},
    [OUTRIGGER_ALLREDUCE] = {FROM(K(256)), FROM(M(1)), FROM(M(2))},
    [OUTRIGGER_REDUCE] = {FROM(K(128)), FROM(K(256)), FROM(M(1))},
    [OUTRIGGER_REDUCE_SCATTER] = {FROM(K(256)), FROM(K(256)), FROM(M(2))},
    [OUTRIGGER_REDUCE_SCATTERV] = {FROM(K(256)), FROM(M(2)), FROM(M(2))},
    [OUTRIGGER_BROADCAST] = {FROM(M(1)), FROM(M(1)), FROM(M(16))},
    [OUTRIGGER_ALLGATHER] = {NONE, NONE, NONE},
    [OUTRIGGER_ALLGATHERV] = {NONE, NONE, NONE},
    [OUTRIGGER_ALLTOALL] = {NONE, NONE, NONE},
    [OUTRIGGER_ALLTOALLV] = {NONE, NONE, NONE},
    [OUTRIGGER_GATHER] = {FROM(M(4)), FROM(M(4)), NONE},
    [OUTRIGGER_GATHERV] = {NONE, NONE, NONE},
    [OUTRIGGER_SCATTER] = {FROM(M(4)), FROM(M(4)), NONE},
    [OUTRIGGER_SCATTERV] = {NONE, NONE, NONE},
};

/* Between hosts the network's time dwarfs those costs, and large calls are what lanes are for. */
static const struct range BETWEEN_HOSTS = {K(64), UNKNOWN_SIZE};

bool job_is_offloaded;
size_t least_size_taken[COLLECTIVES][FORMS];

/* The sizes that this job takes on its hosts, and on its daemons. */
static struct range on_hosts[COLLECTIVES][FORMS], on_daemons[COLLECTIVES][FORMS];

static enum library this_library(void) {
    /* One build serves several libraries, whose longest strings may differ. */
    static char version[MPI_MAX_LIBRARY_VERSION_STRING + K(8)];
    int length, major = 0;
    PMPI_Get_library_version(version, &length);
    if (strstr(version, "Open MPI")) return OPEN_MPI_COLUMN;
    if (strstr(version, "Intel")) return INTEL_COLUMN;
    bool is_mpich_5 = sscanf(version, "MPICH Version: %d", &major) == 1 && major >= 5;
    return is_mpich_5 ? MPICH_5_COLUMN : UNMEASURED;
}

/* Any other library is of the MPICH family, and gets the sizes that suit both measured members. */
static struct range measured_range(const struct range *row, enum library library) {
    if (library != UNMEASURED) return row[library];
    struct range one = row[MPICH_5_COLUMN], other = row[INTEL_COLUMN];
    return (struct range){one.least > other.least ? one.least : other.least,
                          one.most < other.most ? one.most : other.most};
}

/* The variables override the range that is usual for a call. */
static struct range chosen_range(const struct call *call, struct range usual) {
    if (settings.is_reproducible && call_reduces(call)) return (struct range)ALL;
    return settings.has_threshold ? (struct range){settings.threshold, UNKNOWN_SIZE} : usual;
}

void route_start(bool is_offloaded, bool is_on_one_host) {
    job_is_offloaded = is_offloaded;
    enum library library = this_library();
    struct range offloaded = {settings.offload_threshold, UNKNOWN_SIZE};
    for (outrigger_collective_t collective = 1; collective < COLLECTIVES; collective++) {
        for (enum form form = 0; form < FORMS; form++) {
            struct call call = {.collective = collective};
            struct range measured = measured_range(
                (form == BLOCKING ? BLOCKING_RANGES : BACKGROUND_RANGES)[collective], library);
            struct range hosts = chosen_range(&call, is_on_one_host ? measured : BETWEEN_HOSTS);
            struct range daemons =
                is_offloaded ? chosen_range(&call, offloaded) : (struct range)NONE;
            on_hosts[collective][form] = hosts;
            on_daemons[collective][form] = daemons;
            /* A report has to count the calls that are passed on, too. */
            if (!settings.reports)
                least_size_taken[collective][form] =
                    hosts.least < daemons.least ? hosts.least : daemons.least;
        }
    }
}

enum route route_by_size(const struct call *call, size_t size) {
    if (size == 0 && call->collective != OUTRIGGER_BARRIER) return FOR_SIZE;
    /* This is Outrigger's own rule: an uneven call is offloaded whatever its size. */
    bool is_offloaded =
        job_is_offloaded && (size >= settings.offload_threshold || call_is_uneven(call));
    struct range range = (is_offloaded ? on_daemons : on_hosts)[call->collective][call->form];
    if (range.least <= size && size <= range.most) return is_offloaded ? OFFLOADED : ON_HOST;
    return size == UNKNOWN_SIZE ? FOR_UNKNOWN_SIZE : FOR_SIZE;
}
