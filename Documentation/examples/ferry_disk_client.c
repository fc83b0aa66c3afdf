// SPDX-License-Identifier: GPL-2.0
/*
 * Presents the disk of ferry_disk_server as /dev/ferrydisk, as nvme-rdma or ib_srp
 * would. Each CPU has a hardware queue, and each hardware queue has a channel.
 *
 * Ferry hides the loss of a lane, so a channel ends only if the server is lost.
 * I/O then waits in the block layer while recover() reopens all the queues.
 */
#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/blk-mq.h>
#include <linux/module.h>
#include <linux/nsproxy.h>
#include <linux/random.h>
#include <linux/sched/mm.h>
#include <rdma/ferry.h>

#include "ferry_disk.h"

#define QUEUES_MAX	128U
#define SEGMENTS_MAX	(DISK_IO_MAX / SZ_4K)
#define LOGIN_TIMEOUT	(30 * HZ)
#define RETRY_PAUSE	(HZ / 2)

static char *dest = "";
module_param(dest, charp, 0);
MODULE_PARM_DESC(dest, "The server's IP address, GID or name");

static ushort reconnect_s = 600;
module_param(reconnect_s, ushort, 0644);
MODULE_PARM_DESC(reconnect_s, "Seconds for which I/O waits for a lost server (600)");

/* The block layer allocates a disk_io with each request, so I/O allocates nothing. */
struct disk_io {
	struct ferry_op op;
	struct disk_command command;
	__le32 status;
	/* For a flush: the value of count_writes() when the flush was sent. */
	long covers;
	struct scatterlist sgl[SEGMENTS_MAX];
};

struct disk_queue {
	/* Changes only while the block layer's queue is quiesced. */
	struct ferry_channel *channel;
	/* Counts all completed writes without FUA. Only the channel's callbacks change it. */
	long writes;
	struct ferry_op login_op;
	struct disk_login_reply login_reply;
} ____cacheline_aligned_in_smp;

static struct ferry_dest address;
static struct ferry_client *client;
static struct blk_mq_tag_set tag_set;
static struct disk_queue *queues;
static struct gendisk *disk;

/* The server's login reply from when the queues were last opened. */
static struct disk_login_reply server;
/* How many of the writes that count_writes() counts a flush has made durable. */
static atomic_long_t flushed;

static struct disk_login login;
static atomic_t logins_pending;
/* The first error of any queue since the queues were last opened. */
static int queue_error;
static DECLARE_WAIT_QUEUE_HEAD(state_changed);
static bool is_stopping, is_dead;

static struct workqueue_struct *recovery_wq;
static struct work_struct recovery;

static long count_writes(void)
{
	long sum = 0;

	for (u32 i = 0; i < tag_set.nr_hw_queues; i++)
		sum += READ_ONCE(queues[i].writes);
	return sum;
}

/* Only ever raises @flushed, because flushes of different queues complete in any order. */
static void note_flushed(long covers)
{
	long known = atomic_long_read(&flushed);

	while (covers - known > 0 && !atomic_long_try_cmpxchg(&flushed, &known, covers))
		;
}

/* Runs in Ferry's completion handler, and must not sleep: the channel is atomic. */
static void io_done(struct ferry_channel *channel, struct ferry_op *op)
{
	struct disk_io *io = container_of(op, struct disk_io, op);
	struct request *rq = blk_mq_rq_from_pdu(io);
	struct disk_queue *queue = rq->mq_hctx->driver_data;

	/* The channel has ended. The server may have run the command, but a repeat is harmless. */
	if (op->status == -EPIPE && !READ_ONCE(is_dead)) {
		blk_mq_requeue_request(rq, false);
		return;
	}
	if (op->status || op->reply_len != sizeof(io->status) ||
	    io->status != cpu_to_le32(DISK_OK) || op->reply_bulk_len != op->reply_bulk.len) {
		blk_mq_end_request(rq, BLK_STS_IOERR);
		return;
	}

	if (io->command.opcode == cpu_to_le32(DISK_WRITE))
		WRITE_ONCE(queue->writes, queue->writes + 1);
	else if (io->command.opcode == cpu_to_le32(DISK_FLUSH))
		note_flushed(io->covers);
	blk_mq_end_request(rq, BLK_STS_OK);
}

/* Describes the request's own pages to Ferry, as bulk data or as the reply's buffer. */
static void io_map(struct disk_io *io, struct request *rq, struct ferry_sg *bulk)
{
	bulk->nents = blk_rq_map_sg(rq, io->sgl);
	bulk->len = blk_rq_bytes(rq);
	io->command.sector = cpu_to_le64(blk_rq_pos(rq));
	io->command.len = cpu_to_le32(bulk->len);
}

/* Sets the members that are the same for every I/O of a tag. */
static void io_init(struct disk_io *io)
{
	sg_init_table(io->sgl, SEGMENTS_MAX);
	io->op = (struct ferry_op) {
		.size = sizeof(io->op),
		.done = io_done,
		.data = &io->command,
		.len = sizeof(io->command),
		.bulk.sgl = io->sgl,
		.reply = &io->status,
		.reply_size = sizeof(io->status),
		.reply_bulk.sgl = io->sgl,
	};
}

static blk_status_t disk_queue_rq(struct blk_mq_hw_ctx *hctx,
				  const struct blk_mq_queue_data *data)
{
	struct disk_queue *queue = hctx->driver_data;
	struct request *rq = data->rq;
	struct disk_io *io = blk_mq_rq_to_pdu(rq);
	enum disk_opcode opcode;

	if (READ_ONCE(is_dead))
		return BLK_STS_IOERR;

	/* The block layer has zeroed a new tag's memory. */
	if (!io->op.size)
		io_init(io);
	io->op.bulk.len = 0;
	io->op.reply_bulk.len = 0;
	switch (req_op(rq)) {
	case REQ_OP_READ:
		opcode = DISK_READ;
		io_map(io, rq, &io->op.reply_bulk);
		break;
	case REQ_OP_WRITE:
		opcode = rq->cmd_flags & REQ_FUA ? DISK_WRITE_FUA : DISK_WRITE;
		io_map(io, rq, &io->op.bulk);
		break;
	case REQ_OP_FLUSH:
		opcode = DISK_FLUSH;
		io->covers = count_writes();
		break;
	default:
		return BLK_STS_NOTSUPP;
	}
	io->command.opcode = cpu_to_le32(opcode);

	blk_mq_start_request(rq);
	switch (ferry_request(queue->channel, &io->op)) {
	case 0:
		return BLK_STS_OK;
	case -EAGAIN:
	case -EPIPE:	/* recover() is about to run */
		return BLK_STS_RESOURCE;
	default:
		return BLK_STS_IOERR;
	}
}

static int disk_init_hctx(struct blk_mq_hw_ctx *hctx, void *data, unsigned int index)
{
	hctx->driver_data = &queues[index];
	return 0;
}

static const struct blk_mq_ops disk_mq_ops = {
	.queue_rq = disk_queue_rq,
	.init_hctx = disk_init_hctx,
};

static void queue_failed(int error)
{
	cmpxchg(&queue_error, 0, error);
	wake_up(&state_changed);
	queue_work(recovery_wq, &recovery);
}

static void login_done(struct ferry_channel *channel, struct ferry_op *op)
{
	const struct disk_login_reply *reply = op->reply;

	if (op->status)
		queue_failed(op->status);
	else if (op->reply_len != sizeof(*reply) || reply->status != cpu_to_le32(DISK_OK))
		queue_failed(reply->status == cpu_to_le32(DISK_BUSY) ? -EBUSY : -EPROTO);
	else if (atomic_dec_and_test(&logins_pending))
		wake_up(&state_changed);
}

static void disk_connected(struct ferry_channel *channel, void *context)
{
	struct disk_queue *queue = context;
	int error;

	queue->login_op = (struct ferry_op) {
		.size = sizeof(queue->login_op),
		.done = login_done,
		.data = &login,
		.len = sizeof(login),
		.reply = &queue->login_reply,
		.reply_size = sizeof(queue->login_reply),
	};
	error = ferry_request(channel, &queue->login_op);
	if (error)
		queue_failed(error);
}

/* Leaves closing to recover(), because disk_queue_rq() may still use the channel. */
static void disk_disconnected(struct ferry_channel *channel, void *context,
			      int error)
{
	queue_failed(error);
}

static const struct ferry_channel_ops disk_ops = {
	.size = sizeof(disk_ops),
	.connected = disk_connected,
	.disconnected = disk_disconnected,
};

static int queue_connect(u32 index)
{
	struct ferry_connect_attr attr = {
		.size = sizeof(attr),
		.dest = &address,
		.service = DISK_SERVICE,
		.ops = &disk_ops,
		.context = &queues[index],
		.depth = DISK_DEPTH,
		/* Writeback must not allocate memory, and io_done() never sleeps. */
		.flags = FERRY_CHANNEL_RESERVE | FERRY_CHANNEL_ATOMIC,
	};
	struct ferry_channel *channel;
	unsigned int cpu;

	for_each_online_cpu(cpu) {
		if (tag_set.map[HCTX_TYPE_DEFAULT].mq_map[cpu] == index) {
			attr.flags |= FERRY_CHANNEL_CPU;
			attr.cpu = cpu;
			break;
		}
	}

	channel = ferry_connect(client, &attr);
	if (IS_ERR(channel))
		return PTR_ERR(channel);
	queues[index].channel = channel;
	return 0;
}

/* Connects and logs in every queue. The caller must close the channels, even on failure. */
static int queues_open(long timeout)
{
	int error = 0;
	long left;

	le32_add_cpu(&login.generation, 1);
	WRITE_ONCE(queue_error, 0);
	atomic_set(&logins_pending, tag_set.nr_hw_queues);
	for (u32 i = 0; i < tag_set.nr_hw_queues && !error; i++)
		error = queue_connect(i);
	if (error)
		return error;

	left = wait_event_killable_timeout(state_changed,
					   !atomic_read_acquire(&logins_pending) ||
					   READ_ONCE(queue_error) || READ_ONCE(is_stopping), timeout);
	if (atomic_read_acquire(&logins_pending))
		return READ_ONCE(queue_error) ?: left ? -EINTR : -ETIMEDOUT;

	/* The server may have restarted between two logins. */
	for (u32 i = 1; i < tag_set.nr_hw_queues; i++)
		if (memcmp(&queues[i].login_reply, &queues[0].login_reply, sizeof(server)))
			return -EAGAIN;
	return 0;
}

/* On return, every request that was in flight has ended or is requeued. */
static void queues_close(void)
{
	for (u32 i = 0; i < tag_set.nr_hw_queues; i++) {
		if (queues[i].channel)
			ferry_close(queues[i].channel);
		queues[i].channel = NULL;
	}
}

/* Returns why I/O must not resume with the server that sent the login reply @now, or NULL. */
static const char *objection_to(const struct disk_login_reply *now)
{
	if (memcmp(&now->identity, &server.identity, sizeof(server.identity)))
		return "the server has another disk";
	if (!memcmp(&now->attachment, &server.attachment, sizeof(server.attachment)))
		return NULL;
	if (!server.identity.serial[0])
		return "the server may have another disk, and gives no serial";
	/* Unflushed writes cannot be resent, and the next flush would report them durable. */
	if (server.identity.has_write_cache && count_writes() != atomic_long_read(&flushed))
		return "the server may have lost writes that were not flushed";
	return NULL;
}

/* Returns NULL once the queues are open again, or else the reason to fail the disk. */
static const char *reconnect(void)
{
	unsigned long began = jiffies;

	for (;;) {
		long left = (long)READ_ONCE(reconnect_s) * HZ - (long)(jiffies - began);

		queues_close();
		if (left <= 0 || READ_ONCE(is_stopping))
			return "the server has not come back";
		if (!queues_open(min(left, LOGIN_TIMEOUT)))
			return objection_to(&queues[0].login_reply);
		wait_event_idle_timeout(state_changed, READ_ONCE(is_stopping), RETRY_PAUSE);
	}
}

static void recover(struct work_struct *work)
{
	const char *failure;
	unsigned int flags;

	/* Failed attempts during the last recovery also queue this work, with nothing to do. */
	if (!READ_ONCE(queue_error) || is_dead)
		return;

	pr_warn("lost the server: %pe\n", ERR_PTR(queue_error));
	/* Reclaim must not wait for this disk. */
	flags = memalloc_noio_save();
	blk_mq_quiesce_queue(disk->queue);
	failure = reconnect();
	if (failure) {
		pr_err("failing all I/O: %s\n", failure);
		WRITE_ONCE(is_dead, true);
		queues_close();
	} else {
		pr_info("the server is back\n");
		server = queues[0].login_reply;
	}
	blk_mq_unquiesce_queue(disk->queue);
	blk_mq_kick_requeue_list(disk->queue);
	memalloc_noio_restore(flags);
}

static void recovery_stop(void)
{
	WRITE_ONCE(is_stopping, true);
	wake_up(&state_changed);
	disable_work_sync(&recovery);
	WRITE_ONCE(is_dead, true);
	blk_mq_kick_requeue_list(disk->queue);
}

static const struct block_device_operations disk_fops = {
	.owner = THIS_MODULE,
};

static int disk_add(void)
{
	struct queue_limits limits = {
		.logical_block_size = le32_to_cpu(server.identity.block_size),
		.max_hw_sectors = DISK_IO_MAX >> SECTOR_SHIFT,
		.max_segments = SEGMENTS_MAX,
		.max_segment_size = DISK_IO_MAX,
	};
	int error;

	if (server.identity.has_write_cache)
		limits.features = BLK_FEAT_WRITE_CACHE | BLK_FEAT_FUA;
	disk = blk_mq_alloc_disk(&tag_set, &limits, NULL);
	if (IS_ERR(disk))
		return PTR_ERR(disk);

	strscpy(disk->disk_name, "ferrydisk");
	disk->fops = &disk_fops;
	set_capacity(disk, le64_to_cpu(server.identity.sectors));

	/* add_disk() may read the disk, so recovery must run if a queue has already failed. */
	enable_and_queue_work(recovery_wq, &recovery);
	error = add_disk(disk);
	if (error) {
		recovery_stop();
		put_disk(disk);
	}
	return error;
}

static int __init disk_init(void)
{
	struct ferry_client_attr client_attr = {
		.size = sizeof(client_attr),
		.name = KBUILD_MODNAME,
		.net = current->nsproxy->net_ns,
	};
	int error;

	error = ferry_dest_parse(dest, &address);
	if (error)
		return error;

	login.opcode = cpu_to_le32(DISK_LOGIN);
	login.client_id = cpu_to_le64(get_random_u64());
	INIT_WORK(&recovery, recover);
	disable_work(&recovery);
	recovery_wq = alloc_ordered_workqueue(KBUILD_MODNAME, WQ_MEM_RECLAIM);
	if (!recovery_wq)
		return -ENOMEM;

	tag_set.ops = &disk_mq_ops;
	tag_set.nr_hw_queues = min(num_online_cpus(), QUEUES_MAX);
	tag_set.queue_depth = DISK_DEPTH;
	tag_set.numa_node = NUMA_NO_NODE;
	tag_set.cmd_size = sizeof(struct disk_io);
	tag_set.flags = BLK_MQ_F_NO_SCHED_BY_DEFAULT;
	queues = kzalloc_objs(*queues, tag_set.nr_hw_queues);
	error = queues ? blk_mq_alloc_tag_set(&tag_set) : -ENOMEM;
	if (error)
		goto free_queues;

	client = ferry_client_register(&client_attr);
	if (IS_ERR(client)) {
		error = PTR_ERR(client);
		goto free_tags;
	}

	error = queues_open(LOGIN_TIMEOUT);
	if (error) {
		pr_err("no server: %pe\n", ERR_PTR(error));
		goto unregister;
	}

	server = queues[0].login_reply;
	error = disk_add();
	if (error)
		goto unregister;
	return 0;

unregister:
	ferry_client_unregister(client);
free_tags:
	blk_mq_free_tag_set(&tag_set);
free_queues:
	kfree(queues);
	destroy_workqueue(recovery_wq);
	return error;
}
module_init(disk_init);

/* Nobody has the disk open, so no data is left to write. */
static void __exit disk_exit(void)
{
	recovery_stop();
	del_gendisk(disk);
	ferry_client_unregister(client);
	put_disk(disk);
	blk_mq_free_tag_set(&tag_set);
	kfree(queues);
	destroy_workqueue(recovery_wq);
}
module_exit(disk_exit);

MODULE_DESCRIPTION("Ferry example: a remote disk's client");
MODULE_LICENSE("GPL");
