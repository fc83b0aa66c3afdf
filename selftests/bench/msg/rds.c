// SPDX-License-Identifier: GPL-2.0
/*
 * RDS over RDMA as a contender. It uses kernel sockets, so it pays for no system call. Each socket
 * has a receiving thread, and buffers so large that only the depth limits the stream.
 */
#include <linux/kthread.h>
#include <linux/module.h>
#include <linux/rds.h>
#include <net/sock.h>

#include "bench.h"

struct end {
	struct socket *socket;
	struct sockaddr_storage peer;
	struct task_struct *thread;
	void *rx;
};

struct rds_state {
	struct end from, to;
};

static int end_send(struct end *end, void *data, size_t len)
{
	struct msghdr header = { .msg_name = &end->peer, .msg_namelen = sizeof(struct sockaddr_in) };
	int sent = kernel_sendmsg(end->socket, &header, &(struct kvec){ data, len }, 1, len);

	return min(sent, 0);
}

/* kthread_stop() interrupts the wait. */
static int end_receive(struct end *end, size_t room)
{
	struct msghdr header = {};

	return kernel_recvmsg(end->socket, &header, &(struct kvec){ end->rx, room }, 1, room,
			      MSG_TRUNC);
}

static int take_answers(void *context)
{
	struct stream *stream = context;
	struct end *end = &((struct rds_state *)stream->state)->from;
	int len;

	while ((len = end_receive(end, HEAD_SIZE)) >= 0) {
		stream_take_answer(stream, end->rx, len);
		stream_pump(stream);
	}
	stream_fail(stream, len);
	return 0;
}

static int take_messages(void *context)
{
	struct stream *stream = context;
	struct end *end = &((struct rds_state *)stream->state)->to;
	int len, err = 0;

	while (!err && (len = end_receive(end, stream->size)) >= 0) {
		if (stream_wants_answer(stream, message_seq(end->rx)))
			err = end_send(end, end->rx, HEAD_SIZE);
		stream_receive(stream, end->rx, len);
	}
	stream_fail(stream, err ?: len);
	return 0;
}

static int end_open(struct stream *stream, struct end *end, const struct endpoint *own,
		    const struct endpoint *peer, int (*run)(void *stream))
{
	int transport = RDS_TRANS_IB, err;
	struct sockaddr_storage address;
	struct task_struct *thread;

	end->rx = kvzalloc(stream->size, GFP_KERNEL);
	if (!end->rx)
		return -ENOMEM;
	endpoint_to_sockaddr(own, 0, stream->port, &address);
	endpoint_to_sockaddr(peer, 0, stream->port, &end->peer);
	err = sock_create_kern(own->net, AF_RDS, SOCK_SEQPACKET, 0, &end->socket) ?:
	      end->socket->ops->setsockopt(end->socket, SOL_RDS, SO_RDS_TRANSPORT,
					   KERNEL_SOCKPTR(&transport), sizeof(transport)) ?:
	      kernel_bind(end->socket, (void *)&address, sizeof(struct sockaddr_in));
	if (err)
		return err;
	WRITE_ONCE(end->socket->sk->sk_sndbuf, SZ_256M);
	WRITE_ONCE(end->socket->sk->sk_rcvbuf, SZ_256M);

	thread = kthread_create(run, stream, "bench_rds");
	if (IS_ERR(thread))
		return PTR_ERR(thread);
	/* The priority of the workqueues in which the other contenders take completions. */
	set_user_nice(thread, MIN_NICE);
	end->thread = get_task_struct(thread);
	wake_up_process(thread);
	return 0;
}

static void end_close(struct end *end)
{
	if (end->thread)
		kthread_stop_put(end->thread);
	if (end->socket)
		sock_release(end->socket);
	kvfree(end->rx);
}

static int rds_open(struct stream *stream)
{
	struct rds_state *state = stream->state;

	return end_open(stream, &state->to, &stream->to, &stream->from, take_messages) ?:
	       end_open(stream, &state->from, &stream->from, &stream->to, take_answers);
}

static void rds_close(struct stream *stream)
{
	struct rds_state *state = stream->state;

	end_close(&state->from);
	end_close(&state->to);
}

static int rds_send(struct stream *stream, u32 seq, struct buffer *buffer)
{
	return end_send(&((struct rds_state *)stream->state)->from, buffer->data, stream->size);
}

const struct contender rds_contender = {
	.name = "rds",
	.owner = THIS_MODULE,
	.state_size = sizeof(struct rds_state),
	.sleeps = true,
	.open = rds_open,
	.close = rds_close,
	.send = rds_send,
};
