//! Making a journal sound again: at a cold open, and after a sync that failed or whose leader died.
//!
//! | Found | Action |
//! |---|---|
//! | a bad frame, or an unfinished batch, above every durable mark | cut it off, and count it |
//! | whole frames above every durable mark | write them again, and sync |
//! | a bad frame or a missing file below a durable mark | change nothing; readers report it |
//!
//! Whole frames are written again because they may be only in the page cache, and marked clean by a
//! sync that failed. Another sync would then not write them.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::frame::FrameReader;
use super::journals::Journals;
use super::manifest::{ITEMS, JournalId, MANIFEST, Manifest};
use super::receipt::fail_sync;
use super::scan::{SCAN_BYTES, ScanResult, examine, scan};
use super::section::{self, SECTION_HEADER_BYTES};
use crate::control::{Control, LockGuard, Slot, Tail, Wait, Word};
use crate::error::{Damage, Error, Result};
use crate::notices;
use crate::sys::{Access, Dir, DirFile, MILLISECOND, Micros, RESERVE};

/// How long the main lock is held while waiting for a sync's leader, who may be stopped.
const WAIT_FOR_LEADER: Micros = 500 * MILLISECOND;

/// Recovers every journal at a cold open, and fills in the new `control`. No other process has the
/// queue open, and the directory has been synced.
pub fn recover_all(journals: &mut Journals) -> Result<()> {
    let control = Arc::clone(journals.control());
    let dir = &control.dir;
    if let Some(damage) = find_newer_section(dir, journals.manifest())? {
        return Err(damage.into());
    }
    // The sweep comes first: a dead writer's copy may have the reserve's space, which a cut needs.
    journals.sweep()?;
    let reserve = dir.open(RESERVE, Access::Read)?.map(|file| file.length()).transpose()?;
    control.word(Word::Reserve).store(reserve.unwrap_or(0), SeqCst);
    let mut manifest = journals.manifest().clone();
    let was_clean = manifest.ceiling == manifest.journal(ITEMS).newest().end;
    for journal in &journals.manifest().journals {
        let file = dir.open(&journal.file_name(journal.newest()), Access::Write)?;
        let look = || examine(dir, journals.manifest(), journal, file.as_ref());
        let mut scanned = look()?;
        if let Some(file) = &file
            && scanned.file_length > journal.newest().length
        {
            scanned = write_again(file, scanned, journals.manifest().max_body(), look)?;
            truncate_and_sync(journals, file, &scanned)?;
            // Trailing zeros are prepared space, unless the queue was closed: a close cuts that
            // off.
            let has_surplus = scanned.file_length > scanned.section.length;
            if scanned.is_torn || has_surplus && was_clean && journal.id == ITEMS {
                manifest.torn_tails += 1;
                log_cut(file, &scanned);
            }
        }
        let mut tail = scanned.section.tail();
        // A `resume` above `next` makes the next append start a new section.
        tail.resume += u64::from(scanned.is_damaged);
        if journal.id == ITEMS {
            // A ledger may name positions whose messages were lost, so none is issued again.
            tail.resume = tail.resume.max(manifest.ceiling);
        }
        control.slot(journal.slot).publish(&tail);
        control.slot(journal.slot).raise_durable(tail.next);
    }
    journals.space().guess_needs();
    journals.start_generations();
    journals.space().refit_reserve();
    count_torn_tails(journals, manifest)
}

/// Recovers every journal whose sync has failed, while others may have the queue open.
pub fn recover_failed(journals: &mut Journals) -> Result<()> {
    let control = Arc::clone(journals.control());
    let all = journals.manifest().journals.iter();
    let failed = all.filter(|journal| control.slot(journal.slot).has_failed_sync());
    for (id, slot) in failed.map(|journal| (journal.id, journal.slot)).collect::<Vec<_>>() {
        let held = lock_sync(&control, control.slot(slot))?;
        recover_journal(journals, id, &held)?;
        control.ready().notify();
    }
    Ok(())
}

/// Takes a journal's sync lock while the main lock is held. `Busy` if its leader is slow.
pub(super) fn lock_sync<'a>(control: &Control, slot: Slot<'a>) -> Result<LockGuard<'a>> {
    let held = slot.sync_lock().acquire(&Wait::strict(control.sys(), WAIT_FOR_LEADER))?;
    if held.holder_died {
        slot.set_needs_resync(true);
    }
    Ok(held)
}

/// Puts on disk what is left of one journal's unsynced frames, and publishes the tail that results.
pub(super) fn recover_journal(
    journals: &mut Journals,
    id: JournalId,
    _sync_lock: &LockGuard<'_>,
) -> Result<()> {
    let control = Arc::clone(journals.control());
    let slot = control.slot(journals.manifest().journal(id).slot);
    let (tail, known, max_body) =
        (slot.tail(), journals.newest(id), journals.manifest().max_body());
    // A file that was open during the failure would report it again at the sync below.
    journals.close_file(&known);
    let missing = journals.missing(id, &known);
    let open = journals.file(id, &known)?.ok_or(missing)?;
    let from = open.locate(&known, slot.durable(), None)?;
    let look = || scan(Some(&open.file), &known, from, tail.offset, slot.durable(), max_body);
    let fail = |cause| fail_sync(&control, slot, &cause);
    let scanned = write_again(&open.file, look()?, max_body, look).map_err(fail)?;
    let is_cut = scanned.section.end < tail.next;
    if is_cut {
        // After a leader's death the journal is not marked as failed. Marking it changes
        // `failures`, so that no receipt for the lost frames is confirmed.
        slot.mark_sync_failed();
        log_cut(&open.file, &scanned);
    }
    let file = open.file.clone();
    truncate_and_sync(journals, &file, &scanned).map_err(fail)?;
    // Positions that were published are never issued again.
    let resume = tail.resume.max(scanned.section.end + u64::from(scanned.is_damaged));
    let (gate, gated_end) = (tail.gate.min(scanned.section.end), scanned.section.end);
    let gate = if tail.gated_end > slot.durable() { gate } else { gated_end };
    slot.publish(&Tail { resume, gate, gated_end, ..scanned.section.tail() });
    // `failures` changes before `durable`, as `Receipt` relies on.
    slot.mark_recovered();
    slot.raise_durable(scanned.section.end);
    slot.set_dirty_tail(false);
    slot.set_needs_resync(false);
    journals.clear_cache();
    let mut manifest = journals.manifest().clone();
    manifest.torn_tails += u64::from(is_cut);
    count_torn_tails(journals, manifest)
}

/// Writes the unproven frames again, and returns what is then kept. A page that a failed sync has
/// marked clean can be evicted at any moment until it is rewritten, so the frames are checked
/// again.
fn write_again(
    file: &DirFile,
    scanned: ScanResult,
    max_body: u64,
    scan_again: impl FnOnce() -> Result<ScanResult>,
) -> Result<ScanResult> {
    let length = scanned.section.length;
    for offset in (scanned.unproven..length).step_by(SCAN_BYTES as usize) {
        match file.write(&file.read(offset..length.min(offset + SCAN_BYTES))?, offset) {
            // A full copy-on-write disk refuses to overwrite. With the cache emptied, a second scan
            // finds just what is really on disk.
            Err(Error::DiskFull(_)) if file.sync().is_ok() && file.evict() => return scan_again(),
            written => written?,
        }
    }
    let mut frames = FrameReader::new(file, scanned.section.salt, length, max_body, SCAN_BYTES);
    let mut offset = scanned.unproven;
    while offset < length {
        match frames.header(offset)? {
            Some(header) if frames.body(offset, &header)?.is_some() => {
                offset += header.frame_bytes();
            }
            _ => return scan_again(),
        }
    }
    Ok(scanned)
}

/// Makes the file hold exactly what `write_again` kept, on disk.
fn truncate_and_sync(journals: &Journals, file: &DirFile, scanned: &ScanResult) -> Result<()> {
    if scanned.file_length > scanned.section.length {
        journals.space().truncate(file, scanned.section.length)?;
    }
    file.sync()
}

fn log_cut(file: &DirFile, scanned: &ScanResult) {
    notices::post(format!(
        "cut an unconfirmed write off the end of {}, at offset {}",
        file.path().display(),
        scanned.section.length
    ));
}

fn count_torn_tails(journals: &mut Journals, manifest: Manifest) -> Result<()> {
    if manifest.torn_tails == journals.manifest().torn_tails {
        return Ok(());
    }
    match journals.replace_manifest(&manifest) {
        // The count is only a statistic, so a full disk must not keep the queue from opening.
        Err(Error::DiskFull(_)) => Ok(()),
        result => result,
    }
}

/// Detects a manifest that was restored from an older copy, by an unlisted section of later
/// messages.
pub fn find_newer_section(dir: &Dir, manifest: &Manifest) -> Result<Option<Damage>> {
    for name in dir.list()? {
        if let Some(("items", first, salt)) = section::parse_name(&name)
            && first > manifest.journal(ITEMS).newest().first
            && let Some(file) = dir.open(&name, Access::Read)?
            && FrameReader::new(&file, salt, u64::MAX, u64::MAX, 0)
                .header(SECTION_HEADER_BYTES)?
                .is_some()
        {
            let reason = "it is older than the sections beside it";
            return Ok(Some(Damage::to_file(dir.path(MANIFEST), reason)));
        }
    }
    Ok(None)
}
