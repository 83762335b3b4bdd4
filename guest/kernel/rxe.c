// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/*
 * The queues of a program that uses rdma-core's provider for Soft-RoCE. The
 * driver allocates their rings, the program maps and fills them, and the device
 * reads them as they are. The program can write all of a ring, so nothing that
 * the driver reads there is used as an address or a length.
 */

#include <linux/log2.h>
#include <linux/mm.h>
#include <linux/sched/mm.h>
#include <linux/sched/signal.h>
#include <linux/vmalloc.h>
#include <rdma/rdma_user_rxe.h>

#include "verbs.h"

/* An offset for mmap() is a buffer's number, and then an offset in it. */
#define VRDMA_MAPPING_SHIFT 32

#define VRDMA_SAME_PLACE(ours, field, theirs, their_field) \
	static_assert(offsetof(struct ours, field) == offsetof(struct theirs, their_field))

static_assert(sizeof(struct vrdma_rxe_header) == sizeof(struct rxe_queue_buf));
VRDMA_SAME_PLACE(vrdma_rxe_header, index_mask, rxe_queue_buf, index_mask);
VRDMA_SAME_PLACE(vrdma_rxe_header, producer, rxe_queue_buf, producer_index);
VRDMA_SAME_PLACE(vrdma_rxe_header, consumer, rxe_queue_buf, consumer_index);
static_assert(sizeof(struct vrdma_rxe_send_entry) == sizeof(struct rxe_send_wqe));
VRDMA_SAME_PLACE(vrdma_rxe_send_entry, operands, rxe_send_wqe, wr.wr);
VRDMA_SAME_PLACE(vrdma_rxe_send_entry, data.count, rxe_send_wqe, dma.num_sge);
static_assert(sizeof(struct vrdma_rxe_recv_entry) == sizeof(struct rxe_recv_wqe));
VRDMA_SAME_PLACE(vrdma_rxe_recv_entry, data.count, rxe_recv_wqe, dma.num_sge);
static_assert(sizeof(struct vrdma_rxe_completion) == sizeof(struct ib_uverbs_wc));
VRDMA_SAME_PLACE(vrdma_rxe_completion, sl, ib_uverbs_wc, sl);

/* A buffer that a program may map. */
struct vrdma_mapping {
	struct vrdma_context *ctx;
	u32 number;
	void *memory;
	size_t length;
	/* Whose locked memory it counts as. */
	struct mm_struct *mm;
};

static void vrdma_mapping_uncharge(struct vrdma_mapping *mapping)
{
	atomic64_sub(PFN_UP(mapping->length), &mapping->mm->pinned_vm);
	mmdrop(mapping->mm);
}

/* A ring counts against RLIMIT_MEMLOCK, as one that a provider has pinned does. */
static bool vrdma_mapping_charge(struct vrdma_mapping *mapping)
{
	u64 pages = atomic64_add_return(PFN_UP(mapping->length), &current->mm->pinned_vm);

	mapping->mm = current->mm;
	mmgrab(mapping->mm);
	return pages <= PFN_DOWN(rlimit(RLIMIT_MEMLOCK)) || capable(CAP_IPC_LOCK);
}

static int vrdma_rxe_buffer_alloc(struct vrdma_context *ctx,
				  struct vrdma_buffer *buffer, size_t length)
{
	const gfp_t flags = GFP_KERNEL_ACCOUNT | __GFP_ZERO | __GFP_NOWARN;
	struct vrdma_mapping *mapping = kmalloc(sizeof(*mapping), flags);
	int err = -ENOMEM;

	if (!mapping)
		return err;
	*mapping = (struct vrdma_mapping){ .ctx = ctx, .length = length };
	if (vrdma_mapping_charge(mapping))
		mapping->memory = __vmalloc(length, flags);
	if (mapping->memory)
		err = xa_alloc(&ctx->mappings, &mapping->number, mapping,
			       xa_limit_31b, GFP_KERNEL_ACCOUNT);
	if (err) {
		vfree(mapping->memory);
		vrdma_mapping_uncharge(mapping);
		kfree(mapping);
		return err;
	}
	*buffer = (struct vrdma_buffer){
		.memory = mapping->memory,
		.length = length,
		.mapping = mapping,
	};
	return 0;
}

/* Before its memory is freed. Pages that are mapped last until they are unmapped. */
void vrdma_mapping_free(struct vrdma_mapping *mapping)
{
	struct vrdma_context *ctx = mapping->ctx;

	mutex_lock(&ctx->mappings_lock);
	xa_erase(&ctx->mappings, mapping->number);
	mutex_unlock(&ctx->mappings_lock);
	vrdma_mapping_uncharge(mapping);
	kfree(mapping);
}

int vrdma_rxe_mmap(struct vrdma_context *ctx, struct vm_area_struct *vma)
{
	size_t offset = lower_32_bits(vma->vm_pgoff << PAGE_SHIFT);
	size_t length = vma->vm_end - vma->vm_start, done;
	struct vrdma_mapping *mapping;
	int err = 0;

	mutex_lock(&ctx->mappings_lock);
	mapping = xa_load(&ctx->mappings,
			  vma->vm_pgoff >> (VRDMA_MAPPING_SHIFT - PAGE_SHIFT));
	if (!(vma->vm_flags & VM_SHARED) || !mapping ||
	    offset + length > mapping->length)
		err = -EINVAL;
	for (done = 0; done < length && !err; done += PAGE_SIZE)
		err = vm_insert_page(vma, vma->vm_start + done,
				     vmalloc_to_page(mapping->memory + offset + done));
	mutex_unlock(&ctx->mappings_lock);
	return err;
}

/* Lays a ring out from the page at @start on, and returns the page after it. */
static size_t vrdma_rxe_place(struct vrdma_ring_layout *layout, size_t start,
			      u32 capacity, u32 entry_size)
{
	layout->offset = start + sizeof(struct vrdma_rxe_header);
	layout->entries = roundup_pow_of_two(capacity + 1);
	layout->stride = roundup_pow_of_two(entry_size);
	return PAGE_ALIGN(layout->offset + (size_t)layout->entries * layout->stride);
}

/* Writes what the provider needs into a new ring, and says how to map it. */
static struct vrdma_rxe_header *
vrdma_rxe_start(const struct vrdma_buffer *buffer,
		const struct vrdma_ring_layout *layout, struct mminfo *info)
{
	size_t start = layout->offset - sizeof(struct vrdma_rxe_header);
	struct vrdma_rxe_header *header = buffer->memory + start;

	header->log2_stride = ilog2(layout->stride);
	header->index_mask = layout->entries - 1;
	*info = (struct mminfo){
		.offset = (u64)buffer->mapping->number << VRDMA_MAPPING_SHIFT | start,
		.size = PAGE_ALIGN(sizeof(*header) + layout->entries * layout->stride),
	};
	return header;
}

/* Empties a ring of requests, so that the provider finds it full at @capacity. */
static void vrdma_rxe_empty(struct vrdma_rxe_header *header, u32 capacity)
{
	if (!header)
		return;
	WRITE_ONCE(header->producer, 0);
	WRITE_ONCE(header->consumer, is_power_of_2(capacity + 1) ? 0 : capacity + 1);
}

static u32 vrdma_rxe_recv_size(u32 max_sge)
{
	return sizeof(struct vrdma_rxe_recv_entry) + max_sge * sizeof(struct vrdma_sge);
}

/* Refuses a size outside its range, and lets `vrdma why` know. */
static int vrdma_rxe_check(struct vrdma_context *ctx, enum vrdma_refused_verb verb,
			   enum vrdma_refused_field field, u32 value, u32 least,
			   u32 most)
{
	const struct vrdma_refusal refusal = {
		.value = value,
		.limit = most,
		.rounded_limit = most,
		.error = EINVAL,
		.verb = verb,
		.field = field,
	};

	if (value >= least && value <= most)
		return 0;
	vrdma_report_refusal(ctx, &refusal);
	return -EINVAL;
}

/* The memory of a new or resized CQ. @cqe becomes the size that it gets. */
int vrdma_rxe_cq_alloc(struct vrdma_context *ctx, enum vrdma_refused_verb verb,
		       u32 *cqe, struct vrdma_buffer *buffer,
		       struct vrdma_queue_buffer *queue, struct ib_udata *udata)
{
	const struct vrdma_device_info *info = &ctx->dev->info;
	struct rxe_create_cq_resp response;
	int err;

	err = vrdma_rxe_check(ctx, verb, VRDMA_REFUSED_FIELD_CQE, *cqe, 1,
			      info->limits.max_cqe);
	if (err)
		return err;
	*cqe = vrdma_cq_size(info->profile, &info->limits, *cqe);
	err = vrdma_rxe_buffer_alloc(ctx, buffer,
				     vrdma_rxe_place(&queue->ring, 0, *cqe,
						     sizeof(struct vrdma_rxe_completion)));
	if (err)
		return err;
	vrdma_rxe_start(buffer, &queue->ring, &response.mi);
	err = vrdma_udata_write(udata, &response, sizeof(response));
	if (err)
		vrdma_buffer_free(buffer);
	return err;
}

int vrdma_rxe_arm(struct vrdma_cq *cq, enum ib_cq_notify_flags notify)
{
	struct vrdma_context *ctx = cq->id.ctx;
	struct vrdma_rxe_header *header;
	u32 consumer, produced;
	u64 kind;

	mutex_lock(&cq->resize_lock);
	header = cq->buffer.memory;
	/* In this order, the consumer's index can't be ahead of the producer's. */
	consumer = virt_load_acquire(&header->consumer);
	produced = READ_ONCE(header->produced);

	spin_lock_irq(&cq->lock);
	kind = vrdma_cq_arm_kind(cq, notify);
	/* A request that still waits keeps its index, or it could lose its event. */
	if (vrdma_profile_has(ctx->dev, VRDMA_PROFILE_ARM_UNPOLLED))
		cq->arm_index = produced - ((produced - consumer) &
					    READ_ONCE(header->index_mask));
	else if (cq->armed != kind)
		cq->arm_index = produced;
	cq->armed = kind;
	vrdma_cq_publish_arm(cq, &header->arm);
	spin_unlock_irq(&cq->lock);

	if (READ_ONCE(header->produced) != cq->arm_index)
		vrdma_ring_doorbell(ctx, cq->doorbell);
	mutex_unlock(&cq->resize_lock);
	return 0;
}

static int vrdma_rxe_srq_memory(struct vrdma_context *ctx, u32 *capacity,
				u32 max_sge, struct vrdma_buffer *buffer,
				struct vrdma_queue_buffer *queue, struct mminfo *mi)
{
	const struct vrdma_device_info *info = &ctx->dev->info;
	int err;

	*capacity = vrdma_srq_size(info->profile, &info->limits, *capacity);
	err = vrdma_rxe_buffer_alloc(ctx, buffer,
				     vrdma_rxe_place(&queue->ring, 0, *capacity,
						     vrdma_rxe_recv_size(max_sge)));
	if (!err)
		vrdma_rxe_empty(vrdma_rxe_start(buffer, &queue->ring, mi), *capacity);
	return err;
}

int vrdma_rxe_srq_check(struct vrdma_context *ctx, const struct ib_srq_attr *attr)
{
	const struct vrdma_limits *limits = &ctx->dev->info.limits;

	return vrdma_rxe_check(ctx, VRDMA_REFUSED_VERB_CREATE_SRQ,
			       VRDMA_REFUSED_FIELD_MAX_WR, attr->max_wr, 1,
			       limits->max_srq_wr) ?:
	       vrdma_rxe_check(ctx, VRDMA_REFUSED_VERB_CREATE_SRQ,
			       VRDMA_REFUSED_FIELD_MAX_SGE, attr->max_sge, 0,
			       limits->max_sge);
}

/* Rounds the sizes in @request, and gets the SRQ its buffer. */
int vrdma_rxe_srq_alloc(struct vrdma_context *ctx, struct vrdma_buffer *buffer,
			struct vrdma_create_srq *request, struct ib_udata *udata)
{
	const struct vrdma_device_info *info = &ctx->dev->info;
	struct rxe_create_srq_resp response = {};
	int err;

	request->max_sge = vrdma_srq_sges(info->profile, &info->limits,
					  max(request->max_sge, 1U));
	err = vrdma_rxe_srq_memory(ctx, &request->capacity, request->max_sge,
				   buffer, &request->buffer, &response.mi);
	if (err)
		return err;
	err = vrdma_udata_write(udata, &response, sizeof(response));
	if (err)
		vrdma_buffer_free(buffer);
	return err;
}

/* Likewise for a resize, whose command has no response but an address for one. */
int vrdma_rxe_srq_realloc(struct vrdma_srq *srq, struct vrdma_buffer *buffer,
			  struct vrdma_resize_queue *request, struct ib_udata *udata)
{
	struct vrdma_context *ctx = srq->id.ctx;
	struct rxe_modify_srq_cmd user;
	struct mminfo mi;
	int err;

	err = vrdma_udata_read(udata, &user, sizeof(user)) ?:
	      vrdma_rxe_check(ctx, VRDMA_REFUSED_VERB_MODIFY_SRQ,
			      VRDMA_REFUSED_FIELD_MAX_WR, request->capacity, 1,
			      ctx->dev->info.limits.max_srq_wr) ?:
	      vrdma_rxe_srq_memory(ctx, &request->capacity, srq->queue.max_sge,
				   buffer, &request->buffer, &mi);
	if (err)
		return err;
	if (!copy_to_user(u64_to_user_ptr(user.mmap_info_addr), &mi, sizeof(mi)))
		return 0;
	vrdma_buffer_free(buffer);
	return -EFAULT;
}

/* Checks the sizes in @init, and rounds them. */
int vrdma_rxe_qp_check(struct vrdma_context *ctx, struct ib_qp_init_attr *init)
{
	const struct vrdma_limits *limits = &ctx->dev->info.limits;
	u32 profile = ctx->dev->info.profile;
	struct ib_qp_cap *cap = &init->cap;
	const struct {
		enum vrdma_refused_field field;
		u32 value, most;
	} sizes[] = {
		{ VRDMA_REFUSED_FIELD_MAX_SEND_WR, cap->max_send_wr, limits->max_qp_wr },
		{ VRDMA_REFUSED_FIELD_MAX_SEND_SGE, cap->max_send_sge, limits->max_sge },
		{ VRDMA_REFUSED_FIELD_MAX_INLINE_DATA, cap->max_inline_data,
		  limits->max_inline_data },
		{ VRDMA_REFUSED_FIELD_MAX_RECV_WR, init->srq ? 0 : cap->max_recv_wr,
		  limits->max_qp_wr },
		{ VRDMA_REFUSED_FIELD_MAX_RECV_SGE, init->srq ? 0 : cap->max_recv_sge,
		  limits->max_sge },
	};
	int i, err = 0;

	if (init->qp_type != IB_QPT_RC && init->qp_type != IB_QPT_UC &&
	    init->qp_type != IB_QPT_UD)
		return -EOPNOTSUPP;
	for (i = 0; i < ARRAY_SIZE(sizes) && !err; i++)
		err = vrdma_rxe_check(ctx, VRDMA_REFUSED_VERB_CREATE_QP,
				      sizes[i].field, sizes[i].value, 0, sizes[i].most);
	if (err)
		return err;

	cap->max_send_wr = vrdma_sq_size(profile, limits, cap->max_send_wr);
	cap->max_send_sge = max(cap->max_send_sge, 1U);
	cap->max_inline_data = vrdma_inline_size(profile, limits, cap->max_inline_data,
						 cap->max_send_sge);
	if (!init->srq) {
		cap->max_recv_sge = vrdma_rq_sges(profile, limits, max(cap->max_recv_sge, 1U));
		cap->max_recv_wr = vrdma_rq_size(profile, limits, cap->max_recv_wr,
						 cap->max_recv_sge);
	}
	return 0;
}

/* The provider maps both rings even if they hold nothing, unless there is an SRQ. */
int vrdma_rxe_qp_alloc(struct vrdma_qp *qp, struct vrdma_create_qp *request,
		       struct ib_udata *udata)
{
	struct vrdma_context *ctx = to_vpd(qp->ibqp.pd)->id.ctx;
	const struct ib_qp_cap *cap = &qp->cap;
	u32 data = max3(cap->max_send_sge * (u32)sizeof(struct vrdma_sge),
			cap->max_inline_data, (u32)VRDMA_ATOMIC_WRITE_BYTES);
	struct rxe_create_qp_resp response = {};
	size_t size;
	int err;

	size = vrdma_rxe_place(&request->send_ring, 0, cap->max_send_wr,
			       sizeof(struct vrdma_rxe_send_entry) + data);
	if (!request->srq)
		size = vrdma_rxe_place(&request->recv_ring, size, cap->max_recv_wr,
				       vrdma_rxe_recv_size(cap->max_recv_sge));
	err = vrdma_rxe_buffer_alloc(ctx, &qp->buffer, size);
	if (err)
		return err;

	qp->rxe.send = vrdma_rxe_start(&qp->buffer, &request->send_ring,
				       &response.sq_mi);
	if (!request->srq)
		qp->rxe.recv = vrdma_rxe_start(&qp->buffer, &request->recv_ring,
					       &response.rq_mi);
	vrdma_rxe_qp_entered(qp, IB_QPS_RESET);
	err = vrdma_udata_write(udata, &response, sizeof(response));
	if (err)
		vrdma_buffer_free(&qp->buffer);
	return err;
}

void vrdma_rxe_qp_entered(struct vrdma_qp *qp, enum ib_qp_state state)
{
	WRITE_ONCE(qp->rxe.state, state);
	if (state != IB_QPS_RESET)
		return;
	vrdma_rxe_empty(qp->rxe.send, qp->cap.max_send_wr);
	vrdma_rxe_empty(qp->rxe.recv, qp->cap.max_recv_wr);
}

/* The requests are in the ring by now, where the device has not looked yet. */
static noinline int vrdma_rxe_refuse_sends(struct vrdma_qp *qp, enum ib_qp_state state)
{
	const struct vrdma_rxe_send_entry *first = (void *)(qp->rxe.send + 1);
	const struct vrdma_refusal refusal = {
		.wr_id = READ_ONCE(first->wr_id),
		.value = state,
		.queue = qp->ibqp.qp_num,
		/* In every profile: this may be ibv_wr_complete(), which has no other. */
		.error = EINVAL,
		.verb = VRDMA_REFUSED_VERB_POST_SEND,
		.field = VRDMA_REFUSED_FIELD_QP_STATE,
	};

	WRITE_ONCE(qp->rxe.send->producer, 0);
	vrdma_report_refusal(qp->id.ctx, &refusal);
	return -refusal.error;
}

/*
 * The provider makes this system call after each list of sends. A handler of
 * our own for the command would be quicker, but uverbs keeps calling those
 * after the module is gone.
 */
int vrdma_rxe_doorbell(struct vrdma_qp *qp)
{
	enum ib_qp_state state = READ_ONCE(qp->rxe.state);

	if (unlikely(state < IB_QPS_RTS))
		return vrdma_rxe_refuse_sends(qp, state);
	vrdma_ring_doorbell(qp->id.ctx, qp->doorbell);
	/* So that the sanitizer sees the buffers as they were posted. */
	if (vrdma_is_sanitized(qp->id.ctx))
		vrdma_sync(qp->id.ctx);
	return 0;
}
