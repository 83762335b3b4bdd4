// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/* The RDMA device: what it offers, and its registration with the RDMA core. */

#include <linux/module.h>
#include <linux/pci_ids.h>
#include <linux/sizes.h>

#define UVERBS_MODULE_NAME vrdma
#include <rdma/uverbs_named_ioctl.h>

#include "verbs.h"

/*
 * perftest goes by this alone, and refuses inline data to a part that it
 * doesn't know. This is a ConnectX-2's: given a later one, perftest lowers the
 * MTU or calls mlx5's private interface.
 */
#define VRDMA_PART_ID 26448
#define VRDMA_CLOCK_KHZ 1000000
/* A fast registration's extents are one allocation. */
#define VRDMA_MAX_FAST_REG_PAGES 2048U

static const struct {
	u64 capability;
	u64 flags;
} vrdma_capability_flags[] = {
	{ VRDMA_CAP_XRC, IB_DEVICE_XRC },
	{ VRDMA_CAP_FLUSH, IB_DEVICE_FLUSH_GLOBAL },
	{ VRDMA_CAP_ATOMIC_WRITE, IB_DEVICE_ATOMIC_WRITE },
	{ VRDMA_CAP_WINDOWS, IB_DEVICE_MEM_WINDOW | IB_DEVICE_MEM_WINDOW_TYPE_2B },
	{ VRDMA_CAP_FAST_REG, IB_DEVICE_MEM_MGT_EXTENSIONS },
	{ VRDMA_CAP_SRQ | VRDMA_CAP_RESIZE, IB_DEVICE_SRQ_RESIZE },
	{ VRDMA_CAP_RAW_PACKET,
	  IB_DEVICE_RAW_IP_CSUM | IB_DEVICE_MANAGED_FLOW_STEERING },
	{ VRDMA_CAP_PATH_MIGRATION, IB_DEVICE_AUTO_PATH_MIG },
};

static int vrdma_int(u64 limit)
{
	return min_t(u64, limit, INT_MAX);
}

/* As on ConnectX, a datagram can't wait for the pages of its receive. */
static void vrdma_fill_odp(u64 has, struct ib_device_attr *attr)
{
	u32 reliable = IB_ODP_SUPPORT_SEND | IB_ODP_SUPPORT_RECV | IB_ODP_SUPPORT_WRITE |
		       IB_ODP_SUPPORT_READ |
		       (has & VRDMA_CAP_ATOMIC ? IB_ODP_SUPPORT_ATOMIC : 0) |
		       (has & VRDMA_CAP_SRQ ? IB_ODP_SUPPORT_SRQ_RECV : 0);

	attr->kernel_cap_flags |= IBK_ON_DEMAND_PAGING;
	attr->odp_caps.general_caps = IB_ODP_SUPPORT | IB_ODP_SUPPORT_IMPLICIT;
	attr->odp_caps.per_transport_caps.rc_odp_caps = reliable;
	attr->odp_caps.per_transport_caps.ud_odp_caps = IB_ODP_SUPPORT_SEND;
	if (has & VRDMA_CAP_XRC)
		attr->odp_caps.per_transport_caps.xrc_odp_caps = reliable;
}

static void vrdma_fill_options(const struct vrdma_dev *dev, u64 usable,
			       struct ib_device_attr *attr)
{
	const struct vrdma_limits *limits = &dev->info.limits;
	u64 has = dev->info.capabilities & usable;
	int i;

	for (i = 0; i < ARRAY_SIZE(vrdma_capability_flags); i++)
		if (!(vrdma_capability_flags[i].capability & ~has))
			attr->device_cap_flags |= vrdma_capability_flags[i].flags;

	if (vrdma_has_infiniband(dev)) {
		attr->max_pkeys = VRDMA_PKEY_TABLE_LEN;
		attr->device_cap_flags |= IB_DEVICE_BAD_PKEY_CNTR | IB_DEVICE_UD_IP_CSUM;
		if (vrdma_has(dev, VRDMA_CAP_TSO))
			attr->kernel_cap_flags |= IBK_UD_TSO;
	}
	if (has & VRDMA_CAP_ATOMIC)
		attr->atomic_cap = IB_ATOMIC_HCA;
	if (has & VRDMA_CAP_ODP)
		vrdma_fill_odp(has, attr);
	if (has & VRDMA_CAP_WINDOWS)
		attr->max_mw = vrdma_int(limits->max_mr);
	if (has & VRDMA_CAP_FAST_REG)
		attr->max_fast_reg_page_list_len =
			min(limits->max_fast_reg_extents, VRDMA_MAX_FAST_REG_PAGES);
	if (has & VRDMA_CAP_RAW_PACKET)
		attr->raw_packet_caps = IB_RAW_PACKET_CAP_IP_CSUM;
	if (has & VRDMA_CAP_SRQ) {
		attr->max_srq = vrdma_int(limits->max_srq);
		attr->max_srq_wr = limits->max_srq_wr;
		attr->max_srq_sge = limits->max_sge;
	}
	if (has & VRDMA_CAP_MULTICAST) {
		attr->kernel_cap_flags |= IBK_BLOCK_MULTICAST_LOOPBACK;
		attr->max_mcast_grp = vrdma_int(limits->max_multicast_groups);
		attr->max_mcast_qp_attach = vrdma_int(limits->max_multicast_qps);
		attr->max_total_mcast_qp_attach =
			vrdma_int((u64)limits->max_multicast_groups *
				  limits->max_multicast_qps);
	}
	if (has & VRDMA_CAP_TIMESTAMP) {
		attr->timestamp_mask = U64_MAX;
		attr->hca_core_clock = VRDMA_CLOCK_KHZ;
	}
}

/*
 * The core keeps the attributes of the first call, and gives them to anyone who
 * asks the old way. So they hold only what Soft-RoCE's provider can use, or the
 * kernel; our provider always asks the new way.
 */
static bool vrdma_asked_by_our_provider(struct ib_device *ibdev,
					const struct ib_device_attr *attr,
					struct ib_udata *udata)
{
	struct ib_ucontext *ibucontext;

	if (!udata || attr == &ibdev->attrs)
		return false;
	ibucontext = ib_uverbs_get_ucontext(container_of(udata, struct uverbs_attr_bundle,
							 driver_udata));
	return !IS_ERR(ibucontext) && !to_vucontext(ibucontext)->ctx.rxe;
}

static int vrdma_query_device(struct ib_device *ibdev,
			      struct ib_device_attr *attr,
			      struct ib_udata *udata)
{
	struct vrdma_dev *dev = to_vdev(ibdev);
	const struct vrdma_limits *limits = &dev->info.limits;
	bool ours = vrdma_asked_by_our_provider(ibdev, attr, udata);
	struct vrdma_query_device_resp response;
	struct vrdma_pong pong;
	int err;

	*attr = (struct ib_device_attr){
		.fw_ver = (u64)dev->info.version << 32,
		.sys_image_guid = ibdev->node_guid,
		.vendor_id = PCI_VENDOR_ID_REDHAT_QUMRANET,
		.vendor_part_id = VRDMA_PART_ID,
		.device_cap_flags = IB_DEVICE_BAD_QKEY_CNTR |
				    IB_DEVICE_CURR_QP_STATE_MOD |
				    IB_DEVICE_PORT_ACTIVE_EVENT |
				    IB_DEVICE_RC_RNR_NAK_GEN |
				    IB_DEVICE_SYS_IMAGE_GUID,
		.max_mr_size = limits->max_mr_size,
		.page_size_cap = ~(u64)(SZ_4K - 1) & (SZ_2G - 1),
		.max_qp = vrdma_int(limits->max_qp),
		.max_qp_wr = limits->max_qp_wr,
		.max_send_sge = limits->max_sge,
		.max_recv_sge = limits->max_sge,
		.max_sge_rd = limits->max_sge,
		.max_cq = vrdma_int(limits->max_cq),
		.max_cqe = limits->max_cqe,
		.max_mr = vrdma_int(limits->max_mr),
		.max_pd = vrdma_int(limits->max_pd),
		.max_qp_rd_atom = limits->max_rd_atomic,
		.max_qp_init_rd_atom = limits->max_rd_atomic,
		.max_res_rd_atom =
			vrdma_int((u64)limits->max_qp * limits->max_rd_atomic),
		.max_ah = vrdma_int(limits->max_ah),
		.max_pkeys = 1,
		.local_ca_ack_delay = 15,
		.max_dm_size = ours ? limits->max_device_memory : 0,
	};
	vrdma_fill_options(dev, ours ? U64_MAX : VRDMA_RXE_CAPABILITIES | VRDMA_CAP_FAST_REG,
			   attr);

	if (!udata || udata->outlen < sizeof(response))
		return 0;
	err = vrdma_command(&dev->kernel, VRDMA_COMMAND_PING, NULL, 0, &pong,
			    sizeof(pong));
	if (err)
		return err;
	response.clock = pong.clock;
	return vrdma_udata_write(udata, &response, sizeof(response));
}

static int vrdma_modify_device(struct ib_device *ibdev, int mask,
			       struct ib_device_modify *modify)
{
	struct vrdma_port *port;

	if (mask & ~IB_DEVICE_MODIFY_NODE_DESC)
		return -EOPNOTSUPP;
	if (mask)
		memcpy(ibdev->node_desc, modify->node_desc,
		       sizeof(ibdev->node_desc));
	vrdma_for_each_port(to_vdev(ibdev), port)
		vrdma_port_sync(port);
	return 0;
}

static void vrdma_firmware(struct ib_device *ibdev, char *text)
{
	snprintf(text, IB_FW_VERSION_NAME_MAX, "%u.0.0",
		 to_vdev(ibdev)->info.version);
}

static const struct ib_device_ops vrdma_ops = {
	.owner = THIS_MODULE,
	.driver_id = VRDMA_DRIVER_ID,
	.uverbs_abi_ver = VRDMA_UVERBS_ABI_VERSION,
	.enable_driver = vrdma_borrow_driver_id,

	.query_device = vrdma_query_device,
	.modify_device = vrdma_modify_device,
	.get_dev_fw_str = vrdma_firmware,
	.device_group = &vrdma_device_group,

	.query_port = vrdma_query_port,
	.get_port_immutable = vrdma_port_immutable,
	.get_link_layer = vrdma_link_layer,
	.modify_port = vrdma_modify_port,
	.query_pkey = vrdma_query_pkey,
	.query_gid = vrdma_query_gid,
	.add_gid = vrdma_add_gid,
	.del_gid = vrdma_del_gid,
	.alloc_hw_port_stats = vrdma_alloc_port_stats,
	.get_hw_stats = vrdma_get_stats,
	.process_mad = vrdma_process_mad,
	COMPAT_PORT_EVENT_OP

	.alloc_ucontext = vrdma_alloc_ucontext,
	.mmap = vrdma_mmap,
	.query_ucontext = vrdma_query_ucontext,
	.dealloc_ucontext = vrdma_dealloc_ucontext,
	.disassociate_ucontext = vrdma_disassociate_ucontext,
	.alloc_pd = vrdma_alloc_pd,
	.dealloc_pd = vrdma_dealloc_pd,

	.create_ah = vrdma_create_ah,
	.create_user_ah = vrdma_create_ah,
	.query_ah = vrdma_query_ah,
	.destroy_ah = vrdma_destroy_ah,

	.get_dma_mr = vrdma_get_dma_mr,
	.reg_user_mr = vrdma_reg_user_mr,
	.rereg_user_mr = vrdma_rereg_user_mr,
	.dereg_mr = vrdma_dereg_mr,
	.alloc_dm = vrdma_alloc_dm,
	.dealloc_dm = vrdma_dealloc_dm,
	.reg_dm_mr = vrdma_reg_dm_mr,

	.create_cq = vrdma_create_cq,
	.destroy_cq = vrdma_destroy_cq,
	.poll_cq = vrdma_poll_cq,
	.req_notify_cq = vrdma_req_notify_cq,

	.create_qp = vrdma_create_qp,
	.modify_qp = vrdma_modify_qp,
	.query_qp = vrdma_query_qp,
	.destroy_qp = vrdma_destroy_qp,
	.post_send = vrdma_post_send,
	.post_recv = vrdma_post_recv,

	INIT_RDMA_OBJ_SIZE(ib_ucontext, vrdma_ucontext, ibucontext),
	INIT_RDMA_OBJ_SIZE(ib_pd, vrdma_pd, ibpd),
	INIT_RDMA_OBJ_SIZE(ib_xrcd, vrdma_xrcd, ibxrcd),
	INIT_RDMA_OBJ_SIZE(ib_ah, vrdma_ah, ibah),
	INIT_RDMA_OBJ_SIZE(ib_mw, vrdma_mw, ibmw),
	INIT_RDMA_OBJ_SIZE(ib_cq, vrdma_cq, ibcq),
	INIT_RDMA_OBJ_SIZE(ib_srq, vrdma_srq, ibsrq),
	INIT_RDMA_OBJ_SIZE(ib_qp, vrdma_qp, ibqp),
};

/* The core answers EOPNOTSUPP for the operations that are left out. */
static void vrdma_set_optional_ops(struct vrdma_dev *dev)
{
	struct ib_device_ops *ops = &dev->ibdev.ops;

	if (vrdma_has(dev, VRDMA_CAP_SRQ)) {
		ops->create_srq = vrdma_create_srq;
		ops->modify_srq = vrdma_modify_srq;
		ops->query_srq = vrdma_query_srq;
		ops->destroy_srq = vrdma_destroy_srq;
		ops->post_srq_recv = vrdma_post_srq_recv;
	}
	if (vrdma_has(dev, VRDMA_CAP_XRC)) {
		ops->alloc_xrcd = vrdma_alloc_xrcd;
		ops->dealloc_xrcd = vrdma_dealloc_xrcd;
	}
	if (vrdma_has(dev, VRDMA_CAP_WINDOWS)) {
		ops->alloc_mw = vrdma_alloc_mw;
		ops->dealloc_mw = vrdma_dealloc_mw;
	}
	if (vrdma_has(dev, VRDMA_CAP_FAST_REG)) {
		ops->alloc_mr = vrdma_alloc_mr;
		ops->map_mr_sg = vrdma_map_mr_sg;
	}
	if (vrdma_has(dev, VRDMA_CAP_MULTICAST)) {
		ops->attach_mcast = vrdma_attach_mcast;
		ops->detach_mcast = vrdma_detach_mcast;
	}
	if (vrdma_has(dev, VRDMA_CAP_RAW_PACKET)) {
		ops->create_flow = vrdma_create_flow;
		ops->destroy_flow = vrdma_destroy_flow;
	}
	if (vrdma_has(dev, VRDMA_CAP_RESIZE))
		ops->compat_resize_cq = vrdma_resize_cq;
	if (COMPAT_ODP && vrdma_has(dev, VRDMA_CAP_ODP)) {
		ops->advise_mr = vrdma_advise_mr;
		ops->fill_stat_mr_entry = vrdma_fill_stat_mr_entry;
	}
#if COMPAT_DMABUF
	if (vrdma_has(dev, VRDMA_CAP_DMABUF))
		ops->reg_user_mr_dmabuf = vrdma_reg_dmabuf_mr;
#endif
}

/* These two methods carry no private data unless a driver asks for it. */
ADD_UVERBS_ATTRIBUTES_SIMPLE(vrdma_dm_udata, UVERBS_OBJECT_DM,
			     UVERBS_METHOD_DM_ALLOC, UVERBS_ATTR_UHW());
ADD_UVERBS_ATTRIBUTES_SIMPLE(vrdma_context_udata, UVERBS_OBJECT_DEVICE,
			     UVERBS_METHOD_QUERY_CONTEXT, UVERBS_ATTR_UHW());

static const struct uapi_definition vrdma_uapi[] = {
	UAPI_DEF_IS_OBJ_SUPPORTED(vrdma_return_driver_id),
	UAPI_DEF_CHAIN_OBJ_TREE(UVERBS_OBJECT_DM, &vrdma_dm_udata),
	UAPI_DEF_CHAIN_OBJ_TREE(UVERBS_OBJECT_DEVICE, &vrdma_context_udata),
	UAPI_DEF_CHAIN(vrdma_report_uapi),
	{}
};

int vrdma_register(struct vrdma_dev *dev)
{
	struct ib_device *ibdev = &dev->ibdev;
	char name[IB_DEVICE_NAME_MAX];
	struct vrdma_port *port;
	int err;

	ibdev->node_type = RDMA_NODE_IB_CA;
	ibdev->phys_port_cnt = dev->info.ports;
	ibdev->num_comp_vectors = max(num_online_cpus(), 2U);
	ibdev->driver_def = vrdma_uapi;
	/* Programs use the first only as a doorbell, and ours the second too. */
	ibdev->uverbs_cmd_mask |= BIT_ULL(IB_USER_VERBS_CMD_POST_SEND) |
				  BIT_ULL(IB_USER_VERBS_CMD_REQ_NOTIFY_CQ);
	memcpy(&ibdev->node_guid, dev->info.guid, sizeof(ibdev->node_guid));
	snprintf(ibdev->node_desc, sizeof(ibdev->node_desc), "vrdma %s",
		 dev->info.name);
	ib_set_device_ops(ibdev, &vrdma_ops);
	vrdma_set_optional_ops(dev);

	err = vrdma_alias_link_parent(dev);
	if (err)
		return err;
	ibdev->dev.parent = dev->alias;
	err = vrdma_set_netdevs(dev, true);
	if (err)
		goto release_netdevs;

	if (COMPAT_DMA_OPS && vrdma_is_sanitized(&dev->kernel)) {
		err = vrdma_dma_start(dev);
		if (err)
			goto release_netdevs;
	}
	/* With no DMA device, or ours, the kernel's users give us virtual addresses. */
	snprintf(name, sizeof(name), "vrdma%d", dev->index);
	err = ib_register_device(ibdev, name, dev->dma ? dev->alias : NULL);
	if (err)
		goto release_netdevs;
	/* In case uverbs has not taken the device. */
	vrdma_return_driver_id(ibdev);
	err = vrdma_alias_link_children(dev);
	if (err) {
		vrdma_unregister(dev);
		return err;
	}

	vrdma_for_each_port(dev, port)
		vrdma_port_set_registered(port, true);
	return 0;

release_netdevs:
	vrdma_set_netdevs(dev, false);
	return err;
}

void vrdma_unregister(struct vrdma_dev *dev)
{
	struct vrdma_port *port;

	vrdma_for_each_port(dev, port)
		vrdma_port_set_registered(port, false);
	ib_unregister_device(&dev->ibdev);
}
