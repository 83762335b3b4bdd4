//! Words for the sanitizer's findings: what has happened, and why that is wrong.

use vrdma_abi::MisuseKind as Kind;

use crate::engine::hooks::Misuse;

fn story(kind: Kind, subject: &str) -> (String, &'static str) {
    match kind {
        Kind::SendBufferChanged => (
            format!("the buffer of a {subject} changed before its completion"),
            "An adapter may read it at any time until then, so the peer can get either content",
        ),
        Kind::ReceiveBufferWritten => (
            format!("the buffer of a {subject} was written while that was posted"),
            "An adapter may fill it at any time until the completion, so either content can be lost",
        ),
        Kind::StaleRegion => (
            format!("{subject}, whose memory was unmapped or replaced after its registration"),
            "A region keeps its old pages, which are no longer what the program has at that address",
        ),
        Kind::RegionInUse => (
            format!("{subject} that uses it was outstanding"),
            "The request fails, and its QP with it, unless the adapter happens to be done first",
        ),
        Kind::NothingSignaled => (
            format!("the send queue is full with {subject} requests, of which none is signaled"),
            "Only a completion frees their places, so nothing can ever be posted again",
        ),
        Kind::CqTooSmall => (
            subject.into(),
            "If they complete before the program polls, the CQ overruns and its QPs fail",
        ),
        Kind::UnacknowledgedEvents => (
            format!("a CQ is being destroyed with {subject} of its events not acknowledged"),
            "ibv_destroy_cq waits for ever unless ibv_ack_cq_events has counted them all",
        ),
        Kind::MissedCompletion => (
            format!(
                "the program waits for the event of a CQ that had completions before it was armed, {subject} of them still unpolled"
            ),
            "Only later completions must cause an event, so it can sleep for ever; poll after arming",
        ),
        Kind::DmaNotMapped => (
            "a kernel request has a buffer that is not mapped for DMA".into(),
            "An adapter reaches only addresses from ib_dma_map_*, and only until they are unmapped",
        ),
        Kind::DmaUnmappedEarly => (
            "a kernel request's buffer was unmapped for DMA before its completion".into(),
            "Behind an IOMMU the adapter's access then faults, and a bounce buffer loses the data",
        ),
        Kind::Leak => (
            format!("the program has left {subject} to the kernel"),
            "One that runs for long would use up the adapter's objects, or keep memory pinned",
        ),
        Kind::OverlappingWrites => (
            subject.into(),
            "Nothing orders the requests of two QPs, so the bytes can be either's, or a mixture",
        ),
    }
}

pub fn sentence(misuse: &Misuse, guest: &str) -> String {
    let (what, why) = story(misuse.kind, &misuse.subject);
    let particulars = [
        misuse.wr_id.map(|id| format!("wr_id {id:#x}")),
        misuse.address.map(|it| format!("address {it:#x}")),
        misuse.place.as_ref().map(|place| format!("at {place}")),
        (misuse.registered.as_ref()).map(|place| format!("registered at {place}")),
    ];
    let particulars = Vec::from_iter(particulars.into_iter().flatten()).join(", ");
    let particulars = (!particulars.is_empty()).then(|| format!(" ({particulars})"));
    let qp = misuse.qp.map(|qp| format!(" {qp}"));
    let (qp, particulars) = (qp.unwrap_or_default(), particulars.unwrap_or_default());
    format!("{guest}{qp}: {}: {what}{particulars}. {why}.", misuse.kind)
}

pub fn report(misuse: &Misuse) -> vrdma_control::Misuse {
    vrdma_control::Misuse {
        kind: misuse.kind.to_string(),
        wr_id: misuse.wr_id,
        address: misuse.address,
        place: misuse.place.as_deref().map(String::from),
        registered: misuse.registered.as_deref().map(String::from),
    }
}
