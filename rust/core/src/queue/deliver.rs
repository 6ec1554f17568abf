//! Choosing the messages of one claim.
//!
//! What has come back goes first, then the cursor moves on. A delayed message takes its turn after
//! all that was stored before it was due.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::group::Group;
use super::item::{Item, Record};
use super::lookup::{self, Lookup};
use super::upkeep::STEP;
use crate::control::Seat;
use crate::error::{Damage, Result};
use crate::journal::{Found, ITEMS, Journals, Page};
use crate::ledger::{Entry, Event, Hold, KeyHash, Standing, Token};
use crate::sys::{MILLISECOND, Micros};

/// A run's messages share one age, so they were all stored within this time.
const RUN_SPAN: Micros = 10 * MILLISECOND;

/// How much to claim. With no `items` the search only says whether there is anything.
#[derive(Clone, Copy)]
pub struct Want {
    pub items: u64,
    pub bytes: u64,
}

impl Want {
    pub const ONE: Self = Self { items: 1, bytes: u64::MAX };
    pub(super) const PEEK: Self = Self { items: 0, bytes: u64::MAX };
}

/// Claimed messages with consecutive positions, which lie side by side in a page.
pub struct Slice {
    pub page: Arc<Page>,
    pub index: usize,
    pub positions: Range<u64>,
    pub attempt: u32,
    /// How many of the claim's messages come before it.
    pub before: usize,
}

/// Most claims have one.
pub type Slices = SmallVec<[Slice; 1]>;

impl Slice {
    pub fn len(&self) -> usize {
        (self.positions.end - self.positions.start) as usize
    }
}

pub enum Stop {
    /// All that was wanted is claimed; or in a peek, there is something.
    Enough,
    Drained,
    /// The disk is too full for the cursor to move.
    NoRoom,
    /// The lock has been held for long enough.
    Paused,
    Damaged(Damage),
}

pub struct Search<'a> {
    pub group: &'a mut Group,
    pub journals: &'a mut Journals,
    pub hold: Hold,
    pub lease_end: Option<Micros>,
    pub by_key: bool,
    pub want: Want,
}

pub struct Delivery<'a> {
    search: Search<'a>,
    pub token: Token,
    pub slices: Slices,
    count: u64,
    bytes: u64,
    work: u64,
    is_open: bool,
    /// Messages that stand next in a line whose front this claim has.
    followers: BinaryHeap<Reverse<u64>>,
}

impl<'a> Delivery<'a> {
    pub fn new(search: Search<'a>) -> Self {
        let token = search.group.ledger.totals().next_token;
        let (slices, followers) = Default::default();
        Self { search, token, slices, count: 0, bytes: 0, work: 0, is_open: false, followers }
    }

    fn now(&self) -> Micros {
        self.search.hold.since
    }

    fn record(&mut self, event: Event<'_>) -> u64 {
        self.work += 1;
        self.search.group.record(event)
    }

    fn record_claim(&mut self, event: Event<'_>) {
        if !std::mem::replace(&mut self.is_open, true) {
            self.search.group.record(Event::Open { token: self.token, hold: self.search.hold });
        }
        self.search.group.record(event);
    }

    fn fits(&self, item: &Item<'_>) -> bool {
        let Want { items, bytes } = self.search.want;
        self.count < items && (self.count == 0 || self.bytes + item.body.len() as u64 <= bytes)
    }

    fn is_expired(&self, since: Micros) -> bool {
        self.search.journals.limits.max_age.is_some_and(|max_age| since < self.now() - max_age)
    }

    fn deliver(
        &mut self,
        page: &Arc<Page>,
        index: usize,
        position: u64,
        attempt: u32,
        bytes: usize,
    ) {
        match self.slices.last_mut() {
            Some(last)
                if Arc::ptr_eq(&last.page, page)
                    && (last.positions.end, last.attempt) == (position, attempt) =>
            {
                last.positions.end += 1;
            }
            _ => {
                let (page, before) = (page.clone(), self.count as usize);
                self.slices.push(Slice {
                    page,
                    index,
                    positions: position..position + 1,
                    attempt,
                    before,
                });
            }
        }
        self.count += 1;
        self.bytes += bytes as u64;
    }

    pub fn run(&mut self) -> Result<Stop> {
        let (now, committed) = (self.now(), self.search.journals.committed());
        loop {
            if self.count > 0 && self.count == self.search.want.items {
                return Ok(Stop::Enough);
            }
            if self.work >= STEP {
                return Ok(Stop::Paused);
            }
            let ledger = &self.search.group.ledger;
            let due = |timer: Option<(Micros, u64)>| timer.filter(|timer| timer.0 <= now);
            let follower = self.followers.peek().map(|follower| follower.0);
            let cursor = ledger.cursor();
            let stop = if let Some((_, position)) = due(ledger.first_retry()) {
                self.record(Event::Wake { position });
                None
            } else if let Some(position) = ledger.first_ready().into_iter().chain(follower).min() {
                while self.followers.peek() == Some(&Reverse(position)) {
                    self.followers.pop();
                }
                self.claim_entry(position)?
            } else {
                let first_due = due(ledger.first_due());
                let found = match cursor < committed {
                    true => self.search.journals.read(ITEMS, cursor)?,
                    false => Found::Nothing,
                };
                match (found, first_due) {
                    (Found::Page(page), _)
                        if page.get(page.index_of(cursor)).position < committed =>
                    {
                        match self.room(&page, committed) {
                            0 => self.wake_out_of_turn(),
                            room => self.scan(&page, committed, room),
                        }
                    }
                    (Found::Damage(damage), _) if damage.positions.start < committed => {
                        self.bury(damage, None)
                    }
                    (_, Some((_, position))) => {
                        self.record(Event::Wake { position });
                        None
                    }
                    (_, None) => Some(Stop::Drained),
                }
            };
            if let Some(stop) = stop {
                return Ok(stop);
            }
        }
    }

    /// Claims a message that is queued, and first in its line or behind others of this claim.
    pub fn claim_entry(&mut self, position: u64) -> Result<Option<Stop>> {
        let Search { group, journals, .. } = &mut self.search;
        let entry = group.ledger.entry(position).expect("it is queued");
        match lookup::message(journals, &group.ledger, group.id, position)? {
            // A power cut took it before it was confirmed, and spared the ledger.
            Lookup::Gone => _ = self.record(Event::Cancel { position }),
            _ if self.is_expired(entry.since) => _ = self.record(Event::Drop { position }),
            Lookup::Damaged(damage) => return Ok(self.bury(damage, Some(position))),
            Lookup::Found(record) => {
                if !self.fits(&record.view().item()) {
                    return Ok(Some(Stop::Enough));
                }
                self.claim(&record, entry.attempts.saturating_add(1));
            }
        }
        let ledger = &self.search.group.ledger;
        if let Some(next) = entry.key.and_then(|key| ledger.next_in_line(key))
            && ledger.can_claim(next, self.token)
            && !ledger.entry(next).is_some_and(|next| next.is_suspect())
        {
            self.followers.push(Reverse(next));
        }
        Ok(None)
    }

    /// Claims, at the same attempt, a message that `holder` holds.
    pub fn take_over(&mut self, holder: Seat, position: u64) -> Result<()> {
        let Search { group: Group { ledger, id, .. }, journals, lease_end, .. } = &mut self.search;
        let is_its = |entry: &Entry| {
            entry
                .token()
                .and_then(|token| ledger.hold(token))
                .is_some_and(|hold| hold.seat == holder)
        };
        if let Some(entry) = ledger.entry(position).filter(is_its)
            && let Lookup::Found(record) = lookup::message(journals, ledger, *id, position)?
        {
            let event = Event::Extend { position, token: self.token, lease_end: *lease_end };
            self.record_claim(event);
            self.deliver(&record.page, record.index, position, entry.attempts, 0);
        }
        Ok(())
    }

    fn claim(&mut self, record: &Record, attempt: u32) {
        let (position, lease_end) = (record.view().position(), self.search.lease_end);
        self.record_claim(Event::Claim { token: self.token, position, lease_end });
        self.deliver(
            &record.page,
            record.index,
            position,
            attempt,
            record.view().item().body.len(),
        );
    }

    fn take(&mut self, run: &mut Option<(Range<u64>, Micros)>) {
        if let Some((Range { start: first, end }, since)) = run.take() {
            self.record_claim(Event::Take { token: self.token, first, count: end - first, since });
        }
    }

    /// How many messages of `page` the cursor may pass before the ledger outgrows the reserve.
    fn room(&mut self, page: &Page, committed: u64) -> usize {
        let Search { group, journals, .. } = &mut self.search;
        let left = page.index_of(committed) - page.index_of(group.ledger.cursor());
        group.room_for(journals, left as u64) as usize
    }

    /// While the cursor cannot move, a due message goes first. One with a key may so pass a later
    /// one that was ready sooner, so it goes only when no settling is left that could make room.
    fn wake_out_of_turn(&mut self) -> Option<Stop> {
        let now = self.now();
        let Search { group, journals, .. } = &mut self.search;
        let keyless = |(position, entry): (u64, &Entry)| entry.key.is_none().then_some(position);
        let mut due = group.ledger.due_by(now).take(STEP as usize).find_map(keyless);
        if due.is_none() {
            if group.find_room(journals) {
                return Some(Stop::Paused);
            }
            let is_stuck = group.ledger.in_flight() == 0;
            due = group.ledger.due_by(now).next().filter(|_| is_stuck).map(|(at, _)| at);
        }
        let Some(position) = due else { return Some(Stop::NoRoom) };
        self.record(Event::Wake { position });
        None
    }

    /// Moves the cursor over `room` messages of `page` at most, until something else has to come first.
    fn scan(&mut self, page: &Arc<Page>, committed: u64, room: usize) -> Option<Stop> {
        let (now, mut run) = (self.now(), None);
        let ledger = &self.search.group.ledger;
        let (mut first_due, first_ahead) = (ledger.first_due(), ledger.first_ahead());
        let (mut stop, mut last) = (None, None);
        for index in (page.index_of(ledger.cursor())..page.len()).take(room) {
            let record = page.get(index);
            let position = record.position;
            if position >= committed || self.count > 0 && self.count == self.search.want.items {
                break;
            }
            if let Some(ahead) = first_ahead.filter(|&ahead| ahead <= position) {
                last = Some(Event::Skip { to: ahead + 1, dropped: 0 });
                break;
            }
            if let Some((_, position)) = first_due.filter(|due| due.0 <= now.min(record.time)) {
                last = Some(Event::Wake { position });
                break;
            }
            let Some(item) = Item::parse(record.bytes) else {
                self.take(&mut run);
                return self.bury_malformed(position);
            };
            let key = item.key.filter(|_| self.search.by_key).map(KeyHash::of);
            let since = item.due.map_or(record.time, |due| due.max(record.time));
            if since > record.time {
                self.take(&mut run);
                self.record(Event::Admit { position, key, since, delayed: true });
                first_due = self.search.group.ledger.first_due();
            } else if self.is_expired(since) {
                self.take(&mut run);
                self.record(Event::Skip { to: position + 1, dropped: 1 });
            } else if key.is_some() || self.search.lease_end.is_some() {
                self.take(&mut run);
                self.record(Event::Admit { position, key, since, delayed: false });
                if self.search.group.ledger.can_claim(position, self.token) {
                    if !self.fits(&item) {
                        return Some(Stop::Enough);
                    }
                    self.work -= 1;
                    self.claim(&Record { page: page.clone(), index }, 1);
                }
            } else if self.fits(&item) {
                match &mut run {
                    Some((range, first))
                        if range.end == position && (since - *first).abs() < RUN_SPAN =>
                    {
                        range.end += 1;
                    }
                    _ => {
                        self.take(&mut run);
                        run = Some((position..position + 1, since));
                    }
                }
                self.deliver(page, index, position, 1, item.body.len());
            } else {
                stop = Some(Stop::Enough);
                break;
            }
        }
        self.take(&mut run);
        match last {
            // Recording the run may have taken the cursor past it already.
            Some(Event::Skip { to, .. }) if to <= self.search.group.ledger.cursor() => {}
            Some(event) => _ = self.record(event),
            None => {}
        }
        stop
    }

    /// Damage is reported by itself, after what came before it, and by a call that can raise it.
    fn may_report(&self) -> bool {
        self.count == 0 && self.search.want.items > 0
    }

    fn bury_each(&mut self, damage: Damage, positions: impl Iterator<Item = u64>) -> Stop {
        let (time, error) = (self.now(), damage.to_string());
        let note = self.record(Event::Note { time, error: &error, traceback: None });
        for position in positions {
            let ledger = &self.search.group.ledger;
            let queued = |entry: Entry| entry.standing == Standing::Queued;
            if ledger.is_untouched(position) || ledger.entry(position).is_some_and(queued) {
                self.record(Event::Damaged { position, note, time });
            }
        }
        self.search.group.trim_dead(self.search.journals);
        Stop::Damaged(damage)
    }

    /// Takes `position`, and all else that the same damage has hit, so that it is reported once.
    fn bury(&mut self, damage: Damage, position: Option<u64>) -> Option<Stop> {
        if !self.may_report() {
            return Some(Stop::Enough);
        }
        let Search { group: Group { ledger, .. }, journals, .. } = &self.search;
        let entries = ledger
            .waiting_from(damage.positions.start)
            .take_while(|at| damage.positions.contains(at));
        let entries =
            entries.filter(|&at| Some(at) != position && ledger.replacement_of(at).is_none());
        let hit: Vec<u64> = position.into_iter().chain(entries).collect();
        // After a seek an entry may lie ahead of the cursor, which must not jump what is between.
        let is_ahead = position.is_some_and(|position| position > ledger.cursor());
        let start = damage.positions.start.max(ledger.cursor());
        let end = if is_ahead { 0 } else { damage.positions.end.min(journals.committed()) };
        // Where a section has gaps, it is not known which of these positions were in use.
        let most =
            journals.sections_from(ITEMS, start).next().map_or(0, |section| section.count as usize);
        let stop = self.bury_each(damage, hit.into_iter().chain((start..end).take(most)));
        if self.search.group.ledger.cursor() < end {
            self.record(Event::Skip { to: end, dropped: 0 });
        }
        Some(stop)
    }

    fn bury_malformed(&mut self, position: u64) -> Option<Stop> {
        let damage = lookup::malformed(self.search.journals, position);
        Some(if self.may_report() {
            self.bury_each(damage, position..position + 1)
        } else {
            Stop::Enough
        })
    }
}
