//! Packets and frames, and their bytes. Nothing here does any I/O.

pub mod cm;
mod codes;
pub mod decoder;
pub mod encoder;
pub mod ethernet;
mod frames;
mod icrc;
pub mod mad;
mod packet;

pub use frames::Frames;
pub use packet::{
    Answer, Extension, LocalHeader, NakCode, NetworkHeader, Operation, Packet, Response,
    ResponsePacket, Reth, Trailer, check_path_mtu, path_of,
};
