// SPDX-License-Identifier: GPL-2.0
/*
 * Makes one call for a path, through any of the APIs and from any context. Also has the verbs
 * "ask", "failed" and "warm".
 */
#include <linux/interrupt.h>
#include <linux/irq_work.h>
#include <linux/rtnetlink.h>
#include <rdma/ib_addr.h>
#include <rdma/ib_cache.h>
#include <rdma/rdma_cm.h>

#include "asker.h"

static void finish(struct call *call, int status)
{
	call->status = status;
	atomic_inc(&call->completions);
	complete_all(&call->done);
}

static void on_path(int status, const struct ferry_path *path, void *context)
{
	struct call *call = context;

	might_sleep();
	if (path)
		call->path = *path;
	finish(call, status);
}

static void on_record(int status, struct sa_path_rec *rec, unsigned int count, void *context)
{
	struct call *call = context;

	if (!status)
		call->path.rec = *rec;
	finish(call, status);
}

static int ask_as_ib_sa(struct call *call, gfp_t gfp)
{
	ib_sa_comp_mask mask = IB_SA_PATH_REC_DGID | IB_SA_PATH_REC_SGID | IB_SA_PATH_REC_NUMB_PATH;
	const struct ferry_path_query *query = &call->query;
	struct sa_path_rec rec = {
		.dgid = query->dest.gid,
		.sgid = query->sgid,
		.service_id = cpu_to_be64(query->service_id),
		.traffic_class = query->traffic_class,
		.reversible = query->flags,
		.numb_path = 1,
		.pkey = cpu_to_be16(query->pkey),
		.qos_class = cpu_to_be16(query->qos_class),
		.sl = max(call->command->sl, 0),
	};
	int id;

	if (!query->device)
		return -EINVAL;
	if (rdma_is_zero_gid(&rec.sgid))
		rdma_query_gid(query->device, query->port, 0, &rec.sgid);
	mask |= query->service_id ? IB_SA_PATH_REC_SERVICE_ID : 0;
	mask |= query->traffic_class ? IB_SA_PATH_REC_TRAFFIC_CLASS : 0;
	mask |= query->flags ? IB_SA_PATH_REC_REVERSIBLE : 0;
	mask |= query->pkey ? IB_SA_PATH_REC_PKEY : 0;
	mask |= query->qos_class ? IB_SA_PATH_REC_QOS_CLASS : 0;
	mask |= call->command->sl >= 0 ? IB_SA_PATH_REC_SL : 0;
	id = (call->via == VIA_IB_SA ? ib_sa_path_rec_get : ferry_path_rec_get)(
		&asker_sa_client, query->device, query->port, &rec, mask,
		call->command->timeout_ms, gfp, on_record, call, &call->cookie);
	call->id = id;
	return min(id, 0);
}

struct cm_wait {
	struct completion done;
	int status;
};

static int on_cm_event(struct rdma_cm_id *id, struct rdma_cm_event *event)
{
	struct cm_wait *wait = id->context;

	wait->status = event->status;
	complete(&wait->done);
	return 0;
}

static int cm_step(struct cm_wait *wait, int err)
{
	return err ?: wait_for_completion_killable(&wait->done) ?: wait->status;
}

/* On RoCE, this zeroes the members that are particular to a connection, so that paths compare. */
static int ask_rdma_cm(struct call *call)
{
	const struct ferry_path_query *query = &call->query;
	struct sa_path_rec *rec = &call->path.rec;
	u32 timeout_ms = call->command->timeout_ms;
	struct sockaddr_storage from = {}, to = {};
	union ib_gid dgid = query->dest.gid;
	struct rdma_cm_id *id;
	struct cm_wait wait;
	int err;

	if (query->dest.type == FERRY_DEST_IPV4)
		ipv6_addr_set_v4mapped(query->dest.ipv4, (struct in6_addr *)&dgid);
	rdma_gid2ip((struct sockaddr *)&to, &dgid);
	rdma_gid2ip((struct sockaddr *)&from, &query->sgid);
	init_completion(&wait.done);
	id = rdma_create_id(query->net ?: &init_net, on_cm_event, &wait, RDMA_PS_TCP, IB_QPT_RC);
	if (IS_ERR(id))
		return PTR_ERR(id);
	err = cm_step(&wait, rdma_resolve_addr(id, rdma_is_zero_gid(&query->sgid) ? NULL : (void *)&from,
					       (void *)&to, timeout_ms)) ?:
	      cm_step(&wait, rdma_resolve_route(id, timeout_ms));
	if (!err) {
		call->path.device = id->device;
		*rec = *id->route.path_rec;
	}
	if (!err && sa_path_is_roce(rec)) {
		call->path.ifindex = id->route.addr.dev_addr.bound_dev_if;
		rec->flow_label = 0;
		rec->packet_life_time = 0;
	}
	rdma_destroy_id(id);
	return err;
}

static void start_now(struct call *call)
{
	gfp_t gfp = call->command->context == CONTEXT_PROCESS ? GFP_KERNEL : GFP_ATOMIC;
	u32 timeout_ms = call->command->timeout_ms;
	int err;

	switch (call->via) {
	case VIA_LOOKUP:
		return finish(call, ferry_path_lookup(&call->query, &call->path));
	case VIA_SYNC:
		return finish(call, ferry_path_resolve_sync(&call->query, timeout_ms,
							    &call->path));
	case VIA_RDMA_CM:
		return finish(call, ask_rdma_cm(call));
	case VIA_RESOLVE:
		err = ferry_path_resolve(&call->query, timeout_ms, gfp, on_path, call,
					 &call->id);
		break;
	default:
		err = ask_as_ib_sa(call, gfp);
	}
	if (err)
		finish(call, err);
}

/* Starts a call from a softirq or a hard interrupt. */
struct deferred {
	struct call *call;
	struct work_struct softirq;
	struct irq_work hardirq;
};

static void start_in_softirq(struct work_struct *work)
{
	WARN_ON(!in_serving_softirq());
	start_now(container_of(work, struct deferred, softirq)->call);
}

static void start_in_hardirq(struct irq_work *work)
{
	WARN_ON(!irqs_disabled());
	start_now(container_of(work, struct deferred, hardirq)->call);
}

void call_start(struct call *call)
{
	struct deferred deferred = {
		.call = call,
		.hardirq = IRQ_WORK_INIT(start_in_hardirq),
	};

	switch (call->command->context) {
	case CONTEXT_PROCESS:
		return start_now(call);
	case CONTEXT_RTNL:
		rtnl_lock();
		start_now(call);
		return rtnl_unlock();
	case CONTEXT_SOFTIRQ:
		INIT_WORK_ONSTACK(&deferred.softirq, start_in_softirq);
		queue_work(system_bh_wq, &deferred.softirq);
		flush_work(&deferred.softirq);
		return destroy_work_on_stack(&deferred.softirq);
	case CONTEXT_HARDIRQ:
		irq_work_queue(&deferred.hardirq);
		return irq_work_sync(&deferred.hardirq);
	}
}

void call_init(struct call *call, const struct command *command)
{
	*call = (struct call) {
		.command = command,
		.query = command->query,
		.path.size = sizeof(call->path),
		.via = command->via,
	};
	init_completion(&call->done);
}

/* A call that is cancelled in time ends with -ECANCELED or -EINTR. */
void call_cancel(struct call *call)
{
	if (call->via == VIA_RESOLVE && ferry_path_cancel(call->id))
		finish(call, -ECANCELED);
	else if (call->via == VIA_REC_GET)
		ferry_path_rec_cancel(call->id, call->cookie);
}

int verb_ask(const struct command *command)
{
	static struct call call;

	call_init(&call, command);
	call_start(&call);
	wait_for_completion(&call.done);
	asker_print_path(OUTPUT, call.status, &call.path);
	return 0;
}

int verb_failed(const struct command *command)
{
	struct ferry_path path = { .size = sizeof(path) };
	int err = ferry_path_lookup(&command->query, &path);
	unsigned long flags;

	if (err)
		return err;
	local_irq_save(flags);
	ferry_path_failed(path.device, path.port, &path.rec);
	local_irq_restore(flags);
	return 0;
}

int verb_warm(const struct command *command)
{
	const struct ferry_path_query *query = &command->query;
	int count = ferry_path_warm(query->device, query->port, query->pkey, command->timeout_ms);

	if (count < 0)
		asker_print_path(OUTPUT, count, NULL);
	else
		asker_print(OUTPUT, "%d\n", count);
	return 0;
}
