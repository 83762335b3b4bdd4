//! The memory that a region which is paged on demand has at present.

use std::ops::Range;

use rangemap::RangeMap;

use crate::engine::types::{Cause, Charge};
use crate::memory::Span;

/// Runs of memory that follow each other have equal translations, so the map merges them.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Translation {
    /// What turns an offset in the region into a guest-physical address, modulo 2^64.
    distance: u64,
    writable: bool,
}

pub struct PageTable {
    /// The number of bytes in the region.
    pub length: u64,
    runs: RangeMap<u64, Translation>,
}

impl PageTable {
    pub fn new(length: u64) -> Self {
        let runs = RangeMap::new();
        Self { length, runs }
    }

    /// The contiguous memory from `offset` on.
    pub fn rest_of_run(&self, offset: u64, writes: bool) -> Option<Span> {
        let (run, translation) = self.runs.get_key_value(&offset)?;
        (translation.writable || !writes).then(|| Span {
            address: offset.wrapping_add(translation.distance),
            length: run.end - offset,
        })
    }

    /// Appends the spans of a range. The error is the first offset that lacks its memory.
    pub fn resolve(
        &self,
        range: Range<u64>,
        writes: bool,
        spans: &mut Vec<Span>,
    ) -> Result<(), u64> {
        let mut offset = range.start;
        for (run, translation) in self.runs.overlapping(&range) {
            if run.start > offset || (writes && !translation.writable) || range.is_empty() {
                break;
            }
            let end = run.end.min(range.end);
            spans.push(Span {
                address: offset.wrapping_add(translation.distance),
                length: end - offset,
            });
            offset = end;
        }
        (offset == range.end).then_some(()).ok_or(offset)
    }

    /// How many bytes of a range have a translation that `counts`.
    fn count(&self, range: &Range<u64>, counts: impl Fn(&Translation) -> bool) -> u64 {
        let runs = self.runs.overlapping(range).filter(|run| counts(run.1));
        runs.map(|(run, _)| run.end.min(range.end) - run.start.max(range.start))
            .sum()
    }

    /// Puts `memory` at `offset`, within the region. Returns how many bytes that changes.
    pub fn map(
        &mut self,
        (offset, memory): (u64, Span),
        writable: bool,
        charge: &mut Charge,
    ) -> Result<u64, Cause> {
        // It may cut a run in two.
        charge.resize(self.runs.len() as u64 + 2)?;
        let range = offset..offset + memory.length;
        let translation = Translation {
            distance: memory.address.wrapping_sub(offset),
            writable,
        };
        let unchanged = self.count(&range, |old| *old == translation);
        self.runs.insert(range, translation);
        charge.resize(self.runs.len() as u64)?;
        Ok(memory.length - unchanged)
    }

    /// Takes the memory from a range that is not empty, and returns how many bytes had any.
    pub fn unmap(&mut self, range: Range<u64>, charge: &mut Charge) -> u64 {
        let mapped = self.count(&range, |_| true);
        self.runs.remove(range);
        // This must not fail. Without room for a run that was cut in two, all is asked for again.
        if charge.resize(self.runs.len() as u64).is_err() {
            self.clear(charge);
        }
        mapped
    }

    pub fn runs(&self) -> usize {
        self.runs.len()
    }

    pub fn clear(&mut self, charge: &mut Charge) {
        self.runs.clear();
        let _ = charge.resize(0);
    }
}
