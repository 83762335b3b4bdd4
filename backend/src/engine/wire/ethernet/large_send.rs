//! Large send offload: makes a valid packet of a copy of the header and a piece of the payload.
//!
//! The result goes out as an ordinary SEND, so this knows nothing of the transport.

use vrdma_abi::{LAYER_IPV4, LAYER_TCP, LAYER_UDP};

use super::checksum::fill_checksums;
use super::headers::{Framing, Headers};
use crate::engine::types::Cause;

/// The most bytes in a piece with its header, which keeps every length within its field.
pub const MAX_PIECE: u32 = u16::MAX as u32;

const IPV4_LENGTH: usize = 2;
const IPV4_ID: usize = 4;
const IPV6_LENGTH: usize = 4;
const UDP_LENGTH: usize = 4;
const TCP_SEQUENCE: usize = 4;
const TCP_FLAGS: usize = 13;
const TCP_FIN: u8 = 0x01;
const TCP_PSH: u8 = 0x08;
const TCP_CWR: u8 = 0x80;

/// Edits `piece`, which is `header_length` bytes of header and then the bytes from `offset` on of a
/// payload of `total`.
pub fn finish_piece(
    (framing, piece): (Framing, &mut [u8]),
    header_length: usize,
    mss: u16,
    (offset, total): (u32, u32),
) -> Result<(), Cause> {
    let number = offset.checked_div(mss.into());
    let number = number.ok_or(Cause::Offload("has an MSS of 0"))?;
    let headers = Headers::parse(framing, &piece[..header_length])
        .filter(|headers| headers.has(LAYER_TCP | LAYER_UDP))
        .filter(|headers| headers.transport.end == header_length)
        .ok_or(Cause::Offload(match framing {
            Framing::Ethernet => {
                "has a header that is not exactly Ethernet, IPv4 or IPv6, and TCP or UDP"
            }
            Framing::Ipoib => {
                "has a header that is not exactly IPoIB, IPv4 or IPv6, and TCP or UDP"
            }
        }))?;
    let (ip, transport) = (headers.ip.start, headers.transport.start);
    if headers.has(LAYER_IPV4) {
        store_length(piece, ip + IPV4_LENGTH, ip);
        add(&mut piece[ip + IPV4_ID..][..2], number);
    } else {
        store_length(piece, ip + IPV6_LENGTH, transport);
    }
    if headers.has(LAYER_UDP) {
        store_length(piece, transport + UDP_LENGTH, transport);
    } else {
        add(&mut piece[transport + TCP_SEQUENCE..][..4], offset);
        if offset > 0 {
            piece[transport + TCP_FLAGS] &= !TCP_CWR;
        }
        if total - offset > mss.into() {
            piece[transport + TCP_FLAGS] &= !(TCP_FIN | TCP_PSH);
        }
    }
    fill_checksums(framing, piece);
    Ok(())
}

/// Stores at `field` the number of bytes from `start` on.
fn store_length(piece: &mut [u8], field: usize, start: usize) {
    let length = u16::try_from(piece.len() - start).unwrap_or(u16::MAX);
    piece[field..][..2].copy_from_slice(&length.to_be_bytes());
}

/// Adds to a big-endian field of up to four bytes, which wraps.
fn add(field: &mut [u8], amount: u32) {
    let mut wide = [0; 4];
    let low = wide.len() - field.len();
    wide[low..].copy_from_slice(field);
    let sum = u32::from_be_bytes(wide).wrapping_add(amount);
    field.copy_from_slice(&sum.to_be_bytes()[low..]);
}
