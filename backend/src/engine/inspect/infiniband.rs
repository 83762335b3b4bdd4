//! What `vrdma status` and `vrdma why` say of InfiniBand ports.

use vrdma_abi::CauseCode;
use vrdma_control::{Finding, InfinibandPort};

use crate::engine::agents::LogicalState;
use crate::engine::objects::Hca;
use crate::engine::objects::infiniband::Infiniband;

pub fn describe(own: &Infiniband) -> InfinibandPort {
    let pkeys = own.state.pkeys.iter().filter(|pkey| pkey.partition() != 0);
    InfinibandPort {
        state: own.state.state().to_string(),
        guid: super::status::guid(own.state.guid().to_be_bytes()),
        lid: own.lid.0,
        lmc: own.lmc,
        sm_lid: own.state.sm_lid().0,
        switch_port: own.switch_port,
        pkeys: pkeys.map(|pkey| pkey.0).collect(),
    }
}

/// The ports that have their driver and their cable, and are not active.
pub fn stuck_ports(hca: &Hca) -> impl Iterator<Item = Finding> {
    (hca.ports.iter().zip(&hca.config.ports)).filter_map(|(port, config)| {
        let own = port.infiniband.as_ref();
        let own = own.filter(|own| own.host.up && port.link_up && !hca.has_failed())?;
        let (state, fabric) = (own.state.state(), &config.fabric);
        let why = match (state, own.switch_port) {
            (LogicalState::Active, _) => return None,
            (_, None) => Infiniband::no_room(fabric),
            (LogicalState::Down, _) => {
                "an end of its link has been disabled; `vrdma link` brings it up again".into()
            }
            _ => match own.agents.lock().subnet.managers().next() {
                Some(guest) => format!("the subnet manager on {guest} has not made it active"),
                None => {
                    format!("no subnet manager runs on fabric {fabric}; start opensm in a guest")
                }
            },
        };
        let cause = match state {
            LogicalState::Down => CauseCode::PortDown,
            _ => CauseCode::NoManager,
        };
        Some(Finding {
            text: format!(
                "{} port {}: is in {state}: {why}",
                hca.config.name, port.number
            ),
            kind: "stuck".into(),
            cause: cause.to_string(),
            ..Finding::default()
        })
    })
}
