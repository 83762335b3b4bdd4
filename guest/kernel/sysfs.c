// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/* What monitoring tools read in sysfs. */

#include "verbs.h"

static ssize_t hca_type_show(struct device *device,
			     struct device_attribute *attr, char *text)
{
	return sysfs_emit(text, "vrdma\n");
}
static DEVICE_ATTR_RO(hca_type);

static ssize_t board_id_show(struct device *device,
			     struct device_attribute *attr, char *text)
{
	return sysfs_emit(text, "vrdma-virtio\n");
}
static DEVICE_ATTR_RO(board_id);

static ssize_t hw_rev_show(struct device *device,
			   struct device_attribute *attr, char *text)
{
	return sysfs_emit(text, "0\n");
}
static DEVICE_ATTR_RO(hw_rev);

static struct attribute *vrdma_device_attributes[] = {
	&dev_attr_hca_type.attr,
	&dev_attr_board_id.attr,
	&dev_attr_hw_rev.attr,
	NULL
};

const struct attribute_group vrdma_device_group = {
	.attrs = vrdma_device_attributes,
};
