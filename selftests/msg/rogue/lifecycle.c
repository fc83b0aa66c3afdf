// SPDX-License-Identifier: GPL-2.0
/*
 * Proves that bad data in an Open, and a Shutdown or Discard that cannot be true, harm at most the
 * rogue's own lane and channel. Also proves that a peer without those features can be closed
 * gracefully.
 */
#include "rogue.h"

#define FEATURES	(WIRE_HAS_KEYS | WIRE_HAS_OPEN_OPTIONS | WIRE_HAS_SHUTDOWN)
/* The offset of either stream after open_channel(), which has one message echoed. */
#define NEXT		WIRE_WORD_SIZE

/* Opens the channel as a new incarnation, and begins a frame. */
static bool begins_anew(struct lane *lane, u64 features)
{
	lane_renew(lane);
	lane->hello.features = cpu_to_le64(features);
	return open_channel(lane) && TRUE(frame_begin(lane));
}

static void add_number(struct lane *lane, u8 kind, u64 value)
{
	const struct wire_number number = { cpu_to_le64(value) };

	frame_add(lane, kind, lane->rx.channel, &number, sizeof(number));
}

static void add_discard(struct lane *lane, u64 taken, u64 end)
{
	const struct wire_discard discard = { cpu_to_le64(taken), cpu_to_le64(end) };

	frame_add(lane, WIRE_DISCARD, lane->rx.channel, &discard, sizeof(discard));
}

static bool frame_is_fatal(struct lane *lane)
{
	frame_send(lane);
	return ends_with_eproto(lane);
}

/* Adds an Open that claims @len bytes of data, and has room for @present. */
static void add_open_with_data(struct lane *lane, u32 len, u16 present)
{
	struct wire_open *open;

	open = frame_add(lane, WIRE_OPEN, ROGUE_CHANNEL + 1, NULL,
			 sizeof(*open) + sizeof(struct wire_open_data) + present);
	*open = (struct wire_open){
		cpu_to_le32(FERRY_WINDOW_MIN), cpu_to_le32(WIRE_HAS_DATA), TARGET_SERVICE
	};
	((struct wire_open_data *)(open + 1))->len = cpu_to_le32(len);
}

static bool connect_data_is_taken_only_if_whole_and_short(struct lanes *lanes)
{
	const u16 most = FERRY_CONNECT_DATA_MAX;
	struct lane *lane = &lanes->lane;

	if (!begins_anew(lane, FEATURES))
		return false;
	add_open_with_data(lane, most, most);
	if (!TRUE(frame_send(lane)) || !POLL_UNTIL(lane, lane->rx.accepts == 2) ||
	    !TRUE(frame_begin(lane)))
		return false;
	add_open_with_data(lane, most + 1, most + WIRE_ALIGN);
	frame_send(lane);
	if (!loses_lane(lane) || !begins_anew(lane, FEATURES))
		return false;
	add_open_with_data(lane, 9, 8);
	frame_send(lane);
	return loses_lane(lane) && EQUAL(lane->rx.accepts, 1);
}

static bool an_impossible_shutdown_ends_the_channel(struct lanes *lanes)
{
	static const u64 ends[] = { 0, NEXT + 1, NEXT + FERRY_WINDOW_MIN + WIRE_ALIGN };
	struct lane *lane = &lanes->lane;

	for (int i = 0; i < ARRAY_SIZE(ends); i++) {
		if (!begins_anew(lane, FEATURES))
			return false;
		add_number(lane, WIRE_SHUTDOWN, ends[i]);
		if (!frame_is_fatal(lane))
			return false;
	}
	if (!begins_anew(lane, FEATURES))
		return false;
	add_number(lane, WIRE_SHUTDOWN, NEXT);
	add_number(lane, WIRE_SHUTDOWN, 2 * NEXT);
	if (!frame_is_fatal(lane) || !begins_anew(lane, FEATURES & ~WIRE_HAS_SHUTDOWN))
		return false;
	add_number(lane, WIRE_SHUTDOWN, NEXT);
	return frame_is_fatal(lane);
}

/* The message before the end is echoed, which shows that the repeated Shutdown was valid. */
static bool a_message_after_a_shutdown_is_not_delivered(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane;
	struct wire_word late;

	if (!begins_anew(lane, FEATURES))
		return false;
	add_number(lane, WIRE_SHUTDOWN, 2 * NEXT);
	add_number(lane, WIRE_SHUTDOWN, 2 * NEXT);
	if (!TRUE(frame_send(lane)) || !echo_works(lane))
		return false;
	late = next_word(lane, 1);
	return send_chunk(lane, WIRE_DATA, &late, sizeof(late)) &&
	       POLL_UNTIL(lane, READ_ONCE(lane->target->error)) &&
	       EQUAL(lane->target->error, -EPROTO) && EQUAL(lane->target->received, 2);
}

static bool an_impossible_discard_ends_the_channel(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane;

	/* It has no Shutdown before it. */
	if (!begins_anew(lane, FEATURES))
		return false;
	add_discard(lane, NEXT, NEXT);
	if (!frame_is_fatal(lane) || !begins_anew(lane, FEATURES))
		return false;
	/* It takes back an acknowledgement. */
	add_number(lane, WIRE_ACK, NEXT);
	add_number(lane, WIRE_SHUTDOWN, NEXT);
	add_discard(lane, 0, NEXT);
	if (!frame_is_fatal(lane) || !begins_anew(lane, FEATURES))
		return false;
	/* It acknowledges what was never sent. */
	add_number(lane, WIRE_SHUTDOWN, NEXT);
	add_discard(lane, U64_MAX, NEXT);
	return frame_is_fatal(lane);
}

/* The echo has asked for no prompt Ack, so the target adds a void record that does. */
static bool an_older_peer_is_closed_once_it_has_acknowledged(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane;
	struct ferry_channel *channel;

	if (!open_channel(lane))
		return false;
	channel = lane->target->channel;
	if (!EQUAL(ferry_shutdown(channel), -EOPNOTSUPP))
		return false;
	ferry_close_graceful(channel, 0);
	if (!POLL_UNTIL(lane, lane->rx.stream > NEXT) || !EQUAL(lane->rx.refusals, 0) ||
	    !TRUE(frame_begin(lane)))
		return false;
	add_number(lane, WIRE_ACK, lane->rx.stream);
	return TRUE(frame_send(lane)) && POLL_UNTIL(lane, lane->rx.refusals) &&
	       EQUAL(lane->rx.refusal, WIRE_CLOSED);
}

const struct test_case lifecycle_cases[] = {
	CASE(connect_data_is_taken_only_if_whole_and_short),
	CASE(an_impossible_shutdown_ends_the_channel),
	CASE(a_message_after_a_shutdown_is_not_delivered),
	CASE(an_impossible_discard_ends_the_channel),
	CASE(an_older_peer_is_closed_once_it_has_acknowledged),
	{}
};
