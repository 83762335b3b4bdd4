//! Describes requests and their destinations, for the journal and for reports.

use std::sync::Arc;

use vrdma_abi::{Address, WcStatus};

use crate::engine::device::Topology;
use crate::engine::fabric::Destination;
use crate::engine::hooks::{ConnectionRequest, Incident, Peer, RequestSummary};
use crate::engine::objects::{Hca, Qp};
use crate::engine::transport::Progress;
use crate::engine::types::{Cause, Gid, Lid, QpHandle, QpNum, SendWr};
use crate::engine::wire::{cm, path_of};

/// The address vector and the QP number that a QP sends to, with this request if it is a datagram.
pub fn addressee<'a>(qp: &'a Qp, wr: Option<&'a SendWr>) -> Option<(&'a Address, u32)> {
    match wr {
        Some(wr) if wr.kind().is_none() => None,
        Some(wr) if qp.kind.is_datagram() => Some((&wr.address, wr.remote_number)),
        _ => (qp.is_connected() && qp.attributes.address.port != 0)
            .then_some((&qp.attributes.address, qp.attributes.dest_qp_num)),
    }
}

/// Who that is.
pub fn peer(hca: &Hca, topology: &Topology, qp: &Qp, wr: Option<&SendWr>) -> Option<Peer> {
    let (address, number) = addressee(qp, wr)?;
    let port = hca.port(qp.port());
    let owner = match topology.lookup(port.origin, port.target(address)) {
        Ok(Destination::Port(port, _)) => Some((Arc::clone(&port.config), port.id.port)),
        _ => None,
    };
    Some(Peer {
        owner,
        qp: QpNum(number),
        gid: Gid(address.dgid),
        lid: (port.infiniband.as_ref()).map(|_| Lid(path_of(address).dlid)),
    })
}

/// `status` is that of a request that has failed.
pub fn summary(
    (hca, topology, qp): (&Hca, &Topology, &Qp),
    (wr, progress): (&SendWr, &Progress),
    (status, cause): (Option<WcStatus>, Cause),
) -> RequestSummary {
    use WcStatus::{BadRespErr, LocLenErr, LocProtErr, LocQpOpErr, MwBindErr};
    let port = hca.port(qp.port());
    let remote = match cause {
        Cause::NoSourceGid { .. } | Cause::NoRoute { .. } | Cause::NoSuchLid(_) => false,
        Cause::PortDown(_) | Cause::PortNotActive(_) => port.check_active().is_ok(),
        Cause::PortMtu { length, .. } => port.check_passes(length).is_ok(),
        _ => !matches!(
            status,
            Some(LocLenErr | LocProtErr | LocQpOpErr | MwBindErr | BadRespErr)
        ),
    };
    let source = port.gid(qp.attributes.address.sgid_index).ok();
    RequestSummary {
        qp: qp.number,
        transport: qp.kind,
        opcode: wr.opcode,
        length: wr.length,
        first: wr.index == 0 && progress.offset() == 0,
        // The address of a malformed request may be that of the one before.
        peer: peer(hca, topology, qp, Some(wr)).filter(|_| status != Some(LocQpOpErr)),
        source: source.copied().filter(|_| qp.is_connected()),
        remote,
    }
}

/// Writes in the journal that a request has failed with `status`, or else was dropped.
#[cold]
pub(super) fn note(
    (hca, topology, qp): (&mut Hca, &Topology, QpHandle),
    request: (&SendWr, &Progress),
    (status, cause): (Option<WcStatus>, Cause),
) {
    let summary = summary(
        (hca, topology, &hca.objects.qps[qp]),
        request,
        (status, cause),
    );
    let incident = match status {
        Some(status) => Incident::Failed(summary, status),
        None => {
            let (name, qp, opcode) = (&hca.config.name, summary.qp, summary.opcode);
            log::debug!("{name} {qp}: {opcode} dropped: {cause}");
            Incident::Dropped(summary)
        }
    };
    hca.note(incident, cause);
}

/// Remembers a request for a connection, since its rejection won't say what it was for.
pub(super) fn cm_sent(
    (hca, topology, qp): (&mut Hca, &Topology, QpHandle),
    wr: &SendWr,
    message: cm::Message,
) {
    let peer = peer(hca, topology, &hca.objects.qps[qp], Some(wr));
    if let (cm::Message::Request { id, service_id, qp }, Some(peer)) = (message, peer) {
        hca.journal.add_connection_request(ConnectionRequest {
            id,
            service_id,
            qp: qp.map(QpNum),
            peer,
        });
    }
}

pub(super) fn cm_received(hca: &mut Hca, message: cm::Message) {
    if let cm::Message::Reject { id, reason } = message
        && let Some(request) = hca.journal.take_connection_request(id)
    {
        let cause = match reason {
            cm::INVALID_SERVICE_ID => Cause::NoListener,
            _ => Cause::Rejected(reason),
        };
        hca.note(Incident::Rejected(request), cause);
    }
}
