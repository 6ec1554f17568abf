//! Making a journal sound again: at a cold open, and after a sync that failed or whose leader died.
//!
//! | Found | Action |
//! |---|---|
//! | a bad frame, or an unfinished batch, above every durable mark | cut it off, and count it |
//! | whole frames above every durable mark | write them again, and sync |
//! | a bad frame or a missing file below a durable mark | change nothing; readers report it |

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::frames::Frames;
use super::scan::{Ending, SCAN_BYTES, examine, scan};
use super::section::{self, SECTION_HEADER_BYTES};
use super::{ITEMS, JournalId, Journals, Manifest, RESERVE};
use crate::control::{Held, Tail, Word};
use crate::error::{Damage, Error, Result};
use crate::notices;
use crate::sys::{Access, Dir, DirFile};

/// Writes the unvouched frames again, and returns what then counts. A page that a failed sync has
/// left clean can be evicted at any time until it is written, so they are checked once more.
fn write_again(
    file: &DirFile,
    ending: Ending,
    max_body: u64,
    scan_again: impl FnOnce() -> Result<Ending>,
) -> Result<Ending> {
    let length = ending.section.length;
    for offset in (ending.unvouched..length).step_by(SCAN_BYTES as usize) {
        match file.write(&file.read(offset..length.min(offset + SCAN_BYTES))?, offset) {
            // A copy-on-write disk has no room for that. What can be read past the cache is on it.
            Err(Error::DiskFull(_)) if file.sync().is_ok() && file.evict() => return scan_again(),
            written => written?,
        }
    }
    let mut frames = Frames::new(file, ending.section.salt, length, max_body, SCAN_BYTES);
    let mut offset = ending.unvouched;
    while offset < length {
        match frames.header(offset)? {
            Some(header) if frames.body(offset, &header)?.is_some() => {
                offset += header.frame_bytes();
            }
            _ => return scan_again(),
        }
    }
    Ok(ending)
}

/// An unlisted section of later messages means that the manifest was put back from an older copy.
pub fn find_newer_section(dir: &Dir, manifest: &Manifest) -> Result<Option<Damage>> {
    for name in dir.list()? {
        if let Some(("items", first, salt)) = section::parse_name(&name)
            && first > manifest.journal(ITEMS).newest().first
            && let Some(file) = dir.open(&name, Access::Read)?
            && Frames::new(&file, salt, u64::MAX, u64::MAX, 0)
                .header(SECTION_HEADER_BYTES)?
                .is_some()
        {
            let reason = "it is older than the sections beside it";
            return Ok(Some(Damage::to_file(dir.path(super::manifest::MANIFEST), reason)));
        }
    }
    Ok(None)
}

fn note_cut(file: &DirFile, ending: &Ending) {
    notices::post(format!(
        "cut an unconfirmed write off the end of {}, at offset {}",
        file.path().display(),
        ending.section.length
    ));
}

impl Journals {
    /// Makes the file hold exactly what `write_again` found, on disk.
    fn secure(&self, file: &DirFile, ending: &Ending) -> Result<()> {
        if ending.file_length > ending.section.length {
            self.spending(|| file.truncate(ending.section.length))?;
        }
        file.sync()
    }

    /// Fills in a fresh `control` from the files. Nobody else has the queue open, and the
    /// directory has been synced.
    pub fn recover(&mut self) -> Result<()> {
        let control = Arc::clone(&self.control);
        let dir = &control.dir;
        if let Some(damage) = find_newer_section(dir, &self.manifest)? {
            return Err(damage.into());
        }
        // First, because a dead writer's copy may hold the reserve's space, which a cut can need.
        self.sweep()?;
        let reserve = dir.open(RESERVE, Access::Read)?.map(|file| file.length()).transpose()?;
        control.word(Word::Reserve).store(reserve.unwrap_or(0), SeqCst);
        let mut manifest = self.manifest.clone();
        let was_clean = manifest.ceiling == manifest.journal(ITEMS).newest().end;
        for journal in &self.manifest.journals {
            let file = dir.open(&journal.file_name(journal.newest()), Access::Write)?;
            let look = || examine(dir, &self.manifest, journal, file.as_ref());
            let mut ending = look()?;
            if let Some(file) = &file
                && ending.file_length > journal.newest().length
            {
                ending = write_again(file, ending, self.manifest.max_body(), look)?;
                self.secure(file, &ending)?;
                // Zeros are space that was prepared, which a clean close does not leave.
                let has_surplus = ending.file_length > ending.section.length;
                if ending.is_torn || has_surplus && was_clean && journal.id == ITEMS {
                    manifest.torn_tails += 1;
                    note_cut(file, &ending);
                }
            }
            let mut tail = ending.section.tail();
            tail.resume += u64::from(ending.is_damaged);
            if journal.id == ITEMS {
                // A ledger may name positions whose messages were lost.
                tail.resume = tail.resume.max(manifest.ceiling);
            }
            control.slot(journal.slot).publish(&tail);
            control.slot(journal.slot).raise_durable(tail.next);
        }
        self.guess_needs();
        self.generation = Some(0);
        self.refit_reserve();
        self.count_torn_tails(manifest)
    }

    fn count_torn_tails(&mut self, manifest: Manifest) -> Result<()> {
        if manifest.torn_tails == self.manifest.torn_tails {
            return Ok(());
        }
        match self.replace_manifest(&manifest) {
            // A count is not worth a queue that does not open.
            Err(Error::DiskFull(_)) => Ok(()),
            result => result,
        }
    }

    /// Recovers every journal whose sync has failed, while others may have the queue open.
    pub fn mend(&mut self) -> Result<()> {
        let control = Arc::clone(&self.control);
        let journals = self.manifest.journals.iter();
        let poisoned = journals.filter(|journal| control.slot(journal.slot).is_poisoned());
        for id in poisoned.map(|journal| journal.id).collect::<Vec<_>>() {
            let held = self.sync_lock(&control, id)?;
            self.mend_holding(id, &held)?;
            control.ready().ring();
        }
        Ok(())
    }

    pub(super) fn mend_holding(&mut self, id: JournalId, _sync_lock: &Held<'_>) -> Result<()> {
        let control = Arc::clone(&self.control);
        let slot = control.slot(self.manifest.journal(id).slot);
        let (tail, known, max_body) = (slot.tail(), self.newest(id), self.manifest.max_body());
        self.open.by_salt.remove(&known.salt);
        let missing = self.missing(id, &known);
        let open = self.file(id, &known)?.ok_or(missing)?;
        let from = open.locate(&known, slot.durable(), None)?;
        let look = || scan(Some(&open.file), &known, from, tail.offset, slot.durable(), max_body);
        let poison = |cause| control.poison(slot, &cause);
        let ending = write_again(&open.file, look()?, max_body, look).map_err(poison)?;
        let is_cut = ending.section.end < tail.next;
        if is_cut {
            // So that no writer of the lost frames is told that they are durable.
            slot.poison();
            note_cut(&open.file, &ending);
        }
        let file = open.file.clone();
        self.secure(&file, &ending).map_err(poison)?;
        // Positions that were published are never issued again.
        let resume = tail.resume.max(ending.section.end + u64::from(ending.is_damaged));
        let (gate, gated_end) = (tail.gate.min(ending.section.end), ending.section.end);
        let gate = if tail.gated_end > slot.durable() { gate } else { gated_end };
        slot.publish(&Tail { resume, gate, gated_end, ..ending.section.tail() });
        slot.cure();
        slot.raise_durable(ending.section.end);
        slot.set_littered(false);
        slot.set_doubted(false);
        self.cache.clear();
        let mut manifest = self.manifest.clone();
        manifest.torn_tails += u64::from(is_cut);
        self.count_torn_tails(manifest)
    }
}
