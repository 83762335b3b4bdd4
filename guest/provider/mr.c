// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/* Memory regions and windows. Binding a window is a send request: see send.c. */

#include "vrdma.h"

struct ibv_mr *vrdma_reg_mr(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
			    int access)
{
	struct verbs_mr *mr = calloc(1, sizeof(*mr));
	struct ib_uverbs_reg_mr_resp resp;
	struct ibv_reg_mr cmd;
	int error;

	if (!mr)
		return NULL;
	error = ibv_cmd_reg_mr(pd, address, length, iova, access, mr, &cmd, sizeof(cmd), &resp,
			       sizeof(resp));
	return error ? vrdma_fail(mr, error) : &mr->ibv_mr;
}

struct ibv_mr *vrdma_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
				   uint64_t iova, int fd, int access)
{
	struct verbs_mr *mr = calloc(1, sizeof(*mr));
	int error;

	if (!mr)
		return NULL;
	error = vrdma_cmd_reg_dmabuf_mr(pd, offset, length, iova, fd, access, mr);
	return error ? vrdma_fail(mr, error) : &mr->ibv_mr;
}

int vrdma_rereg_mr(struct verbs_mr *mr, int flags, struct ibv_pd *pd, void *address,
		   size_t length, int access)
{
	struct ib_uverbs_rereg_mr_resp resp;
	struct ibv_rereg_mr cmd;

	return ibv_cmd_rereg_mr(mr, flags, address, length, (uintptr_t)address, access, pd, &cmd,
				sizeof(cmd), &resp, sizeof(resp));
}

int vrdma_dereg_mr(struct verbs_mr *mr)
{
	int error = ibv_cmd_dereg_mr(mr);

	if (!error)
		free(mr);
	return error;
}

struct ibv_mr *vrdma_import_mr(struct ibv_pd *pd, uint32_t handle)
{
	struct verbs_mr *mr = calloc(1, sizeof(*mr));
	int error = mr ? ibv_cmd_query_mr(pd, mr, handle) : ENOMEM;

	return error ? vrdma_fail(mr, error) : &mr->ibv_mr;
}

void vrdma_unimport_mr(struct ibv_mr *mr)
{
	free(verbs_get_mr(mr));
}

struct ibv_mw *vrdma_alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type)
{
	struct ibv_mw *mw = calloc(1, sizeof(*mw));
	struct ib_uverbs_alloc_mw_resp resp;
	struct ibv_alloc_mw cmd;
	int error;

	if (!mw)
		return NULL;
	error = ibv_cmd_alloc_mw(pd, type, mw, &cmd, sizeof(cmd), &resp, sizeof(resp));
	return error ? vrdma_fail(mw, error) : mw;
}

int vrdma_dealloc_mw(struct ibv_mw *mw)
{
	int error = ibv_cmd_dealloc_mw(mw);

	if (!error)
		free(mw);
	return error;
}
