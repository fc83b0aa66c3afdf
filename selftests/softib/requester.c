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

/* The QP that would accept a packet from @qp now, if any. */
static struct softib_qp *softib_rc_reach(struct softib_qp *qp)
{
	const struct rdma_ah_attr *ah = &qp->attr.ah_attr;
	struct softib_ca *ca = softib_fabric_reach(qp->ca, rdma_ah_get_dlid(ah));
	struct softib_qp *peer;

	if (!ca || qp->ca->rc.mute)
		return NULL;

	peer = xa_load(&ca->qps, qp->attr.dest_qp_num);
	if (!peer || peer->ibqp.qp_type != IB_QPT_RC || !softib_qp_receives(peer) ||
	    rdma_ah_get_dlid(&peer->attr.ah_attr) != softib_source_lid(&qp->ca->node, ah) ||
	    !softib_pkeys_match(softib_qp_pkey(qp), softib_qp_pkey(peer)))
		return NULL;
	return peer;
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
	struct softib_rc *rc = &qp->ca->rc;
	enum ib_wr_opcode opcode = req->wqe->opcode;

	qp->attr.sq_psn = (req->psn + 1) & SOFTIB_PSN_MASK;
	qp->retries = 0;
	qp->rnr_retries = 0;
	qp->sent += req->length;
	rc->bytes += req->length;
	if (qp->sent < req->wqe->length)
		return;

	if (opcode == IB_WR_RDMA_READ)
		rc->reads++;
	else if (opcode == IB_WR_RDMA_WRITE || opcode == IB_WR_RDMA_WRITE_WITH_IMM)
		rc->writes++;
	else
		rc->sends++;
	softib_send_finish(qp, IB_WC_SUCCESS);
}

static void softib_rc_transmit(struct softib_qp *qp, const struct softib_request *req)
{
	struct softib_qp *peer = softib_rc_reach(qp);
	bool heard = peer && softib_rc_reach(peer) == qp;
	enum softib_answer answer = SOFTIB_SILENCE;

	/* The data of a read is in the answer, so none arrives without it. */
	if (heard || (peer && req->wqe->opcode != IB_WR_RDMA_READ))
		answer = softib_rc_respond(peer, req);
	/* A QP that is connected to itself may just have been flushed. */
	if (qp->attr.qp_state != IB_QPS_RTS)
		return;

	switch (heard ? answer : SOFTIB_SILENCE) {
	case SOFTIB_SILENCE:
		softib_rc_await_timeout(qp);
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
		qp->ca->rc.timeouts++;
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
 * Takes the oldest send a step on: it ends, advances, or makes the queue wait.
 * Returns the most that it may have copied.
 */
u32 softib_rc_step(struct softib_qp *qp, struct softib_wqe *wqe)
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

		softib_send_finish(qp, done ? IB_WC_SUCCESS : IB_WC_MW_BIND_ERR);
		return 0;
	}

	status = softib_rc_check(qp, &req);
	if (status == IB_WC_SUCCESS)
		softib_rc_transmit(qp, &req);
	else
		softib_send_finish(qp, status);
	return req.length;
}
