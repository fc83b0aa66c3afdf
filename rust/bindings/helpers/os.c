// SPDX-License-Identifier: GPL-2.0

#define FERRY_COUNTERS 128

static DEFINE_PER_CPU(u64 [FERRY_COUNTERS], counters);

/* Counter in rust/os/counter.rs keeps @index below FERRY_COUNTERS, here and below. */
void ferry_helper_counter_add(size_t index, u64 amount)
{
	this_cpu_add(*(counters + index), amount);
}

/* Rust has no __percpu pointers, so it holds a set of counters as an integer. */
#define COUNTER_SET(set) ((u64 __percpu __force *)(set))

/* Returns 0 if there is no memory. */
unsigned long ferry_helper_counters_new(void)
{
	return (unsigned long __force)__alloc_percpu(sizeof(counters), sizeof(u64));
}

void ferry_helper_counters_free(unsigned long set)
{
	free_percpu(COUNTER_SET(set));
}

void ferry_helper_counters_add(unsigned long set, size_t index, u64 amount)
{
	this_cpu_add(*(COUNTER_SET(set) + index), amount);
}

/* Sums one counter over all CPUs. A @set of 0 means the machine's counters. */
u64 ferry_helper_counters_sum(unsigned long set, size_t index)
{
	u64 __percpu *first = set ? COUNTER_SET(set) : counters;
	u64 sum = 0;
	int cpu;

	for_each_possible_cpu(cpu)
		sum += READ_ONCE(*per_cpu_ptr(first + index, cpu));
	return sum;
}

bool ferry_helper_log_allowed(void)
{
	static DEFINE_RATELIMIT_STATE(limit, DEFAULT_RATELIMIT_INTERVAL,
				      DEFAULT_RATELIMIT_BURST);

	return ___ratelimit(&limit, KBUILD_MODNAME);
}

unsigned int ferry_helper_memalloc_noio_save(void)
{
	return memalloc_noio_save();
}

void ferry_helper_memalloc_noio_restore(unsigned int flags)
{
	memalloc_noio_restore(flags);
}

bool ferry_helper_gfpflags_allow_blocking(gfp_t gfp)
{
	return gfpflags_allow_blocking(gfp);
}

unsigned long ferry_helper_totalram_pages(void)
{
	return totalram_pages();
}

void ferry_helper_cond_resched(void)
{
	cond_resched();
}

/* An unbound workqueue splits max_active among the NUMA nodes, so ask for the highest limit. */
struct workqueue_struct *ferry_helper_alloc_workqueue(const char *name,
						      unsigned int flags)
{
	return alloc_workqueue("%s", flags, WQ_MAX_ACTIVE, name);
}

void ferry_helper_init_work(struct work_struct *work, work_func_t run,
			    struct lock_class_key *key)
{
	__INIT_WORK_KEY(work, run, 0, key);
}

void ferry_helper_init_delayed_work(struct delayed_work *work, work_func_t run)
{
	INIT_DELAYED_WORK(work, run);
}

bool ferry_helper_queue_work(struct workqueue_struct *queue,
			     struct work_struct *work)
{
	return queue_work(queue, work);
}

bool ferry_helper_mod_delayed_work(struct workqueue_struct *queue,
				   struct delayed_work *work, unsigned int ms)
{
	return mod_delayed_work(queue, work, msecs_to_jiffies(ms));
}

void ferry_helper_wait_var_event(void *var, bool (*done)(void *), void *data)
{
	wait_var_event(var, done(data));
}

long ferry_helper_wait_var_event_timeout(void *var, bool (*done)(void *),
					 void *data, unsigned int ms)
{
	return wait_var_event_timeout(var, done(data), msecs_to_jiffies(ms));
}

/* <linux/wait_bit.h> has no wait that is both killable and timed. */
long ferry_helper_wait_var_event_killable_timeout(void *var, bool (*done)(void *),
						  void *data, unsigned int ms)
{
	return ___wait_var_event(var, ___wait_cond_timeout(done(data)), TASK_KILLABLE, 0,
				 msecs_to_jiffies(ms), __ret = schedule_timeout(__ret));
}

void ferry_helper_host_name(char *name, size_t size)
{
	strscpy_pad(name, init_utsname()->nodename, size);
}

/* Sleeps for at most two jiffies. Any wake-up of the task has @done evaluated again. */
void ferry_helper_wait_var_event_briefly(void *var, bool (*done)(void *), void *data)
{
	___wait_var_event(var, ___wait_cond_timeout(done(data)), TASK_INTERRUPTIBLE, 0, 2,
			  __ret = schedule_timeout(__ret));
}
