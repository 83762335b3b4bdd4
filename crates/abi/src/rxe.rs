//! The second ring format: that of rdma-core's provider for Soft-RoCE, which Linux fixes in
//! `rdma_user_rxe.h`. Every queue of a context with `CONTEXT_RXE_RINGS` has it.
//!
//! A ring starts at a page with an `RxeHeader`, and its entries follow at once, so they may straddle
//! pages. Both indices are masked with `entries - 1`. The ring is empty when they are equal, and full
//! when the producer's is one behind the consumer's. The provider leaves stale bytes in the fields
//! that a request has no use for, so the device ignores those, reserved ones included.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{
    CAP_ATOMIC, CAP_ATOMIC_WRITE, CAP_FLUSH, CAP_MULTICAST, CAP_ODP, CAP_RESIZE, CAP_SRQ, CAP_UC,
    CAP_WINDOWS,
};

/// In `CreateContext::flags`: the context's rings have this format. It can't be privileged.
pub const CONTEXT_RXE_RINGS: u32 = 1 << 2;

/// The `CAP_*` that such a context can use.
pub const RXE_CAPABILITIES: u64 = CAP_UC
    | CAP_SRQ
    | CAP_ATOMIC
    | CAP_FLUSH
    | CAP_ATOMIC_WRITE
    | CAP_WINDOWS
    | CAP_MULTICAST
    | CAP_RESIZE
    | CAP_ODP;

/// Precedes a ring's first entry. `arm` and `produced` lie in what the provider takes for padding.
#[repr(C)]
pub struct RxeHeader {
    /// The logarithm of the stride, for the provider.
    pub log2_stride: u32,
    /// `entries - 1`, for the provider.
    pub index_mask: u32,
    /// Unused.
    pub reserved: [u8; 56],
    /// Of a CQ: as `CqControl::arm`, with an index that counts as `produced` does.
    pub arm: u64,
    /// Unused.
    pub reserved2: [u8; 56],
    /// The slot that the producer fills next.
    pub producer: u32,
    /// Of a CQ: `producer` before it was masked. The device writes this one first.
    pub produced: u32,
    /// Unused.
    pub reserved3: [u8; 120],
    /// Of a CQ: the slot that the program reads next. Of another ring: the device adds one for each
    /// slot that it frees, so a start at `capacity + 1` makes the ring full at that capacity.
    pub consumer: u32,
    /// Unused.
    pub reserved4: [u8; 124],
}

/// Ends a request. `count` `Sge`s follow, or `length` bytes of inline data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RxeData {
    /// The bytes of inline data, or of a FLUSH.
    pub length: u32,
    /// Unused.
    pub reserved: [u32; 2],
    /// The number of `Sge`s. A send with none and a `length` is inline, whatever its flags.
    pub count: u32,
    /// Unused.
    pub reserved2: [u32; 2],
}

/// Starts an entry of a send ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RxeSendEntry {
    /// Comes back in the completion.
    pub wr_id: u64,
    /// Unused.
    pub reserved: u32,
    /// A `WrOpcode`.
    pub opcode: u32,
    /// `SEND_*`.
    pub flags: u32,
    /// Immediate data, or the key to invalidate.
    pub immediate: u32,
    /// Starts with an `RxeDatagram`, `RxeRdma`, `RxeAtomic`, `RxeFlush` or `RxeBind`.
    pub operands: [u8; 64],
    /// Unused.
    pub reserved2: [u8; 96],
    /// What follows.
    pub data: RxeData,
}

/// In `RxeDatagram::ah_number`: the low 16 bits are a LID, and there is no GRH.
pub const RXE_AH_LID: u32 = 0x8000_0000;
/// Where its four bits of service level start.
pub const RXE_AH_SL_SHIFT: u32 = 16;
/// Where its seven source path bits start.
pub const RXE_AH_PATH_BITS_SHIFT: u32 = 20;

/// The destination of a datagram. The provider fills in the address if its handle has the number zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RxeDatagram {
    /// The destination QP.
    pub remote_number: u32,
    /// The Q_Key; with the top bit set, the QP's own is used.
    pub qkey: u32,
    /// Unused.
    pub reserved: u32,
    /// Zero, or on an InfiniBand port the whole address: see `RXE_AH_LID`.
    pub ah_number: u32,
    /// Unused.
    pub reserved1: [u8; 16],
    /// The source port.
    pub port: u8,
    /// Unused.
    pub reserved2: u8,
    /// The destination MAC address, as the provider resolved it.
    pub dmac: [u8; 6],
    /// The destination GID.
    pub dgid: [u8; 16],
    /// The flow label, of which the low 20 bits count.
    pub flow_label: u32,
    /// The source GID's entry in the port's table.
    pub sgid_index: u8,
    /// The hop limit.
    pub hop_limit: u8,
    /// The traffic class.
    pub traffic_class: u8,
    /// Unused.
    pub reserved3: u8,
}

/// The operands of a WRITE, a READ or an ATOMIC WRITE.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RxeRdma {
    /// Where it acts.
    pub remote_address: u64,
    /// The key for that.
    pub rkey: u32,
    /// Unused.
    pub reserved: u32,
}

/// The operands of an atomic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RxeAtomic {
    /// Where it acts.
    pub remote_address: u64,
    /// What to compare with, or what to add.
    pub compare_add: u64,
    /// What to store if the comparison holds.
    pub swap: u64,
    /// The key for `remote_address`.
    pub rkey: u32,
    /// Unused.
    pub reserved: u32,
}

/// The operands of a FLUSH. Its length is `RxeData::length`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RxeFlush {
    /// Where it acts.
    pub remote_address: u64,
    /// Unused.
    pub reserved: u32,
    /// The key for `remote_address`.
    pub rkey: u32,
    /// `FLUSH_*`.
    pub placement: u8,
    /// 1 flushes the whole region, 0 the range.
    pub whole_region: u8,
    /// Unused.
    pub reserved2: [u8; 6],
}

/// The operands of a bind, for a window of either type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RxeBind {
    /// The window's first byte, as the region names it.
    pub address: u64,
    /// The number of bytes.
    pub length: u64,
    /// The region's key.
    pub lkey: u32,
    /// Any key of the window.
    pub window: u32,
    /// The window's new key.
    pub rkey: u32,
    /// The remote `ACCESS_*` rights, and `ACCESS_ZERO_BASED`.
    pub access: u32,
}

/// Starts an entry of a receive ring.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RxeRecvEntry {
    /// Comes back in the completion.
    pub wr_id: u64,
    /// Unused.
    pub reserved: u64,
    /// What follows.
    pub data: RxeData,
}

/// An entry of a completion ring, which the provider hands out as a `struct ibv_wc`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RxeCompletion {
    /// From the request.
    pub wr_id: u64,
    /// A `WcStatus`.
    pub status: u32,
    /// A `WcOpcode`.
    pub opcode: u32,
    /// The `CauseCode` of a failure.
    pub cause: u32,
    /// The length of the message, with any network header.
    pub byte_len: u32,
    /// See `WC_WITH_IMM` and `WC_WITH_INV`.
    pub immediate: u32,
    /// The local QP.
    pub qp_num: u32,
    /// The QP that sent what was received.
    pub src_qp: u32,
    /// `WC_*`.
    pub flags: u32,
    /// As in `InfinibandSource`; zero on Ethernet.
    pub pkey_index: u16,
    /// Likewise.
    pub slid: u16,
    /// The service level; on Ethernet, a received datagram's `Network`.
    pub sl: u8,
    /// As in `InfinibandSource`; zero on Ethernet.
    pub dlid_path_bits: u8,
    /// The QP's port.
    pub port: u8,
    /// Zero.
    pub reserved3: u8,
}
