// SPDX-License-Identifier: GPL-2.0
/* The part of the protocol that a well-behaved peer needs: frames, credits and one channel. */
#include <linux/random.h>

#include "rogue.h"

#define KEEPALIVE	(HZ / 5)

static void chunk_receive(struct rx *rx, const struct wire_chunk *chunk, u32 len)
{
	const void *body = chunk + 1;
	const struct wire_accept *accept = body;
	const struct wire_close *close = body;
	const struct wire_down *down = body;

	rx->resets += chunk->kind == WIRE_RESET;
	if (chunk->kind == WIRE_DOWN && !(le32_to_cpu(down->flags) & WIRE_ASK))
		rx->down = le64_to_cpu(down->name);
	rx->accepts += chunk->kind == WIRE_ACCEPT;
	if (chunk->kind == WIRE_CLOSE) {
		rx->refusals++;
		rx->refusal = le16_to_cpu(close->status);
	}
	if (le32_to_cpu(chunk->channel) != ROGUE_CHANNEL)
		return;

	switch (chunk->kind) {
	case WIRE_ACCEPT:
		rx->channel = le32_to_cpu(accept->from);
		break;
	case WIRE_DATA:
		rx->stream = le64_to_cpup(body) + len - sizeof(__le64);
		rx->word = le64_to_cpup(body + len - sizeof(__le64));
		break;
	case WIRE_BORROW:
		rx->borrowed = true;
		break;
	case WIRE_LEND:
		memcpy(&rx->lend, body, sizeof(rx->lend));
		rx->lent = true;
		break;
	case WIRE_RECALL:
		rx->recalled = true;
		break;
	case WIRE_RETURN_KEYS:
		rx->key_returns++;
		break;
	}
}

/* The target is trusted to send whole frames. */
void frame_receive(struct lane *lane, const void *frame, u32 len)
{
	const struct wire_frame *header = frame;
	u32 at = sizeof(*header);

	lane->credits += le16_to_cpu(header->credits);
	lane->credits_owed++;
	lane->rx.frames++;
	lane->rx.probed |= header->flags & WIRE_PROBE;
	while (at < len) {
		const struct wire_chunk *chunk = frame + at;

		chunk_receive(&lane->rx, chunk, le16_to_cpu(chunk->len));
		at += sizeof(*chunk) + le16_to_cpu(chunk->len);
	}
}

/* Starts a frame, whether or not there is a credit for it. */
void frame_start(struct lane *lane)
{
	lane->len = sizeof(struct wire_frame);
}

/* Starts a frame once there is a credit for it. Fails if the lane is lost first. */
bool frame_begin(struct lane *lane)
{
	if (!POLL_UNTIL(lane, lane->credits > 1 || lane_is_lost(lane)))
		return false;
	frame_start(lane);
	return !lane_is_lost(lane);
}

/* Returns the chunk's body, which is zeroed if @body is NULL. */
void *frame_add(struct lane *lane, u8 kind, u32 channel, const void *body, u16 len)
{
	struct wire_chunk *chunk = (void *)lane->scratch + lane->len;

	*chunk = (struct wire_chunk) {
		.kind = kind, .len = cpu_to_le16(len), .channel = cpu_to_le32(channel),
	};
	lane->len += sizeof(*chunk) + len;
	return body ? memcpy(chunk + 1, body, len) : memset(chunk + 1, 0, len);
}

/* Writes a correct header, which the caller may spoil before frame_post(). */
struct wire_frame *frame_finish(struct lane *lane)
{
	struct wire_frame *header = (void *)lane->scratch;
	u16 given = lane->keeps_credits ? 0 : lane->credits_owed;

	*header = (struct wire_frame) {
		.version = WIRE_VERSION,
		.credits = cpu_to_le16(given),
		.len = cpu_to_le16(lane->len),
		.sequence = cpu_to_le16(lane->sequence++),
	};
	lane->credits_owed -= given;
	return header;
}

bool frame_post(struct lane *lane)
{
	lane->credits--;
	lane->rx.probed = false;
	lane->last_sent = jiffies;
	return lane_post(lane, IB_WR_SEND, lane->len, 0, 0);
}

bool frame_send(struct lane *lane)
{
	frame_finish(lane);
	return frame_post(lane);
}

/* Waits briefly for a message, and then sends a keepalive or returns credits if that is due. */
void lane_idle(struct lane *lane)
{
	DEFINE_WAIT_FUNC(wait, woken_wake_function);
	unsigned int seen = lane->rx.handshake_msgs + lane->rx.frames;

	add_wait_queue(&progress, &wait);
	lane_poll(lane);
	if (lane->rx.handshake_msgs + lane->rx.frames == seen)
		wait_woken(&wait, TASK_UNINTERRUPTIBLE, HZ / 50);
	remove_wait_queue(&progress, &wait);
	lane_poll(lane);

	if (lane->silent || lane->credits < (lane->credits_owed ? 1 : 2))
		return;
	if (lane->rx.probed || time_after(jiffies, lane->last_sent + KEEPALIVE) ||
	    (!lane->keeps_credits && lane->credits_owed >= LANE_BUFFERS / 2)) {
		frame_start(lane);
		frame_send(lane);
	}
}

/* Sends one chunk for ROGUE_CHANNEL. Whether it arrives is for the case to find out. */
bool send_chunk(struct lane *lane, u8 kind, const void *body, u16 len)
{
	if (!TRUE(frame_begin(lane)))
		return false;
	frame_add(lane, kind, lane->rx.channel, body, len);
	frame_send(lane);
	return true;
}

void frame_add_open(struct lane *lane, u32 channel)
{
	struct wire_open open = {
		.window = cpu_to_le32(FERRY_WINDOW_MIN), .service = TARGET_SERVICE,
	};

	frame_add(lane, WIRE_OPEN, channel, &open, sizeof(open));
}

/* Builds a Data chunk's body for the stream's next message, and advances the stream. */
struct wire_word next_word(struct lane *lane, u64 word)
{
	struct wire_word data = {
		.offset = cpu_to_le64(lane->offset),
		.record = { .kind = WIRE_MESSAGE, .len = cpu_to_le16(sizeof(data.word)) },
		.word = cpu_to_le64(word),
	};

	lane->offset += WIRE_WORD_SIZE;
	return data;
}

/* Sends a word and waits for its echo, which shows that the lane and its channel work. */
bool echo_works(struct lane *lane)
{
	u64 word = get_random_u64() | 1;
	struct wire_word data = next_word(lane, word);

	return send_chunk(lane, WIRE_DATA, &data, sizeof(data)) &&
	       POLL_UNTIL(lane, lane->rx.word == word || lane_is_lost(lane)) &&
	       TRUE(!lane_is_lost(lane));
}

/* Connects, opens ROGUE_CHANNEL, and has one message echoed on it. */
bool open_channel(struct lane *lane)
{
	lane->target = target_expect(&lane->hello);
	if (!TRUE(lane->target) || !lane_connect(lane) || !TRUE(frame_begin(lane)))
		return false;

	frame_add_open(lane, ROGUE_CHANNEL);
	return TRUE(frame_send(lane)) &&
	       POLL_UNTIL(lane, lane->rx.channel && READ_ONCE(lane->target->connected)) &&
	       echo_works(lane);
}

/* Connects another lane of the session of @first, and goes on with its channel there. */
bool resume_channel(struct lane *lane, const struct lane *first)
{
	proof_share_identity(lane, first);
	lane->rx.channel = first->rx.channel;
	lane->offset = first->offset;
	return lane_connect(lane);
}

bool loses_lane(struct lane *lane)
{
	return POLL_UNTIL(lane, lane_is_lost(lane));
}

/* After open_channel() and a violation: the lane is lost, and the channel fails with -EPROTO. */
bool ends_with_eproto(struct lane *lane)
{
	return loses_lane(lane) && POLL_UNTIL(lane, READ_ONCE(lane->target->error)) &&
	       EQUAL(lane->target->error, -EPROTO) && EQUAL(lane->target->received, 1);
}
