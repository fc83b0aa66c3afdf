// SPDX-License-Identifier: GPL-2.0
/*
 * Serves a block device to ferry_disk_client, as nvmet-rdma or ib_srpt would.
 *
 * The recv callback may sleep, so it submits a command's bio itself. The bio's
 * completion sends the reply, and the reply's completion frees the buffer.
 */
#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/blkdev.h>
#include <linux/file.h>
#include <linux/module.h>
#include <linux/nsproxy.h>
#include <rdma/ferry.h>

#include "ferry_disk.h"
#include "ferry_disk_pool.h"

#define SMALL_BUFFER	SZ_8K
#define MEDIUM_BUFFER	SZ_128K

static char *path = "";
module_param(path, charp, 0);
MODULE_PARM_DESC(path, "The block device to serve");

static struct disk_login_reply description;
module_param_string(serial, description.identity.serial, sizeof(description.identity.serial), 0);
MODULE_PARM_DESC(serial, "A unique name by which clients know the disk again after a reboot");

static ushort pool_mib = 64;
module_param(pool_mib, ushort, 0444);
MODULE_PARM_DESC(pool_mib, "MiB of buffers that all queues share (64)");

static ushort max_queues = 256;
module_param(max_queues, ushort, 0444);
MODULE_PARM_DESC(max_queues, "Queues of all clients, each with 2.5 MiB of buffers or more (256)");

/* A command, from its arrival until its reply has completed. */
struct disk_task {
	struct disk_task *next;
	struct disk_queue *queue;
	struct disk_buffer *buffer;
	u64 request;
	__le32 status;
	struct ferry_op reply;
	struct bio bio;
};

/* One for each channel. Its callbacks never overlap, so members that only they use need no lock. */
struct disk_queue {
	struct ferry_channel *channel;
	struct disk_task *idle;
	bool is_stalled;
	struct disk_pool small;
	/*
	 * One buffer of the largest size for READ and one for WRITE, so that a queue
	 * makes progress when other queues hold all the shared buffers. If reads and
	 * writes shared one spare, an early get_buffer could give it to a write,
	 * which would then wait for ever behind a read that needs the spare.
	 */
	struct disk_pool spare[2];

	/* One reference for each bio in flight, and one until the channel is closed. */
	refcount_t users;
	struct completion drained;

	/* Set under queues_lock. The generation is 0 until the login. */
	struct list_head link;
	u64 client_id;
	u32 generation;

	struct disk_task tasks[DISK_DEPTH];
};

static struct file *backing_file;
static struct block_device *backing;
static struct disk_pool shared_medium, shared_large;
static struct ferry_client *client;

static DEFINE_MUTEX(queues_lock);
static LIST_HEAD(queues);
static u32 queue_count;

static struct disk_buffer *queue_get_buffer(struct disk_queue *queue, u32 len, int direction)
{
	return pool_get(&queue->small, len) ?: pool_get(&shared_medium, len) ?:
	       pool_get(&shared_large, len) ?: pool_get(&queue->spare[direction], len);
}

/*
 * Stalls the channel for lack of a task or buffer. Another command of this queue
 * holds what is lacking, and resumes the channel when it ends.
 */
static int queue_stall(struct disk_queue *queue)
{
	queue->is_stalled = true;
	return -EAGAIN;
}

static void queue_put(struct disk_queue *queue)
{
	if (refcount_dec_and_test(&queue->users))
		complete(&queue->drained);
}

static void task_replied(struct ferry_channel *channel, struct ferry_op *op)
{
	struct disk_task *task = container_of(op, struct disk_task, reply);
	struct disk_queue *queue = task->queue;

	if (task->buffer)
		pool_put(task->buffer);
	task->buffer = NULL;
	task->next = queue->idle;
	queue->idle = task;
	if (queue->is_stalled) {
		queue->is_stalled = false;
		ferry_resume(channel);
	}
}

static void task_reply(struct disk_task *task, enum disk_status status)
{
	task->status = cpu_to_le32(status);
	if (status != DISK_OK)
		task->reply.bulk.len = 0;
	/*
	 * The channel's depth has room for every task, so ferry_reply() fails only
	 * once the channel has ended. queue_free() then takes the buffer back.
	 */
	ferry_reply(task->queue->channel, task->request, &task->reply);
}

static void task_end_io(struct bio *bio)
{
	struct disk_task *task = container_of(bio, struct disk_task, bio);
	enum disk_status status = bio->bi_status ? DISK_FAILED : DISK_OK;
	struct disk_queue *queue = task->queue;

	bio_uninit(bio);
	task_reply(task, status);
	queue_put(queue);
}

static void task_submit(struct disk_task *task, blk_opf_t opf, u64 sector, u32 len)
{
	struct disk_buffer *buffer = task->buffer;
	struct bio *bio = &task->bio;

	if (buffer) {
		bio_init(bio, backing, buffer->bvecs, buffer->nents, opf);
		for (struct scatterlist *sg = buffer->sgl; len; sg++) {
			u32 piece = min(len, sg->length);

			__bio_add_page(bio, sg_page(sg), piece, 0);
			len -= piece;
		}
	} else {
		bio_init(bio, backing, NULL, 0, opf);
	}
	bio->bi_iter.bi_sector = sector;
	bio->bi_end_io = task_end_io;
	refcount_inc(&task->queue->users);
	submit_bio(bio);
}

static void task_execute(struct disk_task *task, const struct disk_command *command)
{
	const blk_opf_t write = REQ_OP_WRITE | REQ_SYNC | REQ_IDLE;
	u64 sector = le64_to_cpu(command->sector);
	u32 len = le32_to_cpu(command->len);

	switch (le32_to_cpu(command->opcode)) {
	case DISK_READ:
		task->reply.bulk = (struct ferry_sg) { task->buffer->sgl, task->buffer->nents, len };
		task_submit(task, REQ_OP_READ, sector, len);
		break;
	case DISK_WRITE:
		task_submit(task, write, sector, len);
		break;
	case DISK_WRITE_FUA:
		task_submit(task, write | REQ_FUA, sector, len);
		break;
	case DISK_FLUSH:
		task_submit(task, write | REQ_PREFLUSH, 0, 0);
		break;
	}
}

static bool is_on_disk(u64 sector, u32 len)
{
	u64 sectors = le64_to_cpu(description.identity.sectors);

	return len && len <= DISK_IO_MAX &&
	       sector < sectors && len >> SECTOR_SHIFT <= sectors - sector &&
	       IS_ALIGNED(sector << SECTOR_SHIFT | len, le32_to_cpu(description.identity.block_size));
}

static bool is_valid_command(const struct ferry_msg *msg)
{
	const struct disk_command *command = msg->data;
	u64 sector = le64_to_cpu(command->sector);
	u32 len = le32_to_cpu(command->len);

	switch (le32_to_cpu(command->opcode)) {
	case DISK_READ:
		return is_on_disk(sector, len) && msg->reply_room == len && !msg->bulk.len;
	case DISK_WRITE:
	case DISK_WRITE_FUA:
		return is_on_disk(sector, len) && msg->bulk.len == len && !msg->reply_room;
	case DISK_FLUSH:
		return !msg->bulk.len && !msg->reply_room;
	default:
		return false;
	}
}

/*
 * After reconnecting, a client resends the commands that were in flight on its old
 * queues. A write still running on an old queue could overwrite newer data, so this
 * closes the old queues, and answers DISK_BUSY until they have drained.
 */
static int queue_login(struct disk_queue *queue, const struct ferry_msg *msg)
{
	static const __le32 busy = cpu_to_le32(DISK_BUSY);
	const struct disk_login *login = msg->data;
	struct disk_queue *other;
	bool is_busy = false;

	if (le32_to_cpu(login->opcode) != DISK_LOGIN || !login->generation || msg->bulk.len)
		return -EPROTO;

	mutex_lock(&queues_lock);
	list_for_each_entry(other, &queues, link) {
		if (other->generation && other->client_id == le64_to_cpu(login->client_id) &&
		    other->generation < le32_to_cpu(login->generation)) {
			/* From a callback, ferry_close() does not wait. */
			ferry_close(other->channel);
			is_busy = true;
		}
	}
	if (!is_busy) {
		queue->client_id = le64_to_cpu(login->client_id);
		queue->generation = le32_to_cpu(login->generation);
	}
	mutex_unlock(&queues_lock);

	if (is_busy)
		return ferry_reply_copy(queue->channel, msg->request, &busy, sizeof(busy));
	return ferry_reply_copy(queue->channel, msg->request, &description, sizeof(description));
}

/* A write's data goes straight into the buffer that its bio will use. */
static int disk_get_buffer(struct ferry_channel *channel, void *context,
			   struct ferry_msg *msg)
{
	struct disk_queue *queue = context;
	struct disk_buffer *buffer;

	if (!queue->generation || msg->bulk.len > DISK_IO_MAX)
		return -EPROTO;

	buffer = queue_get_buffer(queue, msg->bulk.len, WRITE);
	if (!buffer)
		return queue_stall(queue);

	msg->bulk.sgl = buffer->sgl;
	msg->bulk.nents = buffer->nents;
	msg->bulk_context = buffer;
	return 0;
}

static void disk_put_buffer(struct ferry_channel *channel, void *context,
			    const struct ferry_msg *msg)
{
	struct disk_queue *queue = context;

	pool_put(msg->bulk_context);
	if (queue->is_stalled)
		ferry_resume(channel);
}

static int disk_recv(struct ferry_channel *channel, void *context,
		     const struct ferry_msg *msg)
{
	struct disk_queue *queue = context;
	struct disk_task *task = queue->idle;

	BUILD_BUG_ON(sizeof(struct disk_login) != sizeof(struct disk_command));
	if (!msg->request || msg->len != sizeof(struct disk_command))
		return -EPROTO;
	if (!queue->generation)
		return queue_login(queue, msg);
	/* A command can arrive before task_replied() has freed the previous command's task. */
	if (!task)
		return queue_stall(queue);
	if (!is_valid_command(msg))
		return -EPROTO;

	if (msg->bulk.len) {
		task->buffer = msg->bulk_context;
	} else if (msg->reply_room) {
		task->buffer = queue_get_buffer(queue, msg->reply_room, READ);
		if (!task->buffer)
			return queue_stall(queue);
	}

	queue->idle = task->next;
	task->request = msg->request;
	task->reply.bulk.len = 0;
	task_execute(task, msg->data);
	return 0;
}

static void queue_free(struct disk_queue *queue)
{
	for (int i = 0; i < DISK_DEPTH; i++)
		if (queue->tasks[i].buffer)
			pool_put(queue->tasks[i].buffer);
	pool_free(&queue->small);
	pool_free(&queue->spare[READ]);
	pool_free(&queue->spare[WRITE]);
	kvfree(queue);
}

static struct disk_queue *queue_alloc(struct ferry_channel *channel)
{
	struct disk_queue *queue = kvzalloc_obj(*queue);

	if (!queue)
		return NULL;

	if (pool_fill(&queue->small, SMALL_BUFFER, DISK_DEPTH) ||
	    pool_fill(&queue->spare[READ], DISK_IO_MAX, 1) ||
	    pool_fill(&queue->spare[WRITE], DISK_IO_MAX, 1)) {
		queue_free(queue);
		return NULL;
	}

	queue->channel = channel;
	refcount_set(&queue->users, 1);
	init_completion(&queue->drained);
	for (int i = 0; i < DISK_DEPTH; i++) {
		struct disk_task *task = &queue->tasks[i];

		task->queue = queue;
		task->reply.size = sizeof(task->reply);
		task->reply.done = task_replied;
		task->reply.data = &task->status;
		task->reply.len = sizeof(task->status);
		task->next = queue->idle;
		queue->idle = task;
	}
	return queue;
}

static int disk_accept(struct ferry_channel *channel, void **context,
		       const struct ferry_peer_info *peer)
{
	struct disk_queue *queue;

	guard(mutex)(&queues_lock);
	if (queue_count == max_queues)
		return -EUSERS;

	queue = queue_alloc(channel);
	if (!queue)
		return -ENOMEM;

	list_add(&queue->link, &queues);
	queue_count++;
	*context = queue;
	return 0;
}

static void disk_disconnected(struct ferry_channel *channel, void *context,
			      int error)
{
	ferry_close(channel);
}

static void disk_closed(struct ferry_channel *channel, void *context)
{
	struct disk_queue *queue = context;

	/* Wait for the bios: they reply on the channel, which is valid only until this returns. */
	queue_put(queue);
	wait_for_completion(&queue->drained);

	scoped_guard(mutex, &queues_lock) {
		list_del(&queue->link);
		queue_count--;
	}
	queue_free(queue);
}

static const struct ferry_channel_ops disk_ops = {
	.size = sizeof(disk_ops),
	.recv = disk_recv,
	.get_buffer = disk_get_buffer,
	.put_buffer = disk_put_buffer,
	.disconnected = disk_disconnected,
	.closed = disk_closed,
};

static int describe_backing(void)
{
	struct disk_attachment *attachment = &description.attachment;
	struct disk_identity *identity = &description.identity;
	struct file *boot_id;
	loff_t pos = 0;
	ssize_t len;

	identity->sectors = cpu_to_le64(bdev_nr_sectors(backing));
	identity->block_size = cpu_to_le32(bdev_logical_block_size(backing));
	identity->has_write_cache = cpu_to_le32(bdev_write_cache(backing));
	attachment->diskseq = cpu_to_le64(backing->bd_disk->diskseq);
	attachment->first_sector = cpu_to_le64(get_start_sect(backing));

	/* The kernel exports its boot ID in no other way. */
	boot_id = filp_open("/proc/sys/kernel/random/boot_id", O_RDONLY, 0);
	if (IS_ERR(boot_id))
		return PTR_ERR(boot_id);
	len = kernel_read(boot_id, attachment->boot_id, sizeof(attachment->boot_id), &pos);
	fput(boot_id);
	return len == sizeof(attachment->boot_id) ? 0 : -EIO;
}

static void backing_close(void)
{
	pool_free(&shared_medium);
	pool_free(&shared_large);
	bdev_fput(backing_file);
}

static int backing_open(void)
{
	int error;

	backing_file = bdev_file_open_by_path(path, BLK_OPEN_READ | BLK_OPEN_WRITE,
					      &backing_file, NULL);
	if (backing_file == ERR_PTR(-ENOTBLK))
		pr_err("%s is no block device; attach a file with losetup\n", path);
	if (IS_ERR(backing_file))
		return PTR_ERR(backing_file);

	backing = file_bdev(backing_file);
	error = describe_backing() ?:
		pool_fill(&shared_medium, MEDIUM_BUFFER, pool_mib * (SZ_1M / MEDIUM_BUFFER) / 2) ?:
		pool_fill(&shared_large, DISK_IO_MAX, pool_mib * (SZ_1M / DISK_IO_MAX) / 2);
	if (error)
		backing_close();
	return error;
}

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
		/* Fetch the data of a queue's writes concurrently. */
		.flags = FERRY_CHANNEL_PIPELINE,
	};
	int error;

	error = backing_open();
	if (error)
		return error;

	client = ferry_client_register(&client_attr);
	if (IS_ERR(client)) {
		error = PTR_ERR(client);
		goto close_backing;
	}

	error = PTR_ERR_OR_ZERO(ferry_listen(client, &listen_attr));
	if (error)
		goto unregister;
	return 0;

unregister:
	ferry_client_unregister(client);
close_backing:
	backing_close();
	return error;
}
module_init(disk_init);

static void __exit disk_exit(void)
{
	ferry_client_unregister(client);
	if (blkdev_issue_flush(backing))
		pr_err("cannot flush %pg\n", backing);
	backing_close();
}
module_exit(disk_exit);

MODULE_DESCRIPTION("Ferry example: a remote disk's server");
MODULE_LICENSE("GPL");
