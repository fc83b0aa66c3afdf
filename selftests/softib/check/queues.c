// SPDX-License-Identifier: GPL-2.0
/* Proves that queues have exact limits, and that signalling, interrupts and flushing are strict. */
#include <linux/delay.h>

#include "check.h"

/* An empty write, which needs nothing of the peer. */
static int post_nothing(struct end *end, int flags)
{
	struct ib_rdma_wr rdma = { .wr = { .opcode = IB_WR_RDMA_WRITE, .send_flags = flags } };

	return ib_post_send(end->qp, &rdma.wr, NULL);
}

static bool post_many(struct end *end, int count, int flags)
{
	while (count--)
		if (!EQUAL(post_nothing(end, flags), 0))
			return false;
	return true;
}

static bool unsignalled_sends_fill_the_queue(struct rig *rig)
{
	struct end *a = &rig->a;

	return rig_connect(rig) && post_many(a, RIG_DEPTH, 0) && end_is_idle(a) &&
	       EQUAL(post_nothing(a, 0), -ENOMEM);
}

static bool polling_frees_the_sends_before_a_completion(struct rig *rig)
{
	struct end *a = &rig->a;

	return rig_connect(rig) && post_many(a, RIG_DEPTH - 2, 0) &&
	       post_many(a, 1, IB_SEND_SIGNALED) && post_many(a, 1, 0) &&
	       EQUAL(post_nothing(a, 0), -ENOMEM) && EQUAL(end_status(a), IB_WC_SUCCESS) &&
	       post_many(a, RIG_DEPTH - 1, 0) && EQUAL(post_nothing(a, 0), -ENOMEM);
}

static bool a_receive_takes_its_slot_until_polled(struct rig *rig)
{
	struct end *a = &rig->a, *b = &rig->b;
	struct ib_sge sge = end_sge(b, 0, 1);
	bool ok = rig_connect(rig);
	int i;

	for (i = 0; ok && i < RIG_DEPTH; i++)
		ok = EQUAL(end_post_recv(b, sge), 0);
	return ok && EQUAL(end_post_send(a, end_sge(a, 0, 1), IB_SEND_SIGNALED), 0) &&
	       EQUAL(end_status(a), IB_WC_SUCCESS) && EQUAL(end_post_recv(b, sge), -ENOMEM) &&
	       EQUAL(end_status(b), IB_WC_SUCCESS) && EQUAL(end_post_recv(b, sge), 0);
}

static bool a_chain_stops_at_too_many_elements(struct rig *rig)
{
	struct ib_sge sges[RIG_SGES + 1] = {};
	struct ib_rdma_wr second = {
		.wr = { .opcode = IB_WR_RDMA_WRITE, .sg_list = sges, .num_sge = RIG_SGES + 1 },
	};
	struct ib_rdma_wr first = {
		.wr = { .opcode = IB_WR_RDMA_WRITE, .next = &second.wr,
			.send_flags = IB_SEND_SIGNALED },
	};
	const struct ib_send_wr *bad;

	return rig_connect(rig) && EQUAL(ib_post_send(rig->a.qp, &first.wr, &bad), -EINVAL) &&
	       TRUE(bad == &second.wr) && EQUAL(end_status(&rig->a), IB_WC_SUCCESS);
}

static bool an_inline_send_is_short_and_has_a_cpu_address(struct rig *rig)
{
	struct end *a = &rig->a;
	struct ib_sge too_long = { (uintptr_t)a->data, RIG_INLINE + 1 };

	return rig_connect(rig) && EQUAL(end_post_send(a, too_long, IB_SEND_INLINE), -EINVAL) &&
	       EQUAL(end_post_send(a, end_sge(a, 0, 1), IB_SEND_INLINE), -EFAULT);
}

static bool an_overrun_kills_the_cq_and_its_qp(struct rig *rig)
{
	struct end *a = &rig->a;

	a->cqe = 1;
	return rig_connect(rig) && post_many(a, 2, IB_SEND_SIGNALED) &&
	       end_sees(a, IB_EVENT_CQ_ERR) && end_sees(a, IB_EVENT_QP_FATAL) &&
	       EQUAL(end_state(a), IB_QPS_ERR) && EQUAL(end_status(a), IB_WC_SUCCESS) &&
	       post_many(a, 1, IB_SEND_SIGNALED) && end_is_idle(a);
}

static bool interrupts_are(struct end *end, int count)
{
	wait_event_timeout(end->wait, atomic_read(&end->interrupts) >= count, RIG_WAIT);
	/* Leaves time for a surplus interrupt to arrive. */
	msleep(20);
	return EQUAL(atomic_read(&end->interrupts), count) && TRUE(!end->outside_hardirq);
}

static bool arming_gives_one_hard_interrupt_for_a_later_completion(struct rig *rig)
{
	struct end *a = &rig->a;

	return rig_connect(rig) && post_many(a, 1, IB_SEND_SIGNALED) &&
	       EQUAL(ib_req_notify_cq(a->cq, IB_CQ_NEXT_COMP | IB_CQ_REPORT_MISSED_EVENTS), 1) &&
	       interrupts_are(a, 0) && post_many(a, 1, IB_SEND_SIGNALED) && interrupts_are(a, 1) &&
	       post_many(a, 1, IB_SEND_SIGNALED) && interrupts_are(a, 1);
}

static bool send_empty(struct rig *rig, int flags)
{
	return EQUAL(end_post_recv(&rig->b, (struct ib_sge){}), 0) &&
	       EQUAL(end_post_send(&rig->a, (struct ib_sge){}, flags), 0);
}

static bool a_cq_can_wait_for_a_solicited_message(struct rig *rig)
{
	struct end *b = &rig->b;

	return rig_connect(rig) && EQUAL(ib_req_notify_cq(b->cq, IB_CQ_SOLICITED), 0) &&
	       send_empty(rig, 0) && interrupts_are(b, 0) &&
	       send_empty(rig, IB_SEND_SOLICITED) && interrupts_are(b, 1);
}

static bool flushes(struct end *end, int count)
{
	struct ib_wc wc;

	while (count--)
		if (!EQUAL(end_poll(end, &wc), IB_WC_WR_FLUSH_ERR) || !EQUAL(wc.opcode, 0))
			return false;
	return end_is_idle(end);
}

/* The first send waits for a receive, and holds up the next. */
static bool an_error_flushes_all_and_reports_no_opcode(struct rig *rig)
{
	struct ib_qp_attr error = { .qp_state = IB_QPS_ERR };
	struct end *a = &rig->a;

	a->attr.rnr_retry = 7;
	return rig_connect(rig) && EQUAL(end_post_send(a, end_sge(a, 0, 1), 0), 0) &&
	       post_many(a, 1, 0) && EQUAL(end_post_recv(a, end_sge(a, 0, 1)), 0) &&
	       EQUAL(ib_modify_qp(a->qp, &error, IB_QP_STATE), 0) && flushes(a, 3) &&
	       post_many(a, 1, 0) && EQUAL(end_post_recv(a, end_sge(a, 0, 1)), 0) && flushes(a, 2);
}

static void count_flush(struct ib_cq *cq, struct ib_wc *wc)
{
	*(int *)cq->cq_context += wc->status == IB_WC_WR_FLUSH_ERR;
}

static bool drains(struct rig *rig, struct ib_cq *cq, const int *flushed)
{
	static struct ib_cqe cqe = { count_flush };
	struct ib_send_wr send = { .wr_cqe = &cqe, .opcode = IB_WR_SEND };
	struct ib_recv_wr recv = { .wr_cqe = &cqe };
	struct end *a = &rig->a, *b = &rig->b;
	struct ib_qp_init_attr init;

	if (!end_create_cq(a, &init) || !end_create(b))
		return false;
	init.send_cq = cq;
	init.recv_cq = cq;
	a->qp = ib_create_qp(a->pd, &init);
	a->attr.rnr_retry = 7;
	if (!EQUAL(PTR_ERR_OR_ZERO(a->qp), 0) || !end_connect(a, b, IB_QPS_RTS) ||
	    !end_connect(b, a, IB_QPS_RTS) || !EQUAL(ib_post_send(a->qp, &send, NULL), 0) ||
	    !EQUAL(ib_post_recv(a->qp, &recv, NULL), 0))
		return false;
	ib_drain_qp(a->qp);
	return EQUAL(*flushed, 2);
}

static bool a_drain_returns_after_all_completions(struct rig *rig)
{
	int flushed = 0;
	struct ib_cq *cq = ib_alloc_cq(rig->a.device, &flushed, rig->a.cqe, 0, IB_POLL_SOFTIRQ);
	bool ok;

	if (!EQUAL(PTR_ERR_OR_ZERO(cq), 0))
		return false;
	ok = drains(rig, cq, &flushed);
	if (!IS_ERR_OR_NULL(rig->a.qp))
		ib_destroy_qp(rig->a.qp);
	rig->a.qp = NULL;
	ib_free_cq(cq);
	return ok;
}

static bool the_queues_wrap(struct rig *rig)
{
	bool ok = rig_connect(rig);
	int i;

	for (i = 1; ok && i <= 1000; i++)
		ok = rig_exchange(rig, i);
	return ok;
}

/* The script sets fail_create_qp to 1. */
static bool the_second_qp_is_made(struct rig *rig)
{
	struct ib_qp_init_attr init;
	struct end *a = &rig->a;

	if (!end_create_cq(a, &init))
		return false;
	a->qp = ib_create_qp(a->pd, &init);
	if (!EQUAL(PTR_ERR_OR_ZERO(a->qp), -ENOMEM))
		return false;
	a->qp = ib_create_qp(a->pd, &init);
	return EQUAL(PTR_ERR_OR_ZERO(a->qp), 0);
}

const struct test_case queue_cases[] = {
	UNLISTED_CASE(the_second_qp_is_made),
	CASE(unsignalled_sends_fill_the_queue),
	CASE(polling_frees_the_sends_before_a_completion),
	CASE(a_receive_takes_its_slot_until_polled),
	CASE(a_chain_stops_at_too_many_elements),
	CASE(an_inline_send_is_short_and_has_a_cpu_address),
	CASE(an_overrun_kills_the_cq_and_its_qp),
	CASE(arming_gives_one_hard_interrupt_for_a_later_completion),
	CASE(a_cq_can_wait_for_a_solicited_message),
	CASE(an_error_flushes_all_and_reports_no_opcode),
	CASE(a_drain_returns_after_all_completions),
	CASE(the_queues_wrap),
	{}
};
