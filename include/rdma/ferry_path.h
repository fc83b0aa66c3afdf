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
 * A structure that starts with @size must have it set to the size of the
 * structure, and its unused members zeroed. A call fails with -EINVAL if @size
 * is too small, and with -E2BIG if the structure is newer than the module and
 * uses a member that the module does not know. Queries are copied.
 *
 * Callbacks run in process context with no lock held, never from inside the
 * call that set them up, but perhaps before it returns. They may sleep, and may
 * call anything here, but ending another callback waits for it, so two must not
 * end each other. Their workqueue has WQ_MEM_RECLAIM, so they must not flush work
 * on one that lacks it. What they are passed is valid until they return.
 *
 * A question, a watch and a membership on RoCE each hold a reference to their
 * network namespace, which therefore cannot exit before they end.
 *
 * "Any context" includes interrupt handlers and interrupts off, but not NMI.
 *
 * A path that cannot be had is reported as:
 *
 * ============== ============================================================
 * -EHOSTUNREACH  The SA knows no such path, or the neighbour does not answer.
 * -ENETUNREACH   No RDMA port has a route to that address.
 * -ENOENT        The resolver does not know that name.
 * -ENOTUNIQ      Several machines claim that name.
 * -ESRCH         The destination is a name, and no resolver is attached.
 * -ENETDOWN      No port that suits is active.
 * -ENODEV        There is no such device or port, or it was removed.
 * -EADDRNOTAVAIL No port that suits has that source address or P_Key.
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
 * @FERRY_DEST_GID: On a local InfiniBand subnet, or with an InfiniBand port as
 *	the source, it is asked of the SA. Any other is tried as an IP address
 *	first, which is what a RoCE GID is.
 * @FERRY_DEST_IPV4: An address on RoCE, iWARP or IPoIB, or one that the
 *	resolver knows.
 * @FERRY_DEST_IPV6: Likewise. A link-local one needs a source, or is given
 *	as a name.
 * @FERRY_DEST_NAME: A name that the resolver knows. Letter case is ignored. If
 *	it has several addresses, the path is that of the first which has one.
 *	ADDRESS%INTERFACE is a link-local IPv6 address, and needs no resolver.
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
 * ferry_dest_parse() - read a destination as an admin writes it
 * @text: An IPv4 address, a GID or IPv6 address, or a name.
 * @dest: Filled in. A name points into @text.
 *
 * Context: Any.
 * Return: 0 or -EINVAL.
 */
int ferry_dest_parse(const char *text, struct ferry_dest *dest);

/* The path must also work from the destination back to the source. */
#define FERRY_QUERY_REVERSIBLE	0x1

/**
 * struct ferry_path_query - a question for the path service
 * @size: Size of this structure.
 * @dest: Where to. All that follows is optional, and 0 leaves it to Ferry.
 * @net: The network namespace; NULL for the initial one.
 * @device: Leave from this device.
 * @port: Leave from this port of @device.
 * @flags: %FERRY_QUERY_REVERSIBLE or 0.
 * @sgid: Leave from this GID, or this IP address as rdma_ip2gid() gives it.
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

/* The path is past its expiry, or an SM change has put it in doubt. */
#define FERRY_PATH_STALE	0x1

/**
 * struct ferry_path - an answer of the path service
 * @size: Size of this structure.
 * @rec: The record. On iWARP only @rec.sgid and @rec.dgid are set, to the IP
 *	addresses. On RoCE the flow label, lifetime, SL and traffic class, which
 *	belong to a connection, are 0.
 * @device: The device to leave from. It carries no reference: it stays
 *	registered during a callback, and otherwise is good for as long as the
 *	caller's own &struct ib_client has it.
 * @port: Its port.
 * @ifindex: The network interface on RoCE and iWARP, otherwise 0.
 * @wire: %FERRY_WIRE_INFINIBAND, %FERRY_WIRE_ROCE or %FERRY_WIRE_IWARP.
 * @source: %FERRY_SOURCE_CACHE, or who was asked for this answer.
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
 * @query: The question.
 * @path: Filled in. Set @path->size first.
 *
 * Takes no lock, allocates nothing and starts no query.
 *
 * Context: Any.
 * Return: 0; -EWOULDBLOCK if the cache does not have the answer; or the error
 * that resolving would give at once.
 */
int ferry_path_lookup(const struct ferry_path_query *query,
		      struct ferry_path *path);

/**
 * typedef ferry_path_fn - receives an answer of the path service
 * @status: 0 or an error.
 * @path: The path, or NULL with an error.
 * @context: The caller's.
 */
typedef void (*ferry_path_fn)(int status, const struct ferry_path *path,
			      void *context);

/**
 * ferry_path_resolve() - find a path, asking for it if need be
 * @query: The question.
 * @timeout_ms: Give up after this long; 0 for 10 seconds.
 * @gfp: Whether this call may sleep.
 * @done: Called exactly once if this returns 0, unless cancelled.
 * @context: Passed to @done.
 * @id: Set, before @done can run, to the value for ferry_path_cancel(), which
 *	is never 0 and never used again. May be NULL.
 *
 * Context: Any that @gfp suits.
 * Return: 0, -EINVAL, -EBUSY or -ENOMEM.
 */
int ferry_path_resolve(const struct ferry_path_query *query,
		       unsigned int timeout_ms, gfp_t gfp, ferry_path_fn done,
		       void *context, u64 *id);

/**
 * ferry_path_cancel() - withdraw a question
 * @id: From ferry_path_resolve(). It may have been answered long ago.
 *
 * On return the callback is not running, unless it is the caller, and will not
 * run. Call this before unloading the callback's code.
 *
 * Context: Process.
 * Return: true if the callback was prevented, false if it has been called.
 */
bool ferry_path_cancel(u64 id);

/**
 * ferry_path_resolve_sync() - find a path and wait for it
 * @query: The question.
 * @timeout_ms: Give up after this long; 0 for 10 seconds.
 * @path: Filled in. Set @path->size first.
 *
 * Context: Process. Under the RTNL, a namespace's first question about an IP
 * address can only time out.
 * Return: 0, an error of the path service, or -EINTR on a fatal signal.
 */
int ferry_path_resolve_sync(const struct ferry_path_query *query,
			    unsigned int timeout_ms, struct ferry_path *path);

/**
 * ferry_path_rec_get() - ib_sa_path_rec_get(), from the cache
 * @client: Registered with ib_sa, whose ib_sa_unregister_client() waits for
 *	the callback.
 * @device: An InfiniBand device.
 * @port_num: Its port.
 * @rec: The components to match.
 * @comp_mask: Which they are. The cache needs a unicast DGID and an SGID of the
 *	port, and allows a P_Key of the port, a service ID, the classes, reversible
 *	and the number of paths. Any other query goes to the SA each time.
 * @timeout_ms: Give up after this long. 0 counts as 1. Even a cached path takes
 *	a round trip, in which the destination confirms it.
 * @gfp_mask: Whether this call may sleep.
 * @callback: Called exactly once if this succeeds. As with ib_sa, the status is
 *	-EINTR after a cancel, and -EINVAL if the SA has no such path.
 * @context: Passed to @callback.
 * @query: Set to a cookie for ferry_path_rec_cancel(), not a real pointer.
 *
 * Context: Any that @gfp_mask suits.
 * Return: An ID, which is not negative; or -EINVAL, -EBUSY, -ENOMEM, -ENODEV if
 * there is no such InfiniBand port, or -EAGAIN if it is not active.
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
 * @id: The ID.
 * @query: The cookie.
 *
 * Does not wait. A query that is still unanswered completes with -EINTR.
 *
 * Context: Any.
 */
void ferry_path_rec_cancel(int id, struct ib_sa_query *query);

/**
 * ferry_path_failed() - report that a path does not work
 * @device: The device that it leaves from.
 * @port: Its port.
 * @rec: The record.
 *
 * From now on no cached path from that port to @rec->dgid is served, and those
 * that are watched are asked for again.
 *
 * Context: Any.
 */
void ferry_path_failed(struct ib_device *device, u32 port,
		       const struct sa_path_rec *rec);

/**
 * ferry_path_watch() - follow a path
 * @query: The question.
 * @changed: Called with the first answer, and whenever the path changes, dies
 *	or comes back. Calls do not overlap, and quick changes may merge. A change
 *	that no event reports is found within the path_refresh_per_minute setting.
 * @context: Passed to @changed.
 *
 * Context: Process.
 * Return: The watch, or an ERR_PTR(): -EINVAL, -EBUSY or -ENOMEM.
 */
struct ferry_watch *ferry_path_watch(const struct ferry_path_query *query,
				     ferry_path_fn changed, void *context);

/**
 * ferry_path_unwatch() - stop following a path
 * @watch: The watch.
 *
 * On return its callback is not running, unless it is the caller, and will not
 * run.
 *
 * Context: Process.
 */
void ferry_path_unwatch(struct ferry_watch *watch);

/**
 * ferry_path_warm() - fill the cache with every path from a port
 * @device: An InfiniBand device, or NULL for all.
 * @port: Its port, or 0 for all.
 * @pkey: A partition, or 0 for each that the port is in.
 * @timeout_ms: Give up after this long; 0 for 10 seconds.
 *
 * Costs the SA one request for each port and partition.
 *
 * Context: Process.
 * Return: The number of paths, an error of the path service, or -EINTR.
 */
int ferry_path_warm(struct ib_device *device, u32 port, u16 pkey,
		    unsigned int timeout_ms);

/* Not the SA's: notices were lost here, so assume that anything has changed. */
#define FERRY_TRAP_LOST			0
#define FERRY_TRAP_GID_IN_SERVICE	64
#define FERRY_TRAP_GID_OUT_OF_SERVICE	65
#define FERRY_TRAP_MCAST_CREATED	66
#define FERRY_TRAP_MCAST_DELETED	67

/**
 * struct ferry_notice - something that the SA has reported
 * @size: Size of this structure in the running module.
 * @device: The device that received it; NULL with %FERRY_TRAP_LOST.
 * @port: Its port.
 * @trap: One of the FERRY_TRAP_* numbers. Ignore others.
 * @gid: The port or multicast group that it is about.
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
 * @notify: Called for each, in order, once the cache has taken note of it.
 * @context: Passed to @notify.
 *
 * While there is a subscriber, each port has the SA send it every notice, which
 * on a large fabric is costly. That starts shortly after this call. No notices
 * come if the sa_notices setting is off.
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
 * On return its callback is not running, unless it is the caller, and will not
 * run.
 *
 * Context: Process.
 */
void ferry_notice_unsubscribe(struct ferry_subscriber *subscriber);

/**
 * struct ferry_mcast_attr - a multicast group to join
 * @size: Size of this structure.
 * @device: An InfiniBand or RoCE device.
 * @port: Its port.
 * @reserved: Must be 0.
 * @rec: As for ib_sa_join_multicast(); a @rec.port_gid of 0 is the port's
 *	first. On RoCE, @rec.mgid is an IP group as rdma_ip2gid() gives it, and
 *	@rec.port_gid chooses the network interface.
 * @comp_mask: The components of @rec that count, beside the two GIDs and the
 *	join state.
 * @changed: Called with 0 and the group's record each time that the port has
 *	joined: at first, and again after an SM change or a loss of the link.
 *	Called with an error and NULL when it is not a member: -ENETRESET if it
 *	was, or why joining failed. Ferry tries again until -ENODEV. Calls do not
 *	overlap, and quick changes may merge.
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
 * node. Attaching queue pairs is the caller's business.
 *
 * Context: Process; on RoCE, not under the RTNL.
 * Return: The membership, or an ERR_PTR(): -EINVAL, -ENODEV, -ENOMEM, or
 * -EOPNOTSUPP on iWARP.
 */
struct ferry_mcast *ferry_mcast_join(const struct ferry_mcast_attr *attr);

/**
 * ferry_mcast_leave() - give a membership up
 * @mcast: The membership.
 *
 * On return its callback is not running, unless it is the caller, and will not
 * run.
 *
 * Context: Process; on RoCE, not under the RTNL.
 */
void ferry_mcast_leave(struct ferry_mcast *mcast);

#endif /* _RDMA_FERRY_PATH_H */
