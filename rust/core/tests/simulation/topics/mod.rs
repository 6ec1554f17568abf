//! What the bus and the streams ask of a queue: compaction by key, causes, fences and loans.
//!
//! Each has a small model of its own, and they share the phases of work and faults that are here.

pub mod causes;
pub mod compaction;
pub mod fences;
pub mod loans;
pub mod space;

use std::rc::Rc;
use std::sync::Arc;

use stowq_core::sys::MILLISECOND;
use stowq_core::{
    BatchLimit, Claim, Durability, Options, Policy, Queue, Reader, Record, Result, Retry, Settings,
    Start, Verdict, WaitOptions, Which, Write,
};

use crate::setup::{BRIEFLY, choose_odds, choose_odds_of_a_dying_disk};
use crate::system::System;
use crate::windows;
use crate::worker::outcome;
use crate::world::{
    Odds, Scheduler, below, cut_power, die, fail, is_alive, one_in, pause, pick, start_thread,
    trace, world,
};

pub const FAULTS: [&str; 7] =
    ["kills", "power cuts", "ENOSPC", "EIO", "failed syncs", "clock steps", "stops"];
/// Every queue here that has a group has this one, from the start.
const GROUP: &str = "a";

/// A model, and the work that is held to it.
trait Subject: 'static {
    /// One piece of work. An error that has a cause only ends it.
    fn work(&self, queue: &Queue) -> Result<()>;
    /// Compares the queue with the model, on a machine that works and with no other process.
    fn audit(&self, queue: &Queue) -> Result<()>;
    fn note_power_cut(&self) {}
}

fn options(given: &[(&str, i64)]) -> Options {
    given.iter().map(|&(name, value)| (name.to_owned(), Some(value))).collect()
}

fn open(settings: Settings) -> Result<Queue> {
    let settings = Settings { page_cache: pick(&[0, 4096, 4 << 20]), ..settings };
    Queue::open_on(Arc::new(System::default()), settings, BRIEFLY)
}

/// Runs `job`, for which nothing may go wrong, and then closes or dies.
fn alone(job: impl FnOnce(&Queue) -> Result<()> + 'static) {
    Scheduler::run(move || {
        let done = open(Settings::default()).and_then(|queue| {
            job(&queue)?;
            if one_in(2) {
                die();
            }
            queue.close(BRIEFLY)
        });
        if let (Err(error), true) = (done, is_alive()) {
            fail(format!("on a machine that works: {error}"));
        }
    });
}

fn create(options: Options, has_group: bool) {
    trace(format_args!("#### {options:?}"));
    world(|world| {
        world.disk.copies_on_write = world.one_in(4);
        world.has_limit = options.contains_key("max_bytes");
    });
    windows::in_some_seeds();
    alone(move |queue| {
        queue.configure(&options, BRIEFLY)?;
        if has_group { queue.add_group(GROUP, Start::Earliest, false, BRIEFLY) } else { Ok(()) }
    });
}

fn work(subject: &impl Subject, queue: &Queue) {
    for _ in 0..below(30) {
        let _ = match below(20) {
            _ if !is_alive() => return,
            0 | 1 => outcome("maintain", queue.maintain()),
            2 => outcome("sync", queue.sync(BRIEFLY)),
            3 => {
                pause(MILLISECOND << below(10));
                continue;
            }
            _ => subject.work(queue),
        };
    }
    if one_in(6) {
        die();
    }
}

/// A process's whole life. Its last thread closes the queue.
fn live(subject: Rc<impl Subject>) {
    let durability = pick(&[Durability::Disk, Durability::Process]);
    let Ok(queue) = outcome("open", open(Settings { durability, ..Settings::default() })) else {
        return;
    };
    if one_in(3) {
        let (subject, queue) = (subject.clone(), queue.clone());
        start_thread(move || work(&*subject, &queue));
    }
    work(&*subject, &queue);
}

/// A few phases in which processes come and go, and then an audit.
fn run_phases(subject: &Rc<impl Subject>) {
    for phases_left in (0..1 + below(3)).rev() {
        let odds = if one_in(4) { choose_odds_of_a_dying_disk() } else { choose_odds() };
        trace(format_args!("#### {odds:?}"));
        world(|world| world.odds = odds);
        let (mut scheduler, at_once, mut lives) =
            (Scheduler::default(), 1 + below(3), 2 + below(3));
        loop {
            while lives > 0 && scheduler.alive() < at_once {
                let subject = subject.clone();
                scheduler.spawn(move || live(subject));
                lives -= 1;
            }
            if !scheduler.turn() {
                break;
            }
        }
        if world(|world| world.is_power_cut) || one_in(3) {
            cut_power();
            subject.note_power_cut();
        }
        world(|world| {
            world.stop_scanning();
            (world.odds, world.disk.capacity, world.has_failed_a_call) = (Odds::CALM, None, false);
            world.has_failed_a_cut_with_no_reserve = false;
        });
        if phases_left == 0 || one_in(2) {
            let subject = subject.clone();
            alone(move |queue| subject.audit(queue));
        }
    }
}

/// Stores `write`, and returns its positions once they are on disk, whatever the durability.
fn store(queue: &Queue, write: &mut Write) -> Result<Vec<u64>> {
    let positions: Vec<u64> = outcome("store", queue.store(write, BRIEFLY))?.iter().collect();
    outcome(("flush", &positions), queue.flush(BRIEFLY)).map(|()| positions)
}

/// Nothing is a dead letter unless it is rejected, and nothing waits for a retry.
fn policy() -> Policy {
    let retry = Retry { attempts: None, delay: 0, ..Retry::default() };
    Policy { retry, by_key: false, quarantines: false, ..Policy::default() }
}

fn reader(queue: &Queue, group: &str) -> Result<Reader> {
    outcome(("reader", group), queue.reader(group, policy(), BRIEFLY))
}

fn receive(reader: &Reader) -> Result<Option<Arc<Claim>>> {
    let limit = BatchLimit { items: 1 + below(12) as u64, bytes: u64::MAX };
    outcome("receive", reader.receive(limit, 0, WaitOptions::NO_WAIT))
}

fn positions_of(claim: &Claim) -> Vec<u64> {
    (0..claim.len()).map(|index| claim.position(index)).collect()
}

/// Acks all that `reader` can get, and returns the positions.
fn drain(reader: &Reader) -> Result<Vec<u64>> {
    let mut acked = Vec::new();
    while let Some(claim) = receive(reader)? {
        claim.settle(Which::Rest, Verdict::Ack, BRIEFLY)?;
        acked.extend(positions_of(&claim));
    }
    Ok(acked)
}

fn replay(queue: &Queue) -> Result<Vec<Record>> {
    let read = queue.replay(Start::Earliest, false, BRIEFLY).and_then(|replay| {
        std::iter::from_fn(|| replay.next(BRIEFLY).transpose()).collect::<Result<Vec<_>>>()
    });
    outcome("replay", read)
}

fn let_pass(time: stowq_core::sys::Micros) {
    world(|world| world.step_clock(time));
}
