//! The requester: its outstanding requests, and which of them goes on next.
//!
//! Requests are sent in order, one at a time, and complete in order. A READ or an atomic stays
//! outstanding until its response has been received. Meanwhile further ones are sent, up to
//! `max_rd_atomic`. A request that the response could affect lets the response come first, unless
//! chaos delays that: then only a fence makes it wait.

use std::collections::VecDeque;
use std::time::Duration;

use vrdma_abi::WcStatus;

use super::window::Window;
use super::wqe::{Stage, WaitReason, Wqe};
use crate::engine::types::{Cause, Failure, MessageKind, Psn, SendFlags, SendWr};

/// The most outstanding requests of a QP.
const MAX_OUTSTANDING: usize = 256;
/// Once a device's QPs have this many together, each gets only one. That bounds their memory.
const MAX_LENT: usize = 4096;

/// A device's WQEs that are not in use, so that the data path allocates none.
#[derive(Default)]
pub struct WqePool {
    #[expect(clippy::vec_box, reason = "a WQE is large, and moves between queues")]
    free: Vec<Box<Wqe>>,
    lent: usize,
}

impl WqePool {
    #[inline]
    fn take(&mut self) -> Box<Wqe> {
        self.lent += 1;
        self.free.pop().unwrap_or_default()
    }

    #[inline]
    pub fn give_back(&mut self, wqe: Box<Wqe>) {
        self.lent -= 1;
        if self.free.len() < MAX_OUTSTANDING {
            self.free.push(wqe);
        }
    }
}

/// What a requester does next.
pub enum Next<'a> {
    /// Sends a segment of this request.
    Transmit(&'a mut Wqe),
    /// Receives a segment of this request's response.
    Receive(&'a mut Wqe),
    /// Completes the oldest request.
    Complete(Box<Wqe>),
    /// Nothing, until that time or until more is posted.
    Idle(Option<Duration>),
}

#[derive(Default)]
pub struct Requester {
    /// The PSN after the requests in `sent`.
    psn: Psn,
    /// The newest request, while it has not been sent whole.
    pub(super) sending: Option<Box<Wqe>>,
    /// The requests before that, oldest first.
    pub(super) sent: VecDeque<Box<Wqe>>,
    /// How many of those are READs or atomics.
    rd_atomic: u8,
    /// While its requests travel as packets.
    pub(super) window: Option<Box<Window>>,
}

fn fetches(wqe: &Wqe) -> bool {
    wqe.wr.kind().is_some_and(MessageKind::fetches)
}

/// Ends the request's wait if its time has come, and says whether it may go on.
#[inline]
pub(super) fn is_due(wqe: &mut Wqe, now: Duration) -> bool {
    let wait = &mut wqe.progress.wait;
    wait.is_none() || wait.take_if(|wait| wait.until <= now).is_some()
}

impl Requester {
    /// The PSN of the next packet.
    pub fn psn(&self) -> Psn {
        match (&self.sending, &self.window) {
            (None, _) => self.psn,
            (_, Some(window)) => window.end,
            (Some(wqe), None) => wqe.progress.next_psn,
        }
    }

    pub fn set_psn(&mut self, psn: Psn) {
        self.psn = psn;
    }

    /// Oldest first.
    pub fn outstanding(&self) -> impl Iterator<Item = &Wqe> {
        self.sent.iter().chain(&self.sending).map(Box::as_ref)
    }

    pub fn outstanding_mut(&mut self) -> impl Iterator<Item = &mut Wqe> {
        let wqes = self.sent.iter_mut().chain(&mut self.sending);
        wqes.map(Box::as_mut)
    }

    /// The oldest request that is kept from going on: since when, for what, and why.
    pub fn delay(&self) -> Option<(&Wqe, (Duration, &'static str, Cause))> {
        let unacknowledged = self.outstanding().find(|wqe| !wqe.progress.is_done());
        let is_paging = |wqe: &&Wqe| wqe.progress.wait_reason() == Some(WaitReason::Paging);
        ((unacknowledged.filter(|wqe| !is_paging(wqe))).zip(self.window_delay()))
            .or_else(|| (self.outstanding()).find_map(|wqe| Some((wqe, wqe.progress.delay()?))))
    }

    /// Forgets its retries, as on a new path.
    pub fn restart(&mut self) {
        (self.outstanding_mut()).for_each(|wqe| wqe.progress.restart());
        self.window.iter_mut().for_each(|window| window.restart());
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.sending.is_none() && self.sent.is_empty()
    }

    /// Has `pop` fill in the next request, if there is room for one.
    #[inline(always)]
    pub fn fetch(
        &mut self,
        pool: &mut WqePool,
        pop: impl FnOnce(&mut SendWr) -> Option<Result<(), Cause>>,
    ) {
        self.file_sent();
        let crowded = || self.sent.len() >= MAX_OUTSTANDING || pool.lent >= MAX_LENT;
        if self.sending.is_some() || (!self.sent.is_empty() && crowded()) {
            return;
        }
        let mut wqe = pool.take();
        let Some(checked) = pop(&mut wqe.wr) else {
            return pool.give_back(wqe);
        };
        (wqe.injection, wqe.flooded) = (None, None);
        wqe.progress.start(self.psn);
        if let Err(cause) = checked {
            (wqe.progress).fail(Failure::with(WcStatus::LocQpOpErr)(cause));
        }
        self.sending = Some(wqe);
    }

    /// Makes room for another request once the newest has been sent, unless that can complete at
    /// once. One that has failed keeps its place, so that nothing follows it.
    #[inline]
    pub(super) fn file_sent(&mut self) {
        let stays_outstanding = |wqe: &mut Box<Wqe>| match wqe.progress.stage {
            Stage::Sending | Stage::Failed => false,
            Stage::AwaitingResponse => true,
            Stage::Done => !self.sent.is_empty() || wqe.progress.wait.is_some(),
        };
        if let Some(wqe) = self.sending.take_if(stays_outstanding) {
            self.psn = wqe.progress.next_psn;
            self.rd_atomic += u8::from(fetches(&wqe));
            self.sent.push_back(wqe);
        }
    }

    #[inline(always)]
    pub fn next(&mut self, max_rd_atomic: u8, now: Duration) -> Next<'_> {
        self.file_sent();
        if let Some(wqe) = self.pop_ended(now) {
            return Next::Complete(wqe);
        }
        let receives = self
            .sent
            .front_mut()
            .is_some_and(|oldest| is_due(oldest, now));
        let due = self.sending.as_mut().is_some_and(|wqe| is_due(wqe, now));
        let transmits = due && (self.sent.is_empty() || self.may_overtake(max_rd_atomic));
        match (self.sending.as_deref_mut(), self.sent.front_mut()) {
            (Some(wqe), oldest) if transmits => {
                if !wqe.progress.deferred {
                    (wqe.progress.ahead, wqe.progress.behind) = (self.rd_atomic, oldest.is_some());
                }
                Next::Transmit(wqe)
            }
            (_, Some(oldest)) if receives => Next::Receive(oldest),
            (newest, oldest) => {
                let wqes = newest.into_iter().chain(oldest.map(Box::as_mut));
                let times = wqes.filter_map(|wqe| Some(wqe.progress.wait?.until));
                Next::Idle(times.min().filter(|&time| time != Duration::MAX))
            }
        }
    }

    /// Whether the newest request may be sent while earlier ones are outstanding.
    pub(super) fn may_overtake(&self, max_rd_atomic: u8) -> bool {
        let (Some(wqe), Some(oldest), Some(previous)) =
            (&self.sending, self.sent.front(), self.sent.back())
        else {
            return false;
        };
        let Some(kind) = wqe.wr.kind() else {
            return false;
        };
        if wqe.progress.stage != Stage::Sending || wqe.progress.deferred {
            return false;
        }
        if self.rd_atomic == 0 {
            return true;
        }
        if wqe.wr.flags.contains(SendFlags::FENCE)
            || (kind.is_rd_atomic() && self.rd_atomic >= max_rd_atomic)
        {
            return false;
        }
        kind == MessageKind::Read
            || (kind == MessageKind::Atomic && previous.wr.kind() == Some(kind))
            || oldest.progress.wait_reason() == Some(WaitReason::Chaos)
            || (oldest.injection).is_some_and(|injection| injection.response_delay.is_some())
    }

    /// Takes the oldest request, if it can complete.
    #[inline(always)]
    pub fn pop_ended(&mut self, now: Duration) -> Option<Box<Wqe>> {
        let oldest = self.sent.front_mut().or(self.sending.as_mut())?;
        let ended = matches!(oldest.progress.stage, Stage::Done | Stage::Failed);
        if !(ended && is_due(oldest, now)) {
            return None;
        }
        self.pop_oldest()
    }

    /// Takes the oldest request, whatever its stage.
    #[inline]
    pub fn pop_oldest(&mut self) -> Option<Box<Wqe>> {
        if let Some(wqe) = self.sent.pop_front() {
            self.rd_atomic -= u8::from(fetches(&wqe));
            return Some(wqe);
        }
        let wqe = self.sending.take()?;
        self.psn = wqe.progress.next_psn;
        Some(wqe)
    }

    /// Forgets everything.
    pub fn reset(&mut self, pool: &mut WqePool) {
        while let Some(wqe) = self.pop_oldest() {
            pool.give_back(wqe);
        }
        *self = Self::default();
    }
}
