//! Path records.

use super::groups::Groups;
use super::query::{
    Query, RATE_100, Records, Scale, collect, life_rank, mtu_rank, rate_rank, status,
};
use crate::engine::agents::port::PortState;
use crate::engine::agents::sm::SUBNET_TIMEOUT;
use crate::engine::agents::subnet::Subnet;
use crate::engine::types::{Cause, Gid, Lid, Mtu, Pkey};
use crate::engine::wire::mad::layouts::{member_record as member, path_record as path};
use crate::engine::wire::mad::{Field, method, set_fields};

const SCALES: [(Scale, u8); 3] = [
    (
        Scale {
            selector: path::MTU_SELECTOR,
            value: path::MTU,
            rank: mtu_rank,
        },
        Mtu::MAX.code(),
    ),
    (
        Scale {
            selector: path::RATE_SELECTOR,
            value: path::RATE,
            rank: rate_rank,
        },
        RATE_100,
    ),
    (
        Scale {
            selector: path::LIFE_SELECTOR,
            value: path::LIFE,
            rank: life_rank,
        },
        SUBNET_TIMEOUT,
    ),
];
/// What a path has whenever a client asks for it.
const AS_ASKED: &[Field] = &[
    path::SERVICE_HIGH,
    path::SERVICE_LOW,
    path::TRAFFIC_CLASS,
    path::QOS_CLASS,
    path::SL,
];

/// An end port, and those of its LIDs that a query allows.
struct End<'a> {
    state: &'a PortState,
    first: u16,
    count: u16,
}

fn ends<'a>(
    ports: &[(u8, &'a PortState)],
    query: &Query<'_>,
    (gid, lid): (Field, Field),
) -> Vec<End<'a>> {
    let (gid, lid) = (
        query.get::<u128>(gid),
        query.get(lid).filter(|&lid| lid != 0),
    );
    let end = |&(_, state): &(u8, &'a PortState)| {
        let is_named = gid.is_none_or(|gid| gid == state.port_gid())
            && lid.is_none_or(|lid| state.has_lid(Lid(lid)));
        let (first, count) = lid.map_or((state.lid().0, 1 << state.lmc()), |lid| (lid, 1));
        is_named.then_some(End {
            state,
            first,
            count,
        })
    };
    ports.iter().filter_map(end).collect()
}

/// The P_Key that the source uses.
fn pkey(query: &Query<'_>, from: &PortState, to: &PortState) -> Option<Pkey> {
    let Some(wanted) = query.get(path::PKEY).map(Pkey) else {
        return from.shared_pkey(to);
    };
    let ((_, own), (_, other)) = (from.find_pkey(wanted)?, to.find_pkey(wanted)?);
    own.admits(other).then_some(wanted)
}

/// What all paths that answer the query have in common, if any can.
fn template(query: &Query<'_>) -> Option<Vec<u8>> {
    let mut record = vec![0; path::BYTES];
    for field in AS_ASKED.iter().filter(|&&field| query.has(field)) {
        field.copy(&query.record, &mut record);
    }
    path::REVERSIBLE.set(&mut record, true);
    SCALES
        .iter()
        .try_for_each(|&(scale, best)| query.fill(scale, best, &mut record))?;
    Some(record)
}

pub fn find(subnet: &Subnet, groups: &Groups, query: &Query<'_>) -> Result<Records, u16> {
    let group = query
        .get::<u128>(path::DGID)
        .and_then(|mgid| groups.record(mgid));
    if let Some(group) = group {
        return Ok(vec![to_group(query.own_port(subnet)?, group)]);
    }
    for gid in [path::SGID, path::DGID]
        .into_iter()
        .filter_map(|field| query.get::<u128>(field))
    {
        if !subnet.end_ports().any(|(_, port)| port.port_gid() == gid) {
            return Err(status::INVALID_GID);
        }
    }
    let (Some(template), ports) = (template(query), query.visible(subnet)?) else {
        return Ok(Vec::new());
    };
    let most = match query.mad.method() {
        method::GET => 1,
        _ => query
            .get(path::PATHS)
            .filter(|&paths| paths > 0)
            .unwrap_or(u16::MAX),
    };
    let sources = ends(&ports, query, (path::SGID, path::SLID));
    let destinations = ends(&ports, query, (path::DGID, path::DLID));
    let pairs = sources
        .iter()
        .flat_map(|from| destinations.iter().map(move |to| (from, to)));
    let pairs = pairs.filter_map(|(from, to)| Some((from, to, pkey(query, from.state, to.state)?)));
    collect(pairs.flat_map(|(from, to, pkey)| {
        let template = &template;
        (0..from.count.max(to.count).min(most)).map(move |index| {
            let mut record = template.clone();
            set_fields!(
                record,
                path::DGID = to.state.port_gid(),
                path::SGID = from.state.port_gid(),
                path::DLID = to.first + index % to.count,
                path::SLID = from.first + index % from.count,
                path::PKEY = pkey.0,
            );
            record
        })
    }))
}

fn to_group(from: &PortState, group: &[u8]) -> Vec<u8> {
    let mut record = vec![0; path::BYTES];
    set_fields!(
        record,
        path::SGID = from.port_gid(),
        path::SLID = from.lid().0
    );
    for (own, groups) in [
        (path::DGID, member::MGID),
        (path::DLID, member::MLID),
        (path::PKEY, member::PKEY),
        (path::SL, member::SL),
        (path::FLOW_LABEL, member::FLOW_LABEL),
        (path::HOP_LIMIT, member::HOP_LIMIT),
        (path::TRAFFIC_CLASS, member::TRAFFIC_CLASS),
        (path::MTU_SELECTOR, member::MTU_SELECTOR),
        (path::MTU, member::MTU),
        (path::RATE_SELECTOR, member::RATE_SELECTOR),
        (path::RATE, member::RATE),
        (path::LIFE_SELECTOR, member::LIFE_SELECTOR),
        (path::LIFE, member::LIFE),
    ] {
        own.set(&mut record, groups.get::<u128>(group));
    }
    record
}

/// Why a query for the path to one port has found none.
pub fn explain(subnet: &Subnet, query: &Query<'_>) -> Option<Cause> {
    let (dgid, from) = (query.get::<u128>(path::DGID)?, query.own_port(subnet).ok()?);
    let why = match subnet.end_ports().find(|(_, port)| port.port_gid() == dgid) {
        None => "no active port has that GID",
        Some((_, to)) if pkey(query, from, to).is_none() => {
            "the two ports are not both in the partition, or neither is a full member"
        }
        Some(_) => "none has the MTU, the rate or the lifetime that was asked for",
    };
    let gid = Gid(dgid.to_be_bytes());
    Some(Cause::NoPath { gid, why })
}
