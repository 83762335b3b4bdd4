//! A request to the administrator: which components it gives, and whether a record has them.

use crate::engine::agents::port::PortState;
use crate::engine::agents::subnet::Subnet;
use crate::engine::wire::mad::layouts::sa;
use crate::engine::wire::mad::{Datagram, Field, Mad};

pub type Records = Vec<Vec<u8>>;

/// The most records in an answer: every path between 90 ports.
const MAX_RECORDS: usize = 8192;
/// The SM_Key of a trusted request, which is opensm's default.
const TRUSTED_KEY: u64 = 1;

pub mod status {
    pub const NO_RESOURCES: u16 = 1 << 8;
    pub const INVALID_REQUEST: u16 = 2 << 8;
    pub const NO_RECORDS: u16 = 3 << 8;
    pub const TOO_MANY_RECORDS: u16 = 4 << 8;
    pub const INVALID_GID: u16 = 5 << 8;
    pub const INSUFFICIENT_COMPONENTS: u16 = 6 << 8;
}

#[derive(Clone)]
pub struct Query<'a> {
    /// The end port that asks.
    pub port: u8,
    pub datagram: &'a Datagram,
    pub mad: &'a Mad,
    pub mask: u64,
    /// The record whose components count.
    pub record: Vec<u8>,
}

/// A property that a client selects by comparing: its two fields, and the order of its codes.
#[derive(Clone, Copy)]
pub struct Scale {
    pub selector: Field,
    pub value: Field,
    /// Nothing for a code that means nothing.
    pub rank: fn(u8) -> Option<u32>,
}

impl Scale {
    pub fn store(self, code: u8, record: &mut [u8]) {
        const EXACTLY: u8 = 2;
        self.value.set(record, code);
        self.selector.set(record, EXACTLY);
    }
}

/// Four EDR lanes.
pub const RATE_100: u8 = 16;

pub fn mtu_rank(code: u8) -> Option<u32> {
    (1..=5).contains(&code).then_some(code.into())
}

/// In 100 Mb/s.
pub fn rate_rank(code: u8) -> Option<u32> {
    const RATES: [u32; 23] = [
        25, 100, 300, 50, 200, 400, 600, 800, 1200, 140, 560, 1120, 1680, 250, 1000, 2000, 3000,
        280, 500, 4000, 6000, 8000, 12_000,
    ];
    RATES.get(usize::from(code).checked_sub(2)?).copied()
}

pub fn life_rank(code: u8) -> Option<u32> {
    Some(code.into())
}

impl<'a> Query<'a> {
    pub fn new(port: u8, datagram: &'a Datagram) -> Self {
        let mad = &datagram.mad;
        Self {
            port,
            datagram,
            mad,
            mask: sa::COMPONENT_MASK.get(mad),
            record: sa::DATA.bytes(mad).into(),
        }
    }

    pub fn has(&self, field: Field) -> bool {
        self.mask >> field.component & 1 != 0
    }

    pub fn get<T: TryFrom<u128>>(&self, field: Field) -> Option<T> {
        self.has(field).then(|| field.get(&self.record))
    }

    pub fn require(&self, fields: &[Field]) -> Result<(), u16> {
        let complete = fields.iter().all(|&field| self.has(field));
        complete
            .then_some(())
            .ok_or(status::INSUFFICIENT_COMPONENTS)
    }

    pub fn is_trusted(&self) -> bool {
        sa::SM_KEY.get::<u64>(self.mad) == TRUSTED_KEY
    }

    /// The same without some components.
    pub fn without(&self, fields: &[Field]) -> Self {
        let mask = (fields.iter()).fold(self.mask, |mask, field| mask & !(1 << field.component));
        Self {
            mask,
            ..self.clone()
        }
    }

    /// Whether a record has the query's value in each of these fields that the query gives.
    pub fn matches(&self, fields: &[Field], record: &[u8]) -> bool {
        let mut given = fields.iter().filter(|&&field| self.has(field));
        given.all(|field| field.is_same(&self.record, record))
    }

    /// The best of the `possible` codes that the query allows.
    pub fn select(&self, scale: Scale, possible: impl Iterator<Item = u8>) -> Option<u8> {
        let wanted = self.get::<u8>(scale.selector).zip(self.get(scale.value));
        let allows = |rank: u32| match wanted.map(|(selector, code)| (selector, (scale.rank)(code)))
        {
            None | Some((3, _)) => true,
            Some((_, None)) => false,
            Some((0, Some(wanted))) => rank > wanted,
            Some((1, Some(wanted))) => rank < wanted,
            Some((_, Some(wanted))) => rank == wanted,
        };
        let ranked = possible.filter_map(|code| Some(((scale.rank)(code)?, code)));
        ranked
            .filter(|&(rank, _)| allows(rank))
            .max()
            .map(|(_, code)| code)
    }

    /// Writes into `record` the best that the query allows, up to `best`.
    pub fn fill(&self, scale: Scale, best: u8, record: &mut [u8]) -> Option<()> {
        let possible = (0..64).filter(|&code| (scale.rank)(code) <= (scale.rank)(best));
        scale.store(self.select(scale, possible)?, record);
        Some(())
    }

    pub fn own_port<'s>(&self, subnet: &'s Subnet) -> Result<&'s PortState, u16> {
        subnet.end_port(self.port).ok_or(status::INVALID_REQUEST)
    }

    /// The end ports that the client shares a partition with, and itself.
    pub fn visible<'s>(&self, subnet: &'s Subnet) -> Result<Vec<(u8, &'s PortState)>, u16> {
        let (own, ports) = (self.own_port(subnet)?, subnet.end_ports());
        Ok(ports
            .filter(|&(port, other)| port == self.port || own.shared_pkey(other).is_some())
            .collect())
    }
}

/// Refuses more than an answer may hold.
pub fn collect(records: impl Iterator<Item = Vec<u8>>) -> Result<Records, u16> {
    let records: Records = records.take(MAX_RECORDS + 1).collect();
    (records.len() <= MAX_RECORDS)
        .then_some(records)
        .ok_or(status::NO_RESOURCES)
}

/// The fields of a record that is these layouts, one after the other.
pub fn concatenate(layouts: &[&[Field]]) -> Vec<Field> {
    layouts.iter().fold(Vec::new(), |earlier, layout| {
        let shifted: Vec<_> = layout.iter().map(|field| field.after(&earlier)).collect();
        [earlier, shifted].concat()
    })
}
