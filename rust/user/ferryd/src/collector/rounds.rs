// SPDX-License-Identifier: GPL-2.0

//! The collector's thread: choosing the port, standing by, and publishing after each round.

use std::{
    collections::BTreeMap,
    io, mem,
    sync::{
        mpsc::{Receiver, TryRecvError},
        Arc,
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use ferry_netlink::{uapi::*, Event, Port};

use super::{client::Sa, collection::Collection, config::CollectorSetup, standby::Standby, Report};
use crate::{
    daemon::Daemon,
    lock,
    logging::Throttle,
    port_id::PortId,
    resolver::events::PORT_TRAPS,
    snapshot::{files::FileNames, Publisher},
    stats::Stat,
};

/// The length of a round, and so the longest that a change waits before it is looked for.
const ROUND: Duration = Duration::from_millis(500);

/// A series that has had no head for this long is given up. A standby may have newer paths by now,
/// and in a shared directory will soon delete the series' files.
const SILENCE_MAX: Duration = Duration::from_secs(240);

static FAILURES: Throttle = Throttle::new(2);

/// One series of snapshots, from one port.
struct Series {
    number: u64,
    port: PortId,
    collection: Collection,
    publishers: BTreeMap<u16, Publisher>,
    last_published: Option<Instant>,
}

pub struct Rounds {
    daemon: Arc<Daemon>,
    setup: Arc<CollectorSetup>,
    events: Receiver<Event>,
    /// The events that have been taken from the channel, but not handled yet.
    unhandled: Vec<Event>,
    report: Report,
    standby: Option<Standby>,
    last_series: u64,
    series: Option<Series>,
}

impl Rounds {
    pub fn new(
        daemon: Arc<Daemon>,
        setup: Arc<CollectorSetup>,
        events: Receiver<Event>,
        report: Report,
    ) -> io::Result<Self> {
        let writer = fastrand::u32(..);
        let standby = (!setup.standby_for.is_empty()).then(|| Standby::start(&setup, writer));
        Ok(Self {
            daemon,
            setup,
            events,
            unhandled: Vec::new(),
            report,
            standby: standby.transpose()?,
            last_series: u64::from(writer) << 32,
            series: None,
        })
    }

    /// Returns when the main thread drops its end of the channel.
    pub fn run(mut self) {
        let mut failure = None;
        while self.read_events() {
            let end = Instant::now() + ROUND;
            let error = self.round(end).err().map(|error| format!("{error:#}"));
            match (mem::replace(&mut failure, error), &failure) {
                (old, Some(new)) if old.as_ref() != Some(new) => {
                    FAILURES.warn(format_args!("the collector: {new}"))
                }
                (Some(_), None) => {
                    FAILURES.log(log::Level::Info, format_args!("the collector works again"))
                }
                _ => {}
            }
            let findings = self
                .series
                .iter()
                .flat_map(|series| &series.collection.findings);
            *lock(&self.report) = failure.iter().chain(findings).cloned().collect();
            thread::sleep(end.saturating_duration_since(Instant::now()));
        }
    }

    /// Returns false if the collector is to stop.
    fn read_events(&mut self) -> bool {
        loop {
            match self.events.try_recv() {
                Ok(event) => self.unhandled.push(event),
                Err(error) => return error == TryRecvError::Empty,
            }
        }
    }

    /// Stays with one port, because another may be on another fabric.
    fn choose_port(&self) -> Result<Port> {
        let ports = self.daemon.kernel.ports();
        let mut usable = ports.iter().filter(|port| self.setup.may_use(port));
        let port = match &self.series {
            Some(series) => series.port.find(&ports).filter(|port| port.active),
            None => usable.clone().find(|port| port.active),
        };
        let absent = match usable.next() {
            Some(_) => "its port is not active",
            None => "it has no InfiniBand port",
        };
        port.cloned().context(absent)
    }

    fn round(&mut self, end: Instant) -> Result<()> {
        let events = mem::take(&mut self.unhandled);
        if self
            .standby
            .as_ref()
            .is_some_and(|standby| !standby.is_needed())
        {
            if self.series.take().is_some() {
                log::info!("another collector is writing; standing by");
            }
            return Ok(());
        }
        let port = self.choose_port();
        if let (Err(_), Some(series)) = (&port, &mut self.series) {
            series.collection.handle_new_sm();
        }
        let port = port?;
        self.series.take_if(|series| {
            series
                .last_published
                .is_some_and(|time| time.elapsed() > SILENCE_MAX)
        });
        let series = self.series.get_or_insert_with(|| {
            log::info!("collecting through {port}");
            self.last_series += 1;
            let sa = Sa::new(
                self.daemon.clone(),
                port.clone(),
                self.setup.sa_key,
                self.setup.rate,
            );
            Series {
                number: self.last_series,
                port: PortId::of(&port),
                collection: Collection::new(sa, self.setup.clone()),
                publishers: BTreeMap::new(),
                last_published: None,
            }
        });
        for event in events
            .iter()
            .filter(|event| port.matches(event.device.as_deref(), event.port))
        {
            match (event.kind, event.trap.zip(event.gid)) {
                (FERRY_EVENT_NOTICE, Some((trap, gid))) if PORT_TRAPS.contains(&trap) => {
                    series.collection.handle_notice(gid.guid());
                }
                (
                    FERRY_EVENT_PORT_ADDED..=FERRY_EVENT_LID_CHANGED
                    | FERRY_EVENT_SM_CHANGED
                    | FERRY_EVENT_REREGISTER,
                    _,
                ) => {
                    series.collection.handle_new_sm();
                }
                _ => {}
            }
        }
        series.collection.follow_changes(port)?;
        // The requests may have taken long, and another thread may have the directory by now.
        if !self.read_events() {
            return Ok(());
        }
        let Some(series) = &mut self.series else {
            return Ok(());
        };
        series.publish(&self.daemon, &self.setup)?;
        Ok(series.collection.fetch_until(end)?)
    }
}

impl Series {
    fn publish(&mut self, daemon: &Daemon, setup: &CollectorSetup) -> Result<()> {
        let Some((as_of, sm_lid)) = self.collection.vouch() else {
            return Ok(());
        };
        let model = self.collection.model();
        let is_first = self.publishers.is_empty();
        for (&partition, snapshot) in &model.partitions {
            let publisher = self.publishers.entry(partition).or_insert_with(|| {
                let names = FileNames::new(&setup.fabric, partition);
                Publisher::new(
                    setup.directory.clone(),
                    names,
                    setup.key.clone(),
                    self.number,
                )
            });
            if publisher.publish(&model.finished(snapshot), as_of, sm_lid)? {
                daemon.stats.count(Stat::CollectorVersions);
            }
        }
        self.last_published = Some(Instant::now());
        if is_first && !self.publishers.is_empty() {
            let (hosts, classes, partitions) = (
                model.members.len(),
                model.classes.len(),
                model.partitions.len(),
            );
            log::info!("published {hosts} hosts in {classes} classes and {partitions} partitions");
        }
        Ok(())
    }
}
