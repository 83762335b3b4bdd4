//! The memory behind a key, and how a range that it grants is found there.

use std::sync::Arc;

use rangemap::RangeSet;
use vrdma_abi::{PAGES_WRITABLE, PageFault};

use super::PageTable;
use crate::engine::types::{Access, Cause, Charge, KeyHandle, MemoryKey};
use crate::memory::{Extents, Span};

/// Memory that a key can lead to.
pub struct Region {
    pub extents: Extents,
    /// In place of those, if it is paged on demand.
    pub pages: Option<Box<PageTable>>,
    /// The most extents of a fast registration; none if a command registered the region.
    pub fast_extents: Option<u32>,
    /// The number of windows bound to it.
    pub windows: u32,
    pub charge: Charge,
    /// What the sanitizer knows.
    pub history: Option<Box<History>>,
}

#[derive(Default)]
pub struct History {
    /// The place in the source that registered it.
    pub place: Option<Arc<str>>,
    /// The offsets at whose addresses the program has other memory by now, or none.
    pub stale: RangeSet<u64>,
}

impl Region {
    /// One with no memory.
    pub fn new(charge: Charge) -> Self {
        Self {
            extents: Extents::default(),
            pages: None,
            fast_extents: None,
            windows: 0,
            charge,
            history: None,
        }
    }

    pub fn place(&self) -> Option<Arc<str>> {
        self.history.as_ref()?.place.clone()
    }

    pub fn length(&self) -> u64 {
        (self.pages.as_ref()).map_or_else(|| self.extents.length(), |pages| pages.length)
    }
}

/// A range that a key was found to grant.
pub struct Grant<'a> {
    pub region: &'a Region,
    pub(super) handle: KeyHandle,
    pub(super) access: Access,
    pub(super) offset: u64,
    /// How many bytes from the start of the range on the request will need.
    pub(super) wanted: u64,
    /// How far the key grants the same rights from there on.
    pub(super) reach: u64,
}

impl Grant<'_> {
    fn writes(&self) -> bool {
        (self.access).intersects(Access::LOCAL_WRITE | Access::REMOTE_CHANGE)
    }

    /// How far into the range its first stale byte lies.
    pub fn first_stale(&self) -> Option<u64> {
        let range = self.offset..self.offset + self.wanted;
        let mut stale = self.region.history.as_ref()?.stale.overlapping(&range);
        Some(stale.next()?.start.saturating_sub(self.offset))
    }

    /// The contiguous memory from the start of the range on, as far as the key grants it.
    #[inline(always)]
    pub fn first_span(&self) -> Option<Span> {
        let span = match &self.region.pages {
            None => self.region.extents.rest_of_run(self.offset)?,
            Some(pages) => pages.rest_of_run(self.offset, self.writes())?,
        };
        let length = span.length.min(self.reach);
        Some(Span { length, ..span })
    }

    /// Appends the spans of a part of the range. The only error is `NotPresent`.
    #[inline(always)]
    pub fn resolve(&self, offset: u32, length: u32, spans: &mut Vec<Span>) -> Result<(), Cause> {
        let (start, length) = (self.offset + u64::from(offset), u64::from(length));
        let Some(pages) = &self.region.pages else {
            self.region.extents.resolve(start, length, spans);
            return Ok(());
        };
        let found = pages.resolve(start..start + length, self.writes(), spans);
        found.map_err(|offset| {
            Cause::NotPresent(PageFault {
                key: MemoryKey::new(self.handle.raw(), 0).0,
                flags: if self.writes() { PAGES_WRITABLE } else { 0 },
                offset,
                length: self.offset + self.wanted - offset,
            })
        })
    }
}
