//! Hears what programs do, and holds their sends until they wait for a completion.
//!
//! A send that is served at once has completed before a wrong program gets to change its buffer. One
//! that is held has not, so the same run always has the same finding.

use std::collections::BTreeSet;
use std::mem::offset_of;
use std::sync::Arc;
use std::time::Duration;

use vrdma_abi::{DoorbellArea, Notice, NoticeKind};

use super::requests::{self, Queue};
use crate::engine::objects::{Hca, RecvSource};
use crate::engine::queue::WorkRing;
use crate::engine::queue::wakeup::SharedWords;
use crate::engine::types::{ContextHandle, Handle, MemoryKey, QpHandle};

/// A program may wait in ways that nobody tells us of, such as by polling memory. So a hold ends by
/// itself. Such holds take this much of its time at first, and a tenth from then on.
const PATIENCE: Duration = Duration::from_millis(500);
const SHARE_OF_TIME: u32 = 10;
const SHORTEST_HOLD: Duration = Duration::from_micros(50);
/// The most places of all programs together.
const MAX_PLACES: usize = 1 << 16;
const NOTICE: usize = offset_of!(DoorbellArea, notice);

#[derive(Default)]
pub struct Program {
    pub places: Vec<Arc<str>>,
    /// Its leaks have been looked for.
    pub has_ended: bool,
    /// The sequence number of its last notice.
    seen: u32,
    held: BTreeSet<QpHandle>,
    /// When their hold began, and when it ends by itself.
    hold: Option<(Duration, Duration)>,
    /// How much of its patience had been used up, and when.
    used: (Duration, Duration),
}

impl Program {
    fn used_by(&self, now: Duration) -> Duration {
        let (used, then) = self.used;
        used.saturating_sub(now.saturating_sub(then) / SHARE_OF_TIME)
    }

    fn hold(&mut self, qp: QpHandle, now: Duration) {
        self.held.insert(qp);
        let longest = SHORTEST_HOLD.max(PATIENCE.saturating_sub(self.used_by(now)) / 2);
        self.hold.get_or_insert((now, now + longest));
    }
}

pub(super) fn program(hca: &mut Hca, context: ContextHandle) -> Option<&mut Program> {
    Some(hca.sanitizer.as_mut()?.programs.entry(context).or_default())
}

/// Returns the number that stands for the text, or zero.
pub fn add_place(hca: &mut Hca, context: ContextHandle, text: &str) -> u32 {
    let Some(sanitizer) = hca.sanitizer.as_mut().filter(|it| it.places < MAX_PLACES) else {
        return 0;
    };
    sanitizer.places += 1;
    let places = &mut sanitizer.programs.entry(context).or_default().places;
    places.push(text.into());
    u32::try_from(places.len()).unwrap_or(0)
}

pub fn place(hca: &Hca, context: ContextHandle, number: u32) -> Option<Arc<str>> {
    let places = &hca.sanitizer.as_ref()?.programs.get(&context)?.places;
    places.get(number.checked_sub(1)? as usize).cloned()
}

/// Whether the QP must leave its next request in the ring.
#[inline(never)]
pub fn holds(hca: &mut Hca, handle: QpHandle, now: Duration) -> bool {
    let qp = &hca.objects.qps[handle];
    let (Some(send), false) = (&qp.send, qp.privileged) else {
        return false;
    };
    if requests::is_released(hca, handle, send.ring.depth().taken) {
        return false;
    }
    hold_if_posted(hca, handle, now);
    true
}

fn hold_if_posted(hca: &mut Hca, handle: QpHandle, now: Duration) {
    let qp = &hca.objects.qps[handle];
    if (qp.send.as_ref()).is_some_and(|send| send.ring.holds_more_than(&hca.ram, 0))
        && let Some(program) = program(hca, qp.context)
    {
        program.hold(handle, now);
    }
}

/// Lets a program's sends go.
pub fn release(hca: &mut Hca, context: ContextHandle) {
    let Some(program) = (hca.sanitizer.as_mut()).and_then(|it| it.programs.get_mut(&context))
    else {
        return;
    };
    program.hold = None;
    let mut budget = requests::BUDGET;
    for handle in std::mem::take(&mut program.held) {
        // Those that the budget leaves out are held again.
        requests::watch_new(hca, Queue::Send(handle), None, &mut budget);
        requests::release(hca, handle);
        if let Some(qp) = hca.objects.qps.get_mut(handle) {
            hca.schedule.make_ready(handle, qp);
        }
    }
}

/// When the next hold ends by itself.
pub fn next_release(hca: &Hca) -> Option<Duration> {
    let programs = hca.sanitizer.as_ref()?.programs.values();
    programs.filter_map(|program| Some(program.hold?.1)).min()
}

/// Takes the notices of the contexts that are polled, and ends the holds whose time has come. Says
/// whether there was anything to do.
#[inline(never)]
pub fn look(hca: &mut Hca) -> bool {
    let (now, mut worked) = (hca.clock.now(), false);
    for index in 0..hca.schedule.polled.len() {
        worked |= take_notice(hca, hca.schedule.polled[index], now);
    }
    let programs = hca.sanitizer.iter_mut().flat_map(|it| &mut it.programs);
    let overdue = programs.filter_map(|(&context, program)| {
        let (since, until) = program.hold.filter(|hold| hold.1 <= now)?;
        program.used = (PATIENCE.min(program.used_by(now) + (until - since)), now);
        Some(context)
    });
    for context in overdue.collect::<Vec<_>>() {
        release(hca, context);
        worked = true;
    }
    worked
}

/// The same for one context, which may have posted without a notice.
pub fn sync(hca: &mut Hca, context: ContextHandle) {
    take_notice(hca, context, hca.clock.now());
    let held = program(hca, context).map(|program| program.held.clone());
    let mut budget = requests::BUDGET;
    for qp in held.into_iter().flatten() {
        watch_qp(hca, qp, None, &mut budget);
    }
}

/// Says whether it has seen all that is new.
fn watch_qp(hca: &mut Hca, handle: QpHandle, place: Option<&Arc<str>>, budget: &mut u64) -> bool {
    let receives = match hca.objects.qps.get(handle).map(|qp| &qp.source) {
        Some(&RecvSource::Shared(srq, _)) => Queue::Shared(srq),
        _ => Queue::Receive(handle),
    };
    let queues = [receives, Queue::Send(handle)];
    queues
        .into_iter()
        .all(|queue| requests::watch_new(hca, queue, place, budget))
}

fn take_notice(hca: &mut Hca, context: ContextHandle, now: Duration) -> bool {
    let own = &hca.objects.contexts[context];
    let words =
        |offset| -> [u32; 2] { zerocopy::transmute!(own.area(&hca.ram).load(NOTICE + offset)) };
    let [sequence, kind] = words(offset_of!(Notice, sequence));
    let [number, place] = words(offset_of!(Notice, number));
    if own.privileged || program(hca, context).is_none_or(|it| it.seen == sequence) {
        return false;
    }
    let (place, budget) = (self::place(hca, context, place), &mut { requests::BUDGET });
    let objects = &mut hca.objects;
    let is_done = match NoticeKind::from_repr(kind) {
        Some(NoticeKind::Posted) => {
            let handle = Handle::from_raw(number);
            let qp = objects.qps.get(handle).filter(|qp| qp.context == context);
            qp.is_none() || {
                // It may be busy, and then gets to its ring only later.
                hold_if_posted(hca, handle, now);
                watch_qp(hca, handle, place.as_ref(), budget)
            }
        }
        Some(NoticeKind::PostedToSrq) => {
            let handle = Handle::from_raw(number);
            (objects.srqs.get(handle)).is_none_or(|srq| srq.context != context)
                || requests::watch_new(hca, Queue::Shared(handle), place.as_ref(), budget)
        }
        Some(NoticeKind::Registered) => {
            let key = (objects.keys.table).get_mut(Handle::from_raw(MemoryKey(number).handle()));
            let key = key.filter(|key| key.context == context);
            if let Some(region) = key.and_then(|key| key.region_mut()) {
                region.history.get_or_insert_default().place = place;
            }
            true
        }
        Some(NoticeKind::Waits) | None => {
            release(hca, context);
            true
        }
    };
    if is_done && let Some(program) = program(hca, context) {
        program.seen = sequence;
        let area = hca.objects.contexts[context].area(&hca.ram);
        area.store(NOTICE + offset_of!(Notice, seen), sequence);
    }
    true
}
