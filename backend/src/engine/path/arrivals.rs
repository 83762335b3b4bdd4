//! Takes the frames in a device's inbox to its QPs: RoCE packets to their responders and requesters,
//! and all others to the steering rules.

use vrdma_abi::{Counter, QpType, WrOpcode};
use vrdma_control::{End, Traffic};

use super::datagram::{self, Datagram};
use super::packet_points::{self, Crossing, remote_end};
use super::receive::{self, Unserved};
use super::sender::{Scratch, Sender, Turn};
use super::steering::{self, Direction, Frame};
use super::{points, window};
use crate::engine::device::{Arrival, Inbox, Origin, Remark, Transit};
use crate::engine::fabric::Target;
use crate::engine::hooks::{Hooks, Incident, Lost, Stream};
use crate::engine::objects::Hca;
use crate::engine::transport::{Order, Refusal};
use crate::engine::types::{Cause, Handle, Mac, MessageKind, QpHandle, QpNum};
use crate::engine::wire::decoder::{Content, RoceFrame};
use crate::engine::wire::{Extension, Frames, NetworkHeader, Packet, Response, ResponsePacket};
use crate::memory::{Payload, Span};

/// The longest message that the specification allows.
const LONGEST_READ: u32 = 1 << 31;

/// One arrival, while its frames are taken.
struct Entrance<'a, 't> {
    hca: &'a mut Hca,
    turn: &'a mut Turn<'t>,
    spans: &'a mut Vec<Span>,
    port: u8,
    origin: Origin,
    remark: Option<Remark>,
    /// Its sender has been told of a drop.
    has_explained: bool,
}

/// Takes arrivals until the turn's budget is spent.
#[inline(never)]
pub fn take(hca: &mut Hca, turn: &mut Turn<'_>, inbox: &Inbox, scratch: &mut Scratch) {
    while turn.budget > 0
        && let Some((arrival, overflow)) = inbox.pop()
    {
        let port = arrival.port;
        if overflow > 0 {
            hca.port_mut(port).count(Counter::RxOverflow, overflow);
            hca.note(Incident::Lost(port, Lost::Frames), Cause::Overflow);
        }
        turn.spend(u32::try_from(arrival.frames.bytes()).unwrap_or(u32::MAX));
        Entrance::new((hca, turn), &mut scratch.remote, &arrival).take_all(&arrival.frames);
    }
}

/// Lets the packets go on that have waited in vain for another to overtake them.
#[cold]
pub fn release_held(hca: &mut Hca, turn: &mut Turn<'_>, scratch: &mut Scratch) {
    while let Some(held) = hca.held.release_due(turn.peers.now) {
        packet_points::record(hca, &held.taps, &held.frame);
        let (Stream { port, qp, .. }, topology) = (held.stream, turn.peers.topology);
        let (own, frames) = (hca.port(port), Frames::from_iter([&held.frame[..]]));
        if held.stream.is_inbound {
            let arrival = Arrival {
                port,
                origin: Origin::Uplink { is_copy: true },
                frames,
                remark: None,
            };
            Entrance::new((hca, turn), &mut scratch.remote, &arrival).take_all(&arrival.frames);
        } else if let Some(&mac) = held.frame.first_chunk()
            && let Ok(destination) = topology.lookup(own.origin, Target::Frame(Mac(mac)))
            && own.check_active().is_ok()
        {
            let transit = Transit {
                fabric: own.origin.0,
                mac: Mac(mac),
                frames: &frames,
                origin: Origin::Port(own.origin.1, Some(qp)),
                remark: None,
                from: None,
            };
            transit.forward(topology, destination);
        }
    }
}

impl<'a, 't> Entrance<'a, 't> {
    fn new(
        (hca, turn): (&'a mut Hca, &'a mut Turn<'t>),
        spans: &'a mut Vec<Span>,
        arrival: &Arrival,
    ) -> Self {
        Self {
            hca,
            turn,
            spans,
            port: arrival.port,
            origin: arrival.origin,
            remark: arrival.remark,
            has_explained: false,
        }
    }

    fn take_all(&mut self, frames: &Frames) {
        if let (0, Some(Remark::Cause(qp, cause))) = (frames.count(), self.remark)
            && let Some(qp) = self.hca.objects.qps.get_mut(Handle::from_raw(qp.0))
        {
            qp.requester.explain(cause);
        }
        let hooks = self.hca.hooks.clone();
        for bytes in frames.iter() {
            match &hooks {
                None => self.take_frame(bytes),
                Some(hooks) => {
                    (self.pass_hooks(hooks, bytes).iter()).for_each(|it| self.take_frame(it))
                }
            }
        }
    }

    /// What the hooks let in of a frame. They have seen those of this daemon's guests leave, and
    /// have only to keep a group's from crossing a partition.
    fn pass_hooks(&mut self, hooks: &Hooks, bytes: &[u8]) -> Frames {
        let (mut passed, topology) = (Frames::default(), self.turn.peers.topology);
        let Some(frame) = Frame::parse(bytes) else {
            return passed;
        };
        let roce = RoceFrame::recognize(bytes, &frame.headers);
        let content = roce.as_ref().and_then(|roce| Some(roce.decode().ok()?.0));
        let (transport, opcode, src_qp, qp) = self.describe(content);
        let from = match self.origin {
            Origin::Port(id, _) => topology
                .endpoint(id)
                .map(|from| points::end_at(from, src_qp)),
            Origin::Uplink { .. } => None,
        };
        let to = End {
            guest: self.turn.guest,
            port: self.port,
            qp: qp.map(|qp| qp.0),
        };
        let mut traffic = Traffic::new(
            transport,
            opcode,
            from.unwrap_or(remote_end(src_qp)),
            Some(to),
        );
        let is_flooded = Mac(frame.headers.fields.dst_mac).is_multicast();
        let is_first = matches!(self.origin, Origin::Uplink { is_copy: false });
        let mut lost = (is_flooded || from.is_none())
            .then(|| hooks.partition(&traffic))
            .flatten();
        traffic.to = traffic.to.filter(|_| !is_flooded);
        if is_first && !hooks.taps_for(&traffic).iter().all(|tap| tap.has_room()) {
            // Nothing can make another host wait for a capture.
            self.hca.port_mut(self.port).count(Counter::RxOverflow, 1);
            return passed;
        }
        if let (true, Some(roce), Some(qp)) = (is_first, &roce, qp) {
            let crossing = Crossing {
                hooks,
                traffic,
                stream: Stream {
                    port: self.port,
                    qp,
                    is_inbound: true,
                },
                is_response: matches!(content, Some(Content::Response(_))),
                bth: roce.header.frame_bytes(),
            };
            lost = crossing.pass(self.hca, [bytes].into_iter(), lost, &mut passed);
            if let (Some(cause), true) = (lost, crossing.is_response)
                && let Some(qp) = self.hca.objects.qps.get_mut(Handle::from_raw(qp.0))
            {
                qp.requester.explain(cause);
            }
            return passed;
        }
        if is_first {
            packet_points::record(self.hca, &hooks.taps_for(&traffic), bytes);
        }
        if lost.is_none() {
            passed.push(bytes);
        }
        passed
    }

    /// The requester's type, the request's opcode, and the two QPs.
    fn describe(
        &mut self,
        content: Option<Content>,
    ) -> (QpType, WrOpcode, Option<u32>, Option<QpNum>) {
        let (transport, opcode, number) = match content {
            None => return (QpType::RawPacket, WrOpcode::Send, None, None),
            Some(Content::Request { packet, .. }) => match packet.extension {
                Extension::Datagram { src_qp, .. } => {
                    let is_mad = src_qp == QpNum::GSI;
                    let transport = if is_mad { QpType::Gsi } else { QpType::Ud };
                    return (
                        transport,
                        packet.opcode(),
                        Some(src_qp.0),
                        Some(packet.dest_qp),
                    );
                }
                _ => (packet.transport, Some(packet.opcode()), packet.dest_qp),
            },
            Some(Content::Response(response)) => (response.transport, None, response.dest_qp),
        };
        let qp = self.hca.objects.qps.get_mut(Handle::from_raw(number.0));
        let peer = qp.as_ref().map(|qp| qp.attributes.dest_qp_num);
        let opcode = opcode.or_else(|| Some(qp?.requester.unacknowledged()?.wr.opcode));
        (
            transport,
            opcode.unwrap_or(WrOpcode::Send),
            peer,
            Some(number),
        )
    }

    fn take_frame(&mut self, bytes: &[u8]) {
        let (Some(frame), port) = (Frame::parse(bytes), self.port) else {
            return;
        };
        let is_own =
            matches!(self.origin, Origin::Port(id, _) if id == self.hca.port(port).origin.1);
        let Some(roce) = steering::for_adapter(self.hca, port, &frame) else {
            if !is_own {
                self.pass_on(&frame);
            }
            return;
        };
        if self.hca.port(port).is_sniffed && !is_own {
            let cost = steering::steer(self.hca, port, &frame, Direction::Sniffed, self.spans);
            self.turn.spend(cost.bytes);
        }
        let header = &roce.header;
        match roce.decode() {
            Ok((Content::Request { packet, wants_ack }, payload)) => {
                if let Err(cause) = self.take_request(header, (&packet, wants_ack), payload) {
                    self.explain_drop(header, packet.transport.is_reliable(), cause);
                }
            }
            Ok((Content::Response(response), payload)) => {
                // One that comes after its QP has gone is no news, so it is only counted.
                if let Err(cause) = self.take_response(header, &response, payload) {
                    self.hca.port_mut(port).count_drop(cause);
                }
            }
            Err(cause) => {
                match cause {
                    Cause::Icrc | Cause::Pkey { .. } => {
                        _ = self.hca.port_mut(port).count_drop(cause)
                    }
                    _ => self.hca.port_mut(port).count(Counter::RxMalformed, 1),
                }
                self.explain_drop(header, false, cause);
            }
        }
    }

    /// For a frame that is not for the adapter itself.
    fn pass_on(&mut self, frame: &Frame<'_>) {
        let port = self.port;
        let steered = steering::steer(self.hca, port, frame, Direction::Inbound, self.spans);
        self.turn.spend(steered.bytes);
        let is_addressed = self
            .hca
            .port(port)
            .has_mac(Mac(frame.headers.fields.dst_mac));
        if is_addressed
            && !steered.was_taken
            && let Some(RoceFrame { header, .. }) =
                RoceFrame::recognize(frame.bytes, &frame.headers)
            && let Err(cause) = receive::check_port(self.hca, port, 0)
                .and_then(|()| receive::check_address(self.hca, port, &header))
        {
            self.hca.port_mut(port).count_drop(cause);
            self.explain_drop(&header, true, cause);
        }
    }

    /// A reliable QP of this daemon is told, and says so if it fails. Other drops go into the journal.
    fn explain_drop(&mut self, header: &NetworkHeader, is_reliable: bool, cause: Cause) {
        if let (Origin::Port(id, Some(qp)), true) = (self.origin, is_reliable) {
            let sender = self.turn.peers.topology.endpoint(id);
            if let (Some(sender), false) =
                (sender, std::mem::replace(&mut self.has_explained, true))
            {
                sender.device.post(Arrival {
                    port: id.port,
                    origin: self.origin,
                    frames: Frames::default(),
                    remark: Some(Remark::Cause(qp, cause)),
                });
            }
            return;
        }
        let lost = Lost::Packet(header.source.gid);
        self.hca.note(Incident::Lost(self.port, lost), cause);
    }

    /// The error is a drop, which has been counted.
    fn take_request(
        &mut self,
        header: &NetworkHeader,
        request @ (packet, _): (&Packet, bool),
        payload: &[u8],
    ) -> Result<(), Cause> {
        let (hca, port, payload) = (&mut *self.hca, self.port, Payload::Bytes(payload));
        if packet.transport == QpType::Ud {
            let sender = match self.origin {
                Origin::Port(id, qp) if id.device == hca.port(port).origin.1.device => qp,
                _ => None,
            };
            let datagram = Datagram {
                header: *header,
                packet,
                payload,
            };
            datagram::arrive(hca, port, (&datagram, sender), self.spans)?;
            self.count_remote(packet);
            return Ok(());
        }
        let addressee = (
            receive::responder_of(packet.transport),
            packet.dest_qp,
            packet.migrated,
        );
        let found = receive::check_port(hca, port, packet.length)
            .and_then(|()| receive::find_connected(hca, port, header, addressee));
        let handle = found.map_err(|cause| hca.port_mut(port).count_drop(cause))?;
        if packet.transport.is_reliable() {
            return self.take_reliable(handle, request, payload);
        }
        let served = self.serve(handle, (packet, payload), 0);
        served.map(drop).map_err(|refusal| {
            receive::refuse(self.hca, port, handle, refusal);
            refusal.cause()
        })
    }

    fn take_reliable(
        &mut self,
        handle: QpHandle,
        request @ (packet, _): (&Packet, bool),
        payload: Payload<'_>,
    ) -> Result<(), Cause> {
        let qp = &mut self.hca.objects.qps[handle];
        let (expected, mtu, number) = (qp.responder.psn(), qp.path_mtu(), qp.number);
        let (depth, peer) = (qp.attributes.max_dest_rd_atomic, qp.attributes.dest_qp_num);
        let replies = qp.replies.get_or_insert_default();
        let (order, has_served) = (replies.sort(request, expected, mtu), replies.has_served);
        let due = packet
            .operation
            .kind()
            .is_rd_atomic()
            .then(|| replies.responses_due());
        self.hca.schedule.make_ready(handle, qp);
        let counter = match order {
            Order::Due => None,
            Order::Duplicate => Some(Counter::RxDuplicates),
            Order::Ahead => Some(Counter::RxOutOfSequence),
            Order::Busy => Some(Counter::RxDropped),
        };
        if let Some(counter) = counter {
            self.hca.port_mut(self.port).count(counter, 1);
            // Once the two have agreed on a PSN, this is everyday recovery.
            let (qp, got) = (number, packet.psn);
            return has_served
                .then_some(())
                .ok_or(Cause::Psn { qp, expected, got });
        }
        let served = self.serve(handle, (packet, payload), due.unwrap_or(0));
        let replies = self.hca.objects.qps[handle].replies.get_or_insert_default();
        match served {
            Ok(response) => replies.accept(request, response, depth),
            Err(Refusal::Drop(cause)) => {
                return Err(self.hca.port_mut(self.port).count_drop(cause));
            }
            Err(refusal) => replies.refuse(packet, refusal),
        }
        match self.origin {
            // The answer goes to the QP that this one is connected to.
            Origin::Port(_, Some(sender)) if sender.0 != peer => {
                Err(receive::wrong_peer(self.hca, &self.hca.objects.qps[handle]))
            }
            _ => Ok(()),
        }
    }

    fn serve(
        &mut self,
        handle: QpHandle,
        request @ (packet, _): (&Packet, Payload<'_>),
        responses_due: u8,
    ) -> Result<Response, Refusal> {
        if let Some(Remark::Inject(fault, cause)) = self.remark.take() {
            return Err(receive::inject(self.hca, handle, packet, (fault, cause)));
        }
        let length = Cause::check_limit("a READ's length", packet.read_length(), LONGEST_READ);
        length.map_err(Refusal::invalid)?;
        match receive::serve(self.hca, handle, request, responses_due, self.spans) {
            Ok(response) => {
                self.count_remote(packet);
                Ok(response)
            }
            Err(Unserved::Refused(refusal)) => Err(refusal),
            Err(Unserved::Sender(error)) => Err(Refusal::Drop(error.into())),
        }
    }

    /// Requests count where they are sent. Those from another host would count nowhere here.
    fn count_remote(&mut self, packet: &Packet) {
        if matches!(self.origin, Origin::Uplink { .. }) && packet.dest_qp != QpNum::GSI {
            let (kind, bytes) = (
                packet.operation.kind(),
                packet.length + packet.read_length(),
            );
            let bytes = if kind == MessageKind::Atomic {
                8
            } else {
                bytes
            };
            self.hca.count_traffic(kind, packet.last.into(), bytes);
        }
    }

    fn take_response(
        &mut self,
        header: &NetworkHeader,
        response: &ResponsePacket,
        payload: &[u8],
    ) -> Result<(), Cause> {
        let length = u32::try_from(payload.len()).unwrap_or(u32::MAX);
        receive::check_port(self.hca, self.port, length)?;
        let addressee = (response.transport, response.dest_qp, response.migrated);
        let handle = receive::find_connected(self.hca, self.port, header, addressee)?;
        let qp = &mut self.hca.objects.qps[handle];
        if !qp.is_sending() {
            let (qp, state) = (qp.number, qp.state);
            return Err(Cause::PeerState { qp, state });
        }
        let cause = match self.remark {
            Some(Remark::Cause(_, cause)) => cause,
            _ => Cause::PeerAnswer,
        };
        let mut requester = std::mem::take(&mut qp.requester);
        self.hca.schedule.make_ready(handle, qp);
        // It sends nothing here.
        let room = (&mut *self.spans, &mut Frames::default());
        if let Some(mut sender) = Sender::new(self.hca, self.turn, handle, room) {
            let answer = (response.psn, response.answer, cause);
            window::take_response(&mut sender, &mut requester, answer, payload);
        }
        self.hca.objects.qps[handle].requester = requester;
        Ok(())
    }
}
