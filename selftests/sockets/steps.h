/* SPDX-License-Identifier: GPL-2.0 */
/* The steps of socket_sequences: each makes socket calls in a world, and describes the result. */
#ifndef STEPS_H
#define STEPS_H

#include <pthread.h>
#include <stdarg.h>
#include <sys/epoll.h>
#include <sys/sendfile.h>
#include <sys/uio.h>

#include "endpoints.h"

#define PAYLOAD_BYTES	(256 << 10)
/* Nothing listens there. */
#define CLOSED_PORT	9
/* A sequence has settled before each step, so a receive that waits would wait in vain. */
#define BRIEF_MS	1
#define POLL_BITS	(POLLIN | POLLOUT | POLLPRI | POLLRDHUP)

enum role { CLIENT, SERVER, LISTENER, ROLES };
enum send_call { SEND, WRITEV, SENDFILE, SEND_CALLS };

/* The sockets of one protocol. A descriptor is -1 before accept() and after close(). */
struct world {
	int protocol, family;
	int fd[ROLES];
	/* An edge-triggered epoll instance for each socket. */
	int epoll[ROLES];
	int listener_port, client_port;
};

struct text {
	char chars[256];
};

struct step {
	void (*run)(struct world *world, const struct step *step, struct text *result);
	enum role role;
	int size, offset, flags;
	enum send_call call;
	struct text title;
};

/* What is sent, in memory and as a file. */
static unsigned char payload[PAYLOAD_BYTES];
static int payload_file;
static unsigned char received[PAYLOAD_BYTES];
static int splice_pipe[2];

static void append(struct text *text, const char *format, ...)
{
	size_t used = strlen(text->chars);
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(text->chars + used, sizeof(text->chars) - used, format, arguments);
	va_end(arguments);
}

static void append_return(struct text *text, long value)
{
	if (value < 0)
		append(text, " %s", strerrorname_np(errno));
	else
		append(text, " %ld", value);
}

/* Covers the whole buffer, to expose a call that writes more than it reports. */
static void append_received(struct text *text, int size)
{
	uint32_t digest = 0;

	for (int i = 0; i < size; i++)
		digest = digest * 16777619 + received[i];
	append(text, " bytes=%08x", digest);
	memset(received, 0, size);
}

/* Ports differ between the worlds, so a port is described by its owner. */
static void append_address(struct text *text, const struct world *world,
			   const union address *address, socklen_t size)
{
	const void *host = world->family == AF_INET ? (void *)&address->v4.sin_addr :
						      (void *)&address->v6.sin6_addr;
	int port = ntohs(address->v4.sin_port);
	char name[INET6_ADDRSTRLEN];
	const char *owner = "other";

	/* The two namespaces may choose the same number. */
	inet_ntop(world->family, host, name, sizeof(name));
	if (!port)
		owner = "0";
	else if (name[strlen(name) - 1] == '2')
		owner = port == world->listener_port ? "listener" : owner;
	else if (port == world->client_port)
		owner = "client";
	append(text, " family=%d size=%u [%s]:%s", address->any.sa_family, size, name, owner);
}

static void adopt(struct world *world, enum role role, int fd)
{
	struct epoll_event event = { .events = POLL_BITS | EPOLLET };

	world->fd[role] = fd;
	must(epoll_ctl(world->epoll[role], EPOLL_CTL_ADD, fd, &event));
	/* Nagle's algorithm would only make TCP slower to settle. */
	must(set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1));
	set_timeout(fd, SO_RCVTIMEO, BRIEF_MS);
	set_timeout(fd, SO_SNDTIMEO, patience_ms());
}

/* The size is 1 for the listener's port, and 0 for a closed port. */
static void step_connect(struct world *world, const struct step *step, struct text *result)
{
	int port = step->size ? world->listener_port : CLOSED_PORT, fd = world->fd[CLIENT];

	append_return(result, connect_to(fd, address_of(RIGHT, world->family, port)));
}

static void step_accept(struct world *world, const struct step *step, struct text *result)
{
	union address peer = {};
	socklen_t size = sizeof(peer);
	int fd = accept4(world->fd[LISTENER], &peer.any, &size, step->flags);

	append_return(result, fd < 0 ? -1 : 0);
	if (fd < 0)
		return;
	append_address(result, world, &peer, size);
	append(result, " status=%#x cloexec=%d", fcntl(fd, F_GETFL), fcntl(fd, F_GETFD));
	adopt(world, SERVER, fd);
}

static ssize_t send_payload(int fd, const struct step *step)
{
	unsigned char *start = payload + step->offset;
	int head = step->size / 3;
	struct iovec parts[] = {
		{ start, head }, { start, 0 }, { start + head, step->size - head }
	};
	off_t offset = step->offset;

	if (step->call == SEND)
		return send(fd, start, step->size, step->flags);
	if (step->call == WRITEV)
		return writev(fd, parts, ARRAY_SIZE(parts));
	return sendfile(fd, payload_file, &offset, step->size);
}

static void step_send(struct world *world, const struct step *step, struct text *result)
{
	append_return(result, send_payload(world->fd[step->role], step));
}

struct transfer {
	int fd;
	const struct step *step;
	struct text result;
};

static void *send_transfer(void *argument)
{
	struct transfer *transfer = argument;

	append_return(&transfer->result, send_payload(transfer->fd, transfer->step));
	return NULL;
}

/* The peer reads while a thread sends, so the outcome does not depend on any buffer's size. */
static void step_transfer(struct world *world, const struct step *step, struct text *result)
{
	struct transfer transfer = { .fd = world->fd[step->role], .step = step };
	int peer = world->fd[!step->role], unread;
	pthread_t sender;

	must(ioctl(peer, FIONREAD, &unread));
	set_nonblocking(transfer.fd, false);
	set_nonblocking(peer, false);
	must(set_option(peer, SOL_SOCKET, SO_RCVLOWAT, 1));
	set_timeout(peer, SO_RCVTIMEO, patience_ms());
	expect(!pthread_create(&sender, NULL, send_transfer, &transfer));
	append_return(result, recv(peer, received, unread + step->size, MSG_WAITALL));
	pthread_join(sender, NULL);
	set_timeout(peer, SO_RCVTIMEO, BRIEF_MS);
	append_received(result, unread + step->size);
	append(result, " sent%s", transfer.result.chars);
}

static void step_recv(struct world *world, const struct step *step, struct text *result)
{
	append_return(result, recv(world->fd[step->role], received, step->size, step->flags));
	append_received(result, step->size);
}

static void step_readv(struct world *world, const struct step *step, struct text *result)
{
	int head = step->size / 3;
	struct iovec parts[] = { { received + head, step->size - head }, { received, head } };

	append_return(result, readv(world->fd[step->role], parts, ARRAY_SIZE(parts)));
	append_received(result, step->size);
}

/* How much one call moves depends on how the data lies in pages, so this goes on to the end. */
static void step_splice(struct world *world, const struct step *step, struct text *result)
{
	ssize_t moved, total = 0;

	do {
		moved = splice(world->fd[step->role], NULL, splice_pipe[1], NULL,
			       step->size - total, 0);
		if (moved > 0)
			total += must(read(splice_pipe[0], received + total, moved));
	} while (moved > 0 && total < step->size);
	if (moved <= 0)
		append_return(result, moved);
	append(result, " total=%zd", total);
	append_received(result, step->size);
}

static void step_shutdown(struct world *world, const struct step *step, struct text *result)
{
	append_return(result, shutdown(world->fd[step->role], step->flags));
}

/* The size is SO_LINGER's time, or -1 for none. */
static void step_close(struct world *world, const struct step *step, struct text *result)
{
	if (step->size >= 0)
		append_return(result, set_linger(world->fd[step->role], step->size));
	append_return(result, close(world->fd[step->role]));
	world->fd[step->role] = -1;
}

static void step_error(struct world *world, const struct step *step, struct text *result)
{
	errno = get_option(world->fd[step->role], SOL_SOCKET, SO_ERROR);
	append_return(result, errno ? -1 : 0);
}

static void step_low_water(struct world *world, const struct step *step, struct text *result)
{
	int fd = world->fd[step->role];

	append_return(result, set_option(fd, SOL_SOCKET, SO_RCVLOWAT, step->size));
}

static void step_nonblocking(struct world *world, const struct step *step, struct text *result)
{
	int on = step->flags;

	append_return(result, ioctl(world->fd[step->role], FIONBIO, &on));
}

/* The flags are 1 for getpeername(), and 0 for getsockname(). */
static void step_name(struct world *world, const struct step *step, struct text *result)
{
	union address address = {};
	socklen_t size = sizeof(address);
	int fd = world->fd[step->role];
	int status = step->flags ? getpeername(fd, &address.any, &size) :
				   getsockname(fd, &address.any, &size);

	append_return(result, status);
	if (!status)
		append_address(result, world, &address, size);
}

#endif /* STEPS_H */
