// SPDX-License-Identifier: GPL-2.0
/*
 * The fastest possible user-space resolver, as a baseline for bench/paths.sh. It answers each of
 * ib_sa's RDMA_NL_LS requests with a fixed record, and prints a line once it listens.
 */
#include <err.h>
#include <linux/netlink.h>
#include <rdma/ib_user_sa.h>
#include <rdma/rdma_netlink.h>
#include <stdio.h>
#include <sys/socket.h>

#define DLID_LOW_BYTE 41

int main(void)
{
	struct sockaddr_nl self = { AF_NETLINK, .nl_groups = 1 << (RDMA_NL_GROUP_LS - 1) };
	int fd = socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA);
	struct {
		struct nlmsghdr header;
		struct nlattr attribute;
		struct ib_path_rec_data data;
	} reply = {
		.header = { sizeof(reply), RDMA_NL_GET_TYPE(RDMA_NL_LS, RDMA_NL_LS_OP_RESOLVE) },
		.attribute = { NLA_HDRLEN + sizeof(reply.data), LS_NLA_TYPE_PATH_RECORD },
		.data.flags = IB_PATH_GMP | IB_PATH_PRIMARY | IB_PATH_BIDIRECTIONAL,
	};
	struct nlmsghdr request[16];

	if (fd < 0 || bind(fd, (struct sockaddr *)&self, sizeof(self)))
		err(1, "cannot listen");
	((char *)reply.data.path_rec)[DLID_LOW_BYTE] = 9;
	puts("listening");
	fflush(stdout);
	while (recv(fd, request, sizeof(request), 0) > 0) {
		reply.header.nlmsg_seq = request->nlmsg_seq;
		if (send(fd, &reply, sizeof(reply), 0) < 0)
			break;
	}
	err(1, "netlink");
}
