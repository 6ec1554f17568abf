//! Who has the queue open. The kernel keeps the answer, and corrects it at a death.
//!
//! Every open process holds a shared `flock` on the directory, and one byte of the file `lock`:
//! its seat. Byte 0 is the door, which lets one process at a time open or close; its holder also
//! locks the byte at its PID, so that a waiter can name it.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Control, Wait};
use crate::error::{Damage, Error, Result};
use crate::sys::{Dir, DirLock, MILLISECOND, Micros};

const DOOR: u64 = 0;
/// Linux's PIDs fit. The PID is only for messages; the number above it makes the seat unique.
const PID_BITS: u32 = 22;
const SOLE_USE_AFTER: Micros = 300 * MILLISECOND;
const PIDS: Range<u64> = 1..1 << PID_BITS;
const SEATS: Range<u64> = 1 << PID_BITS..1 << 62;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Seat(pub u64);

impl Seat {
    /// Random, because a ledger may still name seats from before a cold open.
    pub(super) fn first_number(random: u64) -> u64 {
        1 + random % (1 << 39)
    }

    pub(super) fn take(dir: &Dir, number: u64) -> Result<Self> {
        let seat = number << PID_BITS | (u64::from(dir.sys.pid()) % (1 << PID_BITS));
        match SEATS.contains(&seat) && dir.checked("lock", dir.sys.lock_byte(seat, true))? {
            true => Ok(Self(seat)),
            false => Err(Damage::to_file(dir.path(super::CONTROL), "it names no free seat").into()),
        }
    }

    /// The PID that the process sees itself as having.
    pub fn pid(self) -> u32 {
        (self.0 % (1 << PID_BITS)) as u32
    }
}

impl Control {
    fn other_seat_in(&self, range: Range<u64>) -> Result<Option<u64>> {
        match self.sys().locked_byte(range) {
            Err(_) if self.closed.load(super::SeqCst) => Err(Error::Closed),
            result => self.dir.checked("probe the seats of", result),
        }
    }

    pub fn is_alive(&self, seat: Seat) -> Result<bool> {
        Ok(seat == self.seat
            || SEATS.contains(&seat.0) && self.other_seat_in(seat.0..seat.0 + 1)?.is_some())
    }

    pub fn live_seats(&self) -> Result<Vec<Seat>> {
        let mut seats = vec![self.seat];
        let mut unsearched = vec![SEATS];
        while let Some(range) = unsearched.pop() {
            if !range.is_empty()
                && let Some(seat) = self.other_seat_in(range.clone())?
            {
                seats.push(Seat(seat));
                unsearched.extend([range.start..seat, seat + 1..range.end]);
            }
        }
        seats.sort();
        Ok(seats)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Entry {
    /// Nobody else has the queue open.
    Cold,
    Warm,
}

pub struct Door<'a>(&'a Dir);

impl<'a> Door<'a> {
    pub fn acquire(dir: &'a Dir, wait: &Wait<'_>) -> Result<Self> {
        let mut pause = MILLISECOND / 4;
        let (started, mut has_logged) = (dir.sys.monotonic(), false);
        while !dir.checked("lock", dir.sys.lock_byte(DOOR, true))? {
            if wait.is_strict() && wait.is_over() {
                return Err(Error::Busy(0));
            }
            if !wait.is_strict() && dir.sys.monotonic() - started >= Wait::STALL {
                let holder = dir.checked("probe the seats of", dir.sys.locked_byte(PIDS))?;
                wait.report_stall(holder.unwrap_or(0) as u32, &mut has_logged)?;
            }
            wait.pause(pause)?;
            pause = (pause * 2).min(10 * MILLISECOND);
        }
        let door = Self(dir);
        dir.checked("lock", dir.sys.lock_byte(door.name_byte(), true))?;
        Ok(door)
    }

    fn name_byte(&self) -> u64 {
        u64::from(self.0.sys.pid()).clamp(PIDS.start, PIDS.end - 2)
    }

    fn lock_dir(&self, lock: DirLock) -> Result<bool> {
        self.0.checked("lock", self.0.sys.lock_dir(lock))
    }

    /// After a cold entry the directory is ours alone, until `share`.
    pub fn enter(&self, wait: &Wait<'_>) -> Result<Entry> {
        let Self(dir) = self;
        let (started, mut tries) = (dir.sys.monotonic(), 0);
        // A dying process loses its two locks one after the other, so neither alone proves much.
        loop {
            // Nor does the time for which this process was stopped.
            let waited = (dir.sys.monotonic() - started).min(tries * 50 * MILLISECOND);
            tries += 1;
            if self.lock_dir(DirLock::Exclusive)? {
                return Ok(Entry::Cold);
            }
            let is_shared = self.lock_dir(DirLock::Shared)?;
            if !is_shared && waited > SOLE_USE_AFTER {
                return Err(Error::Unsupported(format!(
                    "the queue {} is in the sole use of stowq.pure or of a repair; open it when \
                     that has finished",
                    dir.shown()
                )));
            }
            if is_shared && dir.checked("probe the seats of", dir.sys.locked_byte(SEATS))?.is_some()
            {
                return Ok(Entry::Warm);
            }
            if waited > Wait::STALL {
                let reason = "it was deleted while a process had the queue open";
                return Err(Damage::to_file(dir.path(super::LOCK), reason).into());
            }
            wait.pause(MILLISECOND)?;
        }
    }

    pub fn share(&self) -> Result<()> {
        match self.lock_dir(DirLock::Shared)? {
            true => Ok(()),
            false => {
                Err(Error::Unsupported(format!("the queue {} is in sole use", self.0.shown())))
            }
        }
    }

    /// Whether this process is the last. If it is not, it has left.
    pub fn leave(&self) -> Result<bool> {
        self.lock_dir(DirLock::Exclusive)
    }
}

impl Drop for Door<'_> {
    fn drop(&mut self) {
        let _ = self.0.sys.lock_byte(self.name_byte(), false);
        let _ = self.0.sys.lock_byte(DOOR, false);
    }
}
