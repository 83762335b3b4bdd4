//! What fault rules and chaos have decided for one work request.

use std::ops::Range;
use std::time::Duration;

use vrdma_abi::WcStatus;

/// What goes wrong when a request is next transmitted.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The packet is lost.
    Drop,
    /// The responder answers with an RNR NAK.
    Rnr,
    /// The request completes with this status.
    Status(WcStatus),
    /// The receive that it takes does.
    ReceiveStatus(WcStatus),
}

/// Decided when the request first comes up, so that it counts once however many segments, retries
/// and waits for a lock it needs.
#[derive(Clone, Copy, Default)]
pub struct Injection {
    /// With the rule that asks for it.
    pub fault: Option<(Fault, u32)>,
    /// A rule has caused a retry, which the rules see as a new request.
    pub retrying: bool,
    pub duplicate: bool,
    /// The offset of the byte to invert, and its rule.
    pub corrupt: Option<(u32, u32)>,
    /// The rule that limits its rate.
    pub rate: Option<u32>,
    /// How many of its bytes have waited for that rate.
    pub admitted: Option<u32>,
    /// How long chaos delays a READ's response.
    pub response_delay: Option<Duration>,
    /// How long chaos delays the completion.
    pub completion_delay: Option<Duration>,
}

impl Injection {
    /// How many bytes of a range have yet to wait for the rate, unless all have.
    pub fn admit(&mut self, range: Range<u32>) -> Option<u32> {
        let before = self.admitted;
        (before < Some(range.end)).then(|| {
            self.admitted = Some(range.end);
            range.end - before.unwrap_or(0).max(range.start)
        })
    }

    /// The byte to invert, counted from the start of a range of the message, if it lies in that.
    pub fn corrupt_in(&self, range: Range<u32>) -> Option<u32> {
        let (byte, _) = self.corrupt?;
        range.contains(&byte).then(|| byte - range.start)
    }
}
