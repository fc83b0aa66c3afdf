/* SPDX-License-Identifier: GPL-2.0 */
/*
 * ferry_check, the checking ULP: a client of the message service that checks all that
 * <rdma/ferry_msg.h> promises. The scripts in msg/, ha/ and admin/ write commands to its debugfs
 * file "control", through lib/ulp.sh. Documentation/checking-ulp.rst describes the commands.
 *
 * The locks, in the order in which they nest:
 *   1. command_lock (main.c) serialises the commands.
 *   2. ends_lock (end.c) guards the table of ends, to which the accept callback also adds.
 *   3. An end's handle_lock keeps its channel or watch valid.
 *   4. An end's lock, or on an atomic end its atomic_lock, which guard(end) takes.
 */
#ifndef FERRY_CHECK_H
#define FERRY_CHECK_H

#include <linux/atomic.h>
#include <linux/hrtimer.h>
#include <linux/list.h>
#include <linux/mutex.h>
#include <linux/slab.h>
#include <linux/spinlock.h>
#include <linux/workqueue.h>
#include <rdma/ferry.h>

/* Injected allocation failures are meant for Ferry, and skip allocations with these flags. */
#define CHECK_GFP	(GFP_KERNEL | __GFP_NOFAIL)

/* Ferry never returns these, so a test cannot mistake them for its answer. */
#define CHECK_BAD_COMMAND	(-EBADMSG)
#define CHECK_MISMATCH		(-EILSEQ)

#define CHECK_NAME_MAX		48
#define CHECK_ARGS_MAX		20
#define CHECK_RANGES_MAX	32

/* A command's words: a verb, the name of an object, and KEY=VALUE pairs. */
struct check_args {
	const char *name;
	struct {
		const char *key;
		char *value;
		bool used;
	} pairs[CHECK_ARGS_MAX];
	unsigned int count;
	bool bad;
};

/* Lengths to go through in turn, written as "0-64,4096". */
struct check_sizes {
	struct {
		u32 first;
		u32 count;
	} ranges[CHECK_RANGES_MAX];
	u32 count;
	u32 largest;
};

enum check_layout {
	LAYOUT_PAGES,
	LAYOUT_SHIFTED,
	LAYOUT_RAGGED,
	LAYOUT_LARGE,
	LAYOUT_FRAGMENTS,
	LAYOUT_BLOCKS,
};

enum check_list {
	LIST_SG,
	LIST_BVEC,
	LIST_KMALLOC,
	LIST_VMALLOC,
};

/* How bulk memory lies in its pages, and how it is described to Ferry. */
struct check_form {
	enum check_layout layout;
	enum check_list list;
	/* Bytes of the list that precede the data. */
	u32 skip;
};

/* Bulk memory. While it is poisoned, it holds a pattern that nothing may change. */
struct check_buffer {
	/* The checks use this table, whichever kind of list Ferry gets. */
	struct sg_table table;
	struct bio_vec *bvecs;
	struct kvec *kvecs;
	u32 num_kvecs;
	void *vmalloc_area;
	struct list_head link;
	struct check_form form;
	u32 size;
	/* The tag of the message for which get_buffer supplied the buffer. */
	u32 tag;
	bool poisoned;
};

enum check_counter {
	C_CONNECTED,
	C_DISCONNECTED,
	C_ERROR,
	C_CLOSED,
	C_EOF,
	C_REASON,
	C_DATA_LEN,
	C_PEER_ID,
	C_PEER_FLAGS,
	C_PEER_INCARNATION,
	C_STARTED,
	C_COMPLETED,
	C_REFUSAL,
	C_FULL,
	C_WRITABLE,
	C_ACCEPTED,
	C_DELIVERED,
	C_NOT_DELIVERED,
	C_UNKNOWN,
	C_SENT_DIGEST,
	C_SUCCEEDED,
	C_FAILED,
	C_STATUS,
	C_OUTCOME,
	C_TIMED_OUT,
	C_CANCELS,
	C_CANCELLED,
	C_ANSWER_BYTES,
	C_RECEIVED,
	C_RECEIVED_BYTES,
	C_RECEIVED_DIGEST,
	C_SKIPPED,
	C_REQUESTS,
	C_REPLY_BYTES,
	C_BUFFERS_GIVEN,
	C_BUFFERS_PUT,
	C_BUFFERS_PEAK,
	C_IN_SOFTIRQ,
	C_SIGNALS,
	C_BITS,
	C_KEY,
	C_EVENTS,
	C_JOINED,
	C_LEFT,
	C_DIED,
	C_RESTARTED,
	C_RETURNED,
	C_APPEARED,
	C_EVENT_MS,
	C_ACTIONS,
	C_VIOLATIONS,
	C_IDLE,
	CHECK_COUNTERS
};

enum check_event {
	ON_NOTHING,
	ON_CONNECTED,
	ON_RECV,
	ON_GET_BUFFER,
	ON_PUT_BUFFER,
	ON_SENT,
	ON_DONE,
	ON_WRITABLE,
	ON_SIGNAL,
	ON_EOF,
	ON_DISCONNECTED,
	ON_ACCEPT,
	ON_CLOSED,
};

enum check_action {
	DO_STALL,
	DO_BOUNCE,
	DO_FAIL,
	DO_SLEEP,
	DO_CLOSE,
	DO_RECONNECT,
	DO_REVOKE,
	DO_SHUTDOWN,
	DO_LINGER,
	DO_ABORT,
};

enum check_reply {
	REPLY_NOW,
	REPLY_HOLD,
	REPLY_NEVER,
	REPLY_COPY,
};

/* As reply_len or reply_bulk: the request's own length, or its room for bulk data. */
#define CHECK_AS_REQUEST	U32_MAX
#define CHECK_ANY_CPU	(-1)

/* How an end behaves in its callbacks: it takes @action in every @every-th call of @event. */
struct check_policy {
	enum check_event event;
	enum check_action action;
	u32 every;
	enum check_reply reply;
	u32 reply_len;
	u32 reply_bulk;
	struct check_form form;

	/* These come from the channel's attributes, and never change. */
	bool atomic;
	u32 buffers_max;
	int cpu;
};

enum check_kind {
	KIND_SEND,
	KIND_SG,
	KIND_REQUEST,
	KIND_MIXED,
	KIND_READ,
	KIND_WRITE,
	KIND_EXCHANGE,
	KIND_SIGNAL,
	KIND_REPLY,
};

/* The context of a job. Each numbers its own messages, so that all can send at once. */
enum check_context {
	FROM_TASK,
	FROM_IRQS_OFF,
	FROM_SOFTIRQ,
	FROM_HARDIRQ,
	CHECK_CONTEXTS
};

/* An operation and its memory. It belongs to a job, or to an end as a reply. */
struct check_op {
	struct ferry_op op;
	struct check_end *end;
	struct list_head link;
	enum check_kind kind;
	atomic_t busy;
	/* The key of its data's pattern; the request that it answers, or its offset in a region. */
	u64 key;
	u64 target;
	void *data;
	void *reply;
	struct check_buffer *bulk;
	struct check_buffer *reply_bulk;
};

/* What a job is to do: the arguments of the "start" command. */
struct check_plan {
	enum check_kind kind;
	u64 count;
	struct check_sizes len;
	struct check_sizes bulk;
	struct check_sizes reply_room;
	u32 reply_size;
	u32 timeout_ms;
	u32 parallel;
	u32 burst;
	u32 gap_us;
	u32 cancel_us;
	struct check_form form;
	int cpu;
	u64 key;
	u64 offset;
	u64 stride;
	u64 seed;
	bool signal;
	bool first_size;
};

/* The calls that one end makes from one context. */
struct check_job {
	struct check_end *end;
	enum check_context context;
	struct work_struct work;
	struct hrtimer timer;
	struct check_plan plan;
	struct check_op **ops;
	void *data;
	u64 step;
	u32 number;
	/* The value of C_WRITABLE before the last call that failed with -EAGAIN, or -1. */
	s64 full_at;
	bool running;
	bool stopping;
};

/* What an end has in place of a channel, if it watches peers or a service. */
struct check_watch {
	/* A struct ferry_service_watch if @of_service, and else a struct ferry_peer_watch. */
	void *handle;
	bool of_service;
	u32 sleep_ms;
	bool once;
	bool used;
};

/* One end of a channel. It outlives the channel, so that it can be audited. */
struct check_end {
	struct list_head link;
	struct hlist_node by_name;
	char name[CHECK_NAME_MAX];
	struct dentry *file;
	struct ferry_client *client;
	struct ferry_channel *channel;
	struct check_watch watch;
	/* A watch that this end's closed callback ends, as set by "until". */
	struct check_end *linked_watch;
	struct ferry_dest peer;
	u64 send_seed;
	u64 receive_seed;
	atomic64_t counters[CHECK_COUNTERS];
	struct check_job jobs[CHECK_CONTEXTS];

	/* A command holds this to keep the closed callback from returning. */
	struct mutex handle_lock;
	atomic_t closing;
	/* The closed callback has begun. Guarded by @handle_lock. */
	bool gone;

	/* guard(end) takes one of these two, for the policy, the replies and the regions. */
	struct mutex lock;
	spinlock_t atomic_lock; /* if policy.atomic */
	struct check_policy policy;
	u32 events;
	struct list_head queued_replies;
	struct list_head spare_replies;
	struct list_head regions;

	/*
	 * While the channel or watch exists, only its callbacks change the rest. @expected is the
	 * next message number of each context.
	 */
	atomic_t in_callback;
	u32 expected[CHECK_CONTEXTS];
	enum ferry_outcome last_sent;
	struct list_head spare_buffers;
	struct list_head lent_buffers;
};

static inline void end_lock(struct check_end *end)
{
	if (end->policy.atomic)
		spin_lock_bh(&end->atomic_lock);
	else
		mutex_lock(&end->lock);
}

static inline void end_unlock(struct check_end *end)
{
	if (end->policy.atomic)
		spin_unlock_bh(&end->atomic_lock);
	else
		mutex_unlock(&end->lock);
}

DEFINE_GUARD(end, struct check_end *, end_lock(_T), end_unlock(_T))

/* The flags for allocations in data-path callbacks. */
static inline gfp_t end_gfp(struct check_end *end)
{
	return end->policy.atomic ? GFP_ATOMIC : CHECK_GFP;
}

static inline bool event_is_data_path(enum check_event event)
{
	return event >= ON_RECV && event <= ON_EOF;
}

/* Only one of an operation's two descriptions of the same memory is ever set. */
static inline u32 op_bulk_len(const struct check_op *op)
{
	return op->op.bulk.len + op->op.bulk_vec.len;
}

static inline u32 op_reply_room(const struct check_op *op)
{
	return op->op.reply_bulk.len + op->op.reply_vec.len;
}

static inline s64 counter(struct check_end *end, enum check_counter which)
{
	return atomic64_read(&end->counters[which]);
}

static inline void counter_set(struct check_end *end, enum check_counter which, s64 value)
{
	atomic64_set(&end->counters[which], value);
}

/* Fully ordered: whoever sees the new value sees what led to it. */
static inline s64 counter_add(struct check_end *end, enum check_counter which, s64 value)
{
	return atomic64_add_return(value, &end->counters[which]);
}

/* Makes a call with interrupts off, to check that it is allowed in any context. */
#define with_irqs_off(call)	({ guard(irqsave)(); (call); })

/* main.c */
extern struct dentry *check_ends_dir;
extern struct workqueue_struct *check_wq, *check_cpu_wq;
__printf(2, 3) void violation(struct check_end *end, const char *format, ...);

/* args.c */
int args_parse(struct check_args *args, char *words);
char *arg_text(struct check_args *args, const char *key);
u64 arg_number(struct check_args *args, const char *key, u64 otherwise);
int arg_choice(struct check_args *args, const char *key, const char *const *names, int otherwise);
void arg_sizes(struct check_args *args, const char *key, struct check_sizes *sizes, u32 limit);
bool args_bad(const struct check_args *args);
u32 sizes_pick(const struct check_sizes *sizes, u64 step);

/* pattern.c */
u64 pattern_key(u64 seed, u64 value);
void pattern_fill(void *data, u32 len, u64 key, u64 position);
bool pattern_holds(const void *data, u32 len, u64 key, u64 position);

/* buffer.c */
void form_parse(struct check_args *args, struct check_form *form);
struct check_buffer *buffer_alloc(u32 size, struct check_form form, gfp_t gfp);
bool buffer_suits(const struct check_buffer *buffer, u32 size, struct check_form form);
void buffer_free(struct check_end *end, struct check_buffer *buffer);
struct ferry_sg buffer_sg(struct check_buffer *buffer, u32 len);
void buffer_describe(struct check_buffer *buffer, u32 len, struct ferry_sg *sg,
		     struct ferry_vec *vec);
void buffer_fill(struct check_buffer *buffer, u32 offset, u32 len, u64 key, u64 position);
bool buffer_holds(struct check_buffer *buffer, u32 offset, u32 len, u64 key, u64 position);
void buffer_set_canary(struct check_buffer *buffer, u32 len);
bool buffer_has_canary(struct check_buffer *buffer, u32 len);
bool buffer_received(struct check_buffer *buffer, u32 len, u64 key, u64 position);
void buffer_poison(struct check_buffer *buffer);
void buffer_unpoison(struct check_end *end, struct check_buffer *buffer);

/* The parts of a message and of its reply each have a pattern of their own. */
enum check_part {
	PART_BULK,
	PART_REPLY,
	PART_REPLY_BULK,
	PART_CONNECT,
};

/* A message that is long enough starts with a tag: its number and its job's context. */
#define CHECK_TAG_LEN	4

static inline u32 message_tag(enum check_context context, u32 number)
{
	return number * CHECK_CONTEXTS + context;
}

/* The key of a message's pattern: a hash of its seed, tag and lengths. */
static inline u64 message_key(u64 seed, u32 tag, u32 len, u32 bulk_len)
{
	return pattern_key(pattern_key(seed, tag), (u64)len << 32 | bulk_len);
}

/* client.c */
int command_node(struct check_args *args);
int command_destroy(struct check_args *args);
int command_client(struct check_args *args);
int command_unregister(struct check_args *args);
int command_listen(struct check_args *args);
int command_unlisten(struct check_args *args);
int command_connect(struct check_args *args);
int command_watch(struct check_args *args);
void clients_remove_all(void);

/* end.c */
extern const struct check_policy check_default_policy;
void policy_parse(struct check_args *args, struct check_policy *policy);
struct check_end *end_create(const char *name, struct ferry_client *client, const char *service,
			     bool connects, const struct check_policy *policy);
struct check_end *end_find(const char *name);
void ends_prepare_close(struct ferry_client *client);
void ends_expect_closed(struct ferry_client *client);
void ends_free_all(void);
int command_wait(struct check_args *args);
int command_close(struct check_args *args);
int command_set(struct check_end *end, struct check_args *args);
int command_reconnect(struct check_end *end, struct check_args *args);
int command_has(struct check_end *end, struct check_args *args);
int command_charge(struct check_end *end, struct check_args *args);

/* ending.c */
void ending_act(struct check_end *end, enum check_action action);
void ending_act_elsewhere(struct check_end *end, enum check_action action);
int command_shutdown(struct check_end *end, struct check_args *args);
int command_linger(struct check_args *args);
int command_abort(struct check_args *args);

/* callbacks.c */
extern const struct ferry_channel_ops check_channel_ops;
void callback_enter(struct check_end *end, struct ferry_channel *channel, enum check_event event);
int callback_act(struct check_end *end, enum check_event event);
void callback_leave(struct check_end *end);

/* receive.c */
int check_recv(struct ferry_channel *channel, void *context, const struct ferry_msg *msg);
int check_get_buffer(struct ferry_channel *channel, void *context, struct ferry_msg *msg);
void check_put_buffer(struct ferry_channel *channel, void *context, const struct ferry_msg *msg);
void replies_send(struct check_end *end);
void reply_recycle(struct check_op *op);
void receiver_free(struct check_end *end);

/* op.c */
struct check_op *op_alloc(struct check_end *end, gfp_t gfp);
void op_free(struct check_op *op);
int op_reserve(struct check_op *op, u32 bulk, u32 reply_bulk, struct check_form form, gfp_t gfp);
void op_reset(struct check_op *op, enum check_kind kind);
int op_submit(struct check_op *op, u64 region);
void outcome_count(struct check_end *end, enum ferry_outcome outcome, u32 count);

/* job.c */
void jobs_init(struct check_end *end);
void jobs_kick(struct check_end *end);
bool jobs_running(struct check_end *end);
void jobs_halt(struct check_end *end);
void jobs_free(struct check_end *end);
int command_start(struct check_end *end, struct check_args *args);
int command_stop(struct check_end *end, struct check_args *args);
int command_cancel(struct check_end *end, struct check_args *args);

/* region.c */
int region_revoke(struct check_end *end, u64 key);
void regions_signalled(struct check_end *end, u64 bits);
void regions_poison(struct check_end *end);
void regions_free(struct check_end *end);
int command_export(struct check_end *end, struct check_args *args);
int command_revoke(struct check_end *end, struct check_args *args);
int command_verify(struct check_args *args);

/* watch.c */
int watch_start(struct ferry_client *client, struct check_args *args);
void watch_ended(struct check_end *end);
void watch_end_from_callback(struct check_end *end);
int command_unwatch(struct check_args *args);
int command_wake(struct check_args *args);

/* misuse.c */
int command_misuse(struct check_end *end, struct check_args *args);

#endif /* FERRY_CHECK_H */
