//! A thread that polls its devices while they are awake, and sleeps when they all do.

use std::collections::BTreeMap;
use std::io;
use std::num::NonZero;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use rustix::thread::set_current_timer_slack;

use super::pace::Pace;
use super::runner::{Activity, Runner};
use crate::engine::device::{self, Device};
use crate::engine::types::DeviceId;

type Mailbox = device::Mailbox<Arc<Device>>;

pub struct Worker {
    mailbox: Arc<Mailbox>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Worker {
    pub fn spawn(index: usize, runner: Runner) -> io::Result<Self> {
        let mailbox = Arc::<Mailbox>::default();
        let poller = Poller {
            mailbox: Arc::clone(&mailbox),
            runner,
            pace: Pace::default(),
            awake: Vec::new(),
            sleeping: BTreeMap::new(),
            next_deadline: None,
        };
        let builder = thread::Builder::new().name(format!("worker {index}"));
        let thread = Mutex::new(Some(builder.spawn(|| poller.run())?));
        Ok(Self { mailbox, thread })
    }

    pub fn mailbox(&self) -> Arc<Mailbox> {
        Arc::clone(&self.mailbox)
    }

    pub fn stop(&self) {
        self.mailbox.close();
        if let Some(thread) = self.thread.lock().take() {
            // A panic has been printed already, and there is nothing left to save.
            let _ = thread.join();
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop();
    }
}

struct Poller {
    mailbox: Arc<Mailbox>,
    runner: Runner,
    pace: Pace,
    awake: Vec<Arc<Device>>,
    /// Sleeping devices that have a deadline.
    sleeping: BTreeMap<DeviceId, (Duration, Arc<Device>)>,
    /// No later than the first of those deadlines.
    next_deadline: Option<Duration>,
}

impl Poller {
    fn run(mut self) {
        // Linux would otherwise add 50 µs to each nap.
        let _ = set_current_timer_slack(Some(NonZero::<u64>::MIN));
        while self.read_mail() {
            let timeout = self.wake_due_devices();
            if self.awake.is_empty() {
                self.pace.sleep();
                self.mailbox.wait(timeout);
            } else if let Some(nap) = self.poll() {
                self.mailbox.wait(Some(nap));
            }
        }
    }

    /// Returns false when it is time to stop.
    fn read_mail(&mut self) -> bool {
        self.mailbox.read(|device| {
            self.sleeping.remove(&device.id);
            // Its deadline may have woken it already.
            if !self.awake.iter().any(|other| other.id == device.id) {
                self.awake.push(device);
            }
        })
    }

    /// Returns the time until the next deadline.
    fn wake_due_devices(&mut self) -> Option<Duration> {
        let next = self.next_deadline?;
        let now = self.runner.now();
        if next <= now {
            for (_, (_, device)) in self.sleeping.extract_if(.., |_, entry| entry.0 <= now) {
                self.awake.push(device);
            }
            self.next_deadline = self.sleeping.values().map(|entry| entry.0).min();
        }
        Some(self.next_deadline?.saturating_sub(now))
    }

    /// Gives each awake device a turn. Returns the nap to take before the next round, if any.
    fn poll(&mut self) -> Option<Duration> {
        let (mut locked_out, mut worked) = (true, false);
        self.awake.retain(|device| {
            // Whoever has the lock is doing the device's work, or a command that others needn't
            // wait for.
            let Some(mut hca) = device.try_lock() else {
                return true;
            };
            locked_out = false;
            let activity = self.runner.turn(device, &mut hca);
            worked |= activity == Activity::Busy;
            if activity == Activity::Busy && hca.sanitizer.is_some() {
                self.pace.answered();
            }
            let awake = !matches!(activity, Activity::Asleep(_));
            hca.schedule.with_worker = awake;
            MutexGuard::unlock_fair(hca);
            if let Activity::Asleep(Some(deadline)) = activity {
                self.sleeping
                    .insert(device.id, (deadline, Arc::clone(device)));
                self.next_deadline = Some(self.next_deadline.map_or(deadline, |n| n.min(deadline)));
            }
            awake
        });
        let now = self.runner.last_turn;
        if worked {
            self.pace.worked(now);
        }
        if std::mem::take(&mut self.runner.met_no_receive) {
            self.pace.met_no_receive();
        }
        if locked_out {
            // The lock's holder may need this core.
            return Some(self.pace.nap());
        }
        (!worked && !self.awake.is_empty()).then(|| self.pace.idle(now))?
    }
}
