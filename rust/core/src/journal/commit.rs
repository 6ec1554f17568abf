//! Syncing under the main lock, and removing what a failed or dead writer left past the tail.
//!
//! An ordinary write waits for its sync without the lock, with a `Receipt`. These are the rare
//! paths, on which other processes wait.

use std::sync::Arc;

use super::journals::Journals;
use super::manifest::{ITEMS, JournalId};
use super::receipt::{Receipt, fail_sync, lead_sync};
use super::recovery::{lock_sync, recover_journal};
use crate::error::{Error, Result};

/// Puts all that the journal has published on disk.
pub fn sync(journals: &mut Journals, id: JournalId) -> Result<()> {
    let slot = journals.slot(id);
    if slot.durable() >= slot.tail().next { Ok(()) } else { sync_file(journals, id) }
}

fn sync_file(journals: &mut Journals, id: JournalId) -> Result<()> {
    let control = Arc::clone(journals.control());
    let slot = control.slot(journals.manifest().journal(id).slot);
    let held = lock_sync(&control, slot)?;
    if slot.has_failed_sync() {
        return Err(control.sync_failed());
    }
    match slot.needs_resync() {
        true => recover_journal(journals, id, &held)?,
        false => lead_sync(&control, slot, &journals.newest_file(id)?, slot.tail().next)?,
    }
    control.ready().notify();
    Ok(())
}

/// The same sync target as `earlier`, in a receipt that can lead the sync.
pub fn renew(journals: &mut Journals, earlier: &Receipt) -> Result<Receipt> {
    let Some(journal) = journals.manifest().find(earlier.id) else {
        // The journal was removed, so nothing is left to wait for.
        return Ok(journals.receipt(ITEMS, 0));
    };
    if journals.control().slot(journal.slot).needs_resync() {
        sync(journals, earlier.id)?;
    }
    Ok(earlier.renewed(journals.newest_file(earlier.id)?, journals.tail(earlier.id).salt))
}

/// Truncates the newest section at its tail, and syncs that. Otherwise a crash could bring back
/// frames that were abandoned, and recovery would take them for stored messages.
#[cold]
pub(super) fn cut_at_tail(journals: &mut Journals, id: JournalId) -> Result<()> {
    let file = journals.newest_file(id)?;
    let slot = journals.slot(id);
    let mut tail = slot.tail();
    journals.space().truncate(&file, tail.offset)?;
    tail.prepared = tail.offset;
    slot.publish(&tail);
    sync_file(journals, id)?;
    journals.slot(id).set_dirty_tail(false);
    Ok(())
}

/// Removes any bytes past the tail. It may recover the journal, and so move the tail back.
#[inline]
pub fn clear_dirty_tail(journals: &mut Journals, id: JournalId) -> Result<()> {
    match journals.slot(id).has_dirty_tail() {
        true => cut_at_tail(journals, id),
        false => Ok(()),
    }
}

/// Undoes a write that failed with `cause`, and returns the error to report. That is `cause` only
/// if the write can never be delivered.
pub(super) fn undo_write(journals: &mut Journals, id: JournalId, cause: Error) -> Error {
    match cut_at_tail(journals, id) {
        Ok(()) => cause,
        // Another process's sync is slow. The tail stays dirty, so the next append cuts it. Items
        // lie in prepared space, whose zeros could complete a half-written frame, so their writer
        // has to try again. A ledger has no prepared space.
        Err(busy @ Error::Busy(_)) if id == ITEMS => busy,
        Err(Error::Busy(_)) => cause,
        Err(_) => fail_sync(journals.control(), journals.slot(id), &cause),
    }
}
