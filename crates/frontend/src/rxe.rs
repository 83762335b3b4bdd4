//! Rings as rdma-core's provider for Soft-RoCE uses them, and as the driver sets them up for it.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU32, Ordering};

use vrdma_abi::{
    Completion, RingLayout, RxeAtomic, RxeBind, RxeCompletion, RxeData, RxeDatagram, RxeFlush,
    RxeHeader, RxeRdma, RxeRecvEntry, RxeSendEntry, SEND_INLINE, Sge, WrOpcode,
};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::memory::PAGE;
use crate::{Error, Operands, Result, Ring, SendWr, narrow};

const HEADER: usize = size_of::<RxeHeader>();
pub(crate) const PRODUCER: usize = offset_of!(RxeHeader, producer);
pub(crate) const CONSUMER: usize = offset_of!(RxeHeader, consumer);

/// The smallest ring from the page after `start` on that holds so many entries of that size.
pub(crate) fn layout(start: usize, capacity: u32, entry_bytes: usize) -> RingLayout {
    RingLayout {
        offset: narrow(start.next_multiple_of(PAGE) + HEADER),
        entries: (capacity + 1).next_power_of_two(),
        stride: narrow(entry_bytes.next_power_of_two()),
    }
}

pub(crate) fn recv_entry_size(max_sge: usize) -> usize {
    size_of::<RxeRecvEntry>() + max_sge * size_of::<Sge>()
}

impl Ring {
    /// Where the `RxeHeader` of a ring in that format lies in the buffer.
    pub fn header_offset(&self) -> usize {
        self.layout.offset as usize - HEADER
    }

    pub(crate) fn header_word(&self, offset: usize) -> &AtomicU32 {
        self.buffer.atomic(self.header_offset() + offset)
    }

    pub(crate) fn mask(&self, index: u32) -> u32 {
        index & (self.layout.entries - 1)
    }

    /// Empties a ring of requests, if there is one, so that it is full at `capacity`.
    pub(crate) fn start_rxe(&self, capacity: u32) {
        if self.layout.entries > 0 {
            self.header_word(PRODUCER).store(0, Ordering::Relaxed);
            (self.header_word(CONSUMER)).store(self.mask(capacity + 1), Ordering::Relaxed);
        }
    }

    fn push_rxe(&self, entry: &[u8], data: &[u8]) -> Result<()> {
        let (index, next) = (self.next.get(), self.next.get().wrapping_add(1));
        if self.layout.entries == 0
            || self.header_word(CONSUMER).load(Ordering::Acquire) == self.mask(next)
        {
            return Err(Error::QueueFull);
        }
        if entry.len() + data.len() > self.layout.stride as usize {
            return Err(Error::RequestTooLarge);
        }
        self.buffer.write(self.slot_offset(index), entry);
        (self.buffer).write(self.slot_offset(index) + entry.len(), data);
        (self.header_word(PRODUCER)).store(self.mask(next), Ordering::Release);
        self.next.set(next);
        Ok(())
    }

    pub(crate) fn push_rxe_send(&self, request: &SendWr, datagram: bool) -> Result<()> {
        self.push_rxe(
            send_entry(request, datagram).as_bytes(),
            request.payload.bytes(),
        )
    }

    pub(crate) fn push_rxe_recv(&self, wr_id: u64, sges: &[Sge]) -> Result<()> {
        let mut entry = RxeRecvEntry::new_zeroed();
        (entry.wr_id, entry.data.count) = (wr_id, narrow(sges.len()));
        self.push_rxe(entry.as_bytes(), sges.as_bytes())
    }

    /// The completion at `index` unless that is the producer's, with zero in the fields that this
    /// format lacks.
    pub(crate) fn peek_rxe(&self, index: u32) -> Option<Completion> {
        if self.header_word(PRODUCER).load(Ordering::Acquire) == self.mask(index) {
            return None;
        }
        let start = self.slot_offset(index);
        let bytes = self.buffer.read(start..start + size_of::<RxeCompletion>());
        let entry = RxeCompletion::read_from_bytes(&bytes).ok()?;
        // A fuzzer may have written anything here.
        Some(Completion {
            opcode: entry.opcode.try_into().ok()?,
            status: entry.status.try_into().ok()?,
            flags: entry.flags.try_into().ok()?,
            cause: entry.cause.try_into().ok()?,
            wr_id: entry.wr_id,
            byte_len: entry.byte_len,
            immediate: entry.immediate,
            qp_num: entry.qp_num,
            src_qp: entry.src_qp,
            port: entry.port,
            network: entry.sl,
            ..Completion::default()
        })
    }
}

/// Inline data is marked as `ibv_wr_set_inline_data` does it: by a length without `Sge`s.
fn send_entry(request: &SendWr, datagram: bool) -> RxeSendEntry {
    let from = &request.entry;
    let mut entry = RxeSendEntry {
        wr_id: from.wr_id,
        opcode: from.opcode.into(),
        flags: (from.flags & !SEND_INLINE).into(),
        immediate: from.immediate,
        ..RxeSendEntry::new_zeroed()
    };
    match from.flags & SEND_INLINE {
        0 => entry.data.count = from.count.into(),
        _ => entry.data.length = from.count.into(),
    }
    let (remote_address, rkey) = (from.remote_address, from.rkey);
    let mut put = |bytes: &[u8]| entry.operands[..bytes.len()].copy_from_slice(bytes);
    match request.operands {
        _ if datagram => put(destination(request).as_bytes()),
        Operands::Atomic(atomic) => put(RxeAtomic {
            remote_address,
            compare_add: atomic.compare_add,
            swap: atomic.swap,
            rkey,
            reserved: 0,
        }
        .as_bytes()),
        Operands::Bind(bind) => put(RxeBind {
            address: bind.address,
            length: bind.length,
            lkey: bind.lkey,
            window: bind.window,
            rkey,
            access: bind.access,
        }
        .as_bytes()),
        Operands::Flush(flush) => {
            put(RxeFlush {
                remote_address,
                rkey,
                placement: flush.placement,
                whole_region: flush.whole_region,
                ..RxeFlush::default()
            }
            .as_bytes());
            entry.data = RxeData {
                length: narrow(flush.length),
                ..RxeData::default()
            };
        }
        _ if from.opcode == WrOpcode::LocalInv as u8 => entry.immediate = rkey,
        _ => put(RxeRdma {
            remote_address,
            rkey,
            reserved: 0,
        }
        .as_bytes()),
    }
    entry
}

fn destination(SendWr { entry, address, .. }: &SendWr) -> RxeDatagram {
    RxeDatagram {
        remote_number: entry.remote_number,
        qkey: entry.qkey,
        port: address.port,
        dmac: address.dmac,
        dgid: address.dgid,
        flow_label: address.flow_label,
        sgid_index: narrow(address.sgid_index),
        hop_limit: address.hop_limit,
        traffic_class: address.traffic_class,
        ..RxeDatagram::default()
    }
}
