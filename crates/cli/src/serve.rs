//! `vrdma serve`: the daemon.

use std::error::Error;
use std::num::NonZero;
use std::os::fd::{AsFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::{io, thread};

use clap::{ValueEnum, value_parser};
use signal_hook::consts::{SIGINT, SIGTERM};
use vrdma_abi::MAX_PORTS;
use vrdma_backend::config::{Config, MAX_WORKERS};
use vrdma_backend::control::Control;
use vrdma_backend::engine::Engine;
use vrdma_backend::server::{self, Group, OpenUplink, Server, Socket, SocketFile};
use vrdma_control::{
    LinkLayer, MAX_RULES, MAX_SWITCH_PORTS, OptionalKind, Profile, Rule, SubnetManager,
    Suppression, UplinkSpec, port_count,
};
use vrdma_lab::slice::{DAEMON_SLICE, request_slice};

use crate::logging;

/// The options of `vrdma serve`. They add to the configuration file, and win where both speak.
#[derive(clap::Args)]
pub struct Options {
    /// Listen for guests at this path; may be repeated
    #[arg(long, value_name = "PATH")]
    socket_path: Vec<PathBuf>,
    /// Accept guests on this inherited, listening socket; may be repeated
    #[arg(long, value_name = "N", value_parser = value_parser!(RawFd).range(0..))]
    fd: Vec<RawFd>,
    /// Read sockets, ports, limits and capabilities from this TOML file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Give each device this many ports, from 1 to 4 [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=i64::from(MAX_PORTS)))]
    ports: Option<u8>,
    /// Make the ports `ethernet` or `infiniband`; a list gives each port its own [default: ethernet]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    link_layer: Vec<LinkLayer>,
    /// Manage InfiniBand with the `builtin` subnet manager, or an `external` one in a guest [default: builtin]
    #[arg(long, value_name = "NAME")]
    sm: Option<SubnetManager>,
    /// Give each InfiniBand switch this many ports, up to 254 [default: 64]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=i64::from(MAX_SWITCH_PORTS)))]
    switch_ports: Option<u8>,
    /// Behave as `connectx` adapters do, or be `strict` and grant the least that the specification does [default: connectx]
    #[arg(long, value_name = "NAME")]
    profile: Option<Profile>,
    /// Join other hosts through stream:PATH, vxlan:LOCAL,PEER[,PEER...] or tap:NAME; may be repeated
    #[arg(long, value_name = "UPLINK")]
    uplink: Vec<UplinkSpec>,
    /// Send RoCE traffic between this daemon's guests as packets too, which rules can then strike
    #[arg(long)]
    wire: bool,
    /// Report misuse of the verbs that adapters let pass, in `vrdma why`
    #[arg(long)]
    sanitize: bool,
    /// The same, and look for `leak` or `overlapping-writes` too
    #[arg(long, value_name = "KIND", value_delimiter = ',')]
    sanitize_also: Vec<OptionalKind>,
    /// Don't report these findings: KIND, program=NAME or kind=KIND,program=NAME; may be repeated
    #[arg(long, value_name = "WHICH")]
    suppress: Vec<Suppression>,
    /// Move data on this many threads [default: one for every four CPUs, from 1 to 4]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=i64::from(MAX_WORKERS)))]
    workers: Option<u16>,
    /// Listen for `vrdma status`, `why`, `fault` and the like at this path
    #[arg(long, value_name = "PATH")]
    control: Option<PathBuf>,
    /// Start with a fault rule, such as op=write,nth=50,status=remote-access; may be repeated
    #[arg(long, value_name = "RULE")]
    fault: Vec<Rule>,
    /// Vary timing and order within what the specification allows
    #[arg(long, value_name = "SEED")]
    chaos: Option<u64>,
    /// Let this group use the sockets too
    #[arg(long, value_name = "GROUP")]
    socket_group: Option<String>,
    /// Give the front end the device's virtiofs tag, as crosvm needs; QEMU warns of it
    #[arg(long)]
    offer_tag: bool,
    /// How the daemon confines itself
    #[arg(long, value_enum, default_value_t = Sandbox::Full)]
    sandbox: Sandbox,
    /// Describe this vhost-user back end in JSON, and exit
    #[arg(long)]
    print_capabilities: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Sandbox {
    /// With seccomp, and with Landlock where the kernel has it
    Full,
    /// Not at all, for debuggers and profilers
    None,
}

/// Serves guests until a signal asks it to stop.
pub fn run(options: &Options) -> Result<(), Box<dyn Error>> {
    if options.print_capabilities {
        println!(r#"{{"type": "rdma", "features": []}}"#);
        return Ok(());
    }
    let log = logging::init();
    let descriptors = options.descriptors()?;
    let config = options.configuration()?;
    if config.sockets.is_empty() && descriptors.is_empty() {
        return Err(
            "there is no socket to listen on; give --socket-path PATH, --fd N, \
                    or a --config file with `sockets`"
                .into(),
        );
    }
    let rules = [config.faults(), options.fault.clone()].concat();
    if rules.len() > MAX_RULES {
        return Err(
            format!("there are more than {MAX_RULES} rules; give fewer with --fault").into(),
        );
    }
    // First, while no descriptor of our own can be mistaken for an inherited one.
    let inherited = descriptors.into_iter().map(Socket::inherit);
    let mut sockets = inherited.collect::<Result<Vec<_>, _>>()?;
    let stop = stop_signals()?;
    let group = config
        .socket_group
        .as_deref()
        .map(Group::find)
        .transpose()?;
    for path in &config.sockets {
        sockets.push(Socket::bind(path, group.as_ref())?);
    }
    let uplinks = (config.uplinks.iter()).map(|spec| OpenUplink::open(spec, group.as_ref()));
    let uplinks = uplinks.collect::<Result<Vec<_>, _>>()?;
    // Last, since those who wait for the daemon take this socket to mean that all is well.
    let control = config.control.as_ref();
    let control = control.map(|path| SocketFile::listen(path, group.as_ref()));
    let (control_listener, control_file) = control.transpose()?.unzip();
    let names: Vec<_> = sockets.iter().map(Socket::name).collect();
    let guests = config.guests(&names)?;
    for rule in &options.fault {
        let checked = guests.check_rule(rule);
        checked.map_err(|error| format!("--fault {rule}: {error}"))?;
    }
    let chaos = config.chaos;
    let folders: Vec<_> = (sockets.iter().filter_map(Socket::file))
        .chain(&control_file)
        .chain(uplinks.iter().filter_map(OpenUplink::file))
        .map(|file| file.folder().to_owned())
        .collect();
    let workers = config.workers.map_or_else(default_workers, usize::from);
    let server = Server::new(sockets, config)?;

    request_slice(DAEMON_SLICE);
    // Whatever must be opened or bound has to be so by now, and no thread may have been started.
    if options.sandbox == Sandbox::Full && !server::confine(folders.iter().map(PathBuf::as_path))? {
        log::info!("this kernel has no Landlock, so seccomp alone confines the daemon");
    }
    log.start()?;
    let engine = Engine::start(workers)
        .map_err(|error| format!("cannot start {workers} workers: {error}; lower --workers"))?;
    engine.set_chaos(chaos);
    for rule in rules {
        engine.add_fault(rule)?;
    }
    engine.mark_start();
    uplinks
        .iter()
        .try_for_each(|uplink| uplink.start(&engine))?;
    let control = Control::new(&engine, guests);
    if let Some(listener) = control_listener {
        control.serve(listener)?;
    }
    let result = server.run(&engine, stop.as_fd());
    control.finish();
    engine.stop();
    Ok(result?)
}

impl Options {
    /// The inherited sockets: those that `--fd` names, and those that systemd passed.
    fn descriptors(&self) -> Result<Vec<RawFd>, String> {
        let activated = sd_notify::listen_fds().map_err(|error| {
            format!("cannot take the sockets that LISTEN_FDS announces: {error}; unset it")
        })?;
        let activated = activated.filter(|fd| !self.fd.contains(fd));
        Ok(self.fd.iter().copied().chain(activated).collect())
    }

    fn configuration(&self) -> Result<Config, Box<dyn Error>> {
        let mut config = match &self.config {
            Some(path) => Config::load(path)?,
            None => Config::default(),
        };
        for path in &self.socket_path {
            if !config.sockets.contains(path) {
                config.sockets.push(path.clone());
            }
        }
        if let Some(count) = port_count(self.ports, self.link_layer.len())? {
            config.set_ports(count)?;
        }
        if !self.link_layer.is_empty() {
            config.set_link_layers(&self.link_layer);
        }
        config.set_subnets(self.sm, self.switch_ports);
        if let Some(profile) = self.profile {
            config.set_profile(profile);
        }
        for uplink in &self.uplink {
            if !config.uplinks.contains(uplink) {
                config.uplinks.push(uplink.clone());
            }
        }
        config.wire |= self.wire;
        config.sanitize |= self.sanitize;
        config.findings.also.extend(&self.sanitize_also);
        config.findings.suppress.extend(self.suppress.clone());
        config.offer_tag = self.offer_tag;
        config.workers = self.workers.or(config.workers);
        config.chaos = self.chaos.or(config.chaos);
        config.control = self.control.clone().or(config.control);
        config.socket_group = self.socket_group.clone().or(config.socket_group);
        Ok(config)
    }
}

/// Workers spin while there is work, so they must leave most of the host to the guests.
fn default_workers() -> usize {
    (thread::available_parallelism().map_or(1, NonZero::get) / 4).clamp(1, 4)
}

/// A socket that becomes readable when the daemon is asked to stop.
fn stop_signals() -> io::Result<UnixStream> {
    let (reader, writer) = UnixStream::pair()?;
    for signal in [SIGTERM, SIGINT] {
        signal_hook::low_level::pipe::register(signal, writer.try_clone()?)?;
    }
    Ok(reader)
}
