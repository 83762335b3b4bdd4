// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/*
 * Moves messages of 0 bytes to 64 MiB between two processes, unaligned and over uneven lists,
 * and checks every byte and the guard bytes around every piece of the target. Then it checks atomics.
 *
 *   [MAX_MESSAGE=BYTES] [SMALL_ROUNDS=N] integrity SEED [SERVER]
 *
 * Both sides derive the same transfers from the seed, and fill the same pattern once: messages are
 * cut from it at random offsets. The TCP connection carries addresses and turns, never data.
 */

#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/mman.h>
#include <unistd.h>

#include "endpoint.h"

#define TCP_PORT	"18601"
#define MAX_MESSAGE	(64U << 20)
#define MAX_PIECES	32
#define GUARD_BYTES	64
#define GUARD		0xa5
#define AREA_BYTES	(MAX_MESSAGE + (1U << 20))
#define SMALL_ROUNDS	60
#define ATOMICS		150

struct pieces {
	unsigned int count;
	struct {
		uint32_t offset;
		uint32_t length;
	} at[MAX_PIECES];
};

struct introduction {
	struct end_address address;
	uint64_t pattern, target;
	uint32_t pattern_key, target_key;
};

static struct end end;
static struct ibv_mr *pattern, *target;
static struct introduction peer;
static bool is_client;
static int control;

static uint32_t below(uint32_t bound)
{
	return random() % bound;
}

/* The variable can lower it, for a slow peer. */
static uint32_t limit(const char *variable, uint32_t most)
{
	const char *text = getenv(variable);

	return text && strtoul(text, NULL, 0) < most ? strtoul(text, NULL, 0) : most;
}

static int open_control(const char *server)
{
	struct addrinfo *address, hints = {
		.ai_flags = AI_PASSIVE, .ai_family = AF_INET, .ai_socktype = SOCK_STREAM,
	};
	int fd = socket(AF_INET, SOCK_STREAM, 0), on = 1;

	CHECK_OK(getaddrinfo(server, TCP_PORT, &hints, &address));
	CHECK_OK(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)));
	CHECK_OK(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)));
	if (server) {
		CHECK_OK(connect(fd, address->ai_addr, address->ai_addrlen));
		return fd;
	}
	CHECK_OK(bind(fd, address->ai_addr, address->ai_addrlen));
	CHECK_OK(listen(fd, 1));
	return accept(fd, NULL, NULL);
}

static void exchange(const void *ours, void *theirs, size_t length)
{
	CHECK_EQ(send(control, ours, length, 0), length);
	CHECK_EQ(recv(control, theirs, length, MSG_WAITALL), length);
}

static void meet(void)
{
	char token = 0;

	exchange(&token, &token, 1);
}

static struct ibv_mr *map_area(int access)
{
	void *area = mmap(NULL, AREA_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	CHECK(area != MAP_FAILED);
	return CHECK(ibv_reg_mr(adapter()->pd, area, AREA_BYTES, access | IBV_ACCESS_LOCAL_WRITE));
}

/* Splits a message unevenly, empty pieces included, and leaves gaps for the guards. */
static struct pieces split(uint32_t length, unsigned int most)
{
	struct pieces pieces = { .count = 1 + below(most) };
	uint32_t offset = below(500000);

	for (unsigned int i = 0; i < pieces.count; i++) {
		uint32_t share = i + 1 < pieces.count ? below(length + 1) >> below(6) : length;

		offset += 2 * GUARD_BYTES + below(8192);
		pieces.at[i].offset = offset;
		pieces.at[i].length = share;
		offset += share;
		length -= share;
	}
	return pieces;
}

static int to_sges(struct ibv_sge *sges, const struct pieces *pieces, const struct ibv_mr *mr)
{
	for (unsigned int i = 0; i < pieces->count; i++)
		sges[i] = (struct ibv_sge){
			(uintptr_t)mr->addr + pieces->at[i].offset, pieces->at[i].length, mr->lkey,
		};
	return pieces->count;
}

/* The guards reach into the piece, so that even a single byte that fails to arrive shows. */
static void set_guards(const struct pieces *to)
{
	for (unsigned int i = 0; i < to->count; i++) {
		uint8_t *start = (uint8_t *)target->addr + to->at[i].offset;

		memset(start - GUARD_BYTES, GUARD, 2 * GUARD_BYTES);
		memset(start + to->at[i].length - GUARD_BYTES, GUARD, 2 * GUARD_BYTES);
	}
}

/* Under emulation this is several times as fast as memcmp(), which uses vector instructions. */
static bool same(const uint8_t *a, const uint8_t *b, size_t length)
{
	typedef uint64_t __attribute__((aligned(1), may_alias)) word;
	uint64_t difference = 0;

	for (; length >= 32; a += 32, b += 32, length -= 32) {
		const volatile word *x = (const word *)a, *y = (const word *)b;

		difference |= (x[0] ^ y[0]) | (x[1] ^ y[1]) | (x[2] ^ y[2]) | (x[3] ^ y[3]);
	}
	return !difference && !memcmp(a, b, length);
}

static void verify(const struct pieces *from, const struct pieces *to)
{
	unsigned int source = 0;
	uint32_t used = 0;

	for (unsigned int i = 0; i < to->count; i++) {
		const uint8_t *next = (uint8_t *)target->addr + to->at[i].offset;
		const uint8_t *stop = next + to->at[i].length;

		CHECK(all_bytes_are(next - GUARD_BYTES, GUARD_BYTES, GUARD));
		CHECK(all_bytes_are(stop, GUARD_BYTES, GUARD));
		while (next < stop) {
			uint32_t left = from->at[source].length - used;
			uint32_t run = left < stop - next ? left : stop - next;

			CHECK(same(next, (uint8_t *)pattern->addr + from->at[source].offset + used, run));
			next += run;
			used = run < left ? used + run : 0;
			source += run == left;
		}
	}
}

static void request(enum ibv_wr_opcode opcode, const struct pieces *from, const struct pieces *to,
		    uint32_t length)
{
	bool reading = opcode == IBV_WR_RDMA_READ;
	struct ibv_sge sges[MAX_PIECES];
	struct ibv_wc wc = end_run(&end, (struct ibv_send_wr){
		.sg_list = sges,
		.num_sge = reading ? to_sges(sges, to, target) : to_sges(sges, from, pattern),
		.opcode = opcode,
		.send_flags = IBV_SEND_SIGNALED,
		.imm_data = ~length,
		.wr.rdma = {
			.remote_addr = reading ? peer.pattern + from->at[0].offset :
						 peer.target + to->at[0].offset,
			/* Soft-RoCE answers an empty READ a second time only if its key is zero. */
			.rkey = reading ? (length ? peer.pattern_key : 0) : peer.target_key,
		},
	}, IBV_WC_SUCCESS);

	if (reading)
		CHECK_EQ(wc.byte_len, length);
}

static void transfer(enum ibv_wr_opcode opcode, uint32_t length)
{
	bool reading = opcode == IBV_WR_RDMA_READ, sending = opcode == IBV_WR_SEND;
	bool immediate = opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
	bool is_target = is_client == reading;
	bool receives = is_target && (sending || immediate);
	struct pieces from = split(length, reading ? 1 : MAX_PIECES);
	struct pieces to = split(length, reading || sending ? MAX_PIECES : 1);

	printf("%s of %u bytes\n", ibv_wr_opcode_str(opcode), length);
	if (is_target)
		set_guards(&to);
	if (receives) {
		struct ibv_sge sges[MAX_PIECES];
		struct ibv_recv_wr *bad_wr, wr = { .sg_list = sges };

		wr.num_sge = sending ? to_sges(sges, &to, target) : 0;
		CHECK_OK(ibv_post_recv(end.qp, &wr, &bad_wr));
	}

	meet();
	if (is_client)
		request(opcode, &from, &to, length);
	meet();

	if (receives) {
		struct ibv_wc wc = expect_completion(end.cq, IBV_WC_SUCCESS);

		CHECK_EQ(wc.byte_len, length);
		CHECK_EQ(wc.opcode, immediate ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV);
		CHECK(!immediate || wc.imm_data == ~length);
	}
	if (is_target)
		verify(&from, &to);
}

/* Each fetches what the one before has left, so one that is lost or done twice shows. */
static void check_atomics(void)
{
	uint64_t *word = target->addr, expected = 0x0123456789abcdef;
	struct ibv_sge sge = { (uintptr_t)word, sizeof(*word), target->lkey };

	*word = expected;
	meet();
	for (int i = 0; i < ATOMICS; i++) {
		bool adds = i % 3 == 0, matches = i % 3 == 1;
		uint64_t operand = (uint64_t)random() << 32 | random();

		if (is_client) {
			end_run(&end, (struct ibv_send_wr){
				.sg_list = &sge,
				.num_sge = 1,
				.opcode = adds ? IBV_WR_ATOMIC_FETCH_AND_ADD : IBV_WR_ATOMIC_CMP_AND_SWP,
				.send_flags = IBV_SEND_SIGNALED,
				.wr.atomic = {
					.remote_addr = peer.target,
					.compare_add = matches ? expected : operand,
					.swap = operand,
					.rkey = peer.target_key,
				},
			}, IBV_WC_SUCCESS);
			CHECK_EQ(*word, expected);
		}
		expected = adds ? expected + operand : matches ? operand : expected;
	}
	meet();
	CHECK(is_client || *word == expected);
}

int main(int argc, char **argv)
{
	static const enum ibv_wr_opcode opcodes[] = {
		IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE_WITH_IMM,
	};
	const uint32_t longest = limit("MAX_MESSAGE", MAX_MESSAGE);
	const uint32_t edges[] = { 0, 1, 4095, 4096, 4097, longest };
	uint64_t *words;

	CHECK(argc == 2 || argc == 3);
	srandom(atoi(argv[1]));
	is_client = argc == 3;
	control = open_control(argv[2]);

	end = end_create((struct end_options){ .sges = MAX_PIECES });
	pattern = map_area(IBV_ACCESS_REMOTE_READ);
	target = map_area(IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC);
	words = pattern->addr;
	for (uint64_t i = 0; i < AREA_BYTES / sizeof(*words); i++)
		words[i] = (i + 1) * 0x9e3779b97f4a7c15;

	exchange(&(struct introduction){
		end.address, (uintptr_t)pattern->addr, (uintptr_t)target->addr,
		pattern->rkey, target->rkey,
	}, &peer, sizeof(peer));
	end_connect(&end, peer.address);

	for (size_t op = 0; op < ARRAY_SIZE(opcodes); op++) {
		for (size_t i = 0; i < ARRAY_SIZE(edges); i++)
			transfer(opcodes[op], edges[i]);
		for (uint32_t i = 0; i < limit("SMALL_ROUNDS", SMALL_ROUNDS); i++)
			transfer(opcodes[op], below(2U << below(21)) % longest);
		transfer(opcodes[op], below(longest));
	}
	check_atomics();
	puts("all data verified");
	return 0;
}
