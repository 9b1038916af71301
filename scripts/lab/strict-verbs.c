/* Preloaded, this stands in for libibverbs with devices that are as strict as verbs allows. A thread
 * plays the NICs, which connect the QPs of one process.
 *
 * - QPs run in a random order and with random delays, and read their sources as late as they may.
 * - A write is acknowledged at once, but lands only with a later send or read on its QP, or much later.
 * - A send is acknowledged before its receive completes, which may be after its QP has stopped.
 *   Destroying a QP discards its completions.
 * - A QP that was reset never connects again, every packet needs a GRH, and queues have no spare entry.
 * - Where verbs leaves the outcome undefined, the process aborts.
 *
 * The devices are ib0 on InfiniBand, and rxe0 and rxe1 on RoCE, named as the link tests expect.
 * STRICT_SYSFS is a folder with DEVICE/ports/1 for each. STRICT_NO_SRQ takes away shared receive
 * queues. Tests cause faults through strict_inject. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>
#undef ibv_query_port

enum { NICS = 3, VECTORS = 4, MOST_INLINE = 96, MOST_OBJECTS = 8192, MILLISECOND = 1000 };
/* In microseconds. */
enum { SEND_DELAY = 200, RECEIVE_DELAY = 300, FLUSH_DELAY = 5 * MILLISECOND, WRITE_DELAY = 50 * MILLISECOND };

#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "strict verbs: not %s\n", #condition), abort()))
#define NEW(type) ((type *)calloc(1, sizeof(type)))
#define LOCKED __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&mutex)
#define FAIL(number) (errno = (number), NULL)
#define EACH(table, it) \
    for (int index = 0; index < table.end; index++) \
        for (__typeof__(*table.all) it = table.all[index]; it; it = NULL)
#define TABLE(type) struct { type *all[MOST_OBJECTS]; int end; }
#define ENTER(table, object) do { \
        int slot = 0; \
        while (table.all[slot]) REQUIRE(++slot < MOST_OBJECTS); \
        table.all[slot] = object, table.end += slot == table.end; \
    } while (0)
#define LEAVE(table, object) EACH(table, other) if (other == object) table.all[index] = NULL

/* An entry of any queue. */
struct item {
    struct item *next;
    struct ibv_send_wr request;
    struct ibv_sge pieces[2];
    struct ibv_wc completion;
    struct ibv_async_event event;
    /* The send queue entries that a completion frees, or the bytes of a write. */
    uint32_t count;
    int64_t due;
    char bytes[];
};
struct queue { struct item *first, *last; uint32_t length; };

struct nic {
    struct ibv_device device;
    bool is_down, is_cut, has_no_gid, holds_receives;
    int lid, gid_index, refused_registrations, refused_connections, refused_qps, vectors, service_level;
};
struct context { struct ibv_context verbs; struct nic *nic; struct queue events; bool has_failed; };
struct channel { struct ibv_comp_channel verbs; struct queue events; };
struct cq { struct ibv_cq verbs; struct queue entries; bool is_armed; };
struct srq { struct ibv_srq verbs; struct queue receives; uint32_t depth; };
struct mr { struct ibv_mr verbs; unsigned access; };
struct qp {
    struct ibv_qp verbs;
    struct ibv_qp_cap cap;
    struct ibv_qp_attr path;
    struct queue sends, receives, unplaced, uncompleted;
    uint32_t used, unreported, sent, received;
    int64_t due, silent_since;
    bool was_reset, is_flushed;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t doorbell = PTHREAD_COND_INITIALIZER;
static struct nic nics[NICS] = {{.device.name = "ib0", .lid = 7}, {.device.name = "rxe0"}, {.device.name = "rxe1"}};
static TABLE(struct context) contexts;
static TABLE(struct qp) qps;
static TABLE(struct mr) mrs;
static unsigned seed = 1, next_key = 1;

static void unlock(int *unused) { pthread_mutex_unlock(&mutex); }
static struct context *context_of(struct ibv_context *verbs) { return (struct context *)verbs; }
static bool has_failed(struct ibv_context *verbs) { return context_of(verbs)->has_failed; }
static struct nic *nic_of(struct qp *qp) { return context_of(qp->verbs.context)->nic; }
static bool is_infiniband(struct nic *nic) { return nic == nics; }
static bool refuses(int *count) { return *count > 0 && (*count)--; }

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000 + time.tv_nsec / 1000;
}

static struct item *push(struct queue *queue, struct item *item) {
    item->next = NULL;
    *(queue->length++ ? &queue->last->next : &queue->first) = item;
    return queue->last = item;
}

static struct item *pop(struct queue *queue) {
    struct item *item = queue->first;
    if (item) queue->first = item->next, queue->length--;
    return item;
}

static void discard(struct queue *queue) {
    while (queue->first) free(pop(queue));
}

/* Events and completions. */

static void raise_event(struct ibv_context *verbs, struct ibv_async_event event) {
    push(&context_of(verbs)->events, NEW(struct item))->event = event;
    eventfd_write(verbs->async_fd, 1);
}

static void complete(struct qp *qp, struct item *item) {
    struct cq *cq = (struct cq *)qp->verbs.send_cq;
    REQUIRE(cq->entries.length < (uint32_t)cq->verbs.cqe);
    push(&cq->entries, item)->completion.qp_num = qp->verbs.qp_num;
    if (cq->is_armed) {
        push(&((struct channel *)cq->verbs.channel)->events, NEW(struct item))->event.element.cq = &cq->verbs;
        eventfd_write(cq->verbs.channel->fd, 1);
    }
    cq->is_armed = false;
}

static void stop(struct qp *qp) {
    if (qp->verbs.state != IBV_QPS_ERR) qp->due = now() + FLUSH_DELAY;
    qp->verbs.state = IBV_QPS_ERR;
}

static void finish_send(struct qp *qp, enum ibv_wc_status status) {
    struct item *item = pop(&qp->sends);
    qp->unreported++;
    if (status) stop(qp);
    if (!status && !(item->request.send_flags & IBV_SEND_SIGNALED)) return free(item);
    /* A failed completion has no valid opcode. */
    enum ibv_wc_opcode opcode = status ? IBV_WC_RECV : IBV_WC_SEND;
    item->completion = (struct ibv_wc){.wr_id = item->request.wr_id, .status = status, .opcode = opcode, .vendor_err = 0x81};
    item->count = qp->unreported, qp->unreported = 0;
    complete(qp, item);
}

/* The NICs. */

static bool may_reach(struct qp *qp, uint32_t key, uint64_t address, uint64_t length, unsigned access) {
    EACH(mrs, mr) {
        uint64_t offset = address - (uintptr_t)mr->verbs.addr;
        bool is_remote = access & (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE);
        if (key == (is_remote ? mr->verbs.rkey : mr->verbs.lkey))
            return mr->verbs.pd == qp->verbs.pd && (mr->access & access) == access &&
                   offset <= mr->verbs.length && length <= mr->verbs.length - offset;
    }
    return length == 0;
}

static void place_writes(struct qp *qp) {
    for (struct item *write; (write = pop(&qp->unplaced)); free(write))
        memcpy((void *)write->request.wr.rdma.remote_addr, write->bytes, write->count);
}

static bool is_on_the_wire(struct qp *qp) {
    struct nic *nic = nic_of(qp);
    struct ibv_ah_attr *path = &qp->path.ah_attr;
    return qp->verbs.state == IBV_QPS_RTS && !nic->is_down && !nic->is_cut && !has_failed(qp->verbs.context) &&
           path->grh.sgid_index == nic->gid_index && path->dlid == nic->lid &&
           (is_infiniband(nic) || !nic->has_no_gid && !memcmp(path->grh.dgid.raw + 12, (char[]){127, nic - nics, 0, 1}, 4));
}

static struct qp *peer_of(struct qp *qp) {
    EACH(qps, peer)
        if (peer->verbs.qp_num == qp->path.dest_qp_num && nic_of(peer) == nic_of(qp) && is_on_the_wire(qp) &&
            is_on_the_wire(peer) && peer->received == qp->sent && peer->path.path_mtu == qp->path.path_mtu)
            return peer;
    return NULL;
}

static void gather(char *to, struct item *send) {
    for (int index = 0; index < send->request.num_sge; index++)
        to = mempcpy(to, (void *)send->pieces[index].addr, send->pieces[index].length);
}

/* Returns the status of the request, or -1 if the peer has no receive for it yet. */
static int respond(struct qp *peer, struct item *send, uint32_t length) {
    struct ibv_send_wr *request = &send->request;
    bool is_write = request->opcode == IBV_WR_RDMA_WRITE;
    if (is_write || request->opcode == IBV_WR_RDMA_READ) {
        unsigned access = is_write ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_READ;
        if (length && !may_reach(peer, request->wr.rdma.rkey, request->wr.rdma.remote_addr, length, access)) {
            stop(peer);
            raise_event(peer->verbs.context, (struct ibv_async_event){{.qp = &peer->verbs}, IBV_EVENT_QP_ACCESS_ERR});
            return IBV_WC_REM_ACCESS_ERR;
        }
        if (is_write) {
            struct item *write = push(&peer->unplaced, malloc(sizeof *write + length));
            write->request = *request, write->count = length, write->due = now() + WRITE_DELAY;
            gather(write->bytes, send);
        } else {
            place_writes(peer);
            if (length) memcpy((void *)send->pieces[0].addr, (void *)request->wr.rdma.remote_addr, length);
        }
        return IBV_WC_SUCCESS;
    }
    struct item *receive = pop(peer->verbs.srq ? &((struct srq *)peer->verbs.srq)->receives : &peer->receives);
    if (!receive) return -1;
    struct ibv_sge *buffer = receive->pieces;
    REQUIRE(length <= buffer->length && may_reach(peer, buffer->lkey, buffer->addr, length, IBV_ACCESS_LOCAL_WRITE));
    place_writes(peer);
    gather((char *)buffer->addr, send);
    receive->completion.byte_len = length, receive->completion.imm_data = request->imm_data;
    receive->completion.wc_flags = request->opcode == IBV_WR_SEND_WITH_IMM ? IBV_WC_WITH_IMM : 0;
    receive->due = nic_of(peer)->holds_receives ? INT64_MAX : now() + rand_r(&seed) % RECEIVE_DELAY;
    push(&peer->uncompleted, receive);
    return IBV_WC_SUCCESS;
}

static void transmit(struct qp *qp) {
    struct item *send = qp->sends.first;
    unsigned access = send->request.opcode == IBV_WR_RDMA_READ ? IBV_ACCESS_LOCAL_WRITE : 0;
    uint32_t length = 0;
    for (struct ibv_sge *piece = send->pieces; piece < send->pieces + send->request.num_sge; piece++) {
        length += piece->length;
        if (!(send->request.send_flags & IBV_SEND_INLINE) && !may_reach(qp, piece->lkey, piece->addr, piece->length, access))
            return finish_send(qp, IBV_WC_LOC_PROT_ERR);
    }
    struct qp *peer = peer_of(qp);
    qp->silent_since = peer ? 0 : qp->silent_since ?: now();
    if (!peer && now() - qp->silent_since > (4LL << qp->path.timeout) * (qp->path.retry_cnt + 1))
        return finish_send(qp, IBV_WC_RETRY_EXC_ERR);
    int status = peer ? respond(peer, send, length) : -1;
    /* Most requests follow at once, so that one QP can get far ahead of another. */
    qp->due = now() + (status < 0 ? SEND_DELAY : rand_r(&seed) % 4 ? 0 : rand_r(&seed) % SEND_DELAY);
    if (status >= 0) qp->sent++, peer->received++, finish_send(qp, status);
}

static void flush(struct qp *qp) {
    while (qp->uncompleted.first) complete(qp, pop(&qp->uncompleted));
    while (qp->sends.first) finish_send(qp, IBV_WC_WR_FLUSH_ERR);
    while (qp->receives.first) {
        qp->receives.first->completion.status = IBV_WC_WR_FLUSH_ERR;
        complete(qp, pop(&qp->receives));
    }
    if (qp->verbs.srq && !qp->is_flushed)
        raise_event(qp->verbs.context, (struct ibv_async_event){{.qp = &qp->verbs}, IBV_EVENT_QP_LAST_WQE_REACHED});
    qp->is_flushed = true;
}

static void step(struct qp *qp) {
    if (has_failed(qp->verbs.context)) return;
    if (qp->unplaced.first && now() >= qp->unplaced.first->due) place_writes(qp);
    if (qp->verbs.state == IBV_QPS_ERR) {
        if (now() < qp->due) return;
        flush(qp);
    }
    while (qp->uncompleted.first && now() >= qp->uncompleted.first->due) complete(qp, pop(&qp->uncompleted));
    while (qp->verbs.state == IBV_QPS_RTS && qp->sends.first && now() >= qp->due) transmit(qp);
}

static bool has_work(struct qp *qp) {
    return qp->sends.first || qp->unplaced.first || qp->uncompleted.first || qp->verbs.state == IBV_QPS_ERR && !qp->is_flushed;
}

static void *run_nics(void *unused) {
    for (;; usleep(20)) {
        LOCKED;
        bool is_busy = false;
        EACH(qps, qp) step(qp);
        EACH(qps, qp) is_busy |= has_work(qp);
        if (!is_busy) pthread_cond_wait(&doorbell, &mutex);
    }
    return NULL;
}

static void start_nics(void) {
    pthread_t thread;
    seed = atoi(getenv("STRICT_SEED") ?: "1");
    REQUIRE(pthread_create(&thread, NULL, run_nics, NULL) == 0);
}

/* The data path. */

static int post_send(struct ibv_qp *verbs, struct ibv_send_wr *request, struct ibv_send_wr **bad) {
    LOCKED;
    struct qp *qp = (struct qp *)verbs;
    if (has_failed(verbs->context)) return EIO;
    REQUIRE(verbs->state == IBV_QPS_RTS || verbs->state == IBV_QPS_ERR);
    for (; request; request = request->next) {
        REQUIRE(qp->used++ < qp->cap.max_send_wr && request->num_sge <= 2);
        struct item *send = push(&qp->sends, calloc(1, sizeof *send + MOST_INLINE));
        send->request = *request;
        memcpy(send->pieces, request->sg_list, request->num_sge * sizeof *send->pieces);
        if (request->send_flags & IBV_SEND_INLINE) {
            uint32_t length = send->pieces[0].length + send->pieces[1].length;
            REQUIRE(length <= qp->cap.max_inline_data);
            gather(send->bytes, send);
            send->pieces[0] = (struct ibv_sge){(uintptr_t)send->bytes, length}, send->request.num_sge = 1;
        }
    }
    return pthread_cond_signal(&doorbell);
}

static int add_receive(struct queue *queue, uint32_t depth, struct ibv_recv_wr *request) {
    REQUIRE(queue->length < depth && !request->next && request->num_sge == 1);
    struct item *receive = push(queue, NEW(struct item));
    receive->pieces[0] = *request->sg_list;
    receive->completion = (struct ibv_wc){.wr_id = request->wr_id, .opcode = IBV_WC_RECV};
    return pthread_cond_signal(&doorbell);
}

static int post_recv(struct ibv_qp *verbs, struct ibv_recv_wr *request, struct ibv_recv_wr **bad) {
    LOCKED;
    struct qp *qp = (struct qp *)verbs;
    REQUIRE(verbs->state != IBV_QPS_RESET);
    return has_failed(verbs->context) ? EIO : add_receive(&qp->receives, qp->cap.max_recv_wr, request);
}

static int post_srq_recv(struct ibv_srq *verbs, struct ibv_recv_wr *request, struct ibv_recv_wr **bad) {
    LOCKED;
    struct srq *srq = (struct srq *)verbs;
    return has_failed(verbs->context) ? EIO : add_receive(&srq->receives, srq->depth, request);
}

static int poll_cq(struct ibv_cq *verbs, int most, struct ibv_wc *completions) {
    LOCKED;
    int count = 0;
    /* A real NIC does not wait for a core. */
    EACH(qps, qp) if (qp->verbs.context == verbs->context && has_work(qp)) step(qp);
    for (struct item *item; count < most && (item = pop(&((struct cq *)verbs)->entries)); free(item)) {
        completions[count++] = item->completion;
        EACH(qps, qp) if (qp->verbs.qp_num == item->completion.qp_num) qp->used -= item->count;
    }
    return count;
}

static int req_notify_cq(struct ibv_cq *verbs, int solicited_only) {
    LOCKED;
    ((struct cq *)verbs)->is_armed = true;
    return has_failed(verbs->context) ? EIO : 0;
}

/* Takes an event, unless the descriptor is quiet. It must be one that does not block. */
static int take_event(int descriptor, struct queue *events, struct ibv_async_event *event) {
    LOCKED;
    eventfd_t one;
    REQUIRE(fcntl(descriptor, F_GETFL) & O_NONBLOCK);
    if (eventfd_read(descriptor, &one)) return -1;
    struct item *item = pop(events);
    *event = item->event;
    free(item);
    if (event->event_type == IBV_EVENT_QP_ACCESS_ERR || event->event_type == IBV_EVENT_QP_LAST_WQE_REACHED)
        event->element.qp->events_completed--;
    return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *verbs, struct ibv_cq **cq, void **cq_context) {
    struct ibv_async_event event = {0};
    int status = take_event(verbs->fd, &((struct channel *)verbs)->events, &event);
    return *cq = event.element.cq, status;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {}

int ibv_get_async_event(struct ibv_context *verbs, struct ibv_async_event *event) {
    return take_event(verbs->async_fd, &context_of(verbs)->events, event);
}

void ibv_ack_async_event(struct ibv_async_event *event) {
    LOCKED;
    if (event->event_type == IBV_EVENT_QP_ACCESS_ERR || event->event_type == IBV_EVENT_QP_LAST_WQE_REACHED)
        event->element.qp->events_completed++;
}

/* Objects. The small ones are never freed. */

struct ibv_device **ibv_get_device_list(int *count) {
    static struct ibv_device *list[] = {&nics[0].device, &nics[1].device, &nics[2].device, NULL};
    return *count = NICS, list;
}

void ibv_free_device_list(struct ibv_device **list) {}
const char *ibv_get_device_name(struct ibv_device *device) { return device->name; }
int ibv_fork_init(void) { return 0; }

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_nics);
    LOCKED;
    struct context *context = NEW(struct context);
    context->nic = (struct nic *)device;
    context->verbs = (struct ibv_context){
        .device = device, .async_fd = eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC), .num_comp_vectors = VECTORS,
        .ops = {.poll_cq = poll_cq, .req_notify_cq = req_notify_cq, .post_send = post_send,
                .post_recv = post_recv, .post_srq_recv = post_srq_recv}};
    ENTER(contexts, context);
    return &context->verbs;
}

int ibv_close_device(struct ibv_context *verbs) {
    LOCKED;
    LEAVE(contexts, context_of(verbs));
    return close(verbs->async_fd);
}

int ibv_query_device(struct ibv_context *verbs, struct ibv_device_attr *device) {
    *device = (struct ibv_device_attr){
        .max_mr_size = UINT64_MAX, .max_cqe = 32767, .max_qp_wr = 1024, .max_srq = !getenv("STRICT_NO_SRQ"),
        .max_srq_wr = 1024, .max_qp_rd_atom = 1, .max_qp_init_rd_atom = 1};
    return 0;
}

int ibv_query_port(struct ibv_context *verbs, uint8_t number, struct _compat_ibv_port_attr *older) {
    LOCKED;
    struct ibv_port_attr *port = (struct ibv_port_attr *)older;
    struct nic *nic = context_of(verbs)->nic;
    port->state = nic->is_down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE;
    port->active_mtu = nic->is_down ? IBV_MTU_256 : IBV_MTU_4096;
    port->lid = nic->is_down ? 0 : nic->lid, port->max_msg_sz = 1 << 30, port->flags = IBV_QPF_GRH_REQUIRED;
    return has_failed(verbs) ? EIO : 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *verbs) {
    struct ibv_pd *pd = NEW(struct ibv_pd);
    return pd->context = verbs, pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd) {
    LOCKED;
    EACH(mrs, mr) REQUIRE(mr->verbs.pd != pd);
    EACH(qps, qp) REQUIRE(qp->verbs.pd != pd);
    return 0;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, unsigned access) {
    size_t skew = (uintptr_t)address % getpagesize();
    int populate = access & IBV_ACCESS_LOCAL_WRITE ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
    if (madvise((char *)address - skew, length + skew, populate)) return FAIL(EFAULT);
    LOCKED;
    if (has_failed(pd->context)) return FAIL(EIO);
    if (refuses(&context_of(pd->context)->nic->refused_registrations)) return FAIL(ENOMEM);
    struct mr *mr = NEW(struct mr);
    *mr = (struct mr){{pd->context, pd, address, length, .lkey = next_key, .rkey = next_key + 1}, access};
    next_key += 2;
    ENTER(mrs, mr);
    return &mr->verbs;
}

int ibv_dereg_mr(struct ibv_mr *verbs) {
    LOCKED;
    EACH(qps, qp) if (qp->verbs.pd == verbs->pd) place_writes(qp);
    LEAVE(mrs, (struct mr *)verbs);
    return has_failed(verbs->context) ? EIO : 0;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *verbs) {
    struct channel *channel = NEW(struct channel);
    channel->verbs = (struct ibv_comp_channel){verbs, eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC)};
    return &channel->verbs;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) { return close(channel->fd); }

struct ibv_cq *ibv_create_cq(struct ibv_context *verbs, int entries, void *cq_context, struct ibv_comp_channel *channel, int vector) {
    LOCKED;
    REQUIRE(vector >= 0 && vector < VECTORS);
    context_of(verbs)->nic->vectors |= 1 << vector;
    struct cq *cq = NEW(struct cq);
    cq->verbs = (struct ibv_cq){verbs, channel, .cqe = entries};
    return &cq->verbs;
}

int ibv_resize_cq(struct ibv_cq *cq, int entries) {
    LOCKED;
    return cq->cqe = entries, 0;
}

int ibv_destroy_cq(struct ibv_cq *cq) {
    LOCKED;
    EACH(qps, qp) REQUIRE(qp->verbs.send_cq != cq);
    return 0;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init) {
    struct srq *srq = NEW(struct srq);
    srq->verbs.context = pd->context, srq->depth = init->attr.max_wr;
    return getenv("STRICT_NO_SRQ") ? FAIL(EOPNOTSUPP) : &srq->verbs;
}

int ibv_destroy_srq(struct ibv_srq *srq) {
    LOCKED;
    EACH(qps, qp) REQUIRE(qp->verbs.srq != srq);
    return discard(&((struct srq *)srq)->receives), 0;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init) {
    LOCKED;
    if (has_failed(pd->context)) return FAIL(EIO);
    if (init->cap.max_inline_data > MOST_INLINE) return FAIL(EINVAL);
    if (refuses(&context_of(pd->context)->nic->refused_qps)) return FAIL(ENOMEM);
    struct qp *qp = NEW(struct qp);
    qp->verbs = (struct ibv_qp){pd->context, init->qp_context, pd, init->send_cq, init->recv_cq, init->srq};
    qp->cap = init->cap;
    ENTER(qps, qp);
    /* A number is used again as soon as it is free. */
    EACH(qps, other) if (other == qp) qp->verbs.qp_num = index + 2;
    return &qp->verbs;
}

int ibv_modify_qp(struct ibv_qp *verbs, struct ibv_qp_attr *to, int mask) {
    LOCKED;
    struct qp *qp = (struct qp *)verbs;
    struct nic *nic = nic_of(qp);
    if (has_failed(verbs->context)) return EIO;
    switch (to->qp_state) {
    case IBV_QPS_INIT:
        /* The default partition's first entry on ib0 is that of a limited member. */
        if (verbs->state > IBV_QPS_INIT || qp->was_reset || to->pkey_index != is_infiniband(nic)) return EINVAL;
        break;
    case IBV_QPS_RTR:
        if (verbs->state != IBV_QPS_INIT || !to->ah_attr.is_global) return EINVAL;
        if (refuses(&nic->refused_connections) || nic->is_down) return ETIMEDOUT;
        nic->service_level = to->ah_attr.sl;
        qp->path = *to, qp->received = to->rq_psn;
        break;
    case IBV_QPS_RTS:
        if (verbs->state != IBV_QPS_RTR) return EINVAL;
        qp->path.timeout = to->timeout, qp->path.retry_cnt = to->retry_cnt, qp->sent = to->sq_psn;
        break;
    case IBV_QPS_RESET: qp->was_reset = true; break;
    default: stop(qp);
    }
    verbs->state = to->qp_state;
    return pthread_cond_signal(&doorbell);
}

int ibv_destroy_qp(struct ibv_qp *verbs) {
    struct qp *qp = (struct qp *)verbs;
    for (;; usleep(100)) {
        LOCKED;
        /* Another thread has yet to acknowledge an event. */
        if (verbs->events_completed) continue;
        struct queue *entries = &((struct cq *)verbs->send_cq)->entries, *events = &context_of(verbs->context)->events;
        for (uint32_t left = entries->length; left--;) {
            struct item *item = pop(entries);
            item->completion.qp_num == verbs->qp_num ? free(item) : (void)push(entries, item);
        }
        for (uint32_t left = events->length; left--;) {
            struct item *item = pop(events);
            eventfd_t one;
            if (item->event.element.qp != verbs) push(events, item);
            else free(item), eventfd_read(verbs->context->async_fd, &one);
        }
        place_writes(qp);
        discard(&qp->sends), discard(&qp->receives), discard(&qp->uncompleted);
        LEAVE(qps, qp);
        int status = has_failed(verbs->context) ? EIO : 0;
        return free(qp), status;
    }
}

/* What tests call. */

static struct nic *named(const char *name) {
    for (struct nic *nic = nics; nic < nics + NICS; nic++)
        if (!strcmp(name, nic->device.name)) return nic;
    return NULL;
}

/* Sets a fault of a device to `value`, and returns what it was. "vectors" is no fault, but has a bit
 * for each completion vector that was used. */
int strict_inject(const char *device, const char *fault, int value) {
    LOCKED;
    struct nic *nic = named(device);
    int before = 0;
#define SETS(name, field) (!strcmp(fault, name) && (before = nic->field, nic->field = value, true))
    if (SETS("down", is_down)) {
        struct ibv_async_event event = {{.port_num = 1}, value ? IBV_EVENT_PORT_ERR : IBV_EVENT_PORT_ACTIVE};
        EACH(contexts, context) if (context->nic == nic) raise_event(&context->verbs, event);
    } else if (!strcmp(fault, "fatal")) {
        EACH(qps, qp) if (nic_of(qp) == nic) discard(&qp->unplaced);
        EACH(contexts, context) if (context->nic == nic) {
            context->has_failed = true;
            raise_event(&context->verbs, (struct ibv_async_event){.event_type = IBV_EVENT_DEVICE_FATAL});
        }
    } else if (!strcmp(fault, "moved")) {
        /* The port gets another LID, or its address another place in its table. */
        is_infiniband(nic) ? nic->lid++ : nic->gid_index++;
    } else {
        REQUIRE(SETS("registrations", refused_registrations) || SETS("connections", refused_connections) ||
                SETS("qps", refused_qps) || SETS("held receives", holds_receives) || SETS("vectors", vectors) ||
                SETS("cut", is_cut) || SETS("no gid", has_no_gid) || SETS("service level", service_level));
    }
    return before;
}

/* sysfs. */

#define CLASS "/sys/class/infiniband"
#define REAL(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

DIR *opendir(const char *path) {
    char moved[4096];
    bool is_ours = !strncmp(path, CLASS, strlen(CLASS));
    if (is_ours) snprintf(moved, sizeof moved, "%s%s", getenv("STRICT_SYSFS"), path + strlen(CLASS));
    return REAL(opendir)(is_ours ? moved : path);
}

static bool describe(int file, struct nic *nic, const char *name) {
    LOCKED;
    bool ib = is_infiniband(nic);
    int index;
    if (!strcmp(name, "link_layer")) return dprintf(file, ib ? "InfiniBand" : "Ethernet");
    if (!strcmp(name, "state")) return dprintf(file, nic->is_down ? "1: DOWN" : "4: ACTIVE");
    if (!strcmp(name, "rate")) return dprintf(file, ib ? "400 Gb/sec" : "100 Gb/sec");
    if (!strcmp(name, "lid")) return dprintf(file, "0x%x", nic->is_down ? 0 : nic->lid);
    if (sscanf(name, "pkeys/%d", &index) == 1) return index < 2 && dprintf(file, index ? "0xffff" : "0x7fff");
    if (sscanf(name, "gid_attrs/types/%d", &index) == 1) return dprintf(file, "RoCE v2");
    return sscanf(name, "gids/%d", &index) == 1 && index == nic->gid_index && !nic->has_no_gid &&
           dprintf(file, ib ? "fe80::1" : "::ffff:127.%d.0.1", (int)(nic - nics));
}

int open64(const char *path, int flags, ...) {
    char device[16], name[64];
    if (sscanf(path, CLASS "/%15[^/]/ports/1/%63s", device, name) == 2 && named(device)) {
        int file = memfd_create(name, MFD_CLOEXEC);
        if (describe(file, named(device), name)) return lseek(file, 0, SEEK_SET), file;
        return close(file), errno = ENOENT, -1;
    }
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    return REAL(open64)(path, flags, mode);
}
