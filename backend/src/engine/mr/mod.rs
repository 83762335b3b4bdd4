//! Regions and windows: what a key grants, and how keys are bound and invalidated.
//!
//! Every byte that the transport touches outside a ring has passed [`Keys::grant_locally`] or
//! [`Keys::grant`].

mod pages;
mod region;

use vrdma_abi::{BindOperands, RegOperands, Sge};

pub use pages::PageTable;
pub use region::{Grant, Region};

use crate::engine::types::{
    Access, Cause, ContextHandle, Handle, KeyHandle, MemoryKey, PdHandle, QpHandle, Table, kind,
};
use crate::memory::{GuestRam, Span};

/// Checks the access flags of a region.
pub fn check_access_flags(flags: u32) -> Result<Access, Cause> {
    let may_write = |access: &Access| {
        access.contains(Access::LOCAL_WRITE) || !access.intersects(Access::REMOTE_CHANGE)
    };
    let access = Access::from_bits(flags).filter(may_write);
    check_volatile(access.ok_or(Cause::value("the access flags", flags))?)
}

/// No guest memory is persistent, so no key may promise that a FLUSH makes it so.
fn check_volatile(access: Access) -> Result<Access, Cause> {
    if access.contains(Access::FLUSH_PERSISTENT) {
        return Err(Cause::Unsupported("FLUSH_PERSISTENT access"));
    }
    Ok(access)
}

/// The addresses and rights of a valid key.
#[derive(Clone, Copy)]
struct View {
    iova: u64,
    length: u64,
    access: Access,
}

impl View {
    fn new(iova: u64, length: u64, access: Access) -> Self {
        let zero_based = access.contains(Access::ZERO_BASED);
        Self {
            iova: if zero_based { 0 } else { iova },
            length,
            access,
        }
    }

    /// Checks an access, and returns its offset from the first byte.
    #[inline(always)]
    fn admit(
        &self,
        key: MemoryKey,
        access: Access,
        address: u64,
        length: u64,
    ) -> Result<u64, Cause> {
        let missing = access - self.access;
        if !missing.is_empty() {
            return Err(Cause::AccessDenied { key, missing });
        }
        let outside = |before, bytes| Err(Cause::OutOfBounds { key, before, bytes });
        let Some(offset) = address.checked_sub(self.iova) else {
            return outside(true, self.iova - address);
        };
        match offset.checked_add(length) {
            Some(end) if end <= self.length => Ok(offset),
            Some(end) => outside(false, end - self.length),
            None => outside(false, u64::MAX),
        }
    }
}

#[derive(Clone, Copy)]
struct Binding {
    region: KeyHandle,
    offset: u64,
    /// The only QP through which a window of type 2 can be used.
    qp: Option<QpHandle>,
}

enum Target {
    Region(Region),
    Window { kind: u32, binding: Option<Binding> },
}

/// A region or a window.
pub struct Key {
    pub context: ContextHandle,
    pub pd: PdHandle,
    tag: u8,
    /// None while the key is invalid.
    view: Option<View>,
    target: Target,
}

impl Key {
    /// An invalid key for a region.
    pub fn for_region(context: ContextHandle, pd: PdHandle, region: Region) -> Self {
        Self::new(context, pd, Target::Region(region))
    }

    /// An unbound window.
    pub fn for_window(context: ContextHandle, pd: PdHandle, kind: u32) -> Self {
        let binding = None;
        Self::new(context, pd, Target::Window { kind, binding })
    }

    fn new(context: ContextHandle, pd: PdHandle, target: Target) -> Self {
        Self {
            context,
            pd,
            tag: 0,
            view: None,
            target,
        }
    }

    #[inline]
    pub fn region(&self) -> Option<&Region> {
        match &self.target {
            Target::Region(region) => Some(region),
            Target::Window { .. } => None,
        }
    }

    pub fn region_mut(&mut self) -> Option<&mut Region> {
        match &mut self.target {
            Target::Region(region) => Some(region),
            Target::Window { .. } => None,
        }
    }

    /// The iova and access flags of a valid key.
    pub fn rights(&self) -> Option<(u64, Access)> {
        self.view.map(|view| (view.iova, view.access))
    }

    /// Makes a region's key grant all of it.
    pub fn validate(&mut self, iova: u64, access: Access) {
        let length = self.region().map(Region::length);
        self.view = length.map(|length| View::new(iova, length, access));
    }
}

/// One guest's regions and windows, which share the key space.
#[derive(Default)]
pub struct Keys {
    pub table: Table<kind::Key, Key>,
}

impl Keys {
    /// The entry that the key's handle names, whatever its tag and state.
    #[inline(always)]
    fn entry(&self, key: MemoryKey, pd: PdHandle) -> Result<&Key, Cause> {
        let entry = self.table.get(Handle::from_raw(key.handle()));
        let entry = entry.ok_or(Cause::UnknownKey(key))?;
        if entry.pd != pd {
            return Err(Cause::WrongPd(key));
        }
        Ok(entry)
    }

    #[inline(always)]
    fn valid(&self, key: MemoryKey, pd: PdHandle) -> Result<(&Key, &View), Cause> {
        let entry = self.entry(key, pd)?;
        let view = entry.view.as_ref().filter(|_| entry.tag == key.tag());
        Ok((entry, view.ok_or(Cause::UnknownKey(key))?))
    }

    /// Checks `length` bytes of a local scatter/gather list from `offset` on, and appends their
    /// spans. Like an adapter, it doesn't look at the rest of the list.
    #[inline(always)]
    pub fn gather(
        &self,
        sges: &[Sge],
        access: (PdHandle, Access),
        range: (u32, u32),
        spans: &mut Vec<Span>,
    ) -> Result<(), Cause> {
        self.visit(sges, access, range, |grant, (offset, length)| {
            grant.resolve(offset, length, spans)
        })
    }

    /// Checks a whole local scatter/gather list.
    pub fn check_list(&self, sges: &[Sge], access: (PdHandle, Access)) -> Result<(), Cause> {
        self.visit(sges, access, (0, u32::MAX), |_, _| Ok(()))
    }

    #[inline(always)]
    fn visit(
        &self,
        sges: &[Sge],
        (pd, access): (PdHandle, Access),
        (mut offset, mut length): (u32, u32),
        mut visit: impl FnMut(&Grant<'_>, (u32, u32)) -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        for sge in sges {
            let skipped = offset.min(sge.length);
            let taken = length.min(sge.length - skipped);
            offset -= skipped;
            length -= taken;
            if taken == 0 {
                continue;
            }
            let range = (sge.address, (skipped + taken).into());
            let mut grant = self.grant_locally(MemoryKey(sge.lkey), (pd, access), range)?;
            grant.wanted = grant.reach.min(sge.length.into());
            visit(&grant, (skipped, taken))?;
        }
        Ok(())
    }

    /// Checks an access through a local key.
    #[inline(always)]
    pub fn grant_locally(
        &self,
        key: MemoryKey,
        (pd, access): (PdHandle, Access),
        (address, length): (u64, u64),
    ) -> Result<Grant<'_>, Cause> {
        let (entry, view) = self.valid(key, pd)?;
        let region = entry.region().ok_or(Cause::UnknownKey(key))?;
        let offset = view.admit(key, access, address, length)?;
        Ok(Grant {
            region,
            handle: Handle::from_raw(key.handle()),
            access,
            wanted: length,
            offset,
            reach: view.length - offset,
        })
    }

    /// Checks a peer's access through `qp`.
    #[inline(always)]
    pub fn grant(
        &self,
        key: MemoryKey,
        (pd, qp): (PdHandle, QpHandle),
        access: Access,
        (address, length): (u64, u64),
    ) -> Result<Grant<'_>, Cause> {
        let (entry, view) = self.valid(key, pd)?;
        let (region, handle, base) = match entry.target {
            Target::Window {
                binding: Some(binding),
                ..
            } => {
                if binding.qp.is_some_and(|bound| bound != qp) {
                    return Err(Cause::WrongPd(key));
                }
                (
                    self.table[binding.region].region(),
                    binding.region,
                    binding.offset,
                )
            }
            _ => (entry.region(), Handle::from_raw(key.handle()), 0),
        };
        let region = region.ok_or(Cause::UnknownKey(key))?;
        let offset = view.admit(key, access, address, length)?;
        Ok(Grant {
            region,
            handle,
            access,
            wanted: length,
            offset: base + offset,
            reach: view.length - offset,
        })
    }

    /// The address of the first byte that a key grants, or zero.
    pub fn first_address(&self, key: MemoryKey) -> u64 {
        let entry = self.table.get(Handle::from_raw(key.handle()));
        entry.and_then(Key::rights).map_or(0, |(iova, _)| iova)
    }

    /// Binds a window, which takes the new `key`.
    pub fn bind(
        &mut self,
        key: MemoryKey,
        (pd, qp): (PdHandle, QpHandle),
        bind: &BindOperands,
    ) -> Result<(), Cause> {
        let old_key = MemoryKey(bind.window);
        let refuse = |problem| {
            let key = old_key;
            Err(Cause::KeyState { key, problem })
        };
        let window = self.entry(old_key, pd)?;
        let type_2 = match window.target {
            Target::Window { kind, .. } if [0, kind].contains(&bind.kind) => kind == 2,
            _ => return refuse("is not a window of the type that this bind is for"),
        };
        if key.handle() != old_key.handle() {
            return Err(Cause::KeyBeyondTag(old_key));
        }
        if type_2 && window.view.is_some() {
            return refuse("must be invalidated before it is bound again");
        }
        if type_2 && bind.length == 0 {
            return refuse("is of type 2, and can't be bound to nothing");
        }
        let access = check_volatile(Access::from_bits_retain(bind.access))?;
        // Adapters ignore LOCAL_WRITE here, and programs pass it.
        let mut allowed = Access::REMOTE | Access::LOCAL_WRITE;
        allowed.set(Access::ZERO_BASED, type_2);
        if !allowed.contains(access) {
            return refuse("can't have these access flags");
        }
        let binding = match bind.length {
            0 => None,
            _ => Some(self.binding(pd, type_2.then_some(qp), bind)?),
        };
        let handle = Handle::from_raw(key.handle());
        self.set_binding(handle, binding);
        let window = &mut self.table[handle];
        window.tag = key.tag();
        window.view = binding.map(|_| View::new(bind.address, bind.length, access));
        Ok(())
    }

    /// Checks that the region allows a bind.
    fn binding(
        &self,
        pd: PdHandle,
        qp: Option<QpHandle>,
        bind: &BindOperands,
    ) -> Result<Binding, Cause> {
        let key = MemoryKey(bind.lkey);
        let (entry, view) = self.valid(key, pd)?;
        entry.region().ok_or(Cause::UnknownKey(key))?;
        if view.access.contains(Access::ZERO_BASED) {
            let problem = "is zero-based, so no window can be bound to it";
            return Err(Cause::KeyState { key, problem });
        }
        let mut access = Access::MW_BIND;
        let changes = Access::from_bits_retain(bind.access).intersects(Access::REMOTE_CHANGE);
        access.set(Access::LOCAL_WRITE, changes);
        Ok(Binding {
            region: Handle::from_raw(key.handle()),
            offset: view.admit(key, access, bind.address, bind.length)?,
            qp,
        })
    }

    /// Replaces a window's binding, and keeps the regions' counts. Leaves a region alone.
    fn set_binding(&mut self, window: KeyHandle, new: Option<Binding>) {
        let Target::Window { binding, .. } = &mut self.table[window].target else {
            return;
        };
        for (binding, change) in [(std::mem::replace(binding, new), -1), (new, 1)] {
            if let Some(region) = binding.and_then(|b| self.table[b.region].region_mut()) {
                region.windows = region.windows.wrapping_add_signed(change);
            }
        }
    }

    /// Invalidates a fast-registered region or a window of type 2, through `qp`.
    pub fn invalidate(
        &mut self,
        key: MemoryKey,
        (pd, qp): (PdHandle, QpHandle),
    ) -> Result<(), Cause> {
        let refuse = |problem| Err(Cause::KeyState { key, problem });
        let entry = self.entry(key, pd)?;
        if entry.view.is_some() && entry.tag != key.tag() {
            return Err(Cause::UnknownKey(key));
        }
        match &entry.target {
            Target::Region(region) if region.fast_extents.is_none() => {
                return refuse("was not fast-registered, so it can't be invalidated");
            }
            Target::Region(region) if region.windows > 0 => return refuse("has windows bound"),
            Target::Window { kind: 1, .. } => {
                return refuse("is a window of type 1, so it can't be invalidated");
            }
            Target::Window {
                binding: Some(binding),
                ..
            } if binding.qp != Some(qp) => return Err(Cause::WrongPd(key)),
            _ => {}
        }
        let handle = Handle::from_raw(key.handle());
        self.set_binding(handle, None);
        self.table[handle].view = None;
        Ok(())
    }

    /// Gives an invalid region new memory and the new `key`.
    pub fn fast_register(
        &mut self,
        ram: &GuestRam,
        key: MemoryKey,
        pd: PdHandle,
        operands: &RegOperands,
    ) -> Result<(), Cause> {
        let refuse = |problem| Err(Cause::KeyState { key, problem });
        if self.entry(key, pd)?.view.is_some() {
            return refuse("must be invalidated before it is registered again");
        }
        let access = check_access_flags(operands.access)?;
        let entry = &mut self.table[Handle::from_raw(key.handle())];
        let Some(Region {
            extents,
            fast_extents: Some(most),
            ..
        }) = entry.region_mut()
        else {
            return refuse("was not made for fast registration");
        };
        Cause::check_limit("the region's max_extents", operands.extents.count, *most)?;
        extents.load(ram, &operands.extents, false)?;
        entry.tag = key.tag();
        entry.validate(operands.iova, access);
        Ok(())
    }

    /// Removes a window, or a region that has none.
    pub fn remove(&mut self, handle: KeyHandle) {
        self.set_binding(handle, None);
        self.table.remove(handle);
    }
}
