// SPDX-License-Identifier: GPL-2.0

/* Counts the module's work items that have been queued on each CPU's own pools. */
static DEFINE_PER_CPU(atomic_t, works_queued);

static bool is_elsewhere(u32 cpu)
{
	return cpu < nr_cpu_ids && cpu != raw_smp_processor_id() && cpu_online(cpu);
}

bool ferry_helper_cpu_is_elsewhere(u32 cpu)
{
	return is_elsewhere(cpu);
}

/*
 * A CPU that is not online means the caller's, and an item that queues itself
 * stays where it is. The position is only a hint.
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

enum ferry_contention ferry_helper_cpu_contention(u32 position)
{
	if (need_resched() || !single_task_running())
		return FERRY_CONTENTION_TASK;
	if (atomic_read(raw_cpu_ptr(&works_queued)) != position)
		return FERRY_CONTENTION_WORK;
	return FERRY_CONTENTION_NONE;
}

u32 ferry_helper_cpu_spread(int node, u32 place)
{
	return cpumask_local_spread(place, node < 0 || node >= nr_node_ids ? NUMA_NO_NODE : node);
}

u32 ferry_helper_cpu_near(int node, u32 place)
{
	u32 cpu, tries = num_online_cpus();

	do
		cpu = ferry_helper_cpu_spread(node, place++);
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

u32 ferry_helper_cpu_current(void)
{
	return raw_smp_processor_id();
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
