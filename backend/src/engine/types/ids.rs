//! Numbers and addresses, typed so that one can't be taken for another.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr};

/// A QP's number on the fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpNum(pub u32);

impl QpNum {
    /// The subnet management QP of an InfiniBand port.
    pub const SMI: Self = Self(0);
    /// The general services QP that every port has.
    pub const GSI: Self = Self(1);
}

impl fmt::Display for QpNum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "QP {}", self.0)
    }
}

/// A packet sequence number, which has 24 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Psn(u32);

impl Psn {
    /// Keeps the low 24 bits, as adapters do.
    pub fn new(value: u32) -> Self {
        Self(value & 0x00ff_ffff)
    }

    /// The number.
    pub fn get(self) -> u32 {
        self.0
    }

    /// The PSN after the packets that carry `length` bytes.
    #[inline]
    pub fn after(self, length: u32, mtu: Mtu) -> Self {
        self.plus(mtu.packets(length))
    }

    #[inline]
    pub fn plus(self, packets: u32) -> Self {
        Self::new(self.0.wrapping_add(packets))
    }

    pub fn previous(self) -> Self {
        self.plus(u32::MAX)
    }

    /// How many packets it takes from `earlier` to here.
    pub fn since(self, earlier: Self) -> u32 {
        Self::new(self.0.wrapping_sub(earlier.0)).0
    }
}

impl fmt::Display for Psn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PSN {}", self.0)
    }
}

/// The most payload in an RDMA packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mtu(u8);

impl Mtu {
    /// 256 bytes.
    pub const MIN: Self = Self(1);
    /// 4096 bytes.
    pub const MAX: Self = Self(5);

    pub const fn code(self) -> u8 {
        self.0
    }

    /// Decodes the verbs' numbering.
    pub fn from_code(code: u8) -> Option<Self> {
        (1..=5).contains(&code).then_some(Self(code))
    }

    /// The size in bytes.
    pub fn bytes(self) -> u32 {
        128 << self.0
    }

    /// How many packets carry `length` bytes.
    #[inline]
    pub fn packets(self, length: u32) -> u32 {
        (length.saturating_sub(1) >> self.bytes().trailing_zeros()) + 1
    }
}

/// A local or remote key: a handle, and a tag that the consumer may own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryKey(pub u32);

impl MemoryKey {
    pub fn new(handle: u32, tag: u8) -> Self {
        Self(handle << 8 | u32::from(tag))
    }

    pub fn handle(self) -> u32 {
        self.0 >> 8
    }

    pub fn tag(self) -> u8 {
        self.0.to_le_bytes()[0]
    }
}

impl fmt::Display for MemoryKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// The address of a port, or of a multicast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The IPv4 address that the GID stands for, if it does.
    pub fn ipv4(self) -> Option<Ipv4Addr> {
        Ipv6Addr::from(self.0).to_ipv4_mapped()
    }

    /// Whether the GID names a group.
    pub fn is_multicast(self) -> bool {
        self.0[0] == 0xff || self.ipv4().is_some_and(|ip| ip.is_multicast())
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(f)
    }
}

/// An Ethernet address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mac(pub [u8; 6]);

impl Mac {
    /// Whether the address names a group. The broadcast address does.
    pub fn is_multicast(self) -> bool {
        self.0[0] & 1 != 0
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d, e, f] = self.0;
        write!(out, "{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{f:02x}")
    }
}

/// An entry of a GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidEntry {
    pub gid: Gid,
    pub protocol: Protocol,
    pub vlan: Option<u16>,
    pub mac: Mac,
}

impl GidEntry {
    pub fn infiniband(gid: Gid) -> Self {
        Self {
            gid,
            protocol: Protocol::Infiniband,
            vlan: None,
            mac: Mac([0; 6]),
        }
    }

    /// Whether its packets have an IPv4 header.
    pub fn is_ipv4(&self) -> bool {
        self.protocol == Protocol::V2 && self.gid.ipv4().is_some()
    }

    /// Whether the two are in the same RoCE version and on the same VLAN.
    #[inline]
    pub fn shares_network(&self, other: &Self) -> bool {
        (self.protocol, self.vlan) == (other.protocol, other.vlan)
    }
}

/// Never used twice.
pub type DeviceId = usize;

/// Names a port of the whole switch. Flooding visits ports in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortId {
    pub device: DeviceId,
    pub port: u8,
}

/// A version of RoCE, or none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::FromRepr)]
#[repr(u8)]
pub enum Protocol {
    #[strum(to_string = "InfiniBand")]
    Infiniband = 0,
    /// InfiniBand's network header in an Ethernet frame.
    #[strum(to_string = "RoCE v1")]
    V1 = vrdma_abi::PROTOCOL_ROCE_V1,
    /// UDP over IPv4 or IPv6.
    #[strum(to_string = "RoCE v2")]
    V2 = vrdma_abi::PROTOCOL_ROCE_V2,
}
