//! How soon a waiting reader gets a new message, and a dead holder's.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use stowq_core::sys::{MILLISECOND, Micros, SECOND};
use stowq_core::{BatchLimit, Durability, Item, Policy, Queue, Result, WaitOptions};

use crate::require;
use crate::setup::{BRIEFLY, GROUPS, Setup};
use crate::windows;
use crate::world::{Scheduler, below, fail, is_alive, now, pause, pick};

fn spawn(scheduler: &mut Scheduler, body: impl FnOnce(Queue) -> Result<()> + 'static) -> usize {
    spawn_as(scheduler, pick(&[Durability::Disk, Durability::Process]), body)
}

/// Starts a process that has the queue open with no options, and for which no call may fail.
pub fn spawn_as(
    scheduler: &mut Scheduler,
    durability: Durability,
    body: impl FnOnce(Queue) -> Result<()> + 'static,
) -> usize {
    let setup = Setup { options: Default::default(), first_groups: 1, ..Setup::choose() };
    scheduler.spawn(move || {
        let lived = setup.open(durability).and_then(body);
        if let (Err(error), true) = (lived, is_alive()) {
            fail(error);
        }
    })
}

/// Runs such a process to its end, with no other beside it.
pub fn run_as(durability: Durability, body: impl FnOnce(Queue) -> Result<()> + 'static) {
    let mut scheduler = Scheduler::default();
    spawn_as(&mut scheduler, durability, body);
    while scheduler.turn() {}
}

/// Starts a reader that waits for one message, and notes when it came.
fn spawn_waiter(scheduler: &mut Scheduler) -> (usize, Rc<Cell<Option<Micros>>>) {
    let came_at = Rc::new(Cell::new(None));
    let noted = came_at.clone();
    let waiter = spawn(scheduler, move |queue| {
        let reader = queue.reader(GROUPS[0], Policy::default(), BRIEFLY)?;
        let claim =
            reader.receive(BatchLimit::ONE, 0, WaitOptions::up_to(Duration::from_secs(5)))?;
        noted.set(claim.as_ref().map(|_| now()));
        // It keeps busy, so that it may die holding the lock.
        for _ in 0..100 {
            queue.stats(GROUPS[0], BRIEFLY)?;
            pause(below(20_000) as Micros);
        }
        Ok(())
    });
    (waiter, came_at)
}

pub fn simulate() {
    windows::in_some_seeds();
    let mut scheduler = Scheduler::default();
    let (holder, came_at) = spawn_waiter(&mut scheduler);
    let stored_at = Rc::new(Cell::new(0));
    let noted = stored_at.clone();
    spawn(&mut scheduler, move |queue| {
        pause(below(SECOND as usize) as Micros);
        queue.enqueue(&Item::of(b"work"), BRIEFLY)?;
        noted.set(now());
        pause(SECOND);
        Ok(())
    });
    while (came_at.get().is_none() || stored_at.get() == 0) && scheduler.turn() {}
    let is_prompt = came_at.get().is_some_and(|at| at < stored_at.get() + 20 * MILLISECOND);
    require!(is_prompt, "a write at {} woke its reader at {came_at:?}", stored_at.get());

    let (_, came_at) = spawn_waiter(&mut scheduler);
    let deadline = now() + below(400_000) as Micros;
    while now() < deadline && scheduler.turn() {}
    (0..below(20)).for_each(|_| _ = scheduler.turn());
    require!(came_at.get().is_none(), "promise 3: a live holder lost its message");
    scheduler.kill(holder);
    let died_at = now();
    while came_at.get().is_none() && scheduler.turn() {}
    let is_prompt = came_at.get().is_some_and(|at| at <= died_at + 250 * MILLISECOND);
    require!(is_prompt, "promise 3: after a death at {died_at} its message came at {came_at:?}");
    scheduler.kill_all();
}

/// A writer dies at any step of its write. If that left a message, a reader gets it unaided.
pub fn a_dead_writer() {
    windows::in_some_seeds();
    let mut scheduler = Scheduler::default();
    spawn(&mut scheduler, |queue| {
        let reader = queue.reader(GROUPS[0], Policy::default(), BRIEFLY)?;
        let claim =
            reader.receive(BatchLimit::ONE, 0, WaitOptions::up_to(Duration::from_secs(2)))?;
        let is_stored = queue.count(0..u64::MAX, BRIEFLY)? > 0;
        require!(claim.is_some() == is_stored, "promise 2: a dead writer's message is held back");
        Ok(())
    });
    spawn(&mut scheduler, |queue| {
        queue.enqueue(&Item::of(b"work"), BRIEFLY)?;
        Ok(())
    });
    (0..below(80)).for_each(|_| _ = scheduler.turn());
    scheduler.kill(1);
    while scheduler.turn() {}
}
