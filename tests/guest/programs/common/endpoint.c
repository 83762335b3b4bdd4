// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
#include <fcntl.h>
#include <linux/udmabuf.h>
#include <netinet/in.h>
#include <poll.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "endpoint.h"

/* Only ends a test that hangs. */
#define PATIENCE_SECONDS	60
/* How long a test watches for what must not happen. */
#define QUIET_MILLISECONDS	50

#define FIRST_PSN		0xfffff0

struct adapter *adapter(void)
{
	static struct adapter opened;
	struct ibv_device **device;

	if (opened.context)
		return &opened;
	device = CHECK(ibv_get_device_list(NULL));
	while (strcmp(ibv_get_device_name(CHECK(*device)), CHECK(getenv("VRDMA_DEVICE"))))
		device++;
	opened.context = CHECK(ibv_open_device(*device));
	opened.pd = CHECK(ibv_alloc_pd(opened.context));
	CHECK_OK(ibv_query_device_ex(opened.context, NULL, &opened.attr));
	return &opened;
}

struct ibv_gid_entry adapter_gid(uint8_t port)
{
	struct ibv_gid_entry entry;

	if (!ibv_query_gid_ex(adapter()->context, port, 0, &entry, 0) &&
	    entry.gid_type == IBV_GID_TYPE_IB)
		return entry;
	for (uint32_t type = IBV_GID_TYPE_ROCE_V2; type >= IBV_GID_TYPE_ROCE_V1; type--)
		for (int index = 0; index < 256; index++)
			if (!ibv_query_gid_ex(adapter()->context, port, index, &entry, 0) &&
			    entry.gid_type == type && IN6_IS_ADDR_V4MAPPED(&entry.gid))
				return entry;
	FAIL("port %u has no IPv4 GID", port);
}

struct ibv_ah_attr adapter_path(uint8_t port, union ibv_gid destination)
{
	return (struct ibv_ah_attr){
		.grh = {
			.dgid = destination,
			.sgid_index = adapter_gid(port).gid_index,
			.hop_limit = 64,
		},
		.is_global = 1,
		.port_num = port,
	};
}

struct end end_create(struct end_options options)
{
	struct ibv_context *context = adapter()->context;
	uint32_t depth = options.depth ?: 16, sges = options.sges ?: 1;
	struct end end = {
		.cq = options.cq ?: CHECK(ibv_create_cq(context, 2 * depth, NULL, NULL, 0)),
		.buffer = memset(CHECK(aligned_alloc(4096, END_BUFFER_BYTES)), 0, END_BUFFER_BYTES),
		.attr = {
			.port_num = options.port ?: 1,
			.qp_access_flags = END_REMOTE_ACCESS,
			.qkey = END_QKEY,
			.path_mtu = IBV_MTU_1024,
			.rq_psn = FIRST_PSN,
			.sq_psn = FIRST_PSN,
			.max_rd_atomic = 4,
			.max_dest_rd_atomic = 4,
			.min_rnr_timer = 12,
			.timeout = 14,
			.retry_cnt = 7,
			.rnr_retry = 7,
		},
	};
	struct ibv_qp_init_attr_ex init = {
		.send_cq = end.cq,
		.recv_cq = end.cq,
		.srq = options.srq,
		.cap = { depth, depth, sges, sges, options.inline_bytes },
		.qp_type = options.type ?: IBV_QPT_RC,
		.comp_mask = (options.xrcd ? IBV_QP_INIT_ATTR_XRCD : IBV_QP_INIT_ATTR_PD) |
			     (options.create_flags ? IBV_QP_INIT_ATTR_CREATE_FLAGS : 0) |
			     (options.tso_header ? IBV_QP_INIT_ATTR_MAX_TSO_HEADER : 0) |
			     (options.send_ops ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0),
		.pd = options.pd ?: adapter()->pd,
		.xrcd = options.xrcd,
		.create_flags = options.create_flags,
		.max_tso_header = options.tso_header,
		.send_ops_flags = options.send_ops,
	};
	struct ibv_port_attr port;

	end.qp = CHECK(ibv_create_qp_ex(context, &init));
	end.mr = CHECK(ibv_reg_mr(init.pd, end.buffer, END_BUFFER_BYTES, END_ACCESS));
	CHECK_OK(ibv_query_port(context, end.attr.port_num, &port));
	end.address = (struct end_address){ adapter_gid(end.attr.port_num).gid, end.qp->qp_num, port.lid };
	return end;
}

static int required_attributes(enum ibv_qp_type type, enum ibv_qp_state state)
{
	const int path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
	const int responder = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	const int requester = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
			      IBV_QP_MAX_QP_RD_ATOMIC;

	if (type == IBV_QPT_RAW_PACKET)
		return state == IBV_QPS_INIT ? IBV_QP_PORT : 0;
	switch (state) {
	case IBV_QPS_INIT:
		return IBV_QP_PKEY_INDEX | IBV_QP_PORT |
		       (type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
	case IBV_QPS_RTR:
		if (type == IBV_QPT_UD)
			return 0;
		return path | (type == IBV_QPT_RC || type == IBV_QPT_XRC_RECV ? responder : 0);
	case IBV_QPS_RTS:
		if (type == IBV_QPT_XRC_RECV)
			return IBV_QP_SQ_PSN | IBV_QP_TIMEOUT;
		return IBV_QP_SQ_PSN | (type == IBV_QPT_RC || type == IBV_QPT_XRC_SEND ? requester : 0);
	default:
		return 0;
	}
}

int end_step(struct end *end, enum ibv_qp_state state)
{
	bool resuming = state == IBV_QPS_RTS && end->qp->state >= IBV_QPS_RTS;

	end->attr.qp_state = state;
	return ibv_modify_qp(end->qp, &end->attr,
			     IBV_QP_STATE | (resuming ? 0 : required_attributes(end->qp->qp_type, state)));
}

void end_aim(struct end *end, struct end_address peer)
{
	end->attr.ah_attr = adapter_path(end->attr.port_num, peer.gid);
	end->attr.ah_attr.dlid = peer.lid;
	end->attr.dest_qp_num = peer.qp_num;
}

void end_connect(struct end *end, struct end_address peer)
{
	end_aim(end, peer);
	CHECK_OK(end_step(end, IBV_QPS_INIT));
	CHECK_OK(end_step(end, IBV_QPS_RTR));
	CHECK_OK(end_step(end, IBV_QPS_RTS));
}

void end_join(struct end *a, struct end *b)
{
	end_connect(a, b->address);
	end_connect(b, a->address);
}

void end_pair(struct end *a, struct end *b, struct end_options options)
{
	*a = end_create(options);
	*b = end_create(options);
	end_join(a, b);
}

enum ibv_qp_state end_state(struct end *end)
{
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	CHECK_OK(ibv_query_qp(end->qp, &attr, IBV_QP_STATE, &init));
	return attr.qp_state;
}

struct ibv_sge end_sge(const struct end *end, size_t offset, uint32_t length)
{
	return (struct ibv_sge){ (uintptr_t)end->buffer + offset, length, end->mr->lkey };
}

struct ibv_send_wr end_request(const struct end *from, const struct end *to,
			       enum ibv_wr_opcode opcode, struct ibv_sge *sge)
{
	struct ibv_send_wr wr = {
		.sg_list = sge,
		.num_sge = !!sge,
		.opcode = opcode,
		.send_flags = IBV_SEND_SIGNALED,
	};

	if (from->qp->qp_type == IBV_QPT_UD) {
		struct ibv_ah_attr path = adapter_path(from->attr.port_num, to->address.gid);

		wr.wr.ud.ah = CHECK(ibv_create_ah(from->qp->pd, &path));
		wr.wr.ud.remote_qpn = to->address.qp_num;
		wr.wr.ud.remote_qkey = END_QKEY;
	} else if (opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		wr.wr.atomic.remote_addr = (uintptr_t)to->buffer;
		wr.wr.atomic.rkey = to->mr->rkey;
	} else {
		wr.wr.rdma.remote_addr = (uintptr_t)to->buffer;
		wr.wr.rdma.rkey = to->mr->rkey;
	}
	return wr;
}

int end_try_post(struct end *end, struct ibv_send_wr wr)
{
	struct ibv_send_wr *bad_wr = NULL;
	int error = ibv_post_send(end->qp, &wr, &bad_wr);

	CHECK(!error || bad_wr == &wr);
	return error;
}

struct ibv_wc end_run(struct end *end, struct ibv_send_wr wr, enum ibv_wc_status status)
{
	static uint64_t last_id = 1ULL << 63;
	struct ibv_wc wc;

	wr.wr_id = ++last_id;
	CHECK_OK(end_try_post(end, wr));
	wc = expect_completion(end->cq, status);
	CHECK_EQ(wc.wr_id, wr.wr_id);
	CHECK_EQ(wc.qp_num, end->qp->qp_num);
	return wc;
}

struct ibv_wc end_transfer(struct end *from, struct end *to, enum ibv_wr_opcode opcode,
			   uint32_t length, enum ibv_wc_status status)
{
	struct ibv_sge sge = end_sge(from, 0, length);

	return end_run(from, end_request(from, to, opcode, &sge), status);
}

int end_try_receive(struct end *end, uint64_t wr_id, uint32_t length)
{
	struct ibv_sge sge = end_sge(end, 0, length);
	struct ibv_recv_wr *bad_wr = NULL, wr = { .wr_id = wr_id, .sg_list = &sge, .num_sge = 1 };
	int error = end->qp->srq ? ibv_post_srq_recv(end->qp->srq, &wr, &bad_wr) :
				   ibv_post_recv(end->qp, &wr, &bad_wr);

	CHECK(!error || bad_wr == &wr);
	return error;
}

void end_receive(struct end *end, uint64_t wr_id, uint32_t length)
{
	CHECK_OK(end_try_receive(end, wr_id, length));
}

void end_check_traffic(struct end *from, struct end *to)
{
	size_t header = to->qp->qp_type == IBV_QPT_UD ? END_GRH_BYTES : 0, length = 333;
	static unsigned int seed;
	struct ibv_wc wc;

	pattern_fill(from->buffer, length, ++seed);
	end_receive(to, seed, END_BUFFER_BYTES);
	end_transfer(from, to, IBV_WR_SEND, length, IBV_WC_SUCCESS);
	wc = expect_completion(to->cq, IBV_WC_SUCCESS);
	CHECK_EQ(wc.wr_id, seed);
	CHECK_EQ(wc.byte_len, header + length);
	CHECK_OK(memcmp(to->buffer + header, from->buffer, length));
}

struct ibv_wc expect_completion(struct ibv_cq *cq, enum ibv_wc_status status)
{
	double deadline = 0;
	struct ibv_wc wc;
	int count;

	while (!(count = ibv_poll_cq(cq, 1, &wc))) {
		deadline = deadline ?: check_clock() + PATIENCE_SECONDS;
		if (check_clock() > deadline)
			FAIL("no completion came; expected \"%s\"", ibv_wc_status_str(status));
		sched_yield();
	}
	CHECK_EQ(count, 1);
	if (wc.status != status)
		FAIL("request %#lx ended with \"%s\" (vendor_err %u), not \"%s\"", wc.wr_id,
		     ibv_wc_status_str(wc.status), wc.vendor_err, ibv_wc_status_str(status));
	return wc;
}

void expect_no_completion(struct ibv_cq *cq)
{
	struct ibv_wc wc;

	poll(NULL, 0, QUIET_MILLISECONDS);
	CHECK_EQ(ibv_poll_cq(cq, 1, &wc), 0);
}

bool fd_readable(int fd, int milliseconds)
{
	return poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, milliseconds) == 1;
}

static uintptr_t element_of(const struct ibv_async_event *event)
{
	bool port = event->event_type == IBV_EVENT_PORT_ACTIVE ||
		    event->event_type == IBV_EVENT_PORT_ERR ||
		    event->event_type == IBV_EVENT_LID_CHANGE ||
		    event->event_type == IBV_EVENT_CLIENT_REREGISTER ||
		    event->event_type == IBV_EVENT_GID_CHANGE;

	return port ? (uintptr_t)event->element.port_num : (uintptr_t)event->element.qp;
}

void expect_event(enum ibv_event_type type, uintptr_t element)
{
	struct ibv_context *context = adapter()->context;
	static struct ibv_async_event seen[256];
	static size_t count;

	for (size_t i = 0; ; i++) {
		if (i == count) {
			if (!fd_readable(context->async_fd, PATIENCE_SECONDS * 1000))
				FAIL("no event \"%s\" came", ibv_event_type_str(type));
			CHECK(++count <= ARRAY_SIZE(seen));
			CHECK_OK(ibv_get_async_event(context, &seen[i]));
			ibv_ack_async_event(&seen[i]);
		}
		if (seen[i].event_type == type && element_of(&seen[i]) == element) {
			seen[i] = seen[--count];
			return;
		}
	}
}

void pattern_fill(void *buffer, size_t length, unsigned int seed)
{
	uint8_t *bytes = buffer;

	for (size_t i = 0; i < length; i++)
		bytes[i] = 1 + (i * 7 + seed) % 251;
}

bool all_bytes_are(const void *buffer, size_t length, uint8_t value)
{
	const uint8_t *bytes = buffer;

	for (size_t i = 0; i < length; i++)
		if (bytes[i] != value)
			return false;
	return true;
}

int dmabuf_create(size_t length, uint8_t **memory)
{
	struct udmabuf_create request = {
		.memfd = memfd_create("dma-buf", MFD_ALLOW_SEALING),
		.size = length,
	};
	int fd;

	CHECK_OK(ftruncate(request.memfd, length));
	CHECK_OK(fcntl(request.memfd, F_ADD_SEALS, F_SEAL_SHRINK));
	*memory = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, request.memfd, 0);
	fd = ioctl(open("/dev/udmabuf", O_RDWR), UDMABUF_CREATE, &request);
	CHECK(fd >= 0 && *memory != MAP_FAILED);
	return fd;
}
