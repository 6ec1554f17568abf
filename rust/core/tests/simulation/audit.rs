//! A process that has the queue to itself, on a machine that works, and holds it to the model.

use std::ops::Range;

use stowq_core::{BatchLimit, Durability, Error, Result, Stage, Start, Verdict, Which};

use crate::counts::StoredTimes;
use crate::model::{Sent, Sure, is_cache_lost};
use crate::require;
use crate::setup::{BRIEFLY, GROUPS, LONG};
use crate::worker::{SharedModel, Worker};
use crate::world::{Scheduler, below, count, die, fail, one_in, trace, world};

/// Runs `job`, for which nothing may go wrong, and then closes or dies.
pub fn run_solo(shared: &SharedModel, job: fn(&mut Worker) -> Result<()>) {
    let shared = shared.clone();
    Scheduler::run(move || {
        shared.borrow_mut().free_all();
        if is_cache_lost() {
            shared.borrow_mut().lose_the_unsynced();
        }
        let Some(mut worker) = Worker::open(&shared, Durability::Disk) else {
            return fail("the queue does not open");
        };
        if let Err(error) = job(&mut worker) {
            fail(format!("on a machine that works: {error}"));
        }
        if one_in(2) {
            die();
        }
        worker.close();
    });
}

impl Worker {
    pub fn live_groups(&self) -> Vec<usize> {
        (0..GROUPS.len()).filter(|&group| self.model().groups[group].exists == Some(true)).collect()
    }

    /// Compares all that is stored with the model, and resolves what the model was unsure of.
    pub fn audit(&mut self) -> Result<()> {
        let (replay, mut found) =
            (self.queue.replay(Start::Earliest, false, BRIEFLY)?, StoredTimes::new());
        while let Some(record) = replay.next(BRIEFLY)? {
            let position = record.view().position();
            let is_later = found.keys().next_back() < Some(&position);
            require!(is_later, "promise 7: a replay goes back to {position}");
            found.insert(position, record.view().time());
            // A cold open puts all that it finds on disk.
            self.model().see(position, &record.view().item(), Sure::ForGood);
        }
        let names = self.queue.groups(BRIEFLY)?;
        for (group, name) in self.model().groups.iter_mut().zip(GROUPS) {
            let exists = names.iter().any(|other| other == name);
            require!(group.exists != Some(!exists), "promise 4: group {name} exists: {exists}");
            group.exists = Some(exists);
        }
        let is_complete = self.queue.is_complete(BRIEFLY)?;
        let was_complete = self.model().is_complete.replace(is_complete);
        require!(was_complete != Some(!is_complete), "the queue is complete: {is_complete}");
        self.check_searches(&found)?;
        for group in self.live_groups() {
            self.audit_group(group, &found)?;
            self.check_counts(group, &found)?;
        }
        self.check_disk_bytes()
    }

    fn audit_group(&self, group: usize, found: &StoredTimes) -> Result<()> {
        let name = GROUPS[group];
        let positions: Vec<u64> = self.model().stored.keys().copied().collect();
        let (mut unsettled, mut is_behind_one_that_waits) = (Vec::new(), false);
        for at in positions {
            let progress = self.queue.progress(name, at, BRIEFLY)?;
            let stage = progress.as_ref().map_or(Stage::Settled, |progress| progress.stage);
            let mut model = self.model();
            let may_expire = model.may_expire(group, at);
            let is_plain = model.message_at(at).key.is_none() && model.message_at(at).due.is_none();
            let is_kept = model.stored[&at].is_kept.holds();
            let may_die_unasked =
                self.setup.policy.retry.attempts.is_some() || model.may_be_damaged;
            let status = model.status(group, at);
            let may_be_dead = status.may_be_dead || may_die_unasked;
            require!(
                stage != Stage::Dead || may_be_dead,
                "promises 2 and 4: {at} is dead in {name}"
            );
            let is_over = stage == Stage::Settled || stage == Stage::Dead && status.is_rejected;
            require!(
                is_over || !status.is_over.holds(),
                "promise 4: {at} is {stage:?} again in {name}"
            );
            require!(stage != Stage::Held, "promise 3: the dead still hold {at} in {name}");
            if stage != Stage::Settled && found.contains_key(&at) {
                status.may_be_settled = false;
                let was_passed_over = status.standing.was_passed_over && stage != Stage::Dead;
                require!(!was_passed_over, "promise 9: {at} could go when it was passed over");
                is_behind_one_that_waits |= is_plain && status.claim == 0;
                unsettled.extend(progress.map(|progress| (at, progress)));
            } else if is_kept && !status.may_be_settled {
                let is_given_up = (self.setup.drops || may_expire) && stage == Stage::Settled;
                require!(is_given_up, "promises 1 and 2: {at} is lost, and {stage:?} in {name}");
                (status.is_dropped, status.may_be_settled) = (true, true);
                status.is_expired |= !self.setup.drops;
                count(if may_expire { "expiries" } else { "drops" });
            } else if is_kept && is_behind_one_that_waits && !found.contains_key(&at) {
                count("pruned ahead of a cursor");
            }
        }
        self.audit_choices(group, &unsettled)?;
        let (stats, mut model) = (self.queue.stats(name, BRIEFLY)?, self.model());
        let dropped = model.statuses(group).filter(|(_, status)| status.is_dropped).count() as u64;
        let expired = model.statuses(group).filter(|(_, status)| status.is_expired).count() as u64;
        let may_expire = if self.setup.choices.expiries > 0 { stats.expired } else { 0 };
        require!(
            dropped <= stats.dropped + may_expire && expired <= stats.expired,
            "promise 2: {name} gave up {dropped}, of which {expired} expired, and has {stats:?}"
        );
        let is_paused = model.groups[group].is_paused.replace(stats.paused);
        require!(is_paused != Some(!stats.paused), "promise 4: {name} is paused: {}", stats.paused);
        drop(model);
        // So that the drops that were just seen stay counted.
        if dropped > 0 { self.queue.set_paused(name, stats.paused, BRIEFLY) } else { Ok(()) }
    }

    /// Makes every unsettled message ready.
    pub fn stir_up(&mut self) -> Result<()> {
        self.audit()?;
        if self.model().is_complete == Some(true) {
            self.set_complete(false);
        }
        self.probe_max_items()?;
        self.probe_drop_oldest()?;
        world(|world| world.step_clock(LONG / 100));
        for group in self.live_groups() {
            self.set_paused(group, false);
            self.retry_dead(group);
        }
        self.queue.sync(BRIEFLY)
    }

    /// Acks all that the group has. Returns the positions that were reported as damaged.
    fn drain_group(&mut self, group: usize) -> Result<Vec<Range<u64>>> {
        let (mut damaged, mut has_waited) = (Vec::new(), false);
        loop {
            match self.receive(
                group,
                BatchLimit { items: 1 + below(20) as u64, bytes: u64::MAX },
                0,
            ) {
                Ok(Some(hand)) => {
                    self.settle(&hand, Which::Rest, Verdict::Ack);
                    has_waited = false;
                }
                Ok(None) => match self.model().lines[group].limits.rate {
                    Some((_, period)) if !std::mem::replace(&mut has_waited, true) => {
                        world(|world| world.step_clock(period));
                    }
                    _ => return Ok(damaged),
                },
                Err(Error::Corrupt(damage)) => {
                    trace(format_args!("== {damage}"));
                    damaged.push(damage.positions);
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Leases could end, and a large body may never fit the cap.
    fn take_no_chances(&mut self) {
        let mut setup = (*self.setup).clone();
        (setup.policy.lease, setup.largest_body) = (None, 40);
        self.setup = setup.into();
    }

    /// Every message comes out, the queue takes another, and the disk comes back.
    pub fn drain(&mut self) -> Result<()> {
        self.take_no_chances();
        // Under a cap the reserve is only a share of it.
        if self.setup.option("max_bytes").is_none() && one_in(3) {
            count("drains on a full disk");
            world(|world| world.disk.capacity = Some(world.disk.taken()));
        }
        for round in 0..2 {
            for group in self.live_groups() {
                require!(
                    self.drain_group(group)?.is_empty(),
                    "damage is reported, and there is none"
                );
                let stats = self.queue.stats(GROUPS[group], BRIEFLY)?;
                let left = stats.ready + stats.delayed + stats.in_flight + stats.dead;
                require!(left == 0, "promise 2: group {group} delivers no more, and has {stats:?}");
            }
            if round == 0 {
                world(|world| world.disk.capacity = None);
                self.write_once_more()?;
            }
        }
        self.audit()?;
        self.check_appends();
        for _ in 0..2 {
            world(|world| world.step_clock(2 * LONG));
            self.queue.sync(BRIEFLY)?;
        }
        let names: Vec<String> = world(|world| world.disk.names.keys().cloned().collect());
        let files = names.iter().filter(|name| name.contains('-')).count();
        let is_bare = files == 1 + self.live_groups().len();
        require!(is_bare, "promise 6: a drained queue still has {names:?}");
        let stored = self.queue.count(0..u64::MAX, BRIEFLY)?;
        require!(stored == 0, "promise 6: a drained queue still stores {stored} messages");
        Ok(())
    }

    fn write_once_more(&mut self) -> Result<()> {
        let batch = self.compose(1, false);
        self.store(batch.clone());
        world(|world| world.step_clock(LONG / 100));
        let is_stored = !self.model().sent[batch.start].positions.is_empty();
        require!(is_stored, "promise 6: a drained queue takes no more");
        Ok(())
    }

    fn check_appends(&self) {
        let model = self.model();
        if !self.setup.drops && !model.groups[0].was_sought {
            let is_lost = |sent: &Sent| {
                sent.is_committed.holds()
                    && sent.positions.is_empty()
                    && sent.message.expires.is_none()
            };
            let lost = model.sent.iter().position(is_lost);
            require!(lost.is_none(), "promise 1: the appended message {lost:?} is lost");
        }
    }

    /// After `damage`, every message comes out or is reported.
    pub fn drain_damaged(&mut self) -> Result<()> {
        self.take_no_chances();
        for group in self.live_groups() {
            let damaged = self.drain_group(group)?;
            if !damaged.is_empty() {
                count("damage reported");
            }
            let model = self.model();
            for (at, stored) in &model.stored {
                let is_owed = stored.is_kept.holds()
                    && !(stored.statuses[group].may_be_settled || model.may_expire(group, *at));
                let is_reported = damaged.iter().any(|positions| positions.contains(at));
                require!(!is_owed || is_reported, "promise 5: {at} is lost in silence");
            }
        }
        Ok(())
    }
}

/// Flips a bit of a section of the journal, or cuts it short, or deletes it. False if it has none.
pub fn damage(journal: &str) -> bool {
    world(|world| {
        let sections = world.disk.names.iter().filter(|(name, _)| name.starts_with(journal));
        let sections: Vec<_> = sections.map(|(name, &inode)| (name.clone(), inode)).collect();
        let Some((name, inode)) = world.rng.choice(&sections) else { return false };
        let file = &mut world.disk.inodes[*inode];
        let (kind, at) = (world.rng.u8(..4), world.rng.usize(..file.cache.len().max(1)));
        match (kind, file.cache.get(at).copied()) {
            (0, _) | (_, None) => world.disk.relink(*inode, Some(name), None),
            (1, _) => file.resize(at),
            (_, Some(byte)) => file.write(&[byte ^ 1 << world.rng.u8(..8)], at),
        }
        world.trace(format_args!("** damage of kind {kind} to {name} at {at}"));
        true
    })
}
