//! A reliable responder whose requests come as packets: which of them are duplicates, and the
//! responses that have yet to leave, in the order of their PSNs.

use std::collections::VecDeque;

use vrdma_abi::WrOpcode;

use super::responder::Refusal;
use crate::engine::types::{MessageKind, Mtu, Psn};
use crate::engine::wire::{Answer, Operation, Packet, Response};

/// The half of all PSNs that lies before the expected one is that of duplicates.
const DUPLICATES: u32 = 1 << 23;
/// Enough for the most READs and atomics that may be outstanding, with an ACK after each.
const MAX_QUEUED: usize = 2 * 128 + 2;

/// Where a request stands in the sequence.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Due,
    Duplicate,
    /// An earlier one is missing.
    Ahead,
    /// The responder takes nothing until what it has queued has left.
    Busy,
}

#[derive(Clone, Copy)]
pub enum Body {
    Answer(Answer),
    /// What is left of a READ, as a request for that would look.
    Read {
        rest: Packet,
        has_begun: bool,
    },
    /// It is carried out when its NAK leaves, so that the READs before it are served.
    Refusal(Refusal),
}

#[derive(Clone, Copy)]
pub struct Reply {
    pub psn: Psn,
    pub msn: u32,
    /// That of its request.
    pub opcode: WrOpcode,
    pub body: Body,
    /// It has been sent before.
    pub is_duplicate: bool,
}

#[derive(Default)]
pub struct Replies {
    pub queue: VecDeque<Reply>,
    /// How many messages it has finished.
    msn: u32,
    /// The answers to the latest requests that must not be executed twice.
    results: VecDeque<(Psn, Answer)>,
    /// The PSN that the last NAK asked for. Until that comes, later ones get no answer.
    asked_for: Option<Psn>,
    /// The requester has heard that a READ lacks a page, and has not asked again since.
    pub has_said_not_ready: bool,
    /// A request has been in sequence.
    pub has_served: bool,
}

impl Replies {
    /// Sorts a request, and queues what answers one that is not `expected`.
    pub fn sort(&mut self, (packet, wants_ack): (&Packet, bool), expected: Psn, mtu: Mtu) -> Order {
        let is_closing = |reply: &Reply| matches!(reply.body, Body::Refusal(refusal) if !matches!(refusal, Refusal::NotReady(_)));
        if self.queue.len() >= MAX_QUEUED || self.queue.back().is_some_and(is_closing) {
            return Order::Busy;
        }
        self.has_said_not_ready = false;
        match expected.since(packet.psn) {
            0 => {
                (self.asked_for, self.has_served) = (None, true);
                Order::Due
            }
            behind @ ..=DUPLICATES => {
                self.repeat((packet, wants_ack), (expected, behind), mtu);
                Order::Duplicate
            }
            _ => {
                if self.asked_for.replace(expected) != Some(expected) {
                    self.push(packet, expected, Body::Answer(Answer::SequenceError));
                }
                Order::Ahead
            }
        }
    }

    fn reply(&self, packet: &Packet, psn: Psn, body: Body) -> Reply {
        Reply {
            psn,
            msn: self.msn,
            opcode: packet.opcode(),
            body,
            is_duplicate: false,
        }
    }

    /// Any response acknowledges what is before it, so it takes the place of an ACK that still waits.
    fn push(&mut self, packet: &Packet, psn: Psn, body: Body) {
        let is_ack = |body: &Body| matches!(body, Body::Answer(Answer::Ack));
        if is_ack(&body) && self.queue.back().is_some_and(|last| is_ack(&last.body)) {
            self.queue.pop_back();
        }
        self.queue.push_back(self.reply(packet, psn, body));
    }

    /// Answers a duplicate. Only a READ is executed again.
    fn repeat(
        &mut self,
        (packet, wants_ack): (&Packet, bool),
        (expected, behind): (Psn, u32),
        mtu: Mtu,
    ) {
        let body = match packet.operation {
            Operation::Send | Operation::Write(_) => {
                if wants_ack || packet.last {
                    self.push(packet, expected.previous(), Body::Answer(Answer::Ack));
                }
                return;
            }
            Operation::Read(range) if mtu.packets(range.length) > behind => return,
            Operation::Read(_) => Body::Read {
                rest: *packet,
                has_begun: false,
            },
            _ => match self.results.iter().find(|result| result.0 == packet.psn) {
                Some(&(_, answer)) => Body::Answer(answer),
                None => return,
            },
        };
        let mut reply = Reply {
            is_duplicate: true,
            ..self.reply(packet, packet.psn, body)
        };
        let end = |reply: &Reply| match reply.body {
            Body::Read { rest, .. } => Some(reply.psn.after(rest.read_length(), mtu)),
            Body::Answer(Answer::AtomicAck(_) | Answer::ReadResponse) => Some(reply.psn.plus(1)),
            _ => None,
        };
        let same = self.queue.iter().position(|old| end(old) == end(&reply));
        if let Some(old) = same.and_then(|index| self.queue.remove(index)) {
            reply.is_duplicate = old.is_duplicate;
        }
        let later = |old: &Reply| expected.since(old.psn) <= behind;
        let place = self.queue.iter().position(later);
        self.queue.insert(place.unwrap_or(self.queue.len()), reply);
    }

    /// How many responses to READs and atomics have yet to leave for the first time.
    pub fn responses_due(&self) -> u8 {
        let holds_resources = |reply: &&Reply| match reply.body {
            Body::Read { .. } | Body::Answer(Answer::AtomicAck(_) | Answer::ReadResponse) => {
                !reply.is_duplicate
            }
            _ => false,
        };
        u8::try_from(self.queue.iter().filter(holds_resources).count()).unwrap_or(u8::MAX)
    }

    /// Queues what answers a request that has been committed.
    pub fn accept(&mut self, (packet, wants_ack): (&Packet, bool), response: Response, depth: u8) {
        self.msn = self.msn.wrapping_add(packet.last.into());
        let kind = packet.operation.kind();
        let body = match response.answer(kind) {
            Some(answer) => Body::Answer(answer),
            None => Body::Read {
                rest: *packet,
                has_begun: false,
            },
        };
        if let (Body::Answer(answer), MessageKind::Atomic | MessageKind::Placement) = (body, kind) {
            self.results.push_front((packet.psn, answer));
            self.results.truncate(depth.into());
        }
        if wants_ack || packet.last {
            self.push(packet, packet.psn, body);
        }
    }

    /// Queues the NAK for a request that was due.
    pub fn refuse(&mut self, packet: &Packet, refusal: Refusal) {
        self.asked_for = Some(packet.psn);
        self.push(packet, packet.psn, Body::Refusal(refusal));
    }
}
