//! A device in this process, on an engine without threads and a clock that moves when told to.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use vm_memory::{FileOffset, GuestAddress, GuestMemoryMmap};
use vrdma_abi::{Event, MAX_MESSAGE_BYTES, PROTOCOL_ROCE_V1, PROTOCOL_ROCE_V2};
use vrdma_backend::engine::{
    ALL_CAPABILITIES, Adapter, DEFAULT_LIMITS, DEFAULT_MAX_EVENTS, DeviceConfig, Engine, EventSink,
    ManualClock, PortConfig, Profile, Sanitize, SubnetConfig,
};

use super::Transport;
use crate::{Guest, Memory, Result, narrow};

/// An engine for deterministic tests. Its devices work only within the calls of their guests.
pub struct Testbed {
    /// The engine.
    pub engine: Engine,
    /// Its clock.
    pub clock: Arc<ManualClock>,
    /// Whether the guests that are added from now on send packets to each other.
    pub wire: bool,
    /// Their sanitizer.
    pub sanitize: Option<Sanitize>,
    guests: AtomicU16,
}

impl Default for Testbed {
    fn default() -> Self {
        Self::numbering_from(0)
    }
}

impl Testbed {
    /// One whose first guest has this number.
    pub fn numbering_from(first: u16) -> Self {
        let clock = Arc::<ManualClock>::default();
        Self {
            engine: Engine::manual(Arc::clone(&clock)),
            clock,
            wire: false,
            sanitize: None,
            guests: AtomicU16::new(first),
        }
    }

    /// Adds a guest with one port, which is up. Guests are called `g0`, `g1` and so on.
    pub fn guest(&self) -> Result<Guest> {
        self.guest_with(1, |_| ())
    }

    /// Adds a guest with so many InfiniBand ports.
    pub fn infiniband_guest(&self, ports: u8, subnet: &SubnetConfig) -> Result<Guest> {
        self.guest_with(ports, |config| {
            (config.ports.iter_mut()).for_each(|port| port.subnet = Some(subnet.clone().into()));
        })
    }

    /// Adds a guest with so many ports, after `change` has edited its configuration.
    pub fn guest_with(&self, ports: u8, change: impl FnOnce(&mut DeviceConfig)) -> Result<Guest> {
        let mut config = self.next_config(ports);
        change(&mut config);
        let memory = Memory::new(Memory::DEFAULT_BYTES)?;
        let guest = Guest::new(Direct::attach(&self.engine, config, &memory)?, memory);
        guest.bring_up()?;
        Ok(guest)
    }

    /// A device with every capability, the next name and addresses of its own. Its profile is
    /// `strict`, so that sizes and time-outs are exactly what a test asks for.
    pub fn next_config(&self, ports: u8) -> DeviceConfig {
        let number = self.guests.fetch_add(1, Ordering::Relaxed);
        let [high, low] = number.to_be_bytes();
        let port = |port| PortConfig {
            mac: [2, 0, 0, high, low, port],
            fabric: "default".into(),
            protocols: PROTOCOL_ROCE_V1 | PROTOCOL_ROCE_V2,
            subnet: None,
        };
        DeviceConfig {
            name: format!("g{number}"),
            guid: [2, 0, 0, 0xff, 0xfe, high, low, 0],
            ports: (1..=ports).map(port).collect(),
            limits: DEFAULT_LIMITS,
            max_events: DEFAULT_MAX_EVENTS,
            capabilities: ALL_CAPABILITIES,
            profile: Profile::Strict,
            wire: self.wire,
            sanitize: self.sanitize.clone(),
        }
    }

    /// Runs every device until all are idle.
    pub fn settle(&self) {
        self.engine.settle();
    }

    /// Settles, moves the clock in one jump, and settles again.
    pub fn advance(&self, time: Duration) {
        self.settle();
        self.clock.advance(time);
        self.settle();
    }

    /// Lets `time` pass in steps, so that timers which are set on the way fire too.
    pub fn run_for(&self, time: Duration, step: Duration) {
        (0..time.as_nanos().div_ceil(step.as_nanos())).for_each(|_| self.advance(step));
    }
}

/// Calls a device of a manual engine directly.
pub struct Direct {
    /// The device.
    pub adapter: Adapter,
    engine: Engine,
    memory: Memory,
    events: Inbox,
}

#[derive(Clone, Default)]
struct Inbox(Arc<Mutex<Vec<Event>>>);

impl EventSink for Inbox {
    fn deliver(&mut self, events: &mut VecDeque<Event>) {
        self.0.lock().extend(events.drain(..));
    }
}

impl Direct {
    /// Plugs a device into a guest with this memory, and starts it.
    pub fn attach(engine: &Engine, config: DeviceConfig, memory: &Memory) -> Result<Self> {
        let events = Inbox::default();
        let adapter = engine.attach(config, Box::new(events.clone()));
        Ok(Self {
            events,
            ..Self::over(engine, adapter, memory)?
        })
    }

    /// Starts a device whose events go to a sink of one's own.
    pub fn over(engine: &Engine, adapter: Adapter, memory: &Memory) -> Result<Self> {
        let mut this = Self {
            adapter,
            engine: engine.clone(),
            memory: memory.clone(),
            events: Inbox::default(),
        };
        this.share(&[memory.range()])?;
        this.resume()?;
        Ok(this)
    }
}

impl Transport for Direct {
    fn command(&mut self, request: &[u8], reply: &mut [u8]) -> Result<usize> {
        let mut whole = [0; MAX_MESSAGE_BYTES as usize];
        let len = self.adapter.command(request, &mut whole).min(reply.len());
        reply[..len].copy_from_slice(&whole[..len]);
        Ok(len)
    }

    fn kick(&mut self) -> Result<()> {
        self.adapter.kick();
        Ok(())
    }

    fn take_events(&mut self, _timeout: Duration) -> Result<Vec<Event>> {
        self.settle();
        Ok(std::mem::take(&mut self.events.0.lock()))
    }

    fn settle(&mut self) -> bool {
        self.engine.settle();
        true
    }

    fn pause(&mut self) -> Result<()> {
        self.adapter.pause();
        Ok(())
    }

    fn resume(&mut self) -> Result<()> {
        self.adapter.resume();
        self.kick()
    }

    fn reset(&mut self) -> Result<()> {
        self.adapter.pause();
        self.adapter.reset();
        self.events.0.lock().clear();
        self.resume()
    }

    fn share(&mut self, ranges: &[Range<u64>]) -> Result<()> {
        let regions = ranges.iter().map(|range| {
            let file = Arc::clone(self.memory.file());
            let offset = FileOffset::from_arc(file, range.start - Memory::BASE);
            let len: usize = narrow(range.end - range.start);
            (GuestAddress(range.start), len, Some(offset))
        });
        let table = GuestMemoryMmap::from_ranges_with_files(regions);
        self.adapter
            .set_memory(table.map_err(std::io::Error::other)?);
        Ok(())
    }
}
