//! Carries a connected QP's packets to its peer, and the responses back.

use vrdma_abi::WcStatus;

use super::receive::{self, Unserved};
use super::sender::{Connection, Sender, Stop};
use crate::engine::fabric::Destination;
use crate::engine::objects::Hca;
use crate::engine::transport::{Progress, Refusal, Segment};
use crate::engine::types::{Cause, Failure, Fault, Gid, Mac, MessageKind, QpHandle, QpNum};
use crate::engine::wire::{Operation, Packet, Response, check_path_mtu};
use crate::memory::{CopyError, Payload, Span};

/// The QP that a packet has reached.
struct Arrival<'a> {
    hca: &'a mut Hca,
    port: u8,
    qp: QpHandle,
    spans: &'a mut Vec<Span>,
}

#[inline]
pub fn connect<'t>(sender: &mut Sender<'_, 't>) -> Result<Connection<'t>, Cause> {
    let address = &sender.qp().attributes.address;
    let (header, destination) = sender.route(address)?;
    let Destination::Port(endpoint, _) = destination else {
        let (gid, mac) = (Gid(address.dgid), Mac(address.dmac));
        let local = header
            .local
            .map(|local| Cause::value("a connection's dlid", local.dlid.0));
        return Err(local.unwrap_or(Cause::NoRoute { gid, mac }));
    };
    sender.announce(header.source.mac);
    Ok(Connection {
        header,
        endpoint,
        peer: None,
    })
}

/// Takes packets with `length` bytes of payload to their QP, and has `serve` deal with them there.
/// They may be dropped on the way.
#[inline(always)]
fn carry(
    sender: &mut Sender,
    (packet, length): (&Packet, u32),
    serve: impl FnOnce(Arrival<'_>) -> Result<Response, Stop>,
) -> Result<Response, Stop> {
    let mut leaves = sender.hca.port(sender.port).check_passes(length);
    if leaves.is_ok() && sender.connection.is_none() {
        leaves = connect(sender).map(|connection| sender.connection = Some(connection));
    }
    let connection = match (leaves, &mut sender.connection) {
        (Ok(()), Some(connection)) => connection,
        (Err(cause), _) => return Ok(Response::None(sender.count_unroutable(cause))),
        (Ok(()), None) => unreachable!("the connection was just looked up"),
    };
    let port = connection.endpoint.id.port;
    let hca = (sender.turn.peers).reach(sender.hca, &connection.endpoint.device)?;
    let found = receive::check_port(hca, port, length).and_then(|()| match connection.peer {
        Some(qp) => Ok(qp),
        None => receive::find_connected(
            hca,
            port,
            &connection.header,
            (packet.transport, packet.dest_qp, packet.migrated),
        ),
    });
    match found {
        Ok(qp) => {
            connection.peer = Some(qp);
            serve(Arrival {
                hca,
                port,
                qp,
                spans: sender.remote,
            })
        }
        Err(cause) => Ok(Response::None(hca.port_mut(port).count_drop(cause))),
    }
}

/// A reliable responder answers the QP that it is connected to, whoever has sent the request.
#[inline(always)]
fn return_to(requester: QpNum, hca: &Hca, responder: QpHandle, response: Response) -> Response {
    let qp = &hca.objects.qps[responder];
    if qp.attributes.dest_qp_num == requester.0 || !qp.kind.is_reliable() {
        return response;
    }
    Response::None(receive::wrong_peer(hca, qp))
}

/// Sends a segment of a request, and returns the response.
#[inline(always)]
pub fn transmit(
    sender: &mut Sender,
    progress: &mut Progress,
    (packet, payload): (&Packet, Payload<'_>),
    fault: Option<&(Fault, Cause)>,
) -> Result<Response, Stop> {
    if let Some(&(Fault::Drop, cause)) = fault {
        return Ok(Response::None(cause));
    }
    let requester = sender.source.number;
    carry(
        sender,
        (packet, packet.packet_length),
        #[inline(always)]
        |Arrival {
             hca,
             port,
             qp,
             spans,
         }| {
            let served = match fault {
                None => receive::serve(hca, qp, (packet, payload), progress.ahead(), spans),
                Some(&fault) => Err(receive::inject(hca, qp, packet, fault).into()),
            };
            let response = match served {
                Ok(response) => response,
                Err(Unserved::Sender(error)) => return Err(error.into()),
                Err(Unserved::Refused(_)) if progress.defer() => return Err(Stop::Waiting),
                Err(Unserved::Refused(refusal)) => receive::refuse(hca, port, qp, refusal),
            };
            Ok(return_to(requester, hca, qp, response))
        },
    )
}

/// Fetches a segment of a READ's response into `sink`. `packet` asks for what is left of it.
#[inline]
pub fn fetch(
    sender: &mut Sender,
    (packet, segment): (&Packet, Segment),
    sink: &[Span],
) -> Result<Response, Stop> {
    let Operation::Read(rest) = &packet.operation else {
        unreachable!("only a READ's response has a payload");
    };
    let (ram, mtu, length) = (sender.turn.ram, sender.source.mtu, segment.length);
    carry(
        sender,
        (packet, length.min(mtu.bytes())),
        |Arrival {
             hca,
             port,
             qp,
             spans,
         }| {
            if let Err(refusal) = receive::locate_response(hca, qp, (packet, rest), length, spans) {
                return Ok(receive::refuse(hca, port, qp, refusal));
            }
            let packet_length = length.min(hca.objects.qps[qp].path_mtu().bytes());
            check_path_mtu((length, packet_length), segment.last, mtu)
                .map_err(Failure::with(WcStatus::BadRespErr))?;
            match Payload::Guest(&hca.ram, spans).copy_to(ram, sink) {
                Ok(()) => {
                    (hca.port_mut(port)).count_served(
                        MessageKind::Read,
                        segment.last.into(),
                        (length, mtu.packets(length)),
                    );
                    Ok(Response::Ack)
                }
                Err(CopyError::Target(error)) => Err(error.into()),
                Err(CopyError::Source(error)) => Ok(receive::refuse(
                    hca,
                    port,
                    qp,
                    Refusal::access(error.into()),
                )),
            }
        },
    )
}
