/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What the files of the glue share.
 */
#ifndef FERRY_SOCK_PRIVATE_H
#define FERRY_SOCK_PRIVATE_H

#include <net/inet_common.h>
#include <net/ipv6.h>
#include <net/tcp.h>

#include "glue.h"

/*
 * A SOCK_SEQPACKET listener is bound to this interface, which cannot exist. TCP then refuses
 * connections to the port, yet keeps other sockets from the port as it does for any listener.
 */
#define FERRY_PACKET_IFINDEX (-1)

/* TCP's own operations for the family of @sock. */
static inline const struct proto_ops *ferry_tcp_ops(const struct socket *sock)
{
	if (IS_ENABLED(CONFIG_IPV6) && sock->ops->family == AF_INET6)
		return &inet6_stream_ops;
	return &inet_stream_ops;
}

/* The Rust state of an open socket. */
static inline void *ferry_state(const struct socket *sock)
{
	return (__force void *)inet_csk(sock->sk)->icsk_ulp_data;
}

static inline struct in6_addr ferry_ipv6_of(const struct ferry_sock_endpoint *endpoint)
{
	struct in6_addr address;

	memcpy(&address, endpoint->address, sizeof(address));
	return address;
}

/* ops.c */
void ferry_override_ops(struct proto_ops *ops);

/* netns.c */
void *ferry_netns_state(struct net *net);
int ferry_netns_start(void *users);
void ferry_netns_stop(void);

/* tcp.c */
int ferry_to_sockaddr(const struct sock *sk, const struct ferry_sock_endpoint *endpoint,
		      void *address);
void ferry_inherit_options(struct sock *child, struct sock *listener);

#endif /* FERRY_SOCK_PRIVATE_H */
