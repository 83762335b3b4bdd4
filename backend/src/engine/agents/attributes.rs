//! Reads the attributes of subnet management, for the agents and for the administrator's records.

use std::sync::atomic::Ordering::Relaxed;

use vrdma_abi::PKEY_TABLE_LEN;

use super::port::PortState;
use super::subnet::{MULTICAST_LIDS, Subnet};
use crate::engine::fabric::NO_PORT;
use crate::engine::types::Lid;
use crate::engine::wire::mad::layouts::{node_info as node, port_info as info};
use crate::engine::wire::mad::set_fields;

/// What an SMP carries.
pub type Attribute = [u8; 64];

/// The entries of 16 bits in one block of a table.
pub const BLOCK_WORDS: usize = 32;
pub const PKEY_BLOCKS: usize = PKEY_TABLE_LEN / BLOCK_WORDS;
/// Red Hat's, which the guest's driver reports too.
const VENDOR_ID: u32 = 0x1af4;
const DEVICE_ID: u16 = 26448;

pub fn padded(bytes: impl IntoIterator<Item = u8>) -> Attribute {
    let mut attribute = [0; _];
    (attribute.iter_mut().zip(bytes)).for_each(|(place, byte)| *place = byte);
    attribute
}

pub fn words(attribute: &[u8]) -> impl Iterator<Item = u16> {
    attribute
        .as_chunks()
        .0
        .iter()
        .map(|&word| u16::from_be_bytes(word))
}

pub fn description(subnet: &Subnet, port: u8) -> Attribute {
    subnet
        .peer(port)
        .map_or(subnet.description, |peer| peer.host.description)
}

/// For the switch, `entry` is the port through which the question came.
pub fn node_info(subnet: &Subnet, port: u8, entry: u8) -> Attribute {
    let port_guid = subnet.end_port(port).map_or(0, PortState::guid);
    let (kind, ports, guid, local_port) = match subnet.peer(port) {
        Some(peer) => {
            let (config, guid) = (&peer.config, u64::from_be_bytes(peer.config.guid));
            (1_u8, config.ports.len() as u64, guid, peer.id.port)
        }
        None => (2, subnet.config.switch_ports.into(), port_guid, entry),
    };
    let mut attribute = [0; _];
    set_fields!(
        attribute,
        node::BASE_VERSION = 1_u8,
        node::CLASS_VERSION = 1_u8,
        node::NODE_TYPE = kind,
        node::PORTS = ports,
        node::SYSTEM_GUID = guid,
        node::NODE_GUID = guid,
        node::PORT_GUID = port_guid,
        node::PARTITION_CAP = PKEY_TABLE_LEN as u64,
        node::DEVICE_ID = DEVICE_ID,
        node::LOCAL_PORT = local_port,
        node::VENDOR_ID = VENDOR_ID,
    );
    attribute
}

/// That of the adapter's port behind `port`.
pub fn adapter_port_info(subnet: &Subnet, port: u8) -> Option<Attribute> {
    let peer = subnet.peer(port)?;
    let mut attribute = peer.news.state.info;
    set_fields!(
        attribute,
        info::LOCAL_PORT = peer.id.port,
        info::PKEY_VIOLATIONS = peer.violations.pkey.load(Relaxed),
        info::QKEY_VIOLATIONS = peer.violations.qkey.load(Relaxed),
    );
    Some(attribute)
}

pub fn switch_port_info(subnet: &Subnet, port: u8, entry: u8) -> Option<Attribute> {
    let mut attribute = subnet.ports.get(usize::from(port))?.state.info;
    info::LOCAL_PORT.set(&mut attribute, entry);
    Some(attribute)
}

pub fn switch_info(subnet: &Subnet) -> Attribute {
    use crate::engine::wire::mad::layouts::switch_info::LINEAR_TOP;
    let mut attribute = padded(subnet.switch_info);
    LINEAR_TOP.set(&mut attribute, subnet.forwarding.top.0);
    attribute
}

pub fn guids(port: &PortState) -> Attribute {
    padded(port.guids.iter().flat_map(|guid| guid.to_be_bytes()))
}

pub fn pkeys(port: &PortState, block: usize) -> Option<Attribute> {
    let block = port.pkeys.chunks(BLOCK_WORDS).nth(block)?;
    Some(padded(block.iter().flat_map(|pkey| pkey.0.to_be_bytes())))
}

pub fn linear(subnet: &Subnet, block: usize) -> Option<Attribute> {
    let first = block.checked_mul(size_of::<Attribute>())?;
    let port = |offset| {
        *subnet
            .forwarding
            .linear
            .get(first + offset)
            .unwrap_or(&NO_PORT)
    };
    (first < Lid::FIRST_MULTICAST.0.into()).then(|| std::array::from_fn(port))
}

/// The LIDs in one block of the multicast table.
pub fn multicast_lids(block: usize) -> Option<impl Iterator<Item = Lid>> {
    let lids = (Lid::FIRST_MULTICAST.0..).take(MULTICAST_LIDS.into());
    (block < usize::from(MULTICAST_LIDS) / BLOCK_WORDS)
        .then(|| lids.skip(block * BLOCK_WORDS).take(BLOCK_WORDS).map(Lid))
}

/// `position` picks 16 of the switch's ports.
pub fn multicast(subnet: &Subnet, block: usize, position: usize) -> Option<Attribute> {
    let masks = &subnet.forwarding.multicast;
    let word = |lid| masks.get(&lid).map_or(0, |mask| mask[position]);
    let lids = multicast_lids(block).filter(|_| position * 16 < subnet.ports.len())?;
    Some(padded(lids.flat_map(|lid| word(lid).to_be_bytes())))
}
