//! Building one claim: taking the messages that are next, and recording that in the ledger.
//!
//! `selection` says which those are, or `in_order` if there is nothing to choose between. Then plain
//! messages at the cursor are claimed as runs, with one event for many. A message with a key, a
//! delay or a lease first gets an entry of its own. On the way, expired messages are dropped, and
//! unreadable ones become dead letters.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::in_order::{self, InOrder, Next};
use super::terms::{BatchLimit, Kinds, Terms};
use crate::control::Seat;
use crate::error::{Damage, Result};
use crate::journal::{Found, ITEMS, Journals, Page, Stored};
use crate::ledger::{Entry, Event, Hold, KeyHash, Name, Token};
use crate::queue::index::lane_of;
use crate::queue::item::{Item, Record};
use crate::queue::state::expiry;
use crate::queue::state::expiry_index::expiry_of;
use crate::queue::state::group::Group;
use crate::queue::state::lookup::{self, Lookup, STEP};
use crate::selection::{self, Lane};
use crate::sys::{MILLISECOND, Micros};

/// A run stores one time for all its messages, so they must have been stored within this span.
const RUN_SPAN: Micros = 10 * MILLISECOND;
/// A message that is taken ahead of the cursor takes room in the ledger until the cursor comes. So
/// once a full disk leaves room for fewer than this many, the oldest go first.
const ROOM_TO_CHOOSE: u64 = 64;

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
    /// The `reader` of its `Hold`.
    pub stamp: u64,
    pub slices: Slices,
    /// In place of any message.
    pub offer: Option<Box<Offer>>,
}

/// The message that is next for a reader which asks, and that it has no leave to claim.
pub struct Offer {
    pub record: Record,
    /// It can never be claimed, and waits to be settled with `Queue::expire`.
    pub is_expired: bool,
}

/// Why a message that is next cannot be claimed.
enum Obstacle {
    Expired,
    Limited,
    NeedsPermit,
}

/// Why a delivery ended.
pub enum Stop {
    /// The batch is complete. In a peek: there is something to claim.
    Enough,
    /// No other message can be claimed now.
    Drained,
    /// The disk is too full for the cursor to move.
    NoRoom,
    /// A limit holds back the next message, and the others cannot be chosen in its place.
    Limited,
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
    /// Nothing from this position on is claimed.
    end: u64,
    /// The key of the reader's lanes, which is set if it asks about kinds.
    asker: Option<u64>,
    permit: Option<Kinds<'a>>,
    offer: Option<Box<Offer>>,
    /// Whether the tenants have limits.
    is_limited: bool,
    /// Whether the message in hand was chosen by lane, and so may be ahead of the cursor.
    is_choosing: bool,
    in_order: InOrder,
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
        (limit, permit): (BatchLimit, Option<Kinds<'a>>),
    ) -> Self {
        let (control, is_limited) = (journals.control(), group.ledger().tenants().are_limited());
        if is_limited {
            group.forget_starts(now);
        }
        let mut hold = terms.hold(control.seat, now);
        if terms.policy.lends {
            (hold.seat, hold.reader) = (Seat::NOBODY, control.sys().monotonic() as u64);
        }
        Self {
            hold,
            end: terms.end(),
            lease_end: terms.policy.lease.map(|lease| control.sys().monotonic() + lease),
            by_key: terms.policy.by_key,
            limit,
            asker: terms.lanes(),
            permit,
            offer: None,
            is_limited,
            is_choosing: false,
            in_order: InOrder::default(),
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
        Taken { token: self.token, stamp: self.hold.reader, slices: self.slices, offer: self.offer }
    }

    /// Claims messages until the batch is full or there are no more.
    ///
    /// Each turn asks what is next, and records the events for it. Those change the
    /// ledger, and so the next answer: a woken message becomes ready, and the cursor moves. Many
    /// turns claim nothing, as when a delayed message gets its entry or an expired one is dropped.
    /// There may be millions of those, so after `STEP` such events it stops, for the caller to give
    /// up the lock.
    pub fn run(&mut self) -> Result<Stop> {
        let committed = self.journals.committed().min(self.end);
        self.is_choosing = self.end == u64::MAX && self.has_choices();
        loop {
            if self.is_full() {
                return Ok(Stop::Enough);
            }
            if self.work >= STEP {
                return Ok(Stop::Yield);
            }
            self.is_choosing = self.is_choosing
                && self.group.room_for(self.journals, ROOM_TO_CHOOSE) == ROOM_TO_CHOOSE;
            let stop = match self.is_choosing {
                true => self.choose(committed)?,
                false => self.go_in_order(committed)?,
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
            _ if self.is_too_old(entry.since) => _ = self.record(Event::Drop { position }),
            Lookup::Damaged(damage) => return Ok(self.dead_letter_damage(damage, Some(position))),
            Lookup::Found(record) => {
                let item = record.view().item();
                match self.obstacle(record.view().0, &item) {
                    Some(obstacle) => {
                        if let Some(stop) = self.meet(obstacle, record.view().0) {
                            return Ok(Some(stop));
                        }
                    }
                    None if self.fits(&item) => {
                        self.claim(&record, entry.attempts.saturating_add(1))
                    }
                    None => return Ok(Some(Stop::Enough)),
                }
            }
        }
        if let Some(key) = entry.key.filter(|_| !self.is_choosing) {
            self.in_order.follow(self.group.ledger(), key, self.token);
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

    // Choosing by lane.

    /// Whether the next message may be another than the oldest.
    #[inline]
    fn has_choices(&mut self) -> bool {
        let (now, lanes_end) = (self.now(), self.journals.lanes_end());
        let (lookahead, ledger) = self.group.lookahead();
        let mut has_choices = self.is_limited
            || lanes_end > 0 && lanes_end > ledger.floor()
            // Going in order, an entry ahead of the cursor would overtake older messages.
            || !ledger.ahead().is_empty() && ledger.unheld_from(ledger.cursor()).next().is_some();
        if let Some(lanes) = lookahead.lanes.get_mut(&self.asker) {
            lanes.selection.advance_to(now);
            has_choices |= lanes.selection.has_blocks();
            if !has_choices && lanes.is_spent(ledger) {
                lanes.clear();
            }
            if lookahead.keys.is_spent(ledger.cursor()) {
                lookahead.keys = Default::default();
            }
        } else if has_choices {
            lookahead.lanes.entry(self.asker).or_default().selection.advance_to(now);
        }
        has_choices
    }

    /// One turn of `run`. Whatever is due is woken first, since any of it may be the most urgent.
    fn choose(&mut self, committed: u64) -> Result<Option<Stop>> {
        let (now, ledger) = (self.now(), self.group.ledger());
        if let Some(position) = in_order::due(ledger.first_retry(), now) {
            self.record(Event::Wake { position });
            return Ok(None);
        }
        if let Some(position) = in_order::due(ledger.first_due(), now) {
            let Entry { key, since, .. } = ledger.entry(position).expect("it is delayed");
            // The clock may have been set back, so times do not tell which were stored before it.
            if self.line_up(key, position, Micros::MAX)? && self.line_up(key, committed, since)? {
                self.record(Event::Wake { position });
            }
            return Ok(None);
        }
        let (lookahead, mut sources) = self.group.read_ahead(self.journals);
        let lanes = lookahead.lanes.get_mut(&self.asker).expect("`has_choices` made them");
        let (lane, position) = match lanes.next(&mut sources, (self.token, now), committed)? {
            selection::Next::Message(lane, position) => (lane, position),
            selection::Next::Again => return Ok(Some(Stop::Yield)),
            selection::Next::Nothing => return Ok(Some(Stop::Drained)),
        };
        let (entry, count) = (sources.ledger.entry(position), self.count);
        let stop = match entry {
            Some(_) => self.claim_entry(position)?,
            None => self.pick(lane, position)?,
        };
        let (lookahead, mut sources) = self.group.read_ahead(self.journals);
        let (lanes, ledger) =
            (lookahead.lanes.get_mut(&self.asker).expect("as above"), sources.ledger);
        // The ledger does not list an entry as ready while this claim holds the one before it.
        let follower = entry.and_then(|entry| ledger.next_in_line(entry.key?));
        if let Some(follower) = follower.filter(|&it| ledger.can_take(it, self.token))
            && self.count < self.limit.items
        {
            lanes.add_entry(&mut sources, follower)?;
        }
        if self.count > count {
            let turn =
                lanes.selection.end_turn(lane, entry.is_some(), committed, (ledger, self.token));
            for event in lanes.stale_tickets(ledger).into_iter().chain(turn) {
                self.group.record(event);
            }
        }
        Ok(stop)
    }

    /// Deals with the untouched message at `position`, which is the head of `lane`.
    fn pick(&mut self, lane: Lane, position: u64) -> Result<Option<Stop>> {
        let page = match self.journals.read_one(ITEMS, position)? {
            Found::Page(page) if page.get(page.index_of(position)).position == position => page,
            Found::Damage(damage) if damage.positions.contains(&position) => {
                return Ok(self.dead_letter_damage(damage, None));
            }
            found => {
                let next = match found {
                    Found::Page(page) => page.get(page.index_of(position)).position,
                    Found::Damage(damage) => damage.positions.start,
                    Found::Nothing => self.journals.tail(ITEMS).resume,
                };
                let lanes = self.group.lookahead().0.lanes.get_mut(&self.asker);
                lanes.expect("it chose").selection.skip_to(lane, next.max(position + 1));
                self.work += 1;
                return Ok(None);
            }
        };
        let index = page.index_of(position);
        let record = page.get(index);
        let Some(item) = Item::parse(record.bytes) else {
            return Ok(self.dead_letter_malformed(position));
        };
        let (key, since) = self.key_and_since(record, &item);
        if since > record.time && (since > self.now() || key.is_some()) {
            self.record(Event::Enter { position, key, since, delayed: true });
        } else if self.is_too_old(since) {
            self.record(Event::Drop { position });
        } else if let Some(obstacle) = self.obstacle(record, &item) {
            return Ok(self.meet(obstacle, record));
        } else if key.is_some() || self.lease_end.is_some() {
            if self.line_up(key, position, Micros::MAX)? {
                self.record(Event::Enter { position, key, since, delayed: false });
                return Ok(self.claim_admitted(&page, index, &item));
            }
        } else if self.fits(&item) {
            self.record_claim(Event::Pick { token: self.token, position, since });
            self.count_towards_limits(position, &item);
            self.deliver(&page, index, position, 1, item.body.len());
        } else {
            return Ok(Some(Stop::Enough));
        }
        Ok(None)
    }

    /// Whether all the messages of `key` that lie below `end`, and were stored before the time
    /// `before`, have their entries. If not, it takes a step towards that.
    fn line_up(&mut self, key: Option<KeyHash>, end: u64, before: Micros) -> Result<bool> {
        let Some(key) = key else { return Ok(true) };
        let (lookahead, mut sources) = self.group.read_ahead(self.journals);
        if !lookahead.keys.catch_up(&mut sources, end)? {
            self.work += STEP / 2;
            return Ok(false);
        }
        let Some(untouched) = lookahead.keys.of(key) else { return Ok(true) };
        let Some(position) = untouched.first_untouched(sources.ledger).filter(|&it| it < end)
        else {
            return Ok(true);
        };
        match lookup::item(sources.journals, position)? {
            Lookup::Found(record) if record.view().time() >= before => return Ok(true),
            Lookup::Found(record) => {
                let (_, since) = self.key_and_since(record.view().0, &record.view().item());
                let delayed = since > record.view().time();
                self.record(Event::Enter { position, key: Some(key), since, delayed });
            }
            // It is reported when its own turn comes.
            Lookup::Damaged(_) | Lookup::Gone => {
                untouched.skip_to(position + 1);
                self.work += 1;
            }
        }
        Ok(false)
    }

    // Going in order.

    /// One turn of `run`.
    #[inline]
    fn go_in_order(&mut self, committed: u64) -> Result<Option<Stop>> {
        let next = self.in_order.next(
            self.group.ledger(),
            self.journals,
            self.hold.since,
            (committed, self.end),
        )?;
        Ok(match next {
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
        })
    }

    /// Moves the cursor over up to `room` messages of `page`, and claims those that can be claimed.
    /// It returns None when `in_order` has to be asked again.
    ///
    /// Consecutive plain messages gather in `run`, which is recorded before any other event, since
    /// events must move the cursor in order.
    fn scan(&mut self, page: &Arc<Page>, committed: u64, room: usize) -> Option<Stop> {
        let (now, mut run) = (self.now(), None);
        let ledger = self.group.ledger();
        let (mut first_due, first_ahead) = (ledger.first_due(), ledger.ahead().first());
        let (mut stop, mut last) = (None, None);
        for index in (page.index_of(ledger.cursor())..page.len()).take(room) {
            let record = page.get(index);
            let position = record.position;
            if position >= committed || self.is_full() {
                break;
            }
            // This message, or one in a gap before it, has been touched already.
            if let Some(ahead) = first_ahead.filter(|&ahead| ahead <= position) {
                last = Some(Event::Skip { to: ahead + 1, dropped: 0 });
                break;
            }
            if let Some(position) =
                in_order::due_before((self.group.ledger(), first_due), &record, now)
            {
                last = Some(Event::Wake { position });
                break;
            }
            // Borrowed, since moving an item would be a tenth of what a batch costs.
            let Some(item) = &Item::parse(record.bytes) else {
                self.record_run(&mut run);
                return self.dead_letter_malformed(position);
            };
            let (key, since) = self.key_and_since(record, item);
            if since > record.time {
                self.record_run(&mut run);
                self.record(Event::Admit { position, key, since, delayed: true });
                first_due = self.group.ledger().first_due();
            } else if self.is_too_old(since) {
                self.record_run(&mut run);
                self.record(Event::Skip { to: position + 1, dropped: 1 });
            } else if let Some(obstacle) = self.obstacle(record, item) {
                self.record_run(&mut run);
                return self.meet(obstacle, record);
            } else if key.is_some() || self.lease_end.is_some() || self.is_limited {
                self.record_run(&mut run);
                self.record(Event::Admit { position, key, since, delayed: false });
                if let Some(stop) = self.claim_admitted(page, index, item) {
                    return Some(stop);
                }
            } else if self.fits(item) {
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
        let mut due = in_order::due_without_key(self.group.ledger(), now);
        if due.is_none() {
            if self.group.find_room(self.journals) {
                return Some(Stop::Yield);
            }
            due = in_order::due_as_last_resort(self.group.ledger(), now);
        }
        let Some(position) = due else { return Some(Stop::NoRoom) };
        self.record(Event::Wake { position });
        None
    }

    // Whether a message can be claimed.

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

    fn is_too_old(&self, since: Micros) -> bool {
        self.journals.limits().max_age.is_some_and(|max_age| since < self.now() - max_age)
    }

    /// Its key, as this reader sees it, and when it was stored or is due.
    #[inline]
    fn key_and_since(&self, record: Stored<'_>, item: &Item<'_>) -> (Option<KeyHash>, Micros) {
        let since = item.due.map_or(record.time, |due| due.max(record.time));
        (item.key.filter(|_| self.by_key).map(KeyHash::of), since)
    }

    #[inline(always)] // For most messages it is three tests, in the loop of a batch.
    fn obstacle(&mut self, record: Stored<'_>, item: &Item<'_>) -> Option<Obstacle> {
        let may_have_one = item.expires.is_some() || self.is_limited || self.asker.is_some();
        if may_have_one { self.find_obstacle(record, item) } else { None }
    }

    /// `selection` has passed over what is limited, but a poison message and the oldest on a full
    /// disk do not come from there.
    fn find_obstacle(&mut self, record: Stored<'_>, item: &Item<'_>) -> Option<Obstacle> {
        let (now, ledger) = (self.hold.since, self.group.ledger());
        if expiry_of(ledger, record, item).is_some_and(|expiry| expiry <= now) {
            return Some(Obstacle::Expired);
        }
        if self.is_limited && ledger.tenants().blocked_until(Name::of(item.tenant), now).is_some() {
            return Some(Obstacle::Limited);
        }
        if ledger.tenants().has_starts() && !self.group.has_room_for_a_start(self.journals) {
            return Some(Obstacle::Limited);
        }
        self.asker?;
        let lanes = self.group.lookahead().0.lanes.entry(self.asker).or_default();
        lanes.selection.advance_to(now);
        if lanes.allowed.contains(item.kind().unwrap_or_default())
            || self.permit.is_some_and(|permit| permit.has(item))
        {
            return None;
        }
        let is_blocked = lanes.selection.is_blocked(lane_of(item, true));
        Some(if is_blocked { Obstacle::Limited } else { Obstacle::NeedsPermit })
    }

    /// None if the obstacle is out of the way.
    fn meet(&mut self, obstacle: Obstacle, record: Stored<'_>) -> Option<Stop> {
        match obstacle {
            Obstacle::Limited => Some(Stop::Limited),
            Obstacle::Expired if self.asker.is_none() => {
                self.record(Event::Expire { position: record.position });
                None
            }
            Obstacle::Expired | Obstacle::NeedsPermit => {
                let is_expired = matches!(obstacle, Obstacle::Expired);
                self.offer = Some(Box::new(Offer { record: Record::copy_of(record), is_expired }));
                Some(Stop::Enough)
            }
        }
    }

    // Recording.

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

    /// Claims a message that has just got its entry, unless it has to wait for its key.
    fn claim_admitted(&mut self, page: &Arc<Page>, index: usize, item: &Item<'_>) -> Option<Stop> {
        if self.group.ledger().can_claim(page.get(index).position, self.token) {
            if !self.fits(item) {
                return Some(Stop::Enough);
            }
            // The entry led to a claim after all, so the batch's limit bounds it.
            self.work -= 1;
            self.claim(&Record { page: page.clone(), index }, 1);
        }
        None
    }

    /// Counts a message that was just claimed towards its tenant's limits.
    fn count_towards_limits(&mut self, position: u64, item: &Item<'_>) {
        if self.is_limited {
            let (limits, tenant) = (self.group.ledger().tenants().limits(), Name::of(item.tenant));
            limits.concurrency.map(|_| self.group.record(Event::Count { position, tenant }));
            limits.rate.map(|_| self.group.record(Event::Begin { tenant, time: self.hold.since }));
        }
    }

    /// Claims one message that has an entry.
    fn claim(&mut self, record: &Record, attempt: u32) {
        let (position, lease_end) = (record.view().position(), self.lease_end);
        self.record_claim(Event::Claim { token: self.token, position, lease_end });
        let item = record.view().item();
        self.count_towards_limits(position, &item);
        self.deliver(&record.page, record.index, position, attempt, item.body.len());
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
        let start = damage.positions.start.max(ledger.cursor());
        let end = damage.positions.end.min(journals.committed());
        // Where a section has gaps, it is not known which of these positions were in use.
        let most =
            journals.sections_from(ITEMS, start).next().map_or(0, |section| section.count as usize);
        let stop = self.dead_letter_each(damage, hit.into_iter().chain((start..end).take(most)));
        for first in (self.group.ledger().next_untouched(start)..end).step_by(u32::MAX as usize) {
            self.record(Event::Pass { first, count: (end - first).try_into().unwrap_or(u32::MAX) });
        }
        // A failure here leaves the cursor in a gap, which the next look steps over.
        let _ = expiry::skip_gaps(self.group, self.journals);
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
            // It may be ahead of the cursor, which must not jump what is between.
            if self.group.ledger().is_untouched(position) {
                self.record(Event::Enter { position, key: None, since: time, delayed: false });
            }
            if self.group.ledger().is_queued(position) {
                self.record(Event::Damaged { position, note, time });
            }
        }
        expiry::trim_dead(self.group, self.journals);
        Stop::Damaged(damage)
    }
}
