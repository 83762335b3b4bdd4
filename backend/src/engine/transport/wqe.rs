//! One outstanding request: how far it has come, and what it waits for.

use std::time::Duration;

use vrdma_abi::QpAttributes;

use super::retry::Retries;
use super::segment::Segment;
use crate::engine::types::{Cause, Failure, Injection, Mtu, PortId, Psn, SendWr};
use crate::engine::wire::Response;

/// How long a request waits for a lock that a long command has, or for room in a capture or a queue.
pub const POSTPONEMENT: Duration = Duration::from_millis(1);

/// A work queue element: a send request that has been taken from its ring and has not completed. It
/// holds keys and never the memory behind them, so a region can be deregistered at any time.
#[derive(Default)]
pub struct Wqe {
    pub wr: SendWr,
    pub progress: Progress,
    /// What the hooks have decided for it.
    pub injection: Option<Injection>,
    /// The last port that its flood has reached.
    pub flooded: Option<PortId>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Stage {
    #[default]
    Sending,
    /// A READ or an atomic that the responder has accepted; or as packets, anything that has been sent.
    AwaitingResponse,
    Done,
    Failed,
}

/// What a request waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WaitReason {
    /// The ACK timer or the RNR timer.
    Retry,
    /// The daemon: a lock, or room.
    Busy,
    /// The fault rule with this number.
    Rule(u32),
    Chaos,
    /// The end of its QP's page fault.
    Paging,
}

#[derive(Clone, Copy)]
pub(super) struct Wait {
    pub since: Duration,
    pub until: Duration,
    pub reason: WaitReason,
}

/// How far a request has come.
#[derive(Default)]
pub struct Progress {
    pub(super) stage: Stage,
    /// The PSN of its next packet; for a READ that awaits its response, of the next packet of that.
    pub(super) psn: Psn,
    /// The PSN after its last packet, once that has been sent.
    pub(super) next_psn: Psn,
    /// How many of its bytes have been sent or fetched.
    offset: u32,
    /// What an atomic's response carries.
    original: u64,
    retries: Option<Retries>,
    pub(super) wait: Option<Wait>,
    /// How many READs and atomics were outstanding when its present try left.
    pub(super) ahead: u8,
    /// Whether any request was outstanding then.
    pub(super) behind: bool,
    /// That try met with trouble, and is made again once those have ended.
    pub(super) deferred: bool,
    pub(super) failure: Option<Failure>,
}

impl Progress {
    #[inline]
    pub(super) fn start(&mut self, psn: Psn) {
        (self.stage, self.psn, self.next_psn, self.offset) = (Stage::Sending, psn, psn, 0);
        (self.retries, self.wait, self.deferred, self.failure) = (None, None, false, None);
    }

    #[inline]
    pub fn offset(&self) -> u32 {
        self.offset
    }

    /// The PSN that goes with that.
    #[inline]
    pub fn psn(&self) -> Psn {
        self.psn
    }

    /// What an atomic has fetched.
    pub fn original(&self) -> u64 {
        self.original
    }

    /// Whether no try has been made yet.
    pub fn is_new(&self) -> bool {
        self.offset == 0 && self.retries.is_none()
    }

    #[inline]
    pub fn is_done(&self) -> bool {
        self.stage == Stage::Done
    }

    /// How it has ended.
    #[inline]
    pub fn failure(&self) -> Option<Failure> {
        self.failure
    }

    /// Ends a local operation.
    pub fn succeed(&mut self) {
        self.stage = Stage::Done;
    }

    pub fn fail(&mut self, failure: Failure) {
        (self.stage, self.failure, self.wait) = (Stage::Failed, Some(failure), None);
    }

    /// Has the request go no further before `until`, unless it waits longer already.
    pub fn wait_until(&mut self, until: Duration, since: Duration, reason: WaitReason) {
        if until > since && self.wait.is_none_or(|wait| wait.until < until) {
            self.wait = Some(Wait {
                since,
                until,
                reason,
            });
        }
    }

    /// Sets the request aside for a moment, which uses none of its retries.
    pub fn postpone(&mut self, now: Duration) {
        self.wait_until(now + POSTPONEMENT, now, WaitReason::Busy);
    }

    #[inline]
    pub fn wait_reason(&self) -> Option<WaitReason> {
        self.wait.map(|wait| wait.reason)
    }

    /// Ends its wait if that has this kind of reason, and says whether it had.
    pub fn release(&mut self, matches: impl Fn(WaitReason) -> bool) -> bool {
        self.wait.take_if(|wait| matches(wait.reason)).is_some()
    }

    /// Since when it has been kept from going on, for what, and why.
    pub fn delay(&self) -> Option<(Duration, &'static str, Cause)> {
        match (self.wait, self.retries) {
            (
                Some(Wait {
                    since,
                    reason: WaitReason::Rule(rule),
                    ..
                }),
                _,
            ) => Some((since, "for its turn", Cause::injected(rule))),
            (Some(wait), _) if wait.reason == WaitReason::Paging => {
                Some((wait.since, "for memory", Cause::PageFault))
            }
            (_, Some(retries)) if retries.unanswered => {
                Some((retries.since, "for an answer", retries.cause))
            }
            (_, retries) => retries.map(|it| (it.since, it.awaited(), it.cause)),
        }
    }

    /// How many responses the responder still owed when the present try left.
    #[inline]
    pub fn ahead(&self) -> u8 {
        self.ahead
    }

    /// Puts off a try that would go wrong while earlier requests are outstanding, since those come
    /// first. Says whether it did.
    pub fn defer(&mut self) -> bool {
        self.behind && !std::mem::replace(&mut self.deferred, true)
    }

    /// Whether the last try got no response.
    #[inline]
    pub fn is_unanswered(&self) -> bool {
        self.retries
            .as_ref()
            .is_some_and(|retries| retries.unanswered)
    }

    /// Counts the time-out of such a try.
    pub fn end_timeout(&mut self, attributes: &QpAttributes) -> Result<(), Failure> {
        (self.retries.as_mut()).map_or(Ok(()), |retries| retries.end_timeout(attributes))
    }

    /// Forgets its retries, as on a new path.
    pub fn restart(&mut self) {
        self.retries = None;
        self.release(|reason| reason == WaitReason::Retry);
    }

    /// Moves past a segment of the request that has arrived, or that nobody acknowledges.
    #[inline]
    pub fn advance(&mut self, wr: &SendWr, segment: Segment, mtu: Mtu) {
        self.psn = self.psn.after(segment.length, mtu);
        self.offset += segment.consumed;
        (self.retries, self.deferred) = (None, false);
        if self.stage == Stage::Sending {
            self.next_psn = self.psn;
        }
        if u64::from(self.offset) >= wr.length {
            self.stage = Stage::Done;
        }
    }

    /// Notes that the responder has accepted a READ or an atomic, which takes a PSN for each packet
    /// of its response.
    #[inline]
    pub fn await_response(&mut self, wr: &SendWr, response: &Response, mtu: Mtu) {
        if let Response::AtomicAck(original) = *response {
            self.original = original;
        }
        self.stage = Stage::AwaitingResponse;
        self.next_psn = (self.psn).after(u32::try_from(wr.length).unwrap_or(u32::MAX), mtu);
        (self.retries, self.deferred) = (None, false);
    }

    /// Takes a response that acknowledges nothing. Returns how long to wait before the next try.
    pub fn retry(
        &mut self,
        response: Response,
        attributes: &QpAttributes,
        now: Duration,
    ) -> Result<Duration, Failure> {
        self.deferred = false;
        match response {
            Response::Ack | Response::AtomicAck(_) => Ok(Duration::ZERO),
            Response::Nak(code, cause) => Err(Failure::with(code.status())(cause)),
            Response::RnrNak(timer, cause) => {
                let retries = self.retries.get_or_insert(Retries::new(now, cause));
                retries.count_rnr_nak((timer, cause), attributes)
            }
            Response::None(cause) => {
                let retries = self.retries.get_or_insert(Retries::new(now, cause));
                Ok(retries.start_timeout(cause, attributes))
            }
        }
    }
}
