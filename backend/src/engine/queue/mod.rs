//! Rings and doorbells in guest memory.
//!
//! The rest of the engine sees a ring through one of the three traits here, and work requests and
//! completions as the types of `types::work`. A ring format is a module that implements the traits,
//! `native` or `rxe`, and a variant of each enum. `RingFormat` makes them.

mod buffer;
mod format;
mod native;
mod rxe;
pub mod wakeup;

use std::time::Duration;

use enum_dispatch::enum_dispatch;
use vrdma_abi::ResizeQueue;

pub use buffer::Buffer;
pub use format::RingFormat;

use crate::engine::types::{Cause, PageQuota, RecvWr, SendWr, SimpleWr, WorkCompletion};
use crate::memory::GuestRam;
use wakeup::{Arming, Barrier};

/// How full a ring is.
#[derive(Clone, Copy)]
pub struct Depth {
    /// Its entries.
    pub size: u32,
    /// The requests that have been taken from it, modulo 2^32.
    pub taken: u32,
}

/// What send and receive rings have in common.
#[enum_dispatch]
pub trait WorkRing {
    fn depth(&self) -> Depth;

    /// Whether more than `count` requests wait in it.
    fn holds_more_than(&self, ram: &GuestRam, count: u32) -> bool;

    /// Starts again from the first entry. The guest clears the memory.
    fn reset(&mut self);

    /// How many requests wait in it.
    fn waiting(&self, ram: &GuestRam) -> u32 {
        let (mut low, mut high) = (0, self.depth().size);
        while low < high {
            let middle = low.midpoint(high);
            match self.holds_more_than(ram, middle) {
                true => low = middle + 1,
                false => high = middle,
            }
        }
        low
    }
}

/// The device's end of a send queue.
#[enum_dispatch]
pub trait SendRing: WorkRing {
    /// Copies the next request into `wr`, reading each byte once, and checks it. One that is
    /// refused still has the fields that its completion needs.
    fn pop(&mut self, ram: &GuestRam, wr: &mut SendWr) -> Option<Result<(), Cause>>;

    /// The same for the request that has `ahead` others before it, and stays in the ring.
    fn peek(&self, ram: &GuestRam, ahead: u32, wr: &mut SendWr) -> Option<Result<(), Cause>>;

    /// The next request, which stays in the ring, if it is sound and that simple. A format that
    /// always says no is only slower.
    fn peek_simple(&self, ram: &GuestRam) -> Option<SimpleWr>;

    /// Moves past the request that `peek_simple` has returned, and returns its index.
    fn skip(&mut self, ram: &GuestRam) -> u32;

    /// Moves past simple requests for as long as `serve` says that it has done them.
    #[inline(always)]
    fn skip_while(&mut self, ram: &GuestRam, mut serve: impl FnMut(&SimpleWr) -> bool) {
        while self.peek_simple(ram).is_some_and(|wr| serve(&wr)) {
            self.skip(ram);
        }
    }

    /// Has the processor start to fetch the next requests.
    #[inline]
    fn prefetch(&self, _ram: &GuestRam) {}

    /// Frees the slots up to that of request `last`, whose completion is about to be written, for a
    /// guest that doesn't learn this from the completion.
    #[inline]
    fn free_slots(&self, _ram: &GuestRam, _last: u32) {}
}

/// The device's end of a QP's receive queue, or of a shared one.
#[enum_dispatch]
pub trait RecvRing: WorkRing {
    /// Copies the next request into `wr`, and says whether there was one.
    fn pop(&mut self, ram: &GuestRam, wr: &mut RecvWr) -> bool;

    /// The same for the request that has `ahead` others before it, and stays in the ring.
    fn peek(&self, ram: &GuestRam, ahead: u32, wr: &mut RecvWr) -> bool;

    /// Has the guest ring the QP's doorbell for each receive from now on, so that it is flushed.
    fn start_flushing(&self, _ram: &GuestRam) {}

    /// For a guest that can't be told to: how soon a failed QP's empty ring needs another look.
    fn next_look(&mut self) -> Option<Duration> {
        None
    }

    /// Moves a shared queue to new memory.
    fn resize(&mut self, ram: &GuestRam, to: &ResizeQueue, quota: &PageQuota) -> Result<(), Cause>;
}

/// The device's end of a completion queue.
#[enum_dispatch]
pub trait CompletionRing {
    /// Adds a completion, and says whether there was room.
    fn push(&mut self, ram: &GuestRam, completion: &WorkCompletion) -> Result<bool, Cause>;

    /// Whether the guest has asked for an event that is now due.
    fn take_event(&self, ram: &GuestRam, arming: &mut Arming, barrier: &Barrier) -> bool;

    /// Moves the queue to new memory.
    fn resize(&mut self, ram: &GuestRam, to: &ResizeQueue, quota: &PageQuota) -> Result<(), Cause>;
}

#[enum_dispatch(WorkRing, SendRing)]
pub enum AnySendRing {
    Native(native::Sends),
    Rxe(rxe::Sends),
}

#[enum_dispatch(WorkRing, RecvRing)]
pub enum AnyRecvRing {
    Native(native::Receives),
    Rxe(rxe::Receives),
}

#[enum_dispatch(CompletionRing)]
pub enum AnyCompletionRing {
    Native(native::Completions),
    Rxe(rxe::Completions),
}
