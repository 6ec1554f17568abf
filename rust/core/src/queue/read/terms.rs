//! What a reader asks for: its policy, and how much to claim at once.

use crate::control::Seat;
use crate::journal::JournalId;
use crate::ledger::Hold;
use crate::queue::retry::Retry;
use crate::sys::Micros;

/// The most to claim at once. The first message is claimed whatever its size.
#[derive(Clone, Copy)]
pub struct BatchLimit {
    pub items: u64,
    pub bytes: u64,
}

impl BatchLimit {
    pub const ONE: Self = Self { items: 1, bytes: u64::MAX };
    /// Claims nothing, and only finds out whether there is anything.
    pub(super) const PEEK: Self = Self { items: 0, bytes: u64::MAX };
}

#[derive(Clone, Debug)]
pub struct Policy {
    /// How long a message may be held. With None, for as long as its process lives.
    pub lease: Option<Micros>,
    pub retry: Retry,
    /// Whether a dead letter holds up the later messages of its key.
    pub holds_key: bool,
    /// False treats every message as if it had no key.
    pub by_key: bool,
    /// False takes a poison message like any other, for a reader that no message can kill.
    pub quarantines: bool,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            lease: None,
            retry: Retry::default(),
            holds_key: false,
            by_key: true,
            quarantines: true,
        }
    }
}

/// One reader, as the ledger sees it.
pub struct Terms {
    /// Its group.
    pub id: JournalId,
    /// Tells it from the other readers of its process.
    pub number: u64,
    pub policy: Policy,
}

impl Terms {
    /// The terms to store with a claim that is made at `since`.
    pub fn hold(&self, seat: Seat, since: Micros) -> Hold {
        let Policy { retry, holds_key, by_key, .. } = &self.policy;
        Hold {
            seat,
            reader: self.number,
            since,
            max_attempts: retry.attempts,
            holds_key: *holds_key,
            // A reader with no keys and no limit on attempts reads strictly in order. Quarantine
            // would break that order, so its messages never become poison.
            counts_deaths: *by_key || retry.attempts.is_some(),
            quarantined: false,
        }
    }

    pub fn owns(&self, hold: &Hold, seat: Seat) -> bool {
        (hold.seat, hold.reader) == (seat, self.number)
    }
}
