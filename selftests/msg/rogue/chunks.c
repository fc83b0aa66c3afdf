// SPDX-License-Identifier: GPL-2.0
/*
 * Proves that a chunk that breaks the rules of a channel ends the lane, and that chunks for unknown
 * channels and too many Opens do no harm. The frames around the chunks are well formed.
 */
#include "rogue.h"

#define LE16(x)	cpu_to_le16(x)
#define LE32(x)	cpu_to_le32(x)
#define LE64(x)	cpu_to_le64(x)

/* The offset of the stream after open_channel(), which sends one message. */
#define NEXT	LE64(WIRE_WORD_SIZE)

/* The shortest valid body of each kind of chunk. */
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

/* A channel ID that the target has not given out, since it has only ROGUE_CHANNEL. */
static u32 unknown_channel(const struct lane *lane)
{
	return ~lane->rx.channel;
}

/*
 * Each chunk is for an unknown channel, so that only its length is wrong. The script also counts
 * the violations, since a valid Goodbye ends the lane too.
 */
static bool every_truncated_chunk_costs_the_lane(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane;
	int kind;

	for (kind = WIRE_OPEN; kind < WIRE_KINDS; kind++) {
		lane_renew(lane);
		if (!lane_connect(lane))
			return false;
		frame_start(lane);
		frame_add(lane, kind, unknown_channel(lane), NULL, chunk_sizes[kind] - WIRE_ALIGN);
		frame_send(lane);
		if (!loses_lane(lane)) {
			pr_err(KBUILD_MODNAME ": with kind %d\n", kind);
			return false;
		}
	}
	return true;
}

/*
 * Each chunk is too long, as a later version's may be. The target answers all but a Reset with a
 * Reset.
 */
static bool every_chunk_for_an_unknown_channel_is_harmless(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane;
	unsigned int resets = 0;
	int kind;

	if (!open_channel(lane))
		return false;
	for (kind = WIRE_ACCEPT; kind <= WIRE_RETURN; kind++) {
		u16 len = chunk_sizes[kind] + WIRE_ALIGN;

		if (!TRUE(frame_begin(lane)))
			return false;
		memset(frame_add(lane, kind, unknown_channel(lane), NULL, len), U8_MAX, len);
		resets += kind != WIRE_RESET;
		if (!TRUE(frame_send(lane)) || !echo_works(lane) || !EQUAL(lane->rx.resets, resets))
			return false;
	}
	return true;
}

static bool data_after_a_reset_is_not_delivered(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane;
	struct wire_word data;

	if (!open_channel(lane) || !TRUE(frame_begin(lane)))
		return false;
	data = next_word(lane, 1);
	frame_add(lane, WIRE_RESET, ROGUE_CHANNEL, NULL, sizeof(struct wire_number));
	frame_add(lane, WIRE_DATA, lane->rx.channel, &data, sizeof(data));
	return TRUE(frame_send(lane)) && POLL_UNTIL(lane, READ_ONCE(lane->target->error)) &&
	       EQUAL(lane->target->error, -ECONNRESET) && EQUAL(lane->target->received, 1);
}

/* Defines a case whose chunk must cost the lane, and end its channel with -EPROTO. */
#define FATAL_CHUNK(name, kind, type, ...)					\
static bool name(struct lanes *lanes)						\
{										\
	const struct type body = { __VA_ARGS__ };				\
										\
	return open_channel(&lanes->lane) &&					\
	       send_chunk(&lanes->lane, kind, &body, sizeof(body)) &&		\
	       ends_with_eproto(&lanes->lane);					\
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
static bool data_beyond_the_window_ends_the_channel(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane;
	u64 limit = WIRE_WORD_SIZE + FERRY_WINDOW_MIN;
	int i;

	if (!open_channel(lane))
		return false;
	while (lane->offset <= limit) {
		if (!TRUE(frame_begin(lane)))
			return false;
		for (i = 0; i < 100 && lane->offset <= limit; i++) {
			struct wire_word data = next_word(lane, STALL_WORD);

			frame_add(lane, WIRE_DATA, lane->rx.channel, &data, sizeof(data));
		}
		frame_send(lane);
	}
	return ends_with_eproto(lane);
}

static bool open_is_fatal(struct lane *lane, u32 channel, const struct wire_open *open)
{
	if (!open_channel(lane) || !TRUE(frame_begin(lane)))
		return false;
	frame_add(lane, WIRE_OPEN, channel, open, sizeof(*open));
	frame_send(lane);
	return loses_lane(lane) && EQUAL(lane->rx.accepts, 1);
}

static bool a_huge_window_costs_the_lane(struct lanes *lanes)
{
	const struct wire_open open = { LE32(U32_MAX), .service = TARGET_SERVICE };

	return open_is_fatal(&lanes->lane, ROGUE_CHANNEL + 1, &open);
}

static bool a_channel_without_an_id_costs_the_lane(struct lanes *lanes)
{
	const struct wire_open open = { LE32(FERRY_WINDOW_MIN), .service = TARGET_SERVICE };

	return open_is_fatal(&lanes->lane, 0, &open);
}

static bool an_unterminated_service_name_costs_the_lane(struct lanes *lanes)
{
	struct wire_open open = { LE32(FERRY_WINDOW_MIN) };

	memset(open.service, 'x', sizeof(open.service));
	return open_is_fatal(&lanes->lane, ROGUE_CHANNEL + 1, &open);
}

static bool channels_beyond_the_limit_are_refused(struct lanes *lanes)
{
	const unsigned int per_frame = 20, total = 1 + 15 * per_frame;
	struct lane *lane = &lanes->lane;
	struct rx *rx = &lane->rx;
	u32 last = ROGUE_CHANNEL;
	int i;

	if (!open_channel(lane))
		return false;
	while (last < total) {
		if (!TRUE(frame_begin(lane)))
			return false;
		for (i = 0; i < per_frame; i++)
			frame_add_open(lane, ++last);
		frame_send(lane);
	}
	return POLL_UNTIL(lane, rx->accepts + rx->refusals == total) &&
	       EQUAL(rx->accepts, WIRE_FEW_CHANNELS) &&
	       EQUAL(rx->refusal, WIRE_TOO_MANY_CHANNELS) && echo_works(lane);
}

/* IDs belong to a session, so naming another peer's channel reaches nothing. */
static bool a_peer_cannot_name_the_channel_of_another(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane, *other = &lanes->other;
	struct wire_word data;

	if (!open_channel(other) || !lane_connect(lane) || !TRUE(frame_begin(lane)))
		return false;
	lane->offset = other->offset;
	data = next_word(lane, 1);
	frame_add(lane, WIRE_DATA, other->rx.channel, &data, sizeof(data));
	frame_add(lane, WIRE_RESET, ROGUE_CHANNEL, NULL, sizeof(struct wire_number));
	/* The Accept for this Open shows that the target has read the chunks before it. */
	frame_add_open(lane, ROGUE_CHANNEL + 1);
	return TRUE(frame_send(lane)) && POLL_UNTIL(lane, lane->rx.accepts) &&
	       echo_works(other) && EQUAL(other->target->received, 2);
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
