//! A topic grows while its partition has writers and readers that know of fewer partitions.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use stowq_core::{BatchLimit, Error, Item, Queue, Result, Verdict, WaitOptions, Which, Write};

use super::{
    GROUP, Subject, alone, create, drain, options, positions_of, reader, replay, run_phases,
};
use crate::require;
use crate::setup::BRIEFLY;
use crate::worker::outcome;
use crate::world::{below, count, is_alive, one_in, pick};

#[derive(Default)]
struct Model {
    /// The most partitions that any call has asked for.
    asked: Cell<u64>,
    /// By the count of partitions, the fences that calls have returned.
    fences: RefCell<BTreeMap<u64, u64>>,
    /// By position, the count by which each message was routed.
    routed: RefCell<BTreeMap<u64, u64>>,
    confirmed: RefCell<BTreeSet<u64>>,
    acked: RefCell<BTreeSet<u64>>,
}

impl Model {
    fn partitions(&self) -> u64 {
        self.fences.borrow().last_key_value().map_or(1, |(&count, _)| count)
    }

    /// Runs `call`, which knows of the last count or of an earlier one. None if it was refused.
    fn knowing<T>(
        &self,
        what: &'static str,
        call: impl FnOnce(u64) -> Result<T>,
    ) -> Result<Option<T>> {
        let current = self.partitions();
        let known = if one_in(4) { 1 + below(current as usize) as u64 } else { current };
        match call(known) {
            Err(Error::Repartitioned) if is_alive() => {
                require!(known < self.asked.get(), "{what} are refused with no fence");
                count(what);
                Ok(None)
            }
            result => {
                let value = outcome(what, result)?;
                require!(known == current, "{what} go on with {known} partitions of {current}");
                Ok(Some(value))
            }
        }
    }

    fn write(&self, queue: &Queue) -> Result<()> {
        let stored = self.knowing("stale writers", |known| {
            let (body, priority) = ([known as u8; 200], pick(&[0, 0, 0, 1]));
            let mut writes = vec![Write::of(&Item { priority, ..Item::of(&body) })?; 1 + below(3)];
            writes.iter_mut().for_each(|write| write.partitions = Some(known));
            let results = queue.store_each(&mut writes)?.into_iter();
            let positions = results.collect::<Result<Vec<_>>>()?;
            Ok((known, positions.iter().flat_map(|it| it.iter()).collect::<Vec<_>>()))
        })?;
        let Some((known, positions)) = stored else { return Ok(()) };
        self.routed.borrow_mut().extend(positions.iter().map(|&position| (position, known)));
        if one_in(2) {
            outcome("flush", queue.flush(BRIEFLY))?;
            self.confirmed.borrow_mut().extend(positions);
        }
        Ok(())
    }

    fn fence(&self, queue: &Queue) -> Result<()> {
        let partitions = (self.partitions() + below(2) as u64).max(2);
        self.asked.set(self.asked.get().max(partitions));
        match outcome(("fence", partitions), queue.fence(partitions, BRIEFLY))? {
            Some(fence) => {
                let first = *self.fences.borrow_mut().entry(partitions).or_insert(fence);
                require!(first == fence, "the fence of {partitions} moves from {first} to {fence}");
            }
            None => require!(partitions < self.asked.get(), "there is no fence for {partitions}"),
        }
        Ok(())
    }

    fn choose_end(&self) -> Option<u64> {
        let fences: Vec<u64> = self.fences.borrow().values().copied().collect();
        fences.get(below(fences.len() + 1)).copied()
    }

    fn consume(&self, queue: &Queue) -> Result<()> {
        let (reader, end) = (reader(queue, GROUP)?, self.choose_end());
        let claim = self.knowing("stale readers", |known| {
            reader.bound(known, end)?;
            let limit = BatchLimit { items: 1 + below(6) as u64, bytes: u64::MAX };
            reader.receive(limit, 0, WaitOptions::NO_WAIT)
        })?;
        let Some(claim) = claim.flatten() else { return Ok(()) };
        let passed = positions_of(&claim).into_iter().find(|&at| end.is_some_and(|end| at >= end));
        require!(passed.is_none(), "a reader that is bound to {end:?} gets {passed:?}");
        if one_in(3) {
            return Ok(());
        }
        self.acked.borrow_mut().extend(positions_of(&claim));
        outcome("ack", claim.settle(Which::Rest, Verdict::Ack, BRIEFLY))
    }

    /// A reader gets all that is below its bound, and the rest once that is lifted.
    fn finish(&self, queue: &Queue) -> Result<()> {
        let reader = reader(queue, GROUP)?;
        for end in [self.choose_end(), None] {
            reader.bound(u64::MAX, end)?;
            let (acked, end) = (drain(&reader)?, end.unwrap_or(u64::MAX));
            require!(acked.iter().all(|&at| at < end), "a reader bound to {end} gets {acked:?}");
            self.acked.borrow_mut().extend(acked);
            let left = self.confirmed.borrow().difference(&self.acked.borrow()).next().copied();
            require!(left.is_none_or(|at| at >= end), "a reader bound to {end} misses {left:?}");
            left.inspect(|_| count("readers at their bound"));
        }
        Ok(())
    }
}

impl Subject for Model {
    fn work(&self, queue: &Queue) -> Result<()> {
        match below(10) {
            ..5 => self.write(queue),
            5 => self.fence(queue),
            _ => self.consume(queue),
        }
    }

    fn audit(&self, queue: &Queue) -> Result<()> {
        for record in replay(queue)? {
            let known = record.view().item().body[0].into();
            self.routed.borrow_mut().insert(record.view().position(), known);
        }
        for (&partitions, &fence) in self.fences.borrow().iter() {
            for (&at, &known) in self.routed.borrow().iter() {
                let is_right = (known < partitions) == (at < fence);
                require!(is_right, "{at} was routed by {known}, and {partitions} begin at {fence}");
            }
        }
        Ok(())
    }
}

pub fn simulate() {
    create(options(&[("section_bytes", pick(&[1024, 8192]))]), true);
    let model = Rc::new(Model::default());
    run_phases(&model);
    alone(move |queue| model.finish(queue));
}
