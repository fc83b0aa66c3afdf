/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Ferry's path service. Include <rdma/ferry.h>.
 */
#ifndef _RDMA_FERRY_PATH_H
#define _RDMA_FERRY_PATH_H

#include <linux/in6.h>
#include <linux/types.h>
#include <rdma/ib_sa.h>
#include <rdma/ib_verbs.h>
#include <uapi/rdma/ferry_netlink.h>

/**
 * DOC: Conventions of the path service
 *
 * If a structure starts with @size, set @size to the size of the structure and
 * zero the unused members. A call fails with -EINVAL if @size is too small, and
 * with -E2BIG if the structure is newer than the module and uses a member that
 * the module does not know. Ferry copies each query, so the caller need not keep
 * it.
 *
 * Callbacks run in process context with no lock held. A callback never runs from
 * inside the call that set it up, but may run before that call returns. Its
 * arguments are valid until it returns.
 *
 * A callback may sleep, and may call any function in this header. Cancelling,
 * unwatching, unsubscribing and leaving wait for the callback that they end, so
 * two callbacks must not end each other. Callbacks run on a WQ_MEM_RECLAIM
 * workqueue, so they must not flush work on a workqueue without that flag.
 *
 * A pending query, a watch and a multicast membership on RoCE each hold a
 * reference to their network namespace, which cannot exit until they end.
 *
 * "Any context" includes interrupt handlers and interrupts off, but not NMI.
 *
 * The errors of the path service are:
 *
 * ============== ============================================================
 * -EHOSTUNREACH  The SA knows no such path, or the neighbour does not answer.
 * -ENETUNREACH   No RDMA port has a route to that address.
 * -ENOENT        The resolver does not know that name.
 * -ENOTUNIQ      Several machines claim that name.
 * -ESRCH         The destination is a name, and no resolver is attached.
 * -ENETDOWN      No port that matches the query is active.
 * -ENODEV        There is no such device or port, or it was removed.
 * -EADDRNOTAVAIL No matching port has that source address or P_Key.
 * -ETIMEDOUT     The SA or the resolver did not answer in time.
 * -EIO           The SA refused the query.
 * -EBUSY         Too many queries are waiting.
 * -ENOMEM        Out of memory.
 * -EINVAL        The query is malformed.
 * ============== ============================================================
 */

struct net;
struct ferry_mcast;
struct ferry_subscriber;
struct ferry_watch;

/**
 * enum ferry_dest_type - how a destination is named
 * @FERRY_DEST_GID: A GID. Ferry asks the SA if the GID is on a local InfiniBand
 *	subnet, or if the query's source is an InfiniBand port. Otherwise Ferry
 *	first tries the GID as an IP address, which is what a RoCE GID is.
 * @FERRY_DEST_IPV4: An IPv4 address on RoCE, iWARP or IPoIB, or an address that
 *	the resolver (usually ferryd) knows.
 * @FERRY_DEST_IPV6: An IPv6 address, resolved as an IPv4 address is. For a
 *	link-local address, give a source or use %FERRY_DEST_NAME.
 * @FERRY_DEST_NAME: A name that the resolver knows. Letter case is ignored. If
 *	the name has several addresses, the first that has a path is used. A name
 *	of the form ADDRESS%INTERFACE is a link-local IPv6 address, and needs no
 *	resolver.
 */
enum ferry_dest_type {
	FERRY_DEST_GID = 1,
	FERRY_DEST_IPV4,
	FERRY_DEST_IPV6,
	FERRY_DEST_NAME,
};

/**
 * struct ferry_dest - a destination
 * @type: An &enum ferry_dest_type.
 * @gid: With %FERRY_DEST_GID.
 * @ipv4: With %FERRY_DEST_IPV4.
 * @ipv6: With %FERRY_DEST_IPV6.
 * @name: With %FERRY_DEST_NAME: 1 to %FERRY_NAME_MAX bytes, none of them a
 *	space or control character, and a NUL.
 */
struct ferry_dest {
	u32 type;
	union {
		union ib_gid gid;
		__be32 ipv4;
		struct in6_addr ipv6;
		const char *name;
	};
};

/**
 * ferry_dest_parse() - parse a destination from text
 * @text: An IPv4 address, a GID or IPv6 address, or a name.
 * @dest: Filled in. For a name, @dest->name points into @text.
 *
 * Context: Any.
 * Return: 0 or -EINVAL.
 */
int ferry_dest_parse(const char *text, struct ferry_dest *dest);

/* Room for the text of any destination, with its NUL. */
#define FERRY_DEST_TEXT_MAX	(FERRY_NAME_MAX + 1)

/**
 * ferry_dest_print() - write a destination as text
 * @dest: The destination. One that is not valid is written as "(invalid)".
 * @buffer: Receives text that ferry_dest_parse() accepts, and a NUL.
 * @size: Bytes at @buffer. Text that does not fit is cut short.
 *
 * Context: Any.
 * Return: @buffer, so that the call can be an argument of printk().
 */
char *ferry_dest_print(const struct ferry_dest *dest, char *buffer, size_t size);

/* The path must also work from the destination back to the source. */
#define FERRY_QUERY_REVERSIBLE	0x1

/**
 * struct ferry_path_query - a query for the path service
 * @size: Size of this structure.
 * @dest: The destination. All later members are optional; 0 lets Ferry choose.
 * @net: The network namespace; NULL for the initial one.
 * @device: The source device.
 * @port: The source port on @device.
 * @flags: %FERRY_QUERY_REVERSIBLE or 0.
 * @sgid: The source GID, or the source IP address as rdma_ip2gid() gives it.
 * @service_id: For the SA's QoS policy, in host order.
 * @pkey: The partition, in host order.
 * @qos_class: For the SA's QoS policy; 12 bits.
 * @traffic_class: For the SA's QoS policy.
 * @reserved: Must be 0.
 */
struct ferry_path_query {
	size_t size;
	struct ferry_dest dest;
	struct net *net;
	struct ib_device *device;
	u32 port;
	u32 flags;
	union ib_gid sgid;
	u64 service_id;
	u16 pkey;
	u16 qos_class;
	u8 traffic_class;
	u8 reserved[3];
};

/* The path has expired or predates an SM change, and has not been refreshed yet. */
#define FERRY_PATH_STALE	0x1

/**
 * struct ferry_path - an answer of the path service
 * @size: Size of this structure.
 * @rec: The record. On iWARP only @rec.sgid and @rec.dgid are set, to the IP
 *	addresses. On RoCE the flow label, lifetime, SL and traffic class, which
 *	belong to a connection, are 0.
 * @device: The source device. Ferry takes no reference for the caller. The
 *	device stays registered during a callback. Otherwise the pointer is valid
 *	until the caller's own &struct ib_client is told of the device's removal.
 * @port: The source port on @device.
 * @ifindex: The network interface on RoCE and iWARP, otherwise 0.
 * @wire: The transport: %FERRY_WIRE_INFINIBAND, %FERRY_WIRE_ROCE or
 *	%FERRY_WIRE_IWARP.
 * @source: Where the answer came from: %FERRY_SOURCE_CACHE for a hit, or else
 *	the FERRY_SOURCE_* value of the source that Ferry asked.
 * @flags: %FERRY_PATH_STALE or 0.
 * @reserved: Set to 0.
 */
struct ferry_path {
	size_t size;
	struct sa_path_rec rec;
	struct ib_device *device;
	u32 port;
	int ifindex;
	u8 wire;
	u8 source;
	u16 flags;
	u32 reserved;
};

/**
 * ferry_path_lookup() - find a path in the cache
 * @query: The query.
 * @path: Filled in. Set @path->size first.
 *
 * Takes no lock, allocates nothing, and does not fetch a missing path.
 *
 * Context: Any.
 * Return: 0; -EWOULDBLOCK if the cache does not have the answer; or an error of
 * the path service that is known without asking the fabric or the resolver.
 */
int ferry_path_lookup(const struct ferry_path_query *query,
		      struct ferry_path *path);

/**
 * typedef ferry_path_fn - receives an answer of the path service
 * @status: 0 or an error.
 * @path: The path, or NULL with an error.
 * @context: The context that was given with the callback.
 */
typedef void (*ferry_path_fn)(int status, const struct ferry_path *path,
			      void *context);

/**
 * ferry_path_resolve() - find a path, and fetch it if it is not cached
 * @query: The query.
 * @timeout_ms: Give up after this long; 0 for 10 seconds.
 * @gfp: Allocation flags, which decide whether this call may sleep.
 * @done: Called exactly once if this call returns 0, unless the query is
 *	cancelled.
 * @context: Passed to @done.
 * @id: Receives the ID for ferry_path_cancel(), before @done can run. An ID is
 *	never 0 and is never reused. May be NULL.
 *
 * Context: Any that @gfp allows.
 * Return: 0, -EINVAL, -EBUSY or -ENOMEM.
 */
int ferry_path_resolve(const struct ferry_path_query *query,
		       unsigned int timeout_ms, gfp_t gfp, ferry_path_fn done,
		       void *context, u64 *id);

/**
 * ferry_path_cancel() - cancel a query
 * @id: From ferry_path_resolve(). The query may already have completed.
 *
 * On return the callback will not be called, and is not running unless it made
 * this call. Cancel pending queries before unloading the callback's code.
 *
 * Context: Process.
 * Return: true if the callback was prevented, false if it has been called.
 */
bool ferry_path_cancel(u64 id);

/**
 * ferry_path_resolve_sync() - find a path and wait for it
 * @query: The query.
 * @timeout_ms: Give up after this long; 0 for 10 seconds.
 * @path: Filled in. Set @path->size first.
 *
 * Context: Process. Under the RTNL, a namespace's first query for an IP address
 * always times out.
 * Return: 0, an error of the path service, or -EINTR on a fatal signal.
 */
int ferry_path_resolve_sync(const struct ferry_path_query *query,
			    unsigned int timeout_ms, struct ferry_path *path);

/**
 * ferry_path_rec_get() - ib_sa_path_rec_get(), from the cache
 * @client: Registered with ib_sa, whose ib_sa_unregister_client() waits for
 *	the callback.
 * @device: An InfiniBand device.
 * @port_num: The source port on @device.
 * @rec: The components to match.
 * @comp_mask: Which components of @rec are set. A query uses the cache if it has
 *	a unicast DGID and an SGID of the port, and no other components than a
 *	P_Key of the port, the service ID, the QoS and traffic classes, reversible
 *	and the number of paths. Any other query goes to the SA each time.
 * @timeout_ms: Give up after this long. 0 counts as 1. Even a cached path takes
 *	a round trip, in which the destination confirms it.
 * @gfp_mask: Allocation flags, which decide whether this call may sleep.
 * @callback: Called exactly once if this call succeeds. As with ib_sa, the status
 *	is -EINTR after a cancel, and -EINVAL if the SA has no such path.
 * @context: Passed to @callback.
 * @query: Set to a cookie for ferry_path_rec_cancel(), not a real pointer.
 *
 * Context: Any that @gfp_mask allows.
 * Return: An ID, which is not negative; or -EINVAL, -EBUSY, -ENOMEM, -ENODEV if
 * there is no such InfiniBand port, or -EAGAIN if the port is not active.
 */
int ferry_path_rec_get(struct ib_sa_client *client, struct ib_device *device,
		       u32 port_num, struct sa_path_rec *rec,
		       ib_sa_comp_mask comp_mask, unsigned long timeout_ms,
		       gfp_t gfp_mask,
		       void (*callback)(int status, struct sa_path_rec *resp,
					unsigned int num_prs, void *context),
		       void *context, struct ib_sa_query **query);

/**
 * ferry_path_rec_cancel() - ib_sa_cancel_query() for ferry_path_rec_get()
 * @id: The ID that ferry_path_rec_get() returned.
 * @query: The cookie that ferry_path_rec_get() set.
 *
 * Does not wait. A query that is still unanswered completes with -EINTR.
 *
 * Context: Any.
 */
void ferry_path_rec_cancel(int id, struct ib_sa_query *query);

/**
 * ferry_path_failed() - report that a path does not work
 * @device: The path's source device.
 * @port: The source port on @device.
 * @rec: The path's record.
 *
 * Invalidates every cached path from that port to @rec->dgid. Ferry fetches the
 * watched ones again.
 *
 * Context: Any.
 */
void ferry_path_failed(struct ib_device *device, u32 port,
		       const struct sa_path_rec *rec);

/**
 * ferry_path_watch() - get a path, and be told when it changes
 * @query: The query.
 * @changed: Called with the first answer, and whenever the path changes, fails
 *	or comes back. Calls do not overlap, and changes in quick succession may
 *	be reported as one. A change that causes no event is found when the path
 *	is next refreshed, at the rate that path_refresh_per_minute allows.
 * @context: Passed to @changed.
 *
 * Context: Process.
 * Return: The watch, or an ERR_PTR(): -EINVAL, -EBUSY or -ENOMEM.
 */
struct ferry_watch *ferry_path_watch(const struct ferry_path_query *query,
				     ferry_path_fn changed, void *context);

/**
 * ferry_path_unwatch() - end a watch on a path
 * @watch: The watch.
 *
 * On return the watch's callback will not be called again, and is not running
 * unless it made this call.
 *
 * Context: Process.
 */
void ferry_path_unwatch(struct ferry_watch *watch);

/**
 * ferry_path_warm() - fill the cache with every path from a port
 * @device: An InfiniBand device, or NULL for all.
 * @port: A port of @device, or 0 for all.
 * @pkey: A partition, or 0 for every partition that the port is in.
 * @timeout_ms: Give up after this long; 0 for 10 seconds.
 *
 * Costs the SA one request for each port and partition.
 *
 * Context: Process.
 * Return: The number of paths, an error of the path service, or -EINTR.
 */
int ferry_path_warm(struct ib_device *device, u32 port, u16 pkey,
		    unsigned int timeout_ms);

/* Not an SA trap: this subscriber has missed notices, so anything may have changed. */
#define FERRY_TRAP_LOST			0
#define FERRY_TRAP_GID_IN_SERVICE	64
#define FERRY_TRAP_GID_OUT_OF_SERVICE	65
#define FERRY_TRAP_MCAST_CREATED	66
#define FERRY_TRAP_MCAST_DELETED	67

/**
 * struct ferry_notice - something that the SA has reported
 * @size: Size of this structure in the running module.
 * @device: The device that received the notice; NULL with %FERRY_TRAP_LOST.
 * @port: The port that received the notice.
 * @trap: One of the FERRY_TRAP_* numbers. Ignore any other value.
 * @gid: The port or multicast group that the notice is about.
 */
struct ferry_notice {
	size_t size;
	struct ib_device *device;
	u32 port;
	u32 trap;
	union ib_gid gid;
};

/**
 * ferry_notice_subscribe() - receive the SA's notices, from every port
 * @notify: Called for each notice, in order, after Ferry has applied the notice
 *	to the cache.
 * @context: Passed to @notify.
 *
 * While there is a subscriber, every port subscribes to traps 64 to 67, which is
 * costly for the SA on a large fabric. The ports subscribe shortly after this
 * call. No notices come if the sa_notices setting is off.
 *
 * Context: Process.
 * Return: The subscriber, or an ERR_PTR(): -EINVAL or -ENOMEM.
 */
struct ferry_subscriber *
ferry_notice_subscribe(void (*notify)(const struct ferry_notice *notice,
				      void *context),
		       void *context);

/**
 * ferry_notice_unsubscribe() - stop receiving notices
 * @subscriber: The subscriber.
 *
 * On return the subscriber's callback will not be called again, and is not
 * running unless it made this call.
 *
 * Context: Process.
 */
void ferry_notice_unsubscribe(struct ferry_subscriber *subscriber);

/**
 * struct ferry_mcast_attr - a multicast group to join
 * @size: Size of this structure.
 * @device: An InfiniBand or RoCE device.
 * @port: The port of @device that joins.
 * @reserved: Must be 0.
 * @rec: As for ib_sa_join_multicast(). A @rec.port_gid of 0 means the port's
 *	first GID. On RoCE, @rec.mgid is an IP group as rdma_ip2gid() gives it, and
 *	@rec.port_gid chooses the network interface.
 * @comp_mask: Which components of @rec are set. The MGID, the port GID and the
 *	join state are always used.
 * @changed: Called with 0 and the group's record each time that the port has
 *	joined: at first, and again after an SM change or a loss of the link.
 *	Called with -ENETRESET and NULL when the port loses its membership, and
 *	with another error and NULL when joining fails. Ferry keeps trying, unless
 *	the error is -ENODEV. Calls do not overlap, and changes in quick succession
 *	may be reported as one.
 * @context: Passed to @changed.
 */
struct ferry_mcast_attr {
	size_t size;
	struct ib_device *device;
	u32 port;
	u32 reserved;
	struct ib_sa_mcmember_rec rec;
	ib_sa_comp_mask comp_mask;
	void (*changed)(int status, const struct ib_sa_mcmember_rec *rec,
			void *context);
	void *context;
};

/**
 * ferry_mcast_join() - keep a port in a multicast group
 * @attr: The port and the group.
 *
 * The port's membership is shared with every other user of the group on this
 * machine. The caller attaches its own queue pairs to the group.
 *
 * Context: Process; on RoCE, not under the RTNL.
 * Return: The membership, or an ERR_PTR(): -EINVAL, -ENODEV, -ENOMEM, or
 * -EOPNOTSUPP on iWARP.
 */
struct ferry_mcast *ferry_mcast_join(const struct ferry_mcast_attr *attr);

/**
 * ferry_mcast_leave() - leave a multicast group
 * @mcast: The membership.
 *
 * On return the membership's callback will not be called again, and is not
 * running unless it made this call.
 *
 * Context: Process; on RoCE, not under the RTNL.
 */
void ferry_mcast_leave(struct ferry_mcast *mcast);

#endif /* _RDMA_FERRY_PATH_H */
