// SPDX-License-Identifier: GPL-2.0
/*
 * Prints the InfiniBand path to a name. This is a plain librdmacm program:
 *
 *	cc -o ferry_name_path ferry_name_path.c -lrdmacm
 *	ferry run ./ferry_name_path node1 [PORT [PKEY]]
 */
#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void print_path(const struct ibv_path_record *path)
{
	char sgid[INET6_ADDRSTRLEN], dgid[INET6_ADDRSTRLEN];

	printf("%s from %s dlid %u slid %u pkey 0x%04x sl %u mtu %u service-id 0x%llx\n",
	       inet_ntop(AF_INET6, &path->dgid, dgid, sizeof(dgid)),
	       inet_ntop(AF_INET6, &path->sgid, sgid, sizeof(sgid)),
	       ntohs(path->dlid), ntohs(path->slid), ntohs(path->pkey),
	       ntohs(path->qosclass_sl) & 0xf, 128 << (path->mtu & 7),
	       (unsigned long long)be64toh(path->service_id));
}

int main(int argc, char **argv)
{
	struct ibv_path_record wanted = { .pkey = argc > 3 ? htons(strtoul(argv[3], NULL, 16)) : 0 };
	struct rdma_addrinfo *found, hints = {
		.ai_port_space = RDMA_PS_TCP,
		.ai_route = &wanted,
		.ai_route_len = sizeof(wanted),
	};
	int status;

	if (argc < 2) {
		fprintf(stderr, "usage: %s NAME [PORT [PKEY]]\n", argv[0]);
		return 2;
	}
	status = rdma_getaddrinfo(argv[1], argc > 2 ? argv[2] : NULL, &hints, &found);
	if (status) {
		fprintf(stderr, "%s: %s\n", argv[1],
			status == -1 ? strerror(errno) : gai_strerror(status));
		return 1;
	}
	if (found->ai_route_len)
		print_path(&((struct ibv_path_data *)found->ai_route)->path);
	else
		printf("%s has an IP address, and no InfiniBand path\n", argv[1]);
	rdma_freeaddrinfo(found);
	return 0;
}
