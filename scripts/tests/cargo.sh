#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Runs the Rust tests of rust/user on the host: those of the tools, and the simulators of the
# protocol logic. Each of them says what it proves.
#
# kernels: none
# timeout: 600

cd "$(dirname "$0")/../.." || exit
exec scripts/in-root cargo test --locked --workspace --no-fail-fast \
	--manifest-path rust/user/Cargo.toml --target-dir build/cargo
