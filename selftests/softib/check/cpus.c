// SPDX-License-Identifier: GPL-2.0
/*
 * Proves that each completion vector interrupts its own CPU, and that two CPUs can use one
 * connection, or tear it down, at once.
 */
#include <linux/cpu.h>

#include "check.h"

#define ROUNDS	300

static long post_empty_write(void *end)
{
	return end_post_rdma(end, IB_WR_RDMA_WRITE, (struct ib_sge){}, (struct ib_sge){});
}

/* A completion that CPU @poster causes interrupts CPU @wanted. */
static bool interrupts(struct end *end, unsigned int poster, unsigned int wanted)
{
	struct ib_wc wc;

	atomic_set(&end->interrupts, 0);
	return EQUAL(ib_req_notify_cq(end->cq, IB_CQ_NEXT_COMP), 0) &&
	       EQUAL(work_on_cpu(poster, post_empty_write, end), 0) &&
	       TRUE(wait_event_timeout(end->wait, atomic_read_acquire(&end->interrupts),
				       RIG_WAIT)) &&
	       EQUAL(end->interrupted_cpu, wanted) && TRUE(!end->outside_hardirq) &&
	       EQUAL(ib_poll_cq(end->cq, 1, &wc), 1);
}

static bool a_vector_interrupts_its_own_cpu(struct rig *rig)
{
	struct end *a = &rig->a, *b = &rig->b;

	b->vector = 1;
	return EQUAL(a->device->num_comp_vectors, num_possible_cpus()) && rig_connect(rig) &&
	       interrupts(a, 0, 0) && interrupts(a, 1, 0) &&
	       interrupts(b, 0, 1) && interrupts(b, 1, 1);
}

static bool an_offline_vector_interrupts_the_caller(struct rig *rig)
{
	bool ok;

	rig->a.vector = 1;
	if (!rig_connect(rig) || !EQUAL(remove_cpu(1), 0))
		return false;
	ok = interrupts(&rig->a, 0, 0);
	return EQUAL(add_cpu(1), 0) && ok && interrupts(&rig->a, 0, 1);
}

/* Writes to a region of the peer, until that fails or @rounds are done. */
struct writer {
	struct work_struct work;
	struct end *end;
	struct ib_sge remote;
	unsigned int rounds;
	int status;
	struct completion started;
};

static void write_rounds(struct work_struct *work)
{
	struct writer *writer = container_of(work, struct writer, work);
	struct end *end = writer->end;
	struct ib_sge local = end_sge(end, SZ_128K, writer->remote.length);

	while (writer->rounds-- && !writer->status) {
		writer->status = end_post_rdma(end, IB_WR_RDMA_WRITE, local, writer->remote) ?:
				 end_status(end);
		complete_all(&writer->started);
		cond_resched();
	}
}

static void writer_start(struct writer *writer, unsigned int cpu, struct end *end,
			 const struct end *peer, unsigned int rounds)
{
	*writer = (struct writer){ .end = end, .remote = end_region(peer), .rounds = rounds };
	init_completion(&writer->started);
	INIT_WORK_ONSTACK(&writer->work, write_rounds);
	queue_work_on(cpu, system_long_wq, &writer->work);
}

static int writer_finish(struct writer *writer)
{
	flush_work(&writer->work);
	destroy_work_on_stack(&writer->work);
	return writer->status;
}

static bool both_ends_write_at_once(struct rig *rig)
{
	struct end *a = &rig->a, *b = &rig->b;
	struct writer there, back;

	b->vector = 1;
	if (!rig_connect(rig) || !end_export(a, 0, SZ_64K, RIG_REMOTE) ||
	    !end_export(b, 0, SZ_64K, RIG_REMOTE))
		return false;
	writer_start(&there, 0, a, b, ROUNDS);
	writer_start(&back, 1, b, a, ROUNDS);
	writer_finish(&there);
	return EQUAL(writer_finish(&back), IB_WC_SUCCESS) && EQUAL(there.status, IB_WC_SUCCESS) &&
	       EQUAL(memcmp(b->data, a->data + SZ_128K, SZ_64K), 0) &&
	       EQUAL(memcmp(a->data, b->data + SZ_128K, SZ_64K), 0);
}

/* No byte arrives once @cut has returned on another CPU. */
static bool stops_a_writer(struct rig *rig, long (*cut)(void *end), enum ib_wc_status status)
{
	struct end *b = &rig->b;
	struct writer writer;

	if (!rig_connect(rig) || !end_export(b, 0, SZ_64K, RIG_REMOTE))
		return false;
	writer_start(&writer, 0, &rig->a, b, 1000 * ROUNDS);
	wait_for_completion(&writer.started);
	work_on_cpu(1, cut, b);
	memset(b->data, 0, SZ_64K);
	return EQUAL(writer_finish(&writer), status) && TRUE(!memchr_inv(b->data, 0, SZ_64K));
}

static long deregister(void *data)
{
	struct end *end = data;

	return ib_dereg_mr(xchg(&end->mr, NULL));
}

static long destroy_qp(void *data)
{
	struct end *end = data;

	return ib_destroy_qp(xchg(&end->qp, NULL));
}

static bool deregistration_stops_a_writer_on_another_cpu(struct rig *rig)
{
	return stops_a_writer(rig, deregister, IB_WC_REM_ACCESS_ERR);
}

static bool destroying_the_qp_stops_a_writer_on_another_cpu(struct rig *rig)
{
	return stops_a_writer(rig, destroy_qp, IB_WC_RETRY_EXC_ERR);
}

const struct test_case cpu_cases[] = {
	CASE(a_vector_interrupts_its_own_cpu),
	CASE(both_ends_write_at_once),
	CASE(deregistration_stops_a_writer_on_another_cpu),
	CASE(destroying_the_qp_stops_a_writer_on_another_cpu),
	UNLISTED_CASE(an_offline_vector_interrupts_the_caller),
	{}
};
