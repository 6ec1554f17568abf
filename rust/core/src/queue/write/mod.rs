//! Enqueueing. A write is published under the main lock, and then waits without it for the disk.
//!
//! | Module | Job |
//! |---|---|
//! | `producer` | one handle's writes: its buffer, waiting for room, and waiting for the sync |
//! | `append` | one attempt under the lock: drops repeats, checks for room, and appends |
//! | `capacity` | whether a write fits `max_items` and `max_bytes` |
//! | `batch` | `Write`, the encoded items of one call, and the `Positions` that they get |

mod append;
mod batch;
mod capacity;
mod producer;

pub use batch::{Positions, Write};
pub use producer::{Durability, Producer};
