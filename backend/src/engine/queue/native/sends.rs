//! Reads send requests.

use vrdma_abi::{RingLayout, SendEntry, SendLimits, Sge, TSO_HEADER_ALIGNMENT, WrOpcode};
use zerocopy::{FromBytes, IntoBytes};

use super::ring::Ring;
use crate::engine::queue::{Buffer, Depth, SendRing, WorkRing};
use crate::engine::types::{
    Cause, MemoryKey, MessageKind, Operands, SendCaps, SendFlags, SendWr, SimpleWr,
};
use crate::memory::{GuestRam, GuestSlice};

pub struct Sends {
    ring: Ring,
    caps: SendCaps,
}

/// Reads the parts of an entry one after the other.
struct Reader<'a> {
    slot: GuestSlice<'a>,
    offset: usize,
}

impl Reader<'_> {
    #[inline(always)]
    fn fill(&mut self, bytes: &mut [u8]) -> Result<(), Cause> {
        let read = self.slot.read_bytes(self.offset, bytes);
        self.offset += bytes.len();
        read.map_err(|_| Cause::Malformed("send entry: it is longer than its slot"))
    }

    #[inline(always)]
    fn next<T: FromBytes + IntoBytes>(&mut self) -> Result<T, Cause> {
        let mut value = T::new_zeroed();
        self.fill(value.as_mut_bytes())?;
        Ok(value)
    }

    fn fill_vec(&mut self, bytes: &mut Vec<u8>, length: u16) -> Result<(), Cause> {
        bytes.resize(length.into(), 0);
        self.fill(bytes)
    }
}

impl Sends {
    pub fn new(buffer: Buffer, layout: RingLayout, limits: SendLimits) -> Result<Self, Cause> {
        Ok(Self {
            ring: Ring::new(buffer, layout, size_of::<SendEntry>())?,
            caps: SendCaps::new(limits),
        })
    }

    #[inline(always)]
    fn decode(&self, mut reader: Reader<'_>, wr: &mut SendWr) -> Result<(), Cause> {
        (wr.opcode, wr.operands, wr.length) = (WrOpcode::Send, Operands::None, 0);
        let entry: SendEntry = reader.next()?;
        wr.wr_id = entry.wr_id;
        wr.opcode = WrOpcode::from_repr(entry.opcode).ok_or(Cause::Malformed("opcode"))?;
        let flags = SendFlags::from_bits(entry.flags).filter(|_| entry.reserved == 0);
        wr.flags = flags.ok_or(Cause::Malformed("send entry: reserved bits are set"))?;
        (wr.remote_address, wr.rkey) = (entry.remote_address, MemoryKey(entry.rkey));
        (wr.immediate, wr.remote_number) = (entry.immediate, entry.remote_number);
        (wr.qkey, wr.mss) = (entry.qkey, entry.mss);
        let count = if wr.opcode.info().has_data {
            entry.count
        } else {
            0
        };
        self.caps.check(wr.opcode, wr.flags, count.into())?;
        if self.caps.limits.qp_type.is_datagram() {
            wr.address = reader.next()?;
        }
        match wr.opcode {
            WrOpcode::AtomicCmpAndSwp | WrOpcode::AtomicFetchAndAdd => {
                wr.operands = Operands::Atomic(reader.next()?);
            }
            WrOpcode::Flush => wr.operands = Operands::Flush(reader.next()?),
            WrOpcode::BindMw => wr.operands = Operands::Bind(reader.next()?),
            WrOpcode::RegMr => wr.operands = Operands::Reg(reader.next()?),
            WrOpcode::Tso => {
                let most = self.caps.limits.max_tso_header;
                Cause::check_limit("max_tso_header", entry.header_length, most)?;
                reader.fill_vec(&mut wr.bytes, entry.header_length)?;
                reader.offset = (reader.offset).next_multiple_of(TSO_HEADER_ALIGNMENT as usize);
            }
            _ => {}
        }
        if wr.flags.contains(SendFlags::INLINE) {
            wr.length = count.into();
            return reader.fill_vec(&mut wr.bytes, count);
        }
        wr.sges.clear();
        for _ in 0..count {
            let sge: Sge = reader.next()?;
            wr.length += u64::from(sge.length);
            wr.sges.push(sge);
        }
        Ok(())
    }
}

impl WorkRing for Sends {
    fn depth(&self) -> Depth {
        self.ring.depth()
    }

    #[inline]
    fn holds_more_than(&self, ram: &GuestRam, count: u32) -> bool {
        self.ring.posted(ram, count).is_some()
    }

    fn reset(&mut self) {
        self.ring.next = 0;
    }
}

impl SendRing for Sends {
    #[inline(always)]
    fn pop(&mut self, ram: &GuestRam, wr: &mut SendWr) -> Option<Result<(), Cause>> {
        let slot = self.ring.posted(ram, 0)?;
        wr.index = self.skip(ram);
        Some(self.decode(Reader { slot, offset: 0 }, wr))
    }

    fn peek(&self, ram: &GuestRam, ahead: u32, wr: &mut SendWr) -> Option<Result<(), Cause>> {
        let slot = self.ring.posted(ram, ahead)?;
        wr.index = self.ring.next.wrapping_add(ahead);
        Some(self.decode(Reader { slot, offset: 0 }, wr))
    }

    #[inline(always)]
    fn peek_simple(&self, ram: &GuestRam) -> Option<SimpleWr> {
        const OPTIONAL: SendFlags = SendFlags::FENCE
            .union(SendFlags::SIGNALED)
            .union(SendFlags::SOLICITED);
        let mut reader = Reader {
            slot: self.ring.posted(ram, 0)?,
            offset: 0,
        };
        let (entry, sge): (SendEntry, Sge) = (reader.next().ok()?, reader.next().ok()?);
        let opcode = WrOpcode::from_repr(entry.opcode)?;
        let (kind, completes_as) = match opcode {
            WrOpcode::RdmaWrite => (MessageKind::Write, opcode.info().completes_as),
            WrOpcode::RdmaRead => (MessageKind::Read, opcode.info().completes_as),
            WrOpcode::Send => (MessageKind::Send, opcode.info().completes_as),
            _ => return None,
        };
        let flags = SendFlags::from_bits_retain(entry.flags);
        let sound = (entry.count, entry.reserved) == (1, 0) && self.caps.limits.max_sge > 0;
        (sound && OPTIONAL.contains(flags)).then_some(SimpleWr {
            wr_id: entry.wr_id,
            opcode,
            kind,
            completes_as,
            flags,
            remote_address: entry.remote_address,
            rkey: MemoryKey(entry.rkey),
            sge,
        })
    }

    #[inline(always)]
    fn skip(&mut self, ram: &GuestRam) -> u32 {
        let index = self.ring.next;
        self.ring.advance(ram);
        index
    }

    #[inline]
    fn prefetch(&self, ram: &GuestRam) {
        self.ring.prefetch_first(ram);
    }
}
