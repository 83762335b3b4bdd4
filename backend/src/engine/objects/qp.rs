//! A queue pair: what it is made of, its state and its attributes.

use std::time::Duration;

use vrdma_abi::{
    CreateQp, MigrationState, QP_INTERFACE, QP_SIGNAL_ALL, QpAttributes, QpState, QpType,
};

use super::paging::Faults;
use crate::engine::queue::{AnyRecvRing, AnySendRing, WorkRing};
use crate::engine::transport::{Replies, Requester, Responder, Source, WqePool};
use crate::engine::types::{
    Cause, ContextHandle, CqHandle, Mtu, PdHandle, QpNum, SendFlags, SrqHandle, XrcdHandle,
};

pub struct SendQueue {
    pub ring: AnySendRing,
    pub cq: CqHandle,
    /// How many more times the ring may run dry before the device spins on it again.
    pub spin_backoff: u8,
}

/// Where a QP's receives come from.
pub enum RecvSource {
    None,
    Own(AnyRecvRing, CqHandle),
    Shared(SrqHandle, CqHandle),
    /// Each request names an SRQ of the domain.
    Xrc(XrcdHandle),
}

pub struct Qp {
    pub context: ContextHandle,
    pub number: QpNum,
    pub kind: QpType,
    /// `QP_*` from its creation.
    pub flags: u8,
    pub cookie: u64,
    pub doorbell: u32,
    /// The rules and groups that it is attached to.
    pub users: u32,
    /// It is QP 0, QP 1 or an Ethernet port's interface. The guest needs those whatever arrives, so a bad packet
    /// doesn't stop them.
    pub for_driver: bool,
    pub privileged: bool,
    pub pd: Option<PdHandle>,
    pub send: Option<SendQueue>,
    pub source: RecvSource,

    pub state: QpState,
    /// As last set. The state and the PSNs, which the device changes, are kept elsewhere.
    pub attributes: QpAttributes,
    /// It is away while the path serves the QP.
    pub requester: Requester,
    pub responder: Responder,
    /// Once a reliable request has come as a packet.
    pub replies: Option<Box<Replies>>,
    /// Once it has had one.
    pub(super) faults: Option<Box<Faults>>,
    /// The SRQ that the responder's receive came from. An XRC SRQ may be gone by now.
    pub receive_srq: Option<SrqHandle>,
    /// A request has arrived since the QP entered RTR.
    pub established: bool,
    /// The serial number of the last frame that it was offered, which two rules must not double.
    pub last_frame: (u8, u64),
    /// What put it in SQE or the error state.
    pub failure: Option<Cause>,
    /// It is in SQD with requests still outstanding.
    pub draining: bool,
    /// It has moved to its alternate path, and its packets ask the peer to follow.
    pub migrated: bool,
    /// It is unreliable, and what it last sent may still be in an inbox.
    pub has_packets_under_way: bool,

    /// It is in the schedule's queue.
    pub(super) ready: bool,
    /// When its timer in the schedule expires.
    pub(super) deadline: Option<Duration>,
}

impl Qp {
    /// A QP in RESET that has no queues, number or doorbell yet.
    pub fn new(context: ContextHandle, kind: QpType, request: &CreateQp, privileged: bool) -> Self {
        Self {
            context,
            number: QpNum(0),
            kind,
            flags: request.flags,
            cookie: request.cookie,
            doorbell: 0,
            users: 0,
            for_driver: privileged && (kind.is_management() || kind == QpType::RawPacket),
            privileged,
            pd: None,
            send: None,
            source: RecvSource::None,
            state: QpState::Reset,
            attributes: QpAttributes {
                port: request.port,
                ..Default::default()
            },
            requester: Requester::default(),
            responder: Responder::default(),
            replies: None,
            faults: None,
            receive_srq: None,
            established: false,
            last_frame: (0, 0),
            failure: None,
            draining: false,
            migrated: false,
            has_packets_under_way: false,
            ready: false,
            deadline: None,
        }
    }

    /// What it puts into the headers of its packets. A datagram may be as long as its port allows.
    #[inline]
    pub fn source(&self, port_mtu: Mtu) -> Source {
        Source {
            transport: self.kind,
            number: self.number,
            dest_qp: QpNum(self.attributes.dest_qp_num),
            qkey: self.attributes.qkey,
            migrated: self.migrated,
            mtu: if self.is_connected() {
                self.path_mtu()
            } else {
                port_mtu
            },
        }
    }

    /// Whether its type sends to one peer only.
    #[inline]
    pub fn is_connected(&self) -> bool {
        !self.kind.is_datagram() && self.kind != QpType::RawPacket
    }

    /// Whether a send request with these flags gets a completion when it succeeds.
    #[inline]
    pub fn signals(&self, flags: SendFlags) -> bool {
        flags.contains(SendFlags::SIGNALED) || self.flags & QP_SIGNAL_ALL != 0
    }

    /// Whether it carries a port's network interface.
    #[inline]
    pub fn is_interface(&self) -> bool {
        (self.for_driver && self.kind == QpType::RawPacket) || self.flags & QP_INTERFACE != 0
    }

    #[inline]
    pub fn port(&self) -> u8 {
        self.attributes.port
    }

    #[inline]
    pub fn path_mtu(&self) -> Mtu {
        Mtu::from_code(self.attributes.path_mtu).unwrap_or(Mtu::MIN)
    }

    #[inline]
    pub fn check_receiving(&self) -> Result<(), Cause> {
        match self.state {
            QpState::Rtr | QpState::Rts | QpState::Sqd | QpState::Sqe => Ok(()),
            state @ (QpState::Reset | QpState::Init | QpState::Err) => Err(Cause::PeerState {
                qp: self.number,
                state,
            }),
        }
    }

    /// Whether its outstanding requests go on.
    #[inline]
    pub fn is_sending(&self) -> bool {
        matches!(self.state, QpState::Rts | QpState::Sqd)
    }

    /// The cause that its flushed requests carry.
    pub fn flush_cause(&self) -> Cause {
        self.failure.unwrap_or(Cause::Flushed)
    }

    pub fn is_armed(&self) -> bool {
        self.attributes.migration_state == MigrationState::Armed as u8
    }

    /// Makes the alternate path the primary one, where a stalled request starts afresh.
    pub(super) fn migrate(&mut self) {
        let attributes = &mut self.attributes;
        attributes.address = attributes.alt_address;
        attributes.port = attributes.alt_address.port;
        attributes.timeout = attributes.alt_timeout;
        attributes.pkey_index = std::mem::take(&mut attributes.alt_pkey_index);
        attributes.migration_state = MigrationState::Migrated as u8;
        attributes.alt_address = Default::default();
        self.migrated = true;
        self.requester.restart();
    }

    /// Forgets everything since its creation. The guest clears the rings.
    pub fn reset(&mut self, pool: &mut WqePool) {
        if let Some(send) = &mut self.send {
            send.ring.reset();
        }
        if let RecvSource::Own(ring, _) = &mut self.source {
            ring.reset();
        }
        let port = if self.kind.is_management() {
            self.port()
        } else {
            0
        };
        self.attributes = QpAttributes {
            port,
            ..Default::default()
        };
        self.state = QpState::Reset;
        self.requester.reset(pool);
        (self.responder, self.replies, self.receive_srq, self.failure) = Default::default();
        self.faults = None;
        (self.established, self.draining, self.migrated) = (false, false, false);
    }
}
