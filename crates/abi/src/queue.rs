//! Commands for completion queues, shared receive queues and queue pairs.

use strum::{Display, EnumIter, FromRepr};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::ExtentList;

/// The smallest ring entry.
pub const MIN_STRIDE: u32 = 32;
/// The largest ring entry.
pub const MAX_STRIDE: u32 = 2048;
/// A control block's offset is a multiple of this.
pub const CONTROL_ALIGNMENT: u32 = 64;
/// In a send entry, a large send's header is padded to a multiple of this.
pub const TSO_HEADER_ALIGNMENT: u32 = 16;

/// Where a ring lies in its queue's buffer. All zero if the queue has no such ring.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RingLayout {
    /// The first entry, a multiple of the stride.
    pub offset: u32,
    /// The number of entries, a power of two.
    pub entries: u32,
    /// Bytes an entry: a power of two from `MIN_STRIDE` to `MAX_STRIDE`.
    pub stride: u32,
}

/// The zeroed memory of a completion queue or shared receive queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct QueueBuffer {
    /// The buffer, in whole pages.
    pub extents: ExtentList,
    /// The ring in it.
    pub ring: RingLayout,
    /// The `CqControl` or `SrqControl` in it, a multiple of 64.
    pub control_offset: u32,
}

/// Fill in `Completion::timestamp`.
pub const CQ_TIMESTAMPS: u32 = 1 << 0;
/// Overwrite the oldest entry when full, and raise no error.
pub const CQ_IGNORE_OVERRUN: u32 = 1 << 1;

/// Makes a completion queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct CreateCq {
    /// The memory. The stride is the size of a `Completion`.
    pub buffer: QueueBuffer,
    /// One more unconsumed completion than this is an overrun. At most the ring's entries.
    pub capacity: u32,
    /// `CQ_*`.
    pub flags: u32,
}

/// Moves a queue to a new buffer. The device copies the control block and the pending entries,
/// which keep their indices. The guest must leave both buffers alone until the reply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ResizeQueue {
    /// The queue.
    pub handle: u32,
    /// The new capacity; no less than what is pending.
    pub capacity: u32,
    /// The new memory, with the old stride.
    pub buffer: QueueBuffer,
}

/// Makes a shared receive queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct CreateSrq {
    /// The memory.
    pub buffer: QueueBuffer,
    /// Comes back in the completions of an XRC SRQ.
    pub cookie: u64,
    /// The protection domain.
    pub pd: u32,
    /// The most requests that the guest will have posted. At most the ring's entries.
    pub capacity: u32,
    /// The most scatter entries in a request.
    pub max_sge: u32,
    /// The XRC domain, or zero for an ordinary SRQ.
    pub xrcd: u32,
    /// With an XRC domain, the completion queue; else zero.
    pub cq: u32,
    /// Must be zero.
    pub reserved: u32,
}

/// Asks for one `SrqLimitReached` event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ArmSrq {
    /// The queue.
    pub srq: u32,
    /// The event comes when fewer requests than this remain; zero disarms.
    pub limit: u32,
}

/// The state of a shared receive queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SrqInfo {
    /// As created or resized.
    pub capacity: u32,
    /// The armed limit, or zero.
    pub limit: u32,
}

/// The transport of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr, Display, EnumIter)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[repr(u8)]
pub enum QpType {
    /// QP 0 of an InfiniBand port. Privileged contexts only.
    Smi = 0,
    /// QP 1 of a port. Privileged contexts only.
    Gsi = 1,
    /// Reliable connection.
    Rc = 2,
    /// Unreliable connection.
    Uc = 3,
    /// Unreliable datagram.
    Ud = 4,
    /// Ethernet frames.
    RawPacket = 8,
    /// The sending end of an extended reliable connection: no receive queue.
    XrcIni = 9,
    /// The receiving end: an XRC domain, and no PD, CQ or buffer.
    XrcTgt = 10,
}

impl QpType {
    /// Whether each request names its own destination.
    #[inline]
    pub fn is_datagram(self) -> bool {
        matches!(self, Self::Ud | Self::Smi | Self::Gsi)
    }

    /// Whether it is a port's QP 0 or QP 1.
    #[inline]
    pub fn is_management(self) -> bool {
        matches!(self, Self::Smi | Self::Gsi)
    }

    /// Whether the peer acknowledges requests.
    #[inline]
    pub fn is_reliable(self) -> bool {
        matches!(self, Self::Rc | Self::XrcIni | Self::XrcTgt)
    }
}

/// The state of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr, Display)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[repr(u8)]
pub enum QpState {
    /// Nothing is configured, and the device reads neither ring.
    Reset = 0,
    /// Receives may be posted.
    Init = 1,
    /// Ready to receive.
    Rtr = 2,
    /// Ready to send.
    Rts = 3,
    /// The send queue is draining or drained.
    Sqd = 4,
    /// The send queue of an unreliable QP has failed.
    Sqe = 5,
    /// Every request is flushed.
    Err = 6,
}

/// Every send request gets a completion.
pub const QP_SIGNAL_ALL: u8 = 1 << 0;
/// The QP does not receive its own multicast datagrams.
pub const QP_BLOCK_MULTICAST_LOOPBACK: u8 = 1 << 1;
/// The QP carries IP over InfiniBand, so its messages count as frames. Privileged contexts only.
pub const QP_INTERFACE: u8 = 1 << 2;

/// Makes a queue pair, in the RESET state. Handles that its type has no use for are zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct CreateQp {
    /// Zeroed memory for the rings and the control block, in whole pages.
    pub buffer: ExtentList,
    /// Comes back in the QP's completions.
    pub cookie: u64,
    /// The send queue.
    pub send_ring: RingLayout,
    /// The receive queue; none with an SRQ.
    pub recv_ring: RingLayout,
    /// The `QpControl` in the buffer, a multiple of 64.
    pub control_offset: u32,
    /// The protection domain.
    pub pd: u32,
    /// The completion queue of sends. May be zero without a send ring.
    pub send_cq: u32,
    /// The completion queue of receives. May be zero without a receive ring or SRQ.
    pub recv_cq: u32,
    /// The shared receive queue, or zero.
    pub srq: u32,
    /// The XRC domain of an `XrcTgt`.
    pub xrcd: u32,
    /// The most gather entries in a send request.
    pub max_send_sge: u16,
    /// The most scatter entries in a receive request.
    pub max_recv_sge: u16,
    /// The most inline bytes in a send request.
    pub max_inline_data: u16,
    /// The most header bytes in a large send.
    pub max_tso_header: u16,
    /// A `QpType`.
    pub qp_type: u8,
    /// `QP_SIGNAL_ALL`, `QP_BLOCK_MULTICAST_LOOPBACK` and `QP_INTERFACE`.
    pub flags: u8,
    /// The port of an `Smi` or a `Gsi`; else zero.
    pub port: u8,
    /// Must be zero.
    pub reserved: [u8; 5],
}

/// An address vector. The VLAN and the RoCE version are those of the source GID.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Address {
    /// The destination GID.
    pub dgid: [u8; 16],
    /// The flow label, 20 bits.
    pub flow_label: u32,
    /// The destination MAC address, as the guest's kernel resolved it; or an `InfinibandPath`.
    pub dmac: [u8; 6],
    /// The source GID's entry in the port's table.
    pub sgid_index: u16,
    /// The source port.
    pub port: u8,
    /// The hop limit.
    pub hop_limit: u8,
    /// The traffic class.
    pub traffic_class: u8,
    /// The service level, which on Ethernet is the VLAN priority.
    pub sl: u8,
}

/// Whether an alternate path stands by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr, Display)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[repr(u8)]
pub enum MigrationState {
    /// It does not.
    Migrated = 0,
    /// It was just loaded.
    Rearm = 1,
    /// It does.
    Armed = 2,
}

/// The attributes of a queue pair, named as in the InfiniBand specification.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct QpAttributes {
    /// The primary path.
    pub address: Address,
    /// The alternate path, with its port.
    pub alt_address: Address,
    /// The Q_Key.
    pub qkey: u32,
    /// The next PSN expected.
    pub rq_psn: u32,
    /// The next PSN to send.
    pub sq_psn: u32,
    /// The peer's QP number.
    pub dest_qp_num: u32,
    /// The remote `ACCESS_*` rights of the peer.
    pub access: u32,
    /// The entry of the port's P_Key table.
    pub pkey_index: u16,
    /// A `QpState`.
    pub state: u8,
    /// The state that the caller takes the QP to be in.
    pub cur_state: u8,
    /// From 1 (256 bytes) to 5 (4096 bytes).
    pub path_mtu: u8,
    /// A `MigrationState`.
    pub migration_state: u8,
    /// 1 asks for `SqDrained` on the way to SQD.
    pub notify_drained: u8,
    /// In a reply: 1 while a message is still under way in SQD.
    pub sq_draining: u8,
    /// Outstanding READs and atomics as the requester.
    pub max_rd_atomic: u8,
    /// Outstanding READs and atomics as the responder.
    pub max_dest_rd_atomic: u8,
    /// The delay that an RNR NAK asks for, encoded.
    pub min_rnr_timer: u8,
    /// The port.
    pub port: u8,
    /// The ACK time-out is 4.096 us times two to this power; zero is for ever.
    pub timeout: u8,
    /// The same on the alternate path.
    pub alt_timeout: u8,
    /// Retries after a time-out.
    pub retry_count: u8,
    /// Retries after an RNR NAK; 7 is for ever.
    pub rnr_retry: u8,
    /// The same as `pkey_index` on the alternate path.
    pub alt_pkey_index: u16,
    /// Must be zero.
    pub reserved: u16,
}

/// Selects `state`.
pub const ATTR_STATE: u32 = 1 << 0;
/// Selects `cur_state`.
pub const ATTR_CUR_STATE: u32 = 1 << 1;
/// Selects `notify_drained`.
pub const ATTR_NOTIFY_DRAINED: u32 = 1 << 2;
/// Selects `access`.
pub const ATTR_ACCESS: u32 = 1 << 3;
/// Selects `pkey_index`.
pub const ATTR_PKEY_INDEX: u32 = 1 << 4;
/// Selects `port`.
pub const ATTR_PORT: u32 = 1 << 5;
/// Selects `qkey`.
pub const ATTR_QKEY: u32 = 1 << 6;
/// Selects `address`.
pub const ATTR_ADDRESS: u32 = 1 << 7;
/// Selects `path_mtu`.
pub const ATTR_PATH_MTU: u32 = 1 << 8;
/// Selects `timeout`.
pub const ATTR_TIMEOUT: u32 = 1 << 9;
/// Selects `retry_count`.
pub const ATTR_RETRY_COUNT: u32 = 1 << 10;
/// Selects `rnr_retry`.
pub const ATTR_RNR_RETRY: u32 = 1 << 11;
/// Selects `rq_psn`.
pub const ATTR_RQ_PSN: u32 = 1 << 12;
/// Selects `max_rd_atomic`.
pub const ATTR_MAX_RD_ATOMIC: u32 = 1 << 13;
/// Selects `alt_address`, `alt_timeout` and `alt_pkey_index`.
pub const ATTR_ALT_PATH: u32 = 1 << 14;
/// Selects `min_rnr_timer`.
pub const ATTR_MIN_RNR_TIMER: u32 = 1 << 15;
/// Selects `sq_psn`.
pub const ATTR_SQ_PSN: u32 = 1 << 16;
/// Selects `max_dest_rd_atomic`.
pub const ATTR_MAX_DEST_RD_ATOMIC: u32 = 1 << 17;
/// Selects `migration_state`.
pub const ATTR_MIGRATION_STATE: u32 = 1 << 18;
/// Selects `dest_qp_num`.
pub const ATTR_DEST_QP_NUM: u32 = 1 << 20;

/// Changes a queue pair. The device checks the transition and the mask; a failure changes nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ModifyQp {
    /// The queue pair.
    pub qp: u32,
    /// `ATTR_*`.
    pub mask: u32,
    /// The new values; those that the mask leaves out are ignored.
    pub attributes: QpAttributes,
}

/// Attaches a UD QP to a multicast group, or detaches it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Multicast {
    /// The group.
    pub gid: [u8; 16],
    /// The queue pair.
    pub qp: u32,
    /// Must be zero.
    pub reserved: u32,
}
