//! Commands that attach QPs to multicast groups and to steering rules.

use vrdma_abi::{CAP_MULTICAST, CreateFlow, Created, FLOW_DONT_TRAP, FlowKind, Multicast, QpType};

use super::{Call, check_flags, check_reserved, created};
use crate::engine::device;
use crate::engine::objects::{Flow, Qp};
use crate::engine::types::{Cause, DEFAULT_LIMITS, FlowHandle, Gid, QpHandle, check_room};

impl Call<'_> {
    fn find_membership(&self, request: &Multicast) -> Result<(Gid, QpHandle), Cause> {
        check_reserved(&request.reserved)?;
        self.hca.require(CAP_MULTICAST, "multicast")?;
        let (gid, handle) = (Gid(request.gid), self.find::<Qp>(request.qp)?);
        if !gid.is_multicast() || self.hca.objects.qps[handle].kind != QpType::Ud {
            return Err(Cause::Malformed(
                "membership: it takes a multicast GID and a UD QP",
            ));
        }
        Ok((gid, handle))
    }

    /// Attaching twice is the same as attaching once.
    pub(super) fn attach_multicast(&mut self, request: &Multicast) -> Result<(), Cause> {
        let (gid, handle) = self.find_membership(request)?;
        let (limits, objects) = (&self.config.limits, &mut self.hca.objects);
        let members = objects.groups.get(&gid).map_or(&[][..], Vec::as_slice);
        if members.contains(&handle) {
            return Ok(());
        }
        if members.is_empty() {
            check_room(
                "max_multicast_groups",
                objects.groups.len(),
                limits.max_multicast_groups,
            )?;
        }
        check_room("max_multicast_qps", members.len(), limits.max_multicast_qps)?;
        objects.groups.entry(gid).or_default().push(handle);
        objects.qps[handle].users += 1;
        Ok(())
    }

    pub(super) fn detach_multicast(&mut self, request: &Multicast) -> Result<(), Cause> {
        let (gid, handle) = self.find_membership(request)?;
        let objects = &mut self.hca.objects;
        let members = objects.groups.get_mut(&gid);
        let members = members.filter(|members| members.contains(&handle));
        let members = members.ok_or(Cause::value("the QP to detach", request.qp))?;
        members.retain(|&member| member != handle);
        if members.is_empty() {
            objects.groups.remove(&gid);
        }
        objects.qps[handle].users -= 1;
        Ok(())
    }

    pub(super) fn create_flow(&mut self, request: &CreateFlow) -> Result<Created, Cause> {
        check_reserved(&request.reserved)?;
        check_reserved(&[
            request.value.reserved,
            request.mask.reserved,
            request.share.reserved,
        ])?;
        check_flags(request.flags, FLOW_DONT_TRAP)?;
        let kind =
            FlowKind::from_repr(request.kind).ok_or(Cause::Unsupported("this kind of flow"))?;
        let mut limits = &self.config.limits;
        if kind == FlowKind::Interface {
            self.require_privilege("an interface's flow")?;
            limits = &DEFAULT_LIMITS;
        }
        let port = self.hca.check_port(request.port)?;
        (self.hca.port(port)).require_ethernet("a flow on an InfiniBand port")?;
        let qp = self.find::<Qp>(request.qp)?;
        let objects = &mut self.hca.objects;
        if objects.qps[qp].kind != QpType::RawPacket {
            return Err(Cause::Unsupported("a flow for any but a raw packet QP"));
        }
        // The interfaces' rules rank last, and don't count against the programs' limit.
        let is_interface = |flow: &&FlowHandle| objects.flows[**flow].kind == FlowKind::Interface;
        let interfaces: usize = (self.hca.ports.iter())
            .map(|port| port.flows.iter().rev().take_while(is_interface).count())
            .sum();
        let alike = match kind {
            FlowKind::Interface => interfaces,
            _ => objects.flows.len() - interfaces,
        };
        check_room("max_flows", alike, limits.max_flows)?;
        let handle = objects.flows.insert(Flow {
            context: self.context,
            qp,
            port,
            kind,
            priority: request.priority,
            dont_trap: request.flags & FLOW_DONT_TRAP != 0,
            value: request.value,
            mask: request.mask,
            share: request.share,
        });
        objects.qps[qp].users += 1;
        let order = &mut self.hca.ports[usize::from(port) - 1].flows;
        let rank = |flow: FlowHandle| objects.flows[flow].rank();
        order.insert(
            order.partition_point(|&other| rank(other) <= rank(handle)),
            handle,
        );
        self.look_for_sniffers(port);
        Ok(created(handle))
    }

    /// A sniffer needs packets, so senders must know of it. Its rules rank first.
    fn look_for_sniffers(&mut self, port: u8) {
        let first = self.hca.port(port).flows.first();
        let has_one =
            first.is_some_and(|&flow| self.hca.objects.flows[flow].kind == FlowKind::Sniffer);
        if std::mem::replace(&mut self.hca.port_mut(port).is_sniffed, has_one) != has_one {
            device::publish(self.switch, self.hca);
        }
    }

    pub(super) fn destroy_flow(&mut self, handle: u32) -> Result<(), Cause> {
        let handle = self.find::<Flow>(handle)?;
        if let Some(flow) = self.hca.objects.flows.remove(handle) {
            self.hca.objects.qps[flow.qp].users -= 1;
            self.hca
                .port_mut(flow.port)
                .flows
                .retain(|&other| other != handle);
            self.look_for_sniffers(flow.port);
        }
        Ok(())
    }
}
