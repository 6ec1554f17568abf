//! One process's share of a queue, and the ways to work under its locks.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicI64, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};

use super::janitor::Janitor;
use super::state::State;
use super::watcher::Roster;
use crate::control::{Control, Patience, Wait, Word};
use crate::error::{Error, Result};
use crate::journal::{ITEMS, Journals, Receipt, Synced};
use crate::sys::{MILLISECOND, Micros, lock_in_turn};

/// Between two steps of a long job, long enough for a sleeper to wake and take the lock.
const GIVE_WAY: Micros = 50;
const NO_FIXED_CLOCK: Micros = Micros::MIN;

/// Stored options that a producer wants before it has the lock. Each stands alone, so is `Relaxed`.
#[derive(Default)]
struct Hints {
    /// One more than the manifest's generation.
    generation: AtomicU64,
    /// Zero while a limit binds producers.
    free_item_bytes: AtomicU64,
    compression: AtomicI32,
}

pub struct Store {
    pub control: Arc<Control>,
    state: Mutex<State>,
    hints: Hints,
    fixed_clock: AtomicI64,
    /// The open handles. Once it is zero it stays so.
    pub users: AtomicUsize,
    pub stopping: AtomicBool,
    /// The items' durable mark and failure count, for a writer whom the close overtakes.
    pub last_seen: Mutex<Option<(u64, u64)>>,
    pub janitor: Janitor,
    pub roster: Mutex<Roster>,
}

impl Store {
    pub fn new(journals: Journals) -> Self {
        Self {
            control: Arc::clone(&journals.control),
            state: Mutex::new(State::new(journals)),
            hints: Hints::default(),
            fixed_clock: NO_FIXED_CLOCK.into(),
            users: 1.into(),
            stopping: false.into(),
            last_seen: Mutex::default(),
            janitor: Janitor::default(),
            roster: Mutex::default(),
        }
    }

    pub fn now(&self) -> Micros {
        match self.fixed_clock.load(Relaxed) {
            NO_FIXED_CLOCK => self.control.sys().wall(),
            fixed => fixed,
        }
    }

    pub fn fix_clock(&self, now: Micros) {
        self.fixed_clock.store(now, Relaxed);
        self.control.rouse();
    }

    /// The largest value that can be stored without asking for room. None if that is not known.
    pub fn free_item_bytes(&self) -> Option<u64> {
        let generation = self.control.word(Word::Generation).load(SeqCst);
        let is_current = self.hints.generation.load(Relaxed) == generation + 1;
        is_current.then(|| self.hints.free_item_bytes.load(Relaxed))
    }

    pub fn compression(&self) -> Option<i32> {
        Some(self.hints.compression.load(Relaxed)).filter(|&level| level != 0)
    }

    fn update_hints(&self, journals: &Journals) {
        let generation = journals.generation().map_or(0, |generation| generation + 1);
        if self.hints.generation.load(Relaxed) != generation {
            let limits = &journals.limits;
            let free = if limits.bind_producers() { 0 } else { limits.max_item_bytes };
            self.hints.free_item_bytes.store(free, Relaxed);
            self.hints.compression.store(limits.compression.unwrap_or(0), Relaxed);
            self.hints.generation.store(generation, Relaxed);
        }
    }

    /// Without the main lock, only what belongs to this process may be touched.
    pub fn private_state(&self) -> MutexGuard<'_, State> {
        lock_in_turn(self.control.sys(), &self.state).unwrap_or_else(|poisoned| {
            let mut state = poisoned.into_inner();
            state.forget();
            self.state.clear_poison();
            state
        })
    }

    /// Waits as long as the locks move, and gives up on a process that is stopped.
    pub fn unless_stalled<'a>(&'a self, patience: Patience<'a>) -> Wait<'a> {
        Wait::new(self.control.sys(), Patience { timeout: Patience::NONE.timeout, ..patience })
    }

    /// Repeats `attempt` for as long as it gives up on a busy process, and `wait` allows.
    pub fn patiently<T>(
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

    /// Runs `step` under the main lock, with the state brought up to date. If it fails with `Busy`
    /// it is run again.
    pub fn locked<T>(
        &self,
        wait: &Wait<'_>,
        mut step: impl FnMut(&mut State) -> Result<T>,
    ) -> Result<T> {
        self.patiently(wait, || {
            let _held = self.control.main_lock().acquire(wait)?;
            // Under the lock, so that nothing is claimed or stored behind a close's back.
            wait.check_open()?;
            let mut state = self.private_state();
            state.refresh(self.now())?;
            let result = step(&mut state);
            self.update_hints(&state.journals);
            result
        })
    }

    pub fn give_way(&self, wait: &Wait<'_>) -> Result<()> {
        wait.pause(GIVE_WAY)
    }

    /// A job too long for one hold of the lock: runs `step` until it has a result.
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

    /// Returns once all that `receipt` covers is on disk. No lock may be held, but the chores'.
    pub fn await_durable(&self, mut receipt: Receipt, wait: &Wait<'_>) -> Result<()> {
        loop {
            let renewed = match receipt.wait(&self.control, wait) {
                Ok(Synced::Done) => return Ok(()),
                Ok(Synced::Doubted) => self.locked(wait, |state| state.journals.renew(&receipt)),
                Err(error) => Err(error),
            };
            receipt = match renewed {
                Ok(renewed) => renewed,
                Err(error) => {
                    let last_seen = *crate::sys::unpoisoned(&self.last_seen);
                    let is_kept = |(durable, failures)| receipt.is_kept_by(durable, failures);
                    let is_durable = receipt.id == ITEMS && last_seen.is_some_and(is_kept);
                    return if is_durable { Ok(()) } else { Err(error) };
                }
            };
        }
    }
}
