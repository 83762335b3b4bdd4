//! Checksum offload for IPv4, TCP and UDP, in both directions.

use etherparse::checksum::Sum16BitWords;
use vrdma_abi::{LAYER_IPV4, LAYER_TCP, LAYER_UDP};

use super::headers::{Framing, Headers};

const IPV4_FIELD: usize = 10;
const TCP_FIELD: usize = 16;
const UDP_FIELD: usize = 6;

/// The sum of the TCP or UDP segment with its pseudo-header, if the frame holds all of one.
fn transport_sum(frame: &[u8], headers: &Headers) -> Option<Sum16BitWords> {
    if !headers.has(LAYER_TCP | LAYER_UDP) || headers.claimed_end < headers.transport.end {
        return None;
    }
    let segment = frame.get(headers.transport.start..headers.claimed_end)?;
    let length = u16::try_from(segment.len()).ok()?;
    // IPv4 addresses are padded with zeroes, which add nothing.
    let sum = Sum16BitWords::new()
        .add_16bytes(headers.fields.src_ip)
        .add_16bytes(headers.fields.dst_ip)
        .add_2bytes([0, headers.fields.protocol])
        .add_2bytes(length.to_be_bytes());
    Some(sum.add_slice(segment))
}

fn header_sum(frame: &[u8], headers: &Headers) -> Sum16BitWords {
    Sum16BitWords::new().add_slice(&frame[headers.ip.clone()])
}

/// Fills in the checksums of whichever of the three protocols the frame holds. What the fields held
/// before doesn't matter.
pub fn fill_checksums(framing: Framing, frame: &mut [u8]) {
    let Some(headers) = Headers::parse(framing, frame) else {
        return;
    };
    if headers.has(LAYER_IPV4) {
        let field = headers.ip.start + IPV4_FIELD;
        frame[field..][..2].fill(0);
        let checksum = header_sum(frame, &headers).ones_complement();
        frame[field..][..2].copy_from_slice(&checksum.to_ne_bytes());
    }
    if headers.has(LAYER_TCP | LAYER_UDP) {
        let udp = headers.has(LAYER_UDP);
        let field = headers.transport.start + if udp { UDP_FIELD } else { TCP_FIELD };
        frame[field..][..2].fill(0);
        let checksum = match transport_sum(frame, &headers) {
            // To UDP, zero means that there is no checksum.
            Some(sum) if udp => sum.to_ones_complement_with_no_zero(),
            Some(sum) => sum.ones_complement(),
            None => 0,
        };
        frame[field..][..2].copy_from_slice(&checksum.to_ne_bytes());
    }
}

/// Whether the frame holds TCP or UDP over IP, and every checksum is right.
pub fn checksums_hold(frame: &[u8], headers: &Headers) -> bool {
    transport_sum(frame, headers).is_some_and(|sum| sum.ones_complement() == 0)
        && (!headers.has(LAYER_IPV4) || header_sum(frame, headers).ones_complement() == 0)
}
