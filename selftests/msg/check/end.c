// SPDX-License-Identifier: GPL-2.0
/* Creates, finds and frees ends, parses their policies, and shows and awaits their counters. */

#include <linux/debugfs.h>
#include <linux/delay.h>
#include <linux/hashtable.h>
#include <linux/jhash.h>
#include <linux/memcontrol.h>
#include <linux/sched/signal.h>
#include <linux/seq_file.h>

#include "check.h"

/* Only a command frees an end, so another command may use one without the lock. */
static LIST_HEAD(ends);
static DEFINE_HASHTABLE(ends_by_name, 12);
static DEFINE_MUTEX(ends_lock);

static const char *const counter_names[CHECK_COUNTERS] = {
	[C_CONNECTED] = "connected",
	[C_DISCONNECTED] = "disconnected",
	[C_ERROR] = "error",
	[C_CLOSED] = "closed",
	[C_EOF] = "eof",
	[C_REASON] = "reason",
	[C_DATA_LEN] = "data_len",
	[C_PEER_ID] = "peer_id",
	[C_PEER_FLAGS] = "peer_flags",
	[C_PEER_INCARNATION] = "peer_incarnation",
	[C_STARTED] = "started",
	[C_COMPLETED] = "completed",
	[C_REFUSAL] = "refusal",
	[C_FULL] = "full",
	[C_WRITABLE] = "writable",
	[C_ACCEPTED] = "accepted",
	[C_DELIVERED] = "delivered",
	[C_NOT_DELIVERED] = "not_delivered",
	[C_UNKNOWN] = "unknown",
	[C_SENT_DIGEST] = "sent_digest",
	[C_SUCCEEDED] = "succeeded",
	[C_FAILED] = "failed",
	[C_STATUS] = "status",
	[C_OUTCOME] = "outcome",
	[C_TIMED_OUT] = "timed_out",
	[C_CANCELS] = "cancels",
	[C_CANCELLED] = "cancelled",
	[C_ANSWER_BYTES] = "answer_bytes",
	[C_RECEIVED] = "received",
	[C_RECEIVED_BYTES] = "received_bytes",
	[C_RECEIVED_DIGEST] = "received_digest",
	[C_SKIPPED] = "skipped",
	[C_REQUESTS] = "requests",
	[C_REPLY_BYTES] = "reply_bytes",
	[C_BUFFERS_GIVEN] = "buffers_given",
	[C_BUFFERS_PUT] = "buffers_put",
	[C_BUFFERS_PEAK] = "buffers_peak",
	[C_IN_SOFTIRQ] = "in_softirq",
	[C_SIGNALS] = "signals",
	[C_BITS] = "bits",
	[C_KEY] = "key",
	[C_EVENTS] = "events",
	[C_JOINED] = "joined",
	[C_LEFT] = "left",
	[C_DIED] = "died",
	[C_RESTARTED] = "restarted",
	[C_RETURNED] = "returned",
	[C_APPEARED] = "appeared",
	[C_EVENT_MS] = "event_ms",
	[C_ACTIONS] = "actions",
	[C_VIOLATIONS] = "violations",
	[C_IDLE] = "idle",
};

static const char *const event_names[] = {
	[ON_NOTHING] = "nothing",
	[ON_CONNECTED] = "connected",
	[ON_RECV] = "recv",
	[ON_GET_BUFFER] = "get_buffer",
	[ON_PUT_BUFFER] = "put_buffer",
	[ON_SENT] = "sent",
	[ON_DONE] = "done",
	[ON_WRITABLE] = "writable",
	[ON_SIGNAL] = "signal",
	[ON_EOF] = "eof",
	[ON_DISCONNECTED] = "disconnected",
	[ON_ACCEPT] = "accept",
	NULL
};

static const char *const action_names[] = {
	[DO_STALL] = "stall",
	[DO_BOUNCE] = "bounce",
	[DO_FAIL] = "fail",
	[DO_SLEEP] = "sleep",
	[DO_CLOSE] = "close",
	[DO_RECONNECT] = "reconnect",
	[DO_REVOKE] = "revoke",
	[DO_SHUTDOWN] = "shutdown",
	[DO_LINGER] = "linger",
	[DO_ABORT] = "abort",
	NULL
};

static const char *const reply_names[] = {
	[REPLY_NOW] = "now",
	[REPLY_HOLD] = "hold",
	[REPLY_NEVER] = "never",
	[REPLY_COPY] = "copy",
	NULL
};

const struct check_policy check_default_policy = {
	.every = 1,
	.reply_len = CHECK_AS_REQUEST,
	.reply_bulk = CHECK_AS_REQUEST,
	.buffers_max = 1,
	.cpu = CHECK_ANY_CPU,
};

/* Whether the policy would make a data-path callback sleep. */
static bool policy_sleeps(const struct check_policy *policy)
{
	const enum check_action action = policy->action;

	return policy->form.list == LIST_VMALLOC ||
	       (event_is_data_path(policy->event) &&
		(action == DO_SLEEP || action == DO_CLOSE || action == DO_REVOKE));
}

void policy_parse(struct check_args *args, struct check_policy *policy)
{
	policy->event = arg_choice(args, "on", event_names, policy->event);
	policy->action = arg_choice(args, "do", action_names, policy->action);
	policy->every = arg_number(args, "every", policy->every);
	policy->reply = arg_choice(args, "reply", reply_names, policy->reply);
	policy->reply_len = arg_number(args, "reply_len", policy->reply_len);
	policy->reply_bulk = arg_number(args, "reply_bulk", policy->reply_bulk);
	form_parse(args, &policy->form);
	if (!policy->every || (policy->atomic && policy_sleeps(policy)) ||
	    (policy->event == ON_ACCEPT && policy->action < DO_LINGER) ||
	    (policy->reply_len != CHECK_AS_REQUEST && policy->reply_len > FERRY_INLINE_MAX))
		args->bad = true;
}

static u64 end_value(struct check_end *end, enum check_counter which)
{
	if (which != C_IDLE)
		return counter(end, which);
	guard(end)(end);
	return !jobs_running(end) && list_empty(&end->queued_replies) &&
	       counter(end, C_STARTED) == counter(end, C_COMPLETED);
}

static int end_show(struct seq_file *file, void *unused)
{
	struct check_end *end = file->private;
	char peer[FERRY_DEST_TEXT_MAX];

	for (int i = 0; i < CHECK_COUNTERS; i++)
		seq_printf(file, "%s=%llu ", counter_names[i], end_value(end, i));
	seq_printf(file, "peer=%s\n", ferry_dest_print(&end->peer, peer, sizeof(peer)));
	return 0;
}
DEFINE_SHOW_ATTRIBUTE(end);

static u32 name_hash(const char *name)
{
	return jhash(name, strlen(name), 0);
}

static struct check_end *end_find_locked(const char *name)
{
	struct check_end *end;

	hash_for_each_possible(ends_by_name, end, by_name, name_hash(name)) {
		if (!strcmp(end->name, name))
			return end;
	}
	return NULL;
}

struct check_end *end_find(const char *name)
{
	guard(mutex)(&ends_lock);
	return end_find_locked(name);
}

/* Returns NULL if the name is taken. */
struct check_end *end_create(const char *name, struct ferry_client *client, const char *service,
			     bool connects, const struct check_policy *policy)
{
	struct check_end *end;

	guard(mutex)(&ends_lock);
	if (end_find_locked(name))
		return NULL;
	end = kzalloc_obj(*end, CHECK_GFP);
	strscpy(end->name, name);
	end->client = client;
	end->policy = *policy;
	/* A message that reaches another service, or returns to its sender, fails its check. */
	end->send_seed = jhash(service, strlen(service), connects);
	end->receive_seed = jhash(service, strlen(service), !connects);
	mutex_init(&end->handle_lock);
	mutex_init(&end->lock);
	spin_lock_init(&end->atomic_lock);
	INIT_LIST_HEAD(&end->queued_replies);
	INIT_LIST_HEAD(&end->spare_replies);
	INIT_LIST_HEAD(&end->regions);
	INIT_LIST_HEAD(&end->spare_buffers);
	INIT_LIST_HEAD(&end->lent_buffers);
	jobs_init(end);
	hash_add(ends_by_name, &end->by_name, name_hash(end->name));
	list_add(&end->link, &ends);
	return end;
}

/*
 * A command creates the end's file, because in the accept callback debugfs would meet the
 * allocation failures that are injected for Ferry.
 */
static void end_publish(struct check_end *end)
{
	if (!end->file)
		end->file = debugfs_create_file(end->name, 0400, check_ends_dir, end, &end_fops);
}

/* Ends the sleep of a callback, since closing would wait for that callback. */
static void end_wake(struct check_end *end)
{
	guard(end)(end);
	if (end->policy.action == DO_SLEEP)
		WRITE_ONCE(end->policy.event, ON_NOTHING);
}

static void end_expect_closed(struct check_end *end)
{
	if (!counter(end, C_CLOSED))
		violation(end, "closing returned before the closed callback");
}

void ends_prepare_close(struct ferry_client *client)
{
	struct check_end *end;

	guard(mutex)(&ends_lock);
	list_for_each_entry(end, &ends, link) {
		if (end->client == client)
			end_wake(end);
	}
}

void ends_expect_closed(struct ferry_client *client)
{
	struct check_end *end;

	guard(mutex)(&ends_lock);
	list_for_each_entry(end, &ends, link) {
		if (end->client == client) {
			if (end->watch.used)
				watch_ended(end);
			end_expect_closed(end);
			end->client = NULL;
		}
	}
}

/* With no client left, nothing else uses the list. */
void ends_free_all(void)
{
	struct check_end *end, *next;

	list_for_each_entry_safe(end, next, &ends, link) {
		debugfs_remove(end->file);
		jobs_free(end);
		receiver_free(end);
		regions_free(end);
		hash_del(&end->by_name);
		list_del(&end->link);
		kfree(end);
	}
}

static bool end_reached(struct check_end *end, const u64 *least)
{
	for (int i = 0; i < CHECK_COUNTERS; i++) {
		if (least[i] && end_value(end, i) < least[i])
			return false;
	}
	return true;
}

int command_wait(struct check_args *args)
{
	const unsigned long deadline = jiffies + arg_number(args, "seconds", 60) * HZ;
	u64 least[CHECK_COUNTERS];

	for (int i = 0; i < CHECK_COUNTERS; i++)
		least[i] = arg_number(args, counter_names[i], 0);
	if (args_bad(args))
		return CHECK_BAD_COMMAND;

	for (;;) {
		struct check_end *end = end_find(args->name);

		if (end) {
			/* The counters are final once the channel and the jobs have ended. */
			const bool ended = counter(end, C_DISCONNECTED) && !jobs_running(end);

			end_publish(end);
			if (end_reached(end, least))
				return 0;
			if (ended && !least[C_CLOSED] && !least[C_ACTIONS] && !least[C_IDLE])
				return CHECK_MISMATCH;
		}
		if (time_after_eq(jiffies, deadline))
			return -ETIME;
		if (msleep_interruptible(4))
			return -EINTR;
	}
}

int command_close(struct check_args *args)
{
	struct check_end *end = end_find(args->name);

	if (!end || args_bad(args) || atomic_xchg(&end->closing, 1))
		return CHECK_BAD_COMMAND;
	end_wake(end);
	ferry_close(end->channel);
	end_expect_closed(end);
	return 0;
}

int command_set(struct check_end *end, struct check_args *args)
{
	struct check_policy policy = end->policy;

	policy_parse(args, &policy);
	if (args_bad(args))
		return CHECK_BAD_COMMAND;
	scoped_guard(end, end) {
		end->policy = policy;
		end->events = 0;
	}
	replies_send(end);
	with_irqs_off(ferry_resume(end->channel));
	return 0;
}

int command_reconnect(struct check_end *end, struct check_args *args)
{
	if (args_bad(args))
		return CHECK_BAD_COMMAND;
	with_irqs_off(ferry_reconnect(end->channel));
	return 0;
}

int command_has(struct check_end *end, struct check_args *args)
{
	const char *text = arg_text(args, "addr");
	struct ferry_dest addr;

	if (args_bad(args) || ferry_dest_parse(text, &addr))
		return CHECK_BAD_COMMAND;
	return ferry_channel_peer_has(end->channel, &addr) ? 0 : -ENOENT;
}

int command_charge(struct check_end *end, struct check_args *args)
{
	struct mem_cgroup *memcg;

	if (args_bad(args))
		return CHECK_BAD_COMMAND;
	memcg = get_mem_cgroup_from_mm(current->mm);
	with_irqs_off(ferry_channel_charge(end->channel, NULL));
	with_irqs_off(ferry_channel_charge(end->channel, memcg));
	mem_cgroup_put(memcg);
	return 0;
}
