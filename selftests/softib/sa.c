// SPDX-License-Identifier: GPL-2.0
/* Recognises and counts the MADs to and from the subnet administrator (SA). */
#include <rdma/ib_sa.h>

#include "softib.h"

/* The offset of the Subscribe field in InformInfo. */
#define SOFTIB_INFORM_SUBSCRIBE	23

/* The packet as an SA MAD. NULL for any other packet, and for RMPP's ACK, STOP and ABORT. */
static const struct ib_sa_mad *softib_sa_mad(const struct softib_packet *pkt)
{
	const struct ib_sa_mad *mad = (const void *)pkt->data;

	if (pkt->dqpn != 1 || pkt->len < sizeof(*mad) ||
	    mad->mad_hdr.mgmt_class != IB_MGMT_CLASS_SUBN_ADM)
		return NULL;
	if ((mad->rmpp_hdr.rmpp_rtime_flags & IB_MGMT_RMPP_FLAG_ACTIVE) &&
	    mad->rmpp_hdr.rmpp_type != IB_MGMT_RMPP_TYPE_DATA)
		return NULL;
	return mad;
}

/* The faults for @pkt. They belong to the SA's client, whichever way the MAD travels. */
struct softib_fault *softib_sa_stream(struct softib_ca *target, const struct softib_packet *pkt)
{
	const struct ib_sa_mad *mad = softib_sa_mad(pkt);

	if (!mad || mad->mad_hdr.method == IB_MGMT_METHOD_REPORT_RESP)
		return NULL;
	if (mad->mad_hdr.method == IB_MGMT_METHOD_REPORT)
		return &target->faults[SOFTIB_REPORTS];
	if (mad->mad_hdr.method & IB_MGMT_METHOD_RESP)
		return &target->faults[SOFTIB_REPLIES];
	return &node_to_ca(pkt->source)->faults[SOFTIB_REQUESTS];
}

static void softib_sa_count_request(struct softib_sa_counters *sa, const struct ib_sa_mad *mad)
{
	u8 method = mad->mad_hdr.method;

	sa->requests++;
	switch (be16_to_cpu(mad->mad_hdr.attr_id)) {
	case IB_SA_ATTR_PATH_REC:
		sa->path_requests++;
		sa->path_gets += method == IB_MGMT_METHOD_GET;
		sa->path_tables += method == IB_SA_METHOD_GET_TABLE;
		break;
	case IB_SA_ATTR_INFORM_INFO:
		sa->inform_requests++;
		if (mad->data[SOFTIB_INFORM_SUBSCRIBE])
			sa->subscribes++;
		else
			sa->unsubscribes++;
		break;
	case IB_SA_ATTR_MC_MEMBER_REC:
		sa->mcmember_requests++;
		sa->joins += method == IB_MGMT_METHOD_SET;
		sa->leaves += method == IB_SA_METHOD_DELETE;
		break;
	case IB_SA_ATTR_CLASS_PORTINFO:
		sa->class_port_info_requests++;
		break;
	}
}

void softib_sa_count(struct softib_ca *target, const struct softib_packet *pkt)
{
	const struct ib_sa_mad *mad = softib_sa_mad(pkt);

	if (!mad)
		return;

	if (mad->mad_hdr.method == IB_MGMT_METHOD_REPORT)
		target->sa.reports++;
	else if (mad->mad_hdr.method == IB_MGMT_METHOD_REPORT_RESP)
		node_to_ca(pkt->source)->sa.report_responses++;
	else if (!(mad->mad_hdr.method & IB_MGMT_METHOD_RESP))
		softib_sa_count_request(&node_to_ca(pkt->source)->sa, mad);
}
