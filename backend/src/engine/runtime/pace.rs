//! How a worker waits for the next request while its devices are awake.
//!
//! Spinning is fastest on a processor that nobody else wants. On one that a guest shares, that guest
//! can't post until the spin has ended, and the host's scheduler then has the worker wait for
//! milliseconds, since it has had more than its share. So a worker whose spins seem to hold guests
//! up takes naps instead, and runs for less time than it naps.

use std::ops::RangeInclusive;
use std::time::Duration;

const SPIN: Duration = Duration::from_micros(20);
const NAP: RangeInclusive<Duration> = Duration::from_micros(25)..=Duration::from_micros(100);
/// Work that comes within so many naps after a spin was probably held up by it.
const SUSPECT_NAPS: u8 = 2;
/// Spins that hold guests up less often than this don't matter.
const CALM: Duration = Duration::from_millis(1);
/// Nor does one after so many answers: an interrupt in the guest is then the likelier cause. Other work
/// is no such evidence, since the guest that posts it may keep another from its processor.
const ANSWERS: u32 = 64;
/// The longest time between two tries at spinning.
const MAX_BACKOFF: Duration = Duration::from_millis(16);

#[derive(Clone, Copy, Default)]
enum Wait {
    #[default]
    None,
    Spin {
        until: Duration,
    },
    Nap {
        /// For how many naps more the spin before them is suspect.
        suspect: u8,
    },
}

#[derive(Default)]
pub struct Pace {
    wait: Wait,
    /// Since when the worker has had its processor.
    running_since: Option<Duration>,
    /// A guest has run out of receives.
    receiver_behind: bool,
    /// How often a spin has answered a guest since the last back-off.
    answers: u32,
    next_spin: Duration,
    backoff: Duration,
}

impl Pace {
    /// A round of turns has found work.
    #[inline]
    pub fn worked(&mut self, now: Duration) {
        self.running_since.get_or_insert(now);
        let held_up = matches!(std::mem::take(&mut self.wait), Wait::Nap { suspect: 1.. });
        if held_up | std::mem::take(&mut self.receiver_behind) {
            self.back_off(now);
        }
    }

    /// Comes before `worked`, for a guest that waits for the device at each post, as under the
    /// sanitizer. Each nap costs it a request.
    pub fn answered(&mut self) {
        let spins = matches!(self.wait, Wait::Spin { .. });
        self.answers = self.answers.saturating_add(spins.into());
    }

    /// A request has met no receive. A sender on another processor keeps a spin going, while the
    /// receiver waits for ours.
    pub fn met_no_receive(&mut self) {
        self.receiver_behind = true;
    }

    fn back_off(&mut self, now: Duration) {
        let has_paid = std::mem::take(&mut self.answers) >= ANSWERS;
        self.backoff = match now < self.next_spin + CALM.max(self.backoff) {
            true if has_paid => self.backoff / 2,
            true => (2 * self.backoff).clamp(SPIN, MAX_BACKOFF),
            false => Duration::ZERO,
        };
        self.next_spin = now + self.backoff;
    }

    /// A round has found none. Returns the nap to take before the next, if any.
    #[inline]
    pub fn idle(&mut self, now: Duration) -> Option<Duration> {
        let ran = now.saturating_sub(*self.running_since.get_or_insert(now));
        let suspect = match self.wait {
            Wait::None if now >= self.next_spin => {
                self.wait = Wait::Spin { until: now + SPIN };
                return None;
            }
            Wait::Spin { until } if now < until => return None,
            Wait::Spin { .. } => SUSPECT_NAPS,
            Wait::Nap { suspect } => suspect.saturating_sub(1),
            Wait::None => 0,
        };
        (self.wait, self.running_since) = (Wait::Nap { suspect }, None);
        Some((ran + ran / 2).clamp(*NAP.start(), *NAP.end()))
    }

    /// The shortest nap.
    pub fn nap(&mut self) -> Duration {
        self.running_since = None;
        *NAP.start()
    }

    /// All devices have gone to sleep.
    pub fn sleep(&mut self) {
        (self.wait, self.running_since) = (Wait::None, None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TURN: Duration = Duration::from_micros(1);

    /// Serves 10,000 requests, each of which takes its guest `think(n)` to post. Returns the mean
    /// time that the worker took to see one, and the share of the time that it ran.
    fn serve(pace: &mut Pace, shared: bool, think: impl Fn(u32) -> u64) -> (Duration, f64) {
        let start = pace.next_spin.saturating_sub(pace.backoff);
        let (mut now, mut running, mut late) = (start, Duration::ZERO, Duration::ZERO);
        for n in 0..10_000 {
            let (since, needs) = (now, Duration::from_micros(think(n)));
            let mut has_had = Duration::ZERO;
            while has_had < needs {
                let nap = pace.idle(now).unwrap_or_default();
                has_had += if shared { nap } else { nap + TURN };
                (now, running) = (now + nap + TURN, running + TURN);
            }
            late += now - since - needs;
            pace.worked(now);
        }
        (late / 10_000, running.div_duration_f64(now - start))
    }

    #[test]
    fn a_worker_with_its_own_processor_spins_despite_the_guests_interrupts() {
        let think = |n| if n % 2000 == 0 { 40 } else { 2 };
        let (late, _) = serve(&mut Pace::default(), false, think);
        assert!(late < TURN, "{late:?}");
    }

    #[test]
    fn a_worker_that_shares_a_guests_processor_leaves_it_to_the_guest() {
        let (late, share) = serve(&mut Pace::default(), true, |_| 5);
        assert!(late < *NAP.start() && share < 0.1, "{late:?}, {share}");
    }

    #[test]
    fn it_spins_again_once_it_has_the_processor_to_itself() {
        let mut pace = Pace::default();
        serve(&mut pace, true, |_| 5);
        let (late, _) = serve(&mut pace, false, |_| 2);
        assert!(late < 2 * TURN, "{late:?}");
    }

    #[test]
    fn answers_bring_the_spinning_back_though_the_guests_timer_keeps_ending_it() {
        let mut pace = Pace::default();
        serve(&mut pace, true, |_| 5);
        let mut now = pace.next_spin;
        for n in 0..50_000 {
            let until = now + Duration::from_micros(if n % 1000 == 0 { 40 } else { 2 });
            while now < until {
                now += pace.idle(now).unwrap_or_default() + TURN;
            }
            pace.answered();
            pace.worked(now);
        }
        assert!(pace.backoff < CALM, "{:?}", pace.backoff);
    }

    #[test]
    fn a_receiver_that_keeps_running_out_ends_the_spinning() {
        let (mut pace, mut now) = (Pace::default(), Duration::from_secs(1));
        for _ in 0..3 {
            pace.met_no_receive();
            now += Duration::from_micros(640);
            pace.worked(now);
        }
        assert!(pace.idle(now).is_some());
    }
}
