//! The host channel adapter: all that the daemon knows of one guest's device.

use std::sync::Arc;

use vrdma_abi::EventKind;
use vrdma_control::TrafficTotals;

use super::events::{EventSink, Events};
use super::sanitizer::Sanitizer;
use super::schedule::Schedule;
use super::{Objects, Port};
use crate::engine::hooks::{Held, Hooks, Incident, Journal};
use crate::engine::types::{Cause, Clock, ContextHandle, DeviceConfig, Handle, MessageKind};
use crate::memory::GuestRam;

pub struct Hca {
    pub config: Arc<DeviceConfig>,
    pub clock: Clock,
    pub ram: Arc<GuestRam>,
    pub ports: Vec<Port>,
    pub objects: Objects,
    pub events: Events,
    pub schedule: Schedule,
    /// The fault rules, chaos and captures, while there are any.
    pub hooks: Option<Arc<Hooks>>,
    pub held: Held,
    pub journal: Journal,
    pub traffic: TrafficTotals,
    pub sanitizer: Option<Box<Sanitizer>>,
    /// How many findings that has reported.
    pub misuses: u64,
    /// While this is false, nothing may touch `ram`.
    running: bool,
    /// The device serves nothing but `Hello`.
    failed: bool,
    session: Option<u32>,
}

impl Hca {
    /// A device that is paused.
    pub fn new(
        config: Arc<DeviceConfig>,
        clock: Clock,
        ports: Vec<Port>,
        sink: Box<dyn EventSink>,
    ) -> Self {
        Self {
            events: Events::new(sink, config.max_events),
            sanitizer: config.sanitize.as_ref().map(|_| Box::default()),
            misuses: 0,
            config,
            clock,
            ram: Arc::default(),
            ports,
            objects: Objects::default(),
            schedule: Schedule::default(),
            hooks: None,
            held: Held::default(),
            journal: Journal::default(),
            traffic: TrafficTotals::default(),
            running: false,
            failed: false,
            session: None,
        }
    }

    pub fn is_running(&self) -> bool {
        self.running
    }

    pub fn set_running(&mut self, running: bool) {
        self.running = running;
    }

    pub fn has_failed(&self) -> bool {
        self.failed
    }

    /// Whether the data path may run.
    #[inline]
    pub fn is_working(&self) -> bool {
        self.running && !self.failed
    }

    pub fn session(&self) -> Option<u32> {
        self.session
    }

    /// Drops every object, and starts that session or none.
    pub fn reset(&mut self, session: Option<u32>) {
        (self.session, self.failed) = (session, false);
        self.drop_objects();
        self.events.clear();
        for (port, config) in self.ports.iter_mut().zip(&self.config.ports) {
            port.reset(config);
        }
    }

    fn drop_objects(&mut self) {
        self.objects.clear(self.config.limits.max_pages);
        (self.schedule, self.held) = Default::default();
        self.sanitizer.iter_mut().for_each(|it| it.clear());
        for port in &mut self.ports {
            (port.flows, port.management, port.is_sniffed) = Default::default();
        }
    }

    /// The port with a number that the engine has checked.
    #[inline]
    pub fn port(&self, number: u8) -> &Port {
        &self.ports[usize::from(number) - 1]
    }

    #[inline]
    pub fn port_mut(&mut self, number: u8) -> &mut Port {
        &mut self.ports[usize::from(number) - 1]
    }

    /// Checks a port number from the guest.
    pub fn check_port(&self, number: u8) -> Result<u8, Cause> {
        if !(1..=self.ports.len()).contains(&usize::from(number)) {
            return Err(Cause::value("the port", number));
        }
        Ok(number)
    }

    pub fn require(&self, capability: u64, name: &'static str) -> Result<(), Cause> {
        if self.config.capabilities & capability != capability {
            return Err(Cause::Unsupported(name));
        }
        Ok(())
    }

    /// Adds to the totals of the programs' traffic.
    #[inline(always)]
    pub fn count_traffic(&mut self, kind: MessageKind, messages: u32, bytes: u32) {
        let totals = &mut self.traffic;
        totals.bytes += u64::from(bytes);
        *match kind {
            MessageKind::Send => &mut totals.sends,
            MessageKind::Write => &mut totals.writes,
            MessageKind::Read => &mut totals.reads,
            MessageKind::Atomic | MessageKind::Placement => &mut totals.atomics,
        } += u64::from(messages);
    }

    /// Writes in the journal.
    #[cold]
    pub fn note(&mut self, incident: Incident, cause: Cause) {
        let qp = incident.qp().map(|qp| Handle::from_raw(qp.0));
        let qp = qp.and_then(|handle| self.objects.qps.get(handle));
        self.note_for(qp.map(|qp| qp.context), incident, cause);
    }

    /// The same, with the program that has this context.
    pub fn note_for(&mut self, context: Option<ContextHandle>, incident: Incident, cause: Cause) {
        let program = context.and_then(|context| self.objects.contexts.get(context)?.program);
        (self.journal).record((incident, cause), program, self.clock.now());
    }

    /// Gives up on the session. Its objects are dropped, since they may be why.
    pub fn fail(&mut self, why: &str) {
        self.halt(why);
        self.drop_objects();
    }

    /// Gives up on the session and keeps its objects, for a caller that is still using one.
    pub fn halt(&mut self, why: &str) {
        if std::mem::replace(&mut self.failed, true) {
            return;
        }
        log::error!("{}: the device has failed: {why}", self.config.name);
        self.note(Incident::DeviceFailed(why.into()), Cause::DeviceFailed);
        self.events.clear();
        (self.events).raise(EventKind::DeviceFatal, 0, Some(Cause::DeviceFailed));
        if self.running {
            self.events.deliver();
        }
    }
}
