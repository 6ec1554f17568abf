//! A worker's changes to the tenants' limits, its expiring of messages, and the end of the stream.

use stowq_core::sys::{MILLISECOND, SECOND};
use stowq_core::{Progress, Result, Stage, TenantLimits};

use crate::model::{Model, Sure};
use crate::require;
use crate::setup::{BRIEFLY, GROUPS};
use crate::worker::{Worker, outcome};
use crate::world::{World, count, one_in, pick, world};

impl Model {
    pub fn may_have_been_complete(&self, since: u64) -> bool {
        self.is_complete != Some(false) || self.completion_changed_at > since
    }

    pub fn was_complete(&self, since: u64) -> bool {
        self.is_complete == Some(true) && self.completion_changed_at < since
    }
}

impl Worker {
    /// One of the changes that the seed calls for, if any.
    pub fn steer(&mut self) {
        let (choices, group) = (self.setup.choices, self.pick_group());
        let is_open = self.model().is_complete == Some(false);
        if !is_open || choices.completes && one_in(4) {
            self.as_admin(|worker| worker.set_complete(is_open));
        } else if choices.has_kinds && choices.expiries > 0 && one_in(2) {
            self.as_admin(|worker| worker.expire_listed(group));
        } else if choices.limits {
            let period = pick(&[2 * MILLISECOND, 20 * MILLISECOND, 300 * MILLISECOND, 10 * SECOND]);
            let limits = TenantLimits {
                rate: one_in(2).then(|| (pick(&[1, 2, 5]), period)),
                concurrency: one_in(2).then(|| pick(&[1, 2, 4])),
            };
            self.as_admin(|worker| worker.limit_tenants(group, limits));
        }
    }

    fn limit_tenants(&self, group: usize, limits: TenantLimits) {
        self.model().lines[group].are_limits_in_doubt = true;
        self.model().lines[group].doubt_starts();
        let set = self.queue.limit_tenants(GROUPS[group], limits, BRIEFLY);
        if outcome(("limit", group, limits), set).is_ok() {
            count("limits set");
            let line = &mut self.model().lines[group];
            (line.limits, line.are_limits_in_doubt) = (limits, false);
        }
    }

    pub fn set_complete(&self, is_complete: bool) {
        self.model().is_complete = None;
        let set = outcome(("complete", is_complete), self.queue.set_complete(is_complete, BRIEFLY));
        let mut model = self.model();
        model.is_complete = set.ok().map(|()| is_complete);
        model.completion_changed_at = model.tick();
    }

    fn expire_listed(&self, group: usize) {
        let listed = self.queue.expired(GROUPS[group], pick(&[1, 100]), BRIEFLY);
        let Ok(records) = outcome(("expired", group), listed) else { return };
        let (mut model, mut positions) = (self.model(), Vec::new());
        for view in records.iter().map(|record| record.view()) {
            if model.see(view.position(), &view.item(), Sure::No) {
                let is_late = view.item().expires.is_some_and(|at| at <= world(|w| w.latest_wall));
                require!(is_late, "{} is listed as expired", view.position());
                positions.push(view.position());
            }
        }
        drop(model);
        self.expire(group, &positions);
    }

    pub fn expire(&self, group: usize, positions: &[u64]) {
        positions.iter().for_each(|&at| self.model().status(group, at).may_be_settled = true);
        let expired = self.queue.expire(GROUPS[group], positions, BRIEFLY);
        if outcome(("expire", group, positions), expired).ok() == Some(positions.len() as u64) {
            for &at in positions {
                count("expired by a reader that asks");
                let mut model = self.model();
                let status = model.status(group, at);
                (status.is_over, status.is_rejected) = (Sure::ForGood, false);
                status.is_expired = true;
            }
        }
    }

    /// For an audit: the limits have lasted, and all that has expired is settled or listed.
    pub fn audit_choices(&self, group: usize, found: &[(u64, Progress)]) -> Result<()> {
        let (name, wall) = (GROUPS[group], world(World::wall));
        let limits = self.queue.tenant_limits(name, BRIEFLY)?;
        let has_kinds = self.setup.choices.has_kinds;
        let listed =
            if has_kinds { self.queue.expired(name, 10_000, BRIEFLY)? } else { Vec::new() };
        for (at, progress) in found {
            let mut model = self.model();
            let may_have_started = model.may_have_been_revived(group, *at);
            model.status(group, *at).standing.attempts = progress.attempts;
            let is_late = model.message_at(*at).expires.is_some_and(|expires| expires <= wall);
            let is_listed = listed.iter().any(|record| record.view().position() == *at);
            drop(model);
            if is_late && progress.attempts == 0 && !may_have_started && !is_listed {
                let stage = self.queue.progress(name, *at, BRIEFLY)?.map(|it| it.stage);
                require!(stage == Some(Stage::Settled), "{at} has expired, and is {stage:?}");
            }
        }
        let line = &mut self.model().lines[group];
        let has_lasted = line.are_limits_in_doubt || line.limits == limits;
        require!(has_lasted, "promise 4: the limits of {name} are {limits:?}");
        (line.limits, line.are_limits_in_doubt) = (limits, false);
        line.unseen.iter_mut().for_each(|unseen| unseen.is_counted = true);
        Ok(())
    }
}
