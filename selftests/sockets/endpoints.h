/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What the programs that test sockets share: the namespaces and addresses of lib/sockets.sh, a
 * clock, and assertions. Clients are in left, and servers in right.
 */
#ifndef ENDPOINTS_H
#define ENDPOINTS_H

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#include "../../include/uapi/rdma/ferry_socket.h"

#define ARRAY_SIZE(array) (sizeof(array) / sizeof(*(array)))

/* Ends the program unless the condition holds. */
#define expect(condition) expect_at(condition, #condition, __FILE__, __LINE__)
/* Ends the program if the call fails, and otherwise gives its result. */
#define must(call) must_at(call, #call, __FILE__, __LINE__)

enum side { LEFT, RIGHT };

union address {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
};

static inline void expect_at(bool holds, const char *text, const char *file, int line)
{
	if (holds)
		return;
	fprintf(stderr, "%s:%d: failed: %s (errno: %m)\n", basename(file), line, text);
	exit(1);
}

static inline long must_at(long result, const char *text, const char *file, int line)
{
	expect_at(result >= 0, text, file, line);
	return result;
}

static inline int64_t now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static inline int number_from_environment(const char *name, int otherwise)
{
	return getenv(name) ? atoi(getenv(name)) : otherwise;
}

/* How long to wait for something that has to happen. Only a failing test waits that long. */
static inline int patience_ms(void)
{
	return number_from_environment("FERRY_PATIENCE_SECONDS", 60) *
	       number_from_environment("FERRY_SLOWDOWN", 1) * 1000;
}

static inline int64_t deadline_ns(void)
{
	return now_ns() + patience_ms() * 1000000LL;
}

/* A linear congruential generator, so that a seed means the same with any C library. */
static inline unsigned int random_below(uint64_t *state, unsigned int limit)
{
	*state = *state * 6364136223846793005ULL + 1442695040888963407ULL;
	return (*state >> 33) % limit;
}

static inline int protocol_named(const char *name)
{
	expect(!strcmp(name, "tcp") || !strcmp(name, "ferry"));
	return strcmp(name, "tcp") ? IPPROTO_FERRY : IPPROTO_TCP;
}

/* Moves the calling thread. The first call opens both namespaces, so make it before any thread. */
static inline void enter(enum side side)
{
	static int namespaces[2];

	if (!namespaces[LEFT]) {
		namespaces[LEFT] = must(open("/run/netns/left", O_RDONLY | O_CLOEXEC));
		namespaces[RIGHT] = must(open("/run/netns/right", O_RDONLY | O_CLOEXEC));
	}
	must(setns(namespaces[side], CLONE_NEWNET));
}

static inline int socket_in(enum side side, int family, int type, int protocol)
{
	enter(side);
	return must(socket(family, type, protocol));
}

static inline union address parse_address(const char *text, int port)
{
	union address address = { .v6.sin6_port = htons(port) };

	address.any.sa_family = strchr(text, ':') ? AF_INET6 : AF_INET;
	expect(inet_pton(address.any.sa_family, text, address.any.sa_family == AF_INET ?
			 (void *)&address.v4.sin_addr : (void *)&address.v6.sin6_addr) == 1);
	return address;
}

/* That namespace's address on the first rail. */
static inline union address address_of(enum side side, int family, int port)
{
	if (family == AF_INET)
		return parse_address(side == LEFT ? "10.0.0.1" : "10.0.0.2", port);
	return parse_address(side == LEFT ? "fd00::1" : "fd00::2", port);
}

static inline int bind_to(int fd, union address address)
{
	return bind(fd, &address.any, sizeof(address));
}

static inline int connect_to(int fd, union address address)
{
	return connect(fd, &address.any, sizeof(address));
}

/* Both families keep the port in the same place. */
static inline int port_of(int fd)
{
	union address address;
	socklen_t size = sizeof(address);

	must(getsockname(fd, &address.any, &size));
	return ntohs(address.v4.sin_port);
}

static inline int set_option(int fd, int level, int name, int value)
{
	return setsockopt(fd, level, name, &value, sizeof(value));
}

static inline int get_option(int fd, int level, int name)
{
	socklen_t size = sizeof(int);
	int value = 0;

	must(getsockopt(fd, level, name, &value, &size));
	return value;
}

/* The name is SO_RCVTIMEO or SO_SNDTIMEO. */
static inline void set_timeout(int fd, int name, int ms)
{
	struct timeval timeout = { .tv_sec = ms / 1000, .tv_usec = ms % 1000 * 1000 };

	must(setsockopt(fd, SOL_SOCKET, name, &timeout, sizeof(timeout)));
}

static inline int set_linger(int fd, int seconds)
{
	struct linger linger = { .l_onoff = 1, .l_linger = seconds };

	return setsockopt(fd, SOL_SOCKET, SO_LINGER, &linger, sizeof(linger));
}

static inline void set_nonblocking(int fd, int on)
{
	must(ioctl(fd, FIONBIO, &on));
}

/* Returns a listener on a free port of right's address. */
static inline int listen_in_right(int family, int type, int protocol)
{
	int fd = socket_in(RIGHT, family, type, protocol);

	must(bind_to(fd, address_of(RIGHT, family, 0)));
	must(listen(fd, 16));
	return fd;
}

#endif /* ENDPOINTS_H */
