//! The threads that take the devices' turns, and what the rest of the daemon calls.

mod adapter;
mod control;
mod engine;
mod pace;
mod runner;
mod shared;
mod uplink;
mod worker;

pub use adapter::Adapter;
pub use control::ControlError;
pub use engine::Engine;
pub use uplink::{MAX_FRAME_BYTES, UplinkReceiver};
