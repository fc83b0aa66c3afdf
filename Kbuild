# SPDX-License-Identifier: GPL-2.0

obj-m := rdma_ferry.o rdma_ferry_sock.o

rdma_ferry-y := rust/rdma_ferry.o rust/bindings/helpers.o rust/bindings/exports.o
rdma_ferry-y += rust/bindings/netlink_gen.o rust/bindings/layout.o
rdma_ferry-y += rust/bindings/trace_msg.o rust/bindings/trace_path.o

rdma_ferry_sock-y := rust/sock/rdma_ferry_sock.o ferry_api.o
rdma_ferry_sock-y += $(addprefix rust/sock/glue/,netns.o ops.o protocol.o system.o tcp.o)

ccflags-y := -I$(src)/include -I$(src)/rust/bindings

include $(src)/rust/api/ferry.mk
include $(src)/scripts/kbuild/bindings.mk
