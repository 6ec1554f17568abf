//! A thread that uses the queue at random, and tells the model what it was told.

use std::cell::{RefCell, RefMut};
use std::fmt::Debug;
use std::rc::Rc;

use stowq_core::sys::MILLISECOND;
use stowq_core::{Durability, Error, Queue, Reader, Result, Start};

use crate::choosing::asking::Asker;
use crate::consuming::Hand;
use crate::model::{Model, Sure, is_cache_lost};
use crate::producing::Unflushed;
use crate::require;
use crate::setup::{BRIEFLY, GROUPS, Setup};
use crate::world::{below, count, die, is_alive, one_in, pause, pick, start_thread, trace, world};

pub type SharedModel = Rc<RefCell<Model>>;

pub struct Worker {
    pub shared: SharedModel,
    pub setup: Rc<Setup>,
    pub queue: Queue,
    pub durability: Durability,
    pub common: Rc<RefCell<Common>>,
    pub hands: Vec<Hand>,
    pub askers: Vec<Asker>,
}

/// What the threads of a process share, beside their handle.
#[derive(Default)]
pub struct Common {
    pub readers: [Option<Reader>; GROUPS.len()],
    /// Each is one thread's, and is kept open when that ends.
    pub askers: Vec<Reader>,
    pub unflushed: Vec<Unflushed>,
}

/// What a call is known to have returned. The dead know nothing. An error must have a cause.
pub fn outcome<T>(what: impl Debug, result: Result<T>) -> Result<T> {
    if !is_alive() {
        return Err(Error::Interrupted);
    }
    trace(format_args!("== {what:?}: {:?}", result.as_ref().err()));
    if let Err(error) = &result {
        let has_a_cause = match error {
            Error::Full(_) | Error::TooLarge(_) => world(|world| world.has_limit),
            Error::LeaseLost(_) | Error::Busy(_) => true,
            Error::Complete(_) => world(|world| world.may_complete),
            Error::NotFound(text) => text.contains("group"),
            Error::Stalled(_) => world(|world| world.odds.stop + world.odds.scan > 0),
            Error::DiskFull(_) | Error::Storage { .. } => world(|world| world.has_failed_a_call),
            // A full disk poisons only if undoing a write takes a block, and the reserve is gone.
            Error::Poisoned(_) => world(|world| {
                world.has_failed_a_call && world.odds.failed_call + world.odds.failed_sync > 0
                    || world.has_failed_a_cut_with_no_reserve
            }),
            Error::Closed => world(|world| world.process().is_closing),
            Error::Corrupt(_) => is_cache_lost(),
            _ => false,
        };
        require!(has_a_cause, "{what:?} failed without a cause: {error}");
    }
    result
}

impl Worker {
    pub fn open(shared: &SharedModel, durability: Durability) -> Option<Self> {
        let (shared, setup) = (shared.clone(), shared.borrow().setup.clone());
        let queue = outcome(("open", durability), setup.open(durability)).ok()?;
        let (common, hands, askers) = Default::default();
        Some(Self { shared, setup, queue, durability, common, hands, askers })
    }

    /// The same handle and readers, for another thread.
    fn share(&self) -> Self {
        Self {
            shared: self.shared.clone(),
            setup: self.setup.clone(),
            queue: self.queue.clone(),
            durability: self.durability,
            common: self.common.clone(),
            hands: Vec::new(),
            askers: Vec::new(),
        }
    }

    /// Never to be kept across a call on the queue.
    pub fn model(&self) -> RefMut<'_, Model> {
        self.shared.borrow_mut()
    }

    /// A process's whole life, from the open to a close or a kill.
    pub fn live(shared: &SharedModel) {
        let durability = pick(&[Durability::Disk, Durability::Disk, Durability::Process]);
        let Some(worker) = Self::open(shared, durability) else { return };
        let threads = pick(&[1, 1, 2, 3]);
        for _ in 1..threads {
            let other = worker.share();
            start_thread(move || other.work(threads));
        }
        worker.work(threads);
    }

    /// One thread's share of that life. Any of the `threads` may end it for all.
    fn work(mut self, threads: u32) {
        let produces = pick(&[0, 20, 35, 70]);
        let appends = if threads > 1 { pick(&[0, 2, 4]) } else { 0 };
        let administers = if self.setup.administers { pick(&[0, 0, 4]) } else { 0 };
        let steers = if self.setup.choices.are_any() { pick(&[12, 50]) } else { 0 };
        for _ in 0..below(100 / (1 + threads as usize)) {
            match below(100) {
                _ if !is_alive() => return,
                _ if self.queue.is_closed() => break,
                _ if one_in(administers) => self.administer(),
                _ if one_in(steers) => self.steer(),
                _ if one_in(appends) => self.append_or_commit(),
                roll if roll < produces => self.produce(),
                ..80 => self.consume(),
                80..87 => self.maintain(),
                87..90 => self.sync(),
                90..92 => self.flush(),
                92..94 => self.replay(),
                94..96 => pause(MILLISECOND << below(9)),
                _ if self.setup.administers => self.administer(),
                _ => {}
            }
        }
        self.check_leftovers();
        if one_in(4 * threads) {
            die();
        }
        if world(|world| world.process().threads == 1) || self.queue.is_closed() || one_in(4) {
            self.close();
        }
    }

    fn maintain(&mut self) {
        let began = self.model().tick();
        if outcome("maintain", self.queue.maintain()).is_ok() {
            self.model().secure(began, false);
        }
    }

    pub fn sync(&mut self) {
        let began = self.model().tick();
        if self.flushed(began, outcome("sync", self.queue.sync(BRIEFLY))) {
            self.model().secure(began, true);
        }
    }

    fn flush(&mut self) {
        let began = self.model().tick();
        self.flushed(began, outcome("flush", self.queue.flush(BRIEFLY)));
    }

    pub fn close(self) {
        (0..GROUPS.len()).for_each(|group| self.let_go(group));
        if world(|world| std::mem::replace(&mut world.process().is_closing, true)) {
            count("closes of a closed handle");
        }
        let began = self.model().tick();
        self.flushed(began, outcome("close", self.queue.close(BRIEFLY)));
    }

    fn replay(&mut self) {
        let mut from = below(self.model().next_position() as usize + 1) as u64;
        let replay = self.queue.replay(Start::Position(from), false, BRIEFLY);
        let Ok(replay) = outcome(("replay", from), replay) else { return };
        for _ in 0..10 {
            let Ok(Some(record)) = outcome("next", replay.next(BRIEFLY)) else { return };
            let position = record.view().position();
            require!(position >= from, "promise 7: a replay goes back to {position}");
            self.model().see(position, &record.view().item(), Sure::No);
            from = position + 1;
        }
    }
}
