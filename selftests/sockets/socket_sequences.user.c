// SPDX-License-Identifier: GPL-2.0
/*
 * Usage: socket_sequences tcp|ferry FIRST-SEED COUNT
 *
 * Compares a protocol, the subject, with TCP, the oracle, on a random sequence of socket calls for
 * each seed. Each protocol has a world of its own: a listener, a client, and the socket that the
 * listener accepts. A step goes like this:
 *
 * 1. The oracle takes the step, and settles.
 * 2. The subject takes the step, and has to get the same results, errnos, bytes and signals.
 * 3. The subject gets time until its sockets look like the oracle's to calls that change nothing.
 * 4. Whatever the oracle's sockets have gained, the subject's have to report to edge-triggered
 *    epoll. Further events are allowed, since TCP has some that depend on timing.
 *
 * The program prints the steps of each sequence that differs. If none does, it prints the number of
 * connections that the subject has made.
 */
#define _GNU_SOURCE
#include <linux/sockios.h>
#include <sys/mman.h>

#include "steps.h"

#define MOST_STEPS	40
#define MOST_FAILURES	3
/* Any reasonable receive buffer holds this much. Only step_transfer() sends more. */
#define MOST_UNREAD	(16 << 10)
#define MOST_SENT	(200 << 10)

/* How a socket looks to calls that change nothing. */
struct view {
	int poll, unread, has_peer;
};

struct sequence {
	uint64_t random;
	struct world oracle, subject;
	struct view views[ROLES];
	bool connected;
	/* By role: not all that this end sends from now on will be read. */
	bool broken[2];
	/* What the client has sent before accept(), which FIONREAD cannot show. */
	int sent_early;
	int steps;
	struct text log[MOST_STEPS];
};

static const char *const role_names[] = { "client", "server", "listener" };
static _Atomic int broken_pipes;
/* By side, UDP sockets that are connected to each other. */
static int markers[2];

static void count_broken_pipe(int signal)
{
	broken_pipes += signal == SIGPIPE;
}

static unsigned int pick(struct sequence *sequence, unsigned int limit)
{
	return random_below(&sequence->random, limit);
}

/* Returns the flag once in that many times. */
static int maybe(struct sequence *sequence, int flag, int times)
{
	return pick(sequence, times) ? 0 : flag;
}

/* From 0 to the most, with small sizes as likely as large ones. */
static int pick_size(struct sequence *sequence, int most)
{
	int limits[] = { 2, 100, 5000, most + 1 };

	return pick(sequence, limits[pick(sequence, ARRAY_SIZE(limits))]) % (most + 1);
}

static void plan_connect(struct sequence *sequence, struct step *step)
{
	/* Connecting again after a connection has ended would start a second connection. */
	if (step->role != CLIENT || (sequence->connected && !sequence->views[CLIENT].has_peer))
		return;
	step->run = step_connect;
	step->size = pick(sequence, 6) != 0;
	append(&step->title, "connect to %s", step->size ? "the listener" : "a closed port");
}

static void plan_accept(struct sequence *sequence, struct step *step)
{
	step->run = step_accept;
	step->flags = maybe(sequence, SOCK_NONBLOCK, 2);
	step->flags |= maybe(sequence, SOCK_CLOEXEC, 2);
	append(&step->title, "accept4 flags=%#x", step->flags);
}

static void describe_send(struct sequence *sequence, struct step *step)
{
	static const char *const names[] = { "send", "writev", "sendfile" };

	step->call = pick(sequence, SEND_CALLS);
	step->offset = pick(sequence, PAYLOAD_BYTES - MOST_SENT);
	append(&step->title, "%s %d", names[step->call], step->size);
}

static void plan_send(struct sequence *sequence, struct step *step)
{
	int unread = sequence->views[!step->role].unread;
	bool early = step->role == CLIENT && sequence->oracle.fd[SERVER] < 0;

	step->run = step_send;
	step->size = pick_size(sequence, MOST_UNREAD - (early ? sequence->sent_early : unread));
	sequence->sent_early += early ? step->size : 0;
	describe_send(sequence, step);
	if (step->call != SEND)
		return;
	step->flags = maybe(sequence, MSG_NOSIGNAL, 2);
	step->flags |= maybe(sequence, MSG_DONTWAIT, 3);
	append(&step->title, "%s%s", step->flags & MSG_NOSIGNAL ? " NOSIGNAL" : "",
	       step->flags & MSG_DONTWAIT ? " DONTWAIT" : "");
}

static void plan_transfer(struct sequence *sequence, struct step *step)
{
	if (sequence->broken[step->role] || !sequence->views[CLIENT].has_peer ||
	    !sequence->views[SERVER].has_peer)
		return;
	step->run = step_transfer;
	step->size = 1 + pick(sequence, MOST_SENT);
	describe_send(sequence, step);
	append(&step->title, " while the peer reads all; both now block, and its RCVLOWAT is 1");
}

static void plan_recv(struct sequence *sequence, struct step *step)
{
	static const struct {
		int flag;
		const char *name;
	} flags[] = {
		{ MSG_PEEK, "PEEK" }, { MSG_WAITALL, "WAITALL" },
		{ MSG_DONTWAIT, "DONTWAIT" }, { MSG_TRUNC, "TRUNC" },
	};

	step->run = step_recv;
	step->size = pick_size(sequence, 2 * MOST_UNREAD);
	append(&step->title, "recv %d", step->size);
	for (size_t i = 0; i < ARRAY_SIZE(flags); i++) {
		step->flags |= maybe(sequence, flags[i].flag, 4);
		if (step->flags & flags[i].flag)
			append(&step->title, " %s", flags[i].name);
	}
}

static void plan_readv_or_splice(struct sequence *sequence, struct step *step)
{
	step->run = pick(sequence, 2) ? step_readv : step_splice;
	step->size = pick_size(sequence, 2 * MOST_UNREAD);
	append(&step->title, "%s %d", step->run == step_readv ? "readv" : "splice", step->size);
}

static void plan_shutdown(struct sequence *sequence, struct step *step)
{
	static const char *const names[] = { "RD", "WR", "RDWR" };

	if (!sequence->connected)
		return;
	step->run = step_shutdown;
	step->flags = pick(sequence, ARRAY_SIZE(names));
	sequence->broken[step->role] |= step->flags != SHUT_RD;
	sequence->broken[!step->role] |= step->flags != SHUT_WR;
	append(&step->title, "shutdown %s", names[step->flags]);
}

static void plan_close(struct sequence *sequence, struct step *step)
{
	int lingers[] = { -1, -1, 0, patience_ms() / 1000 };

	if (!sequence->connected)
		return;
	step->run = step_close;
	step->size = lingers[pick(sequence, ARRAY_SIZE(lingers))];
	append(&step->title, "close");
	if (step->size >= 0)
		append(&step->title, " with LINGER %d", step->size);
}

static void plan_error(struct sequence *sequence, struct step *step)
{
	(void)sequence;
	step->run = step_error;
	append(&step->title, "SO_ERROR");
}

static void plan_low_water(struct sequence *sequence, struct step *step)
{
	step->run = step_low_water;
	step->size = pick_size(sequence, 5000);
	append(&step->title, "SO_RCVLOWAT %d", step->size);
}

static void plan_nonblocking(struct sequence *sequence, struct step *step)
{
	step->run = step_nonblocking;
	step->flags = pick(sequence, 2);
	append(&step->title, "FIONBIO %d", step->flags);
}

static void plan_name(struct sequence *sequence, struct step *step)
{
	step->run = step_name;
	step->flags = pick(sequence, 2);
	append(&step->title, step->flags ? "getpeername" : "getsockname");
}

/* A plan leaves the step's function unset if the step does not suit the sequence's state. */
static const struct {
	void (*plan)(struct sequence *sequence, struct step *step);
	/* How often the plan is chosen before there is a connection, and after. */
	int before, after;
	bool for_listener;
} plans[] = {
	{ plan_connect, 60, 4, false },		{ plan_accept, 2, 40, true },
	{ plan_send, 1, 24, false },		{ plan_transfer, 0, 4, false },
	{ plan_recv, 1, 16, false },		{ plan_readv_or_splice, 1, 8, false },
	{ plan_shutdown, 0, 5, false },		{ plan_close, 0, 3, false },
	{ plan_close, 0, 4, true },		{ plan_error, 3, 3, false },
	{ plan_low_water, 1, 3, false },	{ plan_nonblocking, 20, 2, false },
	{ plan_nonblocking, 1, 1, true },	{ plan_name, 2, 5, false },
};

static struct step plan_step(struct sequence *sequence)
{
	for (;;) {
		int index = pick(sequence, ARRAY_SIZE(plans));
		int weight = sequence->connected ? plans[index].after : plans[index].before;
		struct step step = { .role = pick(sequence, 2) };

		if (plans[index].for_listener)
			step.role = LISTENER;
		if ((int)pick(sequence, 100) >= weight || sequence->oracle.fd[step.role] < 0)
			continue;
		/* Once the connection has left its queue, the listener matters little. */
		if (step.role == LISTENER && sequence->connected &&
		    !(sequence->views[LISTENER].poll & POLLIN) && pick(sequence, 16))
			continue;
		plans[index].plan(sequence, &step);
		if (step.run)
			return step;
	}
}

static void open_markers(void)
{
	for (enum side side = LEFT; side <= RIGHT; side++) {
		markers[side] = socket_in(side, AF_INET, SOCK_DGRAM, 0);
		must(bind_to(markers[side], address_of(side, AF_INET, 0)));
		set_timeout(markers[side], SO_RCVTIMEO, patience_ms());
	}
	for (enum side side = LEFT; side <= RIGHT; side++) {
		int port = port_of(markers[!side]);

		must(connect_to(markers[side], address_of(!side, AF_INET, port)));
	}
}

static bool is_sending(int fd)
{
	struct tcp_info info;
	socklen_t size = sizeof(info);
	int unsent;

	if (fd < 0)
		return false;
	must(getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size));
	must(ioctl(fd, SIOCOUTQNSD, &unsent));
	return info.tcpi_state == TCP_SYN_SENT || (info.tcpi_state != TCP_CLOSE && unsent);
}

/*
 * Waits until TCP has nothing left to do that a program could see. The cable keeps packets in
 * order, so when a marker arrives, all that was sent before it has been handled. The markers follow
 * a packet, its answer and the answer to that, whichever side has started.
 */
static void settle(const struct world *oracle)
{
	int64_t deadline = deadline_ns();
	char marker = 0;

	while (is_sending(oracle->fd[CLIENT]) || is_sending(oracle->fd[SERVER])) {
		expect(now_ns() < deadline);
		usleep(200);
	}
	for (int trip = 0; trip < 4; trip++) {
		must(send(markers[trip % 2], &marker, 1, 0));
		must(recv(markers[!(trip % 2)], &marker, 1, 0));
	}
}

static void look(const struct world *world, struct view *views)
{
	for (enum role role = CLIENT; role < ROLES; role++) {
		struct pollfd poller = { .fd = world->fd[role], .events = POLL_BITS };
		union address peer;
		socklen_t size = sizeof(peer);

		views[role] = (struct view){};
		if (poller.fd < 0)
			continue;
		must(poll(&poller, 1, 0));
		views[role].poll = poller.revents;
		if (ioctl(poller.fd, FIONREAD, &views[role].unread))
			views[role].unread = -1;
		views[role].has_peer = !getpeername(poller.fd, &peer.any, &size);
	}
}

static void append_poll_bits(struct text *text, int bits)
{
	append(text, "%s%s%s%s%s%s", bits & POLLIN ? " IN" : "", bits & POLLOUT ? " OUT" : "",
	       bits & POLLPRI ? " PRI" : "", bits & POLLRDHUP ? " RDHUP" : "",
	       bits & POLLHUP ? " HUP" : "", bits & POLLERR ? " ERR" : "");
}

static struct text describe_views(const struct view *views)
{
	struct text text = {};

	for (enum role role = CLIENT; role < ROLES; role++) {
		append(&text, " %s:", role_names[role]);
		append_poll_bits(&text, views[role].poll);
		if (views[role].unread > 0 || (views[role].unread && role != LISTENER))
			append(&text, " FIONREAD=%d", views[role].unread);
		append(&text, "%s;", views[role].has_peer ? " has a peer" : "");
	}
	return text;
}

static bool agree(const char *what, struct text oracle, struct text subject)
{
	if (!strcmp(oracle.chars, subject.chars))
		return true;
	printf("The last of the steps below differs in %s.\n  oracle: %s\n  subject:%s\n", what,
	       oracle.chars, subject.chars);
	return false;
}

static bool views_converge(struct sequence *sequence)
{
	int64_t deadline = deadline_ns();
	struct view views[ROLES];

	look(&sequence->subject, views);
	while (memcmp(views, sequence->views, sizeof(views)) && now_ns() < deadline) {
		usleep(500);
		look(&sequence->subject, views);
	}
	return agree("the state that it leaves", describe_views(sequence->views),
		     describe_views(views));
}

static struct text take_edge(const struct world *world, enum role role, int timeout_ms)
{
	struct epoll_event event = {};
	struct text text = {};

	must(epoll_wait(world->epoll[role], &event, 1, timeout_ms));
	append_poll_bits(&text, event.events);
	return text;
}

static bool edges_agree(struct sequence *sequence, const struct view *earlier)
{
	for (enum role role = CLIENT; role < ROLES; role++) {
		const struct view *view = &sequence->views[role];
		struct text expected = take_edge(&sequence->oracle, role, 0), found;
		bool due = view->poll & ~earlier[role].poll;

		/* Below SO_RCVLOWAT, only the end of the stream makes a socket readable. */
		due |= view->unread > earlier[role].unread &&
		       (view->poll & (POLLIN | POLLRDHUP)) == POLLIN;
		due &= expected.chars[0] != 0;
		found = take_edge(&sequence->subject, role, due ? patience_ms() : 0);
		if (due && !agree("what edge-triggered epoll reports", expected, found))
			return false;
	}
	return true;
}

static struct text run_step(struct world *world, const struct step *step)
{
	int64_t deadline = deadline_ns();
	struct text result = {};

	broken_pipes = 0;
	step->run(world, step, &result);
	if (broken_pipes)
		append(&result, " SIGPIPE");
	/* A lingering close() succeeds even if it has waited in vain. */
	if (now_ns() >= deadline)
		append(&result, " after a timeout");
	return result;
}

static bool take_step(struct sequence *sequence)
{
	struct step step = plan_step(sequence);
	struct text *line = &sequence->log[sequence->steps++], expected;
	struct view earlier[ROLES];

	memcpy(earlier, sequence->views, sizeof(earlier));
	expected = run_step(&sequence->oracle, &step);
	settle(&sequence->oracle);
	look(&sequence->oracle, sequence->views);
	append(line, "%s: %s ->%s", role_names[step.role], step.title.chars, expected.chars);
	if (!agree("its result", expected, run_step(&sequence->subject, &step)) ||
	    !views_converge(sequence) || !edges_agree(sequence, earlier))
		return false;
	if (step.run == step_connect && !sequence->connected) {
		sequence->oracle.client_port = port_of(sequence->oracle.fd[CLIENT]);
		sequence->subject.client_port = port_of(sequence->subject.fd[CLIENT]);
		sequence->connected = sequence->views[CLIENT].has_peer;
	}
	return true;
}

static void open_world(struct world *world, int protocol, int family)
{
	*world = (struct world){ .protocol = protocol, .family = family, .fd[SERVER] = -1 };
	for (enum role role = CLIENT; role < ROLES; role++)
		world->epoll[role] = must(epoll_create1(0));
	adopt(world, LISTENER, listen_in_right(family, SOCK_STREAM, protocol));
	adopt(world, CLIENT, socket_in(LEFT, family, SOCK_STREAM, protocol));
	world->listener_port = port_of(world->fd[LISTENER]);
}

static void close_world(struct world *world)
{
	for (enum role role = CLIENT; role < ROLES; role++) {
		if (world->fd[role] >= 0)
			must(close(world->fd[role]));
		close(world->epoll[role]);
	}
}

static bool has_an_end(const struct sequence *sequence)
{
	return sequence->oracle.fd[CLIENT] >= 0 || sequence->oracle.fd[SERVER] >= 0 ||
	       sequence->views[LISTENER].poll & POLLIN;
}

static bool run_sequence(int protocol, unsigned int seed, int *connections)
{
	struct sequence sequence = { .random = seed * 0x9e3779b97f4a7c15ULL };
	int family = pick(&sequence, 3) ? AF_INET : AF_INET6;
	bool same = true;

	open_world(&sequence.oracle, IPPROTO_TCP, family);
	open_world(&sequence.subject, protocol, family);
	look(&sequence.oracle, sequence.views);
	while (same && sequence.steps < MOST_STEPS && has_an_end(&sequence))
		same = take_step(&sequence);
	if (!same || getenv("FERRY_SHOW_STEPS")) {
		printf("Seed %u, on IPv%d, with the oracle's results:\n", seed,
		       family == AF_INET ? 4 : 6);
		for (int i = 0; i < sequence.steps; i++)
			printf("  %2d %s\n", i + 1, sequence.log[i].chars);
	}
	*connections += sequence.connected;
	close_world(&sequence.oracle);
	close_world(&sequence.subject);
	return same;
}

int main(int argc, char **argv)
{
	int failures = 0, connections = 0;
	uint64_t random = 1;

	expect(argc == 4);
	setlinebuf(stdout);
	for (size_t i = 0; i < sizeof(payload); i++)
		payload[i] = random_below(&random, 256);
	payload_file = must(memfd_create("payload", 0));
	expect(write(payload_file, payload, sizeof(payload)) == sizeof(payload));
	must(pipe(splice_pipe));
	signal(SIGPIPE, count_broken_pipe);
	open_markers();
	for (int i = 0; i < atoi(argv[3]) && failures < MOST_FAILURES; i++)
		failures += !run_sequence(protocol_named(argv[1]), atoi(argv[2]) + i, &connections);
	if (!failures)
		printf("%d connections\n", connections);
	return failures != 0;
}
