// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/*
 * Small programs that are wrong if the variable WRONG is set, and else their corrected twins.
 * A comment names the case and the kind of finding at the call that the finding must name.
 */

#include <sys/mman.h>
#include <unistd.h>

#include "endpoint.h"

#define WR_ID	0x77
#define BYTES	8192

static struct end a, b;
static bool wrong;
static struct ibv_sge sge;
static struct ibv_send_wr wr, *bad;

/* Prepares a request on the start of both buffers. */
static void start(enum ibv_wr_opcode opcode, struct end_options options)
{
	wrong = getenv("WRONG");
	end_pair(&a, &b, options);
	sge = end_sge(&a, 0, BYTES);
	wr = end_request(&a, &b, opcode, &sge);
	wr.wr_id = WR_ID;
}

/* For the test, which compares it with the finding's. */
static void say_address(const void *address)
{
	printf("%lu\n", (uintptr_t)address);
}

/* Changes a byte of a's buffer: too early, or after the completion. */
static void reuse_buffer(void)
{
	say_address(a.buffer + 5000);
	a.buffer[5000] += wrong;
	expect_completion(a.cq, IBV_WC_SUCCESS);
	a.buffer[5000]++;
}

CASE(write_buffer)
{
	start(IBV_WR_RDMA_WRITE, (struct end_options){});
	CHECK_OK(ibv_post_send(a.qp, &wr, &bad)); /* write_buffer: send-buffer-changed */
	reuse_buffer();
}

/* As a pipeline does, which registers its next buffer while the last one is under way. */
CASE(buffer_before_a_registration)
{
	start(IBV_WR_RDMA_WRITE, (struct end_options){});
	CHECK_OK(ibv_post_send(a.qp, &wr, &bad)); /* buffer_before_a_registration: send-buffer-changed */
	CHECK(ibv_reg_mr(adapter()->pd, b.buffer, BYTES, 0));
	reuse_buffer();
}

/* The twin sends the same bytes inline, which frees the buffer at once. */
CASE(inline_buffer)
{
	struct ibv_qp_ex *qp;

	start(IBV_WR_SEND, (struct end_options){ .inline_bytes = 64, .send_ops = IBV_QP_EX_WITH_SEND });
	end_receive(&b, 0, 64);
	qp = CHECK(ibv_qp_to_qp_ex(a.qp));
	qp->wr_id = WR_ID;
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_start(qp);
	ibv_wr_send(qp);
	if (wrong)
		ibv_wr_set_sge(qp, sge.lkey, sge.addr, 64);
	else
		ibv_wr_set_inline_data(qp, a.buffer, 64);
	CHECK_OK(ibv_wr_complete(qp)); /* inline_buffer: send-buffer-changed */
	say_address(a.buffer + 63);
	a.buffer[63]++;
	expect_completion(a.cq, IBV_WC_SUCCESS);
}

CASE(read_buffer)
{
	start(IBV_WR_RDMA_READ, (struct end_options){});
	CHECK_OK(ibv_post_send(a.qp, &wr, &bad)); /* read_buffer: receive-buffer-written */
	reuse_buffer();
}

/* Both receives have one buffer, which the first message changes under the second. */
static void receive_twice(void)
{
	say_address(b.buffer + 100);
	b.buffer[100] += wrong;
	for (unsigned int seed = 1; seed <= 2; seed++) {
		pattern_fill(a.buffer, BYTES, seed);
		end_run(&a, wr, IBV_WC_SUCCESS);
		expect_completion(b.cq, IBV_WC_SUCCESS);
	}
	b.buffer[100]++;
}

CASE(receive_buffer)
{
	struct ibv_sge room;
	struct ibv_recv_wr receive = { .wr_id = WR_ID, .sg_list = &room, .num_sge = 1 }, *refused;

	start(IBV_WR_SEND, (struct end_options){});
	room = end_sge(&b, 0, BYTES);
	CHECK_OK(ibv_post_recv(b.qp, &receive, &refused)); /* receive_buffer: receive-buffer-written */
	end_receive(&b, 0, BYTES);
	receive_twice();
}

CASE(shared_buffer)
{
	struct ibv_srq_init_attr init = { .attr = { .max_wr = 4, .max_sge = 1 } };
	struct ibv_srq *srq = CHECK(ibv_create_srq(adapter()->pd, &init));
	struct ibv_sge room;
	struct ibv_recv_wr receive = { .wr_id = WR_ID, .sg_list = &room, .num_sge = 1 }, *refused;

	start(IBV_WR_SEND, (struct end_options){ .srq = srq });
	room = end_sge(&b, 0, BYTES);
	CHECK_OK(ibv_post_srq_recv(srq, &receive, &refused)); /* shared_buffer: receive-buffer-written */
	end_receive(&b, 0, BYTES);
	receive_twice();
}

static uint8_t *map(void *address, int flags)
{
	return memset(mmap(address, BYTES, PROT_READ | PROT_WRITE,
			   flags | MAP_ANONYMOUS | (address ? MAP_FIXED : 0), -1, 0), 1, BYTES);
}

static struct ibv_mr *reg(void *memory)
{
	return CHECK(ibv_reg_mr(adapter()->pd, memory, BYTES, END_ACCESS)); /* registered */
}

CASE(cached_region)
{
	uint8_t *memory = map(NULL, MAP_PRIVATE);
	struct ibv_mr *mr = reg(memory);

	start(IBV_WR_RDMA_WRITE, (struct end_options){});
	CHECK_OK(munmap(memory, BYTES));
	say_address(map(memory, MAP_PRIVATE));
	sge = (struct ibv_sge){ (uintptr_t)memory, BYTES, (wrong ? mr : reg(memory))->lkey };
	CHECK_OK(ibv_post_send(a.qp, &wr, &bad)); /* cached_region: stale-region */
	expect_completion(a.cq, IBV_WC_SUCCESS);
}

/* The region stays, and so must the watch on it. */
CASE(region_that_a_window_kept)
{
	uint8_t *memory = map(NULL, MAP_PRIVATE);
	struct ibv_mw *window = CHECK(ibv_alloc_mw(adapter()->pd, IBV_MW_TYPE_1));
	struct ibv_mw_bind bind = {
		.send_flags = IBV_SEND_SIGNALED,
		.bind_info = { reg(memory), (uintptr_t)memory, BYTES, IBV_ACCESS_REMOTE_READ },
	};

	start(IBV_WR_RDMA_WRITE, (struct end_options){});
	CHECK_OK(ibv_bind_mw(a.qp, window, &bind));
	expect_completion(a.cq, IBV_WC_SUCCESS);
	CHECK(ibv_dereg_mr(bind.bind_info.mr));
	say_address(wrong ? map(memory, MAP_PRIVATE) : memory);
	sge = (struct ibv_sge){ (uintptr_t)memory, BYTES, bind.bind_info.mr->lkey };
	CHECK_OK(ibv_post_send(a.qp, &wr, &bad)); /* region_that_a_window_kept: stale-region */
	expect_completion(a.cq, IBV_WC_SUCCESS);
}

CASE(moved_region)
{
	const int change = IBV_REREG_MR_CHANGE_TRANSLATION;
	uint8_t *memory = map(NULL, MAP_PRIVATE);
	struct ibv_mr *mr = reg(map(NULL, MAP_PRIVATE));

	start(IBV_WR_RDMA_WRITE, (struct end_options){});
	CHECK_OK(ibv_rereg_mr(mr, change, NULL, memory, BYTES, 0)); /* registered again */
	say_address(wrong ? map(memory, MAP_PRIVATE) : memory);
	sge = (struct ibv_sge){ (uintptr_t)memory, BYTES, mr->lkey };
	CHECK_OK(ibv_post_send(a.qp, &wr, &bad)); /* moved_region: stale-region */
	expect_completion(a.cq, IBV_WC_SUCCESS);
}

/* Shared memory keeps its pages through that. */
CASE(discarded_region)
{
	uint8_t *memory = map(NULL, getenv("WRONG") ? MAP_PRIVATE : MAP_SHARED);

	start(IBV_WR_RDMA_WRITE, (struct end_options){});
	sge = (struct ibv_sge){ (uintptr_t)memory, BYTES, reg(memory)->lkey };
	say_address(memory + 4096);
	CHECK_OK(madvise(memory + 4096, 4096, MADV_DONTNEED));
	CHECK_OK(ibv_post_send(a.qp, &wr, &bad)); /* discarded_region: stale-region */
	expect_completion(a.cq, IBV_WC_SUCCESS);
}

/* The twin keeps to the half that is still there. */
CASE(remote_region) /* remote_region: stale-region, without a request */
{
	uint8_t *memory = map(NULL, MAP_PRIVATE);

	start(IBV_WR_RDMA_WRITE, (struct end_options){});
	wr.wr.rdma.remote_addr = (uintptr_t)memory;
	wr.wr.rdma.rkey = reg(memory)->rkey;
	say_address(memory + 4096);
	CHECK_OK(munmap(memory + 4096, 4096));
	sge.length = wrong ? 4097 : 4096;
	end_run(&a, wr, IBV_WC_SUCCESS);
}

CASE(region_of_a_send)
{
	struct ibv_mr *mr;

	start(IBV_WR_RDMA_WRITE, (struct end_options){});
	mr = reg(a.buffer);
	sge.lkey = mr->lkey;
	say_address(a.buffer);
	CHECK_OK(ibv_post_send(a.qp, &wr, &bad)); /* region_of_a_send: region-in-use */
	if (!wrong)
		expect_completion(a.cq, IBV_WC_SUCCESS);
	CHECK_OK(ibv_dereg_mr(mr));
}

/* The twin leaves its receive posted too, but gets no message for it. */
CASE(region_of_a_receive)
{
	struct ibv_sge room;
	struct ibv_recv_wr receive = { .wr_id = WR_ID, .sg_list = &room, .num_sge = 1 }, *refused;
	struct ibv_mr *mr;

	start(IBV_WR_SEND, (struct end_options){});
	mr = reg(b.buffer);
	room = (struct ibv_sge){ (uintptr_t)b.buffer, BYTES, mr->lkey };
	say_address(b.buffer);
	CHECK_OK(ibv_post_recv(b.qp, &receive, &refused)); /* region_of_a_receive: region-in-use */
	CHECK_OK(ibv_dereg_mr(mr));
	b.buffer[0]++;
	if (wrong)
		end_run(&a, wr, IBV_WC_REM_OP_ERR);
	CHECK_OK(end_step(&b, IBV_QPS_ERR));
}

CASE(full_queue)
{
	start(IBV_WR_RDMA_WRITE, (struct end_options){});
	wr.send_flags = wrong ? 0 : IBV_SEND_SIGNALED;
	while (!ibv_post_send(a.qp, &wr, &bad)) /* full_queue: nothing-signaled */
		wr.send_flags = 0;
}

CASE(small_cq)
{
	struct ibv_cq *cq = CHECK(ibv_create_cq(adapter()->context, 7, NULL, NULL, 0));

	start(IBV_WR_RDMA_WRITE, (struct end_options){ .cq = cq });
	for (int i = 1; i < cq->cqe; i++)
		end_receive(i % 2 ? &a : &b, 0, 0);
	say_address(a.buffer);
	for (int i = 0; i < 2; i++) {
		CHECK_OK(ibv_post_send(a.qp, &wr, &bad)); /* small_cq: cq-too-small */
		if (!wrong)
			expect_completion(cq, IBV_WC_SUCCESS);
	}
}

static struct ibv_cq *start_with_events(void)
{
	struct ibv_comp_channel *channel = CHECK(ibv_create_comp_channel(adapter()->context));
	struct ibv_cq *cq = CHECK(ibv_create_cq(adapter()->context, 16, NULL, channel, 0));

	start(IBV_WR_RDMA_WRITE, (struct end_options){ .cq = cq });
	return cq;
}

/* The wrong one never ends, as on an adapter. */
CASE(unacknowledged)
{
	struct ibv_cq *cq = start_with_events();
	void *context;

	CHECK_OK(ibv_req_notify_cq(cq, 0));
	end_run(&a, wr, IBV_WC_SUCCESS);
	CHECK_OK(ibv_get_cq_event(cq->channel, &cq, &context));
	ibv_ack_cq_events(cq, !wrong);
	CHECK_OK(ibv_destroy_qp(a.qp));
	CHECK_OK(ibv_destroy_qp(b.qp));
	CHECK_OK(ibv_destroy_cq(cq)); /* unacknowledged: unacknowledged-events, without a request */
}

CASE(late_arming)
{
	struct ibv_cq *cq = start_with_events();
	void *context;

	CHECK_OK(end_try_post(&a, wr));
	/* A verb comes after small requests. */
	end_state(&a);
	CHECK_OK(ibv_req_notify_cq(cq, 0));
	if (!wrong) {
		expect_completion(cq, IBV_WC_SUCCESS);
		CHECK_OK(end_try_post(&a, wr));
	}
	CHECK_OK(ibv_get_cq_event(cq->channel, &cq, &context)); /* late_arming: missed-completion */
	expect_completion(cq, IBV_WC_SUCCESS);
}

CASE(two_writers)
{
	struct end c, d;

	start(IBV_WR_RDMA_WRITE, (struct end_options){});
	end_pair(&c, &d, (struct end_options){});
	say_address(b.buffer);
	for (struct end *end = &a; end; end = end == &a ? &c : NULL) {
		CHECK_OK(ibv_post_send(end->qp, &wr, &bad)); /* two_writers: overlapping-writes */
		if (end == &a && !wrong)
			expect_completion(a.cq, IBV_WC_SUCCESS);
	}
	expect_completion(c.cq, IBV_WC_SUCCESS);
}

CASE(left_region) /* left_region: leak, without a request */
{
	uint8_t *memory = map(NULL, MAP_PRIVATE);
	struct ibv_mr *mr = reg(memory);

	say_address(memory);
	if (!getenv("WRONG")) {
		CHECK_OK(ibv_dereg_mr(mr));
		CHECK_OK(ibv_dealloc_pd(adapter()->pd));
	}
}
