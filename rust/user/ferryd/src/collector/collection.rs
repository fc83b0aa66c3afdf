// SPDX-License-Identifier: GPL-2.0

//! Deciding what to ask the SA next, and until when the model is known to have held.
//!
//! What is known to be wrong is removed from the model at once, and nodes then ask the SA. What may
//! be wrong is *doubted*: it stays until it has been fetched again, and meanwhile holds back the
//! time that [`Collection::vouch`] gives. Times are milliseconds of Unix time.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use fastrand::Rng;
use ferry_netlink::{Errno, Error, Gid, Hints, Port, Result};

use super::{
    checks::Cause,
    client::Sa,
    config::{CollectorSetup, Declarations},
    inventory::{self, adapters, HostFacts, Inventory, KnownPort},
    model::{ClassState, Model, Rules},
    paths::{Fetcher, PathQuery},
    sm_watch::{SmChange, SmWatch},
    tables::Fetched,
};
use crate::{
    sa::{
        records::{at_lid, ClassPortInfo, NodeRecord, SmInfoRecord},
        Request,
    },
    snapshot::{files::unix_ms, Class, Coverage, Echoes, Qos},
    stats::Stat,
};

const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(1);
/// The node records are read this often, or as often as an eighth of the rate allows. They show a
/// new description, of which the SA sends no notice, and make up for lost notices.
const NODE_POLL_INTERVAL: Duration = Duration::from_secs(2);
const NODE_POLL_SHARE: u32 = 8;
/// If more hosts than this have changed, the inventory is cheaper than asking about each.
const SINGLE_HOSTS_MAX: usize = 64;
/// For an SM whose sweeps do not show.
const INVENTORY_INTERVAL: Duration = Duration::from_secs(300);

pub struct Collection {
    fetcher: Fetcher,
    setup: Arc<CollectorSetup>,
    /// The admin's declarations, less those that the SA has proved wrong.
    declarations: Declarations,
    /// Which were wrong, for `ferry doctor`.
    pub findings: Vec<String>,
    /// Whether the SA has QoS, and what it echoes.
    sa_traits: (bool, Echoes),
    sm_watch: SmWatch,
    /// The SM's LID, and the time since when that SM has been there.
    sm: (u16, u64),
    /// The LID of the SM under which every table has been fetched.
    vouched_sm_lid: u16,
    /// The start of the last round that has read all node records.
    hosts_as_of: u64,
    /// The hosts to ask about.
    noticed: BTreeSet<u64>,
    /// The ports that were not active when last asked about.
    inactive: BTreeMap<u64, NodeRecord>,
    trunks: Option<u64>,
    port_count: usize,
    /// If the inventory has to be taken again: the time until which the last one held.
    inventory_doubted: Option<u64>,
    /// The same for a check of one table and of the paths to one host, after a sweep.
    check_wanted: Option<u64>,
    /// Whether every table has once been there, and has passed a check.
    has_been_complete: bool,
    /// Until then, tables come before the next inventory. Otherwise an SM that sweeps all the time
    /// would leave no rate for them.
    inventory_pause: Instant,
    next_node_poll: Instant,
    next_inventory: Instant,
    next_recheck: Instant,
    last_samples: Instant,
    rng: Rng,
}

impl Collection {
    pub fn new(sa: Sa, setup: Arc<CollectorSetup>) -> Self {
        let now = Instant::now();
        Self {
            fetcher: Fetcher {
                sa,
                model: Model::default(),
                sl_pairs: Default::default(),
            },
            declarations: setup.declarations.clone(),
            setup,
            findings: Vec::new(),
            sa_traits: Default::default(),
            sm_watch: SmWatch::default(),
            sm: (0, 0),
            vouched_sm_lid: 0,
            hosts_as_of: 0,
            noticed: BTreeSet::new(),
            inactive: BTreeMap::new(),
            trunks: None,
            port_count: usize::MAX,
            inventory_doubted: Some(0),
            check_wanted: None,
            has_been_complete: false,
            inventory_pause: now,
            next_node_poll: now,
            next_inventory: now,
            next_recheck: now,
            last_samples: now,
            rng: Rng::new(),
        }
    }

    pub fn model(&self) -> &Model {
        &self.fetcher.model
    }

    /// The time until which the model has held, and the LID of the SM that it is from. `None` until
    /// the model has once been complete: nodes would drop another collector's whole snapshot for it.
    pub fn vouch(&mut self) -> Option<(u64, u16)> {
        let doubts = self
            .fetcher
            .model
            .classes
            .values()
            .map(|state| state.doubted);
        let doubts = doubts.chain([self.inventory_doubted, self.check_wanted]);
        let as_of = doubts.flatten().fold(self.hosts_as_of, u64::min);
        if as_of >= self.sm.1 {
            self.vouched_sm_lid = self.sm.0;
        }
        self.has_been_complete
            .then_some((as_of, self.vouched_sm_lid))
    }

    pub fn handle_notice(&mut self, guid: u64) {
        self.noticed.insert(guid);
    }

    /// A new SM may have changed anything.
    pub fn handle_new_sm(&mut self) {
        if self
            .fetcher
            .model
            .classes
            .values()
            .any(ClassState::is_settled)
        {
            log::info!("the SM or the collector's port has changed; fetching all paths again");
        }
        self.fetcher.sa.reconnect();
        self.fetcher.sa.reset_timeout();
        self.sm.1 = unix_ms();
        self.next_node_poll = Instant::now();
        self.doubt_everything();
    }

    fn doubt_inventory(&mut self) {
        self.inventory_doubted.get_or_insert(self.hosts_as_of);
    }

    fn doubt_everything(&mut self) {
        self.doubt_inventory();
        self.doubt_tables();
    }

    fn doubt_tables(&mut self) {
        let since = [self.inventory_doubted, self.check_wanted]
            .into_iter()
            .flatten();
        self.fetcher
            .model
            .doubt_all(since.fold(self.hosts_as_of, u64::min));
        self.fetcher.sl_pairs.clear();
    }

    /// The first half of a round: finds out which hosts have changed, and fetches their paths.
    pub fn follow_changes(&mut self, port: Port) -> Result<()> {
        self.fetcher.sa.port = port;
        self.fetcher.sa.budgets.is_for_changes = true;
        let began = unix_ms();
        self.watch_sm().inspect_err(|_| {
            self.fetcher.sa.reconnect();
            self.sm_watch.handle_silence();
            self.next_node_poll = Instant::now();
        })?;
        if self.inventory_doubted == Some(0) {
            return Ok(());
        }
        let is_polling = Instant::now() >= self.next_node_poll;
        if is_polling {
            self.poll_nodes()?;
        }
        self.look_at_noticed()?;
        // What the SM is working on may change paths, and is examined only afterwards.
        if is_polling && self.sm_watch.is_idle() {
            self.hosts_as_of = began;
        }
        self.fetch_new()
    }

    fn watch_sm(&mut self) -> Result<()> {
        let sa = &mut self.fetcher.sa;
        let lid = sa.sm_lid()?;
        let reading = sa
            .ask_once(&at_lid::<SmInfoRecord>(lid), HEARTBEAT_TIMEOUT)?
            .pop();
        let reading = reading.ok_or_else(|| Error::new(Errno::ENOENT, "the SA knows of no SM"))?;
        match self
            .sm_watch
            .handle_reading(reading, self.port_count, Instant::now())
        {
            SmChange::New => self.handle_new_sm(),
            SmChange::Swept => self.doubt_inventory(),
            SmChange::None if Instant::now() >= self.next_inventory => self.doubt_inventory(),
            SmChange::None => {}
        }
        self.sm.0 = lid;
        Ok(())
    }

    fn poll_nodes(&mut self) -> Result<()> {
        let records = self.fetcher.sa.ask_table(&Request::table::<NodeRecord>())?;
        let pause = Duration::from_secs(records.len() as u64) * NODE_POLL_SHARE / self.setup.rate;
        self.next_node_poll = Instant::now() + pause.max(NODE_POLL_INTERVAL);

        let (nodes, model) = (adapters(records), &mut self.fetcher.model);
        self.noticed.extend(
            model
                .members
                .keys()
                .filter(|guid| !nodes.contains_key(guid)),
        );
        for (guid, node) in nodes {
            match model.members.get(&guid).map(|member| &member.facts) {
                Some(known) if known.node == node => {}
                Some(known)
                    if (NodeRecord {
                        description: node.description.clone(),
                        ..known.node.clone()
                    }) == node =>
                {
                    let attachment = known.attachment.clone();
                    model.set_host(guid, Some(HostFacts { node, attachment }));
                }
                None if self.inactive.get(&guid) == Some(&node) => {}
                _ => drop(self.noticed.insert(guid)),
            }
        }
        Ok(())
    }

    fn look_at_noticed(&mut self) -> Result<()> {
        while let Some(&guid) = self.noticed.first() {
            if self.noticed.len() > SINGLE_HOSTS_MAX || !self.fetcher.sa.budgets.changes.has_room()
            {
                self.doubt_inventory();
                self.fetcher.model.set_host(guid, None);
                self.noticed.remove(&guid);
                continue;
            }
            self.look_at(guid)?;
            self.noticed.remove(&guid);
        }
        Ok(())
    }

    /// Returns whether the host has moved, come or gone.
    fn look_at(&mut self, guid: u64) -> Result<bool> {
        let port = inventory::look_at(&mut self.fetcher.sa, guid)?;
        Ok(self.note(guid, port))
    }

    fn note(&mut self, guid: u64, port: Option<KnownPort>) -> bool {
        self.inactive.remove(&guid);
        let facts = match port {
            Some((node, None)) => self.inactive.insert(guid, node).and(None),
            Some((_, facts)) => facts,
            None => None,
        };
        self.fetcher.model.set_host(guid, facts)
    }

    /// Fetches the paths to and from a few new hosts. Many are left to [`Self::fetch_until`].
    fn fetch_new(&mut self) -> Result<()> {
        let model = &mut self.fetcher.model;
        let with_table = model
            .classes
            .values()
            .filter(|state| state.has_table())
            .count();
        // All paths to one host cost about as much as one class's table.
        if model.unfetched_dests.len() > with_table.max(SINGLE_HOSTS_MAX) || with_table == 0 {
            model.unfetched_dests.clear();
            model.doubt_all(self.hosts_as_of);
        }
        let end = Instant::now() + NODE_POLL_INTERVAL;
        let may_go_on =
            |fetcher: &Fetcher| fetcher.sa.budgets.changes.has_room() && Instant::now() < end;
        while let Some(&dest) = self
            .fetcher
            .model
            .unfetched_dests
            .first()
            .filter(|_| may_go_on(&self.fetcher))
        {
            self.fetcher.fetch_dest(dest)?;
            self.fetcher.model.unfetched_dests.remove(&dest);
        }
        let classes = &self.fetcher.model.classes;
        let new = classes.iter().filter(|(_, state)| state.fetched.is_none());
        let new = Vec::from_iter(new.map(|(&class, _)| class));
        if new.len() > SINGLE_HOSTS_MAX.min(classes.len() / 2) {
            return Ok(());
        }
        for class in new {
            let is_unfetched = |model: &Model| {
                model
                    .classes
                    .get(&class)
                    .is_some_and(|state| state.fetched.is_none())
            };
            while is_unfetched(&self.fetcher.model) && may_go_on(&self.fetcher) {
                self.fetch_step(class)?;
            }
        }
        Ok(())
    }

    /// The second half of a round: samples, and then whatever is doubted or due.
    pub fn fetch_until(&mut self, end: Instant) -> Result<()> {
        if self.sm_watch.is_busy(Instant::now()) {
            return Ok(());
        }
        if self.inventory_doubted.is_none() {
            self.take_samples()?;
        }
        self.fetcher.sa.budgets.is_for_changes = false;
        while self.fetcher.sa.budgets.total.has_room() && self.fetch_next()? && Instant::now() < end
        {
        }
        Ok(())
    }

    /// Returns false if there was nothing to do.
    fn fetch_next(&mut self) -> Result<bool> {
        let now = Instant::now();
        let classes = &self.fetcher.model.classes;
        let first = |is_wanted: fn(&ClassState) -> bool| {
            let wanted = classes.iter().filter(|(_, state)| is_wanted(state));
            wanted
                .min_by_key(|(_, state)| state.doubted.or(state.fetched))
                .map(|(&class, _)| class)
        };
        if self.inventory_doubted.is_some() && now >= self.inventory_pause {
            self.take_inventory()?;
        } else if let Some(class) = first(|state| state.progress.is_some()) {
            self.fetch_step(class)?;
        } else if self.check_wanted.is_some() {
            self.check_paths_to_one_host(None)?;
            self.check_wanted = None;
        } else if let Some(class) = first(|state| state.fetched.is_none()) {
            self.fetch_step(class)?;
        } else if !self.has_been_complete {
            // The check may show that the classes are wrong, and then drops their tables. It
            // can miss that in the host's own class, whose table has that host's slot from another
            // member. So a host of another class follows.
            if let Some(class) = self.check_paths_to_one_host(None)? {
                self.check_paths_to_one_host(Some(class))?;
            }
            let mut classes = self.fetcher.model.classes.values();
            self.has_been_complete = classes.all(|state| state.fetched.is_some());
        } else if let Some(class) = first(|state| state.doubted.is_some()) {
            self.fetch_step(class)?;
        } else if let Some(class) = first(|_| true).filter(|_| now >= self.next_recheck) {
            self.next_recheck = now + self.setup.recheck / classes.len() as u32;
            self.fetch_step(class)?;
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    fn take_inventory(&mut self) -> Result<()> {
        let sa = &mut self.fetcher.sa;
        let own = sa.port.gid().unwrap_or_default();
        let has_qos = sa
            .ask(&Request::get::<ClassPortInfo>())?
            .iter()
            .any(|info: &ClassPortInfo| info.has_qos);
        let probe = Hints {
            pkey: None,
            service_id: Some(0x0106_fffe),
            qos_class: Some(0xffe),
            traffic_class: Some(0xfe),
        };
        let echoes = sa
            .path(own, own, &probe)?
            .map(|record| Echoes::of(&probe, &record));
        let (began, start) = (unix_ms(), Instant::now());
        let inventory = Inventory::take(sa)?;
        // Each port has three records.
        let at_rate = Duration::from_secs(3 * inventory.port_count as u64) / self.setup.rate;
        self.inventory_pause = Instant::now() + 2 * start.elapsed().max(at_rate);
        self.fetcher.model.switch_pkeys = inventory.switch_pkeys;

        self.sa_traits = (has_qos, echoes.unwrap_or_default());
        self.apply_rules();
        let known = self
            .fetcher
            .model
            .members
            .keys()
            .chain(self.inactive.keys());
        for guid in Vec::from_iter(
            known
                .copied()
                .filter(|guid| !inventory.hosts.contains_key(guid)),
        ) {
            self.note(guid, None);
        }
        for (guid, port) in inventory.hosts {
            self.note(guid, Some(port));
        }
        if self
            .trunks
            .replace(inventory.trunks)
            .is_some_and(|old| old != inventory.trunks)
        {
            log::info!("the links between switches have changed; fetching all paths again");
            self.doubt_tables();
        }
        let model = &mut self.fetcher.model;
        if !model.classes.values().any(ClassState::has_table) {
            model.unfetched_dests.clear();
        }
        // The oldest table, and then all paths to one host: between them, the two show a change that
        // affects only some sources, or only some destinations.
        let settled = model.classes.iter().filter(|(_, state)| state.is_settled());
        if let Some((&class, _)) = settled.min_by_key(|(_, state)| state.fetched) {
            model.begin_fetch(class, began);
        }
        let doubted = self.inventory_doubted.take();
        self.check_wanted = self.check_wanted.or(doubted);
        self.hosts_as_of = self.hosts_as_of.max(began);
        self.port_count = inventory.port_count;
        self.next_inventory = Instant::now() + INVENTORY_INTERVAL;
        self.fetcher.sl_pairs.clear();
        Ok(())
    }

    fn apply_rules(&mut self) {
        let ((has_qos, echoes), declared) = (self.sa_traits, &self.declarations);
        let (qos, port_groups) = match (has_qos, declared.qos.clone()) {
            (false, _) => (Qos::Off, Some(Vec::new())),
            (true, Some(policy)) => (Qos::Declared(policy.axes), Some(policy.port_groups)),
            (true, None) => (Qos::Unknown, None),
        };
        let rules = Rules {
            prefix: self.fetcher.sa.port.gid().map_or(0, Gid::prefix),
            coverage: Coverage { qos, echoes },
            sharing: port_groups.filter(|_| declared.routing_allows_sharing),
        };
        if rules != self.fetcher.model.rules && rules.coverage.qos == Qos::Unknown {
            log::warn!("the SA has QoS: without [collector.qos], queries with a service ID or a class go to the SA");
        }
        self.fetcher.model.set_rules(rules);
    }

    fn fetch_step(&mut self, class: Class) -> Result<()> {
        match self.fetcher.fetch_step(class)? {
            Fetched::SourceMoved(guid) => drop(self.look_at(guid)?),
            Fetched::Rerouted => {
                log::info!("paths have changed with no notice; fetching all again");
                self.doubt_everything();
            }
            Fetched::AsExpected => {}
        }
        Ok(())
    }

    /// Chooses a host that is not of the class `except`, and returns the host's class.
    fn check_paths_to_one_host(&mut self, except: Option<Class>) -> Result<Option<Class>> {
        let model = &self.fetcher.model;
        let dests = model
            .members
            .iter()
            .map(|(&guid, member)| (guid, member.class))
            .filter(|(guid, class)| {
                !model.unfetched_dests.contains(guid) && Some(*class) != except
            });
        let Some((dest, class)) = self.rng.choice(Vec::from_iter(dests)) else {
            return Ok(None);
        };
        for query in self.fetcher.check_paths_to(dest)? {
            self.investigate(&query)?;
        }
        Ok(Some(class))
    }

    fn take_samples(&mut self) -> Result<()> {
        let elapsed = self.last_samples.elapsed().min(Duration::from_secs(1));
        let count = (elapsed.as_secs_f64() * f64::from(self.setup.samples)) as u32;
        if count == 0 {
            return Ok(());
        }
        self.last_samples = Instant::now();
        let wrong = self.fetcher.check_samples(&mut self.rng, count)?;
        wrong.map_or(Ok(()), |query| self.investigate(&query))
    }

    fn investigate(&mut self, query: &PathQuery) -> Result<()> {
        if self.look_at(query.source)? | self.look_at(query.dest)? {
            return Ok(());
        }
        let Some(cause) = self.fetcher.find_cause(query)? else {
            return Ok(());
        };
        if let Cause::SourcesDiffer(other) = cause {
            // Any of the three may have changed while the SA was being asked.
            if self.look_at(other)? | self.look_at(query.source)? | self.look_at(query.dest)? {
                return Ok(());
            }
        }
        self.fetcher.sa.count(Stat::CollectorMismatches);
        let model = &mut self.fetcher.model;
        let (source, dest) = (model.gid(query.source), model.gid(query.dest));
        let finding = match cause {
            Cause::Gap(class) => {
                model
                    .classes
                    .entry(class)
                    .and_modify(|state| state.doubted = Some(self.hosts_as_of));
                return Ok(());
            }
            Cause::HintsDiffer if self.sa_traits.0 => {
                self.declarations.qos = None;
                format!(
                    "[collector.qos] lacks a range: the SA tells {:x?} from others",
                    query.hints
                )
            }
            Cause::SourcesDiffer(_) => {
                self.declarations.routing_allows_sharing = false;
                format!("routing or port-groups is wrong: {source} has another path to {dest} than its neighbours")
            }
            // QoS may have been turned on.
            Cause::Outdated | Cause::HintsDiffer => {
                log::info!("the path from {source} to {dest} has changed with no notice; fetching all again");
                self.doubt_everything();
                return Ok(());
            }
        };
        let finding = format!("{finding}; each port now gets its own table");
        log::error!("the collector: {finding}");
        self.findings.push(finding);
        self.apply_rules();
        Ok(())
    }
}
