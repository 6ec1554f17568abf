//! Space that a dead writer has taken must come back: a snapshot's copy may take all of the
//! reserve's, and nothing would count the zeros that it was preparing.

use stowq_core::{BatchLimit, Durability, Item, Policy, Queue, Reason, Result, Verdict, Which};

use crate::handover::{run_as, spawn_as};
use crate::recovery::stand_by;
use crate::require;
use crate::setup::{BRIEFLY, GROUPS};
use crate::world::{Scheduler, count, one_in, world};

fn find(prefix: &str) -> Option<usize> {
    let is_it = |name: &str| name.starts_with(prefix) && name != "tmp-manifest";
    world(|world| world.disk.names.iter().find(|(name, _)| is_it(name)).map(|(_, &inode)| inode))
}

fn snapshot_a_long_failure(queue: Queue) -> Result<()> {
    queue.enqueue(&Item::of(b"work"), BRIEFLY)?;
    let reader = queue.reader(GROUPS[0], Policy::default(), BRIEFLY)?;
    let claim = reader.receive(BatchLimit::ONE, 0, BRIEFLY)?.expect("1 waits");
    let reason = Reason { error: "it failed", traceback: Some(&"t".repeat(30_000)) };
    claim.settle(Which::Rest, Verdict::Reject(reason), BRIEFLY)?;
    queue.sync(BRIEFLY)
}

fn drop_the_dead_letter(queue: Queue) -> Result<()> {
    let dropped = queue.drop_dead(GROUPS[0], None, BRIEFLY)?;
    require!(dropped == 1, "promise 2: there are {dropped} dead letters");
    require!(find("tmp-").is_none(), "promise 6: a dead writer's copy is still there");
    Ok(())
}

/// The ledger ends in a torn write, which it takes a free block to cut off.
fn fill_the_disk_with_the_copy() {
    let [ledger, copy, reserve] = ["ledger", "tmp-", "reserve"].map(|name| find(name).unwrap());
    world(|world| {
        let inodes = &mut world.disk.inodes;
        let (end, spent) = (inodes[ledger].cache.len(), inodes[reserve].cache.len());
        inodes[ledger].write(&[1; 100], end);
        inodes[reserve].resize(0);
        inodes[copy].resize(spent);
        world.disk.capacity = Some(world.disk.taken());
    });
}

pub fn simulate() {
    let mut scheduler = Scheduler::default();
    world(|world| (world.odds.switch, world.disk.copies_on_write) = (1, true));
    let (_, cue) = stand_by(&mut scheduler, Durability::Disk, drop_the_dead_letter);
    let writer = spawn_as(&mut scheduler, Durability::Disk, snapshot_a_long_failure);
    while find("tmp-").is_none() && scheduler.turn() {}
    require!(find("tmp-").is_some(), "no snapshot has made a copy");
    scheduler.kill(writer);
    if one_in(2) {
        count("warm");
        cue.set(true);
        while scheduler.turn() {}
    } else {
        count("cold");
        scheduler.kill_all();
        fill_the_disk_with_the_copy();
        run_as(Durability::Disk, drop_the_dead_letter);
    }
}

fn write_much(queue: Queue) -> Result<()> {
    queue.enqueue(&Item::of(&[1; 30_000]), BRIEFLY).map(drop)
}

fn write_little_and_count(queue: Queue) -> Result<()> {
    queue.enqueue(&Item::of(b"work"), BRIEFLY)?;
    let counted = queue.stats(GROUPS[0], BRIEFLY)?.disk_bytes as usize;
    let used = world(|world| world.disk.used());
    require!(counted >= used, "the queue takes {used} bytes, and counts {counted}");
    Ok(())
}

pub fn prepared_space() {
    let mut scheduler = Scheduler::default();
    world(|world| world.odds.switch = 1);
    let (_, cue) = stand_by(&mut scheduler, Durability::Disk, write_little_and_count);
    let writer = spawn_as(&mut scheduler, Durability::Disk, write_much);
    let items = find("items").unwrap();
    let has_grown = || world(|world| world.disk.inodes[items].cache.len() > 30_000);
    while !has_grown() && scheduler.turn() {}
    require!(has_grown(), "no space was prepared");
    scheduler.kill(writer);
    cue.set(true);
    while scheduler.turn() {}
}
