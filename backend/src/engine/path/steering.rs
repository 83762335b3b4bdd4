//! Decides who gets a frame that has reached a port: the adapter, or the QPs of its steering rules.

use std::cell::OnceCell;

use vrdma_abi::{FlowKind, WcOpcode};

use super::receive;
use crate::engine::hooks::{Incident, Lost};
use crate::engine::objects::{Flow, Hca, Port};
use crate::engine::types::{Cause, Mac, Protocol, QpHandle, WcFlags, WorkCompletion};
use crate::engine::wire::decoder::RoceFrame;
use crate::engine::wire::ethernet::{Framing, Headers, checksums_hold};
use crate::memory::{Payload, Span};

/// What trying a rule takes from a turn's budget, in bytes.
const RULE_COST: u32 = 64;

pub struct Frame<'a> {
    pub bytes: &'a [u8],
    pub headers: Headers,
    length: u32,
    /// Found out when a QP first gets the frame.
    checksums_hold: OnceCell<bool>,
}

impl<'a> Frame<'a> {
    /// Nothing if it is too short for an Ethernet header.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        Some(Self {
            bytes,
            headers: Headers::parse(Framing::Ethernet, bytes)?,
            length: u32::try_from(bytes.len()).ok()?,
            checksums_hold: OnceCell::new(),
        })
    }
}

/// How a frame comes to a port's rules.
#[derive(Clone, Copy)]
pub enum Direction {
    /// From the switch.
    Inbound,
    /// On its way out, or to the adapter.
    Sniffed,
    /// From one of the port's own QPs, and possibly meant for another, with the sender if the frame
    /// was flooded.
    Looped(Option<QpHandle>),
}

#[derive(Default)]
pub struct Steered {
    /// What that cost.
    pub bytes: u32,
    /// A rule other than a sniffer's wanted the frame.
    pub was_taken: bool,
}

/// The frame as a RoCE packet, if it is one for this port. One for another IP address is left to the
/// network interface, which may route it.
pub fn for_adapter<'f>(hca: &Hca, port: u8, frame: &Frame<'f>) -> Option<RoceFrame<'f>> {
    let roce = RoceFrame::recognize(frame.bytes, &frame.headers)?;
    let (own, gid, protocol) = (
        hca.port(port),
        roce.header.dgid(),
        roce.header.source.protocol,
    );
    let is_addressed = match gid.is_multicast() {
        true => hca.objects.groups.contains_key(&gid),
        false => {
            own.has_mac(Mac(roce.header.address.dmac))
                && (protocol == Protocol::V1 || own.gids().any(|entry| entry.gid == gid))
        }
    };
    let is_spoken = hca.config.ports[usize::from(port) - 1].protocols & protocol as u8 != 0;
    (is_addressed && is_spoken).then_some(roce)
}

/// Shows the port's sniffers a frame that leaves it, and returns what that cost.
pub fn sniff(hca: &mut Hca, port: u8, bytes: &[u8], spans: &mut Vec<Span>) -> u32 {
    Frame::parse(bytes).map_or(0, |frame| {
        steer(hca, port, &frame, Direction::Sniffed, spans).bytes
    })
}

fn wants(flow: &Flow, port: &Port, frame: &Frame<'_>, direction: Direction) -> bool {
    let destination = Mac(frame.headers.fields.dst_mac);
    match (flow.kind, direction) {
        (FlowKind::Sniffer, Direction::Looped(_)) => false,
        (FlowKind::Sniffer, _) => true,
        (_, Direction::Sniffed) => false,
        (_, Direction::Looped(Some(sender))) if sender == flow.qp => false,
        (FlowKind::Normal, _) => flow.matches(&frame.headers.fields),
        (FlowKind::MulticastDefault, _) => destination.is_multicast(),
        (FlowKind::AllDefault, _) => true,
        (FlowKind::Interface, Direction::Looped(_)) => destination == port.mac,
        (FlowKind::Interface, _) => {
            destination == port.mac || destination.is_multicast() || port.promiscuous
        }
    }
}

/// Offers a frame to the port's rules.
pub fn steer(
    hca: &mut Hca,
    port: u8,
    frame: &Frame<'_>,
    direction: Direction,
    spans: &mut Vec<Span>,
) -> Steered {
    if !hca.is_working() || hca.port(port).check_active().is_err() {
        return Steered::default();
    }
    let (length, mtu) = (frame.length, hca.port(port).frame_mtu);
    if length > hca.port(port).max_frame() {
        let cause = hca
            .port_mut(port)
            .count_drop(Cause::PortMtu { port, length, mtu });
        note_drop(hca, port, frame, cause);
        return Steered::default();
    }
    let serial = hca.port_mut(port).number_frame();
    let (mut taken_at, mut copied) = (None, 0);
    for index in 0..hca.port(port).flows.len() {
        let flow = &hca.objects.flows[hca.port(port).flows[index]];
        if taken_at.is_some_and(|rank| rank != flow.rank()) {
            break;
        }
        copied += RULE_COST;
        if !wants(flow, hca.port(port), frame, direction)
            || !flow.has_share_of(&frame.headers.fields)
        {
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
    Steered {
        bytes: copied,
        was_taken: taken_at.is_some(),
    }
}

#[cold]
fn note_drop(hca: &mut Hca, port: u8, frame: &Frame<'_>, cause: Cause) {
    hca.note(
        Incident::Lost(port, Lost::Frame(Mac(frame.headers.fields.src_mac))),
        cause,
    );
}

fn deliver(hca: &mut Hca, port: u8, handle: QpHandle, frame: &Frame<'_>, spans: &mut Vec<Span>) {
    let mut completion = WorkCompletion::new(WcOpcode::Recv, frame.length);
    let hold = (frame.checksums_hold).get_or_init(|| checksums_hold(frame.bytes, &frame.headers));
    completion.flags.set(WcFlags::IP_CSUM_OK, *hold);
    let parts = [(Payload::Bytes(frame.bytes), frame.length)];
    if let Ok(Err(cause)) =
        receive::serve_unconnected(hca, (port, handle), &parts, completion, spans)
    {
        return note_drop(hca, port, frame, cause);
    }
    hca.port_mut(port).count_frames(true, 1, frame.length);
}
