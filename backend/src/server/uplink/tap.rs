//! A TAP interface of the host's, which a bridge can join to anything else.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::OpenOptionsExt;

use rustix::event::{PollFd, PollFlags, poll};

use super::Link;
use crate::engine::{Frames, MAX_FRAME_BYTES, Medium, Uplink, UplinkDrop, UplinkReceiver};
use crate::server::os;

/// The most frames that are read before they are handed over.
const BATCH: usize = 16;

pub struct Tap(File);

impl Tap {
    pub fn attach(name: &str) -> Result<Self, String> {
        let cure = format!("make one with `sudo ip tuntap add {name} mode tap user $USER`");
        // Root would get a new interface for a mistyped name, and that leads nowhere.
        nix::net::if_::if_nametoindex(name)
            .map_err(|_| format!("there is no such interface; {cure}"))?;
        let mut options = File::options();
        let options = options
            .read(true)
            .write(true)
            .custom_flags(libc::O_NONBLOCK);
        let file = options.open("/dev/net/tun");
        let file = file.map_err(|error| format!("cannot open /dev/net/tun: {error}"))?;
        match os::attach_tap(&file, name) {
            Ok(()) => Ok(Self(file)),
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                Err("another process has it open; give each a TAP interface of its own".into())
            }
            Err(error) => Err(format!(
                "it is not a TAP interface of yours: {error}; {cure}"
            )),
        }
    }
}

impl Link for Tap {
    fn read(&self, receiver: &mut UplinkReceiver) -> io::Error {
        // A longer frame is cut off, and must not pass for one that fits.
        let mut buffers = vec![[0; MAX_FRAME_BYTES + 1]; BATCH];
        loop {
            let mut frames = Vec::new();
            for buffer in &mut buffers {
                match (&self.0).read(buffer) {
                    Ok(length) => frames.push(&buffer[..length.min(buffer.len())]),
                    Err(error)
                        if matches!(
                            error.kind(),
                            ErrorKind::WouldBlock | ErrorKind::Interrupted
                        ) =>
                    {
                        break;
                    }
                    Err(error) => return error,
                }
            }
            match frames.is_empty() {
                // Any error shows in the next read.
                true => drop(poll(&mut [PollFd::new(&self.0, PollFlags::IN)], None)),
                false => receiver.receive(0, &frames),
            }
        }
    }
}

impl Medium for Tap {
    fn peers(&self) -> u64 {
        1
    }

    fn send(&self, _: u8, frames: &Frames, uplink: &Uplink) {
        for error in frames
            .iter()
            .filter_map(|frame| (&self.0).write(frame).err())
        {
            match error.raw_os_error() {
                Some(libc::EIO) => {
                    uplink.count_drop(UplinkDrop::SendFailed, 1, "the interface is down")
                }
                Some(libc::EAGAIN) => uplink.count_drop(UplinkDrop::NoRoom, 1, ""),
                _ => uplink.count_drop(UplinkDrop::SendFailed, 1, error),
            }
        }
    }
}
