//! Commands that make and destroy queue pairs.

use vrdma_abi::{
    CAP_TSO, CreateQp, Created, Limits, MAX_PORTS, QP_BLOCK_MULTICAST_LOOPBACK, QP_INTERFACE,
    QP_SIGNAL_ALL, QpType, RingLayout, SendLimits,
};

use super::{Call, check_flags, check_reserved, check_unused, created};
use crate::engine::objects::{Cq, Doorbell, Pd, Qp, RecvSource, SendQueue, Srq, sanitizer};
use crate::engine::queue::{Buffer, RingFormat};
use crate::engine::types::{Cause, DEFAULT_LIMITS, QpNum, check_room};

/// For each port QP 1, and QP 0 or an interface.
const MAX_DRIVER_QPS: u32 = 2 * MAX_PORTS as u32;

fn is_absent(ring: &RingLayout) -> bool {
    *ring == RingLayout::default()
}

fn check_sizes(request: &CreateQp, limits: &Limits, format: RingFormat) -> Result<(), Cause> {
    // A ring is a power of two, and the limit needn't be.
    let most_entries = format.entries_for(limits.max_qp_wr);
    Cause::check_limit("max_qp_wr", request.send_ring.entries, most_entries)?;
    Cause::check_limit("max_qp_wr", request.recv_ring.entries, most_entries)?;
    Cause::check_limit("max_sge", request.max_send_sge, limits.max_sge)?;
    Cause::check_limit("max_sge", request.max_recv_sge, limits.max_sge)?;
    Cause::check_limit(
        "max_inline_data",
        request.max_inline_data,
        limits.max_inline_data,
    )?;
    Cause::check_limit(
        "max_tso_header",
        request.max_tso_header,
        limits.max_tso_header,
    )
}

impl Call<'_> {
    pub(super) fn create_qp(&mut self, request: &CreateQp) -> Result<Created, Cause> {
        check_reserved(&request.reserved)?;
        check_flags(
            request.flags,
            QP_SIGNAL_ALL | QP_BLOCK_MULTICAST_LOOPBACK | QP_INTERFACE,
        )?;
        if request.flags & QP_INTERFACE != 0 {
            self.require_privilege("an interface's QP")?;
        }
        let kind = QpType::from_repr(request.qp_type).ok_or(Cause::Unsupported("this QP type"))?;
        let mut qp = Qp::new(self.context, kind, request, self.context()?.privileged);
        self.check_qp_allowed(request, kind, qp.for_driver)?;
        if kind == QpType::XrcTgt {
            qp.source = RecvSource::Xrc(self.find_xrcd(request.xrcd)?);
        } else {
            self.add_queues(&mut qp, request)?;
        }
        let objects = &mut self.hca.objects;
        let handle = objects.qps.insert_with(|handle| {
            qp.number = match kind {
                QpType::Smi => QpNum::SMI,
                QpType::Gsi => QpNum::GSI,
                _ => QpNum(handle.raw()),
            };
            qp.doorbell = objects.contexts[self.context].add_doorbell(Doorbell::Qp(handle));
            qp
        });
        let reply = Created {
            number: objects.qps[handle].number.0,
            doorbell: objects.qps[handle].doorbell,
            ..created(handle)
        };
        objects.count_qp_references(handle, 1);
        if kind.is_management() {
            self.hca.port_mut(request.port).management[kind as usize] = Some(handle);
        }
        Ok(reply)
    }

    /// The driver's own QPs are exempt from the restrictions in the configuration, since no port
    /// works without them.
    fn check_qp_allowed(
        &self,
        request: &CreateQp,
        kind: QpType,
        for_driver: bool,
    ) -> Result<(), Cause> {
        let (hca, limits) = (&*self.hca, &self.config.limits);
        let format = self.context()?.format;
        if kind.capability() & !format.capabilities() != 0 {
            return Err(Cause::Unsupported("this QP type"));
        }
        match kind {
            QpType::Smi | QpType::Gsi => {
                self.require_privilege(["QP 0", "QP 1"][kind as usize])?;
                let port = hca.port(hca.check_port(request.port)?);
                if kind == QpType::Smi && port.infiniband.is_none() {
                    return Err(Cause::Unsupported("QP 0 on an Ethernet port"));
                }
                if port.management[kind as usize].is_some() {
                    return Err(Cause::InUse(["port's QP 0", "port's QP 1"][kind as usize]));
                }
            }
            _ if request.port != 0 => return Err(Cause::value("the port", request.port)),
            _ if for_driver => {}
            _ => hca.require(kind.capability(), "this QP type")?,
        }
        let objects = &hca.objects;
        if for_driver {
            check_room(
                "limit on the driver's QPs",
                objects.driver_qps,
                MAX_DRIVER_QPS,
            )?;
            return check_sizes(request, &DEFAULT_LIMITS, format);
        }
        check_room(
            "max_qp",
            objects.qps.len() - objects.driver_qps,
            limits.max_qp,
        )?;
        if request.max_tso_header > 0 {
            hca.require(CAP_TSO, "large send offload")?;
        }
        check_sizes(request, limits, format)
    }

    fn add_queues(&self, qp: &mut Qp, request: &CreateQp) -> Result<(), Cause> {
        qp.pd = Some(self.find::<Pd>(request.pd)?);
        let (hca, format) = (&*self.hca, self.context()?.format);
        let buffer = Buffer::load(&hca.ram, &request.buffer, &hca.objects.pages)?;
        if !is_absent(&request.send_ring) {
            let limits = SendLimits {
                qp_type: qp.kind,
                capabilities: hca.config.capabilities | if qp.for_driver { CAP_TSO } else { 0 },
                max_sge: request.max_send_sge,
                max_inline_data: request.max_inline_data,
                max_tso_header: request.max_tso_header,
            };
            qp.send = Some(SendQueue {
                ring: format.sends(&hca.ram, buffer.clone(), request.send_ring, limits)?,
                cq: self.find::<Cq>(request.send_cq)?,
                spin_backoff: 0,
            });
        }
        qp.source = match (request.srq, is_absent(&request.recv_ring)) {
            (0, true) => RecvSource::None,
            _ if qp.kind == QpType::XrcIni => {
                return Err(Cause::Malformed("QP: XRC senders don't receive"));
            }
            (0, false) => {
                let ring = format.receives(&hca.ram, buffer, request)?;
                RecvSource::Own(ring, self.find::<Cq>(request.recv_cq)?)
            }
            (_, false) => return Err(Cause::Malformed("QP: it has an SRQ and a receive ring")),
            (srq, true) => {
                let srq = self.find::<Srq>(srq)?;
                if hca.objects.srqs[srq].xrc.is_some() {
                    return Err(Cause::Malformed("QP: an XRC SRQ belongs to no QP"));
                }
                RecvSource::Shared(srq, self.find::<Cq>(request.recv_cq)?)
            }
        };
        Ok(())
    }

    pub(super) fn destroy_qp(&mut self, handle: u32) -> Result<(), Cause> {
        let handle = self.find::<Qp>(handle)?;
        check_unused("queue pair", self.hca.objects.qps[handle].users)?;
        sanitizer::forget_qp(self.hca, handle);
        let (objects, schedule) = (&mut self.hca.objects, &mut self.hca.schedule);
        let qp = &mut objects.qps[handle];
        schedule.set_timer(handle, qp, None);
        qp.requester.reset(&mut objects.wqes);
        objects.contexts[self.context].remove_doorbell(qp.doorbell);
        objects.count_qp_references(handle, -1);
        objects.qps.remove(handle);
        for place in self
            .hca
            .ports
            .iter_mut()
            .flat_map(|port| &mut port.management)
        {
            place.take_if(|qp| *qp == handle);
        }
        Ok(())
    }
}
