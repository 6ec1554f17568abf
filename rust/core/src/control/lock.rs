//! A lock that is a word naming its holder's seat. It is taken over from the dead, never from the
//! slow or the stopped.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::wait::describe_stall;
use super::{Bell, Control, Seat, Ticket, Wait};
use crate::error::{Error, Result};
use crate::notices;
use crate::sys::{MILLISECOND, Micros, Slept, unpoisoned};

/// About as long as an append takes.
const SPINS: u32 = 150;
/// A release wakes every sleeper. Those who come too late stand back for a while, or with many
/// workers the wake-ups would cost more than the work.
const FIRST_BACKOFF: Micros = 100;
const MAX_BACKOFF: Micros = 2 * MILLISECOND;
/// How long a waiter sleeps before it asks whether the holder is alive.
const PROBE_AFTER: Micros = 15 * MILLISECOND;

#[derive(Clone, Copy)]
pub struct Lock<'a> {
    control: &'a Control,
    index: usize,
    word: &'a AtomicU64,
    bell: Bell<'a>,
}

/// One hold of a lock, as a waiter saw it. Any release changes the ticket.
#[derive(Clone, Copy)]
pub(super) struct Sighting {
    holder: Seat,
    ticket: Ticket,
    since: Micros,
    is_logged: bool,
}

pub struct Held<'a> {
    lock: Lock<'a>,
    /// Its last holder died with it.
    pub inherited: bool,
}

impl<'a> Lock<'a> {
    /// Takes two words: the holder, then the bell.
    pub(super) fn new(control: &'a Control, index: usize) -> Self {
        Self {
            control,
            index,
            word: control.memory.word(index),
            bell: Bell::new(control, index + 1),
        }
    }

    /// By anyone, alive or not.
    pub fn is_held(self) -> bool {
        self.word.load(SeqCst) != 0
    }

    fn take(self, from: u64) -> Result<Option<Held<'a>>> {
        let Control { holders, closed, seat, .. } = self.control;
        holders.fetch_add(1, SeqCst);
        let closed = closed.load(SeqCst);
        if !closed && self.word.compare_exchange(from, seat.0, SeqCst, SeqCst).is_ok() {
            return Ok(Some(Held { lock: self, inherited: from != 0 }));
        }
        holders.fetch_sub(1, SeqCst);
        if closed { Err(Error::Closed) } else { Ok(None) }
    }

    /// None if a live process has it.
    pub fn try_acquire(self) -> Result<Option<Held<'a>>> {
        match self.word.load(SeqCst) {
            holder if holder != 0 && self.control.is_alive(Seat(holder))? => Ok(None),
            holder => self.take(holder),
        }
    }

    pub fn acquire(self, wait: &Wait<'_>) -> Result<Held<'a>> {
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
    ) -> Result<Option<Held<'a>>> {
        self.wait_for(wait, 0, needless)
    }

    fn wait_for(
        self,
        wait: &Wait<'_>,
        mut backoff: Micros,
        needless: impl Fn() -> bool,
    ) -> Result<Option<Held<'a>>> {
        let mut ticket = None;
        loop {
            if needless() {
                return Ok(None);
            }
            if let Some(held) = self.take(0)? {
                return Ok(Some(held));
            }
            let Some(taken) = ticket.take() else {
                ticket = Some(self.bell.ticket());
                continue;
            };
            let nap = if wait.is_strict() { wait.left().min(PROBE_AFTER) } else { PROBE_AFTER };
            if wait.sleep(self.bell, taken, nap)? == Slept::Woken {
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
        let (ticket, now) = (self.bell.ticket(), self.control.sys().monotonic());
        let mut sightings = unpoisoned(&self.control.sightings);
        let new = Sighting { holder, ticket, since: now, is_logged: false };
        let seen = sightings.entry(self.index).or_insert(new);
        if (seen.holder, seen.ticket) != (holder, ticket) {
            *seen = new;
        }
        let is_stalled = now - seen.since >= Wait::STALL;
        if is_stalled && !std::mem::replace(&mut seen.is_logged, true) {
            notices::post(describe_stall(self.control.sys(), holder.pid()));
        }
        is_stalled
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        let Lock { control, word, bell, .. } = self.lock;
        word.store(0, SeqCst);
        bell.ring();
        control.holders.fetch_sub(1, SeqCst);
    }
}
