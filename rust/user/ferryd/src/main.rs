// SPDX-License-Identifier: GPL-2.0

//! The command line of `ferryd`.

use std::{
    io::{self, BufWriter, ErrorKind, Write},
    path::PathBuf,
    process::ExitCode,
};

use clap::{CommandFactory, Parser, ValueHint};
use ferry_netlink::daemon::socket_dir;
use ferryd::{
    config::{Settings, WantedSetting},
    daemon,
    formats::{hosts::Hosts, routes::Dump, Input, Problems},
    logging, look_up,
    setup::{CommandLine, Setup},
};
use log::LevelFilter;

#[derive(Parser)]
#[command(version, about)]
struct Arguments {
    /// Read this file instead of /etc/rdma/ferryd.toml
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// Look in this hosts file before any other provider; may be repeated
    #[arg(long, value_name = "FILE")]
    hosts: Vec<PathBuf>,

    /// Preload the paths of this OpenSM dump; may be repeated
    #[arg(long, value_name = "FILE")]
    routes: Vec<PathBuf>,

    /// Make the sockets here instead of in /run
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    socket_dir: Option<PathBuf>,

    /// error, warn, info or debug
    #[arg(long, value_name = "LEVEL", value_parser = log_level)]
    log_level: Option<LevelFilter>,

    /// Only check the files, and print the entries of those given with --hosts
    #[arg(long)]
    check: bool,

    /// Only print the snapshots' path for each line of this file: SGID DGID [HINT=VALUE]...
    #[arg(long, value_name = "FILE", conflicts_with_all = ["check", "module_parameters"])]
    look_up: Option<PathBuf>,

    /// Only print [settings] as parameters of the module, for modprobe
    #[arg(long, conflicts_with_all = ["check", "hosts", "routes"])]
    module_parameters: bool,

    /// Print the completion script for a shell
    #[arg(long, value_name = "SHELL", exclusive = true)]
    completions: Option<clap_complete::Shell>,
}

fn log_level(text: &str) -> Result<LevelFilter, &'static str> {
    text.parse()
        .map_err(|_| "the levels are error, warn, info and debug")
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let command_line = CommandLine {
        config: arguments.config,
        hosts: arguments.hosts,
        routes: arguments.routes,
        socket_dir: arguments.socket_dir.unwrap_or_else(socket_dir),
        log_level: arguments.log_level,
    };
    let log_level = arguments.log_level.unwrap_or(LevelFilter::Info);
    logging::start(log_level.max(LevelFilter::Error));

    let outcome = match (arguments.completions, arguments.look_up) {
        (Some(shell), _) => print_completions(shell),
        (_, Some(file)) => look_up::run(&command_line, &file),
        _ if arguments.check => check_files(&command_line),
        _ if arguments.module_parameters => print_parameters(&command_line),
        _ => daemon::run(command_line),
    };
    let is_broken_pipe = |error: &io::Error| error.kind() == ErrorKind::BrokenPipe;
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.downcast_ref().is_some_and(is_broken_pipe) => ExitCode::SUCCESS,
        Err(error) => {
            logging::report(&error);
            ExitCode::FAILURE
        }
    }
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "ferryd", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

/// Prints only names from the module's table and numbers, so a shell can take the output as it is.
fn print_parameters(command_line: &CommandLine) -> anyhow::Result<()> {
    let settings = command_line.read_config(Settings::read)?;
    let parameter = |line: &WantedSetting| format!("{}={}", line.setting.name, line.value);
    let parameters: Vec<_> = settings.wanted.iter().map(parameter).collect();
    writeln!(io::stdout(), "{}", parameters.join(" "))?;
    Ok(settings.refusals.into_result()?)
}

/// Checks the files that are named or, if none is, those that the daemon would read.
fn check_files(command_line: &CommandLine) -> anyhow::Result<()> {
    let mut problems = Problems::default();
    let names_data = !command_line.hosts.is_empty() || !command_line.routes.is_empty();
    if command_line.config.is_some() || !names_data {
        let configuration = CommandLine {
            hosts: Vec::new(),
            routes: Vec::new(),
            ..command_line.clone()
        };
        let setup = Setup::load(&configuration, &[]);
        problems.record(setup.and_then(Setup::check));
    }
    for file in &command_line.routes {
        problems.record(Input::open(file).and_then(|input| Dump::read(input, &[])));
    }
    let hosts = problems.record(Hosts::load(&command_line.hosts));
    problems.into_result()?;

    let mut stdout = BufWriter::new(io::stdout().lock());
    write!(stdout, "{}", hosts.unwrap_or_default())?;
    Ok(stdout.flush()?)
}
