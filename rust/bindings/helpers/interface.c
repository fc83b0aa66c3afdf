// SPDX-License-Identifier: GPL-2.0

/* Returns the index of the interface with this name, or 0 if there is none. */
int ferry_helper_netdev_index(struct net *net, const char *name)
{
	struct net_device *dev;

	guard(rcu)();
	dev = dev_get_by_name_rcu(net, name);
	return dev ? dev->ifindex : 0;
}

/* A concurrent rename can garble the copy, but NETDEV_CHANGENAME is sent after the rename. */
bool ferry_helper_netdev_name_of(struct net *net, int ifindex, char name[IFNAMSIZ])
{
	struct net_device *dev;

	guard(rcu)();
	dev = dev_get_by_index_rcu(net, ifindex);
	if (dev)
		strscpy_pad(name, dev->name, IFNAMSIZ);
	return dev;
}

/* Returns the largest RoCE MTU that fits the interface, as an enum ib_mtu, or 0. */
int ferry_helper_netdev_roce_mtu(struct net *net, int ifindex)
{
	struct net_device *dev;

	guard(rcu)();
	dev = dev_get_by_index_rcu(net, ifindex);
	return dev ? iboe_get_mtu(READ_ONCE(dev->mtu)) : 0;
}

bool ferry_helper_netdev_is_above(struct net *net, int upper_ifindex, int lower_ifindex)
{
	struct net_device *upper, *lower;

	guard(rcu)();
	upper = dev_get_by_index_rcu(net, upper_ifindex);
	lower = dev_get_by_index_rcu(net, lower_ifindex);
	return upper && lower && netdev_has_upper_dev_all_rcu(lower, upper);
}

bool ferry_helper_netdev_has_address(struct net *net, int ifindex, const struct in6_addr *address)
{
	const struct in_ifaddr *own;
	struct in_device *in_dev;
	struct net_device *dev;

	guard(rcu)();
	dev = dev_get_by_index_rcu(net, ifindex);
	if (!dev)
		return false;
	if (!ipv6_addr_v4mapped(address))
		return ipv6_mod_enabled() && ipv6_chk_addr(net, address, dev, 1);
	in_dev = __in_dev_get_rcu(dev);
	if (!in_dev)
		return false;
	in_dev_for_each_ifa_rcu(own, in_dev)
		if (own->ifa_local == address->s6_addr32[3])
			return true;
	return false;
}

/*
 * Whether the carrier of @dev decides which routes are used (ignore_routes_with_linkdown).
 * rtnetlink sends no message about routes that change in that way.
 */
bool ferry_helper_netdev_steers_routes(struct net_device *dev)
{
	struct in_device *in_dev;

	guard(rcu)();
	in_dev = __in_dev_get_rcu(dev);
	return (in_dev && IN_DEV_IGNORE_ROUTES_WITH_LINKDOWN(in_dev)) ||
	       (__in6_dev_get(dev) && ip6_ignore_linkdown(dev));
}
