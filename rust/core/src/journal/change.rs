//! Changing the manifest, and with it the set of journals and sections.
//!
//! The order is always: new files, the manifest, the tails, and only then the unlinks.
//! `Word::Changing` is up throughout, so that whoever locks after a death finishes the job.

use std::collections::HashSet;
use std::sync::atomic::Ordering::SeqCst;

use super::frame::Header;
use super::manifest::{FIRST_SECTION_BYTES, NEXT_MANIFEST};
use super::section::{self, SECTION_HEADER_BYTES};
use super::{
    ITEMS, Journal, JournalId, Journals, Manifest, Records, Role, Section, SectionFile,
    SectionWriter,
};
use crate::control::{MAX_SLOTS, Seat, Word};
use crate::error::{Error, Result};
use crate::sys::{Access, Dir};

/// The items and the dedup ids take a slot each.
const MAX_GROUPS: usize = MAX_SLOTS as usize - 2;

/// Writes a section whole, and syncs it. The caller syncs the directory.
pub fn create_section(
    dir: &Dir,
    prefix: &str,
    first: u64,
    opening: Option<&mut Records>,
) -> Result<Section> {
    let mut section = Section::empty(dir.sys.random(), first, dir.sys.wall());
    let name = section::name(prefix, &section);
    let file = dir.create(&name, Access::Replace)?;
    let written = file.write(&section::header(&section), 0).and_then(|()| {
        if let Some(records) = opening {
            let like = Header { first, durable: first, time: section.created, ..Header::default() };
            section.tags = records.stamp(section.salt, SECTION_HEADER_BYTES, like);
            section.newest = section.created;
            section.count = records.count();
            section.end += records.count();
            section.length += records.byte_length();
            file.write(records.bytes(), SECTION_HEADER_BYTES)?;
        }
        file.sync()
    });
    written.map(|()| section).inspect_err(|_| dir.discard(&name))
}

impl Journals {
    /// Makes `manifest` the queue's, after `add_files` has made its new files and listed them in it.
    /// After `DiskFull` nothing has changed. After any other error the lock must be given up.
    pub fn change(
        &mut self,
        mut manifest: Manifest,
        add_files: impl FnOnce(&mut Manifest) -> Result<()>,
    ) -> Result<()> {
        let dir = self.control.dir.clone();
        let changing = self.control.word(Word::Changing);
        assert_eq!(changing.swap(1, SeqCst), 0, "a failed change was passed over");
        let old: HashSet<String> = self.manifest.file_names().collect();
        let added = add_files(&mut manifest);
        let new: HashSet<String> = manifest.file_names().collect();
        let staged = added
            .and_then(|()| if new.is_subset(&old) { Ok(()) } else { dir.sync() })
            .and_then(|()| manifest.stage(&dir));
        if let Err(error) = staged {
            manifest.file_names().filter(|name| !old.contains(name)).for_each(|n| dir.discard(&n));
            changing.store(0, SeqCst);
            return Err(error);
        }
        Manifest::install(&dir).map_err(|error| match error {
            Error::DiskFull(message) => Error::Storage { message, errno: Some(libc::ENOSPC) },
            other => other,
        })?;
        let unlisted: Vec<_> = self.manifest.file_names().filter(|n| !new.contains(n)).collect();
        self.adopt(manifest);
        unlisted.iter().for_each(|name| dir.discard(name));
        self.control.word(Word::Changing).store(0, SeqCst);
        Ok(())
    }

    /// A change with no new files, which may spend the reserve.
    pub fn replace_manifest(&mut self, manifest: &Manifest) -> Result<()> {
        self.with_reserve(|journals| journals.change(manifest.clone(), |_| Ok(())))
    }

    /// Completes a change whose author died or failed, whichever manifest it left.
    pub(super) fn finish_change(&mut self) -> Result<()> {
        let manifest = Manifest::load(&self.control.dir)?;
        self.control.dir.sync()?;
        self.adopt(manifest);
        self.sweep()?;
        self.control.word(Word::Changing).store(0, SeqCst);
        Ok(())
    }

    fn adopt(&mut self, manifest: Manifest) {
        for journal in &manifest.journals {
            let (slot, newest) = (self.control.slot(journal.slot), journal.newest());
            if slot.tail().salt != newest.salt {
                slot.raise_durable(newest.end);
                slot.publish(&newest.tail());
                slot.set_littered(false);
                slot.zeroed().store(0, SeqCst);
            }
        }
        let generation = self.control.word(Word::Generation).fetch_add(1, SeqCst) + 1;
        self.take_manifest(manifest, generation);
        self.control.rouse();
    }

    /// Deletes what the dead have left: sections that are not listed, and temporary files.
    pub fn sweep(&self) -> Result<()> {
        let dir = &self.control.dir;
        let names = dir.list()?;
        let listed: HashSet<String> = self.manifest.file_names().collect();
        // With a listed file missing, an unlisted one may be what a repair needs.
        let is_whole = names.iter().filter(|name| listed.contains(*name)).count() == listed.len();
        for name in &names {
            let is_litter = match name.strip_prefix("tmp-").and_then(|rest| rest.split_once('-')) {
                Some((seat, _)) => match u64::from_str_radix(seat, 16) {
                    Ok(seat) => !self.control.is_alive(Seat(seat))?,
                    Err(_) => false,
                },
                None => name == NEXT_MANIFEST,
            };
            if is_litter
                || is_whole && section::parse_name(name).is_some() && !listed.contains(name)
            {
                dir.discard(name);
            }
        }
        Ok(())
    }

    /// Whether the lock may be kept after a change that failed.
    pub fn is_steady(&self) -> bool {
        self.control.word(Word::Changing).load(SeqCst) == 0
    }

    /// Seals the newest section, and starts an empty one.
    pub fn roll(&mut self, id: JournalId) -> Result<()> {
        self.roll_with(id, None)
    }

    /// The same, but the new one starts with `opening`.
    pub fn roll_with(&mut self, id: JournalId, opening: Option<&mut Records>) -> Result<()> {
        self.sync(id)?;
        let (mut tail, last) = (self.tail(id), self.newest(id));
        let slot = self.manifest.journal(id).slot;
        let is_longer = tail.prepared > tail.offset || self.control.slot(slot).is_littered();
        // Bytes past a sealed section's length are never read, so this need not reach the disk.
        if is_longer && self.newest_file(id)?.truncate(tail.offset).is_ok() {
            tail.prepared = tail.offset;
            self.control.slot(slot).publish(&tail);
        }
        self.start_section(id, opening, |_| Ok((last.count > 0).then_some(last)))
    }

    /// Starts a section with `opening`. Of the last one only the records at `kept` stay, so it
    /// needs no sync.
    pub fn restart(&mut self, id: JournalId, opening: &mut Records, kept: &[u64]) -> Result<()> {
        let (last, max_body) = (self.newest(id), self.manifest.max_body());
        let (dir, seat) = (self.control.dir.clone(), self.control.seat);
        // Within the change, so that after a death the next to lock deletes the copy.
        self.start_section(id, Some(opening), |prefix| {
            if kept.is_empty() {
                return Ok(None);
            }
            let Some(file) = dir.open(&section::name(prefix, &last), Access::Read)? else {
                return Ok(None);
            };
            let mut writer = SectionWriter::new(&dir, seat, None)?;
            writer.copy(&mut SectionFile::new(file, max_body), &last, kept, u64::MAX, |_| 0)?;
            writer.finish()?;
            (writer.section.count > 0).then(|| writer.install(prefix)).transpose()
        })
    }

    fn start_section(
        &mut self,
        id: JournalId,
        opening: Option<&mut Records>,
        in_place_of_last: impl FnOnce(&str) -> Result<Option<Section>>,
    ) -> Result<()> {
        let (dir, tail) = (self.control.dir.clone(), self.tail(id));
        self.change(self.manifest.clone(), |manifest| {
            if id == ITEMS {
                manifest.ceiling = manifest.ceiling.max(tail.resume);
            }
            let journal = manifest.journal_mut(id);
            let prefix = journal.prefix();
            journal.section_limit = FIRST_SECTION_BYTES.max(2 * tail.offset);
            journal.sections.pop();
            journal.sections.extend(in_place_of_last(&prefix)?);
            journal.sections.push(create_section(&dir, &prefix, tail.resume, opening)?);
            Ok(())
        })?;
        self.refit_reserve();
        Ok(())
    }

    /// Adds a journal to `manifest`, which may hold other changes, and makes that the queue's.
    pub fn add_journal(
        &mut self,
        manifest: Manifest,
        role: Role,
        opening: Option<&mut Records>,
    ) -> Result<JournalId> {
        let taken: HashSet<u32> = self.manifest.journals.iter().map(|j| j.slot).collect();
        let is_allowed = role == Role::Ids || manifest.ledgers().count() < MAX_GROUPS;
        let Some(slot) = (0..MAX_SLOTS).find(|slot| is_allowed && !taken.contains(slot)) else {
            let shown = self.control.dir.shown();
            return Err(Error::Invalid(format!(
                "{shown} has the most groups allowed, {MAX_GROUPS}: remove one with remove_group"
            )));
        };
        self.control.grow(slot + 1)?;
        self.control.slot(slot).cure();
        self.control.slot(slot).need().store(0, SeqCst);
        // Above the slot's last journal, whose sync may still be under way.
        let first = self.control.slot(slot).tail().resume;
        let (dir, id) = (self.control.dir.clone(), JournalId(manifest.next_journal));
        self.change(manifest, |manifest| {
            let section_limit = FIRST_SECTION_BYTES;
            let mut journal = Journal { id, slot, role, section_limit, sections: Vec::new() };
            journal.sections.push(create_section(&dir, &journal.prefix(), first, opening)?);
            manifest.journals.push(journal);
            manifest.next_journal += 1;
            Ok(())
        })?;
        self.refit_reserve();
        Ok(id)
    }

    /// The manifest that a clean close would leave now.
    pub fn as_it_stands(&self) -> Manifest {
        let mut manifest = self.manifest.clone();
        for journal in &mut manifest.journals {
            *journal.newest_mut() = self.newest(journal.id);
        }
        manifest.ceiling = self.tail(ITEMS).resume;
        manifest
    }

    /// The last process's last act: records each journal's end, so that the next open scans nothing
    /// and positions go on without a gap.
    pub fn close_cleanly(&mut self) -> Result<()> {
        for id in self.manifest.journals.iter().map(|journal| journal.id).collect::<Vec<_>>() {
            let tail = self.tail(id);
            if tail.prepared > tail.offset {
                self.cut_at_tail(id)?;
            }
            self.clear_litter(id)?;
            self.sync(id)?;
        }
        let manifest = self.as_it_stands();
        if manifest != self.manifest {
            self.replace_manifest(&manifest)?;
        }
        self.refit_reserve();
        Ok(())
    }
}
