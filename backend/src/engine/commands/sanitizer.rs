//! What the guest tells the sanitizer, and what that does before a command.

use std::panic::{AssertUnwindSafe, catch_unwind};

use vrdma_abi::{
    Command, Created, MisuseKind, Place, REQUEST_CLEANUP, REREG_TRANSLATION, RegionRange,
    ReportedMisuse, RequestHeader,
};
use vrdma_control::printable;
use zerocopy::FromBytes;

use super::paging::range_in;
use super::{Call, check_reserved, is_verb};
use crate::engine::device::{self, Switch};
use crate::engine::hooks::Misuse;
use crate::engine::mr::Key;
use crate::engine::objects::{Hca, sanitizer};
use crate::engine::types::{Cause, Handle, QpNum};

/// Comes before the work that is posted has been caught up with, which would hide that it was
/// outstanding. An adapter is done with small requests before a verb reaches it, so holds end.
pub fn prepare_sanitizer(hca: &mut Hca, switch: &Switch, request: &[u8]) {
    if hca.sanitizer.is_some() && catch_unwind(AssertUnwindSafe(|| prepare(hca, request))).is_err()
    {
        device::fail(switch, hca, "the daemon panicked in its sanitizer");
    }
}

fn prepare(hca: &mut Hca, request: &[u8]) -> Option<()> {
    let (header, body) = RequestHeader::read_from_prefix(request).ok()?;
    let (context, command) = (
        Handle::from_raw(header.context),
        Command::from_repr(header.command)?,
    );
    (hca.is_working() && hca.session() == Some(header.session)).then_some(())?;
    hca.objects
        .contexts
        .get(context)
        .filter(|it| !it.privileged && is_verb(command))?;

    let is_cleanup = header.flags & REQUEST_CLEANUP != 0;
    // Both requests start with the region, and the second goes on with its mask.
    let (words, _) = <[u32; 2]>::read_from_prefix(body).unwrap_or_default();
    let (region, mask) = (Handle::from_raw(words[0]), words[1]);
    let is_own = (hca.objects.keys.table.get(region)).is_some_and(|key| key.context == context);
    let frees = command == Command::DeregMr
        || (command == Command::ReregMr && mask & REREG_TRANSLATION != 0);
    if frees && is_own && !is_cleanup {
        sanitizer::check_region_unused(hca, region);
    }
    if is_cleanup && command != Command::ReportProgram {
        sanitizer::check_leaks(hca, context);
    }
    // No request depends on that, and pipelines register their next buffer after each post.
    if !matches!(command, Command::RegMr | Command::RegOdpMr) {
        sanitizer::release(hca, context);
    }
    Some(())
}

impl Call<'_> {
    fn require_sanitizer(&self) -> Result<(), Cause> {
        self.context()?;
        (self.hca.sanitizer.as_ref().map(drop)).ok_or(Cause::Unsupported("the sanitizer"))
    }

    pub(super) fn sync(&mut self) -> Result<(), Cause> {
        self.require_sanitizer()?;
        if !self.context()?.privileged {
            sanitizer::sync(self.hca, self.context);
        }
        Ok(())
    }

    pub(super) fn report_place(&mut self, place: &Place) -> Result<Created, Cause> {
        self.require_sanitizer()?;
        let text = place.text.split(|&byte| byte == 0).next();
        let text = printable(&String::from_utf8_lossy(text.unwrap_or_default()));
        Ok(Created {
            number: sanitizer::add_place(self.hca, self.context, &text),
            ..Created::default()
        })
    }

    pub(super) fn report_misuse(&mut self, report: &ReportedMisuse) -> Result<(), Cause> {
        use MisuseKind as K;
        check_reserved(&report.reserved)?;
        self.require_sanitizer()?;
        let unknown = Cause::value("the misuse", report.kind);
        let kind = K::from_repr(report.kind).ok_or(unknown)?;
        let (subject, address) = match kind {
            K::NothingSignaled | K::UnacknowledgedEvents | K::MissedCompletion => {
                (report.value.to_string(), None)
            }
            K::DmaNotMapped | K::DmaUnmappedEarly => {
                self.require_privilege("a finding about DMA")?;
                (String::new(), Some(report.value))
            }
            _ => return Err(unknown),
        };
        let has_request = kind != K::UnacknowledgedEvents;
        let misuse = Misuse {
            qp: has_request.then_some(QpNum(report.qp_num)),
            wr_id: has_request.then_some(report.wr_id),
            address,
            place: sanitizer::place(self.hca, self.context, report.place),
            ..Misuse::new(kind, subject)
        };
        sanitizer::report(self.hca, self.context, misuse);
        Ok(())
    }

    pub(super) fn report_stale(&mut self, request: &RegionRange) -> Result<(), Cause> {
        check_reserved(&request.reserved)?;
        self.require_sanitizer()?;
        let handle = self.find::<Key>(request.mr)?;
        let region = self.hca.objects.keys.table[handle].region_mut();
        let region = region.ok_or(Cause::value("the stale region", request.mr))?;
        let range = range_in(region.length(), request.offset, request.length)?;
        sanitizer::mark_stale(region, range);
        Ok(())
    }
}
