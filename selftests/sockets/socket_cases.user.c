// SPDX-License-Identifier: GPL-2.0
/*
 * Usage: socket_cases [tcp|ferry CASE]
 *
 * Runs one case of the behaviour of streams that socket_sequences does not reach. Each case has to
 * pass on both protocols. Without arguments, the program lists the cases.
 */
#define _GNU_SOURCE
#include <sys/epoll.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "endpoints.h"
#include "uring.h"

#define CHUNK		(32 << 10)
/* A prime, so that no misplaced page or frame can match. */
#define PERIOD		251
#define LARGE		(2 << 20)
#define TIMEOUT_MS	100

struct pair {
	int client, server;
};

static int protocol;
/* The stream's byte at position N is pattern[N % PERIOD]. */
static unsigned char pattern[PERIOD + CHUNK];

static int connect_from_left(int family, int port)
{
	int fd = socket_in(LEFT, family, SOCK_STREAM, protocol);

	must(connect_to(fd, address_of(RIGHT, family, port)));
	return fd;
}

static struct pair connected_pair(void)
{
	int listener = listen_in_right(AF_INET, SOCK_STREAM, protocol);
	struct pair pair = { .client = connect_from_left(AF_INET, port_of(listener)) };

	pair.server = must(accept(listener, NULL, NULL));
	close(listener);
	return pair;
}

static size_t chunk_of(size_t size)
{
	return size < CHUNK ? size : CHUNK;
}

static void send_range(int fd, size_t from, size_t to)
{
	while (from < to)
		from += must(send(fd, pattern + from % PERIOD, chunk_of(to - from), 0));
}

static void expect_range(int fd, size_t from, size_t to)
{
	unsigned char buffer[CHUNK];

	while (from < to) {
		ssize_t size = recv(fd, buffer, chunk_of(to - from), 0);

		expect(size > 0);
		expect(!memcmp(buffer, pattern + from % PERIOD, size));
		from += size;
	}
}

static void expect_end(int fd)
{
	char byte;

	expect(recv(fd, &byte, 1, 0) == 0);
}

static void exchange(struct pair pair)
{
	send_range(pair.client, 0, 1000);
	expect_range(pair.server, 0, 1000);
	send_range(pair.server, 7, 1000);
	expect_range(pair.client, 7, 1000);
}

/* Sends from that position until a call fails, which has to be with that error. */
static size_t send_until(int error, int fd, size_t position)
{
	ssize_t size;

	while ((size = send(fd, pattern + position % PERIOD, CHUNK, 0)) > 0)
		position += size;
	expect(size < 0 && errno == error);
	return position;
}

static void expect_success(pid_t child)
{
	int status;

	expect(waitpid(child, &status, 0) == child && status == 0);
}

static void io_uring_connects_and_accepts(void)
{
	int listener = listen_in_right(AF_INET, SOCK_STREAM, protocol);
	struct pair pair = { socket_in(LEFT, AF_INET, SOCK_STREAM, protocol), -1 };
	union address address = address_of(RIGHT, AF_INET, port_of(listener));
	struct uring acceptor = uring_open(), connector = uring_open();

	uring_submit(&acceptor, (struct io_uring_sqe){
		.opcode = IORING_OP_ACCEPT, .fd = listener });
	expect(!uring_has_completion(&acceptor));
	uring_submit(&connector, (struct io_uring_sqe){
		.opcode = IORING_OP_CONNECT, .fd = pair.client,
		.addr = (uintptr_t)&address, .off = sizeof(address) });
	expect(uring_wait(&connector).res == 0);
	pair.server = must(uring_wait(&acceptor).res);
	exchange(pair);
}

/* With MSG_WAITALL, io_uring goes on each time that the socket wakes it. */
static void io_uring_sends_and_receives(void)
{
	static unsigned char sent[LARGE / 2], received[LARGE / 2];
	struct pair pair = connected_pair();
	struct uring ring = uring_open();

	for (size_t i = 0; i < sizeof(sent); i++)
		sent[i] = i % PERIOD;
	uring_submit(&ring, (struct io_uring_sqe){
		.opcode = IORING_OP_RECV, .fd = pair.server, .addr = (uintptr_t)received,
		.len = sizeof(received), .msg_flags = MSG_WAITALL });
	expect(!uring_has_completion(&ring));
	uring_submit(&ring, (struct io_uring_sqe){
		.opcode = IORING_OP_SEND, .fd = pair.client, .addr = (uintptr_t)sent,
		.len = sizeof(sent), .msg_flags = MSG_WAITALL });
	expect(uring_wait(&ring).res == sizeof(sent));
	expect(uring_wait(&ring).res == sizeof(sent));
	expect(!memcmp(sent, received, sizeof(sent)));
}

/* Each send fills several buffers, and the end of the stream follows the last send at once. */
static void io_uring_multishot_receives(void)
{
	enum { BUFFERS = 64, SIZE = 1000, SENDS = 3, SENT = 3500 };
	static unsigned char buffers[BUFFERS][SIZE];
	struct pair pair = connected_pair();
	struct uring ring = uring_open();
	struct completion done;
	size_t position = 0;

	uring_submit(&ring, (struct io_uring_sqe){
		.opcode = IORING_OP_PROVIDE_BUFFERS, .fd = BUFFERS,
		.addr = (uintptr_t)buffers, .len = SIZE });
	must(uring_wait(&ring).res);
	uring_submit(&ring, (struct io_uring_sqe){
		.opcode = IORING_OP_RECV, .fd = pair.server,
		.ioprio = IORING_RECV_MULTISHOT, .flags = IOSQE_BUFFER_SELECT });
	for (size_t sends = 1; sends <= SENDS; sends++) {
		send_range(pair.client, position, sends * SENT);
		if (sends == SENDS)
			close(pair.client);
		for (; position < sends * SENT; position += done.res) {
			done = uring_wait(&ring);
			expect(done.res > 0 && done.flags & IORING_CQE_F_MORE);
			expect(!memcmp(buffers[done.flags >> IORING_CQE_BUFFER_SHIFT],
				       pattern + position % PERIOD, done.res));
		}
	}
	done = uring_wait(&ring);
	expect(done.res == 0 && !(done.flags & IORING_CQE_F_MORE));
}

static void io_uring_polls(void)
{
	struct pair pair = connected_pair();
	struct uring ring = uring_open();
	struct io_uring_sqe request = {
		.opcode = IORING_OP_POLL_ADD, .fd = pair.server, .poll32_events = POLLIN
	};

	uring_submit(&ring, request);
	expect(!uring_has_completion(&ring));
	send_range(pair.client, 0, 1);
	expect((must(uring_wait(&ring).res) & (POLLIN | POLLRDHUP)) == POLLIN);
	request.poll32_events = POLLRDHUP;
	uring_submit(&ring, request);
	expect(!uring_has_completion(&ring));
	must(shutdown(pair.client, SHUT_WR));
	expect(must(uring_wait(&ring).res) & POLLRDHUP);
}

/* The child accepts on its parent's listener, and its exit leaves the parent's socket open. */
static void fork_shares_sockets(void)
{
	int listener = listen_in_right(AF_INET, SOCK_STREAM, protocol);
	int client = connect_from_left(AF_INET, port_of(listener));
	struct pair pair = connected_pair();
	pid_t child = must(fork());

	if (!child) {
		send_range(must(accept(listener, NULL, NULL)), 0, 1000);
		send_range(pair.client, 0, 1000);
		exit(0);
	}
	expect_success(child);
	expect_range(client, 0, 1000);
	expect_end(client);
	send_range(pair.client, 1000, 2000);
	expect_range(pair.server, 0, 2000);
}

static void exec_keeps_a_socket(void)
{
	struct pair pair = connected_pair();
	pid_t child = must(fork());

	if (!child) {
		must(dup2(pair.server, STDIN_FILENO));
		must(dup2(pair.server, STDOUT_FILENO));
		must(execlp("cat", "cat", NULL));
	}
	close(pair.server);
	send_range(pair.client, 0, 10000);
	must(shutdown(pair.client, SHUT_WR));
	expect_range(pair.client, 0, 10000);
	expect_end(pair.client);
	expect_success(child);
}

/* Data arrives while the only reference to the socket is in flight. */
static void a_descriptor_is_passed(void)
{
	union {
		struct cmsghdr header;
		char space[CMSG_SPACE(sizeof(int))];
	} control = { .header = { CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS } };
	struct msghdr message = { .msg_control = &control, .msg_controllen = sizeof(control) };
	struct pair pair;
	int courier[2];
	pid_t child;

	must(socketpair(AF_UNIX, SOCK_DGRAM, 0, courier));
	pair = connected_pair();
	memcpy(CMSG_DATA(&control.header), &pair.server, sizeof(int));
	must(sendmsg(courier[0], &message, 0));
	close(pair.server);
	send_range(pair.client, 0, 1000);
	child = must(fork());
	if (!child) {
		must(recvmsg(courier[1], &message, 0));
		memcpy(&pair.server, CMSG_DATA(&control.header), sizeof(int));
		expect_range(pair.server, 0, 1000);
		send_range(pair.server, 1000, 2000);
		exit(0);
	}
	expect_range(pair.client, 1000, 2000);
	expect_end(pair.client);
	expect_success(child);
}

/* Asks for a buffer of megabytes and fills it, while the peer reads nothing. */
static size_t fill_large_buffer(int fd)
{
	size_t sent;

	must(set_option(fd, SOL_SOCKET, SO_SNDBUFFORCE, LARGE));
	for (sent = 0; sent < LARGE; sent += CHUNK)
		send_range(fd, sent, sent + CHUNK);
	return sent;
}

static void megabytes_arrive_after_close(void)
{
	struct pair pair = connected_pair();
	size_t sent = fill_large_buffer(pair.client);

	must(close(pair.client));
	expect_range(pair.server, 0, sent);
	expect_end(pair.server);
}

static void megabytes_arrive_after_exit(void)
{
	struct pair pair = connected_pair();
	pid_t child = must(fork());

	if (!child) {
		fill_large_buffer(pair.server);
		exit(0);
	}
	close(pair.server);
	expect_success(child);
	expect_range(pair.client, 0, LARGE);
	expect_end(pair.client);
}

/* After each EAGAIN, reading all that was sent has to bring an edge. */
static void back_pressure_ends_with_an_edge(void)
{
	struct epoll_event event = { .events = EPOLLOUT | EPOLLET };
	struct pair pair = connected_pair();
	int epoll = must(epoll_create1(0));
	size_t taken = 0;

	must(set_option(pair.client, SOL_SOCKET, SO_SNDBUF, CHUNK));
	set_nonblocking(pair.client, true);
	must(epoll_ctl(epoll, EPOLL_CTL_ADD, pair.client, &event));
	expect(epoll_wait(epoll, &event, 1, 0) == 1);
	for (int round = 0; round < 4; round++) {
		size_t sent = send_until(EAGAIN, pair.client, taken);

		expect(sent > taken);
		expect_range(pair.server, taken, sent);
		taken = sent;
		expect(epoll_wait(epoll, &event, 1, -1) == 1 && event.events == EPOLLOUT);
	}
}

/* The kernel counts timeouts in ticks, so one may end a tick early. */
static bool has_timed_out(int64_t start)
{
	return now_ns() - start >= (TIMEOUT_MS - 10) * 1000000LL;
}

static void timeouts_end_waits(void)
{
	int listener = listen_in_right(AF_INET, SOCK_STREAM, protocol);
	struct pair pair = connected_pair();
	int64_t start = now_ns();
	size_t sent;
	char byte;

	set_timeout(listener, SO_RCVTIMEO, TIMEOUT_MS);
	expect(accept(listener, NULL, NULL) < 0 && errno == EAGAIN && has_timed_out(start));
	set_timeout(pair.client, SO_RCVTIMEO, TIMEOUT_MS);
	start = now_ns();
	expect(recv(pair.client, &byte, 1, 0) < 0 && errno == EAGAIN && has_timed_out(start));
	must(set_option(pair.client, SOL_SOCKET, SO_SNDBUF, CHUNK));
	set_timeout(pair.client, SO_SNDTIMEO, TIMEOUT_MS);
	start = now_ns();
	sent = send_until(EAGAIN, pair.client, 0);
	expect(has_timed_out(start));
	close(pair.client);
	expect_range(pair.server, 0, sent);
	expect_end(pair.server);
}

static _Atomic int alarms, wake_fd = -1;

/* Sends a byte at the third alarm, if wake_fd is set. */
static void on_alarm(int signal)
{
	(void)signal;
	if (++alarms == 3 && wake_fd >= 0)
		send(wake_fd, pattern, 1, MSG_DONTWAIT);
}

/* The alarms repeat, since the first may come before the call has started to wait. */
static void start_alarms(int flags)
{
	struct sigaction action = { .sa_handler = on_alarm, .sa_flags = flags };
	struct itimerval timer = { .it_interval.tv_usec = 50000, .it_value.tv_usec = 50000 };

	must(sigaction(SIGALRM, &action, NULL));
	must(setitimer(ITIMER_REAL, &timer, NULL));
}

static void signals_interrupt_waits(void)
{
	int listener = listen_in_right(AF_INET, SOCK_STREAM, protocol);
	struct pair pair = connected_pair();
	size_t sent;
	char byte;

	start_alarms(0);
	expect(accept(listener, NULL, NULL) < 0 && errno == EINTR);
	expect(recv(pair.client, &byte, 1, 0) < 0 && errno == EINTR);
	must(set_option(pair.client, SOL_SOCKET, SO_SNDBUF, CHUNK));
	sent = send_until(EINTR, pair.client, 0);
	start_alarms(SA_RESTART);
	expect_range(pair.server, 0, sent);
}

/* SA_RESTART resumes a wait, unless the wait has a timeout. */
static void signals_restart_waits(void)
{
	struct pair pair = connected_pair();
	char byte;

	wake_fd = pair.server;
	start_alarms(SA_RESTART);
	expect_range(pair.client, 0, 1);
	set_timeout(pair.client, SO_RCVTIMEO, patience_ms());
	expect(recv(pair.client, &byte, 1, 0) < 0 && errno == EINTR);
}

static void expect_sigio(const sigset_t *signals, int fd)
{
	siginfo_t info;

	must(sigwaitinfo(signals, &info));
	expect(info.si_fd == fd);
}

/* F_SETSIG makes the signal name its descriptor. */
static void ask_for_sigio(int fd)
{
	must(fcntl(fd, F_SETOWN, getpid()));
	must(fcntl(fd, F_SETSIG, SIGIO));
	must(fcntl(fd, F_SETFL, O_ASYNC));
}

static void sigio_announces_connections_data_and_the_end(void)
{
	int listener = listen_in_right(AF_INET, SOCK_STREAM, protocol), client, server;
	struct timespec no_wait = {};
	sigset_t signals;

	sigemptyset(&signals);
	sigaddset(&signals, SIGIO);
	must(sigprocmask(SIG_BLOCK, &signals, NULL));
	ask_for_sigio(listener);
	client = connect_from_left(AF_INET, port_of(listener));
	expect_sigio(&signals, listener);
	server = must(accept(listener, NULL, NULL));
	close(listener);
	sigtimedwait(&signals, NULL, &no_wait);
	ask_for_sigio(server);
	send_range(client, 0, 1);
	expect_sigio(&signals, server);
	expect_range(server, 0, 1);
	close(client);
	expect_sigio(&signals, server);
	expect_end(server);
}

static int listen_on_ipv6_wildcard(int only_ipv6)
{
	int fd = socket_in(RIGHT, AF_INET6, SOCK_STREAM, protocol);

	must(set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, only_ipv6));
	must(bind_to(fd, parse_address("::", 0)));
	must(listen(fd, 16));
	return fd;
}

static void expect_accepted(int listener, int client, const char *local, const char *remote)
{
	union address found, expected = parse_address(remote, port_of(client));
	socklen_t size = sizeof(found);
	struct pair pair = { client, must(accept(listener, &found.any, &size)) };

	expect(size == sizeof(found.v6) && !memcmp(&found, &expected, size));
	expected = parse_address(local, port_of(listener));
	must(getsockname(pair.server, &found.any, &size));
	expect(size == sizeof(found.v6) && !memcmp(&found, &expected, size));
	exchange(pair);
}

static void a_listener_has_dual_stacks(void)
{
	int listener = listen_on_ipv6_wildcard(false), port = port_of(listener);
	int client = socket_in(LEFT, AF_INET6, SOCK_STREAM, protocol);

	expect_accepted(listener, connect_from_left(AF_INET6, port), "fd00::2", "fd00::1");
	expect_accepted(listener, connect_from_left(AF_INET, port), "::ffff:10.0.0.2",
			"::ffff:10.0.0.1");
	must(connect_to(client, parse_address("::ffff:10.0.0.2", port)));
	expect_accepted(listener, client, "::ffff:10.0.0.2", "::ffff:10.0.0.1");

	port = port_of(listen_on_ipv6_wildcard(true));
	client = socket_in(LEFT, AF_INET, SOCK_STREAM, protocol);
	expect(connect_to(client, address_of(RIGHT, AF_INET, port)) < 0 && errno == ECONNREFUSED);
}

/* Returns the index of the listener that has taken a new connection. */
static int connect_to_group(struct pollfd *listeners, int port)
{
	struct pair pair = { .client = connect_from_left(AF_INET, port) };
	int index;

	expect(poll(listeners, 2, -1) == 1);
	index = listeners[1].revents != 0;
	pair.server = must(accept(listeners[index].fd, NULL, NULL));
	exchange(pair);
	close(pair.client);
	close(pair.server);
	return index;
}

static void reuseport_shares_connections(void)
{
	struct pollfd listeners[2];
	int port = 0, served = 0;

	for (int i = 0; i < 2; i++) {
		int fd = socket_in(RIGHT, AF_INET, SOCK_STREAM, protocol);

		must(set_option(fd, SOL_SOCKET, SO_REUSEPORT, 1));
		must(bind_to(fd, address_of(RIGHT, AF_INET, port)));
		must(listen(fd, 16));
		port = port_of(fd);
		listeners[i] = (struct pollfd){ .fd = fd, .events = POLLIN };
	}
	/* A fair choice leaves out one listener 64 times in a row with a chance of 2^-63. */
	for (int tries = 0; served != 3; tries++) {
		expect(tries < 64);
		served |= 1 << connect_to_group(listeners, port);
	}
	close(listeners[0].fd);
	listeners[0].fd = -1;
	for (int i = 0; i < 4; i++)
		expect(connect_to_group(listeners, port) == 1);
}

static void accepted_sockets_inherit_options(void)
{
	static const struct {
		int level, name, value;
	} options[] = {
		{ SOL_SOCKET, SO_KEEPALIVE, 1 },	{ SOL_SOCKET, SO_REUSEADDR, 1 },
		{ SOL_SOCKET, SO_SNDBUF, 50000 },	{ SOL_SOCKET, SO_RCVBUF, 60000 },
		{ SOL_SOCKET, SO_RCVLOWAT, 10 },	{ IPPROTO_IP, IP_TOS, 0x10 },
		{ IPPROTO_TCP, TCP_NODELAY, 1 },	{ IPPROTO_TCP, TCP_KEEPIDLE, 77 },
		{ IPPROTO_TCP, TCP_KEEPINTVL, 11 },	{ IPPROTO_TCP, TCP_KEEPCNT, 4 },
		{ IPPROTO_TCP, TCP_USER_TIMEOUT, 600000 },
	};
	int listener = listen_in_right(AF_INET, SOCK_STREAM, protocol);
	struct timeval timeout;
	struct linger linger;
	struct pair pair;
	socklen_t size;

	for (size_t i = 0; i < ARRAY_SIZE(options); i++)
		must(set_option(listener, options[i].level, options[i].name, options[i].value));
	set_timeout(listener, SO_RCVTIMEO, 700000);
	must(set_linger(listener, 5));
	pair.client = connect_from_left(AF_INET, port_of(listener));
	pair.server = must(accept(listener, NULL, NULL));
	for (size_t i = 0; i < ARRAY_SIZE(options); i++) {
		int level = options[i].level, name = options[i].name;
		bool doubled = level == SOL_SOCKET && (name == SO_SNDBUF || name == SO_RCVBUF);
		int value = get_option(pair.server, level, name);

		printf("level %d, option %d: %d\n", level, name, value);
		expect(value == options[i].value << doubled);
	}
	size = sizeof(timeout);
	must(getsockopt(pair.server, SOL_SOCKET, SO_RCVTIMEO, &timeout, &size));
	expect(timeout.tv_sec == 700);
	size = sizeof(linger);
	must(getsockopt(pair.server, SOL_SOCKET, SO_LINGER, &linger, &size));
	expect(linger.l_onoff && linger.l_linger == 5);
	expect(get_option(listener, SOL_SOCKET, SO_ACCEPTCONN) == 1);
	expect(get_option(pair.server, SOL_SOCKET, SO_ACCEPTCONN) == 0);
	expect(get_option(pair.server, SOL_SOCKET, SO_TYPE) == SOCK_STREAM);
	expect(get_option(pair.server, SOL_SOCKET, SO_PROTOCOL) == IPPROTO_TCP);
	exchange(pair);
}

#define CASE(function) { #function, function }

static const struct {
	const char *name;
	void (*run)(void);
} cases[] = {
	CASE(io_uring_connects_and_accepts),
	CASE(io_uring_sends_and_receives),
	CASE(io_uring_multishot_receives),
	CASE(io_uring_polls),
	CASE(fork_shares_sockets),
	CASE(exec_keeps_a_socket),
	CASE(a_descriptor_is_passed),
	CASE(megabytes_arrive_after_close),
	CASE(megabytes_arrive_after_exit),
	CASE(back_pressure_ends_with_an_edge),
	CASE(timeouts_end_waits),
	CASE(signals_interrupt_waits),
	CASE(signals_restart_waits),
	CASE(sigio_announces_connections_data_and_the_end),
	CASE(a_listener_has_dual_stacks),
	CASE(reuseport_shares_connections),
	CASE(accepted_sockets_inherit_options),
};

/* The cases wait without a limit. This ends a case that hangs, together with its children. */
static void start_watchdog(void)
{
	struct sigevent event = { .sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1 };
	struct itimerspec limit = { .it_value.tv_sec = patience_ms() / 1000 };
	timer_t timer;

	must(setpgid(0, 0));
	must(timer_create(CLOCK_MONOTONIC, &event, &timer));
	must(timer_settime(timer, 0, &limit, NULL));
}

static void give_up(int signal)
{
	(void)signal;
	dprintf(STDERR_FILENO, "the case hangs\n");
	kill(0, SIGKILL);
}

int main(int argc, char **argv)
{
	expect(argc == 1 || argc == 3);
	for (size_t i = 0; i < sizeof(pattern); i++)
		pattern[i] = i % PERIOD;
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		if (argc == 1) {
			puts(cases[i].name);
		} else if (!strcmp(argv[2], cases[i].name)) {
			protocol = protocol_named(argv[1]);
			signal(SIGUSR1, give_up);
			start_watchdog();
			cases[i].run();
			return 0;
		}
	}
	return argc != 1;
}
