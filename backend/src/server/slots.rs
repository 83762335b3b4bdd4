//! Slots, and the names and addresses that follow from them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::config::Config;
use crate::engine::{DeviceConfig, Engine, PortConfig};

/// The part of a guest's addresses that stands for its name.
type Id = [u8; 4];

/// The first byte of every address: unicast, and locally administered.
const LOCAL_UNICAST: u8 = 0x02;
/// The same for the GUIDs of a device with an InfiniBand port. Linux's SRP target listens on the
/// node GUID as its service ID, and service IDs that start with 0x02 are the system's to assign.
const LOCAL_INFINIBAND: u8 = 0x06;

/// A device that is plugged in again connects just as its old connection closes, and must get the
/// same slot. So a newcomer waits this long for stopped devices in lower slots to leave.
const GRACE: Duration = Duration::from_secs(1);

/// Knows which identities are taken, on all sockets.
pub struct Slots {
    config: Config,
    /// The identities of slot 0 of each socket, which no other slot may have even for a while.
    reserved: HashSet<Id>,
    /// With each identity, whether its device has stopped.
    taken: Mutex<HashMap<Id, bool>>,
    changed: Condvar,
}

/// Gives the connections of one socket their devices.
pub struct DeviceFactory {
    slots: Arc<Slots>,
    pub socket: String,
    pub engine: Engine,
}

/// A guest's hold on its identity.
pub struct Slot {
    slots: Arc<Slots>,
    pub name: String,
}

impl Slots {
    pub fn new(config: Config, sockets: &[&str]) -> Self {
        Self {
            config,
            reserved: sockets.iter().map(|name| id(name)).collect(),
            taken: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    fn take_slot(&self, socket: &str) -> (u32, String) {
        let deadline = Instant::now() + GRACE;
        let mut taken = self.taken.lock();
        loop {
            let (mut number, mut name) = (0, socket.to_owned());
            let mut may_be_freed = false;
            while taken.contains_key(&id(&name))
                || (number > 0 && self.reserved.contains(&id(&name)))
            {
                may_be_freed |= taken.get(&id(&name)) == Some(&true);
                number += 1;
                name = format!("{socket}.{number}");
            }
            if !may_be_freed || Instant::now() >= deadline {
                taken.insert(id(&name), false);
                return (number, name);
            }
            self.changed.wait_until(&mut taken, deadline);
        }
    }
}

impl DeviceFactory {
    pub fn new(slots: &Arc<Slots>, socket: &str, engine: &Engine) -> Self {
        Self {
            slots: Arc::clone(slots),
            socket: socket.into(),
            engine: engine.clone(),
        }
    }

    pub fn offers_tag(&self) -> bool {
        self.slots.config.offer_tag
    }

    /// Takes the socket's lowest slot whose identity is free, and describes its device.
    pub fn allocate(&self) -> (Slot, DeviceConfig) {
        let (number, name) = self.slots.take_slot(&self.socket);
        let spec = self.slots.config.device(&self.socket, number);
        let [a, b, c, d] = id(&name);
        let ports = (1..).zip(spec.ports).map(|(number, port)| PortConfig {
            mac: [LOCAL_UNICAST, a, b, c, d, number],
            subnet: self.slots.config.subnet(&port).map(Arc::new),
            fabric: port.fabric,
            protocols: port.protocols,
        });
        let ports: Vec<_> = ports.collect();
        let first = if ports.iter().any(|port| port.subnet.is_some()) {
            LOCAL_INFINIBAND
        } else {
            LOCAL_UNICAST
        };
        let device = DeviceConfig {
            name: name.clone(),
            guid: [first, a, b, 0xff, 0xfe, c, d, 0],
            ports,
            limits: spec.limits,
            max_events: spec.max_events,
            capabilities: spec.capabilities,
            profile: spec.profile,
            wire: self.slots.config.wire,
            sanitize: self.slots.config.sanitizer(),
        };
        let slots = Arc::clone(&self.slots);
        (Slot { slots, name }, device)
    }
}

impl Slot {
    /// Says whether the device has stopped, which is how leaving begins.
    pub fn set_stopped(&self, stopped: bool) {
        self.slots.taken.lock().insert(id(&self.name), stopped);
        self.slots.changed.notify_all();
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.slots.taken.lock().remove(&id(&self.name));
        self.slots.changed.notify_all();
    }
}

/// Whether guests with these names would have the same addresses.
pub fn collide(first: &str, second: &str) -> bool {
    id(first) == id(second)
}

/// The name's 32-bit FNV-1a hash. Users come to rely on addresses, so this must never change.
fn id(name: &str) -> Id {
    let step = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    name.bytes().fold(0x811c_9dc5, step).to_be_bytes()
}
