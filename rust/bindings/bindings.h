/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The headers that the Rust code binds.
 */
#ifndef FERRY_BINDINGS_H
#define FERRY_BINDINGS_H

#include <crypto/curve25519.h>
#include <crypto/sha2.h>
#include <crypto/utils.h>
#include <linux/dma-map-ops.h>
#include <linux/hash.h>
#include <linux/if_arp.h>
#include <linux/inetdevice.h>
#include <linux/irq_poll.h>
#include <linux/memcontrol.h>
#include <linux/rhashtable.h>
#include <linux/rtnetlink.h>
#include <linux/sched/clock.h>
#include <linux/sched/isolation.h>
#include <linux/sched/mm.h>
#include <linux/sched/signal.h>
#include <linux/sched/stat.h>
#include <linux/shrinker.h>
#include <linux/utsname.h>
#include <linux/wait_bit.h>
#include <net/arp.h>
#include <net/ip6_route.h>
#include <net/ndisc.h>
#include <net/netevent.h>
#include <net/route.h>
#include <rdma/ferry.h>
#include <rdma/ib.h>
#include <rdma/ib_addr.h>
#include <rdma/ib_cache.h>
#include <rdma/ib_cm.h>
#include <rdma/ib_mad.h>
#include <rdma/ib_sa.h>
#include <rdma/ib_verbs.h>
#include <rdma/rdma_cm.h>
#include <rdma/rdma_cm_ib.h>
#include <rdma/rdma_netlink.h>

#include "netlink_gen.h"

/* The types that the helpers share with Rust. */

#define FERRY_RCU_KEY_WORDS 7

/* The start of each node of rust/os/rcu_map.rs. */
struct ferry_rcu_node {
	struct rhash_head link;
	u64 key[FERRY_RCU_KEY_WORDS];
	struct kvfree_rcu_head rcu;
};

/*
 * The arguments and results of a route lookup. IPv4 addresses are mapped into IPv6. A @source or
 * @ifindex of zero lets the lookup choose.
 */
struct ferry_route {
	struct in6_addr dest;
	struct in6_addr source;
	struct in6_addr next_hop;
	int ifindex;
	bool local;
	/* The next hop's link address is known, or none is needed. */
	bool resolved;
};

/* One address of an interface. An IPv4 address and its prefix are mapped into IPv6. */
struct ferry_address {
	struct in6_addr address;
	u32 prefix_bits;
	int ifindex;
	/* The GID of the port under an IPoIB interface, or all zeros. */
	struct in6_addr port_gid;
};

/* See Contention in rust/os/cpu.rs. */
enum ferry_contention {
	FERRY_CONTENTION_NONE,
	FERRY_CONTENTION_WORK,
	FERRY_CONTENTION_TASK,
};

/* The interface of a port or GID. @net is its namespace's cookie. An @ifindex of 0 means none. */
struct ferry_interface {
	u64 net;
	int ifindex;
	enum ib_mtu mtu;
};

#endif /* FERRY_BINDINGS_H */
