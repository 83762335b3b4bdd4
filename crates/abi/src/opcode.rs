//! The opcode table, and the sizes of ring entries that follow from it.

use strum::IntoEnumIterator;

use crate::QpType::{self, Gsi, RawPacket, Rc, Smi, Uc, Ud, XrcIni, XrcTgt};
use crate::{
    Address, AtomicOperands, BindOperands, CAP_ATOMIC, CAP_ATOMIC_WRITE, CAP_FAST_REG, CAP_FLUSH,
    CAP_RAW_PACKET, CAP_TSO, CAP_UC, CAP_WINDOWS, CAP_XRC, FlushOperands, RecvEntry, RegOperands,
    SendEntry, Sge, TSO_HEADER_ALIGNMENT, WcOpcode, WrOpcode,
};

/// The length of an ATOMIC WRITE, whose data may be inline whatever the QP's `max_inline_data`.
pub const ATOMIC_WRITE_BYTES: u16 = 8;

/// One row of the opcode table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpcodeInfo {
    /// The types of QP that allow the opcode.
    pub transports: &'static [QpType],
    /// The `CAP_*` that the device must have, or zero.
    pub capability: u64,
    /// The entry ends in `Sge`s or inline data. Otherwise its `count` is ignored.
    pub has_data: bool,
    /// `SEND_INLINE` is allowed. Without data it has no effect.
    pub may_be_inline: bool,
    /// The size of the operands. The header of a large send is not counted.
    pub operand_bytes: usize,
    /// The opcode of the requester's completion.
    pub completes_as: WcOpcode,
}

impl WrOpcode {
    /// The opcode's row of the table.
    #[inline]
    #[rustfmt::skip]
    pub const fn info(self) -> OpcodeInfo {
        use WcOpcode as C;
        const RELIABLE: &[QpType] = &[Rc, XrcIni];
        const CONNECTED: &[QpType] = &[Rc, XrcIni, Uc];
        const VERBS: &[QpType] = &[Rc, XrcIni, Uc, Ud, Gsi];
        const ANY: &[QpType] = &[Rc, XrcIni, Uc, Ud, Smi, Gsi, RawPacket];
        const LARGE: &[QpType] = &[Rc, Uc, Ud, RawPacket];
        const ATOMIC: usize = size_of::<AtomicOperands>();
        const FLUSH: usize = size_of::<FlushOperands>();
        const BIND: usize = size_of::<BindOperands>();
        const REG: usize = size_of::<RegOperands>();
        let (transports, capability, has_data, may_be_inline, operand_bytes, completes_as) = match self {
            Self::Send              => (ANY,       0,                true,  true,  0,      C::Send),
            Self::SendWithImm       => (VERBS,     0,                true,  true,  0,      C::Send),
            Self::SendWithInv       => (CONNECTED, 0,                true,  true,  0,      C::Send),
            Self::Tso               => (LARGE,     CAP_TSO,          true,  false, 0,      C::Tso),
            Self::RdmaWrite         => (CONNECTED, 0,                true,  true,  0,      C::RdmaWrite),
            Self::RdmaWriteWithImm  => (CONNECTED, 0,                true,  true,  0,      C::RdmaWrite),
            Self::RdmaRead          => (RELIABLE,  0,                true,  false, 0,      C::RdmaRead),
            Self::AtomicCmpAndSwp   => (RELIABLE,  CAP_ATOMIC,       true,  false, ATOMIC, C::CompSwap),
            Self::AtomicFetchAndAdd => (RELIABLE,  CAP_ATOMIC,       true,  false, ATOMIC, C::FetchAdd),
            Self::AtomicWrite       => (RELIABLE,  CAP_ATOMIC_WRITE, true,  true,  0,      C::AtomicWrite),
            Self::Flush             => (RELIABLE,  CAP_FLUSH,        false, true,  FLUSH,  C::Flush),
            Self::LocalInv          => (CONNECTED, 0,                false, true,  0,      C::LocalInv),
            Self::BindMw            => (CONNECTED, CAP_WINDOWS,      false, true,  BIND,   C::BindMw),
            Self::RegMr             => (CONNECTED, CAP_FAST_REG,     false, true,  REG,    C::RegMr),
        };
        OpcodeInfo { transports, capability, has_data, may_be_inline, operand_bytes, completes_as }
    }

    /// Whether a device with these `CAP_*` takes the opcode on this type of QP.
    #[inline]
    pub fn is_allowed(self, qp_type: QpType, capabilities: u64) -> bool {
        let info = self.info();
        info.transports.contains(&qp_type) && info.capability & !capabilities == 0
    }
}

impl QpType {
    /// The `CAP_*` that a program needs to make such a QP, or zero.
    pub const fn capability(self) -> u64 {
        match self {
            Smi | Gsi | Rc | Ud => 0,
            Uc => CAP_UC,
            RawPacket => CAP_RAW_PACKET,
            XrcIni | XrcTgt => CAP_XRC,
        }
    }
}

/// What the entries of a QP's send ring may hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendLimits {
    /// The transport.
    pub qp_type: QpType,
    /// The device's `CAP_*`.
    pub capabilities: u64,
    /// The most `Sge`s.
    pub max_sge: u16,
    /// The most inline bytes.
    pub max_inline_data: u16,
    /// The most header bytes in a large send.
    pub max_tso_header: u16,
}

impl SendLimits {
    /// The most inline bytes in a request with this opcode.
    #[inline]
    pub fn max_inline(&self, opcode: WrOpcode) -> u16 {
        match opcode {
            WrOpcode::AtomicWrite => self.max_inline_data.max(ATOMIC_WRITE_BYTES),
            _ if opcode.info().may_be_inline => self.max_inline_data,
            _ => 0,
        }
    }

    /// The size of the longest entry.
    pub fn entry_size(&self) -> usize {
        let sges = usize::from(self.max_sge) * size_of::<Sge>();
        let body = |opcode: WrOpcode| {
            let info = opcode.info();
            let header = usize::from(opcode == WrOpcode::Tso) * usize::from(self.max_tso_header);
            let data = usize::from(info.has_data) * sges.max(self.max_inline(opcode).into());
            info.operand_bytes + header.next_multiple_of(TSO_HEADER_ALIGNMENT as usize) + data
        };
        let allowed =
            WrOpcode::iter().filter(|opcode| opcode.is_allowed(self.qp_type, self.capabilities));
        let address = usize::from(self.qp_type.is_datagram()) * size_of::<Address>();
        size_of::<SendEntry>() + address + allowed.map(body).max().unwrap_or(0)
    }
}

/// The size of the longest entry of a receive ring.
pub const fn recv_entry_size(max_sge: usize) -> usize {
    size_of::<RecvEntry>() + max_sge * size_of::<Sge>()
}
