// SPDX-License-Identifier: GPL-2.0

/* The number of the module's work items that have been queued on each CPU's per-CPU pools. */
static DEFINE_PER_CPU(atomic_t, works_queued);

/* Whether @cpu is online and is not the current CPU. */
static bool is_elsewhere(u32 cpu)
{
	return cpu < nr_cpu_ids && cpu != raw_smp_processor_id() && cpu_online(cpu);
}

bool ferry_helper_cpu_is_elsewhere(u32 cpu)
{
	return is_elsewhere(cpu);
}

/*
 * Queues @work on @cpu, or on the current CPU if @cpu is not online. An item that queues itself
 * also stays on the current CPU, where the workqueue would keep it anyway.
 *
 * @position receives that CPU's works_queued, for ferry_helper_cpu_contention(). It is only a hint,
 * so a race with another caller does no harm.
 */
bool ferry_helper_queue_work_on(u32 cpu, struct workqueue_struct *queue,
				struct work_struct *work, u32 *position)
{
	guard(preempt)();
	if (!is_elsewhere(cpu) || current_work() == work)
		cpu = smp_processor_id();
	if (!work_pending(work))
		WRITE_ONCE(*position, atomic_inc_return(per_cpu_ptr(&works_queued, cpu)));
	return queue_work_on(cpu, queue, work);
}

bool ferry_helper_cpu_is_wanted(void)
{
	return need_resched() || !single_task_running();
}

/* Not for waiting: the one caller yields once, and then sleeps on a wait queue. */
void ferry_helper_yield_cpu(void)
{
	yield();
}

enum ferry_contention ferry_helper_cpu_contention(u32 position)
{
	if (ferry_helper_cpu_is_wanted())
		return FERRY_CONTENTION_TASK;
	if (atomic_read(raw_cpu_ptr(&works_queued)) != position)
		return FERRY_CONTENTION_WORK;
	return FERRY_CONTENTION_NONE;
}

u32 ferry_helper_cpu_spread(int node, u32 index)
{
	return cpumask_local_spread(index, node < 0 || node >= nr_node_ids ? NUMA_NO_NODE : node);
}

/* As ferry_helper_cpu_spread(), but skips isolated CPUs unless all are isolated. */
u32 ferry_helper_cpu_near(int node, u32 index)
{
	u32 cpu, tries = num_online_cpus();

	do
		cpu = ferry_helper_cpu_spread(node, index++);
	while (cpu_is_isolated(cpu) && --tries);
	return cpu;
}

u64 ferry_helper_local_clock(void)
{
	return local_clock();
}

u64 ferry_helper_ktime_get_ns(void)
{
	return ktime_get_ns();
}

bool ferry_helper_cpu_exists(u32 cpu)
{
	return cpu < nr_cpu_ids && cpu_possible(cpu);
}

bool ferry_helper_in_interrupt(void)
{
	return irq_count();
}

void ferry_helper_local_bh_disable(void)
{
	local_bh_disable();
}

void ferry_helper_local_bh_enable(void)
{
	local_bh_enable();
}
