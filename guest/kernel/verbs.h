/* SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause */
/* The RDMA objects, and the operations that the RDMA core calls on them. */
#ifndef VRDMA_VERBS_H
#define VRDMA_VERBS_H

#include "vrdma.h"

struct vrdma_ucontext {
	struct ib_ucontext ibucontext;
	struct vrdma_context ctx;
};

struct vrdma_pd {
	struct ib_pd ibpd;
	struct vrdma_id id;
};

struct vrdma_xrcd {
	struct ib_xrcd ibxrcd;
	struct vrdma_id id;
};

struct vrdma_ah {
	struct ib_ah ibah;
	struct vrdma_address address;
	/* It is a program's, and counts against max_ah. */
	bool counted;
};

struct vrdma_mr {
	struct ib_mr ibmr;
	struct vrdma_id id;

	/* A program's region: pinned, or paged on demand. */
	struct ib_umem *umem;
	struct vrdma_odp *odp;
	struct vrdma_stale_watch *watch;
	int access;

	/* A region for fast registration, as last mapped. */
	struct vrdma_extent *extents;
	u32 extent_count;
	u32 pages;
	u32 max_pages;
};

struct vrdma_mw {
	struct ib_mw ibmw;
	struct vrdma_id id;
};

struct vrdma_cq {
	struct ib_cq ibcq;
	struct vrdma_id id;
	struct vrdma_listener listener;
	struct vrdma_buffer buffer;
	/* Keeps the buffer in place. */
	struct mutex resize_lock;
	bool kernel;

	/* The rest is for kernel queues, and what arming needs for rxe.c too. */
	u32 doorbell;
	/* Where the completion handler runs. */
	int cpu;
	struct work_struct handler_work;
	/* Keeps the handler from running twice at once. */
	spinlock_t handler_lock;

	/* Guards all below, and the tails of the work queues. */
	spinlock_t lock;
	struct vrdma_ring ring;
	struct vrdma_cq_control *control;
	u32 consumer;
	u32 arm_sequence;
	/* The first completion that may cause the event. */
	u32 arm_index;
	/* The VRDMA_ARM_* kind that hasn't fired yet, or zero. */
	u64 armed;
	bool resizing;
	bool polled_in_resize;
	/* Those that complete here, to be flushed if the device fails. */
	struct list_head work_queues;
};

/* The send or receive queue of a kernel QP, or a kernel SRQ. */
struct vrdma_work_queue {
	/* Held to post. */
	spinlock_t lock;
	struct vrdma_ring ring;
	u32 max_sge;
	/* The next index to post. */
	u32 head;
	/* The QP is in the RESET state, where posting is refused. */
	bool in_reset;
	/* For the sanitizer: requests before this index need their DMA mappings no more. */
	u32 may_unmap;

	/* A QP's only: the oldest slot in use, and where requests complete. */
	u32 tail;
	struct vrdma_qp *qp;
	struct vrdma_cq *cq;
	struct list_head cq_link;
};

struct vrdma_srq {
	struct ib_srq ibsrq;
	struct vrdma_id id;
	struct vrdma_listener listener;
	struct vrdma_buffer buffer;
	/* Keeps the buffer in place. */
	struct mutex resize_lock;
	struct vrdma_work_queue queue;
};

struct vrdma_qp {
	struct ib_qp ibqp;
	struct vrdma_id id;
	struct vrdma_listener listener;
	struct vrdma_buffer buffer;
	struct ib_qp_cap cap;
	enum ib_sig_type sig_type;
	u32 create_flags;
	u32 doorbell;
	struct work_struct fault_work;

	/* For Soft-RoCE's provider only. */
	struct {
		struct vrdma_rxe_header *send;
		/* None with an SRQ. */
		struct vrdma_rxe_header *recv;
		/* As the program last set it. */
		enum ib_qp_state state;
	} rxe;

	/* For kernel QPs only. */
	/* A bit for each opcode that the transport allows. */
	u64 opcodes;
	u16 max_tso_header;
	/* As its user last set it, it is in RTR or beyond, and not in error. */
	bool is_connected;
	struct vrdma_work_queue send;
	struct vrdma_work_queue recv;
};

#define to_vucontext(ib) container_of(ib, struct vrdma_ucontext, ibucontext)
#define to_vpd(ib) container_of(ib, struct vrdma_pd, ibpd)
#define to_vxrcd(ib) container_of(ib, struct vrdma_xrcd, ibxrcd)
#define to_vah(ib) container_of(ib, struct vrdma_ah, ibah)
#define to_vmr(ib) container_of(ib, struct vrdma_mr, ibmr)
#define to_vmw(ib) container_of(ib, struct vrdma_mw, ibmw)
#define to_vcq(ib) container_of(ib, struct vrdma_cq, ibcq)
#define to_vsrq(ib) container_of(ib, struct vrdma_srq, ibsrq)
#define to_vqp(ib) container_of(ib, struct vrdma_qp, ibqp)

/* Whether the driver, and not a program, fills the QP's rings. */
static inline bool vrdma_qp_is_kernel(const struct vrdma_qp *qp)
{
	return qp->buffer.memory && !qp->buffer.mapping;
}

/* On an InfiniBand port. */
static inline struct vrdma_infiniband_path *vrdma_path(const struct vrdma_address *address)
{
	return (void *)address->dmac;
}

static inline bool vrdma_qp_is_datagram(const struct vrdma_qp *qp)
{
	return VRDMA_DATAGRAM_QP_TYPES & BIT(qp->ibqp.qp_type);
}

/* The device numbers the rights as the verbs do. Hints and the way of paging are dropped. */
static inline u32 vrdma_access(int access)
{
	return access & ~(IB_ACCESS_OPTIONAL | IB_ACCESS_HUGETLB | IB_ACCESS_ON_DEMAND);
}

/* context.c */
int vrdma_udata_read(struct ib_udata *udata, void *request, size_t size);
int vrdma_udata_check_empty(struct ib_udata *udata);
int vrdma_udata_write(struct ib_udata *udata, void *response, size_t size);
struct vrdma_context *vrdma_context_of(struct ib_device *ibdev,
				       struct ib_udata *udata);
int vrdma_destroy_for(struct ib_udata *udata, const struct vrdma_id *id,
		      enum vrdma_command command);
int vrdma_alloc_ucontext(struct ib_ucontext *ibucontext, struct ib_udata *udata);
int vrdma_mmap(struct ib_ucontext *ibucontext, struct vm_area_struct *vma);
int vrdma_query_ucontext(struct ib_ucontext *ibucontext,
			 struct uverbs_attr_bundle *attrs);
void vrdma_dealloc_ucontext(struct ib_ucontext *ibucontext);
void vrdma_disassociate_ucontext(struct ib_ucontext *ibucontext);
int vrdma_alloc_pd(struct ib_pd *ibpd, struct ib_udata *udata);
int vrdma_dealloc_pd(struct ib_pd *ibpd, struct ib_udata *udata);
int vrdma_alloc_xrcd(struct ib_xrcd *ibxrcd, struct ib_udata *udata);
int vrdma_dealloc_xrcd(struct ib_xrcd *ibxrcd, struct ib_udata *udata);

/* port.c */
int vrdma_query_port(struct ib_device *ibdev, u32 number,
		     struct ib_port_attr *attr);
int vrdma_port_immutable(struct ib_device *ibdev, u32 number,
			 struct ib_port_immutable *immutable);
enum rdma_link_layer vrdma_link_layer(struct ib_device *ibdev, u32 number);
int vrdma_query_pkey(struct ib_device *ibdev, u32 number, u16 index, u16 *pkey);
int vrdma_add_gid(const struct ib_gid_attr *attr, void **context);
int vrdma_del_gid(const struct ib_gid_attr *attr, void **context);
struct rdma_hw_stats *vrdma_alloc_port_stats(struct ib_device *ibdev, u32 number);
int vrdma_get_stats(struct ib_device *ibdev, struct rdma_hw_stats *stats,
		    u32 number, int index);

/* sysfs.c */
extern const struct attribute_group vrdma_device_group;

/* infiniband.c */
void vrdma_infiniband_sync(struct vrdma_port *port);
int vrdma_infiniband_query(struct vrdma_port *port, struct ib_port_attr *attr);
int vrdma_infiniband_pkey(struct vrdma_port *port, u16 index, u16 *pkey);
int vrdma_query_gid(struct ib_device *ibdev, u32 number, int index, union ib_gid *gid);
int vrdma_modify_port(struct ib_device *ibdev, u32 number, int mask,
		      struct ib_port_modify *modify);

/* mad.c */
int vrdma_process_mad(struct ib_device *ibdev, int flags, u32 number,
		      const struct ib_wc *wc, const struct ib_grh *grh,
		      const struct ib_mad *in, struct ib_mad *out,
		      size_t *out_size, u16 *out_pkey_index);

/* ah.c */
void vrdma_address_from_attr(struct vrdma_address *address,
			     const struct rdma_ah_attr *attr);
void vrdma_address_to_attr(struct ib_device *ibdev,
			   const struct vrdma_address *address,
			   struct rdma_ah_attr *attr);
int vrdma_create_ah(struct ib_ah *ibah, struct rdma_ah_init_attr *init,
		    struct ib_udata *udata);
int vrdma_query_ah(struct ib_ah *ibah, struct rdma_ah_attr *attr);
int vrdma_destroy_ah(struct ib_ah *ibah, u32 flags);

/* mr.c */
struct ib_mr *vrdma_get_dma_mr(struct ib_pd *ibpd, int access);
struct ib_mr *vrdma_reg_user_mr(struct ib_pd *ibpd, u64 start, u64 length,
				u64 iova, int access, COMPAT_DMAH_PARAMETER
				struct ib_udata *udata);
struct ib_mr *vrdma_reg_dmabuf_mr(struct ib_pd *ibpd, u64 offset, u64 length,
				  u64 iova, int fd, int access, COMPAT_DMAH_PARAMETER
				  struct uverbs_attr_bundle *attrs);
struct ib_mr *vrdma_rereg_user_mr(struct ib_mr *ibmr, int flags, u64 start,
				  u64 length, u64 iova, int access,
				  struct ib_pd *ibpd, struct ib_udata *udata);
struct ib_mr *vrdma_alloc_mr(struct ib_pd *ibpd, enum ib_mr_type type,
			     u32 max_pages);
int vrdma_map_mr_sg(struct ib_mr *ibmr, struct scatterlist *sg, int sg_nents,
		    unsigned int *sg_offset);
int vrdma_dereg_mr(struct ib_mr *ibmr, struct ib_udata *udata);
int vrdma_alloc_mw(struct ib_mw *ibmw, struct ib_udata *udata);
int vrdma_dealloc_mw(struct ib_mw *ibmw);
struct ib_dm *vrdma_alloc_dm(struct ib_device *ibdev,
			     struct ib_ucontext *ibucontext,
			     struct ib_dm_alloc_attr *attr,
			     struct uverbs_attr_bundle *attrs);
int vrdma_dealloc_dm(struct ib_dm *ibdm, struct uverbs_attr_bundle *attrs);
struct ib_mr *vrdma_reg_dm_mr(struct ib_pd *ibpd, struct ib_dm *ibdm,
			      struct ib_dm_mr_attr *attr,
			      struct uverbs_attr_bundle *attrs);

/* dma.c, which like the next two is there only with COMPAT_ODP */
int vrdma_dma_start(struct vrdma_dev *dev);
void vrdma_dma_stop(struct vrdma_dev *dev);
void vrdma_dma_check_post(const struct ib_pd *pd, struct vrdma_work_queue *queue,
			  unsigned long caller);
void vrdma_dma_check_completion(struct vrdma_qp *qp, const struct vrdma_completion *entry);
void vrdma_dma_check_stop(struct vrdma_qp *qp);

/* stale.c */
int vrdma_stale_watch_start(struct vrdma_mr *mr);
void vrdma_stale_watch_stop(struct vrdma_mr *mr);

/* odp.c */
void vrdma_qp_fault_work(struct work_struct *work);
int vrdma_advise_mr(struct ib_pd *ibpd, enum ib_uverbs_advise_mr_advice advice, u32 flags,
		    struct ib_sge *sges, u32 count, struct uverbs_attr_bundle *attrs);
int vrdma_odp_start(struct vrdma_mr *mr, u64 start, u64 length);
int vrdma_odp_deregister(struct vrdma_mr *mr, struct ib_udata *udata);
int vrdma_odp_range(const struct vrdma_mr *mr, u64 *start, u64 *length);
int vrdma_fill_stat_mr_entry(struct sk_buff *message, struct ib_mr *ibmr);

/* cq.c */
int vrdma_create_cq(struct ib_cq *ibcq, const struct ib_cq_init_attr *attr,
		    struct compat_cq_request *request);
int vrdma_resize_cq(struct ib_cq *ibcq, compat_cq_size cqe,
		    struct ib_udata *udata);
int vrdma_destroy_cq(struct ib_cq *ibcq, struct ib_udata *udata);
void vrdma_cq_completed(struct vrdma_cq *cq);

/* poll.c */
int vrdma_poll_cq(struct ib_cq *ibcq, int budget, struct ib_wc *wc);
int vrdma_req_notify_cq(struct ib_cq *ibcq, enum ib_cq_notify_flags flags);
u64 vrdma_cq_arm_kind(const struct vrdma_cq *cq, enum ib_cq_notify_flags notify);
void vrdma_cq_publish_arm(struct vrdma_cq *cq, u64 *word);
void vrdma_cq_rearm(struct vrdma_cq *cq);
void vrdma_cq_notify_flush(struct vrdma_cq *cq);
void vrdma_cq_attach(struct vrdma_work_queue *queue);
void vrdma_cq_clean(struct vrdma_work_queue *queue, bool detach);

/* srq.c */
int vrdma_create_srq(struct ib_srq *ibsrq, struct ib_srq_init_attr *init,
		     struct ib_udata *udata);
int vrdma_modify_srq(struct ib_srq *ibsrq, struct ib_srq_attr *attr,
		     enum ib_srq_attr_mask mask, struct ib_udata *udata);
int vrdma_query_srq(struct ib_srq *ibsrq, struct ib_srq_attr *attr);
int vrdma_destroy_srq(struct ib_srq *ibsrq, struct ib_udata *udata);

/* qp.c */
int vrdma_create_qp(struct ib_qp *ibqp, struct ib_qp_init_attr *init,
		    struct ib_udata *udata);
int vrdma_modify_qp(struct ib_qp *ibqp, struct ib_qp_attr *attr, int mask,
		    struct ib_udata *udata);
int vrdma_query_qp(struct ib_qp *ibqp, struct ib_qp_attr *attr, int mask,
		   struct ib_qp_init_attr *init);
int vrdma_destroy_qp(struct ib_qp *ibqp, struct ib_udata *udata);

/* post.c */
int vrdma_post_send(struct ib_qp *ibqp, const struct ib_send_wr *wr,
		    const struct ib_send_wr **bad_wr);
int vrdma_post_recv(struct ib_qp *ibqp, const struct ib_recv_wr *wr,
		    const struct ib_recv_wr **bad_wr);
int vrdma_post_srq_recv(struct ib_srq *ibsrq, const struct ib_recv_wr *wr,
			const struct ib_recv_wr **bad_wr);

/* rxe.c */
int vrdma_rxe_mmap(struct vrdma_context *ctx, struct vm_area_struct *vma);
int vrdma_rxe_cq_alloc(struct vrdma_context *ctx, enum vrdma_refused_verb verb,
		       u32 *cqe, struct vrdma_buffer *buffer,
		       struct vrdma_queue_buffer *queue, struct ib_udata *udata);
int vrdma_rxe_arm(struct vrdma_cq *cq, enum ib_cq_notify_flags notify);
int vrdma_rxe_srq_check(struct vrdma_context *ctx, const struct ib_srq_attr *attr);
int vrdma_rxe_srq_alloc(struct vrdma_context *ctx, struct vrdma_buffer *buffer,
			struct vrdma_create_srq *request, struct ib_udata *udata);
int vrdma_rxe_srq_realloc(struct vrdma_srq *srq, struct vrdma_buffer *buffer,
			  struct vrdma_resize_queue *request, struct ib_udata *udata);
int vrdma_rxe_qp_check(struct vrdma_context *ctx, struct ib_qp_init_attr *init);
int vrdma_rxe_qp_alloc(struct vrdma_qp *qp, struct vrdma_create_qp *request,
		       struct ib_udata *udata);
void vrdma_rxe_qp_entered(struct vrdma_qp *qp, enum ib_qp_state state);
int vrdma_rxe_doorbell(struct vrdma_qp *qp);

/* flow.c */
int vrdma_attach_mcast(struct ib_qp *ibqp, union ib_gid *gid, u16 lid);
int vrdma_detach_mcast(struct ib_qp *ibqp, union ib_gid *gid, u16 lid);
struct ib_flow *vrdma_create_flow(struct ib_qp *ibqp, struct ib_flow_attr *attr,
				  struct ib_udata *udata);
int vrdma_destroy_flow(struct ib_flow *ibflow);

#endif /* VRDMA_VERBS_H */
