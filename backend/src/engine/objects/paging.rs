//! A QP's page faults. It asks its guest for one at a time, and tries again when that has ended.

use vrdma_abi::{EventKind, PAGES_WRITABLE, PageFault};

use super::{Hca, Qp};
use crate::engine::transport::WaitReason;
use crate::engine::types::{Cause, MemoryKey, QpHandle};

#[derive(Default)]
pub struct Faults {
    /// The one that the guest has been told of.
    pending: Option<PageFault>,
    /// The last one that it could not mend. It counts once, since the program may map memory there.
    failed: Option<PageFault>,
}

pub fn pending(qp: &Qp) -> PageFault {
    let faults = qp.faults.as_ref();
    faults.and_then(|it| it.pending).unwrap_or_default()
}

/// Asks for the memory that a request has found missing. An error is the request's end.
#[cold]
pub fn fault(hca: &mut Hca, handle: QpHandle, fault: PageFault) -> Result<(), Cause> {
    let faults = hca.objects.qps[handle].faults.get_or_insert_default();
    let place = |fault: &PageFault| (fault.key, fault.offset, fault.flags);
    if (faults.failed.take_if(|it| place(it) == place(&fault))).is_some() {
        let key = MemoryKey(fault.key);
        return Err(Cause::BadAddress {
            key,
            address: hca.objects.keys.first_address(key) + fault.offset,
            writable: fault.flags & PAGES_WRITABLE != 0,
        });
    }
    if faults.pending.is_none() {
        faults.pending = Some(fault);
        hca.events.raise(EventKind::PageFault, handle.raw(), None);
    }
    Ok(())
}

pub fn end_fault(hca: &mut Hca, handle: QpHandle, fault: PageFault, has_failed: bool) {
    let qp = &mut hca.objects.qps[handle];
    let Some(faults) = (qp.faults.as_mut()).filter(|it| it.pending == Some(fault)) else {
        return;
    };
    faults.failed = (faults.pending.take().filter(|_| has_failed)).or(faults.failed);
    for wqe in qp.requester.outstanding_mut() {
        wqe.progress.release(|reason| reason == WaitReason::Paging);
    }
    hca.schedule.make_ready(handle, qp);
}
