// SPDX-License-Identifier: GPL-2.0

//! SHA-256, HMAC and X25519, from the kernel's `lib/crypto`.
//!
//! Whatever makes a [`Secret`] allocates, and needs process context. The rest may be called in any
//! context.

use crate::bindings;
use kernel::{error::to_result, prelude::*};

/// A key, a digest or a MAC.
type Block = [u8; 32];

pub(crate) fn sha256(data: &[u8]) -> Block {
    let mut digest = [0; 32];
    // SAFETY: `data` is readable for its length, and `digest` has the 32 bytes that are written.
    unsafe { bindings::sha256(data.as_ptr(), data.len(), digest.as_mut_ptr()) };
    digest
}

pub(crate) fn hmac_sha256(key: &Block, data: &[u8]) -> Block {
    let mut mac = [0; 32];
    let (key_len, out) = (key.len(), mac.as_mut_ptr());
    // SAFETY: `key` and `data` are readable for their lengths, and `mac` has the 32 bytes that are
    // written.
    unsafe {
        bindings::hmac_sha256_usingrawkey(key.as_ptr(), key_len, data.as_ptr(), data.len(), out)
    };
    mac
}

/// Compares in constant time.
pub(crate) fn equal(a: &Block, b: &Block) -> bool {
    // SAFETY: `a` and `b` are both readable for `a.len()` bytes.
    !unsafe { bindings::crypto_memneq(a.as_ptr().cast(), b.as_ptr().cast(), a.len()) }
}

/// A secret key, which is wiped when dropped. It is boxed, so that moving it leaves no copy behind.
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

    /// Makes an X25519 private key, and returns it with its public key. Early in a boot, this waits
    /// until the random number generator has been seeded.
    pub(crate) fn generate() -> Result<(Self, Block)> {
        let (mut this, mut public) = (Self::blank()?, [0; 32]);
        // SAFETY: Both buffers have the `CURVE25519_KEY_SIZE` (32) bytes that the helper writes.
        to_result(unsafe { bindings::x25519_generate(this.0.as_mut_ptr(), public.as_mut_ptr()) })?;
        Ok((this, public))
    }

    /// The shared secret of this X25519 private key and a peer's public key. Fails with `EINVAL` if
    /// the public key is a point of low order, which would make the secret all zeros.
    pub(crate) fn agree(&self, public: &Block) -> Result<Self> {
        let mut shared = Self::blank()?;
        // SAFETY: All three buffers have `CURVE25519_KEY_SIZE` (32) bytes, and only `shared` is
        // written.
        let is_valid = unsafe {
            bindings::curve25519(shared.0.as_mut_ptr(), self.0.as_ptr(), public.as_ptr())
        };
        is_valid.then_some(shared).ok_or(EINVAL)
    }

    pub(crate) fn expose(&self) -> &Block {
        &self.0
    }
}

impl Drop for Secret {
    fn drop(&mut self) {
        // SAFETY: The box is writable for its whole length.
        unsafe { bindings::memzero_explicit(self.0.as_mut_ptr().cast(), self.0.len()) }
    }
}
