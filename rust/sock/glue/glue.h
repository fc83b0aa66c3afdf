/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The interface between the sockets' C glue and their Rust, and bindgen's input.
 */
#ifndef FERRY_SOCK_GLUE_H
#define FERRY_SOCK_GLUE_H

#include <linux/socket.h>
#include <linux/spinlock_types.h>
#include <linux/types.h>
#include <net/tcp_states.h>
#include <uapi/asm/ioctls.h>
#include <uapi/linux/eventpoll.h>
#include <uapi/linux/sockios.h>
#include <uapi/rdma/ferry_socket.h>

struct eventfd_ctx;
struct iov_iter;
struct net;
struct seq_file;
struct sock;
struct socket;
struct vm_area_struct;

/* Constants whose macros bindgen cannot evaluate. */
enum ferry_sock_constant {
	FERRY_SOCK_IN = (__force int)(EPOLLIN | EPOLLRDNORM),
	FERRY_SOCK_OUT = (__force int)(EPOLLOUT | EPOLLWRNORM),
	FERRY_SOCK_HUP = (__force int)EPOLLHUP,
	FERRY_SOCK_RDHUP = (__force int)EPOLLRDHUP,
	FERRY_SOCK_ERR = (__force int)EPOLLERR,
	FERRY_SOCK_INQ = SIOCINQ,
	FERRY_SOCK_OUTQ = SIOCOUTQ,
	FERRY_SOCK_OUTQ_UNSENT = SIOCOUTQNSD,
	FERRY_SOCK_EXPORT = FERRY_IOC_EXPORT,
	FERRY_SOCK_REVOKE = FERRY_IOC_REVOKE,
	FERRY_SOCK_READ = FERRY_IOC_READ,
	FERRY_SOCK_WRITE = FERRY_IOC_WRITE,
	FERRY_SOCK_SIGNAL = FERRY_IOC_SIGNAL,
	FERRY_SOCK_EVENTFD = FERRY_IOC_EVENTFD,
	FERRY_SOCK_PEEK = MSG_PEEK,
	FERRY_SOCK_TRUNC = MSG_TRUNC,
	FERRY_SOCK_OOB = MSG_OOB,
	FERRY_SOCK_DONTWAIT = MSG_DONTWAIT,
	FERRY_SOCK_WAITALL = MSG_WAITALL,
};

/* A result of the Rust entry points, beyond all errors: the call is TCP's to serve. */
#define FERRY_SOCK_USE_TCP (-4096)

/* An address and a port in host order. An IPv4 address is mapped into IPv6. */
struct ferry_sock_endpoint {
	u8 address[16];
	u16 port;
};

/* What the TCP socket underneath knows of itself. */
struct ferry_sock_summary {
	struct ferry_sock_endpoint local;
	struct ferry_sock_endpoint peer;
	u32 state;
	u32 recv_queue;
	u32 send_queue;
	u32 uid;
	u64 inode;
	bool is_ipv6;
};

/* The socket options that matter on the data path. A buffer is 0 unless the program has set it. */
struct ferry_sock_options {
	unsigned int send_buffer;
	unsigned int recv_buffer;
	unsigned int recv_low_water;
	unsigned int backlog;
};

/* The module's parameters. */
struct ferry_sock_parameters {
	u32 wait_ms;
	u32 user_max_sockets;
	u32 user_max_mib;
};

/* Whom a wake-up is for. */
enum ferry_sock_wake {
	FERRY_SOCK_WAKE_READERS,
	FERRY_SOCK_WAKE_WRITERS,
	FERRY_SOCK_WAKE_IOCTLS,
	FERRY_SOCK_WAKE_ALL,
};

/* The Rust entry points, in os/entry.rs. @state is a Socket, and @netns a Namespace. */
void *ferry_sock_netns_new(void *users);
bool ferry_sock_netns_tick(void *netns);
void ferry_sock_netns_free(void *netns);
u64 ferry_sock_netns_next_id(void *netns, u64 from);
void ferry_sock_netns_show(void *netns, u64 id, struct seq_file *file);
void ferry_sock_netns_show_counters(void *netns, struct seq_file *file);
void *ferry_sock_new(void *netns, struct sock *sk, bool is_packet);
void ferry_sock_hold(void *state);
void ferry_sock_release(void *state, struct socket *sock);
int ferry_sock_check_bind(void *state);
int ferry_sock_connect(void *state, struct socket *sock, void *address, int len, bool may_block);
int ferry_sock_listen(void *state, struct socket *sock, int backlog);
int ferry_sock_accept(void *state, struct socket *sock, struct socket *child, bool may_block);
int ferry_sock_shutdown(void *state, struct socket *sock, int how);
int ferry_sock_name(void *state, int peer, struct ferry_sock_endpoint *endpoint);
u32 ferry_sock_poll(void *state, struct socket *sock);
int ferry_sock_send(void *state, struct socket *sock, struct iov_iter *data, u32 flags);
int ferry_sock_recv(void *state, struct socket *sock, struct iov_iter *data, u32 flags,
		    bool *is_cut);
int ferry_sock_ioctl(void *state, struct socket *sock, u32 command, unsigned long argument);
int ferry_sock_set_option(void *state, struct socket *sock, int name, const u8 *value, size_t len);
int ferry_sock_get_option(void *state, int name, u8 *value, size_t size);
int ferry_sock_tcp_state(void *state);
int ferry_sock_unread(void *state);
int ferry_sock_mmap(void *state, struct vm_area_struct *vma, u64 offset, void **segment);
void ferry_sock_segment_hold(void *segment);
void ferry_sock_segment_put(void *segment);

/* protocol.c */
int ferry_glue_start(void *users);
void ferry_glue_stop(void);
void ferry_glue_parameters(struct ferry_sock_parameters *parameters);
int ferry_glue_adopt(struct socket *sock, void **state);
int ferry_glue_make_child(struct socket *listener, struct socket *child);
void *ferry_glue_find_listener(struct net *net, const struct ferry_sock_endpoint *from,
			       const struct ferry_sock_endpoint *to, bool is_packet);

/* netns.c */
void ferry_glue_start_ticks(struct net *net);

/* tcp.c */
void ferry_glue_sock_hold(struct sock *sk);
void ferry_glue_sock_put(struct sock *sk);
struct net *ferry_glue_sock_net(struct sock *sk);
void ferry_glue_summarize(struct sock *sk, struct ferry_sock_summary *summary);
void ferry_glue_options(struct sock *sk, struct ferry_sock_options *options);
bool ferry_glue_needs_tcp(struct sock *sk);
long ferry_glue_timeout(struct sock *sk, bool is_send);
long ferry_glue_linger(struct sock *sk);
bool ferry_glue_has_error(struct sock *sk);
int ferry_glue_take_error(struct sock *sk);
void ferry_glue_set_error(struct sock *sk, int error);
void ferry_glue_wake(struct sock *sk, enum ferry_sock_wake whom);
int ferry_glue_wait(struct socket *sock, long *timeout, bool is_exclusive,
		    bool (*condition)(void *), void *data);
bool ferry_glue_call_wakeable(struct socket *sock, bool (*function)(void *), void *data);
bool ferry_glue_is_fresh(struct socket *sock);
bool ferry_glue_tcp_has_connected(struct sock *sk);
int ferry_glue_parse(struct sock *sk, const void *address, int len,
		     struct ferry_sock_endpoint *endpoint);
int ferry_glue_reserve_port(struct sock *sk);
void ferry_glue_release_port(struct sock *sk);
bool ferry_glue_hooks_allow(struct socket *sock, const void *address, int len);
void ferry_glue_fall_back(struct sock *sk, const struct ferry_sock_endpoint *to, int error);
int ferry_glue_tcp_connect(struct socket *sock, void *address, int len, bool may_block);
int ferry_glue_tcp_listen(struct socket *sock, int backlog);
int ferry_glue_tcp_accept(struct socket *sock, struct socket *child);
int ferry_glue_tcp_shutdown(struct socket *sock, int how);
u32 ferry_glue_tcp_poll(struct socket *sock);
bool ferry_glue_tcp_may_accept(struct sock *sk);

/* system.c */
int ferry_glue_route(struct sock *sk, const struct ferry_sock_endpoint *to,
		     struct ferry_sock_endpoint *from, bool *has_gateway);
bool ferry_glue_is_local(struct net *net, const struct ferry_sock_endpoint *endpoint);
void ferry_glue_net_get(struct net *net);
void ferry_glue_net_put(struct net *net);
bool ferry_glue_net_is_active(struct net *net);
s64 ferry_glue_limited_user(void);
void *ferry_glue_memcg_get(void);
void ferry_glue_memcg_put(void *memcg);
void *ferry_glue_memcg_swap(void *memcg);
struct eventfd_ctx *ferry_glue_eventfd_get(int fd);
void ferry_glue_eventfd_signal(struct eventfd_ctx *eventfd);
void ferry_glue_eventfd_put(struct eventfd_ctx *eventfd);
int ferry_glue_wait_killable(void *key, bool (*condition)(void *), void *data);
void ferry_glue_wake_killable(void *key);
void ferry_glue_module_get(void);
void ferry_glue_module_put(void);
void ferry_glue_spin_lock_bh(spinlock_t *lock);
bool ferry_glue_spin_trylock_bh(spinlock_t *lock);
void ferry_glue_spin_unlock_bh(spinlock_t *lock);

#endif /* FERRY_SOCK_GLUE_H */
