//! How commands, kicks and events travel between a guest and its device.

mod cable;
mod direct;
mod vhost_user;
mod virtqueue;

use std::any::Any;
use std::ops::Range;
use std::time::Duration;

use vrdma_abi::Event;

pub use cable::{Cable, Hosts};
pub use direct::{Direct, Testbed};
pub use vhost_user::{VhostUser, Vmm};
pub use virtqueue::{Descriptor, Virtqueue};

use crate::Result;

/// What the virtio device and the VMM are to a driver.
pub trait Transport: Any + Send {
    /// Runs a command, header and body. Returns how much of `reply` the device filled.
    fn command(&mut self, request: &[u8], reply: &mut [u8]) -> Result<usize>;

    /// Wakes the device.
    fn kick(&mut self) -> Result<()>;

    /// Takes the events that have come, waiting up to `timeout` if there are none.
    fn take_events(&mut self, timeout: Duration) -> Result<Vec<Event>>;

    /// Runs a device that has no threads until it is idle, and returns true: waiting is then
    /// pointless. A device that runs by itself returns false.
    fn settle(&mut self) -> bool;

    /// Stops the virtual machine.
    fn pause(&mut self) -> Result<()>;

    /// Lets a paused machine carry on.
    fn resume(&mut self) -> Result<()>;

    /// Resets the virtio device and starts it again, as a reboot does. Memory keeps its contents.
    fn reset(&mut self) -> Result<()>;

    /// Shares only these page-aligned, ascending ranges of guest-physical memory, each as a
    /// region of its own, as after memory was plugged or unplugged.
    fn share(&mut self, ranges: &[Range<u64>]) -> Result<()>;
}
