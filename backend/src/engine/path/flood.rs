//! Offers something to every port of the sender's fabric.

use super::points;
use super::sender::{Sender, Stop};
use crate::engine::device::Endpoint;
use crate::engine::objects::Hca;
use crate::engine::types::{PortId, SendWr};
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
        let hooks = sender.hca.hooks.as_ref();
        if !reaches(endpoint)
            || hooks.is_some_and(|hooks| points::is_cut_off(sender, hooks, wr, endpoint))
        {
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
