// SPDX-License-Identifier: GPL-2.0
/*
 * RTRS as a contender of ferry_bench; load_rtrs in lib/bench.sh loads it. A message is a write
 * request. It goes in the user header if it fits, since that needs no registration. RTRS confirms
 * it with an answer that has no payload, which is RTRS's quickest round trip. A kernel has one RTRS
 * server, so there is one stream at a time.
 */
#include <linux/module.h>

#include "bench.h"
#include "rtrs.h"

/* What fits in a page beside RTRS's own header. */
#define HEADER_MAX		(PAGE_SIZE - 64)
/* The values that rnbd uses. */
#define RECONNECT_SECONDS	30
#define RECONNECT_FOR_EVER	(-1)

struct request {
	struct stream *stream;
	struct rtrs_permit *permit;
	u32 seq;
	bool has_arrived;
	bool is_confirmed;
};

struct rtrs_state {
	struct rtrs_srv_ctx *server;
	struct rtrs_clt_sess *client;
	/* Serialises confirmations, which come on any CPU and in any order. */
	spinlock_t lock;
	struct request *requests;
};

static struct stream *current_stream;

static int on_request(void *priv, struct rtrs_srv_op *op, void *data, size_t data_len,
		      const void *header, size_t header_len)
{
	struct stream *stream = current_stream;
	struct rtrs_state *state = stream->state;
	const void *message = data_len ? data : header;
	u32 seq = message_seq(message);
	struct request *request = &state->requests[slot_of(stream, seq)];

	/* Check first, since the answer frees the buffer. A failover repeats requests. */
	if (stream_check(stream, seq, message, data_len ?: header_len) &&
	    seq == READ_ONCE(request->seq) && !xchg(&request->has_arrived, true))
		stream_count_received(stream);
	rtrs_srv_resp_rdma(op, 0);
	return 0;
}

static int on_server_link(struct rtrs_srv_sess *session, enum rtrs_srv_link_ev event, void *priv)
{
	return 0;
}

static void on_client_link(void *stream, enum rtrs_clt_link_ev event)
{
	if (event == RTRS_CLT_LINK_EV_DISCONNECTED)
		stream_fail(stream, -ECONNRESET);
}

static void on_confirmed(void *priv, int error)
{
	struct request *request = priv;
	struct stream *stream = request->stream;
	struct rtrs_state *state = stream->state;

	rtrs_clt_put_permit(state->client, request->permit);
	if (error) {
		stream_fail(stream, error);
		return;
	}
	scoped_guard(spinlock_bh, &state->lock) {
		request->is_confirmed = true;
		for (;;) {
			request = &state->requests[slot_of(stream, stream->confirmed)];
			if (!request->is_confirmed)
				break;
			request->is_confirmed = false;
			stream_confirm(stream, request->seq);
		}
	}
	stream_pump(stream);
}

static int rtrs_send(struct stream *stream, u32 seq, struct buffer *buffer)
{
	struct rtrs_state *state = stream->state;
	struct request *request = &state->requests[slot_of(stream, seq)];
	struct rtrs_clt_req_ops ops = { .priv = request, .conf_fn = on_confirmed };
	bool in_header = stream->size <= HEADER_MAX;
	struct kvec header = { buffer->data, in_header ? stream->size : 0 };
	int err;

	*request = (struct request){ .stream = stream, .seq = seq };
	request->permit = rtrs_clt_get_permit(state->client, RTRS_IO_CON, RTRS_PERMIT_NOWAIT);
	if (!request->permit)
		return -EAGAIN;
	/* RTRS chooses the path with per-CPU data. */
	local_bh_disable();
	err = rtrs_clt_request(WRITE, &ops, state->client, request->permit, &header, 1,
			       in_header ? 0 : stream->size, buffer->table.sgl,
			       in_header ? 0 : buffer->table.orig_nents);
	local_bh_enable();
	if (err)
		rtrs_clt_put_permit(state->client, request->permit);
	return err;
}

static int rtrs_open(struct stream *stream)
{
	static struct rtrs_srv_ops server_ops = { .rdma_ev = on_request, .link_ev = on_server_link };
	struct rtrs_clt_ops client_ops = { .priv = stream, .link_ev = on_client_link };
	struct sockaddr_storage from[PATHS_MAX], to[PATHS_MAX];
	struct rtrs_state *state = stream->state;
	struct rtrs_addr paths[PATHS_MAX];
	struct rtrs_attrs limits;
	u32 i;

	if (current_stream)
		return -EBUSY;
	current_stream = stream;
	spin_lock_init(&state->lock);
	state->requests = kzalloc_objs(*state->requests, stream->slots);
	if (!state->requests)
		return -ENOMEM;
	state->server = rtrs_srv_open(&server_ops, stream->port);
	if (IS_ERR(state->server))
		return PTR_ERR(state->server);

	for (i = 0; i < stream->to.paths; i++) {
		endpoint_to_sockaddr(&stream->from, i, 0, &from[i]);
		endpoint_to_sockaddr(&stream->to, i, stream->port, &to[i]);
		paths[i] = (struct rtrs_addr){ .src = &from[i], .dst = &to[i] };
	}
	state->client = rtrs_clt_open(&client_ops, stream->name, paths, i, stream->port, 0,
				      RECONNECT_SECONDS, RECONNECT_FOR_EVER, 0);
	if (IS_ERR(state->client))
		return PTR_ERR(state->client);
	if (rtrs_clt_query(state->client, &limits))
		return -ENOTCONN;
	return limits.queue_depth >= stream->slots && limits.max_io_size >= stream->size ?
	       0 : -EMSGSIZE;
}

static void rtrs_close(struct stream *stream)
{
	struct rtrs_state *state = stream->state;

	if (!IS_ERR_OR_NULL(state->client))
		rtrs_clt_close(state->client);
	if (!IS_ERR_OR_NULL(state->server))
		rtrs_srv_close(state->server);
	kfree(state->requests);
	if (current_stream == stream)
		current_stream = NULL;
}

static const struct contender rtrs_contender = {
	.name = "rtrs",
	.owner = THIS_MODULE,
	.state_size = sizeof(struct rtrs_state),
	.open = rtrs_open,
	.close = rtrs_close,
	.send = rtrs_send,
};

static int __init rtrs_bench_init(void)
{
	bench_set_extra_contender(&rtrs_contender);
	return 0;
}
module_init(rtrs_bench_init);

static void __exit rtrs_bench_exit(void)
{
	bench_set_extra_contender(NULL);
}
module_exit(rtrs_bench_exit);

MODULE_DESCRIPTION("RTRS as a contender of ferry_bench");
MODULE_LICENSE("GPL");
