//! The options that several subcommands share.

use std::env;
use std::ffi::OsString;
use std::ops::Range;
use std::path::{Path, PathBuf};

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, ValueEnum, value_parser};
use serde::{Deserialize, Serialize};
use vrdma_abi::MAX_PORTS;
use vrdma_control::{
    LinkLayer, OptionalKind, Profile, Rule, SubnetManager, Suppression, UplinkSpec, parse_size,
};

use crate::error::{Error, Result};
use crate::process::find_program;

const MAX_GUESTS: u8 = 64;
/// A guest's addresses end in its rank plus one.
pub const RANKS: u8 = 254;

/// What goes into the guests' root.
#[derive(Args, Clone, Debug, Serialize, Deserialize)]
#[command(next_help_heading = "Image")]
pub struct ImageOptions {
    /// Add a Debian package
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub package: Vec<String>,
    /// Run this script in the image as root, with the host's network; the result is cached
    #[arg(long, value_name = "SCRIPT")]
    pub setup: Option<PathBuf>,
    /// Take the kernel from a Debian suite, a built tree, or (repeated) image and header .deb files
    #[arg(long, value_name = "SUITE|DIR|DEB")]
    pub kernel: Vec<String>,
    /// The Debian release, which decides the version of rdma-core
    #[arg(long, default_value = "trixie", value_parser = suite_name)]
    pub suite: String,
}

/// The guests' RDMA device.
#[derive(ValueEnum, Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Device {
    /// This project's adapter
    Vrdma,
    /// The kernel's Soft-RoCE over virtio-net
    Rxe,
}

/// The libibverbs provider that serves the adapter.
#[derive(ValueEnum, Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Provider {
    /// This project's, which is faster and has more verbs
    Own,
    /// The rxe provider that every rdma-core has
    Stock,
}

/// What runs the guests' code.
#[derive(ValueEnum, Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Accel {
    /// The processor
    Kvm,
    /// QEMU's emulator
    Tcg,
}

/// The shape of a lab.
#[derive(Args, Clone, Debug, Serialize, Deserialize)]
pub struct LabOptions {
    /// The lab's name, for other commands to find it by
    #[arg(long, value_name = "LAB", value_parser = lab_name)]
    pub name: Option<String>,
    /// How many guests [default: 2, or one for each --device]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=i64::from(MAX_GUESTS)))]
    guests: Option<u8>,
    /// Number the guests from here on, so that labs which an uplink joins have their own names and addresses
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = value_parser!(u8).range(..i64::from(RANKS)))]
    pub first_rank: u8,
    /// How many adapters each guest has
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u8).range(1..=8))]
    pub devices: u8,
    /// How many ports each adapter has
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u8).range(1..=i64::from(MAX_PORTS)))]
    pub ports: u8,
    /// Make the ports `ethernet` or `infiniband`; a list gives each port its own [default: ethernet]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub link_layer: Vec<LinkLayer>,
    /// Manage InfiniBand with the `builtin` subnet manager, or an `external` one in a guest [default: builtin]
    #[arg(long, value_name = "NAME")]
    pub sm: Option<SubnetManager>,
    /// How many processors each guest has
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u8).range(1..))]
    pub cpus: u8,
    /// How much memory each guest has, such as 512M, 1.5G or 4GB
    #[arg(long, value_name = "SIZE", default_value = "2G", value_parser = mebibytes)]
    pub memory: u32,
    /// The guests' RDMA device; a list gives each guest its own, on one network
    #[arg(long, value_enum, default_value = "vrdma", value_delimiter = ',')]
    pub device: Vec<Device>,
    /// Join other hosts through vxlan:LOCAL,PEER[,PEER...], tap:NAME or stream:PATH; may be repeated
    #[arg(long, value_name = "UPLINK")]
    pub uplink: Vec<UplinkSpec>,
    /// Send RoCE traffic between the guests as packets, which rules can then strike
    #[arg(long)]
    pub wire: bool,
    /// Report misuse of the verbs that adapters let pass, and fail if there is any
    #[arg(long)]
    pub sanitize: bool,
    /// The same, and look for `leak` or `overlapping-writes` too
    #[arg(long, value_name = "KIND", value_delimiter = ',')]
    pub sanitize_also: Vec<OptionalKind>,
    /// Don't report these findings: KIND, program=NAME or kind=KIND,program=NAME; may be repeated
    #[arg(long, value_name = "WHICH")]
    pub suppress: Vec<Suppression>,
    /// The libibverbs provider that serves the adapter [default: own, where it builds]
    #[arg(long, value_enum)]
    pub provider: Option<Provider>,
    /// Behave as `connectx` adapters do, or be `strict` and grant the least that the specification does [default: connectx]
    #[arg(long, value_name = "NAME")]
    pub profile: Option<Profile>,
    /// Run commands in this root: a folder, a tar file of one, `docker save` output or an OCI archive
    #[arg(long, value_name = "IMAGE")]
    pub container: Option<PathBuf>,
    /// The folder that guests see as /share
    #[arg(long, value_name = "DIR", default_value = ".")]
    pub share: PathBuf,
    /// Break something once the guests are up, as in op=write,nth=50,status=remote-access
    #[arg(long, value_name = "RULE")]
    pub fault: Vec<Rule>,
    /// Vary timing and order within what the specification allows
    #[arg(long, value_name = "SEED")]
    pub chaos: Option<u64>,
    /// Write the packets that a wire would carry to this pcapng file
    #[arg(long, value_name = "FILE")]
    pub capture: Option<PathBuf>,
    /// Capture only this traffic, either way, as in guest=g0,op=write; may be repeated
    #[arg(long, value_name = "FILTER", requires = "capture")]
    pub capture_filter: Vec<String>,
    /// Capture only so many bytes of each packet [default: all]
    #[arg(long, value_name = "BYTES", requires = "capture")]
    pub snap_length: Option<u32>,
    /// Keep the consoles, the logs, `why`, and core files with backtraces in this folder when the lab ends
    #[arg(long, value_name = "DIR")]
    pub artifacts: Option<PathBuf>,
    /// What runs the guests' code [default: kvm where it works]
    #[arg(long, value_enum)]
    pub accel: Option<Accel>,
    /// Boot the guests, and do not start them from a snapshot
    #[arg(long)]
    pub no_snapshot: bool,
    #[command(flatten)]
    pub qemu: QemuProgram,
    /// Add an argument to each QEMU; {guest} in it becomes the guest's name
    #[arg(long, value_name = "ARG", allow_hyphen_values = true)]
    pub qemu_arg: Vec<String>,
    /// Add a word to the kernel's command line
    #[arg(long, value_name = "ARG")]
    pub kernel_arg: Vec<String>,
    /// Add an argument to `vrdma serve`
    #[arg(long, value_name = "ARG", allow_hyphen_values = true)]
    pub serve_arg: Vec<String>,
    /// Print the command lines of the daemon and of QEMU
    #[arg(long, short)]
    pub verbose: bool,
    #[command(flatten)]
    pub image: ImageOptions,
}

impl LabOptions {
    pub fn guests(&self) -> u8 {
        let listed = u8::try_from(self.device.len()).unwrap_or(MAX_GUESTS);
        self.guests.unwrap_or(listed.clamp(2, MAX_GUESTS))
    }

    /// Refuses numbers of guests that don't go together.
    pub fn check_guests(&self) -> Result<()> {
        if ![1, self.guests().into()].contains(&self.device.len()) {
            return Err(Error::DeviceList(self.device.len(), self.guests()));
        }
        match self.first_rank.checked_add(self.guests()) {
            Some(..=RANKS) => Ok(()),
            _ => Err(Error::RankTooHigh(RANKS - self.guests())),
        }
    }

    pub fn ranks(&self) -> Range<u8> {
        self.first_rank..self.first_rank + self.guests()
    }

    pub fn device_of(&self, rank: u8) -> Device {
        self.device[usize::from(rank - self.first_rank) % self.device.len()]
    }

    /// Whether any guest has that device.
    pub fn has(&self, device: Device) -> bool {
        self.device.contains(&device)
    }

    /// The guests that the daemon serves.
    pub fn adapter_ranks(&self) -> impl Iterator<Item = u8> {
        self.ranks()
            .filter(|&rank| self.device_of(rank) == Device::Vrdma)
    }

    /// How many ports of all guests `--link-layer` makes InfiniBand ports.
    pub fn infiniband_ports(&self) -> usize {
        let link_layers = self.link_layer.iter().cycle().take(self.ports.into());
        let of_one = link_layers
            .filter(|&&one| one == LinkLayer::Infiniband)
            .count();
        of_one * usize::from(self.devices) * usize::from(self.guests())
    }
}

/// Which QEMU to use.
#[derive(Args, Clone, Debug, Serialize, Deserialize)]
pub struct QemuProgram {
    /// The QEMU program
    #[arg(
        long = "qemu",
        value_name = "PATH",
        env = "VRDMA_QEMU",
        default_value = "qemu-system-x86_64"
    )]
    pub path: PathBuf,
}

impl QemuProgram {
    pub fn find(&self) -> Result<PathBuf> {
        find_program(&self.path).ok_or_else(|| Error::MissingQemu(self.path.clone()))
    }
}

/// Picks a running lab.
#[derive(Args, Debug)]
pub struct Which {
    /// The lab [default: the only one, or the one started without a name]
    #[arg(long, value_name = "LAB", value_parser = lab_name)]
    pub name: Option<String>,
}

/// Variables for a command in a guest.
#[derive(Args, Debug)]
pub struct Environment {
    /// Set a variable for the command; without a value, pass the host's on. May be repeated
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = OsStringValueParser::new().try_map(variable))]
    env: Vec<OsString>,
}

impl Environment {
    /// Each as NAME=VALUE. A name that has no value on the host either is left out.
    pub fn variables(&self) -> Vec<OsString> {
        let complete = |word: &OsString| match word.as_encoded_bytes().contains(&b'=') {
            true => Some(word.clone()),
            false => Some([word.clone(), env::var_os(word)?].join("=".as_ref())),
        };
        self.env.iter().filter_map(complete).collect()
    }
}

fn variable(word: OsString) -> Result<OsString, &'static str> {
    match word.as_encoded_bytes() {
        [] | [b'=', ..] => Err("give NAME or NAME=VALUE"),
        _ => Ok(word),
    }
}

/// The absolute path of a `--share`.
pub fn share_folder(share: &Path) -> Result<PathBuf> {
    let folder = share.canonicalize().ok().filter(|folder| folder.is_dir());
    folder.ok_or_else(|| Error::Share(share.into()))
}

/// A name becomes part of socket paths, which are short.
fn lab_name(name: &str) -> Result<String, &'static str> {
    let plain = name
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    let valid = plain && (1..=32).contains(&name.len());
    valid
        .then(|| name.into())
        .ok_or("use up to 32 letters, digits, - and _")
}

pub fn suite_name(name: &str) -> Result<String, &'static str> {
    let plain = name.chars().all(|c| c.is_ascii_lowercase() || c == '-');
    (plain && !name.is_empty())
        .then(|| name.into())
        .ok_or("give a Debian suite in lower case, such as trixie or sid")
}

/// A bare number counts in them too, and a fraction of one is rounded up.
fn mebibytes(size: &str) -> Result<u32, String> {
    const MIB: u64 = 1 << 20;
    let bytes = parse_size(size, MIB).map_err(|error| error.to_string())?;
    match bytes.div_ceil(MIB).try_into() {
        Ok(size @ 256..) => Ok(size),
        Ok(_) => Err("give at least 256M".into()),
        Err(_) => Err("no guest can have that much".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_in_mebibytes_unless_they_say_otherwise() {
        assert_eq!(
            ["512", "512M", "2G", "2GB", "1.5G", "0.3G"].map(mebibytes),
            [512, 512, 2048, 2048, 1536, 308].map(Ok)
        );
        for size in ["", "G", "64M", "4194304G"] {
            assert!(mebibytes(size).is_err(), "{size}");
        }
    }

    #[test]
    fn a_name_cannot_leave_the_runtime_folder() {
        assert!(lab_name("pair-2_b").is_ok());
        for name in ["", "..", "a/b", "a,b"] {
            assert!(lab_name(name).is_err(), "{name}");
        }
    }
}
