//! Sends the responses that a reliable QP's responder has queued.

use vrdma_abi::{Counter, QpType};

use super::exit::Departure;
use super::route::Route;
use super::sender::{Scratch, Turn};
use super::{connected, receive};
use crate::engine::device::Remark;
use crate::engine::objects::Hca;
use crate::engine::transport::{Body, Refusal, Reply, SEGMENT_BYTES};
use crate::engine::types::{Cause, MessageKind, QpHandle, QpNum};
use crate::engine::wire::encoder::Run;
use crate::engine::wire::{Answer, Operation, Packet, Response};
use crate::memory::{Payload, Span};

/// What keeps some of them waiting.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Backlog {
    /// They have had their half of the turn. The QP's own requests get the other.
    Budget,
    /// The next hop or a capture has no room, or a page is missing.
    Congested,
}

#[inline(never)]
pub fn send(
    hca: &mut Hca,
    turn: &mut Turn<'_>,
    handle: QpHandle,
    scratch: &mut Scratch,
) -> Option<Backlog> {
    let share_ends = turn.budget / 2;
    while let Some(reply) = hca.objects.qps[handle].replies.as_mut()?.queue.pop_front() {
        let (rest, backlog) = match send_one((hca, turn), handle, reply, scratch) {
            Ok(rest) => (rest, (turn.budget <= share_ends).then_some(Backlog::Budget)),
            Err(backlog) => (Some(reply), Some(backlog)),
        };
        let queue = &mut hca.objects.qps[handle].replies.as_mut()?.queue;
        rest.inspect(|&rest| queue.push_front(rest));
        if backlog.is_some() && !queue.is_empty() {
            return backlog;
        }
    }
    None
}

/// Returns what is left of the reply.
fn send_one<'t>(
    (hca, turn): (&mut Hca, &mut Turn<'t>),
    handle: QpHandle,
    mut reply: Reply,
    scratch: &mut Scratch,
) -> Result<Option<Reply>, Backlog> {
    let (qp, topology) = (&hca.objects.qps[handle], turn.peers.topology);
    let (number, peer, armed) = (qp.number, QpNum(qp.attributes.dest_qp_num), qp.is_armed());
    let (port, mtu) = (qp.port(), qp.path_mtu());
    let transport = match qp.kind {
        QpType::XrcTgt => QpType::XrcIni,
        other => other,
    };
    let route = Route::find(topology, (hca.port(port), qp), &qp.attributes.address);
    let departure = route
        .and_then(connected::check_for_packets)
        .map(|route| Departure {
            route,
            port,
            qps: (number, peer),
            request: (transport, reply.opcode),
            is_response: true,
            remark: None,
            lost: None,
        });
    let (frames, spans) = (&mut scratch.frames, &mut scratch.remote);
    frames.clear();
    turn.spend(0);

    if let (Body::Read { rest, has_begun }, Ok(departure)) = (reply.body, &departure) {
        let taps = (hca.hooks.as_ref()).map(|hooks| hooks.taps_for(&departure.traffic(turn.guest)));
        if !departure.route.has_room(hca.port(port), topology)
            || !taps.iter().flatten().all(|tap| tap.has_room())
        {
            return Err(Backlog::Congested);
        }
        let length = rest.read_length().min(SEGMENT_BYTES);
        let run = Run {
            psn: reply.psn,
            first: !has_begun,
            last: length == rest.read_length(),
            length,
            packet_length: mtu.bytes(),
        };
        let encoded = locate(hca, handle, (&rest, length), spans).and_then(|()| {
            let payload = Payload::Guest(&hca.ram, spans);
            let encoded =
                (departure.encoder(armed)).read_response((run, payload), reply.msn, frames);
            encoded.map_err(|error| Refusal::access(error.into()))
        });
        match encoded.map_err(|refusal| receive::after_paging(hca, handle, refusal)) {
            Ok(()) => {
                turn.spend(length);
                turn.advanced = true;
                (hca.objects.qps[handle].replies.iter_mut())
                    .for_each(|it| it.has_said_not_ready = false);
                if !reply.is_duplicate {
                    let payload = (length, mtu.packets(length));
                    (hca.port_mut(port)).count_served(MessageKind::Read, run.last.into(), payload);
                }
                departure.emit((hca, turn), frames, spans);
                return Ok((!run.last).then(|| Reply {
                    psn: run.last_psn().plus(1),
                    body: Body::Read {
                        rest: without_first(rest, length),
                        has_begun: true,
                    },
                    ..reply
                }));
            }
            // The READ stays queued. Without a word from here, its requester would time out.
            Err(refusal @ Refusal::NotReady(_)) => {
                let replies = hca.objects.qps[handle].replies.as_mut();
                if replies.is_some_and(|it| !std::mem::replace(&mut it.has_said_not_ready, true)) {
                    let body = Body::Refusal(refusal);
                    send_one((hca, turn), handle, Reply { body, ..reply }, scratch)?;
                }
                return Err(Backlog::Congested);
            }
            // A late duplicate may find its region gone, which is nobody's fault.
            Err(refusal) if reply.is_duplicate => {
                reply.body = Body::Refusal(Refusal::Drop(refusal.cause()))
            }
            Err(refusal) => reply.body = Body::Refusal(refusal),
        }
        frames.clear();
    }

    let (answer, cause) = match reply.body {
        Body::Answer(answer) => (Some(answer), None),
        Body::Refusal(refusal) => carry_out(hca, (port, handle), refusal),
        Body::Read { .. } => (None, None),
    };
    match (departure, answer) {
        (Ok(mut departure), Some(answer)) => {
            departure.remark = cause.map(|cause| Remark::Cause(peer, cause));
            (departure.encoder(armed)).answer(reply.psn, answer, reply.msn, frames);
            departure.emit((hca, turn), frames, spans);
        }
        (Ok(_), None) => {}
        (Err(_), _) => hca.port_mut(port).count(Counter::TxNoRoute, 1),
    }
    Ok(None)
}

fn locate(
    hca: &Hca,
    handle: QpHandle,
    (request, length): (&Packet, u32),
    spans: &mut Vec<Span>,
) -> Result<(), Refusal> {
    let Operation::Read(range) = &request.operation else {
        unreachable!("only a READ's response has a payload");
    };
    let qp = &hca.objects.qps[handle];
    let passes = (hca.port(qp.port())).check_passes(length.min(qp.path_mtu().bytes()));
    passes.map_err(Refusal::Drop)?;
    receive::locate_response(hca, handle, (request, range), length, spans)
}

fn without_first(mut read: Packet, length: u32) -> Packet {
    if let Operation::Read(range) = &mut read.operation {
        range.address = range.address.wrapping_add(length.into());
        range.length -= length;
    }
    read
}

/// Returns the NAK and its cause. What is queued behind one that fails the QP is never sent.
fn carry_out(
    hca: &mut Hca,
    (port, handle): (u8, QpHandle),
    refusal: Refusal,
) -> (Option<Answer>, Option<Cause>) {
    let qp = &hca.objects.qps[handle];
    let refusal = match (qp.check_receiving(), refusal) {
        (Err(cause), _) => Refusal::Drop(cause),
        (_, Refusal::Receive(failure)) if !qp.responder.holds_receive() => {
            Refusal::Fatal(failure.cause)
        }
        _ => refusal,
    };
    let response = receive::refuse(hca, port, handle, refusal);
    if let (Response::Nak(..), Some(replies)) = (response, &mut hca.objects.qps[handle].replies) {
        replies.queue.clear();
    }
    let cause = match response {
        Response::Nak(_, cause) => cause,
        _ => refusal.cause(),
    };
    (response.answer(MessageKind::Send), Some(cause))
}
