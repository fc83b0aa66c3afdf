// SPDX-License-Identifier: GPL-2.0
/*
 * Usage: socket_bench CONTENDER LOAD NUMBER CLIENT-ADDRESS SERVER-ADDRESS
 *
 * Puts a load on ferry, tcp, rsockets or rds, through the same calls for each. The client is in the
 * namespace left and the server in right, except that RDS works only in the initial namespace.
 *
 * These loads run between two processes for NUMBER ms, after an untimed start in which every byte
 * is checked. They print a result, and the bytes that the client has sent.
 *
 *   rtt      the median time of a 64-byte round trip, in ns
 *   stream   bytes a second with writes of 64 KiB, until the server has confirmed the last
 *   connect  the median time to connect, make one such round trip and close, in ns
 *
 * The load "idle" makes NUMBER connections with one round trip on each, prints "ready", and waits
 * to be killed.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <linux/rds.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "../../sockets/endpoints.h"

#define SMALL		64
#define LARGE		(64 << 10)
#define WARM_MS		100
#define LEAST_SAMPLES	5
#define MOST_SAMPLES	100000

/* What the server is to do with a message. */
#define ANSWER		0x1
#define CHECK		0x2
#define QUIT		0x4

struct message {
	uint32_t number, orders;
	unsigned char body[LARGE - 2 * sizeof(uint32_t)];
};

/* The C library's calls, or their namesakes in librdmacm. */
static struct {
	int (*socket)(int family, int type, int protocol);
	int (*bind)(int fd, const struct sockaddr *address, socklen_t size);
	int (*listen)(int fd, int backlog);
	int (*accept)(int fd, struct sockaddr *address, socklen_t *size);
	int (*connect)(int fd, const struct sockaddr *address, socklen_t size);
	int (*getsockname)(int fd, struct sockaddr *address, socklen_t *size);
	int (*setsockopt)(int fd, int level, int name, const void *value, socklen_t size);
	ssize_t (*send)(int fd, const void *buffer, size_t size, int flags);
	ssize_t (*recv)(int fd, void *buffer, size_t size, int flags);
	int (*close)(int fd);
} calls;

static bool is_rds;
static int protocol;
static union address addresses[2];
static size_t message_size = SMALL;
static struct message outgoing, incoming;
static uint64_t bytes_sent;

static void *find_call(void *library, const char *prefix, const char *name)
{
	char symbol[32];
	void *call;

	snprintf(symbol, sizeof(symbol), "%s%s", prefix, name);
	call = dlsym(library, symbol);
	expect(call);
	return call;
}

/* librdmacm is loaded here, so that building the tests does not need its headers. */
static void choose_contender(const char *name)
{
	bool is_rsockets = !strcmp(name, "rsockets");
	void *library = dlopen(is_rsockets ? "librdmacm.so.1" : NULL, RTLD_NOW);
	const char *prefix = is_rsockets ? "r" : "";

	expect(library);
	is_rds = !strcmp(name, "rds");
	protocol = is_rsockets || is_rds ? 0 : protocol_named(name);
	calls.socket = find_call(library, prefix, "socket");
	calls.bind = find_call(library, prefix, "bind");
	calls.listen = find_call(library, prefix, "listen");
	calls.accept = find_call(library, prefix, "accept");
	calls.connect = find_call(library, prefix, "connect");
	calls.getsockname = find_call(library, prefix, "getsockname");
	calls.setsockopt = find_call(library, prefix, "setsockopt");
	calls.send = find_call(library, prefix, "send");
	calls.recv = find_call(library, prefix, "recv");
	calls.close = find_call(library, prefix, "close");
}

static int without_delay(int fd)
{
	int on = 1;

	must(calls.setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)));
	return fd;
}

/* Naming the transport keeps RDS from choosing TCP or its loopback. */
static int open_socket(void)
{
	int fd;

	if (!is_rds)
		return without_delay(must(calls.socket(AF_INET, SOCK_STREAM, protocol)));
	fd = must(calls.socket(AF_RDS, SOCK_SEQPACKET, 0));
	must(set_option(fd, SOL_RDS, SO_RDS_TRANSPORT, RDS_TRANS_IB));
	/* With both ends on one machine, a sender may never learn that congestion has ended. */
	must(set_option(fd, SOL_SOCKET, SO_RCVBUFFORCE, 256 << 20));
	must(set_option(fd, SOL_SOCKET, SO_SNDBUFFORCE, 1 << 20));
	return fd;
}

/* Also sets the server's port in `addresses`. */
static int open_listener(void)
{
	socklen_t size = sizeof(struct sockaddr_in);
	int fd = open_socket();

	must(calls.bind(fd, &addresses[RIGHT].any, size));
	if (!is_rds)
		must(calls.listen(fd, 128));
	must(calls.getsockname(fd, &addresses[RIGHT].any, &size));
	return fd;
}

static int open_client(void)
{
	int fd = open_socket();

	if (is_rds)
		must(calls.bind(fd, &addresses[LEFT].any, sizeof(struct sockaddr_in)));
	must(calls.connect(fd, &addresses[RIGHT].any, sizeof(struct sockaddr_in)));
	return fd;
}

/* RDS has no connections, so its one socket answers whoever has sent the first message. */
static int take_client(int listener)
{
	union address peer;
	socklen_t size = sizeof(peer);

	if (!is_rds)
		return without_delay(must(calls.accept(listener, NULL, NULL)));
	must(recvfrom(listener, &incoming, 1, MSG_PEEK, &peer.any, &size));
	must(calls.connect(listener, &peer.any, size));
	return listener;
}

static void send_all(int fd, const struct message *message, size_t size)
{
	for (size_t done = 0; done < size;)
		done += must(calls.send(fd, (const char *)message + done, size - done, 0));
}

/* Returns false at the end of the stream. */
static bool receive_all(int fd, size_t size)
{
	for (size_t done = 0; done < size;) {
		ssize_t part = must(calls.recv(fd, (char *)&incoming + done, size - done, 0));

		if (!part) {
			expect(!done);
			return false;
		}
		done += part;
	}
	return true;
}

/* Returns false once the client has closed, or has ordered the end. */
static bool serve_message(int fd)
{
	static uint32_t number;

	if (!receive_all(fd, message_size))
		return false;
	expect(incoming.number == ++number);
	if (incoming.orders & CHECK)
		expect(!memcmp(incoming.body, outgoing.body,
			       message_size - (sizeof(incoming) - sizeof(incoming.body))));
	if (incoming.orders & ANSWER)
		send_all(fd, &incoming, SMALL);
	return !(incoming.orders & QUIT);
}

static void send_message(int fd, uint32_t orders)
{
	outgoing.number++;
	outgoing.orders = orders;
	send_all(fd, &outgoing, message_size);
	bytes_sent += message_size;
}

static void exchange(int fd, uint32_t orders)
{
	send_message(fd, orders | ANSWER);
	expect(receive_all(fd, SMALL) && !memcmp(&incoming, &outgoing, SMALL));
}

static void exchange_on_new_connection(int held, uint32_t orders)
{
	int fd = open_client();

	(void)held;
	exchange(fd, orders);
	must(calls.close(fd));
}

static int compare_samples(const void *a, const void *b)
{
	const int64_t *first = a, *second = b;

	return (*first > *second) - (*first < *second);
}

static int64_t median_ns(void (*action)(int fd, uint32_t orders), int fd, uint32_t orders, int ms)
{
	static int64_t samples[MOST_SAMPLES];
	int64_t last = now_ns(), end = last + ms * 1000000LL;
	int count = 0;

	while (count < LEAST_SAMPLES || (last < end && count < MOST_SAMPLES)) {
		action(fd, orders);
		samples[count] = now_ns() - last;
		last += samples[count++];
	}
	qsort(samples, count, sizeof(*samples), compare_samples);
	return samples[count / 2];
}

static int64_t bytes_per_second(int fd, uint32_t orders, int ms)
{
	int64_t start = now_ns(), before = bytes_sent;

	while (now_ns() - start < ms * 1000000LL)
		send_message(fd, orders);
	exchange(fd, orders);
	return (bytes_sent - before) * 1e9 / (now_ns() - start);
}

static int64_t run_load(const char *load, int fd, uint32_t orders, int ms)
{
	if (!strcmp(load, "stream"))
		return bytes_per_second(fd, orders, ms);
	if (!strcmp(load, "connect"))
		return median_ns(exchange_on_new_connection, fd, orders, ms);
	expect(!strcmp(load, "rtt"));
	return median_ns(exchange, fd, orders, ms);
}

static void run_server(bool connects, int port_pipe)
{
	int listener, fd;

	must(prctl(PR_SET_PDEATHSIG, SIGKILL));
	if (!is_rds)
		enter(RIGHT);
	listener = open_listener();
	must(write(port_pipe, &addresses[RIGHT], sizeof(*addresses)));
	fd = take_client(listener);
	while (!(incoming.orders & QUIT)) {
		if (connects)
			fd = take_client(listener);
		while (serve_message(fd))
			continue;
		if (connects)
			must(calls.close(fd));
		else
			expect(incoming.orders & QUIT);
	}
}

/* While new connections are timed, a first one stays open, so that the peer has a session. */
static void run_timed(const char *load, int ms)
{
	bool connects = !strcmp(load, "connect");
	int port_pipe[2], fd, status;
	int64_t result;
	pid_t server;

	if (!strcmp(load, "stream"))
		message_size = LARGE;
	must(pipe(port_pipe));
	server = must(fork());
	if (!server) {
		run_server(connects, port_pipe[1]);
		exit(0);
	}
	close(port_pipe[1]);
	if (!is_rds)
		enter(LEFT);
	expect(read(port_pipe[0], &addresses[RIGHT], sizeof(*addresses)) == sizeof(*addresses));
	fd = open_client();
	run_load(load, fd, CHECK, WARM_MS);
	result = run_load(load, fd, 0, ms);
	/* The server exits at this order, which could keep an answer from arriving. */
	send_message(connects ? open_client() : fd, QUIT);
	expect(waitpid(server, &status, 0) == server && status == 0);
	printf("%lld %llu\n", (long long)result, (unsigned long long)bytes_sent);
}

static void hold_idle(int count)
{
	int listener;

	enter(RIGHT);
	listener = open_listener();
	enter(LEFT);
	while (count--) {
		int client = open_client(), server = take_client(listener);

		send_message(client, CHECK | ANSWER);
		expect(serve_message(server) && receive_all(client, SMALL));
	}
	puts("ready");
	fflush(stdout);
	pause();
}

int main(int argc, char **argv)
{
	uint64_t random = 1;

	expect(argc == 6);
	choose_contender(argv[1]);
	addresses[LEFT] = parse_address(argv[4], 0);
	addresses[RIGHT] = parse_address(argv[5], 0);
	for (size_t i = 0; i < sizeof(outgoing.body); i++)
		outgoing.body[i] = random_below(&random, 256);
	if (!strcmp(argv[2], "idle")) {
		hold_idle(atoi(argv[3]));
	} else {
		alarm(patience_ms() / 1000);
		run_timed(argv[2], atoi(argv[3]));
	}
	return 0;
}
