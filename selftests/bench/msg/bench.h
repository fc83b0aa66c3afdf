/* SPDX-License-Identifier: GPL-2.0 */
/*
 * ferry_bench times a stream of numbered messages of one size between two ends in this kernel, over
 * a contender: Ferry, raw verbs, RDS or RTRS. The scripts in bench/ drive it through lib/bench.sh,
 * with the commands that control.c lists.
 *
 * The depth is the most messages that are sent and not yet confirmed, so depth 1 is a ping-pong.
 * Four times in each depth of messages, the receiver sends an answer, which repeats the first
 * HEAD_SIZE bytes of a message and confirms all messages up to that one. A contender that confirms
 * messages by itself sends no answers. The context that gets a confirmation sends the next
 * messages.
 *
 * A mutex in control.c serialises the commands. This module's data path takes no lock:
 * stream_pump() lets one context send at a time.
 */
#ifndef BENCH_H
#define BENCH_H

#include <linux/scatterlist.h>
#include <linux/wait.h>
#include <linux/workqueue.h>
#include <rdma/ferry.h>

#define HEAD_SIZE	64
#define DEPTH_MAX	1024
/* More answers than can be in flight at once. */
#define ANSWERS_MAX	8
#define PATHS_MAX	2
#define WAIT_TIMEOUT	(120 * HZ)

/* Times in nanoseconds, to within 1 part in 2^HISTOGRAM_BITS. */
#define HISTOGRAM_BITS	7

struct histogram {
	u32 total;
	u32 counts[32 << HISTOGRAM_BITS];
};

void histogram_add(struct histogram *histogram, u64 ns);
u64 histogram_percentile(const struct histogram *histogram, u32 percent);

#define PIECE_SIZE	512

/*
 * One message's memory. Its table has one entry if kmalloc() can provide the size, and otherwise an
 * entry for each page. A buffer "in pieces" has entries of PIECE_SIZE bytes, each followed by a gap
 * of that size.
 */
struct buffer {
	void *data;
	struct sg_table table;
};

struct buffer *buffers_alloc(u32 count, u32 size, bool in_pieces);
void buffers_free(struct buffer *buffers, u32 count);

/* The addresses of one end, one for each path. @text is the form that the script gave. */
struct endpoint {
	char text[128];
	struct ferry_dest addrs[PATHS_MAX];
	u32 paths;
	struct net *net;
};

void endpoint_to_sockaddr(const struct endpoint *endpoint, u32 path, u16 port, struct sockaddr_storage *out);

struct stream;

/**
 * struct contender - a way to carry a stream
 * @name: Its name in the "open" command.
 * @owner: Its module.
 * @state_size: The size of &stream.state, which starts zeroed.
 * @sleeps: Whether @send may sleep.
 * @in_pieces: Whether the buffers at both ends are in pieces.
 * @channel_flags: The flags of Ferry's channel, at both ends.
 * @open: Connects the two ends.
 * @close: Undoes as much as @open did, even if that failed.
 * @send: Sends a message, whose buffer is left alone until it is confirmed.
 *	Calls do not overlap. After -EAGAIN, the contender must call stream_pump() again.
 */
struct contender {
	const char *name;
	struct module *owner;
	size_t state_size;
	bool sleeps;
	bool in_pieces;
	u64 channel_flags;
	int (*open)(struct stream *stream);
	void (*close)(struct stream *stream);
	int (*send)(struct stream *stream, u32 seq, struct buffer *buffer);
};

extern const struct contender ferry_contender, ferry_request_contender, rds_contender;
extern const struct contender ferry_atomic_contender, ferry_pipeline_contender;
extern const struct contender ferry_pieces_contender;
extern const struct contender send_softirq_contender, send_workqueue_contender;
extern const struct contender write_softirq_contender, write_workqueue_contender;

/* Adds the contender of a module that this module cannot depend on. NULL removes it. */
void bench_set_extra_contender(const struct contender *contender);

struct stream {
	struct list_head link;
	char name[FERRY_SERVICE_MAX];
	const struct contender *contender;
	void *state;
	struct endpoint from, to;
	/* A port number that no other stream has. */
	u16 port;
	/* The CPU whose queue and completion vector both ends use, or -1 for any. */
	int cpu;
	struct work_struct first_pump;
	u32 size;
	/* The largest depth, and so the number of buffers. Every depth is a power of two. */
	u32 slots;
	struct buffer *sources;
	u64 *sent_ns;

	/* The current round. It starts at message @first, and every @stride-th is answered. */
	u32 depth;
	u32 stride;
	u32 first;
	u64 began_ns;
	u64 until_ns;
	/* The round checks every byte, and is not timed. */
	bool warms_up;
	bool is_timed;
	bool is_over;
	wait_queue_head_t wait;
	int error;

	/* The numbers of the next messages to be sent, confirmed and received. */
	u32 sent, confirmed;
	atomic_t received;
	atomic_t pump_calls;

	u64 confirmed_ns;
	u64 longest_gap_ns;
	struct histogram round, all_rounds;
};

/* For control.c. A round of 0 ms lasts until stream_stop(). */
void stream_init(struct stream *stream);
void stream_start(struct stream *stream, u32 depth, u32 ms, bool warms_up);
void stream_stop(struct stream *stream);
int stream_wait(struct stream *stream);

/* For contenders, in any context. */
void stream_fail(struct stream *stream, int error);
void stream_pump(struct stream *stream);
bool stream_check(struct stream *stream, u32 seq, const void *data, size_t len);
void stream_count_received(struct stream *stream);
void stream_receive(struct stream *stream, const void *data, size_t len);
void stream_confirm(struct stream *stream, u32 seq);
void stream_take_answer(struct stream *stream, const void *data, size_t len);

static inline u32 message_seq(const void *data)
{
	return *(const u64 *)data;
}

static inline u32 slot_of(const struct stream *stream, u32 seq)
{
	return seq & (stream->slots - 1);
}

static inline bool stream_wants_answer(const struct stream *stream, u32 seq)
{
	return IS_ALIGNED(seq + 1 - stream->first, stream->stride);
}

/* Waits until the condition holds or the stream fails. Whoever makes it true wakes stream->wait. */
#define stream_await(which, condition) ({						\
	struct stream *__stream = (which);						\
	long __left = wait_event_killable_timeout(__stream->wait,			\
			(condition) || READ_ONCE(__stream->error), WAIT_TIMEOUT);	\
											\
	READ_ONCE(__stream->error) ?: __left > 0 ? 0 : -ETIME;				\
})

#endif /* BENCH_H */
