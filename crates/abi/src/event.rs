//! What the event queue carries.

use strum::{Display, FromRepr};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// What happened. Each line says what `Event::handle` names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr, Display)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[repr(u16)]
pub enum EventKind {
    /// A completion queue overran.
    CqErr = 0,
    /// A QP failed in a way that no completion can report.
    QpFatal = 1,
    /// A QP received an invalid request.
    QpReqErr = 2,
    /// A QP received a request that its key doesn't grant.
    QpAccessErr = 3,
    /// A connected QP received its first request in RTR.
    CommEst = 4,
    /// A QP in SQD has no message under way.
    SqDrained = 5,
    /// A QP moved to its alternate path.
    PathMig = 6,
    /// A QP was asked to move to a path that it doesn't have.
    PathMigErr = 7,
    /// The device failed, and serves nothing but `Hello`. No handle.
    DeviceFatal = 8,
    /// A port's cable was plugged in.
    LinkUp = 9,
    /// A port's cable was pulled.
    LinkDown = 10,
    /// A shared receive queue failed.
    SrqErr = 14,
    /// A shared receive queue fell below its limit.
    SrqLimitReached = 15,
    /// A failed QP will take nothing more from its shared receive queue.
    QpLastWqeReached = 16,
    /// An armed completion queue has a completion.
    Completion = 256,
    /// `QueryInfiniband` has another answer for a port.
    PortChange = 257,
    /// A QP waits for memory, which `QueryFault` names.
    PageFault = 258,
}

/// One event. The device fills each buffer of the event queue with as many as it has and as fit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Event {
    /// An `EventKind`. Drivers ignore kinds that they don't know.
    pub kind: u16,
    /// The `CauseCode` of a failure.
    pub cause: u16,
    /// The object's handle, or the port's number. The object may be gone by now.
    pub handle: u32,
}
