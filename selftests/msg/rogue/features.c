// SPDX-License-Identifier: GPL-2.0
/*
 * Proves that misusing what the optional features add (further queues, eager keys, and bulk data in
 * frames) harms at most the rogue's own lane and channel.
 */
#include "rogue.h"

#define ALL_FEATURES	(WIRE_HAS_QUEUES | WIRE_HAS_KEYS | WIRE_HAS_SHUTDOWN)
#define BULK_PIECE	1024

static const u16 chunk_sizes[WIRE_FEATURE_KINDS] = {
	[WIRE_SPEED] = sizeof(struct wire_number),
	[WIRE_KEY] = sizeof(struct wire_key),
	[WIRE_RELEASE] = sizeof(struct wire_release),
	[WIRE_RECALL_KEYS] = sizeof(struct wire_number),
	[WIRE_RETURN_KEYS] = sizeof(struct wire_number),
	[WIRE_BULK] = sizeof(struct wire_bulk),
	[WIRE_REWIND] = sizeof(struct wire_number),
	[WIRE_SHUTDOWN] = sizeof(struct wire_number),
	[WIRE_DISCARD] = sizeof(struct wire_discard),
};

static bool opens_with(struct lane *lane, u64 features)
{
	lane->hello.features = cpu_to_le64(features);
	return open_channel(lane);
}

/* As a new incarnation, sends a chunk of zeros that is @lacking bytes too short. */
static bool zeros_cost_the_lane(struct lane *lane, u64 features, u8 kind, u16 lacking)
{
	lane_renew(lane);
	if (opens_with(lane, features) && send_chunk(lane, kind, NULL, chunk_sizes[kind] - lacking) &&
	    loses_lane(lane))
		return true;
	pr_err(KBUILD_MODNAME ": with kind %d\n", kind);
	return false;
}

static bool every_truncated_chunk_of_a_feature_costs_the_lane(struct lanes *lanes)
{
	for (int kind = WIRE_SPEED; kind < WIRE_FEATURE_KINDS; kind++) {
		if (!zeros_cost_the_lane(&lanes->lane, ALL_FEATURES, kind, WIRE_ALIGN))
			return false;
	}
	return true;
}

/* extreme_speeds_keys_and_rewinds_are_harmless() sends both chunks with their features. */
static bool a_chunk_without_its_feature_costs_the_lane(struct lanes *lanes)
{
	return zeros_cost_the_lane(&lanes->lane, WIRE_HAS_KEYS, WIRE_SPEED, 0) &&
	       zeros_cost_the_lane(&lanes->lane, WIRE_HAS_QUEUES, WIRE_REWIND, 0);
}

static bool a_release_of_no_key_ends_the_channel(struct lanes *lanes)
{
	return zeros_cost_the_lane(&lanes->lane, ALL_FEATURES, WIRE_RELEASE, 0) &&
	       ends_with_eproto(&lanes->lane);
}

static bool an_unasked_return_of_keys_ends_the_channel(struct lanes *lanes)
{
	return zeros_cost_the_lane(&lanes->lane, ALL_FEATURES, WIRE_RETURN_KEYS, 0) &&
	       ends_with_eproto(&lanes->lane);
}

static bool bulk_data_that_is_not_there_ends_the_channel(struct lanes *lanes)
{
	const struct wire_bulk bulk = { .len = cpu_to_le32(1) };
	struct lane *lane = &lanes->lane;

	return opens_with(lane, ALL_FEATURES) && send_chunk(lane, WIRE_BULK, &bulk, sizeof(bulk)) &&
	       ends_with_eproto(lane);
}

static bool extreme_speeds_keys_and_rewinds_are_harmless(struct lanes *lanes)
{
	static const u8 kinds[] = { WIRE_SPEED, WIRE_KEY, WIRE_REWIND, WIRE_RECALL_KEYS };
	struct lane *lane = &lanes->lane;

	if (!opens_with(lane, ALL_FEATURES))
		return false;
	for (int round = 0; round < 2; round++) {
		if (!TRUE(frame_begin(lane)))
			return false;
		for (int i = 0; i < ARRAY_SIZE(kinds); i++) {
			const u16 len = chunk_sizes[kinds[i]];

			memset(frame_add(lane, kinds[i], lane->rx.channel, NULL, len),
			       round ? U8_MAX : 0, len);
		}
		if (!TRUE(frame_send(lane)) || !POLL_UNTIL(lane, lane->rx.key_returns > round) ||
		    !echo_works(lane))
			return false;
	}
	return true;
}

static void add_bulk(struct lane *lane, u64 record, u64 request, u32 offset)
{
	struct wire_bulk *bulk;

	bulk = frame_add(lane, WIRE_BULK, lane->rx.channel, NULL, sizeof(*bulk) + BULK_PIECE);
	*bulk = (struct wire_bulk){
		cpu_to_le64(record), cpu_to_le64(request), cpu_to_le32(offset), cpu_to_le32(BULK_PIECE)
	};
	memset(bulk + 1, ROGUE_BYTE, BULK_PIECE);
}

/* More bulk data than a window and more keys than any depth, for records that never have any. */
static bool a_flood_of_bulk_data_and_keys_is_dropped(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane;
	u64 record = SZ_1M;

	if (!opens_with(lane, ALL_FEATURES))
		return false;
	for (u32 frame = 0; frame < 48; frame++) {
		if (!TRUE(frame_begin(lane)))
			return false;
		add_bulk(lane, lane->offset, 0, frame * BULK_PIECE);
		add_bulk(lane, lane->offset, frame, U32_MAX - frame);
		for (int i = 0; i < 24; i++, record += WIRE_WORD_SIZE) {
			const struct wire_key key = {
				cpu_to_le64(record), cpu_to_le64(i % 2 * record), .len = cpu_to_le32(U32_MAX)
			};

			frame_add(lane, WIRE_KEY, lane->rx.channel, &key, sizeof(key));
		}
		if (!TRUE(frame_send(lane)))
			return false;
	}
	return echo_works(lane) && TRUE(target_is_untouched(lane->target));
}

static void name_further_queue(struct lane *queue, u64 lane_name)
{
	queue->hello.features = cpu_to_le64(ALL_FEATURES);
	queue->hello.epoch = cpu_to_le32(lane_name);
	queue->hello.queue = 1;
}

static bool is_refused_for_now(struct lane *queue)
{
	return lane_is_refused_with(queue, WIRE_NOT_NOW);
}

/* Without this case, the next two could pass because no further queue is ever accepted. */
static bool a_further_queue_that_names_its_lane_carries_a_channel(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane, *queue = &lanes->other;

	if (!opens_with(lane, ALL_FEATURES))
		return false;
	proof_share_identity(queue, lane);
	name_further_queue(queue, proof_lane_name(lane));
	queue->rx.channel = lane->rx.channel;
	queue->offset = lane->offset;
	return lane_connect(queue) && echo_works(queue) && TRUE(!lane_is_lost(lane));
}

static bool a_further_queue_with_a_wrong_name_is_refused(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane, *queue = &lanes->other;

	if (!opens_with(lane, ALL_FEATURES))
		return false;
	proof_share_identity(queue, lane);
	name_further_queue(queue, proof_lane_name(lane) ^ 1);
	return is_refused_for_now(queue) && echo_works(lane);
}

static bool a_further_queue_for_the_lane_of_another_peer_is_refused(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane, *queue = &lanes->other;

	if (!opens_with(lane, ALL_FEATURES))
		return false;
	name_further_queue(queue, proof_lane_name(lane));
	return is_refused_for_now(queue) && echo_works(lane);
}

const struct test_case feature_cases[] = {
	CASE(every_truncated_chunk_of_a_feature_costs_the_lane),
	CASE(a_chunk_without_its_feature_costs_the_lane),
	CASE(a_release_of_no_key_ends_the_channel),
	CASE(an_unasked_return_of_keys_ends_the_channel),
	CASE(bulk_data_that_is_not_there_ends_the_channel),
	CASE(extreme_speeds_keys_and_rewinds_are_harmless),
	CASE(a_flood_of_bulk_data_and_keys_is_dropped),
	CASE(a_further_queue_that_names_its_lane_carries_a_channel),
	CASE(a_further_queue_with_a_wrong_name_is_refused),
	CASE(a_further_queue_for_the_lane_of_another_peer_is_refused),
	{}
};
