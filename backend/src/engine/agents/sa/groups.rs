//! Multicast groups, their members, and the switch's table that follows from them.

use std::collections::BTreeMap;

use super::query::{
    Query, RATE_100, Records, Scale, collect, life_rank, mtu_rank, rate_rank, status,
};
use crate::engine::agents::sm::SUBNET_TIMEOUT;
use crate::engine::agents::subnet::{MULTICAST_LIDS, Subnet};
use crate::engine::agents::trap::{self, Notice};
use crate::engine::fabric::PortMask;
use crate::engine::types::{Lid, Mtu, Pkey};
use crate::engine::wire::mad::layouts::member_record as member;
use crate::engine::wire::mad::{Field, set_fields};

/// So that no guest can use up the multicast LIDs.
const MAX_GROUPS_OF_A_PORT: usize = 512;

/// Bits of JoinState: the members that keep a group alive, and those that get its packets.
const FULL: u8 = 0b1001;
const RECEIVES: u8 = 0b0011;

/// IPoIB's broadcast group, without its P_Key. Its Q_Key and its MTU of 2048 are opensm's.
const BROADCAST: u128 = 0xff12_401b << 96 | 0xffff_ffff;
const BROADCAST_QKEY: u32 = 0xb1b;
const BROADCAST_MTU: u8 = 4;
/// The MGIDs that the administrator makes up have this signature, and end in their LID.
const ASSIGNED: u128 = 0xff10_a01b << 96;
const LINK_LOCAL: u8 = 2;

const SCALES: [(Scale, u8); 3] = [
    (
        Scale {
            selector: member::MTU_SELECTOR,
            value: member::MTU,
            rank: mtu_rank,
        },
        Mtu::MAX.code(),
    ),
    (
        Scale {
            selector: member::RATE_SELECTOR,
            value: member::RATE,
            rank: rate_rank,
        },
        RATE_100,
    ),
    (
        Scale {
            selector: member::LIFE_SELECTOR,
            value: member::LIFE,
            rank: life_rank,
        },
        SUBNET_TIMEOUT,
    ),
];
/// What whoever creates a group must give.
const PROPERTIES: &[Field] = &[
    member::QKEY,
    member::PKEY,
    member::SL,
    member::FLOW_LABEL,
    member::TRAFFIC_CLASS,
];

struct Group {
    /// Without a member.
    record: Vec<u8>,
    /// Each end port's JoinState.
    members: BTreeMap<u8, u8>,
    is_permanent: bool,
}

pub struct Groups {
    by_mgid: BTreeMap<u128, Group>,
    /// Of the groups that have come and gone.
    pub notices: Vec<Notice>,
}

impl Group {
    fn mlid(&self) -> Lid {
        Lid(member::MLID.get(&self.record))
    }

    fn pkey(&self) -> Pkey {
        Pkey(member::PKEY.get(&self.record))
    }

    fn record_of(&self, gid: u128, state: u8) -> Vec<u8> {
        let mut record = self.record.clone();
        set_fields!(record, member::PORT_GID = gid, member::JOIN_STATE = state);
        record
    }

    fn suits(&self, query: &Query<'_>) -> bool {
        let has = |&(scale, _): &(Scale, u8)| {
            query
                .select(scale, [scale.value.get(&self.record)].into_iter())
                .is_some()
        };
        let exact = [
            member::QKEY,
            member::MLID,
            member::SL,
            member::FLOW_LABEL,
            member::TRAFFIC_CLASS,
        ];
        let pkey = query.get(member::PKEY).map(Pkey);
        SCALES.iter().all(has)
            && query.matches(&exact, &self.record)
            && pkey.is_none_or(|pkey| pkey.full() == self.pkey().full())
    }
}

impl Groups {
    /// Each partition has its broadcast group from the start.
    pub fn new(subnet: &mut Subnet) -> Self {
        subnet.forwarding_mut().multicast.clear();
        let mut by_mgid = BTreeMap::new();
        let others = subnet
            .config
            .partitions
            .iter()
            .map(|one| Pkey(one.pkey).full());
        let pkeys =
            std::iter::once(Pkey::DEFAULT).chain(others.filter(|&pkey| pkey != Pkey::DEFAULT));
        for (mlid, pkey) in (Lid::FIRST_MULTICAST.0..).zip(pkeys) {
            let (mgid, mut record) = (BROADCAST | u128::from(pkey.0) << 80, vec![0; member::BYTES]);
            for (scale, best) in SCALES {
                scale.store(best, &mut record);
            }
            set_fields!(
                record,
                member::MGID = mgid,
                member::MLID = mlid,
                member::QKEY = BROADCAST_QKEY,
                member::PKEY = pkey.0,
                member::MTU = BROADCAST_MTU,
                member::SCOPE = LINK_LOCAL,
            );
            let members = BTreeMap::new();
            by_mgid.insert(
                mgid,
                Group {
                    record,
                    members,
                    is_permanent: true,
                },
            );
        }
        Self {
            by_mgid,
            notices: Vec::new(),
        }
    }

    pub fn record(&self, mgid: u128) -> Option<&[u8]> {
        self.by_mgid.get(&mgid).map(|group| &group.record[..])
    }

    /// Only a trusted query, or one that names the member, learns of members.
    pub fn find(&self, subnet: &Subnet, query: &Query<'_>) -> Result<Records, u16> {
        let own = query.own_port(subnet)?;
        let lists_members = query.is_trusted() || query.has(member::PORT_GID);
        let wanted = query.get::<u8>(member::JOIN_STATE).unwrap_or(0);
        let records = |group: &Group| -> Records {
            let members = group
                .members
                .iter()
                .filter(|&(_, state)| state & wanted == wanted);
            let gid = |port| subnet.end_port(port).map_or(0, |end| end.port_gid());
            match lists_members && !group.members.is_empty() {
                true => members
                    .map(|(&port, &state)| group.record_of(gid(port), state))
                    .collect(),
                false => vec![group.record.clone()],
            }
        };
        let groups = self.by_mgid.values();
        let groups =
            groups.filter(|group| own.find_pkey(group.pkey()).is_some() && group.suits(query));
        let names = [
            member::MGID,
            member::PORT_GID,
            member::HOP_LIMIT,
            member::SCOPE,
        ];
        collect(
            groups
                .flat_map(records)
                .filter(|record| query.matches(&names, record)),
        )
    }

    /// The GID and the JoinState of a request, which a port can make only for itself.
    fn member(subnet: &Subnet, query: &Query<'_>) -> Result<(u128, u8), u16> {
        query.require(&[member::PORT_GID, member::JOIN_STATE])?;
        let (gid, state) = (
            query.own_port(subnet)?.port_gid(),
            member::JOIN_STATE.get(&query.record),
        );
        let is_sound = query.get(member::PORT_GID) == Some(gid) && state != 0;
        is_sound
            .then_some((gid, state))
            .ok_or(status::INVALID_REQUEST)
    }

    pub fn join(&mut self, subnet: &mut Subnet, query: &Query<'_>) -> Result<Vec<u8>, u16> {
        let (gid, state) = Self::member(subnet, query)?;
        let mut mgid = query.get(member::MGID).unwrap_or(0);
        let others = self.by_mgid.iter().filter(|(other, _)| **other != mgid);
        if others
            .filter(|(_, group)| group.members.contains_key(&query.port))
            .count()
            >= MAX_GROUPS_OF_A_PORT
        {
            return Err(status::NO_RESOURCES);
        }
        let new = match self.by_mgid.contains_key(&mgid) {
            true => None,
            false => Some(self.make(query, mgid, state)?),
        };
        let group = new.as_ref().unwrap_or_else(|| &self.by_mgid[&mgid]);
        let fits = new.is_some() || group.suits(query);
        if !fits || query.own_port(subnet)?.find_pkey(group.pkey()).is_none() {
            return Err(status::INVALID_REQUEST);
        }
        if let Some(group) = new {
            mgid = member::MGID.get(&group.record);
            if self.by_mgid.contains_key(&mgid) {
                return Err(status::NO_RESOURCES);
            }
            self.by_mgid.insert(mgid, group);
            self.notices
                .push(trap::about_gid(subnet, trap::GROUP_CREATED, mgid));
        }
        Ok(self.edit(subnet, mgid, query.port, |own| own | state, gid))
    }

    fn make(&self, query: &Query<'_>, mut mgid: u128, state: u8) -> Result<Group, u16> {
        query.require(PROPERTIES)?;
        let taken: std::collections::BTreeSet<_> = self.by_mgid.values().map(Group::mlid).collect();
        let mut mlids = (Lid::FIRST_MULTICAST.0..).take(MULTICAST_LIDS.into());
        let mlid = mlids
            .find(|&mlid| !taken.contains(&Lid(mlid)))
            .ok_or(status::NO_RESOURCES)?;
        if mgid == 0 {
            let scope = query.get(member::SCOPE).unwrap_or(LINK_LOCAL);
            mgid = ASSIGNED | u128::from(scope) << 112 | u128::from(mlid);
        } else if mgid >> 96 == (ASSIGNED >> 96) | u128::from(LINK_LOCAL) << 16 {
            return Err(status::INVALID_REQUEST);
        }
        let mut record = vec![0; member::BYTES];
        for field in PROPERTIES
            .iter()
            .chain(&[member::HOP_LIMIT])
            .filter(|&&field| query.has(field))
        {
            field.copy(&query.record, &mut record);
        }
        set_fields!(
            record,
            member::MGID = mgid,
            member::MLID = mlid,
            member::SCOPE = mgid >> 112
        );
        let possible = SCALES
            .iter()
            .try_for_each(|&(scale, best)| query.fill(scale, best, &mut record));
        // Of an MGID's flags, only "transient" is defined.
        if possible.is_none() || !matches!(mgid >> 116, 0xff0 | 0xff1) || state & FULL == 0 {
            return Err(status::INVALID_REQUEST);
        }
        let members = BTreeMap::new();
        Ok(Group {
            record,
            members,
            is_permanent: false,
        })
    }

    pub fn leave(&mut self, subnet: &mut Subnet, query: &Query<'_>) -> Result<Vec<u8>, u16> {
        let (gid, state) = Self::member(subnet, query)?;
        let mgid = query
            .get(member::MGID)
            .ok_or(status::INSUFFICIENT_COMPONENTS)?;
        let own = self
            .by_mgid
            .get(&mgid)
            .and_then(|group| group.members.get(&query.port));
        own.filter(|&own| own & state == state)
            .ok_or(status::INVALID_REQUEST)?;
        Ok(self.edit(subnet, mgid, query.port, |own| own & !state, gid))
    }

    pub fn forget(&mut self, subnet: &mut Subnet, port: u8) {
        let groups = self
            .by_mgid
            .iter()
            .filter(|(_, group)| group.members.contains_key(&port));
        for mgid in groups.map(|(&mgid, _)| mgid).collect::<Vec<_>>() {
            self.edit(subnet, mgid, port, |_| 0, 0);
        }
    }

    /// Changes a port's JoinState in a group that exists, and returns its record with this GID.
    fn edit(
        &mut self,
        subnet: &mut Subnet,
        mgid: u128,
        port: u8,
        change: impl FnOnce(u8) -> u8,
        gid: u128,
    ) -> Vec<u8> {
        let group = self
            .by_mgid
            .get_mut(&mgid)
            .expect("the caller has found it");
        let state = change(group.members.remove(&port).unwrap_or(0));
        group.members.extend((state != 0).then_some((port, state)));
        let (record, mlid) = (group.record_of(gid, state), group.mlid());
        let mut mask = PortMask::default();
        for (port, _) in group
            .members
            .iter()
            .filter(|&(_, state)| state & RECEIVES != 0)
        {
            mask[usize::from(port / 16)] |= 1 << (port % 16);
        }
        if group.is_permanent || group.members.values().any(|state| state & FULL != 0) {
            subnet.forwarding_mut().multicast.insert(mlid, mask);
        } else {
            subnet.forwarding_mut().multicast.remove(&mlid);
            self.by_mgid.remove(&mgid);
            self.notices
                .push(trap::about_gid(subnet, trap::GROUP_DELETED, mgid));
        }
        record
    }
}
