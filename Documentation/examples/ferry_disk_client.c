// SPDX-License-Identifier: GPL-2.0
/*
 * Makes what ferry_disk_server serves into /dev/ferrydisk, as ib_srp would.
 *
 * Nothing here retries or reconnects, since Ferry hides the loss of a lane. If
 * the server itself is lost, so may be writes that it had cached, and all I/O
 * fails from then on.
 */
#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/blk-mq.h>
#include <linux/completion.h>
#include <linux/module.h>
#include <linux/nsproxy.h>
#include <rdma/ferry.h>

#include "ferry_disk.h"

#define SEGMENTS_MAX		32
#define IDENTIFY_TIMEOUT_MS	30000

static char *dest = "";
module_param(dest, charp, 0);
MODULE_PARM_DESC(dest, "The server's IP address, GID or name");

/* The block layer allocates one with each request, so I/O allocates nothing. */
struct disk_io {
	struct ferry_op op;
	struct disk_command command;
	struct disk_answer answer;
	struct scatterlist sgl[SEGMENTS_MAX];
};

static struct ferry_client *client;
static struct ferry_channel *server;
static struct blk_mq_tag_set tag_set;
static struct gendisk *disk;

static struct disk_io identify;
static DECLARE_COMPLETION(identified);
static int identify_error;

static void io_prepare(struct disk_io *io, enum disk_opcode opcode,
		       void (*done)(struct ferry_channel *, struct ferry_op *))
{
	io->command = (struct disk_command) { .opcode = cpu_to_le32(opcode) };
	io->op = (struct ferry_op) {
		.size = sizeof(io->op),
		.done = done,
		.data = &io->command,
		.len = sizeof(io->command),
		.reply = &io->answer,
		.reply_size = sizeof(io->answer),
	};
}

static int io_result(const struct disk_io *io)
{
	if (io->op.status)
		return io->op.status;
	if (io->op.reply_len != sizeof(io->answer) || io->answer.failed ||
	    io->op.reply_bulk_len != io->op.reply_bulk.len)
		return -EIO;
	return 0;
}

static void io_done(struct ferry_channel *channel, struct ferry_op *op)
{
	struct disk_io *io = container_of(op, struct disk_io, op);

	blk_mq_end_request(blk_mq_rq_from_pdu(io),
			   io_result(io) ? BLK_STS_IOERR : BLK_STS_OK);
}

/* Lends the request's own pages to Ferry. */
static void io_map(struct disk_io *io, struct request *rq, struct ferry_sg *bulk)
{
	sg_init_table(io->sgl, SEGMENTS_MAX);
	bulk->sgl = io->sgl;
	bulk->nents = blk_rq_map_sg(rq, io->sgl);
	bulk->len = blk_rq_bytes(rq);
	io->command.offset = cpu_to_le64(blk_rq_pos(rq) << SECTOR_SHIFT);
	io->command.len = cpu_to_le32(bulk->len);
}

static blk_status_t disk_queue_rq(struct blk_mq_hw_ctx *hctx,
				  const struct blk_mq_queue_data *data)
{
	struct request *rq = data->rq;
	struct disk_io *io = blk_mq_rq_to_pdu(rq);

	switch (req_op(rq)) {
	case REQ_OP_READ:
		io_prepare(io, DISK_READ, io_done);
		io_map(io, rq, &io->op.reply_bulk);
		break;
	case REQ_OP_WRITE:
		io_prepare(io, DISK_WRITE, io_done);
		io_map(io, rq, &io->op.bulk);
		break;
	case REQ_OP_FLUSH:
		io_prepare(io, DISK_FLUSH, io_done);
		break;
	default:
		return BLK_STS_NOTSUPP;
	}

	blk_mq_start_request(rq);
	switch (ferry_request(server, &io->op)) {
	case 0:
		return BLK_STS_OK;
	case -EAGAIN:
		return BLK_STS_RESOURCE;
	default:
		return BLK_STS_TRANSPORT;
	}
}

static const struct blk_mq_ops disk_mq_ops = {
	.queue_rq = disk_queue_rq,
};

static const struct block_device_operations disk_fops = {
	.owner = THIS_MODULE,
};

static int disk_add(u64 capacity)
{
	struct queue_limits limits = {
		.features = BLK_FEAT_WRITE_CACHE,
		.max_hw_sectors = DISK_IO_MAX >> SECTOR_SHIFT,
		.max_segments = SEGMENTS_MAX,
	};
	int error;

	tag_set.ops = &disk_mq_ops;
	tag_set.nr_hw_queues = 1;
	tag_set.queue_depth = DISK_DEPTH;
	tag_set.numa_node = NUMA_NO_NODE;
	tag_set.cmd_size = sizeof(struct disk_io);
	error = blk_mq_alloc_tag_set(&tag_set);
	if (error)
		return error;

	disk = blk_mq_alloc_disk(&tag_set, &limits, NULL);
	if (IS_ERR(disk)) {
		error = PTR_ERR(disk);
		goto free_tags;
	}

	strscpy(disk->disk_name, "ferrydisk");
	disk->fops = &disk_fops;
	set_capacity(disk, capacity >> SECTOR_SHIFT);
	error = add_disk(disk);
	if (error)
		goto put_disk;
	return 0;

put_disk:
	put_disk(disk);
free_tags:
	blk_mq_free_tag_set(&tag_set);
	return error;
}

/* The first result counts. Only callbacks call this, and they never overlap. */
static void identify_finish(int error)
{
	if (completion_done(&identified))
		return;
	identify_error = error;
	complete_all(&identified);
}

static void identify_done(struct ferry_channel *channel, struct ferry_op *op)
{
	identify_finish(io_result(&identify));
}

static void disk_connected(struct ferry_channel *channel, void *context)
{
	int error;

	io_prepare(&identify, DISK_IDENTIFY, identify_done);
	identify.op.timeout_ms = IDENTIFY_TIMEOUT_MS;
	error = ferry_request(channel, &identify.op);
	if (error)
		identify_finish(error);
}

/* The channel is not closed yet, so that disk_queue_rq() can still use it. */
static void disk_disconnected(struct ferry_channel *channel, void *context,
			      int error)
{
	pr_err("no server: %pe\n", ERR_PTR(error));
	identify_finish(error);
}

static const struct ferry_channel_ops disk_ops = {
	.size = sizeof(disk_ops),
	.connected = disk_connected,
	.disconnected = disk_disconnected,
};

static int __init disk_init(void)
{
	struct ferry_dest address;
	struct ferry_client_attr client_attr = {
		.size = sizeof(client_attr),
		.name = KBUILD_MODNAME,
		.net = current->nsproxy->net_ns,
	};
	struct ferry_connect_attr connect_attr = {
		.size = sizeof(connect_attr),
		.dest = &address,
		.service = DISK_SERVICE,
		.ops = &disk_ops,
		.depth = DISK_DEPTH,
		/* Writing pages out must not need more of them. */
		.flags = FERRY_CHANNEL_RESERVE,
	};
	int error;

	error = ferry_dest_parse(dest, &address);
	if (error)
		return error;

	client = ferry_client_register(&client_attr);
	if (IS_ERR(client))
		return PTR_ERR(client);

	server = ferry_connect(client, &connect_attr);
	error = PTR_ERR_OR_ZERO(server);
	if (!error)
		error = wait_for_completion_killable(&identified) ? -EINTR : identify_error;
	if (!error)
		error = disk_add(le64_to_cpu(identify.answer.capacity));
	if (error)
		ferry_client_unregister(client);
	return error;
}
module_init(disk_init);

static void __exit disk_exit(void)
{
	/* This waits for the I/O in flight, which Ferry completes either way. */
	del_gendisk(disk);
	ferry_client_unregister(client);
	put_disk(disk);
	blk_mq_free_tag_set(&tag_set);
}
module_exit(disk_exit);

MODULE_DESCRIPTION("Ferry example: a remote disk's client");
MODULE_LICENSE("GPL");
