//! Memory regions and windows.

use std::ops::{Deref, Range};

use vrdma_abi::{
    ACCESS_FLUSH_GLOBAL, ACCESS_LOCAL_WRITE, ACCESS_MW_BIND, ACCESS_REMOTE_ATOMIC,
    ACCESS_REMOTE_READ, ACCESS_REMOTE_WRITE, ACCESS_ZERO_BASED, AllocMr, AllocMw, Command, Created,
    Extent, MR_SPARSE, REREG_ACCESS, REREG_PD, REREG_TRANSLATION, RegMr, RegOdpMr, ReregMr, Sge,
};

use crate::{Buffer, Context, Pd, Result, narrow};

/// WRITE, READ and atomics.
pub const ACCESS_REMOTE: u32 = ACCESS_REMOTE_WRITE | ACCESS_REMOTE_READ | ACCESS_REMOTE_ATOMIC;
/// Every right that a region can have.
pub const ACCESS_ALL: u32 =
    ACCESS_LOCAL_WRITE | ACCESS_REMOTE | ACCESS_MW_BIND | ACCESS_FLUSH_GLOBAL;

/// Added to a buffer's physical address to give it a virtual one, so that they can't be confused.
const VIRTUAL_BASE: u64 = 0x7f00_0000_0000;

/// A place in a peer's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    /// The address, as the region names it.
    pub address: u64,
    /// The key.
    pub rkey: u32,
}

/// A region. It dereferences to its buffer.
#[derive(Clone)]
pub struct Mr {
    pub(crate) context: Context,
    buffer: Buffer,
    /// The handle.
    pub handle: u32,
    /// The local and remote key.
    pub key: u32,
    /// The address by which requests name the first byte.
    pub iova: u64,
}

/// A window.
#[derive(Clone)]
pub struct Mw {
    context: Context,
    /// The handle.
    pub handle: u32,
    /// The first key.
    pub key: u32,
    /// The type, 1 or 2.
    pub kind: u32,
}

impl Pd {
    /// Allocates `len` contiguous bytes and registers them with `ACCESS_ALL`.
    pub fn region(&self, len: usize) -> Result<Mr> {
        self.register(&self.context.guest().buffer(len), ACCESS_ALL)
    }

    /// Registers a buffer with `ACCESS_*` rights.
    pub fn register(&self, buffer: &Buffer, access: u32) -> Result<Mr> {
        self.register_at(buffer, virtual_address(buffer), access)
    }

    /// Registers a buffer under an address of one's choice.
    pub fn register_at(&self, buffer: &Buffer, iova: u64, access: u32) -> Result<Mr> {
        let request = RegMr {
            pd: self.handle,
            access,
            iova,
            extents: buffer.extent_list(),
            ..RegMr::default()
        };
        let created = self.context.command(Command::RegMr, &request)?;
        let zero_based = access & ACCESS_ZERO_BASED != 0;
        Ok(self.mr(created, buffer, if zero_based { 0 } else { iova }))
    }

    /// Makes a region for a buffer that the device gets only through `Mr::map`.
    pub fn register_on_demand(&self, buffer: &Buffer, access: u32) -> Result<Mr> {
        let request = RegOdpMr {
            pd: self.handle,
            access,
            iova: virtual_address(buffer),
            length: buffer.len() as u64,
        };
        let created = self.context.command(Command::RegOdpMr, &request)?;
        Ok(self.mr(created, buffer, request.iova))
    }

    /// Registers all of memory, with physical addresses as its addresses, as a kernel does.
    pub fn register_dma(&self, access: u32) -> Result<Created> {
        let everything = Extent {
            address: 0,
            length: 1 << 46,
        };
        let request = RegMr {
            pd: self.handle,
            access,
            extents: self.context.guest().memory().extent_list(&[everything]),
            flags: MR_SPARSE,
            ..RegMr::default()
        };
        self.context.command(Command::RegMr, &request)
    }

    /// Makes an invalid region, which `SendWr::fast_register` can point at `buffer`.
    pub fn alloc_mr(&self, buffer: &Buffer, max_extents: u32) -> Result<Mr> {
        let pd = self.handle;
        let created = (self.context).command(Command::AllocMr, &AllocMr { pd, max_extents })?;
        Ok(self.mr(created, buffer, virtual_address(buffer)))
    }

    /// Makes an unbound window of type 1 or 2.
    pub fn alloc_mw(&self, kind: u32) -> Result<Mw> {
        let pd = self.handle;
        let created: Created = (self.context).command(Command::AllocMw, &AllocMw { pd, kind })?;
        Ok(Mw {
            context: self.context.clone(),
            handle: created.handle,
            key: created.number,
            kind,
        })
    }

    fn mr(&self, created: Created, buffer: &Buffer, iova: u64) -> Mr {
        Mr {
            context: self.context.clone(),
            buffer: buffer.clone(),
            handle: created.handle,
            key: created.number,
            iova,
        }
    }
}

impl Mr {
    /// Names bytes of the region for a request. The range may leave the region.
    #[inline]
    pub fn sge(&self, range: Range<usize>) -> Sge {
        Sge {
            address: self.iova.wrapping_add(range.start as u64),
            length: narrow(range.len()),
            lkey: self.key,
        }
    }

    /// Names the whole region for a request.
    pub fn all(&self) -> Sge {
        self.sge(0..self.len())
    }

    /// Names a byte of the region for a peer. It may lie outside.
    #[inline]
    pub fn remote(&self, offset: usize) -> Remote {
        Remote {
            address: self.iova.wrapping_add(offset as u64),
            rkey: self.key,
        }
    }

    /// Changes what is given of the buffer, the protection domain and the rights.
    pub fn reregister(
        &mut self,
        buffer: Option<&Buffer>,
        pd: Option<&Pd>,
        access: Option<u32>,
    ) -> Result<()> {
        let request = ReregMr {
            mr: self.handle,
            mask: buffer.map_or(0, |_| REREG_TRANSLATION)
                | pd.map_or(0, |_| REREG_PD)
                | access.map_or(0, |_| REREG_ACCESS),
            region: RegMr {
                pd: pd.map_or(0, |pd| pd.handle),
                access: access.unwrap_or(0),
                iova: buffer.map_or(0, virtual_address),
                extents: buffer.map(Buffer::extent_list).unwrap_or_default(),
                ..RegMr::default()
            },
        };
        self.context.command::<()>(Command::ReregMr, &request)?;
        if let Some(buffer) = buffer {
            self.buffer = buffer.clone();
            self.iova = request.region.iova;
        }
        Ok(())
    }

    /// Deregisters the region.
    pub fn destroy(&self) -> Result<()> {
        self.context.command_on(Command::DeregMr, self.handle)
    }
}

impl Deref for Mr {
    type Target = Buffer;

    fn deref(&self) -> &Buffer {
        &self.buffer
    }
}

impl Mw {
    /// The window's key with `tag` as its low 8 bits.
    pub fn key_with(&self, tag: u8) -> u32 {
        self.key & !0xff | u32::from(tag)
    }

    /// Destroys the window.
    pub fn destroy(&self) -> Result<()> {
        self.context.command_on(Command::DeallocMw, self.handle)
    }
}

fn virtual_address(buffer: &Buffer) -> u64 {
    VIRTUAL_BASE + buffer.physical(0)
}
