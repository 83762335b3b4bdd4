//! Which of a device's queues have work, now or at some time.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use super::{Cq, Qp};
use crate::engine::queue::wakeup::Sleep;
use crate::engine::transport::Wqe;
use crate::engine::types::{ContextHandle, CqHandle, QpHandle, Table, kind};

/// The handles in here may be stale.
#[derive(Default)]
pub struct Schedule {
    ready: VecDeque<QpHandle>,
    /// The QP that used up the last turn. It queues behind those that have been rung since.
    interrupted: Option<QpHandle>,
    timers: BTreeSet<(Duration, QpHandle)>,
    /// CQs with completions from this turn.
    pub(super) touched: Vec<CqHandle>,
    pub(super) last_work: Duration,
    pub sleep: Sleep,
    /// The contexts that are not parked. These handles are never stale.
    pub polled: Vec<ContextHandle>,
    /// When to look for idle ones among them.
    pub(super) next_parking: Duration,
    /// The device is among those that its worker polls, or on the way there.
    pub with_worker: bool,
}

impl Schedule {
    /// When the device last had work, unless it has fallen asleep since.
    #[inline]
    pub fn awake_since(&self) -> Option<Duration> {
        (!self.sleep.is_asleep()).then_some(self.last_work)
    }

    /// Whether a worker must take a turn soon. A worker that let the device go already knows of
    /// the deadlines that it had then, and new ones come only with a waking device.
    #[inline]
    pub fn needs_worker(&self) -> bool {
        !self.sleep.is_asleep() || self.has_ready()
    }

    #[inline]
    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty() || self.interrupted.is_some()
    }

    /// Queues a QP for service, unless it is queued already.
    #[inline]
    pub fn make_ready(&mut self, handle: QpHandle, qp: &mut Qp) {
        if !std::mem::replace(&mut qp.ready, true) {
            self.ready.push_back(handle);
        }
    }

    /// Queues the QP that has used up this turn.
    pub fn interrupt(&mut self, handle: QpHandle, qp: &mut Qp) {
        if !std::mem::replace(&mut qp.ready, true) {
            self.ready.extend(self.interrupted.replace(handle));
        }
    }

    /// Queues a QP that was just served, so that it is served again at once.
    pub fn make_next(&mut self, handle: QpHandle, qp: &mut Qp) {
        if !std::mem::replace(&mut qp.ready, true) {
            self.ready.push_front(handle);
        }
    }

    #[inline]
    pub fn next_ready(&mut self, qps: &mut Table<kind::Qp, Qp>) -> Option<QpHandle> {
        if let Some(handle) = self.interrupted.take() {
            self.ready.push_back(handle);
        }
        loop {
            let handle = self.ready.pop_front()?;
            if let Some(qp) = qps.get_mut(handle) {
                qp.ready = false;
                return Some(handle);
            }
        }
    }

    /// The QP that `next_ready` will probably return after `others`.
    #[inline]
    pub fn upcoming(&self, others: usize) -> Option<QpHandle> {
        self.ready.get(others).copied()
    }

    /// Sets or cancels the QP's one timer, which makes it ready.
    #[inline]
    pub fn set_timer(&mut self, handle: QpHandle, qp: &mut Qp, deadline: Option<Duration>) {
        if qp.deadline == deadline {
            return;
        }
        if let Some(old) = std::mem::replace(&mut qp.deadline, deadline) {
            self.timers.remove(&(old, handle));
        }
        if let Some(deadline) = deadline {
            self.timers.insert((deadline, handle));
        }
    }

    /// Has the QP's timer expire by then at the latest.
    pub fn wake_by(&mut self, handle: QpHandle, qp: &mut Qp, time: Duration) {
        self.set_timer(
            handle,
            qp,
            Some(qp.deadline.map_or(time, |old| old.min(time))),
        );
    }

    /// Notes that a CQ has a new completion, or a new request for an event.
    #[inline]
    pub fn touch(&mut self, handle: CqHandle, cq: &mut Cq) {
        if !std::mem::replace(&mut cq.touched, true) {
            self.touched.push(handle);
        }
    }

    /// How many QPs wait for their timers.
    pub fn timers(&self) -> u32 {
        u32::try_from(self.timers.len()).unwrap_or(u32::MAX)
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.timers.first().map(|&(deadline, _)| deadline)
    }

    #[inline]
    pub fn expire_timers(&mut self, qps: &mut Table<kind::Qp, Qp>, now: Duration) {
        while let Some(&(_, handle)) = self.timers.first().filter(|timer| timer.0 <= now) {
            let qp = &mut qps[handle];
            self.set_timer(handle, qp, None);
            self.make_ready(handle, qp);
        }
    }

    /// Lets `release` edit each outstanding request, and serves the QPs where it has ended a wait.
    pub fn resume_where(
        &mut self,
        qps: &mut Table<kind::Qp, Qp>,
        release: impl Fn(&mut Wqe) -> bool,
    ) {
        for (handle, qp) in qps.iter_mut() {
            let released = qp.requester.outstanding_mut().map(&release);
            if released.fold(false, |any, this| any | this) {
                self.make_ready(handle, qp);
            }
        }
    }
}
