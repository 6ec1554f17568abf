//! The chores that happen by themselves: syncing, recording marks, pruning, and letting go of
//! files that others have deleted.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::state::State;
use super::store::Store;
use super::tidy::Effort;
use crate::control::{Wait, Word};
use crate::error::{Error, Result};
use crate::journal::{ITEMS, Journals, Role, marks};
use crate::notices;
use crate::sys::{Access, MILLISECOND, Micros, SECOND, lock_in_turn};

pub const TICK: Micros = 400 * MILLISECOND;
const MAX_REST: Micros = 5 * SECOND;
/// A busy queue's frames carry its marks, so they are recorded elsewhere only this seldom.
const MARK_EVERY: u64 = 5;
/// Tidying may hold the lock for one part in this many of the time.
const TIDY_SHARE: Micros = 50;

#[derive(Default)]
struct Memory {
    ticks: u64,
    /// As it was at the last tick.
    pulse: (u64, u64),
    /// Nothing has happened since a thorough tidying, and nothing waits for the clock.
    is_at_rest: bool,
    tidy_not_before: Micros,
    /// Until then there are no chores, unless `pulse` changes.
    rests_until: Micros,
    slots: Vec<u32>,
    last_complaint: Option<String>,
}

#[derive(Default)]
pub struct Janitor {
    pub is_queued: AtomicBool,
    memory: Mutex<Memory>,
}

impl State {
    /// Drops the descriptors if the newest section was deleted behind our back, so that the next
    /// write fails instead of going into a file that nobody can find.
    fn notice_deletion(&mut self) -> Result<()> {
        let Journals { control, manifest, .. } = &self.journals;
        let items = manifest.journal(ITEMS);
        if control.dir.open(&items.file_name(items.newest()), Access::Read)?.is_none() {
            self.journals.forget();
            self.journals.refresh()?;
        }
        Ok(())
    }

    /// How long the chores can wait if nobody writes.
    fn longest_rest(&self) -> Micros {
        let Journals { control, limits, manifest, .. } = &self.journals;
        let may_be_orphaned = manifest.ledgers().any(
            |ledger| matches!(ledger.role, Role::Group { owner: Some(seat), .. } if seat != control.seat),
        );
        let spans = [limits.keep, limits.max_age.unwrap_or(0), limits.dedup_window];
        let rest = spans
            .into_iter()
            .filter(|&span| span > 0)
            .fold(MAX_REST, |rest, span| rest.min(span / 8));
        if may_be_orphaned { 0 } else { rest }
    }
}

impl Store {
    fn janitor_memory(&self) -> MutexGuard<'_, Memory> {
        lock_in_turn(self.control.sys(), &self.janitor.memory)
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// `stopping` is raised, so no new round does anything.
    pub fn wait_for_the_janitor(&self) {
        drop(self.janitor_memory());
    }

    /// Changes with the manifest, and with every append. It needs no lock.
    fn pulse(&self, slots: &[u32]) -> (u64, u64) {
        let ends = slots.iter().map(|&slot| self.control.slot(slot).tail().next);
        (self.control.word(Word::Generation).load(SeqCst), ends.fold(0, u64::wrapping_add))
    }

    pub fn has_chores(&self) -> bool {
        let Ok(memory) = self.janitor.memory.try_lock() else { return true };
        self.control.sys().monotonic() >= memory.rests_until
            || self.pulse(&memory.slots) != memory.pulse
    }

    pub fn do_chores(&self) {
        let complaint = match self.maintain() {
            Ok(()) | Err(Error::Busy(_) | Error::Stalled(_) | Error::Closed) => return,
            Err(error) => format!("background upkeep failed: {error}"),
        };
        let last = self.janitor_memory().last_complaint.replace(complaint.clone());
        if last.as_ref() != Some(&complaint) {
            notices::post(complaint);
        }
    }

    pub fn maintain(&self) -> Result<()> {
        let (sys, memory) = (self.control.sys(), &mut *self.janitor_memory());
        let wait = || Wait::strict(sys, TICK).unless(&self.stopping);
        memory.rests_until = 0;
        let (items, pulse, tidies, rest) = self.locked(&wait(), |state| {
            state.notice_deletion()?;
            // Not while a copy has the reserve's space.
            if state.journals.is_reserve_short() && !self.control.chores_lock().is_held() {
                state.journals.refit_reserve();
            }
            memory.slots =
                state.journals.manifest.journals.iter().map(|journal| journal.slot).collect();
            // A producer folds no ledger unless a limit needs it to.
            let tidies = !state.groups.is_empty() || state.journals.limits.max_age.is_some();
            let items = state.journals.receipt(ITEMS, u64::MAX);
            Ok((items, self.pulse(&memory.slots), tidies, state.longest_rest()))
        })?;
        let is_idle = std::mem::replace(&mut memory.pulse, pulse) == pulse;
        memory.is_at_rest &= is_idle;
        memory.ticks += 1;
        let synced = self.await_durable(items, &wait());

        let (promises, new_marks) = self.locked(&wait(), |state| {
            state.release_the_closed()?;
            state.remove_ownerless_groups(None)?;
            Ok((state.journals.promises(), state.journals.new_marks()))
        })?;
        if is_idle || memory.ticks.is_multiple_of(MARK_EVERY) {
            // A mark is only evidence.
            let _ = marks::write(&self.control, &new_marks);
        }
        if is_idle {
            promises.into_iter().try_for_each(|promise| self.await_durable(promise, &wait()))?;
        }
        let is_tidy = !tidies || memory.is_at_rest || self.tidy_if_due(memory, is_idle, &wait())?;
        if is_idle && is_tidy {
            memory.rests_until = sys.monotonic() + rest;
        }
        synced
    }

    fn tidy_if_due(&self, memory: &mut Memory, is_idle: bool, wait: &Wait<'_>) -> Result<bool> {
        let (now, tidied_at) = (self.control.sys().monotonic(), self.control.word(Word::TidiedAt));
        let others_see_to_it = (0..TICK / 2).contains(&(now - tidied_at.load(SeqCst) as Micros));
        if now < memory.tidy_not_before || others_see_to_it && !is_idle {
            return Ok(false);
        }
        tidied_at.store(now as u64, SeqCst);
        let tidied = self.tidy(if is_idle { Effort::Thorough } else { Effort::Routine }, wait)?;
        memory.is_at_rest = is_idle && !tidied.waits_for_the_clock;
        memory.tidy_not_before = now + TIDY_SHARE * tidied.planning;
        Ok(true)
    }
}
