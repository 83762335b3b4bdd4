// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/*
 * Makes the verbs calls that ../puppet.py asks for, so that a test on the host can interleave them
 * across guests. Each line of input is a command with its arguments, and gets one line in answer.
 * Bytes are written in hexadecimal behind an "x".
 */
#include <arpa/inet.h>
#include <net/if.h>

#include "endpoint.h"

#define SLOTS		128
#define SLOT_BYTES	4352
#define SEND_BYTES	((1 << 18) + 4096)
#define HEADER_BYTES	256

struct queue {
	struct end end;
	/* The payload of the one send in flight, then the receives. */
	struct ibv_mr *mr;
	uint32_t receives;
	/* Where datagrams go. */
	struct ibv_ah *ah;
	uint32_t remote_qpn;
	struct ibv_wc last_receive;
};

static struct queue queues[32];
static size_t queue_count;
static struct ibv_flow *flows[32];
static size_t flow_count;

static char *word(void)
{
	return CHECK(strtok(NULL, " \n"));
}

static unsigned long number(void)
{
	return strtoul(word(), NULL, 0);
}

static uint8_t nibble(char digit)
{
	return digit <= '9' ? digit - '0' : digit - 'a' + 10;
}

static size_t read_bytes(void *buffer, size_t room)
{
	const char *digits = word() + 1;
	size_t length = strlen(digits) / 2;

	CHECK(length <= room);
	for (size_t i = 0; i < length; i++)
		((uint8_t *)buffer)[i] = nibble(digits[2 * i]) << 4 | nibble(digits[2 * i + 1]);
	return length;
}

static void print_bytes(const uint8_t *bytes, size_t length)
{
	fputs(" x", stdout);
	for (size_t i = 0; i < 2 * length; i++)
		putchar_unlocked("0123456789abcdef"[bytes[i / 2] >> (i % 2 ? 0 : 4) & 15]);
}

static struct queue *read_queue(void)
{
	size_t index = number();

	CHECK(index < queue_count);
	return &queues[index];
}

/* PORT SOURCE_INDEX DESTINATION, which is GID or on InfiniBand [GID]@LID,SL,SOURCE_PATH_BITS */
static struct ibv_ah_attr read_path(void)
{
	struct ibv_ah_attr path = { .grh.hop_limit = 64 };
	char *gid, *local;

	path.port_num = number();
	path.grh.sgid_index = number();
	local = word();
	gid = strsep(&local, "@");
	if (local)
		CHECK_EQ(sscanf(local, "%hu,%hhu,%hhu", &path.dlid, &path.sl, &path.src_path_bits), 3);
	path.is_global = *gid != 0;
	if (path.is_global)
		CHECK_EQ(inet_pton(AF_INET6, gid, &path.grh.dgid), 1);
	return path;
}

static uint8_t *slot(const struct queue *queue, uint64_t receive)
{
	return (uint8_t *)queue->mr->addr + SEND_BYTES + receive % SLOTS * SLOT_BYTES;
}

/* -> PORT,INDEX,ADDRESS,TYPE,INTERFACE... */
static void gids(void)
{
	static struct ibv_gid_entry table[1024];
	ssize_t count = ibv_query_gid_table(adapter()->context, table, ARRAY_SIZE(table), 0);
	char address[INET6_ADDRSTRLEN], interface[IF_NAMESIZE];

	CHECK(count >= 0);
	for (struct ibv_gid_entry *entry = table; entry < table + count; entry++)
		printf(" %u,%u,%s,%u,%s", entry->port_num, entry->gid_index,
		       inet_ntop(AF_INET6, &entry->gid, address, sizeof(address)), entry->gid_type,
		       if_indextoname(entry->ndev_ifindex, interface) ?: "");
}

/* -> MAX_TSO SUPPORTED_QPTS DEVICE_CAP_FLAGS */
static void offloads(void)
{
	const struct ibv_device_attr_ex *attr = &adapter()->attr;

	printf("%u %u %lu", attr->tso_caps.max_tso, attr->tso_caps.supported_qpts,
	       attr->device_cap_flags_ex);
}

/* TYPE PORT -> QUEUE QP_NUM */
static void create(void)
{
	struct end_options options = {
		.depth = SLOTS,
		.sges = 2,
		.send_ops = IBV_QP_EX_WITH_SEND,
	};
	size_t length = SEND_BYTES + SLOTS * SLOT_BYTES;
	struct queue *queue = &queues[queue_count];

	CHECK(queue_count < ARRAY_SIZE(queues));
	options.type = number();
	options.port = number();
	if (adapter()->attr.tso_caps.max_tso) {
		options.tso_header = HEADER_BYTES;
		options.send_ops |= IBV_QP_EX_WITH_TSO;
	}
	queue->end = end_create(options);
	queue->mr = CHECK(ibv_reg_mr(adapter()->pd, CHECK(malloc(length)), length,
				     IBV_ACCESS_LOCAL_WRITE));
	printf("%zu %u", queue_count++, queue->end.qp->qp_num);
}

/* QUEUE */
static void start(void)
{
	struct end *end = &read_queue()->end;

	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
		CHECK_OK(end_step(end, state));
}

/* QUEUE PATH QP_NUM: names the peer of a connection that is yet to start, or of datagrams. */
static void aim(void)
{
	struct queue *queue = read_queue();
	struct ibv_qp_attr *attr = &queue->end.attr;

	attr->ah_attr = read_path();
	attr->dest_qp_num = queue->remote_qpn = number();
	if (queue->end.qp->qp_type == IBV_QPT_UD)
		queue->ah = CHECK(ibv_create_ah(adapter()->pd, &attr->ah_attr));
}

/* QUEUE INDEX: picks the P_Key of a connection that is yet to start. */
static void pkey(void)
{
	struct end *end = &read_queue()->end;

	end->attr.pkey_index = number();
}

/* QUEUE -> SLID SL DLID_PATH_BITS, of the last receive */
static void source(void)
{
	const struct ibv_wc *wc = &read_queue()->last_receive;

	printf("%u %u %u", wc->slid, wc->sl, wc->dlid_path_bits);
}

/* QUEUE: aims at the sender of the last datagram. */
static void turn(void)
{
	struct queue *queue = read_queue();
	struct ibv_wc *wc = &queue->last_receive;

	queue->ah = CHECK(ibv_create_ah_from_wc(adapter()->pd, wc, (void *)slot(queue, wc->wr_id),
						queue->end.attr.port_num));
	queue->remote_qpn = wc->src_qp;
}

/* QUEUE PATH: loads an alternate path. */
static void arm(void)
{
	struct end *end = &read_queue()->end;
	struct ibv_qp_attr attr = {
		.alt_ah_attr = read_path(),
		.alt_timeout = end->attr.timeout,
		.path_mig_state = IBV_MIG_REARM,
	};

	attr.alt_port_num = attr.alt_ah_attr.port_num;
	CHECK_OK(ibv_modify_qp(end->qp, &attr, IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE));
}

/* QUEUE -> PORT */
static void port(void)
{
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	CHECK_OK(ibv_query_qp(read_queue()->end.qp, &attr, IBV_QP_PORT, &init));
	printf("%u", attr.port_num);
}

/* QUEUE COUNT */
static void receive(void)
{
	struct queue *queue = read_queue();

	for (size_t count = number(); count; count--) {
		uint64_t id = queue->receives++;
		struct ibv_sge sge = { (uintptr_t)slot(queue, id), SLOT_BYTES, queue->mr->lkey };
		struct ibv_recv_wr *bad_wr, wr = { .wr_id = id, .sg_list = &sge, .num_sge = 1 };

		CHECK_OK(ibv_post_recv(queue->end.qp, &wr, &bad_wr));
	}
}

/* The payload is in two parts, so that some piece of a large send straddles them. */
static void read_payload(struct queue *queue, struct ibv_sge sges[2])
{
	uint32_t length = read_bytes(queue->mr->addr, SEND_BYTES), first = length / 3;
	uintptr_t address = (uintptr_t)queue->mr->addr;

	sges[0] = (struct ibv_sge){ address, first, queue->mr->lkey };
	sges[1] = (struct ibv_sge){ address + first, length - first, queue->mr->lkey };
}

/* QUEUE PAYLOAD FLAGS */
static void post_send(void)
{
	struct queue *queue = read_queue();
	struct ibv_sge sges[2];
	struct ibv_send_wr wr = {
		.wr_id = -1,
		.sg_list = sges,
		.num_sge = 2,
		.opcode = IBV_WR_SEND,
		.wr.ud = { queue->ah, queue->remote_qpn, END_QKEY },
	};

	read_payload(queue, sges);
	wr.send_flags = IBV_SEND_SIGNALED | number();
	CHECK_OK(end_try_post(&queue->end, wr));
}

/* QUEUE PAYLOAD HEADER MSS USE_WR_API */
static void post_large(void)
{
	struct queue *queue = read_queue();
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(queue->end.qp);
	uint8_t header[HEADER_BYTES];
	struct ibv_sge sges[2];
	struct ibv_send_wr wr = {
		.wr_id = -1,
		.sg_list = sges,
		.num_sge = 2,
		.opcode = IBV_WR_TSO,
		.send_flags = IBV_SEND_SIGNALED,
		.wr.ud = { queue->ah, queue->remote_qpn, END_QKEY },
		.tso.hdr = header,
	};

	read_payload(queue, sges);
	wr.tso.hdr_sz = read_bytes(header, sizeof(header));
	wr.tso.mss = number();
	if (!number()) {
		CHECK_OK(end_try_post(&queue->end, wr));
		return;
	}
	ibv_wr_start(qp);
	qp->wr_id = wr.wr_id;
	qp->wr_flags = wr.send_flags;
	ibv_wr_send_tso(qp, header, wr.tso.hdr_sz, wr.tso.mss);
	if (queue->ah)
		ibv_wr_set_ud_addr(qp, queue->ah, queue->remote_qpn, END_QKEY);
	ibv_wr_set_sge_list(qp, 2, sges);
	CHECK_OK(ibv_wr_complete(qp));
}

/* QUEUE -> (IS_SEND STATUS VENDOR_ERR OPCODE FLAGS BYTES)... */
static void drain(void)
{
	struct queue *queue = read_queue();
	struct ibv_wc wc;

	while (ibv_poll_cq(queue->end.cq, 1, &wc) == 1) {
		bool is_send = wc.wr_id == -1ULL;

		printf(" %d %u %u %u %u", is_send, wc.status, wc.vendor_err, wc.opcode, wc.wc_flags);
		print_bytes(slot(queue, wc.wr_id), is_send || wc.status ? 0 : wc.byte_len);
		if (!is_send)
			queue->last_receive = wc;
	}
}

/* QUEUE TYPE PRIORITY FLAGS COUNT SPECS -> FLOW */
static void steer(void)
{
	struct end *end = &read_queue()->end;
	struct {
		struct ibv_flow_attr attr;
		uint8_t specs[256];
	} rule = { .attr.port = end->attr.port_num };

	CHECK(flow_count < ARRAY_SIZE(flows));
	rule.attr.type = number();
	rule.attr.priority = number();
	rule.attr.flags = number();
	rule.attr.num_of_specs = number();
	rule.attr.size = sizeof(rule.attr) + read_bytes(rule.specs, sizeof(rule.specs));
	flows[flow_count] = CHECK(ibv_create_flow(end->qp, &rule.attr));
	printf("%zu", flow_count++);
}

/* FLOW */
static void unsteer(void)
{
	size_t index = number();

	CHECK(index < flow_count);
	CHECK_OK(ibv_destroy_flow(flows[index]));
}

/* TYPE PORT */
static void port_event(void)
{
	enum ibv_event_type type = number();

	expect_event(type, number());
}

/* QUEUE TYPE */
static void qp_event(void)
{
	struct ibv_qp *qp = read_queue()->end.qp;

	expect_event(number(), (uintptr_t)qp);
}

#define COMMAND(name) { #name, name }

static const struct {
	const char *name;
	void (*run)(void);
} commands[] = {
	COMMAND(gids), COMMAND(offloads), COMMAND(create), COMMAND(start), COMMAND(aim),
	COMMAND(turn), COMMAND(arm), COMMAND(port), COMMAND(receive), COMMAND(post_send),
	COMMAND(post_large), COMMAND(drain), COMMAND(steer), COMMAND(unsteer), COMMAND(port_event),
	COMMAND(qp_event), COMMAND(pkey), COMMAND(source),
};

int main(void)
{
	char *line = NULL;
	size_t room = 0;

	while (getline(&line, &room, stdin) > 0) {
		const char *name = CHECK(strtok(line, " \n"));
		size_t i = 0;

		while (strcmp(commands[i].name, name))
			if (++i == ARRAY_SIZE(commands))
				FAIL("there is no command \"%s\"", name);
		commands[i].run();
		puts("");
		fflush(stdout);
	}
	return 0;
}
