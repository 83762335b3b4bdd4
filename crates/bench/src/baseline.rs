//! What the two cores can do without vrdma.

use std::hint::{black_box, spin_loop};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::Instant;

use vrdma_frontend::Buffer;

use crate::Result;
use crate::report::percentile;
use crate::rig::Cores;
use crate::stream::SAMPLE;

/// The requests that a sender may have outstanding, here and in the cases that are compared with it.
pub const RING_ENTRIES: u32 = 1024;

/// A value that shares no cache line, nor the neighbouring one that cores prefetch.
#[derive(Default)]
#[repr(align(128))]
struct Alone<T>(T);

/// The most that one `memcpy` of the baseline is given. Which is fastest depends on the processor.
const PIECES: [usize; 3] = [usize::MAX, 64 << 10, 4 << 10];

/// Copies a second from one buffer to the other, which has the same layout, on the core that the daemon
/// copies on. It is the best that plain `memcpy` does, with pieces of any of those sizes.
pub fn memcpy_rate(cores: Cores, from: &Buffer, to: &Buffer) -> Result<f64> {
    let rates = PIECES.map(|piece| cores.on_daemon_core(|| rate_in_pieces(from, to, piece)));
    rates
        .into_iter()
        .try_fold(0.0, |best, rate| Ok(rate?.max(best)))
}

fn rate_in_pieces(from: &Buffer, to: &Buffer, piece: usize) -> f64 {
    let pieces = |buffer: &'_ Buffer| {
        buffer.extents().into_iter().flat_map(move |extent| {
            let length = usize::try_from(extent.length).unwrap_or(0);
            (0..length)
                .step_by(piece)
                .map(move |at| (extent.address + at as u64, piece.min(length - at)))
        })
    };
    let pairs: Vec<_> = (pieces(from).zip(pieces(to)))
        .map(|(a, b)| (from.memory().slice(a.0, a.1), to.memory().slice(b.0, b.1)))
        .collect();
    // Enough copies between two readings of the clock to hide them.
    let batch = u32::try_from(((4 << 20) / from.len()).max(1)).unwrap_or(1);
    let (start, mut copies) = (Instant::now(), 0);
    while start.elapsed() < SAMPLE {
        for _ in 0..batch {
            pairs
                .iter()
                .for_each(|(from, to)| from.copy_to_volatile_slice(*to));
        }
        copies += batch;
    }
    f64::from(copies) / start.elapsed().as_secs_f64()
}

/// Runs `ours` here while `theirs` is called again and again on the daemon's core.
fn with_partner(
    cores: Cores,
    mut theirs: impl FnMut() + Send,
    ours: impl FnOnce() -> f64,
) -> Result<f64> {
    let done = Alone(AtomicBool::new(false));
    thread::scope(|scope| {
        let partner = cores.on_daemon_core(|| {
            scope.spawn(|| {
                while !done.0.load(Relaxed) {
                    theirs();
                }
            });
        });
        let result = partner.map(|()| ours());
        done.0.store(true, Relaxed);
        Ok(result?)
    })
}

/// The median of the seconds that `operation` takes, timed in batches to hide the clock.
pub fn median_seconds(mut operation: impl FnMut()) -> f64 {
    const BATCH: u32 = 8;
    let (start, mut times) = (Instant::now(), Vec::with_capacity(1 << 16));
    let mut last = start;
    while last - start < SAMPLE {
        (0..BATCH).for_each(|_| operation());
        let now = Instant::now();
        times.push((now - last).as_secs_f64() / f64::from(BATCH));
        last = now;
    }
    percentile(&mut times, 50)
}

/// The seconds that one cache line takes to the other core and back.
pub fn round_trip(cores: Cores) -> Result<f64> {
    let Alone(line) = &Alone(AtomicU64::new(0));
    let answer = || {
        let value = line.load(Acquire);
        if value % 2 == 1 {
            line.store(value + 1, Release);
        }
    };
    let mut value = 0;
    with_partner(cores, answer, || {
        median_seconds(|| {
            line.store(value + 1, Release);
            value += 2;
            while line.load(Acquire) != value {}
        })
    })
}

/// Entries a second through a ring of 64-byte entries between the two cores. Each side writes or
/// reads all of an entry, publishes its index after each, and reads the other's only when it must.
pub fn ring_rate(cores: Cores) -> Result<f64> {
    #[derive(Default)]
    #[repr(align(64))]
    struct Entry([AtomicU64; 8]);

    let size = u64::from(RING_ENTRIES);
    let entries: Vec<Entry> = (0..size).map(|_| Entry::default()).collect();
    let words = |index: u64| &entries[usize::try_from(index % size).unwrap_or(0)].0;
    let (Alone(head), Alone(tail)) = &<(Alone<AtomicU64>, Alone<AtomicU64>)>::default();
    let consume = || {
        for index in tail.load(Relaxed)..head.load(Acquire) {
            black_box(words(index).each_ref().map(|word| word.load(Relaxed)));
            tail.store(index + 1, Release);
        }
    };
    with_partner(cores, consume, || {
        let (start, mut next, mut consumed) = (Instant::now(), 0u32, 0);
        while !next.is_multiple_of(4096) || start.elapsed() < SAMPLE {
            let index = u64::from(next);
            while index - consumed == size {
                spin_loop();
                consumed = tail.load(Acquire);
            }
            words(index)
                .iter()
                .for_each(|word| word.store(index, Relaxed));
            head.store(index + 1, Release);
            next += 1;
        }
        f64::from(next) / start.elapsed().as_secs_f64()
    })
}
