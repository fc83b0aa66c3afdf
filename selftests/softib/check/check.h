/* SPDX-License-Identifier: GPL-2.0 */
/*
 * softib_check proves with raw verbs that softib enforces the rules of a real adapter. softib/rc.sh
 * and controls.sh run its cases through cases-debugfs.h. Each case runs in the writer's task, on a
 * new rig between softib1 and softib2. devices_lock lets one case run at a time.
 */
#ifndef SOFTIB_CHECK_H
#define SOFTIB_CHECK_H

#include <linux/sizes.h>
#include <rdma/ib_mad.h>
#include <rdma/ib_verbs.h>

#define RIG_BYTES	SZ_256K
#define RIG_DEPTH	4
#define RIG_SGES	2
#define RIG_INLINE	64
#define RIG_WAIT	(30 * HZ)
#define RIG_REMOTE	(IB_ACCESS_LOCAL_WRITE | IB_ACCESS_REMOTE_READ | IB_ACCESS_REMOTE_WRITE)

/* One side of a rig: an adapter with a QP, a CQ, an MR and RIG_BYTES of memory. */
struct end {
	struct ib_device *device;
	/* A case may change these before it calls rig_connect(). */
	struct ib_qp_attr attr;
	struct ib_qp_cap cap;		/* end_create() stores what was granted */
	unsigned int cqe;
	unsigned int vector;

	struct ib_pd *pd;
	struct ib_pd *other_pd;
	struct ib_cq *cq;
	struct ib_qp *qp;
	struct ib_mr *mr;
	u8 *data;
	struct sg_table table;		/* maps all of data */
	u64 dma;
	unsigned long events;		/* a bit for each ib_event_type seen */
	atomic_t interrupts;
	unsigned int interrupted_cpu;
	bool outside_hardirq;
	wait_queue_head_t wait;
};

/* The fixture of a case. As a rule, @a is the requester and @b the responder. */
struct rig {
	struct end a;
	struct end b;
};

#define CASE_FIXTURE struct rig
#include "../../cases.h"

/*
 * For the delays that softib counts in jiffies. Jiffies fall behind ktime_get() while the host
 * holds up the CPU that ticks, so a delay that starts then is short by the finer clock.
 */
static inline unsigned int ticked_ms_since(unsigned long began)
{
	return jiffies_to_msecs(jiffies - began);
}

extern const struct test_case transport_cases[], key_cases[], queue_cases[], cm_cases[],
	mad_cases[], cpu_cases[], limit_cases[];

int rig_init(struct rig *rig, struct ib_device *a, struct ib_device *b, u16 pkey);
void rig_destroy(struct rig *rig);
bool end_create_cq(struct end *end, struct ib_qp_init_attr *init);
bool end_create(struct end *end);
bool end_connect(struct end *end, const struct end *peer, enum ib_qp_state state);
bool rig_connect(struct rig *rig);

struct ib_sge end_sge(const struct end *end, u32 offset, u32 length);
struct ib_sge end_region(const struct end *end);
int end_post_recv(struct end *end, struct ib_sge sge);
int end_post_send(struct end *end, struct ib_sge sge, int flags);
int end_post_rdma(struct end *end, enum ib_wr_opcode opcode, struct ib_sge local,
		  struct ib_sge remote);
int end_post_key(struct end *end, enum ib_wr_opcode opcode, u32 key);
int end_post_registration(struct end *end, int access);
bool end_map(struct end *end, u32 offset, u32 length);
bool end_export(struct end *end, u32 offset, u32 length, int access);

int end_poll(struct end *end, struct ib_wc *wc);
int end_status(struct end *end);
bool end_is_idle(struct end *end);
bool end_sees(struct end *end, enum ib_event_type event);
int end_state(struct end *end);
bool rig_exchange(struct rig *rig, u32 length);

#endif /* SOFTIB_CHECK_H */
