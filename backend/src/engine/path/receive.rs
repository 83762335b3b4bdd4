//! The destination's side: finds the QP, runs its responder, and carries out what that decides.

use vrdma_abi::{Address, Counter, EventKind, QpState, QpType, WcStatus};

use crate::engine::objects::{
    Hca, Qp, RecvSource, ResponderParts, completion, link_state, paging, sanitizer,
};
use crate::engine::transport::{Refusal, Responder, Target};
use crate::engine::types::{
    Cause, Failure, Fault, Gid, Handle, Lid, MessageKind, PdHandle, QpHandle, QpNum, SrqHandle,
    WorkCompletion,
};
use crate::engine::wire::{
    Extension, LocalHeader, NakCode, NetworkHeader, Operation, Packet, Response, Reth, path_of,
};
use crate::memory::{CopyError, MemoryError, Payload, Span};

/// Checks that packets with `length` bytes of payload get in at `port`.
#[inline(always)]
pub fn check_port(hca: &Hca, port: u8, length: u32) -> Result<(), Cause> {
    if !hca.is_working() {
        return Err(Cause::PeerPaused);
    }
    hca.port(port).check_passes(length)
}

/// Checks that the port has the destination LID and GID, or for a group any GID in its network.
pub fn check_address(hca: &Hca, port: u8, header: &NetworkHeader) -> Result<(), Cause> {
    if let (Some(own), Some(local)) = (&hca.port(port).infiniband, header.local) {
        if !own.has_lid(local.dlid) && !local.dlid.is_multicast() {
            return Err(Cause::NoSuchLid(local.dlid));
        }
        if !local.is_global {
            return Ok(());
        }
    }
    let (mut gids, source, gid) = (hca.port(port).gids(), &header.source, header.dgid());
    let known = match gid.is_multicast() {
        true => gids.any(|entry| entry.shares_network(source)),
        false => gids.any(|entry| header.is_for(entry)),
    };
    let (protocol, vlan) = (source.protocol, source.vlan);
    known.then_some(()).ok_or(Cause::NoDestinationGid {
        port,
        gid,
        protocol,
        vlan,
    })
}

/// Checks the P_Key, and returns the entry of the port's table that it has matched: the QP's, or for
/// QP 1 any.
#[inline]
pub fn check_pkey(hca: &Hca, (port, qp): (u8, &Qp), header: &NetworkHeader) -> Result<u16, Cause> {
    let (Some(own), Some(LocalHeader { pkey: got, .. })) =
        (&hca.port(port).infiniband, header.local)
    else {
        return Ok(0);
    };
    let index = match qp.kind {
        QpType::Gsi => own.state.find_pkey(got).map_or(0, |entry| entry.0),
        _ => qp.attributes.pkey_index,
    };
    let (qp, expected) = (qp.number, own.pkey(index));
    (expected.admits(got).then_some(index)).ok_or(Cause::Pkey { qp, expected, got })
}

/// Says whom the QP is connected to, as the cause of a packet that it does not expect.
#[cold]
pub fn wrong_peer(hca: &Hca, qp: &Qp) -> Cause {
    if hca.port(qp.port()).infiniband.is_some() {
        return Cause::WrongPeerLid {
            qp: qp.number,
            peer: QpNum(qp.attributes.dest_qp_num),
            lid: Lid(path_of(&qp.attributes.address).dlid),
            port: qp.port(),
        };
    }
    let Address {
        dgid,
        sgid_index: index,
        ..
    } = qp.attributes.address;
    Cause::WrongPeer {
        protocol: (hca.port(qp.port()).gid(index).ok()).map(|entry| entry.protocol),
        qp: qp.number,
        peer: QpNum(qp.attributes.dest_qp_num),
        gid: Gid(dgid),
        port: qp.port(),
        index,
    }
}

/// The type of the QPs that take the requests of one of this type.
#[inline]
pub fn responder_of(requester: QpType) -> QpType {
    match requester {
        QpType::XrcIni => QpType::XrcTgt,
        other => other,
    }
}

/// Finds the connected QP of this `kind` that a packet is for, if it has come by that QP's path.
#[inline]
pub fn find_connected(
    hca: &mut Hca,
    port: u8,
    header: &NetworkHeader,
    (kind, dest_qp, migrated): (QpType, QpNum, bool),
) -> Result<QpHandle, Cause> {
    check_address(hca, port, header)?;
    let handle = Handle::from_raw(dest_qp.0);
    let qp = hca.objects.qps.get(handle).filter(|qp| qp.kind == kind);
    let qp = qp.ok_or(Cause::NoSuchQp {
        qp: dest_qp,
        transport: if kind == QpType::XrcTgt {
            QpType::XrcIni
        } else {
            kind
        },
    })?;
    qp.check_receiving()?;
    let leads_back = |path: &Address| {
        path.port == port
            && match header.local {
                Some(local) => local
                    .slid
                    .shares_port(Lid(path_of(path).dlid), local.source_lmc),
                None => {
                    Gid(path.dgid) == header.source.gid
                        && (hca.port(port).gid(path.sgid_index)).is_ok_and(|own| header.is_for(own))
                }
            }
    };
    // With an LMC, both paths may lead to one port. And a peer says that it has migrated until it is
    // armed again, so a packet that fits both equally stays on the first.
    let fit = |path: &Address| {
        let is_exact = (header.local).is_some_and(|local| local.slid.0 == path_of(path).dlid);
        leads_back(path).then_some(is_exact)
    };
    let is_asked_to_move = migrated && qp.is_armed();
    if is_asked_to_move && fit(&qp.attributes.alt_address) > fit(&qp.attributes.address) {
        link_state::migrate(hca, handle);
    } else if !leads_back(&qp.attributes.address) {
        let cause = wrong_peer(hca, qp);
        if is_asked_to_move {
            (hca.events).raise(EventKind::PathMigErr, handle.raw(), Some(cause));
        }
        return Err(cause);
    }
    check_pkey(hca, (port, &hca.objects.qps[handle]), header).map(|_| handle)
}

/// The domain that a packet's keys must be in, and the XRC SRQ that it names.
#[inline(always)]
fn domain(hca: &Hca, qp: &Qp, packet: &Packet) -> Result<(PdHandle, Option<SrqHandle>), Refusal> {
    qp.check_receiving().map_err(Refusal::Drop)?;
    let (&RecvSource::Xrc(xrcd), Extension::Xrc { srq: number }) = (&qp.source, packet.extension)
    else {
        return Ok((qp.pd.expect("only an XRC target has no PD"), None));
    };
    let handle = Handle::from_raw(number);
    let srq = hca.objects.srqs.get(handle);
    match srq.filter(|srq| srq.xrc.is_some_and(|xrc| xrc.0 == xrcd)) {
        Some(srq) => Ok((srq.pd, Some(handle))),
        None => {
            qp.responder.check_sequence(packet, qp.number)?;
            Err(Refusal::invalid(Cause::XrcSrq(number)))
        }
    }
}

/// Why a packet was not served.
pub enum Unserved {
    /// The caller passes this to `refuse`, or presents the packet again later.
    Refused(Refusal),
    /// The sender's own memory is at fault.
    Sender(MemoryError),
}

impl From<Refusal> for Unserved {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

/// Has a connected QP's responder check, copy and commit a packet.
#[inline(always)]
pub fn serve(
    hca: &mut Hca,
    handle: QpHandle,
    (packet, payload): (&Packet, Payload<'_>),
    responses_due: u8,
    spans: &mut Vec<Span>,
) -> Result<Response, Unserved> {
    let (pd, xrc_srq) = domain(hca, &hca.objects.qps[handle], packet)?;
    let (objects, capabilities) = (&mut hca.objects, hca.config.capabilities);
    let qp = &mut objects.qps[handle];
    let (number, mtu, is_interface) = (qp.number, qp.path_mtu(), qp.is_interface());
    if qp.state == QpState::Rtr && !qp.established {
        qp.responder.check_sequence(packet, number)?;
        qp.established = true;
        hca.events.raise(EventKind::CommEst, handle.raw(), None);
    }
    let ResponderParts {
        responder,
        mut receives,
        attributes,
    } = ResponderParts::new(
        qp,
        (&mut objects.srqs, xrc_srq),
        (&hca.ram, &mut hca.events),
    );
    let target = Target {
        handle,
        number,
        attributes,
        mtu,
        pd,
        capabilities,
        keys: &objects.keys,
    };

    let checked = responder.check(packet, (&target, &mut receives), responses_due, spans)?;
    let copied = checked
        .copy(payload, &hca.ram)
        .map_err(Unserved::Sender)??;
    let completion = responder.commit(&copied, (&mut objects.keys, (pd, handle)), mtu)?;

    let (port, peer) = (attributes.port, QpNum(attributes.dest_qp_num));
    if hca.sanitizer.is_some() {
        sanitizer::check_remote_access(hca, (pd, handle), packet);
    }
    if let Some(mut completion) = completion {
        completion.src_qp = peer;
        completion::complete_receive(hca, handle, &mut completion);
    }
    match packet.operation.kind() {
        _ if is_interface => {
            (hca.port_mut(port)).count_frames(true, packet.last.into(), packet.length)
        }
        // It counts as its response leaves.
        MessageKind::Read => {}
        kind @ MessageKind::Atomic => hca.port_mut(port).count_served(kind, 1, (8, 1)),
        kind => (hca.port_mut(port)).count_served(
            kind,
            packet.last.into(),
            (packet.length, mtu.packets(packet.length)),
        ),
    }
    Ok(copied.response)
}

/// Finds the next `length` bytes of the response to a READ that the QP has committed.
#[inline]
pub fn locate_response(
    hca: &Hca,
    handle: QpHandle,
    (packet, rest): (&Packet, &Reth),
    length: u32,
    spans: &mut Vec<Span>,
) -> Result<(), Refusal> {
    let qp = &hca.objects.qps[handle];
    let target = Target {
        handle,
        number: qp.number,
        attributes: &qp.attributes,
        mtu: qp.path_mtu(),
        pd: domain(hca, qp, packet)?.0,
        capabilities: hca.config.capabilities,
        keys: &hca.objects.keys,
    };
    Responder::locate_response(&target, rest, length, spans)
}

/// The refusal that has the consequences of a fault, as the real error would. A packet that the QP
/// would not have taken anyway is refused for that.
#[cold]
pub fn inject(
    hca: &mut Hca,
    handle: QpHandle,
    packet: &Packet,
    (fault, cause): (Fault, Cause),
) -> Refusal {
    let qp = &hca.objects.qps[handle];
    let checked = domain(hca, qp, packet);
    let checked = checked.and_then(|found| {
        qp.responder
            .check_sequence(packet, qp.number)
            .map(|()| found)
    });
    let srqs = match checked {
        Ok((_, xrc_srq)) => (&mut hca.objects.srqs, xrc_srq),
        Err(refusal) => return refusal,
    };
    let qp = &mut hca.objects.qps[handle];
    let mut parts = ResponderParts::new(qp, srqs, (&hca.ram, &mut hca.events));
    let mut fail_receive = |status| {
        let held = parts.responder.hold_receive(&mut parts.receives);
        held.map(|_| Refusal::Receive(Failure { status, cause }))
    };
    match fault {
        Fault::Drop => Refusal::Drop(cause),
        Fault::Rnr => Refusal::NotReady(cause),
        Fault::ReceiveStatus(status) => fail_receive(status).unwrap_or_else(|refusal| refusal),
        Fault::Status(status) => match (NakCode::for_status(status), packet.operation) {
            (Some(NakCode::RemoteAccess), _) => Refusal::access(cause),
            (Some(NakCode::InvalidRequest), _) => Refusal::invalid(cause),
            (_, Operation::Send) => {
                fail_receive(WcStatus::LocProtErr).unwrap_or(Refusal::Fatal(cause))
            }
            _ => Refusal::Fatal(cause),
        },
    }
}

/// Makes a refusal for want of a page into a page fault, and into what the sender then hears.
#[cold]
pub fn after_paging(hca: &mut Hca, handle: QpHandle, refusal: Refusal) -> Refusal {
    let cause @ Cause::NotPresent(fault) = refusal.cause() else {
        return refusal;
    };
    match paging::fault(hca, handle, fault) {
        Ok(()) => Refusal::NotReady(cause),
        Err(cause) => refusal.because(cause),
    }
}

/// Carries out a refusal, and returns the response.
#[cold]
pub fn refuse(hca: &mut Hca, port: u8, handle: QpHandle, refusal: Refusal) -> Response {
    let refusal = after_paging(hca, handle, refusal);
    let qp = &hca.objects.qps[handle];
    let (reliable, response) = (
        qp.kind.is_reliable(),
        refusal.response(qp.attributes.min_rnr_timer),
    );
    let mut fail = |cause, event| {
        hca.port_mut(port).count(Counter::ResponderErrors, 1);
        completion::fail_qp(hca, handle, cause, Some(event));
    };
    match refusal {
        Refusal::Fatal(cause) => fail(cause, EventKind::QpFatal),
        Refusal::Request(_, event, cause) if reliable => fail(cause, event),
        Refusal::Receive(failure) => completion::fail_receive(hca, handle, failure),
        Refusal::NotReady(_) if reliable => hca.port_mut(port).count(Counter::RnrNaksSent, 1),
        Refusal::Drop(_) | Refusal::NotReady(_) | Refusal::Request(..) => {
            hca.port_mut(port).count_drop(refusal.cause());
        }
    }
    if reliable {
        response
    } else {
        Response::None(refusal.cause())
    }
}

/// Fills the next receive with a datagram or a frame, which is the `parts` with their lengths, and
/// completes it. The outer error is that of the sender's memory, and the inner one a drop.
#[inline]
pub fn serve_unconnected(
    hca: &mut Hca,
    (port, handle): (u8, QpHandle),
    parts: &[(Payload<'_>, u32)],
    completion: WorkCompletion,
    spans: &mut Vec<Span>,
) -> Result<Result<(), Cause>, MemoryError> {
    let qp = &hca.objects.qps[handle];
    let keeps_receive = qp.for_driver || qp.kind.is_datagram();
    match fill_receive(hca, handle, parts, spans) {
        Ok(()) => {
            let mut completion = (hca.objects.qps[handle].responder).release_receive(completion);
            completion::complete_receive(hca, handle, &mut completion);
            Ok(Ok(()))
        }
        Err(Unserved::Sender(error)) => Err(error),
        Err(Unserved::Refused(refusal)) => {
            let refusal = match refusal {
                // Anyone can send too much. The receive waits for the next message.
                Refusal::Receive(Failure {
                    status: WcStatus::LocLenErr,
                    cause,
                }) if keeps_receive => Refusal::Drop(cause),
                other => other,
            };
            refuse(hca, port, handle, refusal);
            Ok(Err(refusal.cause()))
        }
    }
}

fn fill_receive(
    hca: &mut Hca,
    handle: QpHandle,
    parts: &[(Payload<'_>, u32)],
    spans: &mut Vec<Span>,
) -> Result<(), Unserved> {
    let objects = &mut hca.objects;
    let qp = &mut objects.qps[handle];
    qp.check_receiving().map_err(Refusal::Drop)?;
    let ResponderParts {
        responder,
        mut receives,
        ..
    } = ResponderParts::new(qp, (&mut objects.srqs, None), (&hca.ram, &mut hca.events));
    let total = parts.iter().map(|part| part.1).sum();
    // A message that doesn't fit writes nothing.
    responder.locate_in_receive((&objects.keys, &mut receives), (total, 0), spans)?;
    let mut offset = 0;
    for &(payload, length) in parts {
        spans.clear();
        responder.locate_in_receive((&objects.keys, &mut receives), (offset, length), spans)?;
        payload
            .copy_to(&hca.ram, spans)
            .map_err(|error| match error {
                CopyError::Source(error) => Unserved::Sender(error),
                CopyError::Target(error) => {
                    Refusal::receive(WcStatus::LocProtErr)(error.into()).into()
                }
            })?;
        offset += length;
    }
    Ok(())
}
