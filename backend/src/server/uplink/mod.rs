//! The sockets and interfaces that carry uplinks' frames. Each is opened before the sandbox closes,
//! and read by a thread of its own.

mod stream;
mod tap;
mod vxlan;

use std::sync::Arc;
use std::{io, thread};

use vrdma_control::{UplinkKind, UplinkSpec};

use super::{Group, SocketFile};
use crate::config::fabric_of;
use crate::engine::{Engine, Frames, Medium, Uplink, UplinkReceiver};

/// Why an uplink can't be opened.
#[derive(Debug, thiserror::Error)]
#[error("uplink {uplink}: {problem}")]
pub struct UplinkError {
    uplink: String,
    problem: String,
}

/// A medium that can be read too.
trait Link: Medium + 'static {
    /// Hands over what comes, until nothing can come any more.
    fn read(&self, receiver: &mut UplinkReceiver) -> io::Error;
}

/// The engine's reference to a link.
struct Sending(Arc<dyn Link>);

impl Medium for Sending {
    fn peers(&self) -> u64 {
        self.0.peers()
    }

    fn relays(&self) -> bool {
        self.0.relays()
    }

    fn has_room(&self, peer: u8) -> bool {
        self.0.has_room(peer)
    }

    fn send(&self, peer: u8, frames: &Frames, uplink: &Uplink) {
        self.0.send(peer, frames, uplink);
    }
}

/// An uplink that is open.
pub struct OpenUplink {
    spec: UplinkSpec,
    link: Arc<dyn Link>,
    file: Option<SocketFile>,
}

impl OpenUplink {
    /// It starts no thread, so the process can still be confined. `group` may use a socket's file too.
    pub fn open(spec: &UplinkSpec, group: Option<&Group>) -> Result<Self, UplinkError> {
        let mut file = None;
        let mut open = || -> Result<Arc<dyn Link>, String> {
            Ok(match &spec.kind {
                UplinkKind::Stream(path) => {
                    let (stream, own) = stream::Stream::listen(path, group)?;
                    file = Some(own);
                    Arc::new(stream)
                }
                UplinkKind::Vxlan { local, peers, vni } => {
                    Arc::new(vxlan::Vxlan::bind(local, peers, *vni)?)
                }
                UplinkKind::Tap(name) => Arc::new(tap::Tap::attach(name)?),
            })
        };
        let link = open().map_err(|problem| UplinkError {
            uplink: spec.to_string(),
            problem,
        })?;
        let spec = spec.clone();
        Ok(Self { spec, link, file })
    }

    /// A stream socket's file.
    pub fn file(&self) -> Option<&SocketFile> {
        self.file.as_ref()
    }

    /// Plugs it into its fabric, and starts the thread that reads it until the process ends.
    pub fn start(&self, engine: &Engine) -> io::Result<()> {
        let (name, link) = (self.spec.to_string(), Arc::clone(&self.link));
        let medium = Box::new(Sending(Arc::clone(&link)));
        // An uplink lasts as long as the daemon.
        let mut receiver = engine.add_uplink(name.clone().leak(), fabric_of(&self.spec), medium);
        log::info!("uplink {name} is open");
        let read = move || {
            let error = link.read(&mut receiver);
            log::error!("uplink {name} has ended: {error}; start the daemon again to get it back");
        };
        thread::Builder::new()
            .name("uplink".into())
            .spawn(read)
            .map(drop)
    }
}
