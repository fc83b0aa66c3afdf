// SPDX-License-Identifier: GPL-2.0
/* Bad challenges and proofs, and peers that claim to be the bystander. */
#include "rogue.h"

/* The target answers with the reason, and with nothing that depends on a secret. */
static bool draws_refusal(struct lane *lane, const void *message, u32 len, enum wire_status why)
{
	const struct wire_proof refusal = { cpu_to_le16(why) };

	return proof_say(lane, message, len) && EQUAL(le16_to_cpu(lane->heard.proof.status), why) &&
	       EQUAL(memcmp(&lane->heard.proof, &refusal, sizeof(refusal)), 0);
}

static bool challenge_is_refused(struct lane *lane, u32 len, enum wire_status why)
{
	return lane_is_accepted(lane) && draws_refusal(lane, &lane->challenge, len, why);
}

static bool a_truncated_challenge_is_refused(struct scene *scene)
{
	return challenge_is_refused(&scene->lane, sizeof(struct wire_challenge) - 1, WIRE_PROTOCOL);
}

/* Anyone knows the secret that is shared with this key. */
static bool a_weak_public_key_is_refused(struct scene *scene)
{
	struct lane *lane = &scene->lane;

	memset(lane->challenge.public, 0, sizeof(lane->challenge.public));
	proof_name_incarnation(lane);
	return challenge_is_refused(lane, sizeof(lane->challenge), WIRE_IMPOSTOR);
}

static bool a_claim_of_another_node_is_refused(struct scene *scene)
{
	struct lane *lane = &scene->lane;

	lane->hello.node = cpu_to_le64(target_first_peer.node_id);
	lane->hello.incarnation = cpu_to_le64(target_first_peer.incarnation);
	return challenge_is_refused(lane, sizeof(lane->challenge), WIRE_IMPOSTOR);
}

static bool a_claim_that_another_node_has_restarted_resets_nothing(struct scene *scene)
{
	scene->lane.hello.node = cpu_to_le64(target_first_peer.node_id);
	proof_name_incarnation(&scene->lane);
	return talk_open(&scene->lane);
}

/* Defines a case in which @statement spoils what the proof of "lane" is made from. */
#define FALSE_PROOF(name, statement)						\
static bool name(struct scene *scene)						\
{										\
	const char *label = WIRE_BY_DIALLER;					\
	struct lane *lane = &scene->lane;					\
	struct wire_proof proof;						\
										\
	if (!proof_challenge(lane))						\
		return false;							\
	statement;								\
	proof = proof_make(lane, label);					\
	return draws_refusal(lane, &proof, sizeof(proof), WIRE_IMPOSTOR);	\
}

FALSE_PROOF(a_proof_without_the_secret_is_refused, lane->shared[0]++)
FALSE_PROOF(a_proof_in_the_acceptors_role_is_refused, label = WIRE_BY_ACCEPTOR)
FALSE_PROOF(a_proof_for_another_address_is_refused, lane->transcript.dialler.address[15]++)
FALSE_PROOF(a_proof_for_another_hello_is_refused, lane->transcript.dialler.hello.version_max++)

/* As a program on the target's machine would be, which has the addresses of its nodes. */
static bool a_peer_without_a_key_is_not_admitted(struct scene *scene)
{
	struct lane *lane = &scene->lane;
	struct wire_proof proof;

	if (!proof_challenge(lane))
		return false;
	proof = proof_make(lane, WIRE_BY_DIALLER);
	return draws_refusal(lane, &proof, sizeof(proof), WIRE_NOT_ADMITTED);
}

static bool a_truncated_proof_is_refused(struct scene *scene)
{
	struct lane *lane = &scene->lane;
	struct wire_proof proof;

	if (!proof_challenge(lane))
		return false;
	proof = proof_make(lane, WIRE_BY_DIALLER);
	return draws_refusal(lane, &proof, sizeof(proof) - 1, WIRE_PROTOCOL);
}

static bool a_replayed_proof_is_refused_and_replaces_no_lane(struct scene *scene)
{
	struct lane *lane = &scene->lane, *other = &scene->other;
	struct wire_proof proof;

	if (!talk_open(lane))
		return false;
	proof = proof_make(lane, WIRE_BY_DIALLER);
	proof_share_identity(other, lane);
	other->challenge = lane->challenge;
	return proof_challenge(other) && draws_refusal(other, &proof, sizeof(proof), WIRE_IMPOSTOR) &&
	       talk_echo(lane);
}

static bool a_refused_peer_that_goes_on_opens_nothing(struct scene *scene)
{
	struct lane *lane = &scene->lane;
	struct wire_proof proof = {};

	lane->target = target_expect(&lane->hello);
	if (!TRUE(lane->target) || !proof_challenge(lane) ||
	    !draws_refusal(lane, &proof, sizeof(proof), WIRE_IMPOSTOR))
		return false;

	frame_start(lane);
	frame_add_open(lane, ROGUE_CHANNEL);
	frame_send(lane);
	return talk_loses_lane(lane) && EQUAL(lane->heard.greetings, 2) &&
	       TRUE(!READ_ONCE(lane->target->channel));
}

const struct test_case claim_cases[] = {
	CASE(a_truncated_challenge_is_refused),
	CASE(a_weak_public_key_is_refused),
	CASE(a_claim_of_another_node_is_refused),
	CASE(a_claim_that_another_node_has_restarted_resets_nothing),
	CASE(a_proof_without_the_secret_is_refused),
	CASE(a_proof_in_the_acceptors_role_is_refused),
	CASE(a_proof_for_another_address_is_refused),
	CASE(a_proof_for_another_hello_is_refused),
	UNLISTED_CASE(a_peer_without_a_key_is_not_admitted),
	CASE(a_truncated_proof_is_refused),
	CASE(a_replayed_proof_is_refused_and_replaces_no_lane),
	UNLISTED_CASE(a_refused_peer_that_goes_on_opens_nothing),
	{}
};
