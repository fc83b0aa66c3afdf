// SPDX-License-Identifier: GPL-2.0

/*
 * Finds the oldest process in @net that is not in the root memory cgroup. Returns a reference to
 * that process's cgroup, or NULL.
 */
void *ferry_helper_memcg_of_net(const struct net *net)
{
#ifdef CONFIG_MEMCG
	struct task_struct *task;

	if (mem_cgroup_disabled())
		return NULL;
	guard(rcu)();
	for_each_process(task) {
		struct mem_cgroup *memcg = mem_cgroup_from_task(task);

		guard(task_lock)(task);
		if (task->nsproxy && task->nsproxy->net_ns == net && !mem_cgroup_is_root(memcg) &&
		    mem_cgroup_tryget(memcg))
			return memcg;
	}
#endif
	return NULL;
}

void ferry_helper_memcg_get(void *memcg)
{
#ifdef CONFIG_MEMCG
	if (memcg)
		css_get(&((struct mem_cgroup *)memcg)->css);
#endif
}

void ferry_helper_memcg_put(void *memcg)
{
	mem_cgroup_put(memcg);
}

/* A NULL @memcg charges nobody. Passing NULL on would charge the current task's cgroup. */
void *ferry_helper_memcg_enter(void *memcg)
{
	return set_active_memcg(memcg ?: root_mem_cgroup);
}

void ferry_helper_memcg_leave(void *previous)
{
	set_active_memcg(previous);
}
