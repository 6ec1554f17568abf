//! `Queue` and `Reader`: a journal of items, and one ledger for each group.
//!
//! A process has one `Store` for a directory, however many handles it opens. The store has the
//! seat, and the `State` that is read and changed under the main lock.

mod claim;
mod compact;
mod configure;
pub(crate) mod dedup;
mod deliver;
mod dues;
pub(crate) mod group;
mod handle;
mod headroom;
mod inspect;
mod isolation;
pub(crate) mod item;
mod janitor;
mod lookup;
mod offer;
pub(crate) mod opening;
mod plan;
mod produce;
mod put;
mod reader;
mod replay;
mod reports;
mod retry;
mod room;
mod rounds;
mod state;
mod steer;
mod store;
mod store_each;
mod tidy;
mod upkeep;
mod view;
mod watch;
mod watcher;

pub use claim::{Claim, Delay, Reason, Verdict, Which};
pub use deliver::Want;
pub use handle::{Durability, Queue, Settings};
pub use inspect::Start;
pub use item::{Codec, Headers, Item, Record, RecordView, Write};
pub use lookup::Failure;
pub use put::Positions;
pub use reader::{Policy, Reader};
pub use replay::Replay;
pub use reports::{DeadLetter, Holding, Progress, Stage, Stats};
pub use retry::Retry;
pub use state::DEFAULT_GROUP;
