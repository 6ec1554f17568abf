//! Ending a journal's newest section: to start the next one, a new journal, or a clean close.
//!
//! Each is one change of the manifest, so a crash leaves the queue as it was before or after.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use rustc_hash::FxHashSet;

use super::commit::{clear_dirty_tail, cut_at_tail, sync};
use super::journals::Journals;
use super::manifest::{FIRST_SECTION_BYTES, ITEMS, Journal, JournalId, Manifest, Role};
use super::records::Records;
use super::section::{self, Section};
use super::section_reader::SectionReader;
use super::section_writer::{SectionWriter, create_section};
use crate::control::MAX_SLOTS;
use crate::error::{Error, Result};
use crate::sys::Access;

/// The items, the dedup ids, the causes and the index take a slot each.
const MAX_GROUPS: usize = MAX_SLOTS as usize - 4;

/// Seals the newest section, and starts one that is empty or has the batch `opening`.
pub fn roll(journals: &mut Journals, id: JournalId, opening: Option<&mut Records>) -> Result<()> {
    sync(journals, id)?;
    let (mut tail, last) = (journals.tail(id), journals.newest(id));
    let is_longer = tail.prepared > tail.offset || journals.slot(id).has_dirty_tail();
    // Bytes past a sealed section's length are never read, so this need not reach the disk.
    if is_longer && journals.newest_file(id)?.truncate(tail.offset).is_ok() {
        tail.prepared = tail.offset;
        journals.slot(id).publish(&tail);
    }
    start_section(journals, id, opening, |_| Ok((last.count > 0).then_some(last)))
}

/// Starts a section with `opening`, a ledger's snapshot. The last section is replaced by a copy of
/// its records at `kept`, so it needs no sync.
pub fn restart(
    journals: &mut Journals,
    id: JournalId,
    opening: &mut Records,
    kept: &[u64],
) -> Result<()> {
    let (last, max_body) = (journals.newest(id), journals.manifest().max_body());
    let (control, slot) = (Arc::clone(journals.control()), journals.manifest().journal(id).slot);
    let (dir, seat) = (&control.dir, control.seat);
    // The copy is made within the change, so that after a death the next process to lock deletes
    // it.
    start_section(journals, id, Some(opening), |prefix| {
        if kept.is_empty() {
            return Ok(None);
        }
        let Some(file) = dir.open(&section::name(prefix, &last), Access::Read)? else {
            return Ok(None);
        };
        let mut writer = SectionWriter::new(dir, seat, None)?;
        let mut reader = SectionReader::new(file, max_body);
        let is_whole = writer.copy(&mut reader, &last, kept, u64::MAX, |_| 0)?;
        // A recovery cuts off what a failed sync has lost. The snapshot would keep referring to it.
        // It is asked after the copy, since a sync runs without the main lock.
        if !is_whole && control.slot(slot).has_failed_sync() {
            return Err(control.sync_failed());
        }
        writer.finish()?;
        (writer.section.count > 0).then(|| writer.install(prefix)).transpose()
    })
}

/// Adds a section, and lists what `in_place_of_last` returns for the one that was the newest.
fn start_section(
    journals: &mut Journals,
    id: JournalId,
    opening: Option<&mut Records>,
    in_place_of_last: impl FnOnce(&str) -> Result<Option<Section>>,
) -> Result<()> {
    let (dir, tail) = (journals.control().dir.clone(), journals.tail(id));
    journals.change(journals.manifest().clone(), |manifest| {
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
    journals.space().refit_reserve();
    Ok(())
}

/// Adds a journal to `manifest`, which may hold other changes, and installs that manifest.
pub fn add_journal(
    journals: &mut Journals,
    manifest: Manifest,
    role: Role,
    opening: Option<&mut Records>,
) -> Result<JournalId> {
    let taken: FxHashSet<u32> = journals.manifest().journals.iter().map(|j| j.slot).collect();
    let is_allowed = matches!(role, Role::Ids | Role::Causes | Role::Index)
        || manifest.ledgers().count() < MAX_GROUPS;
    let Some(slot) = (0..MAX_SLOTS).find(|slot| is_allowed && !taken.contains(slot)) else {
        let shown = journals.control().dir.shown();
        return Err(Error::Invalid(format!(
            "{shown} has the most groups allowed, {MAX_GROUPS}: remove one with remove_group"
        )));
    };
    journals.control().grow(slot + 1)?;
    journals.control().slot(slot).mark_recovered();
    journals.control().slot(slot).need().store(0, SeqCst);
    // Positions go on above those of the slot's last journal. A sync of that may still be under
    // way, and must not raise the durable mark over this journal's records.
    let first = journals.control().slot(slot).tail().resume;
    let (dir, id) = (journals.control().dir.clone(), JournalId(manifest.next_journal));
    journals.change(manifest, |manifest| {
        let section_limit = FIRST_SECTION_BYTES;
        let mut journal = Journal { id, slot, role, section_limit, sections: Vec::new() };
        journal.sections.push(create_section(&dir, &journal.prefix(), first, opening)?);
        manifest.journals.push(journal);
        manifest.next_journal += 1;
        Ok(())
    })?;
    journals.space().refit_reserve();
    Ok(id)
}

/// For the last process to close: records each journal's end in the manifest, so that the next open
/// scans nothing, and positions go on without a gap.
pub fn close_cleanly(journals: &mut Journals) -> Result<()> {
    for id in journals.manifest().journals.iter().map(|journal| journal.id).collect::<Vec<_>>() {
        let tail = journals.tail(id);
        if tail.prepared > tail.offset {
            cut_at_tail(journals, id)?;
        }
        clear_dirty_tail(journals, id)?;
        sync(journals, id)?;
    }
    let manifest = journals.current_manifest();
    if manifest != *journals.manifest() {
        journals.replace_manifest(&manifest)?;
    }
    journals.space().refit_reserve();
    Ok(())
}
