//! The driver's part of on-demand paging and of the sanitizer.

use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use vrdma_abi::{
    Command, DoorbellArea, EndFault, MapPages, NoticeKind, PAGES_WRITABLE, PageFault, PagesChanged,
    RegionRange,
};

use crate::{Context, Mr, Qp, Result};

impl Mr {
    /// Gives a region that is paged on demand these bytes of its buffer. Returns how many are new.
    pub fn map(&self, range: Range<usize>, writable: bool) -> Result<u64> {
        let request = MapPages {
            mr: self.handle,
            flags: if writable { PAGES_WRITABLE } else { 0 },
            offset: range.start as u64,
            extents: self.part(range).extent_list(),
        };
        Ok((self
            .context
            .command::<PagesChanged>(Command::MapPages, &request)?)
        .bytes)
    }

    fn range(&self, range: &Range<usize>) -> RegionRange {
        RegionRange {
            mr: self.handle,
            reserved: 0,
            offset: range.start as u64,
            length: range.len() as u64,
        }
    }

    /// Takes them away again. Returns how many it had.
    pub fn unmap(&self, range: Range<usize>) -> Result<u64> {
        Ok((self
            .context
            .command::<PagesChanged>(Command::UnmapPages, &self.range(&range))?)
        .bytes)
    }

    /// Tells the sanitizer that the program no longer has these bytes.
    pub fn report_stale(&self, range: Range<usize>) -> Result<()> {
        self.context
            .command(Command::ReportStale, &self.range(&range))
    }
}

impl Qp {
    /// The page fault that it waits for.
    pub fn fault(&self) -> Result<Option<PageFault>> {
        let fault: PageFault = self.context.command_on(Command::QueryFault, self.handle)?;
        Ok((fault.key != 0).then_some(fault))
    }

    /// Lets it try again, or fail.
    pub fn end_fault(&self, fault: PageFault, failed: bool) -> Result<()> {
        let (qp, failed) = (self.handle, failed.into());
        self.context
            .command(Command::EndFault, &EndFault { qp, failed, fault })
    }
}

impl Context {
    /// Gives the sanitizer a notice, and returns when it has been seen.
    pub fn notify(&self, kind: NoticeKind, number: u32) -> Result<()> {
        let word = |offset| self.doorbells.atomic::<AtomicU32>(offset);
        word(offset_of!(DoorbellArea, notice.kind)).store(kind as u32, Ordering::Relaxed);
        word(offset_of!(DoorbellArea, notice.number)).store(number, Ordering::Relaxed);
        let sequence = word(offset_of!(DoorbellArea, notice.sequence));
        let sequence = sequence.fetch_add(1, Ordering::Release).wrapping_add(1);
        for spins in 0_u64.. {
            if word(offset_of!(DoorbellArea, notice.seen)).load(Ordering::Acquire) == sequence {
                break;
            }
            if spins > 1 << 16 || self.sleep_word() % 2 == 1 {
                self.command::<()>(Command::Sync, &())?;
            }
        }
        Ok(())
    }
}
