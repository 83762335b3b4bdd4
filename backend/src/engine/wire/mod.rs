//! Packets and frames, and their bytes. Nothing here does any I/O.

pub mod cm;
pub mod encoder;
pub mod ethernet;
pub mod mad;
mod packet;

pub use packet::{
    Extension, LocalHeader, NakCode, NetworkHeader, Operation, Packet, Response, Reth, Trailer,
    check_path_mtu, path_of,
};
