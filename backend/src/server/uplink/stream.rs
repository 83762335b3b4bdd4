//! A Unix socket for QEMU's `-netdev stream`. Each frame follows its length, in four bytes.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io::Errno;

use super::Link;
use crate::engine::{Frames, Medium, Uplink, UplinkDrop, UplinkReceiver};
use crate::server::{BACK_OFF, Group, SocketFile};

const LENGTH_BYTES: usize = 4;
/// What QEMU itself takes. Any more means that the two ends have lost step.
const LONGEST_FRAME: usize = 68 << 10;
/// From so many bytes that wait for a peer on, QPs wait too.
const PAUSE_BYTES: usize = 256 << 10;
/// From here on, frames are dropped.
const MAX_BYTES: usize = 4 << 20;
/// No QP waits for a peer that has taken nothing for this long.
const STALL: Duration = Duration::from_secs(1);

pub struct Stream {
    listener: UnixListener,
    outputs: [Mutex<Option<Output>>; 64],
    /// A bit for each of those that is there.
    connected: AtomicU64,
    /// Tells the reading thread that an output has a backlog.
    backlog: OwnedFd,
}

/// The sending half of a connection.
struct Output {
    socket: Arc<UnixStream>,
    waiting: VecDeque<u8>,
    last_progress: Instant,
}

/// The other half.
struct Input {
    peer: u8,
    socket: Arc<UnixStream>,
    buffer: Box<[u8]>,
    filled: usize,
}

impl Output {
    /// An error shows when the connection is next read.
    fn flush(&mut self) {
        while !self.waiting.is_empty()
            && let Ok(written @ 1..) = (&*self.socket).write(self.waiting.as_slices().0)
        {
            self.waiting.drain(..written);
            self.last_progress = Instant::now();
        }
    }
}

impl Input {
    /// Hands over the frames that have come whole. An error ends the connection.
    fn read(&mut self, receiver: &mut UplinkReceiver) -> io::Result<()> {
        self.filled += match (&*self.socket).read(&mut self.buffer[self.filled..]) {
            Ok(0) => return Err(io::Error::other("it has closed the connection")),
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                0
            }
            read => read?,
        };
        let (mut frames, mut rest, mut result) = (Vec::new(), &self.buffer[..self.filled], Ok(()));
        while let Some((length, body)) = rest.split_first_chunk::<LENGTH_BYTES>() {
            let length = u32::from_be_bytes(*length) as usize;
            if length > LONGEST_FRAME {
                let problem = format!("its length is given as {length} bytes");
                (receiver.uplink()).count_drop(UplinkDrop::Malformed, 1, &problem);
                result = Err(io::Error::other(format!(
                    "it has sent a frame, and {problem}"
                )));
                break;
            }
            let Some((frame, after)) = body.split_at_checked(length) else {
                break;
            };
            frames.push(frame);
            rest = after;
        }
        receiver.receive(self.peer, &frames);
        let left = rest.len();
        self.buffer.copy_within(self.filled - left..self.filled, 0);
        self.filled = left;
        result
    }
}

impl Stream {
    pub fn listen(path: &Path, group: Option<&Group>) -> Result<(Self, SocketFile), String> {
        let (listener, file) = SocketFile::listen(path, group).map_err(|error| {
            format!("{error} (the daemon listens here, so QEMU needs server=off)")
        })?;
        let backlog = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let stream = Self {
            listener,
            outputs: std::array::from_fn(|_| Mutex::default()),
            connected: AtomicU64::new(0),
            backlog: backlog.map_err(|error| error.to_string())?,
        };
        Ok((stream, file))
    }

    fn output(&self, peer: u8) -> &Mutex<Option<Output>> {
        &self.outputs[usize::from(peer)]
    }

    fn accept(&self) -> io::Result<Input> {
        let socket = Arc::new(self.listener.accept()?.0);
        socket.set_nonblocking(true)?;
        let peer = (0..64).find(|peer| self.peers() & 1 << peer == 0);
        let peer = peer.ok_or_else(|| io::Error::other("it has 64 connections already"))?;
        *self.output(peer).lock() = Some(Output {
            socket: Arc::clone(&socket),
            waiting: VecDeque::new(),
            last_progress: Instant::now(),
        });
        self.connected.fetch_or(1 << peer, Ordering::Release);
        Ok(Input {
            peer,
            socket,
            buffer: vec![0; 2 * LONGEST_FRAME].into(),
            filled: 0,
        })
    }

    /// Returns what has happened to the listener, and to each input.
    fn wait(&self, inputs: &[Input]) -> io::Result<(bool, Vec<PollFlags>)> {
        let wanted = |input: &Input| {
            let output = self.output(input.peer).lock();
            match output.as_ref().is_some_and(|it| !it.waiting.is_empty()) {
                true => PollFlags::IN | PollFlags::OUT,
                false => PollFlags::IN,
            }
        };
        let mut fds = vec![
            PollFd::new(&self.listener, PollFlags::IN),
            PollFd::new(&self.backlog, PollFlags::IN),
        ];
        fds.extend(
            inputs
                .iter()
                .map(|input| PollFd::new(&input.socket, wanted(input))),
        );
        match poll(&mut fds, None) {
            Err(Errno::INTR) => {}
            result => _ = result?,
        }
        if !fds[1].revents().is_empty() {
            rustix::io::read(&self.backlog, &mut [0; 8])?;
        }
        let events = fds[2..].iter().map(PollFd::revents).collect();
        Ok((!fds[0].revents().is_empty(), events))
    }
}

impl Link for Stream {
    fn read(&self, receiver: &mut UplinkReceiver) -> io::Error {
        let mut inputs = Vec::new();
        loop {
            let (has_caller, mut events) = match self.wait(&inputs) {
                Ok((has_caller, events)) => (has_caller, events.into_iter()),
                Err(error) => return error,
            };
            inputs.retain_mut(|input: &mut Input| {
                let events = events.next().unwrap_or(PollFlags::empty());
                if events.contains(PollFlags::OUT) {
                    (self.output(input.peer).lock().iter_mut()).for_each(Output::flush);
                }
                let read = (!(events - PollFlags::OUT).is_empty()).then(|| input.read(receiver));
                let Some(Err(error)) = read else { return true };
                log::info!("a stream uplink's peer {} has gone: {error}", input.peer);
                self.connected
                    .fetch_and(!(1 << input.peer), Ordering::Release);
                *self.output(input.peer).lock() = None;
                false
            });
            match has_caller.then(|| self.accept()) {
                Some(Ok(input)) => inputs.push(input),
                Some(Err(error)) => {
                    log::warn!("a stream uplink cannot accept a peer: {error}");
                    thread::sleep(BACK_OFF);
                }
                None => {}
            }
        }
    }
}

impl Medium for Stream {
    fn peers(&self) -> u64 {
        self.connected.load(Ordering::Acquire)
    }

    fn relays(&self) -> bool {
        true
    }

    fn has_room(&self, peer: u8) -> bool {
        (self.output(peer).lock().as_ref()).is_none_or(|output| {
            output.waiting.len() < PAUSE_BYTES || output.last_progress.elapsed() > STALL
        })
    }

    fn send(&self, peer: u8, frames: &Frames, uplink: &Uplink) {
        let Some(output) = &mut *self.output(peer).lock() else {
            return uplink.count_drop(UplinkDrop::NoPeer, frames.count(), "");
        };
        if output.waiting.len() >= MAX_BYTES {
            return uplink.count_drop(UplinkDrop::NoRoom, frames.count(), "");
        }
        let had_backlog = !output.waiting.is_empty();
        for frame in frames.iter() {
            let length = u32::try_from(frame.len()).unwrap_or(u32::MAX);
            output.waiting.extend(length.to_be_bytes());
            output.waiting.extend(frame);
        }
        if !had_backlog {
            output.last_progress = Instant::now();
            output.flush();
            if !output.waiting.is_empty() {
                // It fails only if the count is full, and then the thread has been told.
                let _ = rustix::io::write(&self.backlog, &1_u64.to_ne_bytes());
            }
        }
    }
}
