//! A sync fails, and the journal is recovered while other processes have the queue open.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::time::Duration;

use stowq_core::sys::{Micros, SECOND};
use stowq_core::{
    BatchLimit, Codec, Durability, Error, Item, Options, Policy, Queue, Reason, Result, Start,
    Verdict, WaitOptions, Which, Write,
};

use crate::handover::{run_as, spawn_as};
use crate::require;
use crate::setup::{BRIEFLY, GROUPS};
use crate::world::{
    Odds, Scheduler, below, count, cut_power, has_happened, is_alive, now, one_in, pause, pick,
    world,
};

pub fn simulate() {
    let (mut scheduler, has_failed) = (Scheduler::default(), Rc::new(Cell::new(false)));
    let noted = has_failed.clone();
    spawn_as(&mut scheduler, Durability::Disk, move |queue| {
        queue.enqueue(&Item::of(b"confirmed"), BRIEFLY)?;
        world(|world| world.odds.failed_sync = 1);
        let in_doubt = queue.enqueue(&Item::of(&[1; 100]), BRIEFLY);
        require!(matches!(in_doubt, Err(Error::Poisoned(_))), "a failed sync gave {in_doubt:?}");
        world(|world| {
            world.odds.failed_sync = 0;
            let evicts = world.rng.bool();
            world.disk.stir(&mut world.rng, evicts);
        });
        noted.set(true);
        pause(100 * SECOND);
        queue.enqueue(&Item::of(b"the old handle works again"), BRIEFLY).map(drop)
    });
    while !has_failed.get() && scheduler.turn() {}
    spawn_as(&mut scheduler, Durability::Process, |queue| {
        let position = queue.enqueue(&Item::of(b"later"), BRIEFLY)?;
        require!(position == 2, "promise 7: after a recovery comes position {position}");
        let is_cut = queue.record(1, BRIEFLY)?.is_none();
        count(if is_cut { "cut" } else { "written again" });
        let stats = queue.stats(GROUPS[0], BRIEFLY)?;
        require!(stats.torn_tails == u64::from(is_cut), "cut: {is_cut}, and {stats:?}");
        let reader = queue.reader(GROUPS[0], Policy::default(), BRIEFLY)?;
        let mut delivered = 0;
        while let Some(claim) = reader.receive(BatchLimit::ONE, 0, BRIEFLY)? {
            delivered += claim.len();
        }
        require!(delivered == 3 - usize::from(is_cut), "cut: {is_cut}, and {delivered} came");
        Ok(())
    });
    while scheduler.turn() {}
}

/// Another process's syncs fail under a handle's unsynced write and ack, and a third recovers them.
pub fn a_bystander() {
    let (mut scheduler, stage) = (Scheduler::default(), Rc::new(Cell::new(0)));
    let noted = stage.clone();
    spawn_as(&mut scheduler, Durability::Process, move |queue| {
        queue.enqueue(&Item::of(b"confirmed"), BRIEFLY)?;
        queue.flush(BRIEFLY)?;
        let reader = queue.reader(GROUPS[0], Policy::default(), BRIEFLY)?;
        let claim = reader.receive(BatchLimit::ONE, 0, BRIEFLY)?.expect("1 waits");
        claim.settle(Which::Rest, Verdict::Ack, BRIEFLY)?;
        queue.enqueue(&Item::of(b"doubtful"), BRIEFLY)?;
        noted.set(1);
        pause(100 * SECOND);
        if one_in(2) {
            queue.enqueue(&Item::of(b"this must not vouch for the last"), BRIEFLY)?;
        }
        let (is_flushed, is_stored) = (queue.flush(BRIEFLY).is_ok(), queue.record(1, BRIEFLY)?);
        require!(is_stored.is_some() || !is_flushed, "promise 1: a lost write is flushed");
        let acked = queue.stats(GROUPS[0], BRIEFLY)?.acked;
        require!(acked + 3 == noted.get(), "two processes differ on the ledger");
        Ok(())
    });
    while stage.get() < 1 && scheduler.turn() {}
    let noted = stage.clone();
    spawn_as(&mut scheduler, Durability::Disk, move |queue| {
        world(|world| world.odds.failed_sync = 1);
        let _ = (queue.sync(BRIEFLY), queue.set_paused(GROUPS[0], false, BRIEFLY));
        world(|world| {
            world.odds.failed_sync = 0;
            world.disk.stir(&mut world.rng, true);
        });
        noted.set(2);
        Ok(())
    });
    while stage.get() < 2 && scheduler.turn() {}
    spawn_as(&mut scheduler, Durability::Disk, move |queue| {
        queue.stats(GROUPS[0], BRIEFLY).map(|stats| stage.set(3 + stats.acked))
    });
    while scheduler.turn() {}
}

fn once() -> Item<'static> {
    Item { dedup_id: Some("once"), ..Item::of(&[1; 200]) }
}

/// Starts a process that opens the queue now, and goes on when its cue is set.
pub fn stand_by(
    scheduler: &mut Scheduler,
    durability: Durability,
    body: impl FnOnce(Queue) -> Result<()> + 'static,
) -> (usize, Rc<Cell<bool>>) {
    let [is_open, cue] = [(); 2].map(|()| Rc::new(Cell::new(false)));
    let (noted, awaited) = (is_open.clone(), cue.clone());
    let process = spawn_as(scheduler, durability, move |queue| {
        noted.set(true);
        while !awaited.get() && is_alive() {
            pause(100);
        }
        body(queue)
    });
    while !is_open.get() && scheduler.turn() {}
    (process, cue)
}

/// Stores a repeat of the message at 1, which is in doubt, together with a new one.
fn repeat_and_add(queue: Queue) -> Result<()> {
    let (mut write, sent) = (Write::default(), [once(), Item::of(b"new")]);
    sent.iter().try_for_each(|item| write.push(item))?;
    let positions = match queue.store(&mut write, WaitOptions::up_to(Duration::from_secs(1))) {
        Err(Error::Poisoned(_)) => {
            count("not confirmed");
            return Ok(());
        }
        stored => stored?,
    };
    for (position, item) in positions.iter().zip(sent) {
        let record = queue.record(position, BRIEFLY)?;
        let is_kept = record.is_some_and(|record| record.view().item().body == item.body);
        require!(is_kept, "promise 1: {position} was confirmed, and is not what was sent");
    }
    let is_cut = queue.stats(GROUPS[0], BRIEFLY)?.torn_tails > 0;
    require!(!is_cut || positions.iter().all(|at| at > 1), "promise 7: 1 is issued again");
    count(if is_cut { "cut" } else { "written again" });
    Ok(())
}

/// A sync fails, and its leader dies with the news. The next write finds that out half-way, as it
/// seals the section or clears away what another dead writer left.
pub fn a_recovery_within_a_write() {
    let (mut scheduler, seals) = (Scheduler::default(), one_in(2));
    world(|world| world.odds.switch = 1);
    let (_, survivors_cue) = stand_by(&mut scheduler, Durability::Disk, repeat_and_add);
    let (dying_writer, dying_writers_cue) =
        stand_by(&mut scheduler, Durability::Process, |queue| {
            queue.enqueue(&Item::of(&[2; 40_000]), BRIEFLY).map(drop)
        });
    let leader = spawn_as(&mut scheduler, Durability::Disk, move |queue| {
        let limit = ("items_per_section".into(), seals.then_some(2));
        queue.configure(&Options::from([limit]), BRIEFLY)?;
        queue.enqueue(&Item::of(b"confirmed"), BRIEFLY)?;
        world(|world| world.odds.failed_sync = 1);
        queue.enqueue(&once(), BRIEFLY).map(drop)
    });
    while !has_happened("failed syncs") && scheduler.turn() {}
    scheduler.kill(leader);
    dying_writers_cue.set(!seals);
    while !seals && !has_happened("writes of several frames") && scheduler.turn() {}
    scheduler.kill(dying_writer);
    let stir = pick(&[2, 8, 32]);
    world(|world| world.odds = Odds { stir, evicts: true, ..Odds::CALM });
    survivors_cue.set(true);
    while scheduler.turn() {}
}

/// The pages that a sync has missed leave the cache at any step of their recovery, or of a
/// recovery.
pub fn an_eviction_within_a_recovery() {
    let (mut scheduler, has_failed) = (Scheduler::default(), Rc::new(Cell::new(false)));
    let noted = has_failed.clone();
    let writer = spawn_as(&mut scheduler, Durability::Process, move |queue| {
        for length in [300, 3000, 3000] {
            queue.enqueue(&Item::of(&vec![1; length]), BRIEFLY)?;
        }
        world(|world| world.odds.failed_sync = 1);
        noted.set(queue.flush(BRIEFLY).is_err());
        pause(100 * SECOND);
        Ok(())
    });
    while !has_failed.get() && scheduler.turn() {}
    if one_in(2) {
        scheduler.kill(writer);
    }
    world(|world| world.odds = Odds { stir: 24, evicts: true, ..Odds::CALM });
    let confirmed = Rc::new(Cell::new(None));
    let noted = confirmed.clone();
    spawn_as(&mut scheduler, Durability::Disk, move |queue| {
        noted.set(Some(queue.enqueue(&Item::of(b"confirmed"), BRIEFLY)?));
        pause(100 * SECOND);
        Ok(())
    });
    while confirmed.get().is_none() && scheduler.turn() {}
    scheduler.kill_all();
    cut_power();
    run_as(Durability::Disk, move |queue| {
        // It fails if it meets damage.
        let (replay, mut last) = (queue.replay(Start::Earliest, false, BRIEFLY)?, None);
        while let Some(record) = replay.next(BRIEFLY)? {
            last = Some(record.view().position());
        }
        require!(last == confirmed.get(), "promise 1: {confirmed:?} is lost");
        Ok(())
    });
}

/// Until the recovery, a repeat of what is in doubt is refused. After it, a descriptor from before
/// does not report the old failure as a new one.
pub fn handles_that_missed_the_failure() {
    let mut scheduler = Scheduler::default();
    spawn_as(&mut scheduler, Durability::Disk, |queue| {
        queue.enqueue(&Item::of(b"before"), BRIEFLY)?;
        pause(30 * SECOND);
        queue.enqueue(&Item::of(b"after"), BRIEFLY).map(drop)
    });
    spawn_as(&mut scheduler, Durability::Process, |queue| {
        pause(10 * SECOND);
        queue.enqueue(&once(), BRIEFLY)?;
        world(|world| world.odds.failed_sync = 1);
        require!(queue.flush(BRIEFLY).is_err(), "a failed sync was not reported");
        world(|world| world.odds.failed_sync = 0);
        let repeat = queue.enqueue(&once(), BRIEFLY);
        require!(matches!(repeat, Err(Error::Poisoned(_))), "promise 1: a repeat gave {repeat:?}");
        pause(30 * SECOND);
        Ok(())
    });
    while !has_happened("failed syncs") && scheduler.turn() {}
    let recovers_at = now() + SECOND;
    scheduler.spawn(|| pause(2 * SECOND));
    while now() < recovers_at && scheduler.turn() {}
    spawn_as(&mut scheduler, Durability::Disk, |_| Ok(()));
    while scheduler.turn() {}
}

/// An ack finds the disk full while the ledger's sync has failed, and its leader stands still. The
/// leader's death then has the second try recover, and perhaps cut the claim that the ack is for.
pub fn a_recovery_within_an_ack() {
    let mut scheduler = Scheduler::default();
    world(|world| world.odds.switch = 1);
    let (leader, cue) = stand_by(&mut scheduler, Durability::Disk, |queue| {
        world(|world| world.odds.failed_sync = 1);
        queue.set_paused(GROUPS[0], false, BRIEFLY)
    });
    spawn_as(&mut scheduler, Durability::Process, move |queue| {
        queue.enqueue(&Item::of(b"work"), BRIEFLY)?;
        let reader = queue.reader(GROUPS[0], Policy::default(), BRIEFLY)?;
        let claim = reader.receive(BatchLimit::ONE, 0, BRIEFLY)?.expect("1 waits");
        cue.set(true);
        pause(SECOND);
        world(|world| {
            world.disk.stir(&mut world.rng, true);
            world.odds.failed_call = 1;
        });
        let _ = claim.settle(Which::Rest, Verdict::Ack, WaitOptions::up_to(Duration::from_secs(5)));
        queue.stats(GROUPS[0], BRIEFLY).map(drop)
    });
    while !has_happened("failed syncs") && scheduler.turn() {}
    world(|world| {
        world.odds.failed_sync = 0;
        world.first_thread(leader).wakes_at = 100 * SECOND;
    });
    while !has_happened("ENOSPC") && !has_happened("EIO") && scheduler.turn() {}
    world(|world| world.odds.failed_call = 0);
    let dies_at = now() + below(SECOND as usize) as Micros;
    while now() < dies_at && scheduler.turn() {}
    scheduler.kill(leader);
    while scheduler.turn() {}
}

/// A batch goes in parts, and waits for room. Another thread is the one to hear of a failed sync.
pub fn a_failure_between_parts() {
    let (mut scheduler, handle) = (Scheduler::default(), Rc::new(OnceCell::new()));
    let limit = |most| Options::from([("max_items".into(), most)]);
    let shared = handle.clone();
    let writer = spawn_as(&mut scheduler, Durability::Disk, move |queue| {
        queue.configure(&limit(Some(2)), BRIEFLY)?;
        let (queue, mut write) = (shared.get_or_init(|| queue), Write::default());
        (0..3).try_for_each(|_| write.push(&Item::of(&[1; 100])))?;
        write.in_parts = true;
        let stored = queue.store(&mut write, WaitOptions::up_to(Duration::from_secs(60)));
        for position in stored.iter().flat_map(|positions| positions.iter()) {
            require!(queue.record(position, BRIEFLY)?.is_some(), "promise 1: {position} is lost");
        }
        Ok(())
    });
    let is_asleep = || world(|world| world.first_thread(writer).sleeps_on.is_some());
    while !(handle.get().is_some() && is_asleep()) && scheduler.turn() {}
    world(|world| {
        let writer = world.first_thread(writer);
        (writer.sleeps_on, writer.wakes_at) = (None, 10 * SECOND);
        world.odds.failed_sync = 1;
    });
    let flusher = scheduler.spawn_thread(writer, move || {
        require!(handle.get().is_some_and(|queue| queue.flush(BRIEFLY).is_err()), "it was flushed");
        world(|world| {
            world.odds.failed_sync = 0;
            world.disk.stir(&mut world.rng, true);
        });
    });
    while !world(|world| world.threads[flusher].has_ended) && scheduler.turn() {}
    spawn_as(&mut scheduler, Durability::Disk, move |queue| queue.configure(&limit(None), BRIEFLY));
    while scheduler.turn() {}
}

/// The sync of a dead letter's new value fails, and its pages are evicted within a snapshot, which
/// must not refer to a value that it could not copy.
pub fn a_snapshot_of_a_lost_replacement() {
    run_as(Durability::Disk, |queue| {
        queue.configure(&[("max_bytes".into(), Some(400_000))].into(), BRIEFLY)?;
        queue.enqueue(&Item::of(b"work"), BRIEFLY)?;
        let reader = queue.reader(GROUPS[0], Policy::default(), BRIEFLY)?;
        let claim = reader.receive(BatchLimit::ONE, 0, BRIEFLY)?.expect("1 waits");
        let reason = Reason { error: "it failed", traceback: None };
        claim.settle(Which::Rest, Verdict::Reject(reason), BRIEFLY)?;
        queue.sync(BRIEFLY)?;
        world(|world| world.odds.failed_sync = 1);
        let in_doubt = queue.replace_dead(GROUPS[0], 0, (Codec::Bytes, &[1; 8000]), BRIEFLY);
        require!(matches!(in_doubt, Err(Error::Poisoned(_))), "a failed sync gave {in_doubt:?}");
        world(|world| world.odds = Odds { stir: 2, evicts: true, ..Odds::CALM });
        // It reads the ledger again, and takes a snapshot unless the pages are gone by then.
        let _ = queue.stats(GROUPS[0], BRIEFLY);
        Ok(())
    });
    run_as(Durability::Disk, |queue| {
        count(if queue.retry_dead(GROUPS[0], None, BRIEFLY)? == 1 { "cut" } else { "replaced" });
        let reader = queue.reader(GROUPS[0], Policy::default(), BRIEFLY)?;
        let received = reader.receive(BatchLimit::ONE, 0, BRIEFLY).map(|claim| claim.is_some());
        require!(matches!(received, Ok(true)), "promise 2: the message gives {received:?}");
        Ok(())
    });
}
