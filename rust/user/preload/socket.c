// SPDX-License-Identifier: GPL-2.0
/*
 * The part of libferry-preload.so that turns a program's TCP sockets into Ferry's.
 *
 * POSIX lets a signal handler, or the child of a threaded program, call socket(). So the code
 * here takes no lock and allocates nothing.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <netinet/in.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/socket.h>
#include <unistd.h>

#include <rdma/ferry_socket.h>

/* As in the kernel: the other bits of a socket's type are flags. */
#define SOCK_TYPE_MASK	0xf

/* Unlike /proc/net, this outlives the main thread, and exists under the mount option subset=pid. */
#define PROC_NET	"/proc/thread-self/net"

typedef int (*socket_fn)(int domain, int type, int protocol);

/* The socket() of the next preloaded library, or else libc's. */
static _Atomic socket_fn next_socket;

/* What the latest request for a Ferry socket has shown of rdma_ferry_sock. */
static _Atomic enum { MODULE_UNKNOWN, MODULE_LOADED, MODULE_ABSENT } module_state;

/* A constructor, because dlsym() is not async-signal-safe. */
static void __attribute__((constructor)) find_next_socket(void)
{
	int saved_errno = errno;

	next_socket = (socket_fn)dlsym(RTLD_NEXT, "socket");
	errno = saved_errno;
}

static bool is_tcp(int domain, int type, int protocol)
{
	return (domain == AF_INET || domain == AF_INET6) &&
	       (type & SOCK_TYPE_MASK) == SOCK_STREAM &&
	       (protocol == 0 || protocol == IPPROTO_TCP);
}

/*
 * inet_create() runs modprobe twice before it refuses an unknown protocol, which takes
 * milliseconds. Looking for the module's file is cheap, and also finds a module that was loaded
 * after the program started.
 */
static bool module_may_be_loaded(void)
{
	if (module_state == MODULE_LOADED || !access(PROC_NET "/ferry_sockets", F_OK))
		return true;
	/* In a chroot without /proc, the only way to know is to ask the kernel, once. */
	return module_state == MODULE_UNKNOWN && access(PROC_NET, F_OK);
}

static int ferry_socket(int domain, int type)
{
	int fd = next_socket(domain, type, IPPROTO_FERRY);

	if (fd >= 0)
		module_state = MODULE_LOADED;
	else if (errno == EPROTONOSUPPORT || errno == ESOCKTNOSUPPORT)
		module_state = MODULE_ABSENT;
	return fd;
}

int socket(int domain, int type, int protocol)
{
	int saved_errno = errno;

	/* Another library's constructor may run before this library's. */
	if (!next_socket)
		find_next_socket();
	if (!next_socket) {
		errno = ELIBACC;
		return -1;
	}

	if (is_tcp(domain, type, protocol)) {
		int fd = module_may_be_loaded() ? ferry_socket(domain, type) : -1;

		errno = saved_errno;
		if (fd >= 0)
			return fd;
		/*
		 * A security module or a seccomp filter may refuse with any error. So every failure
		 * leads to TCP, and the program sees only the errors that TCP would give.
		 */
	}
	return next_socket(domain, type, protocol);
}
