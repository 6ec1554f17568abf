//! The causes that the queue remembers, each with the position of its effect: the message that was
//! stored for it.
//!
//! A cause is stored in its effect's record, so the two reach the disk together. It counts until
//! somebody forgets it, however long that takes. The journal of causes *covers* the items up to a
//! position: it lists the causes from below there that still count. So a new process reads only
//! the items beyond that, and only covered items may be deleted.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};

use super::lookup::STEP;
use crate::error::{Damage, Error, Result};
use crate::journal::append::{append, make_ready};
use crate::journal::frame::HAS_ID;
use crate::journal::{BLOCK, Found, ITEMS, JournalId, Journals, Records, Role, commit, roll};
use crate::notices;
use crate::queue::item::{Cause, Item};
use crate::sys::Micros;

/// The journal starts again once it has this many records more than thrice those it needs, or as
/// many as fill a section.
const SURPLUS: u64 = 1024;
/// About what a record takes.
const RECORD_BYTES: u64 = 32;

/// A record of the journal of causes.
#[derive(Serialize, Deserialize)]
pub enum CauseRecord<'a> {
    /// All that came before is void.
    Start,
    /// What a source is called by those who know when to forget its causes.
    Name {
        source: u64,
        name: &'a str,
    },
    Keep {
        cause: Cause,
        position: u64,
    },
    /// The kept causes at this offset no longer count.
    Forget {
        source: u64,
        offset: u64,
    },
    /// Of the items below `end`, only the causes that were kept count.
    Cover {
        end: u64,
    },
}

#[derive(Clone, Copy)]
struct Effect {
    position: u64,
    /// Whether the journal lists it.
    is_kept: bool,
}

/// What is remembered of one source.
pub struct Source {
    pub source: u64,
    /// None if it was lost, as to damage, until the source's next effect.
    pub name: Option<String>,
    /// Those that have effects, in order.
    pub offsets: Vec<u64>,
}

#[derive(Default)]
pub struct Causes {
    effects: BTreeMap<Cause, Effect>,
    names: BTreeMap<u64, Box<str>>,
    /// The effects that are not covered, by position.
    recent: VecDeque<(u64, Cause)>,
    covered: u64,
    /// The journal, and the `Slot::failures` of it and of the items. If any changes, all is read
    /// again, since a recovery may have cut records off.
    basis: Option<(JournalId, u64, u64)>,
    /// The position of the journal's last `Start`.
    start: u64,
    journal_read: u64,
    items_read: u64,
}

fn all_of(source: u64, offsets: std::ops::RangeInclusive<u64>) -> std::ops::RangeInclusive<Cause> {
    Cause { source, offset: *offsets.start(), number: 0 }..=Cause {
        source,
        offset: *offsets.end(),
        number: u64::MAX,
    }
}

fn report(damage: &Damage) {
    let file = damage.file.display();
    notices::post(format!("{file} is damaged, so an effect of a cause may be stored again"));
}

impl Causes {
    /// None until the queue's first effect.
    pub fn journal(&self) -> Option<JournalId> {
        self.basis.map(|basis| basis.0)
    }

    pub fn covered(&self) -> u64 {
        self.covered
    }

    /// The journal's records below this position are void.
    pub fn start(&self) -> u64 {
        self.start
    }

    pub fn effect(&self, cause: Cause) -> Option<u64> {
        self.effects.get(&cause).map(|effect| effect.position)
    }

    /// The number and the position of each effect of one offset.
    pub fn effects(&self, source: u64, offset: u64) -> Vec<(u64, u64)> {
        let effects = self.effects.range(all_of(source, offset..=offset));
        effects.map(|(cause, effect)| (cause.number, effect.position)).collect()
    }

    pub fn last_offset(&self, source: u64) -> Option<u64> {
        self.effects.range(all_of(source, 0..=u64::MAX)).next_back().map(|last| last.0.offset)
    }

    pub fn sources(&self) -> Vec<Source> {
        let mut sources: Vec<Source> = Vec::new();
        for &Cause { source, offset, .. } in self.effects.keys() {
            match sources.last_mut().filter(|last| last.source == source) {
                Some(last) if last.offsets.last() == Some(&offset) => {}
                Some(last) => last.offsets.push(offset),
                None => {
                    let name = self.names.get(&source).map(|name| name.to_string());
                    sources.push(Source { source, name, offsets: vec![offset] });
                }
            }
        }
        sources
    }

    // Reading.

    /// Learns what any process has stored since the last call. False if there is more to do.
    pub fn catch_up(&mut self, journals: &mut Journals) -> Result<bool> {
        Ok(self.read_journal(journals)? && self.read_items(journals)?)
    }

    /// The same for the journal alone, which is enough for `covered` and `start`.
    pub fn read_journal(&mut self, journals: &mut Journals) -> Result<bool> {
        let id = journals.manifest().with_role(&Role::Causes);
        let basis = id.map(|id| (id, journals.failures(id), journals.failures(ITEMS)));
        if basis != self.basis {
            *self = Self { basis, ..Self::default() };
        }
        let Some(id) = id else { return Ok(true) };
        let mut work = 0;
        // A deleted section had a `Start` after it, so it does not matter if it was never read.
        while self.journal_read < journals.tail(id).next {
            if work > 4 * STEP {
                return Ok(false);
            }
            let from = self.journal_read;
            self.journal_read = match journals.read(id, from)? {
                Found::Page(page) => {
                    for stored in page.iter_from(from) {
                        if let Ok(record) = postcard::from_bytes(stored.bytes) {
                            self.apply(record, stored.position);
                        }
                    }
                    work += page.len() as u64;
                    page.next.position
                }
                Found::Damage(damage) => {
                    report(&damage);
                    damage.positions.end.max(from + 1)
                }
                Found::Nothing => journals.tail(id).next,
            };
        }
        Ok(true)
    }

    fn apply(&mut self, record: CauseRecord<'_>, at: u64) {
        match record {
            CauseRecord::Start => *self = Self { basis: self.basis, start: at, ..Self::default() },
            CauseRecord::Name { source, name } => _ = self.names.insert(source, name.into()),
            CauseRecord::Keep { cause, position } => {
                self.effects.insert(cause, Effect { position, is_kept: true });
            }
            CauseRecord::Forget { source, offset } => {
                let effects = self.effects.range(all_of(source, offset..=offset));
                let kept: Vec<_> = effects.filter(|it| it.1.is_kept).map(|it| *it.0).collect();
                kept.iter().for_each(|cause| _ = self.effects.remove(cause));
            }
            CauseRecord::Cover { end } => {
                let below = self.recent.partition_point(|recent| recent.0 < end);
                for (position, cause) in self.recent.drain(..below) {
                    if self
                        .effects
                        .get(&cause)
                        .is_some_and(|it| it.position == position && !it.is_kept)
                    {
                        self.effects.remove(&cause);
                    }
                }
                self.recent.shrink_to(2 * self.recent.len() + STEP as usize);
                self.covered = self.covered.max(end);
                self.items_read = self.items_read.max(end);
            }
        }
    }

    fn read_items(&mut self, journals: &mut Journals) -> Result<bool> {
        if self.basis.is_none() {
            return Ok(true);
        }
        let mut work = 0;
        while let Some(from) = journals.next_tagged(ITEMS, self.items_read, HAS_ID, Micros::MIN) {
            if work > 4 * STEP {
                return Ok(false);
            }
            self.items_read = match journals.read(ITEMS, from)? {
                Found::Page(page) => {
                    for stored in page.iter_from(from) {
                        if let Some(cause) = Item::parse(stored.bytes).and_then(|item| item.cause) {
                            let position = stored.position;
                            self.effects.insert(cause, Effect { position, is_kept: false });
                            self.recent.push_back((position, cause));
                        }
                    }
                    work += page.len() as u64;
                    page.next.position
                }
                Found::Damage(damage) => {
                    report(&damage);
                    damage.positions.end.max(from + 1)
                }
                Found::Nothing => break,
            };
        }
        self.items_read = self.items_read.max(journals.tail(ITEMS).next);
        Ok(true)
    }

    // Writing. The next `catch_up` learns what was written.

    /// Before effects of `source` are stored: makes the journal, and records the name, if need be.
    /// False if it has, and so has to catch up.
    pub fn expect(
        &self,
        journals: &mut Journals,
        (source, name): (u64, &str),
        now: Micros,
    ) -> Result<bool> {
        if self.names.contains_key(&source) {
            return Ok(true);
        }
        let mut records = Records::default();
        push(&mut records, &CauseRecord::Name { source, name });
        match self.journal() {
            // Nobody could forget an effect that has outlasted its source's name.
            Some(id) => {
                append(journals, id, &mut records, false, now)?;
                commit::sync(journals, id)?;
            }
            None => {
                let manifest = journals.manifest().clone();
                roll::add_journal(journals, manifest, Role::Causes, Some(&mut records))?;
            }
        }
        Ok(false)
    }

    /// Once it has caught up: covers the items that are on disk, and forgets the causes among them
    /// that have a source and an offset in `forgotten`.
    ///
    /// The others are left uncovered, since a kept cause must not outlast a power cut that takes
    /// its effect.
    pub fn cover(
        &self,
        journals: &mut Journals,
        forgotten: &BTreeSet<(u64, u64)>,
        now: Micros,
    ) -> Result<()> {
        let Some(id) = self.journal() else { return Ok(()) };
        let end = self.covered.max(journals.slot(ITEMS).durable().min(self.items_read));
        let gone = forgotten.iter().map(|&(source, offset)| self.effects(source, offset).len());
        let needed = (self.effects.len() - gone.sum::<usize>()) as u64;
        let oldest = journals.manifest().journal(id).sections[0].first;
        let mut records = self.changes(forgotten, end);
        let written = journals.tail(id).next - self.start.max(oldest) + records.count();
        if written > 3 * needed + SURPLUS.min(journals.limits().section_bytes / RECORD_BYTES) {
            let mut all = self.snapshot(forgotten, end);
            match journals.with_spare(|journals| roll::roll(journals, id, Some(&mut all))) {
                // The changes alone may still fit.
                Err(Error::DiskFull(_)) if journals.is_consistent() => {}
                started => return started,
            }
        }
        if records.is_empty() && end == self.covered {
            return Ok(());
        }
        push(&mut records, &CauseRecord::Cover { end });
        let is_small = records.byte_length() <= BLOCK;
        let write = |journals: &mut Journals| {
            // This can recover the journal, and so cut off records that the changes build on.
            make_ready(journals, id, &records)?;
            if Some(journals.failures(id)) != self.basis.map(|basis| basis.1) {
                return Err(journals.control().sync_failed());
            }
            append(journals, id, &mut records, false, now).map(drop)
        };
        // No item can go until it is covered, so a full disk has to have room for a little.
        if is_small { journals.with_reserve(write) } else { journals.with_spare(write) }
    }

    /// What the journal lacks, before it can cover the items below `end`.
    fn changes(&self, forgotten: &BTreeSet<(u64, u64)>, end: u64) -> Records {
        let mut records = Records::default();
        for &(source, offset) in forgotten {
            if self.effects.range(all_of(source, offset..=offset)).any(|it| it.1.is_kept) {
                push(&mut records, &CauseRecord::Forget { source, offset });
            }
        }
        for &(position, cause) in self.recent.iter().take_while(|recent| recent.0 < end) {
            if !forgotten.contains(&(cause.source, cause.offset)) {
                push(&mut records, &CauseRecord::Keep { cause, position });
            }
        }
        records
    }

    /// A whole journal, which covers the items below `end`.
    fn snapshot(&self, forgotten: &BTreeSet<(u64, u64)>, end: u64) -> Records {
        let (mut records, mut named) = (Records::default(), None);
        push(&mut records, &CauseRecord::Start);
        for (&cause, &Effect { position, .. }) in &self.effects {
            let Cause { source, offset, .. } = cause;
            if position < end && forgotten.contains(&(source, offset)) {
                continue;
            }
            if let Some(name) = self.names.get(&source).filter(|_| named != Some(source)) {
                push(&mut records, &CauseRecord::Name { source, name });
            }
            named = Some(source);
            if position < end {
                push(&mut records, &CauseRecord::Keep { cause, position });
            }
        }
        push(&mut records, &CauseRecord::Cover { end });
        records
    }
}

fn push(records: &mut Records, record: &CauseRecord<'_>) {
    records.push(&postcard::to_allocvec(record).expect("a vector grows"), &[], 0);
}
