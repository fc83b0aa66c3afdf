// SPDX-License-Identifier: GPL-2.0
/* Proves that every access is checked against the key, the PD, the access rights and the bounds. */
#include "check.h"

/* The MR starts and ends inside a page, and is longer than one of softib's 64 KiB bursts. */
#define OFFSET	1000
#define LENGTH	(SZ_128K + 500)

static bool connect_and_export(struct rig *rig, int access)
{
	return rig_connect(rig) && end_export(&rig->b, OFFSET, LENGTH, access);
}

static int try_access(struct rig *rig, enum ib_wr_opcode opcode, struct ib_sge remote)
{
	struct end *a = &rig->a;

	return end_post_rdma(a, opcode, end_sge(a, 0, remote.length), remote) ?: end_status(a);
}

static bool copies(struct rig *rig, enum ib_wr_opcode opcode, int access)
{
	u8 *region = rig->b.data + OFFSET;

	region[-1] = 0x5a;
	region[LENGTH] = 0xa5;
	return connect_and_export(rig, access) &&
	       EQUAL(try_access(rig, opcode, end_region(&rig->b)), IB_WC_SUCCESS) &&
	       EQUAL(memcmp(rig->a.data, region, LENGTH), 0) && EQUAL(region[-1], 0x5a) &&
	       EQUAL(region[LENGTH], 0xa5) && end_is_idle(&rig->b);
}

static bool a_write_fills_a_region(struct rig *rig)
{
	return copies(rig, IB_WR_RDMA_WRITE, IB_ACCESS_LOCAL_WRITE | IB_ACCESS_REMOTE_WRITE);
}

static bool a_read_fetches_a_region(struct rig *rig)
{
	return copies(rig, IB_WR_RDMA_READ, IB_ACCESS_REMOTE_READ);
}

static bool an_empty_write_needs_no_key(struct rig *rig)
{
	return rig_connect(rig) &&
	       EQUAL(try_access(rig, IB_WR_RDMA_WRITE, (struct ib_sge){}), IB_WC_SUCCESS);
}

/* The access fails both QPs, and moves no byte either way. */
static bool refuses(struct rig *rig, enum ib_wr_opcode opcode, struct ib_sge remote)
{
	memset(rig->a.data, 'a', RIG_BYTES);
	memset(rig->b.data, 'b', RIG_BYTES);
	return EQUAL(try_access(rig, opcode, remote), IB_WC_REM_ACCESS_ERR) &&
	       end_sees(&rig->b, IB_EVENT_QP_ACCESS_ERR) &&
	       EQUAL(end_state(&rig->a), IB_QPS_ERR) && EQUAL(end_state(&rig->b), IB_QPS_ERR) &&
	       TRUE(!memchr_inv(rig->a.data, 'a', RIG_BYTES)) &&
	       TRUE(!memchr_inv(rig->b.data, 'b', RIG_BYTES));
}

/* Like refuses(), for all of b's MR with @change added to its address, length and rkey. */
static bool refuses_altered(struct rig *rig, enum ib_wr_opcode opcode, struct ib_sge change)
{
	struct ib_sge remote;

	if (!connect_and_export(rig, RIG_REMOTE))
		return false;
	remote = end_region(&rig->b);
	remote.addr += change.addr;
	remote.length += change.length;
	remote.lkey += change.lkey;
	return refuses(rig, opcode, remote);
}

static bool a_write_past_the_end_is_refused(struct rig *rig)
{
	return refuses_altered(rig, IB_WR_RDMA_WRITE, (struct ib_sge){ .addr = 1 });
}

static bool a_write_before_the_start_is_refused(struct rig *rig)
{
	return refuses_altered(rig, IB_WR_RDMA_WRITE, (struct ib_sge){ .addr = -1 });
}

static bool a_read_of_too_much_is_refused(struct rig *rig)
{
	return refuses_altered(rig, IB_WR_RDMA_READ, (struct ib_sge){ .length = 1 });
}

static bool the_key_before_is_refused(struct rig *rig)
{
	return refuses_altered(rig, IB_WR_RDMA_READ, (struct ib_sge){ .lkey = -1 });
}

static bool an_address_that_wraps_is_refused(struct rig *rig)
{
	return connect_and_export(rig, RIG_REMOTE) &&
	       refuses(rig, IB_WR_RDMA_WRITE, (struct ib_sge){ U64_MAX, 2, rig->b.mr->rkey });
}

static bool a_write_to_a_readable_region_is_refused(struct rig *rig)
{
	return connect_and_export(rig, RIG_REMOTE & ~IB_ACCESS_REMOTE_WRITE) &&
	       refuses(rig, IB_WR_RDMA_WRITE, end_region(&rig->b));
}

static bool a_read_of_a_writable_region_is_refused(struct rig *rig)
{
	return connect_and_export(rig, RIG_REMOTE & ~IB_ACCESS_REMOTE_READ) &&
	       refuses(rig, IB_WR_RDMA_READ, end_region(&rig->b));
}

static bool the_local_dma_key_is_no_remote_key(struct rig *rig)
{
	return rig_connect(rig) && refuses(rig, IB_WR_RDMA_READ, end_sge(&rig->b, 0, 1));
}

/* Connects new QPs, with b's in the PD that does not own b's MR. */
static bool reconnect_in_other_pd(struct rig *rig)
{
	struct end *a = &rig->a, *b = &rig->b;

	ib_destroy_qp(a->qp);
	ib_destroy_cq(a->cq);
	ib_destroy_qp(b->qp);
	ib_destroy_cq(b->cq);
	a->qp = NULL;
	b->qp = NULL;
	b->cq = NULL;
	swap(b->pd, b->other_pd);
	return rig_connect(rig);
}

static bool a_key_of_another_pd_is_refused(struct rig *rig)
{
	return connect_and_export(rig, RIG_REMOTE) && reconnect_in_other_pd(rig) &&
	       refuses(rig, IB_WR_RDMA_READ, end_region(&rig->b));
}

static bool a_deregistered_key_is_refused(struct rig *rig)
{
	struct ib_sge remote;

	if (!connect_and_export(rig, RIG_REMOTE))
		return false;
	remote = end_region(&rig->b);
	ib_dereg_mr(rig->b.mr);
	rig->b.mr = NULL;
	return refuses(rig, IB_WR_RDMA_WRITE, remote);
}

static int invalidate(struct end *end, u32 key)
{
	return end_post_key(end, IB_WR_LOCAL_INV, key) ?: end_status(end);
}

static bool a_locally_invalidated_key_is_refused(struct rig *rig)
{
	struct end *b = &rig->b;

	return connect_and_export(rig, RIG_REMOTE) &&
	       EQUAL(invalidate(b, b->mr->rkey), IB_WC_SUCCESS) &&
	       refuses(rig, IB_WR_RDMA_WRITE, end_region(b));
}

static bool an_invalidated_region_registers_again(struct rig *rig)
{
	struct end *b = &rig->b;

	return connect_and_export(rig, RIG_REMOTE) &&
	       EQUAL(invalidate(b, b->mr->rkey), IB_WC_SUCCESS) && end_export(b, 0, 10, RIG_REMOTE) &&
	       EQUAL(try_access(rig, IB_WR_RDMA_READ, end_region(b)), IB_WC_SUCCESS) &&
	       EQUAL(memcmp(rig->a.data, b->data, 10), 0);
}

static bool local_invalidation_needs_the_whole_key(struct rig *rig)
{
	return connect_and_export(rig, RIG_REMOTE) &&
	       EQUAL(invalidate(&rig->b, rig->b.mr->rkey - 1), IB_WC_MW_BIND_ERR);
}

static int invalidate_remotely(struct rig *rig)
{
	return end_post_recv(&rig->b, end_sge(&rig->b, 0, 1)) ?:
	       end_post_key(&rig->a, IB_WR_SEND_WITH_INV, rig->b.mr->rkey) ?: end_status(&rig->a);
}

static bool a_remotely_invalidated_key_is_refused(struct rig *rig)
{
	struct end *b = &rig->b;
	struct ib_wc wc;

	return connect_and_export(rig, RIG_REMOTE) &&
	       EQUAL(invalidate_remotely(rig), IB_WC_SUCCESS) &&
	       EQUAL(end_poll(b, &wc), IB_WC_SUCCESS) && EQUAL(wc.wc_flags, IB_WC_WITH_INVALIDATE) &&
	       EQUAL(wc.ex.invalidate_rkey, b->mr->rkey) &&
	       refuses(rig, IB_WR_RDMA_READ, end_region(b));
}

static bool a_peer_cannot_invalidate_in_another_pd(struct rig *rig)
{
	return connect_and_export(rig, RIG_REMOTE) && reconnect_in_other_pd(rig) &&
	       EQUAL(invalidate_remotely(rig), IB_WC_REM_ACCESS_ERR);
}

static bool a_peer_cannot_invalidate_a_local_region(struct rig *rig)
{
	return connect_and_export(rig, IB_ACCESS_LOCAL_WRITE) &&
	       EQUAL(invalidate_remotely(rig), IB_WC_REM_ACCESS_ERR);
}

static bool registration_fails(struct end *end, int access)
{
	return EQUAL(end_post_registration(end, access), 0) &&
	       EQUAL(end_status(end), IB_WC_MW_BIND_ERR);
}

static bool a_valid_region_cannot_be_registered(struct rig *rig)
{
	return connect_and_export(rig, RIG_REMOTE) && registration_fails(&rig->b, RIG_REMOTE);
}

static bool remote_write_needs_local_write(struct rig *rig)
{
	return rig_connect(rig) && end_map(&rig->b, 0, 1) &&
	       registration_fails(&rig->b, IB_ACCESS_REMOTE_WRITE);
}

static bool a_region_cannot_exceed_its_pages(struct rig *rig)
{
	return rig_connect(rig) && end_map(&rig->b, 1, RIG_BYTES) &&
	       registration_fails(&rig->b, RIG_REMOTE);
}

static bool map_in_pages_of(struct end *end, u32 size)
{
	u32 offset = OFFSET;

	if (!EQUAL(ib_map_mr_sg(end->mr, end->table.sgl, 1, &offset, size), 1))
		return false;
	end->mr->length = LENGTH;
	return true;
}

static bool a_region_needs_a_page_size_of_the_adapter(struct rig *rig)
{
	return rig_connect(rig) && map_in_pages_of(&rig->b, 2 * PAGE_SIZE) &&
	       registration_fails(&rig->b, RIG_REMOTE);
}

static bool a_region_has_double_pages(struct rig *rig)
{
	struct end *b = &rig->b;

	return rig_connect(rig) && map_in_pages_of(b, 2 * PAGE_SIZE) &&
	       EQUAL(end_post_registration(b, RIG_REMOTE), 0) &&
	       EQUAL(end_status(b), IB_WC_SUCCESS) &&
	       EQUAL(try_access(rig, IB_WR_RDMA_READ, end_region(b)), IB_WC_SUCCESS) &&
	       EQUAL(memcmp(rig->a.data, b->data + OFFSET, LENGTH), 0);
}

static bool a_write_needs_the_qps_permission(struct rig *rig)
{
	rig->b.attr.qp_access_flags &= ~IB_ACCESS_REMOTE_WRITE;
	return connect_and_export(rig, RIG_REMOTE) &&
	       EQUAL(try_access(rig, IB_WR_RDMA_WRITE, end_region(&rig->b)), IB_WC_REM_INV_REQ_ERR) &&
	       end_sees(&rig->b, IB_EVENT_QP_REQ_ERR);
}

static bool read_fails(struct rig *rig, enum ib_wc_status status)
{
	return connect_and_export(rig, RIG_REMOTE) &&
	       EQUAL(try_access(rig, IB_WR_RDMA_READ, end_region(&rig->b)), status);
}

static bool a_read_needs_responder_resources(struct rig *rig)
{
	rig->b.attr.max_dest_rd_atomic = 0;
	return read_fails(rig, IB_WC_REM_INV_REQ_ERR);
}

static bool a_read_needs_an_initiator_depth(struct rig *rig)
{
	rig->a.attr.max_rd_atomic = 0;
	return read_fails(rig, IB_WC_LOC_QP_OP_ERR);
}

static bool a_read_needs_a_writable_sink(struct rig *rig)
{
	struct end *a = &rig->a;

	return connect_and_export(rig, RIG_REMOTE) && end_export(a, 0, 10, 0) &&
	       EQUAL(end_post_rdma(a, IB_WR_RDMA_READ, end_region(a), end_region(&rig->b)), 0) &&
	       EQUAL(end_status(a), IB_WC_LOC_PROT_ERR);
}

static bool cannot_send_from(struct rig *rig, u64 address, const struct ib_pd *pd)
{
	struct ib_sge sge = { address, 1, pd->local_dma_lkey };

	return rig_connect(rig) && EQUAL(end_post_send(&rig->a, sge, 0), 0) &&
	       EQUAL(end_status(&rig->a), IB_WC_LOC_PROT_ERR);
}

static bool a_send_needs_the_key_of_its_own_pd(struct rig *rig)
{
	return cannot_send_from(rig, rig->a.dma, rig->a.other_pd);
}

static bool a_send_needs_a_dma_mapping(struct rig *rig)
{
	return cannot_send_from(rig, (uintptr_t)rig->a.data, rig->a.pd);
}

static bool a_receive_needs_the_key_of_its_own_pd(struct rig *rig)
{
	struct end *a = &rig->a, *b = &rig->b;
	struct ib_sge sge = { b->dma, 1, b->other_pd->local_dma_lkey };

	return rig_connect(rig) && EQUAL(end_post_recv(b, sge), 0) &&
	       EQUAL(end_post_send(a, end_sge(a, 0, 1), 0), 0) &&
	       EQUAL(end_status(a), IB_WC_REM_OP_ERR) && EQUAL(end_status(b), IB_WC_LOC_PROT_ERR);
}

const struct test_case key_cases[] = {
	CASE(a_write_fills_a_region),
	CASE(a_read_fetches_a_region),
	CASE(an_empty_write_needs_no_key),
	CASE(a_write_past_the_end_is_refused),
	CASE(a_write_before_the_start_is_refused),
	CASE(a_read_of_too_much_is_refused),
	CASE(the_key_before_is_refused),
	CASE(an_address_that_wraps_is_refused),
	CASE(a_write_to_a_readable_region_is_refused),
	CASE(a_read_of_a_writable_region_is_refused),
	CASE(the_local_dma_key_is_no_remote_key),
	CASE(a_key_of_another_pd_is_refused),
	CASE(a_deregistered_key_is_refused),
	CASE(a_locally_invalidated_key_is_refused),
	CASE(an_invalidated_region_registers_again),
	CASE(local_invalidation_needs_the_whole_key),
	CASE(a_remotely_invalidated_key_is_refused),
	CASE(a_peer_cannot_invalidate_in_another_pd),
	CASE(a_peer_cannot_invalidate_a_local_region),
	CASE(a_valid_region_cannot_be_registered),
	CASE(remote_write_needs_local_write),
	CASE(a_region_cannot_exceed_its_pages),
	CASE(a_region_needs_a_page_size_of_the_adapter),
	UNLISTED_CASE(a_region_has_double_pages),
	CASE(a_write_needs_the_qps_permission),
	CASE(a_read_needs_responder_resources),
	CASE(a_read_needs_an_initiator_depth),
	CASE(a_read_needs_a_writable_sink),
	CASE(a_send_needs_the_key_of_its_own_pd),
	CASE(a_send_needs_a_dma_mapping),
	CASE(a_receive_needs_the_key_of_its_own_pd),
	{}
};
