// SPDX-License-Identifier: GPL-2.0
/*
 * Offers the service "example", which returns every message to its sender.
 */
#include <linux/module.h>
#include <linux/nsproxy.h>
#include <rdma/ferry.h>

static struct ferry_client *client;

static int echo_recv(struct ferry_channel *channel, void *context,
		     const struct ferry_msg *msg)
{
	/* If this returns -EAGAIN, Ferry offers the message again when there is room to send. */
	return ferry_send(channel, msg->data, msg->len);
}

static void echo_disconnected(struct ferry_channel *channel, void *context,
			      int error)
{
	ferry_close(channel);
}

static const struct ferry_channel_ops echo_ops = {
	.size = sizeof(echo_ops),
	.recv = echo_recv,
	.disconnected = echo_disconnected,
};

static int __init echo_init(void)
{
	struct ferry_client_attr client_attr = {
		.size = sizeof(client_attr),
		.name = KBUILD_MODNAME,
		.net = current->nsproxy->net_ns,
	};
	struct ferry_listen_attr listen_attr = {
		.size = sizeof(listen_attr),
		.service = "example",
		.ops = &echo_ops,
	};
	struct ferry_listener *listener;

	client = ferry_client_register(&client_attr);
	if (IS_ERR(client))
		return PTR_ERR(client);

	listener = ferry_listen(client, &listen_attr);
	if (IS_ERR(listener))
		ferry_client_unregister(client);
	return PTR_ERR_OR_ZERO(listener);
}
module_init(echo_init);

static void __exit echo_exit(void)
{
	ferry_client_unregister(client);
}
module_exit(echo_exit);

MODULE_DESCRIPTION("Ferry example: an echo server");
MODULE_LICENSE("GPL");
