// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/* Memory regions of every kind, memory windows and device memory. */

#include <linux/dma-buf.h>
#include <linux/io.h>

#include "verbs.h"

struct vrdma_dm {
	struct ib_dm ibdm;
	struct vrdma_buffer buffer;
};

#define to_vdm(ib) container_of(ib, struct vrdma_dm, ibdm)

static struct vrdma_mr *vrdma_mr_create(struct ib_pd *ibpd,
					enum vrdma_command command,
					const void *request, size_t size)
{
	struct vrdma_created created;
	struct vrdma_mr *mr;
	int err;

	mr = kzalloc(sizeof(*mr), GFP_KERNEL);
	if (!mr)
		return ERR_PTR(-ENOMEM);
	err = vrdma_create(&mr->id, to_vpd(ibpd)->id.ctx, command, request, size,
			   &created);
	if (err) {
		kfree(mr);
		return ERR_PTR(err);
	}
	mr->ibmr.lkey = created.number;
	mr->ibmr.rkey = created.number;
	return mr;
}

/* Registers @extents, unless @err says that listing them failed; frees them. */
static struct ib_mr *vrdma_mr_register(struct ib_pd *ibpd,
				       struct vrdma_extents *extents, int err,
				       u64 iova, int access, u32 flags)
{
	const struct vrdma_reg_mr request = {
		.pd = to_vpd(ibpd)->id.handle,
		.access = vrdma_access(access),
		.iova = iova,
		.extents = extents->list,
		.flags = flags,
	};
	struct vrdma_mr *mr;

	mr = err ? ERR_PTR(err) :
		   vrdma_mr_create(ibpd, VRDMA_COMMAND_REG_MR, &request,
				   sizeof(request));
	vrdma_extents_free(extents);
	return IS_ERR(mr) ? ERR_CAST(mr) : &mr->ibmr;
}

/*
 * The kernel's users name memory by its address in the direct mapping, also to
 * their peers. The region runs on to the top, so it holds memory added later.
 */
struct ib_mr *vrdma_get_dma_mr(struct ib_pd *ibpd, int access)
{
	u64 iova = (uintptr_t)__va(0);
	struct vrdma_extents extents = {};
	int err;

	err = vrdma_extents_add(&extents, 0, (U64_MAX - iova) & PAGE_MASK);
	return vrdma_mr_register(ibpd, &extents, err, iova, access,
				 VRDMA_MR_SPARSE);
}

static struct ib_mr *vrdma_reg_odp_mr(struct ib_pd *ibpd, u64 start, u64 length,
				      u64 iova, int access)
{
	const struct vrdma_reg_odp_mr request = {
		.pd = to_vpd(ibpd)->id.handle,
		.access = vrdma_access(access),
		.iova = iova,
		.length = length,
	};
	struct vrdma_mr *mr;
	int err;

	mr = vrdma_mr_create(ibpd, VRDMA_COMMAND_REG_ODP_MR, &request, sizeof(request));
	if (IS_ERR(mr))
		return ERR_CAST(mr);
	mr->access = access;
	mr->ibmr.iova = iova;
	err = vrdma_odp_start(mr, start, length);
	if (!err)
		return &mr->ibmr;
	vrdma_dereg_mr(&mr->ibmr, NULL);
	return ERR_PTR(err);
}

/* Registers the @extents of @umem, and keeps or releases that. */
static struct ib_mr *vrdma_reg_umem(struct ib_pd *ibpd, struct ib_umem *umem,
				    struct vrdma_extents *extents, int err, u64 iova, int access)
{
	struct ib_mr *ibmr = vrdma_mr_register(ibpd, extents, err, iova, access, 0);

	if (IS_ERR(ibmr)) {
		ib_umem_release(umem);
		return ibmr;
	}
	ibmr->iova = iova;
	to_vmr(ibmr)->umem = umem;
	to_vmr(ibmr)->access = access;
	return ibmr;
}

static struct ib_mr *vrdma_reg_memory(struct ib_pd *ibpd, u64 start, u64 length,
				      u64 iova, int access)
{
	struct vrdma_extents extents = {};
	struct ib_umem *umem;
	struct ib_mr *ibmr;
	int err;

	if (COMPAT_ODP && (access & IB_ACCESS_ON_DEMAND))
		return vrdma_reg_odp_mr(ibpd, start, length, iova, access);
	if (length > to_vdev(ibpd->device)->info.limits.max_mr_size)
		return ERR_PTR(-EINVAL);
	umem = ib_umem_get_va(ibpd->device, start, length, access);
	if (IS_ERR(umem))
		return ERR_CAST(umem);
	err = vrdma_extents_add_umem(&extents, umem, 0, length);
	ibmr = vrdma_reg_umem(ibpd, umem, &extents, err, iova, access);
	if (IS_ERR(ibmr) || !COMPAT_ODP)
		return ibmr;
	err = vrdma_stale_watch_start(to_vmr(ibmr));
	if (err)
		vrdma_dereg_mr(ibmr, NULL);
	return err ? ERR_PTR(err) : ibmr;
}

struct ib_mr *vrdma_reg_user_mr(struct ib_pd *ibpd, u64 start, u64 length,
				u64 iova, int access, COMPAT_DMAH_PARAMETER
				struct ib_udata *udata)
{
	int err = vrdma_udata_check_empty(udata);

	return err ? ERR_PTR(err) : vrdma_reg_memory(ibpd, start, length, iova, access);
}

#if COMPAT_DMABUF
/*
 * The exporter maps its buffer for the alias, which is behind no IOMMU, so the
 * addresses for DMA are guest-physical. The core has cut them down to whole pages.
 */
struct ib_mr *vrdma_reg_dmabuf_mr(struct ib_pd *ibpd, u64 offset, u64 length,
				  u64 iova, int fd, int access, COMPAT_DMAH_PARAMETER
				  struct uverbs_attr_bundle *attrs)
{
	struct vrdma_extents extents = {};
	struct ib_umem_dmabuf *dmabuf;
	struct scatterlist *sg;
	int i, err = 0;

	dmabuf = ib_umem_dmabuf_get_pinned_with_dma_device(ibpd->device,
							   to_vdev(ibpd->device)->alias,
							   offset, length, fd, access);
	if (IS_ERR(dmabuf))
		return ERR_CAST(dmabuf);
	offset = offset_in_page(offset);
	for_each_sgtable_dma_sg(&dmabuf->umem.sgt_append.sgt, sg, i) {
		u64 address = sg_dma_address(sg), piece = min(length, sg_dma_len(sg) - offset);

		if (vrdma_watches_dma(to_vdev(ibpd->device)))
			address = virt_to_phys((void *)(uintptr_t)address);
		if (piece && !err)
			err = vrdma_extents_add(&extents, address + offset, piece);
		length -= piece;
		offset = 0;
	}
	return vrdma_reg_umem(ibpd, &dmabuf->umem, &extents, err, iova, access);
}
#endif

/* A region that is paged on demand, before or after, is made anew. The core destroys the old one. */
static struct ib_mr *vrdma_replace_mr(struct vrdma_mr *mr, int flags, u64 start, u64 length,
				      u64 iova, int access, struct ib_pd *ibpd)
{
	const struct vrdma_rereg_mr no_change = { .mr = mr->id.handle };
	int err;

	/* The core would not hear of it if the old one had to stay, as it must under a window. */
	err = vrdma_command(mr->id.ctx, VRDMA_COMMAND_REREG_MR, &no_change, sizeof(no_change),
			    NULL, 0);
	if (err)
		return ERR_PTR(err);
	if (flags & IB_MR_REREG_TRANS)
		return vrdma_reg_memory(ibpd, start, length, iova, access);
	if (COMPAT_ODP && mr->odp) {
		err = vrdma_odp_range(mr, &start, &length);
	} else {
		start = mr->umem->address;
		length = mr->umem->length;
		err = mr->umem->owning_mm == current->mm ? 0 : -EPERM;
	}
	return err ? ERR_PTR(err) : vrdma_reg_memory(ibpd, start, length, mr->ibmr.iova, access);
}

struct ib_mr *vrdma_rereg_user_mr(struct ib_mr *ibmr, int flags, u64 start,
				  u64 length, u64 iova, int access,
				  struct ib_pd *ibpd, struct ib_udata *udata)
{
	struct vrdma_mr *mr = to_vmr(ibmr);
	struct vrdma_rereg_mr request = { .mr = mr->id.handle };
	bool repin = flags & IB_MR_REREG_TRANS;
	struct vrdma_extents extents = {};
	struct ib_umem *umem = NULL;
	int err;

	if (flags & IB_MR_REREG_PD)
		request.mask |= VRDMA_REREG_PD;
	if (flags & IB_MR_REREG_ACCESS)
		request.mask |= VRDMA_REREG_ACCESS;
	else
		access = mr->access;
	if (mr->umem && mr->umem->is_dmabuf)
		return ERR_PTR(-EOPNOTSUPP);
	if ((access | mr->access) & IB_ACCESS_ON_DEMAND)
		return vrdma_replace_mr(mr, flags, start, length, iova, access, ibpd);

	/* Pages that were pinned for reading may be shared with other users. */
	if (!repin && ib_access_writable(access) && !mr->umem->writable) {
		if (mr->umem->owning_mm != current->mm)
			return ERR_PTR(-EPERM);
		start = mr->umem->address;
		length = mr->umem->length;
		iova = ibmr->iova;
		repin = true;
	}
	if (repin) {
		request.mask |= VRDMA_REREG_TRANSLATION;
		umem = ib_umem_get_va(ibmr->device, start, length, access);
		if (IS_ERR(umem))
			return ERR_CAST(umem);
		err = vrdma_extents_add_umem(&extents, umem, 0, length);
		if (err)
			goto out;
	}

	if (COMPAT_ODP && repin)
		vrdma_stale_watch_stop(mr);
	request.region.pd = to_vpd(ibpd)->id.handle;
	request.region.access = vrdma_access(access);
	request.region.iova = iova;
	request.region.extents = extents.list;
	err = vrdma_command(mr->id.ctx, VRDMA_COMMAND_REREG_MR, &request,
			    sizeof(request), NULL, 0);
	if (!err) {
		mr->access = access;
		if (repin)
			swap(mr->umem, umem);
	}
	/* For the new memory or the old. It is too late to fail. */
	if (COMPAT_ODP && repin)
		vrdma_stale_watch_start(mr);
out:
	vrdma_extents_free(&extents);
	ib_umem_release(umem);
	return err ? ERR_PTR(err) : NULL;
}

struct ib_mr *vrdma_alloc_mr(struct ib_pd *ibpd, enum ib_mr_type type,
			     u32 max_pages)
{
	const struct vrdma_alloc_mr request = {
		.pd = to_vpd(ibpd)->id.handle,
		.max_extents = max_pages,
	};
	struct vrdma_extent *extents;
	struct vrdma_mr *mr;

	if (type != IB_MR_TYPE_MEM_REG)
		return ERR_PTR(-EOPNOTSUPP);
	if (!max_pages ||
	    max_pages > ibpd->device->attrs.max_fast_reg_page_list_len)
		return ERR_PTR(-EINVAL);

	/* A power of two, for which kmalloc() promises the alignment. */
	extents = kcalloc(roundup_pow_of_two(max_pages), sizeof(*extents),
			  GFP_KERNEL);
	if (!extents)
		return ERR_PTR(-ENOMEM);
	mr = vrdma_mr_create(ibpd, VRDMA_COMMAND_ALLOC_MR, &request,
			     sizeof(request));
	if (IS_ERR(mr)) {
		kfree(extents);
		return ERR_CAST(mr);
	}
	mr->extents = extents;
	mr->max_pages = max_pages;
	return &mr->ibmr;
}

static int vrdma_mr_add_page(struct ib_mr *ibmr, u64 address)
{
	struct vrdma_mr *mr = to_vmr(ibmr);
	struct vrdma_extent *next = &mr->extents[mr->extent_count];
	u64 physical = virt_to_phys((void *)(uintptr_t)address);

	if (mr->pages == mr->max_pages)
		return -ENOMEM;
	mr->pages++;
	if (mr->extent_count && next[-1].address + next[-1].length == physical) {
		next[-1].length += ibmr->page_size;
	} else {
		*next = (struct vrdma_extent){ physical, ibmr->page_size };
		mr->extent_count++;
	}
	return 0;
}

/*
 * The device reads the list when the registration runs, as an adapter would,
 * and keeps a copy. From then on the region may be mapped anew, even while it
 * is still valid.
 */
int vrdma_map_mr_sg(struct ib_mr *ibmr, struct scatterlist *sg, int sg_nents,
		    unsigned int *sg_offset)
{
	struct vrdma_mr *mr = to_vmr(ibmr);
	u64 offset, left;
	int mapped;
	u32 i;

	mr->pages = 0;
	mr->extent_count = 0;
	mapped = ib_sg_to_pages(ibmr, sg, sg_nents, sg_offset, vrdma_mr_add_page);
	if (mapped < 0 || !mr->extent_count)
		return mapped;

	/* Cut the whole pages down to the region's bytes. */
	offset = ibmr->iova & (ibmr->page_size - 1);
	mr->extents[0].address += offset;
	mr->extents[0].length -= offset;
	left = ibmr->length;
	for (i = 0; i < mr->extent_count && left; i++) {
		mr->extents[i].length = min(mr->extents[i].length, left);
		left -= mr->extents[i].length;
	}
	mr->extent_count = i;
	return mapped;
}

int vrdma_dereg_mr(struct ib_mr *ibmr, struct ib_udata *udata)
{
	struct vrdma_mr *mr = to_vmr(ibmr);
	int err;

	if (COMPAT_ODP)
		vrdma_stale_watch_stop(mr);
	if (COMPAT_ODP && mr->odp)
		err = vrdma_odp_deregister(mr, udata);
	else
		err = vrdma_destroy_for(udata, &mr->id, VRDMA_COMMAND_DEREG_MR);
	if (COMPAT_ODP && err)
		vrdma_stale_watch_start(mr);
	if (err)
		return err;
	ib_umem_release(mr->umem);
	kfree(mr->extents);
	kfree(mr);
	return 0;
}

int vrdma_alloc_mw(struct ib_mw *ibmw, struct ib_udata *udata)
{
	const struct vrdma_id *pd = &to_vpd(ibmw->pd)->id;
	const struct vrdma_alloc_mw request = {
		.pd = pd->handle,
		.kind = ibmw->type,
	};
	struct vrdma_created created;
	int err;

	err = vrdma_udata_check_empty(udata) ?:
	      vrdma_create(&to_vmw(ibmw)->id, pd->ctx, VRDMA_COMMAND_ALLOC_MW,
			   &request, sizeof(request), &created);
	if (err)
		return err;
	ibmw->rkey = created.number;
	return 0;
}

int vrdma_dealloc_mw(struct ib_mw *ibmw)
{
	return vrdma_destroy(&to_vmw(ibmw)->id, VRDMA_COMMAND_DEALLOC_MW);
}

/* It is the program's own memory, but as scarce as an adapter's. */
struct ib_dm *vrdma_alloc_dm(struct ib_device *ibdev,
			     struct ib_ucontext *ibucontext,
			     struct ib_dm_alloc_attr *attr,
			     struct uverbs_attr_bundle *attrs)
{
	struct vrdma_dev *dev = to_vdev(ibdev);
	u32 limit = dev->info.limits.max_device_memory;
	struct vrdma_alloc_dm_req request;
	struct vrdma_dm *dm;
	int err;

	err = vrdma_udata_read(&attrs->driver_udata, &request, sizeof(request));
	if (err)
		return ERR_PTR(err);
	if (!attr->length || attr->length > limit ||
	    attr->length > request.buffer.length)
		return ERR_PTR(-EINVAL);

	err = -ENOMEM;
	if (atomic64_add_return(attr->length, &dev->device_memory_used) > limit)
		goto uncharge;
	dm = kzalloc(sizeof(*dm), GFP_KERNEL);
	if (!dm)
		goto uncharge;
	err = vrdma_buffer_pin(dev, &dm->buffer, &request.buffer);
	if (err)
		goto free;
	return &dm->ibdm;

free:
	kfree(dm);
uncharge:
	atomic64_sub(attr->length, &dev->device_memory_used);
	return ERR_PTR(err);
}

int vrdma_dealloc_dm(struct ib_dm *ibdm, struct uverbs_attr_bundle *attrs)
{
	struct vrdma_dm *dm = to_vdm(ibdm);

	atomic64_sub(ibdm->length, &to_vdev(ibdm->device)->device_memory_used);
	vrdma_buffer_free(&dm->buffer);
	kfree(dm);
	return 0;
}

struct ib_mr *vrdma_reg_dm_mr(struct ib_pd *ibpd, struct ib_dm *ibdm,
			      struct ib_dm_mr_attr *attr,
			      struct uverbs_attr_bundle *attrs)
{
	struct vrdma_extents extents = {};
	struct ib_mr *ibmr;
	int err;

	err = vrdma_extents_add_umem(&extents, to_vdm(ibdm)->buffer.umem,
				     attr->offset, attr->length);
	ibmr = vrdma_mr_register(ibpd, &extents, err, 0, attr->access_flags, 0);
	if (!IS_ERR(ibmr))
		ibmr->length = attr->length;
	return ibmr;
}
