// SPDX-License-Identifier: GPL-2.0
/*
 * Proves that an adapter has the limits and errors of its profile. controls.sh or rc.sh first gives
 * softib1 any profile or control that a case needs.
 */
#include <linux/slab.h>

#include "check.h"

/* More than the small limits that the script sets. */
#define TOO_MANY	16
#define MANY_SETS	40000

static int try_qp(struct end *end, struct ib_qp_cap cap)
{
	struct ib_qp_init_attr init = {
		.send_cq = end->cq, .recv_cq = end->cq, .cap = cap, .qp_type = IB_QPT_RC,
	};
	struct ib_qp *qp = ib_create_qp(end->pd, &init);

	return IS_ERR(qp) ? PTR_ERR(qp) : ib_destroy_qp(qp);
}

static int post_read(struct end *end, int num_sge)
{
	struct ib_sge sges[32] = {};
	struct ib_rdma_wr rdma = {
		.wr = { .opcode = IB_WR_RDMA_READ, .sg_list = sges, .num_sge = num_sge },
	};

	return ib_post_send(end->qp, &rdma.wr, NULL);
}

static int post_inline(struct end *end, u32 length)
{
	return end_post_send(end, (struct ib_sge){ (uintptr_t)end->data, length }, IB_SEND_INLINE);
}

/* Exactly three creations of a QP fail here, which the script checks in refused_qps. */
static bool the_reported_limits_hold(struct rig *rig)
{
	const struct ib_device_attr *limits = &rig->a.device->attrs;
	u32 depth = limits->max_qp_wr, sends = limits->max_send_sge, recvs = limits->max_recv_sge;
	struct end *a = &rig->a;

	a->cap = (struct ib_qp_cap){ RIG_DEPTH, RIG_DEPTH, sends, recvs };
	a->attr.max_rd_atomic = limits->max_qp_init_rd_atom;
	a->attr.max_dest_rd_atomic = limits->max_qp_rd_atom;
	return rig_connect(rig) && rig_exchange(rig, 100) &&
	       EQUAL(try_qp(a, (struct ib_qp_cap){ depth, 1, 1, 1 }), 0) &&
	       EQUAL(try_qp(a, (struct ib_qp_cap){ depth + 1, 1, 1, 1 }), -EINVAL) &&
	       EQUAL(try_qp(a, (struct ib_qp_cap){ 1, 1, sends + 1, 1 }), -EINVAL) &&
	       EQUAL(try_qp(a, (struct ib_qp_cap){ 1, 1, 1, recvs + 1 }), -EINVAL) &&
	       EQUAL(post_read(a, limits->max_sge_rd), 0) &&
	       EQUAL(post_read(a, limits->max_sge_rd + 1), -EINVAL);
}

/* A PD, and in it an MR, a CQ and a QP. */
struct set {
	struct ib_pd *pd;
	struct ib_mr *mr;
	struct ib_cq *cq;
	struct ib_qp *qp;
};

static struct ib_cq *create_cq(struct end *end)
{
	return ib_create_cq(end->device, NULL, NULL, NULL, &(struct ib_cq_init_attr){ .cqe = 2 });
}

static struct ib_qp *create_qp(struct ib_pd *pd, struct ib_cq *cq)
{
	struct ib_qp_init_attr init = {
		.send_cq = cq, .recv_cq = cq, .cap = { 1, 1, 1, 1 }, .qp_type = IB_QPT_RC,
	};

	return ib_create_qp(pd, &init);
}

static void sets_destroy(struct set *sets, int count)
{
	struct set *set;

	for (set = sets; set < sets + count; set++) {
		if (!IS_ERR_OR_NULL(set->qp))
			ib_destroy_qp(set->qp);
		if (!IS_ERR_OR_NULL(set->cq))
			ib_destroy_cq(set->cq);
		if (!IS_ERR_OR_NULL(set->mr))
			ib_dereg_mr(set->mr);
		if (!IS_ERR_OR_NULL(set->pd))
			ib_dealloc_pd(set->pd);
		cond_resched();
	}
}

/* Exhausts each kind of resource, and compares the errno of a further allocation. */
static bool runs_out(struct end *end, int pd, int mr, int qp, int cq)
{
	struct set sets[TOO_MANY] = {}, *last = &sets[TOO_MANY - 1], *set;
	struct ib_qp_init_attr init;
	bool ok;

	if (!end->cq && !end_create_cq(end, &init))
		return false;
	/* PDs go first, since each may need an MR. */
	for (set = sets; set <= last; set++)
		set->pd = ib_alloc_pd(end->device, 0);
	for (set = sets; set <= last; set++) {
		set->mr = ib_alloc_mr(end->pd, IB_MR_TYPE_MEM_REG, 1);
		set->cq = create_cq(end);
		set->qp = create_qp(end->pd, end->cq);
	}
	ok = TRUE(!IS_ERR(sets->pd) && !IS_ERR(sets->mr) && !IS_ERR(sets->cq) && !IS_ERR(sets->qp)) &&
	     EQUAL(PTR_ERR_OR_ZERO(last->pd), pd) && EQUAL(PTR_ERR_OR_ZERO(last->mr), mr) &&
	     EQUAL(PTR_ERR_OR_ZERO(last->qp), qp) && EQUAL(PTR_ERR_OR_ZERO(last->cq), cq);
	sets_destroy(sets, TOO_MANY);
	return ok;
}

static bool connects_as(struct rig *rig, enum rdma_driver_id driver, u32 asked, u32 granted)
{
	struct end *a = &rig->a;

	a->cap.max_recv_sge = 1;
	a->cap.max_inline_data = asked;
	a->attr.rnr_retry = 7;
	return EQUAL(a->device->ops.driver_id, driver) && rig_connect(rig) &&
	       EQUAL(a->cap.max_inline_data, granted);
}

static bool refuses_inline(struct end *end, u32 size)
{
	return EQUAL(try_qp(end, (struct ib_qp_cap){ 1, 1, 1, 1, size }), -EINVAL);
}

static bool is_like_mlx5(struct rig *rig)
{
	struct end *a = &rig->a;

	return connects_as(rig, RDMA_DRIVER_MLX5, 256, 256) && EQUAL(post_inline(a, 257), -ENOMEM) &&
	       runs_out(a, -ENOMEM, -ENOMEM, -ENOMEM, -ENOMEM);
}

static bool is_like_irdma(struct rig *rig)
{
	return connects_as(rig, RDMA_DRIVER_IRDMA, 101, 101) && refuses_inline(&rig->a, 102) &&
	       runs_out(&rig->a, -EOVERFLOW, -ENOMEM, -EOVERFLOW, -EOVERFLOW);
}

static bool is_like_bnxt_re(struct rig *rig)
{
	struct end *a = &rig->a;

	return connects_as(rig, RDMA_DRIVER_BNXT_RE, 104, 128) && refuses_inline(a, 256) &&
	       EQUAL(post_inline(a, 97), -EINVAL) && EQUAL(post_inline(a, 96), 0) &&
	       runs_out(a, -ENOMEM, -EIO, -EIO, -EIO);
}

static bool is_like_hns(struct rig *rig)
{
	struct end *a = &rig->a;

	return connects_as(rig, RDMA_DRIVER_HNS, 96, 128) && end_export(a, 0, 1, RIG_REMOTE) &&
	       EQUAL(end_post_key(a, IB_WR_LOCAL_INV, a->mr->rkey), -EINVAL) &&
	       runs_out(a, -ENOMEM, -ENOMEM, -ENOSPC, -ENOSPC);
}

static bool is_like_hns_hip08(struct rig *rig)
{
	struct end *a = &rig->a;

	return connects_as(rig, RDMA_DRIVER_HNS, 256, 32) &&
	       EQUAL(a->device->attrs.max_fast_reg_page_list_len, 0) &&
	       EQUAL(a->device->attrs.device_cap_flags & IB_DEVICE_MEM_MGT_EXTENSIONS, 0) &&
	       end_map(a, 0, 1) && EQUAL(end_post_registration(a, RIG_REMOTE), -EOPNOTSUPP);
}

static bool is_like_ionic(struct rig *rig)
{
	return connects_as(rig, RDMA_DRIVER_IONIC, 256, 256) &&
	       runs_out(&rig->a, -ENOSPC, -ENOSPC, -ENOSPC, -ENOSPC);
}

static bool is_like_erdma(struct rig *rig)
{
	struct end *a = &rig->a;

	return connects_as(rig, RDMA_DRIVER_ERDMA, 96, 96) && refuses_inline(a, 97) &&
	       EQUAL(post_read(a, 0), -EINVAL) && EQUAL(post_read(a, 2), -EINVAL) &&
	       runs_out(a, -ENOSPC, -ENOSPC, -ENOMEM, -EBUSY);
}

/* The script sets alloc_mr_ms to 100. */
static bool an_mr_is_slow_to_allocate(struct rig *rig)
{
	unsigned long began = jiffies;
	struct ib_mr *mr = ib_alloc_mr(rig->a.pd, IB_MR_TYPE_MEM_REG, 1);

	return EQUAL(PTR_ERR_OR_ZERO(mr), 0) && EQUAL(ib_dereg_mr(mr), 0) &&
	       TRUE(ticked_ms_since(began) >= 100);
}

static bool a_connection_works_among_40000_of_everything(struct rig *rig)
{
	struct set *sets = kvzalloc_objs(*sets, MANY_SETS), *set;
	struct end *a = &rig->a;
	bool ok = true;

	if (!TRUE(sets))
		return false;
	for (set = sets; ok && set < sets + MANY_SETS; set++) {
		set->pd = ib_alloc_pd(a->device, 0);
		set->cq = create_cq(a);
		ok = EQUAL(PTR_ERR_OR_ZERO(set->pd), 0) && EQUAL(PTR_ERR_OR_ZERO(set->cq), 0) &&
		     EQUAL(PTR_ERR_OR_ZERO(set->qp = create_qp(set->pd, set->cq)), 0);
		cond_resched();
	}
	ok = ok && rig_connect(rig) && rig_exchange(rig, 100);
	sets_destroy(sets, MANY_SETS);
	kvfree(sets);
	return ok;
}

const struct test_case limit_cases[] = {
	CASE(the_reported_limits_hold),
	UNLISTED_CASE(is_like_mlx5),
	UNLISTED_CASE(is_like_irdma),
	UNLISTED_CASE(is_like_bnxt_re),
	UNLISTED_CASE(is_like_hns),
	UNLISTED_CASE(is_like_hns_hip08),
	UNLISTED_CASE(is_like_ionic),
	UNLISTED_CASE(is_like_erdma),
	UNLISTED_CASE(an_mr_is_slow_to_allocate),
	UNLISTED_CASE(a_connection_works_among_40000_of_everything),
	{}
};
