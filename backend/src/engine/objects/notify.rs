//! A device's doorbells, its sleep, and the events that tell its guest of completions.

use std::time::Duration;

use vrdma_abi::EventKind;

use super::{Doorbell, Hca, sanitizer};
use crate::engine::queue::wakeup::Barrier;
use crate::engine::types::ContextHandle;

/// So many contexts are polled whether they post or not.
const ALWAYS_POLLED: usize = 16;
/// Beyond those, a context that has been idle for this long must notify the device of its next post.
const PARK_AFTER: Duration = Duration::from_millis(100);

#[inline]
fn collect_from(hca: &mut Hca, context: ContextHandle) -> bool {
    let (objects, schedule) = (&mut hca.objects, &mut hca.schedule);
    objects.contexts[context].collect(&hca.ram, |doorbell| match doorbell {
        Doorbell::Qp(qp) => schedule.make_ready(qp, &mut objects.qps[qp]),
        Doorbell::Cq(cq) => schedule.touch(cq, &mut objects.cqs[cq]),
    })
}

/// Takes note of the doorbells that polled contexts have rung, and says whether there were any.
#[inline]
pub fn collect_doorbells(hca: &mut Hca) -> bool {
    let mut rung = false;
    for index in 0..hca.schedule.polled.len() {
        rung |= collect_from(hca, hca.schedule.polled[index]);
    }
    if hca.sanitizer.is_some() {
        rung |= sanitizer::look(hca);
    }
    rung
}

/// Answers a notification, which doesn't say whose it is: polls the parked contexts that have rung.
pub fn unpark(hca: &mut Hca) {
    if hca.schedule.polled.len() == hca.objects.contexts.len() || !hca.is_working() {
        return;
    }
    let (objects, schedule) = (&mut hca.objects, &mut hca.schedule);
    for (handle, context) in objects.contexts.iter_mut() {
        if context.parked && context.has_rung(&hca.ram) {
            (context.parked, context.active) = (false, true);
            schedule.sleep.publish(&context.area(&hca.ram));
            schedule.polled.push(handle);
        }
    }
}

/// Stops polling idle contexts, so that thousands of them don't slow down the others.
#[cold]
fn park_idle(hca: &mut Hca, now: Duration) {
    let (contexts, schedule) = (&mut hca.objects.contexts, &mut hca.schedule);
    schedule.next_parking = now + PARK_AFTER;
    let mut excess = schedule.polled.len() - ALWAYS_POLLED;
    schedule.polled.retain(|&handle| {
        let context = &mut contexts[handle];
        if std::mem::take(&mut context.active) || excess == 0 {
            return true;
        }
        schedule.sleep.park(&context.area(&hca.ram));
        context.parked = !context.has_rung(&hca.ram);
        match context.parked {
            true => excess -= 1,
            false => schedule.sleep.publish(&context.area(&hca.ram)),
        }
        !context.parked
    });
}

/// Tells the guest what this turn has brought it.
#[inline]
pub fn deliver_events(hca: &mut Hca, now: Duration) {
    if !hca.schedule.touched.is_empty() {
        // A guest that has just got a completion is likely to post.
        wake(hca, now);
    }
    let barrier = Barrier::default();
    for handle in hca.schedule.touched.drain(..) {
        if let Some(cq) = hca.objects.cqs.get_mut(handle) {
            cq.touched = false;
            if cq.take_event(&hca.ram, &barrier) {
                hca.events.raise(EventKind::Completion, handle.raw(), None);
            }
        }
    }
    hca.events.deliver();
    if let Some(why) = hca.events.failure() {
        hca.fail(why);
    }
}

/// Marks the device as awake, so that its guest posts without notifying it.
#[inline]
pub fn wake(hca: &mut Hca, now: Duration) {
    hca.schedule.last_work = now;
    if hca.schedule.sleep.is_asleep() && hca.is_working() {
        let (contexts, polled) = (&hca.objects.contexts, hca.schedule.polled.iter());
        (hca.schedule.sleep).wake(polled.map(|&handle| contexts[handle].area(&hca.ram)));
    }
    let crowded = hca.schedule.polled.len() > ALWAYS_POLLED;
    if crowded && now >= hca.schedule.next_parking && hca.is_working() {
        park_idle(hca, now);
    }
}

/// Asks the guest for notifications, and says whether the device may now stop looking for work.
pub fn try_sleep(hca: &mut Hca, now: Duration) -> bool {
    let (contexts, polled) = (&hca.objects.contexts, hca.schedule.polled.iter());
    (hca.schedule.sleep).fall_asleep(polled.map(|&handle| contexts[handle].area(&hca.ram)));
    let rung = collect_doorbells(hca);
    if rung {
        wake(hca, now);
    }
    !rung
}
