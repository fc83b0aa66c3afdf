// SPDX-License-Identifier: GPL-2.0
/* The rig: two queue pairs, connected without a CM, and helpers to post and poll. */
#include <linux/random.h>

#include "check.h"

/* 4.096 us * 2^12 is 17 ms. */
#define RIG_TIMEOUT	12
/* Close to the end of the 24 bits, so that the PSNs wrap. */
#define RIG_PSN		0xfffffe

static void end_event(struct ib_event *event, void *context)
{
	struct end *end = context;

	set_bit(event->event, &end->events);
	wake_up(&end->wait);
}

static void end_interrupt(struct ib_cq *cq, void *context)
{
	struct end *end = context;

	if (!in_hardirq())
		end->outside_hardirq = true;
	end->interrupted_cpu = smp_processor_id();
	atomic_inc_return_release(&end->interrupts);
	wake_up(&end->wait);
}

static int end_init(struct end *end, const struct end *peer, u16 pkey)
{
	struct ib_port_attr port;
	int err = ib_query_port(peer->device, 1, &port);

	if (err)
		return err;

	init_waitqueue_head(&end->wait);
	end->cqe = 2 * RIG_DEPTH;
	end->cap = (struct ib_qp_cap){ RIG_DEPTH, RIG_DEPTH, RIG_SGES, RIG_SGES, RIG_INLINE };
	end->attr = (struct ib_qp_attr) {
		.qp_access_flags = RIG_REMOTE,
		.port_num = 1,
		.path_mtu = port.active_mtu,
		.ah_attr = { .type = RDMA_AH_ATTR_TYPE_IB, .port_num = 1, .ib.dlid = port.lid },
		.sq_psn = RIG_PSN,
		.rq_psn = RIG_PSN,
		.max_rd_atomic = 1,
		.max_dest_rd_atomic = 1,
		.min_rnr_timer = IB_RNR_TIMER_000_01,
		.timeout = RIG_TIMEOUT,
		.retry_cnt = 2,
	};
	err = ib_find_pkey(end->device, 1, pkey, &end->attr.pkey_index);
	if (err)
		return err;

	end->pd = ib_alloc_pd(end->device, 0);
	end->other_pd = ib_alloc_pd(end->device, 0);
	end->data = kmalloc(RIG_BYTES, GFP_KERNEL);
	if (IS_ERR(end->pd) || IS_ERR(end->other_pd) || !end->data ||
	    sg_alloc_table(&end->table, 1, GFP_KERNEL))
		return -ENOMEM;

	get_random_bytes(end->data, RIG_BYTES);
	sg_set_buf(end->table.sgl, end->data, RIG_BYTES);
	err = ib_dma_map_sgtable_attrs(end->device, &end->table, DMA_BIDIRECTIONAL, 0);
	if (err)
		return err;

	end->dma = sg_dma_address(end->table.sgl);
	end->mr = ib_alloc_mr(end->pd, IB_MR_TYPE_MEM_REG, RIG_BYTES / PAGE_SIZE);
	return PTR_ERR_OR_ZERO(end->mr);
}

/* Call rig_destroy() whether or not this succeeds. */
int rig_init(struct rig *rig, struct ib_device *a, struct ib_device *b, u16 pkey)
{
	*rig = (struct rig){ .a.device = a, .b.device = b };
	return end_init(&rig->a, &rig->b, pkey) ?: end_init(&rig->b, &rig->a, pkey);
}

static void end_destroy(struct end *end)
{
	if (!IS_ERR_OR_NULL(end->qp))
		ib_destroy_qp(end->qp);
	if (!IS_ERR_OR_NULL(end->cq))
		ib_destroy_cq(end->cq);
	if (!IS_ERR_OR_NULL(end->mr))
		ib_dereg_mr(end->mr);
	if (end->dma)
		ib_dma_unmap_sgtable_attrs(end->device, &end->table, DMA_BIDIRECTIONAL, 0);
	sg_free_table(&end->table);
	kfree(end->data);
	if (!IS_ERR_OR_NULL(end->other_pd))
		ib_dealloc_pd(end->other_pd);
	if (!IS_ERR_OR_NULL(end->pd))
		ib_dealloc_pd(end->pd);
}

void rig_destroy(struct rig *rig)
{
	end_destroy(&rig->a);
	end_destroy(&rig->b);
}

/* Makes the end's CQ, and describes a QP for it. */
bool end_create_cq(struct end *end, struct ib_qp_init_attr *init)
{
	struct ib_cq_init_attr attr = { .cqe = end->cqe, .comp_vector = end->vector };

	end->cq = ib_create_cq(end->device, end_interrupt, end_event, end, &attr);
	*init = (struct ib_qp_init_attr) {
		.event_handler = end_event,
		.qp_context = end,
		.send_cq = end->cq,
		.recv_cq = end->cq,
		.cap = end->cap,
		.sq_sig_type = IB_SIGNAL_REQ_WR,
		.qp_type = IB_QPT_RC,
	};
	return EQUAL(PTR_ERR_OR_ZERO(end->cq), 0);
}

bool end_create(struct end *end)
{
	struct ib_qp_init_attr init;

	if (!end_create_cq(end, &init))
		return false;
	end->qp = ib_create_qp(end->pd, &init);
	end->cap = init.cap;
	return EQUAL(PTR_ERR_OR_ZERO(end->qp), 0);
}

/* Takes a new QP as far as @state. */
bool end_connect(struct end *end, const struct end *peer, enum ib_qp_state state)
{
	static const int masks[] = {
		[IB_QPS_INIT] = IB_QP_PKEY_INDEX | IB_QP_PORT | IB_QP_ACCESS_FLAGS,
		[IB_QPS_RTR] = IB_QP_AV | IB_QP_PATH_MTU | IB_QP_DEST_QPN | IB_QP_RQ_PSN |
			       IB_QP_MAX_DEST_RD_ATOMIC | IB_QP_MIN_RNR_TIMER,
		[IB_QPS_RTS] = IB_QP_TIMEOUT | IB_QP_RETRY_CNT | IB_QP_RNR_RETRY |
			       IB_QP_SQ_PSN | IB_QP_MAX_QP_RD_ATOMIC,
	};
	struct ib_qp_attr *attr = &end->attr;

	attr->dest_qp_num = peer->qp->qp_num;
	for (attr->qp_state = IB_QPS_INIT; attr->qp_state <= state; attr->qp_state++)
		if (!EQUAL(ib_modify_qp(end->qp, attr, IB_QP_STATE | masks[attr->qp_state]), 0))
			return false;
	return true;
}

bool rig_connect(struct rig *rig)
{
	return end_create(&rig->a) && end_create(&rig->b) &&
	       end_connect(&rig->a, &rig->b, IB_QPS_RTS) &&
	       end_connect(&rig->b, &rig->a, IB_QPS_RTS);
}

struct ib_sge end_sge(const struct end *end, u32 offset, u32 length)
{
	return (struct ib_sge){ end->dma + offset, length, end->pd->local_dma_lkey };
}

/* All that the end's MR covers. */
struct ib_sge end_region(const struct end *end)
{
	return (struct ib_sge){ end->mr->iova, end->mr->length, end->mr->rkey };
}

int end_post_recv(struct end *end, struct ib_sge sge)
{
	return ib_post_recv(end->qp, &(struct ib_recv_wr){ .sg_list = &sge, .num_sge = 1 }, NULL);
}

int end_post_send(struct end *end, struct ib_sge sge, int flags)
{
	struct ib_send_wr wr = {
		.opcode = IB_WR_SEND, .sg_list = &sge, .num_sge = 1, .send_flags = flags,
	};

	return ib_post_send(end->qp, &wr, NULL);
}

int end_post_rdma(struct end *end, enum ib_wr_opcode opcode, struct ib_sge local,
		  struct ib_sge remote)
{
	struct ib_rdma_wr rdma = {
		.wr = { .opcode = opcode, .sg_list = &local, .num_sge = 1,
			.send_flags = IB_SEND_SIGNALED },
		.remote_addr = remote.addr,
		.rkey = remote.lkey,
	};

	return ib_post_send(end->qp, &rdma.wr, NULL);
}

/* A work request with no payload, for the opcodes that carry a key or a number. */
int end_post_key(struct end *end, enum ib_wr_opcode opcode, u32 key)
{
	struct ib_send_wr wr = {
		.opcode = opcode, .ex.invalidate_rkey = key, .send_flags = IB_SEND_SIGNALED,
	};

	return ib_post_send(end->qp, &wr, NULL);
}

/* Registers the end's MR under its next key. */
int end_post_registration(struct end *end, int access)
{
	struct ib_reg_wr reg = {
		.wr = { .opcode = IB_WR_REG_MR, .send_flags = IB_SEND_SIGNALED },
		.mr = end->mr,
		.key = ib_inc_rkey(end->mr->rkey),
		.access = access,
	};

	ib_update_fast_reg_key(end->mr, reg.key);
	return ib_post_send(end->qp, &reg.wr, NULL);
}

bool end_map(struct end *end, u32 offset, u32 length)
{
	if (!EQUAL(ib_map_mr_sg(end->mr, end->table.sgl, 1, &offset, PAGE_SIZE), 1))
		return false;
	end->mr->length = length;
	return true;
}

bool end_export(struct end *end, u32 offset, u32 length, int access)
{
	return end_map(end, offset, length) && EQUAL(end_post_registration(end, access), 0) &&
	       EQUAL(end_status(end), IB_WC_SUCCESS);
}

static bool end_poll_or_arm(struct end *end, struct ib_wc *wc)
{
	if (ib_poll_cq(end->cq, 1, wc) == 1)
		return true;
	return ib_req_notify_cq(end->cq, IB_CQ_NEXT_COMP | IB_CQ_REPORT_MISSED_EVENTS) &&
	       ib_poll_cq(end->cq, 1, wc) == 1;
}

/* Waits for a completion, and returns its status. */
int end_poll(struct end *end, struct ib_wc *wc)
{
	if (!wait_event_timeout(end->wait, end_poll_or_arm(end, wc), RIG_WAIT))
		return -ETIMEDOUT;
	return wc->status;
}

int end_status(struct end *end)
{
	struct ib_wc wc;

	return end_poll(end, &wc);
}

bool end_is_idle(struct end *end)
{
	struct ib_wc wc;

	return EQUAL(ib_poll_cq(end->cq, 1, &wc), 0);
}

bool end_sees(struct end *end, enum ib_event_type event)
{
	return TRUE(wait_event_timeout(end->wait, test_bit(event, &end->events), RIG_WAIT));
}

int end_state(struct end *end)
{
	struct ib_qp_init_attr init;
	struct ib_qp_attr attr;

	return ib_query_qp(end->qp, &attr, IB_QP_STATE, &init) ?: attr.qp_state;
}

/* Sends the first @length bytes of @a to the start of @b. */
bool rig_exchange(struct rig *rig, u32 length)
{
	struct end *a = &rig->a, *b = &rig->b;
	struct ib_wc wc;

	return EQUAL(end_post_recv(b, end_sge(b, 0, length)), 0) &&
	       EQUAL(end_post_send(a, end_sge(a, 0, length), IB_SEND_SIGNALED), 0) &&
	       EQUAL(end_poll(a, &wc), IB_WC_SUCCESS) && EQUAL(wc.opcode, IB_WC_SEND) &&
	       EQUAL(end_poll(b, &wc), IB_WC_SUCCESS) && EQUAL(wc.opcode, IB_WC_RECV) &&
	       EQUAL(wc.byte_len, length) && EQUAL(memcmp(a->data, b->data, length), 0);
}
