// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/* For the sanitizer: notices when a program no longer has a pinned region's pages. */

#include <linux/hmm.h>
#include <linux/sched/mm.h>
#include <linux/wait_bit.h>

#include "verbs.h"

#define VRDMA_WALK_PAGES 64

struct vrdma_stale_watch {
	struct vrdma_mr *mr;
	struct mmu_interval_notifier notifier;
	/* Guards the range of addresses that work has yet to look at. */
	spinlock_t lock;
	unsigned long start, end;
	bool is_stopping;
	struct work_struct work;
};

static void vrdma_report_stale(const struct vrdma_mr *mr, unsigned long start, unsigned long end)
{
	struct vrdma_region_range request = { .mr = mr->id.handle };

	start = max(start, mr->umem->address);
	end = min(end, mr->umem->address + mr->umem->length);
	if (start >= end)
		return;
	request.offset = start - mr->umem->address;
	request.length = end - start;
	vrdma_command(mr->id.ctx, VRDMA_COMMAND_REPORT_STALE, &request, sizeof(request), NULL, 0);
}

static int vrdma_walk(struct hmm_range *range)
{
	unsigned long deadline = jiffies + msecs_to_jiffies(HMM_RANGE_DEFAULT_TIMEOUT);
	int err;

	do {
		range->notifier_seq = mmu_interval_read_begin(range->notifier);
		mmap_read_lock(range->notifier->mm);
		err = hmm_range_fault(range);
		mmap_read_unlock(range->notifier->mm);
	} while (err == -EBUSY && time_before(jiffies, deadline));
	return err;
}

/* Compares what the program would read at these addresses with the pinned pages. */
static void vrdma_compare_pages(struct vrdma_stale_watch *watch, unsigned long address,
				unsigned long end)
{
	struct ib_umem *umem = watch->mr->umem;
	unsigned long pfns[VRDMA_WALK_PAGES], stale = address;
	struct hmm_range range = {
		.notifier = &watch->notifier,
		.hmm_pfns = pfns,
		.default_flags = HMM_PFN_REQ_FAULT,
	};
	struct sg_page_iter pinned;

	for_each_sgtable_page(&umem->sgt_append.sgt, &pinned,
			      PFN_DOWN(address) - PFN_DOWN(umem->address)) {
		if (address >= range.end) {
			range.start = address;
			range.end = min(end, address + VRDMA_WALK_PAGES * PAGE_SIZE);
			if (address >= end || vrdma_walk(&range))
				break;
		}
		if (hmm_pfn_to_page(pfns[PFN_DOWN(address - range.start)]) ==
		    sg_page_iter_page(&pinned)) {
			vrdma_report_stale(watch->mr, stale, address);
			stale = address + PAGE_SIZE;
		}
		address += PAGE_SIZE;
	}
	vrdma_report_stale(watch->mr, stale, address);
}

static void vrdma_stale_work(struct work_struct *work)
{
	struct vrdma_stale_watch *watch = container_of(work, struct vrdma_stale_watch, work);
	struct vrdma_context *ctx = watch->mr->id.ctx;
	unsigned long start, end;

	spin_lock(&watch->lock);
	start = xchg(&watch->start, ULONG_MAX);
	end = watch->is_stopping ? 0 : xchg(&watch->end, 0);
	spin_unlock(&watch->lock);
	if (start < end && mmget_not_zero(watch->notifier.mm)) {
		vrdma_compare_pages(watch, start, end);
		mmput(watch->notifier.mm);
	}
	if (atomic_dec_and_test(&ctx->stale_checks))
		wake_up_var(&ctx->stale_checks);
}

/* madvise() clears a page table for good, but so do reclaim and migration for a moment. */
static void vrdma_suspect(struct vrdma_stale_watch *watch, const struct mmu_notifier_range *range)
{
	const struct interval_tree_node *own = &watch->notifier.interval_tree;
	struct vrdma_context *ctx = watch->mr->id.ctx;

	spin_lock(&watch->lock);
	watch->start = min(watch->start, ALIGN_DOWN(max(range->start, own->start), PAGE_SIZE));
	watch->end = max(watch->end, PAGE_ALIGN(min(range->end, own->last + 1)));
	spin_unlock(&watch->lock);
	atomic_inc(&ctx->stale_checks);
	if (!queue_work(vrdma_paging_wq, &watch->work) && atomic_dec_and_test(&ctx->stale_checks))
		wake_up_var(&ctx->stale_checks);
	WRITE_ONCE(vrdma_notice(ctx)->unsettled, 1);
}

static bool vrdma_stale_invalidate(struct mmu_interval_notifier *notifier,
				   const struct mmu_notifier_range *range,
				   unsigned long sequence)
{
	struct vrdma_stale_watch *watch =
		container_of(notifier, struct vrdma_stale_watch, notifier);

	mmu_interval_set_seq(notifier, sequence);
	/* A program that has ended uses nothing any more. */
	if (!mmu_notifier_range_blockable(range) || !atomic_read(&notifier->mm->mm_users))
		return true;
	if (range->event == MMU_NOTIFY_UNMAP)
		vrdma_report_stale(watch->mr, range->start, range->end);
	else if (range->event == MMU_NOTIFY_CLEAR)
		vrdma_suspect(watch, range);
	return true;
}

static const struct mmu_interval_notifier_ops vrdma_stale_ops = {
	.invalidate = vrdma_stale_invalidate,
};

/* Does nothing unless the sanitizer is on, and the region has pinned the caller's pages. */
int vrdma_stale_watch_start(struct vrdma_mr *mr)
{
	struct vrdma_stale_watch *watch;
	int err;

	if (!mr->umem || mr->umem->is_dmabuf || !mr->umem->length ||
	    mr->umem->owning_mm != current->mm || !vrdma_is_sanitized(mr->id.ctx))
		return 0;
	watch = kzalloc(sizeof(*watch), GFP_KERNEL_ACCOUNT);
	if (!watch)
		return -ENOMEM;
	watch->mr = mr;
	watch->start = ULONG_MAX;
	spin_lock_init(&watch->lock);
	INIT_WORK(&watch->work, vrdma_stale_work);
	err = mmu_interval_notifier_insert(&watch->notifier, current->mm, mr->umem->address,
					   mr->umem->length, &vrdma_stale_ops);
	if (err)
		kfree(watch);
	else
		mr->watch = watch;
	return err;
}

void vrdma_stale_watch_stop(struct vrdma_mr *mr)
{
	struct vrdma_stale_watch *watch = mr->watch;

	if (!watch)
		return;
	/* The work needs the notifier, so from here on it finds nothing to do. */
	spin_lock(&watch->lock);
	watch->is_stopping = true;
	spin_unlock(&watch->lock);
	flush_work(&watch->work);
	mmu_interval_notifier_remove(&watch->notifier);
	flush_work(&watch->work);
	kfree(watch);
	mr->watch = NULL;
}
