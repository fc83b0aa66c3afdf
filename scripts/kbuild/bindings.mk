# SPDX-License-Identifier: GPL-2.0
# The kernel crate binds no RDMA header, so the module runs bindgen itself.

ferry_bindings := rust/bindings/generated.rs

# libclang gets only the flags that shape types, as it refuses many of GCC's.
ferry_bindgen_cflags = -Wp,-MMD,$(depfile) $(NOSTDINC_FLAGS) $(LINUXINCLUDE) $(ccflags-y) \
	-include $(srctree)/include/linux/compiler_types.h \
	$(filter -D% -I% --target=%,$(KBUILD_CPPFLAGS)) \
	$(filter -std=% -fms-% -funsigned-char -fshort-wchar -D% \
		-frandomize-layout-seed-file=%,$(KBUILD_CFLAGS)) \
	$(modname_flags) $(basename_flags) -DMODULE -D__BINDGEN__ -fno-builtin -w

quiet_cmd_ferry_bindgen = BINDGEN $@
      cmd_ferry_bindgen = $(src)/scripts/kbuild/bindgen $(BINDGEN) $< $@ $(ferry_bindgen_cflags)

$(obj)/$(ferry_bindings): $(src)/rust/bindings/helpers.c $(src)/scripts/kbuild/bindgen \
		$(src)/rust/bindings/parameters FORCE
	$(call if_changed_dep,ferry_bindgen)

quiet_cmd_ferry_layout = GEN     $@
      cmd_ferry_layout = $(AWK) -f $(src)/scripts/kbuild/layout.awk $< >$@

$(obj)/rust/bindings/layout.c: $(obj)/$(ferry_bindings) $(src)/scripts/kbuild/layout.awk FORCE
	$(call if_changed,ferry_layout)

targets += $(ferry_bindings) rust/bindings/layout.c

export FERRY_BINDINGS := $(abspath $(obj)/$(ferry_bindings))
$(obj)/rust/rdma_ferry.o: $(obj)/$(ferry_bindings)

# Type-checks the crate without generating code; with CLIPPY=1, lints it.
quiet_cmd_ferry_check = $(RUSTC_OR_CLIPPY_QUIET) CHECK $<
      cmd_ferry_check = $(rust_common_cmd) --emit=metadata=$@ $<

$(obj)/rust/rdma_ferry.rmeta: private part-of-module := y
$(obj)/rust/rdma_ferry.rmeta: $(src)/rust/rdma_ferry.rs $(obj)/$(ferry_bindings) FORCE
	$(call cmd,ferry_check)

ifdef FERRY_CHECK_ONLY
obj-m :=
always-y := rust/rdma_ferry.rmeta
endif
