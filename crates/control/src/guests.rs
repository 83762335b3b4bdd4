//! Refuses a rule that can never fire, and a filter that can match nothing.
//!
//! It makes up one request of each kind that the guests can send, and asks the functions that the
//! engine asks about real ones. The steps before that only serve to say why none passes.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use strum::IntoEnumIterator;
use vrdma_abi::{self as abi, Command, MULTICAST_QP_NUM, QpType, WrOpcode};

use crate::SubnetManager;
use crate::name::find_slot;
use crate::rule::{Action, Rule, Verb, verb_name};
use crate::selector::{End, OPS, Op, Selector, TRANSPORTS, Traffic, Transport};
use crate::words::{SyntaxError, list, refuse};

/// The general services QP. The numbers between it and `FIRST_QP` are reserved.
const GSI_QP: u32 = 1;
const FIRST_QP: u32 = 16;
const ATOMIC_BYTES: u32 = 8;
const LARGEST_MTU: u32 = 4096;
/// From the base transport header to the ICRC, for an XRC WRITE with immediate data.
const LARGEST_PACKET: u32 = LARGEST_MTU + 40;
const LARGEST_TSO: u32 = 256 << 10;
const LARGEST_MESSAGE: u32 = 1 << 31;

/// What decides which requests a guest can send.
#[derive(Clone, Debug, Default)]
pub struct Device {
    /// The fabric of each port, from port 1 on.
    pub fabrics: Vec<String>,
    /// `CAP_*`.
    pub capabilities: u64,
    /// The most bytes in a message.
    pub max_message_size: u32,
    /// Each InfiniBand port, with who manages it.
    pub managers: Vec<(u8, SubnetManager)>,
    /// Some of its traffic always travels as packets.
    pub has_packets: bool,
}

/// The guests that a daemon can have.
#[derive(Debug, Default)]
pub struct Guests {
    sockets: Vec<String>,
    /// Each socket takes any number of guests, and not just one.
    has_slots: bool,
    has_remote_ones: bool,
    /// By socket and slot. Without a slot, the device of those that are not listed.
    devices: HashMap<(String, Option<u32>), Device>,
    /// Stands for a guest that is not named: it has whatever any has.
    any: Device,
}

impl Guests {
    /// The guests with these names and no others, each with all capabilities, on one fabric.
    pub fn exactly(names: &[impl AsRef<str>], ports: u8, has_packets: bool) -> Self {
        let device = Device {
            fabrics: vec![String::new(); ports.into()],
            capabilities: u64::MAX,
            max_message_size: LARGEST_MESSAGE,
            managers: (1..=ports)
                .map(|port| (port, SubnetManager::Builtin))
                .collect(),
            has_packets,
        };
        let mut guests = Self::default();
        for name in names {
            guests.add_socket(name.as_ref(), device.clone());
        }
        guests.has_slots = false;
        guests
    }

    /// Says that there are others beyond an uplink, which no rule can name.
    pub fn add_remote_ones(&mut self) {
        self.has_remote_ones = true;
    }

    /// Adds a socket that takes any number of guests.
    pub fn add_socket(&mut self, socket: &str, device: Device) {
        self.sockets.push(socket.into());
        self.has_slots = true;
        self.add(socket, None, device);
    }

    /// Gives one slot of a socket a device of its own.
    pub fn add_slot(&mut self, socket: &str, slot: u32, device: Device) {
        self.add(socket, Some(slot), device);
    }

    fn add(&mut self, socket: &str, slot: Option<u32>, device: Device) {
        let any = &mut self.any;
        any.has_packets |= device.has_packets;
        any.capabilities |= device.capabilities;
        any.max_message_size = any.max_message_size.max(device.max_message_size);
        for manager in &device.managers {
            if !any.managers.contains(manager) {
                any.managers.push(*manager);
            }
        }
        let ports = any.fabrics.len().max(device.fabrics.len());
        any.fabrics.resize(ports, String::new());
        self.devices.insert((socket.into(), slot), device);
    }

    /// Refuses a name that no guest can have.
    pub fn check_names(&self, selector: &Selector) -> Result<(), SyntaxError> {
        self.ends(selector).map(drop)
    }

    /// Refuses a rule that can never fire, and says why.
    pub fn check_rule(&self, rule: &Rule) -> Result<(), SyntaxError> {
        let ends = self.ends(&rule.selector)?;
        let checked = match rule.verb {
            Some(verb) => check_verb(verb, ends.near),
            None => ends.check_rule(rule),
        };
        checked.or_else(|why| refuse(format!("the rule can never fire: {why}")))
    }

    /// Refuses a capture filter that can match nothing, and says why.
    pub fn check_filter(&self, filter: &Selector) -> Result<(), SyntaxError> {
        let ends = self.ends(filter)?;
        let requests = ends.requests(|request| {
            !request.traffic.op.is_local() && filter.matches_either_way(&request.traffic)
        });
        let checked = match filter.op {
            Some(Op::Sa) => Err("only rules know `op=sa`; use `op=mad`".into()),
            Some(op) if op.is_local() => Err(format!("`op={}` sends no packet", name(OPS, op))),
            _ => requests.map(drop),
        };
        checked.or_else(|why| refuse(format!("the filter can match nothing: {why}")))
    }

    fn ends<'a>(&'a self, selector: &'a Selector) -> Result<Ends<'a>, SyntaxError> {
        Ok(Ends {
            selector,
            near: self.device("guest", selector.guest.as_deref())?,
            far: self.device("peer", selector.peer.as_deref())?,
            alone: !self.has_slots && !self.has_remote_ones && self.sockets.len() == 1,
        })
    }

    fn device(&self, key: &str, name: Option<&str>) -> Result<&Device, SyntaxError> {
        let Some(name) = name else {
            return Ok(&self.any);
        };
        let expected = match find_slot(name, &self.sockets) {
            Some((socket, 0)) if socket != name => format!("`{socket}`, the name in slot 0"),
            Some((socket, slot)) if self.has_slots || slot == 0 => {
                let own = self.devices.get(&(socket.into(), Some(slot)));
                return Ok(own.unwrap_or_else(|| &self.devices[&(socket.into(), None)]));
            }
            _ if self.has_slots => format!(
                "one of {}, or one of these with a slot such as `.1`",
                list(&self.sockets)
            ),
            _ => format!("one of {}", list(&self.sockets)),
        };
        refuse(format!("`{key}` is `{name}`, expected {expected}"))
    }
}

/// A request that a guest can send, unless the configuration says otherwise.
struct Example<'a> {
    traffic: Traffic<'a>,
    /// The most bytes that it can have.
    longest: u32,
    /// The `CAP_*` that it needs and doesn't find.
    lacks: u64,
}

impl<'a> Example<'a> {
    fn sizes(&self) -> RangeInclusive<u64> {
        let shortest = if self.traffic.op == Op::Atomic {
            self.longest
        } else {
            0
        };
        shortest.into()..=self.longest.into()
    }

    /// An end keeps its QP number only if the request can have it.
    fn new(qp_type: QpType, opcode: WrOpcode, from: End<'a>, to: End<'a>, sender: &Device) -> Self {
        let is_ordinary = |qp: &u32| (FIRST_QP..MULTICAST_QP_NUM).contains(qp);
        let from_qp = from.qp.filter(|qp| match qp_type {
            QpType::Smi => false,
            QpType::Gsi => *qp == GSI_QP,
            _ => is_ordinary(qp),
        });
        let to_qp = to.qp.filter(|qp| match qp_type {
            QpType::RawPacket | QpType::Smi => false,
            QpType::Ud | QpType::Gsi => *qp == GSI_QP || is_ordinary(qp),
            _ => is_ordinary(qp),
        });
        let (from, to) = (
            End {
                qp: from_qp,
                ..from
            },
            End { qp: to_qp, ..to },
        );
        let traffic = Traffic::new(qp_type, opcode, from, Some(to));
        let longest = match opcode {
            WrOpcode::Tso => LARGEST_TSO,
            _ if !opcode.info().has_data => 0,
            _ if traffic.op == Op::Atomic || opcode == WrOpcode::AtomicWrite => ATOMIC_BYTES,
            _ if traffic.transport == Transport::Ud => LARGEST_MTU,
            _ if traffic.op == Op::Frame => LARGEST_TSO,
            _ => sender.max_message_size,
        };
        Self {
            traffic,
            longest,
            lacks: needs(qp_type, opcode) & !sender.capabilities,
        }
    }
}

/// The `CAP_*` that a request needs. The network interfaces send frames whatever is turned off.
fn needs(qp_type: QpType, opcode: WrOpcode) -> u64 {
    match qp_type {
        QpType::RawPacket => 0,
        _ => qp_type.capability() | opcode.info().capability,
    }
}

/// The devices at the two ends of what a selector describes.
struct Ends<'a> {
    selector: &'a Selector,
    near: &'a Device,
    far: &'a Device,
    /// There is only one guest.
    alone: bool,
}

impl<'a> Ends<'a> {
    fn check_rule(&self, rule: &Rule) -> Result<(), String> {
        let managers = self.near.managers.iter();
        let mut managers =
            managers.filter(|one| rule.selector.port.is_none_or(|port| port == one.0));
        if rule.selector.op == Some(Op::Sa) {
            let why_not = || "`op=sa` needs an InfiniBand port; use --link-layer infiniband".into();
            return require(managers.next().is_some(), why_not);
        }
        if rule.action.needs_builtin_sm() {
            require(managers.any(|one| one.1 == SubnetManager::Builtin), || {
                format!(
                    "`{}` needs an InfiniBand port under the built-in subnet manager",
                    rule.effect()
                )
            })?;
        }
        require(rule.packet.is_none() || self.near.has_packets, || {
            "`packet` needs an Ethernet port, and --wire or an --uplink".into()
        })?;
        if rule.action == Action::Partition {
            let requests = self.requests(|_| true)?;
            let separated = requests.iter().any(|one| rule.separates(&one.traffic));
            return require(separated, || "a partition needs two guests".into());
        }
        let selected = self.requests(|request| rule.selector.matches(&request.traffic))?;
        let struck = || selected.iter().filter(|one| rule.selects(&one.traffic));
        require(struck().next().is_some(), || misfit(rule, &selected))?;
        let requests = self.requests(|request| rule.selects(&request.traffic))?;
        let longest = requests.iter().map(|one| one.longest).max().unwrap_or(0);
        let mut fitting = requests.iter().map(Example::sizes);
        let overlaps = |sizes: RangeInclusive<u64>| {
            sizes.start() <= rule.size.end() && rule.size.start() <= sizes.end()
        };
        require(fitting.any(overlaps), || {
            format!("nothing that it selects has that `size`; the longest has {longest} bytes")
        })?;
        let longest = u64::from(longest).min(*rule.size.end());
        match rule.action {
            Action::Corrupt(byte) if rule.packet.is_some() => {
                require(byte < LARGEST_PACKET, || {
                    format!("a packet has at most {LARGEST_PACKET} bytes, and `byte` counts from 0")
                })
            }
            Action::Corrupt(byte) if u64::from(byte) >= longest => Err(format!(
                "what it selects has at most {longest} bytes, and `byte` counts from 0"
            )),
            _ => Ok(()),
        }
    }

    /// The requests that are `wanted` and that the guests can send, or why there is none.
    fn requests(&self, wanted: impl Fn(&Example) -> bool) -> Result<Vec<Example<'a>>, String> {
        self.check_ports()?;
        let selector = self.selector;
        let mut requests = self.examples();
        requests.retain(|request| selector.matches_kind(&request.traffic));
        require(!requests.is_empty(), || {
            let op = name(OPS, selector.op.unwrap_or(Op::Send));
            let transport = name(TRANSPORTS, selector.transport.unwrap_or(Transport::Rc));
            format!("`transport={transport}` has no `op={op}`")
        })?;
        requests.retain(wanted);
        require(!requests.is_empty(), || match selector.qp {
            _ if selector.peer.is_some() && selector.op.is_some_and(Op::is_local) => {
                "this `op` sends nothing, so it has no `peer`".into()
            }
            Some(qp) => format!(
                "no such request has `qp={qp}`: QP {GSI_QP} sends `op=mad`, which no other does, \
                 and the others are numbered from {FIRST_QP} to {}",
                MULTICAST_QP_NUM - 1
            ),
            None => "no request fits all its keys".into(),
        })?;
        requests.retain(|request| request.lacks == 0);
        require(!requests.is_empty(), || {
            "`disable` in the configuration turns off all that it selects".into()
        })?;
        Ok(requests)
    }

    fn check_ports(&self) -> Result<(), String> {
        let Selector {
            guest, port, peer, ..
        } = self.selector;
        let mut fabrics = &self.near.fabrics[..];
        if let Some(port) = port.map(usize::from) {
            fabrics = fabrics.get(port - 1..port).ok_or_else(|| match guest {
                Some(guest) => format!("{guest} has no port {port}; raise --ports"),
                None => format!("no guest has a port {port}; raise --ports"),
            })?;
        }
        let (Some(guest), Some(peer)) = (guest, peer) else {
            return Ok(());
        };
        let meet = fabrics.iter().any(|one| self.far.fabrics.contains(one));
        require(meet, || {
            format!("{guest} and {peer} are on different fabrics")
        })
    }

    /// Each kind of request in each direction, between ends that are as the selector wants them.
    fn examples(&self) -> Vec<Example<'a>> {
        let selector = self.selector;
        // No guest can have these names.
        let (one, other) = ("\0", if self.alone { None } else { Some("\0\0") });
        let near = End {
            guest: selector.guest.as_deref().unwrap_or(one),
            port: selector.port.unwrap_or(1),
            qp: selector.qp,
        };
        let far = End {
            guest: selector.peer.as_deref().or(other).unwrap_or(near.guest),
            port: 1,
            qp: None,
        };
        let ways = [
            ((near, self.near), (far, self.far)),
            ((far, self.far), (near, self.near)),
        ];
        let mut examples = Vec::new();
        for opcode in WrOpcode::iter() {
            for &qp_type in opcode.info().transports {
                for ((from, sender), (to, receiver)) in ways {
                    let mut example = Example::new(qp_type, opcode, from, to, sender);
                    if selector.op == Some(Op::Recv) {
                        example.lacks |= qp_type.capability() & !receiver.capabilities;
                    }
                    examples.push(example);
                }
            }
        }
        examples
    }
}

/// Why a rule strikes none of the requests that its selector matches.
fn misfit(rule: &Rule, selected: &[Example]) -> String {
    if let Some(spared) = selected.iter().find(|one| rule.can_strike(&one.traffic)) {
        let op = name(OPS, spared.traffic.op);
        return format!("a rule without `op` leaves `op={op}` alone; add that");
    }
    let anywhere = Selector::default();
    let device = Device::default();
    let ends = Ends {
        selector: &anywhere,
        near: &device,
        far: &device,
        alone: false,
    };
    let mut fitting: Vec<_> = ends.examples().iter().map(|one| one.traffic).collect();
    fitting.retain(|traffic| rule.can_strike(traffic));
    let has_op = |op| fitting.iter().any(|traffic| traffic.op == op);
    let has_transport = |kind| fitting.iter().any(|traffic| traffic.transport == kind);
    let transports = names(TRANSPORTS, has_transport);
    match rule.selector.op {
        Some(Op::Recv) => format!("`op=recv` needs a `transport` among {transports}"),
        _ => format!(
            "`{}` needs an `op` among {}, and a `transport` among {transports}",
            rule.effect(),
            names(OPS, has_op)
        ),
    }
}

fn check_verb(verb: Verb, device: &Device) -> Result<(), String> {
    let check = |command| {
        let name = verb_name(command);
        let needs = match command {
            Command::AllocMr if !verb.kernel => {
                return Err(format!("only the kernel calls {name}; add `caller=kernel`"));
            }
            Command::ReregMr | Command::AllocMw | Command::DeallocMw if verb.kernel => {
                return Err(format!("only programs call {name}; leave `caller` out"));
            }
            Command::CallQueryDevice
            | Command::CallQueryPort
            | Command::CallQueryGid
            | Command::CallCreateAh
                if verb.kernel =>
            {
                return Err(format!(
                    "the kernel's calls of {name} don't reach the device; leave `caller` out"
                ));
            }
            Command::AllocMr => abi::CAP_FAST_REG,
            Command::AllocMw | Command::DeallocMw => abi::CAP_WINDOWS,
            Command::AllocXrcd | Command::DeallocXrcd => abi::CAP_XRC,
            Command::ResizeCq => abi::CAP_RESIZE,
            Command::ResizeSrq => abi::CAP_SRQ | abi::CAP_RESIZE,
            Command::CreateSrq | Command::ArmSrq | Command::QuerySrq | Command::DestroySrq => {
                abi::CAP_SRQ
            }
            Command::AttachMulticast | Command::DetachMulticast => abi::CAP_MULTICAST,
            Command::CreateFlow | Command::DestroyFlow if !verb.kernel => abi::CAP_RAW_PACKET,
            _ => 0,
        };
        require(needs & !device.capabilities == 0, || {
            format!("`disable` in the configuration turns {name} off")
        })
    };
    let results = verb.commands.iter().copied().map(check);
    results.reduce(Result::or).unwrap_or(Ok(()))
}

fn require(holds: bool, why_not: impl FnOnce() -> String) -> Result<(), String> {
    holds.then_some(()).ok_or_else(why_not)
}

fn name<T: Copy + PartialEq>(table: &[(&str, T)], value: T) -> String {
    names(table, |other| other == value)
}

fn names<T: Copy>(table: &[(&str, T)], wanted: impl Fn(T) -> bool) -> String {
    list(table.iter().filter(|row| wanted(row.1)).map(|row| row.0))
}
