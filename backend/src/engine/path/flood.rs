//! Offers something to every port of the sender's fabric, and to its uplinks.

use super::points;
use super::sender::{Sender, Stop};
use crate::engine::device::{Endpoint, Origin, Transit};
use crate::engine::objects::Hca;
use crate::engine::types::{Mac, PortId, SendWr};
use crate::engine::wire::Frames;
use crate::memory::{MemoryError, Span};

/// `flooded` is the last port that has been reached, so that a flood which had to wait for a lock
/// goes on where it stopped. `offer` returns the bytes that it has copied.
pub fn flood(
    sender: &mut Sender,
    (wr, flooded): (&SendWr, &mut Option<PortId>),
    reaches: impl Fn(&Endpoint) -> bool,
    mut offer: impl FnMut(&mut Hca, &Endpoint, &mut Vec<Span>) -> Result<u32, MemoryError>,
) -> Result<(), Stop> {
    let (fabric, _) = sender.hca.port(sender.port).origin;
    for endpoint in sender.turn.peers.topology.ports_after(fabric, *flooded) {
        if !reaches(endpoint) || points::is_cut_off(sender, wr, Some(endpoint)) {
            continue;
        }
        let receiver = sender.turn.peers.reach(sender.hca, &endpoint.device)?;
        let copied = offer(receiver, endpoint, sender.remote)?;
        sender.turn.spend(copied);
        *flooded = Some(endpoint.id);
    }
    *flooded = None;
    Ok(())
}

/// Sends what `make` appends to the fabric's uplinks, if it has any.
pub fn to_uplinks(
    sender: &Sender,
    (wr, mac): (&SendWr, Mac),
    make: impl FnOnce(&mut Frames) -> Result<(), MemoryError>,
) -> Result<(), Stop> {
    let ((fabric, id), topology) = (
        sender.hca.port(sender.port).origin,
        sender.turn.peers.topology,
    );
    if topology.uplinks_of(fabric).next().is_some() && !points::is_cut_off(sender, wr, None) {
        let mut frames = Frames::default();
        make(&mut frames)?;
        let transit = Transit {
            fabric,
            mac,
            frames: &frames,
            origin: Origin::Port(id, None),
            remark: None,
            from: None,
        };
        transit.flood_uplinks(topology);
    }
    Ok(())
}
