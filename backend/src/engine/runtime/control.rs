//! What the control socket asks of the engine: reports, links, fault rules, chaos and captures.

use std::sync::Arc;

use vrdma_control::{Fault, MAX_RULES, Rule, Selector, Status, Why};

use super::Engine;
use crate::engine::device::{self, Device};
use crate::engine::hooks::{ActiveRule, Chaos, Hooks, Journal, Tap};
use crate::engine::inspect::{status, uplink, why};
use crate::engine::objects::{Hca, link_state};
use crate::engine::types::{DeviceConfig, QpNum};

/// The most stuck requests that are listed for one guest.
const MAX_STUCK: usize = 256;

/// Why the engine can't do what a tester asks.
#[derive(Debug, thiserror::Error)]
pub enum ControlError {
    /// No connected guest has the name.
    #[error("no guest called `{0}` is connected; {1}")]
    NoGuest(String, String),
    /// The guest has fewer ports.
    #[error("{0} has no port {1}; its ports are 1 to {2}")]
    NoPort(String, u8, usize),
    /// No rule has the number.
    #[error("there is no rule {0}; `vrdma fault list` has the numbers")]
    NoRule(u32),
    /// There is no room for another rule.
    #[error("there are {MAX_RULES} rules already; remove some with `vrdma fault clear`")]
    TooManyRules,
}

impl Engine {
    /// Locks one device after the other, so the result is no snapshot of them all.
    fn each_device<T>(&self, mut visit: impl FnMut(&Device, &mut Hca) -> T) -> Vec<T> {
        let topology = self.shared.switch.topology();
        let visit = |device: &Arc<Device>| {
            let mut hca = device.lock();
            let result = visit(device, &mut hca);
            device.hand_to_worker(&mut hca);
            result
        };
        topology.devices().map(visit).collect()
    }

    /// Lets `change` edit the hooks and the number of the last rule. On return, every device works
    /// with the result.
    fn change_hooks<T>(&self, change: impl FnOnce(&mut Hooks, &mut u32) -> T) -> T {
        let (hooks, last_rule) = &mut *self.shared.hooks.lock();
        let result = change(Arc::make_mut(hooks), last_rule);
        self.each_device(|_, hca| {
            hca.hooks = (!hooks.is_empty()).then(|| Arc::clone(hooks));
            (hca.schedule)
                .resume_where(&mut hca.objects.qps, |wqe| hooks.forget_removed_rules(wqe));
        });
        result
    }

    fn hooks(&self) -> Arc<Hooks> {
        Arc::clone(&self.shared.hooks.lock().0)
    }

    /// Describes the guests, and unless `brief` their QPs.
    pub fn status(&self, brief: bool) -> Status {
        let topology = self.shared.switch.topology();
        let mut misuses = 0;
        let (mut traffic, departed) = {
            let departed = self.shared.departed.lock();
            (
                departed.traffic,
                departed.guests.iter().rev().cloned().collect(),
            )
        };
        let mut guests = self.each_device(|_, hca| {
            traffic += hca.traffic;
            misuses += hca.misuses;
            let mut guest = status::guest(hca);
            if !brief {
                guest.qps = status::qps(hca, &topology);
            }
            guest
        });
        // Last, or a guest that departs just now would count nowhere.
        misuses += self.shared.departed.lock().misuses;
        guests.sort_by(|a, b| (a.name.len(), &a.name).cmp(&(b.name.len(), &b.name)));
        let (hooks, now) = (self.hooks(), self.shared.clock.now());
        Status {
            time: now.as_secs_f64(),
            guests,
            departed,
            uplinks: (topology.uplinks.iter())
                .map(|one| uplink::status(one, now))
                .collect(),
            faults: hooks.rules.iter().map(|rule| rule.report()).collect(),
            chaos: hooks.chaos.map(|Chaos(seed)| seed),
            captures: hooks.taps.len(),
            misuses,
            traffic,
        }
    }

    /// Explains what has failed and what is stuck. With `clear`, the failures are then forgotten.
    pub fn why(&self, clear: bool) -> Why {
        let (topology, now) = (self.shared.switch.topology(), self.shared.clock.now());
        let mut why = Why::default();
        let mut clean_exits = Vec::new();
        let mut read = |why: &mut Why, config: &DeviceConfig, journal: &mut Journal| {
            for entry in journal.entries() {
                let finding = why::explain(entry, config, now);
                match entry.incident.clean_exit() {
                    Some(connections) => clean_exits.push((finding, connections.clone())),
                    None => why.recent.push(finding),
                }
            }
            why.forgotten += journal.forgotten;
            if clear {
                journal.clear_failures();
            }
        };
        self.each_device(|device, hca| {
            read(&mut why, &device.config, &mut hca.journal);
            let mut stuck = why::stuck(hca, &topology, now);
            why.stuck.extend(stuck.by_ref().take(MAX_STUCK));
            why.more_stuck += stuck.count() as u64;
        });
        for (config, journal) in &mut self.shared.departed.lock().journals {
            read(&mut why, config, journal);
        }
        for one in &topology.uplinks {
            why.recent.extend(uplink::findings(one, now, clear));
        }
        let troubles = why.recent.iter().chain(&why.stuck);
        let peers = troubles.filter(|finding| finding.kind != "program");
        let peers: Vec<_> = peers.filter_map(|finding| finding.peer.clone()).collect();
        let missed = clean_exits.into_iter().filter(|(exit, connections)| {
            let mut peers = peers
                .iter()
                .filter(|peer| peer.guest.as_ref() == Some(&exit.guest));
            peers.any(|peer| connections.includes(QpNum(peer.qp)))
        });
        why.recent.extend(missed.map(|(exit, _)| exit));
        why.recent.sort_by(|a, b| b.first.total_cmp(&a.first));
        why
    }

    /// The sanitizer's findings, which are then forgotten.
    pub fn take_misuses(&self) -> Why {
        let (mut why, now) = (Why::default(), self.shared.clock.now());
        let mut take = |config: &DeviceConfig, journal: &mut Journal| {
            let entries = journal.take_misuses().into_iter().rev();
            (why.recent).extend(entries.map(|entry| why::explain(&entry, config, now)));
        };
        self.each_device(|device, hca| {
            take(&device.config, &mut hca.journal);
            hca.misuses = 0;
        });
        let mut departed = self.shared.departed.lock();
        (departed.journals.iter_mut()).for_each(|(config, journal)| take(config, journal));
        departed.misuses = 0;
        why
    }

    /// Pulls the cable of a guest's port, or plugs it in.
    pub fn set_link(&self, guest: &str, port: u8, up: bool) -> Result<(), ControlError> {
        let mut others = Vec::new();
        let results = self.each_device(|device, hca| {
            if device.config.name != guest {
                others.push(device.config.name.clone());
                return None;
            }
            let wrong = |_| ControlError::NoPort(guest.into(), port, device.config.ports.len());
            let port = hca.check_port(port).map_err(wrong);
            Some(port.map(|port| {
                self.plug_or_pull(hca, port, up);
            }))
        });
        results.into_iter().flatten().next().unwrap_or_else(|| {
            let choices = match others.is_empty() {
                true => "start one first".into(),
                false => format!("the guests are {}", others.join(", ")),
            };
            Err(ControlError::NoGuest(guest.into(), choices))
        })
    }

    /// Plugging a cable in also enables both ends of an InfiniBand link.
    fn plug_or_pull(&self, hca: &mut Hca, port: u8, up: bool) {
        link_state::set_link(hca, port, up, None);
        if up {
            device::manage(&self.shared.switch, (hca, port), |agents, port| {
                agents.subnet.enable(port)
            });
        }
        device::publish(&self.shared.switch, hca);
    }

    /// Puts a rule in force, for present and future guests.
    pub fn add_fault(&self, rule: Rule) -> Result<Fault, ControlError> {
        let rule = self.change_hooks(|hooks, last_rule| {
            if hooks.rules.len() >= MAX_RULES {
                return Err(ControlError::TooManyRules);
            }
            *last_rule = last_rule.wrapping_add(1);
            let rule = Arc::new(ActiveRule::new(*last_rule, rule, self.shared.clock.clone()));
            hooks.rules.push(Arc::clone(&rule));
            Ok(rule)
        })?;
        self.fire_if_immediate(&rule);
        Ok(rule.report())
    }

    fn fire_if_immediate(&self, rule: &ActiveRule) {
        if rule.is_immediate() {
            self.each_device(|_, hca| {
                strike_at_once(hca, rule);
                device::publish(&self.shared.switch, hca);
            });
        }
    }

    /// The rules in force.
    pub fn faults(&self) -> Vec<Fault> {
        let hooks = self.hooks();
        hooks.rules.iter().map(|rule| rule.report()).collect()
    }

    /// Removes one rule, or else all, and returns what was removed.
    pub fn clear_faults(&self, id: Option<u32>) -> Result<Vec<Fault>, ControlError> {
        let removed: Vec<_> = self.change_hooks(|hooks, _| {
            let doomed = |rule: &mut Arc<ActiveRule>| id.is_none_or(|id| id == rule.id);
            hooks.rules.extract_if(.., doomed).collect()
        });
        match id {
            Some(id) if removed.is_empty() => Err(ControlError::NoRule(id)),
            _ => Ok(removed.iter().map(|rule| rule.report()).collect()),
        }
    }

    /// Turns chaos on with a seed, or off.
    pub fn set_chaos(&self, seed: Option<u64>) {
        self.change_hooks(|hooks, _| hooks.chaos = seed.map(Chaos));
    }

    /// Makes the present rules and chaos those that `reset` brings back.
    pub fn mark_start(&self) {
        let hooks = self.hooks();
        *self.shared.start.lock() = (hooks.rules.clone(), hooks.chaos);
    }

    /// Plugs every cable in, forgets what has failed, and has the rules and the chaos of the start
    /// begin anew. Captures go on.
    pub fn reset(&self) {
        let (rules, chaos) = &mut *self.shared.start.lock();
        // A step of its own, which frees the requests that any rule holds.
        self.change_hooks(|hooks, _| hooks.rules.clear());
        self.each_device(|_, hca| {
            let ports: Vec<_> = hca.ports.iter().map(|port| port.number).collect();
            for port in ports {
                self.plug_or_pull(hca, port, true);
            }
            hca.journal.clear_failures();
        });
        let mut departed = self.shared.departed.lock();
        (departed.journals.iter_mut()).for_each(|(_, journal)| journal.clear_failures());
        drop(departed);
        for uplink in &self.shared.switch.topology().uplinks {
            uplink.counts.lock().recent.clear();
        }
        for rule in rules.iter_mut() {
            *rule = Arc::new(rule.afresh());
        }
        self.change_hooks(|hooks, _| (hooks.rules, hooks.chaos) = (rules.clone(), *chaos));
        rules.iter().for_each(|rule| self.fire_if_immediate(rule));
    }

    /// Starts a capture, which runs until it is given to `end_capture`.
    pub fn start_capture(
        &self,
        filters: Vec<Selector>,
        snap_length: u32,
        lossless: bool,
    ) -> Arc<Tap> {
        let tap = Arc::new(Tap::new(filters, snap_length, lossless));
        self.change_hooks(|hooks, _| hooks.taps.push(Arc::clone(&tap)));
        tap
    }

    /// Ends a capture. What remains to be taken from it ends in the count of lost packets.
    pub fn end_capture(&self, tap: &Arc<Tap>) {
        self.change_hooks(|hooks, _| hooks.taps.retain(|other| !Arc::ptr_eq(other, tap)));
        tap.close(self.shared.clock.now());
    }
}

/// Fires a rule that waits for nothing.
fn strike_at_once(hca: &mut Hca, rule: &ActiveRule) {
    let ports = hca.ports.iter();
    let ports = ports.filter(|port| port.infiniband.is_some() || !rule.action.needs_builtin_sm());
    let ports = ports.map(|port| port.number);
    let wanted = |port: &u8| rule.selector.port.is_none_or(|wanted| wanted == *port);
    let ports: Vec<_> = ports.filter(wanted).collect();
    if hca.session().is_some() && !ports.is_empty() && rule.is_for(&hca.config.name) && rule.fires()
    {
        ports
            .into_iter()
            .for_each(|port| link_state::strike(hca, rule, port));
    }
}
