//! Whether what a receive gave was next, and within its limits.

use stowq_core::Claim;

use super::line::{Call, Start, Turn};
use crate::model::{Model, is_cache_lost};
use crate::require;
use crate::world::{World, count, fail, world};

impl Call {
    /// Notes what the clock showed it, once it has returned.
    pub fn ended(self) -> Self {
        let (earliest, latest) = world(|world| {
            let wall = world.wall();
            world.thread().walls.unwrap_or((wall, wall))
        });
        Self { earliest, latest, ..self }
    }
}

impl Model {
    /// Whether the order was promised throughout `call`, and the group is known not to have changed.
    fn is_order_known(&self, group: usize, call: &Call) -> bool {
        let is_short_of_room = world(|world| world.was_short_of_room_since(call.steps));
        self.groups[group].exists == Some(true)
            && !(self.is_administering || self.administered_at > call.began)
            && !(is_short_of_room || is_cache_lost())
    }

    fn waiting(&self, group: usize, call: &Call) -> Vec<u64> {
        if self.is_order_known(group, call) { self.could_go(group, call) } else { Vec::new() }
    }

    /// The message at `position` should have gone. If it may be gone, only its coming shows that.
    fn passed_over(&mut self, group: usize, position: u64, how: String) {
        if self.setup.drops || self.may_be_damaged {
            world(|world| world.trace(format_args!("== unless it is gone: {how}")));
            self.status(group, position).standing.was_passed_over = true;
        } else {
            fail(format!("promise 9: {how}"));
        }
    }

    /// The call found nothing to deliver.
    pub fn check_nothing(&mut self, group: usize, call: &Call) {
        if self.groups[group].is_paused == Some(false) && !self.may_have_poison() {
            count("checks of an empty answer");
            if let Some(&at) = self.waiting(group, call).first() {
                self.passed_over(group, at, format!("nothing is delivered, and {at} could go"));
            }
        }
    }

    /// The call says that the queue is complete, and that nothing is left.
    pub fn check_end(&mut self, group: usize, call: &Call) {
        count("ends of the stream");
        require!(self.may_have_been_complete(call.began), "an open queue says that it has ended");
        let mut known = self.stored.range(..call.committed).map(|(&at, _)| at);
        let left = known.find(|&at| self.is_unsettled(group, at));
        if let Some(at) = left.filter(|_| self.is_order_known(group, call)) {
            self.passed_over(group, at, format!("the queue has ended, and {at} is left"));
        }
    }

    /// The call offers the message at `position` as the next.
    pub fn check_offer(&mut self, group: usize, call: &Call, position: u64, is_expired: bool) {
        if is_expired {
            count("offers of what has expired");
            require!(self.may_expire(group, position), "{position} is offered as expired");
        }
        let (line, standing) =
            (&self.lines[group], self.stored[&position].statuses[group].standing);
        if line.unseen.is_empty() && !self.is_past_choosing(standing.attempts) {
            self.check_order(group, position, &self.waiting(group, call), standing.attempts == 0);
        }
    }

    /// The call has made `claim`, which `deliver` has checked.
    pub fn check_claim(&mut self, group: usize, call: &Call, claim: &Claim) {
        let positions: Vec<u64> = claim.views().map(|view| view.position()).collect();
        if !positions.iter().all(|at| self.stored.contains_key(at)) {
            return;
        }
        self.delivered_to = positions.iter().fold(self.delivered_to, |to, at| to.max(at + 1));
        for (index, &at) in positions.iter().enumerate() {
            let attempt = claim.attempt(index);
            let call = &Call { committed: call.committed.max(at), ..call.clone() };
            let may_be_poison = claim.len() == 1 && self.is_past_choosing(attempt - 1);
            let waiting = if may_be_poison { Vec::new() } else { self.waiting(group, call) };
            let is_first = attempt == 1 && self.status(group, at).standing.attempts == 0;
            self.check_order(group, at, &waiting, is_first);
            self.check_turn(group, at, waiting, attempt > 1);
            self.check_limits(group, call, at);
            self.check_expiry(group, call, at, attempt);
            let standing = &mut self.status(group, at).standing;
            require!(
                !standing.was_passed_over || is_cache_lost(),
                "promise 9: {at} could go when it was passed over"
            );
            (standing.attempts, standing.may_be_held) = (standing.attempts.max(attempt), true);
        }
    }

    /// Nothing that is `waiting` has a higher priority, or is an older message of the same tenant.
    fn check_order(&mut self, group: usize, at: u64, waiting: &[u64], is_first_delivery: bool) {
        let next = self.message_at(at);
        if waiting.iter().any(|&other| self.message_at(other).priority < next.priority) {
            count("choices between priorities");
        }
        let goes_first = |&&other: &&u64| {
            let it = self.message_at(other);
            let is_older = other < at && it.due.is_none() && is_first_delivery;
            it.priority > next.priority
                || (it.priority, it.tenant) == (next.priority, next.tenant) && is_older
        };
        if let Some(&other) = waiting.iter().find(goes_first) {
            self.passed_over(group, other, format!("{at} goes before {other}"));
        }
    }

    /// No other tenant has waited through this turn of the message's tenant and its last.
    fn check_turn(&mut self, group: usize, at: u64, mut waiting: Vec<u64>, is_retry: bool) {
        let (priority, tenant) = (self.message_at(at).priority, self.message_at(at).tenant);
        waiting.retain(|&other| other != at && self.message_at(other).priority == priority);
        let turns = &self.lines[group].turns;
        // A tenant with nothing else ready may have left the line, to join it again with an old
        // message that has come back. But one that keeps failing must not get every turn.
        let has_kept_its_place = |last: &&Turn| {
            last.waiting.contains(&at)
                || self.stored[&at].number >= last.sent
                || last.is_retry && turns.values().all(|other| other.at <= last.at)
        };
        if let Some(last) = turns.get(&(priority, tenant)).filter(has_kept_its_place) {
            let is_rival = |&&other: &&u64| self.message_at(other).tenant != tenant;
            let mut rivals = waiting.iter().filter(is_rival).filter(|at| last.waiting.contains(at));
            if rivals.clone().next().is_some() {
                count("choices between tenants");
            }
            let has_had_no_turn = |&&other: &&u64| {
                let its = turns.get(&(priority, self.message_at(other).tenant));
                its.is_none_or(|its| its.at < last.at)
            };
            if let Some(&other) = rivals.find(has_had_no_turn) {
                let how = format!("{tenant:?} has a second turn with {at}, while {other} waits");
                self.passed_over(group, other, how);
            }
        }
        let turn = Turn { at: self.tick(), sent: self.sent.len(), is_retry, waiting };
        self.lines[group].turns.insert((priority, tenant), turn);
    }

    fn check_limits(&mut self, group: usize, call: &Call, at: u64) {
        let (line, tenant) = (&self.lines[group], self.message_at(at).tenant);
        let is_sure = !(line.are_limits_in_doubt || is_cache_lost());
        if let Some(most) = line.limits.concurrency.filter(|_| is_sure) {
            let held = self.stored.values().filter(|stored| {
                stored.statuses[group].is_held()
                    && self.sent[stored.number].message.tenant == tenant
            });
            let held = held.count();
            require!(held <= most as usize, "promise 9: {tenant:?} holds {held} of {most}");
            if held == most as usize {
                count("deliveries up to a concurrency");
            }
        }
        // A step of the clock may end a period early.
        let clock_steps =
            Some(call.clock_steps).filter(|&it| is_sure && it == world(|world| world.clock_steps));
        if let Some((most, period)) = line.limits.rate.filter(|_| clock_steps.is_some()) {
            let recent = line.starts.iter().filter(|it| {
                (it.tenant, it.clock_steps) == (tenant, clock_steps)
                    && it.earliest + period > call.latest
            });
            let started = recent.count() + 1;
            require!(started <= most as usize, "promise 9: {tenant:?} starts {started} of {most}");
            if started == most as usize {
                count("deliveries up to a rate");
            }
        }
        if line.are_limits_in_doubt || line.limits.rate.is_some() {
            let Call { earliest, latest, .. } = *call;
            self.lines[group].starts.push(Start { tenant, earliest, latest, clock_steps });
        }
    }

    fn check_expiry(&mut self, group: usize, call: &Call, at: u64, attempt: u32) {
        let is_late = self.message_at(at).expires.is_some_and(|expires| expires <= call.earliest);
        let may_have_started = attempt > 1 || self.may_have_been_revived(group, at);
        require!(!is_late || may_have_started, "{at} is delivered after its expiry");
        if is_late {
            count("retries after an expiry");
        }
    }
}

impl World {
    /// Whether a failing disk can have left a ledger too little room to record a choice.
    fn was_short_of_room_since(&self, steps: u64) -> bool {
        let has_refused =
            ["ENOSPC", "EIO", "failed syncs"].iter().any(|what| self.tally.contains_key(what));
        let is_small = self.is_reserve_small() || self.is_reserve_growing;
        has_refused && (is_small || self.reserve_was_small_at >= steps)
    }
}
