//! The two sides of a QP, as the specification's transport layer has them.
//!
//! They meet only in a `Packet` and its `Response`. Neither takes a lock, reads a clock or knows a
//! ring: `path` brings them their requests, and carries out what they decide. Where requests
//! travel as packets, which can be lost, the requester has a `window` and the responder its `replies`.

mod replies;
mod requester;
mod responder;
mod retry;
mod segment;
mod window;
mod wqe;

pub use replies::{Body, Order, Replies, Reply};
pub use requester::{Next, Requester, WqePool};
pub use responder::{Receives, Refusal, Responder, Target, receive_completion};
pub use segment::{SEGMENT_BYTES, Segment, Source};
pub use window::{Slot, Taken, Terms};
pub use wqe::{POSTPONEMENT, Progress, WaitReason, Wqe};
