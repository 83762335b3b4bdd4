//! Takes frames through the switch, to the inboxes of devices and to uplinks.

use super::{Arrival, Destination, Endpoint, Origin, Remark, Topology};
use crate::engine::fabric::{FabricId, Uplink};
use crate::engine::types::Mac;
use crate::engine::wire::Frames;

/// Frames that are all for one MAC address.
#[derive(Clone, Copy)]
pub struct Transit<'a> {
    pub fabric: FabricId,
    pub mac: Mac,
    pub frames: &'a Frames,
    pub origin: Origin,
    pub remark: Option<Remark>,
    /// The uplink and the peer that they came from.
    pub from: Option<(&'a Uplink, u8)>,
}

impl Transit<'_> {
    pub fn forward(mut self, topology: &Topology, destination: Destination<'_>) {
        match destination {
            Destination::Port(endpoint, _) => self.post(endpoint),
            Destination::Uplink => self.flood_uplinks(topology),
            Destination::Group => {
                for endpoint in topology.ports_after(self.fabric, None) {
                    self.post(endpoint);
                    if let Origin::Uplink { is_copy } = &mut self.origin {
                        *is_copy = true;
                    }
                }
                self.flood_uplinks(topology);
            }
            Destination::Switch => {}
        }
    }

    fn post(&self, endpoint: &Endpoint) {
        endpoint.device.post(Arrival {
            port: endpoint.id.port,
            origin: self.origin,
            frames: self.frames.clone(),
            remark: self.remark,
        });
    }

    pub fn flood_uplinks(&self, topology: &Topology) {
        for uplink in topology.uplinks_for(self.fabric, self.mac) {
            let from = self.from.filter(|from| std::ptr::eq(from.0, uplink));
            uplink.send(self.mac, self.frames, from.map(|from| from.1));
        }
    }
}
