// SPDX-License-Identifier: GPL-2.0
/*
 * The part of libferry-preload.so that sends a program's SA queries through ferryd, if the program
 * may not open umad itself.
 *
 * The descriptor of such a port is a connection to ferryd. A real port is never a socket.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/umad.h>
#include <infiniband/umad_types.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ferryd.h"

/* A program that calls one of these functions has libibumad, which has them all. */
#define NEXT(function) ((typeof(&function))next_function("libibumad.so.3", #function))

/* The agents that umad_register() gives out. Only the first may send. */
enum { SA_AGENT, OTHER_AGENT };

/* The port on which this thread has sent a request, and has not yet waited for the reply. */
static __thread int awaited_fd = -1;

static bool is_proxied(int fd)
{
	struct stat status;

	return !fstat(fd, &status) && S_ISSOCK(status.st_mode);
}

/* libibumad returns an error in both ways. */
static int fail(int error)
{
	errno = error;
	return -error;
}

static int open_proxy(const char *ca_name, int portnum)
{
	struct ferryd_sa_open request = { .kind = FERRYD_SA };
	int32_t refusal;
	umad_port_t port;
	int fd;

	/* This chooses the default device and port as the real call does, from sysfs. */
	if (NEXT(umad_get_port)(ca_name, portnum, &port))
		return -1;
	request.port = port.portnum;
	snprintf(request.device, sizeof(request.device), "%s", port.ca_name);
	NEXT(umad_release_port)(&port);

	fd = ferryd_connect();
	if (fd >= 0 && (ferryd_send(fd, &request, sizeof(request)) ||
			ferryd_receive(fd, &refusal, sizeof(refusal), 0) || refusal)) {
		close(fd);
		return -1;
	}
	return fd;
}

int umad_open_port(const char *ca_name, int portnum)
{
	int real = NEXT(umad_open_port)(ca_name, portnum);
	int saved_errno = errno;
	int proxy = real < 0 ? open_proxy(ca_name, portnum) : -1;

	errno = saved_errno;
	return proxy < 0 ? real : proxy;
}

/* libibmad registers several classes when it opens a port, even to use only the SA's. */
int umad_register(int fd, int mgmt_class, int mgmt_version, uint8_t rmpp_version,
		  long method_mask[16 / sizeof(long)])
{
	if (!is_proxied(fd))
		return NEXT(umad_register)(fd, mgmt_class, mgmt_version, rmpp_version, method_mask);
	return mgmt_class == UMAD_CLASS_SUBN_ADM ? SA_AGENT : OTHER_AGENT;
}

int umad_unregister(int fd, int agentid)
{
	return is_proxied(fd) ? 0 : NEXT(umad_unregister)(fd, agentid);
}

int umad_send(int fd, int agentid, void *umad, int length, int timeout_ms, int retries)
{
	struct ferryd_sa_request request = { .agent = agentid };

	if (!is_proxied(fd))
		return NEXT(umad_send)(fd, agentid, umad, length, timeout_ms, retries);
	if (agentid != SA_AGENT)
		return fail(EPERM);
	if (length < 0 || length > FERRYD_MAD_BYTES)
		return fail(EINVAL);

	memcpy(request.mad, NEXT(umad_get_mad)(umad), length);
	if (ferryd_send(fd, &request, sizeof(request)))
		return fail(errno);
	awaited_fd = fd;
	return 0;
}

int umad_recv(int fd, void *umad, int *length, int timeout_ms)
{
	struct pollfd readable = { .fd = fd, .events = POLLIN };
	struct ib_user_mad *header = umad;
	struct ferryd_sa_reply reply;
	int ready, room;

	if (!is_proxied(fd))
		return NEXT(umad_recv)(fd, umad, length, timeout_ms);
	if (!umad || !length || *length < 0)
		return fail(EINVAL);

	/* The program's timeout is meant for the SA, and not for ferryd's queue. */
	if (timeout_ms > 0 && fd == awaited_fd)
		timeout_ms = FERRYD_PATIENCE_SECONDS * 1000;
	awaited_fd = -1;

	ready = poll(&readable, 1, timeout_ms);
	if (!ready)
		return fail(timeout_ms ? ETIMEDOUT : EWOULDBLOCK);
	if (ready < 0 || ferryd_receive(fd, &reply, sizeof(reply), MSG_PEEK))
		return fail(errno);

	/* The program has to come back with a larger buffer. */
	room = *length;
	*length = reply.length;
	if (reply.length > (uint32_t)room)
		return fail(ENOSPC);

	if (ferryd_receive(fd, &reply, sizeof(reply), 0) ||
	    ferryd_receive(fd, NEXT(umad_get_mad)(umad), reply.length, 0))
		return fail(errno);
	header->agent_id = reply.agent;
	header->status = reply.error;
	header->length = NEXT(umad_size)() + reply.length;
	return reply.agent;
}
