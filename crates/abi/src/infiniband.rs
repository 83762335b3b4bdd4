//! What only InfiniBand ports have: LIDs, P_Keys and a subnet manager. And management datagrams.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A device that has an InfiniBand port speaks no older version of this interface.
pub const ABI_VERSION_INFINIBAND: u16 = 3;
/// The size of a management datagram.
pub const MAD_BYTES: usize = 256;
/// Entries in the GID table of an InfiniBand port.
pub const GUID_TABLE_LEN: usize = 8;
/// Entries in its P_Key table.
pub const PKEY_TABLE_LEN: usize = 128;

/// The Q_Key of QP 1.
pub const GSI_QKEY: u32 = 0x8001_0000;
/// In `InfinibandPort::state`, as in PortInfo.
pub const PORT_STATE_ACTIVE: u8 = 4;

/// In `InfinibandPath::source_path_bits`: the packets have a GRH.
pub const PATH_GLOBAL: u8 = 1 << 7;

/// What `Address::dmac` holds on an InfiniBand port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct InfinibandPath {
    /// The destination LID.
    pub dlid: u16,
    /// The P_Key of an alternate path, or of a request of QP 1.
    pub pkey_index: u16,
    /// The low bits of the source LID, and `PATH_GLOBAL`.
    pub source_path_bits: u8,
    /// Only kept for queries.
    pub static_rate: u8,
}

/// What `Completion::smac` holds if the completion's network is `Network::Infiniband`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct InfinibandSource {
    /// The source LID.
    pub slid: u16,
    /// The entry of the port's P_Key table that the packet has matched.
    pub pkey_index: u16,
    /// The service level.
    pub sl: u8,
    /// The low bits of the destination LID.
    pub dlid_path_bits: u8,
}

/// What the guest decides about an InfiniBand port. A session starts with every port down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SetInfiniband {
    /// The port.
    pub port: u8,
    /// 1 lets the link train.
    pub up: u8,
    /// Must be zero.
    pub reserved: u16,
    /// The bits of PortInfo's CapabilityMask that stand for the guest's software, such as IsSM.
    pub capabilities: u32,
    /// The NodeDescription.
    pub description: [u8; 64],
}

/// What the subnet manager has made of a port. The names and numbers are those of PortInfo.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct InfinibandPort {
    /// The GID table. An unused entry is zero.
    pub gids: [[u8; 16]; GUID_TABLE_LEN],
    /// The P_Key table.
    pub pkeys: [u16; PKEY_TABLE_LEN],
    /// CapabilityMask.
    pub capabilities: u32,
    /// How often the link has gone down, so that the driver misses no short outage.
    pub link_downs: u32,
    /// How often a manager has asked the clients to register again.
    pub reregistrations: u32,
    /// LID.
    pub lid: u16,
    /// MasterSMLID.
    pub sm_lid: u16,
    /// P_KeyViolations.
    pub pkey_violations: u16,
    /// Q_KeyViolations.
    pub qkey_violations: u16,
    /// LMC.
    pub lmc: u8,
    /// MasterSMSL.
    pub sm_sl: u8,
    /// PortState.
    pub state: u8,
    /// PortPhysicalState.
    pub physical_state: u8,
    /// NeighborMTU.
    pub mtu: u8,
    /// SubnetTimeOut.
    pub subnet_timeout: u8,
    /// InitTypeReply.
    pub init_type_reply: u8,
    /// Zero.
    pub reserved: u8,
}

/// A management datagram for a port's own agents, or their answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ProcessMad {
    /// The port.
    pub port: u8,
    /// In the reply: 1 if `mad` is an answer, 0 if the request is for the guest's own software.
    pub answered: u8,
    /// Must be zero.
    pub reserved: [u8; 6],
    /// The datagram.
    pub mad: [u8; MAD_BYTES],
}
