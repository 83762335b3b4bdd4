//! Where a QP's packets go, and whether they must really be made.

use vrdma_abi::{Address, PATH_GLOBAL, QpType};

use crate::engine::device::{Destination, Endpoint, Peers, Topology};
use crate::engine::objects::{Hca, Port, Qp};
use crate::engine::types::{Cause, Lid, Mac, Pkey, Protocol};
use crate::engine::wire::{LocalHeader, NetworkHeader, path_of};

#[derive(Clone, Copy)]
pub struct Route<'t> {
    pub header: NetworkHeader,
    pub destination: Destination<'t>,
}

/// The network header of a QP's packets to `address`.
#[inline]
pub fn header(port: &Port, qp: &Qp, address: &Address) -> Result<NetworkHeader, Cause> {
    let path = path_of(address);
    let local = port.infiniband.as_ref().map(|own| LocalHeader {
        slid: match (qp.kind, Lid(path.dlid)) {
            (QpType::Smi, Lid::PERMISSIVE) => Lid::PERMISSIVE,
            _ => Lid(own.lid.0 | u16::from(own.path_bits(Lid(path.source_path_bits.into())))),
        },
        dlid: Lid(path.dlid),
        source_lmc: own.lmc,
        is_global: path.source_path_bits & PATH_GLOBAL != 0,
        pkey: match qp.kind {
            QpType::Smi => Pkey::DEFAULT,
            QpType::Gsi => own.pkey(path.pkey_index),
            _ => own.pkey(qp.attributes.pkey_index),
        },
    });
    let has_grh = local.is_none_or(|local| local.is_global);
    Ok(NetworkHeader {
        source: *port.gid(if has_grh { address.sgid_index } else { 0 })?,
        address: *address,
        local,
    })
}

/// Lets the switch learn the source address of what leaves the port.
#[inline]
pub fn announce(peers: &Peers<'_>, port: &mut Port, source: Mac) {
    if port.infiniband.is_none()
        && peers.topology.would_learn(port.origin, source)
        && port.may_be_learned_from(peers.now)
    {
        peers.switch.learn(port.origin, source);
    }
}

impl<'t> Route<'t> {
    #[inline]
    pub fn find(
        topology: &'t Topology,
        (port, qp): (&Port, &Qp),
        address: &Address,
    ) -> Result<Self, Cause> {
        port.check_active()?;
        let mut header = header(port, qp, address)?;
        let destination = topology.lookup(port.origin, port.target(address))?;
        if let (Destination::Port(_, mac), None) = (&destination, header.local) {
            header.address.dmac = mac.0;
        }
        Ok(Self {
            header,
            destination,
        })
    }

    /// Whether the port that gets the frames leaves them to its network interface, as a router's does.
    #[inline]
    fn is_routed_by(&self, endpoint: &Endpoint) -> bool {
        self.header.source.protocol == Protocol::V2 && !endpoint.has_gid(self.header.dgid())
    }

    /// Whether the responder is an adapter of this daemon's that gets the packets as they are sent.
    pub fn is_direct(&self) -> bool {
        matches!(self.destination, Destination::Port(endpoint, _) if !self.is_routed_by(endpoint))
    }

    /// Whether somebody needs real packets, so that one copy won't do.
    #[inline]
    pub fn needs_packets(&self, hca: &Hca, port: &Port, topology: &Topology) -> bool {
        let others_need = match self.destination {
            Destination::Port(endpoint, _) => endpoint.is_sniffed() || self.is_routed_by(endpoint),
            Destination::Group => {
                (topology.ports_after(port.origin.0, None)).any(Endpoint::is_sniffed)
            }
            Destination::Uplink => true,
            Destination::Switch => false,
        };
        (others_need || hca.config.wire || port.is_sniffed) && self.header.fits_frame()
    }

    /// Whether the next hop is ready for more.
    pub fn has_room(&self, port: &Port, topology: &Topology) -> bool {
        let (fabric, mac) = (port.origin.0, self.header.dmac());
        let has_room = |endpoint: &Endpoint| endpoint.device.inbox.has_room();
        match self.destination {
            Destination::Port(endpoint, _) => has_room(endpoint),
            Destination::Uplink => (topology.uplinks_for(fabric, mac)).all(|one| one.has_room(mac)),
            // No guest may hold up what is meant for the others.
            Destination::Group | Destination::Switch => true,
        }
    }

    /// What to assume if no answer comes.
    pub fn silence(&self, port: &Port, topology: &Topology) -> Cause {
        let (gid, mac) = (self.header.dgid(), self.header.dmac());
        match self.destination {
            Destination::Uplink => (topology.uplink_with(port.origin.0, mac))
                .map_or(Cause::UnknownStation(mac), |one| {
                    Cause::UplinkSilent(one.name)
                }),
            _ if self.is_direct() => Cause::PacketsLost,
            _ => Cause::Routed { gid, mac },
        }
    }
}
