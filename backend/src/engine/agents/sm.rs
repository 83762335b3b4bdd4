//! The built-in subnet manager. It makes a port active in the moment that its link comes up.

use std::time::Duration;

use vrdma_abi::PKEY_TABLE_LEN;

use super::attributes::Attribute;
use super::port::{IS_SM, LogicalState};
use super::sa::Administrator;
use super::subnet::Subnet;
use super::trap::{self, Trap};
use crate::engine::fabric::NO_PORT;
use crate::engine::types::{Lid, Pkey, SubnetConfig};
use crate::engine::wire::mad::layouts::{port_info as info, sm_info};
use crate::engine::wire::mad::set_fields;

/// The switch's, and so the manager's.
const OWN_LID: Lid = Lid(1);
/// About a second, as opensm has it. Also the lifetime of packets.
pub const SUBNET_TIMEOUT: u8 = 18;

pub struct Manager {
    pub administrator: Administrator,
    /// The first LID that belongs to each port of the switch.
    lids: Vec<Lid>,
    /// The GID behind each, while it is in service.
    in_service: Vec<Option<u128>>,
}

/// It is the master, and has the highest priority.
pub fn sm_info(subnet: &Subnet) -> Attribute {
    let mut attribute = [0; _];
    set_fields!(
        attribute,
        sm_info::GUID = subnet.ports[0].state.guid(),
        sm_info::ACTIVITY = subnet.now.as_millis(),
        sm_info::PRIORITY = 15_u8,
        sm_info::STATE = 3_u8,
    );
    attribute
}

/// The default partition comes first. Everyone is at least a limited member of it, to reach the
/// administrator.
fn pkeys(config: &SubnetConfig, guest: &str, port: u8) -> [Pkey; PKEY_TABLE_LEN] {
    let (default, others): (Vec<_>, Vec<_>) = (config.partitions.iter())
        .partition(|partition| partition.pkey == Pkey::DEFAULT.partition());
    let first = default.first().map_or(Pkey::DEFAULT, |partition| {
        (partition.pkey_of(guest, port)).unwrap_or(Pkey::DEFAULT.limited())
    });
    let others = others
        .iter()
        .filter_map(|partition| partition.pkey_of(guest, port));
    let mut entries = std::iter::once(first).chain(others);
    std::array::from_fn(|_| entries.next().unwrap_or_default())
}

impl Manager {
    pub fn start(subnet: &mut Subnet) -> Self {
        let own = &mut subnet.ports[0].state;
        let capabilities = own.capabilities() | IS_SM;
        set_fields!(
            own.info,
            info::LID = OWN_LID.0,
            info::SM_LID = OWN_LID.0,
            info::CAPABILITIES = capabilities,
            info::SUBNET_TIMEOUT = SUBNET_TIMEOUT,
        );
        let forwarding = subnet.forwarding_mut();
        (forwarding.linear, forwarding.top) = (vec![NO_PORT, 0], OWN_LID);
        let lmc = subnet.config.lmc;
        let lids = (1..).map(|number| Lid(number << lmc));
        Self {
            lids: lids.take(subnet.ports.len()).collect(),
            in_service: vec![None; subnet.ports.len()],
            administrator: Administrator::new(subnet),
        }
    }

    pub fn sweep(&mut self, subnet: &mut Subnet, traps: &[Trap]) {
        for &trap in traps {
            match trap {
                Trap::Link { port, up: true } => self.activate(subnet, port),
                Trap::Link { port, up: false } => self.retire(subnet, port),
                Trap::LocalChange { .. } => {}
            }
            if let Some(notice) = trap.notice(subnet) {
                self.administrator.report(subnet, &notice);
            }
        }
    }

    fn activate(&mut self, subnet: &mut Subnet, port: u8) {
        let Some(peer) = subnet.peer(port).filter(|_| subnet.has_link(port)) else {
            return;
        };
        let table = pkeys(&subnet.config, &peer.config.name, peer.id.port);
        let (gid, lmc) = (peer.news.state.port_gid(), subnet.config.lmc);
        if let Some(state) = subnet.end_port_mut(port) {
            state.pkeys = table;
            set_fields!(
                state.info,
                info::LID = self.lids[usize::from(port)].0,
                info::LMC = lmc,
                info::SM_LID = OWN_LID.0,
                info::SUBNET_TIMEOUT = SUBNET_TIMEOUT,
            );
        }
        subnet.edit_link(port, |end| {
            info::STATE.set(&mut end.info, LogicalState::Active as u8)
        });
        self.route(subnet, port, port);
        self.in_service[usize::from(port)] = Some(gid);
        (self.administrator).report(subnet, &trap::about_gid(subnet, trap::IN_SERVICE, gid));
    }

    fn retire(&mut self, subnet: &mut Subnet, port: u8) {
        if let Some(gid) = self.in_service[usize::from(port)].take() {
            self.route(subnet, port, NO_PORT);
            self.administrator.forget(subnet, port);
            let notice = trap::about_gid(subnet, trap::OUT_OF_SERVICE, gid);
            self.administrator.report(subnet, &notice);
        }
    }

    /// Sends the LIDs of `port` to `out`.
    fn route(&self, subnet: &mut Subnet, port: u8, out: u8) {
        let first = self.lids[usize::from(port)].0;
        let last = first + ((1 << subnet.config.lmc) - 1);
        let forwarding = subnet.forwarding_mut();
        forwarding.top = forwarding.top.max(Lid(last));
        forwarding
            .linear
            .resize(usize::from(forwarding.top.0) + 1, NO_PORT);
        forwarding.linear[first.into()..=last.into()].fill(out);
    }

    pub fn restart(&mut self, subnet: &mut Subnet, silence: Duration) {
        self.administrator = Administrator::new(subnet);
        self.administrator.silent_until = subnet.now + silence;
        self.reregister_all(subnet, silence);
    }

    fn reregister_all(&self, subnet: &mut Subnet, delay: Duration) {
        for (port, _) in (0..=u8::MAX)
            .zip(&self.in_service)
            .filter(|port| port.1.is_some())
        {
            subnet.reregister(port, delay);
        }
    }

    /// Takes the next LID that nobody has. Every port's clients are told to register again, as
    /// after a manager that has assigned LIDs anew.
    pub fn change_lid(&mut self, subnet: &mut Subnet, port: u8) {
        let (old, step) = (self.lids[usize::from(port)].0, 1_u16 << subnet.config.lmc);
        let lids = (old..Lid::FIRST_MULTICAST.0).chain(2 * step..old);
        let free = lids
            .step_by(step.into())
            .map(Lid)
            .find(|lid| !self.lids.contains(lid));
        self.route(subnet, port, NO_PORT);
        self.lids[usize::from(port)] = free.unwrap_or(Lid(old));
        self.activate(subnet, port);
        self.reregister_all(subnet, Duration::ZERO);
    }
}
