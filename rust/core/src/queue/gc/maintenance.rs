//! One queue's background maintenance, which `scheduler` runs every `TICK`.
//!
//! A run syncs the items, releases closed readers, records the marks, collects garbage if that is
//! due, extends the index, and closes files that other processes have deleted. A queue that nobody writes to is synced
//! and collected thoroughly once, and then left alone for a while. Every wait is strict, so a
//! stalled queue does not keep its thread.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::index::extend_index;
use super::leftovers::lock_and_sweep;
use super::plan::Effort;
use super::run::collect;
use crate::control::{Wait, Word};
use crate::error::{Error, Result};
use crate::journal::{ITEMS, Journals, Role, marks};
use crate::notices;
use crate::queue::store::Store;
use crate::sys::{Access, MILLISECOND, Micros, SECOND, lock_in_turn};

pub const TICK: Micros = 400 * MILLISECOND;
/// The longest that an idle queue goes without a run.
const MAX_REST: Micros = 5 * SECOND;
/// A busy queue's frames carry its marks, so the file `marks` is written only every this many runs.
const MARK_EVERY: u64 = 5;
/// Planning a collection may hold the main lock for one part in this many of the time.
const PLANNING_SHARE: Micros = 50;

/// What one run leaves for the next. Times are on the monotonic clock.
#[derive(Default)]
struct History {
    ticks: u64,
    /// `Maintenance::activity` at the last run.
    activity: (u64, u64),
    /// Nothing has happened since a thorough collection, and nothing more will expire.
    is_at_rest: bool,
    collect_not_before: Micros,
    /// Until then no run is due, unless `activity` changes.
    rests_until: Micros,
    /// The journals' slots, so that `activity` can be read with no lock.
    slots: Vec<u32>,
    last_error: Option<String>,
}

pub struct Maintenance {
    store: Arc<Store>,
    /// Whether the scheduler has a run waiting or under way.
    is_queued: AtomicBool,
    /// Locked for the whole of a run.
    history: Mutex<History>,
}

impl Maintenance {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store, is_queued: false.into(), history: Mutex::default() }
    }

    fn history(&self) -> MutexGuard<'_, History> {
        lock_in_turn(self.store.control().sys(), &self.history)
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for a run that is under way. `Store::stopping` is set, so no later one does anything.
    pub fn wait_until_idle(&self) {
        drop(self.history());
    }

    /// A value that changes with the manifest, and with every append. It needs no lock.
    fn activity(&self, slots: &[u32]) -> (u64, u64) {
        let ends = slots.iter().map(|&slot| self.store.control().slot(slot).tail().next);
        (self.store.control().word(Word::Generation).load(SeqCst), ends.fold(0, u64::wrapping_add))
    }

    fn is_due(&self) -> bool {
        let Ok(history) = self.history.try_lock() else { return true };
        self.store.control().sys().monotonic() >= history.rests_until
            || self.activity(&history.slots) != history.activity
    }

    /// For the scheduler: true if a run is due and none is queued. It must then call `run_queued`.
    pub(super) fn queue_if_due(&self) -> bool {
        self.is_due() && !self.is_queued.swap(true, SeqCst)
    }

    /// Runs once, and logs an error unless the last one was the same.
    pub(super) fn run_queued(&self) {
        match self.run() {
            Ok(()) | Err(Error::Busy(_) | Error::Stalled(_) | Error::Closed) => {}
            // A deleted topic's files are missing on purpose. The next call on it says so.
            Err(Error::Corrupt(_)) if self.store.control().sys().is_gone() => {}
            Err(error) => {
                let text = format!("background upkeep failed: {error}");
                let last = self.history().last_error.replace(text.clone());
                if last.as_ref() != Some(&text) {
                    notices::post(text);
                }
            }
        }
        self.is_queued.store(false, SeqCst);
    }

    pub fn run(&self) -> Result<()> {
        let (store, control) = (&*self.store, self.store.control());
        let (sys, history) = (control.sys(), &mut *self.history());
        let wait = || Wait::strict(sys, TICK).unless_closed(store.stopping());
        history.rests_until = 0;
        let (items, activity, collects, rest) = store.locked(&wait(), |state| {
            // A producer reads no ledger unless a limit needs it to, and collecting would.
            let has_read_a_ledger = state.has_read_a_ledger();
            let journals = state.journals_mut();
            notice_deletion(journals)?;
            // While a collection is under way, its copy may be using the reserve's space.
            if journals.space().is_reserve_short() && !control.gc_lock().is_held() {
                journals.space().refit_reserve();
            }
            history.slots =
                journals.manifest().journals.iter().map(|journal| journal.slot).collect();
            let limits = journals.limits();
            let collects = has_read_a_ledger || limits.max_age.is_some() || limits.is_compacted;
            let items = journals.receipt(ITEMS, u64::MAX);
            Ok((items, self.activity(&history.slots), collects, longest_rest(journals)))
        })?;
        let is_idle = std::mem::replace(&mut history.activity, activity) == activity;
        history.is_at_rest &= is_idle;
        history.ticks += 1;
        // A failed sync is reported at the end, so that the rest is done all the same.
        let synced = store.await_durable(items, &wait());

        let (targets, new_marks) = store.locked(&wait(), |state| {
            state.release_closed_readers()?;
            state.remove_ownerless_groups(None)?;
            Ok((state.journals().sync_targets(), state.journals().unrecorded_marks()))
        })?;
        if is_idle || history.ticks.is_multiple_of(MARK_EVERY) {
            // A missing mark only proves less, so a failure is harmless.
            let _ = marks::write(control, &new_marks);
        }
        if is_idle {
            targets.into_iter().try_for_each(|target| store.await_durable(target, &wait()))?;
        }
        if control.has_leftovers() {
            drop(lock_and_sweep(store, &wait())?);
        }
        let is_collected =
            !collects || history.is_at_rest || self.collect_if_due(history, is_idle, &wait())?;
        extend_index(store, &wait())?;
        if is_idle && is_collected {
            history.rests_until = sys.monotonic() + rest;
        }
        synced
    }

    /// False if it is too soon, or if another process has just collected a queue that is in use.
    fn collect_if_due(
        &self,
        history: &mut History,
        is_idle: bool,
        wait: &Wait<'_>,
    ) -> Result<bool> {
        let (now, collected_at) =
            (self.store.control().sys().monotonic(), self.store.control().word(Word::CollectedAt));
        let is_recent = (0..TICK / 2).contains(&(now - collected_at.load(SeqCst) as Micros));
        if now < history.collect_not_before || is_recent && !is_idle {
            return Ok(false);
        }
        collected_at.store(now as u64, SeqCst);
        let collected =
            collect(&self.store, if is_idle { Effort::Thorough } else { Effort::Routine }, wait)?;
        history.is_at_rest = is_idle && !collected.waits_for_the_clock;
        history.collect_not_before = now + PLANNING_SHARE * collected.planning;
        Ok(true)
    }
}

/// Closes the open files if something else has deleted the newest section, so that the next write
/// fails, and does not go into a file that nobody can find.
fn notice_deletion(journals: &mut Journals) -> Result<()> {
    let items = journals.manifest().journal(ITEMS);
    if journals.control().dir.open(&items.file_name(items.newest()), Access::Read)?.is_none() {
        journals.forget();
        journals.refresh()?;
    }
    Ok(())
}

/// How long maintenance can wait if nobody writes: a fraction of the shortest time limit.
fn longest_rest(journals: &Journals) -> Micros {
    let (control, limits, manifest) = (journals.control(), journals.limits(), journals.manifest());
    // An ephemeral group has to go soon after its owner's death, which nothing notifies.
    let may_be_orphaned = manifest.ledgers().any(|ledger| match ledger.role {
        Role::Group { owner: Some(seat), .. } => seat != control.seat,
        _ => false,
    });
    let spans = [limits.keep, limits.max_age.unwrap_or(0), limits.dedup_window];
    let rest =
        spans.into_iter().filter(|&span| span > 0).fold(MAX_REST, |rest, span| rest.min(span / 8));
    if may_be_orphaned { 0 } else { rest }
}
