// SPDX-License-Identifier: GPL-2.0
/* Checks the number and every byte of each message that arrives, and replies to requests. */

#include <linux/unaligned.h>

#include "check.h"

static struct check_form end_form(struct check_end *end)
{
	guard(end)(end);
	return end->policy.form;
}

static struct check_buffer *buffer_take(struct check_end *end, u32 len)
{
	const struct check_form form = end_form(end);
	struct check_buffer *buffer;

	buffer = list_first_entry_or_null(&end->spare_buffers, struct check_buffer, link);
	if (buffer) {
		list_del(&buffer->link);
		if (buffer_suits(buffer, len, form)) {
			buffer_unpoison(end, buffer);
			return buffer;
		}
		buffer_free(end, buffer);
	}
	return buffer_alloc(roundup_pow_of_two(len), form, end_gfp(end));
}

static void buffer_return(struct check_end *end, const struct ferry_msg *msg)
{
	struct ferry_sg sg = { .len = msg->bulk.len };
	struct check_buffer *buffer;
	struct ferry_vec vec = {};

	list_for_each_entry(buffer, &end->lent_buffers, link) {
		if (buffer != msg->bulk_context)
			continue;
		buffer_describe(buffer, msg->bulk.len, &sg, &vec);
		if (memcmp(&sg, &msg->bulk, sizeof(sg)) || memcmp(&vec, &msg->bulk_vec, sizeof(vec)))
			violation(end, "a buffer came back with another description");
		list_move(&buffer->link, &end->spare_buffers);
		return;
	}
	violation(end, "a buffer came back twice");
}

static u32 stated_tag(const struct ferry_msg *msg)
{
	return msg->len < CHECK_TAG_LEN ? 0 : get_unaligned_le32(msg->data);
}

static int give_buffer(struct check_end *end, struct ferry_msg *msg)
{
	const u32 lent = list_count_nodes(&end->lent_buffers) + 1;
	struct check_buffer *buffer;

	if (!msg->bulk.len || msg->bulk.len > FERRY_BULK_MAX) {
		violation(end, "asked for a buffer of %u bytes", msg->bulk.len);
		return -EINVAL;
	}
	if (lent > end->policy.buffers_max)
		violation(end, "asked for %u buffers at once", lent);
	buffer = buffer_take(end, msg->bulk.len);
	if (!buffer)
		return -ENOMEM;
	buffer_set_canary(buffer, msg->bulk.len);
	buffer_describe(buffer, msg->bulk.len, &msg->bulk, &msg->bulk_vec);
	msg->bulk_context = buffer;
	buffer->tag = stated_tag(msg);
	list_add_tail(&buffer->link, &end->lent_buffers);
	if (lent > counter(end, C_BUFFERS_PEAK))
		counter_set(end, C_BUFFERS_PEAK, lent);
	counter_add(end, C_BUFFERS_GIVEN, 1);
	return 0;
}

int check_get_buffer(struct ferry_channel *channel, void *context, struct ferry_msg *msg)
{
	struct check_end *end = context;
	int error;

	callback_enter(end, channel, ON_GET_BUFFER);
	error = callback_act(end, ON_GET_BUFFER) ?: give_buffer(end, msg);
	callback_leave(end);
	return error;
}

void check_put_buffer(struct ferry_channel *channel, void *context, const struct ferry_msg *msg)
{
	struct check_end *end = context;

	callback_enter(end, channel, ON_PUT_BUFFER);
	if (msg->data)
		violation(end, "a message that is not delivered has data");
	buffer_poison(msg->bulk_context);
	buffer_return(end, msg);
	counter_add(end, C_BUFFERS_PUT, 1);
	callback_act(end, ON_PUT_BUFFER);
	callback_leave(end);
}

/* Sends the replies that wait, as far as the channel's depth allows. */
void replies_send(struct check_end *end)
{
	struct check_op *op, *next;

	guard(end)(end);
	if (end->policy.reply == REPLY_HOLD)
		return;
	list_for_each_entry_safe(op, next, &end->queued_replies, link) {
		const u32 bytes = op->op.len + op_bulk_len(op);
		const int error = op_submit(op, 0);

		if (error == -EAGAIN)
			return;
		/* The reply may have completed, but reply_recycle() waits for the lock. */
		list_del(&op->link);
		if (error)
			list_add(&op->link, &end->spare_replies);
		else
			counter_add(end, C_REPLY_BYTES, bytes);
	}
}

void reply_recycle(struct check_op *op)
{
	guard(end)(op->end);
	list_add(&op->link, &op->end->spare_replies);
}

/* Unless told otherwise, a reply is as long as its request and fills its room. */
static void reply_queue(struct check_end *end, const struct ferry_msg *msg, u64 key)
{
	const struct check_policy *policy = &end->policy;
	struct check_op *op;
	u32 bulk;

	guard(end)(end);
	if (policy->reply == REPLY_NEVER || policy->reply == REPLY_COPY)
		return;
	op = list_first_entry_or_null(&end->spare_replies, struct check_op, link);
	if (op)
		list_del(&op->link);
	else
		op = op_alloc(end, end_gfp(end));
	if (!op)
		return;
	bulk = policy->reply_bulk == CHECK_AS_REQUEST ? msg->reply_room : policy->reply_bulk;
	if (op_reserve(op, bulk, 0, policy->form, end_gfp(end))) {
		op_free(op);
		return;
	}

	op_reset(op, KIND_REPLY);
	op->target = msg->request;
	op->op.len = policy->reply_len == CHECK_AS_REQUEST ? msg->len : policy->reply_len;
	buffer_describe(op->bulk, bulk, &op->op.bulk, &op->op.bulk_vec);
	pattern_fill(op->data, op->op.len, pattern_key(key, PART_REPLY), 0);
	buffer_fill(op->bulk, 0, bulk, pattern_key(key, PART_REPLY_BULK), 0);
	list_add_tail(&op->link, &end->queued_replies);
}

/*
 * Returns the message's tag. A gap is no violation in itself, since the sender may have cancelled a
 * message or timed out. The script's audit compares the gaps with the sender's counters.
 */
static u32 check_number(struct check_end *end, const struct ferry_msg *msg)
{
	const u32 tag = msg->len < CHECK_TAG_LEN ?
		message_tag(FROM_TASK, end->expected[FROM_TASK]) : get_unaligned_le32(msg->data);
	const enum check_context from = tag % CHECK_CONTEXTS;
	const s32 gap = (s32)(tag - message_tag(from, end->expected[from])) / CHECK_CONTEXTS;

	if (gap < 0) {
		violation(end, "message %u came again or late, where %u was next",
			  tag / CHECK_CONTEXTS, end->expected[from]);
		return tag;
	}
	if (gap)
		counter_add(end, C_SKIPPED, gap);
	end->expected[from] += gap + 1;
	return tag;
}

static void take_message(struct check_end *end, const struct ferry_msg *msg)
{
	const u32 start = msg->len < CHECK_TAG_LEN ? 0 : CHECK_TAG_LEN;
	const u32 tag = check_number(end, msg);
	const u64 key = message_key(end->receive_seed, tag, msg->len, msg->bulk.len);

	if (msg->size < sizeof(*msg) || !IS_ALIGNED((unsigned long)msg->data, 8))
		violation(end, "a message is malformed");
	if (!pattern_holds(msg->data + start, msg->len - start, key, start))
		violation(end, "message %u, of %u bytes, is corrupt", tag / CHECK_CONTEXTS, msg->len);
	if (msg->bulk.len) {
		struct check_buffer *buffer = msg->bulk_context;

		if (!list_is_first(&buffer->link, &end->lent_buffers) || buffer->tag != stated_tag(msg))
			violation(end, "message %u had its buffer out of turn", tag / CHECK_CONTEXTS);
		if (!buffer_received(buffer, msg->bulk.len, pattern_key(key, PART_BULK), 0))
			violation(end, "the %u bulk bytes of message %u are corrupt", msg->bulk.len,
				  tag / CHECK_CONTEXTS);
		buffer_return(end, msg);
	}
	if (msg->request) {
		reply_queue(end, msg, key);
		replies_send(end);
		counter_add(end, C_REQUESTS, 1);
	}
	counter_add(end, C_RECEIVED_DIGEST, key);
	counter_add(end, C_RECEIVED_BYTES, msg->len + msg->bulk.len);
	counter_add(end, C_RECEIVED, 1);
}

/* Comes before the message is taken, since -EAGAIN has the message offered again. */
static int reply_by_copy(struct check_end *end, const struct ferry_msg *msg)
{
	const u64 key = message_key(end->receive_seed, stated_tag(msg), msg->len, msg->bulk.len);
	const u32 wanted = READ_ONCE(end->policy.reply_len);
	const u32 len = wanted == CHECK_AS_REQUEST ? msg->len : wanted;
	void *data = kmalloc(len, end_gfp(end));
	int error;

	if (!data)
		return -ENOMEM;
	pattern_fill(data, len, pattern_key(key, PART_REPLY), 0);
	error = with_irqs_off(ferry_reply_copy(end->channel, msg->request, data, len));
	kfree(data);
	if (error == -EAGAIN)
		counter_add(end, C_FULL, 1);
	else if (!error)
		counter_add(end, C_REPLY_BYTES, len);
	return error;
}

int check_recv(struct ferry_channel *channel, void *context, const struct ferry_msg *msg)
{
	struct check_end *end = context;
	int error;

	callback_enter(end, channel, ON_RECV);
	error = callback_act(end, ON_RECV);
	if (!error && msg->request && READ_ONCE(end->policy.reply) == REPLY_COPY)
		error = reply_by_copy(end, msg);
	if (!error)
		take_message(end, msg);
	callback_leave(end);
	return error;
}

void receiver_free(struct check_end *end)
{
	struct check_buffer *buffer, *next_buffer;
	struct check_op *op, *next_op;

	list_splice_init(&end->queued_replies, &end->spare_replies);
	list_for_each_entry_safe(op, next_op, &end->spare_replies, link)
		op_free(op);
	list_for_each_entry_safe(buffer, next_buffer, &end->spare_buffers, link)
		buffer_free(end, buffer);
}
