/* SPDX-License-Identifier: GPL-2.0 */
/* The wire format of Documentation/protocol.rst. It shares no definition with Ferry's own code. */
#ifndef ROGUE_WIRE_H
#define ROGUE_WIRE_H

#include <linux/types.h>

#define WIRE_MAGIC	"FRRY"
#define WIRE_VERSION	2
#define WIRE_ALIGN	8
/* Zeros before the hello of an AF_IB request. */
#define WIRE_IB_PREFIX	4
/* The first and the last slot lend bulk data, and the others regions. */
#define WIRE_BULK_SLOT	0
#define WIRE_SLOTS	9
/* The most channels of a session without WIRE_HAS_QUEUES. */
#define WIRE_FEW_CHANNELS 256

enum wire_status {
	WIRE_CLOSED = 1,
	WIRE_PROTOCOL = 3,
	WIRE_NO_VERSION = 4,
	WIRE_TOO_MANY_CHANNELS = 7,
	WIRE_NO_KEY = 11,
	WIRE_RANGE = 12,
	WIRE_NOT_NOW = 15,
	WIRE_NOT_ADMITTED = 16,
	WIRE_IMPOSTOR = 18,
};

#define WIRE_HAS_QUEUES	2
#define WIRE_HAS_KEYS	4
#define WIRE_HAS_OPEN_OPTIONS	32
#define WIRE_HAS_SHUTDOWN	64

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
	u8 queue;
	u8 reserved[2];
};

enum wire_transport {
	WIRE_INFINIBAND = 1,
	WIRE_ROCE,
	WIRE_IWARP,
};

struct wire_port {
	u8 address[16];
	u8 transport;
	u8 flags;
	u8 reserved[6];
};

/* The first message of each end. */
struct wire_challenge {
	u8 public[32];
	__le64 nonce[2];
	struct wire_port port;
};

/* The second message of each end. */
struct wire_proof {
	__le16 status;
	u8 reserved[6];
	u8 identity[32];
	u8 keys[2][32];
};

struct wire_party {
	struct wire_hello hello;
	u8 address[16];
	struct wire_challenge challenge;
};

#define WIRE_BY_DIALLER		"FRRYdial"
#define WIRE_BY_ACCEPTOR	"FRRYacpt"

/* What the MACs of a proof cover, after a label that says who proves. */
struct wire_transcript {
	struct wire_party dialler;
	struct wire_party acceptor;
};

#define WIRE_PROBE	1

struct wire_frame {
	u8 version;
	u8 flags;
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
	WIRE_PORTS,
	WIRE_DOWN,
	WIRE_GOODBYE,
	WIRE_KINDS
};

/* Speed needs WIRE_HAS_QUEUES, the last two WIRE_HAS_SHUTDOWN, and the rest WIRE_HAS_KEYS. */
enum wire_feature_kind {
	WIRE_SPEED = WIRE_KINDS,
	WIRE_KEY,
	WIRE_RELEASE,
	WIRE_RECALL_KEYS,
	WIRE_RETURN_KEYS,
	WIRE_BULK,
	WIRE_REWIND,
	WIRE_SHUTDOWN,
	WIRE_DISCARD,
	WIRE_FEATURE_KINDS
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

#define WIRE_HAS_DATA	2

/* Follows an Open that has WIRE_HAS_DATA. */
struct wire_open_data {
	u8 address[16];
	__le32 len;
	__le32 reserved;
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

/* The body of an Ack, SignalAck, Reset or Shutdown, and the start of a Data. */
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

/* The start of a Ports chunk. */
struct wire_ports {
	__le16 listens_on;
	u8 count;
	u8 flags;
	__le32 reserved;
};

#define WIRE_ASK	1

struct wire_down {
	__le64 name;
	__le32 flags;
	__le32 reserved;
};

#define WIRE_IDLE	1
#define WIRE_LANE	2

struct wire_goodbye {
	__le32 flags;
	__le32 reserved;
};

struct wire_key {
	__le64 record;
	__le64 request;
	__le64 addr;
	__le32 rkey;
	__le32 len;
	__le32 handle;
	__le32 reserved;
};

struct wire_release {
	__le64 record;
	__le32 written;
	__le32 rkey;
	__le32 handle;
	__le32 reserved;
};

/* The start of a Bulk chunk. */
struct wire_bulk {
	__le64 record;
	__le64 request;
	__le32 offset;
	__le32 len;
};

struct wire_discard {
	__le64 taken;
	__le64 end;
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
