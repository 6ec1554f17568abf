//! Who holds which message, in one group: a state machine that is fed events.
//!
//! It does no I/O and reads no clock, so every process that applies the same events has the same
//! state. That state is a cursor and its exceptions:
//!
//! - A position below the cursor is settled, unless it is in a run or has an entry.
//! - A position from the cursor on is untouched, unless it is in `ahead`. Then the same holds.
//! - A key's entries form a line. The held ones are at its front, and only the first can be ready.
//! - Entries change only through `put_at`, which keeps the indexes, lines and claims in step.

mod event;
mod position_map;
mod tenants;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use rustc_hash::FxHashMap;

pub use event::{
    Entry, EntryState, Event, Hold, KeyHash, Name, Outcome, POISON_DEATHS, TenantLimits, Token,
    Totals,
};
pub use tenants::Tenants;

use self::position_map::PositionMap;
use crate::control::Seat;
use crate::journal::MAX_POSITION;
use crate::position_set::PositionSet;
use crate::shrink::Shrink;
use crate::sys::Micros;

/// A message keeps its first failure and its latest, up to this many.
const MAX_NOTES: usize = 100;
/// Seats are forgiven just before they are killed, so only the latest matter.
const MAX_FORGIVEN: usize = 256;
/// This many changes are kept beside one for each ready entry, which is what missing some costs.
const MAX_CHANGES: usize = 4096;
/// What a message that has failed once adds to the weight.
pub const FAILED_ENTRY_WEIGHT: u64 = 32 + 12;

/// Consecutive held messages of one claim, at their first attempt and with no key or lease. A batch
/// of plain messages is one run, whatever its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Run {
    end: u64,
    token: Token,
    since: Micros,
}

/// One key's entries, in the order of their delivery. The first `held` of them are held.
#[derive(Debug, Default, PartialEq, Eq)]
struct KeyLine {
    positions: VecDeque<u64>,
    held: usize,
}

/// A seat that has open claims.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SeatLoad {
    pub seat: Seat,
    claims: u64,
    /// It holds a poison message in quarantine, and may take nothing else.
    pub quarantined: bool,
}

/// Something that can make a message next sooner than a `Selection` expects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// The entry at this position became ready.
    Ready(u64),
    /// The tenant fell below its concurrency.
    Freed(Name),
    /// The tenants' limits were set.
    Limits,
}

/// The latest changes, which are numbered. None is kept until somebody asks for that.
#[derive(Debug, Default)]
struct Changes {
    are_kept: bool,
    first: u64,
    latest: VecDeque<Change>,
}

impl Changes {
    /// Skips a number, so that whoever follows them finds that some were missed.
    fn broken(&self) -> Self {
        let first = self.first + self.latest.len() as u64 + 1;
        Self { are_kept: self.are_kept, first, latest: VecDeque::new() }
    }
}

#[derive(Debug, Default)]
pub struct Ledger {
    totals: Totals,
    expired: u64,
    /// Zero until somebody asks for one, and again after a seek.
    epoch: u64,
    /// The positions beyond the cursor that have been touched.
    ahead: PositionSet,
    tenants: Tenants,
    changes: Changes,
    /// By first position.
    runs: BTreeMap<u64, Run>,
    /// The number of messages in `runs`.
    in_runs: u64,

    // The entries. They are in three maps, so that a scan of one kind never steps over a million of
    // another. `open` has those that are queued, held or retrying.
    open: PositionMap<Entry>,
    delayed: PositionMap<Entry>,
    dead: PositionMap<Entry>,

    // Indexes of the entries. `ready` and `poison` have the queued ones that are first in their
    // lines. The pairs are a time, or the order of dead-lettering, and a position.
    ready: BTreeSet<u64>,
    poison: BTreeSet<u64>,
    held: BTreeSet<u64>,
    retries: BTreeSet<(Micros, u64)>,
    dues: BTreeSet<(Micros, u64)>,
    leases: BTreeSet<(Micros, u64)>,
    deaths: BTreeSet<(u64, u64)>,
    lines: FxHashMap<KeyHash, KeyLine>,
    /// How many entries, but for the delayed, wait for their first attempt.
    untried: u64,

    /// Each claim, and how many messages it still has.
    holds: FxHashMap<Token, (Hold, u64)>,
    /// Claims that the event being applied may have emptied.
    emptied: Vec<Token>,
    seats: Vec<SeatLoad>,
    forgiven: VecDeque<Seat>,

    // Texts and bodies stay on disk. These map a message to the events that have them.
    notes: BTreeSet<(u64, u64)>,
    replacements: BTreeMap<u64, u64>,

    /// An event may have given a waiting reader something to do, or an earlier time to wake.
    wakes_readers: bool,
}

impl Ledger {
    pub fn starting_at(cursor: u64) -> Self {
        Self { totals: Totals { cursor, ..Totals::default() }, ..Self::default() }
    }

    // Applying events.

    /// Applies the event that is stored at `at`. None means that it does not fit the state, which
    /// is then of no further use.
    #[must_use]
    pub fn apply(&mut self, event: &Event<'_>, at: u64) -> Option<()> {
        match *event {
            Event::Start { totals, .. } => {
                let counts =
                    [totals.cursor, totals.next_token.0, totals.acked, totals.dead_lettered];
                ensure(counts.iter().all(|&count| count < MAX_POSITION))?;
                *self = Self { totals, changes: self.changes.broken(), ..Self::default() };
            }
            Event::Open { token, hold } => {
                ensure(token.0 < MAX_POSITION && self.holds.insert(token, (hold, 0)).is_none())?;
                self.totals.next_token = self.totals.next_token.max(Token(token.0 + 1));
                match self.seats.iter_mut().find(|load| load.seat == hold.seat) {
                    Some(load) => {
                        (load.claims, load.quarantined) =
                            (load.claims + 1, load.quarantined | hold.quarantined)
                    }
                    None => self.seats.push(SeatLoad {
                        seat: hold.seat,
                        claims: 1,
                        quarantined: hold.quarantined,
                    }),
                }
            }
            Event::Take { token, first, count, since } => {
                ensure(first >= self.totals.cursor)?;
                self.add_run(token, first, count, since)?;
                self.advance(first + count);
            }
            Event::Admit { position, key, since, delayed } => {
                self.add_entry(position, key, since, delayed)?;
                self.advance(position + 1);
            }
            Event::Claim { token, position, lease_end } => {
                ensure(self.holds.contains_key(&token) && self.can_claim(position, token))?;
                let mut entry = self.open[position];
                entry.attempts = entry.attempts.saturating_add(1);
                self.put(position, entry.with(EntryState::Held { token, lease_end }));
            }
            Event::Ack { first, count } => self.ack(first, first.checked_add(count)?)?,
            Event::Cancel { position } => self.settle_unheld(position)?,
            Event::Drop { position } => {
                self.settle_unheld(position)?;
                self.totals.dropped = self.totals.dropped.saturating_add(1);
            }
            Event::Skip { to, dropped } => {
                ensure((self.totals.cursor..MAX_POSITION).contains(&to))?;
                self.totals.dropped = self.totals.dropped.saturating_add(dropped);
                self.totals.has_settled |= dropped > 0;
                self.advance(to);
            }
            Event::Release { position, due } => {
                self.release_followers(position)?;
                self.release(position, due)?;
            }
            Event::Note { .. } => {}
            Event::Fail { position, note, outcome } => self.fail(position, note, outcome)?,
            Event::Wake { position } => {
                let entry = self.entry(position)?;
                ensure(matches!(entry.state, EntryState::Delayed | EntryState::Retrying { .. }))?;
                self.put(position, entry.with(EntryState::Queued));
            }
            Event::Extend { position, token, lease_end } => {
                let entry =
                    self.held_entry(position).filter(|_| self.holds.contains_key(&token))?;
                self.put(position, entry.with(EntryState::Held { token, lease_end }));
            }
            Event::Pause { paused } => (self.totals.paused, self.wakes_readers) = (paused, true),
            Event::Seek { to } => self.seek(to)?,
            Event::Revive { position, time } => {
                let key = self.dead.get(position)?.key;
                let entry =
                    Entry { key, since: time, attempts: 0, deaths: 0, state: EntryState::Queued };
                self.forget_notes(position);
                self.put_at(position, Some(entry), true);
            }
            Event::Replace { position, .. } => {
                ensure(self.dead.get(position).is_some())?;
                self.replacements.insert(position, at);
            }
            Event::Forgive { seat } => {
                if self.forgiven.len() == MAX_FORGIVEN {
                    self.forgiven.pop_front();
                }
                self.forgiven.push_back(seat);
            }
            Event::Damaged { position, note, time } => {
                self.dead_letter_damaged(position, note, time)?
            }
            Event::Run { token, first, count, since } => {
                self.add_run(token, first, count, since)?;
                ensure(
                    self.ahead.count_in(first..first + count)
                        == (first + count).saturating_sub(first.max(self.totals.cursor)),
                )?;
            }
            Event::Restore { position, entry } => self.restore(position, entry)?,
            Event::Noted { position, note } => {
                self.entry(position)?;
                self.notes.insert((position, note));
            }
            Event::Replaced { position, event } => {
                self.entry(position)?;
                self.replacements.insert(position, event);
            }
            Event::Pick { token, position, since } => {
                ensure(self.is_untouched(position))?;
                self.add_run(token, position, 1, since)?;
                self.touch(position);
            }
            Event::Enter { position, key, since, delayed } => {
                self.add_entry(position, key, since, delayed)?;
                self.touch(position);
            }
            Event::Pass { first, count } => {
                let end = first.checked_add(count.into()).filter(|&end| end < MAX_POSITION)?;
                self.ahead.insert_range(first.max(self.totals.cursor)..end);
                self.advance(self.totals.cursor);
            }
            Event::Expire { position } => {
                self.settle_unheld(position)?;
                self.expired = self.expired.saturating_add(1);
            }
            Event::Limit { limits } => {
                self.tenants.set_limits(limits)?;
                self.wakes_readers = true;
                self.note_change(Change::Limits);
            }
            Event::Count { position, tenant } => {
                self.held_entry(position)?;
                self.tenants.count(position, tenant)?;
            }
            Event::Begin { tenant, time } => self.tenants.add_start(tenant, time)?,
            Event::Turn { priority, tenant, ticket } => {
                self.tenants.set_ticket(priority, tenant, ticket);
            }
            Event::Ahead { first, bitmap } => {
                ensure(first < MAX_POSITION)?;
                self.ahead.load(first, bitmap)?;
                ensure(self.ahead.first() > Some(self.totals.cursor))?;
            }
            Event::Expired { count } => self.expired = count,
            Event::Epoch { epoch } => self.epoch = epoch,
        }
        self.close_emptied_claims();
        Some(())
    }

    fn held_entry(&self, position: u64) -> Option<Entry> {
        self.entry(position).filter(|entry| entry.token().is_some())
    }

    /// Moves the cursor to `to`, and on over the positions in `ahead` that follow it directly.
    fn advance(&mut self, to: u64) {
        let from = std::mem::replace(&mut self.totals.cursor, to);
        if !self.ahead.is_empty() && (to != from + 1 || self.ahead.contains(to)) {
            self.totals.cursor = self.ahead.next_absent(to);
            self.ahead.remove_below(self.totals.cursor);
        }
    }

    /// Marks one untouched position as touched, and no other.
    fn touch(&mut self, position: u64) {
        match position == self.totals.cursor {
            true => self.advance(position + 1),
            false => self.ahead.insert(position),
        }
    }

    fn add_entry(
        &mut self,
        position: u64,
        key: Option<KeyHash>,
        since: Micros,
        delayed: bool,
    ) -> Option<()> {
        ensure(self.is_untouched(position))?;
        let state = if delayed { EntryState::Delayed } else { EntryState::Queued };
        self.put(position, Some(Entry { key, since, attempts: 0, deaths: 0, state }));
        Some(())
    }

    fn add_run(&mut self, token: Token, first: u64, count: u64, since: Micros) -> Option<()> {
        ensure(first < MAX_POSITION && (1..=u32::MAX.into()).contains(&count))?;
        let end = first + count;
        let maps = [&self.open, &self.delayed, &self.dead];
        ensure(!maps.iter().any(|map| map.has_any(first..end)))?;
        ensure(self.run_at_or_before(end - 1).is_none_or(|(_, run)| run.end <= first))?;
        self.holds.get_mut(&token)?.1 += count;
        self.runs.insert(first, Run { end, token, since });
        self.in_runs += count;
        Some(())
    }

    fn restore(&mut self, position: u64, entry: Entry) -> Option<()> {
        ensure(position < MAX_POSITION && !self.is_untouched(position))?;
        ensure(self.entry(position).is_none())?;
        if let Some(token) = entry.token() {
            let line = entry.key.and_then(|key| self.lines.get(&key));
            ensure(self.holds.contains_key(&token))?;
            ensure(line.is_none_or(|line| line.held == line.positions.len()))?;
        }
        self.put(position, Some(entry));
        Some(())
    }

    fn ack(&mut self, mut position: u64, end: u64) -> Option<()> {
        let first = position;
        while position < end {
            if let Some((_, run)) = self.run_at(position) {
                self.cut_run(position..end.min(run.end));
                self.uncount(position..end.min(run.end));
                position = end.min(run.end);
            } else {
                self.held_entry(position)?;
                self.put(position, None);
                position += 1;
            }
        }
        self.totals.acked += end - first;
        self.totals.has_settled = true;
        Some(())
    }

    fn settle_unheld(&mut self, position: u64) -> Option<()> {
        if self.is_untouched(position) {
            self.touch(position);
            self.totals.has_settled = true;
        } else {
            ensure(self.entry(position)?.token().is_none())?;
            self.put(position, None);
        }
        Some(())
    }

    /// Gives a held message back without counting the attempt.
    fn release(&mut self, position: u64, due: Option<Micros>) -> Option<()> {
        let mut entry = self.held_entry(position)?;
        entry.attempts = entry.attempts.saturating_sub(1);
        self.put(
            position,
            entry.with(due.map_or(EntryState::Queued, |due| EntryState::Retrying { due })),
        );
        Some(())
    }

    /// Releases the held messages behind `position` in its line, which must not be handled before
    /// it.
    fn release_followers(&mut self, position: u64) -> Option<()> {
        let followers = self.held_followers(position);
        followers.into_iter().rev().try_for_each(|follower| self.release(follower, None))
    }

    fn fail(&mut self, position: u64, note: u64, outcome: Outcome) -> Option<()> {
        let mut entry = self.held_entry(position)?;
        if outcome != (Outcome::Dead { holds_key: false }) {
            self.release_followers(position)?;
        }
        entry.state = match outcome {
            Outcome::Retry { due } => EntryState::Retrying { due },
            Outcome::Orphaned { deaths } => {
                entry.deaths = deaths;
                EntryState::Queued
            }
            Outcome::Dead { holds_key } => self.next_dead_letter(holds_key),
        };
        self.put(position, Some(entry));
        self.add_note(position, note);
        Some(())
    }

    fn next_dead_letter(&mut self, holds_key: bool) -> EntryState {
        self.totals.dead_lettered += 1;
        self.totals.has_settled = true;
        EntryState::Dead { order: self.totals.dead_lettered, holds_key }
    }

    fn add_note(&mut self, position: u64, note: u64) {
        self.notes.insert((position, note));
        if self.notes_of(position).count() > MAX_NOTES {
            let second = self.notes_of(position).nth(1).expect("there are many");
            self.notes.remove(&(position, second));
        }
    }

    fn dead_letter_damaged(&mut self, position: u64, note: u64, time: Micros) -> Option<()> {
        let is_new = self.is_untouched(position);
        let fresh =
            Entry { key: None, since: time, attempts: 0, deaths: 0, state: EntryState::Queued };
        let entry = if is_new { fresh } else { self.entry(position)? };
        ensure(entry.state == EntryState::Queued)?;
        let state = self.next_dead_letter(false);
        self.put(position, entry.with(state));
        self.add_note(position, note);
        if is_new {
            self.advance(position + 1);
        }
        Some(())
    }

    /// Forgets all but the held messages, and the dead letters that will not be delivered again.
    fn seek(&mut self, to: u64) -> Option<()> {
        ensure(to < MAX_POSITION)?;
        let mut forgotten: Vec<u64> = self.waiting().collect();
        forgotten.extend(self.dead.positions_from(to));
        forgotten.into_iter().for_each(|position| self.put(position, None));
        let held = self.held_where(|_| true).into_iter();
        self.ahead = held.flat_map(|(range, _)| range.start.max(to)..range.end).collect();
        self.totals.has_settled |= to > self.totals.cursor;
        (self.wakes_readers, self.epoch) = (true, 0);
        self.advance(to);
        Some(())
    }

    // Keeping the entries, their indexes, the lines and the claims' counts in step.

    /// Replaces the entry at `position`. None settles the message. An entry that joins a line goes
    /// to its back, unless `by_position`.
    fn put_at(&mut self, position: u64, new: Option<Entry>, by_position: bool) {
        let old = self.unlink(position);
        if new.is_none_or(|new| new.token().is_none()) {
            self.uncount(position..position + 1);
        }
        let (left, joined) = (old.and_then(|old| old.line()), new.and_then(|new| new.line()));
        if left != joined {
            left.inspect(|&key| self.leave_line(key, position));
            joined.inspect(|&key| self.join_line(key, position, by_position));
        }
        match new {
            Some(entry) => self.link(position, entry),
            None => {
                self.forget_notes(position);
                self.replacements.remove(&position);
                self.totals.has_settled = true;
            }
        }
    }

    fn put(&mut self, position: u64, new: Option<Entry>) {
        self.put_at(position, new, false);
    }

    /// The messages at `positions` are no longer held, and free their tenants' places.
    #[inline]
    fn uncount(&mut self, positions: Range<u64>) {
        while let Some((tenant, was_at_limit)) = self.tenants.uncount(positions.clone()) {
            if was_at_limit {
                self.wakes_readers = true;
                self.note_change(Change::Freed(tenant));
            }
        }
    }

    fn note_change(&mut self, change: Change) {
        let Changes { are_kept: true, first, latest } = &mut self.changes else { return };
        while latest.len() >= MAX_CHANGES + self.ready.len() {
            latest.pop_front();
            *first += 1;
        }
        latest.shrink();
        latest.push_back(change);
    }

    fn forget_notes(&mut self, position: u64) {
        while let Some(&note) = self.notes.range((position, 0)..(position + 1, 0)).next() {
            self.notes.remove(&note);
        }
    }

    /// Takes the entry out of its map or run, and out of the indexes. It stays in its line.
    fn unlink(&mut self, position: u64) -> Option<Entry> {
        if self.run_at(position).is_some() {
            let entry = self.entry(position);
            self.cut_run(position..position + 1);
            return entry;
        }
        let entry = (self.open.remove(position))
            .or_else(|| self.delayed.remove(position))
            .or_else(|| self.dead.remove(position))?;
        self.untried -= u64::from(is_untried(&entry));
        match entry.state {
            EntryState::Queued => self.unmark_ready(position),
            EntryState::Held { token, lease_end } => {
                self.held.remove(&position);
                lease_end.map(|end| self.leases.remove(&(end, position)));
                if let Some(line) = entry.key.and_then(|key| self.lines.get_mut(&key)) {
                    line.held -= 1;
                }
                self.leave_claim(token, 1);
            }
            EntryState::Retrying { due } => _ = self.retries.remove(&(due, position)),
            EntryState::Delayed => _ = self.dues.remove(&(entry.since, position)),
            EntryState::Dead { order, .. } => _ = self.deaths.remove(&(order, position)),
        }
        Some(entry)
    }

    /// Puts the entry into its map and the indexes.
    fn link(&mut self, position: u64, entry: Entry) {
        self.untried += u64::from(is_untried(&entry));
        let mut map = &mut self.open;
        match entry.state {
            EntryState::Queued => {}
            EntryState::Held { token, lease_end } => {
                self.held.insert(position);
                if let Some(end) = lease_end {
                    self.wakes_readers |= self.leases.first().is_none_or(|first| end < first.0);
                    self.leases.insert((end, position));
                }
                if let Some(line) = entry.key.and_then(|key| self.lines.get_mut(&key)) {
                    line.held += 1;
                }
                self.holds.entry(token).and_modify(|(_, count)| *count += 1);
            }
            EntryState::Retrying { due } => {
                self.wakes_readers |= self.retries.insert((due, position))
            }
            EntryState::Delayed => {
                self.wakes_readers |= self.dues.first().is_none_or(|first| entry.since < first.0);
                self.dues.insert((entry.since, position));
                map = &mut self.delayed;
            }
            EntryState::Dead { order, .. } => {
                self.deaths.insert((order, position));
                map = &mut self.dead;
            }
        }
        map.insert(position, entry);
        if entry.line().is_none_or(|key| self.lines[&key].positions[0] == position) {
            self.mark_ready(position, &entry);
        }
    }

    fn mark_ready(&mut self, position: u64, entry: &Entry) {
        if entry.state == EntryState::Queued {
            let set = if entry.is_poison() { &mut self.poison } else { &mut self.ready };
            if set.insert(position) {
                self.wakes_readers = true;
                self.note_change(Change::Ready(position));
            }
        }
    }

    fn unmark_ready(&mut self, position: u64) {
        if !self.ready.remove(&position) {
            self.poison.remove(&position);
        }
    }

    fn join_line(&mut self, key: KeyHash, position: u64, by_position: bool) {
        let line = self.lines.entry(key).or_default();
        let index = match by_position {
            true => place_in(&line.positions, position).max(line.held),
            false => line.positions.len(),
        };
        line.positions.insert(index, position);
        if let Some(&displaced) = line.positions.get(1).filter(|_| index == 0) {
            self.unmark_ready(displaced);
        }
    }

    fn leave_line(&mut self, key: KeyHash, position: u64) {
        let line = &mut self.lines.get_mut(&key).expect("an entry's line exists").positions;
        // A line is in the order of positions, but for messages that were delayed.
        let index = match line[0] == position {
            true => Some(0),
            false => line.binary_search(&position).ok(),
        };
        let index = index.or_else(|| line.iter().position(|&other| other == position));
        line.remove(index.expect("an entry is in its line"));
        match line.front().copied() {
            None => _ = self.lines.remove(&key),
            Some(front) => {
                if let Some(&entry) = self.open.get(front) {
                    self.mark_ready(front, &entry);
                }
            }
        }
    }

    fn run_at(&self, position: u64) -> Option<(u64, Run)> {
        self.run_at_or_before(position).filter(|(_, run)| position < run.end)
    }

    fn run_at_or_before(&self, position: u64) -> Option<(u64, Run)> {
        // The last is the usual answer, and takes no search.
        let last = Some(self.runs.last_key_value()?).filter(|(first, _)| **first <= position);
        let (&first, &run) = last.or_else(|| self.runs.range(..=position).next_back())?;
        Some((first, run))
    }

    /// Takes `range` out of the one run that has all of it.
    fn cut_run(&mut self, range: Range<u64>) {
        let (first, run) = self.run_at(range.start).expect("the caller found the run");
        match first < range.start {
            true => self.runs.insert(first, Run { end: range.start, ..run }),
            false => self.runs.remove(&first),
        };
        if range.end < run.end {
            self.runs.insert(range.end, run);
        }
        self.in_runs -= range.end - range.start;
        self.leave_claim(run.token, range.end - range.start);
    }

    fn leave_claim(&mut self, token: Token, messages: u64) {
        let (_, count) = self.holds.get_mut(&token).expect("a held message has its claim");
        *count -= messages;
        if *count == 0 {
            self.emptied.push(token);
        }
    }

    /// Closes the claims that have no messages left. It is done at the end of an event, because
    /// during one a message may leave its claim and come straight back.
    fn close_emptied_claims(&mut self) {
        while let Some(token) = self.emptied.pop() {
            let Some(&(hold, 0)) = self.holds.get(&token) else { continue };
            self.holds.remove(&token);
            let index = self.seats.iter().position(|load| load.seat == hold.seat);
            let index = index.expect("a claim's seat is listed");
            self.seats[index].claims -= 1;
            self.seats[index].quarantined &= !hold.quarantined;
            if self.seats[index].claims == 0 {
                self.seats.swap_remove(index);
                self.wakes_readers |= hold.quarantined || !self.poison.is_empty();
            }
        }
    }

    // What needs no event, since it changes no answer.

    /// Starts to keep `changes`.
    pub fn keep_changes(&mut self) {
        self.changes.are_kept = true;
    }

    /// Forgets the claims that no longer count towards a rate at `now`.
    pub fn forget_starts(&mut self, now: Micros) {
        self.tenants.forget_starts(now);
    }

    /// Forgets the tickets that no longer put a tenant back.
    pub fn forget_tickets(&mut self) {
        self.tenants.forget_tickets(self.floor());
    }

    // Queries.

    /// Whether an event since `clear_wakeup` calls for waking the waiting readers.
    pub fn wakes_readers(&self) -> bool {
        self.wakes_readers
    }

    pub fn clear_wakeup(&mut self) {
        self.wakes_readers = false;
    }

    pub fn totals(&self) -> &Totals {
        &self.totals
    }

    pub fn cursor(&self) -> u64 {
        self.totals.cursor
    }

    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// How many messages have expired, ever.
    pub fn expired(&self) -> u64 {
        self.expired
    }

    pub fn tenants(&self) -> &Tenants {
        &self.tenants
    }

    /// The numbers of the changes that are kept.
    pub fn changes(&self) -> Range<u64> {
        self.changes.first..self.changes.first + self.changes.latest.len() as u64
    }

    pub fn change(&self, number: u64) -> Change {
        self.changes.latest[(number - self.changes.first) as usize]
    }

    pub fn is_untouched(&self, position: u64) -> bool {
        (self.totals.cursor..MAX_POSITION).contains(&position) && !self.ahead.contains(position)
    }

    /// The first untouched position from `from` on. Nothing need be stored there.
    pub fn next_untouched(&self, from: u64) -> u64 {
        self.ahead.next_absent(from.max(self.totals.cursor))
    }

    /// The first untouched position in `range`, or else its end.
    #[inline]
    pub fn next_untouched_in(&self, range: Range<u64>) -> u64 {
        match range.end.saturating_sub(range.start.max(self.totals.cursor)) {
            0 => range.end,
            1 => range.end - u64::from(!self.ahead.contains(range.end - 1)),
            _ => self.next_untouched(range.start).min(range.end),
        }
    }

    /// The positions beyond the cursor that have been touched. Their messages may be gone.
    pub fn ahead(&self) -> &PositionSet {
        &self.ahead
    }

    /// The entry at `position`. A message in a run gets one made up for it.
    pub fn entry(&self, position: u64) -> Option<Entry> {
        if let Some((_, run)) = self.run_at(position) {
            let state = EntryState::Held { token: run.token, lease_end: None };
            return Some(Entry { key: None, since: run.since, attempts: 1, deaths: 0, state });
        }
        [&self.open, &self.delayed, &self.dead].iter().find_map(|map| map.get(position)).copied()
    }

    pub fn first_ready(&self) -> Option<u64> {
        self.ready.first().copied()
    }

    pub fn ready_from(&self, start: u64) -> Option<u64> {
        self.ready.range(start..).next().copied()
    }

    pub fn is_ready(&self, position: u64) -> bool {
        self.ready.contains(&position)
    }

    pub fn is_queued(&self, position: u64) -> bool {
        self.open.get(position).is_some_and(|entry| entry.state == EntryState::Queued)
    }

    pub fn first_poison(&self) -> Option<u64> {
        self.poison.first().copied()
    }

    pub fn poison(&self) -> impl ExactSizeIterator<Item = u64> {
        self.poison.iter().copied()
    }

    /// The delayed entries that are due by `now`, soonest first.
    pub fn due_by(&self, now: Micros) -> impl Iterator<Item = (u64, &Entry)> {
        self.dues.range(..=(now, u64::MAX)).map(|&(_, at)| (at, &self.delayed[at]))
    }

    pub fn ready_count(&self) -> u64 {
        self.ready.len() as u64
    }

    /// The earliest retry: its time and its position. The next two are alike.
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
        entry.state == EntryState::Queued
            && entry.key.is_none_or(|key| {
                let front = self.lines[&key].positions[0];
                let is_ours = || self.open.get(front).and_then(Entry::token) == Some(token);
                self.next_in_line(key) == Some(position) && (front == position || is_ours())
            })
    }

    /// Whether `token` can claim it, and it is not poison.
    pub fn can_take(&self, position: u64, token: Token) -> bool {
        self.can_claim(position, token) && !self.open[position].is_poison()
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
        self.held_below(u64::MAX, wanted)
    }

    /// The same, up to `end`. It takes no time for those beyond.
    pub fn held_below(&self, end: u64, wanted: impl Fn(&Hold) -> bool) -> Vec<(Range<u64>, Token)> {
        let runs = self.runs.range(..end).map(|(&first, run)| (first..run.end.min(end), run.token));
        let singles = self.held.range(..end);
        let singles = singles.filter_map(|&at| Some((at..at + 1, self.open[at].token()?)));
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

    /// The lowest entry that waits for its first attempt.
    pub fn first_untried(&self) -> Option<u64> {
        // Without the count, it would step over every retry to find none.
        let open = (self.untried > 0).then(|| self.open.iter_from(0).find(|it| is_untried(it.1)));
        open.flatten().map(|it| it.0).into_iter().chain(self.delayed.positions_from(0).next()).min()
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

    // Snapshots.

    /// A little over what a snapshot takes, in bytes.
    pub fn weight(&self) -> u64 {
        let entries = self.open.len() + self.delayed.len() + self.dead.len();
        let claims = self.runs.len() + self.holds.len();
        let references = self.notes.len() + self.replacements.len();
        (32 * (entries + claims) + 12 * (references + self.forgiven.len())) as u64
            + self.ahead.weight()
            + self.tenants.weight()
    }

    /// The part of the weight that goes only as the cursor passes: the positions that were touched
    /// ahead of it, and the tenants' tickets.
    pub fn weight_of_choices(&self) -> u64 {
        self.ahead.weight() + self.tenants.weight_of_tickets()
    }

    /// The weight, should every message that is held in a run fail.
    pub fn weight_if_all_fail(&self) -> u64 {
        self.weight() + FAILED_ENTRY_WEIGHT * self.in_runs
    }

    /// Emits the state as events, so that loading a snapshot is the same code as following a
    /// ledger.
    pub fn snapshot(&self, group: &str, mut emit: impl FnMut(Event<'_>)) {
        emit(Event::Start { group, totals: self.totals });
        // Before the entries, some of which are ahead too.
        self.ahead.store(|first, bitmap| emit(Event::Ahead { first, bitmap }));
        if self.epoch != 0 {
            emit(Event::Epoch { epoch: self.epoch });
        }
        if self.expired > 0 {
            emit(Event::Expired { count: self.expired });
        }
        self.forgiven.iter().for_each(|&seat| emit(Event::Forgive { seat }));
        self.holds.iter().for_each(|(&token, &(hold, _))| emit(Event::Open { token, hold }));
        for (&first, run) in &self.runs {
            emit(Event::Run { token: run.token, first, count: run.end - first, since: run.since });
        }
        // A line is rebuilt in the order in which its entries come.
        for &position in self.lines.values().flat_map(|line| &line.positions) {
            let entry = self.entry(position).expect("a line has only entries");
            emit(Event::Restore { position, entry });
        }
        let maps = [&self.open, &self.delayed, &self.dead];
        for (position, &entry) in maps.into_iter().flat_map(|map| map.iter_from(0)) {
            if entry.line().is_none() {
                emit(Event::Restore { position, entry });
            }
        }
        self.notes.iter().for_each(|&(position, note)| emit(Event::Noted { position, note }));
        for (&position, &event) in &self.replacements {
            emit(Event::Replaced { position, event });
        }
        self.tenants.snapshot(emit);
    }
}

fn is_untried(entry: &Entry) -> bool {
    entry.attempts == 0 && matches!(entry.state, EntryState::Queued | EntryState::Retrying { .. })
}

fn ensure(condition: bool) -> Option<()> {
    condition.then_some(())
}

/// Where `position` goes in `line`, by binary search. A line with delayed messages is not sorted,
/// and every process must still get the same answer, which the standard library does not guarantee.
fn place_in(line: &VecDeque<u64>, position: u64) -> usize {
    let (mut low, mut high) = (0, line.len());
    while low < high {
        let middle = (low + high) / 2;
        if line[middle] < position { low = middle + 1 } else { high = middle }
    }
    low
}

/// Two sorted sequences as one.
fn merged(a: impl Iterator<Item = u64>, b: impl Iterator<Item = u64>) -> impl Iterator<Item = u64> {
    let (mut a, mut b) = (a.peekable(), b.peekable());
    std::iter::from_fn(move || match (a.peek(), b.peek()) {
        (Some(from_a), Some(from_b)) if from_b < from_a => b.next(),
        (Some(_), _) => a.next(),
        (None, _) => b.next(),
    })
}
