// SPDX-License-Identifier: GPL-2.0
/* Posting to the receive queue. Keys are checked when a message arrives. */
#include "verbs.h"

static int softib_queue_recv(struct softib_qp *qp, const struct ib_recv_wr *wr)
{
	struct softib_wqe *wqe;
	int err;

	if (qp->attr.qp_state == IB_QPS_RESET)
		return -EINVAL;
	wqe = softib_queue_reserve(qp, &qp->rq);
	if (!wqe)
		return -ENOMEM;

	wqe->wr_id = wr->wr_id;
	err = softib_wqe_set_sges(wqe, &qp->rq, wr->sg_list, wr->num_sge);
	if (!err)
		qp->rq.posted++;
	return err;
}

static int softib_post_recv(struct ib_qp *ibqp, const struct ib_recv_wr *wr,
			    const struct ib_recv_wr **bad_wr)
{
	struct softib_qp *qp = to_qp(ibqp);
	int err = 0;

	guard(spinlock_irqsave)(&qp->handle->lock);
	while (wr && !(err = softib_queue_recv(qp, wr)))
		wr = wr->next;
	if (err)
		*bad_wr = wr;
	if (qp->attr.qp_state == IB_QPS_ERR)
		softib_qp_flush(qp);
	return err;
}

const struct ib_device_ops softib_recv_ops = {
	.post_recv = softib_post_recv,
};
