//! What the guest tells the sanitizer.

use strum::{Display, FromRepr, VariantArray};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// What the sanitizer can find.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr, Display, VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[repr(u8)]
pub enum MisuseKind {
    /// The buffer of a SEND or a WRITE has changed before its completion.
    SendBufferChanged = 0,
    /// The buffer of a receive, a READ or an atomic was written before its completion.
    ReceiveBufferWritten = 1,
    /// A region was used after its memory had been unmapped or replaced.
    StaleRegion = 2,
    /// A region was deregistered while a request used it.
    RegionInUse = 3,
    /// A send queue is full, and none of its requests is signaled. The guest reports it.
    NothingSignaled = 4,
    /// More completions are due than their queue holds.
    CqTooSmall = 5,
    /// A completion queue's events were not acknowledged. The guest reports it, with their number.
    UnacknowledgedEvents = 6,
    /// A program waits for the event of a completion that came before arming. The guest reports it.
    MissedCompletion = 7,
    /// A kernel request's buffer was never mapped for DMA. The guest reports it.
    DmaNotMapped = 8,
    /// It was unmapped before the request's completion. The guest reports it.
    DmaUnmappedEarly = 9,
    /// A program has left objects behind.
    Leak = 10,
    /// Two QPs have written the same bytes, in no certain order.
    OverlappingWrites = 11,
}

/// What a program has just done. Each line says what `Notice::number` names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr)]
#[repr(u32)]
pub enum NoticeKind {
    /// It has posted to this QP.
    Posted = 0,
    /// It has posted to this SRQ.
    PostedToSrq = 1,
    /// It has made the region with this key.
    Registered = 2,
    /// It polls or arms a CQ, so its requests may go. No number.
    Waits = 3,
}

/// Part of a context's doorbell area. The program fills in the first four words, `sequence` last,
/// and waits until `seen` has that value. `Sync` has the device look at once.
#[repr(C)]
pub struct Notice {
    /// One more than in the last notice.
    pub sequence: u32,
    /// A `NoticeKind`.
    pub kind: u32,
    /// What it is about.
    pub number: u32,
    /// From `ReportPlace`, or zero.
    pub place: u32,
    /// Must be zero.
    pub reserved: [u8; 48],
    /// The device writes it.
    pub seen: u32,
    /// The driver's own. Nonzero while it has news for the device, which its `Sync` brings.
    pub unsettled: u32,
    /// Must be zero.
    pub reserved2: [u8; 56],
}

/// The most bytes in the text of a place.
pub const PLACE_BYTES: usize = 256;

/// A place in a program's source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Place {
    /// As people would write it, padded with zeros.
    pub text: [u8; PLACE_BYTES],
}

/// A misuse that only the guest can see.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ReportedMisuse {
    /// That of the request concerned.
    pub wr_id: u64,
    /// The address of its buffer, or a count.
    pub value: u64,
    /// Its QP's number.
    pub qp_num: u32,
    /// From `ReportPlace`, or zero.
    pub place: u32,
    /// A `MisuseKind`.
    pub kind: u8,
    /// Must be zero.
    pub reserved: [u8; 7],
}
