//! Which message is next while none has a priority, a tenant or a block, and so `selection` is not
//! needed. Nothing here records an event or changes a ledger: `Delivery` does that.
//!
//! The order is:
//!
//! 1. A retry whose wait is over is woken, which makes it ready.
//! 2. Ready entries go by position. They have come back, or have waited for their key.
//! 3. Untouched messages go in the order in which they were stored, from the cursor.
//! 4. A delayed message is woken once it is due, after all that was stored before that time.
//!
//! A poison message is outside this order. `state::poison` says when one may go, and `poison_in_turn`
//! which.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use crate::error::{Damage, Result};
use crate::journal::{Found, ITEMS, Journals, Page, Stored};
use crate::ledger::{Entry, KeyHash, Ledger, Token};
use crate::queue::state::lookup::STEP;
use crate::sys::Micros;

/// How many poison messages are tried, if limits hold the first ones back.
const POISON_TRIED: usize = 32;

pub enum Next {
    /// The retry or the delayed message at this position is due.
    Wake(u64),
    /// The entry at this position can be claimed.
    Entry(u64),
    /// The untouched messages of this page, from the cursor on, until `due_before` has one to go
    /// first.
    Untouched(Arc<Page>),
    /// The messages at the cursor cannot be read.
    Damage(Damage),
    Nothing,
}

/// The order for one claim.
#[derive(Default)]
pub struct InOrder {
    /// Entries that are next in a key's line whose front this claim holds. The ledger does not list
    /// them as ready, since no other claim may take them.
    followers: BinaryHeap<Reverse<u64>>,
}

impl InOrder {
    /// What comes next, among the untouched messages below `committed` and the entries below `end`.
    /// The caller acts on it before it asks again.
    #[inline]
    pub fn next(
        &mut self,
        ledger: &Ledger,
        journals: &mut Journals,
        now: Micros,
        (committed, end): (u64, u64),
    ) -> Result<Next> {
        if let Some(position) = due(ledger.first_retry(), now) {
            return Ok(Next::Wake(position));
        }
        let follower = self.followers.peek().map(|follower| follower.0);
        let first = ledger.first_ready().into_iter().chain(follower).min();
        if let Some(position) = first.filter(|&first| first < end) {
            while self.followers.peek() == Some(&Reverse(position)) {
                self.followers.pop();
            }
            return Ok(Next::Entry(position));
        }
        let cursor = ledger.cursor();
        let found = if cursor < committed { journals.read(ITEMS, cursor)? } else { Found::Nothing };
        Ok(match found {
            Found::Page(page) if page.get(page.index_of(cursor)).position < committed => {
                Next::Untouched(page)
            }
            Found::Damage(damage) if damage.positions.start < committed => Next::Damage(damage),
            _ => due(ledger.first_due(), now).map_or(Next::Nothing, Next::Wake),
        })
    }

    /// After the claim `token` has dealt with a message of `key`: lets it take the key's next one
    /// too.
    pub fn follow(&mut self, ledger: &Ledger, key: KeyHash, token: Token) {
        let next = ledger.next_in_line(key).filter(|&next| ledger.can_take(next, token));
        self.followers.extend(next.map(Reverse));
    }
}

/// The position of `timer`, a time and a position, if that time has come by `now`.
pub fn due(timer: Option<(Micros, u64)>, now: Micros) -> Option<u64> {
    timer.filter(|timer| timer.0 <= now).map(|timer| timer.1)
}

/// The delayed message that goes before the untouched `record`: the first that was due by the time
/// `record` was stored. One that lies beyond `record` seems so only if the clock was set back.
/// `first_due` is the ledger's, which spares most records the search.
#[inline]
pub fn due_before(
    (ledger, first_due): (&Ledger, Option<(Micros, u64)>),
    record: &Stored<'_>,
    now: Micros,
) -> Option<u64> {
    let horizon = now.min(record.time);
    due(first_due, horizon)?;
    ledger.due_by(horizon).map(|(position, _)| position).find(|&it| it < record.position)
}

/// While a full disk stops the cursor: a due message that can go out of turn, as it has no key.
pub fn due_without_key(ledger: &Ledger, now: Micros) -> Option<u64> {
    let keyless = |(position, entry): (u64, &Entry)| entry.key.is_none().then_some(position);
    ledger.due_by(now).take(STEP as usize).find_map(keyless)
}

/// The same, for any due message. One with a key may overtake an untouched message of that key that
/// was ready sooner, so it goes only when no held message is left whose settling could make room.
pub fn due_as_last_resort(ledger: &Ledger, now: Micros) -> Option<u64> {
    let is_stuck = ledger.in_flight() == 0;
    ledger.due_by(now).next().filter(|_| is_stuck).map(|(position, _)| position)
}

/// The poison messages to try, each with whether it is out of attempts. The lowest is first, until
/// it has gone past `max_attempts` with no blame. Then each further attempt moves on by one.
pub fn poison_in_turn(ledger: &Ledger, max_attempts: Option<u32>) -> Vec<(u64, bool)> {
    let excess = |position| {
        let attempts = ledger.entry(position)?.attempts;
        attempts.checked_sub(max_attempts?)
    };
    let Some(lowest) = ledger.first_poison() else { return Vec::new() };
    let count = ledger.poison().len();
    let turn = excess(lowest).unwrap_or(0) as usize % count;
    let in_turn = ledger.poison().chain(ledger.poison()).skip(turn).take(count.min(POISON_TRIED));
    in_turn.map(|position| (position, excess(position).is_some())).collect()
}
