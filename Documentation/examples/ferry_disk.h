/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What the remote disk's client and server say to each other. A queue is one
 * channel, and a command is one request. The data of a write is the request's
 * bulk data, and that of a read is the reply's.
 */
#ifndef _FERRY_DISK_H
#define _FERRY_DISK_H

#include <linux/sizes.h>
#include <linux/types.h>
#include <linux/uuid.h>

#define DISK_SERVICE	"disk2"
/* Commands that a queue has outstanding. */
#define DISK_DEPTH	64
/* Bytes of one read or write. */
#define DISK_IO_MAX	SZ_1M

enum disk_opcode {
	DISK_LOGIN,
	DISK_READ,
	DISK_WRITE,
	DISK_WRITE_FUA,
	DISK_FLUSH,
};

/* The reply to a command is one of these, as a __le32. */
enum disk_status {
	DISK_OK,
	DISK_FAILED,
	/* The client's earlier queues may still write. Log in again later. */
	DISK_BUSY,
};

struct disk_command {
	__le32 opcode;
	__le32 len;
	__le64 sector;
};

/* The first command of each queue. */
struct disk_login {
	__le32 opcode;
	/* Rises each time that the client opens its queues. */
	__le32 generation;
	__le64 client_id;
};

/* What has to stay the same for as long as a client uses the disk. */
struct disk_identity {
	char serial[40];	/* all zero if the admin gave none */
	__le64 sectors;
	__le32 block_size;
	__le32 has_write_cache;
};

/* While this stays the same, so does the device, and its cache has had power. */
struct disk_attachment {
	char boot_id[UUID_STRING_LEN];
	__le32 reserved;
	__le64 diskseq;
	__le64 first_sector;
};

struct disk_login_reply {
	__le32 status;
	__le32 reserved;
	struct disk_identity identity;
	struct disk_attachment attachment;
};

#endif /* _FERRY_DISK_H */
