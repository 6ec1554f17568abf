//! The chunks that the index's journal has, as far as this process has looked.

use std::collections::BTreeMap;
use std::ops::Range;

use super::chunk::{IndexRecord, Summary};
use crate::error::Result;
use crate::journal::{Found, JournalId, Journals, Place, Role};
use crate::ledger::KeyHash;
use crate::selection::{Lane, Runs};

/// What the stored index has for a position.
pub enum Covered<'a> {
    /// The chunk with this summary, which is at this position in the index's journal.
    By(u64, &'a Summary),
    /// Nothing, up to this position.
    Until(u64),
}

#[derive(Default)]
pub struct Catalog {
    journal: Option<JournalId>,
    generation: Option<u64>,
    read_to: u64,
    frame: Option<(u64, Place)>,
    /// By the ends of their ranges, each with the position of its summary.
    chunks: BTreeMap<u64, (u64, Summary)>,
    is_damaged: bool,
}

impl Catalog {
    /// Learns what other processes have stored or deleted. It reads only the summaries.
    pub fn catch_up(&mut self, journals: &mut Journals) -> Result<()> {
        if self.generation != journals.generation() {
            let journal = journals.manifest().with_role(&Role::Index);
            if journal != self.journal {
                *self = Self { journal, ..Self::default() };
            }
            self.generation = journals.generation();
            self.chunks.retain(|_, &mut (at, _)| {
                let section = journal.and_then(|id| journals.sections_from(id, at).next());
                section.is_some_and(|section| section.first <= at)
            });
        }
        let Some(id) = self.journal else { return Ok(()) };
        while self.read_to < journals.tail(id).next {
            self.read_to = match journals.read_over(id, self.read_to, &mut self.frame)? {
                Found::Page(page) => {
                    let mut next = page.next.position;
                    for record in page.iter_from(self.read_to) {
                        if let Ok(IndexRecord::Summary(summary)) =
                            postcard::from_bytes(record.bytes)
                        {
                            next = next.max(record.position + 2 + summary.priorities.len() as u64);
                            self.chunks.insert(summary.positions.end, (record.position, summary));
                        }
                    }
                    next
                }
                Found::Damage(damage) => {
                    self.is_damaged = true;
                    damage.positions.end.max(self.read_to + 1)
                }
                Found::Nothing => break,
            };
        }
        Ok(())
    }

    /// Whether some of the journal could not be read.
    pub fn is_damaged(&self) -> bool {
        self.is_damaged
    }

    /// Each chunk that suits the queue's options: the position of its summary, and that.
    pub fn chunks_from(
        &self,
        journals: &Journals,
        position: u64,
    ) -> impl DoubleEndedIterator<Item = (u64, &Summary)> + use<'_> {
        let by_kind = journals.limits().by_kind;
        let later = self.chunks.range(position + 1..).map(|(_, (at, summary))| (*at, summary));
        later.filter(move |(_, summary)| summary.by_kind == by_kind)
    }

    pub fn cover(&self, journals: &Journals, position: u64) -> Covered<'_> {
        match self.chunks_from(journals, position).next() {
            Some((at, summary)) if summary.positions.start <= position => Covered::By(at, summary),
            later => Covered::Until(later.map_or(u64::MAX, |(_, it)| it.positions.start)),
        }
    }

    /// The lanes of `priority` in the chunk at `at`, cut to `within`. None if they are lost, and the
    /// chunk is then forgotten.
    pub fn lanes(
        &mut self,
        journals: &mut Journals,
        at: u64,
        priority: i8,
        within: &Range<u64>,
    ) -> Result<Option<Vec<(Lane, Runs)>>> {
        let place = |summary: &Summary| summary.priorities.iter().position(|&it| it == priority);
        self.part(journals, at, within, place, |record| {
            let IndexRecord::Lanes(lanes) = record else { return None };
            let each = lanes.into_iter().map(|(tenant, kind, bytes)| {
                (Lane { priority, tenant, kind }, Runs::from_bytes(bytes, within))
            });
            Some(each.collect())
        })
    }

    /// The same for its keys.
    pub fn keys(
        &mut self,
        journals: &mut Journals,
        at: u64,
        within: &Range<u64>,
    ) -> Result<Option<Vec<(KeyHash, Runs)>>> {
        let place = |summary: &Summary| Some(summary.priorities.len());
        self.part(journals, at, within, place, |record| {
            let IndexRecord::Keys(keys) = record else { return None };
            Some(keys.into_iter().map(|(key, at)| (key, Runs::from_bytes(at, within))).collect())
        })
    }

    /// `within` ends where the chunk does.
    fn part<T>(
        &mut self,
        journals: &mut Journals,
        at: u64,
        within: &Range<u64>,
        place: impl Fn(&Summary) -> Option<usize>,
        convert: impl Fn(IndexRecord<'_>) -> Option<T>,
    ) -> Result<Option<T>> {
        self.catch_up(journals)?;
        let chunk = self.chunks.get(&within.end).filter(|chunk| chunk.0 == at);
        let Some((id, index)) = self.journal.zip(chunk.and_then(|chunk| place(&chunk.1))) else {
            return Ok(None);
        };
        let position = at + 1 + index as u64;
        if let Found::Page(page) = journals.read(id, position)?
            && let record = page.get(page.index_of(position))
            && record.position == position
            && let Some(part) = postcard::from_bytes(record.bytes).ok().and_then(convert)
        {
            return Ok(Some(part));
        }
        self.chunks.remove(&within.end);
        self.is_damaged = true;
        Ok(None)
    }
}
