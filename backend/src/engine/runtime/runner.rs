//! One device's turn: find its work, do a bounded amount of it, and tell its guest.

use std::ops::RangeInclusive;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::MutexGuard;

use super::shared::Shared;
use crate::engine::device::{self, Device, Peers, Topology};
use crate::engine::objects::{Hca, infiniband, link_state, notify, sanitizer};
use crate::engine::path::{self, Scratch, Served, Turn};
use crate::engine::queue::SendRing;
use crate::engine::types::Handle;

/// About how long a turn lasts before doorbells, commands and other devices get a chance.
const TURN: Duration = Duration::from_micros(20);
/// A turn is measured out in bytes, since reading the clock costs as much as a small request. How many
/// fit depends on whether they are in the cache, so it is learned from the last full turn.
const TURN_BYTES: RangeInclusive<u32> = 64 << 10..=1 << 20;
/// The most turns that a command waits for posted work. A guest can post faster than we serve.
const CATCH_UP_TURNS: usize = 64;
/// How long a device is polled after its last work.
const LINGER: Duration = Duration::from_micros(300);

/// Many turns' worth. A worker has other guests to serve.
pub const WORKER_LOCK_TIMEOUT: Duration = Duration::from_micros(200);
/// A guest's own thread holds up that guest alone, whose commands should not overtake its posted work
/// merely because the host has descheduled a lock's holder.
pub const GUEST_LOCK_TIMEOUT: Duration = Duration::from_millis(20);

/// What a device wants after a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// It did something, and may have more.
    Busy,
    /// It had nothing to do, and still expects to be polled.
    Polling,
    /// It needs no turn until it is notified, or until then.
    Asleep(Option<Duration>),
}

/// What a turn is for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Everything,
    /// The same, by a thread that has just brought frames. Those alone don't wake the device.
    Arrivals,
    /// A command waits for what was posted, and not for retries. It may be `urgent`.
    Command {
        urgent: bool,
    },
}

/// What a thread needs to take turns.
pub struct Runner {
    shared: Arc<Shared>,
    topology: Arc<Topology>,
    scratch: Scratch,
    turn_bytes: u32,
    /// When the last turn began.
    pub last_turn: Duration,
    /// A request has met no receive since the worker last cleared this.
    pub met_no_receive: bool,
    /// How long it waits for a peer's lock before it sets the request aside.
    lock_timeout: Duration,
}

impl Runner {
    pub fn new(shared: &Arc<Shared>, lock_timeout: Duration) -> Self {
        Self {
            lock_timeout,
            shared: Arc::clone(shared),
            topology: Arc::default(),
            scratch: Scratch::default(),
            turn_bytes: 256 << 10,
            last_turn: Duration::ZERO,
            met_no_receive: false,
        }
    }

    pub fn now(&self) -> Duration {
        self.shared.clock.now()
    }

    #[inline]
    pub fn turn(&mut self, device: &Device, hca: &mut Hca) -> Activity {
        self.guarded_turn(device, hca, Purpose::Everything)
    }

    /// Takes the turn that frames in an inbox need, or has the device's worker take it.
    pub fn turn_for_arrivals(&mut self, device: &Arc<Device>) {
        let Some(mut hca) = device.try_lock() else {
            return device.call_worker();
        };
        let deadline = next_deadline(&hca);
        self.guarded_turn(device, &mut hca, Purpose::Arrivals);
        // Only the worker keeps deadlines.
        if next_deadline(&hca) != deadline {
            notify::wake(&mut hca, self.now());
        }
        device.hand_to_worker(&mut hca);
    }

    /// Takes turns until the posted work is done, or has had its share. If it is `urgent`, chaos
    /// delays none of it.
    pub fn catch_up(&mut self, device: &Device, hca: &mut MutexGuard<'_, Hca>, urgent: bool) {
        notify::wake(hca, self.now());
        for _ in 0..CATCH_UP_TURNS {
            self.guarded_turn(device, hca, Purpose::Command { urgent });
            if !hca.schedule.has_ready() && device.inbox.is_empty() {
                break;
            }
            MutexGuard::bump(hca);
        }
        // The turns may have set deadlines, which only the worker keeps.
        notify::wake(hca, self.now());
    }

    /// A panic fails this device alone.
    fn guarded_turn(&mut self, device: &Device, hca: &mut Hca, purpose: Purpose) -> Activity {
        let was_working = hca.is_working();
        let turn = AssertUnwindSafe(|| self.try_turn(device, hca, purpose));
        let activity = catch_unwind(turn).unwrap_or_else(|_| {
            hca.fail("the daemon panicked while serving it");
            Activity::Asleep(None)
        });
        if was_working && !hca.is_working() {
            device::publish(&self.shared.switch, hca);
            // It gets no further turn for what is in its inbox already.
            return self.guarded_turn(device, hca, purpose);
        }
        activity
    }

    #[inline]
    fn try_turn(&mut self, device: &Device, hca: &mut Hca, purpose: Purpose) -> Activity {
        if !hca.is_working() {
            if hca.is_running() {
                hca.events.deliver();
            }
            if !device.inbox.is_empty() {
                // All are dropped, and their senders learn why.
                self.with_turn(device, hca, (self.now(), purpose), |hca, turn, scratch| {
                    while !device.inbox.is_empty() {
                        turn.budget = u32::MAX;
                        path::arrivals::take(hca, turn, &device.inbox, scratch);
                    }
                });
            }
            return Activity::Asleep(None);
        }
        let mut now = self.now();
        self.last_turn = now;
        let mut worked = notify::collect_doorbells(hca);
        device.take_news(hca);
        if infiniband::next_arrival(hca).is_some_and(|time| time <= now) {
            path::mail::deliver(hca, &self.shared.switch, now, &mut self.scratch);
            worked = true;
        }
        if link_state::next_return(hca).is_some_and(|time| time <= now) {
            link_state::restore_links(hca, now);
            device::publish(&self.shared.switch, hca);
        }
        if !device.inbox.is_empty() || hca.held.next_release().is_some_and(|time| time <= now) {
            self.with_turn(device, hca, (now, purpose), |hca, turn, scratch| {
                path::arrivals::release_held(hca, turn, scratch);
                path::arrivals::take(hca, turn, &device.inbox, scratch);
            });
            worked |= purpose != Purpose::Arrivals;
        }
        if !matches!(purpose, Purpose::Command { .. }) {
            hca.schedule.expire_timers(&mut hca.objects.qps, now);
        }
        if hca.schedule.has_ready() {
            worked |= self.with_turn(device, hca, (now, purpose), serve);
            if !hca.is_working() {
                return Activity::Asleep(None);
            }
            let began = std::mem::replace(&mut now, self.now());
            if hca.schedule.has_ready() {
                self.fit_turn(now - began);
            }
        }
        notify::deliver_events(hca, now);
        if worked || hca.schedule.has_ready() || !device.inbox.is_empty() {
            notify::wake(hca, now);
            return Activity::Busy;
        }
        match hca.schedule.awake_since() {
            Some(last_work) if now < last_work + LINGER => Activity::Polling,
            Some(_) if !notify::try_sleep(hca, now) => Activity::Busy,
            _ => Activity::Asleep(next_deadline(hca)),
        }
    }

    /// Adjusts the budget, all of which has just taken this long to spend.
    fn fit_turn(&mut self, took: Duration) {
        let fitting = (u128::from(self.turn_bytes) * TURN.as_nanos()).checked_div(took.as_nanos());
        if let Some(bytes) = fitting {
            let bytes = u32::try_from(bytes).unwrap_or(u32::MAX);
            self.turn_bytes = bytes.clamp(*TURN_BYTES.start(), *TURN_BYTES.end());
        }
    }

    /// Gives `work` a budget, and says whether any request advanced.
    #[inline]
    fn with_turn(
        &mut self,
        device: &Device,
        hca: &mut Hca,
        (now, purpose): (Duration, Purpose),
        work: impl FnOnce(&mut Hca, &mut Turn<'_>, &mut Scratch),
    ) -> bool {
        let switch = &self.shared.switch;
        switch.refresh(&mut self.topology);
        let ram = Arc::clone(&hca.ram);
        let mut turn = Turn {
            peers: Peers::new(device, (switch, &self.topology), now, self.lock_timeout),
            ram: &ram,
            guest: &device.config.name,
            budget: self.turn_bytes,
            advanced: false,
            met_no_receive: false,
            urgent: purpose == Purpose::Command { urgent: true },
        };
        work(hca, &mut turn, &mut self.scratch);
        turn.peers.release();
        self.met_no_receive |= turn.met_no_receive;
        turn.advanced
    }
}

/// Serves the ready QPs in turn.
#[inline]
fn serve(hca: &mut Hca, turn: &mut Turn<'_>, scratch: &mut Scratch) {
    while turn.budget > 0
        && let Some(handle) = hca.schedule.next_ready(&mut hca.objects.qps)
    {
        prefetch_upcoming(hca, turn);
        match path::serve(hca, turn, handle, scratch) {
            Served::Idle => {}
            Served::More => hca.schedule.interrupt(handle, &mut hca.objects.qps[handle]),
            Served::Deadlock => {
                hca.schedule.make_next(handle, &mut hca.objects.qps[handle]);
                break;
            }
        }
    }
}

/// When the device next has something to do by itself.
fn next_deadline(hca: &Hca) -> Option<Duration> {
    let deadlines = [
        hca.schedule.next_deadline(),
        link_state::next_return(hca),
        infiniband::next_arrival(hca),
        hca.held.next_release(),
        sanitizer::next_release(hca),
    ];
    deadlines.into_iter().flatten().min()
}

/// With thousands of busy QPs, none is in the cache when its time comes. Each step here needs what
/// the one before has fetched a QP earlier.
#[inline]
fn prefetch_upcoming(hca: &Hca, turn: &Turn<'_>) {
    let qps = &hca.objects.qps;
    let Some(next) = hca.schedule.upcoming(0).and_then(|qp| qps.get(qp)) else {
        return;
    };
    if let Some(later) = hca.schedule.upcoming(1) {
        qps.prefetch(later);
    }
    if let Some(send) = &next.send {
        send.ring.prefetch(turn.ram);
    }
    let peer = turn.peers.last().unwrap_or(hca);
    (peer.objects.qps).prefetch(Handle::from_raw(next.attributes.dest_qp_num));
}
