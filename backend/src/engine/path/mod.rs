//! The data path between guests of this daemon: from a send ring, through the peer's responder and
//! one copy, to both sides' completions.
//!
//! Each module uses only those below it.
//!
//! | module | job |
//! | --- | --- |
//! | `send_queue` | asks a QP's requester what comes next, and does it |
//! | `shortcut` | the commonest requests, with fewer steps and the same results |
//! | `spin` | watches a ring that has run dry |
//! | `step` | one segment of one request, or of its response |
//! | `mail` | brings a port the datagrams of its subnet's agents |
//! | `connected`, `datagram`, `frame` | carry a segment to its destination |
//! | `management` | hands datagrams to those agents |
//! | `flood` | offers a segment to every port |
//! | `points` | where fault rules, chaos and captures attach |
//! | `gather` | finds a request's own memory, and applies the offloads |
//! | `receive` | runs the destination's responder, and carries out its refusals |
//! | `sender` | the QP that is being served |
//! | `report` | where the journal attaches |

mod connected;
mod datagram;
mod flood;
mod frame;
mod gather;
pub mod mail;
mod management;
mod points;
mod receive;
pub mod report;
mod send_queue;
mod sender;
mod shortcut;
mod spin;
mod step;

pub use send_queue::{Served, serve};
pub use sender::{Scratch, Turn};
