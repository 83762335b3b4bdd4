// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/* Regions that are paged on demand, and regions of a dma-buf. */

#include <fcntl.h>
#include <linux/fs.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "endpoint.h"
#include "vrdma_abi.h"

#define PAGE		4096
#define MIB		(1 << 20)
#define PAGED		(END_ACCESS | IBV_ACCESS_ON_DEMAND)
#define SOFT_OFFLINE	101
#define COLLAPSE	25

static struct end a, b;

static uint8_t *map(void *address, size_t length)
{
	void *memory = mmap(address, length, PROT_READ | PROT_WRITE,
			    MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED : 0), -1, 0);

	CHECK(memory != MAP_FAILED);
	return memory;
}

/* The same end with another buffer. */
static struct end with(struct end end, void *buffer, struct ibv_mr *mr)
{
	end.buffer = buffer;
	end.mr = CHECK(mr);
	return end;
}

static struct end paged(struct end end, size_t length)
{
	uint8_t *buffer = map(NULL, length);

	return with(end, buffer, ibv_reg_mr(end.qp->pd, buffer, length, PAGED));
}

static void start(size_t length)
{
	end_pair(&a, &b, (struct end_options){});
	a = paged(a, length);
	b = paged(b, length);
}

static void check_write(uint32_t length)
{
	static unsigned int seed;

	pattern_fill(a.buffer, length, ++seed);
	end_transfer(&a, &b, IBV_WR_RDMA_WRITE, length, IBV_WC_SUCCESS);
	CHECK_OK(memcmp(a.buffer, b.buffer, length));
}

/* The sum over this program's regions. */
static long counter(const char *name)
{
	FILE *output = CHECK(popen("rdma statistic show mr", "r"));
	char word[64];
	long sum = 0, value;

	while (fscanf(output, "%63s", word) == 1)
		if (!strcmp(word, name) && fscanf(output, "%ld", &value) == 1)
			sum += value;
	CHECK_OK(pclose(output));
	return sum;
}

static long vmstat(const char *name)
{
	FILE *file = CHECK(fopen("/proc/vmstat", "r"));
	char word[64];
	long value;

	while (fscanf(file, "%63s %ld", word, &value) == 2 && strcmp(word, name))
		;
	fclose(file);
	return value;
}

CASE(registering_touches_and_pins_nothing)
{
	uint8_t *buffer = map(NULL, 64 * MIB), resident[64 * MIB / PAGE];

	CHECK(ibv_reg_mr(adapter()->pd, buffer, 64 * MIB, PAGED));
	CHECK_OK(mincore(buffer, 64 * MIB, resident));
	CHECK(all_bytes_are(resident, sizeof(resident), 0));
}

CASE(every_operation_finds_its_pages_on_both_sides)
{
	const uint32_t length = 3 * MIB + 100;

	start(length);
	check_write(length);

	CHECK_OK(madvise(a.buffer, length, MADV_DONTNEED));
	end_transfer(&a, &b, IBV_WR_RDMA_READ, length, IBV_WC_SUCCESS);
	CHECK_OK(memcmp(a.buffer, b.buffer, length));

	CHECK_OK(madvise(b.buffer, length, MADV_DONTNEED));
	end_receive(&b, 1, length);
	end_transfer(&a, &b, IBV_WR_SEND, length, IBV_WC_SUCCESS);
	CHECK_EQ(expect_completion(b.cq, IBV_WC_SUCCESS).byte_len, length);
	CHECK_OK(memcmp(a.buffer, b.buffer, length));

	for (uint64_t before = 0; before < 3; before++) {
		struct ibv_sge sge = end_sge(&a, 0, 8);
		struct ibv_send_wr wr = end_request(&a, &b, IBV_WR_ATOMIC_FETCH_AND_ADD, &sge);

		CHECK_OK(madvise(before ? a.buffer : b.buffer, PAGE, MADV_DONTNEED));
		wr.wr.atomic.compare_add = 1;
		end_run(&a, wr, IBV_WC_SUCCESS);
		CHECK_EQ(*(uint64_t *)a.buffer, before);
	}
	CHECK_EQ(*(uint64_t *)b.buffer, 3);
}

CASE(an_implicit_region_has_all_memory_that_the_program_has_or_gets)
{
	static uint8_t data[3 * PAGE];
	uint8_t stack[3 * PAGE];
	struct ibv_mr *mr = ibv_reg_mr(adapter()->pd, NULL, SIZE_MAX, PAGED);

	end_pair(&a, &b, (struct end_options){});
	a = with(a, stack + 5, mr);
	b = with(b, data + 77, mr);
	check_write(2 * PAGE);
	b.buffer = map(NULL, 2 * PAGE);
	check_write(2 * PAGE);
	b.buffer = (void *)-(uintptr_t)PAGE;
	end_transfer(&a, &b, IBV_WR_RDMA_WRITE, 8, IBV_WC_REM_ACCESS_ERR);
	CHECK_OK(ibv_dereg_mr(mr));
}

CASE(a_region_follows_its_addresses_to_new_memory)
{
	uint8_t *moved = map(NULL, MIB);

	start(MIB);
	check_write(MIB);
	CHECK(mremap(b.buffer, MIB, MIB, MREMAP_MAYMOVE | MREMAP_FIXED, moved) == moved);
	memset(moved, 0, MIB);
	map(b.buffer, MIB);
	check_write(MIB);
	CHECK(all_bytes_are(moved, MIB, 0));
}

CASE(memory_that_the_program_lacks_fails_the_request_and_no_later_one)
{
	const struct {
		enum ibv_wr_opcode opcode;
		struct end *side;
		int protection;
		enum ibv_wc_status status;
	} trials[] = {
		{ IBV_WR_RDMA_WRITE, &a, PROT_NONE, IBV_WC_LOC_PROT_ERR },
		{ IBV_WR_RDMA_WRITE, &b, PROT_READ, IBV_WC_REM_ACCESS_ERR },
		{ IBV_WR_RDMA_WRITE, &b, -1, IBV_WC_REM_ACCESS_ERR },
		{ IBV_WR_RDMA_READ, &a, PROT_READ, IBV_WC_LOC_PROT_ERR },
		{ IBV_WR_RDMA_READ, &b, -1, IBV_WC_REM_ACCESS_ERR },
		{ IBV_WR_SEND, &b, -1, IBV_WC_REM_OP_ERR },
	};

	start(MIB);
	for (size_t i = 0; i < ARRAY_SIZE(trials); i++) {
		uint8_t *hole = trials[i].side->buffer + 100 * PAGE;
		struct end old_a = a, old_b = b;

		check_write(MIB);
		CHECK_OK(trials[i].protection < 0 ? munmap(hole, PAGE) :
						    mprotect(hole, PAGE, trials[i].protection));
		end_receive(&b, 0, MIB);
		CHECK_EQ(end_transfer(&a, &b, trials[i].opcode, MIB, trials[i].status).vendor_err,
			 VRDMA_CAUSE_CODE_BAD_ADDRESS);
		map(hole, PAGE);
		end_pair(&a, &b, (struct end_options){});
		a = with(a, old_a.buffer, old_a.mr);
		b = with(b, old_b.buffer, old_b.mr);
	}
}

CASE(a_write_after_fork_reaches_the_parent_alone)
{
	int status, gate[2];
	uint8_t *before = malloc(MIB);

	start(MIB);
	check_write(MIB);
	memcpy(before, b.buffer, MIB);
	CHECK_OK(pipe(gate));
	if (!fork())
		_exit(read(gate[0], &status, 1) != 1 || memcmp(before, b.buffer, MIB));
	check_write(MIB);
	CHECK(write(gate[1], "", 1) == 1 && wait(&status) > 0);
	CHECK_OK(status);
}

CASE(prefetching_spares_the_faults_and_the_counters_say_so)
{
	struct ibv_sge source, target;

	start(64 * PAGE);
	source = end_sge(&a, 0, 64 * PAGE);
	target = end_sge(&b, 0, 48 * PAGE);
	CHECK_OK(ibv_advise_mr(a.qp->pd, IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT, IBV_ADVISE_MR_FLAG_FLUSH, &source, 1));
	CHECK_EQ(counter("page_prefetch"), 0);

	/* popen() forks only with vfork(), which leaves the pages alone. */
	memset(a.buffer, 1, 64 * PAGE);
	CHECK_OK(ibv_advise_mr(a.qp->pd, IBV_ADVISE_MR_ADVICE_PREFETCH, IBV_ADVISE_MR_FLAG_FLUSH, &source, 1));
	CHECK_OK(ibv_advise_mr(a.qp->pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, 0, &target, 1));
	check_write(64 * PAGE);
	CHECK_OK(madvise(b.buffer, 10 * PAGE, MADV_DONTNEED));
	CHECK_EQ(counter("page_prefetch"), 64 + 48);
	CHECK_EQ(counter("page_faults"), 16);
	CHECK_EQ(counter("page_invalidations"), 10);

	target.length = 65 * PAGE;
	CHECK_EQ(ibv_advise_mr(a.qp->pd, IBV_ADVISE_MR_ADVICE_PREFETCH, 0, &target, 1), EFAULT);
	CHECK_EQ(ibv_advise_mr(CHECK(ibv_alloc_pd(adapter()->context)), IBV_ADVISE_MR_ADVICE_PREFETCH, 0, &source, 1), ENOENT);
	source.lkey = CHECK(ibv_reg_mr(a.qp->pd, a.buffer, 64 * PAGE, IBV_ACCESS_ON_DEMAND))->lkey;
	CHECK_EQ(ibv_advise_mr(a.qp->pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, 0, &source, 1), EPERM);
}

CASE(a_region_is_registered_again_with_or_without_paging)
{
	start(MIB);
	CHECK_OK(ibv_rereg_mr(b.mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, END_ACCESS));
	check_write(MIB);
	CHECK_OK(ibv_rereg_mr(b.mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, PAGED));
	map(b.buffer, MIB);
	check_write(MIB);
	CHECK_OK(ibv_dereg_mr(b.mr));
}

CASE(a_region_under_a_window_is_not_registered_again)
{
	struct ibv_mw_bind bind = { .send_flags = IBV_SEND_SIGNALED };

	start(MIB);
	bind.bind_info = (struct ibv_mw_bind_info){ b.mr, (uintptr_t)b.buffer, PAGE, IBV_ACCESS_REMOTE_READ };
	CHECK_OK(ibv_bind_mw(b.qp, CHECK(ibv_alloc_mw(b.qp->pd, IBV_MW_TYPE_1)), &bind));
	expect_completion(b.cq, IBV_WC_SUCCESS);
	CHECK_EQ(ibv_rereg_mr(b.mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_ON_DEMAND), IBV_REREG_MR_ERR_CMD);
}

/* A page of a file becomes writable only when its file system has thawed. The test mounts that. */
CASE(a_fault_holds_up_only_its_own_qp)
{
	int file = open("/tmp/freezable/file", O_RDWR | O_CREAT | O_TRUNC, 0600);
	struct end stuck, peer;
	struct ibv_sge sge;

	start(MIB);
	end_pair(&stuck, &peer, (struct end_options){});
	stuck = with(stuck, a.buffer + MIB - PAGE, a.mr);
	CHECK_OK(ftruncate(file, PAGE));
	CHECK(mmap(stuck.buffer, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == stuck.buffer);
	pattern_fill(peer.buffer, PAGE, 1);
	CHECK_OK(ioctl(file, FIFREEZE, 0));
	sge = end_sge(&stuck, 0, PAGE);
	CHECK_OK(end_try_post(&stuck, end_request(&stuck, &peer, IBV_WR_RDMA_READ, &sge)));
	expect_no_completion(stuck.cq);

	/* In the same region, and with faults of its own. */
	check_write(MIB / 2);
	expect_no_completion(stuck.cq);
	CHECK_OK(ioctl(file, FITHAW, 0));
	expect_completion(stuck.cq, IBV_WC_SUCCESS);
	CHECK_OK(memcmp(peer.buffer, stuck.buffer, PAGE));
}

static atomic_long disturbances;
static atomic_bool done;

static void *disturb(void *step)
{
	for (; !done; disturbances++)
		((void (*)(void))step)();
	return NULL;
}

/* Only the device writes b's buffer, so a page that is lost or stale shows in the next READ. */
static void check_traffic_under(void (*step)(void), const char *statistic)
{
	const uint32_t length = 4 * MIB, piece = 96 * PAGE + 8;
	long before = vmstat(statistic);
	uint8_t *model = calloc(1, length);
	pthread_t thread;

	start(length);
	check_write(length);
	memcpy(model, a.buffer, length);
	CHECK_OK(pthread_create(&thread, NULL, disturb, step));
	for (unsigned int round = 0; round < 40 || disturbances < 20; round++) {
		size_t offset = random() % (length - piece);
		struct end from = with(a, a.buffer + offset, a.mr), to = with(b, b.buffer + offset, b.mr);

		memset(model + offset, round, piece);
		memset(from.buffer, round, piece);
		end_transfer(&from, &to, IBV_WR_RDMA_WRITE, piece, IBV_WC_SUCCESS);
		offset = random() % (length - piece);
		from.buffer = memset(a.buffer + offset, 0xee, piece);
		to.buffer = b.buffer + offset;
		end_transfer(&from, &to, IBV_WR_RDMA_READ, piece, IBV_WC_SUCCESS);
		CHECK_OK(memcmp(from.buffer, model + offset, piece));
	}
	done = true;
	CHECK_OK(pthread_join(thread, NULL));
	CHECK_OK(memcmp(b.buffer, model, length));
	CHECK(vmstat(statistic) > before);
}

static void swap_out(void)
{
	CHECK_OK(madvise((disturbances % 2 ? a : b).buffer + random() % 4 * MIB, MIB, MADV_PAGEOUT));
	usleep(20000);
}

CASE(traffic_survives_swapping)
{
	check_traffic_under(swap_out, "pswpin");
}

/* Either may refuse a page that is busy. */
static void migrate(void)
{
	uint8_t *buffer = (disturbances % 2 ? a : b).buffer;

	if (disturbances < 40)
		madvise(buffer + random() % 1024 * PAGE, PAGE, SOFT_OFFLINE);
	if (disturbances % 8 > 5)
		madvise(buffer, 4 * MIB, COLLAPSE);
	usleep(20000);
}

CASE(traffic_survives_page_migration)
{
	check_traffic_under(migrate, "pgmigrate_success");
}

static void fork_and_wait(void)
{
	if (!fork()) {
		usleep(20000);
		_exit(0);
	}
	CHECK(wait(NULL) > 0);
}

CASE(traffic_survives_forks)
{
	check_traffic_under(fork_and_wait, "pgfault");
}

/* The upper half of b's region is replaced and discarded, while WRITEs go there. */
static void replace(void)
{
	if (disturbances % 2)
		map(b.buffer + MIB, MIB);
	else
		CHECK_OK(madvise(b.buffer + MIB, MIB, MADV_DONTNEED));
	usleep(5000);
}

CASE(no_write_lands_in_pages_that_were_given_back)
{
	pthread_t thread;

	start(2 * MIB);
	memset(a.buffer, 0x5a, 2 * MIB);
	CHECK_OK(pthread_create(&thread, NULL, disturb, replace));
	while (disturbances < 100) {
		struct ibv_sge sge = end_sge(&a, 0, 2 * MIB);
		uint8_t *fresh;

		CHECK_OK(end_try_post(&a, end_request(&a, &b, IBV_WR_RDMA_WRITE, &sge)));
		/* The kernel hands out first the pages that it got back last. */
		fresh = memset(map(NULL, MIB), 0, MIB);
		expect_completion(a.cq, IBV_WC_SUCCESS);
		CHECK(all_bytes_are(fresh, MIB, 0) && all_bytes_are(b.buffer, MIB, 0x5a));
		CHECK_OK(munmap(fresh, MIB));
	}
}

CASE(a_dmabuf_is_written_and_read_from_any_offset)
{
	const uint64_t offset = PAGE + 24, iova = 0x7000000 + 24, length = 300 * PAGE;
	struct ibv_mr *mr;
	uint8_t *memory;
	int fd = dmabuf_create(2 * MIB, &memory);

	end_pair(&a, &b, (struct end_options){});
	a = paged(a, length);
	mr = ibv_reg_dmabuf_mr(b.qp->pd, offset, length, iova, fd, IBV_ACCESS_LOCAL_WRITE | END_REMOTE_ACCESS);
	b = with(b, (void *)iova, mr);
	CHECK_REFUSED(ibv_reg_dmabuf_mr(b.qp->pd, 0, 2 * MIB + 1, 0, fd, 0), EINVAL);
	CHECK_REFUSED(ibv_reg_dmabuf_mr(b.qp->pd, 0, PAGE, 0, STDERR_FILENO, 0), EINVAL);
	CHECK_OK(close(fd));

	pattern_fill(a.buffer, length, 1);
	end_transfer(&a, &b, IBV_WR_RDMA_WRITE, length, IBV_WC_SUCCESS);
	CHECK_OK(memcmp(memory + offset, a.buffer, length));
	CHECK(all_bytes_are(memory, offset, 0));
	CHECK(all_bytes_are(memory + offset + length, 2 * MIB - offset - length, 0));

	pattern_fill(memory + offset, length, 2);
	end_transfer(&b, &a, IBV_WR_RDMA_WRITE, length, IBV_WC_SUCCESS);
	CHECK_OK(memcmp(memory + offset, a.buffer, length));
	CHECK_OK(ibv_dereg_mr(mr));
}
