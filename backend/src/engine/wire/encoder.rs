//! Encodes requests and responses as RoCE frames and as InfiniBand packets.

use crc::{Algorithm, Crc};
use etherparse::{EtherType, IpNumber, Ipv4Header, Ipv6Header, UdpHeader};
use vrdma_abi::{GRH_BYTES, Network, PKEY, QpType};

use super::ethernet::{Framing, fill_checksums};
use super::{Extension, LocalHeader, NetworkHeader, Operation, Packet, Response, Reth, Trailer};
use crate::engine::types::{GidEntry, Mac, MessageKind, Protocol, Psn, QpNum};

const ROCE_V1: u16 = 0x8915;
const ROCE_V2_PORT: u16 = 4791;
const NEXT_HEADER_BTH: u8 = 0x1b;
const BTH_BYTES: usize = 12;
const ICRC_BYTES: usize = 4;
const LRH_BYTES: usize = 8;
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

/// Opcodes without their transport. A message's are for its first, middle, last and only packet.
const SEND: [u8; 4] = [0x00, 0x01, 0x02, 0x04];
const SEND_WITH_IMM: [u8; 4] = [0x00, 0x01, 0x03, 0x05];
const SEND_WITH_INV: [u8; 4] = [0x00, 0x01, 0x16, 0x17];
const WRITE: [u8; 4] = [0x06, 0x07, 0x08, 0x0a];
const WRITE_WITH_IMM: [u8; 4] = [0x06, 0x07, 0x09, 0x0b];
const READ_RESPONSE: [u8; 4] = [0x0d, 0x0e, 0x0f, 0x10];
const READ: u8 = 0x0c;
const ACKNOWLEDGE: u8 = 0x11;
const ATOMIC_ACKNOWLEDGE: u8 = 0x12;
const COMPARE_SWAP: u8 = 0x13;
const FETCH_ADD: u8 = 0x14;
const FLUSH: u8 = 0x1c;
const ATOMIC_WRITE: u8 = 0x1d;

/// Syndromes. An ACK grants no credits, since the device has no end-to-end flow control.
const ACK: u8 = 0x1f;
const RNR_NAK: u8 = 0x20;
const NAK: u8 = 0x60;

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
struct Body<'a> {
    opcode: u8,
    psn: Psn,
    solicited: bool,
    wants_ack: bool,
    /// The extended transport headers.
    headers: Vec<u8>,
    payload: &'a [u8],
}

/// A run of packets of one message.
pub struct Run<'a> {
    pub psn: Psn,
    pub first: bool,
    pub last: bool,
    pub packet_length: u32,
    pub payload: &'a [u8],
}

impl<'a> Run<'a> {
    fn of(packet: &Packet, payload: &'a [u8]) -> Self {
        Self {
            psn: packet.psn,
            first: packet.first,
            last: packet.last,
            packet_length: packet.packet_length,
            payload,
        }
    }

    /// Its single packets. No bytes still make one.
    fn packets(&self) -> impl Iterator<Item = Self> {
        let size = self.packet_length.max(1) as usize;
        let count = self.payload.len().div_ceil(size).max(1);
        (0..count).zip(0..).map(move |(index, step)| Self {
            psn: Psn::new(self.psn.get() + step),
            first: self.first && index == 0,
            last: self.last && index + 1 == count,
            packet_length: self.packet_length,
            payload: &self.payload[index * size..self.payload.len().min((index + 1) * size)],
        })
    }

    fn opcode(&self, [first, middle, last, only]: [u8; 4]) -> u8 {
        match (self.first, self.last) {
            (true, false) => first,
            (false, false) => middle,
            (false, true) => last,
            (true, true) => only,
        }
    }
}

/// The ACK extended transport header. `msn` counts the messages that the responder has finished.
fn aeth(syndrome: u8, msn: u32) -> Vec<u8> {
    let [_, a, b, c] = msn.to_be_bytes();
    vec![syndrome, a, b, c]
}

fn put_address(headers: &mut Vec<u8>, reth: &Reth) {
    headers.extend(reth.address.to_be_bytes());
    headers.extend(reth.rkey.0.to_be_bytes());
}

fn put_reth(headers: &mut Vec<u8>, reth: &Reth) {
    put_address(headers, reth);
    headers.extend(reth.length.to_be_bytes());
}

impl Encoder {
    /// For the frames of the QP that sends `packet`.
    pub fn new(header: &NetworkHeader, packet: &Packet, src_qp: QpNum, armed: bool) -> Self {
        Self {
            header: *header,
            src_qp,
            dest_qp: packet.dest_qp,
            transport: packet.transport,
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

    /// Passes each frame of a request to `emit`.
    pub fn request(&self, packet: &Packet, payload: &[u8], emit: &mut impl FnMut(&[u8])) {
        for single in Run::of(packet, payload).packets() {
            let trailer = if single.last {
                packet.trailer
            } else {
                Trailer::None
            };
            let mut headers = match packet.extension {
                Extension::None => Vec::new(),
                Extension::Datagram { qkey, src_qp } => {
                    [qkey, src_qp.0].map(u32::to_be_bytes).concat()
                }
                Extension::Xrc { srq } => (srq & 0x00ff_ffff).to_be_bytes().into(),
            };
            let opcode = put_operation(&mut headers, packet, &single);
            // The guest stores immediate data in network order, and a key in its own.
            match trailer {
                Trailer::None => {}
                Trailer::Immediate(data) => headers.extend(data.to_le_bytes()),
                Trailer::Invalidate(key) => headers.extend(key.0.to_be_bytes()),
            }
            emit(&self.frame(&Body {
                opcode,
                psn: single.psn,
                solicited: single.last && packet.solicited && packet.takes_receive(),
                wants_ack: single.last && self.transport.is_reliable(),
                headers,
                payload: single.payload,
            }));
        }
    }

    /// The frame that answers a request, if one does. `msn` counts the messages before it.
    pub fn response(&self, packet: &Packet, response: &Response, msn: u32) -> Option<Vec<u8>> {
        let mut ack = aeth(ACK, msn.wrapping_add(1));
        let further = packet.length.saturating_sub(1) / packet.packet_length.max(1);
        let (opcode, further, headers) = match (*response, packet.operation.kind()) {
            (Response::RnrNak(timer, _), _) => (ACKNOWLEDGE, 0, aeth(RNR_NAK | timer, msn)),
            (Response::Nak(code, _), _) => (ACKNOWLEDGE, 0, aeth(NAK | code as u8, msn)),
            (Response::AtomicAck(original), _) => {
                ack.extend(original.to_be_bytes());
                (ATOMIC_ACKNOWLEDGE, 0, ack)
            }
            (Response::None(_), _) | (Response::Ack, MessageKind::Read) => return None,
            (Response::Ack, MessageKind::Placement) => (READ_RESPONSE[3], 0, ack),
            (Response::Ack, _) if packet.last => (ACKNOWLEDGE, further, ack),
            (Response::Ack, _) => return None,
        };
        self.transport.is_reliable().then(|| {
            self.frame(&Body {
                opcode,
                psn: Psn::new(packet.psn.get() + further),
                headers,
                ..Body::default()
            })
        })
    }

    /// Passes each frame of a part of a READ's response to `emit`.
    pub fn read_response(&self, run: &Run<'_>, msn: u32, emit: &mut impl FnMut(&[u8])) {
        for single in run.packets() {
            let acknowledges = single.first || single.last;
            let headers = acknowledges.then(|| aeth(ACK, msn.wrapping_add(1)));
            emit(&self.frame(&Body {
                opcode: single.opcode(READ_RESPONSE),
                psn: single.psn,
                headers: headers.unwrap_or_default(),
                payload: single.payload,
                ..Body::default()
            }));
        }
    }

    /// As Linux spreads flows over ports; without a label, the QP numbers stand in for one.
    fn udp_port(&self) -> u16 {
        let label = match self.header.address.flow_label & 0xf_ffff {
            0 => self.src_qp.0 ^ self.dest_qp.0,
            label => label,
        };
        0xc000 | ((label ^ (label >> 14)) & 0x3fff) as u16
    }

    fn frame(&self, body: &Body<'_>) -> Vec<u8> {
        let packet = self.transport_packet(body);
        match self.header.local {
            Some(local) => self.over_infiniband(local, &packet),
            None => self.over_ethernet(&packet),
        }
    }

    /// From the base transport header to the padding.
    fn transport_packet(&self, body: &Body<'_>) -> Vec<u8> {
        let pad = body.payload.len().wrapping_neg() % 4;
        let service = match self.transport {
            QpType::Uc => 0x20,
            QpType::Ud | QpType::Smi | QpType::Gsi => 0x60,
            QpType::XrcIni => 0xa0,
            _ => 0x00,
        };
        let flags = u8::from(body.solicited) << 7 | u8::from(!self.armed) << 6;
        let parts: [&[u8]; _] = [
            &[service | body.opcode, flags | [0, 0x10, 0x20, 0x30][pad]],
            &(self.header.local.map_or(PKEY, |local| local.pkey.0)).to_be_bytes(),
            &(self.dest_qp.0 & 0x00ff_ffff).to_be_bytes(),
            &(u32::from(body.wants_ack) << 31 | body.psn.get()).to_be_bytes(),
            &body.headers,
            body.payload,
            &[0; 3][..pad],
        ];
        parts.concat()
    }

    fn over_ethernet(&self, packet: &[u8]) -> Vec<u8> {
        let NetworkHeader {
            source, address, ..
        } = &self.header;
        let (length, ipv4) = (packet.len() + ICRC_BYTES, source.is_ipv4());
        let mut frame = Vec::with_capacity(length + 2 * GRH_BYTES as usize);
        frame.extend(address.dmac.iter().chain(&source.mac.0));
        if let Some(tag) = self.header.vlan_tag() {
            frame.extend(EtherType::VLAN_TAGGED_FRAME.0.to_be_bytes());
            frame.extend(tag.to_be_bytes());
        }
        frame.extend(u16::to_be_bytes(match source.protocol {
            Protocol::V2 if ipv4 => EtherType::IPV4.0,
            Protocol::V2 => EtherType::IPV6.0,
            Protocol::V1 | Protocol::Infiniband => ROCE_V1,
        }));

        let network = frame.len();
        let (_, header) = grh(&self.header, length);
        frame.extend(&header[if ipv4 { Ipv4Header::MIN_LEN } else { 0 }..]);
        if source.protocol == Protocol::V2 {
            let length = u16::try_from(UdpHeader::LEN + length).unwrap_or(0);
            let udp = [self.udp_port(), ROCE_V2_PORT, length, 0];
            frame.extend(udp.map(u16::to_be_bytes).as_flattened());
        }
        let crc = invariant_crc(&invariant_network(&frame[network..], source), packet);
        frame.extend_from_slice(packet);
        frame.extend(crc.to_le_bytes());
        if source.protocol == Protocol::V2 && !ipv4 {
            // Adapters leave UDP's checksum zero, but over IPv6 dissectors call that an error.
            fill_checksums(Framing::Ethernet, &mut frame);
        }
        frame
    }

    fn over_infiniband(&self, local: LocalHeader, packet: &[u8]) -> Vec<u8> {
        let (_, grh) = grh(&self.header, packet.len() + ICRC_BYTES);
        let grh = if local.is_global { &grh[..] } else { &[] };
        let words = (LRH_BYTES + grh.len() + packet.len() + ICRC_BYTES) / 4;
        let lane = if self.transport == QpType::Smi {
            0xf0
        } else {
            0
        };
        let next_header = 2 | u8::from(local.is_global);
        let mut frame = vec![lane, self.header.address.sl << 4 | next_header];
        let rest = [
            local.dlid.0,
            u16::try_from(words).unwrap_or(0),
            local.slid.0,
        ];
        frame.extend(rest.map(u16::to_be_bytes).as_flattened());
        // A router replaces the whole LRH, and a switch only its virtual lane.
        let invariant = match local.is_global {
            true => invariant_network(grh, &self.header.source),
            false => [&[0xf0], &frame[1..]].concat(),
        };
        frame.extend(
            [
                grh,
                packet,
                &invariant_crc(&invariant, packet).to_le_bytes(),
            ]
            .concat(),
        );
        frame.extend(VARIANT_CRC.checksum(&frame).to_le_bytes());
        frame
    }
}

/// Appends the operation's headers for one packet of a request, and returns its opcode.
fn put_operation(headers: &mut Vec<u8>, packet: &Packet, single: &Run<'_>) -> u8 {
    let mut put_atomic = |reth, operands: [u64; 2]| {
        put_address(headers, reth);
        headers.extend(operands.map(u64::to_be_bytes).as_flattened());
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

/// The headers from the GRH or IP's to the base transport header, as the invariant CRC takes them. What
/// a router may change counts as ones, and so does a local route header, even on Ethernet.
fn invariant_network(headers: &[u8], source: &GidEntry) -> Vec<u8> {
    let mut headers = headers.to_vec();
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
    [&[0xff; LRH_BYTES], &headers[..]].concat()
}

/// The congestion bits of the base transport header count as ones too.
fn invariant_crc(headers: &[u8], packet: &[u8]) -> u32 {
    let mut crc = crc32fast::Hasher::new();
    for part in [headers, &packet[..4], &[0xff], &packet[5..]] {
        crc.update(part);
    }
    crc.finalize()
}
