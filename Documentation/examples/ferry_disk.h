/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The protocol between the remote disk's client and server. Each block queue uses
 * one Ferry channel, and each command is one Ferry request. A write's data is the
 * request's bulk data, and a read's data is the reply's bulk data.
 */
#ifndef _FERRY_DISK_H
#define _FERRY_DISK_H

#include <linux/sizes.h>
#include <linux/types.h>
#include <linux/uuid.h>

#define DISK_SERVICE	"disk2"
/* Most commands that a queue may have outstanding. */
#define DISK_DEPTH	64
/* Most bytes in one read or write. */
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
	/* Writes from the client's old queues may still be running. Log in again later. */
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
	/* Incremented each time that the client opens its queues. */
	__le32 generation;
	__le64 client_id;
};

/* Identifies the disk. If any of this changes, the client fails all I/O. */
struct disk_identity {
	char serial[40];	/* all zero if the admin gave none */
	__le64 sectors;
	__le32 block_size;
	__le32 has_write_cache;
};

/*
 * Changes when the server reboots or the device is attached again. While it is
 * unchanged, the device is the same and its write cache has not lost power.
 */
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
