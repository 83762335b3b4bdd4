//! The framing of the command queue, and the list of commands.

use strum::{Display, FromRepr};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The virtqueue that carries commands. Notifying it also wakes a sleeping device.
pub const COMMAND_QUEUE: u16 = 0;
/// The virtqueue whose buffers the device fills with events.
pub const EVENT_QUEUE: u16 = 1;
/// The most bytes in a request or a reply, header included.
pub const MAX_MESSAGE_BYTES: u32 = 512;

/// What a request asks for. Each line names the body of the request and, after "->", of the reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr, Display)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[repr(u16)]
pub enum Command {
    /// `Hello` -> `DeviceInfo`. Destroys every object and starts a session.
    Hello = 1,
    /// No body -> `Pong`. The driver's heartbeat.
    Ping = 2,
    /// `PortNumber` -> `PortInfo`.
    QueryPort = 3,
    /// `SetPort`.
    SetPort = 4,
    /// `SetGid`.
    SetGid = 5,
    /// `PortNumber` -> `Counters`.
    QueryCounters = 6,
    /// `CreateContext` -> `Created`, whose number has `CONTEXT_REPORTS_GIDS` and `CONTEXT_SANITIZED`.
    CreateContext = 7,
    /// `Object`.
    DestroyContext = 8,
    /// No body -> `Created`.
    AllocPd = 9,
    /// `Object`.
    DeallocPd = 10,
    /// No body -> `Created`. XRC domains belong to no context.
    AllocXrcd = 11,
    /// `Object`.
    DeallocXrcd = 12,
    /// `RegMr` -> `Created`, whose number is both the local and the remote key.
    RegMr = 13,
    /// `ReregMr`. The key stays; after a failure the region is unchanged.
    ReregMr = 14,
    /// `AllocMr` -> `Created`, whose number is the first key. Privileged contexts only.
    AllocMr = 15,
    /// `Object`.
    DeregMr = 16,
    /// `AllocMw` -> `Created`, whose number is the first key.
    AllocMw = 17,
    /// `Object`.
    DeallocMw = 18,
    /// `CreateCq` -> `Created`, with a doorbell.
    CreateCq = 19,
    /// `ResizeQueue`.
    ResizeCq = 20,
    /// `Object`.
    DestroyCq = 21,
    /// `CreateSrq` -> `Created`, whose number XRC senders use.
    CreateSrq = 22,
    /// `ResizeQueue`.
    ResizeSrq = 23,
    /// `ArmSrq`.
    ArmSrq = 24,
    /// `Object` -> `SrqInfo`.
    QuerySrq = 25,
    /// `Object`.
    DestroySrq = 26,
    /// `CreateQp` -> `Created`, with the QP number and a doorbell.
    CreateQp = 27,
    /// `ModifyQp`.
    ModifyQp = 28,
    /// `Object` -> `QpAttributes`.
    QueryQp = 29,
    /// `Object`.
    DestroyQp = 30,
    /// `Multicast`.
    AttachMulticast = 31,
    /// `Multicast`.
    DetachMulticast = 32,
    /// `CreateFlow` -> `Created`.
    CreateFlow = 33,
    /// `Object`.
    DestroyFlow = 34,
    /// `Echo` -> `Echo`. The device sleeps briefly first, so that its reply comes at a moment that
    /// has nothing to do with the notification, even if it shares a processor with the guest.
    Echo = 35,
    /// `Goodbye`. The last command before a reset, where the device finds it. It needs neither a
    /// notification nor a reply.
    Goodbye = 36,
    /// `CreateContext`, without flags. Gives the context a longer doorbell area, which starts with
    /// the pages of the old one. From here on, the commands are of version 2.
    GrowContext = 37,
    /// `Refusal`.
    ReportRefusal = 38,
    /// No body. A program calls `ibv_query_device`, which the guest answers by itself. This command
    /// and the three after it fail only if a fault rule says so.
    CallQueryDevice = 39,
    /// No body. Likewise for `ibv_query_port`.
    CallQueryPort = 40,
    /// No body. Likewise for `ibv_query_gid`, in a context with `CONTEXT_REPORTS_GIDS`.
    CallQueryGid = 41,
    /// No body. Likewise for `ibv_create_ah`.
    CallCreateAh = 42,
    /// `Program`. Once the context is made, and whenever the program's state changes.
    ReportProgram = 43,
    /// `SetInfiniband`. From here on, the commands are of version 3.
    SetInfiniband = 44,
    /// `PortNumber` -> `InfinibandPort`.
    QueryInfiniband = 45,
    /// `ProcessMad` -> `ProcessMad`.
    ProcessMad = 46,
    /// `RegOdpMr` -> `Created`, as for `RegMr`. From here on, the commands are of version 4.
    RegOdpMr = 47,
    /// `Object`, a QP -> `PageFault`.
    QueryFault = 48,
    /// `EndFault`.
    EndFault = 49,
    /// `MapPages` -> `PagesChanged`.
    MapPages = 50,
    /// `RegionRange` -> `PagesChanged`. On return the device no longer touches that memory.
    UnmapPages = 51,
    /// No body. The sanitizer looks at the context's `Notice`, and at the sends that it has posted.
    Sync = 52,
    /// `Place` -> `Created`, whose number stands for it in this context; zero if there is no room.
    ReportPlace = 53,
    /// `ReportedMisuse`.
    ReportMisuse = 54,
    /// `RegionRange`. The program no longer has that part of a pinned region at its address.
    ReportStale = 55,
}

/// The guest's kernel is removing what a program has left behind. No fault rule applies.
pub const REQUEST_CLEANUP: u16 = 1 << 0;

/// Starts the device-readable part of a command. The body follows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RequestHeader {
    /// A `Command`.
    pub command: u16,
    /// `REQUEST_*`.
    pub flags: u16,
    /// From `DeviceInfo`; zero in `Hello`.
    pub session: u32,
    /// The context that owns the objects named or made; zero where the command has none.
    pub context: u32,
    /// Must be zero.
    pub reserved: u32,
}

/// Starts the device-writable part of a command. The body follows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ReplyHeader {
    /// Zero, or an error number as Linux on x86-64 has it (22 for `EINVAL`).
    pub error: u16,
    /// A `CauseCode` that says more about the error.
    pub cause: u16,
    /// Must be zero.
    pub reserved: u32,
}

/// Names one object.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Object {
    /// From `Created`.
    pub handle: u32,
    /// Must be zero.
    pub reserved: u32,
}

/// The reply to a command that makes an object.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Created {
    /// Names the object in commands and events. Never zero, and below 2^24.
    pub handle: u32,
    /// What peers and work requests call the object: a QP number, an SRQ number or a key.
    pub number: u32,
    /// The index of the queue's doorbell in its context's doorbell area.
    pub doorbell: u32,
    /// Must be zero.
    pub reserved: u32,
}
