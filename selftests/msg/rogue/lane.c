// SPDX-License-Identifier: GPL-2.0
/* The rogue's connection: rdma_cm and verbs, with one send outstanding at a time. */
#include <rdma/ib.h>
#include <rdma/ib_mad.h>

#include "rogue.h"

#define LANE_BYTES	(LANE_SCRATCH + LANE_BUFFERS * LANE_FRAME)
#define LANE_SEND_ID	LANE_BUFFERS
#define RESOLVE_MS	20000

union address {
	struct sockaddr any;
	struct sockaddr_in ip;
	struct sockaddr_ib ib;
};

void lane_init(struct lane *lane, u64 node)
{
	*lane = (struct lane) {
		.hello = {
			.magic = WIRE_MAGIC,
			.version_min = WIRE_VERSION,
			.version_max = WIRE_VERSION,
			.node = cpu_to_le64(node),
			.frame_size = cpu_to_le16(LANE_FRAME),
			.credits = cpu_to_le16(LANE_BUFFERS),
			.port = cpu_to_le16(ROGUE_PORT),
		},
		.hello_len = sizeof(lane->hello),
	};
	proof_make_identity(lane);
}

/* Frees the connection, and keeps the lane's identity. */
static void lane_disconnect(struct lane *lane)
{
	if (!IS_ERR_OR_NULL(lane->id) && lane->id->qp) {
		rdma_disconnect(lane->id);
		rdma_destroy_qp(lane->id);
	}
	if (!IS_ERR_OR_NULL(lane->cq))
		ib_destroy_cq(lane->cq);
	if (lane->dma)
		ib_dma_unmap_single(lane->id->device, lane->dma, LANE_BYTES, DMA_BIDIRECTIONAL);
	kfree(lane->scratch);
	if (!IS_ERR_OR_NULL(lane->pd))
		ib_dealloc_pd(lane->pd);
	if (!IS_ERR_OR_NULL(lane->id))
		rdma_destroy_id(lane->id);
	memset(&lane->connection, 0, sizeof(lane->connection));
}

void lane_destroy(struct lane *lane)
{
	lane_disconnect(lane);
	if (lane->target)
		target_release(lane->target);
}

/* Disconnects the lane, and gives it a new incarnation of the same node. */
void lane_renew(struct lane *lane)
{
	u64 node = le64_to_cpu(lane->hello.node);

	lane_destroy(lane);
	lane_init(lane, node);
}

static int lane_event(struct rdma_cm_id *id, struct rdma_cm_event *event)
{
	const struct rdma_conn_param *param = &event->param.conn;
	struct lane *lane = id->context;

	if (param->private_data && param->private_data_len >= sizeof(lane->answer) &&
	    (event->event == RDMA_CM_EVENT_ESTABLISHED || event->event == RDMA_CM_EVENT_REJECTED))
		memcpy(&lane->answer, param->private_data, sizeof(lane->answer));
	if (event->event == RDMA_CM_EVENT_REJECTED)
		lane->reset = event->status == -ECONNRESET && !param->private_data_len;
	/* Publishes the answer to lane_saw(). */
	smp_mb__before_atomic();
	set_bit(event->event, &lane->events);
	wake_up(&progress);
	return 0;
}

static bool lane_saw(const struct lane *lane, enum rdma_cm_event_type event)
{
	return test_bit_acquire(event, &lane->events);
}

static bool lane_awaits(struct lane *lane, enum rdma_cm_event_type event)
{
	return TRUE(wait_event_timeout(progress, lane_saw(lane, event), WAIT_TIMEOUT));
}

/* Whether the target has ended the connection. Before its CM has seen the RTU, that is a reject. */
bool lane_is_lost(const struct lane *lane)
{
	return lane_saw(lane, RDMA_CM_EVENT_DISCONNECTED) || lane_saw(lane, RDMA_CM_EVENT_REJECTED);
}

static void lane_interrupt(struct ib_cq *cq, void *context)
{
	wake_up(&progress);
}

static int lane_post_buffer(struct lane *lane, unsigned int index)
{
	struct ib_sge sge = {
		lane->dma + LANE_SCRATCH + index * LANE_FRAME, LANE_FRAME, lane->pd->local_dma_lkey
	};
	struct ib_recv_wr wr = { .wr_id = index, .sg_list = &sge, .num_sge = 1 };

	return ib_post_recv(lane->id->qp, &wr, NULL);
}

static int lane_create_qp(struct lane *lane)
{
	struct ib_device *device = lane->id->device;
	struct ib_qp_init_attr init = {
		.cap = { .max_send_wr = 2, .max_recv_wr = LANE_BUFFERS, .max_send_sge = 1,
			 .max_recv_sge = 1 },
		.qp_type = IB_QPT_RC,
	};
	unsigned int i;
	u64 dma;
	int err;

	lane->pd = ib_alloc_pd(device, 0);
	lane->cq = ib_create_cq(device, lane_interrupt, NULL, NULL,
				&(struct ib_cq_init_attr){ .cqe = 2 * LANE_BUFFERS });
	lane->scratch = kzalloc(LANE_BYTES, GFP_KERNEL);
	if (IS_ERR(lane->pd) || IS_ERR(lane->cq) || !lane->scratch)
		return -ENOMEM;

	dma = ib_dma_map_single(device, lane->scratch, LANE_BYTES, DMA_BIDIRECTIONAL);
	if (ib_dma_mapping_error(device, dma))
		return -ENOMEM;
	lane->dma = dma;

	init.send_cq = lane->cq;
	init.recv_cq = lane->cq;
	err = rdma_create_qp(lane->id, lane->pd, &init);
	for (i = 0; !err && i < LANE_BUFFERS; i++)
		err = lane_post_buffer(lane, i);
	return err;
}

static union address address_of(const struct ferry_dest *dest, u16 port)
{
	union address address = {};

	if (dest->type == FERRY_DEST_IPV4) {
		address.ip.sin_family = AF_INET;
		address.ip.sin_port = htons(port);
		address.ip.sin_addr.s_addr = dest->ipv4;
	} else {
		address.ib.sib_family = AF_IB;
		address.ib.sib_pkey = cpu_to_be16(IB_DEFAULT_PKEY_FULL);
		address.ib.sib_sid = cpu_to_be64(RDMA_IB_IP_PS_IB | port);
		address.ib.sib_sid_mask = cpu_to_be64(U64_MAX);
		memcpy(&address.ib.sib_addr, &dest->gid, sizeof(dest->gid));
	}
	return address;
}

/* Asks to connect, and waits until the target has accepted or refused. */
bool lane_dial(struct lane *lane)
{
	union address from = address_of(&rogue_address, 0);
	union address to = address_of(&target_address, TARGET_PORT);
	size_t prefix = to.any.sa_family == AF_IB ? WIRE_IB_PREFIX : 0;
	u8 data[WIRE_IB_PREFIX + sizeof(lane->hello)] = {};
	struct rdma_conn_param param = {
		.private_data = data,
		.private_data_len = prefix + lane->hello_len,
		.responder_resources = 1,
		.initiator_depth = 1,
		.retry_count = 6,
	};

	memcpy(data + prefix, &lane->hello, sizeof(lane->hello));
	lane->id = rdma_create_id(&init_net, lane_event, lane,
				  to.any.sa_family == AF_IB ? RDMA_PS_IB : RDMA_PS_TCP, IB_QPT_RC);
	return EQUAL(PTR_ERR_OR_ZERO(lane->id), 0) &&
	       EQUAL(rdma_resolve_addr(lane->id, &from.any, &to.any, RESOLVE_MS), 0) &&
	       lane_awaits(lane, RDMA_CM_EVENT_ADDR_RESOLVED) &&
	       EQUAL(rdma_resolve_route(lane->id, RESOLVE_MS), 0) &&
	       lane_awaits(lane, RDMA_CM_EVENT_ROUTE_RESOLVED) &&
	       EQUAL(lane_create_qp(lane), 0) && EQUAL(rdma_connect(lane->id, &param), 0) &&
	       TRUE(wait_event_timeout(progress, lane_saw(lane, RDMA_CM_EVENT_ESTABLISHED) ||
					lane_saw(lane, RDMA_CM_EVENT_REJECTED), WAIT_TIMEOUT));
}

/*
 * siw does not read an MPA reply that arrives together with the FIN behind it, and reports a
 * bare reset. TCP joins the two if the dialler still holds its socket. So ask again, as Ferry does.
 */
bool lane_is_refused_with(struct lane *lane, enum wire_status status)
{
	unsigned long deadline = jiffies + WAIT_TIMEOUT;

	do {
		lane_disconnect(lane);
		if (!lane_dial(lane) || !TRUE(lane_saw(lane, RDMA_CM_EVENT_REJECTED)))
			return false;
	} while (lane->reset && time_before(jiffies, deadline));
	return EQUAL(le16_to_cpu(lane->answer.status), status);
}

/* Connects, and leaves the Challenge and the Proof to the caller. */
bool lane_is_accepted(struct lane *lane)
{
	return lane_dial(lane) && TRUE(lane_saw(lane, RDMA_CM_EVENT_ESTABLISHED));
}

/* Connects and completes the handshake, but sends no frame. */
bool lane_connect(struct lane *lane)
{
	if (!proof_exchange(lane))
		return false;

	lane->proved = true;
	lane->credits = le16_to_cpu(lane->answer.credits);
	lane->last_sent = jiffies;
	return true;
}

/* Handles all completions, and arms the CQ. It does not sleep. */
void lane_poll(struct lane *lane)
{
	struct ib_wc wc;

	do {
		while (ib_poll_cq(lane->cq, 1, &wc) == 1) {
			lane->broken |= wc.status != IB_WC_SUCCESS;
			if (wc.wr_id == LANE_SEND_ID) {
				lane->posted = false;
			} else if (wc.status == IB_WC_SUCCESS) {
				void *buffer = lane->scratch + LANE_SCRATCH + wc.wr_id * LANE_FRAME;

				if (lane->proved)
					frame_receive(lane, buffer, wc.byte_len);
				else
					proof_receive(lane, buffer, wc.byte_len);
				lane->broken |= !!lane_post_buffer(lane, wc.wr_id);
			}
		}
	} while (ib_req_notify_cq(lane->cq, IB_CQ_NEXT_COMP | IB_CQ_REPORT_MISSED_EVENTS) > 0);
}

static bool lane_post_ended(struct lane *lane)
{
	lane_poll(lane);
	return !lane->posted || lane_is_lost(lane);
}

/* Sends, writes or reads the start of the scratch area, and waits. Returns true on success. */
bool lane_post(struct lane *lane, enum ib_wr_opcode opcode, u32 len, u64 addr, u32 rkey)
{
	struct ib_sge sge = { lane->dma, len, lane->pd->local_dma_lkey };
	struct ib_rdma_wr rdma = {
		.wr = { .wr_id = LANE_SEND_ID, .opcode = opcode, .sg_list = &sge, .num_sge = !!len,
			.send_flags = IB_SEND_SIGNALED },
		.remote_addr = addr,
		.rkey = rkey,
	};

	if (lane->broken || lane->posted || ib_post_send(lane->id->qp, &rdma.wr, NULL))
		return false;

	lane->posted = true;
	wait_event_timeout(progress, lane_post_ended(lane), WAIT_TIMEOUT);
	return !lane->posted && !lane->broken;
}
