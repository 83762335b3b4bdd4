// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/*
 * On-demand paging. The device keeps a copy of a part of the program's page
 * table: faults and prefetches add to it, and the MMU notifier takes away.
 */

#include <linux/hmm.h>
#include <linux/sched/mm.h>
#include <linux/sched/signal.h>
#include <rdma/restrack.h>

#include "verbs.h"

#define VRDMA_BATCH_PAGES 256
/* One fault brings in no more, however long its request is. */
#define VRDMA_FAULT_BYTES SZ_4M
/* The driver remembers in which pieces of this size the device may have pages, modulo a count. */
#define VRDMA_CHUNK_SHIFT 21
#define VRDMA_CHUNKS 4096

struct vrdma_odp {
	struct vrdma_mr *mr;
	struct mmu_interval_notifier notifier;
	/* The region's first and last address in the program. */
	unsigned long first, last;
	/* Orders the commands. Reclaim takes it, so its holder allocates nothing. */
	struct mutex lock;
	/* The device has the region no more. */
	bool gone;
	DECLARE_BITMAP(chunks, VRDMA_CHUNKS);
	refcount_t users;
	struct completion unused;
	/* In pages. */
	struct ib_odp_counters counters;
};

/* What one walk of the page table needs. */
struct vrdma_batch {
	struct vrdma_extent extents[VRDMA_BATCH_PAGES];
	unsigned long pfns[VRDMA_BATCH_PAGES];
	/* HMM_PFN_REQ_*. */
	unsigned long request;
	atomic64_t *counter;
};

static int vrdma_odp_command(struct vrdma_odp *odp, enum vrdma_command command,
			     const void *request, size_t size, atomic64_t *counter)
{
	struct vrdma_pages_changed changed;
	int err;

	lockdep_assert_held(&odp->lock);
	if (odp->gone)
		return 0;
	err = vrdma_command(odp->mr->id.ctx, command, request, size, &changed,
			    sizeof(changed));
	if (!err)
		atomic64_add(PFN_UP(changed.bytes), counter);
	return err;
}

static bool vrdma_odp_may_have(const struct vrdma_odp *odp, unsigned long first, unsigned long last)
{
	unsigned long chunk = first >> VRDMA_CHUNK_SHIFT;
	unsigned long count = min((last >> VRDMA_CHUNK_SHIFT) - chunk + 1, (unsigned long)VRDMA_CHUNKS);

	for (; count; count--, chunk++)
		if (test_bit(chunk % VRDMA_CHUNKS, odp->chunks))
			return true;
	return false;
}

static void vrdma_odp_unmap(struct vrdma_odp *odp, unsigned long first, unsigned long last)
{
	const struct vrdma_region_range request = {
		.mr = odp->mr->id.handle,
		.offset = first - odp->first,
		.length = last - first + 1,
	};
	int err;

	if (!vrdma_odp_may_have(odp, first, last))
		return;
	err = vrdma_odp_command(odp, VRDMA_COMMAND_UNMAP_PAGES, &request, sizeof(request),
				&odp->counters.invalidations);
	/* The pages are about to be somebody else's. */
	if (WARN_ON_ONCE(err && err != -EIO))
		vrdma_abort(odp->mr->id.ctx->dev, VRDMA_GOODBYE_REASON_REMOVED);
}

static bool vrdma_odp_invalidate(struct mmu_interval_notifier *notifier,
				 const struct mmu_notifier_range *range,
				 unsigned long sequence)
{
	struct vrdma_odp *odp = container_of(notifier, struct vrdma_odp, notifier);
	unsigned long first = max(range->start, odp->first);
	unsigned long last = min(range->end - 1, odp->last);

	if (!mmu_notifier_range_blockable(range))
		return false;
	mutex_lock(&odp->lock);
	mmu_interval_set_seq(notifier, sequence);
	if (first <= last)
		vrdma_odp_unmap(odp, first, last);
	mutex_unlock(&odp->lock);
	return true;
}

static const struct mmu_interval_notifier_ops vrdma_odp_notifier_ops = {
	.invalidate = vrdma_odp_invalidate,
};

/* Gives the device the pages of a walk: one command for each run with the same rights. */
static int vrdma_odp_offer(struct vrdma_odp *odp, struct vrdma_batch *batch,
			   unsigned long address, unsigned long end)
{
	unsigned long mask = HMM_PFN_VALID, *pfn = batch->pfns;
	int err = 0;

	if (ib_access_writable(odp->mr->access))
		mask |= HMM_PFN_WRITE;
	while (address < end && !err) {
		unsigned long rights = *pfn & mask;
		struct vrdma_map_pages request = {
			.mr = odp->mr->id.handle,
			.flags = rights & HMM_PFN_WRITE ? VRDMA_PAGES_WRITABLE : 0,
			.offset = address - odp->first,
			.extents.address = virt_to_phys(batch->extents),
		};

		for (; address < end && (*pfn & mask) == rights; pfn++) {
			unsigned long next = min(end, ALIGN(address + 1, PAGE_SIZE));

			if (rights & HMM_PFN_VALID) {
				__set_bit((address >> VRDMA_CHUNK_SHIFT) % VRDMA_CHUNKS, odp->chunks);
				batch->extents[request.extents.count++] = (struct vrdma_extent){
					page_to_phys(hmm_pfn_to_page(*pfn)) + offset_in_page(address),
					next - address,
				};
			}
			/* Whoever cleans the page must first take it from the device. */
			if (rights & HMM_PFN_WRITE)
				set_page_dirty(compound_head(hmm_pfn_to_page(*pfn)));
			address = next;
		}
		if (request.extents.count)
			err = vrdma_odp_command(odp, VRDMA_COMMAND_MAP_PAGES, &request,
						sizeof(request), batch->counter);
	}
	return err;
}

/* -EBUSY means that the page table has changed meanwhile. */
static int vrdma_odp_map_batch(struct vrdma_odp *odp, struct vrdma_batch *batch,
			       unsigned long address, unsigned long end)
{
	struct hmm_range range = {
		.notifier = &odp->notifier,
		.notifier_seq = mmu_interval_read_begin(&odp->notifier),
		.start = ALIGN_DOWN(address, PAGE_SIZE),
		.end = PAGE_ALIGN(end),
		.hmm_pfns = batch->pfns,
		.default_flags = batch->request,
	};
	int err;

	mmap_read_lock(odp->notifier.mm);
	err = hmm_range_fault(&range);
	mmap_read_unlock(odp->notifier.mm);
	if (err)
		return err;

	mutex_lock(&odp->lock);
	if (mmu_interval_read_retry(&odp->notifier, range.notifier_seq))
		err = -EBUSY;
	else
		err = vrdma_odp_offer(odp, batch, address, end);
	mutex_unlock(&odp->lock);
	return err;
}

/* Advances @address past what it has mapped, which is all before the first bad page. */
static int vrdma_odp_map(struct vrdma_odp *odp, unsigned long *address, u64 length,
			 unsigned long request, atomic64_t *counter)
{
	unsigned long deadline = jiffies + msecs_to_jiffies(HMM_RANGE_DEFAULT_TIMEOUT);
	unsigned long pages = VRDMA_BATCH_PAGES, end = *address + length;
	struct vrdma_batch *batch;
	int err = 0;

	if (*address >= TASK_SIZE_MAX || !mmget_not_zero(odp->notifier.mm))
		return -EFAULT;
	batch = kmalloc(sizeof(*batch), GFP_KERNEL);
	if (!batch) {
		err = -ENOMEM;
		goto put_mm;
	}
	batch->request = request;
	batch->counter = counter;

	while (*address < end && !err) {
		unsigned long next = min(end, ALIGN_DOWN(*address, PAGE_SIZE) + pages * PAGE_SIZE);

		err = fatal_signal_pending(current) ? -EINTR :
		      vrdma_odp_map_batch(odp, batch, *address, next);
		if (!err) {
			*address = next;
			deadline = jiffies + msecs_to_jiffies(HMM_RANGE_DEFAULT_TIMEOUT);
		} else if (err == -EBUSY && time_before(jiffies, deadline)) {
			err = 0;
		} else if (err != -EINTR && pages > 1) {
			pages /= 2;
			err = 0;
		}
		cond_resched();
	}
	kfree(batch);
put_mm:
	mmput(odp->notifier.mm);
	return err;
}

static struct vrdma_odp *vrdma_odp_get(struct vrdma_dev *dev, u32 key)
{
	struct vrdma_odp *odp;

	xa_lock(&dev->odp_regions);
	odp = xa_load(&dev->odp_regions, key);
	if (odp)
		refcount_inc(&odp->users);
	xa_unlock(&dev->odp_regions);
	return odp;
}

static void vrdma_odp_put(struct vrdma_odp *odp)
{
	if (refcount_dec_and_test(&odp->users))
		complete(&odp->unused);
}

static bool vrdma_odp_has(const struct vrdma_odp *odp, u64 offset, u64 length)
{
	return length && offset <= odp->last - odp->first &&
	       length - 1 <= odp->last - odp->first - offset;
}

/* Returns whether the fault's first byte can't be had. */
static bool vrdma_odp_fault(struct vrdma_odp *odp, const struct vrdma_page_fault *fault)
{
	unsigned long first = odp->first + fault->offset, address = first;
	unsigned long request = HMM_PFN_REQ_FAULT;
	int err;

	if (!vrdma_odp_has(odp, fault->offset, fault->length))
		return true;
	if (fault->flags & VRDMA_PAGES_WRITABLE)
		request |= HMM_PFN_REQ_WRITE;
	err = vrdma_odp_map(odp, &address, min_t(u64, fault->length, VRDMA_FAULT_BYTES), request,
			    &odp->counters.faults);
	return err != -EBUSY && address == first;
}

/* Each QP has its own work, so a fault that takes long holds up no other. */
void vrdma_qp_fault_work(struct work_struct *work)
{
	struct vrdma_qp *qp = container_of(work, struct vrdma_qp, fault_work);
	const struct vrdma_object object = { .handle = qp->id.handle };
	struct vrdma_end_fault end = { .qp = qp->id.handle };
	struct vrdma_context *ctx = qp->id.ctx;
	struct vrdma_odp *odp;

	if (vrdma_command(ctx, VRDMA_COMMAND_QUERY_FAULT, &object, sizeof(object), &end.fault,
			  sizeof(end.fault)) || !end.fault.key)
		return;
	/* If the region has gone, the next try finds that out. */
	odp = vrdma_odp_get(ctx->dev, end.fault.key);
	if (odp) {
		end.failed = vrdma_odp_fault(odp, &end.fault);
		vrdma_odp_put(odp);
	}
	vrdma_command(ctx, VRDMA_COMMAND_END_FAULT, &end, sizeof(end), NULL, 0);
}

static int vrdma_odp_prefetch(struct ib_pd *ibpd, const struct ib_sge *sge,
			      unsigned long request, bool must_succeed)
{
	struct vrdma_odp *odp = vrdma_odp_get(to_vdev(ibpd->device), sge->lkey);
	unsigned long address;
	u64 offset;
	int err;

	if (!odp)
		return -ENOENT;
	offset = sge->addr - (odp->mr->access & IB_ZERO_BASED ? 0 : odp->mr->ibmr.iova);
	address = odp->first + offset;
	if (READ_ONCE(odp->mr->ibmr.pd) != ibpd)
		err = -ENOENT;
	else if ((request & HMM_PFN_REQ_WRITE) && !ib_access_writable(odp->mr->access))
		err = -EPERM;
	else if (sge->length && !vrdma_odp_has(odp, offset, sge->length))
		err = -EFAULT;
	else if (vrdma_odp_map(odp, &address, sge->length, request, &odp->counters.prefetch))
		err = must_succeed ? -EFAULT : 0;
	else
		err = 0;
	vrdma_odp_put(odp);
	return err;
}

/* It is done on return even without IB_UVERBS_ADVISE_MR_FLAG_FLUSH. */
int vrdma_advise_mr(struct ib_pd *ibpd, enum ib_uverbs_advise_mr_advice advice, u32 flags,
		    struct ib_sge *sges, u32 count, struct uverbs_attr_bundle *attrs)
{
	static const unsigned long requests[] = {
		[IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH] = HMM_PFN_REQ_FAULT,
		[IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE] = HMM_PFN_REQ_FAULT | HMM_PFN_REQ_WRITE,
		[IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT] = 0,
	};
	int err = 0;
	u32 i;

	if (advice >= ARRAY_SIZE(requests))
		return -EOPNOTSUPP;
	for (i = 0; i < count && !err; i++)
		err = vrdma_odp_prefetch(ibpd, &sges[i], requests[advice],
					 flags & IB_UVERBS_ADVISE_MR_FLAG_FLUSH);
	return err;
}

/* Waits for the faults and prefetches that are under way. */
static void vrdma_odp_free(struct vrdma_odp *odp)
{
	/* The device may have given the key to a new region already. */
	xa_cmpxchg(&odp->mr->id.ctx->dev->odp_regions, odp->mr->ibmr.lkey, odp, NULL, 0);
	vrdma_odp_put(odp);
	wait_for_completion(&odp->unused);
	mmu_interval_notifier_remove(&odp->notifier);
	kfree(odp);
}

/* For a region that the device has just made, and that has no page yet. */
int vrdma_odp_start(struct vrdma_mr *mr, u64 start, u64 length)
{
	struct vrdma_odp *odp;
	int err;

	if (!length || start + length < start)
		return -EINVAL;
	odp = kzalloc(sizeof(*odp), GFP_KERNEL_ACCOUNT);
	if (!odp)
		return -ENOMEM;
	odp->mr = mr;
	odp->first = start;
	odp->last = start + length - 1;
	mutex_init(&odp->lock);
	refcount_set(&odp->users, 1);
	init_completion(&odp->unused);

	err = mmu_interval_notifier_insert(&odp->notifier, current->mm, start, length,
					   &vrdma_odp_notifier_ops);
	if (err) {
		kfree(odp);
		return err;
	}
	err = xa_err(xa_store(&mr->id.ctx->dev->odp_regions, mr->ibmr.lkey, odp, GFP_KERNEL));
	if (err)
		vrdma_odp_free(odp);
	else
		mr->odp = odp;
	return err;
}

int vrdma_odp_deregister(struct vrdma_mr *mr, struct ib_udata *udata)
{
	struct vrdma_odp *odp = mr->odp;
	int err;

	mutex_lock(&odp->lock);
	err = vrdma_destroy_for(udata, &mr->id, VRDMA_COMMAND_DEREG_MR);
	odp->gone = !err;
	mutex_unlock(&odp->lock);
	if (!err)
		vrdma_odp_free(odp);
	return err;
}

/* Where the region lies in its program, if that is the caller. */
int vrdma_odp_range(const struct vrdma_mr *mr, u64 *start, u64 *length)
{
	*start = mr->odp->first;
	*length = mr->odp->last - mr->odp->first + 1;
	return mr->odp->notifier.mm == current->mm ? 0 : -EPERM;
}

/* For `rdma statistic show mr`, with the names that mlx5 uses. */
int vrdma_fill_stat_mr_entry(struct sk_buff *message, struct ib_mr *ibmr)
{
	struct vrdma_odp *odp = to_vmr(ibmr)->odp;
	struct nlattr *table;

	if (!odp)
		return 0;
	table = nla_nest_start(message, RDMA_NLDEV_ATTR_STAT_HWCOUNTERS);
	if (table &&
	    !rdma_nl_stat_hwcounter_entry(message, "page_faults",
					  atomic64_read(&odp->counters.faults)) &&
	    !rdma_nl_stat_hwcounter_entry(message, "page_invalidations",
					  atomic64_read(&odp->counters.invalidations)) &&
	    !rdma_nl_stat_hwcounter_entry(message, "page_prefetch",
					  atomic64_read(&odp->counters.prefetch))) {
		nla_nest_end(message, table);
		return 0;
	}
	nla_nest_cancel(message, table);
	return -EMSGSIZE;
}
