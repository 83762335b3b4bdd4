//! Writing completions, and what a failure does to its QP.

use std::time::Duration;

use vrdma_abi::{
    Counter, EventKind, InfinibandSource, PATH_GLOBAL, QpState, WcOpcode, WcQueue, WcStatus,
};

use super::sanitizer::{self, Queue};
use super::{Hca, RecvSource, ResponderParts, Srq};
use crate::engine::hooks::Incident;
use crate::engine::queue::{RecvRing, SendRing};
use crate::engine::transport::{Requester, Wqe};
use crate::engine::types::{Cause, CqHandle, Failure, QpHandle, WorkCompletion};
use crate::engine::wire::path_of;

/// However many failed QPs wait for another look, a device takes one look in this time.
const LOOK_SPACING: Duration = Duration::from_micros(100);

/// Writes one of the QP's completions. If the CQ has no room, both fail.
#[inline]
fn complete(hca: &mut Hca, handle: QpHandle, cq_handle: CqHandle, completion: &mut WorkCompletion) {
    let cq = &mut hca.objects.cqs[cq_handle];
    if cq.wants_timestamps {
        completion.timestamp = hca.clock.timestamp();
    }
    let cause = match cq.push(&hca.ram, completion) {
        Ok(true) => return hca.schedule.touch(cq_handle, cq),
        Ok(false) => Cause::CqOverrun {
            cq: cq_handle.raw(),
            capacity: cq.capacity,
        },
        Err(cause) => cause,
    };
    if cq.failure.replace(cause).is_none() {
        (hca.events).raise(EventKind::CqErr, cq_handle.raw(), Some(cause));
    }
    fail_qp(hca, handle, cause, Some(EventKind::QpFatal));
}

/// Writes the completion of a send request.
#[inline]
pub fn signal_send(hca: &mut Hca, handle: QpHandle, mut completion: WorkCompletion) {
    let qp = &hca.objects.qps[handle];
    (completion.cookie, completion.qp_num, completion.port) = (qp.cookie, qp.number, qp.port());
    if let Some(send) = &qp.send {
        send.ring.free_slots(&hca.ram, completion.index);
        complete(hca, handle, send.cq, &mut completion);
    }
}

/// Ends a send request.
#[inline(always)]
pub fn complete_send(hca: &mut Hca, handle: QpHandle, wqe: Box<Wqe>, failure: Option<Failure>) {
    let wr = &wqe.wr;
    if hca.sanitizer.is_some() {
        let queue = (Queue::Send(handle), hca.objects.qps[handle].number);
        let status = failure.map_or(WcStatus::Success, |failure| failure.status);
        sanitizer::end_request(hca, queue, wr.index, (status, Some(wqe.progress.offset())));
    }
    if failure.is_some() || hca.objects.qps[handle].signals(wr.flags) {
        let completion = WorkCompletion {
            wr_id: wr.wr_id,
            index: wr.index,
            ..WorkCompletion::new(wr.opcode.info().completes_as, wqe.progress.offset())
        };
        signal_send(
            hca,
            handle,
            failure.map_or(completion, |failure| completion.failed(failure)),
        );
    }
    if let Some(failure) = failure.filter(|failure| failure.status != WcStatus::WrFlushErr) {
        fail_send_queue(hca, handle, &wqe, failure);
    }
    hca.objects.wqes.give_back(wqe);
}

/// Flushes the oldest send request of a QP in SQE or ERR, and says whether there was one.
pub fn flush_send(hca: &mut Hca, handle: QpHandle, requester: &mut Requester) -> bool {
    let qp = &mut hca.objects.qps[handle];
    let failure = Failure::with(WcStatus::WrFlushErr)(qp.flush_cause());
    if let (true, Some(send)) = (requester.is_idle(), &mut qp.send) {
        requester.fetch(&mut hca.objects.wqes, |wr| send.ring.pop(&hca.ram, wr));
    }
    let oldest = requester.pop_oldest();
    (oldest.map(|wqe| complete_send(hca, handle, wqe, Some(failure)))).is_some()
}

/// A reliable QP fails as a whole, while an unreliable one goes on receiving.
#[cold]
fn fail_send_queue(hca: &mut Hca, handle: QpHandle, wqe: &Wqe, Failure { status, cause }: Failure) {
    let qp = &mut hca.objects.qps[handle];
    log::info!(
        "{} {}: {} of {} bytes failed with {status}: {cause}",
        hca.config.name,
        qp.number,
        wqe.wr.opcode,
        wqe.wr.length,
    );
    let port = qp.port();
    if qp.kind.is_reliable() {
        fail_qp(hca, handle, cause, None);
    } else if qp.state != QpState::Err && !(qp.for_driver && qp.is_interface()) {
        (qp.state, qp.failure, qp.draining) = (QpState::Sqe, Some(cause), false);
    }
    hca.port_mut(port).count(Counter::RequesterErrors, 1);
}

/// Writes the completion of a receive that the responder has let go of.
#[inline]
pub fn complete_receive(hca: &mut Hca, handle: QpHandle, completion: &mut WorkCompletion) {
    let qp = &hca.objects.qps[handle];
    let (queue, cq, cookie) = match qp.source {
        RecvSource::Own(_, cq) => (WcQueue::Recv, cq, qp.cookie),
        RecvSource::Shared(_, cq) => (WcQueue::Srq, cq, qp.cookie),
        RecvSource::Xrc(_) | RecvSource::None => {
            match qp.receive_srq.and_then(|srq| hca.objects.srqs.get(srq)) {
                Some(&Srq {
                    xrc: Some((_, cq)),
                    cookie,
                    ..
                }) => (WcQueue::XrcSrq, cq, cookie),
                // The SRQ was destroyed in the middle of the message.
                _ => return,
            }
        }
    };
    (completion.queue, completion.cookie) = (queue, cookie);
    (completion.qp_num, completion.port) = (qp.number, qp.port());
    let port = hca.ports.get(usize::from(qp.port()).wrapping_sub(1));
    if port.is_some_and(|port| port.infiniband.is_some()) && qp.is_connected() {
        let (address, path) = (&qp.attributes.address, path_of(&qp.attributes.address));
        completion.set_source(InfinibandSource {
            slid: path.dlid,
            pkey_index: qp.attributes.pkey_index,
            sl: address.sl,
            dlid_path_bits: path.source_path_bits & !PATH_GLOBAL,
        });
    }
    if hca.sanitizer.is_some() {
        let queue = qp.receive_srq.map_or(Queue::Receive(handle), Queue::Shared);
        let has_data = completion.opcode != WcOpcode::RecvRdmaWithImm;
        let outcome = (completion.status, has_data.then_some(completion.byte_len));
        sanitizer::end_request(hca, (queue, qp.number), completion.index, outcome);
    }
    complete(hca, handle, cq, completion);
}

/// Completes the receive that the responder holds with an error.
fn abort_receive(hca: &mut Hca, handle: QpHandle, failure: Failure) {
    let completion = WorkCompletion::new(WcOpcode::Recv, 0).failed(failure);
    let responder = &mut hca.objects.qps[handle].responder;
    let mut completion = responder.release_receive(completion);
    complete_receive(hca, handle, &mut completion);
}

/// Fails the receive that the responder holds, and the QP with it. A fatal error fails the SRQ that
/// the receive came from too.
pub fn fail_receive(hca: &mut Hca, handle: QpHandle, failure: Failure) {
    let Failure { status, cause } = failure;
    let qp = &hca.objects.qps[handle];
    let (number, port, shared) = (qp.number, qp.port(), qp.receive_srq);
    log::info!(
        "{} {number}: receive failed with {status}: {cause}",
        hca.config.name
    );
    if let Some(shared) = shared.filter(|_| status == WcStatus::FatalErr)
        && let Some(srq) = hca.objects.srqs.get_mut(shared)
        && srq.failure.replace(cause).is_none()
    {
        (hca.events).raise(EventKind::SrqErr, shared.raw(), Some(cause));
    }
    hca.note(Incident::ReceiveFailed(number, status), cause);
    hca.port_mut(port).count(Counter::ResponderErrors, 1);
    abort_receive(hca, handle, failure);
    fail_qp(hca, handle, cause, None);
}

/// Flushes the next request of a failed QP's own receive queue, and says whether there was one.
pub fn flush_receive(hca: &mut Hca, handle: QpHandle) -> bool {
    let qp = &mut hca.objects.qps[handle];
    let failure = Failure::with(WcStatus::WrFlushErr)(qp.flush_cause());
    let found = matches!(qp.source, RecvSource::Own(..)) && {
        let srqs = (&mut hca.objects.srqs, None);
        let mut parts = ResponderParts::new(qp, srqs, (&hca.ram, &mut hca.events));
        parts.responder.hold_receive(&mut parts.receives).is_ok()
    };
    if found {
        abort_receive(hca, handle, failure);
    } else if let RecvSource::Own(ring, _) = &mut qp.source
        && let Some(pause) = ring.next_look()
    {
        let pause = pause.max(LOOK_SPACING * hca.schedule.timers());
        (hca.schedule).set_timer(handle, qp, Some(hca.clock.now() + pause));
    }
    found
}

/// Moves a QP to the error state. Its queues are flushed when it is next served.
#[cold]
pub fn fail_qp(hca: &mut Hca, handle: QpHandle, cause: Cause, event: Option<EventKind>) {
    let qp = &mut hca.objects.qps[handle];
    if qp.state == QpState::Err {
        return;
    }
    (qp.state, qp.failure, qp.draining) = (QpState::Err, Some(cause), false);
    if let RecvSource::Own(ring, _) = &qp.source {
        ring.start_flushing(&hca.ram);
    }
    hca.schedule.make_ready(handle, qp);
    let shared = matches!(qp.source, RecvSource::Shared(..) | RecvSource::Xrc(_));
    let (number, holding) = (qp.number, qp.responder.holds_receive());
    if let Some(event) = event {
        log::info!("{} {number}: failed with {event}: {cause}", hca.config.name);
        hca.events.raise(event, handle.raw(), Some(cause));
        hca.note(Incident::QpFailed(number, event), cause);
    }
    if holding {
        abort_receive(hca, handle, Failure::with(WcStatus::WrFlushErr)(cause));
    }
    if shared {
        (hca.events).raise(EventKind::QpLastWqeReached, handle.raw(), None);
    }
}
