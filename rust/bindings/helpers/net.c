// SPDX-License-Identifier: GPL-2.0

struct net *ferry_helper_get_net(struct net *net)
{
	return get_net(net);
}

struct net *ferry_helper_maybe_get_net(struct net *net)
{
	return maybe_get_net(net);
}

void ferry_helper_put_net(struct net *net)
{
	put_net(net);
}
