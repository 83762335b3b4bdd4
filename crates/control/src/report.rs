//! What the daemon's replies carry.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use vrdma_abi::Counter;

use crate::Profile;

/// The whole fabric.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// The daemon's clock, in seconds since 1970.
    pub time: f64,
    /// The guests that are connected, by name.
    pub guests: Vec<Guest>,
    /// Those that went while their driver had the device, and have not come back.
    #[serde(default)]
    pub departed: Vec<Departure>,
    /// The ways to other hosts.
    #[serde(default)]
    pub uplinks: Vec<Uplink>,
    /// The fault rules.
    pub faults: Vec<Fault>,
    /// The seed, if chaos is on.
    pub chaos: Option<u64>,
    /// How many captures are running.
    pub captures: usize,
    /// How many findings the sanitizer has reported that were not taken.
    #[serde(default)]
    pub misuses: u64,
    /// What all guests have sent since the daemon started.
    #[serde(default)]
    pub traffic: TrafficTotals,
}

/// One uplink.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Uplink {
    /// As it was given.
    pub name: String,
    /// The fabric that it belongs to.
    pub fabric: String,
    /// How many peers are connected to a stream socket, or were named.
    pub peers: u32,
    /// Seconds since the last frame came, if any has.
    pub last_heard: Option<f64>,
    /// The frames that it has let in.
    pub rx_frames: u64,
    /// Their bytes.
    pub rx_bytes: u64,
    /// The frames that it has been given to send, once for each peer.
    pub tx_frames: u64,
    /// Their bytes.
    pub tx_bytes: u64,
    /// The frames that it has dropped, by cause.
    pub dropped: BTreeMap<String, u64>,
}

/// A guest that is no longer connected.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Departure {
    /// Its name.
    pub name: String,
    /// When it went, by the daemon's clock.
    pub time: f64,
    /// Its QEMU did not stop the device first.
    pub died: bool,
}

impl Departure {
    /// In words.
    pub fn how(died: bool) -> &'static str {
        match died {
            true => "its QEMU died: it was killed, or has crashed",
            false => "its QEMU ended, or was killed during a pause",
        }
    }
}

/// A program in a guest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Program {
    /// Up to 15 bytes of its name, with control characters escaped.
    pub name: String,
    /// Its process ID, as the guest's first PID namespace has it.
    pub pid: u32,
    /// A signal or a debugger has stopped it.
    pub stopped: bool,
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}, pid {}", self.name, self.pid)
    }
}

/// Counts the requests that were sent or came through an uplink, apart from those of QP 1 and the network interfaces.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrafficTotals {
    /// SENDs, and the frames of programs' raw packet QPs.
    pub sends: u64,
    /// WRITEs.
    pub writes: u64,
    /// READs.
    pub reads: u64,
    /// Atomics, ATOMIC WRITEs and FLUSHes.
    pub atomics: u64,
    /// The payload of them all.
    pub bytes: u64,
}

impl std::ops::AddAssign for TrafficTotals {
    fn add_assign(&mut self, other: Self) {
        self.sends += other.sends;
        self.writes += other.writes;
        self.reads += other.reads;
        self.atomics += other.atomics;
        self.bytes += other.bytes;
    }
}

/// One guest's device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Guest {
    /// Its name.
    pub name: String,
    /// The node GUID.
    pub guid: String,
    /// `running`, `paused`, `failed` or `no driver`.
    pub state: String,
    /// Whose behaviour it has. A daemon that doesn't say has none of ConnectX's.
    #[serde(default = "strict")]
    pub profile: Profile,
    /// How many objects of each kind it has.
    pub objects: BTreeMap<String, usize>,
    /// Its ports.
    pub ports: Vec<Port>,
    /// Its queue pairs.
    pub qps: Vec<Qp>,
}

fn strict() -> Profile {
    Profile::Strict
}

impl Guest {
    /// Whether its driver is there, and the device is neither paused nor failed.
    pub fn is_running(&self) -> bool {
        self.state == "running"
    }
}

/// One port.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Port {
    /// Its number, from 1.
    pub port: u8,
    /// The fabric that it is plugged into.
    pub fabric: String,
    /// Its present MAC address.
    pub mac: String,
    /// The cable is plugged in.
    pub link_up: bool,
    /// The cable is plugged in and the guest's interface is up, or the subnet manager has made it active.
    pub active: bool,
    /// The RDMA MTU in bytes.
    pub mtu: u32,
    /// The GID table.
    pub gids: Vec<Gid>,
    /// The counters since the driver started.
    pub counters: BTreeMap<String, u64>,
    /// Only for an InfiniBand port, whose `mac` means nothing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub infiniband: Option<InfinibandPort>,
}

/// What a subnet manager has made of a port.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InfinibandPort {
    /// `DOWN`, `INIT`, `ARMED` or `ACTIVE`.
    pub state: String,
    /// The port GUID.
    pub guid: String,
    /// Its first LID, or zero.
    pub lid: u16,
    /// It has two to this power of LIDs.
    pub lmc: u8,
    /// The manager's LID, or zero.
    pub sm_lid: u16,
    /// The switch's port that it is cabled to, unless the switch was full.
    pub switch_port: Option<u8>,
    /// The entries of its P_Key table that are in use.
    pub pkeys: Vec<u16>,
}

impl Port {
    /// A counter's name in [`Self::counters`], as `rdma statistic` spells it.
    pub fn counter_name(counter: Counter) -> String {
        counter.to_string().to_lowercase()
    }

    /// A counter's value; zero if the daemon doesn't have it.
    pub fn counter(&self, counter: Counter) -> u64 {
        let value = self.counters.get(&Self::counter_name(counter));
        value.copied().unwrap_or(0)
    }
}

/// An entry of a GID table.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gid {
    /// Its place in the table.
    pub index: u16,
    /// The address.
    pub gid: String,
    /// The version of RoCE: 1 or 2, or 0 on InfiniBand.
    pub roce: u8,
    /// The VLAN ID.
    pub vlan: Option<u16>,
}

/// One queue pair.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Qp {
    /// Its number.
    pub qp: u32,
    /// `RC`, `UC`, `UD`, `SMI`, `GSI`, `RAW_PACKET`, `XRC_INI` or `XRC_TGT`.
    pub transport: String,
    /// `RESET`, `INIT`, `RTR`, `RTS`, `SQD`, `SQE` or `ERR`.
    pub state: String,
    /// `user`, `kernel`, or `driver` for QP 1 and the network interfaces.
    pub owner: String,
    /// The program that has it.
    pub program: Option<Program>,
    /// Its port, once it has one.
    pub port: Option<u8>,
    /// What it is connected to.
    pub peer: Option<Peer>,
    /// The next PSN that it sends.
    pub send_psn: u32,
    /// The next PSN that it expects.
    pub receive_psn: u32,
    /// Its send queue.
    pub send_queue: Option<Queue>,
    /// Its receive queue, which may be a shared one.
    pub receive_queue: Option<Queue>,
    /// The shared receive queue's number.
    pub srq: Option<u32>,
    /// What put it in `SQE` or `ERR`.
    pub failure: Option<String>,
}

/// The other end of a connection or of a request.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Peer {
    /// The guest that has the address, if any has.
    pub guest: Option<String>,
    /// That guest's port.
    pub port: Option<u8>,
    /// The QP that is addressed.
    pub qp: u32,
    /// The GID that is addressed.
    pub gid: String,
    /// The LID that is addressed, on InfiniBand.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lid: Option<u16>,
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (&self.guest, self.lid) {
            (Some(guest), _) => write!(f, "{guest} QP {}", self.qp),
            (None, Some(lid)) => write!(f, "QP {} at LID {lid}", self.qp),
            (None, None) => write!(f, "QP {} at {}", self.qp, self.gid),
        }
    }
}

/// A send or receive queue.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Queue {
    /// Requests that were posted and that the device has not finished; unknown while paused.
    pub pending: Option<u32>,
    /// The entries of its ring.
    pub size: u32,
    /// Requests that the device has taken since the QP was reset, modulo 2^32.
    pub taken: u32,
}

/// What went wrong, and what is stuck.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Why {
    /// Recent failures and drops, in the order in which each first happened.
    pub recent: Vec<Finding>,
    /// Requests that are waiting now.
    pub stuck: Vec<Finding>,
    /// How many older failures and drops no longer have room.
    pub forgotten: u64,
    /// How many more requests are stuck than are listed.
    #[serde(default)]
    pub more_stuck: u64,
}

/// One failure or drop with its repeats, or one request that is stuck.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Finding {
    /// The explanation, for people. Its wording may change.
    pub text: String,
    /// `failure`, `drop`, `refusal`, `portability`, `link`, `corruption`, `connection`, `query`, `program`,
    /// `guest`, `uplink`, `sanitizer` or `stuck`.
    pub kind: String,
    /// The name of the cause, which a completion's `vendor_err` has as a number.
    pub cause: String,
    /// The guest that it happened to; empty for an uplink.
    pub guest: String,
    /// That guest's QP.
    pub qp: Option<u32>,
    /// That guest's program.
    pub program: Option<Program>,
    /// The other end.
    pub peer: Option<Peer>,
    /// The name of the completion's status.
    pub status: Option<String>,
    /// What the sanitizer has found.
    #[serde(default)]
    pub misuse: Option<Misuse>,
    /// How often it happened. The text has the numbers of the last time.
    pub count: u64,
    /// Seconds since the first time.
    pub first: f64,
    /// Seconds since the last time.
    pub last: f64,
}

impl Why {
    /// Whether there is nothing to tell.
    pub fn is_empty(&self) -> bool {
        self.recent.is_empty() && self.stuck.is_empty()
    }

    /// The texts of the sanitizer's findings.
    pub fn misuses(&self) -> impl Iterator<Item = &str> {
        let misuses = self.recent.iter().filter(|it| it.misuse.is_some());
        misuses.map(|it| it.text.as_str())
    }
}

/// One line for each finding.
impl fmt::Display for Why {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.forgotten > 0 {
            writeln!(f, "({} older ones are forgotten)", self.forgotten)?;
        }
        for finding in &self.recent {
            write!(f, "{:7.1} s ago  {}", finding.first, finding.text)?;
            match finding.count {
                1 => writeln!(f)?,
                count => writeln!(f, " ({count} times, last {:.1} s ago)", finding.last)?,
            }
        }
        let mut stuck = self.stuck.iter();
        stuck.try_for_each(|finding| writeln!(f, "    stuck now  {}", finding.text))?;
        match self.more_stuck {
            0 => Ok(()),
            more => writeln!(f, "(and {more} more are stuck)"),
        }
    }
}

/// A fault rule in force.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fault {
    /// Its number, which explanations refer to.
    pub id: u32,
    /// Its text.
    pub rule: String,
    /// How many requests or verbs it has selected.
    pub matched: u64,
    /// How many of those it has acted on.
    pub fired: u64,
    /// How often it fired before the last reset, which set the two counts above to zero.
    #[serde(default)]
    pub fired_before_reset: u64,
    /// A sound test may end without its having fired.
    #[serde(default)]
    pub left_to_chance: bool,
}

impl Fault {
    /// Whether it has ever fired.
    pub fn has_fired(&self) -> bool {
        self.fired > 0 || self.fired_before_reset > 0
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "rule {} ({}) ", self.id, self.rule)?;
        match self.fired {
            0 if self.has_fired() => {
                write!(
                    f,
                    "has not fired since the reset; it matched {}",
                    self.matched
                )
            }
            0 => write!(f, "never fired; it matched {}", self.matched),
            fired => write!(f, "fired on {fired} of {} matched", self.matched),
        }
    }
}

/// A finding of the sanitizer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Misuse {
    /// As `--suppress` names it.
    pub kind: String,
    /// That of the request concerned.
    pub wr_id: Option<u64>,
    /// As the program's requests name it.
    pub address: Option<u64>,
    /// The place in the source that posted the request, or made the call concerned.
    pub place: Option<String>,
    /// The place that registered the region concerned.
    pub registered: Option<String>,
}
