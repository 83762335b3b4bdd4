// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/*
 * Queue pairs. The device numbers their types, states and attributes as the
 * verbs do, and it checks the transitions.
 */

#include "verbs.h"

/* Enough for Ethernet, IP and TCP with all their options. */
#define VRDMA_KERNEL_TSO_HEADER 144U

static void vrdma_qp_report(struct vrdma_listener *listener,
			    struct ib_event *event)
{
	struct ib_qp *ibqp = &container_of(listener, struct vrdma_qp, listener)->ibqp;

	event->device = ibqp->device;
	event->element.qp = ibqp;
	if (ibqp->event_handler)
		ibqp->event_handler(event, ibqp->qp_context);
}

/* Checks what the device never sees, or sees only in a narrower field. */
static int vrdma_qp_check(struct vrdma_dev *dev, struct ib_qp_init_attr *init,
			  bool user)
{
	const struct vrdma_limits *limits = &dev->info.limits;
	u32 flags = IB_QP_CREATE_BLOCK_MULTICAST_LOOPBACK;
	struct ib_qp_cap *cap = &init->cap;

	switch (init->qp_type) {
	case IB_QPT_SMI:
	case IB_QPT_GSI:
	case IB_QPT_RC:
	case IB_QPT_UC:
	case IB_QPT_UD:
	case IB_QPT_RAW_PACKET:
		break;
	case IB_QPT_XRC_INI:
		/* A kernel work request has no room for the SRQ's number. */
		if (!user)
			return -EOPNOTSUPP;
		break;
	case IB_QPT_XRC_TGT:
		*cap = (struct ib_qp_cap){};
		break;
	default:
		return -EOPNOTSUPP;
	}

	if (!user && vrdma_has(dev, VRDMA_CAP_TSO))
		flags |= IB_QP_CREATE_IPOIB_UD_LSO;
	/* IPoIB asks for this wherever a device has flows, and uses none. */
	if (!user && init->qp_type == IB_QPT_UD)
		flags |= IB_QP_CREATE_NETIF_QP;
	if ((init->create_flags & ~flags) || init->rwq_ind_tbl)
		return -EOPNOTSUPP;

	if (init->srq) {
		cap->max_recv_wr = 0;
		cap->max_recv_sge = 0;
	}
	if (cap->max_send_wr > limits->max_qp_wr ||
	    cap->max_recv_wr > limits->max_qp_wr ||
	    cap->max_send_sge > limits->max_sge ||
	    cap->max_recv_sge > limits->max_sge ||
	    cap->max_inline_data > limits->max_inline_data)
		return -EINVAL;
	return 0;
}

static int vrdma_qp_pin(struct vrdma_qp *qp, struct vrdma_create_qp *request,
			struct ib_udata *udata)
{
	struct vrdma_create_qp_req user;
	int err;

	err = vrdma_udata_read(udata, &user, sizeof(user));
	if (err)
		return err;
	if (user.reserved)
		return -EOPNOTSUPP;
	request->cookie = user.cookie;
	request->send_ring = user.send_ring;
	request->recv_ring = user.recv_ring;
	request->control_offset = user.control_offset;
	request->max_tso_header = user.max_tso_header;
	return vrdma_buffer_pin(to_vdev(qp->ibqp.device), &qp->buffer,
				&user.buffer);
}

static void vrdma_work_queue_init(struct vrdma_work_queue *queue,
				  struct vrdma_qp *qp, struct ib_cq *ibcq,
				  const struct vrdma_ring_layout *layout,
				  u32 max_sge)
{
	spin_lock_init(&queue->lock);
	queue->ring = vrdma_ring_in(&qp->buffer, layout);
	queue->max_sge = max_sge;
	queue->in_reset = true;
	queue->qp = qp;
	queue->cq = ibcq ? to_vcq(ibcq) : NULL;
}

/* The buffer of a kernel QP starts with its control block. */
static int vrdma_qp_alloc(struct vrdma_qp *qp, struct vrdma_create_qp *request,
			  const struct ib_qp_init_attr *init)
{
	const struct vrdma_device_info *info = &to_vdev(qp->ibqp.device)->info;
	size_t size = sizeof(struct vrdma_qp_control);
	struct ib_qp_cap *cap = &qp->cap;
	u32 send_size;
	int err;

	if (init->create_flags & IB_QP_CREATE_IPOIB_UD_LSO)
		qp->max_tso_header = min(info->limits.max_tso_header,
					 VRDMA_KERNEL_TSO_HEADER);
	cap->max_inline_data = vrdma_inline_size(info->profile, &info->limits,
						 cap->max_inline_data,
						 cap->max_send_sge);
	qp->opcodes = vrdma_allowed_opcodes(init->qp_type, info->capabilities);
	send_size = vrdma_send_entry_size(init->qp_type, info->capabilities,
					  cap->max_send_sge, cap->max_inline_data,
					  qp->max_tso_header);
	size = vrdma_ring_place(&request->send_ring, size, cap->max_send_wr,
				send_size);
	size = vrdma_ring_place(&request->recv_ring, size, cap->max_recv_wr,
				vrdma_recv_entry_size(cap->max_recv_sge));
	err = vrdma_buffer_alloc(&qp->buffer, size);
	if (err)
		return err;

	request->cookie = (uintptr_t)qp;
	request->max_inline_data = cap->max_inline_data;
	request->max_tso_header = qp->max_tso_header;
	cap->max_send_wr = request->send_ring.entries;
	cap->max_recv_wr = request->recv_ring.entries;
	vrdma_work_queue_init(&qp->send, qp, init->send_cq, &request->send_ring,
			      cap->max_send_sge);
	vrdma_work_queue_init(&qp->recv, qp, init->recv_cq, &request->recv_ring,
			      cap->max_recv_sge);
	return 0;
}

/* Nothing else tells its connected QPs from those of other kernel users. */
static bool vrdma_is_ipoib(const struct ib_pd *ibpd)
{
	return ibpd->res.kern_name && !strcmp(ibpd->res.kern_name, "ib_ipoib");
}

/* Fills in the rest of the request, and gets the QP its buffer. */
static int vrdma_qp_prepare(struct vrdma_qp *qp, struct vrdma_create_qp *request,
			    const struct ib_qp_init_attr *init,
			    struct ib_udata *udata)
{
	if (init->qp_type == IB_QPT_XRC_TGT) {
		request->xrcd = to_vxrcd(init->xrcd)->id.handle;
		return 0;
	}

	request->pd = to_vpd(qp->ibqp.pd)->id.handle;
	if (init->send_cq)
		request->send_cq = to_vcq(init->send_cq)->id.handle;
	if (init->recv_cq && init->qp_type != IB_QPT_XRC_INI)
		request->recv_cq = to_vcq(init->recv_cq)->id.handle;
	if (init->srq)
		request->srq = to_vsrq(init->srq)->id.handle;
	if (init->qp_type == IB_QPT_SMI || init->qp_type == IB_QPT_GSI)
		request->port = init->port_num;
	if (!udata && vrdma_is_ipoib(qp->ibqp.pd))
		request->flags |= VRDMA_QP_INTERFACE;
	if (init->sq_sig_type == IB_SIGNAL_ALL_WR)
		request->flags |= VRDMA_QP_SIGNAL_ALL;
	if (init->create_flags & IB_QP_CREATE_BLOCK_MULTICAST_LOOPBACK)
		request->flags |= VRDMA_QP_BLOCK_MULTICAST_LOOPBACK;
	request->max_send_sge = init->cap.max_send_sge;
	request->max_recv_sge = init->cap.max_recv_sge;
	request->max_inline_data = init->cap.max_inline_data;
	if (to_vpd(qp->ibqp.pd)->id.ctx->rxe)
		return vrdma_rxe_qp_alloc(qp, request, udata);
	return udata ? vrdma_qp_pin(qp, request, udata) :
		       vrdma_qp_alloc(qp, request, init);
}

int vrdma_create_qp(struct ib_qp *ibqp, struct ib_qp_init_attr *init,
		    struct ib_udata *udata)
{
	struct vrdma_create_qp request = { .qp_type = init->qp_type };
	struct vrdma_dev *dev = to_vdev(ibqp->device);
	struct vrdma_create_qp_resp response = {};
	struct vrdma_qp *qp = to_vqp(ibqp);
	struct vrdma_created created;
	struct vrdma_context *ctx;
	int err;

	/* The receiving end of an XRC connection may outlive its maker. */
	if (init->qp_type == IB_QPT_XRC_TGT)
		udata = NULL;
	ctx = vrdma_context_of(ibqp->device, udata);

	err = (ctx->rxe ? vrdma_rxe_qp_check(ctx, init) : 0) ?:
	      vrdma_qp_check(dev, init, udata);
	if (err)
		return err;
	qp->cap = init->cap;
	qp->sig_type = init->sq_sig_type;
	qp->create_flags = init->create_flags;
	err = vrdma_qp_prepare(qp, &request, init, udata);
	if (err)
		return err;
	err = vrdma_buffer_command(ctx, &qp->buffer, &request.buffer,
				   VRDMA_COMMAND_CREATE_QP, &request,
				   sizeof(request), &created);
	if (err) {
		vrdma_buffer_free(&qp->buffer);
		return err;
	}
	qp->id = (struct vrdma_id){ ctx, created.handle };
	qp->doorbell = created.doorbell;
	ibqp->qp_num = created.number;
	init->cap = qp->cap;
	vrdma_cq_attach(&qp->send);
	vrdma_cq_attach(&qp->recv);
	if (COMPAT_ODP)
		INIT_WORK(&qp->fault_work, vrdma_qp_fault_work);

	err = vrdma_listen(&dev->qps, created.handle, &qp->listener,
			   vrdma_qp_report) ?:
	      vrdma_doorbell_back(ctx, created.doorbell);
	response.doorbell = created.doorbell;
	if (!err && udata && !ctx->rxe)
		err = vrdma_udata_write(udata, &response, sizeof(response));
	if (err)
		vrdma_destroy_qp(ibqp, udata);
	return err;
}

static int vrdma_read_alt_path(struct ib_device *ibdev,
			       struct vrdma_modify_qp *request,
			       struct ib_udata *udata)
{
	struct vrdma_modify_qp_req user;
	int err;

	if (!udata || !udata->inlen)
		return 0;
	err = vrdma_udata_read(udata, &user, sizeof(user));
	if (err)
		return err;
	if (memchr_inv(user.reserved, 0, sizeof(user.reserved)))
		return -EOPNOTSUPP;
	if (user.has_alt_path) {
		/* InfiniBand's go through the core, which has a policy for P_Keys. */
		if (!rdma_is_port_valid(ibdev, user.alt_address.port) ||
		    rdma_protocol_ib(ibdev, user.alt_address.port))
			return -EINVAL;
		request->mask |= VRDMA_ATTR_ALT_PATH;
		request->attributes.alt_address = user.alt_address;
		request->attributes.alt_timeout = user.alt_timeout;
		request->attributes.alt_pkey_index = user.alt_pkey_index;
	}
	return 0;
}

/* When this returns, any post that saw the old value has ended. */
static void vrdma_set_in_reset(struct vrdma_work_queue *queue, bool in_reset)
{
	spin_lock_irq(&queue->lock);
	queue->in_reset = in_reset;
	spin_unlock_irq(&queue->lock);
}

int vrdma_modify_qp(struct ib_qp *ibqp, struct ib_qp_attr *attr, int mask,
		    struct ib_udata *udata)
{
	struct vrdma_qp *qp = to_vqp(ibqp);
	struct vrdma_modify_qp request = {
		.qp = qp->id.handle,
		.mask = mask,
		.attributes = {
			.qkey = attr->qkey,
			.rq_psn = attr->rq_psn,
			.sq_psn = attr->sq_psn,
			.dest_qp_num = attr->dest_qp_num,
			.access = vrdma_access(attr->qp_access_flags),
			.pkey_index = attr->pkey_index,
			.state = attr->qp_state,
			.cur_state = attr->cur_qp_state,
			.path_mtu = attr->path_mtu,
			.migration_state = attr->path_mig_state,
			.notify_drained = attr->en_sqd_async_notify,
			.max_rd_atomic = attr->max_rd_atomic,
			.max_dest_rd_atomic = attr->max_dest_rd_atomic,
			.min_rnr_timer = attr->min_rnr_timer,
			.port = attr->port_num,
			.timeout = attr->timeout,
			.alt_timeout = attr->alt_timeout,
			.alt_pkey_index = attr->alt_pkey_index,
			.retry_count = attr->retry_cnt,
			.rnr_retry = attr->rnr_retry,
		},
	};
	bool to_reset = (mask & IB_QP_STATE) && attr->qp_state == IB_QPS_RESET;
	bool to_error = (mask & IB_QP_STATE) && attr->qp_state == IB_QPS_ERR;
	int err;

	if (mask & ~IB_QP_ATTR_STANDARD_BITS)
		return -EOPNOTSUPP;
	if (mask & IB_QP_AV)
		vrdma_address_from_attr(&request.attributes.address, &attr->ah_attr);
	if (mask & IB_QP_ALT_PATH)
		vrdma_address_from_attr(&request.attributes.alt_address, &attr->alt_ah_attr);
	err = vrdma_read_alt_path(ibqp->device, &request, udata);
	if (err)
		return err;

	if ((to_reset || to_error) && vrdma_watches_dma(qp->id.ctx->dev) && vrdma_qp_is_kernel(qp))
		vrdma_dma_check_stop(qp);
	err = vrdma_command(qp->id.ctx, VRDMA_COMMAND_MODIFY_QP, &request,
			    sizeof(request), NULL, 0);
	/* A failed device has stopped every QP, and draining must go on. */
	if (err == -EIO && (to_reset || to_error))
		err = 0;
	if (!err && (mask & IB_QP_STATE) && qp->rxe.send)
		vrdma_rxe_qp_entered(qp, attr->qp_state);
	if (err || !(mask & IB_QP_STATE) || !vrdma_qp_is_kernel(qp))
		return err;

	vrdma_set_in_reset(&qp->send, to_reset);
	vrdma_set_in_reset(&qp->recv, to_reset);
	qp->is_connected = !to_reset && !to_error && attr->qp_state != IB_QPS_INIT;
	if (to_reset) {
		vrdma_cq_clean(&qp->send, false);
		vrdma_cq_clean(&qp->recv, false);
		memset(qp->buffer.memory, 0, qp->buffer.length);
	}
	return 0;
}

int vrdma_query_qp(struct ib_qp *ibqp, struct ib_qp_attr *attr, int mask,
		   struct ib_qp_init_attr *init)
{
	struct vrdma_qp *qp = to_vqp(ibqp);
	const struct vrdma_object request = { .handle = qp->id.handle };
	struct vrdma_qp_attributes now;
	int err;

	err = vrdma_command(qp->id.ctx, VRDMA_COMMAND_QUERY_QP, &request,
			    sizeof(request), &now, sizeof(now));
	if (err == -EIO)
		now = (struct vrdma_qp_attributes){
			.state = VRDMA_QP_STATE_ERR,
			.port = ibqp->port,
		};
	else if (err)
		return err;

	*attr = (struct ib_qp_attr){
		.qp_state = now.state,
		.cur_qp_state = now.state,
		.path_mtu = now.path_mtu,
		.path_mig_state = now.migration_state,
		.qkey = now.qkey,
		.rq_psn = now.rq_psn,
		.sq_psn = now.sq_psn,
		.dest_qp_num = now.dest_qp_num,
		.qp_access_flags = now.access,
		.cap = qp->cap,
		.en_sqd_async_notify = now.notify_drained,
		.sq_draining = now.sq_draining,
		.max_rd_atomic = now.max_rd_atomic,
		.max_dest_rd_atomic = now.max_dest_rd_atomic,
		.min_rnr_timer = now.min_rnr_timer,
		.port_num = now.port,
		.timeout = now.timeout,
		.retry_cnt = now.retry_count,
		.rnr_retry = now.rnr_retry,
		.alt_port_num = now.alt_address.port,
		.alt_timeout = now.alt_timeout,
		.pkey_index = now.pkey_index,
		.alt_pkey_index = now.alt_pkey_index,
	};
	vrdma_address_to_attr(ibqp->device, &now.address, &attr->ah_attr);
	vrdma_address_to_attr(ibqp->device, &now.alt_address, &attr->alt_ah_attr);

	*init = (struct ib_qp_init_attr){
		.qp_context = ibqp->qp_context,
		.send_cq = ibqp->send_cq,
		.recv_cq = ibqp->recv_cq,
		.srq = ibqp->srq,
		.xrcd = ibqp->xrcd,
		.cap = qp->cap,
		.sq_sig_type = qp->sig_type,
		.qp_type = ibqp->qp_type,
		.create_flags = qp->create_flags,
		.port_num = now.port,
	};
	return 0;
}

int vrdma_destroy_qp(struct ib_qp *ibqp, struct ib_udata *udata)
{
	struct vrdma_qp *qp = to_vqp(ibqp);
	int err;

	if (vrdma_watches_dma(qp->id.ctx->dev) && vrdma_qp_is_kernel(qp))
		vrdma_dma_check_stop(qp);
	err = vrdma_destroy_for(udata, &qp->id, VRDMA_COMMAND_DESTROY_QP);
	if (err)
		return err;
	vrdma_unlisten(&qp->id.ctx->dev->qps, &qp->id, &qp->listener);
	if (COMPAT_ODP)
		cancel_work_sync(&qp->fault_work);
	vrdma_cq_clean(&qp->send, true);
	vrdma_cq_clean(&qp->recv, true);
	vrdma_buffer_free(&qp->buffer);
	return 0;
}
