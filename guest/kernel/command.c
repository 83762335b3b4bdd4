// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/* The command queue. The device runs one command at a time, and so do we. */

#include <linux/module.h>
#include <linux/scatterlist.h>

#include "vrdma.h"

#define VRDMA_TICKS_PER_SECOND 4

static unsigned int timeout = 6;
module_param(timeout, uint, 0644);
MODULE_PARM_DESC(timeout,
		 "Seconds without an answer after which the daemon is taken for dead; 0 waits for ever");

struct vrdma_message {
	struct vrdma_request_header request;
	u8 request_body[VRDMA_MAX_MESSAGE_BYTES -
			sizeof(struct vrdma_request_header)];
	struct vrdma_reply_header reply;
	u8 reply_body[VRDMA_MAX_MESSAGE_BYTES -
		      sizeof(struct vrdma_reply_header)];
	/* Apart, since the device may still hold an unanswered command. */
	struct {
		struct vrdma_request_header header;
		struct vrdma_goodbye body;
	} goodbye;
	struct vrdma_reply_header goodbye_reply;
	/* The queue's state when the command was submitted. */
	unsigned int last_used;
};

int vrdma_commands_init(struct vrdma_dev *dev)
{
	dev->message = kzalloc(sizeof(*dev->message), GFP_KERNEL);
	return dev->message ? 0 : -ENOMEM;
}

void vrdma_commands_free(struct vrdma_dev *dev)
{
	kfree(dev->message);
}

void vrdma_command_interrupt(struct virtqueue *vq)
{
	struct vrdma_dev *dev = vq->vdev->priv;

	wake_up(&dev->command_wait);
}

/*
 * Counts short waits and not the time that has passed, so that a pause of the
 * guest, or a host too busy to run it, uses up only one of them.
 */
int vrdma_await_reply(struct vrdma_dev *dev)
{
	u64 limit = (u64)READ_ONCE(timeout) * VRDMA_TICKS_PER_SECOND;
	unsigned int length;
	u64 ticks;

	for (ticks = 0; !limit || ticks < limit; ticks++) {
		if (wait_event_timeout(dev->command_wait,
				       virtqueue_get_buf(dev->command_vq, &length),
				       HZ / VRDMA_TICKS_PER_SECOND))
			return length < sizeof(dev->message->reply) ? -EPROTO : 0;
		if (virtqueue_is_broken(dev->command_vq))
			return -ENODEV;
	}
	return -ETIMEDOUT;
}

bool vrdma_reply_is_ready(struct vrdma_dev *dev)
{
	return virtqueue_poll(dev->command_vq, dev->message->last_used);
}

/* Where the device writes it. It is zero until then. */
void *vrdma_reply_body(struct vrdma_dev *dev)
{
	return dev->message->reply_body;
}

int vrdma_submit(struct vrdma_context *ctx, enum vrdma_command command,
		 const void *request, size_t request_size, size_t reply_size)
{
	struct vrdma_dev *dev = ctx->dev;
	struct vrdma_message *message = dev->message;
	struct scatterlist out, in, *chain[] = { &out, &in };
	int err;

	lockdep_assert_held(&dev->command_lock);
	message->request = (struct vrdma_request_header){
		.command = command,
		.flags = READ_ONCE(ctx->closing) || (current->flags & PF_EXITING) ?
			 VRDMA_REQUEST_CLEANUP : 0,
		.session = dev->info.session,
		.context = ctx->handle,
	};
	if (request_size)
		memcpy(message->request_body, request, request_size);
	memset(message->reply_body, 0, reply_size);
	sg_init_one(&out, &message->request,
		    sizeof(message->request) + request_size);
	sg_init_one(&in, &message->reply, sizeof(message->reply) + reply_size);

	message->last_used = virtqueue_enable_cb_prepare(dev->command_vq);
	err = virtqueue_add_sgs(dev->command_vq, chain, 1, 1, message, GFP_NOIO);
	if (err)
		return -ENODEV;
	virtqueue_kick(dev->command_vq);
	return 0;
}

/* Zero means that an answer came, whatever it says. */
static int vrdma_execute(struct vrdma_context *ctx, enum vrdma_command command,
			 const void *request, size_t request_size, void *reply,
			 size_t reply_size)
{
	int err = vrdma_submit(ctx, command, request, request_size, reply_size) ?:
		  vrdma_await_reply(ctx->dev);

	if (!err && reply_size)
		memcpy(reply, vrdma_reply_body(ctx->dev), reply_size);
	return err;
}

/* Leaves the reason for the reset that follows, where the daemon looks for it. */
void vrdma_goodbye(struct vrdma_dev *dev, enum vrdma_goodbye_reason reason)
{
	struct vrdma_message *message = dev->message;
	struct scatterlist out, in, *chain[] = { &out, &in };

	lockdep_assert_held(&dev->command_lock);
	if (!dev->info.session)
		return;
	message->goodbye.header.command = VRDMA_COMMAND_GOODBYE;
	message->goodbye.header.session = dev->info.session;
	message->goodbye.body.reason = reason;
	sg_init_one(&out, &message->goodbye, sizeof(message->goodbye));
	sg_init_one(&in, &message->goodbye_reply, sizeof(message->goodbye_reply));
	/* If the queue is broken, nobody is there to read it. */
	virtqueue_add_sgs(dev->command_vq, chain, 1, 1, message, GFP_NOIO);
}

static int vrdma_check_hello(struct vrdma_dev *dev)
{
	const struct vrdma_reply_header *reply = &dev->message->reply;
	struct vrdma_device_info *info = &dev->info;
	struct device *device = &dev->vdev->dev;

	if (reply->cause == VRDMA_CAUSE_CODE_VERSION) {
		dev_err(device,
			"no interface version in common: the driver speaks %u and the daemon %u to %u; update the %s\n",
			VRDMA_ABI_VERSION, info->min_version, info->max_version,
			info->min_version > VRDMA_ABI_VERSION ? "driver" : "daemon");
		return -EPROTONOSUPPORT;
	}
	if (reply->error) {
		dev_err(device,
			"the daemon refused this guest with error %u; its log says why\n",
			reply->error);
		return -EIO;
	}
	if (!info->session || !info->ports || info->ports > VRDMA_MAX_PORTS) {
		dev_err(device,
			"the answer is not a vrdma daemon's; check the device's socket\n");
		return -EPROTO;
	}
	info->name[sizeof(info->name) - 1] = '\0';
	if (!COMPAT_ODP)
		info->capabilities &= ~VRDMA_CAP_ODP;
	if (!COMPAT_DMABUF)
		info->capabilities &= ~VRDMA_CAP_DMABUF;
	return 0;
}

/* Starts the session, and fills dev->info. */
int vrdma_hello(struct vrdma_dev *dev)
{
	const struct vrdma_hello hello = {
		.magic = VRDMA_MAGIC,
		.min_version = VRDMA_ABI_VERSION,
		.max_version = VRDMA_ABI_VERSION,
	};
	int err;

	mutex_lock(&dev->command_lock);
	err = vrdma_execute(&dev->kernel, VRDMA_COMMAND_HELLO, &hello,
			    sizeof(hello), &dev->info, sizeof(dev->info));
	if (err)
		dev_err(&dev->vdev->dev,
			"no answer from the daemon: if it was restarted, plug the device in anew, also with a chardev that reconnects; if not, start QEMU with -object memory-backend-memfd,share=on\n");
	else
		err = vrdma_check_hello(dev);
	mutex_unlock(&dev->command_lock);
	return err;
}

/* Turns the outcome of a command into an error number. */
int vrdma_check_reply(struct vrdma_dev *dev, int err)
{
	const struct vrdma_reply_header *reply = &dev->message->reply;
	struct device *device = &dev->vdev->dev;
	const char *why;

	if (err == -ENODEV)
		why = "it is gone";
	else if (err)
		why = "the daemon doesn't answer";
	else if (reply->cause == VRDMA_CAUSE_CODE_SESSION)
		why = "the daemon no longer knows this guest";
	else if (reply->error == EIO || reply->error > MAX_ERRNO)
		why = "the daemon's log says why";
	else
		why = NULL;

	if (why) {
		if (system_state <= SYSTEM_RUNNING)
			dev_err(device,
				"the device has failed: %s; reload the driver, or if the daemon was restarted, plug the device in anew\n",
				why);
		/* In the other cases the daemon knows, or is not there. */
		vrdma_fail(dev, VRDMA_GOODBYE_REASON_TIMEOUT);
		return -EIO;
	}
	if (reply->cause == VRDMA_CAUSE_CODE_UNMAPPED)
		dev_err_ratelimited(device,
				    "some guest memory is not shared with the daemon; give every memory backend share=on\n");
	else if (reply->error)
		dev_dbg(device, "command %u: error %u, cause %u\n",
			dev->message->request.command, reply->error, reply->cause);
	return -reply->error;
}

/* -EIO, and only that, means that the device has failed and was reset. */
int vrdma_command(struct vrdma_context *ctx, enum vrdma_command command,
		  const void *request, size_t request_size, void *reply,
		  size_t reply_size)
{
	struct vrdma_dev *dev = ctx->dev;
	int err = -EIO;

	mutex_lock(&dev->command_lock);
	if (!dev->failed) {
		err = vrdma_execute(ctx, command, request, request_size, reply,
				    reply_size);
		err = vrdma_check_reply(dev, err);
	}
	mutex_unlock(&dev->command_lock);
	return err;
}

/* @created may be NULL, where the handle is all that the caller needs. */
int vrdma_create(struct vrdma_id *id, struct vrdma_context *ctx,
		 enum vrdma_command command, const void *request, size_t size,
		 struct vrdma_created *created)
{
	struct vrdma_created reply;
	int err;

	err = vrdma_command(ctx, command, request, size, &reply, sizeof(reply));
	if (err)
		return err;
	*id = (struct vrdma_id){ ctx, reply.handle };
	if (created)
		*created = reply;
	return 0;
}

/* For a command that takes something away, which a reset has done too. */
int vrdma_undo(struct vrdma_context *ctx, enum vrdma_command command,
	       const void *request, size_t size)
{
	int err = vrdma_command(ctx, command, request, size, NULL, 0);

	return err == -EIO ? 0 : err;
}

/* After success, the object's memory may be freed. */
int vrdma_destroy(const struct vrdma_id *id, enum vrdma_command command)
{
	const struct vrdma_object object = { .handle = id->handle };

	return vrdma_undo(id->ctx, command, &object, sizeof(object));
}
