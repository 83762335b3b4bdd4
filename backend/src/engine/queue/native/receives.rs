//! Reads receive requests.

use std::mem::offset_of;

use vrdma_abi::{
    QpControl, QueueBuffer, RecvEntry, ResizeQueue, RingLayout, Sge, SrqControl, recv_entry_size,
};
use zerocopy::IntoBytes;

use super::ring::Ring;
use crate::engine::queue::wakeup::{self, SharedWords};
use crate::engine::queue::{Buffer, Depth, RecvRing, WorkRing};
use crate::engine::types::{Cause, PageQuota, RecvWr};
use crate::memory::GuestRam;

pub struct Receives {
    ring: Ring,
    max_sge: u32,
    /// The offset of a `QpControl`, or of an `SrqControl` if the queue is `shared`.
    control: usize,
    shared: bool,
}

impl Receives {
    pub fn for_qp(
        buffer: Buffer,
        layout: RingLayout,
        max_sge: u32,
        control: u32,
    ) -> Result<Self, Cause> {
        let ring = Ring::new(buffer, layout, recv_entry_size(max_sge as usize))?;
        let control = ring.control::<QpControl>(control)?;
        Ok(Self {
            ring,
            max_sge,
            control,
            shared: false,
        })
    }

    pub fn for_srq(
        ram: &GuestRam,
        memory: &QueueBuffer,
        (capacity, max_sge): (u32, u32),
        quota: &PageQuota,
    ) -> Result<Self, Cause> {
        let buffer = Buffer::load(ram, &memory.extents, quota)?;
        let ring = Ring::new(buffer, memory.ring, recv_entry_size(max_sge as usize))?;
        ring.check_capacity(capacity)?;
        let control = ring.control::<SrqControl>(memory.control_offset)?;
        Ok(Self {
            ring,
            max_sge,
            control,
            shared: true,
        })
    }

    /// A shared queue's completions come in any order, so they can't free its slots.
    #[inline]
    fn free_slots(&self, ram: &GuestRam) {
        if self.shared {
            let control = self.ring.buffer.words(ram, self.control);
            control.store(offset_of!(SrqControl, consumer), self.ring.next);
        }
    }

    #[inline(always)]
    fn decode(&self, ram: &GuestRam, ahead: u32, wr: &mut RecvWr) -> Option<()> {
        let slot = self.ring.posted(ram, ahead)?;
        let entry: RecvEntry = slot.read(0).ok()?;
        (wr.wr_id, wr.index) = (entry.wr_id, self.ring.next.wrapping_add(ahead));
        wr.well_formed = u32::from(entry.count) <= self.max_sge && entry.reserved == 0;
        let count = if wr.well_formed { entry.count } else { 0 };
        wr.sges.resize(count.into(), Sge::default());
        slot.read_bytes(size_of::<RecvEntry>(), wr.sges.as_mut_bytes())
            .ok()
    }
}

impl WorkRing for Receives {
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

impl RecvRing for Receives {
    #[inline]
    fn pop(&mut self, ram: &GuestRam, wr: &mut RecvWr) -> bool {
        let found = self.decode(ram, 0, wr).is_some();
        if found {
            self.ring.advance(ram);
            self.free_slots(ram);
        }
        found
    }

    fn peek(&self, ram: &GuestRam, ahead: u32, wr: &mut RecvWr) -> bool {
        self.decode(ram, ahead, wr).is_some()
    }

    fn start_flushing(&self, ram: &GuestRam) {
        wakeup::start_flushing(&self.ring.buffer.words(ram, self.control));
    }

    fn resize(&mut self, ram: &GuestRam, to: &ResizeQueue, quota: &PageQuota) -> Result<(), Cause> {
        let mut new = Self::for_srq(ram, &to.buffer, (to.capacity, self.max_sge), quota)?;
        let waiting = self.waiting(ram);
        Cause::check_limit("the new capacity", waiting, to.capacity)?;
        new.ring
            .take_over(ram, &self.ring, (self.ring.next, waiting))?;
        new.free_slots(ram);
        *self = new;
        Ok(())
    }
}
