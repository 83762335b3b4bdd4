//! One switch, the adapters' ports that are cabled to it, and the state of each link.

use std::sync::Arc;
use std::time::Duration;

use vrdma_abi::CAP_PATH_MIGRATION;

use super::pma::Counts;
use super::port::{
    AGENT_CAPABILITIES, AUTOMATIC_MIGRATION, GUEST_CAPABILITIES, IS_SM, LogicalState, PortState,
    Violations, physical,
};
use super::trap::Trap;
use crate::engine::fabric::{FabricId, Forwarding};
use crate::engine::types::{DeviceConfig, Lid, PortId, SubnetConfig};
use crate::engine::wire::mad::layouts::{port_info as info, switch_info};
use crate::engine::wire::mad::{Datagram, set_fields};

/// The most datagrams that wait for a port. Later ones are lost.
pub const MAX_MAIL: usize = 512;
pub const MULTICAST_LIDS: u16 = 4096;

/// What a port's own side decides.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Host {
    /// The driver has let the link train.
    pub up: bool,
    /// The cable is plugged in.
    pub link_up: bool,
    pub capabilities: u32,
    pub description: [u8; 64],
}

impl Default for Host {
    fn default() -> Self {
        Self {
            up: false,
            link_up: true,
            capabilities: 0,
            description: [0; _],
        }
    }
}

/// What has happened to a port since its device last asked.
pub struct News {
    pub state: Arc<PortState>,
    /// Each with the time at which it arrives.
    pub mail: Vec<(Duration, Datagram)>,
    /// When a manager that is restarting asks the clients to register again.
    pub reregister_at: Option<Duration>,
}

/// A port of an adapter.
pub(super) struct EndPort {
    pub id: PortId,
    pub config: Arc<DeviceConfig>,
    pub host: Host,
    pub violations: Arc<Violations>,
    pub news: News,
    /// The device has yet to be told that there is news.
    untold: bool,
}

pub(super) struct SwitchPort {
    pub state: PortState,
    pub peer: Option<EndPort>,
    /// The counts when they were last cleared.
    pub cleared: Counts,
    /// The GUID of the last port that was cabled to it, which gets it again.
    last_guid: u64,
}

pub struct Subnet {
    pub(super) config: Arc<SubnetConfig>,
    pub(super) description: [u8; 64],
    pub(super) switch_info: [u8; switch_info::BYTES],
    /// From port 0 on, which is the switch itself.
    pub(super) ports: Vec<SwitchPort>,
    pub(super) forwarding: Arc<Forwarding>,
    /// Those that the manager has yet to get.
    pub(super) traps: Vec<Trap>,
    pub(super) now: Duration,
}

fn fresh_state(config: &DeviceConfig, id: PortId) -> PortState {
    let mut state = PortState::new(config.port_guid(id.port));
    let migrates = config.capabilities & CAP_PATH_MIGRATION != 0;
    let capabilities = AGENT_CAPABILITIES | if migrates { AUTOMATIC_MIGRATION } else { 0 };
    info::CAPABILITIES.set(&mut state.info, capabilities);
    state
}

impl Subnet {
    pub(super) fn new(fabric: FabricId, name: &str, config: &Arc<SubnetConfig>) -> Self {
        // Locally administered, and unlike any adapter's.
        let guid = 0x0200_00ff_ff00_0000 | u64::from(fabric);
        let port = |_| SwitchPort {
            state: PortState::new(guid),
            peer: None,
            cleared: Counts::default(),
            last_guid: 0,
        };
        let mut subnet = Self {
            config: Arc::clone(config),
            description: [0; _],
            switch_info: [0; _],
            ports: (0..=config.switch_ports).map(port).collect(),
            forwarding: Arc::default(),
            traps: Vec::new(),
            now: Duration::ZERO,
        };
        let text = format!("vrdma switch {name}");
        let text = &text[..text.floor_char_boundary(subnet.description.len() - 1)];
        subnet.description[..text.len()].copy_from_slice(text.as_bytes());
        set_fields!(
            subnet.switch_info,
            switch_info::LINEAR_CAP = Lid::FIRST_MULTICAST.0,
            switch_info::MULTICAST_CAP = MULTICAST_LIDS,
        );
        set_fields!(
            subnet.ports[0].state.info,
            info::CAPABILITIES = AGENT_CAPABILITIES,
            info::STATE = LogicalState::Active as u8,
            info::PHYSICAL_STATE = physical::LINK_UP,
        );
        subnet.forwarding_mut().active = vec![None; subnet.ports.len()];
        subnet
    }

    pub(super) fn forwarding_mut(&mut self) -> &mut Forwarding {
        Arc::make_mut(&mut self.forwarding)
    }

    pub(super) fn peer(&self, port: u8) -> Option<&EndPort> {
        self.ports.get(usize::from(port))?.peer.as_ref()
    }

    pub(super) fn peer_mut(&mut self, port: u8) -> Option<&mut EndPort> {
        self.ports.get_mut(usize::from(port))?.peer.as_mut()
    }

    /// The adapter's port behind one of the switch's.
    pub fn peer_id(&self, port: u8) -> Option<PortId> {
        self.peer(port).map(|peer| peer.id)
    }

    /// The same port's attributes, or for 0 those of the switch itself.
    pub(super) fn end_port(&self, port: u8) -> Option<&PortState> {
        match port {
            0 => Some(&self.ports[0].state),
            _ => Some(&self.peer(port)?.news.state),
        }
    }

    pub(super) fn end_port_mut(&mut self, port: u8) -> Option<&mut PortState> {
        if port == 0 {
            return Some(&mut self.ports[0].state);
        }
        let peer = self.peer_mut(port)?;
        peer.untold = true;
        Some(Arc::make_mut(&mut peer.news.state))
    }

    /// The switch itself, and the ports that have a link.
    pub(super) fn end_ports(&self) -> impl Iterator<Item = (u8, &PortState)> + Clone {
        let ports = (0..=self.config.switch_ports).filter(|&port| self.has_link(port));
        ports.filter_map(|port| Some((port, self.end_port(port)?)))
    }

    pub(super) fn has_link(&self, port: u8) -> bool {
        let port = self.ports.get(usize::from(port));
        port.is_some_and(|port| port.state.physical_state() == physical::LINK_UP)
    }

    /// The end port that packets for a LID reach, and that takes them.
    pub(super) fn port_for(&self, lid: Lid) -> Option<u8> {
        let takes = |&port: &u8| self.end_port(port).is_some_and(|end| end.has_lid(lid));
        (self.forwarding.port_for(lid)).filter(|port| self.has_link(*port) && takes(port))
    }

    /// The guests whose ports say that a manager runs there.
    pub fn managers(&self) -> impl Iterator<Item = &str> {
        let ports = self.end_ports();
        let managers = ports.filter(|(_, state)| state.capabilities() & IS_SM != 0);
        managers.filter_map(|(port, _)| Some(self.peer(port)?.config.name.as_str()))
    }

    /// Cables an adapter's port to the switch, if that has room.
    pub fn plug(
        &mut self,
        (id, config): (PortId, &Arc<DeviceConfig>),
        violations: &Arc<Violations>,
    ) -> Option<u8> {
        let state = fresh_state(config, id);
        let free = (0..=u8::MAX).zip(&mut self.ports).skip(1);
        let (number, port) = (free.filter(|(_, port)| port.peer.is_none()))
            .min_by_key(|(_, port)| (port.last_guid != state.guid(), port.last_guid != 0))?;
        port.last_guid = state.guid();
        port.peer = Some(EndPort {
            id,
            config: Arc::clone(config),
            host: Host::default(),
            violations: Arc::clone(violations),
            news: News {
                state: state.into(),
                mail: Vec::new(),
                reregister_at: None,
            },
            untold: true,
        });
        Some(number)
    }

    pub fn unplug(&mut self, port: u8) {
        self.set_link(port, false);
        let own = &mut self.ports[usize::from(port)];
        (own.peer, own.cleared) = (None, Counts::default());
        // The next guest to get this port has done nothing to it.
        self.enable(port);
    }

    /// Takes note of what the port's own side says. One whose driver has left forgets everything.
    pub fn report(&mut self, port: u8, host: Host) {
        let Some(peer) = self.peer_mut(port).filter(|peer| peer.host != host) else {
            return;
        };
        let old = std::mem::replace(&mut peer.host, host);
        let fresh = fresh_state(&peer.config, peer.id);
        if !(host.up && host.link_up) {
            self.set_link(port, false);
        }
        if !host.up {
            self.ports[usize::from(port)].cleared = Counts::default();
        }
        let Some(state) = self.end_port_mut(port) else {
            return;
        };
        let capabilities = fresh.capabilities() | host.capabilities & GUEST_CAPABILITIES;
        if !host.up {
            *state = fresh;
        }
        info::CAPABILITIES.set(&mut state.info, capabilities);
        let described = old.description != host.description;
        if (described || old.capabilities != host.capabilities) && self.has_link(port) {
            self.traps.push(Trap::LocalChange { port, described });
        }
        self.train(port);
    }

    /// Undoes a manager's disabling of either end of a link.
    pub fn enable(&mut self, port: u8) {
        self.edit_link(port, |end| {
            if end.is_disabled() {
                info::PHYSICAL_STATE.set(&mut end.info, physical::POLLING);
            }
        });
        self.train(port);
    }

    /// Edits both ends of a link.
    pub(super) fn edit_link(&mut self, port: u8, edit: impl Fn(&mut PortState)) {
        edit(&mut self.ports[usize::from(port)].state);
        self.end_port_mut(port).map(edit);
        self.update_forwarding(port);
    }

    /// After a change to the state of one of the switch's ports.
    pub(super) fn update_forwarding(&mut self, port: u8) {
        let is_active = self.ports[usize::from(port)].state.state() == LogicalState::Active;
        let peer = self.peer_id(port).filter(|_| is_active);
        if self.forwarding.active[usize::from(port)] != peer {
            self.forwarding_mut().active[usize::from(port)] = peer;
        }
    }

    /// Brings a link up, if both its ends want that.
    pub(super) fn train(&mut self, port: u8) {
        let wants =
            |peer: &EndPort| peer.host.up && peer.host.link_up && !peer.news.state.is_disabled();
        if self.peer(port).is_some_and(wants) && !self.ports[usize::from(port)].state.is_disabled()
        {
            self.set_link(port, true);
        }
    }

    pub(super) fn set_link(&mut self, port: u8, up: bool) {
        if self.has_link(port) == up {
            return;
        }
        let (logical, physical) = match up {
            true => (LogicalState::Init, physical::LINK_UP),
            false => (LogicalState::Down, physical::POLLING),
        };
        self.edit_link(port, |end| {
            set_fields!(
                end.info,
                info::STATE = logical as u8,
                info::PHYSICAL_STATE = physical
            );
            end.link_downs = end.link_downs.wrapping_add((!up).into());
        });
        switch_info::PORT_STATE_CHANGE.set(&mut self.switch_info, true);
        self.traps.push(Trap::Link { port, up });
    }

    /// Has a datagram arrive at an adapter's port after `delay`.
    pub fn post(&mut self, port: u8, datagram: Datagram, delay: Duration) {
        let due = self.now + delay;
        if let Some(peer) = self
            .peer_mut(port)
            .filter(|peer| peer.news.mail.len() < MAX_MAIL)
        {
            peer.news.mail.push((due, datagram));
            peer.untold = true;
        }
    }

    /// The same for whichever port has the datagram's LID.
    pub fn send(&mut self, datagram: Datagram, delay: Duration) {
        if let Some(port) = self.port_for(datagram.dlid) {
            self.post(port, datagram, delay);
        }
    }

    /// Asks a port's clients to register again.
    pub fn reregister(&mut self, port: u8, delay: Duration) {
        let due = self.now + delay;
        if let Some(state) = self.end_port_mut(port).filter(|_| delay.is_zero()) {
            state.reregistrations = state.reregistrations.wrapping_add(1);
        } else if let Some(peer) = self.peer_mut(port) {
            peer.news.reregister_at = Some(due);
        }
    }

    pub(super) fn with_news(&mut self) -> impl Iterator<Item = PortId> {
        let peers = self.ports.iter_mut().filter_map(|port| port.peer.as_mut());
        peers.filter_map(|peer| std::mem::take(&mut peer.untold).then_some(peer.id))
    }

    pub fn take_news(&mut self, port: u8) -> Option<News> {
        let news = &mut self.peer_mut(port)?.news;
        Some(News {
            state: Arc::clone(&news.state),
            mail: std::mem::take(&mut news.mail),
            reregister_at: news.reregister_at.take(),
        })
    }
}
