//! Work requests and completions, whatever the ring that they travel in.

use strum::IntoEnumIterator;
use vrdma_abi::{
    Address, AtomicOperands, BindOperands, FlushOperands, InfinibandSource, NO_VLAN, Network,
    RegOperands, SendLimits, Sge, WcOpcode, WcQueue, WcStatus, WrOpcode,
};

use super::{Cause, Mac, MemoryKey, QpNum, SendFlags, WcFlags};

/// The part of a send request that depends on the opcode.
#[derive(Clone, Copy)]
pub enum Operands {
    None,
    Atomic(AtomicOperands),
    Flush(FlushOperands),
    Bind(BindOperands),
    Reg(RegOperands),
}

/// The daemon's own copy of a send request. Fields that its opcode has no use for hold anything.
pub struct SendWr {
    pub wr_id: u64,
    /// Its place in its ring.
    pub index: u32,
    pub opcode: WrOpcode,
    pub flags: SendFlags,
    pub remote_address: u64,
    /// The key for `remote_address`, or the key that a local operation acts on.
    pub rkey: MemoryKey,
    /// Immediate data, or the key that the peer invalidates.
    pub immediate: u32,
    /// A datagram's destination QP, or the SRQ that an XRC request goes to.
    pub remote_number: u32,
    pub qkey: u32,
    /// A datagram's address vector.
    pub address: Address,
    pub mss: u16,
    pub operands: Operands,
    pub sges: Vec<Sge>,
    /// The inline data, or the header of a large send.
    pub bytes: Vec<u8>,
    /// The sum of the gather list, or the length of the inline data.
    pub length: u64,
}

impl Default for SendWr {
    fn default() -> Self {
        Self {
            wr_id: 0,
            index: 0,
            opcode: WrOpcode::Send,
            flags: SendFlags::empty(),
            remote_address: 0,
            rkey: MemoryKey(0),
            immediate: 0,
            remote_number: 0,
            qkey: 0,
            address: Address::default(),
            mss: 0,
            operands: Operands::None,
            sges: Vec::new(),
            bytes: Vec::new(),
            length: 0,
        }
    }
}

/// The kinds of message that counters tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MessageKind {
    Send,
    Write,
    Read,
    /// Compare-and-swap and fetch-and-add.
    Atomic,
    /// FLUSH and ATOMIC WRITE.
    Placement,
}

impl MessageKind {
    /// Whether the data travels from the responder to the requester.
    #[inline]
    pub fn fetches(self) -> bool {
        matches!(self, Self::Read | Self::Atomic)
    }

    /// Whether it counts against `max_rd_atomic` and `max_dest_rd_atomic`.
    #[inline]
    pub fn is_rd_atomic(self) -> bool {
        !matches!(self, Self::Send | Self::Write)
    }
}

impl SendWr {
    /// Nothing for a local operation.
    #[inline]
    pub fn kind(&self) -> Option<MessageKind> {
        use WrOpcode as R;
        Some(match self.opcode {
            R::Send | R::SendWithImm | R::SendWithInv | R::Tso => MessageKind::Send,
            R::RdmaWrite | R::RdmaWriteWithImm => MessageKind::Write,
            R::RdmaRead => MessageKind::Read,
            R::AtomicCmpAndSwp | R::AtomicFetchAndAdd => MessageKind::Atomic,
            R::Flush | R::AtomicWrite => MessageKind::Placement,
            R::LocalInv | R::BindMw | R::RegMr => return None,
        })
    }
}

/// A SEND, a WRITE or a READ with one gather element, and nothing else to it.
#[derive(Clone, Copy)]
pub struct SimpleWr {
    pub wr_id: u64,
    pub opcode: WrOpcode,
    pub kind: MessageKind,
    pub completes_as: WcOpcode,
    pub flags: SendFlags,
    pub remote_address: u64,
    pub rkey: MemoryKey,
    pub sge: Sge,
}

/// What the requests of one send queue may ask. Every ring format checks them with this.
pub struct SendCaps {
    pub limits: SendLimits,
    /// A bit for each opcode that is allowed.
    opcodes: u64,
}

impl SendCaps {
    pub fn new(limits: SendLimits) -> Self {
        let allowed = |opcode: &WrOpcode| opcode.is_allowed(limits.qp_type, limits.capabilities);
        let bits = WrOpcode::iter().filter(allowed).map(|op| 1 << op as u8);
        let opcodes = bits.sum();
        Self { limits, opcodes }
    }

    /// Checks a request that has `count` gather elements or inline bytes.
    #[inline]
    pub fn check(&self, opcode: WrOpcode, flags: SendFlags, count: u32) -> Result<(), Cause> {
        if self.opcodes & 1 << opcode as u8 == 0 {
            return Err(Cause::Unsupported("this opcode"));
        }
        if !flags.contains(SendFlags::INLINE) {
            return Cause::check_limit("max_send_sge", count, self.limits.max_sge);
        }
        if !opcode.info().may_be_inline {
            return Err(Cause::Unsupported("inline data with this opcode"));
        }
        Cause::check_limit("max_inline_data", count, self.limits.max_inline(opcode))
    }
}

/// The daemon's own copy of a receive request.
#[derive(Default)]
pub struct RecvWr {
    pub wr_id: u64,
    /// Its place in its ring.
    pub index: u32,
    pub well_formed: bool,
    pub sges: Vec<Sge>,
}

/// Why a work request completes with an error.
#[derive(Clone, Copy, Debug)]
pub struct Failure {
    pub status: WcStatus,
    pub cause: Cause,
}

impl Failure {
    /// For `map_err`.
    pub fn with(status: WcStatus) -> impl Fn(Cause) -> Self {
        move |cause| Self { status, cause }
    }
}

/// A completion, before a ring format lays it out.
#[derive(Clone, Copy)]
pub struct WorkCompletion {
    pub opcode: WcOpcode,
    pub status: WcStatus,
    /// The number of a failure's cause.
    pub vendor_err: u16,
    pub flags: WcFlags,
    /// It raises the event of a CQ that is armed for solicited completions only.
    pub solicited: bool,
    pub wr_id: u64,
    pub byte_len: u32,
    /// See `WcFlags::WITH_IMM` and `WcFlags::WITH_INV`.
    pub immediate: u32,
    pub qp_num: QpNum,
    pub src_qp: QpNum,
    pub port: u8,
    pub timestamp: u64,
    /// The ring that the request came from.
    pub queue: WcQueue,
    /// The request's place there.
    pub index: u32,
    /// What the guest calls that ring's owner.
    pub cookie: u64,
    /// A datagram's VLAN ID and priority, or `NO_VLAN`.
    pub vlan: u16,
    /// A datagram's source, or an `InfinibandSource`.
    pub smac: Mac,
    /// A datagram's network header.
    pub network: Network,
}

impl WorkCompletion {
    /// A success that says nothing else yet.
    #[inline]
    pub fn new(opcode: WcOpcode, byte_len: u32) -> Self {
        Self {
            opcode,
            status: WcStatus::Success,
            vendor_err: 0,
            flags: WcFlags::empty(),
            solicited: false,
            wr_id: 0,
            byte_len,
            immediate: 0,
            qp_num: QpNum(0),
            src_qp: QpNum(0),
            port: 0,
            timestamp: 0,
            queue: WcQueue::Send,
            index: 0,
            cookie: 0,
            vlan: NO_VLAN,
            smac: Mac([0; 6]),
            network: Network::RoceV1,
        }
    }

    /// Says where a message on InfiniBand has come from.
    #[inline]
    pub fn set_source(&mut self, source: InfinibandSource) {
        (self.smac, self.network) = (Mac(zerocopy::transmute!(source)), Network::Infiniband);
    }

    /// The same completion, as an error.
    pub fn failed(self, failure: Failure) -> Self {
        Self {
            status: failure.status,
            vendor_err: failure.cause.code() as u16,
            solicited: true,
            ..self
        }
    }
}
