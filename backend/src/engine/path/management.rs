//! Hands management datagrams to a subnet's agents: all of QP 0, and those for the switch's QP 1.

use std::time::Duration;

use vrdma_abi::{Address, MAD_BYTES, QpType};

use super::sender::{Sender, Stop};
use crate::engine::agents::{self, Agents, pma};
use crate::engine::device;
use crate::engine::hooks::Incident;
use crate::engine::types::{Cause, QpNum};
use crate::engine::wire::mad::{Datagram, GSI_QKEY, Mad, class};
use crate::engine::wire::{Extension, NetworkHeader, Packet, Response};
use crate::memory::{MemoryError, Payload};

/// What an agent's work takes from a turn's budget, in bytes.
const AGENT_COST: u32 = 32 << 10;
const NOT_A_MAD: Cause = Cause::Malformed("management datagram: it must have 256 bytes");

/// Nothing unless it has a MAD's size, and is on an InfiniBand port.
fn read(
    sender: &Sender,
    header: &NetworkHeader,
    (packet, payload): (&Packet, Payload<'_>),
) -> Result<Option<Datagram>, MemoryError> {
    let (Some(local), MAD_BYTES) = (header.local, packet.length as usize) else {
        return Ok(None);
    };
    let mut bytes = Vec::new();
    payload.append_to(&mut bytes)?;
    Ok(bytes.try_into().ok().map(|bytes| Datagram {
        slid: local.slid,
        dlid: local.dlid,
        sl: header.address.sl,
        pkey: local.pkey,
        src_qp: sender.source.number,
        dest_qp: packet.dest_qp,
        mad: Mad(bytes),
    }))
}

fn manage<T>(sender: &mut Sender, edit: impl FnOnce(&mut Agents, u8) -> T) -> Option<T> {
    sender.turn.spend(AGENT_COST);
    device::manage(sender.turn.peers.switch, (sender.hca, sender.port), edit)
}

pub fn send_smp(
    sender: &mut Sender,
    address: &Address,
    message: (&Packet, Payload<'_>),
) -> Result<Response, Stop> {
    let header = sender.check_link().and_then(|()| sender.header(address));
    let sent = match header {
        Ok(header) => match read(sender, &header, message)? {
            Some(smp) if smp.dest_qp == QpNum::SMI => {
                manage(sender, |agents, port| agents.send_smp(port, smp)).unwrap_or(Ok(()))
            }
            Some(smp) => Err(Cause::value("an SMP's QP number", smp.dest_qp.0)),
            None => Err(NOT_A_MAD),
        },
        Err(cause) => Err(cause),
    };
    Ok(match sent {
        Ok(()) => Response::Ack,
        Err(cause) => Response::None(sender.count_unroutable(cause)),
    })
}

/// Deals with a datagram that is `for_switch`, or that a rule holds up on its way to an administrator
/// in a guest. Returns nothing for any other.
pub fn intercept(
    sender: &mut Sender,
    (header, for_switch): (&NetworkHeader, bool),
    message @ (packet, _): (&Packet, Payload<'_>),
) -> Result<Option<Response>, Stop> {
    let is_for_gsi = packet.dest_qp == QpNum::GSI
        && matches!(packet.extension, Extension::Datagram { qkey: GSI_QKEY, .. });
    let matters = is_for_gsi && (for_switch || sender.hca.hooks.is_some());
    let Some(request) = matters
        .then(|| read(sender, header, message))
        .transpose()?
        .flatten()
    else {
        let (qp, transport) = (packet.dest_qp, QpType::Ud);
        let cause = if is_for_gsi {
            NOT_A_MAD
        } else {
            Cause::NoSuchQp { qp, transport }
        };
        return Ok(for_switch.then_some(Response::None(cause)));
    };
    let counts = match for_switch && request.mad.class() == class::PERFORMANCE {
        true => counts_behind(sender, pma::selected_port(&request.mad))?,
        false => pma::Counts::default(),
    };
    let hooks = sender
        .hca
        .hooks
        .as_ref()
        .filter(|_| agents::is_query(&request.mad));
    let delay = hooks.map_or(Ok(Duration::ZERO), |hooks| {
        let queries = sender.hca.port(sender.port).messages_sent();
        hooks.delay_of_query((sender.turn.guest, sender.port), queries)
    });
    let served = match delay {
        Ok(Duration::ZERO) if !for_switch => return Ok(None),
        Ok(delay) => manage(sender, |agents, port| match for_switch {
            true => agents.ask_switch((port, &request), counts, delay),
            false => {
                agents.subnet.send(request, delay);
                Ok(())
            }
        }),
        Err(cause) => Some(Err(cause)),
    };
    if let Some(Err(cause)) = served {
        sender.hca.note(Incident::Query(sender.port), cause);
    }
    Ok(Some(Response::Ack))
}

/// The counts of the adapter's port that is cabled to one of the switch's.
fn counts_behind(sender: &mut Sender, switch_port: u8) -> Result<pma::Counts, Stop> {
    let own = sender.hca.port(sender.port).infiniband.as_ref();
    let id = own.and_then(|own| own.agents.lock().subnet.peer_id(switch_port));
    let Some(endpoint) = id.and_then(|id| sender.turn.peers.topology.endpoint(id)) else {
        return Ok(pma::Counts::default());
    };
    let hca = sender.turn.peers.reach(sender.hca, &endpoint.device)?;
    Ok(hca.port(endpoint.id.port).performance())
}
