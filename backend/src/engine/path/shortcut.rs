//! A shorter way for the commonest requests: SENDs, WRITEs and READs of one gather element and one
//! segment that no hook concerns, on a healthy RC connection.
//!
//! What can't change while both devices stay locked is checked once, and no WQE or packet is made.
//! Each request's range, its receive and the two QPs' states are checked as ever. Nothing fails here:
//! at the first doubt the request is left in its ring for the full path. The front end's
//! `differential` test holds the two to the same bytes, completions, counters and events.

use vrdma_abi::{QpState, QpType, WcOpcode};

use super::sender::{Sender, Turn};
use super::{connected, points, receive, spin};
use crate::engine::device::Endpoint;
use crate::engine::mr::Grant;
use crate::engine::objects::{Hca, ResponderParts, completion};
use crate::engine::queue::SendRing;
use crate::engine::transport::{Requester, SEGMENT_BYTES};
use crate::engine::types::{
    Access, Cause, MemoryKey, MessageKind, PdHandle, Psn, QpHandle, QpNum, SendFlags, SimpleWr,
    WorkCompletion,
};
use crate::memory::{GuestRam, Payload, Span};

/// A responder that would take any such request, as far as `access` goes.
struct Peer<'t> {
    endpoint: &'t Endpoint,
    qp: QpHandle,
    pd: PdHandle,
    access: Access,
    requester: QpNum,
}

/// Contiguous memory that a key was found to grant. No key changes while both devices stay locked.
#[derive(Default)]
struct Granted {
    key: u32,
    /// What requests call its first byte.
    address: u64,
    span: Span,
}

impl Granted {
    /// The memory of a request, if that lies within what is known.
    #[inline(always)]
    fn find(&self, (key, address, length): (u32, u64, u32)) -> Option<Span> {
        let offset = address.checked_sub(self.address)?;
        let fits = key == self.key && self.span.length.saturating_sub(offset) >= length.into();
        fits.then(|| Span {
            address: self.span.address + offset,
            length: length.into(),
        })
    }

    /// The memory of a request. Asks `grant` unless that lies within what is known.
    #[inline(always)]
    fn locate<'s, 'k>(
        &mut self,
        (key, address, length): (u32, u64, u32),
        (one, many): (&'s mut Span, &'s mut Vec<Span>),
        grant: impl FnOnce() -> Result<Grant<'k>, Cause>,
    ) -> Option<&'s [Span]> {
        *one = match self.find((key, address, length)) {
            Some(span) => span,
            None => {
                let grant = grant().ok()?;
                let span = grant.first_span()?;
                if span.length < length.into() {
                    many.clear();
                    grant.resolve(0, length, many).ok()?;
                    return Some(many);
                }
                *self = Self { key, address, span };
                self.find((key, address, length))?
            }
        };
        Some(std::slice::from_ref(one))
    }
}

/// Serves such requests for as long as they come and the budget lasts.
#[inline]
pub fn serve(sender: &mut Sender, requester: &mut Requester, spans: &mut Vec<Span>) {
    while sender.source.transport == QpType::Rc
        && !sender.is_interface
        && sender.hca.sanitizer.is_none()
        && requester.is_idle()
        && sender.turn.budget > 0
        && let Some(first) = peek(sender)
        && let Some(peer) = find_peer(sender, requester.psn())
    {
        let psn = serve_all(sender, (&peer, requester.psn()), first, spans);
        if psn == requester.psn() {
            break;
        }
        requester.set_psn(psn);
    }
}

#[inline(always)]
fn peek(sender: &mut Sender) -> Option<SimpleWr> {
    let qp = sender.qp();
    let send = qp.send.as_ref().filter(|_| qp.state == QpState::Rts)?;
    let wr = send.ring.peek_simple(sender.turn.ram)?;
    (!points::concern(sender, wr.opcode, wr.sge.length.into())).then_some(wr)
}

fn find_peer<'t>(sender: &mut Sender<'_, 't>, psn: Psn) -> Option<Peer<'t>> {
    let (source, depth) = (sender.source, sender.qp().attributes.max_rd_atomic);
    let port = sender.hca.port(sender.port);
    port.check_passes(source.mtu.bytes())
        .ok()
        .filter(|()| !source.migrated)?;
    if connected::packet_route(sender).is_some() {
        return None;
    }
    let connection = sender.connection.as_mut()?;
    let (endpoint, port) = (connection.endpoint, connection.endpoint.id.port);
    let hca = sender.turn.peers.reach(sender.hca, &endpoint.device).ok()?;
    receive::check_port(hca, port, source.mtu.bytes()).ok()?;
    if connection.peer.is_none() {
        let addressee = (source.transport, source.dest_qp, false);
        connection.peer = receive::find_connected(hca, port, &connection.header, addressee).ok();
    }
    let handle = connection.peer?;
    let qp = &hca.objects.qps[handle];
    let mut access = Access::from_bits_retain(qp.attributes.access);
    if !(1..=qp.attributes.max_dest_rd_atomic).contains(&depth) {
        access -= Access::REMOTE_READ;
    }
    let ready = qp.responder.expects_new_message(psn)
        && (qp.path_mtu(), qp.attributes.dest_qp_num) == (source.mtu, source.number.0)
        && (qp.state != QpState::Rtr || qp.established);
    let (pd, requester) = (qp.pd?, source.number);
    ready.then_some(Peer {
        endpoint,
        qp: handle,
        pd,
        access,
        requester,
    })
}

/// Serves requests of one kind, and returns the PSN after the last.
#[inline(never)]
fn serve_all<'t>(
    sender: &mut Sender<'_, 't>,
    (peer, mut psn): (&Peer<'t>, Psn),
    first: SimpleWr,
    spans: &mut Vec<Span>,
) -> Psn {
    let (kind, mut next) = (first.kind, Some(first));
    let (mut messages, mut bytes, mut packets) = (0, 0, 0);
    let mut granted = <[Granted; 2]>::default();
    while let Some(wr) = &next
        && wr.kind == kind
        && sender.turn.budget > 0
        && carry(sender, peer, wr, (&mut granted, spans)).is_some()
    {
        let length = wr.sge.length;
        sender.turn.spend(length);
        let qp = &mut sender.hca.objects.qps[sender.handle];
        let Some(send) = &mut qp.send else { break };
        let (index, mut count) = (send.ring.skip(sender.turn.ram), 1);
        if qp.signals(wr.flags) {
            let completion = WorkCompletion {
                wr_id: wr.wr_id,
                index,
                ..WorkCompletion::new(wr.completes_as, length)
            };
            completion::signal_send(sender.hca, sender.handle, completion);
        } else if kind != MessageKind::Send {
            count += carry_alike(sender, peer, wr, &granted);
        }
        let more = count * sender.source.mtu.packets(length);
        psn = Psn::new(psn.get() + more);
        (messages, bytes, packets) = (messages + count, bytes + count * length, packets + more);
        sender.turn.advanced = true;
        next = peek(sender);
        // Here and not in the caller, so that what comes needs no new look at the peer.
        if next.is_none() && spin::for_more(sender) {
            next = peek(sender);
        }
    }
    // Nobody could look at these meanwhile.
    sender.count_sent(kind, messages, (bytes, packets));
    if let Ok(hca) = sender.turn.peers.reach(sender.hca, &peer.endpoint.device) {
        hca.objects.qps[peer.qp].responder.set_psn(psn);
        (hca.port_mut(peer.endpoint.id.port)).count_served(kind, messages, (bytes, packets));
    }
    psn
}

/// Serves the unsignaled WRITEs or READs that follow `first`, have its length and stay within
/// `granted`, and counts them. They change no object, so none is looked at again.
#[inline(never)]
fn carry_alike(
    sender: &mut Sender,
    peer: &Peer<'_>,
    first: &SimpleWr,
    [near, far]: &[Granted; 2],
) -> u32 {
    let (ram, length, mut count) = (sender.turn.ram, first.sge.length, 0);
    let peer_ram = sender.turn.peers.ram(ram, &peer.endpoint.device);
    let (Some(send), Some(peer_ram)) = (&mut sender.hca.objects.qps[sender.handle].send, peer_ram)
    else {
        return 0;
    };
    let mut budget = sender.turn.budget;
    send.ring.skip_while(
        ram,
        #[inline(always)]
        |wr| {
            let is_done = budget > 0
                && (wr.kind, wr.sge.length) == (first.kind, length)
                && !wr.flags.contains(SendFlags::SIGNALED)
                && (near.find((wr.sge.lkey, wr.sge.address, length)))
                    .zip(far.find((wr.rkey.0, wr.remote_address, length)))
                    .and_then(|(here, there)| copy(wr.kind, (ram, &[here]), (peer_ram, &[there])))
                    .is_some();
            if is_done {
                (budget, count) = (Turn::left_after(budget, length), count + 1);
            }
            is_done
        },
    );
    sender.turn.budget = budget;
    count
}

#[inline(always)]
fn copy(kind: MessageKind, here: (&GuestRam, &[Span]), there: (&GuestRam, &[Span])) -> Option<()> {
    let (from, to) = match kind {
        MessageKind::Read => (there, here),
        _ => (here, there),
    };
    Payload::Guest(from.0, from.1).copy_to(to.0, to.1).ok()
}

/// Returns nothing if the full path must take over, and has then done nothing that it won't do again.
#[inline(always)]
fn carry<'t>(
    sender: &mut Sender<'_, 't>,
    peer: &Peer<'t>,
    wr: &SimpleWr,
    ([near, far], spans): (&mut [Granted; 2], &mut Vec<Span>),
) -> Option<()> {
    let (sge, ram) = (wr.sge, sender.turn.ram);
    let length = sge.length;
    if !(1..=SEGMENT_BYTES.min(sender.hca.config.limits.max_message_size)).contains(&length) {
        return None;
    }
    let (local, remote) = match wr.kind {
        MessageKind::Read => (Access::LOCAL_WRITE, Access::REMOTE_READ),
        _ => (Access::empty(), Access::REMOTE_WRITE),
    };
    let [one, other] = &mut [Span::default(); 2];
    let here = near.locate((sge.lkey, sge.address, length), (one, spans), || {
        let range = (sge.address, length.into());
        (sender.hca.objects.keys).grant_locally(MemoryKey(sge.lkey), (sender.pd, local), range)
    })?;

    let hca = (sender.turn.peers)
        .reach(sender.hca, &peer.endpoint.device)
        .ok()?;
    hca.objects.qps[peer.qp].check_receiving().ok()?;
    if wr.kind == MessageKind::Send {
        sender.remote.clear();
        return deliver(hca, peer, (wr, ram, here), sender.remote);
    }
    peer.access.contains(remote).then_some(())?;
    let wanted = (wr.rkey.0, wr.remote_address, length);
    let there = far.locate(wanted, (other, sender.remote), || {
        let range = (wr.remote_address, length.into());
        (hca.objects.keys).grant(wr.rkey, (peer.pd, peer.qp), remote, range)
    })?;
    match (here, there) {
        // The same, which the compiler then makes without loops.
        (&[here], &[there]) => copy(wr.kind, (ram, &[here]), (&hca.ram, &[there])),
        _ => copy(wr.kind, (ram, here), (&hca.ram, there)),
    }
}

#[inline]
fn deliver(
    hca: &mut Hca,
    peer: &Peer<'_>,
    (wr, ram, spans): (&SimpleWr, &GuestRam, &[Span]),
    there: &mut Vec<Span>,
) -> Option<()> {
    let objects = &mut hca.objects;
    let (qp, srqs) = (&mut objects.qps[peer.qp], (&mut objects.srqs, None));
    let ResponderParts {
        responder,
        mut receives,
        ..
    } = ResponderParts::new(qp, srqs, (&hca.ram, &mut hca.events));
    let whole = (0, wr.sge.length);
    responder
        .locate_in_receive((&objects.keys, &mut receives), whole, there)
        .ok()?;
    Payload::Guest(ram, spans).copy_to(&hca.ram, there).ok()?;
    let mut completion = responder.release_receive(WorkCompletion {
        src_qp: peer.requester,
        solicited: wr.flags.contains(SendFlags::SOLICITED),
        ..WorkCompletion::new(WcOpcode::Recv, wr.sge.length)
    });
    completion::complete_receive(hca, peer.qp, &mut completion);
    Some(())
}
