//! Reads send requests.

use vrdma_abi::{
    Address, AtomicOperands, BindOperands, FlushOperands, InfinibandPath, PATH_GLOBAL, RXE_AH_LID,
    RXE_AH_PATH_BITS_SHIFT, RXE_AH_SL_SHIFT, RingLayout, RxeAtomic, RxeBind, RxeDatagram, RxeFlush,
    RxeRdma, RxeSendEntry, SendLimits, Sge, WrOpcode,
};
use zerocopy::{FromBytes, IntoBytes};

use super::ring::{Requests, Ring};
use crate::engine::queue::{Buffer, Depth, SendRing, WorkRing};
use crate::engine::types::{Cause, MemoryKey, Operands, SendCaps, SendFlags, SendWr, SimpleWr};
use crate::memory::GuestRam;

const FLOW_LABEL_MASK: u32 = (1 << 20) - 1;

pub struct Sends {
    requests: Requests,
    caps: SendCaps,
}

impl Sends {
    pub fn new(
        ram: &GuestRam,
        buffer: Buffer,
        layout: RingLayout,
        limits: SendLimits,
    ) -> Result<Self, Cause> {
        let sges = usize::from(limits.max_sge) * size_of::<Sge>();
        let data = sges.max(limits.max_inline(WrOpcode::AtomicWrite).into());
        let ring = Ring::new(buffer, layout, size_of::<RxeSendEntry>() + data)?;
        Ok(Self {
            requests: Requests::new(ram, ring)?,
            caps: SendCaps::new(limits),
        })
    }

    fn decode(&self, ram: &GuestRam, entry: &RxeSendEntry, wr: &mut SendWr) -> Result<(), Cause> {
        (wr.opcode, wr.operands, wr.length) = (WrOpcode::Send, Operands::None, 0);
        (wr.wr_id, wr.immediate) = (entry.wr_id, entry.immediate);
        let opcode = entry.opcode.try_into().ok().and_then(WrOpcode::from_repr);
        wr.opcode = opcode.ok_or(Cause::Malformed("opcode"))?;
        // The provider passes on whatever flags a program sets, and adapters ignore unknown ones.
        wr.flags = SendFlags::from_bits_truncate(entry.flags.to_le_bytes()[0]);
        let (length, sges) = match wr.opcode.info().has_data {
            true => (entry.data.length, entry.data.count),
            false => (0, 0),
        };
        // `ibv_wr_set_inline_data` sets no flag.
        if sges == 0 && length > 0 {
            wr.flags |= SendFlags::INLINE;
        }
        let inline = wr.flags.contains(SendFlags::INLINE);
        (self.caps).check(wr.opcode, wr.flags, if inline { length } else { sges })?;
        match self.caps.limits.qp_type.is_datagram() {
            true => decode_destination(operands(entry), wr),
            false => decode_operands(entry, wr),
        }

        let (ring, data) = (&self.requests.ring, (wr.index, size_of::<RxeSendEntry>()));
        if inline {
            wr.length = length.into();
            wr.bytes.resize(length as usize, 0);
            return Ok(ring.read_bytes(ram, data, &mut wr.bytes)?);
        }
        wr.sges.resize(sges as usize, Sge::default());
        ring.read_bytes(ram, data, wr.sges.as_mut_bytes())?;
        // `ibv_wr_set_sge_list` gets the sum wrong.
        wr.length = wr.sges.iter().map(|sge| u64::from(sge.length)).sum();
        Ok(())
    }
}

fn operands<T: FromBytes + IntoBytes>(entry: &RxeSendEntry) -> T {
    let mut value = T::new_zeroed();
    (value.as_mut_bytes()).copy_from_slice(&entry.operands[..size_of::<T>()]);
    value
}

fn decode_destination(to: RxeDatagram, wr: &mut SendWr) {
    (wr.remote_number, wr.qkey) = (to.remote_number, to.qkey);
    if to.ah_number & RXE_AH_LID != 0 {
        let byte_at = |shift: u32| (to.ah_number >> shift).to_le_bytes()[0];
        let path = InfinibandPath {
            dlid: u16::from_le_bytes([byte_at(0), byte_at(8)]),
            source_path_bits: byte_at(RXE_AH_PATH_BITS_SHIFT) & !PATH_GLOBAL,
            ..InfinibandPath::default()
        };
        let (dmac, sl) = (zerocopy::transmute!(path), byte_at(RXE_AH_SL_SHIFT) & 0xf);
        wr.address = Address {
            dmac,
            sl,
            ..Address::default()
        };
        return;
    }
    wr.address = Address {
        dgid: to.dgid,
        flow_label: to.flow_label & FLOW_LABEL_MASK,
        dmac: to.dmac,
        sgid_index: to.sgid_index.into(),
        port: to.port,
        hop_limit: to.hop_limit,
        traffic_class: to.traffic_class,
        sl: 0,
    };
}

fn decode_operands(entry: &RxeSendEntry, wr: &mut SendWr) {
    let rkey;
    (wr.remote_address, rkey) = match wr.opcode {
        WrOpcode::AtomicCmpAndSwp | WrOpcode::AtomicFetchAndAdd => {
            let atomic: RxeAtomic = operands(entry);
            wr.operands = Operands::Atomic(AtomicOperands {
                compare_add: atomic.compare_add,
                swap: atomic.swap,
            });
            (atomic.remote_address, atomic.rkey)
        }
        WrOpcode::Flush => {
            let flush: RxeFlush = operands(entry);
            wr.operands = Operands::Flush(FlushOperands {
                length: entry.data.length.into(),
                placement: flush.placement,
                whole_region: flush.whole_region,
                ..FlushOperands::default()
            });
            (flush.remote_address, flush.rkey)
        }
        WrOpcode::BindMw => {
            let bind: RxeBind = operands(entry);
            wr.operands = Operands::Bind(BindOperands {
                address: bind.address,
                length: bind.length,
                window: bind.window,
                lkey: bind.lkey,
                access: bind.access,
                kind: 0,
            });
            (0, bind.rkey)
        }
        WrOpcode::LocalInv => (0, entry.immediate),
        _ => {
            let rdma: RxeRdma = operands(entry);
            (rdma.remote_address, rdma.rkey)
        }
    };
    wr.rkey = MemoryKey(rkey);
}

impl WorkRing for Sends {
    fn depth(&self) -> Depth {
        self.requests.depth()
    }

    #[inline(never)]
    fn holds_more_than(&self, ram: &GuestRam, count: u32) -> bool {
        self.requests.waiting(ram) > count
    }

    fn reset(&mut self) {
        self.requests.ring.next = 0;
    }
}

impl SendRing for Sends {
    #[inline(never)]
    fn pop(&mut self, ram: &GuestRam, wr: &mut SendWr) -> Option<Result<(), Cause>> {
        let checked = self.peek(ram, 0, wr)?;
        self.skip(ram);
        Some(checked)
    }

    fn peek(&self, ram: &GuestRam, ahead: u32, wr: &mut SendWr) -> Option<Result<(), Cause>> {
        if self.requests.waiting(ram) <= ahead {
            return None;
        }
        wr.index = self.requests.ring.next.wrapping_add(ahead);
        let entry = self.requests.ring.read(ram, wr.index).ok()?;
        Some(self.decode(ram, &entry, wr))
    }

    /// The provider's system call for each post takes far longer than the full path does.
    #[inline]
    fn peek_simple(&self, _ram: &GuestRam) -> Option<SimpleWr> {
        None
    }

    fn skip(&mut self, _ram: &GuestRam) -> u32 {
        let next = &mut self.requests.ring.next;
        std::mem::replace(next, next.wrapping_add(1))
    }

    #[inline(never)]
    fn free_slots(&self, ram: &GuestRam, last: u32) {
        self.requests.free_slots(ram, last.wrapping_add(1));
    }
}
