// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/*
 * Uses each feature of the device in a process of its own, and prints the
 * names of those that work. The optional ones are named as `disable` does.
 */
#include <sys/wait.h>
#include <unistd.h>

#include "endpoint.h"

static struct end a, b;

static void transport(enum ibv_qp_type type, struct ibv_srq *srq)
{
	end_pair(&a, &b, (struct end_options){ .type = type, .srq = srq });
	end_check_traffic(&a, &b);
}

static void operation(enum ibv_wr_opcode opcode)
{
	end_pair(&a, &b, (struct end_options){});
	end_transfer(&a, &b, opcode, 8, IBV_WC_SUCCESS);
}

/* Returns a's extended QP, with a batch begun. */
static struct ibv_qp_ex *start(uint64_t send_ops)
{
	struct ibv_qp_ex *qp;

	a = end_create((struct end_options){ .send_ops = send_ops });
	b = end_create((struct end_options){});
	b.attr.qp_access_flags |= IBV_ACCESS_FLUSH_GLOBAL;
	end_join(&a, &b);
	qp = CHECK(ibv_qp_to_qp_ex(a.qp));
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_start(qp);
	return qp;
}

static void finish(struct ibv_qp_ex *qp, enum ibv_wc_status status)
{
	CHECK_OK(ibv_wr_complete(qp));
	expect_completion(a.cq, status);
}

static void use_rc(void)
{
	transport(IBV_QPT_RC, NULL);
	end_transfer(&a, &b, IBV_WR_RDMA_WRITE, 8, IBV_WC_SUCCESS);
	end_transfer(&a, &b, IBV_WR_RDMA_READ, 8, IBV_WC_SUCCESS);
}

static void use_ud(void)
{
	transport(IBV_QPT_UD, NULL);
}

static void use_uc(void)
{
	transport(IBV_QPT_UC, NULL);
}

static void use_srq(void)
{
	struct ibv_srq_init_attr init = { .attr = { .max_wr = 4, .max_sge = 1 } };

	transport(IBV_QPT_RC, CHECK(ibv_create_srq(adapter()->pd, &init)));
}

static void use_xrc(void)
{
	end_create((struct end_options){ .type = IBV_QPT_XRC_SEND });
}

static void use_atomic(void)
{
	operation(IBV_WR_ATOMIC_FETCH_AND_ADD);
}

/* Only a window's key can be invalidated. Without one, the refusal of the key shows that it ran. */
static void use_local_inv(void)
{
	struct ibv_qp_ex *qp = start(IBV_QP_EX_WITH_LOCAL_INV);

	ibv_wr_local_inv(qp, a.mr->rkey);
	finish(qp, IBV_WC_MW_BIND_ERR);
}

static void use_send_with_inv(void)
{
	struct ibv_qp_ex *qp = start(IBV_QP_EX_WITH_SEND_WITH_INV);
	struct ibv_wc wc;

	end_receive(&b, 0, 8);
	ibv_wr_send_inv(qp, b.mr->rkey);
	CHECK_OK(ibv_wr_complete(qp));
	while (!ibv_poll_cq(a.cq, 1, &wc))
		;
	CHECK(wc.status == IBV_WC_REM_ACCESS_ERR || wc.status == IBV_WC_REM_INV_REQ_ERR);
}

static void use_flush(void)
{
	struct ibv_qp_ex *qp = start(IBV_QP_EX_WITH_FLUSH);
	struct ibv_mr *mr = CHECK(ibv_reg_mr(adapter()->pd, b.buffer, 8, IBV_ACCESS_FLUSH_GLOBAL));

	ibv_wr_flush(qp, mr->rkey, (uintptr_t)b.buffer, 8, IBV_FLUSH_GLOBAL, IBV_FLUSH_RANGE);
	finish(qp, IBV_WC_SUCCESS);
}

static void use_atomic_write(void)
{
	struct ibv_qp_ex *qp = start(IBV_QP_EX_WITH_ATOMIC_WRITE);

	ibv_wr_atomic_write(qp, b.mr->rkey, (uintptr_t)b.buffer, "8 bytes");
	finish(qp, IBV_WC_SUCCESS);
}

static void use_windows(void)
{
	CHECK(ibv_alloc_mw(adapter()->pd, IBV_MW_TYPE_2));
}

/* Only the kernel's users have the verb. */
static void use_fast_reg(void)
{
	CHECK(adapter()->attr.orig_attr.device_cap_flags & IBV_DEVICE_MEM_MGT_EXTENSIONS);
}

static void use_multicast(void)
{
	const union ibv_gid group = { .raw = { 0xff, 0x0e, [15] = 1 } };

	CHECK_OK(ibv_attach_mcast(end_create((struct end_options){ .type = IBV_QPT_UD }).qp, &group, 0));
}

static void use_resize(void)
{
	CHECK_OK(ibv_resize_cq(end_create((struct end_options){}).cq, 100));
}

static void use_srq_resize(void)
{
	CHECK(adapter()->attr.orig_attr.device_cap_flags & IBV_DEVICE_SRQ_RESIZE);
}

static void use_timestamp(void)
{
	struct ibv_cq_init_attr_ex init = { .cqe = 1, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP };

	CHECK(ibv_create_cq_ex(adapter()->context, &init));
}

static void use_raw_packet(void)
{
	end_create((struct end_options){ .type = IBV_QPT_RAW_PACKET });
}

static void use_tso(void)
{
	end_create((struct end_options){ .type = IBV_QPT_UD, .tso_header = 64 });
}

static void use_path_migration(void)
{
	end_pair(&a, &b, (struct end_options){});
	a.attr.alt_ah_attr = a.attr.ah_attr;
	a.attr.alt_port_num = 1;
	CHECK_OK(ibv_modify_qp(a.qp, &a.attr, IBV_QP_ALT_PATH));
}

static void use_odp(void)
{
	CHECK(adapter()->attr.odp_caps.general_caps);
	CHECK(ibv_reg_mr(adapter()->pd, &a, sizeof(a), IBV_ACCESS_ON_DEMAND));
}

static void use_dmabuf(void)
{
	uint8_t *memory;

	CHECK(ibv_reg_dmabuf_mr(adapter()->pd, 0, 4096, 0, dmabuf_create(4096, &memory), 0));
}

#define FEATURE(name) { #name, use_##name }

static const struct {
	const char *name;
	void (*use)(void);
} features[] = {
	FEATURE(rc), FEATURE(ud), FEATURE(local_inv), FEATURE(send_with_inv), FEATURE(uc),
	FEATURE(srq), FEATURE(xrc), FEATURE(atomic), FEATURE(flush), FEATURE(atomic_write),
	FEATURE(windows), FEATURE(fast_reg), FEATURE(multicast), FEATURE(resize),
	FEATURE(srq_resize), FEATURE(timestamp), FEATURE(raw_packet), FEATURE(tso),
	FEATURE(path_migration), FEATURE(odp), FEATURE(dmabuf),
};

int main(void)
{
	/* The children inherit it, and opening is what takes time. */
	adapter();
	for (size_t i = 0; i < ARRAY_SIZE(features); i++) {
		int status;

		if (!fork()) {
			features[i].use();
			puts(features[i].name);
			return 0;
		}
		CHECK(wait(&status) > 0 && WIFEXITED(status));
	}
	return 0;
}
