// SPDX-License-Identifier: GPL-2.0
/*
 * Serves a file or a block device to ferry_disk_client, as ib_srpt would.
 */
#include <linux/fs.h>
#include <linux/module.h>
#include <linux/nsproxy.h>
#include <linux/slab.h>
#include <linux/workqueue.h>
#include <rdma/ferry.h>

#include "ferry_disk.h"

/* Each costs DISK_DEPTH buffers. */
#define INITIATORS_MAX	16

static char *path = "";
module_param(path, charp, 0);
MODULE_PARM_DESC(path, "The file or block device to serve");

/* A command, from its arrival until its reply has completed. */
struct disk_task {
	struct list_head link;
	struct work_struct work;
	struct disk_initiator *initiator;
	struct ferry_sg buffer;
	u64 request;
	struct disk_command command;
	struct disk_answer answer;
	struct ferry_op reply;
};

struct disk_initiator {
	struct ferry_channel *channel;
	/* Only the channel's callbacks use this, and they never overlap. */
	struct list_head idle;
	struct disk_task tasks[DISK_DEPTH];
};

static struct file *backing;
static u64 capacity;
static struct workqueue_struct *disk_wq;
static struct ferry_client *client;
static atomic_t initiators;

static struct disk_task *task_get(struct disk_initiator *initiator)
{
	struct disk_task *task;

	task = list_first_entry_or_null(&initiator->idle, struct disk_task, link);
	if (task)
		list_del(&task->link);
	return task;
}

static void task_put(struct disk_task *task)
{
	struct disk_initiator *initiator = task->initiator;

	if (list_empty(&initiator->idle))
		ferry_resume(initiator->channel);
	list_add(&task->link, &initiator->idle);
}

static bool task_transfer(struct disk_task *task, bool write)
{
	u64 offset = le64_to_cpu(task->command.offset);
	u32 left = le32_to_cpu(task->command.len);
	struct scatterlist *sg;
	loff_t pos = offset;

	if (offset > capacity || left > capacity - offset)
		return false;

	for (sg = task->buffer.sgl; left; sg = sg_next(sg)) {
		u32 len = min(left, sg->length);
		ssize_t moved;

		if (write)
			moved = kernel_write(backing, sg_virt(sg), len, &pos);
		else
			moved = kernel_read(backing, sg_virt(sg), len, &pos);
		if (moved != len)
			return false;
		left -= len;
	}
	return true;
}

static void task_replied(struct ferry_channel *channel, struct ferry_op *op)
{
	task_put(container_of(op, struct disk_task, reply));
}

static void task_work(struct work_struct *work)
{
	struct disk_task *task = container_of(work, struct disk_task, work);
	bool ok = false;

	task->reply = (struct ferry_op) {
		.size = sizeof(task->reply),
		.done = task_replied,
		.data = &task->answer,
		.len = sizeof(task->answer),
	};

	switch (le32_to_cpu(task->command.opcode)) {
	case DISK_IDENTIFY:
		ok = true;
		break;
	case DISK_READ:
		ok = task_transfer(task, false);
		if (ok) {
			task->reply.bulk = task->buffer;
			task->reply.bulk.len = le32_to_cpu(task->command.len);
		}
		break;
	case DISK_WRITE:
		ok = task_transfer(task, true);
		break;
	case DISK_FLUSH:
		ok = !vfs_fsync(backing, 1);
		break;
	}
	task->answer.capacity = cpu_to_le64(capacity);
	task->answer.failed = cpu_to_le32(!ok);

	/*
	 * The channel's depth has room for every task. So this fails only once
	 * the channel has ended, and then the task is not needed again.
	 */
	ferry_reply(task->initiator->channel, task->request, &task->reply);
}

/* A write's data goes straight into the buffer of the task that will do it. */
static int disk_get_buffer(struct ferry_channel *channel, void *context,
			   struct ferry_msg *msg)
{
	struct disk_task *task;

	if (msg->bulk.len > DISK_IO_MAX)
		return -EMSGSIZE;

	task = task_get(context);
	if (!task)
		return -EAGAIN;

	msg->bulk.sgl = task->buffer.sgl;
	msg->bulk.nents = task->buffer.nents;
	msg->bulk_context = task;
	return 0;
}

static void disk_put_buffer(struct ferry_channel *channel, void *context,
			    const struct ferry_msg *msg)
{
	task_put(msg->bulk_context);
}

static bool disk_is_valid(const struct ferry_msg *msg)
{
	const struct disk_command *command = msg->data;
	u32 opcode, len;

	if (!msg->request || msg->len != sizeof(*command))
		return false;

	opcode = le32_to_cpu(command->opcode);
	len = le32_to_cpu(command->len);
	return len <= DISK_IO_MAX &&
	       msg->bulk.len == (opcode == DISK_WRITE ? len : 0) &&
	       msg->reply_room == (opcode == DISK_READ ? len : 0);
}

static int disk_recv(struct ferry_channel *channel, void *context,
		     const struct ferry_msg *msg)
{
	struct disk_task *task;

	if (!disk_is_valid(msg))
		return -EPROTO;

	/* A command can overtake the completion of the reply before it. */
	task = msg->bulk.len ? msg->bulk_context : task_get(context);
	if (!task)
		return -EAGAIN;

	task->request = msg->request;
	memcpy(&task->command, msg->data, sizeof(task->command));
	queue_work(disk_wq, &task->work);
	return 0;
}

static void disk_disconnected(struct ferry_channel *channel, void *context,
			      int error)
{
	ferry_close(channel);
}

static void initiator_free(struct disk_initiator *initiator)
{
	for (int i = 0; i < DISK_DEPTH; i++)
		sgl_free(initiator->tasks[i].buffer.sgl);
	kfree(initiator);
}

static struct disk_initiator *initiator_alloc(struct ferry_channel *channel)
{
	struct disk_initiator *initiator = kzalloc_obj(*initiator);

	if (!initiator)
		return NULL;

	initiator->channel = channel;
	INIT_LIST_HEAD(&initiator->idle);
	for (int i = 0; i < DISK_DEPTH; i++) {
		struct disk_task *task = &initiator->tasks[i];

		task->buffer.sgl = sgl_alloc(DISK_IO_MAX, GFP_KERNEL,
					     &task->buffer.nents);
		if (!task->buffer.sgl) {
			initiator_free(initiator);
			return NULL;
		}
		task->initiator = initiator;
		INIT_WORK(&task->work, task_work);
		list_add(&task->link, &initiator->idle);
	}
	return initiator;
}

static int disk_accept(struct ferry_channel *channel, void **context,
		       const struct ferry_peer_info *peer)
{
	if (!atomic_add_unless(&initiators, 1, INITIATORS_MAX))
		return -EUSERS;

	*context = initiator_alloc(channel);
	if (!*context) {
		atomic_dec(&initiators);
		return -ENOMEM;
	}
	return 0;
}

static void disk_closed(struct ferry_channel *channel, void *context)
{
	struct disk_initiator *initiator = context;

	/* The workers use the channel, which is valid until this returns. */
	for (int i = 0; i < DISK_DEPTH; i++)
		cancel_work_sync(&initiator->tasks[i].work);
	initiator_free(initiator);
	atomic_dec(&initiators);
}

static const struct ferry_channel_ops disk_ops = {
	.size = sizeof(disk_ops),
	.recv = disk_recv,
	.get_buffer = disk_get_buffer,
	.put_buffer = disk_put_buffer,
	.disconnected = disk_disconnected,
	.closed = disk_closed,
};

static int __init disk_init(void)
{
	struct ferry_client_attr client_attr = {
		.size = sizeof(client_attr),
		.name = KBUILD_MODNAME,
		.net = current->nsproxy->net_ns,
	};
	struct ferry_listen_attr listen_attr = {
		.size = sizeof(listen_attr),
		.service = DISK_SERVICE,
		.ops = &disk_ops,
		.accept = disk_accept,
		.depth = DISK_DEPTH,
	};
	int error;

	backing = filp_open(path, O_RDWR | O_EXCL | O_LARGEFILE, 0);
	if (IS_ERR(backing))
		return PTR_ERR(backing);
	capacity = i_size_read(backing->f_mapping->host);

	disk_wq = alloc_workqueue(KBUILD_MODNAME, WQ_UNBOUND, 0);
	if (!disk_wq) {
		error = -ENOMEM;
		goto close_file;
	}

	client = ferry_client_register(&client_attr);
	if (IS_ERR(client)) {
		error = PTR_ERR(client);
		goto destroy_wq;
	}

	error = PTR_ERR_OR_ZERO(ferry_listen(client, &listen_attr));
	if (error)
		goto unregister;
	return 0;

unregister:
	ferry_client_unregister(client);
destroy_wq:
	destroy_workqueue(disk_wq);
close_file:
	filp_close(backing, NULL);
	return error;
}
module_init(disk_init);

static void __exit disk_exit(void)
{
	ferry_client_unregister(client);
	destroy_workqueue(disk_wq);
	filp_close(backing, NULL);
}
module_exit(disk_exit);

MODULE_DESCRIPTION("Ferry example: a remote disk's server");
MODULE_LICENSE("GPL");
