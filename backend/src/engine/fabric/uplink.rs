//! A switch's way to other hosts: which addresses are there, and what has been dropped on the way.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::time::Duration;

use parking_lot::Mutex;

use super::FabricId;
use crate::engine::types::{Clock, Mac};
use crate::engine::wire::Frames;

/// With more addresses than this, an uplink forgets them all and floods until it has learned anew.
const MAX_STATIONS: usize = 4096;

/// What carries an uplink's frames. It leads to as many as 64 peers, which have numbers from 0 on.
pub trait Medium: Send + Sync {
    /// A bit for each peer that is there.
    fn peers(&self) -> u64;

    /// Whether frames from one peer go on to the others, which is so unless they reach each other.
    fn relays(&self) -> bool {
        false
    }

    /// Whether more should be sent to a peer now. It must not say no for long.
    fn has_room(&self, _peer: u8) -> bool {
        true
    }

    /// Sends frames without waiting, and tells `uplink` of those that it drops.
    fn send(&self, peer: u8, frames: &Frames, uplink: &Uplink);
}

/// Why an uplink drops a frame.
#[derive(
    Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr, strum::VariantArray,
)]
#[strum(serialize_all = "snake_case")]
pub enum UplinkDrop {
    /// It came from an address that was not named.
    UnknownPeer,
    /// It belongs to another VXLAN segment.
    WrongVni,
    /// It is too short or too long, has a bad VXLAN header, or came from a group's address.
    Malformed,
    /// Its source is the MAC address of a port here.
    OwnAddress,
    /// The host dropped it before the daemon could read it.
    SocketOverflow,
    /// There is no peer to send it to.
    NoPeer,
    /// Too much is waiting to be sent.
    NoRoom,
    /// The host refused to send it.
    SendFailed,
}

/// The drops for one cause since the journal was last cleared.
#[derive(Clone)]
pub struct Drops {
    pub count: u64,
    pub first: Duration,
    pub last: Duration,
    /// The particulars of the last one.
    pub detail: String,
}

#[derive(Clone, Default)]
pub struct Counts {
    /// Frames and bytes.
    pub received: (u64, u64),
    pub sent: (u64, u64),
    pub dropped: BTreeMap<UplinkDrop, u64>,
    pub recent: BTreeMap<UplinkDrop, Drops>,
    pub last_heard: Option<Duration>,
}

/// One uplink of one fabric.
pub struct Uplink {
    /// Causes name it, and those are `Copy`. It lasts as long as the daemon anyway.
    pub(in crate::engine) name: &'static str,
    pub(in crate::engine) fabric: (FabricId, String),
    pub(in crate::engine) medium: Box<dyn Medium>,
    pub(in crate::engine) counts: Mutex<Counts>,
    /// The peer behind which each address was last seen.
    stations: Mutex<HashMap<Mac, u8>>,
    clock: Clock,
}

impl Uplink {
    pub(in crate::engine) fn new(
        name: &'static str,
        fabric: (FabricId, String),
        medium: Box<dyn Medium>,
        clock: Clock,
    ) -> Self {
        Self {
            name,
            fabric,
            medium,
            counts: Mutex::default(),
            stations: Mutex::default(),
            clock,
        }
    }

    /// Counts frames that were dropped. `detail` is the address or the error that explains it.
    pub fn count_drop(&self, cause: UplinkDrop, frames: usize, detail: impl Display) {
        let (now, counts) = (self.clock.now(), &mut *self.counts.lock());
        let earlier = counts.recent.remove(&cause);
        let (count, first) = earlier.map_or((0, now), |drops| (drops.count, drops.first));
        *counts.dropped.entry(cause).or_default() += frames as u64;
        let drops = Drops {
            count: count + frames as u64,
            first,
            last: now,
            detail: detail.to_string(),
        };
        counts.recent.insert(cause, drops);
    }

    pub(in crate::engine) fn count_received(&self, frames: &Frames) {
        let counts = &mut *self.counts.lock();
        add(&mut counts.received, frames);
        counts.last_heard = Some(self.clock.now());
    }

    pub(in crate::engine) fn knows(&self, mac: Mac) -> bool {
        self.stations.lock().contains_key(&mac)
    }

    /// Says whether the address is new here.
    pub(in crate::engine) fn learn(&self, mac: Mac, peer: u8) -> bool {
        let mut stations = self.stations.lock();
        if stations.len() >= MAX_STATIONS && !stations.contains_key(&mac) {
            stations.clear();
        }
        stations.insert(mac, peer).is_none()
    }

    pub(in crate::engine) fn forget(&self, mac: Mac) {
        self.stations.lock().remove(&mac);
    }

    /// The peer that has the address; or all, if that one is unknown or has gone.
    fn peers_for(&self, mac: Mac) -> impl Iterator<Item = u8> + use<> {
        let present = self.medium.peers();
        let own = self.stations.lock().get(&mac).map(|peer| 1 << peer);
        let peers = own.filter(|own| own & present != 0).unwrap_or(present);
        (0..64).filter(move |peer| peers & 1 << peer != 0)
    }

    pub(in crate::engine) fn has_room(&self, mac: Mac) -> bool {
        self.peers_for(mac).all(|peer| self.medium.has_room(peer))
    }

    /// Sends frames that are all for `mac`. `from` is the peer that they came from, if one here.
    pub(in crate::engine) fn send(&self, mac: Mac, frames: &Frames, from: Option<u8>) {
        if from.is_some() && !self.medium.relays() {
            return;
        }
        if self.medium.peers() == 0 {
            return self.count_drop(UplinkDrop::NoPeer, frames.count(), "");
        }
        for peer in self.peers_for(mac).filter(|&peer| Some(peer) != from) {
            add(&mut self.counts.lock().sent, frames);
            self.medium.send(peer, frames, self);
        }
    }
}

fn add(total: &mut (u64, u64), frames: &Frames) {
    total.0 += frames.count() as u64;
    total.1 += frames.bytes() as u64;
}
