//! What a lab asks of its daemon: faults, chaos, a capture, and at the end what went wrong.

use std::path::PathBuf;

use vrdma_control::{
    CaptureFile, Client, Fault, Guests, MAX_SWITCH_PORTS, Recording, Request, Status, Why,
    printable,
};

use crate::error::{Context, Error, Result, flag};
use crate::logs::say;
use crate::options::{Device, LabOptions};
use crate::plan::guest_name;
use crate::registry::LabDir;

/// Refuses what can't work, before an image is built for it.
pub fn check(options: &LabOptions) -> Result<()> {
    let wanted = !options.fault.is_empty() || options.chaos.is_some() || options.capture.is_some();
    let shaped =
        options.profile.is_some() || options.sm.is_some() || options.infiniband_ports() > 0;
    let wired = options.wire || !options.uplink.is_empty();
    let sanitized = options.sanitize || !options.sanitize_also.is_empty();
    if (wanted || shaped || wired || sanitized) && !options.has(Device::Vrdma) {
        return Err(Error::NeedsDaemon);
    }
    if options.has(Device::Rxe) && options.infiniband_ports() > 0 {
        return Err(Error::RxeOnInfiniband);
    }
    if options.infiniband_ports() > MAX_SWITCH_PORTS.into() {
        return Err(Error::SwitchTooSmall(options.infiniband_ports()));
    }
    let adapters = |guest: String| {
        (0..options.devices).map(move |slot| match slot {
            0 => guest.clone(),
            _ => format!("{guest}.{slot}"),
        })
    };
    let names: Vec<_> = options
        .adapter_ranks()
        .map(guest_name)
        .flat_map(adapters)
        .collect();
    let has_uplink = !options.uplink.is_empty() || options.has(Device::Rxe);
    let mut guests = Guests::exactly(&names, options.ports, has_uplink || options.wire);
    if has_uplink {
        guests.add_remote_ones();
    }
    for rule in &options.fault {
        let checked = guests.check_rule(rule);
        checked.map_err(|error| Error::Syntax("--fault", rule.to_string(), error))?;
    }
    for filter in &options.capture_filter {
        let checked = filter
            .parse()
            .and_then(|filter| guests.check_filter(&filter));
        checked.map_err(|error| Error::Syntax("--capture-filter", printable(filter), error))?;
    }
    Ok(())
}

/// The lab's use of its daemon's control socket.
pub struct Control {
    dir: LabDir,
    /// The numbers of the `--fault` rules, unless a restart has lost their counts.
    first_rules: Vec<u32>,
    /// Where captures go, until one fails.
    output: Option<(PathBuf, CaptureFile)>,
    recording: Option<Recording>,
}

impl Control {
    /// Claims the capture's file, so that a lab that cannot have it fails before it boots.
    pub fn new(dir: &LabDir, options: &LabOptions) -> Result<Self> {
        let open = |path: &PathBuf| CaptureFile::open(path).map(|file| (path.clone(), file));
        Ok(Self {
            dir: dir.clone(),
            first_rules: Vec::new(),
            output: options.capture.as_ref().map(open).transpose()?,
            recording: None,
        })
    }

    /// Call it once the guests are up, so that rules count only what the user's commands do.
    pub fn start(&mut self, options: &LabOptions) -> Result<()> {
        self.first_rules = self.apply(options)?;
        Ok(())
    }

    /// Gives a new daemon the options. Its packets follow the last one's, as a pcapng section.
    pub fn follow_restart(&mut self, options: &LabOptions) -> Result<()> {
        self.first_rules.clear();
        // A capture that has failed must not cost the rules.
        let ended = self.end_capture();
        self.apply(options).and(ended).map(drop)
    }

    /// Whether it is a `--fault` rule whose counts cover the lab's whole life.
    pub fn is_from_the_start(&self, fault: &Fault) -> bool {
        self.first_rules.contains(&fault.id)
    }

    pub fn has_rules_from_the_start(&self) -> bool {
        !self.first_rules.is_empty()
    }

    /// Returns the numbers of the rules.
    fn apply(&mut self, options: &LabOptions) -> Result<Vec<u32>> {
        self.start_capture(options)?;
        let mut client = self.connect()?;
        if let seed @ Some(_) = options.chaos {
            client.ask::<()>(&Request::Chaos { seed })?;
        }
        let rules = options.fault.iter().cloned().map(String::from);
        let add = |rule| Ok(client.ask::<Fault>(&Request::FaultAdd { rule })?.id);
        let numbers = rules.map(add).collect::<Result<_>>()?;
        client.ask::<()>(&Request::MarkStart {})?;
        Ok(numbers)
    }

    fn start_capture(&mut self, options: &LabOptions) -> Result<()> {
        if let Some((_, file)) = &mut self.output {
            let client = Client::connect(self.dir.control_socket())?;
            let (filters, snap_length) = (options.capture_filter.clone(), options.snap_length);
            self.recording = Some(client.record(file, filters, snap_length.unwrap_or(0))?);
        }
        Ok(())
    }

    fn connect(&self) -> Result<Client> {
        Ok(Client::connect(self.dir.control_socket())?)
    }

    /// The rules' counts and the traffic, and what the daemon knows about failures.
    pub fn report(&self) -> Result<(Status, Why)> {
        let mut client = self.connect()?;
        let status = client.ask(&Request::Status { brief: true })?;
        Ok((status, client.ask(&Request::Why { clear: false })?))
    }

    /// Completes the capture, and says how many packets it has. Returns whether it is whole.
    pub fn end_capture(&mut self) -> Result<bool> {
        let Some(recording) = self.recording.take() else {
            return Ok(true);
        };
        let error = match recording.finish() {
            Ok(totals) => {
                say!("lab: {totals}");
                return Ok(totals.lost.is_some());
            }
            Err(error) => error,
        };
        // No reader would get past a block that was written in part.
        match (self.output.take(), error) {
            (Some((path, _)), vrdma_control::Error::Output(error)) => {
                Err(error).context(flag("--capture", &path))
            }
            (_, error) => Err(error.into()),
        }
    }
}
