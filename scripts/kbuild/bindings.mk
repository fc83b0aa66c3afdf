# SPDX-License-Identifier: GPL-2.0
# The kernel crate binds no RDMA header, so the modules run bindgen themselves.
# rust/api/ferry.mk has the flags.

ferry_bindings := rust/bindings/generated.rs

quiet_cmd_ferry_bindgen = BINDGEN $@
      cmd_ferry_bindgen = $(src)/scripts/kbuild/bindgen $(BINDGEN) $< $@ \
	$(ferry_compat)/parameters $(ferry_bindgen_cflags)

$(obj)/$(ferry_bindings): $(src)/rust/bindings/helpers.c $(src)/scripts/kbuild/bindgen \
		$(src)/rust/bindings/parameters $(ferry_compat)/parameters FORCE
	$(call if_changed_dep,ferry_bindgen)

quiet_cmd_ferry_layout = GEN     $@
      cmd_ferry_layout = $(AWK) -f $(src)/scripts/kbuild/layout.awk $< >$@

$(obj)/rust/bindings/layout.c: $(obj)/$(ferry_bindings) $(src)/scripts/kbuild/layout.awk FORCE
	$(call if_changed,ferry_layout)

targets += $(ferry_bindings) rust/bindings/layout.c

export FERRY_BINDINGS := $(abspath $(obj)/$(ferry_bindings))
$(obj)/rust/rdma_ferry.o: $(obj)/$(ferry_bindings)

ferry_sock_bindings := rust/sock/generated.rs

$(obj)/$(ferry_sock_bindings): private ferry_binds := \
	--allowlist-file '.*/(glue|ferry_socket|tcp_states)\.h' \
	--blocklist-type 'eventfd_ctx|iov_iter|net|seq_file|sock|socket|vm_area_struct'
$(obj)/$(ferry_sock_bindings): $(src)/rust/sock/glue/glue.h FORCE
	$(call if_changed_dep,ferry_bind)

targets += $(ferry_sock_bindings)

export FERRY_SOCK_BINDINGS := $(abspath $(obj)/$(ferry_sock_bindings))
$(obj)/rust/sock/rdma_ferry_sock.o: $(obj)/$(ferry_sock_bindings)

# Type-checks a crate without generating code; with CLIPPY=1, lints it.
quiet_cmd_ferry_check = $(RUSTC_OR_CLIPPY_QUIET) CHECK $<
      cmd_ferry_check = $(rust_common_cmd) --emit=metadata=$@ $<

$(obj)/rust/rdma_ferry.rmeta: private part-of-module := y
$(obj)/rust/rdma_ferry.rmeta: $(src)/rust/rdma_ferry.rs $(obj)/$(ferry_bindings) FORCE
	$(call cmd,ferry_check)

$(obj)/rust/sock/rdma_ferry_sock.rmeta: private part-of-module := y
$(obj)/rust/sock/rdma_ferry_sock.rmeta: $(src)/rust/sock/rdma_ferry_sock.rs $(obj)/ferry_api.o \
		$(obj)/$(ferry_sock_bindings) FORCE
	$(call cmd,ferry_check)

ifdef FERRY_CHECK_ONLY
obj-m :=
always-y := rust/rdma_ferry.rmeta rust/sock/rdma_ferry_sock.rmeta
endif
