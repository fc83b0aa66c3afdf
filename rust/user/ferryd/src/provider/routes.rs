// SPDX-License-Identifier: GPL-2.0

//! Paths from OpenSM's dump, preloaded into the kernel.

use std::{
    fs,
    path::PathBuf,
    sync::{
        atomic::{AtomicBool, Ordering},
        Mutex,
    },
    time::SystemTime,
};

use anyhow::{ensure, Context as _};
use ferry_netlink::{
    port::{Port, FULL_MEMBER},
    Gid, PathRecord,
};
use serde::Deserialize;

use super::{is_missing, Context, Preload, Provider};
use crate::{
    formats::{routes::Dump, Input, Place, Problems},
    lock,
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RouteDump {
    file: PathBuf,
    #[serde(skip)]
    loaded: Mutex<Loaded>,
    /// Apart from `loaded`, whose lock is held for as long as a dump takes to read.
    #[serde(skip)]
    is_loaded: AtomicBool,
}

struct Loaded {
    /// The ports whose blocks were kept.
    guids: Vec<u64>,
    dump: Dump,
    written: SystemTime,
}

impl Default for Loaded {
    fn default() -> Self {
        Self {
            guids: Vec::new(),
            dump: Dump::default(),
            written: SystemTime::UNIX_EPOCH,
        }
    }
}

impl RouteDump {
    pub fn new(file: PathBuf) -> Self {
        Self {
            file,
            loaded: Mutex::default(),
            is_loaded: AtomicBool::new(false),
        }
    }

    fn read(&self, guids: Vec<u64>) -> Result<Loaded, Problems> {
        // Taken first, so that a file replaced meanwhile seems older and not newer.
        let written = fs::metadata(&self.file).and_then(|metadata| metadata.modified());
        let dump = Dump::read(Input::open(&self.file)?, &guids)?;
        let written = written.map_err(|error| Place::file(&self.file).problem(error))?;
        Ok(Loaded {
            guids,
            dump,
            written,
        })
    }
}

impl Provider for RouteDump {
    fn load(&mut self, context: &Context) -> Result<(), Problems> {
        self.file = context.path(&self.file);
        self.load_missing(context.ports)
    }

    fn missing_files(&self) -> Vec<PathBuf> {
        Vec::from_iter((!self.has_paths()).then(|| self.file.clone()))
    }

    fn load_missing(&self, ports: &[Port]) -> Result<(), Problems> {
        if is_missing(&self.file) {
            return Ok(());
        }
        let gids = ports
            .iter()
            .filter(|port| port.is_infiniband())
            .filter_map(Port::gid);
        let loaded = self.read(gids.map(Gid::guid).collect())?;
        log::info!(
            "read {} ports from {}",
            loaded.dump.guids.len(),
            self.file.display()
        );
        *lock(&self.loaded) = loaded;
        self.is_loaded.store(true, Ordering::Release);
        Ok(())
    }

    fn has_paths(&self) -> bool {
        self.is_loaded.load(Ordering::Acquire)
    }

    fn preload(&self, port: &Port, pkey: Option<u16>) -> anyhow::Result<Option<Preload>> {
        let sgid = port.gid().context("the port has no GID")?;
        let mut loaded = lock(&self.loaded);
        if !loaded.guids.contains(&sgid.guid()) {
            *loaded = self.read([&loaded.guids[..], &[sgid.guid()]].concat())?;
        }
        let Some(block) = loaded.dump.blocks.get(&sgid.guid()) else {
            return Ok(None);
        };
        ensure!(
            u32::from(block.lid) == port.lid,
            "{} is out of date: it gives the port LID {}, not {}",
            self.file.display(),
            block.lid,
            port.lid
        );

        let pkey = partition_of_dump(port, pkey)?;
        // A row without a header of its own is one of a port's further LIDs.
        let records = block.routes.iter().filter_map(|route| {
            let dgid = Gid::new(sgid.prefix(), *loaded.dump.guids.get(&route.dlid)?);
            Some(PathRecord {
                sgid,
                dgid,
                slid: block.lid,
                dlid: route.dlid,
                reversible: true,
                pkey,
                sl: route.sl,
                mtu: route.mtu,
                rate: route.rate,
                // As from OpenSM, a path that crosses no link has no lifetime.
                packet_life: if dgid == sgid { 0 } else { port.subnet_timeout },
                ..PathRecord::default()
            })
        });
        Ok(Some(Preload {
            records: records.collect(),
            written: loaded.written,
        }))
    }
}

/// The dump says nothing of partitions. A limited member reaches only some of
/// the ports in it, so for one the admin has to vouch by naming the partition.
fn partition_of_dump(port: &Port, assigned: Option<u16>) -> anyhow::Result<u16> {
    let wanted = assigned.or(port.pkeys.first().copied());
    let pkey = wanted
        .and_then(|pkey| port.membership(pkey))
        .context("the port has no P_Key")?;
    ensure!(
        assigned.is_some() || pkey & FULL_MEMBER != 0,
        "the port is a limited member of its first partition ({pkey:#06x}); give the provider a pkey"
    );
    Ok(pkey)
}
