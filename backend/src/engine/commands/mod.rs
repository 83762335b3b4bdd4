//! The command queue's requests: framing, dispatch, and finding the objects that they name.
//!
//! A command checks everything before it changes anything, so one that fails has no effect.

mod attachments;
mod device;
mod infiniband;
mod memory;
mod modify_qp;
mod paging;
mod program;
mod qp;
mod queues;
mod sanitizer;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use vrdma_abi::{
    CONTEXT_PRIVILEGED, Command, CreateContext, Created, MAX_MESSAGE_BYTES, Object,
    REQUEST_CLEANUP, ReplyHeader, RequestHeader,
};
use vrdma_control::Action;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use sanitizer::prepare_sanitizer;

use super::device::Switch;
use super::hooks::Incident;
use super::mr::Key;
use super::objects::{Context, Cq, Flow, Hca, Objects, Pd, Qp, Srq, link_state};
use super::types::{Cause, ContextHandle, DeviceConfig, DeviceId, Handle, Table, check_room, kind};

/// So many of the kernel's PDs, keys and CQs don't count against the limits. Programs can then
/// reach those exactly, and can't keep a network interface from coming up.
const KERNEL_RESERVE: usize = 64;

/// What both the kernel and programs have, under one limit.
#[derive(Clone, Copy)]
enum Shared {
    Pd,
    Key,
    Cq,
}

/// Runs one request, and returns the length of its reply.
pub fn run(
    device: DeviceId,
    hca: &mut Hca,
    switch: &Switch,
    request: &[u8],
    reply: &mut [u8; MAX_MESSAGE_BYTES as usize],
) -> usize {
    let (header, body) = reply.split_at_mut(size_of::<ReplyHeader>());
    let config = Arc::clone(&hca.config);
    let mut call = Call {
        device,
        config: &config,
        hca,
        switch,
        context: Handle::from_raw(0),
        reply: body,
        reply_length: 0,
    };
    let result = catch_unwind(AssertUnwindSafe(|| call.run(request))).unwrap_or_else(|_| {
        super::device::fail(
            switch,
            call.hca,
            "the daemon panicked while running its command",
        );
        Err(Cause::DeviceFailed)
    });
    let mut status = ReplyHeader::default();
    if let Err(cause) = result {
        // Programs probe for limits, so most refusals are no news.
        let level = match cause {
            Cause::Version { .. }
            | Cause::DriverLacksInfiniband
            | Cause::DriverLacksSanitizer
            | Cause::Unmapped(_) => log::Level::Error,
            _ => log::Level::Debug,
        };
        log::log!(level, "{}: {cause}", config.name);
        if cause != Cause::DeviceFailed {
            let refusal = Incident::Refused(command_of(request));
            call.hca.note_for(Some(call.context), refusal, cause);
        }
        status.error = u16::try_from(cause.errno()).unwrap_or(u16::MAX);
        status.cause = cause.code() as u16;
    }
    header.copy_from_slice(status.as_bytes());
    header.len() + call.reply_length
}

/// What a request asks for, if that is anything known.
pub fn command_of(request: &[u8]) -> Option<Command> {
    let (header, _) = RequestHeader::read_from_prefix(request).ok()?;
    Command::from_repr(header.command)
}

/// Whether a program has asked for the command, or is ending. The driver sends the others by itself.
pub fn is_verb(command: Command) -> bool {
    use Command as C;
    let is_paging = matches!(
        command,
        C::QueryFault | C::EndFault | C::MapPages | C::UnmapPages
    );
    let is_report = matches!(
        command,
        C::Sync | C::ReportPlace | C::ReportMisuse | C::ReportStale
    );
    !(is_paging || is_report || command == C::Ping)
}

/// One request being run.
struct Call<'a> {
    device: DeviceId,
    config: &'a DeviceConfig,
    hca: &'a mut Hca,
    switch: &'a Switch,
    /// As the request names it, unchecked.
    context: ContextHandle,
    reply: &'a mut [u8],
    reply_length: usize,
}

/// Reads a request's body. A later version's additions must be zero.
fn parse<T: FromBytes>(body: &[u8]) -> Result<T, Cause> {
    let (value, rest) = T::read_from_prefix(body).map_err(|_| Cause::Malformed("short command"))?;
    check_reserved(rest)?;
    Ok(value)
}

fn check_reserved(field: &(impl IntoBytes + Immutable + ?Sized)) -> Result<(), Cause> {
    if field.as_bytes().iter().any(|&byte| byte != 0) {
        return Err(Cause::Malformed("command: reserved bytes are set"));
    }
    Ok(())
}

/// Refuses flags that are not `known`.
fn check_flags<T: Into<u64>>(flags: T, known: T) -> Result<(), Cause> {
    if flags.into() & !known.into() != 0 {
        return Err(Cause::Unsupported("one of the flags"));
    }
    Ok(())
}

fn check_unused(kind: &'static str, users: u32) -> Result<(), Cause> {
    if users > 0 {
        return Err(Cause::InUse(kind));
    }
    Ok(())
}

/// The reply for an object that has neither a number nor a doorbell.
fn created<T>(handle: Handle<T>) -> Created {
    Created {
        handle: handle.raw(),
        ..Default::default()
    }
}

/// An object that belongs to a context.
trait Owned: Sized {
    type Kind: Copy;
    const KIND: &'static str;
    fn table(objects: &Objects) -> &Table<Self::Kind, Self>;
    fn context(&self) -> ContextHandle;
}

macro_rules! owned {
    ($($type:ident, $kind:literal, $($table:ident).+;)*) => {$(
        impl Owned for $type {
            type Kind = kind::$type;
            const KIND: &'static str = $kind;
            fn table(objects: &Objects) -> &Table<Self::Kind, Self> {
                &objects.$($table).+
            }
            fn context(&self) -> ContextHandle {
                self.context
            }
        }
    )*};
}

owned! {
    Pd, "protection domain", pds;
    Key, "region or window", keys.table;
    Cq, "completion queue", cqs;
    Srq, "shared receive queue", srqs;
    Qp, "queue pair", qps;
    Flow, "flow", flows;
}

impl Call<'_> {
    /// The request's context.
    fn context(&self) -> Result<&Context, Cause> {
        let (kind, handle) = ("context", self.context.raw());
        let context = self.hca.objects.contexts.get(self.context);
        context.ok_or(Cause::Handle { kind, handle })
    }

    /// Refuses one more PD, key or CQ beyond the limit.
    fn check_shared_room(&self, kind: Shared) -> Result<(), Cause> {
        let (objects, limits) = (&self.hca.objects, &self.config.limits);
        let (name, count, limit) = match kind {
            Shared::Pd => ("max_pd", objects.pds.len(), limits.max_pd),
            Shared::Key => ("max_mr", objects.keys.table.len(), limits.max_mr),
            Shared::Cq => ("max_cq", objects.cqs.len(), limits.max_cq),
        };
        let reserved = objects.of_kernel[kind as usize].min(KERNEL_RESERVE);
        if self.context()?.privileged && reserved < KERNEL_RESERVE {
            return Ok(());
        }
        check_room(name, count - reserved, limit)
    }

    fn count_shared(&mut self, kind: Shared, change: isize) {
        if self.hca.objects.contexts[self.context].privileged {
            let count = &mut self.hca.objects.of_kernel[kind as usize];
            *count = count.wrapping_add_signed(change);
        }
    }

    fn require_privilege(&self, what: &'static str) -> Result<(), Cause> {
        if !self.context()?.privileged {
            return Err(Cause::Privilege(what));
        }
        Ok(())
    }

    /// Checks that a handle names an object of the request's context.
    fn find<T: Owned>(&self, raw: u32) -> Result<Handle<T::Kind>, Cause> {
        let handle = Handle::from_raw(raw);
        match T::table(&self.hca.objects).get(handle) {
            Some(object) if object.context() == self.context => Ok(handle),
            _ => Err(Cause::Handle {
                kind: T::KIND,
                handle: raw,
            }),
        }
    }

    fn write_reply(&mut self, body: &(impl IntoBytes + Immutable)) {
        self.reply_length = body.as_bytes().len();
        self.reply[..self.reply_length].copy_from_slice(body.as_bytes());
    }

    fn run(&mut self, request: &[u8]) -> Result<(), Cause> {
        let (header, body) = RequestHeader::read_from_prefix(request)
            .map_err(|_| Cause::Malformed("short command"))?;
        check_reserved(&[(header.flags & !REQUEST_CLEANUP).into(), header.reserved])?;
        let command = Command::from_repr(header.command);
        let command = command.ok_or(Cause::Unsupported("this command"))?;
        if !self.hca.is_running() || (self.hca.has_failed() && command != Command::Hello) {
            return Err(Cause::DeviceFailed);
        }
        if self.hca.session() != Some(header.session) && command != Command::Hello {
            return Err(Cause::Session);
        }
        self.context = Handle::from_raw(header.context);
        if header.flags & REQUEST_CLEANUP == 0 {
            self.apply_rules(command, self.is_for_kernel(command, body))?;
        }
        self.dispatch(command, body)
    }

    /// Fails the command if a fault rule says so.
    fn apply_rules(&mut self, command: Command, kernel: Option<bool>) -> Result<(), Cause> {
        let Some(hooks) = self.hca.hooks.clone() else {
            return Ok(());
        };
        let mut result = Ok(());
        for rule in hooks.rules_for_command(&self.config.name, command, kernel) {
            result = result.and(Err(match rule.action {
                Action::Errno(errno) => Cause::Injected {
                    rule: rule.id,
                    errno,
                },
                _ => {
                    link_state::strike(self.hca, rule, 0);
                    Cause::DeviceFailed
                }
            }));
        }
        result
    }

    /// Whether the guest's kernel asks for itself, if the command tells.
    fn is_for_kernel(&self, command: Command, body: &[u8]) -> Option<bool> {
        match command {
            Command::AllocXrcd | Command::DeallocXrcd => None,
            Command::CreateContext => {
                let request: CreateContext = parse(body).ok()?;
                Some(request.flags & CONTEXT_PRIVILEGED != 0)
            }
            _ => Some(self.context().ok()?.privileged),
        }
    }

    fn dispatch(&mut self, command: Command, body: &[u8]) -> Result<(), Cause> {
        let empty = || check_reserved(body);
        let object = || {
            let object: Object = parse(body)?;
            check_reserved(&object.reserved).map(|()| object.handle)
        };
        macro_rules! replying {
            ($result:expr) => {
                $result.map(|body| self.write_reply(&body))
            };
        }
        match command {
            Command::Hello => self.hello(body),
            Command::Ping => replying!(empty().map(|()| self.ping())),
            Command::Echo => replying!(parse::<vrdma_abi::Echo>(body)),
            // The transport acts on it, once the reset that follows has stopped the queue.
            Command::Goodbye => check_reserved(&parse::<vrdma_abi::Goodbye>(body)?.reserved),
            Command::QueryPort => replying!(self.query_port(&parse(body)?)),
            Command::SetPort => self.set_port(&parse(body)?),
            Command::SetInfiniband => self.set_infiniband(&parse(body)?),
            Command::QueryInfiniband => replying!(self.query_infiniband(&parse(body)?)),
            Command::ProcessMad => replying!(self.process_mad(&parse(body)?)),
            Command::SetGid => self.set_gid(&parse(body)?),
            Command::QueryCounters => replying!(self.query_counters(&parse(body)?)),
            Command::CreateContext => replying!(self.create_context(&parse(body)?)),
            Command::GrowContext => self.grow_context(&parse(body)?),
            Command::ReportRefusal => self.report_refusal(&parse(body)?),
            Command::ReportProgram => self.report_program(&parse(body)?),
            Command::CallQueryDevice
            | Command::CallQueryPort
            | Command::CallQueryGid
            | Command::CallCreateAh => self.context().and(empty()),
            Command::DestroyContext => self.destroy_context(object()?),
            Command::AllocPd => replying!(empty().and_then(|()| self.alloc_pd())),
            Command::DeallocPd => self.dealloc_pd(object()?),
            Command::AllocXrcd => replying!(empty().and_then(|()| self.alloc_xrcd())),
            Command::DeallocXrcd => self.dealloc_xrcd(object()?),
            Command::RegMr => replying!(self.reg_mr(&parse(body)?)),
            Command::ReregMr => self.rereg_mr(&parse(body)?),
            Command::RegOdpMr => replying!(self.reg_odp_mr(&parse(body)?)),
            Command::MapPages => replying!(self.map_pages(&parse(body)?)),
            Command::UnmapPages => replying!(self.unmap_pages(&parse(body)?)),
            Command::QueryFault => replying!(self.query_fault(object()?)),
            Command::EndFault => self.end_fault(&parse(body)?),
            Command::Sync => empty().and_then(|()| self.sync()),
            Command::ReportPlace => replying!(self.report_place(&parse(body)?)),
            Command::ReportMisuse => self.report_misuse(&parse(body)?),
            Command::ReportStale => self.report_stale(&parse(body)?),
            Command::AllocMr => replying!(self.alloc_mr(&parse(body)?)),
            Command::DeregMr => self.remove_key(object()?, true),
            Command::AllocMw => replying!(self.alloc_mw(&parse(body)?)),
            Command::DeallocMw => self.remove_key(object()?, false),
            Command::CreateCq => replying!(self.create_cq(&parse(body)?)),
            Command::ResizeCq => self.resize_cq(&parse(body)?),
            Command::DestroyCq => self.destroy_cq(object()?),
            Command::CreateSrq => replying!(self.create_srq(&parse(body)?)),
            Command::ResizeSrq => self.resize_srq(&parse(body)?),
            Command::ArmSrq => self.arm_srq(&parse(body)?),
            Command::QuerySrq => replying!(self.query_srq(object()?)),
            Command::DestroySrq => self.destroy_srq(object()?),
            Command::CreateQp => replying!(self.create_qp(&parse(body)?)),
            Command::ModifyQp => self.modify_qp(&parse(body)?),
            Command::QueryQp => replying!(self.query_qp(object()?)),
            Command::DestroyQp => self.destroy_qp(object()?),
            Command::AttachMulticast => self.attach_multicast(&parse(body)?),
            Command::DetachMulticast => self.detach_multicast(&parse(body)?),
            Command::CreateFlow => replying!(self.create_flow(&parse(body)?)),
            Command::DestroyFlow => self.destroy_flow(object()?),
        }
    }
}
