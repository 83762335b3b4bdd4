// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/*
 * Compile probes, for compat.h. Distributions backport, so a version number
 * says little; the one in each comment is where mainline changed.
 */

/* 6.2 */
#ifdef PROBE_FLUSH
#include <rdma/ib_user_ioctl_verbs.h>
int probe = IB_UVERBS_ACCESS_FLUSH_GLOBAL;
#endif

/* 6.11 */
#ifdef PROBE_VIRTQUEUE_INFO
#include <linux/virtio_config.h>
struct virtqueue_info probe;
#endif

/* 6.11 */
#ifdef PROBE_CREATE_CQ_ATTRS
#include <rdma/ib_verbs.h>
int create(struct ib_cq *cq, const struct ib_cq_init_attr *attr,
	   struct uverbs_attr_bundle *attrs);
struct ib_device_ops probe = { .create_cq = create };
#endif

/* 6.12 */
#ifdef PROBE_DMABUF_DMA_DEVICE
#include <rdma/ib_umem.h>
void *probe = ib_umem_dmabuf_get_pinned_with_dma_device;
#endif

/* The rest: after 6.12, by 7.3 */
#ifdef PROBE_REPORT_PORT_EVENT
#include <rdma/ib_verbs.h>
struct ib_device_ops probe = { .report_port_event = NULL };
#endif

#ifdef PROBE_DMAH
#include <rdma/ib_verbs.h>
struct ib_dmah probe;
#endif

#ifdef PROBE_DMA_MAP_PHYS
#include <linux/dma-map-ops.h>
struct dma_map_ops probe = { .map_phys = NULL };
#endif

#ifdef PROBE_RESIZE_USER_CQ
#include <rdma/ib_verbs.h>
struct ib_device_ops probe = { .resize_user_cq = NULL };
#endif

#ifdef PROBE_UMEM_GET_VA
#include <rdma/ib_umem.h>
void *probe = ib_umem_get_va;
#endif

#ifdef PROBE_WQ_PERCPU
#include <linux/workqueue.h>
int probe = WQ_PERCPU;
#endif
