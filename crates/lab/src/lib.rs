//! Builds a guest image, boots guests and runs commands in them.
//!
//! | module | job |
//! | --- | --- |
//! | `commands`, `doctor`, `options` | the command line |
//! | `plan`, `accel`, `tsc`, `qemu` | from options to the command lines of the daemon and of QEMU |
//! | `image` | the guests' root, as cached layers; `crates/lab/layers/` has their scripts |
//! | `container` | a container's image, as one more disk |
//! | `snapshot`, `qmp` | a start without a boot, and QEMU's monitor |
//! | `lab`, `requests` | the life of a running lab |
//! | `control` | faults, chaos, the capture and `why`, over the daemon's control socket |
//! | `agent` | commands in a guest; `crates/lab/boot/` has the guest's side, and its start-up |
//! | `calls` | `vrdma barrier` and the control commands in a guest |
//! | `findings`, `kernel_log`, `traffic`, `artifacts` | what a lab checks and keeps when it ends |
//! | `registry`, `info`, `janitor` | how other processes find a lab, and what deletes a killed one's folder |
//! | `process`, `confine`, `slice`, `logs`, `clock` | host processes, how they run, what they write, and time limits |

mod accel;
mod agent;
mod artifacts;
mod calls;
mod clock;
mod commands;
mod confine;
mod container;
mod control;
mod doctor;
mod error;
mod findings;
mod image;
mod info;
mod janitor;
mod kernel_log;
mod lab;
mod logs;
mod options;
mod plan;
mod process;
mod qemu;
mod qmp;
mod registry;
mod requests;
pub mod slice;
mod snapshot;
mod traffic;
mod tsc;

pub use commands::{Command, run};
pub use doctor::Doctor;
pub use error::Error;
pub use process::dependent_command;
pub use registry::{LabDir, find_lab, running_labs};
