//! When a reliable request is sent again, and when it has been sent often enough.

use std::time::Duration;

use vrdma_abi::{QpAttributes, WcStatus};

use crate::engine::types::{Cause, Failure};

const RNR_FOR_EVER: u8 = 7;

/// The delay that an RNR NAK's code stands for. From code 2 on, every second step doubles it.
fn rnr_delay(code: u8) -> Duration {
    let tens_of_microseconds = match code {
        0 => 65_536,
        1 => 1,
        _ => (2 + u64::from(code % 2)) << (code / 2 - 1),
    };
    Duration::from_micros(10 * tens_of_microseconds)
}

pub fn ack_timeout(attributes: &QpAttributes) -> Duration {
    match attributes.timeout {
        0 => Duration::MAX,
        code => Duration::from_nanos(4096 << code),
    }
}

/// The tries that one segment of a request has used.
#[derive(Clone, Copy)]
pub struct Retries {
    timeouts: u8,
    rnr_naks: u8,
    /// When the first try failed.
    pub since: Duration,
    /// Why the last one did.
    pub cause: Cause,
    /// The last one got no response, and its time-out has yet to be counted.
    pub unanswered: bool,
}

impl Retries {
    pub fn new(since: Duration, cause: Cause) -> Self {
        Self {
            timeouts: 0,
            rnr_naks: 0,
            since,
            cause,
            unanswered: false,
        }
    }

    /// Returns the ACK time-out.
    pub fn start_timeout(&mut self, cause: Cause, attributes: &QpAttributes) -> Duration {
        (self.cause, self.unanswered) = (cause, true);
        ack_timeout(attributes)
    }

    /// Whether the last try met no receive.
    pub fn is_not_ready(&self) -> bool {
        self.timeouts == 0 && !self.unanswered
    }

    /// What the responder lacked then.
    pub fn awaited(&self) -> &'static str {
        match self.cause {
            Cause::NotPresent(_) => "for memory",
            _ => "for a receive",
        }
    }

    /// Counts the time-out of the last try.
    pub fn end_timeout(&mut self, attributes: &QpAttributes) -> Result<(), Failure> {
        if self.timeouts >= attributes.retry_count {
            return Err(Failure::with(WcStatus::RetryExcErr)(self.cause));
        }
        (self.timeouts, self.unanswered) = (self.timeouts + 1, false);
        Ok(())
    }

    /// Counts an RNR NAK, and returns how long to wait at least.
    pub fn count_rnr_nak(
        &mut self,
        (timer, cause): (u8, Cause),
        attributes: &QpAttributes,
    ) -> Result<Duration, Failure> {
        // An emulated guest takes far longer for a page fault than a host does, so each counts once.
        let is_same_fault = self.rnr_naks > 0 && matches!(cause, Cause::NotPresent(_));
        if attributes.rnr_retry != RNR_FOR_EVER && !is_same_fault {
            if self.rnr_naks >= attributes.rnr_retry {
                return Err(Failure::with(WcStatus::RnrRetryExcErr)(cause));
            }
            self.rnr_naks += 1;
        }
        (self.timeouts, self.cause) = (0, cause);
        Ok(rnr_delay(timer))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rnr_delays_follow_the_specification() {
        let known = [
            (0, 655_360),
            (1, 10),
            (2, 20),
            (3, 30),
            (4, 40),
            (5, 60),
            (12, 640),
        ];
        for (code, microseconds) in known.into_iter().chain([(13, 960), (31, 491_520)]) {
            assert_eq!(rnr_delay(code), Duration::from_micros(microseconds));
        }
    }
}
