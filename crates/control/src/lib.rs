//! The protocol of the daemon's control socket, which `docs/control.md` describes, and a client.
//!
//! | module | holds |
//! | --- | --- |
//! | `protocol` | requests and replies |
//! | `report` | what the replies carry |
//! | `rule`, `selector`, `words` | the syntax of fault rules and capture filters |
//! | `choices` | the names of the profiles, link layers and subnet managers |
//! | `units` | sizes and durations |
//! | `uplink` | the syntax of `--uplink` |
//! | `name` | which guest a name stands for |
//! | `guests` | whether a rule can fire, or a filter match, on the guests that there can be |
//! | `client` | a connection to a daemon |
//! | `recording` | writing a capture to a file |
//! | [`pcapng`] | the blocks of a capture |

#![forbid(unsafe_code)]

mod choices;
mod client;
mod guests;
mod name;
pub mod pcapng;
mod protocol;
mod recording;
mod report;
mod rule;
mod sanitize;
mod selector;
mod units;
mod uplink;
mod words;

pub use choices::{
    DEFAULT_SWITCH_PORTS, LinkLayer, MAX_SWITCH_PORTS, Profile, SubnetManager, port_count,
};
pub use client::{Capture, Client, Error, Stopper, check_socket_path};
pub use guests::{Device, Guests};
pub use name::find_slot;
pub use protocol::{Reply, Request, VERSION};
pub use recording::{CaptureFile, Recording, STALL_CHECK, STALL_LIMIT};
pub use report::*;
pub use rule::{Action, MAX_RULES, Packets, Rule, Trigger, Verb, errno_name, verb_name};
pub use sanitize::{OptionalKind, Sanitize, Suppression};
pub use selector::{End, Op, Selector, Traffic, Transport};
pub use units::{parse_duration, parse_seconds, parse_size};
pub use uplink::{UplinkKind, UplinkSpec, VXLAN_PORT};
pub use words::{SyntaxError, printable};
