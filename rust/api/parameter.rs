// SPDX-License-Identifier: GPL-2.0

//! Module parameters that are text, such as a destination. Those of `module!` cannot be.

use crate::bindings::{self, kernel_param, kernel_param__bindgen_ty_1};
use core::cell::UnsafeCell;
use kernel::{module_param::KernelParam, prelude::*, str::as_char_ptr_in_const_context};

/// The value of a parameter that [`text_parameter!`](crate::text_parameter) has declared.
///
/// # Invariants
///
/// The pointer is to a C string. The kernel changes it only before the module's `init`, and frees
/// the string only with the module.
pub struct TextParameter(UnsafeCell<*const c_char>);

// SAFETY: By the type invariant, nothing writes to the pointer once the module's code runs.
unsafe impl Sync for TextParameter {}

impl TextParameter {
    #[doc(hidden)]
    pub const fn new(default: &'static CStr) -> Self {
        Self(UnsafeCell::new(as_char_ptr_in_const_context(default)))
    }

    /// The entry for the module's `__param` section. `name` ends with a NUL.
    #[doc(hidden)]
    pub const fn describe(&'static self, name: &'static str) -> KernelParam {
        KernelParam::new(kernel_param {
            name: name.as_ptr(),
            mod_: &raw mut bindings::__this_module,
            ops: &raw const bindings::param_ops_charp,
            // INVARIANT: With no file in sysfs, only the loading of the module sets the parameter.
            perm: 0,
            level: -1,
            flags: 0,
            __bindgen_anon_1: kernel_param__bindgen_ty_1 {
                arg: self.0.get().cast(),
            },
        })
    }

    /// The text that the module was loaded with, or else the default. Any context.
    pub fn value(&self) -> &CStr {
        // SAFETY: By the type invariant, this is a C string that lasts as long as the module.
        unsafe { CStr::from_char_ptr(*self.0.get()) }
    }
}

/// Declares a static [`TextParameter`], which is a `charp` to the kernel.
///
/// ```ignore
/// ferry::text_parameter!(DEST, "dest", c"", "The server's IP address, GID or name");
/// ```
#[macro_export]
macro_rules! text_parameter {
    ($static:ident, $name:literal, $default:literal, $description:literal $(,)?) => {
        static $static: $crate::TextParameter = $crate::TextParameter::new($default);

        const _: () = {
            const INFO: &[u8] = concat!(
                "parmtype=",
                $name,
                ":charp\0parm=",
                $name,
                ":",
                $description,
                "\0"
            )
            .as_bytes();

            #[link_section = ".modinfo"]
            #[used(compiler)]
            static MODINFO: [u8; INFO.len()] = match INFO.first_chunk() {
                Some(bytes) => *bytes,
                None => [0; INFO.len()],
            };

            #[link_section = "__param"]
            #[used(compiler)]
            static ENTRY: ::kernel::module_param::KernelParam =
                $crate::TextParameter::describe(&$static, concat!($name, "\0"));
        };
    };
}
