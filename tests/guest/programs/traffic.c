// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/*
 * One side of endless, verified RC traffic. It sleeps on events and never spins.
 *
 * usage: traffic SEED ACK_TIMEOUT PAUSE_MILLISECONDS PORT pinned|paged
 *
 * In each round it writes a message to its peer, reads it back, sends it, and counts the round
 * in the peer's memory. It outlives every failure, in order to tell of it. After meet() it takes
 * "go" and "report" on standard input, and at the input's end it destroys its objects and reports.
 */
#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "meet.h"

#define MESSAGE_BITS		19
#define MESSAGE_WORDS		((1 << MESSAGE_BITS) / 8)
#define GUARD_BYTES		64
#define GUARD			0xa5
#define RECEIVES		4
#define ROUNDS_PER_REGISTRATION	16
#define ROUNDS_PER_FORK		5
#define PAGE_BYTES		4096

struct message {
	uint64_t words[MESSAGE_WORDS];
	uint8_t guard[GUARD_BYTES];
};

static struct memory {
	/* For the peer. */
	uint64_t counter;
	struct message scratch;
	/* For this side. */
	uint64_t counted;
	struct message out, back, received[RECEIVES];
} *memory;

/* In the order of posting. Smaller request IDs are receive slots. */
enum step { WRITE = RECEIVES, READ, SEND, COUNT };

static struct end end;
static struct ibv_comp_channel *channel;
static struct ibv_mr *whole, *back;
static struct meet_window peer;

static int paging;
static uint32_t seed;
static uint64_t rounds;
static bool going, round_posted, failed;
static uint64_t operations, bytes, bytes_wrong;

/* What went wrong, in order, as the members of JSON arrays. */
static char statuses[4096], events[4096];

static void note(char *list, const char *text)
{
	size_t used = strlen(list);

	CHECK(used + strlen(text) + 8 < sizeof(statuses));
	sprintf(list + used, "%s\"%s\"", used ? ", " : "", text);
}

static void report(void)
{
	printf("{\"operations\": %lu, \"bytes\": %lu, \"bytes_wrong\": %lu, \"statuses\": [%s], \"events\": [%s]}\n",
	       operations, bytes, bytes_wrong, statuses, events);
}

static uint64_t scramble(uint64_t value)
{
	value = (value + 1) * 0x9e3779b97f4a7c15;
	value = (value ^ value >> 32) * 0xd6e8feb86659fd93;
	return value ^ value >> 32;
}

/* A message's length and bytes follow from its number. Every order of magnitude is as likely. */
static uint32_t length_of(uint32_t number)
{
	uint64_t random = scramble(number);

	return 1 + (random >> 8) % (2 << random % MESSAGE_BITS);
}

static void compose(struct message *message, uint32_t number)
{
	uint64_t word = scramble(~number);

	for (size_t i = 0, count = (length_of(number) + 7) / 8; i < count; i++)
		message->words[i] = word += 0x0123456789abcdef;
}

/* The bytes after the message must still be guard bytes, and all of them are that afterwards. */
static void verify(struct message *message, uint32_t number)
{
	static struct message expected;
	uint8_t *is = (uint8_t *)message, *should = (uint8_t *)&expected;
	size_t length = length_of(number), checked = length + GUARD_BYTES;

	compose(&expected, number);
	memset(should + length, GUARD, GUARD_BYTES);
	if (memcmp(is, should, checked))
		for (size_t i = 0; i < checked; i++)
			bytes_wrong += is[i] != should[i];
	memset(is, GUARD, checked);
}

static void post_receive(unsigned int slot)
{
	struct ibv_sge sge = { (uintptr_t)&memory->received[slot], 8 * MESSAGE_WORDS, whole->lkey };
	struct ibv_recv_wr *bad, wr = { .wr_id = slot, .sg_list = &sge, .num_sge = 1 };

	CHECK_OK(ibv_post_recv(end.qp, &wr, &bad));
}

/* Keeps commands in flight too. Only a device that has failed may refuse. */
static bool register_anew(void)
{
	if (back)
		CHECK_OK(ibv_dereg_mr(back));
	back = ibv_reg_mr(adapter()->pd, &memory->back, sizeof(memory->back),
			  IBV_ACCESS_LOCAL_WRITE | paging);
	CHECK(back || errno == EIO);
	return back;
}

static void post(enum step step, enum ibv_wr_opcode opcode, void *local, uint32_t length)
{
	struct ibv_sge sge = { (uintptr_t)local, length, (step == READ ? back : whole)->lkey };
	struct ibv_send_wr wr = {
		.wr_id = step,
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = opcode,
		.send_flags = IBV_SEND_SIGNALED,
		.imm_data = seed + rounds,
		.wr.rdma = { peer.address + offsetof(struct memory, scratch), peer.rkey },
	};

	if (step == COUNT)
		wr.wr.atomic = (typeof(wr.wr.atomic)){ peer.address, 1, 0, peer.rkey };
	CHECK_OK(end_try_post(&end, wr));
}

static void fork_and_wait(void)
{
	if (!fork())
		_exit(0);
	CHECK(wait(NULL) > 0);
}

static void start_round(void)
{
	uint32_t number = seed + rounds, length = length_of(number);

	if (rounds % ROUNDS_PER_REGISTRATION == 0 && !register_anew()) {
		failed = true;
		return;
	}
	compose(&memory->out, number);
	post(WRITE, IBV_WR_RDMA_WRITE, &memory->out, length);
	post(READ, IBV_WR_RDMA_READ, &memory->back, length);
	post(SEND, IBV_WR_SEND_WITH_IMM, &memory->out, length);
	post(COUNT, IBV_WR_ATOMIC_FETCH_AND_ADD, &memory->counted, 8);
	round_posted = true;
	/* This takes the right to write from the device, amid the requests of both sides. */
	if (paging && rounds % ROUNDS_PER_FORK == 0)
		fork_and_wait();
}

/* A message that is lost, repeated or cut counts as wrong in full. */
static void receive(const struct ibv_wc *wc)
{
	static uint32_t next;
	static bool started;

	if ((started && wc->imm_data != next) || wc->byte_len != length_of(wc->imm_data))
		bytes_wrong += length_of(wc->imm_data);
	started = true;
	next = wc->imm_data + 1;
	verify(&memory->received[wc->wr_id], wc->imm_data);
	post_receive(wc->wr_id);
}

static void complete(const struct ibv_wc *wc)
{
	if (wc->status != IBV_WC_SUCCESS) {
		note(statuses, ibv_wc_status_str(wc->status));
		failed = true;
	} else if (wc->wr_id < RECEIVES) {
		receive(wc);
	} else if (wc->wr_id == COUNT) {
		bytes_wrong += memory->counted == rounds ? 0 : 8;
		operations++;
		rounds++;
		round_posted = false;
	} else {
		if (wc->wr_id == READ)
			verify(&memory->back, seed + rounds);
		operations++;
		bytes += length_of(seed + rounds);
	}
}

/* These two return false once their descriptor has gone with the device. */
static bool take_completions(void)
{
	uint64_t wrong_before = bytes_wrong;
	struct ibv_cq *cq;
	struct ibv_wc wc;
	void *context;

	if (ibv_get_cq_event(channel, &cq, &context))
		return false;
	ibv_ack_cq_events(cq, 1);
	CHECK_OK(ibv_req_notify_cq(cq, 0));
	while (ibv_poll_cq(cq, 1, &wc) == 1)
		complete(&wc);
	/* At once, since the guest may not live until it is asked. */
	if (bytes_wrong != wrong_before)
		report();
	return true;
}

static bool take_event(void)
{
	struct ibv_async_event event;

	if (ibv_get_async_event(adapter()->context, &event))
		return false;
	note(events, ibv_event_type_str(event.event_type));
	printf("event: %s\n", ibv_event_type_str(event.event_type));
	failed |= event.event_type == IBV_EVENT_DEVICE_FATAL;
	ibv_ack_async_event(&event);
	return true;
}

/* Lets a test know which of the guest's memories it has exercised. */
static void print_physical_range(void)
{
	int map = open("/proc/self/pagemap", O_RDONLY);
	uint64_t frames[sizeof(*memory) / PAGE_BYTES], lowest = -1, highest = 0;

	CHECK_EQ(pread(map, frames, sizeof(frames), (uintptr_t)memory / PAGE_BYTES * 8),
		 sizeof(frames));
	for (size_t i = 0; i < ARRAY_SIZE(frames); i++) {
		uint64_t address = (frames[i] & ((1ULL << 55) - 1)) * PAGE_BYTES;

		lowest = address < lowest ? address : lowest;
		highest = address > highest ? address : highest;
	}
	printf("pages %lu %lu\n", lowest, highest);
	close(map);
}

static bool take_order(void)
{
	const char *order = meet_next_line();

	if (order && !strcmp(order, "go"))
		going = true;
	else if (order)
		report();
	return order;
}

static void run(double pause)
{
	struct pollfd fds[] = {
		{ .fd = channel->fd, .events = POLLIN },
		{ .fd = adapter()->context->async_fd, .events = POLLIN },
		{ .fd = STDIN_FILENO, .events = POLLIN },
	};
	bool (*const take[])(void) = { take_completions, take_event, take_order };
	double due = 0;

	while (fds[2].fd >= 0) {
		bool idle = going && !round_posted && !failed;
		double wait = due - check_clock();

		if (idle && wait <= 0) {
			due = check_clock() + pause;
			start_round();
			continue;
		}
		poll(fds, ARRAY_SIZE(fds), idle ? 1 + wait * 1000 : -1);
		for (size_t i = 0; i < ARRAY_SIZE(fds); i++)
			if (fds[i].revents && !take[i]())
				fds[i].fd = -1;
	}
}

int main(int argc, char **argv)
{
	struct ibv_cq *cq;

	CHECK_EQ(argc, 6);
	/* Destroying must succeed even when the device is gone. */
	setenv("RDMAV_ALLOW_DISASSOC_DESTROY", "1", 1);
	seed = strtoul(argv[1], NULL, 0);
	paging = strcmp(argv[5], "paged") ? 0 : IBV_ACCESS_ON_DEMAND;

	memory = mmap(NULL, sizeof(*memory), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(memory != MAP_FAILED);
	memset(memory, GUARD, sizeof(*memory));
	memory->counter = 0;
	whole = CHECK(ibv_reg_mr(adapter()->pd, memory, sizeof(*memory), END_ACCESS | paging));
	print_physical_range();

	channel = CHECK(ibv_create_comp_channel(adapter()->context));
	cq = CHECK(ibv_create_cq(adapter()->context, 32, NULL, channel, 0));
	CHECK_OK(ibv_req_notify_cq(cq, 0));
	end = end_create((struct end_options){ .cq = cq, .port = atoi(argv[4]) });
	end.attr.timeout = atoi(argv[2]);
	end.attr.min_rnr_timer = 20;
	peer = meet(&end, whole);
	for (unsigned int slot = 0; slot < RECEIVES; slot++)
		post_receive(slot);

	run(atof(argv[3]) / 1000);

	CHECK_OK(ibv_destroy_qp(end.qp));
	CHECK_OK(ibv_destroy_cq(cq));
	CHECK_OK(ibv_dereg_mr(whole));
	for (size_t i = 0; i < GUARD_BYTES; i++)
		bytes_wrong += memory->scratch.guard[i] != GUARD;
	report();
	return 0;
}
