// SPDX-License-Identifier: GPL-2.0
/*
 * The part of libferry-preload.so that lets rdma_getaddrinfo() resolve the fabric's names.
 * librdmacm itself gives every name to DNS, and asks ibacm only about the addresses.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <infiniband/ib.h>
#include <netdb.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ferryd.h"

#define NEXT(function) ((typeof(&function))next_function("librdmacm.so.1", #function))

/* The parts of a service ID, as rdma_cm makes one of a port space and a port. */
#define PORT_SPACE_MASK	0x00000000ffff0000ULL
#define PORT_MASK	0x000000000000ffffULL

static const struct rdma_addrinfo no_hints;

static bool may_be_fabric_name(const char *node, const struct rdma_addrinfo *hints)
{
	struct in_addr address;

	if (!node || !*node || strlen(node) >= sizeof(((struct ferryd_name_request *)0)->name))
		return false;
	if (hints->ai_flags & RAI_NUMERICHOST || strchr(node, ':') || inet_aton(node, &address))
		return false;
	/* The program has chosen IP. */
	if (hints->ai_src_len && hints->ai_src_addr->sa_family != AF_IB)
		return false;
	return hints->ai_family == AF_UNSPEC || hints->ai_family == AF_IB;
}

/* Fills in the result's transport, and finds the service ID. */
static bool choose_service(const char *service, const struct rdma_addrinfo *hints,
			   struct rdma_addrinfo *result, uint64_t *id)
{
	bool is_datagram = hints->ai_qp_type ? hints->ai_qp_type == IBV_QPT_UD :
			   hints->ai_port_space == RDMA_PS_UDP ||
			   hints->ai_port_space == RDMA_PS_IPOIB;
	const struct addrinfo wanted = {
		.ai_family = AF_INET,
		.ai_socktype = is_datagram ? SOCK_DGRAM : SOCK_STREAM,
	};
	struct addrinfo *found;

	result->ai_qp_type = hints->ai_qp_type ?: is_datagram ? IBV_QPT_UD : IBV_QPT_RC;
	result->ai_port_space = hints->ai_port_space ?: is_datagram ? RDMA_PS_UDP : RDMA_PS_TCP;
	if (getaddrinfo(NULL, service ?: "0", &wanted, &found))
		return false;
	*id = (uint64_t)result->ai_port_space << 16 |
	      ntohs(((struct sockaddr_in *)found->ai_addr)->sin_port);
	freeaddrinfo(found);
	return true;
}

/* The hints are the caller's route, if it has given one, and then its addresses and the service. */
static struct ibv_path_record path_hints(const struct rdma_addrinfo *hints, uint64_t service_id)
{
	const struct sockaddr_ib *source = hints->ai_src_len ? (void *)hints->ai_src_addr : NULL;
	const struct sockaddr_ib *dest = hints->ai_dst_len ? (void *)hints->ai_dst_addr : NULL;
	struct ibv_path_record path = {};

	if (hints->ai_route_len == sizeof(path))
		path = *(struct ibv_path_record *)hints->ai_route;
	else if (hints->ai_route_len == sizeof(struct ibv_path_data))
		path = ((struct ibv_path_data *)hints->ai_route)->path;

	if (dest && dest->sib_family == AF_IB) {
		path.pkey = path.pkey ?: dest->sib_pkey;
		path.service_id = path.service_id ?: dest->sib_sid;
	}
	if (source) {
		path.pkey = path.pkey ?: source->sib_pkey;
		memcpy(&path.sgid, &source->sib_addr, sizeof(path.sgid));
	}
	if (service_id & PORT_MASK || !path.service_id)
		path.service_id = htobe64(service_id);
	return path;
}

static bool ask_ferryd(const struct ferryd_name_request *request, struct ferryd_name_reply *reply)
{
	int fd = ferryd_connect();
	bool has_reply;

	if (fd < 0)
		return false;
	has_reply = !ferryd_send(fd, request, sizeof(*request)) &&
		    !ferryd_receive(fd, reply, sizeof(*reply), 0);
	close(fd);
	return has_reply;
}

static void *duplicate(const void *data, size_t length)
{
	void *copy = malloc(length);

	return copy ? memcpy(copy, data, length) : NULL;
}

static struct sockaddr *new_address(const union ibv_gid *gid, __be16 pkey, uint64_t service_id)
{
	struct sockaddr_ib address = {
		.sib_family = AF_IB,
		.sib_pkey = pkey,
		.sib_sid = htobe64(service_id),
		.sib_sid_mask = htobe64(service_id & PORT_MASK ? ~0ULL : ~PORT_MASK),
	};

	memcpy(&address.sib_addr, gid, sizeof(*gid));
	return duplicate(&address, sizeof(address));
}

/* Each part is an allocation of its own, since rdma_freeaddrinfo() frees them one by one. */
static int give_path(const struct rdma_addrinfo *base, const struct ibv_path_record *path,
		     struct rdma_addrinfo **res)
{
	const struct ibv_path_data route = {
		.flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL,
		.path = *path,
	};
	uint64_t id = be64toh(path->service_id);
	struct rdma_addrinfo result = *base;
	bool is_whole;

	result.ai_family = AF_IB;
	result.ai_src_len = sizeof(struct sockaddr_ib);
	if (result.ai_flags & RAI_PASSIVE) {
		result.ai_src_addr = new_address(&path->dgid, path->pkey, id);
		is_whole = result.ai_src_addr;
	} else {
		result.ai_src_addr = new_address(&path->sgid, path->pkey, id & PORT_SPACE_MASK);
		result.ai_dst_len = sizeof(struct sockaddr_ib);
		result.ai_dst_addr = new_address(&path->dgid, path->pkey, id);
		result.ai_route_len = sizeof(route);
		result.ai_route = duplicate(&route, sizeof(route));
		is_whole = result.ai_src_addr && result.ai_dst_addr && result.ai_route;
	}
	*res = is_whole ? duplicate(&result, sizeof(result)) : NULL;
	if (*res)
		return 0;

	free(result.ai_src_addr);
	free(result.ai_dst_addr);
	free(result.ai_route);
	errno = ENOMEM;
	return -1;
}

static const char *address_text(const union ibv_gid *gid, char text[INET6_ADDRSTRLEN])
{
	if (IN6_IS_ADDR_V4MAPPED((const struct in6_addr *)gid))
		return inet_ntop(AF_INET, &gid->raw[12], text, INET6_ADDRSTRLEN);
	return inet_ntop(AF_INET6, gid, text, INET6_ADDRSTRLEN);
}

int rdma_getaddrinfo(const char *node, const char *service, const struct rdma_addrinfo *hints,
		     struct rdma_addrinfo **res)
{
	const struct rdma_addrinfo *given = hints ?: &no_hints;
	struct rdma_addrinfo result = { .ai_flags = given->ai_flags & RAI_PASSIVE };
	struct ferryd_name_request request = { .kind = FERRYD_NAME };
	struct ferryd_name_reply reply;
	char address[INET6_ADDRSTRLEN];
	uint64_t service_id;
	int status;

	if (!may_be_fabric_name(node, given) ||
	    !choose_service(service, given, &result, &service_id))
		return NEXT(rdma_getaddrinfo)(node, service, hints, res);

	request.needs_af_ib = given->ai_family == AF_IB || given->ai_src_len;
	request.hints = path_hints(given, service_id);
	memcpy(request.name, node, strlen(node));
	if (!ask_ferryd(&request, &reply))
		return NEXT(rdma_getaddrinfo)(node, service, hints, res);

	if (reply.verdict == FERRYD_USE_PATH) {
		reply.path.service_id = request.hints.service_id;
		return give_path(&result, &reply.path, res);
	}
	if (reply.verdict == FERRYD_USE_ADDRESS)
		node = address_text(&reply.path.dgid, address);
	status = NEXT(rdma_getaddrinfo)(node, service, hints, res);
	/* "No such name" would mislead, if the name is on the fabric. */
	if (status && reply.error) {
		errno = reply.error;
		return -1;
	}
	return status;
}
