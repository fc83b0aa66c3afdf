// SPDX-License-Identifier: GPL-2.0
/* The verbs "watch", "subscribe", "join" and "stop". Their callbacks print to the log. */
#include "asker.h"

#define HANDLES_MAX 8

enum kind { WATCH, SUBSCRIBER, MEMBER };

static struct {
	enum kind kind;
	void *handle;
} handles[HANDLES_MAX];
static unsigned int count;

static int keep(enum kind kind, void *handle)
{
	if (IS_ERR(handle)) {
		asker_print_path(OUTPUT, PTR_ERR(handle), NULL);
	} else {
		handles[count].kind = kind;
		handles[count++].handle = handle;
	}
	return 0;
}

static void on_change(int status, const struct ferry_path *path, void *context)
{
	asker_print_path(LOG, status, path);
}

int verb_watch(const struct command *command)
{
	if (count == HANDLES_MAX)
		return -ENOSPC;
	return keep(WATCH, ferry_path_watch(&command->query, on_change, NULL));
}

static void on_notice(const struct ferry_notice *notice, void *context)
{
	asker_print(LOG, "notice %s %u %pI6c\n", notice->device ? dev_name(&notice->device->dev) : "-",
		    notice->trap, &notice->gid);
}

int verb_subscribe(const struct command *command)
{
	if (count == HANDLES_MAX)
		return -ENOSPC;
	return keep(SUBSCRIBER, ferry_notice_subscribe(on_notice, NULL));
}

static void on_membership(int status, const struct ib_sa_mcmember_rec *rec, void *context)
{
	if (status)
		asker_print(LOG, "group %s\n", asker_error_name(status));
	else
		asker_print(LOG, "group %pI6c member=%pI6c mlid=%#x mtu=%u\n", &rec->mgid,
			    &rec->port_gid, be16_to_cpu(rec->mlid), rec->mtu);
}

/* The component mask is enough to create the group. */
int verb_join(const struct command *command)
{
	const struct ferry_path_query *query = &command->query;
	struct ferry_mcast_attr attr = {
		.size = sizeof(attr),
		.device = query->device,
		.port = query->port,
		.rec = {
			.mgid = query->dest.gid,
			.port_gid = query->sgid,
			.qkey = cpu_to_be32(0x1234),
			.pkey = cpu_to_be16(query->pkey ?: IB_DEFAULT_PKEY_FULL),
			.join_state = 1,
		},
		.comp_mask = IB_SA_MCMEMBER_REC_QKEY | IB_SA_MCMEMBER_REC_PKEY | IB_SA_MCMEMBER_REC_SL |
			     IB_SA_MCMEMBER_REC_FLOW_LABEL | IB_SA_MCMEMBER_REC_TRAFFIC_CLASS,
		.changed = on_membership,
	};

	if (count == HANDLES_MAX)
		return -ENOSPC;
	if (query->dest.type == FERRY_DEST_IPV4)
		ipv6_addr_set_v4mapped(query->dest.ipv4, (struct in6_addr *)&attr.rec.mgid);
	return keep(MEMBER, ferry_mcast_join(&attr));
}

/* Ends the latest "count" watches, subscriptions and memberships; all if @command is NULL. */
int verb_stop(const struct command *command)
{
	unsigned int left = command ? count - min(command->count, count) : 0;

	while (count > left) {
		void *handle = handles[--count].handle;

		if (handles[count].kind == WATCH)
			ferry_path_unwatch(handle);
		else if (handles[count].kind == SUBSCRIBER)
			ferry_notice_unsubscribe(handle);
		else
			ferry_mcast_leave(handle);
	}
	return 0;
}
