// SPDX-License-Identifier: GPL-2.0

//! Compiles against any kernel with Rust.
