//! Fault rules: what is selected, when the rule fires, and what it does then.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vrdma_abi::{Command, WcStatus};

use crate::selector::{self, Op, Selector, Traffic, Transport};
use crate::units::{parse_duration, parse_size};
use crate::words::{SyntaxError, Words, list, refuse};

/// The most rules in force at once, since each request is held against every one.
pub const MAX_RULES: usize = 1024;

const TRIGGERS: &[&str] = &["nth", "every", "probability"];
const EFFECTS: &[&str] = &["status", "errno", "delay", "rate", "action"];
const MODIFIERS: &[&str] = &[
    "verb", "caller", "packet", "size", "seed", "after", "times", "for", "byte",
];

/// Keeps every deadline within what a clock can hold.
const LONGEST_TIME: Duration = Duration::from_micros(u64::MAX);
const ANY_SIZE: RangeInclusive<u64> = 0..=u64::MAX;

const STATUSES: &[(&str, WcStatus)] = &[
    ("local-length", WcStatus::LocLenErr),
    ("local-qp-operation", WcStatus::LocQpOpErr),
    ("local-protection", WcStatus::LocProtErr),
    ("flush", WcStatus::WrFlushErr),
    ("mw-bind", WcStatus::MwBindErr),
    ("bad-response", WcStatus::BadRespErr),
    ("local-access", WcStatus::LocAccessErr),
    ("remote-invalid-request", WcStatus::RemInvReqErr),
    ("remote-access", WcStatus::RemAccessErr),
    ("remote-operation", WcStatus::RemOpErr),
    ("retry-exceeded", WcStatus::RetryExcErr),
    ("rnr-retry-exceeded", WcStatus::RnrRetryExcErr),
    ("fatal", WcStatus::FatalErr),
    ("general", WcStatus::GeneralErr),
];

const ACTIONS: &[(&str, Action)] = &[
    ("rnr", Action::Rnr),
    ("drop", Action::Drop),
    ("duplicate", Action::Duplicate),
    ("reorder", Action::Reorder),
    ("corrupt", Action::Corrupt(0)),
    ("partition", Action::Partition),
    ("link-down", Action::LinkDown),
    ("fatal", Action::Fatal),
    ("lid-change", Action::LidChange),
    ("sm-restart", Action::SmRestart),
];

macro_rules! errnos {
    ($($name:ident)*) => { &[$((stringify!($name), libc::$name)),*] };
}
/// Not `EIO`, which tells a driver that the device has failed.
const ERRNOS: &[(&str, i32)] = errnos! {
    EPERM ENOENT EINTR EAGAIN ENOMEM EACCES EFAULT EBUSY EEXIST ENODEV EINVAL EMFILE ENOSPC
    ERANGE ENOSYS EPROTONOSUPPORT EOPNOTSUPP ENETUNREACH ENOBUFS ETIMEDOUT
};

const VERBS: &[(&str, &[Command])] = &[
    ("open_device", &[Command::CreateContext]),
    ("query_device", &[Command::CallQueryDevice]),
    ("query_port", &[Command::CallQueryPort]),
    ("query_gid", &[Command::CallQueryGid]),
    ("alloc_pd", &[Command::AllocPd]),
    ("dealloc_pd", &[Command::DeallocPd]),
    ("open_xrcd", &[Command::AllocXrcd]),
    ("close_xrcd", &[Command::DeallocXrcd]),
    ("reg_mr", &[Command::RegMr, Command::RegOdpMr]),
    ("rereg_mr", &[Command::ReregMr]),
    ("alloc_mr", &[Command::AllocMr]),
    ("dereg_mr", &[Command::DeregMr]),
    ("alloc_mw", &[Command::AllocMw]),
    ("dealloc_mw", &[Command::DeallocMw]),
    ("create_cq", &[Command::CreateCq]),
    ("resize_cq", &[Command::ResizeCq]),
    ("destroy_cq", &[Command::DestroyCq]),
    ("create_srq", &[Command::CreateSrq]),
    ("modify_srq", &[Command::ResizeSrq, Command::ArmSrq]),
    ("query_srq", &[Command::QuerySrq]),
    ("destroy_srq", &[Command::DestroySrq]),
    ("create_qp", &[Command::CreateQp]),
    ("modify_qp", &[Command::ModifyQp]),
    ("query_qp", &[Command::QueryQp]),
    ("destroy_qp", &[Command::DestroyQp]),
    ("create_ah", &[Command::CallCreateAh]),
    ("attach_mcast", &[Command::AttachMulticast]),
    ("detach_mcast", &[Command::DetachMulticast]),
    ("create_flow", &[Command::CreateFlow]),
    ("destroy_flow", &[Command::DestroyFlow]),
];

/// The name of an error number.
pub fn errno_name(errno: i32) -> String {
    let known = ERRNOS.iter().find(|known| known.1 == errno);
    known.map_or_else(|| format!("errno {errno}"), |known| known.0.into())
}

/// The verb that sends a command, or else the command's own name.
pub fn verb_name(command: Command) -> String {
    let verb = VERBS.iter().find(|verb| verb.1.contains(&command));
    verb.map_or_else(|| command.to_string(), |verb| verb.0.into())
}

/// What a rule does when it fires.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Completes the request, or with `op=recv` the receive, with an error.
    Status(WcStatus),
    /// Fails the verb.
    Errno(i32),
    /// Holds the request back.
    Delay(Duration),
    /// Lets all that the rule fires on share so many bytes a second.
    Rate(u64),
    /// Answers this try with an RNR NAK.
    Rnr,
    /// Loses this try.
    Drop,
    /// Sends the datagram, frame or packet twice.
    Duplicate,
    /// Lets the next packet overtake this one.
    Reorder,
    /// Inverts the byte at this offset.
    Corrupt(u32),
    /// Loses everything between the two ends, both ways.
    Partition,
    /// Pulls the cable of the sender's port.
    LinkDown,
    /// Fails the device.
    Fatal,
    /// Has the built-in manager give the sender's port another LID.
    LidChange,
    /// Has it forget what clients have registered, and ask them to do so again.
    SmRestart,
}

impl Action {
    /// Whether it acts on a port, a device or a subnet, and not on a request.
    pub fn is_event(self) -> bool {
        matches!(self, Self::LinkDown | Self::Fatal) || self.needs_builtin_sm()
    }

    /// Whether it is the built-in subnet manager that carries it out.
    pub fn needs_builtin_sm(self) -> bool {
        matches!(self, Self::LidChange | Self::SmRestart)
    }
}

/// Which of the selected requests a rule fires on, counting from 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trigger {
    /// All.
    Always,
    /// That one.
    Nth(u64),
    /// Its multiples.
    Every(u64),
    /// Each with this probability, as the seed decides.
    Chance(f64, u64),
}

/// Selects single packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packets {
    /// Requests and responses.
    Any,
    /// Those of SENDs, WRITEs, READs and atomics.
    Request,
    /// ACKs, NAKs, and what READs and atomics bring back.
    Response,
}

const PACKETS: &[(&str, Packets)] = &[
    ("any", Packets::Any),
    ("request", Packets::Request),
    ("response", Packets::Response),
];

/// Selects calls of a control verb.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verb {
    /// The commands that the verb sends.
    pub commands: &'static [Command],
    /// The caller is the guest's kernel, and not a program.
    pub kernel: bool,
}

/// A checked rule, such as `op=write,nth=50,status=remote-access`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    text: String,
    /// The guest, and unless there is a `verb`, the traffic.
    pub selector: Selector,
    /// Takes the place of traffic.
    pub verb: Option<Verb>,
    /// It counts and strikes packets, and not whole requests.
    pub packet: Option<Packets>,
    /// The lengths of the requests that it selects.
    pub size: RangeInclusive<u64>,
    /// How many of those pass before the trigger starts to count.
    pub after: u64,
    /// When it fires.
    pub trigger: Trigger,
    /// How often it fires at most.
    pub times: u64,
    /// How long it lasts once it has fired; for `LinkDown`, how long the link stays down; for
    /// `SmRestart`, how long the administrator is silent.
    pub duration: Option<Duration>,
    /// What it does.
    pub action: Action,
}

impl Rule {
    /// Whether it waits for nothing, and so strikes a guest that is running as soon as it is added.
    pub fn is_immediate(&self) -> bool {
        let whole_port = Selector {
            guest: self.selector.guest.clone(),
            port: self.selector.port,
            ..Selector::default()
        };
        self.action.is_event()
            && (&self.selector, self.verb, self.trigger) == (&whole_port, None, Trigger::Always)
            && (&self.size, self.after) == (&ANY_SIZE, 0)
    }

    /// Whether the rule selects a request, and its action could happen to that on an adapter.
    pub fn selects(&self, traffic: &Traffic) -> bool {
        // Breaking these by accident would cut off the guest's network, or its connection manager.
        let named = match traffic.op {
            Op::Mad | Op::Frame => self.selector.op == Some(traffic.op),
            _ => true,
        };
        named && self.verb.is_none() && self.selector.matches(traffic) && self.can_strike(traffic)
    }

    /// Whether it selects a packet of such a request, or of the response to it.
    pub fn selects_packet(&self, traffic: &Traffic, is_response: bool) -> bool {
        let own = if is_response {
            Packets::Response
        } else {
            Packets::Request
        };
        self.packet
            .is_some_and(|kind| [Packets::Any, own].contains(&kind))
            && self.selects(traffic)
    }

    /// Whether the rule is a partition that lies between the two ends of a request.
    pub fn separates(&self, traffic: &Traffic) -> bool {
        self.action == Action::Partition
            && traffic.to.is_some_and(|to| to.guest != traffic.from.guest)
            && self.selector.matches_either_way(traffic)
    }

    /// Whether it has a `probability` below 1, so that a sound test may never see it fire.
    pub fn is_left_to_chance(&self) -> bool {
        matches!(self.trigger, Trigger::Chance(probability, _) if probability < 1.0)
    }

    /// The words that say what it does, such as `action=rnr`.
    pub(crate) fn effect(&self) -> &str {
        let mut pairs = self.text.split(',');
        let effect = pairs.find(|pair| EFFECTS.iter().any(|key| pair.starts_with(key)));
        effect.unwrap_or_default()
    }

    pub(crate) fn can_strike(&self, traffic: &Traffic) -> bool {
        use WcStatus::{BadRespErr, RemAccessErr, RemInvReqErr, RemOpErr};
        use WcStatus::{RetryExcErr, RnrRetryExcErr};
        let sends = !traffic.op.is_local();
        let answered = sends && matches!(traffic.transport, Transport::Rc | Transport::Xrc);
        let datagram = matches!(traffic.transport, Transport::Ud | Transport::Raw);
        match self.action {
            _ if self.packet == Some(Packets::Response) => answered,
            _ if self.packet.is_some() => sends && traffic.op != Op::Frame,
            _ if self.selector.op == Some(Op::Recv) => !datagram,
            Action::Rnr | Action::Status(RnrRetryExcErr) => answered && traffic.takes_receive,
            Action::Status(BadRespErr | RemInvReqErr | RemAccessErr | RemOpErr | RetryExcErr) => {
                answered
            }
            Action::Duplicate => datagram,
            Action::Corrupt(_) => sends && traffic.op != Op::Flush,
            Action::Drop | Action::Rate(_) => sends,
            Action::Partition | Action::Errno(_) | Action::Reorder => false,
            Action::Status(_) | Action::Delay(_) => true,
            Action::LinkDown | Action::Fatal | Action::LidChange | Action::SmRestart => true,
        }
    }

    /// Refuses keys that make no sense together.
    fn check(&self, words: &Words) -> Result<(), SyntaxError> {
        let has = |key| words.get(key).is_some();
        let forbid = |keys: &[&str], with: &str| match words.among(keys)[..] {
            [key, ..] => refuse(format!("`{key}` doesn't go with {with}; leave it out")),
            [] => Ok(()),
        };
        let corrupts = matches!(self.action, Action::Corrupt(_));
        for (key, needs, met) in [
            ("errno", "verb", has("verb")),
            ("caller", "verb", has("verb")),
            ("seed", "probability", has("probability")),
            ("byte", "action=corrupt", corrupts),
        ] {
            if has(key) && !met {
                return refuse(format!("`{key}` needs `{needs}`"));
            }
        }
        if has("verb") {
            forbid(&[&selector::KEYS[1..], &["size"]].concat(), "`verb`")?;
            if !matches!(self.action, Action::Errno(_) | Action::Fatal) {
                return refuse("`verb` needs `errno`, or `action=fatal`");
            }
        }
        if has("packet") {
            forbid(&["verb", "size"], "`packet`")?;
            if !(corrupts
                || [Action::Drop, Action::Duplicate, Action::Reorder].contains(&self.action))
            {
                return refuse(
                    "`packet` needs an `action` among drop, duplicate, reorder, corrupt",
                );
            }
            if self.selector.op == Some(Op::Sa) {
                return refuse("`packet` doesn't go with `op=sa`; leave it out");
            }
        } else if self.action == Action::Reorder {
            return refuse("only packets can be reordered; add `packet=any`");
        }
        let drastic = [
            Action::Partition,
            Action::LinkDown,
            Action::Fatal,
            Action::LidChange,
        ];
        if drastic.contains(&self.action) && !has("guest") {
            return refuse("this `action` needs `guest`");
        }
        if self.action == Action::Partition {
            let keys = [
                TRIGGERS,
                &["after", "times", "size", "qp", "op", "transport"],
            ]
            .concat();
            forbid(&keys, "`action=partition`")?;
        }
        if matches!(self.action, Action::Fatal | Action::LidChange) {
            forbid(&["for"], &format!("`{}`", self.effect()))?;
        }
        if self.selector.op == Some(Op::Sa) {
            forbid(&["qp", "peer", "transport", "size"], "`op=sa`")?;
            if !matches!(self.action, Action::Delay(_) | Action::Drop) {
                return refuse("`op=sa` needs `delay`, or `action=drop`");
            }
        }
        self.check_side()
    }

    /// Some statuses belong to receives only, and some to send requests.
    fn check_side(&self) -> Result<(), SyntaxError> {
        use WcStatus::{FatalErr, GeneralErr, LocAccessErr, LocLenErr, LocProtErr};
        use WcStatus::{LocQpOpErr, MwBindErr};
        let of_receives = STATUSES.iter().filter(|(_, status)| {
            matches!(
                status,
                LocLenErr
                    | LocQpOpErr
                    | LocProtErr
                    | MwBindErr
                    | LocAccessErr
                    | FatalErr
                    | GeneralErr
            )
        });
        let fits = |(_, status): &(_, _)| self.action == Action::Status(*status);
        match self.selector.op {
            Some(Op::Recv) if of_receives.clone().any(fits) => Ok(()),
            Some(Op::Recv) => refuse(format!(
                "`op=recv` needs a `status`, one of {}",
                list(of_receives.map(|status| status.0))
            )),
            _ if self.action == Action::Status(LocAccessErr) => {
                refuse("only a receive has `status=local-access`; add `op=recv`")
            }
            _ => Ok(()),
        }
    }
}

fn at_most_one(words: &Words, keys: &[&str]) -> Result<(), SyntaxError> {
    match words.among(keys)[..] {
        [a, b, ..] => refuse(format!("`{a}` and `{b}` don't go together; make two rules")),
        _ => Ok(()),
    }
}

fn trigger(words: &Words) -> Result<Trigger, SyntaxError> {
    at_most_one(words, TRIGGERS)?;
    let seed = words.number("seed", 0..=u64::MAX)?.unwrap_or(0);
    let chance = words.parse("probability", "a number above 0, up to 1", |value| {
        value.parse().ok().filter(|&p: &f64| p > 0.0 && p <= 1.0)
    })?;
    let nth = words.number("nth", 1..=u64::MAX)?.map(Trigger::Nth);
    let every = words.number("every", 1..=u64::MAX)?.map(Trigger::Every);
    let chance = chance.map(|p| Trigger::Chance(p, seed));
    Ok(nth.or(every).or(chance).unwrap_or(Trigger::Always))
}

fn time(words: &Words, key: &str) -> Result<Option<Duration>, SyntaxError> {
    words.parse(key, "a time such as 50us, 10ms or 2s", |value| {
        let time = parse_duration(value).ok();
        time.filter(|time| !time.is_zero() && *time <= LONGEST_TIME)
    })
}

/// One size, or a range that includes its ends and may lack either.
fn sizes(text: &str) -> Option<RangeInclusive<u64>> {
    let (least, most) = text.split_once("..").unwrap_or((text, text));
    let bound = |part: &str, open| match part.trim() {
        "" if !text.is_empty() => Some(open),
        size => parse_size(size, 1).ok(),
    };
    Some(bound(least, 0)?..=bound(most, u64::MAX)?).filter(|range| !range.is_empty())
}

fn action(words: &Words) -> Result<Action, SyntaxError> {
    at_most_one(words, EFFECTS)?;
    let delay = time(words, "delay")?;
    let rate = words.parse("rate", "bytes a second, such as 500K, 10M or 1G", |value| {
        parse_size(value, 1).ok().filter(|&rate| rate > 0)
    })?;
    let effects = [
        words.choice("status", STATUSES)?.map(Action::Status),
        words.choice("errno", ERRNOS)?.map(Action::Errno),
        delay.map(Action::Delay),
        rate.map(Action::Rate),
        words.choice("action", ACTIONS)?,
    ];
    match effects.into_iter().flatten().next() {
        Some(Action::Corrupt(first)) => {
            let byte = words.number("byte", 0..=u32::MAX)?;
            Ok(Action::Corrupt(byte.unwrap_or(first)))
        }
        Some(action) => Ok(action),
        None => refuse(format!(
            "the rule does nothing; add one of {}",
            list(EFFECTS)
        )),
    }
}

impl FromStr for Rule {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        let keys = [selector::KEYS, TRIGGERS, EFFECTS, MODIFIERS].concat();
        let words = Words::split(text, &keys)?;
        let selector = Selector::read(&words)?;
        let kernel = words.choice("caller", &[("user", false), ("kernel", true)])?;
        let verb = words.choice("verb", VERBS)?.map(|commands| Verb {
            commands,
            kernel: kernel == Some(true),
        });
        let (trigger, action) = (trigger(&words)?, action(&words)?);
        // Once, so that the guest can recover.
        let times = if action.is_event() { 1 } else { u64::MAX };
        let rule = Self {
            text: text.split(',').map(str::trim).collect::<Vec<_>>().join(","),
            times: words.number("times", 1..=u64::MAX)?.unwrap_or(times),
            size: (words.parse(
                "size",
                "a size or a range, such as 8, 4K..64K or 1M..",
                sizes,
            )?)
            .unwrap_or(ANY_SIZE),
            after: words.number("after", 0..=u64::MAX)?.unwrap_or(0),
            duration: time(&words, "for")?,
            packet: words.choice("packet", PACKETS)?,
            selector,
            verb,
            trigger,
            action,
        };
        rule.check(&words).map(|()| rule)
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&crate::printable(&self.text))
    }
}

impl TryFrom<String> for Rule {
    type Error = SyntaxError;

    fn try_from(text: String) -> Result<Self, SyntaxError> {
        text.parse()
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.text
    }
}
