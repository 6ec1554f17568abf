//! A durable queue in a directory, shared by any number of processes with no broker.
//!
//! Each layer uses only those below it:
//!
//! | Layer | Job |
//! |---|---|
//! | `tools` | `verify`, `repair` and `backup` |
//! | `queue` | the API: writing, reading, administration and garbage collection |
//! | `selection` | which message is next, among priorities, tenants and limits, with no I/O |
//! | `ledger` | who holds which message: a state machine with no I/O |
//! | `journal` | append-only files: frames, commit and recovery |
//! | `control` | coordination between processes: seats, locks and event counts |
//! | `sys` | every system call, behind a trait that the simulator implements too |

mod control;
mod error;
#[cfg(fuzzing)]
pub mod fuzzing;
mod journal;
mod ledger;
pub mod notices;
mod position_set;
mod queue;
mod selection;
mod shrink;
pub mod sys;
pub mod tools;

pub use control::{NamedLock, Seat, SharedEvent, WaitOptions};
pub use error::{Damage, Error, Result};
pub use journal::options::Options;
pub use ledger::TenantLimits;
pub use queue::*;

/// Makes the set-ups that happen once in a process, and that other threads wait for. A child forked
/// in the middle of one would wait for ever, so a program that forks calls this first.
pub fn prepare_for_forks() {
    sys::fork_count();
    // The first checksum picks the processor's instructions.
    std::hint::black_box(journal::frame::crc(b"stowq"));
}
