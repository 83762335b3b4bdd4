//! What watches the traffic, and what breaks it on purpose: fault rules, chaos, captures and the
//! journal. They decide and record here. `path::points` has the places where the data path asks them.

mod chaos;
mod held;
mod journal;
mod rules;
mod tap;

use std::sync::Arc;
use std::time::Duration;

use vrdma_abi::Command;
use vrdma_control::{Action, Op, Traffic};

pub use chaos::Chaos;
pub use held::{Held, HeldPacket, Stream};
pub use journal::{
    ConnectionRequest, Connections, Entry, Incident, Journal, Lost, Misuse, Peer, Reported,
    RequestSummary,
};
pub use rules::ActiveRule;
pub use tap::Tap;

use super::transport::{Progress, WaitReason, Wqe};
use super::types::{Cause, Fault, Injection, MessageKind, QpNum, SendWr};

/// Everything that wants to see requests. Each device has a reference to the same one.
#[derive(Clone, Default)]
pub struct Hooks {
    pub rules: Vec<Arc<ActiveRule>>,
    pub chaos: Option<Chaos>,
    pub taps: Vec<Arc<Tap>>,
}

impl Hooks {
    pub fn is_empty(&self) -> bool {
        self.rules.is_empty() && self.chaos.is_none() && self.taps.is_empty()
    }

    /// Whether a rule or a capture selects a request of this length. If its receiver is not known,
    /// whether one would for some receiver.
    pub fn may_select(&self, traffic: &Traffic, length: u64) -> bool {
        let mut rules =
            (self.rules.iter()).filter(|rule| rule.verb.is_none() && rule.packet.is_none());
        match traffic.to {
            Some(_) => {
                rules.any(|rule| rule.selects_request(length, traffic) || rule.separates(traffic))
                    || self.taps.iter().any(|tap| tap.wants(traffic))
            }
            None => {
                rules.any(|rule| rule.size.contains(&length) && rule.selector.matches_kind(traffic))
                    || self.taps.iter().any(|tap| tap.wants_kind(traffic))
            }
        }
    }

    /// The captures that want this traffic.
    pub fn taps_for(&self, traffic: &Traffic) -> Vec<Arc<Tap>> {
        let taps = self.taps.iter().filter(|tap| tap.wants(traffic));
        taps.cloned().collect()
    }

    /// Lets each rule count a packet, which has `length` bytes from its base transport header on, and
    /// returns the first that fires. Unless the device `may_hold` it, those that reorder skip it.
    pub fn rule_for_packet(
        &self,
        traffic: &Traffic,
        (is_response, length): (bool, usize),
        may_hold: bool,
    ) -> Option<&ActiveRule> {
        let applies = |rule: &ActiveRule| match rule.action {
            Action::Corrupt(byte) => (byte as usize) < length,
            Action::Reorder => may_hold,
            _ => true,
        };
        let rules = self.rules.iter().map(Arc::as_ref);
        let selecting =
            rules.filter(|rule| applies(rule) && rule.selects_packet(traffic, is_response));
        selecting
            .filter(|rule| rule.fires())
            .reduce(|first, _| first)
    }

    pub fn rule(&self, id: u32) -> Option<&Arc<ActiveRule>> {
        self.rules.iter().find(|rule| rule.id == id)
    }

    /// The partition that lies between the two ends, if there is one.
    pub fn partition(&self, traffic: &Traffic) -> Option<Cause> {
        let mut rules = self.rules.iter();
        let rule = rules.find(|rule| rule.separates(traffic) && rule.fires())?;
        Some(Cause::injected(rule.id))
    }

    /// Whether a rule that does more than slow the request down would fire on it. Counts nothing.
    pub fn would_harm(&self, wr: &SendWr, traffic: &Traffic) -> bool {
        self.rules.iter().any(|rule| {
            !matches!(rule.action, Action::Delay(_) | Action::Rate(_))
                && rule.selects_request(wr.length, traffic)
                && rule.fires_next()
        })
    }

    /// Lets each rule count a request, and notes what those that fire want. A retry counts only for
    /// the rules that cause retries. `strike` gets the rules whose action is an event.
    pub fn apply_rules(
        &self,
        (wr, progress, injection): (&SendWr, &mut Progress, &mut Injection),
        traffic: &Traffic,
        now: Duration,
        mut strike: impl FnMut(&ActiveRule),
    ) {
        let retrying = std::mem::take(&mut injection.retrying);
        for rule in &self.rules {
            let applies = !retrying || matches!(rule.action, Action::Drop | Action::Rnr);
            if !(applies && rule.selects_request(wr.length, traffic) && rule.fires()) {
                continue;
            }
            let mut inject = |fault| _ = injection.fault.get_or_insert((fault, rule.id));
            match rule.action {
                Action::Status(status) if rule.selector.op == Some(Op::Recv) => {
                    inject(Fault::ReceiveStatus(status));
                }
                Action::Status(status) => inject(Fault::Status(status)),
                Action::Drop => inject(Fault::Drop),
                Action::Rnr => inject(Fault::Rnr),
                Action::Delay(delay) => {
                    progress.wait_until(now + delay, now, WaitReason::Rule(rule.id))
                }
                Action::Rate(_) => _ = injection.rate.get_or_insert(rule.id),
                Action::Duplicate => injection.duplicate = true,
                Action::Corrupt(byte) => injection.corrupt = Some((byte, rule.id)),
                Action::LinkDown | Action::Fatal | Action::LidChange | Action::SmRestart => {
                    strike(rule)
                }
                Action::Errno(_) | Action::Partition | Action::Reorder => {}
            }
        }
    }

    /// Picks a new request's delays. A READ leaves on time, and has its response delayed.
    pub fn apply_chaos(
        &self,
        (wr, progress, injection): (&SendWr, &mut Progress, &mut Injection),
        qp: QpNum,
        now: Duration,
    ) {
        let [before, after] = self
            .chaos
            .map_or([None; 2], |chaos| chaos.waits(qp, wr.index));
        injection.completion_delay = after;
        if wr.kind() == Some(MessageKind::Read) {
            injection.response_delay = before;
        } else if let (Some(delay), None) = (before, progress.wait_reason()) {
            progress.wait_until(now + delay, now, WaitReason::Chaos);
        }
    }

    /// How much later than at once a port's query to its administrator is answered, or why it is not.
    /// `count` tells it from the port's others.
    pub fn delay_of_query(&self, (guest, port): (&str, u8), count: u32) -> Result<Duration, Cause> {
        let by_chance = self
            .chaos
            .and_then(|chaos| chaos.waits(QpNum::GSI, count)[0]);
        let rules = self.rules.iter().filter(|rule| {
            let selector = &rule.selector;
            selector.op == Some(Op::Sa)
                && rule.is_for(guest)
                && selector.port.is_none_or(|own| own == port)
        });
        rules.filter(|rule| rule.fires()).try_fold(
            by_chance.unwrap_or_default(),
            |longest, rule| match rule.action {
                Action::Delay(delay) => Ok(longest.max(delay)),
                _ => Err(Cause::injected(rule.id)),
            },
        )
    }

    /// Frees a request from the rules that are no longer here, and says whether that ends its wait.
    pub fn forget_removed_rules(&self, wqe: &mut Wqe) -> bool {
        let removed = |id| self.rule(id).is_none();
        if let Some(injection) = &mut wqe.injection {
            injection.fault.take_if(|(_, rule)| removed(*rule));
        }
        (wqe.progress).release(|reason| matches!(reason, WaitReason::Rule(id) if removed(id)))
    }

    /// Whether a rule could fire on the command.
    pub fn has_rule_for(&self, guest: &str, command: Command) -> bool {
        let mut rules = self.rules.iter().filter(|rule| rule.is_for(guest));
        rules.any(|rule| (rule.verb).is_some_and(|verb| verb.commands.contains(&command)))
    }

    /// The rules that fire on a guest's command. `kernel` is whether the guest's kernel is the
    /// caller, as far as the command tells.
    pub fn rules_for_command(
        &self,
        guest: &str,
        command: Command,
        kernel: Option<bool>,
    ) -> impl Iterator<Item = &Arc<ActiveRule>> {
        self.rules.iter().filter(move |rule| {
            let selects = rule.verb.is_some_and(|verb| {
                verb.commands.contains(&command) && kernel.is_none_or(|is| is == verb.kernel)
            });
            selects && rule.is_for(guest) && rule.fires()
        })
    }
}
