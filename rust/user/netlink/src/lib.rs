// SPDX-License-Identifier: GPL-2.0

//! Client of the `ferry` generic netlink family.
