// SPDX-License-Identifier: GPL-2.0

//! Reading and writing the attributes that several commands share.
//!
//! A `kind` is an attribute's type: one of the `FERRY_A_*` constants.

use super::{Control, WAIT_MAX_MS};
use crate::{
    account::Account,
    bindings as c,
    msg::{transport_of, Node},
    os::genetlink::{Message, Request},
    path::{dest_named, Dest, PortSelection, PortView, View},
    proto::msg::ports::TransportCode,
    rdma::{port::roce_gids, DeviceId, Gid},
};
use core::net::IpAddr;
use kernel::{prelude::*, sync::Arc};
use zerocopy::FromBytes;

/// An error, and the text that explains it in an extended acknowledgement.
pub(super) type Reason = (Error, &'static CStr);

impl Message {
    pub(super) fn put_address(&mut self, kind: u32, address: IpAddr) -> Result {
        match address {
            IpAddr::V4(address) => self.put(kind, &address.octets()),
            IpAddr::V6(address) => self.put(kind, &address.octets()),
        }
    }

    pub(super) fn put_name(&mut self, kind: u32, name: &[u8]) -> Result {
        self.put_text(kind, name.iter().copied())
    }

    /// Puts a name that is padded with NULs, unless it is empty.
    pub(super) fn put_padded(&mut self, kind: u32, padded: &[u8]) -> Result {
        match padded.split(|&byte| byte == 0).next() {
            None | Some([]) => Ok(()),
            Some(name) => self.put_name(kind, name),
        }
    }

    /// Puts a node's name. A default node has none.
    pub(super) fn put_node(&mut self, kind: u32, node: &Node) -> Result {
        match node.name {
            Some(name) => self.put_name(kind, name.as_bytes()),
            None => Ok(()),
        }
    }

    /// Puts a transport, unless its code is unknown.
    pub(super) fn put_transport(&mut self, kind: u32, code: TransportCode) -> Result {
        self.put_some(kind, transport_of(code).map(|transport| transport as u32))
    }

    pub(super) fn put_errno(&mut self, kind: u32, error: Option<impl Into<Error>>) -> Result {
        let errno = error.map(|error| error.into().to_errno().unsigned_abs());
        self.put_some(kind, errno)
    }

    /// Puts a number, unless it is 0.
    pub(super) fn put_nonzero<T>(&mut self, kind: u32, value: T) -> Result
    where
        T: Default + PartialEq + zerocopy::Immutable + zerocopy::IntoBytes,
    {
        self.put_some(kind, (value != T::default()).then_some(value))
    }
}

impl Request<'_> {
    /// Attaches the first of `reasons` that is for `error`, if there is one. Returns `error`.
    pub(super) fn explain<'a>(
        &self,
        error: Error,
        reasons: impl IntoIterator<Item = &'a Reason>,
    ) -> Error {
        let reason = reasons.into_iter().find(|(known, _)| *known == error);
        reason.map_or(error, |(_, text)| self.refuse(error, text))
    }

    /// Reads an attribute of type `uint`, which has 4 or 8 bytes.
    pub(super) fn uint(&self, kind: u32) -> Option<u64> {
        self.attributes.uint(kind as u16)
    }

    pub(super) fn get<T: FromBytes>(&self, kind: u32) -> Option<T> {
        self.attributes.value(kind as u16)
    }

    pub(super) fn has(&self, kind: u32) -> bool {
        self.attributes.has(kind as u16)
    }

    pub(super) fn text(&self, kind: u32) -> Option<&[u8]> {
        self.attributes.text(kind as u16)
    }

    /// Reads a timeout, and limits it to [`WAIT_MAX_MS`]. Returns 0 if the attribute is absent.
    pub(super) fn timeout_ms(&self, kind: u32) -> u32 {
        self.get(kind).unwrap_or(0).min(WAIT_MAX_MS)
    }

    pub(super) fn parse_address(&self, bytes: &[u8]) -> Result<IpAddr> {
        let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
        v4.or_else(|_| bytes.try_into().map(|v6| Gid(v6).to_ip()))
            .map_err(|_| self.refuse(EINVAL, c"an address has 4 or 16 bytes"))
    }

    /// Reads a destination from at most one of three attributes: a name, an address and a GID.
    pub(super) fn dest(&self, kinds: [u32; 3]) -> Result<Option<Dest>> {
        let [name, address, gid] = kinds;
        let address = self.attributes.bytes(address as u16);
        let address = address.map(|bytes| self.parse_address(bytes)).transpose()?;
        match (self.text(name), address, self.get(gid)) {
            (None, None, None) => Ok(None),
            (None, None, Some(gid)) => Ok(Some(Dest::Gid(gid))),
            (None, Some(address), None) => Ok(Some(Dest::Ip(address))),
            (Some(name), None, None) => match dest_named(name, || self.net.clone()) {
                Ok(dest) => Ok(Some(dest)),
                Err(error) if error == ENODEV => {
                    Err(self.refuse(error, c"no interface has the name that follows the %"))
                }
                Err(error) => Err(self.refuse(
                    error,
                    c"a name is not empty, and has no space or control character",
                )),
            },
            _ => Err(self.refuse(EINVAL, c"there is more than one destination")),
        }
    }

    pub(super) fn path_dest(&self) -> Result<Option<Dest>> {
        self.dest([
            c::FERRY_A_PATH_NAME,
            c::FERRY_A_PATH_ADDRESS,
            c::FERRY_A_PATH_DGID,
        ])
    }

    /// The device that the request names, if it names one.
    pub(super) fn device(&self, view: &View) -> Result<Option<DeviceId>> {
        let Some(name) = self.text(c::FERRY_A_PATH_DEVICE) else {
            return Ok(None);
        };
        let is_named = |port: &&PortView| {
            port.is_visible_in(self.net.id()) && port.device.name().as_bytes() == name
        };
        match view.ports().find(is_named) {
            Some(port) => Ok(Some(port.device.id())),
            None => Err(self.refuse(ENODEV, c"there is no such RDMA device")),
        }
    }
}

impl Control {
    /// Checks that the request's namespace may use the services, and returns its account.
    ///
    /// Any user can make a namespace and be its admin, but all namespaces share the path cache. So
    /// such a namespace is refused until it has been given an RDMA port.
    pub(super) fn check_namespace(&self, request: &Request<'_>) -> Result<Arc<Account>> {
        let view = self.paths.view();
        let net = request.net.id();
        let is_in_net = |port: &PortView| {
            port.state.interface.is_some_and(|netdev| netdev.net == net)
                || roce_gids(&port.device, port.number).any(|(_, netdev)| netdev.net == net)
        };
        if request.net.is_trusted() || request.is_from_host_admin() || view.ports().any(is_in_net) {
            self.paths.account(&request.net)
        } else {
            Err(request.refuse(EPERM, c"this namespace has no RDMA port"))
        }
    }

    /// Puts the current name of a port's device, and the port's number, as the two `kinds`. Puts
    /// nothing if the port is gone.
    pub(super) fn put_port(
        &self,
        message: &mut Message,
        kinds: [u32; 2],
        device: DeviceId,
        number: u32,
    ) -> Result {
        if let Some(port) = self.paths.view().port_at(device, number) {
            message.put_name(kinds[0], port.device.name().as_bytes())?;
            message.put(kinds[1], &number)?;
        }
        Ok(())
    }

    /// Checks the namespace of a request about paths, and returns the ports that it selects.
    pub(super) fn selection(&self, request: &Request<'_>) -> Result<PortSelection> {
        self.check_namespace(request)?;
        Ok(PortSelection {
            net: request.net.id(),
            device: request.device(&self.paths.view())?,
            port: request.get(c::FERRY_A_PATH_PORT).unwrap_or(0),
            infiniband: request.is_from_host_admin(),
        })
    }
}
