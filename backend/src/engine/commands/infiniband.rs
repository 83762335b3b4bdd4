//! Commands for InfiniBand ports, and for the agents that any port has.

use vrdma_abi::{InfinibandPort, PortNumber, ProcessMad, SetInfiniband};

use super::{Call, check_flags, check_reserved};
use crate::engine::agents::pma;
use crate::engine::device;
use crate::engine::objects::infiniband::Infiniband;
use crate::engine::types::Cause;
use crate::engine::wire::mad::{Mad, class};

impl Call<'_> {
    fn infiniband(&mut self, port: u8) -> Result<&mut Infiniband, Cause> {
        let port = self.hca.port_mut(self.hca.check_port(port)?);
        let own = port.infiniband.as_deref_mut();
        own.ok_or(Cause::Unsupported("InfiniBand on an Ethernet port"))
    }

    pub(super) fn set_infiniband(&mut self, request: &SetInfiniband) -> Result<(), Cause> {
        check_reserved(&request.reserved)?;
        check_flags(request.up, 1)?;
        let host = &mut self.infiniband(request.port)?.host;
        (host.up, host.capabilities) = (request.up != 0, request.capabilities);
        host.description = request.description;
        device::publish(self.switch, self.hca);
        Ok(())
    }

    pub(super) fn query_infiniband(
        &mut self,
        request: &PortNumber,
    ) -> Result<InfinibandPort, Cause> {
        check_reserved(&request.reserved)?;
        let own = self.infiniband(request.port)?;
        Ok(own.state.describe(&own.violations))
    }

    pub(super) fn process_mad(&mut self, request: &ProcessMad) -> Result<ProcessMad, Cause> {
        check_reserved(&request.reserved)?;
        check_reserved(&request.answered)?;
        let (number, mad) = (self.hca.check_port(request.port)?, Mad(request.mad));
        let answer = if mad.class() == class::PERFORMANCE && mad.is_get_or_set() {
            let selected = self.hca.check_port(pma::selected_port(&mad));
            let port = self.hca.port_mut(selected.unwrap_or(number));
            Some(pma::answer(&mad, port.performance(), &mut port.cleared))
        } else {
            let port = (&mut *self.hca, number);
            device::manage(self.switch, port, |agents, port| {
                agents.local_smp(port, &mad)
            })
            .flatten()
        };
        Ok(ProcessMad {
            answered: answer.is_some().into(),
            mad: answer.unwrap_or(mad).0,
            ..*request
        })
    }
}
