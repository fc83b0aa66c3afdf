// SPDX-License-Identifier: GPL-2.0

//! The commands of a resolver, and the queries that are sent to it.
//!
//! A resolver is a program such as `ferryd`, which answers the path service's queries about names,
//! addresses and paths. Each namespace has at most one.

use super::Control;
use crate::{
    bindings as c,
    os::{
        genetlink::{Family, Request},
        net::Net,
    },
    path::{CompactDest, Dest, Resolver, ResolverAnswer, ResolverQuery, Topic},
    proto::path::{dest::ADDRESSES_MAX, sa::PackedRecord},
    rdma::{Gid, PathRecord, Transport},
};
use kernel::prelude::*;

static_assert!(ADDRESSES_MAX == c::FERRY_ADDRESSES_MAX as usize);

const DEFAULT_TOPICS: u32 =
    1 << Topic::Names as u32 | 1 << Topic::Addresses as u32 | 1 << Topic::Paths as u32;

/// The netlink socket of an attached resolver. The path service keeps this until the socket closes.
struct ResolverSocket {
    family: Family,
    /// This reference does not prolong the namespace's life, because the socket holds one too.
    net: Net,
    port_id: u32,
}

impl Resolver for ResolverSocket {
    fn ask(&self, query: &ResolverQuery<'_>) -> Result {
        let command = c::FERRY_CMD_RESOLVER_QUESTION as u8;
        self.family
            .unicast(&self.net, self.port_id, command, |message| {
                message.put(c::FERRY_A_PATH_ID, &query.id)?;
                match (query.name, query.topic) {
                    (Some(name), _) => message.put_name(c::FERRY_A_PATH_NAME, name.as_bytes()),
                    (None, Topic::Paths | Topic::DatedPaths) => {
                        message.put(c::FERRY_A_PATH_DGID, &query.dest)
                    }
                    (None, _) => message.put_address(c::FERRY_A_PATH_ADDRESS, query.dest.to_ip()),
                }?;
                if let Some(device) = &query.device {
                    message.put_name(c::FERRY_A_PATH_DEVICE, device.as_bytes())?;
                }
                message.put_nonzero(c::FERRY_A_PATH_PORT, query.port)?;
                message.put_nonzero(c::FERRY_A_PATH_SGID, query.sgid)?;
                message.put_nonzero(c::FERRY_A_PATH_PKEY, query.pkey)?;
                message.put_some(c::FERRY_A_PATH_SERVICE_ID, query.hints.service_id)?;
                message.put_some(c::FERRY_A_PATH_QOS_CLASS, query.hints.qos_class)?;
                message.put_some(c::FERRY_A_PATH_TRAFFIC_CLASS, query.hints.traffic_class)?;
                message.put(c::FERRY_A_PATH_TIMEOUT_MS, &query.timeout_ms)
            })
    }
}

impl Control {
    fn check_is_resolver(&self, request: &Request<'_>) -> Result {
        match self.paths.resolver(request.net.id()) {
            Some((id, _)) if id == request.port_id() => Ok(()),
            _ => Err(request.refuse(EPERM, c"this socket is not attached as the resolver")),
        }
    }

    pub(crate) fn attach_resolver(&self, request: &Request<'_>) -> Result {
        self.check_namespace(request)?;
        let socket = ResolverSocket {
            family: self.family,
            net: request.net.clone(),
            port_id: request.port_id(),
        };
        let topics = request
            .get(c::FERRY_A_PATH_TOPICS)
            .unwrap_or(DEFAULT_TOPICS);
        let socket = KBox::new(socket, GFP_KERNEL)?;
        self.paths
            .attach_resolver(&request.net, request.port_id(), topics, socket)
            .map_err(|error| request.explain(error, &[(EBUSY, c"another resolver is attached")]))
    }

    pub(crate) fn show_resolver(&self, request: &Request<'_>) -> Result {
        let resolver = self.paths.resolver(request.net.id());
        request.reply(|message| {
            message.put_some(c::FERRY_A_PATH_ID, resolver.map(|(id, _)| u64::from(id)))?;
            message.put_some(c::FERRY_A_PATH_TOPICS, resolver.map(|(_, topics)| topics))
        })
    }

    fn gid_answer(&self, request: &Request<'_>, dgid: Gid) -> ResolverAnswer {
        ResolverAnswer::Gid {
            dgid,
            // An unknown device is ignored. It may have been removed since the resolver looked.
            device: request.device(&self.paths.view()).unwrap_or_default(),
            port: request.get(c::FERRY_A_PATH_PORT).unwrap_or(0),
            pkey: request.get(c::FERRY_A_PATH_PKEY).unwrap_or(0),
        }
    }

    /// Reads the answer, followed by any further addresses of a name.
    fn read_answers(&self, request: &Request<'_>) -> Result<KVec<ResolverAnswer>> {
        let mut answers = KVec::with_capacity(ADDRESSES_MAX, GFP_KERNEL)?;
        answers.push(self.read_answer(request)?, GFP_KERNEL)?;
        for (kind, bytes) in request.attributes {
            let answer = match (u32::from(kind), bytes.try_into().map(Gid)) {
                (c::FERRY_A_PATH_OTHER_DGID, Ok(dgid)) if dgid != Gid::ZERO => {
                    self.gid_answer(request, dgid)
                }
                (c::FERRY_A_PATH_OTHER_DGID, _) => {
                    return Err(request.refuse(EINVAL, c"a GID is not 0"))
                }
                (c::FERRY_A_PATH_OTHER_ADDRESS, _) => {
                    ResolverAnswer::Address(request.parse_address(bytes)?.into())
                }
                _ => continue,
            };
            if answers.len() == ADDRESSES_MAX {
                return Err(request.refuse(E2BIG, c"a name has at most 8 addresses"));
            }
            answers.push(answer, GFP_KERNEL)?;
        }
        Ok(answers)
    }

    fn read_answer(&self, request: &Request<'_>) -> Result<ResolverAnswer> {
        let error = request.get::<u32>(c::FERRY_A_PATH_ERROR);
        let record = request.get(c::FERRY_A_PATH_RECORD);
        Ok(match (error, record, request.path_dest()?) {
            (Some(errno @ 1..4096), None, None) => {
                ResolverAnswer::Declined(Error::from_errno(-(errno as c_int)))
            }
            (None, Some(record), None) => ResolverAnswer::Record(
                PathRecord::unpack(&record),
                request.get(c::FERRY_A_PATH_AGE_MS),
            ),
            (None, None, Some(Dest::Ip(address))) => ResolverAnswer::Address(address.into()),
            (None, None, Some(Dest::Gid(dgid))) if dgid != Gid::ZERO => {
                self.gid_answer(request, dgid)
            }
            _ => return Err(request.refuse(EINVAL, c"give one GID, address, record or errno")),
        })
    }

    /// Handles `resolver-answer`: the answer to one of the path service's queries.
    pub(crate) fn handle_resolver_answer(&self, request: &Request<'_>) -> Result {
        self.check_is_resolver(request)?;
        let id = request.get(c::FERRY_A_PATH_ID);
        let id = id.ok_or_else(|| request.refuse(EINVAL, c"give the question's ID"))?;
        let answers = self.read_answers(request)?;
        let lifetime_ms = request.get(c::FERRY_A_PATH_EXPIRES_MS);
        self.paths
            .handle_resolver_answer(request.net.id(), id, &answers, lifetime_ms)
            .map_err(|error| {
                if error == ENOENT {
                    request.refuse(error, c"nothing waits for this answer")
                } else {
                    request.refuse(error, c"the answer does not fit the question")
                }
            })
    }

    /// Handles `resolver-push`: path records that the resolver loads into the cache unasked.
    pub(crate) fn handle_resolver_push(&self, request: &Request<'_>) -> Result {
        self.check_is_resolver(request)?;
        let view = self.paths.settled_view();
        let selection = self.selection(request)?;
        let mut ports = selection.ports(&view);
        let port = match ports.find(|port| port.transport == Transport::InfiniBand) {
            Some(port) if request.net.is_initial() && selection.device.is_some() => port,
            _ => {
                let reason = c"name an InfiniBand port, from the initial namespace";
                return Err(request.refuse(ENODEV, reason));
            }
        };
        let mut records = KVVec::new();
        for mut rest in request.attributes.all(c::FERRY_A_PATH_RECORDS as u16) {
            while !rest.is_empty() {
                let record: &PackedRecord;
                (record, rest) = rest
                    .split_first_chunk()
                    .ok_or_else(|| request.refuse(EINVAL, c"a record has 64 bytes"))?;
                records.push(PathRecord::unpack(record), GFP_KERNEL)?;
            }
        }
        let age_ms = request.get(c::FERRY_A_PATH_AGE_MS).unwrap_or(0);
        let lifetime_ms = request.get(c::FERRY_A_PATH_EXPIRES_MS);
        let stale = c"the port or its SM has changed since the data was made";
        let foreign = c"a record is not a path from that port";
        let count = self.paths.preload(port, &records, age_ms, lifetime_ms);
        let count =
            count.map_err(|error| request.explain(error, &[(ESTALE, stale), (EINVAL, foreign)]))?;
        request.reply(|message| message.put(c::FERRY_A_PATH_COUNT, &count))
    }

    /// Handles `resolver-withdraw`: drops the resolver's answers for one destination or for all, or
    /// the paths that have changed.
    pub(crate) fn handle_resolver_withdraw(&self, request: &Request<'_>) -> Result {
        let changed = request.attributes.all(c::FERRY_A_PATH_CHANGED_DGID as u16);
        let mut changed = changed
            .filter_map(|bytes| bytes.try_into().ok().map(Gid))
            .peekable();
        if changed.peek().is_some() {
            if !request.is_from_host_admin() {
                return Err(request.refuse(EPERM, c"only the machine's admin may do that"));
            }
            self.paths.drop_changed_paths(changed);
            return Ok(());
        }
        let dest = request.path_dest()?.as_ref().map(CompactDest::of);
        self.paths.withdraw(request.net.id(), dest);
        Ok(())
    }
}
