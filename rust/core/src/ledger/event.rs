//! The events that a ledger's records hold, and the types in them.
//!
//! They are stored as postcard, so the order of variants and of fields is the format. Names are
//! not.

use serde::{Deserialize, Serialize};

use crate::control::Seat;
use crate::sys::Micros;

/// After this many deaths of its holders, a message is treated as poison.
pub const POISON_DEATHS: u8 = 2;

/// Names one claim: a message, or a batch.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Token(pub u64);

/// The hash of a key. Two keys that collide are merely ordered together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KeyHash(pub std::num::NonZeroU64);

impl KeyHash {
    /// FNV-1a.
    pub fn of(key: &str) -> Self {
        let hash = key.bytes().fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
        });
        Self(hash.try_into().unwrap_or(std::num::NonZeroU64::MIN))
    }
}

/// The hash of a tenant or a kind. Callers choose those, so it is one that resists collisions.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Name(pub u64);

impl Name {
    pub const NONE: Self = Self(0);

    /// BLAKE2b of eight bytes. Empty text is no name.
    pub fn of(text: Option<&str>) -> Self {
        let Some(text) = text.filter(|text| !text.is_empty()) else { return Self::NONE };
        let hash = blake2b_simd::Params::new().hash_length(8).hash(text.as_bytes());
        Self(u64::from_le_bytes(hash.as_bytes().try_into().expect("it has eight bytes")))
    }
}

/// The limits that apply to each of a group's tenants.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TenantLimits {
    /// The most claims in any span of this length.
    pub rate: Option<(u32, Micros)>,
    /// The most messages that are held at once.
    pub concurrency: Option<u32>,
}

/// A tenant's place in the line of its priority: behind the messages below `end`, and then by
/// `order`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    pub end: u64,
    pub order: u64,
}

/// The terms of a claim. They are stored, because any process may find the holder dead or its lease
/// expired, and has to apply them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    pub seat: Seat,
    pub reader: u64,
    pub since: Micros,
    pub max_attempts: Option<u32>,
    /// Whether a dead letter holds up its key.
    pub holds_key: bool,
    /// Whether the holder's death counts towards `POISON_DEATHS`.
    pub counts_deaths: bool,
    /// The claim is of a poison message, and its process holds nothing else.
    pub quarantined: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EntryState {
    /// Ready, or waiting only for its key.
    Queued,
    /// The lease ends on the monotonic clock.
    Held {
        token: Token,
        lease_end: Option<Micros>,
    },
    /// It keeps its place among its key's messages.
    Retrying {
        due: Micros,
    },
    /// It joins its key's messages when it is due, at `Entry::since`.
    Delayed,
    Dead {
        order: u64,
        holds_key: bool,
    },
}

/// A message that has been touched, and is not settled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub key: Option<KeyHash>,
    /// When it was stored, due, or last revived.
    pub since: Micros,
    pub attempts: u32,
    pub deaths: u8,
    pub state: EntryState,
}

impl Entry {
    /// The key in whose line it is.
    pub(super) fn line(&self) -> Option<KeyHash> {
        match self.state {
            EntryState::Delayed | EntryState::Dead { holds_key: false, .. } => None,
            _ => self.key,
        }
    }

    pub fn is_poison(&self) -> bool {
        self.deaths >= POISON_DEATHS
    }

    /// The claim that holds it.
    pub fn token(&self) -> Option<Token> {
        match self.state {
            EntryState::Held { token, .. } => Some(token),
            _ => None,
        }
    }

    /// When it becomes deliverable, if it is waiting for a time.
    pub fn due(&self) -> Option<Micros> {
        match self.state {
            EntryState::Retrying { due } => Some(due),
            EntryState::Delayed => Some(self.since),
            _ => None,
        }
    }

    pub(super) fn with(self, state: EntryState) -> Option<Self> {
        Some(Self { state, ..self })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    /// Nothing from here on has been touched, but for what is ahead of it.
    pub cursor: u64,
    pub next_token: Token,
    pub paused: bool,
    pub has_settled: bool,
    pub acked: u64,
    pub dropped: u64,
    pub dead_lettered: u64,
}

/// What a failure makes of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Retry {
        due: Micros,
    },
    /// Its holder died, or its lease expired. It is queued again at once, with this count of
    /// deaths.
    Orphaned {
        deaths: u8,
    },
    Dead {
        holds_key: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event<'a> {
    /// The first record of every section, and the start of its snapshot.
    Start {
        group: &'a str,
        totals: Totals,
    },
    Open {
        token: Token,
        hold: Hold,
    },
    /// A first claim of consecutive messages at the cursor, which have no key, delay or lease.
    Take {
        token: Token,
        first: u64,
        count: u64,
        since: Micros,
    },
    /// The cursor passes a message that needs an entry.
    Admit {
        position: u64,
        key: Option<KeyHash>,
        since: Micros,
        delayed: bool,
    },
    Claim {
        token: Token,
        position: u64,
        lease_end: Option<Micros>,
    },
    Ack {
        first: u64,
        count: u64,
    },
    /// Settles a message that nobody holds, without counting it.
    Cancel {
        position: u64,
    },
    /// The same, for a limit.
    Drop {
        position: u64,
    },
    /// Moves the cursor on, past `dropped` messages.
    Skip {
        to: u64,
        dropped: u64,
    },
    Release {
        position: u64,
        due: Option<Micros>,
    },
    /// Changes nothing. `Fail` and `Noted` refer to it by its own position.
    Note {
        time: Micros,
        error: &'a str,
        traceback: Option<&'a str>,
    },
    Fail {
        position: u64,
        note: u64,
        outcome: Outcome,
    },
    /// A delay or a retry's wait is over.
    Wake {
        position: u64,
    },
    /// Gives a held message another lease, or another holder.
    Extend {
        position: u64,
        token: Token,
        lease_end: Option<Micros>,
    },
    Pause {
        paused: bool,
    },
    Seek {
        to: u64,
    },
    /// A dead letter starts again.
    Revive {
        position: u64,
        time: Micros,
    },
    /// From now on this group gets `record` for the dead letter at `position`.
    Replace {
        position: u64,
        record: &'a [u8],
    },
    /// What this seat holds at its death is released, and no attempt is counted.
    Forgive {
        seat: Seat,
    },
    /// A message that nobody holds cannot be read, and becomes a dead letter.
    Damaged {
        position: u64,
        note: u64,
        time: Micros,
    },
    // The next four occur in snapshots only.
    Run {
        token: Token,
        first: u64,
        count: u64,
        since: Micros,
    },
    Restore {
        position: u64,
        entry: Entry,
    },
    Noted {
        position: u64,
        note: u64,
    },
    Replaced {
        position: u64,
        event: u64,
    },
    /// As `Take`, for one message, which may be ahead of the cursor.
    Pick {
        token: Token,
        position: u64,
        since: Micros,
    },
    /// As `Admit`, for a message that may be ahead of the cursor.
    Enter {
        position: u64,
        key: Option<KeyHash>,
        since: Micros,
        delayed: bool,
    },
    /// As `Skip`, for positions that may be ahead of the cursor. Nothing is counted.
    Pass {
        first: u64,
        count: u32,
    },
    /// Settles a message that nobody holds, and counts it as expired.
    Expire {
        position: u64,
    },
    Limit {
        limits: TenantLimits,
    },
    /// A held message counts towards its tenant's concurrency, for as long as it is held.
    Count {
        position: u64,
        tenant: Name,
    },
    /// A claim counts towards its tenant's rate.
    Begin {
        tenant: Name,
        time: Micros,
    },
    /// Gives a tenant a ticket, or takes it back.
    Turn {
        priority: i8,
        tenant: Name,
        ticket: Option<Ticket>,
    },
    // These two occur in snapshots only.
    Ahead {
        first: u64,
        bitmap: &'a [u8],
    },
    Expired {
        count: u64,
    },
    /// Names the group's pass over the queue, until the next `Seek`.
    Epoch {
        epoch: u64,
    },
}

impl<'a> Event<'a> {
    pub fn decode(record: &'a [u8]) -> Option<Self> {
        postcard::from_bytes(record).ok()
    }

    pub fn encode(&self, scratch: &mut Vec<u8>) {
        scratch.clear();
        postcard::to_io(self, scratch).expect("a vector grows");
    }
}
