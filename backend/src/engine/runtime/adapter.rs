//! One guest's device, as the vhost-user server sees it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;
use vm_memory::GuestMemoryMmap;
use vrdma_abi::{Command, MAX_MESSAGE_BYTES, RequestHeader};
use vrdma_control::Departure;
use zerocopy::FromBytes;

use super::runner::{GUEST_LOCK_TIMEOUT, Runner};
use super::shared::Shared;
use crate::engine::commands;
use crate::engine::device::{self, Device};
use crate::engine::hooks::Incident;
use crate::engine::objects::{Hca, notify};
use crate::engine::transport::WaitReason;
use crate::engine::types::Cause;
use crate::memory::GuestRam;

/// One guest's device, as its transport sees it. Dropping it unplugs the device.
pub struct Adapter {
    device: Arc<Device>,
    /// Lets the transport's own thread take a turn, which saves waking a worker first.
    runner: Mutex<Runner>,
    shared: Arc<Shared>,
    truncated: Arc<AtomicBool>,
}

impl Adapter {
    pub(super) fn new(device: Arc<Device>, shared: &Arc<Shared>) -> Self {
        Self {
            device,
            runner: Mutex::new(Runner::new(shared, GUEST_LOCK_TIMEOUT)),
            shared: Arc::clone(shared),
            truncated: Arc::default(),
        }
    }

    /// Replaces the memory table.
    pub fn set_memory(&self, memory: GuestMemoryMmap) {
        let mut hca = self.device.lock();
        let is_unused = hca.session().is_none();
        let shadow = hca.sanitizer.as_mut().map(|it| {
            if is_unused && let Some(shadow) = self.shared.shadows.lock().of(&memory) {
                it.shadow = shadow;
            }
            Arc::clone(&it.shadow)
        });
        hca.ram = Arc::new(GuestRam::new(memory, Arc::clone(&self.truncated), shadow));
    }

    /// What must be set before blank pages take the place of lost ones. From then on every copy to
    /// or from this guest's memory fails, the one that is under way too.
    pub fn truncated(&self) -> &Arc<AtomicBool> {
        &self.truncated
    }

    /// Stops the device and keeps its objects. On return, nothing touches the guest's memory.
    pub fn pause(&self) {
        self.device.lock().set_running(false);
    }

    /// Lets the device go on where it stopped.
    pub fn resume(&self) {
        self.device.lock().set_running(true);
        self.kick();
    }

    /// Drops every object and the session, without touching the guest's memory.
    pub fn reset(&self) {
        let mut hca = self.device.lock();
        hca.reset(None);
        self.shared.switch.forget(self.device.id);
        device::publish(&self.shared.switch, &mut hca);
    }

    /// Notes that the guest has gone, unless its driver left first. If it `died`, it did not even
    /// stop the device.
    pub fn note_disconnection(&self, died: bool) {
        let mut hca = self.device.lock();
        if hca.session().is_some() {
            hca.note(Incident::Disconnected { died }, Cause::Disconnected);
            self.shared.departed.lock().add(Departure {
                name: hca.config.name.clone(),
                time: self.shared.clock.now().as_secs_f64(),
                died,
            });
        }
    }

    /// Fails the device until the driver starts a new session.
    pub fn fail(&self, why: &str) {
        device::fail(&self.shared.switch, &mut self.device.lock(), why);
    }

    /// Whether a request comes from the driver that made the present objects.
    pub fn is_current(&self, request: &[u8]) -> bool {
        let session = self.device.lock().session();
        RequestHeader::read_from_prefix(request)
            .is_ok_and(|(header, _)| Some(header.session) == session)
    }

    /// Runs one command, and returns the length of its reply.
    pub fn command(&self, request: &[u8], reply: &mut [u8; MAX_MESSAGE_BYTES as usize]) -> usize {
        let mut runner = self.runner.lock();
        let mut hca = self.device.lock();
        // The command must not overtake posted work, and the flushes that it causes should be in
        // their CQs when it returns.
        let urgent = end_chaos_for(&mut hca, commands::command_of(request));
        notify::unpark(&mut hca);
        commands::prepare_sanitizer(&mut hca, &self.shared.switch, request);
        runner.catch_up(&self.device, &mut hca, urgent);
        let length = commands::run(
            self.device.id,
            &mut hca,
            &self.shared.switch,
            request,
            reply,
        );
        runner.catch_up(&self.device, &mut hca, false);
        self.device.hand_to_worker(&mut hca);
        length
    }

    /// Answers a notification of either virtqueue.
    pub fn kick(&self) {
        let mut runner = self.runner.lock();
        let mut hca = self.device.lock();
        hca.events.retry();
        notify::unpark(&mut hca);
        notify::wake(&mut hca, self.shared.clock.now());
        runner.turn(&self.device, &mut hca);
        // The turn may have set deadlines, which only the worker keeps.
        notify::wake(&mut hca, self.shared.clock.now());
        self.device.hand_to_worker(&mut hca);
    }
}

/// Ends the waits of chaos before a command, and says whether it did. An adapter finishes small
/// requests faster than a verb reaches it, and programs (rdma-core's tests among them) count on that.
/// Deregistering may still overtake, since freeing a buffer too early is the kind of bug that chaos
/// is for.
fn end_chaos_for(hca: &mut Hca, command: Option<Command>) -> bool {
    let chaos = hca
        .hooks
        .as_ref()
        .is_some_and(|hooks| hooks.chaos.is_some());
    let urgent = chaos && command.is_none_or(|it| it != Command::DeregMr && commands::is_verb(it));
    if urgent {
        hca.schedule.resume_where(&mut hca.objects.qps, |wqe| {
            wqe.progress.release(|reason| reason == WaitReason::Chaos)
        });
    }
    urgent
}

impl Drop for Adapter {
    fn drop(&mut self) {
        let mut hca = self.device.lock();
        hca.set_running(false);
        hca.reset(None);
        // Other threads' topologies may keep the empty shell for a while, but not the guest's
        // memory or descriptors.
        (hca.ram, hca.hooks) = Default::default();
        hca.events.disconnect();
        for port in 1..=hca.ports.last().map_or(0, |port| port.number) {
            device::manage(&self.shared.switch, (&mut hca, port), |agents, port| {
                agents.subnet.unplug(port)
            });
            hca.port_mut(port).infiniband = None;
        }
        self.shared.switch.unplug(self.device.id);
        self.shared.departed.lock().keep(&mut hca);
    }
}
