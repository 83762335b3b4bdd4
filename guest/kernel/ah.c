// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/* Address handles. The kernel's cost no command, so they can be made in any context. */

#include "verbs.h"

/* On Ethernet, the core has checked that there is a GRH, and has found the MAC address. */
void vrdma_address_from_attr(struct vrdma_address *address,
			     const struct rdma_ah_attr *attr)
{
	const struct ib_global_route *grh = rdma_ah_read_grh(attr);
	bool global = rdma_ah_get_ah_flags(attr) & IB_AH_GRH;

	*address = (struct vrdma_address){
		.port = rdma_ah_get_port_num(attr),
		.sl = rdma_ah_get_sl(attr),
	};
	if (global) {
		address->flow_label = grh->flow_label & IB_GRH_FLOWLABEL_MASK;
		address->sgid_index = grh->sgid_attr ? grh->sgid_attr->index : grh->sgid_index;
		address->hop_limit = grh->hop_limit;
		address->traffic_class = grh->traffic_class;
		memcpy(address->dgid, grh->dgid.raw, sizeof(address->dgid));
	}
	if (attr->type == RDMA_AH_ATTR_TYPE_ROCE) {
		memcpy(address->dmac, attr->roce.dmac, sizeof(address->dmac));
		return;
	}
	*vrdma_path(address) = (struct vrdma_infiniband_path){
		.dlid = rdma_ah_get_dlid(attr),
		.source_path_bits = (rdma_ah_get_path_bits(attr) & ~VRDMA_PATH_GLOBAL) |
				    (global ? VRDMA_PATH_GLOBAL : 0),
		.static_rate = rdma_ah_get_static_rate(attr),
	};
}

void vrdma_address_to_attr(struct ib_device *ibdev,
			   const struct vrdma_address *address,
			   struct rdma_ah_attr *attr)
{
	const struct vrdma_infiniband_path *path = vrdma_path(address);

	*attr = (struct rdma_ah_attr){ .type = RDMA_AH_ATTR_TYPE_ROCE };
	if (!rdma_is_port_valid(ibdev, address->port))
		return;
	attr->type = rdma_ah_find_type(ibdev, address->port);
	rdma_ah_set_port_num(attr, address->port);
	rdma_ah_set_sl(attr, address->sl);
	if (attr->type == RDMA_AH_ATTR_TYPE_ROCE) {
		memcpy(attr->roce.dmac, address->dmac, sizeof(address->dmac));
	} else {
		rdma_ah_set_dlid(attr, path->dlid);
		rdma_ah_set_path_bits(attr, path->source_path_bits & ~VRDMA_PATH_GLOBAL);
		rdma_ah_set_static_rate(attr, path->static_rate);
		if (!(path->source_path_bits & VRDMA_PATH_GLOBAL))
			return;
	}
	rdma_ah_set_grh(attr, NULL, address->flow_label, address->sgid_index,
			address->hop_limit, address->traffic_class);
	memcpy(attr->grh.dgid.raw, address->dgid, sizeof(address->dgid));
}

/*
 * Told the number zero, Soft-RoCE's provider puts an Ethernet address in each
 * request. Of any other handle it keeps only the number, which has no room for
 * a GRH.
 */
static int vrdma_rxe_number_ah(const struct rdma_ah_attr *attr, struct ib_udata *udata)
{
	u32 number = VRDMA_RXE_AH_LID | (u16)rdma_ah_get_dlid(attr) |
		     (rdma_ah_get_sl(attr) & 0xf) << VRDMA_RXE_AH_SL_SHIFT |
		     (rdma_ah_get_path_bits(attr) & ~VRDMA_PATH_GLOBAL) <<
			     VRDMA_RXE_AH_PATH_BITS_SHIFT;

	if (attr->type == RDMA_AH_ATTR_TYPE_ROCE)
		number = 0;
	else if (udata->outlen < sizeof(number) || (rdma_ah_get_ah_flags(attr) & IB_AH_GRH))
		return -EOPNOTSUPP;
	return vrdma_udata_write(udata, &number, sizeof(number));
}

static int vrdma_count_ah(struct vrdma_context *ctx, struct vrdma_ah *ah)
{
	struct vrdma_dev *dev = ctx->dev;
	const struct vrdma_refusal refusal = {
		.limit = dev->info.limits.max_ah,
		.error = ENOMEM,
		.verb = VRDMA_REFUSED_VERB_CREATE_AH,
		.field = VRDMA_REFUSED_FIELD_MAX_AH,
	};

	ah->counted = atomic_add_unless(&dev->user_ahs, 1, refusal.limit);
	if (ah->counted)
		return 0;
	vrdma_report_refusal(ctx, &refusal);
	return -ENOMEM;
}

int vrdma_create_ah(struct ib_ah *ibah, struct rdma_ah_init_attr *init,
		    struct ib_udata *udata)
{
	struct vrdma_context *ctx = vrdma_context_of(ibah->device, udata);
	struct vrdma_create_ah_resp response;

	vrdma_address_from_attr(&response.address, init->ah_attr);
	to_vah(ibah)->address = response.address;
	if (!udata)
		return 0;
	return vrdma_udata_check_empty(udata) ?:
	       vrdma_report_call(ctx, VRDMA_COMMAND_CALL_CREATE_AH) ?:
	       (ctx->rxe ? vrdma_rxe_number_ah(init->ah_attr, udata) :
			   vrdma_udata_write(udata, &response, sizeof(response))) ?:
	       vrdma_count_ah(ctx, to_vah(ibah));
}

int vrdma_query_ah(struct ib_ah *ibah, struct rdma_ah_attr *attr)
{
	vrdma_address_to_attr(ibah->device, &to_vah(ibah)->address, attr);
	return 0;
}

int vrdma_destroy_ah(struct ib_ah *ibah, u32 flags)
{
	if (to_vah(ibah)->counted)
		atomic_dec(&to_vdev(ibah->device)->user_ahs);
	return 0;
}
