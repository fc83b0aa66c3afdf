/* SPDX-License-Identifier: GPL-2.0 */
/* The objects behind the verbs of a CA. */
#ifndef SOFTIB_VERBS_H
#define SOFTIB_VERBS_H

#include <linux/hrtimer.h>
#include <linux/irq_work.h>
#include <linux/sizes.h>

#include "softib.h"

#define SOFTIB_MAX_MESSAGE	SZ_1G
#define SOFTIB_PSN_MASK		0xffffff
/* The most that is copied in one go with interrupts off. */
#define SOFTIB_BURST		SZ_64K

struct softib_device {
	struct ib_device ibdev;
	struct softib_ca *ca;
	struct softib_profile profile;
};

struct softib_ah {
	struct ib_ah ibah;
	struct rdma_ah_attr attr;
	union ib_gid sgid;
};

/* A posted work request. */
struct softib_wqe {
	u64 wr_id;
	enum ib_wr_opcode opcode;
	int flags;
	u32 length;
	u32 ex;				/* immediate data, or a key to invalidate */
	unsigned long due;
	union {
		struct ib_sge remote;
		struct {
			struct ib_ah *ah;
			u32 qpn;
			u32 qkey;
			u16 pkey_index;
			bool stalled;	/* a CM MAD that waits for stall_cm to end */
		} ud;
		struct softib_registration {
			u64 iova;
			u64 length;
			u32 key;
			int access;
			u32 page_size;
		} reg;
	};
	int num_sge;
	struct ib_sge sge[];		/* or the bytes of an inline send */
};

/*
 * A work queue. The counters run freely, with retired <= done <= posted.
 * As on an adapter, a slot is taken until the consumer has polled its
 * completion or a later one.
 */
struct softib_queue {
	void *ring;
	size_t stride;
	u32 mask;
	u32 depth;
	u32 max_sge;
	u32 posted;
	u32 done;
	u32 retired;
};

/*
 * What a QP number maps to. ib_core frees a QP as soon as it is destroyed, so the QP's lock lives
 * here, where a requester that has found the handle under RCU can still take it.
 */
struct softib_qp_handle {
	spinlock_t lock;
	struct softib_qp *qp;		/* cleared under both softib_lock and @lock */
	struct rcu_head rcu;
} ____cacheline_aligned;

struct softib_qp {
	struct ib_qp ibqp;
	struct softib_qp_handle *handle;
	struct softib_ca *ca;
	struct ib_qp_attr attr;		/* the PSNs advance */
	bool signal_all;
	u32 max_inline;			/* may be less than attr.cap says */
	struct softib_queue sq;
	struct softib_queue rq;
	unsigned long events;		/* a bit for each ib_event_type to report */
	struct work_struct event_work;
	bool established;		/* a request has arrived */
	/* The progress of the oldest unfinished send: */
	u32 sent;
	u8 retries;
	u8 rnr_retries;
	bool timed_out;			/* it is waiting out the ack timeout */
	bool waiting;			/* only send_work or rate_timer may resume it */
	bool reserved;			/* rate.c has reserved time for its request */
	bool backlog;			/* more was queued when the last request went */
	struct delayed_work send_work;
	struct hrtimer rate_timer;
};

/* Memory named by keys of @pd, or else plain memory at @flat. */
struct softib_buffer {
	const struct ib_pd *pd;
	const struct ib_sge *sge;
	int num_sge;
	void *flat;
};

/* Up to SOFTIB_BURST bytes of an RC work request. It takes one PSN. */
struct softib_request {
	const struct softib_wqe *wqe;
	struct softib_buffer local;
	u32 psn;
	u32 offset;
	u32 length;
};

enum softib_answer {
	SOFTIB_NO_ANSWER,
	SOFTIB_KEY_CHANGED,		/* during the copy, so the checks must be repeated */
	SOFTIB_ACK,
	SOFTIB_NAK_NOT_READY,
	SOFTIB_NAK_INVALID,
	SOFTIB_NAK_ACCESS,
	SOFTIB_NAK_OPERATION,
};

#define to_ca(p)	(container_of(p, struct softib_device, ibdev)->ca)
#define to_profile(p)	(&container_of(p, struct softib_device, ibdev)->profile)
#define to_ah(p)	container_of(p, struct softib_ah, ibah)
#define to_qp(p)	container_of(p, struct softib_qp, ibqp)

static inline struct softib_wqe *softib_queue_slot(struct softib_queue *queue, u32 counter)
{
	return queue->ring + (counter & queue->mask) * queue->stride;
}

/* The oldest work request that has not completed, if any. */
static inline struct softib_wqe *softib_queue_next(struct softib_queue *queue)
{
	if (queue->done == queue->posted)
		return NULL;
	return softib_queue_slot(queue, queue->done);
}

static inline struct softib_buffer softib_wqe_buffer(struct softib_qp *qp, struct softib_wqe *wqe)
{
	if (wqe->flags & IB_SEND_INLINE)
		return (struct softib_buffer){ .flat = wqe->sge };
	return (struct softib_buffer){ qp->ibqp.pd, wqe->sge, wqe->num_sge };
}

/* The caller holds softib_lock, which keeps the QP. */
static inline struct softib_qp *softib_qp_find(struct softib_ca *ca, u32 qpn)
{
	struct softib_qp_handle *handle = xa_load(&ca->qps, qpn);

	return handle ? handle->qp : NULL;
}

static inline bool softib_qp_receives(const struct softib_qp *qp)
{
	return qp->attr.qp_state == IB_QPS_RTR || qp->attr.qp_state == IB_QPS_RTS;
}

static inline u16 softib_source_lid(const struct softib_node *node, const struct rdma_ah_attr *ah)
{
	return softib_lid(node) | (softib_lmc_mask(node) & rdma_ah_get_path_bits(ah));
}

/* device.c */
int softib_resource_take(struct ib_device *ibdev, enum softib_resource resource);
void softib_resource_return(struct ib_device *ibdev, enum softib_resource resource);

/* cq.c */
extern const struct ib_device_ops softib_cq_ops;
void softib_cq_flush(struct ib_cq *ibcq);
void softib_complete(struct softib_qp *qp, struct softib_queue *queue,
		     const struct ib_wc *wc, bool solicited);
void softib_complete_error(struct softib_qp *qp, struct softib_queue *queue,
			   enum ib_wc_status status);
void softib_cq_purge(struct ib_cq *ibcq, const struct ib_qp *ibqp);

/* mr.c */
extern const struct ib_device_ops softib_mr_ops;
bool softib_mr_register(const struct ib_pd *pd, const struct softib_registration *reg);
bool softib_mr_invalidate(const struct ib_pd *pd, u32 key, bool remote);
bool softib_buffer_allows(const struct softib_buffer *buffer, int access);
bool softib_copy(const struct softib_buffer *to, u32 to_offset,
		 const struct softib_buffer *from, u32 from_offset, u32 length);

/* qp.c */
extern const struct ib_device_ops softib_qp_ops;
struct softib_wqe *softib_queue_reserve(struct softib_qp *qp, struct softib_queue *queue);
int softib_wqe_set_sges(struct softib_wqe *wqe, const struct softib_queue *queue,
			const struct ib_sge *sge, int num_sge);
void softib_qp_raise(struct softib_qp *qp, enum ib_event_type event);
void softib_qp_flush(struct softib_qp *qp);
void softib_qp_fail(struct softib_qp *qp, struct softib_queue *queue, enum ib_wc_status status);

/* send.c */
extern const struct ib_device_ops softib_send_ops;
void softib_send_work(struct work_struct *work);
enum hrtimer_restart softib_send_timer(struct hrtimer *timer);
void softib_send_wait(struct softib_qp *qp, unsigned long delay);
void softib_send_finish(struct softib_qp *qp, enum ib_wc_status status);

/* recv.c */
extern const struct ib_device_ops softib_recv_ops;

/* requester.c */
struct softib_qp_handle *softib_rc_lock_peer(struct softib_qp *qp);
u32 softib_rc_step(struct softib_qp *qp, struct softib_qp *peer, struct softib_wqe *wqe);

/* rate.c */
bool softib_rate_delays(struct softib_qp *qp, struct softib_ca *peer,
			const struct softib_request *req);

/* responder.c */
enum softib_answer softib_rc_respond(struct softib_qp *qp, const struct softib_request *req);

/* datagram.c */
extern const struct ib_device_ops softib_datagram_ops;
enum ib_wc_status softib_ud_send(struct softib_qp *qp, struct softib_wqe *wqe);
bool softib_ud_receive(struct softib_qp *qp, const struct softib_packet *pkt);

/* multicast.c */
extern const struct ib_device_ops softib_multicast_ops;
void softib_multicast_receive(struct softib_ca *ca, const struct softib_packet *pkt);

#endif /* SOFTIB_VERBS_H */
