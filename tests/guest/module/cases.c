// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/* What the kernel's verbs offer and the storage stacks don't use. */

#include <linux/delay.h>
#include <net/if_inet6.h>

#include "rig.h"

static bool arrived(struct rig *rig, u32 offset, u32 length)
{
	const u8 *data = rig->receiver.data;

	return !memcmp(data + offset, rig->sender.data, length) &&
	       !memchr_inv(data + offset + length, 0, RIG_BYTES - offset - length);
}

static int send(struct rig *rig, u64 id, u32 length)
{
	struct ib_send_wr wr = { .wr_id = id, .opcode = IB_WR_SEND };

	return rig_post(rig, &wr, length);
}

/* One SEND, and both of its completions. */
static int exchange(struct rig *rig, u64 id, u32 length)
{
	struct ib_wc wc;

	CHECK(!rig_receive(rig, id, length));
	CHECK(!send(rig, id, length));
	CHECK(rig_completes(&rig->sender, id, IB_WC_SUCCESS, &wc));
	CHECK(wc.opcode == IB_WC_SEND);
	CHECK(rig_completes(&rig->receiver, id, IB_WC_SUCCESS, &wc));
	CHECK(wc.opcode == IB_WC_RECV && wc.byte_len == length);
	return 0;
}

/* A WRITE to the start of rig->mr. */
static int write_ends_in(struct rig *rig, u32 length, enum ib_wc_status status)
{
	struct ib_rdma_wr wr = {
		.wr.opcode = IB_WR_RDMA_WRITE,
		.remote_addr = rig->mr->iova,
		.rkey = rig->mr->rkey,
	};
	struct ib_wc wc;

	CHECK(!rig_post(rig, &wr.wr, length));
	CHECK(rig_completes(&rig->sender, 0, status, &wc));
	return 0;
}

static int address_handle_is_made_in_atomic_context(struct rig *rig)
{
	struct ib_ud_wr wr = {
		.wr.opcode = IB_WR_SEND_WITH_IMM,
		.wr.ex.imm_data = cpu_to_be32(7),
		.remote_qpn = rig->receiver.qp->qp_num,
		.remote_qkey = RIG_QKEY,
	};
	const struct ib_grh *grh = (void *)rig->receiver.data;
	static DEFINE_SPINLOCK(lock);
	struct ib_wc wc;
	int err;

	CHECK(!rig_receive(rig, 1, RIG_BYTES));
	spin_lock_irq(&lock);
	rig->ah = rdma_create_ah(rig->pd, &rig->path, 0);
	wr.ah = rig->ah;
	err = PTR_ERR_OR_ZERO(rig->ah) ?: rig_post(rig, &wr.wr, 100);
	spin_unlock_irq(&lock);
	CHECK(!err);

	CHECK(rig_completes(&rig->receiver, 1, IB_WC_SUCCESS, &wc));
	CHECK(wc.byte_len == sizeof(*grh) + 100 && arrived(rig, sizeof(*grh), 100));
	CHECK(wc.src_qp == rig->sender.qp->qp_num);
	CHECK((wc.wc_flags & IB_WC_WITH_IMM) && wc.ex.imm_data == cpu_to_be32(7));
	CHECK(!memcmp(wc.smac, rig->path.roce.dmac, sizeof(wc.smac)));
	CHECK(!memcmp(&grh->sgid, &rig->path.grh.dgid, sizeof(grh->sgid)));
	return 0;
}

static int uc_sends_and_writes(struct rig *rig)
{
	CHECK(!exchange(rig, 1, 3000) && arrived(rig, 0, 3000));
	CHECK(!rig_register(rig, 0, RIG_BYTES, IB_ACCESS_REMOTE_WRITE));
	CHECK(!write_ends_in(rig, RIG_BYTES, IB_WC_SUCCESS));
	/* On UC, only a later message says that the WRITE has landed. */
	CHECK(!exchange(rig, 2, 0) && arrived(rig, 0, RIG_BYTES));
	return 0;
}

static int inline_data_needs_no_key(struct rig *rig)
{
	u8 copy[64];
	struct ib_sge sge = { .addr = (uintptr_t)copy, .length = sizeof(copy) };
	struct ib_send_wr wr = {
		.opcode = IB_WR_SEND,
		.send_flags = IB_SEND_INLINE,
		.sg_list = &sge,
		.num_sge = 1,
	};
	struct ib_qp_init_attr init;
	struct ib_qp_attr attr;
	struct ib_wc wc;

	memcpy(copy, rig->sender.data, sizeof(copy));
	CHECK(!rig_receive(rig, 1, RIG_BYTES));
	CHECK(!ib_post_send(rig->sender.qp, &wr, NULL));
	memzero_explicit(copy, sizeof(copy));
	CHECK(rig_completes(&rig->receiver, 1, IB_WC_SUCCESS, &wc));
	CHECK(arrived(rig, 0, sizeof(copy)));

	/* The profile that grants more than was asked for also has the other error. */
	CHECK(!ib_query_qp(rig->sender.qp, &attr, IB_QP_CAP, &init));
	sge.length = init.cap.max_inline_data + 1;
	CHECK(ib_post_send(rig->sender.qp, &wr, NULL) ==
	      (init.cap.max_inline_data > sizeof(copy) ? -ENOMEM : -EINVAL));
	return 0;
}

static int atomics_return_the_old_value(struct rig *rig)
{
	u64 *target = (u64 *)rig->receiver.data, *old = (u64 *)rig->sender.data;
	struct ib_atomic_wr wr = {
		.wr.opcode = IB_WR_ATOMIC_FETCH_AND_ADD,
		.compare_add = 5,
	};
	struct ib_wc wc;

	*target = 37;
	CHECK(!rig_register(rig, 0, sizeof(*target), IB_ACCESS_REMOTE_ATOMIC));
	wr.remote_addr = rig->mr->iova;
	wr.rkey = rig->mr->rkey;
	CHECK(!rig_post(rig, &wr.wr, sizeof(*old)));
	CHECK(rig_completes(&rig->sender, 0, IB_WC_SUCCESS, &wc));
	CHECK(wc.opcode == IB_WC_FETCH_ADD && *old == 37 && *target == 42);

	wr.wr.opcode = IB_WR_ATOMIC_CMP_AND_SWP;
	wr.compare_add = 42;
	wr.swap = 9;
	CHECK(!rig_post(rig, &wr.wr, sizeof(*old)));
	CHECK(rig_completes(&rig->sender, 0, IB_WC_SUCCESS, &wc));
	CHECK(wc.opcode == IB_WC_COMP_SWAP && *old == 42 && *target == 9);
	return 0;
}

static int region_is_mapped_anew_after_invalidation(struct rig *rig)
{
	struct ib_send_wr wr = { .opcode = IB_WR_SEND_WITH_INV };
	const u32 offset = PAGE_SIZE + 123, length = 2 * PAGE_SIZE + 1;
	struct ib_wc wc;

	CHECK(!rig_register(rig, 0, RIG_BYTES, IB_ACCESS_REMOTE_WRITE));
	wr.ex.invalidate_rkey = rig->mr->rkey;
	CHECK(!rig_receive(rig, 1, 0) && !rig_post(rig, &wr, 0));
	CHECK(rig_completes(&rig->sender, 0, IB_WC_SUCCESS, &wc));
	CHECK(rig_completes(&rig->receiver, 1, IB_WC_SUCCESS, &wc));
	CHECK(wc.wc_flags & IB_WC_WITH_INVALIDATE);
	CHECK(wc.ex.invalidate_rkey == rig->mr->rkey);

	CHECK(!rig_register(rig, offset, length, IB_ACCESS_REMOTE_WRITE));
	CHECK(!write_ends_in(rig, length, IB_WC_SUCCESS));
	CHECK(!write_ends_in(rig, length + 1, IB_WC_REM_ACCESS_ERR));
	CHECK(!memchr_inv(rig->receiver.data, 0, offset));
	CHECK(arrived(rig, offset, length));
	return 0;
}

static int write_with_an_invalidated_key_fails_on_both_sides(struct rig *rig)
{
	struct ib_send_wr wr = {
		.opcode = IB_WR_LOCAL_INV,
		.send_flags = IB_SEND_SIGNALED,
	};
	struct ib_wc wc;

	CHECK(!rig_register(rig, 0, RIG_BYTES, IB_ACCESS_REMOTE_WRITE));
	wr.ex.invalidate_rkey = rig->mr->rkey;
	CHECK(!ib_post_send(rig->receiver.qp, &wr, NULL));
	CHECK(rig_completes(&rig->receiver, 0, IB_WC_SUCCESS, &wc));
	CHECK(wc.opcode == IB_WC_LOCAL_INV);

	CHECK(!rig_receive(rig, 1, 8));
	CHECK(!write_ends_in(rig, 8, IB_WC_REM_ACCESS_ERR));
	CHECK(rig_gets_event(&rig->receiver, IB_EVENT_QP_ACCESS_ERR));
	CHECK(rig_completes(&rig->receiver, 1, IB_WC_WR_FLUSH_ERR, &wc));
	CHECK(arrived(rig, 0, 0));
	return 0;
}

static int bad_local_key_fails_and_flushes_the_rest(struct rig *rig)
{
	struct ib_sge sge = rig_sge(rig, rig->sender.data, 8);
	struct ib_send_wr wr = {
		.wr_id = 1,
		.opcode = IB_WR_SEND,
		.sg_list = &sge,
		.num_sge = 1,
	};
	struct ib_wc wc;

	sge.lkey = ib_inc_rkey(sge.lkey);
	CHECK(!rig_receive(rig, 1, 8));
	CHECK(!ib_post_send(rig->sender.qp, &wr, NULL) && !send(rig, 2, 8));
	CHECK(rig_completes(&rig->sender, 1, IB_WC_LOC_PROT_ERR, &wc));
	CHECK(wc.vendor_err);
	CHECK(rig_completes(&rig->sender, 2, IB_WC_WR_FLUSH_ERR, &wc));
	return 0;
}

/* With no receive to take them, the sends stay in their queue. */
static int full_send_queue_refuses_and_then_flushes_in_order(struct rig *rig)
{
	struct ib_qp_attr attr = { .qp_state = IB_QPS_ERR };
	struct ib_wc wc;
	int id;

	for (id = 0; id < RIG_DEPTH; id++)
		CHECK(!send(rig, id, 8));
	CHECK(send(rig, id, 8) == -ENOMEM);
	CHECK(!ib_modify_qp(rig->sender.qp, &attr, IB_QP_STATE));
	for (id = 0; id < RIG_DEPTH; id++)
		CHECK(rig_completes(&rig->sender, id, IB_WC_WR_FLUSH_ERR, &wc));
	CHECK(rig_is_idle(&rig->sender));
	return 0;
}

static int reset_drops_completions_and_starts_over(struct rig *rig)
{
	struct ib_wc wc;

	CHECK(!exchange(rig, 1, 8));
	CHECK(!rig_receive(rig, 2, 8) && !send(rig, 2, 8));
	CHECK(rig_completes(&rig->sender, 2, IB_WC_SUCCESS, &wc));
	CHECK(!rig_connect(rig));
	CHECK(rig_is_idle(&rig->receiver));
	return exchange(rig, 3, 8);
}

/* So nobody can post while a reset empties the rings. */
static int qp_in_reset_refuses_requests(struct rig *rig)
{
	struct ib_qp_attr attr = { .qp_state = IB_QPS_RESET };

	CHECK(!ib_modify_qp(rig->sender.qp, &attr, IB_QP_STATE));
	CHECK(!ib_modify_qp(rig->receiver.qp, &attr, IB_QP_STATE));
	CHECK(send(rig, 1, 8) == -EINVAL);
	CHECK(rig_receive(rig, 1, 8) == -EINVAL);
	CHECK(!rig_connect(rig));
	return exchange(rig, 2, 8);
}

static int opcode_that_the_transport_lacks_is_refused(struct rig *rig)
{
	struct ib_atomic_wr wr = { .wr.opcode = IB_WR_ATOMIC_FETCH_AND_ADD };

	CHECK(rig_post(rig, &wr.wr, 8) == -EOPNOTSUPP);
	return exchange(rig, 1, 8);
}

#define STORM_EVENTS 400

static struct {
	struct rig *rig;
	int events, since_tick, most_without_tick;
	unsigned long tick;
	struct completion over;
} storm;

static int cause_event(struct rig *rig)
{
	struct ib_rdma_wr wr = { .wr.opcode = IB_WR_RDMA_WRITE };

	ib_req_notify_cq(rig->sender.cq, IB_CQ_NEXT_COMP);
	return rig_post(rig, &wr.wr, 0);
}

static void keep_storm_going(struct ib_cq *cq, void *unused)
{
	struct ib_wc wc;

	storm.since_tick = storm.tick == jiffies ? storm.since_tick + 1 : 0;
	storm.most_without_tick = max(storm.most_without_tick, storm.since_tick);
	storm.tick = jiffies;
	ib_poll_cq(cq, 1, &wc);
	if (++storm.events == STORM_EVENTS || cause_event(storm.rig))
		complete(&storm.over);
	/* So that the next event is there before the handler returns. */
	mdelay(5);
}

static int endless_events_leave_room_for_other_interrupts(struct rig *rig)
{
	storm = (typeof(storm)){ .rig = rig };
	init_completion(&storm.over);
	rig->sender.cq->comp_handler = keep_storm_going;
	CHECK(!cause_event(rig));
	CHECK(wait_for_completion_timeout(&storm.over, RIG_TIMEOUT));
	CHECK(storm.events == STORM_EVENTS && storm.most_without_tick <= 64);
	return 0;
}

static int srq_wraps_and_raises_its_events(struct rig *rig)
{
	struct ib_qp_attr error = { .qp_state = IB_QPS_ERR };
	struct ib_srq_attr attr = { .srq_limit = RIG_DEPTH };
	struct ib_wc wc;
	int id;

	for (id = 0; id < 2 * RIG_DEPTH; id++)
		CHECK(!exchange(rig, id, 100));
	CHECK(arrived(rig, 0, 100));

	for (id = 0; id < RIG_DEPTH; id++)
		CHECK(!rig_receive(rig, id, 8));
	CHECK(rig_receive(rig, id, 8) == -ENOMEM);
	CHECK(!ib_modify_srq(rig->srq, &attr, IB_SRQ_LIMIT));
	CHECK(!ib_query_srq(rig->srq, &attr) && attr.srq_limit == RIG_DEPTH);
	CHECK(!send(rig, 0, 8));
	CHECK(rig_completes(&rig->receiver, 0, IB_WC_SUCCESS, &wc));
	CHECK(rig_gets_event(&rig->receiver, IB_EVENT_SRQ_LIMIT_REACHED));

	CHECK(!ib_modify_qp(rig->receiver.qp, &error, IB_QP_STATE));
	CHECK(rig_gets_event(&rig->receiver, IB_EVENT_QP_LAST_WQE_REACHED));
	return 0;
}

static int cq_keeps_its_completions_when_resized(struct rig *rig)
{
	struct ib_cq *cq = rig->receiver.cq;
	struct ib_wc wc;
	int id;

	/* So that what is pending straddles the end of the ring. */
	for (id = 0; id < 2 * RIG_DEPTH - 2; id++)
		CHECK(!exchange(rig, id, 8));
	for (id = 0; id < 5; id++) {
		CHECK(!rig_receive(rig, id, 8) && !send(rig, id, 8));
		CHECK(rig_completes(&rig->sender, id, IB_WC_SUCCESS, &wc));
	}
	CHECK(ib_resize_cq(cq, 2) == -EINVAL);
	CHECK(!ib_resize_cq(cq, 1000) && cq->cqe >= 1000);
	for (id = 0; id < 5; id++)
		CHECK(rig_completes(&rig->receiver, id, IB_WC_SUCCESS, &wc));
	return exchange(rig, 5, 8);
}

struct poller {
	struct work_struct work;
	struct end *end;
	bool completed;
};

static void poll_one(struct work_struct *work)
{
	struct poller *poller = container_of(work, struct poller, work);
	struct ib_wc wc;

	poller->completed = rig_completes(poller->end, 0, IB_WC_SUCCESS, &wc);
}

/* The worker gets this processor when the resize waits for the device. */
static int poll_during_a_resize_loses_no_wakeup(struct rig *rig)
{
	struct poller poller = { .end = &rig->receiver };
	struct end *end = poller.end;
	struct ib_wc wc;
	int round, err;

	for (round = 0; round < 50; round++) {
		reinit_completion(&end->notified);
		CHECK(!ib_req_notify_cq(end->cq, IB_CQ_NEXT_COMP));
		CHECK(!rig_receive(rig, 0, 8) && !send(rig, 0, 8));
		CHECK(rig_completes(&rig->sender, 0, IB_WC_SUCCESS, &wc));
		CHECK(wait_for_completion_timeout(&end->notified, RIG_TIMEOUT));

		INIT_WORK_ONSTACK(&poller.work, poll_one);
		schedule_work(&poller.work);
		err = ib_resize_cq(end->cq, 100 << round % 2);
		flush_work(&poller.work);
		destroy_work_on_stack(&poller.work);
		CHECK(!err && poller.completed);
	}
	return 0;
}

static int drained_qp_holds_new_sends_back(struct rig *rig)
{
	struct ib_qp_attr attr = { .qp_state = IB_QPS_SQD, .en_sqd_async_notify = 1 };
	struct ib_wc wc;

	CHECK(!ib_modify_qp(rig->sender.qp, &attr,
			    IB_QP_STATE | IB_QP_EN_SQD_ASYNC_NOTIFY));
	CHECK(rig_gets_event(&rig->sender, IB_EVENT_SQ_DRAINED));
	CHECK(!rig_receive(rig, 1, 8) && !send(rig, 1, 8));
	/* A command doesn't overtake posted work, so this one waits for any. */
	CHECK(!ib_query_qp(rig->sender.qp, &attr, IB_QP_STATE,
			   &(struct ib_qp_init_attr){}));
	CHECK(attr.qp_state == IB_QPS_SQD && rig_is_idle(&rig->receiver));

	attr.qp_state = IB_QPS_RTS;
	CHECK(!ib_modify_qp(rig->sender.qp, &attr, IB_QP_STATE));
	CHECK(rig_completes(&rig->receiver, 1, IB_WC_SUCCESS, &wc));
	return 0;
}

static int send_to_group(struct rig *rig, union ib_gid *group)
{
	struct rdma_ah_attr path = rig->path;
	struct ib_ud_wr wr = {
		.wr.opcode = IB_WR_SEND,
		.remote_qpn = IB_MULTICAST_QPN,
		.remote_qkey = RIG_QKEY,
	};
	struct ib_wc wc;

	path.grh.dgid = *group;
	ipv6_eth_mc_map((struct in6_addr *)group, path.roce.dmac);
	rig->ah = rdma_create_ah(rig->pd, &path, RDMA_CREATE_AH_SLEEPABLE);
	CHECK(!IS_ERR(rig->ah));
	wr.ah = rig->ah;
	CHECK(!rig_receive(rig, 1, RIG_BYTES) && !rig_post(rig, &wr.wr, 100));
	CHECK(rig_completes(&rig->receiver, 1, IB_WC_SUCCESS, &wc));
	CHECK(arrived(rig, sizeof(struct ib_grh), 100));
	return 0;
}

static int multicast_reaches_an_attached_qp(struct rig *rig)
{
	union ib_gid group = { .raw = { 0xff, 0x0e, [15] = 7 } };
	int err;

	CHECK(!ib_attach_mcast(rig->receiver.qp, &group, 0));
	err = send_to_group(rig, &group);
	CHECK(!ib_detach_mcast(rig->receiver.qp, &group, 0));
	return err;
}

struct tally {
	struct ib_cqe cqe;
	int flushed;
};

static void count_flush(struct ib_cq *cq, struct ib_wc *wc)
{
	if (wc->status == IB_WC_WR_FLUSH_ERR)
		container_of(wc->wr_cqe, struct tally, cqe)->flushed++;
}

/* Draining needs a CQ that the core polls, so this case has a QP of its own. */
static int drain_returns_after_every_flush(struct rig *rig)
{
	struct tally tally = { .cqe.done = count_flush };
	const struct ib_recv_wr wr = { .wr_cqe = &tally.cqe };
	struct ib_qp_attr attr = { .qp_state = IB_QPS_INIT, .port_num = 1 };
	struct ib_qp_init_attr init = {
		.cap = { RIG_DEPTH, RIG_DEPTH, 1, 1 },
		.qp_type = IB_QPT_UD,
	};
	struct ib_qp *qp;
	struct ib_cq *cq;
	int i;

	cq = ib_alloc_cq(rig->device, NULL, 2 * RIG_DEPTH, 1, IB_POLL_SOFTIRQ);
	CHECK(!IS_ERR(cq));
	init.send_cq = cq;
	init.recv_cq = cq;
	qp = ib_create_qp(rig->pd, &init);
	if (!IS_ERR(qp)) {
		ib_modify_qp(qp, &attr, IB_QP_STATE | IB_QP_PORT | IB_QP_QKEY |
					IB_QP_PKEY_INDEX);
		for (i = 0; i < 10; i++)
			ib_post_recv(qp, &wr, NULL);
		ib_drain_qp(qp);
		ib_destroy_qp(qp);
	}
	ib_free_cq(cq);
	CHECK(tally.flushed == 10);
	return 0;
}

enum unmapping {
	NEVER_MAPPED,
	AT_ONCE,
	AT_ONCE_UNSIGNALED,
	AFTER_COMPLETION,
	AFTER_ANSWER,
	AFTER_ERROR,
};

/* The receiver's empty SEND to the sender. */
static int answer(struct rig *rig)
{
	struct ib_recv_wr receive = { .wr_id = 2 };
	struct ib_send_wr send = { .opcode = IB_WR_SEND };
	struct ib_wc wc;

	CHECK(!ib_post_recv(rig->sender.qp, &receive, NULL));
	CHECK(!ib_post_send(rig->receiver.qp, &send, NULL));
	CHECK(rig_completes(&rig->sender, receive.wr_id, IB_WC_SUCCESS, &wc));
	return 0;
}

/* Nothing but the sanitizer tells these apart. No other case maps this buffer. */
static int send_and_unmap(struct rig *rig, enum unmapping when)
{
	bool signaled = when != AT_ONCE_UNSIGNALED && when != AFTER_ANSWER;
	struct ib_sge sge = { .length = 64, .lkey = rig->pd->local_dma_lkey };
	struct ib_rdma_wr later = {
		.wr = { .opcode = IB_WR_RDMA_WRITE, .send_flags = IB_SEND_SIGNALED },
	};
	struct ib_qp_attr error = { .qp_state = IB_QPS_ERR };
	struct ib_send_wr wr = {
		.wr_id = 0x77,
		.opcode = IB_WR_SEND,
		.send_flags = signaled ? IB_SEND_SIGNALED : 0,
		.sg_list = &sge,
		.num_sge = 1,
	};
	struct ib_wc wc;
	u8 *buffer;

	buffer = kzalloc(sge.length, GFP_KERNEL);
	CHECK(buffer && !rig_receive(rig, 1, sge.length));
	sge.addr = when == NEVER_MAPPED ? (uintptr_t)buffer :
		   ib_dma_map_single(rig->device, buffer, sge.length, DMA_TO_DEVICE);
	CHECK(!ib_post_send(rig->sender.qp, &wr, NULL));
	if (when == AFTER_ANSWER || when == AFTER_ERROR)
		CHECK(rig_completes(&rig->receiver, 1, IB_WC_SUCCESS, &wc));
	if (when == AFTER_ANSWER)
		CHECK(!answer(rig));
	if (when == AFTER_ERROR)
		CHECK(!ib_modify_qp(rig->sender.qp, &error, IB_QP_STATE));
	if (when != NEVER_MAPPED && when != AFTER_COMPLETION)
		ib_dma_unmap_single(rig->device, sge.addr, sge.length, DMA_TO_DEVICE);
	if (!signaled)
		CHECK(!ib_post_send(rig->sender.qp, &later.wr, NULL));
	CHECK(rig_completes(&rig->sender, signaled ? wr.wr_id : 0, IB_WC_SUCCESS, &wc));
	if (when == AFTER_COMPLETION)
		ib_dma_unmap_single(rig->device, sge.addr, sge.length, DMA_TO_DEVICE);
	kfree(buffer);
	return 0;
}

static int buffer_works_without_a_dma_mapping(struct rig *rig)
{
	return send_and_unmap(rig, NEVER_MAPPED);
}

static int buffer_works_after_it_was_unmapped(struct rig *rig)
{
	return send_and_unmap(rig, AT_ONCE);
}

static int unsignaled_buffer_works_after_it_was_unmapped(struct rig *rig)
{
	return send_and_unmap(rig, AT_ONCE_UNSIGNALED);
}

static int buffer_is_unmapped_after_its_completion(struct rig *rig)
{
	return send_and_unmap(rig, AFTER_COMPLETION);
}

static int buffer_is_unmapped_after_the_peers_answer(struct rig *rig)
{
	return send_and_unmap(rig, AFTER_ANSWER);
}

static int buffer_is_unmapped_after_its_qp_was_stopped(struct rig *rig)
{
	return send_and_unmap(rig, AFTER_ERROR);
}

/* Unmaps a receive's buffer in this state of its QP, and leaves the QP to be destroyed. */
static int receive_and_unmap(struct rig *rig, enum ib_qp_state state)
{
	struct ib_qp_attr attr = { .qp_state = IB_QPS_RESET, .port_num = 1 };
	/* The rig never unmaps its own buffers. */
	void *buffer = kzalloc(64, GFP_KERNEL);
	struct ib_sge sge = rig_sge(rig, buffer, 64);
	struct ib_recv_wr wr = { .wr_id = 0x77, .sg_list = &sge, .num_sge = 1 };
	struct ib_qp *qp = rig->receiver.qp;

	if (state == IB_QPS_INIT) {
		CHECK(!ib_modify_qp(qp, &attr, IB_QP_STATE));
		attr.qp_state = state;
		CHECK(!ib_modify_qp(qp, &attr, IB_QP_STATE | IB_QP_PORT | IB_QP_PKEY_INDEX |
					       IB_QP_ACCESS_FLAGS));
	}
	CHECK(!ib_post_recv(qp, &wr, NULL));
	attr.qp_state = state;
	if (state == IB_QPS_ERR)
		CHECK(!ib_modify_qp(qp, &attr, IB_QP_STATE));
	ib_dma_unmap_single(rig->device, sge.addr, sge.length, DMA_BIDIRECTIONAL);
	kfree(buffer);
	return 0;
}

static int receive_is_unmapped_before_its_qp_is_connected(struct rig *rig)
{
	return receive_and_unmap(rig, IB_QPS_INIT);
}

static int receive_is_unmapped_before_its_qp_is_stopped(struct rig *rig)
{
	return receive_and_unmap(rig, IB_QPS_RTS);
}

static int receive_is_unmapped_after_its_qp_was_stopped(struct rig *rig)
{
	return receive_and_unmap(rig, IB_QPS_ERR);
}

static int region_works_without_a_dma_mapping(struct rig *rig)
{
	struct ib_reg_wr wr = {
		.wr = { .wr_id = 0x77, .opcode = IB_WR_REG_MR, .send_flags = IB_SEND_SIGNALED },
		.mr = rig->mr,
		.key = rig->mr->rkey,
	};
	void *buffer = kzalloc(64, GFP_KERNEL);
	struct scatterlist sg;
	struct ib_wc wc;

	CHECK(buffer);
	sg_init_one(&sg, buffer, 64);
	sg_dma_address(&sg) = (uintptr_t)buffer;
	sg_dma_len(&sg) = 64;
	CHECK(ib_map_mr_sg(rig->mr, &sg, 1, NULL, PAGE_SIZE) == 1);
	CHECK(!ib_post_send(rig->receiver.qp, &wr.wr, NULL));
	CHECK(rig_completes(&rig->receiver, wr.wr.wr_id, IB_WC_SUCCESS, &wc));
	kfree(buffer);
	return 0;
}

#define CASE(function) .name = #function, .run = function

const struct test_case test_cases[] = {
	{ CASE(address_handle_is_made_in_atomic_context), IB_QPT_UD },
	{ CASE(uc_sends_and_writes), IB_QPT_UC },
	{ CASE(inline_data_needs_no_key), IB_QPT_RC },
	{ CASE(atomics_return_the_old_value), IB_QPT_RC },
	{ CASE(region_is_mapped_anew_after_invalidation), IB_QPT_RC },
	{ CASE(write_with_an_invalidated_key_fails_on_both_sides), IB_QPT_RC },
	{ CASE(bad_local_key_fails_and_flushes_the_rest), IB_QPT_RC },
	{ CASE(full_send_queue_refuses_and_then_flushes_in_order), IB_QPT_RC },
	{ CASE(reset_drops_completions_and_starts_over), IB_QPT_RC },
	{ CASE(qp_in_reset_refuses_requests), IB_QPT_RC },
	{ CASE(opcode_that_the_transport_lacks_is_refused), IB_QPT_UC },
	{ CASE(endless_events_leave_room_for_other_interrupts), IB_QPT_RC },
	{ CASE(srq_wraps_and_raises_its_events), IB_QPT_RC, .srq = true },
	{ CASE(cq_keeps_its_completions_when_resized), IB_QPT_RC },
	{ CASE(poll_during_a_resize_loses_no_wakeup), IB_QPT_RC },
	{ CASE(drained_qp_holds_new_sends_back), IB_QPT_RC },
	{ CASE(multicast_reaches_an_attached_qp), IB_QPT_UD },
	{ CASE(drain_returns_after_every_flush), IB_QPT_UD },
	{ CASE(buffer_works_without_a_dma_mapping), IB_QPT_RC },
	{ CASE(buffer_works_after_it_was_unmapped), IB_QPT_RC },
	{ CASE(unsignaled_buffer_works_after_it_was_unmapped), IB_QPT_RC },
	{ CASE(buffer_is_unmapped_after_its_completion), IB_QPT_RC },
	{ CASE(buffer_is_unmapped_after_the_peers_answer), IB_QPT_RC },
	{ CASE(buffer_is_unmapped_after_its_qp_was_stopped), IB_QPT_RC },
	{ CASE(receive_is_unmapped_before_its_qp_is_connected), IB_QPT_RC },
	{ CASE(receive_is_unmapped_before_its_qp_is_stopped), IB_QPT_RC },
	{ CASE(receive_is_unmapped_after_its_qp_was_stopped), IB_QPT_RC },
	{ CASE(region_works_without_a_dma_mapping), IB_QPT_RC },
	{}
};
