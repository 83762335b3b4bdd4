//! Regions whose memory the program has let go of, and regions that go while they are in use.

use std::ops::Range;

use vrdma_abi::MisuseKind;

use super::report;
use super::requests::{Posted, changed};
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
            let name = packet.opcode().to_string().replace("RDMA_", "");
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

/// Before a region loses its memory. If the program `asks` for that, its requests must be done.
pub fn forget_region(hca: &mut Hca, handle: KeyHandle, asks: bool) {
    let entry = &hca.objects.keys.table[handle];
    let region = entry.region().filter(|region| region.windows == 0);
    let (Some(sanitizer), Some(region)) = (&mut hca.sanitizer, region) else {
        return;
    };
    let (context, mut found) = (entry.context, Vec::new());
    for watched in sanitizer
        .queues
        .values_mut()
        .filter(|it| it.context == context)
    {
        for request in &mut watched.posted {
            let mut sges = request.sges.iter().filter(|sge| sge.length > 0);
            let Some(sge) = sges.find(|sge| MemoryKey(sge.lkey).handle() == handle.raw()) else {
                continue;
            };
            let subject = format!(
                "region {} was deregistered while a {}",
                MemoryKey(sge.lkey),
                request.name()
            );
            let misuse = Misuse {
                address: Some(sge.address),
                registered: region.place(),
                ..request.misuse(MisuseKind::RegionInUse, watched.qp, subject)
            };
            // Many programs leave receives posted that nothing will come for.
            match (asks, request.opcode) {
                (false, _) => {}
                (true, None) => request.doom = Some(misuse.into()),
                (true, Some(_)) => found.push(misuse),
            }
            let change =
                (request.watch.take()).and_then(|it| sanitizer.shadow.lock().end(None, &it));
            found.extend(change.map(|offset| changed(request, watched.qp, offset)));
        }
    }
    found.into_iter().for_each(|it| report(hca, context, it));
}
