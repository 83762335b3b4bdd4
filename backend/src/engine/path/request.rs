//! What happens to a request whichever way it travels: it is fetched, checked, counted and completed.

use std::time::Duration;

use vrdma_abi::{EventKind, QpState, WcStatus};

use super::gather;
use super::points::{self, Request};
use super::sender::{Sender, Served, Stop};
use crate::engine::device::Contended;
use crate::engine::objects::{completion, paging, sanitizer};
use crate::engine::queue::SendRing;
use crate::engine::transport::{Progress, Requester, Segment, WaitReason, Wqe};
use crate::engine::types::{Cause, Failure, MemoryKey, MessageKind, Operands, SendWr};

/// Takes the next request from the ring if the QP is in RTS, and says whether it may send at all.
#[inline(always)]
pub fn fetch(sender: &mut Sender, requester: &mut Requester) -> bool {
    let is_held = sender.hca.sanitizer.is_some()
        && sender.qp().state == QpState::Rts
        && sanitizer::holds(sender.hca, sender.handle, sender.turn.peers.now);
    let (objects, ram) = (&mut sender.hca.objects, sender.turn.ram);
    let qp = &mut objects.qps[sender.handle];
    if let (QpState::Rts, Some(send), false) = (qp.state, &mut qp.send, is_held) {
        requester.fetch(
            &mut objects.wqes,
            #[inline(always)]
            |wr| send.ring.pop(ram, wr),
        );
    }
    qp.is_sending()
}

/// Checks what READs and atomics need.
#[inline(always)]
pub fn check(sender: &Sender, wr: &mut SendWr, kind: MessageKind) -> Result<(), Failure> {
    if kind == MessageKind::Atomic && wr.length != 8 {
        gather::fit_atomic_sge(sender, wr)?;
    }
    if kind.is_rd_atomic() && sender.qp().attributes.max_rd_atomic == 0 {
        return Err(Failure::with(WcStatus::LocQpOpErr)(Cause::NoReadsAllowed));
    }
    Ok(())
}

/// Moves past a segment that has arrived, or that nobody acknowledges.
#[inline(always)]
pub fn advance(
    sender: &mut Sender,
    (wr, progress): (&SendWr, &mut Progress),
    kind: MessageKind,
    segment: Segment,
) {
    let mtu = sender.source.mtu;
    progress.advance(wr, segment, mtu);
    let payload = (segment.length, mtu.packets(segment.length));
    sender.count_sent(kind, segment.last.into(), payload);
}

/// Has a request wait if all that it lacks is a page of its own memory. An error is its end.
#[cold]
pub fn await_page(
    sender: &mut Sender,
    progress: &mut Progress,
    failure: Failure,
) -> Result<(), Failure> {
    // With another status, it is the responder that lacks the page.
    let (WcStatus::LocProtErr, Cause::NotPresent(fault)) = (failure.status, failure.cause) else {
        return Err(failure);
    };
    paging::fault(sender.hca, sender.handle, fault).map_err(Failure::with(failure.status))?;
    progress.wait_until(Duration::MAX, sender.turn.peers.now, WaitReason::Paging);
    Ok(())
}

/// Deals with a step that did not advance its request. Returns how the QP's service ends, if it does.
#[inline]
pub fn take_stop(sender: &mut Sender, wqe: &mut Wqe, stop: Stop) -> Option<Served> {
    match stop {
        Stop::Waiting => {}
        Stop::Failed(failure) => {
            if let Err(failure) = await_page(sender, &mut wqe.progress, failure) {
                wqe.progress.fail(failure);
            }
        }
        Stop::Contended(Contended::TimedOut) | Stop::Congested => {
            wqe.progress.postpone(sender.hca.clock.now())
        }
        Stop::Contended(Contended::Deadlock) => return Some(Served::Deadlock),
        Stop::Halted => {
            sender.turn.budget = 0;
            return Some(Served::Idle);
        }
    }
    None
}

/// Ends the oldest request.
#[inline(always)]
pub fn complete(sender: &mut Sender, requester: &Requester, wqe: Box<Wqe>) {
    let failure = wqe.progress.failure();
    if let Some(failure) = failure.filter(|failure| failure.status != WcStatus::WrFlushErr) {
        sender.note(
            (&wqe.wr, &wqe.progress),
            Some(failure.status),
            failure.cause,
        );
    }
    completion::complete_send(sender.hca, sender.handle, wqe, failure);
    sender.turn.advanced = true;
    let qp = &mut sender.hca.objects.qps[sender.handle];
    if qp.draining && requester.is_idle() {
        qp.draining = false;
        if qp.attributes.notify_drained != 0 {
            (sender.hca.events).raise(EventKind::SqDrained, sender.handle.raw(), None);
        }
    }
}

/// Binds a window, registers a region or invalidates a key.
pub fn run_locally(sender: &mut Sender, wqe: &mut Wqe) -> Result<(), Stop> {
    let Wqe {
        wr,
        progress,
        injection,
        ..
    } = wqe;
    if let Some(hooks) = points::attach(sender, wr) {
        points::before_request(
            sender,
            &hooks,
            &mut Request {
                wr,
                progress,
                injection,
            },
            None,
        )?;
    }
    let (privileged, through) = (sender.qp().privileged, (sender.pd, sender.handle));
    let takes_tag = sender.hca.config.behavior().bind_takes_tag;
    let keys = &mut sender.hca.objects.keys;
    let done = match &wr.operands {
        Operands::Bind(bind) if takes_tag => {
            let key = MemoryKey::new(MemoryKey(bind.window).handle(), wr.rkey.tag());
            keys.bind(key, through, bind)
        }
        Operands::Bind(bind) => keys.bind(wr.rkey, through, bind),
        Operands::Reg(_) if !privileged => Err(Cause::Privilege("fast registration")),
        Operands::Reg(operands) => {
            keys.fast_register(sender.turn.ram, wr.rkey, sender.pd, operands)
        }
        _ => keys.invalidate(wr.rkey, through),
    };
    done.map_err(Failure::with(WcStatus::MwBindErr))?;
    progress.succeed();
    if let Some(injection) = injection {
        points::after_request(sender, (wr, progress), injection);
    }
    Ok(())
}
