//! The daemon's configuration: a TOML file, which the command line can add to.
//!
//! | module | job |
//! | --- | --- |
//! | `text` | decodes the file, and puts line numbers on errors |
//! | `schema` | the keys, and the values that each may have |
//! | `device` | what a guest's device is like |
//! | `fabric` | what an InfiniBand subnet is like |

mod device;
mod fabric;
mod schema;
mod text;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use vrdma_abi::MisuseKind;
use vrdma_control::{
    Guests, LinkLayer, Profile, Rule, Sanitize, SubnetManager, UplinkSpec, find_slot,
};

pub use device::{DeviceSpec, PortSpec};

use device::Settings;
use fabric::SubnetSettings;
use text::Place;

use crate::engine::SubnetConfig;

/// The most worker threads that can be asked for.
pub const MAX_WORKERS: u16 = 256;

/// Why a configuration is refused.
#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    /// The file can't be read.
    #[error("cannot read {}: {source}; check the path after --config", path.display())]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// The system's reason.
        source: io::Error,
    },
    /// The file is larger than any configuration needs.
    #[error(
        "{0} is larger than {limit} MiB; put what guests share at the top, or in their socket's section",
        limit = text::MAX_MEBIBYTES
    )]
    TooLarge(PathBuf),
    /// An external subnet manager would have nothing to manage.
    #[error("an external subnet manager needs an InfiniBand port; add --link-layer infiniband")]
    NoInfiniband,
    /// Only Ethernet ports send packets.
    #[error(
        "--wire needs an Ethernet port, since InfiniBand has no packet path; leave one of them out"
    )]
    NoEthernet,
    /// The sanitizer would find nothing.
    #[error("overlapping-writes are not found in packets; leave out that kind, or --wire")]
    OverlapsOnTheWire,
    /// An uplink would lead to no guest.
    #[error("uplink {0}: no Ethernet port is on fabric `{fabric}`; name one with `,fabric=NAME`", fabric = fabric_of(.0))]
    IdleUplink(UplinkSpec),
    /// Something in the file is wrong.
    #[error("{}:{line}: {message}", path.display())]
    Invalid {
        /// The file.
        path: PathBuf,
        /// The line, from 1.
        line: usize,
        /// What is wrong, and what would be right.
        message: String,
    },
}

/// A checked configuration. The default is that of an empty file.
#[derive(Debug, Default)]
pub struct Config {
    /// The sockets to listen on.
    pub sockets: Vec<PathBuf>,
    /// The group that may use the sockets too.
    pub socket_group: Option<String>,
    /// The control socket.
    pub control: Option<PathBuf>,
    /// The number of threads that move data.
    pub workers: Option<u16>,
    /// The seed of chaos.
    pub chaos: Option<u64>,
    /// The ways to other hosts.
    pub uplinks: Vec<UplinkSpec>,
    /// Whether RoCE traffic travels as packets even within the daemon.
    pub wire: bool,
    /// Whether the sanitizer is on, even if it has no kinds to look for besides the usual.
    pub sanitize: bool,
    /// Those kinds, and what it does not report.
    pub findings: Sanitize,
    /// Whether front ends can read the device's virtiofs tag.
    pub offer_tag: bool,
    faults: Vec<(Place, Rule)>,
    everyone: Settings,
    guests: BTreeMap<String, (Place, Settings)>,
    subnets: SubnetSettings,
    fabrics: BTreeMap<String, (Place, SubnetSettings)>,
}

impl Config {
    /// Reads a file. Relative paths in it start at its folder.
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        schema::parse(&text::Text::read(path)?)
    }

    /// Gives `count` ports to every guest whose own section doesn't say otherwise.
    pub fn set_ports(&mut self, count: u8) -> Result<(), ConfigError> {
        self.everyone.set_port_count(count)
    }

    /// Gives this profile to every guest whose own section doesn't say otherwise.
    pub fn set_profile(&mut self, profile: Profile) {
        self.everyone.profile = Some(profile);
    }

    /// Gives all ports one link layer, or each its own, unless a section says otherwise.
    pub fn set_link_layers(&mut self, link_layers: &[LinkLayer]) {
        self.everyone.link_layers = link_layers.into();
    }

    /// Sets these for every fabric whose own section doesn't say otherwise.
    pub fn set_subnets(&mut self, sm: Option<SubnetManager>, switch_ports: Option<u8>) {
        self.subnets.sm = sm.or(self.subnets.sm);
        self.subnets.switch_ports = switch_ports.or(self.subnets.switch_ports);
    }

    /// The subnet that a port is in, if it is an InfiniBand port.
    pub fn subnet(&self, port: &PortSpec) -> Option<SubnetConfig> {
        let mut config = port.is_infiniband().then(SubnetConfig::default)?;
        self.subnets.apply(&mut config);
        self.fabrics
            .get(&port.fabric)
            .inspect(|(_, own)| own.apply(&mut config));
        Some(config)
    }

    /// What decides which rules can fire.
    fn describe(&self, spec: DeviceSpec) -> vrdma_control::Device {
        let ports = (1..).zip(&spec.ports);
        let has_uplink =
            |port: &PortSpec| self.uplinks.iter().any(|it| fabric_of(it) == port.fabric);
        let mut ethernet = spec.ports.iter().filter(|port| !port.is_infiniband());
        vrdma_control::Device {
            has_packets: ethernet.any(|port| self.wire || has_uplink(port)),
            managers: ports
                .filter_map(|(number, port)| Some((number, self.subnet(port)?.sm)))
                .collect(),
            fabrics: spec.ports.into_iter().map(|port| port.fabric).collect(),
            capabilities: spec.capabilities,
            max_message_size: spec.limits.max_message_size,
        }
    }

    /// Refuses what would silently have no effect on these ports.
    fn check_subnets(&self, ports: &[PortSpec], sockets: &[&str]) -> Result<(), ConfigError> {
        let mut infiniband = ports.iter().filter(|port| port.is_infiniband());
        for (name, (place, own)) in &self.fabrics {
            let port = infiniband.clone().find(|port| port.fabric == *name);
            let Some(subnet) = port.and_then(|port| self.subnet(port)) else {
                return Err(place.refuse(format!(
                    "no InfiniBand port is on fabric `{name}`; check the name, and `link_layer`"
                )));
            };
            if subnet.sm == SubnetManager::External
                && (own.lmc.is_some() || !own.partitions.is_empty())
            {
                return Err(place.refuse(
                    "`lmc` and partitions are for the built-in subnet manager; configure yours instead",
                ));
            }
            for (place, member) in &own.members {
                find_slot(member, sockets).ok_or_else(|| no_guest(place, member, sockets))?;
            }
        }
        match self.subnets.sm == Some(SubnetManager::External) && infiniband.next().is_none() {
            true => Err(ConfigError::NoInfiniband),
            false => Ok(()),
        }
    }

    /// How the sanitizer is set, if it is on.
    pub fn sanitizer(&self) -> Option<Sanitize> {
        (self.sanitize || !self.findings.also.is_empty()).then(|| self.findings.clone())
    }

    /// The same for `wire` and the uplinks.
    fn check_packets(&self, ports: &[PortSpec]) -> Result<(), ConfigError> {
        let ethernet = || ports.iter().filter(|port| !port.is_infiniband());
        let is_idle =
            |uplink: &&UplinkSpec| !ethernet().any(|port| port.fabric == fabric_of(uplink));
        match self.uplinks.iter().find(is_idle) {
            Some(uplink) => Err(ConfigError::IdleUplink(uplink.clone())),
            None if self.wire && ethernet().next().is_none() => Err(ConfigError::NoEthernet),
            None if self.wire && self.findings.looks_for(MisuseKind::OverlappingWrites) => {
                Err(ConfigError::OverlapsOnTheWire)
            }
            None => Ok(()),
        }
    }

    /// The guests that the sockets with these names can have. It refuses a section or a rule that
    /// names none of them, and warns of each rule that can't fire for another reason.
    pub fn guests(&self, sockets: &[&str]) -> Result<Guests, ConfigError> {
        let (mut guests, mut ports) = (Guests::default(), Vec::new());
        let mut describe = |spec: DeviceSpec| {
            ports.extend_from_slice(&spec.ports);
            self.describe(spec)
        };
        for socket in sockets {
            guests.add_socket(socket, describe(self.apply(&[socket])));
        }
        for (name, (place, _)) in &self.guests {
            let (socket, slot) =
                find_slot(name, sockets).ok_or_else(|| no_guest(place, name, sockets))?;
            if socket != name {
                guests.add_slot(socket, slot, describe(self.device(socket, slot)));
            }
        }
        self.check_subnets(&ports, sockets)?;
        self.check_packets(&ports)?;
        for (place, rule) in &self.faults {
            let named = guests.check_names(&rule.selector);
            named.map_err(|error| place.refuse(error.to_string()))?;
            if let Err(error) = guests.check_rule(rule) {
                log::warn!("{}", place.refuse(format!("{rule}: {error}")));
            }
        }
        Ok(guests)
    }

    /// The fault rules.
    pub fn faults(&self) -> Vec<Rule> {
        self.faults.iter().map(|(_, rule)| rule.clone()).collect()
    }

    /// The device of the guest in a slot of the socket called `socket`.
    pub fn device(&self, socket: &str, slot: u32) -> DeviceSpec {
        self.apply(&[socket, &format!("{socket}.{slot}")])
    }

    /// The device that the top of the file and then these sections describe.
    fn apply(&self, sections: &[&str]) -> DeviceSpec {
        let own = sections.iter().filter_map(|&name| self.guests.get(name));
        let mut spec = DeviceSpec::default();
        let mut link_layers = &[][..];
        for settings in std::iter::once(&self.everyone).chain(own.map(|(_, settings)| settings)) {
            settings.apply(&mut spec);
            if !settings.link_layers.is_empty() {
                link_layers = &settings.link_layers;
            }
        }
        for (port, &link_layer) in spec.ports.iter_mut().zip(link_layers.iter().cycle()) {
            port.link_layer.get_or_insert(link_layer);
        }
        spec
    }
}

/// The name of the fabric that an uplink belongs to.
pub fn fabric_of(uplink: &UplinkSpec) -> &str {
    uplink.fabric.as_deref().unwrap_or(device::DEFAULT_FABRIC)
}

fn no_guest(place: &Place, name: &str, sockets: &[&str]) -> ConfigError {
    place.refuse(format!(
        "no socket has a guest called `{name}`, expected one of {}, \
         or one of these with a slot such as `.1`",
        schema::choices(sockets)
    ))
}
