// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/*
 * How libibverbs comes to choose a provider for the device. It takes ours if
 * that is installed, by the private driver ID. Otherwise it takes the one for
 * Soft-RoCE, by the modalias of the RDMA device's parent.
 */

#include <linux/dma-mapping.h>
#include <linux/pci.h>

#include "verbs.h"

static ssize_t modalias_show(struct device *device,
			     struct device_attribute *attr, char *text)
{
	return sysfs_emit(text, "rdma_device:Nrxe_vrdma\n");
}
static DEVICE_ATTR_RO(modalias);

static struct attribute *vrdma_alias_attrs[] = {
	&dev_attr_modalias.attr,
	NULL
};
ATTRIBUTE_GROUPS(vrdma_alias);

/*
 * What programs read in an adapter's parent. "subsystem" is left out: with it,
 * rdma-core's udev rule would rename the device.
 */
static const char *const vrdma_parent_entries[] = {
	"class", "current_link_speed", "current_link_width", "device", "driver",
	"iommu_group", "local_cpulist", "local_cpus", "max_link_speed",
	"max_link_width", "net", "numa_node", "revision", "subsystem_device",
	"subsystem_vendor", "vendor",
};

/* And what they look for under a PCI function, or an interface's device. */
static const char *const vrdma_child_entries[] = {
	"infiniband", "infiniband_mad", "infiniband_verbs",
};

/* Links to those of the entries that @from has. */
static int vrdma_link_entries(struct device *to, struct device *from,
			      const char *const *names, size_t count)
{
	size_t i;
	int err;

	for (i = 0; i < count; i++) {
		err = compat_only_sysfs_link_entry_to_kobj(&to->kobj, &from->kobj,
							   names[i], NULL);
		if (err && err != -ENOENT)
			return err;
	}
	return 0;
}

static void vrdma_alias_release(struct device *alias)
{
	kfree(to_pci_dev(alias));
}

/*
 * The modalias of the real parent can't be changed, so the RDMA device hangs
 * under a child of that. It is on no bus, and has the same name and entries.
 */
int vrdma_alias_add(struct vrdma_dev *dev)
{
	struct device *parent = vrdma_parent(dev);
	/* SMC takes the parent of any RDMA device for a PCI function. */
	struct pci_dev *function = kzalloc(sizeof(*function), GFP_KERNEL);
	struct device *alias;
	int err;

	if (!function)
		return -ENOMEM;
	if (dev_is_pci(parent)) {
		function->vendor = to_pci_dev(parent)->vendor;
		function->device = to_pci_dev(parent)->device;
	}
	alias = &function->dev;
	device_initialize(alias);
	alias->parent = parent;
	alias->groups = vrdma_alias_groups;
	alias->release = vrdma_alias_release;
	/* Exporters of a dma-buf map it for the alias. */
	function->dma_mask = DMA_BIT_MASK(64);
	function->dma_parms.max_segment_size = UINT_MAX;
	alias->coherent_dma_mask = function->dma_mask;
	alias->dma_mask = &function->dma_mask;
	alias->dma_parms = &function->dma_parms;
	err = dev_set_name(alias, "%s", dev_name(parent)) ?: device_add(alias);
	if (err)
		put_device(alias);
	else
		dev->alias = alias;
	return err;
}

/* Once the interfaces are registered. */
int vrdma_alias_link_parent(struct vrdma_dev *dev)
{
	return vrdma_link_entries(dev->alias, vrdma_parent(dev), vrdma_parent_entries,
				  ARRAY_SIZE(vrdma_parent_entries));
}

/* Once the RDMA device is registered. */
int vrdma_alias_link_children(struct vrdma_dev *dev)
{
	return vrdma_link_entries(vrdma_parent(dev), dev->alias, vrdma_child_entries,
				  ARRAY_SIZE(vrdma_child_entries));
}

void vrdma_alias_remove(struct vrdma_dev *dev)
{
	size_t i;

	if (vrdma_watches_dma(dev))
		vrdma_dma_stop(dev);
	for (i = 0; i < ARRAY_SIZE(vrdma_child_entries); i++)
		sysfs_remove_link(&vrdma_parent(dev)->kobj, vrdma_child_entries[i]);
	device_unregister(dev->alias);
}

/* Tells the core of the ports' interfaces, or takes them from it. */
int vrdma_set_netdevs(struct vrdma_dev *dev, bool attach)
{
	struct vrdma_port *port;
	int err = 0;

	vrdma_for_each_port(dev, port)
		if (port->ndev && !err)
			err = ib_device_set_netdev(&dev->ibdev, attach ? port->ndev : NULL,
						   port->number);
	return err;
}

/*
 * uverbs refuses an ioctl that bears another driver ID than the device had when
 * uverbs was told of it, and Soft-RoCE's provider sends its own. But rdma_rxe
 * takes any device with that ID for one of its own: it would remove ours when
 * it is unloaded, and write to it when the interface changes.
 *
 * So the device has that ID only from here until uverbs has read it, and has no
 * interface meanwhile. The core calls this at registration, and after each move
 * to another network namespace.
 */
int vrdma_borrow_driver_id(struct ib_device *ibdev)
{
	int err = vrdma_set_netdevs(to_vdev(ibdev), false);

	if (!err)
		WRITE_ONCE(ibdev->ops.driver_id, RDMA_DRIVER_RXE);
	return err;
}

/* uverbs calls this right after it has read the ID. Its answer means "go on". */
bool vrdma_return_driver_id(struct ib_device *ibdev)
{
	if (ibdev->ops.driver_id == RDMA_DRIVER_RXE) {
		WRITE_ONCE(ibdev->ops.driver_id, VRDMA_DRIVER_ID);
		/* It has worked before, with the same interfaces. */
		WARN_ON(vrdma_set_netdevs(to_vdev(ibdev), true));
		/* For the addresses that have come meanwhile. */
		rdma_roce_rescan_device(ibdev);
	}
	return true;
}
