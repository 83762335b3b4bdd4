//! Serves the engine's devices to virtual machines, over vhost-user.
//!
//! | module | job |
//! | --- | --- |
//! | `socket` | listening sockets, and the files that name them |
//! | `slots` | slots, and the names and addresses that follow from them |
//! | `connection` | one front end's vhost-user session |
//! | `guest` | a device's life: running, paused, rebooted |
//! | `queues`, `vring` | commands and events on the virtqueues |
//! | `goodbye` | why a driver has reset its device |
//! | `firmware` | turns away a virtiofs driver |
//! | `truncation` | survives a memory file that shrinks |
//! | `uplink` | stream sockets, VXLAN and TAP |
//! | `sandbox` | seccomp and Landlock |
//! | `os` | what needs the C library |

mod connection;
mod firmware;
mod goodbye;
mod guest;
mod os;
mod queues;
mod sandbox;
mod slots;
mod socket;
mod truncation;
mod uplink;
mod vring;

use std::collections::HashMap;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::thread::{self, Scope};
use std::time::Duration;

use log::{info, warn};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit, setrlimit};
use vhost::vhost_user::Listener;
use vhost_user_backend::ShutdownHandle;

pub use sandbox::{SandboxError, confine};
pub use socket::{Group, Socket, SocketError, SocketFile};
pub use uplink::{OpenUplink, UplinkError};

use crate::config::Config;
use crate::engine::Engine;
use connection::Connection;
use slots::{DeviceFactory, Slots};

/// How long to wait before accepting again, after descriptors or threads ran out.
const BACK_OFF: Duration = Duration::from_millis(100);

/// Why the server can't start or go on.
#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    /// The guests of two sockets would have the same identity.
    #[error("the guests of {0} and {1} would have the same name or addresses; rename one socket")]
    SameIdentity(String, String),
    /// A system call failed.
    #[error("cannot wait for guests: {0}")]
    Io(#[from] io::Error),
}

/// Accepts guests on any number of sockets.
pub struct Server {
    sockets: Vec<Socket>,
    slots: Arc<Slots>,
}

/// What closes each connection that is open.
type OpenConnections = Mutex<HashMap<u64, ShutdownHandle>>;

impl Server {
    /// Checks that the sockets can be told apart. It starts no thread, so the
    /// process can still be confined.
    pub fn new(sockets: Vec<Socket>, config: Config) -> Result<Self, ServerError> {
        for (index, socket) in sockets.iter().enumerate() {
            let same = |other: &&Socket| slots::collide(&other.name, &socket.name);
            if let Some(other) = sockets[..index].iter().find(same) {
                return Err(ServerError::SameIdentity(
                    other.to_string(),
                    socket.to_string(),
                ));
            }
        }
        let names: Vec<_> = sockets.iter().map(|socket| socket.name.as_str()).collect();
        let slots = Arc::new(Slots::new(config, &names));
        truncation::install_handler()?;
        allow_many_descriptors();
        Ok(Self { sockets, slots })
    }

    /// Serves guests until `stop` can be read, and then disconnects them.
    pub fn run(self, engine: &Engine, stop: BorrowedFd) -> Result<(), ServerError> {
        let mut listeners = Vec::new();
        for socket in &self.sockets {
            listeners.push(Listener::from(socket.listener.try_clone()?));
            info!("listening on {socket}");
        }
        let open = OpenConnections::default();
        thread::scope(|scope| {
            let result = self.accept_until(stop, |index, id| {
                let factory = DeviceFactory::new(&self.slots, &self.sockets[index].name, engine);
                let connection = Connection::accept(&mut listeners[index], factory)?;
                supervise(scope, &open, id, connection)
            });
            open.lock().values().for_each(ShutdownHandle::shutdown);
            result
        })
    }

    fn accept_until(
        &self,
        stop: BorrowedFd,
        mut accept: impl FnMut(usize, u64) -> io::Result<()>,
    ) -> Result<(), ServerError> {
        let mut fds: Vec<_> = (self.sockets.iter())
            .map(|socket| PollFd::new(&socket.listener, PollFlags::IN))
            .chain([PollFd::new(&stop, PollFlags::IN)])
            .collect();
        let mut accepted = 0;
        loop {
            match poll(&mut fds, None) {
                Err(Errno::INTR) => continue,
                result => result.map_err(io::Error::from)?,
            };
            for (index, fd) in fds.iter().enumerate().rev() {
                if fd.revents().is_empty() {
                    continue;
                }
                let Some(socket) = self.sockets.get(index) else {
                    return Ok(());
                };
                accepted += 1;
                if let Err(error) = accept(index, accepted) {
                    warn!("{socket}: cannot accept a guest: {error}; raise `ulimit -n` or `-u`");
                    thread::sleep(BACK_OFF);
                }
            }
        }
    }
}

/// Waits for the connection's end on a thread of its own.
fn supervise<'scope>(
    scope: &'scope Scope<'scope, '_>,
    open: &'scope OpenConnections,
    id: u64,
    connection: Connection,
) -> io::Result<()> {
    open.lock()
        .extend(connection.closer().map(|closer| (id, closer)));
    let spawned = thread::Builder::new()
        .name("connection".into())
        .spawn_scoped(scope, move || {
            connection.wait();
            open.lock().remove(&id);
        });
    if spawned.is_err() {
        open.lock().remove(&id);
    }
    spawned.map(drop)
}

/// A guest takes over a dozen descriptors, and the usual soft limit is only 1024.
fn allow_many_descriptors() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    if let Err(error) = setrlimit(Resource::Nofile, limit) {
        warn!("cannot raise the limit on open files: {error}");
    }
}
