//! Bounds the memory that a guest can make the daemon keep.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Cause;

/// How many more extents and ring pages a guest may have. Only the holder of the device's lock
/// draws on it.
#[derive(Default)]
pub struct PageQuota(Arc<AtomicU64>);

/// A share of a quota, given back when it is dropped.
pub struct Charge {
    left: Arc<AtomicU64>,
    pages: u64,
}

impl PageQuota {
    pub fn new(pages: u64) -> Self {
        Self(Arc::new(AtomicU64::new(pages)))
    }

    pub fn left(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    pub fn charge(&self, pages: u64) -> Result<Charge, Cause> {
        if pages > self.left() {
            return Err(Cause::Quota("max_pages"));
        }
        self.0.fetch_sub(pages, Ordering::Relaxed);
        Ok(Charge {
            left: Arc::clone(&self.0),
            pages,
        })
    }
}

impl Charge {
    pub fn resize(&mut self, pages: u64) -> Result<(), Cause> {
        let left = (self.left.load(Ordering::Relaxed) + self.pages).checked_sub(pages);
        (self.left).store(left.ok_or(Cause::Quota("max_pages"))?, Ordering::Relaxed);
        self.pages = pages;
        Ok(())
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.left.fetch_add(self.pages, Ordering::Relaxed);
    }
}

/// Refuses one more object when `count` of them have reached the limit called `name`.
pub fn check_room(name: &'static str, count: usize, limit: u32) -> Result<(), Cause> {
    if count >= limit as usize {
        return Err(Cause::Quota(name));
    }
    Ok(())
}
