//! The points at which fault rules, chaos and captures attach to a request, in the order that it
//! passes them. One that no hook concerns pays a test at the first, and skips the rest.

use std::sync::Arc;

use vrdma_abi::{EventKind, QpType, WcStatus, WrOpcode};
use vrdma_control::{End, LinkLayer, Traffic};

use super::report::{self, addressee};
use super::sender::{Sender, Stop};
use crate::engine::device::{self, Endpoint};
use crate::engine::fabric::{Destination, Target};
use crate::engine::hooks::{Hooks, Incident, Tap};
use crate::engine::objects::{completion, link_state};
use crate::engine::transport::{Progress, Segment, WaitReason};
use crate::engine::types::{Cause, Failure, Fault, Injection, Mac, SendWr};
use crate::engine::wire::encoder::{Encoder, Run};
use crate::engine::wire::{NakCode, Packet, Response};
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

fn end_at(endpoint: &Endpoint, qp: Option<u32>) -> End<'_> {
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

/// Before a segment of a request or of a READ's response crosses the fabric. A `length` of nothing
/// is for the request of a READ or an atomic, which has no payload.
pub fn before_segment(
    sender: &mut Sender,
    hooks: &Hooks,
    request: &mut Request<'_>,
    (length, payload): (Option<u32>, Option<Payload<'_>>),
) -> Result<Plan, Stop> {
    let (progress, injection) = (
        &mut *request.progress,
        request.injection.get_or_insert_default(),
    );
    let (offset, now) = (progress.offset(), sender.hca.clock.now());
    if let (Some(rule), Some(length)) = (injection.rate.and_then(|id| hooks.rule(id)), length)
        && injection.admitted.replace(offset) != Some(offset)
    {
        progress.wait_until(rule.admit(length, now), now, WaitReason::Rule(rule.id));
    }
    let traffic = traffic(sender, request.wr, payload);
    let taps = hooks.taps.iter().filter(|tap| tap.wants(&traffic));
    let taps: Vec<_> = taps.cloned().collect();
    if !taps.iter().all(|tap| tap.has_room()) {
        progress.postpone(now);
    }
    if progress.wait_reason().is_some() {
        return Err(Stop::Waiting);
    }
    let partition = hooks.partition(&traffic).map(|cause| (Fault::Drop, cause));
    let corrupt = injection
        .corrupt
        .and_then(|(byte, _)| byte.checked_sub(offset));
    Ok(Plan {
        fault: partition.or(injection
            .fault
            .map(|(fault, rule)| (fault, Cause::injected(rule)))),
        corrupt: corrupt.filter(|&byte| Some(byte) < length),
        taps,
    })
}

impl Plan {
    /// A copy of the payload with its byte inverted, if the plan has one. Memory that has vanished
    /// is for the real copy to report.
    pub fn corrupted(&self, payload: Payload<'_>) -> Option<Vec<u8>> {
        let (byte, mut bytes) = (self.corrupt?, Vec::new());
        payload.append_to(&mut bytes).ok()?;
        *bytes.get_mut(byte as usize)? ^= 0xff;
        Some(bytes)
    }

    /// The payload's bytes, if a capture wants them and they have left the port.
    fn captured(&self, sender: &Sender, payload: Payload<'_>) -> Option<Vec<u8>> {
        self.taps.first()?;
        sender.check_link().ok()?;
        let mut bytes = Vec::new();
        payload.append_to(&mut bytes).ok().map(|()| bytes)
    }

    fn recorder(&self, sender: &Sender) -> impl FnMut(&[u8]) {
        let now = sender.hca.clock.now();
        let link_layer = match sender.hca.port(sender.port).infiniband {
            Some(_) => LinkLayer::Infiniband,
            None => LinkLayer::Ethernet,
        };
        move |frame| {
            self.taps
                .iter()
                .for_each(|tap| tap.record(now, link_layer, frame))
        }
    }

    /// After a frame has left.
    pub fn capture_frame(&self, sender: &Sender, frame: Payload<'_>) {
        if let Some(bytes) = self.captured(sender, frame) {
            self.recorder(sender)(&bytes);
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
        if let Some(bytes) = self.captured(sender, payload)
            && let Some(encoder) = encoder(sender, wr, packet)
        {
            let mut record = self.recorder(sender);
            encoder.request(packet, &bytes, &mut record);
            let response = encoder.reversed().response(packet, response, wr.index);
            response.inspect(|frame| record(frame));
        }
    }

    /// After a segment of a READ's response has come.
    pub fn capture_read_response(
        &self,
        sender: &Sender,
        (wr, packet): (&SendWr, &Packet),
        (segment, payload): (Segment, Payload<'_>),
    ) {
        if let Some(bytes) = self.captured(sender, payload)
            && let Some(encoder) = encoder(sender, wr, packet)
        {
            let run = Run {
                psn: packet.psn,
                first: segment.first,
                last: segment.last,
                packet_length: sender.source.mtu.bytes(),
                payload: &bytes,
            };
            encoder
                .reversed()
                .read_response(&run, wr.index, &mut self.recorder(sender));
        }
    }
}

fn encoder(sender: &Sender, wr: &SendWr, packet: &Packet) -> Option<Encoder> {
    let (qp, port) = (sender.qp(), sender.hca.port(sender.port));
    let (address, _) = addressee(qp, Some(wr))?;
    (packet.packet_length <= port.rdma_mtu.bytes()).then_some(())?;
    let header = sender.route(address).map(|(header, _)| header);
    let header = header.or_else(|_| sender.header(address)).ok()?;
    Some(Encoder::new(&header, packet, qp.number, qp.is_armed()))
}

/// Before a flood reaches a port: whether a partition keeps it out.
pub fn is_cut_off(sender: &Sender, hooks: &Hooks, wr: &SendWr, endpoint: &Endpoint) -> bool {
    let to = Some(end_at(endpoint, None));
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
