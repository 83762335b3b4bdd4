//! What the command line and the configuration file choose by name.

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};
use vrdma_abi::MAX_PORTS;

use crate::words::{SyntaxError, list};

macro_rules! choices {
    ($($(#[$doc:meta])* $type:ident $what:literal { $($variants:tt)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, VariantArray, Serialize, Deserialize)]
        #[serde(rename_all = "lowercase")]
        #[strum(serialize_all = "lowercase")]
        pub enum $type { $($variants)* }

        impl FromStr for $type {
            type Err = SyntaxError;

            fn from_str(name: &str) -> Result<Self, SyntaxError> {
                choose($what, name)
            }
        }
    )*};
}

choices! {
    /// Whose behaviour a device has, where the specification leaves a choice. The engine has the table.
    Profile "profile" {
        /// That of the ConnectX adapters.
        #[default]
        ConnectX,
        /// The least that the specification grants.
        Strict,
    }

    /// What a port speaks.
    LinkLayer "link layer" {
        /// With RoCE.
        #[default]
        Ethernet,
        /// With LIDs and a subnet manager.
        Infiniband,
    }

    /// Who manages an InfiniBand fabric.
    SubnetManager "subnet manager" {
        /// The daemon.
        #[default]
        Builtin,
        /// A program in a guest, such as opensm.
        External,
    }
}

pub(crate) fn choose<T: VariantArray + Copy + std::fmt::Display>(
    what: &str,
    name: &str,
) -> Result<T, SyntaxError> {
    let mut choices = T::VARIANTS.iter().copied();
    let found = choices.find(|choice| choice.to_string().eq_ignore_ascii_case(name.trim()));
    found.ok_or_else(|| {
        let names = list(T::VARIANTS);
        SyntaxError(format!("unknown {what} `{name}`, expected one of {names}"))
    })
}

/// The number of ports that `--ports` and a `--link-layer` with this many values make together.
pub fn port_count(ports: Option<u8>, link_layers: usize) -> Result<Option<u8>, SyntaxError> {
    match (ports, u8::try_from(link_layers)) {
        (_, Ok(..=1)) => Ok(ports),
        (None, Ok(count @ ..=MAX_PORTS)) => Ok(Some(count)),
        (Some(ports), Ok(count)) if ports == count => Ok(Some(count)),
        _ => Err(SyntaxError(format!(
            "--link-layer has {link_layers} values; give one for all ports, or one for each of {}",
            ports.map_or(format!("at most {MAX_PORTS}"), |ports| format!(
                "the {ports}"
            ))
        ))),
    }
}

/// The ports of an InfiniBand switch that nobody has configured.
pub const DEFAULT_SWITCH_PORTS: u8 = 64;
/// The most that one can have.
pub const MAX_SWITCH_PORTS: u8 = 254;
