// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/*
 * Polling and arming the kernel's completion queues. Once the device has
 * failed, the requests that it left unfinished come out here as flushed.
 */

#include <linux/if_vlan.h>

#include "verbs.h"

/* The completion at @index, if the device has written it. */
static struct vrdma_completion *vrdma_cq_peek(struct vrdma_cq *cq, u32 index)
{
	struct vrdma_completion *entry = vrdma_ring_slot(&cq->ring, index);

	/* The stamp is written last, so it is read first. */
	if (virt_load_acquire(&entry->stamp) != (index | VRDMA_STAMP_VALID))
		return NULL;
	return entry;
}

static void vrdma_cq_consume(struct vrdma_cq *cq, u32 count)
{
	cq->consumer += count;
	/* We have finished with the slots before the device may fill them. */
	virt_store_release(&cq->control->consumer, cq->consumer);
}

static void vrdma_free_slots(struct vrdma_work_queue *queue, u32 tail)
{
	/* Pairs with the check for room in post.c. */
	smp_store_release(&queue->tail, tail);
}

static void vrdma_read_datagram(const struct vrdma_completion *entry,
				struct ib_wc *wc)
{
	wc->wc_flags |= IB_WC_GRH | IB_WC_WITH_SMAC | IB_WC_WITH_NETWORK_HDR_TYPE;
	memcpy(wc->smac, entry->smac, sizeof(wc->smac));

	if (entry->network == VRDMA_NETWORK_ROCE_V2_IPV4)
		wc->network_hdr_type = RDMA_NETWORK_IPV4;
	else if (entry->network == VRDMA_NETWORK_ROCE_V2_IPV6)
		wc->network_hdr_type = RDMA_NETWORK_IPV6;
	else
		wc->network_hdr_type = RDMA_NETWORK_ROCE_V1;

	if (entry->vlan != VRDMA_NO_VLAN) {
		wc->wc_flags |= IB_WC_WITH_VLAN;
		wc->vlan_id = entry->vlan & VLAN_VID_MASK;
		wc->sl = entry->vlan >> VLAN_PRIO_SHIFT;
	}
}

static void vrdma_read_infiniband(const struct vrdma_completion *entry,
				  struct ib_wc *wc)
{
	const struct vrdma_infiniband_source *source = (const void *)entry->smac;

	if (entry->flags & VRDMA_WC_GRH)
		wc->wc_flags |= IB_WC_GRH;
	wc->slid = source->slid;
	wc->pkey_index = source->pkey_index;
	wc->sl = source->sl;
	wc->dlid_path_bits = source->dlid_path_bits;
}

static void vrdma_read_completion(const struct vrdma_completion *entry,
				  struct ib_wc *wc)
{
	struct vrdma_qp *qp = (struct vrdma_qp *)(uintptr_t)entry->cookie;
	struct vrdma_work_queue *queue;

	*wc = (struct ib_wc){
		.wr_id = entry->wr_id,
		.status = entry->status,
		.opcode = entry->opcode,
		.vendor_err = entry->cause,
		.byte_len = entry->byte_len,
		.qp = &qp->ibqp,
		.src_qp = entry->src_qp,
		.port_num = entry->port,
	};
	/* The only opcode that the kernel numbers differently. */
	if (entry->opcode == VRDMA_WC_OPCODE_REG_MR)
		wc->opcode = IB_WC_REG_MR;

	if (entry->flags & VRDMA_WC_WITH_IMM) {
		wc->wc_flags |= IB_WC_WITH_IMM;
		wc->ex.imm_data = (__force __be32)entry->immediate;
	}
	if (entry->flags & VRDMA_WC_WITH_INV) {
		wc->wc_flags |= IB_WC_WITH_INVALIDATE;
		wc->ex.invalidate_rkey = entry->immediate;
	}
	if (entry->flags & VRDMA_WC_IP_CSUM_OK)
		wc->wc_flags |= IB_WC_IP_CSUM_OK;
	if (entry->network == VRDMA_NETWORK_INFINIBAND)
		vrdma_read_infiniband(entry, wc);
	else if (entry->flags & VRDMA_WC_GRH)
		vrdma_read_datagram(entry, wc);

	if (entry->queue != VRDMA_WC_QUEUE_XRC_SRQ && vrdma_watches_dma(qp->id.ctx->dev))
		vrdma_dma_check_completion(qp, entry);
	if (entry->queue > VRDMA_WC_QUEUE_RECV)
		return;
	queue = entry->queue == VRDMA_WC_QUEUE_SEND ? &qp->send : &qp->recv;
	vrdma_free_slots(queue, entry->index + 1);
}

static bool vrdma_has_requests(struct vrdma_work_queue *queue)
{
	/* Pairs with the publishing of an entry in post.c. */
	return queue->tail != smp_load_acquire(&queue->head);
}

static int vrdma_flush_requests(struct vrdma_cq *cq, int budget, struct ib_wc *wc)
{
	struct vrdma_work_queue *queue;
	int count = 0;

	/* Both kinds of entry have the request's ID in the same place. */
	BUILD_BUG_ON(offsetof(struct vrdma_send_entry, wr_id) !=
		     offsetof(struct vrdma_recv_entry, wr_id));

	list_for_each_entry(queue, &cq->work_queues, cq_link) {
		while (count < budget && vrdma_has_requests(queue)) {
			const struct vrdma_recv_entry *entry =
				vrdma_ring_slot(&queue->ring, queue->tail);
			bool is_recv = queue == &queue->qp->recv;

			wc[count++] = (struct ib_wc){
				.wr_id = entry->wr_id,
				.status = IB_WC_WR_FLUSH_ERR,
				.opcode = is_recv ? IB_WC_RECV : IB_WC_SEND,
				.vendor_err = VRDMA_CAUSE_CODE_DEVICE_FAILED,
				.qp = &queue->qp->ibqp,
			};
			vrdma_free_slots(queue, queue->tail + 1);
		}
	}
	return count;
}

int vrdma_poll_cq(struct ib_cq *ibcq, int budget, struct ib_wc *wc)
{
	struct vrdma_cq *cq = to_vcq(ibcq);
	/* Read first: if it had failed by now, the ring holds all it ever will. */
	bool failed = vrdma_failed(cq->id.ctx->dev);
	const struct vrdma_completion *entry;
	unsigned long flags;
	int count = 0;

	spin_lock_irqsave(&cq->lock, flags);
	if (cq->resizing) {
		cq->polled_in_resize = true;
		goto unlock;
	}
	while (count < budget && (entry = vrdma_cq_peek(cq, cq->consumer + count)))
		vrdma_read_completion(entry, &wc[count++]);
	if (count)
		vrdma_cq_consume(cq, count);
	if (unlikely(failed))
		count += vrdma_flush_requests(cq, budget - count, wc + count);
unlock:
	spin_unlock_irqrestore(&cq->lock, flags);
	return count;
}

/* Whether a poll would find something. */
static bool vrdma_cq_is_ready(struct vrdma_cq *cq)
{
	struct vrdma_work_queue *queue;

	if (vrdma_cq_peek(cq, cq->consumer))
		return true;
	if (likely(!vrdma_failed(cq->id.ctx->dev)))
		return false;
	list_for_each_entry(queue, &cq->work_queues, cq_link)
		if (vrdma_has_requests(queue))
			return true;
	return false;
}

static void vrdma_cq_arm(struct vrdma_cq *cq, u64 kind)
{
	if (vrdma_profile_has(cq->id.ctx->dev, VRDMA_PROFILE_ARM_UNPOLLED)) {
		cq->arm_index = cq->consumer;
	} else if (cq->armed != kind) {
		/* A request that still waits keeps its index, or it could lose its event. */
		cq->arm_index = cq->consumer;
		while (!cq->resizing && vrdma_cq_peek(cq, cq->arm_index))
			cq->arm_index++;
	}
	cq->armed = kind;
}

/* A request for any completion that still waits outweighs a weaker one. */
u64 vrdma_cq_arm_kind(const struct vrdma_cq *cq, enum ib_cq_notify_flags notify)
{
	if ((notify & IB_CQ_SOLICITED_MASK) != IB_CQ_SOLICITED)
		return VRDMA_ARM_NEXT;
	return cq->armed ?: VRDMA_ARM_SOLICITED;
}

void vrdma_cq_publish_arm(struct vrdma_cq *cq, u64 *word)
{
	WRITE_ONCE(*word, cq->arm_index | cq->armed |
		   (u64)++cq->arm_sequence << VRDMA_ARM_SEQUENCE_SHIFT);
	/* Either the device sees the request, or we see its completion. */
	virt_mb();
}

/* For an event that the device won't send. */
static void vrdma_cq_raise_event(struct vrdma_cq *cq)
{
	cq->armed = 0;
	queue_work(vrdma_wq, &cq->handler_work);
}

/* Sees to the event of an armed queue that holds a completion already. */
static void vrdma_cq_request_event(struct vrdma_cq *cq)
{
	if (vrdma_failed(cq->id.ctx->dev))
		vrdma_cq_raise_event(cq);
	else
		vrdma_ring_doorbell(cq->id.ctx, cq->doorbell);
}

int vrdma_req_notify_cq(struct ib_cq *ibcq, enum ib_cq_notify_flags notify)
{
	struct vrdma_cq *cq = to_vcq(ibcq);
	unsigned long flags;
	int missed = 0;

	if (cq->id.ctx->rxe)
		return vrdma_rxe_arm(cq, notify);
	/* A program has armed its queue itself. */
	if (!cq->kernel) {
		vrdma_wake(cq->id.ctx->dev);
		return 0;
	}

	spin_lock_irqsave(&cq->lock, flags);
	vrdma_cq_arm(cq, vrdma_cq_arm_kind(cq, notify));
	if (cq->resizing)
		goto unlock;

	vrdma_cq_publish_arm(cq, &cq->control->arm);
	if (vrdma_cq_is_ready(cq)) {
		if (notify & IB_CQ_REPORT_MISSED_EVENTS)
			missed = 1;
		else
			vrdma_cq_request_event(cq);
	}
unlock:
	spin_unlock_irqrestore(&cq->lock, flags);
	return missed;
}

/* After a resize, during which arming was only noted. */
void vrdma_cq_rearm(struct vrdma_cq *cq)
{
	bool polled = cq->polled_in_resize;

	lockdep_assert_held(&cq->lock);
	cq->polled_in_resize = false;
	if (!cq->armed)
		return;
	/* That poll has missed completions which may have had their event. */
	if (polled && vrdma_cq_is_ready(cq)) {
		vrdma_cq_raise_event(cq);
		return;
	}
	vrdma_cq_publish_arm(cq, &cq->control->arm);
	if (vrdma_cq_is_ready(cq))
		vrdma_cq_request_event(cq);
}

/* Sends the completion event that a failed device owes. */
void vrdma_cq_notify_flush(struct vrdma_cq *cq)
{
	unsigned long flags;

	spin_lock_irqsave(&cq->lock, flags);
	if (cq->armed && !cq->resizing && vrdma_cq_is_ready(cq))
		vrdma_cq_request_event(cq);
	spin_unlock_irqrestore(&cq->lock, flags);
}

void vrdma_cq_attach(struct vrdma_work_queue *queue)
{
	if (!queue->cq)
		return;
	spin_lock_irq(&queue->cq->lock);
	list_add_tail(&queue->cq_link, &queue->cq->work_queues);
	spin_unlock_irq(&queue->cq->lock);
}

/* Drops a QP's completions. The others move up to close the gaps. */
static void vrdma_cq_purge(struct vrdma_cq *cq, const struct vrdma_qp *qp)
{
	u32 index = cq->consumer, dropped = 0;

	while (vrdma_cq_peek(cq, index))
		index++;
	while (index-- != cq->consumer) {
		struct vrdma_completion *entry = vrdma_ring_slot(&cq->ring, index);
		struct vrdma_completion *target;

		if (entry->cookie == (uintptr_t)qp) {
			dropped++;
		} else if (dropped) {
			target = vrdma_ring_slot(&cq->ring, index + dropped);
			*target = *entry;
			target->stamp = (index + dropped) | VRDMA_STAMP_VALID;
		}
	}
	vrdma_cq_consume(cq, dropped);
}

/* Empties a queue of a QP that the device has reset or destroyed. */
void vrdma_cq_clean(struct vrdma_work_queue *queue, bool detach)
{
	struct vrdma_cq *cq = queue->cq;

	if (!cq)
		return;
	mutex_lock(&cq->resize_lock);
	spin_lock_irq(&cq->lock);
	vrdma_cq_purge(cq, queue->qp);
	/* A poll of the QP's other CQ may be looking at this queue for the sanitizer. */
	spin_lock(&queue->lock);
	queue->head = 0;
	queue->may_unmap = 0;
	spin_unlock(&queue->lock);
	queue->tail = 0;
	if (detach)
		list_del(&queue->cq_link);
	spin_unlock_irq(&cq->lock);
	mutex_unlock(&cq->resize_lock);
}
