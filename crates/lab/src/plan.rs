//! A lab that is ready to start: its image is built and its options are settled.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};
use serde::{Deserialize, Serialize};
use vrdma_control::{DEFAULT_SWITCH_PORTS, port_count};

use crate::accel;
use crate::artifacts::Artifacts;
use crate::error::{Context, Error, Result, flag};
use crate::image::{Cache, Image};
use crate::options::{Accel, Device, LabOptions, Provider, RANKS, share_folder};
use crate::process::own_program;
use crate::registry::{GuestFile, LabDir};

/// The share's path goes on the kernel's command line in hexadecimal, and that has 2,048 bytes.
const LONGEST_SHARE: usize = 512;

#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub name: String,
    pub options: LabOptions,
    pub image: Image,
    pub accel: Accel,
    /// The rate that an emulated guest is told its time-stamp counter has.
    pub tsc_khz: Option<u64>,
    /// Keeps `lab clean` from the image while the lab is not yet there for it to find.
    #[serde(skip)]
    _cache: Option<Cache>,
}

impl Plan {
    /// Checks the options, then builds what is missing from the image.
    pub fn new(mut options: LabOptions, default_name: &str) -> Result<Self> {
        let name = options.name.clone().unwrap_or_else(|| default_name.into());
        let dir = LabDir::named(&name)?;
        options.check_guests()?;
        dir.check_socket_paths(&guest_name(options.ranks().end - 1))?;
        dir.ensure_free()?;
        let ports = Some(options.ports).filter(|&ports| ports > 1);
        let ports = port_count(ports, options.link_layer.len()).map_err(Error::LinkLayers)?;
        options.ports = ports.unwrap_or(1);
        crate::control::check(&options)?;
        options.qemu.path = options.qemu.find()?;
        options.share = share_folder(&options.share)?;
        if let Some(folder) = &options.artifacts {
            // Already now, so that a build that fails leaves no older lab's logs to mislead.
            Artifacts::prepare(folder)?;
        }
        // After the artifacts' folder, which may be its place.
        if let Some(file) = &options.capture {
            check_writable(file).context(flag("--capture", file))?;
        }

        let cache = Cache::open()?;
        let wants_own_provider = options.provider == Some(Provider::Own);
        if wants_own_provider && options.container.is_some() {
            return Err(Error::ProviderInContainer);
        }
        let fullest = if options.has(Device::Vrdma) {
            Device::Vrdma
        } else {
            Device::Rxe
        };
        let image = Image::prepare(&options.image, fullest, options.container.as_deref())?;
        if wants_own_provider && options.has(Device::Vrdma) && !image.has_own_provider {
            return Err(Error::NoOwnProvider(options.image.suite));
        }
        let accel = options
            .accel
            .map_or_else(|| accel::best(&cache, &options.qemu.path, &image), Ok)?;
        Ok(Self {
            name,
            options,
            image,
            accel,
            tsc_khz: matches!(accel, Accel::Tcg)
                .then(crate::tsc::kilohertz)
                .flatten(),
            _cache: Some(cache),
        })
    }

    pub fn guest_names(&self) -> impl Iterator<Item = String> {
        self.options.ranks().map(guest_name)
    }

    /// Those of the guests that the daemon serves.
    pub fn vhost_sockets(&self, dir: &LabDir) -> Vec<PathBuf> {
        let guests = self.options.adapter_ranks().map(guest_name);
        (guests.map(|guest| dir.guest_file(&guest, GuestFile::Vhost))).collect()
    }

    /// Where the daemon listens for the others, if there are both kinds.
    pub fn cable(&self, dir: &LabDir) -> Option<PathBuf> {
        let is_mixed = self.options.has(Device::Vrdma) && self.options.has(Device::Rxe);
        is_mixed.then(|| dir.guest_file(&guest_name(self.options.first_rank), GuestFile::Cable))
    }

    /// What `lab-init` needs to know, as words of the form NAME=VALUE.
    pub fn variables(&self, rank: u8) -> String {
        let (LabOptions { devices, ports, .. }, guests) = (&self.options, self.options.guests());
        let mut words = format!(
            "VRDMA_RANK={rank} VRDMA_GUESTS={guests} VRDMA_DEVICES={devices} VRDMA_PORTS={ports}"
        );
        if self.options.first_rank > 0 || !self.options.uplink.is_empty() {
            words += &format!(" VRDMA_RANKS={RANKS}");
        }
        if self.options.provider == Some(Provider::Stock) {
            words += " VRDMA_PROVIDER=stock";
        }
        if self.options.artifacts.is_some() {
            words += " VRDMA_CRASHES=keep";
        }
        let share = self.options.share.as_os_str().as_encoded_bytes();
        if share.len() <= LONGEST_SHARE {
            words += " VRDMA_SHARE=";
            words.extend(share.iter().map(|byte| format!("{byte:02x}")));
        }
        words
    }

    pub fn daemon_command_line(&self, dir: &LabDir) -> Vec<String> {
        let mut words = vec![own_program().display().to_string(), "serve".into()];
        for socket in self.vhost_sockets(dir) {
            words.extend(["--socket-path".into(), socket.display().to_string()]);
        }
        words.extend(["--ports".into(), self.options.ports.to_string()]);
        words.extend([
            "--control".into(),
            dir.control_socket().display().to_string(),
        ]);
        if let Some(profile) = self.options.profile {
            words.extend(["--profile".into(), profile.to_string()]);
        }
        let link_layers = self.options.link_layer.iter();
        words.extend(link_layers.map(|link_layer| format!("--link-layer={link_layer}")));
        words.extend(self.options.sm.map(|sm| format!("--sm={sm}")));
        let cables = self.options.infiniband_ports();
        words.extend(
            (cables > DEFAULT_SWITCH_PORTS.into()).then(|| format!("--switch-ports={cables}")),
        );
        let cable = self
            .cable(dir)
            .map(|path| format!("stream:{}", path.display()));
        let uplinks = self.options.uplink.iter().map(ToString::to_string);
        words.extend(
            uplinks
                .chain(cable)
                .map(|uplink| format!("--uplink={uplink}")),
        );
        words.extend(self.options.wire.then(|| "--wire".into()));
        words.extend(self.options.sanitize.then(|| "--sanitize".into()));
        let also = self.options.sanitize_also.iter();
        words.extend(also.map(|kind| format!("--sanitize-also={kind}")));
        let suppressions = self.options.suppress.iter();
        words.extend(suppressions.map(|which| format!("--suppress={which}")));
        words.extend(self.options.serve_arg.iter().cloned());
        words
    }
}

pub fn guest_name(rank: u8) -> String {
    format!("g{rank}")
}

/// It does not open what is there: a pipe's reader would take the closing for the end.
fn check_writable(file: &Path) -> io::Result<()> {
    match fs::metadata(file) {
        Ok(status) if status.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
        Ok(_) => Ok(access(file, Access::WRITE_OK)?),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            File::create(file)?;
            fs::remove_file(file.canonicalize()?)
        }
        Err(error) => Err(error),
    }
}
