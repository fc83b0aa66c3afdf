// SPDX-License-Identifier: GPL-2.0
/*
 * Jobs make calls from one context until their plan is done. After -EAGAIN, a job makes no further
 * call until the writable callback has run, so a lost wake-up stops the job for good.
 */

#include <linux/delay.h>
#include <linux/math64.h>
#include <linux/random.h>
#include <linux/unaligned.h>

#include "check.h"

/* The most calls in one run of a work item or a timer, and the pause between a timer's runs. */
#define TASK_BUDGET	64
#define TIMER_BUDGET	8
#define TIMER_DELAY_US	500

static const char *const kind_names[] = {
	[KIND_SEND] = "send",
	[KIND_SG] = "sg",
	[KIND_REQUEST] = "request",
	[KIND_MIXED] = "mixed",
	[KIND_READ] = "read",
	[KIND_WRITE] = "write",
	[KIND_EXCHANGE] = "exchange",
	[KIND_SIGNAL] = "signal",
	NULL
};

static const char *const context_names[] = {
	[FROM_TASK] = "task",
	[FROM_IRQS_OFF] = "irqs_off",
	[FROM_SOFTIRQ] = "softirq",
	[FROM_HARDIRQ] = "hardirq",
	NULL
};

static bool job_running(struct check_job *job)
{
	/* Pairs with job_set_running(): the plan is whole, or no longer in use. */
	return smp_load_acquire(&job->running);
}

static void job_set_running(struct check_job *job, bool running)
{
	/* Hands the job over, between a command and the job's context. */
	smp_store_release(&job->running, running);
}

/* Not HRTIMER_MODE_HARD: on PREEMPT_RT, such a timer may take no spinlock_t. */
static enum hrtimer_mode job_timer_mode(struct check_job *job)
{
	return job->context == FROM_SOFTIRQ ? HRTIMER_MODE_REL_SOFT : HRTIMER_MODE_REL;
}

static void job_kick(struct check_job *job)
{
	if (job->plan.cpu != CHECK_ANY_CPU)
		queue_work_on(job->plan.cpu, check_cpu_wq, &job->work);
	else if (job->context == FROM_TASK || job->context == FROM_IRQS_OFF)
		queue_work(check_wq, &job->work);
	else if (!hrtimer_is_queued(&job->timer))
		hrtimer_start(&job->timer, us_to_ktime(TIMER_DELAY_US), job_timer_mode(job));
}

/* Writes the job's next message, and returns its key. */
static u64 message_fill(struct check_job *job, void *data, u32 len, u32 bulk_len)
{
	const u32 tag = message_tag(job->context, job->number);
	const u64 key = message_key(job->end->send_seed, tag, len, bulk_len);

	pattern_fill(data, len, key, 0);
	if (len >= CHECK_TAG_LEN)
		put_unaligned_le32(tag, data);
	return key;
}

static void message_accepted(struct check_job *job, u64 key)
{
	job->number++;
	counter_add(job->end, C_SENT_DIGEST, key);
	counter_add(job->end, C_ACCEPTED, 1);
}

static int call_send(struct check_job *job)
{
	const u32 len = sizes_pick(&job->plan.len, job->step);
	const u64 key = message_fill(job, job->data, len, 0);
	const int error = ferry_send(job->end->channel, job->data, len);

	/* Spoils the message, so that the receiver notices if Ferry has not copied it. */
	memset(job->data, 0, min(len, 16));
	if (error == -EAGAIN)
		counter_add(job->end, C_FULL, 1);
	if (error)
		return error;
	message_accepted(job, key);
	counter_add(job->end, C_STARTED, 1);
	return 0;
}

static int call_message(struct check_job *job, struct check_op *op)
{
	const struct check_plan *plan = &job->plan;
	const u32 bulk = sizes_pick(&plan->bulk, job->step);
	int error;

	op->op.len = sizes_pick(&plan->len, job->step);
	buffer_describe(op->bulk, bulk, &op->op.bulk, &op->op.bulk_vec);
	op->key = message_fill(job, op->data, op->op.len, bulk);
	buffer_fill(op->bulk, 0, bulk, pattern_key(op->key, PART_BULK), 0);
	if (op->kind == KIND_REQUEST) {
		const u32 room = sizes_pick(&plan->reply_room, job->step);

		op->op.reply_size = plan->reply_size;
		buffer_describe(op->reply_bulk, room, &op->op.reply_bulk, &op->op.reply_vec);
		if (room)
			buffer_set_canary(op->reply_bulk, room);
	}
	error = op_submit(op, 0);
	if (!error)
		message_accepted(job, op->key);
	return error;
}

static int call_signal(struct check_job *job)
{
	return ferry_signal(job->end->channel, BIT_ULL(job->step % 64));
}

/* An exchange writes a new pattern, and reads it back without waiting. */
static int call_access(struct check_job *job, struct check_op *op)
{
	const struct check_plan *plan = &job->plan;
	const bool exchange = plan->kind == KIND_EXCHANGE;
	const u64 round = exchange ? job->step / 2 : job->step;
	const u32 len = sizes_pick(&plan->bulk, round);
	int error;

	op->key = pattern_key(plan->seed + (exchange ? round : 0), PART_BULK);
	op->target = plan->offset + round * plan->stride;
	buffer_describe(op->bulk, len, &op->op.bulk, &op->op.bulk_vec);
	if (op->kind == KIND_WRITE)
		buffer_fill(op->bulk, 0, len, op->key, op->target);
	else if (len)
		buffer_set_canary(op->bulk, len);
	error = op_submit(op, plan->key);
	return error || !plan->signal ? error : call_signal(job);
}

static enum check_kind job_next_kind(struct check_job *job)
{
	static const enum check_kind mix[] = { KIND_SEND, KIND_SG, KIND_SEND, KIND_REQUEST };

	if (job->plan.kind == KIND_MIXED)
		return mix[hash_64(job->step, 2)];
	if (job->plan.kind == KIND_EXCHANGE)
		return job->step % 2 ? KIND_READ : KIND_WRITE;
	return job->plan.kind;
}

static struct check_op *job_spare_op(struct check_job *job)
{
	for (u32 i = 0; i < job->plan.parallel; i++) {
		if (!atomic_read_acquire(&job->ops[i]->busy))
			return job->ops[i];
	}
	return NULL;
}

static void op_cancel(struct check_op *op)
{
	const int error = with_irqs_off(ferry_cancel(op->end->channel, &op->op));

	if (!error)
		counter_add(op->end, C_CANCELS, 1);
	else if (error != -ENOENT)
		violation(op->end, "cancelling failed with %d", error);
}

/* Returns -EINPROGRESS if the call has to wait for a completion. */
static int job_call(struct check_job *job)
{
	const enum check_kind kind = job_next_kind(job);
	struct check_op *op;
	int error;

	if (kind == KIND_SEND)
		return call_send(job);
	if (kind == KIND_SIGNAL)
		return call_signal(job);
	op = job_spare_op(job);
	if (!op)
		return -EINPROGRESS;
	op_reset(op, kind);
	op->op.timeout_ms = job->plan.timeout_ms;
	if (job->plan.first_size) {
		/* Ferry would refuse these, if it read beyond the size. */
		op->op.size = offsetof(struct ferry_op, bulk_vec);
		op->op.bulk_vec.type = U32_MAX;
		op->op.reply_vec.type = U32_MAX;
	}
	error = kind == KIND_READ || kind == KIND_WRITE ? call_access(job, op) : call_message(job, op);
	if (!error && job->plan.cancel_us) {
		fsleep(get_random_u32_below(job->plan.cancel_us));
		op_cancel(op);
	}
	return error;
}

/* Returns whether the job can go on at once. */
static bool job_step(struct check_job *job)
{
	const struct check_plan *plan = &job->plan;
	struct check_end *end = job->end;
	const s64 writable = counter(end, C_WRITABLE);
	int error;

	if (job->step == plan->count || READ_ONCE(job->stopping)) {
		job_set_running(job, false);
		return false;
	}
	if (job->full_at == writable)
		return false;
	if (plan->burst && (u32)job->step % plan->burst == 0) {
		if (counter(end, C_STARTED) != counter(end, C_COMPLETED))
			return false;
		if (plan->gap_us)
			fsleep(get_random_u32_below(plan->gap_us));
	}

	error = job->context == FROM_IRQS_OFF ? with_irqs_off(job_call(job)) : job_call(job);
	if (!error) {
		job->step++;
	} else if (error == -EAGAIN) {
		job->full_at = writable;
	} else if (error != -EINPROGRESS) {
		counter_set(end, C_REFUSAL, -error);
		job_set_running(job, false);
	}
	return !error;
}

static void job_run(struct check_job *job, unsigned int budget)
{
	if (!job_running(job))
		return;
	while (budget--) {
		if (!job_step(job))
			return;
	}
	job_kick(job);
}

static void job_work(struct work_struct *work)
{
	job_run(container_of(work, struct check_job, work), TASK_BUDGET);
}

static enum hrtimer_restart job_timer(struct hrtimer *timer)
{
	job_run(container_of(timer, struct check_job, timer), TIMER_BUDGET);
	return HRTIMER_NORESTART;
}

#define for_each_job(job, end) \
	for (struct check_job *job = (end)->jobs; job < (end)->jobs + CHECK_CONTEXTS; job++)

void jobs_init(struct check_end *end)
{
	for_each_job(job, end) {
		job->end = end;
		job->context = job - end->jobs;
		INIT_WORK(&job->work, job_work);
		hrtimer_setup(&job->timer, job_timer, CLOCK_MONOTONIC, job_timer_mode(job));
	}
}

void jobs_kick(struct check_end *end)
{
	for_each_job(job, end) {
		if (job_running(job))
			job_kick(job);
	}
}

bool jobs_running(struct check_end *end)
{
	for_each_job(job, end) {
		if (job_running(job))
			return true;
	}
	return false;
}

/* On return no job is making a call. */
void jobs_halt(struct check_end *end)
{
	for_each_job(job, end) {
		WRITE_ONCE(job->stopping, true);
		cancel_work_sync(&job->work);
		hrtimer_cancel(&job->timer);
		job_set_running(job, false);
	}
}

static void job_release(struct check_job *job)
{
	for (u32 i = 0; job->ops && i < job->plan.parallel; i++)
		op_free(job->ops[i]);
	kfree(job->ops);
	kfree(job->data);
	job->ops = NULL;
	job->data = NULL;
}

void jobs_free(struct check_end *end)
{
	jobs_halt(end);
	for_each_job(job, end)
		job_release(job);
}

static bool job_busy(struct check_job *job)
{
	if (job_running(job))
		return true;
	for (u32 i = 0; job->ops && i < job->plan.parallel; i++) {
		if (atomic_read_acquire(&job->ops[i]->busy))
			return true;
	}
	return false;
}

static int job_reserve(struct check_job *job)
{
	const struct check_plan *plan = &job->plan;
	int error = 0;

	job->data = kmalloc(FERRY_INLINE_MAX, CHECK_GFP);
	job->ops = kzalloc_objs(*job->ops, plan->parallel, CHECK_GFP);
	for (u32 i = 0; i < plan->parallel; i++) {
		job->ops[i] = op_alloc(job->end, CHECK_GFP);
		error = error ?: op_reserve(job->ops[i], plan->bulk.largest,
					    plan->reply_room.largest, plan->form, CHECK_GFP);
	}
	return error;
}

static void plan_parse(struct check_args *args, struct check_plan *plan, bool may_sleep)
{
	plan->kind = arg_choice(args, "kind", kind_names, KIND_SEND);
	arg_sizes(args, "len", &plan->len, FERRY_INLINE_MAX);
	arg_sizes(args, "bulk", &plan->bulk, FERRY_BULK_MAX);
	arg_sizes(args, "reply_room", &plan->reply_room, FERRY_BULK_MAX);
	plan->count = max(1, max3(plan->len.count, plan->bulk.count, plan->reply_room.count));
	plan->count = arg_number(args, "count", plan->count) ?: U64_MAX;
	plan->reply_size = arg_number(args, "reply_size", FERRY_INLINE_MAX);
	plan->timeout_ms = arg_number(args, "timeout_ms", 0);
	plan->parallel = arg_number(args, "parallel", min(plan->count, 4));
	plan->burst = arg_number(args, "burst", 0);
	plan->gap_us = arg_number(args, "gap_us", 0);
	plan->cancel_us = arg_number(args, "cancel_us", 0);
	plan->form = (struct check_form){};
	form_parse(args, &plan->form);
	plan->cpu = arg_number(args, "cpu", CHECK_ANY_CPU);
	plan->first_size = arg_number(args, "first_size", 0);
	plan->key = arg_number(args, "key", 0);
	plan->offset = arg_number(args, "offset", 0);
	plan->stride = arg_number(args, "stride", 0);
	plan->seed = arg_number(args, "seed", 0);
	plan->signal = arg_number(args, "signal", 0);

	if (!plan->parallel || plan->parallel > FERRY_DEPTH_MAX ||
	    plan->reply_size > FERRY_INLINE_MAX ||
	    (!may_sleep && (plan->gap_us || plan->cancel_us)))
		args->bad = true;
	if (plan->cpu != CHECK_ANY_CPU &&
	    (!may_sleep || (u32)plan->cpu >= nr_cpu_ids || !cpu_online(plan->cpu)))
		args->bad = true;
}

int command_start(struct check_end *end, struct check_args *args)
{
	struct check_job *job = &end->jobs[arg_choice(args, "from", context_names, FROM_TASK)];
	int error;

	if (job_busy(job))
		return CHECK_BAD_COMMAND;
	job_release(job);
	plan_parse(args, &job->plan, job->context == FROM_TASK);
	if (args_bad(args))
		return CHECK_BAD_COMMAND;
	error = job_reserve(job);
	if (error)
		return error;
	job->step = 0;
	job->full_at = -1;
	job->stopping = false;
	job_set_running(job, true);
	job_kick(job);
	return 0;
}

int command_stop(struct check_end *end, struct check_args *args)
{
	if (args_bad(args))
		return CHECK_BAD_COMMAND;
	jobs_halt(end);
	return 0;
}

/* Also cancels the operations that have completed, which must have no effect. */
int command_cancel(struct check_end *end, struct check_args *args)
{
	if (args_bad(args))
		return CHECK_BAD_COMMAND;
	for_each_job(job, end) {
		for (u32 i = 0; job->ops && i < job->plan.parallel; i++)
			op_cancel(job->ops[i]);
	}
	return 0;
}
