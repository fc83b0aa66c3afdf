// SPDX-License-Identifier: GPL-2.0
/*
 * The send queue. The poster carries out the first SOFTIB_BURST bytes itself, since a real adapter
 * does not wait for a thread to be scheduled. A work item does the rest.
 */
#include "verbs.h"

static enum ib_wc_opcode softib_wc_opcode(enum ib_wr_opcode opcode)
{
	switch (opcode) {
	case IB_WR_RDMA_WRITE:
	case IB_WR_RDMA_WRITE_WITH_IMM:
		return IB_WC_RDMA_WRITE;
	case IB_WR_RDMA_READ:
		return IB_WC_RDMA_READ;
	case IB_WR_REG_MR:
		return IB_WC_REG_MR;
	case IB_WR_LOCAL_INV:
		return IB_WC_LOCAL_INV;
	default:
		return IB_WC_SEND;
	}
}

/* Ends the oldest send. An unsignalled send gets a completion only if it fails. */
void softib_send_finish(struct softib_qp *qp, enum ib_wc_status status)
{
	const struct softib_wqe *wqe = softib_queue_next(&qp->sq);

	qp->sent = 0;
	if (status != IB_WC_SUCCESS) {
		softib_qp_fail(qp, &qp->sq, status);
	} else if (qp->signal_all || (wqe->flags & IB_SEND_SIGNALED)) {
		struct ib_wc wc = { .opcode = softib_wc_opcode(wqe->opcode) };

		if (wqe->opcode == IB_WR_RDMA_READ)
			wc.byte_len = wqe->length;
		softib_complete(qp, &qp->sq, &wc, false);
	} else {
		qp->sq.done++;
	}
}

/* Stops the send queue for @delay jiffies. */
void softib_send_wait(struct softib_qp *qp, unsigned long delay)
{
	qp->waiting = true;
	/* Per CPU, since the CPUs would share the pool lock of an unbound workqueue. */
	queue_delayed_work(system_bh_wq, &qp->send_work, delay);
}

/*
 * Moves the oldest datagram that is not stalled to the head of the queue, and
 * returns false if there is none. ib_mad takes completions in any order.
 */
static bool softib_send_overtake(struct softib_qp *qp)
{
	struct softib_queue *sq = &qp->sq;
	u32 at = sq->done;
	size_t i;

	while (qp->ca->stall_cm && softib_queue_slot(sq, at)->ud.stalled)
		if (++at == sq->posted)
			return false;

	for (; at != sq->done; at--) {
		u8 *later = (u8 *)softib_queue_slot(sq, at);
		u8 *earlier = (u8 *)softib_queue_slot(sq, at - 1);

		for (i = 0; i < sq->stride; i++)
			swap(later[i], earlier[i]);
	}
	return true;
}

/* The caller holds softib_lock as well. */
static void softib_send_run_ud(struct softib_qp *qp)
{
	struct softib_wqe *wqe;

	while ((wqe = softib_queue_next(&qp->sq)) && softib_send_overtake(qp))
		softib_send_finish(qp, softib_ud_send(qp, wqe));
}

/* Interrupts are off, which makes this and all that it calls an RCU reader. */
static void softib_send_run_rc(struct softib_qp *qp)
{
	struct softib_qp_handle *peer = softib_rc_lock_peer(qp);
	struct softib_wqe *wqe;
	u32 copied = 0;

	while (!qp->waiting && (wqe = softib_queue_next(&qp->sq)) && !READ_ONCE(qp->ca->rc.hold)) {
		unsigned long now = jiffies;

		if (time_before(now, wqe->due))
			softib_send_wait(qp, wqe->due - now);
		else if (copied >= SOFTIB_BURST)
			softib_send_wait(qp, 0);
		else
			copied += softib_rc_step(qp, peer ? peer->qp : NULL, wqe);
	}
	if (peer && peer != qp->handle)
		spin_unlock(&peer->lock);
}

static void softib_send_wake(struct softib_qp *qp)
{
	guard(spinlock_irqsave)(&qp->handle->lock);
	qp->waiting = false;
	softib_send_run_rc(qp);
}

void softib_send_work(struct work_struct *work)
{
	softib_send_wake(container_of(work, struct softib_qp, send_work.work));
}

enum hrtimer_restart softib_send_timer(struct hrtimer *timer)
{
	softib_send_wake(container_of(timer, struct softib_qp, rate_timer));
	return HRTIMER_NORESTART;
}

/* Restarts the send queues that a hold has stopped. */
void softib_send_resume(struct softib_ca *ca)
{
	struct softib_qp_handle *handle;
	unsigned long qpn;

	xa_for_each(&ca->qps, qpn, handle) {
		struct softib_qp *qp = handle->qp;

		guard(spinlock)(&handle->lock);
		if (qp->ibqp.qp_type == IB_QPT_RC && !qp->waiting && softib_queue_next(&qp->sq))
			softib_send_wait(qp, 0);
	}
}

void softib_stall_cm(struct softib_ca *ca, bool stall)
{
	struct softib_qp *gsi = softib_qp_find(ca, 1);

	ca->stall_cm = stall;
	if (gsi) {
		guard(spinlock)(&gsi->handle->lock);
		softib_send_run_ud(gsi);
	}
}

static bool softib_is_cm_mad(struct softib_qp *qp, struct softib_wqe *wqe)
{
	struct softib_buffer payload = softib_wqe_buffer(qp, wqe);
	struct ib_mad_hdr mad;

	if (qp->ibqp.qp_type != IB_QPT_GSI || wqe->length < sizeof(mad) ||
	    !softib_buffer_allows(&payload, 0))
		return false;

	return softib_copy(&(struct softib_buffer){ .flat = &mad }, 0, &payload, 0, sizeof(mad)) &&
	       mad.mgmt_class == IB_MGMT_CLASS_CM;
}

/* The elements of an inline send hold CPU addresses, and need no key. */
static int softib_wqe_set_inline(struct softib_qp *qp, struct softib_wqe *wqe,
				 const struct ib_send_wr *wr)
{
	int i;

	if (wr->opcode == IB_WR_RDMA_READ || wr->num_sge < 0 || wr->num_sge > qp->sq.max_sge)
		return -EINVAL;

	for (i = 0; i < wr->num_sge; i++) {
		const struct ib_sge *sge = &wr->sg_list[i];

		if (sge->length > qp->max_inline - wqe->length)
			return to_profile(qp->ibqp.device)->inline_error;
		if (sge->length && sge->addr < TASK_SIZE_MAX)
			return -EFAULT;
		memcpy((void *)wqe->sge + wqe->length, (void *)(uintptr_t)sge->addr, sge->length);
		wqe->length += sge->length;
	}
	return 0;
}

static int softib_wqe_set_payload(struct softib_qp *qp, struct softib_wqe *wqe,
				  const struct ib_send_wr *wr)
{
	if (wr->send_flags & IB_SEND_INLINE)
		return softib_wqe_set_inline(qp, wqe, wr);
	return softib_wqe_set_sges(wqe, &qp->sq, wr->sg_list, wr->num_sge);
}

static int softib_wqe_set_ud(struct softib_qp *qp, struct softib_wqe *wqe,
			     const struct ib_send_wr *wr)
{
	int err;

	if (wr->opcode != IB_WR_SEND)
		return -EINVAL;

	wqe->ud.ah = ud_wr(wr)->ah;
	wqe->ud.qpn = ud_wr(wr)->remote_qpn;
	wqe->ud.qkey = ud_wr(wr)->remote_qkey;
	wqe->ud.pkey_index = qp->ibqp.qp_type == IB_QPT_GSI ? ud_wr(wr)->pkey_index :
							      qp->attr.pkey_index;
	if (wqe->ud.pkey_index >= SOFTIB_PKEYS)
		return -EINVAL;
	err = softib_wqe_set_payload(qp, wqe, wr);
	if (err)
		return err;

	wqe->ud.stalled = qp->ca->stall_cm && softib_is_cm_mad(qp, wqe);
	qp->ca->stalled_mads += wqe->ud.stalled;
	return 0;
}

static int softib_wqe_set_registration(struct softib_wqe *wqe, const struct ib_reg_wr *wr)
{
	/* Only the low byte of a key may change. */
	if ((wr->key ^ wr->mr->rkey) > U8_MAX)
		return -EINVAL;

	wqe->reg = (struct softib_registration){ wr->mr->iova, wr->mr->length, wr->key,
						 wr->access, wr->mr->page_size };
	return 0;
}

static int softib_wqe_set_rc(struct softib_qp *qp, struct softib_wqe *wqe,
			     const struct ib_send_wr *wr)
{
	const struct softib_profile *profile = to_profile(qp->ibqp.device);
	int err;

	wqe->ex = wr->ex.invalidate_rkey;
	wqe->due = jiffies + msecs_to_jiffies(qp->ca->rc.delay_ms);

	switch (wr->opcode) {
	case IB_WR_SEND:
	case IB_WR_SEND_WITH_IMM:
	case IB_WR_SEND_WITH_INV:
		return softib_wqe_set_payload(qp, wqe, wr);
	case IB_WR_RDMA_READ:
		if (wr->num_sge < profile->min_sge_rd || wr->num_sge > profile->max_sge_rd)
			return -EINVAL;
		if (profile->max_sgl_rd && wr->num_sge > profile->max_sgl_rd)
			softib_count(qp->ca, SOFTIB_WIDE_READS, 1);
		fallthrough;
	case IB_WR_RDMA_WRITE:
	case IB_WR_RDMA_WRITE_WITH_IMM:
		err = softib_wqe_set_payload(qp, wqe, wr);
		wqe->remote = (struct ib_sge){ rdma_wr(wr)->remote_addr, wqe->length,
					       rdma_wr(wr)->rkey };
		return err;
	case IB_WR_REG_MR:
		if (!profile->max_fast_reg_page_list_len)
			return -EOPNOTSUPP;
		return softib_wqe_set_registration(wqe, reg_wr(wr));
	case IB_WR_LOCAL_INV:
		return profile->no_local_inv ? -EINVAL : 0;
	default:
		return -EINVAL;
	}
}

static int softib_queue_send(struct softib_qp *qp, const struct ib_send_wr *wr)
{
	enum ib_qp_state state = qp->attr.qp_state;
	struct softib_wqe *wqe;
	int err = 0;

	if (state != IB_QPS_RTS && state != IB_QPS_ERR)
		return -EINVAL;
	wqe = softib_queue_reserve(qp, &qp->sq);
	if (!wqe)
		return -ENOMEM;

	wqe->wr_id = wr->wr_id;
	wqe->opcode = wr->opcode;
	wqe->flags = wr->send_flags;
	/* ib_drain_sq() posts an RDMA write to a QP of any type. */
	if (qp->ibqp.qp_type == IB_QPT_RC)
		err = softib_wqe_set_rc(qp, wqe, wr);
	else if (state == IB_QPS_RTS)
		err = softib_wqe_set_ud(qp, wqe, wr);
	if (!err)
		qp->sq.posted++;
	return err;
}

static int softib_post_chain(struct softib_qp *qp, const struct ib_send_wr *wr,
			     const struct ib_send_wr **bad_wr)
{
	int err = 0;

	guard(spinlock_irqsave)(&qp->handle->lock);
	while (wr && !(err = softib_queue_send(qp, wr)))
		wr = wr->next;
	if (err)
		*bad_wr = wr;
	if (qp->attr.qp_state == IB_QPS_ERR)
		softib_qp_flush(qp);
	else if (qp->ibqp.qp_type == IB_QPT_RC)
		softib_send_run_rc(qp);
	else
		softib_send_run_ud(qp);
	return err;
}

static int softib_post_send(struct ib_qp *ibqp, const struct ib_send_wr *wr,
			    const struct ib_send_wr **bad_wr)
{
	if (ibqp->qp_type == IB_QPT_RC)
		return softib_post_chain(to_qp(ibqp), wr, bad_wr);

	guard(spinlock_irqsave)(&softib_lock);
	return softib_post_chain(to_qp(ibqp), wr, bad_wr);
}

const struct ib_device_ops softib_send_ops = {
	.post_send = softib_post_send,
};
