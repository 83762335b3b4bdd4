// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/* Posting the work requests of the kernel's users. */

#include <linux/io.h>

#include "verbs.h"

static_assert(sizeof(struct ib_sge) == sizeof(struct vrdma_sge) &&
	      offsetof(struct ib_sge, length) == offsetof(struct vrdma_sge, length) &&
	      offsetof(struct ib_sge, lkey) == offsetof(struct vrdma_sge, lkey));

static bool vrdma_has_room(const struct vrdma_work_queue *queue, u32 tail)
{
	return queue->head - tail < queue->ring.entries;
}

static u32 vrdma_tail(struct vrdma_work_queue *queue)
{
	/* Pairs with vrdma_free_slots(). */
	return smp_load_acquire(&queue->tail);
}

static void vrdma_publish(struct vrdma_work_queue *queue, u32 *stamp)
{
	/* The entry is complete before the device sees its stamp, */
	virt_store_release(stamp, queue->head | VRDMA_STAMP_VALID);
	/* and before vrdma_has_requests() sees it. */
	smp_store_release(&queue->head, queue->head + 1);
}

static void vrdma_write_sges(void *to, const struct ib_sge *sges, int count)
{
	if (count)
		memcpy(to, sges, count * sizeof(*sges));
}

static int vrdma_write_data(const struct vrdma_qp *qp,
			    struct vrdma_send_entry *entry, void *to,
			    const struct ib_send_wr *wr)
{
	u32 total = 0;
	int i;

	if (!(wr->send_flags & IB_SEND_INLINE)) {
		if ((u32)wr->num_sge > qp->send.max_sge)
			return -EINVAL;
		vrdma_write_sges(to, wr->sg_list, wr->num_sge);
		entry->count = wr->num_sge;
		return 0;
	}

	if (!(VRDMA_INLINE_OPCODES & BIT_ULL(wr->opcode)))
		return -EINVAL;
	for (i = 0; i < wr->num_sge; i++) {
		const struct ib_sge *sge = &wr->sg_list[i];

		if (sge->length > qp->cap.max_inline_data - total)
			return vrdma_profile_has(qp->id.ctx->dev, VRDMA_PROFILE_POST_ENOMEM) ?
			       -ENOMEM : -EINVAL;
		memcpy(to + total, (void *)(uintptr_t)sge->addr, sge->length);
		total += sge->length;
	}
	entry->flags |= VRDMA_SEND_INLINE;
	entry->count = total;
	return 0;
}

/* Each of these returns where the entry goes on. */

static void *vrdma_write_destination(const struct vrdma_qp *qp,
				     struct vrdma_send_entry *entry,
				     const struct ib_send_wr *wr)
{
	struct vrdma_address *address = (void *)(entry + 1);

	if (wr->opcode == IB_WR_RDMA_WRITE) {
		*address = (struct vrdma_address){};
	} else {
		*address = to_vah(ud_wr(wr)->ah)->address;
		entry->remote_number = ud_wr(wr)->remote_qpn;
		entry->qkey = ud_wr(wr)->remote_qkey;
		if (qp->ibqp.qp_type == IB_QPT_GSI && ud_wr(wr)->ah->type == RDMA_AH_ATTR_TYPE_IB)
			vrdma_path(address)->pkey_index = ud_wr(wr)->pkey_index;
	}
	return address + 1;
}

static void *vrdma_write_atomic(struct vrdma_send_entry *entry,
				struct vrdma_atomic_operands *operands,
				const struct ib_atomic_wr *wr)
{
	entry->remote_address = wr->remote_addr;
	entry->rkey = wr->rkey;
	operands->compare_add = wr->compare_add;
	operands->swap = wr->swap;
	return operands + 1;
}

static void *vrdma_write_tso(struct vrdma_send_entry *entry, void *header,
			     const struct ib_ud_wr *wr)
{
	entry->mss = wr->mss;
	entry->header_length = wr->hlen;
	memcpy(header, wr->header, wr->hlen);
	return header + ALIGN(wr->hlen, VRDMA_TSO_HEADER_ALIGNMENT);
}

static void vrdma_write_registration(struct vrdma_send_entry *entry,
				     struct vrdma_reg_operands *operands,
				     const struct ib_reg_wr *wr)
{
	const struct vrdma_mr *mr = to_vmr(wr->mr);

	entry->rkey = wr->key;
	*operands = (struct vrdma_reg_operands){
		.extents.address = virt_to_phys(mr->extents),
		.extents.count = mr->extent_count,
		.iova = wr->mr->iova,
		.access = vrdma_access(wr->access),
	};
}

/* The device numbers the opcodes and the flags as the verbs do. */
static int vrdma_write_send(const struct vrdma_qp *qp,
			    struct vrdma_send_entry *entry,
			    const struct ib_send_wr *wr)
{
	void *next = entry + 1;

	/* ib_drain_sq() posts a WRITE to any kind of QP, to see it flushed. */
	if (wr->opcode >= VRDMA_OPCODES ||
	    !((qp->opcodes | BIT_ULL(IB_WR_RDMA_WRITE)) & BIT_ULL(wr->opcode)))
		return -EOPNOTSUPP;

	memset_after(entry, 0, stamp);
	entry->opcode = wr->opcode;
	entry->flags = wr->send_flags & (IB_SEND_FENCE | IB_SEND_SIGNALED |
					 IB_SEND_SOLICITED | IB_SEND_IP_CSUM);
	entry->wr_id = wr->wr_id;
	if (vrdma_qp_is_datagram(qp))
		next = vrdma_write_destination(qp, entry, wr);

	switch (wr->opcode) {
	case IB_WR_SEND:
		break;
	case IB_WR_SEND_WITH_IMM:
		entry->immediate = (__force u32)wr->ex.imm_data;
		break;
	case IB_WR_SEND_WITH_INV:
		entry->immediate = wr->ex.invalidate_rkey;
		break;
	case IB_WR_RDMA_WRITE_WITH_IMM:
		entry->immediate = (__force u32)wr->ex.imm_data;
		fallthrough;
	case IB_WR_RDMA_WRITE:
	case IB_WR_RDMA_READ:
		entry->remote_address = rdma_wr(wr)->remote_addr;
		entry->rkey = rdma_wr(wr)->rkey;
		break;
	case IB_WR_ATOMIC_CMP_AND_SWP:
	case IB_WR_ATOMIC_FETCH_AND_ADD:
		next = vrdma_write_atomic(entry, next, atomic_wr(wr));
		break;
	case IB_WR_LSO:
		if ((u32)ud_wr(wr)->hlen > qp->max_tso_header ||
		    (u32)ud_wr(wr)->mss > U16_MAX)
			return -EINVAL;
		next = vrdma_write_tso(entry, next, ud_wr(wr));
		break;
	case IB_WR_LOCAL_INV:
		entry->rkey = wr->ex.invalidate_rkey;
		return 0;
	case IB_WR_REG_MR:
		if (!to_vmr(reg_wr(wr)->mr)->extents)
			return -EINVAL;
		vrdma_write_registration(entry, next, reg_wr(wr));
		return 0;
	default:
		return -EOPNOTSUPP;
	}
	return vrdma_write_data(qp, entry, next, wr);
}

int vrdma_post_send(struct ib_qp *ibqp, const struct ib_send_wr *wr,
		    const struct ib_send_wr **bad_wr)
{
	struct vrdma_qp *qp = to_vqp(ibqp);
	struct vrdma_work_queue *queue = &qp->send;
	struct vrdma_dev *dev = qp->id.ctx->dev;
	unsigned long flags;
	int err = 0;

	if (qp->rxe.send && !wr)
		return vrdma_rxe_doorbell(qp);
	/* A program has filled its ring itself, and posts nothing here. */
	if (!vrdma_qp_is_kernel(qp)) {
		*bad_wr = wr;
		vrdma_wake(dev);
		return wr ? -EINVAL : 0;
	}

	spin_lock_irqsave(&queue->lock, flags);
	for (; wr; wr = wr->next) {
		struct vrdma_send_entry *entry =
			vrdma_ring_slot(&queue->ring, queue->head);

		if (queue->in_reset)
			err = -EINVAL;
		else if (!vrdma_has_room(queue, vrdma_tail(queue)))
			err = -ENOMEM;
		else
			err = vrdma_write_send(qp, entry, wr);
		if (err) {
			*bad_wr = wr;
			break;
		}
		if (vrdma_watches_dma(dev))
			vrdma_dma_check_post(ibqp->pd, queue, _RET_IP_);
		vrdma_publish(queue, &entry->stamp);
	}
	spin_unlock_irqrestore(&queue->lock, flags);

	vrdma_ring_doorbell(qp->id.ctx, qp->doorbell);
	if (unlikely(vrdma_failed(dev)) && queue->cq)
		vrdma_cq_notify_flush(queue->cq);
	return err;
}

/* @tail is the oldest index in use, which another CPU or the device writes. */
static int vrdma_post_receives(struct ib_pd *pd, struct vrdma_work_queue *queue,
			       u32 *tail, const struct ib_recv_wr *wr,
			       const struct ib_recv_wr **bad_wr, unsigned long caller)
{
	unsigned long flags;
	int err = 0;

	spin_lock_irqsave(&queue->lock, flags);
	for (; wr; wr = wr->next) {
		struct vrdma_recv_entry *entry =
			vrdma_ring_slot(&queue->ring, queue->head);

		/* A slot is written only after its reader has left it. */
		if (queue->in_reset || (u32)wr->num_sge > queue->max_sge)
			err = -EINVAL;
		else if (!vrdma_has_room(queue, virt_load_acquire(tail)))
			err = -ENOMEM;
		if (err) {
			*bad_wr = wr;
			break;
		}
		entry->count = wr->num_sge;
		entry->wr_id = wr->wr_id;
		vrdma_write_sges(entry + 1, wr->sg_list, wr->num_sge);
		if (vrdma_watches_dma(to_vdev(pd->device)))
			vrdma_dma_check_post(pd, queue, caller);
		vrdma_publish(queue, &entry->stamp);
	}
	spin_unlock_irqrestore(&queue->lock, flags);
	return err;
}

int vrdma_post_recv(struct ib_qp *ibqp, const struct ib_recv_wr *wr,
		    const struct ib_recv_wr **bad_wr)
{
	struct vrdma_qp *qp = to_vqp(ibqp);
	struct vrdma_qp_control *control = qp->buffer.memory;
	int err;

	if (!qp->recv.ring.entries) {
		*bad_wr = wr;
		return -EINVAL;
	}
	err = vrdma_post_receives(ibqp->pd, &qp->recv, &qp->recv.tail, wr, bad_wr, _RET_IP_);

	/* Either a flush under way sees the entries, or we see the flush. */
	virt_mb();
	if (unlikely(READ_ONCE(control->flushing)))
		vrdma_ring_doorbell(qp->id.ctx, qp->doorbell);
	if (unlikely(vrdma_failed(qp->id.ctx->dev)))
		vrdma_cq_notify_flush(qp->recv.cq);
	return err;
}

int vrdma_post_srq_recv(struct ib_srq *ibsrq, const struct ib_recv_wr *wr,
			const struct ib_recv_wr **bad_wr)
{
	struct vrdma_srq *srq = to_vsrq(ibsrq);
	struct vrdma_srq_control *control = srq->buffer.memory;

	return vrdma_post_receives(ibsrq->pd, &srq->queue, &control->consumer, wr, bad_wr,
				   _RET_IP_);
}
