// SPDX-License-Identifier: GPL-2.0
/*
 * Checks the context and order of every channel callback, and handles those that carry no message.
 */

#include <linux/delay.h>
#include <linux/preempt.h>

#include "check.h"

static void check_context(struct check_end *end, enum check_event event)
{
	const int cpu = end->policy.cpu;

	if (end->policy.atomic && event_is_data_path(event)) {
		if (!in_softirq() || in_hardirq() || irqs_disabled())
			violation(end, "atomic callback %d is not in a softirq's context", event);
		if (in_serving_softirq())
			counter_add(end, C_IN_SOFTIRQ, 1);
		return;
	}
	might_sleep();
	if (!in_task() || irqs_disabled() || preempt_count())
		violation(end, "callback %d cannot sleep", event);
	if (cpu != CHECK_ANY_CPU && cpu != raw_smp_processor_id() && cpu_online(cpu))
		violation(end, "callback %d is not on CPU %d", event, cpu);
}

void callback_enter(struct check_end *end, struct ferry_channel *channel, enum check_event event)
{
	const bool last = event == ON_DISCONNECTED || event == ON_CLOSED;
	struct ferry_channel *known = cmpxchg(&end->channel, NULL, channel);

	check_context(end, event);
	if (atomic_xchg(&end->in_callback, 1))
		violation(end, "callback %d runs beside another", event);
	if (known && known != channel)
		violation(end, "callback %d is for another channel", event);
	if (counter(end, C_CLOSED))
		violation(end, "callback %d follows closed", event);
	if (counter(end, C_DISCONNECTED) && event != ON_CLOSED)
		violation(end, "callback %d follows disconnected", event);
	if (counter(end, C_EOF) && (event == ON_RECV || event == ON_GET_BUFFER || event == ON_EOF))
		violation(end, "callback %d follows eof", event);
	if (!last && counter(end, C_CONNECTED) != (event != ON_CONNECTED))
		violation(end, "callback %d is out of order with connected", event);
}

void callback_leave(struct check_end *end)
{
	atomic_set_release(&end->in_callback, 0);
}

/* Carries out the policy's action for this callback, if any. Returns the callback's error. */
int callback_act(struct check_end *end, enum check_event event)
{
	enum check_action action;

	if (READ_ONCE(end->policy.event) != event)
		return 0;
	scoped_guard(end, end) {
		if (end->policy.event != event || ++end->events % end->policy.every)
			return 0;
		action = end->policy.action;
	}
	counter_add(end, C_ACTIONS, 1);

	switch (action) {
	case DO_BOUNCE:
		ferry_resume(end->channel);
		return -EAGAIN;
	case DO_STALL:
		return -EAGAIN;
	case DO_FAIL:
		return -EIO;
	case DO_SLEEP:
		while (READ_ONCE(end->policy.event) == event)
			msleep(20);
		break;
	case DO_CLOSE:
		atomic_set(&end->closing, 1);
		ferry_close(end->channel);
		/* Until the closed callback, a second call has to be harmless. */
		ferry_close(end->channel);
		break;
	case DO_RECONNECT:
		ferry_reconnect(end->channel);
		break;
	case DO_REVOKE:
		if (region_revoke(end, counter(end, C_KEY)))
			violation(end, "a callback cannot revoke its region");
		break;
	case DO_LINGER:
	case DO_ABORT:
		atomic_set(&end->closing, 1);
		fallthrough;
	case DO_SHUTDOWN:
		ending_act(end, action);
		break;
	}
	return 0;
}

static void check_connected(struct ferry_channel *channel, void *context)
{
	struct ferry_peer_info peer = { .size = sizeof(peer) };
	struct check_end *end = context;

	callback_enter(end, channel, ON_CONNECTED);
	if (with_irqs_off(ferry_channel_peer(channel, &peer)))
		violation(end, "the peer of a connected channel is unknown");
	if (counter(end, C_PEER_ID) && (counter(end, C_PEER_ID) != peer.node_id ||
					counter(end, C_PEER_INCARNATION) != peer.incarnation))
		violation(end, "the peer is not the one that was accepted");
	if (counter(end, C_PEER_ID) && counter(end, C_PEER_FLAGS) != peer.flags)
		violation(end, "the peer's flags are not those that were accepted");
	counter_set(end, C_PEER_FLAGS, peer.flags);
	end->peer = peer.addr;
	counter_set(end, C_PEER_ID, peer.node_id);
	counter_set(end, C_PEER_INCARNATION, peer.incarnation);
	counter_add(end, C_CONNECTED, 1);
	callback_act(end, ON_CONNECTED);
	callback_leave(end);
}

static void check_sent(struct ferry_channel *channel, void *context, u32 count,
		       enum ferry_outcome outcome)
{
	struct check_end *end = context;

	callback_enter(end, channel, ON_SENT);
	/* Outcomes only get worse along the stream: delivered, unknown, not delivered. */
	if (!count || (outcome != end->last_sent &&
		       (outcome == FERRY_DELIVERED || end->last_sent == FERRY_NOT_DELIVERED)))
		violation(end, "%u messages with outcome %d follow outcome %d", count, outcome,
			  end->last_sent);
	end->last_sent = outcome;
	outcome_count(end, outcome, count);
	counter_add(end, C_COMPLETED, count);
	jobs_kick(end);
	callback_act(end, ON_SENT);
	callback_leave(end);
}

static void check_writable(struct ferry_channel *channel, void *context)
{
	struct check_end *end = context;

	callback_enter(end, channel, ON_WRITABLE);
	counter_add(end, C_WRITABLE, 1);
	replies_send(end);
	jobs_kick(end);
	callback_act(end, ON_WRITABLE);
	callback_leave(end);
}

static void check_signal(struct ferry_channel *channel, void *context, u64 bits)
{
	struct check_end *end = context;

	callback_enter(end, channel, ON_SIGNAL);
	if (!bits)
		violation(end, "a signal has no bits");
	regions_signalled(end, bits);
	atomic64_or(bits, &end->counters[C_BITS]);
	counter_add(end, C_SIGNALS, 1);
	callback_act(end, ON_SIGNAL);
	callback_leave(end);
}

static void check_eof(struct ferry_channel *channel, void *context)
{
	struct check_end *end = context;

	callback_enter(end, channel, ON_EOF);
	counter_add(end, C_EOF, 1);
	callback_act(end, ON_EOF);
	callback_leave(end);
}

/* The channel has ended, so Ferry must have given back every operation and buffer. */
static void check_ended(struct check_end *end)
{
	if (ferry_send(end->channel, "", 0) != -EPIPE || ferry_signal(end->channel, 1) != -EPIPE)
		violation(end, "a channel that has ended does not fail with EPIPE");
	jobs_halt(end);
	if (counter(end, C_STARTED) != counter(end, C_COMPLETED))
		violation(end, "%lld operations had %lld completions", counter(end, C_STARTED),
			  counter(end, C_COMPLETED));
	if (!list_empty(&end->lent_buffers))
		violation(end, "%zu buffers did not come back", list_count_nodes(&end->lent_buffers));
	regions_poison(end);
}

static void check_disconnected(struct ferry_channel *channel, void *context, int error)
{
	struct check_end *end = context;

	callback_enter(end, channel, ON_DISCONNECTED);
	if (error >= 0)
		violation(end, "disconnected with error %d", error);
	scoped_guard(mutex, &end->handle_lock)
		check_ended(end);
	replies_send(end);
	counter_set(end, C_ERROR, -error);
	counter_set(end, C_REASON, with_irqs_off(ferry_refusal(channel)));
	counter_add(end, C_DISCONNECTED, 1);
	callback_act(end, ON_DISCONNECTED);
	callback_leave(end);
}

static void check_closed(struct ferry_channel *channel, void *context)
{
	struct check_end *end = context;

	callback_enter(end, channel, ON_CLOSED);
	scoped_guard(mutex, &end->handle_lock) {
		atomic_set(&end->closing, 1);
		end->gone = true;
		check_ended(end);
	}
	replies_send(end);
	if (READ_ONCE(end->linked_watch))
		watch_end_from_callback(end->linked_watch);
	callback_leave(end);
	counter_add(end, C_CLOSED, 1);
}

const struct ferry_channel_ops check_channel_ops = {
	.size = sizeof(check_channel_ops),
	.connected = check_connected,
	.recv = check_recv,
	.get_buffer = check_get_buffer,
	.put_buffer = check_put_buffer,
	.sent = check_sent,
	.writable = check_writable,
	.signal = check_signal,
	.disconnected = check_disconnected,
	.closed = check_closed,
	.eof = check_eof,
};
