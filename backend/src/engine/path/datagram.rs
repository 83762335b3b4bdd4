//! Carries an unreliable datagram to one QP, or to a multicast group.

use vrdma_abi::{
    GRH_BYTES, InfinibandSource, MAD_BYTES, MULTICAST_QP_NUM, NO_VLAN, QP_BLOCK_MULTICAST_LOOPBACK,
    QpType,
};

use super::flood::flood;
use super::sender::{Sender, Stop};
use super::{management, receive, report};
use crate::engine::device::Endpoint;
use crate::engine::fabric::Destination;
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
    fn cm_message(&self, from: QpType) -> Option<cm::Message> {
        let Packet {
            dest_qp, length, ..
        } = *self.packet;
        if (from, dest_qp, length as usize) != (QpType::Gsi, QpNum::GSI, MAD_BYTES) {
            return None;
        }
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
    let (header, destination) = match sender.route(&request.0.address) {
        Ok(route) => route,
        Err(cause) => return Ok(Response::None(sender.count_unroutable(cause))),
    };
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
    if let Destination::Port(endpoint, _) = destination {
        let cm = datagram.cm_message(sender.qp().kind);
        if let Some(message) = cm {
            let qp = (&mut *sender.hca, sender.turn.peers.topology, sender.handle);
            report::cm_sent(qp, request.0, message);
        }
        let receiver = sender.turn.peers.reach(sender.hca, &endpoint.device)?;
        let delivered = unicast(receiver, endpoint.id.port, &datagram, sender.remote)?;
        if let (Some(message), Ok(())) = (cm, delivered) {
            report::cm_received(receiver, message);
        }
        return Ok(delivered.map_or_else(Response::None, |()| Response::Ack));
    }
    if packet.dest_qp != QpNum(MULTICAST_QP_NUM) {
        let cause = Cause::value("a multicast datagram's QP number", packet.dest_qp.0);
        return Ok(Response::None(sender.count_unroutable(cause)));
    }
    if !header.is_global() {
        let cause = Cause::Malformed("multicast datagram: it has no GRH");
        return Ok(Response::None(sender.count_unroutable(cause)));
    }
    let blocks = sender.qp().flags & QP_BLOCK_MULTICAST_LOOPBACK != 0;
    let ((_, origin), handle) = (sender.hca.port(sender.port).origin, sender.handle);
    let topology = sender.turn.peers.topology;
    let reaches = |port: &Endpoint| {
        port.id == origin
            || header
                .local
                .is_none_or(|local| topology.floods(local.dlid, port))
    };
    flood(sender, request, reaches, |receiver, endpoint, spans| {
        let except = (blocks && endpoint.id.device == origin.device).then_some(handle);
        multicast(receiver, endpoint.id.port, &datagram, except, spans)
    })?;
    Ok(Response::Ack)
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
    datagram: &Datagram<'_>,
    except: Option<QpHandle>,
    spans: &mut Vec<Span>,
) -> Result<u32, MemoryError> {
    let group = datagram.header.dgid();
    let member = |hca: &Hca, n: usize| Some(*hca.objects.groups.get(&group)?.get(n)?);
    let mut copied = 0;
    for n in 0.. {
        let Some(handle) = member(hca, n) else { break };
        if Some(handle) == except || hca.objects.qps[handle].port() != port {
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
