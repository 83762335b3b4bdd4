// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/*
 * For the sanitizer: what the kernel's users have mapped for DMA. They get the
 * same virtual addresses as without it, but through operations of ours.
 */

#include <linux/dma-map-ops.h>
#include <linux/interval_tree.h>

#include "verbs.h"

#define VRDMA_DMA_FINDINGS 8

struct vrdma_dma {
	struct vrdma_dev *dev;
	/* Guards all below. */
	spinlock_t lock;
	struct rb_root_cached mappings;
	/* A mapping found no memory to be noted in, so nothing is certain any more. */
	bool has_lost_track;
	/* Those that work has yet to report. More are dropped. */
	struct {
		struct vrdma_reported_misuse misuse;
		unsigned long caller;
	} findings[VRDMA_DMA_FINDINGS];
	unsigned int finding_count;
	struct work_struct work;
	/* Work's own: the last place that it has reported. */
	unsigned long caller;
	u32 place;
};

static dma_addr_t vrdma_dma_map(struct device *device, phys_addr_t physical, size_t size,
				enum dma_data_direction direction, unsigned long attrs)
{
	struct interval_tree_node *node = kmalloc(sizeof(*node), GFP_ATOMIC | __GFP_NOWARN);
	unsigned long flags, address = (uintptr_t)phys_to_virt(physical);
	struct vrdma_dma *dma = dev_get_drvdata(device);

	spin_lock_irqsave(&dma->lock, flags);
	if (node) {
		node->start = address;
		node->last = address + max_t(size_t, size, 1) - 1;
		interval_tree_insert(node, &dma->mappings);
	} else {
		if (!dma->has_lost_track)
			dev_warn(device, "out of memory: the sanitizer checks no more DMA mappings\n");
		dma->has_lost_track = true;
	}
	spin_unlock_irqrestore(&dma->lock, flags);
	return address;
}

static void vrdma_dma_unmap(struct device *device, dma_addr_t address, size_t size,
			    enum dma_data_direction direction, unsigned long attrs)
{
	unsigned long flags, last = address + max_t(size_t, size, 1) - 1;
	struct vrdma_dma *dma = dev_get_drvdata(device);
	struct interval_tree_node *node;

	spin_lock_irqsave(&dma->lock, flags);
	node = interval_tree_iter_first(&dma->mappings, address, address);
	while (node && (node->start != address || node->last != last))
		node = interval_tree_iter_next(node, address, address);
	if (node)
		interval_tree_remove(node, &dma->mappings);
	spin_unlock_irqrestore(&dma->lock, flags);
	kfree(node);
}

#ifndef HAVE_DMA_MAP_PHYS
static dma_addr_t vrdma_dma_map_page(struct device *device, struct page *page,
				     unsigned long offset, size_t size,
				     enum dma_data_direction direction, unsigned long attrs)
{
	return vrdma_dma_map(device, page_to_phys(page) + offset, size, direction, attrs);
}
#endif

static int vrdma_dma_map_sg(struct device *device, struct scatterlist *list, int count,
			    enum dma_data_direction direction, unsigned long attrs)
{
	struct scatterlist *sg;
	int i;

	for_each_sg(list, sg, count, i) {
		sg_dma_address(sg) = vrdma_dma_map(device, sg_phys(sg), sg->length, direction, attrs);
		sg_dma_len(sg) = sg->length;
	}
	return count;
}

static void vrdma_dma_unmap_sg(struct device *device, struct scatterlist *list, int count,
			       enum dma_data_direction direction, unsigned long attrs)
{
	struct scatterlist *sg;
	int i;

	for_each_sg(list, sg, count, i)
		vrdma_dma_unmap(device, (uintptr_t)sg_virt(sg), sg->length, direction, attrs);
}

static void *vrdma_dma_alloc(struct device *device, size_t size, dma_addr_t *address, gfp_t gfp,
			     unsigned long attrs)
{
	void *memory = alloc_pages_exact(size, gfp | __GFP_ZERO);

	if (memory)
		*address = vrdma_dma_map(device, virt_to_phys(memory), size, DMA_BIDIRECTIONAL, attrs);
	return memory;
}

static void vrdma_dma_free(struct device *device, size_t size, void *memory, dma_addr_t address,
			   unsigned long attrs)
{
	vrdma_dma_unmap(device, address, size, DMA_BIDIRECTIONAL, attrs);
	free_pages_exact(memory, size);
}

static const struct dma_map_ops vrdma_dma_ops = {
#ifdef HAVE_DMA_MAP_PHYS
	.map_phys = vrdma_dma_map,
	.unmap_phys = vrdma_dma_unmap,
#else
	.map_page = vrdma_dma_map_page,
	.unmap_page = vrdma_dma_unmap,
#endif
	.map_sg = vrdma_dma_map_sg,
	.unmap_sg = vrdma_dma_unmap_sg,
	.alloc = vrdma_dma_alloc,
	.free = vrdma_dma_free,
};

static void vrdma_dma_report(struct work_struct *work)
{
	struct vrdma_dma *dma = container_of(work, struct vrdma_dma, work);
	struct vrdma_context *ctx = &dma->dev->kernel;
	struct vrdma_reported_misuse misuse;
	struct vrdma_place place;
	unsigned long caller;

	spin_lock_irq(&dma->lock);
	while (dma->finding_count) {
		misuse = dma->findings[--dma->finding_count].misuse;
		caller = dma->findings[dma->finding_count].caller;
		spin_unlock_irq(&dma->lock);

		if (caller && xchg(&dma->caller, caller) != caller) {
			memset(&place, 0, sizeof(place));
			snprintf((char *)place.text, sizeof(place.text), "%pS", (void *)caller);
			dma->place = vrdma_report_place(ctx, &place);
		}
		misuse.place = caller ? dma->place : 0;
		vrdma_command(ctx, VRDMA_COMMAND_REPORT_MISUSE, &misuse, sizeof(misuse), NULL, 0);
		spin_lock_irq(&dma->lock);
	}
	spin_unlock_irq(&dma->lock);
}

/* Has @misuse reported, and returns true, if a byte of the range is not mapped. */
static bool vrdma_dma_check(struct vrdma_dma *dma, u64 address, u64 length,
			    struct vrdma_reported_misuse *misuse, unsigned long caller)
{
	struct interval_tree_node *node;
	u64 end = address + length;
	unsigned long flags;

	spin_lock_irqsave(&dma->lock, flags);
	while (address < end && (node = interval_tree_iter_first(&dma->mappings, address, address)))
		address = node->last + 1;
	if (address < end && !dma->has_lost_track && dma->finding_count < VRDMA_DMA_FINDINGS) {
		misuse->value = address;
		dma->findings[dma->finding_count].misuse = *misuse;
		dma->findings[dma->finding_count++].caller = caller;
		queue_work(vrdma_wq, &dma->work);
	}
	spin_unlock_irqrestore(&dma->lock, flags);
	return address < end;
}

/* Where a send entry has its SGEs. */
static const void *vrdma_sges_of(const struct vrdma_qp *qp, const struct vrdma_send_entry *entry)
{
	const void *next = entry + 1;

	if (vrdma_qp_is_datagram(qp))
		next += sizeof(struct vrdma_address);
	if (entry->opcode == IB_WR_ATOMIC_CMP_AND_SWP || entry->opcode == IB_WR_ATOMIC_FETCH_AND_ADD)
		next += sizeof(struct vrdma_atomic_operands);
	return next + ALIGN(entry->header_length, VRDMA_TSO_HEADER_ALIGNMENT);
}

/*
 * Checks the request with this index, as @caller posts it or else later. Other
 * keys than the PD's own are checked as they are registered.
 */
static bool vrdma_dma_is_mapped(const struct ib_pd *pd, struct vrdma_work_queue *queue,
				u32 index, unsigned long caller)
{
	const struct vrdma_recv_entry *receive = vrdma_ring_slot(&queue->ring, index);
	const struct vrdma_send_entry *send = (const void *)receive;
	const struct vrdma_sge *sge = (const void *)(receive + 1);
	struct vrdma_dma *dma = to_vdev(pd->device)->dma;
	struct vrdma_reported_misuse misuse = {
		.wr_id = receive->wr_id,
		.qp_num = queue->qp ? queue->qp->ibqp.qp_num : 0,
		.kind = caller ? VRDMA_MISUSE_KIND_DMA_NOT_MAPPED : VRDMA_MISUSE_KIND_DMA_UNMAPPED_EARLY,
	};
	u32 count = receive->count;

	if (queue->qp && queue == &queue->qp->send) {
		sge = vrdma_sges_of(queue->qp, send);
		count = send->flags & VRDMA_SEND_INLINE ? 0 : send->count;
		if (send->opcode == IB_WR_REG_MR && caller) {
			const struct vrdma_reg_operands *operands = (const void *)sge;
			const struct vrdma_extent *extent = phys_to_virt(operands->extents.address);
			u32 left = operands->extents.count;

			for (; left; left--, extent++)
				if (vrdma_dma_check(dma, (uintptr_t)phys_to_virt(extent->address),
						    extent->length, &misuse, caller))
					return false;
		}
	}
	for (; count; count--, sge++)
		if (sge->lkey == pd->local_dma_lkey &&
		    vrdma_dma_check(dma, sge->address, sge->length, &misuse, caller))
			return false;
	return true;
}

/* For the request at the head of @queue, whose lock is held. */
void vrdma_dma_check_post(const struct ib_pd *pd, struct vrdma_work_queue *queue,
			  unsigned long caller)
{
	/* What was never mapped must not count as unmapped early too. */
	if (!vrdma_dma_is_mapped(pd, queue, queue->head, caller))
		queue->may_unmap = queue->head + 1;
}

/* The buffers up to @end may be unmapped from now on. With @check, not before. */
static void vrdma_dma_release(struct vrdma_work_queue *queue, const u32 *end, bool check)
{
	unsigned long flags;

	spin_lock_irqsave(&queue->lock, flags);
	for (; (s32)(*end - queue->may_unmap) > 0; queue->may_unmap++)
		if (check)
			vrdma_dma_is_mapped(queue->qp->ibqp.pd, queue, queue->may_unmap, 0);
	spin_unlock_irqrestore(&queue->lock, flags);
}

/* Neither a QP in the error state nor a failed device reaches memory any more. */
static bool vrdma_is_running(const struct vrdma_qp *qp)
{
	const struct vrdma_qp_control *control = qp->buffer.memory;

	return !READ_ONCE(control->flushing) && !vrdma_failed(qp->id.ctx->dev);
}

/*
 * As a completion is polled, and before its slots are free. One of a receive may be
 * the peer's answer, which shows that it has the data of a send: SRP's initiator then
 * unmaps that, and polls its send CQ only when it needs room.
 */
void vrdma_dma_check_completion(struct vrdma_qp *qp, const struct vrdma_completion *entry)
{
	bool check = !entry->status && vrdma_is_running(qp);
	u32 end = entry->index + 1;

	vrdma_dma_release(&qp->send, entry->queue == VRDMA_WC_QUEUE_SEND ? &end : &qp->send.head,
			  check);
	if (entry->queue == VRDMA_WC_QUEUE_RECV)
		vrdma_dma_release(&qp->recv, &end, check);
}

/*
 * Before a kernel QP is moved to the error or the RESET state, or destroyed.
 * Its sends may have completed long ago, unsignaled or not polled.
 */
void vrdma_dma_check_stop(struct vrdma_qp *qp)
{
	vrdma_dma_release(&qp->send, &qp->send.head, false);
	vrdma_dma_release(&qp->recv, &qp->recv.head, qp->is_connected && vrdma_is_running(qp));
}

int vrdma_dma_start(struct vrdma_dev *dev)
{
	struct vrdma_dma *dma = kzalloc(sizeof(*dma), GFP_KERNEL);

	if (!dma)
		return -ENOMEM;
	dma->dev = dev;
	spin_lock_init(&dma->lock);
	INIT_WORK(&dma->work, vrdma_dma_report);
	dev_set_drvdata(dev->alias, dma);
	set_dma_ops(dev->alias, &vrdma_dma_ops);
	dev->dma = dma;
	return 0;
}

/* When the device has no users left. */
void vrdma_dma_stop(struct vrdma_dev *dev)
{
	struct interval_tree_node *node, *next;
	struct vrdma_dma *dma = dev->dma;

	flush_work(&dma->work);
	set_dma_ops(dev->alias, NULL);
	rbtree_postorder_for_each_entry_safe(node, next, &dma->mappings.rb_root, rb)
		kfree(node);
	kfree(dma);
	dev->dma = NULL;
}
