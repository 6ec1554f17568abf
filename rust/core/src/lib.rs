//! A durable queue in a directory, shared by any number of processes with no broker.
//!
//! Each module uses only those after it: `tools`, `queue`, `ledger`, `journal`, `control`, `sys`.

mod control;
mod error;
#[cfg(fuzzing)]
pub mod fuzzing;
mod journal;
mod ledger;
pub mod notices;
mod queue;
pub mod sys;
pub mod tools;

pub use control::{NamedLock, Patience, Seat, SharedEvent};
pub use error::{Damage, Error, Result};
pub use journal::options::Options;
pub use queue::*;
