//! What a guest's device is like, and the settings that change it.

use vrdma_abi::{self as abi, Limits};
use vrdma_control::{LinkLayer, Profile};

use super::ConfigError;
use super::text::Place;
use crate::engine::{ALL_CAPABILITIES, DEFAULT_LIMITS, DEFAULT_MAX_EVENTS};

pub const DEFAULT_FABRIC: &str = "default";

/// A device, apart from its identity.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceSpec {
    /// The ports, from port 1 on.
    pub ports: Vec<PortSpec>,
    /// The limits.
    pub limits: Limits,
    /// The most events that may wait for the guest.
    pub max_events: u32,
    /// `CAP_*`.
    pub capabilities: u64,
    /// Whose behaviour it has.
    pub profile: Profile,
}

/// A port, apart from its address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortSpec {
    /// Ports reach each other only if they name the same fabric.
    pub fabric: String,
    /// `PROTOCOL_*`.
    pub protocols: u8,
    /// Nothing leaves it to the rest of the configuration.
    pub link_layer: Option<LinkLayer>,
}

impl PortSpec {
    /// Whether that is its link layer.
    pub fn is_infiniband(&self) -> bool {
        self.link_layer == Some(LinkLayer::Infiniband)
    }
}

impl Default for DeviceSpec {
    fn default() -> Self {
        Self {
            ports: vec![PortSpec::default()],
            limits: DEFAULT_LIMITS,
            max_events: DEFAULT_MAX_EVENTS,
            capabilities: ALL_CAPABILITIES,
            profile: Profile::default(),
        }
    }
}

impl Default for PortSpec {
    fn default() -> Self {
        Self {
            fabric: DEFAULT_FABRIC.into(),
            protocols: abi::PROTOCOL_ROCE_V1 | abi::PROTOCOL_ROCE_V2,
            link_layer: None,
        }
    }
}

/// What one section of the file says about devices.
#[derive(Debug, Default)]
pub struct Settings {
    pub port_count: Option<u8>,
    pub ports: Vec<(Place, PortSpec)>,
    pub limits: Vec<(&'static Limit, u64)>,
    pub disabled: u64,
    pub profile: Option<Profile>,
    /// One for all ports, or one for each.
    pub link_layers: Vec<LinkLayer>,
}

impl Settings {
    pub fn set_port_count(&mut self, count: u8) -> Result<(), ConfigError> {
        if let Some((place, _)) = self.ports.get(usize::from(count)) {
            return Err(place.refuse(format!(
                "this is port {}, but the device has only {count}; \
                 remove it, or raise `ports` or --ports (at most {})",
                count + 1,
                abi::MAX_PORTS
            )));
        }
        self.port_count = Some(count);
        Ok(())
    }

    pub fn apply(&self, spec: &mut DeviceSpec) {
        if !self.ports.is_empty() {
            spec.ports = self.ports.iter().map(|(_, port)| port.clone()).collect();
        }
        if let Some(count) = self.port_count {
            spec.ports.resize(count.into(), PortSpec::default());
        }
        for (limit, value) in &self.limits {
            (limit.set)(spec, *value);
        }
        spec.profile = self.profile.unwrap_or(spec.profile);
        spec.capabilities &= !self.disabled;
        if spec.capabilities & abi::CAP_SRQ == 0 {
            spec.capabilities &= !abi::CAP_XRC;
        }
    }
}

/// A number that the file can lower.
#[derive(Debug)]
pub struct Limit {
    pub name: &'static str,
    pub least: u64,
    pub most: u64,
    set: fn(&mut DeviceSpec, u64),
}

/// The one limit that the guest is not told.
const MAX_EVENTS: Limit = Limit {
    name: "max_events",
    least: 1,
    most: DEFAULT_MAX_EVENTS as u64,
    set: |spec, value| spec.max_events = value.try_into().unwrap_or(DEFAULT_MAX_EVENTS),
};

macro_rules! limits {
    ($($name:ident >= $least:literal,)*) => {
        pub const LIMITS: &[Limit] = {
            // Stops the build when the interface gains a limit that is not listed.
            let Limits { $($name,)* reserved: _ } = DEFAULT_LIMITS;
            &[$(Limit {
                name: stringify!($name),
                least: $least,
                most: $name as u64,
                set: |spec, value| {
                    spec.limits.$name = value.try_into().unwrap_or(DEFAULT_LIMITS.$name);
                },
            },)* MAX_EVENTS]
        };
    };
}

limits! {
    max_mr_size >= 1,
    max_pages >= 1,
    max_message_size >= 1,
    max_contexts >= 1,
    max_pd >= 1,
    max_mr >= 1,
    max_cq >= 1,
    max_cqe >= 1,
    max_qp >= 1,
    max_qp_wr >= 1,
    max_sge >= 1,
    max_inline_data >= 0,
    max_rd_atomic >= 1,
    max_srq >= 1,
    max_srq_wr >= 1,
    max_fast_reg_extents >= 1,
    max_multicast_groups >= 1,
    max_multicast_qps >= 1,
    max_flows >= 1,
    max_tso_size >= 1,
    max_tso_header >= 1,
    max_device_memory >= 0,
    max_ah >= 1,
}

pub const CAPABILITIES: &[(&str, u64)] = &[
    ("uc", abi::CAP_UC),
    ("srq", abi::CAP_SRQ),
    ("xrc", abi::CAP_XRC),
    ("atomic", abi::CAP_ATOMIC),
    ("flush", abi::CAP_FLUSH),
    ("atomic_write", abi::CAP_ATOMIC_WRITE),
    ("windows", abi::CAP_WINDOWS),
    ("fast_reg", abi::CAP_FAST_REG),
    ("multicast", abi::CAP_MULTICAST),
    ("resize", abi::CAP_RESIZE),
    ("timestamp", abi::CAP_TIMESTAMP),
    ("raw_packet", abi::CAP_RAW_PACKET),
    ("tso", abi::CAP_TSO),
    ("path_migration", abi::CAP_PATH_MIGRATION),
    ("odp", abi::CAP_ODP),
    ("dmabuf", abi::CAP_DMABUF),
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_capability_has_a_name() {
        let named = CAPABILITIES.iter().fold(0, |all, (_, bit)| all | bit);
        assert_eq!(named, ALL_CAPABILITIES);
    }
}
