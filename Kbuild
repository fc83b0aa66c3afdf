# SPDX-License-Identifier: GPL-2.0

obj-m := rdma_ferry.o
rdma_ferry-y := rust/rdma_ferry.o rust/bindings/helpers.o rust/bindings/exports.o
rdma_ferry-y += rust/bindings/netlink_gen.o rust/bindings/layout.o
rdma_ferry-y += rust/bindings/trace_msg.o rust/bindings/trace_path.o

ccflags-y := -I$(src)/include -I$(src)/rust/bindings

include $(src)/scripts/kbuild/bindings.mk
