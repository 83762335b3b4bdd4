//! Carries a frame from a raw packet QP, through the learning switch and a port's rules, to others.

use vrdma_abi::{FlowFields, FlowKind, WcOpcode, WcStatus};

use super::flood::flood;
use super::receive;
use super::sender::{Sender, Stop};
use crate::engine::device::Endpoint;
use crate::engine::fabric::{Destination, Target};
use crate::engine::hooks::{Incident, Lost};
use crate::engine::objects::{Flow, Hca, Port};
use crate::engine::types::{
    Cause, Failure, Mac, PortId, QpHandle, SendWr, WcFlags, WorkCompletion,
};
use crate::engine::wire::Response;
use crate::engine::wire::ethernet::{Framing, Headers, checksums_hold};
use crate::memory::{Payload, Span};

/// What trying a rule takes from a turn's budget, in bytes.
const RULE_COST: u32 = 64;

struct Frame<'a> {
    bytes: &'a [u8],
    length: u32,
    fields: FlowFields,
    checksums_hold: bool,
}

/// How a frame comes to a port.
#[derive(Clone, Copy)]
enum Direction {
    /// From the switch.
    Inbound,
    /// From one of the port's own QPs, on its way out.
    Outbound,
    /// From one of the port's own QPs, and possibly meant for another, with the sender if the frame
    /// was flooded.
    Looped(Option<QpHandle>),
}

/// The response says only whether the frame has left the port.
pub fn transmit(
    sender: &mut Sender,
    request: (&SendWr, &mut Option<PortId>),
    (length, payload): (u32, Payload<'_>),
) -> Result<Response, Stop> {
    let Payload::Bytes(bytes) = payload else {
        unreachable!("frames are copied before they are parsed");
    };
    let too_short = Failure::with(WcStatus::LocLenErr)(Cause::value("a frame's length", length));
    let headers = Headers::parse(Framing::Ethernet, bytes).ok_or(too_short)?;
    let frame = Frame {
        bytes,
        length,
        checksums_hold: checksums_hold(bytes, &headers),
        fields: headers.fields,
    };
    if let Err(cause) = sender.hca.port(sender.port).check_active() {
        return Ok(Response::None(sender.count_unroutable(cause)));
    }
    switch(sender, request, &frame)?;
    let sniffed = steer(
        sender.hca,
        sender.port,
        &frame,
        Direction::Outbound,
        sender.remote,
    );
    sender.turn.spend(sniffed);
    (sender.hca.port_mut(sender.port)).count_frames(false, 1, length);
    Ok(Response::Ack)
}

fn switch(
    sender: &mut Sender,
    request: (&SendWr, &mut Option<PortId>),
    frame: &Frame<'_>,
) -> Result<(), Stop> {
    sender.announce(Mac(frame.fields.src_mac));
    let origin = sender.hca.port(sender.port).origin;
    let known = match sender.lookup(Target::Frame(Mac(frame.fields.dst_mac))) {
        Ok(Destination::Port(endpoint, _)) => Some(endpoint),
        _ => None,
    };
    let looped = Direction::Looped(known.is_none().then_some(sender.handle));
    let from_interface = sender.qp().is_interface();
    let offer = |receiver: &mut Hca, endpoint: &Endpoint, spans: &mut Vec<Span>| {
        Ok(match endpoint.id == origin.1 {
            false => steer(receiver, endpoint.id.port, frame, Direction::Inbound, spans),
            // A network stack doesn't expect its own frames back.
            true if from_interface => 0,
            true => steer(receiver, endpoint.id.port, frame, looped, spans),
        })
    };
    let Some(endpoint) = known else {
        return flood(sender, request, |_| true, offer);
    };
    let receiver = sender.turn.peers.reach(sender.hca, &endpoint.device)?;
    let copied = offer(receiver, endpoint, sender.remote)?;
    sender.turn.spend(copied);
    Ok(())
}

fn wants(flow: &Flow, port: &Port, frame: &Frame<'_>, direction: Direction) -> bool {
    let destination = Mac(frame.fields.dst_mac);
    match (flow.kind, direction) {
        (FlowKind::Sniffer, Direction::Looped(_)) => false,
        (FlowKind::Sniffer, _) => true,
        (_, Direction::Outbound) => false,
        (_, Direction::Looped(Some(sender))) if sender == flow.qp => false,
        (FlowKind::Normal, _) => flow.matches(&frame.fields),
        (FlowKind::MulticastDefault, _) => destination.is_multicast(),
        (FlowKind::AllDefault, _) => true,
        (FlowKind::Interface, Direction::Looped(_)) => destination == port.mac,
        (FlowKind::Interface, _) => {
            destination == port.mac || destination.is_multicast() || port.promiscuous
        }
    }
}

/// Offers a frame to the port's rules, and returns what that cost, in bytes.
fn steer(
    hca: &mut Hca,
    port: u8,
    frame: &Frame<'_>,
    direction: Direction,
    spans: &mut Vec<Span>,
) -> u32 {
    if !hca.is_working() || hca.port(port).check_active().is_err() {
        return 0;
    }
    let (length, mtu) = (frame.length, hca.port(port).frame_mtu);
    if length > hca.port(port).max_frame() {
        let cause = hca
            .port_mut(port)
            .count_drop(Cause::PortMtu { port, length, mtu });
        note_drop(hca, port, frame, cause);
        return 0;
    }
    let serial = hca.port_mut(port).number_frame();
    let (mut taken_at, mut copied) = (None, 0);
    for index in 0..hca.port(port).flows.len() {
        let flow = &hca.objects.flows[hca.port(port).flows[index]];
        if taken_at.is_some_and(|rank| rank != flow.rank()) {
            break;
        }
        copied += RULE_COST;
        if !wants(flow, hca.port(port), frame, direction) || !flow.has_share_of(&frame.fields) {
            continue;
        }
        if flow.kind != FlowKind::Sniffer && !flow.dont_trap {
            taken_at = Some(flow.rank());
        }
        let handle = flow.qp;
        if std::mem::replace(&mut hca.objects.qps[handle].last_frame, serial) != serial {
            deliver(hca, port, handle, frame, spans);
            copied += length;
        }
    }
    copied
}

#[cold]
fn note_drop(hca: &mut Hca, port: u8, frame: &Frame<'_>, cause: Cause) {
    hca.note(
        Incident::Lost(port, Lost::Frame(Mac(frame.fields.src_mac))),
        cause,
    );
}

fn deliver(hca: &mut Hca, port: u8, handle: QpHandle, frame: &Frame<'_>, spans: &mut Vec<Span>) {
    let mut completion = WorkCompletion::new(WcOpcode::Recv, frame.length);
    completion
        .flags
        .set(WcFlags::IP_CSUM_OK, frame.checksums_hold);
    let parts = [(Payload::Bytes(frame.bytes), frame.length)];
    if let Ok(Err(cause)) =
        receive::serve_unconnected(hca, (port, handle), &parts, completion, spans)
    {
        return note_drop(hca, port, frame, cause);
    }
    hca.port_mut(port).count_frames(true, 1, frame.length);
}
