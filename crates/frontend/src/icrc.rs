//! Mends a RoCE v2 frame over IPv4 by the specification's offsets, with none of the engine's code.

const IP: usize = 14;
const UDP: usize = 20;
/// The IPv4 and UDP headers, and the base transport header.
const HEADERS: usize = UDP + 8 + 12;
/// The type of service, the time to live, both checksums, and the congestion bits.
const VARIANT_BYTES: [usize; 7] = [1, 8, 10, 11, 26, 27, 32];

/// Sets the lengths and the ICRC of a frame whose last four bytes are there for that. One that has no
/// room for its headers stays as it is.
pub fn seal(frame: &mut [u8]) {
    let packet = frame.get_mut(IP..).unwrap_or_default();
    let (Ok(length), Some((covered, icrc))) =
        (u16::try_from(packet.len()), packet.split_last_chunk_mut())
    else {
        return;
    };
    if covered.len() < HEADERS {
        return;
    }
    covered[2..][..2].copy_from_slice(&length.to_be_bytes());
    covered[UDP + 4..][..2].copy_from_slice(&(length - 20).to_be_bytes());
    let mut masked = [&[0xff; 8], &*covered].concat();
    for variant in VARIANT_BYTES {
        masked[8 + variant] = 0xff;
    }
    *icrc = crc32fast::hash(&masked).to_le_bytes();
}
