// SPDX-License-Identifier: GPL-2.0
/*
 * A coprocess of lib/path.sh. It stands in for the ferry command, which an emulated guest takes up
 * to a second to start. It reads these commands, one on each line:
 *
 *   stat NAME, get NAME, set NAME VALUE
 *   flush [NETNS-FILE]
 *   unmet                 counts the active InfiniBand ports that have yet to
 *                         subscribe, or to learn whether QoS is on
 *
 * The answer to each is a line with a number, or with "error:" and the reason.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "genl.h"

/* Adds to the result of a dump, which starts at 0. Returns whether the entry counts. */
typedef int visitor(struct nlmsghdr *entry, const char *name, long long *result);

static int take_value(struct nlmsghdr *entry, const char *name, long long *result)
{
	struct nlattr *own = find(entry, FERRY_A_VALUE_NAME);

	if (!own || strcmp((char *)(own + 1), name))
		return 0;
	*result = number(entry, FERRY_A_VALUE_VALUE);
	return 1;
}

static int count_unmet(struct nlmsghdr *port, const char *name, long long *result)
{
	(void)name;
	*result += find(port, FERRY_A_PORT_ACTIVE) && find(port, FERRY_A_PORT_SUBSCRIPTION) &&
		   (number(port, FERRY_A_PORT_SUBSCRIPTION) != FERRY_SUBSCRIPTION_ACTIVE ||
		    !find(port, FERRY_A_PORT_QOS));
	return 1;
}

static long long dump(int fd, int family, int command, visitor *visit, const char *name)
{
	struct nlmsghdr *entry;
	long long result = 0;
	int counted = 0;
	ssize_t len;

	begin(family, command, NLM_F_DUMP);
	for (len = call(fd); len > 0; len = receive(fd))
		for (entry = &message.header; NLMSG_OK(entry, len); entry = NLMSG_NEXT(entry, len)) {
			if (entry->nlmsg_type == NLMSG_DONE)
				return counted || !name ? result : -ENOENT;
			counted += visit(entry, name, &result);
		}
	return len;
}

static long long serve(int fd, const char *verb, const char *name, const char *text)
{
	int family = find_family(fd);
	uint64_t value;

	if (family < 0)
		return family;
	if (!strcmp(verb, "unmet"))
		return dump(fd, family, FERRY_CMD_PORT_GET, count_unmet, NULL);
	if (!strcmp(verb, "stat") && name)
		return dump(fd, family, FERRY_CMD_STATS_GET, take_value, name);
	if (!strcmp(verb, "get") && name)
		return dump(fd, family, FERRY_CMD_SETTING_GET, take_value, name);
	if (!strcmp(verb, "set") && text) {
		value = strtoull(text, NULL, 0);
		begin(family, FERRY_CMD_SETTING_SET, NLM_F_ACK);
		put(FERRY_A_VALUE_NAME, name, strlen(name) + 1);
		put(FERRY_A_VALUE_VALUE, &value, sizeof(value));
		return call(fd);
	}
	if (!strcmp(verb, "flush")) {
		begin(family, FERRY_CMD_PATH_FLUSH, NLM_F_ACK);
		return call(fd);
	}
	return -EINVAL;
}

static void enter(int netns)
{
	if (setns(netns, CLONE_NEWNET))
		err(1, "setns");
}

#define SEPARATORS "\n "

int main(void)
{
	int home = open("/proc/self/ns/net", O_RDONLY);
	char line[256];

	setlinebuf(stdout);
	while (fgets(line, sizeof(line), stdin)) {
		const char *verb = strtok(line, SEPARATORS) ?: "", *name = strtok(NULL, SEPARATORS);
		int netns = name && !strcmp(verb, "flush") ? open(name, O_RDONLY) : dup(home), fd;
		long long result;

		enter(netns);
		fd = socket(AF_NETLINK, SOCK_RAW, NETLINK_GENERIC);
		enter(home);
		result = serve(fd, verb, name, strtok(NULL, SEPARATORS));
		close(fd);
		close(netns);
		if (result < 0)
			printf("error: %s\n", strerror(-result));
		else
			printf("%lld\n", result);
	}
	return 0;
}
