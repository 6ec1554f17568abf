//! What a reader asks for: its policy, and how much to claim at once.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::control::Seat;
use crate::journal::JournalId;
use crate::ledger::{Hold, Name};
use crate::queue::item::Item;
use crate::queue::retry::Retry;
use crate::selection::Scope;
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
    /// Whether it asks before it claims a message of a kind that it has not allowed. Such a reader
    /// receives through `Reader::take`.
    pub asks: bool,
    /// Whether its claims are loans, which need a lease.
    pub lends: bool,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            lease: None,
            retry: Retry::default(),
            holds_key: false,
            by_key: true,
            quarantines: true,
            asks: false,
            lends: false,
        }
    }
}

/// The messages of one kind. Those that have none are of the empty kind.
#[derive(Clone, Copy, Debug)]
pub struct Kinds<'a> {
    pub kind: &'a str,
    /// Only those of this tenant, or with none. By default, all.
    pub tenant: Option<Option<&'a str>>,
}

impl Kinds<'_> {
    pub(super) fn has(&self, item: &Item<'_>) -> bool {
        item.kind().unwrap_or_default() == self.kind
            && self.tenant.is_none_or(|it| it == item.tenant)
    }

    pub(super) fn scope(&self) -> Scope {
        let kind = Name::of(Some(self.kind));
        self.tenant.map_or(Scope::Kind(kind), |tenant| Scope::KindOfTenant(kind, Name::of(tenant)))
    }
}

/// One reader, as the ledger sees it.
pub struct Terms {
    /// Its group.
    pub id: JournalId,
    /// Tells it from the other readers of its process.
    pub number: u64,
    pub policy: Policy,
    /// The arguments of `Reader::bound`, or `u64::MAX`. They change only while the process's state
    /// is locked, so `Relaxed` is enough.
    pub partitions: AtomicU64,
    pub end: AtomicU64,
}

impl Terms {
    /// It claims nothing from this position on.
    pub fn end(&self) -> u64 {
        self.end.load(Relaxed)
    }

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

    /// The key of its lanes in `Lookahead`.
    pub fn lanes(&self) -> Option<u64> {
        self.policy.asks.then_some(self.number)
    }

    pub fn owns(&self, hold: &Hold, seat: Seat) -> bool {
        (hold.seat, hold.reader) == (seat, self.number)
    }
}
