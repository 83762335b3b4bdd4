//! One port of a device: its state, GID table and counters.

use std::sync::Arc;
use std::time::Duration;

use vrdma_abi::{Address, COUNTER_SLOTS, Counter, GUID_TABLE_LEN, PKEY_TABLE_LEN};

use super::infiniband::Infiniband;
use crate::engine::agents::{Host, LogicalState, PortState, Violations, pma};
use crate::engine::fabric::{Addresses, FabricId, Target};
use crate::engine::types::{
    Cause, FlowHandle, GidEntry, Lid, Mac, MessageKind, Mtu, PortConfig, PortId, QpHandle,
};
use crate::engine::wire::path_of;

pub const GID_TABLE_LEN: u16 = 256;

/// An Ethernet header with a VLAN tag.
const FRAME_HEADER_BYTES: u32 = 18;

/// Learning an address makes every worker fetch a new topology, so the switch learns from a port only
/// once in this time, apart from a burst.
const LEARNING_INTERVAL: Duration = Duration::from_millis(10);
const LEARNING_BURST: u32 = 100;

pub struct Port {
    pub number: u8,
    /// Its place on the switch.
    pub origin: (FabricId, PortId),
    /// The guest's interface is up, or a subnet manager has made the port active.
    pub up: bool,
    /// The cable is plugged in. Unlike everything else here, this outlasts a session.
    pub link_up: bool,
    /// When a rule plugs it in again. That outlasts a session too.
    pub link_returns: Option<Duration>,
    pub promiscuous: bool,
    pub mac: Mac,
    pub frame_mtu: u32,
    pub rdma_mtu: Mtu,
    /// Its cable outlasts a session too.
    pub infiniband: Option<Box<Infiniband>>,
    /// QP 0 and QP 1.
    pub management: [Option<QpHandle>; 2],
    /// The steering rules, in the order in which they are offered a frame.
    pub flows: Vec<FlowHandle>,
    /// One of those is a sniffer's.
    pub is_sniffed: bool,
    pub counters: [u64; COUNTER_SLOTS],
    /// How often an Ethernet port has stopped being active.
    pub link_downs: u32,
    /// What the performance agent had counted when that was last cleared.
    pub cleared: pma::Counts,
    /// How many frames it has been offered.
    frames: u64,
    /// When the addresses that were learned from it would all have been, one for each interval.
    learned_until: Duration,
    /// No longer than the highest index that was used.
    gids: Vec<Option<GidEntry>>,
}

impl Port {
    pub fn new(origin: (FabricId, PortId), config: &PortConfig) -> Self {
        Self {
            number: origin.1.port,
            origin,
            up: false,
            link_up: true,
            link_returns: None,
            promiscuous: false,
            mac: Mac(config.mac),
            frame_mtu: 0,
            rdma_mtu: Mtu::MIN,
            infiniband: None,
            management: [None; 2],
            link_downs: 0,
            cleared: pma::Counts::default(),
            flows: Vec::new(),
            is_sniffed: false,
            counters: [0; COUNTER_SLOTS],
            frames: 0,
            learned_until: Duration::ZERO,
            gids: Vec::new(),
        }
    }

    /// Forgets all that a session has told it.
    pub fn reset(&mut self, config: &PortConfig) {
        *self = Self {
            link_up: self.link_up,
            link_returns: self.link_returns,
            infiniband: self.infiniband.take(),
            ..Self::new(self.origin, config)
        };
        if let Some(own) = &mut self.infiniband {
            (own.host, own.mail, own.reregister_at) = (Host::default(), Default::default(), None);
        }
    }

    /// Takes over what its subnet says of an InfiniBand port.
    pub(super) fn adopt(&mut self, state: Arc<PortState>) {
        let gids = (0..GUID_TABLE_LEN).map(|index| state.gid(index).map(GidEntry::infiniband));
        self.gids = gids.collect();
        (self.up, self.rdma_mtu) = (state.state() == LogicalState::Active, state.mtu());
        if let Some(own) = &mut self.infiniband {
            (own.lid, own.lmc, own.state) = (state.lid(), state.lmc(), state);
        }
    }

    /// Refuses what only an Ethernet port can do.
    pub fn require_ethernet(&self, what: &'static str) -> Result<(), Cause> {
        self.infiniband
            .as_ref()
            .map_or(Ok(()), |_| Err(Cause::Unsupported(what)))
    }

    pub fn check_pkey_index(&self, name: &'static str, index: u16) -> Result<u16, Cause> {
        let entries = self.infiniband.as_ref().map_or(1, |_| PKEY_TABLE_LEN);
        Cause::check_limit(name, index, entries as u64 - 1).map(|()| index)
    }

    /// What the switch needs to know of an address vector.
    #[inline]
    pub fn target<'a>(&self, address: &'a Address) -> Target<'a> {
        match (&self.infiniband, Lid(path_of(address).dlid)) {
            (None, _) => Target::Roce(address),
            (Some(own), dlid) if own.has_lid(dlid) => Target::Loopback,
            (Some(_), dlid) => Target::Lid(dlid),
        }
    }

    /// Modulo 2^32.
    pub fn messages_sent(&self) -> u32 {
        u32::try_from(self.counters[Counter::TxMessages as usize] % (1 << 32)).unwrap_or(0)
    }

    /// What its performance agent counts. As on adapters, that leaves Ethernet frames out.
    pub fn performance(&self) -> pma::Counts {
        use Counter::{
            RxBytes, RxFrameBytes, RxFrames, RxPackets, TxBytes, TxFrameBytes, TxFrames, TxPackets,
        };
        let own = self.infiniband.as_ref();
        let value = |counter: Counter| self.counters[counter as usize];
        let sum = |(rdma, ip)| value(rdma).wrapping_add(own.map_or(0, |_| value(ip)));
        pma::Counts::new(
            own.map_or(self.link_downs, |own| own.state.link_downs)
                .into(),
            value(Counter::TxNoRoute),
            [(TxBytes, TxFrameBytes), (TxPackets, TxFrames)].map(sum),
            [(RxBytes, RxFrameBytes), (RxPackets, RxFrames)].map(sum),
        )
    }

    /// Counts frames, or the messages of IPoIB.
    #[inline]
    pub fn count_frames(&mut self, enters: bool, frames: u32, bytes: u32) {
        let counters = match enters {
            true => (Counter::RxFrames, Counter::RxFrameBytes),
            false => (Counter::TxFrames, Counter::TxFrameBytes),
        };
        self.count(counters.0, frames);
        self.count(counters.1, bytes);
    }

    #[inline]
    pub fn count(&mut self, counter: Counter, amount: u32) {
        let value = &mut self.counters[counter as usize];
        *value = value.wrapping_add(amount.into());
    }

    #[inline(always)]
    fn count_payload(&mut self, enters: bool, (bytes, packets): (u32, u32)) {
        let counters = match enters {
            true => (Counter::RxBytes, Counter::RxPackets),
            false => (Counter::TxBytes, Counter::TxPackets),
        };
        self.count(counters.0, bytes);
        self.count(counters.1, packets);
    }

    /// Counts whole `messages`, and a `payload` of bytes and packets, as their requester.
    #[inline(always)]
    pub fn count_sent(&mut self, kind: MessageKind, messages: u32, payload: (u32, u32)) {
        self.count_payload(kind.fetches(), payload);
        self.count(Counter::TxMessages, messages);
    }

    /// Counts the same as their responder.
    #[inline(always)]
    pub fn count_served(&mut self, kind: MessageKind, messages: u32, payload: (u32, u32)) {
        let served = match kind {
            MessageKind::Send => Counter::RxSends,
            MessageKind::Write => Counter::RxWrites,
            MessageKind::Read => Counter::RxReads,
            MessageKind::Atomic | MessageKind::Placement => Counter::RxAtomics,
        };
        self.count_payload(!kind.fetches(), payload);
        self.count(Counter::RxMessages, messages);
        self.count(served, messages);
    }

    /// Counts a packet that reached the port and was dropped.
    pub fn count_drop(&mut self, cause: Cause) -> Cause {
        let counter = match cause {
            Cause::NoDestinationGid { .. } => Counter::RxNoGid,
            Cause::NoReceive(_) => Counter::RxNoBuffer,
            Cause::Qkey { .. } => Counter::RxBadQkey,
            Cause::Pkey { .. } => Counter::RxBadPkey,
            Cause::Icrc => Counter::RxBadIcrc,
            _ => Counter::RxDropped,
        };
        match (&self.infiniband, counter) {
            (Some(own), Counter::RxBadPkey) => Violations::count(&own.violations.pkey),
            (Some(own), Counter::RxBadQkey) => Violations::count(&own.violations.qkey),
            _ => {}
        }
        self.count(counter, 1);
        cause
    }

    /// A serial number for a frame that the port is offered.
    pub fn number_frame(&mut self) -> (u8, u64) {
        self.frames += 1;
        (self.number, self.frames)
    }

    /// The longest frame that passes the port.
    pub fn max_frame(&self) -> u32 {
        self.frame_mtu + FRAME_HEADER_BYTES
    }

    #[inline]
    pub fn check_active(&self) -> Result<(), Cause> {
        if !(self.up && self.link_up) {
            return Err(self.why_inactive());
        }
        Ok(())
    }

    #[cold]
    fn why_inactive(&self) -> Cause {
        match self.infiniband.as_ref().is_some_and(|own| own.has_link()) {
            true => Cause::PortNotActive(self.number),
            false => Cause::PortDown(self.number),
        }
    }

    /// Checks that an RDMA packet with `length` bytes of payload can pass.
    #[inline]
    pub fn check_passes(&self, length: u32) -> Result<(), Cause> {
        self.check_active()?;
        let (port, mtu) = (self.number, self.rdma_mtu.bytes());
        if length > mtu {
            return Err(Cause::PortMtu { port, length, mtu });
        }
        Ok(())
    }

    #[inline]
    pub fn gid(&self, index: u16) -> Result<&GidEntry, Cause> {
        let entry = self.gids.get(usize::from(index)).and_then(Option::as_ref);
        let port = self.number;
        entry.ok_or(Cause::NoSourceGid { port, index })
    }

    pub fn gids(&self) -> impl Iterator<Item = &GidEntry> {
        self.gids.iter().flatten()
    }

    /// Whether that is the address of its interface, or of one of its GIDs.
    pub fn has_mac(&self, mac: Mac) -> bool {
        mac == self.mac || self.gids().any(|entry| entry.mac == mac)
    }

    pub fn set_gid(&mut self, index: u16, entry: Option<GidEntry>) {
        let index = usize::from(index);
        if self.gids.len() <= index {
            self.gids.resize(index + 1, None);
        }
        self.gids[index] = entry;
    }

    /// Whether the switch may learn an address from the port now, which this counts.
    pub fn may_be_learned_from(&mut self, now: Duration) -> bool {
        let until = self.learned_until.max(now) + LEARNING_INTERVAL;
        let allowed = until <= now + LEARNING_BURST * LEARNING_INTERVAL;
        if allowed {
            self.learned_until = until;
        }
        allowed
    }

    /// The addresses that the guest has given this port.
    pub fn addresses(&self) -> Addresses {
        let mut macs = vec![self.mac];
        for entry in self.gids() {
            if !macs.contains(&entry.mac) {
                macs.push(entry.mac);
            }
        }
        let gids = self.gids.as_slice().into();
        let active = self.check_active().is_ok();
        Addresses {
            active,
            macs,
            gids,
            is_sniffed: self.is_sniffed,
        }
    }
}
