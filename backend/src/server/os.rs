//! What the server needs from the C library and no safe wrapper offers.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

/// Copies a descriptor that is known by its number alone.
pub fn duplicate(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: The safe wrappers need proof that `fd` is open. The call itself takes any number,
    // touches no memory, and leaves `fd` as it is.
    let copy = unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 3) };
    if copy < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: Only this takes ownership of a number. The descriptor is new, so nothing else has it.
    Ok(unsafe { OwnedFd::from_raw_fd(copy) })
}

/// Attaches `/dev/net/tun` to a TAP interface, so that it reads and writes bare frames.
pub fn attach_tap(tun: &File, name: &str) -> io::Result<()> {
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_slave: [0; _] },
    };
    request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI)
        .try_into()
        .unwrap_or_default();
    let places = request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut();
    (places.zip(name.bytes()))
        .for_each(|(place, byte)| *place = libc::c_char::from_ne_bytes([byte]));
    // SAFETY: No safe wrapper has this request. It reads and writes one `ifreq`, which outlives the
    // call, and whose name ends in a zero.
    match unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, &raw mut request) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
