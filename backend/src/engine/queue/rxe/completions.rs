//! Writes completions.

use std::mem::offset_of;

use vrdma_abi::{
    CqControl, InfinibandSource, Network, QueueBuffer, ResizeQueue, RxeCompletion, RxeHeader,
};
use zerocopy::IntoBytes;

use super::ring::{Index, Ring};
use crate::engine::queue::wakeup::{Arming, Barrier};
use crate::engine::queue::{Buffer, CompletionRing};
use crate::engine::types::{Cause, PageQuota, WorkCompletion};
use crate::memory::{GuestRam, Unmapped};

// `Arming` reads the header as it would a `CqControl`.
const _: () = assert!(offset_of!(RxeHeader, arm) == offset_of!(CqControl, arm));

pub struct Completions {
    ring: Ring,
    capacity: u32,
}

impl Completions {
    pub fn new(
        ram: &GuestRam,
        memory: &QueueBuffer,
        capacity: u32,
        quota: &PageQuota,
    ) -> Result<Self, Cause> {
        let buffer = Buffer::load(ram, &memory.extents, quota)?;
        let ring = Ring::new(buffer, memory.ring, size_of::<RxeCompletion>())?;
        ring.check_capacity(capacity)?;
        Ok(Self { ring, capacity })
    }

    fn unpolled(&self, ram: &GuestRam) -> Result<u32, Unmapped> {
        let consumer = self.ring.load(ram, Index::Consumer)?;
        Ok(self.ring.mask(self.ring.next.wrapping_sub(consumer)))
    }
}

fn encode(completion: &WorkCompletion) -> RxeCompletion {
    let source = match completion.network {
        Network::Infiniband => zerocopy::transmute!(completion.smac.0),
        network => InfinibandSource {
            sl: network as u8,
            ..InfinibandSource::default()
        },
    };
    RxeCompletion {
        wr_id: completion.wr_id,
        status: completion.status as u32,
        opcode: completion.opcode as u32,
        cause: completion.vendor_err.into(),
        byte_len: completion.byte_len,
        immediate: completion.immediate,
        qp_num: completion.qp_num.0,
        src_qp: completion.src_qp.0,
        flags: completion.flags.bits().into(),
        pkey_index: source.pkey_index,
        slid: source.slid,
        sl: source.sl,
        dlid_path_bits: source.dlid_path_bits,
        port: completion.port,
        ..RxeCompletion::default()
    }
}

impl CompletionRing for Completions {
    #[inline(never)]
    fn push(&mut self, ram: &GuestRam, completion: &WorkCompletion) -> Result<bool, Cause> {
        if self.unpolled(ram)? >= self.capacity {
            return Ok(false);
        }
        let ring = &mut self.ring;
        ring.write(ram, ring.next, encode(completion).as_bytes())?;
        ring.next = ring.next.wrapping_add(1);
        ring.store(ram, Index::Produced, ring.next);
        ring.store(ram, Index::Producer, ring.next);
        Ok(true)
    }

    #[inline(never)]
    fn take_event(&self, ram: &GuestRam, arming: &mut Arming, barrier: &Barrier) -> bool {
        arming.take_event(&self.ring.header(ram), barrier)
    }

    fn resize(&mut self, ram: &GuestRam, to: &ResizeQueue, quota: &PageQuota) -> Result<(), Cause> {
        let mut new = Self::new(ram, &to.buffer, to.capacity, quota)?;
        let (old, unpolled) = (&self.ring, self.unpolled(ram)?);
        Cause::check_limit("the new capacity", unpolled, new.capacity)?;
        let first = old.next.wrapping_sub(unpolled);
        new.ring.take_over(ram, old, (first, unpolled))?;
        new.ring.store(ram, Index::Consumer, first);
        new.ring.store(ram, Index::Produced, old.next);
        new.ring.keep_arming(ram, old)?;
        *self = new;
        Ok(())
    }
}
