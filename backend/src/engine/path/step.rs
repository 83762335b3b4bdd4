//! One step of a request that no window sends: a local operation, a segment, or a segment of its response.

use std::time::Duration;

use vrdma_abi::{Counter, QpType};

use super::points::{self, Plan, Request};
use super::sender::{Gathered, Sender, Stop};
use super::{connected, datagram, frame, gather, management, request};
use crate::engine::objects::{link_state, sanitizer};
use crate::engine::transport::{Progress, WaitReason, Wqe};
use crate::engine::types::{Access, Failure, MessageKind, SendWr};
use crate::engine::wire::Response;
use crate::memory::{CopyError, Payload};

/// An RNR timer is the least time to wait. A device whose QPs wait in their thousands makes one retry
/// in this time, so that they leave the processor and the lock to others.
const RNR_RETRY_SPACING: Duration = Duration::from_micros(10);
/// Retries that have been spaced out come due together, in batches this far apart.
const RNR_RETRY_BATCH: u32 = 1_000_000;

/// Sends the request's next segment, or performs it if it is a local operation.
#[inline(never)]
pub fn transmit(sender: &mut Sender, wqe: &mut Wqe, scratch: &mut Gathered) -> Result<(), Stop> {
    let Some(kind) = wqe.wr.kind() else {
        return request::run_locally(sender, wqe);
    };
    let Wqe {
        wr,
        progress,
        injection,
        flooded,
    } = wqe;
    request::check(sender, wr, kind)?;
    let wr = &*wr;
    end_timeout(sender, progress)?;
    let hooks = points::attach(sender, wr);
    let most = gather::step_bytes(sender, hooks.is_some());
    let segment = gather::next_segment(sender, wr, (progress.offset(), most))?;
    // Only its response needs the local keys of a READ or an atomic.
    let mut payload = match kind.fetches() {
        true => Payload::Bytes(&[]),
        false => gather::payload(sender, (wr, segment), scratch)?,
    };

    let (mut plan, corrupted) = (None, &mut None);
    if let Some(hooks) = hooks {
        let request = &mut Request {
            wr,
            progress,
            injection,
        };
        points::before_request(sender, &hooks, request, Some(payload))?;
        sender.has_sent_packets = false;
        let with_data = (!kind.fetches()).then_some(segment);
        let plan = plan.insert(points::before_segment(
            sender,
            &hooks,
            request,
            (with_data, Some(payload)),
        )?);
        *corrupted = plan.corrupted(payload);
        payload = corrupted.as_deref().map_or(payload, Payload::Bytes);
    }
    let fault = plan.as_ref().and_then(|plan: &Plan| plan.fault.as_ref());

    let packet = segment.packet(wr, progress.psn(), &sender.source);
    sender.turn.spend(packet.length);
    let response = match (sender.source.transport, fault) {
        (QpType::Rc | QpType::Uc | QpType::XrcIni | QpType::XrcTgt, _) => {
            connected::transmit(sender, (wr, progress), (&packet, payload), fault)?
        }
        (_, Some(&(_, cause))) => Response::None(cause),
        (QpType::Ud | QpType::Gsi, None) => {
            datagram::transmit(sender, (wr, flooded), (&packet, payload))?
        }
        (QpType::Smi, None) => management::send_smp(sender, &wr.address, (&packet, payload))?,
        (QpType::RawPacket, None) => {
            frame::transmit(sender, (wr, flooded), (packet.length, payload))?
        }
    };
    let reliable = sender.source.transport.is_reliable();
    let acknowledged = matches!(response, Response::Ack | Response::AtomicAck(_));
    if reliable && !acknowledged && progress.defer() {
        return Err(Stop::Waiting);
    }

    if let (Some(plan), Some(injection)) = (&plan, &mut *injection) {
        match sender.source.transport {
            _ if sender.has_sent_packets => {}
            QpType::RawPacket => plan.capture_frame(sender, payload),
            _ => plan.capture(sender, wr, (&packet, payload), &response),
        }
        // A reliable connection, which IPoIB may use, hides a duplicate.
        if points::after_segment(injection, reliable && !acknowledged) && !reliable {
            return Ok(());
        }
    }
    match response {
        Response::Ack | Response::AtomicAck(_) => {}
        // A packet that nobody acknowledges has been sent all the same.
        Response::None(cause) if !reliable => sender.note((wr, progress), None, cause),
        _ => return Err(retry(sender, (wr, progress), &response)),
    }
    if kind.fetches() {
        progress.await_response(wr, &response, sender.source.mtu);
    } else {
        request::advance(sender, (wr, progress), kind, segment);
    }
    if let (Some(_), Some(injection)) = (plan, injection) {
        points::after_request(sender, (wr, progress), injection);
    }
    Ok(())
}

/// Stores the next segment of the response to a READ or an atomic.
#[inline(never)]
pub fn receive_response(
    sender: &mut Sender,
    wqe: &mut Wqe,
    scratch: &mut Gathered,
) -> Result<(), Stop> {
    let Wqe {
        wr,
        progress,
        injection,
        ..
    } = wqe;
    let (wr, ram) = (&*wr, sender.turn.ram);
    end_timeout(sender, progress)?;
    let hooks = points::attach(sender, wr);
    let most = gather::step_bytes(sender, hooks.is_some());
    let segment = gather::next_segment(sender, wr, (progress.offset(), most))?;
    gather::spans(
        sender,
        (wr, segment),
        Access::LOCAL_WRITE,
        &mut scratch.spans,
    )?;
    let sink = &scratch.spans[..];
    let plan = hooks.map(|hooks| {
        let request = &mut Request {
            wr,
            progress,
            injection,
        };
        points::before_segment(sender, &hooks, request, (Some(segment), None))
    });
    let plan = plan.transpose()?;

    let packet = segment.packet(wr, progress.psn(), &sender.source);
    let kind = packet.operation.kind();
    sender.turn.spend(segment.length);
    let store = |bytes: &[u8]| match Payload::Bytes(bytes).copy_to(ram, sink) {
        Ok(()) => Ok(Response::Ack),
        Err(CopyError::Source(error) | CopyError::Target(error)) => Err(Stop::from(error)),
    };
    let response = match (kind, plan.as_ref().and_then(|plan| plan.fault)) {
        (MessageKind::Read, None) => connected::fetch(sender, (&packet, segment), sink)?,
        (MessageKind::Read, Some((_, cause))) => Response::None(cause),
        _ => store(&progress.original().to_ne_bytes())?,
    };
    if !matches!(response, Response::Ack) {
        if let Some(plan) = &plan {
            plan.capture(sender, wr, (&packet, Payload::Bytes(&[])), &response);
        }
        return Err(retry(sender, (wr, progress), &response));
    }
    if let (MessageKind::Read, Some(_), Some(sge)) = (kind, &sender.hca.sanitizer, wr.sges.first())
        && let Some(writer) = sanitizer::writer(sender.hca, (sender.handle, wr), sge.address)
        && let Some(misuse) = sanitizer::check_overlap(sender.hca, &writer, sink)
    {
        sender.report(misuse);
    }
    if let Some(plan) = &plan {
        let stored = Payload::Guest(ram, sink);
        plan.corrupted(stored)
            .map(|bytes| store(&bytes))
            .transpose()?;
        if kind == MessageKind::Read {
            plan.capture_read_response(sender, (wr, &packet), (segment, stored));
        }
    }
    request::advance(sender, (wr, progress), kind, segment);
    if let (Some(_), Some(injection)) = (plan, injection) {
        points::after_request(sender, (wr, progress), injection);
    }
    Ok(())
}

/// Starts the wait for the next try, unless the response has ended the request.
#[cold]
fn retry(
    sender: &mut Sender,
    (wr, progress): (&SendWr, &mut Progress),
    response: &Response,
) -> Stop {
    let mut spacing = Duration::ZERO;
    match *response {
        Response::None(cause) => sender.note((wr, progress), None, cause),
        Response::RnrNak(..) => {
            (sender.hca.port_mut(sender.port)).count(Counter::RnrNaksReceived, 1);
            sender.turn.met_no_receive = true;
            spacing = RNR_RETRY_SPACING * sender.hca.schedule.timers();
        }
        _ => {}
    }
    let now = sender.hca.clock.now();
    let until = match progress.retry(*response, &sender.attributes_in_effect(), now) {
        Ok(delay) if delay >= spacing => now.saturating_add(delay),
        Ok(_) => {
            let until = now + spacing;
            until
                + Duration::from_nanos(
                    (RNR_RETRY_BATCH - until.subsec_nanos() % RNR_RETRY_BATCH).into(),
                )
        }
        Err(failure) => return failure.into(),
    };
    progress.wait_until(until, now, WaitReason::Retry);
    Stop::Waiting
}

/// Accounts for the time-out of the last try, if that got no response.
#[inline(always)]
fn end_timeout(sender: &mut Sender, progress: &mut Progress) -> Result<(), Failure> {
    match progress.is_unanswered() {
        true => count_timeout(sender, progress),
        false => Ok(()),
    }
}

#[cold]
fn count_timeout(sender: &mut Sender, progress: &mut Progress) -> Result<(), Failure> {
    (sender.hca.port_mut(sender.port)).count(Counter::AckTimeouts, 1);
    match progress.end_timeout(&sender.qp().attributes) {
        Err(_) if sender.qp().is_armed() => {
            link_state::migrate(sender.hca, sender.handle);
            sender.reload_path();
            progress.restart();
            Ok(())
        }
        other => other,
    }
}
