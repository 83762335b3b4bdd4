//! What all devices share, and what outlasts a device.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use vrdma_control::{Departure, TrafficTotals};

use crate::engine::agents::SharedAgents;
use crate::engine::device::Switch;
use crate::engine::fabric::FabricId;
use crate::engine::hooks::{ActiveRule, Chaos, Hooks, Journal};
use crate::engine::objects::{Hca, Objects};
use crate::engine::types::{Clock, DeviceConfig};
use crate::memory::Shadows;

/// The journals of so many guests outlast their connections.
const MAX_JOURNALS: usize = 64;

/// The data path only reads the clock and the switch.
pub struct Shared {
    pub clock: Clock,
    pub switch: Switch,
    /// Each InfiniBand fabric that has ever had a port.
    pub subnets: Mutex<HashMap<FabricId, Arc<SharedAgents>>>,
    /// The rules and the chaos that a reset brings back. Locked first.
    pub start: Mutex<(Vec<Arc<ActiveRule>>, Option<Chaos>)>,
    /// With the number of the last rule. Locked before any device.
    pub hooks: Mutex<(Arc<Hooks>, u32)>,
    /// Locked last.
    pub departed: Mutex<Departed>,
    pub shadows: Mutex<Shadows>,
}

impl Shared {
    pub fn new(clock: Clock) -> Self {
        Self {
            clock,
            switch: Switch::default(),
            subnets: Mutex::default(),
            start: Mutex::default(),
            hooks: Mutex::default(),
            departed: Mutex::default(),
            shadows: Mutex::default(),
        }
    }
}

/// What is kept of guests that have disconnected. The next guest with the same name has the same
/// addresses, and takes it over.
#[derive(Default)]
pub struct Departed {
    pub journals: VecDeque<(Arc<DeviceConfig>, Journal)>,
    /// Those that went while their driver had the device, the latest first.
    pub guests: VecDeque<Departure>,
    pub traffic: TrafficTotals,
    pub misuses: u64,
    /// Empty tables, which know the QP numbers and keys that peers may remember.
    objects: HashMap<String, Objects>,
}

impl Departed {
    pub fn add(&mut self, guest: Departure) {
        self.guests.push_front(guest);
        self.guests.truncate(MAX_JOURNALS);
    }

    /// For a device that has been reset.
    pub fn keep(&mut self, hca: &mut Hca) {
        let name = &hca.config.name;
        self.traffic += std::mem::take(&mut hca.traffic);
        self.misuses += std::mem::take(&mut hca.misuses);
        (self.objects).insert(name.clone(), std::mem::take(&mut hca.objects));
        let journal = std::mem::take(&mut hca.journal);
        if !journal.is_empty() {
            self.journals.push_front((Arc::clone(&hca.config), journal));
            self.journals.truncate(MAX_JOURNALS);
        }
    }

    /// For a new device.
    pub fn restore(&mut self, hca: &mut Hca) {
        let name = &hca.config.name;
        self.guests.retain(|guest| guest.name != *name);
        hca.objects = self.objects.remove(name).unwrap_or_default();
        let own = self
            .journals
            .iter()
            .position(|(guest, _)| guest.name == *name);
        if let Some((_, journal)) = own.and_then(|index| self.journals.remove(index)) {
            hca.journal = journal;
        }
    }
}
