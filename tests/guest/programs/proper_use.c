// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/* Correct programs that look much like those of misuse.c. */

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "endpoint.h"

static struct end a, b;

static void post_write(void)
{
	struct ibv_sge sge = end_sge(&a, 0, 64);

	CHECK_OK(end_try_post(&a, end_request(&a, &b, IBV_WR_RDMA_WRITE, &sge)));
}

static struct ibv_cq *arm_with_a_completion(void)
{
	struct ibv_context *context = adapter()->context;
	struct ibv_cq *cq = CHECK(ibv_create_cq(context, 64, NULL, CHECK(ibv_create_comp_channel(context)), 0));

	end_pair(&a, &b, (struct end_options){ .cq = cq });
	post_write();
	/* A verb comes after small requests. */
	end_state(&a);
	CHECK_OK(ibv_req_notify_cq(cq, 0));
	return cq;
}

CASE(a_later_send_is_sure_to_cause_the_event)
{
	struct ibv_cq *cq = arm_with_a_completion();
	void *context;

	post_write();
	CHECK_OK(ibv_get_cq_event(cq->channel, &cq, &context));
	expect_completion(cq, IBV_WC_SUCCESS);
}

CASE(a_channel_is_emptied_before_the_poll)
{
	struct ibv_cq *cq = arm_with_a_completion();
	void *context;

	CHECK_OK(fcntl(cq->channel->fd, F_SETFL, O_NONBLOCK));
	end_state(&a);
	while (!ibv_get_cq_event(cq->channel, &cq, &context))
		ibv_ack_cq_events(cq, 1);
	expect_completion(cq, IBV_WC_SUCCESS);
}

static void start_on(const char *device, uint8_t *memory)
{
	setenv("VRDMA_DEVICE", device, 1);
	end_pair(&a, &b, (struct end_options){});
	b.buffer = memory;
	b.mr = CHECK(ibv_reg_mr(b.qp->pd, memory, 4096, END_ACCESS));
	pattern_fill(a.buffer, 64, device[5]);
}

CASE(another_adapter_writes_into_a_posted_receive)
{
	uint8_t *memory = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	struct ibv_sge sge;
	int gate[2], status;

	CHECK_OK(pipe(gate));
	if (!fork()) {
		start_on("vrdma1", memory);
		CHECK_EQ(read(gate[0], &status, 1), 1);
		end_transfer(&a, &b, IBV_WR_RDMA_WRITE, 64, IBV_WC_SUCCESS);
		exit(0);
	}
	start_on("vrdma0", memory);
	end_receive(&b, 0, 64);
	CHECK(write(gate[1], "", 1) == 1 && wait(&status) > 0);
	CHECK_OK(status);
	sge = end_sge(&a, 0, 64);
	CHECK_OK(end_try_post(&a, end_request(&a, &b, IBV_WR_SEND, &sge)));
	expect_completion(b.cq, IBV_WC_SUCCESS);
}
