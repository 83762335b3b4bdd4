//! Negotiation, limits, contexts, ports, GIDs and counters.

use strum::{Display, FromRepr};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::ExtentList;

/// Opens `Hello`: "rdma" in memory.
pub const MAGIC: u32 = 0x616d_6472;
/// The newest version of this interface.
pub const ABI_VERSION: u16 = 4;
/// The oldest version in which the driver helps the sanitizer.
pub const ABI_VERSION_SANITIZER: u16 = 4;
/// The oldest version of this interface that is still served.
pub const ABI_VERSION_MIN: u16 = 1;
/// The most ports on a device. Ports count from 1.
pub const MAX_PORTS: u8 = 4;
/// The largest MTU of a port's network interface.
pub const MAX_FRAME_MTU: u32 = 9216;
/// The default P_Key, and the only entry of an Ethernet port's table.
pub const PKEY: u16 = 0xffff;
/// In a VLAN field: the traffic has no tag.
pub const NO_VLAN: u16 = 0xffff;

/// Unreliable connections.
pub const CAP_UC: u64 = 1 << 0;
/// Shared receive queues.
pub const CAP_SRQ: u64 = 1 << 1;
/// Extended reliable connections.
pub const CAP_XRC: u64 = 1 << 2;
/// Compare-and-swap and fetch-and-add.
pub const CAP_ATOMIC: u64 = 1 << 3;
/// The FLUSH operation.
pub const CAP_FLUSH: u64 = 1 << 4;
/// The ATOMIC WRITE operation.
pub const CAP_ATOMIC_WRITE: u64 = 1 << 5;
/// Memory windows of types 1 and 2B.
pub const CAP_WINDOWS: u64 = 1 << 6;
/// Fast registration.
pub const CAP_FAST_REG: u64 = 1 << 7;
/// Multicast for datagram QPs.
pub const CAP_MULTICAST: u64 = 1 << 8;
/// Resizing completion queues and shared receive queues.
pub const CAP_RESIZE: u64 = 1 << 9;
/// Completion timestamps.
pub const CAP_TIMESTAMP: u64 = 1 << 10;
/// Raw packet QPs and flows in unprivileged contexts. Privileged ones always have them.
pub const CAP_RAW_PACKET: u64 = 1 << 11;
/// Large send offload.
pub const CAP_TSO: u64 = 1 << 12;
/// Alternate paths.
pub const CAP_PATH_MIGRATION: u64 = 1 << 13;
/// On-demand paging.
pub const CAP_ODP: u64 = 1 << 14;
/// Regions of a dma-buf. The device takes no part in it.
pub const CAP_DMABUF: u64 = 1 << 15;

/// The driver's offer. Its layout is the same in every version.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Hello {
    /// `MAGIC`.
    pub magic: u32,
    /// The oldest version that the driver speaks.
    pub min_version: u16,
    /// The newest version that the driver speaks.
    pub max_version: u16,
}

/// The most that a guest may ask for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Limits {
    /// Bytes in one region.
    pub max_mr_size: u64,
    /// Pages' worth of bookkeeping for all regions and rings together.
    pub max_pages: u64,
    /// Bytes in one message.
    pub max_message_size: u32,
    /// Contexts.
    pub max_contexts: u32,
    /// Protection domains, and apart from them XRC domains.
    pub max_pd: u32,
    /// Regions and windows together.
    pub max_mr: u32,
    /// Completion queues.
    pub max_cq: u32,
    /// Entries in a completion queue.
    pub max_cqe: u32,
    /// Queue pairs, not counting the two for each port that the driver needs.
    pub max_qp: u32,
    /// Requests in a send or receive queue.
    pub max_qp_wr: u32,
    /// Scatter/gather entries in a request.
    pub max_sge: u32,
    /// Inline bytes in a request.
    pub max_inline_data: u32,
    /// Outstanding READs and atomics of a QP, in each direction.
    pub max_rd_atomic: u32,
    /// Shared receive queues.
    pub max_srq: u32,
    /// Requests in a shared receive queue.
    pub max_srq_wr: u32,
    /// Extents in a fast registration.
    pub max_fast_reg_extents: u32,
    /// Multicast groups.
    pub max_multicast_groups: u32,
    /// QPs attached to one group.
    pub max_multicast_qps: u32,
    /// Steering rules.
    pub max_flows: u32,
    /// Payload bytes in a large send.
    pub max_tso_size: u32,
    /// Header bytes in a large send.
    pub max_tso_header: u32,
    /// Bytes of device memory that the driver may offer. The device takes no part in it.
    pub max_device_memory: u32,
    /// Address handles of programs, which the driver counts.
    pub max_ah: u32,
    /// Must be zero.
    pub reserved: u32,
}

/// The reply to `Hello`. The first four bytes are valid even if the command fails.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct DeviceInfo {
    /// The oldest version that the device speaks.
    pub min_version: u16,
    /// The newest version that the device speaks.
    pub max_version: u16,
    /// The version chosen: the newest that both speak.
    pub version: u16,
    /// The number of ports.
    pub ports: u8,
    /// Must be zero.
    pub reserved: u8,
    /// Goes into every later request. Never zero.
    pub session: u32,
    /// `PROFILE_*`.
    pub profile: u32,
    /// The node GUID, in network order.
    pub guid: [u8; 8],
    /// `CAP_*`.
    pub capabilities: u64,
    /// What the daemon calls this guest, padded with at least one NUL.
    pub name: [u8; 32],
    /// The limits. They come last, so that they can grow.
    pub limits: Limits,
}

/// The reply to `Ping`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Pong {
    /// The clock of completion timestamps: nanoseconds since 1970, never stepping.
    pub clock: u64,
}

/// A word that the device sends back, for a driver that tests whether its locked instructions hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Echo {
    /// Anything.
    pub value: u64,
}

/// Why a driver resets the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr, Display)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[repr(u32)]
pub enum GoodbyeReason {
    /// The driver is being unloaded, the device unplugged or the guest shut down.
    Removed = 0,
    /// A command was not answered in time.
    Timeout = 1,
    /// The guest is being suspended.
    Suspend = 2,
    /// A locked instruction lost a write of the device.
    NotAtomic = 3,
}

/// Ends the session.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Goodbye {
    /// A `GoodbyeReason`.
    pub reason: u32,
    /// Must be zero.
    pub reserved: u32,
}

/// The context's rings are written by the guest's kernel alone, so they may name physical memory.
pub const CONTEXT_PRIVILEGED: u32 = 1 << 0;
/// In the reply: a fault rule waits for this context's `CallQueryGid`.
pub const CONTEXT_REPORTS_GIDS: u32 = 1 << 1;
/// In the reply: the sanitizer is on.
pub const CONTEXT_SANITIZED: u32 = 1 << 3;

/// Makes a context: the owner of objects, with a doorbell area of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct CreateContext {
    /// A zeroed `DoorbellArea`, in whole pages. It may end anywhere from the start of `queues` on;
    /// the device never looks at the doorbells beyond.
    pub doorbells: ExtentList,
    /// `CONTEXT_*`.
    pub flags: u32,
    /// Must be zero.
    pub reserved: u32,
}

/// Names one port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct PortNumber {
    /// The port.
    pub port: u8,
    /// Must be zero.
    pub reserved: [u8; 7],
}

/// The port offers RoCE v1 GIDs.
pub const PROTOCOL_ROCE_V1: u8 = 1 << 0;
/// The port offers RoCE v2 GIDs.
pub const PROTOCOL_ROCE_V2: u8 = 1 << 1;
/// The port has LIDs, and no `PROTOCOL_*`, MAC address or network interface.
pub const LINK_LAYER_INFINIBAND: u8 = 1;
/// The port has RoCE.
pub const LINK_LAYER_ETHERNET: u8 = 2;

/// What the device knows about a port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct PortInfo {
    /// The permanent MAC address.
    pub mac: [u8; 6],
    /// `LINK_LAYER_*`.
    pub link_layer: u8,
    /// `PROTOCOL_*`.
    pub protocols: u8,
    /// Entries in the GID table.
    pub gid_table_len: u16,
    /// 1 if the port's cable is plugged in.
    pub link_up: u8,
    /// Must be zero.
    pub reserved: [u8; 5],
}

/// The port's interface is up.
pub const PORT_UP: u8 = 1 << 0;
/// The interface takes unicast frames for any MAC address.
pub const PORT_PROMISCUOUS: u8 = 1 << 1;

/// Mirrors the state of a port's network interface. A session starts with every port down.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SetPort {
    /// The port.
    pub port: u8,
    /// `PORT_*`.
    pub flags: u8,
    /// The current MAC address.
    pub mac: [u8; 6],
    /// The largest Ethernet payload.
    pub mtu: u32,
    /// The active RDMA MTU, from 1 (256 bytes) to 5 (4096 bytes).
    pub rdma_mtu: u8,
    /// Must be zero.
    pub reserved: [u8; 3],
}

/// Mirrors one entry of a port's GID table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SetGid {
    /// The GID.
    pub gid: [u8; 16],
    /// The port.
    pub port: u8,
    /// One `PROTOCOL_*`, or zero to delete the entry.
    pub protocol: u8,
    /// The entry.
    pub index: u16,
    /// The VLAN ID of the GID's interface, or `NO_VLAN`.
    pub vlan: u16,
    /// The MAC address of the GID's interface.
    pub mac: [u8; 6],
    /// Must be zero.
    pub reserved: u32,
}

/// An index into `Counters`. "Messages" are whole RDMA operations; "frames" are Ethernet frames, or the messages of IPoIB.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr, Display)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[repr(u8)]
pub enum Counter {
    /// Requests that this port's QPs completed.
    TxMessages = 0,
    /// RDMA payload that left the port, READ responses included.
    TxBytes = 1,
    /// Requests that this port's QPs served.
    RxMessages = 2,
    /// RDMA payload that entered the port, READ responses included.
    RxBytes = 3,
    /// SENDs served.
    RxSends = 4,
    /// WRITEs served.
    RxWrites = 5,
    /// READs served.
    RxReads = 6,
    /// Atomics, ATOMIC WRITEs and FLUSHes served.
    RxAtomics = 7,
    /// Frames sent.
    TxFrames = 8,
    /// Bytes in the frames sent.
    TxFrameBytes = 9,
    /// Frames received.
    RxFrames = 10,
    /// Bytes in the frames received.
    RxFrameBytes = 11,
    /// Requests turned away for want of a receive.
    RnrNaksSent = 12,
    /// Requests that a peer turned away for want of a receive.
    RnrNaksReceived = 13,
    /// Requests that nobody answered.
    AckTimeouts = 14,
    /// Send requests that failed, flushes aside.
    RequesterErrors = 15,
    /// Incoming requests that failed.
    ResponderErrors = 16,
    /// Packets dropped on the way to the destination port.
    TxNoRoute = 17,
    /// Packets dropped because the port has no such GID, in that version and VLAN.
    RxNoGid = 18,
    /// Unreliable packets and frames dropped for want of a receive.
    RxNoBuffer = 19,
    /// Datagrams dropped for their Q_Key.
    RxBadQkey = 20,
    /// Packets dropped for any other reason.
    RxDropped = 21,
    /// The packets that a wire would carry `TxBytes` in.
    TxPackets = 22,
    /// The packets that a wire would carry `RxBytes` in.
    RxPackets = 23,
    /// Packets dropped for their P_Key.
    RxBadPkey = 24,
    /// Packets dropped for their ICRC.
    RxBadIcrc = 25,
    /// Packets dropped because their headers make no sense.
    RxMalformed = 26,
    /// Requests and responses dropped because an earlier packet is missing.
    RxOutOfSequence = 27,
    /// Requests and responses that had arrived before.
    RxDuplicates = 28,
    /// Frames dropped because too many were waiting for the device.
    RxOverflow = 29,
    /// Request packets that were sent again.
    TxRetransmitted = 30,
}

/// Room for counters. Slots that no `Counter` names are zero.
pub const COUNTER_SLOTS: usize = 32;

/// A port's counters since the session began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Counters {
    /// Indexed by `Counter`.
    pub values: [u64; COUNTER_SLOTS],
}
