//! Moments that random work meets too seldom.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;

use stowq_core::sys::{DirLock, Micros, SECOND};
use stowq_core::{BatchLimit, Durability, Item, Options, Policy, Start, Verdict, Which, Write};

use crate::handover::{run_as, spawn_as};
use crate::recovery::stand_by;
use crate::require;
use crate::setup::{BRIEFLY, GROUPS};
use crate::world::{Scheduler, below, cut_power, die, has_happened, pause, world};

/// Runs a new process until it has written a batch of three frames.
fn start_a_batch(scheduler: &mut Scheduler) -> usize {
    let writer = spawn_as(scheduler, Durability::Disk, |queue| {
        let mut write = Write::default();
        (0..3).try_for_each(|_| write.push(&Item::of(&[1; 20_000])))?;
        queue.store(&mut write, BRIEFLY).map(drop)
    });
    while !has_happened("writes of several frames") && scheduler.turn() {}
    writer
}

fn require_after_a_power_cut(position: u64) {
    cut_power();
    run_as(Durability::Disk, move |queue| {
        require!(queue.record(position, BRIEFLY)?.is_some(), "promise 1: {position} is lost");
        Ok(())
    });
}

/// The power fails while a batch is written.
pub fn a_torn_batch() {
    let mut scheduler = Scheduler::default();
    start_a_batch(&mut scheduler);
    scheduler.kill_all();
    cut_power();
    run_as(Durability::Disk, |queue| {
        let stored = queue.count(0..u64::MAX, BRIEFLY)?;
        require!(stored % 3 == 0, "promise 1: {stored} messages are left of a batch of 3");
        Ok(())
    });
}

/// One process seeks back while another collects garbage. What the seek finds has to stay.
pub fn a_seek_during_a_collection() {
    let (mut scheduler, is_acked) = (Scheduler::default(), Rc::new(Cell::new(false)));
    let noted = is_acked.clone();
    spawn_as(&mut scheduler, Durability::Disk, move |queue| {
        queue.configure(&Options::from([("items_per_section".into(), Some(1))]), BRIEFLY)?;
        (0..2).try_for_each(|_| queue.enqueue(&Item::of(b"work"), BRIEFLY).map(drop))?;
        let reader = queue.reader(GROUPS[0], Policy::default(), BRIEFLY)?;
        let claim = reader.receive(BatchLimit::ONE, 0, BRIEFLY)?.expect("2 wait");
        claim.settle(Which::Rest, Verdict::Ack, BRIEFLY)?;
        noted.set(true);
        queue.maintain()
    });
    spawn_as(&mut scheduler, Durability::Disk, move |queue| {
        while !is_acked.get() {
            pause(50);
        }
        pause(below(500) as Micros);
        queue.seek(GROUPS[0], Start::Earliest, BRIEFLY)?;
        let (first, _) = queue.backlog(GROUPS[0], BRIEFLY)?;
        pause(10_000);
        let is_stored = queue.record(first, BRIEFLY)?.is_some();
        require!(is_stored, "promise 2: {first} was needed again, and is deleted");
        Ok(())
    });
    while scheduler.turn() {}
}

/// A writer dies before it publishes a batch, and the next write is as long as its first frame.
pub fn an_abandoned_batch() {
    let mut scheduler = Scheduler::default();
    let is_open = Rc::new(Cell::new(false));
    let noted = is_open.clone();
    spawn_as(&mut scheduler, Durability::Process, move |queue| {
        noted.set(true);
        pause(SECOND);
        queue.enqueue(&Item::of(&[2; 20_000]), BRIEFLY)?;
        die();
        Ok(())
    });
    while !is_open.get() && scheduler.turn() {}
    world(|world| world.odds.switch = 1);
    let writer = start_a_batch(&mut scheduler);
    scheduler.kill(writer);
    while scheduler.turn() {}
    run_as(Durability::Disk, |queue| {
        let stored = queue.count(0..u64::MAX, BRIEFLY)?;
        require!(stored == 1, "promise 2: {stored} messages, and only one was published");
        Ok(())
    });
}

/// The queue's maker dies, and then the next to open it, and then the power fails.
pub fn an_unfinished_queue() {
    world(|world| world.odds.switch = 1);
    for _ in 0..2 {
        let mut scheduler = Scheduler::default();
        spawn_as(&mut scheduler, Durability::Disk, |_| Ok(()));
        (0..=below(25)).for_each(|_| _ = scheduler.turn());
        scheduler.kill_all();
    }
    cut_power();
    run_as(Durability::Disk, |queue| queue.enqueue(&Item::of(b"work"), BRIEFLY).map(drop));
}

/// Two callers share a sync, and the later one only repeats what is on disk already.
pub fn a_repeat_behind_a_new_write() {
    run_as(Durability::Disk, |queue| {
        let once = Item { dedup_id: Some("once"), ..Item::of(b"old") };
        queue.enqueue(&once, BRIEFLY)?;
        let results = queue.store_each(&mut [Write::of(&Item::of(b"new"))?, Write::of(&once)?])?;
        require!(results.iter().all(Result::is_ok), "{results:?}");
        die();
        Ok(())
    });
    require_after_a_power_cut(1);
}

/// A second thread writes through a handle while the first flushes it. The next flush covers that.
pub fn a_write_during_a_flush() {
    let (mut scheduler, handle) = (Scheduler::default(), Rc::new(OnceCell::new()));
    let shared = handle.clone();
    let flusher = spawn_as(&mut scheduler, Durability::Process, move |queue| {
        queue.enqueue(&Item::of(b"first"), BRIEFLY)?;
        world(|world| world.tally.remove("syncs"));
        let queue = shared.get_or_init(|| queue);
        (0..2).try_for_each(|_| queue.flush(BRIEFLY))?;
        die();
        Ok(())
    });
    while !(handle.get().is_some() && has_happened("syncs")) && scheduler.turn() {}
    world(|world| world.first_thread(flusher).wakes_at = world.now + SECOND);
    scheduler.spawn_thread(flusher, move || {
        let written = handle.get().map(|queue| queue.enqueue(&Item::of(b"second"), BRIEFLY));
        require!(matches!(written, Some(Ok(1))), "the second thread got {written:?}");
    });
    while scheduler.turn() {}
    require_after_a_power_cut(1);
}

/// A process is stopped for seconds within its open, and the only other one then dies just before
/// the opener looks for its seat. That is no sign of a deleted `lock`, so the open has to succeed.
pub fn a_stop_within_an_open() {
    let mut scheduler = Scheduler::default();
    let (other, _) = stand_by(&mut scheduler, Durability::Disk, |_| Ok(()));
    world(|world| world.odds.switch = 1);
    let opener = spawn_as(&mut scheduler, Durability::Disk, |_| Ok(()));
    while world(|world| world.byte_locks.get(&0) != Some(&opener)) && scheduler.turn() {}
    for _ in 0..below(4) {
        scheduler.turn();
    }
    world(|world| world.first_thread(opener).wakes_at = world.now + 4 * SECOND);
    while world(|world| world.processes[opener].dir_lock != DirLock::Shared) && scheduler.turn() {}
    scheduler.kill(other);
    while scheduler.turn() {}
}
