// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/* Taking completions from a queue, and arming it. */

#include "vrdma.h"

/* The device numbers these as libibverbs does. */
static_assert((int)VRDMA_WC_STATUS_GENERAL_ERR == (int)IBV_WC_GENERAL_ERR &&
	      (int)VRDMA_WC_OPCODE_ATOMIC_WRITE == (int)IBV_WC_ATOMIC_WRITE &&
	      (int)VRDMA_WC_OPCODE_RECV == (int)IBV_WC_RECV &&
	      VRDMA_WC_WITH_INV == IBV_WC_WITH_INV, "completions need translating");

static inline struct vrdma_completion *slot(const struct vrdma_cq_memory *memory, uint32_t index)
{
	struct vrdma_completion *entries = memory->queue.ring.entries;

	return &entries[index & memory->queue.ring.mask];
}

/*
 * How far the entry in index's slot is ahead of index: zero if it is that
 * entry, positive if that one was overwritten, negative if it is yet to come.
 */
static inline int32_t stamp_distance(const struct vrdma_cq_memory *memory, uint32_t index)
{
	uint32_t stamp = vrdma_load(&slot(memory, index)->stamp);

	if (!(stamp & VRDMA_STAMP_VALID))
		return -1;
	/* A stamp holds 31 bits of the index; extend the sign of the difference. */
	return (int32_t)((stamp - index) << 1) >> 1;
}

/* Needs no lock. It errs only towards "not empty", which the caller checks under the lock. */
static inline bool is_empty(const struct vrdma_cq *cq)
{
	const struct vrdma_cq_memory *memory = vrdma_load(&cq->memory);

	return stamp_distance(memory, vrdma_load(&cq->consumer)) < 0 && memory == vrdma_load(&cq->memory);
}

/* The oldest completion, skipping those that a queue which ignores overruns has lost. */
static inline const struct vrdma_completion *oldest(struct vrdma_cq *cq)
{
	const struct vrdma_cq_memory *memory = cq->memory;
	int32_t ahead;

	while (unlikely((ahead = stamp_distance(memory, cq->consumer)) > 0))
		vrdma_store(&cq->consumer, cq->consumer + ahead - memory->queue.ring.mask);
	return ahead ? NULL : slot(memory, cq->consumer);
}

/* The same as a copy, for a queue whose entries the device may overwrite at any time. */
static const struct vrdma_completion *copy_oldest(struct vrdma_cq *cq)
{
	const struct vrdma_completion *entry;

	while ((entry = oldest(cq))) {
		cq->copy = *entry;
		/* The device clears the stamp first, so one that is still ours vouches for the rest. */
		atomic_thread_fence(memory_order_acquire);
		if (!stamp_distance(cq->memory, cq->consumer))
			return &cq->copy;
	}
	return NULL;
}

/* Takes a completion and frees its request's slot. The entry is ours until publish(). */
static inline const struct vrdma_completion *take(struct vrdma_cq *cq)
{
	const struct vrdma_completion *entry = cq->ignores_overrun ? copy_oldest(cq) : oldest(cq);

	if (!entry)
		return NULL;
	vrdma_store(&cq->consumer, cq->consumer + 1);
	if (entry->queue <= VRDMA_WC_QUEUE_RECV) {
		struct vrdma_qp *qp = (void *)(uintptr_t)entry->cookie;

		vrdma_store(&qp->wq[entry->queue].tail, entry->index + 1);
	}
	return entry;
}

/* Lets the device reuse the entries that were taken, after our last read of them. */
static inline void publish(struct vrdma_cq *cq)
{
	struct vrdma_cq_control *control = cq->memory->queue.control;

	vrdma_store(&control->consumer, cq->consumer);
}

/* RoCE has no LIDs, and its adapters report the kind of network header as the service level. */
static inline struct vrdma_infiniband_source source_of(const struct vrdma_completion *entry)
{
	struct vrdma_infiniband_source source = { .sl = entry->network };

	if (entry->network == VRDMA_NETWORK_INFINIBAND)
		memcpy(&source, entry->smac, sizeof(source));
	return source;
}

int vrdma_poll_cq(struct ibv_cq *ibcq, int count, struct ibv_wc *wc)
{
	struct vrdma_cq *cq = to_vcq(ibcq);
	const struct vrdma_completion *entry;
	struct vrdma_infiniband_source source;
	int taken;

	if (is_empty(cq))
		return 0;

	vrdma_lock(&cq->lock);
	for (taken = 0; taken < count && (entry = take(cq)); taken++, wc++) {
		wc->wr_id = entry->wr_id;
		wc->status = entry->status;
		wc->opcode = entry->opcode;
		wc->vendor_err = entry->cause;
		wc->byte_len = entry->byte_len;
		wc->invalidated_rkey = entry->immediate;
		wc->qp_num = entry->qp_num;
		wc->src_qp = entry->src_qp;
		wc->wc_flags = entry->flags;
		source = source_of(entry);
		wc->pkey_index = source.pkey_index;
		wc->slid = source.slid;
		wc->sl = source.sl;
		wc->dlid_path_bits = source.dlid_path_bits;
	}
	publish(cq);
	vrdma_unlock(&cq->lock);
	return taken;
}

static struct vrdma_cq *from_ex(struct ibv_cq_ex *cq)
{
	return container_of(cq, struct vrdma_cq, verbs.cq_ex);
}

static inline int advance(struct vrdma_cq *cq)
{
	cq->current = take(cq);
	if (!cq->current)
		return ENOENT;
	cq->verbs.cq_ex.wr_id = cq->current->wr_id;
	cq->verbs.cq_ex.status = cq->current->status;
	return 0;
}

int vrdma_start_poll(struct ibv_cq_ex *ibcq, struct ibv_poll_cq_attr *attr)
{
	struct vrdma_cq *cq = from_ex(ibcq);
	int error;

	if (unlikely(attr->comp_mask))
		return EINVAL;
	if (is_empty(cq))
		return ENOENT;

	vrdma_lock(&cq->lock);
	error = advance(cq);
	if (error)
		vrdma_unlock(&cq->lock);
	return error;
}

static int next_poll(struct ibv_cq_ex *ibcq)
{
	struct vrdma_cq *cq = from_ex(ibcq);

	publish(cq);
	return advance(cq);
}

static void end_poll(struct ibv_cq_ex *ibcq)
{
	struct vrdma_cq *cq = from_ex(ibcq);

	publish(cq);
	vrdma_unlock(&cq->lock);
}

#define DEFINE_READER(type, name, field)			\
	static type read_##name(struct ibv_cq_ex *cq)		\
	{							\
		return (type)from_ex(cq)->current->field;	\
	}

DEFINE_READER(enum ibv_wc_opcode, opcode, opcode)
DEFINE_READER(uint32_t, vendor_err, cause)
DEFINE_READER(uint32_t, byte_len, byte_len)
DEFINE_READER(__be32, imm_data, immediate)
DEFINE_READER(uint32_t, qp_num, qp_num)
DEFINE_READER(uint32_t, src_qp, src_qp)
DEFINE_READER(unsigned int, wc_flags, flags)
DEFINE_READER(uint64_t, timestamp, timestamp)

static uint32_t read_slid(struct ibv_cq_ex *cq)
{
	return source_of(from_ex(cq)->current).slid;
}

static uint8_t read_sl(struct ibv_cq_ex *cq)
{
	return source_of(from_ex(cq)->current).sl;
}

static uint8_t read_dlid_path_bits(struct ibv_cq_ex *cq)
{
	return source_of(from_ex(cq)->current).dlid_path_bits;
}

void vrdma_cq_set_poll_ops(struct ibv_cq_ex *cq)
{
	cq->start_poll = to_vctx(cq->context)->area ? vrdma_sanitized_start_poll : vrdma_start_poll;
	cq->next_poll = next_poll;
	cq->end_poll = end_poll;
	cq->read_opcode = read_opcode;
	cq->read_vendor_err = read_vendor_err;
	cq->read_byte_len = read_byte_len;
	cq->read_imm_data = read_imm_data;
	cq->read_qp_num = read_qp_num;
	cq->read_src_qp = read_src_qp;
	cq->read_wc_flags = read_wc_flags;
	cq->read_slid = read_slid;
	cq->read_sl = read_sl;
	cq->read_dlid_path_bits = read_dlid_path_bits;
	/* The device's clock counts nanoseconds since 1970. */
	cq->read_completion_ts = read_timestamp;
	cq->read_completion_wallclock_ns = read_timestamp;
}

/*
 * Drops the completions of a QP or an XRC SRQ that the device has finished
 * with. The others close ranks towards the producer, who may go on writing.
 */
void vrdma_cq_purge(struct ibv_cq *ibcq, const void *owner)
{
	const size_t body = offsetof(struct vrdma_completion, opcode);
	struct vrdma_cq *cq = to_vcq(ibcq);
	uint32_t index, dropped = 0;

	vrdma_lock(&cq->lock);
	oldest(cq);
	for (index = cq->consumer; !stamp_distance(cq->memory, index); index++)
		;
	while (index-- != cq->consumer) {
		const struct vrdma_completion *entry = slot(cq->memory, index);

		if (entry->cookie == (uintptr_t)owner)
			dropped++;
		else if (dropped)
			memcpy((void *)slot(cq->memory, index + dropped) + body,
			       (const void *)entry + body, sizeof(*entry) - body);
	}
	vrdma_store(&cq->consumer, cq->consumer + dropped);
	publish(cq);
	vrdma_unlock(&cq->lock);
}

/* The index of the next completion that the device will write. Needs arm_lock. */
uint32_t vrdma_cq_find_producer(struct vrdma_cq *cq)
{
	uint32_t index = vrdma_load(&cq->consumer);
	int32_t ahead;

	if (cq->producer - index <= cq->memory->queue.ring.mask + 1)
		index = cq->producer;
	while ((ahead = stamp_distance(cq->memory, index)) >= 0)
		index += ahead + 1;
	return cq->producer = index;
}

/* The kind of the last request, unless that is known to have had its event. */
static uint64_t waiting_kind(const struct vrdma_cq *cq)
{
	uint32_t index = cq->arm;
	bool completed = (int32_t)(vrdma_load(&cq->consumer) - index) > 0 ||
			 stamp_distance(cq->memory, index) >= 0;

	if (completed && vrdma_load(&cq->event_seen))
		return 0;
	return cq->arm & (VRDMA_ARM_NEXT | VRDMA_ARM_SOLICITED);
}

int vrdma_req_notify_cq(struct ibv_cq *ibcq, int solicited_only)
{
	struct vrdma_cq *cq = to_vcq(ibcq);
	uint64_t sequence, waiting, kind;
	struct vrdma_cq_control *control;
	uint32_t index, next, sleep;
	bool missed;
	int error;

	vrdma_lock(&cq->arm_lock);
	control = cq->memory->queue.control;
	sequence = (cq->arm >> VRDMA_ARM_SEQUENCE_SHIFT) + 1;
	/* The device sees only the latest request, so that must not undo one which still waits. */
	waiting = waiting_kind(cq);
	kind = solicited_only && waiting != VRDMA_ARM_NEXT ? VRDMA_ARM_SOLICITED : VRDMA_ARM_NEXT;
	next = cq->arms_at_producer ? vrdma_cq_find_producer(cq) : vrdma_load(&cq->consumer);
	index = cq->arms_at_producer && waiting == kind ? cq->arm : next;
	cq->arm = sequence << VRDMA_ARM_SEQUENCE_SHIFT | kind | index;
	vrdma_store(&cq->event_seen, false);
	vrdma_store(&control->arm, cq->arm);
	/* Either the device sees the request after its next completion, or we see that one. */
	vrdma_full_barrier();
	missed = stamp_distance(cq->memory, next) >= 0;
	vrdma_unlock(&cq->arm_lock);

	sleep = missed ? vrdma_doorbell_ring(&cq->doorbell) : 0;
	if (!sleep)
		return 0;
	error = ibv_cmd_req_notify_cq(ibcq, solicited_only);
	if (!error)
		vrdma_doorbell_notified(&cq->doorbell, sleep);
	/* The device is unplugged. As with posting, DEVICE_FATAL is what tells the program. */
	return error == EIO ? 0 : error;
}

void vrdma_cq_event(struct ibv_cq *ibcq)
{
	vrdma_store(&to_vcq(ibcq)->event_seen, true);
}
