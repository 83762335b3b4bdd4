//! The attributes of one port, of an adapter or of the switch.

use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use vrdma_abi::{GUID_TABLE_LEN, InfinibandPort, PKEY_TABLE_LEN};

use crate::engine::types::{Gid, Lid, Mtu, Pkey};
use crate::engine::wire::mad::layouts::port_info as info;
use crate::engine::wire::mad::set_fields;

pub const DEFAULT_PREFIX: u64 = 0xfe80 << 48;

/// Bits of CapabilityMask.
pub const IS_SM: u32 = 1 << 1;
/// Traps, notices of this mask, the system image GUID, extended speeds and ClientReregister.
pub const AGENT_CAPABILITIES: u32 = 1 << 3 | 1 << 11 | 1 << 14 | 1 << 22 | 1 << 25;
pub const AUTOMATIC_MIGRATION: u32 = 1 << 5;
/// IsSM, IsSMdisabled, and those for the classes that a guest's software serves.
pub const GUEST_CAPABILITIES: u32 = IS_SM | 1 << 10 | 0x1f << 16 | 1 << 23;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::FromRepr)]
#[strum(serialize_all = "UPPERCASE")]
#[repr(u8)]
pub enum LogicalState {
    Down = 1,
    Init = 2,
    Armed = 3,
    Active = vrdma_abi::PORT_STATE_ACTIVE,
}

pub mod physical {
    pub const POLLING: u8 = 2;
    pub const DISABLED: u8 = 3;
    pub const LINK_UP: u8 = 5;
}

/// The counters of PortInfo that the data path raises, without the subnet's lock.
#[derive(Default)]
pub struct Violations {
    pub pkey: AtomicU16,
    pub qkey: AtomicU16,
}

impl Violations {
    pub fn count(counter: &AtomicU16) {
        let _ = counter.fetch_update(Relaxed, Relaxed, |count| count.checked_add(1));
    }
}

#[derive(Clone)]
pub struct PortState {
    pub(super) info: [u8; info::BYTES],
    pub(super) guids: [u64; GUID_TABLE_LEN],
    pub pkeys: [Pkey; PKEY_TABLE_LEN],
    pub link_downs: u32,
    pub(super) reregistrations: u32,
}

impl PortState {
    /// A port of four EDR lanes and one virtual lane, that no manager has seen.
    pub fn new(guid: u64) -> Self {
        let mut port = Self {
            info: [0; _],
            guids: [0; _],
            pkeys: [Pkey(0); _],
            link_downs: 0,
            reregistrations: 0,
        };
        (port.guids[0], port.pkeys[0]) = (guid, Pkey::DEFAULT);
        set_fields!(
            port.info,
            info::GID_PREFIX = DEFAULT_PREFIX,
            info::WIDTH_ENABLED = 3_u8,
            info::WIDTH_SUPPORTED = 3_u8,
            info::WIDTH_ACTIVE = 2_u8,
            info::SPEED_SUPPORTED = 7_u8,
            info::SPEED_ENABLED = 7_u8,
            info::SPEED_ACTIVE = 4_u8,
            info::EXT_SPEED_SUPPORTED = 3_u8,
            info::EXT_SPEED_ENABLED = 3_u8,
            info::EXT_SPEED_ACTIVE = 2_u8,
            info::STATE = LogicalState::Down as u8,
            info::PHYSICAL_STATE = physical::POLLING,
            info::LINK_DOWN_DEFAULT = physical::POLLING,
            info::MTU_CAP = Mtu::MAX.code(),
            info::NEIGHBOR_MTU = Mtu::MAX.code(),
            info::VL_CAP = 1_u8,
            info::OPERATIONAL_VLS = 1_u8,
            info::GUID_CAP = GUID_TABLE_LEN as u64,
            info::RESPONSE_TIME = 16_u8,
        );
        port
    }

    pub fn state(&self) -> LogicalState {
        LogicalState::from_repr(info::STATE.get(&self.info)).unwrap_or(LogicalState::Down)
    }

    pub(super) fn physical_state(&self) -> u8 {
        info::PHYSICAL_STATE.get(&self.info)
    }

    pub fn is_disabled(&self) -> bool {
        self.physical_state() == physical::DISABLED
    }

    pub fn lid(&self) -> Lid {
        Lid(info::LID.get(&self.info))
    }

    pub fn lmc(&self) -> u8 {
        info::LMC.get(&self.info)
    }

    pub fn sm_lid(&self) -> Lid {
        Lid(info::SM_LID.get(&self.info))
    }

    pub fn mtu(&self) -> Mtu {
        Mtu::from_code(info::NEIGHBOR_MTU.get(&self.info)).unwrap_or(Mtu::MIN)
    }

    pub(super) fn capabilities(&self) -> u32 {
        info::CAPABILITIES.get(&self.info)
    }

    pub(super) fn has_lid(&self, lid: Lid) -> bool {
        self.lid() != Lid(0) && self.lid().shares_port(lid, self.lmc())
    }

    pub fn guid(&self) -> u64 {
        self.guids[0]
    }

    pub fn gid(&self, index: usize) -> Option<Gid> {
        let guid = *self.guids.get(index).filter(|&&guid| guid != 0)?;
        let prefix: u128 = info::GID_PREFIX.get(&self.info);
        Some(Gid((prefix << 64 | u128::from(guid)).to_be_bytes()))
    }

    /// Its first GID, as attributes have it.
    pub(super) fn port_gid(&self) -> u128 {
        self.gid(0).map_or(0, |gid| u128::from_be_bytes(gid.0))
    }

    /// The entry of its table for a partition; that of a full member, if it has both.
    pub fn find_pkey(&self, wanted: Pkey) -> Option<(u16, Pkey)> {
        let find = |pkey| (0..).zip(self.pkeys).find(|entry| entry.1 == pkey);
        let found = find(wanted.full()).or_else(|| find(wanted.limited()));
        found.filter(|_| wanted.partition() != 0)
    }

    /// The first of its P_Keys with which it can talk to `other`.
    pub(super) fn shared_pkey(&self, other: &Self) -> Option<Pkey> {
        let mut own = self.pkeys.into_iter().filter(|own| own.partition() != 0);
        own.find(|&own| {
            other
                .find_pkey(own)
                .is_some_and(|theirs| own.admits(theirs.1))
        })
    }

    /// As its driver sees it.
    pub fn describe(&self, violations: &Violations) -> InfinibandPort {
        InfinibandPort {
            gids: std::array::from_fn(|index| self.gid(index).map_or([0; 16], |gid| gid.0)),
            pkeys: self.pkeys.map(|pkey| pkey.0),
            capabilities: self.capabilities(),
            link_downs: self.link_downs,
            reregistrations: self.reregistrations,
            lid: self.lid().0,
            sm_lid: self.sm_lid().0,
            pkey_violations: violations.pkey.load(Relaxed),
            qkey_violations: violations.qkey.load(Relaxed),
            lmc: self.lmc(),
            sm_sl: info::SM_SL.get(&self.info),
            state: self.state() as u8,
            physical_state: self.physical_state(),
            mtu: self.mtu().code(),
            subnet_timeout: info::SUBNET_TIMEOUT.get(&self.info),
            init_type_reply: info::INIT_TYPE_REPLY.get(&self.info),
            reserved: 0,
        }
    }
}
