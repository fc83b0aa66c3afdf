// SPDX-License-Identifier: GPL-2.0
/*
 * Usage: softib_subscriber UMAD-DEVICE SM-LID
 * Subscribes to all of the SA's notices, and prints "subscribed". Then answers
 * each Report and prints its trap number and GID. softib/sa.sh and path/fresh.sh use it.
 */
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <rdma/ib_user_mad.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define SA_CLASS		3
#define SA_VERSION		2
#define METHOD_SET		0x02
#define METHOD_REPORT		0x06
#define METHOD_RESPONSE		0x80
#define ATTRIBUTE_INFORM_INFO	3
#define QP1_QKEY		0x80010000
#define RESPONSE_TIME		19

struct inform_info {
	uint8_t gid[16];
	uint16_t lid_begin, lid_end, reserved;
	uint8_t generic, subscribe;
	uint16_t type, trap;
	uint32_t qpn_response_time;
	uint32_t producer;
};

struct notice {
	uint32_t type_producer;
	uint16_t trap, issuer_lid, count;
	uint8_t reserved[6];
	uint8_t gid[16];
};

struct packet {
	struct ib_user_mad_hdr address;
	uint8_t base_version, class, class_version, method;
	uint16_t status, class_specific;
	uint64_t transaction;
	uint16_t attribute;
	uint8_t other_headers[38];
	union {
		struct inform_info inform;
		struct notice notice;
		uint8_t data[200];
	};
};

static void transmit(int fd, const struct packet *packet)
{
	if (write(fd, packet, sizeof(*packet)) != sizeof(*packet))
		err(1, "cannot send");
}

static void subscribe(int fd, uint16_t sm_lid)
{
	struct ib_user_mad_reg_req2 agent = {
		.qpn = 1,
		.mgmt_class = SA_CLASS,
		.mgmt_class_version = SA_VERSION,
		.method_mask = { 1 << METHOD_REPORT },
	};

	if (ioctl(fd, IB_USER_MAD_REGISTER_AGENT2, &agent))
		err(1, "cannot register for Reports");

	transmit(fd, &(struct packet) {
		.address = {
			.id = agent.id,
			.timeout_ms = 60000,
			.qpn = htonl(1),
			.qkey = htonl(QP1_QKEY),
			.lid = htons(sm_lid),
		},
		.base_version = 1,
		.class = SA_CLASS,
		.class_version = SA_VERSION,
		.method = METHOD_SET,
		.attribute = htons(ATTRIBUTE_INFORM_INFO),
		.inform = {
			.lid_begin = UINT16_MAX,
			.generic = 1,
			.subscribe = 1,
			.type = UINT16_MAX,
			.trap = UINT16_MAX,
			.qpn_response_time = htonl(1 << 8 | RESPONSE_TIME),
			.producer = htonl(0xffffff),
		},
	});
}

int main(int argc, char **argv)
{
	char gid[INET6_ADDRSTRLEN];
	struct packet packet;
	int fd;

	if (argc != 3)
		errx(2, "usage: softib_subscriber UMAD-DEVICE SM-LID");
	fd = open(argv[1], O_RDWR);
	if (fd < 0)
		err(1, "%s", argv[1]);

	setlinebuf(stdout);
	subscribe(fd, strtoul(argv[2], NULL, 0));
	while (read(fd, &packet, sizeof(packet)) > 0) {
		if (packet.method != METHOD_REPORT) {
			if (packet.address.status || packet.status)
				errx(1, "the SA took no subscription");
			puts("subscribed");
			continue;
		}
		packet.method |= METHOD_RESPONSE;
		packet.address.qkey = htonl(QP1_QKEY);
		transmit(fd, &packet);
		printf("%u %s\n", ntohs(packet.notice.trap),
		       inet_ntop(AF_INET6, packet.notice.gid, gid, sizeof(gid)));
	}
	err(1, "cannot receive");
}
