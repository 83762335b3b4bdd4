//! Tells the switches what has changed about an adapter's ports.

use std::sync::Arc;

use super::{Device, Switch};
use crate::engine::agents::{Agents, Host};
use crate::engine::objects::Hca;
use crate::engine::objects::infiniband::{self, Upset};

/// Fails the device until its driver starts a new session.
pub fn fail(switch: &Switch, hca: &mut Hca, why: &str) {
    hca.fail(why);
    publish(switch, hca);
}

pub fn publish(switch: &Switch, hca: &mut Hca) {
    let has_failed = hca.has_failed();
    for index in 0..hca.ports.len() {
        let port = &mut hca.ports[index];
        let Some(own) = &mut port.infiniband else {
            switch.assign(port.origin.1, port.addresses());
            continue;
        };
        let (number, upset) = (port.number, own.upset.take());
        let host = Host {
            up: own.host.up && !has_failed,
            link_up: port.link_up,
            ..own.host
        };
        manage(switch, (hca, number), |agents, port| {
            agents.subnet.report(port, host);
            match upset {
                Some(Upset::ChangeLid) => agents.change_lid(port),
                Some(Upset::Restart { silence }) => agents.restart_manager(silence),
                None => {}
            }
        });
    }
}

/// Lets `edit` change the subnet that a port is in, if it is in one. It gets the port's number there.
pub fn manage<T>(
    switch: &Switch,
    (hca, port): (&mut Hca, u8),
    edit: impl FnOnce(&mut Agents, u8) -> T,
) -> Option<T> {
    let own = hca.port(port).infiniband.as_ref()?;
    let number = own.switch_port?;
    let result = (own.agents)
        .change::<Arc<Device>, T>((switch, hca.clock.now()), |agents| edit(agents, number));
    infiniband::take_news(hca);
    Some(result)
}
