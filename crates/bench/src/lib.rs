//! `vrdma bench`: drives a real daemon through the front end without a VM.
//!
//! Every figure is a ratio to a baseline that is measured in turns with it, on the same two cores.
//!
//! | module | holds |
//! | --- | --- |
//! | `rig` | the daemon under test, and the two cores |
//! | `stream` | a pipelined run of requests, which most cases time |
//! | `baseline` | what the machine can do without vrdma |
//! | `copy`, `small`, `crowd`, `workers`, `hooks`, `infiniband`, `options`, `cost` | the cases |
//! | `between` | WRITEs through an uplink |
//! | `report` | medians, targets and output |

#![forbid(unsafe_code)]

mod baseline;
mod between;
mod copy;
mod cost;
mod crowd;
mod hooks;
mod infiniband;
mod options;
mod report;
mod rig;
mod small;
mod stream;
mod workers;

use std::io;
use std::path::PathBuf;

use clap::ValueEnum;

use report::Report;
use rig::Rig;

/// Why the benchmark could not run.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The daemon and the guest can't each have a core.
    #[error("the benchmark needs two cores, and this process may use only one")]
    OneCore,
    /// The daemon didn't come up.
    #[error("the daemon under test did not start; run `vrdma serve` to see why")]
    NoDaemon,
    /// A request failed, or left the wrong bytes.
    #[error("the benchmark's {0} went wrong")]
    Wrong(&'static str),
    /// The device refused something.
    #[error(transparent)]
    Guest(#[from] vrdma_frontend::Error),
    /// The daemon refused a rule or a capture.
    #[error(transparent)]
    Control(#[from] vrdma_control::Error),
    /// The operating system refused something.
    #[error("{0}")]
    Io(#[from] io::Error),
}

type Result<T> = std::result::Result<T, Error>;

/// A group of cases.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Group {
    /// Large messages, against memcpy
    Copy,
    /// Bandwidth by message size, against memcpy
    Sizes,
    /// Latency and message rate, against a cache line and a bare ring
    Small,
    /// One QP among many, and many at once
    Crowd,
    /// Sixteen guests, with one worker and with two
    Workers,
    /// Traffic beside a rule or a capture that does not select it
    Hooks,
    /// InfiniBand ports, against Ethernet ones
    Infiniband,
    /// On-demand paging and the sanitizer, against their absence
    Options,
    /// Idle time, memory, and the time that set-up takes
    Cost,
}

/// The command line of `vrdma bench`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print one JSON document instead of a table
    #[arg(long)]
    json: bool,
    /// How often to measure each case
    #[arg(long, value_name = "N", default_value_t = 9, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// Run only this group of cases (repeatable)
    #[arg(long, value_name = "GROUP")]
    only: Vec<Group>,
    /// Only time 1 MiB WRITEs between guests on these sockets of two running daemons
    #[arg(long, value_names = ["FROM", "TO"], num_args = 2, conflicts_with_all = ["json", "runs", "only"])]
    between: Vec<PathBuf>,
}

/// Runs the benchmark. A missed target is reported, and is no error.
pub fn run(args: &Args) -> Result<()> {
    if let [from, to] = &args.between[..] {
        println!("{:.1} MiB/s", between::rate(from, to)?);
        return Ok(());
    }
    let cores = rig::Cores::claim()?;
    let mut report = Report::new(args.runs.into(), !args.json);
    for group in Group::value_variants() {
        if args.only.is_empty() || args.only.contains(group) {
            let rig = Rig::start(cores)?;
            match group {
                Group::Copy => copy::run(&rig, &mut report),
                Group::Sizes => copy::run_by_size(&rig, &mut report),
                Group::Small => small::run(&rig, &mut report),
                Group::Crowd => crowd::run(&rig, &mut report),
                Group::Workers => workers::run(&rig, &mut report),
                Group::Hooks => hooks::run(&rig, &mut report),
                Group::Infiniband => infiniband::run(cores, &mut report),
                Group::Options => options::run(&rig, &mut report),
                Group::Cost => cost::run(&rig, &mut report),
            }?;
        }
    }
    Ok(report.finish()?)
}
