/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A ULP that asks for paths on a script's behalf. A line written to its debugfs
 * file "command" is a verb and KEY=VALUE pairs. What that printed is then in
 * "output", and what callbacks have printed is in "log".
 */
#ifndef ASKER_H
#define ASKER_H

#include <linux/completion.h>
#include <rdma/ferry.h>

/* The ways to ask. */
enum via {
	VIA_LOOKUP,
	VIA_SYNC,
	VIA_RESOLVE,
	VIA_REC_GET,
	VIA_IB_SA,
	VIA_RDMA_CM,
	/* In a batch, the three with a callback take turns. */
	VIA_MIX,
};

enum context {
	CONTEXT_PROCESS,
	CONTEXT_SOFTIRQ,
	CONTEXT_HARDIRQ,
	CONTEXT_RTNL,
};

struct command {
	struct ferry_path_query query;
	enum via via;
	enum context context;
	u32 timeout_ms;
	u32 count;
	/* In a batch, this is added to the end of each next GID, or service ID. */
	u32 gid_step;
	u32 service_step;
	/* Unless negative, a component that no key has. */
	int sl;
};

/* One question, however it was put. */
struct question {
	const struct command *command;
	struct ferry_path_query query;
	struct ferry_path path;
	struct completion done;
	atomic_t calls;
	int status;
	enum via via;
	u64 id;
	struct ib_sa_query *cookie;
};

enum stream { OUTPUT, LOG };

extern struct ib_sa_client asker_sa_client;

__printf(2, 3) void asker_print(enum stream stream, const char *format, ...);
const char *asker_error_name(int error);
void asker_print_path(enum stream stream, int status, const struct ferry_path *path);

void question_init(struct question *question, const struct command *command);
void question_start(struct question *question);
void question_cancel(struct question *question);

int verb_ask(const struct command *command);
int verb_failed(const struct command *command);
int verb_warm(const struct command *command);
int verb_start(const struct command *command);
int verb_finish(const struct command *command);
int verb_cancel(const struct command *command);
int verb_watch(const struct command *command);
int verb_subscribe(const struct command *command);
int verb_join(const struct command *command);
int verb_stop(const struct command *command);
int verb_race(const struct command *command);
int verb_misuse(const struct command *command);

#endif /* ASKER_H */
