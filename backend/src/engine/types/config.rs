//! What a device is made from: its identity, ports, limits and capabilities.

use std::sync::Arc;

use vrdma_abi::{CAP_DMABUF, Limits};
use vrdma_control::{Profile, Sanitize};

use super::{Behavior, SubnetConfig, table};

/// The limits of a device that nobody has restricted. None can be raised, and a profile may lower some.
pub const DEFAULT_LIMITS: Limits = Limits {
    max_mr_size: 1 << 48,
    max_pages: 1 << 24,
    max_message_size: 1 << 31,
    // Each costs the guest's kernel a few pages, which no limit of the program's counts.
    max_contexts: 8192,
    max_pd: 131_072,
    max_mr: table::CAPACITY,
    // Together with the QPs, the CQs must find room in one context's doorbells.
    max_cq: 131_000,
    max_cqe: (1 << 22) - 1,
    max_qp: 131_072,
    max_qp_wr: 32_768,
    max_sge: 32,
    max_inline_data: 828,
    max_rd_atomic: 128,
    max_srq: 65_536,
    max_srq_wr: 32_768,
    max_fast_reg_extents: 512,
    max_multicast_groups: 8192,
    max_multicast_qps: 256,
    max_flows: 4096,
    max_tso_size: 1 << 18,
    // rdma-core's tests ask for up to an 800th of `max_tso_size`.
    max_tso_header: 512,
    max_device_memory: 1 << 20,
    max_ah: i32::MAX.cast_unsigned(),
    reserved: 0,
};

/// Twice what a guest can have waiting if every QP fails and every CQ fires at once.
pub const DEFAULT_MAX_EVENTS: u32 = 1 << 20;

/// Every `CAP_*` bit that the engine implements.
pub const ALL_CAPABILITIES: u64 = (CAP_DMABUF << 1) - 1;

/// Describes one guest's device.
#[derive(Clone, Debug)]
pub struct DeviceConfig {
    /// What logs and reports call the guest.
    pub name: String,
    /// The node GUID, in network order.
    pub guid: [u8; 8],
    /// The ports, from port 1 on; at most `MAX_PORTS`.
    pub ports: Vec<PortConfig>,
    /// At most [`DEFAULT_LIMITS`].
    pub limits: Limits,
    /// The device fails if more events than this wait for the guest to take them.
    pub max_events: u32,
    /// Some of [`ALL_CAPABILITIES`].
    pub capabilities: u64,
    /// Whose behaviour it has.
    pub profile: Profile,
    /// Its RoCE traffic travels as packets even within the daemon.
    pub wire: bool,
    /// Turns the sanitizer on.
    pub sanitize: Option<Sanitize>,
}

impl DeviceConfig {
    #[inline]
    pub(in crate::engine) fn behavior(&self) -> &'static Behavior {
        Behavior::of(self.profile)
    }
}

/// Describes one port.
#[derive(Clone, Debug)]
pub struct PortConfig {
    /// The permanent MAC address.
    pub mac: [u8; 6],
    /// Ports reach each other only if they name the same fabric, and have the same link layer.
    pub fabric: String,
    /// The `PROTOCOL_*` versions of RoCE that the port offers.
    pub protocols: u8,
    /// Makes it an InfiniBand port. A fabric's first decides what its subnet is like.
    pub subnet: Option<Arc<SubnetConfig>>,
}

impl DeviceConfig {
    /// An InfiniBand port's GUID, which is the node's with the port's number.
    pub(in crate::engine) fn port_guid(&self, port: u8) -> u64 {
        u64::from_be_bytes(self.guid) | u64::from(port)
    }
}
