//! Making a chunk of the index from the messages, and the records in which it is stored.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::journal::frame::{HAS_EXPIRY, HAS_LANE};
use crate::journal::{Found, ITEMS, Journals, Records, Section, Stored};
use crate::ledger::{KeyHash, Name};
use crate::queue::item::Item;
use crate::selection::{Lane, Runs};
use crate::sys::Micros;

/// A chunk is full at this weight, so that each of its parts is smaller than a record may be.
const MAX_WEIGHT: u64 = 640 << 10;
/// The most that a lane or a key, and each of its messages, add to a part.
const LIST_WEIGHT: u64 = 36;
const MESSAGE_WEIGHT: u64 = 4;
/// One hold of the lock reads about this many bytes, counting some for each message.
const STEP_BYTES: usize = 2 << 20;
const BYTES_PER_MESSAGE: usize = 64;

/// The first record of a stored chunk. Its parts follow: one for each of `priorities`, and then one
/// for the keys.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    pub positions: Range<u64>,
    /// How many messages were stored there.
    pub count: u64,
    pub by_kind: bool,
    pub first_expiry: Option<Micros>,
    pub priorities: Vec<i8>,
}

/// Positions are as `Runs::into_bytes` gives them.
#[derive(Serialize, Deserialize)]
pub enum IndexRecord<'a> {
    Summary(Summary),
    /// A tenant, a kind, and their positions.
    Lanes(#[serde(borrow)] Vec<(Name, Name, &'a [u8])>),
    Keys(#[serde(borrow)] Vec<(KeyHash, &'a [u8])>),
}

pub fn lane_of(item: &Item<'_>, by_kind: bool) -> Lane {
    let kind = if by_kind { item.kind() } else { None };
    Lane { priority: item.priority, tenant: Name::of(item.tenant), kind: Name::of(kind) }
}

/// Whether the stored index is to cover the section.
pub fn tagged_for_index(journals: &Journals, section: &Section) -> bool {
    journals.limits().by_kind || section.tags & (HAS_LANE | HAS_EXPIRY) != 0
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wanted {
    Lanes,
    Keys,
    Both,
}

/// A chunk that is being made.
pub struct Chunk {
    pub summary: Summary,
    wanted: Wanted,
    lanes: Vec<(Lane, Runs)>,
    /// Each lane's index in `lanes`, by its priority and names, which spares hashing those for each
    /// message. The hasher resists collisions, because callers choose the names.
    known: HashMap<Box<[u8]>, usize>,
    scratch: Vec<u8>,
    keys: HashMap<KeyHash, Runs>,
    weight: u64,
}

impl Chunk {
    pub fn new(journals: &Journals, first: u64, wanted: Wanted) -> Self {
        let by_kind = journals.limits().by_kind;
        Self {
            summary: Summary { positions: first..first, by_kind, ..Summary::default() },
            wanted,
            lanes: Vec::new(),
            known: HashMap::new(),
            scratch: Vec::new(),
            keys: HashMap::new(),
            weight: 0,
        }
    }

    /// Reads on towards `end`, for one hold of the lock. True once it is there, or is full.
    pub fn read(&mut self, journals: &mut Journals, end: u64) -> Result<bool> {
        let mut work = 0;
        while self.summary.positions.end < end && self.weight < MAX_WEIGHT {
            if work > STEP_BYTES {
                return Ok(false);
            }
            let from = self.summary.positions.end;
            self.summary.positions.end = end.min(match journals.read(ITEMS, from)? {
                Found::Page(page) => {
                    work += page.byte_length() + BYTES_PER_MESSAGE * page.len();
                    let mut records = page.iter_from(from).take_while(|it| it.position < end);
                    let left_out = records.find(|&record| !self.add(record));
                    left_out.map_or(page.next.position, |record| record.position)
                }
                // Damaged messages count as plain ones, so that a reader comes to report them.
                Found::Damage(damage) => {
                    let after = damage.positions.end.max(from + 1);
                    self.add_to_lane(&Item::default(), from..after.min(end));
                    after
                }
                Found::Nothing => end,
            });
        }
        Ok(true)
    }

    /// False if it is full.
    fn add(&mut self, record: Stored<'_>) -> bool {
        if self.weight >= MAX_WEIGHT {
            return false;
        }
        let (item, summary) = (Item::parse(record.bytes).unwrap_or_default(), &mut self.summary);
        let position = record.position..record.position + 1;
        summary.count += 1;
        summary.first_expiry = summary.first_expiry.into_iter().chain(item.expires).min();
        self.weight += MESSAGE_WEIGHT;
        if let Some(key) = item.key.filter(|_| self.wanted != Wanted::Lanes) {
            let runs = self.keys.entry(KeyHash::of(key)).or_insert_with(|| {
                self.weight += LIST_WEIGHT;
                Runs::default()
            });
            runs.push(position.clone());
        }
        self.add_to_lane(&item, position);
        true
    }

    fn add_to_lane(&mut self, item: &Item<'_>, positions: Range<u64>) {
        if self.wanted == Wanted::Keys {
            return;
        }
        let (by_kind, names) = (self.summary.by_kind, &mut self.scratch);
        names.clear();
        names.push(item.priority as u8);
        names.extend_from_slice(item.tenant.unwrap_or_default().as_bytes());
        if by_kind {
            // No text has this byte.
            names.push(0xff);
            names.extend_from_slice(item.kind().unwrap_or_default().as_bytes());
        }
        match self.known.get(&names[..]) {
            Some(&index) => self.lanes[index].1.push(positions),
            None => {
                // The names are not stored, but long ones take memory here.
                self.weight += LIST_WEIGHT + names.len() as u64 / 16;
                self.known.insert(names[..].into(), self.lanes.len());
                self.lanes.push((lane_of(item, by_kind), Runs::of(positions)));
            }
        }
    }

    pub fn into_lanes(self) -> Vec<(Lane, Runs)> {
        self.lanes
    }

    pub fn into_keys(self) -> Vec<(KeyHash, Runs)> {
        self.keys.into_iter().collect()
    }

    /// The batch for the index's journal.
    pub fn into_records(self) -> Records {
        let mut parts = BTreeMap::<i8, Vec<_>>::new();
        for (lane, runs) in self.lanes {
            parts.entry(lane.priority).or_default().push((lane, runs.into_bytes()));
        }
        let mut keys: Vec<_> = self.keys.into_iter().map(|it| (it.0, it.1.into_bytes())).collect();
        keys.sort_unstable_by_key(|(key, _)| key.0);
        let summary = Summary { priorities: parts.keys().copied().collect(), ..self.summary };
        let lanes = parts.values().map(|lanes| {
            IndexRecord::Lanes(lanes.iter().map(|(it, at)| (it.tenant, it.kind, &at[..])).collect())
        });
        let keys = IndexRecord::Keys(keys.iter().map(|(key, at)| (*key, &at[..])).collect());
        let mut records = Records::default();
        for record in [IndexRecord::Summary(summary)].into_iter().chain(lanes).chain([keys]) {
            records.push(&postcard::to_allocvec(&record).expect("a vector grows"), &[], 0);
        }
        records
    }
}
