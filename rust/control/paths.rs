// SPDX-License-Identifier: GPL-2.0

//! Resolving, listing, flushing and warming paths.

use super::Control;
use crate::{
    bindings as c,
    os::{
        genetlink::{Dump, Message, Request},
        time::now_ms,
    },
    path::{CompactDest, Freshness, Hints, OwnedQuery, Path, PortSelection, Query, View},
    rdma::{Gid, Transport},
};
use kernel::{prelude::*, sync::Arc};

/// Gives an error of the path service its reason.
pub(super) fn explain(request: &Request<'_>, error: Error) -> Error {
    let reasons = [
        (EAGAIN, c"not in the cache"),
        (
            EHOSTUNREACH,
            c"there is no path to it: the SA knows none, or the neighbour does not answer",
        ),
        (ENETUNREACH, c"no RDMA port has a route to it"),
        (ENOENT, c"the resolver does not know that name"),
        (ENOTUNIQ, c"several machines claim that name"),
        (ESRCH, c"names need a resolver, and ferryd is not running"),
        (ENETDOWN, c"no port that suits is active"),
        (ENODEV, c"no RDMA port suits"),
        (EADDRNOTAVAIL, c"no port has that source address or P_Key"),
        (ETIMEDOUT, c"the SA or the resolver did not answer in time"),
        (EIO, c"the SA refused the query"),
        (EBUSY, c"too many queries are waiting"),
    ];
    let reason = reasons.into_iter().find(|(known, _)| *known == error);
    reason.map_or(error, |(_, reason)| request.refuse(error, reason))
}

fn put_path(message: &mut Message, view: &View, path: &Path) -> Result {
    let (record, port) = (
        &path.record,
        view.port_at(path.device, path.port).ok_or(ENODEV)?,
    );
    message.put_name(c::FERRY_A_PATH_DEVICE, port.device.name().as_bytes())?;
    message.put(c::FERRY_A_PATH_PORT, &path.port)?;
    message.put(c::FERRY_A_PATH_WIRE, &(path.transport as u32))?;
    message.put(c::FERRY_A_PATH_SOURCE, &(path.source as u32))?;
    message.put_flag(c::FERRY_A_PATH_STALE, path.stale)?;
    message.put(c::FERRY_A_PATH_SGID, &record.sgid)?;
    message.put(c::FERRY_A_PATH_DGID, &record.dgid)?;
    message.put_nonzero(c::FERRY_A_PATH_IFINDEX, path.ifindex)?;
    let left = u32::try_from(path.expires.saturating_sub(now_ms())).unwrap_or(u32::MAX);
    message.put(c::FERRY_A_PATH_EXPIRES_MS, &left)?;
    if path.transport == Transport::Iwarp {
        return Ok(());
    }
    message.put(c::FERRY_A_PATH_PKEY, &record.pkey())?;
    message.put_flag(c::FERRY_A_PATH_REVERSIBLE, record.reversible != 0)?;
    message.put(c::FERRY_A_PATH_SL, &record.sl)?;
    message.put(c::FERRY_A_PATH_MTU, &record.mtu)?;
    message.put(c::FERRY_A_PATH_RATE, &record.rate)?;
    message.put(c::FERRY_A_PATH_HOP_LIMIT, &record.hop_limit)?;
    if let Some(dmac) = record.dmac() {
        return message.put(c::FERRY_A_PATH_DMAC, &dmac);
    }
    message.put(c::FERRY_A_PATH_SLID, &u32::from(record.slid()))?;
    message.put(c::FERRY_A_PATH_DLID, &u32::from(record.dlid()))?;
    message.put(c::FERRY_A_PATH_SERVICE_ID, &record.service_id())?;
    message.put(c::FERRY_A_PATH_QOS_CLASS, &record.qos_class())?;
    message.put(c::FERRY_A_PATH_TRAFFIC_CLASS, &record.traffic_class)?;
    message.put(c::FERRY_A_PATH_PACKET_LIFE_TIME, &record.packet_life_time)?;
    message.put(c::FERRY_A_PATH_FLOW_LABEL, &record.flow_label())?;
    message.put(c::FERRY_A_PATH_RECORD, &record.pack())
}

fn read_query(
    request: &Request<'_>,
    selection: &PortSelection,
    dest: CompactDest,
) -> Result<Query> {
    let hints = Hints {
        service_id: request.get(c::FERRY_A_PATH_SERVICE_ID),
        qos_class: request.get(c::FERRY_A_PATH_QOS_CLASS),
        traffic_class: request.get(c::FERRY_A_PATH_TRAFFIC_CLASS),
    };
    if hints.qos_class > Some(Hints::QOS_CLASS_MAX) {
        return Err(request.refuse(EINVAL, c"a QoS class has 12 bits"));
    }
    let (is_fresh, is_confirmed) = (c::FERRY_A_PATH_FRESH, c::FERRY_A_PATH_CONFIRMED);
    let freshness = match (request.has(is_fresh), request.has(is_confirmed)) {
        (true, _) => Freshness::Fabric,
        (false, true) => Freshness::Connection,
        (false, false) => Freshness::Any,
    };
    if freshness != Freshness::Any && request.has(c::FERRY_A_PATH_CACHE_ONLY) {
        let cause = c"a fresh or confirmed path cannot come from the cache alone";
        return Err(request.refuse(EINVAL, cause));
    }
    Ok(Query {
        sgid: request.get(c::FERRY_A_PATH_SGID).unwrap_or_default(),
        pkey: request.get(c::FERRY_A_PATH_PKEY).unwrap_or(0),
        hints,
        reversible: request.has(c::FERRY_A_PATH_REVERSIBLE),
        freshness,
        ..selection.query(dest)
    })
}

impl Control {
    /// The path, and the query that it answers.
    fn find_path(&self, request: &Request<'_>) -> Result<(Query, Result<Path>)> {
        let selection = self.selection(request)?;
        let timeout_ms = request.timeout_ms(c::FERRY_A_PATH_TIMEOUT_MS);
        let cache_only = request.has(c::FERRY_A_PATH_CACHE_ONLY);
        match (
            request.path_dest()?,
            request.get::<u32>(c::FERRY_A_PATH_DLID),
        ) {
            (Some(dest), None) => {
                let mut owned_query = OwnedQuery::new(dest, request.net.clone());
                let query = Query {
                    ifindex: owned_query.query.ifindex,
                    ..read_query(request, &selection, owned_query.query.dest)?
                };
                owned_query.query = query;
                Ok(match cache_only {
                    true => (query, self.paths.lookup(&query)),
                    false => (query, self.paths.resolve(owned_query, timeout_ms)),
                })
            }
            (None, Some(dlid @ 1..0xc000)) => {
                let query = read_query(request, &selection, CompactDest::Gid(Gid::ZERO))?;
                Ok(match cache_only {
                    true => (query, Err(EAGAIN)),
                    false => (
                        query,
                        self.paths
                            .resolve_lid(&selection, &query, dlid as u16, timeout_ms),
                    ),
                })
            }
            _ => Err(request.refuse(EINVAL, c"give one name, address, GID or unicast LID")),
        }
    }

    pub(crate) fn resolve_path(self: &Arc<Self>, request: &Request<'_>) -> Result {
        match request.has(c::FERRY_A_PATH_CACHE_ONLY) {
            true => self.answer_with_path(request),
            false => self.defer(request, Self::answer_with_path),
        }
    }

    fn answer_with_path(&self, request: &Request<'_>) -> Result {
        let (query, path) = self.find_path(request)?;
        let address = self.paths.ip_address_of_name(&query).map(Gid::to_ip);
        let is_off_fabric = address.is_some() && path.is_err_and(|error| error == ENETUNREACH);
        if let (Err(error), false) = (path, is_off_fabric) {
            return Err(explain(request, error));
        }
        request.reply(|message| {
            address.map_or(Ok(()), |it| {
                message.put_address(c::FERRY_A_PATH_ADDRESS, it)
            })?;
            match &path {
                Ok(path) => put_path(message, &self.paths.view(), path),
                Err(error) => message.put(c::FERRY_A_PATH_ERROR, &error.to_errno().unsigned_abs()),
            }
        })
    }

    pub(crate) fn list_paths(&self, dump: &mut Dump<'_>) -> Result {
        let (selection, mut cursor) = (self.selection(&dump.request)?, *dump.cursor);
        let listed = self.paths.list(&selection, &mut cursor, |view, path| {
            match dump.entry(|message| put_path(message, view, path)) {
                // Its port has just gone.
                Err(error) if error == ENODEV => Ok(()),
                put => put,
            }
        });
        *dump.cursor = cursor;
        listed
    }

    pub(crate) fn flush_paths(&self, request: &Request<'_>) -> Result {
        self.paths
            .flush(&self.selection(request)?, request.get(c::FERRY_A_PATH_DGID));
        Ok(())
    }

    pub(crate) fn warm_paths(self: &Arc<Self>, request: &Request<'_>) -> Result {
        self.defer(request, Self::answer_when_warm)
    }

    fn answer_when_warm(&self, request: &Request<'_>) -> Result {
        let pkey = request.get(c::FERRY_A_PATH_PKEY).unwrap_or(0);
        let timeout_ms = request.timeout_ms(c::FERRY_A_PATH_TIMEOUT_MS);
        let count = self.paths.warm(&self.selection(request)?, pkey, timeout_ms);
        let count = count.map_err(|error| match error == ENODEV {
            true => request.refuse(
                error,
                c"only InfiniBand ports can be warmed, and none suits",
            ),
            false => explain(request, error),
        })?;
        request.reply(|message| message.put(c::FERRY_A_PATH_COUNT, &count))
    }
}
