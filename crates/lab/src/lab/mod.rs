//! A running lab: the daemon, the guests and their folder, all of which end when it is dropped.

mod end;
mod start;

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use serde_json::json;

pub use self::end::Ending;
use crate::agent::relay::Relay;
use crate::artifacts::Artifacts;
use crate::calls::Calls;
use crate::control::Control;
use crate::error::{Context, Error, Result};
use crate::info::Info;
use crate::janitor::Janitor;
use crate::kernel_log::KernelFaults;
use crate::options::Device;
use crate::plan::Plan;
use crate::process::Service;
use crate::qemu::{self, Start};
use crate::qmp::Qmp;
use crate::registry::{GuestFile, LabDir};
use crate::requests::Requests;

pub struct Lab {
    pub dir: LabDir,
    pub requests: Requests,
    pub kernel_faults: KernelFaults,
    pub calls: Arc<Calls>,
    info: Info,
    /// Soft-RoCE has no daemon, and nothing to control.
    daemon: Option<Service>,
    control: Option<Control>,
    /// The sanitizer's findings in daemons that were restarted.
    earlier_misuses: Vec<String>,
    qemus: Vec<Service>,
    relays: Vec<Arc<Relay>>,
    /// The ranks of the guests that `lab kill` has ended.
    killed: BTreeSet<usize>,
    artifacts: Option<Artifacts>,
    /// There until the folder is removed.
    janitor: Option<Janitor>,
}

impl Lab {
    /// Returns once every port of every guest is active and has its GIDs.
    pub fn start(plan: &Plan) -> Result<Self> {
        let dir = LabDir::named(&plan.name)?;
        let artifacts = plan
            .options
            .artifacts
            .as_deref()
            .map(Artifacts::prepare)
            .transpose()?;
        let has_daemon = plan.options.has(Device::Vrdma);
        let control = has_daemon
            .then(|| Control::new(&dir, &plan.options))
            .transpose()?;
        let kernel_faults = KernelFaults::default();
        let (socket, janitor) = dir.claim()?;
        let mut lab = Self {
            requests: Requests::listen(socket, kernel_faults.clone())?,
            kernel_faults,
            calls: Arc::new(Calls::new(plan.guest_names().collect(), &dir, has_daemon)),
            info: Info {
                name: plan.name.clone(),
                dir: dir.path().into(),
                accel: plan.accel,
                share: plan.options.share.clone(),
                container: plan.options.container.clone(),
                daemon: None,
                guests: Vec::new(),
                crashes: Vec::new(),
            },
            dir,
            control,
            daemon: None,
            earlier_misuses: Vec::new(),
            qemus: Vec::new(),
            relays: Vec::new(),
            killed: BTreeSet::new(),
            artifacts,
            janitor: Some(janitor),
        };
        if has_daemon {
            lab.start_daemon(plan)?;
        }
        lab.start_guests(plan)?;
        if let Some(control) = &mut lab.control {
            control.start(&plan.options)?;
        }
        lab.info.save(&lab.dir)?;
        Ok(lab)
    }

    /// Kills the daemon and starts another. The guests' devices stay failed until they are replaced.
    pub fn restart_daemon(&mut self, plan: &Plan) -> Result<()> {
        self.reap()?;
        let sanitizes = plan.options.sanitize || !plan.options.sanitize_also.is_empty();
        if let Some(control) = self.control.as_ref().filter(|_| sanitizes)
            && let Ok((_, why)) = control.report()
        {
            self.earlier_misuses.extend(why.misuses().map(String::from));
        }
        self.daemon.as_mut().ok_or(Error::NoDaemon)?.kill();
        for socket in plan
            .vhost_sockets(&self.dir)
            .into_iter()
            .chain(plan.cable(&self.dir))
        {
            let _ = fs::remove_file(socket);
        }
        self.start_daemon(plan)?;
        self.info.save(&self.dir)?;
        (self.control.as_mut()).map_or(Ok(()), |control| control.follow_restart(&plan.options))
    }

    /// Kills a guest's QEMU and starts another, with `extra` arguments.
    pub fn restart_guest(&mut self, plan: &Plan, name: &str, extra: &[String]) -> Result<()> {
        let rank = self.info.rank_of(name)?;
        self.reap()?;
        self.boot_again(plan, rank, extra)?;
        self.info.save(&self.dir)
    }

    fn boot_again(&mut self, plan: &Plan, rank: usize, extra: &[String]) -> Result<()> {
        self.qemus[rank].kill();
        self.relays[rank].finish_following();

        let guest = &mut self.info.guests[rank];
        let number = plan.options.ranks().nth(rank).unwrap_or(u8::MAX);
        guest.command_line = qemu::command_line(plan, &self.dir, number, Start::Boot);
        guest.command_line.extend_from_slice(extra);
        self.qemus[rank] = Service::start_confined(&guest.command_line, &guest.qemu_log, None)?;
        (guest.pid, guest.ended, guest.paused) = (Some(self.qemus[rank].pid()), None, false);
        self.killed.remove(&rank);
        self.follow(rank, false)
    }

    /// Ends a guest's QEMU as a power cut would.
    pub fn kill_guest(&mut self, name: &str) -> Result<()> {
        let rank = self.info.rank_of(name)?;
        self.killed.insert(rank);
        self.qemus[rank].kill();
        self.reap()
    }

    pub fn was_killed(&self, name: &str) -> bool {
        (self.info.rank_of(name)).is_ok_and(|rank| self.killed.contains(&rank))
    }

    pub fn set_paused(&mut self, name: &str, paused: bool) -> Result<()> {
        let rank = self.info.rank_of(name)?;
        if self.qemus[rank].ended().is_some() {
            return Err(Error::GuestEnded(name.into()));
        }
        let monitor = UnixStream::connect(self.dir.guest_file(name, GuestFile::Monitor));
        let command = if paused { "stop" } else { "cont" };
        let done = monitor.and_then(|monitor| Qmp::new(monitor)?.execute(command, json!({})));
        done.context(format_args!("{name}'s QEMU"))?;
        self.info.guests[rank].paused = paused;
        self.info.save(&self.dir)
    }

    /// Fails if the daemon or a QEMU has ended unasked.
    pub fn check_processes(&mut self) -> Result<()> {
        self.check_process(None)?;
        (0..self.qemus.len()).try_for_each(|rank| match self.killed.contains(&rank) {
            true => Ok(()),
            false => self.check_process(Some(rank)),
        })
    }

    /// Fails if a guest's QEMU, or with `None` the daemon, has ended.
    fn check_process(&mut self, rank: Option<usize>) -> Result<()> {
        let what = match rank {
            Some(rank) => self.qemus[rank].ended().map(|_| "has stopped".into()),
            None => (self.daemon.as_mut().and_then(Service::ended))
                .map(|status| format!("has ended ({status})")),
        };
        what.map_or(Ok(()), |what: String| Err(self.info.failure(rank, &what)))
    }

    /// Collects processes that have ended, and has `lab info` say so.
    pub fn reap(&mut self) -> Result<()> {
        let Info {
            daemon,
            guests,
            crashes,
            ..
        } = &mut self.info;
        let daemon = (daemon.iter_mut()).map(|it| ("the daemon", &mut it.pid, &mut it.ended));
        let guests = (guests.iter_mut()).map(|it| (it.name.as_str(), &mut it.pid, &mut it.ended));
        let processes = self.daemon.iter_mut().chain(&mut self.qemus);
        let mut has_news = false;
        for (process, (name, pid, ended)) in processes.zip(daemon.chain(guests)) {
            if let Some(status) = process.ended().filter(|_| pid.is_some()) {
                (*pid, *ended, has_news) = (None, Some(status.to_string()), true);
                crashes.extend(
                    process
                        .crashed()
                        .map(|_| format!("{name} has crashed ({status})")),
                );
            }
        }
        if has_news {
            self.info.save(&self.dir)
        } else {
            Ok(())
        }
    }
}
