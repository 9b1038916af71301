/* Every call against values that each rank works out alone. */
#include <stdio.h>

#include "check.h"

enum { MAX_RANKS = 8, ROOM = 1 << 18, UNTOUCHED = 0x5a };
enum { SRC_BLOCKS = 1, DST_BLOCKS = 2, UNEVEN = 4, REDUCES = 8, TO_ROOT = 16, FROM_ROOT = 32 };

static const struct {
    uint32_t collective, traits;
} collectives[] = {
    {OUTRIGGER_ALLREDUCE, REDUCES},
    {OUTRIGGER_REDUCE, REDUCES | TO_ROOT},
    {OUTRIGGER_BROADCAST, FROM_ROOT},
    {OUTRIGGER_ALLGATHER, DST_BLOCKS},
    {OUTRIGGER_ALLGATHERV, DST_BLOCKS | UNEVEN},
    {OUTRIGGER_REDUCE_SCATTER, SRC_BLOCKS | REDUCES},
    {OUTRIGGER_REDUCE_SCATTERV, SRC_BLOCKS | REDUCES | UNEVEN},
    {OUTRIGGER_ALLTOALL, SRC_BLOCKS | DST_BLOCKS},
    {OUTRIGGER_ALLTOALLV, SRC_BLOCKS | DST_BLOCKS | UNEVEN},
    {OUTRIGGER_GATHER, DST_BLOCKS | TO_ROOT},
    {OUTRIGGER_GATHERV, DST_BLOCKS | TO_ROOT | UNEVEN},
    {OUTRIGGER_SCATTER, SRC_BLOCKS | FROM_ROOT},
    {OUTRIGGER_SCATTERV, SRC_BLOCKS | FROM_ROOT | UNEVEN},
};

struct trial {
    uint32_t collective, traits;
    size_t count;
    bool in_place, has_gaps;
};

struct layout {
    int blocks;
    size_t counts[MAX_RANKS], offsets[MAX_RANKS], total;
};

static int32_t value(int from, int to, size_t index) {
    return (int32_t)index * 64 + from * 8 + to;
}

/* The length of the block that `from` has for `to`. Some uneven ones are empty. */
static size_t length(const struct trial *trial, int from, int to) {
    if (!(trial->traits & UNEVEN)) return trial->count;
    int turn = (trial->traits & DST_BLOCKS ? from : 0) + (trial->traits & SRC_BLOCKS ? to : 0);
    return trial->count * ((turn + 2) % 3);
}

/* With gaps, the blocks also lie in reverse order. */
static struct layout lay_out(const struct trial *trial, bool has_blocks, bool is_src) {
    struct layout layout = {.blocks = has_blocks ? size : 1};
    bool has_gaps = has_blocks && trial->has_gaps;
    for (int place = 0; place < layout.blocks; place++) {
        int block = has_gaps ? size - 1 - place : place, peer = has_blocks ? block : rank;
        layout.counts[block] = is_src ? length(trial, rank, peer) : length(trial, peer, rank);
        layout.offsets[block] = layout.total + has_gaps;
        layout.total = layout.offsets[block] + layout.counts[block];
    }
    return layout;
}

static int32_t result(uint32_t traits, int root, int block, size_t index) {
    int to = traits & SRC_BLOCKS ? rank : 0;
    if (!(traits & REDUCES)) return value(traits & DST_BLOCKS ? block : root, to, index);
    int32_t sum = 0;
    for (int from = 0; from < size; from++) sum += value(from, to, index);
    return sum;
}

/* `memory` holds both buffers, and nothing in it may change but the result. */
static void try(const struct trial *trial, int32_t *memory, bool as_request) {
    static int32_t expected[ROOM];
    uint32_t traits = trial->traits;
    int root = size - 1;
    bool has_src = rank == root || !(traits & FROM_ROOT), has_dst = rank == root || !(traits & TO_ROOT);
    struct layout in = lay_out(trial, has_src && traits & SRC_BLOCKS, true);
    struct layout out = lay_out(trial, has_dst && traits & DST_BLOCKS, false);
    if (trial->in_place && in.blocks != out.blocks) {
        struct layout *whole = in.blocks > 1 ? &in : &out, *own = in.blocks > 1 ? &out : &in;
        own->offsets[0] = whole->offsets[rank];
        own->total = whole->total;
    }
    size_t dst_at = 1, src_at = trial->in_place ? dst_at : dst_at + out.total;
    size_t bytes = (src_at + in.total + 1) * sizeof *memory;
    CHECK(bytes <= sizeof expected);
    memset(memory, UNTOUCHED, bytes);
    for (int block = 0; block < in.blocks; block++)
        for (size_t i = 0; i < in.counts[block]; i++)
            memory[src_at + in.offsets[block] + i] = value(rank, block, i);
    memcpy(expected, memory, bytes);
    for (int block = 0; has_dst && block < out.blocks; block++)
        for (size_t i = 0; i < out.counts[block]; i++)
            expected[dst_at + out.offsets[block] + i] = result(traits, root, block, i);

    /* What a rank does not use is null, with its count left in. */
    outrigger_args_t args = ARGS(
        .collective = trial->collective, .dtype = OUTRIGGER_INT32, .root = root,
        .op = traits & REDUCES ? OUTRIGGER_SUM : 0, .flags = trial->in_place ? OUTRIGGER_IN_PLACE : 0,
        .src = has_src && !trial->in_place ? memory + src_at : NULL, .src_count = in.total,
        .dst = has_dst || trial->in_place ? memory + dst_at : NULL, .dst_count = out.total,
        .src_counts = in.blocks > 1 ? in.counts : NULL, .dst_counts = out.blocks > 1 ? out.counts : NULL,
        .src_offsets = trial->has_gaps ? in.offsets : NULL,
        .dst_offsets = trial->has_gaps ? out.offsets : NULL);
    if (as_request) {
        outrigger_request_t *request;
        OK(outrigger_request_init(world, &args, &request));
        memset(&in, 0xff, sizeof in);
        memset(&out, 0xff, sizeof out);
        OK(outrigger_request_post(request));
        OK(outrigger_request_wait(request));
        OK(outrigger_request_destroy(request));
    } else {
        OK(outrigger_run(world, &args));
    }
    CHECK(!memcmp(memory, expected, bytes));
}

void try_collectives(int32_t *memory, size_t count, int variant) {
    CHECK(size > 1 && size <= MAX_RANKS);
    for (size_t i = 0; i < LENGTH(collectives); i++) {
        struct trial trial = {collectives[i].collective, collectives[i].traits, count, false, false};
        trial.in_place = variant & 1 || trial.collective == OUTRIGGER_BROADCAST;
        trial.has_gaps = variant & 2 && trial.traits & UNEVEN;
        snprintf(trying, sizeof trying, "collective %u of %zu, variant %d", trial.collective, count,
                 variant);
        /* Ranks need not agree on how they make a call. */
        try(&trial, memory, (rank + variant) % 2);
    }
}

void test_collectives(void) {
    static int32_t ordinary[ROOM], registered[ROOM];
    void *pool;
    OK(outrigger_mem_alloc(sizeof ordinary, &pool));
    OK(outrigger_mem_register(registered, sizeof registered));
    int32_t *kinds[] = {ordinary, pool, registered};
    const size_t counts[] = {0, 3, 20001};
    for (int kind = 0; kind < 3; kind++)
        for (size_t count = 0; count < LENGTH(counts); count++)
            for (int variant = 0; variant < 4; variant++)
                try_collectives(kinds[(kind + rank * (variant / 2)) % 3], counts[count], variant);
    OK(outrigger_mem_deregister(registered));
    OK(outrigger_mem_free(pool));
}

/* Reduces one element at an odd address. Returns it with the bytes after it, which must stay zero. */
static uint64_t reduce_bits(uint32_t dtype, uint32_t op, uint64_t own, size_t bytes) {
    _Alignas(8) unsigned char src[9], dst[9] = {0};
    memset(src, UNTOUCHED, sizeof src);
    memcpy(src + 1, &own, bytes);
    OK(outrigger_run(world, &ARGS(.collective = OUTRIGGER_ALLREDUCE, .dtype = dtype, .op = op,
                                  .src = src + 1, .src_count = 1, .dst = dst + 1, .dst_count = 1)));
    memcpy(&own, dst + 1, sizeof own);
    return own;
}

/* Each name in the header means what it says. */
void test_arithmetic(void) {
    CHECK(size == 3);
    const uint32_t is_signed[] = {OUTRIGGER_INT8, OUTRIGGER_INT16, OUTRIGGER_INT32, OUTRIGGER_INT64};
    const uint32_t is_not[] = {OUTRIGGER_UINT8, OUTRIGGER_UINT16, OUTRIGGER_UINT32, OUTRIGGER_UINT64};
    for (int log = 0; log < 4; log++) {
        uint64_t ones = UINT64_MAX >> (64 - (8 << log)), own = rank ? ones : 1;
        CHECK(reduce_bits(is_signed[log], OUTRIGGER_MIN, own, 1 << log) == ones);
        CHECK(reduce_bits(is_not[log], OUTRIGGER_MAX, own, 1 << log) == ones);
    }
    CHECK(reduce_bits(OUTRIGGER_FLOAT16, OUTRIGGER_SUM, 0x3c00, 2) == 0x4200);
    CHECK(reduce_bits(OUTRIGGER_BFLOAT16, OUTRIGGER_SUM, 0x3f80, 2) == 0x4040);
    CHECK(reduce_bits(OUTRIGGER_FLOAT32, OUTRIGGER_SUM, 0x3f800000, 4) == 0x40400000);
    CHECK(reduce_bits(OUTRIGGER_FLOAT64, OUTRIGGER_SUM, 0x3ffULL << 52, 8) == 0x4008ULL << 48);

    static const struct {
        uint32_t op;
        uint64_t inputs[3], output;
    } cases[] = {
        {OUTRIGGER_SUM, {7, 14, 22}, 43},  {OUTRIGGER_PROD, {7, 14, 22}, 2156},
        {OUTRIGGER_MIN, {7, 14, 22}, 7},   {OUTRIGGER_MAX, {7, 14, 22}, 22},
        {OUTRIGGER_AVG, {7, 15, 22}, 14},  {OUTRIGGER_BAND, {7, 14, 22}, 6},
        {OUTRIGGER_BOR, {7, 14, 28}, 31},  {OUTRIGGER_BXOR, {7, 14, 28}, 21},
        {OUTRIGGER_LAND, {2, 4, 8}, 1},    {OUTRIGGER_LAND, {2, 0, 0}, 0},
        {OUTRIGGER_LOR, {2, 4, 0}, 1},     {OUTRIGGER_LXOR, {2, 4, 0}, 0},
        {OUTRIGGER_LXOR, {2, 0, 0}, 1},
    };
    for (size_t i = 0; i < LENGTH(cases); i++)
        CHECK(reduce_bits(OUTRIGGER_INT32, cases[i].op, cases[i].inputs[rank], 4) == cases[i].output);
}

/* Round a ring, with two tags that are received in the other order. */
void test_transfers(void) {
    enum { COUNT = 50000 };
    static int32_t sent[2][COUNT], received[COUNT];
    const uint64_t tags[] = {7, 7 + (1ULL << 40)};
    int next = (rank + 1) % size, previous = (rank + size - 1) % size;
    outrigger_request_t *sends[2];
    for (int which = 0; which < 2; which++) {
        for (size_t i = 0; i < COUNT; i++) sent[which][i] = value(rank, which, i);
        outrigger_args_t send = ARGS(.collective = OUTRIGGER_SEND, .dtype = OUTRIGGER_INT32, .root = next,
                                     .tag = tags[which], .src = sent[which], .src_count = COUNT);
        OK(outrigger_request_init(world, &send, &sends[which]));
        OK(outrigger_request_post(sends[which]));
    }
    for (int which = 1; which >= 0; which--) {
        OK(outrigger_run(world, &ARGS(.collective = OUTRIGGER_RECEIVE, .dtype = OUTRIGGER_INT32,
                                      .root = previous, .tag = tags[which], .dst = received,
                                      .dst_count = COUNT)));
        for (size_t i = 0; i < COUNT; i++) CHECK(received[i] == value(previous, which, i));
        OK(outrigger_request_wait(sends[which]));
        OK(outrigger_request_destroy(sends[which]));
    }
}
