// SPDX-License-Identifier: GPL-2.0
/*
 * RDMA that a peer's own Ferry would never post. On iWARP a refused write
 * completes without an error, so the cases judge by memory and by the lane.
 */
#include "rogue.h"

#define BOTH_WAYS	(FERRY_REGION_READ | FERRY_REGION_WRITE)
#define REGION_SLOT	1
/* The bytes that an access moves. */
#define PROBE		16

static bool ask_for(struct lane *lane, u64 key, u32 offset, u32 slot)
{
	struct wire_borrow borrow = { cpu_to_le64(key), cpu_to_le32(offset), cpu_to_le32(slot) };

	lane->heard.lent = false;
	return talk_chunk(lane, WIRE_BORROW, &borrow, sizeof(borrow)) &&
	       TALK_UNTIL(lane, lane->heard.lent);
}

static u16 loan_status(const struct lane *lane)
{
	return le16_to_cpu(lane->heard.lend.status);
}

static bool borrows(struct lane *lane, u64 key, u32 slot)
{
	return ask_for(lane, key, 0, slot) && EQUAL(loan_status(lane), 0) &&
	       EQUAL(le32_to_cpu(lane->heard.lend.len), REGION_SIZE);
}

static bool open_and_borrow(struct lane *lane, u32 access)
{
	return talk_open(lane) && target_export(lane->target, access) &&
	       borrows(lane, lane->target->key, REGION_SLOT);
}

static bool try_access(struct lane *lane, enum ib_wr_opcode opcode, const struct wire_lend *loan,
		       s64 offset)
{
	memset(lane->scratch, ROGUE_BYTE, PROBE);
	return lane_post(lane, opcode, PROBE, le64_to_cpu(loan->addr) + offset,
			 le32_to_cpu(loan->rkey));
}

static bool reads(struct lane *lane, s64 offset)
{
	return TRUE(try_access(lane, IB_WR_RDMA_READ, &lane->heard.lend, offset)) &&
	       TRUE(!memchr_inv(lane->scratch, TARGET_BYTE, PROBE));
}

/* An access through @lane to what @holder was lent moves no byte, and costs @lane. */
static bool is_stopped(struct lane *lane, enum ib_wr_opcode opcode, const struct lane *holder,
		       s64 offset)
{
	try_access(lane, opcode, &holder->heard.lend, offset);
	return TRUE(!memchr(lane->scratch, TARGET_BYTE, PROBE)) && talk_loses_lane(lane) &&
	       target_is_untouched(holder->target);
}

/* Without this case, the others could pass because no access ever works. */
static bool a_loan_reaches_its_last_byte(struct scene *scene)
{
	const u32 last = REGION_SIZE - PROBE;
	struct lane *lane = &scene->lane;

	return open_and_borrow(lane, BOTH_WAYS) && reads(lane, 0) && reads(lane, last) &&
	       TRUE(try_access(lane, IB_WR_RDMA_WRITE, &lane->heard.lend, last)) &&
	       talk_echo(lane) &&
	       TRUE(!memchr_inv(lane->target->memory + REGION_OFFSET + last, ROGUE_BYTE, PROBE));
}

/* Defines a case that borrows a region with @access, and then abuses the loan. */
#define STOPPED_ACCESS(name, access, opcode, offset)			\
static bool name(struct scene *scene)					\
{									\
	return open_and_borrow(&scene->lane, access) &&			\
	       is_stopped(&scene->lane, opcode, &scene->lane, offset);	\
}

STOPPED_ACCESS(a_write_past_a_region_is_stopped, BOTH_WAYS, IB_WR_RDMA_WRITE,
	       REGION_SIZE - PROBE + 1)
STOPPED_ACCESS(a_read_past_a_region_is_stopped, BOTH_WAYS, IB_WR_RDMA_READ,
	       REGION_SIZE - PROBE + 1)
STOPPED_ACCESS(a_write_before_a_region_is_stopped, BOTH_WAYS, IB_WR_RDMA_WRITE, -1)
STOPPED_ACCESS(a_read_before_a_region_is_stopped, BOTH_WAYS, IB_WR_RDMA_READ, -1)
STOPPED_ACCESS(a_write_to_a_readable_region_is_stopped, FERRY_REGION_READ, IB_WR_RDMA_WRITE, 0)
STOPPED_ACCESS(a_read_of_a_writable_region_is_stopped, FERRY_REGION_WRITE, IB_WR_RDMA_READ, 0)

static bool a_loan_beyond_a_region_is_refused(struct scene *scene)
{
	struct lane *lane = &scene->lane;

	return talk_open(lane) && target_export(lane->target, BOTH_WAYS) &&
	       ask_for(lane, lane->target->key, REGION_SIZE, REGION_SLOT) &&
	       EQUAL(loan_status(lane), WIRE_RANGE) &&
	       ask_for(lane, lane->target->key, U32_MAX, REGION_SLOT) &&
	       EQUAL(loan_status(lane), WIRE_RANGE) && talk_echo(lane);
}

static bool the_keys_of_another_peer_are_useless(struct scene *scene)
{
	struct lane *lane = &scene->lane, *other = &scene->other;

	return open_and_borrow(other, BOTH_WAYS) && talk_open(lane) &&
	       ask_for(lane, other->target->key, 0, REGION_SLOT) &&
	       EQUAL(loan_status(lane), WIRE_NO_KEY) &&
	       is_stopped(lane, IB_WR_RDMA_WRITE, other, 0) && reads(other, 0) && talk_echo(other);
}

static bool give_back(struct lane *lane, u32 slot)
{
	struct wire_slot back = { cpu_to_le32(slot) };

	return talk_chunk(lane, WIRE_RETURN, &back, sizeof(back));
}

static bool is_revoked(struct target *target)
{
	/* Pairs with the release that follows the target's reset of its memory. */
	return smp_load_acquire(&target->revoked);
}

static bool starts_revoking(struct lane *lane)
{
	if (!open_and_borrow(lane, BOTH_WAYS))
		return false;
	queue_work(system_dfl_long_wq, &lane->target->revoke);
	return TALK_UNTIL(lane, lane->heard.recalled) && TRUE(!is_revoked(lane->target));
}

static bool revokes(struct lane *lane)
{
	return starts_revoking(lane) && give_back(lane, REGION_SLOT) &&
	       TALK_UNTIL(lane, is_revoked(lane->target)) && talk_echo(lane);
}

static bool a_write_after_a_revocation_is_stopped(struct scene *scene)
{
	return revokes(&scene->lane) && is_stopped(&scene->lane, IB_WR_RDMA_WRITE, &scene->lane, 0);
}

static bool a_read_after_a_revocation_is_stopped(struct scene *scene)
{
	return revokes(&scene->lane) && is_stopped(&scene->lane, IB_WR_RDMA_READ, &scene->lane, 0);
}

static bool a_revoked_region_is_not_lent_again(struct scene *scene)
{
	struct lane *lane = &scene->lane;

	return revokes(lane) && ask_for(lane, lane->target->key, 0, REGION_SLOT) &&
	       EQUAL(loan_status(lane), WIRE_NO_KEY);
}

/* The same slot is used again, as a recycled memory region would be. */
static bool an_old_loan_does_not_reach_a_new_region(struct scene *scene)
{
	struct lane *lane = &scene->lane;
	struct wire_lend old;

	if (!revokes(lane))
		return false;
	old = lane->heard.lend;
	if (!target_export(lane->target, BOTH_WAYS) ||
	    !borrows(lane, lane->target->key, REGION_SLOT))
		return false;
	lane->heard.lend.rkey = old.rkey;
	return is_stopped(lane, IB_WR_RDMA_WRITE, lane, 0);
}

static bool writes_and_is_revoked(struct lane *lane)
{
	bool revoked = is_revoked(lane->target);

	try_access(lane, IB_WR_RDMA_WRITE, &lane->heard.lend, 0);
	return revoked;
}

static bool a_peer_that_keeps_writing_cannot_block_a_revocation(struct scene *scene)
{
	struct lane *lane = &scene->lane;

	return starts_revoking(lane) && TALK_UNTIL(lane, writes_and_is_revoked(lane)) &&
	       talk_loses_lane(lane) && target_is_untouched(lane->target);
}

static bool borrows_bulk_data(struct lane *lane)
{
	u64 offset;

	if (!talk_open(lane))
		return false;
	offset = lane->heard.stream;
	return target_send_region(lane->target) && TALK_UNTIL(lane, lane->heard.stream > offset) &&
	       borrows(lane, offset, WIRE_BULK_SLOT) && reads(lane, 0);
}

static bool a_write_to_the_bulk_data_of_a_message_is_stopped(struct scene *scene)
{
	return borrows_bulk_data(&scene->lane) &&
	       is_stopped(&scene->lane, IB_WR_RDMA_WRITE, &scene->lane, 0);
}

/* The rogue acknowledges the message, but never returns the loan. */
static bool bulk_data_is_out_of_reach_once_its_send_completes(struct scene *scene)
{
	struct lane *lane = &scene->lane;
	struct wire_number ack;

	if (!borrows_bulk_data(lane))
		return false;
	ack.value = cpu_to_le64(lane->heard.stream);
	return talk_chunk(lane, WIRE_ACK, &ack, sizeof(ack)) &&
	       TALK_UNTIL(lane, READ_ONCE(lane->target->op_done)) &&
	       is_stopped(lane, IB_WR_RDMA_READ, lane, 0);
}

/* Announces bulk data, and lends @len bytes of nothing when the target asks for it. */
static bool lends_nothing(struct lane *lane, u32 len)
{
	struct wire_lend lend = {
		.rkey = cpu_to_le32(0x7fffff01),
		.len = cpu_to_le32(len),
		.size = cpu_to_le32(REGION_SIZE),
		.access = WIRE_READABLE,
	};
	struct wire_word data;

	if (!talk_open(lane))
		return false;
	data = talk_word(lane, 1);
	data.record.bulk_len = cpu_to_le32(REGION_SIZE);
	return talk_chunk(lane, WIRE_DATA, &data, sizeof(data)) &&
	       TALK_UNTIL(lane, lane->heard.borrowed) &&
	       talk_chunk(lane, WIRE_LEND, &lend, sizeof(lend)) && talk_loses_lane(lane) &&
	       EQUAL(READ_ONCE(lane->target->received), 1) && target_is_untouched(lane->target);
}

static bool bulk_data_with_a_false_key_is_not_delivered(struct scene *scene)
{
	return lends_nothing(&scene->lane, REGION_SIZE);
}

static bool a_loan_of_too_much_returns_the_buffer(struct scene *scene)
{
	struct lane *lane = &scene->lane;

	return lends_nothing(lane, U32_MAX) && TALK_UNTIL(lane, READ_ONCE(lane->target->error)) &&
	       TRUE(!READ_ONCE(lane->target->buffer_out));
}

const struct test_case memory_cases[] = {
	CASE(a_loan_reaches_its_last_byte),
	CASE(a_write_past_a_region_is_stopped),
	CASE(a_read_past_a_region_is_stopped),
	CASE(a_write_before_a_region_is_stopped),
	CASE(a_read_before_a_region_is_stopped),
	CASE(a_write_to_a_readable_region_is_stopped),
	CASE(a_read_of_a_writable_region_is_stopped),
	CASE(a_loan_beyond_a_region_is_refused),
	CASE(the_keys_of_another_peer_are_useless),
	CASE(a_write_after_a_revocation_is_stopped),
	CASE(a_read_after_a_revocation_is_stopped),
	CASE(a_revoked_region_is_not_lent_again),
	CASE(an_old_loan_does_not_reach_a_new_region),
	UNLISTED_CASE(a_peer_that_keeps_writing_cannot_block_a_revocation),
	CASE(a_write_to_the_bulk_data_of_a_message_is_stopped),
	UNLISTED_CASE(bulk_data_is_out_of_reach_once_its_send_completes),
	CASE(bulk_data_with_a_false_key_is_not_delivered),
	CASE(a_loan_of_too_much_returns_the_buffer),
	{}
};
