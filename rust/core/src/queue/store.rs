//! `Store`: a process's `State`, and the ways to work on it under the main lock.
//!
//! The main lock excludes other processes and this one's other threads. No code of the program's
//! runs while it is held, and a long job gives it up between steps.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicI64, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};

use rustc_hash::FxHashMap;

use super::state::State;
use crate::control::{Control, Wait, WaitOptions, Word};
use crate::error::{Error, Result};
use crate::journal::{ITEMS, JournalId, Journals, Receipt, Synced, commit};
use crate::sys::{MILLISECOND, Micros, Semaphore, lock_in_turn, unpoisoned};

/// The pause between two steps of a long job: long enough for a waiter to wake and take the lock.
const BETWEEN_STEPS: Micros = 50;
/// How many of a process's threads wait on `ready` for one group. A notification wakes them all.
const MOST_WAITERS: usize = 8;
const NO_FIXED_CLOCK: Micros = Micros::MIN;

/// Copies of the stored options that a producer reads before it has the lock. Each is used by
/// itself, so `Relaxed` is enough.
#[derive(Default)]
struct Hints {
    /// One more than the generation of the manifest that they come from, or zero.
    generation: AtomicU64,
    /// `max_item_bytes`, or zero if every write has to be checked under the lock.
    free_item_bytes: AtomicU64,
    compression: AtomicI32,
}

pub struct Store {
    control: Arc<Control>,
    state: Mutex<State>,
    hints: Hints,
    fixed_clock: AtomicI64,
    /// Set when the process's last handle closes. It ends the waits of background threads.
    stopping: AtomicBool,
    /// The items' `Slot::durable` and `Slot::failures` at the close, for a writer that is still
    /// waiting for its sync when `control` is unmapped.
    last_seen: Mutex<Option<(u64, u64)>>,
    waiters: Mutex<FxHashMap<JournalId, Arc<Semaphore>>>,
}

impl Store {
    pub fn new(journals: Journals) -> Self {
        Self {
            control: Arc::clone(journals.control()),
            state: Mutex::new(State::new(journals)),
            hints: Hints::default(),
            fixed_clock: NO_FIXED_CLOCK.into(),
            stopping: false.into(),
            last_seen: Mutex::default(),
            waiters: Mutex::default(),
        }
    }

    pub fn control(&self) -> &Control {
        &self.control
    }

    pub fn stopping(&self) -> &AtomicBool {
        &self.stopping
    }

    /// Whose permit a thread takes before it waits for a message of the group `id`.
    pub fn waiters(&self, id: JournalId) -> Arc<Semaphore> {
        let mut waiters = unpoisoned(&self.waiters);
        if !waiters.contains_key(&id) {
            waiters.retain(|_, semaphore| Arc::strong_count(semaphore) > 1);
        }
        Arc::clone(waiters.entry(id).or_insert_with(|| Semaphore::new(MOST_WAITERS)))
    }

    /// The wall clock, unless a test has fixed it.
    pub fn now(&self) -> Micros {
        match self.fixed_clock.load(Relaxed) {
            NO_FIXED_CLOCK => self.control.sys().wall(),
            fixed => fixed,
        }
    }

    pub fn fix_clock(&self, now: Micros) {
        self.fixed_clock.store(now, Relaxed);
        self.control.notify_waiters();
    }

    /// The largest value that can be stored without checking for room. None if the hint is out of
    /// date.
    pub fn free_item_bytes(&self) -> Option<u64> {
        let generation = self.control.word(Word::Generation).load(SeqCst);
        let is_current = self.hints.generation.load(SeqCst) == generation + 1;
        is_current.then(|| self.hints.free_item_bytes.load(Relaxed))
    }

    pub fn compression(&self) -> Option<i32> {
        Some(self.hints.compression.load(Relaxed)).filter(|&level| level != 0)
    }

    fn update_hints(&self, journals: &Journals) {
        let generation = journals.generation().map_or(0, |generation| generation + 1);
        if self.hints.generation.load(Relaxed) != generation {
            let limits = journals.limits();
            let is_checked = limits.binds_producers() || limits.is_complete;
            let free = if is_checked { 0 } else { limits.max_item_bytes };
            self.hints.free_item_bytes.store(free, Relaxed);
            self.hints.compression.store(limits.compression.unwrap_or(0), Relaxed);
            self.hints.generation.store(generation, SeqCst);
        }
    }

    /// The state without the main lock, for the parts that belong to this process alone.
    pub fn private_state(&self) -> MutexGuard<'_, State> {
        lock_in_turn(self.control.sys(), &self.state).unwrap_or_else(|poisoned| {
            // A panic may have left the caches half changed.
            let mut state = poisoned.into_inner();
            state.forget();
            self.state.clear_poison();
            state
        })
    }

    /// A wait that lasts as long as the locks change hands, and gives up on a stalled holder.
    pub fn unless_stalled<'a>(&'a self, wait_options: WaitOptions<'a>) -> Wait<'a> {
        Wait::new(
            self.control.sys(),
            WaitOptions { timeout: WaitOptions::NO_WAIT.timeout, ..wait_options },
        )
    }

    /// Repeats `attempt` for as long as it fails with `Busy`, and `wait` allows.
    pub fn retry_while_busy<T>(
        &self,
        wait: &Wait<'_>,
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let (mut busy_since, mut has_logged) = (None, false);
        loop {
            match attempt() {
                Err(Error::Busy(pid)) if !wait.is_strict() => {
                    let now = self.control.sys().monotonic();
                    if now - *busy_since.get_or_insert(now) >= Wait::STALL {
                        wait.report_stall(pid, &mut has_logged)?;
                    }
                    wait.pause(MILLISECOND)?;
                }
                result => return result,
            }
        }
    }

    /// Runs `step` under the main lock, with the state brought up to date. A step that fails with
    /// `Busy` is run again, after the lock has been given up.
    pub fn locked<T>(
        &self,
        wait: &Wait<'_>,
        mut step: impl FnMut(&mut State) -> Result<T>,
    ) -> Result<T> {
        self.retry_while_busy(wait, || {
            let _held = self.control.main_lock().acquire(wait)?;
            // Checked under the lock, so that nothing is claimed or stored after a close has
            // released the readers and flushed.
            wait.check_open()?;
            let mut state = self.private_state();
            state.refresh(self.now())?;
            let result = step(&mut state);
            self.update_hints(state.journals());
            result
        })
    }

    /// Pauses between two steps, so that others get the lock.
    pub fn give_way(&self, wait: &Wait<'_>) -> Result<()> {
        wait.pause(BETWEEN_STEPS)
    }

    /// For a job too long for one hold of the lock: runs `step` until it has a result.
    pub fn in_steps<T>(
        &self,
        wait: &Wait<'_>,
        mut step: impl FnMut(&mut State) -> Result<Option<T>>,
    ) -> Result<T> {
        loop {
            match self.locked(wait, &mut step)? {
                Some(done) => return Ok(done),
                None => self.give_way(wait)?,
            }
        }
    }

    /// Returns once all that `receipt` covers is on disk. The caller may hold no lock but the GC
    /// lock.
    pub fn await_durable(&self, mut receipt: Receipt, wait: &Wait<'_>) -> Result<()> {
        loop {
            let renewed = match receipt.wait(&self.control, wait) {
                Ok(Synced::Done) => return Ok(()),
                Ok(Synced::NeedsRenewal) => {
                    self.locked(wait, |state| commit::renew(state.journals_mut(), &receipt))
                }
                Err(error) => Err(error),
            };
            receipt = match renewed {
                Ok(renewed) => renewed,
                Err(error) => {
                    // Another thread may have closed the queue, after it synced this very write.
                    let last_seen = *unpoisoned(&self.last_seen);
                    let covers = |(durable, failures)| receipt.is_durable_by(durable, failures);
                    let is_durable = receipt.id == ITEMS && last_seen.is_some_and(covers);
                    return if is_durable { Ok(()) } else { Err(error) };
                }
            };
        }
    }

    /// Releases what these closed readers hold. If that fails, background maintenance tries again.
    pub fn release_readers(
        &self,
        readers: impl IntoIterator<Item = (JournalId, u64)>,
        wait_options: WaitOptions<'_>,
    ) {
        let has_any = self.private_state().add_closed_readers(readers);
        if has_any {
            let _ = self.locked(&self.unless_stalled(wait_options), State::release_closed_readers);
        }
    }

    /// Gives up the seat and unmaps `control`. Every later use fails with `Closed`.
    pub fn close(&self) {
        let items = self.control.slot(0);
        *unpoisoned(&self.last_seen) = Some((items.durable(), items.failures()));
        self.control.close();
    }
}
