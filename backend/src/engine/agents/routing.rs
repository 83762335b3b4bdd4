//! Takes an SMP through the switch: by its LID, by its directed route, or by the one and then the other.

use super::subnet::Subnet;
use crate::engine::types::{Cause, Lid};
use crate::engine::wire::mad::layouts::{header, smp};
use crate::engine::wire::mad::{Datagram, Mad, class};

const NO_SUCH_ROUTE: Cause = Cause::Malformed("directed route: it leads nowhere");

/// Returns the end port that it reaches, with its hop pointer and return path as they are there.
pub fn route(subnet: &Subnet, from: u8, datagram: &mut Datagram) -> Result<u8, Cause> {
    let (dlid, mad) = (datagram.dlid, &mut datagram.mad);
    let by_lid = |lid| subnet.port_for(lid).ok_or(Cause::NoSuchLid(lid));
    let next = match dlid {
        Lid::PERMISSIVE => 0,
        _ if subnet.end_port(from).is_some_and(|own| own.has_lid(dlid)) => from,
        _ => by_lid(dlid)?,
    };
    if next != 0 || mad.class() != class::DIRECTED_ROUTE {
        return Ok(next);
    }
    let [pointer, count] = [header::HOP_POINTER, header::HOP_COUNT].map(|hop| hop.get::<u8>(mad));
    let returning = header::RETURNING.is_set(mad);
    // The switch is the first hop, or with a pointer of 0 the start. Adapters forward nothing.
    let (pointer, out) = match (returning, pointer, count) {
        (false, 0..=1, _) => {
            if pointer == 1 {
                smp::RETURN_PATH.bytes_mut(mad)[1] = from;
            }
            if count == pointer {
                return Ok(0);
            }
            let out = smp::INITIAL_PATH.bytes(mad)[usize::from(pointer) + 1];
            (pointer + 1, (count == pointer + 1).then_some(out))
        }
        (true, 2, 2) => (1, Some(smp::RETURN_PATH.bytes(mad)[1])),
        (true, 1, 1) => (0, Some(by_lid(Lid(smp::DR_SLID.get(mad)))?)),
        _ => (pointer, None),
    };
    header::HOP_POINTER.set(mad, pointer);
    let out = out.filter(|&out| out != 0 && subnet.has_link(out));
    let (out, peer) = out
        .and_then(|out| Some((out, subnet.peer(out)?)))
        .ok_or(NO_SUCH_ROUTE)?;
    if !returning {
        smp::RETURN_PATH.bytes_mut(mad)[usize::from(pointer)] = peer.id.port;
    }
    Ok(out)
}

/// Makes an agent's answer what it is after the way back.
pub fn bring_back(answer: &mut Mad) {
    if answer.class() == class::DIRECTED_ROUTE {
        let from_the_start = Lid(smp::DR_SLID.get(answer)) == Lid::PERMISSIVE;
        header::HOP_POINTER.set(answer, from_the_start);
    }
}
