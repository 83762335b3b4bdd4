// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/* A port's state, GID table and counters. */

#include <linux/etherdevice.h>
#include <rdma/ib_addr.h>
#include <rdma/ib_cache.h>
#include <rdma/ib_mad.h>

#include "verbs.h"

static const struct rdma_stat_desc vrdma_counter_names[] = {
	[VRDMA_COUNTER_TX_MESSAGES].name = "tx_messages",
	[VRDMA_COUNTER_TX_BYTES].name = "tx_bytes",
	[VRDMA_COUNTER_RX_MESSAGES].name = "rx_messages",
	[VRDMA_COUNTER_RX_BYTES].name = "rx_bytes",
	[VRDMA_COUNTER_RX_SENDS].name = "rx_sends",
	[VRDMA_COUNTER_RX_WRITES].name = "rx_writes",
	[VRDMA_COUNTER_RX_READS].name = "rx_reads",
	[VRDMA_COUNTER_RX_ATOMICS].name = "rx_atomics",
	[VRDMA_COUNTER_TX_FRAMES].name = "tx_frames",
	[VRDMA_COUNTER_TX_FRAME_BYTES].name = "tx_frame_bytes",
	[VRDMA_COUNTER_RX_FRAMES].name = "rx_frames",
	[VRDMA_COUNTER_RX_FRAME_BYTES].name = "rx_frame_bytes",
	[VRDMA_COUNTER_RNR_NAKS_SENT].name = "rnr_naks_sent",
	[VRDMA_COUNTER_RNR_NAKS_RECEIVED].name = "rnr_naks_received",
	[VRDMA_COUNTER_ACK_TIMEOUTS].name = "ack_timeouts",
	[VRDMA_COUNTER_REQUESTER_ERRORS].name = "requester_errors",
	[VRDMA_COUNTER_RESPONDER_ERRORS].name = "responder_errors",
	[VRDMA_COUNTER_TX_NO_ROUTE].name = "tx_no_route",
	[VRDMA_COUNTER_RX_NO_GID].name = "rx_no_gid",
	[VRDMA_COUNTER_RX_NO_BUFFER].name = "rx_no_buffer",
	[VRDMA_COUNTER_RX_BAD_QKEY].name = "rx_bad_qkey",
	[VRDMA_COUNTER_RX_DROPPED].name = "rx_dropped",
	[VRDMA_COUNTER_TX_PACKETS].name = "tx_packets",
	[VRDMA_COUNTER_RX_PACKETS].name = "rx_packets",
	[VRDMA_COUNTER_RX_BAD_PKEY].name = "rx_bad_pkey",
	[VRDMA_COUNTER_RX_BAD_ICRC].name = "rx_bad_icrc",
	[VRDMA_COUNTER_RX_MALFORMED].name = "rx_malformed",
	[VRDMA_COUNTER_RX_OUT_OF_SEQUENCE].name = "rx_out_of_sequence",
	[VRDMA_COUNTER_RX_DUPLICATES].name = "rx_duplicates",
	[VRDMA_COUNTER_RX_OVERFLOW].name = "rx_overflow",
	[VRDMA_COUNTER_TX_RETRANSMITTED].name = "tx_retransmitted",
};

int vrdma_port_query(struct vrdma_port *port, enum vrdma_command command,
		     void *reply, size_t size)
{
	const struct vrdma_port_number request = { .port = port->number };

	return vrdma_command(&port->dev->kernel, command, &request,
			     sizeof(request), reply, size);
}

int vrdma_port_counters(struct vrdma_port *port, struct vrdma_counters *counters)
{
	return vrdma_port_query(port, VRDMA_COMMAND_QUERY_COUNTERS, counters,
				sizeof(*counters));
}

static bool vrdma_port_has_link(const struct vrdma_port *port)
{
	u8 event = READ_ONCE(port->link_event);

	return (event ? event == VRDMA_EVENT_KIND_LINK_UP : port->info.link_up) &&
	       !vrdma_failed(port->dev);
}

static enum ib_mtu vrdma_port_mtu(const struct vrdma_port *port)
{
	return iboe_get_mtu(READ_ONCE(port->ndev->mtu)) ?: IB_MTU_256;
}

/* Tells the device, the network stack and the RDMA core how the port is now. */
static void vrdma_port_sync_locked(struct vrdma_port *port)
{
	struct ib_event event = {
		.device = &port->dev->ibdev,
		.element.port_num = port->number,
	};
	struct vrdma_set_port request = { .port = port->number };
	struct net_device *ndev = port->ndev;
	bool active;

	if (vrdma_port_is_infiniband(port))
		vrdma_infiniband_sync(port);
	if (!ndev)
		return;
	request.mtu = READ_ONCE(ndev->mtu);
	request.rdma_mtu = vrdma_port_mtu(port);
	memcpy(request.mac, ndev->dev_addr, ETH_ALEN);
	if (port->up)
		request.flags |= VRDMA_PORT_UP;
	if (READ_ONCE(ndev->flags) & IFF_PROMISC)
		request.flags |= VRDMA_PORT_PROMISCUOUS;
	if (vrdma_undo(&port->dev->kernel, VRDMA_COMMAND_SET_PORT, &request,
		       sizeof(request)))
		netdev_err(ndev, "the device refused the port's settings\n");

	active = port->up && vrdma_port_has_link(port);
	if (active)
		netif_carrier_on(ndev);
	else
		netif_carrier_off(ndev);

	if (port->registered && active != port->reported_active) {
		port->reported_active = active;
		event.event = active ? IB_EVENT_PORT_ACTIVE : IB_EVENT_PORT_ERR;
		ib_dispatch_event(&event);
	}
}

void vrdma_port_sync(struct vrdma_port *port)
{
	mutex_lock(&port->lock);
	vrdma_port_sync_locked(port);
	mutex_unlock(&port->lock);
}

static void vrdma_port_sync_work(struct work_struct *work)
{
	vrdma_port_sync(container_of(work, struct vrdma_port, sync_work));
}

void vrdma_port_set_up(struct vrdma_port *port, bool up)
{
	mutex_lock(&port->lock);
	WRITE_ONCE(port->up, up);
	vrdma_port_sync_locked(port);
	mutex_unlock(&port->lock);
}

void vrdma_port_set_registered(struct vrdma_port *port, bool registered)
{
	mutex_lock(&port->lock);
	port->registered = registered;
	vrdma_port_sync_locked(port);
	mutex_unlock(&port->lock);
}

/* May be called in any context. */
void vrdma_port_set_link(struct vrdma_port *port, enum vrdma_event_kind event)
{
	if (event != VRDMA_EVENT_KIND_PORT_CHANGE)
		WRITE_ONCE(port->link_event, event);
	queue_work(vrdma_wq, &port->sync_work);
}

void vrdma_ports_init(struct vrdma_dev *dev)
{
	int i;

	for (i = 0; i < VRDMA_MAX_PORTS; i++) {
		struct vrdma_port *port = &dev->ports[i];

		port->dev = dev;
		port->number = i + 1;
		mutex_init(&port->lock);
		mutex_init(&port->infiniband.lock);
		INIT_WORK(&port->sync_work, vrdma_port_sync_work);
	}
}

int vrdma_ports_identify(struct vrdma_dev *dev)
{
	struct vrdma_port *port;
	int err = 0;

	vrdma_for_each_port(dev, port)
		err = err ?: vrdma_port_query(port, VRDMA_COMMAND_QUERY_PORT,
					      &port->info, sizeof(port->info));
	return err;
}

int vrdma_query_port(struct ib_device *ibdev, u32 number,
		     struct ib_port_attr *attr)
{
	struct vrdma_port *port = vrdma_port(ibdev, number);
	struct vrdma_counters counters;

	attr->max_mtu = IB_MTU_4096;
	attr->gid_tbl_len = port->info.gid_table_len;
	attr->max_msg_sz = port->dev->info.limits.max_message_size;
	attr->max_vl_num = 1;
	/* 100 Gb/s, as the interface and the agent say. Nothing holds traffic to it. */
	attr->active_width = IB_WIDTH_4X;
	attr->active_speed = IB_SPEED_EDR;
	if (vrdma_port_is_infiniband(port))
		return vrdma_infiniband_query(port, attr);

	attr->state = IB_PORT_DOWN;
	if (!READ_ONCE(port->up)) {
		attr->phys_state = IB_PORT_PHYS_STATE_DISABLED;
	} else if (!vrdma_port_has_link(port)) {
		attr->phys_state = IB_PORT_PHYS_STATE_POLLING;
	} else {
		attr->phys_state = IB_PORT_PHYS_STATE_LINK_UP;
		attr->state = IB_PORT_ACTIVE;
	}
	attr->active_mtu = vrdma_port_mtu(port);
	attr->phys_mtu = READ_ONCE(port->ndev->mtu);
	attr->ip_gids = true;
	attr->port_cap_flags = IB_PORT_CM_SUP;
	attr->pkey_tbl_len = 1;

	if (!vrdma_port_counters(port, &counters))
		attr->qkey_viol_cntr = counters.values[VRDMA_COUNTER_RX_BAD_QKEY];
	return 0;
}

int vrdma_port_immutable(struct ib_device *ibdev, u32 number,
			 struct ib_port_immutable *immutable)
{
	struct vrdma_port *port = vrdma_port(ibdev, number);

	immutable->gid_tbl_len = port->info.gid_table_len;
	immutable->max_mad_size = IB_MGMT_MAD_SIZE;
	if (vrdma_port_is_infiniband(port)) {
		immutable->pkey_tbl_len = VRDMA_PKEY_TABLE_LEN;
		immutable->core_cap_flags = RDMA_CORE_PORT_IBA_IB;
		return 0;
	}
	immutable->pkey_tbl_len = 1;
	if (port->info.protocols & VRDMA_PROTOCOL_ROCE_V1)
		immutable->core_cap_flags |= RDMA_CORE_PORT_IBA_ROCE;
	if (port->info.protocols & VRDMA_PROTOCOL_ROCE_V2)
		immutable->core_cap_flags |= RDMA_CORE_PORT_IBA_ROCE_UDP_ENCAP;
	if (vrdma_has(port->dev, VRDMA_CAP_RAW_PACKET))
		immutable->core_cap_flags |= RDMA_CORE_PORT_RAW_PACKET;
	return 0;
}

/* The core asks about the port that a QP reports, and doesn't check that. */
enum rdma_link_layer vrdma_link_layer(struct ib_device *ibdev, u32 number)
{
	if (!rdma_is_port_valid(ibdev, number))
		return IB_LINK_LAYER_UNSPECIFIED;
	return vrdma_port_is_infiniband(vrdma_port(ibdev, number)) ?
	       IB_LINK_LAYER_INFINIBAND : IB_LINK_LAYER_ETHERNET;
}

int vrdma_query_pkey(struct ib_device *ibdev, u32 number, u16 index, u16 *pkey)
{
	if (vrdma_port_is_infiniband(vrdma_port(ibdev, number)))
		return vrdma_infiniband_pkey(vrdma_port(ibdev, number), index, pkey);
	if (index)
		return -EINVAL;
	*pkey = VRDMA_PKEY;
	return 0;
}

/* Goes on succeeding on a failed device, or each new address would be logged. */
static int vrdma_set_gid(const struct ib_gid_attr *attr,
			 struct vrdma_set_gid *request)
{
	request->port = attr->port_num;
	request->index = attr->index;
	return vrdma_undo(&to_vdev(attr->device)->kernel, VRDMA_COMMAND_SET_GID,
			  request, sizeof(*request));
}

int vrdma_add_gid(const struct ib_gid_attr *attr, void **context)
{
	struct vrdma_set_gid request = {
		.protocol = attr->gid_type == IB_GID_TYPE_ROCE_UDP_ENCAP ?
			    VRDMA_PROTOCOL_ROCE_V2 : VRDMA_PROTOCOL_ROCE_V1,
	};

	memcpy(request.gid, attr->gid.raw, sizeof(request.gid));
	return rdma_read_gid_l2_fields(attr, &request.vlan, request.mac) ?:
	       vrdma_set_gid(attr, &request);
}

int vrdma_del_gid(const struct ib_gid_attr *attr, void **context)
{
	struct vrdma_set_gid request = { .vlan = VRDMA_NO_VLAN };

	return vrdma_set_gid(attr, &request);
}

struct rdma_hw_stats *vrdma_alloc_port_stats(struct ib_device *ibdev, u32 number)
{
	return rdma_alloc_hw_stats_struct(vrdma_counter_names,
					  ARRAY_SIZE(vrdma_counter_names),
					  RDMA_HW_STATS_DEFAULT_LIFESPAN);
}

int vrdma_get_stats(struct ib_device *ibdev, struct rdma_hw_stats *stats,
		    u32 number, int index)
{
	struct vrdma_counters counters;
	int err;

	if (!number)
		return -EINVAL;
	err = vrdma_port_counters(vrdma_port(ibdev, number), &counters);
	if (err)
		return err;
	memcpy(stats->value, counters.values,
	       ARRAY_SIZE(vrdma_counter_names) * sizeof(*stats->value));
	return ARRAY_SIZE(vrdma_counter_names);
}
