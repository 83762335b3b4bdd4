//! The verbs engine. It knows nothing of vhost-user, sockets or the command line.
//!
//! Each layer uses only those above it in this table, which `tests/layers.rs` reads and checks.
//!
//! | layer | job |
//! | --- | --- |
//! | `types` | numbers, flags, causes, work requests and completions |
//! | `wire` | packets and frames, and their bytes |
//! | `queue` | rings and doorbells in guest memory |
//! | `mr` | memory regions and windows: what a key grants |
//! | `transport` | the requester and the responder |
//! | `fabric` | the switch: which port has which address, and its uplinks |
//! | `agents` | InfiniBand subnets, with their agents, manager and administrator |
//! | `hooks` | fault rules, chaos, captures and the journal |
//! | `objects` | one guest's ports, PDs, CQs, SRQs and QPs, and the sanitizer that watches them |
//! | `device` | the lock around those, and the way to a peer's |
//! | `path` | takes a work request from its ring to the peer's memory and both CQs |
//! | `commands` | the control verbs |
//! | `inspect` | `vrdma status` and `vrdma why` |
//! | `runtime` | the threads, and what the rest of the daemon calls |

#![forbid(unsafe_code)]

mod agents;
mod commands;
mod device;
mod fabric;
mod hooks;
mod inspect;
mod mr;
mod objects;
mod path;
mod queue;
mod runtime;
mod transport;
mod types;
mod wire;

pub use fabric::{Medium, Uplink, UplinkDrop};
pub use hooks::Tap;
pub use objects::EventSink;
pub use runtime::{Adapter, ControlError, Engine, MAX_FRAME_BYTES, UplinkReceiver};
pub use types::{
    ALL_CAPABILITIES, DEFAULT_LIMITS, DEFAULT_MAX_EVENTS, DeviceConfig, ManualClock, Member,
    Partition, PortConfig, SubnetConfig,
};
pub use vrdma_control::{Profile, Sanitize, SubnetManager};
pub use wire::Frames;
