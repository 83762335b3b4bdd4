//! Decodes RoCE frames. They may come from anywhere, so nothing in them is trusted.

use std::net::Ipv4Addr;

use etherparse::{Ethernet2Header, Ipv4Header, Ipv6Header, Ipv6HeaderSlice};
use vrdma_abi::{
    Address, AtomicOperands, FlowFields, LAYER_IPV4, LAYER_UDP, MULTICAST_QP_NUM, QpType,
};

use super::codes::*;
use super::ethernet::Headers;
use super::{
    Answer, Extension, NakCode, NetworkHeader, Operation, Packet, ResponsePacket, Reth, Trailer,
    icrc,
};
use crate::engine::types::{Cause, Gid, GidEntry, Mac, MemoryKey, Pkey, Protocol, Psn, QpNum};

/// A frame whose EtherType or UDP port says that it is RoCE.
pub struct RoceFrame<'a> {
    pub header: NetworkHeader,
    /// From the GRH or the IP header to the base transport header.
    network: &'a [u8],
    /// From there to the end of the ICRC, unless the length fields don't fit the frame.
    packet: Option<&'a [u8]>,
}

/// What its transport headers say.
#[derive(Clone, Copy)]
pub enum Content {
    Request { packet: Packet, wants_ack: bool },
    Response(ResponsePacket),
}

impl<'a> RoceFrame<'a> {
    pub fn recognize(frame: &'a [u8], headers: &Headers) -> Option<Self> {
        let (mut fields, start) = (headers.fields, headers.ip.start);
        let (protocol, bth, end) = if fields.ether_type == ROCE_V1.to_be_bytes() {
            let grh = Ipv6HeaderSlice::from_slice(&frame[start..]).ok()?;
            fields = FlowFields {
                src_ip: grh.source(),
                dst_ip: grh.destination(),
                traffic_class: grh.traffic_class(),
                hop_limit: grh.hop_limit(),
                flow_label: grh.flow_label().value().to_be_bytes(),
                ..fields
            };
            let bth = start + Ipv6Header::LEN;
            let end = bth + usize::from(grh.payload_length());
            let has_bth = grh.next_header().0 == NEXT_HEADER_BTH;
            (Protocol::V1, bth, has_bth.then_some(end))
        } else if headers.has(LAYER_UDP) && fields.dst_port == ROCE_V2_PORT.to_be_bytes() {
            // RoCE has no IPv4 options, and no mapped addresses in an IPv6 header.
            let is_plain = match headers.has(LAYER_IPV4) {
                true => headers.ip.len() == Ipv4Header::MIN_LEN,
                false => Gid(fields.src_ip).ipv4().is_none(),
            };
            let end = is_plain.then_some(headers.claimed_end);
            (Protocol::V2, headers.transport.end, end)
        } else {
            return None;
        };
        let gid = |ip @ [a, b, c, d, ..]: [u8; 16]| match headers.has(LAYER_IPV4) {
            true => Ipv4Addr::new(a, b, c, d).to_ipv6_mapped().octets(),
            false => ip,
        };
        let tag = u16::from_be_bytes(fields.vlan_tag);
        let header = NetworkHeader {
            source: GidEntry {
                gid: Gid(gid(fields.src_ip)),
                protocol,
                // A tag with ID 0 only carries a priority.
                vlan: Some(tag & 0xfff).filter(|&id| id != 0 && start > Ethernet2Header::LEN),
                mac: Mac(fields.src_mac),
            },
            address: Address {
                dgid: gid(fields.dst_ip),
                dmac: fields.dst_mac,
                flow_label: u32::from_be_bytes(fields.flow_label),
                hop_limit: fields.hop_limit,
                traffic_class: fields.traffic_class,
                sl: fields.vlan_tag[0] >> 5,
                ..Address::default()
            },
            local: None,
        };
        Some(Self {
            header,
            network: &frame[start..bth],
            packet: end.and_then(|end| frame.get(bth..end)),
        })
    }

    /// Checks the ICRC, and returns the headers and the payload.
    pub fn decode(&self) -> Result<(Content, &'a [u8]), Cause> {
        let whole = self.packet.and_then(<[u8]>::split_last_chunk::<ICRC_BYTES>);
        let whole = whole.filter(|(packet, _)| packet.len() >= BTH_BYTES && packet.len() % 4 == 0);
        let (packet, crc) = whole.ok_or(Cause::Malformed("length of a packet"))?;
        if icrc::global(self.network, &self.header.source, packet) != u32::from_le_bytes(*crc) {
            return Err(Cause::Icrc);
        }
        transport_headers(&mut Fields(packet))
    }
}

/// What is left of a packet.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    const SHORT: Cause = Cause::Malformed("packet: it is too short for its headers");

    fn take<const N: usize>(&mut self) -> Result<[u8; N], Cause> {
        let (field, rest) = self.0.split_first_chunk().ok_or(Self::SHORT)?;
        self.0 = rest;
        Ok(*field)
    }

    fn u32(&mut self) -> Result<u32, Cause> {
        self.take().map(u32::from_be_bytes)
    }

    fn u64(&mut self) -> Result<u64, Cause> {
        self.take().map(u64::from_be_bytes)
    }

    /// A QP's or an SRQ's.
    fn number(&mut self) -> Result<u32, Cause> {
        Ok(self.u32()? & MULTICAST_QP_NUM)
    }

    /// An address and a key, which stand for a word.
    fn word(&mut self) -> Result<Reth, Cause> {
        Ok(Reth {
            address: self.u64()?,
            rkey: MemoryKey(self.u32()?),
            length: 8,
        })
    }

    fn reth(&mut self) -> Result<Reth, Cause> {
        let (start, length) = (self.word()?, self.u32()?);
        Ok(Reth { length, ..start })
    }

    fn payload(&self, pad: u8) -> Result<&'a [u8], Cause> {
        let length = self.0.len().checked_sub(pad.into());
        Ok(&self.0[..length.ok_or(Self::SHORT)?])
    }
}

/// Whether a packet with this opcode starts a message of that family, and whether it ends it.
fn place(family: Family, opcode: u8) -> Option<(bool, bool)> {
    Some(PLACES[family.iter().position(|&member| member == opcode)?])
}

fn transport_headers<'a>(fields: &mut Fields<'a>) -> Result<(Content, &'a [u8]), Cause> {
    let [whole_opcode, flags, pkey @ ..] = fields.take::<4>()?;
    let (dest_qp, last_word) = (QpNum(fields.number()?), fields.u32()?);
    let (opcode, pad, psn) = (
        whole_opcode & !SERVICE_BITS,
        flags >> 4 & 3,
        Psn::new(last_word),
    );
    let (got, migrated) = (Pkey(u16::from_be_bytes(pkey)), flags & MIGRATED != 0);
    if flags & 0xf != 0 {
        return Err(Cause::value("a packet's header version", flags & 0xf));
    }
    if !Pkey::DEFAULT.admits(got) {
        let (qp, expected) = (dest_qp, Pkey::DEFAULT);
        return Err(Cause::Pkey { qp, expected, got });
    }
    let unknown = Cause::value("a packet's opcode", whole_opcode);
    let service = SERVICES
        .iter()
        .find(|one| one.1 == whole_opcode & SERVICE_BITS);
    let transport = service.ok_or(unknown)?.0;

    if transport.is_reliable()
        && let Some(answer) = answer(opcode, fields)?
    {
        let payload = fields.payload(pad)?;
        if answer != Answer::ReadResponse && !payload.is_empty() {
            return Err(Cause::Malformed("ACK: it has a payload"));
        }
        let response = ResponsePacket {
            transport,
            dest_qp,
            psn,
            migrated,
            answer,
        };
        return Ok((Content::Response(response), payload));
    }

    let extension = match transport {
        QpType::Ud => Extension::Datagram {
            qkey: fields.u32()?,
            src_qp: QpNum(fields.number()?),
        },
        QpType::XrcIni => Extension::Xrc {
            srq: fields.number()?,
        },
        _ => Extension::None,
    };
    let (operation, (first, last), trailer) = request(opcode, fields)?.ok_or(unknown)?;
    let has_opcode = match (transport, operation, trailer) {
        _ if transport.is_reliable() => true,
        (.., Trailer::Invalidate(_)) => false,
        (QpType::Uc, Operation::Send | Operation::Write(_), _) => true,
        (_, operation, _) => matches!(operation, Operation::Send) && first && last,
    };
    let payload = fields.payload(pad)?;
    let fits = match operation {
        Operation::Send | Operation::Write(_) => true,
        Operation::AtomicWrite(word) => (word.length, payload.len()) == (8, 8),
        _ => payload.is_empty(),
    };
    let length = u32::try_from(payload.len()).ok().filter(|_| fits);
    let length = length.ok_or(Cause::Malformed(
        "packet: its payload doesn't fit its opcode",
    ))?;
    let packet = Packet {
        transport,
        dest_qp,
        psn,
        migrated,
        solicited: flags & SOLICITED != 0,
        first,
        last,
        extension,
        operation,
        trailer,
        length,
        packet_length: length,
    };
    let wants_ack = last_word & ACK_REQUEST != 0;
    let content = has_opcode.then_some(Content::Request { packet, wants_ack });
    Ok((content.ok_or(unknown)?, payload))
}

/// Nothing unless the opcode is a response's.
fn answer(opcode: u8, fields: &mut Fields<'_>) -> Result<Option<Answer>, Cause> {
    let has_aeth = match place(READ_RESPONSE, opcode) {
        Some((first, last)) => first || last,
        None if matches!(opcode, ACKNOWLEDGE | ATOMIC_ACKNOWLEDGE) => true,
        None => return Ok(None),
    };
    let syndrome = if has_aeth {
        fields.take::<4>()?[0]
    } else {
        ACK
    };
    let (kind, value) = (syndrome & !SYNDROME_VALUE, syndrome & SYNDROME_VALUE);
    let answer = match (opcode, kind) {
        (ACKNOWLEDGE, ACK) => Some(Answer::Ack),
        (ACKNOWLEDGE, RNR_NAK) => Some(Answer::RnrNak(value)),
        (ACKNOWLEDGE, NAK) if value == SEQUENCE_ERROR => Some(Answer::SequenceError),
        (ACKNOWLEDGE, NAK) => NakCode::from_repr(value).map(Answer::Nak),
        (ATOMIC_ACKNOWLEDGE, ACK) => Some(Answer::AtomicAck(fields.u64()?)),
        (_, ACK) => Some(Answer::ReadResponse),
        _ => None,
    };
    let answer = answer.ok_or(Cause::value("a response's syndrome", syndrome));
    answer.map(Some)
}

/// A request's operation, its place in its message and its trailer.
type Request = (Operation, (bool, bool), Trailer);

/// Nothing if the opcode is unknown.
fn request(opcode: u8, fields: &mut Fields<'_>) -> Result<Option<Request>, Cause> {
    for family in [SEND, SEND_WITH_IMM, SEND_WITH_INV, WRITE, WRITE_WITH_IMM] {
        let Some(place @ (first, _)) = place(family, opcode) else {
            continue;
        };
        let operation = match family {
            WRITE | WRITE_WITH_IMM => Operation::Write(first.then(|| fields.reth()).transpose()?),
            _ => Operation::Send,
        };
        let trailer = match family {
            SEND | WRITE => Trailer::None,
            SEND_WITH_INV => Trailer::Invalidate(MemoryKey(fields.u32()?)),
            _ => Trailer::Immediate(u32::from_le_bytes(fields.take()?)),
        };
        return Ok(Some((operation, place, trailer)));
    }
    let operation = match opcode {
        READ => Operation::Read(fields.reth()?),
        ATOMIC_WRITE => Operation::AtomicWrite(fields.reth()?),
        COMPARE_SWAP | FETCH_ADD => {
            let (word, swap, compare) = (fields.word()?, fields.u64()?, fields.u64()?);
            let with = |compare_add| AtomicOperands { compare_add, swap };
            match opcode {
                COMPARE_SWAP => Operation::CompareSwap(word, with(compare)),
                _ => Operation::FetchAdd(word, with(swap)),
            }
        }
        FLUSH => {
            let [.., feth] = fields.take::<4>()?;
            Operation::Flush {
                range: fields.reth()?,
                placement: feth & 0xf,
                whole_region: feth >> 4 & 3 != 0,
            }
        }
        _ => return Ok(None),
    };
    Ok(Some((operation, (true, true), Trailer::None)))
}
