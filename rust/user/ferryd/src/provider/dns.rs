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
            let lookup = tokio::task::spawn_blocking(move || {
                let _slot = slot;
                answer(addresses_of(&name, account), |it| is_on_fabric(it, &ports))
            });
            Ok(lookup.await?)
        })
    }

    fn is_last_resort(&self) -> bool {
        true
    }
}

fn addresses_of(name: &str, account: Account) -> Vec<IpAddr> {
    let found = (name, 0)
        .to_socket_addrs()
        .inspect_err(|error| logging::debug_for(account, format_args!("{name}: {error}")));
    found.into_iter().flatten().map(|it| it.ip()).collect()
}

fn is_on_fabric(address: IpAddr, ports: &[Port]) -> bool {
    interfaces::source_for(address)
        .and_then(|source| interfaces::locate(source, ports))
        .is_some()
}

/// A host often has addresses on the fabric and others on a management network, which must not
/// crowd those out. Otherwise the system's order stands.
fn answer(mut addresses: Vec<IpAddr>, is_on_fabric: impl Fn(IpAddr) -> bool) -> Option<Answer> {
    addresses.sort_by_cached_key(|&address| !is_on_fabric(address));
    Some(Answer {
        lifetime: Some(LIFETIME),
        ..Answer::of(addresses.into_iter().map(Target::Address))?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_on_the_fabric_come_first() {
        let address = |last| IpAddr::from([192, 0, 2, last]);
        let fabric = [address(20), address(15)];
        let found = (1..=20).rev().map(address).collect();
        let answer = answer(found, |it| fabric.contains(&it)).unwrap();
        let expected = [20, 15, 19, 18, 17, 16, 14, 13].map(|it| Target::Address(address(it)));
        assert!(answer.targets().eq(&expected), "{answer:?}");
    }
}
