//! The end of a lab: the checks that decide whether it has passed, and what is kept of it.

use std::time::Duration;
use std::{fs, io, thread};

use vrdma_control::Why;

use super::Lab;
use crate::agent::client::Remote;
use crate::artifacts::Artifacts;
use crate::clock::wait_until;
use crate::error::{Context, Error, Result};
use crate::findings::Findings;
use crate::info::GuestInfo;
use crate::logs::say;
use crate::process::Service;
use crate::registry::{INFO_FILE, KERNEL_FAULTS_FILE, WHY_FILE};
use crate::traffic::{RXE_COUNTERS, Traffic};

/// How long the guests have for their last answer: where the run's passing depends on it, and else.
const NEEDED_ANSWER_TIMEOUT: Duration = Duration::from_secs(120);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// Why a lab ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// Every command of a `lab run` has ended with 0.
    RunPassed,
    RunFailed,
    /// `lab down`. The user may have stopped or killed any of the lab's processes on purpose.
    Down,
}

impl Lab {
    /// Checks the guests and the daemon, ends them, and keeps the artifacts.
    pub fn end(&mut self, ending: Ending) -> Findings {
        let mut findings = Findings::default();
        let has_crash = ending == Ending::Down && self.check_crashes(&mut findings);
        // Their kernels have yet to be checked.
        let paused = self.info.guests.iter().filter(|guest| guest.paused);
        for name in paused.map(|guest| guest.name.clone()).collect::<Vec<_>>() {
            let _ = self.set_paused(&name, false);
        }
        self.check_guests(ending, &mut findings);
        let why = self.check_daemon(ending, &mut findings);
        self.end_processes();

        let faults = self.kernel_faults.all();
        findings.kernel_fault = faults.first().map(|fault| Error::KernelFault {
            guest: fault.guest.clone(),
            line: fault.headline.clone(),
        });
        if let Some(first) = faults.first() {
            say!("{}", first.to_string().trim_end());
        }
        if has_crash || (ending == Ending::Down && !faults.is_empty()) {
            if self.artifacts.is_none() {
                self.artifacts = findings.check(Artifacts::temporary(self.dir.name()));
            }
            findings.logs = self.artifacts.as_ref().map(|kept| kept.folder().into());
        }
        findings.check(self.remove_folder(why.as_ref()));
        findings
    }

    /// Returns whether the daemon or a QEMU has crashed, even if it was restarted since.
    fn check_crashes(&mut self, findings: &mut Findings) -> bool {
        // A full disk must not keep the lab from ending.
        let _ = self.reap();
        let crashes = self.info.crashes.iter().cloned();
        findings.failures.extend(crashes.map(Error::Crashed));
        !self.info.crashes.is_empty()
    }

    /// Runs one more command in each guest, since the agent sends the kernel's news with its end.
    fn check_guests(&mut self, ending: Ending, findings: &mut Findings) {
        let is_rxe = |guest: &GuestInfo| guest.vhost_socket.is_none();
        let has_rxe = self.info.guests.iter().any(is_rxe);
        let guests = self
            .info
            .guests
            .iter()
            .zip(&self.relays)
            .enumerate()
            .filter(|(rank, _)| !self.killed.contains(rank))
            .map(|(_, (guest, relay))| {
                let script = if is_rxe(guest) { RXE_COUNTERS } else { ":" };
                let command = ["sh", "-c", script].map(Into::into);
                // Only a run that may still pass waits for a guest that is rebooting.
                let remote = match relay.is_ready() || ending == Ending::RunPassed {
                    true => Remote::start(&self.dir, &guest.name, &command, false),
                    false => Err(Error::GuestLost(guest.name.clone())),
                };
                (&guest.name, thread::spawn(move || remote?.output()))
            });
        let guests: Vec<_> = guests.collect();
        let timeout = match ending {
            Ending::RunPassed => NEEDED_ANSWER_TIMEOUT,
            Ending::RunFailed | Ending::Down => ANSWER_TIMEOUT,
        };
        wait_until(timeout, || {
            guests.iter().all(|(_, thread)| thread.is_finished())
        });

        let answers = guests.into_iter().map(|(name, thread)| {
            let answer = thread.is_finished().then(|| thread.join().ok()).flatten();
            answer.unwrap_or_else(|| Err(Error::NoAnswer(name.clone(), timeout)))
        });
        match answers.collect::<Result<String>>() {
            Ok(counters) if has_rxe => findings.traffic = Some(Traffic::of_rxe(&counters)),
            Err(error) if ending == Ending::RunPassed => findings.failures.push(error),
            _ => {}
        }
    }

    /// Asks the daemon for its last figures, and completes the capture.
    fn check_daemon(&mut self, ending: Ending, findings: &mut Findings) -> Option<Why> {
        let (daemon, control) = self.daemon.as_mut().zip(self.control.as_mut())?;
        // A run that has failed may have done so because the daemon ended, and has said so then.
        let report = match daemon.ended().is_none() || ending == Ending::RunPassed {
            true => findings.check(control.report()),
            false => None,
        };
        if report.is_none() {
            // Nothing else would end the capture of a daemon that is stopped.
            daemon.kill();
        }
        let is_cut = findings.check(control.end_capture()) == Some(false);
        if ending == Ending::Down && is_cut {
            findings.failures.push(Error::CaptureCut);
        }
        if ending == Ending::Down && report.is_none() && control.has_rules_from_the_start() {
            findings.failures.push(Error::RulesUnchecked);
        }

        let (status, why) = report?;
        if ending == Ending::RunFailed {
            why.to_string()
                .lines()
                .for_each(|line| say!("[why] {line}"));
        } else {
            why.misuses().for_each(|text| say!("[sanitizer] {text}"));
        }
        (self.earlier_misuses.iter()).for_each(|text| say!("[sanitizer] {text}"));
        if status.misuses > 0 || !self.earlier_misuses.is_empty() {
            findings.failures.push(Error::Misuse);
        }
        for fault in status.faults.iter().filter(|fault| !fault.has_fired()) {
            let must_fire = match ending {
                Ending::RunPassed => true,
                Ending::RunFailed => false,
                Ending::Down => control.is_from_the_start(fault),
            };
            match must_fire && !fault.left_to_chance {
                true => findings.failures.push(Error::RuleNeverFired(fault.clone())),
                false => say!("lab: fault {fault}"),
            }
        }
        // Soft-RoCE guests may have talked only to each other.
        let (own, theirs) = (Traffic::of_daemon(&status), findings.traffic.take());
        findings.traffic = theirs.filter(|_| own.is_empty()).or(Some(own));
        Some(why)
    }

    fn end_processes(&mut self) {
        // Guests keep nothing, and their writes to the share are not buffered.
        self.qemus.iter_mut().for_each(Service::kill);
        self.relays
            .iter()
            .for_each(|relay| relay.finish_following());
        self.daemon = None;
        self.control = None;
    }

    /// Takes the artifacts from it first.
    fn remove_folder(&mut self, why: Option<&Why>) -> Result<()> {
        self.info.set_kernel_faults(&self.kernel_faults.headlines());
        let kept = self.artifacts.as_ref().map_or(Ok(()), |artifacts| {
            let what = format!(
                "cannot keep the artifacts in {}",
                artifacts.folder().display()
            );
            self.keep(artifacts, why).context(what)
        });
        self.janitor = None;
        let _ = fs::remove_dir_all(self.dir.path());
        kept
    }

    fn keep(&self, artifacts: &Artifacts, why: Option<&Why>) -> io::Result<()> {
        artifacts.copy_logs(self.dir.path())?;
        artifacts.write(INFO_FILE, &serde_json::to_vec_pretty(&self.info)?[..])?;
        let faults: String = self
            .kernel_faults
            .all()
            .iter()
            .map(ToString::to_string)
            .collect();
        if !faults.is_empty() {
            artifacts.write(KERNEL_FAULTS_FILE, faults.as_bytes())?;
        }
        if let Some(why) = why {
            artifacts.write(WHY_FILE, why.to_string().as_bytes())?;
        }
        // Last, since they may fill the disk.
        for backtrace in artifacts.copy_crashes(&self.dir.crashes())? {
            say!("lab: a program crashed; see {}", backtrace.display());
        }
        Ok(())
    }
}

/// For a lab that could not start.
impl Drop for Lab {
    fn drop(&mut self) {
        if self.janitor.is_some() {
            self.end_processes();
            if let Err(error) = self.remove_folder(None) {
                say!("lab: {error}");
            }
        }
    }
}
