//! A guest's recent failures and drops. Recording one formats nothing and takes no lock.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use vrdma_abi::{
    Command, EventKind, MisuseKind, Program, ProgramState, QpType, Refusal, RefusedField,
    RefusedVerb, WcStatus, WrOpcode,
};

use crate::engine::types::{Cause, DeviceConfig, Gid, GidEntry, Lid, Mac, QpNum};

/// The entries of each category.
const CAPACITY: usize = 64;
/// The last category, which is the sanitizer's.
const MISUSES: usize = 10;
/// So many of a guest's latest requests for a connection can be matched with their rejection.
const CONNECTION_REQUESTS: usize = 1024;

/// Where a QP's packets go.
#[derive(Clone)]
pub struct Peer {
    /// The guest and the port that get them.
    pub owner: Option<(Arc<DeviceConfig>, u8)>,
    pub qp: QpNum,
    pub gid: Gid,
    /// On InfiniBand.
    pub lid: Option<Lid>,
}

impl Peer {
    pub fn guest(&self) -> Option<&str> {
        self.owner.as_ref().map(|owner| owner.0.name.as_str())
    }

    pub fn report(&self) -> vrdma_control::Peer {
        vrdma_control::Peer {
            guest: self.guest().map(String::from),
            port: self.owner.as_ref().map(|owner| owner.1),
            qp: self.qp.0,
            gid: self.gid.to_string(),
            lid: self.lid.map(|lid| lid.0),
        }
    }
}

/// A send request that met with trouble.
#[derive(Clone)]
pub struct RequestSummary {
    pub qp: QpNum,
    pub transport: QpType,
    pub opcode: WrOpcode,
    pub length: u64,
    /// It is the first request since the QP was reset.
    pub first: bool,
    pub peer: Option<Peer>,
    /// The GID that a connected QP sends from.
    pub source: Option<GidEntry>,
    /// The cause lies with the peer, and the keys, ports and QPs that it names are the peer's.
    pub remote: bool,
}

impl RequestSummary {
    fn key(&self) -> impl PartialEq {
        let peer = self.peer.as_ref().map(|peer| (peer.qp, peer.gid, peer.lid));
        (self.qp, self.opcode, peer)
    }
}

/// A refusal that the guest has made by itself.
#[derive(Clone, Copy)]
pub struct Reported {
    pub verb: RefusedVerb,
    pub field: RefusedField,
    pub numbers: Refusal,
}

impl Reported {
    /// Only its code is shown.
    pub fn cause(&self) -> Cause {
        use RefusedField as F;
        let (name, value, limit) = ("the field", self.numbers.value, self.numbers.limit.into());
        match self.field {
            F::QueueFull | F::MaxAh => Cause::Quota(name),
            F::NoQueue | F::Opcode | F::SendOpsFlags | F::InlineFlag => Cause::Unsupported(name),
            F::QpState | F::Ah | F::Mw | F::Destination => Cause::Value { name, value },
            _ => Cause::Limit { name, value, limit },
        }
    }
}

/// The connected QPs of a program.
#[derive(Clone)]
pub struct Connections {
    pub first: QpNum,
    /// That of the first.
    pub peer: Option<Peer>,
    pub others: Box<[QpNum]>,
    pub count: usize,
}

impl Connections {
    pub const MAX_LISTED: usize = 255;

    pub fn includes(&self, qp: QpNum) -> bool {
        self.first == qp || self.others.contains(&qp)
    }
}

/// What the connection manager has asked of its peer.
#[derive(Clone)]
pub struct ConnectionRequest {
    pub id: u32,
    pub service_id: u64,
    pub qp: Option<QpNum>,
    pub peer: Peer,
}

/// Something whose sender learns nothing of its loss.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lost {
    Frame(Mac),
    Multicast(Gid),
    /// With its source.
    Packet(Gid),
    /// Any that found no room.
    Frames,
}

/// A finding of the sanitizer.
#[derive(Clone)]
pub struct Misuse {
    pub kind: MisuseKind,
    pub qp: Option<QpNum>,
    pub wr_id: Option<u64>,
    pub address: Option<u64>,
    /// The words for whatever else its kind speaks of, such as the request or the region.
    pub subject: String,
    pub place: Option<Arc<str>>,
    pub registered: Option<Arc<str>>,
}

impl Misuse {
    pub fn new(kind: MisuseKind, subject: String) -> Self {
        Self {
            kind,
            qp: None,
            wr_id: None,
            address: None,
            subject,
            place: None,
            registered: None,
        }
    }

    /// One place in the source makes one line, on however many QPs.
    fn key(&self) -> impl PartialEq {
        let qp = self.qp.filter(|_| self.place.is_none());
        let objects = (self.kind == MisuseKind::Leak).then(|| self.subject.split(' ').nth(1));
        (self.kind, &self.place, qp, objects)
    }
}

#[derive(Clone)]
pub enum Incident {
    Misuse(Box<Misuse>),
    /// A request completed with an error.
    Failed(RequestSummary, WcStatus),
    /// A request's packets reached no QP that took them.
    Dropped(RequestSummary),
    /// A rule has inverted this byte of a message.
    Corrupted(RequestSummary, u32),
    /// A command was refused.
    Refused(Option<Command>),
    /// The guest refused a verb without a command.
    Reported(Reported),
    /// A receive completed with an error.
    ReceiveFailed(QpNum, WcStatus),
    /// A QP failed with an event.
    QpFailed(QpNum, EventKind),
    /// A port dropped what came from that MAC address, or for that group.
    Lost(u8, Lost),
    /// A port's cable was pulled.
    LinkDown(u8),
    DeviceFailed(Box<str>),
    /// A program with connected QPs has changed its state.
    Program(Program, Connections),
    Rejected(ConnectionRequest),
    /// A port's query to its subnet administrator got no answer, or no path.
    Query(u8),
    /// A rule has had the built-in manager do this, for a port.
    Manager(u8, &'static str),
    /// The guest has gone under its driver: if `died`, without stopping the device first.
    Disconnected {
        died: bool,
    },
}

impl Incident {
    /// The guest's own QP that it happened to.
    pub fn qp(&self) -> Option<QpNum> {
        match self {
            Self::Failed(request, _) | Self::Dropped(request) | Self::Corrupted(request, _) => {
                Some(request.qp)
            }
            Self::ReceiveFailed(qp, _) | Self::QpFailed(qp, _) => Some(*qp),
            Self::Rejected(request) => request.qp,
            _ => None,
        }
    }

    /// The QPs of a program that has exited with 0. Many leave theirs to the kernel, so that is news
    /// only if a peer still needed one.
    pub fn clean_exit(&self) -> Option<&Connections> {
        let is_clean = |of: &Program| (of.state, of.status) == (ProgramState::Exited as u8, 0);
        match self {
            Self::Program(program, connections) if is_clean(program) => Some(connections),
            _ => None,
        }
    }

    /// Each category forgets on its own. So a program that probes for limits, or floods the fabric,
    /// pushes out no failure; and what other guests cause here pushes out nothing of this one's.
    fn category(&self) -> usize {
        match self {
            Self::Failed(..) => 0,
            Self::Dropped(_) | Self::Corrupted(..) => 1,
            Self::Refused(_) => 2,
            Self::ReceiveFailed(..) | Self::QpFailed(..) => 3,
            Self::Lost(..) => 4,
            Self::LinkDown(_)
            | Self::Manager(..)
            | Self::DeviceFailed(_)
            | Self::Disconnected { .. } => 5,
            Self::Reported(_) => 6,
            Self::Rejected(_) | Self::Query(_) => 7,
            Self::Misuse(_) => MISUSES,
            Self::Program(..) => 8 + usize::from(self.clean_exit().is_some()),
        }
    }

    fn repeats(&self, earlier: &Self) -> bool {
        match (self, earlier) {
            (Self::Failed(a, x), Self::Failed(b, y)) => a.key() == b.key() && x == y,
            (Self::Dropped(a), Self::Dropped(b))
            | (Self::Corrupted(a, _), Self::Corrupted(b, _)) => a.key() == b.key(),
            (Self::Misuse(a), Self::Misuse(b)) => a.key() == b.key(),
            (Self::Refused(a), Self::Refused(b)) => a == b,
            (Self::Reported(a), Self::Reported(b)) => {
                (a.verb, a.field, a.numbers.queue) == (b.verb, b.field, b.numbers.queue)
            }
            (Self::ReceiveFailed(a, x), Self::ReceiveFailed(b, y)) => (a, x) == (b, y),
            (Self::QpFailed(a, x), Self::QpFailed(b, y)) => (a, x) == (b, y),
            (Self::Lost(a, x), Self::Lost(b, y)) => {
                a == b && std::mem::discriminant(x) == std::mem::discriminant(y)
            }
            (Self::LinkDown(a), Self::LinkDown(b)) | (Self::Query(a), Self::Query(b)) => a == b,
            (Self::DeviceFailed(a), Self::DeviceFailed(b)) => a == b,
            (Self::Rejected(a), Self::Rejected(b)) => {
                (a.service_id, a.peer.gid) == (b.service_id, b.peer.gid)
            }
            _ => false,
        }
    }
}

/// The last of some incidents that differ in their numbers at most.
pub struct Entry {
    pub incident: Incident,
    pub cause: Cause,
    pub program: Option<Program>,
    pub count: u64,
    pub first: Duration,
    pub last: Duration,
}

impl Entry {
    fn is_repeated_by(&self, incident: &Incident, cause: Cause) -> bool {
        self.cause.differs_in_numbers_only(&cause) && incident.repeats(&self.incident)
    }

    /// By name, so that a program which is started again and again has one line.
    fn is_of(&self, program: Option<Program>) -> bool {
        self.program.map(|own| own.name) == program.map(|other| other.name)
    }
}

#[derive(Default)]
pub struct Journal {
    /// Each with its latest entry first.
    categories: [VecDeque<Entry>; MISUSES + 1],
    pub forgotten: u64,
    /// The latest first.
    connection_requests: VecDeque<ConnectionRequest>,
}

impl Journal {
    pub fn record(
        &mut self,
        (incident, cause): (Incident, Cause),
        program: Option<Program>,
        now: Duration,
    ) {
        if let Incident::Failed(request, WcStatus::RetryExcErr) = &incident {
            // The failure tells the story of the tries that led to it.
            let tries = Incident::Dropped(request.clone());
            self.categories[tries.category()].retain(|entry| !entry.is_repeated_by(&tries, cause));
        }
        let category = &mut self.categories[incident.category()];
        let earlier = category
            .iter()
            .position(|e| e.is_repeated_by(&incident, cause) && e.is_of(program));
        let earlier = earlier.and_then(|index| category.remove(index));
        if category.len() == CAPACITY {
            let oldest = category
                .pop_back()
                .filter(|_| incident.clean_exit().is_none());
            self.forgotten += oldest.map_or(0, |entry| entry.count);
        }
        let (count, first) = earlier.map_or((0, now), |entry| (entry.count, entry.first));
        category.push_front(Entry {
            incident,
            cause,
            program,
            count: count + 1,
            first,
            last: now,
        });
    }

    pub fn add_connection_request(&mut self, request: ConnectionRequest) {
        self.connection_requests.truncate(CONNECTION_REQUESTS - 1);
        self.connection_requests.push_front(request);
    }

    pub fn take_connection_request(&mut self, id: u32) -> Option<ConnectionRequest> {
        let requests = &mut self.connection_requests;
        requests.remove(requests.iter().position(|request| request.id == id)?)
    }

    pub fn take_misuses(&mut self) -> VecDeque<Entry> {
        std::mem::take(&mut self.categories[MISUSES])
    }

    /// Forgets all but the sanitizer's findings, which must not go unnoticed.
    pub fn clear_failures(&mut self) {
        let misuses = self.take_misuses();
        *self = Self::default();
        self.categories[MISUSES] = misuses;
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.categories.iter().flatten()
    }

    pub fn is_empty(&self) -> bool {
        self.entries().next().is_none()
    }
}
