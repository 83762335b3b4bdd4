//! One guest's adapter and its verbs objects, and what completions and failures do to them.

pub mod completion;
mod context;
mod cq;
mod events;
mod flow;
mod hca;
pub mod infiniband;
pub mod link_state;
pub mod notify;
pub mod paging;
mod port;
mod qp;
pub mod sanitizer;
mod schedule;
mod srq;
mod tables;
mod transitions;

pub use context::{Context, Doorbell};
pub use cq::Cq;
pub use events::EventSink;
pub use flow::Flow;
pub use hca::Hca;
pub use port::{GID_TABLE_LEN, Port};
pub use qp::{Qp, RecvSource, SendQueue};
pub use srq::Srq;
pub use tables::{Objects, Pd, ResponderParts, Xrcd};
pub use transitions::check_transition;
