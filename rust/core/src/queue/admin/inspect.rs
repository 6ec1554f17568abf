//! Counts and listings of one group, worked out under the main lock.
//!
//! None of them claims a message or makes a group. A report combines the ledger, for the messages
//! that the cursor has passed, with the items and the delay index, for those ahead of it.

use std::collections::HashMap;

use super::reports::{DeadLetter, Holding, Progress, Stage, Stats, TenantStats};
use crate::control::Wait;
use crate::error::{Damage, Result};
use crate::journal::{Found, ITEMS, JournalId, Journals, Role, Stored};
use crate::ledger::{Entry, EntryState, Ledger, TenantLimits};
use crate::notices;
use crate::queue::item::{Item, Record};
use crate::queue::state::DEFAULT_GROUP;
use crate::queue::state::delay_index::DelayIndex;
use crate::queue::state::lookup::{self, Failure, Lookup, STEP};
use crate::queue::store::Store;
use crate::sys::Micros;

/// A page of messages ends early once it has this much.
const MAX_PAGE_BYTES: usize = 16 << 20;

fn stage_of(entry: &Entry, now: Micros) -> Stage {
    match entry.state {
        EntryState::Held { .. } => Stage::Held,
        EntryState::Dead { .. } => Stage::Dead,
        _ if entry.due().is_some_and(|due| due > now) => Stage::Delayed,
        _ => Stage::Ready,
    }
}

/// Brings the group `name` up to date, and runs `look` on it until that has a result. The lock is
/// given up in between. The default group can be seen before it is made.
pub fn view<T>(
    store: &Store,
    name: &str,
    wait: &Wait<'_>,
    mut look: impl FnMut(&mut View<'_>) -> Result<Option<T>>,
) -> Result<T> {
    let unmade = Ledger::default();
    store.in_steps(wait, |state| {
        let id = match state.journals().manifest().group(name) {
            None if name != DEFAULT_GROUP => return Err(state.no_such_group(name)),
            None => {
                state.ledger_ids().map(|_| state.journals().manifest().with_role(&Role::Standby))?
            }
            id => id,
        };
        if let Some(id) = id
            && !state.bring_up_to_date(id)?
        {
            return Ok(None);
        }
        let now = state.now();
        let (ledger, journals, delays) = state.report_sources(id);
        let (ledger, id) = (ledger.unwrap_or(&unmade), id.unwrap_or(ITEMS));
        look(&mut View { ledger, id, journals, delays, now })
    })
}

/// A count of each tenant's messages that is under way.
#[derive(Default)]
pub struct TenantCount {
    from: u64,
    /// The messages with no tenant are under the empty name.
    pub tenants: HashMap<Box<str>, TenantStats>,
}

impl TenantCount {
    fn add(&mut self, ledger: &Ledger, record: Stored<'_>, now: Micros) {
        let item = Item::parse(record.bytes).unwrap_or_default();
        let (stage, since) = match ledger.entry(record.position) {
            Some(entry) => (stage_of(&entry, now), entry.since),
            None if !ledger.is_untouched(record.position) => return,
            None if item.due.is_some_and(|due| due > now) => (Stage::Delayed, now),
            None => (Stage::Ready, record.time.max(item.due.unwrap_or(Micros::MIN))),
        };
        if stage == Stage::Dead {
            return;
        }
        let name = item.tenant.unwrap_or_default();
        let stats = match self.tenants.get_mut(name) {
            Some(stats) => stats,
            None => self.tenants.entry(name.into()).or_default(),
        };
        match stage {
            Stage::Held => stats.in_flight += 1,
            Stage::Delayed => stats.delayed += 1,
            _ => {
                stats.ready += 1;
                stats.oldest_age = stats.oldest_age.max(Some(now.saturating_sub(since).max(0)));
            }
        }
    }
}

/// One group, under the main lock.
pub struct View<'a> {
    ledger: &'a Ledger,
    /// `ITEMS` for a group that is not made, whose ledger refers to nothing.
    id: JournalId,
    journals: &'a mut Journals,
    delays: &'a mut DelayIndex,
    now: Micros,
}

impl View<'_> {
    /// Brings the delay index up to date. False if there is more to do.
    fn learn_delays(&mut self) -> Result<bool> {
        self.delays.catch_up(self.journals, self.ledger.cursor(), self.now)
    }

    fn delayed_ahead(&self, start: u64) -> impl Iterator<Item = u64> {
        let ahead = self.delays.not_due_from(start.max(self.ledger.cursor()));
        ahead.filter(|&position| self.ledger.is_untouched(position))
    }

    /// Up to `limit` messages from `start` on that are due, and that the cursor has not reached.
    fn ready_ahead(&mut self, start: u64, limit: usize) -> Result<Vec<u64>> {
        let (mut from, committed) = (start.max(self.ledger.cursor()), self.journals.committed());
        let (mut not_due, mut ready) = (self.delays.not_due_from(from).peekable(), Vec::new());
        while ready.len() < limit
            && let Some(run) = lookup::untouched_run(self.journals, self.ledger, from)?
            && run.start < committed
        {
            let due = (run.start..run.end.min(committed)).filter(|&position| {
                while not_due.next_if(|&other| other < position).is_some() {}
                not_due.peek() != Some(&position) && self.ledger.is_untouched(position)
            });
            ready.extend(due.take(limit - ready.len()));
            from = run.end;
        }
        Ok(ready)
    }

    /// Since when the oldest ready message has waited, judged by the first of each kind.
    fn oldest_since(&mut self) -> Result<Option<Micros>> {
        let (ledger, now) = (self.ledger, self.now);
        let mut unheld = ledger.unheld_from(0).take(STEP as usize);
        let queued = unheld.find(|(_, entry)| stage_of(entry, now) == Stage::Ready);
        let timers = [ledger.first_due(), ledger.first_retry()].into_iter().flatten();
        let due = timers.filter(|timer| timer.0 <= now).map(|timer| timer.1);
        let entries =
            queued.map(|found| found.0).into_iter().chain(ledger.first_ready()).chain(due);
        let mut times: Vec<Micros> =
            entries.filter_map(|at| Some(ledger.entry(at)?.since)).collect();
        if let Some(&position) = self.ready_ahead(0, 1)?.first()
            && let Found::Page(page) = self.journals.read(ITEMS, position)?
        {
            let record = page.get(page.index_of(position));
            let due = Item::parse(record.bytes).and_then(|item| item.due);
            times.push(record.time.max(due.unwrap_or(Micros::MIN)));
        }
        Ok(times.into_iter().min())
    }

    /// None if it has to be called again.
    pub fn stats(&mut self) -> Result<Option<Stats>> {
        if !self.learn_delays()? {
            return Ok(None);
        }
        let (ledger, totals, committed) =
            (self.ledger, self.ledger.totals(), self.journals.committed());
        let waiting = ledger.waiting_count() + lookup::untouched(self.journals, ledger, committed)?;
        let delayed = ledger.not_due_count(self.now) + self.delayed_ahead(0).count() as u64;
        let ready = waiting.saturating_sub(delayed);
        let since = if ready > 0 { Some(self.oldest_since()?.unwrap_or(self.now)) } else { None };
        Ok(Some(Stats {
            ready,
            delayed,
            in_flight: ledger.in_flight(),
            dead: ledger.dead_count(),
            dropped: totals.dropped,
            oldest_age: since.map(|since| self.now.saturating_sub(since).max(0)),
            disk_bytes: self.journals.space().disk_bytes(),
            paused: totals.paused,
            enqueued: self.journals.manifest().pruned + self.journals.count(ITEMS, 0..committed)?,
            acked: totals.acked,
            dead_lettered: totals.dead_lettered,
            torn_tails: self.journals.manifest().torn_tails,
            expired: ledger.expired(),
            floor: lookup::first_stored(self.journals, ledger.floor())?,
            next: self.first_undelivered()?,
            tip: self.journals.tail(ITEMS).resume,
        }))
    }

    fn first_undelivered(&mut self) -> Result<u64> {
        let Self { ledger, journals, .. } = self;
        let untouched = lookup::untouched_run(journals, ledger, 0)?;
        let end = untouched.map_or(journals.tail(ITEMS).resume, |run| run.start);
        Ok(ledger.first_untried().map_or(end, |entry| entry.min(end)))
    }

    pub fn tenant_limits(&self) -> TenantLimits {
        self.ledger.tenants().limits()
    }

    /// Counts on through the backlog. None if it has to be called again.
    pub fn count_tenants(&mut self, count: &mut TenantCount) -> Result<Option<()>> {
        let (ledger, now, committed) = (self.ledger, self.now, self.journals.committed());
        if count.from == 0 && self.journals.lanes_end() <= ledger.floor() {
            let Some(Stats { ready, delayed, in_flight, oldest_age, .. }) = self.stats()? else {
                return Ok(None);
            };
            let all = TenantStats { ready, delayed, in_flight, oldest_age };
            count.tenants.extend((all != TenantStats::default()).then(|| ("".into(), all)));
            return Ok(Some(()));
        }
        let mut work = 0;
        while let from = count.from.max(ledger.floor())
            && from < committed
        {
            if work > 4 * STEP {
                return Ok(None);
            }
            count.from = match self.journals.read(ITEMS, from)? {
                Found::Page(page) => {
                    for record in page.iter_from(from).take_while(|it| it.position < committed) {
                        count.add(ledger, record, now);
                    }
                    work += page.len() as u64 + page.byte_length() as u64 / 128;
                    page.next.position.min(committed)
                }
                Found::Damage(damage) => damage.positions.end.max(from + 1),
                Found::Nothing => committed,
            };
        }
        Ok(Some(()))
    }

    /// The lowest unsettled position, or the next to be issued, and how many are unsettled.
    pub fn backlog(&mut self) -> Result<(u64, u64)> {
        let Self { ledger, journals, .. } = self;
        Ok((lookup::first_stored(journals, ledger.floor())?, lookup::backlog(journals, ledger)?))
    }

    pub fn holdings(&self, limit: usize) -> Vec<Holding> {
        let ledger = self.ledger;
        let held = ledger.held_where(|_| true).into_iter().filter_map(|(positions, token)| {
            let (hold, attempt) = (ledger.hold(token)?, ledger.entry(positions.start)?.attempts);
            Some(Holding { positions, attempt, seat: hold.seat, since: hold.since })
        });
        held.take(limit).collect()
    }

    /// The message as the group gets it, if it is stored and committed.
    pub fn record(&mut self, position: u64) -> Result<Option<Record>> {
        let is_committed = position < self.journals.committed();
        if is_committed { self.message(position)?.into_result() } else { Ok(None) }
    }

    fn failures(&mut self, position: u64) -> Result<Vec<Failure>> {
        lookup::failures(self.journals, self.ledger, self.id, position)
    }

    fn message(&mut self, position: u64) -> Result<Lookup> {
        lookup::message(self.journals, self.ledger, self.id, position)
    }

    fn dead_letter(&mut self, position: u64, entry: &Entry) -> Result<DeadLetter> {
        let blank = || Record::copy_of(Stored { position, time: entry.since, bytes: &[0] });
        let (record, damage) = match self.message(position)? {
            Lookup::Found(record) => (record, None),
            Lookup::Damaged(damage) => (blank(), Some(damage)),
            Lookup::Gone => {
                let lost = lookup::malformed(self.journals, position);
                (blank(), Some(Damage { reason: "the message is no longer in it", ..lost }))
            }
        };
        Ok(DeadLetter {
            record,
            damage,
            attempts: entry.attempts,
            failures: self.failures(position)?,
        })
    }

    pub fn dead_letters(&mut self, start: u64, limit: usize) -> Result<Vec<DeadLetter>> {
        let (mut letters, mut bytes) = (Vec::new(), 0);
        let text_bytes =
            |it: &Failure| it.error.len() + it.traceback.as_ref().map_or(0, String::len);
        for (position, entry) in self.ledger.dead_from(start).take(limit) {
            let letter = self.dead_letter(position, entry)?;
            bytes += letter.record.view().0.bytes.len();
            bytes += letter.failures.iter().map(text_bytes).sum::<usize>();
            letters.push(letter);
            if bytes > MAX_PAGE_BYTES {
                break;
            }
        }
        Ok(letters)
    }

    /// None for a position that was never issued.
    pub fn progress(&mut self, position: u64) -> Result<Option<Progress>> {
        if position >= self.journals.tail(ITEMS).next {
            return Ok(None);
        }
        if let Some(entry) = self.ledger.entry(position) {
            let stage = stage_of(&entry, self.now);
            let due = entry.due().filter(|_| stage == Stage::Delayed);
            let failures = self.failures(position)?;
            return Ok(Some(Progress { stage, attempts: entry.attempts, due, failures }));
        }
        let is_untouched = self.ledger.is_untouched(position);
        let (stage, due) = match if is_untouched { self.message(position)? } else { Lookup::Gone } {
            Lookup::Found(record) => match record.view().item().due.filter(|&due| due > self.now) {
                Some(due) => (Stage::Delayed, Some(due)),
                None => (Stage::Ready, None),
            },
            Lookup::Damaged(_) => (Stage::Ready, None),
            Lookup::Gone => (Stage::Settled, None),
        };
        Ok(Some(Progress { stage, attempts: 0, due, failures: Vec::new() }))
    }

    fn positions_at(&mut self, stage: Stage, start: u64, limit: usize) -> Result<Vec<u64>> {
        let (ledger, now) = (self.ledger, self.now);
        let matches =
            |&position: &u64| ledger.entry(position).is_some_and(|e| stage_of(&e, now) == stage);
        let mut positions: Vec<u64> =
            ledger.waiting_from(start).filter(matches).take(limit).collect();
        positions.extend(match stage {
            Stage::Ready => self.ready_ahead(start, limit)?,
            _ => self.delayed_ahead(start).take(limit).collect(),
        });
        positions.sort_unstable();
        positions.truncate(limit);
        Ok(positions)
    }

    /// A page of the messages at `stage`, from `start` on. None if it has to be called again, as
    /// when all that it looked at was damaged or gone. `start` has then moved past those.
    pub fn pending(
        &mut self,
        stage: Stage,
        start: &mut u64,
        limit: usize,
    ) -> Result<Option<Vec<Record>>> {
        if !self.learn_delays()? {
            return Ok(None);
        }
        let (mut records, mut bytes) = (Vec::new(), 0);
        let positions = self.positions_at(stage, *start, limit)?;
        for &position in &positions {
            match self.message(position)? {
                Lookup::Found(record) => {
                    bytes += record.view().0.bytes.len();
                    records.push(record);
                }
                Lookup::Damaged(damage) => notices::post(damage.to_string()),
                Lookup::Gone => {}
            }
            if bytes > MAX_PAGE_BYTES {
                break;
            }
        }
        match positions.last() {
            Some(last) if records.is_empty() => *start = last + 1,
            _ => return Ok(Some(records)),
        }
        Ok(None)
    }
}
