//! The far end of a testbed's uplink, where a test carries the frames by hand.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use vrdma_backend::engine::{Frames, Medium, Uplink, UplinkReceiver};

use super::Testbed;

/// What `why` and `status` call it.
const NAME: &str = "cable";

#[derive(Clone, Default)]
struct Sent(Arc<Mutex<Vec<Vec<u8>>>>);

impl Medium for Sent {
    fn peers(&self) -> u64 {
        1
    }

    fn send(&self, _: u8, frames: &Frames, _: &Uplink) {
        self.0.lock().extend(frames.iter().map(Vec::from));
    }
}

/// An uplink of the default fabric, with one peer.
pub struct Cable {
    sent: Sent,
    receiver: UplinkReceiver,
}

impl Cable {
    /// Plugs one into a testbed.
    pub fn plug(bed: &Testbed) -> Self {
        let sent = Sent::default();
        let receiver = (bed.engine).add_uplink(NAME, "default", Box::new(sent.clone()));
        Self { sent, receiver }
    }

    /// The frames that the testbed has sent since the last call.
    pub fn take(&self) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.sent.0.lock())
    }

    /// Gives the testbed frames that arrive together.
    pub fn give(&mut self, frames: &[impl AsRef<[u8]>]) {
        let frames: Vec<_> = frames.iter().map(AsRef::as_ref).collect();
        self.receiver.receive(0, &frames);
    }
}

/// Two testbeds, as on two hosts, with an uplink each.
pub struct Hosts {
    /// The guests of the second are numbered from 100 on.
    pub beds: [Testbed; 2],
    /// Their uplinks.
    pub cables: [Cable; 2],
}

impl Default for Hosts {
    fn default() -> Self {
        let beds = [0, 100].map(Testbed::numbering_from);
        Self {
            cables: beds.each_ref().map(Cable::plug),
            beds,
        }
    }
}

impl Hosts {
    /// Carries frames both ways until no more come. `wire` gets the number of the testbed that has
    /// sent some, and may edit them.
    pub fn carry_with(&mut self, mut wire: impl FnMut(usize, &mut Vec<Vec<u8>>)) {
        let mut quiet = 0;
        for from in [0, 1].into_iter().cycle() {
            self.beds[from].settle();
            let mut frames = self.cables[from].take();
            quiet = if frames.is_empty() { quiet + 1 } else { 0 };
            wire(from, &mut frames);
            self.cables[1 - from].give(&frames);
            if quiet > 2 && frames.is_empty() {
                return;
            }
        }
    }

    /// The same on a faultless wire.
    pub fn carry(&mut self) {
        self.carry_with(|_, _| ());
    }

    /// Moves both clocks, and carries nothing.
    pub fn advance(&self, time: Duration) {
        self.beds.iter().for_each(|bed| bed.advance(time));
    }
}
