//! Why something failed, from where that is found to the log and the guest.

use std::mem::discriminant;

use vrdma_abi::{CauseCode, PageFault, QpState, QpType};

use super::{Access, Gid, Lid, Mac, MemoryKey, Pkey, Protocol, Psn, QpAttrMask, QpNum};
use crate::memory::{ExtentError, MemoryError, Unmapped};

/// The cause of a failed command, a failed request or a dropped packet. Each variant adds the
/// particulars to a [`CauseCode`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Cause {
    #[error("malformed {0}")]
    Malformed(&'static str),
    #[error("{0} is not supported here")]
    Unsupported(&'static str),
    #[error(
        "the driver speaks interface versions {min} to {max} and the daemon {} to {}; \
         install the driver and the daemon from the same release",
        vrdma_abi::ABI_VERSION_MIN,
        vrdma_abi::ABI_VERSION
    )]
    Version { min: u16, max: u16 },
    #[error(
        "the device has an InfiniBand port, and the guest's driver is too old to know InfiniBand; \
         install the driver from the daemon's release, or use --link-layer ethernet"
    )]
    DriverLacksInfiniband,
    #[error("the request belongs to no current session")]
    Session,
    #[error("this context has no {kind} {handle}")]
    Handle { kind: &'static str, handle: u32 },
    #[error("the {0} is still in use")]
    InUse(&'static str),
    #[error("{value} is more than the {limit} that {name} allows")]
    Limit {
        name: &'static str,
        value: u64,
        limit: u64,
    },
    #[error("{name} is {value}, which has bits beyond {bits:#x}")]
    ExcessBits {
        name: &'static str,
        value: u32,
        bits: u32,
    },
    #[error("the guest has reached its {0}")]
    Quota(&'static str),
    #[error("{0} is for the guest's kernel only")]
    Privilege(&'static str),
    #[error("a QP can't go from {from} to {to}")]
    Transition { from: QpState, to: QpState },
    #[error("the transition lacks {missing} and forbids {excess} in the attribute mask")]
    AttributeMask {
        missing: QpAttrMask,
        excess: QpAttrMask,
    },
    #[error("{name} can't be {value}")]
    Value { name: &'static str, value: u64 },
    #[error("guest memory at {0:#x} is not shared; give each of QEMU's memory backends share=on")]
    Unmapped(u64),
    #[error("the guest's memory file was truncated, or has run out of pages")]
    Truncated,
    #[error("the device has failed")]
    DeviceFailed,
    #[error("key {0} names no valid region or window")]
    UnknownKey(MemoryKey),
    #[error("key {0} belongs to another protection domain or QP")]
    WrongPd(MemoryKey),
    #[error("region {key} lacks {missing} access")]
    AccessDenied { key: MemoryKey, missing: Access },
    #[error("the range {} region {key}", overhang(*.before, *.bytes))]
    OutOfBounds {
        key: MemoryKey,
        before: bool,
        bytes: u64,
    },
    #[error("key {key} {problem}")]
    KeyState {
        key: MemoryKey,
        problem: &'static str,
    },
    #[error("key {0} can change in its low 8 bits only")]
    KeyBeyondTag(MemoryKey),
    #[error("{qp} doesn't allow {missing} access")]
    QpAccess { qp: QpNum, missing: Access },
    #[error("address {0:#x} is not aligned to eight bytes")]
    Misaligned(u64),
    #[error("an atomic's SGE has {0} bytes, and not 8")]
    AtomicSge(u32),
    #[error("{length} bytes are more than the {limit} that the transport carries")]
    MessageTooLong { length: u64, limit: u32 },
    #[error("{length} bytes don't fit a receive of {room}")]
    ReceiveTooSmall { length: u64, room: u64 },
    #[error("{0} has no receive posted")]
    NoReceive(QpNum),
    #[error("max_rd_atomic is zero")]
    NoReadsAllowed,
    #[error(
        "{qp} has a max_dest_rd_atomic of {most}, and got a READ or an atomic with {due} unanswered"
    )]
    NoReadResources { qp: QpNum, due: u8, most: u8 },
    #[error("port {0} is down")]
    PortDown(u8),
    #[error("port {0} has a link, but no subnet manager has made it active")]
    PortNotActive(u8),
    #[error("no active port has {0}")]
    NoSuchLid(Lid),
    #[error("{qp} has {expected}, which doesn't admit the packet's {got}")]
    Pkey {
        qp: QpNum,
        expected: Pkey,
        got: Pkey,
    },
    #[error("{qp} is connected to {peer} at {lid}, from port {port}")]
    WrongPeerLid {
        qp: QpNum,
        peer: QpNum,
        lid: Lid,
        port: u8,
    },
    #[error("there is no path to {gid}: {why}")]
    NoPath { gid: Gid, why: &'static str },
    #[error("the subnet manager is restarting")]
    ManagerRestarting,
    #[error("port {port} has no GID at index {index}")]
    NoSourceGid { port: u8, index: u16 },
    #[error("no port has the MAC address {mac}, at which GID {gid} was expected")]
    NoRoute { gid: Gid, mac: Mac },
    #[error("port {port} has no {protocol} GID {gid} {}", vlan_name(*.vlan))]
    NoDestinationGid {
        port: u8,
        gid: Gid,
        protocol: Protocol,
        vlan: Option<u16>,
    },
    #[error("the destination guest is not running")]
    PeerPaused,
    #[error("the destination port has no {qp} that takes {transport} traffic")]
    NoSuchQp { qp: QpNum, transport: QpType },
    #[error("{qp} is in {state}")]
    PeerState { qp: QpNum, state: QpState },
    #[error("{qp} is connected to {peer} at {gid}, from GID index {index} of port {port} ({})", protocol.map_or("empty".into(), |version| version.to_string()))]
    WrongPeer {
        qp: QpNum,
        peer: QpNum,
        gid: Gid,
        port: u8,
        index: u16,
        protocol: Option<Protocol>,
    },
    #[error("{qp} expects {expected}, but got {got}")]
    Psn { qp: QpNum, expected: Psn, got: Psn },
    #[error("{qp} has Q_Key {expected:#x}, not {got:#x}")]
    Qkey { qp: QpNum, expected: u32, got: u32 },
    #[error("packets of {packet_length} bytes reached a QP whose path MTU is {mtu}")]
    PathMtu { packet_length: u32, mtu: u32 },
    #[error("a packet of {length} bytes exceeds port {port}'s MTU of {mtu}")]
    PortMtu { port: u8, length: u32, mtu: u32 },
    #[error("the XRC domain has no SRQ {0}")]
    XrcSrq(u32),
    #[error("completion queue {cq} overran its {capacity} entries")]
    CqOverrun { cq: u32, capacity: u32 },
    #[error("the QP was moved to the error state")]
    Flushed,
    #[error("the large send {0}")]
    Offload(&'static str),
    #[error("fault rule {rule} fired")]
    Injected { rule: u32, errno: i32 },
    #[error("the program has ended")]
    ProgramEnded,
    #[error("the program was stopped")]
    ProgramStopped,
    #[error("the guest has disconnected")]
    Disconnected,
    #[error("nobody listens there")]
    NoListener,
    #[error("the connection manager gave reason {0}")]
    Rejected(u16),
    #[error("its ICRC is wrong")]
    Icrc,
    #[error("its packets or their answers were lost")]
    PacketsLost,
    #[error("the port with MAC address {mac} has no GID {gid}, and as a router brought no answer")]
    Routed { gid: Gid, mac: Mac },
    #[error("no answer came through uplink {0}")]
    UplinkSilent(&'static str),
    #[error("no port has the MAC address {0}, and nothing from it has come through an uplink")]
    UnknownStation(Mac),
    #[error("that is what the peer answered; only its side knows more")]
    PeerAnswer,
    #[error("more frames came than the device could take")]
    Overflow,
    #[error("region {} is paged on demand, and had no page there yet", MemoryKey(.0.key))]
    NotPresent(PageFault),
    #[error("the guest's kernel has yet to answer its page fault")]
    PageFault,
    #[error("region {key} is paged on demand, and its program has no {}memory at {address:#x}", if *.writable { "writable " } else { "" })]
    BadAddress {
        key: MemoryKey,
        address: u64,
        writable: bool,
    },
    #[error("the sanitizer has found a misuse")]
    Misuse,
    #[error(
        "the guest's driver is too old to help the sanitizer; \
         install the driver from the daemon's release, or leave out --sanitize"
    )]
    DriverLacksSanitizer,
}

impl Cause {
    /// Refuses a `value` above its `limit`.
    #[inline]
    pub fn check_limit(
        name: &'static str,
        value: impl Into<u64>,
        limit: impl Into<u64>,
    ) -> Result<(), Self> {
        let (value, limit) = (value.into(), limit.into());
        if value > limit {
            return Err(Self::Limit { name, value, limit });
        }
        Ok(())
    }

    pub fn value(name: &'static str, value: impl Into<u64>) -> Self {
        Self::Value {
            name,
            value: value.into(),
        }
    }

    /// For a rule that fails something other than a command.
    pub fn injected(rule: u32) -> Self {
        Self::Injected { rule, errno: 0 }
    }

    /// Whether the two tell the same story, of the same field or object, with other sizes or keys.
    pub fn differs_in_numbers_only(&self, other: &Self) -> bool {
        let subject = |cause: &Self| match *cause {
            Self::Limit { name, .. } | Self::Value { name, .. } => Some(name),
            Self::Handle { kind, .. } => Some(kind),
            Self::KeyState { problem, .. } => Some(problem),
            _ => None,
        };
        match self {
            Self::Malformed(_)
            | Self::Unsupported(_)
            | Self::InUse(_)
            | Self::Quota(_)
            | Self::Privilege(_)
            | Self::Offload(_)
            | Self::Rejected(_)
            | Self::UplinkSilent(_)
            | Self::NoPath { .. }
            | Self::ExcessBits { .. }
            | Self::Transition { .. }
            | Self::AttributeMask { .. }
            | Self::Injected { .. } => self == other,
            _ => discriminant(self) == discriminant(other) && subject(self) == subject(other),
        }
    }

    /// The number that the guest sees.
    pub fn code(&self) -> CauseCode {
        macro_rules! same_name {
            ($($name:ident)*) => {
                match self {
                    $(Self::$name { .. } => CauseCode::$name,)*
                    Self::ExcessBits { .. } => CauseCode::Limit,
                    Self::KeyBeyondTag(_) => CauseCode::KeyState,
                    Self::AtomicSge(_) => CauseCode::Value,
                    Self::DriverLacksInfiniband | Self::DriverLacksSanitizer => CauseCode::Version,
                    Self::PortNotActive(_) | Self::ManagerRestarting => CauseCode::NoManager,
                    Self::NoSuchLid(_) | Self::UnknownStation(_) => CauseCode::NoRoute,
                    Self::Routed { .. } => CauseCode::NoDestinationGid,
                    Self::NotPresent(_) => CauseCode::PageFault,
                    Self::Overflow => CauseCode::PacketsLost,
                    Self::WrongPeerLid { .. } => CauseCode::WrongPeer,
                    Self::Truncated => CauseCode::Unmapped,
                    Self::NoReadsAllowed => CauseCode::NoReadResources,
                }
            };
        }
        same_name! {
            Malformed Unsupported Version Session Handle InUse Limit Quota Privilege Transition
            AttributeMask Value Unmapped DeviceFailed UnknownKey WrongPd AccessDenied OutOfBounds
            KeyState QpAccess Misaligned MessageTooLong ReceiveTooSmall NoReceive NoReadResources
            PortDown NoSourceGid NoRoute NoDestinationGid PeerPaused NoSuchQp PeerState WrongPeer
            Psn Qkey PathMtu PortMtu XrcSrq CqOverrun Flushed Offload Injected ProgramEnded
            ProgramStopped Disconnected NoListener Rejected Pkey NoPath Icrc PacketsLost
            UplinkSilent PeerAnswer PageFault BadAddress Misuse
        }
    }

    /// The error number of a command that fails for this cause.
    pub fn errno(&self) -> i32 {
        match self {
            Self::Unsupported(_) => libc::EOPNOTSUPP,
            Self::Version { .. } | Self::DriverLacksInfiniband | Self::DriverLacksSanitizer => {
                libc::EPROTONOSUPPORT
            }
            Self::InUse(_) => libc::EBUSY,
            Self::Quota(_) => libc::ENOMEM,
            Self::Privilege(_) => libc::EPERM,
            Self::Unmapped(_) => libc::EFAULT,
            Self::DeviceFailed => libc::EIO,
            Self::Injected { errno, .. } if *errno != 0 => *errno,
            _ => libc::EINVAL,
        }
    }
}

impl From<Unmapped> for Cause {
    fn from(Unmapped(address): Unmapped) -> Self {
        Self::Unmapped(address)
    }
}

impl From<MemoryError> for Cause {
    fn from(error: MemoryError) -> Self {
        match error {
            MemoryError::Unmapped(unmapped) => unmapped.into(),
            MemoryError::Truncated => Self::Truncated,
        }
    }
}

impl From<ExtentError> for Cause {
    fn from(error: ExtentError) -> Self {
        match error {
            ExtentError::Malformed(what) => Self::Malformed(what),
            ExtentError::Unmapped(unmapped) => unmapped.into(),
        }
    }
}

fn overhang(before: bool, bytes: u64) -> String {
    if before {
        format!("starts {bytes} bytes before")
    } else {
        format!("ends {bytes} bytes past")
    }
}

fn vlan_name(vlan: Option<u16>) -> String {
    vlan.map_or("without a VLAN".into(), |id| format!("on VLAN {id}"))
}
