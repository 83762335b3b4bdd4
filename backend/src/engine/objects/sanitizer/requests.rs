//! Watches each request of a program from its post to its completion.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use vrdma_abi::{MisuseKind, Sge, WcStatus, WrOpcode};

use super::{Sanitizer, regions, report};
use crate::engine::hooks::Misuse;
use crate::engine::objects::{Hca, RecvSource};
use crate::engine::queue::{Depth, RecvRing, SendRing, WorkRing};
use crate::engine::types::{
    Access, ContextHandle, CqHandle, Handle, MemoryKey, MessageKind, PdHandle, QpHandle, QpNum,
    RecvWr, SendFlags, SendWr, SrqHandle,
};
use crate::memory::Watch;

/// So much of a request's buffer is watched.
const WATCHED_BYTES: u32 = 16 << 20;
/// About how many bytes are copied before the device's other work gets a chance.
pub const BUDGET: u64 = 16 << 20;
/// What a request takes from that, besides its bytes.
const REQUEST_COST: u64 = 4096;
/// The most requests that are watched at once.
const MAX_REQUESTS: usize = 1 << 18;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Queue {
    Send(QpHandle),
    Receive(QpHandle),
    Shared(SrqHandle),
}

pub struct Posted {
    pub index: u32,
    pub wr_id: u64,
    /// None for a receive.
    pub opcode: Option<WrOpcode>,
    /// The device writes its buffer.
    is_target: bool,
    pub sges: Box<[Sge]>,
    pub place: Option<Arc<str>>,
    pub time: Duration,
    pub watch: Option<Watch>,
    /// Where it is sure to complete, if anywhere.
    cq: Option<CqHandle>,
    /// What is reported if a message comes for this receive, whose region has gone.
    pub doom: Option<Box<Misuse>>,
}

/// As in "WRITE".
pub fn name_of(opcode: WrOpcode) -> String {
    opcode.to_string().replace("RDMA_", "")
}

impl Posted {
    pub fn name(&self) -> String {
        self.opcode.map_or("receive".into(), name_of)
    }

    pub fn misuse(&self, kind: MisuseKind, qp: Option<QpNum>, subject: String) -> Misuse {
        Misuse {
            qp,
            wr_id: Some(self.wr_id),
            address: self.sges.first().map(|sge| sge.address),
            place: self.place.clone(),
            ..Misuse::new(kind, subject)
        }
    }

    fn address_at(&self, mut offset: u64) -> Option<u64> {
        self.sges.iter().find_map(|sge| {
            let address = (offset < sge.length.into()).then(|| sge.address + offset);
            offset = offset.saturating_sub(sge.length.into());
            address
        })
    }
}

pub struct Watched {
    pub context: ContextHandle,
    pub pd: PdHandle,
    pub qp: Option<QpNum>,
    /// The index of the first request that has not been seen.
    next: u32,
    /// That of the first send that is held.
    released: u32,
    pub posted: VecDeque<Posted>,
}

/// The queue as it is before anything is watched, and its ring's depth.
fn find(hca: &Hca, queue: Queue) -> Option<(Watched, Depth)> {
    let (context, pd, qp, depth) = match queue {
        Queue::Send(handle) | Queue::Receive(handle) => {
            let qp = hca.objects.qps.get(handle)?;
            let depth = match (queue, &qp.source) {
                (Queue::Send(_), _) => qp.send.as_ref()?.ring.depth(),
                (_, RecvSource::Own(ring, _)) => ring.depth(),
                _ => return None,
            };
            (qp.context, qp.pd?, Some(qp.number), depth)
        }
        Queue::Shared(handle) => {
            let srq = hca.objects.srqs.get(handle)?;
            (srq.context, srq.pd, None, srq.ring.depth())
        }
    };
    let watched = Watched {
        context,
        pd,
        qp,
        next: depth.taken,
        released: depth.taken,
        posted: VecDeque::new(),
    };
    Some((watched, depth))
}

/// The request that has `ahead` others before it in the ring.
fn peek(hca: &Hca, queue: Queue, ahead: u32) -> Option<Posted> {
    let (ram, qps) = (&hca.ram, &hca.objects.qps);
    let request = |index, wr_id, sges: Vec<Sge>, cq| Posted {
        index,
        wr_id,
        opcode: None,
        is_target: true,
        sges: sges.into(),
        place: None,
        time: hca.clock.now(),
        watch: None,
        cq,
        doom: None,
    };
    let (ring, cq) = match queue {
        Queue::Send(handle) => {
            let (send, mut wr) = (qps[handle].send.as_ref()?, SendWr::default());
            if send.ring.peek(ram, ahead, &mut wr)?.is_err() || wr.flags.contains(SendFlags::INLINE)
            {
                wr.sges.clear();
            }
            let cq = qps[handle].signals(wr.flags).then_some(send.cq);
            return Some(Posted {
                opcode: Some(wr.opcode),
                is_target: wr.kind().is_some_and(MessageKind::fetches),
                ..request(wr.index, wr.wr_id, wr.sges, cq)
            });
        }
        Queue::Receive(handle) => match &qps[handle].source {
            RecvSource::Own(ring, cq) => (ring, Some(*cq)),
            _ => return None,
        },
        // Its receives may go to the CQs of several QPs.
        Queue::Shared(handle) => (&hca.objects.srqs[handle].ring, None),
    };
    let mut wr = RecvWr::default();
    (ring.peek(ram, ahead, &mut wr)).then(|| request(wr.index, wr.wr_id, wr.sges, cq))
}

/// Returns how many bytes that has copied. A program may move memory that is paged on demand.
fn watch_buffer(hca: &Hca, pd: PdHandle, request: &mut Posted) -> Option<u64> {
    let keys = &hca.objects.keys;
    let is_pinned = |sge: &Sge| {
        let key = keys
            .table
            .get(Handle::from_raw(MemoryKey(sge.lkey).handle()));
        key.and_then(|key| key.region())
            .is_none_or(|region| region.pages.is_none())
    };
    request.sges.iter().all(is_pinned).then_some(())?;
    let (access, mut spans) = ((pd, Access::empty()), Vec::new());
    (keys.gather(&request.sges, access, (0, WATCHED_BYTES), &mut spans)).ok()?;
    request.watch = Some(
        hca.sanitizer
            .as_ref()?
            .shadow
            .lock()
            .watch(&hca.ram, &spans),
    );
    Some(spans.iter().map(|span| span.length).sum())
}

/// Starts to watch what has been posted from `place`. Says whether the budget was enough for all.
pub fn watch_new(hca: &mut Hca, queue: Queue, place: Option<&Arc<str>>, budget: &mut u64) -> bool {
    let Some((fresh, depth)) = find(hca, queue) else {
        return true;
    };
    let Some(sanitizer) = &mut hca.sanitizer else {
        return true;
    };
    let watched = sanitizer.queues.entry(queue).or_insert(fresh);
    let (context, pd, qp) = (watched.context, watched.pd, watched.qp);
    // The ring may have been taken from without us.
    let seen = Some(watched.next.wrapping_sub(depth.taken)).filter(|&seen| seen <= depth.size);
    for ahead in seen.unwrap_or(0)..depth.size {
        let Some(mut request) = peek(hca, queue, ahead) else {
            break;
        };
        if *budget == 0 {
            return false;
        }
        let has_room = (hca.sanitizer.as_ref()).is_some_and(|it| it.requests < MAX_REQUESTS);
        request.place = place.cloned();
        let bytes = has_room
            .then(|| watch_buffer(hca, pd, &mut request))
            .flatten();
        *budget = budget.saturating_sub(REQUEST_COST + bytes.unwrap_or(0));
        if has_room {
            count_completion(hca, (context, qp), &request);
        }
        let Some(Sanitizer {
            queues, requests, ..
        }) = hca.sanitizer.as_deref_mut()
        else {
            break;
        };
        if let Some(watched) = queues.get_mut(&queue) {
            watched.next = request.index.wrapping_add(1);
            watched.posted.extend(has_room.then_some(request));
            *requests += usize::from(has_room);
        }
    }
    true
}

fn count_completion(
    hca: &mut Hca,
    (context, qp): (ContextHandle, Option<QpNum>),
    request: &Posted,
) {
    let (Some(sanitizer), Some(handle)) = (&mut hca.sanitizer, request.cq) else {
        return;
    };
    let (due, cq) = (
        sanitizer.due.entry(handle).or_default(),
        &hca.objects.cqs[handle],
    );
    *due += 1;
    if *due - 1 == cq.capacity && !cq.ignores_overrun {
        let (name, capacity) = (request.name(), cq.capacity);
        let subject = format!("a {name} makes {due} requests outstanding for a CQ of {capacity}");
        report(
            hca,
            context,
            request.misuse(MisuseKind::CqTooSmall, qp, subject),
        );
    }
}

pub fn is_released(hca: &Hca, qp: QpHandle, index: u32) -> bool {
    let watched = (hca.sanitizer.as_ref()).and_then(|it| it.queues.get(&Queue::Send(qp)));
    watched.is_some_and(|watched| watched.released.wrapping_sub(index).cast_signed() > 0)
}

/// Lets the sends go that have been seen.
pub fn release(hca: &mut Hca, qp: QpHandle) {
    let queues = hca.sanitizer.as_mut().map(|it| &mut it.queues);
    if let Some(watched) = queues.and_then(|queues| queues.get_mut(&Queue::Send(qp))) {
        watched.released = watched.next;
    }
}

/// For a request on `qp` that ends with `status`, having moved `length` bytes. A receive for a WRITE
/// has none, since its buffer takes no part.
#[inline(never)]
pub fn end_request(
    hca: &mut Hca,
    (queue, qp): (Queue, QpNum),
    index: u32,
    (status, length): (WcStatus, Option<u32>),
) {
    let Some(watched) = (hca.sanitizer.as_mut()).and_then(|it| it.queues.get_mut(&queue)) else {
        return;
    };
    // An SRQ's receives end in any order.
    let position = watched.posted.iter().position(|it| it.index == index);
    let Some(mut request) = position.and_then(|position| watched.posted.remove(position)) else {
        return;
    };
    let (context, pd, qp) = (watched.context, watched.pd, Some(qp));
    // Programs take their buffers back before they take their QPs down.
    let has_run = status != WcStatus::WrFlushErr;
    if let (true, Some(doom)) = (has_run && status != WcStatus::Success, request.doom.take()) {
        report(hca, context, Misuse { qp, ..*doom });
    }
    match (status, length, &hca.sanitizer) {
        (_, None, Some(sanitizer)) => sanitizer.drop_watch(&mut request),
        (WcStatus::Success, Some(length), _) => {
            regions::check_local_access(hca, (context, pd, qp), &request, length)
        }
        _ => {}
    }
    unwatch(hca, (context, qp), &request, has_run);
}

/// Reports a change that was found earlier, or at a `last_look`.
fn unwatch(
    hca: &mut Hca,
    (context, qp): (ContextHandle, Option<QpNum>),
    request: &Posted,
    last_look: bool,
) {
    let Some(sanitizer) = &mut hca.sanitizer else {
        return;
    };
    sanitizer.requests -= 1;
    if let Some(cq) = request.cq
        && let Some(due) = sanitizer.due.get_mut(&cq)
    {
        *due -= 1;
        (*due == 0).then(|| sanitizer.due.remove(&cq));
    }
    let ram = last_look.then_some(&*hca.ram);
    let change = (request.watch.as_ref()).and_then(|watch| sanitizer.shadow.lock().end(ram, watch));
    if let Some(offset) = change {
        report(hca, context, changed(request, qp, offset));
    }
}

pub fn changed(request: &Posted, qp: Option<QpNum>, offset: u64) -> Misuse {
    let kind = match request.is_target {
        true => MisuseKind::ReceiveBufferWritten,
        false => MisuseKind::SendBufferChanged,
    };
    Misuse {
        address: request.address_at(offset),
        ..request.misuse(kind, qp, request.name())
    }
}

/// For requests that will never complete.
pub fn forget_queue(hca: &mut Hca, queue: Queue) {
    if let Some(watched) = (hca.sanitizer.as_mut()).and_then(|it| it.queues.remove(&queue)) {
        for request in &watched.posted {
            unwatch(hca, (watched.context, watched.qp), request, false);
        }
    }
}

/// Before a QP is reset or destroyed.
pub fn forget_qp(hca: &mut Hca, handle: QpHandle) {
    let qp = &hca.objects.qps[handle];
    if let (Some(srq), Some(index)) = (qp.receive_srq, qp.responder.receive_index()) {
        end_request(
            hca,
            (Queue::Shared(srq), qp.number),
            index,
            (WcStatus::WrFlushErr, Some(0)),
        );
    }
    forget_queue(hca, Queue::Send(handle));
    forget_queue(hca, Queue::Receive(handle));
}
