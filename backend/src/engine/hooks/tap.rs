//! A capture's buffer, between the data path and a reader that may be slow.

use std::time::Duration;

use parking_lot::Mutex;
use vrdma_control::pcapng::Encoder;
use vrdma_control::{LinkLayer, Selector, Traffic};

/// Beyond this, packets are lost. The reader holds as much again.
const LOSSY_BYTES: usize = 32 << 20;
/// Beyond this, traffic waits for a lossless capture. It is small, so that the waits are short.
const LOSSLESS_BYTES: usize = 4 << 20;
/// More than any frame.
const WHOLE: u32 = 256 << 10;

/// One running capture.
pub struct Tap {
    filters: Vec<Selector>,
    lossless: bool,
    buffer: Mutex<Buffer>,
}

struct Buffer {
    encoder: Encoder,
    lost: u64,
    cut_short: bool,
}

impl Tap {
    pub(in crate::engine) fn new(filters: Vec<Selector>, snap_length: u32, lossless: bool) -> Self {
        let snap_length = match snap_length {
            0 => WHOLE,
            length => length.min(WHOLE),
        };
        let buffer = Buffer {
            encoder: Encoder::new(snap_length),
            lost: 0,
            cut_short: false,
        };
        Self {
            filters,
            lossless,
            buffer: Mutex::new(buffer),
        }
    }

    pub(in crate::engine) fn wants(&self, traffic: &Traffic) -> bool {
        let matches = |filter: &Selector| filter.matches_either_way(traffic);
        self.filters.is_empty() || self.filters.iter().any(matches)
    }

    /// Whether it wants such traffic between some two ends.
    pub(in crate::engine) fn wants_kind(&self, traffic: &Traffic) -> bool {
        let matches = |filter: &Selector| filter.matches_kind(traffic);
        self.filters.is_empty() || self.filters.iter().any(matches)
    }

    /// Whether a segment that the capture wants may be sent now. If not, its QP must try again
    /// later. All packets of a segment are then taken, so the buffer may go over by one segment.
    pub(in crate::engine) fn has_room(&self) -> bool {
        !self.lossless || self.buffer.lock().encoder.pending() < LOSSLESS_BYTES
    }

    pub(in crate::engine) fn record(&self, time: Duration, link_layer: LinkLayer, frame: &[u8]) {
        let mut buffer = self.buffer.lock();
        if self.lossless || buffer.encoder.pending() < LOSSY_BYTES {
            buffer.encoder.packet(time, link_layer, frame);
        } else {
            buffer.lost += 1;
        }
    }

    pub(in crate::engine) fn close(&self, time: Duration) {
        let buffer = &mut *self.buffer.lock();
        buffer.encoder.finish(time, buffer.lost, buffer.cut_short);
    }

    /// Whether traffic waits for it.
    pub fn is_lossless(&self) -> bool {
        self.lossless
    }

    /// Has the last block say that the capture ended before its client asked.
    pub fn mark_cut_short(&self) {
        self.buffer.lock().cut_short = true;
    }

    /// Replaces `blocks` with the pcapng that has gathered since the last call.
    pub fn take(&self, blocks: &mut Vec<u8>) {
        self.buffer.lock().encoder.take(blocks);
    }
}
