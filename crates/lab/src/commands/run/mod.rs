//! `lab run`: a lab that lasts as long as one command.

mod input;
mod jobs;
mod output;
mod progress;

use std::ffi::OsString;
use std::io::{self, IsTerminal, Read};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::time::Duration;
use std::{process, thread};

use clap::Args;
use vrdma_control::parse_seconds;

use self::jobs::Jobs;
use self::output::Labelled;
use self::progress::Progress;
use super::background::report;
use super::order::Order;
use crate::agent::client::{BlockingStdin, Remote};
use crate::agent::launch::Launch;
use crate::clock::{POLL, Stopwatch, wait_until};
use crate::error::{Context, Error, Result};
use crate::image::Cache;
use crate::lab::{Ending, Lab};
use crate::logs::say;
use crate::options::{Environment, LabOptions};
use crate::plan::{Plan, guest_name};

/// How long the last output of guests that were stopped may take to be written.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// The options of `lab run`.
#[derive(Args, Debug)]
#[group(skip)]
pub struct Run {
    /// Fail with status 124 if the commands take longer, as in 600 (seconds) or 10m
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    timeout: Option<Duration>,
    /// Let the other guests go on when one guest's command has failed
    #[arg(long)]
    keep_going: bool,
    /// Fail if there was no RDMA traffic
    #[arg(long)]
    expect_rdma: bool,
    #[command(flatten)]
    jobs: Jobs,
    #[command(flatten)]
    environment: Environment,
    #[command(flatten)]
    options: LabOptions,
}

/// News of one guest's command.
enum Event {
    Exited { rank: u8, status: u8 },
    OutputEnded { rank: u8 },
    Broken { rank: u8, error: Error },
}

impl Run {
    pub(super) fn run(self) -> Result<u8> {
        self.options.check_guests()?;
        let commands = self.jobs.commands(self.options.ranks())?;
        let plan = Plan::new(self.options.clone(), &format!("run-{}", process::id()))?;
        let mut lab = Lab::start(&plan)?;
        let events = self.start_commands(&lab, &commands)?;
        let result = self.wait_for_commands(&mut lab, &events, commands.iter().flatten().count());
        let mut findings = lab.end(match result {
            Ok(0) => Ending::RunPassed,
            _ => Ending::RunFailed,
        });
        wait_until(FLUSH_TIMEOUT, || {
            matches!(events.try_recv(), Err(TryRecvError::Disconnected))
        });

        let traffic = findings.traffic.take();
        if self.expect_rdma && traffic.as_ref().is_some_and(|traffic| traffic.is_empty()) {
            findings.failures.push(Error::NoTraffic);
        }
        let result = findings.decide(result);
        match traffic {
            Some(traffic) => say!("lab: {traffic}"),
            None => say!("lab: the RDMA traffic could not be counted"),
        }
        lab.requests.answer_stop(&report(&Ok(())));
        result
    }

    /// The channel closes when every guest's output has ended.
    fn start_commands(
        &self,
        lab: &Lab,
        commands: &[Option<Vec<OsString>>],
    ) -> Result<Receiver<Event>> {
        // No one guest can have the terminal, and a job in the background would stop if it read it.
        let source: Box<dyn Read + Send> = match io::stdin().is_terminal() {
            true => Box::new(io::empty()),
            false => Box::new(BlockingStdin),
        };
        // The cache is on a disk, which /tmp and the runtime folder often are not.
        let folder = Cache::open()?.folder;
        let file = tempfile::tempfile_in(&folder).context(folder.display())?;
        let inputs = input::copies(source, file, commands.len());
        let launch = Launch {
            in_container: self.options.container.is_some(),
            folder: None,
            variables: self.environment.variables(),
        };
        let (sender, events) = mpsc::channel();
        for (rank, (command, input)) in self.options.ranks().zip(commands.iter().zip(inputs)) {
            let guest = guest_name(rank);
            let Some(command) = command else {
                lab.calls.lose(&guest, "was given no command");
                let _ = sender.send(Event::Exited { rank, status: 0 });
                let _ = sender.send(Event::OutputEnded { rank });
                continue;
            };
            let remote = Remote::start(&lab.dir, &guest, &launch.words(command), false)?;
            remote.feed(input);
            let sender = sender.clone();
            thread::spawn(move || follow(rank, &remote, &sender));
        }
        Ok(events)
    }

    /// `survivors` counts the commands whose guests `lab kill` has not ended.
    fn wait_for_commands(
        &self,
        lab: &mut Lab,
        events: &Receiver<Event>,
        mut survivors: usize,
    ) -> Result<u8> {
        let mut progress = Progress::new(self.options.ranks(), self.timeout, self.keep_going);
        let mut stopwatch = Stopwatch::start();
        let mut faults_named = 0;
        loop {
            let event = events.recv_timeout(5 * POLL);
            lab.requests.check_stop()?;
            // Without the plan, since a restart would end the command.
            while let Some(client) = lab.requests.next_order() {
                Order::serve(&client, lab, None);
            }
            lab.check_processes()?;
            match event {
                Ok(Event::Exited { rank, status }) => {
                    lab.calls.lose(&guest_name(rank), "has ended its command");
                    if let Some(news) = progress.exited(rank, status, stopwatch.elapsed()) {
                        say!("lab: {news}");
                    }
                }
                Ok(Event::OutputEnded { rank }) => progress.output_ended(rank),
                Ok(Event::Broken { rank, .. }) if lab.was_killed(&guest_name(rank)) => {
                    say!(
                        "lab: {} was killed, and its command with it",
                        guest_name(rank)
                    );
                    survivors -= 1;
                    if survivors == 0 {
                        return Err(Error::AllKilled);
                    }
                    progress.exited(rank, 0, stopwatch.elapsed());
                    progress.output_ended(rank);
                }
                Ok(Event::Broken { error, .. }) => return Err(error),
                Err(_) => {}
            }
            // The commands may never end after one.
            for fault in lab.kernel_faults.since(faults_named) {
                say!("lab: {}: {}", fault.guest, fault.headline);
                faults_named += 1;
            }
            if let Some(result) = progress.result(stopwatch.elapsed()) {
                if let (Ok(_), Some(guests)) = (&result, progress.still_running()) {
                    say!("lab: stopping {guests}; with --keep-going the run would wait");
                }
                return result;
            }
        }
    }
}

/// Prints one guest's output, and reports how its command ends.
fn follow(rank: u8, remote: &Remote, events: &Sender<Event>) {
    let guest = guest_name(rank);
    let stdout = Labelled::new(&guest, io::stdout());
    let stderr = Labelled::new(&guest, io::stderr());
    let exited = |status| drop(events.send(Event::Exited { rank, status }));
    let _ = events.send(match remote.wait(stdout, stderr, io::sink(), exited) {
        Ok(_) => Event::OutputEnded { rank },
        Err(error) => Event::Broken { rank, error },
    });
}
