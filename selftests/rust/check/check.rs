// SPDX-License-Identifier: GPL-2.0

//! A ULP that makes each safe call of the Rust API, and checks the result.
//!
//! Loading the module runs the cases, logs a line for each, and fails if any has failed. The *near*
//! node is the initial namespace's, and the *far* node is that of the namespace of `insmod`.

#![forbid(unsafe_code)]

/// Fails the case unless the condition holds.
macro_rules! ensure {
    ($condition:expr) => {
        let holds: bool = $condition;
        if !holds {
            pr_err!(
                "{}:{}: not true: {}\n",
                file!(),
                line!(),
                stringify!($condition)
            );
            return Err(EILSEQ);
        }
    };
}

/// Waits for the oldest item of a [`mailbox::Mailbox`] that matches, takes it out, and gives
/// `$value`. Fails the case if no such item comes.
macro_rules! take {
    ($mailbox:expr, $pattern:pat) => {
        take!($mailbox, $pattern => ())
    };
    ($mailbox:expr, $pattern:pat => $value:expr) => {{
        #[allow(unused_variables, clippy::redundant_pattern_matching)]
        let item = $mailbox.take(|item| matches!(item, $pattern));
        match item {
            Some($pattern) => $value,
            _ => {
                pr_err!("{}:{}: never came: {}\n", file!(), line!(), stringify!($pattern));
                return Err(ETIME);
            }
        }
    }};
}

mod channels;
mod mailbox;
mod nodes;
mod operations;
mod paths;
mod polling;
mod probe;
mod watches;

use kernel::prelude::*;
use nodes::Nodes;

module! {
    type: Check,
    name: "ferry_rust_check",
    description: "Ferry selftests: a ULP on the Rust API",
    license: "GPL",
}

ferry::text_parameter!(NEAR, "near", c"", "The near node's IPv4 address, on RoCE");
ferry::text_parameter!(FAR, "far", c"", "The far node's IPv4 address");
ferry::text_parameter!(
    SILENT,
    "silent",
    c"",
    "An address on that link that nobody has"
);
ferry::text_parameter!(UNSET, "unset", c"default", "Not to be given");

/// A case's name is its title.
macro_rules! cases {
    ($($module:ident::$name:ident,)*) => {
        [$((stringify!($name), $module::$name as fn(&Nodes) -> Result)),*]
    };
}

struct Check;

impl kernel::Module for Check {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        let cases = cases![
            paths::destinations_are_parsed_and_printed,
            paths::a_path_is_resolved_and_then_cached,
            paths::a_query_calls_back_unless_it_is_dropped,
            paths::a_path_watch_may_drop_itself,
            channels::a_service_sees_the_peer_and_its_data,
            channels::a_refusal_has_a_reason,
            channels::a_stalled_channel_fills_and_resumes,
            channels::a_half_closed_channel_still_receives,
            channels::a_graceful_close_delivers,
            channels::close_and_abort_drop_the_handler,
            channels::a_channel_may_be_closed_while_it_is_accepted,
            channels::a_channel_may_be_closed_during_a_callback,
            channels::a_served_channel_closes_itself,
            channels::an_atomic_handler_may_send,
            polling::a_thread_that_polls_makes_the_callback,
            operations::requests_get_inline_and_bulk_replies,
            operations::an_operation_comes_back_when_it_fails,
            operations::a_short_buffer_is_given_back,
            operations::regions_are_read_written_and_revoked,
            watches::a_service_watch_follows_the_listener,
            watches::a_peer_watch_may_drop_itself,
            watches::objects_may_outlive_their_client,
        ];
        let nodes = Nodes::new()?;
        let mut verdict = Ok(Self);
        for (name, case) in cases {
            match case(&nodes) {
                Ok(()) => pr_info!("case {}: passed\n", name),
                Err(error) => {
                    pr_err!("case {}: failed with {:?}\n", name, error);
                    verdict = Err(error);
                }
            }
        }
        verdict
    }
}
