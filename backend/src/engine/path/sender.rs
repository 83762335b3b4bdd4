//! The QP that is being served, and what it shares with the others of its turn.

use vrdma_abi::{Address, Counter, QpAttributes, QpType, WcStatus, WrOpcode};

use super::report;
use super::route::{self, Route};
use crate::engine::device::{Contended, Destination, Endpoint, Peers};
use crate::engine::fabric::Target;
use crate::engine::hooks::Misuse;
use crate::engine::objects::{Hca, Qp, sanitizer};
use crate::engine::transport::{Progress, Source};
use crate::engine::types::{Cause, Failure, Mac, MessageKind, PdHandle, QpHandle, SendWr};
use crate::engine::wire::{Frames, NetworkHeader};
use crate::memory::{GuestRam, MemoryError, Span};

/// What a step takes from a turn's budget, besides its bytes.
const STEP_COST: u32 = 256;

/// Buffers that a thread reuses, so that the data path allocates nothing.
#[derive(Default)]
pub struct Scratch {
    /// The sender's side of one segment.
    pub(super) local: Gathered,
    /// The receiver's side.
    pub(super) remote: Vec<Span>,
    /// Its packets, if it has any.
    pub(super) frames: Frames,
}

#[derive(Default)]
pub(super) struct Gathered {
    pub spans: Vec<Span>,
    /// A frame or a piece of a large send. These are parsed and edited, so they need a copy that the
    /// guest can't change.
    pub bytes: Vec<u8>,
}

/// How a QP's service ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Served {
    /// It needs none until its doorbell or timer says so.
    Idle,
    /// The budget ran out.
    More,
    /// The turn must end, so that a peer can have this device's lock.
    Deadlock,
}

/// One turn of one device.
pub struct Turn<'t> {
    pub peers: Peers<'t>,
    /// The device's memory.
    pub ram: &'t GuestRam,
    /// Its guest's name.
    pub guest: &'t str,
    /// What is left of the turn, in bytes.
    pub budget: u32,
    /// Something more has happened than fruitless retries.
    pub advanced: bool,
    /// A request has had an RNR NAK.
    pub met_no_receive: bool,
    /// A command is waiting for the posted work, so chaos delays nothing.
    pub urgent: bool,
}

impl Turn<'_> {
    #[inline]
    pub(super) fn spend(&mut self, bytes: u32) {
        self.budget = Self::left_after(self.budget, bytes);
    }

    #[inline]
    pub(super) fn left_after(budget: u32, bytes: u32) -> u32 {
        budget.saturating_sub(bytes.saturating_add(STEP_COST))
    }
}

/// Why a step did not advance its request.
pub(super) enum Stop {
    Failed(Failure),
    /// The request knows what it waits for.
    Waiting,
    Contended(Contended),
    /// The next hop has no room for its packets.
    Congested,
    /// A rule has failed the device.
    Halted,
}

impl From<Failure> for Stop {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl From<Contended> for Stop {
    fn from(contended: Contended) -> Self {
        Self::Contended(contended)
    }
}

/// For the sender's own memory.
impl From<MemoryError> for Stop {
    fn from(error: MemoryError) -> Self {
        Failure::with(WcStatus::LocProtErr)(error.into()).into()
    }
}

/// The way to a connected QP's peer. Nothing can change it while both devices stay locked, which
/// they do for as long as the QP is served, so it is looked up once.
pub(super) struct Connection<'t> {
    pub header: NetworkHeader,
    pub endpoint: &'t Endpoint,
    /// The QP that takes the packets, once it has been found to be on this path.
    pub peer: Option<QpHandle>,
}

pub(super) struct Sender<'a, 't> {
    pub hca: &'a mut Hca,
    pub turn: &'a mut Turn<'t>,
    /// Room for the receiver's side of one segment.
    pub remote: &'a mut Vec<Span>,
    pub frames: &'a mut Frames,
    pub handle: QpHandle,
    pub pd: PdHandle,
    pub port: u8,
    pub source: Source,
    /// Its traffic is the guest's own, and no program's: management datagrams, or IP.
    pub for_driver: bool,
    /// It carries a network interface.
    pub is_interface: bool,
    pub connection: Option<Connection<'t>>,
    /// The last opcode and length that `points::concern` was asked about, with its answer.
    pub last_concern: Option<((WrOpcode, u64), bool)>,
    /// The last segment left as packets, which the captures have seen.
    pub has_sent_packets: bool,
}

impl<'a, 't> Sender<'a, 't> {
    /// Nothing for a QP that can't send yet, or at all.
    #[inline(always)]
    pub fn new(
        hca: &'a mut Hca,
        turn: &'a mut Turn<'t>,
        handle: QpHandle,
        (remote, frames): (&'a mut Vec<Span>, &'a mut Frames),
    ) -> Option<Self> {
        let qp = &hca.objects.qps[handle];
        let port = hca.ports.get(usize::from(qp.port()).checked_sub(1)?)?;
        Some(Self {
            pd: qp.send.as_ref().and(qp.pd)?,
            port: qp.port(),
            source: qp.source(port.rdma_mtu),
            for_driver: qp.for_driver || qp.is_interface(),
            is_interface: qp.is_interface(),
            connection: None,
            last_concern: None,
            has_sent_packets: false,
            hca,
            turn,
            remote,
            frames,
            handle,
        })
    }

    #[inline(always)]
    pub fn qp(&self) -> &Qp {
        &self.hca.objects.qps[self.handle]
    }

    /// Takes note that the QP may have moved to its alternate path.
    pub fn reload_path(&mut self) {
        self.port = self.qp().port();
        self.source = self.qp().source(self.hca.port(self.port).rdma_mtu);
        (self.connection, self.last_concern) = (None, None);
    }

    #[inline]
    pub fn lookup(&self, target: Target<'_>) -> Result<Destination<'t>, Cause> {
        (self.turn.peers.topology).lookup(self.hca.port(self.port).origin, target)
    }

    /// Checks that the port lets the QP's packets out. Those of QP 0 need only a link.
    pub fn check_link(&self) -> Result<(), Cause> {
        match self.hca.port(self.port).check_active() {
            Err(Cause::PortNotActive(_)) if self.source.transport == QpType::Smi => Ok(()),
            other => other,
        }
    }

    /// The network header of packets to `address`.
    #[inline]
    pub fn header(&self, address: &Address) -> Result<NetworkHeader, Cause> {
        route::header(self.hca.port(self.port), self.qp(), address)
    }

    /// The same, and who gets them.
    #[inline]
    pub fn route(&self, address: &Address) -> Result<Route<'t>, Cause> {
        let from = (self.hca.port(self.port), self.qp());
        Route::find(self.turn.peers.topology, from, address)
    }

    #[inline]
    pub fn needs_packets(&mut self, route: &Route<'t>) -> bool {
        route.needs_packets(self.hca, self.hca.port(self.port), self.turn.peers.topology)
            || (self.qp().has_packets_under_way && self.would_overtake(route))
    }

    /// Whether a copy would arrive before the QP's own unreliable packets.
    #[cold]
    fn would_overtake(&mut self, route: &Route<'t>) -> bool {
        let would =
            matches!(route.destination, Destination::Port(to, _) if !to.device.inbox.is_empty());
        self.hca.objects.qps[self.handle].has_packets_under_way = would;
        would
    }

    /// Lets the switch learn the source address of what leaves the port.
    #[inline]
    pub fn announce(&mut self, source: Mac) {
        route::announce(&self.turn.peers, self.hca.port_mut(self.port), source);
    }

    /// The QP's attributes, with the time-out that the profile makes of its own.
    pub fn attributes_in_effect(&self) -> QpAttributes {
        let attributes = self.qp().attributes;
        QpAttributes {
            timeout: (self.hca.config.behavior()).ack_timeout(attributes.timeout),
            ..attributes
        }
    }

    /// Counts a packet that did not reach any port.
    #[cold]
    pub fn count_unroutable(&mut self, cause: Cause) -> Cause {
        self.hca.port_mut(self.port).count(Counter::TxNoRoute, 1);
        cause
    }

    /// Counts whole `messages`, `bytes` and `packets` that are done with.
    #[inline(always)]
    pub fn count_sent(&mut self, kind: MessageKind, messages: u32, (bytes, packets): (u32, u32)) {
        let port = self.hca.port_mut(self.port);
        match self.source.transport {
            QpType::RawPacket => {}
            _ if self.is_interface => port.count_frames(false, messages, bytes),
            _ => port.count_sent(kind, messages, (bytes, packets)),
        }
        if !self.for_driver {
            self.hca.count_traffic(kind, messages, bytes);
        }
    }

    /// Reports a finding of the sanitizer about the QP's program.
    pub fn report(&mut self, misuse: Misuse) {
        sanitizer::report(self.hca, self.qp().context, misuse);
    }

    /// Writes in the journal that a request has failed with `status`, or else was dropped.
    pub fn note(&mut self, request: (&SendWr, &Progress), status: Option<WcStatus>, cause: Cause) {
        let qp = (&mut *self.hca, self.turn.peers.topology, self.handle);
        report::note(qp, request, (status, cause));
    }
}
