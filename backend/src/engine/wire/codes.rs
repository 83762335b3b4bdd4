//! The numbers in a packet's headers.

use vrdma_abi::QpType;

pub const ROCE_V1: u16 = 0x8915;
pub const ROCE_V2_PORT: u16 = 4791;
pub const NEXT_HEADER_BTH: u8 = 0x1b;
pub const LRH_BYTES: usize = 8;
pub const BTH_BYTES: usize = 12;
pub const ICRC_BYTES: usize = 4;

/// The top bits of an opcode, by the type of a QP that sends requests with them.
pub const SERVICES: [(QpType, u8); 4] = [
    (QpType::Rc, 0x00),
    (QpType::Uc, 0x20),
    (QpType::Ud, 0x60),
    (QpType::XrcIni, 0xa0),
];
pub const SERVICE_BITS: u8 = 0xe0;

/// The rest of the opcodes of a message's first, middle, last and only packet.
pub type Family = [u8; 4];
pub const SEND: Family = [0x00, 0x01, 0x02, 0x04];
pub const SEND_WITH_IMM: Family = [0x00, 0x01, 0x03, 0x05];
pub const SEND_WITH_INV: Family = [0x00, 0x01, 0x16, 0x17];
pub const WRITE: Family = [0x06, 0x07, 0x08, 0x0a];
pub const WRITE_WITH_IMM: Family = [0x06, 0x07, 0x09, 0x0b];
pub const READ_RESPONSE: Family = [0x0d, 0x0e, 0x0f, 0x10];
/// Whether the packet at each of those places starts its message, and whether it ends it.
pub const PLACES: [(bool, bool); 4] = [(true, false), (false, false), (false, true), (true, true)];

pub const READ: u8 = 0x0c;
pub const ACKNOWLEDGE: u8 = 0x11;
pub const ATOMIC_ACKNOWLEDGE: u8 = 0x12;
pub const COMPARE_SWAP: u8 = 0x13;
pub const FETCH_ADD: u8 = 0x14;
pub const FLUSH: u8 = 0x1c;
pub const ATOMIC_WRITE: u8 = 0x1d;

/// Bits of the base transport header's second byte.
pub const SOLICITED: u8 = 0x80;
pub const MIGRATED: u8 = 0x40;
/// The bit before the PSN.
pub const ACK_REQUEST: u32 = 1 << 31;

/// The kinds of syndrome. The rest of one has credits, a timer or a NAK's code.
pub const ACK: u8 = 0x00;
pub const RNR_NAK: u8 = 0x20;
pub const NAK: u8 = 0x60;
pub const SYNDROME_VALUE: u8 = 0x1f;
/// The device has no end-to-end flow control.
pub const NO_CREDITS: u8 = 0x1f;
pub const SEQUENCE_ERROR: u8 = 0;
