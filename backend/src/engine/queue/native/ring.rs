//! Finds a ring's entries and its control block.

use vrdma_abi::{CONTROL_ALIGNMENT, MAX_STRIDE, MIN_STRIDE, RingLayout, STAMP_VALID};

use crate::engine::queue::{Buffer, Depth};
use crate::engine::types::Cause;
use crate::memory::{GuestRam, GuestSlice, Unmapped};

const PREFETCH_DISTANCE: u32 = 6;

/// A ring in its buffer, checked so that every entry lies within one page of that.
pub struct Ring {
    pub buffer: Buffer,
    layout: RingLayout,
    /// The index of the next entry that the device reads or writes.
    pub next: u32,
}

impl Ring {
    /// Each entry must have room for `entry_bytes`.
    pub fn new(buffer: Buffer, layout: RingLayout, entry_bytes: usize) -> Result<Self, Cause> {
        let RingLayout {
            offset,
            entries,
            stride,
        } = layout;
        let sound = entries.is_power_of_two()
            && stride.is_power_of_two()
            && (MIN_STRIDE..=MAX_STRIDE).contains(&stride)
            && stride as usize >= entry_bytes
            && offset.is_multiple_of(stride)
            && u64::from(offset) + u64::from(entries) * u64::from(stride) <= buffer.length();
        if !sound {
            return Err(Cause::Malformed("ring layout"));
        }
        Ok(Self {
            buffer,
            layout,
            next: 0,
        })
    }

    /// Checks the place of a control block of the type `T`.
    pub fn control<T>(&self, offset: u32) -> Result<usize, Cause> {
        let end = u64::from(offset) + size_of::<T>() as u64;
        if !offset.is_multiple_of(CONTROL_ALIGNMENT) || end > self.buffer.length() {
            return Err(Cause::value("the control block's offset", offset));
        }
        Ok(offset as usize)
    }

    pub fn check_capacity(&self, capacity: u32) -> Result<(), Cause> {
        if !(1..=self.layout.entries).contains(&capacity) {
            return Err(Cause::value("the queue's capacity", capacity));
        }
        Ok(())
    }

    pub fn depth(&self) -> Depth {
        Depth {
            size: self.layout.entries,
            taken: self.next,
        }
    }

    pub fn stride(&self) -> usize {
        self.layout.stride as usize
    }

    /// The slot of entry `index`.
    #[inline(always)]
    pub fn slot<'a>(&self, ram: &'a GuestRam, index: u32) -> Result<GuestSlice<'a>, Unmapped> {
        let slot = (index & (self.layout.entries - 1)) as usize;
        let offset = self.layout.offset as usize + slot * self.stride();
        self.buffer.slice(ram, offset, self.stride())
    }

    /// The entry `ahead` of the next, if the guest has posted it.
    #[inline(always)]
    pub fn posted<'a>(&self, ram: &'a GuestRam, ahead: u32) -> Option<GuestSlice<'a>> {
        let index = self.next.wrapping_add(ahead);
        let slot = self.slot(ram, index).ok()?;
        (slot.load(0).ok()? == index | STAMP_VALID).then_some(slot)
    }

    /// Moves past an entry, and starts to fetch a later one, which the guest's core probably has.
    #[inline(always)]
    pub fn advance(&mut self, ram: &GuestRam) {
        self.prefetch(ram, PREFETCH_DISTANCE);
        self.next = self.next.wrapping_add(1);
    }

    /// Starts to fetch the entries that `advance` would be too late for.
    #[inline(always)]
    pub fn prefetch_first(&self, ram: &GuestRam) {
        (0..=PREFETCH_DISTANCE).for_each(|ahead| self.prefetch(ram, ahead));
    }

    #[inline(always)]
    fn prefetch(&self, ram: &GuestRam, ahead: u32) {
        if let Ok(slot) = self.slot(ram, self.next.wrapping_add(ahead)) {
            slot.prefetch();
        }
    }

    /// Goes on where `old` is, with its `count` entries from `first` on.
    pub fn take_over(
        &mut self,
        ram: &GuestRam,
        old: &Self,
        (first, count): (u32, u32),
    ) -> Result<(), Cause> {
        if self.stride() != old.stride() {
            return Err(Cause::value("the new stride", self.layout.stride));
        }
        let mut entry = [0; MAX_STRIDE as usize];
        let entry = &mut entry[..old.stride()];
        for index in (0..count).map(|n| first.wrapping_add(n)) {
            old.slot(ram, index)?.read_bytes(0, entry)?;
            self.slot(ram, index)?.write(0, entry)?;
        }
        self.next = old.next;
        Ok(())
    }
}
