// SPDX-License-Identifier: GPL-2.0
/*
 * Usage: socket_races race SEED | linger | churn
 *
 * race    Threads make random calls on the same few sockets, of both types and both families, until
 *         the program is killed. Ten times a second it prints what has succeeded so far:
 *         "CALLS STREAM-RECEIVES PACKET-RECEIVES SEGMENT-TRANSFERS". Nearly any error is a fair
 *         result of a race, so the program ends only if it gets bytes that nobody has sent, or an
 *         errno that no program should see.
 * linger  Connects, and stops itself. When it is continued, it sends some data and exits.
 * churn   Opens and closes listeners until the protocol is gone.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

#include "endpoints.h"

#define THREADS		4
#define SLOTS		6
#define MOST_BYTES	20000
#define FILLER		0x5a
/* A thread that waits must not hold up the race for long. */
#define WAIT_MS		30
/* The first errno that is internal to the kernel. */
#define ERESTARTSYS	512

/*
 * A slot's descriptors keep their numbers, and dup2() replaces the sockets behind them. That closes
 * a socket under the threads that are using it, and no call can stray to an unrelated file.
 */
struct slot {
	int family, type;
	int listener, ends[2];

	/* The listener's port. */
	_Atomic int port;
	/* By side, the segment that the end has exported last. */
	_Atomic uint64_t keys[2], map_offsets[2];
};

struct racer {
	uint64_t random;
	struct slot *slot;
	enum side side;
	int fd;
	unsigned char buffer[MOST_BYTES];
};

static struct slot slots[SLOTS];
static unsigned char filler[MOST_BYTES];
static int epoll, signals, scratch_file;
static _Atomic unsigned long calls, stream_receives, packet_receives, transfers;

static long tolerate(long result)
{
	expect(result >= 0 || (errno < ERESTARTSYS && errno != EFAULT && errno != EBADF));
	return result;
}

static unsigned int pick(struct racer *racer, unsigned int limit)
{
	return random_below(&racer->random, limit);
}

static int with_timeouts(int fd)
{
	set_timeout(fd, SO_RCVTIMEO, WAIT_MS);
	set_timeout(fd, SO_SNDTIMEO, WAIT_MS);
	return fd;
}

static int open_socket(const struct slot *slot, enum side side)
{
	return with_timeouts(socket_in(side, slot->family, slot->type, IPPROTO_FERRY));
}

static void replace(int number, int fd)
{
	struct epoll_event event = { .events = EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET };

	must(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event));
	must(dup2(fd, number));
	close(fd);
}

static void export_segment(struct slot *slot, enum side side)
{
	struct ferry_segment segment = {
		.size = MOST_BYTES, .access = FERRY_SEGMENT_READ | FERRY_SEGMENT_WRITE
	};

	if (tolerate(ioctl(slot->ends[side], FERRY_IOC_EXPORT, &segment)))
		return;
	slot->keys[side] = segment.key;
	slot->map_offsets[side] = segment.map_offset;
}

static void race_listen(struct racer *racer)
{
	struct slot *slot = racer->slot;
	int fd = with_timeouts(listen_in_right(slot->family, slot->type, IPPROTO_FERRY));

	slot->port = port_of(fd);
	replace(slot->listener, fd);
}

static void race_connect(struct racer *racer)
{
	struct slot *slot = racer->slot;

	tolerate(connect_to(slot->ends[LEFT], address_of(RIGHT, slot->family, slot->port)));
}

static void race_accept(struct racer *racer)
{
	int fd = tolerate(accept(racer->slot->listener, NULL, NULL));

	if (fd >= 0)
		replace(racer->slot->ends[RIGHT], fd);
}

static void race_close(struct racer *racer)
{
	if (!pick(racer, 3))
		tolerate(set_linger(racer->fd, 0));
	replace(racer->fd, open_socket(racer->slot, racer->side));
}

/* Random calls alone would seldom build a connection. Other threads may interfere at any point. */
static void race_reconnect(struct racer *racer)
{
	struct slot *slot = racer->slot;
	struct pollfd listener = { .fd = slot->listener, .events = POLLIN };
	int stale;

	while (poll(&listener, 1, 0) == 1 && (stale = accept(slot->listener, NULL, NULL)) >= 0)
		close(stale);
	replace(slot->ends[LEFT], open_socket(slot, LEFT));
	race_connect(racer);
	must(poll(&listener, 1, 20 * WAIT_MS));
	race_accept(racer);
	if (slot->type == SOCK_SEQPACKET) {
		export_segment(slot, LEFT);
		export_segment(slot, RIGHT);
	}
}

static void race_shutdown(struct racer *racer)
{
	tolerate(shutdown(racer->fd, pick(racer, 3)));
}

/* Both of these undo a listener or a connection without closing it. */
static void race_disconnect(struct racer *racer)
{
	if (pick(racer, 2)) {
		tolerate(connect_to(racer->fd, (union address){ .any.sa_family = AF_UNSPEC }));
	} else {
		tolerate(shutdown(racer->slot->listener, SHUT_RDWR));
		race_listen(racer);
	}
}

static void race_send(struct racer *racer)
{
	int size = 1 + pick(racer, pick(racer, 4) ? 200 : MOST_BYTES);

	tolerate(send(racer->fd, filler, size, MSG_NOSIGNAL | (pick(racer, 2) ? MSG_DONTWAIT : 0)));
}

static void race_receive(struct racer *racer)
{
	static const int flags[] = { 0, MSG_WAITALL, MSG_PEEK, MSG_DONTWAIT, MSG_DONTWAIT };
	int size = 1 + pick(racer, MOST_BYTES);
	int flag = flags[pick(racer, ARRAY_SIZE(flags))];

	size = tolerate(recv(racer->fd, racer->buffer, size, flag));
	if (size <= 0)
		return;
	expect(!memcmp(racer->buffer, filler, size));
	if (racer->slot->type == SOCK_STREAM)
		stream_receives++;
	else
		packet_receives++;
}

static void race_inspect(struct racer *racer)
{
	struct ferry_socket_info info;
	struct epoll_event events[4];
	socklen_t size = sizeof(info);
	union address peer;
	int unread, table;

	tolerate(getsockopt(racer->fd, SOL_FERRY, FERRY_SO_INFO, &info, &size));
	size = sizeof(peer);
	tolerate(getpeername(racer->fd, &peer.any, &size));
	tolerate(ioctl(racer->fd, FIONREAD, &unread));
	tolerate(epoll_wait(epoll, events, ARRAY_SIZE(events), 0));
	table = tolerate(open("/proc/thread-self/net/ferry_sockets", O_RDONLY));
	if (table >= 0) {
		tolerate(read(table, racer->buffer, MOST_BYTES));
		close(table);
	}
}

static void race_transfer(struct racer *racer)
{
	bool reads = pick(racer, 2);
	struct ferry_transfer transfer = {
		.key = racer->slot->keys[!racer->side],
		.address = (uintptr_t)(reads ? racer->buffer : filler),
		.length = 1 + pick(racer, MOST_BYTES),
	};

	if (tolerate(ioctl(racer->fd, reads ? FERRY_IOC_READ : FERRY_IOC_WRITE, &transfer)) < 0)
		return;
	for (size_t i = 0; reads && i < transfer.length; i++)
		expect(racer->buffer[i] == FILLER || !racer->buffer[i]);
	transfers++;
}

static void race_revoke(struct racer *racer)
{
	uint64_t key = racer->slot->keys[racer->side];

	tolerate(ioctl(racer->fd, FERRY_IOC_REVOKE, &key));
	export_segment(racer->slot, racer->side);
}

static void race_signal(struct racer *racer)
{
	int fd = pick(racer, 4) ? signals : -1;

	tolerate(ioctl(racer->slot->ends[!racer->side], FERRY_IOC_EVENTFD, &fd));
	tolerate(ioctl(racer->fd, FERRY_IOC_SIGNAL));
}

/* The kernel reads the mapping, so a segment that has been revoked cannot raise SIGBUS. */
static void race_map(struct racer *racer)
{
	void *memory = mmap(NULL, MOST_BYTES, PROT_READ, MAP_SHARED, racer->fd,
			    racer->slot->map_offsets[racer->side]);

	if (memory == MAP_FAILED)
		return;
	sched_yield();
	expect(pwrite(scratch_file, memory, MOST_BYTES, 0) >= 0 || errno == EFAULT);
	must(munmap(memory, MOST_BYTES));
}

static const struct {
	void (*run)(struct racer *racer);
	unsigned int weight;
	bool needs_segments;
} moves[] = {
	{ race_listen, 1, false },	{ race_connect, 2, false },	{ race_accept, 2, false },
	{ race_close, 2, false },	{ race_reconnect, 8, false },	{ race_shutdown, 2, false },
	{ race_disconnect, 1, false },	{ race_send, 40, false },	{ race_receive, 30, false },
	{ race_inspect, 4, false },	{ race_transfer, 25, true },	{ race_revoke, 4, true },
	{ race_signal, 6, true },	{ race_map, 6, true },
};

static void *race(void *argument)
{
	struct racer *racer = argument;

	for (;;) {
		int move = pick(racer, ARRAY_SIZE(moves));

		/* Most calls go to the first two slots, so that threads meet there. */
		racer->slot = &slots[pick(racer, pick(racer, 2) ? 2 : SLOTS)];
		racer->side = pick(racer, 2);
		racer->fd = racer->slot->ends[racer->side];
		if (pick(racer, 40) >= moves[move].weight ||
		    (moves[move].needs_segments && racer->slot->type != SOCK_SEQPACKET))
			continue;
		moves[move].run(racer);
		calls++;
	}
	return NULL;
}

static void start_race(unsigned int seed)
{
	static struct racer racers[THREADS];
	pthread_t thread;

	epoll = must(epoll_create1(0));
	signals = must(eventfd(0, EFD_NONBLOCK));
	scratch_file = must(memfd_create("scratch", 0));
	for (int i = 0; i < SLOTS; i++) {
		struct slot *slot = &slots[i];

		slot->type = i % 2 ? SOCK_SEQPACKET : SOCK_STREAM;
		slot->family = i < 4 ? AF_INET : AF_INET6;
		slot->listener = open_socket(slot, RIGHT);
		slot->ends[LEFT] = open_socket(slot, LEFT);
		slot->ends[RIGHT] = open_socket(slot, RIGHT);
		racers[0].slot = slot;
		race_listen(&racers[0]);
	}
	for (int i = 0; i < THREADS; i++) {
		racers[i].random = (seed * THREADS + i) * 0x9e3779b97f4a7c15ULL;
		expect(!pthread_create(&thread, NULL, race, &racers[i]));
	}
}

static void linger(void)
{
	int listener = listen_in_right(AF_INET, SOCK_STREAM, IPPROTO_FERRY);
	int client = socket_in(LEFT, AF_INET, SOCK_STREAM, IPPROTO_FERRY);

	must(connect_to(client, address_of(RIGHT, AF_INET, port_of(listener))));
	must(accept(listener, NULL, NULL));
	raise(SIGSTOP);
	expect(send(client, filler, 1000, 0) == 1000);
}

static void churn(void)
{
	int fd;

	enter(RIGHT);
	for (int i = 0; (fd = socket(AF_INET, i % 2 ? SOCK_SEQPACKET : SOCK_STREAM,
				     IPPROTO_FERRY)) >= 0; i++) {
		tolerate(listen(fd, 1));
		close(fd);
		if (!i)
			puts("churning");
		/* rmmod needs a moment without a socket. */
		usleep(5000);
	}
	/* sk_alloc() fails for a protocol whose module is on its way out, which gives ENOMEM. */
	expect(errno == EPROTONOSUPPORT || errno == ESOCKTNOSUPPORT || errno == ENOMEM);
}

int main(int argc, char **argv)
{
	setlinebuf(stdout);
	memset(filler, FILLER, sizeof(filler));
	if (argc == 2 && !strcmp(argv[1], "linger")) {
		linger();
	} else if (argc == 2 && !strcmp(argv[1], "churn")) {
		churn();
	} else {
		expect(argc == 3 && !strcmp(argv[1], "race"));
		start_race(atoi(argv[2]));
		for (;; usleep(100000))
			printf("%lu %lu %lu %lu\n", calls, stream_receives, packet_receives,
			       transfers);
	}
	return 0;
}
