//! The queue: a journal of items, and one ledger for each group that reads it.
//!
//! Each module uses only those below it:
//!
//! | Module | Job |
//! |---|---|
//! | `api` | `Queue`, and all its public calls |
//! | `read` | `Reader`, `Claim` and `Replay`: receiving and settling |
//! | `handle` | what the clones of one `Queue` share, and reopening it after a fork |
//! | `attachment` | one process's use of one directory, however many handles it opens |
//! | `admin` | changes to groups and options, and reports |
//! | `write` | enqueueing: batches, limits and deduplication |
//! | `gc` | garbage collection, and the threads that run background maintenance |
//! | `watch` | waking an event loop |
//! | `directory` | finding, creating and recovering a queue |
//! | `store` | running a step under the main lock, and waiting for a sync |
//! | `state` | what a process knows under that lock, and the rules that all of the above apply |
//! | `index` | which messages have which priority, tenant and key, without reading them all |
//! | `item`, `retry` | a message's encoding, and the retry policy |

mod admin;
mod api;
mod attachment;
mod directory;
mod gc;
mod handle;
mod index;
mod item;
mod read;
mod retry;
mod state;
mod store;
mod watch;
mod write;

pub use admin::causes::Effects;
pub(crate) use admin::causes::has_an_epoch;
pub use admin::reports::{DeadLetter, Holding, Progress, Stage, Stats, TenantStats};
pub use api::Queue;
pub(crate) use directory::check_directory;
pub use handle::Settings;
pub(crate) use index::IndexRecord;
pub use item::{Cause, Codec, Headers, Item, PRIORITIES, Record, RecordView, TOMBSTONE};
pub use read::{
    Answer, BatchLimit, Claim, Delay, Kinds, Loan, Offer, Policy, Reader, Reason, Replay, Verdict,
    Which,
};
pub use retry::Retry;
pub use state::DEFAULT_GROUP;
pub(crate) use state::causes::CauseRecord;
pub use state::causes::Source;
pub(crate) use state::dedup_index::KeptId;
pub(crate) use state::group::snapshot_records;
pub use state::lookup::{Failure, Start};
pub use write::{Durability, Positions, Write};
