// SPDX-License-Identifier: GPL-2.0

//! The requests of the library that `ferry run` preloads: names for `rdma_getaddrinfo()`, and MADs
//! for the SA. `preload/ferryd.h` has the messages. Both ends ship together, so those are private.

use std::io;

use ferry_netlink::{
    nonzero, Destination, Errno, Error, Freshness, Hints, PathRecord, Query, Resolution, Result,
    Transport,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    time::timeout,
};

use super::{await_turn, TRANSFER_TIME_MAX};
use crate::{
    caller::{Caller, OnMiss},
    dispatch, interfaces,
    provider::dns::has_address_on_fabric,
    sa::{Request, MAD_BYTES},
    stats::Stat,
};

/// The first byte of a connection.
pub const SA: u8 = 1;
pub const NAME: u8 = 2;

const DEVICE_BYTES: usize = 64;
const NAME_BYTES: usize = 256;

/// What the library is to do with a name.
#[derive(Clone, Copy)]
enum Verdict {
    UsePath = 0,
    /// Pass the address in the record's DGID to librdmacm.
    UseAddress = 1,
    /// Pass the name to librdmacm.
    PassOn = 2,
}

async fn read<const N: usize>(stream: &mut UnixStream) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    timeout(TRANSFER_TIME_MAX, stream.read_exact(&mut bytes)).await??;
    Ok(bytes)
}

async fn write(stream: &mut UnixStream, parts: &[&[u8]]) -> io::Result<()> {
    let write_all = async {
        for part in parts {
            stream.write_all(part).await?;
        }
        Ok(())
    };
    timeout(TRANSFER_TIME_MAX, write_all).await?
}

fn text(field: &[u8]) -> String {
    String::from_utf8_lossy(field.split(|&byte| byte == 0).next().unwrap_or_default()).into()
}

fn errno_of<T>(caller: &Caller, outcome: &Result<T>) -> [u8; 4] {
    let error = outcome
        .as_ref()
        .err()
        .inspect(|error| caller.debug(format_args!("{error}")));
    error.map_or(0, |error| error.errno() as i32).to_ne_bytes()
}

/// Serves one `umad_open_port()`, until the program closes the port.
pub async fn serve_sa(caller: &Caller, stream: &mut UnixStream) -> io::Result<()> {
    let ([number], device) = (
        read(stream).await?,
        text(&read::<DEVICE_BYTES>(stream).await?),
    );
    let find_port = || -> Result<_> {
        let ports = caller.daemon.kernel.ports();
        let port = ports
            .iter()
            .find(|port| port.is_infiniband() && port.matches(Some(&device), Some(number.into())));
        port.cloned()
            .ok_or_else(|| Error::new(Errno::ENODEV, "there is no such InfiniBand port"))
    };
    let opened = caller.check(false).and_then(|()| find_port());
    write(stream, &[&errno_of(caller, &opened)]).await?;

    // The first byte of each request may be long in coming.
    while let (true, Ok(agent)) = (opened.is_ok(), stream.read_u8().await) {
        let mad = read::<MAD_BYTES>(stream).await?;
        await_turn(&caller.daemon, caller.account).await;
        caller.daemon.stats.count(Stat::Requests);
        let ask = async {
            caller
                .daemon
                .proxy
                .ask(caller, &find_port()?, Request::from_client(&mad)?)
                .await
        };
        let reply = ask.await;
        // As from umad, a request that has failed comes back itself.
        let parts = reply
            .as_ref()
            .map_or([&mad[..], &[], &[]], |reply| reply.for_client(&mad));
        let length = parts.iter().map(|part| part.len() as u32).sum::<u32>();
        let header = [
            u32::from(agent).to_ne_bytes(),
            errno_of(caller, &reply),
            length.to_ne_bytes(),
        ]
        .concat();
        write(stream, &[&header, parts[0], parts[1], parts[2]]).await?;
    }
    Ok(())
}

/// Serves one `rdma_getaddrinfo()`.
pub async fn serve_name(caller: &Caller, stream: &mut UnixStream) -> io::Result<()> {
    let [needs_af_ib, ..] = read::<7>(stream).await?;
    let hints = PathRecord::from_bytes(&read(stream).await?);
    let name = text(&read::<NAME_BYTES>(stream).await?);
    await_turn(&caller.daemon, caller.account).await;
    caller.daemon.stats.count(Stat::Requests);
    let query = Query {
        sgid: hints.sgid.specified(),
        hints: Hints {
            pkey: nonzero(hints.pkey),
            service_id: nonzero(hints.service_id),
            qos_class: nonzero(hints.qos_class),
            traffic_class: nonzero(hints.traffic_class),
        },
        ..Query::new(Destination::Name(name.clone()))
    };
    let outcome = resolve(caller, &name, query, needs_af_ib != 0).await;
    let errno = errno_of(caller, &outcome);
    let (verdict, record) = outcome.unwrap_or((Verdict::PassOn, PathRecord::default()));
    write(
        stream,
        &[&[
            &(verdict as u32).to_ne_bytes()[..],
            &errno,
            &record.to_bytes(),
        ]
        .concat()],
    )
    .await
}

/// Whether a provider other than the system's resolver knows the name.
async fn is_known(caller: &Caller, query: &Query) -> Result<bool> {
    caller.charge()?;
    let waiter = caller.waiter().await?;
    let (setup, ports) = (caller.daemon.setup(), caller.daemon.kernel.ports());
    let count = setup
        .providers
        .partition_point(|configured| !configured.provider.is_last_resort());
    match dispatch::answer(&setup.providers[..count], &ports, query, Some(&waiter)).await {
        Err(error) if error.is(Errno::ENOENT) || error.is(Errno::ETIMEDOUT) => Ok(false),
        answer => answer.map(|_| true),
    }
}

/// A server that listens on an IP address cannot be reached by AF_IB. So a program keeps the name's
/// IP address if an RDMA port reaches that address, as it would without Ferry.
async fn has_ip_on_fabric(caller: &Caller, name: &str) -> Result<bool> {
    let ports = caller.daemon.kernel.ports();
    let has_ethernet = ports
        .iter()
        .any(|port| port.active && !port.is_infiniband());
    if !has_ethernet && interfaces::ipoib_addresses(&ports).is_empty() {
        return Ok(false);
    }
    caller.charge()?;
    let waiter = caller.waiter().await?;
    let found = has_address_on_fabric(name.into(), ports.to_vec(), &waiter).await;
    found.map_err(|error| Error::new(Errno::EBUSY, error.to_string()))
}

async fn resolve(
    caller: &Caller,
    name: &str,
    mut query: Query,
    needs_af_ib: bool,
) -> Result<(Verdict, PathRecord)> {
    caller.check(false)?;
    let cached = caller.daemon.kernel.look_up(&query);
    let is_fabric_name = matches!(cached, Ok(Resolution::Path(path)) if path.wire == Transport::Infiniband && path.address.is_none())
        || is_known(caller, &query).await?;
    if !is_fabric_name || (!needs_af_ib && has_ip_on_fabric(caller, name).await?) {
        return Ok((Verdict::PassOn, PathRecord::default()));
    }
    // The program keeps the path, and will not report a failure.
    query.freshness = Freshness::Confirmed;
    Ok(
        match caller.resolve(query, OnMiss::Wait).await?.resolution {
            Resolution::Path(path) if path.wire == Transport::Infiniband => {
                (Verdict::UsePath, path.record)
            }
            Resolution::Path(path) => (Verdict::UseAddress, path.record),
            Resolution::OffFabric(_) => (Verdict::PassOn, PathRecord::default()),
        },
    )
}
