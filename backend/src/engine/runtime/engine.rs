//! The engine: the switch, and the threads that serve the devices plugged into it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use vrdma_abi::CAP_RAW_PACKET;

use super::Adapter;
use super::runner::{Activity, GUEST_LOCK_TIMEOUT, Runner, WORKER_LOCK_TIMEOUT};
use super::shared::Shared;
use super::worker::Worker;
use crate::engine::agents::SharedAgents;
use crate::engine::device::Device;
use crate::engine::objects::infiniband::Infiniband;
use crate::engine::objects::{EventSink, Hca, Port};
use crate::engine::types::{Clock, DeviceConfig, ManualClock, PortId};

/// The switch, and the threads that serve the devices plugged into it.
#[derive(Clone)]
pub struct Engine {
    pub(super) shared: Arc<Shared>,
    workers: Arc<[Worker]>,
    attached: Arc<AtomicUsize>,
}

impl Engine {
    /// Starts an engine with `workers` threads, or with one if that is zero.
    pub fn start(workers: usize) -> io::Result<Self> {
        Self::new(Clock::system()).with_workers(workers)
    }

    /// Starts an engine whose threads go by a test's clock.
    pub fn start_with(clock: Arc<ManualClock>, workers: usize) -> io::Result<Self> {
        Self::manual(clock).with_workers(workers)
    }

    fn with_workers(mut self, workers: usize) -> io::Result<Self> {
        let spawn = |index| Worker::spawn(index, Runner::new(&self.shared, WORKER_LOCK_TIMEOUT));
        self.workers = (0..workers.max(1)).map(spawn).collect::<io::Result<_>>()?;
        Ok(self)
    }

    /// Makes an engine without threads, which works only when it is called.
    pub fn manual(clock: Arc<ManualClock>) -> Self {
        Self::new(Clock::Manual(clock))
    }

    fn new(clock: Clock) -> Self {
        Self {
            shared: Arc::new(Shared::new(clock)),
            workers: Arc::new([]),
            attached: Arc::default(),
        }
    }

    /// Runs every device until none has anything to do at the present time.
    pub fn settle(&self) {
        let mut runner = Runner::new(&self.shared, GUEST_LOCK_TIMEOUT);
        let topology = self.shared.switch.topology();
        // One device's turn can give work to another that has already had its own.
        let mut quiet_rounds = 0;
        while quiet_rounds < 2 {
            quiet_rounds += 1;
            for device in topology.devices() {
                if runner.turn(device, &mut device.lock()) == Activity::Busy {
                    quiet_rounds = 0;
                }
            }
        }
    }

    /// Plugs in a device, which starts out paused.
    pub fn attach(&self, mut config: DeviceConfig, sink: Box<dyn EventSink>) -> Adapter {
        config.limits = config.behavior().restrict(config.limits);
        if config.ports.iter().all(|port| port.subnet.is_some()) {
            config.capabilities &= !CAP_RAW_PACKET;
        }
        let (shared, config) = (&self.shared, Arc::new(config));
        let id = self.attached.fetch_add(1, Ordering::Relaxed);
        let ports = (1..).zip(&config.ports).map(|(port, own)| {
            let fabric = shared.switch.fabric_id(&own.fabric, own.subnet.is_some());
            let id = PortId { device: id, port };
            let mut port = Port::new((fabric, id), own);
            if let Some(subnet) = &own.subnet {
                let make = || SharedAgents::new(fabric, &own.fabric, subnet).into();
                let agents = Arc::clone(shared.subnets.lock().entry(fabric).or_insert_with(make));
                port.infiniband = Some(Infiniband::plug(agents, id, &config).into());
            }
            port
        });
        let mut hca = Hca::new(
            Arc::clone(&config),
            shared.clock.clone(),
            ports.collect(),
            sink,
        );
        shared.departed.lock().restore(&mut hca);
        // No change of the hooks may pass the device by.
        let hooks = shared.hooks.lock();
        hca.hooks = (!hooks.0.is_empty()).then(|| Arc::clone(&hooks.0));
        let worker = id.checked_rem(self.workers.len());
        let mailbox = worker.map(|index| self.workers[index].mailbox());
        let device = Arc::new(Device::new(id, hca, mailbox));
        shared.switch.plug(id, &device, &config);
        Adapter::new(device, shared)
    }

    /// Ends the worker threads, and waits for them.
    pub fn stop(&self) {
        self.workers.iter().for_each(Worker::stop);
    }
}
