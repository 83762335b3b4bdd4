//! Ports, their GIDs and their counters.

use std::net::Ipv4Addr;

use vrdma_abi::{
    Address, Command, Counter, Counters, InfinibandPath, InfinibandPort, LINK_LAYER_INFINIBAND,
    MAD_BYTES, MAX_FRAME_MTU, NO_VLAN, PORT_UP, PROTOCOL_ROCE_V1, PROTOCOL_ROCE_V2, PortInfo,
    PortNumber, ProcessMad, SetGid, SetInfiniband, SetPort,
};

use crate::{Guest, Result};

/// The code of the largest RDMA MTU, 4096 bytes.
pub(crate) const MTU_4096: u8 = 5;

/// The GIDs that a port starts with, numbered by their place in the table as Linux has them.
/// A port that lacks a RoCE version leaves its entries empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GidKind {
    /// The link-local address, with RoCE v1.
    LinkLocalV1 = 0,
    /// The link-local address, with RoCE v2.
    LinkLocalV2 = 1,
    /// The IPv4 address, with RoCE v1.
    Ipv4V1 = 2,
    /// The IPv4 address, with RoCE v2.
    Ipv4V2 = 3,
}

impl GidKind {
    /// All of them, in the table's order.
    pub const ALL: [Self; 4] = [
        Self::LinkLocalV1,
        Self::LinkLocalV2,
        Self::Ipv4V1,
        Self::Ipv4V2,
    ];

    fn protocol(self) -> u8 {
        match self {
            Self::LinkLocalV1 | Self::Ipv4V1 => PROTOCOL_ROCE_V1,
            Self::LinkLocalV2 | Self::Ipv4V2 => PROTOCOL_ROCE_V2,
        }
    }
}

/// A port of a guest's device.
#[derive(Clone)]
pub struct Port {
    guest: Guest,
    /// The port's number, from 1.
    pub number: u8,
    /// What the device said about it when this value was made.
    pub info: PortInfo,
}

impl Port {
    pub(crate) fn query(guest: &Guest, number: u8) -> Result<Self> {
        Ok(Self {
            guest: guest.clone(),
            number,
            info: guest.command(Command::QueryPort, 0, &port_number(number))?,
        })
    }

    /// Brings the interface up with the largest MTUs, and adds the GIDs of `GidKind`; or lets an
    /// InfiniBand link train.
    pub fn bring_up(&self) -> Result<()> {
        if self.is_infiniband() {
            return self.set_capabilities(0);
        }
        self.update(|_| ())?;
        (GidKind::ALL.into_iter())
            .filter(|kind| kind.protocol() & self.info.protocols != 0)
            .try_for_each(|kind| self.set_gid(&self.gid_entry(kind)))
    }

    /// Sets the interface's state: that of `bring_up`, after `change` has edited it.
    pub fn update(&self, change: impl FnOnce(&mut SetPort)) -> Result<()> {
        let mut state = SetPort {
            port: self.number,
            flags: PORT_UP,
            mac: self.info.mac,
            mtu: MAX_FRAME_MTU,
            rdma_mtu: MTU_4096,
            reserved: [0; 3],
        };
        change(&mut state);
        self.guest.command(Command::SetPort, 0, &state)
    }

    /// One of the port's first GIDs. Both addresses follow from the MAC address.
    pub fn gid(&self, kind: GidKind) -> [u8; 16] {
        let [a, b, c, d, e, f] = self.info.mac;
        match kind {
            GidKind::LinkLocalV1 | GidKind::LinkLocalV2 => {
                let mut gid = [0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
                gid[8..].copy_from_slice(&[a ^ 2, b, c, 0xff, 0xfe, d, e, f]);
                gid
            }
            GidKind::Ipv4V1 | GidKind::Ipv4V2 => {
                Ipv4Addr::new(10, d, e, f).to_ipv6_mapped().octets()
            }
        }
    }

    /// The table entry of one of the port's first GIDs, to edit for `set_gid`.
    pub fn gid_entry(&self, kind: GidKind) -> SetGid {
        SetGid {
            gid: self.gid(kind),
            port: self.number,
            protocol: kind.protocol(),
            index: kind as u16,
            vlan: NO_VLAN,
            mac: self.info.mac,
            reserved: 0,
        }
    }

    /// Adds, changes or deletes an entry of the GID table.
    pub fn set_gid(&self, entry: &SetGid) -> Result<()> {
        self.guest.command(Command::SetGid, 0, entry)
    }

    /// Whether that is its link layer.
    pub fn is_infiniband(&self) -> bool {
        self.info.link_layer == LINK_LAYER_INFINIBAND
    }

    /// Lets an InfiniBand link train, with these bits of the CapabilityMask.
    pub fn set_capabilities(&self, capabilities: u32) -> Result<()> {
        let request = SetInfiniband {
            port: self.number,
            up: 1,
            reserved: 0,
            capabilities,
            description: self
                .guest
                .info()
                .name
                .repeat(2)
                .try_into()
                .unwrap_or([0; _]),
        };
        self.guest.command(Command::SetInfiniband, 0, &request)
    }

    /// What the subnet manager has made of an InfiniBand port.
    pub fn infiniband(&self) -> Result<InfinibandPort> {
        (self.guest).command(Command::QueryInfiniband, 0, &port_number(self.number))
    }

    /// The answer of the port's own agents, if they give one.
    pub fn process_mad(&self, mad: [u8; MAD_BYTES]) -> Result<Option<[u8; MAD_BYTES]>> {
        let request = ProcessMad {
            port: self.number,
            answered: 0,
            reserved: [0; _],
            mad,
        };
        let reply: ProcessMad = self.guest.command(Command::ProcessMad, 0, &request)?;
        Ok((reply.answered != 0).then_some(reply.mad))
    }

    /// The path to a LID, after `change` has edited it.
    pub fn address_at(&self, dlid: u16, change: impl FnOnce(&mut InfinibandPath)) -> Address {
        let mut path = InfinibandPath {
            dlid,
            ..InfinibandPath::default()
        };
        change(&mut path);
        Address {
            dmac: zerocopy::transmute!(path),
            port: self.number,
            ..Address::default()
        }
    }

    /// The path to `peer` by its LID, or over IPv4 with the newest RoCE version that this port has.
    pub fn address_of(&self, peer: &Self) -> Address {
        if self.is_infiniband() {
            return self.address_at(peer.infiniband().map_or(0, |peer| peer.lid), |_| ());
        }
        match self.info.protocols & PROTOCOL_ROCE_V2 {
            0 => self.address_via(GidKind::Ipv4V1, peer),
            _ => self.address_via(GidKind::Ipv4V2, peer),
        }
    }

    /// The path to `peer`, from and to the GID of this kind.
    pub fn address_via(&self, kind: GidKind, peer: &Self) -> Address {
        Address {
            dgid: peer.gid(kind),
            dmac: peer.info.mac,
            sgid_index: kind as u16,
            port: self.number,
            hop_limit: 64,
            ..Address::default()
        }
    }

    /// Reads a counter.
    pub fn counter(&self, counter: Counter) -> Result<u64> {
        let port = port_number(self.number);
        let counters: Counters = self.guest.command(Command::QueryCounters, 0, &port)?;
        Ok(counters.values[counter as usize])
    }
}

fn port_number(port: u8) -> PortNumber {
    PortNumber {
        port,
        reserved: [0; 7],
    }
}
