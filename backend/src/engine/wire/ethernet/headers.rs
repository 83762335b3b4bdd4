//! Finds the headers in a frame, without trusting their length fields.

use std::ops::Range;

use etherparse::{
    EtherType, Ethernet2HeaderSlice, IpNumber, Ipv4HeaderSlice, Ipv6HeaderSlice,
    SingleVlanHeaderSlice, TcpHeaderSlice, UdpHeaderSlice,
};
use vrdma_abi::{FlowFields, LAYER_IPV4, LAYER_IPV6, LAYER_TCP, LAYER_UDP};

/// What comes before the IP header.
#[derive(Clone, Copy)]
pub enum Framing {
    Ethernet,
    /// IPoIB's four bytes, which start with the EtherType.
    Ipoib,
}

/// What a frame's headers say, and where they lie. Parsing stops at the first that it doesn't know.
pub struct Headers {
    pub fields: FlowFields,
    /// The IP header, if `fields.layers` has one.
    pub ip: Range<usize>,
    /// The TCP or UDP header, if `fields.layers` has one.
    pub transport: Range<usize>,
    /// Where the IP header says that its packet ends.
    pub claimed_end: usize,
}

impl Headers {
    /// Returns nothing if the frame is too short for its first header.
    pub fn parse(framing: Framing, frame: &[u8]) -> Option<Self> {
        if let Framing::Ipoib = framing {
            let header @ &[high, low, _, _] = frame.first_chunk()?;
            let ether_type = EtherType(u16::from_be_bytes([high, low]));
            return Some(Self::parse_network(
                FlowFields::default(),
                ether_type,
                frame,
                header.len(),
            ));
        }
        let ethernet = Ethernet2HeaderSlice::from_slice(frame).ok()?;
        let mut fields = FlowFields {
            dst_mac: ethernet.destination(),
            src_mac: ethernet.source(),
            ..Default::default()
        };
        let (mut ether_type, mut offset) = (ethernet.ether_type(), ethernet.slice().len());
        if ether_type == EtherType::VLAN_TAGGED_FRAME
            && let Ok(vlan) = SingleVlanHeaderSlice::from_slice(&frame[offset..])
        {
            fields.vlan_tag.copy_from_slice(&vlan.slice()[..2]);
            (ether_type, offset) = (vlan.ether_type(), offset + vlan.slice().len());
        }
        Some(Self::parse_network(fields, ether_type, frame, offset))
    }

    fn parse_network(
        mut fields: FlowFields,
        ether_type: EtherType,
        frame: &[u8],
        offset: usize,
    ) -> Self {
        fields.ether_type = ether_type.0.to_be_bytes();
        let mut headers = Self {
            fields,
            ip: offset..offset,
            transport: 0..0,
            claimed_end: 0,
        };
        let whole = match ether_type {
            EtherType::IPV4 => headers.parse_ipv4(&frame[offset..]),
            EtherType::IPV6 => headers.parse_ipv6(&frame[offset..]),
            _ => None,
        };
        if whole.is_some() {
            headers.parse_transport(&frame[headers.ip.end..]);
        }
        headers
    }

    pub fn has(&self, layers: u8) -> bool {
        self.fields.layers & layers != 0
    }

    /// Returns something if a whole transport segment may follow.
    fn parse_ipv4(&mut self, bytes: &[u8]) -> Option<()> {
        let ip = Ipv4HeaderSlice::from_slice(bytes).ok()?;
        let fields = &mut self.fields;
        fields.layers |= LAYER_IPV4;
        fields.src_ip[..4].copy_from_slice(&ip.source());
        fields.dst_ip[..4].copy_from_slice(&ip.destination());
        fields.protocol = ip.protocol().0;
        fields.traffic_class = ip.slice()[1];
        fields.hop_limit = ip.ttl();
        fields.ip_flags = ip.slice()[6] >> 5;
        self.ip.end += ip.slice().len();
        self.claimed_end = self.ip.start + usize::from(ip.total_len());
        (!ip.is_fragmenting_payload()).then_some(())
    }

    fn parse_ipv6(&mut self, bytes: &[u8]) -> Option<()> {
        let ip = Ipv6HeaderSlice::from_slice(bytes).ok()?;
        let fields = &mut self.fields;
        fields.layers |= LAYER_IPV6;
        (fields.src_ip, fields.dst_ip) = (ip.source(), ip.destination());
        fields.protocol = ip.next_header().0;
        fields.traffic_class = ip.traffic_class();
        fields.hop_limit = ip.hop_limit();
        fields.flow_label = ip.flow_label().value().to_be_bytes();
        self.ip.end += ip.slice().len();
        self.claimed_end = self.ip.end + usize::from(ip.payload_length());
        Some(())
    }

    fn parse_transport(&mut self, bytes: &[u8]) -> Option<()> {
        let (layer, length) = match IpNumber(self.fields.protocol) {
            IpNumber::TCP => (
                LAYER_TCP,
                TcpHeaderSlice::from_slice(bytes).ok()?.slice().len(),
            ),
            IpNumber::UDP => (
                LAYER_UDP,
                UdpHeaderSlice::from_slice(bytes).ok()?.slice().len(),
            ),
            _ => return None,
        };
        self.fields.layers |= layer;
        self.fields.src_port.copy_from_slice(&bytes[..2]);
        self.fields.dst_port.copy_from_slice(&bytes[2..4]);
        self.transport = self.ip.end..self.ip.end + length;
        Some(())
    }
}
