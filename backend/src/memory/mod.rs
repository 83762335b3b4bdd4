//! Checked access to a guest's memory.
//!
//! The rest of the engine holds guest-physical addresses only. They become host pointers here, for
//! the length of one access, so nothing dangles when the memory table is replaced.

mod copy;
mod extents;
mod shadow;

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering, compiler_fence};

use parking_lot::Mutex;
use vm_memory::{
    GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion, VolatileMemory, VolatileSlice,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use copy::{CopyError, Payload, Reader, Span};
pub use extents::{ExtentError, Extents, for_each_extent};
pub use shadow::{Shadow, Shadows, Watch};

/// A cache line's worth.
const SHORT_WORDS: usize = 8;

/// Asks the processor to fetch all of a value.
#[inline]
pub fn prefetch<T>(value: &T) {
    let first = std::ptr::from_ref(value).cast::<u8>();
    for offset in (0..size_of::<T>()).step_by(SHORT_WORDS * size_of::<u64>()) {
        prefetch_line(first.wrapping_add(offset));
    }
}

#[inline(always)]
fn prefetch_line(_byte: *const u8) {
    #[cfg(target_arch = "x86_64")]
    #[expect(unsafe_code)]
    // SAFETY: a load would wait for the line, and there is no safe way not to. The instruction is
    // part of every x86-64 processor, and neither reads its operand nor faults on it.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(_byte.cast());
    }
}

/// A guest-physical address with no shared memory behind it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unmapped(pub u64);

/// Why guest memory can't be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryError {
    /// There is none at the address.
    Unmapped(Unmapped),
    /// Some of it has been lost, and blank pages stand in for that.
    Truncated,
}

impl From<Unmapped> for MemoryError {
    fn from(unmapped: Unmapped) -> Self {
        Self::Unmapped(unmapped)
    }
}

/// Where one piece of a guest's memory is mapped.
struct Mapping {
    start: u64,
    length: u64,
    host: usize,
}

/// One guest's memory table.
#[derive(Default)]
pub struct GuestRam {
    /// The largest first, since most accesses go there.
    mappings: Box<[Mapping]>,
    truncated: Arc<AtomicBool>,
    /// The sanitizer's, which must know of all that the device writes outside rings.
    shadow: Option<Arc<Mutex<Shadow>>>,
    _owner: GuestMemoryMmap,
}

impl GuestRam {
    /// Whoever puts blank pages in the place of lost ones must set `truncated` first.
    pub fn new(
        table: GuestMemoryMmap,
        truncated: Arc<AtomicBool>,
        shadow: Option<Arc<Mutex<Shadow>>>,
    ) -> Self {
        let mut mappings: Box<[Mapping]> = (table.iter())
            .map(|region| Mapping {
                start: region.start_addr().0,
                length: region.len(),
                host: region.as_ptr().expose_provenance(),
            })
            .collect();
        mappings.sort_by_key(|mapping| Reverse(mapping.length));
        Self {
            mappings,
            truncated,
            shadow,
            _owner: table,
        }
    }

    /// Checks that all earlier accesses have reached the guest's own memory.
    #[inline(always)]
    fn check_intact(&self) -> Result<(), MemoryError> {
        // One of those accesses may have run the signal handler that sets the flag.
        compiler_fence(Ordering::SeqCst);
        match self.truncated.load(Ordering::SeqCst) {
            true => Err(MemoryError::Truncated),
            false => Ok(()),
        }
    }

    /// Has `write` change the memory, which the sanitizer then blames on no program.
    #[inline(never)]
    fn as_device<T>(&self, spans: &[Span], write: impl FnOnce() -> T) -> T {
        let mut shadow = self.shadow.as_ref().map(|shadow| shadow.lock());
        shadow
            .iter_mut()
            .for_each(|it| it.refresh(self, spans, true));
        let result = write();
        shadow
            .iter_mut()
            .for_each(|it| it.refresh(self, spans, false));
        result
    }

    /// Runs an atomic operation on the eight aligned bytes at `address`.
    pub fn on_word<T>(
        &self,
        address: u64,
        operation: impl FnOnce(&AtomicU64) -> T,
    ) -> Result<T, MemoryError> {
        let slice = self.slice(address, size_of::<u64>())?;
        let (word, length) = (slice.atomic(0)?, size_of::<u64>() as u64);
        let result = self.as_device(&[Span { address, length }], || operation(word));
        self.check_intact().map(|()| result)
    }

    /// As much of the `length` bytes at `address` as lies in one mapping.
    #[inline(always)]
    #[expect(unsafe_code)]
    fn prefix(&self, address: u64, length: u64) -> Result<VolatileSlice<'_>, Unmapped> {
        for mapping in &self.mappings {
            let offset = address.wrapping_sub(mapping.start);
            if offset < mapping.length
                && let Ok(length) = usize::try_from(length.min(mapping.length - offset))
                && let Ok(offset) = usize::try_from(offset)
            {
                let host = std::ptr::with_exposed_provenance_mut(mapping.host + offset);
                // SAFETY: this is `get_slice` without its walk through the table's `Arc`s, which a
                // small request would pay for six times. The range was just found to lie within one
                // mapping of `_owner`, which keeps it mapped for as long as the slice borrows `self`.
                // Everyone else who reaches the memory does so through volatile accesses too.
                return Ok(unsafe { VolatileSlice::new(host, length) });
            }
        }
        Err(Unmapped(address))
    }

    /// The `length` bytes at `address`, which must lie in one mapping.
    #[inline(always)]
    pub fn slice(&self, address: u64, length: usize) -> Result<GuestSlice<'_>, Unmapped> {
        let slice = self.prefix(address, length as u64)?;
        if slice.len() < length {
            return Err(Unmapped(address + slice.len() as u64));
        }
        Ok(GuestSlice { slice, address })
    }

    /// Checks that memory lies behind every byte of the range.
    #[inline]
    pub fn check(&self, mut address: u64, mut length: u64) -> Result<(), Unmapped> {
        while length > 0 {
            let mapped = self.prefix(address, length)?.len() as u64;
            address += mapped;
            length -= mapped;
        }
        Ok(())
    }
}

/// A small, contiguous piece of guest memory, such as a ring entry. The guest can change it at any
/// time, so values are copied out before they are looked at.
pub struct GuestSlice<'a> {
    slice: VolatileSlice<'a>,
    address: u64,
}

impl GuestSlice<'_> {
    #[inline]
    fn outside(&self, offset: usize) -> Unmapped {
        Unmapped(self.address.wrapping_add(offset as u64))
    }

    #[inline]
    fn part(&self, offset: usize, length: usize) -> Result<VolatileSlice<'_>, Unmapped> {
        let part = self.slice.subslice(offset, length);
        part.map_err(|_| self.outside(offset))
    }

    /// Asks the processor to fetch the first cache line.
    #[inline]
    pub fn prefetch(&self) {
        prefetch_line(self.slice.ptr_guard().as_ptr());
    }

    /// Fills `bytes` from `offset` on.
    #[inline(always)]
    pub fn read_bytes(&self, offset: usize, bytes: &mut [u8]) -> Result<(), Unmapped> {
        let part = self.part(offset, bytes.len())?;
        // A few words are read faster than `memcpy` is called.
        if let (words, []) = bytes.as_chunks_mut()
            && words.len() <= SHORT_WORDS
            && let Ok(source) = part.get_array_ref::<u64>(0, words.len())
        {
            for (index, word) in words.iter_mut().enumerate() {
                *word = source.load(index).to_ne_bytes();
            }
        } else {
            part.copy_to(bytes);
        }
        Ok(())
    }

    /// Whether it has these bytes and no others.
    #[expect(unsafe_code)]
    fn equals(&self, bytes: &[u8]) -> bool {
        let own = self.slice.ptr_guard();
        // SAFETY: a `VolatileSlice` can only be compared by way of a copy, which would double the
        // sanitizer's cost. Both ranges are valid for the length. No reference to the guest's bytes is
        // made, so a write to them meanwhile can change the answer and nothing else.
        own.len() == bytes.len()
            && unsafe { libc::memcmp(own.as_ptr().cast(), bytes.as_ptr().cast(), bytes.len()) } == 0
    }

    /// Copies out the value at `offset`.
    #[inline]
    pub fn read<T: FromBytes + IntoBytes>(&self, offset: usize) -> Result<T, Unmapped> {
        let mut value = T::new_zeroed();
        self.read_bytes(offset, value.as_mut_bytes())?;
        Ok(value)
    }

    /// Copies `value` to `offset`.
    #[inline]
    pub fn write<T>(&self, offset: usize, value: &T) -> Result<(), Unmapped>
    where
        T: IntoBytes + Immutable + ?Sized,
    {
        let bytes = value.as_bytes();
        self.part(offset, bytes.len())?.copy_from(bytes);
        Ok(())
    }

    /// Reads an aligned word, before anything that is read after it.
    #[inline]
    pub fn load(&self, offset: usize) -> Result<u32, Unmapped> {
        Ok(self.word(offset)?.load(Ordering::Acquire))
    }

    /// Writes an aligned word, after everything that was written before it.
    #[inline]
    pub fn store(&self, offset: usize, value: u32) -> Result<(), Unmapped> {
        self.word(offset)?.store(value, Ordering::Release);
        Ok(())
    }

    #[inline]
    fn word(&self, offset: usize) -> Result<&AtomicU32, Unmapped> {
        let word = self.slice.get_atomic_ref(offset);
        word.map_err(|_| self.outside(offset))
    }

    /// The eight aligned bytes at `offset`.
    #[inline]
    pub fn atomic(&self, offset: usize) -> Result<&AtomicU64, Unmapped> {
        let word = self.slice.get_atomic_ref(offset);
        word.map_err(|_| self.outside(offset))
    }
}
