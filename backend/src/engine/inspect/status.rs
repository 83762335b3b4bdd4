//! A device's state, as `vrdma status` reports it.

use vrdma_abi::Counter;
use vrdma_control as report;

use super::{infiniband, program};
use crate::engine::device::Topology;
use crate::engine::objects::{GID_TABLE_LEN, Hca, Port, Qp, RecvSource};
use crate::engine::path;
use crate::engine::queue::WorkRing;

/// Everything but the QPs.
pub fn guest(hca: &Hca) -> report::Guest {
    let state = match (hca.session(), hca.has_failed(), hca.is_running()) {
        (_, true, _) => "failed",
        (None, ..) => "no driver",
        (.., true) => "running",
        (.., false) => "paused",
    };
    let objects = &hca.objects;
    let counts = [
        ("contexts", objects.contexts.len()),
        ("pds", objects.pds.len()),
        ("keys", objects.keys.table.len()),
        ("cqs", objects.cqs.len()),
        ("srqs", objects.srqs.len()),
        ("qps", objects.qps.len()),
    ];
    let ports = hca.ports.iter().zip(&hca.config.ports);
    report::Guest {
        name: hca.config.name.clone(),
        guid: guid(hca.config.guid),
        state: state.into(),
        profile: hca.config.profile,
        objects: counts.map(|(kind, count)| (kind.into(), count)).into(),
        ports: ports
            .map(|(port, config)| describe_port(hca, port, &config.fabric))
            .collect(),
        qps: Vec::new(),
    }
}

pub(super) fn guid(bytes: [u8; 8]) -> String {
    let pairs = bytes.as_chunks().0.iter();
    let pairs = pairs.map(|&pair| format!("{:04x}", u16::from_be_bytes(pair)));
    pairs.collect::<Vec<_>>().join(":")
}

pub fn qps(hca: &Hca, topology: &Topology) -> Vec<report::Qp> {
    let describe = |(_, qp): (_, &Qp)| report::Qp {
        qp: qp.number.0,
        transport: qp.kind.to_string(),
        state: qp.state.to_string(),
        owner: match (qp.for_driver || qp.is_interface(), qp.privileged) {
            (true, _) => "driver".into(),
            (false, true) => "kernel".into(),
            (false, false) => "user".into(),
        },
        program: (hca.objects.contexts[qp.context].program.as_ref()).map(program::report),
        port: Some(qp.port()).filter(|&port| port != 0),
        peer: path::report::peer(hca, topology, qp, None).map(|peer| peer.report()),
        send_psn: qp.requester.psn().get(),
        receive_psn: qp.responder.psn().get(),
        send_queue: send_queue(hca, qp),
        receive_queue: receive_queue(hca, qp),
        srq: match qp.source {
            RecvSource::Shared(srq, _) => Some(srq.raw()),
            _ => None,
        },
        failure: qp.failure.map(|cause| cause.to_string()),
    };
    let mut qps: Vec<_> = hca.objects.qps.iter().map(describe).collect();
    qps.sort_by_key(|qp| (qp.qp, qp.port));
    qps
}

pub(super) fn send_queue(hca: &Hca, qp: &Qp) -> Option<report::Queue> {
    Some(queue(
        hca,
        &qp.send.as_ref()?.ring,
        qp.requester.outstanding().count(),
    ))
}

fn receive_queue(hca: &Hca, qp: &Qp) -> Option<report::Queue> {
    let ring = match &qp.source {
        RecvSource::Own(ring, _) => ring,
        RecvSource::Shared(srq, _) => &hca.objects.srqs[*srq].ring,
        RecvSource::None | RecvSource::Xrc(_) => return None,
    };
    Some(queue(hca, ring, qp.responder.holds_receive().into()))
}

/// `outstanding` requests have been taken from the ring, and have not completed.
fn queue(hca: &Hca, ring: &impl WorkRing, outstanding: usize) -> report::Queue {
    let outstanding = u32::try_from(outstanding).unwrap_or(u32::MAX);
    report::Queue {
        pending: hca
            .is_working()
            .then(|| ring.waiting(&hca.ram) + outstanding),
        size: ring.depth().size,
        taken: ring.depth().taken,
    }
}

fn describe_port(hca: &Hca, port: &Port, fabric: &str) -> report::Port {
    let gid = |index| {
        let entry = port.gid(index).ok()?;
        Some(report::Gid {
            index,
            gid: entry.gid.to_string(),
            roce: entry.protocol as u8,
            vlan: entry.vlan,
        })
    };
    let counter =
        |(slot, value)| Some((report::Port::counter_name(Counter::from_repr(slot)?), value));
    report::Port {
        port: port.number,
        fabric: fabric.into(),
        mac: port.mac.to_string(),
        link_up: port.link_up,
        active: port.check_active().is_ok() && !hca.has_failed(),
        mtu: port.rdma_mtu.bytes(),
        gids: (0..GID_TABLE_LEN).filter_map(gid).collect(),
        counters: (0..).zip(port.counters).filter_map(counter).collect(),
        infiniband: port.infiniband.as_deref().map(infiniband::describe),
    }
}
