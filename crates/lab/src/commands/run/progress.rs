//! Decides when a run is over, and with what status. It does no I/O and reads no clock.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use crate::error::{Error, Result};
use crate::plan::guest_name;

/// How long the other guests have once a command has failed.
pub const GRACE: Duration = Duration::from_secs(10);

/// A command that ended with a status other than zero.
#[derive(Clone, Copy)]
struct Failure {
    status: u8,
    time: Duration,
}

/// Times count from the start of the commands.
pub struct Progress {
    timeout: Option<Duration>,
    keep_going: bool,
    /// The guests whose commands have not exited.
    running: BTreeSet<u8>,
    /// The guests whose output has not ended, which can be some seconds later.
    open: BTreeSet<u8>,
    first_failure: Option<Failure>,
}

impl Progress {
    pub fn new(ranks: Range<u8>, timeout: Option<Duration>, keep_going: bool) -> Self {
        Self {
            timeout,
            keep_going,
            running: ranks.clone().collect(),
            open: ranks.collect(),
            first_failure: None,
        }
    }

    /// Notes a command's status, and returns what the user should hear at once.
    pub fn exited(&mut self, rank: u8, status: u8, time: Duration) -> Option<String> {
        self.running.remove(&rank);
        if status == 0 {
            return None;
        }
        let mut news = format!("{} failed with status {status}", guest_name(rank));
        if self.first_failure.is_none() {
            self.first_failure = Some(Failure { status, time });
            if !self.keep_going && !self.running.is_empty() {
                news += &format!("; the others have {} s to end", GRACE.as_secs());
            }
        }
        Some(news)
    }

    pub fn output_ended(&mut self, rank: u8) {
        self.open.remove(&rank);
    }

    /// The names of the guests whose commands have not exited, if there are any.
    pub fn still_running(&self) -> Option<String> {
        let names: Vec<_> = self.running.iter().copied().map(guest_name).collect();
        (!names.is_empty()).then(|| names.join(", "))
    }

    /// Nothing while the run goes on.
    pub fn result(&self, time: Duration) -> Option<Result<u8>> {
        let status = self.first_failure.map_or(0, |failure| failure.status);
        if self.open.is_empty() {
            return Some(Ok(status));
        }
        let Some(guests) = self.still_running() else {
            // The commands were in time. Only a reader that is stuck takes this much longer.
            let is_stuck = self
                .timeout
                .is_some_and(|limit| time > limit.saturating_add(GRACE));
            return is_stuck.then_some(Err(Error::OutputStuck));
        };
        let passed_limit = self.timeout.filter(|&limit| time > limit);
        match self.first_failure.filter(|_| !self.keep_going) {
            Some(failure) => {
                (passed_limit.is_some() || time > failure.time + GRACE).then_some(Ok(status))
            }
            None => passed_limit.map(|limit| {
                Err(Error::Timeout {
                    guests,
                    limit,
                    after_failure: status != 0,
                })
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    fn status(progress: &Progress, time: u64) -> Option<u8> {
        let result = progress.result(seconds(time))?;
        Some(result.unwrap_or_else(|error| error.exit_status()))
    }

    fn end(progress: &mut Progress, rank: u8, status: u8, time: u64) -> Option<String> {
        progress.output_ended(rank);
        progress.exited(rank, status, seconds(time))
    }

    #[test]
    fn the_first_failure_is_named_and_ends_the_run_after_the_grace() {
        let mut progress = Progress::new(0..3, Some(seconds(600)), false);
        let news = end(&mut progress, 1, 3, 5).unwrap();
        assert_eq!(news, "g1 failed with status 3; the others have 10 s to end");
        assert_eq!(
            end(&mut progress, 2, 4, 9).unwrap(),
            "g2 failed with status 4"
        );
        assert_eq!(
            [15, 16].map(|time| status(&progress, time)),
            [None, Some(3)]
        );
        assert_eq!(progress.still_running().unwrap(), "g0");
    }

    #[test]
    fn a_time_out_within_the_grace_does_not_hide_the_failure() {
        let mut progress = Progress::new(0..2, Some(seconds(6)), false);
        end(&mut progress, 1, 3, 5);
        assert_eq!(status(&progress, 7), Some(3));
    }

    #[test]
    fn keep_going_waits_for_the_others_or_for_the_time_out() {
        let mut progress = Progress::new(0..2, Some(seconds(600)), true);
        assert_eq!(
            end(&mut progress, 1, 3, 5).unwrap(),
            "g1 failed with status 3"
        );
        assert_eq!(status(&progress, 599), None);
        let error = progress.result(seconds(601)).unwrap().unwrap_err();
        assert_eq!(error.exit_status(), 124);
        assert!(!error.to_string().contains("longer --timeout"), "{error}");
        end(&mut progress, 0, 0, 599);
        assert_eq!(status(&progress, 599), Some(3));
    }

    #[test]
    fn a_guest_that_passes_hurries_nobody() {
        let mut progress = Progress::new(0..2, None, false);
        assert_eq!(end(&mut progress, 0, 0, 1), None);
        assert_eq!(status(&progress, 100_000), None);
    }

    #[test]
    fn the_wait_for_the_last_output_is_no_time_out_unless_it_never_ends() {
        let mut progress = Progress::new(0..1, Some(seconds(20)), false);
        progress.exited(0, 0, seconds(19));
        assert_eq!(
            [24, 31].map(|time| status(&progress, time)),
            [None, Some(124)]
        );
        progress.output_ended(0);
        assert_eq!(status(&progress, 24), Some(0));
    }
}
