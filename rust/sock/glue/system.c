// SPDX-License-Identifier: GPL-2.0
/*
 * The inlines and macros of other subsystems that the Rust code needs.
 */
#include <linux/eventfd.h>
#include <linux/memcontrol.h>
#include <linux/module.h>
#include <linux/sched/mm.h>
#include <linux/user_namespace.h>
#include <net/addrconf.h>
#include <net/ip6_route.h>
#include <net/route.h>

#include "private.h"

static int route_ipv4(struct sock *sk, __be32 dest, struct in6_addr *source, bool *has_gateway)
{
	struct flowi4 flow = {
		.daddr = dest,
		.saddr = READ_ONCE(inet_sk(sk)->inet_saddr),
		.flowi4_proto = IPPROTO_TCP,
		.flowi4_uid = sk_uid(sk),
	};
	struct rtable *route = ip_route_output_flow(sock_net(sk), &flow, sk);
	bool is_usable;

	if (IS_ERR(route))
		return PTR_ERR(route);
	is_usable = !dst_xfrm(&route->dst) && !(route->rt_flags & (RTCF_MULTICAST | RTCF_BROADCAST));
	*has_gateway = route->rt_uses_gateway;
	ip_rt_put(route);
	ipv6_addr_set_v4mapped(flow.saddr, source);
	return is_usable ? 0 : -ENETUNREACH;
}

static int route_ipv6(struct sock *sk, const struct in6_addr *dest, struct in6_addr *source,
		      bool *has_gateway)
{
#if IS_ENABLED(CONFIG_IPV6)
	struct flowi6 flow = {
		.daddr = *dest,
		.saddr = sk->sk_v6_rcv_saddr,
		.flowi6_proto = IPPROTO_TCP,
		.flowi6_uid = sk_uid(sk),
	};
	struct dst_entry *route = ip6_dst_lookup_flow(sock_net(sk), sk, &flow, NULL);
	bool is_usable;

	if (IS_ERR(route))
		return PTR_ERR(route);
	is_usable = !dst_xfrm(route) && !ipv6_addr_v4mapped(&flow.saddr);
	*has_gateway = dst_rt6_info(route)->rt6i_flags & RTF_GATEWAY;
	dst_release(route);
	*source = flow.saddr;
	if (is_usable)
		return 0;
#endif
	return -ENETUNREACH;
}

/*
 * Sets the address of @from to the source that TCP would use. A route that IPsec protects counts as
 * none, since Ferry would send in the clear.
 */
int ferry_glue_route(struct sock *sk, const struct ferry_sock_endpoint *to,
		     struct ferry_sock_endpoint *from, bool *has_gateway)
{
	struct in6_addr dest = ferry_ipv6_of(to), source = {};
	int error;

	if (ipv6_addr_v4mapped(&dest))
		error = route_ipv4(sk, dest.s6_addr32[3], &source, has_gateway);
	else
		error = route_ipv6(sk, &dest, &source, has_gateway);
	memcpy(from->address, &source, sizeof(source));
	return error;
}

bool ferry_glue_is_local(struct net *net, const struct ferry_sock_endpoint *endpoint)
{
	struct in6_addr address = ferry_ipv6_of(endpoint);

	if (ipv6_addr_v4mapped(&address))
		return inet_addr_type(net, address.s6_addr32[3]) == RTN_LOCAL;
	return IS_ENABLED(CONFIG_IPV6) && ipv6_chk_addr(net, &address, NULL, 0);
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
