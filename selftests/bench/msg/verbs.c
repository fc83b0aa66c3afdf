// SPDX-License-Identifier: GPL-2.0
/*
 * Raw verbs as a contender. With one work request for each message and no protocol, they are the
 * upper bound. Memory is mapped and registered once, small messages go inline, few sends are
 * signalled, and the receiver answers before it does anything else.
 *
 * In "send_*", messages go to posted receives. In "write_*" they go by RDMA WRITE, whose completion
 * confirms them, and the other end is not told.
 */
#include <linux/module.h>
#include <rdma/rdma_cm.h>

#include "bench.h"

#define INLINE_MAX	256
#define SIGNAL_EVERY	32
#define CM_TIMEOUT_MS	20000

struct slot {
	struct ib_cqe cqe;
	void *data;
	struct ib_sge sge;
	enum dma_data_direction direction;
	/* For writes: a source slot has its message's number, and a target slot has an MR. */
	u32 seq;
	struct ib_mr *mr;
};

struct end {
	struct stream *stream;
	struct rdma_cm_id *id;
	unsigned long events;
	struct ib_pd *pd;
	struct ib_cq *cq;
	struct ib_cqe sent;
	u32 sends;
	/* Where the other end's messages or answers land. */
	struct buffer *buffers;
	struct slot *rx;
	u32 rx_count;
};

struct verbs_state {
	struct rdma_cm_id *listener;
	struct end from, to;
	struct slot *sources;
	struct ib_cqe registered;
	bool is_registered;
};

static bool writes(const struct stream *stream)
{
	return stream->contender == &write_softirq_contender ||
	       stream->contender == &write_workqueue_contender;
}

static bool polls_in_softirq(const struct stream *stream)
{
	return stream->contender == &send_softirq_contender ||
	       stream->contender == &write_softirq_contender;
}

/* Returns the end that owns the CQ. After an error, fails the stream and returns NULL. */
static struct end *end_of(struct ib_cq *cq, const struct ib_wc *wc)
{
	struct end *end = cq->cq_context;

	if (wc->status == IB_WC_SUCCESS)
		return end;
	stream_fail(end->stream, -EIO);
	return NULL;
}

static void on_sent(struct ib_cq *cq, struct ib_wc *wc)
{
	end_of(cq, wc);
}

static int post(struct end *end, struct ib_send_wr *wr, const struct slot *slot, u32 len)
{
	struct ib_sge sge = { slot->sge.addr, len, slot->sge.lkey };

	if (len <= INLINE_MAX) {
		sge.addr = (uintptr_t)slot->data;
		wr->send_flags |= IB_SEND_INLINE;
	} else {
		ib_dma_sync_single_for_device(end->id->device, sge.addr, len, DMA_TO_DEVICE);
	}
	wr->sg_list = &sge;
	wr->num_sge = 1;
	return ib_post_send(end->id->qp, wr, NULL);
}

static int post_send(struct end *end, const struct slot *slot, u32 len)
{
	struct ib_send_wr wr = {
		.wr_cqe = &end->sent,
		.opcode = IB_WR_SEND,
		.send_flags = ++end->sends % SIGNAL_EVERY ? 0 : IB_SEND_SIGNALED,
	};

	return post(end, &wr, slot, len);
}

static int post_receive(struct end *end, struct slot *slot)
{
	struct ib_recv_wr wr = { .wr_cqe = &slot->cqe, .sg_list = &slot->sge, .num_sge = 1 };

	ib_dma_sync_single_for_device(end->id->device, slot->sge.addr, slot->sge.length,
				      DMA_FROM_DEVICE);
	return ib_post_recv(end->id->qp, &wr, NULL);
}

static int verbs_send(struct stream *stream, u32 seq, struct buffer *buffer)
{
	struct verbs_state *state = stream->state;

	return post_send(&state->from, &state->sources[slot_of(stream, seq)], stream->size);
}

static void on_received(struct ib_cq *cq, struct ib_wc *wc)
{
	struct slot *slot = container_of(wc->wr_cqe, struct slot, cqe);
	struct end *end = end_of(cq, wc);
	struct verbs_state *state;
	struct stream *stream;
	int err = 0;

	if (!end)
		return;
	stream = end->stream;
	state = stream->state;
	ib_dma_sync_single_for_cpu(end->id->device, slot->sge.addr, wc->byte_len, DMA_FROM_DEVICE);
	if (end == &state->from) {
		stream_take_answer(stream, slot->data, wc->byte_len);
		stream_pump(stream);
	} else {
		if (stream_wants_answer(stream, message_seq(slot->data)))
			err = post_send(end, slot, HEAD_SIZE);
		stream_receive(stream, slot->data, wc->byte_len);
	}
	err = err ?: post_receive(end, slot);
	if (err)
		stream_fail(stream, err);
}

static int verbs_write(struct stream *stream, u32 seq, struct buffer *buffer)
{
	struct verbs_state *state = stream->state;
	struct slot *source = &state->sources[slot_of(stream, seq)];
	struct ib_mr *target = state->to.rx[slot_of(stream, seq)].mr;
	struct ib_rdma_wr wr = {
		.wr.wr_cqe = &source->cqe,
		.wr.opcode = IB_WR_RDMA_WRITE,
		.wr.send_flags = stream_wants_answer(stream, seq) ? IB_SEND_SIGNALED : 0,
		.remote_addr = target->iova,
		.rkey = target->rkey,
	};

	source->seq = seq;
	return post(&state->from, &wr.wr, source, stream->size);
}

static void on_written(struct ib_cq *cq, struct ib_wc *wc)
{
	u32 last = container_of(wc->wr_cqe, struct slot, cqe)->seq, seq;
	struct end *end = end_of(cq, wc);
	struct verbs_state *state;
	struct stream *stream;

	if (!end)
		return;
	stream = end->stream;
	state = stream->state;
	for (seq = stream->confirmed; seq != last + 1; seq++) {
		struct slot *target = &state->to.rx[slot_of(stream, seq)];

		ib_dma_sync_single_for_cpu(state->to.id->device, target->sge.addr, stream->size,
					   DMA_FROM_DEVICE);
		stream_receive(stream, target->data, stream->size);
	}
	stream_confirm(stream, last);
	stream_pump(stream);
}

static int on_cm_event(struct rdma_cm_id *id, struct rdma_cm_event *event)
{
	struct end *end = id->context;

	switch (event->event) {
	case RDMA_CM_EVENT_CONNECT_REQUEST:
		if (cmpxchg(&end->id, NULL, id))
			return -EBUSY;
		fallthrough;
	case RDMA_CM_EVENT_ADDR_RESOLVED:
	case RDMA_CM_EVENT_ROUTE_RESOLVED:
	case RDMA_CM_EVENT_ESTABLISHED:
		set_bit(event->event, &end->events);
		wake_up(&end->stream->wait);
		break;
	default:
		stream_fail(end->stream, -ECONNRESET);
	}
	return 0;
}

static int end_await(struct end *end, enum rdma_cm_event_type event)
{
	return stream_await(end->stream, test_bit(event, &end->events));
}

static void slots_unmap(struct end *end, struct slot *slots, u32 count)
{
	while (slots && count--) {
		struct slot *slot = &slots[count];

		if (slot->mr)
			ib_dereg_mr(slot->mr);
		if (slot->data)
			ib_dma_unmap_single(end->pd->device, slot->sge.addr, slot->sge.length,
					    slot->direction);
	}
	kfree(slots);
}

static struct slot *slots_map(struct end *end, const struct buffer *buffers, u32 count, u32 size,
			      enum dma_data_direction direction)
{
	struct slot *slots = kzalloc_objs(*slots, count);
	u32 i;

	for (i = 0; slots && i < count; i++) {
		u64 addr = ib_dma_map_single(end->pd->device, buffers[i].data, size, direction);

		if (ib_dma_mapping_error(end->pd->device, addr)) {
			slots_unmap(end, slots, i);
			return NULL;
		}
		slots[i] = (struct slot){
			.cqe.done = direction == DMA_TO_DEVICE ? on_written : on_received,
			.data = buffers[i].data,
			.sge = { addr, size, end->pd->local_dma_lkey },
			.direction = direction,
		};
	}
	return slots;
}

static struct ib_cq *end_alloc_cq(struct end *end, u32 entries)
{
	enum ib_poll_context context =
		polls_in_softirq(end->stream) ? IB_POLL_SOFTIRQ : IB_POLL_WORKQUEUE;
	struct ib_device *device = end->id->device;
	int cpu = end->stream->cpu;

	if (cpu < 0)
		return ib_alloc_cq_any(device, end, entries, context);
	/* Sharing a vector would hold this baseline back. */
	if (cpu >= device->num_comp_vectors)
		return ERR_PTR(-ERANGE);
	return ib_alloc_cq(device, end, entries, cpu, context);
}

/* Creates the end's PD, CQ and QP, and @count receive buffers. */
static int end_prepare(struct end *end, u32 count, u32 size)
{
	/* An answer may overtake the completions of the sends before it. */
	u32 depth = 2 * (end->stream->slots + SIGNAL_EVERY), i;
	struct ib_qp_init_attr attr = {
		.cap = { .max_send_wr = depth, .max_recv_wr = count + 1, .max_send_sge = 1,
			 .max_recv_sge = 1, .max_inline_data = INLINE_MAX },
		.sq_sig_type = IB_SIGNAL_REQ_WR,
		.qp_type = IB_QPT_RC,
	};
	int err;

	end->sent.done = on_sent;
	end->pd = ib_alloc_pd(end->id->device, 0);
	if (IS_ERR(end->pd))
		return PTR_ERR(end->pd);
	end->cq = end_alloc_cq(end, depth + count + 1);
	if (IS_ERR(end->cq))
		return PTR_ERR(end->cq);
	end->rx_count = count;
	end->buffers = buffers_alloc(count, size, false);
	if (end->buffers)
		end->rx = slots_map(end, end->buffers, count, size, DMA_FROM_DEVICE);
	if (!end->rx)
		return -ENOMEM;

	attr.send_cq = end->cq;
	attr.recv_cq = end->cq;
	err = rdma_create_qp(end->id, end->pd, &attr);
	for (i = 0; i < count && !err && !writes(end->stream); i++)
		err = post_receive(end, &end->rx[i]);
	return err;
}

static void on_registered(struct ib_cq *cq, struct ib_wc *wc)
{
	struct end *end = end_of(cq, wc);

	WRITE_ONCE(container_of(wc->wr_cqe, struct verbs_state, registered)->is_registered, true);
	if (end)
		wake_up(&end->stream->wait);
}

static int register_target(struct stream *stream, struct slot *slot)
{
	struct verbs_state *state = stream->state;
	struct ib_reg_wr wr = {
		.wr = { .wr_cqe = &state->registered, .opcode = IB_WR_REG_MR,
			.send_flags = IB_SEND_SIGNALED },
		.access = IB_ACCESS_LOCAL_WRITE | IB_ACCESS_REMOTE_WRITE,
	};
	struct scatterlist sg;

	wr.mr = ib_alloc_mr(state->to.pd, IB_MR_TYPE_MEM_REG, DIV_ROUND_UP(stream->size, PAGE_SIZE));
	if (IS_ERR(wr.mr))
		return PTR_ERR(wr.mr);
	slot->mr = wr.mr;
	sg_init_one(&sg, slot->data, stream->size);
	sg_dma_address(&sg) = slot->sge.addr;
	sg_dma_len(&sg) = stream->size;
	if (ib_map_mr_sg(wr.mr, &sg, 1, NULL, PAGE_SIZE) != 1)
		return -EINVAL;
	wr.key = wr.mr->rkey;
	state->registered.done = on_registered;
	state->is_registered = false;
	return ib_post_send(state->to.id->qp, &wr.wr, NULL) ?:
	       stream_await(stream, READ_ONCE(state->is_registered));
}

static int end_accept(struct end *end, struct rdma_conn_param *param)
{
	int err;

	rdma_lock_handler(end->id);
	err = rdma_accept(end->id, param);
	rdma_unlock_handler(end->id);
	return err;
}

static int verbs_open(struct stream *stream)
{
	struct rdma_conn_param param = { .retry_count = 7, .rnr_retry_count = 7 };
	struct verbs_state *state = stream->state;
	struct end *from = &state->from, *to = &state->to;
	struct sockaddr_storage source, target;
	u32 i;
	int err;

	if (stream->size > KMALLOC_MAX_SIZE)
		return -EMSGSIZE;
	from->stream = stream;
	to->stream = stream;
	endpoint_to_sockaddr(&stream->from, 0, 0, &source);
	endpoint_to_sockaddr(&stream->to, 0, stream->port, &target);
	state->listener = rdma_create_id(stream->to.net, on_cm_event, to, RDMA_PS_TCP, IB_QPT_RC);
	from->id = rdma_create_id(stream->from.net, on_cm_event, from, RDMA_PS_TCP, IB_QPT_RC);

	/* The receiver has a spare buffer, since it answers before it posts one again. */
	err = PTR_ERR_OR_ZERO(state->listener) ?: PTR_ERR_OR_ZERO(from->id) ?:
	      rdma_bind_addr(state->listener, (struct sockaddr *)&target) ?:
	      rdma_listen(state->listener, 1) ?:
	      rdma_resolve_addr(from->id, (struct sockaddr *)&source, (struct sockaddr *)&target,
				CM_TIMEOUT_MS) ?:
	      end_await(from, RDMA_CM_EVENT_ADDR_RESOLVED) ?:
	      rdma_resolve_route(from->id, CM_TIMEOUT_MS) ?:
	      end_await(from, RDMA_CM_EVENT_ROUTE_RESOLVED) ?:
	      end_prepare(from, ANSWERS_MAX, HEAD_SIZE) ?:
	      rdma_connect(from->id, &param) ?:
	      end_await(to, RDMA_CM_EVENT_CONNECT_REQUEST) ?:
	      end_prepare(to, stream->slots + 1, stream->size) ?:
	      end_accept(to, &param) ?:
	      end_await(from, RDMA_CM_EVENT_ESTABLISHED) ?:
	      end_await(to, RDMA_CM_EVENT_ESTABLISHED);
	for (i = 0; i < stream->slots && !err && writes(stream); i++)
		err = register_target(stream, &to->rx[i]);
	if (err)
		return err;
	state->sources = slots_map(from, stream->sources, stream->slots, stream->size,
				   DMA_TO_DEVICE);
	return state->sources ? 0 : -ENOMEM;
}

static void end_stop(struct end *end)
{
	if (IS_ERR_OR_NULL(end->id) || !end->id->qp)
		return;
	rdma_disconnect(end->id);
	ib_drain_qp(end->id->qp);
	rdma_destroy_qp(end->id);
}

static void end_free(struct end *end)
{
	slots_unmap(end, end->rx, end->rx_count);
	buffers_free(end->buffers, end->rx_count);
	if (!IS_ERR_OR_NULL(end->cq))
		ib_free_cq(end->cq);
	if (!IS_ERR_OR_NULL(end->pd))
		ib_dealloc_pd(end->pd);
	if (!IS_ERR_OR_NULL(end->id))
		rdma_destroy_id(end->id);
}

static void verbs_close(struct stream *stream)
{
	struct verbs_state *state = stream->state;

	if (!IS_ERR_OR_NULL(state->listener))
		rdma_destroy_id(state->listener);
	end_stop(&state->from);
	end_stop(&state->to);
	slots_unmap(&state->from, state->sources, stream->slots);
	end_free(&state->from);
	end_free(&state->to);
}

#define VERBS_CONTENDER(title, function) {		\
	.name = title,					\
	.owner = THIS_MODULE,				\
	.state_size = sizeof(struct verbs_state),	\
	.open = verbs_open,				\
	.close = verbs_close,				\
	.send = function,				\
}

const struct contender send_softirq_contender = VERBS_CONTENDER("send_softirq", verbs_send);
const struct contender send_workqueue_contender = VERBS_CONTENDER("send_workqueue", verbs_send);
const struct contender write_softirq_contender = VERBS_CONTENDER("write_softirq", verbs_write);
const struct contender write_workqueue_contender = VERBS_CONTENDER("write_workqueue", verbs_write);
