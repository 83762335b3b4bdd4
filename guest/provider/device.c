// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/* Finding the device, opening it, and asking what it can do. */

#include <stdio.h>

#include <rdma/ib_user_ioctl_cmds.h>

#include "vrdma.h"

#define NANOSECONDS_PER_SECOND	1000000000

static int vrdma_query_device_ex(struct ibv_context *context,
				 const struct ibv_query_device_ex_input *input,
				 struct ibv_device_attr_ex *attr, size_t attr_size)
{
	struct vrdma_context *ctx = to_vctx(context);
	struct ib_uverbs_ex_query_device_resp resp = {};
	size_t resp_size = sizeof(resp);
	struct ibv_device_attr_ex all;
	int error;

	error = vrdma_report_call(context, VRDMA_COMMAND_CALL_QUERY_DEVICE) ?:
		ibv_cmd_query_device_any(context, input, &all, sizeof(all), &resp, &resp_size);
	if (error)
		return error;
	/* Only the extended query tells of what Soft-RoCE's provider can't use. */
	memset(attr, 0, attr_size);
	memcpy(attr, &all, min(attr_size, sizeof(all)));

	snprintf(attr->orig_attr.fw_ver, sizeof(attr->orig_attr.fw_ver), "%u.%u.%u",
		 (uint16_t)(resp.base.fw_ver >> 32), (uint16_t)(resp.base.fw_ver >> 16),
		 (uint16_t)resp.base.fw_ver);

	if (attr_size >= offsetofend(struct ibv_device_attr_ex, tso_caps) &&
	    (ctx->capabilities & VRDMA_CAP_TSO)) {
		attr->tso_caps.max_tso = ctx->limits.max_tso_size;
		for (int type = IBV_QPT_RC; type <= IBV_QPT_XRC_RECV; type++)
			if (vrdma_qp_opcodes(ctx, type) & (1 << IBV_WR_TSO))
				attr->tso_caps.supported_qpts |= 1 << type;
	}
	if (attr_size >= offsetofend(struct ibv_device_attr_ex, max_wq_type_rq) &&
	    (ctx->capabilities & VRDMA_CAP_RAW_PACKET))
		vrdma_query_rss(ctx, attr);
	return 0;
}

static int vrdma_query_rt_values(struct ibv_context *context, struct ibv_values_ex *values)
{
	VRDMA_MESSAGE(ib_uverbs_ex_query_device_resp, vrdma_query_device_resp) resp = {};
	size_t resp_size = sizeof(resp);
	struct ibv_device_attr_ex attr;
	int error;

	if (!check_comp_mask(values->comp_mask, IBV_VALUES_MASK_RAW_CLOCK))
		return EINVAL;
	if (!values->comp_mask)
		return 0;

	error = ibv_cmd_query_device_any(context, NULL, &attr, sizeof(attr), &resp.core,
					 &resp_size);
	if (error)
		return error;
	if (to_vctx(context)->profile & VRDMA_PROFILE_CLOCK_IN_NSEC)
		values->raw_clock = (struct timespec){ .tv_nsec = resp.driver.clock };
	else
		values->raw_clock = (struct timespec){
			.tv_sec = resp.driver.clock / NANOSECONDS_PER_SECOND,
			.tv_nsec = resp.driver.clock % NANOSECONDS_PER_SECOND,
		};
	return 0;
}

static int vrdma_query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr)
{
	struct ibv_query_port cmd;

	return vrdma_report_call(context, VRDMA_COMMAND_CALL_QUERY_PORT) ?:
	       ibv_cmd_query_port(context, port, attr, &cmd, sizeof(cmd));
}

static void vrdma_free_context(struct ibv_context *context)
{
	struct vrdma_context *ctx = to_vctx(context);

	vrdma_unwatch_gids(ctx);
	vrdma_places_free(ctx);
	vrdma_doorbells_unmap(ctx);
	verbs_uninit_context(&ctx->verbs);
	free(ctx);
}

static const struct verbs_context_ops vrdma_context_ops = {
	.advise_mr = ibv_cmd_advise_mr,
	.alloc_dm = vrdma_alloc_dm,
	.alloc_mw = vrdma_alloc_mw,
	.alloc_parent_domain = vrdma_alloc_parent_domain,
	.alloc_pd = vrdma_alloc_pd,
	.alloc_td = vrdma_alloc_td,
	.async_event = vrdma_async_event,
	.attach_mcast = ibv_cmd_attach_mcast,
	.bind_mw = vrdma_bind_mw,
	.close_xrcd = vrdma_close_xrcd,
	.cq_event = vrdma_cq_event,
	.create_ah = vrdma_create_ah,
	.create_cq = vrdma_create_cq,
	.create_cq_ex = vrdma_create_cq_ex,
	.create_flow = vrdma_create_flow,
	.create_qp = vrdma_create_qp,
	.create_qp_ex = vrdma_create_qp_ex,
	.create_rwq_ind_table = vrdma_create_rss_table,
	.create_srq = vrdma_create_srq,
	.create_srq_ex = vrdma_create_srq_ex,
	.create_wq = vrdma_create_wq,
	.dealloc_mw = vrdma_dealloc_mw,
	.dealloc_pd = vrdma_dealloc_pd,
	.dealloc_td = vrdma_dealloc_td,
	.dereg_mr = vrdma_dereg_mr,
	.destroy_ah = vrdma_destroy_ah,
	.destroy_cq = vrdma_destroy_cq,
	.destroy_flow = vrdma_destroy_flow,
	.destroy_qp = vrdma_destroy_qp,
	.destroy_rwq_ind_table = vrdma_destroy_rss_table,
	.destroy_srq = vrdma_destroy_srq,
	.destroy_wq = vrdma_destroy_wq,
	.detach_mcast = ibv_cmd_detach_mcast,
	.free_context = vrdma_free_context,
	.free_dm = vrdma_free_dm,
	.get_srq_num = vrdma_get_srq_num,
	.import_mr = vrdma_import_mr,
	.import_pd = vrdma_import_pd,
	.modify_qp = vrdma_modify_qp,
	.modify_srq = vrdma_modify_srq,
	.modify_wq = vrdma_modify_wq,
	.open_qp = vrdma_open_qp,
	.open_xrcd = vrdma_open_xrcd,
	.poll_cq = vrdma_poll_cq,
	.post_recv = vrdma_post_recv,
	.post_send = vrdma_post_send,
	.post_srq_recv = vrdma_post_srq_recv,
	.query_device_ex = vrdma_query_device_ex,
	.query_port = vrdma_query_port,
	.query_qp = vrdma_query_qp,
	.query_rt_values = vrdma_query_rt_values,
	.query_srq = vrdma_query_srq,
	.reg_dm_mr = vrdma_reg_dm_mr,
	.reg_dmabuf_mr = vrdma_reg_dmabuf_mr,
	.reg_mr = vrdma_reg_mr,
	.req_notify_cq = vrdma_req_notify_cq,
	.rereg_mr = vrdma_rereg_mr,
	.resize_cq = vrdma_resize_cq,
	.unimport_mr = vrdma_unimport_mr,
	.unimport_pd = vrdma_unimport_pd,
};

static int create_ucontext(struct vrdma_context *ctx, struct vrdma_alloc_context_resp *device)
{
	VRDMA_MESSAGE(ib_uverbs_get_context_resp, vrdma_alloc_context_resp) resp = {};
	VRDMA_MESSAGE(ibv_get_context, vrdma_alloc_context_req) cmd = { .driver.magic = VRDMA_MAGIC };
	int error;

	error = vrdma_cmd_get_context(&ctx->verbs, &cmd.core, sizeof(cmd),
				      &resp.core, sizeof(resp));
	*device = resp.driver;
	return error;
}

static int query_ucontext(struct vrdma_context *ctx, struct vrdma_alloc_context_resp *device)
{
	DECLARE_COMMAND_BUFFER(cmd, UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_CONTEXT, 1);

	fill_attr_out_ptr(cmd, UVERBS_ATTR_UHW_OUT, device);
	return ibv_cmd_query_context(&ctx->verbs.context, cmd);
}

static struct verbs_context *open_context(struct ibv_device *device, int cmd_fd, bool imported)
{
	struct vrdma_alloc_context_resp resp = {};
	struct vrdma_context *ctx;
	int error;

	ctx = verbs_init_and_alloc_context(device, cmd_fd, ctx, verbs, RDMA_DRIVER_RXE);
	if (!ctx)
		return NULL;
	error = imported ? query_ucontext(ctx, &resp) : create_ucontext(ctx, &resp);
	ctx->capabilities = resp.capabilities;
	ctx->profile = resp.profile;
	ctx->limits = resp.limits;
	verbs_set_ops(&ctx->verbs, &vrdma_context_ops);
	if (!error && (resp.flags & VRDMA_CONTEXT_SANITIZED))
		error = vrdma_sanitizer_start(ctx);
	if (error) {
		vrdma_free_context(&ctx->verbs.context);
		return vrdma_fail(NULL, error);
	}

	if (resp.flags & VRDMA_CONTEXT_REPORTS_GIDS)
		vrdma_watch_gids(ctx);
	return &ctx->verbs;
}

static struct verbs_context *vrdma_alloc_context(struct ibv_device *device, int cmd_fd,
						 void *private_data)
{
	return open_context(device, cmd_fd, false);
}

static struct verbs_context *vrdma_import_context(struct ibv_device *device, int cmd_fd)
{
	return open_context(device, cmd_fd, true);
}

static struct verbs_device *vrdma_alloc_device(struct verbs_sysfs_dev *sysfs_dev)
{
	return calloc(1, sizeof(struct verbs_device));
}

static void vrdma_uninit_device(struct verbs_device *device)
{
	free(device);
}

/* The name serves where libibverbs can't reach netlink, which tells the ID. */
static const struct verbs_match_ent vrdma_match_table[] = {
	VERBS_DRIVER_ID(VRDMA_DRIVER_ID),
	VERBS_NAME_MATCH("vrdma", NULL),
	{},
};

static const struct verbs_device_ops vrdma_device_ops = {
	.name = "vrdma",
	.match_min_abi_version = VRDMA_UVERBS_ABI_VERSION,
	.match_max_abi_version = VRDMA_UVERBS_ABI_VERSION,
	.match_table = vrdma_match_table,
	.alloc_device = vrdma_alloc_device,
	.uninit_device = vrdma_uninit_device,
	.alloc_context = vrdma_alloc_context,
	.import_context = vrdma_import_context,
};
PROVIDER_DRIVER(vrdma, vrdma_device_ops);
