// SPDX-License-Identifier: GPL-2.0
/* Watches of peers and services. Each is an end with no channel, so it has counters to wait for. */

#include <linux/delay.h>
#include <linux/err.h>
#include <linux/timekeeping.h>

#include "check.h"

static const enum check_counter event_counters[] = {
	[FERRY_PEER_JOINED] = C_JOINED,
	[FERRY_PEER_LEFT] = C_LEFT,
	[FERRY_PEER_DIED] = C_DIED,
	[FERRY_PEER_RESTARTED] = C_RESTARTED,
	[FERRY_PEER_RETURNED] = C_RETURNED,
};

/* Only the first caller gets the handle. The lock makes it wait until watch_start() has one. */
static void *watch_take(struct check_end *end)
{
	void *handle;

	guard(mutex)(&end->handle_lock);
	handle = end->watch.handle;
	end->watch.handle = NULL;
	return handle;
}

static void unwatch(struct check_end *end, void *handle)
{
	if (end->watch.of_service)
		ferry_service_unwatch(handle);
	else
		ferry_peer_unwatch(handle);
}

void watch_end_from_callback(struct check_end *end)
{
	void *handle = watch_take(end);

	if (handle) {
		unwatch(end, handle);
		counter_set(end, C_CLOSED, 1);
	}
}

/* Counts the "wake" commands, each of which ends the sleep of every callback. */
static atomic_t wakes;
static DECLARE_WAIT_QUEUE_HEAD(sleepers);

int command_wake(struct check_args *args)
{
	atomic_inc(&wakes);
	wake_up_all(&sleepers);
	return 0;
}

/* @event is only for the log. Returns the number of wakes so far, for event_leave(). */
static int event_enter(struct check_end *end, int event, const struct ferry_peer_info *peer)
{
	const int wakes_before = atomic_read(&wakes);

	might_sleep();
	if (!in_task() || irqs_disabled() || preempt_count())
		violation(end, "event %d cannot sleep", event);
	if (atomic_xchg(&end->in_callback, 1))
		violation(end, "event %d is told beside another", event);
	if (counter(end, C_CLOSED))
		violation(end, "event %d follows the end of the watch", event);
	if (peer) {
		end->peer = peer->addr;
		counter_set(end, C_PEER_ID, peer->node_id);
		counter_set(end, C_PEER_FLAGS, peer->flags);
		counter_set(end, C_PEER_INCARNATION, peer->incarnation);
	}
	counter_set(end, C_EVENT_MS, ktime_to_ms(ktime_get_boottime()));
	return wakes_before;
}

static void event_leave(struct check_end *end, int wakes_before)
{
	counter_add(end, C_EVENTS, 1);
	if (end->watch.once)
		watch_end_from_callback(end);
	if (end->watch.sleep_ms)
		wait_event_timeout(sleepers, atomic_read(&wakes) != wakes_before,
				   msecs_to_jiffies(end->watch.sleep_ms));
	callback_leave(end);
}

static void watch_event(void *context, enum ferry_peer_event event,
			const struct ferry_peer_info *peer)
{
	struct check_end *end = context;
	const int wakes_before = event_enter(end, event, peer);

	if (peer->size < sizeof(*peer) || (!peer->incarnation && event != FERRY_PEER_DIED))
		violation(end, "event %d names no peer", event);
	if (event < FERRY_PEER_JOINED || event >= ARRAY_SIZE(event_counters))
		violation(end, "event %d is unknown", event);
	else
		counter_add(end, event_counters[event], 1);
	event_leave(end, wakes_before);
}

static void service_changed(void *context, int status, const struct ferry_peer_info *peer)
{
	struct check_end *end = context;
	const int wakes_before = event_enter(end, status, peer);

	if (status > 0 || !status != (peer && peer->incarnation))
		violation(end, "status %d comes with the wrong peer", status);
	if (status && status == -counter(end, C_ERROR))
		violation(end, "status %d is no change", status);
	counter_set(end, C_ERROR, -status);
	if (!status)
		counter_add(end, C_APPEARED, 1);
	event_leave(end, wakes_before);
}

static void *watch_service(struct ferry_client *client, const struct ferry_peer_watch_attr *peer,
			   const char *service)
{
	const struct ferry_service_watch_attr attr = {
		.size = sizeof(attr),
		.dest = peer->dest,
		.service = service,
		.changed = service_changed,
		.context = peer->context,
		.port = peer->port,
		.pkey = peer->pkey,
		.traffic_class = peer->traffic_class,
	};

	return ferry_service_watch(client, &attr);
}

int watch_start(struct ferry_client *client, struct check_args *args)
{
	const u32 sleep_ms = arg_number(args, "sleep_ms", 0);
	const bool once = arg_number(args, "once", 0);
	const char *to = arg_text(args, "to"), *until = arg_text(args, "until");
	struct check_end *until_end = until ? end_find(until) : NULL;
	const char *service = arg_text(args, "service");
	struct ferry_dest dest;
	struct ferry_peer_watch_attr attr = {
		.size = sizeof(attr),
		.dest = to ? &dest : NULL,
		.event = watch_event,
		.port = arg_number(args, "port", 0),
		.pkey = arg_number(args, "pkey", 0),
		.traffic_class = arg_number(args, "traffic_class", 0),
	};
	struct check_end *end;
	void *handle;

	if (args_bad(args) || (until && !until_end) || (to && ferry_dest_parse(to, &dest)))
		return CHECK_BAD_COMMAND;
	end = end_create(args->name, client, "", true, &check_default_policy);
	if (!end)
		return CHECK_BAD_COMMAND;
	/* Makes the commands that need a channel refuse this end. */
	atomic_set(&end->closing, 1);
	end->watch = (struct check_watch){
		.used = true, .of_service = service, .once = once, .sleep_ms = sleep_ms,
	};
	attr.context = end;

	guard(mutex)(&end->handle_lock);
	handle = service ? watch_service(client, &attr, service) : ferry_peer_watch(client, &attr);
	if (IS_ERR(handle)) {
		counter_set(end, C_CLOSED, 1);
		return PTR_ERR(handle);
	}
	end->watch.handle = handle;
	if (until_end)
		WRITE_ONCE(until_end->linked_watch, end);
	return 0;
}

/* Records that the watch has been ended from outside its callback, which must not be running. */
void watch_ended(struct check_end *end)
{
	if (atomic_read(&end->in_callback))
		violation(end, "a watch has ended while its callback runs");
	watch_take(end);
	counter_set(end, C_CLOSED, 1);
}

int command_unwatch(struct check_args *args)
{
	struct check_end *end = end_find(args->name);
	void *handle;

	if (!end || args_bad(args))
		return CHECK_BAD_COMMAND;
	handle = watch_take(end);
	if (!handle)
		return CHECK_BAD_COMMAND;
	unwatch(end, handle);
	watch_ended(end);
	return 0;
}
