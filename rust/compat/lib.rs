// SPDX-License-Identifier: GPL-2.0

//! The `kernel` crate as the newest supported series has it. Ferry's crates see this crate under
//! that name, and the real one is `linux` here.
//!
//! A name that is defined here hides the one that a glob brings in. Each file in `probes/` that does
//! not compile against the kernel sets `lacks_NAME`; with none set, this crate only re-exports.
//!
//! No object file of this crate is linked, so every function has to be `#[inline]`.

#![allow(missing_docs, reason = "the newest kernel documents these items")]

pub use linux::*;

#[cfg(lacks_pointer_atomics)]
mod atomic;
#[cfg(lacks_network_errors)]
mod errno;
#[cfg(lacks_spinlock_irq)]
mod spinlock;
#[cfg(any(lacks_vec_shrink, lacks_vec_zeroed))]
mod vec;

#[cfg(lacks_dma_direction_type)]
pub mod bindings {
    pub use linux::bindings::*;

    #[allow(non_camel_case_types, reason = "it is C's name")]
    #[derive(Clone, Copy, PartialEq, Eq)]
    #[repr(transparent)]
    pub struct dma_data_direction(pub linux::bindings::dma_data_direction);

    impl dma_data_direction {
        pub const DMA_BIDIRECTIONAL: Self = Self(dma_data_direction_DMA_BIDIRECTIONAL);
        pub const DMA_TO_DEVICE: Self = Self(dma_data_direction_DMA_TO_DEVICE);
        pub const DMA_FROM_DEVICE: Self = Self(dma_data_direction_DMA_FROM_DEVICE);
    }
}

#[cfg(lacks_mayshare_flag)]
pub mod mm {
    pub use linux::mm::*;

    pub mod virt {
        pub use linux::mm::virt::*;

        pub mod flags {
            pub use linux::mm::virt::flags::*;

            /// The kernel's crate gives it the value of `MAYEXEC`, the bit below.
            pub const MAYSHARE: super::vm_flags_t = MAYEXEC << 1;
        }
    }
}

pub mod prelude {
    #[cfg(any(lacks_vec_shrink, lacks_vec_zeroed))]
    pub use crate::vec::{Shrink as _, Zeroed as _};
    pub use linux::prelude::*;
    #[cfg(own_zerocopy)]
    pub use {
        zerocopy::{FromBytes, IntoBytes},
        zerocopy_derive::{FromBytes, IntoBytes},
    };

    #[cfg(lacks_network_errors)]
    crate::errno::define_errors!();
}

pub mod sync {
    #[cfg(lacks_spinlock_irq)]
    pub use crate::spinlock::SpinLockIrq;
    pub use linux::sync::*;

    pub mod atomic {
        #[cfg(lacks_pointer_atomics)]
        pub use crate::atomic::{atomic_load, Atomic};
        pub use linux::sync::atomic::*;
    }

    pub mod barrier {
        pub use linux::sync::barrier::*;

        #[cfg(lacks_barrier_ordering)]
        pub struct Read;

        /// A full barrier serves for every ordering.
        #[cfg(lacks_barrier_ordering)]
        #[inline]
        pub fn smp_mb<Ordering>(_: Ordering) {
            linux::sync::barrier::smp_mb();
        }
    }

    pub mod lock {
        pub use linux::sync::lock::*;

        pub mod spinlock {
            #[cfg(lacks_spinlock_irq)]
            pub use crate::spinlock::SpinLockIrqGuard;
            pub use linux::sync::lock::spinlock::*;
        }
    }

    pub mod rcu {
        pub use linux::sync::rcu::*;

        #[cfg(lacks_synchronize_rcu)]
        #[inline]
        pub fn synchronize_rcu() {
            // SAFETY: The function takes no argument, and only sleeps.
            unsafe { linux::bindings::synchronize_rcu() };
        }
    }
}
