// SPDX-License-Identifier: GPL-2.0
/*
 * The inlines and macros of other subsystems that the Rust code needs.
 */
#include <linux/eventfd.h>
#include <linux/memcontrol.h>
#include <linux/module.h>
#include <linux/sched/mm.h>
#include <linux/security.h>
#include <linux/user_namespace.h>
#include <linux/wait_bit.h>
#include <net/addrconf.h>
#include <net/ip6_route.h>
#include <net/route.h>

#include "private.h"

/* Until IPsec has its keys, the route queues or discards packets, and has no transform yet. */
static bool wants_ipsec(const struct dst_entry *route)
{
	return dst_xfrm(route) || (route->flags & DST_XFRM_QUEUE) ||
	       READ_ONCE(route->output) == dst_discard_out;
}

static int route_ipv4(struct sock *sk, const struct ferry_sock_endpoint *to,
		      struct ferry_sock_endpoint *from, bool *has_gateway)
{
	struct in6_addr source = ferry_ipv6_of(from);
	struct flowi4 flow = {
		.daddr = ferry_ipv6_of(to).s6_addr32[3],
		.saddr = source.s6_addr32[3],
		.fl4_dport = htons(to->port),
		.fl4_sport = htons(from->port),
		.flowi4_proto = IPPROTO_TCP,
		.flowi4_uid = sk_uid(sk),
	};
	struct rtable *route;
	int error = 0;

	security_sk_classify_flow(sk, flowi4_to_flowi_common(&flow));
	route = ip_route_output_flow(sock_net(sk), &flow, sk);
	if (IS_ERR(route))
		return PTR_ERR(route);
	if (wants_ipsec(&route->dst))
		error = -EOPNOTSUPP;
	else if (route->rt_flags & (RTCF_MULTICAST | RTCF_BROADCAST))
		error = -ENETUNREACH;
	*has_gateway = route->rt_uses_gateway;
	ip_rt_put(route);
	ipv6_addr_set_v4mapped(flow.saddr, &source);
	memcpy(from->address, &source, sizeof(source));
	return error;
}

static int route_ipv6(struct sock *sk, const struct ferry_sock_endpoint *to,
		      struct ferry_sock_endpoint *from, bool *has_gateway)
{
	struct flowi6 flow = {
		.daddr = ferry_ipv6_of(to),
		.saddr = ferry_ipv6_of(from),
		.fl6_dport = htons(to->port),
		.fl6_sport = htons(from->port),
		.flowi6_proto = IPPROTO_TCP,
		.flowi6_uid = sk_uid(sk),
	};
	struct dst_entry *route;
	int error;

	security_sk_classify_flow(sk, flowi6_to_flowi_common(&flow));
	route = ip6_dst_lookup_flow(sock_net(sk), sk, &flow, NULL);
	if (IS_ERR(route))
		return PTR_ERR(route);
	error = wants_ipsec(route) ? -EOPNOTSUPP : 0;
	*has_gateway = dst_rt6_info(route)->rt6i_flags & RTF_GATEWAY;
	dst_release(route);
	memcpy(from->address, &flow.saddr, sizeof(flow.saddr));
	return error;
}

/*
 * Looks up the route that TCP would use, and completes @from if its address is unspecified. Fails
 * with -EOPNOTSUPP if IPsec protects the route, since Ferry would send in the clear.
 */
int ferry_glue_route(struct sock *sk, const struct ferry_sock_endpoint *to,
		     struct ferry_sock_endpoint *from, bool *has_gateway)
{
	struct in6_addr dest = ferry_ipv6_of(to);

	if (ipv6_addr_v4mapped(&dest))
		return route_ipv4(sk, to, from, has_gateway);
	return route_ipv6(sk, to, from, has_gateway);
}

bool ferry_glue_is_local(struct net *net, const struct ferry_sock_endpoint *endpoint)
{
	struct in6_addr address = ferry_ipv6_of(endpoint);

	if (ipv6_addr_v4mapped(&address))
		return inet_addr_type(net, address.s6_addr32[3]) == RTN_LOCAL;
	return ipv6_mod_enabled() && ipv6_chk_addr(net, &address, NULL, 0);
}

void ferry_glue_net_get(struct net *net)
{
	get_net(net);
}

void ferry_glue_net_put(struct net *net)
{
	put_net(net);
}

/* Whether a process, a file descriptor or a mount still refers to @net. */
bool ferry_glue_net_is_active(struct net *net)
{
	return ns_ref_active_read(net);
}

/*
 * The user whose limits apply to the current task, or -1 for the host's root. All users in a user
 * namespace count as the user who made it, who could otherwise multiply the limits.
 */
s64 ferry_glue_limited_user(void)
{
	const struct user_namespace *ns;
	kuid_t uid = current_euid();

	for (ns = current_user_ns(); ns != &init_user_ns; ns = ns->parent)
		if (!uid_eq(ns->owner, GLOBAL_ROOT_UID))
			uid = ns->owner;
	if (current_user_ns() == &init_user_ns && uid_eq(uid, GLOBAL_ROOT_UID))
		return -1;
	return __kuid_val(uid);
}

/* A reference to the current task's memory cgroup, or NULL if there are no such cgroups. */
void *ferry_glue_memcg_get(void)
{
	return get_mem_cgroup_from_mm(current->mm);
}

void ferry_glue_memcg_put(void *memcg)
{
	mem_cgroup_put(memcg);
}

void *ferry_glue_memcg_swap(void *memcg)
{
	return set_active_memcg(memcg);
}

struct eventfd_ctx *ferry_glue_eventfd_get(int fd)
{
	return eventfd_ctx_fdget(fd);
}

void ferry_glue_eventfd_signal(struct eventfd_ctx *eventfd)
{
	eventfd_signal(eventfd);
}

void ferry_glue_eventfd_put(struct eventfd_ctx *eventfd)
{
	eventfd_ctx_put(eventfd);
}

int ferry_glue_wait_killable(void *key, bool (*condition)(void *), void *data)
{
	return wait_var_event_killable(key, condition(data));
}

void ferry_glue_wake_killable(void *key)
{
	/* wake_up_var() looks for waiters without a lock, so the condition must be visible first. */
	smp_mb();
	wake_up_var(key);
}

void ferry_glue_module_get(void)
{
	__module_get(THIS_MODULE);
}

void ferry_glue_module_put(void)
{
	module_put(THIS_MODULE);
}

void ferry_glue_spin_lock_bh(spinlock_t *lock)
{
	spin_lock_bh(lock);
}

bool ferry_glue_spin_trylock_bh(spinlock_t *lock)
{
	return spin_trylock_bh(lock);
}

void ferry_glue_spin_unlock_bh(spinlock_t *lock)
{
	spin_unlock_bh(lock);
}
