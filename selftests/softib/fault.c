// SPDX-License-Identifier: GPL-2.0
/*
 * Drops, holds, delays and alters SA MADs. A fault acts on a MAD that has
 * reached its CA, so what it holds does not depend on later routes.
 */
#include <linux/slab.h>

#include "softib.h"

/* A fault drops the MADs that it would have to hold beyond this number. */
#define SOFTIB_MAX_HELD	8192

static void softib_fault_unlink(struct softib_fault *fault, struct softib_packet *pkt)
{
	list_del(&pkt->entry);
	fault->held--;
	kfree(pkt);
}

static bool softib_fault_release_next(struct softib_fault *fault)
{
	unsigned long now = jiffies;
	struct softib_packet *pkt;

	guard(spinlock_irqsave)(&softib_lock);
	pkt = list_first_entry_or_null(&fault->queue, struct softib_packet, entry);
	if (!pkt || fault->hold)
		return false;
	if (time_before(now, pkt->due)) {
		queue_delayed_work(softib_wq, &fault->release, pkt->due - now);
		return false;
	}

	if (pkt->target->port.state >= IB_PORT_ARMED)
		softib_ca_deliver(pkt->target, pkt);
	softib_fault_unlink(fault, pkt);
	return true;
}

static void softib_fault_release(struct work_struct *work)
{
	struct softib_fault *fault = container_of(work, struct softib_fault, release.work);

	while (softib_fault_release_next(fault))
		cond_resched();
}

static void softib_fault_queue(struct softib_fault *fault, struct softib_ca *target,
			       const struct softib_packet *pkt)
{
	unsigned long delay = msecs_to_jiffies(fault->delay_ms);
	struct softib_packet *copy;

	if (fault->held == SOFTIB_MAX_HELD)
		return;
	copy = kmemdup(pkt, struct_size(pkt, data, pkt->len), GFP_ATOMIC | __GFP_NOWARN);
	if (!copy)
		return;

	copy->target = target;
	copy->due = jiffies + delay;
	list_add_tail(&copy->entry, &fault->queue);
	fault->held++;
	queue_delayed_work(softib_wq, &fault->release, delay);
}

/* Returns true if the packet must not be delivered now. */
bool softib_fault_takes(struct softib_ca *target, struct softib_packet *pkt)
{
	struct softib_fault *fault = softib_sa_stream(target, pkt);
	struct ib_mad_hdr *mad = (void *)pkt->data;

	if (!fault || (fault->attribute && fault->attribute != be16_to_cpu(mad->attr_id)))
		return false;

	fault->matched++;
	if (fault->skip) {
		fault->skip--;
		return false;
	}
	if (fault->drop) {
		fault->drop--;
		return true;
	}
	if (fault->status)
		mad->status = cpu_to_be16(fault->status);
	if (!fault->hold && !fault->delay_ms && !fault->held)
		return false;

	softib_fault_queue(fault, target, pkt);
	return true;
}

void softib_fault_hold(struct softib_fault *fault, bool hold)
{
	fault->hold = hold;
	mod_delayed_work(softib_wq, &fault->release, 0);
}

void softib_fault_clear(struct softib_fault *fault)
{
	struct softib_packet *pkt;

	fault->attribute = 0;
	fault->status = 0;
	fault->skip = 0;
	fault->drop = 0;
	fault->delay_ms = 0;
	fault->matched = 0;
	list_for_each_entry(pkt, &fault->queue, entry)
		pkt->due = jiffies;
	softib_fault_hold(fault, false);
}

void softib_fault_init(struct softib_fault *fault)
{
	INIT_LIST_HEAD(&fault->queue);
	INIT_DELAYED_WORK(&fault->release, softib_fault_release);
}

/* Call without softib_lock, once nothing can send any more. */
void softib_fault_stop(struct softib_fault *fault)
{
	struct softib_packet *pkt, *next;

	disable_delayed_work_sync(&fault->release);
	list_for_each_entry_safe(pkt, next, &fault->queue, entry)
		softib_fault_unlink(fault, pkt);
}
