/* SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause */
/*
 * Differences between versions of rdma-core's private interface. Each HAVE_*
 * macro is set by the Makefile if the file of that name in probes/ compiles.
 */
#ifndef VRDMA_COMPAT_H
#define VRDMA_COMPAT_H

#include <infiniband/driver.h>

#ifdef HAVE_GET_CONTEXT_FDS
#define vrdma_cmd_get_context(context, cmd, cmd_size, ...) \
	ibv_cmd_get_context(context, cmd, cmd_size, NULL, __VA_ARGS__)
#else
#define vrdma_cmd_get_context ibv_cmd_get_context
#endif

#ifdef HAVE_CREATE_CQ_PROVIDER_ATTR
#define vrdma_cmd_create_cq_ex(context, attr, ...) \
	ibv_cmd_create_cq_ex(context, attr, NULL, __VA_ARGS__)
#else
#define vrdma_cmd_create_cq_ex ibv_cmd_create_cq_ex
#endif

#ifdef HAVE_CREATE_QP_DRIVER_ATTRS
#define vrdma_cmd_create_qp_ex(...) ibv_cmd_create_qp_ex2(__VA_ARGS__, NULL)
#else
#define vrdma_cmd_create_qp_ex ibv_cmd_create_qp_ex2
#endif

#ifdef HAVE_REG_DMABUF_DRIVER_ATTRS
#define vrdma_cmd_reg_dmabuf_mr(...) ibv_cmd_reg_dmabuf_mr(__VA_ARGS__, NULL)
#else
#define vrdma_cmd_reg_dmabuf_mr ibv_cmd_reg_dmabuf_mr
#endif

#endif /* VRDMA_COMPAT_H */
