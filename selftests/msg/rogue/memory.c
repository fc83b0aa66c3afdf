// SPDX-License-Identifier: GPL-2.0
/*
 * Proves that a peer's RDMA reaches only the bytes of a current loan, with the loan's access
 * rights, and that a false loan delivers nothing. On iWARP a refused write completes without an
 * error, so the cases check the memory and the lane, not the completion.
 */
#include "rogue.h"

#define BOTH_WAYS	(FERRY_REGION_READ | FERRY_REGION_WRITE)
#define REGION_SLOT	1
#define ACCESS_LEN	16

static bool ask_for(struct lane *lane, u64 key, u32 offset, u32 slot)
{
	struct wire_borrow borrow = { cpu_to_le64(key), cpu_to_le32(offset), cpu_to_le32(slot) };

	lane->rx.lent = false;
	return send_chunk(lane, WIRE_BORROW, &borrow, sizeof(borrow)) &&
	       POLL_UNTIL(lane, lane->rx.lent);
}

static u16 loan_status(const struct lane *lane)
{
	return le16_to_cpu(lane->rx.lend.status);
}

static bool borrows(struct lane *lane, u64 key, u32 slot)
{
	return ask_for(lane, key, 0, slot) && EQUAL(loan_status(lane), 0) &&
	       EQUAL(le32_to_cpu(lane->rx.lend.len), REGION_SIZE);
}

static bool open_and_borrow(struct lane *lane, u32 access)
{
	return open_channel(lane) && target_export(lane->target, access) &&
	       borrows(lane, lane->target->key, REGION_SLOT);
}

static bool try_access(struct lane *lane, enum ib_wr_opcode opcode, const struct wire_lend *loan,
		       s64 offset)
{
	memset(lane->scratch, ROGUE_BYTE, ACCESS_LEN);
	return lane_post(lane, opcode, ACCESS_LEN, le64_to_cpu(loan->addr) + offset,
			 le32_to_cpu(loan->rkey));
}

static bool reads(struct lane *lane, s64 offset)
{
	return TRUE(try_access(lane, IB_WR_RDMA_READ, &lane->rx.lend, offset)) &&
	       TRUE(!memchr_inv(lane->scratch, TARGET_BYTE, ACCESS_LEN));
}

/* An access through @lane to the loan of @holder must move no byte, and must end @lane. */
static bool is_stopped(struct lane *lane, enum ib_wr_opcode opcode, const struct lane *holder,
		       s64 offset)
{
	try_access(lane, opcode, &holder->rx.lend, offset);
	return TRUE(!memchr(lane->scratch, TARGET_BYTE, ACCESS_LEN)) && loses_lane(lane) &&
	       target_is_untouched(holder->target);
}

/* Without this case, the others could pass because no access ever works. */
static bool a_loan_reaches_its_last_byte(struct lanes *lanes)
{
	const u32 last = REGION_SIZE - ACCESS_LEN;
	struct lane *lane = &lanes->lane;

	return open_and_borrow(lane, BOTH_WAYS) && reads(lane, 0) && reads(lane, last) &&
	       TRUE(try_access(lane, IB_WR_RDMA_WRITE, &lane->rx.lend, last)) &&
	       echo_works(lane) &&
	       TRUE(!memchr_inv(lane->target->memory + REGION_OFFSET + last, ROGUE_BYTE, ACCESS_LEN));
}

/* Defines a case that borrows a region with @access, and then abuses the loan. */
#define STOPPED_ACCESS(name, access, opcode, offset)			\
static bool name(struct lanes *lanes)					\
{									\
	return open_and_borrow(&lanes->lane, access) &&			\
	       is_stopped(&lanes->lane, opcode, &lanes->lane, offset);	\
}

STOPPED_ACCESS(a_write_past_a_region_is_stopped, BOTH_WAYS, IB_WR_RDMA_WRITE,
	       REGION_SIZE - ACCESS_LEN + 1)
STOPPED_ACCESS(a_read_past_a_region_is_stopped, BOTH_WAYS, IB_WR_RDMA_READ,
	       REGION_SIZE - ACCESS_LEN + 1)
STOPPED_ACCESS(a_write_before_a_region_is_stopped, BOTH_WAYS, IB_WR_RDMA_WRITE, -1)
STOPPED_ACCESS(a_read_before_a_region_is_stopped, BOTH_WAYS, IB_WR_RDMA_READ, -1)
STOPPED_ACCESS(a_write_to_a_readable_region_is_stopped, FERRY_REGION_READ, IB_WR_RDMA_WRITE, 0)
STOPPED_ACCESS(a_read_of_a_writable_region_is_stopped, FERRY_REGION_WRITE, IB_WR_RDMA_READ, 0)

static bool a_loan_beyond_a_region_is_refused(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane;

	return open_channel(lane) && target_export(lane->target, BOTH_WAYS) &&
	       ask_for(lane, lane->target->key, REGION_SIZE, REGION_SLOT) &&
	       EQUAL(loan_status(lane), WIRE_RANGE) &&
	       ask_for(lane, lane->target->key, U32_MAX, REGION_SLOT) &&
	       EQUAL(loan_status(lane), WIRE_RANGE) && echo_works(lane);
}

static bool the_keys_of_another_peer_are_useless(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane, *other = &lanes->other;

	return open_and_borrow(other, BOTH_WAYS) && open_channel(lane) &&
	       ask_for(lane, other->target->key, 0, REGION_SLOT) &&
	       EQUAL(loan_status(lane), WIRE_NO_KEY) &&
	       is_stopped(lane, IB_WR_RDMA_WRITE, other, 0) && reads(other, 0) && echo_works(other);
}

static bool give_back(struct lane *lane, u32 slot)
{
	struct wire_slot back = { cpu_to_le32(slot) };

	return send_chunk(lane, WIRE_RETURN, &back, sizeof(back));
}

static bool is_revoked(struct target *target)
{
	/* Pairs with the release in target_revoke(), after the memory has been refilled. */
	return smp_load_acquire(&target->revoked);
}

static bool starts_revoking(struct lane *lane)
{
	if (!open_and_borrow(lane, BOTH_WAYS))
		return false;
	queue_work(system_long_wq, &lane->target->revoke);
	return POLL_UNTIL(lane, lane->rx.recalled) && TRUE(!is_revoked(lane->target));
}

static bool revokes(struct lane *lane)
{
	return starts_revoking(lane) && give_back(lane, REGION_SLOT) &&
	       POLL_UNTIL(lane, is_revoked(lane->target)) && echo_works(lane);
}

static bool a_write_after_a_revocation_is_stopped(struct lanes *lanes)
{
	return revokes(&lanes->lane) && is_stopped(&lanes->lane, IB_WR_RDMA_WRITE, &lanes->lane, 0);
}

static bool a_read_after_a_revocation_is_stopped(struct lanes *lanes)
{
	return revokes(&lanes->lane) && is_stopped(&lanes->lane, IB_WR_RDMA_READ, &lanes->lane, 0);
}

static bool a_revoked_region_is_not_lent_again(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane;

	return revokes(lane) && ask_for(lane, lane->target->key, 0, REGION_SLOT) &&
	       EQUAL(loan_status(lane), WIRE_NO_KEY);
}

/* The same slot is used again, as a recycled memory region would be. */
static bool an_old_loan_does_not_reach_a_new_region(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane;
	struct wire_lend old;

	if (!revokes(lane))
		return false;
	old = lane->rx.lend;
	if (!target_export(lane->target, BOTH_WAYS) ||
	    !borrows(lane, lane->target->key, REGION_SLOT))
		return false;
	lane->rx.lend.rkey = old.rkey;
	return is_stopped(lane, IB_WR_RDMA_WRITE, lane, 0);
}

static bool writes_and_is_revoked(struct lane *lane)
{
	bool revoked = is_revoked(lane->target);

	try_access(lane, IB_WR_RDMA_WRITE, &lane->rx.lend, 0);
	return revoked;
}

static bool a_peer_that_keeps_writing_cannot_block_a_revocation(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane;

	return starts_revoking(lane) && POLL_UNTIL(lane, writes_and_is_revoked(lane)) &&
	       loses_lane(lane) && target_is_untouched(lane->target);
}

static bool borrows_bulk_data(struct lane *lane)
{
	u64 offset;

	if (!open_channel(lane))
		return false;
	offset = lane->rx.stream;
	return target_send_region(lane->target) && POLL_UNTIL(lane, lane->rx.stream > offset) &&
	       borrows(lane, offset, WIRE_BULK_SLOT) && reads(lane, 0);
}

static bool a_write_to_the_bulk_data_of_a_message_is_stopped(struct lanes *lanes)
{
	return borrows_bulk_data(&lanes->lane) &&
	       is_stopped(&lanes->lane, IB_WR_RDMA_WRITE, &lanes->lane, 0);
}

/* The rogue acknowledges the message, but never returns the loan. */
static bool bulk_data_is_out_of_reach_once_its_send_completes(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane;
	struct wire_number ack;

	if (!borrows_bulk_data(lane))
		return false;
	ack.value = cpu_to_le64(lane->rx.stream);
	return send_chunk(lane, WIRE_ACK, &ack, sizeof(ack)) &&
	       POLL_UNTIL(lane, READ_ONCE(lane->target->op_done)) &&
	       is_stopped(lane, IB_WR_RDMA_READ, lane, 0);
}

/* Announces bulk data. When the target borrows it, lends @len bytes under a false rkey. */
static bool lends_nothing(struct lane *lane, u32 len)
{
	struct wire_lend lend = {
		.rkey = cpu_to_le32(0x7fffff01),
		.len = cpu_to_le32(len),
		.size = cpu_to_le32(REGION_SIZE),
		.access = WIRE_READABLE,
	};
	struct wire_word data;

	if (!open_channel(lane))
		return false;
	data = next_word(lane, 1);
	data.record.bulk_len = cpu_to_le32(REGION_SIZE);
	return send_chunk(lane, WIRE_DATA, &data, sizeof(data)) &&
	       POLL_UNTIL(lane, lane->rx.borrowed) &&
	       send_chunk(lane, WIRE_LEND, &lend, sizeof(lend)) && loses_lane(lane) &&
	       EQUAL(READ_ONCE(lane->target->received), 1) && target_is_untouched(lane->target);
}

static bool bulk_data_with_a_false_key_is_not_delivered(struct lanes *lanes)
{
	return lends_nothing(&lanes->lane, REGION_SIZE);
}

static bool a_loan_of_too_much_returns_the_buffer(struct lanes *lanes)
{
	struct lane *lane = &lanes->lane;

	return lends_nothing(lane, U32_MAX) && POLL_UNTIL(lane, READ_ONCE(lane->target->error)) &&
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
