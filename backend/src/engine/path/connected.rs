//! Carries a connected QP's packets to its peer, and the responses back.

use vrdma_abi::WcStatus;

use super::exit::{self, Departure};
use super::receive::{self, Unserved};
use super::route::Route;
use super::sender::{Connection, Sender, Stop};
use crate::engine::device::{Destination, Remark};
use crate::engine::objects::{Hca, sanitizer};
use crate::engine::transport::{Progress, Refusal, Segment};
use crate::engine::types::{Cause, Failure, Fault, Mac, MessageKind, QpHandle, QpNum, SendWr};
use crate::engine::wire::{Operation, Packet, Response, check_path_mtu};
use crate::memory::{CopyError, Payload, Span};

/// The QP that a packet has reached.
struct Arrival<'a> {
    hca: &'a mut Hca,
    port: u8,
    qp: QpHandle,
    spans: &'a mut Vec<Span>,
}

/// The way that a connection's requests take.
enum Way<'t> {
    Local(Connection<'t>),
    Packets(Route<'t>),
}

/// Why a connection can't lead where its route does.
#[cold]
fn no_route(Route { header, .. }: &Route<'_>) -> Cause {
    let (gid, mac) = (header.dgid(), Mac(header.address.dmac));
    let local = (header.local).map(|local| Cause::value("a connection's dlid", local.dlid.0));
    local.unwrap_or(Cause::NoRoute { gid, mac })
}

/// Checks that packets can take a connection's route.
pub fn check_for_packets(route: Route<'_>) -> Result<Route<'_>, Cause> {
    match route.destination {
        Destination::Port(..) | Destination::Uplink if route.header.fits_frame() => Ok(route),
        _ => Err(no_route(&route)),
    }
}

#[inline]
fn connection_along(route: Route<'_>) -> Result<Connection<'_>, Cause> {
    let Destination::Port(endpoint, _) = route.destination else {
        return Err(no_route(&route));
    };
    Ok(Connection {
        header: route.header,
        endpoint,
        peer: None,
    })
}

#[inline]
fn find_way<'t>(sender: &mut Sender<'_, 't>) -> Result<Way<'t>, Cause> {
    let route = sender.route(&sender.qp().attributes.address)?;
    if sender.needs_packets(&route) {
        return check_for_packets(route).map(Way::Packets);
    }
    sender.announce(route.header.source.mac);
    connection_along(route).map(Way::Local)
}

/// The route, if the connection needs packets. Otherwise the sender has its `connection` now, if
/// there is one.
#[inline]
pub fn packet_route<'t>(sender: &mut Sender<'_, 't>) -> Option<Route<'t>> {
    if sender.connection.is_none() {
        match find_way(sender).ok()? {
            Way::Local(connection) => sender.connection = Some(connection),
            Way::Packets(route) => return Some(route),
        }
    }
    None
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
    // Requests that began without packets end without. This is not kept, so that the next gets them.
    let mut without_packets = None;
    if leaves.is_ok() && sender.connection.is_none() {
        leaves = find_way(sender).and_then(|way| {
            match way {
                Way::Local(connection) => sender.connection = Some(connection),
                Way::Packets(route) => without_packets = Some(connection_along(route)?),
            }
            Ok(())
        });
    }
    let connection = match (
        leaves,
        sender.connection.as_mut().or(without_packets.as_mut()),
    ) {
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
            (
                receive::responder_of(packet.transport),
                packet.dest_qp,
                packet.migrated,
            ),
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
    (wr, progress): (&SendWr, &mut Progress),
    (packet, payload): (&Packet, Payload<'_>),
    fault: Option<&(Fault, Cause)>,
) -> Result<Response, Stop> {
    if let Some(&(Fault::Drop, cause)) = fault {
        return Ok(Response::None(cause));
    }
    if !packet.transport.is_reliable()
        && let Some(route) = packet_route(sender)
    {
        let departure = Departure {
            remark: fault.map(|&(fault, cause)| Remark::Inject(fault, cause)),
            ..Departure::of_request(sender, route, packet, wr.opcode)
        };
        return exit::send_unreliable(sender, &departure, (packet, payload));
    }
    let (requester, mut overlap) = (sender.source.number, None);
    let writes = sender.hca.sanitizer.is_some() && matches!(packet.operation, Operation::Write(_));
    let writer =
        writes.then(|| sanitizer::writer(sender.hca, (sender.handle, wr), wr.remote_address));
    let response = carry(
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
            if let (Some(Some(writer)), Ok(_)) = (&writer, &served) {
                overlap = sanitizer::check_overlap(hca, writer, spans);
            }
            let response = match served {
                Ok(response) => response,
                Err(Unserved::Sender(error)) => return Err(error.into()),
                Err(Unserved::Refused(_)) if progress.defer() => return Err(Stop::Waiting),
                Err(Unserved::Refused(refusal)) => receive::refuse(hca, port, qp, refusal),
            };
            Ok(return_to(requester, hca, qp, response))
        },
    );
    overlap.into_iter().for_each(|misuse| sender.report(misuse));
    response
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
