//! `Journals`: one process's view of a queue's journals, for use under the main lock.
//!
//! It caches the manifest, open files and pages, reads and counts records, and changes the
//! manifest.
//!
//! - `refresh` comes first under the lock, since another process may have changed the manifest.
//! - Positions have gaps, so two of them are subtracted only within a section that has none.
//! - A change's order is always: new files, the manifest, the tails, and only then the unlinks.
//!   `Word::Changing` is set throughout, so that the next process to lock after a death finishes
//!   it.

use std::collections::HashSet;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use rustc_hash::FxHashMap;

use super::frame::{HAS_LANE, Place};
use super::manifest::{ITEMS, Journal, JournalId, Manifest, NEXT_MANIFEST};
use super::marks::{self, Mark};
use super::options::Limits;
use super::page::Cache;
use super::receipt::Receipt;
use super::section::{self, Section};
use super::section_reader::{Found, SectionReader};
use super::space::Space;
use crate::control::{Control, Seat, Slot, Tail, Word};
use crate::error::{Damage, Error, Result};
use crate::position_set::PositionSet;
use crate::sys::{Access, DirFile, Micros, RESERVE_PIECE};

/// How many sections' files are kept open, however many sections there are.
const MAX_OPEN_SECTIONS: usize = 16;
/// A read that is within about this many bytes of the last one is taken for part of a scan.
const NEAR_BYTES: u64 = 3072;

struct OpenSection {
    file: SectionReader,
    /// `Slot::failures` when it was opened. Linux reports a failed sync once to each open file, so
    /// one from before a recovery would report the old failure again.
    failures: u64,
    used: u64,
}

/// This process's open files, by salt. The least recently used is closed first.
#[derive(Default)]
struct OpenSections {
    by_salt: FxHashMap<u64, OpenSection>,
    clock: u64,
}

impl OpenSections {
    /// None if the file is missing.
    fn get(
        &mut self,
        control: &Control,
        manifest: &Manifest,
        journal: &Journal,
        section: &Section,
    ) -> Result<Option<&mut SectionReader>> {
        let failures = control.slot(journal.slot).failures();
        self.clock += 1;
        if self.by_salt.len() > MAX_OPEN_SECTIONS {
            let oldest =
                self.by_salt.iter().min_by_key(|(_, open)| open.used).map(|(&salt, _)| salt);
            self.by_salt.remove(&oldest.expect("it is not empty"));
        }
        let open = match self.by_salt.entry(section.salt) {
            Entry::Occupied(open) if open.get().failures == failures => open.into_mut(),
            stale => {
                let Some(file) = control.dir.open(&journal.file_name(section), Access::Write)?
                else {
                    return Ok(None);
                };
                let file = SectionReader::new(file, manifest.max_body());
                stale.insert_entry(OpenSection { file, failures, used: 0 }).into_mut()
            }
        };
        open.used = self.clock;
        Ok(Some(&mut open.file))
    }
}

/// The error for a write whose section is missing. It names no positions, since no read failed.
fn missing_newest(control: &Control, journal: &Journal) -> Error {
    Damage::to_file(control.dir.path(&journal.file_name(journal.newest())), "it is missing").into()
}

pub struct Journals {
    control: Arc<Control>,
    manifest: Manifest,
    limits: Limits,
    /// `Word::Generation` when `manifest` was read. None while it is not known to be current.
    generation: Option<u64>,
    /// The items' `Slot::failures` when `cache` was filled. A recovery may cut cached records off.
    item_failures: u64,
    /// The disk taken by all sections but each journal's newest.
    sealed_bytes: u64,
    /// Where the last sealed section of items that has `HAS_LANE` ends, or zero.
    sealed_lanes_end: u64,
    /// The positions of those sections with gaps for which they were needed, by salt.
    positions: FxHashMap<u64, PositionSet>,
    open: OpenSections,
    cache: Cache,
}

impl Journals {
    pub fn new(control: Arc<Control>, manifest: Manifest) -> Self {
        let mut journals = Self {
            limits: Limits::new(&manifest.options),
            control,
            manifest,
            generation: None,
            item_failures: 0,
            sealed_bytes: 0,
            sealed_lanes_end: 0,
            positions: FxHashMap::default(),
            open: OpenSections::default(),
            cache: Cache::default(),
        };
        journals.measure();
        journals
    }

    pub fn control(&self) -> &Arc<Control> {
        &self.control
    }

    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn space(&self) -> Space<'_> {
        Space::new(&self.control, &self.manifest, &self.limits, self.sealed_bytes)
    }

    #[inline(always)] // A receive and its ack call it 17 times.
    pub fn slot(&self, id: JournalId) -> Slot<'_> {
        self.control.slot(self.manifest.journal(id).slot)
    }

    // Keeping the caches current.

    pub fn generation(&self) -> Option<u64> {
        self.generation
    }

    /// Handles share one cache, as large as the largest that they ask for.
    pub fn widen_cache(&mut self, bytes: usize) {
        self.cache.capacity = self.cache.capacity.max(bytes);
    }

    /// Drops all that can be read again, descriptors included.
    pub fn forget(&mut self) {
        self.generation = None;
        self.open = OpenSections::default();
        self.cache.clear();
    }

    /// At a cold open: the manifest is that of the new `control`'s first generation.
    pub(super) fn start_generations(&mut self) {
        self.generation = Some(0);
    }

    pub(super) fn clear_cache(&mut self) {
        self.cache.clear();
    }

    /// Catches up with other processes' changes. It is the first thing to do under the lock.
    pub fn refresh(&mut self) -> Result<()> {
        let generation = self.control.word(Word::Generation).load(SeqCst);
        if self.control.word(Word::Changing).load(SeqCst) != 0 {
            self.finish_change()?;
        } else if self.generation != Some(generation) {
            self.take_manifest(Manifest::load(&self.control.dir)?, generation);
        }
        let failures = self.control.slot(self.manifest.journals[0].slot).failures();
        if std::mem::replace(&mut self.item_failures, failures) != failures {
            self.cache.clear();
        }
        Ok(())
    }

    fn take_manifest(&mut self, manifest: Manifest, generation: u64) {
        let sections = || manifest.journals.iter().flat_map(|journal| &journal.sections);
        let same_bound = manifest.largest_item == self.manifest.largest_item;
        self.open.by_salt.retain(|&salt, _| same_bound && sections().any(|s| s.salt == salt));
        if !self.positions.is_empty() {
            let salts: HashSet<u64> = sections().map(|section| section.salt).collect();
            self.positions.retain(|salt, _| salts.contains(salt));
        }
        self.limits = Limits::new(&manifest.options);
        self.manifest = manifest;
        self.generation = Some(generation);
        self.measure();
    }

    fn measure(&mut self) {
        let sealed = self.manifest.journals.iter().flat_map(|journal| journal.sealed());
        self.sealed_bytes = sealed.map(Section::disk_bytes).sum();
        let mut items = self.manifest.journal(ITEMS).sealed().iter();
        self.sealed_lanes_end = items.rfind(|it| it.tags & HAS_LANE != 0).map_or(0, |it| it.end);
    }

    // Where the journals end.

    #[inline(always)] // As `Slot::tail` is.
    pub fn tail(&self, id: JournalId) -> Tail {
        self.slot(id).tail()
    }

    pub fn failures(&self, id: JournalId) -> u64 {
        self.slot(id).failures()
    }

    pub fn has_failed_sync(&self, id: JournalId) -> bool {
        self.slot(id).has_failed_sync()
    }

    /// Items below this position may be delivered.
    pub fn committed(&self) -> u64 {
        let slot = self.control.slot(self.manifest.journals[0].slot);
        slot.committed(&slot.tail())
    }

    /// The newest section, as far as it is published.
    pub fn newest(&self, id: JournalId) -> Section {
        self.manifest.journal(id).newest().up_to(&self.tail(id))
    }

    /// The sections that reach past `position`, in order.
    pub fn sections_from(&self, id: JournalId, position: u64) -> impl Iterator<Item = Section> {
        let sealed = self.manifest.journal(id).sealed();
        let later = &sealed[sealed.partition_point(|section| section.end <= position)..];
        let newest = std::iter::once_with(move || self.newest(id));
        later.iter().copied().chain(newest.filter(move |s| s.end > position && s.count > 0))
    }

    /// The manifest that a clean close would leave now.
    pub fn current_manifest(&self) -> Manifest {
        let mut manifest = self.manifest.clone();
        for journal in &mut manifest.journals {
            *journal.newest_mut() = self.newest(journal.id);
        }
        manifest.ceiling = self.tail(ITEMS).resume;
        manifest
    }

    /// A receipt for all that the journal has published. It has no file, so it can be kept for
    /// long.
    pub fn sync_target(&self, id: JournalId) -> Receipt {
        Receipt::new(&self.control, self.manifest.journal(id))
    }

    /// A sync target for each journal that has something to sync.
    pub fn sync_targets(&self) -> Vec<Receipt> {
        let targets = self.manifest.journals.iter().map(|journal| self.sync_target(journal.id));
        targets.filter(|target| !target.is_durable(&self.control)).collect()
    }

    /// A receipt for all that is published below `end`, with which the caller can lead the sync.
    pub fn receipt(&mut self, id: JournalId, end: u64) -> Receipt {
        let receipt = self.sync_target(id).up_to(end);
        match receipt.is_durable(&self.control) {
            true => receipt,
            // If the file does not open, `commit::renew` reports why.
            false => receipt.with_file(self.newest_file(id).ok()),
        }
    }

    /// A receipt for the items from `committed` on, which readers may not see until they are
    /// synced.
    pub fn held_back(&mut self, committed: u64) -> Option<Receipt> {
        let tail = self.tail(ITEMS);
        let is_held_back = committed < tail.next && !self.has_failed_sync(ITEMS);
        is_held_back.then(|| self.receipt(ITEMS, tail.gated_end))
    }

    pub fn unrecorded_marks(&self) -> Vec<Mark> {
        marks::unrecorded(&self.control, &self.manifest)
    }

    // The sections' files.

    /// None if the file is missing.
    pub(super) fn file(
        &mut self,
        id: JournalId,
        section: &Section,
    ) -> Result<Option<&mut SectionReader>> {
        self.open.get(&self.control, &self.manifest, self.manifest.journal(id), section)
    }

    pub(super) fn missing(&self, id: JournalId, section: &Section) -> Damage {
        let file = self.control.dir.path(&self.manifest.journal(id).file_name(section));
        Damage { positions: section.first..section.end, ..Damage::to_file(file, "it is missing") }
    }

    pub(super) fn newest_file(&mut self, id: JournalId) -> Result<DirFile> {
        let section = *self.manifest.journal(id).newest();
        let file = self.file(id, &section)?.map(|open| open.file.clone());
        file.ok_or_else(|| missing_newest(&self.control, self.manifest.journal(id)))
    }

    /// The newest section's file and the journal's slot, both borrowed, which spares an append the
    /// reference counting of `newest_file`.
    #[inline]
    pub(super) fn append_target(&mut self, id: JournalId) -> Result<(&DirFile, Slot<'_>)> {
        let Self { control, manifest, open, .. } = self;
        let journal = manifest.journal(id);
        match open.get(control, manifest, journal, journal.newest())? {
            Some(reader) => Ok((&reader.file, control.slot(journal.slot))),
            None => Err(missing_newest(control, journal)),
        }
    }

    pub(super) fn close_file(&mut self, section: &Section) {
        self.open.by_salt.remove(&section.salt);
    }

    // Reading and counting records.

    /// What is stored at `position`, or next after it. It may not be committed yet.
    pub fn read(&mut self, id: JournalId, position: u64) -> Result<Found> {
        self.read_cached(id, position, false)
    }

    /// As `read`, for a caller that may jump about. It reads little, unless it seems to be scanning.
    pub fn read_one(&mut self, id: JournalId, position: u64) -> Result<Found> {
        self.read_cached(id, position, true)
    }

    #[inline]
    fn read_cached(&mut self, id: JournalId, position: u64, may_jump: bool) -> Result<Found> {
        let Some(section) = self.sections_from(id, position).next() else {
            return Ok(Found::Nothing);
        };
        let position = position.max(section.first);
        let near = self.cache.at_or_before(section.salt, position);
        if let Some(page) = near.filter(|page| position < page.next.position) {
            return Ok(Found::Page(page.clone()));
        }
        let (hint, last_end) = (near.map(|page| page.next), self.cache.last_read_end(section.salt));
        let jumps = may_jump
            && section.tags & HAS_LANE != 0
            && last_end.is_none_or(|end| {
                let near = NEAR_BYTES * section.count / section.length;
                !(end..end + near).contains(&position)
            });
        let found = match self.file(id, &section)? {
            Some(file) if jumps => file.read_little(&section, position)?,
            Some(file) => file.read(&section, position, hint)?,
            None => Found::Damage(self.missing(id, &section)),
        };
        if let Found::Page(page) = &found {
            self.cache.insert(section.salt, page);
        }
        Ok(found)
    }

    /// Reads few records from `position` on, for a caller that goes through a journal and steps over
    /// large ones. `frame` is kept from call to call: a section's salt, and a frame's start in it.
    pub fn read_over(
        &mut self,
        id: JournalId,
        position: u64,
        frame: &mut Option<(u64, Place)>,
    ) -> Result<Found> {
        let Some(section) = self.sections_from(id, position).next() else {
            return Ok(Found::Nothing);
        };
        let position = position.max(section.first);
        let known = frame.filter(|&(salt, at)| salt == section.salt && at.position <= position);
        let at = known.map_or(section.start(), |(_, at)| at);
        let found = match self.file(id, &section)? {
            Some(file) => file.read_over(&section, position, at)?,
            None => Found::Damage(self.missing(id, &section)),
        };
        if let Found::Page(page) = &found {
            *frame = Some((section.salt, page.next));
        }
        Ok(found)
    }

    /// Reads without the page cache, for what is read only once. `hint` is the start of a frame at
    /// or before `position`.
    pub fn read_past_cache(
        &mut self,
        id: JournalId,
        section: &Section,
        position: u64,
        hint: Option<Place>,
    ) -> Result<Found> {
        match self.file(id, section)? {
            Some(file) => file.read(section, position, hint),
            None => Ok(Found::Damage(self.missing(id, section))),
        }
    }

    /// Visits, until `visit` returns false, the unbroken runs of stored positions in `section`, cut
    /// to `range`.
    fn runs(
        &mut self,
        id: JournalId,
        section: &Section,
        range: Range<u64>,
        mut visit: impl FnMut(Range<u64>) -> bool,
    ) -> Result<()> {
        // Of a missing section with gaps, only the count is known.
        let assumed = section.first..section.first + section.count;
        let file = if section.is_dense() { None } else { self.file(id, section)? };
        let runs = match file {
            Some(file) => file.runs(section)?,
            None => std::slice::from_ref(&assumed),
        };
        for run in &runs[runs.partition_point(|run| run.end <= range.start)..] {
            if run.start >= range.end || !visit(run.start.max(range.start)..run.end.min(range.end))
            {
                break;
            }
        }
        Ok(())
    }

    /// How many records are stored in `range`.
    pub fn count(&mut self, id: JournalId, range: Range<u64>) -> Result<u64> {
        let (mut count, mut from) = (0, range.start);
        while from < range.end {
            let Some(section) = self.sections_from(id, from).next() else { break };
            if from <= section.first && section.end <= range.end {
                count += section.count;
            } else {
                self.runs(id, &section, from..range.end, |run| {
                    count += run.end - run.start;
                    true
                })?;
            }
            from = section.end;
        }
        Ok(count)
    }

    /// The positions of a section of items that has gaps.
    fn positions_of(&mut self, section: &Section) -> Result<&PositionSet> {
        if !self.positions.contains_key(&section.salt) {
            let mut positions = PositionSet::default();
            self.runs(ITEMS, section, 0..u64::MAX, |run| {
                positions.insert_range(run);
                true
            })?;
            self.positions.insert(section.salt, positions);
        }
        Ok(&self.positions[&section.salt])
    }

    /// How many of the `positions` that lie in `range` have an item stored.
    pub fn count_among(&mut self, positions: &PositionSet, range: Range<u64>) -> Result<u64> {
        let end = positions.last().map_or(0, |last| range.end.min(last + 1));
        let (mut count, mut from) = (0, range.start);
        while from < end {
            let Some(section) = self.sections_from(ITEMS, from).next() else { break };
            let part = from.max(section.first)..end.min(section.end);
            count += match section.is_dense() {
                true => positions.count_in(part),
                false => self.positions_of(&section)?.count_shared(positions, part),
            };
            from = section.end;
        }
        Ok(count)
    }

    /// The first unbroken run of stored positions from `from` on.
    pub fn run_from(&mut self, id: JournalId, mut from: u64) -> Result<Option<Range<u64>>> {
        loop {
            let Some(section) = self.sections_from(id, from).next() else { return Ok(None) };
            let mut first = None;
            self.runs(id, &section, from..u64::MAX, |run| {
                first = Some(run);
                false
            })?;
            if first.is_some() {
                return Ok(first);
            }
            from = section.end;
        }
    }

    pub fn is_stored(&mut self, id: JournalId, position: u64) -> Result<bool> {
        Ok(self.run_from(id, position)?.is_some_and(|run| run.start == position))
    }

    /// The position that has `skipped` stored records before it.
    fn locate_nth(&mut self, id: JournalId, mut skipped: u64) -> Result<Option<u64>> {
        let holder = self.sections_from(id, 0).find(|section| {
            let holds = skipped < section.count;
            skipped -= if holds { 0 } else { section.count };
            holds
        });
        let Some(section) = holder else { return Ok(None) };
        let mut found = section.end;
        self.runs(id, &section, 0..u64::MAX, |run| {
            found = run.end.min(run.start + skipped);
            skipped -= found - run.start;
            found == run.end
        })?;
        Ok(Some(found))
    }

    /// Where the newest `count` items start.
    pub fn locate_last(&mut self, count: u64) -> Result<u64> {
        let stored: u64 = self.sections_from(ITEMS, 0).map(|section| section.count).sum();
        let found = self.locate_nth(ITEMS, stored.saturating_sub(count))?;
        Ok(found.unwrap_or(self.tail(ITEMS).resume))
    }

    /// The first position that counts as stored. Garbage collection may have yet to delete those
    /// below.
    pub fn head(&mut self) -> Result<u64> {
        let Limits { keep_items, floor, .. } = self.limits;
        Ok(if keep_items == 0 { floor } else { floor.max(self.locate_last(keep_items)?) })
    }

    /// The first position that was stored at `time` or later.
    pub fn locate_time(&mut self, id: JournalId, time: Micros) -> Result<Option<u64>> {
        let mut from = 0;
        loop {
            let Some(section) = self.sections_from(id, from).find(|it| it.newest >= time) else {
                return Ok(None);
            };
            let file = self.file(id, &section)?;
            from = file.map_or(Ok(section.first), |file| file.locate_time(&section, time))?;
            // A section's `newest` may be that of a frame that was cut off.
            if from < section.end {
                return Ok(Some(from));
            }
        }
    }

    /// The first position from `position` on in a section that has `tag`, and a frame from `since`
    /// on.
    pub fn next_tagged(&self, id: JournalId, position: u64, tag: u8, since: Micros) -> Option<u64> {
        let mut sections = self.sections_from(id, position);
        let section =
            sections.find(|section| section.tags & tag != 0 && section.newest >= since)?;
        Some(position.max(section.first))
    }

    /// Where the last section of items that has a priority or a tenant ends, or zero.
    #[inline]
    pub fn lanes_end(&self) -> u64 {
        let tail = self.tail(ITEMS);
        if tail.tags & HAS_LANE != 0 { tail.next } else { self.sealed_lanes_end }
    }

    // Changing the manifest.

    /// Makes any garbage collection under way discard its plan, because a settled message may be
    /// needed again.
    pub fn rewind(&self) {
        self.control.word(Word::Rewinds).fetch_add(1, SeqCst);
    }

    /// Makes `manifest` the queue's, after `add_files` has made its new files and listed them in
    /// it. After `DiskFull` nothing has changed. After any other error the lock must be given up.
    pub fn change(
        &mut self,
        mut manifest: Manifest,
        add_files: impl FnOnce(&mut Manifest) -> Result<()>,
    ) -> Result<()> {
        let dir = self.control.dir.clone();
        let changing = self.control.word(Word::Changing);
        assert_eq!(changing.swap(1, SeqCst), 0, "a failed change was passed over");
        let added = add_files(&mut manifest);
        let new = manifest.files_beyond(&self.manifest);
        let staged = added
            .and_then(|()| if new.is_empty() { Ok(()) } else { dir.sync() })
            .and_then(|()| manifest.stage(&dir));
        if let Err(error) = staged {
            new.iter().for_each(|name| dir.discard(name));
            self.control.note_leftovers();
            changing.store(0, SeqCst);
            return Err(error);
        }
        // From here on the change may have happened, which `DiskFull` would deny.
        Manifest::install(&dir).map_err(|error| match error {
            Error::DiskFull(message) => Error::Storage { message, errno: Some(libc::ENOSPC) },
            other => other,
        })?;
        let unlisted = self.manifest.files_beyond(&manifest);
        self.adopt(manifest);
        unlisted.iter().for_each(|name| dir.discard(name));
        self.control.note_leftovers();
        self.control.word(Word::Changing).store(0, SeqCst);
        Ok(())
    }

    /// A change with no new files, which may spend the reserve.
    pub fn replace_manifest(&mut self, manifest: &Manifest) -> Result<()> {
        self.with_reserve(|journals| journals.change(manifest.clone(), |_| Ok(())))
    }

    /// Raises the stored format to this release's, so that an earlier one refuses the queue. Any
    /// change of the manifest does that, and nothing else has to be rewritten.
    pub fn upgrade_format(&mut self) -> Result<()> {
        match Manifest::is_outdated(&self.control.dir)? {
            true => self.replace_manifest(&self.manifest.clone()),
            false => Ok(()),
        }
    }

    /// Completes a change whose author died or failed, whichever manifest it left.
    fn finish_change(&mut self) -> Result<()> {
        let manifest = Manifest::load(&self.control.dir)?;
        self.control.dir.sync()?;
        self.adopt(manifest);
        self.sweep()?;
        self.control.word(Word::Changing).store(0, SeqCst);
        Ok(())
    }

    /// Points each journal's tail at its newest section, and tells other processes of the manifest.
    fn adopt(&mut self, manifest: Manifest) {
        for journal in &manifest.journals {
            let (slot, newest) = (self.control.slot(journal.slot), journal.newest());
            if slot.tail().salt != newest.salt {
                slot.raise_durable(newest.end);
                slot.publish(&newest.tail());
                slot.set_dirty_tail(false);
                slot.zeroed().store(0, SeqCst);
            }
        }
        let generation = self.control.word(Word::Generation).fetch_add(1, SeqCst) + 1;
        self.take_manifest(manifest, generation);
        self.control.notify_waiters();
    }

    /// Deletes the files that dead processes have left: unlisted sections, and temporary files.
    pub fn sweep(&self) -> Result<()> {
        self.sweep_unless(|seat| self.control.is_alive(seat))
    }

    /// With both locks held no copy is under way, so those of live processes go too.
    pub fn sweep_with_gc_lock(&self) -> Result<()> {
        self.control.set_leftovers(false);
        self.sweep_unless(|_| Ok(false)).inspect_err(|_| self.control.set_leftovers(true))
    }

    fn sweep_unless(&self, may_be_copying: impl Fn(Seat) -> Result<bool>) -> Result<()> {
        let dir = &self.control.dir;
        let names = dir.list()?;
        let listed: HashSet<String> = self.manifest.file_names().collect();
        // With a listed file missing, an unlisted one may be what a repair needs. It needs no index.
        let is_needed = |name: &&String| !matches!(section::parse_name(name), Some(("index", ..)));
        let found = names.iter().filter(is_needed).filter(|name| listed.contains(*name));
        let is_whole = found.count() == listed.iter().filter(is_needed).count();
        for name in &names {
            let is_abandoned = match name.strip_prefix("tmp-").and_then(|rest| rest.split_once('-'))
            {
                Some((seat, _)) => match u64::from_str_radix(seat, 16) {
                    Ok(seat) => !may_be_copying(Seat(seat))?,
                    Err(_) => false,
                },
                None => name == NEXT_MANIFEST || name.starts_with(crate::sys::DELETED),
            };
            if is_abandoned
                || is_whole && section::parse_name(name).is_some() && !listed.contains(name)
            {
                dir.discard(name);
                self.control.note_leftovers();
            }
        }
        Ok(())
    }

    /// False after a change that failed halfway. The caller must then give up the lock, so that the
    /// next `refresh` finishes the change.
    pub fn is_consistent(&self) -> bool {
        self.control.word(Word::Changing).load(SeqCst) == 0
    }

    /// Runs `step`, and on a full disk once more with the part of the reserve that settling can
    /// spare.
    pub fn with_spare<T>(&mut self, mut step: impl FnMut(&mut Self) -> Result<T>) -> Result<T> {
        match step(self) {
            Err(Error::DiskFull(_)) if self.space().spend_the_spare() => step(self),
            result => result,
        }
    }

    /// Runs `step`, and on a full disk again with ever more of the reserve's space.
    pub fn with_reserve<T>(&mut self, mut step: impl FnMut(&mut Self) -> Result<T>) -> Result<T> {
        let (before, mut bytes) = (self.space().reserve(), RESERVE_PIECE);
        let result = loop {
            match step(self) {
                Err(Error::DiskFull(_)) if self.space().spend_more(&mut bytes) => {}
                result => break result,
            }
        };
        // One piece stays free for the next events, until background maintenance takes it back.
        if self.space().reserve() + RESERVE_PIECE < before && self.is_consistent() {
            self.space().refit_reserve();
        }
        result
    }
}
