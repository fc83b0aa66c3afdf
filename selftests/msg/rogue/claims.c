// SPDX-License-Identifier: GPL-2.0
/*
 * Proves that the target refuses bad Challenges and Proofs, and that a peer cannot pose as the
 * bystander or reset the bystander's session.
 */
#include "rogue.h"

/* Sends @message. The target must answer with @why, and with nothing that depends on a secret. */
static bool gets_refusal(struct lane *lane, const void *message, u32 len, enum wire_status why)
{
	const struct wire_proof refusal = { cpu_to_le16(why) };

	return proof_send(lane, message, len) && EQUAL(le16_to_cpu(lane->rx.proof.status), why) &&
	       EQUAL(memcmp(&lane->rx.proof, &refusal, sizeof(refusal)), 0);
}

static bool challenge_is_refused(struct lane *lane, u32 len, enum wire_status why)
{
	return lane_is_accepted(lane) && gets_refusal(lane, &lane->challenge, len, why);
}

static bool a_truncated_challenge_is_refused(struct lanes *lanes)
{
	return challenge_is_refused(&lanes->lane, sizeof(struct wire_challenge) - 1, WIRE_PROTOCOL);
}

/* With a public key of zeros, the shared secret is zero whatever the other key is. */
static bool a_weak_public_key_is_refused(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane;

	memset(lane->challenge.public, 0, sizeof(lane->challenge.public));
	proof_set_incarnation(lane);
	return challenge_is_refused(lane, sizeof(lane->challenge), WIRE_IMPOSTOR);
}

static bool a_claim_of_another_node_is_refused(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane;

	lane->hello.node = cpu_to_le64(target_first_peer.node_id);
	lane->hello.incarnation = cpu_to_le64(target_first_peer.incarnation);
	return challenge_is_refused(lane, sizeof(lane->challenge), WIRE_IMPOSTOR);
}

static bool a_claim_that_another_node_has_restarted_resets_nothing(struct lanes *lanes)
{
	lanes->lane.hello.node = cpu_to_le64(target_first_peer.node_id);
	proof_set_incarnation(&lanes->lane);
	return open_channel(&lanes->lane);
}

/* Defines a case in which @statement spoils what the proof of "lane" is made from. */
#define FALSE_PROOF(name, statement)						\
static bool name(struct lanes *lanes)						\
{										\
	const char *label = WIRE_BY_DIALLER;					\
	struct lane *lane = &lanes->lane;					\
	struct wire_proof proof;						\
										\
	if (!proof_challenge(lane))						\
		return false;							\
	statement;								\
	proof = proof_make(lane, label);					\
	return gets_refusal(lane, &proof, sizeof(proof), WIRE_IMPOSTOR);	\
}

FALSE_PROOF(a_proof_without_the_secret_is_refused, lane->shared[0]++)
FALSE_PROOF(a_proof_in_the_acceptors_role_is_refused, label = WIRE_BY_ACCEPTOR)
FALSE_PROOF(a_proof_for_another_address_is_refused, lane->transcript.dialler.address[15]++)
FALSE_PROOF(a_proof_for_another_hello_is_refused, lane->transcript.dialler.hello.version_max++)

/* Like a program on the target's machine, which has the nodes' addresses but no cluster key. */
static bool a_peer_without_a_key_is_not_admitted(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane;
	struct wire_proof proof;

	if (!proof_challenge(lane))
		return false;
	proof = proof_make(lane, WIRE_BY_DIALLER);
	return gets_refusal(lane, &proof, sizeof(proof), WIRE_NOT_ADMITTED);
}

static bool a_truncated_proof_is_refused(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane;
	struct wire_proof proof;

	if (!proof_challenge(lane))
		return false;
	proof = proof_make(lane, WIRE_BY_DIALLER);
	return gets_refusal(lane, &proof, sizeof(proof) - 1, WIRE_PROTOCOL);
}

static bool a_replayed_proof_is_refused_and_replaces_no_lane(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane, *other = &lanes->other;
	struct wire_proof proof;

	if (!open_channel(lane))
		return false;
	proof = proof_make(lane, WIRE_BY_DIALLER);
	proof_share_identity(other, lane);
	other->challenge = lane->challenge;
	return proof_challenge(other) && gets_refusal(other, &proof, sizeof(proof), WIRE_IMPOSTOR) &&
	       echo_works(lane);
}

static bool a_refused_peer_that_goes_on_opens_nothing(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane;
	struct wire_proof proof = {};

	lane->target = target_expect(&lane->hello);
	if (!TRUE(lane->target) || !proof_challenge(lane) ||
	    !gets_refusal(lane, &proof, sizeof(proof), WIRE_IMPOSTOR))
		return false;

	frame_start(lane);
	frame_add_open(lane, ROGUE_CHANNEL);
	frame_send(lane);
	return loses_lane(lane) && EQUAL(lane->rx.handshake_msgs, 2) &&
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
