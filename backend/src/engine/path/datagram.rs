//! Carries an unreliable datagram to one QP, or to a multicast group.

use vrdma_abi::{
    GRH_BYTES, InfinibandSource, MAD_BYTES, MULTICAST_QP_NUM, NO_VLAN, QP_BLOCK_MULTICAST_LOOPBACK,
    QpType,
};

use super::exit::{self, Departure};
use super::flood::{self, flood};
use super::route::Route;
use super::sender::{Sender, Stop};
use super::{management, receive, report};
use crate::engine::device::{Destination, Endpoint};
use crate::engine::hooks::{Incident, Lost};
use crate::engine::objects::Hca;
use crate::engine::transport::receive_completion;
use crate::engine::types::{
    Cause, Handle, MessageKind, PortId, QpHandle, QpNum, SendWr, WcFlags, WorkCompletion,
};
use crate::engine::wire::{Extension, NetworkHeader, Packet, Response, cm, encoder};
use crate::memory::{MemoryError, Payload, Span};

pub struct Datagram<'a> {
    pub header: NetworkHeader,
    pub packet: &'a Packet,
    pub payload: Payload<'a>,
}

impl Datagram<'_> {
    fn check_multicast(&self) -> Result<(), Cause> {
        match self.packet.dest_qp {
            QpNum(MULTICAST_QP_NUM) if self.header.is_global() => Ok(()),
            QpNum(MULTICAST_QP_NUM) => Err(Cause::Malformed("multicast datagram: it has no GRH")),
            QpNum(other) => Err(Cause::value("a multicast datagram's QP number", other)),
        }
    }

    fn cm_message(&self) -> Option<cm::Message> {
        let Packet {
            dest_qp: QpNum::GSI,
            extension: Extension::Datagram {
                src_qp: QpNum::GSI, ..
            },
            length,
            ..
        } = *self.packet
        else {
            return None;
        };
        (length as usize == MAD_BYTES).then_some(())?;
        let mut mad = Vec::new();
        self.payload.append_to(&mut mad).ok()?;
        cm::Message::parse(&mad)
    }
}

/// The outer error is that of the sender's memory, and the inner one a drop.
type Delivery = Result<Result<(), Cause>, MemoryError>;

/// The response says only whether the datagram was dropped, which its sender's program never learns.
pub fn transmit(
    sender: &mut Sender,
    request: (&SendWr, &mut Option<PortId>),
    (packet, payload): (&Packet, Payload<'_>),
) -> Result<Response, Stop> {
    let wr = request.0;
    let route = match sender.route(&wr.address) {
        Ok(route) => route,
        Err(cause) => return Ok(Response::None(sender.count_unroutable(cause))),
    };
    let Route {
        header,
        destination,
    } = route;
    sender.announce(header.source.mac);
    let for_switch = matches!(destination, Destination::Switch);
    if let Some(response) = management::intercept(sender, (&header, for_switch), (packet, payload))?
    {
        return Ok(response);
    }
    let datagram = Datagram {
        header,
        packet,
        payload,
    };
    let is_unicast = matches!(destination, Destination::Port(..) | Destination::Uplink);
    let cm = datagram.cm_message().filter(|_| is_unicast);
    if let Some(message) = cm {
        let qp = (&mut *sender.hca, sender.turn.peers.topology, sender.handle);
        report::cm_sent(qp, wr, message);
    }
    if let (false, Err(cause)) = (is_unicast, datagram.check_multicast()) {
        return Ok(Response::None(sender.count_unroutable(cause)));
    }
    let departure = |sender: &Sender| Departure::of_request(sender, route, packet, wr.opcode);
    if sender.needs_packets(&route) {
        return exit::send_unreliable(sender, &departure(sender), (packet, payload));
    }
    if let Destination::Port(endpoint, _) = destination {
        let receiver = sender.turn.peers.reach(sender.hca, &endpoint.device)?;
        let delivered = unicast(receiver, endpoint.id.port, &datagram, sender.remote)?;
        if let (Some(message), Ok(())) = (cm, delivered) {
            report::cm_received(receiver, message);
        }
        return Ok(delivered.map_or_else(Response::None, |()| Response::Ack));
    }
    if is_unicast {
        let (gid, mac) = (header.dgid(), header.dmac());
        return Ok(Response::None(
            sender.count_unroutable(Cause::NoRoute { gid, mac }),
        ));
    }
    let ((_, origin), number) = (sender.hca.port(sender.port).origin, sender.source.number);
    let topology = sender.turn.peers.topology;
    let reaches = |port: &Endpoint| {
        port.id == origin
            || header
                .local
                .is_none_or(|local| topology.floods(local.dlid, port))
    };
    flood(sender, request, reaches, |receiver, endpoint, spans| {
        let from = (endpoint.id.device == origin.device).then_some(number);
        multicast(receiver, endpoint.id.port, (&datagram, from), spans)
    })?;
    if header.fits_frame() {
        flood::to_uplinks(sender, (wr, header.dmac()), |frames| {
            (departure(sender).encoder(false)).request((packet, payload), false, frames)
        })?;
    }
    Ok(Response::Ack)
}

/// Takes a datagram that has come as a packet, with its sender if that is a QP of this device. The
/// error is a drop, which has been counted.
pub fn arrive(
    hca: &mut Hca,
    port: u8,
    from @ (datagram, _): (&Datagram<'_>, Option<QpNum>),
    spans: &mut Vec<Span>,
) -> Result<(), Cause> {
    if datagram.header.dgid().is_multicast() {
        let checked = datagram.check_multicast();
        checked.map_err(|cause| hca.port_mut(port).count_drop(cause))?;
        return Ok(multicast(hca, port, from, spans).map(drop)?);
    }
    unicast(hca, port, datagram, spans)??;
    if let Some(message) = datagram.cm_message() {
        report::cm_received(hca, message);
    }
    Ok(())
}

pub fn unicast(
    hca: &mut Hca,
    port: u8,
    datagram: &Datagram<'_>,
    spans: &mut Vec<Span>,
) -> Delivery {
    let qp = datagram.packet.dest_qp;
    let handle = match qp {
        QpNum::SMI if datagram.packet.transport == QpType::Smi => hca.port(port).management[0],
        QpNum::GSI => hca.port(port).management[1],
        QpNum(number) => Some(Handle::from_raw(number)).filter(|&handle| {
            let qp = hca.objects.qps.get(handle);
            // A QP in RESET has no port yet.
            qp.is_some_and(|qp| qp.kind == QpType::Ud && [0, port].contains(&qp.port()))
        }),
    };
    let handle = handle.ok_or(Cause::NoSuchQp {
        qp,
        transport: QpType::Ud,
    });
    deliver(hca, (port, handle), datagram, spans)
}

/// Gives each member of the group on this port a copy, and returns the bytes copied.
fn multicast(
    hca: &mut Hca,
    port: u8,
    (datagram, own_sender): (&Datagram<'_>, Option<QpNum>),
    spans: &mut Vec<Span>,
) -> Result<u32, MemoryError> {
    let group = datagram.header.dgid();
    let member = |hca: &Hca, n: usize| Some(*hca.objects.groups.get(&group)?.get(n)?);
    let mut copied = 0;
    for n in 0.. {
        let Some(handle) = member(hca, n) else { break };
        let qp = &hca.objects.qps[handle];
        let blocks = Some(qp.number) == own_sender && qp.flags & QP_BLOCK_MULTICAST_LOOPBACK != 0;
        if blocks || qp.port() != port {
            continue;
        }
        match deliver(hca, (port, Ok(handle)), datagram, spans)? {
            Ok(()) => copied += GRH_BYTES + datagram.packet.length,
            Err(cause) => hca.note(Incident::Lost(port, Lost::Multicast(group)), cause),
        }
    }
    Ok(copied)
}

fn deliver(
    hca: &mut Hca,
    (port, handle): (u8, Result<QpHandle, Cause>),
    &Datagram {
        ref header,
        packet,
        payload,
    }: &Datagram<'_>,
    spans: &mut Vec<Span>,
) -> Delivery {
    let Extension::Datagram { qkey, src_qp } = packet.extension else {
        unreachable!("a datagram has its extended header");
    };
    // Returns the QP, and the index of the P_Key.
    let accept = || {
        if packet.transport == QpType::Smi {
            return Ok((handle?, 0));
        }
        receive::check_port(hca, port, packet.length)?;
        receive::check_address(hca, port, header)?;
        let qp = &hca.objects.qps[handle?];
        qp.check_receiving()?;
        let pkey_index = receive::check_pkey(hca, (port, qp), header)?;
        match qp.attributes.qkey {
            expected if expected == qkey => Ok((handle?, pkey_index)),
            expected => Err(Cause::Qkey {
                qp: qp.number,
                expected,
                got: qkey,
            }),
        }
    };
    let (handle, pkey_index) = match accept() {
        Ok(accepted) => accepted,
        Err(cause) => return Ok(Err(hca.port_mut(port).count_drop(cause))),
    };
    let mut completion = WorkCompletion {
        src_qp,
        vlan: header.vlan_tag().unwrap_or(NO_VLAN),
        smac: header.source.mac,
        ..receive_completion(packet, GRH_BYTES + packet.length)
    };
    let mut grh = [0; _];
    if header.is_global() {
        (completion.network, grh) = encoder::datagram_grh(header, packet);
        completion.flags |= WcFlags::GRH;
    }
    if let (Some(own), Some(local)) = (&hca.port(port).infiniband, header.local) {
        completion.set_source(InfinibandSource {
            slid: local.slid.0,
            pkey_index,
            sl: header.address.sl & 0xf,
            dlid_path_bits: if own.has_lid(local.dlid) {
                own.path_bits(local.dlid)
            } else {
                0
            },
        });
    }
    let parts = [(Payload::Bytes(&grh), GRH_BYTES), (payload, packet.length)];
    let served = receive::serve_unconnected(hca, (port, handle), &parts, completion, spans)?;
    let (is_interface, port) = (hca.objects.qps[handle].is_interface(), hca.port_mut(port));
    Ok(served.map(|()| match is_interface {
        true => port.count_frames(true, 1, packet.length),
        false => port.count_served(MessageKind::Send, 1, (packet.length, 1)),
    }))
}
