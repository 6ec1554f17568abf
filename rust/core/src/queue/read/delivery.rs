//! Building one claim: taking the messages that `select` names, and recording that in the ledger.
//!
//! Plain messages at the cursor are claimed as runs, with one event for many. A message with a key,
//! a delay or a lease first gets an entry of its own. On the way, expired messages are dropped, and
//! unreadable ones become dead letters.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::select::{self, Next, Selector};
use super::terms::{BatchLimit, Terms};
use crate::control::Seat;
use crate::error::{Damage, Result};
use crate::journal::{ITEMS, Journals, Page};
use crate::ledger::{Entry, EntryState, Event, Hold, KeyHash, Token};
use crate::queue::item::{Item, Record};
use crate::queue::state::expiry;
use crate::queue::state::group::{Group, STEP};
use crate::queue::state::lookup::{self, Lookup};
use crate::sys::{MILLISECOND, Micros};

/// A run stores one time for all its messages, so they must have been stored within this span.
const RUN_SPAN: Micros = 10 * MILLISECOND;

/// Claimed messages with consecutive positions, which lie side by side in a page.
pub struct Slice {
    pub page: Arc<Page>,
    /// The first one's index in the page.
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

/// The messages that a delivery has claimed. A peek's has none.
pub struct Taken {
    pub token: Token,
    pub slices: Slices,
}

/// Why a delivery ended.
pub enum Stop {
    /// The batch is complete. In a peek: there is something to claim.
    Enough,
    /// No other message can be claimed now.
    Drained,
    /// The disk is too full for the cursor to move.
    NoRoom,
    /// The lock has been held for long enough.
    Yield,
    Damaged(Damage),
}

pub struct Delivery<'a> {
    group: &'a mut Group,
    journals: &'a mut Journals,
    hold: Hold,
    lease_end: Option<Micros>,
    by_key: bool,
    limit: BatchLimit,
    selector: Selector,
    token: Token,
    slices: Slices,
    /// The messages claimed so far, and the bytes of their bodies.
    count: u64,
    bytes: u64,
    /// The events that claimed nothing. `STEP` of them end the delivery.
    work: u64,
    /// Whether the claim's `Open` event is recorded. It is put off until there is a message.
    is_open: bool,
}

impl<'a> Delivery<'a> {
    pub fn new(
        group: &'a mut Group,
        journals: &'a mut Journals,
        terms: &Terms,
        now: Micros,
        limit: BatchLimit,
    ) -> Self {
        let control = journals.control();
        Self {
            hold: terms.hold(control.seat, now),
            lease_end: terms.policy.lease.map(|lease| control.sys().monotonic() + lease),
            by_key: terms.policy.by_key,
            limit,
            selector: Selector::default(),
            token: group.ledger().totals().next_token,
            slices: Slices::new(),
            count: 0,
            bytes: 0,
            work: 0,
            is_open: false,
            group,
            journals,
        }
    }

    /// Marks the claim as that of a poison message in quarantine.
    pub fn quarantine(&mut self) {
        self.hold.quarantined = true;
    }

    pub fn finish(self) -> Taken {
        Taken { token: self.token, slices: self.slices }
    }

    /// Claims messages until the batch is full or there are no more.
    ///
    /// Each turn asks the selector what is next, and records the events for it. Those change the
    /// ledger, and so the next answer: a woken message becomes ready, and the cursor moves. Many
    /// turns claim nothing, as when a delayed message gets its entry or an expired one is dropped.
    /// There may be millions of those, so after `STEP` such events it stops, for the caller to give
    /// up the lock.
    pub fn run(&mut self) -> Result<Stop> {
        let (now, committed) = (self.now(), self.journals.committed());
        loop {
            if self.is_full() {
                return Ok(Stop::Enough);
            }
            if self.work >= STEP {
                return Ok(Stop::Yield);
            }
            let next = self.selector.next(self.group.ledger(), self.journals, now, committed)?;
            let stop = match next {
                Next::Wake(position) => {
                    self.record(Event::Wake { position });
                    None
                }
                Next::Entry(position) => self.claim_entry(position)?,
                Next::Untouched(page) => match self.room(&page, committed) {
                    0 => self.wake_out_of_turn(),
                    room => self.scan(&page, committed, room),
                },
                Next::Damage(damage) => self.dead_letter_damage(damage, None),
                Next::Nothing => Some(Stop::Drained),
            };
            if let Some(stop) = stop {
                return Ok(stop);
            }
        }
    }

    /// Claims a message that is queued, and first in its line or behind others of this claim.
    pub fn claim_entry(&mut self, position: u64) -> Result<Option<Stop>> {
        let Self { group, journals, .. } = self;
        let entry = group.ledger().entry(position).expect("it is queued");
        match lookup::message(journals, group.ledger(), group.id(), position)? {
            // A power cut lost the message before it was confirmed, and kept the ledger's entry.
            Lookup::Gone => _ = self.record(Event::Cancel { position }),
            _ if self.is_expired(entry.since) => _ = self.record(Event::Drop { position }),
            Lookup::Damaged(damage) => return Ok(self.dead_letter_damage(damage, Some(position))),
            Lookup::Found(record) => {
                if !self.fits(&record.view().item()) {
                    return Ok(Some(Stop::Enough));
                }
                self.claim(&record, entry.attempts.saturating_add(1));
            }
        }
        if let Some(key) = entry.key {
            self.selector.follow(self.group.ledger(), key, self.token);
        }
        Ok(None)
    }

    /// Claims, at the same attempt, a message that `holder` holds.
    pub fn take_over(&mut self, holder: Seat, position: u64) -> Result<()> {
        let Self { group, journals, lease_end, .. } = self;
        let ledger = group.ledger();
        let is_its = |entry: &Entry| {
            entry
                .token()
                .and_then(|token| ledger.hold(token))
                .is_some_and(|hold| hold.seat == holder)
        };
        if let Some(entry) = ledger.entry(position).filter(is_its)
            && let Lookup::Found(record) = lookup::message(journals, ledger, group.id(), position)?
        {
            let event = Event::Extend { position, token: self.token, lease_end: *lease_end };
            self.record_claim(event);
            self.deliver(&record.page, record.index, position, entry.attempts, 0);
        }
        Ok(())
    }

    /// Moves the cursor over up to `room` messages of `page`, and claims those that can be claimed.
    /// It returns None when the selector has to be asked again.
    ///
    /// Consecutive plain messages gather in `run`, which is recorded before any other event, since
    /// events must move the cursor in order.
    fn scan(&mut self, page: &Arc<Page>, committed: u64, room: usize) -> Option<Stop> {
        let (now, mut run) = (self.now(), None);
        let ledger = self.group.ledger();
        let (mut first_due, first_ahead) = (ledger.first_due(), ledger.first_ahead());
        let (mut stop, mut last) = (None, None);
        for index in (page.index_of(ledger.cursor())..page.len()).take(room) {
            let record = page.get(index);
            let position = record.position;
            if position >= committed || self.is_full() {
                break;
            }
            // This message, or one in a gap before it, was cancelled or is held since a seek.
            if let Some(ahead) = first_ahead.filter(|&ahead| ahead <= position) {
                last = Some(Event::Skip { to: ahead + 1, dropped: 0 });
                break;
            }
            if let Some(position) = select::due_before(first_due, &record, now) {
                last = Some(Event::Wake { position });
                break;
            }
            let Some(item) = Item::parse(record.bytes) else {
                self.record_run(&mut run);
                return self.dead_letter_malformed(position);
            };
            let key = item.key.filter(|_| self.by_key).map(KeyHash::of);
            let since = item.due.map_or(record.time, |due| due.max(record.time));
            if since > record.time {
                self.record_run(&mut run);
                self.record(Event::Admit { position, key, since, delayed: true });
                first_due = self.group.ledger().first_due();
            } else if self.is_expired(since) {
                self.record_run(&mut run);
                self.record(Event::Skip { to: position + 1, dropped: 1 });
            } else if key.is_some() || self.lease_end.is_some() {
                self.record_run(&mut run);
                self.record(Event::Admit { position, key, since, delayed: false });
                if self.group.ledger().can_claim(position, self.token) {
                    if !self.fits(&item) {
                        return Some(Stop::Enough);
                    }
                    // The `Admit` led to a claim after all, so the batch's limit bounds it.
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
                        self.record_run(&mut run);
                        run = Some((position..position + 1, since));
                    }
                }
                self.deliver(page, index, position, 1, item.body.len());
            } else {
                stop = Some(Stop::Enough);
                break;
            }
        }
        self.record_run(&mut run);
        match last {
            // Recording the run may have taken the cursor past it already.
            Some(Event::Skip { to, .. }) if to <= self.group.ledger().cursor() => {}
            Some(event) => _ = self.record(event),
            None => {}
        }
        stop
    }

    /// How many messages of `page` the cursor may pass before the ledger outgrows the reserve.
    fn room(&mut self, page: &Page, committed: u64) -> usize {
        let Self { group, journals, .. } = self;
        let left = page.index_of(committed) - page.index_of(group.ledger().cursor());
        group.room_for(journals, left as u64) as usize
    }

    /// While a full disk stops the cursor, wakes a due message ahead of its turn.
    fn wake_out_of_turn(&mut self) -> Option<Stop> {
        let now = self.now();
        let mut due = select::due_without_key(self.group.ledger(), now);
        if due.is_none() {
            if self.group.find_room(self.journals) {
                return Some(Stop::Yield);
            }
            due = select::due_as_last_resort(self.group.ledger(), now);
        }
        let Some(position) = due else { return Some(Stop::NoRoom) };
        self.record(Event::Wake { position });
        None
    }

    fn now(&self) -> Micros {
        self.hold.since
    }

    fn is_full(&self) -> bool {
        self.count > 0 && self.count == self.limit.items
    }

    fn fits(&self, item: &Item<'_>) -> bool {
        let BatchLimit { items, bytes } = self.limit;
        self.count < items && (self.count == 0 || self.bytes + item.body.len() as u64 <= bytes)
    }

    fn is_expired(&self, since: Micros) -> bool {
        self.journals.limits().max_age.is_some_and(|max_age| since < self.now() - max_age)
    }

    /// Records an event that claims nothing.
    fn record(&mut self, event: Event<'_>) -> u64 {
        self.work += 1;
        self.group.record(event)
    }

    /// Records an event that claims messages, after the claim's `Open` if it is the first.
    fn record_claim(&mut self, event: Event<'_>) {
        if !std::mem::replace(&mut self.is_open, true) {
            self.group.record(Event::Open { token: self.token, hold: self.hold });
        }
        self.group.record(event);
    }

    /// Claims one message that has an entry.
    fn claim(&mut self, record: &Record, attempt: u32) {
        let (position, lease_end) = (record.view().position(), self.lease_end);
        self.record_claim(Event::Claim { token: self.token, position, lease_end });
        self.deliver(
            &record.page,
            record.index,
            position,
            attempt,
            record.view().item().body.len(),
        );
    }

    /// Records the claim of the run of plain messages that has gathered, if any.
    fn record_run(&mut self, run: &mut Option<(Range<u64>, Micros)>) {
        if let Some((Range { start: first, end }, since)) = run.take() {
            self.record_claim(Event::Take { token: self.token, first, count: end - first, since });
        }
    }

    /// Adds a claimed message to the slices.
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

    // Messages that cannot be read.

    /// Whether this call may report damage. A call either returns messages or reports damage, so
    /// one that has claimed some leaves it to the next. So does a peek.
    fn may_report(&self) -> bool {
        self.count == 0 && self.limit.items > 0
    }

    /// Makes dead letters of the entry at `position`, if any, and of all else that the same damage
    /// hides, so that it is reported once.
    fn dead_letter_damage(&mut self, damage: Damage, position: Option<u64>) -> Option<Stop> {
        if !self.may_report() {
            return Some(Stop::Enough);
        }
        let (ledger, journals) = (self.group.ledger(), &*self.journals);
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
        let stop = self.dead_letter_each(damage, hit.into_iter().chain((start..end).take(most)));
        if self.group.ledger().cursor() < end {
            self.record(Event::Skip { to: end, dropped: 0 });
        }
        Some(stop)
    }

    fn dead_letter_malformed(&mut self, position: u64) -> Option<Stop> {
        let damage = lookup::malformed(self.journals, position);
        Some(if self.may_report() {
            self.dead_letter_each(damage, position..position + 1)
        } else {
            Stop::Enough
        })
    }

    fn dead_letter_each(&mut self, damage: Damage, positions: impl Iterator<Item = u64>) -> Stop {
        let (time, error) = (self.now(), damage.to_string());
        let note = self.record(Event::Note { time, error: &error, traceback: None });
        for position in positions {
            let ledger = self.group.ledger();
            let queued = |entry: Entry| entry.state == EntryState::Queued;
            if ledger.is_untouched(position) || ledger.entry(position).is_some_and(queued) {
                self.record(Event::Damaged { position, note, time });
            }
        }
        expiry::trim_dead(self.group, self.journals);
        Stop::Damaged(damage)
    }
}
