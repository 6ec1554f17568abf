//! Whether counts and searches agree with a replay of all that is stored.

use std::collections::BTreeMap;

use stowq_core::sys::Micros;
use stowq_core::{
    BatchLimit, Durability, Item, Policy, Queue, Result, Stage, Start, Verdict, Which,
};

use crate::handover::run_as;
use crate::require;
use crate::setup::{BRIEFLY, GROUPS};
use crate::worker::Worker;
use crate::world::{below, cut_power, die, pick};

/// The positions that are stored, each with its time.
pub type StoredTimes = BTreeMap<u64, Micros>;

impl Worker {
    pub fn check_searches(&self, found: &StoredTimes) -> Result<()> {
        let positions: Vec<u64> = found.keys().copied().collect();
        let next = self.queue.locate(Start::Latest, BRIEFLY)?;
        require!(positions.last() < Some(&next), "promise 7: the next position is {next}");
        let marks = [&positions[..], &[next]].concat();
        let near = || (pick(&marks) + 1).saturating_sub(below(3) as u64);
        for _ in 0..3 {
            let (from, to) = (near(), near());
            let counted = self.queue.count(from..to, BRIEFLY)? as usize;
            let stored = positions.iter().filter(|at| (from..to).contains(at)).count();
            require!(counted == stored, "{from}..{to} has {stored} messages, not {counted}");

            let located = self.queue.locate(Start::Position(from), BRIEFLY)?;
            let first = found.range(from..).next().map_or(next, |(&at, _)| at);
            require!(located == first, "the first from {from} on is {first}, not {located}");

            let last = below(positions.len() + 2);
            let located = self.queue.locate_last(last as u64, BRIEFLY)?;
            let first = marks[positions.len().saturating_sub(last)];
            require!(located == first, "the last {last} start at {first}, not {located}");

            let time = found.get(&pick(&marks)).map_or(0, |time| time + below(2) as Micros);
            let located = self.queue.locate(Start::Time(time), BRIEFLY)?;
            let first = found.iter().find(|(_, then)| **then >= time).map_or(next, |(&at, _)| at);
            require!(located == first, "the first from {time} on is {first}, not {located}");
        }
        Ok(())
    }

    pub fn check_counts(&self, group: usize, found: &StoredTimes) -> Result<()> {
        let name = GROUPS[group];
        let stats = self.queue.stats(name, BRIEFLY)?;
        let (counted, mut waiting) = (stats.ready + stats.delayed, 0);
        for &at in found.keys() {
            let stage = self.queue.progress(name, at, BRIEFLY)?.map(|progress| progress.stage);
            waiting += u64::from(matches!(stage, Some(Stage::Ready | Stage::Delayed)));
        }
        // A ledger counts a message that a power cut took, until a reader finds it gone.
        let may_be_fewer = self.model().has_lost_writes || self.setup.option("max_age").is_some();
        let expired_since = self.queue.stats(name, BRIEFLY)?.expired - stats.expired;
        require!(
            counted >= waiting && (counted - waiting <= expired_since || may_be_fewer),
            "{waiting} messages wait in {name}, which has {stats:?}"
        );
        let model = self.model();
        let kept = model.stored.values().filter(|stored| stored.is_kept.holds()).count();
        require!(kept as u64 <= stats.enqueued, "{kept} messages were stored, and not {stats:?}");
        Ok(())
    }
}

/// A seek passes over a held message that is not on disk, which a power cut may then take.
pub fn a_seek_over_the_unsynced() {
    fn run(job: fn(&Queue) -> Result<()>) {
        run_as(Durability::Process, move |queue| job(&queue).map(|()| die()));
    }
    run(|queue| {
        for _ in 0..3 {
            queue.flush(BRIEFLY)?;
            queue.enqueue(&Item::of(b"work"), BRIEFLY)?;
        }
        let reader = queue.reader(GROUPS[0], Policy::default(), BRIEFLY)?;
        let claim = reader
            .receive(BatchLimit { items: 3, ..BatchLimit::ONE }, 0, BRIEFLY)?
            .expect("3 wait");
        let ack = |index| claim.settle(Which::One(index), Verdict::Ack, BRIEFLY);
        ack(0).and(ack(1))?;
        queue.seek(GROUPS[0], Start::Earliest, BRIEFLY)?;
        ack(2)?;
        queue.set_paused(GROUPS[0], false, BRIEFLY)
    });
    cut_power();
    run(|queue| {
        let stats = queue.stats(GROUPS[0], BRIEFLY)?;
        require!(stats.ready == 2, "2 messages wait, and the group has {stats:?}");
        Ok(())
    });
}
