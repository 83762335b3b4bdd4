// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/*
 * The event queue. Completion events are handled in its interrupt, up to a
 * budget, and all others in a workqueue, where their handlers may sleep.
 */

#include <linux/scatterlist.h>

#include "verbs.h"

#define VRDMA_EVENT_BUFFERS 32U
#define VRDMA_EVENTS_PER_BUFFER 32

/* In the order in which they can befall one object. */
static const enum ib_event_type vrdma_object_events[] = {
	IB_EVENT_COMM_EST,	IB_EVENT_PATH_MIG,
	IB_EVENT_PATH_MIG_ERR,	IB_EVENT_SQ_DRAINED,
	IB_EVENT_QP_REQ_ERR,	IB_EVENT_QP_ACCESS_ERR,
	IB_EVENT_QP_FATAL,	IB_EVENT_QP_LAST_WQE_REACHED,
	IB_EVENT_CQ_ERR,	IB_EVENT_SRQ_LIMIT_REACHED,
	IB_EVENT_SRQ_ERR,
};

static void vrdma_listener_work(struct work_struct *work)
{
	struct vrdma_listener *listener =
		container_of(work, struct vrdma_listener, work);
	unsigned long pending = xchg(&listener->pending, 0);
	int i;

	for (i = 0; i < ARRAY_SIZE(vrdma_object_events); i++) {
		struct ib_event event = { .event = vrdma_object_events[i] };

		if (pending & BIT(event.event))
			listener->report(listener, &event);
	}
}

void vrdma_raise(struct vrdma_listener *listener, enum ib_event_type type)
{
	set_bit(type, &listener->pending);
	queue_work(vrdma_ordered_wq, &listener->work);
}

int vrdma_listen(struct xarray *table, u32 handle,
		 struct vrdma_listener *listener,
		 void (*report)(struct vrdma_listener *, struct ib_event *))
{
	INIT_WORK(&listener->work, vrdma_listener_work);
	listener->pending = 0;
	listener->report = report;
	return xa_err(xa_store(table, handle, listener, GFP_KERNEL));
}

/* When this returns, no event is being delivered to the object, or will be. */
void vrdma_unlisten(struct xarray *table, const struct vrdma_id *id,
		    struct vrdma_listener *listener)
{
	struct vrdma_dev *dev = id->ctx->dev;

	/* The device may have given the handle to a new object already. */
	xa_cmpxchg(table, id->handle, listener, NULL, 0);
	spin_lock_irq(&dev->event_lock);
	spin_unlock_irq(&dev->event_lock);
	cancel_work_sync(&listener->work);
}

static void vrdma_deliver(struct vrdma_dev *dev, const struct vrdma_event *event)
{
	struct vrdma_listener *listener;
	struct xarray *table;

	switch (event->kind) {
	case VRDMA_EVENT_KIND_COMPLETION:
		listener = xa_load(&dev->cqs, event->handle);
		if (listener)
			vrdma_cq_completed(container_of(listener, struct vrdma_cq,
							listener));
		return;
	case VRDMA_EVENT_KIND_PAGE_FAULT:
		listener = xa_load(&dev->qps, event->handle);
		if (COMPAT_ODP && listener)
			queue_work(vrdma_paging_wq,
				   &container_of(listener, struct vrdma_qp, listener)->fault_work);
		return;
	case VRDMA_EVENT_KIND_DEVICE_FATAL:
		/* The heartbeat gets the same news, where it may sleep. */
		mod_delayed_work(vrdma_wq, &dev->heartbeat, 0);
		return;
	case VRDMA_EVENT_KIND_LINK_UP:
	case VRDMA_EVENT_KIND_LINK_DOWN:
	case VRDMA_EVENT_KIND_PORT_CHANGE:
		if (event->handle >= 1 && event->handle <= dev->info.ports)
			vrdma_port_set_link(&dev->ports[event->handle - 1],
					    event->kind);
		return;
	case VRDMA_EVENT_KIND_CQ_ERR:
		table = &dev->cqs;
		break;
	case VRDMA_EVENT_KIND_SRQ_ERR:
	case VRDMA_EVENT_KIND_SRQ_LIMIT_REACHED:
		table = &dev->srqs;
		break;
	case VRDMA_EVENT_KIND_QP_FATAL ... VRDMA_EVENT_KIND_PATH_MIG_ERR:
	case VRDMA_EVENT_KIND_QP_LAST_WQE_REACHED:
		table = &dev->qps;
		break;
	default:
		return;
	}

	/* The device numbers an object's events as the verbs do. */
	listener = xa_load(table, event->handle);
	if (listener)
		vrdma_raise(listener, event->kind);
}

static int vrdma_offer_buffer(struct vrdma_dev *dev, struct vrdma_event *buffer)
{
	struct scatterlist sg;

	sg_init_one(&sg, buffer, VRDMA_EVENTS_PER_BUFFER * sizeof(*buffer));
	return virtqueue_add_inbuf(dev->event_vq, &sg, 1, buffer, GFP_ATOMIC);
}

/* A handler can cause the next event, so the queue may never be empty. */
static void vrdma_poll_events(struct vrdma_dev *dev)
{
	unsigned int budget = VRDMA_EVENT_BUFFERS, length, count, i;
	struct vrdma_event *buffer;

	lockdep_assert_held(&dev->event_lock);
	while (budget && (buffer = virtqueue_get_buf(dev->event_vq, &length))) {
		count = min_t(size_t, length / sizeof(*buffer),
			      VRDMA_EVENTS_PER_BUFFER);
		for (i = 0; i < count; i++)
			vrdma_deliver(dev, &buffer[i]);
		/* Fails only if the queue is broken: its slot was just freed. */
		vrdma_offer_buffer(dev, buffer);
		budget--;
	}
	virtqueue_kick(dev->event_vq);

	dev->events_deferred = !budget;
	if (dev->events_deferred)
		queue_work(vrdma_wq, &dev->event_work);
}

static void vrdma_event_work(struct work_struct *work)
{
	struct vrdma_dev *dev = container_of(work, struct vrdma_dev, event_work);

	/* So that a softirq which a handler raises runs at once. */
	local_bh_disable();
	spin_lock_irq(&dev->event_lock);
	vrdma_poll_events(dev);
	spin_unlock_irq(&dev->event_lock);
	local_bh_enable();
}

void vrdma_event_interrupt(struct virtqueue *vq)
{
	struct vrdma_dev *dev = vq->vdev->priv;
	unsigned long flags;

	spin_lock_irqsave(&dev->event_lock, flags);
	if (!dev->events_deferred)
		vrdma_poll_events(dev);
	spin_unlock_irqrestore(&dev->event_lock, flags);
}

int vrdma_events_init(struct vrdma_dev *dev)
{
	unsigned int count = min(VRDMA_EVENT_BUFFERS,
				 virtqueue_get_vring_size(dev->event_vq));
	unsigned int i;
	int err = 0;

	spin_lock_init(&dev->event_lock);
	INIT_WORK(&dev->event_work, vrdma_event_work);
	xa_init(&dev->cqs);
	xa_init(&dev->qps);
	xa_init(&dev->srqs);
	xa_init(&dev->odp_regions);

	dev->event_buffers = kcalloc(count * VRDMA_EVENTS_PER_BUFFER,
				     sizeof(struct vrdma_event), GFP_KERNEL);
	if (!dev->event_buffers)
		return -ENOMEM;
	for (i = 0; i < count && !err; i++)
		err = vrdma_offer_buffer(dev, dev->event_buffers +
					      i * VRDMA_EVENTS_PER_BUFFER);
	return err;
}

void vrdma_events_free(struct vrdma_dev *dev)
{
	kfree(dev->event_buffers);
}
