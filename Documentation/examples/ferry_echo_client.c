// SPDX-License-Identifier: GPL-2.0
/*
 * Sends a text to the echo server several times. Loading the module fails unless
 * the server returns the text each time.
 */
#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/completion.h>
#include <linux/module.h>
#include <linux/nsproxy.h>
#include <rdma/ferry.h>

static char *dest = "";
module_param(dest, charp, 0);
MODULE_PARM_DESC(dest, "The server's IP address, GID or name");

static char *text = "hello";
module_param(text, charp, 0);
MODULE_PARM_DESC(text, "What to send");

static unsigned int count = 3;
module_param(count, uint, 0);
MODULE_PARM_DESC(count, "How many times to send it");

struct echo {
	struct completion done;
	unsigned int replies;
	int error;
};

static void echo_finish(struct ferry_channel *channel, void *context, int error)
{
	struct echo *echo = context;

	echo->error = error;
	ferry_close(channel);
	complete(&echo->done);
}

static void echo_next(struct ferry_channel *channel, void *context)
{
	struct echo *echo = context;
	int error = 0;

	if (echo->replies < count)
		error = ferry_send(channel, text, strlen(text));
	if (error || echo->replies == count)
		echo_finish(channel, echo, error);
}

static int echo_recv(struct ferry_channel *channel, void *context,
		     const struct ferry_msg *msg)
{
	struct echo *echo = context;

	if (msg->len != strlen(text) || memcmp(msg->data, text, msg->len))
		return -EBADMSG;

	pr_info("reply %u: %s\n", ++echo->replies, text);
	echo_next(channel, echo);
	return 0;
}

static const struct ferry_channel_ops echo_ops = {
	.size = sizeof(echo_ops),
	.connected = echo_next,
	.recv = echo_recv,
	.disconnected = echo_finish,
};

static int __init echo_init(void)
{
	struct echo echo = { .error = -EINTR };
	struct ferry_dest server;
	struct ferry_client_attr client_attr = {
		.size = sizeof(client_attr),
		.name = KBUILD_MODNAME,
		.net = current->nsproxy->net_ns,
	};
	struct ferry_connect_attr connect_attr = {
		.size = sizeof(connect_attr),
		.dest = &server,
		.service = "example",
		.ops = &echo_ops,
		.context = &echo,
	};
	struct ferry_channel *channel;
	struct ferry_client *client;

	if (ferry_dest_parse(dest, &server))
		return -EINVAL;

	client = ferry_client_register(&client_attr);
	if (IS_ERR(client))
		return PTR_ERR(client);

	init_completion(&echo.done);
	channel = ferry_connect(client, &connect_attr);
	if (IS_ERR(channel))
		echo.error = PTR_ERR(channel);
	else
		wait_for_completion_killable(&echo.done);

	/* No callback runs after this call, so the callbacks' context can be on the stack. */
	ferry_client_unregister(client);
	return echo.error;
}
module_init(echo_init);

static void __exit echo_exit(void)
{
}
module_exit(echo_exit);

MODULE_DESCRIPTION("Ferry example: an echo client");
MODULE_LICENSE("GPL");
