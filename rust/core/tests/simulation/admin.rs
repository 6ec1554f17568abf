//! A worker's changes to groups. Each has to be on disk when it returns.

use std::ops::Range;

use stowq_core::{Codec, Result, Start};

use crate::model::{Status, Sure, is_cache_lost};
use crate::setup::{BRIEFLY, GROUPS};
use crate::worker::{Worker, outcome};
use crate::world::{below, count, one_in};

impl Worker {
    /// Makes a change, unless another is under way.
    pub fn as_admin(&self, change: impl FnOnce(&Self)) {
        if !std::mem::replace(&mut self.model().is_administering, true) {
            change(self);
            let mut model = self.model();
            (model.is_administering, model.administered_at) = (false, model.tick());
        }
    }

    pub fn administer(&self) {
        self.as_admin(Self::change_a_group);
    }

    fn change_a_group(&self) {
        let group = self.pick_group();
        let position = {
            let stored = &self.model().stored;
            stored.keys().rev().nth(below(stored.len().min(20) + 1)).copied()
        };
        match (below(10), position) {
            (0, _) => self.add_group(),
            (1, _) if group >= self.setup.first_groups => self.remove_group(group),
            (2, _) => self.set_paused(group, one_in(2)),
            (3, Some(position)) if one_in(2) => self.replace_dead(group, position),
            (3, _) => self.retry_dead(group),
            (4, Some(position)) => self.drop_dead(group, position),
            (5..8, _) if self.setup.seeks => self.seek(group, position.filter(|_| one_in(2))),
            (_, Some(position)) => self.cancel(group, position),
            _ => {}
        }
    }

    fn add_group(&self) {
        let Some(group) = self.model().groups.iter().position(|group| !group.was_added) else {
            return;
        };
        self.model().groups[group].was_added = true;
        self.model().groups[group].exists = None;
        let start = if one_in(2) { Start::Earliest } else { Start::Latest };
        let began = self.model().tick();
        let added = self.queue.add_group(GROUPS[group], start, false, BRIEFLY);
        if outcome(("add", group, start), added).is_ok() {
            count("groups added");
            let mut model = self.model();
            model.groups[group].exists = Some(true);
            model.groups[group].first_number = model.sent.len();
            drop(model);
            if start == Start::Earliest {
                self.expect_again(group, 0, began);
            }
        }
    }

    fn remove_group(&self, group: usize) {
        if self.model().groups[group].joiners == 0 {
            self.model().groups[group].exists = None;
            if outcome(("remove", group), self.queue.remove_group(GROUPS[group], BRIEFLY)).is_ok() {
                self.model().groups[group].exists = Some(false);
            }
        }
    }

    pub fn set_paused(&self, group: usize, paused: bool) {
        self.model().groups[group].is_paused = None;
        let set = self.queue.set_paused(GROUPS[group], paused, BRIEFLY);
        self.model().groups[group].is_paused =
            outcome(("pause", group, paused), set).ok().map(|()| paused);
    }

    fn cancel(&self, group: usize, position: u64) {
        let status = *self.model().status(group, position);
        self.model().status(group, position).may_be_settled = true;
        let cancelled = self.queue.cancel(GROUPS[group], position, BRIEFLY);
        let cancelled = outcome(("cancel", group, position), cancelled);
        let mut model = self.model();
        let now = model.status(group, position);
        match cancelled {
            Ok(true) => (now.is_over, now.is_rejected) = (Sure::ForGood, false),
            Ok(false) if now.changed_at == status.changed_at => {
                now.may_be_settled = status.may_be_settled
            }
            _ => {}
        }
    }

    fn drop_dead(&self, group: usize, position: u64) {
        self.model().status(group, position).may_be_settled = true;
        let dropped = self.queue.drop_dead(GROUPS[group], Some(&[position]), BRIEFLY);
        if let Ok(1) = outcome(("drop dead", group, position), dropped) {
            let mut model = self.model();
            let status = model.status(group, position);
            (status.is_over, status.is_rejected) = (Sure::ForGood, false);
        }
    }

    /// Runs `revive`, after which none of `positions` is dead unless it has been rejected again.
    fn revive(&self, group: usize, positions: Range<u64>, revive: impl FnOnce() -> Result<()>) {
        let began = self.model().tick();
        let change = |change: &dyn Fn(&mut Status)| {
            let mut model = self.model();
            model
                .statuses(group)
                .filter(|(at, _)| positions.contains(at))
                .for_each(|(_, f)| change(f));
        };
        self.model().groups[group].is_rewinding = true;
        change(&|status| {
            status.is_over = if status.is_rejected { Sure::No } else { status.is_over }
        });
        let note_revival = || {
            change(&|Status { standing, claim, .. }| {
                standing.may_have_been_revived |= *claim != 0;
                standing.was_passed_over = false;
            });
            let line = &mut self.model().lines[group];
            line.was_revived_unseen |= !line.unseen.is_empty();
        };
        note_revival();
        if outcome(("revive", group, &positions), revive()).is_ok() {
            change(&|status| status.may_be_dead &= status.changed_at > began);
        }
        note_revival();
        self.model().groups[group].is_rewinding = false;
    }

    pub fn retry_dead(&self, group: usize) {
        let retry = || self.queue.retry_dead(GROUPS[group], None, BRIEFLY).map(drop);
        self.revive(group, 0..u64::MAX, retry);
    }

    /// Gives the dead letter nearest to `near` its own body again, by way of the ledger.
    fn replace_dead(&self, group: usize, near: u64) {
        let dead = self
            .model()
            .statuses(group)
            .filter(|(_, f)| f.may_be_dead)
            .map(|(at, _)| at)
            .min_by_key(|at| at.abs_diff(near));
        let Some(at) = dead else { return };
        let number = self.model().stored[&at].number;
        let message = self.model().sent[number].message.clone();
        // A replacement has no due time or expiry, and `max_bytes` does not refuse it.
        let fits = message.body.len() < 2000 || self.setup.option("max_bytes").is_none();
        if fits
            && message.due.or(message.expires).is_none()
            && self.model().stored[&at].is_kept == Sure::ForGood
        {
            count("replacements");
            let body = (Codec::Bytes, &message.body[..]);
            self.revive(group, at..at + 1, || {
                self.queue.replace_dead(GROUPS[group], at, body, BRIEFLY)
            });
        }
    }

    fn seek(&self, group: usize, to: Option<u64>) {
        let (start, to) = to.map_or((Start::Earliest, 0), |to| (Start::Position(to), to));
        let began = {
            let mut model = self.model();
            for (position, status) in model.statuses(group) {
                status.is_over = Sure::No;
                status.may_be_settled |= position < to;
            }
            model.rewind(group);
            let group = &mut model.groups[group];
            (group.is_rewinding, group.was_sought) = (true, true);
            group.sought_past = group.sought_past.max(to);
            model.tick()
        };
        let sought =
            outcome(("seek", group, start), self.queue.seek(GROUPS[group], start, BRIEFLY));
        self.model().groups[group].is_rewinding = false;
        self.model().rewind(group);
        if sought.is_ok() {
            count("seeks");
            self.pass_over(group, to, began);
            self.expect_again(group, to, began);
        }
    }

    /// What a seek has passed is settled, unless it was held or dead.
    fn pass_over(&self, group: usize, to: u64, sought_at: u64) {
        let model = &mut *self.model();
        let may_be_dead = self.setup.policy.retry.attempts.is_some() || model.may_be_damaged;
        for (_, stored) in model.stored.range_mut(..to).filter(|(_, s)| s.kept_at < sought_at) {
            let status = &mut stored.statuses[group];
            if status.claim == 0 && !may_be_dead && !is_cache_lost() {
                status.is_over = Sure::ForGood;
            }
        }
    }

    /// What is still stored after a seek, or for a group from the earliest, has to be delivered
    /// again.
    fn expect_again(&self, group: usize, from: u64, sought_at: u64) {
        let Ok(first) = outcome("locate", self.queue.locate(Start::Position(from), BRIEFLY)) else {
            return;
        };
        let positions: Vec<u64> = self.model().stored.range(first..).map(|at| *at.0).collect();
        for position in positions.into_iter().take(4) {
            if let Ok(Some(_)) = outcome(("record", position), self.queue.record(position, BRIEFLY))
            {
                let mut model = self.model();
                let status = model.status(group, position);
                status.may_be_settled &= status.changed_at > sought_at;
            }
        }
    }
}
