# SPDX-License-Identifier: GPL-2.0
# Finds out what the kernel has, by compiling the files in probes/ and needs/ against it. Version
# numbers would not do, since distributions backport.
#
# If probes/NAME does not compile, Rust in this directory gets the cfg lacks_NAME, C gets
# FERRY_LACKS_NAME, and bindgen gets NAME.parameters. If a file in needs/ does not, the build stops
# and prints its line of `//!`. The files in controls/ compile against any kernel. If they do not,
# the toolchain is at fault, and the other results mean nothing.

ferry_compat_dir := $(patsubst %/,%,$(dir $(lastword $(MAKEFILE_LIST))))
ferry_compat := $(obj)/ferry_compat

ifndef srcroot
$(error Ferry cannot be built for this kernel, which lacks Kbuild's MO= and most of Rust's API)
endif

ferry_results_of = $(patsubst $(ferry_compat_dir)/%,$(ferry_compat)/%.result, \
	$(sort $(wildcard $(addprefix $(ferry_compat_dir)/$(1)/,*.rs *.c))))
ferry_probes := $(call ferry_results_of,probes)
ferry_needs := $(call ferry_results_of,needs)
ferry_controls := $(call ferry_results_of,controls)

# The result is empty if the probe compiles. NAME.log says why it did not.
ferry_record_probe = >$(@:.result=.log) 2>&1 && : >$@ || echo $(basename $(notdir $<)) >$@

quiet_cmd_ferry_probe_rs = PROBE   $(notdir $<)
      cmd_ferry_probe_rs = RUST_MODFILE=probe $(RUSTC) $(rust_flags) -Zcrate-attr=no_std \
	-Zunstable-options --sysroot=/dev/null -L $(objtree)/rust/ --extern kernel \
	--extern zerocopy --extern zerocopy_derive --crate-type rlib --crate-name probe --cap-lints allow \
	--out-dir $(@D) --emit=metadata=$(@:.result=.rmeta) $< $(ferry_record_probe)

$(ferry_compat)/%.rs.result: $(ferry_compat_dir)/%.rs $(objtree)/rust/libkernel.rmeta FORCE
	$(Q)mkdir -p $(@D)
	$(call if_changed,ferry_probe_rs)

quiet_cmd_ferry_probe_c = PROBE   $(notdir $<)
      cmd_ferry_probe_c = $(CC) $(NOSTDINC_FLAGS) $(LINUXINCLUDE) $(KBUILD_CPPFLAGS) \
	$(KBUILD_CFLAGS) -include $(srctree)/include/linux/compiler_types.h -DMODULE \
	-DKBUILD_MODNAME='"probe"' -Wno-error -Werror=incompatible-pointer-types \
	-Werror=implicit-function-declaration -fsyntax-only $< $(ferry_record_probe)

$(ferry_compat)/%.c.result: $(ferry_compat_dir)/%.c $(objtree)/rust/libkernel.rmeta FORCE
	$(Q)mkdir -p $(@D)
	$(call if_changed,ferry_probe_c)

$(ferry_compat)/lacks: $(ferry_controls) $(ferry_probes) $(ferry_needs)
	$(Q)for result in $(ferry_controls); do \
		[ -s $$result ] || continue; \
		echo "The compiler cannot build even an empty file for Linux $(KERNELRELEASE):"; \
		cat $${result%.result}.log; \
		rm $(ferry_controls) $(ferry_probes) $(ferry_needs); \
		exit 1; \
	done >&2
	$(Q)missing=$$(cat $(ferry_needs)); \
	if [ -n "$$missing" ]; then \
		echo "Ferry cannot be built for Linux $(KERNELRELEASE), which lacks:"; \
		for name in $$missing; do \
			sed -n 's|^//! |  - |p' $(ferry_compat_dir)/needs/$$name.*; \
		done; \
		echo "Use a kernel that Documentation/kernels.rst lists. What the compiler said is in"; \
		echo "$(abspath $(ferry_compat))/needs/*.log."; \
		exit 1; \
	fi >&2
	$(Q)cat $(ferry_probes) >$@

$(ferry_compat)/cfg: $(ferry_compat)/lacks
	$(Q)sed 's/^/--cfg=lacks_/' $< >$@

$(ferry_compat)/lacks.h: $(ferry_compat)/lacks
	$(Q)sed 's/.*/\#define FERRY_LACKS_\U&/' $< >$@

$(ferry_compat)/parameters: $(ferry_compat)/lacks $(wildcard $(ferry_compat_dir)/*.parameters)
	$(Q)for name in $$(cat $<); do \
		file=$(ferry_compat_dir)/$$name.parameters; [ ! -e $$file ] || cat $$file; \
	done >$@

# $(call ferry_use_compat_h,TARGET...): includes compat.h in all C of the directory. The targets are
# those that are made from C.
ferry_use_compat_h = $(eval ccflags-y += -I$(obj) -include $(ferry_compat_dir)/compat.h) \
	$(eval $(addprefix $(obj)/,$(1)): $(ferry_compat)/lacks.h)

targets += $(patsubst $(obj)/%,%,$(ferry_controls) $(ferry_probes) $(ferry_needs))
clean-files += ferry_compat/
