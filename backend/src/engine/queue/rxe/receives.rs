//! Reads receive requests.

use std::time::Duration;

use vrdma_abi::{ResizeQueue, RingLayout, RxeRecvEntry, Sge};
use zerocopy::IntoBytes;

use super::ring::{Requests, Ring};
use crate::engine::queue::{Buffer, Depth, RecvRing, WorkRing};
use crate::engine::types::{Cause, PageQuota, RecvWr};
use crate::memory::GuestRam;

/// The provider rings no doorbell for a receive, so a failed QP's ring is looked at again and again.
/// Most programs post there at once or never, so the pauses start at this and double.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const MAX_DOUBLINGS: u8 = 7;

pub struct Receives {
    requests: Requests,
    max_sge: u32,
    /// How many looks have been in vain since the last request.
    vain_looks: u8,
}

impl Receives {
    /// A shared queue has a `capacity` to check.
    pub fn new(
        ram: &GuestRam,
        buffer: Buffer,
        layout: RingLayout,
        (capacity, max_sge): (Option<u32>, u32),
    ) -> Result<Self, Cause> {
        let entry_bytes = size_of::<RxeRecvEntry>() + max_sge as usize * size_of::<Sge>();
        let ring = Ring::new(buffer, layout, entry_bytes)?;
        capacity.map_or(Ok(()), |capacity| ring.check_capacity(capacity))?;
        Ok(Self {
            requests: Requests::new(ram, ring)?,
            max_sge,
            vain_looks: 0,
        })
    }

    fn decode(&self, ram: &GuestRam, index: u32, wr: &mut RecvWr) -> Option<()> {
        let ring = &self.requests.ring;
        let entry: RxeRecvEntry = ring.read(ram, index).ok()?;
        (wr.wr_id, wr.index) = (entry.wr_id, index);
        wr.well_formed = entry.data.count <= self.max_sge;
        let count = if wr.well_formed { entry.data.count } else { 0 };
        wr.sges.resize(count as usize, Sge::default());
        let sges = (index, size_of::<RxeRecvEntry>());
        ring.read_bytes(ram, sges, wr.sges.as_mut_bytes()).ok()
    }
}

impl WorkRing for Receives {
    fn depth(&self) -> Depth {
        self.requests.depth()
    }

    #[inline(never)]
    fn holds_more_than(&self, ram: &GuestRam, count: u32) -> bool {
        self.requests.waiting(ram) > count
    }

    fn reset(&mut self) {
        (self.requests.ring.next, self.vain_looks) = (0, 0);
    }
}

impl RecvRing for Receives {
    #[inline(never)]
    fn pop(&mut self, ram: &GuestRam, wr: &mut RecvWr) -> bool {
        if !self.peek(ram, 0, wr) {
            return false;
        }
        let next = wr.index.wrapping_add(1);
        (self.requests.ring.next, self.vain_looks) = (next, 0);
        self.requests.free_slots(ram, next);
        true
    }

    fn peek(&self, ram: &GuestRam, ahead: u32, wr: &mut RecvWr) -> bool {
        let index = self.requests.ring.next.wrapping_add(ahead);
        self.requests.waiting(ram) > ahead && self.decode(ram, index, wr).is_some()
    }

    fn next_look(&mut self) -> Option<Duration> {
        let pause = FIRST_PAUSE * (1 << self.vain_looks);
        self.vain_looks = MAX_DOUBLINGS.min(self.vain_looks + 1);
        Some(pause)
    }

    fn resize(&mut self, ram: &GuestRam, to: &ResizeQueue, quota: &PageQuota) -> Result<(), Cause> {
        let buffer = Buffer::load(ram, &to.buffer.extents, quota)?;
        let size = (Some(to.capacity), self.max_sge);
        let mut new = Self::new(ram, buffer, to.buffer.ring, size)?;
        let (old, waiting) = (&self.requests.ring, self.requests.waiting(ram));
        Cause::check_limit("the new capacity", waiting, to.capacity)?;
        (new.requests.ring).take_over(ram, old, (old.next, waiting))?;
        new.requests.free_slots(ram, old.next);
        *self = new;
        Ok(())
    }
}
