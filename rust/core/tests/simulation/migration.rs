//! A directory that release 0.1 stored is opened, and the process dies at each step of that.

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use stowq_core::{Error, Item, Queue, Result, Settings, Start};

use crate::disk::Disk;
use crate::require;
use crate::setup::BRIEFLY;
use crate::system::System;
use crate::world::{Scheduler, below, count, cut_power, fail, is_alive, one_in, pick, world};

const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/format/version-1");

#[derive(Clone, Copy, Debug)]
struct Machine {
    queue: &'static str,
    copies_on_write: bool,
    /// Otherwise the disk has room for anything.
    free_blocks: Option<usize>,
    reserve_bytes: usize,
}

impl Machine {
    /// Gives the world a new disk, with the stored queue on it.
    fn restore(self) {
        let mut disk = Disk::default();
        (disk.page_bytes, disk.is_rooted) = (world(|world| world.disk.page_bytes), true);
        disk.copies_on_write = self.copies_on_write;
        let mut put = |name: &str, bytes: &[u8]| {
            let inode = disk.create(name);
            disk.inodes[inode].write(bytes, 0);
            disk.inodes[inode].sync();
        };
        let directory = std::fs::read_dir(Path::new(STORED).join(self.queue));
        let mut files: Vec<_> = directory.expect("it is stored").map(|it| it.unwrap()).collect();
        files.sort_by_key(|file| file.file_name());
        for file in files {
            put(file.file_name().to_str().unwrap(), &std::fs::read(file.path()).unwrap());
        }
        let reserve = disk.create("reserve");
        disk.inodes[reserve].allocate(self.reserve_bytes);
        disk.inodes[reserve].sync();
        disk.sync_names();
        disk.capacity = self.free_blocks.map(|blocks| disk.taken() + 4096 * blocks);
        world(|world| world.disk = disk);
    }
}

fn open() -> Result<Queue> {
    Queue::open_on(Arc::new(System::default()), Settings::default(), BRIEFLY)
}

fn version() -> u8 {
    world(|world| world.disk.inodes[world.disk.names["manifest"]].cache[8])
}

/// The options, the messages, and what has become of each in each group.
fn describe(queue: &Queue) -> Result<String> {
    let (groups, replay) = (queue.groups(BRIEFLY)?, queue.replay(Start::Earliest, false, BRIEFLY)?);
    let mut text = format!("{groups:?} {:?}", queue.options(BRIEFLY)?);
    loop {
        let record = match replay.next(BRIEFLY) {
            Ok(Some(record)) => record,
            Ok(None) => return Ok(text),
            // One message was damaged on purpose.
            Err(Error::Corrupt(damage)) => {
                text += &format!("\n{damage}");
                continue;
            }
            Err(error) => return Err(error),
        };
        let at = record.view().position();
        text += &format!("\n{at} {:?}", record.view().item());
        for group in &groups {
            let progress = queue.progress(group, at, BRIEFLY)?;
            text += &format!(" {:?}", progress.map(|it| (it.stage, it.attempts)));
        }
    }
}

/// Runs `job` on the open queue, for which nothing may go wrong.
fn run<T: Default + 'static>(job: impl FnOnce(&Queue) -> Result<T> + 'static) -> T {
    let answer = Rc::new(RefCell::new(T::default()));
    let noted = answer.clone();
    Scheduler::run(move || match open().and_then(|queue| job(&queue)) {
        Ok(value) => *noted.borrow_mut() = value,
        Err(error) if is_alive() => fail(format!("a queue of version 1: {error}")),
        Err(_) => {}
    });
    answer.take()
}

/// False if the open took fewer steps than that.
fn die_within_an_open(steps: usize) -> bool {
    let mut scheduler = Scheduler::default();
    let has_opened = Rc::new(RefCell::new(false));
    let noted = has_opened.clone();
    scheduler.spawn(move || {
        let opened = open();
        require!(
            opened.is_ok() || !is_alive(),
            "a queue of version 1: {:?}",
            opened.as_ref().err()
        );
        *noted.borrow_mut() = is_alive();
    });
    (0..steps).for_each(|_| _ = scheduler.turn());
    scheduler.kill_all();
    !has_opened.take()
}

pub fn simulate() {
    let machine = Machine {
        queue: pick(&["whole", "whole", "standby", "deaths"]),
        copies_on_write: one_in(2),
        free_blocks: one_in(2).then(|| below(3)),
        reserve_bytes: pick(&[96, 144]) << 10,
    };
    count(if machine.free_blocks.is_some() { "on a full disk" } else { "with room" });
    // Each turn is one step.
    world(|world| world.odds.switch = 1);
    Machine { free_blocks: None, ..machine }.restore();
    require!(version() == 1, "the stored queue has version {}", version());
    let whole = run(describe);
    for steps in 0.. {
        let mut was_within = false;
        for cuts_power in [false, true] {
            machine.restore();
            was_within |= die_within_an_open(steps);
            if cuts_power {
                cut_power();
            }
            count(if version() == 1 { "deaths before the upgrade" } else { "deaths after it" });
            let found = run(describe);
            require!(found == whole, "{machine:?}, at step {steps}:\n{found}\nand not\n{whole}");
            require!(version() == 2 || machine.free_blocks.is_some(), "an open left version 1");
            // Release 0.1 could not read this message, and so must refuse the queue.
            run(|queue| {
                world(|world| world.disk.capacity = None);
                let item = Item { priority: 1, tenant: Some("x"), ..Item::of(b"new") };
                queue.enqueue(&item, BRIEFLY)?;
                require!(version() == 2, "a queue of version 1 has a message with a priority");
                Ok(())
            });
            // The dead would otherwise slow down each turn.
            world(|world| (world.processes, world.threads) = Default::default());
        }
        if !was_within || world(|world| world.failure.is_some()) {
            return;
        }
    }
}
