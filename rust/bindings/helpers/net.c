// SPDX-License-Identifier: GPL-2.0

struct net *ferry_helper_get_net(struct net *net)
{
	return get_net(net);
}

void ferry_helper_put_net(struct net *net)
{
	put_net(net);
}

/* Returns a new reference, or NULL if the namespace is gone or is being torn down. */
struct net *ferry_helper_get_net_by_cookie(u64 cookie)
{
	struct net *net;

	guard(rcu)();
	for_each_net_rcu(net)
		if (net->net_cookie == cookie)
			return maybe_get_net(net);
	return NULL;
}

/* Whether a process, a file descriptor or a mount still refers to @net. */
bool ferry_helper_net_is_active(struct net *net)
{
	return ns_ref_active_read(net);
}

/* Sets the interface of @route, and whether its next hop is resolved. Called under RCU. */
static void describe_next_hop(struct ferry_route *route, struct net_device *dev)
{
	const struct neighbour *neigh;

	if (ipv6_addr_v4mapped(&route->next_hop))
		neigh = __ipv4_neigh_lookup_noref(dev, (__force u32)route->next_hop.s6_addr32[3]);
	else
		neigh = __ipv6_neigh_lookup_noref(dev, &route->next_hop);
	route->ifindex = dev->ifindex;
	route->resolved = route->local || (dev->flags & IFF_NOARP) ||
			  (neigh && (READ_ONCE(neigh->nud_state) & NUD_VALID));
}

int ferry_helper_route_v4(struct net *net, struct ferry_route *route)
{
	struct flowi4 flow = {
		.daddr = route->dest.s6_addr32[3],
		.saddr = route->source.s6_addr32[3],
		.flowi4_oif = route->ifindex,
	};
	struct rtable *rt = ip_route_output_key(net, &flow);

	if (IS_ERR(rt))
		return PTR_ERR(rt);
	ipv6_addr_set_v4mapped(flow.saddr, &route->source);
	ipv6_addr_set_v4mapped(rt_nexthop(rt, flow.daddr), &route->next_hop);
	if (rt->rt_gw_family == AF_INET6)
		route->next_hop = rt->rt_gw6;
	route->local = rt->rt_flags & RTCF_LOCAL;
	scoped_guard(rcu)
		describe_next_hop(route, dst_dev_rcu(&rt->dst));
	ip_rt_put(rt);
	return 0;
}

int ferry_helper_route_v6(struct net *net, struct ferry_route *route)
{
	struct flowi6 flow = {
		.daddr = route->dest,
		.saddr = route->source,
		.flowi6_oif = route->ifindex,
	};
	struct dst_entry *dst;

	if (!ipv6_mod_enabled())
		return -EAFNOSUPPORT;
	dst = ip6_dst_lookup_flow(net, NULL, &flow, NULL);
	if (IS_ERR(dst))
		return PTR_ERR(dst);
	route->source = flow.saddr;
	route->next_hop = *rt6_nexthop(dst_rt6_info(dst), &flow.daddr);
	route->local = dst_rt6_info(dst)->rt6i_flags & RTF_LOCAL;
	scoped_guard(rcu)
		describe_next_hop(route, dst_dev_rcu(dst));
	dst_release(dst);
	return 0;
}

/*
 * Stores the cookie of the neighbour's namespace and its IP address, and returns the index of its
 * interface. Returns 0 for a neighbour that is neither IPv4 nor IPv6.
 */
int ferry_helper_neigh_identify(const struct neighbour *neigh, u64 *net,
				struct in6_addr *address)
{
	if (neigh->tbl->family == AF_INET)
		ipv6_addr_set_v4mapped(*(__be32 *)neigh->primary_key, address);
	else if (neigh->tbl->family == AF_INET6)
		*address = *(struct in6_addr *)neigh->primary_key;
	else
		return 0;
	guard(rcu)();
	*net = dev_net_rcu(neigh->dev)->net_cookie;
	return neigh->dev->ifindex;
}

/* Returns the length of the address, or 0 if the neighbour has none. */
size_t ferry_helper_neigh_link_address(const struct neighbour *neigh,
				       char address[MAX_ADDR_LEN])
{
	if (READ_ONCE(neigh->dead) || !(READ_ONCE(neigh->nud_state) & NUD_VALID))
		return 0;
	neigh_ha_snapshot(address, neigh, neigh->dev);
	return neigh->dev->addr_len;
}

/* Stores the cookie of the interface's namespace, and returns the interface's index. */
int ferry_helper_netdev_identify(const struct net_device *dev, u64 *net)
{
	guard(rcu)();
	*net = dev_net_rcu(dev)->net_cookie;
	return dev->ifindex;
}

struct net_device *ferry_helper_netdev_notifier_info_to_dev(void *info)
{
	return netdev_notifier_info_to_dev(info);
}

int ferry_helper_join_ip_group(struct socket *socket, int ifindex,
			       const struct in6_addr *group)
{
	struct group_req request = { .gr_interface = ifindex };

	rdma_gid2ip((struct sockaddr *)&request.gr_group, (const union ib_gid *)group);
	return socket->ops->setsockopt(socket, ipv6_addr_v4mapped(group) ? SOL_IP : SOL_IPV6,
				       MCAST_JOIN_GROUP, KERNEL_SOCKPTR(&request),
				       sizeof(request));
}

bool ferry_helper_net_has_address(struct net *net, const struct in6_addr *address)
{
	if (ipv6_addr_v4mapped(address))
		return __ip_dev_find(net, address->s6_addr32[3], false);
	/* With ipv6.disable=1, the table of addresses does not exist. */
	return ipv6_mod_enabled() && ipv6_chk_addr(net, address, NULL, 0);
}

/* Fills in the first @room addresses of a namespace, and returns how many there are. */
size_t ferry_helper_net_addresses(struct net *net, struct ferry_address *addresses, size_t room)
{
	const struct inet6_ifaddr *v6;
	const struct in_ifaddr *v4;
	struct net_device *dev;
	size_t count = 0;

	guard(rcu)();
	for_each_netdev_rcu(net, dev) {
		struct in_device *in_dev = __in_dev_get_rcu(dev);
		struct inet6_dev *in6_dev = __in6_dev_get(dev);
		struct ferry_address found = { .ifindex = dev->ifindex };

		/* An IPoIB link address is 4 bytes of flags and QPN, and then the port's GID. */
		if (dev->type == ARPHRD_INFINIBAND)
			memcpy(&found.port_gid, dev->dev_addr + 4, sizeof(found.port_gid));
		if (in_dev) {
			in_dev_for_each_ifa_rcu(v4, in_dev) {
				ipv6_addr_set_v4mapped(v4->ifa_local, &found.address);
				found.prefix_bits = 96 + v4->ifa_prefixlen;
				if (count++ < room)
					*addresses++ = found;
			}
		}
		if (in6_dev) {
			list_for_each_entry_rcu(v6, &in6_dev->addr_list, if_list) {
				found.address = v6->addr;
				found.prefix_bits = v6->prefix_len;
				if (count++ < room)
					*addresses++ = found;
			}
		}
	}
	return count;
}

u64 ferry_helper_net_cookie(const struct net *net)
{
	return net->net_cookie;
}

bool ferry_helper_net_has_initial_owner(const struct net *net)
{
	return net->user_ns == &init_user_ns;
}
