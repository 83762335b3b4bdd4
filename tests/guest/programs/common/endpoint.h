/* SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause */
/* A QP with its CQ and a registered buffer, and the few steps that most tests take with one. */
#ifndef ENDPOINT_H
#define ENDPOINT_H

#include <infiniband/verbs.h>

#include "check.h"

#define END_BUFFER_BYTES	16384
#define END_QKEY		0x1234
#define END_GRH_BYTES		40
#define END_REMOTE_ACCESS \
	(IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)
#define END_ACCESS		(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND | END_REMOTE_ACCESS)

/* What a case expects in the profile that VRDMA_PROFILE names. */
#define BY_PROFILE(connectx, strict) \
	(strcmp(CHECK(getenv("VRDMA_PROFILE")), "strict") ? (connectx) : (strict))

struct adapter {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_device_attr_ex attr;
};

/* What is left zero gets a default: an RC QP on port 1, 16 deep, with a CQ of its own. */
struct end_options {
	enum ibv_qp_type type;
	uint8_t port;
	uint32_t depth;
	uint32_t sges;
	uint32_t inline_bytes;
	uint16_t tso_header;
	uint32_t create_flags;
	uint64_t send_ops;
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_srq *srq;
	struct ibv_xrcd *xrcd;
};

struct end_address {
	union ibv_gid gid;
	uint32_t qp_num;
	uint16_t lid;
};

struct end {
	struct ibv_qp *qp;
	struct ibv_cq *cq;
	struct ibv_mr *mr;
	uint8_t *buffer;
	struct end_address address;
	/* What end_connect() uses. A test may change it first. */
	struct ibv_qp_attr attr;
};

/* The device that VRDMA_DEVICE names, opened on first use. */
struct adapter *adapter(void);

/* A port's GID for its IPv4 address, RoCE v2 if it offers that, and a path from there. */
struct ibv_gid_entry adapter_gid(uint8_t port);
struct ibv_ah_attr adapter_path(uint8_t port, union ibv_gid destination);

/* The end is in the RESET state. */
struct end end_create(struct end_options options);
/* Moves the QP to a state with the attributes that the specification requires for that step. */
int end_step(struct end *end, enum ibv_qp_state state);
void end_aim(struct end *end, struct end_address peer);
/* From RESET to RTS. */
void end_connect(struct end *end, struct end_address peer);
void end_join(struct end *a, struct end *b);
void end_pair(struct end *a, struct end *b, struct end_options options);
enum ibv_qp_state end_state(struct end *end);

struct ibv_sge end_sge(const struct end *end, size_t offset, uint32_t length);
/* A signaled request for the start of the peer's buffer, or for its QP. */
struct ibv_send_wr end_request(const struct end *from, const struct end *to,
			       enum ibv_wr_opcode opcode, struct ibv_sge *sge);
int end_try_post(struct end *end, struct ibv_send_wr wr);
/* Posts the request and checks its completion's status. */
struct ibv_wc end_run(struct end *end, struct ibv_send_wr wr, enum ibv_wc_status status);
/* The same for a request on the start of both buffers. */
struct ibv_wc end_transfer(struct end *from, struct end *to, enum ibv_wr_opcode opcode,
			   uint32_t length, enum ibv_wc_status status);
/* Posts a receive for the start of the buffer, to the SRQ if there is one. */
int end_try_receive(struct end *end, uint64_t wr_id, uint32_t length);
void end_receive(struct end *end, uint64_t wr_id, uint32_t length);
/* Sends a message and checks that it arrives. */
void end_check_traffic(struct end *from, struct end *to);

struct ibv_wc expect_completion(struct ibv_cq *cq, enum ibv_wc_status status);
void expect_no_completion(struct ibv_cq *cq);
/* Waits for an event of that type, whatever came before it. element is its object or port. */
void expect_event(enum ibv_event_type type, uintptr_t element);
bool fd_readable(int fd, int milliseconds);

/* A dma-buf of udmabuf, whose zeroed memory is mapped too. */
int dmabuf_create(size_t length, uint8_t **memory);

void pattern_fill(void *buffer, size_t length, unsigned int seed);
bool all_bytes_are(const void *buffer, size_t length, uint8_t value);

#endif /* ENDPOINT_H */
