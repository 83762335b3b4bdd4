//! Commands for completion queues and shared receive queues.

use vrdma_abi::{
    ArmSrq, CAP_RESIZE, CAP_SRQ, CAP_TIMESTAMP, CQ_IGNORE_OVERRUN, CQ_TIMESTAMPS, CreateCq,
    CreateSrq, Created, ResizeQueue, SrqInfo,
};

use super::{Call, Shared, check_flags, check_reserved, check_unused, created};
use crate::engine::objects::sanitizer::{self, Queue};
use crate::engine::objects::{Cq, Doorbell, Pd, Srq};
use crate::engine::queue::{CompletionRing, RecvRing};
use crate::engine::types::{Cause, SrqHandle, check_room};

impl Call<'_> {
    pub(super) fn create_cq(&mut self, request: &CreateCq) -> Result<Created, Cause> {
        let format = self.context()?.format;
        check_flags(request.flags, CQ_TIMESTAMPS | CQ_IGNORE_OVERRUN)?;
        if request.flags & CQ_TIMESTAMPS != 0 {
            self.hca.require(CAP_TIMESTAMP, "a completion timestamp")?;
        }
        let limits = &self.config.limits;
        Cause::check_limit("max_cqe", request.capacity, limits.max_cqe)?;
        self.check_shared_room(Shared::Cq)?;
        let objects = &mut self.hca.objects;
        let ring = format.completions(&self.hca.ram, request, &objects.pages)?;
        let handle = objects.cqs.insert_with(|handle| {
            let doorbell = objects.contexts[self.context].add_doorbell(Doorbell::Cq(handle));
            Cq::new(
                (self.context, doorbell),
                (ring, request.capacity),
                request.flags,
            )
        });
        let doorbell = objects.cqs[handle].doorbell;
        self.count_shared(Shared::Cq, 1);
        Ok(Created {
            doorbell,
            ..created(handle)
        })
    }

    pub(super) fn resize_cq(&mut self, request: &ResizeQueue) -> Result<(), Cause> {
        self.hca.require(CAP_RESIZE, "resizing")?;
        Cause::check_limit("max_cqe", request.capacity, self.config.limits.max_cqe)?;
        let handle = self.find::<Cq>(request.handle)?;
        let objects = &mut self.hca.objects;
        let cq = &mut objects.cqs[handle];
        cq.ring.resize(&self.hca.ram, request, &objects.pages)?;
        cq.capacity = request.capacity;
        Ok(())
    }

    pub(super) fn destroy_cq(&mut self, handle: u32) -> Result<(), Cause> {
        let handle = self.find::<Cq>(handle)?;
        let objects = &mut self.hca.objects;
        check_unused("completion queue", objects.cqs[handle].users)?;
        objects.contexts[self.context].remove_doorbell(objects.cqs[handle].doorbell);
        objects.cqs.remove(handle);
        self.count_shared(Shared::Cq, -1);
        Ok(())
    }

    pub(super) fn create_srq(&mut self, request: &CreateSrq) -> Result<Created, Cause> {
        check_reserved(&request.reserved)?;
        self.hca.require(CAP_SRQ, "a shared receive queue")?;
        let limits = &self.config.limits;
        Cause::check_limit("max_srq_wr", request.capacity, limits.max_srq_wr)?;
        Cause::check_limit("max_sge", request.max_sge, limits.max_sge)?;
        check_room("max_srq", self.hca.objects.srqs.len(), limits.max_srq)?;
        let pd = self.find::<Pd>(request.pd)?;
        let xrc = match (request.xrcd, request.cq) {
            (0, 0) => None,
            (xrcd, cq) => Some((self.find_xrcd(xrcd)?, self.find::<Cq>(cq)?)),
        };
        let format = self.context()?.format;
        let objects = &mut self.hca.objects;
        let ring = format.shared_receives(&self.hca.ram, request, &objects.pages)?;
        let handle = objects.srqs.insert(Srq {
            context: self.context,
            pd,
            xrc,
            cookie: request.cookie,
            capacity: request.capacity,
            limit: 0,
            users: 0,
            failure: None,
            ring,
        });
        objects.count_srq_references(handle, 1);
        Ok(Created {
            number: handle.raw(),
            ..created(handle)
        })
    }

    /// A failed SRQ can only be destroyed.
    fn find_working_srq(&self, handle: u32) -> Result<SrqHandle, Cause> {
        let handle = self.find::<Srq>(handle)?;
        self.hca.objects.srqs[handle]
            .failure
            .map_or(Ok(handle), Err)
    }

    pub(super) fn resize_srq(&mut self, request: &ResizeQueue) -> Result<(), Cause> {
        self.hca.require(CAP_RESIZE, "resizing")?;
        let limit = self.config.limits.max_srq_wr;
        Cause::check_limit("max_srq_wr", request.capacity, limit)?;
        let handle = self.find_working_srq(request.handle)?;
        let objects = &mut self.hca.objects;
        let srq = &mut objects.srqs[handle];
        Cause::check_limit("the new capacity", srq.limit, request.capacity)?;
        srq.ring.resize(&self.hca.ram, request, &objects.pages)?;
        srq.capacity = request.capacity;
        Ok(())
    }

    pub(super) fn arm_srq(&mut self, request: &ArmSrq) -> Result<(), Cause> {
        let handle = self.find_working_srq(request.srq)?;
        let srq = &mut self.hca.objects.srqs[handle];
        Cause::check_limit("the SRQ's capacity", request.limit, srq.capacity)?;
        srq.limit = request.limit;
        Ok(())
    }

    pub(super) fn query_srq(&self, handle: u32) -> Result<SrqInfo, Cause> {
        let &Srq {
            capacity, limit, ..
        } = &self.hca.objects.srqs[self.find_working_srq(handle)?];
        Ok(SrqInfo { capacity, limit })
    }

    pub(super) fn destroy_srq(&mut self, handle: u32) -> Result<(), Cause> {
        let handle = self.find::<Srq>(handle)?;
        let objects = &mut self.hca.objects;
        check_unused("shared receive queue", objects.srqs[handle].users)?;
        objects.count_srq_references(handle, -1);
        objects.srqs.remove(handle);
        sanitizer::forget_queue(self.hca, Queue::Shared(handle));
        Ok(())
    }
}
