// SPDX-License-Identifier: GPL-2.0

//! Ferry: cached paths and reliable messages for RDMA users in the kernel.

use kernel::prelude::*;
use os::parameter::module_parameter;

#[forbid(unsafe_code)]
mod account;
mod bindings;
mod capi;
#[forbid(unsafe_code)]
mod control;
#[forbid(unsafe_code)]
mod diag;
#[forbid(unsafe_code)]
mod events;
#[forbid(unsafe_code)]
mod msg;
mod os;
#[forbid(unsafe_code)]
mod parameters;
#[forbid(unsafe_code)]
mod path;
#[forbid(unsafe_code)]
#[expect(unreachable_pub, reason = "the host builds it as a library")]
mod proto;
mod rdma;
#[forbid(unsafe_code)]
#[expect(unreachable_pub, reason = "the host builds it into a library")]
#[macro_use]
mod settings;
#[forbid(unsafe_code)]
mod stats;

module! {
    type: Ferry,
    name: "rdma_ferry",
    description: "Cached paths and reliable messages for RDMA users",
    license: "GPL",
}

macro_rules! setting_parameter {
    ($name:ident) => {
        module_parameter!(settings::$name.name, settings::$name.help, settings::$name);
    };
}

for_each_setting!(setting_parameter);

/// Declares the parameters that cannot change once the module is loaded, and so are not settings.
macro_rules! fixed_parameters {
    ($($name:ident: bool { default: $default:literal, description: $help:literal, },)*) => {
        #[expect(non_upper_case_globals, reason = "as in `module!`")]
        mod fixed {
            use crate::parameters::Switch;

            $(pub(crate) static $name: Switch = Switch::new($default);)*
        }
        $(module_parameter!(stringify!($name), $help, fixed::$name);)*
    };
}

fixed_parameters! {
    responder: bool {
        default: true,
        description: "Answer the path queries of stock ULPs; turn off to keep ibacm",
    },
    require_key: bool {
        default: false,
        description: "Admit no peer while no cluster key is loaded",
    },
}

module_parameter!(
    "ports",
    "Rules for ports, as in standby:interface=eth1,never:device=mlx5_2",
    parameters::PORT_RULES
);

/// The loaded module. Unloading drops the fields in this order.
///
/// The entry points own the message service, which thus stops before the path service that it uses.
struct Ferry {
    _responder: Option<path::Responder>,
    _entry_points: capi::EntryPoints,
    _paths: path::Running,
}

impl kernel::Module for Ferry {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        parameters::check_pairs()?;
        let events = events::EventLog::new()?;
        let paths = path::Running::start(&events)?;
        let rules = msg::PortRules::new(parameters::PORT_RULES.bytes())?;
        let messages =
            msg::MessageService::new(paths.service(), &events, fixed::require_key.value(), rules)?;
        let responder = if fixed::responder.value() {
            Some(path::Responder::start(paths.service())?)
        } else {
            None
        };
        Ok(Self {
            _responder: responder,
            // Nothing may fail after this step, because a netlink dump that had begun would outlive
            // a module that failed to load.
            _entry_points: capi::EntryPoints::open(&paths, messages, &events)?,
            _paths: paths,
        })
    }
}
