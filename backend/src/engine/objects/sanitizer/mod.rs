//! The sanitizer: finds misuse of the verbs that adapters let pass.
//!
//! It reports only what is certain, and changes nothing but timing. The kernel's own requests are not
//! watched here, since file systems do change pages under way. The driver checks their DMA mappings.
//!
//! | module | job |
//! | --- | --- |
//! | `notices` | hears what programs do, and holds their sends until they wait |
//! | `requests` | watches each request from its post to its completion |
//! | `regions` | stale regions, and those that go while in use |
//! | `leaks`, `overlaps` | what is looked for on request |

mod leaks;
mod notices;
mod overlaps;
mod regions;
mod requests;

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use vrdma_abi::MisuseKind;

pub use leaks::check_leaks;
pub use notices::{add_place, holds, look, next_release, place, release, sync};
pub use overlaps::{check_overlap, writer};
pub use regions::{check_region_unused, check_remote_access, forget_region, mark_stale};
pub use requests::{Queue, end_request, forget_qp, forget_queue};

use super::Hca;
use crate::engine::hooks::{Incident, Misuse};
use crate::engine::types::{Cause, ContextHandle, CqHandle};
use crate::memory::Shadow;

/// What the sanitizer knows of one session. Its functions do nothing for a device without one.
#[derive(Default)]
pub struct Sanitizer {
    /// The device's memory has it too, and so have the guest's other devices.
    pub shadow: Arc<Mutex<Shadow>>,
    programs: BTreeMap<ContextHandle, notices::Program>,
    /// How many places those have together.
    places: usize,
    queues: BTreeMap<Queue, requests::Watched>,
    /// How many requests those have together.
    requests: usize,
    /// How many of those will complete on each CQ.
    due: BTreeMap<CqHandle, u32>,
    writes: overlaps::Writes,
}

impl Sanitizer {
    /// Ends the watch of a buffer in which no change counts.
    fn drop_watch(&self, request: &mut requests::Posted) {
        if let Some(watch) = request.watch.take() {
            self.shadow.lock().end(None, &watch);
        }
    }

    /// For a session that has ended.
    pub fn clear(&mut self) {
        for watched in std::mem::take(&mut self.queues).values_mut() {
            (watched.posted.iter_mut()).for_each(|request| self.drop_watch(request));
        }
        *self = Self {
            shadow: Arc::clone(&self.shadow),
            ..Self::default()
        };
    }
}

fn looks_for(hca: &Hca, kind: MisuseKind) -> bool {
    (hca.config.sanitize.as_ref()).is_some_and(|sanitize| sanitize.looks_for(kind))
}

/// Writes a finding in the journal, unless it is suppressed.
#[cold]
pub fn report(hca: &mut Hca, context: ContextHandle, misuse: Misuse) {
    let program = hca.objects.contexts.get(context).and_then(|it| it.program);
    let name = (program.as_ref()).and_then(|it| it.name.split(|&byte| byte == 0).next());
    if (hca.config.sanitize.as_ref()).is_some_and(|it| it.reports(misuse.kind, name)) {
        hca.misuses += 1;
        hca.note_for(
            Some(context),
            Incident::Misuse(misuse.into()),
            Cause::Misuse,
        );
    }
}

pub fn forget_context(hca: &mut Hca, context: ContextHandle) {
    if let Some(sanitizer) = &mut hca.sanitizer
        && let Some(program) = sanitizer.programs.remove(&context)
    {
        sanitizer.places -= program.places.len();
    }
}
