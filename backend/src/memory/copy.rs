//! The single copy, from one scattered buffer straight into another.

use std::sync::atomic::{Ordering, fence};

use vm_memory::{VolatileMemory, VolatileSlice, WriteVolatile};

use super::{GuestRam, MemoryError, Unmapped};

/// Programs poll the last byte or word of a message, so this many bytes are written last.
const TAIL: usize = 8;

/// A run of guest-physical memory that a key has granted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    /// The first byte.
    pub address: u64,
    /// The number of bytes.
    pub length: u64,
}

/// Bytes on their way to a receiver.
#[derive(Clone, Copy)]
pub enum Payload<'a> {
    /// In the daemon's memory: inline data, headers and frames.
    Bytes(&'a [u8]),
    /// Still in the sender's memory.
    Guest(&'a GuestRam, &'a [Span]),
}

/// Whose memory a copy has failed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyError {
    /// The sender's.
    Source(MemoryError),
    /// The receiver's.
    Target(MemoryError),
}

fn in_source(error: impl Into<MemoryError>) -> CopyError {
    CopyError::Source(error.into())
}

fn in_target(error: impl Into<MemoryError>) -> CopyError {
    CopyError::Target(error.into())
}

impl<'a> Payload<'a> {
    /// Copies the payload into `target`, whose length must be the same. The last bytes become
    /// visible last, and only if the rest was there to be read. The two may overlap.
    #[inline(always)]
    pub fn copy_to(self, ram: &GuestRam, target: &[Span]) -> Result<(), CopyError> {
        match ram.shadow {
            None => self.copy(ram, target),
            Some(_) => ram.as_device(target, move || self.copy(ram, target)),
        }
    }

    #[inline(always)]
    fn copy(self, ram: &GuestRam, target: &[Span]) -> Result<(), CopyError> {
        let copied = match self {
            Self::Guest(source_ram, source) => copy_alike((source_ram, source), (ram, target)),
            Self::Bytes(_) => None,
        };
        if copied.is_none() {
            self.copy_in_pieces(ram, target)?;
        }
        ram.check_intact().map_err(in_target)
    }

    fn copy_in_pieces(self, ram: &GuestRam, target: &[Span]) -> Result<(), CopyError> {
        let length: u64 = target.iter().map(|span| span.length).sum();
        let length = usize::try_from(length).unwrap_or(usize::MAX);
        let body = length.saturating_sub(TAIL);
        let mut writer = Cursor::new(ram, target);
        let mut tail = [0; TAIL];
        let tail = &mut tail[..length - body];
        match self {
            Self::Bytes(bytes) => {
                writer.write(&bytes[..body]).map_err(in_target)?;
                tail.copy_from_slice(&bytes[body..]);
            }
            Self::Guest(source_ram, source) => {
                // Read first, since the body may overwrite it.
                read_tail(source_ram, source, tail).map_err(in_source)?;
                source_ram.check_intact().map_err(in_source)?;
                writer.pour(&mut Cursor::new(source_ram, source), body)?;
                source_ram.check_intact().map_err(in_source)?;
            }
        }
        fence(Ordering::Release);
        writer.write_in_order(tail).map_err(in_target)
    }

    /// Appends the payload to `buffer`.
    pub fn append_to(self, buffer: &mut Vec<u8>) -> Result<(), MemoryError> {
        self.reader().append(usize::MAX, buffer)
    }

    /// For taking it piece by piece.
    pub fn reader(self) -> Reader<'a> {
        Reader(match self {
            Self::Bytes(bytes) => Rest::Bytes(bytes),
            Self::Guest(ram, spans) => Rest::Guest(Cursor::new(ram, spans)),
        })
    }

    /// The value of a payload of eight bytes.
    pub fn word(self) -> Result<u64, MemoryError> {
        let mut word = [0; size_of::<u64>()];
        match self {
            Self::Bytes(bytes) => word = bytes.first_chunk().copied().unwrap_or(word),
            Self::Guest(ram, spans) => {
                read_tail(ram, spans, &mut word)?;
                ram.check_intact()?;
            }
        }
        Ok(u64::from_ne_bytes(word))
    }
}

/// A position in a payload.
pub struct Reader<'a>(Rest<'a>);

enum Rest<'a> {
    Bytes(&'a [u8]),
    Guest(Cursor<'a>),
}

impl Reader<'_> {
    /// Appends the next bytes to `buffer`, at most `length` of them.
    pub fn append(&mut self, mut length: usize, buffer: &mut Vec<u8>) -> Result<(), MemoryError> {
        match &mut self.0 {
            Rest::Bytes(bytes) => {
                buffer.extend_from_slice(bytes.split_off(..length.min(bytes.len())).unwrap_or(&[]));
                Ok(())
            }
            Rest::Guest(cursor) => {
                while let Some(slice) = cursor.take(length)? {
                    length -= slice.len();
                    // A `Vec` takes all that it is given.
                    let _ = buffer.write_volatile(&slice);
                }
                cursor.ram.check_intact()
            }
        }
    }
}

/// The common case: the two sides are cut at the same places, and end in at least a word. Returns
/// nothing otherwise, or on meeting a span that is not within one mapping, or memory that is lost.
#[inline(always)]
fn copy_alike(
    (source_ram, source): (&GuestRam, &[Span]),
    (target_ram, target): (&GuestRam, &[Span]),
) -> Option<()> {
    #[inline(always)]
    fn slice<'a>(ram: &'a GuestRam, span: &Span) -> Option<VolatileSlice<'a>> {
        let length = usize::try_from(span.length).ok()?;
        Some(ram.slice(span.address, length).ok()?.slice)
    }

    let mut pairs = source.iter().zip(target);
    if source.len() != target.len() || pairs.clone().any(|(from, to)| from.length != to.length) {
        return None;
    }
    let last = pairs.next_back()?;
    let (from, to) = (slice(source_ram, last.0)?, slice(target_ram, last.1)?);
    let body = from.len().checked_sub(TAIL)?;
    let (tail, place) = (
        from.get_ref::<u64>(body).ok()?.load(),
        to.get_ref(body).ok()?,
    );
    source_ram.check_intact().ok()?;
    for (from, to) in pairs {
        slice(source_ram, from)?.copy_to_volatile_slice(slice(target_ram, to)?);
    }
    if body > 0 {
        from.subslice(0, body).ok()?.copy_to_volatile_slice(to);
    }
    source_ram.check_intact().ok()?;
    fence(Ordering::Release);
    place.store(tail);
    Some(())
}

/// Fills `tail` with the last bytes of `spans`.
#[inline]
fn read_tail(ram: &GuestRam, spans: &[Span], mut tail: &mut [u8]) -> Result<(), Unmapped> {
    for span in spans.iter().rev() {
        if tail.is_empty() {
            break;
        }
        let length = usize::try_from(span.length).map_or(tail.len(), |n| n.min(tail.len()));
        let (rest, mut part) = tail.split_at_mut(tail.len() - length);
        let mut address = span.address + span.length - length as u64;
        while !part.is_empty() {
            let copied = ram.prefix(address, part.len() as u64)?.copy_to(part);
            address += copied as u64;
            part = &mut part[copied..];
        }
        tail = rest;
    }
    Ok(())
}

/// A position in a list of spans.
struct Cursor<'a> {
    ram: &'a GuestRam,
    spans: &'a [Span],
    /// How much of the first span is behind us.
    done: u64,
}

impl<'a> Cursor<'a> {
    #[inline]
    fn new(ram: &'a GuestRam, spans: &'a [Span]) -> Self {
        Self {
            ram,
            spans,
            done: 0,
        }
    }

    /// The next contiguous bytes, at most `limit` of them.
    #[inline]
    fn take(&mut self, limit: usize) -> Result<Option<VolatileSlice<'a>>, Unmapped> {
        let Some((span, rest)) = self.spans.split_first().filter(|_| limit > 0) else {
            return Ok(None);
        };
        let wanted = (span.length - self.done).min(limit as u64);
        let slice = self.ram.prefix(span.address + self.done, wanted)?;
        self.done += slice.len() as u64;
        if self.done == span.length {
            (self.spans, self.done) = (rest, 0);
        }
        Ok(Some(slice))
    }

    #[inline]
    fn write(&mut self, mut bytes: &[u8]) -> Result<(), Unmapped> {
        while let Some(slice) = self.take(bytes.len())? {
            let (now, later) = bytes.split_at(slice.len());
            slice.copy_from(now);
            bytes = later;
        }
        Ok(())
    }

    /// Writes a whole word in one store, and anything else a byte at a time, upwards.
    #[inline]
    fn write_in_order(&mut self, mut bytes: &[u8]) -> Result<(), Unmapped> {
        let whole = self.spans.len() == 1 && bytes.len() == TAIL;
        while let Some(slice) = self.take(if whole {
            bytes.len()
        } else {
            bytes.len().min(1)
        })? {
            let (now, later) = bytes.split_at(slice.len());
            slice.copy_from(now);
            fence(Ordering::Release);
            bytes = later;
        }
        Ok(())
    }

    /// Moves `length` bytes from `source`.
    #[inline]
    fn pour(&mut self, source: &mut Cursor<'_>, mut length: usize) -> Result<(), CopyError> {
        while let Some(mut from) = source.take(length).map_err(in_source)? {
            length -= from.len();
            while let Some(to) = self.take(from.len()).map_err(in_target)? {
                // A `memmove` of the shorter length, which is that of `to`.
                from.copy_to_volatile_slice(to);
                let Ok(rest) = from.offset(to.len()) else {
                    break;
                };
                from = rest;
            }
        }
        Ok(())
    }
}
