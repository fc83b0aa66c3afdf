/* SPDX-License-Identifier: GPL-2.0 WITH Linux-syscall-note */
/*
 * Ferry's sockets. ferry-socket(7) describes them.
 */
#ifndef _UAPI_RDMA_FERRY_SOCKET_H
#define _UAPI_RDMA_FERRY_SOCKET_H

#include <linux/ioctl.h>
#include <linux/types.h>

/*
 * The protocol for socket(), with AF_INET or AF_INET6, and with SOCK_STREAM or
 * SOCK_SEQPACKET. RFC 3692 sets the number aside for experiments. It never appears
 * in a packet.
 */
#define IPPROTO_FERRY		253

/* The level of the options below. */
#define SOL_FERRY		IPPROTO_FERRY

/*
 * Text. Set it before connect() to a GID or fabric name; connect() then uses only
 * the port of its address. On a connected socket it reads as the peer's GID or IP
 * address on the fabric.
 */
#define FERRY_SO_PEER		1
/* A struct ferry_socket_info. Read-only. */
#define FERRY_SO_INFO		2

/* What carries a socket's data. */
enum ferry_socket_via {
	/* Not decided yet. */
	FERRY_VIA_NONE,
	FERRY_VIA_FERRY,
	FERRY_VIA_TCP,
	/* A stream listener that takes connections of both kinds. */
	FERRY_VIA_BOTH,
};

/* Why a stream uses TCP. */
enum ferry_socket_reason {
	FERRY_REASON_NONE,
	/* The address is a loopback address. */
	FERRY_REASON_LOOPBACK,
	/* No RDMA port has a route to the destination. */
	FERRY_REASON_NO_PATH,
	/* The destination did not answer Ferry in time. */
	FERRY_REASON_NO_ANSWER,
	/* The destination does not run Ferry's sockets. */
	FERRY_REASON_NO_FERRY,
	/* One of the two machines does not admit the other. */
	FERRY_REASON_NOT_ADMITTED,
	/* The destination's port does not belong to a Ferry socket. */
	FERRY_REASON_NO_LISTENER,
	/* An option is set that only TCP can honour. */
	FERRY_REASON_OPTION,
	/* A limit is reached, or memory is short, at either end. */
	FERRY_REASON_LIMIT,
	/* The destination cannot confirm that the source address is this machine's. */
	FERRY_REASON_SOURCE,
	/* The connection was accepted, and the peer chose TCP. */
	FERRY_REASON_PEER,
	/* Ferry failed in some other way. */
	FERRY_REASON_ERROR,
};

/**
 * struct ferry_socket_info - how a socket is served
 * @via: An &enum ferry_socket_via.
 * @reason: An &enum ferry_socket_reason.
 */
struct ferry_socket_info {
	__u32 via;
	__u32 reason;
};

/* Most bytes in a message on a SOCK_SEQPACKET socket. */
#define FERRY_PACKET_MAX	0x40000
/* Most bytes in a segment. */
#define FERRY_SEGMENT_MAX	0x1000000

/* What the peer may do to a segment. */
#define FERRY_SEGMENT_READ	0x1
#define FERRY_SEGMENT_WRITE	0x2

/**
 * struct ferry_segment - memory that a SOCK_SEQPACKET socket exports to its peer
 * @size: Bytes: 1 to %FERRY_SEGMENT_MAX. They start as zeros.
 * @access: %FERRY_SEGMENT_READ, %FERRY_SEGMENT_WRITE or both.
 * @reserved: Must be 0.
 * @key: Result: the name of the segment, for the program to send to its peer.
 * @map_offset: Result: the offset at which mmap() of the socket finds the segment.
 */
struct ferry_segment {
	__u64 size;
	__u32 access;
	__u32 reserved;
	__u64 key;
	__u64 map_offset;
};

/**
 * struct ferry_transfer - a read or write of a segment that the peer has exported
 * @key: The segment's key.
 * @offset: Where in the segment to start.
 * @address: The program's buffer.
 * @length: Bytes to move.
 */
struct ferry_transfer {
	__u64 key;
	__u64 offset;
	__u64 address;
	__u64 length;
};

/* The RDMA subsystem's ioctl type, and numbers that none of its devices uses. */
#define FERRY_IOC_TYPE		0x1b
#define FERRY_IOC_EXPORT	_IOWR(FERRY_IOC_TYPE, 0xf0, struct ferry_segment)
/* Takes a pointer to the segment's key. */
#define FERRY_IOC_REVOKE	_IOW(FERRY_IOC_TYPE, 0xf1, __u64)
#define FERRY_IOC_READ		_IOW(FERRY_IOC_TYPE, 0xf2, struct ferry_transfer)
#define FERRY_IOC_WRITE		_IOW(FERRY_IOC_TYPE, 0xf3, struct ferry_transfer)
/* Adds to the peer's eventfd. Signals that are not yet delivered count as one. */
#define FERRY_IOC_SIGNAL	_IO(FERRY_IOC_TYPE, 0xf4)
/* Takes a pointer to the eventfd for the peer's signals, or to -1 for none. */
#define FERRY_IOC_EVENTFD	_IOW(FERRY_IOC_TYPE, 0xf5, __s32)

#endif /* _UAPI_RDMA_FERRY_SOCKET_H */
