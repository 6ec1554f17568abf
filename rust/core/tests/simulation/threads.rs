//! Threads that write through one handle, one of which meets a failed sync.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use stowq_core::sys::SECOND;
use stowq_core::{Durability, Error, Item, Queue, Result, Start};

use crate::handover::{run_as, spawn_as};
use crate::message::Message;
use crate::require;
use crate::setup::BRIEFLY;
use crate::world::{
    Scheduler, below, count, cut_power, fail, is_alive, one_in, pause, pick, start_thread, world,
};

const THREADS: usize = 3;

type Call = fn(&Queue) -> Result<()>;

/// A call that confirms all that its thread has appended. With "process" durability a commit
/// only rules out a failure that has already happened.
fn pick_call(durability: Durability, has_failed: bool) -> (&'static str, Call) {
    let calls: [(&str, Call); 5] = [
        ("flush", |queue| queue.flush(BRIEFLY)),
        ("sync", |queue| queue.sync(BRIEFLY)),
        ("close", |queue| queue.close(BRIEFLY)),
        ("commit", |queue| queue.commit(BRIEFLY).map(drop)),
        ("enqueue", |queue| queue.enqueue(&Item::of(b"later"), BRIEFLY).map(drop)),
    ];
    pick(if durability == Durability::Disk {
        &calls
    } else {
        &calls[..3 + usize::from(has_failed)]
    })
}

/// Each thread appends, and then another's sync fails. They ask after their writes during that
/// sync, or after it, or after the queue has been recovered.
pub fn a_failed_sync() {
    let (mut scheduler, stage) = (Scheduler::default(), Rc::new(Cell::new(0)));
    let (appended, failed, recovered) = (THREADS, THREADS + 1, THREADS + 2);
    let confirmed = Rc::new(RefCell::new(Vec::new()));
    let durability = pick(&[Durability::Disk, Durability::Process]);
    let reach = |stage: &Cell<usize>, wanted| {
        while stage.get() < wanted && is_alive() {
            pause(100);
        }
    };
    let (shared, noted) = (stage.clone(), confirmed.clone());
    spawn_as(&mut scheduler, durability, move |queue| {
        for number in 0..THREADS {
            let (queue, stage, confirmed) = (queue.clone(), shared.clone(), noted.clone());
            start_thread(move || {
                let message = Message::new(number, below(3000));
                queue.append(&message.item(), BRIEFLY).unwrap_or_else(fail);
                stage.set(stage.get() + 1);
                reach(&stage, pick(&[appended, failed, recovered, recovered]));
                let (name, call) = pick_call(durability, stage.get() >= failed);
                match call(&queue) {
                    Ok(()) => confirmed.borrow_mut().push((number, name)),
                    Err(Error::Poisoned(_) | Error::Closed) => {}
                    // The first write raises the manifest's ceiling, and that sync may be the one
                    // to fail. The call then confirms nothing, which is all that is asked of it.
                    Err(error) if error.to_string().contains("sync queue/tmp-manifest") => {}
                    Err(error) => fail(error),
                }
            });
        }
        reach(&shared, appended);
        world(|world| world.odds.failed_sync = 1);
        let _ = queue.flush(BRIEFLY);
        world(|world| {
            world.odds.failed_sync = 0;
            world.disk.stir(&mut world.rng, true);
        });
        shared.set(failed);
        pause(SECOND);
        Ok(())
    });
    while stage.get() < failed && scheduler.turn() {}
    spawn_as(&mut scheduler, Durability::Disk, move |queue| {
        if one_in(2) {
            // This puts the durable mark past the positions that were cut.
            match queue.enqueue(&Item::of(b"later"), BRIEFLY) {
                // Another thread's failing sync may end only after this process has opened.
                Ok(_) | Err(Error::Poisoned(_)) => {}
                Err(error) => return Err(error),
            }
        }
        stage.set(recovered);
        Ok(())
    });
    while scheduler.turn() {}
    cut_power();
    run_as(Durability::Disk, move |queue| {
        let (replay, mut stored) = (queue.replay(Start::Earliest, false, BRIEFLY)?, Vec::new());
        while let Some(record) = replay.next(BRIEFLY)? {
            stored.extend(Message::number_of(&record.view().item()));
        }
        count(if stored.len() < THREADS { "lost" } else { "kept" });
        for (number, call) in confirmed.take() {
            require!(stored.contains(&number), "promise 1: {call} returned, and {number} is lost");
        }
        Ok(())
    });
}

/// One thread writes while another closes, on a disk that fails every sync. So the write and the
/// writer's own close cannot both succeed.
pub fn a_write_beside_a_close() {
    let (mut scheduler, stage) = (Scheduler::default(), Rc::new(Cell::new(0)));
    let (durability, shared) = (pick(&[Durability::Disk, Durability::Process]), stage.clone());
    world(|world| world.odds.switch = 2);
    spawn_as(&mut scheduler, durability, move |queue| {
        queue.enqueue(&Item::of(b"first"), BRIEFLY)?;
        queue.flush(BRIEFLY)?;
        shared.set(1);
        while shared.get() < 2 && is_alive() {
            pause(100);
        }
        world(|world| world.odds.failed_sync = 1);
        let closer = queue.clone();
        start_thread(move || {
            pause(below(100) as i64);
            let _ = closer.close(BRIEFLY);
        });
        let written = match durability {
            Durability::Disk => queue.append(&Item::of(&[1; 300_000]), BRIEFLY),
            Durability::Process => queue.enqueue(&Item::of(b"second"), BRIEFLY).map(drop),
        };
        count(if written.is_ok() { "written" } else { "refused" });
        let closed = queue.close(BRIEFLY);
        require!(written.is_err() || closed.is_err(), "promise 1: close returned with no sync");
        Ok(())
    });
    while stage.get() < 1 && scheduler.turn() {}
    // A new manifest makes the writer read, and so lose its turn, once it has the lock.
    spawn_as(&mut scheduler, Durability::Disk, move |queue| {
        queue.add_group("late", Start::Earliest, false, BRIEFLY)?;
        queue.close(BRIEFLY)?;
        stage.set(2);
        Ok(())
    });
    while scheduler.turn() {}
}

/// A writer is stopped at some step of its enqueue. Meanwhile another thread's sync fails and it
/// closes the handle, and another process recovers the queue and writes past the lost positions.
/// `control` then shows no failure and a high durable mark, which must not confirm the write.
pub fn a_writer_that_sleeps_through_a_recovery() {
    let (mut scheduler, stage) = (Scheduler::default(), Rc::new(Cell::new(0)));
    let ((started, closed), is_confirmed) = ((1, 2), Rc::new(Cell::new(false)));
    let (shared, noted) = (stage.clone(), is_confirmed.clone());
    spawn_as(&mut scheduler, Durability::Disk, move |queue| {
        queue.enqueue(&Item::of(b"first"), BRIEFLY)?;
        let (writer, stage) = (queue.clone(), shared.clone());
        world(|world| (world.odds.switch, world.odds.failed_sync) = (1, 1));
        start_thread(move || {
            stage.set(started);
            noted.set(writer.enqueue(&Message::new(0, 100).item(), BRIEFLY).is_ok());
        });
        let _ = queue.enqueue(&Item::of(b"leads the sync"), BRIEFLY);
        let _ = queue.close(BRIEFLY);
        world(|world| {
            world.odds.failed_sync = 0;
            world.disk.stir(&mut world.rng, true);
        });
        shared.set(closed);
        Ok(())
    });
    while stage.get() < started && scheduler.turn() {}
    for _ in 0..below(60) {
        scheduler.turn();
    }
    world(|world| world.threads[1].wakes_at = world.now + 3 * SECOND);
    while stage.get() < closed && scheduler.turn() {}
    spawn_as(&mut scheduler, Durability::Disk, |queue| {
        queue.enqueue(&Item::of(b"later"), BRIEFLY).map(drop)
    });
    while scheduler.turn() {}
    cut_power();
    run_as(Durability::Disk, move |queue| {
        let (replay, mut is_stored) = (queue.replay(Start::Earliest, false, BRIEFLY)?, false);
        while let Some(record) = replay.next(BRIEFLY)? {
            is_stored |= Message::number_of(&record.view().item()) == Some(0);
        }
        count(if is_stored { "kept" } else { "lost" });
        require!(is_stored || !is_confirmed.get(), "promise 1: a confirmed write is lost");
        Ok(())
    });
}
