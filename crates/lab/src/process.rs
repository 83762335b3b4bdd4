//! Host processes that never outlive the lab.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};

use crate::clock::wait_until;
use crate::confine::forbid_privileged_files;
use crate::error::{Context, Error, Result};
use crate::slice::{GUEST_SLICE, request_slice};

/// How long a process has between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(5);

/// `PATH` with the folders that Debian leaves out of an ordinary user's.
pub fn search_path() -> OsString {
    let mut path = env::var_os("PATH").unwrap_or_default();
    path.push(":/usr/sbin:/sbin");
    path
}

/// Finds a program as the shell would.
pub fn find_program(name: &Path) -> Option<PathBuf> {
    which::which_in(
        name,
        Some(search_path()),
        env::current_dir().unwrap_or_default(),
    )
    .ok()
}

/// This very program, even if a new build has replaced its file since it started.
pub fn own_program() -> PathBuf {
    let installed = env::current_exe().ok().filter(|path| path.exists());
    installed.unwrap_or_else(|| format!("/proc/{}/exe", std::process::id()).into())
}

/// Fails, naming the package to install, unless the program is there.
pub fn require(program: &str, package: &'static str) -> Result<PathBuf> {
    find_program(program.as_ref()).ok_or_else(|| Error::MissingTool {
        program: program.into(),
        package,
    })
}

/// A command whose process is killed when the thread that starts it ends, however it ends.
#[allow(unsafe_code)]
pub fn dependent_command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    // SAFETY: only the child can ask for a death signal, so this must run between fork and exec.
    // It is one system call, which neither allocates nor takes a lock.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    command
}

/// The status that a shell would report.
pub fn shell_status(status: ExitStatus) -> u8 {
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    code.and_then(|code| code.try_into().ok()).unwrap_or(1)
}

/// A process in the background, which is ended on drop.
pub struct Service {
    child: Child,
}

impl Service {
    /// Starts `command_line` with its output added to `log`, out of reach of the terminal's Ctrl-C.
    pub fn start(command_line: &[String], log: &Path) -> Result<Self> {
        let mut command = dependent_command(&command_line[0]);
        command.stdin(Stdio::null());
        Self::spawn(command, command_line, log)
    }

    /// The same for a QEMU, through which a guest writes to the share.
    #[expect(unsafe_code)]
    pub fn start_confined(
        command_line: &[String],
        log: &Path,
        input: Option<&File>,
    ) -> Result<Self> {
        let mut command = dependent_command(&command_line[0]);
        let input = input
            .map(File::try_clone)
            .transpose()
            .context("QEMU's input")?;
        command.stdin(input.map_or_else(Stdio::null, Stdio::from));
        let shorten = || {
            request_slice(GUEST_SLICE);
            Ok(())
        };
        // SAFETY: only a thread that exists before QEMU's others can pass a slice on to them, so this
        // must run between fork and exec. It only makes system calls.
        unsafe { command.pre_exec(shorten) };
        forbid_privileged_files(&mut command).context("making a seccomp filter")?;
        Self::spawn(command, command_line, log)
    }

    fn spawn(mut command: Command, command_line: &[String], log: &Path) -> Result<Self> {
        let output = File::options().create(true).append(true).open(log);
        let output = output.context(log.display())?;
        let child = command
            .args(&command_line[1..])
            .stdout(output.try_clone().context(log.display())?)
            .stderr(output)
            .process_group(0)
            .spawn()
            .context(&command_line[0])?;
        Ok(Self { child })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// How it ended, if it has.
    pub fn ended(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    /// How it ended, if by a fault of its own and not because somebody ended it.
    pub fn crashed(&mut self) -> Option<ExitStatus> {
        use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS};
        const PANICKED: i32 = 101;
        self.ended().filter(|status| {
            matches!(
                status.signal(),
                Some(SIGABRT | SIGBUS | SIGFPE | SIGILL | SIGSEGV | SIGSYS)
            ) || status.code() == Some(PANICKED)
        })
    }

    /// Ends it without waiting for its consent.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if self.ended().is_none() {
            let _ = kill_process(Pid::from_child(&self.child), Signal::TERM);
        }
        wait_until(GRACE, || self.ended().is_some());
        self.kill();
    }
}
