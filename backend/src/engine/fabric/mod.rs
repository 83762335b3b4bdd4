//! The switch: which ports there are, which addresses they have, and where a packet goes.
//!
//! The data path reads an immutable [`Topology`] of its own, and takes no lock for that. A change
//! publishes a new one. The switch knows nothing of a device but the `D` that it was given for it.

mod forwarding;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use vrdma_abi::Address;

pub use forwarding::{Forwarding, NO_PORT, PortMask};

use super::types::{Cause, DeviceConfig, DeviceId, Gid, GidEntry, Lid, Mac, PortConfig, PortId};

/// The switch remembers a port's latest addresses only; frames for the others are flooded.
const MAX_LEARNED: usize = 64;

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
}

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
}

impl<D> Default for Topology<D> {
    fn default() -> Self {
        Self::new(0, Vec::new(), Tables::new())
    }
}

/// Some of the addresses that a port could be taken to have.
type Claim<D> = fn(&Endpoint<D>) -> Vec<Mac>;

fn station(fabric: FabricId, Mac([a, b, c, d, e, f]): Mac) -> (FabricId, u64) {
    (fabric, u64::from_le_bytes([a, b, c, d, e, f, 0, 0]))
}

impl<D> Topology<D> {
    fn new(version: u64, endpoints: Vec<Endpoint<D>>, tables: Tables) -> Self {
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
            version,
            endpoints,
            stations,
            tables,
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
            Target::Frame(mac) => {
                let owner = self.owner(fabric, mac);
                return Ok(owner.map_or(Destination::Group, |owner| Destination::Port(owner, mac)));
            }
        };
        let (gid, mac) = (Gid(address.dgid), Mac(address.dmac));
        let owner = self.owner(fabric, mac).ok_or(Cause::NoRoute { gid, mac })?;
        let sibling = (owner.id.device == from.device).then(|| self.sibling(from, owner, address));
        Ok(sibling.flatten().unwrap_or(Destination::Port(owner, mac)))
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

/// Publishes topologies. Its locks are taken last: nothing here locks a device.
pub struct Switch<D> {
    current: Mutex<Arc<Topology<D>>>,
    version: AtomicU64,
    names: Mutex<Vec<(String, bool)>>,
}

impl<D> Default for Switch<D> {
    fn default() -> Self {
        Self {
            current: Mutex::default(),
            version: AtomicU64::new(0),
            names: Mutex::default(),
        }
    }
}

impl<D: Clone> Switch<D> {
    pub fn fabric_id(&self, port: &PortConfig) -> FabricId {
        let name = (port.fabric.clone(), port.subnet.is_some());
        let mut names = self.names.lock();
        let index = names.iter().position(|known| *known == name);
        let index = index.unwrap_or_else(|| {
            names.push(name);
            names.len() - 1
        });
        FabricId::try_from(index).unwrap_or(FabricId::MAX)
    }

    pub fn topology(&self) -> Arc<Topology<D>> {
        Arc::clone(&self.current.lock())
    }

    /// Replaces `topology` if it is out of date.
    #[inline]
    pub fn refresh(&self, topology: &mut Arc<Topology<D>>) {
        if topology.version != self.version.load(Ordering::Acquire) {
            *topology = self.topology();
        }
    }

    /// Publishes the result of `edit`, if that says that it changed something.
    fn change(&self, edit: impl FnOnce(&mut Vec<Endpoint<D>>) -> bool) {
        let mut current = self.current.lock();
        let mut endpoints = current.endpoints.clone();
        if edit(&mut endpoints) {
            *current = Arc::new(Topology::new(
                current.version + 1,
                endpoints,
                current.tables.clone(),
            ));
            self.version.store(current.version, Ordering::Release);
        }
    }

    /// Publishes an InfiniBand switch's tables, unless they are the last ones.
    pub fn forward(&self, fabric: FabricId, table: &Arc<Forwarding>) {
        let mut current = self.current.lock();
        if (current.tables.get(&fabric)).is_some_and(|last| Arc::ptr_eq(last, table)) {
            return;
        }
        let mut next = Topology::clone(&current);
        next.version += 1;
        next.tables.insert(fabric, Arc::clone(table));
        *current = Arc::new(next);
        self.version.store(current.version, Ordering::Release);
    }

    pub fn plug(&self, id: DeviceId, device: &D, config: &Arc<DeviceConfig>) {
        let ports = (1..).zip(&config.ports).map(|(port, own)| Endpoint {
            id: PortId { device: id, port },
            device: device.clone(),
            config: Arc::clone(config),
            fabric: self.fabric_id(own),
            assigned: Addresses::default(),
            learned: Vec::new(),
        });
        self.change(|endpoints| {
            endpoints.extend(ports);
            endpoints.sort_by_key(|endpoint| endpoint.id);
            true
        });
    }

    pub fn unplug(&self, device: DeviceId) {
        self.change(|endpoints| {
            endpoints.retain(|endpoint| endpoint.id.device != device);
            true
        });
    }

    /// Drops all but the permanent addresses of a device's ports.
    pub fn forget(&self, device: DeviceId) {
        self.change(|endpoints| {
            for endpoint in endpoints.iter_mut().filter(|e| e.id.device == device) {
                (endpoint.assigned, endpoint.learned) = Default::default();
            }
            true
        });
    }

    /// Records the addresses that the guest has given a port.
    pub fn assign(&self, port: PortId, addresses: Addresses) {
        self.change(|endpoints| {
            let endpoint = endpoints.iter_mut().find(|e| e.id == port);
            let stale = endpoint.filter(|endpoint| endpoint.assigned != addresses);
            let Some(endpoint) = stale else {
                return false;
            };
            if !addresses.active {
                endpoint.learned.clear();
            }
            endpoint.assigned = addresses;
            let endpoint = endpoint.clone();
            for other in endpoints.iter_mut().filter(|e| e.id.device != port.device) {
                other.learned.retain(|&mac| !endpoint.defends(mac));
            }
            true
        });
    }

    /// Records that a frame from `mac` came in on `port`.
    pub fn learn(&self, (fabric, port): (FabricId, PortId), mac: Mac) {
        if !self.topology().would_learn((fabric, port), mac) {
            return;
        }
        self.change(|endpoints| {
            for endpoint in endpoints.iter_mut().filter(|e| e.fabric == fabric) {
                endpoint.learned.retain(|&other| other != mac);
                if endpoint.id == port {
                    endpoint.learned.insert(0, mac);
                    endpoint.learned.truncate(MAX_LEARNED);
                }
            }
            true
        });
    }
}
