//! Frames on their way to a device. Whoever brings them needs no lock of that device's.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use parking_lot::Mutex;

use crate::engine::types::{Cause, Fault, PortId, QpNum};
use crate::engine::wire::Frames;

/// From so many waiting bytes on, QPs of this daemon wait, as they would on a lossless fabric.
const PAUSE_BYTES: usize = 1 << 20;
/// From here on, frames are dropped.
const MAX_BYTES: usize = 4 << 20;

/// Where frames have entered the switch.
#[derive(Clone, Copy)]
pub enum Origin {
    /// With the QP whose packets they are, unless they came from a raw packet QP.
    Port(PortId, Option<QpNum>),
    /// Captures and rules see each of these once, so all other copies are marked.
    Uplink { is_copy: bool },
}

/// What no wire carries, and the guests of one daemon can tell each other.
#[derive(Clone, Copy)]
pub enum Remark {
    /// A rule wants the responder to do this with the request.
    Inject(Fault, Cause),
    /// Why this QP's request was refused or, if no frame comes with it, dropped.
    Cause(QpNum, Cause),
}

pub struct Arrival {
    pub port: u8,
    pub origin: Origin,
    pub frames: Frames,
    pub remark: Option<Remark>,
}

impl Arrival {
    fn weight(&self) -> usize {
        size_of::<Self>() + self.frames.bytes() + self.frames.count() * size_of::<usize>()
    }
}

#[derive(Default)]
pub struct Inbox {
    arrivals: Mutex<VecDeque<Arrival>>,
    /// Changed under that lock, and read without it.
    weight: AtomicUsize,
    /// The frames that found no room, for each port.
    overflow: [AtomicU32; vrdma_abi::MAX_PORTS as usize],
}

impl Inbox {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.weight.load(Ordering::Acquire) == 0
    }

    pub fn has_room(&self) -> bool {
        self.weight.load(Ordering::Acquire) < PAUSE_BYTES
    }

    /// Says whether it was empty. The caller must then see to it that the device has a turn.
    #[must_use]
    pub fn push(&self, arrival: Arrival) -> bool {
        let mut arrivals = self.arrivals.lock();
        if self.weight.load(Ordering::Acquire) >= MAX_BYTES {
            let frames = u32::try_from(arrival.frames.count()).unwrap_or(u32::MAX);
            self.overflow[usize::from(arrival.port) - 1].fetch_add(frames, Ordering::Relaxed);
            return false;
        }
        self.weight.fetch_add(arrival.weight(), Ordering::AcqRel);
        arrivals.push_back(arrival);
        arrivals.len() == 1
    }

    /// The oldest, and how many frames for its port have found no room since the last.
    pub fn pop(&self) -> Option<(Arrival, u32)> {
        let mut arrivals = self.arrivals.lock();
        let arrival = arrivals.pop_front()?;
        self.weight.fetch_sub(arrival.weight(), Ordering::AcqRel);
        let overflow = self.overflow[usize::from(arrival.port) - 1].swap(0, Ordering::Relaxed);
        Some((arrival, overflow))
    }
}
