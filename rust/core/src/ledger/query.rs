//! Questions about the state.

use std::ops::Range;

use super::{Entry, Hold, KeyHash, Ledger, SeatLoad, Standing, Token, Totals};
use crate::control::Seat;
use crate::journal::MAX_POSITION;
use crate::sys::Micros;

/// Two sorted sequences as one.
fn merged(a: impl Iterator<Item = u64>, b: impl Iterator<Item = u64>) -> impl Iterator<Item = u64> {
    let (mut a, mut b) = (a.peekable(), b.peekable());
    std::iter::from_fn(move || match (a.peek(), b.peek()) {
        (Some(from_a), Some(from_b)) if from_b < from_a => b.next(),
        (Some(_), _) => a.next(),
        (None, _) => b.next(),
    })
}

impl Ledger {
    pub fn totals(&self) -> &Totals {
        &self.totals
    }

    pub fn cursor(&self) -> u64 {
        self.totals.cursor
    }

    pub fn is_untouched(&self, position: u64) -> bool {
        (self.totals.cursor..MAX_POSITION).contains(&position) && !self.ahead.contains(&position)
    }

    /// Positions in `range` that the cursor will pass over.
    pub fn ahead_in(&self, range: Range<u64>) -> u64 {
        if range.is_empty() { 0 } else { self.ahead.range(range).count() as u64 }
    }

    pub fn ahead_count(&self) -> u64 {
        self.ahead.len() as u64
    }

    pub fn first_ahead(&self) -> Option<u64> {
        self.ahead.first().copied()
    }

    pub fn entry(&self, position: u64) -> Option<Entry> {
        if let Some((_, run)) = self.run_at(position) {
            let standing = Standing::Held { token: run.token, lease_end: None };
            return Some(Entry { key: None, since: run.since, attempts: 1, deaths: 0, standing });
        }
        [&self.open, &self.delayed, &self.dead].iter().find_map(|map| map.get(position)).copied()
    }

    pub fn first_ready(&self) -> Option<u64> {
        self.ready.first().copied()
    }

    pub fn first_suspect(&self) -> Option<u64> {
        self.suspects.first().copied()
    }

    pub fn suspects(&self) -> impl ExactSizeIterator<Item = u64> {
        self.suspects.iter().copied()
    }

    /// The delayed entries that are due by `now`, soonest first.
    pub fn due_by(&self, now: Micros) -> impl Iterator<Item = (u64, &Entry)> {
        self.dues.range(..=(now, u64::MAX)).map(|&(_, at)| (at, &self.delayed[at]))
    }

    pub fn ready_count(&self) -> u64 {
        self.ready.len() as u64
    }

    /// Each is a time, and a position.
    pub fn first_retry(&self) -> Option<(Micros, u64)> {
        self.retries.first().copied()
    }

    pub fn first_due(&self) -> Option<(Micros, u64)> {
        self.dues.first().copied()
    }

    pub fn first_lease(&self) -> Option<(Micros, u64)> {
        self.leases.first().copied()
    }

    pub fn oldest_dead(&self) -> Option<u64> {
        self.deaths.first().map(|&(_, position)| position)
    }

    /// The first message of `key` that is not held.
    pub fn next_in_line(&self, key: KeyHash) -> Option<u64> {
        let line = self.lines.get(&key)?;
        line.positions.get(line.held).copied()
    }

    /// Whether it is queued, and whatever is before it in its line belongs to the claim `token`.
    pub fn can_claim(&self, position: u64, token: Token) -> bool {
        let Some(entry) = self.open.get(position) else { return false };
        entry.standing == Standing::Queued
            && entry.key.is_none_or(|key| {
                let front = self.lines[&key].positions[0];
                let is_ours = || self.open.get(front).and_then(Entry::token) == Some(token);
                self.next_in_line(key) == Some(position) && (front == position || is_ours())
            })
    }

    /// The held messages after the held message `position` in its line.
    pub fn held_followers(&self, position: u64) -> Vec<u64> {
        let entry = self.open.get(position).filter(|entry| entry.token().is_some());
        let Some(line) = entry.and_then(|entry| self.lines.get(&entry.key?)) else {
            return Vec::new();
        };
        let held = line.positions.range(..line.held).rev();
        let mut followers: Vec<u64> =
            held.copied().take_while(|&other| other != position).collect();
        followers.reverse();
        followers
    }

    pub fn hold(&self, token: Token) -> Option<&Hold> {
        self.holds.get(&token).map(|(hold, _)| hold)
    }

    /// The first position in `range` that the claim `token` does not have.
    pub fn first_not_held(&self, range: Range<u64>, token: Token) -> Option<u64> {
        let mut position = range.start;
        while position < range.end {
            position = match self.run_at(position) {
                Some((_, run)) if run.token == token => run.end,
                None if self.open.get(position).and_then(Entry::token) == Some(token) => {
                    position + 1
                }
                _ => return Some(position),
            };
        }
        None
    }

    /// The messages of the claims that are `wanted`, by position.
    pub fn held_where(&self, wanted: impl Fn(&Hold) -> bool) -> Vec<(Range<u64>, Token)> {
        let runs = self.runs.iter().map(|(&first, run)| (first..run.end, run.token));
        let singles = self.held.iter().filter_map(|&at| Some((at..at + 1, self.open[at].token()?)));
        let mut held: Vec<_> =
            runs.chain(singles).filter(|(_, token)| wanted(&self.holds[token].0)).collect();
        held.sort_by_key(|(range, _)| range.start);
        held
    }

    pub fn seats(&self) -> &[SeatLoad] {
        &self.seats
    }

    pub fn is_forgiven(&self, seat: Seat) -> bool {
        self.forgiven.contains(&seat)
    }

    /// The entries that are neither held nor dead, from `start` on.
    pub fn waiting_from(&self, start: u64) -> impl Iterator<Item = u64> {
        merged(self.unheld_from(start).map(|(at, _)| at), self.delayed.positions_from(start))
    }

    pub fn waiting(&self) -> impl Iterator<Item = u64> {
        self.waiting_from(0)
    }

    /// The entries that are queued or wait for a retry, from `start` on.
    pub fn unheld_from(&self, start: u64) -> impl Iterator<Item = (u64, &Entry)> {
        self.open.iter_from(start).filter(|(_, entry)| entry.token().is_none())
    }

    pub fn dead_from(&self, start: u64) -> impl Iterator<Item = (u64, &Entry)> {
        self.dead.iter_from(start)
    }

    /// Every position that is in a run or has an entry, in no order.
    pub fn touched(&self) -> impl Iterator<Item = u64> {
        let entries = [&self.open, &self.delayed, &self.dead]
            .into_iter()
            .flat_map(|map| map.positions_from(0));
        entries.chain(self.runs.iter().flat_map(|(&first, run)| first..run.end))
    }

    /// No position below this is held or waiting.
    pub fn floor(&self) -> u64 {
        let firsts = [
            self.open.positions_from(0).next(),
            self.delayed.positions_from(0).next(),
            self.runs.keys().next().copied(),
        ];
        firsts.into_iter().flatten().fold(self.totals.cursor, u64::min)
    }

    pub fn in_flight(&self) -> u64 {
        self.in_runs + self.held.len() as u64
    }

    pub fn waiting_count(&self) -> u64 {
        (self.open.len() - self.held.len() + self.delayed.len()) as u64
    }

    pub fn retry_count(&self) -> u64 {
        self.retries.len() as u64
    }

    pub fn dead_count(&self) -> u64 {
        self.dead.len() as u64
    }

    /// Entries whose delay or retry ends after `now`.
    pub fn not_due_count(&self, now: Micros) -> u64 {
        let sets = [&self.retries, &self.dues];
        sets.iter().map(|set| set.len() - set.range(..=(now, u64::MAX)).count()).sum::<usize>()
            as u64
    }

    /// Where the message's failures are stored in the ledger, oldest first.
    pub fn notes_of(&self, position: u64) -> impl Iterator<Item = u64> {
        self.notes.range((position, 0)..=(position, u64::MAX)).map(|&(_, note)| note)
    }

    pub fn replacement_of(&self, position: u64) -> Option<u64> {
        self.replacements.get(&position).copied()
    }

    /// The ledger's own records that a snapshot still refers to, sorted.
    pub fn referenced_events(&self) -> Vec<u64> {
        let notes = self.notes.iter().map(|&(_, note)| note);
        let mut events: Vec<u64> = notes.chain(self.replacements.values().copied()).collect();
        events.sort_unstable();
        events.dedup();
        events
    }
}

impl Entry {
    /// When it becomes deliverable, if it is waiting for a time.
    pub fn due(&self) -> Option<Micros> {
        match self.standing {
            Standing::Retrying { due } => Some(due),
            Standing::Delayed => Some(self.since),
            _ => None,
        }
    }
}
