//! The point at which fault rules and captures attach to single packets.

use std::sync::Arc;

use vrdma_control::{Action, End, LinkLayer, Traffic};

use crate::engine::hooks::{HeldPacket, Hooks, Stream, Tap};
use crate::engine::objects::Hca;
use crate::engine::types::Cause;
use crate::engine::wire::Frames;

/// Packets that have the same two ends and the same kind.
pub struct Crossing<'a> {
    pub hooks: &'a Hooks,
    pub traffic: Traffic<'a>,
    pub stream: Stream,
    pub is_response: bool,
    /// Where the base transport header starts in each frame.
    pub bth: usize,
}

/// An end beyond an uplink. No guest has an empty name.
pub fn remote_end(qp: Option<u32>) -> End<'static> {
    End {
        guest: "",
        port: 0,
        qp,
    }
}

pub fn record(hca: &Hca, taps: &[Arc<Tap>], frame: &[u8]) {
    for tap in taps {
        tap.record(hca.clock.now(), LinkLayer::Ethernet, frame);
    }
}

impl Crossing<'_> {
    /// Appends what the rules make of `frames` to `wire`, and has the captures record that. Those
    /// also get the packets that are lost, which all are if there is a cause in `lost`. Returns why
    /// any won't be accepted.
    pub fn pass<'f>(
        &self,
        hca: &mut Hca,
        frames: impl Iterator<Item = &'f [u8]>,
        lost: Option<Cause>,
        wire: &mut Frames,
    ) -> Option<Cause> {
        let (taps, mut harm) = (self.hooks.taps_for(&self.traffic), lost);
        for frame in frames {
            if lost.is_some() {
                record(hca, &taps, frame);
                continue;
            }
            let packet = (self.is_response, frame.len().saturating_sub(self.bth));
            let may_hold = hca.held.has_room_for(self.stream);
            let rule = self.hooks.rule_for_packet(&self.traffic, packet, may_hold);
            let mut send = |hca: &Hca, taps: &[_], frame: &[u8]| {
                record(hca, taps, frame);
                wire.push(frame);
            };
            match rule.map(|rule| (rule.action, Cause::injected(rule.id))) {
                None => send(hca, &taps, frame),
                Some((Action::Duplicate, _)) => (0..2).for_each(|_| send(hca, &taps, frame)),
                Some((Action::Reorder, _)) => {
                    let packet = HeldPacket {
                        stream: self.stream,
                        frame: frame.into(),
                        taps: taps.clone(),
                    };
                    hca.held.hold(packet, hca.clock.now());
                    continue;
                }
                Some((Action::Corrupt(byte), cause)) => {
                    let mut frame = frame.to_vec();
                    frame[self.bth + byte as usize] ^= 0xff;
                    send(hca, &taps, &frame);
                    harm.get_or_insert(cause);
                }
                Some((_, cause)) => {
                    record(hca, &taps, frame);
                    harm.get_or_insert(cause);
                }
            }
            if let Some(held) = hca.held.release(self.stream) {
                send(hca, &held.taps, &held.frame);
            }
        }
        harm
    }
}
