// SPDX-License-Identifier: GPL-2.0
/*
 * Proves that a port takes a MAD with a GRH only if the GRH names the port's GID. No agent serves
 * the MAD's class, so ib_mad itself answers.
 */
#include <rdma/ib_cache.h>

#include "check.h"

struct exchange {
	struct completion done;
	int status;			/* of the answer, or -ETIMEDOUT */
};

static void mad_sent(struct ib_mad_agent *agent, struct ib_mad_send_wc *wc)
{
	struct exchange *exchange = agent->context;

	rdma_destroy_ah(wc->send_buf->ah, 0);
	ib_free_send_mad(wc->send_buf);
	complete(&exchange->done);
}

/* ib_mad calls this before it completes the send that is answered. */
static void mad_received(struct ib_mad_agent *agent, struct ib_mad_send_buf *send,
			 struct ib_mad_recv_wc *wc)
{
	struct exchange *exchange = agent->context;

	exchange->status = be16_to_cpu(wc->recv_buf.mad->mad_hdr.status);
	ib_free_recv_mad(wc);
}

static int post_get(struct ib_mad_agent *agent, struct ib_ah *ah, int timeout_ms)
{
	struct ib_mad_send_buf *send;
	int err;

	send = ib_create_send_mad(agent, 1, 0, 0, IB_MGMT_MAD_HDR, IB_MGMT_MAD_DATA, GFP_KERNEL,
				  IB_MGMT_BASE_VERSION);
	if (IS_ERR(send))
		return PTR_ERR(send);

	*(struct ib_mad_hdr *)send->mad = (struct ib_mad_hdr) {
		.base_version = IB_MGMT_BASE_VERSION,
		.mgmt_class = IB_MGMT_CLASS_BM,
		.class_version = 1,
		.method = IB_MGMT_METHOD_GET,
		.tid = cpu_to_be64((u64)agent->hi_tid << 32),
		.attr_id = IB_MGMT_CLASSPORTINFO_ATTR_ID,
	};
	send->ah = ah;
	send->timeout_ms = timeout_ms;
	err = ib_post_send_mad(send, NULL);
	if (err)
		ib_free_send_mad(send);
	return err;
}

/* Sends a Get to b's LID, with the GID of @named. Returns the answer's status, or an error. */
static int get(struct rig *rig, const struct end *named, int timeout_ms)
{
	struct exchange exchange = { .status = -ETIMEDOUT };
	struct rdma_ah_attr attr = rig->a.attr.ah_attr;
	struct ib_mad_agent *agent;
	union ib_gid gid;
	struct ib_ah *ah;
	int err;

	err = rdma_query_gid(named->device, 1, 0, &gid);
	if (err)
		return err;

	init_completion(&exchange.done);
	agent = ib_register_mad_agent(rig->a.device, 1, IB_QPT_GSI, NULL, 0, mad_sent,
				      mad_received, &exchange, 0);
	if (IS_ERR(agent))
		return PTR_ERR(agent);

	rdma_ah_set_grh(&attr, &gid, 0, 0, 1, 0);
	ah = rdma_create_ah(agent->qp->pd, &attr, RDMA_CREATE_AH_SLEEPABLE);
	err = PTR_ERR_OR_ZERO(ah) ?: post_get(agent, ah, timeout_ms);
	if (!err)
		wait_for_completion(&exchange.done);
	else if (!IS_ERR(ah))
		rdma_destroy_ah(ah, 0);
	ib_unregister_mad_agent(agent);
	return err ?: exchange.status;
}

static bool a_get_for_the_ports_gid_is_answered(struct rig *rig)
{
	return EQUAL(get(rig, &rig->b, jiffies_to_msecs(RIG_WAIT)),
		     IB_MGMT_MAD_STATUS_UNSUPPORTED_METHOD_ATTRIB);
}

static bool a_get_for_another_gid_is_dropped(struct rig *rig)
{
	return EQUAL(get(rig, &rig->a, 100), -ETIMEDOUT);
}

const struct test_case mad_cases[] = {
	CASE(a_get_for_the_ports_gid_is_answered),
	UNLISTED_CASE(a_get_for_another_gid_is_dropped),
	{}
};
