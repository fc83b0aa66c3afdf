/* SPDX-License-Identifier: GPL-2.0 */
/* The C interfaces as the newest supported series has them. probes.mk includes this file. */

#ifndef FERRY_COMPAT_H
#define FERRY_COMPAT_H

#include "ferry_compat/lacks.h"

#ifdef FERRY_LACKS_SPINLOCK_IRQ
#include <linux/spinlock_types.h>

void ferry_spin_lock_irq(spinlock_t *lock);
bool ferry_spin_trylock_irq(spinlock_t *lock);
void ferry_spin_unlock_irq(spinlock_t *lock);
#endif

#ifdef FERRY_LACKS_KVFREE_RCU_HEAD
#define kvfree_rcu_head rcu_head
#endif

#ifdef FERRY_LACKS_DEVICE_FLAGS
#ifdef CONFIG_ARCH_HAS_SYNC_DMA_FOR_DEVICE
#define dev_assign_dma_coherent(dev, value) ((dev)->dma_coherent = (value))
#else
#define dev_assign_dma_coherent(dev, value) ((void)(dev), (void)(value))
#endif
#endif

/* Whether a confidential guest bounces the DMA of an ib_device. */
#ifdef FERRY_LACKS_CC_DMA_BOUNCE
#include <linux/cc_platform.h>
#define ferry_cc_dma_bounce(device) \
	((device)->dma_device && cc_platform_has(CC_ATTR_GUEST_MEM_ENCRYPT))
#else
#define ferry_cc_dma_bounce(device) ((device)->cc_dma_bounce)
#endif

#endif
