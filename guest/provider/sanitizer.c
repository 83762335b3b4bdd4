// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/*
 * The provider's part of the sanitizer: it tells the device when the program
 * posts and when it waits, and reports what only the provider can see. These
 * operations wrap the usual ones, in a context for which the sanitizer is on.
 */

#include <fcntl.h>
#include <time.h>
#include <unistd.h>

#include <rdma/ib_user_ioctl_cmds.h>

#include "vrdma.h"

#define CALLER __builtin_return_address(0)

/*
 * So long the answer to a notice is looked for, in nanoseconds, before a command asks
 * for it. A device that naps must get to answer, or it would never learn to spin again.
 */
#define PATIENCE_FOR_ANSWER	200000
#define SPINS			1000
/* How long another thread has to do what this one should have done, in milliseconds. */
#define PATIENCE_FOR_POLL	200
#define PATIENCE_FOR_ACK	1000

static int sync_device(struct vrdma_context *ctx)
{
	DECLARE_COMMAND_BUFFER(cmd, UVERBS_OBJECT_DEVICE, VRDMA_METHOD_SYNC, 0);

	return execute_ioctl(&ctx->verbs.context, cmd);
}

/*
 * Returns the place. It does what takes long before the post, because the
 * device may come upon a request before its notice, and then has no place for it.
 */
static uint32_t prepare(struct ibv_context *context, void *caller)
{
	struct vrdma_context *ctx = to_vctx(context);
	int saved_errno = errno;
	uint32_t place;

	pthread_mutex_lock(&ctx->sanitizer_lock);
	if (vrdma_load(&ctx->area->notice.unsettled))
		sync_device(ctx);
	place = caller ? vrdma_place(ctx, caller) : 0;
	pthread_mutex_unlock(&ctx->sanitizer_lock);
	errno = saved_errno;
	return place;
}

static uint64_t nanoseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000ull + now.tv_nsec;
}

static void await_answer(struct vrdma_context *ctx)
{
	struct vrdma_notice *notice = &ctx->area->notice;
	uint64_t deadline = 0;

	/* A process that shares the context may have put its own notice there. */
	for (unsigned int spins = 1; vrdma_load(&notice->seen) != vrdma_load(&notice->sequence); spins++) {
		bool asks = vrdma_load(&ctx->area->sleep) & 1;

		if (!asks && !(spins % SPINS)) {
			deadline = deadline ?: nanoseconds() + PATIENCE_FOR_ANSWER;
			asks = nanoseconds() > deadline;
		}
		if (asks && sync_device(ctx))
			break;
	}
}

/* Returns when the device has seen it. */
static void notify(struct ibv_context *context, enum vrdma_notice_kind kind, uint32_t number,
		   uint32_t place)
{
	struct vrdma_context *ctx = to_vctx(context);
	struct vrdma_notice *notice = &ctx->area->notice;
	int saved_errno = errno;
	uint32_t sequence;

	pthread_mutex_lock(&ctx->sanitizer_lock);
	notice->kind = kind;
	notice->number = number;
	notice->place = place;
	sequence = notice->sequence + 1;
	vrdma_store(&notice->sequence, sequence);
	if (kind == VRDMA_NOTICE_KIND_POSTED || kind == VRDMA_NOTICE_KIND_WAITS)
		vrdma_store(&ctx->may_be_held, kind == VRDMA_NOTICE_KIND_POSTED);
	await_answer(ctx);
	pthread_mutex_unlock(&ctx->sanitizer_lock);
	errno = saved_errno;
}

/* The device holds the program's sends until this. */
static inline void notify_wait(struct ibv_context *context)
{
	if (vrdma_load(&to_vctx(context)->may_be_held))
		notify(context, VRDMA_NOTICE_KIND_WAITS, 0, prepare(context, NULL));
}

static void report(struct ibv_context *context, struct vrdma_reported_misuse *misuse, uint32_t place)
{
	DECLARE_COMMAND_BUFFER(cmd, UVERBS_OBJECT_DEVICE, VRDMA_METHOD_REPORT_MISUSE, 1);

	misuse->place = place;
	fill_attr_in_ptr(cmd, VRDMA_ATTR_REPORT, misuse);
	execute_ioctl(context, cmd);
}

/* For a post that was refused. Programs try again and again, so it is reported once. */
static void check_signaled(struct vrdma_qp *qp, uint32_t place)
{
	struct vrdma_wq *sq = &qp->wq[VRDMA_WC_QUEUE_SEND];
	const struct vrdma_send_entry *entry = NULL;
	struct vrdma_reported_misuse misuse = {
		.value = sq->capacity,
		.qp_num = qp->verbs.qp.qp_num,
		.kind = VRDMA_MISUSE_KIND_NOTHING_SIGNALED,
	};
	bool is_stuck;

	vrdma_lock(&sq->lock);
	is_stuck = !qp->signals_all && !qp->is_stuck && sq->capacity && vrdma_wq_full(sq, sq->head) &&
		   !vrdma_load(&qp->control->flushing);
	for (uint32_t back = 1; is_stuck && back <= sq->capacity; back++) {
		entry = vrdma_ring_entry(&sq->ring, sq->head - back);
		is_stuck = !(entry->flags & VRDMA_SEND_SIGNALED);
		misuse.wr_id = entry->wr_id;
	}
	qp->is_stuck |= is_stuck;
	vrdma_unlock(&sq->lock);
	if (is_stuck)
		report(qp->verbs.qp.context, &misuse, place);
}

static int after_send(struct ibv_qp *qp, int error, uint32_t place)
{
	notify(qp->context, VRDMA_NOTICE_KIND_POSTED, qp->qp_num, place);
	if (error)
		check_signaled(to_vqp(qp), place);
	return error;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr)
{
	uint32_t place = prepare(qp->context, CALLER);

	return after_send(qp, vrdma_post_send(qp, wr, bad_wr), place);
}

static int bind_mw(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *bind)
{
	uint32_t place = prepare(qp->context, CALLER);

	return after_send(qp, vrdma_bind_mw(qp, mw, bind), place);
}

int vrdma_sanitized_wr_complete(struct ibv_qp_ex *qp)
{
	uint32_t place = prepare(qp->qp_base.context, CALLER);

	return after_send(&qp->qp_base, vrdma_wr_complete(qp), place);
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
	uint32_t place = prepare(qp->context, CALLER);
	int error = vrdma_post_recv(qp, wr, bad_wr);

	notify(qp->context, VRDMA_NOTICE_KIND_POSTED, qp->qp_num, place);
	return error;
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
	uint32_t place = prepare(srq->context, CALLER);
	int error = vrdma_post_srq_recv(srq, wr, bad_wr);

	notify(srq->context, VRDMA_NOTICE_KIND_POSTED_TO_SRQ, to_vsrq(srq)->verbs.srq_num, place);
	return error;
}

static struct ibv_mr *registered(struct ibv_mr *mr, void *caller)
{
	if (mr)
		notify(mr->context, VRDMA_NOTICE_KIND_REGISTERED, mr->lkey, prepare(mr->context, caller));
	return mr;
}

static struct ibv_mr *reg_mr(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
			     int access)
{
	return registered(vrdma_reg_mr(pd, address, length, iova, access), CALLER);
}

static struct ibv_mr *reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
				    uint64_t iova, int fd, int access)
{
	return registered(vrdma_reg_dmabuf_mr(pd, offset, length, iova, fd, access), CALLER);
}

static int rereg_mr(struct verbs_mr *mr, int flags, struct ibv_pd *pd, void *address,
		    size_t length, int access)
{
	int error = vrdma_rereg_mr(mr, flags, pd, address, length, access);

	if (!error)
		registered(&mr->ibv_mr, CALLER);
	return error;
}

static int poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *wc)
{
	notify_wait(cq->context);
	return vrdma_poll_cq(cq, count, wc);
}

int vrdma_sanitized_start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr)
{
	notify_wait(cq->context);
	return vrdma_start_poll(cq, attr);
}

/*
 * Under the sanitizer a completion that came before arming causes an event in
 * every profile. So a program that would sleep for ever comes to cq_event().
 */
static int req_notify_cq(struct ibv_cq *ibcq, int solicited_only)
{
	struct vrdma_cq *cq = to_vcq(ibcq);

	vrdma_lock(&cq->arm_lock);
	if (!cq->arming.awaits_event) {
		cq->arming.producer = solicited_only ? vrdma_load(&cq->consumer) : vrdma_cq_find_producer(cq);
		cq->arming.awaits_event = true;
	}
	vrdma_unlock(&cq->arm_lock);
	notify_wait(ibcq->context);
	return vrdma_req_notify_cq(ibcq, solicited_only);
}

static uint32_t find_producer(struct vrdma_cq *cq)
{
	uint32_t producer;

	vrdma_lock(&cq->arm_lock);
	producer = vrdma_cq_find_producer(cq);
	vrdma_unlock(&cq->arm_lock);
	return producer;
}

static void check_unpolled(struct vrdma_cq *cq, struct vrdma_arming arming, void *caller)
{
	struct vrdma_reported_misuse misuse = { .kind = VRDMA_MISUSE_KIND_MISSED_COMPLETION };
	uint32_t consumer = vrdma_load(&cq->consumer);
	const struct vrdma_completion *entry;

	if ((int32_t)(arming.producer - consumer) <= 0)
		return;
	/* One that can't block here may only be clearing the channel. */
	if (fcntl(cq->verbs.cq.channel->fd, F_GETFL) & O_NONBLOCK)
		return;
	/* A later completion would have woken it in any case. */
	notify_wait(cq->verbs.cq.context);
	for (int waited = 0; waited < PATIENCE_FOR_POLL; waited++) {
		usleep(1000);
		if (vrdma_load(&cq->consumer) != consumer || find_producer(cq) != arming.producer)
			return;
	}
	entry = vrdma_ring_entry(&vrdma_load(&cq->memory)->queue.ring, consumer);
	misuse.wr_id = entry->wr_id;
	misuse.qp_num = entry->qp_num;
	misuse.value = arming.producer - consumer;
	cq->has_missed = true;
	report(cq->verbs.cq.context, &misuse, prepare(cq->verbs.cq.context, caller));
}

static void cq_event(struct ibv_cq *ibcq)
{
	struct vrdma_cq *cq = to_vcq(ibcq);
	struct vrdma_arming arming;

	vrdma_cq_event(ibcq);
	cq->events++;
	vrdma_lock(&cq->arm_lock);
	arming = cq->arming;
	cq->arming.awaits_event = false;
	vrdma_unlock(&cq->arm_lock);
	if (arming.awaits_event && !cq->has_missed)
		check_unpolled(cq, arming, CALLER);
}

static int destroy_cq(struct ibv_cq *cq)
{
	struct vrdma_reported_misuse misuse = { .kind = VRDMA_MISUSE_KIND_UNACKNOWLEDGED_EVENTS };

	for (int waited = 0; waited <= PATIENCE_FOR_ACK; waited++) {
		misuse.value = to_vcq(cq)->events - vrdma_load(&cq->comp_events_completed);
		if ((int32_t)misuse.value <= 0)
			return vrdma_destroy_cq(cq);
		usleep(1000);
	}
	report(cq->context, &misuse, prepare(cq->context, CALLER));
	return vrdma_destroy_cq(cq);
}

static const struct verbs_context_ops sanitizer_ops = {
	.bind_mw = bind_mw,
	.cq_event = cq_event,
	.destroy_cq = destroy_cq,
	.poll_cq = poll_cq,
	.post_recv = post_recv,
	.post_send = post_send,
	.post_srq_recv = post_srq_recv,
	.reg_dmabuf_mr = reg_dmabuf_mr,
	.reg_mr = reg_mr,
	.req_notify_cq = req_notify_cq,
	.rereg_mr = rereg_mr,
};

int vrdma_sanitizer_start(struct vrdma_context *ctx)
{
	ctx->area = vrdma_doorbell_area(ctx);
	if (!ctx->area)
		return ENOMEM;
	pthread_mutex_init(&ctx->sanitizer_lock, NULL);
	ctx->profile |= VRDMA_PROFILE_ARM_UNPOLLED;
	verbs_set_ops(&ctx->verbs, &sanitizer_ops);
	return 0;
}
