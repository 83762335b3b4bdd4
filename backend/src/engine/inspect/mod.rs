//! What `vrdma status` and `vrdma why` say of a device.

mod infiniband;
mod misuse;
mod portability;
mod program;
mod refusal;
pub mod status;
pub mod uplink;
pub mod why;
