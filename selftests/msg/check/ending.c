// SPDX-License-Identifier: GPL-2.0
/* Shuts channels down, and closes them in the ways that do not wait. */

#include "check.h"

/* Each of these calls is allowed in any context, and more than once. */
void ending_act(struct check_end *end, enum check_action action)
{
	guard(irqsave)();
	for (int i = 0; i < 2; i++) {
		if (action == DO_LINGER)
			ferry_close_graceful(end->channel, 0);
		else if (action == DO_ABORT)
			ferry_abort(end->channel);
		else if (ferry_shutdown(end->channel))
			violation(end, "a callback cannot shut its channel down");
	}
}

struct ending_work {
	struct work_struct work;
	struct check_end *end;
	enum check_action action;
};

static void ending_work_run(struct work_struct *work)
{
	struct ending_work *ending = container_of(work, struct ending_work, work);

	ending_act(ending->end, ending->action);
}

/* Has another thread take the action, and waits for it. */
void ending_act_elsewhere(struct check_end *end, enum check_action action)
{
	struct ending_work ending = { .end = end, .action = action };

	INIT_WORK_ONSTACK(&ending.work, ending_work_run);
	queue_work(check_wq, &ending.work);
	flush_work(&ending.work);
	destroy_work_on_stack(&ending.work);
}

int command_shutdown(struct check_end *end, struct check_args *args)
{
	if (args_bad(args))
		return CHECK_BAD_COMMAND;
	return with_irqs_off(ferry_shutdown(end->channel));
}

/* Unlike the other commands, these two may be given for an end that is closing already. */
static int close_without_waiting(struct check_args *args, bool abort, u32 timeout_ms)
{
	struct check_end *end = end_find(args->name);

	if (!end || args_bad(args))
		return CHECK_BAD_COMMAND;
	guard(mutex)(&end->handle_lock);
	if (end->gone || !end->channel)
		return CHECK_BAD_COMMAND;
	atomic_set(&end->closing, 1);
	if (abort)
		with_irqs_off(ferry_abort(end->channel));
	else
		with_irqs_off(ferry_close_graceful(end->channel, timeout_ms));
	if (ferry_send(end->channel, "", 0) != -EPIPE || ferry_signal(end->channel, 1) != -EPIPE)
		violation(end, "a channel that is closing does not fail with EPIPE");
	return 0;
}

int command_linger(struct check_args *args)
{
	return close_without_waiting(args, false, arg_number(args, "timeout_ms", 0));
}

int command_abort(struct check_args *args)
{
	return close_without_waiting(args, true, 0);
}
