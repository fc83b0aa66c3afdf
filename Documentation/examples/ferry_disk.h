/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What the remote disk's client and server say to each other. Each command is
 * one request. The data of a write is the request's bulk data, and that of a
 * read is the reply's.
 */
#ifndef _FERRY_DISK_H
#define _FERRY_DISK_H

#include <linux/sizes.h>
#include <linux/types.h>

#define DISK_SERVICE	"disk"
/* Commands that a client has outstanding. */
#define DISK_DEPTH	16
/* Bytes of one read or write. */
#define DISK_IO_MAX	SZ_128K

enum disk_opcode {
	DISK_IDENTIFY,
	DISK_READ,
	DISK_WRITE,
	DISK_FLUSH,
};

struct disk_command {
	__le64 offset;
	__le32 len;
	__le32 opcode;
};

struct disk_answer {
	__le64 capacity;	/* in bytes */
	__le32 failed;
	__le32 reserved;
};

#endif /* _FERRY_DISK_H */
