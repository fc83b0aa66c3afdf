// SPDX-License-Identifier: GPL-2.0
/*
 * The verb "race" proves that a query ends exactly once when its timeout, its reply and its
 * cancellation race. The script delays the SA's replies by about "timeout".
 */
#include <linux/delay.h>
#include <linux/random.h>
#include <linux/slab.h>

#include "asker.h"

#define RACERS 8

struct racer {
	u64 id;
	int status;
	atomic_t calls;
	bool running, cancels_itself;
};

static void on_answer(int status, const struct ferry_path *path, void *context)
{
	struct racer *racer = context;

	WRITE_ONCE(racer->running, true);
	racer->status = status;
	WARN_ON(racer->cancels_itself && ferry_path_cancel(racer->id));
	fsleep(get_random_u32_below(2000));
	atomic_inc(&racer->calls);
	WRITE_ONCE(racer->running, false);
}

/* Frees the racer straight after cancelling, so that KASAN catches a late callback. */
static bool end_racer(struct racer *racer, u32 *found, u32 *timed_out, u32 *cancelled)
{
	bool prevented = ferry_path_cancel(racer->id);
	bool is_right = !READ_ONCE(racer->running) && atomic_read(&racer->calls) == !prevented &&
			!ferry_path_cancel(racer->id) &&
			(!racer->status || racer->status == -ETIMEDOUT);

	++*(prevented ? cancelled : racer->status ? timed_out : found);
	kfree(racer);
	return is_right;
}

/* Runs "count" rounds, and then as many as it takes to see each outcome. */
int verb_race(const struct command *command)
{
	const struct ferry_path_query *query = &command->query;
	struct sa_path_rec rec = { .dgid = query->dest.gid };
	u32 found = 0, timed_out = 0, cancelled = 0, round;
	bool is_right = true;
	int i, started;

	for (round = 0; round < command->count || !found || !timed_out || !cancelled; round++) {
		/* A slow guest needs longer before any reply can win. */
		u32 span_ms = 2 * command->timeout_ms * (1 + round / command->count);
		struct racer *racers[RACERS];

		ferry_path_failed(query->device, query->port, &rec);
		for (started = 0; started < RACERS; started++) {
			struct racer *racer = kzalloc_obj(*racer);

			if (racer)
				racer->cancels_itself = started % 2;
			if (!racer || ferry_path_resolve(query, 1 + get_random_u32_below(span_ms),
							 GFP_KERNEL, on_answer, racer, &racer->id)) {
				kfree(racer);
				break;
			}
			racers[started] = racer;
		}
		for (i = 0; i < started; i++) {
			fsleep(get_random_u32_below(2 * span_ms * USEC_PER_MSEC / RACERS));
			is_right &= end_racer(racers[i], &found, &timed_out, &cancelled);
		}
		if (!is_right || started < RACERS || round > 20 * command->count)
			return -EPROTO;
	}
	asker_print(OUTPUT, "found=%u timed_out=%u cancelled=%u\n", found, timed_out, cancelled);
	return 0;
}
