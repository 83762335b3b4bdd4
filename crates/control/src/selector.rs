//! Which traffic a fault rule or a capture is about.

use std::str::FromStr;

use vrdma_abi::{MAX_PORTS, MULTICAST_QP_NUM, QpType, WrOpcode};

use crate::words::{SyntaxError, Words};

pub const KEYS: &[&str] = &["guest", "port", "qp", "peer", "op", "transport"];

/// A kind of request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// A SEND, with or without immediate data or invalidation; or a large send.
    Send,
    /// A WRITE, with or without immediate data; or an ATOMIC WRITE.
    Write,
    /// A READ.
    Read,
    /// A compare-and-swap or a fetch-and-add.
    Atomic,
    /// A FLUSH.
    Flush,
    /// A window's bind.
    Bind,
    /// A fast registration.
    Register,
    /// A local invalidation.
    Invalidate,
    /// A message that takes a receive, seen from the receiver.
    Recv,
    /// A management datagram on QP 0 or QP 1, such as the connection manager's.
    Mad,
    /// Such a datagram that asks something of a subnet administrator. Only rules tell it apart.
    Sa,
    /// An Ethernet frame, or a message of IPoIB.
    Frame,
}

pub const OPS: &[(&str, Op)] = &[
    ("send", Op::Send),
    ("write", Op::Write),
    ("read", Op::Read),
    ("atomic", Op::Atomic),
    ("flush", Op::Flush),
    ("bind", Op::Bind),
    ("register", Op::Register),
    ("invalidate", Op::Invalidate),
    ("recv", Op::Recv),
    ("mad", Op::Mad),
    ("sa", Op::Sa),
    ("frame", Op::Frame),
];

impl Op {
    /// What rules call a request with this opcode on this type of QP.
    pub fn of(qp_type: QpType, opcode: WrOpcode) -> Self {
        use WrOpcode as Wr;
        match (qp_type, opcode) {
            (QpType::RawPacket, _) => Self::Frame,
            (QpType::Smi | QpType::Gsi, _) => Self::Mad,
            (_, Wr::Send | Wr::SendWithImm | Wr::SendWithInv | Wr::Tso) => Self::Send,
            (_, Wr::RdmaWrite | Wr::RdmaWriteWithImm | Wr::AtomicWrite) => Self::Write,
            (_, Wr::RdmaRead) => Self::Read,
            (_, Wr::AtomicCmpAndSwp | Wr::AtomicFetchAndAdd) => Self::Atomic,
            (_, Wr::Flush) => Self::Flush,
            (_, Wr::BindMw) => Self::Bind,
            (_, Wr::RegMr) => Self::Register,
            (_, Wr::LocalInv) => Self::Invalidate,
        }
    }

    /// Whether it sends nothing.
    pub fn is_local(self) -> bool {
        matches!(self, Self::Bind | Self::Register | Self::Invalidate)
    }
}

/// A kind of QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// Reliable connection.
    Rc,
    /// Unreliable connection.
    Uc,
    /// Unreliable datagram, QP 0 and QP 1 included.
    Ud,
    /// Extended reliable connection.
    Xrc,
    /// Raw packet, the network interfaces included.
    Raw,
}

pub const TRANSPORTS: &[(&str, Transport)] = &[
    ("rc", Transport::Rc),
    ("uc", Transport::Uc),
    ("ud", Transport::Ud),
    ("xrc", Transport::Xrc),
    ("raw", Transport::Raw),
];

impl From<QpType> for Transport {
    fn from(qp_type: QpType) -> Self {
        match qp_type {
            QpType::Rc => Self::Rc,
            QpType::Uc => Self::Uc,
            QpType::Ud | QpType::Smi | QpType::Gsi => Self::Ud,
            QpType::XrcIni | QpType::XrcTgt => Self::Xrc,
            QpType::RawPacket => Self::Raw,
        }
    }
}

/// One end of a request.
#[derive(Clone, Copy, Debug)]
pub struct End<'a> {
    /// The guest's name.
    pub guest: &'a str,
    /// Its port.
    pub port: u8,
    /// Its QP. The receiver of a frame has none.
    pub qp: Option<u32>,
}

/// A request, as selectors see it.
#[derive(Clone, Copy, Debug)]
pub struct Traffic<'a> {
    /// The sender.
    pub from: End<'a>,
    /// The receiver, if there is exactly one.
    pub to: Option<End<'a>>,
    /// What it is. Never [`Op::Recv`] or [`Op::Sa`].
    pub op: Op,
    /// It takes a receive at the other end.
    pub takes_receive: bool,
    /// The sender's kind of QP.
    pub transport: Transport,
}

impl<'a> Traffic<'a> {
    /// A request with this opcode, from this type of QP.
    pub fn new(qp_type: QpType, opcode: WrOpcode, from: End<'a>, to: Option<End<'a>>) -> Self {
        let op = Op::of(qp_type, opcode);
        Self {
            from,
            to: to.filter(|_| !op.is_local()),
            op,
            takes_receive: op == Op::Send || opcode == WrOpcode::RdmaWriteWithImm,
            transport: qp_type.into(),
        }
    }
}

/// Selects traffic by every field that is given.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selector {
    /// The guest at the near end.
    pub guest: Option<String>,
    /// Its port.
    pub port: Option<u8>,
    /// Its QP.
    pub qp: Option<u32>,
    /// The guest at the far end.
    pub peer: Option<String>,
    /// The kind of request.
    pub op: Option<Op>,
    /// The kind of QP.
    pub transport: Option<Transport>,
}

impl Selector {
    pub(crate) fn read(words: &Words) -> Result<Self, SyntaxError> {
        Ok(Self {
            guest: words.name("guest")?,
            port: words.number("port", 1..=MAX_PORTS)?,
            qp: words.number("qp", 1..=MULTICAST_QP_NUM)?,
            peer: words.name("peer")?,
            op: words.choice("op", OPS)?,
            transport: words.choice("transport", TRANSPORTS)?,
        })
    }

    /// Whether the near end is the sender; or with `op=recv`, the receiver.
    pub fn matches(&self, traffic: &Traffic) -> bool {
        self.matches_kind(traffic)
            && match self.op {
                Some(Op::Recv) => self.matches_ends(traffic.to, Some(traffic.from)),
                _ => self.matches_ends(Some(traffic.from), traffic.to),
            }
    }

    /// Whether the near end is the sender or the receiver.
    pub fn matches_either_way(&self, traffic: &Traffic) -> bool {
        let (from, to) = (Some(traffic.from), traffic.to);
        self.matches_kind(traffic) && (self.matches_ends(from, to) || self.matches_ends(to, from))
    }

    /// Whether it would match between the right two ends.
    pub fn matches_kind(&self, traffic: &Traffic) -> bool {
        let is_op = |op| op == traffic.op || (op == Op::Recv && traffic.takes_receive);
        self.op.is_none_or(is_op) && self.transport.is_none_or(|kind| kind == traffic.transport)
    }

    fn matches_ends(&self, near: Option<End>, far: Option<End>) -> bool {
        fn agrees<T: PartialEq>(wanted: Option<T>, found: Option<T>) -> bool {
            wanted.is_none() || wanted == found
        }
        agrees(self.guest.as_deref(), near.map(|end| end.guest))
            && agrees(self.port, near.map(|end| end.port))
            && agrees(self.qp, near.and_then(|end| end.qp))
            && agrees(self.peer.as_deref(), far.map(|end| end.guest))
    }
}

impl FromStr for Selector {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        Self::read(&Words::split(text, KEYS)?)
    }
}
