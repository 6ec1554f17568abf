//! A lock that is a word naming its holder's seat. It is taken over from the dead, never from the
//! slow or the stopped.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::{Bell, Control, Seat, Wait};
use crate::error::{Error, Result};
use crate::sys::{MILLISECOND, Micros, Slept};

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
    word: &'a AtomicU64,
    bell: Bell<'a>,
}

pub struct Held<'a> {
    lock: Lock<'a>,
    /// Its last holder died with it.
    pub inherited: bool,
}

impl<'a> Lock<'a> {
    /// Takes two words: the holder, then the bell.
    pub(super) fn new(control: &'a Control, index: usize) -> Self {
        Self { control, word: control.memory.word(index), bell: Bell::new(control, index + 1) }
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
        let sys = self.control.sys();
        let mut ticket = None;
        let mut moved_at = None;
        let mut has_logged = false;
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
                moved_at = None;
                if backoff > 0 && !wait.is_strict() && self.word.load(Relaxed) != 0 {
                    wait.pause(backoff)?;
                    backoff = MAX_BACKOFF.min(2 * backoff);
                }
            } else if let Some(held) = self.try_acquire()? {
                return Ok(Some(held));
            }
            let holder = Seat(self.word.load(SeqCst));
            let still_for = sys.monotonic() - *moved_at.get_or_insert_with(|| sys.monotonic());
            if holder.0 == 0 {
                continue;
            }
            if wait.is_strict() {
                if wait.is_over() {
                    return Err(Error::Busy(holder.pid()));
                }
            } else if still_for >= Wait::STALL && holder != self.control.seat {
                wait.report_stall(holder.pid(), &mut has_logged)?;
            }
        }
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        let Lock { control, word, bell } = self.lock;
        word.store(0, SeqCst);
        bell.ring();
        control.holders.fetch_sub(1, SeqCst);
    }
}
