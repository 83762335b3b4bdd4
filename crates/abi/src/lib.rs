//! The interface between the vrdma device and its guest drivers.
//!
//! This crate is the only definition: `guest/include/vrdma_abi.h` is generated from it, and
//! `guest-driver-notes/` explains how the pieces are used.
//!
//! | module | holds |
//! | --- | --- |
//! | `command` | the framing of the command queue, and the list of commands |
//! | `device` | negotiation, limits, ports, GIDs and counters |
//! | `infiniband` | InfiniBand ports, and management datagrams |
//! | `profile` | the part of a profile that the guest carries out |
//! | `memory` | extent lists, regions and windows |
//! | `paging` | regions that get their memory on demand |
//! | `queue` | commands for completion queues, shared receive queues and queue pairs |
//! | `flow` | steering rules for Ethernet frames |
//! | `ring` | what lives in shared memory: doorbells, work requests and completions |
//! | `rxe` | the second ring format, which rdma-core's provider for Soft-RoCE writes |
//! | `opcode` | the opcode table, and the sizes of ring entries |
//! | `event` | what the event queue carries |
//! | `cause` | why something failed |
//! | `refusal` | what the guest has refused by itself |
//! | `program` | whose a context is |
//! | `sanitizer` | what the guest tells the sanitizer |
//!
//! Integers are little-endian unless a field says otherwise. No structure has implicit padding,
//! and reserved fields must be zero. Where Linux's user verbs interface numbers the same thing
//! (opcodes, statuses, states, access flags, attribute masks), the numbers here are the same.

#![no_std]
#![forbid(unsafe_code)]

#[cfg(target_endian = "big")]
compile_error!("the structures are read in place, so the host must be little-endian");

mod cause;
mod command;
mod device;
mod event;
mod flow;
mod infiniband;
mod memory;
mod opcode;
mod paging;
mod profile;
mod program;
mod queue;
mod refusal;
mod ring;
mod rxe;
mod sanitizer;

pub use cause::*;
pub use command::*;
pub use device::*;
pub use event::*;
pub use flow::*;
pub use infiniband::*;
pub use memory::*;
pub use opcode::*;
pub use paging::*;
pub use profile::*;
pub use program::*;
pub use queue::*;
pub use refusal::*;
pub use ring::*;
pub use rxe::*;
pub use sanitizer::*;
