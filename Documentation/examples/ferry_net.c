// SPDX-License-Identifier: GPL-2.0
/*
 * A point-to-point network device that sends each IP packet as one message,
 * from its transmit path. Writing the other end's address to
 * /sys/kernel/ferry_net/add creates a device in the writer's network namespace.
 *
 * Both ends run this module. Each sends on the channel that it opens, and receives
 * on the channels that it accepts.
 */
#include <linux/if_arp.h>
#include <linux/ip.h>
#include <linux/kobject.h>
#include <linux/module.h>
#include <linux/netdevice.h>
#include <linux/nsproxy.h>
#include <linux/workqueue.h>
#include <rdma/ferry.h>

#define NET_SERVICE	"net"
#define NET_WINDOW	SZ_256K
#define REDIAL_DELAY	HZ

struct net_link {
	struct list_head entry;
	struct net_device *dev;
	struct ferry_client *client;
	char peer_text[FERRY_NAME_MAX + 1];
	struct ferry_dest peer;
	struct delayed_work dial;

	/* The device's transmit lock guards @channel and @held. */
	struct ferry_channel *channel;
	/* A packet that did not fit the window. The transmit queue is stopped meanwhile. */
	struct sk_buff *held;
};

static LIST_HEAD(links);
static DEFINE_MUTEX(links_lock);
static struct kobject *directory;

/* Consumes @skb, or keeps it in link->held and returns false if the window is full. */
static bool net_send(struct net_link *link, struct sk_buff *skb)
{
	int error = -ENOTCONN;

	/* The device does not claim NETIF_F_SG, so the packet is linear. */
	if (link->channel)
		error = ferry_send(link->channel, skb->data, skb->len);

	if (error == -EAGAIN) {
		link->held = skb;
		return false;
	}

	if (error) {
		dev_dstats_tx_dropped(link->dev);
		dev_kfree_skb_any(skb);
	} else {
		dev_dstats_tx_add(link->dev, skb->len);
		dev_consume_skb_any(skb);
	}
	return true;
}

static netdev_tx_t net_start_xmit(struct sk_buff *skb, struct net_device *dev)
{
	if (!net_send(netdev_priv(dev), skb))
		netif_stop_queue(dev);
	return NETDEV_TX_OK;
}

/*
 * The transmit lock keeps this callback from running between a failed send and
 * netif_stop_queue(), which would lose the wake-up.
 */
static void net_writable(struct ferry_channel *channel, void *context)
{
	struct net_link *link = context;
	struct sk_buff *skb;

	netif_tx_lock_bh(link->dev);
	skb = link->held;
	link->held = NULL;
	if (skb && net_send(link, skb))
		netif_wake_queue(link->dev);
	netif_tx_unlock_bh(link->dev);
}

static int net_recv(struct ferry_channel *channel, void *context,
		    const struct ferry_msg *msg)
{
	struct net_link *link = context;
	struct sk_buff *skb;

	if (msg->len < sizeof(struct iphdr))
		return -EPROTO;

	skb = __netdev_alloc_skb(link->dev, msg->len, GFP_KERNEL);
	if (!skb) {
		dev_core_stats_rx_dropped_inc(link->dev);
		return 0;
	}

	skb_put_data(skb, msg->data, msg->len);
	skb_reset_mac_header(skb);
	skb_reset_network_header(skb);
	skb->protocol = htons(ip_hdr(skb)->version == 6 ? ETH_P_IPV6 : ETH_P_IP);

	local_bh_disable();
	dev_dstats_rx_add(link->dev, msg->len);
	netif_rx(skb);
	local_bh_enable();
	return 0;
}

static void net_set_channel(struct net_link *link, struct ferry_channel *channel)
{
	netif_tx_lock_bh(link->dev);
	link->channel = channel;
	netif_tx_unlock_bh(link->dev);
}

static void net_connected(struct ferry_channel *channel, void *context)
{
	struct net_link *link = context;

	net_set_channel(link, channel);
	netif_carrier_on(link->dev);
}

static void net_disconnected(struct ferry_channel *channel, void *context,
			     int error)
{
	ferry_close(channel);
}

/* The peer is lost or not up yet. Losing a lane does not close a channel: Ferry fails over. */
static void net_closed(struct ferry_channel *channel, void *context)
{
	struct net_link *link = context;

	netif_carrier_off(link->dev);
	net_set_channel(link, NULL);
	/* With no channel, this drops the held packet. */
	net_writable(channel, link);
	queue_delayed_work(system_dfl_wq, &link->dial, REDIAL_DELAY);
}

static const struct ferry_channel_ops outgoing_ops = {
	.size = sizeof(outgoing_ops),
	.connected = net_connected,
	.writable = net_writable,
	.disconnected = net_disconnected,
	.closed = net_closed,
};

static const struct ferry_channel_ops incoming_ops = {
	.size = sizeof(incoming_ops),
	.recv = net_recv,
	.disconnected = net_disconnected,
};

static void net_dial(struct work_struct *work)
{
	struct net_link *link = container_of(work, struct net_link, dial.work);
	struct ferry_connect_attr attr = {
		.size = sizeof(attr),
		.dest = &link->peer,
		.service = NET_SERVICE,
		.ops = &outgoing_ops,
		.context = link,
		.window = NET_WINDOW,
	};

	if (IS_ERR(ferry_connect(link->client, &attr)))
		queue_delayed_work(system_dfl_wq, &link->dial, REDIAL_DELAY);
}

static const struct net_device_ops net_ops = {
	.ndo_start_xmit = net_start_xmit,
};

static void net_setup(struct net_device *dev)
{
	dev->netdev_ops = &net_ops;
	dev->type = ARPHRD_NONE;
	dev->flags = IFF_POINTOPOINT | IFF_NOARP;
	dev->pcpu_stat_type = NETDEV_PCPU_STAT_DSTATS;
	dev->tx_queue_len = 256;
	dev->mtu = FERRY_INLINE_MAX;
	dev->min_mtu = ETH_MIN_MTU;
	dev->max_mtu = FERRY_INLINE_MAX;
}

/* The callbacks use the net device, so it must be registered for as long as the client is. */
static int link_start(struct net_link *link, struct net *net)
{
	struct ferry_client_attr client_attr = {
		.size = sizeof(client_attr),
		.name = KBUILD_MODNAME,
		.net = net,
	};
	struct ferry_listen_attr listen_attr = {
		.size = sizeof(listen_attr),
		.service = NET_SERVICE,
		.ops = &incoming_ops,
		.context = link,
		.window = NET_WINDOW,
	};
	struct ferry_listener *listener;

	link->client = ferry_client_register(&client_attr);
	if (IS_ERR(link->client))
		return PTR_ERR(link->client);

	listener = ferry_listen(link->client, &listen_attr);
	if (IS_ERR(listener)) {
		ferry_client_unregister(link->client);
		return PTR_ERR(listener);
	}

	INIT_DELAYED_WORK(&link->dial, net_dial);
	queue_delayed_work(system_dfl_wq, &link->dial, 0);
	return 0;
}

static void link_remove(struct net_link *link)
{
	/* Cancelling is not enough, because net_closed() will queue the work again. */
	disable_delayed_work_sync(&link->dial);
	ferry_client_unregister(link->client);
	unregister_netdev(link->dev);
	free_netdev(link->dev);
}

static ssize_t add_store(struct kobject *kobj, struct kobj_attribute *attr,
			 const char *text, size_t len)
{
	struct net *net = current->nsproxy->net_ns;
	struct net_device *dev;
	struct net_link *link;
	int error;

	dev = alloc_netdev(sizeof(*link), "ferry%d", NET_NAME_ENUM, net_setup);
	if (!dev)
		return -ENOMEM;

	link = netdev_priv(dev);
	link->dev = dev;
	error = strscpy(link->peer_text, text);
	if (error >= 0)
		error = ferry_dest_parse(strim(link->peer_text), &link->peer);
	if (error)
		goto free;

	dev_net_set(dev, net);
	netif_carrier_off(dev);
	error = register_netdev(dev);
	if (error)
		goto free;

	error = link_start(link, net);
	if (error)
		goto unregister;

	mutex_lock(&links_lock);
	list_add(&link->entry, &links);
	mutex_unlock(&links_lock);
	return len;

unregister:
	unregister_netdev(dev);
free:
	free_netdev(dev);
	return error;
}

static struct kobj_attribute add_attribute = __ATTR_WO(add);

static int __init net_init(void)
{
	int error;

	directory = kobject_create_and_add(KBUILD_MODNAME, kernel_kobj);
	if (!directory)
		return -ENOMEM;

	error = sysfs_create_file(directory, &add_attribute.attr);
	if (error)
		kobject_put(directory);
	return error;
}
module_init(net_init);

static void __exit net_exit(void)
{
	struct net_link *link, *next;

	/* This waits for add_store() to return, so the list needs no lock afterwards. */
	sysfs_remove_file(directory, &add_attribute.attr);
	kobject_put(directory);
	list_for_each_entry_safe(link, next, &links, entry)
		link_remove(link);
}
module_exit(net_exit);

MODULE_DESCRIPTION("Ferry example: a network device");
MODULE_LICENSE("GPL");
