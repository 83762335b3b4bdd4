//! Where packets leave a port: past its sniffers and the hooks, and into the switch.

use vrdma_abi::{QpType, WrOpcode};
use vrdma_control::{End, Traffic};

use super::packet_points::{Crossing, remote_end};
use super::route::{self, Route};
use super::sender::{Sender, Stop, Turn};
use super::{points, steering};
use crate::engine::device::{Destination, Origin, Remark, Transit};
use crate::engine::hooks::Stream;
use crate::engine::objects::Hca;
use crate::engine::types::{Cause, QpNum};
use crate::engine::wire::encoder::Encoder;
use crate::engine::wire::{Frames, Packet, Response};
use crate::memory::{MemoryError, Payload, Span};

/// Packets from one QP to another, all of one kind.
#[derive(Clone, Copy)]
pub struct Departure<'t> {
    pub route: Route<'t>,
    pub port: u8,
    /// The source and the destination.
    pub qps: (QpNum, QpNum),
    /// The requester's type, and the request's opcode.
    pub request: (QpType, WrOpcode),
    pub is_response: bool,
    pub remark: Option<Remark>,
    /// Why they get no further than a capture.
    pub lost: Option<Cause>,
}

impl<'t> Departure<'t> {
    /// For a request of the QP that is being served.
    pub fn of_request(
        sender: &Sender,
        route: Route<'t>,
        packet: &Packet,
        opcode: WrOpcode,
    ) -> Self {
        Self {
            route,
            port: sender.port,
            qps: (sender.source.number, packet.dest_qp),
            request: (packet.transport, opcode),
            is_response: false,
            remark: None,
            lost: None,
        }
    }

    pub fn encoder(&self, armed: bool) -> Encoder {
        Encoder::new(&self.route.header, self.request.0, self.qps, armed)
    }

    /// As selectors see it.
    pub fn traffic(&self, guest: &'t str) -> Traffic<'t> {
        let from = End {
            guest,
            port: self.port,
            qp: Some(self.qps.0.0),
        };
        let to = match self.route.destination {
            Destination::Port(endpoint, _) => Some(points::end_at(endpoint, Some(self.qps.1.0))),
            Destination::Uplink => Some(remote_end(Some(self.qps.1.0))),
            Destination::Group | Destination::Switch => None,
        };
        Traffic::new(self.request.0, self.request.1, from, to)
    }

    /// Sends the frames. Returns the cause if a rule keeps any from being accepted.
    pub fn emit(
        &self,
        (hca, turn): (&mut Hca, &mut Turn<'t>),
        frames: &Frames,
        spans: &mut Vec<Span>,
    ) -> Option<Cause> {
        let (Route { header, .. }, port) = (&self.route, self.port);
        route::announce(&turn.peers, hca.port_mut(port), header.source.mac);
        if hca.port(port).is_sniffed {
            for frame in frames.iter() {
                turn.spend(steering::sniff(hca, port, frame, spans));
            }
        }
        let (fabric, id) = hca.port(port).origin;
        let mut transit = Transit {
            fabric,
            mac: header.dmac(),
            frames,
            origin: Origin::Port(id, Some(self.qps.0)),
            remark: self.remark,
            from: None,
        };
        let (mut harm, mut wire) = (self.lost, Frames::default());
        if let Some(hooks) = hca.hooks.clone() {
            let crossing = Crossing {
                hooks: &hooks,
                traffic: self.traffic(turn.guest),
                stream: Stream {
                    port,
                    qp: self.qps.0,
                    is_inbound: false,
                },
                is_response: self.is_response,
                bth: header.frame_bytes(),
            };
            let lost = self.lost.or_else(|| hooks.partition(&crossing.traffic));
            harm = crossing.pass(hca, frames.iter(), lost, &mut wire);
            transit.frames = &wire;
        }
        if transit.frames.count() > 0 {
            transit.forward(turn.peers.topology, self.route.destination);
        }
        harm
    }

    /// Encodes a segment of a request, and sends it likewise. A reliable one asks for an ACK.
    pub fn send_request(
        &self,
        sender: &mut Sender<'_, 't>,
        request @ (packet, _): (&Packet, Payload<'_>),
    ) -> Result<Option<Cause>, MemoryError> {
        sender.frames.clear();
        let encoder = self.encoder(sender.qp().is_armed());
        encoder.request(request, packet.transport.is_reliable(), sender.frames)?;
        Ok(self.emit((sender.hca, sender.turn), sender.frames, sender.remote))
    }
}

/// Sends a segment of an unreliable request as packets. The response says whether they have left.
pub fn send_unreliable<'t>(
    sender: &mut Sender<'_, 't>,
    departure: &Departure<'t>,
    (packet, payload): (&Packet, Payload<'_>),
) -> Result<Response, Stop> {
    let port = sender.hca.port(sender.port);
    if let Err(cause) = port.check_passes(packet.packet_length) {
        return Ok(Response::None(sender.count_unroutable(cause)));
    }
    if !departure.route.has_room(port, sender.turn.peers.topology) {
        return Err(Stop::Congested);
    }
    let harm = departure.send_request(sender, (packet, payload))?;
    sender.has_sent_packets = true;
    sender.hca.objects.qps[sender.handle].has_packets_under_way = true;
    Ok(harm.map_or(Response::Ack, Response::None))
}
