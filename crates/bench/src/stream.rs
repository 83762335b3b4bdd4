//! A connection that is kept full of equal requests.

use std::hint::spin_loop;
use std::time::{Duration, Instant};

use vrdma_frontend::abi::{Completion, QpType, WcStatus};
use vrdma_frontend::{ACCESS_ALL, Cq, Endpoint, Guest, Layout, Mr, PATIENCE, QpOptions, SendWr};

use crate::baseline::RING_ENTRIES;
use crate::{Error, Result};

/// How long one sample runs.
pub const SAMPLE: Duration = Duration::from_millis(40);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Write,
    Read,
    Send,
}

/// A guest, and one of its ports.
pub type Place<'a> = (&'a Guest, u8);

/// Two connected QPs, each with a region of one message.
pub struct Stream {
    pub requester: Endpoint,
    pub responder: Endpoint,
    pub local: Mr,
    pub remote: Mr,
    /// What `rate` does after each doorbell.
    pub after_post: fn(&Endpoint) -> vrdma_frontend::Result<()>,
}

/// Takes a completion if there is one, which must be a success.
#[inline]
pub fn poll(cq: &Cq) -> Result<Option<Completion>> {
    match cq.poll() {
        Some(completion) if completion.status != WcStatus::Success as u8 => {
            Err(Error::Wrong("request"))
        }
        polled => Ok(polled),
    }
}

/// Spins until a completion comes, looking at the clock too seldom to matter. After the first
/// microsecond it pauses, since the two cores may be threads of one, and the baselines have all of that.
#[inline]
pub fn spin(cq: &Cq) -> Result<Completion> {
    let mut since = None;
    loop {
        for look in 0..1 << 16 {
            if let Some(completion) = poll(cq)? {
                return Ok(completion);
            }
            if look > 200 {
                spin_loop();
            }
        }
        if since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
            return Err(vrdma_frontend::Error::Missing("completion").into());
        }
    }
}

impl Stream {
    pub fn new(from: Place<'_>, to: Place<'_>, bytes: usize, layout: Layout) -> Result<Self> {
        let side = |(guest, port): Place<'_>, fill| -> Result<(Endpoint, Mr)> {
            let options = QpOptions {
                port,
                max_send_wr: RING_ENTRIES,
                max_recv_wr: RING_ENTRIES,
                max_sge: 1,
                max_inline_data: 0,
                ..QpOptions::new(QpType::Rc)
            };
            let endpoint = Endpoint::new(&guest.open()?, options)?;
            let buffer = guest.memory().allocate(bytes, layout);
            buffer.fill(fill);
            let region = endpoint.pd.register(&buffer, ACCESS_ALL)?;
            Ok((endpoint, region))
        };
        let ((requester, local), (responder, remote)) = (side(from, 1)?, side(to, 2)?);
        requester.qp.connect(&responder.qp)?;
        Ok(Self {
            requester,
            responder,
            local,
            remote,
            after_post: |_| Ok(()),
        })
    }

    /// A request for the whole region.
    pub fn request(&self, operation: Operation) -> SendWr<'static> {
        match operation {
            Operation::Write => SendWr::write(self.local.all(), self.remote.remote(0)),
            Operation::Read => SendWr::read(self.local.all(), self.remote.remote(0)),
            Operation::Send => SendWr::send(self.local.all()),
        }
    }

    /// The region that the operation reads, and the one that it writes.
    pub fn ends(&self, operation: Operation) -> (&Mr, &Mr) {
        match operation {
            Operation::Read => (&self.remote, &self.local),
            Operation::Write | Operation::Send => (&self.local, &self.remote),
        }
    }

    /// Messages a second, with `window` lists of `list` requests outstanding. A list has one doorbell,
    /// and its last request is signaled. The target is checked afterwards.
    pub fn rate(&self, operation: Operation, window: u32, list: u32) -> Result<f64> {
        let (last, other) = (
            self.request(operation),
            self.request(operation).unsignaled(),
        );
        let (qp, peer) = (&self.requester.qp, &self.responder);
        let post = || -> Result<()> {
            for n in 1..=list {
                if operation == Operation::Send {
                    while poll(&peer.recv_cq)?.is_some() {}
                    peer.qp.post_recv(0, &[self.remote.all()])?;
                }
                qp.push_send(if n == list { &last } else { &other })?;
            }
            qp.ring_doorbell()?;
            Ok((self.after_post)(&self.requester)?)
        };
        let (source, target) = self.ends(operation);
        let tail = target.len().saturating_sub(64)..target.len();
        target.part(tail.clone()).fill(0);
        let (start, mut lists) = (Instant::now(), window);
        (0..window).try_for_each(|_| post())?;
        while !lists.is_multiple_of(16) || start.elapsed() < SAMPLE {
            spin(&self.requester.send_cq)?;
            post()?;
            lists += 1;
        }
        (0..window).try_for_each(|_| spin(&self.requester.send_cq).map(drop))?;
        let rate = f64::from(lists * list) / start.elapsed().as_secs_f64();
        if source.read(tail.clone()) != target.read(tail) {
            return Err(Error::Wrong("data"));
        }
        Ok(rate)
    }

    /// Eight-byte WRITEs, on contiguous memory.
    pub fn small(from: &Guest, to: &Guest) -> Result<Self> {
        Self::new((from, 1), (to, 1), 8, Layout::Contiguous)
    }

    /// Millions of WRITEs a second, in lists of 32.
    pub fn message_rate(&self) -> Result<f64> {
        Ok(self.rate(Operation::Write, RING_ENTRIES / 32, 32)? / 1e6)
    }
}
