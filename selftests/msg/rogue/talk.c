// SPDX-License-Identifier: GPL-2.0
/* As much of the protocol as it takes to behave well, for the cases to depart from. */
#include <linux/random.h>

#include "rogue.h"

#define HEARTBEAT	(HZ / 5)

static void hear_chunk(struct heard *heard, const struct wire_chunk *chunk, u32 len)
{
	const void *body = chunk + 1;
	const struct wire_accept *accept = body;
	const struct wire_close *close = body;
	const struct wire_down *down = body;

	heard->resets += chunk->kind == WIRE_RESET;
	if (chunk->kind == WIRE_DOWN && !(le32_to_cpu(down->flags) & WIRE_ASK))
		heard->down = le64_to_cpu(down->name);
	heard->accepts += chunk->kind == WIRE_ACCEPT;
	if (chunk->kind == WIRE_CLOSE) {
		heard->refusals++;
		heard->refusal = le16_to_cpu(close->status);
	}
	if (le32_to_cpu(chunk->channel) != ROGUE_CHANNEL)
		return;

	switch (chunk->kind) {
	case WIRE_ACCEPT:
		heard->channel = le32_to_cpu(accept->from);
		break;
	case WIRE_DATA:
		heard->stream = le64_to_cpup(body) + len - sizeof(__le64);
		heard->word = le64_to_cpup(body + len - sizeof(__le64));
		break;
	case WIRE_BORROW:
		heard->borrowed = true;
		break;
	case WIRE_LEND:
		memcpy(&heard->lend, body, sizeof(heard->lend));
		heard->lent = true;
		break;
	case WIRE_RECALL:
		heard->recalled = true;
		break;
	case WIRE_RETURN_KEYS:
		heard->key_returns++;
		break;
	}
}

/* The target is trusted to send whole frames. */
void talk_hear(struct lane *lane, const void *frame, u32 len)
{
	const struct wire_frame *header = frame;
	u32 at = sizeof(*header);

	lane->credits += le16_to_cpu(header->credits);
	lane->owed++;
	lane->heard.frames++;
	lane->heard.probed |= header->flags & WIRE_PROBE;
	while (at < len) {
		const struct wire_chunk *chunk = frame + at;

		hear_chunk(&lane->heard, chunk, le16_to_cpu(chunk->len));
		at += sizeof(*chunk) + le16_to_cpu(chunk->len);
	}
}

/* Starts a frame, whether or not there is a credit for it. */
void frame_start(struct lane *lane)
{
	lane->len = sizeof(struct wire_frame);
}

/* Starts a frame once there is a credit for it. Fails if the lane goes first. */
bool frame_begin(struct lane *lane)
{
	if (!TALK_UNTIL(lane, lane->credits > 1 || lane_is_lost(lane)))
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

/* Writes a true header, which the caller may spoil before frame_post(). */
struct wire_frame *frame_seal(struct lane *lane)
{
	struct wire_frame *header = (void *)lane->scratch;
	u16 given = lane->stingy ? 0 : lane->owed;

	*header = (struct wire_frame) {
		.version = WIRE_VERSION,
		.credits = cpu_to_le16(given),
		.len = cpu_to_le16(lane->len),
		.sequence = cpu_to_le16(lane->sequence++),
	};
	lane->owed -= given;
	return header;
}

bool frame_post(struct lane *lane)
{
	lane->credits--;
	lane->heard.probed = false;
	lane->last_sent = jiffies;
	return lane_post(lane, IB_WR_SEND, lane->len, 0, 0);
}

bool frame_send(struct lane *lane)
{
	frame_seal(lane);
	return frame_post(lane);
}

/* Waits a moment for news, and keeps heartbeats and credits flowing. */
void talk_idle(struct lane *lane)
{
	DEFINE_WAIT_FUNC(wait, woken_wake_function);
	unsigned int news = lane->heard.greetings + lane->heard.frames;

	add_wait_queue(&progress, &wait);
	lane_poll(lane);
	if (lane->heard.greetings + lane->heard.frames == news)
		wait_woken(&wait, TASK_UNINTERRUPTIBLE, HZ / 50);
	remove_wait_queue(&progress, &wait);
	lane_poll(lane);

	if (lane->silent || lane->credits < (lane->owed ? 1 : 2))
		return;
	if (lane->heard.probed || time_after(jiffies, lane->last_sent + HEARTBEAT) ||
	    (!lane->stingy && lane->owed >= LANE_BUFFERS / 2)) {
		frame_start(lane);
		frame_send(lane);
	}
}

/* Sends one chunk for ROGUE_CHANNEL. Whether it arrives is for the case to find out. */
bool talk_chunk(struct lane *lane, u8 kind, const void *body, u16 len)
{
	if (!TRUE(frame_begin(lane)))
		return false;
	frame_add(lane, kind, lane->heard.channel, body, len);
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

/* The next message of the stream. */
struct wire_word talk_word(struct lane *lane, u64 word)
{
	struct wire_word data = {
		.offset = cpu_to_le64(lane->offset),
		.record = { .kind = WIRE_MESSAGE, .len = cpu_to_le16(sizeof(data.word)) },
		.word = cpu_to_le64(word),
	};

	lane->offset += WIRE_WORD_SIZE;
	return data;
}

/* Shows that the lane and its channel work. */
bool talk_echo(struct lane *lane)
{
	u64 word = get_random_u64() | 1;
	struct wire_word data = talk_word(lane, word);

	return talk_chunk(lane, WIRE_DATA, &data, sizeof(data)) &&
	       TALK_UNTIL(lane, lane->heard.word == word || lane_is_lost(lane)) &&
	       TRUE(!lane_is_lost(lane));
}

/* Connects, opens ROGUE_CHANNEL, and has one message echoed on it. */
bool talk_open(struct lane *lane)
{
	lane->target = target_expect(&lane->hello);
	if (!TRUE(lane->target) || !lane_connect(lane) || !TRUE(frame_begin(lane)))
		return false;

	frame_add_open(lane, ROGUE_CHANNEL);
	return TRUE(frame_send(lane)) &&
	       TALK_UNTIL(lane, lane->heard.channel && READ_ONCE(lane->target->connected)) &&
	       talk_echo(lane);
}

/* Connects another lane of the session of @first, and goes on with its channel there. */
bool talk_resume(struct lane *lane, const struct lane *first)
{
	proof_share_identity(lane, first);
	lane->heard.channel = first->heard.channel;
	lane->offset = first->offset;
	return lane_connect(lane);
}

bool talk_loses_lane(struct lane *lane)
{
	return TALK_UNTIL(lane, lane_is_lost(lane));
}

/* After talk_open() and a violation. */
bool talk_ends_with_eproto(struct lane *lane)
{
	return talk_loses_lane(lane) && TALK_UNTIL(lane, READ_ONCE(lane->target->error)) &&
	       EQUAL(lane->target->error, -EPROTO) && EQUAL(lane->target->received, 1);
}
