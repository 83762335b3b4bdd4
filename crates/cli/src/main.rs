//! The `vrdma` program: parses the command line, and hands each subcommand to its owner.

mod control;
mod logging;
mod manual;
mod serve;

use std::error::Error;
use std::process::ExitCode;
use std::{io, iter};

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// A paravirtual RDMA adapter for QEMU guests, and a lab to use it in
#[derive(Parser)]
#[command(name = "vrdma", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve the adapter to guests over vhost-user
    Serve(serve::Options),
    /// Boot guests that have the adapter, and run commands in them
    #[command(subcommand)]
    Lab(Box<vrdma_lab::Command>),
    /// Measure the daemon beside memcpy and the cores' own limits
    Bench(vrdma_bench::Args),
    #[command(flatten)]
    Control(control::Command),
    /// Check that this host can run a lab
    Doctor(vrdma_lab::Doctor),
    #[command(flatten)]
    Manual(manual::Command),
}

/// Runs a subcommand, and returns the program's exit status.
fn run(command: Command) -> Result<u8, Box<dyn Error>> {
    match command {
        Command::Serve(options) => serve::run(&options).map(|()| 0),
        Command::Lab(command) => Ok(vrdma_lab::run(*command)?),
        Command::Bench(args) => Ok(vrdma_bench::run(&args).map(|()| 0)?),
        Command::Control(command) => control::run(command).map(|()| 0),
        Command::Doctor(doctor) => Ok(doctor.run()?),
        Command::Manual(command) => manual::run(command, Cli::command()).map(|()| 0),
    }
}

fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return usage_error(&error),
    };
    ExitCode::from(run(cli.command).unwrap_or_else(|error| {
        if reader_has_left(error.as_ref()) {
            // It has seen enough: end as SIGPIPE would have it.
            return 141;
        }
        eprintln!("vrdma: {error}");
        error
            .downcast_ref()
            .map_or(1, vrdma_lab::Error::exit_status)
    }))
}

/// Whether the failure is a broken pipe on our own output, rather than on a socket or a file.
fn reader_has_left(error: &(dyn Error + 'static)) -> bool {
    let broken_pipe = iter::successors(Some(error), |&error| error.source())
        .filter_map(|error| error.downcast_ref::<io::Error>())
        .any(|error| error.kind() == io::ErrorKind::BrokenPipe);
    // With no events asked for, only an error or a hang-up counts as ready.
    let (stdout, stderr, none) = (io::stdout(), io::stderr(), PollFlags::empty());
    let mut outputs = [PollFd::new(&stdout, none), PollFd::new(&stderr, none)];
    broken_pipe && poll(&mut outputs, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}

/// Prints help as it is, and a mistake as one line like any other error.
fn usage_error(error: &clap::Error) -> ExitCode {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        error.exit();
    }
    let text = error.to_string();
    let paragraphs: Vec<_> = text
        .trim_start_matches("error: ")
        .split("\n\n")
        .take_while(|part| !part.starts_with("Usage:") && !part.starts_with("For more"))
        .map(|part| part.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect();
    eprintln!("vrdma: {}; see --help", paragraphs.join("; "));
    ExitCode::from(2)
}
