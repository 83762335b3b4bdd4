//! Ports that go up and down, and QPs that move to their alternate path.

use std::time::Duration;

use vrdma_abi::EventKind;
use vrdma_control::Action;

use super::infiniband::Upset;
use super::{Hca, notify};
use crate::engine::hooks::{ActiveRule, Incident};
use crate::engine::types::{Cause, QpHandle};

/// Moves an armed QP to its alternate path.
pub fn migrate(hca: &mut Hca, handle: QpHandle) {
    let qp = &mut hca.objects.qps[handle];
    qp.migrate();
    hca.schedule.make_ready(handle, qp);
    hca.events.raise(EventKind::PathMig, handle.raw(), None);
}

/// Moves the armed QPs off a port that has gone down.
pub fn migrate_from(hca: &mut Hca, port: u8) {
    let qps = hca.objects.qps.iter();
    let armed =
        qps.filter(|(_, qp)| qp.is_armed() && qp.port() == port && qp.check_receiving().is_ok());
    for handle in armed.map(|(handle, _)| handle).collect::<Vec<_>>() {
        migrate(hca, handle);
    }
}

/// Plugs a port's cable in or pulls it, for a `rule` if one asks.
pub fn set_link(hca: &mut Hca, port: u8, up: bool, rule: Option<&ActiveRule>) {
    let duration = rule.and_then(|rule| rule.duration);
    hca.port_mut(port).link_returns = duration.map(|duration| hca.clock.now() + duration);
    if std::mem::replace(&mut hca.port_mut(port).link_up, up) == up {
        return;
    }
    let (word, event) = match up {
        true => ("up", EventKind::LinkUp),
        false => ("down", EventKind::LinkDown),
    };
    log::info!("{}: the link of port {port} is {word}", hca.config.name);
    if !up {
        let own = hca.port_mut(port);
        own.link_downs = own.link_downs.wrapping_add(own.up.into());
        let cause = rule.map_or(Cause::PortDown(port), |rule| Cause::injected(rule.id));
        hca.note(Incident::LinkDown(port), cause);
    }
    // A driver that starts later asks for the state.
    if hca.session().is_some() && !hca.has_failed() {
        hca.events.raise(event, port.into(), None);
        if !up {
            migrate_from(hca, port);
        }
        notify::wake(hca, hca.clock.now());
    }
}

/// When the next link that a rule has taken down comes back.
#[inline]
pub fn next_return(hca: &Hca) -> Option<Duration> {
    hca.ports.iter().filter_map(|port| port.link_returns).min()
}

/// Plugs in the cables whose time has come.
pub fn restore_links(hca: &mut Hca, now: Duration) {
    let due = hca
        .ports
        .iter()
        .filter(|port| port.link_returns.is_some_and(|time| time <= now));
    for port in due.map(|port| port.number).collect::<Vec<_>>() {
        set_link(hca, port, true, None);
    }
}

/// Carries out a rule that takes the port's link down, upsets its subnet or fails the device.
pub fn strike(hca: &mut Hca, rule: &ActiveRule, port: u8) {
    match rule.action {
        Action::LinkDown => set_link(hca, port, false, Some(rule)),
        Action::LidChange => upset(hca, (rule, port), Upset::ChangeLid),
        Action::SmRestart => {
            let silence = rule.duration.unwrap_or_default();
            upset(hca, (rule, port), Upset::Restart { silence });
        }
        _ => hca.halt(&Cause::injected(rule.id).to_string()),
    }
}

/// Traffic on an Ethernet port upsets the device's first InfiniBand port.
fn upset(hca: &mut Hca, (rule, port): (&ActiveRule, u8), upset: Upset) {
    let ports = hca.ports.iter_mut();
    let ports = ports.filter_map(|one| Some((one.number, one.infiniband.as_deref_mut()?)));
    if let Some((number, own)) = ports.min_by_key(|&(number, _)| number != port) {
        own.upset = Some(upset);
        let deed = match upset {
            Upset::ChangeLid => "gave it another LID",
            Upset::Restart { .. } => "restarted",
        };
        hca.note(Incident::Manager(number, deed), Cause::injected(rule.id));
    }
}
