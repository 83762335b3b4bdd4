//! Encodes requests and responses as RoCE frames and as InfiniBand packets.

use arrayvec::ArrayVec;
use crc::{Algorithm, Crc};
use etherparse::{EtherType, IpNumber, Ipv4Header, Ipv6Header, UdpHeader};
use vrdma_abi::{GRH_BYTES, MULTICAST_QP_NUM, Network, PKEY, QpType};

use super::codes::*;
use super::{
    Answer, Extension, Frames, LocalHeader, NetworkHeader, Operation, Packet, Reth, Trailer, icrc,
};
use crate::engine::types::{Mac, Protocol, Psn, QpNum};
use crate::memory::{MemoryError, Payload, Reader};

/// The extended transport headers, of which an XRC atomic has the most.
type Extended = ArrayVec<u8, 32>;

/// The CRC that each InfiniBand link computes anew.
static VARIANT_CRC: Crc<u16> = Crc::<u16>::new(&Algorithm {
    width: 16,
    poly: 0x100b,
    init: 0xffff,
    refin: true,
    refout: true,
    xorout: 0xffff,
    check: 0,
    residue: 0,
});

/// The 40 bytes that precede a datagram in its receive. Connection managers find the way back in them.
pub fn datagram_grh(
    header: &NetworkHeader,
    packet: &Packet,
) -> (Network, [u8; GRH_BYTES as usize]) {
    const DETH_BYTES: usize = 8;
    let immediate = usize::from(packet.trailer != Trailer::None) * size_of::<u32>();
    let payload = (packet.length as usize).next_multiple_of(4);
    grh(
        header,
        BTH_BYTES + DETH_BYTES + immediate + payload + ICRC_BYTES,
    )
}

/// `length` runs from the base transport header to the end of the packet.
fn grh(header: &NetworkHeader, length: usize) -> (Network, [u8; GRH_BYTES as usize]) {
    let NetworkHeader {
        source, address, ..
    } = header;
    let (network, next_header, length) = match source.protocol {
        Protocol::Infiniband => (Network::Infiniband, NEXT_HEADER_BTH, length),
        Protocol::V1 => (Network::RoceV1, NEXT_HEADER_BTH, length),
        Protocol::V2 => (
            Network::RoceV2Ipv6,
            IpNumber::UDP.0,
            length + UdpHeader::LEN,
        ),
    };
    let length = u16::try_from(length).unwrap_or(u16::MAX);
    if source.is_ipv4() {
        let last_four = |[.., a, b, c, d]: [u8; 16]| [a, b, c, d];
        let mut header = Ipv4Header {
            dscp: (address.traffic_class >> 2).try_into().unwrap_or_default(),
            ecn: (address.traffic_class & 3).try_into().unwrap_or_default(),
            total_len: length.saturating_add(Ipv4Header::MIN_LEN_U16),
            dont_fragment: true,
            time_to_live: address.hop_limit,
            protocol: IpNumber::UDP,
            source: last_four(source.gid.0),
            destination: last_four(address.dgid),
            ..Default::default()
        };
        header.header_checksum = header.calc_header_checksum();
        let mut bytes = [0; GRH_BYTES as usize];
        bytes[Ipv4Header::MIN_LEN..].copy_from_slice(&header.to_bytes());
        return (Network::RoceV2Ipv4, bytes);
    }
    let header = Ipv6Header {
        traffic_class: address.traffic_class,
        flow_label: (address.flow_label & 0xf_ffff)
            .try_into()
            .unwrap_or_default(),
        payload_length: length,
        next_header: IpNumber(next_header),
        hop_limit: address.hop_limit,
        source: source.gid.0,
        destination: address.dgid,
    };
    (network, header.to_bytes())
}

/// Makes the frames that one QP sends to another.
pub struct Encoder {
    header: NetworkHeader,
    src_qp: QpNum,
    dest_qp: QpNum,
    transport: QpType,
    /// The sender has an alternate path to move to.
    armed: bool,
}

/// What differs between those frames.
#[derive(Default)]
struct Body {
    opcode: u8,
    psn: Psn,
    solicited: bool,
    wants_ack: bool,
    headers: Extended,
    /// That of the payload.
    length: u32,
}

/// A run of packets of one message.
#[derive(Clone, Copy)]
pub struct Run {
    pub psn: Psn,
    pub first: bool,
    pub last: bool,
    /// The payload of them all.
    pub length: u32,
    pub packet_length: u32,
}

impl Run {
    pub fn of(packet: &Packet) -> Self {
        Self {
            psn: packet.psn,
            first: packet.first,
            last: packet.last,
            length: packet.length,
            packet_length: packet.packet_length,
        }
    }

    /// No bytes still make one packet.
    fn count(self) -> u32 {
        self.length.div_ceil(self.packet_length.max(1)).max(1)
    }

    pub fn last_psn(self) -> Psn {
        self.psn.plus(self.count() - 1)
    }

    fn packets(self) -> impl Iterator<Item = Self> {
        let (count, size) = (self.count(), self.packet_length);
        (0..count).map(move |index| Self {
            psn: self.psn.plus(index),
            first: self.first && index == 0,
            last: self.last && index + 1 == count,
            length: size.min(self.length - index * size),
            ..self
        })
    }

    fn opcode(self, family: Family) -> u8 {
        let place = PLACES
            .iter()
            .position(|&one| one == (self.first, self.last));
        family[place.unwrap_or_default()]
    }
}

/// The ACK extended transport header. `msn` counts the messages that the responder has finished.
fn aeth(syndrome: u8, msn: u32) -> Extended {
    let [_, a, b, c] = msn.to_be_bytes();
    Extended::from_iter([syndrome, a, b, c])
}

fn put_address(headers: &mut Extended, reth: &Reth) {
    headers.extend(reth.address.to_be_bytes());
    headers.extend(reth.rkey.0.to_be_bytes());
}

fn put_reth(headers: &mut Extended, reth: &Reth) {
    put_address(headers, reth);
    headers.extend(reth.length.to_be_bytes());
}

impl Encoder {
    /// `transport` is the type of the QP that sends the requests.
    pub fn new(
        header: &NetworkHeader,
        transport: QpType,
        (src_qp, dest_qp): (QpNum, QpNum),
        armed: bool,
    ) -> Self {
        Self {
            header: *header,
            src_qp,
            dest_qp,
            transport,
            armed,
        }
    }

    /// For the frames that answer them.
    pub fn reversed(&self) -> Self {
        let (mut header, forth) = (self.header, &self.header);
        (header.source.gid, header.source.mac) = (forth.dgid(), Mac(forth.address.dmac));
        (header.address.dgid, header.address.dmac) = (forth.source.gid.0, forth.source.mac.0);
        if let Some(local) = &mut header.local {
            std::mem::swap(&mut local.slid, &mut local.dlid);
        }
        Self {
            header,
            src_qp: self.dest_qp,
            dest_qp: self.src_qp,
            ..*self
        }
    }

    /// Appends the frames of a request. The last of them may ask for an ACK.
    pub fn request(
        &self,
        (packet, payload): (&Packet, Payload<'_>),
        wants_ack: bool,
        frames: &mut Frames,
    ) -> Result<(), MemoryError> {
        let (run, mut payload) = (Run::of(packet), payload.reader());
        let asks_at = wants_ack.then(|| run.last_psn());
        run.packets().try_for_each(|single| {
            let mut headers = Extended::new();
            match packet.extension {
                Extension::None => {}
                Extension::Datagram { qkey, src_qp } => {
                    headers.extend([qkey, src_qp.0].into_iter().flat_map(u32::to_be_bytes))
                }
                Extension::Xrc { srq } => headers.extend((srq & MULTICAST_QP_NUM).to_be_bytes()),
            }
            let opcode = put_operation(&mut headers, packet, single);
            // The guest stores immediate data in network order, and a key in its own.
            match packet.trailer {
                Trailer::Immediate(data) if single.last => headers.extend(data.to_le_bytes()),
                Trailer::Invalidate(key) if single.last => headers.extend(key.0.to_be_bytes()),
                _ => {}
            }
            let body = Body {
                opcode,
                psn: single.psn,
                solicited: single.last && packet.solicited && packet.takes_receive(),
                wants_ack: asks_at == Some(single.psn),
                headers,
                length: single.length,
            };
            self.frame(&body, &mut payload, frames)
        })
    }

    /// Appends a response without a payload.
    pub fn answer(&self, psn: Psn, answer: Answer, msn: u32, frames: &mut Frames) {
        let (opcode, syndrome) = match answer {
            Answer::Ack => (ACKNOWLEDGE, ACK | NO_CREDITS),
            Answer::AtomicAck(_) => (ATOMIC_ACKNOWLEDGE, ACK | NO_CREDITS),
            Answer::ReadResponse => (READ_RESPONSE[3], ACK | NO_CREDITS),
            Answer::RnrNak(timer) => (ACKNOWLEDGE, RNR_NAK | timer),
            Answer::SequenceError => (ACKNOWLEDGE, NAK | SEQUENCE_ERROR),
            Answer::Nak(code) => (ACKNOWLEDGE, NAK | code as u8),
        };
        let mut headers = aeth(syndrome, msn);
        if let Answer::AtomicAck(original) = answer {
            headers.extend(original.to_be_bytes());
        }
        let body = Body {
            opcode,
            psn,
            headers,
            ..Body::default()
        };
        // It reads no guest's memory.
        let _ = self.frame(&body, &mut Payload::Bytes(&[]).reader(), frames);
    }

    /// Appends the frames of a part of a READ's response.
    pub fn read_response(
        &self,
        (run, payload): (Run, Payload<'_>),
        msn: u32,
        frames: &mut Frames,
    ) -> Result<(), MemoryError> {
        let mut payload = payload.reader();
        run.packets().try_for_each(|single| {
            let headers = (single.first || single.last).then(|| aeth(ACK | NO_CREDITS, msn));
            let body = Body {
                opcode: single.opcode(READ_RESPONSE),
                psn: single.psn,
                headers: headers.unwrap_or_default(),
                length: single.length,
                ..Body::default()
            };
            self.frame(&body, &mut payload, frames)
        })
    }

    /// As Linux spreads flows over ports; without a label, the QP numbers stand in for one.
    fn udp_port(&self) -> u16 {
        let label = match self.header.address.flow_label & 0xf_ffff {
            0 => self.src_qp.0 ^ self.dest_qp.0,
            label => label,
        };
        0xc000 | ((label ^ (label >> 14)) & 0x3fff) as u16
    }

    fn frame(
        &self,
        body: &Body,
        payload: &mut Reader<'_>,
        frames: &mut Frames,
    ) -> Result<(), MemoryError> {
        let padded = (body.length as usize).next_multiple_of(4);
        let length = BTH_BYTES + body.headers.len() + padded + ICRC_BYTES;
        frames.build(|bytes, start| {
            let network = match self.header.local {
                Some(local) => self.put_infiniband_headers(local, length, bytes),
                None => self.put_ethernet_headers(length, bytes),
            };
            let bth = bytes.len();
            self.put_transport_headers(body, bytes);
            payload.append(body.length as usize, bytes)?;
            bytes.resize(bth + length - ICRC_BYTES, 0);
            let crc = match self.header.is_global() {
                true => icrc::global(&bytes[network..bth], &self.header.source, &bytes[bth..]),
                false => icrc::local(&bytes[start..bth], &bytes[bth..]),
            };
            bytes.extend(crc.to_le_bytes());
            if self.header.local.is_some() {
                bytes.extend(VARIANT_CRC.checksum(&bytes[start..]).to_le_bytes());
            }
            Ok(())
        })
    }

    fn put_transport_headers(&self, body: &Body, bytes: &mut Vec<u8>) {
        let transport = match self.transport {
            QpType::Smi | QpType::Gsi => QpType::Ud,
            other => other,
        };
        let service = SERVICES.iter().find(|service| service.0 == transport);
        let bit = |is_set: bool, bit: u8| u8::from(is_set) * bit;
        let pad = [0, 0x30, 0x20, 0x10][body.length as usize % 4];
        bytes.extend([
            service.map_or(0, |service| service.1) | body.opcode,
            bit(body.solicited, SOLICITED) | bit(!self.armed, MIGRATED) | pad,
        ]);
        bytes.extend((self.header.local.map_or(PKEY, |local| local.pkey.0)).to_be_bytes());
        bytes.extend((self.dest_qp.0 & MULTICAST_QP_NUM).to_be_bytes());
        bytes.extend(((u32::from(body.wants_ack) * ACK_REQUEST) | body.psn.get()).to_be_bytes());
        bytes.extend_from_slice(&body.headers);
    }

    /// For a packet of `length` bytes. Returns where the GRH or the IP header starts.
    fn put_ethernet_headers(&self, length: usize, bytes: &mut Vec<u8>) -> usize {
        let (source, ipv4) = (&self.header.source, self.header.source.is_ipv4());
        bytes.extend(self.header.dmac().0.into_iter().chain(source.mac.0));
        if let Some(tag) = self.header.vlan_tag() {
            bytes.extend(EtherType::VLAN_TAGGED_FRAME.0.to_be_bytes());
            bytes.extend(tag.to_be_bytes());
        }
        bytes.extend(u16::to_be_bytes(match source.protocol {
            Protocol::V2 if ipv4 => EtherType::IPV4.0,
            Protocol::V2 => EtherType::IPV6.0,
            Protocol::V1 | Protocol::Infiniband => ROCE_V1,
        }));
        let (network, (_, header)) = (bytes.len(), grh(&self.header, length));
        bytes.extend_from_slice(&header[if ipv4 { Ipv4Header::MIN_LEN } else { 0 }..]);
        if source.protocol == Protocol::V2 {
            let length = u16::try_from(UdpHeader::LEN + length).unwrap_or(0);
            let udp = [self.udp_port(), ROCE_V2_PORT, length, 0];
            bytes.extend_from_slice(udp.map(u16::to_be_bytes).as_flattened());
        }
        network
    }

    /// The same on InfiniBand.
    fn put_infiniband_headers(
        &self,
        local: LocalHeader,
        length: usize,
        bytes: &mut Vec<u8>,
    ) -> usize {
        let (_, grh) = grh(&self.header, length);
        let grh = if local.is_global { &grh[..] } else { &[] };
        let words = u16::try_from((LRH_BYTES + grh.len() + length) / 4).unwrap_or(0);
        let lane = 0xf0 * u8::from(self.transport == QpType::Smi);
        let next_header = 2 | u8::from(local.is_global);
        bytes.extend([lane, self.header.address.sl << 4 | next_header]);
        let rest = [local.dlid.0, words, local.slid.0];
        bytes.extend_from_slice(rest.map(u16::to_be_bytes).as_flattened());
        bytes.extend_from_slice(grh);
        bytes.len() - grh.len()
    }
}

/// Appends the operation's headers for one packet of a request, and returns its opcode.
fn put_operation(headers: &mut Extended, packet: &Packet, single: Run) -> u8 {
    let mut put_atomic = |reth, operands: [u64; 2]| {
        put_address(headers, reth);
        headers.extend(operands.into_iter().flat_map(u64::to_be_bytes));
    };
    match &packet.operation {
        Operation::Send => single.opcode(match packet.trailer {
            Trailer::None => SEND,
            Trailer::Immediate(_) => SEND_WITH_IMM,
            Trailer::Invalidate(_) => SEND_WITH_INV,
        }),
        Operation::Write(reth) => {
            if let (Some(reth), true) = (reth, single.first) {
                put_reth(headers, reth);
            }
            single.opcode(if packet.takes_receive() {
                WRITE_WITH_IMM
            } else {
                WRITE
            })
        }
        Operation::Read(reth) => {
            put_reth(headers, reth);
            READ
        }
        Operation::AtomicWrite(reth) => {
            put_reth(headers, reth);
            ATOMIC_WRITE
        }
        Operation::CompareSwap(reth, operands) => {
            put_atomic(reth, [operands.swap, operands.compare_add]);
            COMPARE_SWAP
        }
        Operation::FetchAdd(reth, operands) => {
            put_atomic(reth, [operands.compare_add, 0]);
            FETCH_ADD
        }
        Operation::Flush {
            range,
            placement,
            whole_region,
        } => {
            headers.extend([0, 0, 0, u8::from(*whole_region) << 4 | placement & 0xf]);
            put_reth(headers, range);
            FLUSH
        }
    }
}
