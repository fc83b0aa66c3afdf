// SPDX-License-Identifier: GPL-2.0
/* The commands that create and remove nodes, clients and services, and that open channels. */

#include <linux/err.h>
#include <linux/hex.h>
#include <net/net_namespace.h>

#include "check.h"

/* Commands run one at a time, so these lists need no lock. */
static LIST_HEAD(nodes);
static LIST_HEAD(clients);
static LIST_HEAD(services);

/* A node, a client or a service. */
struct object {
	struct list_head link;
	char name[CHECK_NAME_MAX];
	/* A client's node, or a service's client. */
	struct object *parent;
	union {
		struct ferry_node *node;
		struct ferry_client *client;
		struct ferry_listener *listener;
	};

	/* For a service. */
	char service[CHECK_NAME_MAX];
	struct check_policy policy;
	atomic_t accepted;
	bool refuse;
	u32 reason;
};

static struct object *object_find(struct list_head *list, const char *name)
{
	struct object *object;

	list_for_each_entry(object, list, link) {
		if (name && !strcmp(object->name, name))
			return object;
	}
	return NULL;
}

static struct object *object_alloc(const char *name, struct object *parent)
{
	struct object *object = kzalloc_obj(*object, CHECK_GFP);

	strscpy(object->name, name);
	object->parent = parent;
	return object;
}

/* @handle is what Ferry returned for the object. */
static int object_add(struct list_head *list, struct object *object, void *handle)
{
	if (IS_ERR(handle)) {
		kfree(object);
		return PTR_ERR(handle);
	}
	list_add(&object->link, list);
	return 0;
}

static void object_free(struct object *object)
{
	list_del(&object->link);
	kfree(object);
}

/* The namespace whose file descriptor is the argument "netns", or NULL. */
static struct net *arg_net(struct check_args *args)
{
	int fd = arg_number(args, "netns", -1);
	struct net *net = fd < 0 ? NULL : get_net_ns_by_fd(fd);

	if (!IS_ERR(net))
		return net;
	args->bad = true;
	return NULL;
}

static void put_net_unless_null(struct net *net)
{
	if (net)
		put_net(net);
}

DEFINE_FREE(put_net, struct net *, put_net_unless_null(_T))

static u32 arg_poll_mode(struct check_args *args)
{
	static const char *const names[] = { "default", "interrupt", "busy", "adaptive", NULL };

	return arg_choice(args, "poll", names, FERRY_POLL_DEFAULT);
}

int command_node(struct check_args *args)
{
	struct net *net __free(put_net) = arg_net(args);
	struct ferry_dest addrs[FERRY_NODE_ADDRS_MAX + 1];
	char *list = arg_text(args, "addrs");
	struct ferry_node_attr attr = {
		.size = sizeof(attr),
		.name = args->name,
		.net = net,
		.addrs = addrs,
		.port = arg_number(args, "port", 0),
		.poll_mode = arg_poll_mode(args),
	};
	struct object *node;

	while (list && attr.num_addrs < ARRAY_SIZE(addrs)) {
		if (ferry_dest_parse(strsep(&list, ","), &addrs[attr.num_addrs++]))
			return CHECK_BAD_COMMAND;
	}
	if (args_bad(args))
		return CHECK_BAD_COMMAND;
	node = object_alloc(args->name, NULL);
	node->node = ferry_node_create(&attr);
	return object_add(&nodes, node, node->node);
}

int command_client(struct check_args *args)
{
	struct net *net __free(put_net) = arg_net(args);
	const char *node_name = arg_text(args, "node");
	struct object *client, *node = object_find(&nodes, node_name);
	struct ferry_client_attr attr = {
		.size = sizeof(attr),
		.name = args->name,
		.node = node ? node->node : NULL,
		.net = net,
		.poll_hint = arg_poll_mode(args),
	};

	if (args_bad(args) || (node_name && !node))
		return CHECK_BAD_COMMAND;
	client = object_alloc(args->name, node);
	client->client = ferry_client_register(&attr);
	return object_add(&clients, client, client->client);
}

static void client_remove(struct object *client)
{
	struct object *service, *next;

	ends_prepare_close(client->client);
	ferry_client_unregister(client->client);
	ends_expect_closed(client->client);
	list_for_each_entry_safe(service, next, &services, link) {
		if (service->parent == client)
			object_free(service);
	}
	object_free(client);
}

static void node_remove(struct object *node)
{
	struct object *client, *next;

	list_for_each_entry_safe(client, next, &clients, link) {
		if (client->parent == node)
			client_remove(client);
	}
	ferry_node_destroy(node->node);
	object_free(node);
}

static void service_remove(struct object *service)
{
	ferry_unlisten(service->listener);
	object_free(service);
}

static int remove_named(struct list_head *list, struct check_args *args,
			void (*remove)(struct object *object))
{
	struct object *object = object_find(list, args->name);

	if (!object || args_bad(args))
		return CHECK_BAD_COMMAND;
	remove(object);
	return 0;
}

int command_destroy(struct check_args *args)
{
	return remove_named(&nodes, args, node_remove);
}

int command_unregister(struct check_args *args)
{
	return remove_named(&clients, args, client_remove);
}

int command_unlisten(struct check_args *args)
{
	return remove_named(&services, args, service_remove);
}

void clients_remove_all(void)
{
	while (!list_empty(&clients))
		client_remove(list_first_entry(&clients, struct object, link));
	while (!list_empty(&nodes))
		node_remove(list_first_entry(&nodes, struct object, link));
}

static struct ferry_channel_ops arg_ops(struct check_args *args)
{
	struct ferry_channel_ops ops = check_channel_ops;

	if (!arg_number(args, "takes_bulk", 1)) {
		ops.get_buffer = NULL;
		ops.put_buffer = NULL;
	}
	return ops;
}

static u64 arg_flags(struct check_args *args)
{
	return (arg_number(args, "reserve", 0) ? FERRY_CHANNEL_RESERVE : 0) |
	       (arg_number(args, "atomic", 0) ? FERRY_CHANNEL_ATOMIC : 0) |
	       (arg_number(args, "elastic", 0) ? FERRY_CHANNEL_ELASTIC : 0) |
	       (arg_number(args, "pipeline", 0) ? FERRY_CHANNEL_PIPELINE : 0);
}

static struct check_policy arg_policy(struct check_args *args, u64 flags, u32 depth)
{
	struct check_policy policy = check_default_policy;

	policy.atomic = flags & FERRY_CHANNEL_ATOMIC;
	if (flags & FERRY_CHANNEL_PIPELINE)
		policy.buffers_max = depth ?: FERRY_DEPTH_DEFAULT;
	policy_parse(args, &policy);
	return policy;
}

static u64 connect_key(size_t len)
{
	return pattern_key(len, PART_CONNECT);
}

static int service_accept(struct ferry_channel *channel, void **context,
			  const struct ferry_peer_info *peer)
{
	struct object *service = *context;
	char name[CHECK_NAME_MAX + 16];
	struct check_end *end;
	const void *data;
	size_t len;

	if (service->refuse)
		return service->reason ? ferry_refuse(channel, service->reason) : -EPERM;
	snprintf(name, sizeof(name), "%s.%d", service->name, atomic_fetch_inc(&service->accepted));
	end = end_create(name, service->parent->client, service->service, false, &service->policy);
	if (!end)
		return -EEXIST;
	end->channel = channel;
	/* The connected callback compares these with what it is told. */
	counter_set(end, C_PEER_ID, peer->node_id);
	counter_set(end, C_PEER_FLAGS, peer->flags);
	counter_set(end, C_PEER_INCARNATION, peer->incarnation);
	data = ferry_connect_data(channel, &len);
	counter_set(end, C_DATA_LEN, len);
	if (!IS_ALIGNED((unsigned long)data, 8) || !pattern_holds(data, len, connect_key(len), 0))
		violation(end, "the %zu bytes of a connect are corrupt", len);
	if (!ferry_channel_peer_has(channel, &peer->addr))
		violation(end, "the peer does not have its own address");
	if (end->policy.event == ON_ACCEPT)
		ending_act_elsewhere(end, end->policy.action);
	*context = end;
	return 0;
}

int command_listen(struct check_args *args)
{
	struct object *service, *client = object_find(&clients, arg_text(args, "client"));
	const struct ferry_channel_ops ops = arg_ops(args);
	const bool refuse = arg_number(args, "refuse", 0);
	const u32 reason = arg_number(args, "reason", 0);
	struct ferry_listen_attr attr = {
		.size = sizeof(attr),
		.service = arg_text(args, "service") ?: args->name,
		.ops = &ops,
		.accept = service_accept,
		.window = arg_number(args, "window", 0),
		.depth = arg_number(args, "depth", 0),
		.flags = arg_flags(args),
	};
	const struct check_policy policy = arg_policy(args, attr.flags, attr.depth);

	if (!client || args_bad(args))
		return CHECK_BAD_COMMAND;
	service = object_alloc(args->name, client);
	strscpy(service->service, attr.service);
	service->policy = policy;
	service->refuse = refuse;
	service->reason = reason;
	attr.context = service;
	service->listener = ferry_listen(client->client, &attr);
	return object_add(&services, service, service->listener);
}

int command_connect(struct check_args *args)
{
	struct object *client = object_find(&clients, arg_text(args, "client"));
	const struct ferry_channel_ops ops = arg_ops(args);
	const char *to = arg_text(args, "to"), *from = arg_text(args, "source");
	const char *hex = arg_text(args, "hex");
	u8 data[FERRY_CONNECT_DATA_MAX];
	struct ferry_channel *channel;
	struct ferry_dest dest, source;
	struct ferry_connect_attr attr = {
		.size = sizeof(attr),
		.dest = &dest,
		.service = arg_text(args, "service") ?: args->name,
		.ops = &ops,
		.window = arg_number(args, "window", 0),
		.depth = arg_number(args, "depth", 0),
		.flags = arg_flags(args),
		.timeout_ms = arg_number(args, "timeout_ms", 0),
		.port = arg_number(args, "port", 0),
		.pkey = arg_number(args, "pkey", 0),
		.traffic_class = arg_number(args, "traffic_class", 0),
		.cpu = arg_number(args, "cpu", 0),
		.source = from ? &source : NULL,
		.data = data,
		.data_len = min(arg_number(args, "data", 0), sizeof(data)),
	};
	struct check_policy policy = arg_policy(args, attr.flags, attr.depth);
	struct check_end *end;

	if (arg_text(args, "cpu")) {
		attr.flags |= FERRY_CHANNEL_CPU;
		policy.cpu = attr.cpu;
	}
	pattern_fill(data, attr.data_len, connect_key(attr.data_len), 0);
	if (hex) {
		attr.data_len = strlen(hex) / 2;
		if (attr.data_len > sizeof(data) || hex2bin(data, hex, attr.data_len))
			return CHECK_BAD_COMMAND;
	}
	if (!client || !to || args_bad(args) || ferry_dest_parse(to, &dest) ||
	    (from && ferry_dest_parse(from, &source)))
		return CHECK_BAD_COMMAND;
	end = end_create(args->name, client->client, attr.service, true, &policy);
	if (!end)
		return CHECK_BAD_COMMAND;
	attr.context = end;
	channel = ferry_connect(client->client, &attr);
	if (IS_ERR(channel)) {
		/* There is no channel, so any callback is a violation. */
		atomic_set(&end->closing, 1);
		counter_set(end, C_CLOSED, 1);
		return PTR_ERR(channel);
	}
	WRITE_ONCE(end->channel, channel);
	return 0;
}

int command_watch(struct check_args *args)
{
	struct object *client = object_find(&clients, arg_text(args, "client"));

	return client ? watch_start(client->client, args) : CHECK_BAD_COMMAND;
}
