//! A ring in guest memory, and its stamped entries in the native format.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering};

use vrdma_abi::{
    MIN_STRIDE, QueueBuffer, RecvEntry, RingLayout, STAMP_VALID, Sge, recv_entry_size,
};
use zerocopy::IntoBytes;

use crate::{Buffer, Context, Error, Result, narrow, rxe};

const STAMP_BYTES: usize = size_of::<u32>();
/// Room for any control block.
pub(crate) const CONTROL_BYTES: usize = 128;

/// A ring, and the index of the next entry that the guest will produce or consume.
pub struct Ring {
    /// The memory of the ring's queue.
    pub buffer: Buffer,
    /// Where the ring lies in it.
    pub layout: RingLayout,
    /// It has the format of `CONTEXT_RXE_RINGS`.
    pub rxe: bool,
    pub(crate) next: Cell<u32>,
}

/// The smallest ring at offset zero that holds so many entries of that size.
pub(crate) fn layout_for(entries: u32, entry_bytes: usize) -> RingLayout {
    RingLayout {
        offset: 0,
        entries: entries.next_power_of_two(),
        stride: narrow(entry_bytes.next_power_of_two().max(MIN_STRIDE as usize)),
    }
}

/// The smallest receive ring of the context's format, at or after `start`.
pub(crate) fn recv_layout(
    context: &Context,
    start: usize,
    entries: u32,
    max_sge: usize,
) -> RingLayout {
    if context.rxe {
        return rxe::layout(start, entries, rxe::recv_entry_size(max_sge));
    }
    let layout = layout_for(entries, recv_entry_size(max_sge));
    let offset = narrow(start.next_multiple_of(layout.stride as usize));
    RingLayout { offset, ..layout }
}

/// Where a control block can follow the ring.
pub(crate) fn control_offset(layout: &RingLayout) -> usize {
    (layout.offset as usize + layout.entries as usize * layout.stride as usize)
        .next_multiple_of(CONTROL_BYTES)
}

impl Ring {
    pub(crate) fn new(context: &Context, buffer: Buffer, layout: RingLayout) -> Self {
        Self {
            buffer,
            layout,
            rxe: context.rxe,
            next: Cell::new(0),
        }
    }

    /// A ring in a buffer of its own, followed by its control block.
    pub(crate) fn allocate(context: &Context, layout: RingLayout) -> Self {
        let bytes = control_offset(&layout) + CONTROL_BYTES;
        Self::new(context, context.queue_memory(bytes), layout)
    }

    /// Describes a ring from `allocate` to the device.
    pub(crate) fn describe(&self) -> QueueBuffer {
        QueueBuffer {
            extents: self.buffer.extent_list(),
            ring: self.layout,
            control_offset: narrow(control_offset(&self.layout)),
        }
    }

    /// The index of the next entry.
    pub fn next_index(&self) -> u32 {
        self.next.get()
    }

    /// Where the slot of entry `index` lies in the buffer.
    #[inline]
    pub fn slot_offset(&self, index: u32) -> usize {
        let slot = (index & self.layout.entries.wrapping_sub(1)) as usize;
        self.layout.offset as usize + slot * self.layout.stride as usize
    }

    /// The guest-physical address of that slot. No slot of the native format crosses a page.
    #[inline]
    pub fn slot(&self, index: u32) -> u64 {
        self.buffer.physical(self.slot_offset(index))
    }

    /// The stamp in the slot of entry `index`.
    #[inline]
    pub fn stamp(&self, index: u32) -> &AtomicU32 {
        self.buffer.memory().atomic(self.slot(index))
    }

    /// Writes the next entry from any pieces, each padded to 16 bytes, whether or not its slot is
    /// free. The first four bytes are replaced by the stamp. It rings no doorbell.
    #[inline(always)]
    pub fn push(&self, head: &[u8], tail: &[&[u8]]) -> Result<()> {
        let padded = |piece: &[u8]| piece.len().next_multiple_of(16);
        let bytes = padded(head) + tail.iter().map(|piece| padded(piece)).sum::<usize>();
        if bytes > self.layout.stride as usize {
            return Err(Error::RequestTooLarge);
        }
        let index = self.next.get();
        let (memory, slot) = (self.buffer.memory(), self.slot(index));
        let after_stamp = head.get(STAMP_BYTES..).unwrap_or_default();
        memory.write(slot + STAMP_BYTES as u64, after_stamp);
        let mut offset = padded(head);
        for piece in tail.iter().filter(|piece| !piece.is_empty()) {
            memory.write(slot + offset as u64, *piece);
            offset += padded(piece);
        }
        (memory.atomic::<AtomicU32>(slot)).store(index | STAMP_VALID, Ordering::Release);
        self.next.set(index.wrapping_add(1));
        Ok(())
    }

    #[inline]
    pub(crate) fn push_recv(&self, wr_id: u64, sges: &[Sge]) -> Result<()> {
        let entry = RecvEntry {
            count: narrow(sges.len()),
            wr_id,
            ..RecvEntry::default()
        };
        self.push(entry.as_bytes(), &[sges.as_bytes()])
    }

    /// Fails if `capacity` entries lie at or after the index in `first_busy`.
    #[inline]
    pub(crate) fn check_room(&self, first_busy: &AtomicU32, capacity: u32) -> Result<()> {
        let busy = (self.next.get()).wrapping_sub(first_busy.load(Ordering::Acquire));
        if busy < capacity {
            Ok(())
        } else {
            Err(Error::QueueFull)
        }
    }
}
