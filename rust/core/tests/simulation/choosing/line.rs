//! Which messages are sure to have been able to go throughout a call.
//!
//! It knows nothing of lanes, tickets or the index. It bounds what may keep a message back: a holder,
//! a retry, its key, or its tenant's limits. A message that none of them can have kept back could go.

use std::collections::BTreeMap;

use stowq_core::TenantLimits;
use stowq_core::sys::Micros;

use crate::message::{Message, Tenant};
use crate::model::{Model, Sure};
use crate::world::world;

/// No message is poison before it has had this many attempts, or all that it may have.
const ATTEMPTS_OF_POISON: u32 = 2;

/// What may keep one message from being next in one group.
#[derive(Clone, Copy, Default)]
pub struct Standing {
    /// The most attempts that the ledger can have counted, but for `Line::unseen`.
    pub attempts: u32,
    pub may_be_held: bool,
    /// When it was last known to be given back.
    pub freed_at: u64,
    /// The latest that a retry of it can be due.
    pub retry_at: Micros,
    /// Whether it has spent an attempt, after which it never expires.
    pub has_failed: bool,
    pub may_have_been_revived: bool,
    /// A call passed it over when it could go, unless it was dropped or damaged by then.
    pub was_passed_over: bool,
}

/// A call that looks for the next message.
#[derive(Clone)]
pub struct Call {
    pub began: u64,
    /// The messages below this were committed when it began.
    pub committed: u64,
    pub clock_steps: u64,
    pub steps: u64,
    /// The earliest and the latest that the wall clock showed it.
    pub earliest: Micros,
    pub latest: Micros,
    /// What its reader may be passing over: a kind, perhaps of one tenant, and until when.
    pub blocks: Vec<(&'static str, Option<Tenant>, Micros)>,
}

/// A delivery that may count towards a rate.
pub struct Start {
    pub tenant: Tenant,
    pub earliest: Micros,
    pub latest: Micros,
    /// If it is sure to count: how often the clock had been stepped.
    pub clock_steps: Option<u64>,
}

/// A receive that wrote to the ledger, and then failed or died. It may have claimed anything.
pub struct Unseen {
    /// How many messages had been sent.
    pub sent: usize,
    pub items: usize,
    pub latest: Micros,
    pub may_hold: bool,
    /// Whether an audit has counted its attempts since.
    pub is_counted: bool,
}

/// A tenant's last turn at one priority.
pub struct Turn {
    pub at: u64,
    pub sent: usize,
    pub is_retry: bool,
    /// The other messages of that priority that could go then.
    pub waiting: Vec<u64>,
}

/// One group's.
#[derive(Default)]
pub struct Line {
    pub limits: TenantLimits,
    pub are_limits_in_doubt: bool,
    pub starts: Vec<Start>,
    pub unseen: Vec<Unseen>,
    pub turns: BTreeMap<(i8, Tenant), Turn>,
    pub was_revived_unseen: bool,
}

impl Line {
    /// No start is sure to count any more.
    pub fn doubt_starts(&mut self) {
        self.starts.iter_mut().for_each(|start| start.clock_steps = None);
    }

    fn unseen_of(&self, number: usize) -> impl Iterator<Item = &Unseen> {
        self.unseen.iter().filter(move |unseen| number < unseen.sent && !unseen.is_counted)
    }
}

impl Model {
    pub fn message_at(&self, position: u64) -> &Message {
        &self.sent[self.stored[&position].number].message
    }

    pub fn begin_call(&mut self) -> Call {
        let on_disk = self.stored.iter().rfind(|(_, stored)| stored.is_kept == Sure::ForGood);
        let committed = on_disk.map_or(0, |(at, _)| at + 1).max(self.delivered_to);
        let (clock_steps, steps) = world(|world| {
            (world.thread().walls, world.thread().has_written_a_ledger) = (None, false);
            (world.clock_steps, world.steps)
        });
        let (earliest, latest, blocks) = (Micros::MIN, Micros::MAX, Vec::new());
        Call { began: self.tick(), committed, clock_steps, steps, earliest, latest, blocks }
    }

    /// After a call for up to `items` that has no answer.
    pub fn lose_call(&mut self, group: usize, items: u64) {
        if world(|world| world.thread().has_written_a_ledger) {
            let (line, latest) = (&mut self.lines[group], world(|world| world.latest_wall));
            let (sent, items) = (self.sent.len(), items as usize);
            line.unseen.push(Unseen { sent, items, latest, may_hold: true, is_counted: false });
            line.turns.clear();
        }
    }

    /// No process is running, so the next finds nothing held.
    pub fn free_all(&mut self) {
        let statuses = self.stored.values_mut().flat_map(|stored| &mut stored.statuses);
        statuses.for_each(|status| status.standing.may_be_held = false);
        let unseen = self.lines.iter_mut().flat_map(|line| &mut line.unseen);
        unseen.for_each(|unseen| unseen.may_hold = false);
    }

    /// A seek or a power cut may have undone what the group's readers did.
    pub fn rewind(&mut self, group: usize) {
        self.lines[group].turns.clear();
        for (_, status) in self.statuses(group) {
            (status.standing.has_failed, status.standing.was_passed_over) = (false, false);
        }
    }

    pub fn is_past_choosing(&self, attempts: u32) -> bool {
        attempts >= ATTEMPTS_OF_POISON.min(self.setup.policy.retry.attempts.unwrap_or(u32::MAX))
    }

    /// Whether any group may have a poison message, for which a process may stop all its readers.
    pub fn may_have_poison(&self) -> bool {
        let mut statuses = self.stored.values().flat_map(|stored| &stored.statuses);
        self.lines.iter().flat_map(|line| &line.unseen).any(|unseen| !unseen.is_counted)
            || statuses.any(|it| !it.is_over.holds() && self.is_past_choosing(it.standing.attempts))
    }

    /// A dead letter that is queued again starts its attempts anew, and does not expire.
    pub fn may_have_been_revived(&self, group: usize, position: u64) -> bool {
        let status = &self.stored[&position].statuses[group];
        status.standing.may_have_been_revived
            // A revival that is under way may have begun before the message's first delivery.
            || self.groups[group].is_rewinding && status.claim != 0
            || self.lines[group].was_revived_unseen
            || self.may_be_damaged
    }

    pub fn may_expire(&self, group: usize, position: u64) -> bool {
        let expires = self.message_at(position).expires;
        // The record of a failure may have gone with the pages of a failed sync.
        let has_failed = self.stored[&position].statuses[group].standing.has_failed;
        expires.is_some_and(|expires| expires <= world(|world| world.latest_wall))
            && (!has_failed || crate::model::is_cache_lost())
    }

    /// Whether it is sure to be neither settled nor dead, unless it was dropped or damaged.
    pub fn is_unsettled(&self, group: usize, position: u64) -> bool {
        let stored = &self.stored[&position];
        let (status, unseen) =
            (&stored.statuses[group], self.lines[group].unseen_of(stored.number));
        stored.is_kept.holds()
            && !(status.may_be_settled || status.may_be_dead || self.may_expire(group, position))
            && !self.is_past_choosing(status.standing.attempts + unseen.count() as u32)
    }

    /// The messages that could go throughout `call`, by position.
    pub fn could_go(&self, group: usize, call: &Call) -> Vec<u64> {
        let is_free = |&at: &u64| {
            let (stored, message) = (&self.stored[&at], self.message_at(at));
            let standing = &stored.statuses[group].standing;
            let is_blocked = |&(kind, tenant, until): &(&str, Option<Tenant>, Micros)| {
                (kind, tenant.unwrap_or(message.tenant)) == (message.kind, message.tenant)
                    && until > call.earliest
            };
            !standing.may_be_held
                && standing.freed_at < call.began
                && standing.retry_at.max(message.due.unwrap_or(0)) <= call.earliest
                && self.is_unsettled(group, at)
                && !self.lines[group].unseen_of(stored.number).any(|unseen| unseen.may_hold)
                && !call.blocks.iter().any(is_blocked)
        };
        let unsettled = self.stored.range(..call.committed);
        let unsettled = unsettled.filter(|(_, it)| !it.statuses[group].may_be_settled);
        let mut allowed = BTreeMap::new();
        (unsettled.map(|(&at, _)| at).filter(is_free))
            .filter(|&at| {
                let tenant = self.message_at(at).tenant;
                *allowed.entry(tenant).or_insert_with(|| self.is_allowed(group, tenant, call))
                    && self.is_first_of_its_key(group, at, call)
            })
            .collect()
    }

    /// Whether the tenant was below its limits throughout `call`.
    fn is_allowed(&self, group: usize, tenant: Tenant, call: &Call) -> bool {
        let line = &self.lines[group];
        let unseen = |counts: &dyn Fn(&Unseen) -> bool| {
            line.unseen.iter().filter(|it| counts(it)).map(|it| it.items).sum::<usize>()
        };
        let is_below_rate = |(count, period): (u32, Micros)| {
            let is_recent = |latest: Micros| latest + period > call.earliest;
            let own = line.starts.iter().filter(|it| it.tenant == tenant && is_recent(it.latest));
            own.count() + unseen(&|it| is_recent(it.latest)) < count as usize
        };
        let is_below_concurrency = |most: u32| {
            let held = self.stored.values().filter(|stored| {
                let standing = &stored.statuses[group].standing;
                (standing.may_be_held || standing.freed_at > call.began)
                    && self.sent[stored.number].message.tenant == tenant
            });
            held.count() + unseen(&|it| it.may_hold) < most as usize
        };
        !line.are_limits_in_doubt
            && line.limits.rate.is_none_or(is_below_rate)
            && line.limits.concurrency.is_none_or(is_below_concurrency)
    }

    fn is_first_of_its_key(&self, group: usize, position: u64, call: &Call) -> bool {
        let message = self.message_at(position);
        let status = |at: u64| &self.stored[&at].statuses[group];
        // Otherwise a later message may stand before it.
        let is_in_place = message.due.is_none()
            && !(status(position).may_have_been_dead || self.groups[group].was_sought)
            && !status(position).standing.may_have_been_revived;
        let is_out_of_the_way = |&at: &u64| {
            let other = status(at);
            let is_over = other.is_over.holds() && other.changed_at < call.began;
            at == position
                || is_over && !(other.is_rejected && self.setup.policy.holds_key)
                || at > position && is_in_place && self.message_at(at).due.is_none()
        };
        // A message with a dedup id may have been stored again, by a call that has no answer.
        message.key.is_none()
            || self.sent.iter().filter(|it| it.message.key == message.key).all(|sent| {
                sent.is_refused
                    || sent.message.dedup_id.is_none()
                        && !sent.positions.is_empty()
                        && sent.positions.iter().all(is_out_of_the_way)
            })
    }
}
