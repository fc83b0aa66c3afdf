// SPDX-License-Identifier: GPL-2.0

struct net *ferry_helper_genl_info_net(const struct genl_info *info)
{
	return genl_info_net(info);
}

const struct genl_info *ferry_helper_genl_info_dump(struct netlink_callback *cb)
{
	return genl_info_dump(cb);
}

void ferry_helper_genl_set_reason(const struct genl_info *info, const char *reason)
{
	info->extack->_msg = reason;
}

/* Takes references to a request's buffer and to its sender's socket. */
void ferry_helper_netlink_request_get(struct sk_buff *skb)
{
	sock_hold(NETLINK_CB(skb).sk);
	skb_get(skb);
}

void ferry_helper_netlink_request_put(struct sk_buff *skb)
{
	sock_put(NETLINK_CB(skb).sk);
	consume_skb(skb);
}

bool ferry_helper_netlink_sender_is_gone(const struct sk_buff *skb)
{
	return sock_flag(NETLINK_CB(skb).sk, SOCK_DEAD);
}

struct sk_buff *ferry_helper_genl_message_new(size_t payload)
{
	return genlmsg_new(payload, GFP_KERNEL);
}

void ferry_helper_genl_message_free(struct sk_buff *skb)
{
	nlmsg_free(skb);
}

void ferry_helper_genl_message_end(struct sk_buff *skb, void *header)
{
	genlmsg_end(skb, header);
}

void ferry_helper_genl_message_cancel(struct sk_buff *skb, void *header)
{
	genlmsg_cancel(skb, header);
}

int ferry_helper_genl_unicast(struct net *net, struct sk_buff *skb, u32 portid)
{
	return genlmsg_unicast(net, skb, portid);
}

/* A NULL @net sends to every namespace. */
int ferry_helper_genl_multicast(const struct genl_family *family, struct net *net,
				struct sk_buff *skb, unsigned int group)
{
	if (net)
		return genlmsg_multicast_netns(family, net, skb, 0, group, GFP_KERNEL);
	guard(rcu)();
	return genlmsg_multicast_allns(family, skb, 0, group);
}

/*
 * Binds a new netlink socket, has @ready called for each message, and connects the socket to the
 * kernel. Netlink lets no other sender reach a connected socket.
 */
int ferry_helper_netlink_prepare(struct socket *socket, void (*ready)(struct sock *),
				 void *context, int queue_bytes)
{
	struct sockaddr_nl own = { .nl_family = AF_NETLINK }, kernel = own;
	int err;

	/*
	 * Autobind would take the caller's PID as the port ID, which a process in a container may
	 * also have and expect to bind. No PID has bit 31 set.
	 */
	do {
		own.nl_pid = get_random_u32() | BIT(31);
		err = kernel_bind(socket, (struct sockaddr_unsized *)&own, sizeof(own));
	} while (err == -EADDRINUSE);
	if (err)
		return err;
	socket->sk->sk_user_data = context;
	socket->sk->sk_data_ready = ready;
	socket->sk->sk_rcvbuf = queue_bytes;
	return kernel_connect(socket, (struct sockaddr_unsized *)&kernel, sizeof(kernel), 0);
}

void ferry_helper_netlink_on_loss(struct socket *socket, void (*lost)(struct sock *))
{
	socket->sk->sk_error_report = lost;
}

/* Passes each queued message to @handle. Unlike kernel_recvmsg(), this works in any context. */
void ferry_helper_netlink_drain(struct sock *sk,
				void (*handle)(struct sock *, const u8 *data, size_t len))
{
	struct sk_buff *skb;

	while ((skb = skb_dequeue(&sk->sk_receive_queue))) {
		handle(sk, skb->data, skb_headlen(skb));
		consume_skb(skb);
	}
}

void *ferry_helper_sock_user_data(const struct sock *sk)
{
	return sk->sk_user_data;
}

int ferry_helper_netlink_set_groups(struct socket *socket, u32 groups)
{
	struct sockaddr_nl address;
	int err = kernel_getsockname(socket, (struct sockaddr *)&address);

	address.nl_groups = groups;
	return err < 0 ? err : kernel_bind(socket, (struct sockaddr_unsized *)&address,
					   sizeof(address));
}

/*
 * The explicit address sets NETLINK_SKB_DST. Without that flag the receiver's capability check
 * would look at the socket's file, and a kernel socket has no file.
 */
int ferry_helper_netlink_send_to_kernel(struct socket *socket, const void *data,
					size_t len)
{
	struct sockaddr_nl to = { .nl_family = AF_NETLINK };
	struct msghdr msg = { .msg_name = &to, .msg_namelen = sizeof(to) };
	struct kvec vec = { (void *)data, len };

	return kernel_sendmsg(socket, &msg, &vec, 1, len);
}

int ferry_helper_netlink_receive(struct socket *socket, void *data, size_t len,
				 u32 *sender)
{
	struct sockaddr_nl from = {};
	struct msghdr msg = { .msg_name = &from };
	struct kvec vec = { data, len };
	int received = kernel_recvmsg(socket, &msg, &vec, 1, len, MSG_DONTWAIT);

	*sender = from.nl_pid;
	return received;
}
