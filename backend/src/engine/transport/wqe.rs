//! One outstanding request: the packets that it makes, and how far it has come.

use std::time::Duration;

use vrdma_abi::{QpAttributes, QpType, WcStatus, WrOpcode};

use super::retry::Retries;
use crate::engine::types::{
    Cause, Failure, Injection, MemoryKey, MessageKind, Mtu, Operands, PortId, Psn, QpNum,
    SendFlags, SendWr,
};
use crate::engine::wire::{Extension, Operation, Packet, Response, Reth, Trailer};

/// A long message moves in segments of about this size, so that it starves nobody. A multiple of any MTU.
pub const SEGMENT_BYTES: u32 = 128 << 10;

/// How long a request waits for a lock that a long command has, or for room in a capture.
const POSTPONEMENT: Duration = Duration::from_millis(1);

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
    /// A READ or an atomic that the responder has accepted.
    AwaitingResponse,
    Done,
    Failed,
}

/// What a request waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WaitReason {
    /// The ACK timer or the RNR timer.
    Retry,
    /// The daemon: a lock, or room in a capture.
    Busy,
    /// The fault rule with this number.
    Rule(u32),
    Chaos,
}

#[derive(Clone, Copy)]
pub(super) struct Wait {
    pub since: Duration,
    pub until: Duration,
    pub reason: WaitReason,
}

/// The part of a message that is sent in one step.
#[derive(Clone, Copy)]
pub struct Segment {
    /// The bytes that it takes from the request.
    pub consumed: u32,
    /// Its payload. A piece of a large send has a header too.
    pub length: u32,
    pub first: bool,
    pub last: bool,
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
            (_, Some(retries)) if retries.unanswered => {
                Some((retries.since, "for an answer", retries.cause))
            }
            (_, retries) => retries.map(|retries| (retries.since, "for a receive", retries.cause)),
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

    /// Checks the request's length against `limit`, and cuts off at most `most` of what is left.
    #[inline]
    pub fn next_segment(&self, wr: &SendWr, limit: u32, most: u32) -> Result<Segment, Failure> {
        let too_long = Failure::with(WcStatus::LocLenErr);
        let length = wr.length;
        let total = u32::try_from(length).ok().filter(|&total| total <= limit);
        let total = total.ok_or_else(|| too_long(Cause::MessageTooLong { length, limit }))?;
        let atomic = wr.kind() == Some(MessageKind::Atomic) || wr.opcode == WrOpcode::AtomicWrite;
        if atomic && total != 8 {
            return Err(too_long(Cause::value("an atomic's length", length)));
        }
        let length = (total - self.offset).min(most);
        Ok(Segment {
            consumed: length,
            length,
            first: self.offset == 0,
            last: self.offset + length == total,
        })
    }

    /// The headers of a segment. A READ asks for all that is left of it.
    #[inline(always)]
    pub fn packet(&self, wr: &SendWr, segment: Segment, from: &Source) -> Packet {
        let reth = Reth {
            address: wr.remote_address.wrapping_add(self.offset.into()),
            rkey: wr.rkey,
            length: u32::try_from(wr.length).unwrap_or(u32::MAX) - self.offset,
        };
        let operation = match (wr.opcode, &wr.operands) {
            (WrOpcode::RdmaWrite | WrOpcode::RdmaWriteWithImm, _) => {
                Operation::Write(segment.first.then_some(reth))
            }
            (WrOpcode::RdmaRead, _) => Operation::Read(reth),
            (WrOpcode::AtomicWrite, _) => Operation::AtomicWrite(reth),
            (WrOpcode::AtomicCmpAndSwp, &Operands::Atomic(with)) => {
                Operation::CompareSwap(reth, with)
            }
            (_, &Operands::Atomic(with)) => Operation::FetchAdd(reth, with),
            (_, Operands::Flush(flush)) => Operation::Flush {
                range: Reth {
                    length: u32::try_from(flush.length).unwrap_or(u32::MAX),
                    ..reth
                },
                placement: flush.placement,
                whole_region: flush.whole_region != 0,
            },
            _ => Operation::Send,
        };
        let trailer = match wr.opcode {
            _ if !segment.last => Trailer::None,
            WrOpcode::SendWithImm | WrOpcode::RdmaWriteWithImm => Trailer::Immediate(wr.immediate),
            WrOpcode::SendWithInv => Trailer::Invalidate(MemoryKey(wr.immediate)),
            _ => Trailer::None,
        };
        let (dest_qp, extension) = match from.transport {
            QpType::Ud | QpType::Smi | QpType::Gsi => {
                let qkey = if wr.qkey & 1 << 31 != 0 {
                    from.qkey
                } else {
                    wr.qkey
                };
                let src_qp = from.number;
                (
                    QpNum(wr.remote_number),
                    Extension::Datagram { qkey, src_qp },
                )
            }
            QpType::XrcIni => (
                from.dest_qp,
                Extension::Xrc {
                    srq: wr.remote_number,
                },
            ),
            _ => (from.dest_qp, Extension::None),
        };
        let fetches = operation.kind().fetches();
        let length = if fetches { 0 } else { segment.length };
        Packet {
            transport: from.transport,
            dest_qp,
            psn: self.psn,
            migrated: from.migrated,
            solicited: wr.flags.contains(SendFlags::SOLICITED),
            first: segment.first || fetches,
            last: segment.last || fetches,
            extension,
            operation,
            trailer,
            length,
            packet_length: length.min(from.mtu.bytes()),
        }
    }
}

/// What a QP puts into the headers of all its packets.
#[derive(Clone, Copy)]
pub struct Source {
    pub transport: QpType,
    pub number: QpNum,
    pub dest_qp: QpNum,
    pub qkey: u32,
    pub migrated: bool,
    pub mtu: Mtu,
}
