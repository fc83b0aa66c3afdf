// SPDX-License-Identifier: GPL-2.0
/*
 * The sending side of a reliable connection. One request is outstanding at a
 * time, and its answer is known at once, so a timeout is never spurious.
 */
#include "verbs.h"

#define SOFTIB_RNR_FOREVER	7
/* An ack timeout is this many nanoseconds, times a power of two. */
#define SOFTIB_TIMEOUT_UNIT	4096ULL

static u16 softib_qp_pkey(const struct softib_qp *qp)
{
	return be16_to_cpu(qp->ca->node.pkeys[qp->attr.pkey_index]);
}

/* The CA that a packet from @qp would reach now, if any. */
static struct softib_ca *softib_rc_reach(const struct softib_qp *qp)
{
	if (READ_ONCE(qp->ca->rc.mute))
		return NULL;
	return softib_fabric_reach(qp->ca, rdma_ah_get_dlid(&qp->attr.ah_attr));
}

static struct softib_qp_handle *softib_rc_find_peer(const struct softib_qp *qp)
{
	struct softib_ca *ca = softib_rc_reach(qp);

	return ca ? xa_load(&ca->qps, qp->attr.dest_qp_num) : NULL;
}

/*
 * Finds the QP that the requests of @qp reach now, if any, and locks it too,
 * unless it is @qp. May drop the lock of @qp meanwhile. Call under RCU.
 */
struct softib_qp_handle *softib_rc_lock_peer(struct softib_qp *qp)
{
	struct softib_qp_handle *own = qp->handle, *peer;

	while ((peer = softib_rc_find_peer(qp)) && peer != own) {
		if (peer > own) {
			spin_lock_nested(&peer->lock, SINGLE_DEPTH_NESTING);
			break;
		}
		if (spin_trylock(&peer->lock))
			break;

		spin_unlock(&own->lock);
		spin_lock(&peer->lock);
		spin_lock_nested(&own->lock, SINGLE_DEPTH_NESTING);
		if (softib_rc_find_peer(qp) == peer)
			break;
		spin_unlock(&peer->lock);
		lock_set_subclass(&own->lock.dep_map, 0, _THIS_IP_);
	}
	return peer;
}

/* Whether @to takes a packet of @from that has reached it. */
static bool softib_rc_accepts(const struct softib_qp *to, const struct softib_qp *from)
{
	return to->ibqp.qp_type == IB_QPT_RC && softib_qp_receives(to) &&
	       rdma_ah_get_dlid(&to->attr.ah_attr) ==
	       softib_source_lid(&from->ca->node, &from->attr.ah_attr) &&
	       softib_pkeys_match(softib_qp_pkey(from), softib_qp_pkey(to));
}

/* Whether an acknowledgement from @peer would reach @qp. */
static bool softib_rc_gets_answer(const struct softib_qp *qp, const struct softib_qp *peer)
{
	return softib_rc_reach(peer) == qp->ca && peer->attr.dest_qp_num == qp->ibqp.qp_num &&
	       softib_rc_accepts(qp, peer);
}

static void softib_rc_await_timeout(struct softib_qp *qp)
{
	unsigned long delay = msecs_to_jiffies(qp->ca->rc.timeout_ms);

	/* A timeout of 0 means never. */
	if (!delay && !qp->attr.timeout) {
		qp->waiting = true;
		return;
	}
	qp->timed_out = true;
	softib_send_wait(qp, delay ?: nsecs_to_jiffies(SOFTIB_TIMEOUT_UNIT << qp->attr.timeout) + 1);
}

/* In units of 10 us, the codes from 1 stand for 1, 2, 3, 4, 6, 8, 12, 16... */
static unsigned long softib_rnr_delay(u8 code)
{
	if (!code)
		code = 32;
	return usecs_to_jiffies(10 * ((2 + code % 2) << code / 2) / 2);
}

static void softib_rc_not_ready(struct softib_qp *qp, const struct softib_qp *peer)
{
	if (qp->attr.rnr_retry != SOFTIB_RNR_FOREVER && qp->rnr_retries++ == qp->attr.rnr_retry)
		softib_send_finish(qp, IB_WC_RNR_RETRY_EXC_ERR);
	else
		softib_send_wait(qp, softib_rnr_delay(peer->attr.min_rnr_timer));
}

static void softib_rc_acknowledged(struct softib_qp *qp, const struct softib_request *req)
{
	enum ib_wr_opcode opcode = req->wqe->opcode;

	qp->attr.sq_psn = (req->psn + 1) & SOFTIB_PSN_MASK;
	qp->retries = 0;
	qp->rnr_retries = 0;
	qp->sent += req->length;
	softib_count(qp->ca, SOFTIB_BYTES, req->length);
	if (qp->sent < req->wqe->length)
		return;

	if (opcode == IB_WR_RDMA_READ)
		softib_count(qp->ca, SOFTIB_READS, 1);
	else if (opcode == IB_WR_RDMA_WRITE || opcode == IB_WR_RDMA_WRITE_WITH_IMM)
		softib_count(qp->ca, SOFTIB_WRITES, 1);
	else
		softib_count(qp->ca, SOFTIB_SENDS, 1);
	softib_send_finish(qp, IB_WC_SUCCESS);
}

static void softib_rc_transmit(struct softib_qp *qp, struct softib_qp *peer,
			       const struct softib_request *req)
{
	bool accepted = peer && softib_rc_accepts(peer, qp);
	bool answered = accepted && softib_rc_gets_answer(qp, peer);
	enum softib_answer answer = SOFTIB_NO_ANSWER;

	/* The data of a read is in the answer, so none arrives without it. */
	if (answered || (accepted && req->wqe->opcode != IB_WR_RDMA_READ))
		answer = softib_rc_respond(peer, req);
	/* A QP that is connected to itself may just have been flushed. */
	if (qp->attr.qp_state != IB_QPS_RTS)
		return;

	switch (answered ? answer : SOFTIB_NO_ANSWER) {
	case SOFTIB_NO_ANSWER:
		softib_rc_await_timeout(qp);
		break;
	case SOFTIB_KEY_CHANGED:
		break;
	case SOFTIB_ACK:
		softib_rc_acknowledged(qp, req);
		break;
	case SOFTIB_NAK_NOT_READY:
		softib_rc_not_ready(qp, peer);
		break;
	case SOFTIB_NAK_INVALID:
		softib_send_finish(qp, IB_WC_REM_INV_REQ_ERR);
		break;
	case SOFTIB_NAK_ACCESS:
		softib_send_finish(qp, IB_WC_REM_ACCESS_ERR);
		break;
	case SOFTIB_NAK_OPERATION:
		softib_send_finish(qp, IB_WC_REM_OP_ERR);
		break;
	}
}

/* Why the request must not be sent, or else IB_WC_SUCCESS. */
static enum ib_wc_status softib_rc_check(struct softib_qp *qp, const struct softib_request *req)
{
	bool read = req->wqe->opcode == IB_WR_RDMA_READ;

	if (qp->timed_out) {
		qp->timed_out = false;
		softib_count(qp->ca, SOFTIB_TIMEOUTS, 1);
		if (qp->retries++ == qp->attr.retry_cnt)
			return IB_WC_RETRY_EXC_ERR;
	}
	if (read && !qp->attr.max_rd_atomic)
		return IB_WC_LOC_QP_OP_ERR;
	if (!softib_buffer_allows(&req->local, read ? IB_ACCESS_LOCAL_WRITE : 0))
		return IB_WC_LOC_PROT_ERR;
	return IB_WC_SUCCESS;
}

/*
 * Sends one request of the oldest work request, which completes, advances or has to wait. @peer is
 * the locked QP that @qp reaches, or NULL. Returns an upper bound of the bytes copied.
 */
u32 softib_rc_step(struct softib_qp *qp, struct softib_qp *peer, struct softib_wqe *wqe)
{
	const struct softib_request req = {
		.wqe = wqe,
		.local = softib_wqe_buffer(qp, wqe),
		.psn = qp->attr.sq_psn,
		.offset = qp->sent,
		.length = min(wqe->length - qp->sent, SOFTIB_BURST),
	};
	const struct ib_pd *pd = qp->ibqp.pd;
	enum ib_wc_status status;

	if (wqe->opcode == IB_WR_REG_MR || wqe->opcode == IB_WR_LOCAL_INV) {
		bool done = wqe->opcode == IB_WR_REG_MR ? softib_mr_register(pd, &wqe->reg) :
							  softib_mr_invalidate(pd, wqe->ex, false);

		softib_count(qp->ca, wqe->opcode == IB_WR_REG_MR ? SOFTIB_REGISTRATIONS :
								   SOFTIB_LOCAL_INVS, done);
		softib_send_finish(qp, done ? IB_WC_SUCCESS : IB_WC_MW_BIND_ERR);
		return 0;
	}

	status = softib_rc_check(qp, &req);
	if (status != IB_WC_SUCCESS) {
		softib_send_finish(qp, status);
		return 0;
	}
	if (peer && (READ_ONCE(qp->ca->rc.rate) || READ_ONCE(peer->ca->rc.rate)) &&
	    softib_rate_delays(qp, peer->ca, &req))
		return 0;

	softib_rc_transmit(qp, peer, &req);
	return req.length;
}
