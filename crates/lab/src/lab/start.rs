//! Starts the daemon and the guests.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;

use super::Lab;
use crate::agent::relay::Relay;
use crate::clock::{BOOT_TIMEOUT, POLL, Stopwatch};
use crate::error::{Context, Error, Result};
use crate::info::{DaemonInfo, GuestInfo, quoted};
use crate::logs::say;
use crate::options::Device;
use crate::plan::{Plan, guest_name};
use crate::process::Service;
use crate::qemu::{self, Start};
use crate::registry::GuestFile;
use crate::snapshot::{self, Machine, Snapshot, Store};

impl Lab {
    pub(super) fn start_daemon(&mut self, plan: &Plan) -> Result<()> {
        let command_line = plan.daemon_command_line(&self.dir);
        announce(plan, &command_line);
        let log = self.dir.daemon_log();
        let daemon = self.daemon.insert(Service::start(&command_line, &log)?);
        self.info.daemon = Some(DaemonInfo {
            pid: Some(daemon.pid()),
            ended: None,
            command_line,
            control_socket: self.dir.control_socket(),
            log,
        });
        for socket in plan
            .vhost_sockets(&self.dir)
            .into_iter()
            .chain(plan.cable(&self.dir))
        {
            self.await_start(None, || socket.exists().then_some(()))?;
        }
        // A killed daemon has left this socket's file, so only a connection shows the new one.
        let socket = self.dir.control_socket();
        self.await_start(None, || UnixStream::connect(&socket).ok().map(drop))
    }

    /// Returns once all are set up.
    pub(super) fn start_guests(&mut self, plan: &Plan) -> Result<()> {
        let store = snapshot::suits(plan)
            .then(|| Store::of(plan, &self.dir))
            .transpose()?;
        let mut snapshot = match &store {
            Some(store) => self.find_snapshot(plan, store)?,
            None => None,
        };
        for rank in plan.options.ranks() {
            let restored = snapshot.as_ref().map(|it| self.restore(plan, rank, it));
            let restored = self.or_boot("restore", restored.transpose())?.flatten();
            if restored.is_none() && snapshot.take().is_some() {
                store.iter().for_each(Store::discard);
            }
            self.add_guest(plan, rank, restored)?;
        }
        let were_restored = snapshot.take().is_some();
        match self.await_guests() {
            Err(error @ Error::Died { .. }) if were_restored => {
                store.iter().for_each(Store::discard);
                say!("lab: {error}. Booting instead; if that works, give --no-snapshot");
                (0..self.qemus.len()).try_for_each(|rank| self.boot_again(plan, rank, &[]))?;
                self.await_guests()
            }
            ready => ready,
        }
    }

    fn await_guests(&mut self) -> Result<()> {
        for (rank, relay) in self.relays.clone().iter().enumerate() {
            self.await_start(Some(rank), || {
                (relay.is_ready() || relay.was_reset()).then_some(())
            })?;
            if relay.was_reset() {
                return Err(self.info.failure(Some(rank), "crashed while booting"));
            }
        }
        Ok(())
    }

    fn find_snapshot(&self, plan: &Plan, store: &Store) -> Result<Option<Snapshot>> {
        if let Some(snapshot) = store.load() {
            return Ok(Some(snapshot));
        }
        say!("lab: booting a guest to make a snapshot, from which later labs start faster");
        let snapshot = self.or_boot("make", snapshot::make(plan, &self.dir, &self.requests))?;
        if let Some(Err(error)) = snapshot.as_ref().map(|snapshot| store.save(snapshot)) {
            say!("lab: cannot keep the snapshot: {error}");
        }
        Ok(snapshot)
    }

    /// A snapshot only saves time. If the cause lies elsewhere, the boot will show it better.
    fn or_boot<T>(&self, verb: &str, result: Result<T>) -> Result<Option<T>> {
        self.requests.check_stop()?;
        let tell = |error: &Error| say!("lab: cannot {verb} a snapshot ({error}); booting instead");
        Ok(result.inspect_err(tell).ok())
    }

    fn restore(
        &self,
        plan: &Plan,
        rank: u8,
        snapshot: &Snapshot,
    ) -> Result<(Service, Vec<String>)> {
        let (guest, dir, requests) = (&guest_name(rank), &self.dir, &self.requests);
        let memory = snapshot
            .memory(plan.options.memory)
            .context("the guest's memory")?;
        let words = qemu::command_line(plan, dir, rank, Start::FromSnapshot);
        announce(plan, &words);
        let log = dir.guest_file(guest, GuestFile::QemuLog);
        let mut qemu = Service::start_confined(&words, &log, Some(&memory))?;
        let restored = Machine {
            qemu: &mut qemu,
            guest,
            dir,
            requests,
        }
        .restore(snapshot);
        restored.inspect_err(|_| qemu.kill())?;
        Ok((qemu, words))
    }

    /// Boots it, unless it was `restored`.
    fn add_guest(
        &mut self,
        plan: &Plan,
        rank: u8,
        restored: Option<(Service, Vec<String>)>,
    ) -> Result<()> {
        let name = guest_name(rank);
        let dir = self.dir.clone();
        let file = |file| dir.guest_file(&name, file);
        if self.daemon.is_none() && !self.qemus.is_empty() {
            self.await_start(Some(0), || file(GuestFile::Cable).exists().then_some(()))?;
        }
        let is_restored = restored.is_some();
        let (qemu, command_line) = match restored {
            Some(restored) => restored,
            None => {
                let words = qemu::command_line(plan, &dir, rank, Start::Boot);
                announce(plan, &words);
                (
                    Service::start_confined(&words, &file(GuestFile::QemuLog), None)?,
                    words,
                )
            }
        };
        self.info.guests.push(GuestInfo {
            name: name.clone(),
            pid: Some(qemu.pid()),
            ended: None,
            paused: false,
            command_line,
            vhost_socket: (plan.options.device_of(rank) == Device::Vrdma)
                .then(|| file(GuestFile::Vhost)),
            qmp_socket: file(GuestFile::Qmp),
            console_log: file(GuestFile::Console),
            qemu_log: file(GuestFile::QemuLog),
            kernel_faults: Vec::new(),
        });
        self.qemus.push(qemu);
        let (faults, calls) = (self.kernel_faults.clone(), Arc::clone(&self.calls));
        let variables = plan.variables(rank);
        self.relays
            .push(Relay::start(&dir, (&name, variables), faults, calls)?);
        self.follow(self.qemus.len() - 1, is_restored)
    }

    /// Connects a guest's relay to the QEMU that was just started.
    pub(super) fn follow(&mut self, rank: usize, is_restored: bool) -> Result<()> {
        let file = |file| self.dir.guest_file(&self.info.guests[rank].name, file);
        let (events, port) = (file(GuestFile::Events), file(GuestFile::Agent));
        let debugcon = file(GuestFile::Debugcon);
        let debugcon = self.await_start(Some(rank), || UnixStream::connect(&debugcon).ok())?;
        let monitor = self.await_start(Some(rank), || UnixStream::connect(&events).ok())?;
        self.relays[rank]
            .follow((port, is_restored), monitor, debugcon)
            .context(events.display())
    }

    /// Waits for a step in the start of a guest, or with `None` of the daemon.
    fn await_start<T>(&mut self, rank: Option<usize>, step: impl Fn() -> Option<T>) -> Result<T> {
        let mut stopwatch = Stopwatch::start();
        loop {
            self.requests.check_stop()?;
            self.check_process(None)?;
            self.check_process(rank)?;
            if let Some(result) = step() {
                return Ok(result);
            }
            if stopwatch.elapsed() > BOOT_TIMEOUT {
                return Err(self.info.failure(rank, "did not start in time"));
            }
            thread::sleep(POLL);
        }
    }
}

fn announce(plan: &Plan, command_line: &[String]) {
    if plan.options.verbose {
        say!("+ {}", quoted(command_line));
    }
}
