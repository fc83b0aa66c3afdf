// SPDX-License-Identifier: GPL-2.0
/* Frames that are truncated, oversized, replayed, or sent without a credit. */
#include <linux/delay.h>

#include "rogue.h"

/* Opens the channel, and leaves a good frame with one message ready to post. */
static bool prepare(struct lane *lane)
{
	struct wire_word data;

	if (!talk_open(lane) || !TRUE(frame_begin(lane)))
		return false;
	data = talk_word(lane, 1);
	frame_add(lane, WIRE_DATA, lane->heard.channel, &data, sizeof(data));
	frame_seal(lane);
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
	return talk_loses_lane(lane) && EQUAL(READ_ONCE(lane->target->received), 1);
}

/* Defines a case in which @statement spoils the prepared frame of "lane". */
#define FATAL_FRAME(name, statement)		\
static bool name(struct scene *scene)		\
{						\
	struct lane *lane = &scene->lane;	\
	bool prepared = prepare(lane);		\
						\
	if (prepared)				\
		statement;			\
	return prepared && is_fatal(lane);	\
}

/* Changes the frame's length, and has its header agree. */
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
FATAL_FRAME(a_skipped_frame_costs_the_lane, frame_seal(lane))
FATAL_FRAME(credits_for_no_buffer_cost_the_lane,
	    header_of(lane)->credits = cpu_to_le16(LANE_BUFFERS + 1))

static bool a_replayed_frame_costs_the_lane_and_delivers_nothing(struct scene *scene)
{
	struct lane *lane = &scene->lane;

	/* A heartbeat would overwrite the frame. */
	lane->silent = true;
	if (!prepare(lane) || !TRUE(frame_post(lane)) || !TALK_UNTIL(lane, lane->heard.word == 1))
		return false;
	header_of(lane)->credits = 0;
	frame_post(lane);
	lane->silent = false;
	return talk_loses_lane(lane) && EQUAL(READ_ONCE(lane->target->received), 2);
}

/* Repeating the stream is what a peer does after it has lost a lane. */
static bool a_message_repeated_on_a_new_lane_is_delivered_once(struct scene *scene)
{
	struct lane *lane = &scene->lane, *again = &scene->other;
	struct wire_word data;

	if (!prepare(lane))
		return false;
	header_of(lane)->version++;
	if (!is_fatal(lane))
		return false;

	if (!talk_resume(again, lane))
		return false;
	again->offset = 0;
	data = talk_word(again, 1);
	return talk_chunk(again, WIRE_DATA, &data, sizeof(data)) && talk_echo(again) &&
	       EQUAL(READ_ONCE(lane->target->received), 2);
}

/*
 * The target hands credits back as fast as they are spent, so the rogue first
 * leaves it none of its own to do that with.
 */
static bool oversteps(struct lane *lane, unsigned int pause_us)
{
	unsigned int frames;

	lane->hello.credits = cpu_to_le16(4);
	if (!talk_open(lane))
		return false;

	lane->stingy = true;
	for (frames = 10 * le16_to_cpu(lane->answer.credits); frames; frames--) {
		frame_start(lane);
		if (!frame_send(lane))
			break;
		if (pause_us)
			fsleep(pause_us);
	}
	/* Had the target taken all those frames, it was not counting. */
	return TRUE(frames) && talk_loses_lane(lane);
}

static bool frames_without_credits_cost_the_lane(struct scene *scene)
{
	return oversteps(&scene->lane, 1000);
}

static bool a_burst_without_credits_costs_the_lane(struct scene *scene)
{
	return oversteps(&scene->lane, 0);
}

/* The script counts the lines that all these lanes leave in the log. */
static bool a_peer_that_keeps_coming_back_loses_each_lane(struct scene *scene)
{
	struct lane *lane = &scene->lane;
	int i;

	for (i = 0; i < 50; i++) {
		lane_renew(lane);
		if (!lane_connect(lane))
			return false;
		frame_start(lane);
		frame_seal(lane)->version++;
		frame_post(lane);
		if (!talk_loses_lane(lane))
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
