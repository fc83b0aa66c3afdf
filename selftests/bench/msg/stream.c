// SPDX-License-Identifier: GPL-2.0
/* Makes, checks and times the messages of a stream. */
#include <linux/module.h>
#include <linux/timekeeping.h>

#include "bench.h"

/* The 8 bytes at offset @at of message @seq. */
static u64 word(u32 seq, size_t at)
{
	return (u64)at << 32 | seq;
}

/*
 * Returns the offset of the next word to fill or check. So that the checks do not outweigh the
 * transport, a timed round uses only a message's head, one word of each page, and the last word.
 */
static size_t next_word(const struct stream *stream, size_t at, size_t len)
{
	size_t next = at + sizeof(u64);

	if (stream->warms_up || next == len)
		return next;
	return min(round_up(next, SZ_4K), len - sizeof(u64));
}

/* The offset in the buffer of a message's byte @at. The head is always at the start. */
static size_t position(const struct stream *stream, size_t at)
{
	return stream->contender->in_pieces ? at + round_down(at, PIECE_SIZE) : at;
}

static void fill(const struct stream *stream, u32 seq, void *data)
{
	size_t at;

	for (at = 0; at < HEAD_SIZE; at += sizeof(u64))
		*(u64 *)(data + at) = word(seq, at);
	for (; at < stream->size; at = next_word(stream, at, stream->size))
		*(u64 *)(data + position(stream, at)) = word(seq, at);
}

static bool is_intact(const struct stream *stream, u32 seq, const void *data, size_t len)
{
	u64 wrong = 0;
	size_t at;

	for (at = 0; at < HEAD_SIZE; at += sizeof(u64))
		wrong |= *(const u64 *)(data + at) ^ word(seq, at);
	for (; at < len; at = next_word(stream, at, len))
		wrong |= *(const u64 *)(data + position(stream, at)) ^ word(seq, at);
	return !wrong;
}

void stream_fail(struct stream *stream, int error)
{
	cmpxchg(&stream->error, 0, error);
	wake_up(&stream->wait);
}
EXPORT_SYMBOL_GPL(stream_fail);

/* Fails the stream unless @data is the whole of message @seq. */
bool stream_check(struct stream *stream, u32 seq, const void *data, size_t len)
{
	if (len == stream->size && is_intact(stream, seq, data, len))
		return true;
	stream_fail(stream, -EBADMSG);
	return false;
}
EXPORT_SYMBOL_GPL(stream_check);

/* The message's answer may have ended the round already; then stream_wait() needs waking. */
void stream_count_received(struct stream *stream)
{
	atomic_inc_return(&stream->received);
	if (READ_ONCE(stream->is_over))
		wake_up(&stream->wait);
}
EXPORT_SYMBOL_GPL(stream_count_received);

/* Checks and counts the next message, for a contender that receives in order. */
void stream_receive(struct stream *stream, const void *data, size_t len)
{
	stream_check(stream, atomic_read(&stream->received), data, len);
	stream_count_received(stream);
}

/* A round ends with a message that is answered. */
static bool has_sent_all(const struct stream *stream)
{
	return READ_ONCE(stream->confirmed_ns) >= READ_ONCE(stream->until_ns) &&
	       stream_wants_answer(stream, stream->sent - 1);
}

static void send_more(struct stream *stream)
{
	/* Pairs with stream_confirm(), which is done with the slots that it frees. */
	u32 confirmed = smp_load_acquire(&stream->confirmed);
	int err = 0;

	while (!err && stream->sent - confirmed < stream->depth && !has_sent_all(stream)) {
		u32 seq = stream->sent, slot = slot_of(stream, seq);

		fill(stream, seq, stream->sources[slot].data);
		if (stream_wants_answer(stream, seq))
			stream->sent_ns[slot] = ktime_get_ns();
		err = stream->contender->send(stream, seq, &stream->sources[slot]);
		stream->sent += !err;
	}
	if (err && err != -EAGAIN)
		stream_fail(stream, err);
	if (stream->sent == confirmed && has_sent_all(stream)) {
		WRITE_ONCE(stream->is_over, true);
		wake_up(&stream->wait);
	}
}

/*
 * Sends what the depth allows. Some contenders sleep, so no lock is taken: if a call is in
 * progress, a second caller makes that call go round again, and returns.
 */
void stream_pump(struct stream *stream)
{
	int calls = 1;

	if (atomic_inc_return(&stream->pump_calls) > 1)
		return;
	do {
		/* Pairs with stream_start(). */
		if (!smp_load_acquire(&stream->is_over) && !READ_ONCE(stream->error))
			send_more(stream);
		calls = atomic_sub_return(calls, &stream->pump_calls);
	} while (calls);
}
EXPORT_SYMBOL_GPL(stream_pump);

/*
 * Records that all messages up to @seq have arrived. Calls must not overlap, and the caller must
 * then call stream_pump().
 */
void stream_confirm(struct stream *stream, u32 seq)
{
	u64 now = ktime_get_ns();

	if (seq - stream->confirmed >= stream->depth) {
		stream_fail(stream, -EILSEQ);
		return;
	}
	if (stream->is_timed && stream_wants_answer(stream, seq)) {
		u64 round_trip = now - stream->sent_ns[slot_of(stream, seq)];

		histogram_add(&stream->round, round_trip);
		histogram_add(&stream->all_rounds, round_trip);
	}
	stream->longest_gap_ns = max(stream->longest_gap_ns, now - stream->confirmed_ns);
	WRITE_ONCE(stream->confirmed_ns, now);
	/* Pairs with send_more(). */
	smp_store_release(&stream->confirmed, seq + 1);
}
EXPORT_SYMBOL_GPL(stream_confirm);

void stream_take_answer(struct stream *stream, const void *data, size_t len)
{
	if (len == HEAD_SIZE && is_intact(stream, message_seq(data), data, len))
		stream_confirm(stream, message_seq(data));
	else
		stream_fail(stream, -EBADMSG);
}

static void pump_first(struct work_struct *work)
{
	struct stream *stream = container_of(work, struct stream, first_pump);

	/* A confirmation that interrupted the pump would leave its sending to this thread. */
	if (!stream->contender->sleeps)
		local_bh_disable();
	stream_pump(stream);
	if (!stream->contender->sleeps)
		local_bh_enable();
}

void stream_init(struct stream *stream)
{
	stream->cpu = -1;
	stream->is_over = true;
	init_waitqueue_head(&stream->wait);
	INIT_WORK(&stream->first_pump, pump_first);
}

/* For a stream that has a CPU, this does not sleep. */
void stream_start(struct stream *stream, u32 depth, u32 ms, bool warms_up)
{
	stream->depth = depth;
	stream->stride = max(depth / 4, 1);
	stream->first = stream->sent;
	stream->warms_up = warms_up;
	stream->is_timed = ms && !warms_up;
	stream->longest_gap_ns = 0;
	memset(&stream->round, 0, sizeof(stream->round));
	stream->began_ns = ktime_get_ns();
	stream->confirmed_ns = stream->began_ns;
	stream->until_ns = ms ? stream->began_ns + (u64)ms * NSEC_PER_MSEC : U64_MAX;
	/* Publishes the round: a late stream_pump() of the previous round may see it at once. */
	smp_store_release(&stream->is_over, false);
	if (stream->cpu < 0)
		pump_first(&stream->first_pump);
	else
		queue_work_on(stream->cpu, system_highpri_wq, &stream->first_pump);
}

void stream_stop(struct stream *stream)
{
	WRITE_ONCE(stream->until_ns, ktime_get_ns());
}

/* Waits until the round is over, and all of its messages have been checked. */
int stream_wait(struct stream *stream)
{
	return stream_await(stream, READ_ONCE(stream->is_over) &&
				    atomic_read(&stream->received) == stream->sent);
}
