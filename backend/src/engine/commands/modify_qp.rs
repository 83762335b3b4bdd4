//! Commands that change and report a queue pair's state and attributes.

use vrdma_abi::{
    Address, CAP_PATH_MIGRATION, EventKind, MULTICAST_QP_NUM, MigrationState, ModifyQp,
    PATH_GLOBAL, QpAttributes, QpState, QpType,
};

use super::{Call, check_reserved};
use crate::engine::objects::{Hca, Qp, check_transition, completion, link_state, sanitizer};
use crate::engine::queue::WorkRing;
use crate::engine::types::{Access, Cause, Mtu, Psn, QpAttrMask as Mask, QpHandle};
use crate::engine::wire::path_of;

const TIMER_BITS: u8 = 0x1f;
const RETRY_BITS: u8 = 0x7;

fn state(code: u8) -> Result<QpState, Cause> {
    QpState::from_repr(code).ok_or(Cause::value("a QP's state", code))
}

impl Call<'_> {
    pub(super) fn query_qp(&self, handle: u32) -> Result<QpAttributes, Cause> {
        let qp = &self.hca.objects.qps[self.find::<Qp>(handle)?];
        Ok(QpAttributes {
            state: qp.state as u8,
            cur_state: qp.state as u8,
            sq_draining: qp.draining.into(),
            sq_psn: qp.requester.psn().get(),
            rq_psn: qp.responder.psn().get(),
            ..qp.attributes
        })
    }

    pub(super) fn modify_qp(&mut self, request: &ModifyQp) -> Result<(), Cause> {
        let (new, has) = (&request.attributes, |attribute| {
            Mask::from_bits_retain(request.mask).contains(attribute)
        });
        check_reserved(&new.reserved)?;
        let handle = self.find::<Qp>(request.qp)?;
        let qp = &self.hca.objects.qps[handle];
        let from = qp.state;
        let to = if has(Mask::STATE) {
            state(new.state)?
        } else {
            from
        };
        check_transition(qp.kind, from, to, Mask::from_bits_retain(request.mask))?;
        if has(Mask::CUR_STATE) && state(new.cur_state)? != from {
            return Err(Cause::value("cur_qp_state", new.cur_state));
        }
        if qp.draining && matches!(to, QpState::Sqd | QpState::Rts) {
            return Err(Cause::Transition { from, to });
        }
        let attributes = self.merge(qp.attributes, request)?;
        if qp.kind == QpType::RawPacket && attributes.port != 0 {
            let port = self.hca.port(attributes.port);
            port.require_ethernet("a raw packet QP on an InfiniBand port")?;
        }
        let migration = has(Mask::PATH_MIG_STATE).then(|| migration(qp, &attributes, new));
        let migration = migration.transpose()?;

        let qp = &mut self.hca.objects.qps[handle];
        qp.attributes = attributes;
        if has(Mask::SQ_PSN) {
            qp.requester.set_psn(Psn::new(new.sq_psn));
        }
        if has(Mask::RQ_PSN) {
            qp.responder.set_psn(Psn::new(new.rq_psn));
        }
        match migration {
            // There is no handshake to wait for, so loading the path arms it.
            Some(MigrationState::Rearm | MigrationState::Armed) => {
                qp.attributes.migration_state = MigrationState::Armed as u8;
                qp.migrated = false;
            }
            Some(MigrationState::Migrated) if qp.is_armed() => {
                link_state::migrate(self.hca, handle)
            }
            _ => {}
        }
        self.enter(
            handle,
            to,
            has(Mask::EN_SQD_ASYNC_NOTIFY) && new.notify_drained != 0,
        );
        Ok(())
    }

    /// Checks the attributes that the mask selects, and returns the QP's with them applied.
    fn merge(&self, mut merged: QpAttributes, request: &ModifyQp) -> Result<QpAttributes, Cause> {
        let (new, has) = (&request.attributes, |attribute| {
            Mask::from_bits_retain(request.mask).contains(attribute)
        });
        let behavior = self.config.behavior();
        macro_rules! take {
            ($($attribute:expr => $name:literal $field:ident & $bits:expr;)*) => {$(
                if has($attribute) {
                    merged.$field = new.$field & $bits;
                    if merged.$field != new.$field && !behavior.drop_excess_bits {
                        let (name, value, bits) = ($name, new.$field.into(), $bits.into());
                        return Err(Cause::ExcessBits { name, value, bits });
                    }
                }
            )*};
        }
        // Programs commonly pass their regions' flags, and adapters ignore the local ones.
        let access = (Access::REMOTE | Access::LOCAL_WRITE | Access::MW_BIND).bits();
        take! {
            Mask::QKEY => "qkey" qkey & u32::MAX;
            Mask::DEST_QPN => "dest_qp_num" dest_qp_num & MULTICAST_QP_NUM;
            Mask::TIMEOUT => "timeout" timeout & TIMER_BITS;
            Mask::ALT_PATH => "alt_timeout" alt_timeout & TIMER_BITS;
            Mask::MIN_RNR_TIMER => "min_rnr_timer" min_rnr_timer & TIMER_BITS;
            Mask::RETRY_CNT => "retry_cnt" retry_count & RETRY_BITS;
            Mask::RNR_RETRY => "rnr_retry" rnr_retry & RETRY_BITS;
            Mask::ACCESS_FLAGS => "qp_access_flags" access & access;
        }
        if has(Mask::MAX_QP_RD_ATOMIC) {
            let least = behavior.round_rd_atomic.into();
            merged.max_rd_atomic = self.depth("max_rd_atomic", new.max_rd_atomic.max(least))?;
        }
        if has(Mask::MAX_DEST_RD_ATOMIC) {
            merged.max_dest_rd_atomic = self.depth("max_dest_rd_atomic", new.max_dest_rd_atomic)?;
        }
        if has(Mask::PATH_MTU) {
            Mtu::from_code(new.path_mtu).ok_or(Cause::value("path_mtu", new.path_mtu))?;
            merged.path_mtu = new.path_mtu;
        }
        if has(Mask::PORT) {
            merged.port = self.hca.check_port(new.port)?;
        }
        if has(Mask::PKEY_INDEX) {
            merged.pkey_index = new.pkey_index;
        }
        if merged.port != 0 {
            (self.hca.port(merged.port)).check_pkey_index("pkey_index", merged.pkey_index)?;
        }
        if has(Mask::AV) {
            merged.address = self.check_path(new.address)?;
        }
        if has(Mask::ALT_PATH) {
            self.hca.require(CAP_PATH_MIGRATION, "an alternate path")?;
            merged.alt_address = self.check_path(new.alt_address)?;
            let port = self.hca.port(new.alt_address.port);
            merged.alt_pkey_index = port.check_pkey_index("alt_pkey_index", new.alt_pkey_index)?;
        }
        if ![0, merged.port].contains(&merged.address.port) {
            return Err(Cause::value(
                "the address vector's port",
                merged.address.port,
            ));
        }
        Ok(merged)
    }

    /// How many READs and atomics may be outstanding, when a QP has asked for so many.
    fn depth(&self, name: &'static str, asked: u8) -> Result<u8, Cause> {
        let limit = self.config.limits.max_rd_atomic;
        Cause::check_limit(name, asked, limit)?;
        if asked == 0 || !self.config.behavior().round_rd_atomic {
            return Ok(asked);
        }
        let rounded = u32::from(asked).next_power_of_two().min(limit);
        Ok(rounded.try_into().unwrap_or(asked))
    }

    fn check_path(&self, address: Address) -> Result<Address, Cause> {
        let port = self.hca.port(self.hca.check_port(address.port)?);
        if port.infiniband.is_some() && path_of(&address).source_path_bits & PATH_GLOBAL == 0 {
            return Ok(address);
        }
        port.gid(address.sgid_index).map(|_| address)
    }

    /// Makes a transition that has been checked.
    fn enter(&mut self, handle: QpHandle, to: QpState, notify_drained: bool) {
        let hca = &mut *self.hca;
        if (hca.objects.qps[handle].state, to) == (QpState::Sqe, QpState::Rts) {
            flush_sends(hca, handle);
        }
        if to == QpState::Reset {
            sanitizer::forget_qp(hca, handle);
        }
        let qp = &mut hca.objects.qps[handle];
        match (qp.state, to) {
            // Those flushes have overrun the CQ.
            (QpState::Err, QpState::Rts) => {}
            (_, QpState::Err) => completion::fail_qp(hca, handle, Cause::Flushed, None),
            (_, QpState::Reset) => {
                hca.schedule.set_timer(handle, qp, None);
                qp.reset(&mut hca.objects.wqes);
            }
            (QpState::Rts, QpState::Sqd) => {
                qp.state = to;
                qp.attributes.notify_drained = notify_drained.into();
                qp.draining = !qp.requester.is_idle();
                if notify_drained && !qp.draining {
                    hca.events.raise(EventKind::SqDrained, handle.raw(), None);
                }
            }
            _ => {
                (qp.state, qp.failure) = (to, None);
                hca.schedule.make_ready(handle, qp);
            }
        }
    }
}

/// Flushes what a QP in SQE still has posted, which must not be sent once it is back in RTS. That is
/// one ring's worth at most, however fast the guest posts.
fn flush_sends(hca: &mut Hca, handle: QpHandle) {
    let qp = &mut hca.objects.qps[handle];
    let mut requester = std::mem::take(&mut qp.requester);
    let posted = qp.send.as_ref().map_or(0, |send| send.ring.depth().size);
    for _ in 0..requester.outstanding().count() + posted as usize {
        if !completion::flush_send(hca, handle, &mut requester) {
            break;
        }
    }
    hca.objects.qps[handle].requester = requester;
}

/// Checks the migration state that a request asks for.
fn migration(qp: &Qp, merged: &QpAttributes, new: &QpAttributes) -> Result<MigrationState, Cause> {
    let has_path = merged.alt_address.port != 0;
    match MigrationState::from_repr(new.migration_state) {
        Some(state @ MigrationState::Migrated) => Ok(state),
        Some(state @ MigrationState::Rearm) if has_path => Ok(state),
        Some(state @ MigrationState::Armed) if qp.is_armed() => Ok(state),
        _ => Err(Cause::value("path_mig_state", new.migration_state)),
    }
}
