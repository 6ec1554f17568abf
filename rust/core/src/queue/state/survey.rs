//! A survey of a compacted queue: which of its sealed records no later one of their key replaces.
//!
//! It reads every sealed record, and holds each key in memory until it is done. What it finds stays
//! true whatever is stored or deleted afterwards, since that can only make more records needless.

use std::collections::HashMap;
use std::ops::Range;

use crate::journal::{Limits, Stored};
use crate::position_set::PositionSet;
use crate::queue::item::{Item, TOMBSTONE};
use crate::sys::Micros;

struct Newest {
    position: u64,
    /// When it was stored, if it is a tombstone.
    deleted: Option<Micros>,
    /// Whether an earlier record of its key is still stored.
    has_earlier: bool,
}

pub struct Survey {
    /// What it has yet to read.
    pub positions: Range<u64>,
    /// How long a tombstone stays, or None for ever. The survey is void once that changes.
    pub keep: Option<Micros>,
    /// The time that its steps have taken.
    pub duration: Micros,
    /// Whether any step has been taken.
    pub has_begun: bool,
    is_done: bool,
    newest: HashMap<Box<str>, Newest>,
    /// The records that have to stay. Until it is done, only those with no key.
    pub kept: PositionSet,
    /// The records that a caller has found replaced from elsewhere.
    pub discarded: PositionSet,
    /// A record from this position back has to go soon, however little space that frees: it is a
    /// tombstone whose time is up, or one that such a tombstone waits for.
    pub urgent_below: u64,
    /// Each tombstone that stays, and when it may go. They are sorted.
    pub tombstones: Vec<(u64, Micros)>,
    /// The tombstones that stay only until the earlier records of their keys have gone.
    pub waiting: PositionSet,
}

impl Survey {
    pub fn new(positions: Range<u64>, limits: &Limits, discarded: PositionSet) -> Self {
        Self {
            positions,
            keep: limits.keeps_tombstones(),
            duration: 0,
            has_begun: false,
            is_done: false,
            newest: HashMap::new(),
            kept: PositionSet::default(),
            discarded,
            urgent_below: 0,
            tombstones: Vec::new(),
            waiting: PositionSet::default(),
        }
    }

    pub fn is_done(&self) -> bool {
        self.is_done
    }

    /// Records come in the order of their positions.
    pub fn add(&mut self, Stored { position, time, bytes }: Stored<'_>) {
        let Some(Item { key: Some(key), codec, .. }) = Item::parse(bytes) else {
            return self.kept.insert(position);
        };
        let deleted = (codec == TOMBSTONE).then_some(time);
        match self.newest.get_mut(key) {
            Some(newest) => *newest = Newest { position, deleted, has_earlier: true },
            None => {
                self.newest.insert(key.into(), Newest { position, deleted, has_earlier: false });
            }
        }
    }

    pub fn finish(&mut self, now: Micros) {
        for Newest { position, deleted, has_earlier } in
            std::mem::take(&mut self.newest).into_values()
        {
            let due = deleted.zip(self.keep).map(|(time, keep)| time.saturating_add(keep));
            let is_spent = due.is_some_and(|due| due <= now) || self.discarded.contains(position);
            if is_spent {
                self.urgent_below = self.urgent_below.max(position + 1);
            }
            // Sections go one at a time, and without its tombstone an earlier value would come
            // back.
            let waits = is_spent && deleted.is_some() && has_earlier;
            if waits {
                self.waiting.insert(position);
            }
            if !is_spent || waits {
                self.kept.insert(position);
                self.tombstones.extend(due.map(|due| (position, due)));
            }
        }
        self.urgent_below = self.urgent_below.max(self.discarded.last().map_or(0, |last| last + 1));
        self.tombstones.sort_unstable();
        self.is_done = true;
    }

    /// Lets go of the waiting tombstones below `end`, where no replaced record is left. False if
    /// there are none.
    pub fn release_below(&mut self, end: u64) -> bool {
        let released: PositionSet = self.waiting.iter_in(0..end).collect();
        self.waiting.remove_below(end);
        self.kept.remove_all(&released);
        self.tombstones.retain(|tombstone| !released.contains(tombstone.0));
        !released.is_empty()
    }
}
