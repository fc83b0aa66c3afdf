// SPDX-License-Identifier: GPL-2.0

//! The resolver's side of the family.

use super::Control;
use crate::{
    bindings as c,
    os::{
        genetlink::{Family, Request},
        net::Net,
    },
    path::{CompactDest, Dest, Resolver, ResolverAnswer, ResolverQuery, Topic},
    proto::path::{dest::ADDRESSES_MAX, sa::Record},
    rdma::{Gid, PathRecord, Transport},
};
use kernel::prelude::*;

static_assert!(ADDRESSES_MAX == c::FERRY_ADDRESSES_MAX as usize);

const ALL_TOPICS: u32 =
    1 << Topic::Names as u32 | 1 << Topic::Addresses as u32 | 1 << Topic::Paths as u32;

/// A resolver's socket, which holds its namespace anyway.
struct ResolverSocket {
    family: Family,
    net: Net,
    port_id: u32,
}

impl Resolver for ResolverSocket {
    fn ask(&self, query: &ResolverQuery<'_>) -> Result {
        let command = c::FERRY_CMD_RESOLVER_QUESTION as u8;
        self.family
            .unicast((&self.net, self.port_id), command, |message| {
                message.put(c::FERRY_A_PATH_ID, &query.id)?;
                match (query.name, query.topic) {
                    (Some(name), _) => message.put_name(c::FERRY_A_PATH_NAME, name.as_bytes()),
                    (None, Topic::Paths) => message.put(c::FERRY_A_PATH_DGID, &query.dest),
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
        let topics = request.get(c::FERRY_A_PATH_TOPICS).unwrap_or(ALL_TOPICS);
        match self.paths.attach_resolver(
            &request.net,
            socket.port_id,
            topics,
            KBox::new(socket, GFP_KERNEL)?,
        ) {
            Err(error) if error == EBUSY => {
                Err(request.refuse(error, c"another resolver is attached"))
            }
            attached => attached,
        }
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
            // It may have gone since the resolver looked.
            device: request.device(&self.paths.view()).unwrap_or_default(),
            port: request.get(c::FERRY_A_PATH_PORT).unwrap_or(0),
            pkey: request.get(c::FERRY_A_PATH_PKEY).unwrap_or(0),
        }
    }

    /// The answer, and then any further addresses of a name.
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
        let (error, record) = (
            request.get::<u32>(c::FERRY_A_PATH_ERROR),
            request.get(c::FERRY_A_PATH_RECORD),
        );
        Ok(match (error, record, request.path_dest()?) {
            (Some(errno @ 1..4096), None, None) => {
                ResolverAnswer::Declined(Error::from_errno(-(errno as c_int)))
            }
            (None, Some(record), None) => ResolverAnswer::Record(PathRecord::unpack(&record)),
            (None, None, Some(Dest::Ip(address))) => ResolverAnswer::Address(address.into()),
            (None, None, Some(Dest::Gid(dgid))) if dgid != Gid::ZERO => {
                self.gid_answer(request, dgid)
            }
            _ => return Err(request.refuse(EINVAL, c"give one GID, address, record or errno")),
        })
    }

    pub(crate) fn take_answer(&self, request: &Request<'_>) -> Result {
        self.check_is_resolver(request)?;
        let id = request.get(c::FERRY_A_PATH_ID);
        let id = id.ok_or_else(|| request.refuse(EINVAL, c"give the question's ID"))?;
        let (answers, lifetime_ms) = (
            self.read_answers(request)?,
            request.get(c::FERRY_A_PATH_EXPIRES_MS),
        );
        self.paths
            .handle_resolver_answer(request.net.id(), id, &answers, lifetime_ms)
            .map_err(|error| match error == ENOENT {
                true => request.refuse(error, c"nothing waits for this answer"),
                false => request.refuse(error, c"the answer does not fit the question"),
            })
    }

    pub(crate) fn take_push(&self, request: &Request<'_>) -> Result {
        self.check_is_resolver(request)?;
        let (view, selection) = (self.paths.settled_view(), self.selection(request)?);
        let port = selection
            .ports(&view)
            .find(|port| port.transport == Transport::InfiniBand)
            .filter(|_| request.net.is_initial() && selection.device.is_some())
            .ok_or_else(|| {
                request.refuse(
                    ENODEV,
                    c"name an InfiniBand port, from the initial namespace",
                )
            })?;
        let mut records = KVVec::new();
        for mut rest in request.attributes.all(c::FERRY_A_PATH_RECORDS as u16) {
            while !rest.is_empty() {
                let record: &Record;
                (record, rest) = rest
                    .split_first_chunk()
                    .ok_or_else(|| request.refuse(EINVAL, c"a record has 64 bytes"))?;
                records.push(PathRecord::unpack(record), GFP_KERNEL)?;
            }
        }
        let age_ms = request.get(c::FERRY_A_PATH_AGE_MS).unwrap_or(0);
        let lifetime_ms = request.get(c::FERRY_A_PATH_EXPIRES_MS);
        let count = self
            .paths
            .preload(port, &records, age_ms, lifetime_ms)
            .map_err(|error| match error {
                _ if error == ESTALE => request.refuse(
                    error,
                    c"the port or its SM has changed since the data was made",
                ),
                _ if error == EINVAL => {
                    request.refuse(error, c"a record is not a path from that port")
                }
                _ => error,
            })?;
        request.reply(|message| message.put(c::FERRY_A_PATH_COUNT, &count))
    }

    pub(crate) fn take_withdrawal(&self, request: &Request<'_>) -> Result {
        self.paths.withdraw(
            request.net.id(),
            request.path_dest()?.as_ref().map(CompactDest::of),
        );
        Ok(())
    }
}
