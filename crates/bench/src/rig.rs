//! The daemon under test, on a core of its own.

use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, io, thread};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tempfile::TempDir;
use vrdma_control::Client;
use vrdma_frontend::{Guest, PATIENCE};
use vrdma_lab::dependent_command;

use crate::{Error, Result};

const CONTROL: &str = "control.sock";

/// The two cores that everything runs on.
#[derive(Clone, Copy)]
pub struct Cores {
    guest: usize,
    daemon: usize,
}

fn move_to(cores: &[usize]) -> io::Result<()> {
    let mut set = CpuSet::new();
    cores.iter().for_each(|&core| set.set(core));
    Ok(sched_setaffinity(None, &set)?)
}

impl Cores {
    /// Picks the first two cores that the process may use, and moves to the guest's.
    pub fn claim() -> Result<Self> {
        let allowed = sched_getaffinity(None).map_err(io::Error::from)?;
        let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        let (Some(guest), Some(daemon)) = (cores.next(), cores.next()) else {
            return Err(Error::OneCore);
        };
        move_to(&[guest])?;
        Ok(Self { guest, daemon })
    }

    /// Runs `work` on the daemon's core. Threads and processes that it starts stay there.
    pub fn on_daemon_core<T>(self, work: impl FnOnce() -> T) -> io::Result<T> {
        self.on(&[self.daemon], work)
    }

    fn on<T>(self, cores: &[usize], work: impl FnOnce() -> T) -> io::Result<T> {
        move_to(cores)?;
        let result = work();
        move_to(&[self.guest]).map(|()| result)
    }
}

/// A running daemon with two ports a guest. It ends with the thread that starts it.
pub struct Rig {
    pub cores: Cores,
    daemon: Child,
    socket: PathBuf,
    folder: TempDir,
}

impl Rig {
    pub fn start(cores: Cores) -> Result<Self> {
        Self::with_workers(cores, 1)
    }

    /// A second worker shares the guest's core.
    pub fn with_workers(cores: Cores, workers: usize) -> Result<Self> {
        Self::launch(cores, workers, None)
    }

    /// With one more option of the daemon's.
    pub fn with_option(cores: Cores, option: &str) -> Result<Self> {
        Self::launch(cores, 1, Some(option))
    }

    fn launch(cores: Cores, workers: usize, option: Option<&str>) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let socket = folder.path().join("bench.sock");
        let mut command = dependent_command(env::current_exe()?);
        command
            .args(["serve", "--ports", "2", "--workers", &workers.to_string()])
            .args(option)
            .args(["--socket-path".as_ref(), socket.as_path()])
            .args(["--control".as_ref(), folder.path().join(CONTROL).as_path()])
            .env("RUST_LOG", "error")
            .stdin(Stdio::null());
        let mut rig = Self {
            cores,
            daemon: cores.on(&[cores.daemon, cores.guest][..workers], || command.spawn())??,
            socket,
            folder,
        };
        let started = Instant::now();
        while rig.guest().is_err() {
            if rig.daemon.try_wait()?.is_some() || started.elapsed() > PATIENCE {
                return Err(Error::NoDaemon);
            }
            thread::sleep(Duration::from_millis(5));
        }
        Ok(rig)
    }

    /// Plugs in one more guest.
    pub fn guest(&self) -> Result<Guest> {
        Ok(Guest::connect(&self.socket)?)
    }

    pub fn control(&self) -> Result<Client> {
        Ok(Client::connect(self.folder.path().join(CONTROL))?)
    }

    /// The bytes of the daemon's own memory that are resident, which leaves out the guests'.
    pub fn own_memory(&self) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.daemon.id()))?;
        let own = status.lines().filter_map(|line| {
            let size = line
                .strip_prefix("RssAnon:")
                .or(line.strip_prefix("RssFile:"))?;
            size.split_whitespace().next()?.parse::<f64>().ok()
        });
        Ok(own.sum::<f64>() * 1024.0)
    }

    /// The seconds that the daemon's threads have run.
    pub fn cpu_time(&self) -> Result<f64> {
        let mut nanoseconds = 0.0;
        for task in fs::read_dir(format!("/proc/{}/task", self.daemon.id()))? {
            // A thread may have ended since the listing.
            let times = fs::read_to_string(task?.path().join("schedstat")).unwrap_or_default();
            let running = times
                .split_whitespace()
                .next()
                .and_then(|n| n.parse::<f64>().ok());
            nanoseconds += running.unwrap_or(0.0);
        }
        Ok(nanoseconds / 1e9)
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        // These fail only if the daemon is gone already.
        let _ = self.daemon.kill();
        let _ = self.daemon.wait();
    }
}
