//! Commands for regions that are paged on demand, and for the faults of their QPs.

use std::ops::Range;

use vrdma_abi::{
    CAP_ODP, Created, EndFault, MapPages, PAGES_WRITABLE, PageFault, PagesChanged, RegOdpMr,
    RegionRange,
};

use super::{Call, check_flags, check_reserved};
use crate::engine::mr::{Key, PageTable, Region, check_access_flags};
use crate::engine::objects::{Qp, paging};
use crate::engine::types::{Cause, Charge, KeyHandle};
use crate::memory::{Span, for_each_extent};

/// The most extents that one command maps.
const MAX_EXTENTS: u32 = 4096;
/// Room for the rest of a fault, and for the peer's. Else its later commands could empty the table
/// that its first have filled, every time.
const SPARE_RUNS: u64 = 4096;

/// Checks that a range has some bytes, and lies within a region of this length.
pub(super) fn range_in(region: u64, offset: u64, length: u64) -> Result<Range<u64>, Cause> {
    let end = offset.checked_add(length);
    let end = end.filter(|&end| length > 0 && end <= region);
    Ok(offset..end.ok_or(Cause::value("the range's length", length))?)
}

fn pages_of(key: &mut Key, handle: KeyHandle) -> Result<(&mut PageTable, &mut Charge), Cause> {
    let parts = (key.region_mut()).and_then(|it| Some((it.pages.as_deref_mut()?, &mut it.charge)));
    parts.ok_or(Cause::Handle {
        kind: "region that is paged on demand",
        handle: handle.raw(),
    })
}

impl Call<'_> {
    pub(super) fn reg_odp_mr(&mut self, request: &RegOdpMr) -> Result<Created, Cause> {
        self.hca.require(CAP_ODP, "on-demand paging")?;
        let access = check_access_flags(request.access)?;
        let pd = self.find_pd_for_key(request.pd)?;
        let addresses = (request.iova, request.length);
        self.check_addresses(addresses, addresses == (0, u64::MAX))?;
        let region = Region {
            pages: Some(PageTable::new(request.length).into()),
            ..Region::new(self.hca.objects.paged.charge(0)?)
        };
        let mut key = Key::for_region(self.context, pd, region);
        key.validate(request.iova, access);
        Ok(self.add_key(key))
    }

    /// Empties the largest tables, whose pages are then asked for again.
    fn make_room(&mut self, runs: u64) {
        let objects = &mut self.hca.objects;
        if objects.paged.left() >= runs {
            return;
        }
        let keys = objects.keys.table.iter_mut();
        let mut tables: Vec<_> = keys
            .filter_map(|(handle, key)| pages_of(key, handle).ok())
            .collect();
        tables.sort_unstable_by_key(|(pages, _)| pages.runs());
        while objects.paged.left() < runs + SPARE_RUNS
            && let Some((pages, charge)) = tables.pop()
        {
            pages.clear(charge);
        }
    }

    /// After a failure the first extents may have been mapped, which is as true as what was there.
    pub(super) fn map_pages(&mut self, request: &MapPages) -> Result<PagesChanged, Cause> {
        check_flags(request.flags, PAGES_WRITABLE)?;
        Cause::check_limit("one command's extents", request.extents.count, MAX_EXTENTS)?;
        let handle = self.find::<Key>(request.mr)?;
        self.make_room(2 * u64::from(request.extents.count));
        let (pages, charge) = pages_of(&mut self.hca.objects.keys.table[handle], handle)?;
        let (ram, mut offset, mut bytes) = (&self.hca.ram, request.offset, 0);
        for_each_extent(ram, &request.extents, |extent| {
            let (address, length) = (extent.address, extent.length);
            ram.check(address, length)?;
            let range = range_in(pages.length, offset, length)?;
            let writable = request.flags & PAGES_WRITABLE != 0;
            bytes += pages.map((offset, Span { address, length }), writable, charge)?;
            offset = range.end;
            Ok::<_, Cause>(())
        })?;
        Ok(PagesChanged { bytes })
    }

    pub(super) fn unmap_pages(&mut self, request: &RegionRange) -> Result<PagesChanged, Cause> {
        check_reserved(&request.reserved)?;
        let handle = self.find::<Key>(request.mr)?;
        let (pages, charge) = pages_of(&mut self.hca.objects.keys.table[handle], handle)?;
        let range = range_in(pages.length, request.offset, request.length)?;
        let bytes = pages.unmap(range, charge);
        Ok(PagesChanged { bytes })
    }

    pub(super) fn query_fault(&self, qp: u32) -> Result<PageFault, Cause> {
        Ok(paging::pending(&self.hca.objects.qps[self.find::<Qp>(qp)?]))
    }

    pub(super) fn end_fault(&mut self, request: &EndFault) -> Result<(), Cause> {
        check_flags(request.failed, 1)?;
        let handle = self.find::<Qp>(request.qp)?;
        paging::end_fault(self.hca, handle, request.fault, request.failed != 0);
        Ok(())
    }
}
