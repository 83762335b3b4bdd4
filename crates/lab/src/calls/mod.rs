//! Answers `vrdma` in the guests. The calls come over the agent's port, which only a lab's guests have.

mod barrier;

use std::collections::BTreeSet;
use std::process::{Command, Output, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender, TrySendError};
use std::{io, thread};

use parking_lot::Mutex;

use self::barrier::{Barriers, Release};
use crate::agent::Caller;
use crate::clock::POLL;
use crate::error::Error;
use crate::process::{dependent_command, own_program, shell_status};
use crate::registry::LabDir;

const CONTROL_COMMANDS: [&str; 5] = ["link", "fault", "reset", "why", "status"];
const LAB_COMMANDS: [&str; 4] = ["kill", "pause", "resume", "wait-listen"];
/// Guests are untrusted, and the other options would lead them to another lab or socket.
const OPTIONS: [&str; 6] = [
    "--json",
    "--clear",
    "--take-misuses",
    "--timeout",
    "--help",
    "-h",
];
const MAX_QUEUED: usize = 1024;
/// Those of `lab` run side by side, since one may wait for what another brings about.
const MAX_LAB_COMMANDS: usize = 256;

const USAGE: &str = "in a guest, give `barrier NAME`, `link`, `fault`, `reset`, `why`, `status`, \
    `lab wait-listen`, `lab kill`, `lab pause` or `lab resume`";

pub struct Calls {
    barriers: Mutex<Barriers<Caller>>,
    lab: String,
    /// The guest and the channel of each caller that waits for a command of `lab`.
    waiting: Arc<Mutex<BTreeSet<(String, u32)>>>,
    /// Leads to the thread that runs control commands, one at a time. Soft-RoCE has none.
    control: Option<SyncSender<(Caller, Vec<String>)>>,
}

impl Calls {
    pub fn new(guests: Vec<String>, dir: &LabDir, has_daemon: bool) -> Self {
        let control = has_daemon.then(|| {
            let socket = dir.control_socket();
            let (sender, queue) = mpsc::sync_channel::<(Caller, Vec<String>)>(MAX_QUEUED);
            thread::spawn(move || {
                for (caller, words) in queue {
                    answer(
                        &caller,
                        vrdma(&words).env("VRDMA_CONTROL", &socket).output(),
                    );
                }
            });
            sender
        });
        Self {
            barriers: Mutex::new(Barriers::new(guests)),
            lab: dir.name().into(),
            waiting: Arc::default(),
            control,
        }
    }

    /// `words` start with the program's name. This never waits.
    pub fn serve(&self, guest: &str, caller: Caller, words: &[u8]) {
        let text = String::from_utf8_lossy(words);
        let words: Vec<_> = text.split_terminator('\0').skip(1).collect();
        match words[..] {
            ["barrier", name] if !name.starts_with('-') => {
                release(self.barriers.lock().reach(guest, name, caller));
            }
            ["--help" | "-h"] | ["barrier", "--help" | "-h"] => {
                caller.answer(format!("{USAGE}\n").as_bytes(), b"", 0);
            }
            [command, ..] if CONTROL_COMMANDS.contains(&command) => {
                if check_options(&caller, &words) {
                    self.queue(caller, &words);
                }
            }
            ["lab", command, ..] if LAB_COMMANDS.contains(&command) => {
                if check_options(&caller, &words) {
                    self.start(guest, caller, &words);
                }
            }
            _ => refuse(&caller, USAGE, 2),
        }
    }

    fn start(&self, guest: &str, caller: Caller, words: &[&str]) {
        let (waiting, key) = (
            Arc::clone(&self.waiting),
            (guest.to_owned(), caller.channel),
        );
        if waiting.lock().len() >= MAX_LAB_COMMANDS || !waiting.lock().insert(key.clone()) {
            return refuse(&caller, "too many commands are waiting for the lab", 1);
        }
        let mut command = vrdma(words);
        command.args(["--name", &self.lab]).stdin(Stdio::null());
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        thread::spawn(move || {
            // These say so little that their pipes never fill.
            let output = command.spawn().and_then(|mut child| {
                while child.try_wait()?.is_none() {
                    if !waiting.lock().contains(&key) {
                        child.kill()?;
                    }
                    thread::sleep(POLL);
                }
                child.wait_with_output()
            });
            if waiting.lock().remove(&key) {
                answer(&caller, output);
            }
        });
    }

    fn queue(&self, caller: Caller, words: &[&str]) {
        let Some(control) = &self.control else {
            return refuse(&caller, &Error::NoDaemon.to_string(), 1);
        };
        let words = words.iter().map(|&word| word.into()).collect();
        if let Err(TrySendError::Full((caller, _))) = control.try_send((caller, words)) {
            refuse(&caller, "too many commands are waiting for the daemon", 1);
        }
    }

    /// One of a guest's callers has gone, or with `None` all have.
    pub fn hang_up(&self, guest: &str, channel: Option<u32>) {
        let has_gone = |own| channel.is_none_or(|channel| channel == own);
        (self.barriers.lock()).withdraw(guest, |caller: &Caller| has_gone(caller.channel));
        (self.waiting.lock()).retain(|(name, own)| name != guest || !has_gone(*own));
    }

    /// The guest will reach no barrier. `why` follows its name in a sentence.
    pub fn lose(&self, guest: &str, why: &'static str) {
        release(self.barriers.lock().lose(guest, why));
    }

    /// The guest has been started anew.
    pub fn regain(&self, guest: &str) {
        self.barriers.lock().regain(guest);
    }
}

/// Refuses the call, and returns false, if it has an option that is not for guests.
fn check_options(caller: &Caller, words: &[&str]) -> bool {
    let mut options = words.iter().filter_map(|word| word.split('=').next());
    let forbidden = options.find(|word| word.starts_with('-') && !OPTIONS.contains(word));
    if let Some(option) = forbidden {
        let message = format!("{option} is no option in a guest, which has only its own lab");
        refuse(caller, &message, 2);
    }
    forbidden.is_none()
}

fn vrdma(words: &[impl AsRef<std::ffi::OsStr>]) -> Command {
    let mut command = dependent_command(own_program());
    command.args(words);
    command
}

fn answer(caller: &Caller, output: io::Result<Output>) {
    match output {
        Ok(output) => caller.answer(&output.stdout, &output.stderr, shell_status(output.status)),
        Err(error) => refuse(caller, &format!("the host cannot run it: {error}"), 1),
    }
}

fn release(callers: Vec<Release<Caller>>) {
    for (caller, result) in callers {
        match result {
            Ok(()) => caller.answer(b"", b"", 0),
            Err(message) => refuse(&caller, &message, 1),
        }
    }
}

fn refuse(caller: &Caller, message: &str, status: u8) {
    caller.answer(b"", format!("vrdma: {message}\n").as_bytes(), status);
}
