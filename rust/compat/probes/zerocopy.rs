// SPDX-License-Identifier: GPL-2.0

pub use zerocopy::FromBytes;
pub use zerocopy_derive::KnownLayout;
