//! What lives in shared memory: doorbells, work requests and completions.
//!
//! Every ring entry starts with a 32-bit stamp. Indices count from zero and wrap at 2^32; entry
//! `i` lies in slot `i % entries`, and is there once its stamp is `i | STAMP_VALID`. The producer
//! writes the stamp last, so no producer index is shared.

use strum::{Display, EnumIter, FromRepr};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{ExtentList, Notice};

/// Set in every stamp, so that zeroed memory holds no entry.
pub const STAMP_VALID: u32 = 0x8000_0000;

/// How many bytes of the next level one summary byte stands for.
pub const DOORBELL_FANOUT: usize = 64;
/// The number of group bytes.
pub const DOORBELL_GROUPS: usize = 4096;
/// The number of doorbells in a context.
pub const DOORBELLS: usize = 262_144;

/// A context's doorbells. To ring doorbell `d`, store 1 to `queues[d]`, `groups[d / 64]` and
/// `summary[d / 4096]` in that order; then, after a full barrier, read `sleep`.
#[repr(C)]
pub struct DoorbellArea {
    /// Odd while the device sleeps and must be notified, once for each value. The device writes it.
    pub sleep: u32,
    /// Must be zero.
    pub reserved: [u8; 124],
    /// Nonzero if one of 64 groups may have been rung.
    pub summary: [u8; DOORBELL_FANOUT],
    /// Must be zero.
    pub reserved2: [u8; 64],
    /// For a context with `CONTEXT_SANITIZED`.
    pub notice: Notice,
    /// Must be zero.
    pub reserved3: [u8; 3712],
    /// Nonzero if one of 64 doorbells may have been rung.
    pub groups: [u8; DOORBELL_GROUPS],
    /// Nonzero if the queue wants attention.
    pub queues: [u8; DOORBELLS],
}

/// The part of a queue pair's buffer that the device writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct QpControl {
    /// Nonzero in the error state, where posting a receive must ring the QP's doorbell.
    pub flushing: u32,
}

/// The part of a shared receive queue's buffer that the device writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SrqControl {
    /// The index of the next request that the device will take. Earlier slots are free.
    pub consumer: u32,
}

/// In `CqControl::arm`: notify on a solicited receive or an error.
pub const ARM_SOLICITED: u64 = 1 << 32;
/// In `CqControl::arm`: notify on any completion.
pub const ARM_NEXT: u64 = 1 << 33;
/// In `CqControl::arm`: where the count of arming requests starts.
pub const ARM_SEQUENCE_SHIFT: u32 = 34;

/// The part of a completion queue's buffer that the guest writes.
#[repr(C)]
pub struct CqControl {
    /// The index of the next completion that the guest will take.
    pub consumer: u32,
    /// Must be zero.
    pub reserved: [u8; 60],
    /// The index of the first completion that may cause the event, one `ARM_*` kind and a new
    /// sequence number, in one store.
    pub arm: u64,
    /// Must be zero.
    pub reserved2: [u8; 56],
}

/// What a send request does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr, Display, EnumIter)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[repr(u8)]
pub enum WrOpcode {
    /// WRITE.
    RdmaWrite = 0,
    /// WRITE that also takes a receive, for the immediate data.
    RdmaWriteWithImm = 1,
    /// SEND.
    Send = 2,
    /// SEND with immediate data.
    SendWithImm = 3,
    /// READ.
    RdmaRead = 4,
    /// Compare-and-swap. Has an `AtomicOperands`.
    AtomicCmpAndSwp = 5,
    /// Fetch-and-add. Has an `AtomicOperands`.
    AtomicFetchAndAdd = 6,
    /// Invalidates the local key in `rkey`.
    LocalInv = 7,
    /// Binds a window, giving it the key in `rkey`. Has a `BindOperands`.
    BindMw = 8,
    /// SEND that invalidates the peer's key in `immediate`.
    SendWithInv = 9,
    /// A large send. Has `header_length` bytes of header.
    Tso = 10,
    /// FLUSH. Has a `FlushOperands`.
    Flush = 14,
    /// ATOMIC WRITE of eight inline bytes.
    AtomicWrite = 15,
    /// Fast registration, giving the region the key in `rkey`. Has a `RegOperands`.
    RegMr = 32,
}

/// Wait for earlier READs and atomics.
pub const SEND_FENCE: u8 = 1 << 0;
/// Write a completion on success too.
pub const SEND_SIGNALED: u8 = 1 << 1;
/// Mark the peer's completion as solicited.
pub const SEND_SOLICITED: u8 = 1 << 2;
/// The entry ends in data, not in `Sge`s.
pub const SEND_INLINE: u8 = 1 << 3;
/// On a raw packet QP, or for IPoIB on a UD QP: fill in the IPv4, TCP and UDP checksums.
pub const SEND_IP_CSUM: u8 = 1 << 4;

/// Starts an entry of a send ring. After it come, each only where it applies:
/// 1. an `Address`, on `Ud`, `Smi` and `Gsi` QPs;
/// 2. the opcode's operands, or the header of a large send padded to a multiple of 16 bytes;
/// 3. `count` `Sge`s, or `count` bytes of inline data.
///
/// Fields that the opcode and the transport have no use for are ignored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SendEntry {
    /// The entry's index with `STAMP_VALID`, written last.
    pub stamp: u32,
    /// A `WrOpcode`.
    pub opcode: u8,
    /// `SEND_*`.
    pub flags: u8,
    /// The number of `Sge`s or inline bytes.
    pub count: u16,
    /// Comes back in the completion.
    pub wr_id: u64,
    /// Where a WRITE, READ, atomic or FLUSH acts.
    pub remote_address: u64,
    /// The key for `remote_address`, or the key that a local operation acts on.
    pub rkey: u32,
    /// Immediate data, which passes unchanged; or the key that the peer invalidates.
    pub immediate: u32,
    /// A datagram's destination QP, or the SRQ that an XRC request goes to.
    pub remote_number: u32,
    /// A datagram's Q_Key; with the top bit set, the QP's own is used.
    pub qkey: u32,
    /// The most payload in each piece of a large send.
    pub mss: u16,
    /// The bytes of header in a large send.
    pub header_length: u16,
    /// Must be zero.
    pub reserved: u32,
}

/// A piece of a registered region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Sge {
    /// The first byte, as the region names it.
    pub address: u64,
    /// The number of bytes. An empty entry is skipped, whatever its key.
    pub length: u32,
    /// The region's key.
    pub lkey: u32,
}

/// The operands of an atomic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct AtomicOperands {
    /// What to compare with, or what to add.
    pub compare_add: u64,
    /// What to store if the comparison holds.
    pub swap: u64,
}

/// Flush to global visibility.
pub const FLUSH_GLOBAL: u8 = 1 << 0;
/// Flush to persistence.
pub const FLUSH_PERSISTENT: u8 = 1 << 1;

/// The operands of a FLUSH.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct FlushOperands {
    /// The number of bytes.
    pub length: u64,
    /// `FLUSH_*`.
    pub placement: u8,
    /// 1 flushes the whole region, 0 the range.
    pub whole_region: u8,
    /// Must be zero.
    pub reserved: [u8; 6],
}

/// The operands of a window's bind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct BindOperands {
    /// The window's first byte, as the region names it.
    pub address: u64,
    /// The number of bytes; zero unbinds a window of type 1.
    pub length: u64,
    /// Any key of the window. The new key may differ from it in the low 8 bits only.
    pub window: u32,
    /// The region's key.
    pub lkey: u32,
    /// The remote `ACCESS_*` rights, and `ACCESS_ZERO_BASED`.
    pub access: u32,
    /// The type that the window must have: 1 for the bind verb, 2 for a posted request, 0 for either.
    pub kind: u32,
}

/// The operands of a fast registration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RegOperands {
    /// Exactly the region's bytes. The device reads the list when the request runs.
    pub extents: ExtentList,
    /// The address by which requests name the first byte.
    pub iova: u64,
    /// `ACCESS_*`.
    pub access: u32,
    /// Must be zero.
    pub reserved: u32,
}

/// Starts an entry of a receive ring. `count` `Sge`s follow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RecvEntry {
    /// The entry's index with `STAMP_VALID`, written last.
    pub stamp: u32,
    /// The number of `Sge`s.
    pub count: u16,
    /// Must be zero.
    pub reserved: u16,
    /// Comes back in the completion.
    pub wr_id: u64,
}

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr, Display)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[repr(u8)]
pub enum WcStatus {
    /// It worked.
    Success = 0,
    /// The message doesn't fit the buffers, or the transport.
    LocLenErr = 1,
    /// The request is malformed, or not allowed on this QP.
    LocQpOpErr = 2,
    /// A local key doesn't grant the access.
    LocProtErr = 4,
    /// The QP had failed before the request's turn.
    WrFlushErr = 5,
    /// A bind, fast registration or local invalidation was refused.
    MwBindErr = 6,
    /// The response made no sense.
    BadRespErr = 7,
    /// An incoming WRITE with immediate data broke the protection rules.
    LocAccessErr = 8,
    /// The responder found the request invalid.
    RemInvReqErr = 9,
    /// The remote key doesn't grant the access.
    RemAccessErr = 10,
    /// The responder failed through no fault of the request.
    RemOpErr = 11,
    /// Nobody answered.
    RetryExcErr = 12,
    /// The responder never had a receive.
    RnrRetryExcErr = 13,
    /// The device failed.
    FatalErr = 19,
    /// Anything else.
    GeneralErr = 21,
}

/// What completed, numbered as libibverbs does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr, Display)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[repr(u8)]
pub enum WcOpcode {
    /// A SEND.
    Send = 0,
    /// A WRITE.
    RdmaWrite = 1,
    /// A READ.
    RdmaRead = 2,
    /// A compare-and-swap.
    CompSwap = 3,
    /// A fetch-and-add.
    FetchAdd = 4,
    /// A bind.
    BindMw = 5,
    /// A local invalidation.
    LocalInv = 6,
    /// A large send.
    Tso = 7,
    /// A FLUSH.
    Flush = 8,
    /// An ATOMIC WRITE.
    AtomicWrite = 9,
    /// A fast registration.
    RegMr = 32,
    /// A receive that a SEND or a frame filled.
    Recv = 128,
    /// A receive that a WRITE with immediate data took.
    RecvRdmaWithImm = 129,
}

/// The buffer starts with 40 bytes of network header.
pub const WC_GRH: u8 = 1 << 0;
/// `immediate` holds immediate data.
pub const WC_WITH_IMM: u8 = 1 << 1;
/// The frame holds TCP or UDP over IP, and its checksums are right.
pub const WC_IP_CSUM_OK: u8 = 1 << 2;
/// `immediate` holds the key that the SEND invalidated.
pub const WC_WITH_INV: u8 = 1 << 3;

/// The ring that a completed request came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr, Display)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[repr(u8)]
pub enum WcQueue {
    /// The QP's send ring: its slots up to and including `index` are free.
    Send = 0,
    /// The QP's receive ring: likewise.
    Recv = 1,
    /// The QP's shared receive queue.
    Srq = 2,
    /// An XRC SRQ, whose cookie the completion holds in place of a QP's.
    XrcSrq = 3,
}

/// The network header of a datagram, numbered as RoCE adapters report it in a completion's `sl`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr, Display)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[repr(u8)]
pub enum Network {
    /// A GRH.
    RoceV1 = 0,
    /// An IPv6 header.
    RoceV2Ipv6 = 1,
    /// Twenty zero bytes and an IPv4 header.
    RoceV2Ipv4 = 2,
    /// A GRH if the completion has `WC_GRH`. Connected receives on InfiniBand have this value too.
    Infiniband = 3,
}

/// The room for the network header before a datagram's payload.
pub const GRH_BYTES: u32 = 40;
/// The destination QP of a multicast datagram.
pub const MULTICAST_QP_NUM: u32 = 0x00ff_ffff;

/// An entry of a completion ring.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Completion {
    /// The entry's index with `STAMP_VALID`, written last.
    pub stamp: u32,
    /// A `WcOpcode`.
    pub opcode: u8,
    /// A `WcStatus`.
    pub status: u8,
    /// `WC_*`.
    pub flags: u8,
    /// A `WcQueue`.
    pub queue: u8,
    /// From the request.
    pub wr_id: u64,
    /// From `CreateQp` or `CreateSrq`.
    pub cookie: u64,
    /// The device's clock, if the queue has `CQ_TIMESTAMPS`.
    pub timestamp: u64,
    /// The length of the message, with any network header.
    pub byte_len: u32,
    /// See `WC_WITH_IMM` and `WC_WITH_INV`.
    pub immediate: u32,
    /// The local QP.
    pub qp_num: u32,
    /// The QP that sent what was received.
    pub src_qp: u32,
    /// The request's index in its ring.
    pub index: u32,
    /// The `CauseCode` of a failure, for `vendor_err`.
    pub cause: u16,
    /// A received datagram's VLAN ID with the priority in the top 3 bits, or `NO_VLAN`.
    pub vlan: u16,
    /// A received datagram's source MAC address; or an `InfinibandSource`.
    pub smac: [u8; 6],
    /// The QP's port.
    pub port: u8,
    /// A received datagram's `Network`.
    pub network: u8,
}
