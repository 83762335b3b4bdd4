/* SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause */
/*
 * What the provider and the driver add to the user verbs commands.
 *
 * The provider allocates each buffer zeroed and page-aligned, and lays it
 * out. The driver pins it and passes the layout on; the device checks it.
 * Reserved fields must be zero.
 *
 * A structure grows only at its end, and zero in a new field means what its
 * absence meant. So either side may be the newer: the driver takes what is
 * missing of a request as zero, and cuts or pads a response to the room given.
 */
#ifndef VRDMA_UAPI_H
#define VRDMA_UAPI_H

#include "vrdma_profile.h"

/* That of Soft-RoCE, whose provider can open the device too. */
#define VRDMA_UVERBS_ABI_VERSION 2
/* What libibverbs matches. Linux assigns none, and ioctls bear RDMA_DRIVER_RXE. */
#define VRDMA_DRIVER_ID 0x76726d61

/* Whole pages of the calling process. */
struct vrdma_user_buffer {
	__aligned_u64 address;
	__aligned_u64 length;
};

/* The memory of a completion queue or a shared receive queue. */
struct vrdma_user_queue {
	struct vrdma_user_buffer buffer;
	struct vrdma_ring_layout ring;
	__u32 control_offset;
};

/* Without it, the context is one of Soft-RoCE's provider. */
struct vrdma_alloc_context_req {
	/* VRDMA_MAGIC. */
	__u32 magic;
	__u32 reserved;
};

/*
 * Also the response to a query of the context. The context's doorbell area is
 * the driver's memory, at offset 0 for mmap(), so that processes which import
 * the context can share it. A doorbell's page exists once its queue does.
 */
struct vrdma_alloc_context_resp {
	__aligned_u64 capabilities;
	__u32 profile;
	/* VRDMA_CONTEXT_REPORTS_GIDS and VRDMA_CONTEXT_SANITIZED. */
	__u32 flags;
	/* Last, so that it can grow. */
	struct vrdma_limits limits;
};

/* The driver's own methods of UVERBS_OBJECT_DEVICE. */
enum vrdma_methods {
	/* Takes a VRDMA_COMMAND_CALL_QUERY_* as a __u32, and gives an error number or zero. */
	VRDMA_METHOD_REPORT_CALL = 1 << 12,
	/* Takes a struct vrdma_refusal. */
	VRDMA_METHOD_REPORT_REFUSAL,
	/* The rest is for the sanitizer. This one takes nothing. */
	VRDMA_METHOD_SYNC,
	/* Takes a struct vrdma_place, and gives its number as a __u32. */
	VRDMA_METHOD_REPORT_PLACE,
	/* Takes a struct vrdma_reported_misuse. */
	VRDMA_METHOD_REPORT_MISUSE,
};

enum vrdma_method_attributes {
	VRDMA_ATTR_REPORT = 1 << 12,
	VRDMA_ATTR_REPORT_ERROR,
	VRDMA_ATTR_REPORT_PLACE,
};

/* Filled only if the caller leaves room for it, since it costs a command. */
struct vrdma_query_device_resp {
	__aligned_u64 clock;
};

/* The capacity is the command's cqe. */
struct vrdma_create_cq_req {
	struct vrdma_user_queue queue;
};

struct vrdma_create_cq_resp {
	__u32 doorbell;
	__u32 reserved;
};

/* For resize_cq, and for modify_srq with a new max_wr. */
struct vrdma_resize_req {
	struct vrdma_user_queue queue;
};

/* The capacity is the command's max_wr. */
struct vrdma_create_srq_req {
	struct vrdma_user_queue queue;
	__aligned_u64 cookie;
};

struct vrdma_create_srq_resp {
	__u32 number;
	__u32 reserved;
};

/* All zero for the receiving end of an XRC connection. */
struct vrdma_create_qp_req {
	struct vrdma_user_buffer buffer;
	__aligned_u64 cookie;
	struct vrdma_ring_layout send_ring;
	struct vrdma_ring_layout recv_ring;
	__u32 control_offset;
	__u16 max_tso_header;
	__u16 reserved;
};

struct vrdma_create_qp_resp {
	__u32 doorbell;
	__u32 reserved;
};

/*
 * Optional. The RDMA core refuses an alternate path on RoCE, so the provider
 * resolves it as an address handle and passes it here, past the core.
 */
struct vrdma_modify_qp_req {
	struct vrdma_address alt_address;
	__u8 has_alt_path;
	__u8 alt_timeout;
	__u16 alt_pkey_index;
	__u8 reserved[4];
};

struct vrdma_create_ah_resp {
	struct vrdma_address address;
};

/* Optional. The provider builds receive-side scaling from raw packet QPs and these. */
struct vrdma_create_flow_req {
	struct vrdma_flow_share share;
};

/* Device memory is a buffer of the provider's, which the driver pins. */
struct vrdma_alloc_dm_req {
	struct vrdma_user_buffer buffer;
};

#endif /* VRDMA_UAPI_H */
