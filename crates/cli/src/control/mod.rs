//! The subcommands that talk to a running daemon.

mod capture;
mod daemon;
mod metrics;
mod status;
mod table;
mod top;

use std::error::Error;
use std::fmt::Display;
use std::io::{self, Write};

use clap::{Subcommand, ValueEnum};
use serde::Serialize;
use vrdma_control::{Client, Fault, Request, Rule, Status, Why};

use daemon::{Access, Daemon};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

#[derive(Subcommand)]
pub enum Command {
    /// Show guests, ports, GIDs and QPs
    Status {
        /// Print JSON, with every counter
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// Explain recent failures and drops, and what is stuck
    Why {
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Then forget them, so that the next time shows only what is new
        #[arg(long)]
        clear: bool,
        /// Show only the sanitizer's findings, and forget them, so that they fail no lab
        #[arg(long, conflicts_with = "clear")]
        take_misuses: bool,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// Show live rates of ports and QPs
    Top(top::Options),
    /// Print the counters in Prometheus' format, or serve them
    Metrics(metrics::Options),
    /// Pull a port's cable, or plug it in
    Link {
        /// The port, such as g0:1
        #[arg(value_name = "GUEST:PORT", value_parser = port)]
        port: (String, u8),
        state: LinkState,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// Break requests, verbs, links and devices on purpose
    Fault {
        #[command(subcommand)]
        command: FaultCommand,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// Vary timing and order within what the specification allows
    Chaos {
        #[arg(value_name = "SEED|off", value_parser = seed)]
        seed: Seed,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// Put the rules, the links, chaos and `why` back as they were at the start
    Reset {
        #[command(flatten)]
        daemon: Daemon,
    },
    /// Write the packets that a wire would carry as pcapng, until Ctrl-C
    Capture(capture::Options),
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum LinkState {
    Up,
    Down,
}

#[derive(Clone, Copy)]
pub struct Seed(Option<u64>);

#[derive(Subcommand)]
#[expect(
    clippy::large_enum_variant,
    reason = "there is one, and clap parses no box"
)]
pub enum FaultCommand {
    /// Put a rule in force, and print its number
    Add {
        /// Such as op=write,nth=50,status=remote-access
        rule: Rule,
    },
    /// Show the rules, and how often each has fired
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove a rule, or all
    Clear {
        /// The rule's number
        id: Option<u32>,
    },
}

fn port(text: &str) -> std::result::Result<(String, u8), &'static str> {
    let parts = text.rsplit_once(':');
    let port = parts.and_then(|(guest, port)| Some((guest.into(), port.parse().ok()?)));
    port.ok_or("give a guest and a port's number, as in g0:1")
}

fn seed(text: &str) -> std::result::Result<Seed, &'static str> {
    match text.parse() {
        Ok(seed) => Ok(Seed(Some(seed))),
        Err(_) if text == "off" => Ok(Seed(None)),
        Err(_) => Err("give a whole number, or off"),
    }
}

pub fn run(command: Command) -> Result {
    match command {
        Command::Status { json, daemon } => {
            let status: Status = daemon
                .connect(Access::Read)?
                .ask(&Request::Status { brief: false })?;
            show(json, &status, status::render)
        }
        Command::Why {
            json,
            clear,
            take_misuses,
            daemon,
        } => {
            let (access, request) = match (clear, take_misuses) {
                (_, true) => (Access::Change, Request::TakeMisuses {}),
                (true, _) => (Access::Change, Request::Why { clear }),
                _ => (Access::Read, Request::Why { clear }),
            };
            let why: Why = daemon.connect(access)?.ask(&request)?;
            show(json, &why, |why| match why.is_empty() {
                true => "nothing has failed, and nothing is stuck\n".into(),
                false => why.to_string(),
            })
        }
        Command::Link {
            port: (guest, port),
            state,
            daemon,
        } => {
            let up = state == LinkState::Up;
            Ok(daemon
                .connect(Access::Change)?
                .ask(&Request::Link { guest, port, up })?)
        }
        Command::Fault { command, daemon } => {
            let access = match command {
                FaultCommand::List { .. } => Access::Read,
                _ => Access::Change,
            };
            fault(command, &mut daemon.connect(access)?)
        }
        Command::Chaos { seed, daemon } => Ok(daemon
            .connect(Access::Change)?
            .ask(&Request::Chaos { seed: seed.0 })?),
        Command::Reset { daemon } => Ok(daemon.connect(Access::Change)?.ask(&Request::Reset {})?),
        Command::Top(options) => top::run(&options),
        Command::Metrics(options) => metrics::run(&options),
        Command::Capture(options) => capture::run(options),
    }
}

fn fault(command: FaultCommand, client: &mut Client) -> Result {
    let (request, json) = match command {
        FaultCommand::Add { rule } => {
            let fault: Fault = client.ask(&Request::FaultAdd { rule: rule.into() })?;
            return print(format_args!("{}\n", fault.id));
        }
        FaultCommand::List { json } => (Request::FaultList {}, json),
        FaultCommand::Clear { id } => (Request::FaultClear { id }, false),
    };
    let faults: Vec<Fault> = client.ask(&request)?;
    show(json, &faults, |faults| {
        faults.iter().map(|fault| format!("{fault}\n")).collect()
    })
}

fn show<T: Serialize>(json: bool, report: &T, render: impl FnOnce(&T) -> String) -> Result {
    print(match json {
        true => serde_json::to_string_pretty(report)? + "\n",
        false => render(report),
    })
}

fn print(text: impl Display) -> Result {
    let mut output = io::stdout().lock();
    write!(output, "{text}")?;
    Ok(output.flush()?)
}
