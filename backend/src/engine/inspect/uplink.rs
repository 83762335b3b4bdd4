//! What `vrdma status` and `vrdma why` say of an uplink.

use std::time::Duration;

use strum::VariantArray;
use vrdma_control::{self as report, Finding};

use crate::engine::fabric::{Drops, Uplink, UplinkDrop};

pub fn status(uplink: &Uplink, now: Duration) -> report::Uplink {
    let counts = uplink.counts.lock().clone();
    let dropped = UplinkDrop::VARIANTS.iter().map(|cause| {
        let count = counts.dropped.get(cause).copied().unwrap_or(0);
        (<&str>::from(cause).into(), count)
    });
    report::Uplink {
        name: uplink.name.into(),
        fabric: uplink.fabric.1.clone(),
        peers: uplink.medium.peers().count_ones(),
        last_heard: (counts.last_heard).map(|time| now.saturating_sub(time).as_secs_f64()),
        rx_frames: counts.received.0,
        rx_bytes: counts.received.1,
        tx_frames: counts.sent.0,
        tx_bytes: counts.sent.1,
        dropped: dropped.collect(),
    }
}

/// The drops that somebody should do something about. With `clear`, they are then forgotten.
pub fn findings(uplink: &Uplink, now: Duration, clear: bool) -> Vec<Finding> {
    let recent = &mut uplink.counts.lock().recent;
    let explain = |(cause, drops): (&UplinkDrop, &Drops)| {
        let what = sentence(*cause, &drops.detail)?;
        Some(Finding {
            text: format!("uplink {}: {what}", uplink.name),
            kind: "uplink".into(),
            cause: <&str>::from(cause).to_uppercase(),
            count: drops.count,
            first: now.saturating_sub(drops.first).as_secs_f64(),
            last: now.saturating_sub(drops.last).as_secs_f64(),
            ..Finding::default()
        })
    };
    let findings = recent.iter().filter_map(explain).collect();
    if clear {
        recent.clear();
    }
    findings
}

fn sentence(cause: UplinkDrop, detail: &str) -> Option<String> {
    Some(match cause {
        UplinkDrop::UnknownPeer => {
            format!("a datagram from {detail} was dropped, since that is none of the peers")
        }
        UplinkDrop::WrongVni => format!("a frame was dropped, since its VNI is {detail}"),
        UplinkDrop::Malformed => format!("a frame was dropped: {detail}"),
        UplinkDrop::OwnAddress => format!(
            "a frame from {detail} was dropped, since a port here has that address; \
             either the network has a loop, or two daemons have a guest of one name \
             (give each lab its own --first-rank)"
        ),
        UplinkDrop::SendFailed => format!("a frame could not be sent: {detail}"),
        UplinkDrop::SocketOverflow | UplinkDrop::NoPeer | UplinkDrop::NoRoom => return None,
    })
}
