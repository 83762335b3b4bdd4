//! Why something failed.

use strum::{Display, FromRepr};

/// The cause of a failure: in replies, in events, and as a completion's `vendor_err`. A flushed
/// request carries the cause that failed its QP. Later versions may add causes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr, Display)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[repr(u16)]
pub enum CauseCode {
    /// Nothing failed.
    None = 0,
    /// A command or ring entry breaks the format.
    Malformed = 1,
    /// The device or this QP doesn't offer that.
    Unsupported = 2,
    /// The driver and the device have no version in common.
    Version = 3,
    /// The request belongs to no current session.
    Session = 4,
    /// No such object in this context.
    Handle = 5,
    /// Other objects still depend on this one.
    InUse = 6,
    /// A size is beyond the device's limits.
    Limit = 7,
    /// The guest has as many of these as it may.
    Quota = 8,
    /// Only the guest's kernel may do that.
    Privilege = 9,
    /// The QP can't go from its state to that one.
    Transition = 10,
    /// The transition needs other attributes.
    AttributeMask = 11,
    /// A value is out of range.
    Value = 12,
    /// The guest-physical address is not in shared memory.
    Unmapped = 13,
    /// The device has failed.
    DeviceFailed = 14,
    /// The key names no valid region or window.
    UnknownKey = 15,
    /// The key belongs to another protection domain or QP.
    WrongPd = 16,
    /// The region or window lacks the access right.
    AccessDenied = 17,
    /// The range leaves the region or window.
    OutOfBounds = 18,
    /// The key can't be bound, registered or invalidated like this.
    KeyState = 19,
    /// The responder's QP doesn't allow the operation.
    QpAccess = 20,
    /// An atomic's address is not a multiple of eight.
    Misaligned = 21,
    /// The message is too long for the transport.
    MessageTooLong = 22,
    /// The message is longer than the receive.
    ReceiveTooSmall = 23,
    /// No receive was posted.
    NoReceive = 24,
    /// `max_rd_atomic` or `max_dest_rd_atomic` is zero.
    NoReadResources = 25,
    /// A port on the path is down.
    PortDown = 26,
    /// The source GID's entry is empty.
    NoSourceGid = 27,
    /// No port has the destination's address.
    NoRoute = 28,
    /// The destination port lacks the GID, in that version and VLAN.
    NoDestinationGid = 29,
    /// The destination guest is not running.
    PeerPaused = 30,
    /// The destination port has no such QP of this transport.
    NoSuchQp = 31,
    /// The destination QP is not ready to receive.
    PeerState = 32,
    /// The destination QP is connected to another.
    WrongPeer = 33,
    /// The destination QP expects another PSN.
    Psn = 34,
    /// The destination QP has another Q_Key.
    Qkey = 35,
    /// The two QPs have different path MTUs.
    PathMtu = 36,
    /// The packet is larger than a port's MTU.
    PortMtu = 37,
    /// The XRC domain has no such SRQ.
    XrcSrq = 38,
    /// The completion queue was full.
    CqOverrun = 39,
    /// The QP was moved to the error state.
    Flushed = 40,
    /// A large send's header or MSS is unusable.
    Offload = 41,
    /// A fault rule fired.
    Injected = 42,
    /// A program has exited, or was killed. From here on, the causes are only for `vrdma why`.
    ProgramEnded = 43,
    /// A program was stopped, or went on.
    ProgramStopped = 44,
    /// A guest's QEMU has gone.
    Disconnected = 45,
    /// Nobody listens for the connection.
    NoListener = 46,
    /// The connection was rejected for another reason.
    Rejected = 47,
    /// No subnet manager has made the port active, or its administrator doesn't answer.
    NoManager = 48,
    /// The two P_Keys don't match.
    Pkey = 49,
    /// The administrator knows no such path.
    NoPath = 50,
    /// A packet's invariant CRC is wrong.
    Icrc = 51,
    /// Packets or their answers were lost between two guests of one daemon.
    PacketsLost = 52,
    /// No answer came through an uplink.
    UplinkSilent = 53,
    /// A NAK came as a packet, which doesn't say why.
    PeerAnswer = 54,
    /// A region that is paged on demand doesn't have the memory yet.
    PageFault = 55,
    /// Its program has no such memory there.
    BadAddress = 56,
    /// The sanitizer has found something. Nothing fails for it.
    Misuse = 57,
}
