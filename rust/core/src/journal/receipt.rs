//! Group commit: waiting, without the main lock, until published frames are on disk.
//!
//! Each writer waits with a `Receipt`. Whoever gets the journal's sync lock is the leader, and
//! syncs all that is published, for every thread and process. The others find their frames durable
//! when it lets go.
//!
//! A failed sync is never repeated: Linux then marks the pages clean, so a second sync would
//! succeed without writing them. The journal stays failed until `recovery` has written the frames
//! again.

use super::manifest::{Journal, JournalId};
use crate::control::{Control, Slot, Tail, Wait};
use crate::error::{Error, Result};
use crate::sys::DirFile;

/// A sync target: the position up to which one journal has to be on disk.
#[derive(Clone)]
pub struct Receipt {
    pub id: JournalId,
    slot: u32,
    salt: u64,
    end: u64,
    /// The journal's `Slot::failures` when the frames were published.
    failures: u64,
    /// Needed to lead a sync. A receipt that is kept for long has none, since an open file would
    /// keep a deleted section's space.
    file: Option<DirFile>,
}

#[derive(PartialEq, Eq)]
pub enum Synced {
    Done,
    /// This receipt cannot lead the sync: a leader died, or it has no file of the newest section.
    /// Call `commit::renew` under the main lock, and wait again.
    NeedsRenewal,
}

/// Marks the journal as failed for every process, and returns the error to report.
pub(super) fn fail_sync(control: &Control, slot: Slot<'_>, cause: &Error) -> Error {
    slot.mark_sync_failed();
    Error::Poisoned(format!("{} ({cause})", control.sync_failed()))
}

/// Syncs `file`, and publishes that all below `end` is on disk. The caller holds the sync lock.
pub(super) fn lead_sync(control: &Control, slot: Slot<'_>, file: &DirFile, end: u64) -> Result<()> {
    file.sync().map_err(|cause| fail_sync(control, slot, &cause))?;
    slot.raise_durable(end);
    Ok(())
}

impl Receipt {
    /// A receipt, with no file, for all that `journal` has published.
    pub(super) fn new(control: &Control, journal: &Journal) -> Self {
        let slot = control.slot(journal.slot);
        let Tail { salt, next: end, .. } = slot.tail();
        Self {
            id: journal.id,
            slot: journal.slot,
            salt,
            end,
            failures: slot.failures(),
            file: None,
        }
    }

    pub(super) fn up_to(self, end: u64) -> Self {
        Self { end: self.end.min(end), ..self }
    }

    pub(super) fn with_file(self, file: Option<DirFile>) -> Self {
        Self { file, ..self }
    }

    /// The same target, with the file of the section that is now the newest.
    pub(super) fn renewed(&self, file: DirFile, salt: u64) -> Self {
        Self { file: Some(file), salt, ..*self }
    }

    /// One receipt for this write and an `earlier` one to the same journal.
    pub fn and(self, earlier: Option<&Self>) -> Self {
        match earlier {
            Some(earlier) => Self {
                end: self.end.max(earlier.end),
                failures: self.failures.min(earlier.failures),
                ..self
            },
            None => self,
        }
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    /// Whether its frames are on disk, given the journal's `Slot::durable` and `Slot::failures`.
    ///
    /// Every confirmed write rests on this test. `durable >= end` is not enough by itself: a
    /// recovery may cut the frames off, and later writes then carry `durable` past their positions.
    /// So there must have been no recovery from a failed sync since the frames were published.
    ///
    /// `failures` becomes odd at a failure and even at its recovery, so `self.failures | 1` is the
    /// last value before the next recovery. That odd value passes, because a failed sync does not
    /// raise `durable`: if it covers the frames, they were on disk before the failure.
    pub fn is_durable_by(&self, durable: u64, failures: u64) -> bool {
        durable >= self.end && failures <= self.failures | 1
    }

    pub fn is_durable(&self, control: &Control) -> bool {
        matches!(self.outcome(control), Some(Ok(_)))
    }

    /// Whether a sync has failed since its frames were written, so that they may be lost.
    pub fn is_in_doubt(&self, control: &Control) -> bool {
        matches!(self.outcome(control), Some(Err(_)))
    }

    /// None while it is not known yet.
    fn outcome(&self, control: &Control) -> Option<Result<Synced>> {
        let slot = control.slot(self.slot);
        // A recovery changes `failures` before `durable`, so they are read in the other order: a
        // `durable` from after a recovery is never paired with a `failures` from before it.
        let (durable, failures) = (slot.durable(), slot.failures());
        // A close in another thread has unmapped `control`, so those values mean nothing.
        if control.is_closed() {
            None
        } else if self.is_durable_by(durable, failures) {
            Some(Ok(Synced::Done))
        } else if failures != self.failures || failures % 2 == 1 {
            Some(Err(control.sync_failed()))
        } else {
            None
        }
    }

    /// Waits until a leader has synced the frames, or else leads the sync.
    pub fn wait(&self, control: &Control, wait: &Wait<'_>) -> Result<Synced> {
        let slot = control.slot(self.slot);
        let held = slot.sync_lock().acquire_unless(wait, || self.outcome(control).is_some())?;
        if held.as_ref().is_some_and(|held| held.holder_died) {
            slot.set_needs_resync(true);
        }
        // The tail is read before the outcome. A section is synced before it is sealed, so if this
        // tail is a later section's, the outcome below is already known.
        let tail = slot.tail();
        if let Some(outcome) = self.outcome(control) {
            return outcome;
        }
        match &self.file {
            Some(file) if held.is_some() && tail.salt == self.salt && !slot.needs_resync() => {
                lead_sync(control, slot, file, tail.next)?;
                drop(held);
                control.ready().notify();
                Ok(Synced::Done)
            }
            _ => Ok(Synced::NeedsRenewal),
        }
    }
}
