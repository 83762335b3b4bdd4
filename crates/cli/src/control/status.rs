//! `vrdma status`, for people.

use vrdma_control::{Departure, Guest, InfinibandPort, Port, Qp, Queue, Status, Uplink, printable};

use super::table::{cell, table};

pub fn render(status: &Status) -> String {
    let mut parts: Vec<_> = status.guests.iter().map(guest).collect();
    if parts.is_empty() {
        parts.push("no guest is connected\n".into());
    }
    let departed = status.departed.iter().map(|guest| {
        let (name, how) = (printable(&guest.name), Departure::how(guest.died));
        format!(
            "{name}: gone since {:.1} s ago; {how}\n",
            status.time - guest.time
        )
    });
    parts.extend(departed);
    parts.extend(status.uplinks.iter().map(uplink));
    let mut in_force: Vec<_> = status.faults.iter().map(|f| format!("{f}\n")).collect();
    in_force.extend(
        status
            .chaos
            .map(|seed| format!("chaos is on, with seed {seed}\n")),
    );
    if status.captures > 0 {
        in_force.push(format!("captures running: {}\n", status.captures));
    }
    if !in_force.is_empty() {
        parts.push(in_force.concat());
    }
    parts.join("\n")
}

fn uplink(uplink: &Uplink) -> String {
    let (name, fabric) = (printable(&uplink.name), printable(&uplink.fabric));
    let heard = (uplink.last_heard).map_or("never heard".into(), |age| {
        format!("last heard {age:.1} s ago")
    });
    let Uplink {
        peers,
        rx_frames,
        tx_frames,
        ..
    } = uplink;
    let dropped = uplink.dropped.iter().filter(|cause| *cause.1 > 0);
    let dropped = dropped.map(|(cause, count)| format!(", dropped {count} ({cause})"));
    format!(
        "uplink {name}: fabric {fabric}, peers {peers}, {heard}\n  \
         frames in {rx_frames}, out {tx_frames}{}\n",
        dropped.collect::<String>()
    )
}

fn guest(guest: &Guest) -> String {
    let (name, state, guid) = (printable(&guest.name), &guest.state, &guest.guid);
    let profile = guest.profile;
    let ports: String = guest.ports.iter().map(port).collect();
    let headings = [
        "QP", "TYPE", "STATE", "OWNER", "PORT", "PEER", "SEND", "RECV", "CAUSE",
    ];
    let qps = table("  ", headings, guest.qps.iter().map(qp));
    format!("{name}: {state}, GUID {guid}, profile {profile}\n{ports}{qps}")
}

pub fn port_state(port: &Port) -> &'static str {
    match (port.link_up, port.active) {
        (false, _) => "link down",
        (true, false) if port.infiniband.is_some() => "not active",
        (true, false) => "interface down",
        (true, true) => "active",
    }
}

fn port(port: &Port) -> String {
    let Port {
        port: number,
        mac,
        mtu,
        ..
    } = port;
    let (state, fabric) = (port_state(port), printable(&port.fabric));
    if let Some(own) = &port.infiniband {
        let InfinibandPort {
            state,
            guid,
            lid,
            lmc,
            sm_lid,
            ..
        } = own;
        let pkeys: Vec<_> = own
            .pkeys
            .iter()
            .map(|pkey| format!("{pkey:#06x}"))
            .collect();
        let gids = port
            .gids
            .iter()
            .map(|entry| [entry.index.to_string(), entry.gid.clone()]);
        return format!(
            "  port {number}: InfiniBand, {state}, GUID {guid}, LID {lid}, LMC {lmc}, SM LID {sm_lid}, \
             MTU {mtu}, fabric {fabric}\n    P_Keys {}\n{}",
            pkeys.join(" "),
            table("    ", ["INDEX", "GID"], gids)
        );
    }
    let gids = port.gids.iter().map(|entry| {
        let (index, roce) = (entry.index.to_string(), format!("v{}", entry.roce));
        [index, entry.gid.clone(), roce, cell(entry.vlan)]
    });
    let gids = table("    ", ["INDEX", "GID", "ROCE", "VLAN"], gids);
    format!("  port {number}: {state}, MAC {mac}, MTU {mtu}, fabric {fabric}\n{gids}")
}

/// As in "3/128".
pub fn depth(queue: Option<Queue>) -> String {
    cell(queue.map(|queue| format!("{}/{}", cell(queue.pending), queue.size)))
}

fn qp(qp: &Qp) -> [String; 9] {
    let shared = qp.srq.map(|number| format!(" in SRQ {number}"));
    [
        qp.qp.to_string(),
        qp.transport.clone(),
        qp.state.clone(),
        match &qp.program {
            Some(program) if program.stopped => format!("{program}, stopped"),
            Some(program) => program.to_string(),
            None => qp.owner.clone(),
        },
        cell(qp.port),
        cell(qp.peer.as_ref()),
        depth(qp.send_queue),
        depth(qp.receive_queue) + &shared.unwrap_or_default(),
        cell(qp.failure.as_ref()),
    ]
}
