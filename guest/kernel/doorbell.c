// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/*
 * A context's doorbell area. Few contexts have more queues than one page has
 * doorbells, so the area starts small and grows with them.
 */

#include <linux/mm.h>

#include "verbs.h"

#define VRDMA_DOORBELL_AT(field, index) \
	(offsetof(struct vrdma_doorbell_area, field) + (index))

static int vrdma_doorbells_describe(const struct vrdma_doorbells *area,
				    u32 count, struct vrdma_extents *extents)
{
	int err = 0;
	u32 i;

	for (i = 0; i < count && !err; i++)
		err = vrdma_extents_add(extents, page_to_phys(area->pages[i]),
					PAGE_SIZE);
	return err;
}

/* Runs a command that gives the device the area's first @count pages. */
static int vrdma_doorbells_offer(struct vrdma_context *ctx, u32 count,
				 enum vrdma_command command, u32 flags,
				 struct vrdma_created *created)
{
	struct vrdma_create_context request = { .flags = flags };
	struct vrdma_doorbells *area = &ctx->doorbells;
	struct vrdma_extents extents = {};
	int err;
	u32 i;

	for (i = area->count; i < count; i++) {
		if (!area->pages[i])
			area->pages[i] = alloc_page(GFP_KERNEL_ACCOUNT | __GFP_ZERO);
		if (!area->pages[i])
			return -ENOMEM;
	}
	err = vrdma_doorbells_describe(area, count, &extents);
	request.doorbells = extents.list;
	err = err ?: vrdma_command(ctx, command, &request, sizeof(request),
				   created, created ? sizeof(*created) : 0);
	vrdma_extents_free(&extents);
	if (!err)
		area->count = count;
	return err;
}

/* Makes the device's context around a new area. */
int vrdma_context_create(struct vrdma_context *ctx, u32 flags)
{
	struct vrdma_created created;
	int err;

	mutex_init(&ctx->doorbells.lock);
	err = vrdma_doorbells_offer(ctx, PFN_UP(VRDMA_DOORBELL_AT(queues, 0)),
				    VRDMA_COMMAND_CREATE_CONTEXT, flags, &created);
	if (err) {
		vrdma_doorbells_free(&ctx->doorbells);
		return err;
	}
	ctx->handle = created.handle;
	ctx->flags = created.number;
	return 0;
}

void vrdma_doorbells_free(struct vrdma_doorbells *area)
{
	u32 i;

	for (i = 0; i < ARRAY_SIZE(area->pages) && area->pages[i]; i++) {
		put_page(area->pages[i]);
		area->pages[i] = NULL;
	}
}

/* Sees to it that a new queue's doorbell has memory. */
int vrdma_doorbell_back(struct vrdma_context *ctx, u32 doorbell)
{
	u32 count = PFN_DOWN(VRDMA_DOORBELL_AT(queues, doorbell)) + 1;
	struct vrdma_doorbells *area = &ctx->doorbells;
	int err = 0;

	if (doorbell >= VRDMA_DOORBELLS)
		return -EPROTO;
	mutex_lock(&area->lock);
	if (count > area->count)
		err = vrdma_doorbells_offer(ctx, count, VRDMA_COMMAND_GROW_CONTEXT,
					    0, NULL);
	mutex_unlock(&area->lock);
	return err;
}

int vrdma_doorbells_map(struct vrdma_context *ctx, struct vm_area_struct *vma)
{
	struct vrdma_doorbells *area = &ctx->doorbells;
	int err;

	if (!(vma->vm_flags & VM_SHARED))
		return -EINVAL;
	mutex_lock(&area->lock);
	err = vm_map_pages(vma, area->pages, area->count);
	mutex_unlock(&area->lock);
	return err;
}

/* Needs no lock, since it leaves the virtqueue's ring alone. */
void vrdma_wake(struct vrdma_dev *dev)
{
	virtqueue_notify(dev->command_vq);
}

static void *vrdma_doorbell_address(const struct vrdma_context *ctx, size_t offset)
{
	return page_address(ctx->doorbells.pages[PFN_DOWN(offset)]) +
	       offset_in_page(offset);
}

struct vrdma_notice *vrdma_notice(const struct vrdma_context *ctx)
{
	return vrdma_doorbell_address(ctx, VRDMA_DOORBELL_AT(notice, 0));
}

static void vrdma_doorbell_set(const struct vrdma_context *ctx, size_t offset)
{
	u8 *byte = vrdma_doorbell_address(ctx, offset);

	/* The device reads from the summary down to the ring's entries. */
	virt_store_release(byte, 1);
}

/* Ends in a full barrier. */
void vrdma_ring_doorbell(struct vrdma_context *ctx, u32 doorbell)
{
	const u32 *sleep_word = vrdma_doorbell_address(ctx, VRDMA_DOORBELL_AT(sleep, 0));
	u32 group = doorbell / VRDMA_DOORBELL_FANOUT;
	u32 sleep;

	vrdma_doorbell_set(ctx, VRDMA_DOORBELL_AT(queues, doorbell));
	vrdma_doorbell_set(ctx, VRDMA_DOORBELL_AT(groups, group));
	vrdma_doorbell_set(ctx, VRDMA_DOORBELL_AT(summary, group / VRDMA_DOORBELL_FANOUT));

	/* Either it sees the doorbell on its way to sleep, or we see it sleep. */
	virt_mb();
	sleep = READ_ONCE(*sleep_word);
	if ((sleep & 1) && sleep != READ_ONCE(ctx->notified)) {
		vrdma_wake(ctx->dev);
		WRITE_ONCE(ctx->notified, sleep);
	}
}
