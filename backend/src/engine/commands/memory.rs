//! Commands for protection domains, XRC domains, regions and windows.

use vrdma_abi::{
    AllocMr, AllocMw, CAP_FAST_REG, CAP_WINDOWS, CAP_XRC, Created, MR_SPARSE, REREG_ACCESS,
    REREG_PD, REREG_TRANSLATION, RegMr, ReregMr,
};

use super::{Call, Shared, check_flags, check_reserved, check_unused, created};
use crate::engine::mr::{Key, Region, check_access_flags};
use crate::engine::objects::{Pd, Xrcd, sanitizer};
use crate::engine::types::{Cause, Handle, MemoryKey, PdHandle, XrcdHandle, check_room};
use crate::memory::Extents;

impl Call<'_> {
    pub(super) fn alloc_pd(&mut self) -> Result<Created, Cause> {
        self.check_shared_room(Shared::Pd)?;
        self.count_shared(Shared::Pd, 1);
        let (context, objects) = (self.context, &mut self.hca.objects);
        objects.contexts[context].users += 1;
        Ok(created(objects.pds.insert(Pd { context, users: 0 })))
    }

    pub(super) fn dealloc_pd(&mut self, handle: u32) -> Result<(), Cause> {
        let handle = self.find::<Pd>(handle)?;
        let objects = &mut self.hca.objects;
        check_unused("protection domain", objects.pds[handle].users)?;
        objects.pds.remove(handle);
        objects.contexts[self.context].users -= 1;
        self.count_shared(Shared::Pd, -1);
        Ok(())
    }

    pub(super) fn alloc_xrcd(&mut self) -> Result<Created, Cause> {
        self.hca.require(CAP_XRC, "XRC")?;
        let xrcds = &mut self.hca.objects.xrcds;
        check_room("max_pd", xrcds.len(), self.config.limits.max_pd)?;
        Ok(created(xrcds.insert(Xrcd { users: 0 })))
    }

    pub(super) fn find_xrcd(&self, handle: u32) -> Result<XrcdHandle, Cause> {
        let (kind, found) = ("XRC domain", Handle::from_raw(handle));
        let xrcd = self.hca.objects.xrcds.get(found);
        xrcd.map(|_| found).ok_or(Cause::Handle { kind, handle })
    }

    pub(super) fn dealloc_xrcd(&mut self, handle: u32) -> Result<(), Cause> {
        let handle = self.find_xrcd(handle)?;
        let xrcds = &mut self.hca.objects.xrcds;
        check_unused("XRC domain", xrcds[handle].users)?;
        xrcds.remove(handle);
        Ok(())
    }

    /// Checks that the PD can have one more region or window.
    pub(super) fn find_pd_for_key(&self, pd: u32) -> Result<PdHandle, Cause> {
        self.check_shared_room(Shared::Key)?;
        self.find::<Pd>(pd)
    }

    pub(super) fn add_key(&mut self, key: Key) -> Created {
        self.count_shared(Shared::Key, 1);
        let objects = &mut self.hca.objects;
        objects.pds[key.pd].users += 1;
        let handle = objects.keys.table.insert(key);
        Created {
            number: MemoryKey::new(handle.raw(), 0).0,
            ..created(handle)
        }
    }

    /// No limit applies to a region that stands for all memory.
    pub(super) fn check_addresses(
        &self,
        (iova, length): (u64, u64),
        is_all: bool,
    ) -> Result<(), Cause> {
        if !is_all {
            Cause::check_limit("max_mr_size", length, self.config.limits.max_mr_size)?;
        }
        let last = iova.checked_add(length.saturating_sub(1));
        last.map(drop).ok_or(Cause::value("the iova", iova))
    }

    fn load_region(&self, request: &RegMr) -> Result<Region, Cause> {
        check_flags(request.flags, MR_SPARSE)?;
        let sparse = request.flags & MR_SPARSE != 0;
        if sparse {
            self.require_privilege("a DMA MR")?;
        }
        let charge = self
            .hca
            .objects
            .pages
            .charge(request.extents.count.into())?;
        let mut extents = Extents::default();
        extents.load(&self.hca.ram, &request.extents, sparse)?;
        extents.shrink();
        self.check_addresses((request.iova, extents.length()), sparse)?;
        Ok(Region {
            extents,
            ..Region::new(charge)
        })
    }

    pub(super) fn reg_mr(&mut self, request: &RegMr) -> Result<Created, Cause> {
        check_reserved(&request.reserved)?;
        let access = check_access_flags(request.access)?;
        let pd = self.find_pd_for_key(request.pd)?;
        let mut key = Key::for_region(self.context, pd, self.load_region(request)?);
        key.validate(request.iova, access);
        Ok(self.add_key(key))
    }

    pub(super) fn rereg_mr(&mut self, request: &ReregMr) -> Result<(), Cause> {
        let (new, changes) = (&request.region, |part| request.mask & part != 0);
        check_reserved(&new.reserved)?;
        check_flags(request.mask, REREG_TRANSLATION | REREG_PD | REREG_ACCESS)?;
        let handle = self.find::<Key>(request.mr)?;
        let key = &self.hca.objects.keys.table[handle];
        let region = key
            .region()
            .filter(|it| it.fast_extents.is_none() && (it.pages.is_none() || request.mask == 0));
        let (Some(region), Some((iova, access))) = (region, key.rights()) else {
            return Err(Cause::value("the region to register again", request.mr));
        };
        check_unused("region", region.windows)?;
        let pd = if changes(REREG_PD) {
            self.find::<Pd>(new.pd)?
        } else {
            key.pd
        };
        let access = if changes(REREG_ACCESS) {
            check_access_flags(new.access)?
        } else {
            access
        };
        let (iova, region) = match changes(REREG_TRANSLATION) {
            true => (new.iova, Some(self.load_region(new)?)),
            false => (iova, None),
        };
        if region.is_some() {
            sanitizer::forget_region(self.hca, handle);
        }
        let objects = &mut self.hca.objects;
        let key = &mut objects.keys.table[handle];
        objects.pds[std::mem::replace(&mut key.pd, pd)].users -= 1;
        objects.pds[pd].users += 1;
        if let (Some(old), Some(new)) = (key.region_mut(), region) {
            *old = new;
        }
        key.validate(iova, access);
        Ok(())
    }

    pub(super) fn alloc_mr(&mut self, request: &AllocMr) -> Result<Created, Cause> {
        self.hca.require(CAP_FAST_REG, "fast registration")?;
        self.require_privilege("fast registration")?;
        let limit = self.config.limits.max_fast_reg_extents;
        Cause::check_limit("max_fast_reg_extents", request.max_extents, limit)?;
        let pd = self.find_pd_for_key(request.pd)?;
        let region = Region {
            fast_extents: Some(request.max_extents),
            ..Region::new(self.hca.objects.pages.charge(request.max_extents.into())?)
        };
        Ok(self.add_key(Key::for_region(self.context, pd, region)))
    }

    pub(super) fn alloc_mw(&mut self, request: &AllocMw) -> Result<Created, Cause> {
        self.hca.require(CAP_WINDOWS, "a memory window")?;
        if !matches!(request.kind, 1 | 2) {
            return Err(Cause::value("a window's type", request.kind));
        }
        let pd = self.find_pd_for_key(request.pd)?;
        Ok(self.add_key(Key::for_window(self.context, pd, request.kind)))
    }

    pub(super) fn remove_key(&mut self, raw: u32, is_region: bool) -> Result<(), Cause> {
        let handle = self.find::<Key>(raw)?;
        let objects = &mut self.hca.objects;
        let key = &objects.keys.table[handle];
        if key.region().is_some() != is_region {
            let kind = if is_region { "region" } else { "window" };
            return Err(Cause::Handle { kind, handle: raw });
        }
        check_unused("region", key.region().map_or(0, |region| region.windows))?;
        objects.pds[key.pd].users -= 1;
        sanitizer::forget_region(self.hca, handle);
        self.hca.objects.keys.remove(handle);
        self.count_shared(Shared::Key, -1);
        Ok(())
    }
}
