//! Which message is next, among priorities, tenants and limits. It does no I/O, and reads no clock.
//!
//! A *lane* is the messages of one priority, tenant and kind, oldest first. The next message is the
//! head of a lane that is not blocked, with the highest priority, and then the lowest *rank*:
//!
//! - Tenants stand in line. One joins with its oldest message, and so ranks by that position.
//! - A tenant that is served gets a `Ticket`, which ranks it behind all that was stored by then.
//!   Tickets are in the ledger, so that all processes keep one line.
//! - A blocked lane keeps its rank, and is set aside until its block ends.
//!
//! Each process has its own `Selection`. It is told only of what can bring a lane forward: new
//! messages, entries that became ready, and the end of a block. All else, such as other processes'
//! claims, can only put a lane back, and is found when the lane comes to the top of its heap.

mod runs;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use rustc_hash::FxHashMap;

pub use self::runs::Runs;
use crate::ledger::{Event, Ledger, Name, Token};
use crate::shrink::Shrink;
use crate::sys::Micros;

/// The most lanes that one call moves or sets aside.
const STEP: usize = 4096;
/// This many stale tickets are left alone, since their tenants may only be waiting for a key.
const SPARE_TICKETS: usize = 64;
/// The stamp of a lane that is in no heap.
const SET_ASIDE: u64 = 0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lane {
    pub priority: i8,
    pub tenant: Name,
    pub kind: Name,
}

/// The messages to which a block applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Scope {
    /// For the ledger's limits. The others are for the caller's.
    Tenant(Name),
    Kind(Name),
    KindOfTenant(Name, Name),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// The message at this position, which is untouched or can be claimed.
    Message(Lane, u64),
    /// There is more to sort out: ask again.
    Again,
    Nothing,
}

/// A lane's place in its heap. It is never later than the lane's true one.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    rank: (u64, u64),
    head: u64,
    tenant: Name,
    /// A lane that comes forward gets a new place and stamp, and its old place is void.
    stamp: u64,
}

#[derive(Default)]
struct Backlog {
    /// It may still list positions that have been touched since.
    untouched: Runs,
    stamp: u64,
}

/// The lanes of one priority and kind. A block on the kind passes over them all at once.
#[derive(Default)]
struct Bundle {
    lanes: FxHashMap<Name, Backlog>,
    /// The lanes' entries that could be claimed when they were added.
    entries: BTreeSet<(Name, u64)>,
    heap: BinaryHeap<Reverse<Place>>,
}

impl Bundle {
    /// The lane's oldest message that is untouched, or that the claim `token` can take.
    fn head(&mut self, tenant: Name, ledger: &Ledger, token: Token) -> Option<u64> {
        let untouched = self.lanes.get_mut(&tenant)?.untouched.first_untouched(ledger);
        while let Some(&(_, position)) = self.entries.range((tenant, 0)..=(tenant, u64::MAX)).next()
        {
            if ledger.can_take(position, token) {
                return Some(untouched.map_or(position, |untouched| untouched.min(position)));
            }
            self.entries.remove(&(tenant, position));
        }
        untouched
    }
}

struct Block {
    until: Micros,
    lanes: Vec<Lane>,
}

#[derive(Default)]
pub struct Selection {
    /// Highest priority first. None is empty.
    bundles: BTreeMap<(Reverse<i8>, Name), Bundle>,
    blocks: FxHashMap<Scope, Block>,
    /// When each block ends.
    timers: BTreeSet<(Micros, Scope)>,
    last_now: Micros,
    /// Set while there are blocks left that end by this time.
    due_by: Option<Micros>,
    last_stamp: u64,
    /// How many more runs and entries may be added before `prune` is due.
    until_prune: u64,
    /// `stale_tickets` next looks at this many tickets, beside the spare ones.
    tickets_at: usize,
}

impl Selection {
    // Learning of messages.

    /// Adds untouched messages, which are above all that the lane has had.
    pub fn add(&mut self, lane: Lane, runs: Runs, ledger: &Ledger) {
        let bundle = self.bundles.entry((Reverse(lane.priority), lane.kind)).or_default();
        let is_new = !bundle.lanes.contains_key(&lane.tenant);
        let untouched = &mut bundle.lanes.entry(lane.tenant).or_default().untouched;
        let added = untouched.append_untouched(runs, ledger);
        if is_new {
            let head = untouched.first_untouched(ledger).unwrap_or(0);
            self.bring_forward(lane, head);
        }
        self.count_added(added, ledger);
    }

    /// Adds an entry that can be claimed.
    pub fn add_entry(&mut self, lane: Lane, position: u64, ledger: &Ledger) {
        let bundle = self.bundles.entry((Reverse(lane.priority), lane.kind)).or_default();
        let is_set_aside = bundle.lanes.get(&lane.tenant).is_some_and(|it| it.stamp == SET_ASIDE);
        bundle.lanes.entry(lane.tenant).or_default();
        bundle.entries.insert((lane.tenant, position));
        // Also if it was listed: while it was held, its tenant may have given up a ticket.
        if !is_set_aside {
            self.bring_forward(lane, 0);
        }
        self.count_added(1, ledger);
    }

    /// Forgets the lane's untouched positions below `end`, where nothing is stored any more.
    pub fn skip_to(&mut self, lane: Lane, end: u64) {
        let bundle = self.bundles.get_mut(&(Reverse(lane.priority), lane.kind));
        if let Some(backlog) = bundle.and_then(|bundle| bundle.lanes.get_mut(&lane.tenant)) {
            backlog.untouched.skip_to(end);
        }
    }

    /// Gives the lane, if it still exists, the place that it would have with `head` and no ticket.
    fn bring_forward(&mut self, Lane { priority, tenant, kind }: Lane, head: u64) {
        if let Some(bundle) = self.bundles.get_mut(&(Reverse(priority), kind))
            && let Some(backlog) = bundle.lanes.get_mut(&tenant)
        {
            self.last_stamp += 1;
            backlog.stamp = self.last_stamp;
            let place = Place { rank: (head, u64::MAX), head, tenant, stamp: backlog.stamp };
            bundle.heap.push(Reverse(place));
        }
    }

    fn count_added(&mut self, count: u64, ledger: &Ledger) {
        self.until_prune = self.until_prune.saturating_sub(count);
        if self.until_prune == 0 {
            self.prune(ledger);
        }
    }

    /// Forgets what other processes have taken from lanes that never come to the top here.
    fn prune(&mut self, ledger: &Ledger) {
        self.until_prune = STEP as u64;
        self.bundles.retain(|_, Bundle { lanes, entries, heap }| {
            entries.retain(|&(_, position)| ledger.is_queued(position));
            lanes.retain(|&tenant, backlog| {
                backlog.untouched.first_untouched(ledger).is_some()
                    || entries.range((tenant, 0)..=(tenant, u64::MAX)).next().is_some()
            });
            heap.retain(|Reverse(place)| {
                lanes.get(&place.tenant).is_some_and(|backlog| backlog.stamp == place.stamp)
            });
            lanes.shrink();
            heap.shrink();
            self.until_prune += 2 * (lanes.len() + entries.len()) as u64;
            !lanes.is_empty()
        });
    }

    // Blocks.

    /// Passes over the messages in `scope` before the time `until`.
    pub fn block(&mut self, scope: Scope, until: Micros) {
        let block = self.blocks.entry(scope).or_insert(Block { until, lanes: Vec::new() });
        self.timers.remove(&(std::mem::replace(&mut block.until, until), scope));
        self.timers.insert((until, scope));
    }

    pub fn unblock(&mut self, scope: Scope) {
        let Some(Block { until, lanes }) = self.blocks.remove(&scope) else { return };
        self.blocks.shrink();
        self.timers.remove(&(until, scope));
        lanes.into_iter().for_each(|lane| self.bring_forward(lane, 0));
    }

    /// Ends the blocks that came from the ledger's limits, so that those are asked again. With
    /// `only_untimed`, those that wait for a rate stay.
    pub fn unblock_tenants(&mut self, only_untimed: bool) {
        let from = if only_untimed { Micros::MAX } else { Micros::MIN };
        let scopes = self.timers.range((from, Scope::Tenant(Name::NONE))..).map(|timer| timer.1);
        let tenants: Vec<_> = scopes.filter(|scope| matches!(scope, Scope::Tenant(_))).collect();
        tenants.into_iter().for_each(|scope| self.unblock(scope));
    }

    /// Ends the blocks whose time has come. If the clock was set back, that is all that have one.
    pub fn advance_to(&mut self, now: Micros) {
        let is_set_back = now < std::mem::replace(&mut self.last_now, now);
        self.due_by = self.due_by.max(Some(if is_set_back { Micros::MAX - 1 } else { now }));
        self.end_due_blocks();
    }

    /// False if there are more than one call ends.
    fn end_due_blocks(&mut self) -> bool {
        for _ in 0..STEP {
            match self.timers.first().filter(|timer| Some(timer.0) <= self.due_by) {
                Some(&(_, scope)) => self.unblock(scope),
                None => {
                    self.due_by = None;
                    return true;
                }
            }
        }
        false
    }

    pub fn has_blocks(&self) -> bool {
        !self.blocks.is_empty()
    }

    /// Whether the caller has blocked the lane.
    pub fn is_blocked(&self, Lane { tenant, kind, .. }: Lane) -> bool {
        let scopes = [Scope::Kind(kind), Scope::KindOfTenant(kind, tenant)];
        scopes.iter().any(|scope| self.blocks.contains_key(scope))
    }

    /// When the first block ends.
    pub fn first_timer(&self) -> Option<Micros> {
        self.timers.first().map(|timer| timer.0)
    }

    // Choosing.

    /// What the claim `token` should take next, among the priorities over `above`. The answer stays
    /// the same until the ledger shows that the message was dealt with.
    pub fn next(&mut self, ledger: &Ledger, token: Token, now: Micros, above: Option<i8>) -> Next {
        if !self.end_due_blocks() {
            return Next::Again;
        }
        for _ in 0..STEP {
            let Some((lane, place)) = self.top(above) else { return Next::Nothing };
            if self.confirm(lane, place, ledger, token) && !self.set_aside(lane, ledger, now) {
                return Next::Message(lane, place.head);
            }
        }
        Next::Again
    }

    /// The earliest place at the highest priority that has any, but for blocked kinds.
    fn top(&self, above: Option<i8>) -> Option<(Lane, Place)> {
        let mut top: Option<(Lane, Place)> = None;
        for (&(Reverse(priority), kind), bundle) in &self.bundles {
            if Some(priority) <= above || top.is_some_and(|(lane, _)| lane.priority > priority) {
                break;
            }
            if let Some(&Reverse(place)) = bundle.heap.peek()
                && top.is_none_or(|(_, earliest)| place < earliest)
                && !self.blocks.contains_key(&Scope::Kind(kind))
            {
                top = Some((Lane { priority, tenant: place.tenant, kind }, place));
            }
        }
        top
    }

    /// Whether `place`, at the top of its heap, is the lane's true one. If not it is corrected.
    fn confirm(&mut self, lane: Lane, place: Place, ledger: &Ledger, token: Token) -> bool {
        let key = (Reverse(lane.priority), lane.kind);
        let bundle = self.bundles.get_mut(&key).expect("it has the top place");
        let is_void = bundle.lanes.get(&lane.tenant).is_none_or(|it| it.stamp != place.stamp);
        let head = if is_void { None } else { bundle.head(lane.tenant, ledger, token) };
        let mut top = bundle.heap.peek_mut().expect("it has the top place");
        if let Some(head) = head {
            let ticket = ledger.tenants().ticket(lane.priority, lane.tenant).unwrap_or_default();
            let rank = (head, u64::MAX).max((ticket.end, ticket.order));
            let is_true = (rank, head) == (place.rank, place.head);
            if !is_true {
                top.0 = Place { rank, head, ..place };
            }
            return is_true;
        }
        PeekMut::pop(top);
        bundle.heap.shrink();
        if !is_void {
            bundle.lanes.remove(&lane.tenant);
            bundle.lanes.shrink();
            if bundle.lanes.is_empty() {
                self.bundles.remove(&key);
            }
        }
        false
    }

    /// Takes the lane off the top of its heap if its tenant is blocked, and says whether it did.
    fn set_aside(&mut self, lane: Lane, ledger: &Ledger, now: Micros) -> bool {
        let mut scope = Scope::KindOfTenant(lane.kind, lane.tenant);
        if !self.blocks.contains_key(&scope) {
            let Some(until) = ledger.tenants().blocked_until(lane.tenant, now) else {
                return false;
            };
            scope = Scope::Tenant(lane.tenant);
            self.block(scope, until);
        }
        self.blocks.get_mut(&scope).expect("it is blocked").lanes.push(lane);
        let bundle = self.bundles.get_mut(&(Reverse(lane.priority), lane.kind));
        let bundle = bundle.expect("it has the top place");
        bundle.heap.pop();
        bundle.lanes.get_mut(&lane.tenant).expect("it was confirmed").stamp = SET_ASIDE;
        true
    }

    // Taking turns.

    fn bundles_at(&mut self, priority: i8) -> impl Iterator<Item = &mut Bundle> {
        let kinds = (Reverse(priority), Name::NONE)..=(Reverse(priority), Name(u64::MAX));
        self.bundles.range_mut(kinds).map(|(_, bundle)| bundle)
    }

    /// After a message of `lane` was claimed: the event, if one is needed, that sends its tenant to
    /// the back of the line, when the messages below `end` are stored.
    ///
    /// A tenant with nothing left gives its ticket up, since its next message will be at the back
    /// anyway. That is not so if it `has_older` messages that may yet become ready.
    pub fn end_turn(
        &mut self,
        Lane { priority, tenant, .. }: Lane,
        has_older: bool,
        end: u64,
        (ledger, token): (&Ledger, Token),
    ) -> Option<Event<'static>> {
        let (mut has_more, mut has_rival) = (has_older, false);
        for bundle in self.bundles_at(priority) {
            has_more = has_more || bundle.head(tenant, ledger, token).is_some();
            has_rival |= bundle.lanes.len() > 1 || !bundle.lanes.contains_key(&tenant);
        }
        let tenants = ledger.tenants();
        let is_needed =
            if has_more { has_rival } else { tenants.ticket(priority, tenant).is_some() };
        let ticket = has_more.then(|| tenants.last_ticket(end));
        is_needed.then_some(Event::Turn { priority, tenant, ticket })
    }

    /// The events that take back the tickets of tenants with nothing ready, among the priorities
    /// over `above`. It looks only once the tickets have doubled.
    pub fn stale_tickets(&mut self, ledger: &Ledger, above: Option<i8>) -> Vec<Event<'static>> {
        let (tickets, mut stale) = (ledger.tenants().with_tickets(), Vec::new());
        let mut left = tickets.len();
        if left > self.tickets_at + SPARE_TICKETS {
            for (priority, tenant) in tickets.filter(|&(priority, _)| Some(priority) > above) {
                if !self.bundles_at(priority).any(|bundle| bundle.lanes.contains_key(&tenant)) {
                    stale.push(Event::Turn { priority, tenant, ticket: None });
                }
            }
            (left, self.tickets_at) = (left - stale.len(), usize::MAX / 2);
        }
        self.tickets_at = self.tickets_at.min(2 * left);
        stale
    }
}
