//! The guest-physical layout of a registered region.

use vrdma_abi::{Extent, ExtentList};

use super::{GuestRam, Span, Unmapped};

/// Why a guest's extent list was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExtentError {
    /// The list breaks the format.
    Malformed(&'static str),
    /// The list, or memory that it describes, is not shared.
    Unmapped(Unmapped),
}

impl From<Unmapped> for ExtentError {
    fn from(unmapped: Unmapped) -> Self {
        Self::Unmapped(unmapped)
    }
}

/// Walks a list in guest memory, following its links. It reads at most two entries for each extent.
pub fn for_each_extent<E: From<ExtentError>>(
    ram: &GuestRam,
    list: &ExtentList,
    mut visit: impl FnMut(Extent) -> Result<(), E>,
) -> Result<(), E> {
    let read = |address: u64| -> Result<Extent, ExtentError> {
        if list.reserved != 0 || !address.is_multiple_of(size_of::<Extent>() as u64) {
            return Err(ExtentError::Malformed("extent list"));
        }
        Ok(ram.slice(address, size_of::<Extent>())?.read(0)?)
    };
    let mut address = list.address;
    for _ in 0..list.count {
        let mut extent = read(address)?;
        if extent.length == 0 {
            address = extent.address;
            extent = read(address)?;
        }
        if extent.length == 0 || extent.address.checked_add(extent.length).is_none() {
            return Err(ExtentError::Malformed("extent").into());
        }
        visit(extent)?;
        address = address.wrapping_add(size_of::<Extent>() as u64);
    }
    Ok(())
}

/// One contiguous piece of a region.
struct Run {
    /// The offset in the region just past this piece.
    end: u64,
    /// The guest-physical address just past this piece.
    end_address: u64,
}

/// Maps offsets in a region to guest-physical addresses. Neighbouring extents are merged.
#[derive(Default)]
pub struct Extents(Vec<Run>);

impl Extents {
    /// Replaces the layout with the guest's list, reusing the allocation. Unless the region is
    /// `sparse`, all of it must be shared memory. The caller has bounded the list's count.
    pub fn load(
        &mut self,
        ram: &GuestRam,
        list: &ExtentList,
        sparse: bool,
    ) -> Result<(), ExtentError> {
        self.0.clear();
        self.0.reserve_exact(list.count as usize);
        for_each_extent(ram, list, |extent| {
            if !sparse {
                ram.check(extent.address, extent.length)?;
            }
            let end = self.length().checked_add(extent.length);
            let run = Run {
                end: end.ok_or(ExtentError::Malformed("region length"))?,
                end_address: extent.address + extent.length,
            };
            match self.0.last_mut() {
                Some(last) if last.end_address == extent.address => *last = run,
                _ => self.0.push(run),
            }
            Ok(())
        })
    }

    /// Gives back the room that merging has freed.
    pub fn shrink(&mut self) {
        self.0.shrink_to_fit();
    }

    /// The number of bytes in the region.
    #[inline]
    pub fn length(&self) -> u64 {
        self.0.last().map_or(0, |run| run.end)
    }

    /// The contiguous memory from `offset` on.
    #[inline(always)]
    pub fn rest_of_run(&self, offset: u64) -> Option<Span> {
        let run = self
            .0
            .get(self.0.partition_point(|run| run.end <= offset))?;
        let length = run.end - offset;
        let address = run.end_address - length;
        Some(Span { address, length })
    }

    /// Appends the spans of a range. What lies beyond the region is left out.
    #[inline(always)]
    pub fn resolve(&self, offset: u64, length: u64, spans: &mut Vec<Span>) {
        let end = offset.saturating_add(length);
        let first = self.0.partition_point(|run| run.end <= offset);
        let runs = &self.0[first..];
        if let Some(run) = runs.first().filter(|run| length > 0 && end <= run.end) {
            let address = run.end_address - (run.end - offset);
            return spans.push(Span { address, length });
        }
        Self::resolve_in(runs, (offset, length), spans);
    }

    /// The same for a range that starts in the first of `runs`, and may go on in others.
    fn resolve_in(runs: &[Run], (mut offset, length): (u64, u64), spans: &mut Vec<Span>) {
        let end = offset.saturating_add(length);
        let whole = runs.iter().take_while(|run| run.end < end).count();
        let touched = if length == 0 {
            0
        } else {
            runs.len().min(whole + 1)
        };
        spans.extend(runs[..touched].iter().map(|run| {
            let start = std::mem::replace(&mut offset, run.end);
            Span {
                address: run.end_address - (run.end - start),
                length: run.end.min(end) - start,
            }
        }));
    }
}
