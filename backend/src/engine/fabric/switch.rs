//! Changes the topology, and publishes each new one.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::{Addresses, Endpoint, FabricId, Forwarding, Topology, Uplink};
use crate::engine::types::{DeviceConfig, DeviceId, Mac, PortId};

/// The switch remembers a port's latest addresses only; frames for the others are flooded.
const MAX_LEARNED: usize = 64;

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
    pub fn fabric_id(&self, name: &str, is_infiniband: bool) -> FabricId {
        let name = (name.to_owned(), is_infiniband);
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
        self.amend(|current| {
            let mut endpoints = current.endpoints.clone();
            let rest = || (current.tables.clone(), current.uplinks.clone());
            edit(&mut endpoints).then(|| Topology::new(endpoints, rest()))
        });
    }

    /// Publishes what `edit` makes of the topology, if anything.
    fn amend(&self, edit: impl FnOnce(&Topology<D>) -> Option<Topology<D>>) {
        let mut current = self.current.lock();
        if let Some(next) = edit(&current) {
            let version = current.version + 1;
            *current = Arc::new(Topology { version, ..next });
            self.version.store(version, Ordering::Release);
        }
    }

    /// Publishes an InfiniBand switch's tables, unless they are the last ones.
    pub fn forward(&self, fabric: FabricId, table: &Arc<Forwarding>) {
        self.amend(|current| {
            let last = current.tables.get(&fabric);
            let mut next =
                (!last.is_some_and(|last| Arc::ptr_eq(last, table))).then(|| current.clone())?;
            next.tables.insert(fabric, Arc::clone(table));
            Some(next)
        });
    }

    pub fn add_uplink(&self, uplink: &Arc<Uplink>) {
        self.amend(|current| {
            let mut next = current.clone();
            next.uplinks.push(Arc::clone(uplink));
            Some(next)
        });
    }

    pub fn plug(&self, id: DeviceId, device: &D, config: &Arc<DeviceConfig>) {
        let ports = (1..).zip(&config.ports).map(|(port, own)| Endpoint {
            id: PortId { device: id, port },
            device: device.clone(),
            config: Arc::clone(config),
            fabric: self.fabric_id(&own.fabric, own.subnet.is_some()),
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

    /// Records that a frame from `mac` came through an uplink. Says no if a port here defends that.
    pub fn learn_remote(
        &self,
        topology: &Topology<D>,
        (uplink, peer): (&Uplink, u8),
        mac: Mac,
    ) -> bool {
        let (fabric, owner) = (uplink.fabric.0, topology.owner(uplink.fabric.0, mac));
        if owner.is_some() && (topology.ports_after(fabric, None)).any(|port| port.defends(mac)) {
            return false;
        }
        if owner.is_some_and(|owner| owner.learned.contains(&mac)) {
            self.change(|endpoints| {
                let ports = endpoints.iter_mut().filter(|e| e.fabric == fabric);
                ports.for_each(|port| port.learned.retain(|&other| other != mac));
                true
            });
        }
        if uplink.learn(mac, peer) {
            let others =
                (topology.uplinks_of(fabric)).filter(|&other| !std::ptr::eq(other, uplink));
            others.for_each(|other| other.forget(mac));
        }
        true
    }
}
