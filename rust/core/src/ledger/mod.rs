//! Who holds what, in one group: a state machine that is fed events. It does no I/O and reads no
//! clock, so every process that folds the same events has the same state.
//!
//! - A position below the cursor is settled, unless it is in a run or has an entry.
//! - A position from the cursor on is untouched, unless it is in `ahead`.
//! - A key's messages stand in a line. The held ones are its front, and only the first can be ready.

mod apply;
mod entries;
mod event;
mod position_map;
mod query;
mod snapshot;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rustc_hash::FxHashMap;

pub use event::{Entry, Event, Fate, Hold, KeyHash, Standing, Token, Totals};
pub use snapshot::FAILED_ENTRY_WEIGHT;

use self::position_map::PositionMap;
use crate::control::Seat;
use crate::sys::Micros;

/// After this many deaths of its holders a message is a suspect, and is handed out alone.
pub const SUSPECT_DEATHS: u8 = 2;

/// Consecutive messages of one claim, at their first attempt. The common case needs no more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Run {
    end: u64,
    token: Token,
    since: Micros,
}

#[derive(Debug, Default, PartialEq, Eq)]
struct Line {
    positions: VecDeque<u64>,
    held: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SeatLoad {
    pub seat: Seat,
    claims: u64,
    /// It holds a suspect, and may take nothing else.
    pub alone: bool,
}

#[derive(Debug, Default)]
pub struct Ledger {
    totals: Totals,
    ahead: BTreeSet<u64>,
    runs: BTreeMap<u64, Run>,
    in_runs: u64,

    // The entries, in three maps so that a million of one kind are not in another kind's way.
    open: PositionMap<Entry>,
    delayed: PositionMap<Entry>,
    dead: PositionMap<Entry>,

    // Indexes of the entries.
    ready: BTreeSet<u64>,
    suspects: BTreeSet<u64>,
    held: BTreeSet<u64>,
    retries: BTreeSet<(Micros, u64)>,
    dues: BTreeSet<(Micros, u64)>,
    leases: BTreeSet<(Micros, u64)>,
    deaths: BTreeSet<(u64, u64)>,
    lines: FxHashMap<KeyHash, Line>,

    /// Each claim, and how many messages it still has.
    holds: FxHashMap<Token, (Hold, u64)>,
    emptied: Vec<Token>,
    seats: Vec<SeatLoad>,
    forgiven: VecDeque<Seat>,

    // Texts and bodies stay on disk. These map a message to the events that have them.
    notes: BTreeSet<(u64, u64)>,
    replacements: BTreeMap<u64, u64>,

    /// Something has happened that a sleeping reader should look at.
    pub stirred: bool,
}

impl Ledger {
    pub fn starting_at(cursor: u64) -> Self {
        Self { totals: Totals { cursor, ..Totals::default() }, ..Self::default() }
    }
}
