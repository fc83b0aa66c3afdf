// SPDX-License-Identifier: GPL-2.0

//! Names from the system's resolver: `/etc/hosts`, DNS, or whatever NSS has.

use std::{
    net::{IpAddr, ToSocketAddrs},
    sync::{Arc, LazyLock},
    time::Duration,
};

use ferry_netlink::{Answer, Destination, Port, Target, Topic};
use serde::Deserialize;
use tokio::sync::Semaphore;

use super::{LookupFuture, LookupRequest, Provider};
use crate::{
    interfaces, logging,
    shares::{Account, LookupPermit, Waiter},
};

/// How long an answer lives. `getaddrinfo` does not tell the DNS record's own TTL.
const LIFETIME: Duration = Duration::from_secs(60);

/// How many lookups may run for questions that have no waiter. Each lookup holds a thread, and a
/// dead name server can hold it past a reload, so the semaphore is static.
pub const RESERVED_LOOKUPS: usize = 64;
static RESERVE: LazyLock<Arc<Semaphore>> =
    LazyLock::new(|| Semaphore::new(RESERVED_LOOKUPS).into());

/// The `dns` provider. It has no keys and no state.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Dns {}

impl Provider for Dns {
    fn topics(&self) -> &[Topic] {
        &[Topic::Names]
    }

    fn lookup<'a>(&'a self, request: &'a LookupRequest) -> LookupFuture<'a> {
        Box::pin(async move {
            let Destination::Name(name) = request.query.destination.clone() else {
                return Ok(None);
            };
            let ports: Vec<Port> = request.ports.iter().copied().cloned().collect();
            let permit = LookupPermit::take(request.waiter, &RESERVE).await?;
            let account = request.waiter.map_or(Account::ROOT, Waiter::account);
            let lookup = tokio::task::spawn_blocking(move || {
                let _permit = permit;
                let addresses = addresses_of(&name, account);
                answer(addresses, |address| is_on_fabric(address, &ports))
            });
            Ok(lookup.await?)
        })
    }

    fn is_last_resort(&self) -> bool {
        true
    }
}

fn addresses_of(name: &str, account: Account) -> Vec<IpAddr> {
    let log = |error: &_| logging::debug_for(account, format_args!("{name}: {error}"));
    let found = (name, 0).to_socket_addrs().inspect_err(log);
    let sockets = found.unwrap_or_default();
    sockets.map(|socket| socket.ip()).collect()
}

/// Whether the system's resolver has an address for `name` that one of `ports` reaches.
pub async fn has_address_on_fabric(
    name: String,
    ports: Vec<Port>,
    waiter: &Waiter,
) -> anyhow::Result<bool> {
    let (permit, account) = (
        LookupPermit::take(Some(waiter), &RESERVE).await?,
        waiter.account(),
    );
    let lookup = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        addresses_of(&name, account)
            .into_iter()
            .any(|address| is_on_fabric(address, &ports))
    });
    Ok(lookup.await?)
}

/// Whether the routing table sends to `address` through one of `ports`.
fn is_on_fabric(address: IpAddr, ports: &[Port]) -> bool {
    let source = interfaces::source_for(address);
    source.is_some_and(|source| interfaces::locate(source, ports).is_some())
}

/// Puts the addresses on the fabric first, and otherwise keeps the system's order. An answer has
/// room for only a few, and a host's addresses on a management network must not displace those.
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
        let answer = answer(found, |address| fabric.contains(&address)).unwrap();
        let expected = [20, 15, 19, 18, 17, 16, 14, 13].map(|last| Target::Address(address(last)));
        assert!(answer.targets().eq(&expected), "{answer:?}");
    }
}
