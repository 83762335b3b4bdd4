//! A completion queue.

use vrdma_abi::{CQ_IGNORE_OVERRUN, CQ_TIMESTAMPS};

use crate::engine::queue::wakeup::{Arming, Barrier};
use crate::engine::queue::{AnyCompletionRing, CompletionRing};
use crate::engine::types::{Cause, ContextHandle, WorkCompletion};
use crate::memory::GuestRam;

pub struct Cq {
    pub context: ContextHandle,
    pub doorbell: u32,
    pub users: u32,
    pub capacity: u32,
    pub ring: AnyCompletionRing,
    /// Why it takes no more completions.
    pub(super) failure: Option<Cause>,
    /// It is on the schedule's list of CQs to look at when the turn ends.
    pub(super) touched: bool,
    pub(super) wants_timestamps: bool,
    pub(super) ignores_overrun: bool,
    arming: Arming,
}

impl Cq {
    pub fn new(
        (context, doorbell): (ContextHandle, u32),
        (ring, capacity): (AnyCompletionRing, u32),
        flags: u32,
    ) -> Self {
        Self {
            context,
            doorbell,
            users: 0,
            capacity,
            ring,
            failure: None,
            touched: false,
            wants_timestamps: flags & CQ_TIMESTAMPS != 0,
            ignores_overrun: flags & CQ_IGNORE_OVERRUN != 0,
            arming: Arming::default(),
        }
    }

    /// Adds a completion, and says whether there was room.
    #[inline]
    pub(super) fn push(
        &mut self,
        ram: &GuestRam,
        completion: &WorkCompletion,
    ) -> Result<bool, Cause> {
        if let Some(cause) = self.failure {
            return Err(cause);
        }
        let added = self.ring.push(ram, completion)?;
        if added {
            self.arming.count(completion.solicited);
        }
        Ok(added)
    }

    /// Whether the guest has asked for an event that is now due.
    #[inline]
    pub(super) fn take_event(&mut self, ram: &GuestRam, barrier: &Barrier) -> bool {
        self.ring.take_event(ram, &mut self.arming, barrier)
    }
}
