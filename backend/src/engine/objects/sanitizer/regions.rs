//! Regions whose memory the program has let go of, and regions that go while they are in use.

use std::collections::BTreeMap;
use std::ops::Range;

use vrdma_abi::{MisuseKind, Sge};

use super::requests::{Posted, Queue, Watched, changed, name_of};
use super::{Sanitizer, report};
use crate::engine::hooks::Misuse;
use crate::engine::mr::{Grant, Region};
use crate::engine::objects::Hca;
use crate::engine::types::{
    Access, ContextHandle, Handle, KeyHandle, MemoryKey, PdHandle, QpHandle, QpNum,
};
use crate::engine::wire::{Operation, Packet};

/// Of a region's stale parts, so many are remembered.
const MAX_STALE_RANGES: usize = 16;

pub fn mark_stale(region: &mut Region, range: Range<u64>) {
    let stale = &mut region.history.get_or_insert_default().stale;
    stale.insert(range.clone());
    if stale.len() > MAX_STALE_RANGES {
        stale.remove(range);
    }
}

/// Adds to `misuse` what is stale of a range that starts at `address`, if anything is.
fn if_stale(grant: &Grant<'_>, address: u64, misuse: impl FnOnce() -> Misuse) -> Option<Misuse> {
    let address = Some(address + grant.first_stale()?);
    Some(Misuse {
        address,
        registered: grant.region.place(),
        ..misuse()
    })
}

/// For a request that has moved `length` bytes.
pub fn check_local_access(
    hca: &mut Hca,
    (context, pd, qp): (ContextHandle, PdHandle, Option<QpNum>),
    request: &Posted,
    mut length: u32,
) {
    let found = request.sges.iter().find_map(|sge| {
        let (key, used) = (MemoryKey(sge.lkey), length.min(sge.length));
        length -= used;
        let range = (used > 0).then_some((sge.address, used.into()))?;
        let grant = (hca.objects.keys).grant_locally(key, (pd, Access::empty()), range);
        if_stale(&grant.ok()?, sge.address, || {
            let subject = format!("a {} has used region {key}", request.name());
            request.misuse(MisuseKind::StaleRegion, qp, subject)
        })
    });
    found.into_iter().for_each(|it| report(hca, context, it));
}

/// For a packet that a responder has served.
#[inline(never)]
pub fn check_remote_access(hca: &mut Hca, (pd, qp): (PdHandle, QpHandle), packet: &Packet) {
    let (Operation::Write(Some(range))
    | Operation::Read(range)
    | Operation::CompareSwap(range, _)
    | Operation::FetchAdd(range, _)
    | Operation::AtomicWrite(range)) = packet.operation
    else {
        return;
    };
    let (keys, key, bytes) = (
        &hca.objects.keys,
        range.rkey,
        (range.address, range.length.into()),
    );
    let grant = keys.grant(key, (pd, qp), Access::empty(), bytes).ok();
    let found = grant.filter(|_| range.length > 0).and_then(|grant| {
        if_stale(&grant, range.address, || {
            let name = name_of(packet.opcode());
            Misuse {
                qp: Some(hca.objects.qps[qp].number),
                ..Misuse::new(
                    MisuseKind::StaleRegion,
                    format!("a peer's {name} has used region {key}"),
                )
            }
        })
    });
    if let Some(misuse) = found {
        report(
            hca,
            keys.table[Handle::from_raw(key.handle())].context,
            misuse,
        );
    }
}

/// The requests of a region's program that use it, each with its QP and the part that does.
fn users(
    queues: &mut BTreeMap<Queue, Watched>,
    (context, handle): (ContextHandle, KeyHandle),
) -> impl Iterator<Item = (Option<QpNum>, &mut Posted, Sge)> {
    let uses = move |sge: &&Sge| sge.length > 0 && MemoryKey(sge.lkey).handle() == handle.raw();
    let queues = queues.values_mut().filter(move |it| it.context == context);
    queues.flat_map(move |Watched { qp, posted, .. }| {
        posted.iter_mut().filter_map(move |request| {
            let sge = *request.sges.iter().find(uses)?;
            Some((*qp, request, sge))
        })
    })
}

/// When a program asks for a region to lose its memory, its requests must be done.
pub fn check_region_unused(hca: &mut Hca, handle: KeyHandle) {
    let entry = &hca.objects.keys.table[handle];
    // The command is refused while the region has windows.
    let region = entry.region().filter(|region| region.windows == 0);
    let (Some(sanitizer), Some(region)) = (&mut hca.sanitizer, region) else {
        return;
    };
    let (context, mut found) = (entry.context, Vec::new());
    for (qp, request, sge) in users(&mut sanitizer.queues, (context, handle)) {
        let (key, name) = (MemoryKey(sge.lkey), request.name());
        let subject = format!("region {key} was deregistered while a {name}");
        let misuse = Misuse {
            address: Some(sge.address),
            registered: region.place(),
            ..request.misuse(MisuseKind::RegionInUse, qp, subject)
        };
        match request.opcode {
            // Many programs leave receives posted that nothing will come for.
            None => request.doom = Some(misuse.into()),
            Some(_) => found.push(misuse),
        }
    }
    found.into_iter().for_each(|it| report(hca, context, it));
}

/// Ends the watches of a region's memory, before it loses that.
pub fn forget_region(hca: &mut Hca, handle: KeyHandle) {
    let Some(Sanitizer { queues, shadow, .. }) = hca.sanitizer.as_deref_mut() else {
        return;
    };
    let context = hca.objects.keys.table[handle].context;
    let changes = users(queues, (context, handle)).filter_map(|(qp, request, _)| {
        let offset = shadow.lock().end(None, &request.watch.take()?)?;
        Some(changed(request, qp, offset))
    });
    let found: Vec<_> = changes.collect();
    found.into_iter().for_each(|it| report(hca, context, it));
}
