//! On-demand paging: regions whose memory the driver supplies when a request needs it.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::ExtentList;

/// Registers a region that has no memory yet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RegOdpMr {
    /// The protection domain.
    pub pd: u32,
    /// `ACCESS_*`.
    pub access: u32,
    /// The address by which requests name the first byte.
    pub iova: u64,
    /// The number of bytes. An implicit region has 2^64 - 1, from address zero on.
    pub length: u64,
}

/// The device may write the memory, or needs to.
pub const PAGES_WRITABLE: u32 = 1 << 0;

/// What a QP is waiting for. It has one fault at a time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct PageFault {
    /// The region's key, or zero if the QP has no fault.
    pub key: u32,
    /// `PAGES_*`.
    pub flags: u32,
    /// The first byte that is missing, counted from the start of the region.
    pub offset: u64,
    /// How many bytes from there on the request covers.
    pub length: u64,
}

/// Lets a QP go on after its fault.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct EndFault {
    /// The QP.
    pub qp: u32,
    /// 1 if the fault's first byte can't be had, which fails the request. With 0, it tries again.
    pub failed: u32,
    /// From `QueryFault`. The command has no effect if the QP has another by now.
    pub fault: PageFault,
}

/// Gives a part of such a region its memory, in place of what it had.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct MapPages {
    /// The region.
    pub mr: u32,
    /// `PAGES_*`.
    pub flags: u32,
    /// Where the part starts in the region.
    pub offset: u64,
    /// Exactly its bytes.
    pub extents: ExtentList,
}

/// A part of a region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RegionRange {
    /// The region.
    pub mr: u32,
    /// Must be zero.
    pub reserved: u32,
    /// Where the part starts in the region.
    pub offset: u64,
    /// The number of bytes.
    pub length: u64,
}

/// The reply to `MapPages` and `UnmapPages`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct PagesChanged {
    /// How many bytes have other memory or other rights than before.
    pub bytes: u64,
}
