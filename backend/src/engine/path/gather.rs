//! Finds the next segment of a request in the sender's own memory, and applies the offloads.

use std::ops::Range;

use vrdma_abi::{QpType, WcStatus, WrOpcode};

use super::sender::{Gathered, Sender, Stop};
use crate::engine::transport::{SEGMENT_BYTES, Segment};
use crate::engine::types::{Access, Cause, DEFAULT_LIMITS, Failure, SendFlags, SendWr};
use crate::engine::wire::ethernet::{self, Framing};
use crate::memory::{Payload, Span};

/// A multiple of any MTU, and more than any frame or inline data.
const SEGMENT_STEP: u32 = 64 << 10;

/// How much of a request goes in one step: about what is left of the turn, unless it is `hooked`.
#[inline(always)]
pub fn step_bytes(sender: &Sender, hooked: bool) -> u32 {
    match hooked {
        // Hooks must see the same segments in every run.
        true => SEGMENT_BYTES,
        false => (sender.turn.budget.next_multiple_of(SEGMENT_STEP)).max(SEGMENT_STEP),
    }
}

/// Checks the request's length, and cuts off at most `most` bytes from `offset` on.
#[inline(always)]
pub fn next_segment(
    sender: &Sender,
    wr: &SendWr,
    (offset, most): (u32, u32),
) -> Result<Segment, Failure> {
    let limits = &sender.hca.config.limits;
    let longest = match sender.source.transport {
        QpType::Ud | QpType::Smi | QpType::Gsi => sender.source.mtu.bytes(),
        QpType::RawPacket => sender.hca.port(sender.port).max_frame(),
        _ => limits.max_message_size,
    };
    if wr.opcode != WrOpcode::Tso {
        return Segment::cut(wr, offset, (longest, most));
    }
    let limits = if sender.for_driver {
        &DEFAULT_LIMITS
    } else {
        limits
    };
    let piece = Segment::piece(wr, offset, limits.max_tso_size)?;
    let (length, limit) = (piece.length.into(), longest.min(ethernet::MAX_PIECE));
    let too_long = Failure::with(WcStatus::LocLenErr)(Cause::MessageTooLong { length, limit });
    (piece.length <= limit).then_some(piece).ok_or(too_long)
}

/// Checks the local keys of a segment, and finds its memory.
#[inline(always)]
pub fn spans(
    sender: &Sender,
    (wr, segment): (&SendWr, Segment),
    access: Access,
    spans: &mut Vec<Span>,
) -> Result<(), Failure> {
    let (keys, access) = (&sender.hca.objects.keys, (sender.pd, access));
    let refused = Failure::with(WcStatus::LocProtErr);
    if segment.offset == 0 && u64::from(segment.consumed) < wr.length {
        // A request with a bad key anywhere moves nothing.
        keys.check_list(&wr.sges, access).map_err(&refused)?;
    }
    spans.clear();
    let range = (segment.offset, segment.consumed);
    keys.gather(&wr.sges, access, range, spans).map_err(refused)
}

/// The bytes that a segment takes from its request.
#[inline(always)]
fn message<'s, 't: 's>(
    sender: &Sender<'_, 't>,
    (wr, segment): (&'s SendWr, Segment),
    found: &'s mut Vec<Span>,
) -> Result<Payload<'s>, Failure> {
    if wr.flags.contains(SendFlags::INLINE) {
        let Range { start, end } = segment.range();
        return Ok(Payload::Bytes(&wr.bytes[start as usize..end as usize]));
    }
    spans(sender, (wr, segment), Access::empty(), found)?;
    Ok(Payload::Guest(sender.turn.ram, found))
}

/// What a segment carries, after the offloads.
#[inline(always)]
pub fn payload<'s, 't: 's>(
    sender: &Sender<'_, 't>,
    (wr, segment): (&'s SendWr, Segment),
    scratch: &'s mut Gathered,
) -> Result<Payload<'s>, Stop> {
    let payload = message(sender, (wr, segment), &mut scratch.spans)?;
    let is_infiniband = || sender.hca.port(sender.port).infiniband.is_some();
    let is_large = wr.opcode == WrOpcode::Tso;
    let framing = match sender.source.transport {
        QpType::Ud if (is_large || wr.flags.contains(SendFlags::IP_CSUM)) && is_infiniband() => {
            Framing::Ipoib
        }
        transport if is_large || transport == QpType::RawPacket => Framing::Ethernet,
        _ => return Ok(payload),
    };
    offload((wr, framing), segment.offset, payload, &mut scratch.bytes)?;
    Ok(Payload::Bytes(&scratch.bytes))
}

/// Makes `bytes` a frame, or a piece of a large send.
fn offload(
    (wr, framing): (&SendWr, Framing),
    offset: u32,
    payload: Payload<'_>,
    bytes: &mut Vec<u8>,
) -> Result<(), Stop> {
    let large = wr.opcode == WrOpcode::Tso;
    bytes.clear();
    if large {
        bytes.extend_from_slice(&wr.bytes);
    }
    payload.append_to(bytes)?;
    if large {
        let total = u32::try_from(wr.length).unwrap_or(u32::MAX);
        ethernet::finish_piece((framing, bytes), wr.bytes.len(), wr.mss, (offset, total))
            .map_err(Failure::with(WcStatus::LocQpOpErr))?;
    } else if wr.flags.contains(SendFlags::IP_CSUM) {
        ethernet::fill_checksums(framing, bytes);
    }
    Ok(())
}

/// For an atomic whose length is not 8, where the profile mends that.
#[cold]
pub fn fit_atomic_sge(sender: &Sender, wr: &mut SendWr) -> Result<(), Failure> {
    let ([sge], 1..) = (&mut wr.sges[..], wr.length) else {
        return Ok(());
    };
    if !sender.hca.config.behavior().atomic_sge_is_8 {
        let cause = Cause::AtomicSge(sge.length);
        return Err(Failure::with(WcStatus::LocLenErr)(cause));
    }
    (sge.length, wr.length) = (8, 8);
    Ok(())
}
