//! A worker's receives and verdicts.
//!
//! These calls return in the turn in which they give up the lock, so the model hears of them in
//! the order in which they took effect.

use std::sync::Arc;
use std::time::Duration;

use stowq_core::sys::{MILLISECOND, Micros};
use stowq_core::{
    BatchLimit, Claim, Delay, Error, Policy, Reader, Reason, Result, Verdict, WaitOptions, Which,
};

use crate::choosing::line::Call;
use crate::model::{Sure, is_cache_lost};
use crate::require;
use crate::setup::{BRIEFLY, GROUPS};
use crate::worker::{Worker, outcome};
use crate::world::{below, count, is_alive, now, one_in, pick, trace, world};

/// A claim, and the model's number for it.
pub struct Hand {
    group: usize,
    number: u64,
    claim: Arc<Claim>,
    /// Another thread may close it.
    reader: Reader,
}

impl Hand {
    pub fn first_position(&self) -> u64 {
        self.claim.position(0)
    }

    fn holds_any(&self) -> bool {
        (0..self.claim.len()).any(|index| self.claim.is_held(index))
    }
}

pub fn returning_at_once<T>(call: impl FnOnce() -> T) -> T {
    world(|world| world.thread().returns_at_once = true);
    let result = call();
    world(|world| world.thread().returns_at_once = false);
    result
}

fn name_of(verdict: Verdict<'_>) -> &'static str {
    match verdict {
        Verdict::Ack => "ack",
        Verdict::Nack(..) => "nack",
        Verdict::Release(_) => "release",
        Verdict::Reject(_) => "reject",
        Verdict::Extend(_) => "extend",
    }
}

impl Worker {
    /// Any group that there may be.
    pub fn pick_group(&self) -> usize {
        let groups = self.model().groups;
        let may_exist = (0..GROUPS.len()).filter(|&group| groups[group].exists != Some(false));
        pick(&may_exist.collect::<Vec<_>>())
    }

    pub fn consume(&mut self) {
        self.hands.retain(|hand| !hand.reader.is_closed());
        if one_in(40) {
            let group = self.pick_group();
            self.let_go(group);
            let reader = self.common.borrow_mut().readers[group].take();
            reader.inspect(|reader| reader.close(WaitOptions::NO_WAIT));
        } else if self.hands.is_empty() || one_in(4) {
            let group = self.pick_group();
            let limit = BatchLimit {
                items: pick(&[1, 1, 3, 10]),
                bytes: pick(&[1000, u64::MAX, u64::MAX]),
            };
            let received = match self.setup.choices.has_kinds && !one_in(4) {
                true => self.ask(group),
                false => self.receive(group, limit, pick(&[0, 0, 1, 20])),
            };
            if let Ok(Some(hand)) = outcome(("receive", group), received) {
                self.hands.push(hand);
            }
        } else if self.hands.len() > 1 && one_in(8) {
            self.ack_together();
            self.hands.retain(Hand::holds_any);
        } else {
            let hand = self.hands.swap_remove(below(self.hands.len()));
            self.judge(&hand);
            if hand.holds_any() {
                self.hands.push(hand);
            }
        }
    }

    /// None if it might make a missing group.
    pub fn open_reader(&self, group: usize, policy: Policy) -> Result<Option<Reader>> {
        if self.model().groups[group].exists != Some(true) {
            return Ok(None);
        }
        self.model().groups[group].joiners += 1;
        let reader = self.queue.reader(GROUPS[group], policy, BRIEFLY);
        self.model().groups[group].joiners -= 1;
        reader.map(Some)
    }

    /// The one that the process's threads share.
    fn reader(&self, group: usize) -> Result<Option<Reader>> {
        let known = self.common.borrow().readers[group].clone();
        if known.is_some() {
            return Ok(known);
        }
        let Some(reader) = self.open_reader(group, self.setup.policy.clone())? else {
            return Ok(None);
        };
        // Another thread may have been quicker.
        Ok(Some(
            self.common.borrow_mut().readers[group].get_or_insert_with(|| reader.clone()).clone(),
        ))
    }

    /// The earliest that a lease can end which begins from now on.
    pub fn lease_end(&self) -> Micros {
        self.setup.policy.lease.map_or(Micros::MAX, |lease| now() + lease)
    }

    pub fn receive(
        &mut self,
        group: usize,
        limit: BatchLimit,
        millis: u64,
    ) -> Result<Option<Hand>> {
        let Some(reader) = self.reader(group)? else { return Ok(None) };
        let (call, until) = (self.model().begin_call(), self.lease_end());
        let wait_options = WaitOptions::up_to(Duration::from_millis(millis));
        let claim = returning_at_once(|| match below(10) {
            0 if millis > 0 => reader.poll(limit),
            1 => reader.receive(limit, MILLISECOND, wait_options),
            _ => reader.receive(limit, 0, wait_options),
        });
        self.received((group, &reader), (&call.ended(), limit.items), until, claim)
    }

    /// Tells the model what came of a `call` for up to `items`, whose lease lasts at least `until`.
    pub fn received(
        &self,
        (group, reader): (usize, &Reader),
        (call, items): (&Call, u64),
        until: Micros,
        claim: Result<Option<Arc<Claim>>>,
    ) -> Result<Option<Hand>> {
        match claim {
            _ if !is_alive() => self.model().lose_call(group, items),
            Ok(Some(claim)) => {
                let positions: Vec<u64> = claim.views().map(|view| view.position()).collect();
                trace(format_args!("== group {group} delivers {positions:?}"));
                // What a closed reader has taken is as good as released.
                let until = if reader.is_closed() { 0 } else { until };
                let number = self.model().deliver(group, &claim, until);
                self.model().check_claim(group, call, &claim);
                return Ok(Some(Hand { group, number, claim, reader: reader.clone() }));
            }
            Ok(None) => self.model().check_nothing(group, call),
            Err(Error::Complete(_)) => self.model().check_end(group, call),
            Err(Error::Closed) if reader.is_closed() => {}
            Err(error @ (Error::Busy(_) | Error::Corrupt(_))) => return Err(error),
            Err(error) => {
                self.model().lose_call(group, items);
                return Err(error);
            }
        }
        Ok(None)
    }

    /// Forgets the claims, of every thread, that closing the group's reader is about to release.
    pub fn let_go(&self, group: usize) {
        let process = world(|world| world.running);
        for (_, status) in self.model().statuses(group) {
            status.holder.take_if(|holder| holder.process == process);
        }
    }

    fn judge(&self, hand: &Hand) {
        // Long enough to make the ledger worth a snapshot.
        let traceback = "x".repeat(pick(&[0, 100, 6000]));
        let reason = Reason { error: "it failed", traceback: Some(&traceback) };
        let verdict = match (below(16), self.setup.policy.lease) {
            (0 | 1, _) => Verdict::Nack(reason, None),
            (2, _) => Verdict::Release(Delay::For(pick(&[0, 5 * MILLISECOND]))),
            (3, _) => Verdict::Reject(reason),
            (4, Some(lease)) => Verdict::Extend(lease),
            _ => Verdict::Ack,
        };
        let which = if one_in(3) { Which::One(below(hand.claim.len())) } else { Which::Rest };
        self.settle(hand, which, verdict);
    }

    /// One message from each of a reader's claims.
    fn ack_together(&self) {
        let Hand { group, claim: first, reader, .. } = &self.hands[0];
        let hands = self.hands.iter().filter(|hand| hand.claim.has_reader_of(first));
        let chosen: Vec<_> = hands.map(|hand| (hand, below(hand.claim.len()))).collect();
        let meant: Vec<_> = chosen.iter().filter(|(hand, at)| hand.claim.is_held(*at)).collect();
        let messages: Vec<_> = chosen.iter().map(|(hand, at)| (&*hand.claim, *at)).collect();
        let positions: Vec<u64> = meant.iter().map(|(hand, at)| hand.claim.position(*at)).collect();
        let began = now();
        let result = returning_at_once(|| Claim::ack_held(&messages, BRIEFLY));
        if matches!(result, Err(Error::Closed)) && reader.is_closed() {
            return;
        }
        let result = outcome(("ack together", group, &positions), result);
        for (&&(hand, at), position) in meant.iter().zip(positions) {
            let own = hand.claim.is_settled(at).then_some(()).ok_or(Error::LeaseLost(position));
            self.settled(hand, vec![at], (Verdict::Ack, began), result.clone().and(own));
        }
    }

    pub fn settle(&self, hand: &Hand, which: Which, verdict: Verdict) {
        let Hand { group, claim, reader, .. } = hand;
        let is_meant = |&index: &usize| !matches!(which, Which::One(one) if one != index);
        let meant: Vec<usize> =
            (0..claim.len()).filter(is_meant).filter(|&at| claim.is_held(at)).collect();
        let positions: Vec<u64> = meant.iter().map(|&index| claim.position(index)).collect();
        let began = now();
        let result = returning_at_once(|| claim.settle(which, verdict, BRIEFLY));
        if matches!(result, Err(Error::Closed)) && reader.is_closed() {
            return;
        }
        let result = outcome((name_of(verdict), group, &positions), result);
        self.settled(hand, meant, (verdict, began), result);
    }

    /// Tells the model what came of a verdict on the indexes `meant`.
    fn settled(
        &self,
        &Hand { group, number, ref claim, .. }: &Hand,
        meant: Vec<usize>,
        (verdict, began): (Verdict, Micros),
        result: Result<()>,
    ) {
        let mut model = self.model();
        let (tick, is_rewinding) = (model.tick(), model.groups[group].is_rewinding);
        if let Err(Error::LeaseLost(lost)) = result {
            count("lost leases");
            let status = model.status(group, lost);
            return require!(
                status.claim != number || !status.is_held(),
                "promise 3: {lost} was taken"
            );
        }
        for index in meant {
            let at = claim.position(index);
            let status = model.status(group, at);
            status.changed_at = tick;
            status.may_be_settled |= matches!(verdict, Verdict::Ack);
            status.may_be_dead |= matches!(verdict, Verdict::Reject(_));
            status.may_have_been_dead |= status.may_be_dead;
            let wait = match verdict {
                // With some jitter.
                Verdict::Nack(..) => Some(600 << claim.attempt(index).min(11)),
                Verdict::Release(Delay::For(delay)) => Some(delay).filter(|&delay| delay > 0),
                _ => None,
            };
            let retry_at = wait.map_or(0, |wait| world(|world| world.latest_wall) + wait);
            status.standing.retry_at = status.standing.retry_at.max(retry_at);
            if result.is_err() {
                continue;
            }
            status.standing.has_failed |=
                matches!(verdict, Verdict::Nack(..) | Verdict::Reject(_)) && !is_rewinding;
            require!(
                status.claim == number || is_cache_lost(),
                "promise 3: a stale claim settled {at}"
            );
            let has_key = claim.record(index).view().item().key.is_some();
            match (verdict, &mut status.holder) {
                (Verdict::Ack | Verdict::Reject(_), _) if !is_rewinding => {
                    status.is_over = Sure::UntilPowerCut;
                    status.is_rejected = matches!(verdict, Verdict::Reject(_));
                }
                // One with a key goes back when the lease of an earlier one ends.
                (Verdict::Extend(lease), Some(holder)) if !has_key => holder.until = began + lease,
                _ => {}
            }
        }
        for index in (0..claim.len()).filter(|&index| !claim.is_held(index)) {
            let status = model.status(group, claim.position(index));
            status.holder.take_if(|_| status.claim == number);
            // A process that died in the call may think that it has let go.
            let is_its = status.claim == number && is_alive();
            if is_its && std::mem::take(&mut status.standing.may_be_held) {
                status.standing.freed_at = tick;
            }
        }
    }
}
