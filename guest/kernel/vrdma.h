/* SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause */
/*
 * The guest's driver of the vrdma device. It pins pages, fills the rings of
 * the kernel's users and forwards commands; the device checks the verbs' rules.
 *
 * This header holds the device and the layer that talks to it. The RDMA
 * objects on top are in verbs.h.
 */
#ifndef VRDMA_H
#define VRDMA_H

#include <linux/mutex.h>
#include <linux/netdevice.h>
#include <linux/virtio.h>
#include <linux/xarray.h>

#include "compat.h"
#include "vrdma_uapi.h"

/* Memory that the device uses: a program's, pinned, or else the driver's. */
struct vrdma_buffer {
	struct ib_umem *umem;
	void *memory;
	size_t length;
	/* If the memory is for a program to map. */
	struct vrdma_mapping *mapping;
};

/* An extent list in the making. All zero is an empty one. */
struct vrdma_extents {
	struct vrdma_extent_list list;
	struct vrdma_extent *last;
};

/* The driver's view of a ring in a buffer of its own. */
struct vrdma_ring {
	void *slots;
	u32 entries;
	u32 stride;
};

struct vrdma_doorbells {
	/* Held to add pages. */
	struct mutex lock;
	struct page *pages[PFN_UP(sizeof(struct vrdma_doorbell_area))];
	/* How many of them the device has. */
	u32 count;
};

struct vrdma_context {
	struct vrdma_dev *dev;
	u32 handle;
	/* As the device answered when it made the context. */
	u32 flags;
	/* Its file is closed, and the RDMA core destroys what is left. */
	bool closing;
	struct vrdma_doorbells doorbells;
	/* The value of doorbell_area.sleep for which the device was notified. */
	u32 notified;

	/* The program that made it, and what the device was last told of that. */
	struct pid *pid;
	struct vrdma_program program;
	/* Its context switches at the last heartbeat. */
	unsigned long switches;
	struct list_head programs_entry;

	/* How many of its regions stale.c has yet to look at. */
	atomic_t stale_checks;

	/* It is one of Soft-RoCE's provider, which maps its rings. */
	bool rxe;
	/* From a number to its vrdma_mapping. */
	struct xarray mappings;
	/* Held while one of those is used, and to remove it. */
	struct mutex mappings_lock;
};

/* Something that the device has made for a context. */
struct vrdma_id {
	struct vrdma_context *ctx;
	u32 handle;
};

/* Takes an object's asynchronous events from the interrupt to a workqueue. */
struct vrdma_listener {
	struct work_struct work;
	/* A bit for each enum ib_event_type. */
	unsigned long pending;
	void (*report)(struct vrdma_listener *listener, struct ib_event *event);
};

struct vrdma_port {
	struct vrdma_dev *dev;
	u8 number;
	struct vrdma_port_info info;
	/* The last one, if any. It may be newer than info even when that arrives. */
	u8 link_event;
	/* An InfiniBand port has none: IPoIB makes its own. */
	struct net_device *ndev;
	struct work_struct sync_work;

	/* Guards the three flags, and orders what is told of them. */
	struct mutex lock;
	/* The interface is up and has its queues, or the InfiniBand link may train. */
	bool up;
	/* The RDMA core may be given events. */
	bool registered;
	/* What the last event said. */
	bool reported_active;

	struct {
		/* Under the port's lock: what its users have set, and were last told. */
		u32 capabilities;
		struct vrdma_infiniband_port reported;
		/* Guards the latest answer, and comes after the port's lock. */
		struct mutex lock;
		struct vrdma_infiniband_port latest;
	} infiniband;
};

struct vrdma_dev {
	struct ib_device ibdev;
	struct virtio_device *vdev;
	/* The RDMA device's parent: see identity.c. */
	struct device *alias;
	/* Only under the sanitizer, and then the alias is the DMA device too. */
	struct vrdma_dma *dma;
	/* The N of vrdmaN. */
	int index;
	struct vrdma_device_info info;
	struct vrdma_context kernel;
	struct vrdma_port ports[VRDMA_MAX_PORTS];
	atomic64_t device_memory_used;
	atomic_t user_ahs;
	/* The contexts of programs. The lock comes before the command lock. */
	struct list_head programs;
	struct mutex programs_lock;

	/* Held for the whole of a command, and to fail the device. */
	struct mutex command_lock;
	struct virtqueue *command_vq;
	struct vrdma_message *message;
	wait_queue_head_t command_wait;

	/* Held while an event is delivered: then its object can't go away. */
	spinlock_t event_lock;
	struct virtqueue *event_vq;
	struct vrdma_event *event_buffers;
	/* The interrupt has used up its budget, and event_work takes the events. */
	bool events_deferred;
	struct work_struct event_work;
	/* From a handle to its vrdma_listener. */
	struct xarray cqs, qps, srqs;
	/* From a key to its vrdma_odp. */
	struct xarray odp_regions;

	/* The device was reset, and touches no memory any more. */
	bool failed;
	struct delayed_work heartbeat;
	struct work_struct failure_work;
};

static inline struct vrdma_dev *to_vdev(struct ib_device *ibdev)
{
	return container_of(ibdev, struct vrdma_dev, ibdev);
}

/*
 * Where the alias and the interfaces hang in sysfs. Libraries look for a
 * PCI function there. But UCX gives all ports of one function the same address,
 * and then can't connect, so several ports go under the virtio device.
 */
static inline struct device *vrdma_parent(const struct vrdma_dev *dev)
{
	return dev->info.ports == 1 ? dev->vdev->dev.parent : &dev->vdev->dev;
}

static inline bool vrdma_has(const struct vrdma_dev *dev, u64 capabilities)
{
	return (dev->info.capabilities & capabilities) == capabilities;
}

static inline bool vrdma_profile_has(const struct vrdma_dev *dev, u32 bit)
{
	return dev->info.profile & bit;
}

static inline bool vrdma_is_sanitized(const struct vrdma_context *ctx)
{
	return ctx->flags & VRDMA_CONTEXT_SANITIZED;
}

static inline bool vrdma_watches_dma(const struct vrdma_dev *dev)
{
	return COMPAT_DMA_OPS && unlikely(dev->dma);
}

static inline bool vrdma_failed(const struct vrdma_dev *dev)
{
	/* Pairs with vrdma_fail(): the device's last writes are visible. */
	return smp_load_acquire(&dev->failed);
}

#define vrdma_for_each_port(dev, port) \
	for (port = (dev)->ports; port < (dev)->ports + (dev)->info.ports; port++)

static inline struct vrdma_port *vrdma_port(struct ib_device *ibdev, u32 number)
{
	return &to_vdev(ibdev)->ports[number - 1];
}

static inline bool vrdma_port_is_infiniband(const struct vrdma_port *port)
{
	return port->info.link_layer == VRDMA_LINK_LAYER_INFINIBAND;
}

static inline bool vrdma_has_infiniband(const struct vrdma_dev *dev)
{
	const struct vrdma_port *port;

	vrdma_for_each_port(dev, port)
		if (vrdma_port_is_infiniband(port))
			return true;
	return false;
}

static inline void *vrdma_ring_slot(const struct vrdma_ring *ring, u32 index)
{
	return ring->slots + (size_t)(index & (ring->entries - 1)) * ring->stride;
}

/* main.c */
extern struct workqueue_struct *vrdma_wq;
extern struct workqueue_struct *vrdma_ordered_wq;
extern struct workqueue_struct *vrdma_paging_wq;

/* takeover.c */
int vrdma_takeover_start(struct device_driver *driver);
void vrdma_takeover_stop(void);

/* command.c */
int vrdma_commands_init(struct vrdma_dev *dev);
void vrdma_commands_free(struct vrdma_dev *dev);
void vrdma_command_interrupt(struct virtqueue *vq);
int vrdma_hello(struct vrdma_dev *dev);
void vrdma_goodbye(struct vrdma_dev *dev, enum vrdma_goodbye_reason reason);
int vrdma_command(struct vrdma_context *ctx, enum vrdma_command command,
		  const void *request, size_t request_size, void *reply,
		  size_t reply_size);
int vrdma_create(struct vrdma_id *id, struct vrdma_context *ctx,
		 enum vrdma_command command, const void *request, size_t size,
		 struct vrdma_created *created);
int vrdma_undo(struct vrdma_context *ctx, enum vrdma_command command,
	       const void *request, size_t size);
int vrdma_destroy(const struct vrdma_id *id, enum vrdma_command command);

/* The steps of vrdma_command(), for a caller that holds the command lock. */
int vrdma_submit(struct vrdma_context *ctx, enum vrdma_command command,
		 const void *request, size_t request_size, size_t reply_size);
bool vrdma_reply_is_ready(struct vrdma_dev *dev);
int vrdma_await_reply(struct vrdma_dev *dev);
int vrdma_check_reply(struct vrdma_dev *dev, int err);
void *vrdma_reply_body(struct vrdma_dev *dev);

/* atomicity.c */
int vrdma_check_atomicity(struct vrdma_dev *dev);

/* event.c */
int vrdma_events_init(struct vrdma_dev *dev);
void vrdma_events_free(struct vrdma_dev *dev);
void vrdma_event_interrupt(struct virtqueue *vq);
int vrdma_listen(struct xarray *table, u32 handle,
		 struct vrdma_listener *listener,
		 void (*report)(struct vrdma_listener *, struct ib_event *));
void vrdma_unlisten(struct xarray *table, const struct vrdma_id *id,
		    struct vrdma_listener *listener);
void vrdma_raise(struct vrdma_listener *listener, enum ib_event_type type);

/* health.c */
void vrdma_health_init(struct vrdma_dev *dev);
void vrdma_health_start(struct vrdma_dev *dev);
void vrdma_fail(struct vrdma_dev *dev, enum vrdma_goodbye_reason reason);
void vrdma_abort(struct vrdma_dev *dev, enum vrdma_goodbye_reason reason);
void vrdma_stop(struct vrdma_dev *dev);

/* buffer.c */
int vrdma_extents_add(struct vrdma_extents *extents, u64 address, u64 length);
int vrdma_extents_add_umem(struct vrdma_extents *extents, struct ib_umem *umem,
			   u64 offset, u64 length);
void vrdma_extents_free(struct vrdma_extents *extents);
int vrdma_buffer_pin(struct vrdma_dev *dev, struct vrdma_buffer *buffer,
		     const struct vrdma_user_buffer *user);
int vrdma_buffer_alloc(struct vrdma_buffer *buffer, size_t length);
void vrdma_buffer_free(struct vrdma_buffer *buffer);
int vrdma_buffer_command(struct vrdma_context *ctx,
			 const struct vrdma_buffer *buffer,
			 struct vrdma_extent_list *list,
			 enum vrdma_command command, const void *request,
			 size_t size, struct vrdma_created *created);
size_t vrdma_ring_place(struct vrdma_ring_layout *layout, size_t offset,
			u32 entries, u32 entry_size);
struct vrdma_ring vrdma_ring_in(const struct vrdma_buffer *buffer,
				const struct vrdma_ring_layout *layout);
int vrdma_queue_pin(struct vrdma_dev *dev, struct vrdma_buffer *buffer,
		    struct vrdma_queue_buffer *queue,
		    const struct vrdma_user_queue *user);
int vrdma_queue_alloc(struct vrdma_buffer *buffer,
		      struct vrdma_queue_buffer *queue, u32 entries,
		      u32 entry_size);

/* context.c */
int vrdma_kernel_context_create(struct vrdma_dev *dev);

/* doorbell.c */
int vrdma_context_create(struct vrdma_context *ctx, u32 flags);
void vrdma_doorbells_free(struct vrdma_doorbells *area);
int vrdma_doorbell_back(struct vrdma_context *ctx, u32 doorbell);
int vrdma_doorbells_map(struct vrdma_context *ctx, struct vm_area_struct *vma);
struct vrdma_notice *vrdma_notice(const struct vrdma_context *ctx);
void vrdma_wake(struct vrdma_dev *dev);
void vrdma_ring_doorbell(struct vrdma_context *ctx, u32 doorbell);

/* program.c */
void vrdma_program_add(struct vrdma_context *ctx);
void vrdma_program_remove(struct vrdma_context *ctx);
void vrdma_program_closed(struct vrdma_context *ctx);
void vrdma_programs_check(struct vrdma_dev *dev);

/* report.c */
extern const struct uapi_definition vrdma_report_uapi[];
int vrdma_report_call(struct vrdma_context *ctx, enum vrdma_command verb);
void vrdma_report_refusal(struct vrdma_context *ctx,
			  const struct vrdma_refusal *refusal);
int vrdma_sync(struct vrdma_context *ctx);
u32 vrdma_report_place(struct vrdma_context *ctx, const struct vrdma_place *place);

/* rxe.c */
void vrdma_mapping_free(struct vrdma_mapping *mapping);

/* identity.c */
int vrdma_alias_add(struct vrdma_dev *dev);
int vrdma_alias_link_parent(struct vrdma_dev *dev);
int vrdma_alias_link_children(struct vrdma_dev *dev);
void vrdma_alias_remove(struct vrdma_dev *dev);
int vrdma_set_netdevs(struct vrdma_dev *dev, bool attach);
int vrdma_borrow_driver_id(struct ib_device *ibdev);
bool vrdma_return_driver_id(struct ib_device *ibdev);

/* device.c */
int vrdma_register(struct vrdma_dev *dev);
void vrdma_unregister(struct vrdma_dev *dev);

/* port.c */
void vrdma_ports_init(struct vrdma_dev *dev);
int vrdma_ports_identify(struct vrdma_dev *dev);
int vrdma_port_query(struct vrdma_port *port, enum vrdma_command command,
		     void *reply, size_t size);
int vrdma_port_counters(struct vrdma_port *port, struct vrdma_counters *counters);
void vrdma_port_set_up(struct vrdma_port *port, bool up);
void vrdma_port_set_registered(struct vrdma_port *port, bool registered);
void vrdma_port_set_link(struct vrdma_port *port, enum vrdma_event_kind event);
void vrdma_port_sync(struct vrdma_port *port);

/* netdev.c */
int vrdma_netdevs_add(struct vrdma_dev *dev);
void vrdma_netdevs_remove(struct vrdma_dev *dev);

#endif /* VRDMA_H */
