//! The responder: it checks a packet, copies its payload, and commits it, in three steps.
//!
//! It knows of a request only what the packet's headers say. Nothing of a packet counts until it is
//! committed, so one that was refused can be presented again.

use std::sync::atomic::Ordering;

use vrdma_abi::{
    EventKind, FLUSH_GLOBAL, FLUSH_PERSISTENT, QpAttributes, QpType, WcOpcode, WcStatus, WrOpcode,
};

use crate::engine::mr::Keys;
use crate::engine::types::{
    Access, Cause, Failure, Mtu, PdHandle, Psn, QpHandle, QpNum, RecvWr, WcFlags, WorkCompletion,
};
use crate::engine::wire::{NakCode, Operation, Packet, Response, Reth, Trailer, check_path_mtu};
use crate::memory::{CopyError, GuestRam, MemoryError, Payload, Span};

/// Why a packet that reached its QP was not served.
#[derive(Clone, Copy)]
pub enum Refusal {
    /// It is dropped without a response.
    Drop(Cause),
    /// There is no receive.
    NotReady(Cause),
    /// A reliable QP sends this NAK and fails with this event. Others drop the packet.
    Request(NakCode, EventKind, Cause),
    /// The receive completes with an error, and the QP fails.
    Receive(Failure),
    /// The QP fails through no fault of the request.
    Fatal(Cause),
}

impl Refusal {
    pub fn invalid(cause: Cause) -> Self {
        Self::Request(NakCode::InvalidRequest, EventKind::QpReqErr, cause)
    }

    /// An invalid request that the specification reports as an access violation.
    fn violation(cause: Cause) -> Self {
        Self::Request(NakCode::InvalidRequest, EventKind::QpAccessErr, cause)
    }

    pub fn access(cause: Cause) -> Self {
        Self::Request(NakCode::RemoteAccess, EventKind::QpAccessErr, cause)
    }

    pub fn receive(status: WcStatus) -> impl Fn(Cause) -> Self {
        move |cause| Self::Receive(Failure { status, cause })
    }

    pub fn cause(self) -> Cause {
        match self {
            Self::Drop(cause)
            | Self::NotReady(cause)
            | Self::Request(.., cause)
            | Self::Receive(Failure { cause, .. })
            | Self::Fatal(cause) => cause,
        }
    }

    /// The same refusal for another reason.
    pub fn because(mut self, other: Cause) -> Self {
        let (Self::Drop(cause)
        | Self::NotReady(cause)
        | Self::Request(.., cause)
        | Self::Receive(Failure { cause, .. })
        | Self::Fatal(cause)) = &mut self;
        *cause = other;
        self
    }

    /// What a reliable QP answers.
    pub fn response(self, min_rnr_timer: u8) -> Response {
        match self {
            Self::Drop(cause) => Response::None(cause),
            Self::NotReady(cause) => Response::RnrNak(min_rnr_timer, cause),
            Self::Request(code, _, cause) => Response::Nak(code, cause),
            Self::Receive(Failure { status, cause }) => {
                Response::Nak(NakCode::for_receive(status), cause)
            }
            Self::Fatal(cause) => Response::Nak(NakCode::RemoteOperational, cause),
        }
    }
}

/// Where a responder gets its receives.
pub trait Receives {
    /// Fills in the next receive, and returns the protection domain of its queue.
    fn pop(&mut self, wr: &mut RecvWr) -> Result<PdHandle, Refusal>;
}

/// The QP that a responder works for, and the keys that it checks.
pub struct Target<'a> {
    pub handle: QpHandle,
    pub number: QpNum,
    pub attributes: &'a QpAttributes,
    pub mtu: Mtu,
    /// The domain of the QP, or of the XRC SRQ that the packet names.
    pub pd: PdHandle,
    pub capabilities: u64,
    pub keys: &'a Keys,
}

impl Target<'_> {
    /// Checks that the QP allows the operation and the key the whole `range`, and finds `length`
    /// bytes of that from `offset` on. An empty range needs no key.
    #[inline(always)]
    fn locate(
        &self,
        range: &Reth,
        access: Access,
        (offset, length): (u32, u32),
        spans: &mut Vec<Span>,
    ) -> Result<(), Refusal> {
        let missing = access - Access::from_bits_retain(self.attributes.access);
        if !missing.is_empty() {
            let qp = self.number;
            return Err(Refusal::invalid(Cause::QpAccess { qp, missing }));
        }
        if range.length > 0 {
            let (through, bytes) = ((self.pd, self.handle), (range.address, range.length.into()));
            let grant = self.keys.grant(range.rkey, through, access, bytes);
            let found = grant.and_then(|grant| grant.resolve(offset, length, spans));
            found.map_err(Refusal::access)?;
        }
        Ok(())
    }

    fn locate_word(
        &self,
        word: &Reth,
        access: Access,
        spans: &mut Vec<Span>,
    ) -> Result<(), Refusal> {
        let misaligned = Refusal::violation(Cause::Misaligned(word.address));
        if !word.address.is_multiple_of(8) {
            return Err(misaligned);
        }
        self.locate(word, access, (0, 8), spans)?;
        // A region's iova can put an aligned address anywhere in memory.
        match spans[..] {
            [Span { address, length: 8 }] if address.is_multiple_of(8) => Ok(()),
            _ => Err(misaligned),
        }
    }

    fn require(&self, opcode: WrOpcode) -> Result<(), Refusal> {
        if !opcode.is_allowed(QpType::Rc, self.capabilities) {
            return Err(Refusal::invalid(Cause::Unsupported("this opcode")));
        }
        Ok(())
    }

    /// Earlier WRITEs are in memory already, so a FLUSH has only its rights checked.
    fn check_flush(&self, range: &Reth, placement: u8, whole_region: bool) -> Result<(), Refusal> {
        if placement == 0 || placement & !(FLUSH_GLOBAL | FLUSH_PERSISTENT) != 0 {
            return Err(Refusal::invalid(Cause::value(
                "a FLUSH's placement",
                placement,
            )));
        }
        let mut access = Access::empty();
        access.set(Access::FLUSH_GLOBAL, placement & FLUSH_GLOBAL != 0);
        access.set(Access::FLUSH_PERSISTENT, placement & FLUSH_PERSISTENT != 0);
        let bytes = match whole_region {
            false => (range.address, range.length.into()),
            true => (self.keys.first_address(range.rkey), 0),
        };
        let grant = (self.keys).grant(range.rkey, (self.pd, self.handle), access, bytes);
        grant.map(drop).map_err(Refusal::access)
    }
}

/// A message of which some packets have been served.
#[derive(Clone, Copy)]
struct Message {
    /// The range of a WRITE; nothing for a SEND.
    range: Option<Reth>,
    offset: u32,
}

#[derive(Default)]
pub struct Responder {
    /// The PSN that it expects.
    psn: Psn,
    message: Option<Message>,
    receive: RecvWr,
    /// The domain of `receive`, while that has been taken from its queue and has not completed. An
    /// unreliable QP keeps the receive of a message that never ended for the next.
    receive_pd: Option<PdHandle>,
}

/// A packet that has passed every check, with the memory that it goes to.
pub struct Checked<'a> {
    packet: &'a Packet,
    message: Message,
    spans: &'a [Span],
}

/// A packet whose payload is in place.
pub struct Copied<'a> {
    packet: &'a Packet,
    message: Message,
    pub response: Response,
}

impl Responder {
    pub fn psn(&self) -> Psn {
        self.psn
    }

    pub fn set_psn(&mut self, psn: Psn) {
        self.psn = psn;
    }

    /// Whether a message that starts at `psn` would be in sequence.
    pub fn expects_new_message(&self, psn: Psn) -> bool {
        self.psn == psn && self.message.is_none()
    }

    pub fn holds_receive(&self) -> bool {
        self.receive_pd.is_some()
    }

    /// That receive's place in its ring.
    pub fn receive_index(&self) -> Option<u32> {
        self.receive_pd.map(|_| self.receive.index)
    }

    /// Makes sure that it holds a receive.
    #[inline(always)]
    pub fn hold_receive(&mut self, receives: &mut impl Receives) -> Result<PdHandle, Refusal> {
        if let Some(pd) = self.receive_pd {
            return Ok(pd);
        }
        Ok(*self.receive_pd.insert(receives.pop(&mut self.receive)?))
    }

    /// Lets go of the receive that it holds, and names that in its `completion`.
    #[inline]
    pub fn release_receive(&mut self, completion: WorkCompletion) -> WorkCompletion {
        self.receive_pd = None;
        let RecvWr { wr_id, index, .. } = self.receive;
        WorkCompletion {
            wr_id,
            index,
            ..completion
        }
    }

    /// Takes a receive if need be, and appends the spans of `length` bytes of it from `offset` on.
    #[inline(always)]
    pub fn locate_in_receive(
        &mut self,
        (keys, receives): (&Keys, &mut impl Receives),
        (offset, length): (u32, u32),
        spans: &mut Vec<Span>,
    ) -> Result<(), Refusal> {
        let pd = self.hold_receive(receives)?;
        if !self.receive.well_formed {
            return Err(Refusal::receive(WcStatus::LocQpOpErr)(Cause::Malformed(
                "receive entry",
            )));
        }
        let sges = &self.receive.sges;
        let room: u64 = sges.iter().map(|sge| u64::from(sge.length)).sum();
        let end = u64::from(offset) + u64::from(length);
        if end > room || end > u64::from(u32::MAX) {
            let cause = Cause::ReceiveTooSmall { length: end, room };
            return Err(Refusal::receive(WcStatus::LocLenErr)(cause));
        }
        let gathered = keys.gather(sges, (pd, Access::LOCAL_WRITE), (offset, length), spans);
        gathered.map_err(Refusal::receive(WcStatus::LocProtErr))
    }

    /// Checks that the packet is the one that is due.
    pub fn check_sequence(&self, packet: &Packet, qp: QpNum) -> Result<(), Refusal> {
        self.place(packet, qp).map(drop)
    }

    /// The message that the packet starts or continues, if it is the one that is due.
    #[inline(always)]
    fn place(&self, packet: &Packet, qp: QpNum) -> Result<Message, Refusal> {
        // An unreliable connection starts over with each message.
        let resumes = packet.first && !packet.transport.is_reliable();
        if packet.psn != self.psn && !resumes {
            let (expected, got) = (self.psn, packet.psn);
            return Err(Refusal::Drop(Cause::Psn { qp, expected, got }));
        }
        let (is_write, range) = match packet.operation {
            Operation::Write(range) => (true, range),
            _ => (false, None),
        };
        match self.message {
            None if packet.first => Ok(Message { range, offset: 0 }),
            _ if resumes => Ok(Message { range, offset: 0 }),
            Some(message) if !packet.first && message.range.is_some() == is_write => Ok(message),
            _ => Err(Refusal::invalid(Cause::Malformed("sequence of packets"))),
        }
    }

    /// The first step for a packet of a connected transport. `responses_due` is how many of this
    /// QP's responses to READs and atomics have yet to leave.
    #[inline(always)]
    pub fn check<'a>(
        &mut self,
        packet: &'a Packet,
        (target, receives): (&Target<'_>, &mut impl Receives),
        responses_due: u8,
        spans: &'a mut Vec<Span>,
    ) -> Result<Checked<'a>, Refusal> {
        let message = self.place(packet, target.number)?;
        let most = target.attributes.max_dest_rd_atomic;
        if packet.operation.kind().is_rd_atomic() && responses_due >= most {
            let (qp, due) = (target.number, responses_due);
            return Err(Refusal::violation(Cause::NoReadResources { qp, due, most }));
        }
        let lengths = (packet.length, packet.packet_length);
        check_path_mtu(lengths, packet.last, target.mtu).map_err(Refusal::violation)?;
        spans.clear();
        let part = (message.offset, packet.length);
        match &packet.operation {
            Operation::Send => self.locate_in_receive((target.keys, receives), part, spans)?,
            Operation::Write(_) => self.check_write(packet, message, (target, receives), spans)?,
            Operation::Read(range) => target.locate(range, Access::REMOTE_READ, (0, 0), spans)?,
            Operation::CompareSwap(word, _) | Operation::FetchAdd(word, _) => {
                target.require(WrOpcode::AtomicCmpAndSwp)?;
                target.locate_word(word, Access::REMOTE_ATOMIC, spans)?;
            }
            Operation::AtomicWrite(word) => {
                target.require(WrOpcode::AtomicWrite)?;
                target.locate_word(word, Access::REMOTE_WRITE, spans)?;
            }
            Operation::Flush {
                range,
                placement,
                whole_region,
            } => {
                target.require(WrOpcode::Flush)?;
                target.check_flush(range, *placement, *whole_region)?;
            }
        }
        Ok(Checked {
            packet,
            message,
            spans,
        })
    }

    #[inline(always)]
    fn check_write(
        &mut self,
        packet: &Packet,
        Message { range, offset }: Message,
        (target, receives): (&Target<'_>, &mut impl Receives),
        spans: &mut Vec<Span>,
    ) -> Result<(), Refusal> {
        let end = u64::from(offset) + u64::from(packet.length);
        let range = range.filter(|range| match packet.last {
            true => end == u64::from(range.length),
            false => end < u64::from(range.length),
        });
        let range = range.ok_or(Refusal::invalid(Cause::Malformed("length of a WRITE")))?;
        let located = target.locate(&range, Access::REMOTE_WRITE, (offset, packet.length), spans);
        if !packet.takes_receive() {
            return located;
        }
        // The key travels in a message's first packet, and the immediate data in its last. So only
        // if those are one does a bad key fail the receive.
        match located {
            Ok(()) => self.hold_receive(receives).map(drop),
            Err(Refusal::Request(NakCode::RemoteAccess, _, cause))
                if range.length == packet.packet_length && packet.transport.is_reliable() =>
            {
                self.hold_receive(receives)?;
                Err(Refusal::receive(WcStatus::LocAccessErr)(cause))
            }
            refused => refused,
        }
    }

    /// Finds the next `length` bytes of the response to a READ that has been committed. `rest` is
    /// what is left of that, as a requester would ask for it again.
    #[inline]
    pub fn locate_response(
        target: &Target<'_>,
        rest: &Reth,
        length: u32,
        spans: &mut Vec<Span>,
    ) -> Result<(), Refusal> {
        spans.clear();
        target.locate(rest, Access::REMOTE_READ, (0, length), spans)
    }

    /// The last step. Returns the completion of the receive, if the packet ends a message that took
    /// one.
    #[inline(always)]
    pub fn commit(
        &mut self,
        Copied {
            packet, message, ..
        }: &Copied<'_>,
        (keys, through): (&mut Keys, (PdHandle, QpHandle)),
        mtu: Mtu,
    ) -> Result<Option<WorkCompletion>, Refusal> {
        if let Trailer::Invalidate(key) = packet.trailer {
            (keys.invalidate(key, through)).map_err(Refusal::receive(WcStatus::MwBindErr))?;
        }
        self.psn = match packet.operation {
            Operation::Read(range) => packet.psn.after(range.length, mtu),
            _ => packet.psn.after(packet.length, mtu),
        };
        let offset = message.offset + packet.length;
        self.message = (!packet.last).then_some(Message { offset, ..*message });
        if !(packet.last && packet.takes_receive()) {
            return Ok(None);
        }
        Ok(Some(
            self.release_receive(receive_completion(packet, offset)),
        ))
    }
}

/// The completion for a message of `length` bytes that `packet` ends, without its receive.
#[inline]
pub fn receive_completion(packet: &Packet, length: u32) -> WorkCompletion {
    let opcode = match packet.operation {
        Operation::Send => WcOpcode::Recv,
        _ => WcOpcode::RecvRdmaWithImm,
    };
    let (flags, immediate) = match packet.trailer {
        Trailer::None => (WcFlags::empty(), 0),
        Trailer::Immediate(data) => (WcFlags::WITH_IMM, data),
        Trailer::Invalidate(key) => (WcFlags::WITH_INV, key.0),
    };
    WorkCompletion {
        flags,
        immediate,
        solicited: packet.solicited,
        ..WorkCompletion::new(opcode, length)
    }
}

impl<'a> Checked<'a> {
    /// The second step, which changes nothing but the guest's memory. The outer error is that of
    /// the sender's memory.
    #[inline(always)]
    pub fn copy(
        self,
        payload: Payload<'_>,
        ram: &GuestRam,
    ) -> Result<Result<Copied<'a>, Refusal>, MemoryError> {
        let Self {
            packet,
            message,
            spans,
        } = self;
        let order = Ordering::SeqCst;
        let copied = match packet.operation {
            Operation::Send | Operation::Write(_) => {
                payload.copy_to(ram, spans).map(|()| Response::Ack)
            }
            Operation::Read(_) | Operation::Flush { .. } => Ok(Response::Ack),
            Operation::AtomicWrite(_) => {
                let value = payload.word()?;
                let stored = ram.on_word(spans[0].address, |word| word.store(value, order));
                stored.map(|()| Response::Ack).map_err(CopyError::Target)
            }
            Operation::FetchAdd(_, with) => {
                let added = ram.on_word(spans[0].address, |word| {
                    word.fetch_add(with.compare_add, order)
                });
                added.map(Response::AtomicAck).map_err(CopyError::Target)
            }
            Operation::CompareSwap(_, with) => {
                let swapped = ram.on_word(spans[0].address, |word| {
                    let exchanged =
                        word.compare_exchange(with.compare_add, with.swap, order, order);
                    exchanged.unwrap_or_else(|original| original)
                });
                swapped.map(Response::AtomicAck).map_err(CopyError::Target)
            }
        };
        match (copied, packet.operation) {
            (Ok(response), _) => Ok(Ok(Copied {
                packet,
                message,
                response,
            })),
            (Err(CopyError::Source(error)), _) => Err(error),
            (Err(CopyError::Target(error)), Operation::Send) => {
                Ok(Err(Refusal::receive(WcStatus::LocProtErr)(error.into())))
            }
            (Err(CopyError::Target(error)), _) => Ok(Err(Refusal::access(error.into()))),
        }
    }
}
