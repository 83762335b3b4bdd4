//! Cuts a request into segments, and makes their headers.

use std::ops::Range;

use vrdma_abi::{QpType, WcStatus, WrOpcode};

use crate::engine::types::{
    Cause, Failure, MemoryKey, MessageKind, Mtu, Operands, Psn, QpNum, SendFlags, SendWr,
};
use crate::engine::wire::{Extension, Operation, Packet, Reth, Trailer};

/// A long message moves in segments of about this size, so that it starves nobody. A multiple of any MTU.
pub const SEGMENT_BYTES: u32 = 128 << 10;

/// The part of a message that is sent in one step.
#[derive(Clone, Copy)]
pub struct Segment {
    /// Where it starts in the request.
    pub offset: u32,
    /// The bytes that it takes from the request.
    pub consumed: u32,
    /// Its payload. A piece of a large send has a header too.
    pub length: u32,
    pub first: bool,
    pub last: bool,
}

impl Segment {
    /// Checks the request's length against `limit`, and cuts off at most `most` bytes from `offset` on.
    #[inline]
    pub fn cut(wr: &SendWr, offset: u32, (limit, most): (u32, u32)) -> Result<Self, Failure> {
        let too_long = Failure::with(WcStatus::LocLenErr);
        let length = wr.length;
        let total = u32::try_from(length).ok().filter(|&total| total <= limit);
        let total = total.ok_or_else(|| too_long(Cause::MessageTooLong { length, limit }))?;
        let atomic = wr.kind() == Some(MessageKind::Atomic) || wr.opcode == WrOpcode::AtomicWrite;
        if atomic && total != 8 {
            return Err(too_long(Cause::value("an atomic's length", length)));
        }
        let length = (total - offset).min(most);
        Ok(Self {
            offset,
            consumed: length,
            length,
            first: offset == 0,
            last: offset + length == total,
        })
    }

    /// The same for a large send, each piece of which is a message behind a copy of the header.
    pub fn piece(wr: &SendWr, offset: u32, limit: u32) -> Result<Self, Failure> {
        let piece = Self::cut(wr, offset, (limit, wr.mss.into()))?;
        Ok(Self {
            length: piece.consumed + u32::try_from(wr.bytes.len()).unwrap_or(0),
            first: true,
            last: true,
            ..piece
        })
    }

    /// The bytes of the request that it has.
    pub fn range(self) -> Range<u32> {
        self.offset..self.offset + self.consumed
    }

    /// Its headers. A READ asks for all that is left of it.
    #[inline(always)]
    pub fn packet(self, wr: &SendWr, psn: Psn, from: &Source) -> Packet {
        let reth = Reth {
            address: wr.remote_address.wrapping_add(self.offset.into()),
            rkey: wr.rkey,
            length: u32::try_from(wr.length).unwrap_or(u32::MAX) - self.offset,
        };
        let operation = match (wr.opcode, &wr.operands) {
            (WrOpcode::RdmaWrite | WrOpcode::RdmaWriteWithImm, _) => {
                Operation::Write(self.first.then_some(reth))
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
            _ if !self.last => Trailer::None,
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
        let length = if fetches { 0 } else { self.length };
        Packet {
            transport: from.transport,
            dest_qp,
            psn,
            migrated: from.migrated,
            solicited: wr.flags.contains(SendFlags::SOLICITED),
            first: self.first || fetches,
            last: self.last || fetches,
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
