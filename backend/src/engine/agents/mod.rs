//! InfiniBand's management: the state of a subnet, and the agents that answer questions about it.
//!
//! A subnet has one lock, and whoever holds that takes no device's. So a change reaches a device as
//! `News`, which the device fetches when it is next locked for work.
//!
//! | module | job |
//! | --- | --- |
//! | `port`, `subnet` | a port's attributes; the switch, its cables and their states |
//! | `attributes` | reads them as managers see them |
//! | `routing` | where a subnet management packet (SMP) goes |
//! | `sma`, `trap` | the subnet management agents of all ports and of the switch |
//! | `pma` | their performance agents |
//! | `sa`, `sm` | the built-in administrator and manager, which live in the switch |

mod attributes;
pub mod pma;
mod port;
mod routing;
mod sa;
mod sm;
mod sma;
mod subnet;
mod trap;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use vrdma_control::SubnetManager;

pub use port::{LogicalState, PortState, Violations};
pub use subnet::{Host, MAX_MAIL, Subnet};

use super::fabric::{FabricId, Switch};
use super::types::{Cause, SubnetConfig};
use super::wire::mad::{Datagram, Mad, class, method, status};
use sm::Manager;

/// A device that can be told to fetch its news.
pub trait Notify: Clone {
    fn notify(&self);
}

/// A subnet with its agents. Its ports go by the number of the switch's port that they are cabled to.
pub struct Agents {
    pub subnet: Subnet,
    manager: Option<Manager>,
}

pub struct SharedAgents {
    fabric: FabricId,
    agents: Mutex<Agents>,
}

impl SharedAgents {
    pub fn new(fabric: FabricId, name: &str, config: &Arc<SubnetConfig>) -> Self {
        let mut subnet = Subnet::new(fabric, name, config);
        let manager = (config.sm == SubnetManager::Builtin).then(|| Manager::start(&mut subnet));
        let agents = Mutex::new(Agents { subnet, manager });
        Self { fabric, agents }
    }

    /// For what no other device needs to hear of.
    pub fn lock(&self) -> MutexGuard<'_, Agents> {
        self.agents.lock()
    }

    /// Runs `edit`, lets the built-in manager react, and tells the switch and the devices.
    pub fn change<D: Notify, T>(
        &self,
        (switch, now): (&Switch<D>, Duration),
        edit: impl FnOnce(&mut Agents) -> T,
    ) -> T {
        let agents = &mut *self.lock();
        agents.subnet.now = now;
        let result = edit(agents);
        let traps = std::mem::take(&mut agents.subnet.traps);
        match &mut agents.manager {
            Some(manager) => manager.sweep(&mut agents.subnet, &traps),
            None => traps.iter().for_each(|trap| trap.send(&mut agents.subnet)),
        }
        switch.forward(self.fabric, &agents.subnet.forwarding);
        let topology = switch.topology();
        for id in agents.subnet.with_news() {
            topology.endpoint(id).inspect(|port| port.device.notify());
        }
        result
    }
}

impl Agents {
    /// Carries an SMP that leaves the port `from`, and the answer of an agent.
    pub fn send_smp(&mut self, from: u8, mut smp: Datagram) -> Result<(), Cause> {
        let to = routing::route(&self.subnet, from, &mut smp)?;
        if sma::is_for_agent(&smp.mad, to) {
            if let Some(mut answer) = self.answer_smp((from, to), &smp.mad) {
                routing::bring_back(&mut answer);
                self.subnet.post(from, smp.reply(answer), Duration::ZERO);
            }
        } else {
            self.subnet.post(to, smp, Duration::ZERO);
        }
        Ok(())
    }

    /// The answer to an SMP that a guest sends its own port, if it is for the agent.
    pub fn local_smp(&mut self, port: u8, smp: &Mad) -> Option<Mad> {
        sma::is_for_agent(smp, port).then(|| self.answer_smp((port, port), smp))?
    }

    fn answer_smp(&mut self, ends: (u8, u8), smp: &Mad) -> Option<Mad> {
        let sm_info = self.manager.as_ref().map(|_| sm::sm_info(&self.subnet));
        sma::answer(&mut self.subnet, ends, smp, sm_info)
    }

    /// Serves a datagram for the switch's QP 1, whose answer takes `delay`. `counts` are those of the
    /// adapter's port behind the one that `pma::selected_port` names.
    pub fn ask_switch(
        &mut self,
        (from, request): (u8, &Datagram),
        counts: pma::Counts,
        delay: Duration,
    ) -> Result<(), Cause> {
        let (subnet, mad) = (&mut self.subnet, &request.mad);
        let answer = match (mad.class(), &mut self.manager) {
            (class::ADMINISTRATION, Some(manager)) => {
                return manager.administrator.serve(subnet, (from, request), delay);
            }
            _ if !mad.is_get_or_set() => return Ok(()),
            (class::PERFORMANCE, _) => pma::answer_for_switch(subnet, mad, counts),
            _ => mad.response(status::UNSUPPORTED_ATTRIBUTE),
        };
        subnet.post(from, request.reply(answer), delay);
        Ok(())
    }

    /// Has the built-in manager forget its clients, and be silent for that long.
    pub fn restart_manager(&mut self, silence: Duration) {
        if let Some(manager) = &mut self.manager {
            manager.restart(&mut self.subnet, silence);
        }
    }

    /// Has the built-in manager give a port another LID.
    pub fn change_lid(&mut self, port: u8) {
        if let Some(manager) = &mut self.manager {
            manager.change_lid(&mut self.subnet, port);
        }
    }
}

/// Whether it asks something of an administrator, and doesn't merely acknowledge its answer.
pub fn is_query(mad: &Mad) -> bool {
    mad.class() == class::ADMINISTRATION
        && !mad.is_response()
        && mad.method() != method::REPORT
        && !sa::steers_transfer(mad)
}
