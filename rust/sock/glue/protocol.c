// SPDX-License-Identifier: GPL-2.0
/*
 * Registers IPPROTO_FERRY, and ties the Rust state to each socket.
 *
 * Every socket is a real TCP socket, with other proto_ops. TCP therefore owns the ports and the
 * options, and serves whatever Ferry does not. While Ferry carries the data, TCP stays closed.
 *
 * The state is kept in the slot for a TCP upper layer protocol. No other user of sockets overwrites
 * that slot, and a full slot keeps away kTLS and sockmap, which would bypass our proto_ops.
 */
#include <linux/module.h>
#include <linux/security.h>
#include <net/inet6_hashtables.h>
#include <net/protocol.h>
#include <net/transp_v6.h>

#include "private.h"

static unsigned int wait_ms = 500;
module_param(wait_ms, uint, 0644);
MODULE_PARM_DESC(wait_ms, "How long a first connection waits for Ferry before it uses TCP");

static unsigned int user_max_sockets = 4096;
module_param(user_max_sockets, uint, 0644);
MODULE_PARM_DESC(user_max_sockets, "Most connections and listeners of one user on Ferry");

static unsigned int user_max_mib = 256;
module_param(user_max_mib, uint, 0644);
MODULE_PARM_DESC(user_max_mib, "Most MiB of one user's buffers and segments");

void ferry_glue_parameters(struct ferry_sock_parameters *parameters)
{
	parameters->wait_ms = READ_ONCE(wait_ms);
	parameters->user_max_sockets = READ_ONCE(user_max_sockets);
	parameters->user_max_mib = READ_ONCE(user_max_mib);
}

static const struct tcp_ulp_ops ferry_ulp;

/* Takes the state from @sk. The caller drops the slot's reference to the module. */
static void *detach(struct sock *sk)
{
	struct inet_connection_sock *icsk = inet_csk(sk);
	void *state = (__force void *)icsk->icsk_ulp_data;

	write_lock_bh(&sk->sk_callback_lock);
	RCU_INIT_POINTER(icsk->icsk_ulp_data, NULL);
	write_unlock_bh(&sk->sk_callback_lock);
	return state;
}

/* A state that has lost its socket where it could not be released, since that sleeps. */
struct ferry_stray {
	struct llist_node node;
	void *state;
};

static LLIST_HEAD(strays);

static void release_strays(struct work_struct *work)
{
	struct ferry_stray *stray, *next;

	llist_for_each_entry_safe(stray, next, llist_del_all(&strays), node) {
		ferry_sock_release(stray->state, NULL);
		kfree(stray);
	}
}

static DECLARE_WORK(strays_work, release_strays);

/*
 * TCP is destroying a socket that ferry_release() has not seen. That is a child that was never
 * accepted, a socket whose creation has failed, or one whose proto_ops ovpn has replaced.
 */
static void ferry_ulp_release(struct sock *sk)
{
	void *state = detach(sk);
	struct ferry_stray *stray;

	if (!state)
		return;
	/* Only the last kind is dead by now. Nobody else drops the reference of its proto_ops. */
	if (sock_flag(sk, SOCK_DEAD))
		module_put(THIS_MODULE);
	/* Without memory the state is leaked, and must keep the module. */
	stray = kmalloc_obj(*stray, GFP_ATOMIC);
	if (!stray) {
		__module_get(THIS_MODULE);
		return;
	}
	stray->state = state;
	llist_add(&stray->node, &strays);
	schedule_work(&strays_work);
}

/* A listener's TCP child gets its state when it is accepted. The slot stays taken meanwhile. */
static void ferry_ulp_clone(const struct request_sock *req, struct sock *child, const gfp_t gfp)
{
	RCU_INIT_POINTER(inet_csk(child)->icsk_ulp_data, NULL);
	/* This fails only if the listener has closed, and then nobody accepts the child. */
	if (!try_module_get(THIS_MODULE))
		inet_csk(child)->icsk_ulp_ops = NULL;
}

/* Not registered, so that setsockopt() can neither find it nor load the module for it. */
static const struct tcp_ulp_ops ferry_ulp = {
	.name = "ferry",
	.owner = THIS_MODULE,
	.release = ferry_ulp_release,
	.clone = ferry_ulp_clone,
};

/* Gives a TCP socket its state, and takes the slot unless the socket has inherited it. */
static int attach(struct sock *sk)
{
	void *state = ferry_sock_new(ferry_netns_state(sock_net(sk)), sk,
				     sk->sk_type == SOCK_SEQPACKET);

	if (!state)
		return -ENOMEM;
	lock_sock(sk);
	if (!inet_csk(sk)->icsk_ulp_ops)
		__module_get(THIS_MODULE);
	rcu_assign_pointer(inet_csk(sk)->icsk_ulp_data, state);
	inet_csk(sk)->icsk_ulp_ops = &ferry_ulp;
	release_sock(sk);
	return 0;
}

/* attach() for a socket that is being accepted. @state is valid until @sock is released. */
int ferry_glue_adopt(struct socket *sock, void **state)
{
	int error = attach(sock->sk);

	*state = ferry_state(sock);
	return error;
}

static int ferry_release(struct socket *sock)
{
	struct sock *sk = sock->sk;

	/* A failed accept() leaves no TCP socket, or one without a state. */
	if (sk && ferry_state(sock)) {
		ferry_sock_release(detach(sk), sock);
		/* TCP's socket may outlive this call, and must not keep the module loaded. */
		lock_sock(sk);
		if (inet_csk(sk)->icsk_ulp_ops)
			module_put(THIS_MODULE);
		inet_csk(sk)->icsk_ulp_ops = NULL;
		release_sock(sk);
	}
	return ferry_tcp_ops(sock)->release(sock);
}

/* Gives @child a closed TCP socket, for a connection that came over Ferry. */
int ferry_glue_make_child(struct socket *listener, struct socket *child)
{
	struct socket *donor;
	struct sock *sk;
	int error;

	/* As a kernel socket, since a task that may accept() need not be allowed socket(). */
	error = sock_create_kern(sock_net(listener->sk), listener->sk->sk_family, SOCK_STREAM,
				 IPPROTO_TCP, &donor);
	if (error)
		return error;
	sk = donor->sk;
	sk_net_refcnt_upgrade(sk);
	sk->sk_kern_sock = 0;
	sk->sk_type = listener->sk->sk_type;
	/* The security modules would otherwise trust the socket as the kernel's own. */
	security_sk_clone(listener->sk, sk);
	donor->sk = NULL;
	sock_graft(sk, child);
	sock_release(donor);
	set_bit(SOCK_SUPPORT_ZC, &child->flags);
	ferry_inherit_options(sk, listener->sk);
	return 0;
}

/* The listener that TCP would choose, with a reference to its state, if that listener is ours. */
void *ferry_glue_find_listener(struct net *net, const struct ferry_sock_endpoint *from,
			       const struct ferry_sock_endpoint *to, bool is_packet)
{
	struct in6_addr source = ferry_ipv6_of(from), dest = ferry_ipv6_of(to);
	int ifindex = is_packet ? FERRY_PACKET_IFINDEX : 0;
	struct sock *sk = NULL;
	void *state = NULL;

	guard(rcu)();
	if (ipv6_addr_v4mapped(&dest))
		sk = __inet_lookup_listener(net, NULL, 0, source.s6_addr32[3], htons(from->port),
					    dest.s6_addr32[3], to->port, ifindex, 0);
#if IS_ENABLED(CONFIG_IPV6)
	else
		sk = inet6_lookup_listener(net, NULL, 0, &source, htons(from->port), &dest,
					   to->port, ifindex, 0);
#endif
	/* A BPF program may have chosen a socket that is not a TCP listener. */
	if (!sk || sk->sk_protocol != IPPROTO_TCP || READ_ONCE(sk->sk_state) != TCP_LISTEN)
		return NULL;
	read_lock_bh(&sk->sk_callback_lock);
	if (READ_ONCE(inet_csk(sk)->icsk_ulp_ops) == &ferry_ulp)
		state = rcu_dereference(inet_csk(sk)->icsk_ulp_data);
	if (state)
		ferry_sock_hold(state);
	read_unlock_bh(&sk->sk_callback_lock);
	return state;
}

/* What one address family registers. */
struct ferry_family {
	/* TCP's, except that ferry_init_sock() is its init. Only socket() uses this copy. */
	struct proto proto;
	struct proto *tcp;
	struct proto_ops ops;
	struct inet_protosw stream, packet;
};

static struct ferry_family ipv4, ipv6;

/* Turns a new socket of IPPROTO_FERRY into the TCP socket that it has been allocated as. */
static int ferry_init_sock(struct sock *sk)
{
	struct proto *tcp = container_of(sk->sk_prot, struct ferry_family, proto)->tcp;
	int error;

	/* sk_alloc() took a reference to this module, and freeing will drop one to TCP's. */
	__module_get(tcp->owner);
	sk->sk_prot = tcp;
	sk->sk_prot_creator = tcp;
	sk->sk_protocol = IPPROTO_TCP;
	/* listen() wants this. SO_TYPE reads sk_type, which stays. */
	sk->sk_socket->type = SOCK_STREAM;
	error = tcp->init(sk) ?: attach(sk);
	module_put(THIS_MODULE);
	return error;
}

static void prepare_family(struct ferry_family *family, struct proto *tcp,
			   const struct proto_ops *tcp_ops)
{
	family->tcp = tcp;
	family->proto = *tcp;
	family->proto.owner = THIS_MODULE;
	family->proto.init = ferry_init_sock;
	family->ops = *tcp_ops;
	family->ops.owner = THIS_MODULE;
	family->ops.release = ferry_release;
	ferry_override_ops(&family->ops);
	family->stream = (struct inet_protosw){
		.type = SOCK_STREAM,
		.protocol = IPPROTO_FERRY,
		.prot = &family->proto,
		.ops = &family->ops,
		.flags = INET_PROTOSW_ICSK,
	};
	family->packet = family->stream;
	family->packet.type = SOCK_SEQPACKET;
}

/* The module has no alias, so that no socket() call loads it. */
int ferry_glue_start(void *users)
{
	int error = ferry_netns_start(users);

	if (error)
		return error;
	prepare_family(&ipv4, &tcp_prot, &inet_stream_ops);
	inet_register_protosw(&ipv4.stream);
	inet_register_protosw(&ipv4.packet);
#if IS_ENABLED(CONFIG_IPV6)
	/* With ipv6.disable=1, TCP has no IPv6 sockets. */
	if (tcpv6_prot.slab) {
		prepare_family(&ipv6, &tcpv6_prot, &inet6_stream_ops);
		/* These fail only for a type or a protocol that is not ours. */
		inet6_register_protosw(&ipv6.stream);
		inet6_register_protosw(&ipv6.packet);
	}
#endif
	return 0;
}

void ferry_glue_stop(void)
{
	if (IS_ENABLED(CONFIG_IPV6) && ipv6.tcp) {
		inet6_unregister_protosw(&ipv6.packet);
		inet6_unregister_protosw(&ipv6.stream);
	}
	inet_unregister_protosw(&ipv4.packet);
	inet_unregister_protosw(&ipv4.stream);
	flush_work(&strays_work);
	ferry_netns_stop();
}
