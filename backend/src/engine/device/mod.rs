//! The lock around one guest's adapter, and the way from one locked adapter to another.
//!
//! Whichever thread serves a request holds the sender's lock and takes the receiver's too. So a slow
//! host causes no time-out, and once a command has the lock no copy is under way.

mod forward;
mod inbox;
mod mailbox;
mod peers;
mod publish;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Mutex, MutexGuard};

pub use forward::Transit;
pub use inbox::{Arrival, Inbox, Origin, Remark};
pub use mailbox::Mailbox;
pub use peers::{Contended, Peers};
pub use publish::{fail, manage, publish};

use super::agents::Notify;
use super::fabric;
use super::objects::{Hca, infiniband};
use super::types::{DeviceConfig, DeviceId};

pub type Switch = fabric::Switch<Arc<Device>>;
pub type Topology = fabric::Topology<Arc<Device>>;
pub type Endpoint = fabric::Endpoint<Arc<Device>>;
pub type Destination<'t> = fabric::Destination<'t, Arc<Device>>;

pub struct Device {
    pub id: DeviceId,
    pub config: Arc<DeviceConfig>,
    pub inbox: Inbox,
    /// The worker that serves it, if the engine has any.
    mailbox: Option<Arc<Mailbox<Arc<Self>>>>,
    /// Whoever holds the lock is waiting for another device's.
    waiting: AtomicBool,
    /// A subnet has something for one of its ports.
    has_news: AtomicBool,
    hca: Mutex<Hca>,
}

impl Device {
    pub fn new(id: DeviceId, hca: Hca, mailbox: Option<Arc<Mailbox<Arc<Self>>>>) -> Self {
        Self {
            id,
            config: Arc::clone(&hca.config),
            inbox: Inbox::default(),
            mailbox,
            waiting: AtomicBool::new(false),
            has_news: AtomicBool::new(false),
            hca: Mutex::new(hca),
        }
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, Hca> {
        self.hca.lock()
    }

    #[inline]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, Hca>> {
        self.hca.try_lock()
    }

    /// Whoever has locked the device for work calls this first.
    #[inline]
    pub fn take_news(&self, hca: &mut Hca) {
        if self.has_news.load(Ordering::Acquire) && self.has_news.swap(false, Ordering::AcqRel) {
            infiniband::take_news(hca);
        }
    }

    /// Leaves frames for the device's next turn.
    pub fn post(self: &Arc<Self>, arrival: Arrival) {
        if self.inbox.push(arrival) {
            self.call_worker();
        }
    }

    /// Has its worker give it a turn.
    pub fn call_worker(self: &Arc<Self>) {
        if let Some(mailbox) = &self.mailbox {
            mailbox.post(Arc::clone(self));
        }
    }

    /// Every thread but the device's worker calls this before it unlocks the device, so that work
    /// which it has left there gets done.
    #[inline]
    pub fn hand_to_worker(self: &Arc<Self>, hca: &mut Hca) {
        if let Some(mailbox) = &self.mailbox
            && !hca.schedule.with_worker
            && hca.is_working()
            && hca.schedule.needs_worker()
        {
            hca.schedule.with_worker = true;
            mailbox.post(Arc::clone(self));
        }
    }
}

impl Notify for Arc<Device> {
    fn notify(&self) {
        if !self.has_news.swap(true, Ordering::AcqRel) {
            self.call_worker();
        }
    }
}
