//! A lock between processes: one word, which holds its holder's seat, or zero.
//!
//! Taking a free lock costs no system call. A waiter takes the lock over from a holder that has
//! died, and never from one that is only slow or stopped.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::wait::describe_stall;
use super::{Control, EventCount, Seat, Wait, WaitKey};
use crate::error::{Error, Result};
use crate::notices;
use crate::sys::{MILLISECOND, Micros, Slept, unpoisoned};

/// Spinning outlasts an append that has first to read the events of other processes.
const SPINS: u32 = 400;
/// A release wakes every waiter. Those that lose the race back off, or with many workers the
/// wake-ups would cost more than the work. Meanwhile the winner has no events of others to read.
const FIRST_BACKOFF: Micros = MILLISECOND;
const MAX_BACKOFF: Micros = 2 * MILLISECOND;
/// How long a waiter sleeps before it asks whether the holder is alive.
const PROBE_AFTER: Micros = 15 * MILLISECOND;

#[derive(Clone, Copy)]
pub struct Lock<'a> {
    control: &'a Control,
    index: usize,
    word: &'a AtomicU64,
    event: EventCount<'a>,
}

/// One hold of a lock, as a waiter saw it. Any release changes the key.
#[derive(Clone, Copy)]
pub(super) struct Sighting {
    holder: Seat,
    key: WaitKey,
    since: Micros,
    is_logged: bool,
}

pub struct LockGuard<'a> {
    lock: Lock<'a>,
    /// The lock was taken over from a dead process, which may have left its work half done.
    pub holder_died: bool,
}

impl<'a> Lock<'a> {
    /// Takes two words: the holder, then the event count.
    pub(super) fn new(control: &'a Control, index: usize) -> Self {
        Self {
            control,
            index,
            word: control.memory.word(index),
            event: control.event_count(index + 1),
        }
    }

    /// Whether anyone holds it, alive or dead.
    pub fn is_held(self) -> bool {
        self.word.load(SeqCst) != 0
    }

    /// Swaps the holder `from`, zero or a dead seat, for this process's seat.
    fn take(self, from: u64) -> Result<Option<LockGuard<'a>>> {
        let Control { holders, closed, seat, .. } = self.control;
        holders.fetch_add(1, SeqCst);
        let closed = closed.load(SeqCst);
        if !closed && self.word.compare_exchange(from, seat.0, SeqCst, SeqCst).is_ok() {
            return Ok(Some(LockGuard { lock: self, holder_died: from != 0 }));
        }
        holders.fetch_sub(1, SeqCst);
        if closed { Err(Error::Closed) } else { Ok(None) }
    }

    /// Takes the lock if it is free or its holder is dead.
    pub fn try_acquire(self) -> Result<Option<LockGuard<'a>>> {
        match self.word.load(SeqCst) {
            holder if holder != 0 && self.control.is_alive(Seat(holder))? => Ok(None),
            holder => self.take(holder),
        }
    }

    pub fn acquire(self, wait: &Wait<'_>) -> Result<LockGuard<'a>> {
        for _ in 0..SPINS {
            // Only a hint; `take` decides.
            if self.word.load(Relaxed) == 0
                && let Some(held) = self.take(0)?
            {
                return Ok(held);
            }
            std::hint::spin_loop();
        }
        Ok(self.wait_for(wait, FIRST_BACKOFF, || false)?.expect("only `needless` gives up"))
    }

    /// Waits for the lock, or until `needless` holds, which is checked at each release.
    pub fn acquire_unless(
        self,
        wait: &Wait<'_>,
        needless: impl Fn() -> bool,
    ) -> Result<Option<LockGuard<'a>>> {
        self.wait_for(wait, 0, needless)
    }

    /// Waits until the present holder, if there is one, has let go or died. It takes nothing.
    pub fn await_release(self, wait: &Wait<'_>) -> Result<()> {
        let (key, holder) = (self.event.prepare_wait(), Seat(self.word.load(SeqCst)));
        while holder.0 != 0 && self.event.prepare_wait() == key && self.control.is_alive(holder)? {
            if holder != self.control.seat && self.is_stalled(holder) {
                wait.end_if_overdue(holder.pid())?;
            }
            wait.sleep(self.event, key, PROBE_AFTER)?;
        }
        Ok(())
    }

    /// The slow path. It sleeps until a release, and after `PROBE_AFTER` without one asks whether
    /// the holder is alive. A strict wait ends at its deadline; any other only on a stalled holder.
    fn wait_for(
        self,
        wait: &Wait<'_>,
        mut backoff: Micros,
        needless: impl Fn() -> bool,
    ) -> Result<Option<LockGuard<'a>>> {
        let mut key = None;
        loop {
            if needless() {
                return Ok(None);
            }
            if let Some(held) = self.take(0)? {
                return Ok(Some(held));
            }
            // A key is good for one sleep, and the lock is tried again between taking and using it.
            let Some(taken) = key.take() else {
                key = Some(self.event.prepare_wait());
                continue;
            };
            let timeout = if wait.is_strict() { wait.left().min(PROBE_AFTER) } else { PROBE_AFTER };
            if wait.sleep(self.event, taken, timeout)? == Slept::Woken {
                if backoff > 0 && !wait.is_strict() && self.word.load(Relaxed) != 0 {
                    wait.pause(backoff)?;
                    backoff = MAX_BACKOFF.min(2 * backoff);
                }
            } else if let Some(held) = self.try_acquire()? {
                return Ok(Some(held));
            }
            let holder = Seat(self.word.load(SeqCst));
            if holder.0 == 0 {
                continue;
            }
            let is_stalled = holder != self.control.seat && self.is_stalled(holder);
            if wait.is_strict() {
                if wait.is_over() {
                    return Err(Error::Busy(holder.pid()));
                }
            } else if is_stalled {
                wait.end_if_overdue(holder.pid())?;
            }
        }
    }

    /// Whether `holder` has had the lock for `Wait::STALL` without a release. That is logged once.
    ///
    /// What was seen is kept for the process, so that it adds up over short waits, such as polls.
    fn is_stalled(self, holder: Seat) -> bool {
        let (key, now) = (self.event.prepare_wait(), self.control.sys().monotonic());
        let mut sightings = unpoisoned(&self.control.sightings);
        let new = Sighting { holder, key, since: now, is_logged: false };
        let seen = sightings.entry(self.index).or_insert(new);
        if (seen.holder, seen.key) != (holder, key) {
            *seen = new;
        }
        let is_stalled = now - seen.since >= Wait::STALL;
        if is_stalled && !std::mem::replace(&mut seen.is_logged, true) {
            notices::post(describe_stall(self.control.sys(), holder.pid()));
        }
        is_stalled
    }
}

impl Drop for LockGuard<'_> {
    fn drop(&mut self) {
        let Lock { control, word, event, .. } = self.lock;
        word.store(0, SeqCst);
        event.notify();
        control.holders.fetch_sub(1, SeqCst);
    }
}
