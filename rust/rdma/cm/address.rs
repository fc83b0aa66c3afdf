// SPDX-License-Identifier: GPL-2.0

//! The addresses that rdma_cm takes, and their `struct sockaddr` forms.

use core::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use crate::{bindings, rdma::Gid};

/// `RDMA_IB_IP_PS_IB`: the service IDs of the `RDMA_PS_IB` port space.
const IB_SERVICE_BASE: u64 = (bindings::rdma_ucm_port_space_RDMA_PS_IB as u64) << 16;

/// One end of a connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Address {
    /// An IP address and port, on any transport.
    Ip(SocketAddr),
    /// A port of an InfiniBand subnet, which needs no IP stack. A zero GID is the wildcard.
    Ib { gid: Gid, pkey: u16, port: u16 },
}

/// A `struct sockaddr` of any family that rdma_cm knows.
#[repr(C)]
pub(super) union Sockaddr {
    v4: bindings::sockaddr_in,
    v6: bindings::sockaddr_in6,
    ib: bindings::sockaddr_ib,
    bytes: [u8; 128],
}

impl Sockaddr {
    pub(super) fn as_mut_ptr(&mut self) -> *mut bindings::sockaddr {
        core::ptr::from_mut(self).cast()
    }
}

impl Address {
    /// The two families have separate port spaces, so that their listeners can share a number.
    pub(super) fn port_space(&self) -> bindings::rdma_ucm_port_space {
        match self {
            Self::Ip(_) => bindings::rdma_ucm_port_space_RDMA_PS_TCP,
            Self::Ib { .. } => bindings::rdma_ucm_port_space_RDMA_PS_IB,
        }
    }

    pub(super) fn to_sockaddr(self) -> Sockaddr {
        let mut raw = Sockaddr { bytes: [0; 128] };
        match self {
            Self::Ip(SocketAddr::V4(ip)) => {
                raw.v4.sin_family = bindings::AF_INET as u16;
                raw.v4.sin_port = ip.port().to_be();
                raw.v4.sin_addr.s_addr = ip.ip().to_bits().to_be();
            }
            Self::Ip(SocketAddr::V6(ip)) => {
                raw.v6.sin6_family = bindings::AF_INET6 as u16;
                raw.v6.sin6_port = ip.port().to_be();
                raw.v6.sin6_addr.in6_u.u6_addr8 = ip.ip().octets();
                raw.v6.sin6_scope_id = ip.scope_id();
            }
            Self::Ib { gid, pkey, port } => {
                raw.ib.sib_family = bindings::AF_IB as u16;
                raw.ib.sib_pkey = pkey.to_be();
                raw.ib.sib_addr.ib_u.uib_addr8 = gid.0;
                raw.ib.sib_sid = (IB_SERVICE_BASE | u64::from(port)).to_be();
                raw.ib.sib_sid_mask = u64::MAX;
            }
        }
        raw
    }

    pub(super) fn from_sockaddr(raw: &bindings::__kernel_sockaddr_storage) -> Option<Self> {
        // SAFETY: The storage is as large and as aligned as any socket address, rdma_cm zeroes it
        // before use, and every member of `Sockaddr` consists of integers.
        let (v4, v6, v6_bytes, ib, gid) = unsafe {
            let raw = &*core::ptr::from_ref(raw).cast::<Sockaddr>();
            (
                raw.v4,
                raw.v6,
                raw.v6.sin6_addr.in6_u.u6_addr8,
                raw.ib,
                raw.ib.sib_addr.ib_u.uib_addr8,
            )
        };
        Some(match u32::from(v4.sin_family) {
            bindings::AF_INET => {
                let ip = Ipv4Addr::from_bits(u32::from_be(v4.sin_addr.s_addr));
                Self::Ip((ip, u16::from_be(v4.sin_port)).into())
            }
            bindings::AF_INET6 => {
                let (ip, port) = (Ipv6Addr::from(v6_bytes), u16::from_be(v6.sin6_port));
                Self::Ip(SocketAddrV6::new(ip, port, 0, v6.sin6_scope_id).into())
            }
            bindings::AF_IB => Self::Ib {
                gid: Gid(gid),
                pkey: u16::from_be(ib.sib_pkey),
                port: u64::from_be(ib.sib_sid) as u16,
            },
            _ => return None,
        })
    }
}
