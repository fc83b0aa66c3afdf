// SPDX-License-Identifier: GPL-2.0
/*
 * A node with many idle peers, for weighing. All the nodes and their services are
 * made at the start, so that only what connects them is weighed. Writing N to the
 * debugfs file "channels" gives each of the first N peers a channel of the
 * default size, and writing it to "watches" a watch.
 */
#include <linux/debugfs.h>
#include <linux/module.h>
#include <rdma/ferry.h>

#define PEERS		100
#define FIRST_PORT	18000

static char *from = "", *to = "";
module_param(from, charp, 0);
MODULE_PARM_DESC(from, "The node's address");
module_param(to, charp, 0);
MODULE_PARM_DESC(to, "The address of its peers, each of which has its own port number");

struct member {
	struct ferry_node *node;
	struct ferry_client *client;
};

static struct member hub, peers[PEERS];
static struct ferry_dest hub_addr, peer_addr;
static u32 channels, watches;
static DECLARE_COMPLETION(settled);
static int failure;
static struct dentry *directory;

static void on_connected(struct ferry_channel *channel, void *context)
{
	complete(&settled);
}

static int on_recv(struct ferry_channel *channel, void *context, const struct ferry_msg *msg)
{
	return -EPROTO;
}

static void on_disconnected(struct ferry_channel *channel, void *context, int error)
{
	WRITE_ONCE(failure, error);
	complete_all(&settled);
}

static const struct ferry_channel_ops ops = {
	.size = sizeof(ops),
	.connected = on_connected,
	.recv = on_recv,
	.disconnected = on_disconnected,
};

static int settle(void)
{
	return wait_for_completion_killable(&settled) ?: READ_ONCE(failure);
}

static int set_channels(void *unused, u64 count)
{
	struct ferry_connect_attr attr = {
		.size = sizeof(attr),
		.dest = &peer_addr,
		.service = "idle",
		.ops = &ops,
	};
	int err = count > PEERS ? -ERANGE : READ_ONCE(failure);

	for (; channels < count && !err; channels++) {
		attr.port = FIRST_PORT + channels;
		/* Both ends tell. */
		err = PTR_ERR_OR_ZERO(ferry_connect(hub.client, &attr)) ?: settle() ?: settle();
	}
	return err;
}
DEFINE_DEBUGFS_ATTRIBUTE(channels_fops, NULL, set_channels, "%llu\n");

static void on_peer_event(void *context, enum ferry_peer_event event,
			  const struct ferry_peer_info *peer)
{
	if (event == FERRY_PEER_JOINED)
		complete(&settled);
	else
		on_disconnected(NULL, NULL, -EHOSTDOWN);
}

static int set_watches(void *unused, u64 count)
{
	struct ferry_peer_watch_attr attr = {
		.size = sizeof(attr),
		.dest = &peer_addr,
		.event = on_peer_event,
	};
	int err = count > PEERS ? -ERANGE : READ_ONCE(failure);

	for (; watches < count && !err; watches++) {
		attr.port = FIRST_PORT + watches;
		err = PTR_ERR_OR_ZERO(ferry_peer_watch(hub.client, &attr)) ?: settle();
	}
	return err;
}
DEFINE_DEBUGFS_ATTRIBUTE(watches_fops, NULL, set_watches, "%llu\n");

static int member_start(struct member *member, const struct ferry_dest *addr, u32 port)
{
	struct ferry_listen_attr service = { .size = sizeof(service), .service = "idle", .ops = &ops };
	char name[FERRY_SERVICE_MAX];
	struct ferry_client_attr client = { .size = sizeof(client), .name = name };
	struct ferry_node_attr node = {
		.size = sizeof(node),
		.name = name,
		.addrs = addr,
		.num_addrs = 1,
		.port = port,
	};

	snprintf(name, sizeof(name), "idle%u", port);
	member->node = ferry_node_create(&node);
	if (IS_ERR(member->node))
		return PTR_ERR(member->node);
	client.node = member->node;
	member->client = ferry_client_register(&client);
	return PTR_ERR_OR_ZERO(member->client) ?:
	       PTR_ERR_OR_ZERO(ferry_listen(member->client, &service));
}

static void member_stop(struct member *member)
{
	if (!IS_ERR_OR_NULL(member->client))
		ferry_client_unregister(member->client);
	if (!IS_ERR_OR_NULL(member->node))
		ferry_node_destroy(member->node);
}

static void peers_exit(void)
{
	u32 i;

	debugfs_remove(directory);
	member_stop(&hub);
	for (i = 0; i < PEERS; i++)
		member_stop(&peers[i]);
}
module_exit(peers_exit);

static int __init peers_init(void)
{
	int err = ferry_dest_parse(from, &hub_addr) ?: ferry_dest_parse(to, &peer_addr) ?:
		  member_start(&hub, &hub_addr, FIRST_PORT - 1);
	u32 i;

	for (i = 0; i < PEERS && !err; i++)
		err = member_start(&peers[i], &peer_addr, FIRST_PORT + i);
	if (err) {
		peers_exit();
		return err;
	}
	directory = debugfs_create_dir(KBUILD_MODNAME, NULL);
	debugfs_create_file_unsafe("channels", 0200, directory, NULL, &channels_fops);
	debugfs_create_file_unsafe("watches", 0200, directory, NULL, &watches_fops);
	return 0;
}
module_init(peers_init);

MODULE_DESCRIPTION("A Ferry node with many idle peers");
MODULE_LICENSE("GPL");
