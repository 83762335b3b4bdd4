//! The verbs engine, driven as a guest drives it, without threads and on a manual clock.
//!
//! Expected results come from the InfiniBand specification and the man pages of libibverbs.

mod connected;
mod cq;
mod datagram;
mod differential;
mod errors;
mod fabric;
mod faults;
mod formats;
mod frames;
mod infiniband;
mod keys;
mod large_send;
mod limits;
mod lists;
mod management;
mod messages;
mod model;
mod numbers;
mod ordering;
mod packets;
mod paging;
mod profiles;
mod property;
mod roce;
mod sanitizer;
mod simulation;
mod srq;
mod states;
mod support;
mod threads;
mod timeline;
mod timers;
mod unreliable;
mod uplink;
mod why;
mod wire;
