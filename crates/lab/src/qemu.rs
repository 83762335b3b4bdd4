//! A guest's QEMU command line.

use std::path::Path;

use serde_json::Value;

use crate::options::{Accel, Device};
use crate::plan::{Plan, guest_name};
use crate::registry::{GuestFile, LabDir};

/// `loglevel=5` puts warnings on the console. A panic reboots, which ends the commands that ran.
/// The rest saves time under emulation, or keeps a busy host from looking like broken timers.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 loglevel=5 printk.time=1 panic=-1 \
    cryptomgr.notests mitigations=off no_timer_check tsc=reliable";

/// These go by a clock that runs on while QEMU is stopped or the host sleeps, and a module cannot
/// excuse that time as `lab_guest.c` does for the detector of soft lock-ups.
const NO_STALL_REPORTS: &str =
    "nmi_watchdog=0 rcupdate.rcu_cpu_stall_suppress=1 workqueue.watchdog_thresh=0";

const ADAPTER: &str = "vhost-user-fs-pci";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Start {
    Boot,
    /// Boots a guest that is to become a snapshot. Its memory is QEMU's standard input.
    ToSave,
    /// Waits for a snapshot and for its adapter, with the memory likewise.
    FromSnapshot,
}

/// The part of the command line that a snapshot depends on.
pub fn saved_machine(plan: &Plan, dir: &LabDir) -> Vec<String> {
    let mut words = command_line(plan, dir, plan.options.first_rank, Start::ToSave);
    words
        .retain(|word| !word.contains(&escaped(dir.path())) && !word.starts_with("local,id=share"));
    let clock = clock(plan);
    words.iter().map(|word| word.replace(&clock, "")).collect()
}

/// The arguments of `device_add` for what [`Start::FromSnapshot`] leaves out.
pub fn first_adapter() -> Value {
    let properties = adapter(0).into_iter().chain([("driver", ADAPTER.into())]);
    properties.collect()
}

fn adapter(index: u8) -> [(&'static str, String); 4] {
    [
        ("id", format!("vrdma{index}")),
        ("bus", format!("port{index}")),
        ("chardev", format!("rdma{index}")),
        ("tag", "vrdma".into()),
    ]
}

fn clock(plan: &Plan) -> String {
    (plan.tsc_khz).map_or_else(String::new, |rate| format!(" tsc_early_khz={rate}"))
}

pub fn command_line(plan: &Plan, dir: &LabDir, rank: u8, start: Start) -> Vec<String> {
    let words = vec![plan.options.qemu.path.display().to_string()];
    let mut line = CommandLine {
        plan,
        dir,
        rank,
        start,
        // Labs with any first rank share a snapshot.
        name: guest_name(if start == Start::ToSave { 0 } else { rank }),
        words,
    };
    line.machine();
    line.kernel();
    line.storage();
    line.control();
    match plan.options.device_of(rank) {
        Device::Vrdma => line.vrdma(),
        Device::Rxe => line.ethernet(),
    }
    let extra = plan
        .options
        .qemu_arg
        .iter()
        .map(|word| word.replace("{guest}", &line.name));
    line.words.extend(extra);
    line.words
}

/// A path as the value of a property, where a comma would end it.
fn escaped(path: &Path) -> String {
    path.display().to_string().replace(',', ",,")
}

struct CommandLine<'a> {
    plan: &'a Plan,
    dir: &'a LabDir,
    rank: u8,
    start: Start,
    name: String,
    words: Vec<String>,
}

impl CommandLine<'_> {
    fn add(&mut self, option: &str, value: impl ToString) {
        self.words.extend([option.into(), value.to_string()]);
    }

    fn file(&self, file: GuestFile) -> String {
        escaped(&self.dir.guest_file(&self.name, file))
    }

    fn listen(&mut self, id: &str, file: GuestFile) {
        self.add(
            "-chardev",
            format!("socket,id={id},path={},server=on,wait=off", self.file(file)),
        );
    }

    fn machine(&mut self) {
        let options = &self.plan.options;
        let (accel, cpu) = match self.plan.accel {
            Accel::Kvm => ("kvm", "host"),
            // Five-level paging and byte-wise string copies are slow to emulate.
            // Linux 6.1 crashes at boot on a processor that has FSRM without ERMS.
            Accel::Tcg => ("tcg", "max,la57=off,erms=off,fsrm=off"),
        };
        self.words
            .extend(["-nodefaults", "-no-user-config"].map(String::from));
        self.add("-name", self.name.clone());
        self.add("-display", "none");
        self.add(
            "-machine",
            "q35,memory-backend=mem,sata=off,smbus=off,i8042=off",
        );
        self.add("-accel", accel);
        self.add("-cpu", cpu);
        // The emulator drops the guest's locks and barriers on a machine that can have only one
        // processor, and the daemon is a second one.
        let cpus = options.cpus;
        self.add("-smp", format!("{cpus},maxcpus={}", cpus.max(2)));
        self.add("-m", format!("{}M", options.memory));
        let backend = match self.start {
            Start::Boot => "memfd",
            Start::ToSave | Start::FromSnapshot => "file,mem-path=/proc/self/fd/0",
        };
        let size = options.memory;
        self.add(
            "-object",
            format!("memory-backend-{backend},id=mem,size={size}M,share=on"),
        );
        self.add("-device", "pcie-root-port,id=port0,chassis=1");
        self.add("-device", "pcie-root-port,id=spare0,chassis=2");
        for index in 1..options.devices {
            let chassis = index + 2;
            self.add(
                "-device",
                format!("pcie-root-port,id=port{index},chassis={chassis},io-reserve=0"),
            );
        }
        match self.start {
            Start::Boot => {}
            Start::ToSave => self.add("-action", "reboot=shutdown"),
            Start::FromSnapshot => self.add("-incoming", "defer"),
        }
    }

    fn kernel(&mut self) {
        let Plan { options, image, .. } = self.plan;
        let device = match options.device_of(self.rank) {
            Device::Vrdma => "vrdma0",
            Device::Rxe => "rxe0",
        };
        let clock = clock(self.plan);
        let mut variables = format!("VRDMA_DEVICE={device}");
        // A guest from a snapshot has its own when it reboots.
        if self.start != Start::ToSave {
            variables += &format!(" {}", self.plan.variables(self.rank));
        }
        let extra = options.kernel_arg.join(" ");
        self.add("-kernel", image.kernel.display());
        self.add("-initrd", image.initramfs.display());
        self.add(
            "-append",
            format!("{KERNEL_ARGUMENTS} {NO_STALL_REPORTS}{clock} {variables} {extra}").trim_end(),
        );
    }

    fn storage(&mut self) {
        let image = &self.plan.image;
        let layers = (0..).map(|index| format!("layer{index}")).zip(&image.disks);
        let container = (image.container.iter()).map(|disk| ("container".into(), disk));
        for (id, disk) in layers.chain(container) {
            let file = escaped(disk);
            self.add(
                "-drive",
                format!("if=none,id={id},format=raw,readonly=on,file={file}"),
            );
            self.add("-device", format!("virtio-blk-pci,drive={id},serial={id}"));
        }
        let share = escaped(&self.plan.options.share);
        self.add(
            "-fsdev",
            format!("local,id=share,security_model=none,multidevs=remap,path={share}"),
        );
        self.add("-device", "virtio-9p-pci,fsdev=share,mount_tag=share");
        // Mapped, so that the host finds only plain files and folders there, which it may delete.
        let crashes = escaped(&self.dir.crashes());
        let readonly = self.plan.options.artifacts.as_ref().map_or("on", |_| "off");
        self.add(
            "-fsdev",
            format!(
                "local,id=crashes,security_model=mapped-file,readonly={readonly},path={crashes}"
            ),
        );
        self.add("-device", "virtio-9p-pci,fsdev=crashes,mount_tag=crashes");
    }

    fn control(&mut self) {
        self.add(
            "-chardev",
            format!(
                "file,id=console,append=on,path={}",
                self.file(GuestFile::Console)
            ),
        );
        self.add("-serial", "chardev:console");
        self.listen("debugcon", GuestFile::Debugcon);
        self.add("-device", "isa-debugcon,iobase=0xe9,chardev=debugcon");
        self.listen("agent", GuestFile::Agent);
        self.add("-device", "virtio-serial-pci,max_ports=4");
        self.add("-device", "virtserialport,chardev=agent,name=vrdma.agent");
        for (id, file) in [
            ("events", GuestFile::Events),
            ("lab", GuestFile::Monitor),
            ("qmp", GuestFile::Qmp),
        ] {
            self.listen(id, file);
            self.add("-mon", format!("chardev={id},mode=control"));
        }
    }

    /// The daemon numbers the adapters on one socket in the order in which QEMU makes them.
    fn vrdma(&mut self) {
        if self.start == Start::ToSave {
            return;
        }
        for index in 0..self.plan.options.devices {
            let socket = self.file(GuestFile::Vhost);
            self.add("-chardev", format!("socket,id=rdma{index},path={socket}"));
            if self.start == Start::Boot {
                let properties = adapter(index).map(|(name, value)| format!(",{name}={value}"));
                self.add("-device", format!("{ADAPTER}{}", properties.concat()));
            }
        }
    }

    /// Each port has a cable to the daemon. Without one, or with more ports than it has room for, each
    /// QEMU joins its guest's in a hub, with a cable from there to the daemon or to the first guest's.
    /// A hub swaps frames when its cable is full, which costs UC its messages.
    fn ethernet(&mut self) {
        /// The peers of one stream uplink.
        const MAX_CABLES: usize = 64;
        let options = &self.plan.options;
        let ports = options.devices * options.ports;
        let fits = usize::from(ports) * usize::from(options.guests()) <= MAX_CABLES;
        let direct = self.plan.cable(self.dir).filter(|_| fits);
        for port in 1..=ports {
            let mac = format!("52:54:00:00:{port:02x}:{:02x}", self.rank + 1);
            let nic = format!("virtio-net-pci,netdev=p{port},mac={mac},host_mtu=9000,romfile=");
            let netdev = match direct.as_deref().map(escaped) {
                Some(path) => {
                    format!("stream,id=p{port},server=off,addr.type=unix,addr.path={path}")
                }
                None => format!("hubport,id=p{port},hubid=0"),
            };
            self.add("-netdev", netdev);
            self.add("-device", nic);
        }
        if direct.is_some() {
            return;
        }
        let (first, rank) = (options.first_rank, self.rank);
        let (cables, server) = match self.plan.cable(self.dir) {
            Some(_) => (first..first + 1, "off"),
            None if rank == first => (first + 1..options.ranks().end, "on"),
            None => (rank..rank + 1, "off"),
        };
        for guest in cables.map(guest_name) {
            let path = escaped(&self.dir.guest_file(&guest, GuestFile::Cable));
            let address = format!("addr.type=unix,addr.path={path}");
            self.add(
                "-netdev",
                format!("stream,id=cable-{guest},server={server},{address}"),
            );
            self.add(
                "-netdev",
                format!("hubport,id=plug-{guest},hubid=0,netdev=cable-{guest}"),
            );
        }
    }
}
