// SPDX-License-Identifier: GPL-2.0
/*
 * The subnet's switches, passive hosts and cables, and the commands that build and change them.
 * Nothing is freed and no cable is moved before the module is unloaded, because RC requests follow
 * the cables without a lock.
 */
#include <linux/slab.h>

#include "softib.h"

/* Serialises the commands, and guards the list. */
static DEFINE_MUTEX(topology_lock);
/* The switches and passive hosts. Each is at the start of its allocation. */
static LIST_HEAD(nodes);
static struct softib_ca *adapters;
static unsigned int adapter_count;

static struct softib_port *softib_node_port(struct softib_node *node, u64 guid, u8 num)
{
	if (be64_to_cpu(node->guid) != guid || num > node->num_ports)
		return NULL;
	if (softib_is_switch(node))
		return &node_to_switch(node)->ports[num];
	return node->lid_port->num == num ? node->lid_port : NULL;
}

static struct softib_port *softib_find_port(u64 guid, u8 num)
{
	struct softib_port *port = NULL;
	struct softib_node *node;
	unsigned int i;

	for (i = 0; i < adapter_count && !port; i++)
		port = softib_node_port(&adapters[i].node, guid, num);
	list_for_each_entry(node, &nodes, entry) {
		if (port)
			break;
		port = softib_node_port(node, guid, num);
	}
	return port;
}

static int softib_add_switch(u64 guid, u8 num_ports)
{
	struct softib_switch *sw;

	if (!num_ports || num_ports > SOFTIB_MAX_PORTS)
		return -EINVAL;
	if (softib_find_port(guid, 1))
		return -EEXIST;

	sw = softib_switch_alloc(guid, num_ports);
	if (!sw)
		return -ENOMEM;
	strscpy(sw->node.desc, "softib switch");
	list_add(&sw->node.entry, &nodes);
	return 0;
}

static int softib_add_host(u64 guid, u8 num, u8 num_ports, u64 port_guid)
{
	struct softib_port *port = softib_find_port(guid, num);
	struct softib_node *host;

	if (!num || num > num_ports || num_ports > SOFTIB_MAX_PORTS)
		return -EINVAL;
	/* A host with the GUID of one of softib's adapters is that adapter. */
	if (port)
		return softib_node_ca(port->node) ? 0 : -EEXIST;

	host = softib_host_alloc(guid, num_ports, num, port_guid);
	if (!host)
		return -ENOMEM;
	list_add(&host->entry, &nodes);
	return 0;
}

static int softib_add_cable(struct softib_port *a, struct softib_port *b)
{
	if (!b)
		return -ENOENT;
	/* A topology file lists each cable at both of its ends. */
	if (a->peer == b)
		return 0;
	if (a->peer || b->peer)
		return -EBUSY;
	if (a == b || !a->num || !b->num ||
	    !(softib_is_switch(a->node) || softib_is_switch(b->node)))
		return -EINVAL;

	guard(spinlock_irqsave)(&softib_lock);
	a->peer = b;
	b->peer = a;
	softib_link_train(a);
	return 0;
}

static int softib_change_port(struct softib_port *port, const char *verb, const char *value)
{
	unsigned int number;

	guard(spinlock_irqsave)(&softib_lock);
	if (!strcmp(verb, "describe")) {
		softib_describe(port->node, value);
		return 0;
	}
	if (kstrtouint(value, 10, &number))
		return -EINVAL;
	if (!strcmp(verb, "speed"))
		return softib_link_set_mbps(port, number);
	if (strcmp(verb, "link") || number > 1)
		return -EINVAL;

	if (port->unplugged == number) {
		port->unplugged = !number;
		softib_link_train(port);
	}
	return 0;
}

/* Carries out a line of the form VERB GUID NUMBER [REST]. Documentation/softib.rst lists them. */
int softib_topology_command(char *line)
{
	struct softib_port *port;
	u64 guid, other_guid;
	u8 num, other_num;
	char verb[16];
	int rest;

	if (sscanf(line, "%15s %llx %hhu%n", verb, &guid, &num, &rest) != 3)
		return -EINVAL;
	line = skip_spaces(line + rest);

	guard(mutex)(&topology_lock);
	if (!strcmp(verb, "switch"))
		return softib_add_switch(guid, num);
	if (!strcmp(verb, "host")) {
		if (sscanf(line, "%hhu %llx", &other_num, &other_guid) != 2)
			return -EINVAL;
		return softib_add_host(guid, num, other_num, other_guid);
	}

	port = softib_find_port(guid, num);
	if (!port)
		return -ENOENT;
	if (strcmp(verb, "cable"))
		return softib_change_port(port, verb, line);
	if (sscanf(line, "%llx %hhu", &other_guid, &other_num) != 2)
		return -EINVAL;
	return softib_add_cable(port, softib_find_port(other_guid, other_num));
}

/* With @one_switch, cables CA i to port i + 1 of a new switch. */
int softib_topology_init(struct softib_ca *cas, unsigned int count, bool one_switch)
{
	const u64 guid = SOFTIB_GUID(0xff);
	unsigned int i;
	int err;

	adapters = cas;
	adapter_count = count;
	if (!one_switch)
		return 0;

	err = softib_add_switch(guid, count);
	for (i = 0; i < count && !err; i++)
		err = softib_add_cable(&cas[i].port, softib_find_port(guid, i + 1));
	return err;
}

/* Call without softib_lock. */
void softib_topology_stop(void)
{
	struct softib_node *node;

	list_for_each_entry(node, &nodes, entry)
		softib_trap_stop(node);
}

void softib_topology_free(void)
{
	struct softib_node *node, *next;

	list_for_each_entry_safe(node, next, &nodes, entry)
		kvfree(node);
}
