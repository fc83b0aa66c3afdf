// SPDX-License-Identifier: GPL-2.0
/*
 * Ferry as a contender. Each stream has its own clients and channel. Streams between the same
 * endpoints share their nodes, and so a session. Small messages go by ferry_send() and are
 * answered. Large messages go by ferry_send_sg(), whose completion confirms them. In
 * "ferry_request", every message is a request and gets a reply. The other variants differ in their
 * channel's flags, or in their buffers.
 */
#include <linux/module.h>

#include "bench.h"

#define FIRST_PORT	16000
#define PORTS		1000

struct shared_node {
	struct list_head link;
	char endpoint[sizeof_field(struct endpoint, text)];
	struct ferry_node *node;
	/* Each node has its own port number, since two endpoints may share an address. */
	u16 port;
	u32 users;
};

struct end {
	struct shared_node *node;
	struct ferry_client *client;
};

struct operation {
	struct ferry_op op;
	struct stream *stream;
	u32 seq;
	u64 head[HEAD_SIZE / sizeof(u64)];
};

struct ferry_state {
	struct end from, to;
	struct ferry_channel *channel;
	bool is_connected;
	struct operation *sends;
	/* The rest belongs to the receiving end. @sinks are its buffers for bulk data. */
	struct buffer *sinks;
	u32 sinks_given;
	struct operation *replies;
	u32 replies_started, replies_done;
};

/* Under the lock of the control file. */
static LIST_HEAD(nodes);

static bool is_bulk(const struct stream *stream)
{
	return stream->size > FERRY_INLINE_MAX;
}

static bool uses_requests(const struct stream *stream)
{
	return stream->contender == &ferry_request_contender;
}

static struct ferry_sg sg_of(const struct stream *stream, const struct buffer *buffer)
{
	return (struct ferry_sg){ buffer->table.sgl, buffer->table.orig_nents, stream->size };
}

static void on_sent(struct ferry_channel *channel, struct ferry_op *op)
{
	struct operation *send = container_of(op, struct operation, op);
	struct stream *stream = send->stream;

	if (op->status || send->seq != stream->confirmed)
		stream_fail(stream, op->status ?: -EILSEQ);
	else if (uses_requests(stream))
		stream_take_answer(stream, op->reply, op->reply_len);
	else
		stream_confirm(stream, send->seq);
	stream_pump(stream);
}

static int ferry_stream_send(struct stream *stream, u32 seq, struct buffer *buffer)
{
	struct ferry_state *state = stream->state;
	struct operation *send;

	if (!state->sends)
		return ferry_send(state->channel, buffer->data, stream->size);

	send = &state->sends[slot_of(stream, seq)];
	send->op = (struct ferry_op){ .size = sizeof(send->op), .done = on_sent };
	send->stream = stream;
	send->seq = seq;
	if (is_bulk(stream)) {
		send->op.bulk = sg_of(stream, buffer);
	} else {
		send->op.data = buffer->data;
		send->op.len = stream->size;
	}
	if (!uses_requests(stream))
		return ferry_send_sg(state->channel, &send->op);
	send->op.reply = send->head;
	send->op.reply_size = HEAD_SIZE;
	return ferry_request(state->channel, &send->op);
}

static void on_connected(struct ferry_channel *channel, void *context)
{
	struct stream *stream = context;
	struct ferry_state *state = stream->state;

	WRITE_ONCE(state->is_connected, true);
	wake_up(&stream->wait);
}

static int on_answer(struct ferry_channel *channel, void *context, const struct ferry_msg *msg)
{
	stream_take_answer(context, msg->data, msg->len);
	stream_pump(context);
	return 0;
}

static void on_writable(struct ferry_channel *channel, void *context)
{
	stream_pump(context);
}

static void on_disconnected(struct ferry_channel *channel, void *context, int error)
{
	stream_fail(context, error);
}

static const struct ferry_channel_ops sender_ops = {
	.size = sizeof(sender_ops),
	.connected = on_connected,
	.recv = on_answer,
	.writable = on_writable,
	.disconnected = on_disconnected,
};

static int on_get_buffer(struct ferry_channel *channel, void *context, struct ferry_msg *msg)
{
	struct stream *stream = context;
	struct ferry_state *state = stream->state;
	struct buffer *sink;

	if (!state->sinks || msg->bulk.len != stream->size)
		return -EMSGSIZE;
	sink = &state->sinks[slot_of(stream, state->sinks_given++)];
	msg->bulk = sg_of(stream, sink);
	msg->bulk_context = sink->data;
	return 0;
}

static void on_put_buffer(struct ferry_channel *channel, void *context, const struct ferry_msg *msg)
{
	stream_fail(context, -EPIPE);
}

static void on_replied(struct ferry_channel *channel, struct ferry_op *op)
{
	struct stream *stream = container_of(op, struct operation, op)->stream;
	struct ferry_state *state = stream->state;

	if (op->status)
		stream_fail(stream, op->status);
	if (state->replies_started - state->replies_done++ == stream->slots)
		ferry_resume(channel);
}

static int reply(struct ferry_channel *channel, struct stream *stream, u64 request,
		 const void *data)
{
	struct ferry_state *state = stream->state;
	struct operation *reply = &state->replies[slot_of(stream, state->replies_started)];
	int err;

	if (state->replies_started - state->replies_done == stream->slots)
		return -EAGAIN;
	memcpy(reply->head, data, HEAD_SIZE);
	reply->stream = stream;
	reply->op = (struct ferry_op){
		.size = sizeof(reply->op),
		.done = on_replied,
		.data = reply->head,
		.len = HEAD_SIZE,
	};
	err = ferry_reply(channel, request, &reply->op);
	state->replies_started += !err;
	return err;
}

static int on_message(struct ferry_channel *channel, void *context, const struct ferry_msg *msg)
{
	const void *data = msg->bulk.len ? msg->bulk_context : msg->data;
	struct stream *stream = context;
	int err = 0;

	if (msg->request)
		err = reply(channel, stream, msg->request, data);
	else if (!msg->bulk.len && stream_wants_answer(stream, message_seq(data)))
		err = ferry_send(channel, data, HEAD_SIZE);
	if (!err)
		stream_receive(stream, data, msg->bulk.len ?: msg->len);
	return err;
}

static const struct ferry_channel_ops receiver_ops = {
	.size = sizeof(receiver_ops),
	.recv = on_message,
	.get_buffer = on_get_buffer,
	.put_buffer = on_put_buffer,
	.disconnected = on_disconnected,
};

static struct shared_node *node_get(const struct endpoint *endpoint)
{
	static u32 serial;
	char name[FERRY_SERVICE_MAX];
	struct ferry_node_attr attr = {
		.size = sizeof(attr),
		.name = name,
		.net = endpoint->net,
		.addrs = endpoint->addrs,
		.num_addrs = endpoint->paths,
		.port = FIRST_PORT + serial % PORTS,
	};
	struct ferry_node *made;
	struct shared_node *node;

	list_for_each_entry(node, &nodes, link) {
		if (!strcmp(node->endpoint, endpoint->text)) {
			node->users++;
			return node;
		}
	}
	snprintf(name, sizeof(name), "bench%u", serial++);
	node = kzalloc_obj(*node);
	made = node ? ferry_node_create(&attr) : ERR_PTR(-ENOMEM);
	if (IS_ERR(made)) {
		kfree(node);
		return ERR_CAST(made);
	}
	strscpy(node->endpoint, endpoint->text);
	node->node = made;
	node->port = attr.port;
	node->users = 1;
	list_add(&node->link, &nodes);
	return node;
}

static int end_open(struct end *end, const struct endpoint *endpoint, const char *name)
{
	struct ferry_client_attr attr = { .size = sizeof(attr), .name = name };

	end->node = node_get(endpoint);
	if (IS_ERR(end->node))
		return PTR_ERR(end->node);
	attr.node = end->node->node;
	end->client = ferry_client_register(&attr);
	return PTR_ERR_OR_ZERO(end->client);
}

static void end_close(struct end *end)
{
	if (!IS_ERR_OR_NULL(end->client))
		ferry_client_unregister(end->client);
	if (IS_ERR_OR_NULL(end->node) || --end->node->users)
		return;
	ferry_node_destroy(end->node->node);
	list_del(&end->node->link);
	kfree(end->node);
}

static int allocate(struct stream *stream)
{
	struct ferry_state *state = stream->state;

	if (!is_bulk(stream) && !uses_requests(stream))
		return 0;
	state->sends = kvzalloc_objs(*state->sends, stream->slots);
	state->replies = kvzalloc_objs(*state->replies, stream->slots);
	state->sinks = buffers_alloc(stream->slots, stream->size, stream->contender->in_pieces);
	return state->sends && state->replies && state->sinks ? 0 : -ENOMEM;
}

static int ferry_stream_open(struct stream *stream)
{
	/* A message takes at most 24 bytes of the window, beyond those that are copied. */
	u32 needed = stream->slots * ((is_bulk(stream) ? 0 : stream->size) + 24);
	struct ferry_state *state = stream->state;
	struct ferry_listen_attr listen = {
		.size = sizeof(listen),
		.service = stream->name,
		.ops = &receiver_ops,
		.context = stream,
		.window = clamp(needed, FERRY_WINDOW_DEFAULT, FERRY_WINDOW_MAX),
		.depth = is_bulk(stream) || uses_requests(stream) ? stream->slots : 0,
		.flags = stream->contender->channel_flags,
	};
	struct ferry_connect_attr connect = {
		.size = sizeof(connect),
		.dest = &stream->to.addrs[0],
		.service = stream->name,
		.ops = &sender_ops,
		.context = stream,
		.window = listen.window,
		.depth = listen.depth,
		.flags = listen.flags | (stream->cpu < 0 ? 0 : FERRY_CHANNEL_CPU),
		.cpu = max(stream->cpu, 0),
	};
	int err = allocate(stream) ?:
		  end_open(&state->from, &stream->from, stream->name) ?:
		  end_open(&state->to, &stream->to, stream->name) ?:
		  PTR_ERR_OR_ZERO(ferry_listen(state->to.client, &listen));

	if (err)
		return err;
	connect.port = state->to.node->port;
	state->channel = ferry_connect(state->from.client, &connect);
	return PTR_ERR_OR_ZERO(state->channel) ?:
	       stream_await(stream, READ_ONCE(state->is_connected));
}

static void ferry_stream_close(struct stream *stream)
{
	struct ferry_state *state = stream->state;

	end_close(&state->from);
	end_close(&state->to);
	buffers_free(state->sinks, stream->slots);
	kvfree(state->sends);
	kvfree(state->replies);
}

#define FERRY_CONTENDER(title, ...) {			\
	.name = title,					\
	.owner = THIS_MODULE,				\
	.state_size = sizeof(struct ferry_state),	\
	.open = ferry_stream_open,			\
	.close = ferry_stream_close,			\
	.send = ferry_stream_send,			\
	__VA_ARGS__					\
}

const struct contender ferry_contender = FERRY_CONTENDER("ferry");
const struct contender ferry_request_contender = FERRY_CONTENDER("ferry_request");
const struct contender ferry_atomic_contender =
	FERRY_CONTENDER("ferry_atomic", .channel_flags = FERRY_CHANNEL_ATOMIC);
const struct contender ferry_pipeline_contender =
	FERRY_CONTENDER("ferry_pipeline", .channel_flags = FERRY_CHANNEL_PIPELINE);
const struct contender ferry_pieces_contender =
	FERRY_CONTENDER("ferry_pieces", .channel_flags = FERRY_CHANNEL_PIPELINE, .in_pieces = true);
