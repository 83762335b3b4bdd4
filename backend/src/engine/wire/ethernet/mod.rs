//! Ethernet frames as bytes: their headers, and the offloads that edit them.

mod checksum;
mod headers;
mod large_send;

pub use checksum::{checksums_hold, fill_checksums};
pub use headers::{Framing, Headers};
pub use large_send::{MAX_PIECE, finish_piece};
