// SPDX-License-Identifier: GPL-2.0
/* Peers that claim to be the bystander, which has to go on as if they did not. */
#include <crypto/sha2.h>
#include <linux/random.h>
#include <linux/unaligned.h>

#include "rogue.h"

/* The first message of each end, from version 2 on. */
struct wire_challenge {
	u8 public[32];
	u8 nonce[16];
	u8 port[24];
};

/* The incarnation that belongs to a node's public key. */
static __le64 incarnation_of(__le64 node, const struct wire_challenge *challenge)
{
	u8 named[sizeof(node) + sizeof(challenge->public)], digest[SHA256_DIGEST_SIZE];

	memcpy(named, &node, sizeof(node));
	memcpy(named + sizeof(node), challenge->public, sizeof(challenge->public));
	sha256(named, sizeof(named), digest);
	return cpu_to_le64(get_unaligned_le64(digest));
}

static void claim_bystander(struct lane *lane)
{
	lane->hello.node = cpu_to_le64(target_first_peer.node_id);
	lane->hello.incarnation = cpu_to_le64(target_first_peer.incarnation);
}

/* Sends the challenge, and waits for the target to answer it or to hang up. */
static bool challenge_send(struct lane *lane, const struct wire_challenge *challenge)
{
	lane->silent = true;
	if (!lane_connect(lane) || !EQUAL(lane->answer.version_max, 2))
		return false;
	memcpy(lane->scratch, challenge, sizeof(*challenge));
	lane_post(lane, IB_WR_SEND, sizeof(*challenge), 0, 0);
	return TALK_UNTIL(lane, lane->owed || lane_is_lost(lane));
}

static bool is_challenged(const struct lane *lane)
{
	const struct wire_challenge *theirs = (void *)lane->scratch + LANE_SCRATCH;

	return incarnation_of(lane->answer.node, theirs) == lane->answer.incarnation;
}

/* Without this case, the next could pass because every challenge is refused. */
static bool a_later_version_with_unknown_features_is_met_in_version_2(struct scene *scene)
{
	struct lane *lane = &scene->lane;
	struct wire_challenge challenge = {};

	get_random_bytes(challenge.public, sizeof(challenge.public));
	lane->hello.incarnation = incarnation_of(lane->hello.node, &challenge);
	lane->hello.version_max = U8_MAX;
	lane->hello.features = cpu_to_le64(U64_MAX);
	return challenge_send(lane, &challenge) && TRUE(is_challenged(lane)) &&
	       EQUAL(le64_to_cpu(lane->answer.features), 0);
}

static bool a_claim_of_another_node_in_version_2_is_refused(struct scene *scene)
{
	struct lane *lane = &scene->lane;
	struct wire_challenge challenge = {};

	get_random_bytes(challenge.public, sizeof(challenge.public));
	claim_bystander(lane);
	lane->hello.version_max = 2;
	return challenge_send(lane, &challenge) && talk_loses_lane(lane) &&
	       TRUE(!is_challenged(lane));
}

static bool a_claim_of_another_node_in_version_1_gets_its_own_session(struct scene *scene)
{
	claim_bystander(&scene->lane);
	return talk_open(&scene->lane) && bystander_goes_on() && talk_echo(&scene->lane);
}

static bool a_claim_that_another_node_has_restarted_resets_nothing(struct scene *scene)
{
	scene->lane.hello.node = cpu_to_le64(target_first_peer.node_id);
	return talk_open(&scene->lane);
}

const struct test_case claim_cases[] = {
	CASE(a_later_version_with_unknown_features_is_met_in_version_2),
	CASE(a_claim_of_another_node_in_version_2_is_refused),
	CASE(a_claim_of_another_node_in_version_1_gets_its_own_session),
	CASE(a_claim_that_another_node_has_restarted_resets_nothing),
	{}
};
