//! The rules of Windows, as Microsoft documents them, which the machine follows in some seeds.
//!
//! - A file is as long as its mapping. It cannot be shortened, replaced or deleted while it is
//!   mapped, which lasts for a while after its process has died.
//! - Nothing can be renamed over a file that is open.
//! - A virus scanner holds files, and meanwhile they cannot be opened, renamed or deleted.
//! - Byte locks are mandatory, so `lock` must be neither read nor written.
//! - A notification reaches only those who wait on the value that it names.
//! - There are no signals, no file is copied on write, and no page is evicted on request.

use std::collections::{BTreeMap, BTreeSet};

use libc::EBUSY;
use stowq_core::sys::{MILLISECOND, Micros, SECOND};

use crate::require;
use crate::setup::BRIEFLY;
use crate::worker::{Worker, outcome};
use crate::world::{World, count, has_happened, one_in, pause, pick, world};

pub const LOCK: &str = "lock";
/// One seed in this many is on Windows.
const SHARE: u64 = 8;
/// A call may fail once its file has been busy for this long.
const PATIENCE: Micros = 2 * SECOND;
const LONGEST_HOLD: Micros = 5 * SECOND;

#[derive(Default)]
pub struct Windows {
    /// Until when the scanner has each inode.
    scanned: BTreeMap<usize, Micros>,
    /// Until when each process has each inode mapped.
    mapped: BTreeMap<(usize, usize), Micros>,
    /// The processes that have opened `lock`.
    lockers: BTreeSet<usize>,
    /// For each thread, since when its calls have all been refused.
    refusals: BTreeMap<usize, Micros>,
    /// The files that were too busy to be deleted.
    spared: BTreeSet<String>,
}

/// It goes by the seed's number, so that it does not change the course of the other seeds.
pub fn in_some_seeds() {
    world(|world| {
        if world.seed % SHARE == SHARE - 1 {
            world.count("seeds on Windows");
            (world.windows, world.disk.copies_on_write) = (Some(Windows::default()), false);
        }
    });
}

/// The odds that the scanner takes a file as it is used.
pub fn choose_scans() -> u32 {
    if world(|world| world.windows.is_some()) { pick(&[0, 4, 20, 100]) } else { 0 }
}

impl Windows {
    /// Its locks go at once, and its mappings at `time`.
    pub fn unmap(&mut self, process: usize, time: Micros) {
        let own = self.mapped.iter_mut().filter(|((_, holder), _)| *holder == process);
        own.for_each(|(_, until)| *until = time.min(*until));
    }

    pub fn reboot(&mut self) {
        (self.scanned, self.mapped, self.refusals) = Default::default();
    }
}

/// On any other system these refuse nothing.
impl World {
    pub fn choose_hold(&mut self) -> Micros {
        match self.one_in(8) {
            true => self.rng.i64(PATIENCE / 2..LONGEST_HOLD),
            false => MILLISECOND << self.rng.u32(..8),
        }
    }

    pub fn stop_scanning(&mut self) {
        self.windows.iter_mut().for_each(|windows| windows.scanned.clear());
    }

    fn refuse_as_busy(&mut self, why: &'static str) -> Result<(), i32> {
        self.count(why);
        let windows = self.windows.as_mut().expect("only Windows refuses");
        if self.now - *windows.refusals.entry(self.running_thread).or_insert(self.now) >= PATIENCE {
            self.count("files that stayed busy");
            self.has_failed_a_call = true;
        }
        Err(EBUSY)
    }

    /// The running thread has got what it asked for.
    pub fn end_refusal(&mut self) {
        self.windows.iter_mut().for_each(|it| _ = it.refusals.remove(&self.running_thread));
    }

    /// For any use of a file by its name.
    pub fn unless_scanned(&mut self, inode: usize) -> Result<(), i32> {
        let now = self.now;
        let hold = self.one_in(self.odds.scan).then(|| self.choose_hold());
        let Some(windows) = &mut self.windows else { return Ok(()) };
        let until = windows.scanned.entry(inode).or_default();
        // It leaves a file alone for a while, or nobody might ever get a turn.
        if let Some(hold) = hold.filter(|_| *until == 0 || now > *until + PATIENCE) {
            *until = now + hold;
        }
        if now < *until {
            return self.refuse_as_busy("refusals for the scanner");
        }
        Ok(())
    }

    pub fn unless_mapped(&mut self, inode: usize) -> Result<(), i32> {
        let mut mappings = self.windows.iter().flat_map(|windows| &windows.mapped);
        match mappings.any(|((mapped, _), until)| *mapped == inode && self.now < *until) {
            true => self.refuse_as_busy("refusals for a mapping"),
            false => Ok(()),
        }
    }

    pub fn may_rename(&mut self, inode: usize, to: &str) -> Result<(), i32> {
        self.unless_scanned(inode)?;
        let Some(&replaced) = self.disk.names.get(to) else { return Ok(()) };
        if self.windows.is_some() && self.disk.inodes[replaced].descriptors > 0 {
            return self.refuse_as_busy("renames over an open file");
        }
        self.unless_scanned(replaced).and_then(|()| self.unless_mapped(replaced))
    }

    pub fn may_remove(&mut self, inode: usize, name: &str) -> Result<(), i32> {
        self.unless_scanned(inode).and_then(|()| self.unless_mapped(inode)).inspect_err(|_| {
            self.count("refused deletions");
            self.windows.iter_mut().for_each(|windows| _ = windows.spared.insert(name.into()));
        })
    }

    /// What the spared files take. The queue does not count them while it waits to delete them.
    pub fn spared_bytes(&self) -> usize {
        let spared = self.windows.iter().flat_map(|windows| &windows.spared);
        spared.filter(|name| !self.undeleted.contains(*name)).map(|it| self.disk.used_by(it)).sum()
    }

    pub fn note_mapping(&mut self, inode: usize, bytes: usize) -> Result<(), i32> {
        self.unless_scanned(inode)?;
        let Some(windows) = &mut self.windows else { return Ok(()) };
        if bytes > self.disk.room_for(inode) {
            return self.refuse(libc::ENOSPC);
        }
        self.disk.inodes[inode].pad_to(bytes);
        windows.mapped.insert((inode, self.running), Micros::MAX);
        Ok(())
    }

    /// A process opens `lock` when it first needs a lock.
    pub fn open_the_lock_file(&mut self) -> Result<(), i32> {
        if self.windows.as_ref().is_some_and(|it| !it.lockers.contains(&self.running)) {
            let inode = self.disk.names.get(LOCK).copied();
            let inode = inode.unwrap_or_else(|| self.disk.create(LOCK));
            self.unless_scanned(inode)?;
            self.windows.iter_mut().for_each(|windows| _ = windows.lockers.insert(self.running));
        }
        Ok(())
    }
}

/// Those of the spared files that are still there, and should not be.
fn leftovers() -> Vec<String> {
    world(|world| {
        let spared = world.windows.iter().flat_map(|windows| &windows.spared);
        // Only a name with a salt is never used again.
        let is_left = |name: &&String| {
            name.matches('-').count() == 2
                && world.disk.names.contains_key(*name)
                && !world.undeleted.contains(*name)
        };
        spared.filter(is_left).cloned().collect()
    })
}

impl Worker {
    /// Once the scanner lets go, the last thread to run gets the space back, with no cold open.
    pub fn check_leftovers(&self) {
        let is_alone = || world(|it| it.threads.iter().filter(|it| !it.has_ended).count() == 1);
        if leftovers().is_empty() || !is_alone() {
            return;
        }
        let scans = world(|world| std::mem::take(&mut world.odds.scan));
        pause(LONGEST_HOLD);
        // What a dead collector has left waits for the next collection.
        let swept = match has_happened("kills") || one_in(2) {
            true => outcome("sync", self.queue.sync(BRIEFLY)),
            false => outcome("maintain", self.queue.maintain()),
        };
        if swept.is_ok() {
            let left = leftovers();
            require!(left.is_empty(), "promise 6: the scanner has let go, and {left:?} stay");
            count("sweeps after the scanner");
        }
        world(|world| world.odds.scan = scans);
    }
}
