//! The sentences of `vrdma why`. A guest's text in them is escaped, so none can forge one.

use std::time::Duration;

use vrdma_abi::{Program, QpState, QpType, WcStatus, WrOpcode};
use vrdma_control::{Departure, Finding, errno_name, verb_name};

use super::{infiniband, misuse, portability, program, refusal, status};
use crate::engine::device::Topology;
use crate::engine::hooks::{ConnectionRequest, Entry, Incident, Lost, Peer, RequestSummary};
use crate::engine::objects::{Hca, Qp};
use crate::engine::path::report;
use crate::engine::types::{Cause, DeviceConfig, GidEntry, QpNum};
use crate::engine::wire::cm;

/// A request that has waited this long is stuck. Shorter waits are everyday flow control.
const STUCK_AFTER: Duration = Duration::from_millis(200);

impl RequestSummary {
    /// As in "WRITE of 4096 bytes".
    fn what(&self) -> String {
        let name = match (self.transport, self.opcode) {
            (QpType::RawPacket, WrOpcode::Send) => "frame".into(),
            (_, WrOpcode::LocalInv | WrOpcode::BindMw | WrOpcode::RegMr | WrOpcode::Flush) => {
                return self.opcode.to_string();
            }
            (_, opcode) => opcode.to_string().replace("RDMA_", ""),
        };
        format!("{name} of {} bytes", self.length)
    }

    /// As in " to g1 QP 9".
    fn to_peer(&self) -> String {
        let way = match self.opcode {
            WrOpcode::RdmaRead => "from",
            _ => "to",
        };
        let peer = self.peer.as_ref();
        peer.map_or_else(String::new, |peer| format!(" {way} {}", peer.report()))
    }

    /// The guest that the cause lies with.
    fn culprit<'a>(&'a self, guest: &'a str) -> &'a str {
        match self.remote {
            true => (self.peer.as_ref().and_then(Peer::guest)).unwrap_or("the peer"),
            false => guest,
        }
    }

    fn reason(&self, guest: &str, cause: Cause) -> String {
        let (there, own) = (self.culprit(guest), self.qp);
        match cause {
            Cause::Psn { qp, expected, got } => {
                let verb = if self.first { "starts at" } else { "is at" };
                let got = got.get();
                format!("{there} {qp} expects {expected}, but {guest} {own} {verb} {got}")
            }
            Cause::WrongPeer { .. } => {
                let from = |entry: GidEntry| format!(" {} from {}", entry.protocol, entry.gid);
                let from = self.source.map_or_else(|| " to it".into(), from);
                format!("{there} {cause}, but {guest} {own} sends{from}")
            }
            _ => locate(cause, there),
        }
    }

    /// `outcome` is as in "was dropped".
    fn sentence(&self, guest: &str, cause: Cause, outcome: &str) -> String {
        let (what, to_peer, qp) = (self.what(), self.to_peer(), self.qp);
        let reason = self.reason(guest, cause);
        match reason.strip_prefix("the range ") {
            Some(overhang) if self.remote => {
                format!("{guest} {qp}: {what} {overhang}, so the request{to_peer} {outcome}")
            }
            _ => format!("{guest} {qp}: {what}{to_peer} {outcome}: {reason}"),
        }
    }

    fn finding(&self, kind: &str, text: String) -> Finding {
        Finding {
            peer: self.peer.as_ref().map(Peer::report),
            ..finding(kind, Some(self.qp), text)
        }
    }
}

/// Words a cause that lies with `guest`.
fn locate(cause: Cause, guest: &str) -> String {
    match cause {
        Cause::Injected { .. }
        | Cause::NoRoute { .. }
        | Cause::NoSuchLid(_)
        | Cause::PacketsLost
        | Cause::Routed { .. }
        | Cause::UplinkSilent(_)
        | Cause::UnknownStation(_)
        | Cause::PeerAnswer
        | Cause::PathMtu { .. } => cause.to_string(),
        Cause::PeerPaused => format!("{guest} is paused, or its device has failed"),
        Cause::PeerState {
            qp,
            state: state @ (QpState::Reset | QpState::Init),
        } => format!("{guest} {qp} is still in {state}"),
        Cause::NoSuchQp { qp, transport } => {
            format!("{guest} has no {qp} that takes {transport} traffic on that port")
        }
        Cause::PeerState { .. }
        | Cause::NoReceive(_)
        | Cause::QpAccess { .. }
        | Cause::Qkey { .. }
        | Cause::PortDown(_)
        | Cause::PortNotActive(_)
        | Cause::Pkey { .. }
        | Cause::WrongPeerLid { .. }
        | Cause::NoSourceGid { .. }
        | Cause::NoDestinationGid { .. } => format!("{guest} {cause}"),
        _ => format!("{cause} on {guest}"),
    }
}

fn finding(kind: &str, qp: Option<QpNum>, text: String) -> Finding {
    Finding {
        text,
        kind: kind.into(),
        qp: qp.map(|qp| qp.0),
        ..Finding::default()
    }
}

fn with_status(status: WcStatus, finding: Finding) -> Finding {
    Finding {
        status: Some(status.to_string()),
        ..finding
    }
}

fn with_program(program: Option<Program>, mut finding: Finding) -> Finding {
    if let Some(program) = program.as_ref().map(program::report) {
        finding.text += &format!(" [{program}]");
        finding.program = Some(program);
    }
    finding
}

fn rejection(request: &ConnectionRequest, guest: &str, cause: Cause) -> Finding {
    let ConnectionRequest {
        service_id,
        qp,
        peer,
        ..
    } = request;
    let own = qp.map_or(guest.into(), |qp| format!("{guest} {qp}"));
    let there = peer
        .guest()
        .map_or_else(|| peer.gid.to_string(), String::from);
    let service = match cm::ip_port(*service_id) {
        Some(port) => format!("port {port}"),
        None => format!("service ID {service_id:#x}"),
    };
    let reason = match cause {
        Cause::Rejected(cm::CONSUMER_REJECT) => "the program there has rejected it".into(),
        _ => cause.to_string(),
    };
    let text = format!("{own}: a connection to {service} on {there} was refused: {reason}");
    Finding {
        peer: Some(peer.report()),
        ..finding("connection", *qp, text)
    }
}

/// Puts an entry of the journal into words.
pub fn explain(entry: &Entry, config: &DeviceConfig, now: Duration) -> Finding {
    let (cause, guest) = (entry.cause, config.name.as_str());
    let mut particulars = match &entry.incident {
        Incident::Misuse(found) => Finding {
            misuse: Some(misuse::report(found)),
            ..finding("sanitizer", found.qp, misuse::sentence(found, guest))
        },
        Incident::Failed(request, status) => {
            let text = request.sentence(guest, cause, &format!("failed with {status}"));
            with_status(*status, request.finding("failure", text))
        }
        Incident::Dropped(request) => {
            request.finding("drop", request.sentence(guest, cause, "was dropped"))
        }
        Incident::Corrupted(request, byte) => {
            let outcome = format!("had byte {byte} inverted");
            request.finding("corruption", request.sentence(guest, cause, &outcome))
        }
        Incident::Refused(command) => {
            let verb = command.map_or("a command".into(), verb_name);
            let errno = errno_name(cause.errno());
            finding(
                "refusal",
                None,
                format!("{guest}: {verb} failed with {errno}: {cause}"),
            )
        }
        Incident::Reported(report) => {
            let qp = refusal::qp(report).map(QpNum);
            finding("refusal", qp, refusal::sentence(report, guest))
        }
        Incident::ReceiveFailed(qp, status) => {
            let text = format!("{guest} {qp}: a receive failed with {status}: {cause}");
            with_status(*status, finding("failure", Some(*qp), text))
        }
        Incident::QpFailed(qp, event) => {
            let text = format!("{guest} {qp}: went to ERR with the event {event}: {cause}");
            finding("failure", Some(*qp), text)
        }
        Incident::Lost(port, lost) => {
            let what = match lost {
                Lost::Frame(source) => format!("a frame from {source}"),
                Lost::Multicast(group) => format!("a datagram for group {group}"),
                Lost::Packet(source) => format!("a packet from {source}"),
                Lost::Frames => "a run of frames".into(),
            };
            finding(
                "drop",
                None,
                format!("{guest} port {port}: {what} was dropped: {cause}"),
            )
        }
        Incident::LinkDown(port) => {
            let text = match cause {
                Cause::Injected { .. } => format!(": {cause}"),
                _ => String::new(),
            };
            finding(
                "link",
                None,
                format!("{guest} port {port}: the link was taken down{text}"),
            )
        }
        Incident::Query(port) => {
            let text =
                format!("{guest} port {port}: a query to the subnet administrator failed: {cause}");
            finding("query", None, text)
        }
        Incident::Manager(port, deed) => finding(
            "link",
            None,
            format!("{guest} port {port}: the subnet manager {deed}: {cause}"),
        ),
        Incident::DeviceFailed(why) => finding(
            "failure",
            None,
            format!("{guest}: the device failed: {why}"),
        ),
        Incident::Program(program, connections) => {
            let text = format!("{guest}: {}", program::sentence(program, connections));
            Finding {
                program: Some(program::report(program)),
                peer: connections.peer.as_ref().map(Peer::report),
                ..finding("program", Some(connections.first), text)
            }
        }
        Incident::Rejected(request) => rejection(request, guest, cause),
        Incident::Disconnected { died } => {
            finding("guest", None, format!("{guest}: {}", Departure::how(*died)))
        }
    };
    if let Some(instead) = portability::on_connectx(entry, config) {
        particulars.kind = "portability".into();
        particulars.text += &format!(" (not portable: the profile connectx {instead})");
    }
    Finding {
        cause: cause.code().to_string(),
        guest: guest.into(),
        count: entry.count,
        first: now.saturating_sub(entry.first).as_secs_f64(),
        last: now.saturating_sub(entry.last).as_secs_f64(),
        ..with_program(entry.program, particulars)
    }
}

/// Explains the ports and the requests that are waiting.
pub fn stuck<'a>(
    hca: &'a Hca,
    topology: &'a Topology,
    now: Duration,
) -> impl Iterator<Item = Finding> + 'a {
    let qps = hca.objects.qps.iter();
    let stuck = qps.filter_map(move |(_, qp)| {
        let finding = stuck_request(hca, topology, qp, now).or_else(|| stuck_queue(hca, qp))?;
        Some(with_program(
            hca.objects.contexts[qp.context].program,
            finding,
        ))
    });
    infiniband::stuck_ports(hca)
        .chain(stuck)
        .map(|finding| Finding {
            guest: hca.config.name.clone(),
            count: 1,
            ..finding
        })
}

fn stuck_request(hca: &Hca, topology: &Topology, qp: &Qp, now: Duration) -> Option<Finding> {
    let (wqe, (since, awaited, cause)) = qp.requester.delay()?;
    let waited = now.checked_sub(since).filter(|&time| time >= STUCK_AFTER)?;
    let request = report::summary((hca, topology, qp), (&wqe.wr, &wqe.progress), (None, cause));
    let outcome = format!("has waited {:.1} s {awaited}", waited.as_secs_f64());
    Some(Finding {
        cause: cause.code().to_string(),
        first: waited.as_secs_f64(),
        ..request.finding("stuck", request.sentence(&hca.config.name, cause, &outcome))
    })
}

/// Requests that were posted to a QP that doesn't send.
fn stuck_queue(hca: &Hca, qp: &Qp) -> Option<Finding> {
    let (guest, number, state) = (&hca.config.name, qp.number, qp.state);
    if !matches!(state, QpState::Init | QpState::Rtr | QpState::Sqd) {
        return None;
    }
    let pending = status::send_queue(hca, qp)?
        .pending
        .filter(|&count| count > 0)?;
    let text = format!(
        "{guest} {number}: the QP is in {state}, and its send queue holds {pending} until RTS"
    );
    Some(Finding {
        cause: vrdma_abi::CauseCode::None.to_string(),
        ..finding("stuck", Some(number), text)
    })
}
