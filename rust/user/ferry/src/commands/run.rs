// SPDX-License-Identifier: GPL-2.0

//! `ferry run`: becomes a program whose TCP sockets are Ferry's, and whose SA queries and
//! `rdma_getaddrinfo()` calls go to ferryd.
//!
//! Nothing that keeps the program from Ferry keeps it from running, since it works on TCP too.

mod library;
mod program;

use std::{
    convert::Infallible,
    ffi::{CString, OsString},
    io::{self, Write},
    os::unix::ffi::OsStrExt,
    path::Path,
    process,
};

use anyhow::{ensure, Context};
use clap::ValueHint;
use ferry_netlink::text::printable;
use nix::{errno::Errno, unistd::execvp};

use crate::{sigpipe, sockets};

// The exit statuses of env(1).
const CANNOT_RUN: i32 = 126;
const NOT_FOUND: i32 = 127;

#[derive(clap::Args)]
pub struct Arguments {
    /// The program, and its own options and arguments
    #[arg(
        required = true,
        trailing_var_arg = true,
        value_name = "PROGRAM",
        value_hint = ValueHint::CommandWithArguments
    )]
    command: Vec<OsString>,
}

/// Does not return if there is a program to run.
pub fn run(Arguments { command }: Arguments) -> anyhow::Result<()> {
    let name = Path::new(command.first().context("name a program")?);
    // Preload in any case: the program's children may be able to use the library, and the module
    // may be loaded later.
    let preloaded = library::preload();
    // For a program that cannot be run, the error of exec is all there is to say.
    if let Some(file) = program::find(name) {
        if let Err(obstacle) = preloaded.and_then(|()| check(&file)) {
            say(&format!("{} will use TCP: {obstacle:#}", name.display()));
        }
    }
    let Err(errno) = exec(&command);
    say(&format!("cannot run {}: {}", name.display(), errno.desc()));
    process::exit(match errno {
        Errno::ENOENT => NOT_FOUND,
        _ => CANNOT_RUN,
    })
}

fn check(file: &Path) -> anyhow::Result<()> {
    program::check_takes_preload(file)?;
    // Such a program is run for the SA's proxy or for the fabric's names, which need no sockets.
    let is_for_fabric = || program::links_any(file, &["libibumad.so", "librdmacm.so"]);
    ensure!(
        !sockets::is_module_absent() || is_for_fabric(),
        sockets::NOT_LOADED
    );
    Ok(())
}

/// The standard library's exec would reset SIGPIPE to its default.
fn exec(command: &[OsString]) -> nix::Result<Infallible> {
    let words = command.iter().map(|word| CString::new(word.as_bytes()));
    let words: Vec<_> = words.collect::<Result<_, _>>().or(Err(Errno::EINVAL))?;
    let name = words.first().ok_or(Errno::ENOENT)?;
    sigpipe::as_inherited(|| execvp(name, &words))
}

/// Unlike `eprintln!`, this does not panic if standard error is full or has no reader.
fn say(message: &str) {
    let line = format!("ferry: {}\n", printable(message));
    let _ = io::stderr().write_all(line.as_bytes());
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;

    use clap::Parser;

    use super::*;
    use crate::commands::Command;

    #[test]
    fn every_word_after_the_program_is_the_programs() {
        for first in [&b"--json"[..], b"-n", b"--help", b"--", b"", b"\xff"] {
            let command = [b"ls", first, b"-H"].map(OsStr::from_bytes);
            let words = ["ferry", "run"].map(OsStr::new).into_iter().chain(command);
            let arguments = crate::Arguments::try_parse_from(words).unwrap();
            assert!(matches!(arguments.command, Command::Run(run) if run.command == command));
        }
    }
}
