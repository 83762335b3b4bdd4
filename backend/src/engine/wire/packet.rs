//! What travels from a requester to a responder and back: the fields of the specification's headers.

use vrdma_abi::{Address, AtomicOperands, InfinibandPath, QpType, WcStatus};
use vrdma_control::LinkLayer;

use crate::engine::types::{
    Cause, Gid, GidEntry, Lid, MemoryKey, MessageKind, Mtu, Pkey, Psn, QpNum,
};

/// The part of an address vector that only an InfiniBand port has.
#[inline]
pub fn path_of(address: &Address) -> InfinibandPath {
    zerocopy::transmute!(address.dmac)
}

/// What InfiniBand's LRH says, and the P_Key.
#[derive(Clone, Copy)]
pub struct LocalHeader {
    pub slid: Lid,
    pub dlid: Lid,
    /// No packet carries this. It tells whether an answer to some LID would reach the sender.
    pub source_lmc: u8,
    /// A GRH follows.
    pub is_global: bool,
    pub pkey: Pkey,
}

/// What the Ethernet header or the LRH says, and the GRH.
#[derive(Clone, Copy)]
pub struct NetworkHeader {
    pub source: GidEntry,
    pub address: Address,
    /// On InfiniBand.
    pub local: Option<LocalHeader>,
}

impl NetworkHeader {
    pub fn link_layer(&self) -> LinkLayer {
        self.local
            .map_or(LinkLayer::Ethernet, |_| LinkLayer::Infiniband)
    }

    /// Whether there is a GRH, or an IP header in its place.
    #[inline]
    pub fn is_global(&self) -> bool {
        self.local.is_none_or(|local| local.is_global)
    }

    #[inline]
    pub fn dgid(&self) -> Gid {
        Gid(self.address.dgid)
    }

    /// The VLAN ID, with the service level as its priority.
    pub fn vlan_tag(&self) -> Option<u16> {
        let priority = u16::from(self.address.sl & 7) << 13;
        self.source.vlan.map(|id| id | priority)
    }

    /// Whether the packet is addressed to a GID, in its RoCE version and on its VLAN.
    #[inline]
    pub fn is_for(&self, entry: &GidEntry) -> bool {
        entry.gid == self.dgid() && entry.shares_network(&self.source)
    }
}

/// The RDMA extended transport header: a range of the responder's memory.
#[derive(Clone, Copy)]
pub struct Reth {
    pub address: u64,
    pub rkey: MemoryKey,
    pub length: u32,
}

/// What only the last packet of a message carries.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trailer {
    None,
    Immediate(u32),
    Invalidate(MemoryKey),
}

/// An opcode, with the extended headers that go with it.
#[derive(Clone, Copy)]
pub enum Operation {
    Send,
    /// Only a message's first packet has the header.
    Write(Option<Reth>),
    Read(Reth),
    CompareSwap(Reth, AtomicOperands),
    FetchAdd(Reth, AtomicOperands),
    AtomicWrite(Reth),
    Flush {
        range: Reth,
        placement: u8,
        whole_region: bool,
    },
}

impl Operation {
    #[inline]
    pub fn kind(&self) -> MessageKind {
        match self {
            Self::Send => MessageKind::Send,
            Self::Write(_) => MessageKind::Write,
            Self::Read(_) => MessageKind::Read,
            Self::CompareSwap(..) | Self::FetchAdd(..) => MessageKind::Atomic,
            Self::AtomicWrite(_) | Self::Flush { .. } => MessageKind::Placement,
        }
    }
}

/// The header that follows the BTH in every request of a transport.
#[derive(Clone, Copy)]
pub enum Extension {
    None,
    Datagram { qkey: u32, src_qp: QpNum },
    Xrc { srq: u32 },
}

/// The transport headers of a run of request packets with successive PSNs, all of one message. Each
/// but the last has `packet_length` bytes. The payload travels beside it.
#[derive(Clone, Copy)]
pub struct Packet {
    /// The top bits of the opcode, as the type of a QP that sends them.
    pub transport: QpType,
    pub dest_qp: QpNum,
    pub psn: Psn,
    /// The sender has moved to its alternate path.
    pub migrated: bool,
    pub solicited: bool,
    /// The run starts its message.
    pub first: bool,
    /// The run ends its message.
    pub last: bool,
    pub extension: Extension,
    pub operation: Operation,
    pub trailer: Trailer,
    /// The payload of the whole run.
    pub length: u32,
    pub packet_length: u32,
}

impl Packet {
    /// Whether its message takes a receive, by the time that it has arrived.
    #[inline]
    pub fn takes_receive(&self) -> bool {
        matches!(self.operation, Operation::Send) || self.trailer != Trailer::None
    }
}

/// Checks a run of packets as its receiver does: all but the last of a message must be full.
#[inline]
pub fn check_path_mtu(
    (length, packet_length): (u32, u32),
    ends_message: bool,
    mtu: Mtu,
) -> Result<(), Cause> {
    let (mtu, alone) = (mtu.bytes(), ends_message && length == packet_length);
    if packet_length > mtu || (packet_length < mtu && !alone) {
        return Err(Cause::PathMtu { packet_length, mtu });
    }
    Ok(())
}

/// Why a responder refuses a request for good, numbered as in the AETH.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NakCode {
    InvalidRequest = 1,
    RemoteAccess = 2,
    RemoteOperational = 3,
}

impl NakCode {
    /// The status with which the request completes.
    pub fn status(self) -> WcStatus {
        match self {
            Self::InvalidRequest => WcStatus::RemInvReqErr,
            Self::RemoteAccess => WcStatus::RemAccessErr,
            Self::RemoteOperational => WcStatus::RemOpErr,
        }
    }

    /// The NAK that leads to this status, if one does.
    pub fn for_status(status: WcStatus) -> Option<Self> {
        let codes = [
            Self::InvalidRequest,
            Self::RemoteAccess,
            Self::RemoteOperational,
        ];
        codes.into_iter().find(|code| code.status() == status)
    }

    /// The NAK for a message whose receive has failed with this status.
    pub fn for_receive(status: WcStatus) -> Self {
        match status {
            WcStatus::LocLenErr => Self::InvalidRequest,
            WcStatus::LocAccessErr | WcStatus::MwBindErr => Self::RemoteAccess,
            _ => Self::RemoteOperational,
        }
    }
}

/// What comes back for a request. No wire carries the causes: they serve `vrdma why`.
#[derive(Clone, Copy)]
pub enum Response {
    Ack,
    /// With the word's original value.
    AtomicAck(u64),
    /// With the encoded time to wait.
    RnrNak(u8, Cause),
    Nak(NakCode, Cause),
    /// The request or its response was dropped.
    None(Cause),
}
