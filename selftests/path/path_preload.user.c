// SPDX-License-Identifier: GPL-2.0
/*
 * Usage: path_preload DEVICE SGID SLID DGID DLID COUNT AGE-MS
 *
 * Attaches as the resolver, pushes COUNT paths to DGID and the GIDs after it, and
 * prints how many the kernel took. They stay cached when it has ended.
 */
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>

#include "genl.h"

#define RECORDS_PER_PUSH 512

struct record {
	uint8_t service_id[8];
	struct in6_addr dgid, sgid;
	uint16_t dlid, slid;
	uint8_t flow[5], reversible;
	uint16_t pkey, sl;
	uint8_t mtu, rate, life, reserved[7];
};

static void or_exit(ssize_t result)
{
	if (result < 0)
		errx(1, "refused: %s", strerror(-result));
}

int main(int argc, char **argv)
{
	struct record next = { .reversible = 0x80, .pkey = 0xffff, .mtu = 0x84, .rate = 0x83 };
	int fd = socket(AF_NETLINK, SOCK_RAW, NETLINK_GENERIC), family, i;
	static struct record records[RECORDS_PER_PUSH];
	uint32_t taken = 0, topics = 0, left;
	uint64_t age_ms;

	if (argc != 8 || inet_pton(AF_INET6, argv[2], &next.sgid) != 1 ||
	    inet_pton(AF_INET6, argv[4], &next.dgid) != 1)
		errx(2, "usage: path_preload DEVICE SGID SLID DGID DLID COUNT AGE-MS");
	next.slid = htons(atoi(argv[3]));
	next.dlid = htons(atoi(argv[5]));
	left = atoi(argv[6]);
	age_ms = atoll(argv[7]);

	family = find_family(fd);
	or_exit(family);

	begin(family, FERRY_CMD_RESOLVER_ATTACH, NLM_F_ACK);
	put(FERRY_A_PATH_TOPICS, &topics, sizeof(topics));
	or_exit(call(fd));

	while (left) {
		for (i = 0; i < RECORDS_PER_PUSH && left; i++, left--) {
			records[i] = next;
			next.dgid.s6_addr32[3] = htonl(ntohl(next.dgid.s6_addr32[3]) + 1);
		}
		begin(family, FERRY_CMD_RESOLVER_PUSH, 0);
		put(FERRY_A_PATH_DEVICE, argv[1], strlen(argv[1]) + 1);
		put(FERRY_A_PATH_AGE_MS, &age_ms, sizeof(age_ms));
		put(FERRY_A_PATH_RECORDS, records, i * sizeof(*records));
		or_exit(call(fd));
		taken += number(&message.header, FERRY_A_PATH_COUNT);
	}
	printf("%u\n", taken);
	return 0;
}
