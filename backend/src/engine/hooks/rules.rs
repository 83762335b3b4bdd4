//! A fault rule in force, and when it fires.

use std::ops::Deref;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use vrdma_control::{Action, Fault, Rule, Traffic, Trigger};

use super::chaos::scatter;
use crate::engine::types::Clock;

/// A limited flow may catch up on this much lateness, which timers always have.
const RATE_SLACK: Duration = Duration::from_millis(2);

/// A rule with its counts, which all guests share.
pub struct ActiveRule {
    pub id: u32,
    rule: Rule,
    matched: AtomicU64,
    fired: AtomicU64,
    fired_before_reset: u64,
    clock: Clock,
    /// With a duration: when it ends, once it has fired.
    end: OnceLock<Duration>,
    /// With a rate: when the bytes admitted so far will have passed.
    busy_until: Mutex<Duration>,
}

impl Deref for ActiveRule {
    type Target = Rule;

    fn deref(&self) -> &Rule {
        &self.rule
    }
}

impl ActiveRule {
    pub fn new(id: u32, rule: Rule, clock: Clock) -> Self {
        Self {
            id,
            rule,
            matched: AtomicU64::new(0),
            fired: AtomicU64::new(0),
            fired_before_reset: 0,
            clock,
            end: OnceLock::new(),
            busy_until: Mutex::default(),
        }
    }

    /// The same rule as it was before it saw anything.
    pub fn afresh(&self) -> Self {
        Self {
            fired_before_reset: self.fired_before_reset + self.fired.load(Relaxed),
            ..Self::new(self.id, self.rule.clone(), self.clock.clone())
        }
    }

    pub fn selects_request(&self, length: u64, traffic: &Traffic) -> bool {
        !matches!(self.action, Action::Corrupt(byte) if u64::from(byte) >= length)
            && self.packet.is_none()
            && self.size.contains(&length)
            && self.selects(traffic)
    }

    /// Counts something that the rule selects, and says whether it fires on that.
    pub fn fires(&self) -> bool {
        let once_more = |fired| (fired < self.times).then_some(fired + 1);
        self.is_due(self.matched.fetch_add(1, Relaxed) + 1)
            && self.lasts()
            && self.fired.fetch_update(Relaxed, Relaxed, once_more).is_ok()
    }

    /// Whether it would fire on the next thing that it selects.
    pub fn fires_next(&self) -> bool {
        self.is_due(self.matched.load(Relaxed) + 1)
            && self.end.get().is_none_or(|&end| self.clock.now() < end)
            && self.fired.load(Relaxed) < self.times
    }

    fn is_due(&self, matched: u64) -> bool {
        match (matched.saturating_sub(self.after), self.trigger) {
            (0, _) => false,
            (_, Trigger::Always) => true,
            (count, Trigger::Nth(nth)) => count == nth,
            (count, Trigger::Every(period)) => count.is_multiple_of(period),
            (count, Trigger::Chance(chance, seed)) => {
                scatter(seed, count) as f64 <= chance * u64::MAX as f64
            }
        }
    }

    /// Whether its time, which this starts, has yet to end. An event has a timer of its own.
    fn lasts(&self) -> bool {
        let duration = self.duration.filter(|_| !self.action.is_event());
        duration.is_none_or(|duration| {
            let now = self.clock.now();
            now < *self.end.get_or_init(|| now + duration)
        })
    }

    /// Queues `bytes` behind the others at the rule's rate, and returns when they will have passed.
    pub fn admit(&self, bytes: u32, now: Duration) -> Duration {
        let Action::Rate(rate) = self.action else {
            return now;
        };
        let mut busy_until = self.busy_until.lock();
        let start = now.saturating_sub(RATE_SLACK).max(*busy_until);
        *busy_until = start + Duration::from_nanos(u64::from(bytes) * 1_000_000_000 / rate);
        *busy_until
    }

    pub fn report(&self) -> Fault {
        Fault {
            id: self.id,
            rule: self.rule.to_string(),
            matched: self.matched.load(Relaxed),
            fired: self.fired.load(Relaxed),
            fired_before_reset: self.fired_before_reset,
            left_to_chance: self.rule.is_left_to_chance(),
        }
    }

    pub fn is_for(&self, guest: &str) -> bool {
        (self.selector.guest.as_ref()).is_none_or(|wanted| wanted == guest)
    }
}
