// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/* Mapping the context's doorbell area, whose pages the driver adds as queues need them. */

#include <sys/mman.h>
#include <unistd.h>

#include "vrdma.h"

#define AREA_AT(field, index) (offsetof(struct vrdma_doorbell_area, field) + (index))

/* Returns the address of a byte of the area, or NULL. */
static void *map_byte(struct vrdma_context *ctx, size_t offset)
{
	size_t page_size = sysconf(_SC_PAGESIZE);
	void **page = &ctx->doorbell_pages[offset / page_size];

	if (!*page) {
		void *address = mmap(NULL, page_size, PROT_READ | PROT_WRITE, MAP_SHARED,
				     ctx->verbs.context.cmd_fd, align_down(offset, page_size));

		if (address == MAP_FAILED)
			return NULL;
		*page = address;
	}
	return *page + offset % page_size;
}

int vrdma_doorbell_init(struct vrdma_doorbell *doorbell, struct ibv_context *context,
			uint32_t index)
{
	struct vrdma_context *ctx = to_vctx(context);
	uint32_t group = index / VRDMA_DOORBELL_FANOUT;

	pthread_mutex_lock(&context->mutex);
	doorbell->queue = map_byte(ctx, AREA_AT(queues, index));
	doorbell->group = map_byte(ctx, AREA_AT(groups, group));
	doorbell->summary = map_byte(ctx, AREA_AT(summary, group / VRDMA_DOORBELL_FANOUT));
	doorbell->sleep = map_byte(ctx, AREA_AT(sleep, 0));
	pthread_mutex_unlock(&context->mutex);
	doorbell->notified = &ctx->notified;
	return doorbell->queue && doorbell->group && doorbell->summary && doorbell->sleep ? 0 : ENOMEM;
}

/* Only as far as the first page goes. */
struct vrdma_doorbell_area *vrdma_doorbell_area(struct vrdma_context *ctx)
{
	return map_byte(ctx, 0);
}

void vrdma_doorbells_unmap(struct vrdma_context *ctx)
{
	for (size_t i = 0; i < ARRAY_SIZE(ctx->doorbell_pages); i++)
		if (ctx->doorbell_pages[i])
			munmap(ctx->doorbell_pages[i], sysconf(_SC_PAGESIZE));
}
