//! Where the frames of an uplink enter the engine.

use std::sync::Arc;

use etherparse::Ethernet2Header;
use vrdma_abi::MAX_FRAME_MTU;

use super::Engine;
use super::runner::{Runner, WORKER_LOCK_TIMEOUT};
use super::shared::Shared;
use crate::engine::device::{Arrival, Destination, Origin, Topology, Transit};
use crate::engine::fabric::{Medium, Uplink, UplinkDrop};
use crate::engine::types::Mac;
use crate::engine::wire::Frames;

/// No port takes a longer frame, with two VLAN tags.
pub const MAX_FRAME_BYTES: usize = MAX_FRAME_MTU as usize + Ethernet2Header::LEN + 8;

/// What the thread that reads an uplink hands its frames to.
pub struct UplinkReceiver {
    uplink: Arc<Uplink>,
    shared: Arc<Shared>,
    topology: Arc<Topology>,
    /// Lets that thread take a device's turn, which saves waking a worker.
    runner: Runner,
}

impl Engine {
    /// Gives an Ethernet fabric an uplink, for as long as the engine lasts.
    pub fn add_uplink(
        &self,
        name: &'static str,
        fabric: &str,
        medium: Box<dyn Medium>,
    ) -> UplinkReceiver {
        let shared = &self.shared;
        let fabric = (shared.switch.fabric_id(fabric, false), fabric.into());
        let uplink = Arc::new(Uplink::new(name, fabric, medium, shared.clock.clone()));
        shared.switch.add_uplink(&uplink);
        UplinkReceiver {
            uplink,
            shared: Arc::clone(shared),
            topology: Arc::default(),
            runner: Runner::new(shared, WORKER_LOCK_TIMEOUT),
        }
    }
}

impl UplinkReceiver {
    /// For counting what the medium drops.
    pub fn uplink(&self) -> &Arc<Uplink> {
        &self.uplink
    }

    /// Takes frames from one of the medium's peers. They may be anything.
    pub fn receive(&mut self, peer: u8, frames: &[&[u8]]) {
        for run in frames.chunk_by(|a, b| addresses(a) == addresses(b)) {
            match addresses(run[0]) {
                Some(addresses) => self.switch(peer, addresses, run),
                None => {
                    let detail = format_args!("it has {} bytes, or a group's source", run[0].len());
                    (self.uplink).count_drop(UplinkDrop::Malformed, run.len(), detail);
                }
            }
        }
    }

    fn switch(&mut self, peer: u8, (mac, source): (Mac, Mac), run: &[&[u8]]) {
        let (switch, uplink) = (&self.shared.switch, &*self.uplink);
        switch.refresh(&mut self.topology);
        if !switch.learn_remote(&self.topology, (uplink, peer), source) {
            return uplink.count_drop(UplinkDrop::OwnAddress, run.len(), source);
        }
        let mut frames = Frames::with_capacity(run.iter().map(|frame| frame.len()).sum());
        run.iter().for_each(|frame| frames.push(frame));
        uplink.count_received(&frames);
        let (fabric, origin) = (uplink.fabric.0, Origin::Uplink { is_copy: false });
        let destination = self.topology.find_station(fabric, mac);
        let Destination::Port(endpoint, _) = destination else {
            let transit = Transit {
                fabric,
                mac,
                frames: &frames,
                origin,
                remark: None,
                from: Some((uplink, peer)),
            };
            return transit.forward(&self.topology, destination);
        };
        let arrival = Arrival {
            port: endpoint.id.port,
            origin,
            frames,
            remark: None,
        };
        if endpoint.device.inbox.push(arrival) {
            self.runner.turn_for_arrivals(&endpoint.device);
        }
    }
}

/// The destination and the source, if the frame is one that a switch passes on.
fn addresses(frame: &[u8]) -> Option<(Mac, Mac)> {
    let (header, _) = Ethernet2Header::from_slice(frame).ok()?;
    let (destination, source) = (Mac(header.destination), Mac(header.source));
    (frame.len() <= MAX_FRAME_BYTES && !source.is_multicast()).then_some((destination, source))
}
