// SPDX-License-Identifier: GPL-2.0

//! Names from the system's resolver: `/etc/hosts`, DNS, or whatever NSS has.

use std::{
    net::{IpAddr, ToSocketAddrs},
    sync::{Arc, LazyLock},
    time::Duration,
};

use ferry_netlink::{
    path::Destination,
    port::Port,
    resolver::{Answer, Target, Topic},
};
use serde::Deserialize;
use tokio::sync::Semaphore;

use super::{Lookup, Provider, Request};
use crate::{
    fair::{Account, Slot, Sponsor},
    interfaces, logging,
};

/// `getaddrinfo` does not tell the record's own lifetime.
const LIFETIME: Duration = Duration::from_secs(60);

/// For the questions that no client sponsors. Each lookup holds a thread, and a dead name server
/// holds it for long, even past a reload.
pub const RESERVED_LOOKUPS: usize = 64;
static RESERVE: LazyLock<Arc<Semaphore>> =
    LazyLock::new(|| Semaphore::new(RESERVED_LOOKUPS).into());

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Dns {}

impl Provider for Dns {
    fn topics(&self) -> &[Topic] {
        &[Topic::Names]
    }

    fn lookup<'a>(&'a self, request: &'a Request) -> Lookup<'a> {
        Box::pin(async move {
            let Destination::Name(name) = request.query.destination.clone() else {
                return Ok(None);
            };
            let ports: Vec<Port> = request.ports.iter().copied().cloned().collect();
            let slot = Slot::take(request.sponsor, &RESERVE).await?;
            let account = request.sponsor.map_or(Account::ROOT, Sponsor::account);
            let address = tokio::task::spawn_blocking(move || {
                let _slot = slot;
                best_address(&name, &ports, account)
            });
            let answer = |address| Answer {
                lifetime: Some(LIFETIME),
                ..Target::Address(address).into()
            };
            Ok(address.await?.map(answer))
        })
    }

    fn is_last_resort(&self) -> bool {
        true
    }
}

/// A host often has an address on the fabric and another on a management network.
fn best_address(name: &str, ports: &[Port], account: Account) -> Option<IpAddr> {
    let found = (name, 0)
        .to_socket_addrs()
        .inspect_err(|error| logging::debug_for(account, format_args!("{name}: {error}")));
    let addresses: Vec<_> = found.ok()?.map(|address| address.ip()).collect();
    let is_on_fabric = |address: &&IpAddr| {
        let source = interfaces::source_for(**address);
        source
            .and_then(|source| interfaces::locate(source, ports))
            .is_some()
    };
    addresses
        .iter()
        .find(is_on_fabric)
        .or(addresses.first())
        .copied()
}
