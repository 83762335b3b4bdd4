/* SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause */
/*
 * The libibverbs provider for vrdma: its objects, and what its files share.
 *
 * device.c            finding the device, contexts, queries
 * doorbell.c          the pages that hold doorbells
 * report.c, gid.c     telling the device of refusals, and of verbs that rules may fail
 * buffer.c            memory that the driver pins
 * pd.c                protection, parent, thread and XRC domains
 * mr.c, dm.c          regions and windows; device memory
 * cq.c, poll.c        completion queues; polling and arming them
 * qp.c, srq.c         queue pairs; shared receive queues
 * ah.c, flow.c        address handles; steering rules
 * rss.c               work queues and receive-side scaling
 * send.c, wr.c        ibv_post_send(); the ibv_wr_*() interface
 * recv.c              posting receives
 * sanitizer.c, place.c  what the sanitizer needs to know; places in the source
 *
 * The device enforces the rules of the verbs. The provider checks only what
 * must be refused at the time of posting, and what it needs to lay out rings.
 */
#ifndef VRDMA_H
#define VRDMA_H

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include <ccan/array_size.h>
#include <ccan/list.h>
#include <ccan/minmax.h>
#include <infiniband/driver.h>
#include <util/compiler.h>
#include <util/util.h>

#include "vrdma_uapi.h"

#include "compat.h"
#include "lock.h"
#include "ring.h"

/* A command or a response of the RDMA core, followed by the driver's part. */
#define VRDMA_MESSAGE(core_type, driver_type) \
	struct { struct core_type core; struct driver_type driver; }

/* What is wrong with a request. The functions that build one return it, or zero. */
#define VRDMA_BAD(field) VRDMA_REFUSED_FIELD_##field

/* What a parent domain's allocator gets as its resource_type. */
enum vrdma_resource {
	VRDMA_RESOURCE_DM,
	VRDMA_RESOURCE_QP,
	VRDMA_RESOURCE_CQ,
	VRDMA_RESOURCE_SRQ,
};

/* Zeroed, whole pages that the driver pins. */
struct vrdma_buffer {
	void *address;
	size_t length;
	/* The parent domain that the buffer keeps alive, or NULL. */
	struct vrdma_pd *domain;
	enum vrdma_resource resource;
	/* The memory came from the parent domain's allocator. */
	bool custom;
};

/* A buffer with one ring and a control block: a CQ's or an SRQ's. */
struct vrdma_queue {
	struct vrdma_ring ring;
	void *control;
	struct vrdma_buffer buffer;
};

struct vrdma_context {
	struct verbs_context verbs;
	/* Each is mapped when the first queue needs it, under the context's mutex. */
	void *doorbell_pages[sizeof(struct vrdma_doorbell_area) / VRDMA_PAGE_BYTES];
	/* The last value of the device's sleep word for which it was notified. */
	uint32_t notified;
	uint64_t capabilities;
	uint32_t profile;
	struct vrdma_limits limits;
	atomic_uint rss_tables;
	/* Used while a fault rule waits for queries of GIDs. */
	struct list_node watch_link;

	/* The first page of the doorbells, only under the sanitizer. The rest is for that too. */
	struct vrdma_doorbell_area *area;
	/* Held to give a notice, and to look up a place. */
	pthread_mutex_t sanitizer_lock;
	/* The program has posted since it last waited. */
	bool may_be_held;
	/* place.c's tree of return addresses. */
	void *frames;
};

struct vrdma_td {
	struct ibv_td ibv;
	atomic_uint users;
};

/* A protection domain, or a parent domain if attr.pd is set. */
struct vrdma_pd {
	struct ibv_pd ibv;
	struct ibv_parent_domain_init_attr attr;
	/* The users that the kernel doesn't know of. */
	atomic_uint users;
};

struct vrdma_ah {
	struct ibv_ah ibv;
	struct vrdma_address address;
};

/*
 * A poll looks at the ring before it takes the lock, so a ring that a resize
 * replaced stays readable until the CQ is destroyed.
 */
struct vrdma_cq_memory {
	struct vrdma_queue queue;
	struct vrdma_cq_memory *replaced;
};

/* A CQ's indices when it was armed. */
struct vrdma_arming {
	uint32_t producer;
	bool awaits_event;
};

struct vrdma_cq {
	struct verbs_cq verbs;
	struct vrdma_lock lock;
	struct vrdma_cq_memory *memory;
	/* The index of the next completion to take. */
	uint32_t consumer;
	/* The completion that the ibv_wc_read_*() calls describe. */
	const struct vrdma_completion *current;
	bool ignores_overrun;
	/* In such a queue, the completion that was last taken. */
	struct vrdma_completion copy;
	/* Taken after the other. A program may arm between ibv_start_poll() and ibv_end_poll(). */
	struct vrdma_lock arm_lock;
	/* The value last stored to the control block's arm word. */
	uint64_t arm;
	/* The program has read an event since then. */
	bool event_seen;
	/* Arming asks only about later completions. */
	bool arms_at_producer;
	/* The producer's index when it was last looked for. */
	uint32_t producer;
	struct vrdma_doorbell doorbell;

	/* For the sanitizer. The first is under arm_lock. */
	struct vrdma_arming arming;
	/* How many events the program has read. */
	atomic_uint events;
	bool has_missed;
};

/* A send or receive queue. */
struct vrdma_wq {
	struct vrdma_lock lock;
	struct vrdma_ring ring;
	/* The index of the next request. */
	uint32_t head;
	/* Slots before this index are free. Pollers store it without the lock. */
	uint32_t tail;
	uint32_t capacity;
	uint32_t max_sge;
	/* A bit for each enum vrdma_refused_field that the device has been told of. */
	atomic_uint reported;
};

struct vrdma_srq {
	struct verbs_srq verbs;
	struct vrdma_wq wq;
	struct vrdma_queue queue;
};

/* The requests between ibv_wr_start() and ibv_wr_complete(). */
struct vrdma_batch {
	/* A bit for each opcode that the QP was created for. */
	uint32_t opcodes;
	/* The index after the last request. */
	uint32_t head;
	/* The request being built, and the place for its data if it has any. */
	struct vrdma_send_entry *entry;
	void *data;
	/* Its field is zero until the batch fails. */
	struct vrdma_refusal refusal;
};

struct vrdma_rss_table {
	struct ibv_rwq_ind_table ibv;
	atomic_uint users;
	uint32_t size;
	/* The QP behind each slot's work queue. */
	struct ibv_qp *qps[];
};

struct vrdma_qp {
	struct verbs_qp verbs;
	/* Indexed by VRDMA_WC_QUEUE_SEND and VRDMA_WC_QUEUE_RECV. */
	struct vrdma_wq wq[2];
	const struct vrdma_qp_control *control;
	struct vrdma_doorbell doorbell;
	/* A bit for each opcode that the transport allows. */
	uint64_t opcodes;
	uint32_t max_inline_data;
	uint32_t max_tso_header;
	struct vrdma_batch batch;
	struct vrdma_buffer buffer;
	/* Set in a QP that spreads frames over this table's work queues. */
	struct vrdma_rss_table *rss_table;
	struct vrdma_flow_share rss_share;
	/* The kernel finds an RSS QP's rules on the table's QPs, so we count them. */
	atomic_uint flows;
	/* Set in a QP that stands behind a work queue. */
	struct ibv_wq *work_queue;
	/* For the sanitizer: sq_sig_all, and whether a send queue that can't drain was reported. */
	bool signals_all, is_stuck;
};

static inline struct vrdma_context *to_vctx(struct ibv_context *context)
{
	return container_of(context, struct vrdma_context, verbs.context);
}

static inline struct vrdma_pd *to_vpd(struct ibv_pd *pd)
{
	return container_of(pd, struct vrdma_pd, ibv);
}

static inline struct vrdma_ah *to_vah(struct ibv_ah *ah)
{
	return container_of(ah, struct vrdma_ah, ibv);
}

static inline struct vrdma_cq *to_vcq(struct ibv_cq *cq)
{
	return container_of(cq, struct vrdma_cq, verbs.cq);
}

static inline struct vrdma_srq *to_vsrq(struct ibv_srq *srq)
{
	return container_of(srq, struct vrdma_srq, verbs.srq);
}

static inline struct vrdma_qp *to_vqp(struct ibv_qp *qp)
{
	return container_of(qp, struct vrdma_qp, verbs.qp);
}

/* Ends a verb that returns an object: frees what there is of it and sets errno. */
static inline void *vrdma_fail(void *object, int error)
{
	free(object);
	errno = error;
	return NULL;
}

/* The program has promised that only one thread at a time uses the domain's queues. */
static inline bool vrdma_single_threaded(struct ibv_pd *pd)
{
	return pd && to_vpd(pd)->attr.td;
}

/* A bit for each opcode; none if a program can't send on this type of QP. */
static inline uint64_t vrdma_qp_opcodes(const struct vrdma_context *ctx, enum ibv_qp_type type)
{
	if (vrdma_qp_type_capability(type) & ~ctx->capabilities)
		return 0;
	return vrdma_allowed_opcodes(type, ctx->capabilities);
}

static inline bool vrdma_wq_full(const struct vrdma_wq *wq, uint32_t index)
{
	return index - vrdma_load(&wq->tail) >= wq->capacity;
}

static inline void vrdma_put_sges(struct vrdma_sge *target, const struct ibv_sge *source,
				  uint32_t count)
{
	for (uint32_t i = 0; i < count; i++) {
		target[i].address = source[i].addr;
		target[i].length = source[i].length;
		target[i].lkey = source[i].lkey;
	}
}

/* buffer.c */
int vrdma_buffer_alloc(struct vrdma_buffer *buffer, size_t length,
		       struct ibv_pd *pd, enum vrdma_resource resource);
void vrdma_buffer_discard(struct vrdma_buffer *buffer);
void vrdma_buffer_free(struct vrdma_buffer *buffer);
struct vrdma_user_buffer vrdma_buffer_describe(const struct vrdma_buffer *buffer);
struct vrdma_ring_layout vrdma_ring_layout(uint32_t capacity, size_t entry_size);
uint32_t vrdma_ring_place(struct vrdma_ring_layout *layout, uint32_t offset);
void vrdma_ring_init(struct vrdma_ring *ring, const struct vrdma_buffer *buffer,
		     const struct vrdma_ring_layout *layout);
int vrdma_queue_alloc(struct vrdma_queue *queue, struct vrdma_user_queue *description,
		      struct vrdma_ring_layout layout, struct ibv_pd *pd,
		      enum vrdma_resource resource);

/* doorbell.c */
int vrdma_doorbell_init(struct vrdma_doorbell *doorbell, struct ibv_context *context,
			uint32_t index);
struct vrdma_doorbell_area *vrdma_doorbell_area(struct vrdma_context *ctx);
void vrdma_doorbells_unmap(struct vrdma_context *ctx);

/* report.c */
int vrdma_report_call(struct ibv_context *context, enum vrdma_command verb);
int vrdma_check_size(struct ibv_context *context, enum vrdma_refused_verb verb,
		     enum vrdma_refused_field field, uint32_t size, uint32_t least, uint32_t limit);
int vrdma_refuse_send(struct vrdma_qp *qp, struct vrdma_refusal *refusal);
int vrdma_refuse_recv(struct vrdma_qp *qp, struct vrdma_refusal *refusal);
int vrdma_refuse_srq_recv(struct vrdma_srq *srq, struct vrdma_refusal *refusal);

/* sanitizer.c */
int vrdma_sanitizer_start(struct vrdma_context *ctx);
int vrdma_sanitized_wr_complete(struct ibv_qp_ex *qp);
int vrdma_sanitized_start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr);

/* place.c */
uint32_t vrdma_place(struct vrdma_context *ctx, void *return_address);
void vrdma_places_free(struct vrdma_context *ctx);

/* gid.c */
void vrdma_watch_gids(struct vrdma_context *ctx);
void vrdma_unwatch_gids(struct vrdma_context *ctx);

/* pd.c */
struct ibv_pd *vrdma_alloc_pd(struct ibv_context *context);
struct ibv_pd *vrdma_alloc_parent_domain(struct ibv_context *context,
					 struct ibv_parent_domain_init_attr *attr);
int vrdma_dealloc_pd(struct ibv_pd *ibpd);
struct ibv_pd *vrdma_import_pd(struct ibv_context *context, uint32_t handle);
void vrdma_unimport_pd(struct ibv_pd *ibpd);
struct ibv_td *vrdma_alloc_td(struct ibv_context *context, struct ibv_td_init_attr *attr);
int vrdma_dealloc_td(struct ibv_td *ibtd);
struct ibv_xrcd *vrdma_open_xrcd(struct ibv_context *context, struct ibv_xrcd_init_attr *attr);
int vrdma_close_xrcd(struct ibv_xrcd *ibxrcd);

/* mr.c */
struct ibv_mr *vrdma_reg_mr(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
			    int access);
struct ibv_mr *vrdma_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
				   uint64_t iova, int fd, int access);
int vrdma_rereg_mr(struct verbs_mr *mr, int flags, struct ibv_pd *pd, void *address,
		   size_t length, int access);
int vrdma_dereg_mr(struct verbs_mr *mr);
struct ibv_mr *vrdma_import_mr(struct ibv_pd *pd, uint32_t handle);
void vrdma_unimport_mr(struct ibv_mr *mr);
struct ibv_mw *vrdma_alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type);
int vrdma_dealloc_mw(struct ibv_mw *mw);

/* dm.c */
struct ibv_dm *vrdma_alloc_dm(struct ibv_context *context, struct ibv_alloc_dm_attr *attr);
int vrdma_free_dm(struct ibv_dm *ibdm);
struct ibv_mr *vrdma_reg_dm_mr(struct ibv_pd *pd, struct ibv_dm *ibdm, uint64_t offset,
			       size_t length, unsigned int access);

/* cq.c */
struct ibv_cq *vrdma_create_cq(struct ibv_context *context, int cqe,
			       struct ibv_comp_channel *channel, int comp_vector);
struct ibv_cq_ex *vrdma_create_cq_ex(struct ibv_context *context,
				     struct ibv_cq_init_attr_ex *attr);
int vrdma_resize_cq(struct ibv_cq *ibcq, int cqe);
int vrdma_destroy_cq(struct ibv_cq *ibcq);

/* poll.c */
int vrdma_poll_cq(struct ibv_cq *ibcq, int count, struct ibv_wc *wc);
int vrdma_start_poll(struct ibv_cq_ex *ibcq, struct ibv_poll_cq_attr *attr);
uint32_t vrdma_cq_find_producer(struct vrdma_cq *cq);
int vrdma_req_notify_cq(struct ibv_cq *ibcq, int solicited_only);
void vrdma_cq_event(struct ibv_cq *ibcq);
void vrdma_cq_purge(struct ibv_cq *ibcq, const void *owner);
void vrdma_cq_set_poll_ops(struct ibv_cq_ex *cq);

/* qp.c */
struct ibv_qp *vrdma_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr);
struct ibv_qp *vrdma_create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr);
struct ibv_qp *vrdma_open_qp(struct ibv_context *context, struct ibv_qp_open_attr *attr);
int vrdma_query_qp(struct ibv_qp *ibqp, struct ibv_qp_attr *attr, int mask,
		   struct ibv_qp_init_attr *init_attr);
int vrdma_modify_qp(struct ibv_qp *ibqp, struct ibv_qp_attr *attr, int mask);
int vrdma_destroy_qp(struct ibv_qp *ibqp);

/* srq.c */
struct ibv_srq *vrdma_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr);
struct ibv_srq *vrdma_create_srq_ex(struct ibv_context *context,
				    struct ibv_srq_init_attr_ex *attr);
int vrdma_modify_srq(struct ibv_srq *ibsrq, struct ibv_srq_attr *attr, int mask);
int vrdma_query_srq(struct ibv_srq *ibsrq, struct ibv_srq_attr *attr);
int vrdma_get_srq_num(struct ibv_srq *ibsrq, uint32_t *number);
int vrdma_destroy_srq(struct ibv_srq *ibsrq);

/* ah.c */
struct ibv_ah *vrdma_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr);
int vrdma_destroy_ah(struct ibv_ah *ibah);
int vrdma_resolve_address(struct ibv_context *context, struct ibv_ah_attr *attr,
			  struct vrdma_address *address);

/* flow.c */
struct ibv_flow *vrdma_create_flow(struct ibv_qp *qp, struct ibv_flow_attr *attr);
int vrdma_destroy_flow(struct ibv_flow *flow);

/* rss.c */
void vrdma_query_rss(const struct vrdma_context *ctx, struct ibv_device_attr_ex *attr);
struct ibv_wq *vrdma_create_wq(struct ibv_context *context, struct ibv_wq_init_attr *attr);
int vrdma_modify_wq(struct ibv_wq *ibwq, struct ibv_wq_attr *attr);
int vrdma_destroy_wq(struct ibv_wq *ibwq);
void vrdma_async_event(struct ibv_context *context, struct ibv_async_event *event);
struct ibv_rwq_ind_table *vrdma_create_rss_table(struct ibv_context *context,
						 struct ibv_rwq_ind_table_init_attr *attr);
int vrdma_destroy_rss_table(struct ibv_rwq_ind_table *ibtable);
struct ibv_qp *vrdma_create_rss_qp(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr);

/* send.c */
int vrdma_post_send(struct ibv_qp *ibqp, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr);
int vrdma_bind_mw(struct ibv_qp *ibqp, struct ibv_mw *mw, struct ibv_mw_bind *bind);

/* wr.c */
int vrdma_wr_complete(struct ibv_qp_ex *ibqp);
int vrdma_qp_set_wr_ops(struct vrdma_qp *qp, const struct vrdma_context *ctx,
			uint64_t send_ops_flags);

/* recv.c */
int vrdma_post_recv(struct ibv_qp *ibqp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr);
int vrdma_post_srq_recv(struct ibv_srq *ibsrq, struct ibv_recv_wr *wr,
			struct ibv_recv_wr **bad_wr);

/* Tells the device to look at the QP. The system call is only for a device that sleeps. */
static inline void vrdma_qp_notify(struct vrdma_qp *qp)
{
	uint32_t sleep = vrdma_doorbell_ring(&qp->doorbell);
	struct ibv_send_wr *bad_wr;

	if (unlikely(sleep) && !ibv_cmd_post_send(&qp->verbs.qp, NULL, &bad_wr))
		vrdma_doorbell_notified(&qp->doorbell, sleep);
}

#endif /* VRDMA_H */
