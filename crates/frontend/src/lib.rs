//! Plays a guest of the vrdma device without a virtual machine: driver and provider in one.
//!
//! ```no_run
//! use vrdma_frontend::{Endpoint, Guest, SendWr, abi::QpType};
//!
//! # fn main() -> vrdma_frontend::Result<()> {
//! let (g0, g1) = (Guest::connect("vrdma.sock")?, Guest::connect("vrdma.sock")?);
//! let (a, b) = Endpoint::pair(&g0, &g1, QpType::Rc)?;
//! a.mr.write(0, b"hello");
//! a.run(&SendWr::write(a.mr.sge(0..5), b.mr.remote(0)))?;
//! assert_eq!(b.mr.read(0..5), b"hello");
//! # Ok(())
//! # }
//! ```
//!
//! [`Testbed`] makes the same guests on an engine in this process, with no threads and a manual
//! clock, for tests that must be deterministic.
//!
//! | module | holds |
//! | --- | --- |
//! | `memory` | the guest's memory, and buffers in it |
//! | `transport` | how commands, kicks and events travel |
//! | `guest`, `port` | the driver: negotiation, ports, GIDs and events |
//! | `context`, `region` | contexts, protection domains, regions and windows |
//! | `cq`, `srq`, `qp`, `ring` | the queues |
//! | `rxe` | the ring format of rdma-core's provider for Soft-RoCE |
//! | `request` | send requests |
//! | `icrc` | mends frames that a test has changed |
//! | `connection`, `endpoint` | shortcuts to a connected pair |
//!
//! It is made for tests, so it leaves every check to the device. Dropping an object sends no
//! command, `destroy` leaves a stale handle that can still be used, and memory is never reused.
//! Posting and polling neither allocate nor lock, unless the device sleeps and must be kicked.

#![forbid(unsafe_code)]

mod connection;
mod context;
mod cq;
mod endpoint;
mod error;
mod guest;
mod icrc;
mod mad;
mod memory;
mod paging;
mod port;
mod qp;
mod region;
mod request;
mod ring;
mod rxe;
mod srq;
pub mod transport;

pub use connection::{Connection, QKEY};
pub use context::{Context, Pd};
pub use cq::Cq;
pub use endpoint::Endpoint;
pub use error::{Error, Result};
pub use guest::Guest;
pub use icrc::seal;
pub use mad::{Mad, MadAgent};
pub use memory::{Buffer, Layout, Memory};
pub use port::{GidKind, Port};
pub use qp::{Qp, QpOptions};
pub use region::{ACCESS_ALL, ACCESS_REMOTE, Mr, Mw, Remote};
pub use request::{Operands, Payload, SendWr};
pub use ring::Ring;
pub use srq::Srq;
pub use transport::Testbed;
pub use vrdma_abi as abi;
pub use vrdma_backend::engine::{Sanitize, SubnetConfig, SubnetManager};

/// How long anything waits for a daemon before it gives up.
pub const PATIENCE: std::time::Duration = std::time::Duration::from_secs(30);

/// Converts a size that the caller chose into the narrower type of an ABI field.
#[track_caller]
fn narrow<T: TryFrom<U>, U>(value: U) -> T {
    T::try_from(value)
        .ok()
        .expect("the size fits its field of the device interface")
}
