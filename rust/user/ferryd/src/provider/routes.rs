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
use ferry_netlink::{Gid, PathRecord, Port, FULL_MEMBER};
use serde::Deserialize;

use super::{is_missing, LoadContext, Preload, Provider};
use crate::{
    formats::{routes::Dump, FilePosition, Input, Problems},
    lock,
};

/// A `routes` provider. It answers no question, and only preloads.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RouteDump {
    file: PathBuf,
    /// `None` while the file is missing. Only the methods that may block take this lock.
    #[serde(skip)]
    loaded: Mutex<Option<LoadedDump>>,
    /// Kept outside `loaded`, whose lock is held for as long as a dump takes to read, so that the
    /// main thread can read it.
    #[serde(skip)]
    is_loaded: AtomicBool,
}

struct LoadedDump {
    /// The ports whose blocks were kept.
    guids: Vec<u64>,
    dump: Dump,
    /// The file's modification time.
    written: SystemTime,
}

impl RouteDump {
    pub fn new(file: PathBuf) -> Self {
        Self {
            file,
            ..Self::default()
        }
    }

    /// Reads the file, keeping the blocks of the ports with these GUIDs.
    fn read(&self, guids: Vec<u64>) -> Result<LoadedDump, Problems> {
        // Take the time first, so that a file that is replaced meanwhile seems older and not newer.
        let written = fs::metadata(&self.file).and_then(|metadata| metadata.modified());
        let dump = Dump::read(Input::open(&self.file)?, &guids)?;
        let written = written.map_err(|error| FilePosition::file(&self.file).problem(error))?;
        Ok(LoadedDump {
            guids,
            dump,
            written,
        })
    }
}

impl Provider for RouteDump {
    fn load(&mut self, context: &LoadContext) -> Result<(), Problems> {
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
        let infiniband = ports.iter().filter(|port| port.is_infiniband());
        let loaded = self.read(infiniband.filter_map(Port::gid).map(Gid::guid).collect())?;
        let count = loaded.dump.guids.len();
        log::info!("read {count} ports from {}", self.file.display());
        *lock(&self.loaded) = Some(loaded);
        self.is_loaded.store(true, Ordering::Release);
        Ok(())
    }

    fn has_paths(&self) -> bool {
        self.is_loaded.load(Ordering::Acquire)
    }

    fn preload(&self, port: &Port, pkey: Option<u16>) -> anyhow::Result<Option<Preload>> {
        let sgid = port.gid().context("the port has no GID")?;
        let mut loaded = lock(&self.loaded);
        let Some(loaded) = &mut *loaded else {
            return Ok(None);
        };
        // The port was not there when the file was read, so its block was not kept.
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
        // A DLID without a block of its own is one of a port's further LIDs, and is skipped.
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

/// The P_Key to give the dump's paths. The dump says nothing of partitions, and a limited member
/// reaches only some of the ports in it. So a limited membership is used only if the admin has
/// `assigned` the partition.
fn partition_of_dump(port: &Port, assigned: Option<u16>) -> anyhow::Result<u16> {
    let pkey = port
        .membership_or_first(assigned)
        .context("the port has no P_Key")?;
    ensure!(
        assigned.is_some() || pkey & FULL_MEMBER != 0,
        "the port is a limited member of its first partition ({pkey:#06x}); give the provider a pkey"
    );
    Ok(pkey)
}
