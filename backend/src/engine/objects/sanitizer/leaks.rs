//! Objects that a program has left to the kernel.

use vrdma_abi::{MisuseKind, ProgramState};

use super::{looks_for, notices, report};
use crate::engine::hooks::Misuse;
use crate::engine::objects::Hca;
use crate::engine::types::ContextHandle;

/// A finding for the objects of one kind, which `describe` says more of the first of.
fn leaked<T>(
    name: &str,
    mut objects: impl Iterator<Item = T>,
    describe: impl FnOnce(T, &mut Misuse),
) -> Option<Misuse> {
    let first = objects.next()?;
    let subject = match objects.count() {
        0 => format!("1 {name}"),
        more => format!("{} {name}s", more + 1),
    };
    let mut misuse = Misuse::new(MisuseKind::Leak, subject);
    describe(first, &mut misuse);
    Some(misuse)
}

/// Before the kernel destroys one of the context's objects by itself.
pub fn check_leaks(hca: &mut Hca, context: ContextHandle) {
    let program = hca.objects.contexts[context].program;
    if !looks_for(hca, MisuseKind::Leak)
        || program.is_none_or(|it| it.state == ProgramState::Killed as u8)
        || notices::program(hca, context)
            .is_none_or(|it| std::mem::replace(&mut it.has_ended, true))
    {
        return;
    }
    let objects = &hca.objects;
    macro_rules! own {
        ($($table:ident).+) => {
            objects.$($table).+.iter().map(|it| it.1).filter(|it| it.context == context)
        };
    }
    let regions = own!(keys.table).filter_map(|key| Some((key.rights(), key.region()?)));
    let windows = own!(keys.table).filter(|key| key.region().is_none());
    let found = [
        leaked("QP", own!(qps), |qp, misuse| misuse.qp = Some(qp.number)),
        leaked("region", regions, |(rights, region), misuse| {
            (misuse.address, misuse.registered) = (rights.map(|it| it.0), region.place());
        }),
        leaked("window", windows, |_, _| {}),
        leaked("SRQ", own!(srqs), |_, _| {}),
        leaked("CQ", own!(cqs), |_, _| {}),
        leaked("PD", own!(pds), |_, _| {}),
    ];
    (found.into_iter().flatten()).for_each(|misuse| report(hca, context, misuse));
}
