// SPDX-License-Identifier: GPL-2.0
/* Proves that random and mutated frames end at most their own lane, and write no memory. */
#include <linux/moduleparam.h>
#include <linux/prandom.h>

#include "rogue.h"

#define FRAMES_PER_LANE	200

static uint seed = 1;
module_param(seed, uint, 0644);
MODULE_PARM_DESC(seed, "The seed of the first lane with random frames");

static uint rounds = 20;
module_param(rounds, uint, 0644);
MODULE_PARM_DESC(rounds, "The number of lanes in each case with random frames");

static u32 below(struct rnd_state *state, u32 limit)
{
	return prandom_u32_state(state) % limit;
}

static void add_noise(struct lane *lane, struct rnd_state *state)
{
	lane->len += 1 + below(state, LANE_FRAME - lane->len);
	prandom_bytes_state(state, lane->scratch, lane->len);
}

static bool send_noise(struct lane *lane, struct rnd_state *state)
{
	add_noise(lane, state);
	return frame_post(lane);
}

static bool send_noise_with_a_header(struct lane *lane, struct rnd_state *state)
{
	add_noise(lane, state);
	return frame_send(lane);
}

/* Builds a chunk that is allowed at least in some state of the channel. */
static void add_likely_chunk(struct lane *lane, struct rnd_state *state)
{
	struct rx *rx = &lane->rx;
	__le32 slot = cpu_to_le32(below(state, WIRE_SLOTS));
	struct wire_word data;

	switch (below(state, 11)) {
	case 0:
		frame_add_open(lane, ROGUE_CHANNEL + below(state, 4));
		break;
	case 1:
		frame_add(lane, WIRE_ACK, rx->channel,
			  &(struct wire_number){ cpu_to_le64(rx->stream) }, sizeof(__le64));
		break;
	case 2:
		frame_add(lane, WIRE_SIGNAL, rx->channel,
			  &(struct wire_signal){ cpu_to_le64(1), cpu_to_le64(1) },
			  sizeof(struct wire_signal));
		break;
	case 3:
		frame_add(lane, WIRE_BORROW, rx->channel,
			  &(struct wire_borrow){ cpu_to_le64(lane->target->key), 0, slot },
			  sizeof(struct wire_borrow));
		break;
	case 4:
		frame_add(lane, WIRE_RECALL, rx->channel, &(struct wire_slot){ slot },
			  sizeof(struct wire_slot));
		break;
	case 5:
		/* With no port in it, no mutation gives the target an address to dial. */
		frame_add(lane, WIRE_PORTS, 0, NULL, sizeof(struct wire_ports));
		break;
	case 6:
		frame_add(lane, WIRE_DOWN, 0,
			  &(struct wire_down){ cpu_to_le64(1), cpu_to_le32(WIRE_ASK) },
			  sizeof(struct wire_down));
		break;
	case 7:
		frame_add(lane, WIRE_RESET, ROGUE_CHANNEL + 1 + below(state, 3), NULL,
			  sizeof(struct wire_number));
		break;
	default:
		data = next_word(lane, 1);
		frame_add(lane, WIRE_DATA, rx->channel, &data, sizeof(data));
	}
}

/* Noise fails the target's first check. A mutated chunk gets as far as channels and loans. */
static bool send_mutant(struct lane *lane, struct rnd_state *state)
{
	static const u8 edges[] = { 0, 1, 2, 3, 8, 0x7f, 0x80, 0xff };
	u32 start = lane->len;

	add_likely_chunk(lane, state);
	while (!below(state, 3))
		lane->scratch[start + below(state, lane->len - start)] =
			below(state, 2) ? edges[below(state, ARRAY_SIZE(edges))] : below(state, 256);
	return frame_send(lane);
}

/* The last frame is noise, so that the lane is lost whatever the seed. */
static bool round_costs_the_lane(struct lane *lane, u32 round_seed,
				 bool (*send)(struct lane *lane, struct rnd_state *state))
{
	struct rnd_state state;
	int i;

	prandom_seed_state(&state, round_seed);
	if (!open_channel(lane) || !target_export(lane->target, FERRY_REGION_READ))
		return false;

	for (i = 0; i < FRAMES_PER_LANE && frame_begin(lane) && send(lane, &state); i++)
		;
	if (frame_begin(lane))
		send_noise(lane, &state);
	return loses_lane(lane) && target_is_untouched(lane->target);
}

static bool rounds_cost_their_lanes(struct lane *lane,
				    bool (*send)(struct lane *lane, struct rnd_state *state))
{
	u32 i;

	for (i = 0; i < rounds; i++) {
		lane_renew(lane);
		if (!round_costs_the_lane(lane, seed + i, send)) {
			pr_err(KBUILD_MODNAME ": with seed=%u\n", seed + i);
			return false;
		}
	}
	return true;
}

static bool random_frames_cost_their_lanes(struct lanes *lanes)
{
	return rounds_cost_their_lanes(&lanes->lane, send_noise);
}

static bool random_chunks_cost_their_lanes(struct lanes *lanes)
{
	return rounds_cost_their_lanes(&lanes->lane, send_noise_with_a_header);
}

static bool mutated_chunks_do_no_harm(struct lanes *lanes)
{
	return rounds_cost_their_lanes(&lanes->lane, send_mutant);
}

const struct test_case random_cases[] = {
	CASE(random_frames_cost_their_lanes),
	CASE(random_chunks_cost_their_lanes),
	CASE(mutated_chunks_do_no_harm),
	{}
};
