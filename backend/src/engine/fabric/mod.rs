//! The switch: which ports there are, which addresses they have, and where a packet goes.
//!
//! The data path reads an immutable [`Topology`] of its own, and takes no lock for that. A change
//! publishes a new one. The switch knows nothing of a device but the `D` that it was given for it.

mod forwarding;
mod switch;
mod uplink;

use std::collections::BTreeMap;
use std::sync::Arc;

use vrdma_abi::Address;

pub use forwarding::{Forwarding, NO_PORT, PortMask};
pub use switch::Switch;
pub use uplink::{Drops, Medium, Uplink, UplinkDrop};

use super::types::{Cause, DeviceConfig, Gid, GidEntry, Lid, Mac, PortId};

/// Stands for a fabric's name and link layer.
pub type FabricId = u32;

/// What a port's guest has told the switch.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Addresses {
    /// Its interface and its link are up.
    pub active: bool,
    /// Those of its interface, and of its GIDs.
    pub macs: Vec<Mac>,
    /// Its GID table.
    pub gids: Arc<[Option<GidEntry>]>,
    /// It has a sniffer rule.
    pub is_sniffed: bool,
}

/// One port, as the switch sees it.
#[derive(Clone)]
pub struct Endpoint<D> {
    pub id: PortId,
    pub device: D,
    pub config: Arc<DeviceConfig>,
    fabric: FabricId,
    assigned: Addresses,
    /// The latest first.
    learned: Vec<Mac>,
}

impl<D> Endpoint<D> {
    /// In any version of RoCE, and on any VLAN.
    #[inline]
    pub fn has_gid(&self, gid: Gid) -> bool {
        (self.assigned.gids.iter().flatten()).any(|entry| entry.gid == gid)
    }

    #[inline]
    pub fn is_sniffed(&self) -> bool {
        self.assigned.is_sniffed
    }

    fn permanent(&self) -> Mac {
        Mac(self.config.ports[usize::from(self.id.port) - 1].mac)
    }

    /// Whether this is the port's permanent address, and in use. No other guest can take that.
    fn defends(&self, mac: Mac) -> bool {
        self.assigned.active && mac == self.permanent() && self.assigned.macs.contains(&mac)
    }
}

/// Where something is sent.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    /// A RoCE packet, by its address vector.
    Roce(&'a Address),
    /// An Ethernet frame.
    Frame(Mac),
    /// An InfiniBand packet.
    Lid(Lid),
    /// One for a LID of the sending port, which never reaches the switch.
    Loopback,
}

/// Who gets it.
pub enum Destination<'t, D> {
    /// One port, on Ethernet under this MAC address.
    Port(&'t Endpoint<D>, Mac),
    /// Every port of the fabric that wants it.
    Group,
    /// An InfiniBand switch itself.
    Switch,
    /// No port here, but perhaps one beyond an uplink.
    Uplink,
}

impl<D> Clone for Destination<'_, D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<D> Copy for Destination<'_, D> {}

type Tables = BTreeMap<FabricId, Arc<Forwarding>>;

#[derive(Clone)]
pub struct Topology<D> {
    version: u64,
    /// In the order of their IDs.
    endpoints: Vec<Endpoint<D>>,
    /// Indices into `endpoints`.
    stations: BTreeMap<(FabricId, u64), usize>,
    /// Those of the InfiniBand fabrics.
    tables: Tables,
    pub uplinks: Vec<Arc<Uplink>>,
}

impl<D> Default for Topology<D> {
    fn default() -> Self {
        Self::new(Vec::new(), Default::default())
    }
}

/// Some of the addresses that a port could be taken to have.
type Claim<D> = fn(&Endpoint<D>) -> Vec<Mac>;

fn station(fabric: FabricId, Mac([a, b, c, d, e, f]): Mac) -> (FabricId, u64) {
    (fabric, u64::from_le_bytes([a, b, c, d, e, f, 0, 0]))
}

impl<D> Topology<D> {
    fn new(endpoints: Vec<Endpoint<D>>, (tables, uplinks): (Tables, Vec<Arc<Uplink>>)) -> Self {
        // An address is where it was last seen as a source, as on any switch. Before that, and to
        // tell why a port that is down gets nothing, the switch goes by what the guests have set.
        let claims: [Claim<D>; 5] = [
            |port| port.learned.clone(),
            |port| Vec::from_iter(Some(port.permanent()).filter(|&mac| port.defends(mac))),
            |port| {
                if port.assigned.active {
                    port.assigned.macs.clone()
                } else {
                    Vec::new()
                }
            },
            |port| vec![port.permanent()],
            |port| port.assigned.macs.clone(),
        ];
        let mut stations = BTreeMap::new();
        for claim in claims {
            for (index, endpoint) in endpoints.iter().enumerate() {
                for mac in claim(endpoint) {
                    stations
                        .entry(station(endpoint.fabric, mac))
                        .or_insert(index);
                }
            }
        }
        Self {
            version: 0,
            endpoints,
            stations,
            tables,
            uplinks,
        }
    }

    #[inline]
    fn owner(&self, fabric: FabricId, mac: Mac) -> Option<&Endpoint<D>> {
        self.endpoints
            .get(*self.stations.get(&station(fabric, mac))?)
    }

    #[inline]
    pub fn endpoint(&self, id: PortId) -> Option<&Endpoint<D>> {
        let index = self.endpoints.binary_search_by_key(&id, |port| port.id);
        index.ok().map(|index| &self.endpoints[index])
    }

    fn by_lid(&self, fabric: FabricId, lid: Lid) -> Option<Destination<'_, D>> {
        if lid.is_multicast() {
            return Some(Destination::Group);
        }
        let table = self.tables.get(&fabric)?;
        match table.port_for(lid)? {
            0 => Some(Destination::Switch),
            port => self.without_mac((*table.active.get(usize::from(port))?)?),
        }
    }

    fn without_mac(&self, id: PortId) -> Option<Destination<'_, D>> {
        Some(Destination::Port(self.endpoint(id)?, Mac([0; 6])))
    }

    /// Whether an InfiniBand switch sends a group's packets to a port.
    pub fn floods(&self, mlid: Lid, to: &Endpoint<D>) -> bool {
        (self.tables.get(&to.fabric)).is_some_and(|table| table.floods(mlid, to.id))
    }

    /// Who gets what the port `from` sends to `target`.
    #[inline]
    pub fn lookup(
        &self,
        (fabric, from): (FabricId, PortId),
        target: Target<'_>,
    ) -> Result<Destination<'_, D>, Cause> {
        let address = match target {
            Target::Roce(address) if Gid(address.dgid).is_multicast() => {
                return Ok(Destination::Group);
            }
            Target::Roce(address) => address,
            Target::Lid(lid) => return self.by_lid(fabric, lid).ok_or(Cause::NoSuchLid(lid)),
            Target::Loopback => return self.without_mac(from).ok_or(Cause::PortDown(from.port)),
            Target::Frame(mac) => return Ok(self.find_station(fabric, mac)),
        };
        let (gid, mac) = (Gid(address.dgid), Mac(address.dmac));
        let Some(owner) = self.owner(fabric, mac) else {
            let uplink = self.uplinks_of(fabric).next();
            return (uplink.map(|_| Destination::Uplink)).ok_or(Cause::NoRoute { gid, mac });
        };
        let sibling = (owner.id.device == from.device).then(|| self.sibling(from, owner, address));
        Ok(sibling.flatten().unwrap_or(Destination::Port(owner, mac)))
    }

    /// Who gets an Ethernet frame.
    #[inline]
    pub fn find_station(&self, fabric: FabricId, mac: Mac) -> Destination<'_, D> {
        match self.owner(fabric, mac) {
            Some(owner) => Destination::Port(owner, mac),
            None if self.uplink_with(fabric, mac).is_some() => Destination::Uplink,
            None => Destination::Group,
        }
    }

    #[inline]
    pub fn uplinks_of(&self, fabric: FabricId) -> impl Iterator<Item = &Uplink> {
        let uplinks = self.uplinks.iter().map(Arc::as_ref);
        uplinks.filter(move |uplink| uplink.fabric.0 == fabric)
    }

    /// The uplink through which an address was last heard.
    pub fn uplink_with(&self, fabric: FabricId, mac: Mac) -> Option<&Uplink> {
        self.uplinks_of(fabric).find(|uplink| uplink.knows(mac))
    }

    /// That one, or else all.
    pub fn uplinks_for(&self, fabric: FabricId, mac: Mac) -> impl Iterator<Item = &Uplink> {
        let known = self.uplink_with(fabric, mac);
        (self.uplinks_of(fabric)).filter(move |&one| known.is_none_or(|it| std::ptr::eq(it, one)))
    }

    /// Linux resolves any address of a guest's own to the MAC address of the sending port. So within
    /// a device, a packet goes to the port that has its GID.
    fn sibling<'t>(
        &'t self,
        from: PortId,
        owner: &'t Endpoint<D>,
        address: &Address,
    ) -> Option<Destination<'t, D>> {
        let ports = self.ports_after(owner.fabric, Some(PortId { port: 0, ..from }));
        let mut ports = ports.take_while(|port| port.id.device == from.device);
        let sender = ports.clone().find(|port| port.id == from)?;
        let source = (*sender.assigned.gids.get(usize::from(address.sgid_index))?)?;
        let with_gid = |port: &'t Endpoint<D>| {
            let mut gids = port.assigned.gids.iter().flatten();
            let entry = gids.find(|e| e.gid == Gid(address.dgid) && e.shares_network(&source))?;
            Some(Destination::Port(port, entry.mac))
        };
        with_gid(owner).or_else(|| ports.find_map(with_gid))
    }

    /// The ports of a fabric that come after `last`.
    pub fn ports_after(
        &self,
        fabric: FabricId,
        last: Option<PortId>,
    ) -> impl Iterator<Item = &Endpoint<D>> + Clone {
        let first = self.endpoints.partition_point(|e| Some(e.id) <= last);
        let rest = self.endpoints[first..].iter();
        rest.filter(move |endpoint| endpoint.fabric == fabric)
    }

    pub fn devices(&self) -> impl Iterator<Item = &D> {
        let first_ports = self.endpoints.iter().filter(|e| e.id.port == 1);
        first_ports.map(|endpoint| &endpoint.device)
    }

    /// Whether a frame from `mac` on `port` would teach the switch anything.
    pub fn would_learn(&self, (fabric, port): (FabricId, PortId), mac: Mac) -> bool {
        let defended = |port: &Endpoint<D>| port.defends(mac);
        let moves = |owner: &Endpoint<D>| {
            let mut others = self
                .ports_after(fabric, None)
                .filter(|e| e.id.device != port.device);
            owner.id != port && !others.any(defended)
        };
        !mac.is_multicast() && self.owner(fabric, mac).is_none_or(moves)
    }
}
