// SPDX-License-Identifier: GPL-2.0
/* Proves that a connection carries sends, and that retries, timeouts and the rc/ controls work. */
#include <linux/delay.h>

#include "check.h"

static bool a_send_arrives(struct rig *rig)
{
	return rig_connect(rig) && rig_exchange(rig, 100);
}

static bool sends_of_every_size_arrive(struct rig *rig)
{
	static const u32 sizes[] = { 0, 1, SZ_4K, SZ_64K - 1, SZ_64K, SZ_64K + 1, RIG_BYTES };
	bool ok = rig_connect(rig);
	int i;

	for (i = 0; ok && i < ARRAY_SIZE(sizes); i++)
		ok = rig_exchange(rig, sizes[i]);
	return ok;
}

static bool a_send_is_gathered_and_scattered(struct rig *rig)
{
	struct end *a = &rig->a, *b = &rig->b;
	struct ib_sge from[] = { end_sge(a, 500, 30), end_sge(a, 0, 70) };
	struct ib_sge to[] = { end_sge(b, 900, 50), end_sge(b, 0, 50) };
	struct ib_send_wr send = { .opcode = IB_WR_SEND, .sg_list = from, .num_sge = 2 };
	struct ib_recv_wr recv = { .wr_id = 7, .sg_list = to, .num_sge = 2 };
	struct ib_wc wc;

	return rig_connect(rig) && EQUAL(ib_post_recv(b->qp, &recv, NULL), 0) &&
	       EQUAL(ib_post_send(a->qp, &send, NULL), 0) &&
	       EQUAL(end_poll(b, &wc), IB_WC_SUCCESS) && EQUAL(wc.wr_id, 7) &&
	       EQUAL(memcmp(b->data + 900, a->data + 500, 30), 0) &&
	       EQUAL(memcmp(b->data + 930, a->data, 20), 0) &&
	       EQUAL(memcmp(b->data, a->data + 20, 50), 0);
}

static bool immediate_data_arrives(struct rig *rig)
{
	struct end *a = &rig->a, *b = &rig->b;
	struct ib_sge none = {};
	struct ib_wc wc;

	return rig_connect(rig) && EQUAL(end_post_recv(b, none), 0) &&
	       EQUAL(end_post_key(a, IB_WR_SEND_WITH_IMM, 42), 0) &&
	       EQUAL(end_poll(b, &wc), IB_WC_SUCCESS) && EQUAL(wc.wc_flags, IB_WC_WITH_IMM) &&
	       EQUAL((__force u32)wc.ex.imm_data, 42) && EQUAL(end_post_recv(b, none), 0) &&
	       EQUAL(end_post_rdma(a, IB_WR_RDMA_WRITE_WITH_IMM, none, none), 0) &&
	       EQUAL(end_poll(b, &wc), IB_WC_SUCCESS) && EQUAL(wc.opcode, IB_WC_RECV_RDMA_WITH_IMM);
}

static bool send_fails(struct rig *rig, enum ib_wc_status status)
{
	struct end *a = &rig->a;

	return EQUAL(end_post_send(a, end_sge(a, 0, 100), 0), 0) && EQUAL(end_status(a), status) &&
	       EQUAL(end_state(a), IB_QPS_ERR);
}

static bool a_short_receive_fails_both_ends(struct rig *rig)
{
	struct end *b = &rig->b;

	return rig_connect(rig) && EQUAL(end_post_recv(b, end_sge(b, 0, 99)), 0) &&
	       send_fails(rig, IB_WC_REM_INV_REQ_ERR) && EQUAL(end_status(b), IB_WC_LOC_LEN_ERR) &&
	       EQUAL(end_state(b), IB_QPS_ERR);
}

static bool with_rnr_retry_0_a_send_needs_a_receive(struct rig *rig)
{
	return rig_connect(rig) && send_fails(rig, IB_WC_RNR_RETRY_EXC_ERR) &&
	       EQUAL(end_state(&rig->b), IB_QPS_RTS);
}

static bool rnr_retries_run_out(struct rig *rig)
{
	rig->a.attr.rnr_retry = 6;
	return rig_connect(rig) && send_fails(rig, IB_WC_RNR_RETRY_EXC_ERR);
}

/* The payload is erased before the receive is posted, so the post must have copied it. */
static bool with_rnr_retry_7_an_inline_send_waits(struct rig *rig)
{
	struct end *a = &rig->a, *b = &rig->b;
	char text[] = "early";
	struct ib_sge sge = { (uintptr_t)text, sizeof(text) };

	a->attr.rnr_retry = 7;
	if (!rig_connect(rig) || !EQUAL(end_post_send(a, sge, IB_SEND_INLINE), 0))
		return false;
	memzero_explicit(text, sizeof(text));
	msleep(200);
	return end_is_idle(a) && EQUAL(end_post_recv(b, end_sge(b, 0, 100)), 0) &&
	       EQUAL(end_status(b), IB_WC_SUCCESS) && EQUAL(strcmp(b->data, "early"), 0);
}

/* The send fails no sooner than its three tries of 17 ms allow. */
static bool a_send_times_out(struct rig *rig)
{
	unsigned long began = jiffies;

	return EQUAL(end_post_recv(&rig->b, end_sge(&rig->b, 0, 100)), 0) &&
	       send_fails(rig, IB_WC_RETRY_EXC_ERR) &&
	       TRUE(ticked_ms_since(began) >= 48);
}

static bool a_send_is_lost(struct rig *rig)
{
	return rig_connect(rig) && a_send_times_out(rig) && end_is_idle(&rig->b);
}

static bool a_send_to_a_stale_lid_is_lost(struct rig *rig)
{
	rig->a.attr.ah_attr.ib.dlid += 100;
	return a_send_is_lost(rig);
}

static bool a_send_from_an_unexpected_lid_is_lost(struct rig *rig)
{
	rig->b.attr.ah_attr.ib.dlid += 100;
	return a_send_is_lost(rig);
}

static bool a_send_out_of_sequence_is_lost(struct rig *rig)
{
	rig->a.attr.sq_psn--;
	return a_send_is_lost(rig);
}

static bool a_send_to_another_partition_is_lost(struct rig *rig)
{
	rig->b.attr.pkey_index++;
	return a_send_is_lost(rig);
}

static bool an_unacknowledged_send_arrives_once(struct rig *rig)
{
	struct end *b = &rig->b;

	return rig_connect(rig) && EQUAL(end_post_recv(b, end_sge(b, 0, 100)), 0) &&
	       a_send_times_out(rig) && EQUAL(end_status(b), IB_WC_SUCCESS) && end_is_idle(b);
}

/* The script sets rc/delay_ms to 500. */
static bool a_send_is_late(struct rig *rig)
{
	unsigned long began = jiffies;

	return a_send_arrives(rig) && TRUE(ticked_ms_since(began) >= 500);
}

/* The script limits one end to 1 MiB a second, so 256 KiB each way takes 500 ms. */
static bool a_send_and_a_read_are_slow(struct rig *rig)
{
	struct end *a = &rig->a, *b = &rig->b;
	ktime_t began = ktime_get();

	return rig_connect(rig) && rig_exchange(rig, RIG_BYTES) &&
	       end_export(b, 0, RIG_BYTES, RIG_REMOTE) &&
	       EQUAL(end_post_rdma(a, IB_WR_RDMA_READ, end_sge(a, 0, RIG_BYTES), end_region(b)), 0) &&
	       EQUAL(end_status(a), IB_WC_SUCCESS) && TRUE(ktime_ms_delta(ktime_get(), began) >= 499);
}

/* The QP is destroyed while its timer runs. */
static bool a_slow_send_is_abandoned(struct rig *rig)
{
	struct end *a = &rig->a, *b = &rig->b;

	return rig_connect(rig) && EQUAL(end_post_recv(b, end_sge(b, 0, RIG_BYTES)), 0) &&
	       EQUAL(end_post_send(a, end_sge(a, 0, RIG_BYTES), 0), 0) && end_is_idle(b);
}

static bool a_qp_in_rtr_receives_but_cannot_send(struct rig *rig)
{
	struct end *a = &rig->a, *b = &rig->b;

	return end_create(a) && end_create(b) && end_connect(a, b, IB_QPS_RTS) &&
	       end_connect(b, a, IB_QPS_RTR) && rig_exchange(rig, 1) &&
	       end_sees(b, IB_EVENT_COMM_EST) &&
	       EQUAL(end_post_send(b, end_sge(b, 0, 1), 0), -EINVAL);
}

const struct test_case transport_cases[] = {
	CASE(a_send_arrives),
	CASE(sends_of_every_size_arrive),
	CASE(a_send_is_gathered_and_scattered),
	CASE(immediate_data_arrives),
	CASE(a_short_receive_fails_both_ends),
	CASE(with_rnr_retry_0_a_send_needs_a_receive),
	CASE(rnr_retries_run_out),
	CASE(with_rnr_retry_7_an_inline_send_waits),
	CASE(a_send_to_a_stale_lid_is_lost),
	CASE(a_send_from_an_unexpected_lid_is_lost),
	CASE(a_send_out_of_sequence_is_lost),
	CASE(a_send_to_another_partition_is_lost),
	CASE(a_qp_in_rtr_receives_but_cannot_send),
	UNLISTED_CASE(a_send_is_lost),
	UNLISTED_CASE(an_unacknowledged_send_arrives_once),
	UNLISTED_CASE(a_send_is_late),
	UNLISTED_CASE(a_send_and_a_read_are_slow),
	UNLISTED_CASE(a_slow_send_is_abandoned),
	{}
};
