# SPDX-License-Identifier: GPL-2.0
# Builds Ferry's Rust API, the crate `ferry`. List ferry_api.o among a module's objects, and then
# include this file from the Kbuild file. The module's Rust objects can then use the crate.

ferry_api_dir := $(patsubst %/,%,$(dir $(lastword $(MAKEFILE_LIST))))
ferry_include := $(ferry_api_dir)/../../include

include $(ferry_api_dir)/../compat/kernel.mk

# libclang gets only the flags that shape types, as it refuses many of GCC's. A GCC has one target,
# so no flag names that.
ferry_gcc_target := $(if $(CONFIG_CC_IS_GCC),--target=$(shell $(CC) -dumpmachine))
ferry_bindgen_cflags = $(ferry_gcc_target) \
	-Wp,-MMD,$(depfile) $(NOSTDINC_FLAGS) $(LINUXINCLUDE) -I$(ferry_include) \
	$(ccflags-y) -include $(srctree)/include/linux/compiler_types.h \
	$(filter -D% -I% --target=%,$(KBUILD_CPPFLAGS)) \
	$(filter -std=% -fms-% -funsigned-char -fshort-wchar -D% \
		-frandomize-layout-seed-file=%,$(KBUILD_CFLAGS)) \
	$(modname_flags) $(basename_flags) -DMODULE -D__BINDGEN__ -fno-builtin -w

# Binds the items that the target's ferry_binds selects. Other names are the kernel crate's.
quiet_cmd_ferry_bind = BINDGEN $@
      cmd_ferry_bind = $(BINDGEN) $< -o $@ --rust-target 1.85 --use-core --with-derive-default \
	--ctypes-prefix ffi --no-debug '.*' --no-doc-comments --no-prepend-enum-name \
	--formatter prettyplease --no-recursive-allowlist $(ferry_binds) -- $(ferry_bindgen_cflags)

$(obj)/ferry_api_bindings.rs: private ferry_binds := --allowlist-file '.*/rdma/ferry[a-z_]*\.h' \
	--allowlist-type 'sa_path_rec.*|ib_gid|ib_gid_type' --blocklist-type 'net|mem_cgroup' \
	--blocklist-item 'ferry_(path_rec|notice|mcast).*'
$(obj)/ferry_api_bindings.rs: $(ferry_include)/rdma/ferry.h FORCE
	$(call if_changed_dep,ferry_bind)

export FERRY_API_BINDINGS := $(abspath $(obj)/ferry_api_bindings.rs)
ferry_api_metadata := $(obj)/libferry_api.rmeta

$(call ferry_use_compat,ferry_api.o)
RUSTFLAGS_ferry_api.o += --emit=metadata=$(ferry_api_metadata)
# Several modules may link the object, so it belongs to none of them.
$(obj)/ferry_api.o: private modfile := ferry_api
$(obj)/ferry_api.o: private part-of-module := y
$(obj)/ferry_api.o: $(ferry_api_dir)/lib.rs $(obj)/ferry_api_bindings.rs FORCE
	+$(call if_changed_rule,rustc_o_rs)

ferry_api_users := $(filter-out ferry_api.o,$(foreach module,$(obj-m:.o=-y), \
	$(if $(filter ferry_api.o,$($(module))),$($(module)))))
$(addprefix $(obj)/,$(ferry_api_users)): $(obj)/ferry_api.o
$(call ferry_use_compat,$(ferry_api_users))
$(foreach object,$(ferry_api_users), \
	$(eval RUSTFLAGS_$(object) += --extern ferry=$(ferry_api_metadata)))

targets += ferry_api.o ferry_api_bindings.rs
clean-files += libferry_api.rmeta
