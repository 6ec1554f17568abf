//! Append-only journals of records: one of items, and one ledger for each group.
//!
//! - `Journals` is used only under the main lock, so the manifest and the tails hold still.
//! - A section is on disk, whole, before its successor is named in the manifest.
//! - A batch lies within one section, and counts only with its last frame.
//! - No frame is written behind bytes that were abandoned, until their removal is on disk.

mod append;
mod change;
mod commit;
pub(crate) mod frame;
pub(crate) mod frames;
pub(crate) mod manifest;
pub(crate) mod marks;
pub(crate) mod options;
pub(crate) mod options_copy;
mod page;
mod prepare;
mod read;
mod records;
pub(crate) mod recover;
mod rewrite;
pub(crate) mod scan;
pub(crate) mod section;
mod space;
#[cfg(test)]
mod tests;

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use rustc_hash::FxHashMap;

pub(crate) use append::CEILING_STEP;
pub(crate) use change::create_section;
pub(crate) use commit::{Receipt, Synced};
pub(crate) use manifest::{ITEMS, Journal, JournalId, Manifest, Role, Section};
pub(crate) use options::Limits;
pub(crate) use page::{Page, Stored};
pub(crate) use records::Records;
pub(crate) use rewrite::SectionWriter;
pub(crate) use section::{Found, SectionFile};
pub(crate) use space::{BLOCK, RESERVE, RESERVE_PER_ENTRY};

use crate::control::{Control, Tail, Word};
use crate::error::{Damage, Error, Result};
use crate::sys::{Access, DirFile};

/// Far enough below 2^63 that no sum of positions overflows.
pub const MAX_POSITION: u64 = 1 << 62;
/// Descriptors kept for sections, however many there are.
const MAX_OPEN_SECTIONS: usize = 16;

/// The start of a frame, or the end of the last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub position: u64,
    pub offset: u64,
}

impl Place {
    pub(crate) fn after(self, header: &frame::Header) -> Self {
        Self { position: header.positions().end, offset: self.offset + header.frame_bytes() }
    }
}

struct OpenSection {
    file: SectionFile,
    /// A descriptor from before a mending would report the old failure once more.
    failures: u64,
    used: u64,
}

/// This process's descriptors, by salt.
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
    ) -> Result<Option<&mut SectionFile>> {
        let failures = control.slot(journal.slot).failures();
        self.clock += 1;
        if self.by_salt.len() > MAX_OPEN_SECTIONS {
            let idlest =
                self.by_salt.iter().min_by_key(|(_, open)| open.used).map(|(&salt, _)| salt);
            self.by_salt.remove(&idlest.expect("it is not empty"));
        }
        let open = match self.by_salt.entry(section.salt) {
            Entry::Occupied(open) if open.get().failures == failures => open.into_mut(),
            stale => {
                let Some(file) = control.dir.open(&journal.file_name(section), Access::Write)?
                else {
                    return Ok(None);
                };
                let file = SectionFile::new(file, manifest.max_body());
                stale.insert_entry(OpenSection { file, failures, used: 0 }).into_mut()
            }
        };
        open.used = self.clock;
        Ok(Some(&mut open.file))
    }
}

/// One process's view of all of a queue's journals.
pub(crate) struct Journals {
    pub control: Arc<Control>,
    pub manifest: Manifest,
    pub limits: Limits,
    /// None while `manifest` is not known to be current.
    generation: Option<u64>,
    item_failures: u64,
    /// The disk taken by all but each journal's newest section.
    sealed_bytes: u64,
    open: OpenSections,
    cache: page::Cache,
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
            open: OpenSections::default(),
            cache: page::Cache::default(),
        };
        journals.measure();
        journals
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

    pub fn generation(&self) -> Option<u64> {
        self.generation
    }

    /// Catches up with other processes. The first thing to do under the lock.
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
        self.limits = Limits::new(&manifest.options);
        self.manifest = manifest;
        self.generation = Some(generation);
        self.measure();
    }

    /// Voids any prune that was decided before a settled message could be wanted again.
    pub fn rewind(&self) {
        self.control.word(Word::Rewinds).fetch_add(1, SeqCst);
    }

    #[inline(always)] // As `Slot::tail` is.
    pub fn tail(&self, id: JournalId) -> Tail {
        self.control.slot(self.manifest.journal(id).slot).tail()
    }

    pub fn failures(&self, id: JournalId) -> u64 {
        self.control.slot(self.manifest.journal(id).slot).failures()
    }

    pub fn is_poisoned(&self, id: JournalId) -> bool {
        self.control.slot(self.manifest.journal(id).slot).is_poisoned()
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

    fn file(&mut self, id: JournalId, section: &Section) -> Result<Option<&mut SectionFile>> {
        self.open.get(&self.control, &self.manifest, self.manifest.journal(id), section)
    }

    fn missing(&self, id: JournalId, section: &Section) -> Damage {
        let file = self.control.dir.path(&self.manifest.journal(id).file_name(section));
        Damage { positions: section.first..section.end, ..Damage::to_file(file, "it is missing") }
    }

    /// It names no positions, since it is a write that fails for it.
    fn missing_newest(&self, id: JournalId) -> Error {
        Damage { positions: 0..0, ..self.missing(id, self.manifest.journal(id).newest()) }.into()
    }

    fn newest_file(&mut self, id: JournalId) -> Result<DirFile> {
        let section = *self.manifest.journal(id).newest();
        let file = self.file(id, &section)?.map(|open| open.file.clone());
        file.ok_or_else(|| self.missing_newest(id))
    }
}
