//! What a caller stores in one call, and where it ends up.
//!
//! A `Write` is encoded and framed before any lock is taken. It also records how far it has got, so
//! that a caller whose wait ended can submit it again, and nothing is stored twice.

use std::ops::Range;

use crate::error::Result;
use crate::journal::frame::{HAS_ID, HAS_LANE, SMALL_FRAME_BYTES};
use crate::journal::options::MAX_ITEM_BYTES;
use crate::journal::{Receipt, Records};
use crate::queue::item::{CODEC, Cause, Item};

/// Items to be stored together, and how far that has got.
#[derive(Clone, Default)]
pub struct Write {
    pub(super) records: Records,
    /// The same records, compressed.
    packed: Option<Records>,
    /// The length of the longest body.
    pub(super) largest: u64,
    /// The union of the records' tags.
    tags: u8,
    /// Whether it is a commit, whose positions are those of what its handle has appended.
    pub(super) is_commit: bool,
    /// Whether a write that could never fit the limits at once may go in parts.
    pub in_parts: bool,
    /// Whether its first item's dedup id stands for all of it. A repeat then stores nothing, and
    /// has that one position.
    pub once: bool,
    /// The count of partitions by which its items were routed. It is refused if there are more.
    pub partitions: Option<u64>,
    /// The source of its items' causes, and that source's name.
    pub(super) source: Option<(u64, Box<str>)>,
    /// The positions of the parts that are stored.
    pub(super) stored: Vec<u64>,
    /// Set if all of it is stored, and the wait for its sync was given up.
    pub(super) unconfirmed: Option<Receipt>,
    /// Scratch space for encoding an item's fields.
    head: Vec<u8>,
}

impl Write {
    pub fn of(item: &Item<'_>) -> Result<Self> {
        let mut write = Self::default();
        write.push(item)?;
        Ok(write)
    }

    /// A write with no items, whose positions are those of what was appended since the handle's
    /// last confirmed write.
    pub fn commit() -> Self {
        Self { is_commit: true, ..Self::default() }
    }

    #[inline]
    pub fn push(&mut self, item: &Item<'_>) -> Result<()> {
        let flags = item.flags();
        self.packed = None;
        // The common case, a built-in codec and no fields, needs no other check.
        if flags < CODEC && item.body.len() as u64 <= MAX_ITEM_BYTES {
            self.records.push(&[flags], item.body, 0);
        } else {
            self.push_with_head(item)?;
        }
        self.largest = self.largest.max(item.body.len() as u64);
        Ok(())
    }

    fn push_with_head(&mut self, item: &Item<'_>) -> Result<()> {
        item.check()?;
        self.head.clear();
        item.put_head(&mut self.head);
        push_tagged(&mut self.records, &mut self.tags, &self.head, item.body);
        Ok(())
    }

    /// Makes its items the effects of the event at `offset` of `source`, with these `numbers`.
    pub fn set_causes(
        &mut self,
        (source, name): (u64, &str),
        offset: u64,
        numbers: &[u64],
    ) -> Result<()> {
        assert_eq!(numbers.len() as u64, self.len());
        let Self { in_parts, once, partitions, .. } = *self;
        let mut caused = Self { in_parts, once, partitions, ..Self::default() };
        caused.source = Some((source, name.into()));
        for (record, &number) in self.records_from(0).zip(numbers) {
            let item = Item::parse(record).expect("it was encoded here");
            caused.push(&Item { cause: Some(Cause { source, offset, number }), ..item })?;
        }
        *self = caused;
        Ok(())
    }

    /// The positions of the first items, if a write in parts has ended early.
    pub fn stored(&self) -> &[u64] {
        &self.stored
    }

    pub(super) fn push_record(&mut self, record: &[u8]) {
        push_tagged(&mut self.records, &mut self.tags, record, &[]);
    }

    pub(super) fn has_ids(&self) -> bool {
        self.tags & HAS_ID != 0
    }

    pub fn len(&self) -> u64 {
        self.records.count()
    }

    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// Empties it, and keeps some of its memory for the next use.
    pub fn clear(&mut self) {
        self.records.clear_for_another();
        self.stored.clear();
        self.once = false;
        (self.in_parts, self.unconfirmed, self.partitions, self.source) = (false, None, None, None);
        (self.packed, self.largest, self.tags, self.is_commit) = (None, 0, 0, false);
    }

    pub(super) fn records_from(&mut self, start: u64) -> impl Iterator<Item = &[u8]> {
        self.records.close_frame();
        self.records.iter_from(start)
    }

    /// Does the slow part of framing, which is best done before the lock is taken.
    pub(super) fn pack(&mut self, compression: Option<i32>) {
        self.records.close_frame();
        if let Some(level) = compression.filter(|_| self.packed.is_none() && !self.is_empty()) {
            self.packed = Some(match self.tags & HAS_LANE {
                0 => self.records.compressed(level),
                // Small frames compress badly, so these get large ones after all.
                _ => {
                    let mut large = Records::default();
                    self.records.iter_from(0).for_each(|it| large.push(it, &[], Item::tags_of(it)));
                    large.compressed(level)
                }
            });
        }
    }

    pub(super) fn for_disk(&mut self) -> &mut Records {
        self.packed.as_mut().unwrap_or(&mut self.records)
    }
}

/// Adds a record that is given in two parts, and its tags to `all_tags`.
fn push_tagged(records: &mut Records, all_tags: &mut u8, head: &[u8], rest: &[u8]) {
    let tags = Item::tags_of(head);
    if tags & HAS_LANE != 0 {
        records.close_frame_at(SMALL_FRAME_BYTES, head.len() + rest.len());
    }
    records.push(head, rest, tags);
    *all_tags |= tags;
}

/// Where a write's items are, in its order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Positions {
    Run(Range<u64>),
    Each(Vec<u64>),
    /// Those of a commit, which may be of any number of earlier writes.
    Runs(Vec<Range<u64>>),
}

impl Positions {
    pub fn iter(&self) -> impl Iterator<Item = u64> {
        let (run, each, runs) = match self {
            Self::Run(run) => (run.clone(), &[][..], &[][..]),
            Self::Each(each) => (0..0, &each[..], &[][..]),
            Self::Runs(runs) => (0..0, &[][..], &runs[..]),
        };
        run.chain(each.iter().copied()).chain(runs.iter().cloned().flatten())
    }

    pub(super) fn end(&self) -> Option<u64> {
        match self {
            Self::Run(run) => (!run.is_empty()).then_some(run.end),
            Self::Each(each) => each.iter().max().map(|last| last + 1),
            Self::Runs(runs) => runs.iter().map(|run| run.end).max(),
        }
    }
}
