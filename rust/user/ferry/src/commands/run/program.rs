// SPDX-License-Identifier: GPL-2.0

//! Telling from a program's file whether ld.so will preload a library into it.
//!
//! The answer decides only whether to warn, so whatever cannot be read counts as no obstacle.

use std::{
    env,
    ffi::OsStr,
    fs::File,
    io::Read,
    iter,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::ensure;
use elf::{
    abi::{DT_NEEDED, PT_INTERP},
    endian::AnyEndian,
    ElfStream,
};
use nix::unistd::{getgid, getuid};
use rustix::fs::{access, getxattr, statvfs, Access, Mode, StatVfsMountFlags};

/// How much of a script's first line the kernel reads.
const BINPRM_BUF_SIZE: u64 = 256;
/// How many scripts the kernel follows to reach a binary.
const MAX_SCRIPTS: usize = 5;

/// The file that execvp() will run.
pub fn find(name: &Path) -> Option<PathBuf> {
    let can_run = |file: &PathBuf| file.is_file() && access(file, Access::EXEC_OK).is_ok();
    if name.as_os_str().as_bytes().contains(&b'/') {
        return Some(name.into()).filter(can_run);
    }
    let path = env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    let mut files = env::split_paths(&path).map(|directory| directory.join(name));
    files.find(can_run)
}

/// Fails with the cause and a remedy if the program will run without preloaded libraries.
pub fn check_takes_preload(program: &Path) -> anyhow::Result<()> {
    let files = iter::successors(Some(program.to_owned()), |file| interpreter(file));
    let binary = files.take(MAX_SCRIPTS + 1).last().unwrap_or_default();
    let name = binary.display();
    ensure!(
        !is_static(&binary),
        "{name} is statically linked; use a dynamically linked build"
    );
    check_gains_no_privilege(&binary)
}

/// The interpreter, if the file is a script.
fn interpreter(file: &Path) -> Option<PathBuf> {
    // Opening a FIFO would block.
    let file = file.is_file().then(|| File::open(file))?.ok()?;
    let mut start = Vec::new();
    file.take(BINPRM_BUF_SIZE).read_to_end(&mut start).ok()?;
    let line = start
        .strip_prefix(b"#!")?
        .split(|&byte| byte == b'\n')
        .next()?;
    let mut words = line.split(|byte| b" \t".contains(byte));
    Some(OsStr::from_bytes(words.find(|word| !word.is_empty())?).into())
}

fn open_elf(binary: &Path) -> Option<ElfStream<AnyEndian, File>> {
    ElfStream::open_stream(binary.is_file().then(|| File::open(binary))?.ok()?).ok()
}

fn is_static(binary: &Path) -> bool {
    open_elf(binary)
        .is_some_and(|elf| (elf.segments().iter()).all(|segment| segment.p_type != PT_INTERP))
}

/// Whether the binary itself needs a library whose name starts with one of `libraries`.
pub fn links_any(binary: &Path, libraries: &[&str]) -> bool {
    let search = || {
        let mut elf = open_elf(binary)?;
        let needed = elf
            .dynamic()
            .ok()??
            .iter()
            .filter(|entry| entry.d_tag == DT_NEEDED);
        let offsets = Vec::from_iter(needed.map(|entry| entry.d_val() as usize));
        let (_, strings) = elf.dynamic_symbol_table().ok()??;
        let mut names = offsets.into_iter().flat_map(|offset| strings.get(offset));
        Some(names.any(|name| libraries.iter().any(|library| name.starts_with(library))))
    };
    search().unwrap_or(false)
}

/// ld.so ignores the paths in LD_PRELOAD if exec gives the process an ID or a capability that its
/// user lacks.
fn check_gains_no_privilege(binary: &Path) -> anyhow::Result<()> {
    let (Ok(file), Ok(mount)) = (binary.metadata(), statvfs(binary)) else {
        return Ok(());
    };
    if mount.f_flag.contains(StatVfsMountFlags::NOSUID) {
        return Ok(());
    }
    let (name, mode) = (binary.display(), Mode::from_raw_mode(file.mode()));
    ensure!(
        !mode.contains(Mode::SUID) || file.uid() == getuid().as_raw(),
        "{name} is set-user-ID; run ferry as that file's owner"
    );
    ensure!(
        !mode.contains(Mode::SGID | Mode::XGRP) || file.gid() == getgid().as_raw(),
        "{name} is set-group-ID; run ferry with that file's group as the primary group"
    );
    let has_capabilities = getxattr(binary, "security.capability", &mut [0u8; 0]).is_ok();
    ensure!(
        !has_capabilities || getuid().is_root(),
        "{name} has file capabilities; run ferry as root, or use a copy with ambient capabilities"
    );
    Ok(())
}
