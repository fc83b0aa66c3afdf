// SPDX-License-Identifier: GPL-2.0
/*
 * Usage: path_preload DEVICE SGID SLID DGID DLID COUNT AGE-MS
 *
 * Attaches as the resolver, pushes COUNT paths to DGID and the GIDs after it, and
 * prints how many the kernel took. They stay cached when it has ended.
 */
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <linux/genetlink.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "../../include/uapi/rdma/ferry_netlink.h"

#define RECORDS_A_PUSH 512

struct record {
	uint8_t service_id[8];
	struct in6_addr dgid, sgid;
	uint16_t dlid, slid;
	uint8_t flow[5], reversible;
	uint16_t pkey, sl;
	uint8_t mtu, rate, life, reserved[7];
};

static struct {
	struct nlmsghdr header;
	struct genlmsghdr generic;
	char attributes[2 * RECORDS_A_PUSH * sizeof(struct record)];
} message;

static void begin(int family, int command)
{
	message.header = (struct nlmsghdr) {
		.nlmsg_len = NLMSG_LENGTH(GENL_HDRLEN),
		.nlmsg_type = family,
		.nlmsg_flags = NLM_F_REQUEST,
	};
	message.generic = (struct genlmsghdr) { .cmd = command, .version = 1 };
}

static void put(int type, const void *data, size_t len)
{
	struct nlattr *attribute = (void *)((char *)&message + message.header.nlmsg_len);

	*attribute = (struct nlattr) { NLA_HDRLEN + len, type };
	memcpy(attribute + 1, data, len);
	message.header.nlmsg_len += NLA_ALIGN(attribute->nla_len);
}

/* Returns the number in the reply's attribute of this type, or 0. */
static uint32_t call(int fd, int type)
{
	struct nlattr *attribute = (void *)message.attributes;
	uint32_t value = 0;

	if (send(fd, &message, message.header.nlmsg_len, 0) < 0 ||
	    recv(fd, &message, sizeof(message), 0) < 0)
		err(1, "netlink");
	if (message.header.nlmsg_type == NLMSG_ERROR) {
		errno = -((struct nlmsgerr *)NLMSG_DATA(&message))->error;
		if (errno)
			err(1, "refused");
		return 0;
	}
	for (; (char *)attribute < (char *)&message + message.header.nlmsg_len;
	     attribute = (void *)((char *)attribute + NLA_ALIGN(attribute->nla_len)))
		if (attribute->nla_type == type)
			memcpy(&value, attribute + 1, attribute->nla_len - NLA_HDRLEN);
	return value;
}

int main(int argc, char **argv)
{
	struct record next = { .reversible = 0x80, .pkey = 0xffff, .mtu = 0x84, .rate = 0x83 };
	int fd = socket(AF_NETLINK, SOCK_RAW, NETLINK_GENERIC), family, i;
	static struct record records[RECORDS_A_PUSH];
	uint32_t taken = 0, topics = 0, left;
	uint64_t age_ms;

	if (argc != 8 || inet_pton(AF_INET6, argv[2], &next.sgid) != 1 ||
	    inet_pton(AF_INET6, argv[4], &next.dgid) != 1)
		errx(2, "usage: path_preload DEVICE SGID SLID DGID DLID COUNT AGE-MS");
	next.slid = htons(atoi(argv[3]));
	next.dlid = htons(atoi(argv[5]));
	left = atoi(argv[6]);
	age_ms = atoll(argv[7]);

	begin(GENL_ID_CTRL, CTRL_CMD_GETFAMILY);
	put(CTRL_ATTR_FAMILY_NAME, FERRY_FAMILY_NAME, sizeof(FERRY_FAMILY_NAME));
	family = call(fd, CTRL_ATTR_FAMILY_ID);

	begin(family, FERRY_CMD_RESOLVER_ATTACH);
	message.header.nlmsg_flags |= NLM_F_ACK;
	put(FERRY_A_PATH_TOPICS, &topics, sizeof(topics));
	call(fd, 0);

	while (left) {
		for (i = 0; i < RECORDS_A_PUSH && left; i++, left--) {
			records[i] = next;
			next.dgid.s6_addr32[3] = htonl(ntohl(next.dgid.s6_addr32[3]) + 1);
		}
		begin(family, FERRY_CMD_RESOLVER_PUSH);
		put(FERRY_A_PATH_DEVICE, argv[1], strlen(argv[1]) + 1);
		put(FERRY_A_PATH_AGE_MS, &age_ms, sizeof(age_ms));
		put(FERRY_A_PATH_RECORDS, records, i * sizeof(*records));
		taken += call(fd, FERRY_A_PATH_COUNT);
	}
	printf("%u\n", taken);
	return 0;
}
