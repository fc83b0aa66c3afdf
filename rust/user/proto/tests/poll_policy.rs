// SPDX-License-Identifier: GPL-2.0

//! Runs the unit tests of the module's polling policy, which is not part of `rust/proto/`.

#[expect(dead_code, reason = "only the module calls some of the accessors")]
#[path = "../../../msg/poll_policy.rs"]
mod poll_policy;
