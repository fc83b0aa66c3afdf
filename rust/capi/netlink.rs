// SPDX-License-Identifier: GPL-2.0

//! The `doit` and `dumpit` handlers that the generated `bindings/netlink_gen.c` refers to.
//!
//! Each handler wraps its arguments, and calls one method of [`Control`](crate::control::Control).

use super::{check_signatures, services, status};
use crate::{
    bindings::{genl_info, netlink_callback, sk_buff},
    os::genetlink::{wipe_request, Dump, Request},
};
use kernel::prelude::*;

/// Defines handlers whose second argument points to a `$raw`, and is wrapped in a `$wrapper`.
macro_rules! handlers {
    ($raw:ty => $wrapper:ident: $($symbol:ident = $method:ident,)*) => {
        $(
            /// # Safety
            ///
            /// Only generic netlink may call this, as a handler of the module's family.
            #[no_mangle]
            unsafe extern "C" fn $symbol(skb: *mut sk_buff, raw: *mut $raw) -> c_int {
                // SAFETY: This is a handler of the family, which is registered only while the
                // services are installed.
                let control = &unsafe { services() }.control;
                // SAFETY: The arguments are generic netlink's, and the wrapper is dropped before
                // the handler returns.
                let mut wrapper = unsafe { $wrapper::new(skb, raw) };
                status(|| control.$method(&mut wrapper))
            }
        )*
        check_signatures!($($symbol),*);
    };
}

handlers! { genl_info => Request:
    ferry_nl_path_resolve_doit = resolve_path,
    ferry_nl_path_flush_doit = flush_paths,
    ferry_nl_path_warm_doit = warm_paths,
    ferry_nl_setting_set_doit = change_setting,
    ferry_nl_resolver_attach_doit = attach_resolver,
    ferry_nl_resolver_answer_doit = handle_resolver_answer,
    ferry_nl_resolver_push_doit = handle_resolver_push,
    ferry_nl_resolver_withdraw_doit = handle_resolver_withdraw,
    ferry_nl_resolver_get_doit = show_resolver,
    ferry_nl_peer_ping_doit = ping,
    ferry_nl_lane_set_doit = change_lane,
    ferry_nl_admission_get_doit = show_admission,
    ferry_nl_admission_set_doit = change_admission,
    ferry_nl_peer_bench_doit = bench,
    ferry_nl_peer_end_doit = end_session,
    ferry_nl_port_rules_get_doit = show_port_rules,
    ferry_nl_port_rules_set_doit = change_port_rules,
}

handlers! { netlink_callback => Dump:
    ferry_nl_port_get_dumpit = list_ports,
    ferry_nl_path_get_dumpit = list_paths,
    ferry_nl_stats_get_dumpit = list_stats,
    ferry_nl_setting_get_dumpit = list_settings,
    ferry_nl_peer_get_dumpit = list_peers,
    ferry_nl_channel_get_dumpit = list_channels,
    ferry_nl_lane_get_dumpit = list_lanes,
    ferry_nl_node_get_dumpit = list_nodes,
    ferry_nl_address_get_dumpit = list_addresses,
    ferry_nl_client_get_dumpit = list_clients,
    ferry_nl_service_get_dumpit = list_services,
    ferry_nl_histogram_get_dumpit = list_histograms,
}

/// Unlike the other handlers, this wipes its request, which holds cluster keys.
///
/// # Safety
///
/// Only generic netlink may call this, as a `doit` handler of the module's family.
#[no_mangle]
unsafe extern "C" fn ferry_nl_key_set_doit(skb: *mut sk_buff, info: *mut genl_info) -> c_int {
    // SAFETY: The family is registered only while the services are installed. The arguments are
    // generic netlink's, and the request is dropped within this statement.
    let result = status(|| unsafe { services().control.change_keys(&Request::new(skb, info)) });
    // SAFETY: `info` is this handler's argument, and the `Request` for it has been dropped.
    unsafe { wipe_request(info) };
    result
}

check_signatures!(ferry_nl_key_set_doit);
