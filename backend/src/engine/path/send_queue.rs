//! Serves a QP: asks its requester what comes next, and does it.

use vrdma_abi::QpState;

use super::replies::{self, Backlog};
use super::sender::{Gathered, Scratch, Sender, Served, Turn};
use super::{connected, request, shortcut, spin, step, window};
use crate::engine::objects::{Hca, completion};
use crate::engine::transport::{Next, POSTPONEMENT, Requester};
use crate::engine::types::QpHandle;

/// Works on a QP until it has nothing to do or the turn's budget is spent.
#[inline]
pub fn serve(
    hca: &mut Hca,
    turn: &mut Turn<'_>,
    handle: QpHandle,
    scratch: &mut Scratch,
) -> Served {
    let backlog = match hca.objects.qps[handle].replies {
        Some(_) => replies::send(hca, turn, handle, scratch),
        None => None,
    };
    // The peer may be this very QP, whose responder must be within reach meanwhile.
    let mut requester = std::mem::take(&mut hca.objects.qps[handle].requester);
    let mut served = Served::Idle;
    if let Some(mut sender) = Sender::new(
        hca,
        turn,
        handle,
        (&mut scratch.remote, &mut scratch.frames),
    ) {
        served = send(&mut sender, &mut requester, &mut scratch.local);
    }
    if served == Served::Idle && hca.is_working() {
        served = flush(hca, turn, handle, &mut requester);
    }
    let qp = &mut hca.objects.qps[handle];
    qp.requester = requester;
    match (backlog, served) {
        (Some(Backlog::Budget), Served::Idle) => served = Served::More,
        (Some(Backlog::Congested), _) => {
            (hca.schedule).wake_by(handle, qp, turn.peers.now + POSTPONEMENT)
        }
        _ => {}
    }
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
fn send(sender: &mut Sender, requester: &mut Requester, scratch: &mut Gathered) -> Served {
    let (now, handle) = (sender.turn.peers.now, sender.handle);
    loop {
        if requester.has_window()
            && let Some(served) = window::send(sender, requester, scratch)
        {
            return served;
        }
        shortcut::serve(sender, requester, &mut scratch.spans);
        if sender.turn.budget == 0 {
            return Served::More;
        }
        sender.turn.spend(0);
        if !request::fetch(sender, requester) {
            return Served::Idle;
        }
        let needs_packets = sender.connection.is_none()
            && sender.source.transport.is_reliable()
            && !requester.is_idle()
            && connected::packet_route(sender).is_some();
        if needs_packets && requester.may_open_window(now) {
            requester.open_window(now);
            continue;
        }
        let qp = &mut sender.hca.objects.qps[handle];
        // Packets begin once the READs without them have ended, so no more may join those.
        let depth = qp.attributes.max_rd_atomic * u8::from(!needs_packets);
        let (wqe, stopped) = match requester.next(depth, now) {
            Next::Transmit(wqe) => {
                let stopped = step::transmit(sender, wqe, scratch).err();
                (wqe, stopped)
            }
            Next::Receive(wqe) => {
                let stopped = step::receive_response(sender, wqe, scratch).err();
                (wqe, stopped)
            }
            Next::Complete(wqe) => {
                request::complete(sender, requester, wqe);
                continue;
            }
            Next::Idle(until) => {
                sender.hca.schedule.set_timer(handle, qp, until);
                // A request that the sanitizer holds would end the spinning at once.
                if requester.is_idle() && sender.hca.sanitizer.is_none() && spin::for_more(sender) {
                    continue;
                }
                spin::count_idle(&mut sender.hca.objects.qps[handle]);
                return Served::Idle;
            }
        };
        match stopped.map(|stop| request::take_stop(sender, wqe, stop)) {
            None => sender.turn.advanced = true,
            Some(None) => {}
            Some(Some(served)) => return served,
        }
        // At once, since a QP that has just failed as its own peer would flush the request.
        if let Some(wqe) = requester.pop_ended(now) {
            request::complete(sender, requester, wqe);
        }
    }
}
