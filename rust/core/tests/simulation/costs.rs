//! How much the core reads, syncs and reserves. The simulated machine counts, so no clock is
//! needed.

use std::sync::Arc;

use stowq_core::{Durability, Error, Item, Queue, Result, Settings, Start, Write};

use crate::require;
use crate::setup::BRIEFLY;
use crate::system::System;
use crate::world::{Scheduler, World, fail, world};

const KIB: u64 = 1024;
const MESSAGES: u64 = 8000;

fn run(durability: Durability, page_cache: u64, job: impl FnOnce(&Queue) -> Result<()> + 'static) {
    Scheduler::run(move || {
        let settings =
            Settings { durability, page_cache: page_cache as usize, ..Settings::default() };
        let opened = Queue::open_on(Arc::new(System::default()), settings, BRIEFLY);
        opened.and_then(|queue| job(&queue).and(queue.close(BRIEFLY))).unwrap_or_else(fail);
    });
    assert_eq!(world(|world| world.failure.take()), None);
}

/// How far `what` is counted up by `job`.
fn cost<T>(what: &str, job: impl FnOnce() -> T) -> u64 {
    let counted = || world(|world| world.tally.get(what).copied().unwrap_or(0));
    let before = counted();
    job();
    counted() - before
}

fn read_for(queue: &Queue, position: u64) -> u64 {
    cost("bytes read", || {
        let record = queue.record(position, BRIEFLY).unwrap().unwrap();
        assert_eq!(record.view().item().body[..8], position.to_le_bytes());
    })
}

/// A closed queue of 8 MB. The messages are stored in tens, at the time of the first one's
/// position.
fn fill() {
    world(|world| *world = World::new(0, false));
    world(|world| world.disk.page_bytes = 4096);
    run(Durability::Process, 0, |queue| {
        for first in (0..MESSAGES).step_by(10) {
            let mut write = Write::default();
            for position in first..first + 10 {
                write.push(&Item::of(&position.to_le_bytes().repeat(125)))?;
            }
            queue.fix_clock(first as i64, BRIEFLY)?;
            queue.store(&mut write, BRIEFLY)?;
        }
        Ok(())
    });
}

#[test]
fn an_open_reads_no_messages() {
    fill();
    assert!(cost("bytes read", || run(Durability::Disk, 0, |_| Ok(()))) < KIB);
}

#[test]
fn a_position_or_a_time_is_found_by_halving() {
    fill();
    for position in (0..MESSAGES).step_by(370) {
        run(Durability::Disk, 0, move |queue| {
            let (first, again) = (read_for(queue, position), read_for(queue, position));
            require!(first < 450 * KIB && again < 200 * KIB, "{position}: {first}, then {again}");
            let located = || queue.locate(Start::Time(position as i64), BRIEFLY).unwrap();
            let read = cost("bytes read", || assert_eq!(located(), position));
            require!(read < 450 * KIB, "the time {position} takes {read} bytes to find");
            Ok(())
        });
    }
}

#[test]
fn the_cache_keeps_the_latest_pages_and_no_more() {
    fill();
    run(Durability::Disk, 1024 * KIB, |queue| {
        let read: u64 = (0..MESSAGES).map(|position| read_for(queue, position)).sum();
        require!(read < 1200 * MESSAGES, "reading in order takes {read} bytes");
        let cached = (0..MESSAGES).rev().take_while(|&at| read_for(queue, at) == 0).count();
        require!((700..1050).contains(&cached), "1 MiB holds {cached} messages of 1,000 bytes");
        Ok(())
    });
}

#[test]
fn a_commit_is_one_sync_of_a_file_that_seldom_grows() {
    world(|world| *world = World::new(0, false));
    run(Durability::Disk, 0, |queue| {
        let enqueue = || queue.enqueue(&Item::of(&[1; 100]), BRIEFLY).map(drop).unwrap();
        enqueue();
        let (mut syncs, hundreds) = (0, || (0..500).for_each(|_| enqueue()));
        let growths = cost("growths", || syncs = cost("syncs", hundreds));
        require!(syncs == 500 && growths < 50, "{syncs} syncs, and {growths} growths");
        Ok(())
    });
}

fn reserve() -> u64 {
    world(|world| world.disk.inodes[world.disk.names["reserve"]].cache.len() as u64)
}

#[test]
fn the_reserve_grows_with_the_backlog() {
    fill();
    assert!((100 + 230..100 + 270).contains(&(reserve() / KIB)), "{}", reserve());
}

#[test]
fn no_message_is_stored_until_the_reserve_is_whole() {
    world(|world| *world = World::new(0, false));
    world(|world| world.disk.capacity = Some(64 * KIB as usize));
    run(Durability::Disk, 0, |queue| {
        let enqueue = || queue.enqueue(&Item::of(b"work"), BRIEFLY);
        require!(matches!(enqueue(), Err(Error::DiskFull(_))), "it took the reserve's room");
        world(|world| world.disk.capacity = None);
        enqueue()?;
        require!(reserve() == 100 * KIB, "the reserve has {} bytes", reserve());
        Ok(())
    });
}
