//! Plain data that every other layer shares.

mod cause;
mod clock;
mod config;
mod flags;
mod ids;
mod infiniband;
mod injection;
mod profile;
mod quota;
mod table;
mod work;

pub use cause::Cause;
pub use clock::{Clock, ManualClock};
pub use config::{ALL_CAPABILITIES, DEFAULT_LIMITS, DEFAULT_MAX_EVENTS, DeviceConfig, PortConfig};
pub use flags::{Access, QpAttrMask, SendFlags, WcFlags};
pub use ids::{DeviceId, Gid, GidEntry, Mac, MemoryKey, Mtu, PortId, Protocol, Psn, QpNum};
pub use infiniband::{Lid, Member, Partition, Pkey, SubnetConfig};
pub use injection::{Fault, Injection};
pub use profile::Behavior;
pub use quota::{Charge, PageQuota, check_room};
pub use table::{
    ContextHandle, CqHandle, FlowHandle, Handle, KeyHandle, PdHandle, QpHandle, SrqHandle, Table,
    XrcdHandle, kind,
};
pub use work::{
    Failure, MessageKind, Operands, RecvWr, SendCaps, SendWr, SimpleWr, WorkCompletion,
};
