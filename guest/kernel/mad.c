// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/*
 * Management datagrams for a port's own agents, which are in the device. The
 * RDMA core also fills ports/N/counters in sysfs by asking those.
 */

#include <rdma/ib_mad.h>

#include "verbs.h"

/* Every management datagram that arrives passes here. Others are left alone. */
int vrdma_process_mad(struct ib_device *ibdev, int flags, u32 number,
		      const struct ib_wc *wc, const struct ib_grh *grh,
		      const struct ib_mad *in, struct ib_mad *out,
		      size_t *out_size, u16 *out_pkey_index)
{
	struct vrdma_process_mad message = { .port = number };

	switch (in->mad_hdr.mgmt_class) {
	case IB_MGMT_CLASS_SUBN_LID_ROUTED:
	case IB_MGMT_CLASS_SUBN_DIRECTED_ROUTE:
	case IB_MGMT_CLASS_PERF_MGMT:
		break;
	default:
		return IB_MAD_RESULT_SUCCESS;
	}
	if (ib_response_mad(&in->mad_hdr))
		return IB_MAD_RESULT_SUCCESS;

	memcpy(message.mad, in, sizeof(message.mad));
	if (vrdma_command(&to_vdev(ibdev)->kernel, VRDMA_COMMAND_PROCESS_MAD, &message,
			  sizeof(message), &message, sizeof(message)))
		return IB_MAD_RESULT_FAILURE;
	if (!message.answered)
		return IB_MAD_RESULT_SUCCESS;
	memcpy(out, message.mad, sizeof(message.mad));
	return IB_MAD_RESULT_SUCCESS | IB_MAD_RESULT_REPLY;
}
