//! The invariant CRC, which covers all that no switch or router may change.

use arrayvec::ArrayVec;
use etherparse::UdpHeader;
use vrdma_abi::GRH_BYTES;

use super::codes::{BTH_BYTES, LRH_BYTES};
use crate::engine::types::{GidEntry, Protocol};

/// All headers up to the end of the base transport header, as the CRC takes them.
type Masked = ArrayVec<u8, { LRH_BYTES + GRH_BYTES as usize + UdpHeader::LEN + BTH_BYTES }>;

/// `network` runs from the GRH or the IP header to the base transport header, where `packet` starts.
/// What a router may change counts as ones, and so does a local route header, even on Ethernet.
pub fn global(network: &[u8], source: &GidEntry, packet: &[u8]) -> u32 {
    let mut masked = Masked::from_iter([0xff; LRH_BYTES]);
    masked.extend(network.iter().copied());
    let headers = &mut masked[LRH_BYTES..];
    let variant: &[usize] = if source.is_ipv4() {
        // The type of service, the time to live and the checksum.
        &[1, 8, 10, 11]
    } else {
        // The traffic class, the flow label and the hop limit.
        headers[0] |= 0x0f;
        &[1, 2, 3, 7]
    };
    variant.iter().for_each(|&index| headers[index] = 0xff);
    if let (Protocol::V2, Some(checksum)) = (source.protocol, headers.last_chunk_mut::<2>()) {
        checksum.fill(0xff);
    }
    finish(masked, packet)
}

/// For an InfiniBand packet without a GRH. A switch changes only its virtual lane.
pub fn local(lrh: &[u8], packet: &[u8]) -> u32 {
    let mut masked = Masked::from_iter(lrh.iter().copied());
    masked[0] |= 0xf0;
    finish(masked, packet)
}

/// The congestion bits of the base transport header count as ones too.
fn finish(mut masked: Masked, packet: &[u8]) -> u32 {
    let ((bth, rest), start) = (packet.split_at(BTH_BYTES), masked.len());
    masked.extend(bth.iter().copied());
    masked[start + 4] = 0xff;
    let mut crc = crc32fast::Hasher::new();
    crc.update(&masked);
    crc.update(rest);
    crc.finalize()
}
