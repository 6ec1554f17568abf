//! Receiving and settling.
//!
//! | Module | Job |
//! |---|---|
//! | `replay` | `Replay`: reads in order, and claims nothing |
//! | `reader` | `Reader`: waits for messages, or polls for an event loop |
//! | `claim` | `Claim`: the messages of one receive, and what has become of each |
//! | `loans` | settles messages that were claimed for a worker elsewhere |
//! | `settle` | turns an ack, nack, release or reject into events |
//! | `poll` | one look at a group: a claim, or else when to look again |
//! | `delivery` | builds one claim, and records its events |
//! | `in_order` | which message is next in a queue that needs no `selection` |
//! | `terms` | a reader's policy, and the limit of a batch |
//!
//! An attempt is counted when a message is claimed, so one that kills its holder still runs out of
//! attempts. Claims and acks are appended before the call returns, but not synced.

mod claim;
mod delivery;
mod in_order;
mod loans;
mod poll;
mod reader;
mod replay;
mod settle;
mod terms;

pub use claim::{Claim, Which};
pub use delivery::Offer;
pub use loans::{Loan, settle_loans};
pub use poll::POLL_LIMIT;
pub use reader::{Answer, Reader};
pub use replay::Replay;
pub use settle::{Delay, Reason, Verdict};
pub use terms::{BatchLimit, Kinds, Policy};
