// SPDX-License-Identifier: GPL-2.0
/* Well-formed frames whose chunks break the rules of a channel. */
#include "rogue.h"

#define LE16(x)	cpu_to_le16(x)
#define LE32(x)	cpu_to_le32(x)
#define LE64(x)	cpu_to_le64(x)

/* Where the stream stands after talk_open(). */
#define NEXT	LE64(WIRE_WORD_SIZE)

/* The least that each kind has in its body. */
static const u16 chunk_sizes[WIRE_KINDS] = {
	[WIRE_OPEN] = sizeof(struct wire_open),
	[WIRE_ACCEPT] = sizeof(struct wire_accept),
	[WIRE_CLOSE] = sizeof(struct wire_close),
	[WIRE_RESET] = sizeof(struct wire_number),
	[WIRE_DATA] = sizeof(struct wire_number),
	[WIRE_ACK] = sizeof(struct wire_number),
	[WIRE_SIGNAL] = sizeof(struct wire_signal),
	[WIRE_SIGNAL_ACK] = sizeof(struct wire_number),
	[WIRE_BORROW] = sizeof(struct wire_borrow),
	[WIRE_LEND] = sizeof(struct wire_lend),
	[WIRE_RECALL] = sizeof(struct wire_slot),
	[WIRE_RETURN] = sizeof(struct wire_slot),
	[WIRE_PORTS] = sizeof(struct wire_ports),
	[WIRE_DOWN] = sizeof(struct wire_down),
	[WIRE_GOODBYE] = sizeof(struct wire_goodbye),
};

/* An ID that the target has not given out, since it has only ROGUE_CHANNEL's. */
static u32 unknown_channel(const struct lane *lane)
{
	return ~lane->heard.channel;
}

/*
 * It is for no channel, so its length is all that can be held against it. The
 * script also counts the violations, since a whole Goodbye ends the lane too.
 */
static bool every_truncated_chunk_costs_the_lane(struct scene *scene)
{
	struct lane *lane = &scene->lane;
	int kind;

	for (kind = WIRE_OPEN; kind < WIRE_KINDS; kind++) {
		lane_renew(lane);
		if (!lane_connect(lane))
			return false;
		frame_start(lane);
		frame_add(lane, kind, unknown_channel(lane), NULL, chunk_sizes[kind] - WIRE_ALIGN);
		frame_send(lane);
		if (!talk_loses_lane(lane)) {
			pr_err(KBUILD_MODNAME ": with kind %d\n", kind);
			return false;
		}
	}
	return true;
}

/* Each is longer than its members, as a later version's may be. Only a Reset draws no Reset. */
static bool every_chunk_for_an_unknown_channel_is_harmless(struct scene *scene)
{
	struct lane *lane = &scene->lane;
	unsigned int resets = 0;
	int kind;

	if (!talk_open(lane))
		return false;
	for (kind = WIRE_ACCEPT; kind <= WIRE_RETURN; kind++) {
		u16 len = chunk_sizes[kind] + WIRE_ALIGN;

		if (!TRUE(frame_begin(lane)))
			return false;
		memset(frame_add(lane, kind, unknown_channel(lane), NULL, len), U8_MAX, len);
		resets += kind != WIRE_RESET;
		if (!TRUE(frame_send(lane)) || !talk_echo(lane) || !EQUAL(lane->heard.resets, resets))
			return false;
	}
	return true;
}

static bool data_after_a_reset_is_not_delivered(struct scene *scene)
{
	struct lane *lane = &scene->lane;
	struct wire_word data;

	if (!talk_open(lane) || !TRUE(frame_begin(lane)))
		return false;
	data = talk_word(lane, 1);
	frame_add(lane, WIRE_RESET, ROGUE_CHANNEL, NULL, sizeof(struct wire_number));
	frame_add(lane, WIRE_DATA, lane->heard.channel, &data, sizeof(data));
	return TRUE(frame_send(lane)) && TALK_UNTIL(lane, READ_ONCE(lane->target->error)) &&
	       EQUAL(lane->target->error, -ECONNRESET) && EQUAL(lane->target->received, 1);
}

/* Defines a case whose chunk must cost the lane, and end its channel with -EPROTO. */
#define FATAL_CHUNK(name, kind, type, ...)					\
static bool name(struct scene *scene)						\
{										\
	const struct type body = { __VA_ARGS__ };				\
										\
	return talk_open(&scene->lane) &&					\
	       talk_chunk(&scene->lane, kind, &body, sizeof(body)) &&		\
	       talk_ends_with_eproto(&scene->lane);				\
}

FATAL_CHUNK(an_oversized_message_ends_the_channel, WIRE_DATA, wire_word,
	    NEXT, { WIRE_MESSAGE, .len = LE16(FERRY_INLINE_MAX + 1) })
FATAL_CHUNK(oversized_bulk_data_ends_the_channel, WIRE_DATA, wire_word,
	    NEXT, { WIRE_MESSAGE, .len = LE16(8), .bulk_len = LE32(FERRY_BULK_MAX + 1) })
FATAL_CHUNK(an_unknown_record_ends_the_channel, WIRE_DATA, wire_word,
	    NEXT, { U8_MAX, .len = LE16(8) })
FATAL_CHUNK(a_gap_in_the_stream_ends_the_channel, WIRE_DATA, wire_word,
	    LE64(U64_MAX - 7), { WIRE_MESSAGE, .len = LE16(8) })
FATAL_CHUNK(misaligned_data_ends_the_channel, WIRE_DATA, wire_word,
	    LE64(1), { WIRE_MESSAGE, .len = LE16(8) })
FATAL_CHUNK(an_ack_of_unsent_data_ends_the_channel, WIRE_ACK, wire_number, LE64(U64_MAX))
FATAL_CHUNK(an_ack_of_half_a_message_ends_the_channel, WIRE_ACK, wire_number, LE64(8))
FATAL_CHUNK(a_close_that_acks_too_much_ends_the_channel, WIRE_CLOSE, wire_close,
	    LE64(U64_MAX), LE32(ROGUE_CHANNEL))
FATAL_CHUNK(accepting_ones_own_channel_ends_it, WIRE_ACCEPT, wire_accept,
	    LE32(ROGUE_CHANNEL), LE32(FERRY_WINDOW_MIN))
FATAL_CHUNK(a_gap_in_signals_ends_the_channel, WIRE_SIGNAL, wire_signal, LE64(U64_MAX), LE64(1))
FATAL_CHUNK(an_ack_of_no_signal_ends_the_channel, WIRE_SIGNAL_ACK, wire_number, LE64(1))
FATAL_CHUNK(borrowing_in_no_slot_ends_the_channel, WIRE_BORROW, wire_borrow,
	    .slot = LE32(WIRE_SLOTS))
FATAL_CHUNK(an_unasked_loan_ends_the_channel, WIRE_LEND, wire_lend,
	    .len = LE32(1), .size = LE32(1), .access = WIRE_READABLE)
FATAL_CHUNK(recalling_no_slot_ends_the_channel, WIRE_RECALL, wire_slot, LE32(U32_MAX))
FATAL_CHUNK(returning_no_loan_ends_the_channel, WIRE_RETURN, wire_slot, LE32(1))

/* The target's client stalls at the first of these messages, so its window fills. */
static bool data_beyond_the_window_ends_the_channel(struct scene *scene)
{
	struct lane *lane = &scene->lane;
	u64 limit = WIRE_WORD_SIZE + FERRY_WINDOW_MIN;
	int i;

	if (!talk_open(lane))
		return false;
	while (lane->offset <= limit) {
		if (!TRUE(frame_begin(lane)))
			return false;
		for (i = 0; i < 100 && lane->offset <= limit; i++) {
			struct wire_word data = talk_word(lane, STALL_WORD);

			frame_add(lane, WIRE_DATA, lane->heard.channel, &data, sizeof(data));
		}
		frame_send(lane);
	}
	return talk_ends_with_eproto(lane);
}

static bool open_is_fatal(struct lane *lane, u32 channel, const struct wire_open *open)
{
	if (!talk_open(lane) || !TRUE(frame_begin(lane)))
		return false;
	frame_add(lane, WIRE_OPEN, channel, open, sizeof(*open));
	frame_send(lane);
	return talk_loses_lane(lane) && EQUAL(lane->heard.accepts, 1);
}

static bool a_huge_window_costs_the_lane(struct scene *scene)
{
	const struct wire_open open = { LE32(U32_MAX), .service = TARGET_SERVICE };

	return open_is_fatal(&scene->lane, ROGUE_CHANNEL + 1, &open);
}

static bool a_channel_without_an_id_costs_the_lane(struct scene *scene)
{
	const struct wire_open open = { LE32(FERRY_WINDOW_MIN), .service = TARGET_SERVICE };

	return open_is_fatal(&scene->lane, 0, &open);
}

static bool an_unterminated_service_name_costs_the_lane(struct scene *scene)
{
	struct wire_open open = { LE32(FERRY_WINDOW_MIN) };

	memset(open.service, 'x', sizeof(open.service));
	return open_is_fatal(&scene->lane, ROGUE_CHANNEL + 1, &open);
}

static bool channels_beyond_the_limit_are_refused(struct scene *scene)
{
	const unsigned int per_frame = 20, total = 1 + 15 * per_frame;
	struct lane *lane = &scene->lane;
	struct heard *heard = &lane->heard;
	u32 last = ROGUE_CHANNEL;
	int i;

	if (!talk_open(lane))
		return false;
	while (last < total) {
		if (!TRUE(frame_begin(lane)))
			return false;
		for (i = 0; i < per_frame; i++)
			frame_add_open(lane, ++last);
		frame_send(lane);
	}
	return TALK_UNTIL(lane, heard->accepts + heard->refusals == total) &&
	       EQUAL(heard->accepts, WIRE_FEW_CHANNELS) &&
	       EQUAL(heard->refusal, WIRE_TOO_MANY_CHANNELS) && talk_echo(lane);
}

/* IDs belong to a session, so naming another peer's channel reaches nothing. */
static bool a_peer_cannot_name_the_channel_of_another(struct scene *scene)
{
	struct lane *lane = &scene->lane, *other = &scene->other;
	struct wire_word data;

	if (!talk_open(other) || !lane_connect(lane) || !TRUE(frame_begin(lane)))
		return false;
	lane->offset = other->offset;
	data = talk_word(lane, 1);
	frame_add(lane, WIRE_DATA, other->heard.channel, &data, sizeof(data));
	frame_add(lane, WIRE_RESET, ROGUE_CHANNEL, NULL, sizeof(struct wire_number));
	/* The answer to this shows that the target has read the rest. */
	frame_add_open(lane, ROGUE_CHANNEL + 1);
	return TRUE(frame_send(lane)) && TALK_UNTIL(lane, lane->heard.accepts) &&
	       talk_echo(other) && EQUAL(other->target->received, 2);
}

const struct test_case chunk_cases[] = {
	UNLISTED_CASE(every_truncated_chunk_costs_the_lane),
	CASE(every_chunk_for_an_unknown_channel_is_harmless),
	CASE(data_after_a_reset_is_not_delivered),
	CASE(an_oversized_message_ends_the_channel),
	CASE(oversized_bulk_data_ends_the_channel),
	CASE(an_unknown_record_ends_the_channel),
	CASE(a_gap_in_the_stream_ends_the_channel),
	CASE(misaligned_data_ends_the_channel),
	CASE(an_ack_of_unsent_data_ends_the_channel),
	CASE(an_ack_of_half_a_message_ends_the_channel),
	CASE(a_close_that_acks_too_much_ends_the_channel),
	CASE(accepting_ones_own_channel_ends_it),
	CASE(a_gap_in_signals_ends_the_channel),
	CASE(an_ack_of_no_signal_ends_the_channel),
	CASE(borrowing_in_no_slot_ends_the_channel),
	CASE(an_unasked_loan_ends_the_channel),
	CASE(recalling_no_slot_ends_the_channel),
	CASE(returning_no_loan_ends_the_channel),
	CASE(data_beyond_the_window_ends_the_channel),
	CASE(a_huge_window_costs_the_lane),
	CASE(a_channel_without_an_id_costs_the_lane),
	CASE(an_unterminated_service_name_costs_the_lane),
	CASE(channels_beyond_the_limit_are_refused),
	CASE(a_peer_cannot_name_the_channel_of_another),
	{}
};
