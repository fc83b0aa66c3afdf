// SPDX-License-Identifier: GPL-2.0

//! The commands that resolve, list, flush and warm paths.

use super::{attributes::Reason, Control};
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

/// What the errors of the path service mean.
pub(super) const REASONS: &[Reason] = &[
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

fn put_path(message: &mut Message, view: &View, path: &Path) -> Result {
    let record = &path.record;
    let port = view.port_at(path.device, path.port).ok_or(ENODEV)?;
    message.put_name(c::FERRY_A_PATH_DEVICE, port.device.name().as_bytes())?;
    message.put(c::FERRY_A_PATH_PORT, &path.port)?;
    message.put(c::FERRY_A_PATH_WIRE, &(path.transport as u32))?;
    message.put(c::FERRY_A_PATH_SOURCE, &(path.source as u32))?;
    message.put_flag(c::FERRY_A_PATH_STALE, path.stale)?;
    message.put(c::FERRY_A_PATH_SGID, &record.sgid)?;
    message.put(c::FERRY_A_PATH_DGID, &record.dgid)?;
    message.put_nonzero(c::FERRY_A_PATH_IFINDEX, path.ifindex)?;
    let left_ms = u32::try_from(path.expires.saturating_sub(now_ms())).unwrap_or(u32::MAX);
    message.put(c::FERRY_A_PATH_EXPIRES_MS, &left_ms)?;
    if path.transport == Transport::Iwarp {
        return Ok(());
    }
    message.put(c::FERRY_A_PATH_PKEY, &record.pkey())?;
    message.put_flag(c::FERRY_A_PATH_REVERSIBLE, record.reversible != 0)?;
    message.put(c::FERRY_A_PATH_SL, &record.sl)?;
    message.put(c::FERRY_A_PATH_MTU, &record.mtu)?;
    message.put(c::FERRY_A_PATH_RATE, &record.rate)?;
    message.put(c::FERRY_A_PATH_HOP_LIMIT, &record.hop_limit)?;
    // Only a RoCE path has a MAC address. The remaining attributes are InfiniBand's.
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
    let freshness = if request.has(c::FERRY_A_PATH_FRESH) {
        Freshness::Fabric
    } else if request.has(c::FERRY_A_PATH_CONFIRMED) {
        Freshness::Connection
    } else {
        Freshness::Any
    };
    if freshness != Freshness::Any && request.has(c::FERRY_A_PATH_CACHE_ONLY) {
        let reason = c"a fresh or confirmed path cannot come from the cache alone";
        return Err(request.refuse(EINVAL, reason));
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
    /// Returns the request's query, and the path service's answer. The outer error is for a request
    /// that is refused.
    fn find_path(&self, request: &Request<'_>) -> Result<(Query, Result<Path>)> {
        let selection = self.selection(request)?;
        let timeout_ms = request.timeout_ms(c::FERRY_A_PATH_TIMEOUT_MS);
        let cache_only = request.has(c::FERRY_A_PATH_CACHE_ONLY);
        let dlid = request.get::<u32>(c::FERRY_A_PATH_DLID);
        match (request.path_dest()?, dlid) {
            (Some(dest), None) => {
                let mut owned_query = OwnedQuery::new(dest, request.net.clone());
                let query = Query {
                    ifindex: owned_query.query.ifindex,
                    ..read_query(request, &selection, owned_query.query.dest)?
                };
                if cache_only {
                    return Ok((query, self.paths.lookup(&query)));
                }
                owned_query.query = query;
                Ok((query, self.paths.resolve(owned_query, timeout_ms)))
            }
            (None, Some(dlid @ 1..0xc000)) => {
                let query = read_query(request, &selection, CompactDest::Gid(Gid::ZERO))?;
                if cache_only {
                    return Ok((query, Err(EAGAIN)));
                }
                let lid = dlid as u16;
                let path = self.paths.resolve_lid(&selection, &query, lid, timeout_ms);
                Ok((query, path))
            }
            _ => Err(request.refuse(EINVAL, c"give one name, address, GID or unicast LID")),
        }
    }

    pub(crate) fn resolve_path(self: &Arc<Self>, request: &Request<'_>) -> Result {
        if request.has(c::FERRY_A_PATH_CACHE_ONLY) {
            self.answer_with_path(request)
        } else {
            self.defer(request, Self::answer_with_path)
        }
    }

    fn answer_with_path(&self, request: &Request<'_>) -> Result {
        let (query, path) = self.find_path(request)?;
        let address = self.paths.ip_address_of_name(&query).map(Gid::to_ip);
        match path {
            // The name has an address that no RDMA port can reach. The reply gives both facts.
            Err(error) if error == ENETUNREACH && address.is_some() => {}
            Err(error) => return Err(request.explain(error, REASONS)),
            Ok(_) => {}
        }
        request.reply(|message| {
            if let Some(address) = address {
                message.put_address(c::FERRY_A_PATH_ADDRESS, address)?;
            }
            match &path {
                Ok(path) => put_path(message, &self.paths.view(), path),
                Err(error) => message.put_errno(c::FERRY_A_PATH_ERROR, Some(*error)),
            }
        })
    }

    pub(crate) fn list_paths(&self, dump: &mut Dump<'_>) -> Result {
        let selection = self.selection(&dump.request)?;
        let mut cursor = *dump.cursor;
        let listed = self.paths.list(&selection, &mut cursor, |view, path| {
            match dump.entry(|message| put_path(message, view, path)) {
                // Skip a path whose port has just been removed.
                Err(error) if error == ENODEV => Ok(()),
                result => result,
            }
        });
        *dump.cursor = cursor;
        listed
    }

    pub(crate) fn flush_paths(&self, request: &Request<'_>) -> Result {
        let dgid = request.get(c::FERRY_A_PATH_DGID);
        self.paths.flush(&self.selection(request)?, dgid);
        Ok(())
    }

    pub(crate) fn warm_paths(self: &Arc<Self>, request: &Request<'_>) -> Result {
        self.defer(request, Self::answer_when_warm)
    }

    fn answer_when_warm(&self, request: &Request<'_>) -> Result {
        let pkey = request.get(c::FERRY_A_PATH_PKEY).unwrap_or(0);
        let timeout_ms = request.timeout_ms(c::FERRY_A_PATH_TIMEOUT_MS);
        let count = self.paths.warm(&self.selection(request)?, pkey, timeout_ms);
        let no_port = c"only InfiniBand ports can be warmed, and none suits";
        let count = count.map_err(|error| {
            if error == ENODEV {
                request.refuse(error, no_port)
            } else {
                request.explain(error, REASONS)
            }
        })?;
        request.reply(|message| message.put(c::FERRY_A_PATH_COUNT, &count))
    }
}
