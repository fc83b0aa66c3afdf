// SPDX-License-Identifier: GPL-2.0
/*
 * A server on Ferry's sockets, which shares memory with each client in turn.
 *
 * It exports a segment and sends the key. When the client signals, the first half of the segment
 * holds a string. The server puts that string in capitals into the second half, and signals back.
 *
 *	cc -o ferry_socket_server ferry_socket_server.c
 *	./ferry_socket_server PORT
 */
#include <ctype.h>
#include <endian.h>
#include <err.h>
#include <netinet/in.h>
#include <poll.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <rdma/ferry_socket.h>

#define HALF		2048
#define TIMEOUT_MS	60000

/* Returns false if the client leaves, or stays silent while others may be waiting. */
static bool wait_for_signal(int sock, int signals)
{
	struct pollfd fds[] = {
		{ .fd = signals, .events = POLLIN },
		{ .fd = sock, .events = POLLIN },
	};
	eventfd_t count;

	return poll(fds, 2, TIMEOUT_MS) > 0 && fds[0].revents && !eventfd_read(signals, &count);
}

/* The client can write to the segment at any time, so never rely on finding the string's end. */
static int answer(unsigned char *memory)
{
	int length;

	for (length = 0; length < HALF - 1 && memory[length]; length++)
		memory[HALF + length] = toupper(memory[length]);
	memory[HALF + length] = '\0';
	return length;
}

static void serve(int sock, int signals)
{
	struct ferry_segment segment = {
		.size = 2 * HALF,
		.access = FERRY_SEGMENT_READ | FERRY_SEGMENT_WRITE,
	};
	unsigned char *memory;
	uint64_t key;

	/* The eventfd comes first, because the client may signal as soon as it has the key. */
	if (ioctl(sock, FERRY_IOC_EVENTFD, &signals) || ioctl(sock, FERRY_IOC_EXPORT, &segment)) {
		warn("cannot export a segment");
		return;
	}
	memory = mmap(NULL, segment.size, PROT_READ | PROT_WRITE, MAP_SHARED, sock,
		      segment.map_offset);
	if (memory == MAP_FAILED) {
		warn("cannot map the segment");
		return;
	}

	key = htobe64(segment.key);
	if (send(sock, &key, sizeof(key), MSG_NOSIGNAL) < 0)
		warn("cannot send the key");
	/* The loop also keeps the segment until the client has read the answer and left. */
	while (wait_for_signal(sock, signals)) {
		printf("answered %d bytes\n", answer(memory));
		if (ioctl(sock, FERRY_IOC_SIGNAL))
			warn("cannot signal");
	}
	munmap(memory, segment.size);
}

int main(int argc, char **argv)
{
	/* A client that connects by GID or name reaches only the wildcard address. */
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_addr.s_addr = INADDR_ANY };
	int listener, on = 1;
	char *end;
	long port;

	if (argc != 2)
		errx(2, "usage: ferry_socket_server PORT");
	port = strtol(argv[1], &end, 10);
	if (*end || port < 1 || port > UINT16_MAX)
		errx(2, "PORT is a number from 1 to 65535");
	address.sin_port = htons(port);

	listener = socket(AF_INET, SOCK_SEQPACKET, IPPROTO_FERRY);
	if (listener < 0)
		err(1, "cannot make a socket (is rdma_ferry_sock loaded?)");
	if (setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) ||
	    bind(listener, (struct sockaddr *)&address, sizeof(address)) ||
	    listen(listener, SOMAXCONN))
		err(1, "cannot listen");
	setlinebuf(stdout);
	puts("listening");

	for (;;) {
		int sock, signals;

		sock = accept(listener, NULL, NULL);
		if (sock < 0)
			err(1, "cannot accept");
		signals = eventfd(0, 0);
		if (signals < 0)
			err(1, "cannot make an eventfd");
		serve(sock, signals);
		close(signals);
		close(sock);
	}
}
