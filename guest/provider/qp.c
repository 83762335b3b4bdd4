// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/* Creating, changing and destroying queue pairs. */

#include "vrdma.h"

#define SUPPORTED_INIT_ATTRS								\
	(IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_XRCD | IBV_QP_INIT_ATTR_CREATE_FLAGS |	\
	 IBV_QP_INIT_ATTR_MAX_TSO_HEADER | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS)

static int check_init_attr(const struct ibv_qp_init_attr_ex *attr)
{
	if (!check_comp_mask(attr->comp_mask, SUPPORTED_INIT_ATTRS))
		return EOPNOTSUPP;
	if ((attr->comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS) &&
	    !check_comp_mask(attr->create_flags, IBV_QP_CREATE_BLOCK_SELF_MCAST_LB))
		return EOPNOTSUPP;

	/* libibverbs follows these pointers without looking. */
	if (attr->qp_type == IBV_QPT_XRC_RECV)
		return (attr->comp_mask & IBV_QP_INIT_ATTR_XRCD) && attr->xrcd ? 0 : EINVAL;
	if (!(attr->comp_mask & IBV_QP_INIT_ATTR_PD) || !attr->pd || !attr->send_cq)
		return EINVAL;
	return attr->recv_cq || attr->qp_type == IBV_QPT_XRC_SEND ? 0 : EINVAL;
}

/* A QP holds no more than the profile grants, though its rings may have more room. */
static int set_sizes(struct vrdma_qp *qp, struct vrdma_context *ctx,
		     const struct ibv_qp_init_attr_ex *attr)
{
	struct vrdma_wq *sq = &qp->wq[VRDMA_WC_QUEUE_SEND], *rq = &qp->wq[VRDMA_WC_QUEUE_RECV];
	bool receives = !attr->srq && attr->qp_type != IBV_QPT_XRC_SEND;
	bool large = attr->comp_mask & IBV_QP_INIT_ATTR_MAX_TSO_HEADER;
	const struct vrdma_limits *limits = &ctx->limits;
	const struct ibv_qp_cap *cap = &attr->cap;
	const struct {
		enum vrdma_refused_field field;
		uint32_t size, limit;
	} sizes[] = {
		{ VRDMA_BAD(MAX_SEND_WR), cap->max_send_wr, limits->max_qp_wr },
		{ VRDMA_BAD(MAX_SEND_SGE), cap->max_send_sge, limits->max_sge },
		{ VRDMA_BAD(MAX_RECV_WR), receives ? cap->max_recv_wr : 0, limits->max_qp_wr },
		{ VRDMA_BAD(MAX_RECV_SGE), receives ? cap->max_recv_sge : 0, limits->max_sge },
		{ VRDMA_BAD(MAX_INLINE_DATA), cap->max_inline_data, limits->max_inline_data },
		{ VRDMA_BAD(MAX_TSO_HEADER), large ? attr->max_tso_header : 0, limits->max_tso_header },
	};

	qp->max_tso_header = large ? attr->max_tso_header : 0;
	if (qp->max_tso_header && !(qp->opcodes & (1 << IBV_WR_TSO)))
		return EOPNOTSUPP;
	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++)
		if (vrdma_check_size(&ctx->verbs.context, VRDMA_REFUSED_VERB_CREATE_QP,
				     sizes[i].field, sizes[i].size, 0, sizes[i].limit))
			return EINVAL;

	sq->capacity = vrdma_sq_size(ctx->profile, limits, cap->max_send_wr);
	sq->max_sge = max(cap->max_send_sge, 1U);
	qp->max_inline_data = vrdma_inline_size(ctx->profile, limits, cap->max_inline_data,
						sq->max_sge);
	if (receives) {
		rq->max_sge = vrdma_rq_sges(ctx->profile, limits, max(cap->max_recv_sge, 1U));
		rq->capacity = vrdma_rq_size(ctx->profile, limits, cap->max_recv_wr, rq->max_sge);
	}
	return 0;
}

static struct ibv_qp_cap get_sizes(const struct vrdma_qp *qp)
{
	return (struct ibv_qp_cap){
		.max_send_wr = qp->wq[VRDMA_WC_QUEUE_SEND].capacity,
		.max_recv_wr = qp->wq[VRDMA_WC_QUEUE_RECV].capacity,
		.max_send_sge = qp->wq[VRDMA_WC_QUEUE_SEND].max_sge,
		.max_recv_sge = qp->wq[VRDMA_WC_QUEUE_RECV].max_sge,
		.max_inline_data = qp->max_inline_data,
	};
}

/* One buffer holds the send ring, the receive ring and the control block. */
static int alloc_rings(struct vrdma_qp *qp, const struct vrdma_context *ctx,
		       const struct ibv_qp_init_attr_ex *attr, struct vrdma_create_qp_req *req)
{
	struct vrdma_wq *sq = &qp->wq[VRDMA_WC_QUEUE_SEND], *rq = &qp->wq[VRDMA_WC_QUEUE_RECV];
	size_t send_size = vrdma_send_entry_size(attr->qp_type, ctx->capabilities, sq->max_sge,
						 qp->max_inline_data, qp->max_tso_header);
	int error;

	req->send_ring = vrdma_ring_layout(sq->capacity, send_size);
	req->recv_ring = vrdma_ring_layout(rq->capacity, vrdma_recv_entry_size(rq->max_sge));
	req->control_offset = vrdma_ring_place(&req->recv_ring,
					       vrdma_ring_place(&req->send_ring, 0));
	error = vrdma_buffer_alloc(&qp->buffer, req->control_offset + sizeof(*qp->control),
				   attr->pd, VRDMA_RESOURCE_QP);
	if (error)
		return error;

	vrdma_ring_init(&sq->ring, &qp->buffer, &req->send_ring);
	vrdma_ring_init(&rq->ring, &qp->buffer, &req->recv_ring);
	qp->control = qp->buffer.address + req->control_offset;
	sq->lock.elided = vrdma_single_threaded(attr->pd);
	rq->lock.elided = sq->lock.elided;

	req->buffer = vrdma_buffer_describe(&qp->buffer);
	req->cookie = (uintptr_t)qp;
	req->max_tso_header = qp->max_tso_header;
	return 0;
}

static int init_queues(struct vrdma_qp *qp, struct vrdma_context *ctx,
		       const struct ibv_qp_init_attr_ex *attr, struct vrdma_create_qp_req *req)
{
	int error;

	qp->opcodes = vrdma_qp_opcodes(ctx, attr->qp_type);
	if (!qp->opcodes)
		return EOPNOTSUPP;
	qp->signals_all = attr->sq_sig_all;
	error = set_sizes(qp, ctx, attr);
	if (!error && (attr->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS))
		error = vrdma_qp_set_wr_ops(qp, ctx, attr->send_ops_flags);
	return error ?: alloc_rings(qp, ctx, attr, req);
}

struct ibv_qp *vrdma_create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr)
{
	VRDMA_MESSAGE(ib_uverbs_ex_create_qp_resp, vrdma_create_qp_resp) resp = {};
	VRDMA_MESSAGE(ibv_create_qp_ex, vrdma_create_qp_req) cmd = {};
	bool has_queues = attr->qp_type != IBV_QPT_XRC_RECV;
	struct ibv_qp_cap asked = attr->cap;
	struct vrdma_qp *qp;
	int error;

	if (attr->comp_mask & (IBV_QP_INIT_ATTR_IND_TABLE | IBV_QP_INIT_ATTR_RX_HASH))
		return vrdma_create_rss_qp(context, attr);
	error = check_init_attr(attr);
	if (error)
		return vrdma_fail(NULL, error);
	qp = calloc(1, sizeof(*qp));
	if (!qp)
		return NULL;
	if (has_queues) {
		error = init_queues(qp, to_vctx(context), attr, &cmd.driver);
		if (error)
			return vrdma_fail(qp, error);
	}

	attr->cap = get_sizes(qp);
	error = vrdma_cmd_create_qp_ex(context, &qp->verbs, attr, &cmd.core, sizeof(cmd),
				       &resp.core, sizeof(resp));
	if (error) {
		attr->cap = asked;
		vrdma_buffer_free(&qp->buffer);
		return vrdma_fail(qp, error);
	}

	error = has_queues ? vrdma_doorbell_init(&qp->doorbell, context, resp.driver.doorbell) : 0;
	if (error) {
		attr->cap = asked;
		vrdma_destroy_qp(&qp->verbs.qp);
		return vrdma_fail(NULL, error);
	}
	if (qp->verbs.qp_ex.wr_start)
		qp->verbs.comp_mask |= VERBS_QP_EX;
	return &qp->verbs.qp;
}

struct ibv_qp *vrdma_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	struct ibv_qp_init_attr_ex attr_ex = {
		.qp_context = attr->qp_context,
		.send_cq = attr->send_cq,
		.recv_cq = attr->recv_cq,
		.srq = attr->srq,
		.cap = attr->cap,
		.qp_type = attr->qp_type,
		.sq_sig_all = attr->sq_sig_all,
		.comp_mask = IBV_QP_INIT_ATTR_PD,
		.pd = pd,
	};
	struct ibv_qp *qp = vrdma_create_qp_ex(pd->context, &attr_ex);

	attr->cap = attr_ex.cap;
	return qp;
}

struct ibv_qp *vrdma_open_qp(struct ibv_context *context, struct ibv_qp_open_attr *attr)
{
	struct vrdma_qp *qp = calloc(1, sizeof(*qp));
	struct ib_uverbs_create_qp_resp resp;
	struct ibv_open_qp cmd = {};
	int error;

	if (!qp)
		return NULL;
	error = ibv_cmd_open_qp(context, &qp->verbs, sizeof(qp->verbs), attr, &cmd, sizeof(cmd),
				&resp, sizeof(resp));
	return error ? vrdma_fail(qp, error) : &qp->verbs.qp;
}

int vrdma_query_qp(struct ibv_qp *ibqp, struct ibv_qp_attr *attr, int mask,
		   struct ibv_qp_init_attr *init_attr)
{
	struct ibv_query_qp cmd;

	return ibv_cmd_query_qp(ibqp, attr, mask, init_attr, &cmd, sizeof(cmd));
}

static void purge_completions(struct vrdma_qp *qp)
{
	struct ibv_qp *ibqp = &qp->verbs.qp;

	if (!qp->buffer.address)
		return;
	vrdma_cq_purge(ibqp->send_cq, qp);
	if (ibqp->qp_type != IBV_QPT_XRC_SEND && ibqp->recv_cq != ibqp->send_cq)
		vrdma_cq_purge(ibqp->recv_cq, qp);
}

static void reset_queues(struct vrdma_qp *qp)
{
	struct vrdma_wq *sq = &qp->wq[VRDMA_WC_QUEUE_SEND], *rq = &qp->wq[VRDMA_WC_QUEUE_RECV];

	/* First, since polling a completion would move a tail. */
	purge_completions(qp);

	vrdma_lock(&sq->lock);
	vrdma_lock(&rq->lock);
	if (qp->buffer.address)
		memset(qp->buffer.address, 0, qp->buffer.length);
	sq->head = 0;
	sq->tail = 0;
	rq->head = 0;
	rq->tail = 0;
	/* libibverbs does this too, but too late to stop another thread's post. */
	qp->verbs.qp.state = IBV_QPS_RESET;
	vrdma_unlock(&rq->lock);
	vrdma_unlock(&sq->lock);
}

static bool is_infiniband(struct ibv_context *context, uint8_t port)
{
	struct ibv_port_attr attr;
	struct ibv_query_port cmd;

	return !ibv_cmd_query_port(context, port, &attr, &cmd, sizeof(cmd)) &&
	       attr.link_layer == IBV_LINK_LAYER_INFINIBAND;
}

static int set_alt_path(struct ibv_qp *ibqp, const struct ibv_qp_attr *attr,
			struct vrdma_modify_qp_req *req)
{
	struct ibv_ah_attr path = attr->alt_ah_attr;

	if (path.port_num != attr->alt_port_num)
		return EINVAL;
	req->has_alt_path = 1;
	req->alt_timeout = attr->alt_timeout;
	req->alt_pkey_index = attr->alt_pkey_index;
	return vrdma_resolve_address(ibqp->context, &path, &req->alt_address);
}

int vrdma_modify_qp(struct ibv_qp *ibqp, struct ibv_qp_attr *attr, int mask)
{
	VRDMA_MESSAGE(ibv_modify_qp_ex, vrdma_modify_qp_req) cmd = {};
	struct ib_uverbs_ex_modify_qp_resp resp = {};
	int error;

	if ((mask & IBV_QP_RATE_LIMIT) || to_vqp(ibqp)->rss_table)
		return EOPNOTSUPP;
	if ((mask & IBV_QP_ALT_PATH) && !is_infiniband(ibqp->context, attr->alt_port_num)) {
		error = set_alt_path(ibqp, attr, &cmd.driver);
		if (error)
			return error;
		mask &= ~IBV_QP_ALT_PATH;
	}
	error = ibv_cmd_modify_qp_ex(ibqp, attr, mask, &cmd.core, sizeof(cmd), &resp, sizeof(resp));
	if (!error && (mask & IBV_QP_STATE) && attr->qp_state == IBV_QPS_RESET)
		reset_queues(to_vqp(ibqp));
	return error;
}

int vrdma_destroy_qp(struct ibv_qp *ibqp)
{
	struct vrdma_qp *qp = to_vqp(ibqp);
	int error = qp->flows ? EBUSY : ibv_cmd_destroy_qp(ibqp);

	if (error)
		return error;
	if (qp->rss_table)
		qp->rss_table->users--;
	purge_completions(qp);
	vrdma_buffer_free(&qp->buffer);
	free(qp);
	return 0;
}
