// SPDX-License-Identifier: GPL-2.0
/*
 * A client of ferry_socket_server, which needs no IP address on the fabric.
 *
 * It writes TEXT into the first half of the server's segment, and signals. When the server signals
 * back, it reads the answer from the second half. PEER is a GID or a fabric name.
 *
 *	cc -o ferry_socket_client ferry_socket_client.c
 *	./ferry_socket_client PEER PORT TEXT
 */
#include <endian.h>
#include <err.h>
#include <netinet/in.h>
#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <rdma/ferry_socket.h>

#define HALF		2048
#define TIMEOUT_MS	60000

static int connect_to(const char *peer, uint16_t port)
{
	/* With FERRY_SO_PEER, connect() uses only the port of this address. */
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = htons(port) };
	int sock = socket(AF_INET, SOCK_SEQPACKET, IPPROTO_FERRY);

	if (sock < 0)
		err(1, "cannot make a socket (is rdma_ferry_sock loaded?)");
	if (setsockopt(sock, SOL_FERRY, FERRY_SO_PEER, peer, strlen(peer)) ||
	    connect(sock, (struct sockaddr *)&address, sizeof(address)))
		err(1, "cannot connect");
	return sock;
}

static uint64_t receive_key(int sock)
{
	uint64_t key;
	ssize_t length = recv(sock, &key, sizeof(key), 0);

	if (length < 0)
		err(1, "cannot receive the key");
	if (length != sizeof(key))
		errx(1, "the server sent no key");
	return be64toh(key);
}

/* Returns when the bytes have been moved. */
static void transfer(int sock, unsigned long request, uint64_t key, uint64_t offset, void *buffer,
		     size_t length)
{
	struct ferry_transfer arguments = {
		.key = key,
		.offset = offset,
		.address = (uintptr_t)buffer,
		.length = length,
	};

	if (ioctl(sock, request, &arguments))
		err(1, "cannot reach the segment");
}

static void signal_and_wait(int sock)
{
	int signals = eventfd(0, 0);
	/* The socket becomes readable if the server goes away. */
	struct pollfd fds[] = {
		{ .fd = signals, .events = POLLIN },
		{ .fd = sock, .events = POLLIN },
	};

	if (signals < 0 || ioctl(sock, FERRY_IOC_EVENTFD, &signals) ||
	    ioctl(sock, FERRY_IOC_SIGNAL))
		err(1, "cannot signal");
	if (poll(fds, 2, TIMEOUT_MS) <= 0 || !fds[0].revents)
		errx(1, "the server did not answer");
}

int main(int argc, char **argv)
{
	char answer[HALF], *end;
	size_t length;
	uint64_t key;
	long port;
	int sock;

	if (argc != 4)
		errx(2, "usage: ferry_socket_client PEER PORT TEXT");
	port = strtol(argv[2], &end, 10);
	if (*end || port < 1 || port > UINT16_MAX)
		errx(2, "PORT is a number from 1 to 65535");
	length = strlen(argv[3]);
	if (length >= HALF)
		errx(2, "TEXT has at most %d bytes", HALF - 1);

	sock = connect_to(argv[1], port);
	key = receive_key(sock);
	transfer(sock, FERRY_IOC_WRITE, key, 0, argv[3], length + 1);
	printf("wrote %zu bytes\n", length);
	signal_and_wait(sock);
	transfer(sock, FERRY_IOC_READ, key, HALF, answer, sizeof(answer));
	printf("answer: %.*s\n", HALF, answer);
	return 0;
}
