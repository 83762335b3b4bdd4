// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/*
 * InfiniBand ports. A subnet manager decides their state, and the device has
 * their agents. So the driver only asks, and tells the RDMA core what changed.
 */

#include <rdma/ib_mad.h>

#include "verbs.h"

static int vrdma_infiniband_fetch(struct vrdma_port *port,
				  struct vrdma_infiniband_port *now)
{
	int err;

	/* So that an older answer never replaces a newer one. */
	mutex_lock(&port->infiniband.lock);
	err = vrdma_port_query(port, VRDMA_COMMAND_QUERY_INFINIBAND, now, sizeof(*now));
	if (err == -EIO) {
		*now = port->infiniband.latest;
		now->state = IB_PORT_DOWN;
		now->physical_state = IB_PORT_PHYS_STATE_DISABLED;
		err = 0;
	}
	if (!err)
		port->infiniband.latest = *now;
	mutex_unlock(&port->infiniband.lock);
	return err;
}

static void vrdma_infiniband_raise(struct vrdma_port *port, enum ib_event_type type)
{
	struct ib_event event = {
		.device = &port->dev->ibdev,
		.element.port_num = port->number,
		.event = type,
	};

	ib_dispatch_event(&event);
}

static void vrdma_infiniband_report(struct vrdma_port *port,
				    const struct vrdma_infiniband_port *old,
				    const struct vrdma_infiniband_port *now)
{
	bool was_active = old->state == IB_PORT_ACTIVE;
	bool active = now->state == IB_PORT_ACTIVE;
	bool interrupted = old->link_downs != now->link_downs;

	if (was_active && (!active || interrupted))
		vrdma_infiniband_raise(port, IB_EVENT_PORT_ERR);
	if (memcmp(old->gids, now->gids, sizeof(now->gids)))
		vrdma_infiniband_raise(port, IB_EVENT_GID_CHANGE);
	if (memcmp(old->pkeys, now->pkeys, sizeof(now->pkeys)))
		vrdma_infiniband_raise(port, IB_EVENT_PKEY_CHANGE);
	if (old->lid != now->lid || old->lmc != now->lmc)
		vrdma_infiniband_raise(port, IB_EVENT_LID_CHANGE);
	if (old->sm_lid != now->sm_lid || old->sm_sl != now->sm_sl)
		vrdma_infiniband_raise(port, IB_EVENT_SM_CHANGE);
	if (old->reregistrations != now->reregistrations)
		vrdma_infiniband_raise(port, IB_EVENT_CLIENT_REREGISTER);
	if (active && (!was_active || interrupted))
		vrdma_infiniband_raise(port, IB_EVENT_PORT_ACTIVE);
}

/* Tells the device what the guest has decided, and the RDMA core what is new. */
void vrdma_infiniband_sync(struct vrdma_port *port)
{
	struct vrdma_set_infiniband request = {
		.port = port->number,
		.capabilities = port->infiniband.capabilities,
	};
	struct vrdma_infiniband_port now;

	lockdep_assert_held(&port->lock);
	/*
	 * The link trains once the core has its QP 0 and QP 1. It lasts until the
	 * device is reset, so that users who are being removed can disconnect.
	 */
	port->up |= port->registered;
	request.up = port->up;
	memcpy(request.description, port->dev->ibdev.node_desc,
	       sizeof(request.description));
	if (vrdma_undo(&port->dev->kernel, VRDMA_COMMAND_SET_INFINIBAND, &request,
		       sizeof(request)) ||
	    vrdma_infiniband_fetch(port, &now)) {
		dev_err(&port->dev->vdev->dev, "the device refused port %u's settings\n",
			port->number);
		return;
	}
	if (port->registered)
		vrdma_infiniband_report(port, &port->infiniband.reported, &now);
	port->infiniband.reported = now;
}

int vrdma_infiniband_query(struct vrdma_port *port, struct ib_port_attr *attr)
{
	struct vrdma_infiniband_port now;
	int err;

	err = vrdma_infiniband_fetch(port, &now);
	if (err)
		return err;
	attr->state = now.state;
	attr->phys_state = now.physical_state;
	attr->active_mtu = now.mtu;
	attr->port_cap_flags = now.capabilities;
	attr->pkey_tbl_len = VRDMA_PKEY_TABLE_LEN;
	attr->bad_pkey_cntr = now.pkey_violations;
	attr->qkey_viol_cntr = now.qkey_violations;
	attr->lid = now.lid;
	attr->lmc = now.lmc;
	attr->sm_lid = now.sm_lid;
	attr->sm_sl = now.sm_sl;
	attr->subnet_timeout = now.subnet_timeout;
	attr->init_type_reply = now.init_type_reply;
	return 0;
}

/* The core queries the port before it reads its tables. */
int vrdma_infiniband_pkey(struct vrdma_port *port, u16 index, u16 *pkey)
{
	if (index >= VRDMA_PKEY_TABLE_LEN)
		return -EINVAL;
	mutex_lock(&port->infiniband.lock);
	*pkey = port->infiniband.latest.pkeys[index];
	mutex_unlock(&port->infiniband.lock);
	return 0;
}

int vrdma_query_gid(struct ib_device *ibdev, u32 number, int index, union ib_gid *gid)
{
	struct vrdma_port *port = vrdma_port(ibdev, number);

	if (index < 0 || index >= VRDMA_GUID_TABLE_LEN)
		return -EINVAL;
	mutex_lock(&port->infiniband.lock);
	memcpy(gid->raw, port->infiniband.latest.gids[index], sizeof(gid->raw));
	mutex_unlock(&port->infiniband.lock);
	return 0;
}

/* Users of an Ethernet port set these too, and there they mean nothing. */
int vrdma_modify_port(struct ib_device *ibdev, u32 number, int mask,
		      struct ib_port_modify *modify)
{
	struct vrdma_port *port = vrdma_port(ibdev, number);

	if (!vrdma_port_is_infiniband(port))
		return 0;
	if (mask)
		return -EOPNOTSUPP;
	mutex_lock(&port->lock);
	port->infiniband.capabilities |= modify->set_port_cap_mask;
	port->infiniband.capabilities &= ~modify->clr_port_cap_mask;
	vrdma_infiniband_sync(port);
	mutex_unlock(&port->lock);
	return 0;
}
