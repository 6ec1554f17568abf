//! Group commit: one waiter syncs for all, in every thread and process.
//!
//! A failed sync is never repeated, because Linux then calls the pages clean, and a second sync
//! would succeed without having written them. It poisons the journal until `mend` rewrites them.

use std::sync::Arc;

use super::{ITEMS, JournalId, Journals};
use crate::control::{Control, Held, Slot, Tail, Wait};
use crate::error::{Error, Result};
use crate::sys::{DirFile, MILLISECOND, Micros};

/// How long the main lock is held while waiting for a sync's leader, who may be stopped.
const WAIT_FOR_LEADER: Micros = 500 * MILLISECOND;

/// What a writer needs in order to wait, without the main lock, until its frames are on disk.
#[derive(Clone)]
pub struct Receipt {
    pub id: JournalId,
    slot: u32,
    salt: u64,
    end: u64,
    failures: u64,
    /// Without it, it pins no section, and has to be renewed before it can lead a sync.
    file: Option<DirFile>,
}

#[derive(PartialEq, Eq)]
pub enum Synced {
    Done,
    /// A leader died, or the receipt has no file. Call `Journals::renew`, and ask again.
    Doubted,
}

impl Control {
    pub(crate) fn poisoned(&self) -> Error {
        Error::Poisoned(format!(
            "a sync of the queue {} failed, so its latest writes may or may not be stored. Open \
             the queue again to recover it, and repeat them with a dedup_id",
            self.dir.shown()
        ))
    }

    pub(super) fn poison(&self, slot: Slot<'_>, cause: &Error) -> Error {
        slot.poison();
        Error::Poisoned(format!("{} ({cause})", self.poisoned()))
    }
}

fn lead(control: &Control, slot: Slot<'_>, file: &DirFile, end: u64) -> Result<()> {
    file.sync().map_err(|cause| control.poison(slot, &cause))?;
    slot.raise_durable(end);
    Ok(())
}

impl Receipt {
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

    /// Whether its frames are on disk, given the journal's durable mark and failure count.
    pub fn is_kept_by(&self, durable: u64, failures: u64) -> bool {
        durable >= self.end && failures <= self.failures | 1
    }

    pub fn is_kept(&self, control: &Control) -> bool {
        matches!(self.outcome(control), Some(Ok(_)))
    }

    /// Whether a sync has failed since its frames were written, so that they may be lost.
    pub fn is_in_doubt(&self, control: &Control) -> bool {
        matches!(self.outcome(control), Some(Err(_)))
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    fn outcome(&self, control: &Control) -> Option<Result<Synced>> {
        let slot = control.slot(self.slot);
        // In this order: a mending that cuts frames changes `failures` before `durable`.
        let (durable, failures) = (slot.durable(), slot.failures());
        // After a close in another thread the words are no longer the queue's.
        if control.is_closed() {
            None
        } else if self.is_kept_by(durable, failures) {
            Some(Ok(Synced::Done))
        } else if failures != self.failures || failures % 2 == 1 {
            Some(Err(control.poisoned()))
        } else {
            None
        }
    }

    pub fn wait(&self, control: &Control, wait: &Wait<'_>) -> Result<Synced> {
        let slot = control.slot(self.slot);
        let held = slot.sync_lock().acquire_unless(wait, || self.outcome(control).is_some())?;
        if held.as_ref().is_some_and(|held| held.inherited) {
            slot.set_doubted(true);
        }
        // Before the outcome: once the tail is another section's, this one is durable.
        let tail = slot.tail();
        if let Some(outcome) = self.outcome(control) {
            return outcome;
        }
        match &self.file {
            Some(file) if held.is_some() && tail.salt == self.salt && !slot.is_doubted() => {
                lead(control, slot, file, tail.next)?;
                drop(held);
                control.ready().ring();
                Ok(Synced::Done)
            }
            _ => Ok(Synced::Doubted),
        }
    }
}

impl Journals {
    /// For all that has been published. It has no file, so it can be kept for long.
    pub fn promise(&self, id: JournalId) -> Receipt {
        let index = self.manifest.journal(id).slot;
        let slot = self.control.slot(index);
        let Tail { salt, next: end, .. } = slot.tail();
        Receipt { id, slot: index, salt, end, failures: slot.failures(), file: None }
    }

    /// One for each journal that has something to sync.
    pub fn promises(&self) -> Vec<Receipt> {
        let promises = self.manifest.journals.iter().map(|journal| self.promise(journal.id));
        promises.filter(|promise| !promise.is_kept(&self.control)).collect()
    }

    /// For all that has been published below `end`.
    pub fn receipt(&mut self, id: JournalId, end: u64) -> Receipt {
        let mut receipt = self.promise(id);
        receipt.end = receipt.end.min(end);
        if !receipt.is_kept(&self.control) {
            // If the file does not open, `renew` says why.
            receipt.file = self.newest_file(id).ok();
        }
        receipt
    }

    /// A receipt for the items that a sync keeps readers from, who got as far as `committed`.
    pub fn held_back(&mut self, committed: u64) -> Option<Receipt> {
        let tail = self.tail(ITEMS);
        let is_held_back = committed < tail.next && !self.is_poisoned(ITEMS);
        is_held_back.then(|| self.receipt(ITEMS, tail.gated_end))
    }

    /// The same receipt, fit to lead a sync.
    pub fn renew(&mut self, earlier: &Receipt) -> Result<Receipt> {
        let Some(journal) = self.manifest.find(earlier.id) else {
            return Ok(self.receipt(ITEMS, 0));
        };
        if self.control.slot(journal.slot).is_doubted() {
            self.sync(earlier.id)?;
        }
        let file = Some(self.newest_file(earlier.id)?);
        Ok(Receipt { file, salt: self.tail(earlier.id).salt, ..*earlier })
    }

    pub(super) fn sync_lock<'a>(&self, control: &'a Control, id: JournalId) -> Result<Held<'a>> {
        let slot = control.slot(self.manifest.journal(id).slot);
        let held = slot.sync_lock().acquire(&Wait::strict(control.sys(), WAIT_FOR_LEADER))?;
        if held.inherited {
            slot.set_doubted(true);
        }
        Ok(held)
    }

    /// Puts the journal on disk while everyone else waits. Not for the hot path.
    pub fn sync(&mut self, id: JournalId) -> Result<()> {
        let slot = self.control.slot(self.manifest.journal(id).slot);
        if slot.durable() >= slot.tail().next { Ok(()) } else { self.sync_file(id) }
    }

    fn sync_file(&mut self, id: JournalId) -> Result<()> {
        let control = Arc::clone(&self.control);
        let held = self.sync_lock(&control, id)?;
        let slot = control.slot(self.manifest.journal(id).slot);
        if slot.is_poisoned() {
            return Err(control.poisoned());
        }
        match slot.is_doubted() {
            true => self.mend_holding(id, &held)?,
            false => lead(&control, slot, &self.newest_file(id)?, slot.tail().next)?,
        }
        control.ready().ring();
        Ok(())
    }

    /// Cuts the newest section at its tail, so that nothing past it can come back to life.
    #[cold]
    pub(super) fn cut_at_tail(&mut self, id: JournalId) -> Result<()> {
        let file = self.newest_file(id)?;
        let slot = self.control.slot(self.manifest.journal(id).slot);
        let mut tail = slot.tail();
        // On a copy-on-write file system a cut within a block takes a new one.
        self.spending(|| file.truncate(tail.offset))?;
        tail.prepared = tail.offset;
        slot.publish(&tail);
        self.sync_file(id)?;
        self.control.slot(self.manifest.journal(id).slot).set_littered(false);
        Ok(())
    }

    #[inline]
    pub fn clear_litter(&mut self, id: JournalId) -> Result<()> {
        match self.control.slot(self.manifest.journal(id).slot).is_littered() {
            true => self.cut_at_tail(id),
            false => Ok(()),
        }
    }

    /// The error for a failed write. It is `cause` only if the write will never be delivered.
    pub(super) fn undo_write(&mut self, id: JournalId, cause: Error) -> Error {
        match self.cut_at_tail(id) {
            Ok(()) => cause,
            // Another's sync is slow, and the next append finishes this first. Only items lie in
            // prepared space, where zeros could complete a frame, so only they must wait for that.
            Err(busy @ Error::Busy(_)) if id == ITEMS => busy,
            Err(Error::Busy(_)) => cause,
            Err(_) => {
                self.control.poison(self.control.slot(self.manifest.journal(id).slot), &cause)
            }
        }
    }
}
