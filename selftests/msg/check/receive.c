// SPDX-License-Identifier: GPL-2.0
/* Checks the number and every byte of what arrives, and answers requests. */

#include <linux/unaligned.h>

#include "check.h"

static struct check_buffer *buffer_take(struct check_end *end, u32 len)
{
	const enum check_layout layout = READ_ONCE(end->habits.layout);
	struct check_buffer *buffer;

	buffer = list_first_entry_or_null(&end->spare_buffers, struct check_buffer, link);
	if (buffer) {
		list_del(&buffer->link);
		if (buffer->size >= len && buffer->layout == layout) {
			buffer_unseal(end, buffer);
			return buffer;
		}
		buffer_free(end, buffer);
	}
	return buffer_alloc(roundup_pow_of_two(len), layout);
}

static void buffer_return(struct check_end *end, struct check_buffer *buffer)
{
	if (!end->lent_buffers) {
		violation(end, "a buffer came back twice");
		return;
	}
	end->lent_buffers--;
	list_add(&buffer->link, &end->spare_buffers);
}

static int give_buffer(struct check_end *end, struct ferry_msg *msg)
{
	struct check_buffer *buffer;

	if (!msg->bulk.len || msg->bulk.len > FERRY_BULK_MAX) {
		violation(end, "asked for a buffer of %u bytes", msg->bulk.len);
		return -EINVAL;
	}
	buffer = buffer_take(end, msg->bulk.len);
	if (!buffer)
		return -ENOMEM;
	buffer_fence(buffer, msg->bulk.len);
	msg->bulk = buffer_sg(buffer, msg->bulk.len);
	msg->bulk_context = buffer;
	end->lent_buffers++;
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
	buffer_seal(msg->bulk_context);
	buffer_return(end, msg->bulk_context);
	counter_add(end, C_BUFFERS_PUT, 1);
	callback_act(end, ON_PUT_BUFFER);
	callback_leave(end);
}

/* Sends the replies that wait, as far as the channel's depth allows. */
void replies_send(struct check_end *end)
{
	struct check_op *op, *next;

	guard(mutex)(&end->lock);
	if (end->habits.reply == REPLY_HOLD)
		return;
	list_for_each_entry_safe(op, next, &end->queued_replies, link) {
		const u32 bytes = op->op.len + op->op.bulk.len;
		const int error = op_submit(op, 0);

		if (error == -EAGAIN)
			return;
		/* Its completion needs the lock to touch the link. */
		list_del(&op->link);
		if (error)
			list_add(&op->link, &end->spare_replies);
		else
			counter_add(end, C_REPLY_BYTES, bytes);
	}
}

void reply_recycle(struct check_op *op)
{
	guard(mutex)(&op->end->lock);
	list_add(&op->link, &op->end->spare_replies);
}

/* Unless told otherwise, a reply is as long as its request and fills its room. */
static void reply_queue(struct check_end *end, const struct ferry_msg *msg, u64 key)
{
	const struct check_habits *habits = &end->habits;
	struct check_op *op;
	u32 bulk;

	guard(mutex)(&end->lock);
	if (habits->reply == REPLY_NEVER)
		return;
	op = list_first_entry_or_null(&end->spare_replies, struct check_op, link);
	if (op)
		list_del(&op->link);
	else
		op = op_alloc(end);
	bulk = habits->reply_bulk == CHECK_AS_ASKED ? msg->reply_room : habits->reply_bulk;
	if (op_reserve(op, bulk, 0, habits->layout)) {
		op_free(op);
		return;
	}

	op_reset(op, KIND_REPLY);
	op->target = msg->request;
	op->op.len = habits->reply_len == CHECK_AS_ASKED ? msg->len : habits->reply_len;
	op->op.bulk = buffer_sg(op->bulk, bulk);
	pattern_fill(op->data, op->op.len, pattern_key(key, PART_REPLY), 0);
	buffer_fill(op->bulk, 0, bulk, pattern_key(key, PART_REPLY_BULK), 0);
	list_add_tail(&op->link, &end->queued_replies);
}

/*
 * Returns the message's tag. A gap is not wrong in itself, as the sender may
 * have given a message up: the audit compares the two ends.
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
		if (!buffer_received(msg->bulk_context, msg->bulk.len, pattern_key(key, PART_BULK), 0))
			violation(end, "the %u bulk bytes of message %u are corrupt", msg->bulk.len,
				  tag / CHECK_CONTEXTS);
		buffer_return(end, msg->bulk_context);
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

int check_recv(struct ferry_channel *channel, void *context, const struct ferry_msg *msg)
{
	struct check_end *end = context;
	int error;

	callback_enter(end, channel, ON_RECV);
	error = callback_act(end, ON_RECV);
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
