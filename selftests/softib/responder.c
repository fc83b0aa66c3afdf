// SPDX-License-Identifier: GPL-2.0
/*
 * The receiving side of a reliable connection. Keys are checked again for each
 * request, so an invalidation stops a long transfer in its middle.
 */
#include "verbs.h"

static bool softib_is_last(const struct softib_request *req)
{
	return req->offset + req->length == req->wqe->length;
}

/* No receive completes with this error, so the QP's owner learns of it by an event. */
static enum softib_answer softib_refuse(struct softib_qp *qp, enum softib_answer nak)
{
	softib_count(qp->ca, SOFTIB_ACCESS_ERRORS, 1);
	softib_qp_raise(qp, nak == SOFTIB_NAK_ACCESS ? IB_EVENT_QP_ACCESS_ERR :
						       IB_EVENT_QP_REQ_ERR);
	softib_qp_flush(qp);
	return nak;
}

static enum softib_answer softib_not_ready(struct softib_qp *qp)
{
	softib_count(qp->ca, SOFTIB_RNR_NAKS, 1);
	return SOFTIB_NAK_NOT_READY;
}

static void softib_complete_recv(struct softib_qp *qp, const struct softib_wqe *wqe)
{
	struct ib_wc wc = {
		.opcode = IB_WC_RECV,
		.byte_len = wqe->length,
		.src_qp = qp->attr.dest_qp_num,
		.port_num = 1,
	};

	if (wqe->opcode == IB_WR_RDMA_WRITE_WITH_IMM)
		wc.opcode = IB_WC_RECV_RDMA_WITH_IMM;
	if (wqe->opcode != IB_WR_SEND) {
		wc.ex.invalidate_rkey = wqe->ex;
		wc.wc_flags = wqe->opcode == IB_WR_SEND_WITH_INV ? IB_WC_WITH_INVALIDATE :
								   IB_WC_WITH_IMM;
	}
	softib_complete(qp, &qp->rq, &wc, wqe->flags & IB_SEND_SOLICITED);
}

static enum softib_answer softib_respond_send(struct softib_qp *qp,
					      const struct softib_request *req)
{
	struct softib_wqe *recv = softib_queue_next(&qp->rq);
	const struct softib_wqe *wqe = req->wqe;
	struct softib_buffer buffer;

	if (!recv)
		return softib_not_ready(qp);

	buffer = softib_wqe_buffer(qp, recv);
	if (wqe->length > recv->length) {
		softib_qp_fail(qp, &qp->rq, IB_WC_LOC_LEN_ERR);
		return SOFTIB_NAK_INVALID;
	}
	if (!softib_buffer_allows(&buffer, IB_ACCESS_LOCAL_WRITE)) {
		softib_qp_fail(qp, &qp->rq, IB_WC_LOC_PROT_ERR);
		return SOFTIB_NAK_OPERATION;
	}

	if (!softib_copy(&buffer, req->offset, &req->local, req->offset, req->length))
		return SOFTIB_KEY_CHANGED;
	if (!softib_is_last(req))
		return SOFTIB_ACK;
	if (wqe->opcode == IB_WR_SEND_WITH_INV && !softib_mr_invalidate(qp->ibqp.pd, wqe->ex, true))
		return softib_refuse(qp, SOFTIB_NAK_ACCESS);
	softib_complete_recv(qp, wqe);
	return SOFTIB_ACK;
}

static enum softib_answer softib_respond_write(struct softib_qp *qp,
					       const struct softib_request *req)
{
	const struct softib_buffer region = { qp->ibqp.pd, &req->wqe->remote, 1 };
	bool completes = req->wqe->opcode == IB_WR_RDMA_WRITE_WITH_IMM && softib_is_last(req);

	if (!(qp->attr.qp_access_flags & IB_ACCESS_REMOTE_WRITE))
		return softib_refuse(qp, SOFTIB_NAK_INVALID);
	if (!softib_buffer_allows(&region, IB_ACCESS_REMOTE_WRITE))
		return softib_refuse(qp, SOFTIB_NAK_ACCESS);
	if (completes && !softib_queue_next(&qp->rq))
		return softib_not_ready(qp);

	if (!softib_copy(&region, req->offset, &req->local, req->offset, req->length))
		return SOFTIB_KEY_CHANGED;
	if (completes)
		softib_complete_recv(qp, req->wqe);
	return SOFTIB_ACK;
}

static enum softib_answer softib_respond_read(struct softib_qp *qp,
					      const struct softib_request *req)
{
	const struct softib_buffer region = { qp->ibqp.pd, &req->wqe->remote, 1 };

	if (!(qp->attr.qp_access_flags & IB_ACCESS_REMOTE_READ) || !qp->attr.max_dest_rd_atomic)
		return softib_refuse(qp, SOFTIB_NAK_INVALID);
	if (!softib_buffer_allows(&region, IB_ACCESS_REMOTE_READ))
		return softib_refuse(qp, SOFTIB_NAK_ACCESS);

	if (!softib_copy(&req->local, req->offset, &region, req->offset, req->length))
		return SOFTIB_KEY_CHANGED;
	return SOFTIB_ACK;
}

enum softib_answer softib_rc_respond(struct softib_qp *qp, const struct softib_request *req)
{
	u32 next_psn = (req->psn + 1) & SOFTIB_PSN_MASK;
	enum softib_answer answer;

	/* A request whose acknowledgement was lost is not carried out twice. */
	if (qp->established && next_psn == qp->attr.rq_psn && req->wqe->opcode != IB_WR_RDMA_READ)
		return SOFTIB_ACK;
	if (req->psn != qp->attr.rq_psn)
		return SOFTIB_NO_ANSWER;

	if (!qp->established && qp->attr.qp_state == IB_QPS_RTR)
		softib_qp_raise(qp, IB_EVENT_COMM_EST);
	qp->established = true;

	switch (req->wqe->opcode) {
	case IB_WR_RDMA_READ:
		answer = softib_respond_read(qp, req);
		break;
	case IB_WR_RDMA_WRITE:
	case IB_WR_RDMA_WRITE_WITH_IMM:
		answer = softib_respond_write(qp, req);
		break;
	default:
		answer = softib_respond_send(qp, req);
	}
	if (answer == SOFTIB_ACK)
		qp->attr.rq_psn = next_psn;
	return answer;
}
