//! The data path: from a send ring, through the peer's responder, to both sides' completions. Between
//! guests of this daemon that is one copy, unless somebody needs real packets.
//!
//! Each module uses only those below it.
//!
//! | module | job |
//! | --- | --- |
//! | `arrivals` | takes the frames that have come for a device to its QPs |
//! | `send_queue` | asks a QP's requester what comes next, and does it |
//! | `window`, `replies` | a reliable QP's requests as packets, and its responses to such |
//! | `shortcut` | the commonest requests, with fewer steps and the same results |
//! | `spin` | watches a ring that has run dry |
//! | `step` | one segment of one request, or of its response |
//! | `request` | what happens to a request whichever way it travels |
//! | `mail` | brings a port the datagrams of its subnet's agents |
//! | `connected`, `datagram`, `frame` | carry a segment to its destination |
//! | `exit` | where packets leave a port |
//! | `management` | hands datagrams to those agents |
//! | `flood` | offers a segment to every port |
//! | `points`, `packet_points` | where fault rules, chaos and captures attach |
//! | `gather` | finds a request's own memory, and applies the offloads |
//! | `steering` | decides who gets a frame |
//! | `receive` | runs the destination's responder, and carries out its refusals |
//! | `sender` | the QP that is being served |
//! | `route` | where its packets go |
//! | `report` | where the journal attaches |

pub mod arrivals;
mod connected;
mod datagram;
mod exit;
mod flood;
mod frame;
mod gather;
pub mod mail;
mod management;
mod packet_points;
mod points;
mod receive;
mod replies;
pub mod report;
mod request;
mod route;
mod send_queue;
mod sender;
mod shortcut;
mod spin;
mod steering;
mod step;
mod window;

pub use send_queue::serve;
pub use sender::{Scratch, Served, Turn};
