//! Asks the host's scheduler for short time slices, which needs no privilege.
//!
//! A thread with a shorter slice gets no greater share of its processor, but gets it sooner when it
//! wakes. Linux before 6.12 ignores the request.

use std::time::Duration;

/// The shortest that Linux grants.
pub const DAEMON_SLICE: Duration = Duration::from_micros(100);
/// Longer, so that the daemon goes first.
pub const GUEST_SLICE: Duration = Duration::from_micros(200);

/// Holds for this thread, and for the threads and processes that it starts. The policy and the
/// niceness stay as they are. A refusal costs only latency, so it is no error.
#[expect(unsafe_code)]
pub fn request_slice(slice: Duration) {
    let size = size_of::<libc::sched_attr>();
    // SAFETY: no crate that we use wraps the two calls. The structure holds only integers, so zeros
    // are valid, and the kernel writes at most `size` bytes of it and reads what it has written.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0
            && attributes.sched_policy == libc::SCHED_OTHER.cast_unsigned()
        {
            attributes.sched_runtime = slice.subsec_nanos().into();
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}
