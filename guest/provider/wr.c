// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/*
 * The ibv_wr_*() interface. Requests are built in their slots but stamped only
 * by ibv_wr_complete(), so the device sees nothing of a batch that fails or is
 * aborted. After the first error the calls of a batch do nothing.
 */

#include "send.h"

static struct vrdma_qp *from_ex(struct ibv_qp_ex *qp)
{
	return container_of(qp, struct vrdma_qp, verbs.qp_ex);
}

/* Blames the request that is being built, or with no entry the one that would come next. */
static __attribute__((cold, noinline)) void fail(struct vrdma_qp *qp, int bad, uint64_t value)
{
	struct vrdma_batch *batch = &qp->batch;

	if (!batch->refusal.field)
		batch->refusal = (struct vrdma_refusal){
			.wr_id = batch->entry ? batch->entry->wr_id : qp->verbs.qp_ex.wr_id,
			.value = value,
			.position = batch->head - qp->wq[VRDMA_WC_QUEUE_SEND].head - !!batch->entry,
			.verb = VRDMA_REFUSED_VERB_WR_COMPLETE,
			.field = bad,
		};
	batch->entry = NULL;
	batch->data = NULL;
}

static void wr_start(struct ibv_qp_ex *ibqp)
{
	struct vrdma_qp *qp = from_ex(ibqp);
	struct vrdma_wq *sq = &qp->wq[VRDMA_WC_QUEUE_SEND];

	vrdma_lock(&sq->lock);
	qp->batch.head = sq->head;
	qp->batch.entry = NULL;
	qp->batch.data = NULL;
	qp->batch.refusal.field = 0;
	if (vrdma_check_sending(qp))
		fail(qp, VRDMA_BAD(QP_STATE), qp->verbs.qp.state);
}

static void wr_abort(struct ibv_qp_ex *ibqp)
{
	vrdma_unlock(&from_ex(ibqp)->wq[VRDMA_WC_QUEUE_SEND].lock);
}

int vrdma_wr_complete(struct ibv_qp_ex *ibqp)
{
	struct vrdma_qp *qp = from_ex(ibqp);
	struct vrdma_wq *sq = &qp->wq[VRDMA_WC_QUEUE_SEND];
	bool post = sq->head != qp->batch.head;

	if (unlikely(qp->batch.refusal.field)) {
		struct vrdma_refusal refusal = qp->batch.refusal;

		vrdma_unlock(&sq->lock);
		return vrdma_refuse_send(qp, &refusal);
	}
	for (; sq->head != qp->batch.head; sq->head++) {
		struct vrdma_send_entry *entry = vrdma_ring_entry(&sq->ring, sq->head);

		vrdma_stamp(&entry->stamp, sq->head);
	}
	vrdma_unlock(&sq->lock);

	if (likely(post))
		vrdma_qp_notify(qp);
	return 0;
}

/* Fails the batch for want of room for a request, or of its opcode. */
static __attribute__((cold, noinline)) void refuse_request(struct vrdma_qp *qp, uint32_t opcode)
{
	qp->batch.entry = NULL;
	if (qp->batch.opcodes & (1U << opcode))
		fail(qp, VRDMA_BAD(QUEUE_FULL), 0);
	else if (qp->opcodes & (1U << opcode))
		fail(qp, VRDMA_BAD(SEND_OPS_FLAGS), opcode);
	else
		fail(qp, VRDMA_BAD(OPCODE), opcode);
}

/* Adds a request to the batch. Returns NULL if the batch has failed. */
static inline __attribute__((always_inline))
struct vrdma_send_entry *add(struct ibv_qp_ex *ibqp, enum ibv_wr_opcode opcode, uint32_t rkey,
			     uint64_t remote_address, uint32_t immediate)
{
	struct vrdma_qp *qp = from_ex(ibqp);
	struct vrdma_wq *sq = &qp->wq[VRDMA_WC_QUEUE_SEND];
	struct vrdma_batch *batch = &qp->batch;
	struct vrdma_send_entry *entry;

	if (unlikely(!(batch->opcodes & (1U << opcode)) || vrdma_wq_full(sq, batch->head)))
		refuse_request(qp, opcode);
	if (unlikely(batch->refusal.field))
		return NULL;

	entry = vrdma_ring_entry(&sq->ring, batch->head++);
	vrdma_start_entry(entry, ibqp->wr_id, opcode, ibqp->wr_flags);
	entry->rkey = rkey;
	entry->remote_address = remote_address;
	entry->immediate = immediate;
	batch->entry = entry;
	batch->data = entry + 1;
	if (vrdma_is_datagram(qp)) {
		/* A request that is given no address must not go to the slot's last one. */
		memset(batch->data, 0, sizeof(struct vrdma_address));
		batch->data += sizeof(struct vrdma_address);
	}
	return entry;
}

/* Likewise for a request on which the data setters have no effect. */
static struct vrdma_send_entry *add_without_data(struct ibv_qp_ex *ibqp,
						 enum ibv_wr_opcode opcode, uint32_t rkey,
						 uint64_t remote_address)
{
	struct vrdma_send_entry *entry = add(ibqp, opcode, rkey, remote_address, 0);

	from_ex(ibqp)->batch.data = NULL;
	return entry;
}

static void wr_send(struct ibv_qp_ex *qp)
{
	add(qp, IBV_WR_SEND, 0, 0, 0);
}

static void wr_send_imm(struct ibv_qp_ex *qp, __be32 immediate)
{
	add(qp, IBV_WR_SEND_WITH_IMM, 0, 0, (uint32_t)immediate);
}

static void wr_send_inv(struct ibv_qp_ex *qp, uint32_t rkey)
{
	add(qp, IBV_WR_SEND_WITH_INV, 0, 0, rkey);
}

static void wr_send_tso(struct ibv_qp_ex *ibqp, void *header, uint16_t length, uint16_t mss)
{
	struct vrdma_send_entry *entry = add(ibqp, IBV_WR_TSO, 0, 0, 0);
	struct vrdma_qp *qp = from_ex(ibqp);

	if (entry)
		qp->batch.data = vrdma_put_tso(qp, entry, qp->batch.data, header, length, mss);
	if (!qp->batch.data)
		fail(qp, VRDMA_BAD(HDR_SZ), length);
}

static void wr_rdma_read(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address)
{
	add(qp, IBV_WR_RDMA_READ, rkey, address, 0);
}

static void wr_rdma_write(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address)
{
	add(qp, IBV_WR_RDMA_WRITE, rkey, address, 0);
}

static void wr_rdma_write_imm(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address,
			      __be32 immediate)
{
	add(qp, IBV_WR_RDMA_WRITE_WITH_IMM, rkey, address, (uint32_t)immediate);
}

static void wr_atomic_cmp_swp(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address,
			      uint64_t compare, uint64_t swap)
{
	struct vrdma_batch *batch = &from_ex(qp)->batch;

	if (add(qp, IBV_WR_ATOMIC_CMP_AND_SWP, rkey, address, 0))
		batch->data = vrdma_put_atomic(batch->data, compare, swap);
}

static void wr_atomic_fetch_add(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address,
				uint64_t addend)
{
	struct vrdma_batch *batch = &from_ex(qp)->batch;

	if (add(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, rkey, address, 0))
		batch->data = vrdma_put_atomic(batch->data, addend, 0);
}

static void wr_atomic_write(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address,
			    const void *value)
{
	struct vrdma_send_entry *entry = add_without_data(qp, IBV_WR_ATOMIC_WRITE, rkey, address);

	if (!entry)
		return;
	entry->flags |= VRDMA_SEND_INLINE;
	entry->count = VRDMA_ATOMIC_WRITE_BYTES;
	memcpy(entry + 1, value, VRDMA_ATOMIC_WRITE_BYTES);
}

static void wr_flush(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address, size_t length,
		     uint8_t placement, uint8_t selectivity)
{
	struct vrdma_send_entry *entry = add_without_data(qp, IBV_WR_FLUSH, rkey, address);

	if (!entry)
		return;
	*(struct vrdma_flush_operands *)(entry + 1) = (struct vrdma_flush_operands){
		.length = length,
		.placement = placement,
		.whole_region = selectivity,
	};
}

static void wr_bind_mw(struct ibv_qp_ex *qp, struct ibv_mw *mw, uint32_t rkey,
		       const struct ibv_mw_bind_info *info)
{
	struct vrdma_send_entry *entry = add_without_data(qp, IBV_WR_BIND_MW, 0, 0);

	if (entry)
		vrdma_put_bind(entry, mw, IBV_MW_TYPE_2, rkey, info);
}

static void wr_local_inv(struct ibv_qp_ex *qp, uint32_t rkey)
{
	add_without_data(qp, IBV_WR_LOCAL_INV, rkey, 0);
}

static void wr_set_ud_addr(struct ibv_qp_ex *ibqp, struct ibv_ah *ah, uint32_t qp_num,
			   uint32_t qkey)
{
	struct vrdma_qp *qp = from_ex(ibqp);

	if (likely(qp->batch.entry && ah && vrdma_is_datagram(qp)))
		vrdma_put_destination(qp->batch.entry, ah, qp_num, qkey);
	else
		fail(qp, ah ? VRDMA_BAD(DESTINATION) : VRDMA_BAD(AH), 0);
}

static void wr_set_xrc_srqn(struct ibv_qp_ex *ibqp, uint32_t number)
{
	struct vrdma_batch *batch = &from_ex(ibqp)->batch;

	if (likely(batch->entry && ibqp->qp_base.qp_type == IBV_QPT_XRC_SEND))
		batch->entry->remote_number = number;
	else
		fail(from_ex(ibqp), VRDMA_BAD(DESTINATION), 0);
}

/* A request takes one data setter. Returns where it writes, or NULL. */
static inline void *take_data(struct vrdma_batch *batch)
{
	void *data = batch->data;

	batch->data = NULL;
	return data;
}

static inline void wr_set_sge_list(struct ibv_qp_ex *ibqp, size_t count,
				   const struct ibv_sge *list)
{
	struct vrdma_qp *qp = from_ex(ibqp);
	void *data = take_data(&qp->batch);

	if (unlikely(count > qp->wq[VRDMA_WC_QUEUE_SEND].max_sge)) {
		fail(qp, VRDMA_BAD(NUM_SGE), count);
	} else if (likely(data)) {
		vrdma_put_sges(data, list, count);
		qp->batch.entry->count = count;
	}
}

static void wr_set_sge(struct ibv_qp_ex *qp, uint32_t lkey, uint64_t address, uint32_t length)
{
	wr_set_sge_list(qp, 1, &(struct ibv_sge){ address, length, lkey });
}

static __attribute__((cold, noinline))
void refuse_inline(struct vrdma_qp *qp, int bad, size_t count, const struct ibv_data_buf *list)
{
	uint64_t length = 0;

	for (size_t i = 0; i < count; i++)
		length += list[i].length;
	fail(qp, bad, bad == VRDMA_BAD(INLINE_FLAG) ? qp->batch.entry->opcode : length);
}

static inline void wr_set_inline_data_list(struct ibv_qp_ex *ibqp, size_t count,
					   const struct ibv_data_buf *list)
{
	struct vrdma_qp *qp = from_ex(ibqp);
	void *data = take_data(&qp->batch);
	int bad;

	if (unlikely(!data))
		return;
	bad = vrdma_mark_inline(qp->batch.entry);
	for (size_t i = 0; !bad && i < count; i++)
		bad = vrdma_put_inline(qp, qp->batch.entry, data, list[i].addr, list[i].length);
	if (unlikely(bad))
		refuse_inline(qp, bad, count, list);
}

static void wr_set_inline_data(struct ibv_qp_ex *qp, void *address, size_t length)
{
	wr_set_inline_data_list(qp, 1, &(struct ibv_data_buf){ address, length });
}

int vrdma_qp_set_wr_ops(struct vrdma_qp *qp, const struct vrdma_context *ctx,
			uint64_t send_ops_flags)
{
	/* Up to TSO, an operation's flag is the bit of its opcode. */
	const uint64_t same_bits = (IBV_QP_EX_WITH_TSO << 1) - 1;
	struct ibv_qp_ex *ex = &qp->verbs.qp_ex;
	uint32_t opcodes = send_ops_flags & same_bits;

	if (send_ops_flags & IBV_QP_EX_WITH_FLUSH)
		opcodes |= VRDMA_OP(FLUSH);
	if (send_ops_flags & IBV_QP_EX_WITH_ATOMIC_WRITE)
		opcodes |= VRDMA_OP(ATOMIC_WRITE);
	if (!check_comp_mask(send_ops_flags,
			     same_bits | IBV_QP_EX_WITH_FLUSH | IBV_QP_EX_WITH_ATOMIC_WRITE) ||
	    !check_comp_mask(opcodes, qp->opcodes))
		return EOPNOTSUPP;
	qp->batch.opcodes = ctx->profile & VRDMA_PROFILE_ANY_SEND_OP ? qp->opcodes : opcodes;

	ex->wr_start = wr_start;
	ex->wr_complete = ctx->area ? vrdma_sanitized_wr_complete : vrdma_wr_complete;
	ex->wr_abort = wr_abort;
	ex->wr_send = wr_send;
	ex->wr_send_imm = wr_send_imm;
	ex->wr_send_inv = wr_send_inv;
	ex->wr_send_tso = wr_send_tso;
	ex->wr_rdma_read = wr_rdma_read;
	ex->wr_rdma_write = wr_rdma_write;
	ex->wr_rdma_write_imm = wr_rdma_write_imm;
	ex->wr_atomic_cmp_swp = wr_atomic_cmp_swp;
	ex->wr_atomic_fetch_add = wr_atomic_fetch_add;
	ex->wr_atomic_write = wr_atomic_write;
	ex->wr_flush = wr_flush;
	ex->wr_bind_mw = wr_bind_mw;
	ex->wr_local_inv = wr_local_inv;
	ex->wr_set_ud_addr = wr_set_ud_addr;
	ex->wr_set_xrc_srqn = wr_set_xrc_srqn;
	ex->wr_set_sge = wr_set_sge;
	ex->wr_set_sge_list = wr_set_sge_list;
	ex->wr_set_inline_data = wr_set_inline_data;
	ex->wr_set_inline_data_list = wr_set_inline_data_list;
	return 0;
}
