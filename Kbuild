# SPDX-License-Identifier: GPL-2.0

obj-m := rdma_ferry.o rdma_ferry_sock.o

rdma_ferry-y := rust/rdma_ferry.o rust/bindings/helpers.o rust/bindings/exports.o
rdma_ferry-y += rust/bindings/netlink_gen.o rust/bindings/layout.o
rdma_ferry-y += rust/bindings/trace_msg.o rust/bindings/trace_path.o rust/compat/spinlock_irq.o

rdma_ferry_sock-y := rust/sock/rdma_ferry_sock.o ferry_api.o
rdma_ferry_sock-y += $(addprefix rust/sock/glue/,netns.o ops.o protocol.o system.o tcp.o)

ccflags-y := -I$(src)/include -I$(src)/rust/bindings

# objtool cannot follow some of rustc's jump tables, and would make wrong data for the unwinder. A
# kernel with IBT has already turned them off.
ifeq ($(CONFIG_X86_64)$(findstring jump-tables,$(KBUILD_RUSTFLAGS)),y)
rustflags-y += $(if $(call rustc-min-version,109300),-Cjump-tables=n,-Zno-jump-tables)
endif

include $(src)/rust/api/ferry.mk
include $(src)/scripts/kbuild/bindings.mk
include $(src)/rust/compat/zerocopy/zerocopy.mk

$(call ferry_use_compat,rust/rdma_ferry.o)
$(call ferry_use_zerocopy,rust/rdma_ferry.o rust/sock/rdma_ferry_sock.o)
$(call ferry_use_compat_h,$(rdma_ferry-y) $(rdma_ferry_sock-y) $(ferry_bindings) \
	$(ferry_sock_bindings) ferry_api_bindings.rs)
