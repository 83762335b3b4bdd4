//! A hostile driver repeats and damages its commands, while its programs use what they made.

use std::ops::Range;
use std::time::Duration;

use vrdma_frontend::abi::{
    ACCESS_LOCAL_WRITE, ACCESS_REMOTE_READ, Command, CreateContext, Created, Event, EventKind,
    FlowKind, MisuseKind, Place, QpState, QpType, Refusal, RefusedField, ReportedMisuse,
    RequestHeader,
};
use vrdma_frontend::transport::{Direct, Transport};
use vrdma_frontend::{ACCESS_ALL, Context, Endpoint, Guest, Memory, Mr, Result, SendWr, Testbed};
use zerocopy::IntoBytes;

use crate::input::Input;
use crate::world::Program;

/// The device must answer every command, write nothing into another guest that has not offered
/// memory, and work again after a reset.
pub fn commands(input: &[u8]) {
    run(Input(input)).expect("the device goes on serving");
}

fn run(mut input: Input) -> Result<()> {
    let mut bed = Testbed::default();
    let bystander = Endpoint::new(&bed.guest()?.open()?, QpType::Rc)?;
    bystander
        .qp
        .towards(&bystander.qp)
        .with(|qp| qp.access = 0)
        .walk_to(QpState::Rts)?;

    bed.sanitize = crate::world::sanitizer(&mut input);
    let memory = Memory::new(16 << 20)?;
    let mut config = bed.next_config(2);
    config.limits.max_pages = 1 << 16;
    config.limits.max_message_size = 1 << 20;
    let direct = Direct::attach(&bed.engine, config, &memory)?;
    let guest = Guest::new(Recorder(direct, Vec::new()), memory);
    guest.bring_up()?;
    let programs = [
        Program::new(&guest.open_privileged()?)?,
        Program::new(&input.pick(&[Guest::open, Guest::open_rxe])(&guest)?)?,
    ];
    programs[0].connect(&programs[1])?;
    programs[1].connect(&programs[0])?;
    use_remaining_commands(&programs[0].pd.context)?;
    resize_queues(&mut Program::new(&programs[1].pd.context)?)?;
    let fast = programs[0].pd.alloc_mr(&programs[0].mr, 4)?;
    let register = SendWr::fast_register(&fast, ACCESS_REMOTE_READ);
    let paged = page(&programs[1])?;
    if bed.sanitize.is_some() {
        tell_sanitizer(&programs[1])?;
    }
    let recorded = std::mem::take(&mut guest.transport::<Recorder>().1);
    let used = guest.memory().used();
    let telling = [
        used.start,
        used.end,
        guest.memory().range().end,
        fast.physical(0),
    ];

    while !input.is_empty() {
        let side = input.below(2);
        let (us, peer) = (&programs[side], &programs[1 - side]);
        let index = input.below(us.pairs(peer));
        let qp = &us.qps[index];
        match input.below(18) {
            0 => us.post_receives(),
            1 => bed.advance(input.duration()),
            2 | 3 => drop(qp.post_send(&us.request(index, peer, &mut input))),
            4 => drop(qp.post_send(input.pick(&[register, SendWr::invalidate(fast.key)]))),
            5 => {
                let offset = input.below(usize::try_from(used.end - used.start - 16).unwrap_or(0));
                let mut bytes: [u8; 16] = guest.memory().read(used.start + offset as u64);
                input.damage(&mut bytes, &telling);
                guest.memory().write(used.start + offset as u64, &bytes);
            }
            6 => {
                let mut header = guest.header(Command::Ping, us.pd.context.handle);
                header.command = input.value::<u8>().into();
                let len = input.below(256);
                guest.raw_command(&[header.as_bytes(), input.bytes(len)].concat())?;
            }
            7 => {
                let cut = used.start + 4096 * (1 + input.below(256) as u64);
                guest.share(&[
                    used.start..cut,
                    cut + 4096 * input.below(2) as u64..used.start + (16 << 20),
                ])?;
            }
            16 => {
                let (here, there) = (paged.sge(0..input.below(paged.len())), paged.remote(0));
                let requests = [
                    SendWr::write(here, there),
                    SendWr::read(here, there),
                    SendWr::send(here),
                ];
                let _ = qp.post_recv(0, &[paged.all()]);
                drop(qp.post_send(input.pick(&requests)));
            }
            17 => {
                if let Ok(Some(fault)) = qp.fault() {
                    let _ = paged.map(0..1 + input.below(paged.len()), input.below(2) == 0);
                    qp.end_fault(fault, input.below(2) == 0)?;
                }
            }
            kind => {
                let mut request = input.pick(&recorded).clone();
                let start = if kind == 8 {
                    0
                } else {
                    size_of::<RequestHeader>()
                };
                input.damage(&mut request[start..], &telling);
                guest.raw_command(&request)?;
            }
        }
    }

    bed.settle();
    assert!(
        bystander.mr.to_vec() == [0; Endpoint::REGION_BYTES],
        "another guest was written to"
    );
    bystander.guest().ping()?;
    // The engine turns a panic into a failed device.
    let failed = |event: &Event| event.kind == EventKind::DeviceFatal as u16;
    assert!(!guest.events()?.iter().any(failed), "the device failed");
    guest.reset()?;
    guest.bring_up()
}

/// Sends the commands that `Program` has no need for, so that they are recorded too.
fn use_remaining_commands(context: &Context) -> Result<()> {
    let mut program = Program::new(context)?;
    let buffer = context.guest().buffer(5000);
    program.pd.register_dma(ACCESS_LOCAL_WRITE)?;
    program
        .mr
        .reregister(Some(&buffer), Some(&program.pd), Some(0))?;
    let doorbells = context.doorbells.extent_list();
    context.command::<()>(
        Command::GrowContext,
        &CreateContext {
            doorbells,
            ..Default::default()
        },
    )?;
    let field = RefusedField::NumSge as u8;
    context.command::<()>(
        Command::ReportRefusal,
        &Refusal {
            field,
            ..Default::default()
        },
    )?;
    context.command::<()>(
        Command::ReportProgram,
        &vrdma_frontend::abi::Program::default(),
    )?;
    resize_queues(&mut program)?;
    program.srqs[0].arm(1)?;
    program.srqs[0].query()?;
    program.connect(&program)?;
    for qp in &program.qps {
        qp.query()?;
        match qp.qp_type {
            QpType::Ud => qp.detach_multicast(crate::world::GROUP)?,
            QpType::RawPacket => qp.destroy_flow(qp.create_flow(FlowKind::Interface, |_| ())?)?,
            _ => qp.set_state(QpState::Sqd)?,
        }
    }
    program.qps[0].set_state(QpState::Err)?;
    program.qps[0].set_state(QpState::Reset)?;
    program.qps[1].destroy()?;
    program.srqs[0].destroy()?;
    program.windows[0].destroy()?;
    program.mr.destroy()?;
    context.create_cq(1)?.destroy()?;
    context.alloc_pd()?.destroy()?;
    context.dealloc_xrcd(context.alloc_xrcd()?)?;
    context.guest().open()?.destroy()?;
    Endpoint::new(context, QpType::Gsi)?.qp.activate()
}

/// Makes a region that is paged on demand, with each command for one.
fn page(program: &Program) -> Result<Mr> {
    let buffer = program.pd.context.guest().buffer(20_000);
    let paged = program.pd.register_on_demand(&buffer, ACCESS_ALL)?;
    paged.map(0..10_000, true)?;
    paged.unmap(4096..8192)?;
    let qp = &program.qps[0];
    qp.end_fault(qp.fault()?.unwrap_or_default(), true)?;
    Ok(paged)
}

fn tell_sanitizer(program: &Program) -> Result<()> {
    let context = &program.pd.context;
    let misuse = ReportedMisuse {
        kind: MisuseKind::NothingSignaled as u8,
        place: 1,
        ..Default::default()
    };
    context.command::<Created>(Command::ReportPlace, &Place { text: [b'a'; _] })?;
    context.command::<()>(Command::ReportMisuse, &misuse)?;
    context.command::<()>(Command::Sync, &())?;
    program.mr.report_stale(100..200)
}

fn resize_queues(program: &mut Program) -> Result<()> {
    program.cq.resize(64)?;
    program.srqs[0].resize(8)
}

/// Keeps a copy of each command.
struct Recorder(Direct, Vec<Vec<u8>>);

impl Transport for Recorder {
    fn command(&mut self, request: &[u8], reply: &mut [u8]) -> Result<usize> {
        if !self.1.iter().any(|known| known == request) {
            self.1.push(request.into());
        }
        self.0.command(request, reply)
    }

    fn kick(&mut self) -> Result<()> {
        self.0.kick()
    }

    fn take_events(&mut self, timeout: Duration) -> Result<Vec<Event>> {
        self.0.take_events(timeout)
    }

    fn settle(&mut self) -> bool {
        self.0.settle()
    }

    fn pause(&mut self) -> Result<()> {
        self.0.pause()
    }

    fn resume(&mut self) -> Result<()> {
        self.0.resume()
    }

    fn reset(&mut self) -> Result<()> {
        self.0.reset()
    }

    fn share(&mut self, ranges: &[Range<u64>]) -> Result<()> {
        self.0.share(ranges)
    }
}
