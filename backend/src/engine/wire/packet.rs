//! What travels from a requester to a responder and back: the fields of the specification's headers.

use etherparse::{Ethernet2Header, Ipv4Header, Ipv6Header, SingleVlanHeader, UdpHeader};
use vrdma_abi::{Address, AtomicOperands, InfinibandPath, QpType, WcStatus, WrOpcode};
use vrdma_control::LinkLayer;

use crate::engine::types::{
    Cause, Gid, GidEntry, Lid, Mac, MemoryKey, MessageKind, Mtu, Pkey, Protocol, Psn, QpNum,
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

    /// The destination's MAC address. A group's follows from its GID.
    pub fn dmac(&self) -> Mac {
        let [.., a, b, c, d] = self.address.dgid;
        Mac(match self.dgid() {
            gid if !gid.is_multicast() => self.address.dmac,
            gid if gid.ipv4().is_some() => [0x01, 0x00, 0x5e, b & 0x7f, c, d],
            _ => [0x33, 0x33, a, b, c, d],
        })
    }

    /// Whether an Ethernet frame can carry both GIDs. No IP header has one of each version.
    #[inline]
    pub fn fits_frame(&self) -> bool {
        match self.source.protocol {
            Protocol::Infiniband => false,
            Protocol::V1 => true,
            Protocol::V2 => self.source.is_ipv4() == self.dgid().ipv4().is_some(),
        }
    }

    /// Where the base transport header starts in an Ethernet frame.
    pub fn frame_bytes(&self) -> usize {
        let network = match self.source.protocol {
            Protocol::V2 if self.source.is_ipv4() => Ipv4Header::MIN_LEN + UdpHeader::LEN,
            Protocol::V2 => Ipv6Header::LEN + UdpHeader::LEN,
            Protocol::V1 | Protocol::Infiniband => Ipv6Header::LEN,
        };
        Ethernet2Header::LEN + self.source.vlan.map_or(0, |_| SingleVlanHeader::LEN) + network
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

    /// How many bytes it asks for, if it is a READ.
    pub fn read_length(&self) -> u32 {
        match self.operation {
            Operation::Read(range) => range.length,
            _ => 0,
        }
    }

    /// That of the work request, as far as the packet tells.
    pub fn opcode(&self) -> WrOpcode {
        match self.operation {
            Operation::Send => WrOpcode::Send,
            Operation::Write(_) if self.takes_receive() => WrOpcode::RdmaWriteWithImm,
            Operation::Write(_) => WrOpcode::RdmaWrite,
            Operation::Read(_) => WrOpcode::RdmaRead,
            Operation::CompareSwap(..) => WrOpcode::AtomicCmpAndSwp,
            Operation::FetchAdd(..) => WrOpcode::AtomicFetchAndAdd,
            Operation::AtomicWrite(_) => WrOpcode::AtomicWrite,
            Operation::Flush { .. } => WrOpcode::Flush,
        }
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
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

impl Response {
    /// The packet that carries it, for a request of this kind. A READ's response is more than that.
    pub fn answer(self, kind: MessageKind) -> Option<Answer> {
        Some(match (self, kind) {
            (Self::None(_), _) | (Self::Ack, MessageKind::Read) => return None,
            (Self::Ack, MessageKind::Placement) => Answer::ReadResponse,
            (Self::Ack, _) => Answer::Ack,
            (Self::AtomicAck(original), _) => Answer::AtomicAck(original),
            (Self::RnrNak(timer, _), _) => Answer::RnrNak(timer),
            (Self::Nak(code, _), _) => Answer::Nak(code),
        })
    }
}

/// What a response packet says of its PSN. Each also acknowledges the PSNs before that.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Ack,
    /// With the word's original value.
    AtomicAck(u64),
    /// An empty one also answers a FLUSH and an ATOMIC WRITE.
    ReadResponse,
    /// With the encoded time to wait.
    RnrNak(u8),
    /// The responder expects this PSN, and has got a later one.
    SequenceError,
    Nak(NakCode),
}

/// The transport headers of a response packet.
#[derive(Clone, Copy)]
pub struct ResponsePacket {
    /// The type of the QP that it is for.
    pub transport: QpType,
    pub dest_qp: QpNum,
    pub psn: Psn,
    pub migrated: bool,
    pub answer: Answer,
}
