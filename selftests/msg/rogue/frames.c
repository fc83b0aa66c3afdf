// SPDX-License-Identifier: GPL-2.0
/*
 * Proves that a frame that is malformed, out of sequence, replayed or sent without a credit ends
 * the lane and delivers nothing.
 */
#include <linux/delay.h>

#include "rogue.h"

/* Opens the channel, and leaves a good frame with one message ready to post. */
static bool prepare(struct lane *lane)
{
	struct wire_word data;

	if (!open_channel(lane) || !TRUE(frame_begin(lane)))
		return false;
	data = next_word(lane, 1);
	frame_add(lane, WIRE_DATA, lane->rx.channel, &data, sizeof(data));
	frame_finish(lane);
	return true;
}

static struct wire_frame *header_of(struct lane *lane)
{
	return (void *)lane->scratch;
}

static struct wire_chunk *chunk_of(struct lane *lane)
{
	return (void *)(header_of(lane) + 1);
}

/* Posts the frame, which must cost the lane and deliver nothing. */
static bool is_fatal(struct lane *lane)
{
	frame_post(lane);
	return loses_lane(lane) && EQUAL(READ_ONCE(lane->target->received), 1);
}

/* Defines a case in which @statement spoils the prepared frame of "lane". */
#define FATAL_FRAME(name, statement)		\
static bool name(struct lanes *lanes)		\
{						\
	struct lane *lane = &lanes->lane;	\
	bool prepared = prepare(lane);		\
						\
	if (prepared)				\
		statement;			\
	return prepared && is_fatal(lane);	\
}

/* Changes the frame's length, in its header too. */
static void resize(struct lane *lane, u32 len)
{
	lane->len = len;
	header_of(lane)->len = cpu_to_le16(len);
}

static void resize_chunk(struct lane *lane, u16 len)
{
	chunk_of(lane)->len = cpu_to_le16(len);
	resize(lane, sizeof(struct wire_frame) + sizeof(struct wire_chunk) + len);
}

static u16 buffer_size(const struct lane *lane)
{
	return le16_to_cpu(lane->answer.frame_size);
}

FATAL_FRAME(an_empty_send_costs_the_lane, lane->len = 0)
FATAL_FRAME(half_a_header_costs_the_lane, lane->len = sizeof(struct wire_frame) / 2)
FATAL_FRAME(a_truncated_frame_costs_the_lane, lane->len -= WIRE_ALIGN)
FATAL_FRAME(bytes_after_a_frame_cost_the_lane, lane->len += WIRE_ALIGN)
FATAL_FRAME(half_a_chunk_header_costs_the_lane, resize(lane, sizeof(struct wire_frame) + 4))
FATAL_FRAME(a_chunk_beyond_its_frame_costs_the_lane, resize(lane, lane->len - WIRE_ALIGN))
FATAL_FRAME(a_chunk_without_its_body_costs_the_lane, resize_chunk(lane, 0))
FATAL_FRAME(a_misaligned_chunk_costs_the_lane, resize_chunk(lane, sizeof(struct wire_word) + 1))
FATAL_FRAME(an_unknown_chunk_costs_the_lane, chunk_of(lane)->kind = WIRE_KINDS)
FATAL_FRAME(a_frame_beyond_the_buffer_costs_the_lane, resize(lane, buffer_size(lane) + WIRE_ALIGN))
FATAL_FRAME(a_huge_frame_costs_the_lane, lane->len = LANE_SCRATCH)
FATAL_FRAME(a_frame_of_another_version_costs_the_lane, header_of(lane)->version--)
FATAL_FRAME(a_skipped_frame_costs_the_lane, frame_finish(lane))
FATAL_FRAME(credits_for_no_buffer_cost_the_lane,
	    header_of(lane)->credits = cpu_to_le16(LANE_BUFFERS + 1))

static bool a_replayed_frame_costs_the_lane_and_delivers_nothing(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane;

	/* A keepalive would overwrite the frame. */
	lane->silent = true;
	if (!prepare(lane) || !TRUE(frame_post(lane)) || !POLL_UNTIL(lane, lane->rx.word == 1))
		return false;
	header_of(lane)->credits = 0;
	frame_post(lane);
	lane->silent = false;
	return loses_lane(lane) && EQUAL(READ_ONCE(lane->target->received), 2);
}

/* A peer retransmits its stream like this after it has lost a lane. */
static bool a_message_repeated_on_a_new_lane_is_delivered_once(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane, *again = &lanes->other;
	struct wire_word data;

	if (!prepare(lane))
		return false;
	header_of(lane)->version++;
	if (!is_fatal(lane))
		return false;

	if (!resume_channel(again, lane))
		return false;
	again->offset = 0;
	data = next_word(again, 1);
	return send_chunk(again, WIRE_DATA, &data, sizeof(data)) && echo_works(again) &&
	       EQUAL(READ_ONCE(lane->target->received), 2);
}

/*
 * Sends more frames than the target has granted credits. The target returns credits in frames of
 * its own, so the rogue keeps the target's credits until the target can send no more.
 */
static bool exceeds_credits(struct lane *lane, unsigned int pause_us)
{
	unsigned int frames;

	lane->hello.credits = cpu_to_le16(4);
	if (!open_channel(lane))
		return false;

	lane->keeps_credits = true;
	for (frames = 10 * le16_to_cpu(lane->answer.credits); frames; frames--) {
		frame_start(lane);
		if (!frame_send(lane))
			break;
		if (pause_us)
			fsleep(pause_us);
	}
	/* If the target took all those frames, it does not count credits. */
	return TRUE(frames) && loses_lane(lane);
}

static bool frames_without_credits_cost_the_lane(struct lanes *lanes)
{
	return exceeds_credits(&lanes->lane, 1000);
}

static bool a_burst_without_credits_costs_the_lane(struct lanes *lanes)
{
	return exceeds_credits(&lanes->lane, 0);
}

/* The script counts the lines that all these lanes leave in the log. */
static bool a_peer_that_keeps_coming_back_loses_each_lane(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane;
	int i;

	for (i = 0; i < 50; i++) {
		lane_renew(lane);
		if (!lane_connect(lane))
			return false;
		frame_start(lane);
		frame_finish(lane)->version++;
		frame_post(lane);
		if (!loses_lane(lane))
			return false;
	}
	return true;
}

const struct test_case frame_cases[] = {
	CASE(an_empty_send_costs_the_lane),
	CASE(half_a_header_costs_the_lane),
	CASE(a_truncated_frame_costs_the_lane),
	CASE(bytes_after_a_frame_cost_the_lane),
	CASE(half_a_chunk_header_costs_the_lane),
	CASE(a_chunk_beyond_its_frame_costs_the_lane),
	CASE(a_chunk_without_its_body_costs_the_lane),
	CASE(a_misaligned_chunk_costs_the_lane),
	CASE(an_unknown_chunk_costs_the_lane),
	CASE(a_frame_beyond_the_buffer_costs_the_lane),
	CASE(a_huge_frame_costs_the_lane),
	CASE(a_frame_of_another_version_costs_the_lane),
	CASE(a_skipped_frame_costs_the_lane),
	CASE(credits_for_no_buffer_cost_the_lane),
	CASE(a_replayed_frame_costs_the_lane_and_delivers_nothing),
	CASE(a_message_repeated_on_a_new_lane_is_delivered_once),
	UNLISTED_CASE(frames_without_credits_cost_the_lane),
	UNLISTED_CASE(a_burst_without_credits_costs_the_lane),
	UNLISTED_CASE(a_peer_that_keeps_coming_back_loses_each_lane),
	{}
};
