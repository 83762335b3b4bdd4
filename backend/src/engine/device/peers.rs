//! The way from a locked device to the adapters of its peers.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::MutexGuard;

use super::{Device, Switch, Topology};
use crate::engine::objects::{Hca, notify};
use crate::memory::GuestRam;

/// Why a peer's lock could not be had.
#[derive(Clone, Copy)]
pub enum Contended {
    /// Its holder is waiting too, perhaps for us. Ending the turn lets it through.
    Deadlock,
    /// A long command has it, such as one that registers gigabytes.
    TimedOut,
}

/// Holds the lock of the last peer that was reached, so that a run of requests takes it once.
pub struct Peers<'t> {
    pub switch: &'t Switch,
    pub topology: &'t Topology,
    /// When the turn began.
    pub now: Duration,
    device: &'t Device,
    locked: Option<(&'t Arc<Device>, MutexGuard<'t, Hca>)>,
    /// How long to wait for a lock. A turn waits in vain once at most.
    timeout: Option<Duration>,
}

impl<'t> Peers<'t> {
    pub fn new(
        device: &'t Device,
        (switch, topology): (&'t Switch, &'t Topology),
        now: Duration,
        timeout: Duration,
    ) -> Self {
        Self {
            switch,
            topology,
            now,
            device,
            locked: None,
            timeout: Some(timeout),
        }
    }

    /// The adapter of `target`, which may be the `local` one.
    #[inline(always)]
    pub fn reach<'a>(
        &'a mut self,
        local: &'a mut Hca,
        target: &'t Arc<Device>,
    ) -> Result<&'a mut Hca, Contended> {
        if std::ptr::eq(Arc::as_ptr(target), self.device) {
            return Ok(local);
        }
        if !self
            .locked
            .as_ref()
            .is_some_and(|peer| Arc::ptr_eq(peer.0, target))
        {
            self.lock(target)?;
        }
        self.locked
            .as_mut()
            .map(|peer| &mut *peer.1)
            .ok_or(Contended::TimedOut)
    }

    /// The memory of `target`, if that is the device with the `local` memory or the last one reached.
    #[inline]
    pub fn ram<'a>(&'a self, local: &'a GuestRam, target: &Arc<Device>) -> Option<&'a GuestRam> {
        if std::ptr::eq(Arc::as_ptr(target), self.device) {
            return Some(local);
        }
        let (device, hca) = self.locked.as_ref()?;
        Arc::ptr_eq(device, target).then_some(&*hca.ram)
    }

    /// The last peer that was reached.
    #[inline]
    pub fn last(&self) -> Option<&Hca> {
        self.locked.as_ref().map(|peer| &*peer.1)
    }

    fn lock(&mut self, target: &'t Arc<Device>) -> Result<(), Contended> {
        self.release();
        let mut hca = match target.try_lock() {
            Some(hca) => hca,
            None => self.wait_for(target)?,
        };
        target.take_news(&mut hca);
        self.locked = Some((target, hca));
        Ok(())
    }

    /// Waits for the peer's lock while holding our own. Nobody waits for a holder that is waiting
    /// itself, so waits form no cycle.
    fn wait_for(&mut self, peer: &'t Device) -> Result<MutexGuard<'t, Hca>, Contended> {
        let timeout = self.timeout.ok_or(Contended::TimedOut)?;
        self.device.waiting.store(true, Ordering::SeqCst);
        let outcome = match peer.waiting.load(Ordering::SeqCst) {
            true => Err(Contended::Deadlock),
            false => peer.hca.try_lock_for(timeout).ok_or(Contended::TimedOut),
        };
        self.device.waiting.store(false, Ordering::SeqCst);
        self.timeout
            .take_if(|_| matches!(outcome, Err(Contended::TimedOut)));
        outcome
    }

    /// Lets go of the peer, after telling its guest what has arrived.
    #[inline]
    pub fn release(&mut self) {
        if let Some((device, mut hca)) = self.locked.take() {
            if hca.is_working() {
                notify::deliver_events(&mut hca, self.now);
                device.hand_to_worker(&mut hca);
            }
            MutexGuard::unlock_fair(hca);
        }
    }
}
