/* SPDX-License-Identifier: GPL-2.0 */
/*
 * ferry_asker, a ULP that queries the path service for a script; lib/path.sh drives it. A line
 * written to its debugfs file "command" is a verb and KEY=VALUE pairs, which main.c lists. The file
 * "output" then has what the verb printed, and "log" has what callbacks have printed.
 *
 * command_lock serialises the verbs, and guards their static state. print_lock nests inside it, and
 * guards the text of the two files.
 */
#ifndef ASKER_H
#define ASKER_H

#include <linux/completion.h>
#include <rdma/ferry.h>

/* The API through which a call goes. */
enum via {
	VIA_LOOKUP,
	VIA_SYNC,
	VIA_RESOLVE,
	VIA_REC_GET,
	VIA_IB_SA,
	VIA_RDMA_CM,
	/* In a batch, VIA_RESOLVE, VIA_REC_GET and VIA_IB_SA take turns. */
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
	/* In a batch, each call's GID and service ID exceed the previous call's by these. */
	u32 gid_step;
	u32 service_step;
	/* Unless negative, an SL to ask for. The keys of Ferry's cache have no such component. */
	int sl;
};

/* One call for a path, through any API. It must complete exactly once. */
struct call {
	const struct command *command;
	struct ferry_path_query query;
	struct ferry_path path;
	struct completion done;
	atomic_t completions;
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

void call_init(struct call *call, const struct command *command);
void call_start(struct call *call);
void call_cancel(struct call *call);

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
