//! The answers to questions about a group.

use std::ops::Range;

use crate::control::Seat;
use crate::error::Damage;
use crate::queue::item::Record;
use crate::queue::state::lookup::Failure;
use crate::sys::Micros;

/// A group's counts. `disk_bytes`, `enqueued`, `tip` and `torn_tails` are the whole queue's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub ready: u64,
    pub delayed: u64,
    pub in_flight: u64,
    pub dead: u64,
    pub dropped: u64,
    pub oldest_age: Option<Micros>,
    pub disk_bytes: u64,
    pub paused: bool,
    pub enqueued: u64,
    pub acked: u64,
    pub dead_lettered: u64,
    pub torn_tails: u64,
    pub expired: u64,
    /// The lowest position that is not settled, the lowest that has had no attempt, and the next to
    /// be issued. The first two are the third if there is none.
    pub floor: u64,
    pub next: u64,
    pub tip: u64,
}

/// One tenant's part of a group's counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TenantStats {
    pub ready: u64,
    pub delayed: u64,
    pub in_flight: u64,
    pub oldest_age: Option<Micros>,
}

/// Where a message is in its life, for one group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Waiting for a reader, for its key, or for a limit.
    Ready,
    Delayed,
    Held,
    Dead,
    Settled,
}

/// What has become of one message.
#[derive(Clone, Debug)]
pub struct Progress {
    pub stage: Stage,
    pub attempts: u32,
    pub due: Option<Micros>,
    pub failures: Vec<Failure>,
}

/// Consecutive messages that one claim holds.
#[derive(Clone, Debug)]
pub struct Holding {
    pub positions: Range<u64>,
    pub attempt: u32,
    pub seat: Seat,
    pub since: Micros,
}

pub struct DeadLetter {
    /// Empty if there is `damage`.
    pub record: Record,
    pub damage: Option<Damage>,
    pub attempts: u32,
    pub failures: Vec<Failure>,
}
