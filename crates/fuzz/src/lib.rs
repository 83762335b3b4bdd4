//! Turns any bytes into the deeds of a hostile guest or host, and panics if the device lets it do harm.
//!
//! Random bytes would seldom pass the first check, so each scenario starts from valid commands or
//! entries and lets the input damage them.

mod commands;
mod frames;
mod input;
mod mads;
mod rings;
#[cfg(test)]
mod tests;
mod world;

pub use commands::commands;
pub use frames::frames;
pub use mads::mads;
pub use rings::rings;
