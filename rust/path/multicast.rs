// SPDX-License-Identifier: GPL-2.0

//! Keeping a port in a multicast group.

use super::{port::Port, PortChanges, Service};
use crate::{
    bindings,
    os::{
        net::Net,
        random,
        socket::IpMembership,
        task::NoIo,
        time::now_ms,
        work::{new_work, Kick, Task, Work},
    },
    proto::path::pace,
    rdma::{
        multicast::{GroupRecord, Join},
        port::{roce_gids, Interface},
        DeviceId, Wire,
    },
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{atomic::Acquire, Arc, Mutex},
};

/// The first pause before joining again. It doubles up to a minute.
const PAUSE_MS: u64 = 250;
/// After an SM change, nodes spread their joins over this long.
const SPREAD_MS: u32 = 1000;
/// How long to give the engine to read a port that has had an event.
const SETTLE_MS: u64 = 20;
/// A member that only sends.
const SEND_ONLY: u8 = 0b1100;

/// Is told of each join and loss.
pub(crate) type GroupReceiver = KBox<dyn Fn(Result<&GroupRecord>) + Send + Sync>;

enum Stage {
    /// To join at this time.
    Outside(u64),
    /// Joining or joined, under the SM that was there after so many changes.
    Subnet(Join, u32),
    Ip {
        interface: Interface,
        _socket: Option<IpMembership>,
    },
    Ended,
}

struct State {
    stage: Stage,
    failures: u32,
    /// The receiver's latest news.
    told: Option<Result>,
    /// Only to be woken by.
    feed: Option<PortChanges>,
}

#[pin_data]
pub(crate) struct Membership {
    service: Arc<Service>,
    port: Arc<Port>,
    wanted: GroupRecord,
    mask: u64,
    receiver: GroupReceiver,
    #[pin]
    state: Mutex<State>,
    #[pin]
    work: Work<Self>,
}

impl Service {
    /// `mask` is big-endian, and says which components of `record` count.
    pub(crate) fn join(
        self: &Arc<Self>,
        (device, port): (DeviceId, u32),
        record: GroupRecord,
        mask: u64,
        receiver: GroupReceiver,
    ) -> Result<Arc<Membership>> {
        let port = self
            .view()
            .port_at(device, port)
            .ok_or(ENODEV)?
            .port
            .clone();
        let is_group = match port.wire {
            Wire::InfiniBand => record.mgid.0[0] == 0xff,
            Wire::Roce => record.mgid.is_multicast(),
            Wire::Iwarp => return Err(EOPNOTSUPP),
        };
        if !is_group || !(1..16).contains(&record.join_state) {
            return Err(EINVAL);
        }
        let state = State {
            stage: Stage::Outside(0),
            failures: 0,
            told: None,
            feed: None,
        };
        let init = pin_init!(Membership {
            service: self.clone(),
            port,
            wanted: record,
            mask,
            receiver,
            state <- new_mutex!(state),
            work <- new_work!(&self.queue),
        });
        let this = Arc::pin_init(init, GFP_KERNEL)?;
        let _no_io = NoIo::enter();
        let mut memberships = self.memberships.lock();
        if this.port.removed.load(Acquire) {
            return Err(ENODEV);
        }
        memberships.reserve(1, GFP_KERNEL)?;
        let feed = self.follow_ports(this.clone())?;
        this.state.lock().feed = Some(feed);
        memberships.push(this.clone(), GFP_KERNEL)?;
        this.kick();
        Ok(this)
    }

    /// The port has been marked as removed. ib_sa lets its device go only once it has no member.
    pub(super) fn end_memberships(&self, port: &Port) {
        for membership in self
            .memberships
            .lock()
            .iter()
            .filter(|it| it.port.serial == port.serial)
        {
            membership.state.lock().stage = Stage::Ended;
            membership.kick();
        }
    }
}

impl Membership {
    /// Waits for the receiver, unless that is the caller.
    pub(crate) fn leave(self: &Arc<Self>) {
        self.work.stop();
        let mut state = self.state.lock();
        (state.stage, state.feed) = (Stage::Ended, None);
        drop(state);
        self.service
            .memberships
            .lock()
            .retain(|other| !Arc::ptr_eq(other, self));
    }

    /// Joins an IP group, which takes no answer from anyone.
    fn join_ip(&self) -> Result<(Stage, GroupRecord)> {
        let mut record = self.wanted;
        let same_family =
            |gid: crate::rdma::Gid| gid.to_ip().is_ipv4() == record.mgid.to_ip().is_ipv4();
        let (gid, interface) = roce_gids(&self.port.device, self.port.number)
            .find(|&(gid, _)| {
                gid == record.port_gid || record.port_gid.is_zero() && same_family(gid)
            })
            .ok_or(EADDRNOTAVAIL)?;
        let net = Net::find(interface.net).ok_or(EADDRNOTAVAIL)?;
        let receives = record.join_state & !SEND_ONLY != 0;
        let socket = receives
            .then(|| IpMembership::new(net, interface.index, record.mgid))
            .transpose()?;
        // As rdma_cm fills it in.
        (record.port_gid, record.mtu, record.pkey) = (gid, interface.mtu, u16::MAX);
        record.hop_limit = 64;
        if record.qkey == 0 {
            record.qkey = bindings::RDMA_UDP_QKEY.to_be();
        }
        Ok((
            Stage::Ip {
                interface,
                _socket: socket,
            },
            record,
        ))
    }

    /// Moves on, and returns any news.
    fn step(self: &Arc<Self>, stage: &mut Stage) -> Result<Option<GroupRecord>> {
        let view = self.service.view();
        let port = view
            .port(self.port.serial)
            .filter(|_| !matches!(stage, Stage::Ended))
            .ok_or(ENODEV)?;
        let changes = port.subnet_changes.load(Acquire);
        if !port.is_settled() {
            self.kick_in(SETTLE_MS);
            return Ok(None);
        }
        match stage {
            Stage::Outside(time) if *time > now_ms() => Ok(None),
            Stage::Outside(_) if !port.state.active => Err(ENETDOWN),
            Stage::Outside(_) if port.wire == Wire::InfiniBand => {
                /// The MGID, the port's GID and the join state.
                const ALWAYS: u64 = 1 | 1 << 1 | 1 << 16;
                let mut record = self.wanted;
                if record.port_gid.is_zero() {
                    record.port_gid = *port.state.gids.first().ok_or(ENETDOWN)?;
                }
                let device = port.device.registered().ok_or(ENODEV)?;
                let join = Join::new(
                    &device,
                    port.number,
                    &record,
                    self.mask | ALWAYS.to_be(),
                    self.clone(),
                )?;
                *stage = Stage::Subnet(join, changes);
                Ok(None)
            }
            Stage::Outside(_) => {
                let record;
                (*stage, record) = self.join_ip()?;
                Ok(Some(record))
            }
            // ib_sa takes no notice of a new SM that does not ask ports to reregister.
            Stage::Subnet(_, seen) if *seen != changes => Err(ENETRESET),
            Stage::Subnet(join, _) => join.poll().transpose(),
            Stage::Ip { interface, .. } => {
                let mut present = roce_gids(&port.device, port.number);
                let is_there =
                    present.any(|(_, it)| (it.net, it.index) == (interface.net, interface.index));
                (is_there && port.state.active)
                    .then_some(None)
                    .ok_or(ENETRESET)
            }
            Stage::Ended => Err(ENODEV),
        }
    }

    /// Returns what to tell the receiver.
    fn advance(self: &Arc<Self>) -> Option<Result<GroupRecord>> {
        let _no_io = NoIo::enter();
        let state = &mut *self.state.lock();
        let mut news = self.step(&mut state.stage).transpose();
        let is_down = news == Some(Err(ENETDOWN));
        match news {
            None => {}
            Some(Ok(_)) => state.failures = 0,
            Some(Err(error)) if error == ENODEV => state.stage = Stage::Ended,
            Some(Err(_)) if is_down => state.stage = Stage::Outside(0),
            Some(Err(error)) => {
                let pause = match error == ENETRESET {
                    true => u64::from(random::u32() % SPREAD_MS),
                    false => pace::backoff(PAUSE_MS, state.failures, 8, random::u32()),
                };
                state.failures = state.failures.saturating_add(1);
                state.stage = Stage::Outside(now_ms() + pause);
                // It cannot lose what it has not had.
                news.take_if(|_| error == ENETRESET && state.told != Some(Ok(())));
            }
        }
        // While the port is down, its events do the waking.
        if let (Stage::Outside(time), false) = (&state.stage, is_down) {
            self.kick_in(time.saturating_sub(now_ms()).max(SETTLE_MS));
        }
        let news = news.filter(|news| news.is_ok() || state.told != Some(news.map(drop)))?;
        state.told = Some(news.map(drop));
        Some(news)
    }
}

impl Task for Membership {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        if let Some(news) = this.advance() {
            (this.receiver)(news.as_ref().map_err(|&error| error));
        }
    }
}
