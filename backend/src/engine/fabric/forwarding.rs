//! The forwarding tables of an InfiniBand switch.

use std::collections::BTreeMap;

use crate::engine::types::{Lid, PortId};

/// In the linear table: the LID leads nowhere.
pub const NO_PORT: u8 = 0xff;

/// A bit for each port of the switch, in the words that a MulticastForwardingTable has.
pub type PortMask = [u16; 16];

#[derive(Clone, Default)]
pub struct Forwarding {
    /// The switch's port for each LID. Port 0 is the switch itself.
    pub linear: Vec<u8>,
    /// The highest LID that counts there.
    pub top: Lid,
    pub multicast: BTreeMap<Lid, PortMask>,
    /// What is behind each of the switch's ports that is active.
    pub active: Vec<Option<PortId>>,
}

impl Forwarding {
    #[inline]
    pub fn port_for(&self, lid: Lid) -> Option<u8> {
        let port = self.linear.get(usize::from(lid.0)).copied();
        port.filter(|&port| port != NO_PORT && lid <= self.top)
    }

    /// Whether packets for a multicast LID go to that port of an adapter.
    pub fn floods(&self, mlid: Lid, to: PortId) -> bool {
        let port = self.active.iter().position(|&other| other == Some(to));
        (port.zip(self.multicast.get(&mlid)))
            .is_some_and(|(port, mask)| mask[port / 16] & 1 << (port % 16) != 0)
    }
}
