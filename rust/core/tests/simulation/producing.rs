//! A worker's writes.

use std::ops::Range;
use std::rc::Rc;

use stowq_core::sys::MILLISECOND;
use stowq_core::{Durability, Error, Item, Positions, Result, Write};

use crate::message::Message;
use crate::model::{Sent, Sure};
use crate::require;
use crate::setup::BRIEFLY;
use crate::worker::{Worker, outcome};
use crate::world::{World, below, count, one_in, pick, trace, world};

/// A message that a handle has taken, and has yet to put on disk.
pub struct Unflushed {
    number: usize,
    /// None for an append.
    position: Option<u64>,
    taken_at: u64,
}

impl Worker {
    pub fn produce(&mut self) {
        match below(20) {
            0..2 => self.store(self.compose(1, true)),
            2..4 => self.repeat(),
            4 => self.append_or_commit(),
            5 => self.store_each(),
            _ => self.store(self.compose(pick(&[1, 1, 2, 5]), false)),
        }
    }

    pub fn compose(&self, count: usize, has_id: bool) -> Range<usize> {
        let (sent, keys) = (&mut self.model().sent, self.setup.keys);
        let batch = sent.len()..sent.len() + count;
        for number in batch.clone() {
            let message = Message {
                key: (keys > 0 && !one_in(4)).then(|| format!("key {}", below(keys))),
                due: one_in(12).then(|| world(World::wall) + (MILLISECOND << below(14))),
                dedup_id: has_id.then(|| format!("id {number}")),
                ..Message::new(number, below(self.setup.largest_body))
            };
            let message = self.setup.choices.label(message);
            trace(format_args!("== message {number}: {:?}", Item { body: &[], ..message.item() }));
            sent.push(Sent {
                message: Rc::new(message),
                batch: batch.clone(),
                is_gated: self.durability == Durability::Disk,
                is_refused: false,
                is_committed: Sure::No,
                positions: Vec::new(),
            });
        }
        batch
    }

    fn write_of(&self, batch: Range<usize>) -> Write {
        let mut write = Write::default();
        for sent in &self.model().sent[batch] {
            write.push(&sent.message.item()).expect("it is a sound item");
        }
        write
    }

    pub fn store(&mut self, batch: Range<usize>) {
        let (mut write, floor) = (self.write_of(batch.clone()), self.model().next_position());
        let began = self.model().tick();
        let result = outcome(("store", &batch), self.queue.store(&mut write, BRIEFLY));
        let is_new = result.is_ok() && self.model().sent[batch.start].message.dedup_id.is_none();
        self.stored(batch, (floor, began), result);
        if is_new {
            self.check_max_items(began);
        }
    }

    fn store_each(&mut self) {
        let batches = [self.compose(1, false), self.compose(2, false), self.compose(1, one_in(3))];
        let mut writes = batches.clone().map(|batch| self.write_of(batch));
        let floor = self.model().next_position();
        let began = self.model().tick();
        let results = outcome(("store each", &batches), self.queue.store_each(&mut writes));
        for (batch, result) in batches.into_iter().zip(results.unwrap_or_default()) {
            let result = outcome(("store", &batch), result);
            self.stored(batch, (floor, began), result);
        }
    }

    /// Sends a message with a dedup id once more.
    fn repeat(&mut self) {
        let mut model = self.model();
        let from = below(model.sent.len() + 1);
        let Some(sent) = model.sent[from..].iter_mut().find(|s| s.message.dedup_id.is_some())
        else {
            return;
        };
        sent.is_gated &= self.durability == Durability::Disk;
        let batch = sent.batch.clone();
        drop(model);
        count("repeats");
        self.store(batch);
    }

    pub fn append_or_commit(&mut self) {
        if one_in(3) {
            let began = self.model().tick();
            if outcome("commit", self.queue.commit(BRIEFLY)).is_ok() {
                self.committed(began, self.durability);
            }
        } else {
            self.append();
        }
    }

    fn append(&mut self) {
        let number = self.compose(1, false).start;
        let message = self.model().sent[number].message.clone();
        if outcome(("append", number), self.queue.append(&message.item(), BRIEFLY)).is_ok() {
            self.add_pending(number, None);
        }
    }

    /// No position below `floor` was free when the call `began`.
    fn stored(
        &mut self,
        batch: Range<usize>,
        (floor, began): (u64, u64),
        result: Result<Positions>,
    ) {
        let may_be_a_repeat = self.model().sent[batch.start].message.dedup_id.is_some();
        let positions = match result {
            Ok(positions) => positions,
            Err(error) => {
                let is_complete = matches!(error, Error::Complete(_));
                let may_be_complete = self.model().may_have_been_complete(began);
                require!(may_be_complete || !is_complete, "an open queue refuses {batch:?}");
                if is_complete
                    || matches!(error, Error::Full(_) | Error::DiskFull(_) | Error::TooLarge(_))
                {
                    count("refused writes");
                    for sent in self.model().sent[batch].iter_mut().filter(|_| !may_be_a_repeat) {
                        require!(sent.positions.is_empty(), "promise 2: a refused write was seen");
                        sent.is_refused = true;
                    }
                }
                return;
            }
        };
        let is_on_disk = self.durability == Durability::Disk;
        require!(!self.model().was_complete(began), "a complete queue takes {batch:?}");
        require!(positions.iter().count() == batch.len(), "{batch:?} got {positions:?}");
        for (number, position) in batch.zip(positions.iter()) {
            count("writes");
            require!(
                may_be_a_repeat || position >= floor,
                "promise 7: {position} is below {floor}"
            );
            let is_kept = if is_on_disk { Sure::ForGood } else { Sure::UntilPowerCut };
            self.model().place(number, position, is_kept);
            if !is_on_disk {
                self.add_pending(number, Some(position));
            }
        }
        self.committed(began, self.durability);
    }

    fn add_pending(&self, number: usize, position: Option<u64>) {
        let taken_at = self.model().tick();
        self.common.borrow_mut().unflushed.push(Unflushed { number, position, taken_at });
    }

    /// A call that `began` then has returned. It confirms all that any thread had written
    /// through the handle by then, whoever has heard of a failed sync since.
    fn committed(&self, began: u64, durability: Durability) {
        let (mut model, is_on_disk) = (self.model(), durability == Durability::Disk);
        let is_kept = if is_on_disk { Sure::ForGood } else { Sure::UntilPowerCut };
        self.common.borrow_mut().unflushed.retain(|write| {
            match write.position {
                _ if write.taken_at > began => return true,
                Some(position) => model.place(write.number, position, is_kept),
                None => model.commit(write.number, is_kept),
            }
            !is_on_disk
        });
    }

    /// Takes the result of a call that puts the handle's writes on disk.
    pub fn flushed(&self, began: u64, result: Result<()>) -> bool {
        result.map(|()| self.committed(began, Durability::Disk)).is_ok()
    }
}
