//! InfiniBand's addresses and keys, and what a subnet is made from.

use std::fmt;

use vrdma_control::{DEFAULT_SWITCH_PORTS, SubnetManager};

/// A local identifier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lid(pub u16);

impl Lid {
    pub const FIRST_MULTICAST: Self = Self(0xc000);
    /// Whichever port gets the packet takes it.
    pub const PERMISSIVE: Self = Self(0xffff);

    pub fn is_multicast(self) -> bool {
        (Self::FIRST_MULTICAST..Self::PERMISSIVE).contains(&self)
    }

    /// Whether the two belong to the same port, which has this LMC.
    #[inline]
    pub fn shares_port(self, other: Self, lmc: u8) -> bool {
        (self.0 ^ other.0) >> lmc == 0
    }
}

impl fmt::Display for Lid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LID {}", self.0)
    }
}

/// A partition, and in the top bit whether the membership is full.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pkey(pub u16);

impl Pkey {
    pub const DEFAULT: Self = Self(vrdma_abi::PKEY);
    const FULL: u16 = 0x8000;

    pub fn partition(self) -> u16 {
        self.0 & !Self::FULL
    }

    pub fn is_full(self) -> bool {
        self.0 & Self::FULL != 0
    }

    pub fn full(self) -> Self {
        Self(self.0 | Self::FULL)
    }

    pub fn limited(self) -> Self {
        Self(self.partition())
    }

    /// Whether the two may talk: two limited members may not, and partition 0 is none.
    #[inline]
    pub fn admits(self, other: Self) -> bool {
        self.partition() == other.partition()
            && self.partition() != 0
            && (self.is_full() || other.is_full())
    }
}

impl fmt::Display for Pkey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "P_Key {:#06x}", self.0)
    }
}

/// Describes an InfiniBand fabric: one switch, and perhaps its manager.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SubnetConfig {
    /// Who manages it. The last two fields are for the built-in manager.
    pub sm: SubnetManager,
    /// At most `MAX_SWITCH_PORTS`.
    pub switch_ports: u8,
    /// Each port has two to this power of LIDs.
    pub lmc: u8,
    /// Unless the default partition is among them, every port is a full member of that.
    pub partitions: Vec<Partition>,
}

impl SubnetConfig {
    /// The highest LMC.
    pub const MAX_LMC: u8 = 7;
}

impl Default for SubnetConfig {
    fn default() -> Self {
        Self {
            sm: SubnetManager::default(),
            switch_ports: DEFAULT_SWITCH_PORTS,
            lmc: 0,
            partitions: Vec::new(),
        }
    }
}

/// One partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Partition {
    /// Its P_Key, without the top bit.
    pub pkey: u16,
    /// Its full members.
    pub full: Vec<Member>,
    /// Its limited members. A port in both lists is a full one.
    pub limited: Vec<Member>,
}

/// Some ports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    /// Their guest, or else any.
    pub guest: Option<String>,
    /// Their number, or else any.
    pub port: Option<u8>,
}

impl Partition {
    pub(in crate::engine) fn pkey_of(&self, guest: &str, port: u8) -> Option<Pkey> {
        let names = |member: &Member| {
            member.guest.as_ref().is_none_or(|name| name == guest)
                && member.port.is_none_or(|number| number == port)
        };
        match self.full.iter().any(names) {
            true => Some(Pkey(self.pkey).full()),
            false => self.limited.iter().any(names).then_some(Pkey(self.pkey)),
        }
    }
}
