// SPDX-License-Identifier: GPL-2.0

//! Exchanging MADs with the SA through `/dev/infiniband/umad*`. The kernel reassembles tables, and
//! times requests out.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::fd::{AsFd, AsRawFd},
    path::{Path, PathBuf},
    time::Duration,
};

use ferry_netlink::{text::number, Errno, Error, Port, Result};
use nix::poll::{poll, PollFd, PollFlags, PollTimeout};

use super::{message::field, Reply, Request, MAD_BYTES};

/// The length of `struct ib_user_mad_hdr`, which precedes each MAD, and the offsets of its fields.
const HEADER_BYTES: usize = 64;
const STATUS_AT: usize = 4;
const TIMEOUT_AT: usize = 8;
const LENGTH_AT: usize = 16;
const QPN_AT: usize = 20;
const QKEY_AT: usize = 24;
const LID_AT: usize = 28;
const SL_AT: usize = 30;
const PKEY_INDEX_AT: usize = 56;

/// How late the kernel may be in reporting a timeout.
const TIMEOUT_MARGIN: Duration = Duration::from_secs(2);

const GSI_QPN: u32 = 1;
const GSI_QKEY: u32 = 0x8001_0000;

/// `struct ib_user_mad_reg_req2`.
#[derive(Default)]
#[repr(C)]
struct Registration {
    id: u32,
    qpn: u32,
    class: u8,
    class_version: u8,
    reserved: u16,
    flags: u32,
    methods: [u64; 2],
    oui: u32,
    rmpp_version: u8,
    padding: [u8; 3],
}

/// Registers an agent that takes only the replies to its own requests, and returns its ID.
#[expect(unsafe_code, reason = "umad registers agents only by ioctl")]
fn register(device: &File) -> nix::Result<u32> {
    nix::ioctl_readwrite!(register_agent2, 0x1b, 4, Registration);
    let mut registration = Registration {
        qpn: GSI_QPN,
        class: 0x03,
        class_version: 2,
        rmpp_version: 1,
        ..Registration::default()
    };
    // SAFETY: The ioctl's number holds the size of `Registration`, and the kernel reads and writes
    // no more than that, during the call. Any bytes are valid for its integer fields.
    unsafe { register_agent2(device.as_raw_fd(), &mut registration) }?;
    Ok(registration.id)
}

fn read_attribute(file: &Path) -> io::Result<String> {
    Ok(fs::read_to_string(file)?.trim_end().into())
}

fn read_number<T: TryFrom<u64>>(file: &Path) -> io::Result<T> {
    number(&read_attribute(file)?).map_err(io::Error::other)
}

fn find_device(port: &Port) -> Option<PathBuf> {
    let is_of_port = |entry: &fs::DirEntry| {
        entry.file_name().as_encoded_bytes().starts_with(b"umad")
            && read_attribute(&entry.path().join("ibdev")).is_ok_and(|name| name == port.device)
            && read_number(&entry.path().join("port")).is_ok_and(|own: u32| own == port.number)
    };
    let mut entries = fs::read_dir("/sys/class/infiniband_mad").ok()?.flatten();
    Some(Path::new("/dev/infiniband").join(entries.find(is_of_port)?.file_name()))
}

/// The SA is in the default partition, which the SM may put anywhere in the port's table. A port
/// that lacks the partition is left with its first entry, as in the kernel's ib_sa.
fn default_pkey_index(port_dir: &Path) -> u16 {
    let read = |index| read_number::<u16>(&port_dir.join(format!("pkeys/{index}"))).ok();
    let find = |wanted| {
        let mut entries = (0..=u16::MAX).map_while(|index| Some((index, read(index)?)));
        entries.find_map(|(index, pkey)| (pkey == wanted).then_some(index))
    };
    find(0xffff).or_else(|| find(0x7fff)).unwrap_or(0)
}

/// An agent on one port, for the SA that the port had when the agent was made. It has one request
/// outstanding at a time, and every call blocks.
pub struct Connection {
    device: File,
    /// The header of each request, but for its timeout.
    header: [u8; HEADER_BYTES],
    sm_lid: u16,
    transaction: u32,
}

impl Connection {
    pub fn open(port: &Port) -> Result<Self> {
        let explain = |what: &str, error: Error| {
            Error::new(error.errno(), format!("cannot {what} for {port}: {error}"))
        };
        let absent = || {
            Error::new(
                Errno::ENODEV,
                format!("{port} has no umad device (modprobe ib_umad)"),
            )
        };
        let path = find_device(port).ok_or_else(absent)?;
        let opened = File::options().read(true).write(true).open(&path);
        let device =
            opened.map_err(|error| explain(&format!("open {}", path.display()), error.into()))?;
        let agent =
            register(&device).map_err(|errno| explain("register an agent", errno.into()))?;

        let dir = PathBuf::from(format!(
            "/sys/class/infiniband/{}/ports/{}",
            port.device, port.number
        ));
        let unreadable = |error: io::Error| explain("find the SM", error.into());
        let sm_lid: u16 = read_number(&dir.join("sm_lid")).map_err(unreadable)?;
        let sm_sl: u8 = read_number(&dir.join("sm_sl")).map_err(unreadable)?;
        if sm_lid == 0 {
            return Err(Error::new(Errno::ENETDOWN, format!("{port} has no SM")));
        }

        let mut header = [0; HEADER_BYTES];
        let fields: [(usize, &[u8]); 6] = [
            (0, &agent.to_ne_bytes()),
            (QPN_AT, &GSI_QPN.to_be_bytes()),
            (QKEY_AT, &GSI_QKEY.to_be_bytes()),
            (LID_AT, &sm_lid.to_be_bytes()),
            (SL_AT, &[sm_sl]),
            (PKEY_INDEX_AT, &default_pkey_index(&dir).to_ne_bytes()),
        ];
        for (offset, value) in fields {
            header[offset..][..value.len()].copy_from_slice(value);
        }
        Ok(Self {
            device,
            header,
            sm_lid,
            transaction: 0,
        })
    }

    pub fn sm_lid(&self) -> u16 {
        self.sm_lid
    }

    /// Sends the request once. Fails with ETIMEDOUT unless the whole reply comes within `timeout`.
    /// After a failure the reply may still come, so drop the connection.
    pub fn ask(&mut self, request: &Request, timeout: Duration) -> Result<Reply> {
        // With a timeout of 0, the kernel would expect no reply and report nothing.
        let timeout_ms = u32::try_from(timeout.as_millis())
            .unwrap_or(u32::MAX)
            .max(1);
        self.header[TIMEOUT_AT..][..4].copy_from_slice(&timeout_ms.to_ne_bytes());
        self.transaction = self.transaction.wrapping_add(1);
        let mad = request.to_mad(self.transaction.into());
        self.device.write_all(&[&self.header[..], &mad].concat())?;

        self.await_packet(timeout + TIMEOUT_MARGIN)?;
        let mut packet = self.receive()?;
        match i32::from_ne_bytes(field(&packet, STATUS_AT)) {
            0 => Reply::new(packet.split_off(HEADER_BYTES.min(packet.len()))),
            errno => Err(Error::new(Errno::from_raw(errno), "the SA does not answer")),
        }
    }

    /// The kernel reports a request that times out, but not one that it fails to send. And when the
    /// device is removed, it leaves a read asleep.
    fn await_packet(&self, limit: Duration) -> Result<()> {
        let mut device = [PollFd::new(self.device.as_fd(), PollFlags::POLLIN)];
        let limit = PollTimeout::try_from(limit).unwrap_or(PollTimeout::MAX);
        let mut outcome = Err(Errno::EINTR);
        while outcome == Err(Errno::EINTR) {
            outcome = poll(&mut device, limit);
        }
        match device[0].revents() {
            _ if outcome? == 0 => Err(Error::new(Errno::ETIMEDOUT, "the request was not sent")),
            Some(events) if events.contains(PollFlags::POLLIN) => Ok(()),
            _ => Err(Error::new(Errno::ENODEV, "the device has been removed")),
        }
    }

    fn receive(&mut self) -> io::Result<Vec<u8>> {
        let mut packet = vec![0; HEADER_BYTES + MAD_BYTES];
        loop {
            match self.device.read(&mut packet) {
                Ok(length) => {
                    packet.truncate(length);
                    return Ok(packet);
                }
                // The kernel has copied the header, which says how long the packet is.
                Err(error) if error.kind() == io::ErrorKind::StorageFull => {
                    let length = u32::from_ne_bytes(field(&packet, LENGTH_AT)) as usize;
                    packet.resize(length.max(packet.len() * 2), 0);
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }
}
