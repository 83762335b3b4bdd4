//! A reliable QP's requests as packets: sends what its window allows, and takes the responses.

use vrdma_abi::{Counter, WcStatus};

use super::exit::Departure;
use super::points::{self, Request};
use super::route::Route;
use super::sender::{Gathered, Sender, Served, Stop};
use super::{connected, gather, request};
use crate::engine::device::{Destination, Remark};
use crate::engine::objects::link_state;
use crate::engine::transport::{Requester, Segment, Slot, Taken, Terms, Wqe};
use crate::engine::types::{Access, Cause, Failure, Fault, MessageKind, Psn};
use crate::engine::wire::{Answer, NakCode, Operation, Packet};
use crate::memory::{CopyError, Payload};

/// What came of one run of packets.
struct Sent {
    segment: Segment,
    kind: MessageKind,
    /// Why no answer comes, if none does.
    silence: Cause,
    /// Why some are known not to arrive.
    harm: Option<Cause>,
    /// A rule's fault, and whether the responder hears of it.
    fault: Option<(Fault, Cause, bool)>,
}

fn terms(sender: &Sender) -> Terms {
    Terms {
        attributes: sender.attributes_in_effect(),
        mtu: sender.source.mtu,
        adaptive: sender.hca.config.behavior().adaptive_retransmission,
        now: sender.turn.peers.now,
    }
}

/// Serves a QP until it has nothing to do. Returns nothing if its next request can do without packets.
#[inline(never)]
pub fn send(
    sender: &mut Sender,
    requester: &mut Requester,
    scratch: &mut Gathered,
) -> Option<Served> {
    loop {
        if requester.is_idle() && connected::packet_route(sender).is_none() {
            requester.close_window();
            return None;
        }
        if sender.turn.budget == 0 {
            return Some(Served::More);
        }
        sender.turn.spend(0);
        if !request::fetch(sender, requester) {
            return Some(Served::Idle);
        }
        if let Some(expired) = requester.expire(&terms(sender)) {
            count_timeout(sender, requester, expired);
        }
        let terms = terms(sender);
        if let Some(wqe) = requester.pop_ended(terms.now) {
            request::complete(sender, requester, wqe);
            continue;
        }
        let Some((wqe, slot)) = requester.next_slot(&terms) else {
            let (handle, deadline) = (sender.handle, requester.deadline(terms.now));
            (sender.hca.schedule).set_timer(handle, &mut sender.hca.objects.qps[handle], deadline);
            return Some(Served::Idle);
        };
        match transmit(sender, wqe, slot, scratch) {
            Ok(sent) => {
                sender.turn.advanced |= slot.is_new;
                sent.inspect(|sent| count_run(sender, requester, slot, sent));
            }
            Err(stop) => {
                if let Some(served) = request::take_stop(sender, wqe, stop) {
                    return Some(served);
                }
                // At once, since a rule may have failed the QP, which would flush the request.
                if let Some(wqe) = requester.pop_ended(terms.now) {
                    request::complete(sender, requester, wqe);
                }
            }
        }
    }
}

fn count_timeout(sender: &mut Sender, requester: &mut Requester, expired: Result<Cause, Failure>) {
    (sender.hca.port_mut(sender.port)).count(Counter::AckTimeouts, 1);
    match (expired, requester.unacknowledged()) {
        (Ok(cause), Some(wqe)) => sender.note((&wqe.wr, &wqe.progress), None, cause),
        (Ok(_), None) => {}
        (Err(failure), _) => give_up(sender, requester, failure),
    }
}

/// Ends the oldest request, unless an alternate path gives it new retries.
fn give_up(sender: &mut Sender, requester: &mut Requester, failure: Failure) {
    if failure.status != WcStatus::RetryExcErr || !sender.qp().is_armed() {
        return requester.give_up(failure);
    }
    link_state::migrate(sender.hca, sender.handle);
    sender.reload_path();
    requester.restart();
}

/// Sends a request's packets from `slot` on, or performs it if it is a local operation.
fn transmit(
    sender: &mut Sender,
    wqe: &mut Wqe,
    slot: Slot,
    scratch: &mut Gathered,
) -> Result<Option<Sent>, Stop> {
    let Some(kind) = wqe.wr.kind() else {
        return request::run_locally(sender, wqe).map(|()| None);
    };
    request::check(sender, &mut wqe.wr, kind)?;
    let wr = &wqe.wr;
    let segment = gather::next_segment(sender, wr, (slot.offset, slot.most))?;
    let mut payload = match kind.fetches() {
        true => Payload::Bytes(&[]),
        false => gather::payload(sender, (wr, segment), scratch)?,
    };
    let (mut fault, corrupted) = (None, &mut None);
    if let Some(hooks) = points::attach(sender, wr) {
        let hooked = &mut Request {
            wr,
            progress: &mut wqe.progress,
            injection: &mut wqe.injection,
        };
        points::before_request(sender, &hooks, hooked, None)?;
        let plan = points::before_segment(sender, &hooks, hooked, (Some(segment), None))?;
        (fault, *corrupted) = (plan.fault, plan.corrupted(payload));
        payload = corrupted.as_deref().map_or(payload, Payload::Bytes);
    }
    let mut packet = segment.packet(wr, slot.psn, &sender.source);
    if let Operation::Read(range) = &mut packet.operation {
        range.length = segment.length;
    }
    let (port, topology) = (sender.hca.port(sender.port), sender.turn.peers.topology);
    let route = find_route(sender, &packet);
    // Only with a timer running may it wait for another host, which may never take more.
    if let Ok(route) = &route
        && (slot.follows_others || matches!(route.destination, Destination::Port(..)))
        && !(slot.is_overdue || route.has_room(port, topology))
    {
        return Err(Stop::Congested);
    }
    let mut sent = Sent {
        segment,
        kind,
        silence: route.map_or_else(|cause| cause, |route| route.silence(port, topology)),
        harm: None,
        fault: fault.map(|(fault, cause)| (fault, cause, route.is_ok_and(|it| it.is_direct()))),
    };
    sender.turn.spend(packet.length);
    if let Some(injection) = &mut wqe.injection {
        // A try that a rule has struck fails, whatever comes of it.
        points::after_segment(injection, true);
    }
    let mut departure = match route {
        Ok(route) => Departure::of_request(sender, route, &packet, wr.opcode),
        Err(cause) => {
            sent.harm = Some(sender.count_unroutable(cause));
            return Ok(Some(sent));
        }
    };
    match sent.fault {
        Some((Fault::Drop, cause, _) | (_, cause, false)) => departure.lost = Some(cause),
        Some((fault, cause, true)) => departure.remark = Some(Remark::Inject(fault, cause)),
        None => {}
    }
    sent.harm = departure.send_request(sender, (&packet, payload))?;
    if !slot.is_new {
        let packets = sender.source.mtu.packets(packet.length);
        (sender.hca.port_mut(sender.port)).count(Counter::TxRetransmitted, packets);
    }
    Ok(Some(sent))
}

fn find_route<'t>(sender: &Sender<'_, 't>, packet: &Packet) -> Result<Route<'t>, Cause> {
    (sender.hca.port(sender.port)).check_passes(packet.packet_length)?;
    connected::check_for_packets(sender.route(&sender.qp().attributes.address)?)
}

fn count_run(sender: &mut Sender, requester: &mut Requester, slot: Slot, sent: &Sent) {
    requester.count_run(
        (slot, sent.segment, sent.kind),
        sent.silence,
        &terms(sender),
    );
    sent.harm.inspect(|&cause| requester.explain(cause));
    let Some((fault, cause, responder_hears)) = sent.fault else {
        return;
    };
    requester.stall();
    // A responder that is elsewhere can't be made to refuse, so its answer is made up here.
    let answer = match fault {
        _ if responder_hears => None,
        Fault::Drop => None,
        Fault::Rnr => Some(Answer::RnrNak(sender.qp().attributes.min_rnr_timer)),
        Fault::Status(status) => NakCode::for_status(status).map(Answer::Nak),
        Fault::ReceiveStatus(status) => Some(Answer::Nak(NakCode::for_receive(status))),
    };
    if let Some(answer) = answer {
        take_response(sender, requester, (slot.psn, answer, cause), &[]);
    }
}

/// Takes a response packet, and completes the requests that it ends.
pub fn take_response(
    sender: &mut Sender,
    requester: &mut Requester,
    response @ (_, answer, _): (Psn, Answer, Cause),
    payload: &[u8],
) {
    let terms = terms(sender);
    let taken = requester.take_response(response, &terms, |wqe, segment| {
        let kind = wqe.wr.kind().unwrap_or(MessageKind::Send);
        match (kind, answer) {
            (MessageKind::Read, _) => store(sender, wqe, segment, payload)?,
            (_, Answer::AtomicAck(original)) if kind.fetches() => {
                store(sender, wqe, segment, &original.to_ne_bytes())?
            }
            _ => {}
        }
        let Wqe { wr, progress, .. } = wqe;
        request::advance(sender, (wr, progress), kind, segment);
        if let Some(injection) = wqe.injection.as_mut().filter(|_| progress.is_done()) {
            points::after_request(sender, (wr, progress), injection);
        }
        Ok(())
    });
    let port = sender.hca.port_mut(sender.port);
    match taken {
        Ok(Taken::InSequence) => {}
        Ok(Taken::Duplicate) => port.count(Counter::RxDuplicates, 1),
        Ok(Taken::OutOfSequence) => port.count(Counter::RxOutOfSequence, 1),
        Ok(Taken::NotReady) => {
            port.count(Counter::RnrNaksReceived, 1);
            sender.turn.met_no_receive = true;
        }
        Err(failure) => {
            let is_rnr = failure.status == WcStatus::RnrRetryExcErr;
            port.count(Counter::RnrNaksReceived, is_rnr.into());
            let oldest = requester.unacknowledged();
            match oldest.map(|wqe| request::await_page(sender, &mut wqe.progress, failure)) {
                Some(Ok(())) => requester.ask_again(),
                Some(Err(failure)) => give_up(sender, requester, failure),
                None => give_up(sender, requester, failure),
            }
        }
    }
    while sender.qp().is_sending()
        && let Some(wqe) = requester.pop_ended(terms.now)
    {
        request::complete(sender, requester, wqe);
    }
}

/// Puts the data of a response where its request wants it.
fn store(sender: &mut Sender, wqe: &Wqe, segment: Segment, data: &[u8]) -> Result<(), Failure> {
    if data.len() != segment.length as usize {
        let packet_length = u32::try_from(data.len()).unwrap_or(u32::MAX);
        let mtu = sender.source.mtu.bytes();
        let cause = Cause::PathMtu { packet_length, mtu };
        return Err(Failure::with(WcStatus::BadRespErr)(cause));
    }
    let mut sink = std::mem::take(sender.remote);
    let found = gather::spans(sender, (&wqe.wr, segment), Access::LOCAL_WRITE, &mut sink);
    *sender.remote = sink;
    found?;
    let byte = (wqe.injection.as_ref()).and_then(|injection| injection.corrupt_in(segment.range()));
    let corrupted = byte.and_then(|byte| points::invert(Payload::Bytes(data), byte));
    let stored = Payload::Bytes(corrupted.as_deref().unwrap_or(data));
    stored.copy_to(sender.turn.ram, sender.remote).map_err(
        |(CopyError::Source(error) | CopyError::Target(error))| {
            Failure::with(WcStatus::LocProtErr)(error.into())
        },
    )
}
