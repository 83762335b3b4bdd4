//! A port's cable to an InfiniBand switch, and its copy of what the subnet says about it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use vrdma_abi::EventKind;

use super::{Hca, link_state};
use crate::engine::agents::{Host, LogicalState, MAX_MAIL, PortState, SharedAgents, Violations};
use crate::engine::types::{DeviceConfig, Lid, Pkey, PortId};
use crate::engine::wire::mad::Datagram;

/// What a fault rule wants of the built-in manager.
#[derive(Clone, Copy)]
pub enum Upset {
    ChangeLid,
    Restart { silence: Duration },
}

pub struct Infiniband {
    pub agents: Arc<SharedAgents>,
    /// Nothing if the switch had no port left.
    pub switch_port: Option<u8>,
    pub violations: Arc<Violations>,
    /// What the guest has said.
    pub host: Host,
    pub state: Arc<PortState>,
    /// The two fields of `state` that every packet needs.
    pub lid: Lid,
    pub lmc: u8,
    /// Datagrams from the subnet, by their time of arrival.
    pub mail: VecDeque<(Duration, Datagram)>,
    pub reregister_at: Option<Duration>,
    /// It waits for `device::publish`.
    pub upset: Option<Upset>,
}

impl Infiniband {
    pub fn plug(agents: Arc<SharedAgents>, id: PortId, config: &Arc<DeviceConfig>) -> Self {
        let (violations, port) = (Arc::default(), &config.ports[usize::from(id.port) - 1]);
        let switch_port = agents.lock().subnet.plug((id, config), &violations);
        if switch_port.is_none() {
            log::error!(
                "{} port {}: {}",
                config.name,
                id.port,
                Self::no_room(&port.fabric)
            );
        }
        Self {
            agents,
            switch_port,
            violations,
            host: Host::default(),
            state: PortState::new(config.port_guid(id.port)).into(),
            lid: Lid(0),
            lmc: 0,
            mail: VecDeque::new(),
            reregister_at: None,
            upset: None,
        }
    }

    pub fn no_room(fabric: &str) -> String {
        format!("the switch of fabric {fabric} has no port left; raise --switch-ports")
    }

    #[inline]
    pub fn has_lid(&self, lid: Lid) -> bool {
        self.lid != Lid(0) && self.lid.shares_port(lid, self.lmc)
    }

    /// The bits in which its LIDs differ.
    #[inline]
    pub fn path_bits(&self, lid: Lid) -> u8 {
        lid.0.to_le_bytes()[0] & !(u8::MAX << self.lmc)
    }

    #[inline]
    pub fn pkey(&self, index: u16) -> Pkey {
        let entry = self.state.pkeys.get(usize::from(index));
        entry.copied().unwrap_or_default()
    }

    pub fn has_link(&self) -> bool {
        self.state.state() != LogicalState::Down
    }
}

/// When a port next has something from its subnet.
#[inline]
pub fn next_arrival(hca: &Hca) -> Option<Duration> {
    let ports = hca
        .ports
        .iter()
        .filter_map(|port| port.infiniband.as_deref());
    let times = ports.flat_map(|port| [port.mail.front().map(|mail| mail.0), port.reregister_at]);
    times.flatten().min()
}

/// Brings the device's InfiniBand ports up to date, and tells the guest of any that has changed.
pub fn take_news(hca: &mut Hca) {
    for index in 0..hca.ports.len() {
        let port = &mut hca.ports[index];
        let Some(own) = port.infiniband.as_deref_mut() else {
            continue;
        };
        let news = (own.switch_port).and_then(|number| own.agents.lock().subnet.take_news(number));
        let Some(news) = news else { continue };
        for mail in news.mail.into_iter().take(MAX_MAIL - own.mail.len()) {
            let place = own.mail.partition_point(|earlier| earlier.0 <= mail.0);
            own.mail.insert(place, mail);
        }
        own.reregister_at = news.reregister_at.or(own.reregister_at);
        if Arc::ptr_eq(&own.state, &news.state) {
            continue;
        }
        let went_down = own.state.link_downs != news.state.link_downs;
        let number = port.number;
        port.adopt(news.state);
        if hca.session().is_some() && !hca.has_failed() {
            hca.events.raise(EventKind::PortChange, number.into(), None);
            if went_down {
                link_state::migrate_from(hca, number);
            }
        }
    }
}
