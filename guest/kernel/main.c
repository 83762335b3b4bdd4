// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/* The module, and the life of a device from probe to removal. */

#include <linux/idr.h>
#include <linux/module.h>
#include <linux/virtio_ring.h>

#include "vrdma.h"

/* Reserved for RDMA by the virtio specification. */
#define VRDMA_VIRTIO_ID 42

/* Storage runs over this device, so both make progress without memory. */
struct workqueue_struct *vrdma_wq;
struct workqueue_struct *vrdma_ordered_wq;
/* For work that waits for a program's memory, however long that takes. */
struct workqueue_struct *vrdma_paging_wq;

static DEFINE_IDA(vrdma_indices);

static int vrdma_find_vqs(struct vrdma_dev *dev)
{
	static const char *const names[] = {
		[VRDMA_COMMAND_QUEUE] = "commands",
		[VRDMA_EVENT_QUEUE] = "events",
	};
	vq_callback_t *callbacks[] = {
		[VRDMA_COMMAND_QUEUE] = vrdma_command_interrupt,
		[VRDMA_EVENT_QUEUE] = vrdma_event_interrupt,
	};
	struct virtqueue *vqs[2];
	int err;

	err = compat_find_two_vqs(dev->vdev, vqs, callbacks, names);
	if (err)
		return err;
	dev->command_vq = vqs[VRDMA_COMMAND_QUEUE];
	dev->event_vq = vqs[VRDMA_EVENT_QUEUE];
	return 0;
}

/* Undoes as much of vrdma_connect() as was done. */
static void vrdma_disconnect(struct vrdma_dev *dev)
{
	vrdma_stop(dev);
	dev->vdev->config->del_vqs(dev->vdev);
	vrdma_doorbells_free(&dev->kernel.doorbells);
	vrdma_events_free(dev);
	vrdma_commands_free(dev);
}

static int vrdma_connect(struct vrdma_dev *dev)
{
	int err;

	dev->kernel.dev = dev;
	vrdma_health_init(dev);
	vrdma_ports_init(dev);

	err = vrdma_find_vqs(dev);
	if (err)
		return err;
	err = vrdma_events_init(dev);
	if (err)
		goto disconnect;
	err = vrdma_commands_init(dev);
	if (err)
		goto disconnect;
	virtio_device_ready(dev->vdev);
	virtqueue_notify(dev->event_vq);

	err = vrdma_hello(dev);
	if (err)
		goto disconnect;
	err = vrdma_check_atomicity(dev);
	if (err)
		goto disconnect;
	err = vrdma_kernel_context_create(dev);
	if (err)
		goto disconnect;
	vrdma_health_start(dev);
	return 0;

disconnect:
	vrdma_disconnect(dev);
	return err;
}

/*
 * An indirect table is allocated for each command, so it may land in memory
 * that was plugged in unshared. The device couldn't even say what is wrong.
 */
static int vrdma_validate(struct virtio_device *vdev)
{
	__virtio_clear_bit(vdev, VIRTIO_RING_F_INDIRECT_DESC);
	return 0;
}

static int vrdma_probe(struct virtio_device *vdev)
{
	struct vrdma_dev *dev;
	int err;

	if (virtio_has_feature(vdev, VIRTIO_F_ACCESS_PLATFORM)) {
		dev_err(&vdev->dev,
			"the device takes guest-physical addresses; start it without iommu_platform=on\n");
		return -EOPNOTSUPP;
	}

	dev = ib_alloc_device(vrdma_dev, ibdev);
	if (!dev)
		return -ENOMEM;
	dev->vdev = vdev;
	vdev->priv = dev;

	dev->index = ida_alloc(&vrdma_indices, GFP_KERNEL);
	if (dev->index < 0) {
		err = dev->index;
		goto free_dev;
	}
	err = vrdma_connect(dev);
	if (err)
		goto free_index;
	err = vrdma_ports_identify(dev) ?: vrdma_alias_add(dev);
	if (err)
		goto disconnect;
	err = vrdma_netdevs_add(dev);
	if (err)
		goto remove_alias;
	err = vrdma_register(dev);
	if (err)
		goto remove_netdevs;

	dev_info(&vdev->dev, "%s: the daemon knows this guest as %s\n",
		 dev_name(&dev->ibdev.dev), dev->info.name);
	return 0;

remove_netdevs:
	vrdma_netdevs_remove(dev);
remove_alias:
	vrdma_alias_remove(dev);
disconnect:
	vrdma_disconnect(dev);
free_index:
	ida_free(&vrdma_indices, dev->index);
free_dev:
	ib_dealloc_device(&dev->ibdev);
	return err;
}

static void vrdma_remove(struct virtio_device *vdev)
{
	struct vrdma_dev *dev = vdev->priv;

	/* The heartbeat goes on meanwhile: users may be waiting for a drain. */
	vrdma_unregister(dev);
	vrdma_netdevs_remove(dev);
	vrdma_alias_remove(dev);
	vrdma_disconnect(dev);
	ida_free(&vrdma_indices, dev->index);
	ib_dealloc_device(&dev->ibdev);
}

/* After a kexec, the device would go on writing into the next kernel's memory. */
static void vrdma_shutdown(struct device *device)
{
	vrdma_abort(dev_to_virtio(device)->priv, VRDMA_GOODBYE_REASON_REMOVED);
}

#ifdef CONFIG_PM_SLEEP
/* The virtio core resets the device on the way back, which ends every object. */
static int vrdma_freeze(struct virtio_device *vdev)
{
	dev_warn(&vdev->dev,
		 "the device does not outlast a suspend; reload the driver afterwards\n");
	vrdma_abort(vdev->priv, VRDMA_GOODBYE_REASON_SUSPEND);
	return 0;
}
#endif

static const struct virtio_device_id vrdma_ids[] = {
	{ VRDMA_VIRTIO_ID, VIRTIO_DEV_ANY_ID },
	{}
};
MODULE_DEVICE_TABLE(virtio, vrdma_ids);

static struct virtio_driver vrdma_driver = {
	.driver.name = KBUILD_MODNAME,
	.driver.owner = THIS_MODULE,
	.id_table = vrdma_ids,
	.validate = vrdma_validate,
	.probe = vrdma_probe,
	.remove = vrdma_remove,
#ifdef CONFIG_PM_SLEEP
	.freeze = vrdma_freeze,
#endif
};

static int __init vrdma_init(void)
{
	int err = -ENOMEM;

	vrdma_wq = alloc_workqueue("vrdma",
				   WQ_PERCPU | WQ_HIGHPRI | WQ_MEM_RECLAIM, 0);
	if (!vrdma_wq)
		return err;
	vrdma_ordered_wq = alloc_ordered_workqueue("vrdma_events",
						   WQ_HIGHPRI | WQ_MEM_RECLAIM);
	if (!vrdma_ordered_wq)
		goto destroy_wq;
	vrdma_paging_wq = alloc_workqueue("vrdma_paging", WQ_UNBOUND | WQ_HIGHPRI, WQ_MAX_ACTIVE);
	if (!vrdma_paging_wq)
		goto destroy_ordered_wq;
	err = register_virtio_driver(&vrdma_driver);
	if (err)
		goto destroy_paging_wq;
	/* A newer virtio bus resets its devices itself. */
	if (!vrdma_driver.driver.bus->shutdown)
		vrdma_driver.driver.shutdown = vrdma_shutdown;
	err = vrdma_takeover_start(&vrdma_driver.driver);
	if (err)
		goto unregister;
	return 0;

unregister:
	unregister_virtio_driver(&vrdma_driver);
destroy_paging_wq:
	destroy_workqueue(vrdma_paging_wq);
destroy_ordered_wq:
	destroy_workqueue(vrdma_ordered_wq);
destroy_wq:
	destroy_workqueue(vrdma_wq);
	return err;
}
module_init(vrdma_init);

static void __exit vrdma_exit(void)
{
	vrdma_takeover_stop();
	unregister_virtio_driver(&vrdma_driver);
	destroy_workqueue(vrdma_paging_wq);
	destroy_workqueue(vrdma_ordered_wq);
	destroy_workqueue(vrdma_wq);
}
module_exit(vrdma_exit);

/* It must be there to read the driver ID when a device is registered. */
MODULE_SOFTDEP("pre: ib_uverbs");
MODULE_DESCRIPTION("Paravirtual RoCE and InfiniBand adapter");
MODULE_LICENSE("Dual BSD/GPL");
