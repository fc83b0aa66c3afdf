// SPDX-License-Identifier: GPL-2.0
/*
 * A hub node with many idle peers, which load_peers and set_peers in lib/bench.sh drive. All nodes
 * and services are created on loading, so that a benchmark measures only their connections. Writes
 * must not overlap. Writing N to one of these debugfs files returns once the first N peers have:
 *
 *   watches	a watch by the hub
 *   channels	a channel of the default size from the hub
 *   elastic	an elastic channel from the hub
 *   callers	an elastic channel to the hub
 */
#include <linux/debugfs.h>
#include <linux/module.h>
#include <linux/workqueue.h>
#include <rdma/ferry.h>

/* The peers' port numbers end below the ephemeral ones. */
#define FIRST_PORT	18000
#define PEERS_MAX	14000
#define HUB_PORT	(FIRST_PORT - 1)
/* The most peers that connect to the hub at once. */
#define CALLS_AT_ONCE	64

static char *from = "", *to = "";
module_param(from, charp, 0);
MODULE_PARM_DESC(from, "The hub's address");
module_param(to, charp, 0);
MODULE_PARM_DESC(to, "The address of its peers, each of which has its own port number");
static uint peer_count = 100;
module_param_named(peers, peer_count, uint, 0);
MODULE_PARM_DESC(peers, "The number of peers (100)");

struct member {
	struct ferry_node *node;
	struct ferry_client *client;
	struct work_struct stop;
};

/* One of the debugfs files. @make creates a peer's watch or channel; @count peers have one. */
struct control {
	const char *name;
	int (*make)(u32 peer);
	/* The callbacks that report success: one for a watch, and one at each end of a channel. */
	int callbacks;
	int at_once;
	u32 count;
};

static struct member hub, *peers;
static struct ferry_dest hub_addr, peer_addr;
static atomic_t callbacks_due;
static DECLARE_WAIT_QUEUE_HEAD(callback_wait);
static int failure;
static struct workqueue_struct *stop_wq;
static struct dentry *directory;

static void on_connected(struct ferry_channel *channel, void *context)
{
	atomic_dec(&callbacks_due);
	wake_up(&callback_wait);
}

static int on_recv(struct ferry_channel *channel, void *context, const struct ferry_msg *msg)
{
	return -EPROTO;
}

static void on_disconnected(struct ferry_channel *channel, void *context, int error)
{
	cmpxchg(&failure, 0, error);
	wake_up(&callback_wait);
}

static const struct ferry_channel_ops ops = {
	.size = sizeof(ops),
	.connected = on_connected,
	.recv = on_recv,
	.disconnected = on_disconnected,
};

static const char *service_for(u64 flags)
{
	return flags ? "elastic" : "idle";
}

static int open_channel(struct member *member, const struct ferry_dest *dest, u32 port, u64 flags)
{
	struct ferry_connect_attr attr = {
		.size = sizeof(attr),
		.dest = dest,
		.port = port,
		.service = service_for(flags),
		.ops = &ops,
		.flags = flags,
	};

	return PTR_ERR_OR_ZERO(ferry_connect(member->client, &attr));
}

static int make_channel(u32 peer)
{
	return open_channel(&hub, &peer_addr, FIRST_PORT + peer, 0);
}

static int make_elastic(u32 peer)
{
	return open_channel(&hub, &peer_addr, FIRST_PORT + peer, FERRY_CHANNEL_ELASTIC);
}

static int make_caller(u32 peer)
{
	return open_channel(&peers[peer], &hub_addr, HUB_PORT, FERRY_CHANNEL_ELASTIC);
}

static void on_peer_event(void *context, enum ferry_peer_event event,
			  const struct ferry_peer_info *peer)
{
	if (event == FERRY_PEER_JOINED)
		on_connected(NULL, NULL);
	else
		on_disconnected(NULL, NULL, -EHOSTDOWN);
}

static int make_watch(u32 peer)
{
	struct ferry_peer_watch_attr attr = {
		.size = sizeof(attr),
		.dest = &peer_addr,
		.port = FIRST_PORT + peer,
		.event = on_peer_event,
	};

	return PTR_ERR_OR_ZERO(ferry_peer_watch(hub.client, &attr));
}

static struct control controls[] = {
	{ "watches", make_watch, .callbacks = 1, .at_once = 1 },
	{ "channels", make_channel, .callbacks = 2, .at_once = 1 },
	{ "elastic", make_elastic, .callbacks = 2, .at_once = 1 },
	{ "callers", make_caller, .callbacks = 2, .at_once = CALLS_AT_ONCE },
};

/* Waits until at most @due callbacks are outstanding. */
static int await_callbacks(int due)
{
	return wait_event_killable(callback_wait, atomic_read(&callbacks_due) <= due || READ_ONCE(failure)) ?:
	       READ_ONCE(failure);
}

static int set_count(void *data, u64 count)
{
	struct control *control = data;
	int err = count > peer_count ? -ERANGE : READ_ONCE(failure);

	for (; control->count < count && !err; control->count++) {
		atomic_add(control->callbacks, &callbacks_due);
		err = control->make(control->count) ?: await_callbacks((control->at_once - 1) * control->callbacks);
	}
	return err ?: await_callbacks(0);
}
DEFINE_DEBUGFS_ATTRIBUTE(count_fops, NULL, set_count, "%llu\n");

static int member_listen(struct member *member, u64 flags)
{
	struct ferry_listen_attr attr = {
		.size = sizeof(attr),
		.service = service_for(flags),
		.ops = &ops,
		.flags = flags,
	};

	return PTR_ERR_OR_ZERO(ferry_listen(member->client, &attr));
}

static int member_start(struct member *member, const struct ferry_dest *addr, u32 port)
{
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
	return PTR_ERR_OR_ZERO(member->client) ?: member_listen(member, 0) ?:
	       member_listen(member, FERRY_CHANNEL_ELASTIC);
}

static void member_stop(struct work_struct *work)
{
	struct member *member = container_of(work, struct member, stop);

	if (!IS_ERR_OR_NULL(member->client))
		ferry_client_unregister(member->client);
	if (!IS_ERR_OR_NULL(member->node))
		ferry_node_destroy(member->node);
}

static void peers_exit(void)
{
	u32 i;

	debugfs_remove(directory);
	member_stop(&hub.stop);
	/* Stopping a node is mostly waiting, so many stop at once. */
	for (i = 0; i < peer_count; i++) {
		INIT_WORK(&peers[i].stop, member_stop);
		queue_work(stop_wq, &peers[i].stop);
	}
	for (i = 0; i < peer_count; i++)
		flush_work(&peers[i].stop);
	destroy_workqueue(stop_wq);
	kvfree(peers);
}
module_exit(peers_exit);

static int __init peers_init(void)
{
	int err = ferry_dest_parse(from, &hub_addr) ?: ferry_dest_parse(to, &peer_addr);
	u32 i;

	if (err || peer_count > PEERS_MAX)
		return err ?: -ERANGE;
	peers = kvzalloc_objs(*peers, peer_count);
	stop_wq = peers ? alloc_workqueue(KBUILD_MODNAME, WQ_UNBOUND, CALLS_AT_ONCE) : NULL;
	if (!stop_wq) {
		kvfree(peers);
		return -ENOMEM;
	}

	err = member_start(&hub, &hub_addr, HUB_PORT);
	for (i = 0; i < peer_count && !err; i++)
		err = member_start(&peers[i], &peer_addr, FIRST_PORT + i);
	if (err) {
		peers_exit();
		return err;
	}
	directory = debugfs_create_dir(KBUILD_MODNAME, NULL);
	for (i = 0; i < ARRAY_SIZE(controls); i++)
		debugfs_create_file_unsafe(controls[i].name, 0200, directory, &controls[i], &count_fops);
	return 0;
}
module_init(peers_init);

MODULE_DESCRIPTION("A Ferry node with many idle peers");
MODULE_LICENSE("GPL");
