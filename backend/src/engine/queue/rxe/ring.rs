//! Finds a ring's header and entries.

use std::mem::offset_of;

use vrdma_abi::{MAX_STRIDE, PAGE_BYTES, RingLayout, RxeHeader};
use zerocopy::{FromBytes, IntoBytes};

use crate::engine::queue::wakeup::SharedWords;
use crate::engine::queue::{Buffer, Depth};
use crate::engine::types::Cause;
use crate::memory::{GuestRam, Unmapped};

const PAGE: usize = PAGE_BYTES as usize;

/// The words of the header that count entries.
#[derive(Clone, Copy)]
pub enum Index {
    Producer = offset_of!(RxeHeader, producer) as isize,
    Produced = offset_of!(RxeHeader, produced) as isize,
    Consumer = offset_of!(RxeHeader, consumer) as isize,
}

/// A ring that lies within its buffer. The header's account of its size is never read.
pub struct Ring {
    buffer: Buffer,
    layout: RingLayout,
    /// How many entries the device has read or written, modulo 2^32.
    pub next: u32,
}

impl Ring {
    /// Each entry must have room for `entry_bytes`.
    pub fn new(buffer: Buffer, layout: RingLayout, entry_bytes: usize) -> Result<Self, Cause> {
        let bytes = u64::from(layout.entries) * u64::from(layout.stride);
        let sound = layout.entries.is_power_of_two()
            && layout.stride.is_power_of_two()
            && (entry_bytes..=MAX_STRIDE as usize).contains(&(layout.stride as usize))
            && layout.offset as usize % PAGE == size_of::<RxeHeader>()
            && u64::from(layout.offset) + bytes <= buffer.length();
        if !sound {
            return Err(Cause::Malformed("ring layout"));
        }
        Ok(Self {
            buffer,
            layout,
            next: 0,
        })
    }

    /// One slot always stays empty.
    pub fn check_capacity(&self, capacity: u32) -> Result<(), Cause> {
        if !(1..self.layout.entries).contains(&capacity) {
            return Err(Cause::value("the queue's capacity", capacity));
        }
        Ok(())
    }

    pub fn mask(&self, index: u32) -> u32 {
        index & (self.layout.entries - 1)
    }

    fn header_offset(&self) -> usize {
        self.layout.offset as usize - size_of::<RxeHeader>()
    }

    pub fn header<'a>(&'a self, ram: &'a GuestRam) -> impl SharedWords {
        self.buffer.words(ram, self.header_offset())
    }

    pub fn load(&self, ram: &GuestRam, which: Index) -> Result<u32, Unmapped> {
        let offset = self.header_offset() + which as usize;
        self.buffer.slice(ram, offset, size_of::<u32>())?.load(0)
    }

    pub fn store(&self, ram: &GuestRam, which: Index, index: u32) {
        let value = match which {
            Index::Produced => index,
            Index::Producer | Index::Consumer => self.mask(index),
        };
        self.header(ram).store(which as usize, value);
    }

    /// Copies the arming word of `old`.
    pub fn keep_arming(&self, ram: &GuestRam, old: &Self) -> Result<(), Unmapped> {
        let arm = offset_of!(RxeHeader, arm);
        let word = (self.buffer).slice(ram, self.header_offset() + arm, size_of::<u64>())?;
        word.write(0, &old.header(ram).load(arm))
    }

    /// Where the byte at `offset` in entry `index` lies, and how many of `length` are in its page.
    fn locate(&self, index: u32, offset: usize, length: usize) -> (usize, usize) {
        let slot = self.mask(index) as usize * self.layout.stride as usize;
        let start = self.layout.offset as usize + slot + offset;
        (start, length.min(PAGE - start % PAGE))
    }

    /// Fills `bytes` from `offset` on in entry `index`. The caller keeps within the entry.
    pub fn read_bytes(
        &self,
        ram: &GuestRam,
        (index, offset): (u32, usize),
        bytes: &mut [u8],
    ) -> Result<(), Unmapped> {
        let (start, first) = self.locate(index, offset, bytes.len());
        let (head, tail) = bytes.split_at_mut(first);
        for (start, part) in [(start, head), (start + first, tail)] {
            if !part.is_empty() {
                (self.buffer.slice(ram, start, part.len())?).read_bytes(0, part)?;
            }
        }
        Ok(())
    }

    /// The start of entry `index`.
    pub fn read<T: FromBytes + IntoBytes>(
        &self,
        ram: &GuestRam,
        index: u32,
    ) -> Result<T, Unmapped> {
        let mut value = T::new_zeroed();
        self.read_bytes(ram, (index, 0), value.as_mut_bytes())?;
        Ok(value)
    }

    /// Writes the start of entry `index`.
    pub fn write(&self, ram: &GuestRam, index: u32, bytes: &[u8]) -> Result<(), Unmapped> {
        let (start, first) = self.locate(index, 0, bytes.len());
        let (head, tail) = bytes.split_at(first);
        for (start, part) in [(start, head), (start + first, tail)] {
            if !part.is_empty() {
                self.buffer.slice(ram, start, part.len())?.write(0, part)?;
            }
        }
        Ok(())
    }

    /// Goes on where `old` is, with its `count` entries from `first` on.
    pub fn take_over(
        &mut self,
        ram: &GuestRam,
        old: &Self,
        (first, count): (u32, u32),
    ) -> Result<(), Cause> {
        if self.layout.stride != old.layout.stride {
            return Err(Cause::value("the new stride", self.layout.stride));
        }
        let mut entry = vec![0; old.layout.stride as usize];
        for index in (0..count).map(|n| first.wrapping_add(n)) {
            old.read_bytes(ram, (index, 0), &mut entry)?;
            self.write(ram, index, &entry)?;
        }
        self.next = old.next;
        self.store(ram, Index::Producer, first.wrapping_add(count));
        Ok(())
    }
}

/// A ring that the guest fills.
pub struct Requests {
    pub ring: Ring,
    /// The consumer's index at the start, by which the driver has set the capacity.
    origin: u32,
}

impl Requests {
    pub fn new(ram: &GuestRam, ring: Ring) -> Result<Self, Cause> {
        let origin = ring.load(ram, Index::Consumer)?;
        Ok(Self { ring, origin })
    }

    pub fn depth(&self) -> Depth {
        Depth {
            size: self.ring.mask(self.origin.wrapping_sub(1)),
            taken: self.ring.next,
        }
    }

    /// No more than the capacity, whatever the producer's index says.
    pub fn waiting(&self, ram: &GuestRam) -> u32 {
        let producer = self.ring.load(ram, Index::Producer);
        let ahead = producer.map_or(0, |index| index.wrapping_sub(self.ring.next));
        self.ring.mask(ahead).min(self.depth().size)
    }

    /// Lets the guest use the slots before entry `end` again.
    pub fn free_slots(&self, ram: &GuestRam, end: u32) {
        (self.ring).store(ram, Index::Consumer, self.origin.wrapping_add(end));
    }
}
