// SPDX-License-Identifier: GPL-2.0

//! Attributes that several commands share.

use super::{Control, WAIT_MAX_MS};
use crate::{
    account::Account,
    bindings as c,
    os::genetlink::{Message, Request},
    path::{dest_named, Dest, PortSelection, View},
    rdma::{port::roce_gids, DeviceId, Gid},
};
use core::net::IpAddr;
use kernel::{prelude::*, sync::Arc};
use zerocopy::FromBytes;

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
        let name = padded
            .split(|&byte| byte == 0)
            .next()
            .filter(|it| !it.is_empty());
        name.map_or(Ok(()), |name| self.put_name(kind, name))
    }

    pub(super) fn put_errno(&mut self, kind: u32, error: Option<impl Into<Error>>) -> Result {
        self.put_some(kind, error.map(|it| it.into().to_errno().unsigned_abs()))
    }

    /// Puts a number, unless it is 0.
    pub(super) fn put_nonzero<T>(&mut self, kind: u32, value: T) -> Result
    where
        T: Default + PartialEq + zerocopy::Immutable + zerocopy::IntoBytes,
    {
        self.put_some(kind, Some(value).filter(|value| *value != T::default()))
    }
}

impl Request<'_> {
    pub(super) fn get<T: FromBytes>(&self, kind: u32) -> Option<T> {
        self.attributes.value(kind as u16)
    }

    pub(super) fn has(&self, kind: u32) -> bool {
        self.attributes.has(kind as u16)
    }

    pub(super) fn text(&self, kind: u32) -> Option<&[u8]> {
        self.attributes.text(kind as u16)
    }

    pub(super) fn timeout_ms(&self, kind: u32) -> u32 {
        self.get(kind).unwrap_or(0).min(WAIT_MAX_MS)
    }

    pub(super) fn parse_address(&self, bytes: &[u8]) -> Result<IpAddr> {
        let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
        v4.or_else(|_| bytes.try_into().map(|it| Gid(it).to_ip()))
            .map_err(|_| self.refuse(EINVAL, c"an address has 4 or 16 bytes"))
    }

    pub(super) fn address(&self, kind: u32) -> Result<Option<IpAddr>> {
        self.attributes
            .bytes(kind as u16)
            .map(|bytes| self.parse_address(bytes))
            .transpose()
    }

    /// The destination, which is in at most one of the three attributes.
    pub(super) fn dest(&self, [name, address, gid]: [u32; 3]) -> Result<Option<Dest>> {
        match (self.text(name), self.address(address)?, self.get(gid)) {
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
        let find = |name: &[u8]| {
            let mut visible = view
                .ports()
                .filter(|port| port.is_visible_in(self.net.id()));
            let port = visible.find(|port| port.device.name().as_bytes() == name);
            port.map(|port| port.device.id())
                .ok_or_else(|| self.refuse(ENODEV, c"there is no such RDMA device"))
        };
        self.text(c::FERRY_A_PATH_DEVICE).map(find).transpose()
    }
}

impl Control {
    /// Any user can make a namespace and be its admin. One that has not been given an RDMA port has
    /// no business with the cache, which all share.
    pub(super) fn check_namespace(&self, request: &Request<'_>) -> Result<Arc<Account>> {
        let (view, net) = (self.paths.view(), request.net.id());
        let mut ports = view.ports();
        let is_admitted = request.net.is_trusted()
            || request.is_from_host_admin()
            || ports.any(|port| {
                port.state.interface.is_some_and(|it| it.net == net)
                    || roce_gids(&port.device, port.number).any(|(_, it)| it.net == net)
            });
        match is_admitted {
            true => self.paths.account(&request.net),
            false => Err(request.refuse(EPERM, c"this namespace has no RDMA port")),
        }
    }

    /// Puts a port's device, by the name that it has now, and its number; or nothing if it is gone.
    pub(super) fn put_port(
        &self,
        message: &mut Message,
        [device, port]: [u32; 2],
        id: DeviceId,
        number: u32,
    ) -> Result {
        let Some(name) = self
            .paths
            .view()
            .port_at(id, number)
            .map(|it| it.device.name())
        else {
            return Ok(());
        };
        message.put_name(device, name.as_bytes())?;
        message.put(port, &number)
    }

    /// The ports that a request about paths is for.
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
