// SPDX-License-Identifier: GPL-2.0
/*
 * Putting one question, in each of the ways and contexts that there are.
 */
#include <linux/interrupt.h>
#include <linux/irq_work.h>
#include <linux/rtnetlink.h>
#include <rdma/ib_addr.h>
#include <rdma/ib_cache.h>
#include <rdma/rdma_cm.h>

#include "asker.h"

static void finish(struct question *question, int status)
{
	question->status = status;
	atomic_inc(&question->calls);
	complete_all(&question->done);
}

static void on_path(int status, const struct ferry_path *path, void *context)
{
	struct question *question = context;

	might_sleep();
	if (path)
		question->path = *path;
	finish(question, status);
}

static void on_record(int status, struct sa_path_rec *rec, unsigned int count, void *context)
{
	struct question *question = context;

	if (!status)
		question->path.rec = *rec;
	finish(question, status);
}

static int ask_as_ib_sa(struct question *question, gfp_t gfp)
{
	ib_sa_comp_mask mask = IB_SA_PATH_REC_DGID | IB_SA_PATH_REC_SGID | IB_SA_PATH_REC_NUMB_PATH;
	const struct ferry_path_query *query = &question->query;
	struct sa_path_rec rec = {
		.dgid = query->dest.gid,
		.sgid = query->sgid,
		.service_id = cpu_to_be64(query->service_id),
		.traffic_class = query->traffic_class,
		.reversible = query->flags,
		.numb_path = 1,
		.pkey = cpu_to_be16(query->pkey),
		.qos_class = cpu_to_be16(query->qos_class),
		.sl = max(question->command->sl, 0),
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
	mask |= question->command->sl >= 0 ? IB_SA_PATH_REC_SL : 0;
	id = (question->via == VIA_IB_SA ? ib_sa_path_rec_get : ferry_path_rec_get)(
		&asker_sa_client, query->device, query->port, &rec, mask,
		question->command->timeout_ms, gfp, on_record, question, &question->cookie);
	question->id = id;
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

/* On RoCE, what belongs to one connection is left out. */
static int ask_rdma_cm(struct question *question)
{
	const struct ferry_path_query *query = &question->query;
	struct sa_path_rec *rec = &question->path.rec;
	u32 timeout_ms = question->command->timeout_ms;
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
		question->path.device = id->device;
		*rec = *id->route.path_rec;
	}
	if (!err && sa_path_is_roce(rec)) {
		question->path.ifindex = id->route.addr.dev_addr.bound_dev_if;
		rec->flow_label = 0;
		rec->packet_life_time = 0;
	}
	rdma_destroy_id(id);
	return err;
}

static void start_here(struct question *question)
{
	gfp_t gfp = question->command->context == CONTEXT_PROCESS ? GFP_KERNEL : GFP_ATOMIC;
	u32 timeout_ms = question->command->timeout_ms;
	int err;

	switch (question->via) {
	case VIA_LOOKUP:
		return finish(question, ferry_path_lookup(&question->query, &question->path));
	case VIA_SYNC:
		return finish(question, ferry_path_resolve_sync(&question->query, timeout_ms,
								&question->path));
	case VIA_RDMA_CM:
		return finish(question, ask_rdma_cm(question));
	case VIA_RESOLVE:
		err = ferry_path_resolve(&question->query, timeout_ms, gfp, on_path, question,
					 &question->id);
		break;
	default:
		err = ask_as_ib_sa(question, gfp);
	}
	if (err)
		finish(question, err);
}

struct elsewhere {
	struct question *question;
	struct work_struct softirq;
	struct irq_work hardirq;
};

static void start_in_softirq(struct work_struct *work)
{
	WARN_ON(!in_serving_softirq());
	start_here(container_of(work, struct elsewhere, softirq)->question);
}

static void start_in_hardirq(struct irq_work *work)
{
	WARN_ON(!irqs_disabled());
	start_here(container_of(work, struct elsewhere, hardirq)->question);
}

void question_start(struct question *question)
{
	struct elsewhere elsewhere = {
		.question = question,
		.hardirq = IRQ_WORK_INIT(start_in_hardirq),
	};

	switch (question->command->context) {
	case CONTEXT_PROCESS:
		return start_here(question);
	case CONTEXT_RTNL:
		rtnl_lock();
		start_here(question);
		return rtnl_unlock();
	case CONTEXT_SOFTIRQ:
		INIT_WORK_ONSTACK(&elsewhere.softirq, start_in_softirq);
		queue_work(system_bh_wq, &elsewhere.softirq);
		flush_work(&elsewhere.softirq);
		return destroy_work_on_stack(&elsewhere.softirq);
	case CONTEXT_HARDIRQ:
		irq_work_queue(&elsewhere.hardirq);
		return irq_work_sync(&elsewhere.hardirq);
	}
}

void question_init(struct question *question, const struct command *command)
{
	*question = (struct question) {
		.command = command,
		.query = command->query,
		.path.size = sizeof(question->path),
		.via = command->via,
	};
	init_completion(&question->done);
}

/* A question that is cancelled in time ends with -ECANCELED or -EINTR. */
void question_cancel(struct question *question)
{
	if (question->via == VIA_RESOLVE && ferry_path_cancel(question->id))
		finish(question, -ECANCELED);
	else if (question->via == VIA_REC_GET)
		ferry_path_rec_cancel(question->id, question->cookie);
}

int verb_ask(const struct command *command)
{
	static struct question question;

	question_init(&question, command);
	question_start(&question);
	wait_for_completion(&question.done);
	asker_print_path(OUTPUT, question.status, &question.path);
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
