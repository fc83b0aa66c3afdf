// SPDX-License-Identifier: GPL-2.0
/*
 * The rate limit of a CA's reliable connections. A request reserves its transmission time on the
 * links at both ends, and is carried out when that time has passed.
 */
#include "verbs.h"

/* A send queue with a backlog makes up for a timer that is late by at most this. */
#define SOFTIB_CATCH_UP_NS	(10 * NSEC_PER_MSEC)

/* Returns when the link will have carried @length more bytes, or 0 with no limit. */
static s64 softib_rate_reserve(atomic64_t *busy_until, u64 rate, s64 earliest, u32 length)
{
	s64 old = atomic64_read(busy_until), end;

	if (!rate)
		return 0;
	do {
		end = max(old, earliest) + div64_u64((u64)length * NSEC_PER_SEC, rate);
	} while (!atomic64_try_cmpxchg(busy_until, &old, end));
	return end;
}

/* Returns true if @req must wait. The send queue then stops until rate_timer tries @req again. */
bool softib_rate_delays(struct softib_qp *qp, struct softib_ca *peer,
			const struct softib_request *req)
{
	bool read = req->wqe->opcode == IB_WR_RDMA_READ;
	struct softib_rc *from = read ? &peer->rc : &qp->ca->rc;
	struct softib_rc *to = read ? &qp->ca->rc : &peer->rc;

	if (!qp->reserved) {
		s64 now = ktime_get_ns(), earliest = qp->backlog ? now - SOFTIB_CATCH_UP_NS : now;
		s64 sent = softib_rate_reserve(&from->sending_until, READ_ONCE(from->rate), earliest,
					       req->length);
		s64 received = softib_rate_reserve(&to->receiving_until, READ_ONCE(to->rate), earliest,
						   req->length);

		if (max(sent, received) > now) {
			qp->reserved = true;
			qp->waiting = true;
			hrtimer_start(&qp->rate_timer, max(sent, received), HRTIMER_MODE_ABS_SOFT);
			return true;
		}
	}
	qp->reserved = false;
	qp->backlog = req->offset + req->length < req->wqe->length ||
		      qp->sq.posted - qp->sq.done > 1;
	return false;
}

/* Requests that are already waiting keep their reserved times. */
void softib_rate_set(struct softib_ca *ca, u64 rate)
{
	WRITE_ONCE(ca->rc.rate, rate);
	atomic64_set(&ca->rc.sending_until, ktime_get_ns());
	atomic64_set(&ca->rc.receiving_until, ktime_get_ns());
}
