/* SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause */
/* Every difference between the kernels that the driver builds for. */
#ifndef VRDMA_COMPAT_H
#define VRDMA_COMPAT_H

#include <linux/virtio_config.h>
#include <linux/workqueue.h>
#include <rdma/ib_umem.h>
#include <rdma/ib_verbs.h>
#include <rdma/uverbs_ioctl.h>

#include "probes.h"

#if !defined(CONFIG_64BIT) || !defined(__LITTLE_ENDIAN)
#error "vrdma needs a 64-bit, little-endian kernel"
#endif

/* Where the RDMA core doesn't know these operations, they aren't offered. */
#ifndef HAVE_FLUSH
#define IB_DEVICE_FLUSH_GLOBAL 0
#define IB_DEVICE_ATOMIC_WRITE 0
#endif

static inline int compat_find_two_vqs(struct virtio_device *vdev,
				      struct virtqueue *vqs[2],
				      vq_callback_t *callbacks[2],
				      const char *const names[2])
{
#ifdef HAVE_VIRTQUEUE_INFO
	struct virtqueue_info info[] = {
		{ .name = names[0], .callback = callbacks[0] },
		{ .name = names[1], .callback = callbacks[1] },
	};

	return virtio_find_vqs(vdev, 2, vqs, info, NULL);
#else
	return virtio_find_vqs(vdev, 2, vqs, callbacks, names, NULL);
#endif
}

#ifdef HAVE_CREATE_CQ_ATTRS
#define compat_cq_request uverbs_attr_bundle
#define compat_cq_udata(request) ((request) ? &(request)->driver_udata : NULL)
#else
#define compat_cq_request ib_udata
#define compat_cq_udata(request) (request)
#endif

/* The driver reports port events, so the core must not derive its own. */
#ifdef HAVE_REPORT_PORT_EVENT
static inline void compat_ignore_port_event(struct ib_device *ibdev,
					    struct net_device *ndev,
					    unsigned long event)
{
}

#define COMPAT_PORT_EVENT_OP .report_port_event = compat_ignore_port_event,
#else
#define COMPAT_PORT_EVENT_OP
#endif

#ifdef HAVE_DMAH
#define COMPAT_DMAH_PARAMETER struct ib_dmah *dmah,
#else
#define COMPAT_DMAH_PARAMETER
#endif

#ifdef HAVE_RESIZE_USER_CQ
#define compat_resize_cq resize_user_cq
#define compat_cq_size unsigned int
#else
#define compat_resize_cq resize_cq
#define compat_cq_size int
#endif

/* What the device may offer, and this kernel can't. */
#ifdef HAVE_DMABUF_DMA_DEVICE
#define COMPAT_DMABUF IS_ENABLED(CONFIG_DMA_SHARED_BUFFER)
#else
#define COMPAT_DMABUF 0
#endif
#define COMPAT_ODP IS_ENABLED(CONFIG_INFINIBAND_ON_DEMAND_PAGING)
/* Whether a driver can see DMA mappings. The interval tree comes with paging. */
#define COMPAT_DMA_OPS \
	(COMPAT_ODP && (IS_ENABLED(CONFIG_ARCH_HAS_DMA_OPS) || IS_ENABLED(CONFIG_DMA_OPS)))

#ifndef HAVE_UMEM_GET_VA
#define ib_umem_get_va ib_umem_get
#endif

#ifndef HAVE_WQ_PERCPU
#define WQ_PERCPU 0
#endif

#endif /* VRDMA_COMPAT_H */
