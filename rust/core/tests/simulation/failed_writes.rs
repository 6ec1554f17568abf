//! A write fails, and has to be undone before its caller may hear that it stored nothing.

use libc::{EIO, ENOSPC};
use stowq_core::sys::SECOND;
use stowq_core::{BatchLimit, Durability, Error, Item, Policy, Queue, Result, Verdict, Which};

use crate::handover::{run_as, spawn_as};
use crate::recovery::stand_by;
use crate::require;
use crate::setup::{BRIEFLY, GROUPS};
use crate::world::{
    Scheduler, below, count, cut_power, die, has_happened, one_in, pause, pick, world,
};

/// One process runs `lead`, and is stopped in its sync for `seconds`. Meanwhile another runs `job`,
/// which begins a second earlier.
fn beside_a_stopped_sync(
    lead: fn(&Queue) -> Result<()>,
    seconds: i64,
    job: impl FnOnce(Queue) -> Result<()> + 'static,
) {
    let mut scheduler = Scheduler::default();
    let (leader, cue) = stand_by(&mut scheduler, Durability::Disk, move |queue| {
        queue.enqueue(&Item::of(b"confirmed"), BRIEFLY)?;
        pause(SECOND);
        world(|world| world.tally.remove("syncs"));
        count("leads");
        lead(&queue)
    });
    let (_, jobs_cue) = stand_by(&mut scheduler, Durability::Process, job);
    cue.set(true);
    jobs_cue.set(true);
    while !(has_happened("leads") && has_happened("syncs")) && scheduler.turn() {}
    world(|world| world.first_thread(leader).wakes_at = world.now + seconds * SECOND);
    while scheduler.turn() {}
}

/// The remains of a message lie in prepared space, where zeros could complete them. So its writer
/// waits until they can be cut off, and then writes again.
pub fn a_write_beside_a_stopped_sync() {
    let lead = |queue: &Queue| queue.enqueue(&Item::of(b"leads"), BRIEFLY).map(drop);
    let is_brief = one_in(2);
    beside_a_stopped_sync(lead, if is_brief { 3 } else { 100 }, move |queue| {
        pause(2 * SECOND);
        let errno = pick(&[EIO, ENOSPC]);
        world(|world| world.next_write_fails = Some(errno));
        match (queue.enqueue(&Item::of(&[0; 100]), BRIEFLY), is_brief) {
            (Ok(2), true) => count("stored"),
            (Err(Error::Stalled(_)), false) => count("stalled"),
            (other, _) => require!(false, "a write that cannot be undone yet gave {other:?}"),
        }
        Ok(())
    });
}

/// Nothing can complete the remains of an event, so its writer hears the cause without waiting.
pub fn an_ack_beside_a_stopped_sync() {
    let lead = |queue: &Queue| queue.set_paused(GROUPS[0], true, BRIEFLY);
    beside_a_stopped_sync(lead, 100, |queue| {
        pause(SECOND / 2);
        let reader = queue.reader(GROUPS[0], Policy::default(), BRIEFLY)?;
        let claim = reader.receive(BatchLimit::ONE, 0, BRIEFLY)?.expect("1 waits");
        pause(2 * SECOND);
        world(|world| world.next_write_fails = Some(EIO));
        let acked = claim.settle(Which::Rest, Verdict::Ack, BRIEFLY);
        let is_the_cause = matches!(acked, Err(Error::Storage { errno: Some(EIO), .. }));
        require!(is_the_cause, "an ack that could not be written gave {acked:?}");
        pause(200 * SECOND);
        claim.settle(Which::Rest, Verdict::Ack, BRIEFLY)
    });
}

fn sections() -> Vec<usize> {
    world(|world| {
        let sections = world.disk.names.iter().filter(|(name, _)| name.starts_with("items"));
        sections.map(|(_, &inode)| inode).collect()
    })
}

/// The sync that undoes a write fails too, with all messages confirmed. By the time of the recovery
/// the file has lost the end of the last one, which has to be reported and left as it is.
pub fn damage_within_a_recovery() {
    let mut scheduler = Scheduler::default();
    spawn_as(&mut scheduler, Durability::Process, |queue| {
        (0..2).try_for_each(|_| queue.enqueue(&Item::of(&[1; 100]), BRIEFLY).map(drop))?;
        queue.flush(BRIEFLY)?;
        world(|world| (world.next_write_fails, world.odds.failed_sync) = (Some(EIO), 1));
        let failed = queue.enqueue(&Item::of(b"never written"), BRIEFLY);
        require!(matches!(failed, Err(Error::Poisoned(_))), "a failed undoing gave {failed:?}");
        let (section, lost) = (sections()[0], 1 + below(100));
        world(|world| {
            let file = &mut world.disk.inodes[section];
            file.resize(file.cache.len() - lost);
            world.odds.failed_sync = 0;
        });
        count("cut short");
        pause(100 * SECOND);
        Ok(())
    });
    while !has_happened("cut short") && scheduler.turn() {}
    let contents = || {
        let section = sections()[0];
        world(|world| world.disk.inodes[section].cache.clone())
    };
    let damaged = contents();
    let recoverer = spawn_as(&mut scheduler, Durability::Disk, move |queue| {
        let position = queue.enqueue(&Item::of(b"later"), BRIEFLY)?;
        require!(position == 3, "after damage to the message at 1 comes position {position}");
        require!(contents() == damaged, "promise 5: a damaged section was written to");
        die();
        Ok(())
    });
    while world(|world| world.processes[recoverer].is_alive) && scheduler.turn() {}
    scheduler.kill_all();
    cut_power();
    run_as(Durability::Disk, |queue| {
        let reader = queue.reader(GROUPS[0], Policy::default(), BRIEFLY)?;
        let next =
            || reader.receive(BatchLimit::ONE, 0, BRIEFLY).map(|got| got.map(|c| c.position(0)));
        let came = [next(), next(), next()];
        let is_right = matches!(&came, [Ok(Some(0)), Err(Error::Corrupt(damage)), Ok(Some(3))]
            if damage.positions.contains(&1));
        require!(is_right, "promise 5: around the damaged message came {came:?}");
        Ok(())
    });
}
