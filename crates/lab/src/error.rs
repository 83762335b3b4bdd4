//! What can go wrong in a lab.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// A failure, as one line that names the thing, the cause and the cure.
///
/// Longer evidence, such as the end of a console, is printed where it is found.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages are the documentation")]
pub enum Error {
    #[error("{what}: {source}")]
    Io { what: String, source: io::Error },
    #[error("{program} is not installed; install the package {package}")]
    MissingTool {
        program: String,
        package: &'static str,
    },
    #[error("{} is not a program; install the package qemu-system-x86, or give --qemu PATH", .0.display())]
    MissingQemu(PathBuf),
    #[error("cannot enter a namespace to build the image in ({0}); `vrdma doctor` gives the cure")]
    Namespace(String),
    #[error("building the {layer} layer failed; the whole log is {}", log.display())]
    Layer { layer: &'static str, log: PathBuf },
    #[error("no place for the cache; set HOME or XDG_CACHE_HOME")]
    NoCache,
    #[error("--kernel {0}: give one Debian suite, one built kernel tree, or .deb files")]
    Kernel(String),
    #[error("--container {}: {}", .0.display(), .1)]
    Container(PathBuf, String),
    /// What `lab unpack` found wrong with an image.
    #[error("{0}")]
    Unpack(String),
    #[error("--provider own: it does not build for the rdma-core of {0}; leave the option out")]
    NoOwnProvider(String),
    #[error("--provider own: a container brings its own providers; leave the option out")]
    ProviderInContainer,
    #[error("{} exists; move it away, or give another folder", .0.display())]
    DiskExists(PathBuf),
    #[error("--share {}: not a folder", .0.display())]
    Share(PathBuf),
    #[error("{} is not private to this user; remove it, or set XDG_RUNTIME_DIR", .0.display())]
    RuntimeDir(PathBuf),
    #[error("lab {0} is already up; run `vrdma lab down --name {0}`, or give another --name")]
    AlreadyUp(String),
    #[error("no lab is up; start one with `vrdma lab up`")]
    NoLab,
    #[error("lab {0} is not up; start it with `vrdma lab up --name {0}`")]
    NotUp(String),
    #[error("lab {0} is still booting; wait for `vrdma lab up` to return")]
    Booting(String),
    #[error("several labs are up ({0}); pick one with --name")]
    Ambiguous(String),
    #[error("labs are up that use the cache ({0}); take them down first")]
    CacheInUse(String),
    #[error("another `vrdma lab` is using the cache; wait for it to end")]
    CacheBusy,
    #[error("the lab has no guest {guest}; its guests are {guests}")]
    NoGuest { guest: String, guests: String },
    #[error("--on {0} is given twice; join its commands with `;` or `&`")]
    TwoCommands(String),
    #[error("lab {0} refused; only a lab from `vrdma lab up` restarts its processes")]
    NotRestartable(String),
    #[error("the lab has no daemon, since Soft-RoCE needs none")]
    NoDaemon,
    #[error("{name} {what}; the end of its log is above")]
    Died { name: String, what: String },
    #[error("{0} was reset or has stopped, and the command with it")]
    GuestLost(String),
    #[error("{0}")]
    Crashed(String),
    #[error("{0} has ended; `vrdma lab restart {0}` starts it again")]
    GuestEnded(String),
    #[error("every guest that had a command was killed, so none has passed")]
    AllKilled,
    #[error("nothing listened on {server} in {} s; if the server is slow, give a longer --timeout", limit.as_secs_f64())]
    NotListening { server: String, limit: Duration },
    #[error("{0}")]
    Snapshot(&'static str),
    #[error("{guest}: the kernel reported a fault: {line}")]
    KernelFault { guest: String, line: String },
    #[error("the command is longer than 1 MiB; put it in a file under --share")]
    CommandTooLong,
    #[error(
        "the command was still running in {guests} after {} s{}",
        limit.as_secs_f64(),
        if *after_failure { ", when it had failed elsewhere" } else { "; give a longer --timeout if it needs one" }
    )]
    Timeout {
        guests: String,
        limit: Duration,
        after_failure: bool,
    },
    #[error("the commands have ended, but --timeout passed before all their output was read")]
    OutputStuck,
    #[error("{} gave no answer in {} s; if it is stopped or in a debugger, continue it", .0, .1.as_secs())]
    NoAnswer(String, Duration),
    #[error("lab {0} ended without a report, so its kernels and its capture went unchecked")]
    NoReport(String),
    #[error("the sanitizer has found misuse; correct the program, or see --suppress")]
    Misuse,
    #[error("{0}, so the test did not meet the fault; correct the rule, or leave it out")]
    RuleNeverFired(vrdma_control::Fault),
    #[error("the daemon has ended, so nothing shows that the --fault rules have fired")]
    RulesUnchecked,
    #[error("the daemon has ended, and the capture lacks its last packets")]
    CaptureCut,
    #[error("--expect-rdma: there was no RDMA traffic; the programs may have fallen back to TCP")]
    NoTraffic,
    #[error("--artifacts {}: another lab is using it; give each lab its own folder", .0.display())]
    ArtifactsInUse(PathBuf),
    #[error("{} is too long for a socket; give a shorter --name or XDG_RUNTIME_DIR", .0.display())]
    LongSocketPath(PathBuf),
    #[error(
        "--profile, --link-layer, --sm, --uplink, --wire, --sanitize, --fault, --chaos and --capture are the daemon's work; use --device vrdma"
    )]
    NeedsDaemon,
    #[error("--device has {0} values; give one for all guests, or one for each of the {1}")]
    DeviceList(usize, u8),
    #[error("--first-rank leaves no addresses for the last guests; give {0} at most")]
    RankTooHigh(u8),
    #[error("Soft-RoCE has no InfiniBand; leave out --link-layer, or --device rxe")]
    RxeOnInfiniband,
    #[error(transparent)]
    LinkLayers(vrdma_control::SyntaxError),
    #[error("the lab has {0} InfiniBand ports, and a switch at most {most}; use fewer", most = vrdma_control::MAX_SWITCH_PORTS)]
    SwitchTooSmall(usize),
    #[error("{0} {1}: {2}")]
    Syntax(&'static str, String, vrdma_control::SyntaxError),
    #[error(transparent)]
    Control(#[from] vrdma_control::Error),
    #[error("stopped by signal {0}")]
    Signal(u8),
    /// What the process behind `lab up` reported.
    #[error("{0}")]
    Supervisor(String),
}

impl Error {
    /// The program's exit status, after timeout(1) and the shell where they have one.
    pub fn exit_status(&self) -> u8 {
        match self {
            Self::Timeout { .. } | Self::OutputStuck => 124,
            Self::Signal(signal) => 128 + signal,
            _ => 1,
        }
    }
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// A path behind the flag that gave it, as the thing that an error is about.
pub(crate) fn flag(name: &str, path: &Path) -> String {
    format!("{name} {}", path.display())
}

/// Names the thing that an I/O error is about.
pub(crate) trait Context<T> {
    fn context(self, what: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, what: impl Display) -> Result<T> {
        self.map_err(|source| Error::Io {
            what: what.to_string(),
            source: source.into(),
        })
    }
}
