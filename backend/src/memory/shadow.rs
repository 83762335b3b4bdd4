//! Copies of the buffers that are posted, which show when a program writes to one.
//!
//! The device's own writes are no news: each is compared before, and copied after. Requests with the
//! same buffer share its copy.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::fs::fstat;
use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};
use vrdma_abi::PAGE_BYTES;

use super::{GuestRam, Span};

const PAGE: u64 = PAGE_BYTES as u64;
/// Beyond these, a buffer goes unwatched: the copies, their uses or the spans, and the copies in a page.
const MAX_BYTES: u64 = 256 << 20;
const MAX_USES: usize = 1 << 20;
const MAX_IN_PAGE: usize = 256;

/// The copy of a buffer's bytes in one page.
struct Piece {
    range: Range<u64>,
    bytes: Box<[u8]>,
    /// The numbers of its watches. Older ones have lower numbers.
    watches: BTreeSet<u64>,
}

impl Piece {
    /// Brings the copy up to date, and returns the address of the first byte that has changed.
    fn refresh(&mut self, ram: &GuestRam) -> Option<u64> {
        let now = ram.slice(self.range.start, self.bytes.len()).ok()?;
        if now.equals(&self.bytes) {
            return None;
        }
        let old = self.bytes.clone();
        self.take_over(ram);
        let offset = old.iter().zip(&self.bytes).position(|(a, b)| a != b)?;
        Some(self.range.start + offset as u64)
    }

    /// The same, with a change noted in `changes` for the oldest watch, if there are both.
    fn update(&mut self, ram: &GuestRam, changes: Option<&mut HashMap<u64, u64>>) {
        let (Some(changes), Some(&oldest)) = (changes, self.watches.first()) else {
            return self.take_over(ram);
        };
        if let Some(address) = self.refresh(ram) {
            changes.entry(oldest).or_insert(address);
        }
    }

    fn take_over(&mut self, ram: &GuestRam) {
        let now = ram.slice(self.range.start, self.bytes.len());
        // Memory that has been unplugged changes no more.
        let _ = now.and_then(|now| now.read_bytes(0, &mut self.bytes));
    }
}

/// One request's buffer, while it is watched.
pub struct Watch {
    number: u64,
    spans: Box<[Span]>,
}

#[derive(Default)]
pub struct Shadow {
    pages: HashMap<u64, Vec<Piece>>,
    /// The first change that was found for a watch.
    changes: HashMap<u64, u64>,
    watches: u64,
    bytes: u64,
    uses: usize,
    spans: usize,
}

/// The shadows of all guests, by the file that holds a guest's first memory. Two adapters of one
/// guest must not take each other's writes for a program's.
#[derive(Default)]
pub struct Shadows(HashMap<(u64, u64), Weak<Mutex<Shadow>>>);

impl Shadows {
    pub fn of(&mut self, memory: &GuestMemoryMmap) -> Option<Arc<Mutex<Shadow>>> {
        let file = fstat(memory.iter().next()?.file_offset()?.file()).ok()?;
        self.0.retain(|_, shadow| shadow.strong_count() > 0);
        let known = self.0.entry((file.st_dev, file.st_ino)).or_default();
        let shadow = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&shadow);
        Some(shadow)
    }
}

/// The pages of some memory, each with its part of that.
fn pieces(spans: &[Span]) -> impl Iterator<Item = (u64, Range<u64>)> {
    spans.iter().flat_map(|span| {
        let end = span.address + span.length;
        let pages = span.address / PAGE..end.div_ceil(PAGE);
        pages.map(move |page| {
            let start = page * PAGE;
            (
                page,
                span.address.max(start)..end.min(start.saturating_add(PAGE)),
            )
        })
    })
}

impl Shadow {
    pub fn watch(&mut self, ram: &GuestRam, spans: &[Span]) -> Watch {
        let spans = &spans[..spans.len().min(MAX_USES - self.spans)];
        self.spans += spans.len();
        self.watches += 1;
        for (page, range) in pieces(spans) {
            let length = range.end - range.start;
            let own = self.pages.entry(page).or_default();
            let has_room = self.bytes + length <= MAX_BYTES && own.len() < MAX_IN_PAGE;
            let index = own.iter().position(|piece| piece.range == range);
            if self.uses >= MAX_USES || (index.is_none() && !has_room) {
                own.is_empty().then(|| self.pages.remove(&page));
                break;
            }
            if index.is_none() {
                self.bytes += length;
                own.push(Piece {
                    range,
                    bytes: vec![0; usize::try_from(length).unwrap_or(0)].into(),
                    watches: BTreeSet::new(),
                });
            }
            let index = index.unwrap_or(own.len() - 1);
            let piece = &mut own[index];
            piece.update(ram, Some(&mut self.changes));
            self.uses += usize::from(piece.watches.insert(self.watches));
        }
        Watch {
            number: self.watches,
            spans: spans.into(),
        }
    }

    /// Ends a watch, after a last look if there is `ram`. Returns the offset of a change in the buffer.
    pub fn end(&mut self, ram: Option<&GuestRam>, watch: &Watch) -> Option<u64> {
        self.spans -= watch.spans.len();
        let mut change = self.changes.remove(&watch.number);
        for (page, range) in pieces(&watch.spans) {
            let Some(own) = self.pages.get_mut(&page) else {
                continue;
            };
            let Some(index) = own.iter().position(|piece| piece.range == range) else {
                continue;
            };
            if own[index].watches.remove(&watch.number) {
                self.uses -= 1;
                change = change.or(ram.and_then(|ram| own[index].refresh(ram)));
            }
            if own[index].watches.is_empty() {
                self.bytes -= own.swap_remove(index).bytes.len() as u64;
            }
            if own.is_empty() {
                self.pages.remove(&page);
            }
        }
        let (address, mut offset) = (change?, 0);
        watch.spans.iter().find_map(|span| {
            let within = address.wrapping_sub(span.address);
            offset += span.length;
            (within < span.length).then(|| offset - span.length + within)
        })
    }

    /// Refreshes the copies of some memory. If the program is to `blame`, changes count.
    pub(super) fn refresh(&mut self, ram: &GuestRam, spans: &[Span], blame: bool) {
        for (page, range) in pieces(spans) {
            let own = self.pages.get_mut(&page).into_iter().flatten();
            for piece in own.filter(|it| it.range.start < range.end && range.start < it.range.end) {
                piece.update(ram, blame.then_some(&mut self.changes));
            }
        }
    }
}
