/* SPDX-License-Identifier: GPL-2.0 */
/*
 * ferry_rogue proves that a peer that breaks the protocol harms only itself. It has three parties.
 * The target is a service on a Ferry node. The rogue connects to the target with raw verbs, and
 * breaks the protocol. The bystander, on a second Ferry node, must not notice.
 *
 * msg/scenarios/rogue.sh runs the cases through cases-debugfs.h, several at once. Each case runs in
 * the writer's task and polls its own lanes, so a lane needs no lock. The target and the bystander
 * run in Ferry's callbacks, and wake "progress". targets_lock guards the list of targets.
 */
#ifndef ROGUE_H
#define ROGUE_H

#include <crypto/curve25519.h>
#include <linux/sizes.h>
#include <rdma/ferry.h>
#include <rdma/rdma_cm.h>

#include "wire.h"

#define WAIT_TIMEOUT	(60 * HZ)
#define TARGET_PORT	7481
/* The port number that the rogue announces. Nothing listens there if the target dials back. */
#define ROGUE_PORT	7483
#define TARGET_SERVICE	"target"
/* The rogue's ID for the channel that the target treats as the case's own. */
#define ROGUE_CHANNEL	1
/* A word is a message of 8 bytes. The target echoes every word but this, at which it stalls. */
#define STALL_WORD	0

#define LANE_BUFFERS	16
#define LANE_FRAME	SZ_4K
/* More than any frame that the protocol allows. */
#define LANE_SCRATCH	SZ_128K

/* The target lends the middle of some pages, so that a stray access shows. */
#define MEMORY_SIZE	SZ_16K
#define REGION_OFFSET	5000
#define REGION_SIZE	6000
#define TARGET_BYTE	0x5a
#define ROGUE_BYTE	0xc3

/* The target's end of a rogue's channel. It lives until the module is unloaded. */
struct target {
	struct list_head entry;
	u64 node;
	u64 incarnation;
	struct ferry_channel *channel;	/* not closed while @in_use */
	bool in_use;			/* by a case */
	bool connected;
	int error;			/* of the disconnection */
	unsigned int received;
	u8 *memory;
	struct scatterlist region;
	bool buffer_out;		/* Ferry holds the region for bulk data */
	struct ferry_op op;
	bool op_done;
	u64 key;
	struct work_struct revoke;
	bool revoked;
};

/* What the rogue has received from the target on a lane. */
struct rx {
	unsigned int handshake_msgs;	/* 1 after the Challenge, and 2 after the Proof */
	struct wire_challenge challenge;
	struct wire_proof proof;
	unsigned int frames;
	bool probed;			/* the target waits for a frame */
	u32 channel;			/* the target's ID for ROGUE_CHANNEL */
	unsigned int accepts;
	unsigned int refusals;
	u16 refusal;			/* the status of the last refusal */
	u64 stream;			/* bytes of the target's stream so far */
	u64 word;			/* the last 8 of them */
	bool lent;
	struct wire_lend lend;
	bool borrowed;
	bool recalled;
	unsigned int resets;
	unsigned int key_returns;
	u64 down;			/* the name in the last answer to a Down */
};

/* The rogue's end of one connection: a lane, or in features.c a further queue of a lane. */
struct lane {
	/* A case may change these before it connects. */
	struct wire_hello hello;
	size_t hello_len;
	u8 secret[CURVE25519_KEY_SIZE];
	struct wire_challenge challenge;
	bool keeps_credits;		/* gives no credits back */
	bool silent;			/* sends no keepalives */

	struct_group(connection,
		struct rdma_cm_id *id;
		unsigned long events;	/* a bit for each rdma_cm_event_type seen */
		bool reset;		/* refused by TCP, with no data */
		struct wire_hello answer;
		struct ib_pd *pd;
		struct ib_cq *cq;
		u8 *scratch;		/* the send buffer, and then the receive buffers */
		u64 dma;
	);
	struct wire_transcript transcript;
	u8 shared[CURVE25519_KEY_SIZE];
	bool proved;
	bool broken;			/* a work request has failed */
	bool posted;			/* a send is outstanding */

	int credits;
	u16 credits_owed;
	u16 sequence;
	unsigned long last_sent;
	u32 len;			/* of the frame in scratch */
	u64 offset;			/* in the stream of ROGUE_CHANNEL */
	struct rx rx;
	struct target *target;
};

/* A case gets two unconnected lanes from different nodes, and may leave either unused. */
struct lanes {
	struct lane lane;
	struct lane other;
};

#define CASE_FIXTURE struct lanes
#include "../../cases.h"

extern const struct test_case handshake_cases[], frame_cases[], chunk_cases[], random_cases[],
			      memory_cases[], claim_cases[], session_cases[], feature_cases[],
			      lifecycle_cases[];
extern struct ferry_dest target_address, rogue_address;
/* Woken by whatever a case may wait for. */
extern wait_queue_head_t progress;

/* main.c */
struct ferry_client *node_start(const char *name, const struct ferry_dest *address, u16 port,
				struct ferry_node **node);

/* lane.c */
void lane_init(struct lane *lane, u64 node);
void lane_destroy(struct lane *lane);
void lane_renew(struct lane *lane);
bool lane_dial(struct lane *lane);
bool lane_is_refused_with(struct lane *lane, enum wire_status status);
bool lane_is_accepted(struct lane *lane);
bool lane_connect(struct lane *lane);
bool lane_is_lost(const struct lane *lane);
void lane_poll(struct lane *lane);
bool lane_post(struct lane *lane, enum ib_wr_opcode opcode, u32 len, u64 addr, u32 rkey);

/* proof.c */
void proof_make_identity(struct lane *lane);
void proof_set_incarnation(struct lane *lane);
void proof_share_identity(struct lane *lane, const struct lane *first);
struct wire_port proof_port(const struct lane *lane);
void proof_receive(struct lane *lane, const void *message, u32 len);
bool proof_send(struct lane *lane, const void *message, u32 len);
bool proof_challenge(struct lane *lane);
struct wire_proof proof_make(const struct lane *lane, const char *label);
bool proof_exchange(struct lane *lane);
u64 proof_lane_name(const struct lane *lane);

/* protocol.c */
void frame_receive(struct lane *lane, const void *frame, u32 len);
void lane_idle(struct lane *lane);
void frame_start(struct lane *lane);
bool frame_begin(struct lane *lane);
void *frame_add(struct lane *lane, u8 kind, u32 channel, const void *body, u16 len);
struct wire_frame *frame_finish(struct lane *lane);
bool frame_post(struct lane *lane);
bool frame_send(struct lane *lane);
bool send_chunk(struct lane *lane, u8 kind, const void *body, u16 len);
void frame_add_open(struct lane *lane, u32 channel);
struct wire_word next_word(struct lane *lane, u64 word);
bool echo_works(struct lane *lane);
bool open_channel(struct lane *lane);
bool resume_channel(struct lane *lane, const struct lane *first);
bool loses_lane(struct lane *lane);
bool ends_with_eproto(struct lane *lane);

/* Waits for the condition. Meanwhile a lane that has credits and is not silent is kept alive. */
#define POLL_UNTIL(lane, condition) ({					\
	unsigned long __deadline = jiffies + WAIT_TIMEOUT;		\
									\
	while (!(condition) && time_before(jiffies, __deadline))	\
		lane_idle(lane);					\
	TRUE(condition);						\
})

/* target.c */
/* The first peer that the target has accepted, which is the bystander. */
extern struct ferry_peer_info target_first_peer;
int target_start(void);
void target_stop(void);
struct target *target_expect(const struct wire_hello *hello);
void target_release(struct target *target);
bool target_export(struct target *target, u32 access);
bool target_send_region(struct target *target);
bool target_is_untouched(const struct target *target);

/* bystander.c */
int bystander_start(void);
void bystander_stop(void);
bool bystander_is_served(void);
void bystander_run(bool running);

#endif /* ROGUE_H */
