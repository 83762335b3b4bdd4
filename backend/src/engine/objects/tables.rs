//! The tables of a guest's objects, and the references between them.

use std::collections::BTreeMap;

use vrdma_abi::EventKind;

use super::events::Events;
use super::{Context, Cq, Flow, Qp, RecvSource, Srq};
use crate::engine::mr::Keys;
use crate::engine::queue::RecvRing;
use crate::engine::transport::{Receives, Refusal, Responder, WqePool};
use crate::engine::types::{
    Cause, ContextHandle, Gid, PageQuota, PdHandle, QpHandle, QpNum, RecvWr, SrqHandle, Table, kind,
};
use crate::memory::GuestRam;

/// A protection domain.
pub struct Pd {
    pub context: ContextHandle,
    pub users: u32,
}

/// An XRC domain. Programs share these, so it belongs to no context.
pub struct Xrcd {
    pub users: u32,
}

/// Everything that a session has made. An object counts its `users` and can't be destroyed while it
/// has any, so the handles that objects hold of each other stay valid.
#[derive(Default)]
pub struct Objects {
    pub contexts: Table<kind::Context, Context>,
    pub pds: Table<kind::Pd, Pd>,
    pub xrcds: Table<kind::Xrcd, Xrcd>,
    pub keys: Keys,
    pub cqs: Table<kind::Cq, Cq>,
    pub srqs: Table<kind::Srq, Srq>,
    pub qps: Table<kind::Qp, Qp>,
    /// How many of the QPs are the driver's own, which don't count against `max_qp`.
    pub driver_qps: usize,
    /// How many of the PDs, the keys and the CQs are the kernel's.
    pub of_kernel: [usize; 3],
    pub flows: Table<kind::Flow, Flow>,
    pub groups: BTreeMap<Gid, Vec<QpHandle>>,
    pub wqes: WqePool,
    pub pages: PageQuota,
    /// Paging pins nothing, so a program could use up `pages` with it.
    pub paged: PageQuota,
}

/// Room for the largest command that maps pages.
const MIN_PAGED_RUNS: u64 = 8192;

impl Objects {
    /// Drops every object. The next ones get other numbers, so that those which peers remember name
    /// nothing.
    pub fn clear(&mut self, max_pages: u64) {
        self.contexts.clear();
        self.pds.clear();
        self.xrcds.clear();
        self.keys.table.clear();
        self.cqs.clear();
        self.srqs.clear();
        self.qps.clear();
        self.flows.clear();
        (self.driver_qps, self.of_kernel, self.groups, self.wqes) = Default::default();
        self.pages = PageQuota::new(max_pages);
        self.paged = PageQuota::new((max_pages / 4).max(MIN_PAGED_RUNS));
    }

    /// Adds `change` to the users of everything that a QP refers to.
    pub fn count_qp_references(&mut self, handle: QpHandle, change: i32) {
        let count = |users: &mut u32| *users = users.wrapping_add_signed(change);
        let qp = &self.qps[handle];
        if qp.for_driver {
            self.driver_qps = self.driver_qps.wrapping_add_signed(change as isize);
        }
        if let Some(pd) = qp.pd {
            count(&mut self.pds[pd].users);
        }
        if let Some(send) = &qp.send {
            count(&mut self.cqs[send.cq].users);
        }
        match qp.source {
            RecvSource::None => {}
            RecvSource::Own(_, cq) => count(&mut self.cqs[cq].users),
            RecvSource::Shared(srq, cq) => {
                count(&mut self.srqs[srq].users);
                count(&mut self.cqs[cq].users);
            }
            RecvSource::Xrc(xrcd) => count(&mut self.xrcds[xrcd].users),
        }
    }

    /// Adds `change` to the users of everything that an SRQ refers to.
    pub fn count_srq_references(&mut self, handle: SrqHandle, change: i32) {
        let count = |users: &mut u32| *users = users.wrapping_add_signed(change);
        let srq = &self.srqs[handle];
        count(&mut self.pds[srq.pd].users);
        if let Some((xrcd, cq)) = srq.xrc {
            count(&mut self.xrcds[xrcd].users);
            count(&mut self.cqs[cq].users);
        }
    }
}

/// A QP's responder, and the queues that it takes receives from.
pub struct ResponderParts<'a> {
    pub responder: &'a mut Responder,
    pub receives: RecvQueues<'a>,
    pub attributes: &'a vrdma_abi::QpAttributes,
}

impl<'a> ResponderParts<'a> {
    /// `xrc_srq` is the SRQ that a packet has named.
    #[inline(always)]
    pub fn new(
        qp: &'a mut Qp,
        (srqs, xrc_srq): (&'a mut Table<kind::Srq, Srq>, Option<SrqHandle>),
        (ram, events): (&'a GuestRam, &'a mut Events),
    ) -> Self {
        Self {
            responder: &mut qp.responder,
            attributes: &qp.attributes,
            receives: RecvQueues {
                number: qp.number,
                source: &mut qp.source,
                pd: qp.pd,
                taken_from: &mut qp.receive_srq,
                xrc_srq,
                srqs,
                ram,
                events,
            },
        }
    }
}

pub struct RecvQueues<'a> {
    number: QpNum,
    source: &'a mut RecvSource,
    pd: Option<PdHandle>,
    taken_from: &'a mut Option<SrqHandle>,
    xrc_srq: Option<SrqHandle>,
    srqs: &'a mut Table<kind::Srq, Srq>,
    ram: &'a GuestRam,
    events: &'a mut Events,
}

impl Receives for RecvQueues<'_> {
    #[inline(always)]
    fn pop(&mut self, wr: &mut RecvWr) -> Result<PdHandle, Refusal> {
        let empty = Refusal::NotReady(Cause::NoReceive(self.number));
        let handle = match self.source {
            RecvSource::Own(ring, _) => {
                return self.pd.filter(|_| ring.pop(self.ram, wr)).ok_or(empty);
            }
            RecvSource::Shared(srq, _) => *srq,
            RecvSource::Xrc(_) | RecvSource::None => self.xrc_srq.ok_or(empty)?,
        };
        let srq = &mut self.srqs[handle];
        if let Some(cause) = srq.failure {
            return Err(Refusal::Fatal(cause));
        }
        if !srq.ring.pop(self.ram, wr) {
            return Err(empty);
        }
        if srq.take_limit_event(self.ram) {
            (self.events).raise(EventKind::SrqLimitReached, handle.raw(), None);
        }
        *self.taken_from = Some(handle);
        Ok(srq.pd)
    }
}
