//! A backlog fills the disk, its handlers fail, and then it has to drain with no byte given.
//!
//! The backlogs are too long for the model, so this keeps only the positions that are not settled.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use stowq_core::sys::{MILLISECOND, Micros, SECOND};
use stowq_core::{
    BatchLimit, Claim, Delay, Durability, Error, Options, Policy, Queue, Reader, Reason, Result,
    Retry, Settings, Start, TenantLimits, Verdict, WaitOptions, Which, Write,
};

use crate::message::Message;
use crate::require;
use crate::setup::{BRIEFLY, Choices, GROUPS};
use crate::system::System;
use crate::world::{
    Odds, Scheduler, World, below, count, cut_power, die, fail, has_happened, is_alive, one_in,
    pause, pick, trace, world,
};

const KIB: usize = 1024;
/// Longer than any delay, and than the dedup window.
const DAY: Micros = 86_400 * SECOND;
/// A drain is stuck if this many rounds of maintenance in a row let nothing be settled.
const MAX_IDLE_ROUNDS: usize = 8;
/// With two groups: the reserve, the ledgers at rest, and a block for each other file.
const BARE_BYTES: usize = (148 + 2 * 20 + 6 * 4) * KIB;

#[derive(Clone, Copy, Debug)]
enum Remedy {
    Ack,
    Cancel,
    Seek,
}

#[derive(Debug)]
struct Scenario {
    options: Options,
    groups: usize,
    policy: Policy,
    capacity: usize,
    /// Otherwise the queue fills the disk by itself.
    is_filled_by_another: bool,
    copies_on_write: bool,
    padding: usize,
    keys: usize,
    /// One message in so many has a delay, or a dedup id. Zero is none.
    delays: u32,
    ids: u32,
    choices: Choices,
    remedy: Remedy,
    /// By group, the confirmed messages that no call can have settled.
    unsettled: [RefCell<BTreeSet<u64>>; 2],
    /// By group, those that a call may have settled, perhaps before their writer had its answer.
    settled: [RefCell<BTreeSet<u64>>; 2],
}

/// None for a call that the full disk refused, or that had no time. Any other error is a failure.
fn attempt<T>(result: Result<T>) -> Option<T> {
    match result {
        _ if !is_alive() => {}
        Ok(value) => return Some(value),
        Err(Error::DiskFull(why)) => trace(format_args!("== {why}")),
        Err(Error::Busy(_) | Error::LeaseLost(_)) => {}
        Err(error) => fail(format!("on a disk that is merely full: {error}")),
    }
    None
}

fn fill_the_rest() {
    world(|world| world.disk.capacity = Some(world.disk.taken()));
}

fn let_pass(time: Micros) {
    world(|world| world.step_clock(time));
}

/// What the background thread does between two calls that are some time apart.
fn maintain(queue: &Queue) {
    pause(400 * MILLISECOND);
    attempt(queue.maintain());
}

/// Fills the ledger with events, and leaves its state as it is.
fn go_round(reader: &Reader) -> Result<()> {
    for _ in 0..500 {
        let claim =
            reader.receive(BatchLimit { items: 20, ..BatchLimit::ONE }, 0, WaitOptions::NO_WAIT)?;
        let verdict = Verdict::Release(Delay::For(0));
        claim.expect("some are ready").settle(Which::Rest, verdict, BRIEFLY)?;
    }
    Ok(())
}

impl Scenario {
    fn choose() -> Self {
        let section_bytes = pick(&[64 << 20, 64 << 20, 16 << 10, 100_000]);
        let retry = Retry { attempts: pick(&[None, Some(2), Some(12)]), ..Retry::default() };
        let lease = pick(&[None, None, None, Some(SECOND)]);
        // Only with thousands of short messages do their events outweigh the reserve.
        let is_long = one_in(8);
        Self {
            options: Options::from([("section_bytes".into(), Some(section_bytes))]),
            groups: pick(&[1, 1, 2]),
            policy: Policy { lease, retry, holds_key: one_in(4), ..Policy::default() },
            capacity: (320 + 4 * below(80)) * KIB,
            is_filled_by_another: one_in(2),
            copies_on_write: one_in(2),
            padding: if is_long { 10 } else { pick(&[300, 1000, 4000]) },
            keys: pick(&[0, 0, 1, 20, 100_000]),
            delays: pick(&[0, 0, 1, 2, 10]),
            ids: pick(&[0, 0, 0, 1]),
            choices: Choices::default(),
            remedy: pick(&[Remedy::Ack, Remedy::Ack, Remedy::Cancel, Remedy::Seek]),
            unsettled: Default::default(),
            settled: Default::default(),
        }
    }

    fn open(&self) -> Result<Queue> {
        let settings = Settings {
            durability: pick(&[Durability::Disk, Durability::Process]),
            groups: GROUPS[..self.groups].iter().map(|&name| name.into()).collect(),
            options: self.options.clone(),
            ..Settings::default()
        };
        Queue::open_on(Arc::new(System::default()), settings, WaitOptions::FOREVER)
    }

    /// False if the disk is too full.
    fn store(&self, queue: &Queue, count: usize) -> bool {
        let mut write = Write::default();
        let mut may_expire = Vec::new();
        for _ in 0..count {
            let number = below(usize::MAX);
            let message = Message {
                key: (self.keys > 0).then(|| below(self.keys).to_string()),
                due: one_in(self.delays).then(|| world(World::wall) + (SECOND << below(12))),
                dedup_id: one_in(self.ids).then(|| format!("{number:x}")),
                ..Message::new(number, self.padding)
            };
            let message = self.choices.label(message);
            may_expire.push(message.expires.is_some());
            write.push(&message.item()).expect("it is a sound item");
        }
        let Some(positions) = attempt(queue.store(&mut write, BRIEFLY)) else { return false };
        if attempt(queue.flush(BRIEFLY)).is_some() {
            for (unsettled, settled) in self.unsettled.iter().zip(&self.settled).take(self.groups) {
                let lasting = positions.iter().zip(&may_expire).filter(|it| !it.1).map(|it| it.0);
                unsettled.borrow_mut().extend(lasting.filter(|at| !settled.borrow().contains(at)));
            }
        }
        true
    }

    fn fill(&self) -> Result<()> {
        let queue = self.open()?;
        if self.choices.limits {
            let limits = TenantLimits {
                rate: one_in(2).then(|| (pick(&[300, 100_000]), pick(&[MILLISECOND, SECOND / 4]))),
                concurrency: one_in(2).then(|| pick(&[1, 50])),
            };
            queue.limit_tenants(GROUPS[0], limits, BRIEFLY)?;
        }
        let batch = 16 * KIB / (40 + self.padding);
        if self.is_filled_by_another {
            while world(|world| world.disk.taken()) < self.capacity && self.store(&queue, batch) {}
            fill_the_rest();
        } else {
            world(|world| world.disk.capacity = Some(self.capacity));
            [batch, 1].into_iter().for_each(|count| while self.store(&queue, count) {});
        }
        if one_in(2) {
            die();
        }
        queue.close(BRIEFLY)
    }

    /// Runs a call that settles `positions`, which it may have done unless the disk refused it.
    fn settle<T>(
        &self,
        group: usize,
        positions: impl IntoIterator<Item = u64>,
        call: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let (unsettled, settled) = (&self.unsettled[group], &self.settled[group]);
        let mut taken: Vec<u64> = positions.into_iter().collect();
        settled.borrow_mut().extend(&taken);
        taken.retain(|at| unsettled.borrow_mut().remove(at));
        let result = call();
        if is_alive() && matches!(result, Err(Error::DiskFull(_))) {
            unsettled.borrow_mut().extend(taken);
        }
        result
    }

    fn ack(&self, group: usize, claim: &Claim) -> Result<()> {
        let positions = claim.views().map(|view| view.position());
        self.settle(group, positions, || claim.settle(Which::Rest, Verdict::Ack, BRIEFLY))
    }

    /// A worker whose handler fails, and a producer that keeps trying. Any call may be refused.
    fn fail_for_a_while(&self) {
        let (group, batch) = (below(self.groups), pick(&[1, 1, 10, 200]));
        let Some(queue) = attempt(self.open()) else { return };
        let reader = queue.reader(GROUPS[group], self.policy.clone(), BRIEFLY);
        let Some(reader) = attempt(reader) else { return };
        let (error, traceback) =
            ("e".repeat(pick(&[20, 4000])), "t".repeat(pick(&[0, 600, 30_000])));
        let reason = Reason { error: &error, traceback: Some(&traceback) };
        let verdicts = [
            Verdict::Nack(reason, None),
            Verdict::Nack(reason, Some(Delay::For(0))),
            Verdict::Release(Delay::For(0)),
            Verdict::Release(Delay::For(60 * SECOND)),
            Verdict::Reject(reason),
            Verdict::Extend(SECOND),
        ];
        let (usual, acks) = (pick(&verdicts), pick(&[0, 0, 10]));
        for _ in 0..below(400) {
            match below(100) {
                _ if !is_alive() => return,
                0..3 => maintain(&queue),
                3..5 => let_pass(SECOND << below(10)),
                5..8 => _ = self.store(&queue, 1),
                8 => _ = attempt(queue.retry_dead(GROUPS[group], None, BRIEFLY)),
                _ => {
                    let received = reader.receive(
                        BatchLimit { items: batch, ..BatchLimit::ONE },
                        0,
                        WaitOptions::NO_WAIT,
                    );
                    let Some(claim) = attempt(received).flatten() else { continue };
                    let verdict = if one_in(10) { pick(&verdicts) } else { usual };
                    attempt(match one_in(acks) {
                        true => self.ack(group, &claim),
                        false => claim.settle(Which::Rest, verdict, BRIEFLY),
                    });
                }
            }
        }
        if one_in(3) {
            die();
        }
        attempt(queue.close(BRIEFLY));
    }

    /// Each message fails often while there is room, long after the cursor has last moved.
    fn fail_before_it_fills(&self) -> Result<()> {
        let queue = self.open()?;
        let reader = queue.reader(GROUPS[0], self.policy.clone(), BRIEFLY)?;
        self.store(&queue, 1000);
        let reason = Reason { error: "it failed", traceback: None };
        for _ in 0..30 {
            let all = reader.receive(
                BatchLimit { items: 1000, ..BatchLimit::ONE },
                0,
                WaitOptions::NO_WAIT,
            )?;
            let verdict = Verdict::Nack(reason, Some(Delay::For(0)));
            all.expect("they are due").settle(Which::Rest, verdict, BRIEFLY)?;
        }
        maintain(&queue);
        // The space of its events would make up for a reserve that is too small.
        while !has_happened("ledger sections deleted") && is_alive() {
            go_round(&reader)?;
            queue.sync(BRIEFLY)?;
        }
        fill_the_rest();
        (0..4).try_for_each(|_| go_round(&reader))?;
        queue.close(BRIEFLY)
    }

    /// Settles all that the remedy reaches at once. Dead letters go last, unless they are in the
    /// way.
    fn apply_remedy(&self, queue: &Queue, group: usize, reader: &Reader) -> Result<()> {
        let name = GROUPS[group];
        match self.remedy {
            Remedy::Ack => {
                let limit = BatchLimit { items: pick(&[1, 10, 200]), ..BatchLimit::ONE };
                while let Some(claim) = reader.receive(limit, 0, WaitOptions::NO_WAIT)? {
                    // A refused ack is tried again, since a held message does not come again.
                    let mut rounds = 0..MAX_IDLE_ROUNDS;
                    while let Err(error) = self.ack(group, &claim) {
                        rounds.next().filter(|_| is_alive()).ok_or(error)?;
                        maintain(queue);
                    }
                }
            }
            Remedy::Cancel => {
                let replay = queue.replay(Start::Earliest, false, BRIEFLY)?;
                while let Some(record) = replay.next(BRIEFLY)? {
                    let position = record.view().position();
                    self.settle(group, [position], || queue.cancel(name, position, BRIEFLY))?;
                }
            }
            Remedy::Seek => {
                let unsettled = self.unsettled[group].borrow().clone();
                self.settle(group, unsettled, || queue.seek(name, Start::Latest, BRIEFLY))?;
            }
        }
        if queue.stats(name, BRIEFLY)?.dead > 0 {
            count("dead letters on a full disk");
            // Delivering them again settles nothing, so that may be refused.
            let retries = matches!(self.remedy, Remedy::Ack) && one_in(2);
            if !(retries && attempt(queue.retry_dead(name, None, BRIEFLY)).is_some()) {
                let (unsettled, mut dead) = (self.unsettled[group].borrow().clone(), Vec::new());
                for position in unsettled {
                    let stage = queue.progress(name, position, BRIEFLY)?.map(|it| it.stage);
                    dead.extend((stage == Some(stowq_core::Stage::Dead)).then_some(position));
                }
                self.settle(group, dead, || queue.drop_dead(name, None, BRIEFLY))?;
            }
        }
        Ok(())
    }

    fn drain_group(&self, queue: &Queue, group: usize) -> Result<()> {
        let policy = Policy { lease: None, ..self.policy.clone() };
        let reader = queue.reader(GROUPS[group], policy, BRIEFLY)?;
        let (mut fewest, mut idle_rounds) = ((u64::MAX, usize::MAX), 0);
        while is_alive() {
            let stats = self
                .apply_remedy(queue, group, &reader)
                .and_then(|()| queue.stats(GROUPS[group], BRIEFLY));
            let counted = stats.as_ref().map(|it| it.ready + it.delayed + it.in_flight + it.dead);
            let left = (counted.unwrap_or(fewest.0), self.unsettled[group].borrow().len());
            if left.0 == 0 {
                require!(left.1 == 0, "promise 2: {:?} never came", self.unsettled[group].borrow());
                break;
            }
            idle_rounds = if left.0 < fewest.0 || left.1 < fewest.1 { 0 } else { idle_rounds + 1 };
            fewest = (fewest.0.min(left.0), fewest.1.min(left.1));
            if idle_rounds == MAX_IDLE_ROUNDS {
                fail(format!(
                    "promise 6: {:?} leaves {} on a full disk: {stats:?}",
                    self.remedy, left.1
                ));
                break;
            }
            attempt(stats);
            maintain(queue);
        }
        Ok(())
    }

    /// The outage is over. Every message is settled, and maintenance alone brings the space back.
    fn drain(&self) -> Result<()> {
        let queue = self.open()?;
        (0..self.groups).try_for_each(|group| self.drain_group(&queue, group))?;
        // Maintenance may rest for five seconds, and keep the dedup ids for their window.
        for _ in 0..2 {
            let_pass(DAY);
            (0..16).for_each(|_| maintain(&queue));
        }
        let (stored, taken) = (queue.count(0..u64::MAX, BRIEFLY)?, world(|w| w.disk.taken()));
        let is_bare = stored == 0 && taken <= BARE_BYTES;
        require!(
            !is_alive() || is_bare,
            "promise 6: once drained, {stored} messages take {taken} bytes"
        );
        // Another program may have filled the disk beside a queue that had nothing left to free.
        world(|world| world.disk.capacity = world.disk.capacity.max(Some(BARE_BYTES)));
        let takes_more = self.store(&queue, 1);
        require!(!is_alive() || takes_more, "promise 6: a drained queue takes no more");
        queue.close(BRIEFLY)
    }
}

/// Runs `job` in `processes` at once, until they end or the power fails.
fn phase(scenario: &Rc<Scenario>, processes: usize, odds: Odds, job: fn(&Scenario) -> Result<()>) {
    let mut scheduler = Scheduler::default();
    trace(format_args!("#### {processes} with {odds:?}"));
    world(|world| world.odds = odds);
    for _ in 0..processes {
        let scenario = scenario.clone();
        scheduler.spawn(move || {
            if let (Err(error), true) = (job(&scenario), is_alive()) {
                fail(format!("promise 6: on a full disk: {error}"));
            }
        });
    }
    while scheduler.turn() {}
    if world(|world| world.is_power_cut) {
        cut_power();
        // It may have undone cuts whose blocks were used again, which no file system does.
        world(|world| {
            world.disk.capacity = world.disk.capacity.map(|it| it.max(world.disk.taken()))
        });
    }
}

const CALM: Odds = Odds { switch: 64, stir: 1000, ..Odds::CALM };

fn begin(scenario: Scenario) -> Rc<Scenario> {
    let scenario = Rc::new(scenario);
    trace(format_args!("#### {scenario:?}"));
    world(|world| {
        (world.disk.page_bytes, world.disk.copies_on_write) = (4096, scenario.copies_on_write)
    });
    scenario
}

pub fn failures_before_the_disk_fills() {
    let retry = Retry { attempts: None, ..Retry::default() };
    let scenario = begin(Scenario {
        groups: 1,
        policy: Policy { retry, ..Policy::default() },
        padding: pick(&[10, 300]),
        keys: pick(&[0, 0, usize::MAX]),
        delays: 0,
        ids: 0,
        remedy: Remedy::Seek,
        ..Scenario::choose()
    });
    for job in [Scenario::fail_before_it_fills, Scenario::drain] {
        phase(&scenario, 1, CALM, job);
    }
}

pub fn simulate() {
    fill_and_drain(Scenario::choose());
}

/// The same with priorities, tenants, limits and expiries, which take room in the ledger too.
pub fn with_choices() {
    let (mut scenario, choices) = (Scenario::choose(), Choices::choose());
    scenario.options.extend(choices.has_kinds.then(|| ("_kinds".into(), Some(1))));
    fill_and_drain(Scenario { choices, ..scenario });
}

fn fill_and_drain(scenario: Scenario) {
    let scenario = begin(scenario);
    phase(&scenario, 1, CALM, Scenario::fill);
    for _ in 0..below(4) {
        let odds = Odds { kill: pick(&[0, 3000]), power_cut: pick(&[0, 0, 10_000]), ..CALM };
        phase(&scenario, 1 + below(3), odds, |scenario| {
            scenario.fail_for_a_while();
            Ok(())
        });
    }
    // A death can leave the reserve spent, and then nothing keeps its space from another program.
    if scenario.is_filled_by_another && !has_happened("kills") && !has_happened("power cuts") {
        fill_the_rest();
    }
    count(match scenario.remedy {
        Remedy::Ack => "Ack",
        Remedy::Cancel => "Cancel",
        Remedy::Seek => "Seek",
    });
    for kill in [300, 3000, 0].into_iter().skip(below(3)) {
        if let Remedy::Ack = scenario.remedy {
            let_pass(DAY);
        }
        phase(&scenario, 1, Odds { kill, ..CALM }, Scenario::drain);
    }
}
