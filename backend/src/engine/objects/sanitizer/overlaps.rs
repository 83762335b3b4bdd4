//! WRITEs and READs of different QPs that were outstanding together, and wrote the same bytes.

use std::sync::Arc;
use std::time::Duration;

use rangemap::RangeMap;
use vrdma_abi::MisuseKind;

use super::looks_for;
use super::requests::Queue;
use crate::engine::hooks::Misuse;
use crate::engine::objects::Hca;
use crate::engine::types::{DeviceConfig, QpHandle, QpNum, SendWr};
use crate::memory::Span;

/// With more ranges than this, all are forgotten.
const MAX_RANGES: usize = 1 << 16;

/// A request that writes memory.
#[derive(Clone)]
pub struct Writer {
    config: Arc<DeviceConfig>,
    qp: QpNum,
    wr_id: u64,
    posted: Duration,
    /// When it last wrote.
    wrote: Duration,
    /// What is reported if it meets another.
    misuse: Arc<Misuse>,
}

impl PartialEq for Writer {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.misuse, &other.misuse)
    }
}

/// Who last wrote a guest's memory.
#[derive(Default)]
pub struct Writes(RangeMap<u64, Writer>);

/// Describes a request that is about to write from `address` on, if overlaps are looked for.
pub fn writer(hca: &Hca, (qp, wr): (QpHandle, &SendWr), address: u64) -> Option<Writer> {
    let sanitizer = hca.sanitizer.as_ref();
    let sanitizer = sanitizer.filter(|_| looks_for(hca, MisuseKind::OverlappingWrites))?;
    let watched = sanitizer.queues.get(&Queue::Send(qp))?;
    let request = watched.posted.iter().find(|it| it.index == wr.index)?;
    let misuse = Misuse {
        address: Some(address),
        ..request.misuse(MisuseKind::OverlappingWrites, watched.qp, request.name())
    };
    Some(Writer {
        config: Arc::clone(&hca.config),
        qp: watched.qp?,
        wr_id: wr.wr_id,
        posted: request.time,
        wrote: hca.clock.now(),
        misuse: misuse.into(),
    })
}

/// Notes that `writer` has written this device's memory. Returns a finding for the writer's device.
#[inline(never)]
pub fn check_overlap(hca: &mut Hca, writer: &Writer, spans: &[Span]) -> Option<Misuse> {
    let Writes(writes) = &mut hca.sanitizer.as_mut()?.writes;
    if writes.len() > MAX_RANGES {
        writes.clear();
    }
    let is_unordered = |other: &&Writer| {
        let is_same_qp = other.qp == writer.qp && Arc::ptr_eq(&other.config, &writer.config);
        !is_same_qp && other.wrote >= writer.posted
    };
    let mut found = None;
    for range in spans
        .iter()
        .map(|span| span.address..span.address + span.length)
    {
        let others = writes.overlapping(&range).map(|(_, other)| other);
        found = found.or_else(|| others.into_iter().find(is_unordered).cloned());
        writes.insert(range, writer.clone());
    }
    let (other, name) = (found?, &writer.misuse.subject);
    let from = other
        .misuse
        .place
        .iter()
        .map(|place| format!(", from {place}"));
    let subject = format!(
        "a {name} has written bytes that {} {} (wr_id {:#x}{}) wrote while both were outstanding",
        other.config.name,
        other.qp,
        other.wr_id,
        from.collect::<String>()
    );
    Some(Misuse {
        subject,
        ..Misuse::clone(&writer.misuse)
    })
}
