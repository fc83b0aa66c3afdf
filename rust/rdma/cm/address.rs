// SPDX-License-Identifier: GPL-2.0

//! The addresses that rdma_cm takes, and their `struct sockaddr` forms.

use core::{
    mem::ManuallyDrop,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6},
    ptr,
};

use crate::{bindings, rdma::Gid};

/// `RDMA_IB_IP_PS_IB`: the service IDs of the `RDMA_PS_IB` port space.
const IB_SERVICE_BASE: u64 = (bindings::RDMA_PS_IB as u64) << 16;

/// The address of one end of a connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Address {
    /// An IP address and port, on any transport.
    Ip(SocketAddr),
    /// A port of an InfiniBand subnet, which needs no IP stack. A zero GID is the wildcard.
    Ib { gid: Gid, pkey: u16, port: u16 },
}

/// A `struct sockaddr` of any family that rdma_cm knows.
pub(super) enum Sockaddr {
    V4(bindings::sockaddr_in),
    V6(bindings::sockaddr_in6),
    Ib(bindings::sockaddr_ib),
}

impl Sockaddr {
    pub(super) fn as_mut_ptr(&mut self) -> *mut bindings::sockaddr {
        match self {
            Self::V4(raw) => ptr::from_mut(raw).cast(),
            Self::V6(raw) => ptr::from_mut(raw).cast(),
            Self::Ib(raw) => ptr::from_mut(raw).cast(),
        }
    }
}

impl Address {
    /// Converts an IP address that is in the form of a GID. `ifindex` is the scope of a link-local
    /// address.
    pub(crate) fn from_gid(gid: Gid, port: u16, ifindex: u32) -> Self {
        Self::Ip(match gid.to_ip() {
            IpAddr::V6(ip) if gid.is_link_local() => SocketAddrV6::new(ip, port, 0, ifindex).into(),
            ip => (ip, port).into(),
        })
    }

    pub(super) fn is_wildcard(&self) -> bool {
        match self {
            Self::Ip(ip) => ip.ip().is_unspecified(),
            Self::Ib { gid, .. } => gid.is_zero(),
        }
    }

    pub(super) fn with_port(mut self, number: u16) -> Self {
        match &mut self {
            Self::Ip(ip) => ip.set_port(number),
            Self::Ib { port, .. } => *port = number,
        }
        self
    }

    /// IP and `AF_IB` have separate port spaces, so that their listeners can share a port number.
    pub(super) fn port_space(&self) -> bindings::rdma_ucm_port_space {
        match self {
            Self::Ip(_) => bindings::RDMA_PS_TCP,
            Self::Ib { .. } => bindings::RDMA_PS_IB,
        }
    }

    pub(super) fn to_sockaddr(self) -> Sockaddr {
        match self {
            Self::Ip(SocketAddr::V4(ip)) => Sockaddr::V4(bindings::sockaddr_in {
                sin_family: bindings::AF_INET as u16,
                sin_port: ip.port().to_be(),
                sin_addr: bindings::in_addr {
                    s_addr: ip.ip().to_bits().to_be(),
                },
                ..Default::default()
            }),
            Self::Ip(SocketAddr::V6(ip)) => {
                let mut raw = bindings::sockaddr_in6 {
                    sin6_family: bindings::AF_INET6 as u16,
                    sin6_port: ip.port().to_be(),
                    sin6_scope_id: ip.scope_id(),
                    ..Default::default()
                };
                raw.sin6_addr.in6_u.u6_addr8 = ip.ip().octets();
                Sockaddr::V6(raw)
            }
            Self::Ib { gid, pkey, port } => {
                let mut raw = bindings::sockaddr_ib {
                    sib_family: bindings::AF_IB as u16,
                    sib_pkey: pkey.to_be(),
                    sib_sid: (IB_SERVICE_BASE | u64::from(port)).to_be(),
                    sib_sid_mask: u64::MAX,
                    ..Default::default()
                };
                raw.sib_addr.ib_u.uib_addr8 = ManuallyDrop::new(gid.0);
                Sockaddr::Ib(raw)
            }
        }
    }

    pub(super) fn from_sockaddr(storage: &bindings::__kernel_sockaddr_storage) -> Option<Self> {
        let storage = ptr::from_ref(storage);
        // SAFETY: The storage is as large and as aligned as any socket address, and rdma_cm zeroes
        // it before use. A `sockaddr_in` is valid with any bytes.
        let v4 = unsafe { &*storage.cast::<bindings::sockaddr_in>() };
        Some(match u32::from(v4.sin_family) {
            bindings::AF_INET => {
                let ip = Ipv4Addr::from_bits(u32::from_be(v4.sin_addr.s_addr));
                Self::Ip((ip, u16::from_be(v4.sin_port)).into())
            }
            bindings::AF_INET6 => {
                // SAFETY: The family says that the storage holds a `sockaddr_in6`.
                let v6 = unsafe { &*storage.cast::<bindings::sockaddr_in6>() };
                // SAFETY: The union's members are views of the same 16 bytes.
                let ip = Ipv6Addr::from(unsafe { v6.sin6_addr.in6_u.u6_addr8 });
                let port = u16::from_be(v6.sin6_port);
                Self::Ip(SocketAddrV6::new(ip, port, 0, v6.sin6_scope_id).into())
            }
            bindings::AF_IB => {
                // SAFETY: The family says that the storage holds a `sockaddr_ib`.
                let ib = unsafe { &*storage.cast::<bindings::sockaddr_ib>() };
                Self::Ib {
                    // SAFETY: The union's members are views of the same 16 bytes.
                    gid: Gid(unsafe { *ib.sib_addr.ib_u.uib_addr8 }),
                    pkey: u16::from_be(ib.sib_pkey),
                    port: u64::from_be(ib.sib_sid) as u16,
                }
            }
            _ => return None,
        })
    }
}
