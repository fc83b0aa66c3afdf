/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Ferry's message service. Include <rdma/ferry.h>.
 */
#ifndef _RDMA_FERRY_MSG_H
#define _RDMA_FERRY_MSG_H

#include <linux/bits.h>
#include <linux/bvec.h>
#include <linux/scatterlist.h>
#include <linux/sizes.h>
#include <linux/types.h>
#include <linux/uio.h>
#include <rdma/ferry_path.h>

/**
 * DOC: Conventions of the message service
 *
 * A structure that starts with @size must have it set to the size of the
 * structure, and its unused members zeroed. A call fails with -EINVAL if @size
 * is too small, and with -E2BIG if the structure is newer than the module and
 * uses a member that the module does not know. Attributes and callback tables
 * are copied. The name of a node, client or service is 1 to 31 visible ASCII
 * characters, with no space.
 *
 * Callbacks run in process context, one at a time for each channel, with no
 * lock held. They may sleep, which holds up their own channel and no other.
 * %FERRY_CHANNEL_ATOMIC trades that for speed.
 * They may call anything here but ferry_client_unregister(), ferry_unlisten()
 * and ferry_node_destroy(). Their workqueue has WQ_MEM_RECLAIM, so they must not
 * flush work on one that lacks it; and while no memory can be had for another
 * worker, one that sleeps holds up the rest.
 *
 * "Any context" includes interrupt handlers and interrupts off, but not NMI.
 * Such calls neither sleep nor wait for memory. The others must not be made
 * under the RTNL.
 */

struct net;
struct ferry_node;
struct ferry_client;
struct ferry_listener;
struct ferry_channel;
struct ferry_peer_watch;

/* Longest name of a node, client or service, with its NUL. */
#define FERRY_SERVICE_MAX	32
/* Most bytes that are copied: of a message, or beside its bulk data. */
#define FERRY_INLINE_MAX	4096
/* Most bulk bytes of a message, request, reply, read or write. */
#define FERRY_BULK_MAX		0x1000000
/* A channel's window, in bytes each way. */
#define FERRY_WINDOW_MIN	0x2000
#define FERRY_WINDOW_DEFAULT	0x10000
#define FERRY_WINDOW_MAX	0x100000
/* Operations that one end of a channel has outstanding. */
#define FERRY_DEPTH_DEFAULT	32
#define FERRY_DEPTH_MAX		1024
/* Regions that one end of a channel exports. */
#define FERRY_REGIONS_MAX	64
/*
 * Channels between two nodes in one class, whichever of them connected. Either
 * node's session_max_channels may be lower, and an older peer takes only 256.
 */
#define FERRY_CHANNELS_MAX	16384
/* Sessions of a node: one for each peer and class. node_max_peers may be lower. */
#define FERRY_PEERS_MAX		16384
/* Addresses of a node that ferry_node_create() makes. */
#define FERRY_NODE_ADDRS_MAX	8

/**
 * enum ferry_outcome - what became of a message or an operation
 * @FERRY_DELIVERED: The peer's client took it. For a read or write: all of the
 *	data is in place. For a reply: it reached the requester's channel, which
 *	drops it if the request has ended.
 * @FERRY_NOT_DELIVERED: The peer's client has not taken it and never will.
 * @FERRY_UNKNOWN: It left, and then the peer was lost or the operation was
 *	given up. A read or write may have been done in part.
 */
enum ferry_outcome {
	FERRY_DELIVERED,
	FERRY_NOT_DELIVERED,
	FERRY_UNKNOWN,
};

/**
 * struct ferry_sg - memory for bulk data
 * @sgl: A scatterlist of pages. Ferry maps them for DMA itself and does not
 *	write to the list, so several operations may share one. Entries may have
 *	any alignment, but those that meet at page boundaries move fastest.
 * @nents: Entries in @sgl.
 * @len: Bytes to use, from the start of @sgl. With 0, @sgl may be NULL.
 */
struct ferry_sg {
	struct scatterlist *sgl;
	u32 nents;
	u32 len;
};

/**
 * enum ferry_vec_type - what lists the memory of a &struct ferry_vec
 * @FERRY_VEC_NONE: Nothing; the &struct ferry_sg beside it counts.
 * @FERRY_VEC_SG: A scatterlist.
 * @FERRY_VEC_BVEC: An array of &struct bio_vec.
 * @FERRY_VEC_KVEC: An array of &struct kvec, from kmalloc() or vmalloc().
 */
enum ferry_vec_type {
	FERRY_VEC_NONE,
	FERRY_VEC_SG,
	FERRY_VEC_BVEC,
	FERRY_VEC_KVEC,
};

/**
 * struct ferry_vec - memory for bulk data, in any form and from any offset
 * @entries: The list. As with &struct ferry_sg, Ferry only reads it.
 * @type: An &enum ferry_vec_type.
 * @nents: Entries in the list.
 * @offset: Bytes of the list to pass over.
 * @len: Bytes to use from there.
 */
struct ferry_vec {
	const void *entries;
	u32 type;
	u32 nents;
	u32 offset;
	u32 len;
};

/**
 * ferry_vec_sg() - describe part of a scatterlist
 * @sgl: The list.
 * @nents: Its entries.
 * @offset: Bytes to pass over.
 * @len: Bytes to use.
 *
 * Return: The description.
 */
static inline struct ferry_vec ferry_vec_sg(struct scatterlist *sgl, u32 nents,
					    u32 offset, u32 len)
{
	return (struct ferry_vec){ sgl, FERRY_VEC_SG, nents, offset, len };
}

/**
 * ferry_vec_bvec() - describe part of an array of &struct bio_vec
 * @bvec: The array.
 * @nents: Its entries.
 * @offset: Bytes to pass over.
 * @len: Bytes to use.
 *
 * Return: The description.
 */
static inline struct ferry_vec ferry_vec_bvec(const struct bio_vec *bvec, u32 nents,
					      u32 offset, u32 len)
{
	return (struct ferry_vec){ bvec, FERRY_VEC_BVEC, nents, offset, len };
}

/**
 * ferry_vec_kvec() - describe part of an array of &struct kvec
 * @kvec: The array.
 * @nents: Its entries.
 * @offset: Bytes to pass over.
 * @len: Bytes to use.
 *
 * Return: The description.
 */
static inline struct ferry_vec ferry_vec_kvec(const struct kvec *kvec, u32 nents,
					      u32 offset, u32 len)
{
	return (struct ferry_vec){ kvec, FERRY_VEC_KVEC, nents, offset, len };
}

/**
 * struct ferry_msg - a message or request that has arrived
 * @size: Size of this structure in the running module.
 * @data: The copied part, aligned to 8 bytes. It belongs to Ferry and is valid
 *	until the callback returns.
 * @len: Bytes at @data.
 * @reply_room: For a request, the most bulk bytes that its reply may carry.
 * @request: 0 for a message. For a request, the value for ferry_reply().
 * @bulk: @bulk.len is the length of the bulk data. The rest is what
 *	&ferry_channel_ops.get_buffer gave.
 * @bulk_context: What &ferry_channel_ops.get_buffer left here.
 * @bulk_vec: What &ferry_channel_ops.get_buffer gave in place of @bulk.
 */
struct ferry_msg {
	size_t size;
	const void *data;
	u32 len;
	u32 reply_room;
	u64 request;
	struct ferry_sg bulk;
	void *bulk_context;
	struct ferry_vec bulk_vec;
};

/* The peer has proved that it has one of this machine's cluster keys. */
#define FERRY_PEER_KEY_PROVED	0x1

/**
 * struct ferry_peer_info - who is at the other end
 * @size: Size of this structure.
 * @node_id: The peer's ID, as the peer states it.
 * @incarnation: Changes each time that the peer starts. No other node can claim
 *	the same ID and incarnation.
 * @addr: The GID or IP address of the peer's end of the latest lane.
 * @flags: %FERRY_PEER_KEY_PROVED or 0.
 */
struct ferry_peer_info {
	size_t size;
	u64 node_id;
	u64 incarnation;
	struct ferry_dest addr;
	u64 flags;
};

/**
 * struct ferry_channel_ops - a channel's callbacks
 * @size: Size of this structure.
 * @connected: The channel can send. The first callback at both ends, unless
 *	connecting fails. Optional.
 * @recv: A message or request has arrived, with all of its bulk data. Return 0
 *	to take it; its bulk buffer is then the client's again. Return -EAGAIN to
 *	stall the channel: the same message is offered again after
 *	ferry_resume(), and whenever the channel becomes writable. Completions
 *	and signals go on meanwhile, but replies wait their turn. Any other error
 *	leaves the message undelivered and disconnects the channel, as does any
 *	message without this callback. Replies do not need it.
 * @get_buffer: A message with bulk data is next. Set @msg->bulk.sgl and .nents
 *	to room for @msg->bulk.len bytes, or else @msg->bulk_vec, and return 0.
 *	Ferry owns that memory until @recv takes the message or @put_buffer is
 *	called. Errors are as for @recv. Without this callback, bulk data
 *	disconnects the channel with -EMSGSIZE.
 * @put_buffer: The message for which @get_buffer gave memory will not be
 *	delivered. @msg->data is NULL. Required with @get_buffer.
 * @sent: The next @count messages of ferry_send(), in the order in which they
 *	were accepted, had this outcome. Each is counted once. Optional.
 * @writable: A call failed with -EAGAIN, and is worth making again. This may run
 *	before that call has returned. Optional.
 * @signal: The peer has raised @bits since the last call. Optional.
 * @disconnected: The channel could not be opened or has ended, other than by
 *	ferry_close() at this end. Every operation has completed and every region
 *	is revoked. The client must still call ferry_close(), and may do so here.
 *	Required. @error is
 *	-ESHUTDOWN if the peer closed the channel;
 *	-ECONNRESET if the peer stopped, restarted or gave the session up;
 *	-ETIMEDOUT if connecting took too long, or the session has had no lane for
 *	the peer_timeout_ms setting;
 *	-ECONNREFUSED if no node listens there;
 *	-ENOENT if the node has no such service;
 *	-EACCES if the service refused;
 *	-EMFILE beyond %FERRY_CHANNELS_MAX or the peer's node_max_accepted setting;
 *	-EUSERS beyond either node's node_max_peers setting, or its part of a
 *	device's queue pairs;
 *	-EMSGSIZE if one end takes no bulk data, or in place of -ETIMEDOUT if the
 *	network loses large packets;
 *	-ENONET if the rules for ports exclude the port at either end;
 *	-ESRCH in place of -ETIMEDOUT if no resolver has come to look a name up;
 *	-EIO, at both ends, if bulk data needs an MR on a device that has none, or
 *	its memory cannot be mapped;
 *	-ECONNABORTED if a callback at either end returned an error;
 *	-EPROTONOSUPPORT if the nodes share no version of the protocol;
 *	-EPERM if either machine does not admit the other, as none does until it
 *	has had "ferry key load" or "ferry admit set";
 *	-EKEYREJECTED if they share no cluster key, or one did not prove who it is;
 *	-EPROTO if the peer broke the protocol; -ENOMEM; or an error of the path
 *	service, whose -ENOENT means that the peer's name is unknown.
 * @closed: The last callback, after ferry_close() or ferry_client_unregister().
 *	The handle is invalid once it returns. Until then other threads may make
 *	the calls that suit any context, so this is the place to wait for them.
 *	Optional.
 */
struct ferry_channel_ops {
	size_t size;
	void (*connected)(struct ferry_channel *channel, void *context);
	int (*recv)(struct ferry_channel *channel, void *context,
		    const struct ferry_msg *msg);
	int (*get_buffer)(struct ferry_channel *channel, void *context,
			  struct ferry_msg *msg);
	void (*put_buffer)(struct ferry_channel *channel, void *context,
			   const struct ferry_msg *msg);
	void (*sent)(struct ferry_channel *channel, void *context, u32 count,
		     enum ferry_outcome outcome);
	void (*writable)(struct ferry_channel *channel, void *context);
	void (*signal)(struct ferry_channel *channel, void *context, u64 bits);
	void (*disconnected)(struct ferry_channel *channel, void *context,
			     int error);
	void (*closed)(struct ferry_channel *channel, void *context);
};

/**
 * enum ferry_poll_mode - how queues wait for completions
 * @FERRY_POLL_DEFAULT: For a node, as the poll_mode setting says. For a client,
 *	the same as %FERRY_POLL_ADAPTIVE.
 * @FERRY_POLL_INTERRUPT: They sleep until an interrupt.
 * @FERRY_POLL_BUSY: They poll whenever their CPU has nothing else to do.
 * @FERRY_POLL_ADAPTIVE: They poll while completions come densely.
 */
enum ferry_poll_mode {
	FERRY_POLL_DEFAULT,
	FERRY_POLL_INTERRUPT,
	FERRY_POLL_BUSY,
	FERRY_POLL_ADAPTIVE,
};

/**
 * struct ferry_node_attr - an extra node
 * @size: Size of this structure.
 * @name: Unique in @net. The node's ID is derived from it, @net and the host's
 *	name.
 * @net: Its network namespace, to which it holds a reference; NULL for the
 *	initial one.
 * @addrs: The local GIDs (InfiniBand) and IP addresses (RoCE, iWARP) of its
 *	ports. It listens on all that have a device, and has lanes from all.
 * @num_addrs: 1 to %FERRY_NODE_ADDRS_MAX.
 * @port: The port number on which it listens; 0 for the module's. While the
 *	namespace's default node listens, it has that number on every address.
 * @poll_mode: An &enum ferry_poll_mode.
 * @reserved: Must be 0.
 */
struct ferry_node_attr {
	size_t size;
	const char *name;
	struct net *net;
	const struct ferry_dest *addrs;
	u32 num_addrs;
	u32 port;
	u32 poll_mode;
	u32 reserved;
};

/**
 * ferry_node_create() - start a node beside the namespace's default one
 * @attr: Its name and ports.
 *
 * Context: Process.
 * Return: The node, or an ERR_PTR(): -EINVAL, -EEXIST or -ENOMEM.
 */
struct ferry_node *ferry_node_create(const struct ferry_node_attr *attr);

/**
 * ferry_node_destroy() - stop a node and tell its peers
 * @node: A node whose clients have all been unregistered.
 *
 * Context: Process, not a callback.
 */
void ferry_node_destroy(struct ferry_node *node);

/**
 * struct ferry_client_attr - a user of the message service
 * @size: Size of this structure.
 * @name: Shown to the admin.
 * @node: Its node; NULL for the default node of @net.
 * @net: Used without @node; NULL for the initial namespace. The client holds a
 *	reference to it, so the namespace cannot exit while it is registered.
 * @poll_hint: An &enum ferry_poll_mode, which counts if the node's is adaptive.
 *	A session then polls as much as the keenest of this node's clients with a
 *	channel in it.
 * @reserved: Must be 0.
 */
struct ferry_client_attr {
	size_t size;
	const char *name;
	struct ferry_node *node;
	struct net *net;
	u32 poll_hint;
	u32 reserved;
};

/**
 * ferry_client_register() - start using the message service
 * @attr: The client's name and node.
 *
 * Context: Process.
 * Return: The client, or an ERR_PTR(): -EINVAL or -ENOMEM.
 */
struct ferry_client *ferry_client_register(const struct ferry_client_attr *attr);

/**
 * ferry_client_unregister() - stop using the message service
 * @client: The client.
 *
 * Ends its listeners, closes its channels, and then ends its watches. On return
 * no callback is running or will run, and no device touches the client's memory.
 *
 * Context: Process, not a callback.
 */
void ferry_client_unregister(struct ferry_client *client);

/*
 * Set aside, at both ends and before the channel is connected, all that bulk
 * data needs. Its operations then make progress with no memory to be had,
 * except on hns, where taking a key back replaces its MR.
 */
#define FERRY_CHANNEL_RESERVE	0x1
/*
 * This end's recv, get_buffer, put_buffer, sent, writable and signal callbacks,
 * and the done of its operations, do not sleep and make only the calls that suit
 * any context. They are then called from the completion, in a softirq or with
 * softirqs off. The other callbacks may still sleep.
 */
#define FERRY_CHANNEL_ATOMIC	0x2
/*
 * This end's buffers grow with its traffic and shrink when it is idle. Any call
 * that hands Ferry something may then fail with -EAGAIN while they grow, and
 * writable follows. Not with FERRY_CHANNEL_RESERVE, which overrides it if the
 * other end asks for that.
 */
#define FERRY_CHANNEL_ELASTIC	0x4
/*
 * This end's get_buffer may be called for a message before recv has taken the
 * ones ahead of it, for as many as the depth. Their bulk data then moves at the
 * same time. Both callbacks still see the messages in order. After -EAGAIN from
 * such an early get_buffer, the messages ahead are still delivered. A reply may
 * also complete before earlier replies whose bulk data is still moving.
 */
#define FERRY_CHANNEL_PIPELINE	0x8
/* &ferry_connect_attr.cpu is set. */
#define FERRY_CHANNEL_CPU	0x10

/**
 * struct ferry_listen_attr - a service
 * @size: Size of this structure.
 * @service: Its name, unique on the node.
 * @ops: Callbacks of its channels.
 * @context: The context of its channels, unless @accept changes it.
 * @accept: A peer is connecting. Return 0 to own @channel, which can send from
 *	&ferry_channel_ops.connected on. Return an error to refuse: no other
 *	callback follows, and @channel must not be used. NULL accepts everyone.
 * @window: The most that a channel's window may be; 0 for the default.
 * @depth: As in &struct ferry_connect_attr, for this end.
 * @flags: Any of %FERRY_CHANNEL_RESERVE, %FERRY_CHANNEL_ATOMIC,
 *	%FERRY_CHANNEL_ELASTIC and %FERRY_CHANNEL_PIPELINE.
 */
struct ferry_listen_attr {
	size_t size;
	const char *service;
	const struct ferry_channel_ops *ops;
	void *context;
	int (*accept)(struct ferry_channel *channel, void **context,
		      const struct ferry_peer_info *peer);
	u32 window;
	u32 depth;
	u64 flags;
};

/**
 * ferry_listen() - offer a service
 * @client: The client.
 * @attr: The service.
 *
 * A node listens on the fabric from its first service on.
 *
 * Context: Process.
 * Return: The listener, or an ERR_PTR(): -EINVAL, -ENOMEM, -EEXIST if the node
 * has that service, -EADDRINUSE if its port number is taken, -EADDRNOTAVAIL or
 * -ENODEV if no RDMA device has any of its addresses, or -ESHUTDOWN if the
 * client is being unregistered.
 */
struct ferry_listener *ferry_listen(struct ferry_client *client,
				    const struct ferry_listen_attr *attr);

/**
 * ferry_unlisten() - withdraw a service
 * @listener: The listener.
 *
 * Its channels stay open. On return &ferry_listen_attr.accept is not running
 * and will not run.
 *
 * Context: Process, not a callback.
 */
void ferry_unlisten(struct ferry_listener *listener);

/**
 * struct ferry_connect_attr - a channel to open
 * @size: Size of this structure.
 * @dest: The peer's GID, IP address or name.
 * @service: The service's name.
 * @ops: The channel's callbacks.
 * @context: Passed to them.
 * @window: Bytes that may be sent and not yet taken, each way; 0 for the
 *	default. A message takes its copied bytes, rounded up to 8, and at most 24
 *	more. The channel gets the smaller of this and the service's.
 * @depth: Operations that this end may have outstanding; it may have as many
 *	replies besides. All are reserved with the channel. 0 for the default.
 * @flags: As in &struct ferry_listen_attr, and %FERRY_CHANNEL_CPU.
 * @timeout_ms: For connecting; 0 for 30 seconds.
 * @port: The peer's port number; 0 for the module's.
 * @pkey: With @traffic_class, the channel's class. 0 lets Ferry choose.
 * @traffic_class: The traffic class on InfiniBand, the ToS elsewhere.
 * @reserved: Must be 0.
 * @cpu: With %FERRY_CHANNEL_CPU, the CPU that the channel belongs to. The channel
 *	gets that CPU's queue and completion vector at both ends, and callbacks that
 *	may sleep run there while it is online. Otherwise a channel gets the queue
 *	of the CPU on which it becomes busy.
 * @reserved2: Must be 0.
 * @source: The local GID or IP address from which @dest is dialled, or NULL to
 *	leave that to the route. One that the node does not have ends the channel
 *	with -EADDRNOTAVAIL. The session still gets lanes on the node's other
 *	ports, and the channel may use any of them.
 */
struct ferry_connect_attr {
	size_t size;
	const struct ferry_dest *dest;
	const char *service;
	const struct ferry_channel_ops *ops;
	void *context;
	u32 window;
	u32 depth;
	u64 flags;
	u32 timeout_ms;
	u32 port;
	u16 pkey;
	u8 traffic_class;
	u8 reserved[5];
	u32 cpu;
	u32 reserved2;
	const struct ferry_dest *source;
};

/**
 * ferry_connect() - open a channel to a service
 * @client: The client.
 * @attr: The peer, the service and the callbacks.
 *
 * Returns at once. &ferry_channel_ops.connected or
 * &ferry_channel_ops.disconnected follows, perhaps before this call returns.
 *
 * Context: Process.
 * Return: The channel, or an ERR_PTR(): -EINVAL, -ENOMEM, or -ESHUTDOWN if the
 * client is being unregistered.
 */
struct ferry_channel *ferry_connect(struct ferry_client *client,
				    const struct ferry_connect_attr *attr);

/**
 * ferry_close() - close a channel
 * @channel: The channel.
 *
 * Stops delivery both ways, revokes the channel's regions and completes what is
 * outstanding. What the peer has not yet taken is not delivered, so wait for
 * the completion of anything that matters. A peer that does not confirm the
 * close within a few seconds leaves outcomes unknown.
 *
 * Outside a callback this waits: on return &ferry_channel_ops.closed has run,
 * and no device touches the channel's memory. From a callback of any channel or
 * watch of peers it returns at once, and the same holds when
 * &ferry_channel_ops.closed is called. Until then, closing again is harmless.
 *
 * Context: Process.
 */
void ferry_close(struct ferry_channel *channel);

/**
 * ferry_channel_peer() - tell who is at the other end
 * @channel: The channel.
 * @info: Filled in, up to the @info->size that the caller has set.
 *
 * Context: Any.
 * Return: 0, -EINVAL, or -ENOTCONN if the peer is not known yet.
 */
int ferry_channel_peer(struct ferry_channel *channel,
		       struct ferry_peer_info *info);

/**
 * ferry_reconnect() - replace the lane on which a channel sends
 * @channel: The channel.
 *
 * For a client that has its own reason to distrust the connection. Nothing is
 * lost, on this channel or on those that share the lane.
 *
 * Context: Any.
 */
void ferry_reconnect(struct ferry_channel *channel);

/**
 * ferry_send() - send a small message
 * @channel: The channel.
 * @data: Copied before the call returns.
 * @len: 0 to %FERRY_INLINE_MAX.
 *
 * &ferry_channel_ops.sent reports the outcome.
 *
 * Context: Any.
 * Return: 0; -EAGAIN if the window is full, and &ferry_channel_ops.writable
 * will be called; -EMSGSIZE; -ENOTCONN before the channel is connected; or
 * -EPIPE once it is closing or disconnected.
 */
int ferry_send(struct ferry_channel *channel, const void *data, size_t len);

/**
 * ferry_resume() - offer a stalled channel's message again
 * @channel: The channel.
 *
 * A call made while the callback that stalls is still running is not lost.
 *
 * Context: Any.
 */
void ferry_resume(struct ferry_channel *channel);

/**
 * struct ferry_op - an operation that completes later
 * @size: Size of this structure.
 * @done: Called once, as a callback of the channel, if the operation was
 *	accepted; perhaps before the call that started it returns. Until then the
 *	structure and all that it points to belong to Ferry, and it counts
 *	against the depth. Required.
 * @data: The copied part of a message, request or reply.
 * @len: Bytes at @data, up to %FERRY_INLINE_MAX.
 * @timeout_ms: Give up after this long. 0 is never.
 * @bulk: Bulk data to send or write, or room for what is read; up to
 *	%FERRY_BULK_MAX bytes.
 * @reply: For a request, room for the copied part of the reply.
 * @reply_size: Bytes at @reply.
 * @reply_len: Result: bytes in the copied part of the reply.
 * @reply_bulk: For a request, room for the reply's bulk data.
 * @reply_bulk_len: Result: bulk bytes in the reply.
 * @status: Result: 0; -ETIMEDOUT; -ECANCELED; -EPIPE if the channel ended;
 *	-EOVERFLOW if the reply was cut to @reply_size; -ENOKEY if the region or
 *	request is unknown or revoked; -EACCES against the region's direction;
 *	-ERANGE outside it; or -EIO if a device refused the access.
 * @outcome: Result: an &enum ferry_outcome.
 * @reserved: Must be 0.
 * @bulk_vec: Takes the place of @bulk, unless its type is %FERRY_VEC_NONE.
 * @reply_vec: Takes the place of @reply_bulk in the same way.
 */
struct ferry_op {
	size_t size;
	void (*done)(struct ferry_channel *channel, struct ferry_op *op);
	const void *data;
	u32 len;
	u32 timeout_ms;
	struct ferry_sg bulk;
	void *reply;
	u32 reply_size;
	u32 reply_len;
	struct ferry_sg reply_bulk;
	u32 reply_bulk_len;
	int status;
	u32 outcome;
	u32 reserved;
	struct ferry_vec bulk_vec;
	struct ferry_vec reply_vec;
};

/**
 * ferry_send_sg() - send a message with bulk data
 * @channel: The channel.
 * @op: Uses @op->data, @op->bulk and @op->timeout_ms; any may be empty.
 *
 * The message is in order with those of ferry_send() and ferry_request(), and
 * completes when the peer's client has taken it.
 *
 * Context: Any.
 * Return: As ferry_send(), with -EAGAIN also at the channel's depth and
 * -EMSGSIZE also beyond %FERRY_BULK_MAX; or -EINVAL.
 */
int ferry_send_sg(struct ferry_channel *channel, struct ferry_op *op);

/**
 * ferry_request() - send a message and wait for its reply
 * @channel: The channel.
 * @op: As for ferry_send_sg(), with @op->reply and @op->reply_bulk.
 *
 * Context: Any.
 * Return: As ferry_send_sg().
 */
int ferry_request(struct ferry_channel *channel, struct ferry_op *op);

/**
 * ferry_reply() - answer a request, from &ferry_channel_ops.recv or later
 * @channel: The channel on which it arrived.
 * @request: &ferry_msg.request.
 * @op: Uses @op->data, @op->bulk and @op->timeout_ms.
 *
 * A reply waits for room in the window by itself. A request that is never
 * answered costs this end nothing.
 *
 * Context: Any.
 * Return: As ferry_send_sg(), but -EAGAIN only at the channel's depth, and
 * -EMSGSIZE also beyond &ferry_msg.reply_room.
 */
int ferry_reply(struct ferry_channel *channel, u64 request, struct ferry_op *op);

/**
 * ferry_cancel() - give up an operation
 * @channel: The channel.
 * @op: The operation. It is only compared, so it may have completed.
 *
 * It completes with -ECANCELED as soon as no device can touch its memory and, if
 * it is a write, no more of it can land. That takes a few seconds at most.
 *
 * Context: Any.
 * Return: 0, or -ENOENT if its result was already settled.
 */
int ferry_cancel(struct ferry_channel *channel, struct ferry_op *op);

/* What the peer may do to a region. */
#define FERRY_REGION_READ	0x1
#define FERRY_REGION_WRITE	0x2

/**
 * ferry_region_export() - let the other end of a channel read or write memory
 * @channel: The channel.
 * @memory: Not empty. The list and its pages must stay until the region is
 *	revoked, or the channel is disconnected or closed. They stay mapped while
 *	the owner uses them.
 * @access: %FERRY_REGION_READ, %FERRY_REGION_WRITE or both.
 * @key: Set to the region's key, for the client to pass to its peer. It is good
 *	on this channel only, and is never used again.
 *
 * Context: Any.
 * Return: 0, -EINVAL, -EMSGSIZE beyond %FERRY_BULK_MAX bytes, -ENOSPC beyond
 * %FERRY_REGIONS_MAX, -ENOTCONN, -EPIPE, or -EOPNOTSUPP if the session has had a
 * lane whose DMA is bounced or not coherent. If such a lane comes later, the
 * peer's reads and writes over it fail with -EIO.
 */
int ferry_region_export(struct ferry_channel *channel,
			const struct ferry_sg *memory, u32 access, u64 *key);

/**
 * ferry_region_export_vec() - ferry_region_export() for memory in any form
 * @channel: The channel.
 * @memory: As for ferry_region_export().
 * @access: Likewise.
 * @key: Likewise.
 *
 * Context: Any.
 * Return: As ferry_region_export().
 */
int ferry_region_export_vec(struct ferry_channel *channel,
			    const struct ferry_vec *memory, u32 access, u64 *key);

/**
 * ferry_region_revoke() - take a region back
 * @channel: The channel.
 * @key: The region's key.
 *
 * On return the peer cannot touch the memory. A peer that does not give the
 * region up within a few seconds loses its lane.
 *
 * Context: Process.
 * Return: 0, or -ENOKEY if there is no such region, as after a disconnect.
 */
int ferry_region_revoke(struct ferry_channel *channel, u64 key);

/**
 * ferry_read() - read from a peer's region
 * @channel: The channel.
 * @key: The region's key.
 * @offset: Where in the region to start.
 * @op: Uses @op->bulk, which must not be empty, and @op->timeout_ms.
 *
 * A channel's reads and writes are done in the order in which they were
 * accepted. They are not ordered with its messages.
 *
 * Context: Any.
 * Return: As ferry_send_sg(), but -EAGAIN only at the channel's depth. A wrong
 * key, range or direction is reported in @op->status.
 */
int ferry_read(struct ferry_channel *channel, u64 key, u64 offset,
	       struct ferry_op *op);

/**
 * ferry_write() - write to a peer's region
 * @channel: The channel.
 * @key: The region's key.
 * @offset: Where in the region to start.
 * @op: As for ferry_read().
 *
 * Context: Any.
 * Return: As ferry_read().
 */
int ferry_write(struct ferry_channel *channel, u64 key, u64 offset,
		struct ferry_op *op);

/**
 * ferry_signal() - interrupt the client at the other end
 * @channel: The channel.
 * @bits: Not 0. Signals that pile up are merged by OR.
 *
 * The signal arrives after every earlier ferry_write() on the channel has
 * landed or failed. It needs no window, and reaches a stalled channel.
 *
 * Context: Any.
 * Return: 0, -EINVAL, -ENOTCONN or -EPIPE.
 */
int ferry_signal(struct ferry_channel *channel, u64 bits);

/**
 * enum ferry_peer_event - what has become of a peer
 * @FERRY_PEER_JOINED: It is alive, and is new to the watch or has had no session
 *	for a while.
 * @FERRY_PEER_LEFT: It has stopped, and said so.
 * @FERRY_PEER_DIED: It has been silent on every lane for the peer_silence_ms
 *	setting. Its channels last until peer_timeout_ms, in case it returns.
 * @FERRY_PEER_RESTARTED: It is alive in a new incarnation, and has none of the
 *	earlier one's channels.
 * @FERRY_PEER_RETURNED: It was taken for dead, but is alive in the same
 *	incarnation.
 */
enum ferry_peer_event {
	FERRY_PEER_JOINED = 1,
	FERRY_PEER_LEFT,
	FERRY_PEER_DIED,
	FERRY_PEER_RESTARTED,
	FERRY_PEER_RETURNED,
};

/**
 * struct ferry_peer_watch_attr - peers to watch
 * @size: Size of this structure.
 * @dest: A peer, with which Ferry keeps a session and which it dials for as
 *	long as it is away. If it has never answered, it dies with an ID and
 *	incarnation of 0. NULL watches every peer of the client's node, for as
 *	long as each has a session for another reason.
 * @event: Called in process context, one at a time for each watch, and perhaps
 *	before ferry_peer_watch() returns. It may sleep, and may call what a
 *	channel's callback may. Peers that are alive at the start join. Of the
 *	events that one peer has while a call is running, only the last is told.
 *	Ignore events that you do not know. Required.
 * @context: Passed to it.
 * @port: As in &struct ferry_connect_attr.
 * @pkey: Likewise.
 * @traffic_class: Likewise.
 * @reserved: Must be 0.
 * @source: As in &struct ferry_connect_attr.
 */
struct ferry_peer_watch_attr {
	size_t size;
	const struct ferry_dest *dest;
	void (*event)(void *context, enum ferry_peer_event event,
		      const struct ferry_peer_info *peer);
	void *context;
	u32 port;
	u16 pkey;
	u8 traffic_class;
	u8 reserved;
	const struct ferry_dest *source;
};

/**
 * ferry_peer_watch() - follow peers as they join, leave, die and restart
 * @client: The client. It needs no channel to them.
 * @attr: The peers and the callback.
 *
 * Context: Process.
 * Return: The watch, or an ERR_PTR(): -EINVAL, -ENOMEM, -EUSERS beyond
 * node_max_peers, or -ESHUTDOWN if the client is being unregistered.
 */
struct ferry_peer_watch *ferry_peer_watch(struct ferry_client *client,
					  const struct ferry_peer_watch_attr *attr);

/**
 * ferry_peer_unwatch() - end a watch
 * @watch: The watch.
 *
 * On return its callback will not be called again, and is not running unless it
 * is the caller.
 *
 * Context: Process, but not the callback of another watch.
 */
void ferry_peer_unwatch(struct ferry_peer_watch *watch);

#endif /* _RDMA_FERRY_MSG_H */
