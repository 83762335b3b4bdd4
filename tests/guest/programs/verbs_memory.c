// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/* Regions of every kind, windows, the domains that own them, and fork(). */

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "endpoint.h"

static struct end a, b;

/* Writes 64 fresh bytes. If target is set, they must arrive there; else they must be refused. */
static void write_to(uint64_t address, uint32_t rkey, const void *target)
{
	struct ibv_sge sge = end_sge(&a, 0, 64);
	struct ibv_send_wr wr = end_request(&a, &b, IBV_WR_RDMA_WRITE, &sge);
	static unsigned int seed;

	pattern_fill(a.buffer, 64, seed++);
	wr.wr.rdma.remote_addr = address;
	wr.wr.rdma.rkey = rkey;
	end_run(&a, wr, target ? IBV_WC_SUCCESS : IBV_WC_REM_ACCESS_ERR);
	if (target)
		CHECK_OK(memcmp(target, a.buffer, 64));
	else
		end_pair(&a, &b, (struct end_options){});
}

CASE(a_region_with_its_own_iova_answers_only_to_that)
{
	const uint64_t iova = 0xabc000000007;
	struct ibv_sge sge;
	struct ibv_mr *mr;
	uint8_t *start;

	end_pair(&a, &b, (struct end_options){});
	start = b.buffer + 7;
	mr = CHECK(ibv_reg_mr_iova(b.qp->pd, start, 9000, iova, END_ACCESS));
	write_to(iova + 4070, mr->rkey, start + 4070);

	sge = (struct ibv_sge){ iova + 4070, 64, mr->lkey };
	memset(a.buffer, 0, 64);
	end_run(&b, end_request(&b, &a, IBV_WR_RDMA_WRITE, &sge), IBV_WC_SUCCESS);
	CHECK_OK(memcmp(a.buffer, start + 4070, 64));
	write_to((uintptr_t)start, mr->rkey, NULL);
}

CASE(a_zero_based_region_starts_at_zero)
{
	struct ibv_mr *mr;

	end_pair(&a, &b, (struct end_options){});
	mr = CHECK(ibv_reg_mr(b.qp->pd, b.buffer + 100, 200, END_ACCESS | IBV_ACCESS_ZERO_BASED));
	write_to(136, mr->rkey, b.buffer + 236);
	write_to(137, mr->rkey, NULL);
}

CASE(a_region_spans_huge_pages)
{
	const size_t huge = 2 << 20;
	uint8_t *pages = mmap(NULL, 2 * huge, PROT_READ | PROT_WRITE,
			      MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB, -1, 0);
	struct ibv_mr *mr;

	CHECK(pages != MAP_FAILED);
	end_pair(&a, &b, (struct end_options){});
	mr = CHECK(ibv_reg_mr(b.qp->pd, pages + 12345, huge, END_ACCESS | IBV_ACCESS_HUGETLB));
	write_to((uintptr_t)pages + huge - 31, mr->rkey, pages + huge - 31);
}

CASE(a_region_needs_mapped_memory_with_the_rights_that_it_grants)
{
	uint8_t *page = mmap(NULL, 8192, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct ibv_pd *pd = adapter()->pd;

	CHECK_OK(munmap(page + 4096, 4096));
	CHECK_REFUSED(ibv_reg_mr(pd, page, 4097, 0), EFAULT);
	CHECK_REFUSED(ibv_reg_mr(pd, page, 4096, IBV_ACCESS_LOCAL_WRITE), EFAULT);
	CHECK(ibv_reg_mr(pd, page, 4096, IBV_ACCESS_REMOTE_READ));
}

CASE(a_reregistered_region_leaves_its_old_memory_and_rights_behind)
{
	struct ibv_mr *mr;
	uint8_t *buffer;

	end_pair(&a, &b, (struct end_options){});
	buffer = b.buffer;
	mr = CHECK(ibv_reg_mr(b.qp->pd, buffer, 64, END_ACCESS));
	CHECK_OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, buffer + 8192, 64, 0));
	write_to((uintptr_t)buffer + 8192, mr->rkey, buffer + 8192);
	write_to((uintptr_t)buffer, mr->rkey, NULL);
	CHECK_OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_LOCAL_WRITE));
	write_to((uintptr_t)buffer + 8192, mr->rkey, NULL);
}

CASE(device_memory_is_reached_by_copies_and_by_peers)
{
	struct ibv_alloc_dm_attr attr = { .length = 5000 };
	struct ibv_dm *dm = CHECK(ibv_alloc_dm(adapter()->context, &attr));
	struct ibv_mr *mr;
	uint8_t copy[64];

	end_pair(&a, &b, (struct end_options){});
	mr = CHECK(ibv_reg_dm_mr(b.qp->pd, dm, 4000, 1000, END_ACCESS | IBV_ACCESS_ZERO_BASED));
	write_to(80, mr->rkey, a.buffer);
	CHECK_OK(ibv_memcpy_from_dm(copy, dm, 4080, 64));
	CHECK_OK(memcmp(copy, a.buffer, 64));
	CHECK_EQ(ibv_memcpy_to_dm(dm, 4940, copy, 64), EFAULT);
	CHECK_EQ(ibv_free_dm(dm), EBUSY);
	CHECK_OK(ibv_dereg_mr(mr));
	CHECK_OK(ibv_free_dm(dm));
}

CASE(a_window_of_type_1_grants_its_range_until_it_is_bound_anew)
{
	struct ibv_mw *mw = CHECK(ibv_alloc_mw(adapter()->pd, IBV_MW_TYPE_1));
	struct ibv_mw_bind bind = { .send_flags = IBV_SEND_SIGNALED };
	uint32_t first_key;
	struct end owner;

	end_pair(&a, &b, (struct end_options){});
	owner = b;
	bind.bind_info = (struct ibv_mw_bind_info){
		b.mr, (uintptr_t)b.buffer + 64, 64, IBV_ACCESS_REMOTE_WRITE,
	};
	CHECK_OK(ibv_bind_mw(b.qp, mw, &bind));
	CHECK_EQ(expect_completion(b.cq, IBV_WC_SUCCESS).opcode, IBV_WC_BIND_MW);
	first_key = mw->rkey;
	write_to(bind.bind_info.addr + 1, first_key, NULL);
	write_to(bind.bind_info.addr, first_key, owner.buffer + 64);
	CHECK_EQ(ibv_dereg_mr(owner.mr), EBUSY);

	CHECK_OK(ibv_bind_mw(b.qp, mw, &bind));
	expect_completion(b.cq, IBV_WC_SUCCESS);
	write_to(bind.bind_info.addr, first_key, NULL);
	CHECK_OK(ibv_dealloc_mw(mw));
	CHECK_OK(ibv_dereg_mr(owner.mr));
}

static uint32_t bind_type_2(struct ibv_mw *mw, enum ibv_wc_status status)
{
	struct ibv_send_wr wr = end_request(&b, &a, IBV_WR_BIND_MW, NULL);

	wr.bind_mw.mw = mw;
	wr.bind_mw.rkey = ibv_inc_rkey(mw->rkey);
	wr.bind_mw.bind_info = (struct ibv_mw_bind_info){
		b.mr, (uintptr_t)b.buffer, 64, IBV_ACCESS_REMOTE_WRITE,
	};
	end_run(&b, wr, status);
	return wr.bind_mw.rkey;
}

CASE(a_window_of_type_2_belongs_to_its_qp_until_it_is_invalidated)
{
	struct ibv_mw *mw = CHECK(ibv_alloc_mw(adapter()->pd, IBV_MW_TYPE_2));
	struct ibv_send_wr wr;
	struct end ends[2];
	struct ibv_wc wc;

	end_pair(&a, &b, (struct end_options){});
	mw->rkey = bind_type_2(mw, IBV_WC_SUCCESS);
	write_to((uintptr_t)b.buffer, mw->rkey, b.buffer);

	ends[0] = a;
	ends[1] = b;
	end_pair(&a, &b, (struct end_options){});
	write_to((uintptr_t)ends[1].buffer, mw->rkey, NULL);
	bind_type_2(mw, IBV_WC_MW_BIND_ERR);
	a = ends[0];
	b = ends[1];

	wr = end_request(&a, &b, IBV_WR_SEND_WITH_INV, NULL);
	wr.invalidate_rkey = mw->rkey;
	end_receive(&b, 0, 0);
	end_run(&a, wr, IBV_WC_SUCCESS);
	wc = expect_completion(b.cq, IBV_WC_SUCCESS);
	CHECK_EQ(wc.wc_flags, IBV_WC_WITH_INV);
	CHECK_EQ(wc.invalidated_rkey, mw->rkey);
	write_to((uintptr_t)b.buffer, mw->rkey, NULL);
}

static void *take_dirty_memory(struct ibv_pd *pd, void *count, size_t size, size_t alignment,
			       uint64_t type)
{
	(void)pd, (void)type;
	++*(int *)count;
	return memset(CHECK(aligned_alloc(alignment, size)), 0xff, size);
}

static void give_memory_back(struct ibv_pd *pd, void *count, void *memory, uint64_t type)
{
	(void)pd, (void)type;
	--*(int *)count;
	free(memory);
}

CASE(a_parent_domain_supplies_the_rings_and_outlives_them)
{
	struct ibv_td *td = CHECK(ibv_alloc_td(adapter()->context, &(struct ibv_td_init_attr){}));
	int buffers = 0;
	struct ibv_pd *domain = CHECK(ibv_alloc_parent_domain(adapter()->context,
							      &(struct ibv_parent_domain_init_attr){
		.pd = adapter()->pd,
		.td = td,
		.comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS |
			     IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT,
		.alloc = take_dirty_memory,
		.free = give_memory_back,
		.pd_context = &buffers,
	}));

	end_pair(&a, &b, (struct end_options){ .pd = domain });
	CHECK_EQ(buffers, 2);
	end_check_traffic(&a, &b);
	CHECK_EQ(ibv_dealloc_pd(domain), EBUSY);
	CHECK_EQ(ibv_dealloc_td(td), EBUSY);

	CHECK_OK(ibv_destroy_qp(a.qp) ?: ibv_destroy_qp(b.qp));
	CHECK_OK(ibv_dereg_mr(a.mr) ?: ibv_dereg_mr(b.mr));
	CHECK_EQ(buffers, 0);
	CHECK_OK(ibv_dealloc_pd(domain));
	CHECK_OK(ibv_dealloc_td(td));
}

CASE(another_process_imports_a_context_with_its_domain_and_region)
{
	struct ibv_pd *pd = adapter()->pd;
	pid_t child;
	int status;

	a = end_create((struct end_options){});
	child = fork();
	if (!child) {
		uint32_t handle = a.mr->handle;
		uint8_t *parents = a.buffer;

		adapter()->context = CHECK(ibv_import_device(dup(pd->context->cmd_fd)));
		adapter()->pd = CHECK(ibv_import_pd(adapter()->context, pd->handle));
		end_pair(&a, &b, (struct end_options){});
		b.mr = CHECK(ibv_import_mr(adapter()->pd, handle));
		b.buffer = parents;
		strcpy((char *)a.buffer, "from the child");
		end_transfer(&a, &b, IBV_WR_RDMA_WRITE, 15, IBV_WC_SUCCESS);
		ibv_unimport_mr(b.mr);
		exit(0);
	}
	CHECK_EQ(waitpid(child, &status, 0), child);
	CHECK_OK(status);
	CHECK_OK(strcmp((char *)a.buffer, "from the child"));
}

/* The parent writes to its rings and buffers while a child lives, and again after. */
static void check_traffic_across_fork(void)
{
	pid_t child;

	end_pair(&a, &b, (struct end_options){});
	end_check_traffic(&a, &b);
	child = fork();
	if (!child)
		pause();
	CHECK(child > 0);
	end_check_traffic(&a, &b);
	end_check_traffic(&b, &a);
	CHECK_OK(kill(child, SIGKILL));
	CHECK_EQ(waitpid(child, NULL, 0), child);
	CHECK_OK(system("true"));
	end_check_traffic(&a, &b);
}

CASE(a_parent_keeps_working_after_fork)
{
	CHECK_EQ(ibv_is_fork_initialized(), IBV_FORK_UNNEEDED);
	check_traffic_across_fork();
}

CASE(a_parent_keeps_working_after_fork_init_and_fork)
{
	CHECK_OK(ibv_fork_init());
	check_traffic_across_fork();
}

CASE(no_memory_is_persistent)
{
	static char bytes[8];

	CHECK(adapter()->attr.device_cap_flags_ex & IB_UVERBS_DEVICE_FLUSH_GLOBAL);
	CHECK(!(adapter()->attr.device_cap_flags_ex & IB_UVERBS_DEVICE_FLUSH_PERSISTENT));
	CHECK_REFUSED(ibv_reg_mr(adapter()->pd, bytes, sizeof(bytes), IBV_ACCESS_FLUSH_PERSISTENT),
		      EOPNOTSUPP);
}

/* The processor empties a word again and again, while WRITEs fill it. */
CASE(a_locked_exchange_loses_no_write)
{
	struct end from, to;

	end_pair(&from, &to, (struct end_options){});
	for (uint64_t sent = 1; sent <= 300; sent++) {
		struct ibv_sge sge = end_sge(&from, 0, sizeof(sent));
		uint64_t taken = 0, *word = (uint64_t *)to.buffer;
		struct ibv_wc wc;
		int completed;

		memcpy(from.buffer, &sent, sizeof(sent));
		CHECK_OK(end_try_post(&from, end_request(&from, &to, IBV_WR_RDMA_WRITE, &sge)));
		do {
			completed = ibv_poll_cq(from.cq, 1, &wc);
			for (int i = 0; i < 500; i++)
				taken |= __atomic_exchange_n(word, 0, __ATOMIC_SEQ_CST);
		} while (!completed);
		CHECK_EQ(wc.status, IBV_WC_SUCCESS);
		CHECK_EQ(taken, sent);
	}
}
