//! Packets that a rule holds back, so that later ones overtake them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::Tap;
use crate::engine::types::QpNum;

/// How long a packet waits if no other comes to overtake it.
const LONGEST_HOLD: Duration = Duration::from_millis(1);
/// The most that one device has waiting.
const MAX_HELD: usize = 256;

/// The packets of one of the device's QPs in one direction, which only a rule reorders.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stream {
    pub port: u8,
    pub qp: QpNum,
    pub is_inbound: bool,
}

pub struct HeldPacket {
    pub stream: Stream,
    pub frame: Vec<u8>,
    /// The captures that get it when it goes on.
    pub taps: Vec<Arc<Tap>>,
}

/// Each with the time at which it goes on anyway, the earliest first.
#[derive(Default)]
pub struct Held(VecDeque<(Duration, HeldPacket)>);

impl Held {
    /// A stream has one at a time, since the next packet must overtake it.
    pub fn has_room_for(&self, stream: Stream) -> bool {
        self.0.len() < MAX_HELD && self.0.iter().all(|held| held.1.stream != stream)
    }

    pub fn hold(&mut self, packet: HeldPacket, now: Duration) {
        self.0.push_back((now + LONGEST_HOLD, packet));
    }

    pub fn release(&mut self, stream: Stream) -> Option<HeldPacket> {
        let index = self.0.iter().position(|held| held.1.stream == stream)?;
        Some(self.0.remove(index)?.1)
    }

    #[inline]
    pub fn next_release(&self) -> Option<Duration> {
        Some(self.0.front()?.0)
    }

    pub fn release_due(&mut self, now: Duration) -> Option<HeldPacket> {
        self.next_release().filter(|&time| time <= now)?;
        Some(self.0.pop_front()?.1)
    }
}
