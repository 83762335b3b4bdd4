// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/* The ports' network interfaces: their life and their settings. */

#include <linux/etherdevice.h>
#include <linux/ethtool.h>
#include <linux/rtnetlink.h>
#include <linux/virtio_config.h>

#include "netdev.h"

/* Room for RoCE's headers around the largest RDMA MTU. */
#define VRDMA_DEFAULT_MTU 4200

static int vrdma_net_open(struct net_device *ndev)
{
	struct vrdma_net *net = netdev_priv(ndev);
	int err;

	err = vrdma_net_start(net);
	vrdma_port_set_up(net->port, !err);
	return err;
}

static int vrdma_net_close(struct net_device *ndev)
{
	struct vrdma_net *net = netdev_priv(ndev);

	vrdma_port_set_up(net->port, false);
	vrdma_net_stop(net);
	return 0;
}

/* The port stays active meanwhile, so that RDMA traffic goes on. */
static int vrdma_net_restart(struct vrdma_net *net)
{
	int err;

	vrdma_net_stop(net);
	vrdma_port_sync(net->port);
	if (!netif_running(net->ndev))
		return 0;
	err = vrdma_net_start(net);
	vrdma_port_set_up(net->port, !err);
	return err;
}

static void vrdma_net_restart_work(struct work_struct *work)
{
	struct vrdma_net *net = container_of(work, struct vrdma_net, restart_work);

	rtnl_lock();
	if (vrdma_net_restart(net))
		netdev_err(net->ndev,
			   "its queues can't be made anew; set it down and up\n");
	rtnl_unlock();
}

static int vrdma_net_change_mtu(struct net_device *ndev, int mtu)
{
	struct vrdma_net *net = netdev_priv(ndev);
	unsigned int old = ndev->mtu;
	int err;

	WRITE_ONCE(ndev->mtu, mtu);
	err = vrdma_net_restart(net);
	if (err) {
		WRITE_ONCE(ndev->mtu, old);
		vrdma_net_restart(net);
	}
	return err;
}

static int vrdma_net_set_mac(struct net_device *ndev, void *address)
{
	struct vrdma_net *net = netdev_priv(ndev);
	int err;

	err = eth_mac_addr(ndev, address);
	if (!err)
		vrdma_port_sync(net->port);
	return err;
}

/* The device passes on all multicast, so only promiscuity matters. */
static void vrdma_net_change_rx_flags(struct net_device *ndev, int changed)
{
	struct vrdma_net *net = netdev_priv(ndev);

	if (changed & IFF_PROMISC)
		queue_work(vrdma_wq, &net->port->sync_work);
}

static const struct net_device_ops vrdma_net_ops = {
	.ndo_open = vrdma_net_open,
	.ndo_stop = vrdma_net_close,
	.ndo_start_xmit = vrdma_net_xmit,
	.ndo_features_check = vrdma_net_features_check,
	.ndo_change_mtu = vrdma_net_change_mtu,
	.ndo_set_mac_address = vrdma_net_set_mac,
	.ndo_validate_addr = eth_validate_addr,
	.ndo_change_rx_flags = vrdma_net_change_rx_flags,
};

static void vrdma_net_drvinfo(struct net_device *ndev, struct ethtool_drvinfo *info)
{
	struct vrdma_net *net = netdev_priv(ndev);

	strscpy(info->driver, KBUILD_MODNAME, sizeof(info->driver));
	strscpy(info->bus_info, virtio_bus_name(net->port->dev->vdev),
		sizeof(info->bus_info));
}

static int vrdma_net_link_settings(struct net_device *ndev,
				   struct ethtool_link_ksettings *settings)
{
	settings->base.speed = SPEED_100000;
	settings->base.duplex = DUPLEX_FULL;
	settings->base.port = PORT_OTHER;
	return 0;
}

static const struct ethtool_ops vrdma_ethtool_ops = {
	.get_drvinfo = vrdma_net_drvinfo,
	.get_link = ethtool_op_get_link,
	.get_link_ksettings = vrdma_net_link_settings,
	.get_ts_info = ethtool_op_get_ts_info,
};

static void vrdma_net_describe(struct net_device *ndev, struct vrdma_port *port)
{
	struct vrdma_dev *dev = port->dev;

	/* IPoIB puts its interfaces under the alias, and they must all be in one place. */
	SET_NETDEV_DEV(ndev, vrdma_has_infiniband(dev) ? dev->alias : vrdma_parent(dev));
	ndev->dev_port = port->number - 1;
	ndev->netdev_ops = &vrdma_net_ops;
	ndev->ethtool_ops = &vrdma_ethtool_ops;
	ndev->priv_flags |= IFF_LIVE_ADDR_CHANGE;
	ndev->mtu = VRDMA_DEFAULT_MTU;
	ndev->max_mtu = VRDMA_MAX_FRAME_MTU;
	eth_hw_addr_set(ndev, port->info.mac);

	ndev->hw_features = NETIF_F_SG | NETIF_F_IP_CSUM | NETIF_F_IPV6_CSUM |
			    NETIF_F_RXCSUM;
	if (vrdma_has(dev, VRDMA_CAP_TSO)) {
		ndev->hw_features |= NETIF_F_TSO | NETIF_F_TSO6;
		netif_set_tso_max_size(ndev, min(dev->info.limits.max_tso_size,
						 GSO_LEGACY_MAX_SIZE));
	}
	ndev->features = ndev->hw_features | NETIF_F_HIGHDMA;
	ndev->vlan_features = ndev->features;
}

/* From when this returns with NULL, the port leaves its interface alone. */
static void vrdma_port_set_netdev(struct vrdma_port *port, struct net_device *ndev)
{
	mutex_lock(&port->lock);
	port->ndev = ndev;
	mutex_unlock(&port->lock);
}

static int vrdma_netdev_add(struct vrdma_port *port)
{
	struct net_device *ndev;
	struct vrdma_net *net;
	char name[IFNAMSIZ];
	int err;

	if (vrdma_port_is_infiniband(port))
		return 0;
	if (snprintf(name, sizeof(name), "vrdma%dp%u", port->dev->index,
		     port->number) >= sizeof(name))
		return -ENAMETOOLONG;
	/* A predictable name is one that udev keeps. */
	ndev = alloc_netdev(sizeof(*net), name, NET_NAME_PREDICTABLE, ether_setup);
	if (!ndev)
		return -ENOMEM;

	net = netdev_priv(ndev);
	net->port = port;
	net->ndev = ndev;
	INIT_WORK(&net->restart_work, vrdma_net_restart_work);
	netif_napi_add(ndev, &net->napi, vrdma_net_poll);
	vrdma_net_describe(ndev, port);
	netif_carrier_off(ndev);

	vrdma_port_set_netdev(port, ndev);
	err = register_netdev(ndev);
	if (err) {
		vrdma_port_set_netdev(port, NULL);
		free_netdev(ndev);
	}
	return err;
}

void vrdma_netdevs_remove(struct vrdma_dev *dev)
{
	struct vrdma_port *port;

	vrdma_for_each_port(dev, port) {
		struct net_device *ndev = port->ndev;
		struct vrdma_net *net;

		if (!ndev)
			continue;
		net = netdev_priv(ndev);
		unregister_netdev(ndev);
		cancel_work_sync(&net->restart_work);
		vrdma_port_set_netdev(port, NULL);
		free_netdev(ndev);
	}
}

int vrdma_netdevs_add(struct vrdma_dev *dev)
{
	struct vrdma_port *port;
	int err;

	vrdma_for_each_port(dev, port) {
		err = vrdma_netdev_add(port);
		if (err) {
			vrdma_netdevs_remove(dev);
			return err;
		}
	}
	return 0;
}
