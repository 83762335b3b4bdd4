//! Starts guests from a copy of one that has booted as far as `lab-settings`.
//!
//! That one has no name, share or adapter yet. QEMU could save neither a mounted share nor the adapter.

mod file;
mod store;

use std::io::{self, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;
use std::{fs, thread};

use serde_json::json;

pub use self::file::Snapshot;
pub use self::store::Store;
use crate::agent;
use crate::clock::{BOOT_TIMEOUT, POLL, Stopwatch};
use crate::error::{Context, Error, Result};
use crate::options::{Accel, Device};
use crate::plan::{Plan, guest_name};
use crate::process::Service;
use crate::qemu::{self, Start};
use crate::qmp::Qmp;
use crate::registry::{GuestFile, LabDir};
use crate::requests::Requests;

/// Whether this lab's guests can start from one.
pub fn suits(plan: &Plan) -> bool {
    let options = &plan.options;
    // The user's devices may be beyond saving, and several adapters that are plugged in at once
    // get their names in any order.
    let is_plain = options.qemu_arg.is_empty() && options.devices == 1;
    // Under the one KVM that was at hand, an emulated one, restored guests crashed now and then.
    let is_emulated = plan.accel == Accel::Tcg;
    is_plain && is_emulated && !options.has(Device::Rxe) && !options.no_snapshot
}

/// A QEMU that is being saved or restored.
pub struct Machine<'a> {
    pub qemu: &'a mut Service,
    pub guest: &'a str,
    pub dir: &'a LabDir,
    pub requests: &'a Requests,
}

/// Boots a guest, in g0's place, and saves it.
pub fn make(plan: &Plan, dir: &LabDir, requests: &Requests) -> Result<Snapshot> {
    let guest = &guest_name(0);
    let memory = file::blank_memory(plan.options.memory).context("the guest's memory")?;
    let words = qemu::command_line(plan, dir, plan.options.first_rank, Start::ToSave);
    let log = dir.guest_file(guest, GuestFile::QemuLog);
    let qemu = &mut Service::start_confined(&words, &log, Some(&memory))?;
    let state = Machine {
        qemu,
        guest,
        dir,
        requests,
    }
    .save();
    qemu.kill();
    Snapshot::new(&state?, &memory).context("the guest's memory")
}

impl Machine<'_> {
    fn wait<T>(&mut self, mut step: impl FnMut() -> io::Result<Option<T>>) -> Result<T> {
        let mut stopwatch = Stopwatch::start();
        while stopwatch.elapsed() < BOOT_TIMEOUT {
            self.requests.check_stop()?;
            if self.qemu.ended().is_some() {
                return Err(Error::Snapshot("QEMU has ended"));
            }
            if let Some(result) = step().context("QEMU")? {
                return Ok(result);
            }
            // Every start waits here several times.
            thread::sleep(POLL.min(Duration::from_millis(2) + stopwatch.elapsed() / 16));
        }
        Err(Error::Snapshot("QEMU took too long"))
    }

    fn connect(&mut self, file: GuestFile) -> Result<UnixStream> {
        let path = self.dir.guest_file(self.guest, file);
        self.wait(|| Ok(UnixStream::connect(&path).ok()))
    }

    /// With the address of a socket for the migration stream, which is to leave the memory out.
    fn monitor(&mut self) -> Result<(Qmp, String)> {
        let mut qmp = Qmp::new(self.connect(GuestFile::Monitor)?).context("QEMU")?;
        let wanted = json!({"capabilities": [{"capability": "x-ignore-shared", "state": true}]});
        qmp.execute("migrate-set-capabilities", wanted)
            .context("QEMU")?;
        let path = self.dir.guest_file(self.guest, GuestFile::State);
        let _ = fs::remove_file(&path);
        Ok((qmp, format!("unix:{}", path.display())))
    }

    fn await_migration(&mut self, qmp: &mut Qmp) -> Result<()> {
        self.wait(
            || match qmp.execute("query-migrate", json!({}))?["status"].as_str() {
                Some("completed") => Ok(Some(())),
                Some("failed") => Err(io::Error::other("the migration has failed")),
                _ => Ok(None),
            },
        )
    }

    fn save(&mut self) -> Result<Vec<u8>> {
        let port = self.connect(GuestFile::Agent)?;
        self.wait(|| agent::has_spoken(&port).map(|ready| ready.then_some(())))?;
        let (mut qmp, uri) = self.monitor()?;
        let path = self.dir.guest_file(self.guest, GuestFile::State);
        let mut receive = || {
            let listener = UnixListener::bind(&path)?;
            listener.set_nonblocking(true)?;
            qmp.execute("stop", json!({}))?;
            qmp.execute("migrate", json!({"uri": uri}))?;
            io::Result::Ok(listener)
        };
        let listener = receive().context("QEMU")?;
        let (mut stream, _) = self.wait(|| Ok(listener.accept().ok()))?;
        let reader = thread::spawn(move || {
            let mut state = Vec::new();
            stream.read_to_end(&mut state).map(|_| state)
        });
        self.await_migration(&mut qmp)?;
        self.qemu.kill();
        let state = reader
            .join()
            .map_err(|_| Error::Snapshot("its reader failed"))?;
        state.context("QEMU")
    }

    /// Loads the snapshot into a QEMU that was started for it, plugs the adapter in, and lets it run.
    pub fn restore(&mut self, snapshot: &Snapshot) -> Result<()> {
        let (mut qmp, uri) = self.monitor()?;
        qmp.execute("migrate-incoming", json!({"uri": uri}))
            .context("QEMU")?;
        let mut stream = self.connect(GuestFile::State)?;
        stream.write_all(snapshot.state()).context("QEMU")?;
        drop(stream);
        self.await_migration(&mut qmp)?;
        qmp.execute("device_add", qemu::first_adapter())
            .context("QEMU")?;
        qmp.execute("cont", json!({})).context("QEMU").map(drop)
    }
}
