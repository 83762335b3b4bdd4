//! The points at which fault rules, chaos and captures attach to a request, in the order that it
//! passes them. One that no hook concerns pays a test at the first, and skips the rest.

use std::sync::Arc;

use vrdma_abi::{EventKind, QpType, WcStatus, WrOpcode};
use vrdma_control::{End, LinkLayer, Traffic};

use super::packet_points::remote_end;
use super::report::{self, addressee};
use super::sender::{Sender, Stop};
use crate::engine::device::{self, Destination, Endpoint};
use crate::engine::fabric::Target;
use crate::engine::hooks::{Hooks, Incident, Tap};
use crate::engine::objects::{completion, link_state};
use crate::engine::transport::{Progress, Segment, WaitReason};
use crate::engine::types::{Cause, Failure, Fault, Injection, Mac, SendWr};
use crate::engine::wire::encoder::{Encoder, Run};
use crate::engine::wire::{Answer, Frames, NakCode, Packet, Response};
use crate::memory::Payload;

/// A request, as the points see it.
pub struct Request<'w> {
    pub wr: &'w SendWr,
    pub progress: &'w mut Progress,
    pub injection: &'w mut Option<Injection>,
}

/// What the hooks want done with one segment.
#[derive(Default)]
pub struct Plan {
    pub fault: Option<(Fault, Cause)>,
    /// The byte of the segment to invert.
    corrupt: Option<u32>,
    taps: Vec<Arc<Tap>>,
}

pub fn end_at(endpoint: &Endpoint, qp: Option<u32>) -> End<'_> {
    End {
        guest: &endpoint.config.name,
        port: endpoint.id.port,
        qp,
    }
}

/// The two ends of what the QP sends. A frame's destination is in `frame`.
fn ends<'t>(
    sender: &Sender<'_, 't>,
    wr: Option<&SendWr>,
    frame: Option<Payload<'_>>,
) -> (End<'t>, Option<End<'t>>) {
    let (target, qp) = match (sender.source.transport, frame) {
        (QpType::RawPacket, Some(Payload::Bytes(frame))) => (
            frame.first_chunk().map(|&mac| Target::Frame(Mac(mac))),
            None,
        ),
        _ => addressee(sender.qp(), wr)
            .map(|(address, qp)| (sender.hca.port(sender.port).target(address), qp))
            .unzip(),
    };
    let to = match target.map(|target| sender.lookup(target)) {
        Some(Ok(Destination::Port(endpoint, _))) => Some(end_at(endpoint, qp)),
        Some(Ok(Destination::Uplink)) => Some(remote_end(qp)),
        _ => None,
    };
    let from = End {
        guest: sender.turn.guest,
        port: sender.port,
        qp: Some(sender.source.number.0),
    };
    (from, to)
}

/// To selectors, IP is frames on either link layer.
fn transport(sender: &Sender) -> QpType {
    match sender.is_interface {
        true => QpType::RawPacket,
        false => sender.source.transport,
    }
}

/// The request as selectors see it.
fn traffic<'t>(sender: &Sender<'_, 't>, wr: &SendWr, payload: Option<Payload<'_>>) -> Traffic<'t> {
    let (from, to) = ends(sender, Some(wr), payload);
    Traffic::new(transport(sender), wr.opcode, from, to)
}

/// Whether the hooks concern a request. The answer holds for the like requests that follow it.
#[inline(always)]
pub fn concern(sender: &mut Sender, opcode: WrOpcode, length: u64) -> bool {
    match (&sender.hca.hooks, sender.last_concern) {
        (None, _) => false,
        (Some(_), Some((request, answer))) if request == (opcode, length) => answer,
        (Some(hooks), _) => {
            let answer = ask(sender, hooks, opcode, length);
            sender.last_concern = Some(((opcode, length), answer));
            answer
        }
    }
}

#[inline(never)]
fn ask(sender: &Sender, hooks: &Hooks, opcode: WrOpcode, length: u64) -> bool {
    let (from, to) = ends(sender, None, None);
    let traffic = Traffic::new(transport(sender), opcode, from, to);
    // An armed QP's ends can change within a step.
    (hooks.chaos.is_some() && !sender.for_driver)
        || sender.qp().is_armed()
        || hooks.may_select(&traffic, length)
}

/// At each step of a request: the hooks, if they concern it.
#[inline(always)]
pub fn attach(sender: &mut Sender, wr: &SendWr) -> Option<Arc<Hooks>> {
    concern(sender, wr.opcode, wr.length).then(|| sender.hca.hooks.clone())?
}

/// Before a request's first try, and before a retry that a rule has caused: lets the rules and chaos
/// decide, and carries out what needs no peer.
pub fn before_request(
    sender: &mut Sender,
    hooks: &Hooks,
    request: &mut Request<'_>,
    payload: Option<Payload<'_>>,
) -> Result<(), Stop> {
    let (wr, progress) = (request.wr, &mut *request.progress);
    // One that was under way before there were any hooks is left alone.
    let is_new = request.injection.is_none() && progress.is_new();
    let retrying = (request.injection.as_ref()).is_some_and(|injection| injection.retrying);
    let traffic = (is_new || retrying).then(|| traffic(sender, wr, payload));
    if traffic.is_some_and(|traffic| hooks.would_harm(wr, &traffic)) && progress.defer() {
        return Err(Stop::Waiting);
    }
    let injection = request.injection.get_or_insert_default();
    if let Some(traffic) = traffic {
        let now = sender.hca.clock.now();
        hooks.apply_rules((wr, progress, injection), &traffic, now, |rule| {
            link_state::strike(sender.hca, rule, traffic.from.port);
            device::publish(sender.turn.peers.switch, sender.hca);
            sender.reload_path();
        });
        if is_new && !sender.for_driver && !sender.turn.urgent {
            hooks.apply_chaos((wr, progress, injection), sender.source.number, now);
        }
    }
    if sender.hca.has_failed() {
        return Err(Stop::Halted);
    }
    if progress.wait_reason().is_some() || (injection.fault.is_some() && progress.defer()) {
        return Err(Stop::Waiting);
    }
    match injection.fault {
        Some((Fault::Status(status), rule)) if NakCode::for_status(status).is_none() => {
            let cause = Cause::injected(rule);
            // A flush and a fatal error come only from a QP that has failed by itself.
            if matches!(status, WcStatus::WrFlushErr | WcStatus::FatalErr) && !sender.for_driver {
                completion::fail_qp(sender.hca, sender.handle, cause, Some(EventKind::QpFatal));
            }
            Err(Failure { status, cause }.into())
        }
        _ => Ok(()),
    }
}

/// Before a segment of a request or of a READ's response crosses the fabric. There is no `segment`
/// for the request of a READ or an atomic whose data is fetched in steps of its own.
pub fn before_segment(
    sender: &mut Sender,
    hooks: &Hooks,
    request: &mut Request<'_>,
    (segment, payload): (Option<Segment>, Option<Payload<'_>>),
) -> Result<Plan, Stop> {
    let (progress, injection) = (
        &mut *request.progress,
        request.injection.get_or_insert_default(),
    );
    let now = sender.hca.clock.now();
    if let (Some(rule), Some(segment)) = (injection.rate.and_then(|id| hooks.rule(id)), segment)
        && let Some(more) = injection.admit(segment.range())
    {
        // A piece of a large send has its header too.
        let bytes = more + (segment.length - segment.consumed);
        progress.wait_until(rule.admit(bytes, now), now, WaitReason::Rule(rule.id));
    }
    let traffic = traffic(sender, request.wr, payload);
    let taps = hooks.taps_for(&traffic);
    if !taps.iter().all(|tap| tap.has_room()) {
        progress.postpone(now);
    }
    if progress.wait_reason().is_some() {
        return Err(Stop::Waiting);
    }
    let partition = hooks.partition(&traffic).map(|cause| (Fault::Drop, cause));
    let bytes = segment.map(|segment| segment.offset..segment.offset + segment.length);
    Ok(Plan {
        fault: partition.or(injection
            .fault
            .map(|(fault, rule)| (fault, Cause::injected(rule)))),
        corrupt: bytes.and_then(|bytes| injection.corrupt_in(bytes)),
        taps,
    })
}

/// A copy of the payload with a byte inverted. Memory that has vanished is for the real copy to report.
pub fn invert(payload: Payload<'_>, byte: u32) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    payload.append_to(&mut bytes).ok()?;
    *bytes.get_mut(byte as usize)? ^= 0xff;
    Some(bytes)
}

impl Plan {
    /// A copy of the payload with its byte inverted, if the plan has one.
    pub fn corrupted(&self, payload: Payload<'_>) -> Option<Vec<u8>> {
        invert(payload, self.corrupt?)
    }

    /// Records what `encode` makes, if a capture wants it and it has left the port.
    fn record(&self, sender: &Sender, encode: impl FnOnce(&mut Frames) -> Option<()>) {
        let mut frames = Frames::default();
        if self.taps.is_empty() || sender.check_link().is_err() || encode(&mut frames).is_none() {
            return;
        }
        let now = sender.hca.clock.now();
        let link_layer = match sender.hca.port(sender.port).infiniband {
            Some(_) => LinkLayer::Infiniband,
            None => LinkLayer::Ethernet,
        };
        for frame in frames.iter() {
            (self.taps.iter()).for_each(|tap| tap.record(now, link_layer, frame));
        }
    }

    /// After a frame has left.
    pub fn capture_frame(&self, sender: &Sender, frame: Payload<'_>) {
        if let Payload::Bytes(frame) = frame {
            self.record(sender, |frames| {
                frames.push(frame);
                Some(())
            });
        }
    }

    /// After a segment has left and its response has come. The request's place in its queue stands
    /// in for the responder's count of messages.
    pub fn capture(
        &self,
        sender: &Sender,
        wr: &SendWr,
        (packet, payload): (&Packet, Payload<'_>),
        response: &Response,
    ) {
        self.record(sender, |frames| {
            let (encoder, reliable) =
                (encoder(sender, wr, packet)?, packet.transport.is_reliable());
            (encoder.request((packet, payload), reliable && packet.last, frames)).ok()?;
            let (psn, msn) = match response.answer(packet.operation.kind()) {
                Some(Answer::RnrNak(_) | Answer::Nak(_)) => (packet.psn, wr.index),
                _ if packet.last => (Run::of(packet).last_psn(), wr.index.wrapping_add(1)),
                _ => return Some(()),
            };
            if let Some(answer) = response
                .answer(packet.operation.kind())
                .filter(|_| reliable)
            {
                encoder.reversed().answer(psn, answer, msn, frames);
            }
            Some(())
        });
    }

    /// After a segment of a READ's response has come.
    pub fn capture_read_response(
        &self,
        sender: &Sender,
        (wr, packet): (&SendWr, &Packet),
        (segment, payload): (Segment, Payload<'_>),
    ) {
        let run = Run {
            psn: packet.psn,
            first: segment.first,
            last: segment.last,
            length: segment.length,
            packet_length: sender.source.mtu.bytes(),
        };
        self.record(sender, |frames| {
            let encoder = encoder(sender, wr, packet)?.reversed();
            (encoder.read_response((run, payload), wr.index.wrapping_add(1), frames)).ok()
        });
    }
}

fn encoder(sender: &Sender, wr: &SendWr, packet: &Packet) -> Option<Encoder> {
    let (qp, port) = (sender.qp(), sender.hca.port(sender.port));
    let (address, _) = addressee(qp, Some(wr))?;
    (packet.packet_length <= port.rdma_mtu.bytes()).then_some(())?;
    let header = sender.route(address).map(|route| route.header);
    let header = header.or_else(|_| sender.header(address)).ok()?;
    let qps = (qp.number, packet.dest_qp);
    Some(Encoder::new(&header, packet.transport, qps, qp.is_armed()))
}

/// Before a flood reaches a port, or with `None` the uplinks: whether a partition keeps it out.
pub fn is_cut_off(sender: &Sender, wr: &SendWr, endpoint: Option<&Endpoint>) -> bool {
    let Some(hooks) = &sender.hca.hooks else {
        return false;
    };
    let to = Some(endpoint.map_or(remote_end(None), |endpoint| end_at(endpoint, None)));
    hooks
        .partition(&Traffic {
            to,
            ..traffic(sender, wr, None)
        })
        .is_some()
}

/// After a segment's try: uses up the fault that it met. Says whether to send the segment again.
pub fn after_segment(injection: &mut Injection, retries: bool) -> bool {
    let tried = |(fault, _): &mut (Fault, u32)| matches!(fault, Fault::Drop | Fault::Rnr);
    if injection.fault.take_if(tried).is_some() {
        injection.retrying = retries;
    }
    std::mem::take(&mut injection.duplicate)
}

/// After a segment has been acknowledged, or a READ or an atomic accepted: chaos may delay the
/// response or the completion, and a corruption that has arrived goes into the journal.
pub fn after_request(
    sender: &mut Sender,
    (wr, progress): (&SendWr, &mut Progress),
    injection: &mut Injection,
) {
    if let Some((byte, rule)) = injection
        .corrupt
        .take_if(|(byte, _)| *byte < progress.offset())
    {
        let (cause, qp) = (
            Cause::injected(rule),
            (&*sender.hca, sender.turn.peers.topology, sender.qp()),
        );
        let request = report::summary(qp, (wr, progress), (None, cause));
        sender.hca.note(Incident::Corrupted(request, byte), cause);
    }
    let delay = match progress.is_done() {
        true => injection.completion_delay.take(),
        false => injection.response_delay.take(),
    };
    if let Some(delay) = delay.filter(|_| !sender.turn.urgent) {
        let now = sender.hca.clock.now();
        progress.wait_until(now + delay, now, WaitReason::Chaos);
    }
}
