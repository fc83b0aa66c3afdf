// SPDX-License-Identifier: GPL-2.0

//! The kernel's cryptographic library. All but [`Secret::generate`] suits any context.

use crate::bindings;
use kernel::{error::to_result, prelude::*};

type Block = [u8; 32];

pub(crate) fn sha256(data: &[u8]) -> Block {
    let mut digest = [0; 32];
    // SAFETY: It reads the slice and writes 32 bytes.
    unsafe { bindings::sha256(data.as_ptr(), data.len(), digest.as_mut_ptr()) };
    digest
}

pub(crate) fn hmac_sha256(key: &Block, data: &[u8]) -> Block {
    let mut mac = [0; 32];
    let (key_len, out) = (key.len(), mac.as_mut_ptr());
    // SAFETY: It reads the key and the slice, and writes 32 bytes.
    unsafe {
        bindings::hmac_sha256_usingrawkey(key.as_ptr(), key_len, data.as_ptr(), data.len(), out)
    };
    mac
}

/// Takes the same time wherever the two differ.
pub(crate) fn equal(a: &Block, b: &Block) -> bool {
    // SAFETY: It reads so many bytes of each.
    !unsafe { bindings::crypto_memneq(a.as_ptr().cast(), b.as_ptr().cast(), a.len()) }
}

/// A key, which stays in one place and is wiped when it is dropped.
pub(crate) struct Secret(KBox<Block>);

impl Secret {
    fn blank() -> Result<Self> {
        Ok(Self(KBox::new([0; 32], GFP_KERNEL)?))
    }

    pub(crate) fn copy_of(key: &Block) -> Result<Self> {
        let mut this = Self::blank()?;
        this.0.copy_from_slice(key);
        Ok(this)
    }

    /// Makes an X25519 key, and returns it with its public half. Early in a boot it may sleep.
    pub(crate) fn generate() -> Result<(Self, Block)> {
        let (mut this, mut public) = (Self::blank()?, [0; 32]);
        // SAFETY: It writes 32 bytes to each.
        to_result(unsafe { bindings::x25519_generate(this.0.as_mut_ptr(), public.as_mut_ptr()) })?;
        Ok((this, public))
    }

    /// What this X25519 key and another's public half agree on. `EINVAL` if that is a weak point.
    pub(crate) fn agree(&self, public: &Block) -> Result<Self> {
        let mut shared = Self::blank()?;
        // SAFETY: It reads 32 bytes of the last two, and writes as many to the first.
        let is_sound = unsafe {
            bindings::curve25519(shared.0.as_mut_ptr(), self.0.as_ptr(), public.as_ptr())
        };
        is_sound.then_some(shared).ok_or(EINVAL)
    }

    pub(crate) fn expose(&self) -> &Block {
        &self.0
    }
}

impl Drop for Secret {
    fn drop(&mut self) {
        // SAFETY: It writes so many bytes.
        unsafe { bindings::memzero_explicit(self.0.as_mut_ptr().cast(), self.0.len()) }
    }
}
