// SPDX-License-Identifier: GPL-2.0
/*
 * Many questions at once, which stay out while the script does something else.
 */
#include <linux/unaligned.h>
#include <linux/vmalloc.h>

#include "asker.h"

static struct command batch;
static struct question *questions;

int verb_start(const struct command *command)
{
	u32 i;

	if (questions)
		return -EBUSY;
	questions = vcalloc(command->count, sizeof(*questions));
	if (!questions)
		return -ENOMEM;
	batch = *command;
	for (i = 0; i < batch.count; i++) {
		struct question *question = &questions[i];
		u8 *gid_end = &question->query.dest.gid.raw[12];

		question_init(question, &batch);
		if (batch.via == VIA_MIX)
			question->via = VIA_RESOLVE + i % 3;
		put_unaligned_be32(get_unaligned_be32(gid_end) + i * batch.gid_step, gid_end);
		question->query.service_id += i * batch.service_step;
		question_start(question);
		cond_resched();
	}
	return 0;
}

int verb_cancel(const struct command *command)
{
	u32 i;

	for (i = 0; questions && i < batch.count; i++)
		question_cancel(&questions[i]);
	return 0;
}

/* Waits for all, prints how many had each result, and logs the first one's path. */
int verb_finish(const struct command *command)
{
	u32 i, j, count;

	if (!questions)
		return -ENOENT;
	for (i = 0; i < batch.count; i++)
		wait_for_completion(&questions[i].done);
	for (i = 0; i < batch.count; i++)
		WARN_ON(atomic_xchg(&questions[i].calls, 0) != 1);
	for (i = 0; i < batch.count; i++) {
		if (atomic_read(&questions[i].calls))
			continue;
		for (count = 0, j = i; j < batch.count; j++)
			if (questions[j].status == questions[i].status) {
				atomic_set(&questions[j].calls, 1);
				count++;
			}
		if (questions[i].status)
			asker_print(OUTPUT, "%u %s\n", count, asker_error_name(questions[i].status));
		else
			asker_print(OUTPUT, "%u found\n", count);
	}
	asker_print_path(LOG, questions->status, &questions->path);
	vfree(questions);
	questions = NULL;
	return 0;
}
