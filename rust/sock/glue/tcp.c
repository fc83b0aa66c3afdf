// SPDX-License-Identifier: GPL-2.0
/*
 * Gives Rust the options, the wait queue and the operations of the TCP socket underneath.
 */
#include <linux/bpf-cgroup.h>

#include "private.h"

void ferry_glue_sock_hold(struct sock *sk)
{
	sock_hold(sk);
}

void ferry_glue_sock_put(struct sock *sk)
{
	sock_put(sk);
}

struct net *ferry_glue_sock_net(struct sock *sk)
{
	return sock_net(sk);
}

static void set_endpoint(struct ferry_sock_endpoint *endpoint, const struct in6_addr *ipv6,
			 __be32 ipv4, __be16 port)
{
	struct in6_addr mapped;

	ipv6_addr_set_v4mapped(ipv4, &mapped);
	memcpy(endpoint->address, ipv6 ?: &mapped, sizeof(endpoint->address));
	endpoint->port = ntohs(port);
}

/* As /proc/net/tcp does, this reads without the socket's lock. */
void ferry_glue_summarize(struct sock *sk, struct ferry_sock_summary *summary)
{
	const struct in6_addr *local = NULL, *peer = NULL;
	const struct inet_sock *inet = inet_sk(sk);
	const struct tcp_sock *tp = tcp_sk(sk);

#if IS_ENABLED(CONFIG_IPV6)
	if (sk->sk_family == AF_INET6) {
		local = &sk->sk_v6_rcv_saddr;
		peer = &sk->sk_v6_daddr;
	}
#endif
	set_endpoint(&summary->local, local, inet->inet_rcv_saddr, inet->inet_sport);
	set_endpoint(&summary->peer, peer, inet->inet_daddr, inet->inet_dport);
	summary->is_ipv6 = sk->sk_family == AF_INET6;
	summary->state = inet_sk_state_load(sk);
	summary->uid = from_kuid_munged(current_user_ns(), sk_uid(sk));
	summary->inode = sock_i_ino(sk);
	if (summary->state == TCP_LISTEN) {
		summary->recv_queue = READ_ONCE(sk->sk_ack_backlog);
		summary->send_queue = READ_ONCE(sk->sk_max_ack_backlog);
	} else {
		summary->recv_queue = max_t(int, READ_ONCE(tp->rcv_nxt) - READ_ONCE(tp->copied_seq), 0);
		summary->send_queue = READ_ONCE(tp->write_seq) - READ_ONCE(tp->snd_una);
	}
}

void ferry_glue_options(struct sock *sk, struct ferry_sock_options *options)
{
	/* A setsockopt() that races with this takes effect with the next message. */
	u8 set = data_race(sk->sk_userlocks);

	options->send_buffer = set & SOCK_SNDBUF_LOCK ? READ_ONCE(sk->sk_sndbuf) : 0;
	options->recv_buffer = set & SOCK_RCVBUF_LOCK ? READ_ONCE(sk->sk_rcvbuf) : 0;
	options->recv_low_water = sock_rcvlowat(sk, 0, INT_MAX);
	options->backlog = READ_ONCE(sk->sk_max_ack_backlog);
}

/* Whether an option asks for a route, a filter or a protection that Ferry would bypass. */
bool ferry_glue_needs_tcp(struct sock *sk)
{
	int ifindex = READ_ONCE(sk->sk_bound_dev_if);
	const struct tcp_sock *tp = tcp_sk(sk);

#ifdef CONFIG_TCP_MD5SIG
	if (rcu_access_pointer(tp->md5sig_info))
		return true;
#endif
#ifdef CONFIG_TCP_AO
	if (rcu_access_pointer(tp->ao_info))
		return true;
#endif
#ifdef CONFIG_XFRM
	if (rcu_access_pointer(sk->sk_policy[0]) || rcu_access_pointer(sk->sk_policy[1]))
		return true;
#endif
#if IS_ENABLED(CONFIG_IPV6)
	if (sk->sk_family == AF_INET6 && READ_ONCE(inet6_sk(sk)->min_hopcount))
		return true;
#endif
	return (ifindex && ifindex != FERRY_PACKET_IFINDEX) || READ_ONCE(sk->sk_mark) ||
	       rcu_access_pointer(sk->sk_filter) || READ_ONCE(inet_sk(sk)->min_ttl) ||
	       inet_test_bit(TRANSPARENT, sk) || tp->repair;
}

/* @child is not visible to anyone yet. */
void ferry_inherit_options(struct sock *child, struct sock *listener)
{
	const unsigned long flags = BIT(SOCK_KEEPOPEN) | BIT(SOCK_LINGER) | BIT(SOCK_URGINLINE) |
				    BIT(SOCK_ZEROCOPY);

	lock_sock(listener);
	child->sk_flags |= listener->sk_flags & flags;
	child->sk_userlocks = listener->sk_userlocks & SOCK_BUF_LOCK_MASK;
	child->sk_sndbuf = listener->sk_sndbuf;
	child->sk_rcvbuf = listener->sk_rcvbuf;
	child->sk_rcvlowat = listener->sk_rcvlowat;
	child->sk_sndtimeo = READ_ONCE(listener->sk_sndtimeo);
	child->sk_rcvtimeo = READ_ONCE(listener->sk_rcvtimeo);
	child->sk_lingertime = listener->sk_lingertime;
	child->sk_reuse = listener->sk_reuse;
	child->sk_reuseport = listener->sk_reuseport;
	child->sk_ipv6only = listener->sk_ipv6only;
	inet_sk(child)->tos = READ_ONCE(inet_sk(listener)->tos);
	inet_csk(child)->icsk_user_timeout = READ_ONCE(inet_csk(listener)->icsk_user_timeout);
	tcp_sk(child)->nonagle = tcp_sk(listener)->nonagle;
	tcp_sk(child)->keepalive_time = READ_ONCE(tcp_sk(listener)->keepalive_time);
	tcp_sk(child)->keepalive_intvl = READ_ONCE(tcp_sk(listener)->keepalive_intvl);
	tcp_sk(child)->keepalive_probes = READ_ONCE(tcp_sk(listener)->keepalive_probes);
	release_sock(listener);
}

long ferry_glue_timeout(struct sock *sk, bool is_send)
{
	return is_send ? sock_sndtimeo(sk, false) : sock_rcvtimeo(sk, false);
}

/* The jiffies for which close() waits, or -1 if it does not. 0 asks for a reset. */
long ferry_glue_linger(struct sock *sk)
{
	long jiffies_left = READ_ONCE(sk->sk_lingertime);

	if (!sock_flag(sk, SOCK_LINGER) || (jiffies_left && (current->flags & PF_EXITING)))
		return -1;
	return jiffies_left;
}

bool ferry_glue_has_error(struct sock *sk)
{
	return READ_ONCE(sk->sk_err) || !skb_queue_empty_lockless(&sk->sk_error_queue);
}

int ferry_glue_take_error(struct sock *sk)
{
	return sock_error(sk);
}

void ferry_glue_set_error(struct sock *sk, int error)
{
	WRITE_ONCE(sk->sk_err, -error);
}

/* The keys let epoll tell the events apart. No program asks for EPOLLMSG. */
void ferry_glue_wake(struct sock *sk, enum ferry_sock_wake whom)
{
	struct socket_wq *wq;

	guard(rcu)();
	wq = rcu_dereference(sk->sk_wq);
	if (!wq)
		return;
	switch (whom) {
	case FERRY_SOCK_WAKE_READERS:
		if (skwq_has_sleeper(wq))
			wake_up_interruptible_sync_poll(&wq->wait, EPOLLIN | EPOLLRDNORM);
		sock_wake_async(wq, SOCK_WAKE_WAITD, POLL_IN);
		break;
	case FERRY_SOCK_WAKE_WRITERS:
		wake_up_interruptible_poll(&wq->wait, EPOLLOUT | EPOLLWRNORM);
		sock_wake_async(wq, SOCK_WAKE_IO, POLL_OUT);
		break;
	case FERRY_SOCK_WAKE_IOCTLS:
		wake_up_interruptible_poll(&wq->wait, EPOLLMSG);
		break;
	case FERRY_SOCK_WAKE_ALL:
		wake_up_interruptible_all(&wq->wait);
		sock_wake_async(wq, SOCK_WAKE_IO, READ_ONCE(sk->sk_err) ? POLL_ERR : POLL_IN);
		break;
	}
}

/* Sleeps until @condition holds, and takes the time from @timeout. @condition must not sleep. */
int ferry_glue_wait(struct socket *sock, long *timeout, bool is_exclusive,
		    bool (*condition)(void *), void *data)
{
	struct wait_queue_entry entry;
	int error = 0;

	init_wait_entry(&entry, is_exclusive ? WQ_FLAG_EXCLUSIVE : 0);
	for (;;) {
		bool has_signal = prepare_to_wait_event(&sock->wq.wait, &entry, TASK_INTERRUPTIBLE);

		if (condition(data))
			break;
		if (has_signal || !*timeout) {
			error = *timeout ? sock_intr_errno(*timeout) : -EAGAIN;
			break;
		}
		*timeout = schedule_timeout(*timeout);
	}
	finish_wait(&sock->wq.wait, &entry);
	return error;
}

/* Calls @function, and meanwhile has the socket's wake-ups end any interruptible sleep. */
bool ferry_glue_call_wakeable(struct socket *sock, bool (*function)(void *), void *data)
{
	DECLARE_WAITQUEUE(entry, current);
	bool result;

	add_wait_queue(&sock->wq.wait, &entry);
	result = function(data);
	remove_wait_queue(&sock->wq.wait, &entry);
	return result;
}

/* Whether TCP's connect() would start a connection. */
bool ferry_glue_is_fresh(struct socket *sock)
{
	return READ_ONCE(sock->state) == SS_UNCONNECTED &&
	       inet_sk_state_load(sock->sk) == TCP_CLOSE;
}

/* The SYN counts as a byte. */
bool ferry_glue_tcp_has_connected(struct sock *sk)
{
	return READ_ONCE(tcp_sk(sk)->bytes_acked);
}

/* Reads connect()'s address, with TCP's errors. -ECONNRESET stands for AF_UNSPEC. */
int ferry_glue_parse(struct sock *sk, const void *address, int len,
		     struct ferry_sock_endpoint *endpoint)
{
	const struct sockaddr_in6 *ipv6 = address;
	const struct sockaddr_in *ipv4 = address;

	if (len < (int)sizeof(ipv4->sin_family))
		return -EINVAL;
	if (ipv4->sin_family == AF_UNSPEC)
		return -ECONNRESET;
	if (len < (sk->sk_family == AF_INET ? (int)sizeof(*ipv4) : SIN6_LEN_RFC2133))
		return -EINVAL;
	if (ipv4->sin_family != sk->sk_family)
		return -EAFNOSUPPORT;
	if (sk->sk_family == AF_INET) {
		set_endpoint(endpoint, NULL, ipv4->sin_addr.s_addr, ipv4->sin_port);
		return 0;
	}
	if (ipv6_only_sock(sk) && ipv6_addr_v4mapped(&ipv6->sin6_addr))
		return -ENETUNREACH;
	set_endpoint(endpoint, &ipv6->sin6_addr, 0, ipv6->sin6_port);
	return 0;
}

/* Returns the length. An IPv4 socket shows an IPv6 address or a GID as 0.0.0.0. */
int ferry_to_sockaddr(const struct sock *sk, const struct ferry_sock_endpoint *endpoint,
		      void *address)
{
	struct in6_addr ip = ferry_ipv6_of(endpoint);

	if (sk->sk_family == AF_INET6) {
		*(struct sockaddr_in6 *)address = (struct sockaddr_in6){
			.sin6_family = AF_INET6,
			.sin6_port = htons(endpoint->port),
			.sin6_addr = ip,
		};
		return sizeof(struct sockaddr_in6);
	}
	*(struct sockaddr_in *)address = (struct sockaddr_in){
		.sin_family = AF_INET,
		.sin_port = htons(endpoint->port),
		.sin_addr.s_addr = ipv6_addr_v4mapped(&ip) ? ip.s6_addr32[3] : 0,
	};
	return sizeof(struct sockaddr_in);
}

/* Returns the socket's port, which TCP chooses and reserves unless the program has bound one. */
int ferry_glue_reserve_port(struct sock *sk)
{
	struct inet_sock *inet = inet_sk(sk);
	int port = -EADDRNOTAVAIL;

	lock_sock(sk);
	if (inet->inet_num || (sk->sk_state == TCP_CLOSE && !sk->sk_prot->get_port(sk, 0))) {
		port = inet->inet_num;
		inet->inet_sport = htons(port);
	}
	release_sock(sk);
	return port;
}

void ferry_glue_release_port(struct sock *sk)
{
	lock_sock(sk);
	if (sk->sk_socket && sk->sk_state == TCP_CLOSE && inet_csk(sk)->icsk_bind_hash) {
		sk->sk_prot->put_port(sk);
		inet_sk(sk)->inet_sport = 0;
	}
	release_sock(sk);
}

/* A BPF program may refuse a connection or redirect it. TCP would run the program again. */
bool ferry_glue_hooks_allow(struct socket *sock, const void *address, int len)
{
	struct sockaddr_storage copy;
	struct sock *sk = sock->sk;
	int error;

	if (!BPF_CGROUP_PRE_CONNECT_ENABLED(sk))
		return true;
	len = min_t(int, len, sizeof(copy));
	memcpy(&copy, address, len);
	lock_sock(sk);
	error = sk->sk_prot->pre_connect(sk, (void *)&copy, len);
	release_sock(sk);
	return !error && !memcmp(&copy, address, len);
}

/*
 * Hands a connect() that Ferry has given up to TCP. With no @error, TCP starts to connect. With
 * one, the socket is left as a failed connection leaves it. The socket may have been released.
 */
void ferry_glue_fall_back(struct sock *sk, const struct ferry_sock_endpoint *to, int error)
{
	struct sockaddr_storage address;
	int len = ferry_to_sockaddr(sk, to, &address);
	struct socket *sock;

	/* tcp_close() takes the socket from @sk under this lock. */
	lock_sock(sk);
	sock = sk->sk_socket;
	if (sock && ferry_glue_is_fresh(sock)) {
		error = error ?: __inet_stream_connect(sock, (void *)&address, len, O_NONBLOCK, false);
		if (error && error != -EINPROGRESS) {
			sock->state = SS_CONNECTING;
			WRITE_ONCE(sk->sk_err, -error);
			WRITE_ONCE(sk->sk_shutdown, SHUTDOWN_MASK);
		}
	}
	release_sock(sk);
}

int ferry_glue_tcp_connect(struct socket *sock, void *address, int len, bool may_block)
{
	return ferry_tcp_ops(sock)->connect(sock, address, len, may_block ? 0 : O_NONBLOCK);
}

/* Binds a closed SOCK_SEQPACKET socket to @to instead of @from, unless it has another interface. */
static bool rebind_packet_socket(struct sock *sk, int from, int to)
{
	bool is_bound;

	if (sk->sk_type != SOCK_SEQPACKET)
		return true;
	lock_sock(sk);
	if (sk->sk_state == TCP_CLOSE && sk->sk_bound_dev_if == from)
		WRITE_ONCE(sk->sk_bound_dev_if, to);
	is_bound = sk->sk_bound_dev_if == to;
	release_sock(sk);
	return is_bound;
}

int ferry_glue_tcp_listen(struct socket *sock, int backlog)
{
	int error;

	if (!rebind_packet_socket(sock->sk, 0, FERRY_PACKET_IFINDEX))
		return -EOPNOTSUPP;
	error = ferry_tcp_ops(sock)->listen(sock, backlog);
	if (error)
		rebind_packet_socket(sock->sk, FERRY_PACKET_IFINDEX, 0);
	return error;
}

/* Does not wait. */
int ferry_glue_tcp_accept(struct socket *sock, struct socket *child)
{
	struct proto_accept_arg arg = { .flags = O_NONBLOCK };

	return ferry_tcp_ops(sock)->accept(sock, child, &arg);
}

/* Whether TCP's accept() would return a connection or an error. */
bool ferry_glue_tcp_may_accept(struct sock *sk)
{
	return inet_sk_state_load(sk) != TCP_LISTEN || inet_csk_listen_poll(sk);
}

int ferry_glue_tcp_shutdown(struct socket *sock, int how)
{
	int error = ferry_tcp_ops(sock)->shutdown(sock, how);

	rebind_packet_socket(sock->sk, FERRY_PACKET_IFINDEX, 0);
	return error;
}

u32 ferry_glue_tcp_poll(struct socket *sock)
{
	return (__force u32)ferry_tcp_ops(sock)->poll(sock->file, sock, NULL);
}
