//! A seat: the identity of one process in one queue.
//!
//! The operating system holds the seat for the process (`Sys::take_seat`) and frees it at the
//! process's death. So whether a holder is alive has an exact answer, with no heartbeat.

use serde::{Deserialize, Serialize};

use crate::error::{Damage, Result};
use crate::sys::{CONTROL, Dir, PID_BITS, SEATS};

/// A number that is never reused, followed by `PID_BITS` bits of the process's PID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Seat(pub u64);

impl Seat {
    /// That of a loan, which no process holds.
    pub const NOBODY: Self = Self(0);

    /// Where the numbering starts at a cold open. It is random, because a ledger may still name
    /// seats from before.
    pub(super) fn first_number(random: u64) -> u64 {
        1 + random % (1 << 39)
    }

    pub(super) fn take(dir: &Dir, number: u64) -> Result<Self> {
        let seat = number << PID_BITS | (u64::from(dir.sys.pid()) % (1 << PID_BITS));
        match SEATS.contains(&seat) && dir.checked("lock", dir.sys.take_seat(seat))? {
            true => Ok(Self(seat)),
            false => Err(Damage::to_file(dir.path(CONTROL), "it names no free seat").into()),
        }
    }

    /// The PID that the process sees itself as having.
    pub fn pid(self) -> u32 {
        (self.0 % (1 << PID_BITS)) as u32
    }
}
