//! The records that repeat what the subnet management agents have.

use super::query::{Query, Records, collect, concatenate};
use crate::engine::agents::attributes::{self, Attribute, BLOCK_WORDS, PKEY_BLOCKS};
use crate::engine::agents::port::PortState;
use crate::engine::agents::sm;
use crate::engine::agents::subnet::Subnet;
use crate::engine::types::Lid;
use crate::engine::wire::mad::layouts::{
    block, guid_id, guid_info, linear_id, link_record as link, multicast_id, node_description,
    node_id, node_info, pkey_id, port_id, port_info, sm_info, switch_info,
};
use crate::engine::wire::mad::status::UNSUPPORTED_ATTRIBUTE;
use crate::engine::wire::mad::{Field, set_fields};

const NODE_RECORD: u16 = 0x11;
const PORT_INFO_RECORD: u16 = 0x12;
const SWITCH_INFO_RECORD: u16 = 0x14;
const LINEAR_RECORD: u16 = 0x15;
const MULTICAST_RECORD: u16 = 0x17;
const SM_INFO_RECORD: u16 = 0x18;
const LINK_RECORD: u16 = 0x20;
const GUID_INFO_RECORD: u16 = 0x30;
const PKEY_TABLE_RECORD: u16 = 0x33;

/// In the modifier: a port matches if it has at least the capabilities in the query.
const MATCH_CAPABILITY_BITS: u32 = 1 << 31;

/// Makes the records of one end port.
type Source = fn(&Subnet, u8, &PortState) -> Records;

fn kind(attribute: u16) -> Option<(&'static [&'static [Field]], Source)> {
    Some(match attribute {
        NODE_RECORD => (
            &[node_id::FIELDS, node_info::FIELDS, node_description::FIELDS],
            nodes,
        ),
        PORT_INFO_RECORD => (&[port_id::FIELDS, port_info::FIELDS], ports),
        SWITCH_INFO_RECORD => (&[node_id::FIELDS, switch_info::FIELDS], switches),
        LINEAR_RECORD => (&[linear_id::FIELDS, block::FIELDS], linear_blocks),
        MULTICAST_RECORD => (&[multicast_id::FIELDS, block::FIELDS], multicast_blocks),
        SM_INFO_RECORD => (&[node_id::FIELDS, sm_info::FIELDS], managers),
        LINK_RECORD => (&[link::FIELDS], links),
        GUID_INFO_RECORD => (&[guid_id::FIELDS, guid_info::FIELDS], guids),
        PKEY_TABLE_RECORD => (&[pkey_id::FIELDS, block::FIELDS], pkey_blocks),
        _ => return None,
    })
}

pub fn find(subnet: &Subnet, query: &Query<'_>) -> Result<Records, u16> {
    let (attribute, mut query) = (query.mad.attribute(), query.clone());
    let (layouts, source) = kind(attribute).ok_or(UNSUPPORTED_ATTRIBUTE)?;
    // Each starts with a LID, and any of a port's stands for its first.
    let owner = query
        .get(node_id::LID)
        .and_then(|lid| subnet.port_for(Lid(lid)));
    if let Some(owner) = owner.and_then(|port| subnet.end_port(port)) {
        node_id::LID.set(&mut query.record, owner.lid().0);
    }
    let (capabilities, mut wanted) = (port_info::CAPABILITIES.after(port_id::FIELDS), 0_u32);
    if attribute == PORT_INFO_RECORD && query.mad.modifier() & MATCH_CAPABILITY_BITS != 0 {
        wanted = query.get(capabilities).unwrap_or(0);
        query = query.without(&[capabilities]);
    }
    let fields = concatenate(layouts);
    let ports = query.visible(subnet)?.into_iter();
    collect(
        ports
            .flat_map(|(port, state)| source(subnet, port, state))
            .filter(|record| {
                query.matches(&fields, record)
                    && (wanted == 0 || capabilities.get::<u32>(record) & wanted == wanted)
            }),
    )
}

/// `id_bytes` that start with the port's LID, and then `attribute`.
fn record(state: &PortState, id_bytes: usize, attribute: &[u8]) -> Vec<u8> {
    let mut record = [&vec![0; id_bytes], attribute].concat();
    node_id::LID.set(&mut record, state.lid().0);
    record
}

fn nodes(subnet: &Subnet, port: u8, state: &PortState) -> Records {
    let info = &attributes::node_info(subnet, port, 0)[..node_info::BYTES];
    let both = [info, &attributes::description(subnet, port)].concat();
    vec![record(state, node_id::BYTES, &both)]
}

fn ports(subnet: &Subnet, port: u8, state: &PortState) -> Records {
    let numbered = |number: u8, info: Option<Attribute>| {
        let mut record = record(state, port_id::BYTES, &info?);
        port_id::PORT.set(&mut record, number);
        Some(record)
    };
    match subnet.peer(port) {
        Some(peer) => Vec::from_iter(numbered(
            peer.id.port,
            attributes::adapter_port_info(subnet, port),
        )),
        None => (0..=subnet.config.switch_ports)
            .filter_map(|number| numbered(number, attributes::switch_port_info(subnet, number, 0)))
            .collect(),
    }
}

fn switches(subnet: &Subnet, port: u8, state: &PortState) -> Records {
    let info = &attributes::switch_info(subnet)[..switch_info::BYTES];
    Vec::from_iter((port == 0).then(|| record(state, node_id::BYTES, info)))
}

fn managers(subnet: &Subnet, port: u8, state: &PortState) -> Records {
    let info = &sm::sm_info(subnet)[..sm_info::BYTES];
    Vec::from_iter((port == 0).then(|| record(state, node_id::BYTES, info)))
}

fn linear_blocks(subnet: &Subnet, port: u8, state: &PortState) -> Records {
    let last = usize::from(subnet.forwarding.top.0) / size_of::<Attribute>();
    let block = |block| {
        let mut record = record(state, linear_id::BYTES, &attributes::linear(subnet, block)?);
        linear_id::BLOCK.set(&mut record, block as u64);
        Some(record)
    };
    (0..=last).filter(|_| port == 0).filter_map(block).collect()
}

fn multicast_blocks(subnet: &Subnet, port: u8, state: &PortState) -> Records {
    let highest = subnet
        .forwarding
        .multicast
        .keys()
        .next_back()
        .filter(|_| port == 0);
    let lids = highest.map_or(0, |lid| usize::from(lid.0 - Lid::FIRST_MULTICAST.0) + 1);
    let blocks =
        (0..lids.div_ceil(BLOCK_WORDS)).flat_map(|block| (0..16).map(move |at| (block, at)));
    let block = |(block, position)| {
        let masks = attributes::multicast(subnet, block, position)?;
        let mut record = record(state, multicast_id::BYTES, &masks);
        set_fields!(
            record,
            multicast_id::BLOCK = block as u64,
            multicast_id::POSITION = position as u64
        );
        Some(record)
    };
    blocks.filter_map(block).collect()
}

fn links(subnet: &Subnet, port: u8, state: &PortState) -> Records {
    let Some(peer) = subnet.peer(port) else {
        return Vec::new();
    };
    let (adapter, switch) = (
        (state.lid(), peer.id.port),
        (subnet.ports[0].state.lid(), port),
    );
    let between = |(from, to): ((Lid, u8), (Lid, u8))| {
        let mut record = vec![0; link::BYTES];
        set_fields!(
            record,
            link::FROM_LID = from.0.0,
            link::FROM_PORT = from.1,
            link::TO_PORT = to.1,
            link::TO_LID = to.0.0,
        );
        record
    };
    [(adapter, switch), (switch, adapter)].map(between).into()
}

fn guids(_: &Subnet, _: u8, state: &PortState) -> Records {
    vec![record(state, guid_id::BYTES, &attributes::guids(state))]
}

fn pkey_blocks(subnet: &Subnet, port: u8, state: &PortState) -> Records {
    let number = subnet.peer(port).map_or(0, |peer| peer.id.port);
    let block = |block| {
        let mut record = record(state, pkey_id::BYTES, &attributes::pkeys(state, block)?);
        set_fields!(
            record,
            pkey_id::BLOCK = block as u64,
            pkey_id::PORT = number
        );
        Some(record)
    };
    (0..PKEY_BLOCKS).filter_map(block).collect()
}
