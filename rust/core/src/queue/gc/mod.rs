//! Garbage collection: giving back the disk space of settled messages and old ledger events.
//!
//! | Module | Job |
//! |---|---|
//! | `scheduler` | the threads that run every open queue's maintenance |
//! | `maintenance` | one queue's periodic work: syncs, marks, and a collection when one is due |
//! | `run` | one collection, in the order that makes it safe against a crash |
//! | `index` | stores chunks of the index for a backlog, and says which can go |
//! | `leftovers` | deletes the files that a death has left, or that were busy before |
//! | `compact` | copies what has to outlive a section |
//! | `by_key` | in a compacted queue, finds the records that later ones have replaced |
//! | `plan` | decides which sections to delete or compact |
//!
//! One process at a time collects, under the GC lock, and takes the main lock only for short steps.

mod by_key;
mod compact;
mod index;
mod leftovers;
mod maintenance;
mod plan;
mod run;
pub mod scheduler;

pub use index::extend_index;
pub use maintenance::Maintenance;
pub use plan::Effort;
pub use run::{collect, discard};
