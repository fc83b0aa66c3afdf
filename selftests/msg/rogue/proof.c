// SPDX-License-Identifier: GPL-2.0
/* The rogue's identity, and the exchange of Challenges and Proofs. The rogue has no cluster key. */
#include <crypto/sha2.h>
#include <linux/random.h>
#include <linux/unaligned.h>
#include <net/ipv6.h>

#include "rogue.h"

#define WRITE_INTERVAL (HZ / 10)

static __le64 incarnation_of(__le64 node, const struct wire_challenge *challenge)
{
	u8 named[sizeof(node) + sizeof(challenge->public)], digest[SHA256_DIGEST_SIZE];

	memcpy(named, &node, sizeof(node));
	memcpy(named + sizeof(node), challenge->public, sizeof(challenge->public));
	sha256(named, sizeof(named), digest);
	return cpu_to_le64(get_unaligned_le64(digest));
}

/* Call after a change of the node's ID or public key, from which the incarnation is computed. */
void proof_set_incarnation(struct lane *lane)
{
	lane->hello.incarnation = incarnation_of(lane->hello.node, &lane->challenge);
}

static void put_address(u8 *to, const struct ferry_dest *address)
{
	struct in6_addr mapped;

	if (address->type == FERRY_DEST_IPV4)
		ipv6_addr_set_v4mapped(address->ipv4, &mapped);
	else
		memcpy(&mapped, &address->gid, sizeof(mapped));
	memcpy(to, &mapped, sizeof(mapped));
}

/* In a transcript, a GID has a prefix of zeros. */
static void put_transcript_address(u8 *to, const struct ferry_dest *address)
{
	put_address(to, address);
	if (address->type != FERRY_DEST_IPV4)
		memset(to, 0, sizeof(address->gid.global.subnet_prefix));
}

void proof_make_identity(struct lane *lane)
{
	curve25519_generate_secret(lane->secret);
	WARN_ON(!curve25519_generate_public(lane->challenge.public, lane->secret));
	get_random_bytes(lane->challenge.nonce, sizeof(lane->challenge.nonce));
	put_address(lane->challenge.port.address, &rogue_address);
	proof_set_incarnation(lane);
}

/* Makes @lane a further lane of the session that @first has, between the same ports. */
void proof_share_identity(struct lane *lane, const struct lane *first)
{
	lane->hello = first->hello;
	memcpy(lane->secret, first->secret, sizeof(lane->secret));
	memcpy(lane->challenge.public, first->challenge.public, sizeof(lane->challenge.public));
}

/* Describes the rogue's port, for a lane that has been accepted. */
struct wire_port proof_port(const struct lane *lane)
{
	struct wire_port port = lane->challenge.port;

	if (rdma_protocol_ib(lane->id->device, lane->id->port_num))
		port.transport = WIRE_INFINIBAND;
	else if (rdma_protocol_roce(lane->id->device, lane->id->port_num))
		port.transport = WIRE_ROCE;
	else
		port.transport = WIRE_IWARP;
	return port;
}

/* Stores a handshake message. A refusal is a Proof, and may come in place of the Challenge. */
void proof_receive(struct lane *lane, const void *message, u32 len)
{
	struct rx *rx = &lane->rx;

	if (len == sizeof(rx->challenge))
		memcpy(&rx->challenge, message, len);
	else
		memcpy(&rx->proof, message, sizeof(rx->proof));
	rx->handshake_msgs++;
}

/* siw may overlook a connection's first message until more data comes, so send empty writes. */
static bool proof_is_answered(struct lane *lane, unsigned int before, unsigned long *write_at)
{
	if (lane->rx.handshake_msgs > before || lane_is_lost(lane))
		return true;

	if (!before && time_after(jiffies, *write_at) &&
	    rdma_protocol_iwarp(lane->id->device, lane->id->port_num)) {
		lane_post(lane, IB_WR_RDMA_WRITE, 0, 0, 0);
		*write_at = jiffies + WRITE_INTERVAL;
	}
	return false;
}

/* Sends a message, and waits for the target's. */
bool proof_send(struct lane *lane, const void *message, u32 len)
{
	unsigned long write_at = jiffies + WRITE_INTERVAL;
	unsigned int before = lane->rx.handshake_msgs;

	memcpy(lane->scratch, message, len);
	return TRUE(lane_post(lane, IB_WR_SEND, len, 0, 0)) &&
	       POLL_UNTIL(lane, proof_is_answered(lane, before, &write_at)) &&
	       EQUAL(lane->rx.handshake_msgs, before + 1);
}

/* Connects, exchanges challenges, and fills in the transcript and the shared secret. */
bool proof_challenge(struct lane *lane)
{
	struct wire_party *own = &lane->transcript.dialler, *peer = &lane->transcript.acceptor;

	if (!lane_is_accepted(lane))
		return false;
	lane->challenge.port = proof_port(lane);
	if (!proof_send(lane, &lane->challenge, sizeof(lane->challenge)) ||
	    !EQUAL(le16_to_cpu(lane->rx.proof.status), 0))
		return false;

	*own = (struct wire_party){ .hello = lane->hello, .challenge = lane->challenge };
	*peer = (struct wire_party){ .hello = lane->answer, .challenge = lane->rx.challenge };
	put_transcript_address(own->address, &rogue_address);
	put_transcript_address(peer->address, &target_address);
	return TRUE(incarnation_of(peer->hello.node, &peer->challenge) == peer->hello.incarnation) &&
	       TRUE(curve25519(lane->shared, lane->secret, peer->challenge.public));
}

struct wire_proof proof_make(const struct lane *lane, const char *label)
{
	struct wire_proof proof = {};
	struct hmac_sha256_ctx mac;

	hmac_sha256_init_usingrawkey(&mac, lane->shared, sizeof(lane->shared));
	hmac_sha256_update(&mac, label, strlen(label));
	hmac_sha256_update(&mac, (const u8 *)&lane->transcript, sizeof(lane->transcript));
	hmac_sha256_final(&mac, proof.identity);
	return proof;
}

/* Connects, proves the rogue's identity, and checks the target's. */
bool proof_exchange(struct lane *lane)
{
	const struct wire_proof *theirs = &lane->rx.proof;
	struct wire_proof own, expected;

	if (!proof_challenge(lane))
		return false;
	own = proof_make(lane, WIRE_BY_DIALLER);
	expected = proof_make(lane, WIRE_BY_ACCEPTOR);
	return proof_send(lane, &own, sizeof(own)) && EQUAL(le16_to_cpu(theirs->status), 0) &&
	       EQUAL(memcmp(theirs->identity, expected.identity, sizeof(expected.identity)), 0);
}

u64 proof_lane_name(const struct lane *lane)
{
	return le64_to_cpu(lane->challenge.nonce[0] ^ lane->rx.challenge.nonce[0]);
}
