// SPDX-License-Identifier: GPL-2.0
/* Passive hosts, which a subnet manager takes for adapters. They answer SMPs, and nothing else. */
#include <linux/slab.h>

#include "softib.h"

struct softib_host {
	struct softib_node node;
	struct softib_port port;
};

/* Makes port @num of the host with the node GUID @guid. Free the result with kvfree(). */
struct softib_node *softib_host_alloc(u64 guid, u8 num_ports, u8 num, u64 port_guid)
{
	struct softib_host *host = kvzalloc(sizeof(*host), GFP_KERNEL);

	if (!host)
		return NULL;

	softib_node_init(&host->node, RDMA_NODE_IB_CA, num_ports, guid, &host->port);
	host->node.passive = true;
	host->node.guids[0] = cpu_to_be64(port_guid);
	softib_port_init(&host->port, &host->node, num);
	return &host->node;
}

void softib_host_receive(struct softib_node *host, struct softib_packet *pkt)
{
	struct softib_port *port = host->lid_port;
	struct ib_smp *smp;

	if (pkt->dlid == SOFTIB_LID_PERMISSIVE) {
		smp = softib_packet_smp(pkt, IB_MGMT_CLASS_SUBN_DIRECTED_ROUTE);
		/* Only a switch forwards, so the route has to end here. */
		if (!smp || ib_get_smp_direction(smp) || smp->hop_ptr != smp->hop_cnt ||
		    smp->hop_cnt >= IB_SMP_MAX_PATH_HOPS)
			return;
		smp->return_path[smp->hop_ptr] = port->num;
	} else {
		smp = softib_packet_smp(pkt, IB_MGMT_CLASS_SUBN_LID_ROUTED);
		if (!smp || !softib_owns_lid(host, pkt->dlid))
			return;
		swap(pkt->slid, pkt->dlid);
	}
	if (softib_sma_answer(port, smp))
		softib_port_output(port, pkt);
}
