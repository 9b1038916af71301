/* What peer_perf.c needs of a library, from none: two processes that spin on shared memory, or with
 * -DOVER_TCP on one socket. They check nothing, never sleep and survive no failure, so their times
 * show about how far any library could go on this machine. */

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LINE = 64, CELLS = 8, CELL_BYTES = 2048, SLOT_BYTES = 64 << 10, SOCKET_BYTES = 256 << 10 };
enum { RING_SLOTS = 32, RING_SLOT_BYTES = 16 << 10, AHEAD_BYTES = 2048 };
/* Not a power of two, or a buffer and its twin would compete for the same places in a cache. */
static const size_t POOL_BYTES = ((size_t)16 << 30) + (555 << 12);

/* A small payload shares the line that announces it. */
struct cell {
    _Alignas(2 * LINE) atomic_long number;
    char payload[CELL_BYTES];
};

/* What one process writes, but for `slot`, which the two take turns with. */
static struct side {
    struct cell cells[CELLS];
    _Alignas(2 * LINE) atomic_long filled;
    _Alignas(2 * LINE) atomic_long emptied;
    _Alignas(4096) char slot[SLOT_BYTES + LINE], ring[RING_SLOTS][RING_SLOT_BYTES];
} *sides, *ours, *theirs;

static char *pools;
static size_t pool_used;
static long sent, received, filled, emptied;
static int connection, held_slot;

static void *share(size_t bytes) {
    int flags = MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE;
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (memory == MAP_FAILED) abort();
    madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

static void join(int *rank, int *ranks) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), ends[2] = {-1, socket(AF_INET, SOCK_STREAM, 0)};
    if (bind(listener, (void *)&address, length) || listen(listener, 1) ||
        getsockname(listener, (void *)&address, &length) || connect(ends[1], (void *)&address, length))
        abort();
    ends[0] = accept(listener, NULL, NULL);
    sides = share(2 * sizeof *sides);
    pools = share(2 * POOL_BYTES);
    pid_t child = fork();
    if (child < 0 || (child == 0 && prctl(PR_SET_PDEATHSIG, SIGKILL))) abort();
    *rank = held_slot = child == 0, *ranks = 2;
    ours = sides + *rank, theirs = sides + !*rank, connection = ends[*rank];
    setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    setsockopt(connection, IPPROTO_TCP, TCP_CONGESTION, "reno", 4);
}

static int leave(void) {
    int status = 0;
    wait(&status);
    return status != 0;
}

/* Both allocate alike, so a buffer's twin lies at the same offset in the other pool. */
static void *pool_allocate(size_t bytes) {
    pool_used += (bytes + 4095) / 4096 * 4096;
    return pool_used > POOL_BYTES ? NULL : pools + (rank + 1) * POOL_BYTES - pool_used;
}

static void pool_free(void *memory) { (void)memory; }

static void add(float *sum, const float *a, const float *b, size_t bytes) {
#pragma GCC ivdep
    for (size_t at = 0; at < bytes / sizeof(float); at++) sum[at] = a[at] + b[at];
}

/* AMD's Zen 3 has a slow memcpy if the target lies just further into its page than the source. */
static void copy(char *to, const char *from, size_t bytes) {
    size_t at = 0;
    if (((uintptr_t)to - (uintptr_t)from - 1) % 4096 < 31)
        for (; at + LINE <= bytes; at += LINE) {
            memcpy(to + at, from + at, LINE);
            __asm__(""); /* Or the compiler makes one memcpy of the loop. */
        }
    memcpy(to + at, from + at, bytes - at);
}

/* Copies to lines that the other core has, asking for them ahead. */
static void push(char *to, const char *from, size_t bytes) {
    size_t at = 0;
    for (; at + LINE <= bytes; at += LINE) {
        __builtin_prefetch(to + least(at + AHEAD_BYTES, bytes - LINE), 1);
        memcpy(to + at, from + at, LINE);
    }
    memcpy(to + at, from + at, bytes - at);
}

static void post(const void *payload, size_t bytes) {
    struct cell *cell = &ours->cells[++sent % CELLS];
    if (bytes) memcpy(cell->payload, payload, bytes);
    atomic_store_explicit(&cell->number, sent, memory_order_release);
}

static void *take(void) {
    struct cell *cell = &theirs->cells[++received % CELLS];
    while (atomic_load_explicit(&cell->number, memory_order_acquire) != received) {}
    for (int at = 0; at < 2; at++) __builtin_prefetch((char *)&ours->cells[(sent + 1) % CELLS] + at * LINE, 1);
    return cell->payload;
}

#ifdef OVER_TCP
enum { STEP_BYTES = SOCKET_BYTES };

/* Sends `bytes`, and returns where as many from the other process lie. */
static void *swap(const void *payload, size_t bytes) {
    static _Alignas(LINE) char room[SOCKET_BYTES];
    for (size_t out = 0, in = 0; out < bytes || in < bytes;) {
        ssize_t moved = out < bytes ? send(connection, payload + out, bytes - out, MSG_DONTWAIT) : 0;
        out += moved > 0 ? moved : 0;
        moved = in < bytes ? recv(connection, room + in, bytes - in, MSG_DONTWAIT) : 0;
        in += moved > 0 ? moved : 0;
    }
    return room;
}

static void barrier(void) { swap("", 1); }
#else
enum { STEP_BYTES = SLOT_BYTES };

static void barrier(void) { post(NULL, 0), take(); }

/* Gives the other process the slot that this one holds, and returns its own. Each so fills the slot
 * that it has just read, which is in its cache. */
static void *swap_slots(size_t skip) {
    post(&skip, sizeof skip);
    memcpy(&skip, take(), sizeof skip);
    return sides[held_slot ^= 1].slot + skip;
}

static void *swap(const void *payload, size_t bytes) {
    if (bytes <= CELL_BYTES) return post(payload, bytes), take();
    size_t skip = (uintptr_t)payload % LINE;
    copy(sides[held_slot].slot + skip, payload, bytes);
    return swap_slots(skip);
}

/* Each reduces one half and stores it to both, in the other's pool or in the slot that it came in. */
static void allreduce_by_halves(float *data, size_t count) {
    size_t half = count / 2, step = pooled ? half : SLOT_BYTES / sizeof(float);
    float *twin = (float *)((char *)data + (rank ? -POOL_BYTES : POOL_BYTES));
    for (size_t at = 0; at < half; at += step) {
        size_t length = least(step, half - at), bytes = length * sizeof(float);
        float *own = data + rank * half + at, *other = data + !rank * half + at;
        float *peer = pooled ? (barrier(), twin + rank * half) : swap(other, bytes);
#pragma GCC ivdep
        for (size_t index = 0; index < length; index++) own[index] = peer[index] += own[index];
        if (pooled) barrier();
        else copy((char *)other, swap_slots((uintptr_t)peer % LINE), bytes);
    }
}
#endif

static void keep_largest(double *values, int count) {
    double *others = swap(values, count * sizeof *values);
    for (int at = 0; at < count; at++) values[at] = others[at] > values[at] ? others[at] : values[at];
}

static void broadcast(char *data, size_t bytes) {
    if (bytes <= CELL_BYTES) return rank ? (void)memcpy(data, take(), bytes) : post(data, bytes);
    for (size_t at = 0; at < bytes; at += RING_SLOT_BYTES) {
        size_t length = least(RING_SLOT_BYTES, bytes - at);
        if (rank == 0) {
            while (filled - theirs->emptied >= RING_SLOTS) {}
            push(ours->ring[filled % RING_SLOTS], data + at, length);
            atomic_store_explicit(&ours->filled, ++filled, memory_order_release);
        } else {
            while (theirs->filled == emptied) {}
            copy(data + at, theirs->ring[emptied % RING_SLOTS], length);
            atomic_store_explicit(&ours->emptied, ++emptied, memory_order_release);
        }
    }
}

static void call(struct trial *t) {
    size_t block = t->block * sizeof(float);
    char *input = (char *)t->input, *output = (char *)t->output;
    if (t->collective == BROADCAST) return broadcast(input, block);
#ifndef OVER_TCP
    if (t->collective == ALLREDUCE && block > 4 * CELL_BYTES && t->count % 2 == 0)
        return allreduce_by_halves(t->input, t->count);
#endif
    size_t stride = t->input_count > t->block ? block : 0;
    for (size_t at = 0; at < block; at += STEP_BYTES) {
        size_t length = least(STEP_BYTES, block - at);
        void *own = input + rank * stride + at, *other = swap(input + !rank * stride + at, length);
        if (t->output_count == t->block) {
            add((float *)(output + at), own, other, length);
        } else {
            copy(output + !rank * block + at, other, length);
            copy(output + rank * block + at, own, length);
        }
    }
}
