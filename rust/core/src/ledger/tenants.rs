//! What a group knows of its tenants: whose turn it is, and what counts towards their limits.
//!
//! A tenant is here only while it has a ticket, a held message under a limit, or a start within the
//! rate's period.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::event::{Event, Name, TenantLimits, Ticket};
use crate::shrink::Shrink;
use crate::sys::Micros;

/// What one event takes in a snapshot.
const EVENT_WEIGHT: u64 = 26;

#[derive(Debug, Default)]
pub struct Tenants {
    limits: TenantLimits,
    /// By priority and tenant.
    tickets: FxHashMap<(i8, Name), Ticket>,
    /// No ticket has had a higher `end`, or a higher `order`.
    last: Ticket,
    /// The held messages that count towards `concurrency`, and how many each tenant has.
    counted: BTreeMap<u64, Name>,
    running: FxHashMap<Name, u32>,
    /// The starts that count towards the rate, in order, and the same for each tenant.
    starts: VecDeque<(Micros, Name)>,
    starts_of: FxHashMap<Name, VecDeque<Micros>>,
}

impl Tenants {
    pub fn limits(&self) -> TenantLimits {
        self.limits
    }

    pub fn are_limited(&self) -> bool {
        self.limits != TenantLimits::default()
    }

    /// If a limit keeps the tenant from starting a message at `now`, until when. That is
    /// `Micros::MAX` if one of its messages has to be settled first.
    pub fn blocked_until(&self, tenant: Name, now: Micros) -> Option<Micros> {
        let TenantLimits { rate, concurrency } = self.limits;
        if concurrency.is_some_and(|most| self.running.get(&tenant) >= Some(&most)) {
            return Some(Micros::MAX);
        }
        let (count, period) = rate?;
        let starts = self.starts_of.get(&tenant)?;
        let oldest = starts[starts.len().checked_sub(count as usize)?];
        Some(oldest.saturating_add(period)).filter(|&until| until > now)
    }

    pub fn ticket(&self, priority: i8, tenant: Name) -> Option<Ticket> {
        self.tickets.get(&(priority, tenant)).copied()
    }

    /// The priorities and tenants that have a ticket.
    pub fn with_tickets(&self) -> impl ExactSizeIterator<Item = (i8, Name)> {
        self.tickets.keys().copied()
    }

    /// A ticket for the back of the line, when the messages below `end` are stored. That falls
    /// when a power cut takes the last messages, and the tickets from before it must not stay behind.
    pub fn last_ticket(&self, end: u64) -> Ticket {
        Ticket { end: end.max(self.last.end), order: self.last.order.saturating_add(1) }
    }

    // Changes, which `Ledger::apply` makes.

    pub(super) fn set_limits(&mut self, limits: TenantLimits) -> Option<()> {
        let is_sound = |(count, period)| count > 0 && period > 0;
        (limits.rate.is_none_or(is_sound) && limits.concurrency != Some(0)).then_some(())?;
        self.limits = limits;
        if limits.rate.is_none() {
            (self.starts, self.starts_of) = Default::default();
        }
        if limits.concurrency.is_none() {
            (self.counted, self.running) = Default::default();
        }
        Some(())
    }

    pub(super) fn set_ticket(&mut self, priority: i8, tenant: Name, ticket: Option<Ticket>) {
        match ticket {
            Some(ticket) => {
                self.last.end = self.last.end.max(ticket.end);
                self.last.order = self.last.order.max(ticket.order);
                self.tickets.insert((priority, tenant), ticket);
            }
            None => {
                self.tickets.remove(&(priority, tenant));
                self.tickets.shrink();
            }
        }
    }

    pub(super) fn count(&mut self, position: u64, tenant: Name) -> Option<()> {
        self.limits.concurrency?;
        if self.counted.insert(position, tenant).is_some() {
            return None;
        }
        *self.running.entry(tenant).or_default() += 1;
        Some(())
    }

    /// Stops counting one of `positions`, which are no longer held. Returns its tenant, and whether
    /// that was at its limit. None once none of them is counted.
    pub(super) fn uncount(&mut self, positions: Range<u64>) -> Option<(Name, bool)> {
        let (&position, &tenant) = self.counted.range(positions).next()?;
        self.counted.remove(&position);
        let running = self.running.get_mut(&tenant).expect("a counted message has its tenant");
        let was_at_limit = Some(*running) == self.limits.concurrency;
        *running -= 1;
        if *running == 0 {
            self.running.remove(&tenant);
            self.running.shrink();
        }
        Some((tenant, was_at_limit))
    }

    pub(super) fn add_start(&mut self, tenant: Name, time: Micros) -> Option<()> {
        self.limits.rate?;
        self.forget_starts(time);
        self.starts.push_back((time, tenant));
        self.starts_of.entry(tenant).or_insert_with(|| VecDeque::with_capacity(1)).push_back(time);
        Some(())
    }

    // Forgetting what has no more effect. It needs no event, since it refuses none.

    /// Forgets the starts that are a whole period before `now`.
    pub(super) fn forget_starts(&mut self, now: Micros) {
        let Some((_, period)) = self.limits.rate else { return };
        if self.starts.back().is_some_and(|&(time, _)| time > now) {
            // The clock was set back. A start counts for one period from now at most.
            let own = self.starts_of.values_mut().flatten();
            let all = self.starts.iter_mut().map(|(time, _)| time);
            own.chain(all).for_each(|time| *time = now.min(*time));
        }
        while let Some(&(time, tenant)) = self.starts.front()
            && time <= now.saturating_sub(period)
        {
            self.starts.pop_front();
            let own = self.starts_of.get_mut(&tenant).expect("a start has its tenant");
            own.pop_front();
            if own.is_empty() {
                self.starts_of.remove(&tenant);
            }
        }
        self.starts.shrink();
        self.starts_of.shrink();
    }

    /// Forgets the tickets that every message from `floor` on is behind anyway.
    pub(super) fn forget_tickets(&mut self, floor: u64) {
        self.tickets.retain(|_, ticket| ticket.end > floor);
        self.tickets.shrink();
    }

    pub fn has_starts(&self) -> bool {
        !self.starts.is_empty()
    }

    // Snapshots.

    pub(super) fn weight(&self) -> u64 {
        let events = self.tickets.len() + self.counted.len() + self.starts.len();
        EVENT_WEIGHT * (events as u64 + u64::from(self.are_limited()))
    }

    pub fn weight_of_starts(&self) -> u64 {
        EVENT_WEIGHT * self.starts.len() as u64
    }

    pub(super) fn weight_of_tickets(&self) -> u64 {
        EVENT_WEIGHT * self.tickets.len() as u64
    }

    pub(super) fn snapshot(&self, mut emit: impl FnMut(Event<'_>)) {
        if self.are_limited() {
            emit(Event::Limit { limits: self.limits });
        }
        for (&position, &tenant) in &self.counted {
            emit(Event::Count { position, tenant });
        }
        for &(time, tenant) in &self.starts {
            emit(Event::Begin { tenant, time });
        }
        for (&(priority, tenant), &ticket) in &self.tickets {
            emit(Event::Turn { priority, tenant, ticket: Some(ticket) });
        }
    }
}
