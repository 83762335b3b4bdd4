//! Frames that travel together.

use crate::memory::MemoryError;

/// A list of frames in one buffer.
#[derive(Clone, Default)]
pub struct Frames {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Frames {
    /// With room for so many bytes.
    pub fn with_capacity(bytes: usize) -> Self {
        Self {
            bytes: Vec::with_capacity(bytes),
            ends: Vec::new(),
        }
    }

    /// Appends a copy of a frame.
    pub fn push(&mut self, frame: &[u8]) {
        self.bytes.extend_from_slice(frame);
        self.ends.push(self.bytes.len());
    }

    /// Has `write` append a frame to the buffer. It is told where that starts.
    pub(super) fn build(
        &mut self,
        write: impl FnOnce(&mut Vec<u8>, usize) -> Result<(), MemoryError>,
    ) -> Result<(), MemoryError> {
        let start = self.bytes.len();
        write(&mut self.bytes, start).inspect_err(|_| self.bytes.truncate(start))?;
        self.ends.push(self.bytes.len());
        Ok(())
    }

    /// In order.
    pub fn iter(&self) -> impl Iterator<Item = &[u8]> + Clone {
        let starts = std::iter::once(&0).chain(&self.ends);
        (starts.zip(&self.ends)).map(|(&start, &end)| &self.bytes[start..end])
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.ends.len()
    }

    /// The length of them all.
    pub fn bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Removes them all.
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.ends.clear();
    }
}

impl<'a> FromIterator<&'a [u8]> for Frames {
    fn from_iter<I: IntoIterator<Item = &'a [u8]>>(frames: I) -> Self {
        let mut all = Self::default();
        frames.into_iter().for_each(|frame| all.push(frame));
        all
    }
}
