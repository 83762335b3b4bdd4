//! Serves a QP: asks its requester what comes next, and does it.

use vrdma_abi::{EventKind, QpState, WcStatus};

use super::sender::{LocalScratch, Scratch, Sender, Stop, Turn};
use super::{shortcut, spin, step};
use crate::engine::device::Contended;
use crate::engine::objects::{Hca, completion};
use crate::engine::queue::SendRing;
use crate::engine::transport::{Next, Requester, Wqe};
use crate::engine::types::QpHandle;

/// How a QP's service ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Served {
    /// It needs none until its doorbell or timer says so.
    Idle,
    /// The budget ran out.
    More,
    /// The turn must end, so that a peer can have this device's lock.
    Deadlock,
}

/// Works on a QP until it has nothing to do or the turn's budget is spent.
#[inline]
pub fn serve(
    hca: &mut Hca,
    turn: &mut Turn<'_>,
    handle: QpHandle,
    scratch: &mut Scratch,
) -> Served {
    // The peer may be this very QP, whose responder must be within reach meanwhile.
    let mut requester = std::mem::take(&mut hca.objects.qps[handle].requester);
    let mut served = Served::Idle;
    if let Some(mut sender) = Sender::new(hca, turn, handle, &mut scratch.remote) {
        served = send(&mut sender, &mut requester, &mut scratch.local);
    }
    if served == Served::Idle && hca.is_working() {
        served = flush(hca, turn, handle, &mut requester);
    }
    hca.objects.qps[handle].requester = requester;
    served
}

/// Flushes what a QP in SQE or ERR has posted.
#[inline]
fn flush(
    hca: &mut Hca,
    turn: &mut Turn<'_>,
    handle: QpHandle,
    requester: &mut Requester,
) -> Served {
    loop {
        let flushed = match hca.objects.qps[handle].state {
            QpState::Sqe => completion::flush_send(hca, handle, requester),
            QpState::Err => {
                completion::flush_send(hca, handle, requester)
                    || completion::flush_receive(hca, handle)
            }
            _ => false,
        };
        if !flushed {
            return Served::Idle;
        }
        turn.spend(0);
        turn.advanced = true;
        if turn.budget == 0 {
            return Served::More;
        }
    }
}

#[inline(always)]
fn send(sender: &mut Sender, requester: &mut Requester, scratch: &mut LocalScratch) -> Served {
    let (now, ram, handle) = (sender.turn.peers.now, sender.turn.ram, sender.handle);
    loop {
        shortcut::serve(sender, requester, &mut scratch.spans);
        if sender.turn.budget == 0 {
            return Served::More;
        }
        sender.turn.spend(0);
        let objects = &mut sender.hca.objects;
        let qp = &mut objects.qps[handle];
        match (qp.state, &mut qp.send) {
            (QpState::Rts, Some(send)) => requester.fetch(
                &mut objects.wqes,
                #[inline(always)]
                |wr| send.ring.pop(ram, wr),
            ),
            (QpState::Sqd, _) => {}
            _ => return Served::Idle,
        }
        let (wqe, stopped) = match requester.next(qp.attributes.max_rd_atomic, now) {
            Next::Transmit(wqe) => {
                let stopped = step::transmit(sender, wqe, scratch).err();
                (wqe, stopped)
            }
            Next::Receive(wqe) => {
                let stopped = step::receive_response(sender, wqe, scratch).err();
                (wqe, stopped)
            }
            Next::Complete(wqe) => {
                complete(sender, requester, wqe);
                continue;
            }
            Next::Idle(until) => {
                sender.hca.schedule.set_timer(handle, qp, until);
                if requester.is_idle() && spin::for_more(sender) {
                    continue;
                }
                spin::count_idle(&mut sender.hca.objects.qps[handle]);
                return Served::Idle;
            }
        };
        match stopped {
            None => sender.turn.advanced = true,
            Some(Stop::Waiting) => {}
            Some(Stop::Failed(failure)) => wqe.progress.fail(failure),
            Some(Stop::Contended(Contended::TimedOut)) => {
                wqe.progress.postpone(sender.hca.clock.now())
            }
            Some(Stop::Contended(Contended::Deadlock)) => return Served::Deadlock,
            Some(Stop::Halted) => {
                sender.turn.budget = 0;
                return Served::Idle;
            }
        }
        // At once, since a QP that has just failed as its own peer would flush the request.
        if let Some(wqe) = requester.pop_ended(now) {
            complete(sender, requester, wqe);
        }
    }
}

#[inline(always)]
fn complete(sender: &mut Sender, requester: &Requester, wqe: Box<Wqe>) {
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
