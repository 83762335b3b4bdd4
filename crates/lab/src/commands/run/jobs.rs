//! What each guest of a `lab run` is to run.

use std::ffi::OsString;
use std::ops::Range;

use clap::{ArgAction, Args};

use crate::error::{Error, Result};
use crate::plan::guest_name;

#[derive(Args, Debug)]
pub struct Jobs {
    /// Run this shell command in one guest, in place of one COMMAND in all; may be repeated
    #[arg(
        long,
        num_args = 2,
        value_names = ["GUEST", "COMMAND"],
        action = ArgAction::Append,
        conflicts_with = "command"
    )]
    on: Vec<OsString>,
    /// The command, which runs as root in /share
    #[arg(last = true, required_unless_present = "on")]
    command: Vec<OsString>,
}

impl Jobs {
    /// By rank. A guest without a command is just there for the others.
    pub fn commands(&self, ranks: Range<u8>) -> Result<Vec<Option<Vec<OsString>>>> {
        let for_all = self.on.is_empty().then(|| self.command.clone());
        let mut commands = vec![for_all; ranks.len()];
        let names: Vec<_> = ranks.map(guest_name).collect();
        for [guest, script] in self.on.as_chunks().0 {
            let guest = guest.to_string_lossy().into_owned();
            let Some(rank) = names.iter().position(|name| *name == guest) else {
                let guests = names.join(", ");
                return Err(Error::NoGuest { guest, guests });
            };
            let command = vec!["/bin/sh".into(), "-c".into(), script.clone()];
            if commands[rank].replace(command).is_some() {
                return Err(Error::TwoCommands(guest));
            }
        }
        Ok(commands)
    }
}
