/* SPDX-License-Identifier: GPL-2.0 */
/* Sends netlink requests to Ferry's family, one at a time, for path_admin and path_preload. */
#ifndef GENL_H
#define GENL_H

#include <err.h>
#include <errno.h>
#include <linux/genetlink.h>
#include <stdint.h>
#include <string.h>
#include <sys/socket.h>

#include "../../include/uapi/rdma/ferry_netlink.h"

/* The request, and then its reply. */
static struct {
	struct nlmsghdr header;
	struct genlmsghdr generic;
	char attributes[65536];
} message;

static inline void begin(int family, int command, int flags)
{
	message.header = (struct nlmsghdr) {
		.nlmsg_len = NLMSG_LENGTH(GENL_HDRLEN),
		.nlmsg_type = family,
		.nlmsg_flags = NLM_F_REQUEST | flags,
	};
	message.generic = (struct genlmsghdr) { .cmd = command, .version = 1 };
}

static inline void put(int type, const void *data, size_t len)
{
	struct nlattr *attribute = (void *)((char *)&message + message.header.nlmsg_len);

	*attribute = (struct nlattr) { NLA_HDRLEN + len, type };
	memcpy(attribute + 1, data, len);
	message.header.nlmsg_len += NLA_ALIGN(attribute->nla_len);
}

/* Returns the length of the reply, or a negative errno. */
static inline ssize_t receive(int fd)
{
	ssize_t len = recv(fd, &message, sizeof(message), 0);

	if (len < 0)
		err(1, "netlink");
	if (message.header.nlmsg_type == NLMSG_ERROR)
		return ((struct nlmsgerr *)NLMSG_DATA(&message))->error;
	return len;
}

static inline ssize_t call(int fd)
{
	if (send(fd, &message, message.header.nlmsg_len, 0) < 0)
		err(1, "netlink");
	return receive(fd);
}

static inline struct nlattr *find(struct nlmsghdr *reply, int type)
{
	char *at = (char *)NLMSG_DATA(reply) + GENL_HDRLEN;

	for (; at < (char *)reply + reply->nlmsg_len; at += NLA_ALIGN(((struct nlattr *)at)->nla_len))
		if (((struct nlattr *)at)->nla_type == type)
			return (struct nlattr *)at;
	return NULL;
}

/* The number in the attribute of this type, or 0. */
static inline uint64_t number(struct nlmsghdr *reply, int type)
{
	struct nlattr *attribute = find(reply, type);

	switch (attribute ? attribute->nla_len - NLA_HDRLEN : 0) {
	case sizeof(uint16_t):
		return *(uint16_t *)(attribute + 1);
	case sizeof(uint32_t):
		return *(uint32_t *)(attribute + 1);
	case sizeof(uint64_t):
		return *(uint64_t *)(attribute + 1);
	default:
		return 0;
	}
}

/* Ferry's family, or a negative errno. */
static inline int find_family(int fd)
{
	ssize_t len;

	begin(GENL_ID_CTRL, CTRL_CMD_GETFAMILY, 0);
	put(CTRL_ATTR_FAMILY_NAME, FERRY_FAMILY_NAME, sizeof(FERRY_FAMILY_NAME));
	len = call(fd);
	return len < 0 ? len : (int)number(&message.header, CTRL_ATTR_FAMILY_ID);
}

#endif /* GENL_H */
