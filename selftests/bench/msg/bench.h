/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The load that every contender carries: a stream of numbered messages of one
 * size, between two ends in this kernel. At most a window of them is sent and
 * not yet confirmed, so a window of 1 is a ping-pong.
 *
 * Four messages in each window ask for an answer, which repeats their first
 * HEAD_SIZE bytes and confirms all up to them. A contender whose transport
 * confirms messages by itself sends no answers. The next messages leave from
 * the context that got the confirmation.
 */
#ifndef BENCH_H
#define BENCH_H

#include <linux/scatterlist.h>
#include <linux/wait.h>
#include <linux/workqueue.h>
#include <rdma/ferry.h>

#define HEAD_SIZE	64
#define WINDOW_MAX	1024
/* More answers than a window can ask for. */
#define ANSWERS_MAX	8
#define PATHS_MAX	2
#define PATIENCE	(120 * HZ)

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
 * Contiguous, and so of one entry, if kmalloc() has that much. A buffer in pieces
 * has an entry for each, and as many unused bytes after it.
 */
struct buffer {
	void *data;
	struct sg_table table;
};

struct buffer *buffers_alloc(u32 count, u32 size, bool in_pieces);
void buffers_free(struct buffer *buffers, u32 count);

/* Where one end is: an address for each path. */
struct place {
	char text[128];
	struct ferry_dest addrs[PATHS_MAX];
	u32 paths;
	struct net *net;
};

void place_to_sockaddr(const struct place *place, u32 path, u16 port, struct sockaddr_storage *out);

struct stream;

/**
 * struct contender - a way to carry a stream
 * @name: For the script.
 * @owner: Its module.
 * @state_size: Zeroed bytes that it gets in &stream.state.
 * @sleeps: Whether @send may.
 * @in_pieces: Whether the buffers at both ends are.
 * @channel_flags: For Ferry, at both ends.
 * @open: Connects the two ends.
 * @close: Undoes as much as @open did, even if that failed.
 * @send: Sends a message, whose buffer is left alone until it is confirmed.
 *	Calls do not overlap. After -EAGAIN, stream_pump() has to follow.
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

/* Of a module that this one cannot depend on; NULL withdraws it. */
void bench_set_extra_contender(const struct contender *contender);

struct stream {
	struct list_head link;
	char name[FERRY_SERVICE_MAX];
	const struct contender *contender;
	void *state;
	struct place from, to;
	/* A port number that no other stream has. */
	u16 port;
	/* The CPU whose queue and completion vector it uses at both ends, or -1 for any. */
	int cpu;
	struct work_struct first_pump;
	u32 size;
	/* The largest window. Every window is a power of two. */
	u32 slots;
	struct buffer *sources;
	u64 *sent_ns;

	/* The round that is running. */
	u32 window;
	u32 stride;
	u32 first;
	u64 began_ns;
	u64 until_ns;
	/* It checks every byte. */
	bool warms_up;
	bool is_timed;
	bool is_over;
	wait_queue_head_t wait;
	int error;

	/* Each is the number of the next message to get that far. */
	u32 sent, confirmed;
	atomic_t received;
	atomic_t pump_calls;

	u64 confirmed_ns;
	u64 longest_gap_ns;
	struct histogram round, all_rounds;
};

/* For the control file. A round of 0 ms lasts until it is stopped. */
void stream_init(struct stream *stream);
void stream_start(struct stream *stream, u32 window, u32 ms, bool warms_up);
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

/* Until the condition holds or the stream fails. Whoever makes it true wakes stream->wait. */
#define stream_await(which, condition) ({						\
	struct stream *__stream = (which);						\
	long __left = wait_event_killable_timeout(__stream->wait,			\
			(condition) || READ_ONCE(__stream->error), PATIENCE);		\
											\
	READ_ONCE(__stream->error) ?: __left > 0 ? 0 : -ETIME;				\
})

#endif /* BENCH_H */
