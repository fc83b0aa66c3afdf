// SPDX-License-Identifier: GPL-2.0

//! The disposition of SIGPIPE that this process inherited.
//!
//! Rust's runtime ignores SIGPIPE before `main`, and stable Rust cannot tell what the disposition
//! was until then. So a constructor records it. This is the only unsafe code of the tools.

#![expect(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::sys::signal::{signal, SigHandler, Signal::SIGPIPE};

/// exec resets a handler, so a process starts with the signal either ignored or at its default.
static WAS_IGNORED: AtomicBool = AtomicBool::new(false);

// SAFETY: libc calls each entry of this section as a C function before `main`, and `record` needs
// nothing of Rust's runtime.
#[used]
#[link_section = ".init_array"]
static CONSTRUCTOR: extern "C" fn() = record;

extern "C" fn record() {
    WAS_IGNORED.store(set_ignored(true), Relaxed);
}

/// Returns whether the signal was ignored before.
fn set_ignored(is_ignored: bool) -> bool {
    let disposition = if is_ignored {
        SigHandler::SigIgn
    } else {
        SigHandler::SigDfl
    };
    // SAFETY: Neither disposition runs code, and the previous one is never called.
    let previous = unsafe { signal(SIGPIPE, disposition) };
    matches!(previous, Ok(SigHandler::SigIgn))
}

/// Runs `exec` with the inherited disposition, and ignores the signal again if that returns.
pub fn as_inherited<T>(exec: impl FnOnce() -> T) -> T {
    set_ignored(WAS_IGNORED.load(Relaxed));
    let result = exec();
    set_ignored(true);
    result
}
