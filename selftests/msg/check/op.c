// SPDX-License-Identifier: GPL-2.0
/*
 * Submits operations, and checks that each completes once, with a result that fits what happened.
 */

#include "check.h"

/* A canary after the room for a reply. */
#define UNTOUCHED_BYTE	0x75

struct check_op *op_alloc(struct check_end *end, gfp_t gfp)
{
	struct check_op *op = kzalloc_obj(*op, gfp);

	if (!op)
		return NULL;
	op->end = end;
	op->data = kmalloc(FERRY_INLINE_MAX, gfp);
	op->reply = kmalloc(FERRY_INLINE_MAX, gfp);
	if (op->data && op->reply)
		return op;
	op_free(op);
	return NULL;
}

void op_free(struct check_op *op)
{
	buffer_free(op->end, op->bulk);
	buffer_free(op->end, op->reply_bulk);
	kfree(op->reply);
	kfree(op->data);
	kfree(op);
}

static int reserve(struct check_end *end, struct check_buffer **buffer, u32 size,
		   struct check_form form, gfp_t gfp)
{
	if (!size || buffer_suits(*buffer, size, form))
		return 0;
	buffer_free(end, *buffer);
	*buffer = buffer_alloc(size, form, gfp);
	return *buffer ? 0 : -ENOMEM;
}

int op_reserve(struct check_op *op, u32 bulk, u32 reply_bulk, struct check_form form, gfp_t gfp)
{
	return reserve(op->end, &op->bulk, bulk, form, gfp) ?:
	       reserve(op->end, &op->reply_bulk, reply_bulk, form, gfp);
}

void outcome_count(struct check_end *end, enum ferry_outcome outcome, u32 count)
{
	switch (outcome) {
	case FERRY_DELIVERED:
		counter_add(end, C_DELIVERED, count);
		return;
	case FERRY_NOT_DELIVERED:
		counter_add(end, C_NOT_DELIVERED, count);
		return;
	case FERRY_UNKNOWN:
		counter_add(end, C_UNKNOWN, count);
		return;
	}
	violation(end, "there is no outcome %d", outcome);
}

static void check_reply(struct check_op *op)
{
	const u32 room = op->op.reply_size, len = min(op->op.reply_len, room);
	const u32 bulk = op->op.reply_bulk_len;
	const u64 bulk_key = pattern_key(op->key, PART_REPLY_BULK);
	struct check_end *end = op->end;

	if ((!op->op.status && op->op.reply_len > room) || bulk > op_reply_room(op)) {
		violation(end, "a reply of %u and %u bytes exceeds its room", op->op.reply_len, bulk);
		return;
	}
	if (!pattern_holds(op->reply, len, pattern_key(op->key, PART_REPLY), 0) ||
	    (room < FERRY_INLINE_MAX && ((u8 *)op->reply)[room] != UNTOUCHED_BYTE))
		violation(end, "a reply of %u bytes is corrupt", len);
	if (bulk && !(bulk == op_reply_room(op) ?
		      buffer_received(op->reply_bulk, bulk, bulk_key, 0) :
		      buffer_holds(op->reply_bulk, 0, bulk, bulk_key, 0)))
		violation(end, "the %u bulk bytes of a reply are corrupt", bulk);
	counter_add(end, C_ANSWER_BYTES, len + bulk);
}

static void check_result(struct check_op *op)
{
	const int status = op->op.status;
	struct check_end *end = op->end;

	if (!status && op->op.outcome != FERRY_DELIVERED)
		violation(end, "an operation succeeded with outcome %u", op->op.outcome);
	if (op->kind == KIND_REQUEST && (!status || status == -EOVERFLOW))
		check_reply(op);
	if (op->kind == KIND_READ && !status &&
	    !buffer_received(op->bulk, op_bulk_len(op), op->key, op->target))
		violation(end, "a read of %u bytes at %llu is corrupt", op_bulk_len(op), op->target);
	if (status == -ETIMEDOUT && !op->op.timeout_ms)
		violation(end, "an operation with no timeout timed out");
}

static void count_result(struct check_op *op)
{
	const int status = op->op.status;
	struct check_end *end = op->end;

	if (op->kind == KIND_SG || op->kind == KIND_REQUEST) {
		outcome_count(end, op->op.outcome, 1);
		if (op->op.outcome == FERRY_NOT_DELIVERED)
			counter_add(end, C_SENT_DIGEST, -op->key);
	}
	counter_set(end, C_STATUS, -status);
	counter_set(end, C_OUTCOME, op->op.outcome);
	if (status == -ETIMEDOUT)
		counter_add(end, C_TIMED_OUT, 1);
	if (status == -ECANCELED)
		counter_add(end, C_CANCELLED, 1);
	counter_add(end, status ? C_FAILED : C_SUCCEEDED, 1);
}

static void op_done(struct ferry_channel *channel, struct ferry_op *done)
{
	struct check_op *op = done->context;
	const bool reply = op->kind == KIND_REPLY;
	struct check_end *end = op->end;

	callback_enter(end, channel, ON_DONE);
	if (!atomic_read(&op->busy)) {
		violation(end, "an operation completed twice, or after it was refused");
		callback_leave(end);
		return;
	}
	check_result(op);
	count_result(op);
	if (op->op.status) {
		buffer_poison(op->bulk);
		buffer_poison(op->reply_bulk);
	}
	atomic_set_release(&op->busy, 0);
	if (reply)
		reply_recycle(op);
	counter_add(end, C_COMPLETED, 1);
	jobs_kick(end);
	callback_act(end, ON_DONE);
	callback_leave(end);
}

void op_reset(struct check_op *op, enum check_kind kind)
{
	buffer_unpoison(op->end, op->bulk);
	buffer_unpoison(op->end, op->reply_bulk);
	op->kind = kind;
	op->op = (struct ferry_op){
		.size = sizeof(op->op), .done = op_done, .data = op->data, .context = op,
	};
}

static int op_call(struct check_op *op, u64 region)
{
	struct ferry_channel *channel = op->end->channel;

	switch (op->kind) {
	case KIND_REQUEST:
		op->op.reply = op->reply;
		if (op->op.reply_size < FERRY_INLINE_MAX)
			((u8 *)op->reply)[op->op.reply_size] = UNTOUCHED_BYTE;
		return ferry_request(channel, &op->op);
	case KIND_REPLY:
		return ferry_reply(channel, op->target, &op->op);
	case KIND_READ:
		return ferry_read(channel, region, op->target, &op->op);
	case KIND_WRITE:
		return ferry_write(channel, region, op->target, &op->op);
	default:
		return ferry_send_sg(channel, &op->op);
	}
}

int op_submit(struct check_op *op, u64 region)
{
	struct check_end *end = op->end;
	int error;

	atomic_set(&op->busy, 1);
	error = op_call(op, region);
	if (!error) {
		counter_add(end, C_STARTED, 1);
		return 0;
	}
	if (!atomic_xchg(&op->busy, 0))
		violation(end, "an operation completed, and was refused");
	if (error == -EAGAIN)
		counter_add(end, C_FULL, 1);
	else
		counter_set(end, C_REFUSAL, -error);
	return error;
}
