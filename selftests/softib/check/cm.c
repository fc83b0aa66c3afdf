// SPDX-License-Identifier: GPL-2.0
/* Proves that rdma_cm connects by GID, with no IP address, and that the connection carries data. */
#include <rdma/ib.h>
#include <rdma/ib_cache.h>
#include <rdma/rdma_cm.h>

#include "check.h"

#define CM_PORT		7471
#define CM_TIMEOUT_MS	20000

struct connection {
	struct rdma_cm_id *listener;
	struct rdma_cm_id *active;
	struct rdma_cm_id *passive;
	unsigned long active_events;
	unsigned long passive_events;
	wait_queue_head_t wait;
};

static int cm_event(struct rdma_cm_id *id, struct rdma_cm_event *event)
{
	struct connection *conn = id->context;

	if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST && cmpxchg(&conn->passive, NULL, id))
		return -EBUSY;

	set_bit(event->event, id == conn->active ? &conn->active_events : &conn->passive_events);
	wake_up(&conn->wait);
	return 0;
}

static bool sees(struct connection *conn, unsigned long *events, enum rdma_cm_event_type event)
{
	wait_event_timeout(conn->wait, test_bit(event, events), RIG_WAIT);
	return EQUAL(*events & BIT(event), BIT(event));
}

static bool both_see(struct connection *conn, enum rdma_cm_event_type event)
{
	return sees(conn, &conn->active_events, event) && sees(conn, &conn->passive_events, event);
}

static bool address_of(const struct end *end, u16 port, struct sockaddr_ib *address)
{
	*address = (struct sockaddr_ib) {
		.sib_family = AF_IB,
		.sib_pkey = cpu_to_be16(IB_DEFAULT_PKEY_FULL),
		.sib_sid = cpu_to_be64(RDMA_IB_IP_PS_TCP | port),
		.sib_sid_mask = cpu_to_be64(U64_MAX),
	};
	return EQUAL(rdma_query_gid(end->device, 1, 0, (union ib_gid *)&address->sib_addr), 0);
}

static bool create_qp(struct rdma_cm_id *id, struct end *end)
{
	struct ib_qp_init_attr init;

	if (!end_create_cq(end, &init) || !EQUAL(rdma_create_qp(id, end->pd, &init), 0))
		return false;
	end->qp = id->qp;
	return true;
}

static int accept_request(struct rdma_cm_id *id, struct rdma_conn_param *param)
{
	int err;

	rdma_lock_handler(id);
	err = rdma_accept(id, param);
	rdma_unlock_handler(id);
	return err;
}

static bool connects(struct rig *rig, struct connection *conn)
{
	struct rdma_conn_param param = { .responder_resources = 1, .initiator_depth = 1 };
	struct sockaddr_ib from, to;

	return address_of(&rig->a, 0, &from) && address_of(&rig->b, CM_PORT, &to) &&
	       EQUAL(rdma_bind_addr(conn->listener, (struct sockaddr *)&to), 0) &&
	       EQUAL(rdma_listen(conn->listener, 1), 0) &&
	       EQUAL(rdma_resolve_addr(conn->active, (struct sockaddr *)&from,
				       (struct sockaddr *)&to, CM_TIMEOUT_MS), 0) &&
	       sees(conn, &conn->active_events, RDMA_CM_EVENT_ADDR_RESOLVED) &&
	       EQUAL(rdma_resolve_route(conn->active, CM_TIMEOUT_MS), 0) &&
	       sees(conn, &conn->active_events, RDMA_CM_EVENT_ROUTE_RESOLVED) &&
	       create_qp(conn->active, &rig->a) && EQUAL(rdma_connect(conn->active, &param), 0) &&
	       sees(conn, &conn->passive_events, RDMA_CM_EVENT_CONNECT_REQUEST) &&
	       create_qp(conn->passive, &rig->b) && EQUAL(accept_request(conn->passive, &param), 0) &&
	       both_see(conn, RDMA_CM_EVENT_ESTABLISHED);
}

static bool reads(struct end *a, struct end *b)
{
	return end_export(b, SZ_4K, 100, IB_ACCESS_REMOTE_READ) &&
	       EQUAL(end_post_rdma(a, IB_WR_RDMA_READ, end_sge(a, 0, 100), end_region(b)), 0) &&
	       EQUAL(end_status(a), IB_WC_SUCCESS) &&
	       EQUAL(memcmp(a->data, b->data + SZ_4K, 100), 0);
}

static void destroy_id(struct rdma_cm_id *id)
{
	if (IS_ERR_OR_NULL(id))
		return;
	if (id->qp)
		rdma_destroy_qp(id);
	rdma_destroy_id(id);
}

static bool rdma_cm_connects_by_gid(struct rig *rig)
{
	struct connection conn = {};
	bool ok;

	init_waitqueue_head(&conn.wait);
	conn.listener = rdma_create_id(&init_net, cm_event, &conn, RDMA_PS_TCP, IB_QPT_RC);
	conn.active = rdma_create_id(&init_net, cm_event, &conn, RDMA_PS_TCP, IB_QPT_RC);
	ok = TRUE(!IS_ERR(conn.listener) && !IS_ERR(conn.active)) && connects(rig, &conn) &&
	     rig_exchange(rig, 100) && reads(&rig->a, &rig->b) && reads(&rig->b, &rig->a) &&
	     EQUAL(rdma_disconnect(conn.active), 0) &&
	     sees(&conn, &conn.passive_events, RDMA_CM_EVENT_DISCONNECTED) &&
	     EQUAL(rdma_disconnect(conn.passive), 0) && both_see(&conn, RDMA_CM_EVENT_DISCONNECTED);

	destroy_id(conn.listener);
	destroy_id(conn.active);
	destroy_id(conn.passive);
	rig->a.qp = NULL;
	rig->b.qp = NULL;
	return ok;
}

const struct test_case cm_cases[] = {
	CASE(rdma_cm_connects_by_gid),
	{}
};
