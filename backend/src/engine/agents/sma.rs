//! The subnet management agents: they answer a manager's Get and carry out its Set.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::attributes::{self, Attribute, BLOCK_WORDS, words};
use super::port::{LogicalState, PortState, physical};
use super::subnet::Subnet;
use crate::engine::fabric::NO_PORT;
use crate::engine::types::{Lid, Mtu, Pkey};
use crate::engine::wire::mad::layouts::{port_info as info, smp, switch_info};
use crate::engine::wire::mad::status::{INVALID_VALUE, UNSUPPORTED_ATTRIBUTE};
use crate::engine::wire::mad::{Field, Mad, method};

const NODE_DESCRIPTION: u16 = 0x10;
const NODE_INFO: u16 = 0x11;
const SWITCH_INFO: u16 = 0x12;
const GUID_INFO: u16 = 0x14;
const PORT_INFO: u16 = 0x15;
const PKEY_TABLE: u16 = 0x16;
const SL_TO_VL_TABLE: u16 = 0x17;
const LINEAR_TABLE: u16 = 0x19;
const MULTICAST_TABLE: u16 = 0x1b;
const SM_INFO: u16 = 0x20;

/// What a Set of PortInfo simply stores in any port, and in an end port.
const OF_LINKS: &[Field] = &[
    info::VL_HIGH_LIMIT,
    info::VL_STALL_COUNT,
    info::HOQ_LIFE,
    info::LOCAL_PHY_ERRORS,
    info::OVERRUN_ERRORS,
];
const OF_END_PORTS: &[Field] = &[
    info::M_KEY,
    info::GID_PREFIX,
    info::LID,
    info::SM_LID,
    info::M_KEY_LEASE,
    info::M_KEY_PROTECT,
    info::LMC,
    info::SM_SL,
    info::INIT_TYPE_REPLY,
    info::M_KEY_VIOLATIONS,
    info::SUBNET_TIMEOUT,
];

/// Whether the agent of the end port `to` takes it. The rest is for a manager in that guest.
pub fn is_for_agent(smp: &Mad, to: u8) -> bool {
    smp.is_smp() && smp.is_get_or_set() && (to == 0 || smp.attribute() != SM_INFO)
}

/// One SMP at its agent.
struct Agent<'a> {
    subnet: &'a mut Subnet,
    /// The sender's end port, and the agent's.
    from: u8,
    to: u8,
    modifier: u32,
    /// The attribute of a Set.
    new: Option<&'a [u8]>,
}

/// Nothing if the M_Key is wrong. `sm_info` is that of the built-in manager, if there is one.
pub fn answer(
    subnet: &mut Subnet,
    (from, to): (u8, u8),
    request: &Mad,
    sm_info: Option<Attribute>,
) -> Option<Mad> {
    let new = (request.method() == method::SET).then(|| smp::DATA.bytes(request));
    let port = &subnet.end_port(to)?.info;
    let (key, protection) = (
        info::M_KEY.get::<u64>(port),
        info::M_KEY_PROTECT.get::<u8>(port),
    );
    let knows_key = key == 0 || key == smp::M_KEY.get::<u64>(request);
    if !knows_key && (new.is_some() || protection >= 2) {
        let port = &mut subnet.end_port_mut(to)?.info;
        let violations: u16 = info::M_KEY_VIOLATIONS.get(port);
        info::M_KEY_VIOLATIONS.set(port, violations.saturating_add(1));
        return None;
    }
    let mut agent = Agent {
        subnet,
        from,
        to,
        modifier: request.modifier(),
        new,
    };
    let outcome = request
        .check_version(1)
        .and_then(|()| match (request.attribute(), sm_info) {
            (PORT_INFO, _) => agent.port_info(sm_info.is_some()).map(|mut attribute| {
                if !knows_key && protection == 1 {
                    info::M_KEY.set(&mut attribute, 0_u8);
                }
                attribute
            }),
            // The subnet has its manager.
            (_, Some(_)) if new.is_some() => Err(INVALID_VALUE),
            (SM_INFO, _) => sm_info.ok_or(UNSUPPORTED_ATTRIBUTE),
            (attribute, _) => agent.other(attribute),
        });
    Some(request.answer(
        smp::DATA,
        outcome.as_ref().map(|data| &data[..]).map_err(|e| *e),
    ))
}

impl Agent<'_> {
    fn other(&mut self, attribute: u16) -> Result<Attribute, u16> {
        let found = match (attribute, self.to, self.new) {
            (NODE_DESCRIPTION, to, None) => Some(attributes::description(self.subnet, to)),
            (NODE_INFO, to, None) => Some(attributes::node_info(self.subnet, to, self.from)),
            (GUID_INFO, ..) => self.guids(),
            (PKEY_TABLE, ..) => self.pkeys(),
            // There is one virtual lane.
            (SL_TO_VL_TABLE, ..) => Some([0; _]),
            (SWITCH_INFO, 0, _) => self.switch_info(),
            (LINEAR_TABLE, 0, _) => self.linear(),
            (MULTICAST_TABLE, 0, _) => self.multicast(),
            _ => return Err(UNSUPPORTED_ATTRIBUTE),
        };
        found.ok_or(INVALID_VALUE)
    }

    fn guids(&mut self) -> Option<Attribute> {
        (self.modifier == 0).then_some(())?;
        if let Some(new) = self.new {
            let guids = self.subnet.end_port_mut(self.to)?.guids.iter_mut();
            for (guid, new) in guids.zip(new.as_chunks().0).skip(1) {
                *guid = u64::from_be_bytes(*new);
            }
        }
        self.subnet.end_port(self.to).map(attributes::guids)
    }

    fn pkeys(&mut self) -> Option<Attribute> {
        let (port, block) = (self.modifier >> 16, self.modifier as usize & 0xffff);
        // The switch enforces no partitions, so its other ports have no tables.
        (self.to != 0 || port == 0).then_some(())?;
        if let Some(new) = self.new {
            let table = &mut self.subnet.end_port_mut(self.to)?.pkeys;
            let pkeys = table.chunks_mut(BLOCK_WORDS).nth(block)?;
            (pkeys.iter_mut().zip(words(new))).for_each(|(pkey, new)| *pkey = Pkey(new));
        }
        attributes::pkeys(self.subnet.end_port(self.to)?, block)
    }

    fn switch_info(&mut self) -> Option<Attribute> {
        use switch_info::{LIFE_TIME, LINEAR_TOP, MULTICAST_TOP, PORT_STATE_CHANGE};
        if let Some(new) = self.new {
            let top = Some(Lid(LINEAR_TOP.get(new))).filter(|&top| top < Lid::FIRST_MULTICAST)?;
            self.subnet.forwarding_mut().top = top;
            let own = &mut self.subnet.switch_info;
            [LIFE_TIME, MULTICAST_TOP]
                .iter()
                .for_each(|field| field.copy(new, own));
            if PORT_STATE_CHANGE.is_set(new) {
                PORT_STATE_CHANGE.set(own, false);
            }
        }
        Some(attributes::switch_info(self.subnet))
    }

    fn linear(&mut self) -> Option<Attribute> {
        let block = self.modifier as usize;
        attributes::linear(self.subnet, block)?;
        if let Some(new) = self.new {
            let (table, end) = (
                &mut self.subnet.forwarding_mut().linear,
                (block + 1) * new.len(),
            );
            table.resize(table.len().max(end), NO_PORT);
            table[end - new.len()..end].copy_from_slice(new);
        }
        attributes::linear(self.subnet, block)
    }

    fn multicast(&mut self) -> Option<Attribute> {
        let (block, position) = (
            self.modifier as usize & 0x1ff,
            (self.modifier >> 28) as usize,
        );
        attributes::multicast(self.subnet, block, position)?;
        if let Some(new) = self.new {
            let table = &mut self.subnet.forwarding_mut().multicast;
            for (lid, word) in attributes::multicast_lids(block)?.zip(words(new)) {
                table.entry(lid).or_default()[position] = word;
            }
            table.retain(|_, mask| *mask != [0; _]);
        }
        attributes::multicast(self.subnet, block, position)
    }

    /// Where the subnet `is_managed` by the built-in manager, a guest can only take its own link down
    /// and bring it back.
    fn port_info(&mut self, is_managed: bool) -> Result<Attribute, u16> {
        // The top bit says that the manager knows extended speeds.
        let number = u8::try_from(self.modifier & !(1 << 31)).map_err(|_| INVALID_VALUE)?;
        let link = match self.subnet.peer(self.to) {
            None => number,
            Some(peer) if [0, peer.id.port].contains(&number) => self.to,
            Some(peer) => {
                let mut ports = 1..=self.subnet.config.switch_ports;
                let sibling = crate::engine::types::PortId {
                    port: number,
                    ..peer.id
                };
                match ports.find(|&port| self.subnet.peer_id(port) == Some(sibling)) {
                    Some(port) => port,
                    None if self.new.is_none()
                        && usize::from(number) <= peer.config.ports.len() =>
                    {
                        return Ok(PortState::new(0).info);
                    }
                    None => return Err(INVALID_VALUE),
                }
            }
        };
        let read = |agent: &Self| match agent.to {
            0 => attributes::switch_port_info(agent.subnet, link, agent.from),
            _ => attributes::adapter_port_info(agent.subnet, link),
        };
        let old = read(self).ok_or(INVALID_VALUE)?;
        let Some(new) = self.new else {
            return Ok(old);
        };
        let device = |port| self.subnet.peer_id(port).map(|id| id.device);
        let configures = OF_END_PORTS.iter().any(|field| !field.is_same(&old, new));
        if is_managed && (device(link) != device(self.from) || configures) {
            return Err(INVALID_VALUE);
        }
        check_port_info(&old, new)?;
        if !is_managed {
            self.configure(link, new);
        }
        self.change_state(link, new);
        let mut attribute = read(self).ok_or(INVALID_VALUE)?;
        info::CLIENT_REREGISTER.copy(new, &mut attribute);
        Ok(attribute)
    }

    /// The agent's end of a link.
    fn own_end(&mut self, link: u8) -> &mut PortState {
        match self.to {
            0 => &mut self.subnet.ports[usize::from(link)].state,
            _ => (self.subnet.end_port_mut(link)).expect("the port has just been read"),
        }
    }

    fn configure(&mut self, link: u8, new: &[u8]) {
        let is_end_port = self.to != 0 || link == 0;
        let own = &mut self.own_end(link).info;
        let fields = OF_LINKS
            .iter()
            .chain(OF_END_PORTS.iter().filter(|_| is_end_port));
        fields.for_each(|field| field.copy(new, own));
        if Mtu::from_code(info::NEIGHBOR_MTU.get(new)).is_some() {
            info::NEIGHBOR_MTU.copy(new, own);
        }
        if let Some(peer) = self.subnet.peer(link).filter(|_| self.to != 0) {
            (peer.violations.pkey).store(info::PKEY_VIOLATIONS.get(new), Relaxed);
            (peer.violations.qkey).store(info::QKEY_VIOLATIONS.get(new), Relaxed);
            if info::CLIENT_REREGISTER.is_set(new) {
                self.subnet.reregister(link, Duration::ZERO);
            }
        }
    }

    fn change_state(&mut self, link: u8, new: &[u8]) {
        let state = LogicalState::from_repr(info::STATE.get(new));
        let wanted: u8 = info::PHYSICAL_STATE.get(new);
        if link == 0 {
            // The switch's own port is always active.
        } else if wanted != 0 || state == Some(LogicalState::Down) {
            self.subnet.set_link(link, false);
            if wanted != 0 {
                let wanted = wanted.max(physical::POLLING);
                info::PHYSICAL_STATE.set(&mut self.own_end(link).info, wanted);
            }
            self.subnet.train(link);
        } else if let Some(state) = state {
            info::STATE.set(&mut self.own_end(link).info, state as u8);
            self.subnet.update_forwarding(link);
        }
    }
}

fn check_port_info(old: &[u8], new: &[u8]) -> Result<(), u16> {
    use LogicalState::{Active, Armed, Down, Init};
    let [from, to] = [old, new].map(|port| LogicalState::from_repr(info::STATE.get(port)));
    let may_follow = match (from, to) {
        (_, None) => !info::STATE.is_set(new),
        (_, Some(Down)) | (Some(Init), Some(Armed)) | (Some(Armed), Some(Active)) => true,
        _ => from == to,
    };
    let is_unicast = |field: Field| Lid(field.get(new)) < Lid::FIRST_MULTICAST;
    let is_sound = may_follow
        && info::PHYSICAL_STATE.get::<u8>(new) <= physical::DISABLED
        && is_unicast(info::LID)
        && is_unicast(info::SM_LID);
    is_sound.then_some(()).ok_or(INVALID_VALUE)
}
