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
 * If a structure starts with @size, set @size to the size of the structure and
 * zero the unused members. A call fails with -EINVAL if @size is too small, and
 * with -E2BIG if the structure is newer than the module and uses a member that
 * the module does not know. Ferry copies attributes and callback tables, so the
 * caller need not keep them. The name of a node, client or service is 1 to 31
 * visible ASCII characters, with no space.
 *
 * A message has an inline part, which Ferry copies, and may have bulk data, which
 * stays in the client's memory until the send completes. An operation is a call
 * that takes a &struct ferry_op. Each channel has two limits: its window, on the
 * inline bytes that are sent and not yet delivered, and its depth, on the
 * operations that are outstanding.
 *
 * A channel's callbacks run one at a time, in process context, with no lock held.
 * They may sleep, which delays only their own channel. %FERRY_CHANNEL_ATOMIC
 * makes the data-path callbacks faster, and forbids them to sleep.
 *
 * A callback may call any function in this header except
 * ferry_client_unregister(), ferry_unlisten() and ferry_node_destroy(). Callbacks
 * run on a WQ_MEM_RECLAIM workqueue, so they must not flush work on a workqueue
 * without that flag. While there is no memory for another worker thread, a
 * callback that sleeps delays the other callbacks on its workqueue.
 *
 * "Any context" includes interrupt handlers and interrupts off, but not NMI.
 * Calls for any context neither sleep nor wait for memory. Calls for process
 * context must not be made under the RTNL.
 */

struct mem_cgroup;
struct net;
struct ferry_node;
struct ferry_client;
struct ferry_listener;
struct ferry_channel;
struct ferry_peer_watch;
struct ferry_service_watch;

/* Longest name of a node, client or service, with its NUL. */
#define FERRY_SERVICE_MAX	32
/* Most bytes in the inline part of a message, request or reply. */
#define FERRY_INLINE_MAX	4096
/* Most bytes that can be sent with ferry_connect(). */
#define FERRY_CONNECT_DATA_MAX	128
/* Most bulk bytes of a message, request, reply, read or write. */
#define FERRY_BULK_MAX		0x1000000
/* A channel's window, in bytes each way. */
#define FERRY_WINDOW_MIN	0x2000
#define FERRY_WINDOW_DEFAULT	0x10000
#define FERRY_WINDOW_MAX	0x100000
/* A channel's depth: the operations that one end may have outstanding. */
#define FERRY_DEPTH_DEFAULT	32
#define FERRY_DEPTH_MAX		1024
/* Most regions that one end of a channel may export at a time. */
#define FERRY_REGIONS_MAX	64
/*
 * Most channels in a session, whichever node opened them. Either node's
 * session_max_channels may be lower, and an older peer allows only 256.
 */
#define FERRY_CHANNELS_MAX	16384
/* Most sessions of a node: one for each peer and class. node_max_peers may be lower. */
#define FERRY_PEERS_MAX		16384
/* Most addresses that can be given to ferry_node_create(). */
#define FERRY_NODE_ADDRS_MAX	8

/**
 * enum ferry_outcome - what became of a message or an operation
 * @FERRY_DELIVERED: The peer's client accepted the message. For a read or write:
 *	all of the data was transferred. For a reply: the reply reached the
 *	requester's channel, which drops it if the request has already ended.
 * @FERRY_NOT_DELIVERED: The peer's client has not accepted the message and never
 *	will.
 * @FERRY_UNKNOWN: The message was sent, and then the peer was lost, or the
 *	operation timed out or was cancelled. A read or write may have been done
 *	in part.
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
 * enum ferry_vec_type - the kind of list in a &struct ferry_vec
 * @FERRY_VEC_NONE: No list. Ferry uses the corresponding &struct ferry_sg instead.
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
 * @offset: Bytes to skip at the start of the list.
 * @len: Bytes to use from @offset on.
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
 * @nents: The number of entries.
 * @offset: Bytes to skip at the start.
 * @len: Bytes to use.
 *
 * Return: A &struct ferry_vec for that memory.
 */
static inline struct ferry_vec ferry_vec_sg(struct scatterlist *sgl, u32 nents,
					    u32 offset, u32 len)
{
	return (struct ferry_vec){ sgl, FERRY_VEC_SG, nents, offset, len };
}

/**
 * ferry_vec_bvec() - describe part of an array of &struct bio_vec
 * @bvec: The array.
 * @nents: The number of entries.
 * @offset: Bytes to skip at the start.
 * @len: Bytes to use.
 *
 * Return: A &struct ferry_vec for that memory.
 */
static inline struct ferry_vec ferry_vec_bvec(const struct bio_vec *bvec, u32 nents,
					      u32 offset, u32 len)
{
	return (struct ferry_vec){ bvec, FERRY_VEC_BVEC, nents, offset, len };
}

/**
 * ferry_vec_kvec() - describe part of an array of &struct kvec
 * @kvec: The array.
 * @nents: The number of entries.
 * @offset: Bytes to skip at the start.
 * @len: Bytes to use.
 *
 * Return: A &struct ferry_vec for that memory.
 */
static inline struct ferry_vec ferry_vec_kvec(const struct kvec *kvec, u32 nents,
					      u32 offset, u32 len)
{
	return (struct ferry_vec){ kvec, FERRY_VEC_KVEC, nents, offset, len };
}

/**
 * struct ferry_msg - a message or request that has arrived
 * @size: Size of this structure in the running module.
 * @data: The inline part, aligned to 8 bytes. It belongs to Ferry and is valid
 *	until the callback returns.
 * @len: Bytes at @data.
 * @reply_room: For a request, the most bulk bytes that its reply may carry.
 * @request: 0 for a message. For a request, the ID to pass to ferry_reply().
 * @bulk: Ferry sets @bulk.len to the length of the bulk data.
 *	&ferry_channel_ops.get_buffer sets the other members to a buffer for it.
 * @bulk_context: For the client's use. &ferry_channel_ops.get_buffer may set it,
 *	and Ferry passes it back with the buffer.
 * @bulk_vec: &ferry_channel_ops.get_buffer may give the buffer here instead of in
 *	@bulk.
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
 * @addr: The peer's GID or IP address on the session's newest lane.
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
 * @connected: The channel can send. This is the first callback at both ends,
 *	unless connecting fails. Optional.
 * @recv: A message or request has arrived, with all of its bulk data. Return 0
 *	to accept it; the bulk buffer then belongs to the client again.
 *	Return -EAGAIN to stall the channel: Ferry offers the same message again
 *	after ferry_resume(), and whenever the channel becomes writable. A stalled
 *	channel still gets completions and signals, but not replies that the peer
 *	sent after the stalled message. Any other error leaves the message
 *	undelivered and disconnects the channel. If @recv is NULL, any message or
 *	request disconnects the channel; replies do not use @recv.
 * @get_buffer: Ferry needs a buffer for a message's bulk data, of @msg->bulk.len
 *	bytes. Set @msg->bulk.sgl and .nents, or else @msg->bulk_vec, and return 0.
 *	Ferry owns the buffer until @recv accepts the message or @put_buffer is
 *	called. Errors are as for @recv. If @get_buffer is NULL, a message with
 *	bulk data disconnects the channel with -EMSGSIZE.
 * @put_buffer: Returns a buffer from @get_buffer whose message will not be
 *	delivered. @msg->data is NULL. Required with @get_buffer.
 * @sent: The oldest @count messages of ferry_send() that were not yet reported
 *	have had @outcome. Each message is reported once. Optional.
 * @writable: A call that failed with -EAGAIN is worth retrying. @writable may run
 *	before that call has returned. Optional.
 * @signal: The peer has raised @bits with ferry_signal() since the last call of
 *	@signal. Optional.
 * @disconnected: The channel could not be opened or has ended, other than by
 *	ferry_close() at this end. Every operation has completed and every region
 *	is revoked. The client must still call ferry_close(), and may do so here.
 *	Required. @error is
 *	-ESHUTDOWN if the peer closed the channel;
 *	-ECONNRESET if the peer stopped, restarted or ended the session;
 *	-ETIMEDOUT if connecting took too long, or the session has had no lane for
 *	the peer_timeout_ms setting;
 *	-ECONNREFUSED if no node listens there;
 *	-ENOENT if the node has no such service;
 *	-EACCES if the service refused, perhaps with a ferry_refusal();
 *	-EOPNOTSUPP if there is data with the connect, and the peer is too old
 *	for that;
 *	-EMFILE beyond %FERRY_CHANNELS_MAX or the peer's node_max_accepted setting;
 *	-EUSERS beyond either node's node_max_peers setting, or beyond Ferry's
 *	budget of queue pairs on a device;
 *	-EMSGSIZE if bulk data was sent to an end without @get_buffer, or instead
 *	of -ETIMEDOUT if the network loses large packets;
 *	-ENONET if the admin's port rules exclude the port at either end;
 *	-ESRCH instead of -ETIMEDOUT if the peer is given by name and no resolver
 *	attached in time;
 *	-EIO, at both ends, if bulk data needs an MR on a device that has none, or
 *	its memory cannot be mapped;
 *	-ECONNABORTED if a callback at either end returned an error;
 *	-EPROTONOSUPPORT if the nodes share no version of the protocol;
 *	-EPERM if either machine does not admit the other (a machine admits no
 *	other until its admin runs "ferry key load" or "ferry admit set");
 *	-EKEYREJECTED if the machines share no cluster key, or a node failed to
 *	prove its identity;
 *	-EPROTO if the peer broke the protocol; -ENOMEM; or an error of the path
 *	service, whose -ENOENT means that the peer's name is unknown.
 * @closed: The last callback, after ferry_close() or ferry_client_unregister().
 *	The channel pointer is invalid once @closed returns. Until then, other
 *	threads may still make any-context calls on the channel, so wait for those
 *	threads here. Optional.
 * @eof: The peer has called ferry_shutdown() or ferry_close_graceful(), and @recv
 *	has accepted its last message. Optional.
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
	void (*eof)(struct ferry_channel *channel, void *context);
};

/**
 * enum ferry_poll_mode - how queues wait for completions
 * @FERRY_POLL_DEFAULT: For a node, as the poll_mode setting says. For a client,
 *	the same as %FERRY_POLL_ADAPTIVE.
 * @FERRY_POLL_INTERRUPT: Queues never poll, and wait for an interrupt.
 * @FERRY_POLL_BUSY: Queues poll whenever their CPU is otherwise idle.
 * @FERRY_POLL_ADAPTIVE: Queues poll while the gaps between completions are short.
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
 * @name: Unique in @net. The node's ID is derived from @name, @net and the
 *	host's name.
 * @net: The network namespace; NULL for the initial one. The node holds a
 *	reference to it.
 * @addrs: The local GIDs (InfiniBand) and IP addresses (RoCE, iWARP) of the
 *	node's ports. The node listens on each address that an RDMA device has,
 *	and makes lanes from all of them.
 * @num_addrs: 1 to %FERRY_NODE_ADDRS_MAX.
 * @port: The port number on which the node listens; 0 for the module's port
 *	setting. While the namespace's default node listens, it occupies the
 *	module's port number on every address.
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
 * @attr: The node's name and ports.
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
 * @node: The client's node; NULL for the default node of @net.
 * @net: Used if @node is NULL; NULL for the initial namespace. The client holds
 *	a reference to the namespace, which cannot exit until the client is
 *	unregistered.
 * @poll_hint: An &enum ferry_poll_mode, used only if the node's mode is adaptive.
 *	Of the hints of this node's clients that have a channel in a session, the
 *	session uses the one that polls most.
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
 * Ends the client's listeners, closes its channels, and then ends its watches. On
 * return no callback is running or will run, and no device touches the client's
 * memory.
 *
 * Context: Process, not a callback.
 */
void ferry_client_unregister(struct ferry_client *client);

/*
 * Preallocate all that bulk data needs, at both ends, before the channel is
 * connected. The channel's operations then make progress without allocating,
 * except on hns, where Ferry has to replace an MR in order to invalidate it.
 */
#define FERRY_CHANNEL_RESERVE	0x1
/*
 * The client promises that this end's data-path callbacks do not sleep, and make
 * only any-context calls. These callbacks are recv, get_buffer, put_buffer, sent,
 * writable, signal, eof and each operation's done. Ferry calls them from its
 * completion handler, in a softirq or with softirqs off. The other callbacks may
 * still sleep.
 */
#define FERRY_CHANNEL_ATOMIC	0x2
/*
 * This end's buffers grow with its traffic and shrink when it is idle. While they
 * grow, any call that submits a message, operation or region may fail with
 * -EAGAIN, and writable is called later. Cannot be combined with
 * FERRY_CHANNEL_RESERVE, and is ignored if the other end sets that flag.
 */
#define FERRY_CHANNEL_ELASTIC	0x4
/*
 * Ferry may call this end's get_buffer for a message before recv has accepted the
 * earlier messages, for up to the channel's depth, so that their bulk data moves
 * concurrently. Both callbacks still see the messages in order. If such an early
 * get_buffer returns -EAGAIN, the earlier messages are still delivered. A reply
 * may also complete before earlier replies whose bulk data is still moving.
 */
#define FERRY_CHANNEL_PIPELINE	0x8
/* &ferry_connect_attr.cpu is set. */
#define FERRY_CHANNEL_CPU	0x10

/**
 * struct ferry_listen_attr - a service
 * @size: Size of this structure.
 * @service: The service's name, unique on the node.
 * @ops: The callbacks of the service's channels.
 * @context: The context of those channels, unless @accept changes it.
 * @accept: A peer is connecting. Return 0 to accept and own @channel, which can
 *	send once &ferry_channel_ops.connected is called. Return an error to
 *	refuse: there are no further callbacks, and @channel must not be used. If
 *	@accept is going to return 0, any thread may already close @channel. If
 *	@accept is NULL, every peer is accepted.
 * @window: The largest window that a channel may have; 0 for the default.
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
 * A node starts to listen on the fabric when it gets its first service.
 *
 * Context: Process.
 * Return: The listener, or an ERR_PTR(): -EINVAL, -ENOMEM, -EEXIST if the node
 * already has that service, -EADDRINUSE if the node's port number is taken,
 * -EADDRNOTAVAIL or -ENODEV if no RDMA device has any of the node's addresses, or
 * -ESHUTDOWN if the client is being unregistered.
 */
struct ferry_listener *ferry_listen(struct ferry_client *client,
				    const struct ferry_listen_attr *attr);

/**
 * ferry_connect_data() - get the data that the peer sent with its connect
 * @channel: The channel that &ferry_listen_attr.accept was given.
 * @len: Set to the number of bytes, which may be 0.
 *
 * Context: The accept callback.
 * Return: The data, aligned to 8 bytes, and valid until the callback returns.
 */
const void *ferry_connect_data(struct ferry_channel *channel, size_t *len);

/**
 * ferry_refuse() - tell the peer why its channel is refused
 * @channel: The channel that &ferry_listen_attr.accept was given.
 * @reason: A number whose meaning the service defines, for ferry_refusal().
 *
 * Context: The accept callback.
 * Return: -EACCES, for the callback to return.
 */
int ferry_refuse(struct ferry_channel *channel, u32 reason);

/**
 * ferry_unlisten() - withdraw a service
 * @listener: The listener.
 *
 * The service's channels stay open. On return &ferry_listen_attr.accept is not
 * running and will not run.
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
 * @context: Passed to the callbacks.
 * @window: Bytes that may be sent and not yet delivered, each way; 0 for the
 *	default. A message uses its inline bytes, rounded up to 8, and at most 24
 *	more. The channel gets the smaller of @window and the service's window.
 * @depth: Operations that this end may have outstanding; 0 for the default.
 *	This end may have as many replies outstanding in addition. Ferry allocates
 *	room for all of them with the channel, unless the channel is elastic.
 * @flags: As in &struct ferry_listen_attr, and %FERRY_CHANNEL_CPU.
 * @timeout_ms: The time allowed for connecting; 0 for 30 seconds.
 * @port: The port number on which the peer listens; 0 for the module's port
 *	setting.
 * @pkey: The partition; 0 lets Ferry choose. @pkey and @traffic_class are the
 *	channel's class. Channels to one peer in one class share a session.
 * @traffic_class: The traffic class on InfiniBand, the ToS elsewhere.
 * @reserved: Must be 0.
 * @cpu: With %FERRY_CHANNEL_CPU, the CPU that the channel belongs to. The channel
 *	gets that CPU's queue and completion vector at both ends, and callbacks that
 *	may sleep run on that CPU while it is online. Without the flag, a channel
 *	gets the queue of the CPU on which it becomes busy.
 * @reserved2: Must be 0.
 * @source: The local GID or IP address from which to connect to @dest, or NULL
 *	to let the route decide. If the node does not have this address, the
 *	channel is disconnected with -EADDRNOTAVAIL. The session still gets lanes
 *	on the node's other ports, and the channel may use any lane.
 * @data: Copied, and given to the service by ferry_connect_data().
 * @data_len: Bytes at @data: 0 to %FERRY_CONNECT_DATA_MAX.
 * @reserved3: Must be 0.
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
	const void *data;
	u32 data_len;
	u32 reserved3;
};

/**
 * ferry_connect() - open a channel to a service
 * @client: The client.
 * @attr: The peer, the service and the callbacks.
 *
 * Returns at once. Ferry then calls &ferry_channel_ops.connected or
 * &ferry_channel_ops.disconnected, perhaps before this call has returned.
 *
 * Context: Process.
 * Return: The channel, or an ERR_PTR(): -EINVAL, -EMSGSIZE, -ENOMEM, or -ESHUTDOWN
 * if the client is being unregistered.
 */
struct ferry_channel *ferry_connect(struct ferry_client *client,
				    const struct ferry_connect_attr *attr);

/**
 * ferry_refusal() - tell why the service refused a channel
 * @channel: A channel that was disconnected with -EACCES.
 *
 * Context: Any.
 * Return: The reason that the service gave to ferry_refuse(), or 0.
 */
u32 ferry_refusal(struct ferry_channel *channel);

/**
 * ferry_close() - close a channel
 * @channel: The channel.
 *
 * Stops delivery both ways, revokes the channel's regions and completes all
 * outstanding messages and operations. Messages that the peer's client has not yet
 * accepted are not delivered; ferry_close_graceful() delivers them.
 * If the peer does not confirm the close within a few seconds, the outcome of
 * messages that were sent is %FERRY_UNKNOWN.
 *
 * Outside a callback this call waits: on return &ferry_channel_ops.closed has run,
 * and no device touches the channel's memory. From a callback of any channel or
 * peer watch, the call returns at once, and devices may touch the memory until
 * &ferry_channel_ops.closed is called. Until then, closing again is harmless.
 *
 * Context: Process.
 */
void ferry_close(struct ferry_channel *channel);

/**
 * ferry_shutdown() - send no more messages on a channel
 * @channel: The channel.
 *
 * The peer's &ferry_channel_ops.eof is called after its client has accepted every
 * earlier message. Later messages and requests fail with -EPIPE. This end still
 * receives, and can still reply, read, write and signal. A full window does not
 * make the call fail, and calling again is harmless.
 *
 * Context: Any.
 * Return: 0, -ENOTCONN, -EPIPE, or -EOPNOTSUPP if the peer is too old.
 */
int ferry_shutdown(struct ferry_channel *channel);

/**
 * ferry_close_graceful() - close a channel once all that was sent is delivered
 * @channel: The channel.
 * @timeout_ms: After this long, close as ferry_close() does; 0 for 60 seconds.
 *
 * Returns at once. Ferry does a ferry_shutdown(), waits until the peer's client
 * has accepted every message and each operation has completed, and then closes
 * the channel. Meanwhile, messages and requests that arrive are discarded, so two
 * ends that close together do not wait for each other. A message that is
 * discarded is never reported to its sender as delivered. The peer gets eof, and
 * is then disconnected with -ESHUTDOWN. A channel that is not connected, or whose
 * accept callback is running, is simply closed.
 *
 * A peer that is too old for ferry_shutdown() gets every message, but no eof. Its
 * messages are left in its window instead of being discarded, and a request whose
 * reply is behind such a message fails with -EPIPE.
 *
 * The remaining callbacks are sent, put_buffer, each operation's done, and lastly
 * closed. Until then, ferry_close() or ferry_abort() ends the wait.
 *
 * Context: Any.
 */
void ferry_close_graceful(struct ferry_channel *channel, u32 timeout_ms);

/**
 * ferry_abort() - close a channel without waiting for the peer
 * @channel: The channel.
 *
 * For a peer that the client knows to be dead. As ferry_close(), except that the
 * call returns at once, and that Ferry does not wait for the peer to confirm the
 * close or to give memory back. Every buffer is returned, and
 * &ferry_channel_ops.closed is called, as soon as the local device has let go.
 * Messages that were sent and not confirmed have the outcome %FERRY_UNKNOWN, and a
 * write with that outcome may still land. A peer that is alive is disconnected with
 * -ECONNRESET. If any memory is still lent after 100 ms, Ferry takes it back by
 * replacing its lane, which loses nothing on the session's other channels.
 *
 * Context: Any.
 */
void ferry_abort(struct ferry_channel *channel);

/**
 * ferry_channel_peer_has() - tell whether an address is known to be the peer's
 * @channel: The channel. It may be the one that &ferry_listen_attr.accept has.
 * @addr: A GID or an IP address.
 *
 * For a service that is told an address by its peer, and must not take the peer's
 * word for it. An address is the peer's if a lane of the session has reached the
 * peer at that address; the session remembers the latest 32. An IP address also
 * counts if its path leads to the GID of such an InfiniBand lane, and the call may
 * wait a second for that path. If the peer is this node, all addresses of the node's
 * namespace count. The interface of a link-local address is not compared.
 *
 * Context: Process.
 * Return: true if @addr is the peer's. Always false while @channel is connecting.
 */
bool ferry_channel_peer_has(struct ferry_channel *channel,
			    const struct ferry_dest *addr);

/**
 * ferry_channel_charge() - choose the cgroup that pays for a channel's buffers
 * @channel: An elastic channel. It may be the one that &ferry_listen_attr.accept has.
 * @memcg: The memory cgroup to which the buffers are charged from their next
 *	growth on, instead of the namespace's. Ferry takes its own reference. Only
 *	the first call for a channel has an effect, and NULL has none.
 *
 * Context: Any.
 */
void ferry_channel_charge(struct ferry_channel *channel, struct mem_cgroup *memcg);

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
 * @len: Bytes at @data: 0 to %FERRY_INLINE_MAX.
 *
 * &ferry_channel_ops.sent reports the outcome.
 *
 * Context: Any.
 * Return: 0; -EAGAIN if the window is full, in which case
 * &ferry_channel_ops.writable is called later; -EMSGSIZE; -ENOTCONN before the
 * channel is connected; or -EPIPE once it is shut down, closing or disconnected.
 */
int ferry_send(struct ferry_channel *channel, const void *data, size_t len);

/**
 * ferry_resume() - offer a stalled channel's message again
 * @channel: The channel.
 *
 * The call takes effect even if the callback that stalls the channel has not yet
 * returned its -EAGAIN.
 *
 * Context: Any.
 */
void ferry_resume(struct ferry_channel *channel);

/**
 * ferry_poll() - wait for a channel's data by polling, before going to sleep
 * @channel: A channel with %FERRY_CHANNEL_ATOMIC.
 * @max_us: The longest time to poll. The poll_us setting limits it too.
 * @done: Says whether the wait is over. It must not sleep.
 * @context: Passed to @done.
 *
 * For a thread that would otherwise sleep until a callback wakes it. The thread
 * takes the completions of the channel's queue itself, and so makes the atomic
 * callbacks of all channels on that queue. That saves an interrupt's delay and a
 * wake-up, and costs the CPU for the whole wait. The call does not poll if the
 * session's poll mode is interrupt, and stops if a signal is pending or another
 * task needs the CPU.
 *
 * On rxe and siw, which need the CPU themselves, the thread sleeps interruptibly
 * instead of stopping. So put the thread on the wait queue that the callbacks wake
 * before the call. Otherwise the call may return two jiffies late.
 *
 * Context: Process, not a callback, and with no lock that a callback takes.
 * Return: true if @done has returned true.
 */
bool ferry_poll(struct ferry_channel *channel, u32 max_us,
		bool (*done)(void *context), void *context);

/**
 * struct ferry_op - an operation that completes later
 * @size: Size of this structure.
 * @done: Called once, as a callback of the channel, if the call that submitted
 *	the operation returns 0. @done may run before that call has returned. Until
 *	@done is called, this structure and all that it points to belong to Ferry,
 *	and the operation counts against the channel's depth. Required.
 * @data: The inline part of a message, request or reply.
 * @len: Bytes at @data, up to %FERRY_INLINE_MAX.
 * @timeout_ms: Give up after this long. 0 is never.
 * @bulk: The bulk data to send or write, or the buffer to read into; up to
 *	%FERRY_BULK_MAX bytes.
 * @reply: For a request, the buffer for the inline part of the reply.
 * @reply_size: Bytes at @reply.
 * @reply_len: Result: bytes in the inline part of the reply.
 * @reply_bulk: For a request, the buffer for the reply's bulk data.
 * @reply_bulk_len: Result: bulk bytes in the reply.
 * @status: Result: 0; -ETIMEDOUT; -ECANCELED; -EPIPE if the channel ended;
 *	-EOVERFLOW if the reply was truncated to @reply_size; -ENOKEY if the region
 *	or request is unknown or revoked; -EACCES if the region does not allow this
 *	direction; -ERANGE if the access is outside the region; or -EIO if a device
 *	refused the access.
 * @outcome: Result: an &enum ferry_outcome.
 * @reserved: Must be 0.
 * @bulk_vec: Used instead of @bulk, unless its type is %FERRY_VEC_NONE.
 * @reply_vec: Used instead of @reply_bulk, unless its type is %FERRY_VEC_NONE.
 * @context: For the client's use in @done. Ferry does not touch it.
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
	void *context;
};

/**
 * ferry_send_sg() - send a message with bulk data
 * @channel: The channel.
 * @op: Uses @op->data, @op->bulk and @op->timeout_ms; any may be empty.
 *
 * The message is delivered in order with those of ferry_send() and
 * ferry_request(). The operation completes when the peer's client has accepted
 * the message.
 *
 * Context: Any.
 * Return: As ferry_send(). Also -EAGAIN if the channel's depth is used up,
 * -EMSGSIZE beyond %FERRY_BULK_MAX bulk bytes, or -EINVAL.
 */
int ferry_send_sg(struct ferry_channel *channel, struct ferry_op *op);

/**
 * ferry_request() - send a message that expects a reply
 * @channel: The channel.
 * @op: As for ferry_send_sg(), with @op->reply and @op->reply_bulk.
 *
 * Returns at once. The operation completes when the reply has arrived.
 *
 * Context: Any.
 * Return: As ferry_send_sg().
 */
int ferry_request(struct ferry_channel *channel, struct ferry_op *op);

/**
 * ferry_reply() - answer a request, from &ferry_channel_ops.recv or later
 * @channel: The channel on which the request arrived.
 * @request: &ferry_msg.request.
 * @op: Uses @op->data, @op->bulk and @op->timeout_ms.
 *
 * If the window is full, Ferry queues the reply until there is room. A request
 * that is never answered holds no resources at this end.
 *
 * Context: Any.
 * Return: As ferry_send_sg(), except that a full window does not cause -EAGAIN.
 * Also -EMSGSIZE if the bulk data exceeds &ferry_msg.reply_room.
 */
int ferry_reply(struct ferry_channel *channel, u64 request, struct ferry_op *op);

/**
 * ferry_reply_copy() - answer a request with a small reply
 * @channel: The channel on which the request arrived.
 * @request: &ferry_msg.request.
 * @data: Copied before the call returns.
 * @len: Bytes at @data: 0 to %FERRY_INLINE_MAX.
 *
 * There is no completion, and &ferry_channel_ops.sent does not count the reply.
 * &ferry_channel_ops.recv may return this call's result, so that a full window
 * stalls the channel until there is room for the reply.
 *
 * Context: Any.
 * Return: As ferry_send(), except that ferry_shutdown() does not stop replies. Also
 * -EINVAL if @request is 0.
 */
int ferry_reply_copy(struct ferry_channel *channel, u64 request, const void *data,
		     size_t len);

/**
 * ferry_cancel() - cancel an operation
 * @channel: The channel.
 * @op: The operation. Ferry only compares the pointer, so the operation may
 *	already have completed.
 *
 * The operation completes with -ECANCELED as soon as no device can touch its
 * memory and, for a write, no more of its data can reach the peer's region. That
 * takes a few seconds at most.
 *
 * Context: Any.
 * Return: 0, or -ENOENT if the operation's result was already decided.
 */
int ferry_cancel(struct ferry_channel *channel, struct ferry_op *op);

/* What the peer may do to a region. */
#define FERRY_REGION_READ	0x1
#define FERRY_REGION_WRITE	0x2

/**
 * ferry_region_export() - let the other end of a channel read or write memory
 * @channel: The channel.
 * @memory: Not empty. The list and its pages must stay valid until the region is
 *	revoked, or the channel is disconnected or closed. The owner may use the
 *	pages meanwhile, although they stay mapped for DMA.
 * @access: %FERRY_REGION_READ, %FERRY_REGION_WRITE or both.
 * @key: Set to the region's key, for the client to pass to its peer. The key is
 *	valid only on this channel, and is never reused.
 *
 * Context: Any.
 * Return: 0, -EINVAL, -EMSGSIZE beyond %FERRY_BULK_MAX bytes, -ENOSPC beyond
 * %FERRY_REGIONS_MAX, -EAGAIN while an elastic channel grows, -ENOTCONN, -EPIPE,
 * or -EOPNOTSUPP if the session has had a lane whose DMA is bounced or not
 * coherent. If the session gets such a lane later, the peer's reads and writes
 * over that lane fail with -EIO.
 */
int ferry_region_export(struct ferry_channel *channel,
			const struct ferry_sg *memory, u32 access, u64 *key);

/**
 * ferry_region_export_vec() - ferry_region_export() for memory in any form
 * @channel: The channel.
 * @memory: As for ferry_region_export().
 * @access: As for ferry_region_export().
 * @key: As for ferry_region_export().
 *
 * Context: Any.
 * Return: As ferry_region_export().
 */
int ferry_region_export_vec(struct ferry_channel *channel,
			    const struct ferry_vec *memory, u32 access, u64 *key);

/**
 * ferry_region_revoke() - end the peer's access to a region
 * @channel: The channel.
 * @key: The region's key.
 *
 * On return the peer cannot touch the memory. If the peer does not release the
 * region within a few seconds, Ferry disconnects the lane.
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
 * submitted. They are not ordered with the channel's messages.
 *
 * Context: Any.
 * Return: As ferry_send_sg(), except that a full window does not cause -EAGAIN. A
 * wrong key, range or direction is reported in @op->status.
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
 * ferry_signal() - raise signal bits at the other end of a channel
 * @channel: The channel.
 * @bits: Not 0. Signals that are not yet delivered are merged by OR.
 *
 * The signal arrives after every earlier ferry_write() on the channel has
 * reached the region or failed. A signal is delivered even if the window is full
 * or the channel is stalled.
 *
 * Context: Any.
 * Return: 0, -EINVAL, -ENOTCONN or -EPIPE.
 */
int ferry_signal(struct ferry_channel *channel, u64 bits);

/**
 * enum ferry_peer_event - what has become of a peer
 * @FERRY_PEER_JOINED: The peer is alive, and is new to the watch or has had no
 *	session for a while.
 * @FERRY_PEER_LEFT: The peer has announced that it is stopping.
 * @FERRY_PEER_DIED: The peer has been silent on every lane for the
 *	peer_silence_ms setting. Its channels last until peer_timeout_ms, in case it
 *	returns.
 * @FERRY_PEER_RESTARTED: The peer is alive in a new incarnation, which has none
 *	of the earlier incarnation's channels.
 * @FERRY_PEER_RETURNED: The peer was reported dead, but is alive in the same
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
 * @dest: The peer to watch. Ferry keeps a session with this peer, and keeps
 *	trying to connect while the peer is down. A peer that has never answered is
 *	reported as %FERRY_PEER_DIED with an ID and incarnation of 0. NULL watches
 *	every peer that has a session with the client's node, and keeps no session
 *	open.
 * @event: Called in process context, one call at a time for each watch, and
 *	perhaps before ferry_peer_watch() returns. It may sleep, and may make the
 *	same calls as a channel's callback. Peers that are alive when the watch
 *	starts are reported as %FERRY_PEER_JOINED. If a peer has several events
 *	while @event is running, only the last is reported. Ignore unknown events.
 *	Required.
 * @context: Passed to @event.
 * @port: As in &struct ferry_connect_attr.
 * @pkey: As in &struct ferry_connect_attr.
 * @traffic_class: As in &struct ferry_connect_attr.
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
 * ferry_peer_watch() - be told when peers join, leave, die and restart
 * @client: The client. It needs no channel to the peers.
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
 * On return the watch's callback will not be called again, and is not running
 * unless it made this call.
 *
 * Context: Process, but not the callback of another watch.
 */
void ferry_peer_unwatch(struct ferry_peer_watch *watch);

/**
 * struct ferry_service_watch_attr - a service to watch
 * @size: Size of this structure.
 * @dest: The peer's GID, IP address or name.
 * @service: The service's name.
 * @changed: Called as &ferry_peer_watch_attr.event is, with the first answer and
 *	with each change. @status is 0 if the service has appeared, and then @peer
 *	says who offers it. Otherwise @peer is NULL, and @status is the error with
 *	which a channel to the service would be, or has been, disconnected. A
 *	service that goes and comes back is always reported again with 0, even if
 *	its absence was too short to report. So a client that connects at each
 *	@status of 0 has a channel whenever the service can be had, unless that
 *	channel fails for a reason of its own, such as a refusal. @status is
 *	-EOPNOTSUPP while the peer is too old to be watched. Required.
 * @context: Passed to @changed.
 * @port: As in &struct ferry_connect_attr.
 * @pkey: As in &struct ferry_connect_attr.
 * @traffic_class: As in &struct ferry_connect_attr.
 * @reserved: Must be 0.
 * @source: As in &struct ferry_connect_attr.
 */
struct ferry_service_watch_attr {
	size_t size;
	const struct ferry_dest *dest;
	const char *service;
	void (*changed)(void *context, int status, const struct ferry_peer_info *peer);
	void *context;
	u32 port;
	u16 pkey;
	u8 traffic_class;
	u8 reserved;
	const struct ferry_dest *source;
};

/**
 * ferry_service_watch() - be told when a peer's service appears and goes
 * @client: The client.
 * @attr: The service and the callback.
 *
 * The service is not told of the watch. The watch keeps a session with the peer,
 * and keeps trying, with a back-off, while the peer or the service is absent. While
 * the service is there, the watch counts as an idle elastic channel at both nodes.
 *
 * Context: Process.
 * Return: The watch, or an ERR_PTR() as from ferry_peer_watch().
 */
struct ferry_service_watch *
ferry_service_watch(struct ferry_client *client,
		    const struct ferry_service_watch_attr *attr);

/**
 * ferry_service_unwatch() - end a watch on a service
 * @watch: The watch.
 *
 * On return the watch's callback will not be called again, and is not running
 * unless it made this call.
 *
 * Context: Process, but not the callback of another watch.
 */
void ferry_service_unwatch(struct ferry_service_watch *watch);

#endif /* _RDMA_FERRY_MSG_H */
