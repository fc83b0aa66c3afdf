// SPDX-License-Identifier: GPL-2.0
/*
 * Proves that the target refuses a bad Hello, accepts a Hello that offers more than it needs, and
 * disconnects a silent peer.
 */
#include "rogue.h"

/* Without this case, the others could pass because every lane is lost anyway. */
static bool a_peer_that_behaves_outlasts_one_that_falls_silent(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane, *other = &lanes->other;
	unsigned long began = jiffies, opened, until;

	/* "lane" opens last, since it sends no keepalives while "other" is opening. */
	if (!open_channel(other) || !open_channel(lane))
		return false;
	opened = jiffies;
	if (!POLL_UNTIL(lane, lane_is_lost(other)))
		return false;
	until = opened + (jiffies - began);
	return POLL_UNTIL(lane, time_after(jiffies, until)) && echo_works(lane) &&
	       EQUAL(lane->target->received, 2);
}

static bool is_refused(struct lane *lane)
{
	return lane_dial(lane) && TRUE(test_bit(RDMA_CM_EVENT_REJECTED, &lane->events)) &&
	       EQUAL(le64_to_cpu(lane->answer.node), 0);
}

static bool a_hello_of_another_protocol_is_refused(struct lanes *lanes)
{
	lanes->lane.hello.magic[0]++;
	return is_refused(&lanes->lane);
}

static bool a_truncated_hello_is_refused(struct lanes *lanes)
{
	lanes->lane.hello_len = offsetof(struct wire_hello, features);
	return is_refused(&lanes->lane);
}

static bool is_refused_with(struct lane *lane, enum wire_status status)
{
	return lane_is_refused_with(lane, status) && EQUAL(le64_to_cpu(lane->answer.node), 0);
}

static bool a_hello_of_a_later_version_is_refused(struct lanes *lanes)
{
	lanes->lane.hello.version_min = U8_MAX;
	lanes->lane.hello.version_max = U8_MAX;
	return is_refused_with(&lanes->lane, WIRE_NO_VERSION);
}

static bool a_hello_of_version_1_is_refused(struct lanes *lanes)
{
	lanes->lane.hello.version_min = 1;
	lanes->lane.hello.version_max = 1;
	return is_refused_with(&lanes->lane, WIRE_NO_VERSION);
}

static bool a_hello_with_tiny_frames_is_refused(struct lanes *lanes)
{
	lanes->lane.hello.frame_size = cpu_to_le16(sizeof(struct wire_frame));
	return is_refused_with(&lanes->lane, WIRE_PROTOCOL);
}

static bool a_hello_with_no_credits_is_refused(struct lanes *lanes)
{
	lanes->lane.hello.credits = 0;
	return is_refused_with(&lanes->lane, WIRE_PROTOCOL);
}

static bool a_hello_that_offers_every_version_is_met_in_version_2(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane;

	lane->hello.version_min = 1;
	lane->hello.version_max = U8_MAX;
	return open_channel(lane) && EQUAL(lane->answer.version_max, WIRE_VERSION);
}

static bool a_hello_that_offers_more_is_accepted(struct lanes *lanes)
{
	struct wire_hello *hello = &lanes->lane.hello;

	hello->features = cpu_to_le64(U64_MAX);
	hello->epoch = cpu_to_le32(U32_MAX);
	hello->frame_size = cpu_to_le16(U16_MAX);
	hello->credits = cpu_to_le16(U16_MAX);
	return open_channel(&lanes->lane);
}

/* "lane" stops before its Challenge, and "other" before its first frame. */
static bool a_peer_that_never_speaks_is_disconnected(struct lanes *lanes)
{
	lanes->other.silent = true;
	return lane_is_accepted(&lanes->lane) && lane_connect(&lanes->other) &&
	       loses_lane(&lanes->lane) && loses_lane(&lanes->other);
}

const struct test_case handshake_cases[] = {
	UNLISTED_CASE(a_peer_that_behaves_outlasts_one_that_falls_silent),
	CASE(a_hello_of_another_protocol_is_refused),
	CASE(a_truncated_hello_is_refused),
	CASE(a_hello_of_a_later_version_is_refused),
	CASE(a_hello_of_version_1_is_refused),
	CASE(a_hello_with_tiny_frames_is_refused),
	CASE(a_hello_with_no_credits_is_refused),
	CASE(a_hello_that_offers_every_version_is_met_in_version_2),
	CASE(a_hello_that_offers_more_is_accepted),
	UNLISTED_CASE(a_peer_that_never_speaks_is_disconnected),
	{}
};
