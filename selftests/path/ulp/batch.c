// SPDX-License-Identifier: GPL-2.0
/* The verbs "start", "cancel" and "finish": many calls, pending while the script goes on. */
#include <linux/unaligned.h>
#include <linux/vmalloc.h>

#include "asker.h"

static struct command batch;
static struct call *calls;

int verb_start(const struct command *command)
{
	u32 i;

	if (calls)
		return -EBUSY;
	calls = vcalloc(command->count, sizeof(*calls));
	if (!calls)
		return -ENOMEM;
	batch = *command;
	for (i = 0; i < batch.count; i++) {
		struct call *call = &calls[i];
		u8 *gid_end = &call->query.dest.gid.raw[12];

		call_init(call, &batch);
		if (batch.via == VIA_MIX)
			call->via = VIA_RESOLVE + i % 3;
		put_unaligned_be32(get_unaligned_be32(gid_end) + i * batch.gid_step, gid_end);
		call->query.service_id += i * batch.service_step;
		call_start(call);
		cond_resched();
	}
	return 0;
}

int verb_cancel(const struct command *command)
{
	u32 i;

	for (i = 0; calls && i < batch.count; i++)
		call_cancel(&calls[i]);
	return 0;
}

/* Waits for all calls, prints how many had each result, and logs the first call's path. */
int verb_finish(const struct command *command)
{
	u32 i, j, count;

	if (!calls)
		return -ENOENT;
	for (i = 0; i < batch.count; i++)
		wait_for_completion(&calls[i].done);
	for (i = 0; i < batch.count; i++)
		WARN_ON(atomic_xchg(&calls[i].completions, 0) != 1);
	/* From here on, @completions marks the calls that have been counted. */
	for (i = 0; i < batch.count; i++) {
		if (atomic_read(&calls[i].completions))
			continue;
		for (count = 0, j = i; j < batch.count; j++)
			if (calls[j].status == calls[i].status) {
				atomic_set(&calls[j].completions, 1);
				count++;
			}
		if (calls[i].status)
			asker_print(OUTPUT, "%u %s\n", count, asker_error_name(calls[i].status));
		else
			asker_print(OUTPUT, "%u found\n", count);
	}
	asker_print_path(LOG, calls->status, &calls->path);
	vfree(calls);
	calls = NULL;
	return 0;
}
