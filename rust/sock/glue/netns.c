// SPDX-License-Identifier: GPL-2.0
/*
 * Gives each network namespace its Rust state, its tick, and its files in /proc/net.
 */
#include <linux/proc_fs.h>
#include <linux/seq_file_net.h>
#include <net/netns/generic.h>

#include "private.h"

struct ferry_netns {
	void *state;
	struct delayed_work tick;
};

static unsigned int netns_id;
static void *all_users;

static struct ferry_netns *netns_of(struct net *net)
{
	return net_generic(net, netns_id);
}

void *ferry_netns_state(struct net *net)
{
	return netns_of(net)->state;
}

/* A tick may wait for a client's sessions to end, which takes seconds if a peer is dead. */
static void schedule_tick(struct ferry_netns *netns)
{
	queue_delayed_work(system_dfl_wq, &netns->tick, HZ);
}

static void run_tick(struct work_struct *work)
{
	struct ferry_netns *netns = container_of(work, struct ferry_netns, tick.work);

	if (ferry_sock_netns_tick(netns->state))
		schedule_tick(netns);
}

void ferry_glue_start_ticks(struct net *net)
{
	schedule_tick(netns_of(net));
}

/* The position is 0 for the header, and else a socket's ID, so that closing sockets skips none. */
static void *sockets_start(struct seq_file *file, loff_t *position)
{
	u64 id;

	if (!*position)
		return position;
	id = ferry_sock_netns_next_id(ferry_netns_state(seq_file_net(file)), *position);
	if (!id)
		return NULL;
	*position = id;
	return position;
}

static void *sockets_next(struct seq_file *file, void *cursor, loff_t *position)
{
	++*position;
	return sockets_start(file, position);
}

static void sockets_stop(struct seq_file *file, void *cursor)
{
}

static int sockets_show(struct seq_file *file, void *cursor)
{
	ferry_sock_netns_show(ferry_netns_state(seq_file_net(file)), *(loff_t *)cursor, file);
	return 0;
}

static const struct seq_operations sockets_ops = {
	.start = sockets_start,
	.next = sockets_next,
	.stop = sockets_stop,
	.show = sockets_show,
};

static int counters_show(struct seq_file *file, void *cursor)
{
	ferry_sock_netns_show_counters(ferry_netns_state(seq_file_single_net(file)), file);
	return 0;
}

static int __net_init netns_init(struct net *net)
{
	struct ferry_netns *netns = netns_of(net);

	INIT_DELAYED_WORK(&netns->tick, run_tick);
	netns->state = ferry_sock_netns_new(all_users);
	if (!netns->state)
		return -ENOMEM;
	if (!proc_create_net("ferry_sockets", 0444, net->proc_net, &sockets_ops,
			     sizeof(struct seq_net_private)))
		goto free_state;
	if (proc_create_net_single("ferry_socket_stats", 0444, net->proc_net, counters_show, NULL))
		return 0;

	remove_proc_entry("ferry_sockets", net->proc_net);
free_state:
	ferry_sock_netns_free(netns->state);
	return -ENOMEM;
}

static void __net_exit netns_exit(struct net *net)
{
	struct ferry_netns *netns = netns_of(net);

	remove_proc_entry("ferry_socket_stats", net->proc_net);
	remove_proc_entry("ferry_sockets", net->proc_net);
	disable_delayed_work_sync(&netns->tick);
	ferry_sock_netns_free(netns->state);
}

static struct pernet_operations netns_ops = {
	.init = netns_init,
	.exit = netns_exit,
	.id = &netns_id,
	.size = sizeof(struct ferry_netns),
};

int ferry_netns_start(void *users)
{
	all_users = users;
	return register_pernet_subsys(&netns_ops);
}

void ferry_netns_stop(void)
{
	unregister_pernet_subsys(&netns_ops);
}
