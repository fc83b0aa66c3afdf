// SPDX-License-Identifier: GPL-2.0
/*
 * Spinlocks that keep interrupts off, for spinlock.rs. Rust may drop guards in any order, so flags
 * that each guard had saved could turn interrupts on under a lock. A CPU therefore counts the locks
 * that it holds, and restores the flags as it releases the last.
 */

#include <linux/percpu.h>
#include <linux/spinlock.h>

#ifdef FERRY_LACKS_SPINLOCK_IRQ

static DEFINE_PER_CPU(unsigned int, locks_held);
static DEFINE_PER_CPU(unsigned long, flags_before);

/* On PREEMPT_RT, a spinlock_t may sleep and leaves interrupts alone. */
static void interrupts_off(void)
{
	unsigned long flags;

	if (IS_ENABLED(CONFIG_PREEMPT_RT))
		return;
	local_irq_save(flags);
	if (__this_cpu_inc_return(locks_held) == 1)
		__this_cpu_write(flags_before, flags);
}

static void interrupts_back(void)
{
	if (!IS_ENABLED(CONFIG_PREEMPT_RT) && !__this_cpu_dec_return(locks_held))
		local_irq_restore(__this_cpu_read(flags_before));
}

void ferry_spin_lock_irq(spinlock_t *lock)
{
	interrupts_off();
	spin_lock(lock);
}

bool ferry_spin_trylock_irq(spinlock_t *lock)
{
	interrupts_off();
	if (spin_trylock(lock))
		return true;
	interrupts_back();
	return false;
}

void ferry_spin_unlock_irq(spinlock_t *lock)
{
	/* With interrupts still off, spin_unlock() would miss its chance to reschedule. */
	if (!IS_ENABLED(CONFIG_PREEMPT_RT))
		preempt_disable();
	spin_unlock(lock);
	interrupts_back();
	if (!IS_ENABLED(CONFIG_PREEMPT_RT))
		preempt_enable();
}

#endif
