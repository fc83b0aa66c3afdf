// SPDX-License-Identifier: GPL-2.0
/* Proves that a bad Ports, Down or Goodbye chunk affects only the sender's own session. */
#include "rogue.h"

/* Nearly fills a frame. */
#define MANY_PORTS	160

/* Adds a Ports chunk that claims @count ports and has room for @present. Returns that room. */
static struct wire_port *add_ports(struct lane *lane, u8 count, u8 present)
{
	struct wire_ports *ports;

	ports = frame_add(lane, WIRE_PORTS, 0, NULL,
			  sizeof(*ports) + present * sizeof(struct wire_port));
	*ports = (struct wire_ports){ cpu_to_le16(ROGUE_PORT), count };
	return (struct wire_port *)(ports + 1);
}

static bool ports_that_are_not_there_cost_the_lane(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane;

	if (!open_channel(lane) || !TRUE(frame_begin(lane)))
		return false;
	*add_ports(lane, 2, 1) = proof_port(lane);
	frame_send(lane);
	return loses_lane(lane);
}

/*
 * Announces far more ports than a session remembers, in lists that are too
 * long. None is active, so the target has no reason to dial any.
 */
static bool a_flood_of_ports_is_harmless(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane;
	struct wire_port *ports;
	int round, i;

	if (!open_channel(lane))
		return false;
	for (round = 0; round < 16; round++) {
		if (!TRUE(frame_begin(lane)))
			return false;
		ports = add_ports(lane, MANY_PORTS, MANY_PORTS);
		for (i = 0; i < MANY_PORTS; i++) {
			ports[i] = proof_port(lane);
			ports[i].address[14] = round;
			ports[i].address[15] = i;
		}
		if (!TRUE(frame_send(lane)) || !echo_works(lane))
			return false;
	}
	return true;
}

/* All the ports have the rogue's own address, at which nothing listens. */
static bool repeated_ports_and_unknown_media_are_harmless(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane;
	struct wire_port *ports;
	int i;

	if (!open_channel(lane) || !TRUE(frame_begin(lane)))
		return false;
	ports = add_ports(lane, 4, 4);
	for (i = 0; i < 4; i++) {
		ports[i] = proof_port(lane);
		ports[i].flags = U8_MAX;
	}
	ports[0].transport = 0;
	ports[1].transport = U8_MAX;
	return TRUE(frame_send(lane)) && echo_works(lane);
}

static void add_down(struct lane *lane, u64 name, u32 flags)
{
	struct wire_down down = { cpu_to_le64(name), cpu_to_le32(flags) };

	frame_add(lane, WIRE_DOWN, 0, &down, sizeof(down));
}

static bool down_is_answered(struct lane *lane, u64 name, u32 flags)
{
	if (!TRUE(frame_begin(lane)))
		return false;
	add_down(lane, name, flags);
	return TRUE(frame_send(lane)) && POLL_UNTIL(lane, lane->rx.down == name);
}

/* Without this case, the next could pass because a Down never does anything. */
static bool a_down_ends_another_lane_of_its_session(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane, *other = &lanes->other;

	/* Of two lanes between the same ports, the target would keep only one. */
	other->challenge.port.address[15] ^= 0x80;
	return open_channel(lane) && resume_channel(other, lane) && POLL_UNTIL(other, other->rx.frames) &&
	       down_is_answered(lane, proof_lane_name(other), WIRE_ASK) &&
	       loses_lane(other) && echo_works(lane);
}

static bool a_down_does_not_reach_the_lane_of_another_peer(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane, *other = &lanes->other;

	return open_channel(lane) && open_channel(other) &&
	       down_is_answered(lane, proof_lane_name(other), U32_MAX) && echo_works(other);
}

static bool a_flood_of_downs_is_harmless(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane;
	u64 name;

	if (!open_channel(lane) || !TRUE(frame_begin(lane)))
		return false;
	for (name = 0; name < 150; name++)
		add_down(lane, name, WIRE_ASK);
	return TRUE(frame_send(lane)) && echo_works(lane) && down_is_answered(lane, name, WIRE_ASK);
}

/* Adds a message and sends the frame. The lane must end before that message is delivered. */
static bool ends_the_lane_at_once(struct lane *lane)
{
	struct wire_word data = next_word(lane, 1);

	frame_add(lane, WIRE_DATA, lane->rx.channel, &data, sizeof(data));
	frame_send(lane);
	lane->offset -= WIRE_WORD_SIZE;
	return loses_lane(lane) && EQUAL(READ_ONCE(lane->target->received), 1);
}

static bool channel_goes_on(struct lanes *lanes)
{
	return resume_channel(&lanes->other, &lanes->lane) && echo_works(&lanes->other) &&
	       EQUAL(READ_ONCE(lanes->lane.target->received), 2);
}

static bool a_down_of_its_own_lane_ends_only_that(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane;

	if (!open_channel(lane) || !TRUE(frame_begin(lane)))
		return false;
	add_down(lane, proof_lane_name(lane), WIRE_ASK);
	return ends_the_lane_at_once(lane) && channel_goes_on(lanes);
}

static bool sends_goodbye(struct lane *lane, u32 channel, u32 flags)
{
	struct wire_goodbye goodbye = { cpu_to_le32(flags), cpu_to_le32(U32_MAX) };

	if (!open_channel(lane) || !TRUE(frame_begin(lane)))
		return false;
	frame_add(lane, WIRE_GOODBYE, channel, &goodbye, sizeof(goodbye));
	return ends_the_lane_at_once(lane);
}

static bool a_goodbye_with_unknown_flags_ends_only_its_own_channels(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane, *other = &lanes->other;

	return open_channel(other) &&
	       sends_goodbye(lane, other->rx.channel, ~(WIRE_IDLE | WIRE_LANE)) &&
	       POLL_UNTIL(lane, READ_ONCE(lane->target->error)) &&
	       EQUAL(lane->target->error, -ECONNRESET) && echo_works(other);
}

static bool an_idle_goodbye_on_a_busy_session_loses_no_channel(struct lanes *lanes)
{
	return sends_goodbye(&lanes->lane, 0, WIRE_IDLE) && channel_goes_on(lanes);
}

static bool a_goodbye_with_every_flag_ends_only_its_lane(struct lanes *lanes)
{
	return sends_goodbye(&lanes->lane, 0, U32_MAX) && channel_goes_on(lanes);
}

const struct test_case session_cases[] = {
	CASE(ports_that_are_not_there_cost_the_lane),
	CASE(a_flood_of_ports_is_harmless),
	CASE(repeated_ports_and_unknown_media_are_harmless),
	CASE(a_down_ends_another_lane_of_its_session),
	CASE(a_down_does_not_reach_the_lane_of_another_peer),
	CASE(a_flood_of_downs_is_harmless),
	CASE(a_down_of_its_own_lane_ends_only_that),
	CASE(a_goodbye_with_unknown_flags_ends_only_its_own_channels),
	CASE(an_idle_goodbye_on_a_busy_session_loses_no_channel),
	CASE(a_goodbye_with_every_flag_ends_only_its_lane),
	{}
};
