// SPDX-License-Identifier: GPL-2.0
/*
 * The proto_ops. Each calls the Rust entry point of its name, and TCP's if Rust says so.
 */
#include <linux/compat.h>
#include <linux/errqueue.h>
#include <linux/mm.h>
#include <linux/splice.h>
#include <uapi/rdma/ferry_netlink.h>

#include "private.h"

static int ferry_bind(struct socket *sock, struct sockaddr_unsized *address, int len)
{
	return ferry_sock_check_bind(ferry_state(sock)) ?:
	       ferry_tcp_ops(sock)->bind(sock, address, len);
}

static int ferry_connect(struct socket *sock, struct sockaddr_unsized *address, int len, int flags)
{
	return ferry_sock_connect(ferry_state(sock), sock, address, len, !(flags & O_NONBLOCK));
}

static int ferry_listen(struct socket *sock, int backlog)
{
	return ferry_sock_listen(ferry_state(sock), sock, backlog);
}

static int ferry_accept(struct socket *sock, struct socket *child, struct proto_accept_arg *arg)
{
	return ferry_sock_accept(ferry_state(sock), sock, child, !(arg->flags & O_NONBLOCK));
}

static int ferry_shutdown(struct socket *sock, int how)
{
	return ferry_sock_shutdown(ferry_state(sock), sock, how);
}

static int ferry_getname(struct socket *sock, struct sockaddr *address, int peer)
{
	struct ferry_sock_endpoint endpoint;
	int error = ferry_sock_name(ferry_state(sock), peer, &endpoint);

	if (error == FERRY_SOCK_USE_TCP)
		return ferry_tcp_ops(sock)->getname(sock, address, peer);
	return error ?: ferry_to_sockaddr(sock->sk, &endpoint, address);
}

static __poll_t ferry_poll(struct file *file, struct socket *sock, poll_table *table)
{
	sock_poll_wait(file, sock, table);
	return (__force __poll_t)ferry_sock_poll(ferry_state(sock), sock);
}

/* Tells a user of MSG_ZEROCOPY, who would wait for ever, that the data has been copied. */
static void report_copied(struct sock *sk, size_t len)
{
	struct ubuf_info *info;

	lock_sock(sk);
	info = msg_zerocopy_realloc(sk, len, NULL, false);
	if (info) {
		uarg_to_msgzc(info)->zerocopy = 0;
		net_zcopy_put(info);
	}
	release_sock(sk);
}

static int ferry_sendmsg(struct socket *sock, struct msghdr *msg, size_t len)
{
	struct sock *sk = sock->sk;
	int sent;

	/* TCP would connect the socket. */
	if ((msg->msg_flags & MSG_FASTOPEN) && sk->sk_type == SOCK_SEQPACKET)
		return -EOPNOTSUPP;
	sent = ferry_sock_send(ferry_state(sock), sock, &msg->msg_iter, msg->msg_flags);
	if (sent == FERRY_SOCK_USE_TCP)
		return ferry_tcp_ops(sock)->sendmsg(sock, msg, len);
	if (sent < 0)
		return sk_stream_error(sk, msg->msg_flags, sent);
	if (sent && (msg->msg_flags & MSG_ZEROCOPY) && !msg->msg_ubuf &&
	    sock_flag(sk, SOCK_ZEROCOPY))
		report_copied(sk, sent);
	return sent;
}

static int ferry_recvmsg(struct socket *sock, struct msghdr *msg, size_t len, int flags)
{
	int received = FERRY_SOCK_USE_TCP;
	bool is_cut = false;

	if (!(flags & MSG_ERRQUEUE))
		received = ferry_sock_recv(ferry_state(sock), sock, &msg->msg_iter, flags, &is_cut);
	if (received == FERRY_SOCK_USE_TCP)
		return ferry_tcp_ops(sock)->recvmsg(sock, msg, len, flags);
	if (is_cut)
		msg->msg_flags |= MSG_TRUNC;
	return received;
}

static ssize_t ferry_splice_read(struct socket *sock, loff_t *offset, struct pipe_inode_info *pipe,
				 size_t len, unsigned int flags)
{
	int unread = ferry_sock_unread(ferry_state(sock));

	if (unread == FERRY_SOCK_USE_TCP)
		return ferry_tcp_ops(sock)->splice_read(sock, offset, pipe, len, flags);
	/* The copy starts by allocating pages for all of @len. A packet must not be cut short. */
	if (sock->sk->sk_type == SOCK_STREAM && unread >= 0)
		len = min_t(size_t, len, max_t(size_t, unread, PAGE_SIZE));
	return copy_splice_read(sock->file, offset, pipe, len, flags);
}

/* TCP's would bind an accepted socket to a port of its own. */
static void ferry_splice_eof(struct socket *sock)
{
	if (ferry_sock_tcp_state(ferry_state(sock)) == FERRY_SOCK_USE_TCP)
		ferry_tcp_ops(sock)->splice_eof(sock);
}

static int ferry_ioctl(struct socket *sock, unsigned int command, unsigned long argument)
{
	int result = ferry_sock_ioctl(ferry_state(sock), sock, command, argument);

	if (result == FERRY_SOCK_USE_TCP)
		return ferry_tcp_ops(sock)->ioctl(sock, command, argument);
	return result;
}

#ifdef CONFIG_COMPAT
static int ferry_compat_ioctl(struct socket *sock, unsigned int command, unsigned long argument)
{
	if (_IOC_TYPE(command) == FERRY_IOC_TYPE)
		return ferry_ioctl(sock, command, (unsigned long)compat_ptr(argument));
	return ferry_tcp_ops(sock)->compat_ioctl(sock, command, argument);
}
#endif

static int ferry_setsockopt(struct socket *sock, int level, int name, sockptr_t value,
			    unsigned int len)
{
	u8 bytes[FERRY_NAME_MAX + 1];

	/* This option would replace our proto_ops. */
	if (level == SOL_IPV6 && name == IPV6_ADDRFORM)
		return -ENOPROTOOPT;
	if (level != SOL_FERRY)
		return ferry_tcp_ops(sock)->setsockopt(sock, level, name, value, len);
	if (len > sizeof(bytes))
		return -EINVAL;
	if (copy_from_sockptr(bytes, value, len))
		return -EFAULT;
	return ferry_sock_set_option(ferry_state(sock), sock, name, bytes, len);
}

static int get_ferry_option(struct socket *sock, int name, char __user *value, int __user *len)
{
	u8 bytes[FERRY_NAME_MAX + 1] = {};
	int room, used;

	if (get_user(room, len))
		return -EFAULT;
	if (room < 0)
		return -EINVAL;
	used = ferry_sock_get_option(ferry_state(sock), name, bytes, sizeof(bytes));
	if (used < 0)
		return used;
	used = min3(used, room, (int)sizeof(bytes));
	return copy_to_user(value, bytes, used) || put_user(used, len) ? -EFAULT : 0;
}

static int ferry_getsockopt(struct socket *sock, int level, int name, char __user *value,
			    int __user *len)
{
	int error, state, used;

	if (level == SOL_FERRY)
		return get_ferry_option(sock, name, value, len);
	error = ferry_tcp_ops(sock)->getsockopt(sock, level, name, value, len);
	if (error || level != SOL_TCP || name != TCP_INFO)
		return error;
	/* Programs test tcpi_state, the first byte, to see whether a connection is alive. */
	state = ferry_sock_tcp_state(ferry_state(sock));
	if (state == FERRY_SOCK_USE_TCP)
		return 0;
	return get_user(used, len) ?: used > 0 ? put_user(state, value) : 0;
}

static int ferry_set_rcvlowat(struct sock *sk, int value)
{
	int error = inet_stream_ops.set_rcvlowat(sk, value);

	/* The data that has arrived may now be enough. */
	ferry_glue_wake(sk, FERRY_SOCK_WAKE_READERS);
	return error;
}

static void ferry_vma_open(struct vm_area_struct *vma)
{
	ferry_sock_segment_hold(vma->vm_private_data);
}

static void ferry_vma_close(struct vm_area_struct *vma)
{
	ferry_sock_segment_put(vma->vm_private_data);
}

/* A segment counts against its user for as long as it is mapped. */
static const struct vm_operations_struct ferry_vm_ops = {
	.open = ferry_vma_open,
	.close = ferry_vma_close,
};

static int ferry_mmap(struct file *file, struct socket *sock, struct vm_area_struct *vma)
{
	int error = ferry_sock_mmap(ferry_state(sock), vma, (u64)vma->vm_pgoff << PAGE_SHIFT,
				    &vma->vm_private_data);

	if (error == FERRY_SOCK_USE_TCP)
		return ferry_tcp_ops(sock)->mmap(file, sock, vma);
	if (!error)
		vma->vm_ops = &ferry_vm_ops;
	return error;
}

/* @ops starts as a copy of TCP's. */
void ferry_override_ops(struct proto_ops *ops)
{
	ops->bind = ferry_bind;
	ops->connect = ferry_connect;
	ops->listen = ferry_listen;
	ops->accept = ferry_accept;
	ops->shutdown = ferry_shutdown;
	ops->getname = ferry_getname;
	ops->poll = ferry_poll;
	ops->sendmsg = ferry_sendmsg;
	ops->recvmsg = ferry_recvmsg;
	ops->splice_read = ferry_splice_read;
	ops->splice_eof = ferry_splice_eof;
	ops->ioctl = ferry_ioctl;
#ifdef CONFIG_COMPAT
	ops->compat_ioctl = ferry_compat_ioctl;
#endif
	ops->setsockopt = ferry_setsockopt;
	ops->getsockopt = ferry_getsockopt;
	ops->set_rcvlowat = ferry_set_rcvlowat;
	ops->mmap = ferry_mmap;
	/* These would work on TCP's queues, which are empty while Ferry carries the data. */
	ops->set_peek_off = NULL;
	ops->read_sock = NULL;
	ops->read_skb = NULL;
	ops->sendmsg_locked = NULL;
}
