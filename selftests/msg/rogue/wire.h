/* SPDX-License-Identifier: GPL-2.0 */
/* Version 1 of the message protocol. It shares no definition with the module. */
#ifndef ROGUE_WIRE_H
#define ROGUE_WIRE_H

#include <linux/types.h>

#define WIRE_MAGIC	"FRRY"
#define WIRE_VERSION	1
#define WIRE_ALIGN	8
/* Zeros before the hello of an AF_IB request. */
#define WIRE_IB_PREFIX	4
/* Slot 0 lends bulk data, and the others regions. */
#define WIRE_BULK_SLOT	0
#define WIRE_SLOTS	9

enum wire_status {
	WIRE_PROTOCOL = 3,
	WIRE_NO_VERSION = 4,
	WIRE_TOO_MANY_CHANNELS = 7,
	WIRE_NO_KEY = 11,
	WIRE_RANGE = 12,
};

struct wire_hello {
	char magic[4] __nonstring;
	u8 version_min;
	u8 version_max;
	__le16 status;
	__le64 node;
	__le64 incarnation;
	__le64 features;
	__le32 epoch;
	__le16 frame_size;
	__le16 credits;
	__le16 port;
	__le16 pkey;
	u8 traffic_class;
	u8 reserved[3];
};

struct wire_frame {
	u8 version;
	u8 reserved;
	__le16 credits;
	__le16 len;
	__le16 sequence;
};

enum wire_kind {
	WIRE_OPEN = 1,
	WIRE_ACCEPT,
	WIRE_CLOSE,
	WIRE_RESET,
	WIRE_DATA,
	WIRE_ACK,
	WIRE_SIGNAL,
	WIRE_SIGNAL_ACK,
	WIRE_BORROW,
	WIRE_LEND,
	WIRE_RECALL,
	WIRE_RETURN,
};

struct wire_chunk {
	u8 kind;
	u8 reserved;
	__le16 len;
	__le32 channel;
};

struct wire_open {
	__le32 window;
	__le32 flags;
	char service[32];
};

struct wire_accept {
	__le32 from;
	__le32 window;
	__le32 flags;
	__le32 reserved;
};

struct wire_close {
	__le64 taken;
	__le32 from;
	__le16 status;
	__le16 flags;
};

/* The body of an Ack or SignalAck, and the start of a Data. */
struct wire_number {
	__le64 value;
};

struct wire_signal {
	__le64 sequence;
	__le64 bits;
};

struct wire_borrow {
	__le64 key;
	__le32 offset;
	__le32 slot;
};

struct wire_lend {
	__le64 addr;
	__le32 rkey;
	__le32 len;
	__le32 size;
	u8 slot;
	u8 access;
	__le16 status;
};

/* The body of a Recall or Return. */
struct wire_slot {
	__le32 slot;
	__le32 reserved;
};

#define WIRE_MESSAGE	1
#define WIRE_READABLE	1

struct wire_record {
	u8 kind;
	u8 flags;
	__le16 len;
	__le32 bulk_len;
};

/* A Data chunk's body that holds a message of 8 bytes. */
struct wire_word {
	__le64 offset;
	struct wire_record record;
	__le64 word;
};

#define WIRE_WORD_SIZE	(sizeof(struct wire_word) - sizeof(__le64))

#endif /* ROGUE_WIRE_H */
